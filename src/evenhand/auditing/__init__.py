"""One auditor and one result, with a `MetricEstimator` for each kind of prediction."""
