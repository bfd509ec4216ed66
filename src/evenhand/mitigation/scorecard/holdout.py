"""Splitting rows into a training and a holdout sample, and scoring the holdout."""

from dataclasses import replace
from zlib import crc32

import numpy as np

from evenhand.dataset.arrays import FloatArray
from evenhand.dataset.columns import FloatFactor
from evenhand.dataset.encoded_rows import EncodedRows, compute_weight_terms
from evenhand.mitigation.scorecard.sampling import compute_training_fraction, sample_counts
from evenhand.mitigation.scorecard.training_records import ScorecardRecords
from evenhand.policy.rules.scorecard import NumericFeature, ScorecardRule


def split_rows(rows: EncodedRows, records: ScorecardRecords) -> tuple[EncodedRows, EncodedRows]:
    """Return the training rows and the holdout rows. All of a person's rows are in the same sample."""
    order = np.lexsort([records.count, records.outcome, records.cell, records.score])
    person = None if records.person is None else records.person[order]
    training_fraction = compute_training_fraction(records.count.sum())
    seed = crc32(records.score[order].tobytes())
    training_count = np.empty(len(order))
    training_count[order] = sample_counts(records.count[order], person, training_fraction, seed)

    def select_counts(count: FloatArray) -> EncodedRows:
        if rows.count is None:
            return rows.select_rows(count > 0)
        survey_weight = records.survey_weight if "weight" in rows.terms else None
        return replace(rows, terms=compute_weight_terms(count, survey_weight)).select_rows(count > 0)

    return select_counts(training_count), select_counts(records.count - training_count)


def compute_total_scores(rule: ScorecardRule, records: ScorecardRecords) -> FloatArray:
    """Return each row's score plus its points."""
    levels = []
    for feature in rule.features:
        factor = records.features[feature.name]
        if isinstance(factor, FloatFactor):
            levels.append(feature.assign_levels(factor.numbers))
        elif isinstance(feature, NumericFeature):
            levels.append(feature.assign_levels(factor.values)[factor.codes])
        else:
            levels.append(feature.assign_levels(factor))
    return rule.compute_total_points(records.score, levels)
