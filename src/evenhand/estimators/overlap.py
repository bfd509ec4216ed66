"""A positivity check that rejects policies which rely on extrapolated scores.

If only approved applicants have outcomes, a model trained on them can give declined applicants any score, and
the fit then imputes outcomes from those scores. Learning from incomplete outcomes requires *overlap*: every
person has a positive probability of being labeled. That propensity is estimated here from X.
"""

from collections.abc import Callable, Mapping

import numpy as np
from scipy.sparse import issparse
from scipy.stats import binom
from sklearn.base import BaseEstimator
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import Pipeline

from evenhand.dataset.arrays import BoolArray, FloatArray, IntArray, UserArray
from evenhand.dataset.columns import factorize_column, select_column_rows, to_float_array, to_named_columns
from evenhand.errors import InputError
from evenhand.estimators.fit_data import FitData
from evenhand.estimators.split import encode_person_ids
from evenhand.messages import Parameter

# A propensity is low if it is below both an absolute threshold and a fraction of the overall rate. Higher
# thresholds would reject lenders that approve a small random sample of declined applicants.
_PROPENSITY_THRESHOLD = 0.02
_RELATIVE_PROPENSITY_THRESHOLD = 0.1
# Extrapolated favorable decisions are limited to these fractions of all favorable decisions and of the
# low-propensity region. Parity alone moves a threshold slightly into that region, which is allowed.
_MAX_FRACTION_OF_FAVORABLE = 0.25
_MAX_FRACTION_OF_REGION = 0.5
# Below this fraction of all rows, extrapolation has a negligible effect on the policy's metrics.
_NEGLIGIBLE_FRACTION = 0.02
# The significance level of the test against outcomes that are missing completely at random.
_SIGNIFICANCE_LEVEL = 1e-6
# Larger limits would detect smaller regions, but take longer.
_MAX_SAMPLE_SIZE = 20_000
_MAX_COLUMNS = 200


def validate_overlap(
    data: FitData,
    model: BaseEstimator,
    predict_favorable: Callable[[IntArray], BoolArray],
    rng: np.random.RandomState,
) -> None:
    """Reject a policy that gives many favorable decisions in a region with almost no outcomes.

    `predict_favorable` maps row indices of `data` to favorable decisions. `model` was trained on `data`.
    """
    row_indices = _sample_row_indices(data, rng)
    labeled_mask, is_favorable = data.labeled_mask[row_indices], predict_favorable(row_indices)
    if (is_favorable & ~labeled_mask).mean() <= _NEGLIGIBLE_FRACTION:
        return
    person_codes = (
        np.arange(len(row_indices)) if data.person is None else encode_person_ids(data)[row_indices]
    )
    fold_mask = rng.randint(2, size=person_codes.max() + 1)[person_codes].astype(bool)
    low_propensity_mask = _find_low_propensity_region(
        _to_numeric_matrix(select_column_rows(data.X, row_indices), model), labeled_mask, fold_mask
    )
    extrapolated_fraction = (is_favorable & low_propensity_mask & ~labeled_mask).mean()
    max_fraction = min(
        _MAX_FRACTION_OF_FAVORABLE * is_favorable.mean(), _MAX_FRACTION_OF_REGION * low_propensity_mask.mean()
    )
    if extrapolated_fraction > max(max_fraction, _NEGLIGIBLE_FRACTION):
        raise InputError(
            t"The policy would give the favorable decision to {is_favorable.mean():.0%} of people, and "
            t"{extrapolated_fraction / is_favorable.mean():.0%} of those are in a region of X where only "
            t"{labeled_mask[low_propensity_mask].mean():.1%} have an outcome ({labeled_mask.mean():.0%} "
            t"overall), as when only approved applicants have one. The model's scores there are "
            t"extrapolated. Wrap the deployed model in FrozenEstimator, or set "
            t"{Parameter('max_selection_rate')} or, for FairClassifier, a numeric "
            t"{Parameter('selection_rate')}."
        )


