"""Probabilistic attributes, whose values are profiles of probabilities instead of groups."""

from dataclasses import replace

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, compact_codes, sum_by_index
from evenhand.dataset.attribute import Attribute
from evenhand.dataset.columns import Factor
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import EncodedRows
from evenhand.dataset.group_encoding import encode_groups, merge_nonresponse_groups, normalize_responses
from evenhand.dataset.probabilities import REMAINDER_GROUP, ProbabilityScale
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter

UNOBSERVED_GROUP_CODE = -1
# Each stratum and intersection has a cell per profile. This many retain over 99% of the variance of six
# groups.
MAX_PROFILES = 8_192
# More bands remove more of the differences between areas, and multiply the number of cells.
_AREA_BANDS_PER_GROUP, _MAX_AREA_BANDS = 10, 40


class ProbabilityProfiles(Attribute, frozen=True, kw_only=True, eq=False):
    """An attribute whose `groups` are profile indices. A profile has at most one true group and area band.

    Attributes
    ----------
    true_groups : Attribute
        The groups that the probabilities refer to.
    probabilities : array of shape (profiles, true groups)
        The mean of each profile's rows. They sum to 1, or are all 0 for the rows without an estimate.
    certain : bool array
        The profiles in which one group's probability is exactly 1.
    known : int array or None
        Each profile's true group, or `UNOBSERVED_GROUP_CODE`. None if no column of true groups was given.
    skipped_products : array of shape (true groups, true groups)
        The sum of weight * p p' over the rows that have no prediction or that a file's filter excludes.
    column_groups : int array
        The true group of each probability column, followed by that of the remainder if there is one.
    area_bands : int array or None
        Each profile's band of areas with similar mean probabilities. None without `geography`.
    """

    true_groups: Attribute
    probabilities: FloatArray
    certain: BoolArray
    known: IntArray | None
    scale: ProbabilityScale
    skipped_products: FloatArray
    column_groups: IntArray
    area_bands: IntArray | None = None

    @property
    def has_estimate(self) -> BoolArray:
        return np.asarray(self.probabilities.any(axis=1))

    @property
    def most_probable_group(self) -> IntArray:
        """Each profile's most probable group, or the number of groups if it has no estimate."""
        return np.asarray(
            np.where(self.has_estimate, self.probabilities.argmax(axis=1), len(self.probabilities.T))
        )


