"""The flags that `audit`, `fit`, `compare` and `monitor` share, and the input that they describe."""

import csv
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from evenhand.cli.command import (
    GROUP_DEFINITIONS_HELP,
    GROUPS_HELP,
    INDIRECT_GROUPS_HELP,
    LIMITS_HELP,
    MISSING_DATA_HELP,
    ROWS_HELP,
)
from evenhand.cli.console import print_message
from evenhand.cli.option_types import Flag, RepeatedOption, parse_number, parse_numbers_by_column
from evenhand.cli.read_options import ReadOptions
from evenhand.cli.report_flags import ReportFlags, emit_result
from evenhand.errors import InputError
from evenhand.messages import format_count
from evenhand.options import build_options
lazy from evenhand.cli.extended_result import ExtendedResult
lazy from evenhand.dataset.dataset import Dataset
lazy from evenhand.dataset.indicators import detect_indicator_sets
lazy from evenhand.dataset.options import DatasetOptions
lazy from evenhand.dataset.randomized_columns import (
    is_same_attribute,
    list_column_candidates,
    strip_randomized_suffix,
)
lazy from evenhand.dataset.roles import Role
lazy from evenhand.io.file_table import FileTable
lazy from evenhand.io.header_detection import find_column_indices
lazy from evenhand.io.row_filters import get_condition_columns
lazy from evenhand.privacy.mechanisms.scheme import Scheme
lazy from evenhand.report.result import Result

type MissingDataAssumption = Annotated[Literal["unknown", "random"], Parameter(group=MISSING_DATA_HELP)]


