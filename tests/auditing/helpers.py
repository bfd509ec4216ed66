"""Functions that several modules of audit tests share."""

import json

import numpy as np

import evenhand as eh


def audit_counts(options=None, **groups):
    """Audit the attribute "g", whose groups are given as name=(selected, size)."""
    counts = [count for selected, size in groups.values() for count in (selected, size - selected)]
    features = {"g": np.repeat(list(groups), 2)}
    return eh.audit([1, 0] * len(groups), sensitive_features=features, counts=counts, **options or {})


def run_audit_command(cli, *arguments):
    """Run `evenhand audit`, which must succeed, and return its JSON."""
    exit_code, stdout, stderr = cli("audit", *arguments, "--format", "json")
    assert exit_code == 0, stderr
    return json.loads(stdout)


def get_table(report, name=None):
    """Return the JSON of the attribute `name`, by default the first."""
    tables = report.to_dict()["attributes"]
    return tables[name or next(iter(tables))]


def get_values(table, key):
    """Return each group's point estimate under `key`."""
    return {name: group[key]["value"] for name, group in table["groups"].items()}


def flatten_json(value, path=()):
    """Return the leaves of nested dictionaries and lists, by path."""
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flatten_json(item, (*path, name)).items()}
