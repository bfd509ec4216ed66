"""The columns of X that the policy reads: groups and lottery ids, which the models do not, and strata."""

from collections.abc import Collection, Sequence
from numbers import Integral

import msgspec
import narwhals.stable.v2 as nw
import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from evenhand.dataset.arrays import UserArray
from evenhand.dataset.scalars import as_list
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter

# The early-stopping parameters of LightGBM, XGBoost and scikit-learn's gradient boosting.
_EVAL_SET_PARAMETER = "eval_set"
_EVAL_FEATURE_PARAMETERS = ("eval_X", "X_val")


class ColumnRoles(msgspec.Struct, frozen=True):
    """The roles of the columns of the X passed to `fit`.

    Attributes
    ----------
    estimator : str
        The class name for error messages.
    names : list of str
        Every column's name. An array's are x0, x1 and so on.
    named : bool
        Whether X had column names. If so, a data frame's columns are matched by name, and otherwise by index.
    groups, controls, ids : list of str
        The columns in each role.
    """

    estimator: str
    names: list[str]
    named: bool
    groups: list[str]
    controls: list[str]
    ids: list[str]

    @classmethod
    def from_features(
        cls, estimator: str, X: UserArray, groups: object, controls: object, id_column: str | None
    ) -> ColumnRoles:
        """Resolve the columns that the constructor specifies by name or index."""
        X = _as_table(X)
        frame_names = _get_frame_column_names(X)
        has_names = frame_names is not None and all(isinstance(name, str) for name in frame_names)
        names = frame_names if frame_names and has_names else [f"x{index}" for index in range(X.shape[1])]
        roles = cls(
            estimator,
            names,
            has_names,
            _resolve_column_names(groups, "sensitive_features", names, has_names),
            _resolve_column_names(controls, "control_features", names, has_names),
            [name for name in names if name == id_column],
        )
        if not roles.model_column_indices:
            raise InputError(
                t"{Parameter('X')} has {len(names)} feature(s), and none remains for the model without "
                t"{format_values(roles.policy_only_columns)}. Include the model's features in X."
            )
        return roles

    @property
    def policy_only_columns(self) -> list[str]:
        """The columns that the models do not receive."""
        return [*self.groups, *self.ids]

    @property
    def model_column_indices(self) -> list[int]:
        """The indices in X of the models' columns."""
        excluded_columns = self.policy_only_columns
        return [index for index, name in enumerate(self.names) if name not in excluded_columns]

    def extract_columns(self, X: UserArray, requested_columns: list[str]) -> dict[str, UserArray]:
        """Return `requested_columns` of X by name."""
        X = _as_table(X)
        keys = self._get_column_keys(X)
        if missing_columns := [name for name in requested_columns if name not in keys]:
            raise InputError(
                t"{Parameter('X')} lacks {format_values(missing_columns)}, which the policy reads. Pass the "
                t"same columns as to fit."
            )
        if issparse(X):
            return {name: X[:, [keys[name]]].toarray()[:, 0] for name in requested_columns}
        return {
            name: X[:, int(keys[name])] if isinstance(X, np.ndarray) else X[keys[name]]
            for name in requested_columns
        }

    def select_model_features(self, X: UserArray) -> UserArray:
        """Return X without `policy_only_columns`, which a data frame may already lack."""
        X = _as_table(X)
        keys = self._get_column_keys(X)
        if _get_frame_column_names(X) is None:
            return X[:, self.model_column_indices]
        excluded_keys = [keys[name] for name in self.policy_only_columns if name in keys]
        return nw.from_native(X, eager_only=True).drop(excluded_keys).to_native()

    def filter_fit_params(self, fit_params: dict[str, object]) -> dict[str, object]:
        """Remove `policy_only_columns` from the evaluation sets in `fit_params`."""

        def drop_policy_columns(argument: str, value: UserArray) -> UserArray:
            if value is None or argument not in (_EVAL_SET_PARAMETER, *_EVAL_FEATURE_PARAMETERS):
                return value
            if argument in _EVAL_FEATURE_PARAMETERS:
                return (
                    tuple(map(self.select_model_features, value))
                    if type(value) is tuple
                    else self.select_model_features(value)
                )
            pairs = [value] if isinstance(value, tuple) and hasattr(value[0], "shape") else value
            return [(self.select_model_features(rows), outcomes) for rows, outcomes in pairs]

        return {
            name: drop_policy_columns(name.rpartition("__")[2], value) for name, value in fit_params.items()
        }

    def _get_column_keys(self, X: UserArray) -> dict[str, str | int]:
        """Map each fitted column that X contains to its key in X."""
        frame_names = _get_frame_column_names(X)
        if self.named and frame_names is not None and any(isinstance(name, str) for name in frame_names):
            return {name: name for name in frame_names}
        if X.shape[1] != len(self.names):
            raise InputError(
                t"{Parameter('X')} has {X.shape[1]} features, but {self.estimator} is expecting "
                t"{len(self.names)} features as input. Pass the same columns as to fit, including "
                t"{format_values(self.policy_only_columns)}."
            )
        keys: Sequence[str | int] = frame_names or range(len(self.names))
        return dict(zip(self.names, keys, strict=True))


def _get_frame_column_names(X: UserArray) -> list[str] | None:
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    return frame.columns if isinstance(frame, nw.DataFrame) else None


def _as_table(X: UserArray) -> UserArray:
    """Return a data frame unchanged, and convert any other input to a matrix with indexable columns."""
    if _get_frame_column_names(X) is not None:
        return X
    # Without dtype=object, one string column would convert every number in a list of rows to a string.
    rows = np.array(X, dtype=object) if isinstance(X, list | tuple) else X
    return check_array(rows, accept_sparse=["csr", "csc"], dtype=None, ensure_all_finite=False)


def _resolve_column_names(selector: object, parameter: str, names: list[str], has_names: bool) -> list[str]:
    """Return the names of the columns that `selector` specifies for `parameter`."""
    is_row_data = isinstance(selector, dict) or (
        isinstance(selector, Collection) and len(as_list(selector)) > len(names)
    )
    keys = as_list(selector)
    if is_row_data or not all(isinstance(key, str | Integral) and not isinstance(key, bool) for key in keys):
        raise InputError(
            t"The constructor's {Parameter(parameter)} must be names or indices of columns of X. Pass "
            t"per-row values to fit instead."
        )
    resolved_names = []
    for key in keys:
        if not isinstance(key, str) and -len(names) <= key < len(names):
            resolved_names.append(names[key])
        elif has_names and key in names:
            resolved_names.append(key)
        elif has_names or not isinstance(key, str):
            raise InputError(
                t"{Parameter(parameter)} names {key!r}, but the columns of X are {format_values(names)}."
            )
        else:
            raise InputError(
                t"{Parameter(parameter)} names {key!r}, but X has no column names. Pass a data frame, or "
                t"specify the column's index. In a pipeline, move the earlier steps inside the wrapped "
                t"estimator."
            )
    if len(set(resolved_names)) < len(resolved_names) or (selector is not None and not resolved_names):
        raise InputError(
            t"{Parameter(parameter)} must list one or more distinct columns of X; got {selector!r}."
        )
    return resolved_names
