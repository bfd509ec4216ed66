"""The report on a policy with binary decisions."""

import json
import re
from dataclasses import replace
from pathlib import Path

import fastexcel
import msgspec
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.messages import format_text
from evenhand.policy.reporting.limits import describe_attribute
from evenhand.policy.reporting.redaction import RedactedSummary
from evenhand.policy.reporting.report import PolicyReport
from evenhand.policy.rules.thresholds import Threshold
from evenhand.report.charts import IntervalChart
from evenhand.stats.assumptions import UNKNOWN_GROUP_ASSUMPTION
from tests.assertions import raises_input_error
from tests.policy.reports import build_document, find_table, read_page

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"
RELEASED_POLICIES = sorted(
    [*RELEASED_DIRECTORY.glob("0.1.0/policy_*.json"), *RELEASED_DIRECTORY.glob("0.2.0/policies/*.json")]
)


def fit_policy(people, y="y", groups="sex", **options):
    return eh.fit_policy("score", y, sensitive_features=groups, data=people, **options)


def add_rare_region(people, sexes):
    rare = people.head(len(sexes)).with_columns(region=pl.lit("isle"), sex=pl.Series(list(sexes)))
    return pl.concat([people, rare])


def get_rows_by_label(table):
    return {format_text(row[0]): row[1:] for row in table.rows}


@pytest.fixture(scope="module")
def adult_scorecard(adult):
    features = ["relationship", "occupation", "age", "hours_per_week"]
    return fit_policy(adult, "label", ["sex", "race"], features=features, curve=True)


