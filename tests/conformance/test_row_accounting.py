"""A limit passes or is certified only with evidence about everyone."""

import polars as pl
import pytest
from polars import selectors

import evenhand as eh
from tests.conformance.analyses import (
    ANALYSES,
    AUDITS,
    FITS,
    GATES,
    MONITOR,
    blank_predictions,
    get_name,
    make_rejected_rows,
    make_table,
)


def make_incomplete_table():
    return pl.concat([make_table(), blank_predictions(make_rejected_rows("F", 1234))])


@pytest.mark.parametrize("analysis", GATES, ids=get_name)
class TestGate:
    def test_complete_fair_rows_pass(self, analysis):
        assert analysis.is_passed(make_table())

    def test_missing_predictions_block_a_pass_unless_stated_to_be_random(self, analysis):
        assert not analysis.is_passed(make_incomplete_table())
        assert analysis.is_passed(make_incomplete_table(), missing_predictions="random")

    def test_a_group_without_any_prediction_blocks_a_pass(self, analysis):
        table = pl.concat([make_table(), blank_predictions(make_rejected_rows("X", 1234))])
        assert not analysis.is_passed(table, missing_predictions="random")

    def test_the_command_exits_with_1_and_names_the_flag(self, analysis, cli, tmp_path):
        make_incomplete_table().write_csv(path := tmp_path / "rows.csv")
        exit_code, output, messages = analysis.run_command(cli, path)
        assert exit_code == 1
        assert "--missing-predictions random" in " ".join((output + messages).split())
        assert analysis.run_command(cli, path, "--missing-predictions", "random")[0] == 0


def test_the_monitor_exits_with_1_if_missing_rows_could_hide_a_breach(cli, tmp_path):
    make_table().write_csv(path := tmp_path / "rows.csv")
    assert MONITOR.run_command(cli, path)[0] == 0
    pl.concat([make_table(), blank_predictions(make_rejected_rows("F", 4000))]).write_csv(path)
    assert MONITOR.run_command(cli, path)[0] == 1


@pytest.mark.parametrize("analysis", ANALYSES, ids=get_name)
def test_every_report_counts_the_excluded_rows(analysis, cli, tmp_path):
    make_incomplete_table().write_csv(path := tmp_path / "rows.csv")
    analysis.run_command(cli, path, "--report", tmp_path / "report.html")
    assert "1,234" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("analysis", AUDITS, ids=get_name)
def test_rejected_rows_of_unknown_group_block_a_pass(analysis):
    """If those rows are women's, every gap is about twice its limit."""
    assert not analysis.is_passed(pl.concat([make_table(), make_rejected_rows(None, 1500)]))


@pytest.mark.parametrize("analysis", FITS, ids=get_name)
def test_a_certificate_holds_if_the_rejected_rows_of_unknown_group_are_all_women(analysis):
    table = pl.concat([make_table(), make_rejected_rows(None, 1500)])
    policy = analysis.run(table)
    decisions = policy.apply(table, prefix="new_").select(selectors.starts_with("new_")).to_series()
    true_audit = eh.audit(
        decisions,
        sensitive_features=table["sex"].fill_null("F"),
        kind={"offsets": "class", "quantiles": "score"}.get(analysis.name, "decision"),
        max_gap=analysis.keywords["max_gap"],
    )
    assert not policy.certified or true_audit.to_dict()["limits"][0]["value"] <= analysis.keywords["max_gap"]


@pytest.mark.parametrize("analysis", GATES, ids=get_name)
def test_a_limit_must_hold_for_people_as_well_as_for_rows(analysis):
    """Men in the lower half apply twice, which equalizes the rows although men score higher."""
    table = make_table().with_columns(
        id=pl.when((pl.col("sex") == "M") & (pl.col("score") < 0.5))
        .then(-1 - pl.col("score").rank("ordinal").over("sex").cast(pl.Int64) // 2)
        .otherwise("id")
    )
    assert not analysis.is_passed(table, person="id")