@Parameter(name="*", group=GROUPS_HELP)
@dataclass(frozen=True, kw_only=True)
class GroupFlags:
    """The sensitive attributes and the definition of their groups.

    Parameters
    ----------
    group
        A column of groups, such as sex. Repeat it for several.
    probability
        A column with one group's probability, such as from BISG: `race:White=p_white`. Repeat it for each
        group. A --group of the same name then contains the self-reported groups of a random sample.
    geography
        The column of areas from which the probabilities were estimated. Limits must then also hold for the
        within-area estimate.
    accept_proxy_assumptions
        Allow a limit to pass, or be certified, from probabilities without any self-reported groups.
    control
        A column of legitimate strata, such as department, to compare within. It can be repeated.
    band
        Bin a numeric column into groups at these edges: `age=40,62`. It can be repeated.
    merge
        Combine groups under a new name: `race:Other=Inuit,Pacific Islander`. It can be repeated.
    indicators
        Columns of 0 and 1 that are one attribute: `race=black,asian,white`. Such sets among the --group
        columns are recognized, unless this is `none`.
    unknown
        A nonresponse value, in addition to the defaults such as Unknown. Text also marks a missing
        decision. It can be repeated.
    keep_group
        A default nonresponse value to treat as a group or a decision. It can be repeated.
    scheme
        The TOML file that specifies how the groups were randomized.
    groups_file
        A second file that contains the groups.
    on
        The id column that both files have.
    allow_absent_people
        The people who are only in --groups-file were not subject to these decisions. Without it, a limit is
        not checked if there are any.
    """

    group: RepeatedOption = None
    probability: Annotated[RepeatedOption, Parameter(group=INDIRECT_GROUPS_HELP)] = None
    geography: Annotated[str | None, Parameter(group=INDIRECT_GROUPS_HELP)] = None
    accept_proxy_assumptions: Annotated[Flag, Parameter(group=INDIRECT_GROUPS_HELP)] = False
    control: RepeatedOption = None
    band: Annotated[RepeatedOption, Parameter(group=GROUP_DEFINITIONS_HELP)] = None
    merge: Annotated[RepeatedOption, Parameter(group=GROUP_DEFINITIONS_HELP)] = None
    indicators: Annotated[RepeatedOption, Parameter(group=GROUP_DEFINITIONS_HELP)] = None
    unknown: Annotated[RepeatedOption, Parameter(group=GROUP_DEFINITIONS_HELP)] = None
    keep_group: Annotated[RepeatedOption, Parameter(group=GROUP_DEFINITIONS_HELP)] = None
    scheme: Annotated[Path | None, Parameter(group=INDIRECT_GROUPS_HELP)] = None
    groups_file: Annotated[Path | None, Parameter(group=INDIRECT_GROUPS_HELP)] = None
    on: Annotated[str | None, Parameter(group=INDIRECT_GROUPS_HELP)] = None
    allow_absent_people: Annotated[Flag, Parameter(group=INDIRECT_GROUPS_HELP)] = False

    @property
    def columns(self) -> list[str]:
        """The columns that contain sensitive attributes."""
        indicator_sets = self.parse_indicator_sets() or {}
        group_columns = [name for name in self.group or () if name not in indicator_sets]
        if not group_columns and not indicator_sets and not self.probability:
            raise InputError("Specify a column of groups, as in --group sex.")
        return group_columns + [
            column for columns in indicator_sets.values() for column in columns if column not in group_columns
        ]

    def parse_probability_columns(self) -> dict[str, dict[str, str]]:
        """Parse `--probability` into column names by attribute and group."""
        probability_columns: dict[str, dict[str, str]] = {}
        for text in self.probability or ():
            target, _, column = (token.strip() for token in text.rpartition("="))
            name, _, group = (token.strip() for token in target.partition(":"))
            if not (name and group and column):
                raise InputError(
                    t"--probability takes ATTRIBUTE:GROUP=COLUMN, as in race:White=p_white; got {text!r}."
                )
            name = next(
                (
                    known_name
                    for known_name in [*self.columns, *probability_columns]
                    if is_same_attribute(known_name, name)
                ),
                name,
            )
            if group.casefold() in map(str.casefold, probability_columns.setdefault(name, {})):
                raise InputError(
                    t"--probability is given twice for {group}. To combine columns, use --merge."
                )
            probability_columns[name][group] = column
        return probability_columns

    @property
    def attributes(self) -> list[str]:
        return list(dict.fromkeys([*self.columns, *self.parse_probability_columns()]))

    def resolve_attribute_name(self, name: str) -> str:
        """Return the spelling that `--group` or `--control` uses for `name`."""
        known_names = [*self.attributes, *(self.parse_indicator_sets() or ()), *(self.control or ())]
        return next(
            (strip_randomized_suffix(column) for column in known_names if is_same_attribute(column, name)),
            name,
        )

    def parse_indicator_sets(self) -> dict[str, list[str]] | None:
        if self.indicators is None or [text.lower() for text in self.indicators] == ["none"]:
            return None if self.indicators is None else {}

        def resolve_group_column(column: str) -> str:
            return next((name for name in self.group or () if is_same_attribute(name, column)), column)

        named_lists = [
            _parse_named_list("--indicators", text, "race=black,asian,white") for text in self.indicators
        ]
        if len(dict(named_lists)) < len(named_lists):
            raise InputError("--indicators names one attribute twice. List all its columns at once.")
        return {name: [resolve_group_column(column) for column in columns] for name, columns in named_lists}

    def to_kwargs(self) -> dict[str, Any]:
        optional_kwargs = {
            "group_probabilities": self.parse_probability_columns(),
            "geography": self.geography,
            "control_features": self.control,
        }
        return _drop_empty_values(optional_kwargs) | {
            "sensitive_features": self.columns,
            "bands": self._parse_bands(),
            "merge": self._parse_merges(),
            "indicators": self.parse_indicator_sets(),
            "unknown": self.unknown,
            "keep_groups": self.keep_group,
        }

    def _parse_bands(self) -> dict[str, list[float]]:
        bands = {}
        for text in self.band or ():
            name, edges = _parse_named_list("--band", text, "age=40,62")
            if self.resolve_attribute_name(name) in bands:
                raise InputError(t"--band is given twice for {name}. List its edges once, as in age=40,62.")
            bands[self.resolve_attribute_name(name)] = [
                parse_number("--band", edge, "numbers, as in age=40,62") for edge in edges
            ]
        return bands

    def _parse_merges(self) -> dict[str, dict[str, list[str]]]:
        merges: dict[str, dict[str, list[str]]] = {}
        for text in self.merge or ():
            target, values = _parse_named_list("--merge", text, "race:Other=Inuit,Pacific Islander")
            name, colon, merged_name = target.partition(":")
            if not colon and len(self.attributes) > 1:
                raise InputError(t"Specify the attribute, as in --merge {self.attributes[0]}:{text}.")
            name, merged_name = (name, merged_name) if colon else (self.attributes[0], target)
            merges.setdefault(self.resolve_attribute_name(name), {}).setdefault(
                merged_name.strip(), []
            ).extend(values)
        return merges


