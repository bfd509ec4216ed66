"""The wrapped estimators: naming, cloning and scoring."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline

from evenhand.dataset.arrays import FloatArray, IntArray, UserArray
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter

RESPONSE_METHODS = ("predict_proba", "decision_function")


def _is_named_pair(entry: object) -> bool:
    return isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[0], str)


def assign_model_names(models: Any) -> list[tuple[str, BaseEstimator]]:
    """Name a single model "score", and unnamed models in a list as `make_pipeline` names steps."""
    if not isinstance(models, list | tuple):
        return [("score", models)]
    default_names = [None if _is_named_pair(entry) else _get_default_name(entry) for entry in models]
    name_counts = Counter(default_names)
    return [
        entry
        if default_name is None
        else (
            default_name
            + f"_{default_names[: index + 1].count(default_name)}" * (name_counts[default_name] > 1),
            entry,
        )
        for index, (default_name, entry) in enumerate(zip(default_names, models, strict=True))
    ]


def _get_default_name(model: BaseEstimator) -> str:
    if isinstance(model, FrozenEstimator):
        return _get_default_name(model.estimator)
    return _get_default_name(model[-1]) if isinstance(model, Pipeline) else type(model).__name__.lower()


def clone_with_seed(model: BaseEstimator, rng: np.random.RandomState) -> BaseEstimator:
    """Clone `model` and seed every `random_state` that is None, so that fitting is reproducible."""
    cloned_model = clone(model)
    unset_seed_parameters = [
        name
        for name, value in cloned_model.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    cloned_model.set_params(**{name: rng.randint(2**31 - 1) for name in unset_seed_parameters})
    return cloned_model


def unwrap_estimator(model: BaseEstimator) -> BaseEstimator:
    """Return the final estimator inside a frozen model, a pipeline or a fitted search."""
    if isinstance(model, FrozenEstimator):
        return unwrap_estimator(model.estimator)
    if isinstance(model, Pipeline):
        return unwrap_estimator(model[-1])
    return unwrap_estimator(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def validate_model_classes(model: BaseEstimator, classes: NDArray[np.generic]) -> None:
    """Reject a model whose classes differ from those of y."""
    model_classes = np.asarray(getattr(model, "classes_", classes)).tolist()
    if set(model_classes) != set(classes.tolist()):
        raise InputError(
            t"The model predicts {format_values(model_classes)}, but {Parameter('y')} contains "
            t"{format_values(classes.tolist())}. Use the labels on which the model was trained."
        )


def get_response_values(model: BaseEstimator, X: UserArray, pos_label: object, method: str) -> FloatArray:
    """Return the scores of `method`, oriented so that higher means the positive class."""
    scores: FloatArray = np.asarray(getattr(model, method)(X))
    if method == "predict_proba":
        return scores[:, list(model.classes_).index(pos_label)]
    return scores.ravel() if model.classes_[1] == pos_label else -scores.ravel()


def predict_votes(
    model: BaseEstimator, X: UserArray, pos_label: object, classes: NDArray[np.generic]
) -> IntArray:
    """Return 1 where `model` predicts `pos_label`, and 0 elsewhere."""
    labels = np.asarray(model.predict(X)).ravel()
    if (unexpected_labels := labels[~np.isin(labels, classes)]).size:
        raise InputError(
            t"{type(model).__name__} predicts {format_values(np.unique(unexpected_labels).tolist(), 3)}, "
            t"but y contains {format_values(classes.tolist())}. Each of {Parameter('estimators')} must "
            t"predict those labels."
        )
    return np.asarray(labels == pos_label, dtype=np.intp)
