"""The content of a pay gap report. Field names are JSON keys."""

from collections.abc import Callable
from typing import Literal

import numpy as np
from msgspec.structs import asdict

from evenhand.dataset.arrays import FloatArray, IntArray, split_indices_by_code
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.pay.gaps import RELATIVE_TOLERANCE, Gaps, GroupPair
from evenhand.pay.payroll import Payroll
from evenhand.pay.row_counts import RowCounts
from evenhand.stats.estimates import Estimate

type Standard = Literal["uk", "eu"]
# A function from row indices to the adjusted gap among those rows, or to None if it is not estimable.
type GapAdjuster = Callable[[IntArray], Estimate | None]

EU_THRESHOLD = 0.05
MAX_CATEGORIES = 2_000


class VariablePay(Gaps, frozen=True):
    """The gaps among the employees who receive variable pay, and the share of each group who do."""

    share_receiving: dict[str, float | None]


class FlaggedGaps(Gaps, frozen=True):
    """Gaps in a category of workers. `exceeds_threshold` is None where it does not apply or has no gap."""

    exceeds_threshold: bool | None


class RankedGaps(Gaps, frozen=True):
    """The employer's gaps, with each group's share and count in each quartile band, lowest first."""

    quartiles: list[dict[str, float | None]]
    quartile_counts: list[dict[str, int]]


class CategoryGaps(FlaggedGaps, frozen=True):
    """The figures of one category of workers. `total_pay` is pay plus variable pay, for the EU."""

    total_pay: FlaggedGaps | None
    variable_pay: VariablePay | None
    adjusted_gap: Estimate | None


class PayGapResult(RankedGaps, frozen=True):
    """The figures of the whole employer."""

    total_pay: RankedGaps | None
    variable_pay: VariablePay | None
    adjusted_gap: Estimate | None
    standard: Standard
    reference: str
    comparison: str
    category: str | None
    categories: dict[str, CategoryGaps]
    threshold: float | None
    factors: list[str]
    confidence: float
    employees: RowCounts


def compute_pay_gap_result(
    payroll: Payroll,
    group_indices: tuple[int, int],
    standard: Standard,
    adjust_gap: GapAdjuster | None,
    factors: list[str],
    confidence: float,
) -> PayGapResult:
    """Compare the second of `group_indices` with the first."""
    if (category_count := len(payroll.category_names)) > MAX_CATEGORIES:
        raise InputError(
            t"{Parameter('category')} has {category_count:,} values, and at most {MAX_CATEGORIES:,} are "
            t"supported. Pass the categories of equal work or work of equal value."
        )
    rates, total_rates, received_pay = payroll.to_rates(payroll.pay), None, None
    if payroll.variable_pay is not None:
        received_pay = np.where(payroll.variable_pay > 0, payroll.variable_pay, np.nan)
        if standard == "eu":
            total_rates = payroll.to_rates(payroll.pay + np.nan_to_num(payroll.variable_pay))
    threshold = EU_THRESHOLD if standard == "eu" else None

    def build_pair(rows: IntArray) -> GroupPair:
        groups = payroll.groups[rows]
        return GroupPair({payroll.labels[index]: rows[groups == index] for index in group_indices})

    def compute_category(rows: IntArray) -> CategoryGaps:
        pair = build_pair(rows)
        gaps = _apply_threshold(pair.compute_gaps(rates), threshold)
        return CategoryGaps(
            **asdict(gaps),
            total_pay=None
            if total_rates is None
            else _apply_threshold(pair.compute_gaps(total_rates), threshold),
            variable_pay=_compute_variable_pay(pair, received_pay),
            adjusted_gap=adjust_gap(rows) if adjust_gap and gaps.min_count else None,
        )

    all_rows = np.arange(len(payroll))
    pair = build_pair(all_rows)
    reference, comparison = pair.rows
    category_rows = split_indices_by_code(payroll.categories) if payroll.category_names else []
    return PayGapResult(
        **asdict(_compute_ranked_gaps(pair, rates)),
        total_pay=None if total_rates is None else _compute_ranked_gaps(pair, total_rates),
        variable_pay=_compute_variable_pay(pair, received_pay),
        adjusted_gap=adjust_gap(all_rows) if adjust_gap else None,
        standard=standard,
        reference=reference,
        comparison=comparison,
        category=payroll.category_column,
        categories=dict(zip(payroll.category_names, map(compute_category, category_rows), strict=True)),
        threshold=threshold,
        factors=factors,
        confidence=confidence,
        employees=RowCounts.from_payroll(payroll),
    )


def _apply_threshold(gaps: Gaps, threshold: float | None) -> FlaggedGaps:
    """Flag a mean gap that is at least `threshold` in either direction."""
    if threshold is None or gaps.mean_gap is None:
        return FlaggedGaps(**asdict(gaps), exceeds_threshold=None)
    return FlaggedGaps(**asdict(gaps), exceeds_threshold=abs(gaps.mean_gap) >= threshold - RELATIVE_TOLERANCE)


def _compute_ranked_gaps(pair: GroupPair, rates: FloatArray) -> RankedGaps:
    band_counts = pair.count_by_quartile(rates)
    proportions = [
        {label: _compute_proportion(count, sum(counts.values())) for label, count in counts.items()}
        for counts in band_counts
    ]
    return RankedGaps(**asdict(pair.compute_gaps(rates)), quartiles=proportions, quartile_counts=band_counts)


def _compute_variable_pay(pair: GroupPair, received_pay: FloatArray | None) -> VariablePay | None:
    if received_pay is None:
        return None
    gaps = pair.compute_gaps(received_pay)
    proportions = {
        label: _compute_proportion(gaps.averages[label].n, len(rows)) for label, rows in pair.rows.items()
    }
    return VariablePay(**asdict(gaps), share_receiving=proportions)


def _compute_proportion(count: int, total_count: int) -> float | None:
    return count / total_count if total_count else None
