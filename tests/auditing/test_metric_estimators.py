"""Amounts, adjustment, scores, classes and custom metrics, against published results and other libraries."""

import duckdb
import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.stats import ks_2samp
from sklearn.metrics import f1_score, mean_absolute_error, recall_score, roc_auc_score

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from experiments import amounts_coverage
from tests.assertions import raises_input_error
from tests.auditing.helpers import get_table
from tests.markers import mark_slow_except


def get_groups(report, name="sex"):
    return get_table(report, name)["groups"]


def audit_pay(data, **options):
    return eh.audit("pay", kind="amount", data=data, **{"sensitive_features": "sex"} | options)


def audit_linear_pay(data, **options):
    return audit_pay(data, functional_form="linear", **options)


@pytest.fixture(scope="module")
def staff():
    rng, size = np.random.default_rng(1), 3000
    sex = rng.choice(["F", "M", "X"], size, p=[0.4, 0.5, 0.1])
    years, job = rng.gamma(3, 3, size) + 2 * (sex == "M"), rng.choice(list("abcd"), size)
    pay = (
        40_000 + 900 * years + 5_000 * (job == "a") - 2_000 * (sex == "F") + rng.normal(0, 300 * years + 500)
    )
    score = 1 / (1 + np.exp(-(years - 10) / 4 + rng.normal(size=size)))
    return pl.DataFrame(
        {
            "sex": sex,
            "years": years,
            "job": job,
            "pay": pay,
            "fair_pay": pay + rng.normal(300, 2000, size),
            "score": score,
            "hired": score > 0.5,
            "good": rng.random(size) < score,
            "tier": np.digitize(score, [0.3, 0.6]),
            "true_tier": np.digitize(rng.random(size) * score * 2, [0.3, 0.6]),
            "w": rng.lognormal(0, 0.5, size),
            "id": rng.integers(0, 2000, size),
            "times": rng.integers(0, 4, size),
        }
    )


def test_salaries_match_the_published_results(data_dir):
    frame = pl.read_csv(data_dir / "salaries" / "salaries.csv").rename({"salary": "pay"})
    result = get_groups(
        audit_linear_pay(
            frame, adjust=["rank", "discipline", "yrs.since.phd", "yrs.service"], reference="Female"
        )
    )
    assert [round(result[sex]["mean"]["value"], 2) for sex in ("Female", "Male")] == [101_002.41, 115_090.42]
    men = result["Male"]
    assert men["adjusted_difference"]["value"] == pytest.approx(4_783.5, abs=0.05)
    portions = sum(item["value"] for item in men["explained"].values())
    assert portions + men["adjusted_difference"]["value"] == pytest.approx(men["difference"]["value"])
    formula = "pay ~ sex + rank + discipline + Q('yrs.since.phd') + Q('yrs.service')"
    fit = smf.ols(formula, frame.to_pandas()).fit(cov_type="HC1", use_t=True)
    low, high = fit.conf_int().loc["sex[T.Male]"]
    assert men["adjusted_standard_error"] == pytest.approx(fit.bse["sex[T.Male]"])
    # With 39 women, the audit uses fewer degrees of freedom.
    actual = men["adjusted_difference"]
    assert (
        actual["low"] <= low
        and high <= actual["high"]
        and actual["high"] - actual["low"] < 1.05 * (high - low)
    )


def test_the_threefold_decomposition_matches_a_weighted_fit_in_each_group(staff):
    women = get_groups(audit_linear_pay(staff, adjust=["years", "job"], sample_weight="w", reference="M"))[
        "F"
    ]
    frames = {sex: staff.filter(sex=sex).to_pandas() for sex in "FM"}
    fits = {
        sex: smf.wls("pay ~ years + job", group_rows, weights=group_rows["w"]).fit()
        for sex, group_rows in frames.items()
    }

    def predict_mean(group, model_group):
        return np.average(fits[model_group].predict(frames[group]), weights=frames[group]["w"])

    assert women["threefold"]["endowments"]["value"] == pytest.approx(
        predict_mean("F", "M") - predict_mean("M", "M")
    )
    assert women["threefold"]["coefficients"]["value"] == pytest.approx(
        predict_mean("M", "F") - predict_mean("M", "M")
    )


