"""The dataset: a caller's arguments, resolved and validated once into columns with roles."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

lazy import narwhals.stable.v2 as nw
lazy import polars as pl

from evenhand.dataset.arrays import IntArray, UserArray, UserFrame
from evenhand.dataset.columns import get_column_name, is_table, resolve_column_sources, select_column_rows
from evenhand.dataset.encoded_rows import Aggregator, EncodedRows
from evenhand.dataset.engines.in_memory import InMemoryAggregator
from evenhand.dataset.engines.masking import GroupsByAttribute, validate_masked_attributes
from evenhand.dataset.group_encoding import (
    GroupOptions,
    normalize_responses,
    resolve_missing_decision_keys,
    resolve_nonresponse_keys,
    validate_bands,
    validate_merge,
)
from evenhand.dataset.options import DatasetOptions
from evenhand.dataset.probabilities import build_probability_columns, validate_group_probabilities
from evenhand.dataset.randomized_columns import (
    find_attribute_column,
    find_mechanism,
    has_randomized_suffix,
    is_same_attribute,
    resolve_mechanisms,
    strip_randomized_suffix,
    validate_not_randomized,
)
from evenhand.dataset.roles import NUMERIC_ROLES, Column, GroupProbabilitySpec, Randomizer, Role
from evenhand.dataset.scalars import Value
from evenhand.dataset.sentinels import SentinelValues, get_source_name
from evenhand.errors import InputError, format_values
from evenhand.io.value_normalization import normalize_value
from evenhand.messages import Parameter
lazy from evenhand.dataset.engines.lazy_frame import LazyFrameAggregator
lazy from evenhand.dataset.engines.sampling import (
    collect_frame,
    load_file,
    sample_frame,
)
lazy from evenhand.dataset.factor_values import FactorSource, cast_numeric_text, to_polars_series
lazy from evenhand.dataset.frames import Frame, to_narwhals_frame


@dataclass(frozen=True)
class Dataset:
    """Columns with their roles, and the frame or file that contains them.

    Attributes
    ----------
    columns : tuple of Column
    data : frame, FileTable or None
        None if the columns contain their own values.
    pos_label : object
        The positive values of the decisions and outcomes.
    score_weights : tuple of float
        The score is the sum of the score columns, weighted by these.
    sentinels : SentinelValues
        The user's declarations, which also apply to columns that are added later.
    numeric_names : tuple of str
        The names that `sentinels` may refer to.
    is_weighted_by_person : bool
        Whether each row's weight is divided by its person's number of rows.
    factor_parameter : str
        The caller's parameter for the factors, which errors name.
    """

    columns: tuple[Column, ...]
    data: UserFrame = None
    pos_label: object = None
    score_weights: tuple[float, ...] = (1.0,)
    sentinels: SentinelValues = field(default_factory=SentinelValues)
    numeric_names: tuple[str, ...] = ()
    is_weighted_by_person: bool = False
    factor_parameter: str = "adjust"

    @classmethod
    def from_options(
        cls,
        predictions: UserArray,
        role: Role,
        outcomes: UserArray,
        options: DatasetOptions,
        *,
        outcome_name: str = "y",
        requires_scheme: bool = True,
        requires_groups: bool = True,
    ) -> Self:
        """Resolve and validate the arguments about columns. No row is read.

        Parameters
        ----------
        predictions : array-like, column names, or a dict or frame of several
            The scores, decisions or votes, according to `role`.
        role : Role
        outcomes : array-like, column name or None
        options : DatasetOptions
        outcome_name : str, default="y"
            The name of the caller's parameter for `outcomes`.
        requires_scheme : bool, default=True
            Whether a randomized attribute needs `options.scheme`. A tally gets its scheme only when used.
        requires_groups : bool, default=True
            Whether there must be a sensitive attribute. Without one, the rows cannot be assigned to cells.
        """
        data, scheme = options.data, options.scheme
        attributes = _build_attribute_columns(options.sensitive_features, data, scheme)
        attributes = _add_probabilistic_attributes(attributes, options.group_probabilities, data)
        controls = _build_columns(Role.CONTROL, options.control_features, data, "stratum")
        columns = _attach_group_options([*attributes, *controls], options)
        for spec in [column.probability_spec for column in attributes if column.probability_spec]:
            columns += [*spec.columns, *([spec.true_group_column] if spec.true_group_column else [])]
        if role is Role.DECISION:
            missing_keys = resolve_missing_decision_keys(
                options.unknown, options.keep_groups, options.pos_label
            )
            decisions = _build_column(role, "y_pred", predictions, data)
            columns.append(replace(decisions, options=GroupOptions(unknown=missing_keys)))
        else:
            columns += _build_columns(role, predictions, data, "score")
        single_columns = {
            Role.OUTCOME: (outcome_name, outcomes),
            Role.COUNT: ("counts", options.counts),
            Role.WEIGHT: ("sample_weight", options.sample_weight),
            Role.PERSON: ("person", options.person),
            Role.GEOGRAPHY: ("geography", options.geography),
        }
        columns += [
            _build_column(column_role, name, source, data)
            for column_role, (name, source) in single_columns.items()
            if source is not None
        ]
        columns += _build_columns(Role.FEATURE, options.features, data, "feature")
        dataset = cls(
            (),
            data,
            options.pos_label,
            (1.0,) * sum(column.role is Role.SCORE for column in columns) or (1.0,),
            SentinelValues.from_arguments(options.missing_values, options.keep_values).resolve_score_alias(
                columns
            ),
            tuple(resolve_column_sources(options.adjust, data, "factor")),
        ).with_columns(columns)
        dataset._validate_roles(scheme, requires_groups=requires_groups)
        if requires_scheme:
            resolve_mechanisms({column.name: column.randomized for column in attributes}, scheme)
        return dataset

    @classmethod
    def from_predictions(
        cls,
        y_pred: UserArray,
        y_true: UserArray,
        options: DatasetOptions,
        *,
        are_scores: bool,
        requires_scheme: bool = True,
        requires_groups: bool = True,
    ) -> Self:
        """Call `from_options` for one column of decisions or scores, under the parameter names of `audit`."""
        if y_pred is None:
            raise InputError(
                t"{Parameter('y_pred')} is required. Pass decisions, or scores and {Parameter('threshold')}."
            )
        role = Role.SCORE if are_scores else Role.DECISION
        dataset = cls.from_options(
            y_pred,
            role,
            y_true,
            options,
            outcome_name="y_true",
            requires_scheme=requires_scheme,
            requires_groups=requires_groups,
        )
        if are_scores:
            dataset.require_one_score()
        return dataset

    def require_one_score(self) -> None:
        """Raise an error unless there is exactly one score column."""
        if (count := len(self.get_columns(Role.SCORE))) != 1:
            raise InputError(
                t"{Parameter('scores')} must be one column; got {count}. From predict_proba, pass the "
                t"positive class's column: [:, 1]."
            )

    def get_columns(self, *roles: Role) -> list[Column]:
        """Return the columns that have one of `roles`."""
        return [column for column in self.columns if column.role in roles]

    def with_scores(self, scores: Sequence[Column], weights: Sequence[float]) -> Self:
        """Return the dataset whose score is the weighted sum of these columns."""
        return replace(self.with_columns(scores, dropped_roles=[Role.SCORE]), score_weights=tuple(weights))

    def weight_by_person(self) -> Self:
        """Return the dataset in which each row's weight is divided by its person's number of rows."""
        return replace(self, is_weighted_by_person=True) if self.get_columns(Role.PERSON) else self

    def mask_results(self, groups: GroupsByAttribute) -> Self:
        """Return the dataset in which the rows of `groups` have null predictions, amounts and outcomes."""
        attributes = self.get_columns(Role.ATTRIBUTE)
        validate_masked_attributes(
            groups, [item.name for item in attributes if not item.randomized and not item.probability_spec]
        )
        masked_columns = {
            column: replace(column, masked_groups=(*column.masked_groups, *groups[column.name]))
            for column in attributes
            if column.name in groups
        }
        return replace(self, columns=tuple(masked_columns.get(column, column) for column in self.columns))

    def with_true_amounts(self, amounts: UserArray) -> Dataset:
        """Return the dataset with the true `amounts` as a quantity column."""
        return self.with_columns([_build_column(Role.QUANTITY, "y_true", amounts, self.data)])

    def with_factors(
        self, factors: UserArray, cluster: UserArray = None, *, parameter: str = "adjust"
    ) -> Dataset:
        """Return the dataset without its outcomes, and with the `factors` and `cluster` of a regression.

        `FactorRows` reads them. A factor that is already a control remains only a control. Errors name
        `parameter` for the factors.
        """
        compared_columns = self.get_columns(Role.ATTRIBUTE, Role.PROBABILITY, Role.SCORE, Role.DECISION)
        # An unnamed prediction has a default name, such as "score", which a factor may have too.
        compared_names = [
            item.name if item.role is Role.ATTRIBUTE else get_column_name(item.source)
            for item in compared_columns
        ]
        control_names = [control.name for control in self.get_columns(Role.CONTROL)]
        new_columns = []
        for column in _build_columns(Role.FACTOR, factors, self.data, "factor"):
            validate_not_randomized([get_column_name(column.source), column.name], "a factor", None)
            if column.name in compared_names or any(
                _is_same_column(column, item) for item in compared_columns
            ):
                raise InputError(
                    t"{column.name} is a sensitive attribute or the prediction, so it cannot also be a "
                    t"factor. Remove it from {Parameter(parameter)}."
                )
            if column.name not in control_names:
                new_columns.append(column)
        if cluster is not None:
            validate_not_randomized([get_column_name(cluster)], Role.CLUSTER.value, None)
            new_columns.append(Column(Role.CLUSTER, get_column_name(cluster) or "cluster", cluster))
        dataset = self.with_columns(new_columns, (Role.OUTCOME, Role.QUANTITY, Role.FACTOR, Role.CLUSTER))
        return replace(dataset, factor_parameter=parameter)

    def with_columns(self, new_columns: Sequence[Column], dropped_roles: Sequence[Role] = ()) -> Self:
        """Return the dataset with `new_columns`, and without its other columns in `dropped_roles`."""
        kept_columns = [column for column in self.columns if column.role not in dropped_roles]
        new_names = [get_source_name(column) for column in new_columns if column.accepts_sentinel_values]
        return replace(
            self,
            columns=(*kept_columns, *map(self.sentinels.apply_to_column, new_columns)),
            numeric_names=(*self.numeric_names, *new_names),
        )

    @property
    def from_file(self) -> bool:
        """Whether the rows are in a file, whose values are compared after normalization."""
        return is_table(self.data)

    @property
    def factor_source(self) -> FactorSource:
        """The properties of the file, if any, that affect how a factor is parsed."""
        if not self.from_file:
            return FactorSource()
        return FactorSource(True, self.data.uses_decimal_comma, self.data.locate_row)

    def normalize_value(self, value: Value) -> Hashable:
        """Return the key under which values are equal: a file's spellings of one value share a key."""
        return normalize_value(value) if self.from_file else value

    @property
    def filtered_row_count(self) -> int:
        """The number of a file's rows that its filter conditions exclude."""
        return int(self.data.excluded_row_count) if self.from_file else 0

    @cached_property
    def aggregator(self) -> Aggregator:
        """The reader of the rows, which validates each column. Files and lazy frames stay in their engine."""
        self.sentinels.validate_column_names(self.numeric_names)
        if self.data is None:
            return self._build_in_memory_aggregator({column: column.source for column in self.columns})
        numeric_names, text_names = self.split_source_names_by_type()
        build_aggregator = partial(
            LazyFrameAggregator, self.columns, self.score_weights, weight_by_person=self.is_weighted_by_person
        )
        if self.from_file:
            table = self.data

            def query_file[T](query: Callable[[Frame], T]) -> T:
                result: T = table.run_query(
                    lambda frame: query(nw.from_native(frame)), numbers=numeric_names, texts=text_names
                )
                return result

            return build_aggregator(query_file, table.locate_row)
        frame = to_narwhals_frame(self.data, text_names + numeric_names)
        if isinstance(frame, nw.LazyFrame):
            return build_aggregator(lambda query: query(frame))
        return self._build_in_memory_aggregator(
            {column: frame.get_column(column.source).to_native() for column in self.columns}
        )

    @cached_property
    def unfiltered_probabilities(self) -> EncodedRows | None:
        """The group probabilities of all of a file's rows, if its filter conditions exclude some."""
        if not self.filtered_row_count:
            return None
        probabilistic_columns = [column for column in self.columns if column.probability_spec]
        columns = (*probabilistic_columns, *self.get_columns(Role.PROBABILITY, Role.COUNT, Role.WEIGHT))
        try:
            return Dataset(columns, self.data.unfiltered).aggregator.aggregate_rows(None)
        except InputError:
            return None  # The conditions may exist to exclude invalid rows.

    def load_rows(self, *, sample: bool = False) -> EncodedRows:
        """Read single rows into memory. See `build_row_level_aggregator`."""
        return self.build_row_level_aggregator(sample=sample).aggregate_rows(None)

    def load_into_memory(self) -> Self:
        """Return the dataset whose `aggregator` holds all the single rows, which are read only once."""
        dataset = replace(self)
        vars(dataset)["aggregator"] = self.build_row_level_aggregator(sample=False)
        return dataset

    def select_input_values(self, column: Column, rows: IntArray) -> pl.Series:
        """Return the values of `column` at the input indices `rows`, after `load_into_memory`."""
        assert isinstance(self.aggregator, InMemoryAggregator)
        values = to_polars_series(select_column_rows(self.aggregator.input_values[column], rows), column.name)
        return cast_numeric_text(values) if self.from_file and column.role is not Role.ROW_ID else values

    def build_row_level_aggregator(self, *, sample: bool = True) -> Aggregator:
        """Create an aggregator whose entries are single rows.

        With `sample`, it holds about `MAX_SAMPLED_ROWS` of a longer file or lazy frame. Otherwise it holds
        all of them, and more than `MAX_LOADED_ROWS` are an error.
        """
        if self.data is None:
            return self.aggregator
        self.sentinels.validate_column_names(self.numeric_names)
        numeric_names, text_names = self.split_source_names_by_type()
        load_frame = sample_frame if sample else collect_frame
        if self.from_file:
            features = [column.source for column in self.get_columns(Role.FEATURE)]
            table = load_file(self.data, load_frame, numeric_names, text_names, features)
        elif isinstance(frame := to_narwhals_frame(self.data, text_names + numeric_names), nw.LazyFrame):
            table = load_frame(frame, text_names + numeric_names)
        else:
            return self.aggregator
        return self._build_in_memory_aggregator({column: table[column.source] for column in self.columns})

    def _build_in_memory_aggregator(self, values: dict[Column, UserArray]) -> Aggregator:
        return InMemoryAggregator(
            values, self.score_weights, from_file=self.from_file, weight_by_person=self.is_weighted_by_person
        )

    def split_source_names_by_type(self) -> tuple[list[Any], list[Any]]:
        """Return the names of the columns to read as numbers, and of those to read unchanged."""
        if unnamed_columns := [column for column in self.columns if not isinstance(column.source, str | int)]:
            type_name = type(unnamed_columns[0].source).__name__
            raise InputError(t"With {Parameter('data')}, give columns by name; got a {type_name}.")
        numeric_columns = [
            c.source
            for c in self.columns
            if c.role in NUMERIC_ROLES
            or (c.bands and self.from_file and self.data.is_numeric_column(c.source))
        ]
        text_columns = [column.source for column in self.columns if column.source not in numeric_columns]
        return list(dict.fromkeys(numeric_columns)), list(dict.fromkeys(text_columns))

    def _validate_roles(self, scheme: Mapping[str, Randomizer] | None, *, requires_groups: bool) -> None:
        attributes = [column.name for column in self.get_columns(Role.ATTRIBUTE)]
        if requires_groups and not attributes:
            raise InputError(
                t"{Parameter('sensitive_features')} is empty. Give at least one attribute, such as sex."
            )
        if len(set(attributes)) < len(attributes):
            raise InputError(
                t"{Parameter('sensitive_features')} names an attribute twice: {format_values(attributes)}. "
                t"Give each once."
            )
        for column in self.columns:
            if column.role is not Role.ATTRIBUTE:
                validate_not_randomized(
                    [get_column_name(column.source), column.name], column.role.value, scheme
                )
        if duplicates := [
            column.name for column in self.get_columns(Role.CONTROL) if column.name in attributes
        ]:
            raise InputError(
                t"{duplicates[0]} is both a sensitive attribute and a control. Remove it from "
                t"{Parameter('control_features')} or from {Parameter('sensitive_features')}."
            )
        for feature in self.get_columns(Role.FEATURE):
            if any(is_same_attribute(feature.name, name) for name in attributes):
                raise InputError(
                    t"{feature.name} is a sensitive attribute, so a scorecard may not read it. Remove it "
                    t"from {Parameter('features')}."
                )
        for candidate in self.get_columns(Role.FEATURE, Role.SCORE, Role.CONTROL):
            if any(_is_same_column(candidate, column) for column in self.get_columns(Role.PROBABILITY)):
                raise InputError(
                    t"{candidate.name} is in {Parameter('group_probabilities')}, which are used for "
                    t"measurement and never for decisions. It cannot be {candidate.role.value} too; remove "
                    t"it from that role."
                )
        if self.get_columns(Role.GEOGRAPHY) and not self.get_columns(Role.PROBABILITY):
            raise InputError(
                t"{Parameter('geography')} is the area behind {Parameter('group_probabilities')}, which is "
                t"not set. To compare groups within areas, use {Parameter('control_features')}."
            )
        if self.get_columns(Role.PERSON) and self.get_columns(Role.COUNT):
            raise InputError(
                t"{Parameter('counts')} and {Parameter('person')} cannot be combined, because a row with a "
                t"count represents several people. Give only one."
            )


