"""Time fitting, prediction and auditing against the peers, with evenhand's default options."""

from functools import partial

import numpy as np
from fairlearn import metrics
from scipy.optimize import linprog

import evenhand as eh
from benchmarks import peers
from benchmarks.timing import (
    measure_time,
    print_comparison_header,
    report_speedup,
    report_time_ratio,
)

GAP = 0.05
FITTERS = {
    "error-parity": peers.fit_error_parity,
    "OxonFair": peers.fit_oxonfair,
    "Fairlearn": peers.fit_fairlearn,
}


def simulate_rows(row_count, group_count):
    rng = np.random.default_rng(7)
    groups = rng.integers(group_count, size=row_count)
    scores = 1 / (1 + np.exp(-rng.normal(groups / (group_count - 1) - 1, 1.5)))
    return scores, (rng.random(row_count) < scores).astype(int), groups


def compute_gap(decisions, groups):
    return np.ptp(np.bincount(groups, decisions) / np.bincount(groups))


def benchmark_fit(row_count, group_count, target):
    scores, y, groups = simulate_rows(row_count, group_count)
    seconds, _ = measure_time(partial(eh.fit_policy, scores, y, sensitive_features=groups), 15)
    # OxonFair's search grows exponentially with the groups, and takes minutes for five.
    names = [name for name in FITTERS if group_count == 2 or name != "OxonFair"]
    repeats = {name: 1 if name == "Fairlearn" and row_count > 10_000 else 5 for name in names}
    results = {
        name: measure_time(partial(FITTERS[name], scores, y, groups, GAP), repeats[name]) for name in names
    }
    name = min(results, key=lambda name: results[name][0])
    peer_seconds, decisions = results[name][0], results[name][1](scores, groups)
    # The peers have no confidence margin, so accuracy is compared without one, at the peer's gap.
    limit = max(GAP, compute_gap(decisions, groups))
    no_margin_policy = eh.fit_policy(scores, y, sensitive_features=groups, max_gap=limit, confidence=None)
    accuracy, peer_accuracy = no_margin_policy.summary["after"]["accuracy"], np.mean(decisions == y)
    quality = f"accuracy {accuracy:.4f} against {peer_accuracy:.4f}"
    report_speedup(
        f"Fit, {row_count:,} rows, {group_count} groups",
        name,
        seconds,
        peer_seconds,
        target,
        quality,
        is_quality_met=accuracy > peer_accuracy - 0.001,
    )
    return seconds


def benchmark_many_groups(ten_group_seconds):
    scores, y, groups = simulate_rows(100_000, 200)
    seconds, policy = measure_time(partial(eh.fit_policy, scores, y, sensitive_features=groups))
    quality = f"gap {compute_gap(policy.predict(scores, sensitive_features=groups), groups):.3f}"
    report_time_ratio("Fit, 100,000 rows, 200 groups", "10 groups", seconds, ten_group_seconds, 20, quality)