def test_the_threefold_decomposition_sums_to_the_relative_difference(staff):
    women = get_groups(audit_pay(staff, adjust=["years", "job"], log=True))["F"]
    total = sum(item["value"] for item in women["threefold"].values())
    assert total == pytest.approx(women["difference"]["value"])


def test_the_threefold_decomposition_is_undefined_if_a_group_lacks_a_level(staff):
    result = get_groups(
        audit_pay(staff.filter((pl.col("sex") != "F") | (pl.col("job") != "a")), adjust="job")
    )
    assert [item["value"] for item in result["F"]["threefold"].values()] == [None] * 3
    assert result["X"]["threefold"]["coefficients"]["value"] is not None


def test_chicago_matches_the_published_results(data_dir):
    frame = pl.read_csv(data_dir / "chicago" / "chicago.csv").with_columns(pay=pl.col("ln.real.wage").exp())
    factors = ["age", "female", "LTHS", "some.college", "college", "advanced.degree"]
    report = audit_linear_pay(frame, sensitive_features="foreign.born", adjust=factors, reference=1)
    result = get_groups(report, "foreign.born")
    assert report.to_dict()["skipped_rows"] == 46
    assert [result[born]["mean"]["value"] for born in "01"] == pytest.approx([17.58282, 14.56725], abs=1e-5)
    assert result["0"]["difference"]["value"] == pytest.approx(1.6165339 + 2.8333261 - 1.4342857, abs=1e-6)
    decomposition = {name: item["value"] for name, item in result["0"]["threefold"].items()}
    published = {"endowments": 1.6165339, "coefficients": 2.8333261, "interaction": -1.4342857}
    assert decomposition == pytest.approx(published, abs=1e-6)
    fit = smf.ols(
        "pay ~ " + " + ".join(f"Q('{name}')" for name in ["foreign.born", *factors]), frame.to_pandas()
    ).fit()
    assert result["0"]["adjusted_difference"]["value"] == pytest.approx(-fit.params["Q('foreign.born')"])


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("response", ["pay", "log", "hired", "cut"])
def test_the_adjustment_matches_statsmodels(staff, response, weight):
    column, options, y = {
        "pay": ("pay", {"kind": "amount"}, staff["pay"]),
        "log": ("pay", {"kind": "amount", "log": True}, staff["pay"].log()),
        "hired": ("hired", {}, staff["hired"].cast(float)),
        "cut": ("score", {"threshold": 0.5}, staff["hired"].cast(float)),
    }[response]
    report = eh.audit(
        column,
        data=staff,
        sensitive_features="sex",
        adjust=["years", "job"],
        reference="M",
        sample_weight=weight,
        functional_form="linear",
        **options,
    )
    frame = staff.with_columns(y=y).to_pandas()
    formula, weights = (
        "y ~ C(sex, Treatment('M')) + years + job",
        frame["w"] if weight else np.ones(len(frame)),
    )
    term, women = "C(sex, Treatment('M'))[T.F]", get_groups(report)["F"]
    adjusted = women["adjusted_difference"]
    if "kind" in options:
        fit = smf.wls(formula, frame, weights=weights).fit(cov_type="HC1")
        transform = np.expm1 if response == "log" else np.asarray
        assert adjusted["value"] == pytest.approx(transform(fit.params[term]))
        assert women["adjusted_standard_error"] == pytest.approx(fit.bse[term])
        assert [adjusted["low"], adjusted["high"]] == pytest.approx(
            transform(fit.conf_int().loc[term].to_numpy()), abs=0.02 * fit.bse[term]
        )
    else:
        fit = smf.glm(formula, frame, family=sm.families.Binomial(), var_weights=weights).fit()
        assert women["adjusted_odds_ratio"]["value"] == pytest.approx(np.exp(fit.params[term]))
        effects = fit.predict(frame.assign(sex="F")) - fit.predict(frame.assign(sex="M"))
        assert adjusted["value"] == pytest.approx(np.average(effects, weights=weights), abs=1e-7)
    portions = sum(item["value"] for item in women["explained"].values())
    assert portions + adjusted["value"] == pytest.approx(women["unadjusted_difference"]["value"])


