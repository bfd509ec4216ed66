"""The validated arguments of `fit`, grouped so that they can be split by row."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import indexable

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, UserArray
from evenhand.dataset.columns import select_column_rows, to_float_array, to_named_columns, validate_alignment
from evenhand.errors import InputError
from evenhand.messages import Parameter


@dataclass(frozen=True)
class FitData:
    """The arguments of `fit`.

    `y` is meaningless outside `labeled_mask`. `fit_params` are passed to the models, and those with one entry
    per row are split with the rows.
    """

    X: UserArray
    y: NDArray[np.generic]
    labeled_mask: BoolArray
    groups: dict[str, UserArray]
    controls: dict[str, UserArray]
    person: UserArray
    counts: FloatArray | None
    sample_weight: FloatArray | None
    fit_params: dict[str, object]
    has_only_split_weights: bool = False  # whether `sample_weight` only corrects for the validation split

    @classmethod
    def from_arguments(
        cls,
        X: UserArray,
        y: NDArray[np.generic],
        labeled_mask: BoolArray,
        *,
        sensitive_features: UserArray,
        control_features: UserArray,
        person: UserArray,
        counts: UserArray,
        sample_weight: UserArray,
        fit_params: dict[str, object],
    ) -> FitData:
        """Validate the per-row arguments of `fit`."""
        groups = to_named_columns(sensitive_features, "group")
        controls = to_named_columns(control_features, "stratum")
        columns_by_parameter = {
            "sensitive_features": groups,
            "control_features": controls,
            "person": {"person": person},
        }
        for parameter, columns in columns_by_parameter.items():
            for name, column in columns.items():
                _validate_row_values(parameter, name, column, len(y))
        X, y = indexable(X, y)
        counts = _validate_weights(counts, "counts", y)
        sample_weight = _validate_weights(sample_weight, "sample_weight", y)
        if counts is not None and (counts % 1).any():
            raise InputError(
                t"{Parameter('counts')} must contain integers; got {counts[counts % 1 > 0][0]:g}. Pass "
                t"survey weights as {Parameter('sample_weight')}."
            )
        return cls(X, y, labeled_mask, groups, controls, person, counts, sample_weight, fit_params)

    @property
    def weights(self) -> FloatArray | None:
        """The training weight of each row."""
        return combine_row_weights(self.sample_weight, self.counts)

    @property
    def row_counts(self) -> IntArray:
        """The number of people that each row represents."""
        return np.ones(len(self.y), dtype=np.intp) if self.counts is None else self.counts.astype(np.intp)

    def to_policy_arguments(self) -> dict[str, UserArray]:
        """Return the per-row arguments of `fit_policy`, other than scores and outcomes."""
        return {
            "sensitive_features": self.groups,
            "control_features": self.controls or None,
            "person": self.person,
            "counts": self.counts,
            "sample_weight": self.sample_weight,
        }

    def select_labeled_rows(self) -> FitData:
        """Return the rows that have an outcome."""
        return self if self.labeled_mask.all() else self.select_by_counts(self.row_counts * self.labeled_mask)

    def select_by_counts(self, row_counts: IntArray) -> FitData:
        """Return a sample that contains `row_counts` people from each row."""
        row_indices = np.flatnonzero(row_counts)

        def select_rows(value: UserArray) -> UserArray:
            return (
                select_column_rows(value, row_indices) if _get_row_count(value) == len(row_counts) else value
            )

        return replace(
            self,
            X=select_column_rows(self.X, row_indices),
            y=self.y[row_indices],
            labeled_mask=self.labeled_mask[row_indices],
            groups={name: select_rows(column) for name, column in self.groups.items()},
            controls={name: select_rows(column) for name, column in self.controls.items()},
            person=select_rows(self.person),
            counts=None if self.counts is None else row_counts[row_indices].astype(float),
            sample_weight=select_rows(self.sample_weight),
            fit_params={name: select_rows(value) for name, value in self.fit_params.items()},
        )


def _validate_row_values(parameter: str, name: str, column: object, row_count: int) -> None:
    if isinstance(column, str):
        raise InputError(t"{Parameter(parameter)} must have one value per row; got the string {column!r}.")
    if isinstance(column, Sized) and len(column) != row_count:
        raise InputError(
            t"Column {name!r} of {Parameter(parameter)} has {len(column):,} rows, but y has {row_count:,}. "
            t"Cross-validation splits arrays and frames that are passed to fit, but neither a dict nor a "
            t"mask that is passed to the constructor."
        )


def _get_row_count(value: object) -> int | None:
    """Return the length of a per-row value without converting it, which fails for `eval_set`."""
    if shape := getattr(value, "shape", None):
        return int(shape[0])
    if isinstance(value, Sized) and shape is None and not isinstance(value, str | Mapping):
        return len(value)
    return None


def combine_row_weights(sample_weight: FloatArray | None, counts: FloatArray | None) -> FloatArray | None:
    """Return the product of `sample_weight` and `counts`, either of which may be None."""
    if counts is None or sample_weight is None:
        return sample_weight if counts is None else counts
    return np.asarray(counts) * np.asarray(sample_weight)


def validate_index_alignment(X: UserArray, **arguments: UserArray) -> None:
    """Reject pandas arguments whose index is ordered differently from that of X."""
    columns = {"X": X}
    for argument, value in arguments.items():
        columns |= to_named_columns(value, argument) if isinstance(value, dict) else {argument: value}
    validate_alignment({name: column for name, column in columns.items() if hasattr(column, "iloc")})


def _validate_weights(values: UserArray, name: str, y: UserArray) -> FloatArray | None:
    if values is None:
        return None
    weights = to_float_array(values, name).astype(float)
    validate_alignment({"y": y, name: weights})
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise InputError(
            t"{Parameter(name)} must be finite and non-negative, and the weights must not all be zero."
        )
    return weights
