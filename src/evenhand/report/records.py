"""A result's flat records as CSV or as a data frame."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

lazy import pandas as pd
lazy import polars as pl

from evenhand.errors import InputError
from evenhand.messages import Parameter
lazy from evenhand.io.writers import format_csv

type Backend = Literal["polars", "pandas"]
type Record = Mapping[str, str | int | float | bool | None]


@dataclass(frozen=True)
class Records:
    """Rows with a fixed schema, so that a column's type does not depend on which values are missing.

    Attributes
    ----------
    rows : sequence of mapping
        Each row's values by column. An absent value is missing.
    columns : mapping of str to type
        The columns in order, each with `str`, `int`, `float` or `bool`.
    categories : collection of str
        The text columns that become ordered categories, in order of first appearance.

    Examples
    --------
    >>> rows = [{"age": "under 40", "rate": 0.3}, {"age": "40 and over"}]
    >>> Records(rows, {"age": str, "rate": float}, ["age"]).to_frame("polars").sort("age").rows()
    [('under 40', 0.3), ('40 and over', None)]
    """

    rows: Sequence[Record]
    columns: Mapping[str, type]
    categories: Collection[str] = ()

    def to_csv(self) -> str:
        """Return CSV text in which no value can run as a formula."""
        return format_csv([self.columns, *(map(row.get, self.columns) for row in self.rows)])

    def to_frame(self, backend: Backend) -> pl.DataFrame | pd.DataFrame:
        """Return a Polars or a pandas data frame."""
        if backend not in ("polars", "pandas"):
            raise InputError(t"{Parameter('backend')} must be 'polars' or 'pandas'; got {backend!r}.")
        return self._to_polars() if backend == "polars" else self._to_pandas()

    def _get_values(self, column: str) -> list[object]:
        return [row.get(column) for row in self.rows]

    def _get_categories(self, column: str) -> list[str]:
        return [str(value) for value in dict.fromkeys(self._get_values(column)) if value is not None]

    def _to_polars(self) -> pl.DataFrame:
        dtypes: dict[type, type[pl.DataType]] = {
            str: pl.String,
            int: pl.Int64,
            float: pl.Float64,
            bool: pl.Boolean,
        }
        return pl.DataFrame(
            pl.Series(
                name,
                self._get_values(name),
                pl.Enum(self._get_categories(name)) if name in self.categories else dtypes[column_type],
            )
            for name, column_type in self.columns.items()
        )

    def _to_pandas(self) -> pd.DataFrame:
        try:
            create_category = pd.CategoricalDtype
        except ImportError:
            raise InputError(
                t"{Parameter('backend', 'pandas')} needs pandas. Install it, or use Polars."
            ) from None
        # NumPy's integers and booleans cannot be missing, so those columns use the nullable types.
        dtypes: dict[type, str] = {str: "string", int: "Int64", float: "float64", bool: "boolean"}
        return pd.DataFrame(
            {
                name: pd.Series(
                    self._get_values(name),
                    dtype=create_category(self._get_categories(name), ordered=True)
                    if name in self.categories
                    else dtypes[column_type],
                )
                for name, column_type in self.columns.items()
            }
        )
