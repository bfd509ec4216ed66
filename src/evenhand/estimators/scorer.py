"""A scorer that passes the groups to `predict`, which scikit-learn's scorers do not."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import get_scorer
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

from evenhand.dataset.arrays import UserArray
from evenhand.errors import InputError
from evenhand.estimators.base import PolicyClassifier
from evenhand.estimators.fit_data import combine_row_weights
from evenhand.estimators.models import unwrap_estimator
from evenhand.estimators.outcomes import is_label_list, parse_labels, to_class_labels
from evenhand.estimators.policy_estimator import PREDICT_METADATA, WEIGHT_METADATA, PolicyEstimator
from evenhand.messages import Parameter


def make_scorer(
    score_func: str | Callable[..., float] = "accuracy", *, greater_is_better: bool = True, **kwargs: object
) -> Callable[..., float]:
    """Make a `scoring=` for `cross_validate` and `GridSearchCV` that routes the groups to `predict`.

    Groups that the estimator does not read from X need `sklearn.set_config(enable_metadata_routing=True)`.
    It scores ordinary classifiers too.

    Parameters
    ----------
    score_func : str or callable, default="accuracy"
        The name of a scikit-learn scorer of decisions, such as "balanced_accuracy", which scores the rows
        that have an outcome. Or a function of `(y_true, y_pred)`, which gets every row, and also
        `sensitive_features` and `control_features` if it names them.
    greater_is_better : bool, default=True
        Whether a higher result is better. False negates it, as for a gap or a loss.
    **kwargs : dict
        Further arguments for the function.

    Returns
    -------
    callable
        A scorer of `(estimator, X, y)`, which requests the groups, strata, ids and weights.

    See Also
    --------
    sklearn.metrics.make_scorer : The same for classifiers whose `predict` takes X alone.

    Examples
    --------
    >>> make_scorer("balanced_accuracy")
    make_scorer('balanced_accuracy')
    """
    if isinstance(score_func, str):
        if kwargs:
            raise InputError(
                t"A scorer name accepts no {Parameter(next(iter(kwargs)))}. Pass a function as "
                t"{Parameter('score_func')}."
            )
        try:
            get_scorer(score_func)(_PrecomputedClassifier([0, 1], [0, 1]), None, [0, 1])
        except (AttributeError, ValueError) as error:
            raise InputError(
                t"{Parameter('score_func')} must name a scorer of decisions, such as 'accuracy' or 'f1'; "
                t"got {score_func!r}."
            ) from error
    return _Scorer(score_func, 1 if greater_is_better else -1, kwargs)


@dataclass(frozen=True, repr=False, eq=False)
class _Scorer:
    metric: str | Callable[..., float]
    sign: int
    options: dict[str, Any]

    def __call__(
        self,
        estimator: BaseEstimator,
        X: UserArray,
        y: UserArray,
        *,
        sample_weight: UserArray = None,
        counts: UserArray = None,
        **metadata: UserArray,
    ) -> float:
        estimator = getattr(estimator, "best_estimator_", estimator)  # A search's predict accepts no groups.
        requested_names = get_routing_for_object(estimator).consumes("predict", list(metadata))
        decisions = estimator.predict(X, **{name: metadata[name] for name in requested_names})
        weights = combine_row_weights(sample_weight, counts)
        arguments = {} if weights is None else {"sample_weight": weights}
        final_estimator = unwrap_estimator(estimator)
        pos_label = final_estimator.pos_label if isinstance(final_estimator, PolicyClassifier) else None
        # A regressor has no classes, and its scorers read none.
        classes = getattr(estimator, "classes_", [0, 1])
        labels, labeled_mask = parse_labels(y, pos_label if is_label_list(pos_label) else classes)
        if is_label_list(pos_label):
            labels = to_class_labels(labels, pos_label)
            y = labels if labeled_mask.all() else np.where(labeled_mask, labels, np.nan)
        if isinstance(self.metric, str):
            precomputed_classifier = _PrecomputedClassifier(classes, np.asarray(decisions)[labeled_mask])
            arguments = {name: np.asarray(column)[labeled_mask] for name, column in arguments.items()}
            return self.sign * float(
                get_scorer(self.metric)(precomputed_classifier, X, labels[labeled_mask], **arguments)
            )
        parameter_names = signature(self.metric).parameters.keys() - self.options.keys()
        if parameter_names & ({"sensitive_features", "control_features"} - metadata.keys()):
            metadata = _extract_group_columns(estimator, X) | metadata
        arguments |= {name: metadata[name] for name in parameter_names if name in metadata}
        return self.sign * float(self.metric(y, decisions, **arguments, **self.options))

    def get_metadata_routing(self) -> MetadataRequest:
        request = MetadataRequest(owner=self)
        for name in (*PREDICT_METADATA, *WEIGHT_METADATA):
            request.score.add_request(param=name, alias=True)
        return request

    def _accept_sample_weight(self) -> bool:
        """Return True. scikit-learn calls this for each scorer in a dict if routing is disabled."""
        return True

    def __repr__(self) -> str:
        return f"make_scorer({getattr(self.metric, '__name__', None) or repr(self.metric)})"


def _extract_group_columns(estimator: BaseEstimator, X: UserArray) -> dict[str, UserArray]:
    """Return the groups and strata that `estimator` reads from X: one column, or a frame of several."""
    if isinstance(estimator, Pipeline):
        return _extract_group_columns(estimator[-1], estimator[:-1].transform(X) if len(estimator) > 1 else X)
    if isinstance(estimator, FrozenEstimator):
        return _extract_group_columns(estimator.estimator, X)
    if not isinstance(estimator, PolicyEstimator):
        return {}
    arguments = {}
    for name, columns in estimator._extract_group_arguments(X).items():
        first_column, *other_columns = columns.values()
        frame = nw.from_native(X, eager_only=True, pass_through=True)
        if not other_columns:
            arguments[name] = first_column
        elif isinstance(frame, nw.DataFrame) and set(columns) <= set(frame.columns):
            arguments[name] = frame.select(list(columns)).to_native()
        else:
            arguments[name] = np.column_stack([first_column, *other_columns])
    return arguments


class _PrecomputedClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A classifier that returns precomputed decisions, for use with a named scorer."""

    def __init__(self, classes: UserArray, decisions: UserArray) -> None:
        self.classes, self.decisions = classes, decisions

    @property
    def classes_(self) -> UserArray:
        return np.asarray(self.classes)

    def predict(self, X: UserArray) -> UserArray:
        return self.decisions
