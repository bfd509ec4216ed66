import csv
import gzip
import hashlib
import io
from contextlib import nullcontext

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from evenhand.errors import InputError
from evenhand.io import csv_reader
from evenhand.io.csv_validation import count_well_formed_rows
from evenhand.io.file_table import FileTable
from evenhand.io.value_normalization import normalize_value
from tests.assertions import raises_input_error
from tests.markers import mark_slow_except

CLEAN = "id,sex,score\n1,männlich,0.25\n2,weiblich,1234.5\n3,weiblich,\n"
ROWS = [("männlich", 0.25), ("weiblich", 1234.5), ("weiblich", None)]
GERMAN = "Mai;;\r\n;;\r\nID;Sex;Score\r\n1;männlich;0,25\r\n;;\r\n2;weiblich;1.234,5\r\n3;weiblich;NA\r\n"

VARIANTS = {
    "clean": CLEAN,
    "German Excel": GERMAN,
    "zlib header": CLEAN.replace("id", "x^2"),
    "gzip of zlib header": gzip.compress(CLEAN.replace("id", "x^2").encode(), mtime=0),
    "zlib header and blank row": CLEAN.replace("id", "x^2") + "\n,,\n",
    "Parquet magic number": CLEAN.replace("id", "PAR1_score"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "carriage returns": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", '\n\n , ,\n"","",""\n'),
    "separator line": "sep=|\n" + CLEAN.replace(",", "|"),
    "title with a lone quote": '"Scores, sex and 5 more\n' + CLEAN,
    "trailing separators": CLEAN.replace("5\n", "5,,\n"),
    "unnamed last columns": CLEAN.replace("score", "score,,"),
    "header again": CLEAN.replace("2,w", "id,sex,score\n2,w"),
    "header again in capitals": CLEAN.replace("2,w", "ID, Sex ,SCORE\n2,w"),
    "header again with its mark": CLEAN.replace("2,w", '\ufeff"id","sex","score"\n2,w'),
    "title as wide as the table": "Scores, by sex, May\n" + CLEAN,
    "inch marks": CLEAN.replace("1,m", '1",m').replace("3,w", '3",w'),
    "newline in a cell": CLEAN.replace("2,w", '"2\n,""x""",w'),
    "an encoding named in a cell": CLEAN.replace("1,m", "charset=windows-1252,m"),
    "a stray zero byte": CLEAN.replace("1,m", "1\0,m"),
    "padded header": CLEAN.replace("id,sex,score", 'id, "SEX", Score '),
}


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as excel_file:
        for name, rows in sheets.items():
            sheet = excel_file.add_worksheet(name)
            for index, row in enumerate(rows):
                sheet.write_row(index, 1, row)
    return path


@pytest.mark.parametrize("variant", VARIANTS)
def test_csv_variants_give_the_same_rows(variant, write_file, read_rows):
    assert read_rows(write_file(VARIANTS[variant])) == ROWS


def test_sheet_with_requested_columns_is_read(tmp_path, read_rows):
    rows = [
        ["Title"],
        [],
        ["Sex", "Score"],
        ROWS[0],
        [],
        *ROWS[1:],
        [1, 0.1234567890123456],
        ["007", "$0.05"],
    ]
    path = write_workbook(tmp_path / "book.xlsx", Notes=[["read me"]], Empty=[], Data=rows)
    assert read_rows(path) == [*ROWS, ("1", 0.1234567890123456), ("007", 0.05)]


def test_invalid_workbook_cell_reports_its_row(tmp_path, read_rows):
    path = write_workbook(
        tmp_path / "book.xlsx", Data=[[], ["sex", "score"], *[["F", 1]] * 1500, ["F", "high"]]
    )
    with raises_input_error(None, "sheet 'Data', row 1503, column 'score': 'high'"):
        read_rows(path)


def test_two_sheets_with_the_same_columns_are_rejected(tmp_path, read_rows):
    may, june = [["sex", "score"], ["F", 1]], [["Score", "note", "SEX"], [2, "", "M"]]
    with raises_input_error(None, "'May'", "'June'"):
        read_rows(write_workbook(tmp_path / "book.xlsx", May=may, June=june))


def write_modified_sheet(path, modify_sheets):
    with xlsxwriter.Workbook(path) as excel_file:
        excel_file.add_worksheet("Notes")
        sheet = excel_file.add_worksheet("Data")
        sheet.merge_range("AA1:AC1", "Title")
        for line, row in enumerate([["id", "sex", "score"], [1, "F", 1], [2, None, 2], [3, None, 3]], 2):
            sheet.write_row(f"AA{line}", row)
        modify_sheets(sheet)
    return path


def test_merged_cell_fills_each_row(tmp_path, read_rows):
    path = write_modified_sheet(tmp_path / "book.xlsx", lambda sheet: sheet.merge_range("AB3:AB4", "F"))
    assert read_rows(path) == [("F", 1), ("F", 2), (None, 3)]
    with raises_input_error(None, "row 4:"):
        read_rows(path, numbers=[])


def test_workbook_error_cells_are_read_as_text(tmp_path, read_rows):
    def write_error_cell(error):
        return write_modified_sheet(
            tmp_path / "book.xlsx", lambda sheet: sheet.write_formula("AC4", "=A1", None, error)
        )

    assert read_rows(write_error_cell("#N/A"))[1] == (None, None)
    for error in ("#DIV/0!", "#REF!"):
        with raises_input_error(None, f"row 4, column 'score': '{error}'"):
            read_rows(write_error_cell(error))


@pytest.fixture(params=["csv", "xlsx"])
def write_rows(request, write_file, tmp_path):
    """Write slash-separated rows as CSV or as a workbook."""

    def write_text_rows(text):
        if request.param == "csv":
            return write_file(text.replace("/", "\n") + "\n")
        return write_workbook(tmp_path / "book.xlsx", Data=[row.split(",") for row in text.split("/")])

    return write_text_rows


@pytest.mark.parametrize(
    ("text", "requested", "expected_texts"),
    [
        ("Veteran,Hired/Civilian,Rejected/Veteran,Hired", "hired", [" 3: ", "header"]),
        ("Smoker/Non-smoker/smoker ", "smoker", [" 3: ", "header"]),
        ("Пол/муж/пол", "пол", [" 3: ", "header"]),
        (
            "id,smoking/1,Non-smoker/2,Smoker/3,Smoker",
            "smoker",
            [" 3 ", "'smoking'?"],
        ),
        ("name,habit/Ann,Smoker/Bo,Never/Cy,Smoker", "smoker", [" 2 "]),
        ("habit/Never/Former/Smoker", "smoker", [" 4 "]),
        ("1,Smoker/2,Never/3,Smoker", "smoker", [" 1 "]),
        ("dept,sex,n/A,F,1/A,M,2/B,F,3/B,M,*/Total,F,4/Total,M,7", "n", [" 6: 'Total'"]),
        ("dept,sex,n/Total,F,4/Total,M,7/A,F,1/A,M,2/B,F,3/B,M,5", "n", [" 2: 'Total'"]),
        ("dept,sex,n/A,F,1/A,M,2/A,All,3/B,F,3/B,M,5/B,All,8", "n", [" 4: 'All'"]),
        ("name,sex,n/Ann,F,1/Bo,M,0/Cy,F,1/Total applicants,,3", "n", [" 5: 'Total applicants'"]),
        ("name,n/Ann,1/Bo,0/Cy,1/Average hired,0.667", "n", [" 5: 'Average hired'"]),
        ("name,n/Ann,0.2/Bo,0.3/Total score,0.5", "n", [" 4: 'Total score'"]),
        ("id,n/1,1/2,3/Average,2", "n", [" 4: 'Average'"]),
        ("id,n/1,1/2,3/Total (2),4/Mean:,2", "n", [" 4: 'Total (2)'"]),
    ],
)
def test_ambiguous_row_is_rejected(text, requested, expected_texts, write_rows):
    with raises_input_error(None, *expected_texts):
        FileTable.open(write_rows(text), [requested])


@pytest.mark.parametrize(
    ("text", "scores"),
    [
        ("sex,score/F,1/SEX, Score/M,2", [1, 2]),
        ("Exported,May/sex,score/F,1/M,2", [1, 2]),
        ("Veteran,score/Veteran,1/Civilian,2", [1, 2]),
        ("rating,score/Average,1/Good,2/Poor,3/Average,4", [1, 2, 3, 4]),
        ("job,sex,score/Clerk,F,1/Nurse,M,0/Total Rewards Manager,F,1", [1, 0, 1]),
        ("job,score/Clerk,0.2/Nurse,0.9/Average Adjuster,0.7", [0.2, 0.9, 0.7]),
        ("loss,score/Total,1/Partial,0/Partial,1/Partial,0", [1, 0, 1, 0]),
    ],
)
def test_data_rows_resembling_header_or_total_are_kept(text, scores, write_rows, read_rows):
    assert read_rows(write_rows(text), texts=[]) == [(score,) for score in scores]


def test_dollar_amount_implies_thousands_separator(write_file, read_rows):
    assert read_rows(write_file('sex,score\nF,"$30,000"\n')) == [("F", 30_000)]


def test_parquet_types_are_preserved(tmp_path):
    frame = pl.DataFrame({"sex": [1, 2], "a": pl.Series([0.5, float("nan")], dtype=pl.Float32), "b": [1, 2]})
    frame.with_columns(c=pl.Series(["5%", "NA"])).write_parquet(tmp_path / "data[1].parquet")
    table = FileTable.open(tmp_path / "data[1].parquet", ["SEX"])
    actual = table.run_query(pl.LazyFrame.collect, numbers=["a", "b", "c"], texts=["SEX"])
    assert actual.dtypes == [pl.Float32, pl.Float64, pl.Float64, pl.Int64]
    assert actual.rows() == [(0.5, 1, 0.05, 1), (None, 2, None, 2)]


def test_parquet_directory_or_glob_is_one_table(tmp_path, read_rows):
    for sex, score in [("F", "1"), ("M", "x")]:
        (tmp_path / f"sex={sex}").mkdir()
        pl.DataFrame({"score": [score], "n": [2]}).write_parquet(tmp_path / f"sex={sex}" / "part.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert (
        read_rows(tmp_path, numbers=["n"])
        == read_rows(tmp_path / "*/*.parquet", numbers=["n"])
        == [("F", 2), ("M", 2)]
    )
    with pytest.raises(InputError, match=r"sex=M/part\.parquet, row 1, column 'score'"):
        read_rows(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize(
    "name", mark_slow_except(["é", "Māori", "£", "Größe €", "中", "Ã la", "x\xa0", "≥50"], "é", "Ã la")
)
def test_late_non_ascii_character_is_decoded(name, encoding, write_file, read_rows):
    name = name.encode(encoding, "replace").decode(encoding)
    path = write_file(("sex,score\n" + "F,1\n" * 200_000 + f"{name},2\n").encode(encoding))
    assert read_rows(path, encoding=encoding)[-1] == (name, 2)


def test_explicit_encoding_is_used_and_validated(write_file, read_rows):
    path = write_file("sex,score\nF,1\nЖ,1\n".encode("cp1251"))
    assert read_rows(path, encoding="cp1251") == [("F", 1), ("Ж", 1)]
    with raises_input_error("encoding", "line 3:"):
        read_rows(path, encoding="utf-8")
    with raises_input_error("encoding", "'klingon'"):
        read_rows(path, encoding="klingon")


@pytest.mark.parametrize(
    ("content", "expected_texts"),
    [
        ("sex,score,x\nF,1,a\n\nLee, Ann,1,a\n", ["line 4:", " 3 ", " 4"]),
        ("sex,score,x\nF,1,a\nM,0.", ["line 3:", " 3 ", " 2"]),
        ("sex,score,x\nF,1\nM,1,a,b\n", ["line 2:", " 3 ", " 2"]),
        ('sex,score,x\nF,1,"a\nM,1,b\n', ["line 2:", "quot"]),
        ('T\nsex,score\n"a\nb",1\n\nM,high\n', ["line 6, column 'score': 'high'"]),
        ("sex,score\nF,1\nM,2\nTotal,3\n\n", ["line 4: 'Total'"]),
        ("Title\ngender,scores,sex\n", ["'score'", "'scores'?", "'gender'"]),
        ("sex,score,score\nF,1,1\nM,1,2\n", ["line 3:", "2 and 3", "'score'"]),
        ('sex,score,x\nF,1,"a\nM,1,"b"\nF,1,c"\n', ["line 2:", "quot"]),
        ('sex,score,x\n"F,",1,\nM,1\n', ["line 3:", " 3 ", " 2"]),
        ("sex,score,x\nF,1,a\nF,1,\0\0\0b\n", ["line 3 ", "null"]),
        (b"sex,score\n\xc3\xa4,1\n\xe4,1\n", ["line 3:", "utf-8"]),
        ("\n\n", ["data.csv", "empty"]),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], ["data.csv", "corrupt"]),
        (b"PAR1\x15\x04 and no more", ["data.csv", "corrupt"]),
        (b"PK\x03\x04 and no more", ["data.csv", "workbook"]),
        (CLEAN.encode("utf-16")[:-1], ["encoding='utf-16'"]),
        ("sex,score\n".encode("utf-16-le"), ["encoding='utf-16-le'"]),
        (bytes(range(256)), ["data.csv", "text"]),
    ],
)
def test_malformed_file_error_has_location_and_cause(content, expected_texts, write_file, read_rows):
    with raises_input_error(None, *expected_texts):
        read_rows(write_file(content))


