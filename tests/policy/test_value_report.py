"""The report on a policy that outputs classes or scores."""

import json
import re

import fastexcel
import numpy as np
import polars as pl
import pytest

import evenhand as eh
from evenhand.messages import format_text
from tests.policy.reports import build_document, find_table, read_page

TIERS = ["low", "mid", "high"]
SCORES = {"offsets": TIERS, "quantiles": ["pay"]}
parametrize_methods = pytest.mark.parametrize("method", SCORES)


@pytest.fixture(scope="module")
def staff(people):
    score, rng = pl.col("score"), np.random.default_rng(1)
    return people.with_columns(
        low=(1 - score) ** 2,
        mid=2 * score * (1 - score),
        high=score**2,
        pay=30_000 + 40_000 * score + pl.Series(rng.normal(0, 300, len(people))),
        tier=pl.Series(np.array(TIERS)[rng.binomial(2, people["score"])]),
    )


def fit_policy(method, data, groups="sex", **options):
    options = {"max_gap": 0.1, "sensitive_features": groups} | options
    return eh.fit_policy(SCORES[method], method=method, data=data, **options)


def test_page_has_class_rates_by_group(staff):
    policy = fit_policy("offsets", staff, y="tier")
    rows = policy.apply(staff).with_columns(
        baseline=pl.Series(np.array(TIERS)[staff.select(TIERS).to_numpy().argmax(axis=1)])
    )
    women, text = rows.filter(sex="F"), read_page(policy)
    for tier in TIERS:
        rates = " | ".join(f"{(women[column] == tier).mean():.1%}" for column in ("baseline", "decision"))
        assert f"F | {len(women):,} | {rates} |" in text
    assert f"| {(women['decision'] != women['baseline']).mean():.1%} |" in text
    before, after = ((rows[column] == rows["tier"]).mean() for column in ("baseline", "decision"))
    assert f"from {before:.2%} to {after:.2%}" in text
    assert "selected" not in text.lower()


def test_page_has_mean_scores_and_example_mappings(staff):
    policy = fit_policy("quantiles", staff)
    men, text = policy.apply(staff).filter(sex="M"), read_page(policy)
    old, new = men["pay"], men["decision"]
    cells = f"{old.mean():,.0f} | {new.mean():,.0f} | {(new > old).mean():.1%} | {(new < old).mean():.1%}"
    assert f"M | {len(men):,} | {cells} |" in text
    assert "No outcomes were given" in text
    table = find_table(build_document(policy), "New score")
    scores = [float(re.sub(r"\D", "", header)) for header in table.headers[1:]]
    expected = policy.predict(scores, sensitive_features=["F"] * len(scores))
    assert format_text(table.rows[0][0]) == "sex F"
    assert [cell.value for cell in table.rows[0][1:]] == expected.tolist()


@parametrize_methods
def test_small_group_and_its_complement_are_suppressed(staff, method):
    rows = staff.head(1000).with_columns(
        sex=pl.when(pl.int_range(1000) < 2).then(pl.lit("X")).otherwise("sex")
    )
    policy = fit_policy(method, rows, ["sex", "region"], confidence=None)
    document, text = build_document(policy), read_page(policy)
    assert "X | fewer than 5 | suppressed | suppressed" in text
    assert "for X" not in text
    # The table by region sums to the total, so one more group must be suppressed.
    assert len(set(re.findall(r"\b(F|M|north|south) \| [\d,]+ \| suppressed", text))) == 1
    assert all(row[1].is_suppressed for row in find_table(document, "Changes").rows)
    assert "suppressed" not in read_page(policy, min_cell=0).lower()


@parametrize_methods
def test_saved_policy_has_same_page_and_edited_policy_has_no_statistics(staff, method):
    policy = fit_policy(method, staff, control_features="region")
    stored = json.loads(policy.to_json())
    assert eh.policy_report(eh.Policy.from_dict(stored)) == eh.policy_report(policy)
    assert "Stratified by | region" in read_page(policy)
    stored["rule"]["cells"][0]["offsets" if method == "offsets" else "new"][0] -= 0.25
    text = read_page(eh.Policy.from_dict(stored))
    assert "has lapsed" in text
    assert "Results by" not in text


def test_identity_map_is_reported(staff):
    assert "Every score is unchanged" in read_page(fit_policy("quantiles", staff, max_gap=0.9))


@parametrize_methods
def test_command_writes_page_and_workbook(staff, method, cli, tmp_path):
    staff.write_csv(tmp_path / "staff.csv")
    command = ["fit", tmp_path / "staff.csv", "--method", method, "--group", "sex", "--max-gap", "0.1"]
    command += [*(f"--score={name}" for name in SCORES[method]), "-o", tmp_path / "policy.json"]
    for name in ("fit.html", "fit.xlsx"):
        assert cli(*command, "--report", tmp_path / name)[0] == 0
    policy = eh.Policy.load(tmp_path / "policy.json")
    assert policy.digest in (tmp_path / "fit.html").read_text()
    cells = fastexcel.read_excel(tmp_path / "fit.xlsx").load_sheet("Results by sex", header_row=None)
    women = next(row for row in cells.to_polars().rows() if row[0] == "F")
    expected = next(iter(policy.summary["attributes"]["sex"][0]["before"].values()))
    assert float(women[2]) == pytest.approx(expected, rel=5e-3)
