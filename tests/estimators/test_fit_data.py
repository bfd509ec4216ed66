"""Repeated people, missing outcomes, and group definitions."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, KFold, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import evenhand as eh
from experiments.estimator_repeats import run_trials
from tests.assertions import raises_input_error

ESTIMATOR_FACTORIES = {
    "thresholds": lambda model, **options: eh.FairClassifier(model, **options),
    "reject option": lambda model, **options: eh.RejectOptionClassifier(model, deprived="F", **options),
    "ensemble": lambda model, **options: eh.DiscriminationAwareEnsemble(
        [model, GaussianNB()], deprived="F", **options
    ),
}
parametrize_estimators = pytest.mark.parametrize(
    "make_estimator", ESTIMATOR_FACTORIES.values(), ids=ESTIMATOR_FACTORIES
)
parametrize_deprived_group_estimators = pytest.mark.parametrize(
    "make_estimator",
    [
        lambda **options: eh.RejectOptionClassifier(LogisticRegression(), theta=0.7, **options),
        lambda **options: eh.DiscriminationAwareEnsemble([LinearSVC(), GaussianNB()], **options),
    ],
    ids=["reject option", "ensemble"],
)


class Recorder(LogisticRegression):
    """A classifier that records the rows on which it is trained and evaluated."""

    def fit(self, X, y, sample_weight=None):
        self.trained_, self.scored_ = set(X.index), set()
        return super().fit(X, y, sample_weight)

    def decision_function(self, X):
        self.scored_ |= set(X.index)
        return super().decision_function(X)


@parametrize_estimators
def test_person_is_in_one_split_for_any_id_spelling(make_estimator, small_sample):
    rows = np.tile(np.arange(1500), 3)
    ids = [*range(1500), *(f"{n:05d}" for n in range(1500)), *map(float, range(1500))]
    sex = np.where(rows == 7, "X", small_sample.sex[rows])  # so that one person is held out for their group
    y = np.where(np.arange(4500) % 7 == 0, np.nan, small_sample.y[rows])
    # Without a budget, the check of overlap would ask the model about its training rows too.
    model = make_estimator(Recorder(), max_gap=0.4, confidence=None, max_selection_rate=0.99)
    model.fit(small_sample.X.iloc[rows], y, sensitive_features=sex, person=np.array(ids, dtype=object))
    trained, scored = model.estimators_[0].trained_, model.estimators_[0].scored_
    assert not trained & scored
    assert 7 in scored
    assert len(scored) == pytest.approx(450, abs=2)
    assert len(trained | scored) == 1500


def test_validation_probability_is_independent_of_row_count(small_sample):
    rows = np.concatenate([np.arange(1500), np.repeat(np.arange(500), 9)])
    model = eh.FairClassifier(Recorder(), max_gap=0.4, confidence=None)
    ids = np.where(rows < 1000, rows, np.nan)
    model.fit(
        small_sample.X.iloc[rows], small_sample.y[rows], sensitive_features=small_sample.sex[rows], person=ids
    )
    validation_fractions = np.bincount(np.array(list(model.estimator_.scored_)) // 500) / 500
    assert validation_fractions == pytest.approx([0.3] * 3, abs=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [3, 10])
def test_forest_on_repeated_people_is_rarely_falsely_certified(repeats):
    result = run_trials(20, repeats, with_ids=True, trees=10, population_size=20_000)
    assert result["certified"] > 0.8
    assert result["false certificate"] <= 0.05


@pytest.mark.slow
def test_simulation_detects_leakage_without_ids():
    assert run_trials(8, 3, with_ids=False, trees=10, population_size=20_000)["false certificate"] > 0.5


def test_person_ids_are_routed_by_default(small_sample, metadata_routing):
    rows = np.tile(np.arange(1500), 2)
    pipeline = make_pipeline(eh.FairClassifier(Recorder(), max_gap=0.3))
    params = {"sensitive_features": small_sample.sex[rows], "person": rows, "groups": rows}
    result = cross_validate(
        pipeline,
        small_sample.X.iloc[rows],
        small_sample.y[rows],
        cv=GroupKFold(2),
        params=params,
        scoring=None,
        return_estimator=True,
    )
    for fitted in result["estimator"]:
        assert len(fitted[-1].estimator_.trained_) == 0.7 * 750


def test_column_name_is_rejected_as_person(small_sample):
    with raises_input_error("person", "'id'"):
        eh.FairClassifier(GaussianNB()).fit(
            small_sample.X, small_sample.y, sensitive_features=small_sample.sex, person="id"
        )


@parametrize_estimators
@pytest.mark.parametrize("counted", [False, True])
def test_unlabeled_rows_join_validation_set_without_bias(make_estimator, counted, training_sample):
    declined = training_sample.X["skill"].to_numpy() < -0.5
    counts = np.where(training_sample.race == "A", 3, 1) if counted else None
    model = make_estimator(Recorder(), max_gap=0.3)
    model.fit(
        training_sample.X,
        np.where(declined, np.nan, training_sample.y),
        sensitive_features=training_sample.sex,
        counts=counts,
    )
    recorder = model.estimators_[0]
    assert not recorder.trained_ & set(training_sample.X.index[declined])
    assert recorder.scored_ >= set(training_sample.X.index[declined])
    overall_rate = np.average(
        model.predict(training_sample.X, sensitive_features=training_sample.sex), weights=counts
    )
    assert model.policy_.summary["after"]["selection_rate"] == pytest.approx(overall_rate, abs=0.015)


def test_limit_is_satisfied_with_outcomes_only_for_approved(training_sample, population, compute_gap):
    y = np.where(training_sample.X["skill"] < -0.5, np.nan, training_sample.y)
    model = eh.FairClassifier(LogisticRegression(), max_gap=0.05).fit(
        training_sample.X, y, sensitive_features=training_sample.sex
    )
    assert model.policy_.certified
    assert (
        abs(
            compute_gap(model.predict(population.X, sensitive_features=population.sex), population.sex == "F")
        )
        <= 0.05
    )


@pytest.mark.parametrize(
    ("column", "no", "yes", "missing_value"),
    [
        (list, 0, 1, None),
        (list, False, True, None),
        (lambda values: pd.array(values, dtype="Int64"), 0, 1, None),
        (lambda values: pd.Series(values, dtype="boolean"), False, True, None),
        (pd.Series, "no", "yes", None),
        (pd.Series, "no", "yes", "Unknown"),
        (pl.Series, 0, 1, None),
    ],
)
def test_missing_outcome_is_not_a_class(column, no, yes, missing_value, small_sample):
    known = np.arange(1500) % 4 > 0
    y = column(
        [
            (yes if label else no) if has else missing_value
            for label, has in zip(small_sample.y, known, strict=True)
        ]
    )
    model = eh.FairClassifier(GaussianNB(), max_gap=0.2).fit(
        small_sample.X, y, sensitive_features=small_sample.sex
    )
    assert [(label, type(label)) for label in model.classes_.tolist()] == [(no, type(no)), (yes, type(yes))]
    is_correct = (model.predict(small_sample.X, sensitive_features=small_sample.sex) == yes) == small_sample.y
    assert model.score(small_sample.X, y, sensitive_features=small_sample.sex) == pytest.approx(
        is_correct[known].mean()
    )
    assert eh.make_scorer()(model, small_sample.X, y, sensitive_features=small_sample.sex) == pytest.approx(
        is_correct[known].mean()
    )


def test_all_missing_outcomes_are_rejected(small_sample):
    with raises_input_error("y"):
        eh.FairClassifier(GaussianNB()).fit(
            small_sample.X, [None] * 1500, sensitive_features=small_sample.sex
        )


@parametrize_estimators
def test_several_positive_values_form_one_class(make_estimator, small_sample, metadata_routing):
    status = np.where(
        small_sample.y == 1,
        np.where(small_sample.race == "A", 2, 3),
        np.where(small_sample.race == "A", 0, 1),
    )
    options = {"params": {"sensitive_features": small_sample.sex}, "cv": KFold(2), "error_score": "raise"}

    def compute_scores(y, scoring, **label):
        pipeline = make_pipeline(StandardScaler(), make_estimator(LogisticRegression(), max_gap=0.4, **label))
        return cross_validate(pipeline, small_sample.X, y, scoring=scoring, **options)["test_score"].tolist()

    for scoring in (None, eh.make_scorer("f1")):
        assert compute_scores(status, scoring, pos_label=[2, 3]) == compute_scores(
            small_sample.y == 1, scoring
        )
    with raises_input_error("pos_label", 4):
        make_estimator(GaussianNB(), pos_label=[2, 4]).fit(
            small_sample.X, status, sensitive_features=small_sample.sex
        )


def build_attributes(people):
    """Sex, a race with rare values and non-answers, and an age that differs for everybody."""
    row_indices = np.arange(len(people.y))
    race = np.select([row_indices % 50 == 0, row_indices % 50 == 1], ["Prefer not to say", "ZZ"], people.race)
    age = 45 + 10 * people.X["skill"] + 8 * people.X["noise"]
    return pd.DataFrame({"sex": people.sex, "race": race, "age": age})


GROUPS = {"bands": {"age": [40, 55]}, "merge": {"race": {"Other": ["B", "C", "D"]}}, "unknown": ["ZZ"]}


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        (["race", "age"], GROUPS | {"keep_groups": ["Prefer not to say"], "exclude_small": True}),
        (["sex"], {"reference": "M", "min_ratio": 0.8, "selection_rate": 0.3}),
        (["sex"], {"selection_rate": "today"}),
        (["sex"], {"constraints": "equal_opportunity", "missing_outcomes": "random"}),
        (["race_A", "race_B", "race_C"], {"indicators": {"race": ["race_A", "race_B", "race_C"]}}),
    ],
)
def test_parameters_match_fit_policy(columns, options, training_sample, small_sample):
    trained = LogisticRegression().fit(small_sample.X, small_sample.y)
    groups = build_attributes(training_sample).join(
        pd.get_dummies(training_sample.both["race"], prefix="race")
    )[columns]
    y, ids = (
        np.where(training_sample.X["noise"] > 1, np.nan, training_sample.y),
        np.arange(len(training_sample.y)) // 2,
    )
    row_arguments = {"sensitive_features": groups, "person": ids}
    model = eh.FairClassifier(FrozenEstimator(trained), **options).fit(training_sample.X, y, **row_arguments)
    policy = eh.fit_policy(trained.predict_proba(training_sample.X)[:, 1], y, **row_arguments, **options)
    assert model.policy_.to_dict() == policy.to_dict()


def test_banded_or_merged_value_needs_no_validation_row(training_sample, population):
    groups = build_attributes(training_sample)[["race", "age"]]
    groups.loc[5, "race"] = "D"
    model = eh.FairClassifier(Recorder(), max_gap=0.1, **GROUPS).fit(
        training_sample.X, training_sample.y, sensitive_features=groups
    )
    assert len(model.estimator_.trained_) == 8400
    assert len(model.predict(training_sample.X, sensitive_features=groups)) == 12_000


@parametrize_deprived_group_estimators
@pytest.mark.parametrize("groups_in_fit", [True, False])
@pytest.mark.parametrize(
    ("deprived", "condition"),
    [
        ({"age": "under 40"}, "age < 40"),
        ({"race": "Other"}, "race in ['B', 'C', 'D']"),
        (
            {"race": "Other", "age": ["under 40", "55 and over"]},
            "race in ['B', 'C', 'D'] and not 40 <= age < 55",
        ),
    ],
)
def test_deprived_group_in_predict_follows_bands_and_merges(
    make_estimator, groups_in_fit, deprived, condition, training_sample, small_sample
):
    test_groups = build_attributes(small_sample)
    test_groups.loc[:30, "race"] = ["D", "Declined", None] * 10 + ["zz"]  # none of which fit has met
    model = make_estimator(deprived={"sex": "F"}, **GROUPS)
    model.fit(
        training_sample.X,
        training_sample.y,
        sensitive_features=build_attributes(training_sample) if groups_in_fit else None,
    )
    expected = model.predict(small_sample.X, deprived=test_groups.eval(condition).to_numpy())
    assert (
        model.predict(small_sample.X, sensitive_features=test_groups, deprived=deprived) == expected
    ).all()
    model.set_params(deprived=deprived).fit(
        training_sample.X, training_sample.y, sensitive_features=build_attributes(training_sample)
    )
    assert (model.predict(small_sample.X, sensitive_features=test_groups) == expected).all()


@parametrize_deprived_group_estimators
def test_misspelled_band_is_rejected(make_estimator, training_sample):
    groups = build_attributes(training_sample)
    model = make_estimator(deprived={"sex": "F"}, **GROUPS).fit(
        training_sample.X, training_sample.y, sensitive_features=groups
    )
    with raises_input_error(None, "'below 40'"):
        model.predict(training_sample.X, sensitive_features=groups, deprived={"age": "below 40"})


def test_blind_classifier_rejects_near_copy_of_attribute(small_sample):
    copy = np.where(np.arange(1500) == 3, 1 - (small_sample.sex == "F"), small_sample.sex == "F")
    model = eh.FairClassifier(GaussianNB(), blind=True, features=["hours"])
    with raises_input_error("blind", "'title'"):
        model.fit(small_sample.X.assign(title=copy), small_sample.y, sensitive_features=small_sample.sex)


def test_blind_classifier_rejects_source_of_bands(small_sample):
    groups = build_attributes(small_sample)[["age"]]
    model = eh.FairClassifier(GaussianNB(), blind=True, features=["hours"], bands={"age": [40]})
    for copy in (groups["age"] >= 40, groups["age"]):
        with raises_input_error("blind", "'years'"):
            model.fit(small_sample.X.assign(years=copy), small_sample.y, sensitive_features=groups)
