import numpy as np
import pytest
import sklearn
from fairlearn.metrics import demographic_parity_difference
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict, cross_validate
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

import evenhand as eh
from tests.assertions import raises_input_error

FOLDS = KFold(3)
MODELS = [
    eh.FairClassifier(LogisticRegression()),
    eh.FairClassifier(LogisticRegression(), blind=True, max_gap=0.15),
    eh.RejectOptionClassifier([LogisticRegression(), GaussianNB()], deprived="F"),
    eh.DiscriminationAwareEnsemble([LogisticRegression(), GaussianNB()], deprived="F"),
]
WORST_FIRST = {"theta": [0.99, 0.55]}


def compute_selection_gap(y_true, y_pred, *, sensitive_features):
    return y_pred[sensitive_features == "M"].mean() - y_pred[sensitive_features == "F"].mean()


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS, ids=["thresholds", "blind", "reject option", "ensemble"])
def test_cross_validation_scores_each_fold_with_its_groups(model, small_sample, metadata_routing):
    scoring = {
        "balanced": eh.make_scorer("balanced_accuracy"),
        "gap": eh.make_scorer(compute_selection_gap, greater_is_better=False),
    }
    pipeline = make_pipeline(StandardScaler(), model)
    options = {"cv": FOLDS, "params": {"sensitive_features": small_sample.sex}, "error_score": "raise"}
    result = cross_validate(
        pipeline, small_sample.X, small_sample.y, scoring=scoring, return_estimator=True, **options
    )
    accuracies = cross_validate(pipeline, small_sample.X, small_sample.y, scoring=None, **options)[
        "test_score"
    ]
    for fold, (_, rows) in enumerate(FOLDS.split(small_sample.X)):
        y, sex = small_sample.y[rows], small_sample.sex[rows]
        decisions = result["estimator"][fold].predict(small_sample.X.iloc[rows], sensitive_features=sex)
        assert accuracies[fold] == np.mean(decisions == y)
        assert result["test_balanced"][fold] == balanced_accuracy_score(y, decisions)
        assert result["test_gap"][fold] == -compute_selection_gap(y, decisions, sensitive_features=sex)


def test_pipeline_works_without_routing(small_sample):
    pipeline = make_pipeline(StandardScaler(), eh.FairClassifier(LogisticRegression()))
    pipeline.fit(small_sample.X, small_sample.y, fairclassifier__sensitive_features=small_sample.sex)
    assert (
        np.mean(pipeline.predict(small_sample.X, sensitive_features=small_sample.sex) == small_sample.y) > 0.7
    )


@pytest.mark.slow
@pytest.mark.parametrize("scoring", [None, eh.make_scorer()])
@pytest.mark.parametrize("by_mask", [False, True])
def test_search_selects_best_candidate(scoring, by_mask, small_sample, metadata_routing):
    model = eh.RejectOptionClassifier(LogisticRegression(), deprived="F")
    groups = {"deprived": small_sample.sex == "F"} if by_mask else {"sensitive_features": small_sample.sex}
    search = GridSearchCV(model, WORST_FIRST, scoring=scoring, cv=FOLDS).fit(
        small_sample.X, small_sample.y, **groups
    )
    assert search.best_params_ == {"theta": 0.55}
    assert search.score(small_sample.X, small_sample.y, **groups) > 0.7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("routed", "scoring"),
    [(True, "accuracy"), (True, ["accuracy", "f1"]), (False, "f1"), (False, None), (False, eh.make_scorer())],
)
def test_search_fails_if_scoring_lacks_groups(routed, scoring, small_sample):
    model = eh.RejectOptionClassifier(LogisticRegression(), deprived="F")
    search = GridSearchCV(model, WORST_FIRST, scoring=scoring, refit=False, cv=FOLDS)
    with (
        sklearn.config_context(enable_metadata_routing=routed),
        pytest.raises(UserWarning, match="make_scorer"),
    ):
        search.fit(small_sample.X, small_sample.y, sensitive_features=small_sample.sex)