@Parameter(name="*", group=ROWS_HELP)
@dataclass(frozen=True, kw_only=True)
class RowFlags:
    """The outcomes, weights and selection of rows, and the treatment of missing data.

    Parameters
    ----------
    label
        The column of true outcomes. A row without one still counts in selection rates.
    missing_outcomes
        `random` if the rows with outcomes are a random sample. By default a limit on error rates must hold
        whatever the missing outcomes are.
    positive
        The positive value of decisions and outcomes, repeated for several. 0/1, true/false and yes/no need
        none.
    adverse
        The positive value is unfavorable, such as high risk.
    person
        A column of ids. Rows that share one count as one person. --on implies it.
    count
        A column with the number of people that each row represents.
    weight
        A column of survey weights.
    where
        Select rows: `year=2024`, `action=1,2,3`, `site!=Test`, `'year>=2010'` or `'date<2024-07-01'`. It can
        be repeated. With `=` or a comparison, blank cells are an error until `'year!='` excludes them.
    missing_value
        Sentinel values that mean "missing" in a numeric column: `score=-1,9999`. It can be repeated.
    keep_value
        Numbers that resemble sentinel values but are real: `pay=999999`. It can be repeated.
    missing_predictions
        `random` if the rows without a decision, score or amount are a random sample of their group. By
        default a limit must hold whatever those rows contain.
    missing_groups
        `random` if the rows of unknown group are a random sample. By default a limit must hold whichever
        groups they belong to.
    """

    label: str | None = None
    positive: RepeatedOption = None
    adverse: Flag = False
    person: str | None = None
    count: str | None = None
    weight: str | None = None
    where: RepeatedOption = None
    missing_value: Annotated[RepeatedOption, Parameter(group=MISSING_DATA_HELP)] = None
    keep_value: Annotated[RepeatedOption, Parameter(group=MISSING_DATA_HELP)] = None
    missing_outcomes: MissingDataAssumption = "unknown"
    missing_predictions: MissingDataAssumption = "unknown"
    missing_groups: MissingDataAssumption = "unknown"