def test_a_numeric_factor_explains_the_whole_gap():
    rng = np.random.default_rng(2)
    sex = rng.choice(["F", "M"], 50_000)
    credit = rng.normal(700 - 30 * (sex == "F"), 50)
    rate = 12 - credit / 100 + rng.normal(0, 0.2, len(sex))
    report = eh.audit(
        rate, kind="amount", sensitive_features={"sex": sex}, adjust={"credit": credit}, max_gap=0.02
    )
    assert report.passed and get_table(report)["gaps"]["mean"]["low"] > 0.25


def test_collinear_incomplete_and_high_cardinality_factors_are_reported(staff):
    frame = staff.with_row_index().with_columns(
        months=pl.col("years") * 12,
        same=pl.lit(0.1),
        patchy=pl.when(pl.col("index") % 5 > 0).then("score"),
        team=pl.format("team {}", pl.col("index") % 1200),
    )
    factors = ["years", "months", "same"]
    # Knots are round numbers in each factor's unit, so only the linear form has identical terms.
    flexible, flexible_baseline = (
        get_groups(audit_pay(frame, adjust=item))["F"] for item in (factors, "years")
    )
    assert flexible["adjusted_difference"] == pytest.approx(
        flexible_baseline["adjusted_difference"], abs=0.05 * flexible["adjusted_standard_error"]
    )
    baseline, report = audit_linear_pay(frame, adjust="years"), audit_linear_pay(frame, adjust=factors)
    assert get_groups(report)["F"]["adjusted_difference"] == pytest.approx(
        get_groups(baseline)["F"]["adjusted_difference"]
    )
    assert [name for name, use in report.to_dict()["factors"].items() if use["redundant"]] == [
        "months",
        "same",
    ]
    report = audit_linear_pay(frame, adjust=["patchy"])
    filled = frame.with_columns(lacks=pl.col("patchy").is_null(), patchy=pl.col("patchy").fill_null(0))
    fit = smf.ols("pay ~ sex + patchy + lacks", filled.to_pandas()).fit()
    assert get_groups(report)["F"]["adjusted_difference"]["value"] == pytest.approx(-fit.params["sex[T.M]"])
    assert report.to_dict()["factors"]["patchy"]["missing"] == 600
    assert audit_pay(frame, adjust="team").to_dict()["factors"]["team"]["pooled_levels"] == 201


def test_a_group_that_is_collinear_with_a_factor_is_unmeasured(staff):
    frame = staff.with_columns(job=pl.when(pl.col("sex") == "X").then(pl.lit("own")).otherwise("job"))
    report = audit_pay(frame, adjust=["job", "years"], max_gap=1e6)
    assert get_groups(report)["X"]["adjusted_difference"]["value"] is None
    assert get_groups(report)["F"]["adjusted_difference"]["value"] == pytest.approx(-2000, abs=500)
    assert report.passed is False and report.to_dict()["limits"][0]["unmeasured"] == ["X"]


def test_means_medians_and_errors_match_their_definitions(staff):
    women, group_rows = get_groups(audit_pay(staff, y_true="fair_pay"))["F"], staff.filter(sex="F")
    assert women["mean"]["value"] == pytest.approx(group_rows["pay"].mean())
    assert women["median"]["value"] == pytest.approx(group_rows["pay"].median(), rel=1e-12)
    assert women["mean_error"]["value"] == pytest.approx((group_rows["pay"] - group_rows["fair_pay"]).mean())
    assert women["mean_absolute_error"]["value"] == pytest.approx(
        mean_absolute_error(group_rows["fair_pay"], group_rows["pay"])
    )
    far = get_groups(audit_pay(staff.with_columns(pl.col("pay") + 1e12)))["F"]
    assert far["difference"] == pytest.approx(women["difference"], rel=1e-6)


