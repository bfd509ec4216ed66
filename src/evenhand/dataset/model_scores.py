"""Several models' scores for the same rows, which a `Dataset` would otherwise sum."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from evenhand.dataset.arrays import BoolArray, FloatArray, UserArray
from evenhand.dataset.bands import to_float32_threshold
from evenhand.dataset.columns import validate_alignment
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoded_rows import Aggregator
from evenhand.dataset.engines.in_memory import InMemoryAggregator, read_numbers
from evenhand.dataset.roles import Column, Role
from evenhand.dataset.score_grid import validate_threshold
from evenhand.errors import InputError
from evenhand.messages import Parameter

# A larger fraction of the rows, if they are in one group, can move a gap by several points.
_MAX_UNSCORED_FRACTION = 0.01


class ModelScores(InMemoryAggregator):
    """The rows that every model has scored. The aggregator's score is the first model's.

    Attributes
    ----------
    scores : dict
        By model, each row's score.
    unscored_counts : dict
        By model, the number of rows without its score, if there are any.
    """

    def __init__(self, values: Mapping[Column, UserArray], *, from_file: bool) -> None:
        models = [column for column in values if column.role is Role.SCORE]
        validate_alignment(
            {f"{column.name} ({column.role.value})": source for column, source in values.items()}
        )
        scores = {column: read_numbers(values[column], column) for column in models}
        null_masks = {column.name: np.isnan(score) for column, score in scores.items()}
        _validate_score_coverage(null_masks)
        # The weighted sum is the first model's score, and is null if any model's score is.
        super().__init__({**values, **scores}, [1.0] + [0.0] * (len(models) - 1), from_file=from_file)
        self.scores: dict[str, FloatArray] = {column.name: self._rows.numbers[column] for column in models}
        self.unscored_counts = {name: int(mask.sum()) for name, mask in null_masks.items() if mask.any()}
        self.is_float32 = scores[models[0]].itemsize == 4

    def resolve_threshold(self, threshold: float) -> float:
        """Return the value to compare with the first model's scores after conversion to float64."""
        validated_threshold = validate_threshold(threshold)
        return to_float32_threshold(validated_threshold) if self.is_float32 else validated_threshold


@dataclass(frozen=True)
class MultiModelDataset(Dataset):
    """A dataset whose score columns belong to competing models."""

    def load_model_scores(self) -> ModelScores:
        """Read the rows, or a sample of those of a long file or lazy frame."""
        aggregator = self.build_row_level_aggregator()
        assert isinstance(aggregator, ModelScores)
        return aggregator

    def _build_in_memory_aggregator(self, values: dict[Column, UserArray]) -> Aggregator:
        return ModelScores(values, from_file=self.from_file)


def _validate_score_coverage(null_masks: Mapping[str, BoolArray]) -> None:
    """Raise an error if a model lacks a score for many of the rows that the first model scores."""
    if empty_models := [name for name, is_null in null_masks.items() if is_null.all()]:
        raise InputError(
            t"{empty_models[0]} is missing in every row. Check it, or remove it from {Parameter('scores')}."
        )
    baseline_name, baseline_nulls = next(iter(null_masks.items()))
    for name, is_null in null_masks.items():
        if (null_fraction := is_null[~baseline_nulls].mean()) > _MAX_UNSCORED_FRACTION:
            raise InputError(
                t"{name} has no score for {null_fraction:.1%} of the rows that {baseline_name} scores. "
                t"Excluding them would also change the baseline's gaps. Fill in the score that they would "
                t"get in production.",
                parameter="scores",
            )