def _build_columns(role: Role, sources: UserArray, data: UserFrame, default_name: str) -> list[Column]:
    return [
        Column(role, name, source)
        for name, source in resolve_column_sources(sources, data, default_name).items()
    ]


def _is_same_column(first: Column, second: Column) -> bool:
    both_names = isinstance(first.source, str) and isinstance(second.source, str)
    return first.source is second.source or (both_names and first.source == second.source)


def _build_column(role: Role, argument: str, source: UserArray, data: UserFrame) -> Column:
    is_name = data is not None and isinstance(source, str)
    return Column(role, f"{source} ({argument})" if is_name else argument, source)


def _build_attribute_columns(
    sensitive_features: UserArray, data: UserFrame, scheme: Mapping[str, Randomizer] | None
) -> list[Column]:
    """Create each attribute's column under its unsuffixed name. `sex` also finds `sex_randomized`."""
    sources = resolve_column_sources(sensitive_features, data, "group")
    if scheme is not None and len(scheme) == 1 and list(sources) == ["group"] and data is None:
        sources = {next(iter(scheme)): sources["group"]}  # An unnamed array is the scheme's attribute.
    columns = []
    for name, source in sources.items():
        if data is not None and isinstance(source, str):
            source = find_attribute_column(source, data, scheme)
        mechanism = find_mechanism(name, scheme)
        randomized = (
            mechanism is not None
            or has_randomized_suffix(name)
            or has_randomized_suffix(get_column_name(source))
        )
        columns.append(
            Column(
                Role.ATTRIBUTE, strip_randomized_suffix(name), source, GroupOptions(), randomized, mechanism
            )
        )
    return columns


