"""Adapters that fit other libraries on scores, outcomes and integer groups, and return a predictor."""

import logging
import warnings

import numpy as np
import oxonfair
import pandas as pd
from error_parity import RelaxedThresholdOptimizer
from fairlearn.postprocessing import ThresholdOptimizer
from oxonfair import group_metrics
from sklearn.base import BaseEstimator, ClassifierMixin

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)


class ScoreClassifier(ClassifierMixin, BaseEstimator):
    classes_ = np.array([0, 1])

    def fit(self, X, y=None):
        return self

    def predict_proba(self, X):
        return np.column_stack([1 - X[:, 0], X[:, 0]])

    def __sklearn_is_fitted__(self):
        return True


def fit_fairlearn(scores, y, groups, max_gap, constraints="demographic_parity"):
    # Fairlearn has no relaxed equalized odds.
    tolerance = {} if constraints == "equalized_odds" else {"tol": max_gap}
    model = ThresholdOptimizer(
        estimator=ScoreClassifier(),
        constraints=constraints,
        prefit=True,
        predict_method="predict_proba",
        **tolerance,
    ).fit(scores[:, None], y, sensitive_features=groups)
    return lambda new_scores, new_groups: model.predict(
        new_scores[:, None], sensitive_features=new_groups, random_state=0
    )


def fit_error_parity(scores, y, groups, max_gap, constraints="demographic_parity"):
    model = RelaxedThresholdOptimizer(predictor=lambda X: X, constraint=constraints, tolerance=max_gap)
    model.fit(X=scores, y=y, group=groups, y_scores=scores)
    return lambda new_scores, new_groups: model(new_scores, group=new_groups)


def fit_oxonfair(scores, y, groups, max_gap, inferred_groups=False):
    """Fit OxonFair. If `inferred_groups` is a function, its input is the matrix `scores`, score first."""

    def make_data_dict(new_scores, new_groups):
        return {
            "data": new_scores if inferred_groups else new_scores[:, None],
            "target": y,
            "groups": new_groups,
        }

    model = oxonfair.FairPredictor(
        ScoreClassifier().predict_proba, make_data_dict(scores, groups), inferred_groups=inferred_groups
    )
    model.fit(group_metrics.accuracy, group_metrics.demographic_parity, max_gap)
    return lambda new_scores, new_groups: np.asarray(model.predict(make_data_dict(new_scores, new_groups)))


def predict_with_aif360(scores, y, deprived, max_gap):
    """Run AIF360's default search, over 100 class thresholds and 50 margins, and return its decisions."""
    from aif360.algorithms.postprocessing import RejectOptionClassification
    from aif360.datasets import BinaryLabelDataset

    frame = pd.DataFrame({"favored": 1.0 - deprived, "y": y})
    dataset = BinaryLabelDataset(df=frame, label_names=["y"], protected_attribute_names=["favored"])
    scored = dataset.copy(deepcopy=True)
    scored.scores = scores[:, None]
    model = RejectOptionClassification(
        [{"favored": 0}], [{"favored": 1}], metric_ub=max_gap, metric_lb=-max_gap
    )
    return model.fit(dataset, scored).predict(scored).labels.ravel()
