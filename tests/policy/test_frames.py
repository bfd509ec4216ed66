"""`Policy.apply` on every kind of data frame."""

import pandas as pd
import polars as pl
import pytest

from tests.assertions import raises_input_error
from tests.policy.cases import BY_SEX, CASES, LOTTERY, SCORECARD


@pytest.mark.parametrize("case", CASES)
def test_engines_give_identical_decisions_and_reasons(case, engine):
    policy, rows = CASES[case]
    rows = rows.with_columns(row_index=pl.int_range(len(rows)))
    native_frame = engine.load_frame(rows)
    applied = policy.apply(native_frame)
    assert type(applied) is type(native_frame)
    actual = pl.from_arrow(applied.toArrow()) if engine.name == "spark" else engine.collect_frame(applied)
    assert actual.columns == [*rows.columns, "decision", "reason"]
    expected = policy.apply(rows).select("decision", "reason")
    assert actual.sort("row_index").select("decision", "reason").rows() == expected.rows()


def test_decisions_and_reasons_match_expected():
    rows = pl.DataFrame({"score": [0.3, 0.3, 0.5, None], "sex": ["F", "M", None, "F"]})
    assert BY_SEX.apply(rows).select("decision", "reason").rows() == [
        (1, "Selected. sex F: selected with a score of 0.3 or more."),
        (0, "Not selected. sex M: selected with a score of 0.7 or more."),
        (1, "Selected. sex unknown: selected with a score of 0.5 or more."),
        (None, "No decision. The score is missing or unusable."),
    ]
    features = {"hours": [40], "job": ["clerk"], "tenure": [2]}
    assert SCORECARD.explain([0.5], features=features) == [
        "Selected. The score, with +0 for hours 40.0 or more, +0.2 for job clerk, +0 for tenure given, must "
        "reach 0.6."
    ]


def test_apply_matches_predict_for_every_id_type():
    rows = pl.DataFrame({"score": 0.6, "sex": "M", "id": range(2000)})
    applied, groups = LOTTERY.apply(rows), {"sensitive_features": rows["sex"]}
    assert applied["decision"].mean() == pytest.approx(0.5, abs=0.04)
    for ids in (
        range(2000),
        rows["id"].cast(float),
        [f"{n:06}" for n in range(2000)],
        rows["id"].to_pandas(),
    ):
        assert LOTTERY.predict(rows["score"], ids=ids, **groups).tolist() == applied["decision"].to_list()
    assert LOTTERY.explain(rows["score"], ids=rows["id"], **groups) == applied["reason"].to_list()
    with raises_input_error("ids", "'id'"):
        LOTTERY.apply(rows.drop("id"))
    with raises_input_error("ids", "position 1"):
        LOTTERY.predict([0.1, 0.6], sensitive_features=["M", "M"], ids=[None, None])


def test_unseen_group_is_named(engine):
    native_frame = engine.load_frame(pl.DataFrame({"score": [0.9], "sex": ["X"]}))
    if engine.name in ("duckdb", "spark"):
        assert engine.collect_frame(BY_SEX.apply(native_frame)).row(0)[2:] == (
            None,
            "No decision. The policy has not seen sex = X.",
        )
    else:
        with raises_input_error(None, "sex", "'X'"):
            engine.collect_frame(BY_SEX.apply(native_frame))


def test_existing_column_is_not_overwritten(engine):
    native_frame = engine.load_frame(pl.DataFrame({"score": [0.9], "gender": ["F"], "Decision": ["old"]}))
    with raises_input_error("prefix", "'Decision'"):
        BY_SEX.apply(native_frame, sex="gender")
    with raises_input_error(None, "'sex'"):
        BY_SEX.apply(native_frame, prefix="new_")
    actual = engine.collect_frame(BY_SEX.apply(native_frame, prefix="new_", sex="gender"))
    assert actual.select("Decision", "new_decision").rows() == [("old", 1)]


def test_empty_frame_gives_empty_frame(engine):
    applied = BY_SEX.apply(engine.load_frame(pl.DataFrame({"score": [0.9], "sex": ["F"]}).clear()))
    assert engine.collect_frame(applied).shape == (0, 4)


def test_lazy_frame_is_not_read_until_collected(tmp_path):
    pl.DataFrame({"score": [0.1], "sex": ["F"]}).write_csv(tmp_path / "rows.csv")
    applied = BY_SEX.apply(pl.scan_csv(tmp_path / "rows.csv"))
    pl.DataFrame({"score": [0.9], "sex": ["F"]}).write_csv(tmp_path / "rows.csv")
    assert applied.collect(engine="streaming")["decision"].to_list() == [1]


def test_pandas_input_keeps_its_index_and_is_not_modified():
    rows = pd.DataFrame({"score": [0.9, 0.1], "sex": pd.Categorical(["F", "M"]), 0: 1}, index=[5, 5])
    applied = BY_SEX.apply(rows)
    assert (applied.index.tolist(), applied["decision"].tolist(), rows.shape) == ([5, 5], [1, 0], (2, 3))
