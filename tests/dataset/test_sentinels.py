"""Sentinel values are an error until they are declared, and real extreme values are kept."""

import json
from contextlib import nullcontext
from functools import partial

import duckdb
import numpy as np
import polars as pl
import pytest
from scipy.stats import sem, t

import evenhand as eh
from evenhand.cli.main import main
from tests.assertions import raises_input_error
from tests.markers import mark_slow_except

ENGINES = {
    "memory": lambda frame: frame,
    "lazy": lambda frame: frame.lazy(),
    "duckdb": lambda frame: duckdb.connect().from_arrow(frame.to_arrow()),
}


@pytest.fixture(scope="module")
def staff():
    rng = np.random.default_rng(0)
    pay = rng.lognormal(11, 0.4, 400).round()
    return pl.DataFrame(
        {
            "sex": ["M"] * 360 + ["F"] * 40,
            "pay": pay,
            "fair": pay + rng.normal(0, 900, 400),
            "years": rng.integers(1, 40, 400).astype(float),
        }
    )


def replace_first_values(frame, column, values):
    return frame.with_columns(pl.Series(column, [*values, *frame[column][len(values) :]], dtype=pl.Float64))


def audit_pay(data, **options):
    return eh.audit("pay", kind="amount", sensitive_features="sex", data=data, **options)


@pytest.mark.parametrize("engine", mark_slow_except(ENGINES, "memory"))
@pytest.mark.parametrize(
    ("column", "codes"),
    [
        ("pay", [9999999]),
        ("pay", [-1]),
        ("pay", [-999, 9999998, 9999999]),
        ("pay", [99999] * 6),
        ("fair", [-9, -8]),
        ("years", [99, 99]),
        ("years", [-1]),
    ],
)
def test_sentinel_is_rejected_and_is_null_once_declared(staff, engine, column, codes):
    options = {"y_true": "fair", "adjust": "years"}
    coded, declared = ENGINES[engine](replace_first_values(staff, column, codes)), sorted(set(codes))
    with raises_input_error("missing_values", column, *declared):
        audit_pay(coded, **options)
    actual = audit_pay(coded, missing_values={column: declared}, **options).to_frame()
    expected = audit_pay(replace_first_values(staff, column, [None] * len(codes)), **options).to_frame()
    for statistic in ("n", "mean", "mean_high", "median", "mean_error", "adjusted_difference_low"):
        assert actual[statistic].to_list() == pytest.approx(expected[statistic].to_list())


@pytest.mark.parametrize("engine", ENGINES)
def test_sentinel_is_detected_in_float32(staff, engine):
    coded = ENGINES[engine](replace_first_values(staff, "years", [999.99]).cast({"years": pl.Float32}))
    with raises_input_error("missing_values", "999.99 in 1 row"):
        audit_pay(coded, adjust="years")
    report = audit_pay(coded, adjust="years", missing_values={"years": 999.99})
    assert report.to_dict()["factors"]["years"]["missing"] == 1


def test_kept_sentinel_is_counted(staff):
    coded = replace_first_values(staff, "pay", [999999])
    men = audit_pay(coded, keep_values={"pay": [999999]}).to_frame().filter(group="M")
    assert men["mean"].item() == pytest.approx(coded["pay"][:360].mean())


