"""The report of a scan: its tables, findings and method."""

from collections.abc import Mapping
from dataclasses import replace

from evenhand.errors import format_values
from evenhand.messages import Parameter, Text, capitalize_first, format_count, join_series, join_text
from evenhand.report.charts import IntervalChart, IntervalRow
from evenhand.report.document import Block, Cell, DefinitionList, Document, Finding, Section, Table
from evenhand.report.quantities import COUNT, PERCENT, POINTS, Quantity, Unit
from evenhand.report.result import ReportOptions
from evenhand.report.suppression import describe_masking
from evenhand.stats.estimates import Estimate
from evenhand.subgroups.power import POWER, SUBGROUP_FRACTIONS
from evenhand.subgroups.results import Baseline, ScanMetadata, Subgroup

_SIGNED_POINTS = replace(POINTS, is_signed=True)
_MAX_LISTED_NAMES = 30
_MAX_QUOTED_EFFECTS = 2


class ScanDocumentBuilder:
    """The presentation of one scan."""

    def __init__(
        self,
        subgroups: list[Subgroup],
        baselines: list[Baseline],
        metadata: ScanMetadata,
        options: ReportOptions,
    ) -> None:
        self._subgroups, self._baselines, self._metadata, self._options = (
            subgroups,
            baselines,
            metadata,
            options,
        )
        self._metric, self._has_groups = metadata.metric.replace("_", " "), baselines[0].attribute is not None
        self._direction = (
            "lower" if metadata.metric == "selection_rate" and not metadata.adverse else "higher"
        )
        self._others = "other people at the same scores" if metadata.controls_for_score else "everyone else"

    def build_document(self) -> Document:
        """Build the report."""
        metadata, subgroups = self._metadata, self._subgroups
        power_table, sections = self._build_power_table(), []
        summary: list[Block] = [power_table]
        if subgroups:
            summary = [self._build_summary_table()]
            sections = [Section("Confirmed subgroups", [self._build_detail_table(), self._build_chart()])]
            sections.append(Section("What the scan could find", [power_table]))
        findings = [self._describe_first_subgroup(item) for item in subgroups[:1]]
        conclusion = self._describe_count() if subgroups else self._describe_power()
        people = format_count(metadata.sample_size, "person", "people")
        features = format_count(len(metadata.features), "feature")
        topic = f"gaps in the {self._metric}" if self._has_groups else f"the {self._metric}"
        return Document(
            title=self._options.title or f"Subgroup scan of {topic}",
            subtitle=f"A search of {features}, using data on {people}.",
            findings=[conclusion, *findings, *self._list_caveats()],
            summary=summary,
            terminal_summary=self._list_terminal_lines(),
            next_steps=self._list_next_steps(),
            suppression_note=describe_masking(self._options.min_cell) if metadata.masked_count else "",
            sections=sections,
            method=self._describe_method(),
            inputs=self._describe_inputs(),
        )

    def _to_quantity(self, estimate: Estimate | None, unit: Unit) -> Quantity:
        return Quantity.from_estimate(estimate or Estimate(None, None, None), unit, self._metadata.confidence)

    def _format_label(self, subgroup: Subgroup) -> str:
        comparison = f" ({_format_comparison(subgroup)})" if self._has_groups else ""
        return subgroup.description + comparison

    def _build_summary_table(self) -> Table:
        rows: list[list[Cell]] = [
            [
                f"{number}. {self._format_label(item)}",
                Quantity(item.size, COUNT),
                self._to_quantity(item.difference, _SIGNED_POINTS),
            ]
            for number, item in enumerate(self._subgroups, 1)
        ]
        return Table("Subgroups", ["Subgroup", "Size", f"Difference in {self._metric} (points)"], rows)

    def _list_terminal_lines(self) -> list[Block]:
        """List the subgroups after the first as text, since a terminal's table cannot wrap their labels."""
        items: dict[str, Text | None] = {
            f"Subgroup {number}": t"{self._format_label(item)}. Size {item.size:,}; difference "
            t"{self._to_quantity(item.difference, _SIGNED_POINTS):ci}."
            for number, item in enumerate(self._subgroups[1:], 2)
        }
        return [DefinitionList(items)] if items else []

    def _build_detail_table(self) -> Table:
        rows: list[list[Cell]] = [
            [
                f"Subgroup {number}",
                Quantity(item.size, COUNT),
                Quantity(item.fraction, PERCENT),
                self._to_quantity(item.rate, PERCENT),
                self._to_quantity(item.comparison_rate, PERCENT),
                self._to_quantity(item.difference, _SIGNED_POINTS),
                *([self._to_quantity(item.difference_elsewhere, _SIGNED_POINTS)] if self._has_groups else []),
            ]
            for number, item in enumerate(self._subgroups, 1)
        ]
        headers = ["In the subgroup", capitalize_first(self._others), "Difference (points)"]
        if self._has_groups:
            headers = ["First group", "Second group", "Difference (points)", "Difference elsewhere (points)"]
        note = "Sizes count all the rows. Rates are from the confirmation sample. Subgroups can overlap."
        title = f"{capitalize_first(self._metric)} by subgroup"
        return Table(title, ["Subgroup", "Size", "Share of all", *headers], rows, note)

    def _build_chart(self) -> IntervalChart:
        rows = [
            IntervalRow(f"Subgroup {number}", self._to_quantity(item.difference, _SIGNED_POINTS))
            for number, item in enumerate(self._subgroups, 1)
        ]
        return IntervalChart(f"Difference in {self._metric}, in percentage points", rows)

    def _build_power_table(self) -> Table:
        rows: list[list[Cell]] = [
            [
                _format_comparison(item) if self._has_groups else "Everyone",
                self._to_quantity(item.overall, _SIGNED_POINTS if self._has_groups else PERCENT),
                *(Quantity(detectable.effect, POINTS) for detectable in item.detectable_effects),
            ]
            for item in self._baselines
        ]
        headers = ["People", f"Overall {self._metric}"]
        if self._has_groups:
            headers = ["Comparison", "Overall difference (points)"]
        return Table(
            "Smallest detectable effect (points), by the subgroup's share of the people",
            [*headers, *(f"{fraction:.0%}" for fraction in SUBGROUP_FRACTIONS)],
            rows,
            f"An effect of this size, in a subgroup that one or two conditions describe, is found in about "
            f"{POWER:.0%} of samples or more. With n/a, the data are too few to find any effect reliably.",
        )

    def _describe_claim(self) -> str:
        if self._has_groups:
            return (
                f"a group's {self._metric} is {self._direction} than the other's, and by more than elsewhere"
            )
        return f"the {self._metric} is {self._direction} than for {self._others}"

    def _describe_count(self) -> Finding:
        count = len(self._subgroups)
        return Finding(
            "adverse",
            f"The scan found {format_count(count, 'subgroup')} in which {self._describe_claim()}.",
            f"{'It' if count == 1 else 'Each'} was confirmed on people who were not used to find it.",
        )

    def _describe_first_subgroup(self, subgroup: Subgroup) -> Finding:
        rate, other_rate = (
            self._to_quantity(item, PERCENT) for item in (subgroup.rate, subgroup.comparison_rate)
        )
        difference = self._to_quantity(subgroup.difference, _SIGNED_POINTS)
        subject, other, elsewhere = f"The {self._metric} is", self._others, list[Text]()
        if self._has_groups:
            subject = f"By {subgroup.attribute}, the {self._metric} of {subgroup.group} is"
            other = str(subgroup.comparison_group)
            elsewhere = [
                t"Elsewhere it is {self._to_quantity(subgroup.difference_elsewhere, _SIGNED_POINTS)}."
            ]
        rates: Text = t"{subject} {rate}, against {other_rate} for {other}."
        if rate.value is None or other_rate.value is None:
            rates = t"{subject} {self._direction} than for {other}, whatever the missing outcomes are."
        return Finding(
            "adverse",
            t"Subgroup 1: {subgroup.description} ({Quantity(subgroup.fraction, PERCENT)} of all).",
            join_text([rates, t"The difference is {difference:ci}.", *elsewhere]),
        )

    def _describe_power(self) -> Finding:
        # The comparison with the least power is quoted, so that the statement holds for all of them.
        clauses: list[Text] = []
        for index, fraction in enumerate(SUBGROUP_FRACTIONS):
            effects = [baseline.detectable_effects[index].effect for baseline in self._baselines]
            if None not in effects and index:
                effect = Quantity(max(filter(None, effects)), POINTS)
                clauses.append(t"{effect} in a subgroup with {fraction:.0%} of the people")
        body: Text = (
            t"It would probably have found an effect of {join_text(clauses[:_MAX_QUOTED_EFFECTS], ', or ')}."
        )
        if not clauses:
            has_power = any(
                item.effect for baseline in self._baselines for item in baseline.detectable_effects
            )
            scope = " in every comparison; the table has those that it could" if has_power else ""
            body = f"With these data, it could not have found even a large effect reliably{scope}."
        headline = f"The scan found no subgroup in which {self._describe_claim()}."
        return Finding("info" if clauses else "inconclusive", headline, body)

    def _list_caveats(self) -> list[Finding]:
        metadata, findings = self._metadata, []
        if names := metadata.unsearchable_features:
            body = (
                "Such a feature is constant, or most of its values are categories that too few people share. "
                "Subgroups that it describes could be missed. Convert it to numbers or to broader categories."
            )
            findings.append(
                Finding("inconclusive", t"The scan could make little use of {join_series(names)}.", body)
            )
        if counts := [t"{count:,} for {name}" for name, count in metadata.unknown_group_counts.items()]:
            body = "They are in no comparison, so a gap among them cannot be found, whatever its size."
            findings.append(
                Finding("inconclusive", t"Some rows are of unknown group: {join_series(counts)}.", body)
            )
        if metadata.blocked_count:
            findings.append(
                Finding(
                    "inconclusive",
                    f"Missing outcomes leave {format_count(metadata.blocked_count, 'candidate')} "
                    f"unconfirmed.",
                    f"Each is statistically significant among the known outcomes, but the "
                    f"{format_count(metadata.missing_outcome_count, 'missing outcome')} could reverse that.",
                )
            )
        if count := metadata.missing_prediction_count:
            headline = f"The scan excludes {format_count(count, 'row')} without a prediction."
            findings.append(Finding("inconclusive", headline, "Its results describe only the other rows."))
        if count := metadata.suppressed_count:
            headline = f"The report omits {format_count(count, 'confirmed subgroup')}."
            body = f"Each differs from a listed one by fewer than {self._options.min_cell} people."
            findings.append(Finding("info", headline, body))
        return findings

    def _list_next_steps(self) -> list[Text]:
        steps: list[Text] = [
            "Repeat the scan when there are more rows, or other features to describe people by."
        ]
        if self._subgroups and self._has_groups:
            steps = [
                "Audit each subgroup, controlling for legitimate factors, and review a sample of its cases."
            ]
        elif self._subgroups:
            steps = ["Review a sample of each subgroup's cases, and check how its data are recorded."]
        if self._metadata.blocked_count:
            steps.append(
                t"If the rows with outcomes are a random sample, set "
                t"{Parameter('missing_outcomes', 'random')}."
            )
        return steps

    def _describe_method(self) -> dict[str, Text]:
        metadata = self._metadata
        hypothesis = f"A subgroup's {self._metric} is no {self._direction} than for {self._others}."
        if self._has_groups:
            hypothesis = (
                "Within the subgroup, the first group is at no disadvantage, or at no greater a disadvantage "
                "than outside it. A gap that is the same everywhere is therefore no finding; an audit tests "
                "that."
            )
        method: dict[str, Text] = {
            "Search": f"A random sample of {metadata.search_sample_size:,} people was searched for "
            f"subgroups with at most {format_count(metadata.max_conditions, 'condition')}. The search may "
            "miss some.",
            "Confirmation": f"The other {metadata.confirmation_sample_size:,} people were used to test "
            f"{format_count(metadata.candidate_count, 'candidate')}. Near-duplicates, and subgroups that "
            f"the listed ones explain, are omitted. At most {metadata.max_subgroups} are listed.",
            "Null hypothesis": hypothesis,
            "Confidence intervals": "Those of the subgroups are widened for the number of candidates "
            "(Bonferroni), so they hold although the subgroups were selected. The probability of wrongly "
            f"listing any subgroup is at most {100 - 100 * metadata.confidence:g}%.",
        }
        if metadata.threshold is not None:
            method["Threshold"] = f"Scores of {metadata.threshold:g} or more are selected."
        if metadata.controls_for_score:
            method["Scores"] = (
                "Errors are compared within narrow bands of the score, since any model errs most near its "
                "threshold."
            )
        if metadata.missing_outcome_count:
            method["Missing outcomes"] = (
                "It is assumed that the rows with outcomes are a random sample."
                if metadata.missing_outcomes == "random"
                else "The tests and the confidence intervals cover whatever the missing outcomes may be."
            )
        return method | {
            "Scope": "A subgroup shows where a difference is, and not its cause. This report is not a "
            "finding on whether the decisions are lawful."
        }

    def _describe_inputs(self) -> dict[str, Text]:
        metadata = self._metadata
        has_counts = metadata.sample_size > metadata.row_count
        noun, total = ("People", f", for {metadata.sample_size:,} people") if has_counts else ("Rows", "")
        inputs: dict[str, Text] = {
            "Rows with a prediction": f"{metadata.row_count:,}{total}",
            "Features": join_series(metadata.features, _MAX_LISTED_NAMES),
        }
        if count := metadata.missing_prediction_count:
            by_group = _format_group_counts(metadata.missing_prediction_counts)
            inputs["Rows without a prediction"] = t"{count:,}, which are excluded.{by_group}"
        if count := metadata.missing_outcome_count:
            inputs[f"{noun} without an outcome"] = (
                t"{count:,}.{_format_group_counts(metadata.missing_outcome_counts)}"
            )
        if counts := [t"{count:,} for {name}" for name, count in metadata.unknown_group_counts.items()]:
            inputs[f"{noun} of unknown group"] = (
                t"{join_series(counts)}. They are in no comparison by that attribute."
            )
        if metadata.masked_count:
            inputs[f"{noun} in suppressed groups"] = f"{metadata.masked_count:,}, which count only in sizes."
        if names := [
            t"{item} ({name})" for name, items in metadata.uncompared_groups.items() for item in items
        ]:
            inputs["Groups too small to scan"] = join_series(names, _MAX_LISTED_NAMES)
        if negatives := [
            t"{format_values(items)} in {name}" for name, items in metadata.negative_values.items()
        ]:
            inputs["Values that count as negative"] = join_text(negatives, "; ")
        return inputs


def _format_comparison(item: Subgroup | Baseline) -> str:
    return f"{item.attribute}: {item.group} against {item.comparison_group}"


def _format_group_counts(counts: Mapping[str, Mapping[str, int]]) -> Text:
    sentences = [
        t" By {name}: "
        t"{join_series([t'{count:,} ({group})' for group, count in items.items()], _MAX_LISTED_NAMES)}."
        for name, items in counts.items()
    ]
    return join_text(sentences, "")
