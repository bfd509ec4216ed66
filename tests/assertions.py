"""Assertions that the tests of several packages share."""

import re
from contextlib import contextmanager

import pytest

from evenhand.errors import InputError
from evenhand.report.renderers.html import render_html


@contextmanager
def raises_input_error(parameter=None, *values):
    """Expect an `InputError` that names `parameter` and whose message contains each of `values`."""
    with pytest.raises(InputError) as exception_info:
        yield exception_info
    error = exception_info.value
    assert parameter is None or parameter in error.parameters, (
        f"{parameter} is not in {error.parameters}: {error}"
    )
    for value in values:
        assert str(value) in str(error)


def assert_consistent_document(document):
    """Check that findings and charts quote only numbers from tables, in the readers' language."""
    tables = [*document.tables, *document.data_tables]
    table_values = {
        (item.value, item.low, item.high) for table in document.tables for item in table.quantities
    }
    for table in tables:
        assert all(len(row) == len(table.headers) for row in table.rows), table.title
    for finding in document.all_findings:
        assert not any(quantity.is_suppressed for quantity in finding.quantities), str(finding)
    for block in [*document.all_findings, *document.charts]:
        for quantity in block.quantities:
            assert (quantity.value, quantity.low, quantity.high) in table_values, (quantity, block)
    body = render_html(document, {}, "").partition("<body>")[2]
    assert not re.findall(r"\b[a-z]+(?:_[a-z]+)+=| --[a-z]{2,}|Template\(", re.sub(r"<[^>]*>", " ", body))
