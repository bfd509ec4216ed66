import numpy as np
import polars as pl
import pytest


@pytest.fixture(scope="session")
def staff():
    """Employees among whom women are paid 6% less for the same job and years of service."""
    rng, row_count = np.random.default_rng(0), 600
    sex, job = rng.choice(["F", "M"], row_count), rng.choice(["clerk", "driver", "engineer"], row_count)
    years = rng.uniform(0, 30, row_count).round(1)
    pay = 30_000 * 1.02**years * 1.5 ** (job == "engineer") * 0.94 ** (sex == "F")
    return pl.DataFrame(
        {
            "id": np.arange(row_count),
            "sex": sex,
            "job": job,
            "years": years,
            "pay": (pay * rng.lognormal(0, 0.1, row_count)).round(2),
            "bonus": rng.choice([0, 500, 2000], row_count) * (1 + (sex == "M")),
            "fte": rng.choice([0.5, 1.0], row_count),
        }
    )


@pytest.fixture
def staff_file(staff, tmp_path):
    staff.write_csv(tmp_path / "staff.csv")
    return tmp_path / "staff.csv"


@pytest.fixture(scope="session")
def montgomery(data_dir):
    return pl.read_csv(
        data_dir / "montgomery" / "salaries_2023.csv.gz", schema_overrides={"Grade": pl.String}
    )
