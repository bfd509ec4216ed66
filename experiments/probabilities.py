"""Evaluate audits and scorecards from group probabilities, on simulated lenders with known true groups.

Run with `python -m experiments.probabilities [TRIALS]`.
"""

import sys
from dataclasses import dataclass

import numpy as np
import polars as pl

import evenhand as eh
from experiments.datasets import DATA

GROUPS = ["White", "Black", "Hispanic", "Other"]
PROPORTIONS = np.array([0.6, 0.15, 0.17, 0.08])
DISADVANTAGE = np.array([0.0, 1.0, 0.6, 0.1])
COLUMNS = {"race": {group: f"p_{group}" for group in GROUPS}}
FEATURES = ["income", "debt", "savings"]


@dataclass(frozen=True)
class Lender:
    """A simulated lender.

    `group_weights` is each feature's dependence on the true group, as opposed to the probabilities. If all
    are 1, the linear estimate is unbiased; if all are 0, the weighted estimate is; otherwise the true value
    is between them. The true odds are the reported odds raised to `calibration_exponent` and multiplied by
    `odds_multipliers`, so the defaults give calibrated probabilities.
    """

    group_weights: tuple[float, float, float]
    odds_multipliers: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)
    calibration_exponent: float = 1.0
    concentration: float = 0.6

    def simulate_population(self, rng, size=400_000):
        # An estimate from the probabilities needs `1 + concentration` times as many rows as true groups.
        reported_probabilities = rng.dirichlet(PROPORTIONS * self.concentration, size)
        true_probabilities = reported_probabilities**self.calibration_exponent * self.odds_multipliers
        true_probabilities /= true_probabilities.sum(axis=1, keepdims=True)
        group = (rng.random(size)[:, None] > true_probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)
        group_effect, proxy_effect = DISADVANTAGE[group], reported_probabilities @ DISADVANTAGE
        features = {
            name: rng.normal(size=size) - 1.3 * (weight * group_effect + (1 - weight) * proxy_effect)
            for name, weight in zip(FEATURES, self.group_weights, strict=True)
        }
        latent = rng.normal(size=size)
        log_odds = 0.5 + 1.5 * latent + 0.5 * features["income"] + 0.3 * features["debt"]
        score = 1 / (1 + np.exp(-log_odds))
        return pl.DataFrame(
            {
                **dict(zip(COLUMNS["race"].values(), reported_probabilities.T, strict=True)),
                **features,
                "race": np.array(GROUPS)[group],
                "sex": rng.choice(["F", "M"], size),
                "tier": np.digitize(features["savings"], [-0.8, 0.3]),
                "branch": np.digitize(proxy_effect + rng.normal(0, 0.3, size), [0.1, 0.5]),
                "score": score,
                "approved": score >= 0.5,
                "repaid": rng.random(size) < score,
                "price": 3 + np.exp(0.5 - 0.4 * features["income"] + 0.4 * rng.normal(size=size)),
            }
        )


LENDERS = {
    "group effect only": Lender((1, 1, 1)),
    "proxy effect only": Lender((0, 0, 0)),
    "both effects": Lender((0.5, 0.5, 0.5)),
}
MISCALIBRATED = Lender((1, 1, 1), odds_multipliers=(1, 2, 0.5, 1), calibration_exponent=0.25)
# The score depends on the true group, and `savings` on the probabilities. A scorecard that uses only
# `savings` can bias both the linear and the weighted estimate of the gap toward 0.
OFFSETTING = Lender((1, 1, 0))


def draw_sample(population, row_count, rng, known_fraction=None):
    """Draw `row_count` rows with replacement, of which `known_fraction` keep their true group."""
    sample = population[rng.integers(len(population), size=row_count)]
    if known_fraction is None:
        return sample.drop("race")
    return sample.with_columns(race=pl.when(pl.Series(rng.random(row_count) < known_fraction)).then("race"))


def build_arguments(rows):
    return {"data": rows, "group_probabilities": COLUMNS, "sensitive_features": ["race"] * ("race" in rows)}