def test_the_median_of_many_rows_is_close():
    pay = np.random.default_rng(0).lognormal(10, 1, 250_000)
    result = get_groups(eh.audit(pay, kind="amount", sensitive_features={"sex": np.arange(len(pay)) % 2}))[
        "0"
    ]
    assert result["median"]["value"] == pytest.approx(np.median(pay[::2]), rel=5e-4)


def test_the_median_interval_is_between_order_statistics():
    result = get_groups(
        eh.audit(np.arange(1.0, 26), kind="amount", sensitive_features={"sex": ["F"] * 20 + ["M"] * 5})
    )
    assert result["F"]["median"] == {"value": 10.5, "low": 6, "high": 15}
    assert result["M"]["median"] == {"value": 23, "low": None, "high": None}


def test_equal_amounts_pass_only_in_a_large_sample():
    def run_audit(pairs):
        sex = {"sex": ["F", "M"] * pairs}
        return eh.audit([100] * 2 * pairs, kind="amount", sensitive_features=sex, max_gap=1)

    assert run_audit(2).passed is False and run_audit(100).passed


def test_opposite_gaps_in_strata_do_not_pass():
    sex, job = np.tile(["F", "M"], 1000), np.repeat(["a", "b"], 1000)
    pay = np.random.default_rng(0).normal(100 + 10 * ((sex == "F") == (job == "a")))
    report = eh.audit(
        pay, kind="amount", sensitive_features={"sex": sex}, control_features={"job": job}, max_gap=2
    )
    assert report.passed is False and report.to_dict()["limits"][0]["strata_over"] == ["a", "b"]


def test_one_person_leaves_a_limit_undecided_unless_excluded(staff):
    frame = pl.concat([staff, staff.head(1).with_columns(sex=pl.lit("Y"))])
    assert audit_pay(frame, max_gap=9_000).to_dict()["limits"][0]["verdict"] == "undecided"
    assert audit_pay(frame, max_gap=9_000, exclude_small=True).passed
    assert audit_pay(frame, max_gap=100).to_dict()["limits"][0]["verdict"] == "over"


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("digits", [1, 15])
def test_scores_match_scikit_learn(staff, weight, digits):
    frame = staff.with_columns(pl.col("score").round(digits))
    report = eh.audit(
        "score", kind="score", y_true="good", sensitive_features="sex", data=frame, sample_weight=weight
    )
    for sex, result in get_groups(report).items():
        group_rows = frame.filter(sex=sex)
        weights = group_rows[weight] if weight else None
        assert result["auc"]["value"] == pytest.approx(
            roc_auc_score(group_rows["good"], group_rows["score"], sample_weight=weights)
        )
        assert result["calibration"]["value"] == pytest.approx(
            np.average(group_rows["score"] - group_rows["good"], weights=weights)
        )
        assert sum(point["people"] for point in result["calibration_curve"]) == len(group_rows)
    if weight is None:
        scores = [frame.filter(sex=sex)["score"] for sex in "FMX"]
        largest = max(ks_2samp(a, b, method="asymp").statistic for a in scores for b in scores)
        assert get_table(report)["gaps"]["any_cutoff"]["value"] == pytest.approx(largest)
        assert max(item["gap"]["value"] for item in get_table(report)["cutoffs"]) == pytest.approx(largest)


@pytest.mark.slow
def test_the_auc_of_many_real_scores_matches_scikit_learn(acs):
    report = eh.audit("score", kind="score", y_true="PINCP", sensitive_features="RAC1P", data=acs.lazy())
    expected = [
        roc_auc_score(group_rows["PINCP"], group_rows["score"])
        for group_rows in acs.sort("RAC1P").partition_by("RAC1P")
    ]
    assert [result["auc"]["value"] for result in get_groups(report, "RAC1P").values()] == pytest.approx(
        expected, abs=0.001
    )


