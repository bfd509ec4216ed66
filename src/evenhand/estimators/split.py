"""The split of people into a training set for the models and a validation set for the policy."""

from collections.abc import Iterable
from dataclasses import replace
from numbers import Real

import numpy as np

from evenhand.dataset.arrays import BoolArray, IntArray
from evenhand.dataset.ids import factorize_ids
from evenhand.errors import InputError
from evenhand.estimators.fit_data import FitData
from evenhand.messages import Parameter


def split_train_validation(
    data: FitData,
    fraction: object,
    rng: np.random.RandomState,
    groupings: Iterable[IntArray],
    *,
    stratify: bool = True,
) -> tuple[FitData, FitData]:
    """Return the training rows and the validation rows, with no person in both.

    Among labeled people, `fraction` of each class is sampled for validation. Unlabeled people cannot train a
    model, so all of them are in the validation set, with the weight `fraction`. This inverse probability
    weighting (Horvitz and Thompson) keeps the validation set representative.

    `groupings` contains each row's group index for each attribute. Every group gets a validation row, because
    a policy rejects unseen groups. `stratify=False` treats all rows as one class, for regression.
    """
    if not isinstance(fraction, Real) or not 0 < float(fraction) < 1:
        raise InputError(
            t"{Parameter('validation_fraction')} must be between 0 and 1, such as 0.3; got {fraction!r}."
        )
    row_counts, person_codes = data.row_counts, encode_person_ids(data)
    classes = data.y if stratify else np.zeros(len(row_counts))
    can_train = np.bincount(person_codes, data.labeled_mask)[person_codes] > 0
    permutation = rng.permutation(len(row_counts))
    if data.counts is not None and data.person is None:
        validation_counts = rng.binomial(row_counts, float(fraction))
    else:
        validation_counts = row_counts * _draw_stratified_sample(
            replace(data, y=classes), person_codes, permutation, float(fraction)
        )
    validation_counts = np.where(can_train, validation_counts, row_counts)

    permutation = permutation[row_counts[permutation] > 0]
    for group_indices in groupings:
        observed_groups, first_indices = np.unique(group_indices[permutation], return_index=True)
        added_rows = permutation[
            first_indices[np.bincount(group_indices, validation_counts)[observed_groups] == 0]
        ]
        if data.person is None:
            validation_counts[added_rows] = 1
        else:
            validation_counts = np.where(
                np.isin(person_codes, person_codes[added_rows]), row_counts, validation_counts
            )

    training = data.select_by_counts((row_counts - validation_counts) * data.labeled_mask)
    training_labels, all_labels = (
        classes[data.labeled_mask & (count > 0)] for count in (row_counts - validation_counts, row_counts)
    )
    if len(np.unique(training_labels)) < max(len(np.unique(all_labels)), 1 + stratify):
        raise InputError(
            t"After the split by {Parameter('validation_fraction', fraction)}, "
            t"{'a class' if stratify else 'the model'} has no training rows. Provide more rows or fewer "
            t"groups, or wrap a trained model in FrozenEstimator."
        )
    if not can_train.all():
        sampling_fraction = validation_counts[can_train].sum() / row_counts[can_train].sum()
        base_weights = 1.0 if data.sample_weight is None else data.sample_weight
        weights = base_weights * np.where(can_train, 1.0, sampling_fraction)
        data = replace(data, sample_weight=weights, has_only_split_weights=data.sample_weight is None)
    return training, data.select_by_counts(validation_counts)


def encode_person_ids(data: FitData) -> IntArray:
    """Return an integer code for each row's person. A row without an id gets its own code."""
    row_indices = np.arange(len(data.y))
    if data.person is None:
        return row_indices
    ids = factorize_ids(data.person, "person")
    missing_mask = ids.get_missing_mask()
    return (
        ids.codes
        if missing_mask is None
        else np.where(missing_mask, len(ids.values) + row_indices, ids.codes)
    )


def _draw_stratified_sample(
    data: FitData, person_codes: IntArray, permutation: IntArray, fraction: float
) -> BoolArray:
    """Return the row mask of the sampled people. A person's class is that of their first labeled row."""
    candidates = permutation[data.labeled_mask[permutation]]
    if data.person is not None:
        # One row represents each person. It is chosen independently of `permutation`, in which a person with
        # many rows would tend to come first and be oversampled.
        labeled_rows = np.flatnonzero(data.labeled_mask)
        first_rows = labeled_rows[np.unique(person_codes[labeled_rows], return_index=True)[1]]
        candidates = candidates[np.isin(candidates, first_rows)]
    sampled_mask = np.zeros(person_codes.max() + 1, dtype=bool)
    classes = data.y[candidates]
    for label in np.unique(classes):
        members = candidates[classes == label]
        sampled_mask[person_codes[members[: max(1, round(fraction * len(members)))]]] = True
    return sampled_mask[person_codes]
