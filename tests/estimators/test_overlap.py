"""The positivity check on models that are trained with incomplete outcomes."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction import DictVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import evenhand as eh
from tests.assertions import raises_input_error

COLUMNS = ["score", "age", "hours_per_week", "sex"]


def evaluate_on_adult(adult, model, has_outcome, **options):
    """Return the selection rate and the accuracy on new rows."""
    training_rows, new = adult[:20_000], adult[20_000:]
    y = np.where(
        has_outcome(training_rows["score"].to_numpy(), np.random.default_rng(0)),
        training_rows["label"],
        np.nan,
    )
    fitted = eh.FairClassifier(model, sensitive_features="sex", **options).fit(training_rows[COLUMNS], y)
    decisions = fitted.predict(new[COLUMNS])
    return decisions.mean(), (decisions == new["label"].to_numpy()).mean()


def is_approved(score, rng):
    return score >= 0.5


@pytest.mark.slow
def test_booster_trained_only_on_approved_is_rejected(adult):
    with raises_input_error("max_selection_rate", "FrozenEstimator"):
        evaluate_on_adult(adult, HistGradientBoostingClassifier(random_state=0), is_approved)


@pytest.mark.slow
@pytest.mark.parametrize(
    "has_outcome",
    [
        lambda score, rng: rng.random(len(score)) < 0.2,
        lambda score, rng: rng.random(len(score)) < 0.03,
        lambda score, rng: rng.random(len(score)) < 0.1 + 0.8 * score,
        lambda score, rng: (score >= 0.5) | (rng.random(len(score)) < 0.05),
    ],
    ids=["a fifth", "a few", "more at high scores", "the approved and a random few"],
)
def test_outcomes_missing_at_random_are_accepted(has_outcome, adult):
    assert evaluate_on_adult(adult, HistGradientBoostingClassifier(random_state=0), has_outcome)[1] > 0.8


def test_remedies_and_conservative_model_are_accepted(adult):
    baseline_model = LogisticRegression(max_iter=500).fit(adult[-5000:, COLUMNS[:3]], adult["label"][-5000:])
    for model, options in [
        (FrozenEstimator(baseline_model), {}),
        (baseline_model, {}),
        (baseline_model, {"selection_rate": 0.2}),
        (baseline_model, {"max_selection_rate": 0.2}),
    ]:
        selected, accuracy = evaluate_on_adult(adult, model, is_approved, **options)
        assert selected < 0.22
        assert accuracy > 0.84


@pytest.fixture(scope="module")
def lender():
    """A lender that declines the fifth with a low `record`. Among the approved, only `income` predicts
    repayment.
    """
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.normal(size=6000), rng.integers(5, size=6000)])
    repaid = np.where(X[:, 1] > 0, rng.logistic(3 * X[:, 0] + 2) > 0, np.nan)
    return X, repaid, rng.choice(["F", "M"], 6000)


@pytest.mark.parametrize(
    "model",
    [
        eh.FairClassifier(LogisticRegression()),
        eh.FairClassifier(LogisticRegression(), selection_rate="today"),
        eh.FairClassifier(LogisticRegression(), blind=True, max_gap=0.1),
        eh.RejectOptionClassifier(LogisticRegression(), deprived="F", theta=0.55),
        eh.DiscriminationAwareEnsemble([LogisticRegression(), DecisionTreeClassifier()], deprived="F"),
    ],
)
def test_extrapolated_approvals_are_rejected_and_leave_no_policy(model, lender):
    X, repaid, sex = lender
    with raises_input_error("max_selection_rate", "FrozenEstimator"):
        model.fit(X, repaid, sensitive_features=sex)
    with pytest.raises(NotFittedError):
        model.predict(X, sensitive_features=sex)


def test_region_is_detected_in_any_input_format(lender):
    X, repaid, sex = lender
    classifier, dicts = LogisticRegression(), [{"income": income, "record": record} for income, record in X]
    for model, rows, y, row_arguments in [
        (eh.FairClassifier(classifier), sparse.csr_array(X), repaid, {}),
        (eh.FairClassifier(make_pipeline(DictVectorizer(), classifier)), dicts, repaid, {}),
        (eh.FairClassifier(classifier, adverse=True), X, 1 - repaid, {}),
        (eh.FairClassifier(classifier), X, repaid, {"counts": np.full(6000, 7)}),
    ]:
        with raises_input_error("max_selection_rate", "FrozenEstimator"):
            model.fit(rows, y, sensitive_features=sex, **row_arguments)


@pytest.mark.parametrize("by", ["person", "counts"])
def test_repeated_people_create_no_spurious_region(by, small_sample):
    y = np.where(np.random.default_rng(0).random(1500) < 0.3, small_sample.y, np.nan)
    rows = np.tile(np.arange(1500), 12 if by == "person" else 1)
    row_arguments = {"person": rows} if by == "person" else {"counts": np.full(1500, 12)}
    model = eh.FairClassifier(LogisticRegression(), max_gap=0.3)
    assert model.fit(
        small_sample.X.iloc[rows], y[rows], sensitive_features=small_sample.sex[rows], **row_arguments
    ).policy_
