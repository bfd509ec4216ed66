import polars as pl
import pytest

from experiments.populations import simulate_population


@pytest.fixture(scope="session")
def sample():
    """`fairer` raises the scores of a0's second group. `trade` also lowers those of a1's second group."""
    return simulate_population((2, 2), size=20_000).with_columns(
        fairer=pl.col("score") + 0.05 * pl.col("a0"),
        trade=pl.col("score") + 0.05 * pl.col("a0") - 0.05 * pl.col("a1"),
        costly=pl.col("score") + 0.35 * pl.col("a0"),
        same=1000 * pl.col("score"),
    )
