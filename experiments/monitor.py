"""Measure the monitor's false alarm rate, detection delay and running time.

Usage: python -m experiments.monitor [alarms | delays | updates | timing] [TRIALS]
"""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import polars as pl

import evenhand as eh

LIMIT = 0.05
TWO_GROUPS, SIX_GROUPS = (0.1, 0.9), (0.1, 0.3, 0.2, 0.2, 0.1, 0.1)


def simulate_counts(
    rng: np.random.Generator, proportions: Sequence[float], rates: Any, rows: int = 1000
) -> pl.DataFrame:
    """Draw counts by period, group and decision from the true `rates` (periods x groups)."""
    rates = np.asarray(rates)
    group_sizes = rng.multinomial(rows, proportions, size=len(rates))
    selected = rng.binomial(group_sizes, rates)
    period, group, decision = np.indices((*rates.shape, 2)).reshape(3, -1)
    count = np.stack([group_sizes - selected, selected], axis=-1).ravel()
    return pl.DataFrame({"period": period + 1, "group": group, "decision": decision, "count": count})


def run_monitor(rows: pl.DataFrame, **options: Any) -> eh.Watch:
    counts = "count" if "count" in rows.collect_schema() else None
    return eh.monitor(
        "decision", period="period", sensitive_features="group", counts=counts, data=rows, **options
    )


def make_boundary_rates(groups: int, periods: int = 200, rate: Any = 0.2) -> Any:
    """Return rates with every other group `LIMIT` below the rest, so many pairs are exactly at the limit."""
    return np.zeros((periods, 1)) + np.reshape(rate, (-1, 1)) - LIMIT * (np.arange(groups) % 2 == 0)


def measure_delay(rng: np.random.Generator, proportions: Sequence[float], change_point: int = 100) -> float:
    """Return the detection delay in periods, from 1, after the first group exceeds the limit by 0.05."""
    rates = np.full((change_point + 60, len(proportions)), 0.2)
    rates[change_point:, 0] -= LIMIT + 0.05
    alarm = run_monitor(simulate_counts(rng, proportions, rates), max_gap=LIMIT).alarm
    return np.inf if alarm is None else int(alarm) - change_point


def simulate_rows(rng: np.random.Generator, periods: int, rows: int) -> pl.DataFrame:
    """Draw rows whose true gaps in selection rate and in precision both equal `LIMIT`."""
    group = rng.random(periods * rows) < 0.7
    columns = {
        "id": np.arange(len(group)),
        "period": np.repeat(np.arange(periods), rows),
        "group": group.astype(int),
        "decision": rng.random(len(group)) < 0.4 + LIMIT * group,
        "outcome": (rng.random(len(group)) < 0.6 + LIMIT * group).astype(int),
        "draw": rng.random(len(group)),
    }
    return pl.DataFrame(columns)


def has_any_alarm(runs: Sequence[pl.DataFrame], **options: Any) -> bool:
    """Return whether any of `runs` raises an alarm, resuming the monitor from one to the next."""
    state = None
    for rows in runs:
        state = run_monitor(rows, resume=state, max_gap=LIMIT, **options)
        if state.alarm is not None:
            return True
    return False


def simulate_open_periods(rng: np.random.Generator) -> bool:
    """Simulate four runs per period, each replacing the previous one with all of the rows so far."""
    rows = simulate_rows(rng, 12, 1000)
    filters = [
        (pl.col("period") == p) & (pl.col("draw") < fraction)
        for p in range(12)
        for fraction in (0.3, 0.6, 1, 1)
    ]
    return has_any_alarm([rows.filter(condition) for condition in filters], replace=True)


def simulate_late_periods(rng: np.random.Generator) -> bool:
    periods = simulate_rows(rng, 24, 1000).partition_by("period")
    return has_any_alarm([periods[index] for index in rng.permutation(24)])


def simulate_late_outcomes(rng: np.random.Generator) -> bool:
    """Simulate outcomes that lag by up to three periods, except one group's negative outcomes."""
    rows = simulate_rows(rng, 24, 1000)
    outcome_lag = (
        pl.when((pl.col("group") == 0) & (pl.col("outcome") == 0)).then(0).otherwise(3 * pl.col("draw"))
    )
    runs = [
        rows.filter(pl.col("period") <= current_period).with_columns(
            pl.when(pl.col("period") + outcome_lag <= current_period).then("outcome")
        )
        for current_period in range(27)
    ]
    return has_any_alarm(runs, y_true="outcome", constraints="predictive_parity")


def simulate_corrections(rng: np.random.Generator) -> bool:
    """Simulate three versions of each period, with independent rows."""
    versions = [simulate_rows(rng, 12, 1000).partition_by("period") for _ in range(3)]
    return has_any_alarm([version[period] for period in range(12) for version in versions], replace=True)


