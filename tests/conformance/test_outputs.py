"""Outputs are whole or absent, and do not depend on the result of a suppressed individual."""

import re

import fastexcel
import numpy as np
import polars as pl
import pytest

from tests.conformance.analyses import ANALYSES, FITS, get_name, make_rows, make_table

CHECKSUM = re.compile(r"\b[0-9a-f]{64}\b")


def read_report(path):
    """Return the report's content without the checksums of its input and rule."""
    if path.suffix == ".html":
        return CHECKSUM.sub("", path.read_text()).splitlines()
    workbook = fastexcel.read_excel(path)
    sheets = (workbook.load_sheet(name, header_row=None, dtypes="string") for name in workbook.sheet_names)
    return [CHECKSUM.sub("", str(row)) for sheet in sheets for row in sheet.to_polars().rows()]


def write_reports_with_either_result(analysis, cli, report_path, *flags):
    """Return the reports for a low and for a high score of the only person of sex X."""
    reports, input_path = [], report_path.with_name("rows.csv")
    for score in (0.1, 0.9):
        pl.concat([make_table().head(2000), make_rows(["X"], np.array([score]), 1)]).write_csv(input_path)
        exit_code, _, message = analysis.run_command(cli, input_path, *flags, "--report", report_path)
        assert exit_code in (0, 1), message
        reports.append(read_report(report_path))
    return reports


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".html", ".xlsx"])
@pytest.mark.parametrize("analysis", ANALYSES, ids=get_name)
def test_a_report_does_not_depend_on_a_suppressed_result(analysis, suffix, cli, tmp_path):
    first, second = write_reports_with_either_result(analysis, cli, tmp_path / f"report{suffix}")
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("analysis", [item for item in ANALYSES if item not in FITS], ids=get_name)
def test_another_attribute_does_not_depend_on_a_suppressed_result(analysis, cli, tmp_path):
    """A fit is omitted, because its certificate for the other attribute must cover that person."""
    first, second = write_reports_with_either_result(
        analysis, cli, tmp_path / "report.html", "--group", "region"
    )
    assert first == second


@pytest.mark.parametrize("analysis", ANALYSES, ids=get_name)
def test_a_command_that_fails_writes_nothing(analysis, cli, tmp_path):
    make_table().write_csv(path := tmp_path / "rows.csv")
    assert analysis.run_command(cli, path, "--report", tmp_path / "absent" / "report.html")[0] == 2
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("analysis", ANALYSES, ids=get_name)
def test_a_page_has_its_date_version_checksum_and_no_python_syntax(analysis, cli, tmp_path):
    make_table().write_csv(path := tmp_path / "rows.csv")
    analysis.run_command(cli, path, "--report", tmp_path / "report.html")
    body = (tmp_path / "report.html").read_text().partition("<body>")[2]
    text = re.sub(r"<pre>.*?</pre>|<[^>]*>", " ", body, flags=re.DOTALL)
    assert re.search(rf"Date: \d{{4}}-.*Version: evenhand .*Input checksum: {CHECKSUM.pattern}", text)
    assert not re.findall(r"\w+_\w+=| --[a-z]+", text)
