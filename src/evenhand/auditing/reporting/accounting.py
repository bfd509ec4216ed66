"""What an audit covers: its rows, the rows that it excludes by group, and the assumptions about them."""

from collections.abc import Iterator, Sequence

from evenhand.auditing.reporting.group_tables import AttributeView
from evenhand.auditing.results import AuditResult
from evenhand.messages import Parameter, Text, format_count, join_series, join_text
from evenhand.report.document import Cell, Finding, Paragraph, Table
from evenhand.report.quantities import COUNT, PERCENT, SUPPRESSED, Quantity
from evenhand.report.suppression import TOTAL
from evenhand.stats.assumptions import list_stated_assumptions

_RESULT_NAMES = {"decision": "a decision", "amount": "an amount", "score": "a score", "class": "a class"}
_MAX_LISTED_VALUES = 12


def describe_scope(result: AuditResult, views: Sequence[AttributeView]) -> Text:
    """Return the sentences on the people audited, the rows excluded and the assumptions stated."""
    outcome = "received the adverse decision" if result.adverse else "were selected"
    outcome = (
        "scored above the median" if result.median else "passed every stage" if result.stages else outcome
    )
    rate = views[-1].redact_overall_rate("selection_rate", PERCENT)
    # Who has a final decision can show who passed a stage, so the first stage is counted in that case.
    counted = views[0].result if TOTAL in views[-1].redaction.inherited else result
    parts: list[Text] = [format_count(counted.person_count, "person", "people")]
    if counted.has_repeated_persons:
        parts.append(f" in {format_count(counted.rows, 'row')}")
    if rate.value is not None:
        parts.append(t", of whom {rate} {outcome}")
    if result.column != result.kind and not result.stages:
        parts.append(t" (column {result.column})")
    accuracy = views[-1].redact_overall_rate("accuracy", PERCENT, uses_outcomes=True)
    if accuracy.value is not None:
        parts.append(t". The accuracy is {accuracy}")
    sentences: list[Text] = [join_text([*parts, "."], "")]
    exclusions: list[Text] = [
        t"{format_count(attribute.unknown, 'person', 'people')} with no known value of {name}"
        for name, attribute in counted.attributes.items()
        if attribute.unknown and len(attribute.of) == 1
    ]
    redaction = views[0].redaction
    if (skipped_row_count := counted.skipped_rows - redaction.masked_row_count) > 0:
        exclusions.insert(0, f"{format_count(skipped_row_count, 'row')} without {_RESULT_NAMES[result.kind]}")
    if redaction.masked_size:
        exclusions.append(f"{format_count(redaction.masked_size, 'person', 'people')} in suppressed groups")
    if exclusions:
        sentences.append(t"Excluded: {join_series(exclusions, 4)}.")
    if result.randomized:
        sentences.append(
            t"Results by {join_series(result.randomized)} are estimated from randomized reports."
        )
    if result.probabilities:
        sentences.append(t"Results by {join_series(result.probabilities)} are estimated from probabilities.")
    if result.assumptions:
        sentences.append(t"Assumed: {list_stated_assumptions(result.assumptions)}.")
    return join_text(sentences)


def describe_inputs(result: AuditResult) -> dict[str, Text]:
    """Return the facts about the input that every page lists."""
    inputs: dict[str, Text] = {}
    # In a frequency table, the number of rows can show which results a small group has.
    if result.rows >= result.person_count:
        inputs["Rows read"] = f"{result.rows + result.skipped_rows + result.filtered_row_count:,}"
    if result.filtered_row_count:
        inputs["Rows filtered out"] = f"{result.filtered_row_count:,}"
    inputs["Stated assumptions"] = (
        t"The user stated that {list_stated_assumptions(result.assumptions)}. The data cannot verify this."
        if result.assumptions
        else "No assumption was stated."
    )
    return inputs


