"""Scales, remainders and validation of group probability columns."""

import json

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.options import DatasetOptions
from evenhand.stats.assumptions import LINEAR_ASSUMPTION, WEIGHTED_ASSUMPTION
from experiments.probabilities import COLUMNS, LENDERS, draw_sample
from tests.assertions import raises_input_error

NAMES = list(COLUMNS["race"].values())
FLAGS = [
    part for group, name in COLUMNS["race"].items() for part in ("--probability", f"race:{group}={name}")
]
FIRST_ROW = pl.int_range(pl.len()) == 0


@pytest.fixture(scope="module")
def population():
    return LENDERS["group effect only"].simulate_population(np.random.default_rng(0), 100_000)


@pytest.fixture(scope="module")
def loans(population):
    """Return a sample in which every row has its true `race`."""
    return draw_sample(population, 8_000, np.random.default_rng(1), known_fraction=1.0)


@pytest.fixture(params=["eager", "lazy"])
def run_audit(request):
    def audit_rows(rows, columns=COLUMNS, column="approved", **options):
        data = rows.lazy() if request.param == "lazy" else rows
        return eh.audit(column, data=data, group_probabilities=columns, **options).to_dict()

    return audit_rows


def get_rate_estimates(result):
    groups = result["attributes"]["race"]["groups"]
    return {(name, key): value for name in groups for key, value in groups[name]["selection_rate"].items()}


def test_percentages_omitted_column_and_rounding_give_the_same_estimates(loans, run_audit):
    expected = pytest.approx(get_rate_estimates(run_audit(loans)), abs=1e-3)
    percent = loans.with_columns(pl.col(NAMES) * 100)
    three_groups = {"race": {group: name for group, name in COLUMNS["race"].items() if group != "Other"}}
    assert get_rate_estimates(run_audit(percent)) == expected
    assert get_rate_estimates(run_audit(loans, three_groups)) == expected
    assert get_rate_estimates(run_audit(percent, three_groups)) == expected
    assert (
        get_rate_estimates(run_audit(loans.with_columns(pl.col(NAMES).round(2).cast(pl.Float32)))) == expected
    )
    assert (
        get_rate_estimates(run_audit(loans.with_columns(pl.col(NAMES) * (0.97 + 0.1 * pl.col("score")))))
        == expected
    )
    scale_note, remainder_note = run_audit(percent, three_groups)["notes"]
    assert "percentages" in scale_note
    assert "Other" in remainder_note


def test_one_column_is_compared_with_the_remainder(loans, run_audit):
    single_column = run_audit(loans.with_columns(pl.col("p_Black") * 100), {"race": {"Black": "p_Black"}})
    both = run_audit(
        loans.with_columns(rest=1 - pl.col("p_Black")), {"race": {"Black": "p_Black", "Other": "rest"}}
    )
    assert get_rate_estimates(single_column) == pytest.approx(get_rate_estimates(both), abs=1e-4)


@pytest.mark.parametrize("null_value", [None, np.nan, 0.0])
def test_rows_without_an_estimate_are_of_unknown_group(loans, run_audit, null_value):
    unmatched = loans[:500].with_columns(pl.lit(null_value, pl.Float64).alias(name) for name in NAMES)
    result = run_audit(pl.concat([unmatched, loans[500:]]))
    assert result["attributes"]["race"]["unknown"] == 500
    assert get_rate_estimates(result) == pytest.approx(get_rate_estimates(run_audit(loans[500:])))


def test_null_is_zero_only_if_the_other_columns_sum_to_one(loans, run_audit):
    sparse = loans.with_columns(pl.when(pl.col(name) > 1e-3).then(name) for name in NAMES)
    assert get_rate_estimates(run_audit(sparse)) == pytest.approx(
        get_rate_estimates(run_audit(loans)), abs=1e-3
    )
    incomplete = loans.with_columns(pl.when(pl.col("p_White") < 0.9).then("p_White"))
    assert run_audit(incomplete)["attributes"]["race"]["unknown"] == (loans["p_White"] >= 0.9).sum()


def test_limit_is_undecided_if_few_rows_have_estimates(loans, run_audit):
    rows = loans.with_columns(pl.when(pl.col("tier") == 1).then(pl.col(NAMES)))
    assert run_audit(rows, max_gap=0.9)["limits"][0]["verdict"] == "undecided"