def test_missing_file_or_empty_directory_is_rejected(tmp_path, read_rows):
    with raises_input_error(None, "absent.csv"):
        read_rows(tmp_path / "absent.csv")
    with raises_input_error(None, tmp_path, "Parquet"):
        read_rows(tmp_path)


def test_repeated_total_is_an_ordinary_value(write_file, read_rows):
    assert read_rows(write_file("sex,score\nTotal,1\nTotal,2\n")) == [("Total", 1), ("Total", 2)]


def test_header_only_file_has_no_rows(write_file, read_rows):
    assert read_rows(write_file("sex,score\n")) == []


def test_columns_resolve_by_case_and_alternatives(write_file):
    table = FileTable.open(write_file("Sex,^a$,*,n,n\nF,1,2,3,3\n"), [("sex_randomized", "sex"), "n"])
    assert table.resolve_column_name(("sex_randomized", "sex")) == "Sex"
    [(all_columns, requested)] = table.iter_batches(numbers=["*", "^a$"])
    assert all_columns.columns == ["Sex", "^a$", "*", "n", "n_2"]
    assert (all_columns.rows(), requested.rows()) == ([("F", "1", "2", "3", "3")], [(2, 1)])


def test_checksum_covers_original_bytes(write_file):
    assert (
        FileTable.open(write_file(VARIANTS["gzip"]), ["sex"]).compute_checksum()
        == hashlib.sha256(VARIANTS["gzip"]).hexdigest()
    )


