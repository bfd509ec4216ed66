"""The types of the constructor parameters that the fair estimators share."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from sklearn.base import BaseEstimator

type ColumnSelector = str | int | Sequence[str | int]
type GroupMerges = Mapping[str, Mapping[Any, object]]
type Limit = float | str | Mapping[str, float | str]
type MissingDataAssumption = Literal["unknown", "random"]
type ModelList = Sequence[BaseEstimator | tuple[str, BaseEstimator]]
type NumbersByColumn = Mapping[str, Sequence[float]]
type RandomSeed = int | np.random.RandomState | None