@pytest.mark.parametrize("path", RELEASED_POLICIES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_released_policy_has_every_output(path, tmp_path):
    policy = eh.Policy.load(path)
    report = PolicyReport(policy)
    assert build_document(policy).sign_off_roles
    assert policy.digest in report.to_html()
    assert policy.digest in repr(policy)
    assert json.loads(report.to_json())["certificate"]["certified"] == policy.certified
    assert set(report.to_frame()["attribute"]) >= set(policy.summary["attributes"])
    report.to_excel(tmp_path / "policy.xlsx")
    assert "Sign-off" in fastexcel.read_excel(tmp_path / "policy.xlsx").sheet_names


def test_uncertified_policy_is_not_reported_as_certified(people):
    policy = fit_policy(people, confidence=None, curve=True)
    document = build_document(policy)
    assert [verdict.severity for verdict in document.verdicts] == ["inconclusive"]
    assert format_text(document.subtitle).startswith("Not certified")
    assert "says nothing about new data" in read_page(policy)


def test_certified_policy_has_one_clear_statement(people):
    policy = fit_policy(people, "observed", ["sex", "region"], max_gap=0.1)
    text = read_page(policy)
    assert policy.certified
    assert not policy.certificate["sex x region"].certified
    assert "not certified" not in text.lower()
    assert not re.search(r"from (about \d+%) to \1", text)


def test_equal_rounded_accuracies_are_stated_once(people):
    policy = fit_policy(people, "observed", max_gap=0.5)
    before, _, after = (row[1] for row in find_table(build_document(policy), "Performance").rows)
    assert before.format_value() == after.format_value()
    assert f"Accuracy stays at {after}." in read_page(policy)


@pytest.mark.slow
def test_unmet_limits_and_uncovered_groups_lead(adult_scorecard):
    document, race = build_document(adult_scorecard), adult_scorecard.certificate["race"]
    leading_text = " ".join(format_text(item.text) for item in document.summary_findings)
    assert not race.certified
    assert document.summary_findings[0].severity != "favorable"
    assert "race" in format_text(document.summary_findings[0].headline)
    assert race.short_groups
    assert all(name in leading_text for name in [*race.let_go, *(item.group for item in race.short_groups)])
    assert document.next_steps


def test_limit_chart_agrees_with_certificate(adult_scorecard):
    chart = build_document(adult_scorecard).charts[0]
    values = {format_text(row.label): row.quantity.value for row in chart.rows}
    assert chart.reference_line.value == 0.05
    for finding in adult_scorecard.certificate.findings:
        assert values[f"{format_text(describe_attribute(finding))}, development sample"] == finding.value


def test_strong_proxy_is_a_leading_finding(adult_scorecard):
    document = build_document(adult_scorecard)
    assert document.findings[0].severity == "adverse"
    assert all(word in str(document.findings[0]) for word in ("proxy", "sex", "relationship"))
    assert "does not use sex or race" in format_text(document.subtitle)


def test_widened_false_negative_gap_is_reported(adult):
    policy = fit_policy(adult, "label")
    positives = policy.apply(adult).filter(label=1).group_by("sex")
    rates = positives.agg(before=(pl.col("score") < 0.5).mean(), after=(pl.col("decision") == 0).mean())
    expected = [np.ptp(rates[stage].to_numpy()) for stage in ("before", "after")]
    document = build_document(policy)
    gaps = get_rows_by_label(document.summary[0])
    assert len(gaps) == 6
    assert [cell.value for cell in gaps["False negative rate"]] == pytest.approx(expected)
    assert list(policy.summary["metric_gaps"]["sex"]["false_negative_rate"].values()) == pytest.approx(
        expected
    )
    assert expected[1] > expected[0] + 0.1
    assert "false negative rate gap by sex rises" in str(document.findings[0])


def test_blocker_and_remedy_lead_and_stated_assumption_is_recorded(people):
    is_missing = (pl.col("sex") == "F") & (pl.col("score") < 0.25)
    rows = people.with_columns(score=pl.when(~is_missing).then("score"))
    blocked = build_document(fit_policy(rows, max_gap=0.08))
    assert "rows without a result" in str(blocked.summary_findings[0])
    assert any("missing_predictions" in format_text(step) for step in blocked.next_steps)
    policy = fit_policy(rows, max_gap=0.08, missing_predictions="random")
    policy = eh.Policy.from_dict(policy.to_dict())
    assert "missing at random" in str(build_document(policy).summary_findings[0])
    assert "missing at random" in " ".join(repr(policy.certificate).split())


@pytest.mark.parametrize("is_edited", [False, True])
def test_attribute_name_is_not_split(people, is_edited):
    rows = people.rename({"sex": "sex x age"}).with_columns(hours=pl.col("age") % 7)
    policy = fit_policy(rows, groups="sex x age", features=["hours"], max_gap=0.2)
    policy = replace(policy, score_weights=(2.0,)) if is_edited else policy
    assert policy.describe_attribute_use().startswith("The rule does not use sex x age. ")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"false_positive_cost": 5}, "Costs of errors | False positive 5, false negative 1"),
        ({"max_selection_rate": 0.2}, "Budget | At most 20% get the favorable decision"),
        ({"selection_rate": 0.25}, "Fixed selection rate | 25%"),
        ({"level_up": True}, "Leveling up | Yes"),
        ({"control_features": "region"}, "Stratified by | region"),
        ({"exclude_small": True}, "Groups under 2% | Excluded"),
        ({"sample_weight": "age"}, "Survey weights | Yes"),
        ({"threshold": 0.4}, "Current model | A threshold of 0.4"),
        ({"adverse": True}, "Being selected | Unfavorable"),
    ],
)
def test_setting_is_reported_after_saving(people, options, expected):
    policy = fit_policy(people, max_gap=0.1, **options)
    assert expected in read_page(eh.Policy.from_dict(policy.to_dict()))
    assert expected not in read_page(fit_policy(people, max_gap=0.1))


@pytest.mark.parametrize(
    ("option", "cause"), [("max_selection_rate", "budget"), ("selection_rate", "fixed selection rate")]
)
def test_cost_of_budget_is_not_attributed_to_limits(people, option, cause):
    changes = get_rows_by_label(find_table(build_document(fit_policy(people, **{option: 0.1})), "Changes"))
    (budget_effect,) = changes[
        f"Change in accuracy (points) due to optimizing the rule under the {cause} of 10%"
    ]
    (limit_effect,) = changes["Change in accuracy (points) due to the limits"]
    assert budget_effect.value < limit_effect.value <= 0