def compute_group_means(frame, column, strata=None):
    """Return the mean of `column` by true group, standardized to the pooled distribution of `strata`."""
    if strata is None:
        return dict(frame.group_by("race").agg(pl.col(column).mean()).iter_rows())
    weighted_means = [
        (len(stratum) / len(frame), compute_group_means(stratum, column))
        for stratum in frame.partition_by(strata)
    ]
    return {
        group: sum(weight * stratum_means[group] for weight, stratum_means in weighted_means)
        for group in GROUPS
    }


def compute_estimates(rows):
    """Return the estimates whose coverage is measured."""
    arguments = build_arguments(rows) | {"reference": "White", "control_features": "tier"}
    decisions = eh.audit("approved", y_true="repaid", **arguments).to_dict()["attributes"]["race"]
    prices = eh.audit("price", kind="amount", **arguments).to_dict()["attributes"]["race"]
    approved_arguments = arguments | {"data": rows.with_columns(price=pl.when("approved").then("price"))}
    approved_prices = eh.audit("price", kind="amount", **approved_arguments).to_dict()["attributes"]["race"]
    by_branch = eh.audit("approved", **arguments | {"control_features": "branch"}).to_dict()["attributes"][
        "race"
    ]
    black = decisions["groups"]["Black"]
    return {
        "rate": black["selection_rate"],
        "ratio": black["impact_ratio"],
        "gap": decisions["gaps"]["selection_rate"],
        "error rate": black["true_positive_rate"],
        "ratio in tiers": decisions["within_strata"]["groups"]["Black"]["impact_ratio"],
        "ratio in branches": by_branch["within_strata"]["groups"]["Black"]["impact_ratio"],
        "price if approved": approved_prices["groups"]["Black"]["difference"],
        "price": prices["groups"]["Black"]["difference"],
        "price in tiers": prices["within_strata"]["groups"]["Black"]["difference"],
    }


def compute_true_values(population):
    rates = compute_group_means(population, "approved")
    standardized_rates = compute_group_means(population, "approved", "tier")
    prices = compute_group_means(population, "price")
    standardized_prices = compute_group_means(population, "price", "tier")
    by_branch = compute_group_means(population, "approved", "branch")
    approved_prices = compute_group_means(population.filter("approved"), "price")
    return {
        "rate": rates["Black"],
        "ratio": rates["Black"] / rates["White"],
        "gap": np.ptp(list(rates.values())),
        "error rate": compute_group_means(population.filter("repaid"), "approved")["Black"],
        "ratio in tiers": standardized_rates["Black"] / standardized_rates["White"],
        "ratio in branches": by_branch["Black"] / by_branch["White"],
        "price if approved": approved_prices["Black"] - approved_prices["White"],
        "price": prices["Black"] - prices["White"],
        "price in tiers": standardized_prices["Black"] - standardized_prices["White"],
    }


def is_covered(estimate, truth):
    """Return whether the interval contains `truth`. A bound of None is infinite."""
    low, high = estimate["low"], estimate["high"]
    return (low is None or low <= truth) and (high is None or truth <= high)


def measure_coverage(population, row_count, trial_count, rng, known_fraction=None):
    """Return the coverage of each statistic, and the fraction of all estimates that have a value."""
    truth = compute_true_values(population)
    results = [
        compute_estimates(draw_sample(population, row_count, rng, known_fraction)) for _ in range(trial_count)
    ]
    covered = {
        name: np.mean([is_covered(estimates[name], truth[name]) for estimates in results]) for name in truth
    }
    return covered, np.mean(
        [estimate["value"] is not None for estimates in results for estimate in estimates.values()]
    )


def measure_width_ratio(population, row_count, trial_count, rng, known_fraction):
    """Return the mean interval width of Black's impact ratio, relative to that from known groups only."""

    def compute_width(**arguments):
        table = eh.audit("approved", reference="White", **arguments).to_dict()["attributes"]["race"]
        ratio = table["groups"]["Black"]["impact_ratio"]
        return ratio["high"] - ratio["low"]

    samples = [draw_sample(population, row_count, rng, known_fraction) for _ in range(trial_count)]
    corrected = np.mean([compute_width(**build_arguments(sample)) for sample in samples])
    return corrected / np.mean([compute_width(data=sample, sensitive_features="race") for sample in samples])


