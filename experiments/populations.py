"""Finite populations with known true rates under any policy, and repeated fits on samples of them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from experiments.datasets import DATA

ADULT_FEATURES = [
    "age",
    "workclass",
    "education",
    "marital_status",
    "occupation",
    "relationship",
    "hours_per_week",
]
CONDITIONING_OUTCOMES = {
    "demographic_parity": [(0, 1)],
    "true_positive_rate_parity": [(1,)],
    "false_positive_rate_parity": [(0,)],
    "equalized_odds": [(0,), (1,)],
}


def compute_true_rates(counts, constraints):
    """Return each constrained rate by group, from `counts` (groups x outcome x decision)."""
    if constraints == "predictive_parity":
        return [counts[:, 1, 1] / np.maximum(counts[:, :, 1].sum(axis=1), 1)]
    conditional_counts = [counts[:, outcomes].sum(axis=1) for outcomes in CONDITIONING_OUTCOMES[constraints]]
    return [table[:, 1] / table.sum(axis=1) for table in conditional_counts]


def simulate_population(groups=(2,), *, tied=False, size=200_000):
    """Return `score`, `label`, `weight`, and an attribute and its proxy for each cardinality in `groups`.

    Later groups are smaller and have lower scores, so limits are binding. Sampling with probabilities
    inversely proportional to `weight` oversamples high scores.
    """
    rng = np.random.default_rng(2012)
    columns, latent = {}, rng.normal(0.2, 1, size)
    for index, count in enumerate(groups):
        proportions = np.linspace(2, 1, count)
        group = rng.choice(count, size, p=proportions / proportions.sum())
        latent -= group / (count - 1) / len(groups) ** 0.5
        columns[f"a{index}"] = group
        columns[f"proxy{index}"] = np.where(rng.random(size) < 0.8, group, rng.integers(count, size=size))
    score = 1 / (1 + np.exp(-1.8 * latent))
    label = (rng.random(size) < score).astype(int)
    weight = np.exp(rng.normal(-0.3 * latent, 0.6))
    return pl.DataFrame(
        {**columns, "score": np.round(score * 20) / 20 if tied else score, "label": label, "weight": weight}
    )


def add_votes(population, member_count=5):
    """Add the columns v0, v1, ...: the score plus increasing noise, thresholded at 0.5."""
    rng = np.random.default_rng(2012)
    noise = rng.normal(size=(member_count, len(population))) * np.linspace(0.05, 0.25, member_count)[:, None]
    return population.with_columns(
        **{f"v{k}": population["score"] + noise[k] > 0.5 for k in range(member_count)}
    )


def load_adult():
    return pl.read_csv(DATA / "adult" / "adult_scored.csv.gz")


def load_acs():
    return pl.read_parquet(DATA / "acs_income" / "acs_scored.parquet").rename({"PINCP": "label"})


@dataclass
class Trials:
    """Repeated fits on samples of `population`.

    `options` are passed to `fit_policy`. With `epsilon`, the groups are randomized before the fit.
    `transform_sample(sample, rng)` returns the table to fit on.
    """

    population: pl.DataFrame
    attributes: list[str]
    row_count: int
    options: dict = field(default_factory=dict)
    epsilon: float | None = None
    scores: str | list[str] = "score"
    transform_sample: Callable = lambda sample, rng: sample

    def run_fits(self, fit_count, seed=0):
        """Return the rates of certification, false certificates and violations, and the mean accuracy."""
        rng, population = np.random.default_rng(seed), self.population
        groups = {
            name: np.unique(population[name].to_numpy(), return_inverse=True) for name in self.attributes
        }
        label = population["label"].to_numpy()
        sampling_weights = (
            1 / population["weight"].to_numpy()
            if "sample_weight" in self.options
            else np.ones(len(population))
        )
        cumulative_probabilities = np.cumsum(sampling_weights / sampling_weights.sum())[:-1]
        results = []
        for _ in range(fit_count):
            sample = population[
                np.searchsorted(cumulative_probabilities, np.sort(rng.random(self.row_count)))
            ]
            try:
                policy = self._fit_policy(self.transform_sample(sample, rng), groups, rng)
            except eh.InfeasibleError:
                results.append((False, False, False, np.nan))
                continue
            decision = policy.predict(
                population[self.scores],
                sensitive_features=population,
                features=population,
                ids=np.arange(len(population)),
            )
            violations = {
                name: self._is_violated(name, decision, label, group) for name, (_, group) in groups.items()
            }
            is_false_certificate = any(
                violations[name] and policy.certificate[name].certified for name in violations
            )
            results.append(
                (policy.certified, is_false_certificate, any(violations.values()), np.mean(decision == label))
            )
        table = np.array(results, dtype=float)
        accuracy = table[:, 3][np.isfinite(table[:, 3])]
        rates = dict(
            zip(("certified", "false certificate", "violation"), table[:, :3].mean(axis=0), strict=True)
        )
        return rates | {"accuracy": accuracy.mean() if len(accuracy) else np.nan}

    def _fit_policy(self, sample, groups, rng):
        options = dict(self.options)
        if self.epsilon:
            scheme = {
                name: RandomizedResponse(values.tolist(), self.epsilon)
                for name, (values, _) in groups.items()
            }
            sample = sample.with_columns(
                pl.Series(n, m.randomize(sample[n], rng=rng)) for n, m in scheme.items()
            )
            options["scheme"] = scheme
        return eh.fit_policy(self.scores, "label", sensitive_features=self.attributes, data=sample, **options)

    def _is_violated(self, name, decision, label, group):
        """Return whether the true rates violate the limit. Any `reference` must be the largest group."""
        max_gap = self.options.get("max_gap", 1)
        max_gap = max_gap[name] if isinstance(max_gap, dict) else max_gap
        counts = np.bincount((group * 2 + label) * 2 + decision, minlength=4 * (group.max() + 1)).reshape(
            -1, 2, 2
        )
        for rates in compute_true_rates(counts, self.options.get("constraints", "demographic_parity")):
            reference_rate = (
                rates[counts.sum(axis=(1, 2)).argmax()] if "reference" in self.options else rates.max()
            )
            if "min_ratio" in self.options and rates.min() < self.options["min_ratio"] * reference_rate:
                return True
            if np.ptp(rates) > max_gap:
                return True
        return False
