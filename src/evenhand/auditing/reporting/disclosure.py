"""The facts and the tables that a Local Law 144 summary must publish (6 RCNY 5-301 to 5-303)."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date

from evenhand.auditing.reporting.columns import Column, make_item_getter
from evenhand.auditing.reporting.data_tables import SheetRow, build_sheet
from evenhand.auditing.reporting.group_tables import START_TO_END, AttributeView, format_group_name
from evenhand.auditing.reporting.redaction import Redaction, get_stage_results
from evenhand.auditing.reporting.topics.classes import list_classes, make_share_column
from evenhand.auditing.reporting.topics.decisions import IMPACT_RATIO, DecisionTopic
from evenhand.auditing.results import AuditResult
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter, Text, format_count, format_text, join_text
from evenhand.report.document import Cell, DefinitionList, Table
from evenhand.report.quantities import COUNT, RATIO

SIGN_OFF_ROLES = ("Independent auditor", "Employer or employment agency")
_HEADINGS = {
    "audit_date": "Date of the bias audit",
    "tool": "Tool",
    "distribution_date": "Distribution date of the tool",
    "auditor": "Independent auditor",
    "data_source": "Source of the data",
    "data_explanation": "Explanation of the data",
    "exclusion_reason": "Reason for the exclusion",
}


def parse_disclosure(
    disclosure: Mapping[str, str | date | None] | None, standard: str | None
) -> dict[str, str]:
    """Validate `disclosure`, and return the facts that it supplies as text."""
    if disclosure is not None and not isinstance(disclosure, Mapping):
        raise InputError(
            t"{Parameter('disclosure')} must be a dict, such as {{'audit_date': '2026-03-31'}}; got "
            t"{disclosure!r}."
        )
    if unexpected_keys := [key for key in disclosure or () if key not in _HEADINGS]:
        raise InputError(
            t"The keys of {Parameter('disclosure')} must be among {format_values(_HEADINGS)}; got "
            t"{unexpected_keys[0]!r}."
        )
    fields = {
        key: text for key, value in (disclosure or {}).items() if value and (text := str(value).strip())
    }
    if fields and not standard:
        raise InputError(
            t"{Parameter(next(iter(fields)))} is part of a Local Law 144 summary. Set "
            t"{Parameter('standard', 'll144')}, or omit it.",
            parameter="disclosure",
        )
    for key in fields.keys() & {"audit_date", "distribution_date"}:
        try:
            fields[key] = date.fromisoformat(fields[key]).isoformat()
        except ValueError:
            raise InputError(
                t"{Parameter(key)} must be a date such as 2026-03-31; got {fields[key]!r}.",
                parameter="disclosure",
            ) from None
    return fields


def find_missing_fields(result: AuditResult, disclosure: Mapping[str, str]) -> list[str]:
    """Return the keys that the summary requires and `disclosure` lacks."""
    return [key for key in _get_required_keys(result) if key not in disclosure]


def build_field_list(result: AuditResult, disclosure: Mapping[str, str]) -> DefinitionList:
    """List the supplied facts, a placeholder for each missing one, and the counts that the law requires."""
    fields: dict[str, Text | None] = {
        _HEADINGS[key]: disclosure.get(key) for key in _get_required_keys(result)
    }
    applications = f", in {format_count(result.rows, 'application')}" if result.has_repeated_persons else ""
    fields["Individuals assessed"] = f"{result.person_count:,}{applications}"
    unknown_counts = (t"{name}: {attribute.unknown:,}" for name, attribute in result.attributes.items())
    fields["In an unknown category"] = join_text(unknown_counts, "; ")
    exclusions = list(_iter_excluded_categories(result))
    fields["Excluded from the impact ratios"] = join_text(exclusions, "; ") if exclusions else "No category."
    return DefinitionList(fields)


def describe_standard(result: AuditResult) -> dict[str, Text]:
    """Return the method entry on the law."""
    text = (
        "Each impact ratio is a category's rate divided by the highest category's rate. The law sets no "
        "pass mark, and requires an independent auditor. Categories under 2% may be excluded from the "
        "ratios."
    )
    if sum(len(attribute.of) == 1 for attribute in result.attributes.values()) < 2:
        text += " The law requires sex, race/ethnicity and their intersection; this audit has one attribute."
    return {"Local Law 144": text}


def build_required_tables(result: AuditResult) -> tuple[list[Table], Table]:
    """Build the law's tables, which suppress no category, and a data sheet of them all."""
    tables, sheet_rows = list[Table](), list[SheetRow]()
    for stage, stage_result in get_stage_results(result).items():
        for name in stage_result.attributes:
            view = AttributeView(name, stage_result, Redaction(), stage)
            for class_name, columns in _iter_required_columns(view):
                tables.append(_build_required_table(view, class_name, columns))
                labels: SheetRow = {"Stage": stage or START_TO_END} if result.stages else {}
                labels |= {"Attribute": name} | ({} if class_name is None else {"Class": class_name})
                for row in view.unadjusted.rows:
                    sheet_row: SheetRow = {**labels, "Group": row.key_name}
                    sheet_row["Count"] = view.unadjusted.get_cell(row, _APPLICANTS)
                    for column in columns:
                        sheet_row[format_text(column.header)] = view.unadjusted.get_cell(row, column)
                    sheet_row["Excluded"] = "yes" if row.is_excluded else "no"
                    sheet_rows.append(sheet_row)
    return tables, build_sheet("Local Law 144", sheet_rows)


