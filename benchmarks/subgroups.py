"""Compare `scan_subgroups` with sliceline and AIF360's bias scan in CPU time, and measure how it scales.

Usage: python -m benchmarks.subgroups [scaling] [sliceline] [aif360]
"""

import sys
import time

import numpy as np
import polars as pl
lazy import pandas as pd
lazy from aif360.detectors import bias_scan
lazy from sliceline.slicefinder import Slicefinder

import evenhand as eh
from benchmarks.timing import print_comparison_header, report_speedup, report_time_ratio
from experiments.subgroups import CATEGORICAL_FEATURES, NUMERIC_FEATURES, compute_best_jaccard, load_acs

ROW_COUNT = 50_000


def measure_cpu_time(function, repeats=3):
    """Return the minimum CPU time of `repeats` calls of `function`, and its last result."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = function()
        times.append(time.process_time() - start)
    return min(times), result


def simulate_errors(acs, row_count):
    """Return ACS features, errors that are 10 points more frequent in a subgroup, and that subgroup."""
    rng = np.random.default_rng(0)
    features = acs[rng.integers(0, len(acs), row_count)].select(NUMERIC_FEATURES + CATEGORICAL_FEATURES)
    mask = features.select((pl.col("MAR") == "3") & (pl.col("SEX") == "2") & (pl.col("AGEP") >= 55))
    mask = mask.to_series().to_numpy()
    return features, (rng.random(row_count) < 0.2 + 0.1 * mask).astype(int), mask


def scan_errors(features, errors):
    return eh.scan_subgroups(errors, np.zeros_like(errors), features=features)


def compare_with_peers(acs, names):
    features, errors, mask = simulate_errors(acs, ROW_COUNT)
    seconds, scan = measure_cpu_time(lambda: scan_errors(features, errors))
    # The peers take only categories, so they get deciles. That preparation is not timed.
    binned = features.to_pandas().astype(dict.fromkeys(CATEGORICAL_FEATURES, int))
    for name in NUMERIC_FEATURES:
        binned[name] = pd.qcut(binned[name], 10, labels=False, duplicates="drop")
    finder, scan_bias = Slicefinder(alpha=0.99, k=1, max_l=3, min_sup=100, verbose=False), bias_scan

    def run_sliceline():
        has_slice = len(finder.fit(binned, errors).top_slices_) > 0
        return finder.transform(binned)[:, 0] == 1 if has_slice else np.zeros_like(mask)

    def run_aif360():
        subset, _ = scan_bias(binned, pd.Series(errors), favorable_value=1, overpredicted=False, penalty=1)
        return np.all([binned[name].isin(values) for name, values in subset.items()], axis=0)

    jaccard = compute_best_jaccard(scan, features, mask)
    for peer, run_peer in (("sliceline", run_sliceline), ("AIF360", run_aif360)):
        if peer.lower() not in names:
            continue
        peer_seconds, peer_mask = measure_cpu_time(run_peer, repeats=1)
        quality = (
            f"Jaccard index {jaccard:.2f} against {(peer_mask & mask).sum() / (peer_mask | mask).sum():.2f}"
        )
        report_speedup(f"Scan, {ROW_COUNT:,} rows, 8 features", peer, seconds, peer_seconds, 10, quality)


def measure_scaling(acs):
    features, errors, _ = simulate_errors(acs, ROW_COUNT)
    long_features, long_errors, _ = simulate_errors(acs, 10 * ROW_COUNT)
    shuffled = (features.select(pl.all().shuffle(seed).name.suffix(f"_{seed}")) for seed in range(9))
    wide_features = pl.concat([features, *shuffled], how="horizontal")
    seconds, _ = measure_cpu_time(lambda: scan_errors(features, errors))
    for job, run_job in (
        (f"Scan, {10 * ROW_COUNT:,} rows", lambda: scan_errors(long_features, long_errors)),
        ("Scan, 80 features", lambda: scan_errors(wide_features, errors)),
    ):
        report_time_ratio(
            job, f"{ROW_COUNT:,} rows, 8 features", measure_cpu_time(run_job, 2)[0], seconds, 12
        )


if __name__ == "__main__":
    print_comparison_header()
    frame, job_names = load_acs(), sys.argv[1:] or ["scaling", "sliceline", "aif360"]
    if "scaling" in job_names:
        measure_scaling(frame)
    compare_with_peers(frame, job_names)
