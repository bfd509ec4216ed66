"""A goodness-of-fit test that rejects counts which a mechanism cannot produce, such as true values."""

from collections.abc import Mapping

import numpy as np

from evenhand.dataset.arrays import FloatArray, IntArray
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.privacy.mechanisms.mechanism import Mechanism

_REJECTION_Z_SCORE = 6  # a false rejection probability of about 1e-9
_RIDGE = 1e-9  # keeps the system solvable if some values are not identifiable


def validate_report_counts(
    name: str, mechanism: Mechanism, counts: FloatArray, table: FloatArray | None = None
) -> None:
    """Reject counts in which some reports are far rarer than any distribution of true values allows.

    Assign each report r a score w(r). For any n true values, the expected sum of scores is at least n times
    the minimum over values a of E[w | a]. The scores tested are the estimators of each value's proportion,
    and the indicator of reports outside the range of the values.

    Parameters
    ----------
    name : str
        The column's name, for the error.
    mechanism : Mechanism
        The mechanism that supposedly produced the reports.
    counts : ndarray
        The row count for each column of the table.
    table : ndarray, optional
        The likelihood table, if its columns are binned. The default is the mechanism's.
    """
    table = mechanism.likelihood if table is None else table
    scaled = table / np.maximum(table.mean(axis=0), 1e-300)
    proportion_scores = np.linalg.solve(scaled @ table.T + _RIDGE * np.eye(len(table)), scaled)
    medians, report_indices = (table.cumsum(axis=1) < 0.5).sum(axis=1), np.arange(len(counts))
    is_outside_value_range = (report_indices < medians.min()) | (report_indices > medians.max())
    scores = np.vstack([proportion_scores, is_outside_value_range])

    min_expected_sum = counts.sum() * (scores @ table.T).min(axis=1)
    # Also bound the variance under the mechanism, since an unobserved report has no sample variance.
    min_expected_sum_of_squares = counts.sum() * (scores**2 @ table.T).min(axis=1)
    max_score = np.abs(scores).max(axis=1)
    standard_deviation = np.sqrt(np.maximum(scores**2 @ counts, min_expected_sum_of_squares)) + max_score
    if (rejected_mask := scores @ counts < min_expected_sum - _REJECTION_Z_SCORE * standard_deviation).any():
        underreported_value = [*map(repr, mechanism.values), "a number outside the range"][
            rejected_mask.argmax()
        ]
        raise InputError(
            t"Column {name!r} is inconsistent with reports of {mechanism!r}: {underreported_value} is "
            t"reported far less often than randomization alone would cause. Check that the column contains "
            t"reports, and that {Parameter('scheme')} is the one that randomized them."
        )


def validate_scheme_reports(scheme: Mapping[str, Mechanism], reports: Mapping[str, IntArray]) -> None:
    """Apply `validate_report_counts` to each column of `Scheme.encode_reports`."""
    for name, mechanism in scheme.items():
        counts = np.bincount(reports[name] + 1, minlength=len(mechanism.reports) + 1)[1:]
        validate_report_counts(name, mechanism, counts.astype(float))
