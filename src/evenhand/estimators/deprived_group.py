"""The base class of the two classifiers of Kamiran et al., whose deprived group can change after `fit`."""

import warnings
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from evenhand.dataset.arrays import BoolArray, UserArray
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import factorize_column, to_named_columns, validate_alignment
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values
from evenhand.estimators.base import PolicyClassifier
from evenhand.estimators.fit_data import FitData
from evenhand.estimators.groups import encode_group_columns
from evenhand.messages import Parameter
from evenhand.mitigation.deprived_group import is_row_mask, parse_deprived_values
from evenhand.policy.policy import Policy
from evenhand.policy.rules.decision_theory import to_deprived_mask


class DeprivedGroupClassifier(PolicyClassifier):
    """A classifier that applies `policy_`, or the paper's rule if parameters changed since `fit`."""

    def _predict_model_outputs(self, X: UserArray) -> dict[str, UserArray]:
        """Return each model's probabilities or votes by name."""
        raise NotImplementedError

    def _apply_rule(self, outputs: dict[str, UserArray], promoted_mask: BoolArray) -> NDArray[np.generic]:
        raise NotImplementedError

    def _matches_fitted_policy(self) -> bool:
        return self._is_deprived_unchanged()

    def _is_deprived_unchanged(self) -> bool:
        """Return whether `deprived` is as in `fit`. Scalars are compared by value, to survive pickling."""
        current_value, fitted_value = self.deprived, self._fitted_deprived_argument
        return current_value is fitted_value or bool(
            np.isscalar(current_value) and np.isscalar(fitted_value) and current_value == fitted_value
        )

    def _fit_binary_policy(self, scores: UserArray, data: FitData, **options: Any) -> Policy | None:
        # Stored as JSON, so that a serialized estimator contains only built-in types.
        self._serialized_attributes = {
            name: msgspec.json.encode(column.attribute).decode()
            for name, column in zip(data.groups, self._encode_groups(data), strict=False)
        }
        return super()._fit_binary_policy(scores, data, **options)

    def _apply_policy(
        self, X: UserArray, *, sensitive_features: UserArray, deprived: UserArray, **predict_params: UserArray
    ) -> NDArray[np.generic]:
        outputs = self._predict_model_outputs(X)
        first_output = next(iter(outputs.values()))
        if deprived is None:
            if self.policy_ is not None and self._matches_fitted_policy():
                columns = self._assign_fitted_names(sensitive_features)
                return self.policy_.predict(outputs, sensitive_features=columns)
            deprived = self._resolved_deprived if self._is_deprived_unchanged() else self.deprived
            if is_row_mask(deprived):
                raise InputError(
                    t"A mask is specific to its rows. Pass it to predict as {Parameter('deprived')}."
                )
        elif _is_row_mask(deprived, sensitive_features):
            return self._apply_rule(outputs, to_deprived_mask(deprived, first_output) != self.adverse)
        columns = self._assign_fitted_names(sensitive_features)
        validate_alignment({"X": first_output, **columns})
        if deprived is None:
            name, column = next(iter(columns.items()))
            if len(columns) > 1 or not all(
                isinstance(value, bool) for value in factorize_column(column, name).values
            ):
                raise InputError(t"Specify the deprived group with {Parameter('deprived')}.")
            return self._apply_rule(outputs, to_deprived_mask(column, first_output) != self.adverse)
        values_by_attribute = parse_deprived_values(deprived, list(columns))
        mask = np.logical_and.reduce(
            [
                self._compute_membership_mask(name, columns[name], values)
                for name, values in values_by_attribute.items()
            ]
        )
        return self._apply_rule(outputs, mask != self.adverse)

    def _assign_fitted_names(self, sensitive_features: UserArray) -> dict[str, UserArray]:
        """Assign the attribute names from `fit`, in order, to unnamed columns."""
        columns = to_named_columns(sensitive_features, "group")
        if len(columns) == len(self._serialized_attributes) and all(
            name.partition("_")[0] == "group" for name in columns
        ):
            return dict(zip(self._serialized_attributes, columns.values(), strict=True))
        return columns

    def _compute_membership_mask(self, name: str, column: UserArray, values: list[Value]) -> BoolArray:
        """Return the mask of rows in the same group as any of `values`.

        Unmatched values are reported, since a misspelling would silently shrink the deprived group.
        """
        if attribute := self._find_fitted_attribute(name, column, values):
            if unseen_values := [
                value for value in values if attribute.find_group_or_missing_index(value) is None
            ]:
                raise attribute.make_unseen_group_error(unseen_values)
        else:
            attribute = self._build_attribute(name, column)
            if unmatched_values := [
                value for value in values if attribute.find_group_or_missing_index(value) is None
            ]:
                warnings.warn(
                    f"No row has the deprived value {format_values(unmatched_values)}: {name} contains "
                    f"{format_values(attribute.groups)}. Check its spelling, or pass a mask as deprived.",
                    stacklevel=2,
                )
        match = attribute.match_column(column)
        target_groups = {attribute.find_group_or_missing_index(value) for value in values}
        is_member = np.array([group in target_groups for group in attribute.require_group_indices(match)])
        return np.asarray(is_member[match.codes], dtype=bool)

    def _find_fitted_attribute(self, name: str, column: UserArray, values: list[Value]) -> Attribute | None:
        """Return the fitted attribute called `name`, unless neither `values` nor `column` match it."""
        if name not in self._serialized_attributes:
            return None
        attribute = msgspec.json.decode(self._serialized_attributes[name], type=Attribute)
        missing_indices = (None, attribute.missing_index)
        has_known_value = any(
            attribute.find_group_or_missing_index(value) not in missing_indices for value in values
        )
        return (
            attribute
            if has_known_value
            or any(index not in missing_indices for index in attribute.match_column(column).group_indices)
            else None
        )

    def _build_attribute(self, name: str, column: UserArray) -> Attribute:
        """Encode a column that `fit` did not receive, with the bands and merges for `name`."""
        options = self._get_group_options()
        for option in ("bands", "merge"):
            options[option] = {key: value for key, value in (options[option] or {}).items() if key == name}
        return encode_group_columns({name: column}, {}, **options)[0].attribute


def _is_row_mask(deprived: UserArray, sensitive_features: UserArray) -> bool:
    """Return whether `deprived` is a mask. Unlike `is_row_mask`, this recognizes one or two rows."""
    if is_row_mask(deprived) or sensitive_features is None:
        if np.ndim(deprived) == 0:
            raise InputError(t"{Parameter('deprived', deprived)} requires {Parameter('sensitive_features')}.")
        return True
    return np.ndim(deprived) == 1 and np.asarray(deprived).dtype == bool
