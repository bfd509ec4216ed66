"""`match_pairs` finds overridden applicants, and its comparators are the nearest valid ones."""

from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy.special import expit

import evenhand as eh
from evenhand.auditing.file_review import comparators
from evenhand.auditing.file_review.comparators import ComparatorPool
from evenhand.auditing.file_review.qualifications import FactorScale, Qualifications
from tests.assertions import raises_input_error
from tests.engine_fixtures import engine, spark  # noqa: F401

FACTORS = ["fico", "ltv", "dti", "purpose"]


def simulate_loans(row_count, seed=0, underwriting="logistic", override_count=0):
    """Simulate a lender who ignores race, except that some well-qualified Black applicants are denied."""
    rng = np.random.default_rng(seed)
    race = rng.choice(["White", "Black", "Asian"], row_count, p=[0.6, 0.25, 0.15])
    fico = rng.normal(710 - 40 * (race == "Black"), 55).clip(480, 850).round()
    ltv, dti = rng.uniform(50, 96, row_count).round(1), rng.normal(36, 8, row_count).clip(10).round(1)
    purpose = rng.choice(["purchase", "refinance", "cash-out"], row_count)
    score = (fico - 660) / 45 - (ltv - 75) / 25 - (dti - 36) / 12 - 0.4 * (purpose == "cash-out")
    approved = {
        "logistic": rng.random(row_count) < expit(4 * score),
        "cutoff": score > 0,
        "rules": (fico >= 640) & (ltv <= 90) & (dti <= 45),
    }[underwriting]
    is_well_qualified = (score > 2) & (fico >= 680) & (ltv <= 85) & (dti <= 40)
    overrides = rng.choice(
        np.flatnonzero(is_well_qualified & (race == "Black")), override_count, replace=False
    )
    approved[overrides] = False
    columns = {"race": race, "approved": approved, "fico": fico, "ltv": ltv, "dti": dti, "purpose": purpose}
    return pl.DataFrame(columns).with_columns(
        loan=pl.format("L{}", pl.int_range(row_count)),
        is_override=pl.int_range(row_count).is_in(overrides.tolist()),
        product=rng.choice(["fixed", "adjustable"], row_count),
    )


@pytest.fixture(scope="module")
def loans():
    return simulate_loans(1_500, override_count=3)


def match_loans(data, y_pred="approved", **options):
    defaults = {"sensitive_features": "race", "factors": FACTORS, "cases": 8, "ids": "loan"}
    return eh.match_pairs(y_pred, **defaults | options, data=data)


@pytest.fixture(scope="module")
def pairs(loans):
    return match_loans(loans).to_frame()


@pytest.mark.slow
@pytest.mark.parametrize("underwriting", ["logistic", "cutoff", "rules"])
@pytest.mark.parametrize("seed", range(4))
def test_overrides_are_among_the_first_cases(underwriting, seed):
    loans = simulate_loans(20_000, seed, underwriting, override_count=30)
    first_cases = match_loans(loans, cases=30).to_frame()["row"].unique(maintain_order=True)[:30]
    assert loans["is_override"].gather(first_cases).sum() >= 24


@pytest.mark.parametrize("seed", range(5))
def test_comparators_match_brute_force(seed, monkeypatch):
    monkeypatch.setattr(comparators, "_PILOT_SIZE", 20)
    rng, row_count = np.random.default_rng(seed), 300
    numbers, levels = rng.normal(size=(3, row_count)).round(1), rng.integers(3, size=row_count)
    is_word = rng.random(row_count) < 0.2
    contributions = [2 * numbers[0], np.where(is_word, 0.3, -numbers[1]), numbers[2] ** 2, levels / 2]
    codes = [
        (numbers[0], None),
        (np.where(is_word, np.nan, numbers[1]), is_word - 1),
        (numbers[2], None),
        (None, levels),
    ]
    scales = [
        FactorScale.from_contributions(part, *item) for part, item in zip(contributions, codes, strict=True)
    ]
    assert [scale.direction for scale in scales] == [1, -1, 0, 0]
    log_odds, is_eligible = sum(contributions), rng.random(row_count) < 0.7
    strata = np.where(is_eligible, rng.integers(2, size=row_count), rng.integers(3, size=row_count))
    pool = ComparatorPool(Qualifications(log_odds, scales), is_eligible, strata)

    def rank_row(row, case):
        differences = [
            2
            if item[1] is not None and item[1][row] != item[1][case]
            else np.diff(scale.normal_scores[[row, case]])[0]
            for scale, item in zip(scales, codes, strict=True)
        ]
        distance = np.linalg.norm(np.std(contributions, axis=1) * differences)
        return any(part[row] > part[case] for part in contributions), round(distance, 9), row

    for case in np.flatnonzero(~is_eligible)[:25]:
        valid_rows = np.flatnonzero(is_eligible & (strata == strata[case]) & (log_odds <= log_odds[case]))
        expected = sorted(rank_row(row, case) for row in valid_rows)[:4]
        rows, distances = pool.find_comparators(case, 4)
        assert rows.tolist() == [row for *_, row in expected]
        assert distances == pytest.approx([distance for _, distance, _ in expected])
        assert pool.find_matchable_rows()[case] == bool(expected)


