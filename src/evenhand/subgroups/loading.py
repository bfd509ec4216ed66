"""Reading a dataset's rows and features into a binned `BinnedSample`."""

import math
from dataclasses import dataclass

import numpy as np

from evenhand.aggregation.cell_statistics import CellStatistics
from evenhand.dataset.arrays import FloatArray, IntArray, UserArray, compact_codes
from evenhand.dataset.bands import to_float32_threshold
from evenhand.dataset.columns import get_column_name, resolve_column_sources
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.encoding import MISSING_OUTCOME_CODE, EncodedLabels, encode_labels
from evenhand.dataset.engines.in_memory import InMemoryAggregator
from evenhand.dataset.factor_values import FactorKind
from evenhand.dataset.factors import encode_factor_column
from evenhand.dataset.randomized_columns import validate_not_randomized
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.score_grid import make_constant_decision_error, validate_threshold
from evenhand.errors import InputError
from evenhand.messages import Parameter
from evenhand.subgroups.binning import FeatureBins
from evenhand.subgroups.conditions import FeatureFormat
from evenhand.subgroups.contrast import OUTCOME_CLASSES
from evenhand.subgroups.options import ScanOptions
from evenhand.subgroups.search import BinCodes

MAX_FEATURES = 200
# With sqrt(n) / 3 strata of the score, the confounding within one vanishes faster than the sampling error.
_STRATUM_COUNT_FACTOR, _MAX_STRATUM_COUNT = 1 / 3, 1_000


def add_features(dataset: Dataset, features: UserArray) -> Dataset:
    """Return `dataset` with `features` as factors, in the order of their names."""
    sources = resolve_column_sources(features, dataset.data, "feature")
    if not 0 < len(sources) <= MAX_FEATURES:
        raise InputError(
            t"{Parameter('features')} must have 1 to {MAX_FEATURES} columns by which to describe subgroups; "
            t"got {len(sources):,}."
        )
    for name, source in sources.items():
        validate_not_randomized([get_column_name(source), name], Role.FEATURE.value, None)
        for column in dataset.get_columns(Role.DECISION, Role.OUTCOME):
            is_same_name = (
                isinstance(source, str) and isinstance(column.source, str) and source == column.source
            )
            if source is column.source or is_same_name:
                raise InputError(
                    t"{name} is {column.role.value}, so a subgroup cannot be defined by it. Remove it from "
                    t"{Parameter('features')}."
                )
    return dataset.with_columns([Column(Role.FACTOR, name, sources[name]) for name in sorted(sources)])


def _get_unit(column: UserArray) -> str:
    """Return the suffix for the numbers into which a column of durations or zoned timestamps is converted."""
    dtype = getattr(column, "dtype", None)
    if str(dtype).lower().startswith(("duration", "timedelta")):
        return " days"
    return " UTC" if getattr(dtype, "time_zone", None) or getattr(dtype, "tz", None) else ""


@dataclass(frozen=True)
class LoadedRows:
    """The rows that have a prediction, with their binned features and the `classes` of a `BinnedSample`."""

    rows: EncodedRows
    labels: EncodedLabels
    sums: CellStatistics
    classes: IntArray
    features: list[FeatureBins]
    codes: BinCodes

    @classmethod
    def from_dataset(cls, dataset: Dataset, options: ScanOptions) -> LoadedRows:
        """Read all the rows. A file or a lazy frame may have at most `MAX_LOADED_ROWS`."""
        reader = dataset.build_row_level_aggregator(sample=False)
        assert isinstance(reader, InMemoryAggregator)
        rows = reader.aggregate_rows(None)
        labels = encode_labels(dataset, rows)
        sums = CellStatistics.from_arrays({"count": np.ones(len(rows)), **rows.weight_terms})
        decisions = labels.decision
        if (scores := rows.min_scores) is not None:
            threshold = validate_threshold(options.threshold)
            is_selected = scores >= (to_float32_threshold(threshold) if reader.is_float32 else threshold)
            if is_selected.all() or not is_selected.any():
                name = dataset.get_columns(Role.SCORE)[0].name
                raise make_constant_decision_error(name, threshold, (scores.min(), scores.max()))
            decisions = is_selected.astype(np.intp)
        assert decisions is not None
        outcomes = MISSING_OUTCOME_CODE if labels.outcome is None else labels.outcome

        source = dataset.factor_source
        columns, features = dataset.get_columns(Role.FACTOR), []
        codes = np.empty((len(columns), len(rows)), dtype=np.uint16)
        for index, column in enumerate(columns):
            profile, factor_codes = encode_factor_column(
                reader.input_values[column],
                column,
                rows=rows.selected_indices,
                counts=rows.terms.get("sample_size", rows.count),
                source=source,
            )
            kind: FactorKind = "date" if profile.is_date else "number" if len(profile.values) else "category"
            feature_format = FeatureFormat(
                kind,
                column.sentinel_values,
                source.from_file,
                source.uses_decimal_comma,
                _get_unit(reader.input_values[column]),
            )
            features.append(FeatureBins.from_profile(profile, feature_format, options.min_cell))
            codes[index] = features[-1].assign_bins(factor_codes)
        return cls(rows, labels, sums, len(OUTCOME_CLASSES) * decisions + outcomes, features, codes)

    def list_unsearchable_features(self) -> list[str]:
        """Return the features that are constant, or in which most people have a level too rare to name."""
        names = []
        for feature, codes in zip(self.features, self.codes, strict=True):
            counts = np.bincount(codes, self.sums.count, feature.layout.bin_count)
            if np.count_nonzero(counts) < 2 or 2 * counts[-1] > counts.sum():
                names.append(feature.profile.name)
        return names

    def stratify_by_score(self) -> IntArray:
        """Return each row's stratum: a quantile of the score, which is split further by the decision."""
        scores, decisions = self.rows.min_scores, self.classes // len(OUTCOME_CLASSES)
        if scores is None:
            return decisions
        order = np.argsort(scores)
        cumulative_counts: FloatArray = self.sums.count[order].cumsum()
        total_count = cumulative_counts[-1]
        stratum_count = min(math.ceil(_STRATUM_COUNT_FACTOR * math.sqrt(total_count)), _MAX_STRATUM_COUNT)
        targets = np.arange(1, stratum_count) / stratum_count * total_count
        edges = scores[order[np.searchsorted(cumulative_counts, targets)]]
        # A score that fills a whole quantile, as a decile does, is a stratum of its own.
        edges = np.union1d(edges, np.nextafter(edges[1:][np.diff(edges) == 0], np.inf))
        return compact_codes(np.searchsorted(edges, scores, side="right") + decisions)[1]