def _sample_row_indices(data: FitData, rng: np.random.RandomState) -> IntArray:
    """Sample people and return their row indices. A row with `counts` may be repeated."""
    row_counts = data.row_counts
    if data.counts is None:
        return np.sort(rng.permutation(len(row_counts))[:_MAX_SAMPLE_SIZE])
    sampling_fraction = min(1.0, _MAX_SAMPLE_SIZE / row_counts.sum())
    return np.repeat(np.arange(len(row_counts)), rng.binomial(row_counts, sampling_fraction))


def _find_low_propensity_region(
    features: FloatArray, labeled_mask: BoolArray, fold_mask: BoolArray
) -> BoolArray:
    """Return the mask of rows in a region with almost no outcomes, which may be empty.

    Propensities are cross-fitted on two folds, so the outcomes in the region are an independent test.
    """
    propensity, labeled_fraction = np.ones(len(labeled_mask)), labeled_mask.mean()
    for training_mask in (fold_mask, ~fold_mask):
        if len(np.unique(labeled_mask[training_mask])) == 2 and not training_mask.all():
            propensity_model = HistGradientBoostingClassifier(
                learning_rate=0.2, max_iter=60, max_leaf_nodes=8, early_stopping=False, random_state=0
            )
            propensity_model.fit(features[training_mask], labeled_mask[training_mask])
            propensity[~training_mask] = propensity_model.predict_proba(features[~training_mask])[:, 1]
    threshold = min(_PROPENSITY_THRESHOLD, _RELATIVE_PROPENSITY_THRESHOLD * labeled_fraction)
    # Shrink the region until its observed outcomes confirm the estimate, as the trees may be overconfident.
    order = np.argsort(propensity, kind="stable")[: np.count_nonzero(propensity < threshold)]
    cumulative_sizes, cumulative_labeled_counts = np.arange(1, len(order) + 1), np.cumsum(labeled_mask[order])
    confirmed_mask = (cumulative_labeled_counts <= threshold * cumulative_sizes) & (
        binom.cdf(cumulative_labeled_counts, cumulative_sizes, labeled_fraction) < _SIGNIFICANCE_LEVEL
    )
    region_mask = np.zeros(len(labeled_mask), dtype=bool)
    region_mask[order[: cumulative_sizes[confirmed_mask].max(initial=0)]] = True
    return region_mask


def _to_numeric_matrix(X: UserArray, model: BaseEstimator) -> FloatArray:
    """Convert any X that `model` accepts to a numeric matrix for the propensity model."""
    has_columns = X.ndim > 1 if hasattr(X, "ndim") else not isinstance(X[0], str | Mapping)
    if isinstance(model, Pipeline) and len(model) > 1 and not has_columns:
        X = model[:-1].transform(X)  # Documents and dicts have no columns until the pipeline transforms them.
    if issparse(X):
        X = X.tocsc()
        densest_columns = np.argsort(-np.diff(X.indptr), kind="stable")[:_MAX_COLUMNS]
        return np.asarray(X[:, densest_columns].toarray(), dtype=float)
    if isinstance(X, np.ndarray):
        X = X.reshape(len(X), -1)
    columns = [_to_numeric_column(column, name) for name, column in to_named_columns(X, "feature").items()]
    # Missing values sort first. A column that is entirely NaN could not be binned.
    max_float = float(np.finfo(np.float32).max)
    return np.nan_to_num(np.column_stack(columns), nan=-max_float, neginf=-max_float, posinf=max_float)


def _to_numeric_column(column: UserArray, name: str) -> FloatArray:
    """Return numbers unchanged and other values as ranks, which preserves the order of dates."""
    try:
        return to_float_array(column, name).astype(float)
    except InputError:
        pass
    # nested values, which only the model can read
    try:
        factor = factorize_column(column, name)
    except InputError:
        return np.zeros(len(column))
    ranks = np.unique([str(value) for value in factor.values], return_inverse=True)[1]
    return np.asarray(ranks[factor.codes], dtype=float)