def benchmark_group_scaling():
    limits = {
        "parity": {},
        "a ratio": {"min_ratio": 0.8},
        "equalized odds": {"constraints": "equalized_odds"},
    }
    for name, options in limits.items():
        times = {}
        for group_count in (2, 20, 200):
            scores, y, groups = simulate_rows(200_000, group_count)
            times[group_count] = measure_time(
                partial(eh.fit_policy, scores, y, sensitive_features=groups, **options), 3
            )[0]
        for group_count in (20, 200):
            job = f"Fit {name}, 200,000 rows, {group_count} groups"
            report_time_ratio(
                job, f"{group_count // 10} groups", times[group_count], times[group_count // 10], 12
            )


def benchmark_many_attributes():
    """Time three tables, since an integer program's solve time varies widely between instances."""
    rng, total_seconds, accuracies = np.random.default_rng(11), 0.0, []
    for _ in range(3):
        groups = rng.integers(2, size=(8, 20_000))
        scores = 1 / (1 + np.exp(-rng.normal(rng.uniform(-0.8, 0.8, 8) @ (groups - 0.5) - 0.3, 1.5)))
        y = rng.random(20_000) < scores
        attributes = {f"a{index}": group for index, group in enumerate(groups)}
        seconds, policy = measure_time(partial(eh.fit_policy, scores, y, sensitive_features=attributes), 2)
        total_seconds += seconds
        accuracies.append(policy.summary["after"]["accuracy"])
    solve_program = partial(
        linprog, -rng.random(1000), rng.random((300, 1000)), np.full(300, 100), bounds=(0, 1)
    )
    report_time_ratio(
        "Fit 3 tables of 20,000 rows, 8 binary attributes",
        "a linear program",
        total_seconds,
        measure_time(solve_program)[0],
        80,
        f"accuracy {np.mean(accuracies):.4f}",
    )


def benchmark_theta():
    def fit_theta(scores, y, groups):
        return eh.fit_policy(scores, y, sensitive_features=groups, method="reject_option", deprived=0)

    scores, y, groups = simulate_rows(10_000, 2)
    seconds, policy = measure_time(partial(fit_theta, scores, y, groups), 15)
    peer_seconds, decisions = measure_time(partial(peers.predict_with_aif360, scores, y, groups == 0, GAP), 1)
    gap = compute_gap(policy.predict(scores, sensitive_features=groups), groups)
    quality = f"gap {gap:.3f} against {compute_gap(decisions, groups):.3f}"
    report_speedup(
        "Fit theta, 10,000 rows", "AIF360", seconds, peer_seconds, 1000, quality, is_quality_met=gap <= GAP
    )
    scores, y, groups = simulate_rows(1_000_000, 2)
    seconds = measure_time(partial(fit_theta, scores, y, groups), 15)[0]
    sort_seconds = measure_time(partial(np.sort, scores), 15)[0]
    report_time_ratio("Fit theta, 1,000,000 rows", "`np.sort`", seconds, sort_seconds, 10)


def benchmark_predict_and_audit():
    scores, y, groups = simulate_rows(1_000_000, 2)
    policy = eh.fit_policy(scores, y, sensitive_features=groups)
    seconds, decisions = measure_time(partial(policy.predict, scores, sensitive_features=groups), 15)
    peer_seconds, _ = measure_time(
        partial(peers.fit_fairlearn(scores[:50_000], y[:50_000], groups[:50_000], GAP), scores, groups)
    )
    quality = f"gap {compute_gap(decisions, groups):.3f}"
    report_speedup(
        "Predict, 1,000,000 rows",
        "Fairlearn",
        seconds,
        peer_seconds,
        5,
        quality,
        is_quality_met=compute_gap(decisions, groups) <= GAP,
    )

    rates = {
        name: getattr(metrics, name)
        for name in ("selection_rate", "true_positive_rate", "false_positive_rate")
    }
    seconds, report = measure_time(
        lambda: eh.audit(decisions, sensitive_features=groups, y_true=y).to_dict(), 15
    )
    peer_seconds, frame = measure_time(
        lambda: metrics.MetricFrame(metrics=rates, y_true=y, y_pred=decisions, sensitive_features=groups), 1
    )
    group_rates = [
        [group[name]["value"] for name in rates] for group in report["attributes"]["group"]["groups"].values()
    ]
    is_equal = np.allclose(group_rates, frame.by_group)
    report_speedup(
        "Audit, 1,000,000 rows",
        "`MetricFrame`, no intervals",
        seconds,
        peer_seconds,
        200,
        "same rates",
        is_quality_met=is_equal,
    )


def main():
    print_comparison_header()
    benchmark_fit(1_000_000, 2, 10)
    benchmark_fit(10_000, 2, 2.5)
    benchmark_many_groups(benchmark_fit(100_000, 10, 5))
    benchmark_group_scaling()
    benchmark_many_attributes()
    benchmark_theta()
    benchmark_predict_and_audit()


if __name__ == "__main__":
    main()
