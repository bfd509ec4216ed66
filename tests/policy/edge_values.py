"""Seeded samples of edge-case groups and ids of every type, each with a policy that distinguishes them."""

import io
import random
import uuid
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal

import numpy as np
import polars as pl

from evenhand.dataset.columns import factorize_column
from evenhand.dataset.group_encoding import (
    GroupOptions,
    encode_groups,
    merge_nonresponse_groups,
    resolve_nonresponse_keys,
)
from evenhand.io.value_normalization import normalize_value
from evenhand.policy.certificate import Certificate
from evenhand.policy.policy import Policy
from evenhand.policy.rules.scorecard import CategoricalFeature, ScorecardRule
from evenhand.policy.rules.thresholds import Threshold
from tests.policy.cases import NAN, make_threshold_policy

TIMES = [datetime(2024, 1, 1), datetime(2024, 1, 1, 5), datetime(2023, 12, 31, 19), datetime(2024, 7, 1)]
TIMES += [datetime(2024, 11, 3, 5, 30), datetime(2024, 11, 3, 6, 30), datetime(2024, 1, 1, 0, 0, 0, 500_000)]
STRINGS = [
    "Prof",
    "PROF.",
    "prof ",
    "prof..",
    "Straßenbau",
    "strassenbau",
    "ÄRZTIN",
    "Ärztin",
    "A\u0308rztin",
]
STRINGS += [
    "İzmir",
    "izmir",
    "a b",
    "a  b",
    "a\xa0b",
    "\ta b",
    "中文",
    "ΟΔΟΣ",
    "οδος",
    "\ufb01t",
    "fit",
    "O'x",
]
AGES = [-1, 0.7, 18, 39.999, 40, 61, 62, 99, 999, 1e20]

# By kind: the column's type, and the values that it can contain.
GROUPS = {
    "strings": (pl.String, STRINGS),
    "nonresponse": (
        pl.String,
        ["F", "M", "f", "NA", "na", "N/A", "Unknown", "UNKNOWN ", "Refused.", "?", "null"],
    ),
    "codes as text": (pl.String, ["1", "01", "1.0", "1,0", "2", "100", "1E2", "1D", "999", "X", "-0", "0"]),
    "yes and no": (pl.String, ["true", "False", "TRUE", "yes", "No", "t", "f", "1", "0"]),
    "booleans": (pl.Boolean, [True, False]),
    "integers": (pl.Int64, [-1, 0, 1, 2, 999, 10**7, 2**53, 2**53 + 1, 10**18 + 1]),
    "floats": (pl.Float64, [0.0, 0.1, 1.0, 2.0, 999.0, 1e7, 1e-4, 2.5, NAN]),
    "float32": (pl.Float32, [0.1, 0.7, 1.0, 999.0, NAN]),
    "decimals": (pl.Decimal(10, 2), [Decimal(text) for text in ["1.00", "1.10", "2.00", "999.00", "0.25"]]),
    "dates": (pl.Date, [date(2024, 1, 1), date(2024, 7, 1), date(1969, 12, 31)]),
    "times in ns": (pl.Datetime("ns"), TIMES),
    "times in a zone": (pl.Datetime("ms", "Asia/Tokyo"), TIMES),
    "banded floats": (pl.Float64, [*AGES, NAN]),
    "banded float32": (pl.Float32, AGES),
    "banded integers": (pl.Int64, [-1, 18, 39, 40, 62, 999]),
    "banded text": (
        pl.String,
        ["18", " 39.5", "040", "61,5", "62", "999", "999.0", "Prefer not to say", "N/A"],
    ),
}

