"""Measure the coverage of the 95% confidence intervals of `reconstruct`."""

import numpy as np

from evenhand.privacy import GaussianNoise, LaplaceNoise, RandomizedResponse, UniformNoise, reconstruct

MECHANISMS = {
    "Randomized response, epsilon 1": RandomizedResponse(range(6), epsilon=1),
    "Laplace, epsilon 2": LaplaceNoise(range(6), epsilon=2),
    "Uniform, -2 to 2": UniformNoise(range(6), low=-2, high=2),
    "Gaussian, epsilon 1": GaussianNoise(range(6), epsilon=1),
}
DISTRIBUTIONS = {"halving": 0.5 ** np.arange(6) * 32 / 63, "two values": np.array([0.5, 0, 0, 0.5, 0, 0])}


def measure_coverage(mechanism, truth, row_count, trial_count):
    """Return each value's coverage, and the intervals' mean width."""
    rng, is_covered, widths = np.random.default_rng(0), [], []
    for _ in range(trial_count):
        result = reconstruct(
            mechanism.randomize(rng.choice(mechanism.values, row_count, p=truth), rng=rng), mechanism
        )
        is_covered.append((result.low <= truth) & (truth <= result.high))
        widths.append(result.high - result.low)
    return np.mean(is_covered, axis=0), np.mean(widths)


def main():
    cases = [(name, row_count) for name in DISTRIBUTIONS for row_count in (100, 10_000)]
    print(
        "Minimum coverage (mean width) |", " | ".join(f"{name}, {row_count:,}" for name, row_count in cases)
    )
    for label, mechanism in MECHANISMS.items():
        results = (
            measure_coverage(mechanism, DISTRIBUTIONS[name], row_count, 1_000) for name, row_count in cases
        )
        print(
            f"| {label} |",
            " | ".join(f"{coverage.min():.1%} ({width:.2f})" for coverage, width in results),
            "|",
        )


if __name__ == "__main__":
    main()
