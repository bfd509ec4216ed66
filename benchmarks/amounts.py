"""Time audits of scores and amounts on 1M rows, with intervals, against Fairlearn's MetricFrame without."""

import numpy as np
from fairlearn.metrics import MetricFrame
from sklearn.metrics import roc_auc_score

import evenhand as eh
from benchmarks.timing import measure_time, print_comparison_header, report_speedup

ROW_COUNT = 1_000_000


def compute_mean_error(y_true, y_pred):
    return np.mean(y_pred - y_true)


def compare_audits(job, kind, statistic, metric, y_true, y_pred, group):
    seconds, report = measure_time(
        lambda: eh.audit(y_pred, y_true=y_true, sensitive_features={"g": group}, kind=kind), 9
    )
    peer_seconds, frame = measure_time(
        lambda: MetricFrame(metrics=metric, y_true=y_true, y_pred=y_pred, sensitive_features=group).by_group,
        2,
    )
    groups = report.to_dict()["attributes"]["g"]["groups"]
    max_difference = max(abs(groups[str(name)][statistic]["value"] - value) for name, value in frame.items())
    report_speedup(
        job,
        "MetricFrame",
        seconds,
        peer_seconds,
        50,
        f"within {max_difference:.0e}",
        is_quality_met=max_difference < 0.001,
    )


def main():
    rng = np.random.default_rng(0)
    group = rng.integers(0, 5, ROW_COUNT)
    score = rng.beta(2 + group / 4, 3)
    outcome = (rng.random(ROW_COUNT) < score).astype(int)
    pay = rng.lognormal(10 + group / 20, 0.5)
    predicted = pay * rng.lognormal(0, 0.2, ROW_COUNT)
    print_comparison_header()
    compare_audits("AUC by group, 1M rows", "score", "auc", roc_auc_score, outcome, score, group)
    compare_audits(
        "Mean error by group, 1M rows", "amount", "mean_error", compute_mean_error, pay, predicted, group
    )


if __name__ == "__main__":
    main()
