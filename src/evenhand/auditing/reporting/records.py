"""An audit's statistics as flat records, for CSV and data frames. Their columns are the keys of its JSON."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import UNSET
from msgspec.structs import astuple

from evenhand.auditing.reporting.group_tables import START_TO_END
from evenhand.auditing.reporting.redaction import get_stage_results
from evenhand.auditing.results import AttributeResult, AuditResult, GroupResult, PopulationResult
from evenhand.report.records import Record, Records
from evenhand.stats.estimates import Estimate

type MutableRecord = dict[str, str | int | float | bool | None]

_TEXT_COLUMNS = ("stage", "stratum", "attribute", "group", "reference", "kind", "measure", "verdict")
_COLUMN_TYPES: Mapping[str, type] = {
    **dict.fromkeys(_TEXT_COLUMNS, str),
    **dict.fromkeys(("n", "people", "missing_outcomes", "missing_predictions", "selected"), int),
    **dict.fromkeys(("tiny", "excluded", "below_four_fifths"), bool),
}
_INTERNAL_FIELDS = {"labels", "subpopulation", "sample_size", "denominators", "is_eligible", "pairwise_ratio"}
# A stratified comparison repeats these.
_SIZE_COLUMNS = {"n", "people", "tiny", "excluded", "missing_outcomes", "missing_predictions"}
_STRATIFIED_PREFIX = "within_strata_"


def build_group_records(result: AuditResult) -> Records:
    """Return one record for each group of each attribute and intersection, at each stage."""
    rows = [
        ({"stage": stage or START_TO_END} if result.stages else {}) | record
        for stage, stage_result in get_stage_results(result).items()
        for record in _iter_wide_records(stage_result)
    ]
    columns = _get_column_types(rows)
    return Records(rows, columns, [name for name in ("stage", "attribute", "group") if name in columns])


def build_csv_records(result: AuditResult) -> Records:
    """Return the records of groups, gaps, strata, excluded rows and limits, distinguished by `kind`."""
    rows = list(
        _iter_decision_records(result) if result.kind == "decision" else _iter_statistic_records(result)
    )
    rows += [
        {"kind": kind, "n": count}
        for kind, count in (
            ("skipped_rows", result.skipped_rows),
            ("left_out_rows", result.filtered_row_count),
        )
        if count
    ]
    for limit in result.limits:
        fields = {
            name: getattr(limit, name)
            for name in ("kind", "stage", "attribute", "measure", "limit", "verdict")
        }
        rows.append(
            _flatten_fields(
                fields | {"checked": Estimate(limit.value, limit.low, limit.high, limit.weighted)}
            )
        )
    leading_columns = ["attribute", "group", "kind"]
    if result.kind == "decision":
        leading_columns += ["stratum"] * bool(result.strata) + ["stage"] * bool(result.stages) + ["n"]
    return Records(rows, _get_column_types([dict.fromkeys(leading_columns), *rows]))


def _get_column_types(rows: Sequence[Record]) -> dict[str, type]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _COLUMN_TYPES.get(name.removeprefix(_STRATIFIED_PREFIX), float) for name in names}


def _flatten_fields(fields: Mapping[str, object], prefix: str = "") -> MutableRecord:
    """Give each estimate its columns, and each item of a mapping both names. Curves stay in the JSON."""
    record: MutableRecord = {}
    for name, value in fields.items():
        if isinstance(value, Estimate):
            record |= value.to_columns(prefix + name)
        elif isinstance(value, dict):
            record |= _flatten_fields(value, prefix if name == "rates" else f"{prefix}{name}_")
        elif value is None or isinstance(value, str | int | float):
            record[prefix + name] = value
    return record


def _flatten_group(group: GroupResult) -> MutableRecord:
    fields = zip(group.__struct_encode_fields__, astuple(group), strict=True)
    return _flatten_fields(
        {name: value for name, value in fields if value is not UNSET and name not in _INTERNAL_FIELDS}
    )


def _iter_wide_records(population: PopulationResult) -> Iterator[MutableRecord]:
    """Yield each group's record, with its stratified statistics in further columns."""
    for name, attribute in population.attributes.items():
        for label, group in attribute.groups.items():
            record: MutableRecord = {"attribute": name, "group": label, "reference": attribute.reference}
            record |= _flatten_group(group)
            if (stratified := attribute.within_strata) and label in stratified.groups:
                fields = {"reference": stratified.reference, **_flatten_group(stratified.groups[label])}
                record |= {
                    _STRATIFIED_PREFIX + key: value
                    for key, value in fields.items()
                    if key not in _SIZE_COLUMNS
                }
            yield record


def _iter_decision_records(result: AuditResult) -> Iterator[MutableRecord]:
    for stage, stage_result in [(UNSET, result), *(result.stages or {}).items()]:
        for stratum, population in [(UNSET, stage_result), *stage_result.strata.items()]:
            labels = _flatten_fields({"stage": stage, "stratum": stratum})
            for name, attribute in population.attributes.items():
                yield from (
                    labels | {"attribute": name} | record for record in _iter_attribute_records(attribute)
                )
            totals = {
                "kind": "everybody",
                "n": population.person_count,
                "missing_outcomes": population.missing_outcomes,
            }
            yield labels | _flatten_fields({**totals, **population.rates})


def _iter_attribute_records(attribute: AttributeResult) -> Iterator[MutableRecord]:
    for prefix, comparison in (("", attribute), ("standardized_", attribute.within_strata)):
        if comparison is not UNSET:
            for label, group in comparison.groups.items():
                yield {
                    "kind": f"{prefix}group",
                    "group": label,
                    **_flatten_group(group),
                    "reference": comparison.reference,
                }
            yield {"kind": f"{prefix}gap", **_flatten_fields(comparison.gaps)}
    yield {"kind": "unknown", "n": attribute.unknown}


def _iter_statistic_records(result: AuditResult) -> Iterator[MutableRecord]:
    yield from ({"kind": "group", **record} for record in _iter_wide_records(result))
    for name, attribute in result.attributes.items():
        for prefix, comparison in (("", attribute), (_STRATIFIED_PREFIX, attribute.within_strata)):
            for measure, gap in comparison.gaps.items() if comparison else ():
                yield {
                    "kind": "gap",
                    "attribute": name,
                    "measure": prefix + measure,
                    **gap.to_columns("difference"),
                }
        yield {"kind": "unknown", "attribute": name, "n": attribute.unknown}
    for stratum, population in result.strata.items():
        yield from (
            {"kind": "group", "stratum": stratum, **record} for record in _iter_wide_records(population)
        )
