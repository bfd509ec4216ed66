"""Helpers that read a policy's report."""

import html
import re

import evenhand as eh
from evenhand.messages import format_text
from evenhand.policy.reporting.report import PolicyReport
from tests.assertions import assert_consistent_document


def build_document(policy):
    """Return the policy's document, after checking that its findings and charts agree with its tables."""
    document = PolicyReport(policy).build_document()
    assert_consistent_document(document)
    return document


def find_table(document, title):
    return next(table for table in document.tables if format_text(table.title).startswith(title))


def read_page(policy, **options):
    """Return the text of the policy's page, with a bar after each table cell."""
    body = eh.policy_report(policy, **options).partition("<body>")[2]
    body = re.sub(r"</(t[dh]|dt)>", " | ", body)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", body)).split())
