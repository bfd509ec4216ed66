"""Check that 10x the rows, groups, classes, factors, candidates or periods takes at most 12x the time."""

from functools import partial

import numpy as np

import evenhand as eh
from benchmarks.lender import JOBS, simulate_loans
from benchmarks.timing import measure_time, print_comparison_header, report_time_ratio

ROW_COUNT = 200_000
RNG = np.random.default_rng(0)
LATENT = RNG.normal(size=ROW_COUNT)
SEX = RNG.integers(0, 2, ROW_COUNT)
SCORE = 1 / (1 + np.exp(-LATENT - 0.5 * SEX))
LABEL = (RNG.random(ROW_COUNT) < SCORE).astype(int)
PRICE = np.exp(LATENT + 0.1 * SEX)


def draw_codes(count):
    return RNG.integers(0, count, ROW_COUNT)


def draw_class_probabilities(count):
    odds = np.exp(RNG.normal(size=(ROW_COUNT, count)) + 0.5 * np.outer(SEX, np.linspace(-1, 1, count)))
    return odds / odds.sum(axis=1, keepdims=True)


def make_audit_job(values, **options):
    return partial(eh.audit, values, **{"sensitive_features": SEX} | options)


def make_fit_job(*columns, **options):
    return partial(eh.fit_policy, *columns, **{"sensitive_features": SEX} | options)


def make_compare_job(candidate_count, group_count):
    models = {
        f"model {index}": SCORE + RNG.normal(0, 0.05, ROW_COUNT) * bool(index)
        for index in range(candidate_count + 1)
    }
    return partial(eh.compare, models, LABEL, sensitive_features=draw_codes(group_count))


def make_monitor_job(period_count, group_count):
    return partial(
        eh.monitor,
        SCORE > 0.5,
        period=draw_codes(period_count),
        sensitive_features=draw_codes(group_count),
        max_gap=0.1,
    )


# Maps (job, scaled dimension) to the base size and a function that builds the job for a size.
SCALING_CASES = {
    ("Audit", "groups"): (
        100,
        lambda n: make_audit_job(SCORE > 0.5, y_true=LABEL, sensitive_features=draw_codes(n)),
    ),
    ("Audit", "strata"): (
        20,
        lambda n: make_audit_job(SCORE > 0.5, y_true=LABEL, control_features=draw_codes(n)),
    ),
    ("Audit of amounts", "groups"): (
        40,
        lambda n: make_audit_job(PRICE, kind="amount", sensitive_features=draw_codes(n)),
    ),
    ("Audit of scores", "groups"): (
        10,
        lambda n: make_audit_job(SCORE, kind="score", y_true=LABEL, sensitive_features=draw_codes(n)),
    ),
    ("Audit of classes", "classes"): (
        5,
        lambda n: make_audit_job(draw_codes(n), kind="class", y_true=draw_codes(n)),
    ),
    ("Adjusted audit", "numeric factors"): (
        3,
        lambda n: make_audit_job(PRICE, kind="amount", adjust=RNG.normal(size=(ROW_COUNT, n))),
    ),
    ("Adjusted audit", "levels"): (
        90,
        lambda n: make_audit_job(PRICE, kind="amount", adjust=draw_codes(n).astype(str)),
    ),
    ("Fit", "groups"): (20, lambda n: make_fit_job(SCORE, LABEL, sensitive_features=draw_codes(n))),
    ("Fit", "strata"): (10, lambda n: make_fit_job(SCORE, LABEL, control_features=draw_codes(n))),
    ("Offsets", "classes"): (3, lambda n: make_fit_job(draw_class_probabilities(n), method="offsets")),
    ("Offsets", "groups"): (
        4,
        lambda n: make_fit_job(
            draw_class_probabilities(3), method="offsets", sensitive_features=SEX + 2 * draw_codes(n // 2)
        ),
    ),
    ("Quantiles", "groups"): (
        4,
        lambda n: make_fit_job(PRICE, method="quantiles", sensitive_features=SEX + 2 * draw_codes(n // 2)),
    ),
    ("Compare", "candidates"): (5, lambda n: make_compare_job(n, 2)),
    ("Compare", "groups"): (10, lambda n: make_compare_job(2, n)),
    ("Monitor", "periods"): (50, lambda n: make_monitor_job(n, 4)),
    ("Monitor", "groups"): (4, lambda n: make_monitor_job(24, n)),
}


def main():
    print_comparison_header()
    for (job, dimension), (base_size, make_job) in SCALING_CASES.items():
        small, large = (measure_time(make_job(size), 2)[0] for size in (base_size, 10 * base_size))
        report_time_ratio(
            f"{job}, {10 * base_size:,} {dimension}", f"{base_size} {dimension}", large, small, 12
        )
    frames = simulate_loans(10_000_000), simulate_loans(1_000_000)
    for name, job in JOBS.items():
        large, small = (measure_time(partial(job.run_on_frame, frame), 2)[0] for frame in frames)
        report_time_ratio(f"{name}, 10M rows", "1M rows", large, small, 12)


if __name__ == "__main__":
    main()