def test_pairs_are_valid_and_show_the_input(loans, pairs):
    cases, approvals = loans[pairs["row"]], loans[pairs["comparator_row"]]
    assert not cases["approved"].any() and approvals["approved"].all()
    assert set(approvals["race"]) == {"White"} == set(pairs["comparator_group"])
    for name, column in {"id": "loan", "group": "race", **{name: name for name in FACTORS}}.items():
        assert pairs[name].to_list() == cases[column].to_list()
        assert pairs[f"comparator_{name}"].to_list() == approvals[column].to_list()
    assert pairs["approval_probability"].is_sorted(descending=True)
    assert (pairs["comparator_approval_probability"] <= pairs["approval_probability"]).all()
    assert pairs["group"].value_counts()["count"].to_list() == [24, 24]
    assert pairs["case"].to_list() == np.repeat(range(1, 17), 3).tolist()
    has_better_fico = pairs["better_factors"].fill_null("").str.contains("fico")
    assert (has_better_fico == (pairs["comparator_fico"] > pairs["fico"])).all()


def test_every_engine_gives_the_same_pairs(engine, loans, pairs):  # noqa: F811
    native, source_indices = engine.load_frame_with_order(loans)
    to_source_index = pl.col("row", "comparator_row").replace_strict(dict(enumerate(source_indices.tolist())))
    assert_frame_equal(match_loans(native).to_frame().with_columns(to_source_index), pairs)


def test_arrays_give_the_same_pairs(loans, pairs):
    result = eh.match_pairs(
        loans["approved"].to_list(),
        sensitive_features={"race": loans["race"].to_numpy()},
        factors=loans.select(FACTORS).to_pandas(),
        ids=loans["loan"].to_list(),
        cases=8,
    )
    assert_frame_equal(result.to_frame(), pairs)
    assert result.to_frame("pandas")["comparator_row"].tolist() == pairs["comparator_row"].to_list()


def test_the_row_order_has_no_effect(loans, pairs):
    assert_frame_equal(
        match_loans(loans.reverse()).to_frame().drop("row", "comparator_row"),
        pairs.drop("row", "comparator_row"),
    )


@pytest.mark.parametrize(
    ("decision", "options"),
    [
        (~pl.col("approved"), {"adverse": True}),
        (pl.col("approved") * 0.5 + 0.1, {"threshold": 0.6}),
        (pl.when("approved").then(1).otherwise(3), {"pos_label": 3, "adverse": True}),
    ],
)
def test_decisions_can_be_encoded_in_other_ways(loans, pairs, decision, options):
    actual = match_loans(loans.with_columns(approved=decision), **options).to_frame()
    assert_frame_equal(actual[:, :-2], pairs.drop("decision", "comparator_decision"))


def test_several_decisions_that_count_as_approvals_are_shown(loans):
    is_withdrawn = pl.int_range(pl.len()) % 2 == 0
    action = pl.when(~pl.col("approved")).then(3).when(is_withdrawn).then(4).otherwise(1)
    result = match_loans(loans.with_columns(approved=action), pos_label=3, adverse=True)
    assert "all count as approvals: 1, 4." in str(result)
    assert set(result.to_frame()["comparator_decision"]) == {1, 4}


def test_a_comparator_shares_its_cases_controls(loans):
    loans = loans.with_columns(product=pl.when("is_override").then(pl.lit("jumbo")).otherwise("product"))
    pairs = match_loans(loans, control_features="product", cases=500).to_frame()
    matched = pairs.drop_nulls("comparator_row")
    assert (matched["product"] == matched["comparator_product"]).all()
    assert pairs.filter(product="jumbo")["comparator_id"].to_list() == [None] * 3


@pytest.mark.parametrize("is_one_hot", [False, True])
def test_every_row_is_counted(loans, is_one_hot):
    index = pl.int_range(pl.len())
    loans = loans.with_columns(
        approved=pl.when(index % 10 > 0).then("approved"), race=pl.when(index % 7 > 0).then("race")
    )
    names = [f"race_{race}" for race in ("White", "Black", "Asian")]
    loans = loans.with_columns((pl.col("race") == name[5:]).alias(name) for name in names)
    result = match_loans(
        loans, sensitive_features=names if is_one_hot else "race", cases=1_000, comparators=1
    )
    counts, pairs = result.counts["race"], result.to_frame()
    assert counts.unknown_group == loans["race"].null_count()
    for group, item in counts.groups.items():
        decisions = loans.filter(race=group)["approved"]
        assert (item.approved, item.denied) == (decisions.sum(), (~decisions).sum())
        assert item.missing_decision == decisions.null_count()
        assert item.cases == (0 if group == "White" else item.denied)
        assert item.overlapping == pairs.filter(group=group)["comparator_row"].count()
    assert not loans["approved"].gather(pairs["row"]).has_nulls()
    assert "Excluded because race is unknown: 215 rows." in str(result)


