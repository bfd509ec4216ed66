"""Time a regression adjustment on 1M rows, 10 numeric factors and a 200-level factor, against statsmodels.

Both fit the linear form with robust standard errors. Each job runs in a new process, whose peak memory is
reported. Times are CPU seconds without the simulation, and include building the design matrix.
"""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from scipy.special import expit

import evenhand as eh
from benchmarks.timing import print_comparison_header, report_speedup

NUMERIC_FACTOR_COUNT, LEVEL_COUNT = 10, 200
MAX_MEMORY_GB = 1


def simulate_rows(kind, row_count):
    rng = np.random.default_rng(0)
    is_minority, levels = rng.random(row_count) < 0.3, rng.integers(0, LEVEL_COUNT, row_count)
    numbers = rng.normal(size=(NUMERIC_FACTOR_COUNT, row_count)) - 0.2 * is_minority
    predictor = 0.3 * numbers.sum(axis=0) + rng.normal(0, 0.5, LEVEL_COUNT)[levels] - 0.2 * is_minority
    if kind == "amount":
        return predictor + rng.normal(size=row_count), is_minority, numbers, levels
    return rng.random(row_count) < expit(predictor), is_minority, numbers, levels


def fit_evenhand(kind, response, is_minority, numbers, levels):
    import polars as pl

    factors = {f"x{index}": values for index, values in enumerate(numbers)}
    factors["branch"] = pl.Series([f"branch {level}" for level in range(LEVEL_COUNT)]).gather(levels)
    groups = {"minority": is_minority.astype(int)}
    report = eh.audit(
        response, kind=kind, sensitive_features=groups, adjust=factors, functional_form="linear", reference=0
    )
    minority = report.to_dict()["attributes"]["minority"]["groups"]["1"]
    if kind == "amount":
        return minority["adjusted_difference"]["value"]
    return np.log(minority["adjusted_odds_ratio"]["value"])


def fit_statsmodels(kind, response, is_minority, numbers, levels):
    from statsmodels.api import OLS, Logit

    design = np.zeros((len(response), 1 + NUMERIC_FACTOR_COUNT + LEVEL_COUNT))
    design[:, 0], design[:, 1 : 1 + NUMERIC_FACTOR_COUNT] = is_minority, numbers.T
    design[np.arange(len(response)), 1 + NUMERIC_FACTOR_COUNT + levels] = 1
    if kind == "amount":
        return OLS(response, design, hasconst=True).fit(cov_type="HC1").params[0]
    return (
        Logit(response.astype(float), design, hasconst=True, check_rank=False)
        .fit(cov_type="HC0", disp=False)
        .params[0]
    )


def measure_fit(fit, kind, row_count):
    """Return the CPU seconds, the process's peak memory in GB, and the minority's coefficient."""
    fit(kind, *simulate_rows(kind, 10_000))  # loads the modules
    rows = simulate_rows(kind, row_count)
    start = time.process_time()
    coefficient = fit(kind, *rows)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, coefficient


def main(row_count="1000000"):
    print_comparison_header()
    for kind, peer in (("amount", "statsmodels OLS"), ("decision", "statsmodels Logit")):
        with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
            (seconds, memory, coefficient), (peer_seconds, peer_memory, expected) = (
                executor.submit(measure_fit, fit, kind, int(row_count)).result()
                for fit in (fit_evenhand, fit_statsmodels)
            )
        difference = abs(coefficient - expected)
        quality = (
            f"within {difference:.0e}; {memory:.2f} GB against {peer_memory:.1f} GB "
            f"(under {MAX_MEMORY_GB} GB: {'met' if memory < MAX_MEMORY_GB else '**missed**'})"
        )
        job = f"Adjusted {kind}s, {int(row_count):,} rows"
        report_speedup(job, peer, seconds, peer_seconds, 2, quality, is_quality_met=difference < 1e-5)


if __name__ == "__main__":
    main(*sys.argv[1:])
