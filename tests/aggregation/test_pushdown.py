"""With `data`, every engine gives the same result as the same rows do as arrays."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import RandomizedResponse, reconstruct
from experiments.probabilities import COLUMNS, LENDERS
from tests.assertions import raises_input_error

SCHEME = {"sex": RandomizedResponse(["F", "M"], epsilon=2.0)}


def make_people(size=12_000):
    rng = np.random.default_rng(1)
    sex, hours = rng.choice(["F", "M"], size), rng.integers(10, 60, size)
    hours = hours + 15 * (sex == "M")
    score = 1 / (1 + np.exp(-(rng.normal(0, 1.5, size) + (hours - 42) / 15)))
    other = np.clip(score + rng.normal(0, 0.15, size), 0, 1)
    return pl.DataFrame(
        {
            "id": np.arange(size),
            "score": score,
            "float32_score": score.astype(np.float32),
            "decile": np.ceil(score * 10).astype(np.int32),
            "other": other,
            "y": rng.random(size) < score,
            "hired": np.where(score > 0.5, "yes", "no"),
            **{f"vote{k}": (score + rng.normal(0, 0.15, size) > 0.5).astype(np.int8) for k in range(3)},
            "sex": sex,
            "sex_randomized": SCHEME["sex"].randomize(sex, rng=rng),
            "race.code": pl.Series(rng.choice([1.0, 2.0, np.nan], size)),
            "dept": pl.Series(rng.choice(["a", "b", ""], size)).replace("", None),
            "hours": hours,
            "n": rng.integers(0, 4, size),
            "w": rng.random(size) + 0.5,
            "sparse_score": pl.Series(np.where(rng.random(size) < 0.1, np.nan, score)).scatter([0, 1], None),
        }
    )


PEOPLE = make_people()
_COLUMN_ARGUMENTS = {
    "y",
    "y_true",
    "sensitive_features",
    "control_features",
    "counts",
    "sample_weight",
    "features",
}


def run_in_engine_and_memory(function, predictions, arguments, engine):
    """Return the result of `function` in `engine`, and its result on in-memory columns."""

    def get_columns(names):
        return PEOPLE[names] if isinstance(names, str) else {name: PEOPLE[name] for name in names}

    arguments = {"sensitive_features": ["sex"], **arguments}
    in_memory = {
        key: get_columns(value) if key in _COLUMN_ARGUMENTS else value for key, value in arguments.items()
    }
    return function(predictions, data=engine.load_frame(PEOPLE), **arguments), function(
        get_columns(predictions), **in_memory
    )


def to_approximate(value):
    """Wrap each float in `pytest.approx`, since engines sum in different orders."""
    if isinstance(value, dict):
        return {key: to_approximate(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_approximate(item) for item in value]
    return pytest.approx(value) if isinstance(value, float) else value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("decisions", "arguments"),
    [
        ("hired", {"y_true": "y", "sensitive_features": ["sex", "race.code"], "control_features": ["dept"]}),
        ("hired", {"counts": "n", "sample_weight": "w"}),
        ("sparse_score", {"threshold": 0.5, "y_true": "y"}),
        ("float32_score", {"threshold": "median"}),
        ("hired", {"sensitive_features": ["sex_randomized"], "scheme": SCHEME}),
    ],
    ids=["crossed", "weights", "missing scores", "median", "randomized"],
)
def test_audit_is_the_same_in_every_engine(decisions, arguments, engine):
    in_engine, in_memory = run_in_engine_and_memory(eh.audit, decisions, arguments, engine)
    assert in_engine.to_dict() == to_approximate(in_memory.to_dict())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scores", "arguments"),
    [
        ("score", {"sensitive_features": ["sex", "race.code"], "max_gap": 0.08}),
        ("float32_score", {"counts": "n", "sample_weight": "w"}),
        ("sparse_score", {"control_features": ["dept"], "max_gap": 0.1}),
        ("decile", {"lottery": True}),
        (["score", "other"], {"method": "reject_option", "deprived": "F"}),
        (["vote0", "vote1", "vote2"], {"method": "ensemble", "deprived": "F", "max_gap": 0.1}),
        ("score", {"features": ["hours", "dept"], "max_gap": 0.15}),
    ],
    ids=["crossed", "weights", "missing scores", "lottery", "reject option", "ensemble", "scorecard"],
)
def test_policy_is_the_same_and_applies_in_every_engine(scores, arguments, engine):
    in_engine, in_memory = run_in_engine_and_memory(eh.fit_policy, scores, {"y": "y", **arguments}, engine)
    for item in ("rule", "certificate", "summary"):
        assert in_engine.to_dict()[item] == to_approximate(in_memory.to_dict()[item])
    applied = engine.collect_frame(
        in_engine.apply(
            engine.load_frame(PEOPLE.rename({"race.code": "race"})), **get_column_overrides(in_engine)
        )
    )
    assert applied.sort("id")["decision"].to_list() == in_engine.apply(PEOPLE)["decision"].to_list()


def get_column_overrides(policy):
    return {"race.code": "race"} if "race.code" in policy.columns else {}


def test_reconstruction_is_the_same_in_every_engine(engine):
    in_engine = reconstruct(scheme=SCHEME, data=engine.load_frame(PEOPLE.drop("sex")))
    assert in_engine.probabilities == pytest.approx(
        reconstruct(PEOPLE["sex_randomized"], SCHEME["sex"]).probabilities
    )


def test_tallies_from_an_engine_can_be_added(engine, tmp_path):
    arguments = {"sensitive_features": ["sex"]}
    full_tally = eh.Tally.of("score", "y", data=PEOPLE, **arguments)
    eh.Tally.of("score", "y", data=engine.load_frame(PEOPLE[:5000]), like=full_tally, **arguments).save(
        tmp_path / "first.json"
    )
    second_batch = eh.Tally.of(
        "score", "y", data=engine.load_frame(PEOPLE[5000:]), like=full_tally, **arguments
    )
    assert (
        eh.fit_policy(eh.Tally.load(tmp_path / "first.json") + second_batch).rule
        == eh.fit_policy(full_tally).rule
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "kind", "known"), [("approved", "decision", ["race"]), ("price", "amount", [])]
)
def test_audit_from_probabilities_is_the_same_in_every_engine(engine, column, kind, known):
    rows = LENDERS["both effects"].simulate_population(np.random.default_rng(0), 2000)
    position = pl.int_range(pl.len())
    rows = rows.with_columns(
        pl.when(position % 50 > 0).then((pl.col("^p_.*$") * 100).round(1)),
        race=pl.when(position % 7 == 0).then("race"),
    )
    three_groups = {"race": dict(list(COLUMNS["race"].items())[:3])}
    options = {"kind": kind, "group_probabilities": three_groups, "sensitive_features": ["sex", *known]}
    expected, actual = (
        eh.audit(column, data=data, **options).to_frame().select(pl.col(pl.Float64)).to_numpy()
        for data in (rows, engine.load_frame(rows))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-10)


@pytest.mark.services
def test_adjusted_amount_audit_is_the_same_in_spark(spark, tmp_path):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {
            "sex": rng.choice(["F", "M"], 300),
            "job": rng.choice(["a", "b", "c"], 300),
            "years": [None, *rng.random(299).tolist()],
            "pay": [*rng.lognormal(10, 0.5, 299).tolist(), None],
        }
    )
    frame.write_parquet(tmp_path / "pay.parquet")  # The cluster has no Python workers.
    in_spark = spark.read.parquet(str(tmp_path / "pay.parquet"))
    options = {"kind": "amount", "sensitive_features": "sex", "adjust": ["job", "years"], "log": True}
    expected, actual = (
        eh.audit("pay", data=data, **options).to_frame().select(pl.col(pl.Float64)).to_numpy()
        for data in (frame, in_spark)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-12)


@pytest.mark.services
def test_sentinel_is_detected_and_masked_in_spark(spark, tmp_path):
    pay = [-1.0, 9999999.0, float("nan"), None, *range(30_000, 30_096)]
    pl.DataFrame({"sex": ["F", "M"] * 50, "pay": pay}, strict=False).write_parquet(tmp_path / "pay.parquet")
    options = {"sensitive_features": "sex", "data": spark.read.parquet(str(tmp_path / "pay.parquet"))}
    with raises_input_error("missing_values", "pay", -1, 9999999):
        eh.audit("pay", kind="amount", **options)
    report = eh.audit("pay", kind="amount", missing_values={"pay": [-1, 9999999]}, **options)
    assert report.to_frame()["mean"].to_list() == pytest.approx([30_047, 30_048])
