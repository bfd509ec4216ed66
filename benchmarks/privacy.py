"""Time randomization, classification and reconstruction against the standard alternatives."""

import numpy as np
from multi_freq_ldpy.pure_frequency_oracles.GRR import GRR_Client
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.timing import (
    measure_time,
    print_comparison_header,
    report_speedup,
    report_time_ratio,
)
from evenhand import GlobalDecisionClassifier
from evenhand.privacy import RandomizedResponse, Scheme, reconstruct
from experiments.privacy_domain import (
    SIZES,
    classify_records,
    draw_records,
    make_joint_prior,
    make_paper_scheme,
)

ROW_COUNT = 1_000_000


def benchmark_randomization(rng):
    mechanism, values = RandomizedResponse(range(6), epsilon=1.0), rng.integers(0, 6, ROW_COUNT)
    value_list = values.tolist()
    seconds, reports = measure_time(lambda: mechanism.randomize(values))
    peer_seconds, peer_result = measure_time(lambda: [GRR_Client(value, 6, 1.0) for value in value_list])
    truthful_rate, peer_truthful_rate = np.mean(reports == values), np.mean(peer_result == values)
    quality = f"truthful rate {truthful_rate:.3f} against {peer_truthful_rate:.3f}"
    report_speedup(
        "Randomize, 1,000,000 values",
        "multi-freq-ldpy",
        seconds,
        peer_seconds,
        5,
        quality,
        is_quality_met=abs(truthful_rate - peer_truthful_rate) < 0.004,
    )


def benchmark_classification(scheme, records, reports):
    domain, classes = np.indices(SIZES).reshape(len(SIZES), -1).T, classify_records(records)
    sigmas = np.array([mechanism.sigma for mechanism in scheme.values()])
    neighbor_model = KNeighborsClassifier(1).fit(domain / sigmas, classify_records(domain))
    scaled = reports / sigmas
    peer_seconds, peer_result = measure_time(lambda: neighbor_model.predict(scaled))
    for decision, target, target_with_fit in (("posterior", 3, 4), ("nearest", 10, None)):
        model = GlobalDecisionClassifier(scheme, classify_records, decision=decision)
        fit_seconds = measure_time(lambda model=model: model.fit(reports))[0]
        seconds, predicted = measure_time(lambda model=model: model.predict(reports))
        accuracy, peer_accuracy = np.mean(predicted == classes), np.mean(peer_result == classes)
        quality = f"accuracy {accuracy:.3f} against {peer_accuracy:.3f}"
        is_quality_met = accuracy >= peer_accuracy
        job = f"Global-Decision, {decision}, 1,000,000 records"
        report_speedup(
            job, "scikit-learn 1-NN", seconds, peer_seconds, target, quality, is_quality_met=is_quality_met
        )
        report_speedup(
            "The same, including the fit",
            "scikit-learn 1-NN",
            fit_seconds + seconds,
            peer_seconds,
            target_with_fit,
        )


def benchmark_reconstruction(mechanism, reports):
    likelihood = np.exp(-0.5 * ((reports[:, None] - np.array(mechanism.values)) / mechanism.sigma) ** 2)

    def run_em():
        proportions = np.full(likelihood.shape[1], 1 / likelihood.shape[1])
        for _ in range(200):
            proportions = proportions * ((1 / (likelihood @ proportions)) @ likelihood) / ROW_COUNT
        return proportions

    def reconstruct_with_intervals():
        result = reconstruct(reports, mechanism)
        return result, result.low

    (seconds, (result, _)) = measure_time(reconstruct_with_intervals)
    (peer_seconds, peer_result) = measure_time(run_em, repeats=1)
    gain = np.log(likelihood @ result.probabilities).sum() - np.log(likelihood @ peer_result).sum()
    quality = f"log-likelihood higher by {gain:.1f}"
    report_speedup(
        "Reconstruct, 1,000,000 reports",
        "200 EM steps",
        seconds,
        peer_seconds,
        50,
        quality,
        is_quality_met=result.converged and gain > -1e-3,
    )


def benchmark_joint_reconstruction(rng):
    shape, mechanism = (10,) * 5, RandomizedResponse(range(10), epsilon=2.0)
    truth = rng.dirichlet(np.full(10**5, 0.01)).reshape(shape)
    scheme = Scheme({f"x{axis}": mechanism for axis in range(len(shape))})
    reports = scheme.randomize(draw_records(truth, 200_000, rng), rng=rng)
    report_counts = np.bincount(np.ravel_multi_index(reports.T, shape), minlength=truth.size).reshape(shape)

    def apply_transition(table, proportions):
        for _ in shape:
            proportions = np.tensordot(proportions, table, (0, 0))
        return proportions

    def run_em():
        proportions = np.full(shape, 1 / truth.size)
        for _ in range(1000):
            ratios = report_counts / len(reports) / apply_transition(mechanism.table, proportions)
            proportions = np.maximum(proportions * apply_transition(mechanism.table.T, ratios), 1e-100)

    seconds, result = measure_time(lambda: reconstruct(reports, scheme), repeats=3)
    strict = reconstruct(reports, scheme, tolerance=1e-9)
    distance, strict_distance = (
        np.abs(estimate.probabilities - truth).sum() / 2 for estimate in (result, strict)
    )
    report_time_ratio(
        "Reconstruct 5 columns of 10 values, 200,000 reports",
        "1,000 EM steps",
        seconds,
        measure_time(run_em, repeats=3)[0],
        2.6,
        f"total variation distance {distance:.4f} against {strict_distance:.4f}",
    )


def main():
    rng, joint = np.random.default_rng(0), make_joint_prior("c")
    print_comparison_header()
    benchmark_randomization(rng)
    scheme, records = make_paper_scheme(joint, "Gaussian", 10), draw_records(joint, ROW_COUNT, rng)
    benchmark_classification(scheme, records, np.ascontiguousarray(scheme.randomize(records, rng=rng)))
    skewed = make_joint_prior("b")
    noise = make_paper_scheme(skewed, "Gaussian", 0)["A5"]
    benchmark_reconstruction(noise, noise.randomize(draw_records(skewed, ROW_COUNT, rng)[:, 4], rng=rng))
    benchmark_joint_reconstruction(rng)


if __name__ == "__main__":
    main()
