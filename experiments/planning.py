"""Compare the sample sizes of `plan` with those found by simulation, with Adult as the population."""

import numpy as np

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from experiments.populations import ADULT_FEATURES, Trials, load_adult

POPULATION = load_adult()
PROPORTIONS = POPULATION["sex"].value_counts(normalize=True).sort("sex")["proportion"].to_list()


def measure_half_width(row_count, epsilon, audit_count=200):
    """Return the mean half-width of the audit's confidence interval for the gap."""
    rng, widths = np.random.default_rng(0), []
    scheme = epsilon and {"sex": RandomizedResponse(["Female", "Male"], epsilon)}
    for _ in range(audit_count):
        sample = POPULATION["sex", "score"][rng.integers(len(POPULATION), size=row_count)]
        sex = scheme["sex"].randomize(sample["sex"], rng=rng) if scheme else sample["sex"]
        report = eh.audit(sample["score"] >= 0.5, sensitive_features={"sex": sex}, scheme=scheme).to_dict()
        gap = report["attributes"]["sex"]["gaps"]["selection_rate"]
        widths.append((gap["high"] - gap["low"]) / 2)
    return np.mean(widths)


def find_min_rows(is_sufficient, planned):
    """Bisect between `planned / 4` and `planned * 4` for the smallest sufficient row count."""
    low, high = planned / 4, planned * 4
    while high > 1.03 * low:
        middle = (low * high) ** 0.5
        low, high = (low, middle) if is_sufficient(round(middle)) else (middle, high)
    return round(high)


def main():
    print("| Goal | Epsilon | Planned rows | Simulated | Difference |\n|---|--:|--:|--:|--:|")

    def print_comparison(goal, epsilon, planned, is_sufficient):
        simulated = find_min_rows(is_sufficient, planned)
        cells = f"{planned:,} | {simulated:,} | {planned / simulated - 1:+.0%}"
        print(f"| {goal} | {epsilon or 'true sex'} | {cells} |", flush=True)

    for epsilon in (None, 2, 1):
        planned = eh.plan(
            precision=0.02, shares=PROPORTIONS, selection_rate=[0.083, 0.259], epsilon=epsilon
        ).rows
        print_comparison(
            "Measure to within 0.02",
            epsilon,
            planned,
            lambda row_count, e=epsilon: measure_half_width(row_count, e) <= 0.02,
        )
    for epsilon in (None, 2, 1):
        options = {"max_gap": 0.05} | ({"features": ADULT_FEATURES} if epsilon else {})

        def is_certifiable(row_count, options=options, epsilon=epsilon):
            return Trials(POPULATION, ["sex"], row_count, options, epsilon).run_fits(100)["certified"] >= 0.9

        planned = eh.plan(max_gap=0.05, shares=PROPORTIONS, selection_rate=0.16, epsilon=epsilon).rows
        print_comparison("Certify 0.05 in 90% of fits", epsilon, planned, is_certifiable)


if __name__ == "__main__":
    main()
