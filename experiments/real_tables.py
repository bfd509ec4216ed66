"""Evaluate certificates and intervals on tables with missing outcomes, repeated people and small groups.

Usage: python -m experiments.real_tables [FITS] [SUBSTRING OF A SETTING'S NAME]
"""

import sys

import numpy as np
import polars as pl

import evenhand as eh
from experiments.populations import Trials, load_acs, load_adult

ERROR_RATES = ("true_positive_rate", "false_positive_rate", "precision", "accuracy")


def make_outcome_mask(is_missing):
    """Return a `Trials.transform_sample` that sets outcomes to null where `is_missing(sample, rng)`."""

    def transform_sample(sample, rng):
        is_masked = pl.Series(np.asarray(is_missing(sample, rng)))
        return sample.with_columns(label=pl.when(~is_masked).then("label"))

    return transform_sample


def draw_bernoulli(probability, sample, rng):
    return pl.Series(rng.random(len(sample)) < probability)


def make_row_repeater(repeat_count):
    """Return a `Trials.transform_sample` that repeats each row, with an id in the column `person`."""
    return lambda sample, rng: pl.concat([sample.with_row_index("person")] * repeat_count)


mask_declined_outcomes = make_outcome_mask(lambda sample, rng: sample["score"] < 0.35)
mask_95_percent_of_outcomes = make_outcome_mask(
    lambda sample, rng: rng.permutation(len(sample)) >= len(sample) // 20
)

MISSINGNESS_PATTERNS = {
    "under a score of 0.35": mask_declined_outcomes,
    "a third, at random": make_outcome_mask(lambda sample, rng: draw_bernoulli(1 / 3, sample, rng)),
    "half of the negative outcomes": make_outcome_mask(
        lambda sample, rng: (sample["label"] == 0) & draw_bernoulli(0.5, sample, rng)
    ),
    "women's positive outcomes, when declined": make_outcome_mask(
        lambda sample, rng: (sample["label"] == 1) & (sample["sex"] == "Female") & (sample["score"] < 0.5)
    ),
    "every misclassified row": make_outcome_mask(
        lambda sample, rng: (sample["score"] >= 0.5) != (sample["label"] == 1)
    ),
}


def iter_settings():
    population, gap = load_adult(), {"max_gap": 0.05}

    def make_trials(row_count, options=gap, **trial_options):
        return Trials(population, ["sex"], row_count, options, **trial_options)

    yield "Adult, all outcomes", make_trials(20_000)
    yield (
        "Adult, no outcome under a score of 0.35",
        make_trials(20_000, transform_sample=mask_declined_outcomes),
    )
    yield "Adult, labeled rows only", make_trials(2_000)
    yield (
        "Adult, 2,000 labeled and 38,000 unlabeled",
        make_trials(40_000, transform_sample=mask_95_percent_of_outcomes),
    )
    mask_few_positives = make_outcome_mask(
        lambda sample, rng: (sample["label"] == 1) & draw_bernoulli(0.01, sample, rng)
    )
    equal_opportunity = {"max_gap": 0.1, "constraints": "true_positive_rate_parity"}
    yield (
        "Adult, equal opportunity, 1% of positives missing",
        make_trials(20_000, equal_opportunity, transform_sample=mask_few_positives),
    )
    yield "Adult, a fixed 20% selected", make_trials(20_000, gap | {"selection_rate": 0.2})
    for repeat_count in (3, 10):
        transform_sample = make_row_repeater(repeat_count)
        yield (
            f"Adult, each person {repeat_count} times, no id",
            make_trials(4_000, transform_sample=transform_sample),
        )
        yield (
            f"Adult, each person {repeat_count} times",
            make_trials(4_000, gap | {"person": "person"}, transform_sample=transform_sample),
        )
    ratio_options = {"min_ratio": 0.8, "reference": 0}
    yield "ACS, nine races, 0.8 of the largest", Trials(load_acs(), ["RAC1P"], 150_000, ratio_options)


def measure_coverage(population, transform_sample, row_count, audit_count, seed=0):
    """Return the coverage of each error rate's interval, as the minimum over the two sexes."""
    rng, options = np.random.default_rng(seed), {"sensitive_features": "sex", "threshold": 0.5}

    def audit_groups(frame):
        report = eh.audit("score", y_true="label", data=frame, **options).to_dict()
        return [report["attributes"]["sex"]["groups"][sex] for sex in ("Female", "Male")]

    truth, covered = audit_groups(population), []
    for _ in range(audit_count):
        estimates = audit_groups(
            transform_sample(population[rng.integers(len(population), size=row_count)], rng)
        )
        covered.append(
            [
                [
                    group[name]["low"] <= true_group[name]["value"] <= group[name]["high"]
                    for name in ERROR_RATES
                ]
                for group, true_group in zip(estimates, truth, strict=True)
            ]
        )
    return dict(zip(ERROR_RATES, np.mean(covered, axis=0).min(axis=0), strict=True))


def main(fit_count="400", name_filter=""):
    print("| Setting | People | Certified | False certificate | Accuracy |\n|---|--:|--:|--:|--:|")
    for seed, (name, trials) in enumerate(iter_settings()):
        if name_filter in name:
            result = trials.run_fits(int(fit_count), seed)
            rates = f"{result['certified']:.1%} | {result['false certificate']:.1%}"
            print(f"| {name} | {trials.row_count:,} | {rates} | {result['accuracy']:.4f} |", flush=True)

    print(f"\n| Outcomes missing | {' | '.join(ERROR_RATES)} |\n|---{'|--:' * len(ERROR_RATES)}|")
    for name, transform_sample in MISSINGNESS_PATTERNS.items():
        if name_filter in name:
            rates = measure_coverage(load_adult(), transform_sample, 20_000, int(fit_count)).values()
            print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
