"""Passing sample weights to nested estimators while metadata routing is disabled."""

import warnings
from collections.abc import Iterator

from sklearn import config_context
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from evenhand.dataset.arrays import FloatArray, UserArray


def fit_with_weights(
    model: BaseEstimator, X: UserArray, y: UserArray, weights: FloatArray, fit_params: dict[str, object]
) -> None:
    """Fit `model`, passing `weights` to each predictor that accepts them and warning about the others."""
    if keyword := _find_weight_parameter(model):
        model.fit(X, y, **fit_params | {keyword: weights})
        return
    estimators = list(_iter_trainable_estimators(model))
    is_predictor = is_regressor if is_regressor(model) else is_classifier
    leaf_predictors = [
        estimator
        for estimator in estimators
        if is_predictor(estimator) and not any(map(is_predictor, _get_child_estimators(estimator)))
    ]
    unweighted_predictors = [
        estimator
        for estimator in leaf_predictors or [model]
        if not has_fit_parameter(estimator, "sample_weight")
    ]
    for estimator in unweighted_predictors:
        warnings.warn(
            f"{type(estimator).__name__} takes no sample_weight, so it is trained without the weights.",
            stacklevel=2,
        )
    if len(unweighted_predictors) >= len(leaf_predictors):
        model.fit(X, y, **fit_params)
        return
    # Some wrappers, such as TunedThresholdClassifierCV, pass weights on by routing alone.
    with config_context(enable_metadata_routing=True):
        for estimator in estimators:
            _set_metadata_requests(
                estimator, ["sample_weight", *fit_params], is_requested=is_predictor(estimator)
            )
        model.fit(X, y, sample_weight=weights, **fit_params)


def _find_weight_parameter(model: BaseEstimator) -> str | None:
    """Return the `fit` parameter that passes weights to all of the model's predictors, if any."""
    if isinstance(model, Pipeline):
        step_name, final_estimator = model.steps[-1]
        keyword = _find_weight_parameter(final_estimator)
        return keyword and f"{step_name}__{keyword}"
    if isinstance(model, VotingClassifier | StackingClassifier | CalibratedClassifierCV):
        members = [
            member for member in _get_child_estimators(model) if not isinstance(member, FrozenEstimator)
        ]
        return "sample_weight" if all(_find_weight_parameter(m) == "sample_weight" for m in members) else None
    if has_fit_parameter(model, "sample_weight"):
        return "sample_weight"
    is_search = hasattr(model, "refit") and hasattr(model, "error_score")
    return _find_weight_parameter(model.estimator) if is_search else None


def _get_child_estimators(model: BaseEstimator) -> list[BaseEstimator]:
    """Return the model's direct children: estimator parameters, steps or members."""
    params = model.get_params().items() if hasattr(model, "get_params") else ()
    return [
        value
        for name, value in params
        if "__" not in name and hasattr(value, "__sklearn_tags__") and not isinstance(value, type)
    ]


def _iter_trainable_estimators(model: BaseEstimator) -> Iterator[BaseEstimator]:
    """Yield the model and its descendants, except frozen ones, which are not cloned."""
    if not isinstance(model, FrozenEstimator):
        yield model
        for child in _get_child_estimators(model):
            yield from _iter_trainable_estimators(child)


def _set_metadata_requests(estimator: BaseEstimator, names: list[str], *, is_requested: bool) -> None:
    """Request `names` for a predictor and its scorer, or decline them for a transformer."""
    if hasattr(estimator, "set_fit_request"):
        estimator.set_fit_request(
            **{name: is_requested for name in names if has_fit_parameter(estimator, name)}
        )
    if is_requested and hasattr(estimator, "set_score_request"):
        estimator.set_score_request(sample_weight=True)
    scoring = getattr(estimator, "scoring", None)
    if isinstance(scoring, str) and not has_fit_parameter(estimator, "sample_weight"):
        estimator.scoring = get_scorer(scoring).set_score_request(sample_weight=True)
