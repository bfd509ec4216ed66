import numpy as np
import polars as pl
import pytest

from tests.engine_fixtures import database, engine, postgresql, spark  # noqa: F401


@pytest.fixture(scope="session")
def people():
    """Return applicants with calibrated scores that favor men and the north. Only some have `observed`."""
    rng, size = np.random.default_rng(0), 4000
    sex, region = rng.choice(["F", "M"], size), rng.choice(["north", "south"], size)
    score = 1 / (1 + np.exp(-rng.normal(0.7 * (sex == "M") + 0.5 * (region == "north") - 0.6, 1.5)))
    frame = pl.DataFrame(
        {"sex": sex, "region": region, "score": score.round(3), "age": rng.integers(20, 70, size)}
    )
    frame = frame.with_columns(y=pl.Series(rng.random(size) < score).cast(pl.Int8))
    return frame.with_columns(observed=pl.when(pl.col("score") >= 0.5).then("y"))
