import numpy as np
import polars as pl
import pytest

from experiments.subgroups import simulate_features


@pytest.fixture(scope="session")
def people():
    """People with 10% errors, and 60% among those aged 50 or more in the east (`is_planted`)."""
    rng, row_count = np.random.default_rng(0), 6_000
    frame = pl.DataFrame(simulate_features(rng, row_count), nan_to_null=True)
    is_planted = ((frame["age"] >= 50) & (frame["region"] == "east")).to_numpy()
    outcome = rng.integers(0, 2, row_count)
    return frame.with_columns(
        sex=rng.choice(["F", "M"], row_count),
        is_planted=is_planted,
        outcome=outcome,
        decision=outcome ^ (rng.random(row_count) < np.where(is_planted, 0.6, 0.1)),
    )
