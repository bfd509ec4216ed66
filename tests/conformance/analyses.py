"""Every command and kind of audit that the conformance tests cover. Add each new one to `ANALYSES`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import polars as pl
from polars import selectors

import evenhand as eh

RESULT_COLUMNS = selectors.exclude("id", "sex", "region", "tenure", "month", "outcome")


@dataclass(frozen=True)
class Analysis:
    """One analysis as a Python call and as a command, both on the columns of `make_table`."""

    name: str
    function: Callable
    positional: tuple
    keywords: dict
    command: str
    reads_score: bool = False

    def run(self, table, **keywords):
        return self.function(
            *self.positional, sensitive_features="sex", data=table, **self.keywords | keywords
        )

    def run_command(self, cli, path, *flags):
        name, *arguments = self.command.split()
        output = ["--output", path.with_name("policy.json")] if name == "fit" else []
        return cli(name, path, "--group", "sex", *arguments, *output, *flags)

    def is_passed(self, table, **keywords):
        """Return whether the analysis says that its limit holds."""
        result = self.run(table, **keywords)
        return result.certified if isinstance(result, eh.Policy) else result.passed


def make_audit(name, column, flags, max_gap=0.08, *, reads_score=False, **keywords):
    keywords["max_gap"] = max_gap
    return Analysis(name, eh.audit, (column,), keywords, f"audit {flags} --max-gap {max_gap}", reads_score)


def make_fit(method, scores, outcome, flags, **keywords):
    keywords |= {"method": method, "max_gap": 0.08}
    command = f"fit {flags} --method {method.replace('_', '-')} --max-gap 0.08"
    return Analysis(method, eh.fit_policy, (scores, outcome), keywords, command, scores == "score")


AUDITS = [
    make_audit("decision", "decision", "--decision decision"),
    make_audit("threshold", "score", "--score score --threshold 0.5", reads_score=True, threshold=0.5),
    make_audit("score", "score", "--score score", reads_score=True, kind="score"),
    make_audit("amount", "score", "--amount score", 0.04, reads_score=True, kind="amount"),
    make_audit(
        "adjusted",
        "score",
        "--amount score --adjust tenure",
        0.04,
        reads_score=True,
        kind="amount",
        adjust="tenure",
    ),
    make_audit("adjusted decision", "decision", "--decision decision --adjust tenure", adjust="tenure"),
    make_audit("class", "grade", "--class grade", kind="class"),
    make_audit("funnel", None, "--stage screen --stage decision", stages=["screen", "decision"]),
]
FITS = [
    make_fit("thresholds", "score", "outcome", "--score score --label outcome"),
    make_fit("reject_option", "score", "outcome", "--score score --label outcome --deprived F", deprived="F"),
    make_fit(
        "ensemble",
        ["vote", "decision"],
        "outcome",
        "--score vote --score decision --label outcome --deprived F",
        deprived="F",
    ),
    make_fit(
        "scorecard", "score", "outcome", "--score score --label outcome --feature tenure", features=["tenure"]
    ),
    make_fit("offsets", ["low", "high"], None, "--score low --score high"),
    make_fit("quantiles", "score", None, "--score score"),
]
COMPARISON = Analysis(
    "compare",
    eh.compare,
    (["score", "high"], "outcome"),
    {},
    "compare --score score --score high --label outcome",
    reads_score=True,
)
MONITOR = Analysis(
    "monitor",
    eh.monitor,
    ("score",),
    {"threshold": 0.5, "period": "month", "max_gap": 0.08},
    "monitor --score score --threshold 0.5 --time month --max-gap 0.08",
    reads_score=True,
)
GATES = [*AUDITS, *FITS]
ANALYSES = [*GATES, COMPARISON, MONITOR]


def get_name(analysis):
    return analysis.name


def make_rows(sexes, scores, seed):
    """Return one row for each person, with every prediction derived from the score."""
    rng = np.random.default_rng(seed)
    row_count = len(scores)
    second_scores = np.clip(scores + rng.normal(0, 0.05, row_count), 0.001, 0.999).round(4)
    return pl.DataFrame(
        {
            "id": np.arange(row_count) + seed * 1_000_000,
            "sex": pl.Series(sexes, dtype=pl.String),
            "region": np.where(np.arange(row_count) % 3, "north", "south"),
            "tenure": rng.integers(0, 8, row_count),
            "month": np.where(np.arange(row_count) % 2, "2025-02", "2025-01"),
            "outcome": (rng.random(row_count) < scores).astype(int),
            "score": scores,
            "screen": (scores >= 0.25).astype(int),
            "decision": (scores >= 0.5).astype(int),
            "vote": (scores >= 0.51).astype(int),
            "grade": np.array(["C", "B", "A"])[(3 * scores).astype(int)],
            "low": 1 - second_scores,
            "high": second_scores,
        }
    )


@cache
def make_table():
    """Return 12,000 complete rows in which the scores do not depend on sex."""
    rng = np.random.default_rng(0)
    return make_rows(
        rng.choice(["F", "M"], 12_000, p=[0.3, 0.7]), rng.uniform(0.001, 0.999, 12_000).round(3), 0
    )


def make_rejected_rows(sex, row_count):
    """Return rows of one sex, or of unknown sex, that every model rejects."""
    return make_rows([sex] * row_count, np.random.default_rng(1).uniform(0.001, 0.2, row_count).round(3), 1)


def blank_predictions(rows):
    return rows.with_columns(pl.when(False).then(RESULT_COLUMNS).name.keep())
