"""The default audit and fit on every public data set that has scores."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh

# File, score, outcome, current threshold, attributes.
DATA_SETS = [
    ("adult/adult_scored.csv.gz", "score", "label", 0.5, ["sex", "race"]),
    ("adult/adult_oof.csv.gz", "AVG", "y", 0.5, ["deprived"]),
    ("communities/communities_oof.csv.gz", "AVG", "y", 0.5, ["deprived"]),
    ("acs_income/acs_scored.parquet", "score", "PINCP", 0.5, ["SEX", "RAC1P"]),
    ("compas/compas.csv", "decile_score", "two_year_recid", 5, ["sex", "race", "age_cat"]),
    ("compas/compas_dated.csv", "decile_score", "two_year_recid", 5, ["sex", "race"]),
    ("ricci/ricci.csv", "Combine", None, 70, ["Race"]),
]
CASES = [
    pytest.param(file, score, outcome, threshold, list(chosen), id=f"{file.split('/')[1]}-{'+'.join(chosen)}")
    for file, score, outcome, threshold, attributes in DATA_SETS
    for chosen in dict.fromkeys([*((name,) for name in attributes), tuple(attributes)])
]
parametrize_cases = pytest.mark.parametrize(("file", "score", "outcome", "threshold", "attributes"), CASES)


def read_table(path):
    return pl.read_parquet(path) if path.suffix == ".parquet" else pl.read_csv(path)


@parametrize_cases
def test_no_undersized_group_is_a_reference(data_dir, file, score, outcome, threshold, attributes):
    rows = read_table(data_dir / file)
    options = {"sensitive_features": attributes, "threshold": threshold, "adverse": "compas" in file}
    for attribute in eh.audit(score, y_true=outcome, data=rows, **options).to_dict()["attributes"].values():
        people = attribute["groups"][attribute["reference"]]["n"]
        assert people >= 50 or people >= 0.05 * len(rows)


@pytest.mark.slow
@parametrize_cases
def test_no_cell_is_always_or_never_selected(data_dir, file, score, outcome, threshold, attributes):
    rows = read_table(data_dir / file)
    options = {"sensitive_features": attributes, "adverse": "compas" in file}
    # Without outcomes there is no accuracy, so the current selection rate is kept.
    options |= {} if outcome else {"threshold": threshold, "selection_rate": "today"}
    policy = eh.fit_policy(score, outcome, data=rows, **options)
    cells = rows.select(attributes).unique()
    for extreme, decision in ((rows[score].min(), 0), (rows[score].max(), 1)):
        assert (policy.predict(np.full(len(cells), extreme), sensitive_features=cells) == decision).all()


def test_a_small_cell_is_not_used_to_balance_another_attribute(data_dir):
    rows, attributes = read_table(data_dir / "compas" / "compas.csv"), ["sex", "race", "age_cat"]
    policy = eh.fit_policy(
        "decile_score", "two_year_recid", sensitive_features=attributes, data=rows, adverse=True
    )
    decided = rows.with_columns(decision=policy.predict(rows["decile_score"], sensitive_features=rows))
    cells = decided.group_by(attributes).agg(pl.len(), pl.mean("decision")).filter(pl.col("len") >= 50)
    assert np.ptp(cells["decision"].to_numpy()) < 0.3
