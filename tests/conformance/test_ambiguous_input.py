"""Ambiguous input gets an error that names the column, the value and an option that resolves it."""

import polars as pl
import pytest

from tests.assertions import raises_input_error
from tests.conformance.analyses import ANALYSES, get_name, make_table

SCORE_ANALYSES = [analysis for analysis in ANALYSES if analysis.reads_score]


def make_table_with_sentinel():
    return make_table().with_columns(score=pl.when(pl.col("id") % 200 == 0).then(9999).otherwise("score"))


@pytest.mark.parametrize("analysis", SCORE_ANALYSES, ids=get_name)
def test_a_sentinel_score_is_an_error_that_missing_values_resolves(analysis):
    table = make_table_with_sentinel()
    with raises_input_error("missing_values", "score", "9999"):
        analysis.run(table)
    blanked_table = table.with_columns(pl.col("score").replace(9999, None))
    result = analysis.run(table, missing_values={"score": [9999]})
    expected = analysis.run(blanked_table)
    declarations = dict.fromkeys(["missing_values", "missing_scores"])
    assert result.to_dict() | declarations == expected.to_dict() | declarations


@pytest.mark.parametrize("analysis", SCORE_ANALYSES, ids=get_name)
def test_the_command_names_the_flag_that_resolves_a_sentinel(analysis, cli, tmp_path):
    make_table_with_sentinel().write_csv(path := tmp_path / "rows.csv")
    exit_code, _, message = analysis.run_command(cli, path)
    assert exit_code == 2
    assert "--missing-value score=9999" in message
    assert analysis.run_command(cli, path, "--missing-value", "score=9999")[0] == 0


@pytest.mark.parametrize("analysis", ANALYSES, ids=get_name)
def test_a_missing_column_lists_the_columns(analysis, cli, tmp_path):
    table = make_table().rename({"sex": "gender"})
    with raises_input_error(None, "sex", "gender"):
        analysis.run(table)
    table.write_csv(path := tmp_path / "rows.csv")
    exit_code, _, message = analysis.run_command(cli, path)
    assert exit_code == 2
    assert "gender" in message
    assert "tenure" in message