_APPLICANTS = Column("applicants", COUNT, lambda group: group.n)


def _iter_required_columns(view: AttributeView) -> Iterator[tuple[str | None, Sequence[Column]]]:
    """Yield the count, the rate and the ratio of the decision, or of each class."""
    if view.result.kind != "class":
        topic = DecisionTopic(view.result, None)
        yield None, [topic.count, topic.rate, IMPACT_RATIO]
        return
    for name in list_classes(view):
        count = Column("classified", COUNT, make_item_getter(lambda group: group.class_counts, name))
        rate = Column("selection rate", make_share_column(name).unit, make_share_column(name).get_value)
        yield (
            name,
            [
                count,
                rate,
                Column(
                    "impact ratio", RATIO, make_item_getter(lambda group: group.class_impact_ratios, name)
                ),
            ],
        )


def _build_required_table(view: AttributeView, class_name: str | None, columns: Sequence[Column]) -> Table:
    table, columns = view.unadjusted, [_APPLICANTS, *columns]
    rows: list[list[Cell]] = [
        [row.name, *(table.get_cell(row, column) for column in columns)] for row in table.rows
    ]
    for row, cells in zip(table.rows, rows, strict=True):
        cells[-1] = "excluded" if row.is_excluded else cells[-1]
    title = t"{'Intersectional categories' if view.is_intersection else 'Categories'}: {view.subject}"
    note = f"Individuals of unknown category, who are in no row: {view.attribute.unknown:,}."
    headers = ["Category", *(column.header for column in columns)]
    return Table(title if class_name is None else t"{title}, class {class_name}", headers, rows, note)


def _get_required_keys(result: AuditResult) -> list[str]:
    has_exclusions = next(_iter_excluded_categories(result), None) is not None
    return [key for key in _HEADINGS if key != "exclusion_reason" or has_exclusions]


def _iter_excluded_categories(result: AuditResult) -> Iterator[Text]:
    for stage, stage_result in get_stage_results(result).items():
        suffix = "" if stage is None else t" at the {stage} stage"
        for attribute in stage_result.attributes.values():
            for group in attribute.groups.values():
                if group.excluded:
                    name = format_group_name(attribute.of, group.labels)
                    yield t"{name}{suffix} ({format_count(group.n, 'applicant')})"
