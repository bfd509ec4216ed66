"""The selection rate along each feature of a scorecard, and the trends that the policy reverses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

from evenhand.messages import Parameter, Text, capitalize_first, join_series, join_text
from evenhand.policy.reporting.group_effects import STAGE_LABELS, describe_transition
from evenhand.policy.reporting.redaction import RedactedSummary, Stage
from evenhand.policy.rules.features import MISSING_LEVEL
from evenhand.policy.summary import FeatureTrend, LevelChange, PointShape
from evenhand.report.charts import Axis, Point, Series, XYChart
from evenhand.report.document import Block, Cell, Finding, Paragraph, Section, Table
from evenhand.report.quantities import COUNT, PERCENT, Quantity
from evenhand.report.suppression import TOTAL, Subpopulation, Suppression
from evenhand.stats.bounds import DEFAULT_TAIL_PROBABILITY
from evenhand.stats.intervals import compute_critical_z, compute_wilson_margins

_Z_VALUE = compute_critical_z(DEFAULT_TAIL_PROBABILITY)  # two rates differ if their intervals are disjoint
_MAX_CHART_COUNT = 12
_SHAPE_NOTES: dict[PointShape, str] = {
    "increasing": "The points never fall as this feature rises.",
    "decreasing": "The points never rise as this feature rises.",
    "free": "As requested, the points need not be monotone in this feature.",
    "codes": "These numbers appear to be category codes, so each common code has its own points.",
    "categories": "Each common category has its own points.",
}


@dataclass(frozen=True)
class FeatureView:
    """One feature's selection rates by stage and level, with small levels suppressed."""

    trend: FeatureTrend
    rates: dict[Stage, list[Quantity]]
    suppression: Suppression

    @classmethod
    def from_trend(cls, trend: FeatureTrend, cells: RedactedSummary) -> Self:
        """Choose the suppressed levels of `trend`."""
        keys: list[Subpopulation] = [frozenset({(trend.name, index)}) for index in range(len(trend.levels))]
        sizes = {key: level.rows for key, level in zip(keys, trend.levels, strict=True)}
        suppression = Suppression.from_sizes(
            {TOTAL: sum(sizes.values()), **sizes},
            cells.suppression.min_cell,
            get_priority=lambda key: key == TOTAL,  # the total is published in another table
        )
        # The levels sum to the total, so they are suppressed whenever it is.
        rates = {
            stage: [
                cells.redact_total(suppression.redact(Quantity(getattr(level, stage), PERCENT), key))
                for key, level in zip(keys, trend.levels, strict=True)
            ]
            for stage in cells.stages
        }
        return cls(trend, rates, suppression)

    @property
    def ordered_indices(self) -> list[int]:
        """The indices of the published levels that have an order, from the lowest value to the highest."""
        if self.trend.shape in ("codes", "categories"):
            return []
        return [
            index
            for index, level in enumerate(self.trend.levels)
            if level.level != MISSING_LEVEL and not self.rates["after"][index].is_suppressed
        ]

    def describe_reversal(self) -> Text:
        """Describe the two levels between which the trend is most clearly reversed, if there are any."""
        levels = self.trend.levels
        strengths = {
            (low, high): _measure_reversal(levels[low], levels[high])
            for low, high in combinations(self.ordered_indices, 2)
        }
        if not any(strengths.values()):
            return ""
        low, high = max(strengths, key=strengths.__getitem__)
        before, after = (describe_transition(rates[low], rates[high]) for rates in self.rates.values())
        return (
            t'As {self.trend.name} goes from "{levels[low].level}" to "{levels[high].level}", the selection '
            t"rate {before} under the current model, but {after} under this policy."
        )

    def build_table(self) -> Table:
        """Tabulate the rates."""
        rows: list[list[Cell]] = [
            [level.level, self._get_size(level), *(rates[index] for rates in self.rates.values())]
            for index, level in enumerate(self.trend.levels)
        ]
        headers = [
            self.trend.name,
            "People",
            *(capitalize_first(STAGE_LABELS[stage]) for stage in self.rates),
        ]
        note = join_text([_SHAPE_NOTES[self.trend.shape], self.suppression.note])
        return Table(t"Selection rate by {self.trend.name}", headers, rows, note)

    def build_chart(self) -> XYChart:
        """Plot the rates of the ordered levels."""
        indices = self.ordered_indices
        series = [
            Series(capitalize_first(STAGE_LABELS[stage]), [Point(x, rates[i]) for x, i in enumerate(indices)])
            for stage, rates in self.rates.items()
        ]
        return XYChart(
            t"Selection rate by {self.trend.name}",
            Axis(self.trend.name, categories=[self.trend.levels[index].level for index in indices]),
            Axis("Selection rate", PERCENT, includes_zero=True),
            series,
        )

    def _get_size(self, level: LevelChange) -> Cell:
        if self.suppression.is_suppressed(sample_size=level.rows):
            return f"fewer than {self.suppression.min_cell:,}"
        return Quantity(level.rows, COUNT)