_LONG = [10**17 + n for n in range(40)]
IDS = {
    "long integers": (pl.Int64, [*_LONG, -7, 0]),
    "long decimals": (pl.Decimal(38, 0), [*map(Decimal, _LONG)]),
    "decimals with places": (pl.Decimal(20, 3), [*map(Decimal, range(-5, 40)), Decimal("1.5")]),
    "floats": (pl.Float64, [*(1e15 + n for n in range(40)), 7.0, -0.0, 12345678.0, 1e17, 1.5, NAN]),
    "float32": (pl.Float32, [*map(float, range(16_777_180, 16_777_215)), 2.0**25]),
    "padded": (pl.String, [form.format(n) for n in range(8) for form in ("00{}", "{}.0", "{},0", "-0{}")]),
    "spaced": (
        pl.String,
        [f"{space}A{n}{space}" for n in range(5) for space in " \t\n\xa0\u2003\u202f\u3000"],
    ),
    "UUIDs": (pl.String, [str(uuid.UUID(int=7**n)) for n in range(5, 45)]),
}


@dataclass
class Sample:
    """A policy, and a few rows for each of some values. `expected` has the seen values' decisions."""

    policy: Policy
    rows: pl.DataFrame
    expected: dict[int, list[int]]

    def select_rows(self, values):
        return self.rows.filter(pl.col("value").is_in(values))


def sample_groups(kind, seed):
    """Sample a policy and rows. The seed selects thresholds or a scorecard, from Python or a file."""
    rng, (dtype, pool) = random.Random(f"{kind} {seed}"), GROUPS[kind]
    as_scorecard, from_file = seed % 2 == 1, seed % 4 >= 2 or kind == "banded text"
    column = pl.Series("g", [*pool, None], dtype)
    seen = rng.sample(range(len(column)), max(2, len(column) * 2 // 3))
    fitted = column.gather(seen)
    if from_file:
        csv_text = fitted.to_frame().with_row_index().write_csv()
        fitted = pl.read_csv(io.StringIO(csv_text), infer_schema=False)["g"]
    factor = factorize_column(fitted, "g")

    bands = (0.7, 40.0, 62.0) if kind.startswith("banded") else ()
    key = normalize_value if from_file else lambda value: value  # a blank cannot be merged
    present_values = sorted((value for value in factor.values if key(value) is not None), key=repr)
    merged = (
        ("under 0.7", "62 and over")
        if bands
        else tuple(rng.sample(present_values, min(2, len(present_values))))
    )
    options = GroupOptions(
        bands,
        merge={"Other": merged} if rng.random() < 0.5 else {},
        unknown=resolve_nonresponse_keys([999], None) if bands or rng.random() < 0.7 else (),
    )
    encoded, group = encode_groups(
        "g", factor.values, np.ones(len(factor.values)), folded=from_file, options=options
    )
    attribute, merged_indices = merge_nonresponse_groups(encoded)
    indices = merged_indices[group[factor.codes]].tolist()

    # The group at index i needs a score of i, so the decisions identify the group.
    size = len(attribute.groups)
    if as_scorecard:
        feature = CategoricalFeature(attribute, tuple(-float(level) for level in range(size + 1)))
        policy = Policy("scorecard", ScorecardRule((feature,), 0.0), Certificate(None))
    else:
        policy = make_threshold_policy(
            [attribute], {(i,): float(i) for i in range(size)}, default=float(size)
        )
    scores = pl.DataFrame({"score": np.arange(size + 1) + 0.5})
    rows = column.to_frame().with_columns(value=pl.int_range(pl.len())).join(scores, how="cross")
    expected = {
        value: [int(score >= index) for score in scores["score"]]
        for value, index in zip(seen, indices, strict=True)
    }
    return Sample(Policy.from_dict(policy.to_dict()), rows.sort("value", "score"), expected)


def sample_ids(kind):
    """Sample a lottery whose probability is the score, so that nine decisions reveal a draw."""
    dtype, pool = IDS[kind]
    probabilities = tuple(step / 10 for step in range(1, 10))
    attribute = encode_groups("g", ["a"], [1], folded=False)[0]
    policy = make_threshold_policy([attribute], {(0,): Threshold(probabilities, probabilities)}, salt=kind)
    ids = pl.Series("id", [*pool, None], dtype).to_frame().with_columns(value=pl.int_range(pl.len()))
    rows = ids.join(pl.DataFrame({"score": probabilities, "g": "a"}), how="cross")
    return Sample(policy, rows.sort("value", "score"), {})
