import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def applicants():
    """Applicants with calibrated scores that favor men and the north."""
    rng, row_count = np.random.default_rng(0), 4000
    sex, region = rng.choice(["F", "M"], row_count), rng.choice(["north", "south"], row_count)
    score = 1 / (1 + np.exp(-rng.normal(0.7 * (sex == "M") + 0.5 * (region == "north") - 0.6, 1.5)))
    age = rng.integers(20, 70, row_count)
    outcome = (rng.random(row_count) < score).astype(int)
    return pl.DataFrame({"sex": sex, "region": region, "score": score.round(3), "age": age, "y": outcome})


@pytest.fixture
def applicants_file(applicants, tmp_path):
    applicants.write_csv(tmp_path / "applicants.csv")
    return tmp_path / "applicants.csv"
