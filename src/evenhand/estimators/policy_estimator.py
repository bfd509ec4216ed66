"""The base class of the fair estimators, which train on some rows and fit a policy on the others."""

import json
import re
import warnings
from dataclasses import replace
from inspect import signature
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from sklearn import get_config
from sklearn.base import BaseEstimator, MetaEstimatorMixin, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping, process_routing
from sklearn.utils.validation import check_is_fitted

from evenhand.dataset.arrays import BoolArray, UserArray
from evenhand.dataset.columns import select_column_rows
from evenhand.errors import InputError, format_values
from evenhand.estimators.column_roles import ColumnRoles
from evenhand.estimators.fit_data import FitData
from evenhand.estimators.groups import GROUP_OPTIONS, GroupedColumn, encode_group_columns
from evenhand.estimators.models import assign_model_names, clone_with_seed, validate_model_classes
from evenhand.estimators.split import split_train_validation
from evenhand.estimators.weights import fit_with_weights
from evenhand.messages import Parameter
from evenhand.mitigation.api.fit_policy import fit_policy
from evenhand.policy.policy import Policy

PREDICT_METADATA = ("sensitive_features", "deprived", "control_features", "ids")
WEIGHT_METADATA = ("sample_weight", "counts")
# Constructor parameters that `fit_policy` receives as given. The excluded ones refer to X or y.
_FORWARDED_PARAMETERS = signature(fit_policy).parameters.keys() - {
    "sensitive_features",
    "control_features",
    "features",
    "pos_label",
}


