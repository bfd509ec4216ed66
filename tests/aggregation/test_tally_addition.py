"""Addition and storage of tallies with person ids, missing outcomes, bands and merges."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evenhand as eh
from evenhand import Tally
from tests.assertions import raises_input_error

RELEASE_DIRECTORY = Path(__file__).parents[1] / "released" / "0.1.0"


def get_group_sizes(tally):
    (attribute,) = eh.audit(tally).to_dict()["attributes"].values()
    return [(group, row["n"]) for group, row in attribute["groups"].items()], attribute["unknown"]


def make_tally(values, **arguments):
    return Tally.of_decisions(np.arange(len(values)) % 2, sensitive_features={"g": values}, **arguments)


def load_edited_tally(source, edit, directory):
    stored = json.loads(source.read_text())
    edit(stored)
    (directory / "edited.json").write_text(json.dumps(stored))
    return Tally.load(directory / "edited.json")


def test_batches_with_ids_add_with_or_without_outcomes(tmp_path):
    sex = {"sensitive_features": {"sex": ["F", "F", "M", "M"]}}
    labelled = Tally.of_decisions([1, 1, 0, 1], [1, 0, None, 1], person=[1, 1, 2, 3], **sex)
    unlabelled = Tally.of_decisions([0, 1, 1, 1], person=[4, 5, 6, 6], **sex)
    expected_tally = Tally.of_decisions(
        [1, 1, 0, 1, 0, 1, 1, 1],
        [1, 0, None, 1, None, None, None, None],
        person=[1, 1, 2, 3, 4, 5, 6, 6],
        sensitive_features={"sex": ["F", "F", "M", "M"] * 2},
    )
    unlabelled.save(tmp_path / "batch.json")
    (Tally.load(tmp_path / "batch.json") + labelled).save(tmp_path / "sum.json")
    total = Tally.load(tmp_path / "sum.json")
    audit = eh.audit(total).to_dict()
    assert (audit["rows"], audit["people"], total.unit) == (8, 6, "person in a batch")
    assert total.sums.count[..., 2].sum() == 5
    assert audit["attributes"] == eh.audit(expected_tally).to_dict()["attributes"]


def test_bands_and_nonresponse_add_across_batches(tmp_path):
    arguments = {"bands": {"g": [40, 62]}, "unknown": [999]}
    make_tally([70, 999], **arguments).save(tmp_path / "old.json")
    total = Tally.load(tmp_path / "old.json") + make_tally([50, 20], **arguments)
    assert get_group_sizes(total) == ([("under 40", 1), ("40 to under 62", 1), ("62 and over", 1)], 1)
    with raises_input_error("bands"):
        total + make_tally([50, 20], bands={"g": [40]})


def test_merged_groups_add_only_with_the_same_merge():
    merge = {"g": {"Other": ["B", "C"]}}
    first = make_tally(["A", "B"], merge=merge)
    assert get_group_sizes(first + make_tally(["A", "C"], merge=merge)) == ([("A", 2), ("Other", 2)], 0)
    with raises_input_error("merge", "'C'"):
        first + make_tally(["A", "C"])


def test_new_ordered_category_keeps_its_position():
    orders = ["low", "high"], ["low", "mid", "high"]
    total = sum(make_tally(pd.Categorical(order, order, ordered=True)) for order in orders)
    assert get_group_sizes(total) == ([("low", 2), ("mid", 1), ("high", 2)], 0)


@pytest.mark.parametrize(
    "old_names",
    [
        [1704067200000000000, 1706745600000000000],
        ["2024-01-01 00:00:00", "2024-02-01 00:00:00"],
        ["2024-01-01 01:00:00+01:00", "2024-02-01 01:00:00+01:00"],
    ],
)
def test_timestamp_groups_of_release_0_1_0_match_current_ones(old_names):
    old = make_tally(old_names)
    new = make_tally(np.array(["2024-02-01", "2024-03-01"], dtype="datetime64[ns]"))
    expected = ([("2024-01-01", 1), ("2024-02-01", 2), ("2024-03-01", 1)], 0)
    assert get_group_sizes(old + new) == get_group_sizes(new + old) == expected
    assert get_group_sizes(old + old) == ([(str(name), 2) for name in old_names], 0)


def test_format_1_tally_without_counts_is_rejected(tmp_path):
    with raises_input_error(None, "$.people"):
        load_edited_tally(
            RELEASE_DIRECTORY / "tally_decisions.json", lambda stored: stored.update(people=None), tmp_path
        )


@pytest.mark.parametrize(
    "edit",
    [
        lambda stored: stored["sums"].update(people=None),
        lambda stored: stored["sums"].update(count=[1, float("nan")]),
        lambda stored: stored.update(sums={}),
        lambda stored: stored.update(slots=[0, 0]),
        lambda stored: stored.update(outcomes=[None, None]),
    ],
)
def test_corrupt_tally_is_rejected(tmp_path, edit):
    make_tally(["A", "B"]).save(tmp_path / "tally.json")
    with raises_input_error(None, "edited.json"):
        load_edited_tally(tmp_path / "tally.json", edit, tmp_path)
