from zipfile import ZipFile

import polars as pl
import pytest
import xlsxwriter

import evenhand as eh
from evenhand.io.file_table import FileTable
from tests.assertions import raises_input_error


@pytest.fixture
def write_workbook(tmp_path):
    """Write a three-row workbook, modified by `modify_sheets` and then by `replacements` in its XML."""

    def write_modified_workbook(modify_sheets, replacements=()):
        path = tmp_path / "book.xlsx"
        with xlsxwriter.Workbook(path) as workbook:
            data, notes = workbook.add_worksheet("Data"), workbook.add_worksheet("Notes")
            for line, row in enumerate([["sex", "score", "extra"], ["F", 1], ["M", 2], ["F", 3]], 1):
                data.write_row(f"B{line}", row)
            modify_sheets(data, notes)
        with ZipFile(path) as archive:
            parts = {name: archive.read(name).decode() for name in archive.namelist()}
        for old, new in replacements:
            assert any(old in part for part in parts.values())
            parts = {name: part.replace(old, new) for name, part in parts.items()}
        with ZipFile(path, "w") as archive:
            for name, part in parts.items():
                archive.writestr(name, part)
        return path

    return write_modified_workbook


ZERO_RESULT = "</f><v>0</v>"
CALCULATED = (' fullCalcOnLoad="1"', "")


@pytest.mark.parametrize(
    "replacements",
    [[], [(ZERO_RESULT, "</f><v></v>")], [(ZERO_RESULT, "</f><v />")], [(ZERO_RESULT, "</f>"), CALCULATED]],
)
def test_uncalculated_formula_is_rejected(replacements, write_workbook, read_rows):
    path = write_workbook(lambda data, _: data.write_formula("C3", "=1+1"), replacements)
    with raises_input_error(None, "row 3, column 'score'", "formula"):
        read_rows(path)


def test_uncalculated_array_formula_invalidates_each_column(write_workbook, read_rows):
    with raises_input_error(None, "column 'score'", "formula"):
        read_rows(write_workbook(lambda data, _: data.write_array_formula("B3:C3", "{=B2:C2}")), texts=[])


def test_calculated_zero_is_accepted(write_workbook, read_rows):
    assert read_rows(write_workbook(lambda data, _: data.write_formula("C3", "=1-1"), [CALCULATED]))[1] == (
        "M",
        0,
    )


def test_uncalculated_formula_matters_only_when_read(write_workbook):
    table = FileTable.open(
        write_workbook(lambda data, notes: [s.write("D3", "=1+1") for s in (data, notes)]), ["score"]
    )
    assert table.run_query(lambda frame: frame.sum().collect().item(), numbers=["score"]) == 6
    with raises_input_error(None, "column 'extra'", "formula"):
        next(table.iter_batches())


def test_newer_error_cell_is_text_on_any_sheet(write_workbook, read_rows):
    def write_spill_errors(data, notes):
        notes.write_formula("A1", "=B1:B9", None, "#REF!")
        data.write_formula("B3", "=F1:F9", None, "#REF!")

    assert read_rows(write_workbook(write_spill_errors, [("#REF!", "#SPILL!")])) == [
        ("F", 1),
        ("#SPILL!", 2),
        ("F", 3),
    ]


def test_hidden_rows_are_read_with_a_warning(write_workbook):
    def hide_rows(data, notes):
        for sheet, row in [(data, 1), (data, 3), (data, 9), (notes, 2)]:
            sheet.set_row(row, options={"hidden": True})

    table = FileTable.open(write_workbook(hide_rows), ["score"])
    [warning] = table.warnings
    assert table.height == 3
    assert " 2 hidden" in warning
    assert FileTable.open(write_workbook(lambda *_: None), ["score"]).warnings == []


def test_apply_preserves_times_and_durations(cli, tmp_path):
    cells = [
        (9.5 / 24, "hh:mm", "09:30"),
        (1.5, "[h]:mm", "36:00"),
        (1.5, 46, "36:00:00"),
        (0, 20, "00:00"),
        (13.5 / 24 + 15 / 86_400, "[$-409]h:mm AM/PM;@", "13:30:15"),
        (45_292.5, "yyyy-mm-dd hh:mm", "2024-01-01 12:00:00"),
        (45_292.5, "hh:mm", "2024-01-01 12:00:00"),
        (1.5, '0.0 "hours"', "1.5"),
        ("noon", "hh:mm", "noon"),
    ]
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["sex", "score", "shift"])
        for row_index, (value, number_format, _) in enumerate(cells, 1):
            sheet.write_row(row_index, 0, ["F", 0.5])
            sheet.write(row_index, 2, value, workbook.add_format({"num_format": number_format}))
    policy = eh.fit_policy(
        [0.4, 0.1, 0.9, 0.6], [1, 0, 1, 0], sensitive_features={"sex": list("FFMM")}, confidence=None
    )
    policy.save(tmp_path / "policy.json")
    assert cli("apply", tmp_path / "policy.json", tmp_path / "in.xlsx", "-o", tmp_path / "out.csv")[0] == 0
    output = pl.read_csv(tmp_path / "out.csv", infer_schema=False)
    assert output["shift"].to_list() == [expected for _, _, expected in cells]


def test_long_text_is_not_truncated(write_workbook, read_rows):
    text = "x" * 40_000
    path = write_workbook(lambda data, _: data.write("D2", "LONG"), [("LONG", text)])
    assert read_rows(path, texts=["extra"])[0] == (text, 1)


@pytest.mark.parametrize("is_hidden", [True, False])
def test_outlying_cell_on_another_sheet_is_not_loaded(is_hidden, write_workbook, read_rows):
    def write_outlying_cell(_, notes):
        notes.write("A1", "first")
        notes.write("XFD1048576", "last")
        if is_hidden:
            notes.hide()

    assert read_rows(write_workbook(write_outlying_cell)) == [("F", 1), ("M", 2), ("F", 3)]


@pytest.mark.parametrize("references", [["XFD1048576"], ["XFD300", "A1048576"]])
def test_outlying_cell_on_the_data_sheet_is_rejected(references, write_workbook, read_rows):
    path = write_workbook(lambda data, _: [data.write(reference, "x") for reference in references])
    with raises_input_error(None, "'Data'", *references):
        read_rows(path)
