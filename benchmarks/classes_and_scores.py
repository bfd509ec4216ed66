"""Time the repair of classes against a linear program, and that of a score against EquiPy, on GSS."""

import warnings

import numpy as np
import pandas as pd
from equipy.fairness import FairWasserstein

import evenhand as eh
from benchmarks.timing import measure_time, print_comparison_header, report_speedup
from experiments.classes_and_scores import LIMIT, compute_max_gap, compute_performance, load_population
from experiments.linear_programs import maximize_expected_accuracy


def benchmark_classes(row_count=4_000):
    population = load_population()
    indices = np.random.default_rng(0).integers(len(population.score), size=row_count)
    probabilities, sex = population.probabilities[indices], population.groups["sex"][indices]
    peer_seconds, optimum = measure_time(lambda: maximize_expected_accuracy(probabilities, [sex], LIMIT))

    for job, confidence in (("no margin", None), ("certified", 0.95)):
        options = {"method": "offsets", "sensitive_features": sex, "max_gap": LIMIT, "confidence": confidence}
        seconds, policy = measure_time(lambda options=options: eh.fit_policy(probabilities, **options), 15)
        predictions = policy.predict(probabilities, sensitive_features=sex)
        expected = probabilities[np.arange(row_count), predictions].mean()
        quality = f"expected accuracy {expected:.4f} and {optimum:.4f}"
        is_quality_met = policy.certified if confidence else expected > optimum - 0.001
        report_speedup(
            f"Five classes, {row_count:,} rows, {job}",
            "Linear program",
            seconds,
            peer_seconds,
            10,
            quality,
            is_quality_met=is_quality_met,
        )


def benchmark_score(row_count=10_000):
    population = load_population()
    indices = np.random.default_rng(0).integers(len(population.score), size=row_count)
    scores, sex = population.score, population.groups["sex"]
    frame = pd.DataFrame({"sex": sex})
    sample = scores[indices]
    sample_sex = sex[indices]
    sample_frame = frame.iloc[indices].reset_index(drop=True)

    def run_evenhand():
        policy = eh.fit_policy(sample, method="quantiles", sensitive_features=sample_sex, max_gap=LIMIT)
        return policy.predict(scores, sensitive_features=sex)

    def run_equipy():
        calibrator = FairWasserstein()
        calibrator.fit(sample, sample_frame)
        return calibrator.transform(scores, frame)

    (seconds, repaired_scores) = measure_time(run_evenhand, 15)
    (peer_seconds, peer_scores) = measure_time(run_equipy, 15)
    gaps = f"{compute_max_gap(repaired_scores, sex):.3f} and {compute_max_gap(peer_scores, sex):.3f}"
    errors = f"{compute_performance(repaired_scores):.4f} and {compute_performance(peer_scores):.4f}"
    quality = f"squared error {errors}; gap {gaps}"
    job = f"A score: fit on {row_count:,} rows, apply to {len(scores):,}"
    report_speedup(
        job,
        "EquiPy",
        seconds,
        peer_seconds,
        3,
        quality,
        is_quality_met=compute_performance(repaired_scores) <= compute_performance(peer_scores),
    )


if __name__ == "__main__":
    warnings.filterwarnings("ignore", module="equipy")
    print_comparison_header()
    benchmark_classes()
    benchmark_score()
