"""A comparison report's tables and charts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from evenhand.comparison.results import (
    CandidateResult,
    CandidateVerdict,
    Change,
    ComparisonResult,
    GroupChange,
    ModelValues,
)
from evenhand.messages import Text, capitalize_first, join_series, join_text
from evenhand.policy.policy import Policy
from evenhand.policy.reporting.rule_blocks import build_rule_blocks
from evenhand.report.charts import SERIES_COLORS, Axis, Point, ReferenceLine, Series, XYChart
from evenhand.report.document import Block, Cell, Paragraph, Table
from evenhand.report.quantities import COUNT, DECIMAL, PERCENT, POINTS, RATIO, Quantity, Unit
from evenhand.report.suppression import Suppression

VERDICT_LABELS: Mapping[CandidateVerdict, str] = {
    "alternative": "Alternative",
    "widens_a_gap": "Widens a gap",
    "no_gap_narrowed": "No gap shown to narrow",
    "too_costly": "Loses too much accuracy",
    "cost_undecided": "May lose too much accuracy",
}
_GAP_CHANGE = replace(POINTS, is_signed=True)
_ACCURACY_CHANGE = replace(POINTS, digits=2, is_signed=True)
_RATIO_CHANGE = Unit(digits=3, is_signed=True)


@dataclass(frozen=True)
class ChangeCells:
    """The published cells of one `Change`."""

    baseline: Quantity
    candidate: Quantity
    change: Quantity


@dataclass(frozen=True)
class ComparisonTables:
    """The cells of one report. `suppression` hides the statistics that have a small denominator."""

    result: ComparisonResult
    policies: Mapping[str, Policy]
    suppression: Suppression

    @property
    def constrained_gaps(self) -> list[tuple[str, str]]:
        """Each attribute with each metric that determines the verdicts."""
        attributes = dict.fromkeys(key for item in self.result.candidates.values() for key in item.attributes)
        return [(attribute, name) for attribute in attributes for name in self.result.metric_names]

    def format_name(self, name: str) -> str:
        """Return the readers' name of a candidate, in which a percentage cannot be mistaken for accuracy."""
        names = list(self.result.scorecards)
        return f"Scorecard {names.index(name) + 1}" if name in names else name

    def format_metric(self, name: str) -> str:
        """Return the readers' name of a metric."""
        return (
            "adverse decision rate"
            if name == "selection_rate" and self.result.adverse
            else name.replace("_", " ")
        )

    def build_accuracy_cells(self, candidate: CandidateResult) -> ChangeCells:
        """Return the cells of the accuracy."""
        return self._build_cells(candidate.accuracy, PERCENT, _ACCURACY_CHANGE)

    def build_gap_cells(self, candidate: CandidateResult, attribute: str, metric_name: str) -> ChangeCells:
        """Return the cells of one gap."""
        changes = candidate.attributes[attribute]
        sample_size = changes.min_denominators[metric_name] or None
        return self._build_cells(changes.gaps[metric_name], POINTS, _GAP_CHANGE, sample_size)

    def build_rate_cells(self, group: GroupChange) -> list[Quantity]:
        """Return a group's rate of favorable decisions under the current model and under the candidate."""
        return [
            self.suppression.redact(Quantity(rate, PERCENT), sample_size=group.sample_size)
            for rate in (group.baseline, group.candidate)
        ]

    def build_overview_table(self) -> Table:
        """Tabulate each candidate's verdict, AUC and main changes."""
        gap_headers = [
            t"{capitalize_first(self.format_metric(name))} gap by {key}"
            for key, name in self.constrained_gaps
        ]
        rows: list[list[Cell]] = [
            [
                self.format_name(name),
                VERDICT_LABELS[candidate.verdict],
                _build_auc_change(candidate.auc),
                self.build_accuracy_cells(candidate).change,
                *(self.build_gap_cells(candidate, *gap).change for gap in self.constrained_gaps),
            ]
            for name, candidate in self.result.candidates.items()
        ]
        notes = ["Changes in accuracy and in gaps are in percentage points."]
        notes += [
            f"The scorecards adjust the current score, and are evaluated on "
            f"{self.result.candidates[name].sample_size:,} people who were not used to fit them."
            for name in list(self.policies)[:1]
        ]
        return Table(
            "Change from the current model",
            ["Candidate", "Verdict", "AUC", "Accuracy", *gap_headers],
            rows,
            join_text(notes),
            label_column_count=2,
        )

    def build_rules_table(self) -> Table:
        """Tabulate how each model decides, with its selection rate and AUC."""
        result = self.result
        baseline_rule = f"Selects scores of {result.threshold:.6g} or more"
        rows: list[list[Cell]] = [
            [
                t"{result.baseline_name} (current model)",
                baseline_rule,
                Quantity(result.sample_size, COUNT),
                Quantity(result.selection_rate, PERCENT),
                Quantity(result.auc, DECIMAL),
            ]
        ]
        rows += [
            [
                self.format_name(name),
                f"Adds points to the current score, aiming at a {1 - trial.gap_fraction:.0%} smaller gap"
                if (trial := result.scorecards.get(name))
                else _describe_rule(item),
                Quantity(item.sample_size, COUNT),
                Quantity(item.selection_rate.candidate, PERCENT),
                Quantity(item.auc.candidate, DECIMAL),
            ]
            for name, item in result.candidates.items()
        ]
        headers = ["Model", "Rule", "People evaluated", "Selection rate", "AUC"]
        return Table("Each model's rule", headers, rows, label_column_count=2)

    def build_chart(self, attribute: str, metric_name: str) -> XYChart:
        """Plot each candidate's change in accuracy against its change in one gap."""
        has_series_per_candidate = len(self.result.candidates) <= len(SERIES_COLORS)
        points: dict[str, list[Point]] = {}
        for name, candidate in self.result.candidates.items():
            gap = self.build_gap_cells(candidate, attribute, metric_name).change
            if gap.low is not None and gap.high is not None:
                x = (gap.low + gap.high) / 2 if gap.value is None else gap.value
                label = (
                    self.format_name(name) if has_series_per_candidate else VERDICT_LABELS[candidate.verdict]
                )
                points.setdefault(label, []).append(Point(x, self.build_accuracy_cells(candidate).change))
        gap_name = t"{self.format_metric(metric_name)} gap by {attribute}"
        return XYChart(
            t"Accuracy against the {gap_name}",
            Axis("Change in the gap (percentage points)", _GAP_CHANGE, includes_zero=True),
            Axis("Change in accuracy (percentage points)", _GAP_CHANGE, includes_zero=True),
            [Series(label, items, "markers") for label, items in points.items()],
            ReferenceLine(-self.result.tolerance, "the tolerance"),
            ReferenceLine(0, "the current gap"),
            "Further left is a smaller gap, and higher is more accurate.",
        )

    def build_candidate_blocks(self, name: str) -> list[Block]:
        """Return a candidate's measures, its effect on each group and, for a scorecard, its rule."""
        candidate = self.result.candidates[name]
        blocks: list[Block] = [self._build_measures_table(candidate), self._build_groups_table(candidate)]
        if (trial := self.result.scorecards.get(name)) is not None:
            limits = join_series(
                t"{100 * value:.1f} percentage points by {key}" for key, value in trial.max_gap.items()
            )
            blocks.append(
                Paragraph(t'It was fitted to a gap of at most {limits}. Its key in the results is "{name}".')
            )
            blocks += [*map(Paragraph, trial.notes), *build_rule_blocks(self.policies[name].rule)]
        return blocks

    def _build_cells(
        self, change: Change, level_unit: Unit, change_unit: Unit, sample_size: float | None = None
    ) -> ChangeCells:
        cells = (
            Quantity(change.baseline, level_unit),
            Quantity(change.candidate, level_unit),
            Quantity.from_estimate(change.change, change_unit, self.result.confidence),
        )
        return ChangeCells(*(self.suppression.redact(cell, sample_size=sample_size) for cell in cells))

    def _build_measures_table(self, candidate: CandidateResult) -> Table:
        auc = candidate.auc
        measures: list[tuple[Text, ChangeCells]] = [
            ("Accuracy", self.build_accuracy_cells(candidate)),
            (
                "AUC",
                ChangeCells(
                    Quantity(auc.baseline, DECIMAL), Quantity(auc.candidate, DECIMAL), _build_auc_change(auc)
                ),
            ),
        ]
        for attribute, changes in candidate.attributes.items():
            for name in changes.gaps:
                label = t"{capitalize_first(self.format_metric(name))} gap by {attribute}"
                measures.append((label, self.build_gap_cells(candidate, attribute, name)))
                if (within_area := changes.within_area_gaps.get(name)) is not None:
                    cells = self._build_cells(
                        within_area, POINTS, _GAP_CHANGE, changes.min_denominators[name] or None
                    )
                    measures.append((t"{label}, within areas", cells))
            sample_size = changes.min_denominators["selection_rate"]
            ratio = self._build_cells(changes.lowest_impact_ratio, RATIO, _RATIO_CHANGE, sample_size)
            measures.append((t"Lowest impact ratio by {attribute}", ratio))
        return Table(
            f"Every measure, for {candidate.sample_size:,} people",
            ["Measure", "Current model", "Candidate", "Change"],
            [[label, cells.baseline, cells.candidate, cells.change] for label, cells in measures],
            "Gaps, and changes in accuracy and in gaps, are in percentage points.",
        )

    def _build_groups_table(self, candidate: CandidateResult) -> Table:
        rows: list[list[Cell]] = []
        for attribute, changes in candidate.attributes.items():
            for label, group in changes.groups.items():
                counts = [Quantity(count, COUNT) for count in (group.gain_count, group.loss_count)]
                size = Quantity(group.sample_size, COUNT, remark="" if group.is_compared else "not compared")
                rows.append(
                    [
                        attribute,
                        label,
                        size,
                        *self.build_rate_cells(group),
                        *(self.suppression.redact(cell, sample_size=group.sample_size) for cell in counts),
                    ]
                )
        return Table(
            "Who receives the favorable decision",
            [
                "Attribute",
                "Group",
                "People",
                "Current model",
                "Candidate",
                "People who gain",
                "People who lose",
            ],
            rows,
            f"In all, {candidate.gain_count:,.0f} people gain the favorable decision and "
            f"{candidate.loss_count:,.0f} lose it.",
            label_column_count=2,
        )


def _build_auc_change(auc: ModelValues) -> Quantity:
    change = None if auc.baseline is None or auc.candidate is None else auc.candidate - auc.baseline
    return Quantity(change, _RATIO_CHANGE)


def _describe_rule(candidate: CandidateResult) -> str:
    if candidate.decision_source == "given_decisions":
        return "Its own decisions, as given"
    source = (
        "its own threshold"
        if candidate.decision_source == "own_threshold"
        else "matched to the current selection rate"
    )
    if candidate.tie_probability == 1:
        return f"Selects scores of {candidate.threshold:.6g} or more ({source})"
    return (
        f"Selects scores above {candidate.threshold:.6g}, and {candidate.tie_probability:.0%} of the people "
        f"at exactly that score ({source})"
    )