def test_unequal_costs_price_the_limits(people):
    policy = fit_policy(people, false_positive_cost=5)
    selected, y = policy.apply(people)["decision"].to_numpy(), people["y"].to_numpy()
    cost = np.mean(5 * (selected > y) + (selected < y))
    assert re.search(rf"the mean cost [\w. ]+ {cost:.4f}\.", read_page(policy))
    assert "limits cost" not in read_page(policy)


def test_intersections_have_gains_and_losses(people):
    policy = fit_policy(people, groups=["sex", "region"], max_gap=0.1, curve=True)
    text = read_page(policy)
    for (sex, region), cell in policy.apply(people).group_by("sex", "region"):
        before, after = cell["score"].to_numpy() >= 0.5, cell["decision"].to_numpy() == 1
        rates = " | ".join(f"{mask.mean():.1%}" for mask in (before, after, after & ~before, before & ~after))
        assert f"{sex} / {region} | {len(cell):,} | {rates}" in text
    assert "The other limits, on region and combinations of sex and region, change in proportion" in text


def test_scorecard_has_exact_points_and_names_its_validation_rows(people):
    people = people.with_columns(hours=pl.col("age") % 7 + 5 * (pl.col("sex") == "M"))
    policy = fit_policy(people, features=["hours"], max_gap=0.12, curve=True)
    table, fraction = find_table(build_document(policy), "Scorecard"), policy.summary["share_of_rows"]
    assert tuple(float(row[2].format_value()) for row in table.rows) == policy.rule.features[0].points
    assert fraction < 1
    assert f"from {fraction:.0%} of these rows" in read_page(policy)


def test_edited_policy_shows_its_rule_and_no_statistics(people):
    policy = fit_policy(people, max_gap=0.1)
    edited = replace(policy, rule=replace(policy.rule, default=Threshold((0.123,))))
    text = read_page(edited)
    assert "has lapsed" in text
    assert "a score of 0.123 or more" in text
    assert "%" not in text.rpartition("Glossary")[0]
    assert edited.certificate.to_frame().select("value", "bound", "certified").rows() == [(None, None, False)]


def test_format_1_policy_does_not_claim_default_settings():
    text = read_page(eh.Policy.load(RELEASED_DIRECTORY / "0.1.0/policy_reject_option.json"))
    assert "does not record its costs" in text
    assert "Budget |" not in text
    assert "a score of 0.3682 or more" in text


def test_small_group_is_suppressed(people):
    policy = fit_policy(add_rare_region(people, "FFM"), groups="region", max_gap=0.1)
    assert "isle | fewer than 5 | suppressed | suppressed | suppressed | suppressed" in read_page(policy)
    charts = [chart for chart in build_document(policy).charts if isinstance(chart, IntervalChart)]
    assert not any("isle" in format_text(row.label) for chart in charts for row in chart.rows)
    assert "suppressed" not in read_page(policy, min_cell=0).lower()
    with raises_input_error("min_cell", -1):
        eh.policy_report(policy, min_cell=-1)


def test_suppressed_intersection_cannot_be_derived_by_subtraction(people):
    policy = fit_policy(add_rare_region(people, "F" + "M" * 12), groups=["sex", "region"], max_gap=0.1)
    text = read_page(policy)
    suppressed_cells = re.findall(r"([FM]) / (\w+) \| [\w, ]+ \| suppressed", text)
    assert {("F", "isle"), ("M", "isle")} <= set(suppressed_cells)
    assert re.search(r"isle \| 13 \| \d", text)
    # Each published margin is a linear equation in the suppressed cells. None may combine to isolate one.
    margins = np.array(
        [[name in cell for cell in suppressed_cells] for name in ("F", "M", "north", "south", "isle")]
    )
    protected_cell = [cell == ("F", "isle") for cell in suppressed_cells]
    assert np.linalg.matrix_rank(np.vstack([margins, protected_cell])) > np.linalg.matrix_rank(margins)


