"""Synthetic decisions, and shortcuts for monitoring them."""

from datetime import date
from functools import cache

import numpy as np
import polars as pl

import evenhand as eh

DAY, MONTH = pl.col("day").dt.day(), pl.col("day").dt.month()
IS_FEMALE = pl.col("sex") == "F"


@cache
def make_rows():
    """Return six months of decisions, in which women's scores are lower from April."""
    rng, size = np.random.default_rng(0), 24_000
    day, is_female = np.sort(rng.integers(0, 182, size)), rng.random(size) < 0.4
    score = rng.random(size) * np.where(is_female & (day >= 91), 0.7, 1)
    columns = {
        "id": np.arange(size),
        "day": np.datetime64(date(2024, 1, 1)) + day.astype("timedelta64[D]"),
        "sex": np.where(is_female, "F", "M"),
        "race": rng.choice(["A", "B", "C", "Prefer not to say"], size, p=[0.6, 0.29, 0.01, 0.1]),
        "age": rng.integers(20, 70, size),
        "score": score,
        "decision": (score >= 0.5).astype(int),
        "label": (rng.random(size) < score).astype(int),
        "weight": rng.uniform(0.5, 2, size),
    }
    return pl.DataFrame(columns)


def run_monitor(rows, **options):
    defaults = {"sensitive_features": "sex", "every": "month"}
    if not {"resume", "policy", "min_ratio"} & set(options):
        defaults["max_gap"] = 0.05
    return eh.monitor("decision", period="day", data=rows, **(defaults | options))


def run_in_sequence(runs, **options):
    result = run_monitor(runs[0], **options)
    for rows in runs[1:]:
        result = run_monitor(rows, resume=result, **options)
    return result


def get_statistics(result):
    """Return the results that do not depend on the latest run alone."""
    return {key: value for key, value in result.to_dict().items() if key != "sent"}


def get_group_histories(result):
    return result.to_dict()["attributes"]
