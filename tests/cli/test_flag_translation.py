import pytest

from evenhand.cli.flag_translation import format_as_flag
from evenhand.messages import Parameter

FLAGS = [
    "--decision",
    "--score",
    "--amount",
    "--missing-value",
    "--missing-predictions",
    "--merge",
    "--indicators",
    "--confidence",
    "--totals-check",
    "--constraints",
    "--positive",
    "--max-gap",
    "--lottery",
    "--classes",
]


@pytest.mark.parametrize(
    ("parameter", "expected"),
    [
        (Parameter("pos_label"), "--positive"),
        (Parameter("y_pred"), "--score"),
        (Parameter("kind", "amount"), "--amount"),
        (Parameter("max_gap", 0.07), "--max-gap 0.07"),
        (Parameter("missing_predictions", "random"), "--missing-predictions random"),
        (Parameter("missing_values", {"score": [-1, 9999.0]}), "--missing-value score=-1,9999"),
        (Parameter("merge", {"race": {"Other": ["A b", "C,d"]}}), """--merge 'race:Other=A b,"C,d"'"""),
        (Parameter("pos_label", ["a", "b"]), "--positive a --positive b"),
        (Parameter("classes", ["low", "high"]), "--classes low,high"),
        (Parameter("constraints", "equalized_odds"), "--constraints equalized-odds"),
        (Parameter("indicators", {}), "--indicators none"),
        (Parameter("confidence", None), "--confidence none"),
        (Parameter("lottery", True), "--lottery"),
        (Parameter("totals_check", False), "--no-totals-check"),
        (Parameter("sample_weight"), "sample weight"),
    ],
)
def test_parameter_is_formatted_in_command_line_syntax(parameter, expected):
    assert format_as_flag(parameter, FLAGS, provided_flags=["--score"]) == expected
