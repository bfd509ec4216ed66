"""Measure how often a certified policy violates its limit in the population, for docs/simulations.md.

Usage: python -m experiments.certificate [FITS] [SUBSTRING OF A SETTING'S NAME]
"""

import sys
from functools import cache

from experiments.populations import ADULT_FEATURES, Trials, add_votes, load_adult, simulate_population

PARITY = "demographic_parity"
TPR = "true_positive_rate_parity"
FPR = "false_positive_rate_parity"
ODDS = "equalized_odds"
get_population = cache(simulate_population)


def iter_settings():
    """Yield each setting's name and trials. Its limit is binding, and certifiable in most samples."""

    def make_trials(row_count, groups=(2,), tied=False, epsilon=None, **options):
        return Trials(
            get_population(groups, tied=tied),
            [f"a{i}" for i in range(len(groups))],
            row_count,
            options,
            epsilon,
        )

    for row_count, gap, extra_gap, ratio in (
        (500, 0.15, 0.04, 0.6),
        (4_000, 0.07, 0, 0.8),
        (100_000, 0.02, 0, 0.95),
    ):
        for name, constraints in (("parity", PARITY), ("true positives", TPR), ("false positives", FPR)):
            yield (
                f"2 groups, {name}",
                make_trials(
                    row_count, constraints=constraints, max_gap=gap + extra_gap * (constraints == TPR)
                ),
            )
        yield (
            "2 groups, equalized odds",
            make_trials(row_count, constraints=ODDS, max_gap=gap + extra_gap + 0.02),
        )
        yield "2 groups, parity", make_trials(row_count, min_ratio=ratio)
        yield "2 groups, true positives", make_trials(row_count, constraints=TPR, min_ratio=max(ratio, 0.75))
        yield "tied scores, parity", make_trials(row_count, tied=True, max_gap=gap + 0.01)
        yield "survey weights, parity", make_trials(row_count, max_gap=gap + 0.02, sample_weight="weight")
        yield "reject option", make_trials(row_count, max_gap=gap, method="reject_option", deprived=1)
    yield "2 groups, false positives", make_trials(20_000, constraints=FPR, min_ratio=0.7)
    yield (
        "survey weights, true positives",
        make_trials(4_000, constraints=TPR, max_gap=0.12, sample_weight="weight"),
    )
    yield "tied scores, true positives", make_trials(4_000, tied=True, constraints=TPR, max_gap=0.1)
    yield "lottery, equalized odds", make_trials(4_000, constraints=ODDS, max_gap=0.08, lottery=True)
    for row_count, gap in ((4_000, 0.15), (100_000, 0.04)):
        yield "8 groups, parity", make_trials(row_count, (8,), max_gap=gap)
        yield (
            "8 groups, true positives",
            make_trials(row_count, (8,), constraints=TPR, max_gap=round(1.7 * gap, 2)),
        )
        yield "two attributes, parity", make_trials(row_count, (2, 4), max_gap=round(gap * 2 / 3, 2))
        yield (
            "two attributes, true positives",
            make_trials(row_count, (2, 4), constraints=TPR, max_gap=round(gap * 0.8, 2)),
        )
    yield "8 groups, parity", make_trials(100_000, (8,), min_ratio=0.85)
    yield "8 groups, false positives", make_trials(100_000, (8,), constraints=FPR, max_gap=0.04)
    yield "8 groups, equalized odds", make_trials(100_000, (8,), constraints=ODDS, max_gap=0.06)
    yield "scorecard, parity", make_trials(4_000, max_gap=0.08, features=["proxy0"])
    yield (
        "scorecard, equalized odds",
        make_trials(20_000, constraints=ODDS, max_gap=0.06, features=["proxy0"]),
    )
    yield (
        "scorecard at epsilon 2, 4 groups",
        make_trials(40_000, (4,), epsilon=2, max_gap=0.1, features=["proxy0"]),
    )
    yield (
        "scorecard at epsilon 1, true positives",
        make_trials(40_000, epsilon=1, constraints=TPR, max_gap=0.08, features=["proxy0"]),
    )
    yield "Adult, parity", Trials(load_adult(), ["sex"], 4_000, {"max_gap": 0.05})
    yield (
        "Adult, `confidence=None`",
        Trials(load_adult(), ["sex"], 4_000, {"max_gap": 0.05, "confidence": None}),
    )
    yield (
        "Adult, scorecard at epsilon 1",
        Trials(load_adult(), ["sex"], 48_842, {"max_gap": 0.05, "features": ADULT_FEATURES}, 1),
    )
    votes, options = [f"v{k}" for k in range(5)], {"max_gap": 0.08, "method": "ensemble", "deprived": 1}
    yield (
        "ensemble of up to 5",
        Trials(add_votes(simulate_population()), ["a0"], 4_000, options, scores=votes),
    )
    for row_count, gap in ((4_000, 0.11), (100_000, 0.02)):
        yield (
            "2 groups, predictive parity",
            make_trials(row_count, constraints="predictive_parity", max_gap=gap),
        )
    yield (
        "4 groups, predictive parity",
        make_trials(100_000, (4,), constraints="predictive_parity", max_gap=0.04),
    )


def main(fit_count="400", name_filter=""):
    print(
        "| Setting | Limit | Rows | Certified | False certificate | Violation | Accuracy "
        "|\n|---|---|--:|--:|--:|--:|--:|"
    )
    for seed, (name, trials) in enumerate(iter_settings()):
        if name_filter in name:
            options = trials.options
            limit = (
                f"gap {options['max_gap']:.2f}" if "max_gap" in options else f"ratio {options['min_ratio']}"
            )
            *rates, accuracy = trials.run_fits(int(fit_count), seed).values()
            cells = [
                name,
                limit,
                f"{trials.row_count:,}",
                *(f"{rate:.1%}" for rate in rates),
                f"{accuracy:.4f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
