"""Properties that every audit of decisions has."""

import json
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from fairlearn import metrics
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, precision_score

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from evenhand.stats import disparities
from evenhand.stats.intervals import compute_clopper_pearson_bounds
from tests.auditing.helpers import flatten_json
from tests.markers import mark_slow_except

ROW_STRATEGY = st.tuples(
    st.booleans(), st.booleans(), st.sampled_from(["a", "b", "c", None]), st.integers(0, 1), st.integers(0, 2)
)
TABLE_STRATEGY = st.lists(ROW_STRATEGY, max_size=25).map(lambda rows: [(True, False, "a", 0, 0), *rows])
PROPERTY_SETTINGS = settings(max_examples=25)


def build_arguments(rows):
    y_pred, y_true, race, sex, job = map(list, zip(*rows, strict=True))
    groups = {"race": race, "sex": sex}
    return {"y_pred": y_pred, "y_true": y_true, "sensitive_features": groups, "control_features": job}


@pytest.mark.slow
@PROPERTY_SETTINGS
@given(TABLE_STRATEGY, st.randoms())
def test_row_order_changes_nothing(rows, rng):
    shuffled = rng.sample(rows, len(rows))
    assert eh.audit(**build_arguments(rows)).to_dict() == eh.audit(**build_arguments(shuffled)).to_dict()


@pytest.mark.slow
@PROPERTY_SETTINGS
@given(TABLE_STRATEGY, TABLE_STRATEGY)
def test_the_sum_of_batches_equals_the_whole(first, second):
    tally = eh.Tally.of_decisions(**build_arguments(first)) + eh.Tally.of_decisions(**build_arguments(second))
    assert eh.audit(tally).to_dict() == eh.audit(**build_arguments(first + second)).to_dict()


@pytest.mark.slow
@PROPERTY_SETTINGS
@given(TABLE_STRATEGY, st.data())
def test_counts_equal_repeated_rows(rows, data):
    counts = [1, *(data.draw(st.integers(0, 3)) for _ in rows[1:])]
    repeated = [row for row, count in zip(rows, counts, strict=True) for _ in range(count)]
    counted = eh.audit(**build_arguments(rows), counts=counts).to_dict()
    assert counted | {"rows": len(repeated)} == eh.audit(**build_arguments(repeated)).to_dict()


@pytest.mark.slow
@PROPERTY_SETTINGS
@given(
    TABLE_STRATEGY, st.booleans(), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([None, "a"])
)
def test_every_audit_renders_and_its_intervals_contain_its_values(
    rows, adverse, is_weighted, is_randomized, exclude_small, reference
):
    report = eh.audit(
        **build_arguments(rows),
        adverse=adverse,
        sample_weight=[(1 + index) % 3 for index in range(len(rows))] if is_weighted else None,
        scheme={"sex": RandomizedResponse([0, 1], 3)} if is_randomized else None,
        exclude_small=exclude_small,
        reference=reference,
        max_gap=0.1,
        min_ratio=0.8,
        constraints="equalized_odds" if exclude_small else "demographic_parity",
    )
    leaves = flatten_json(json.loads(report.to_json()))
    for path, value in leaves.items():
        if path[-1] == "value" and value is not None:
            high = leaves[*path[:-1], "high"]
            assert leaves[*path[:-1], "low"] <= value <= (np.inf if high is None else high), path
    for output in (report.to_text(), report.to_html(), report.to_csv()):
        assert "race" in output
        assert "None" not in output


def test_equal_weights_give_the_unweighted_intervals():
    rng = np.random.default_rng(0)
    decisions, outcomes, groups, strata = rng.integers(0, 2, (4, 200))
    common = {"y_true": outcomes, "sensitive_features": groups, "control_features": strata}
    baseline = flatten_json(eh.audit(decisions, **common).to_dict())
    weighted = flatten_json(eh.audit(decisions, **common, sample_weight=np.full(200, 0.3)).to_dict())
    same = [path for path in baseline if path[-1] not in ("weighted", "fisher_p_value")]
    assert [weighted[path] for path in same] == pytest.approx([baseline[path] for path in same])


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_frames_and_arrays_give_equal_results(frame):
    columns = {"hired": [1, 0, 1, 1, 0], "sex": ["F", "F", "M", "M", None]}
    expected = eh.audit(columns["hired"], sensitive_features={"sex": columns["sex"]}).to_dict()
    assert eh.audit("hired", sensitive_features=["sex"], data=frame(columns)).to_dict() == expected


@pytest.mark.parametrize("seed", mark_slow_except(range(6), 0, 1))
def test_estimates_agree_with_fairlearn(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(30, 300)
    y_pred, y_true, sex = rng.integers(0, 2, (3, size))
    groups = {"race": rng.integers(0, 3, size), "sex": sex}
    weights = rng.lognormal(size=size) if seed % 2 else np.ones(size)
    names = ["selection_rate", "true_positive_rate", "false_positive_rate", "false_negative_rate"]
    fairlearn_metrics = {name: getattr(metrics, name) for name in names} | {
        "precision": precision_score,
        "accuracy": accuracy_score,
    }
    actual = eh.audit(
        y_pred, y_true=y_true, sensitive_features=groups, sample_weight=weights if seed % 2 else None
    )
    for name, table in actual.to_dict()["attributes"].items():
        with warnings.catch_warnings(action="ignore"):
            frame = metrics.MetricFrame(
                metrics=fairlearn_metrics,
                y_true=y_true,
                y_pred=y_pred,
                sensitive_features={key: groups[key] for key in name.split(" x ")},
                sample_params={measure: {"sample_weight": weights} for measure in fairlearn_metrics},
            )
        for measure in fairlearn_metrics:
            result = np.array([group[measure]["value"] for group in table["groups"].values()], dtype=float)
            expected = frame.by_group[measure].dropna().to_numpy()
            assert result[~np.isnan(result)] == pytest.approx(expected[~np.isnan(result)])
            if not np.isnan(result).any():
                assert table["gaps"][measure]["value"] == pytest.approx(frame.difference()[measure])
        assert table["lowest_impact_ratio"]["value"] == pytest.approx(frame.ratio()["selection_rate"])


@pytest.mark.parametrize("seed", range(8))
def test_pruning_the_pairs_of_many_groups_changes_no_bound(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 10 ** (1 + seed % 4), 150) + (seed > 3) * 30
    successes = rng.binomial(sizes, rng.uniform(0.2, 0.6, 150))
    rates = compute_clopper_pearson_bounds(np.column_stack([sizes - successes, successes]).astype(float))

    def compute_bounds():
        result = (
            disparities.estimate_gap(rates, 0.025),
            *(f(rates, None, 0.025) for f in (disparities.estimate_ratios, disparities.estimate_min_ratio)),
        )
        return np.concatenate([[estimates.low, estimates.high] for estimates in result], axis=1)

    pruned = compute_bounds()
    monkeypatch.setattr(disparities, "_MAX_EXHAUSTIVE_GROUPS", 1000)
    assert pruned == pytest.approx(compute_bounds())
