import polars as pl
import pytest


@pytest.fixture(scope="session")
def saved(data_dir):
    """Return four models' out-of-fold probabilities on the paper's two data sets."""
    return {
        name: pl.read_csv(data_dir / name / f"{name}_oof.csv.gz", infer_schema_length=None).cast(
            {"deprived": pl.Boolean}
        )
        for name in ("adult", "communities")
    }


@pytest.fixture(scope="session")
def discrimination():
    return lambda decisions, deprived: decisions[~deprived].mean() - decisions[deprived].mean()
