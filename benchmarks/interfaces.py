"""Time every feature on every input type, small and large, in milliseconds, to find the slowest path."""

from functools import partial

import numpy as np
import polars as pl
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

import evenhand as eh
from benchmarks.timing import measure_time, print_header, print_row
from evenhand.privacy import RandomizedResponse
from experiments.datasets import DATA
from experiments.populations import simulate_population

SIZES = (1_000, 1_000_000)
SCHEME = {"sex": RandomizedResponse(["Female", "Male"], 3)}


def report_timings(name, job, inputs):
    print_row(name, *(f"{1000 * measure_time(partial(job, data), 3)[0]:,.2f}" for data in inputs))


def fit_frame(data, groups="sex", **options):
    return eh.fit_policy("score", "label", sensitive_features=groups, data=data, **options)


def benchmark_containers(frames):
    kinds = {
        "arrays, integer groups": lambda table: {"sex": table["a0"].to_numpy()},
        "arrays, text groups": lambda table: {"sex": table["sex"].to_numpy().astype(str)},
        "arrays, object groups": lambda table: {"sex": table["sex"].to_numpy()},
    }
    inputs = {
        kind: [
            {"score": table["score"].to_numpy(), "label": table["label"].to_numpy(), **groups(table)}
            for table in frames
        ]
        for kind, groups in kinds.items()
    }
    inputs |= {"pandas": [frame.to_pandas() for frame in frames], "Polars": frames}
    for kind, datasets in inputs.items():

        def fit_columns(columns):
            return eh.fit_policy(
                columns["score"], columns["label"], sensitive_features={"sex": columns["sex"]}
            )

        policy = fit_columns(datasets[-1])
        report_timings(f"Fit: {kind}", fit_columns, datasets)
        report_timings(
            f"Predict: {kind}",
            lambda columns, p=policy: p.predict(columns["score"], sensitive_features=columns["sex"]),
            datasets,
        )
        report_timings(
            f"Audit: {kind}",
            lambda columns: eh.audit(
                columns["score"] > 0.5, sensitive_features=columns["sex"], y_true=columns["label"]
            ),
            datasets,
        )
    report_timings("Fit: lazy Polars", lambda frame: fit_frame(frame.lazy()), frames)
    for kind in ("pandas", "Polars"):
        report_timings(f"Apply, with reasons: {kind}", fit_frame(frames[-1]).apply, inputs[kind])


def benchmark_features(frames):
    report_timings(
        "Fit: tied scores", fit_frame, [table.with_columns(pl.col("score").round(2)) for table in frames]
    )
    report_timings(
        "Fit: scores concentrated near 0",
        fit_frame,
        [table.with_columns(pl.col("score") ** 100) for table in frames],
    )
    for name, options in {
        "survey weights": {"sample_weight": "weight"},
        "a ratio": {"min_ratio": 0.8},
        "equal opportunity": {"constraints": "equal_opportunity"},
        "false positive parity": {"constraints": "false_positive_rate_parity"},
        "equalized odds": {"constraints": "equalized_odds"},
        "equalized odds, lottery": {"constraints": "equalized_odds", "lottery": True},
        "a budget": {"max_selection_rate": 0.2},
        "strata": {"control_features": "a1"},
        "two attributes": {"groups": ["sex", "a1"]},
        "reject option": {"method": "reject_option", "deprived": "Female"},
        "scorecard": {"features": ["proxy0", "proxy1", "weight"], "max_gap": 0.1},
    }.items():
        report_timings(f"Fit: {name}", partial(fit_frame, **options), frames)
    report_timings(
        "Frontier", lambda table: eh.frontier("score", "label", sensitive_features="sex", data=table), frames
    )
    reports = [frame.with_columns(sex=SCHEME["sex"].randomize(frame["sex"])) for frame in frames]
    report_timings(
        "Audit: randomized",
        lambda table: eh.audit("label", sensitive_features="sex", data=table, scheme=SCHEME),
        reports,
    )

    def extract_matrix(frame):
        return frame["score", "weight"].to_numpy()

    model = eh.FairClassifier(
        FrozenEstimator(LogisticRegression().fit(extract_matrix(frames[0]), frames[0]["label"]))
    )
    report_timings(
        "FairClassifier.fit",
        lambda table: model.fit(extract_matrix(table), table["label"], sensitive_features=table["sex"]),
        frames,
    )
    report_timings(
        "FairClassifier.predict",
        lambda table: model.predict(extract_matrix(table), sensitive_features=table["sex"]),
        frames,
    )


def benchmark_single_jobs(frame):
    print_header("Job", "ms")
    policy, scorecard = fit_frame(frame), fit_frame(frame[:20_000], features=["proxy0", "weight"])
    report_timings(
        "Predict one row: thresholds", lambda _: policy.predict([0.5], sensitive_features=["Male"]), [None]
    )
    report_timings(
        "Predict one row: scorecard",
        lambda _: scorecard.predict([0.5], features={"proxy0": [1], "weight": [1.0]}),
        [None],
    )
    person = {"score": 0.5, "sex": "Male", "proxy0": 1, "weight": 1.0}
    report_timings("Decide one person, with the reason: thresholds", policy.decide, [person])
    report_timings("Decide one person, with the reason: scorecard", scorecard.decide, [person])
    acs = pl.read_parquet(DATA / "acs_income" / "acs_scored.parquet").rename({"PINCP": "label"})
    report_timings("Fit ACS, sex and race", partial(fit_frame, groups=["SEX", "RAC1P"]), [acs])
    report_timings(
        "Audit ACS, sex and race",
        lambda table: eh.audit(table["score"] > 0.5, sensitive_features=table["SEX", "RAC1P"]),
        [acs],
    )


def main():
    population = simulate_population((2, 4), size=max(SIZES))
    population = population.with_columns(sex=np.array(["Male", "Female"])[population["a0"]])
    frames = [population[:size] for size in SIZES]
    print_header("Job", *(f"{size:,} rows, ms" for size in SIZES))
    benchmark_containers(frames)
    benchmark_features(frames)
    benchmark_single_jobs(population)


if __name__ == "__main__":
    main()
