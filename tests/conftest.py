import os
import shutil
from pathlib import Path

import polars as pl
import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

settings.register_profile("quick", max_examples=50, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# Hypothesis also draws literals from the modules imported so far, which makes its examples depend on the
# order of the tests. It has no setting for this.
providers._get_local_constants = lambda: providers._EMPTY_CONSTANTS


def pytest_configure(config):
    """Give each xdist worker one BLAS and OpenMP thread, since the workers already occupy every core."""
    if config.getoption("numprocesses", default=None):
        # The workers start after this hook and inherit the environment.
        for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
            os.environ.setdefault(variable, "1")


@pytest.fixture(scope="session")
def data_dir():
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    directory = Path(os.environ.get("EVENHAND_DATA", default))
    if not directory.is_dir():
        pytest.skip("the public data sets are absent; set EVENHAND_DATA to their directory")
    return directory


@pytest.fixture(scope="session")
def adult(data_dir):
    return pl.read_csv(data_dir / "adult" / "adult_scored.csv.gz")


@pytest.fixture(scope="session")
def acs(data_dir):
    return pl.read_parquet(data_dir / "acs_income" / "acs_scored.parquet")


@pytest.fixture
def cli(capsys):
    """Return a function that runs a command in this process and returns (exit code, stdout, stderr)."""
    from evenhand.cli.main import main

    def run_command(*arguments):
        exit_code = main([str(argument) for argument in arguments])
        return (exit_code, *capsys.readouterr())

    return run_command


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With EVENHAND_NO_SKIPS set, as in CI, a test that skips because data or a service is missing fails."""
    report = yield
    if report.skipped and os.environ.get("EVENHAND_NO_SKIPS") and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