def test_missing_outcomes_widen_or_remove_an_interval(staff):
    frame = staff.with_columns(
        pl.when("hired").then(pl.col(name)).alias(name) for name in ("good", "fair_pay")
    )
    keywords = {"kind": "score", "y_true": "good", "sensitive_features": "sex"}
    complete, partial = (get_groups(eh.audit("score", data=data, **keywords))["F"] for data in (staff, frame))
    for statistic in ("auc", "calibration"):
        assert partial[statistic]["value"] is None
        assert (
            partial[statistic]["low"] < complete[statistic]["low"]
            and complete[statistic]["high"] < partial[statistic]["high"]
        )
    assert get_groups(audit_pay(frame, y_true="fair_pay"))["F"]["mean_error"]["value"] is None
    known = frame.filter("hired", sex="F")
    error = get_groups(audit_pay(frame, y_true="fair_pay", missing_outcomes="random"))["F"]["mean_error"]
    assert error["value"] == pytest.approx((known["pay"] - known["fair_pay"]).mean())


def test_class_rates_and_recalls_match_their_definitions(staff):
    report = eh.audit("tier", kind="class", y_true="true_tier", sensitive_features="sex", data=staff)
    proportions = {
        sex: np.bincount(staff.filter(sex=sex)["tier"]) / (staff["sex"] == sex).sum() for sex in "FMX"
    }
    women, group_rows = get_groups(report)["F"], staff.filter(sex="F")
    assert [proportion["value"] for proportion in women["classes"].values()] == pytest.approx(
        proportions["F"]
    )
    assert [r["value"] for r in women["recall"].values()] == pytest.approx(
        recall_score(group_rows["true_tier"], group_rows["tier"], average=None)
    )
    assert get_table(report)["gaps"]["class_share"]["value"] == pytest.approx(
        np.ptp(list(proportions.values()), axis=0).max()
    )


def test_a_metric_with_sample_weight_receives_only_distinct_pairs(staff):
    lengths = []

    def compute_f1(y_true, y_pred, sample_weight):
        lengths.append(len(y_true))
        return amounts_coverage.compute_f1(y_true, y_pred, sample_weight)

    def run_audit(data, **options):
        metrics = {"f1": compute_f1, "agree": lambda y_true, y_pred: np.mean(y_true == y_pred)}
        return get_groups(
            eh.audit("hired", y_true="good", sensitive_features="sex", data=data, metrics=metrics, **options)
        )["F"]

    women, group_rows = run_audit(staff), staff.filter(sex="F")
    assert women["metrics"]["f1"]["value"] == pytest.approx(f1_score(group_rows["good"], group_rows["hired"]))
    assert women["metrics"]["agree"] == pytest.approx(women["accuracy"], abs=0.005)
    assert max(lengths) == 4
    assert (
        run_audit(staff.reverse().lazy())["metrics"]
        == women["metrics"]
        != run_audit(staff, random_state=1)["metrics"]
    )


@pytest.mark.parametrize(
    ("kind", "column", "truth"),
    [("amount", "pay", "fair_pay"), ("score", "score", "good"), ("class", "tier", "true_tier")],
)
def test_every_kind_supports_custom_metrics(staff, kind, column, truth):
    metrics = {"apart": lambda y_true, y_pred: np.mean(np.abs(y_true - y_pred))}
    frame = staff.head(300)
    report, group_rows = (
        eh.audit(column, kind=kind, y_true=truth, sensitive_features="sex", data=frame, metrics=metrics),
        frame.filter(sex="F"),
    )
    assert get_groups(report)["F"]["metrics"]["apart"]["value"] == pytest.approx(
        (group_rows[column] - group_rows[truth]).abs().mean()
    )


