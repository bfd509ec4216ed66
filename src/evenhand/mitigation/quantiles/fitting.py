"""Fitting a monotone map of each group's scores."""

from dataclasses import replace

import numpy as np

from evenhand.dataset.dataset import Dataset
from evenhand.dataset.roles import Role
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.mitigation.method_spec import COMMON_OPTIONS, MethodSpec
from evenhand.mitigation.options import MitigationOptions
from evenhand.mitigation.policy_builder import infer_score_domain
from evenhand.mitigation.quantiles.quantile_search import QuantileSearch
from evenhand.mitigation.values.fitting import fit_value_policy
from evenhand.mitigation.values.fitting_rows import FittingRows
from evenhand.policy.policy import Policy


def fit_quantiles(dataset: Dataset, options: MitigationOptions) -> Policy:
    """Fit the maps that change the scores least while limiting the gap at every threshold."""
    if options.intersections is False and len(dataset.get_columns(Role.ATTRIBUTE)) > 1:
        raise InputError(
            t"The method 'quantiles' constrains each attribute by constraining its intersections. Omit "
            t"{Parameter('intersections', False)}."
        )
    outcome_columns = [
        replace(column, role=Role.QUANTITY, name=column.source if isinstance(column.source, str) else "y")
        for column in dataset.get_columns(Role.OUTCOME)
    ]
    dataset = dataset.with_columns(outcome_columns, dropped_roles=[Role.OUTCOME])
    rows, true_values = FittingRows.from_dataset(dataset), None
    for column in dataset.get_columns(Role.QUANTITY):
        true_values = rows.encoded.numbers[column].astype(float, copy=False)
        if np.isinf(true_values).any():
            raise InputError(
                t"{Parameter('y')} contains an infinite value. Replace it with a finite or a missing one."
            )
    search = QuantileSearch(rows, options)
    score_domain = infer_score_domain(rows.scores[:, 0], infers_probability=False)
    return fit_value_policy("quantiles", search, true_values, ["mean"], score_domain)


METHOD = MethodSpec(fit_quantiles, COMMON_OPTIONS | {"indicators"})