def describe_design(result: AuditResult) -> dict[str, Text]:
    """Return the methods that every kind of audit shares."""
    method: dict[str, Text] = {}
    if result.controls:
        method["Strata"] = (
            t"Stratified results average each group's results over the strata of "
            t"{join_series(result.controls)}, in proportion to all the people in each. Opposite differences "
            t"in different strata can cancel, so each stratum is also checked separately."
        )
    if not result.standard:
        method["Small groups"] = (
            "A group with fewer than 50 people and under 5% of the sample is listed, but determines neither "
            "gaps nor the default reference group. Limits still cover it."
        )
    if result.exclude_small:
        method["Excluded groups"] = (
            "Groups with under 2% of a table's people are excluded from ratios, gaps and limits."
        )
    if result.has_repeated_persons:
        method["Repeated people"] = (
            "Results are by row. Rows with the same identifier count as one person in confidence intervals "
            "and tests, and a limit must also hold when each person counts once."
        )
    if result.weighted:
        method["Weights"] = "Results use the survey weights."
    if result.randomized:
        attributes = join_series(
            t"{name}" if summary.epsilon is None else t"{name} (epsilon {summary.epsilon:.3g})"
            for name, summary in result.randomized.items()
        )
        method["Randomization"] = (
            t"Results by {attributes} are reconstructed from randomized reports, and their confidence "
            t"intervals include that noise. This assumes that the audited results were made without the "
            t"reports."
        )
    method["Scope"] = (
        "The audit measures differences. It shows neither their cause nor whether they are lawful."
    )
    return method


def describe_exclusions(views: Sequence[AttributeView]) -> Table | Paragraph:
    """Return the table of excluded rows, or a sentence if every row has a result, a group and an outcome."""
    has_exclusions = any(
        view.result.skipped_rows
        or view.attribute.unknown
        or view.redaction.inherited
        or any(group.missing_outcomes for group in view.attribute.groups.values())
        for view in views
    )
    return _build_exclusion_table(views) if has_exclusions else Paragraph("No row is excluded.")


def _build_exclusion_table(views: Sequence[AttributeView]) -> Table:
    """Count the rows that are analyzed and excluded in each group of each single attribute."""
    rows: list[list[Cell]] = []
    for view in views:
        attribute = view.attribute
        if view.is_intersection:
            continue
        has_outcomes = any(row.group and row.group.missing_outcomes for row in view.unadjusted.shown_rows)
        counts: list[tuple[Text, Quantity, Quantity, Quantity | None]] = []
        for row in view.unadjusted.rows:
            if (group := row.group) is None:
                counts.append((row.name, SUPPRESSED, SUPPRESSED, None))
                continue
            without_outcome = Quantity(group.missing_outcomes or 0, COUNT) if has_outcomes else None
            counts.append(
                (
                    row.name,
                    Quantity(group.n, COUNT),
                    Quantity(group.missing_predictions, COUNT),
                    without_outcome,
                )
            )
        for name, count in attribute.unobserved_groups.items():
            if view.unadjusted.find_row(name) is None:
                cells = [
                    view.redaction.results.redact(Quantity(value, COUNT), sample_size=count)
                    for value in (0, count)
                ]
                counts.append((t"{name}", cells[0], cells[1], None))
        if attribute.unknown or attribute.unknown_missing_predictions or TOTAL in view.redaction.inherited:
            unknown_counts = map(
                view.redact_total_count, (attribute.unknown, attribute.unknown_missing_predictions)
            )
            counts.append(("Unknown (in no comparison)", next(unknown_counts), next(unknown_counts), None))
        # A stage without exclusions would only repeat the sizes in its own tables.
        if view.stage is None or any(excluded.value for _, _, excluded, _ in counts):
            rows += [[view.subject, *cells] for cells in counts]
    headers = [
        "Attribute",
        "Group",
        "Rows with a result",
        "Excluded: no result, or suppressed"
        if views[0].redaction.masked_row_count
        else "Excluded: no result",
        "Included without an outcome",
    ]
    column_count = len(headers) - (not any(row[-1] for row in rows))
    return Table("", headers[:column_count], [row[:column_count] for row in rows], label_column_count=2)


def build_caveats(result: AuditResult) -> Iterator[Finding]:
    """Report how values were read, and what the audit omits."""
    for name, answers in result.nonresponse_counts.items():
        values = join_series(
            (t'"{answer}" ({count:,})' for answer, count in answers.items()), _MAX_LISTED_VALUES
        )
        remedy = "" if result.standard else t"To treat one as a group, use {Parameter('keep_groups')}."
        yield Finding("info", t"In {name}, these answers count as unknown: {values}.", remedy)
    for name, labels in result.negative_values.items():
        values = join_series((t'"{label}"' for label in labels), _MAX_LISTED_VALUES)
        yield Finding("info", t"In {name}, all of these values count as negative: {values}.")
    for name, codes in result.missing_values.items():
        yield Finding(
            "info",
            t"In {name}, these values count as missing: {join_series(f'{code:.15g}' for code in codes)}.",
        )
    for note in (*result.notes, *result.omitted):
        headline, separator, body = note.partition(". ")
        yield Finding("info", headline + separator.strip(), body)
