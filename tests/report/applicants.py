"""A sample on which every kind of report can be built."""

import numpy as np
import polars as pl


def make_applicants(row_count=4000):
    """Return applicants with calibrated scores that favor men and the north."""
    rng = np.random.default_rng(0)
    sexes, regions = rng.choice(["F", "M"], row_count), rng.choice(["north", "south"], row_count)
    logits = rng.normal(0.7 * (sexes == "M") + 0.5 * (regions == "north") - 0.6, 1.5)
    scores = 1 / (1 + np.exp(-logits))
    outcomes = (rng.random(row_count) < scores).astype(int)
    return pl.DataFrame({"sex": sexes, "region": regions, "score": scores.round(3), "y": outcomes})
