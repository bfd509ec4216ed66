"""The choice of each attribute's kind of membership."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from evenhand.aggregation.tallies import Tally
from evenhand.dataset.arrays import IntArray
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.group_encoding import GroupOptions, resolve_nonresponse_keys
from evenhand.dataset.indicators import merge_indicator_columns, resolve_indicator_sets
from evenhand.dataset.probability_profiles import ProbabilityProfiles
from evenhand.dataset.randomized_columns import find_scheme_entry, resolve_mechanisms
from evenhand.dataset.roles import Role
from evenhand.errors import InputError
from evenhand.privacy.mechanisms.mechanism import Mechanism
from evenhand.stats.membership.base import Membership
from evenhand.stats.membership.probabilistic import ProbabilisticMembership
lazy from evenhand.stats.membership.randomized import RandomizedMembership


def build_memberships(
    tally: Tally,
    *,
    scheme: Mapping[str, Mechanism] | None = None,
    dataset: Dataset | None = None,
    indicators: Mapping[str, Sequence[str]] | None = None,
    excluded_names: Collection[str] = (),
) -> list[Membership]:
    """Build a membership for each attribute, or for each set of indicator columns.

    `dataset` supplies the options by which the true values of randomized attributes form groups. `indicators`
    and `excluded_names` are as for `resolve_indicator_sets`.
    """
    mechanisms = resolve_mechanisms({item.name: item.randomized for item in tally.attributes}, scheme)
    memberships = _build_indicator_memberships(tally, indicators, [*excluded_names, *mechanisms])
    indicator_columns = {column for membership in memberships for column in membership.column_indices}

    for column, attribute in enumerate(tally.attributes):
        if column in indicator_columns:
            continue
        codes = tally.cells[:, column]
        membership: Membership
        if isinstance(attribute, ProbabilityProfiles):
            membership = _build_probabilistic_membership(tally, attribute, codes)
        elif attribute.name in mechanisms:
            membership = RandomizedMembership.from_mechanism(
                attribute,
                codes,
                tally.cell_sample_sizes,
                mechanisms[attribute.name],
                _get_group_options(dataset, attribute.name),
                find_scheme_entry(attribute.name, scheme),
            )
        else:
            membership = Membership.from_observed(attribute, codes)
        memberships.append(replace(membership, column_indices=(column,)))

    for membership in memberships:
        _validate_has_known_groups(membership)
    return sorted(memberships, key=lambda membership: min(membership.column_indices))


def to_within_area(memberships: Sequence[Membership]) -> list[Membership] | None:
    """Return the memberships for the within-area estimate, or None if no attribute has one."""
    converted = [membership.to_within_area() for membership in memberships]
    return None if converted == list(memberships) else converted


def _build_indicator_memberships(
    tally: Tally, indicators: Mapping[str, Sequence[str]] | None, excluded_names: Collection[str]
) -> list[Membership]:
    """Build one membership from each set of one-hot encoded columns."""
    columns_by_name = resolve_indicator_sets(
        tally.attributes, tally.cells, tally.cell_sample_sizes, indicators, excluded_names
    )
    memberships = []
    for name, columns in columns_by_name.items():
        attribute, codes = merge_indicator_columns(
            name, [tally.attributes[column] for column in columns], tally.cells[:, columns]
        )
        memberships.append(replace(Membership.from_observed(attribute, codes), column_indices=tuple(columns)))
    return memberships


def _get_group_options(dataset: Dataset | None, name: str) -> GroupOptions:
    """Return the options by which the true values of the attribute `name` form groups."""
    columns = dataset.get_columns(Role.ATTRIBUTE) if dataset else []
    options = next((column.options for column in columns if column.name == name), None)
    return options or GroupOptions(unknown=resolve_nonresponse_keys(None, None))


def _validate_has_known_groups(membership: Membership) -> None:
    if not membership.is_known.any():
        raise InputError(
            t"{membership.name} is missing in every row, so there are no groups to compare. Check the "
            t"column and, if it is joined from another file, that both files have the same ids.",
            parameter="sensitive_features",
        )


def _build_probabilistic_membership(
    tally: Tally, profiles: ProbabilityProfiles, profile_indices: IntArray
) -> ProbabilisticMembership:
    """Build the membership, and reject true groups that are evidently not from a random sample."""
    membership = ProbabilisticMembership.from_profiles(
        profiles, profile_indices, tally.cell_sample_sizes, tally.cell_totals.weight
    )
    if membership.is_corrected:
        _validate_labeled_sample(tally, membership)
    else:
        selected_weight = tally.sums.weight[:, 1:].sum(axis=(1, 2))
        selection_rate = selected_weight.sum() / membership.cell_weight.sum()
        standard_deviation = np.sqrt(max(selection_rate * (1 - selection_rate), 0))
        membership.validate_not_overwritten(
            membership.cell_weight, selected_weight, standard_deviation, "their decisions"
        )
    return membership


def _validate_labeled_sample(tally: Tally, membership: ProbabilisticMembership) -> None:
    """Raise an `InputError` if having a true group depends on the decision, the outcome or a covariate."""
    is_labeled = membership.has_true_group
    all_sums, labeled_sums = tally.sums, tally.sums.select(is_labeled)
    membership.validate_random_sample(
        all_sums.sum_over("cell", "outcome").sample_size,
        labeled_sums.sum_over("cell", "outcome").sample_size,
        "their decisions",
    )
    membership.validate_random_sample(
        all_sums.sum_over("cell", "bin").sample_size,
        labeled_sums.sum_over("cell", "bin").sample_size,
        "their outcomes",
    )

    codes_by_covariate = {"their probabilities": membership.profiles.most_probable_group[membership.code]}
    for column, codes in zip((*tally.attributes, *tally.controls), tally.cells.T, strict=True):
        if not isinstance(column, ProbabilityProfiles):
            codes_by_covariate[column.name] = codes
    for name, codes in codes_by_covariate.items():
        sample_sizes = np.bincount(codes, tally.cell_sample_sizes).astype(float)
        labeled_counts = np.bincount(codes, tally.cell_sample_sizes * is_labeled).astype(float)
        membership.validate_random_sample(sample_sizes, labeled_counts, name)
