from dataclasses import asdict

import polars as pl
import pytest
from cyclopts import App

from evenhand.cli.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from evenhand.io.file_table import FileTable
from evenhand.io.row_filters import get_condition_columns
from tests.assertions import raises_input_error

ROWS = "id,year,site,score\n1,2023,North,1\n2,2024.0,north ,2\n\n3,2024,,3\n4,2025,South,x\n5,2024,NA,5\n"


def read_numbers(table, name):
    return table.run_query(pl.LazyFrame.collect, numbers=[name])[name].to_list()


@pytest.mark.parametrize(
    ("conditions", "ids"),
    [
        ([], [1, 2, 3, 4, 5]),
        (["YEAR=2024"], [2, 3, 5]),
        (["year=2023", "Year=2025"], [1, 4]),
        (["year=2024", "site=NORTH", "site!="], [2]),
        (["year=2024", "site=NORTH", "site="], [2, 3, 5]),
        (["year=2023", "site=NORTH"], [1]),
        (["year=2023,"], [1]),
        (["site!=north"], [3, 4, 5]),
        (["site="], [3, 5]),
        (["site!=", "site!=South", "year!="], [1, 2]),
        (["id=4"], [4]),
        (["id=1,2, 5"], [1, 2, 5]),
        (["site!=north,South"], [3, 5]),
        (["site!=Test"], [1, 2, 3, 4, 5]),
        (["year>=2024"], [2, 3, 4, 5]),
        (["year > 2023", "year<2025", "year!=2023"], [2, 3, 5]),
        (["year<=2023.5"], [1]),
    ],
)
def test_conditions_select_rows_and_count_exclusions(conditions, ids, write_file):
    table = FileTable.open(write_file(ROWS), ["id", *get_condition_columns(conditions)]).filter_rows(
        conditions
    )
    assert (read_numbers(table, "id"), table.excluded_row_count) == (ids, 5 - len(ids))
    assert pl.concat(requested for _, requested in table.iter_batches(numbers=["id"]))["id"].to_list() == ids


def test_invalid_cell_matters_only_in_selected_rows(write_file):
    table = FileTable.open(write_file(ROWS), ["score"])
    assert read_numbers(table.filter_rows(["year=2024"]), "score") == [2, 3, 5]
    with raises_input_error(None, "line 6, column 'score': 'x'"):
        read_numbers(table.filter_rows(["site!=north"]), "score")


@pytest.mark.parametrize(
    ("conditions", "parameter", "expected_texts"),
    [
        (["site=Nort"], "where", ["'Nort'", "'site'", "orth"]),
        (["site=north,Suoth"], "where", ["'Suoth'", "'South'?"]),
        (["year="], "where", ["'year'"]),
        (["year=2023", "site=South"], "where", ["year=2023, site=South"]),
        (["year"], "where", ["'year'"]),
        (["year>=soon"], "where", ["'soon'"]),
        (["score>1"], None, ["line 6, column 'score'"]),
        (["site>2024-01-01"], "where", ["'site'"]),
        (["year>2030"], "where", ["year>2030"]),
        (["yaer=2024"], None, ["'yaer'", "'year'?"]),
    ],
)
def test_invalid_condition_is_rejected(conditions, parameter, expected_texts, write_file):
    with raises_input_error(parameter, *expected_texts):
        FileTable.open(write_file(ROWS), ["id"]).filter_rows(conditions)


def test_condition_may_use_either_joined_file(write_file, tmp_path):
    sensitive_table = tmp_path / "people.parquet"
    pl.DataFrame({"id": [1, 2, 3], "sex": ["F", "M", "F"], "staff": [True, False, True]}).write_parquet(
        sensitive_table
    )
    table = FileTable.open_with_groups(
        write_file(ROWS), ["year", "staff"], ["sex"], groups_file=sensitive_table, on="id"
    )
    assert read_numbers(table.filter_rows(["year=2024", "staff=TRUE", "staff!="]), "id") == [3]
    assert (table.unmatched_row_count, table.filter_rows(["year=2024"]).unmatched_row_count) == (2, 1)