def test_error_rates_with_a_small_denominator_are_suppressed(people):
    rare = people.head(30).with_columns(region=pl.lit("isle"), y=(pl.int_range(30) == 0).cast(pl.Int8))
    document = build_document(fit_policy(pl.concat([people, rare]), groups="region", max_gap=0.1))
    assert not get_rows_by_label(find_table(document, "Selection rate by"))["isle"][1].is_suppressed
    for title in ("True positive rate by", "Precision by", "Accuracy by"):
        rows = get_rows_by_label(find_table(document, title))
        assert rows["isle"][1].is_suppressed
        assert sum(row[1].is_suppressed for row in rows.values()) > 1


@pytest.mark.parametrize("is_outcome_changed", [False, True])
def test_page_and_workbook_do_not_depend_on_a_suppressed_result(is_outcome_changed, tmp_path):
    def render_outputs(score):
        scores = np.concatenate([np.tile([0.9, 0.1, 0.1, 0.1, 0.1], 60), [score]])
        y = np.append(scores[:-1] > 0.5, is_outcome_changed and score > 0.5)
        race = ["White"] * 200 + ["Black"] * 100 + ["Other"]
        report = PolicyReport(eh.fit_policy(scores, y, sensitive_features={"race": race}, curve=True))
        report.to_excel(tmp_path / "policy.xlsx")
        return report.to_html(), (tmp_path / "policy.xlsx").read_bytes()

    assert render_outputs(0.9) == render_outputs(0.1)


@pytest.mark.parametrize("options", [{}, {"missing_groups": "random"}, {"constraints": "equal_opportunity"}])
def test_page_does_not_depend_on_one_person_of_unknown_group(options):
    def fit_with_score(score):
        scores = np.append(np.tile([0.9, 0.1, 0.1, 0.1, 0.1], 300), score)
        race = ["White"] * 1000 + ["Black"] * 500 + [None]
        arguments = {"sensitive_features": {"race": race}, "max_gap": 0.1, "curve": True}
        return eh.fit_policy(scores, scores > 0.5, **arguments, **options)

    first, second = fit_with_score(0.9), fit_with_score(0.1)
    assert first.digest == second.digest
    assert first.certified
    assert read_page(first, min_cell=0) != read_page(second, min_cell=0)
    assert eh.policy_report(first) == eh.policy_report(second)
    assert ("may assume that" in read_page(first)) == ("missing_groups" not in options)


@pytest.mark.parametrize("missing_groups", ["unknown", "random"])
def test_summary_states_when_a_certificate_relies_on_the_unknown_group_rule(people, missing_groups):
    rows = people.with_columns(sex=pl.when(pl.int_range(pl.len()) % 5 > 0).then("sex"))
    policy = fit_policy(rows, max_gap=0.2, missing_groups=missing_groups)
    policy = eh.Policy.from_dict(policy.to_dict())
    expected = missing_groups == "unknown"
    assert policy.certified
    assert (UNKNOWN_GROUP_ASSUMPTION in format_text(build_document(policy).verdicts[0].body)) == expected
    assert (UNKNOWN_GROUP_ASSUMPTION in " ".join(repr(policy.certificate).split())) == expected


def test_summary_abridges_the_gaps_of_many_attributes(people):
    rows = people.with_columns(older=pl.col("age") > 45, odd=pl.col("age") % 2)
    groups = ["sex", "region", "older", "odd"]
    policy = fit_policy(rows, groups=groups, constraints="equal_opportunity", max_gap=0.2, confidence=None)
    document = build_document(policy)
    assert len(document.summary[0].rows) == 12
    assert document.summary[0].rows[0][1] == "True positive rate"
    assert len(document.sections[1].blocks[0].rows) == 24


def test_limit_that_pools_a_suppressed_group_is_suppressed(people):
    rows = pl.concat([people, people.head(1).with_columns(sex=pl.lit("X"))])
    policy = fit_policy(rows, method="reject_option", deprived="F", max_gap=0.1)
    document = build_document(policy)
    assert all(cell.is_suppressed for cell in document.sections[0].blocks[0].quantities)
    assert not document.verdicts[0].quantities
    assert build_document(fit_policy(rows, max_gap=0.1)).verdicts[0].quantities


