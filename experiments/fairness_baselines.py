"""The baselines of Figure 3: two preprocessing methods that the paper cites, and current libraries.

Each `predict_` function returns the decisions for one fold's test rows.
"""

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone

import evenhand as eh


def massage_labels(y, deprived, rank):
    """Swap the labels nearest the decision boundary until the rates are equal (Kamiran and Calders)."""
    gap = y[~deprived].mean() - y[deprived].mean()
    swap_count = max(0, round(gap * deprived.sum() * (~deprived).sum() / len(y)))
    order, new_labels = np.argsort(rank, kind="stable"), y.copy()
    new_labels[order[(deprived & (y == 0))[order]][::-1][:swap_count]] = 1
    new_labels[order[(~deprived & (y == 1))[order]][:swap_count]] = 0
    return new_labels


def compute_reweighing_weights(y, deprived):
    """Return the weights under which group and label are independent (Kamiran and Calders)."""
    cell = 2 * deprived + y
    joint = np.bincount(cell, minlength=4).reshape(2, 2) / len(y)
    return (np.outer(joint.sum(axis=1), joint.sum(axis=0)) / joint).ravel()[cell]


def predict_with_massaging(study, train, test):
    model = study.models["LR"]
    y = massage_labels(
        study.y[train], study.deprived[train], study.predict_probabilities(model, train, train)
    )
    return clone(model).fit(study.X[train], y).predict(study.X[test])


def predict_with_reweighing(study, train, test):
    weights = compute_reweighing_weights(study.y[train], study.deprived[train])
    model = clone(study.models["LR"])
    model.fit(study.X[train], study.y[train], logisticregression__sample_weight=weights)
    return model.predict(study.X[test])


# In the post-processors below, `train_data` is (scores, y, deprived) and `test_data` is (scores, deprived).


def predict_with_reject_option(train_data, test_data, limit):
    scores, y, deprived = train_data
    policy = eh.fit_policy(
        scores, y, method="reject_option", deprived=deprived, max_gap=limit, confidence=None
    )
    return policy.predict(test_data[0], deprived=test_data[1])


def predict_with_thresholds(train_data, test_data, limit):
    scores, y, deprived = train_data
    policy = eh.fit_policy(scores, y, sensitive_features=deprived, max_gap=limit, confidence=None)
    return policy.predict(test_data[0], sensitive_features=test_data[1])


class _ScoreClassifier(ClassifierMixin, BaseEstimator):
    """A fitted classifier that returns its only feature as the probability."""

    def fit(self, X, y):
        return self

    def __sklearn_is_fitted__(self):
        return True

    def predict_proba(self, X):
        return np.column_stack([1 - X[:, 0], X[:, 0]])


def predict_with_fairlearn(train_data, test_data, limit):
    from fairlearn.postprocessing import ThresholdOptimizer

    scores, y, deprived = train_data
    model = ThresholdOptimizer(
        estimator=_ScoreClassifier(), prefit=True, predict_method="predict_proba", tol=limit
    )
    model.fit(scores[:, None], y, sensitive_features=deprived)
    return model.predict(test_data[0][:, None], sensitive_features=test_data[1], random_state=0)


def predict_with_oxonfair(train_data, test_data, limit):
    from oxonfair import DataDict, FairPredictor, group_metrics

    scores, y, deprived = train_data
    model = FairPredictor(_ScoreClassifier(), DataDict(y, scores[:, None], deprived.astype(int)))
    model.fit(group_metrics.accuracy, group_metrics.demographic_parity, limit)
    return model.predict(DataDict(test_data[0] > 0.5, test_data[0][:, None], test_data[1].astype(int)))


def predict_with_error_parity(train_data, test_data, limit):
    from error_parity import RelaxedThresholdOptimizer

    scores, y, deprived = train_data
    model = RelaxedThresholdOptimizer(predictor=lambda X: X, constraint="demographic_parity", tolerance=limit)
    model.fit(scores, y, group=deprived.astype(int))
    return model.predict(test_data[0], group=test_data[1].astype(int))


def predict_with_aif360(train_data, test_data, limit):
    """Apply AIF360's reject option, centered on 0.5 as in the paper, with its default 50 margins."""
    import pandas as pd
    from aif360.algorithms.postprocessing import RejectOptionClassification
    from aif360.datasets import BinaryLabelDataset

    def make_dataset(scores, y, deprived):
        frame = pd.DataFrame({"y": y, "deprived": deprived}, dtype=float)
        rows = BinaryLabelDataset(df=frame, label_names=["y"], protected_attribute_names=["deprived"])
        rows.scores = scores[:, None]
        return rows

    model = RejectOptionClassification(
        [{"deprived": 1}],
        [{"deprived": 0}],
        low_class_thresh=0.5,
        num_class_thresh=1,
        metric_ub=limit,
        metric_lb=-limit,
    )
    model.fit(make_dataset(*train_data), make_dataset(*train_data))
    return model.predict(make_dataset(test_data[0], test_data[0] > 0.5, test_data[1])).labels[:, 0]


PREPROCESSORS = {"massaging": predict_with_massaging, "reweighing": predict_with_reweighing}
POSTPROCESSORS = {
    "reject option": predict_with_reject_option,
    "thresholds": predict_with_thresholds,
    "Fairlearn": predict_with_fairlearn,
    "OxonFair": predict_with_oxonfair,
    "error-parity": predict_with_error_parity,
    "AIF360": predict_with_aif360,
}