def build_feature_views(cells: RedactedSummary) -> list[FeatureView]:
    """Return a view of each feature. Only scorecards fitted after release 0.2.0 have any."""
    return [FeatureView.from_trend(trend, cells) for trend in cells.summary.features or ()]


def build_reversal_findings(views: Sequence[FeatureView]) -> list[Finding]:
    """Name the features whose trend is reversed, in at most one finding."""
    sentences = {view.trend.name: text for view in views if (text := view.describe_reversal())}
    if not sentences:
        return []
    headline = t"The policy reverses the trend along {join_series(sentences, len(sentences))}."
    first, *others = sentences.values()
    remedy = t"To fix the direction of a feature's points, set {Parameter('monotone')}."
    return [Finding("adverse", headline, first, join_text([*others, remedy]))]


def build_code_findings(views: Sequence[FeatureView]) -> list[Finding]:
    """Name the numeric features that were treated as category codes, in at most one finding."""
    if not (names := [view.trend.name for view in views if view.trend.shape == "codes"]):
        return []
    headline = t"The numbers in {join_series(names, len(names))} are treated as category codes."
    remedy = t"If one of them is a quantity, give it a direction with {Parameter('monotone')}."
    return [Finding("info", headline, join_text(["Their points are not monotone.", remedy]))]


def build_feature_section(views: Sequence[FeatureView]) -> Section:
    """Tabulate every feature, and plot the first ordered ones."""
    return Section("Selection rate along each feature", list(_iter_feature_blocks(views)))


def _iter_feature_blocks(views: Sequence[FeatureView]) -> Iterator[Block]:
    if any(view.trend.shape in ("increasing", "decreasing") for view in views):
        yield Paragraph(
            t"Points are monotone in a numeric feature unless its table says otherwise. If its numbers are "
            t"category codes, convert them to text, or free them with {Parameter('monotone')}."
        )
    chart_count = 0
    for view in views:
        yield view.build_table()
        if len(view.ordered_indices) > 2 and chart_count < _MAX_CHART_COUNT:
            chart_count += 1
            yield view.build_chart()


def _measure_reversal(low: LevelChange, high: LevelChange) -> float:
    """Return the smaller of the two stages' significant differences if their signs differ, or else 0."""
    before, after = (_compute_significant_difference(low, high, stage) for stage in STAGE_LABELS)
    return min(abs(before), abs(after)) if before * after < 0 else 0.0


def _compute_significant_difference(low: LevelChange, high: LevelChange, stage: Stage) -> float:
    """Return the signed distance between the confidence intervals of two levels, or 0 if they overlap."""
    bounds = []
    for level in (low, high):
        if (rate := getattr(level, stage)) is None:
            return 0.0
        below, above = compute_wilson_margins(rate, level.effective_sample_size, _Z_VALUE)
        bounds.append((float(rate - below), float(rate + above)))
    (low_min, low_max), (high_min, high_max) = bounds
    return max(high_min - low_max, 0.0) + min(high_max - low_min, 0.0)
