"""Shortcuts for comparing the models of the `sample` fixture."""

import evenhand as eh


def run_comparison(rows, *models, groups=("a0",), **options):
    return eh.compare(["score", *models], "label", sensitive_features=list(groups), data=rows, **options)


def evaluate_candidate(rows, model="fairer", **options):
    return run_comparison(rows, model, **options).to_dict()["candidates"][model]


def compute_width(change):
    return change["change"]["high"] - change["change"]["low"]


def get_parity_gap(candidate):
    return candidate["attributes"]["a0"]["gaps"]["selection_rate"]