def list_numbers(value):
    if isinstance(value, dict | list):
        return [
            n for item in (value.values() if isinstance(value, dict) else value) for n in list_numbers(item)
        ]
    return [] if isinstance(value, str) else [np.nan if value is None else float(value)]


AUDITS = {
    "amount": {
        "y_pred": "pay",
        "kind": "amount",
        "y_true": "fair_pay",
        "adjust": ["years", "job"],
        "log": True,
    },
    "score": {"y_pred": "score", "kind": "score", "y_true": "good", "control_features": "job"},
    "class": {"y_pred": "tier", "kind": "class", "y_true": "true_tier", "control_features": "job"},
    "decision": {"y_pred": "hired", "adjust": ["years", "job"]},
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    mark_slow_except(
        [{"sample_weight": "w", "person": "id"}, {"counts": "times"}], {"sample_weight": "w", "person": "id"}
    ),
)
@pytest.mark.parametrize("kind", AUDITS)
def test_engines_agree(staff, kind, rows):
    gaps = {"pay": 7, "score": 7, "tier": 7, "hired": 7, "years": 11, "sex": 13, "job": 17, "fair_pay": 101}
    frame = staff.head(600).with_columns(pl.col("score").round(2))
    frame = frame.with_columns(
        pl.when(pl.int_range(pl.len()) % n > 0).then(pl.col(c)).alias(c) for c, n in gaps.items()
    )
    expected, *others = (
        list_numbers(
            eh.audit(data=data, sensitive_features="sex", **AUDITS[kind], **rows).to_dict()["attributes"]
        )
        for data in (frame, frame.lazy(), duckdb.from_arrow(frame.to_arrow()))
    )
    for result in others:
        assert result == pytest.approx(expected, rel=1e-6, abs=1e-9, nan_ok=True)


def test_counts_equal_repeated_rows(staff):
    expanded = staff[np.repeat(np.arange(len(staff)), staff["times"])]
    counted, listed = (
        list_numbers(get_table(audit_pay(data, adjust=["years", "job"], counts=counts)))
        for data, counts in ((staff, "times"), (expanded, None))
    )
    assert counted == pytest.approx(listed, nan_ok=True)


def test_repeating_each_person_narrows_no_interval(staff):
    once = staff.with_row_index("person")
    result, again = (
        get_groups(audit_linear_pay(data, adjust="years", person="person"))["F"]
        for data in (once, pl.concat([once] * 4))
    )
    for statistic in ("mean", "median", "difference", "adjusted_difference"):
        assert again[statistic] == pytest.approx(result[statistic], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"kind": "price"}, "kind"),
        ({"log": True, "y_pred": "times"}, "log"),
        ({"log": True, "max_gap": 5}, "max_gap"),
        ({"max_gap": -1}, "max_gap"),
        ({"min_ratio": 0.8}, "min_ratio"),
        ({"threshold": 3}, "threshold"),
        ({"adjust": "sex"}, "adjust"),
        ({"adjust": "pay"}, "adjust"),
        ({"max_gap": {"sex": "5%", "job": 100}}, "max_gap"),
        ({"standard": "ll144"}, "standard"),
        ({"adjust": "blank"}, "adjust"),
        ({"adjust": "name"}, "adjust"),
        ({"kind": "class"}, "kind"),
        ({"kind": "score", "adjust": "years"}, "adjust"),
        ({"metrics": {"f1": f1_score}}, "y_true"),
        ({"metrics": {"f1": f1_score}, "y_true": "fair_pay"}, "metrics"),
        (
            {"metrics": {"m": lambda a, b: 0}, "y_true": "fair_pay", "sample_weight": "w"},
            "metrics",
        ),
        ({"cluster": "job"}, "cluster"),
        ({"functional_form": "linear"}, "functional_form"),
        ({"functional_form": "cubic", "adjust": "years"}, "functional_form"),
        ({"scheme": {"sex": RandomizedResponse(["F", "M", "X"], 3)}, "kind": "score"}, "kind"),
    ],
)
def test_invalid_arguments_name_their_parameter(staff, options, parameter):
    frame = staff.head(200).with_columns(
        blank=pl.lit(None, pl.String), name=pl.format("person {}", pl.int_range(pl.len()))
    )
    with raises_input_error(parameter):
        eh.audit(**{"y_pred": "pay", "kind": "amount", "sensitive_features": "sex", "data": frame} | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["Skewed amounts", "Skewed, randomized (5 times the sample size)", "Adjusted amounts", "Scores"]
)
def test_intervals_cover(case):
    # Of 100 trials at 95%, fewer than 88 cover the truth with probability 1 in 700.
    assert min(amounts_coverage.measure_coverage(amounts_coverage.CASES[case], 300, 100).values()) >= 0.88