@Parameter(name="*", group=LIMITS_HELP)
@dataclass(frozen=True, kw_only=True)
class LimitFlags:
    """The limits on disparities.

    Parameters
    ----------
    max_gap
        A limit on the highest rate minus the lowest: `0.05`, or `sex=0.05`, repeated. For amounts, `5%` is
        relative to the reference group's mean.
    min_ratio
        A limit on the lowest rate over the highest, or over the reference's: `0.8`, or `sex=0.8`, repeated.
    constraints
        The rates that the limits apply to: demographic-parity, equal-opportunity,
        true-positive-rate-parity, false-positive-rate-parity, equalized-odds or predictive-parity. In an
        audit of amounts, mean-error or mean-absolute-error limits the gap in a regression model's errors.
    reference
        The reference group for ratios, instead of the highest: `White`, or `race=White`. It can be repeated.
    exclude_small
        Exclude groups with under 2% of the people from the ratios and the limits.
    """

    max_gap: RepeatedOption = None
    min_ratio: RepeatedOption = None
    constraints: str = "demographic-parity"
    reference: RepeatedOption = None
    exclude_small: Flag = False

    def to_kwargs(self, groups: GroupFlags, command_input: CommandInput) -> dict[str, Any]:
        limits_by_parameter = {
            "max_gap": _parse_limits("--max-gap", self.max_gap, groups),
            "min_ratio": _parse_limits("--min-ratio", self.min_ratio, groups),
        }
        named_attributes = {
            name for limits in limits_by_parameter.values() for name in limits if name != _ALL_ATTRIBUTES_KEY
        }
        kwargs: dict[str, Any] = {}
        for parameter, limits in limits_by_parameter.items():
            default_limit = limits.pop(_ALL_ATTRIBUTES_KEY, None)
            if limits and default_limit is not None:
                # Named limits override the default limit.
                limits = (
                    dict.fromkeys(command_input.get_attribute_names(named_attributes), default_limit) | limits
                )
            kwargs[parameter] = limits or default_limit
        return kwargs | {
            "constraints": self.constraints,
            "reference": self.reference,
            "exclude_small": self.exclude_small,
        }


_ALL_ATTRIBUTES_KEY = ""
_MAX_LISTED_GROUPS = 12
DEFAULT_GROUP_FLAGS, DEFAULT_ROW_FLAGS, DEFAULT_LIMIT_FLAGS = GroupFlags(), RowFlags(), LimitFlags()