def test_merged_groups_sum_their_probabilities(loans, run_audit):
    merged = run_audit(loans, merge={"race": {"Other": ["Hispanic"]}})
    two_groups = {"race": {"White": "p_White", "Black": "p_Black"}}
    assert get_rate_estimates(merged) == pytest.approx(
        get_rate_estimates(run_audit(loans, two_groups)), abs=1e-3
    )


@pytest.mark.parametrize(
    ("change", "expected_text"),
    [
        (pl.when(FIRST_ROW).then(-999).otherwise("p_Black"), "-999"),
        (pl.when(FIRST_ROW).then(np.inf).otherwise("p_Black"), "contains inf"),
        (pl.when(FIRST_ROW).then(95).otherwise("p_Black"), "in 1 of the rows"),
        (pl.col("p_White"), "mutually exclusive"),
        (pl.col("p_Black") * 100, "percentages"),
        (pl.col("race"), "numbers"),
    ],
)
def test_invalid_probability_is_rejected(loans, run_audit, change, expected_text):
    with raises_input_error(None, expected_text):
        run_audit(loans.with_columns(p_Black=change))


@pytest.mark.parametrize("invalid_value", [pl.lit(99), pl.col("p_Black") * 100])
def test_column_with_a_sentinel_or_two_scales_is_rejected(loans, run_audit, invalid_value):
    rows = loans.with_columns(p_Black=pl.when(pl.col("sex") == "F").then(invalid_value).otherwise("p_Black"))
    with raises_input_error("group_probabilities", "race", "some rows"):
        run_audit(rows, {"race": {"Black": "p_Black"}})


def test_zeros_are_remainder_only_beside_totals_near_zero(loans, run_audit):
    two_groups = {"race": {"Black": "p_Black", "Hispanic": "p_Hispanic"}}
    assert (
        run_audit(loans.with_columns(pl.col(NAMES).round(2)), two_groups)["attributes"]["race"]["unknown"]
        == 0
    )
    three_groups = {"race": two_groups["race"] | {"White": "p_White"}}
    unmatched = loans.with_columns(pl.col(NAMES) * (pl.int_range(pl.len()) >= 1000))
    assert run_audit(unmatched, three_groups)["attributes"]["race"]["unknown"] == 1000


def fill_true_groups(loans, condition):
    return loans.with_columns(
        pl.when(condition).then(pl.col("race") == group).otherwise(name).alias(name)
        for group, name in COLUMNS["race"].items()
    )


@pytest.mark.parametrize(
    ("column", "kind"), [("approved", "decision"), ("score", "amount"), ("approved", "class")]
)
def test_true_groups_filled_in_for_approved_rows_are_rejected(loans, run_audit, column, kind):
    with raises_input_error("group_probabilities", "race", "exactly 0 and 1"):
        run_audit(fill_true_groups(loans, pl.col("approved")), column=column, kind=kind)
    assert run_audit(fill_true_groups(loans, pl.col("sex") == "F"), column=column, kind=kind)[
        "people"
    ] == len(loans)


def test_hard_assignments_are_rejected(loans, run_audit):
    assignments = loans.with_columns((pl.col(NAMES) == pl.max_horizontal(NAMES)).cast(pl.Float64))
    with raises_input_error("group_probabilities", "race", "0 or 1"):
        run_audit(assignments)


def test_filtered_rows_still_inform_the_linear_estimate(population, cli, tmp_path):
    population.write_parquet(tmp_path / "all.parquet")
    tier = population.filter(tier=1)
    prices = dict(tier.group_by("race").agg(pl.col("price").mean()).iter_rows())
    options = "--amount", "price", "--where", "tier=1", "--format", "json"
    _, out, _ = cli("audit", tmp_path / "all.parquet", *options, *FLAGS)
    result = json.loads(out)["attributes"]["race"]["groups"]["Black"]["difference"]
    stratified = eh.audit(
        "price", kind="amount", data=population, group_probabilities=COLUMNS, control_features="tier"
    )
    assert result == pytest.approx(
        stratified.to_dict()["strata"]["1"]["attributes"]["race"]["groups"]["Black"]["difference"], abs=0.01
    )
    assert result["low"] < prices["Black"] - prices["White"] < result["high"]