def test_an_infinite_factor_is_rejected(staff):
    with raises_input_error(None, "inverse", "infinite"):
        audit_pay(staff.with_columns(inverse=1 / pl.col("times")), adjust="inverse")


@pytest.mark.parametrize("options", [{}, {"adjust": "years"}, {"control_features": "job"}], ids=str)
def test_a_percentage_limit_is_relative_to_the_mean_of_the_reference(staff, options):
    def get_limit(max_gap):
        return audit_pay(staff, reference="M", max_gap=max_gap, **options).to_dict()["limits"][0]

    absolute, relative = get_limit(1), get_limit("10%")
    mean = staff.filter(sex="M")["pay"].mean()
    assert (relative["limit"], relative["relative"], relative["verdict"]) == (0.1, True, "within")
    assert relative["value"] == pytest.approx(absolute["value"] / mean)
    assert absolute["high"] / mean < relative["high"] < 1.02 * absolute["high"] / mean
    assert get_limit("2%")["verdict"] == "over"


def test_local_law_144_compares_each_class_with_its_highest_rate(staff):
    table = get_table(eh.audit("tier", kind="class", standard="ll144", sensitive_features="sex", data=staff))
    counts = {sex: np.bincount(staff.filter(sex=sex)["tier"]) for sex in "FMX"}
    rates = {sex: class_counts / class_counts.sum() for sex, class_counts in counts.items()}
    women = table["groups"]["F"]
    assert list(women["class_counts"].values()) == counts["F"].tolist()
    ratios = [ratio["value"] for ratio in women["class_impact_ratios"].values()]
    assert ratios == pytest.approx(rates["F"] / np.max(list(rates.values()), axis=0))
    assert table["class_references"]["2"] == "M"


def test_the_mean_absolute_error_gap_has_an_interval_unless_outcomes_are_missing(staff):
    errors = np.random.default_rng(0).normal(size=len(staff)) * np.where(staff["sex"] == "F", 8, 3)
    frame = staff.with_columns(fair_pay=pl.col("pay") + errors)
    gap = get_table(audit_pay(frame, y_true="fair_pay"))["gaps"]["mean_absolute_error"]
    assert 3 < gap["low"] < 5 * np.sqrt(2 / np.pi) < gap["high"] < 5
    incomplete = frame.with_columns(fair_pay=pl.when("hired").then("fair_pay"))
    gap = get_table(audit_pay(incomplete, y_true="fair_pay"))["gaps"]["mean_absolute_error"]
    assert gap == {"value": None, "low": None, "high": None}


@pytest.mark.parametrize("minority_size", [15, 60])
def test_amounts_that_are_mostly_zero_rarely_pass_above_the_limit(minority_size):
    # The true gap is 5% of the mean claim of 4,915, which is 246.
    rng, is_minority = np.random.default_rng(0), np.arange(2_000) < minority_size
    pass_count = 0
    for _ in range(60):
        claims = rng.lognormal(8, 1, 2_000) * (rng.random(2_000) < np.where(is_minority, 0.06, 0.01))
        pass_count += eh.audit(claims, kind="amount", sensitive_features=is_minority, max_gap=150).passed
    assert pass_count <= 3
