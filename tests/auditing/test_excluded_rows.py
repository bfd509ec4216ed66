"""Missing predictions, unknown groups, repeated people and group probabilities never cause a false pass."""

import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.privacy import RandomizedResponse
from tests.auditing.populations import (
    MAJORITY_RATE,
    PROBABILITIES,
    expand_counts,
    make_population,
    make_proxy_population,
    round_expected_counts,
    sample_reapplications,
    target_rejected_minority,
)

KINDS = ["decision", "amount", "score", "class"]
MISSING_DECISIONS = make_population(0.5, get_missing_rate=target_rejected_minority(0.3))
UNKNOWN_RACES = make_population(0.5, get_unknown_rate=target_rejected_minority(0.4, 0.1))
CAUSES = [
    (MISSING_DECISIONS, "missing_predictions", {"missing_predictions": "random"}),
    (UNKNOWN_RACES, "unknown_groups", {"missing_groups": "random"}),
]


def run_audit(table, **options):
    defaults = {"sensitive_features": "race", "max_gap": 0.05, "counts": "n" if "n" in table else None}
    return eh.audit("selected", data=table, **defaults | options).to_dict()


def list_causes(result):
    return [blocker["cause"] for limit in result["limits"] for blocker in limit["blockers"]]


def make_rows(population):
    rows = expand_counts(round_expected_counts(population))
    rng = np.random.default_rng(0)
    return rows.with_columns(
        sex=rng.integers(0, 2, len(rows)), site=rng.integers(0, 3, len(rows)), w=rng.uniform(1, 2, len(rows))
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("population", "cause", "assumption"), CAUSES, ids=["missing", "unknown"])
def test_excluded_rows_block_a_pass_unless_stated_to_be_random(kind, population, cause, assumption):
    table = round_expected_counts(population)
    blocked, assumed = run_audit(table, kind=kind), run_audit(table, kind=kind, **assumption)
    assert (blocked["passed"], list_causes(blocked), blocked["assumptions"]) == (False, [cause], {})
    assert blocked["limits"][0]["blockers"][0]["bound"] > 0.1
    assert (assumed["passed"], assumed["assumptions"]) == (True, assumption)
    assert blocked["attributes"] == assumed["attributes"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"control_features": "site"},
        {"sample_weight": "w"},
        {"sensitive_features": ["race", "sex"], "max_gap": {"race x sex": 0.08}},
    ],
    ids=["strata", "weights", "intersection"],
)
@pytest.mark.parametrize(("population", "cause", "assumption"), CAUSES, ids=["missing", "unknown"])
def test_every_design_accounts_for_excluded_rows(kind, options, population, cause, assumption):
    rows = make_rows(population)
    assert list_causes(run_audit(rows, kind=kind, **options)) == [cause]
    assert run_audit(rows, kind=kind, **options, **assumption)["passed"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_fair_model_passes_with_a_few_random_exclusions(kind):
    population = make_population(MAJORITY_RATE, lambda *_: 0.005, lambda *_: 0.05)
    assert run_audit(make_rows(population), kind=kind, control_features="site")["passed"]


@pytest.mark.parametrize("kind", ["decision", "amount", "class"])
@pytest.mark.parametrize(("population", "cause", "assumption"), CAUSES, ids=["missing", "unknown"])
def test_randomized_groups_account_for_excluded_rows(kind, population, cause, assumption):
    """Unknown race is a true value of the mechanism, so no row is visibly of unknown group."""
    mechanism, rows = RandomizedResponse(["minority", "majority", "missing"], 4), make_rows(population)
    randomized = mechanism.randomize(rows["race"].fill_null("missing"), rng=np.random.default_rng(0))
    rows = rows.with_columns(race=pl.Series(randomized))
    assert list_causes(run_audit(rows, kind=kind, scheme={"race": mechanism})) == [cause]
    assert run_audit(rows, kind=kind, scheme={"race": mechanism}, **assumption)["passed"]


def test_indicator_columns_account_for_missing_predictions():
    table = round_expected_counts(MISSING_DECISIONS).with_columns(
        (pl.col("race") == race).cast(int).alias(race) for race in ("minority", "majority")
    )
    names = ["minority", "majority"]
    result = run_audit(table, sensitive_features=names, indicators={"race": names})
    assert list_causes(result) == ["missing_predictions"]
    assert result["attributes"]["race"]["groups"]["minority"]["missing_predictions"] == 600


def test_every_row_is_counted_by_group():
    races = ["a", "a", "b", "b", "c", None, None]
    table = pl.DataFrame({"race": races, "selected": [1, None, 1, 0, None, 1, None], "n": range(1, 8)})
    result = run_audit(table, missing_predictions="random")
    race = result["attributes"]["race"]
    assert [(group["n"], group["missing_predictions"]) for group in race["groups"].values()] == [
        (1, 2),
        (7, 0),
    ]
    assert (race["unobserved_groups"], race["unknown"], race["unknown_missing_predictions"]) == (
        {"c": 5},
        6,
        7,
    )
    assert {"cause": "unmeasured_groups", "bound": None, "groups": ["c"]} in result["limits"][0]["blockers"]


def test_a_group_is_not_excluded_as_small_because_its_predictions_are_missing():
    table = pl.DataFrame({"race": list("aabbccc"), "selected": [1, 0, 1, 0, 1, 0, None]})
    options = {"exclude_small": True, "missing_predictions": "random"}
    assert run_audit(table.with_columns(n=pl.Series([5000] * 4 + [50, 50, 50])), **options)["passed"]
    result = run_audit(table.with_columns(n=pl.Series([5000] * 4 + [50, 50, 5000])), **options)
    assert list_causes(result) == ["unmeasured_groups"]


def test_missing_rows_in_a_stratum_where_the_group_is_rare_have_its_standard_weight():
    """Half of all people are in stratum 2, where half of a's few decisions are missing."""
    counts = [40_000, 40_000, 1000, 1000, 500, 500, 40_000, 40_000, 1000]
    table = pl.DataFrame(
        {"race": list("aabbaabba"), "site": [1] * 4 + [2] * 5, "selected": [1, 0] * 4 + [None], "n": counts}
    )
    assert run_audit(table)["passed"]
    assert list_causes(run_audit(table, control_features="site")) == ["missing_predictions"]


def test_a_missing_prediction_affects_only_the_rates_of_its_outcome():
    table = pl.DataFrame(
        {
            "race": list("aaaabbbba"),
            "outcome": [1, 1, 0, 0] * 2 + [0],
            "selected": [1, 0] * 4 + [None],
            "n": [5000] * 8 + [3000],
        }
    )
    limits = run_audit(table, y_true="outcome", constraints="equalized_odds")["limits"]
    verdicts = {limit["measure"]: limit["verdict"] for limit in limits}
    assert verdicts == {"true_positive_rate": "within", "false_positive_rate": "undecided"}
    notes = run_audit(table, y_true="outcome", missing_predictions="random")["notes"]
    assert "missing predictions" in notes[0]


def test_a_contradicted_assumption_is_accepted_with_a_note():
    result = run_audit(round_expected_counts(UNKNOWN_RACES), missing_groups="random")
    assert result["passed"] and "missing groups" in result["notes"][0]
    random_nonresponse = make_population(MAJORITY_RATE, get_unknown_rate=lambda *_: 0.1)
    assert run_audit(round_expected_counts(random_nonresponse), missing_groups="random")["notes"] == []


@pytest.mark.parametrize(("missing_counts", "expected_bound"), [((1, 1), 0.01 * 90), ((1, 0), 0.01 * 899)])
def test_amounts_missing_equally_often_are_bounded_by_the_tail_means(missing_counts, expected_bound):
    """The amounts are 100, but a thousandth are 1,000, so the highest 1% have a mean of 190."""
    counts = [[0.999 * (100 - missing), 0.001 * (100 - missing), missing] for missing in missing_counts]
    table = pl.DataFrame(
        {"race": list("aaabbb"), "selected": [100, 1000, None] * 2, "n": np.rint(np.ravel(counts) * 1e6)}
    )
    (blocker,) = run_audit(table, kind="amount", max_gap=0.5)["limits"][0]["blockers"]
    assert blocker["bound"] == pytest.approx(expected_bound, abs=0.05)
    assert any("missing amounts" in note for note in run_audit(table, kind="amount", max_gap=10)["notes"])


def test_true_groups_recalibrate_the_probabilities_of_rows_without_a_prediction():
    """The probabilities are overconfident, and suggest that fewer of those rows are the minority's."""
    entries = [
        (race if is_labeled else None, probability, decision, count * share)
        for race, shares, counts in [("B", (6, 4), (400, 400, 100)), ("W", (1, 9), (1600, 1600, 0))]
        for probability, share in zip((0.99, 0.01), shares, strict=True)
        for decision, count in zip((0, 1, None), counts, strict=True)
        for is_labeled in (True, False)
    ]
    table = pl.DataFrame(entries, schema=["race", "B", "selected", "n"], orient="row")
    table = table.with_columns(W=1 - pl.col("B"), n=pl.col("n") * 10)
    result = run_audit(table, group_probabilities={"race": {"B": "B", "W": "W"}})
    assert list_causes(result) == ["missing_predictions"]
    assert result["limits"][0]["blockers"][0]["bound"] > 0.5 - 400 / 900


def test_a_missing_amount_may_be_anywhere_in_the_observed_range():
    table = pl.DataFrame(
        {"race": list("aabba"), "selected": [100, 200] * 2 + [None], "n": [450_000] * 4 + [100_000]}
    )
    (blocker,) = run_audit(table, kind="amount", max_gap=1)["limits"][0]["blockers"]
    assert blocker["bound"] == pytest.approx(0.1 * 50, abs=0.2)


def test_an_adjusted_gap_accounts_for_underpaid_people_of_unknown_group():
    """Their mean pay is the overall mean, so only the factor shows that they are underpaid."""
    rng = np.random.default_rng(0)
    senior = np.append(rng.integers(0, 2, 10_000), np.ones(1000, dtype=int))
    races = [*rng.choice(["a", "b"], 10_000).tolist(), *[None] * 1000]
    pay = 100 + 40 * senior + rng.normal(0, 5, 11_000) - 20 * (np.arange(11_000) >= 10_000)
    table = pl.DataFrame({"race": races, "senior": senior, "selected": pay})
    assert run_audit(table, kind="amount", max_gap=2)["passed"]
    assert list_causes(run_audit(table, kind="amount", adjust="senior", max_gap=2)) == ["unknown_groups"]


@pytest.mark.parametrize(
    "options", [*({"kind": kind} for kind in KINDS), {"kind": "amount", "adjust": "site"}], ids=str
)
@pytest.mark.parametrize("sample_weight", [None, "w"])
def test_a_limit_must_hold_per_person(options, sample_weight):
    rows = sample_reapplications(0.5, 0.5, np.random.default_rng(0))
    rows = rows.with_columns(site=pl.col("id") % 3, w=1 + pl.col("id") % 2)
    assert list_causes(run_audit(rows, person="id", sample_weight=sample_weight, **options)) == ["per_person"]
    assert run_audit(rows, sample_weight=sample_weight, **options)["passed"]


def test_pending_stages_are_missing_predictions():
    rows = [
        ("F", "yes", "yes", 100),
        ("F", "yes", None, 400),
        ("M", "yes", "yes", 400),
        ("M", "yes", None, 100),
    ]
    rows += [("F", "no", None, 50), ("M", "no", None, 50), ("M", "no", "no", 1), ("M", "yes", "no", 1)]
    table = pl.DataFrame(rows, schema=["sex", "screen", "offer", "n"], orient="row")
    options = {"stages": ["screen", "offer"], "sensitive_features": "sex", "counts": "n", "min_ratio": 0.8}
    assert eh.audit(data=table[:-1], **options).passed is False
    result = eh.audit(data=table, **options).to_dict()
    assert (result["passed"], list_causes({"limits": result["limits"][-1:]})) == (
        False,
        ["missing_predictions"],
    )
    assert result["stages"]["offer"]["attributes"]["sex"]["groups"]["F"]["missing_predictions"] == 400


@pytest.mark.parametrize("kind", ["decision", "amount", "class"])
class TestGroupProbabilities:
    @staticmethod
    def run_proxy_audit(table, kind, **options):
        return run_audit(
            table, kind=kind, sensitive_features=None, group_probabilities=PROBABILITIES, **options
        )

    def test_nothing_passes_until_the_assumptions_are_accepted(self, kind):
        table = round_expected_counts(make_proxy_population(0))
        assert list_causes(self.run_proxy_audit(table, kind)) == ["proxy_assumptions"]
        assert self.run_proxy_audit(table, kind, accept_proxy_assumptions=True, geography="area")["passed"]

    def test_the_within_area_estimate_reveals_a_penalty_that_an_area_bonus_offsets(self, kind):
        table = round_expected_counts(make_proxy_population(0.083), 100_000)
        assert self.run_proxy_audit(table, kind, accept_proxy_assumptions=True)["passed"]
        result = self.run_proxy_audit(table, kind, accept_proxy_assumptions=True, geography="area")
        assert (list_causes(result), result["geography"]) == (["within_area"], "area")
        (gap,) = result["attributes"]["race"]["within_area"]["gaps"].values()
        assert gap["value"] == pytest.approx(0.083, abs=0.005)

    def test_missing_predictions_are_attributed_to_the_likely_group(self, kind):
        table = round_expected_counts(make_proxy_population(0))
        missing_rows = table.filter(is_minority=1, selected=0).with_columns(
            selected=pl.lit(None, table["selected"].dtype), n=pl.col("n") // 2
        )
        result = self.run_proxy_audit(pl.concat([table, missing_rows]), kind, accept_proxy_assumptions=True)
        (blocker,) = result["limits"][0]["blockers"]
        assert blocker["cause"] == "missing_predictions" and blocker["bound"] > 0.1


def test_true_groups_for_a_random_sample_need_no_assumption():
    rows = expand_counts(round_expected_counts(make_proxy_population(0)))
    is_sampled = pl.Series(np.random.default_rng(0).random(len(rows)) < 0.3)
    race = pl.when(is_sampled).then(pl.col("is_minority").replace_strict({1: "minority", 0: "majority"}))
    assert run_audit(rows.with_columns(race=race), group_probabilities=PROBABILITIES)["passed"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("unknown_counts", "expected_causes"),
    [([420, 0], ["underreported_groups"]), ([800, 1200], []), ([40, 0], [])],
    ids=["withheld", "random", "too few"],
)
def test_withheld_groups_do_not_make_a_group_small(kind, unknown_counts, expected_causes):
    table = pl.DataFrame(
        {
            "race": ["W", "W", "B", "B", "S", "S", None, None],
            "selected": [0, 1] * 4,
            "n": [4000, 6000, 3600, 5400, 140, 140, *unknown_counts],
        }
    )
    options = {"kind": kind, "max_gap": 0.1, "exclude_small": True}
    assert list_causes(run_audit(table, **options)) == expected_causes
    assert run_audit(table, missing_groups="random", **options)["passed"]


def test_added_tallies_of_people_pass_only_if_stated_to_be_disjoint(tmp_path):
    people = make_rows(make_population(0.5)).with_row_index("id")
    reapplications = people.filter(pl.col("race") == pl.col("race").mode().first(), selected=0)
    first, second = (
        eh.Tally.of_decisions("selected", sensitive_features="race", person="id", data=batch)
        for batch in (people, reapplications.gather_every(2))
    )
    assert list_causes(eh.audit(first + second, max_gap=0.05).to_dict()) == ["overlapping_batches"]

    (first + second).assume_disjoint_batches().save(tmp_path / "sum.json")
    stated = eh.Tally.load(tmp_path / "sum.json")
    report = eh.audit(stated, max_gap=0.05)
    assert (report.passed, report.to_dict()["assumptions"]) == (True, {"disjoint_batches": True})
    assert "added tallies" in report.to_html()
    assert (stated + second).may_have_overlapping_batches


@pytest.mark.parametrize(
    "options",
    [{"max_gap": None, "min_ratio": 0.8}, *({"max_gap": 0.1, "kind": kind} for kind in KINDS)],
    ids=str,
)
@pytest.mark.parametrize(
    ("unknown_counts", "expected_causes"), [([480, 120], ["unknown_groups"]), ([290, 310], [])], ids=str
)
def test_a_group_that_is_wholly_unknown_is_covered_by_a_limit(options, unknown_counts, expected_causes):
    table = pl.DataFrame(
        {
            "race": ["W", "W", "B", "B", None, None],
            "selected": [0, 1] * 3,
            "n": [4000, 6000, 3600, 5400, *unknown_counts],
        }
    )
    assert list_causes(run_audit(table, **options)) == expected_causes
    assert run_audit(table, missing_groups="random", **options)["passed"]