def encode_profiles(
    dataset: Dataset, column: Column, rows: EncodedRows, max_profiles: int
) -> tuple[ProbabilityProfiles, IntArray]:
    """Return the attribute and each entry's profile. Grid boxes are clustered to `max_profiles`."""
    assert column.probability_spec is not None
    (scale, sums), grid_factor = rows.probabilities[column], rows.factors[column]
    grid_codes, profile_index = np.array(grid_factor.values, dtype=np.int64), grid_factor.codes
    count = np.bincount(profile_index, rows.count).astype(float)
    totals = _sum_probabilities_by_box(column, rows)
    excluded_gram = None if rows.missing_rows is None else rows.missing_rows.compute_probability_gram(column)
    if not totals.any():
        raise InputError(
            t"No row has {Parameter('group_probabilities')} for {column.name}. Check those columns."
        )
    if (grid_codes <= 0).all():
        raise InputError(
            t"Every probability of {column.name} is 0 or 1. Pass {Parameter('group_probabilities')} as they "
            t"were estimated, since the most probable group alone hides much of a gap. Pass true groups in "
            t"{Parameter('sensitive_features')}."
        )
    if rows.size is not None and (
        unfiltered_rows := dataset.unfiltered_probabilities
    ):  # Single rows may be a sample.
        excluded_gram = unfiltered_rows.compute_probability_gram(column) - rows.compute_probability_gram(
            column
        )
    is_certain = grid_codes < 0
    if len(count) > max_profiles:
        cluster_index = _cluster_grid_cells(grid_codes, count, scale.steps, len(sums), max_profiles)
        profile_index = cluster_index[profile_index]
        totals = sum_by_index(cluster_index, totals, int(cluster_index.max()) + 1)
        is_certain = np.bincount(cluster_index, is_certain) > 0

    true_group_factor = (
        None
        if column.probability_spec.true_group_column is None
        else rows.factors[column.probability_spec.true_group_column]
    )
    names = [*column.probability_spec.groups, *[REMAINDER_GROUP] * scale.has_remainder]
    true_groups, name_codes, value_codes = _encode_true_groups(
        column, names, true_group_factor.values if true_group_factor else []
    )
    group_matrix = np.eye(len(true_groups.groups))[name_codes]
    excluded_gram = (
        np.zeros((len(names), len(names)))
        if excluded_gram is None
        else excluded_gram[: len(names), : len(names)]
    )
    totals = totals @ group_matrix
    probabilities = totals / np.maximum(totals.sum(axis=1, keepdims=True), 1e-300)
    true_group_codes = None
    if true_group_factor is not None:
        width = len(true_groups.groups) + 1
        pairs, profile_index = compact_codes(profile_index * width + value_codes[true_group_factor.codes] + 1)
        probabilities = probabilities[pairs // width]
        is_certain = is_certain[pairs // width]
        true_group_codes = pairs % width - 1
    area_bands = None
    for geography in dataset.get_columns(Role.GEOGRAPHY):
        bands = _compute_area_bands(column, rows, rows.factors[geography])
        band_count = int(bands.max()) + 1
        pairs, profile_index = compact_codes(profile_index * band_count + bands)
        parents, area_bands = np.divmod(pairs, band_count)
        probabilities, is_certain = probabilities[parents], is_certain[parents]
        true_group_codes = None if true_group_codes is None else true_group_codes[parents]
    profile_count = len(probabilities)
    profiles = ProbabilityProfiles(
        column.name,
        tuple(range(profile_count)),
        ((),) * profile_count,
        true_groups=true_groups,
        probabilities=probabilities,
        certain=is_certain,
        known=true_group_codes,
        scale=scale,
        skipped_products=group_matrix.T @ excluded_gram @ group_matrix,
        column_groups=name_codes,
        area_bands=area_bands,
    )
    return profiles, profile_index


def compute_box_probabilities(column: Column, rows: EncodedRows, profiles: ProbabilityProfiles) -> FloatArray:
    """Return the mean probability of each of `profiles.true_groups` in each grid box of `rows`."""
    group_matrix = np.eye(len(profiles.true_groups.groups))[profiles.column_groups]
    totals = np.nan_to_num(_sum_probabilities_by_box(column, rows)) @ group_matrix
    return np.asarray(totals / np.maximum(totals.sum(axis=1, keepdims=True), 1e-300))


def _sum_probabilities_by_box(column: Column, rows: EncodedRows) -> FloatArray:
    """Return an array of shape (grid boxes, columns), with a last column for the remainder if any."""
    (scale, sums), factor = rows.probabilities[column], rows.factors[column]
    totals = np.column_stack([np.bincount(factor.codes, column_sums) for column_sums in sums]).astype(float)
    if not scale.has_remainder:
        return totals
    estimate_counts = np.bincount(factor.codes, rows.count) * (np.array(factor.values) != 0)
    return np.column_stack([totals, np.maximum(estimate_counts - totals.sum(axis=1), 0)])


def _compute_area_bands(column: Column, rows: EncodedRows, areas: Factor) -> IntArray:
    """Return each entry's band: a cluster of areas with similar mean probabilities.

    The rows without an area form a band of their own.
    """
    (scale, sums), factor = rows.probabilities[column], rows.factors[column]
    has_estimate = (np.array(factor.values) != 0)[factor.codes]
    counts = np.bincount(areas.codes, has_estimate * (1.0 if rows.count is None else rows.count))
    grid_codes = np.zeros(len(counts), dtype=np.intp)
    for column_sums in sums:
        means = np.bincount(areas.codes, column_sums) / np.maximum(counts, 1)
        # The first rounding makes the result independent of the order of summation.
        coordinates = np.rint(np.round(means, 9) * scale.steps).astype(np.intp)
        grid_codes = grid_codes * (scale.steps + 1) + coordinates
    has_area = np.array([key is not None for key in areas.keys])
    grid_codes = np.where(has_area & (counts > 0), grid_codes + 1, 0)
    band_count = min(_AREA_BANDS_PER_GROUP * (len(sums) + scale.has_remainder), _MAX_AREA_BANDS)
    # Two cluster indices are reserved for the codes that are negative or 0.
    return _cluster_grid_cells(grid_codes, counts, scale.steps, len(sums), band_count + 2)[areas.codes]


def _encode_true_groups(
    column: Column, names: list[str], values: list[Value]
) -> tuple[Attribute, IntArray, IntArray]:
    """Return the merged true groups, and the group index of each of `names` and of `values`."""
    if column.options.bands:
        raise InputError(
            t"{Parameter('bands')} cannot apply to {column.name}, which is given as probabilities. Remove "
            t"it there."
        )
    unknown = tuple(key for key in column.options.unknown if key not in normalize_responses(names))
    options = replace(column.options, unknown=unknown)
    value_counts = [
        *np.arange(len(names), 0, -1) * 1e6,
        *[1.0] * len(values),
    ]  # The spelling in `names` becomes the label.
    combined_attribute, group_indices = encode_groups(
        column.name, [*names, *values], value_counts, folded=True, options=options, order=names
    )
    combined_attribute, merged_indices = merge_nonresponse_groups(combined_attribute)
    name_codes, value_codes = np.split(merged_indices[group_indices], [len(names)])
    if any(combined_attribute.groups[group] is None for group in name_codes):
        raise InputError(
            t"A group of {column.name} in {Parameter('group_probabilities')} has a name that reads as "
            t"blank, such as NA. Rename it."
        )
    is_null = np.array([group is None for group in combined_attribute.groups])
    if unexpected_groups := [
        combined_attribute.groups[group]
        for group in np.setdiff1d(value_codes, name_codes)
        if not is_null[group]
    ]:
        raise InputError(
            t"{column.name} contains {format_values(unexpected_groups)}, but the probabilities are of "
            t"{format_values(names, 12)}. Use the same names, or assign the value to a group, as in "
            t"{Parameter('merge', {column.name: {names[0]: unexpected_groups[:1]}})}."
        )
    group_count = int((~is_null).sum())
    if group_count < 2:
        raise InputError(
            t"{Parameter('group_probabilities')} has only one group of {column.name}. Give two or more."
        )
    true_groups = Attribute(
        column.name,
        combined_attribute.groups[:group_count],
        combined_attribute.spellings[:group_count],
        folded=True,
    )
    return true_groups, name_codes, np.where(is_null[value_codes], UNOBSERVED_GROUP_CODE, value_codes)


def _cluster_grid_cells(
    grid_codes: IntArray, count: FloatArray, steps: int, column_count: int, max_clusters: int
) -> IntArray:
    """Assign each grid box to one of about `max_clusters` clusters, with a k-d tree.

    The clusters with the largest sums of squares are split first, at the mean of their widest column. Each
    column is scaled by its own variance, so that a small group is resolved too. The coordinates are integers,
    so the result is independent of the row order.
    """
    coordinates = np.array(
        [(np.abs(grid_codes) - 1) // (steps + 1) ** power % (steps + 1) for power in range(column_count)]
    )
    # Boxes with a probability of 1, and those without an estimate, start in clusters of their own.
    cluster_index, scale = np.sign(grid_codes) + 1, None
    while (cluster_count := int(cluster_index.max()) + 1) < max_clusters:
        sample_sizes = np.maximum(np.bincount(cluster_index, count), 1)
        mean = (
            np.array([np.bincount(cluster_index, count * coordinate) for coordinate in coordinates])
            / sample_sizes
        )
        sum_of_squares = (
            np.array([np.bincount(cluster_index, count * coordinate**2) for coordinate in coordinates])
            - sample_sizes * mean**2
        )
        scale = sum_of_squares.sum(axis=1, keepdims=True) + 1 if scale is None else scale
        sum_of_squares = np.where(sum_of_squares > 1e-3, sum_of_squares, 0) / scale
        split_axis = sum_of_squares.argmax(axis=0)
        order = np.argsort(-sum_of_squares.max(axis=0), kind="stable")
        split_clusters = order[
            : min(
                (cluster_count + 1) // 2,
                max_clusters - cluster_count,
                np.count_nonzero(sum_of_squares.any(axis=0)),
            )
        ]
        if not len(split_clusters):
            break
        upper_child = np.arange(cluster_count)
        upper_child[split_clusters] = cluster_count + np.arange(len(split_clusters))
        is_above = (
            coordinates[split_axis[cluster_index], np.arange(len(cluster_index))]
            > mean[split_axis[cluster_index], cluster_index]
        )
        cluster_index = np.where(is_above, upper_child[cluster_index], cluster_index)
    return compact_codes(cluster_index)[1]