def test_read_options_are_flags(write_file):
    app = App(result_action="return_value")

    @app.default
    def open_table(*, reading: ReadOptions = DEFAULT_READ_OPTIONS):
        return FileTable.open(write_file("plan,n\nBasic,1\nPlus,1\nTotal,7\n"), ["n"], **asdict(reading))

    with raises_input_error("totals_check"):
        app([])
    assert read_numbers(app(["--no-totals-check", "--encoding", "cp1252"]), "n") == [1, 1, 7]


@pytest.mark.parametrize(
    ("condition", "expected_ids"),
    [
        ("date<=2024-03-31", [1, 2]),
        ("date<=2024-03-31 00:00", [1]),
        ("date>2024-03", [3]),
        ("date>=2024-03-31T09:00", [2, 3]),
        ("pay>1500", [2]),
        ("pay<1500", [1, 3]),
        ("name=Lee, Ann", [1]),
        ('name="Lee, Ann",>50K', [1, 3]),
        ("name=>50K", [3]),
        ("age>40=yes", [2, 4]),
    ],
)
def test_dates_formatted_numbers_and_special_characters(condition, expected_ids, write_file):
    path = write_file(
        "id,date,pay,name,age>40\n"
        '1,2024-03-31,"$1,000.50","Lee, Ann",no\n'
        '2,2024-03-31 10:00,"$2,000",Bo,yes\n'
        "3,2024-04-01,$900,>50K,no\n"
        "4,,,Cy,yes\n"
    )
    conditions = [condition, f"{get_condition_columns([condition])[0]}!="]
    assert read_numbers(FileTable.open(path, ["id"]).filter_rows(conditions), "id") == expected_ids


def test_value_that_is_also_a_list_requires_quotes(write_file):
    table = FileTable.open(write_file("id;code\n1;1\n2;2\n3;1,2\n"), ["id"])
    with raises_input_error("where", "1,2"):
        table.filter_rows(["code=1,2"])
    assert read_numbers(table.filter_rows(['code="1,2"']), "id") == [3]


def test_absent_excluded_value_produces_a_warning(write_file):
    table = FileTable.open(write_file(ROWS), ["id"])
    [warning] = table.filter_rows(["site!=Suoth"]).warnings
    assert "'Suoth'" in warning
    assert table.warnings == table.filter_rows(["site!=South", "year!="]).warnings == []


@pytest.mark.parametrize(
    ("content", "conditions"),
    [("id,site\n", ["site=North", "id>3"]), ("id,site\n1,Test\n", ["site!=Test"])],
)
def test_header_only_or_fully_excluded_file_is_empty(content, conditions, write_file):
    table = FileTable.open(write_file(content), ["id"]).filter_rows(conditions)
    assert (table.height, read_numbers(table, "id")) == (0, [])


@pytest.mark.parametrize(
    "conditions",
    [["year>=2020"], ["year=2024"], ["date>=2020-01-01"], ["year=2024", "date>2020-01"], ["year>0", "year="]],
)
def test_blank_cells_require_an_explicit_condition(conditions, write_file):
    path = write_file("id,year,date\n1,2024,2024-01-01\n2,,\n3,NA,NA\n")
    column = get_condition_columns(conditions)[0]
    with raises_input_error("where", column, "2 rows", f"{column}!="):
        FileTable.open(path, ["id"]).filter_rows(conditions)


def test_blank_cells_of_typed_columns_are_ambiguous(tmp_path):
    pl.DataFrame({"year": [2024.0, None, float("nan")]}).write_parquet(path := tmp_path / "data.parquet")
    for condition in ("year>=2020", "year=2024"):
        with raises_input_error("where", "2 rows"):
            FileTable.open(path, ["year"]).filter_rows([condition])
        assert FileTable.open(path, ["year"]).filter_rows([condition, "year!="]).excluded_row_count == 2
