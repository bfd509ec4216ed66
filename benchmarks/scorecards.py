"""Measure how the time to fit a scorecard scales with its feature count and row count."""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import evenhand as eh
from benchmarks.timing import measure_time, print_comparison_header, report_time_ratio

MAX_MEGABYTES = 400
MAX_SORT_TIME_RATIO = 1.9


def simulate_applicants(row_count, feature_count):
    """Return scores, outcomes, groups, and continuous features of decreasing correlation with the group."""
    rng = np.random.default_rng(0)
    group = rng.random(row_count) < 0.4
    X = {f"x{j}": rng.normal(0.9 * group / (1 + j) ** 0.5, 1) for j in range(feature_count)}
    score = 1 / (1 + np.exp(-rng.normal(group - 0.5, 1.5)))
    return score, rng.random(row_count) < score, group, X


def time_fit(score, y, group, X):
    seconds, policy = measure_time(lambda: eh.fit_policy(score, y, sensitive_features=group, features=X), 3)
    if not policy.certified:
        raise SystemExit("The scorecard is not certified.")
    return seconds


def measure_time_and_memory(row_count, feature_count):
    seconds = time_fit(*simulate_applicants(row_count, feature_count))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    print_comparison_header()
    # A separate process, so that its peak memory includes only these fits, their table and the imports.
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        (narrow_seconds, _), (wide_seconds, megabytes) = executor.map(
            measure_time_and_memory, [50_000] * 2, [20, 200]
        )
    memory = f"{megabytes:.0f} MB of {MAX_MEGABYTES}: {'met' if megabytes <= MAX_MEGABYTES else '**missed**'}"
    report_time_ratio(
        "Scorecard, 50,000 rows, 200 features", "20 features", wide_seconds, narrow_seconds, 10, memory
    )

    score, y, group, X = simulate_applicants(1_000_000, 5)
    sort_seconds, _ = measure_time(
        lambda: [np.argsort(column, kind="stable") for column in (score, *X.values())]
    )
    job, seconds = "Scorecard, 1M rows, 5 features", time_fit(score, y, group, X)
    report_time_ratio(job, "a stable sort of each column", seconds, sort_seconds, MAX_SORT_TIME_RATIO)


if __name__ == "__main__":
    main()