def simulate_weights(rng: np.random.Generator) -> bool:
    rows = simulate_rows(rng, 200, 200)
    return has_any_alarm([rows.with_columns(weight=rng.lognormal(0, 1, len(rows)))], sample_weight="weight")


def simulate_repeated_people(rng: np.random.Generator) -> bool:
    """Simulate the same people with the same decisions in each of ten periods."""
    rows = simulate_rows(rng, 20, 300)
    repeated_rows = pl.concat(rows.with_columns(period=10 * pl.col("period") + step) for step in range(10))
    return has_any_alarm([repeated_rows], person="id")


def simulate_repeated_people_across_runs(rng: np.random.Generator) -> bool:
    """Simulate the same people with the same decisions in twelve runs on cumulative data."""
    rows = simulate_rows(rng, 1, 300)
    repeated_rows = pl.concat(rows.with_columns(period=step) for step in range(12))
    return has_any_alarm([repeated_rows.filter(pl.col("period") <= step) for step in range(12)], person="id")


def report_false_alarms(cases: dict[str, Callable[[np.random.Generator], bool]], trial_count: int) -> None:
    for name, has_alarm in cases.items():
        rng = np.random.default_rng(0)
        print(
            f"{name:<44} {np.mean([has_alarm(rng) for _ in range(trial_count)]):.1%} of {trial_count} trials"
        )


def report_boundary_alarms(trial_count: int = 1000) -> None:
    def make_case(proportions: Sequence[float], rates: Any, rows: int = 1000, **limit: float) -> Any:
        limit = limit or {"max_gap": LIMIT}
        return lambda rng: (
            run_monitor(simulate_counts(rng, proportions, rates, rows), **limit).alarm is not None
        )

    seasonal_rates = 0.4 + 0.3 * np.sin(np.arange(200) / 2)
    cases = {
        "2 groups": make_case(TWO_GROUPS, make_boundary_rates(2)),
        "6 groups": make_case(SIX_GROUPS, make_boundary_rates(6)),
        "2 groups, 30 rows per period": make_case(TWO_GROUPS, make_boundary_rates(2), 30),
        "2 groups, a million rows per period": make_case(TWO_GROUPS, make_boundary_rates(2), 1_000_000),
        "2 groups, seasonal rates from 0.1 to 0.7": make_case(
            TWO_GROUPS, make_boundary_rates(2, rate=seasonal_rates)
        ),
        "2 groups, a ratio of 0.8": make_case(TWO_GROUPS, np.tile([0.16, 0.2], (200, 1)), min_ratio=0.8),
    }
    report_false_alarms(cases, trial_count)


def report_update_alarms(trial_count: int = 200) -> None:
    cases = (
        simulate_open_periods,
        simulate_late_periods,
        simulate_late_outcomes,
        simulate_corrections,
        simulate_weights,
        simulate_repeated_people,
        simulate_repeated_people_across_runs,
    )
    report_false_alarms(
        {case.__name__.removeprefix("simulate_").replace("_", " "): case for case in cases}, trial_count
    )


def report_delays(trial_count: int = 400) -> None:
    for proportions, change_point in (
        (TWO_GROUPS, 0),
        (TWO_GROUPS, 100),
        (SIX_GROUPS, 100),
        (TWO_GROUPS, 1000),
    ):
        rng = np.random.default_rng(0)
        delays = [measure_delay(rng, proportions, change_point) for _ in range(trial_count)]
        median, percentile_90 = np.quantile(delays, [0.5, 0.9], method="higher")
        print(
            f"{len(proportions)} groups, after {change_point} periods: "
            f"median {median:g}, 90th percentile {percentile_90:g}"
        )


def report_timing(repeats: int = 3) -> None:
    """Print the CPU seconds to aggregate dated rows, evaluate the limit and render the text report."""
    for rows, days in ((10**4, 10), (10**5, 100), (10**6, 100), (10**7, 100), (10**6, 1000), (10**6, 10_000)):
        frame = simulate_rows(np.random.default_rng(0), days, rows // days)
        frame = frame.with_columns(pl.col("period").cast(pl.Date))
        seconds = []
        for _ in range(repeats):
            start = time.process_time()
            run_monitor(frame.lazy(), every="day", max_gap=LIMIT).to_text()
            seconds.append(time.process_time() - start)
        print(f"{rows:>10,} rows in {days:>6,} periods: {min(seconds):.3f} s")


if __name__ == "__main__":
    EXPERIMENTS = {
        "alarms": report_boundary_alarms,
        "delays": report_delays,
        "updates": report_update_alarms,
        "timing": report_timing,
    }
    for experiment_name, run_experiment in EXPERIMENTS.items():
        if sys.argv[1:2] in ([], [experiment_name]):
            run_experiment(*map(int, sys.argv[2:]))
