"""Audits and report readers that the tests of reports share."""

import html
import re

import numpy as np
import polars as pl

import evenhand as eh
from evenhand.messages import format_text
from evenhand.privacy import RandomizedResponse

SCHEME = {"region": RandomizedResponse(["north", "south"], epsilon=3)}
PROBABILITIES = {"race": {"White": "p_white", "Black": "p_black"}}


def compute_agreement(y_true, y_pred):
    return float(np.mean(y_true == y_pred))


# The arguments of every kind of audit, on the columns of `make_people`.
AUDIT_ARGUMENTS = {
    "decisions": {"y_pred": "decision"},
    "outcomes": {"y_pred": "decision", "y_true": "outcome", "max_gap": 0.2, "constraints": "equalized_odds"},
    "threshold": {"y_pred": "score", "threshold": 0.5, "max_gap": 0.02},
    "adverse": {"y_pred": "decision", "adverse": True, "min_ratio": 0.8},
    "strata": {"y_pred": "decision", "y_true": "outcome", "control_features": "site", "max_gap": 0.2},
    "weights": {"y_pred": "decision", "sample_weight": "weight"},
    "funnel": {"stages": ["screen", "decision"], "max_gap": 0.2},
    "stratified funnel": {"stages": ["screen", "decision"], "control_features": "site", "min_ratio": 0.8},
    "adjusted decisions": {"y_pred": "decision", "adjust": "tenure"},
    "linear adjustment": {"y_pred": "decision", "adjust": ["tenure", "site"], "functional_form": "linear"},
    "limited errors": {
        "y_pred": "pay",
        "kind": "amount",
        "y_true": "true_pay",
        "max_gap": 2000,
        "constraints": "mean_error",
    },
    "custom metrics": {
        "y_pred": "decision",
        "y_true": "outcome",
        "metrics": {"agreement": compute_agreement},
    },
    "amounts": {"y_pred": "pay", "kind": "amount", "y_true": "true_pay", "max_gap": 1000},
    "stratified amounts": {"y_pred": "pay", "kind": "amount", "control_features": "site", "max_gap": 1000},
    "adjusted amounts": {"y_pred": "pay", "kind": "amount", "log": True, "adjust": "tenure", "max_gap": 0.05},
    "scores": {"y_pred": "score", "kind": "score", "y_true": "outcome", "max_gap": 0.2},
    "classes": {"y_pred": "grade", "kind": "class", "y_true": "true_grade", "max_gap": 0.2},
}


def make_people(sexes, scores, seed=0):
    """Return one row for each person, in which every prediction and outcome follows from the score."""
    rng, row_count, scores = np.random.default_rng(seed), len(sexes), np.round(scores, 3)
    true_scores = np.clip(scores + rng.normal(0, 0.2, row_count), 0, 0.999)
    p_black = rng.beta(0.3, 0.5, row_count).round(3)
    return pl.DataFrame(
        {
            "sex": pl.Series(sexes, dtype=pl.String),
            "site": rng.choice(["east", "west"], row_count),
            "region": rng.choice(["north", "south"], row_count),
            "tenure": rng.integers(0, 20, row_count),
            "weight": rng.uniform(0.5, 2, row_count).round(2),
            "p_black": p_black,
            "p_white": 1 - p_black,
            "score": scores,
            "screen": scores >= 0.25,
            "decision": scores >= 0.5,
            "outcome": true_scores >= 0.5,
            "pay": (30_000 + 40_000 * scores).round(),
            "true_pay": (30_000 + 40_000 * true_scores).round(),
            "grade": np.array(["C", "B", "A"])[(3 * scores).astype(int)],
            "true_grade": np.array(["C", "B", "A"])[(3 * true_scores).astype(int)],
        }
    )


def make_sample(seed=0):
    """Return 500 women and 700 men, among whom the men have higher scores."""
    scores = np.random.default_rng(seed + 1).uniform(0.001, 0.999, 1200) ** np.repeat([1.3, 1], [500, 700])
    return make_people(["F"] * 500 + ["M"] * 700, scores, seed)


def audit_counts(counts_by_group, **options):
    """Audit groups that are given as (selected, people)."""
    counts = [
        count for selected, people in counts_by_group.values() for count in (selected, people - selected)
    ]
    groups = {"group": np.repeat(list(counts_by_group), 2)}
    return eh.audit([1, 0] * len(counts_by_group), sensitive_features=groups, counts=counts, **options)


def extract_text(page):
    """Return the visible text of an HTML report."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


def read_sheet(report, directory, name):
    report.to_excel(directory / "audit.xlsx")
    return pl.read_excel(directory / "audit.xlsx", sheet_name=name, infer_schema_length=None)


def find_table(document, title):
    """Return the rows of the table called `title`, as cells by header, keyed by their label columns."""
    table = next(table for table in document.tables if format_text(table.title) == title)
    headers = [format_text(header) for header in table.headers]
    return {
        " / ".join(map(format_text, row[: table.label_column_count])): dict(zip(headers, row, strict=True))
        for row in table.rows
    }