def test_well_formed_file_is_scanned_in_place(write_file):
    path = write_file('"id","sex"\r\n1,"a, ""b""\nc"\r\n,F\r\n')
    assert path.name in FileTable.open(path, ["sex"]).run_query(pl.LazyFrame.explain, texts=["sex"])


CELLS = st.text('ab ,"\n', max_size=30)


@pytest.mark.slow
@given(st.lists(st.tuples(CELLS, CELLS, CELLS), max_size=20), st.integers(1, 200))
def test_cells_are_independent_of_block_size(tmp_path_factory, rows, block_size):
    path = tmp_path_factory.mktemp("blocks") / "data.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("x", "y", "z"), *rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_reader, "BLOCK_SIZE", block_size)
        actual = pl.concat(all_columns for all_columns, _ in FileTable.open(path, ["x"]).iter_batches())
    assert actual.fill_null("").rows() == [row for row in rows if "".join(row).strip()]


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=9), st.integers(0, 999), st.sampled_from(',"\n')
)
def test_well_formed_block_has_no_ragged_row(rows, position, extra_character):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(("a", *row) for row in rows)
    text = out.getvalue()
    assert count_well_formed_rows(text.encode(), ",", ["x", "y", "z"]) in (len(rows), None)
    text = text[: position % len(text)] + extra_character + text[position % len(text) :]
    if (count := count_well_formed_rows(text.encode(), ",", ["x", "y", "z"])) is not None:
        assert [len(row) for row in csv.reader(io.StringIO(text), strict=True)] == [3] * count