class CommandInput:
    """A command's input files, opened for `columns` and for the columns that the shared flags name.

    If the file has `id_column`, it is the default person id when `--person` and `--on` are absent.
    """

    def __init__(
        self,
        file: Path,
        columns: list[str],
        groups: GroupFlags,
        rows: RowFlags,
        reading: ReadOptions,
        id_column: str | None = None,
    ) -> None:
        self._file, self._group_flags, self._row_flags = file, groups, rows
        self.scheme: Scheme | None = None if groups.scheme is None else Scheme.load(groups.scheme)
        option_columns = (
            rows.label,
            rows.person,
            rows.count,
            rows.weight,
            groups.geography,
            *(groups.control or ()),
        )
        requested_columns = [
            *columns,
            *(name for name in option_columns if name is not None),
            *get_condition_columns(rows.where or []),
        ]
        self._column_names = [*columns, *groups.columns, *(groups.control or ())]
        attributes = [list_column_candidates(name, self.scheme) for name in groups.columns]
        attributes += [
            (column,)
            for by_group in groups.parse_probability_columns().values()
            for column in by_group.values()
        ]
        table = FileTable.open_with_groups(
            file,
            requested_columns,
            attributes,
            groups_file=groups.groups_file,
            on=groups.on,
            **asdict(reading),
        )
        self.table: FileTable = table.filter_rows(rows.where) if rows.where else table
        self._absent_people = table.count_absent_people(attributes[: len(groups.columns)])
        self.paths = [*self.table.paths, *([groups.scheme] if groups.scheme else [])]
        implied_person_column = groups.on or (
            id_column if id_column is not None and table.has_column(id_column) else None
        )
        self.person_column = rows.person or (None if rows.count else implied_person_column)

    def to_kwargs(self) -> dict[str, Any]:
        """Convert the group and row flags to keyword arguments of the API."""
        rows = self._row_flags
        optional_kwargs = {
            "scheme": self.scheme,
            "missing_values": self._parse_sentinel_values("--missing-value", rows.missing_value),
            "keep_values": self._parse_sentinel_values("--keep-value", rows.keep_value),
            "missing_predictions": rows.missing_predictions == "random" and "random",
            "missing_groups": rows.missing_groups == "random" and "random",
            "accept_proxy_assumptions": self._group_flags.accept_proxy_assumptions,
        }
        return (
            self._group_flags.to_kwargs()
            | _drop_empty_values(optional_kwargs)
            | {
                "data": self.table,
                "missing_outcomes": rows.missing_outcomes,
                "pos_label": rows.positive,
                "adverse": rows.adverse,
                "person": self.person_column,
                "counts": rows.count,
                "sample_weight": rows.weight,
            }
        )

    def _validate_absent_people(self, result: Result) -> None:
        """Reject a result with verdicts if some people are only in the groups file."""
        flags = self._group_flags
        if self._absent_people.count and not flags.allow_absent_people and result.verdicts():
            raise InputError(
                t"{flags.groups_file} has people with no row in {self._file}: "
                t"{self._describe_absent_people()} Their results are unknown, so omitting them "
                t"could conceal a disparity. Add their rows, with a blank result if it is unknown. If they "
                t"were not subject to these decisions, set --allow-absent-people.",
                parameter="allow_absent_people",
            )

    def _describe_absent_people(self) -> str:
        """Format the number of people who are only in the groups file, in total and by group."""
        sentences = [f"{self._absent_people.count:,} of {self._absent_people.listed_count:,}."]
        for name, counts in self._absent_people.group_counts.items():
            items = [f"{count:,} of {size:,} ({group})" for group, (count, size) in counts.items()]
            if (omitted_count := len(items) - _MAX_LISTED_GROUPS) > 0:
                items[_MAX_LISTED_GROUPS:] = [f"and {format_count(omitted_count, 'more value')}"]
            sentences.append(f"By {name}: {', '.join(items)}.")
        if self._group_flags.allow_absent_people:
            sentences.append("They are stated not to have been subject to these decisions.")
        return " ".join(sentences)

    def get_attribute_names(self, standalone_columns: Collection[str]) -> list[str]:
        """Return the attribute names that limits can use. A set of indicator columns is one attribute."""
        groups = self._group_flags
        names = [groups.resolve_attribute_name(column) for column in groups.attributes]
        indicator_sets = groups.parse_indicator_sets()
        if indicator_sets is None and len(set(names) - set(standalone_columns)) > 1:
            indicator_sets = detect_indicator_sets(self._build_attribute_dataset(), standalone_columns)
        indicator_columns = {column for columns in (indicator_sets or {}).values() for column in columns}
        return [*(name for name in names if name not in indicator_columns), *(indicator_sets or ())]

    def _parse_sentinel_values(self, flag: str, option_values: list[str] | None) -> dict[str, list[float]]:
        """Parse values by column, spelling each name as the flag that selects the column does."""
        values_by_column: dict[str, list[float]] = {}
        for name, values in parse_numbers_by_column(flag, option_values).items():
            indices = find_column_indices(self._column_names, name)
            values_by_column.setdefault(self._column_names[indices[0]] if indices else name, []).extend(
                values
            )
        return values_by_column

    def _build_attribute_dataset(self) -> Dataset:
        """Build a dataset of the group columns and counts, without predictions or outcomes."""
        kwargs = self.to_kwargs() | {"person": None, "sample_weight": None, "pos_label": None}
        # The only numeric columns of this dataset are the banded ones and the counts.
        banded_names = self._group_flags.to_kwargs()["bands"]
        for parameter, flag, option_values in (
            ("missing_values", "--missing-value", self._row_flags.missing_value),
            ("keep_values", "--keep-value", self._row_flags.keep_value),
        ):
            if option_values:
                kwargs[parameter] = {
                    name: values
                    for name, values in self._parse_sentinel_values(flag, option_values).items()
                    if self._group_flags.resolve_attribute_name(name) in banded_names
                    or name == kwargs.get("counts")
                }
        options = build_options(DatasetOptions, kwargs)
        return Dataset.from_options(None, Role.VOTE, None, options, requires_scheme=False)

    def build_provenance(self, columns_by_role: Mapping[str, str | None]) -> dict[str, str]:
        """Describe the input for a report. `columns_by_role` has the command's own columns."""
        table, rows = self.table, self._row_flags
        files = ", ".join(path.name for path in (self._file, self._group_flags.groups_file) if path)
        metadata = dict(columns_by_role) | {
            "Outcome": rows.label,
            "Positive value": ", ".join(rows.positive or ()),
            "Probabilities": ", ".join(self._group_flags.probability or ()),
            "Person": self.person_column,
            "Count": rows.count,
            "Weight": rows.weight,
            "Joined on": self._group_flags.on,
            "Unmatched rows": f"{table.unmatched_row_count:,}, counted as unknown"
            if table.unmatched_row_count
            else None,
            "Only in the groups file, not analyzed": self._describe_absent_people()
            if self._absent_people.count
            else None,
            "Row filter": f"{'; '.join(rows.where)} ({table.excluded_row_count:,} excluded)"
            if rows.where
            else None,
            "Warnings": " ".join(table.warnings),
        }
        return {"Input": files, "SHA-256": table.compute_checksum()} | {
            role: value for role, value in metadata.items() if value
        }

    def emit_result(
        self,
        result: Result,
        flags: ReportFlags,
        columns_by_role: Mapping[str, str | None],
        json_output: tuple[Path, str] | None = None,
    ) -> None:
        """Call `emit_result` with this input's provenance and paths, and print the input's warnings."""
        self._validate_absent_people(result)
        source = None if flags.report is None else self.build_provenance(columns_by_role)
        if self._absent_people.count and flags.format == "json":
            absent_people = {
                "count": self._absent_people.count,
                "groups": self._absent_people.to_counts(),
                "allowed": self._group_flags.allow_absent_people,
            }
            result = ExtendedResult(result, {"absent_people": absent_people})
        emit_result(result, flags, source=source, inputs=self.paths, json_output=json_output)
        self.print_warnings()

    def print_warnings(self) -> None:
        """Print the reader's warnings, and the numbers of unmatched and excluded rows."""
        for warning in self.table.warnings:
            print_message(warning)
        if self.table.unmatched_row_count:
            print_message(
                f"Rows with no match in {self._group_flags.groups_file}, counted as unknown: "
                f"{self.table.unmatched_row_count:,}."
            )
        if self._absent_people.count:
            print_message(
                f"People who are only in {self._group_flags.groups_file}, and were not analyzed: "
                f"{self._describe_absent_people()}"
            )
        if self._row_flags.where:
            print_message(f"Rows excluded by --where: {self.table.excluded_row_count:,}.")


