"""Any rule as the blocks of a `Document`."""

import numpy as np

from evenhand.messages import Text, join_series, join_text
from evenhand.policy.procedure import AnyRule
from evenhand.policy.rules.cells import CellRule
from evenhand.policy.rules.offsets import OffsetRule
from evenhand.policy.rules.quantiles import QuantileRule, select_example_scores
from evenhand.policy.rules.scorecard import ScorecardRule
from evenhand.policy.rules.thresholds import ThresholdRule
from evenhand.policy.score import Score
from evenhand.report.charts import Axis, Point, Series, XYChart
from evenhand.report.document import Block, Cell, Paragraph, Table
from evenhand.report.quantities import Quantity, Unit

_DEFAULT_CELL_LABEL = "Any other group, or no group given"
_OFFSET_UNIT = Unit(digits=5, is_signed=True)
_MAX_PLOTTED_MAPS = 6


def build_rule_blocks(rule: AnyRule) -> list[Block]:
    """Describe `rule` as a table of thresholds, points, offsets or mapped scores."""
    match rule:
        case ThresholdRule():
            settings = [*rule.cells.values(), rule.default]
            rows = [[label, str(item)] for label, item in zip(_list_cell_labels(rule), settings, strict=True)]
            return [Table("Thresholds", ["Group", "Decision"], rows)]
        case ScorecardRule():
            return [Paragraph(rule.describe_threshold()), _build_points_table(rule)]
        case OffsetRule():
            return [_build_offset_table(rule)]
        case QuantileRule():
            return _build_score_map_blocks(rule)


def describe_score(score: Score) -> Text:
    """Return one sentence on how the rule's input score is computed."""
    names = join_series(score.members, len(score.members))
    if score.method == "ensemble":
        return t"The score is the number of votes for selection among {names}."
    if score.is_multiclass:
        return t"The class probabilities are the columns {names}, in that order."
    if list(score.members.values()) == [1]:
        return t'The score is read from the column "{names}".'
    terms = (t"{weight:.6g} x {name}" for name, weight in score.members.items())
    return t"The score is {join_text(terms, ' + ')}."


def _list_cell_labels[Setting](rule: CellRule[Setting]) -> list[Text]:
    labels = [join_text(rule.get_cell_labels(cell), ", ") for cell in rule.cells]
    return [*labels, _DEFAULT_CELL_LABEL]


def _build_points_table(rule: ScorecardRule) -> Table:
    levels_by_feature = rule.list_level_points()
    # Points are printed exactly, so that a reader can reproduce a decision from the table.
    decimals = [
        np.format_float_positional(points).partition(".")[2]
        for _, levels in levels_by_feature
        for _, points in levels
    ]
    unit = Unit(digits=max(map(len, decimals), default=0), is_signed=True)
    rows: list[list[Cell]] = [
        [name, level, Quantity(points, unit)]
        for name, levels in levels_by_feature
        for level, points in (levels if any(points for _, points in levels) else [("any", 0.0)])
    ]
    return Table("Scorecard points", ["Feature", "Value", "Points"], rows, label_column_count=2)


def _build_offset_table(rule: OffsetRule) -> Table:
    rows: list[list[Cell]] = [
        [label, *(Quantity(offset, _OFFSET_UNIT) for offset in offsets)]
        for label, offsets in zip(_list_cell_labels(rule), [*rule.cells.values(), rule.default], strict=True)
    ]
    headers: list[Text] = ["Group", *(t"Class {name}" for name in rule.classes)]
    return Table("Class offsets", headers, rows, "The policy file has the unrounded offsets.")


def _build_score_map_blocks(rule: QuantileRule) -> list[Block]:
    if not rule.modified_knots:
        return [Paragraph("Every score is unchanged.")]
    scores = select_example_scores(rule.modified_knots)
    unit = Unit.from_magnitude(float(np.abs(scores).max()))
    labels = _list_cell_labels(rule)
    new_scores = [
        [Quantity(value, unit) for value in score_map(scores).tolist()]
        for score_map in [*rule.cells.values(), rule.default]
    ]
    table = Table(
        "New score, for examples of the current score",
        ["Group", *(f"From {unit.format_number(score)}" for score in scores.tolist())],
        [[label, *cells] for label, cells in zip(labels, new_scores, strict=True)],
        "The policy file has the complete map for each group.",
    )
    if len(scores) < 2 or len(rule.cells) > _MAX_PLOTTED_MAPS:
        return [table]
    series = [
        Series(label, list(map(Point, scores.tolist(), cells, strict=True)))
        for label, cells in zip(labels[:-1], new_scores, strict=False)
    ]
    return [
        table,
        XYChart("New score by group", Axis("Current score", unit), Axis("New score", unit), series),
    ]