@given(st.text('a,"\n\r ', max_size=14), st.integers(1, 3))
@settings(max_examples=400)
def test_well_formed_block_matches_strict_parser(text, width):
    names = ["x", "y", "z"][:width]
    text = "a," * (width - 1) + text + "\n"
    if count_well_formed_rows(text.encode(), ",", names) is not None and "\r" not in text.replace("\r\n", ""):
        actual = pl.read_csv((",".join(names) + "\n" + text).encode(), infer_schema=False).fill_null("")
        assert list(map(list, actual.rows())) == list(csv.reader(io.StringIO(text, newline=""), strict=True))


def test_spellings_normalize_to_one_value():
    assert {normalize_value(v) for v in ["Female", "female ", "FEMALE", "\xa0Female."]} == {"female"}
    assert {normalize_value(v) for v in ["1", "1.0", " 1,0", 1, 1.0]} == {1}
    assert {normalize_value(v) for v in ["", " ", "NA", "n/a", "?", "NaN", float("nan"), None]} == {None}
    assert normalize_value("None") == "none"
    assert normalize_value("9007199254740993") != normalize_value("9007199254740992")


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (GERMAN.encode("cp1252"), "cp1252"),
        (gzip.compress(GERMAN.encode("cp1252"), mtime=0), "cp1252"),
        (CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"), "utf-16"),
    ],
)
def test_other_encodings_require_the_parameter(content, encoding, write_file, read_rows):
    path = write_file(content)
    with raises_input_error("encoding", encoding):
        read_rows(path)
    assert read_rows(path, encoding=encoding) == ROWS