def evaluate_scorecards(
    population, row_count, trial_count, rng, known_fraction=None, features=FEATURES, **limit
):
    """Return the rates of certification and of false certificates by true group, and the mean accuracy."""
    results = []
    for _ in range(trial_count):
        arguments = build_arguments(draw_sample(population, row_count, rng, known_fraction))
        policy = eh.fit_policy("score", "repaid", features=features, **arguments, **limit)
        selected = policy.predict(population["score"], features=population[features])
        rates = list(compute_group_means(population.with_columns(selected=selected), "selected").values())
        is_violated = np.ptp(rates) > limit.get("max_gap", 1) or min(rates) / max(rates) < limit.get(
            "min_ratio", 0
        )
        results.append(
            [
                policy.certified,
                policy.certified and is_violated,
                np.mean(selected == population["repaid"].to_numpy()),
            ]
        )
    return np.mean(results, axis=0)


def measure_compas_coverage(known_fraction, trial_count, rng):
    """Return the coverage of the differences from White, with a random `known_fraction` of true groups."""
    frame = pl.read_csv(DATA / "compas" / "compas_surname_probabilities.csv")
    columns = {"race": {group.lower(): f"p_{group.lower()}" for group in GROUPS}}
    rates, covered = compute_group_means(frame, "high_risk"), []
    for _ in range(trial_count):
        rows = frame.with_columns(
            race=pl.when(pl.Series(rng.random(len(frame)) < known_fraction)).then("race")
        )
        report = eh.audit(
            "high_risk",
            kind="amount",
            data=rows,
            group_probabilities=columns,
            sensitive_features="race",
            reference="white",
        )
        groups = report.to_dict()["attributes"]["race"]["groups"]
        covered.append(
            [is_covered(groups[g]["difference"], rates[g] - rates["white"]) for g in ("black", "hispanic")]
        )
    return np.mean(covered, axis=0)


def print_row(*cells):
    print(
        "| " + " | ".join(f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in cells) + " |",
        flush=True,
    )


def main(trial_count):
    rng = np.random.default_rng(0)
    populations = {name: lender.simulate_population(rng, 2_000_000) for name, lender in LENDERS.items()}
    weak = Lender((1, 1, 1), concentration=6).simulate_population(rng, 2_000_000)
    skewed = MISCALIBRATED.simulate_population(rng, 2_000_000)
    cases = [(name, frame, None) for name, frame in populations.items()]
    cases += [("weak probabilities", weak, None), ("miscalibrated", skewed, None)]
    cases += [
        ("both effects", populations["both effects"], 0.05),
        ("weak probabilities", weak, 0.05),
        ("miscalibrated", skewed, 0.05),
    ]
    print_row("Lender", "Known", *compute_true_values(weak), "Has an estimate", "Relative width")
    for name, population, known_fraction in cases:
        relative_width = (
            f"{measure_width_ratio(population, 20_000, 50, rng, known_fraction):.2f}"
            if known_fraction
            else ""
        )
        covered, estimate_rate = measure_coverage(population, 20_000, trial_count, rng, known_fraction)
        print_row(name, known_fraction or "none", *covered.values(), estimate_rate, relative_width)
    print_row("COMPAS, 10% known: Black, Hispanic", *measure_compas_coverage(0.1, trial_count, rng))

    print_row("Lender", "Known", "Certified", "False certificate", "Accuracy")
    offsetting = OFFSETTING.simulate_population(rng)
    fits = [(name, frame[:400_000], None, FEATURES) for name, frame in populations.items()]
    fits += [
        ("one feature depends on the proxy", offsetting, None, FEATURES),
        ("scorecard on that feature only", offsetting, None, ["savings"]),
        ("scorecard on that feature only", offsetting, 0.2, ["savings"]),
        ("miscalibrated", skewed[:400_000], 0.2, FEATURES),
    ]
    # Without true groups, a certificate requires the proxy assumptions. Accepting them for every lender also
    # measures the false certificate rate when they do not hold.
    options = {"min_ratio": 0.8, "accept_proxy_assumptions": True}
    for name, population, known_fraction, features in fits:
        rates = evaluate_scorecards(
            population, 50_000, trial_count // 4, rng, known_fraction, features, **options
        )
        print_row(name, known_fraction or "none", *rates)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 400)