def test_each_attribute_has_its_own_reference(loans):
    result = match_loans(loans, sensitive_features=["race", "product"], reference=["Asian", "fixed"])
    references = result.to_frame().select("attribute", "comparator_group").drop_nulls().unique()
    assert sorted(references.rows()) == [("product", "fixed"), ("race", "Asian")]


def test_factors_keep_their_values_and_get_distinct_names(loans):
    words = np.where(np.arange(len(loans)) % 2, "Exempt", loans["ltv"].cast(str) + "%")
    factors = {
        "row": loans["fico"],
        "ltv": words,
        "day": pd.Series([date(2024, 1, 5)] * len(loans), dtype="M8[s]"),
    }
    pairs = eh.match_pairs(loans["approved"], sensitive_features=loans["race"], factors=factors).to_frame()
    assert pairs["input_row"].to_list() == loans["fico"].gather(pairs["row"]).to_list()
    assert pairs["ltv"].to_list() == words[pairs["row"]].tolist()
    assert pairs["day"].dt.date()[0] == date(2024, 1, 5)


def test_no_denial_outside_the_reference_group_gives_no_pair(loans, pairs):
    result = match_loans(loans.with_columns(approved=pl.col("approved") | (pl.col("race") != "White")))
    assert_frame_equal(result.to_frame(), pairs.clear())


@pytest.mark.parametrize(
    ("parameter", "excerpt", "options", "columns"),
    [
        ("cases", "got 0", {"cases": 0}, {}),
        ("comparators", "got 2.5", {"comparators": 2.5}, {}),
        ("factors", "at least one", {"factors": None}, {}),
        ("factors", "race is a sensitive", {"factors": ["race"]}, {}),
        ("reference", "not found", {"reference": "Green"}, {}),
        ("y_pred", "same decision", {}, {"approved": True}),
        ("reference", "Nobody", {}, {"approved": pl.col("race") != "White"}),
        ("sensitive_features", "race has 1", {}, {"race": pl.lit("White")}),
        (
            "sensitive_features",
            "randomized",
            {"sensitive_features": "a_randomized"},
            {"a_randomized": "race"},
        ),
    ],
)
def test_invalid_input_is_rejected(loans, parameter, excerpt, options, columns):
    with raises_input_error(parameter, excerpt):
        match_loans(loans.with_columns(**columns), **options)


def run_match(cli, path, output, *arguments):
    factor_flags = [token for name in FACTORS for token in ("--factor", name)]
    flags = ["--group", "race", "--decision", "approved", "--id", "loan", "--cases", 8, *factor_flags]
    return cli("match", path, *flags, "-o", output, *arguments)


@pytest.mark.parametrize(("suffix", "read_pairs"), [("csv", pl.read_csv), ("xlsx", pl.read_excel)])
def test_the_command_writes_the_same_pairs_and_prints_only_counts(
    cli, loans, pairs, tmp_path, suffix, read_pairs
):
    loans.write_csv(tmp_path / "loans.csv")
    exit_code, stdout, _ = run_match(cli, tmp_path / "loans.csv", output := tmp_path / f"review.{suffix}")
    assert (exit_code, stdout) == (0, f"{match_loans(loans)}\n")
    assert not any(loan in stdout for loan in pairs["id"])
    assert_frame_equal(read_pairs(output)[:, :-2].cast(pairs[:, :-2].schema), pairs[:, :-2])


def test_row_indices_refer_to_the_unfiltered_file(cli, loans, tmp_path):
    loans.write_csv(tmp_path / "loans.csv")
    run_match(cli, tmp_path / "loans.csv", tmp_path / "review.csv", "--where", "product=fixed")
    pairs = pl.read_csv(tmp_path / "review.csv").drop_nulls("comparator_row")
    for prefix in ("", "comparator_"):
        assert loans["loan"].gather(pairs[f"{prefix}row"]).to_list() == pairs[f"{prefix}id"].to_list()


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("review.html", []),
        ("loans.csv", []),
        ("review.csv", ["--reference", "Green"]),
        ("review.csv", ["--probability", "race:White=fico"]),
        ("review.csv", ["--threshold", "0.5"]),
    ],
)
def test_the_command_writes_nothing_on_error(cli, loans, tmp_path, name, arguments):
    loans.write_csv(path := tmp_path / "loans.csv")
    assert run_match(cli, path, tmp_path / name, *arguments)[0] == 2
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], loans.write_csv())
