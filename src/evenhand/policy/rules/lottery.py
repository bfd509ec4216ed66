"""Reproducible lottery draws, computed from a person's id and the policy's salt."""

from hashlib import md5

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.dataset.columns import select_column_rows
from evenhand.dataset.ids import factorize_ids
from evenhand.errors import InputError, format_values

HASH_RANGE = 2**32


def compute_lottery_draws(ids: object, rows: IntArray, salt: str) -> FloatArray:
    """Return a number in [0, 1) for each of `rows`, or NaN where the id is missing.

    A draw is the first 32 bits of md5(salt + id), a hash that most databases have.
    """
    id_factor = factorize_ids(select_column_rows(ids, rows), "ids")
    if float_ids := [identifier for identifier in id_factor.values if isinstance(identifier, float)]:
        raise InputError(
            t"The lottery cannot use the id {format_values(float_ids, 1)}: it is fractional, or a float that "
            t"may have lost digits, so its hash is not reproducible. Read the ids as text or integers.",
            parameter="ids",
        )
    hash_prefixes = b"".join(
        md5(f"{salt}{identifier}".encode(), usedforsecurity=False).digest()[:4]
        for identifier in id_factor.values
    )
    uniform_draws = np.frombuffer(hash_prefixes, dtype=">u4") / HASH_RANGE
    is_missing = [identifier is None for identifier in id_factor.values]
    draws_by_id: FloatArray = np.where(is_missing, np.nan, uniform_draws)
    row_draws: FloatArray = draws_by_id[id_factor.codes]
    return row_draws