@pytest.mark.parametrize(
    "amounts",
    [
        [19, 49, 99] * 20,
        [299, 499, 999] * 20,
        [-2, -1, 0, 1, 2] * 12,
        [-1, 0, 0, 0, 5, 14] * 10,
        [*range(40, 100)],
        [*range(99_950, 100_010)] * 6,
        [-999, -2500.5, 300, 8000] + [100] * 56,
    ],
)
def test_real_values_that_resemble_sentinels_are_accepted(amounts):
    report = eh.audit(amounts, kind="amount", sensitive_features=["F", "M"] * (len(amounts) // 2))
    assert report.to_frame()["mean"].mean() == pytest.approx(np.mean(amounts))


def test_top_earner_is_kept_and_does_not_widen_the_other_interval(staff):
    with_outlier = replace_first_values(staff, "pay", [12_400_000])
    actual = audit_pay(with_outlier).to_dict()["attributes"]["sex"]["groups"]
    assert actual["M"]["mean"]["value"] == pytest.approx(with_outlier["pay"][:360].mean())
    women = actual["F"]["mean"]
    assert women["high"] - women["low"] < 1.2 * 2 * t.ppf(0.975, 39) * sem(with_outlier["pay"][360:])


def test_scores_and_factors_of_decisions_are_validated(staff):
    sex = {"sensitive_features": staff["sex"]}
    with raises_input_error("missing_values", "y_pred", -1):
        eh.audit([-1, *np.linspace(0.01, 0.99, 399)], kind="score", **sex)
    hired, factors = staff["pay"] > 60_000, {"credit": [9999, *range(400, 799)]}
    with raises_input_error("missing_values", "credit", 9999):
        eh.audit(hired, adjust=factors, **sex)
    report = eh.audit(hired, adjust=factors, missing_values={"credit": [9999]}, **sex)
    assert report.to_dict()["factors"]["credit"]["missing"] == 1


def test_custom_metrics_exclude_a_missing_true_amount(staff):
    report = audit_pay(
        replace_first_values(staff, "fair", [9999999]),
        y_true="fair",
        missing_values={"fair": [9999999]},
        metrics={"maximum": lambda y_true, y_pred: y_true.max()},
    )
    assert report.to_frame().filter(group="M")["metrics_maximum"].item() == staff["fair"][1:360].max()


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"missing_values": [-1]}, "[-1]"),
        ({"missing_values": {"pay": ["n/a"]}}, "n/a"),
        ({"missing_values": {"sex": [9]}}, "'sex'"),
        ({"missing_values": {"pay": [-1]}, "keep_values": {"pay": [-1]}}, "keep_values"),
    ],
)
def test_invalid_declaration_is_rejected(staff, options, expected_text):
    with raises_input_error("missing_values", expected_text):
        audit_pay(staff, **options)


def test_command_names_the_flag_that_resolves_a_sentinel(staff, tmp_path, capsys):
    replace_first_values(staff, "pay", [-1, 9999999]).write_csv(tmp_path / "pay.csv")
    command = ["audit", str(tmp_path / "pay.csv"), "--amount", "pay", "--group", "sex", "--log"]
    assert main(command) == 2
    assert "--missing-value pay=-1,9999999" in " ".join(capsys.readouterr().err.split())
    assert main([*command, "--missing-value", "pay=-1,9999999", "--format", "json"]) == 0
    actual = json.loads(capsys.readouterr().out)
    assert (actual["skipped_rows"], actual["missing_values"]) == (2, {"pay": [-1, 9999999]})


def test_quantile_fit_rejects_a_sentinel_unless_kept(staff):
    coded = replace_first_values(staff, "pay", [9999999])
    options = {"method": "quantiles", "sensitive_features": "sex", "max_gap": 0.3, "data": coded}
    with raises_input_error("keep_values", "pay", 9999999):
        eh.fit_policy("pay", **options)
    assert eh.fit_policy("pay", keep_values={"pay": [9999999]}, **options).summary["rows"] == 400


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sentinel", [9999, 999, -1])
@pytest.mark.parametrize("create_tally", [eh.Tally.of, eh.Tally.of_decisions])
def test_sentinel_score_is_rejected_with_a_threshold(engine, sentinel, create_tally):
    rows = pl.DataFrame({"fico": [sentinel] * 12 + list(range(300, 851)), "sex": ["F"] * 100 + ["M"] * 463})
    arguments = {"sensitive_features": "sex", "threshold": 700, "data": ENGINES[engine](rows)}
    with raises_input_error("missing_values", "fico", f"{sentinel} in 12 rows"):
        create_tally("fico", **arguments)
    tally = create_tally("fico", missing_values={"fico": [sentinel]}, **arguments)
    assert (tally.rows, tally.missing_counts) == (551, {"sex": {"F": 12}})
    assert create_tally("fico", keep_values={"fico": [sentinel]}, **arguments).rows == 563


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("dtype", [pl.Int64, pl.String])
def test_sentinel_is_not_put_into_the_highest_band(engine, dtype):
    rows = pl.DataFrame({"age": [8888, 8888, *range(20, 80)], "hired": [0, 1] * 31}).cast({"age": dtype})
    arguments = {"sensitive_features": "age", "bands": {"age": [62]}, "data": ENGINES[engine](rows)}
    with raises_input_error("missing_values", "age", "8888 in 2 rows"):
        eh.Tally.of_decisions("hired", **arguments)
    for declaration, expected in [
        ({"missing_values": {"age": [8888]}}, [42, 18, 2]),
        ({"unknown": [8888]}, [42, 18, 2]),
        ({"keep_values": {"age": [8888]}}, [42, 20]),
    ]:
        tally = eh.Tally.of_decisions("hired", **arguments, **declaration).merge_nonresponse_groups()[0]
        assert tally.cell_sample_sizes.tolist() == expected