class PolicyEstimator(MetaEstimatorMixin, BaseEstimator):  # type: ignore[misc]
    """Models followed by a policy: column roles, training, metadata routing and serialization."""

    _models_parameter = "estimator"
    _is_constrained = True  # whether the rule is fitted to a limit, instead of fully specified
    _roles: ColumnRoles | None

    def _prepare_fit_data(
        self,
        X: UserArray,
        y: NDArray[np.generic],
        labeled_mask: BoolArray,
        fit_params: dict[str, object],
        **row_arguments: UserArray,
    ) -> FitData:
        """Separate the policy's columns from X, and validate the per-row arguments of `fit`."""
        self._roles = self._resolve_column_roles(X)
        row_arguments = self._resolve_arguments(X, row_arguments)
        if self._roles is not None:
            X, fit_params = self._roles.select_model_features(X), self._roles.filter_fit_params(fit_params)
        return FitData.from_arguments(X, y, labeled_mask, fit_params=fit_params, **row_arguments)

    def _fit_policy(self, scores: UserArray, y: UserArray, data: FitData, **overrides: Any) -> Policy:
        """Call `fit_policy` with every constructor parameter that it shares, except for `overrides`."""
        parameters = {
            name: value
            for name, value in self.get_params(deep=False).items()
            if name in _FORWARDED_PARAMETERS
        }
        policy = fit_policy(scores, y, **{**data.to_policy_arguments(), **parameters, **overrides})
        summary = policy.fit_summary
        if not (data.has_only_split_weights and summary and summary.settings):
            return policy
        # The limits apply to unweighted rates in the population, so an audit needs no weights.
        settings = msgspec.structs.replace(summary.settings, weighted=False)
        return replace(policy, fit_summary=msgspec.structs.replace(summary, settings=settings))

    def _split_and_train(
        self, models: dict[str, BaseEstimator], data: FitData, rng: np.random.RandomState
    ) -> FitData:
        """Train the models, and return the validation rows on which to fit the policy."""
        if self._is_constrained and not data.groups:
            warnings.warn(
                f"{type(self).__name__} got no sensitive_features, so it fits no policy. Name their "
                "columns in the constructor, or pass them to fit.",
                stacklevel=3,
            )

        training = validation = data
        unfrozen_names = [name for name, model in models.items() if not isinstance(model, FrozenEstimator)]
        if not unfrozen_names:
            if data.fit_params:
                raise InputError(
                    t"A frozen model is not trained, so {format_values(data.fit_params)} has no effect. "
                    t"Omit it.",
                    parameter="fit_params",
                )
        elif self._needs_validation_split(data):
            groupings = [column.group_indices for column in self._encode_groups(data)]
            training, validation = split_train_validation(
                data, self.validation_fraction, rng, groupings, stratify=is_classifier(self)
            )
        else:
            training = data.select_labeled_rows()
        self._train_models(models, training, rng)
        self._validate_fitted_models()
        self._validate_frozen_model_inputs(data)
        return validation

    def _validate_predict_groups(self, has_groups: bool) -> None:
        """Check that `predict` has groups if the policy reads them, and only if `fit` had them."""
        if self.policy_ is not None:
            if not has_groups and self.policy_.reads_attributes:
                raise _make_missing_groups_error()
        elif not has_groups:
            warnings.warn("With no sensitive_features, these are the unrepaired decisions.", stacklevel=3)
        elif self._is_constrained:
            raise InputError(
                t"This {type(self).__name__} was fitted without {Parameter('sensitive_features')}, so it "
                t"has no policy. Pass them to fit too."
            )

    def _resolve_column_roles(self, X: UserArray) -> ColumnRoles | None:
        """Find the columns of X that the constructor assigns to the policy, if any."""
        if self.sensitive_features is None and self.control_features is None:
            return None
        uses_id_column = self.sensitive_features is not None and getattr(self, "lottery", False)
        id_column = self.id_column if uses_id_column else None
        return ColumnRoles.from_features(
            type(self).__name__, X, self.sensitive_features, self.control_features, id_column
        )

    def _resolve_arguments(self, X: UserArray, arguments: dict[str, UserArray]) -> dict[str, UserArray]:
        """Apply `_resolve_argument` to each per-row argument, if any column of X has a role."""
        if self._roles is None:
            return arguments
        return {name: self._resolve_argument(X, name, value) for name, value in arguments.items()}

    def _resolve_argument(self, X: UserArray, argument: str, value: UserArray) -> UserArray:
        """Return an argument of `fit` or `predict` from its columns in X, or else `value`."""
        roles = self._roles
        assert roles is not None
        names = {"sensitive_features": roles.groups, "control_features": roles.controls, "ids": roles.ids}
        if not names.get(argument):
            return value
        if value is not None:
            raise InputError(
                t"This estimator reads {format_values(names[argument])} from X. Omit {Parameter(argument)}."
            )
        columns = roles.extract_columns(X, names[argument])
        return columns[roles.ids[0]] if argument == "ids" else columns

    def _extract_group_arguments(self, X: UserArray) -> dict[str, dict[str, UserArray]]:
        """Return `sensitive_features` and `control_features`, each if it is among the columns of X."""
        if (roles := self._roles) is None:
            return {}
        columns = {"sensitive_features": roles.groups, "control_features": roles.controls}
        return {name: roles.extract_columns(X, names) for name, names in columns.items() if names}

    def _select_model_features(self, X: UserArray) -> UserArray:
        """Return the columns of X that the models receive."""
        check_is_fitted(self)
        return X if self._roles is None else self._roles.select_model_features(X)

    def _validate_frozen_model_inputs(self, data: FitData) -> None:
        """Predict two rows with each frozen model, to test whether it needs a policy-only column."""
        for model in self.estimators_:
            if (
                self._roles is None
                or not self._roles.policy_only_columns
                or not isinstance(model, FrozenEstimator)
            ):
                continue
            # the exception type depends on the library
            try:
                model.predict(select_column_rows(data.X, np.arange(2)))
            except Exception as error:
                raise InputError(
                    t"The frozen model fails on X without {format_values(self._roles.policy_only_columns)} "
                    t"({str(error).strip()}). If it was trained on those columns, omit "
                    t"{Parameter('sensitive_features')} from the constructor, and pass the groups to fit "
                    t"and predict."
                ) from error

    def _validate_fitted_models(self) -> None:
        """Reject models that lack a required method. Some meta-estimators expose it only after fitting."""

    def _encode_groups(self, data: FitData) -> list[GroupedColumn]:
        """Encode the attributes and controls, each of whose groups needs a validation row."""
        return (
            encode_group_columns(data.groups, data.controls, **self._get_group_options())
            if data.groups
            else []
        )

    def _get_group_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in GROUP_OPTIONS}

    def _needs_validation_split(self, data: FitData) -> bool:
        return self._is_constrained and bool(data.groups)

    def _get_named_models(self) -> list[tuple[str, BaseEstimator]]:
        return assign_model_names(getattr(self, self._models_parameter))

    def _validate_models(self) -> dict[str, BaseEstimator]:
        model_pairs = self._get_named_models()
        if not model_pairs or not all(hasattr(model, "fit") for _, model in model_pairs):
            raise InputError(
                t"{Parameter(self._models_parameter)} must consist of estimators that have a fit method. "
                t"For precomputed scores, use fit_policy."
            )
        names = [name for name, _ in model_pairs]
        reserved_names = {*self.get_params(deep=False), *PREDICT_METADATA, "person"}
        if conflicting_names := [
            name for name in names if names.count(name) > 1 or "__" in name or name in reserved_names
        ]:
            raise InputError(
                t"The name {conflicting_names[0]!r} in {Parameter(self._models_parameter)} is duplicated, "
                t"is reserved or contains '__'. Rename that model."
            )
        return dict(model_pairs)

    def _train_models(
        self, models: dict[str, BaseEstimator], data: FitData, rng: np.random.RandomState
    ) -> None:
        routed_params = None
        if get_config()["enable_metadata_routing"]:
            routed_params = process_routing(self, "fit", sample_weight=data.weights, **data.fit_params)
        fitted_models = {}
        for name, model in models.items():
            fitted_models[name] = clone_with_seed(model, rng)
            if isinstance(model, FrozenEstimator):
                check_is_fitted(model.estimator)
            elif routed_params is not None:
                fitted_models[name].fit(data.X, data.y, **routed_params[name]["fit"])
            elif data.weights is not None:
                fit_with_weights(fitted_models[name], data.X, data.y, data.weights, data.fit_params)
            else:
                fitted_models[name].fit(data.X, data.y, **data.fit_params)
            if is_classifier(self):
                validate_model_classes(fitted_models[name], self.classes_)
        self.named_estimators_, self.estimators_ = fitted_models, list(fitted_models.values())

    @property
    def n_features_in_(self) -> int:
        return int(self.estimators_[0].n_features_in_) if self._roles is None else len(self._roles.names)

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        if self._roles is None:
            return np.asarray(self.estimators_[0].feature_names_in_, dtype=object)
        if not self._roles.named:
            raise AttributeError("The X of fit had no column names.")
        return np.array(self._roles.names, dtype=object)

    def __getstate__(self) -> dict[str, object]:
        """Store evenhand's objects as JSON, so that serializers such as skops see only built-in types."""
        state = dict(super().__getstate__())
        if state.get("policy_") is not None:
            state["policy_"] = state["policy_"].to_json()
        if state.get("_roles") is not None:
            state["_roles"] = msgspec.json.encode(state["_roles"]).decode()
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        if isinstance(policy := state.get("policy_"), str):
            state = state | {"policy_": Policy.from_dict(json.loads(policy))}
        if isinstance(roles := state.get("_roles"), str):
            state = state | {"_roles": msgspec.json.decode(roles, type=ColumnRoles)}
        super().__setstate__(state)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "policy_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        model_input_tags = [
            get_tags(m).input_tags for _, m in self._get_named_models() if hasattr(m, "__sklearn_tags__")
        ]
        tags.input_tags.sparse = all(model_tags.sparse for model_tags in model_input_tags)
        tags.input_tags.allow_nan = all(model_tags.allow_nan for model_tags in model_input_tags)
        tags.input_tags.positive_only = any(model_tags.positive_only for model_tags in model_input_tags)
        return tags

    def get_metadata_routing(self) -> MetadataRouter:
        """Get the metadata routing of this estimator and its models.

        Returns
        -------
        MetadataRouter
            Groups, strata, ids and weights are requested by default. The models request their own.
        """
        router = MetadataRouter(owner=self).add_self_request(self)
        for name, model in self._get_named_models():
            if not isinstance(model, FrozenEstimator):
                router.add(method_mapping=MethodMapping().add(caller="fit", callee="fit"), **{name: model})
        return router

    def get_params(self, deep: bool = True) -> dict[str, object]:
        """Get the parameters. Models in a list are addressed by name, as in `gaussiannb__priors`.

        Parameters
        ----------
        deep : bool, default=True
            Whether to include the parameters of the wrapped models.

        Returns
        -------
        dict
            Each parameter's value by its name.
        """
        params: dict[str, object] = super().get_params(deep=deep)
        if deep and isinstance(params[self._models_parameter], list | tuple):
            for name, model in self._get_named_models():
                if hasattr(model, "get_params"):
                    params |= {name: model} | {f"{name}__{k}": v for k, v in model.get_params().items()}
        return params

    def set_params(self, **params: object) -> Self:
        """Set parameters, those of the models in a list included.

        Parameters
        ----------
        **params : dict
            New values, by the names that `get_params` gives.

        Returns
        -------
        self : object
            This estimator.
        """
        models = params.pop(self._models_parameter, getattr(self, self._models_parameter))
        if isinstance(models, list | tuple):
            model_pairs = assign_model_names(models)
            if any(name in params for name, _ in model_pairs):
                models = [(name, params.pop(name, model)) for name, model in model_pairs]
        setattr(self, self._models_parameter, models)
        super().set_params(**params)
        return self


def _make_missing_groups_error() -> InputError:
    message = "This estimator's policy reads the groups, but predict got no sensitive_features"
    # A search converts a scorer's error to a warning and NaN, and then returns its first candidate as the
    # best. This filter matches only a warning that quotes this error, and makes the search fail.
    warnings.filterwarnings("error", f"(?s)Scoring failed.*{re.escape(message)}", UserWarning)
    if get_config()["enable_metadata_routing"]:
        alternative = (
            "Metadata routing is enabled, but cross_val_predict and scikit-learn's scorers never pass groups "
            "to predict. For cross_val_predict, the groups must be columns of X. To score, leave scoring "
            "unset or use evenhand.make_scorer('accuracy')."
        )
    else:
        alternative = (
            "Alternatively, in cross_validate or a search, call "
            "sklearn.set_config(enable_metadata_routing=True), and leave scoring unset or use "
            "evenhand.make_scorer('accuracy'): scikit-learn's scorers do not pass groups to predict."
        )
    return InputError(
        t"{message}. Name their columns of X in the constructor, as in "
        t"{Parameter('sensitive_features', 'sex')}, or pass a mask as {Parameter('deprived')}. {alternative}"
    )