def _add_probabilistic_attributes(
    attributes: list[Column], group_probabilities: object, data: UserFrame
) -> list[Column]:
    """Add the attributes given as probabilities. An attribute of the same name holds their true groups."""
    for name, sources in validate_group_probabilities(group_probabilities).items():
        column_by_group = build_probability_columns(str(name), sources, data)
        columns = tuple(column_by_group.values())
        observed_column = next(
            (column for column in attributes if is_same_attribute(column.name, str(name))), None
        )
        if observed_column is not None and (observed_column.randomized or observed_column.probability_spec):
            raise InputError(
                t"{name} is in {Parameter('group_probabilities')}, so it cannot also have randomized "
                t"reports or other probabilities. Give only one of them."
            )
        true_group_column = (
            None if observed_column is None else replace(observed_column, role=Role.TRUE_GROUP)
        )
        probability_spec = GroupProbabilitySpec(tuple(column_by_group), columns, true_group_column)
        attribute = Column(
            Role.ATTRIBUTE,
            observed_column.name if observed_column else str(name),
            columns[0].source,
            probability_spec=probability_spec,
        )
        attributes = (
            [attribute if c is observed_column else c for c in attributes]
            if observed_column
            else [*attributes, attribute]
        )
    return attributes


def _attach_group_options(columns: list[Column], options: DatasetOptions) -> list[Column]:
    unknown, keep_groups, bands, merge = options.unknown, options.keep_groups, options.bands, options.merge
    names = [column.name for column in columns]
    nonresponse_keys = resolve_nonresponse_keys(unknown, keep_groups)
    for argument, option_value in (("bands", bands), ("merge", merge)):
        if option_value is not None and not isinstance(option_value, Mapping):
            raise InputError(
                t"{Parameter(argument)} must be a dict by attribute, with keys among "
                t"{format_values(names)}; got {option_value!r}."
            )
        if unexpected_names := [name for name in option_value or () if name not in names]:
            raise InputError(
                t"{Parameter(argument)} names {unexpected_names[0]!r}, but the attributes and controls are "
                t"{format_values(names)}."
            )

    def build_options(column: Column) -> GroupOptions:
        name = column.name
        edges = validate_bands(name, bands[name]) if bands and name in bands else ()
        # Every value of a control is a stratum, unless the control is banded.
        detects_nonresponse = column.role is Role.ATTRIBUTE or bool(edges)
        return GroupOptions(
            bands=edges,
            merge=validate_merge(name, merge[name]) if merge and name in merge else {},
            unknown=nonresponse_keys if detects_nonresponse else (),
            keep_groups=normalize_responses(keep_groups) if detects_nonresponse else (),
        )

    return [replace(column, options=build_options(column)) for column in columns]
