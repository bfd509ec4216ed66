"""Numeric factors are summed by matrix products in memory, and pair by pair in an engine."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from tests.markers import mark_slow_except


@pytest.mark.parametrize("weight", mark_slow_except([None, "weight"], "weight"))
@pytest.mark.parametrize(("column", "kind"), [("pay", "amount"), ("hired", "decision")])
def test_memory_and_engine_give_the_same_adjustment(weight, column, kind):
    rng = np.random.default_rng(0)
    factors = pl.DataFrame(rng.normal(size=(20_000, 6)))
    pay = pl.sum_horizontal(factors.columns) + rng.normal(size=20_000)
    frame = factors.with_columns(
        pay=pay, hired=pay > 0, sex=rng.integers(0, 2, 20_000), weight=rng.random(20_000)
    )
    options = {"kind": kind, "sensitive_features": "sex", "adjust": factors.columns, "sample_weight": weight}
    in_memory, lazily = (
        eh.audit(column, data=data, **options).to_frame().select(pl.col(pl.Float64)).to_numpy()
        for data in (frame, frame.lazy())
    )
    np.testing.assert_allclose(in_memory, lazily, rtol=1e-7, atol=1e-10)