def _drop_empty_values(kwargs: Mapping[str, object]) -> dict[str, object]:
    """Remove the arguments of flags that were not provided, which not every API function accepts."""
    return {name: value for name, value in kwargs.items() if value}


def _parse_named_list(flag: str, text: str, example: str) -> tuple[str, list[str]]:
    """Parse `name=a,b`. A value that contains a comma is double-quoted, as in CSV."""
    name, equals, values = text.partition("=")
    if not (equals and name.strip() and values.strip()):
        raise InputError(t"{flag} takes a name and a list, as in {example}; got {text!r}.")
    return name.strip(), [value.strip() for value in next(csv.reader([values], skipinitialspace=True))]


def _parse_limit(flag: str, text: str) -> float | str:
    """Parse one limit. A gap in percent stays a string, since for amounts it is relative to a mean."""
    limit = parse_number(flag, text, "a number such as 0.05")
    is_relative = flag == "--max-gap" and text.strip().endswith("%")
    return text.strip().replace(",", ".") if is_relative else limit


def _parse_limits(flag: str, option_values: list[str] | None, groups: GroupFlags) -> dict[str, float | str]:
    """Parse limits by attribute: `0.05` applies to every attribute, and `race=0.1` to one."""
    assignments = [text.rpartition("=") for text in option_values or ()]
    limits = {
        groups.resolve_attribute_name(name): _parse_limit(flag, value) for name, _, value in assignments
    }
    if len(limits) < len(assignments):
        raise InputError(t"{flag} is given twice. Give one number, or one for each attribute, as sex=0.05.")
    return limits