def test_batches_with_different_scales_are_rejected(loans, run_audit):
    with raises_input_error("group_probabilities", "race", "some rows"):
        run_audit(pl.concat([loans[:4000], loans[4000:].with_columns(pl.col(NAMES) * 100)]))


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"columns": COLUMNS["race"]}, "group_probabilities"),
        ({"columns": NAMES}, "group_probabilities"),
        ({"columns": {"race": {"A": "p_White", "B": "p_White"}}}, "group_probabilities"),
        ({"columns": {"race": {"NA": "p_White", "B": "p_Black"}}}, "group_probabilities"),
        ({"standard": "ll144"}, "standard"),
        ({"column": "score", "kind": "score"}, "kind"),
        ({"control_features": "p_Black"}, "group_probabilities"),
        ({"bands": {"race": [1]}}, "bands"),
    ],
)
def test_unsupported_options_are_rejected(loans, run_audit, options, parameter):
    with raises_input_error(parameter):
        run_audit(loans, **options)


def test_probability_passed_as_a_group_suggests_group_probabilities(loans):
    with raises_input_error("group_probabilities"):
        eh.audit([1] * 20_000, sensitive_features=np.linspace(0, 1, 20_000))
    (note,) = eh.audit(loans["approved"], sensitive_features=loans["p_Black"].round(2)).to_dict()["notes"]
    assert "group probabilities" in note


def mask_true_groups(loans, condition):
    return loans.with_columns(race=pl.when(condition).then("race"))


def test_true_groups_match_in_any_spelling_and_exclude_nonresponse(loans, run_audit):
    is_sampled = pl.int_range(pl.len()) % 10 == 0
    respelled = loans.with_columns(
        race=pl.when(is_sampled).then(pl.col("race").str.to_uppercase()).otherwise(pl.lit("Unknown"))
    )
    result = run_audit(respelled, sensitive_features="race")
    assert result["probabilities"]["race"]["known"] == 800
    assert get_rate_estimates(result) == pytest.approx(
        get_rate_estimates(run_audit(mask_true_groups(loans, is_sampled), sensitive_features="race"))
    )
    renamed = respelled.with_columns(pl.col("race").replace("BLACK", "African American"))
    with raises_input_error("merge", "African American"):
        run_audit(renamed, sensitive_features="race")
    merged = run_audit(renamed, sensitive_features="race", merge={"race": {"Black": ["African American"]}})
    assert get_rate_estimates(merged) == pytest.approx(get_rate_estimates(result))


@pytest.mark.parametrize(
    ("known", "options", "expected_text"),
    [
        (pl.col("approved"), {}, "decisions"),
        (pl.col("race") != "Black", {"column": "sex", "pos_label": "F"}, "probabilities"),
        (pl.col("sex") == "F", {"control_features": "sex"}, "sex"),
        (pl.col("price") > 5, {"column": "noisy", "kind": "amount"}, "random sample"),
        (pl.col("noisy") > 1, {"column": "noisy", "kind": "amount"}, "higher"),
        (pl.col("sex") == "F", {"column": "sex", "kind": "class"}, "classes"),
        (pl.int_range(pl.len()) < 30, {}, "30"),
    ],
)
def test_non_random_sample_of_true_groups_is_rejected(loans, run_audit, known, options, expected_text):
    rows = loans.with_columns(noisy=np.random.default_rng(0).normal(size=len(loans)))
    with raises_input_error(None, "race", expected_text):
        run_audit(mask_true_groups(rows, known), sensitive_features="race", **options)


def test_command_reads_percent_signs_from_a_groups_file(loans, cli, tmp_path):
    rows = loans.with_row_index("id")
    expected = get_rate_estimates(eh.audit("approved", data=rows, group_probabilities=COLUMNS).to_dict())
    rows.select("id", "approved").write_csv(tmp_path / "loans.csv")
    percent = ((pl.col(NAMES) * 100).round(6).cast(pl.Decimal(12, 6)).cast(pl.String) + "%").name.keep()
    rows.select("id", percent).reverse().write_csv(tmp_path / "bisg.csv")
    files = tmp_path / "loans.csv", "--groups-file", tmp_path / "bisg.csv", "--on", "id"
    status, out, _ = cli(
        "audit", *files, "--decision", "approved", *FLAGS, "--format", "json", "--max-gap", "race=0.01"
    )
    assert status == 1
    assert get_rate_estimates(json.loads(out)) == pytest.approx(expected, abs=1e-4)
    status, _, err = cli("audit", *files, "--decision", "approved", "--probability", "White=p_White")
    assert (status, "race:White=p_white" in err) == (2, True)


