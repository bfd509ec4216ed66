import json

import pytest

import evenhand as eh
from evenhand.io.file_table import FileTable
from tests.assertions import raises_input_error


def format_column(cells, separator):
    return f"sex{separator}score\n" + "".join(f'F{separator}"{cell}"\n' for cell in cells)


@pytest.mark.parametrize(
    ("cells", "separator", "values"),
    [
        (["1.234", "2"], ",", [1.234, 2]),
        (["1.234", "2"], "\t", [1.234, 2]),
        (["1.234", "0.5"], ";", [1.234, 0.5]),
        (["1.234", "0,5"], ";", [1234, 0.5]),
        (["1.234", "0,5"], ",", [1234, 0.5]),
        (["1,234", "0,5"], ";", [1.234, 0.5]),
        (["1,234", "0.5"], ",", [1234, 0.5]),
        (["1,234", "1,234,567"], ",", [1234, 1234567]),
        (["0,125", "1,5E-03"], ";", [0.125, 0.0015]),
        (["57%", "5.5 %", "0.2", "0"], ",", [0.57, 0.055, 0.2, 0]),
        (["$1,234.50", "(3)", "\u22122", "4-", "1 000", "1'000"], ",", [1234.5, -3, -2, -4, 1000, 1000]),
        (["1\xa0234,5 €"], ";", [1234.5]),
        ([" 1", "2"], ",", [1, 2]),
        (["1 ", "", " ", "NA", "n/A", "?", "nan"], ",", [1, *[None] * 6]),
    ],
)
def test_number_format_is_inferred_per_column(cells, separator, values, write_file, read_rows):
    assert [score for _, score in read_rows(write_file(format_column(cells, separator)))] == values


@pytest.mark.parametrize(
    ("cells", "separator", "expected_texts"),
    [
        (["5", "1,234"], ",", ["line 3,", "'1,234'", "thousands"]),
        (["557", "1.198"], ";", ["line 3,", "'1.198'", "thousands"]),
        (["0.5", "0,5"], ";", ["line 3,", "'0,5'", "'0.5'"]),
        (["85%", "85"], ",", ["line 3,", "'85'", "'85%'"]),
        (["1", "#DIV/0!"], ",", ["line 3,", "'#DIV/0!'"]),
        (["1,2,3"], ",", ["line 2,", "'1,2,3'"]),
        (["15.01.2024"], ";", ["line 2,", "'15.01.2024'"]),
        (["%"], ",", ["line 2,", "'%'"]),
    ],
)
def test_invalid_or_ambiguous_number_is_rejected(cells, separator, expected_texts, write_file, read_rows):
    with raises_input_error(None, "column 'score'", *expected_texts):
        read_rows(write_file(format_column(cells, separator)))


@pytest.mark.slow
def test_late_invalid_cell_reports_its_line(write_file, read_rows):
    path = write_file("sex,score\n" + "F,1\n" * 150_000 + "\n" + "F,1\n" * 150_000 + "F,0.7\nM,x\n")
    with raises_input_error(None, "line 300004, column 'score': 'x'"):
        read_rows(path)


def test_single_column_keeps_decimal_commas(write_file, read_rows):
    assert read_rows(write_file("score\n0,5\n1\n"), texts=()) == [(0.5,), (1,)]


@pytest.mark.parametrize("cells", [["$50000", "£50000", "¥5000000"], ["50 €", "60", "$70"]])
def test_mixed_currencies_are_rejected(cells, write_file, read_rows):
    path = write_file(format_column(cells, ","))
    with raises_input_error(None, "'score'", cells[0], "line 2", "currencies"):
        read_rows(path)
    with raises_input_error(None, "currencies"):
        FileTable.open(path, ["score"]).is_numeric_column("score")


@pytest.mark.parametrize("template", ['"${:,}.00"', "{} €", "({})"])
def test_formatted_factor_is_numeric(template, cli, write_file):
    def audit_pay(template):
        rows = [f"{'FM'[n % 2]},{n * n % 31 + n},{template.format(1000 + 50 * n)}\n" for n in range(60)]
        flags = "--group", "sex", "--amount", "pay", "--adjust", "sales", "--format", "json"
        path = write_file("sex,pay,sales\n" + "".join(rows))
        output = cli("audit", path, *flags, "--functional-form", "linear")[1]
        groups = json.loads(output)["attributes"]["sex"]["groups"].values()
        return sum(
            group["adjusted_difference"]["value"] for group in groups if group.get("adjusted_difference")
        )

    assert audit_pay(template) == pytest.approx(audit_pay("{}"))


def test_formatted_factor_in_python_is_numeric():
    sales = {"sales": [f"${1000 + n:,}" for n in range(60)]}
    report = eh.audit(range(60), kind="amount", sensitive_features=["F", "M"] * 30, adjust=sales)
    assert report.to_dict()["factors"]["sales"]["kind"] == "numeric"


def test_null_padding_does_not_create_a_group(cli, write_file):
    path = write_file("sex,hired\nFemale\0,1\nFemale,0\nFemale,1\nMale,1\n")
    output = cli("audit", path, "--group", "sex", "--decision", "hired", "--format", "json")[1]
    assert list(json.loads(output)["attributes"]["sex"]["groups"]) == ["Female", "Male"]
