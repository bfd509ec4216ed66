import math

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from evenhand.privacy import GaussianNoise, LaplaceNoise, RandomizedResponse, Scheme, UniformNoise
from tests.assertions import raises_input_error


def format_column_table(name, epsilon):
    return f'[{name}]\nmechanism = "randomized_response"\nvalues = ["F", "M"]\nepsilon = {epsilon}\n'


@pytest.fixture
def load_scheme(tmp_path):
    def write_and_load(text):
        (tmp_path / "scheme.toml").write_text(text, encoding="utf-8-sig")
        return Scheme.load(tmp_path / "scheme.toml")

    return write_and_load


def test_file_defines_one_mechanism_per_column(load_scheme):
    scheme = load_scheme(
        "format = 1\n"
        + format_column_table("sex", 1)
        + '[age]\nmechanism = "laplace"\nvalues = { min = 18, max = 30, step = 6 }\nepsilon = 2\n'
        + '[kids]\nmechanism = "gaussian"\nvalues = [0, 1, 2]\nepsilon = 1\n'
        + '[pets]\nmechanism = "uniform"\nvalues = [0, 1]\nlow = -1\nhigh = 2\nweak_noise = true\n'
    )
    assert scheme == {
        "sex": RandomizedResponse(["F", "M"], 1),
        "age": LaplaceNoise([18, 24, 30], 2),
        "kids": GaussianNoise([0, 1, 2], epsilon=1),
        "pets": UniformNoise([0, 1], low=-1, high=2),
    }
    assert scheme.epsilon == math.inf
    assert scheme.select_columns(["Sex_randomized", "age"]).epsilon == 3


@pytest.mark.parametrize(
    "text",
    [
        format_column_table("a", 5.01),
        format_column_table("a", 4) + format_column_table("b", 4) + format_column_table("c", 2.1),
        '[a]\nmechanism = "uniform"\nvalues = [0, 1]\nlow = -9\nhigh = 9\n',
        '[a]\nmechanism = "gaussian"\nvalues = [0, 1]\nepsilon = 1\ndelta = 0.5\n',
    ],
)
def test_weak_noise_requires_opt_in(load_scheme, text):
    for rejected_text in (text, "weak_noise = false\n" + text, 'weak_noise = "false"\n' + text):
        with raises_input_error("weak_noise"):
            load_scheme(rejected_text)
    assert "a" in load_scheme("weak_noise = true\n" + text)


def test_maximum_epsilons_are_accepted(load_scheme):
    assert load_scheme(format_column_table("a", 5) + format_column_table("b", 5)).epsilon == 10


def test_weak_noise_applies_per_column(load_scheme):
    with raises_input_error("weak_noise", "[a]", "epsilon 6"):
        load_scheme(format_column_table("a", 6) + format_column_table("b", 6) + "weak_noise = true\n")


@pytest.mark.parametrize(
    ("text", "parameter", "expected_text"),
    [
        ("", "scheme", "scheme.toml"),
        ("[sex", "scheme", "TOML"),
        ("format = 2\n" + format_column_table("sex", 1), "scheme", "format 2"),
        ("epsilon = 1\n" + format_column_table("sex", 1), "epsilon", "'epsilon'"),
        (format_column_table("sex", 1).replace("epsilon", "eps"), "eps", "[sex]"),
        (format_column_table("sex", 1).replace("epsilon = 1", ""), "epsilon", "[sex]"),
        (format_column_table("sex", 1).replace("randomized_response", "rr"), "mechanism", "'rr'"),
        (format_column_table("sex", 1).replace('["F", "M"]', '"FM"'), "values", "[sex]"),
        (format_column_table("sex", 1).replace('["F", "M"]', "{ min = 0, max = 1e18 }"), "values", "2,000"),
        (format_column_table("sex", 1).replace('"M"', '"f "'), None, "[sex]"),
        (format_column_table("sex", 1) + format_column_table("Sex", 1), None, "letter case"),
        (format_column_table("sex_randomized", 1), None, "_randomized"),
    ],
)
def test_invalid_file_is_rejected(load_scheme, text, parameter, expected_text):
    with raises_input_error(parameter, expected_text):
        load_scheme(text)


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_randomized_frame_contains_only_reports(frame):
    scheme = Scheme({"sex": RandomizedResponse(["F", "M"], 40), "age": RandomizedResponse([1, 2], 40)})
    true_values = frame({"name": ["x", "y"], "age": [2, 1], "sex": ["F", "M"]})
    reports = scheme.randomize(true_values)
    assert type(reports) is type(true_values)
    assert pl.DataFrame(reports).to_dict(as_series=False) == {
        "sex_randomized": ["F", "M"],
        "age_randomized": [2, 1],
    }
    assert scheme.encode_reports(reports)["age"].tolist() == [1, 0]
    assert scheme.randomize([["M", 2]]).tolist() == [["M", 2]]
    with raises_input_error("records", "'sex'"):
        scheme.randomize(reports)