def test_declared_sentinel_outcome_is_unknown():
    tally = eh.Tally.of_decisions(
        [1, 1, 0], [1, -1, 0], sensitive_features=list("FFF"), missing_values={"y_true": -1}
    )
    assert tally.sums.count.sum(axis=(0, 1)).tolist() == [1, 1, 1]


def test_text_in_a_numeric_factor_is_a_level(staff):
    rows = staff.with_columns(ltv=pl.Series(["Exempt"] * 12 + [str(50 + index / 10) for index in range(388)]))
    assert audit_pay(rows, adjust="ltv").to_dict()["factors"]["ltv"]["kind"] == "numeric"
    report = audit_pay(
        rows, adjust="ltv", control_features="ltv", bands={"ltv": [70]}, keep_groups=["Exempt"]
    )
    assert list(report.to_dict()["strata"]) == ["under 70", "70 and over", "Exempt"]


@pytest.mark.parametrize(
    ("oldest_age", "code_count", "is_sentinel"), [(90, 5, True), (90, 4, False), (96, 5, False)]
)
def test_isolated_two_digit_code_is_not_in_the_highest_band(oldest_age, code_count, is_sentinel):
    ages = [*range(18, oldest_age + 1), *[99] * code_count]
    audit_ages = partial(
        eh.audit, np.arange(len(ages)) % 2, sensitive_features={"age": ages}, bands={"age": [40]}
    )
    with raises_input_error("missing_values", "age", 99) if is_sentinel else nullcontext():
        audit_ages()
    assert audit_ages(unknown=[99]).to_dict()["attributes"]["age"]["unknown"] == code_count


@pytest.mark.parametrize("name", ["score", "y_pred"])
def test_unnamed_scores_are_declared_under_either_name(name):
    scores, groups = [0.2, 0.9, 0.4, 0.7, 9999], ["F", "F", "M", "M", "M"]
    result = eh.audit(scores, threshold=0.5, sensitive_features=groups, missing_values={name: [9999]})
    assert result.to_dict()["skipped_rows"] == 1


@pytest.mark.parametrize("engine", mark_slow_except(ENGINES, "memory"))
@pytest.mark.parametrize("parameter", ["sample_weight", "counts"])
def test_sentinel_weight_is_rejected_unless_kept(engine, parameter):
    def audit_weighted(first_weight, **options):
        rows = pl.DataFrame(
            {"sex": ["F", "M"] * 5, "hired": [1] * 4 + [0] * 6, "w": [first_weight] + [1] * 9}
        )
        data = ENGINES[engine](rows)
        return eh.audit("hired", sensitive_features="sex", data=data, **{parameter: "w"}, **options)

    with raises_input_error("keep_values", "'w'", 9999999):
        audit_weighted(9999999)
    with raises_input_error("missing_values", "'w'"):
        audit_weighted(9999999, missing_values={"w": [9999999]})
    audit_weighted(9999999, keep_values={"w": [9999999]})
    audit_weighted(99)