def test_workbook_has_numeric_cells_and_suppresses_small_groups(cli, people, tmp_path):
    rows = add_rare_region(people, "FM").with_columns(
        pl.col("region").replace({"north": "007", "south": "=1+1"})
    )
    rows.write_parquet(tmp_path / "people.parquet")
    options = ["--score", "score", "--label", "y", "--group", "region", "-o", tmp_path / "policy.json"]
    cli("fit", tmp_path / "people.parquet", *options, "--report", tmp_path / "policy.xlsx")
    workbook = fastexcel.read_excel(tmp_path / "policy.xlsx")

    def read_first_rows(**options):
        cells = workbook.load_sheet("Results by region", header_row=None, **options).to_polars()
        return {row[0]: row[1:3] for row in reversed(cells.rows())}

    north = rows.filter(region="007")
    expected = (len(north), (north["score"] >= 0.5).mean())
    assert read_first_rows(dtypes={1: "float", 2: "float"})["007"] == pytest.approx(expected, abs=5e-4)
    assert read_first_rows()["isle"] == ("fewer than 5", "suppressed")
    assert "=1+1" in read_first_rows()


def test_rates_from_imputed_outcomes_are_marked_as_estimates(people):
    text = read_page(fit_policy(people, "observed", constraints="equal_opportunity", curve=True))
    assert f"estimated from the scores for {people['observed'].is_null().mean():.1%} of the people" in text
    assert re.search(
        r"Estimated true positive rate by sex.*? F \| [\d,]+ \| about \d+% \| about \d+% \|", text
    )
    assert re.search(r"Accuracy [a-z ]+ about \d+%", text)
    assert "Both axes depend on estimated outcomes" in text
    assert not re.search(r"\d\.\d\d%", text)


@pytest.mark.parametrize("theta", [None, 0.7, 0.55604])
def test_reject_option_bounds_are_printed_without_tolerance(people, theta):
    policy = fit_policy(people, method="reject_option", deprived="F", theta=theta)
    low = round(1 - policy.theta, 10)
    assert f"selected with a score of {low} or more" in repr(policy)
    assert f"selected with a score over {policy.theta}" in repr(policy)
    assert policy.predict([low, policy.theta], sensitive_features=["F", "M"]).tolist() == [1, 0]
    assert json.loads(policy.to_json())["rule"]["cells"][0]["thresholds"][0] < low


def test_page_names_options_without_python_syntax(people):
    sex = pl.when(pl.int_range(pl.len()) < 80).then(pl.lit("Prefer not to say")).otherwise("sex")
    text = read_page(fit_policy(people.with_columns(sex=sex), "observed", constraints="equal_opportunity"))
    assert 'the "keep groups" setting' in text
    assert 'the "missing outcomes" setting to "random"' in text
    assert not re.search(r"\w=|--\w|keep_groups", text)


@pytest.mark.parametrize("has_missing_groups", [False, True])
@pytest.mark.parametrize("is_real_group_small", [False, True])
def test_a_real_group_named_unknown_is_not_the_unknown_group(people, has_missing_groups, is_real_group_small):
    real_count = 2 if is_real_group_small else 300
    labels = ["unknown"] * real_count + [None] * (2 * has_missing_groups)
    rows = pl.concat([people, people.head(len(labels)).with_columns(sex=pl.Series(labels, dtype=pl.String))])
    policy = fit_policy(rows, keep_groups=["unknown"], max_gap=0.2)
    cells, finding = RedactedSummary.from_summary(policy.fit_summary, 5), policy.certificate["sex"]
    assert [row.change.rows for row in cells.groups["sex"] if row.is_unknown(finding)] == [
        2
    ] * has_missing_groups
    assert cells.is_unknown_group_suppressed(finding) == has_missing_groups
    if is_real_group_small:  # as under the reject option, which compares even the smallest groups
        assert cells.is_limit_suppressed(msgspec.structs.replace(finding, tiny=(), unknown_limited=False))


def test_a_widened_gap_names_its_groups_and_intersections_use_the_audit_labels(adult_scorecard):
    page = read_page(adult_scorecard)
    assert re.search(
        r"false negative rate gap by sex rises [^:]*: the rate is now \S+ for Male and \S+ for Female", page
    )
    assert "Male / Black" in page
    assert not re.search(r"sex x race|ale x ", page)