def test_search_sets_member_parameters(small_sample, metadata_routing):
    model = eh.DiscriminationAwareEnsemble([LogisticRegression(), ("tree", GaussianNB())], deprived="F")
    grid = {
        "tree": [DecisionTreeClassifier()],
        "tree__max_depth": [None, 2],
        "logisticregression__tol": [0.01],
    }
    search = GridSearchCV(model, grid, cv=FOLDS).fit(
        small_sample.X, small_sample.y, sensitive_features=small_sample.sex
    )
    members = search.best_estimator_.named_estimators_
    assert (members["tree"].max_depth, members["logisticregression"].tol) == (2, 0.01)


def test_scorer_supports_nested_searches_and_plain_classifiers(small_sample, metadata_routing):
    search = GridSearchCV(eh.RejectOptionClassifier(GaussianNB(), deprived="F"), WORST_FIRST, cv=2)
    options = {
        "scoring": eh.make_scorer(compute_selection_gap),
        "params": {"sensitive_features": small_sample.sex},
        "cv": 2,
    }
    repaired, baseline_scores = (
        cross_validate(m, small_sample.X, small_sample.y, **options)["test_score"]
        for m in (search, GaussianNB())
    )
    assert (repaired < baseline_scores).all()


def test_routed_weights_reach_model_policy_and_score(small_sample, metadata_routing):
    weights = np.where(small_sample.y == 1, 5.0, 1.0)
    model = eh.FairClassifier(GaussianNB().set_fit_request(sample_weight=True))
    params = {"sensitive_features": small_sample.sex, "sample_weight": weights}
    result = cross_validate(
        model,
        small_sample.X,
        small_sample.y,
        cv=FOLDS,
        params=params,
        scoring=eh.make_scorer(),
        return_estimator=True,
    )
    fitted, (_, rows) = result["estimator"][0], next(FOLDS.split(small_sample.X))
    is_correct = (
        fitted.predict(small_sample.X.iloc[rows], sensitive_features=small_sample.sex[rows])
        == small_sample.y[rows]
    )
    assert result["test_score"][0] == pytest.approx(np.average(is_correct, weights=weights[rows]))
    assert fitted.estimator_.class_prior_[1] > 0.8
    assert fitted.policy_.summary["after"]["selection_rate"] > 0.8


def test_dict_of_groups_is_rejected_in_cross_validation(small_sample, metadata_routing):
    with pytest.raises(ValueError, match="dict"):
        cross_validate(
            MODELS[0],
            small_sample.X,
            small_sample.y,
            params={"sensitive_features": {"sex": small_sample.sex}},
        )


@pytest.mark.parametrize("name", ["roc_auc", "acuracy"])
def test_non_decision_scorer_name_is_rejected(name):
    with raises_input_error("score_func", repr(name)):
        eh.make_scorer(name)


@pytest.mark.parametrize("columns", ["sex", ["sex", "shift"]])
@pytest.mark.parametrize("uses_routing", [False, True])
def test_a_metric_gets_the_groups_that_are_columns_of_x(columns, uses_routing, small_sample):
    X = small_sample.X.assign(sex=small_sample.sex, shift=np.arange(len(small_sample.y)) % 2)
    model = make_pipeline("passthrough", eh.FairClassifier(LogisticRegression(), sensitive_features=columns))
    options = {"cv": FOLDS, "error_score": "raise", "return_estimator": True}
    with sklearn.config_context(enable_metadata_routing=uses_routing):
        scoring = eh.make_scorer(demographic_parity_difference)
        result = cross_validate(model, X, small_sample.y, scoring=scoring, **options)
    for fitted, score, (_, rows) in zip(
        result["estimator"], result["test_score"], FOLDS.split(X), strict=True
    ):
        fold = X.iloc[rows].assign(decision=fitted.predict(X.iloc[rows]))
        assert score == pytest.approx(np.ptp(fold.groupby(columns)["decision"].mean()))


def test_cross_val_predict_with_routing_advises_columns_of_x(small_sample, metadata_routing):
    model, params = eh.FairClassifier(LogisticRegression()), {"sensitive_features": small_sample.sex}
    with raises_input_error(
        "sensitive_features", "For cross_val_predict, the groups must be columns"
    ) as error:
        cross_val_predict(model, small_sample.X, small_sample.y, cv=FOLDS, params=params)
    assert "set_config" not in str(error.value)