def test_missing_column_error_lists_the_columns(write_file):
    names = [f"feature_{index}" for index in range(60)]
    with raises_input_error(None, "'sex'", *map(repr, names)):
        FileTable.open(write_file(",".join(names) + "\n"), ["sex"])


@pytest.mark.parametrize("units", [",years,USD", ",-,", "(m/f),[years],-", "-,,$"])
def test_units_row_is_rejected(units, write_rows):
    path = write_rows(f"sex,age,pay/{units.replace('/', ' or ')}/F,30,100/M,40,200")
    with raises_input_error("totals_check", " 2: "):
        FileTable.open(path, ["sex"])
    assert FileTable.open(path, ["sex"], totals_check=False).height == 3


@pytest.mark.parametrize("first_row", ["F,unknown,", ",30,", "NA,NA,NA", "-,,", "(blank),30,100"])
def test_incomplete_first_row_is_not_a_units_row(first_row, write_rows):
    path = write_rows(f"sex,age,pay/{first_row}/F,30,100/-,40,200")
    assert FileTable.open(path, ["sex"]).height == 3


@pytest.mark.parametrize(
    ("leading_rows", "line"),
    [
        ("text,m or f,years,y or n", 2),
        (",m or f,,y or n", 2),
        ("Your name,Your sex,Your age,Result/text,text,years,text", 2),
        ("Name,F,,/,text,years,", 3),
        ("Ann,X,declined,yes", None),
        ("Ann,X,30,withdrawn", None),
        ("Ann,X,,", None),
    ],
)
def test_units_in_text_columns_differ_from_rare_answers(leading_rows, line, write_rows):
    rows = "/".join(
        f"N{index},{'FM'[index % 2]},{30 + index},{'yes' if index % 3 else 'no'}" for index in range(30)
    )
    with raises_input_error("totals_check", f" {line}: ") if line else nullcontext():
        FileTable.open(write_rows(f"name,sex,age,hired/{leading_rows}/{rows}"), ["sex"])


@pytest.mark.parametrize(("suffix", "location"), [("csv", "line 4:"), ("parquet", "row 3:")])
def test_subtotals_are_rejected_in_long_files(suffix, location, tmp_path):
    counts = pl.DataFrame({"sex": ["F", "M", "All"] * 34_000, "n": [2, 3, 5] * 34_000})
    getattr(counts, f"write_{suffix}")(path := tmp_path / f"counts.{suffix}")
    with raises_input_error("totals_check", location, "'All'"):
        FileTable.open(path, ["sex", "n"])
    getattr(counts.with_columns(n=4), f"write_{suffix}")(path)
    assert FileTable.open(path, ["sex", "n"]).height == counts.height


@pytest.mark.parametrize("command", ["audit", "reconstruct", "classify"])
def test_commands_reject_units_row(command, cli, write_file, tmp_path):
    path = write_file("sex,age,hired\n,years,\n" + "F,30,1\nM,40,0\n" * 10)
    scheme = write_file(
        '[sex]\nmechanism = "randomized_response"\nvalues = ["F", "M"]\nepsilon = 1\n', "scheme.toml"
    )
    rules = write_file(
        '[[class]]\nname = "a"\nwhen = { sex = "F" }\n[[class]]\nname = "b"\nwhen = { sex = "M" }\n', "r.toml"
    )
    flags = {
        "audit": ["--group", "sex", "--decision", "hired"],
        "reconstruct": ["--scheme", scheme],
        "classify": ["--scheme", scheme, "--rules", rules, "-o", tmp_path / "out.csv"],
    }[command]
    code, output, error = cli(command, path, *flags)
    assert (code, output) == (2, "")
    assert "line 2" in error and "--no-totals-check" in error
    assert cli(command, path, *flags, "--no-totals-check")[0] == 0
