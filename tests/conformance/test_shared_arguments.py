"""`audit`, `fit_policy`, `compare` and `monitor` mean the same by every argument that they share."""

import json
from dataclasses import fields
from inspect import signature

import polars as pl
import pytest

import evenhand as eh
from evenhand.dataset.options import DatasetOptions
from evenhand.stats.limits import LimitOptions
from tests.conformance.analyses import ANALYSES, get_name, make_table

FUNCTIONS = [eh.audit, eh.fit_policy, eh.compare, eh.monitor]
# A fit enforces limits on crossed groups by default without certifying them, which its default None means.
SHARED_NAMES = {field.name for option in (DatasetOptions, LimitOptions) for field in fields(option)} - {
    "intersections"
}


@pytest.mark.parametrize("name", sorted(SHARED_NAMES))
def test_a_shared_argument_has_one_default(name):
    parameters = [signature(function).parameters.get(name) for function in FUNCTIONS]
    assert len({parameter.default for parameter in parameters if parameter}) == 1


@pytest.mark.parametrize("analysis", ANALYSES, ids=get_name)
def test_merge_and_unknown_are_equivalent_to_recoding_the_column(analysis):
    def recode_sex(*replacements):
        expression = pl.col("sex")
        for remainder, value in enumerate(replacements):
            is_replaced = (pl.col("id") % 100 == remainder) & (pl.col("sex") == "F")
            expression = pl.when(is_replaced).then(pl.lit(value, pl.String)).otherwise(expression)
        return make_table().with_columns(sex=expression)

    result = analysis.run(recode_sex("W", "n.a."), merge={"sex": {"F": ["F", "W"]}}, unknown=["n.a."])
    expected = analysis.run(recode_sex("F", None))
    if isinstance(result, eh.Policy):
        assert result.certificate.to_frame().equals(expected.certificate.to_frame())
    else:
        assert result.to_frame().equals(expected.to_frame())


@pytest.mark.parametrize("analysis", ANALYSES, ids=get_name)
def test_every_result_states_its_kind(analysis):
    assert isinstance(json.loads(analysis.run(make_table()).to_json())["kind"], str)