@pytest.mark.parametrize(
    ("column", "kind", "key"), [("approved", "decision", "selection_rate"), ("price", "amount", "mean")]
)
def test_every_output_format_has_both_estimates(loans, tmp_path, column, kind, key):
    report = eh.audit(
        column, kind=kind, data=loans, group_probabilities=COLUMNS, sensitive_features="sex", max_gap=0.2
    )
    weighted = report.to_dict()["attributes"]["race"]["groups"]["Black"][key]["weighted"]
    assert report.to_frame().filter(group="Black")[f"{key}_weighted"].item() == weighted
    assert f"{key}_weighted" in report.to_csv()
    assert "estimated from probabilities" in " ".join(report.summary().split())
    for text in (report.to_text(), report.to_html()):
        normalized_text = " ".join(text.split())
        assert WEIGHTED_ASSUMPTION in normalized_text
        assert LINEAR_ASSUMPTION in normalized_text
    report.to_excel(tmp_path / "audit.xlsx")


def test_html_suppresses_a_small_group_that_probabilities_identify():
    rare = np.where(np.arange(2000) < 12, 1 - 1e-9, 1e-9)
    probabilities = {"race": {"Rare": rare, "Usual": 1 - rare}}
    for values, kind, value_text in (
        (np.arange(2000) % 12 < 7, "decision", "58.33%"),
        (np.where(rare > 0.5, 7654.0, np.arange(2000)), "amount", "7,654"),
    ):
        shown, suppressed = (
            eh.audit(values, kind=kind, group_probabilities=probabilities, min_cell=min_cell).to_html()
            for min_cell in (5, 20)
        )
        assert value_text in shown
        assert value_text not in suppressed


def test_incomplete_sums_beside_an_other_column_are_rejected(loans, run_audit):
    scale = np.random.default_rng(0).uniform(0.1, 1, len(loans))
    rows = loans.with_columns(pl.col(NAMES) * pl.lit(pl.Series(scale)))
    with raises_input_error("group_probabilities", "race", "'Other'"):
        run_audit(rows)
    declared = run_audit(rows, merge={"race": {"Other": ["Other"]}})
    three_groups = {"race": {group: name for group, name in COLUMNS["race"].items() if group != "Other"}}
    assert get_rate_estimates(declared) == pytest.approx(
        get_rate_estimates(run_audit(rows, three_groups)), abs=0.01
    )


@pytest.mark.parametrize("convert", [pl.DataFrame.clone, pl.DataFrame.lazy])
def test_geography_bands_areas_by_their_mean_probability(convert):
    rng = np.random.default_rng(0)
    area = rng.integers(0, 200, 20_000)
    rows = pl.DataFrame({"area": area, "p": area / 250 + rng.uniform(0, 0.2, len(area)), "hired": area % 2})
    rows = rows.with_columns(pl.when(pl.int_range(pl.len()) >= 50).then("area"))
    options = DatasetOptions(group_probabilities={"race": {"B": "p"}}, geography="area", data=convert(rows))
    dataset = Dataset.from_predictions("hired", None, options, are_scores=False)
    entries = dataset.aggregator.aggregate_rows(None)
    tally, cell_indices = eh.Tally.from_rows(dataset, entries)
    (areas,) = (factor for column, factor in entries.factors.items() if column.source == "area")
    bands = pl.DataFrame(
        {"area": areas.to_list(), "band": tally.attributes[0].area_bands[tally.cells[cell_indices, 0]]}
    ).unique()
    assert bands["area"].is_unique().all()
    assert bands["band"].n_unique() == 21
    widths = bands.group_by("band").agg(width=pl.col("area").max() - pl.col("area").min())["width"]
    assert (widths.null_count(), widths.max() < 20) == (1, True)


def test_geography_requires_group_probabilities():
    options = DatasetOptions(sensitive_features=["F", "M"], geography=[1, 2])
    with raises_input_error("geography"):
        Dataset.from_predictions([0, 1], None, options, are_scores=False)
