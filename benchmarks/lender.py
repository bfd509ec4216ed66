"""A simulated table with a column for every feature, and the jobs that are timed on it."""

from dataclasses import dataclass, field
from datetime import date

import numpy as np
import polars as pl

import evenhand as eh

RACES = ["White", "Black", "Hispanic", "Asian", "Native", "Several"]
PROPORTIONS = np.array([0.6, 0.13, 0.17, 0.06, 0.01, 0.03])


def simulate_loans(row_count, seed=0):
    """Simulate applications with outcomes only for approved rows, nonresponse, and repeated applicants."""
    rng = np.random.default_rng(seed)
    probabilities = rng.dirichlet(PROPORTIONS, row_count).astype(np.float32)
    race = (rng.random((row_count, 1), dtype=np.float32) > probabilities.cumsum(axis=1)[:, :-1]).sum(axis=1)
    is_male, income, debt = rng.random(row_count) < 0.55, rng.normal(size=row_count), rng.random(row_count)
    income += 0.4 * is_male - 0.4 * (race == 1)
    score = 1 / (1 + np.exp(-(income - debt + rng.normal(0.5, 1, row_count))))
    label = (rng.random(row_count) < score).astype(np.int8)
    return pl.DataFrame(
        {
            "id": rng.integers(0, 2 * row_count, row_count) + 2 * row_count * seed,
            "day": pl.date_range(date(2024, 1, 1), date(2025, 12, 31), eager=True)[
                rng.integers(0, 731, row_count)
            ],
            "sex": pl.Series(["Female", "Male"])[is_male.astype(int)],
            "race": pl.Series([*RACES, "Prefer not to say"])[np.where(rng.random(row_count) < 0.05, 6, race)],
            "age": rng.integers(18, 80, row_count),
            "branch": rng.integers(0, 20, row_count),
            "income": income,
            "debt": debt,
            "score": score,
            "challenger": np.clip(score + rng.normal(0, 0.05, row_count), 0, 1),
            "screened": (score > 0.3).astype(np.int8),
            "approved": (score >= 0.5).astype(np.int8),
            "label": label,
            "price": np.exp(rng.normal(2 - 0.2 * income, 0.3)),
            "tier": np.digitize(score, [0.4, 0.7]),
            "true_tier": rng.binomial(2, score),
            **{f"c{k}": p for k, p in enumerate([(1 - score) ** 2, 2 * score * (1 - score), score**2])},
            **{f"p_{name}": column for name, column in zip(RACES, probabilities.T, strict=True)},
        }
    ).with_columns(repaid=pl.when(pl.col("approved") == 1).then("label"))


# The command-line flag of each parameter that names columns.
FLAGS = {
    "y_true": "--label",
    "y": "--label",
    "sensitive_features": "--group",
    "control_features": "--control",
    "person": "--person",
    "stages": "--stage",
    "adjust": "--adjust",
    "features": "--feature",
    "period": "--time",
    "scores": "--score",
}
COMMANDS = {"audit": eh.audit, "fit": eh.fit_policy, "compare": eh.compare, "monitor": eh.monitor}
PROBABILITIES = {name: f"p_{name}" for name in RACES}


@dataclass(frozen=True)
class Job:
    """A job with column parameters (`columns`), other parameters (`options`) and the latter's `flags`."""

    command: str
    columns: dict
    options: dict = field(default_factory=dict)
    flags: str = ""

    def run_on_frame(self, data):
        return COMMANDS[self.command](data=data, **self.columns, **self.options)

    def run_on_arrays(self, arrays):
        def resolve_columns(names):
            if isinstance(names, dict):
                return {key: resolve_columns(item) for key, item in names.items()}
            return arrays[names] if isinstance(names, str) else {name: arrays[name] for name in names}

        return COMMANDS[self.command](**resolve_columns(self.columns), **self.options)

    def build_arguments(self, path):
        argv = [self.command, str(path), *self.flags.split()]
        for argument, names in self.columns.items():
            if argument == "y_pred":
                argv += [f"--{self.options.get('kind', 'decision')}", names]
            elif argument == "group_probabilities":
                argv += [f"--probability=race:{group}={name}" for group, name in PROBABILITIES.items()]
            else:
                argv += [
                    f"{FLAGS[argument]}={name}" for name in ([names] if isinstance(names, str) else names)
                ]
        return argv + ["-o", f"{path}.json"] * (self.command == "fit")


BY_SEX, BY_SEX_AND_RACE = {"sensitive_features": ["sex"]}, {"sensitive_features": ["sex", "race"]}
DECISION_COLUMNS, SCORE_COLUMNS = {"y_pred": "approved"}, {"scores": "score", "y": "repaid"}
BY_PROBABILITY = {"group_probabilities": {"race": PROBABILITIES}}
FEATURES = {"features": ["income", "debt", "age"]}
JOBS = {
    "Audit, outcomes missing": Job("audit", DECISION_COLUMNS | BY_SEX_AND_RACE | {"y_true": "repaid"}),
    "Audit, repeated people": Job("audit", DECISION_COLUMNS | BY_SEX_AND_RACE | {"person": "id"}),
    "Audit, bands and strata": Job(
        "audit",
        DECISION_COLUMNS | {"sensitive_features": ["age", "race"], "control_features": ["branch"]},
        {"bands": {"age": [40, 62]}},
        "--band age=40,62",
    ),
    "Audit, funnel": Job("audit", BY_SEX_AND_RACE | {"stages": ["screened", "approved"]}),
    "Audit, amounts": Job("audit", BY_SEX_AND_RACE | {"y_pred": "price"}, {"kind": "amount"}),
    "Audit, amounts adjusted": Job(
        "audit", BY_SEX | {"y_pred": "price", "adjust": ["income", "debt"]}, {"kind": "amount"}
    ),
    "Audit, scores": Job("audit", BY_SEX | {"y_pred": "score", "y_true": "label"}, {"kind": "score"}),
    "Audit, classes": Job(
        "audit", BY_SEX_AND_RACE | {"y_pred": "tier", "y_true": "true_tier"}, {"kind": "class"}
    ),
    "Audit, probabilities": Job("audit", DECISION_COLUMNS | BY_SEX | BY_PROBABILITY),
    "Fit, outcomes missing": Job("fit", SCORE_COLUMNS | BY_SEX_AND_RACE),
    "Fit, repeated people": Job("fit", SCORE_COLUMNS | BY_SEX | {"person": "id"}),
    "Fit, current selection rate": Job(
        "fit", SCORE_COLUMNS | BY_SEX, {"selection_rate": "today"}, "--selection-rate today"
    ),
    "Fit, offsets": Job(
        "fit", BY_SEX | {"scores": ["c0", "c1", "c2"]}, {"method": "offsets"}, "--method offsets"
    ),
    "Fit, quantiles": Job("fit", BY_SEX | {"scores": "price"}, {"method": "quantiles"}, "--method quantiles"),
    "Fit, scorecard": Job("fit", SCORE_COLUMNS | BY_SEX | FEATURES),
    "Fit, scorecard from probabilities": Job(
        "fit",
        SCORE_COLUMNS | BY_PROBABILITY | FEATURES,
        {"accept_proxy_assumptions": True},
        "--accept-proxy-assumptions",
    ),
    "Compare": Job("compare", BY_SEX_AND_RACE | {"scores": ["score", "challenger"], "y": "label"}),
    "Monitor": Job(
        "monitor",
        DECISION_COLUMNS | BY_SEX_AND_RACE | {"period": "day"},
        {"every": "month", "max_gap": 0.3},
        "--every month --max-gap 0.3",
    ),
}
