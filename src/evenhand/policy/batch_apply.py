"""Apply a policy to a file in batches."""

from collections import Counter
from collections.abc import Iterator, Mapping

import polars as pl

from evenhand.dataset.attribute import UnseenGroupError
from evenhand.io.file_table import FileTable
from evenhand.io.id_normalization import mask_null_ids
from evenhand.policy.column_names import get_output_column_names, make_missing_id_error
from evenhand.policy.frames import decide_columns
from evenhand.policy.procedure import DecisionProcedure


class BatchApplier:
    """One streaming pass of a policy over a table, with counts for the command's summary.

    Parameters
    ----------
    procedure : DecisionProcedure
        The policy's score, rule and lottery.
    table : FileTable
        The open input.
    names : mapping
        The table's name for each of the policy's input columns.
    conceal_groups : bool, default=False
        Whether to omit the explanations, and any score column that reveals a row's group beside its decision.

    Attributes
    ----------
    row_count, selected_count, undecided_count : int
        The number of rows processed, selected, and left without a decision.
    omitted_columns : list of str
        The input columns that are not copied to the output.
    warning_counts : Counter
        The number of rows for each warning. A key completes a sentence that starts with "Rows".
    """

    def __init__(
        self,
        procedure: DecisionProcedure,
        table: FileTable,
        names: Mapping[str, str],
        *,
        conceal_groups: bool = False,
    ) -> None:
        if procedure.rule.has_lottery and not table.has_column(names[procedure.id_column]):
            raise make_missing_id_error(names[procedure.id_column])
        self._procedure, self._table, self._names = procedure, table, names
        self._conceal_groups = conceal_groups
        self.row_count = self.selected_count = self.undecided_count = 0
        self.warning_counts = Counter[str]()
        omits_scores = conceal_groups and procedure.rule.reads_attributes
        self.omitted_columns = [names[name] for name in procedure.score.members] if omits_scores else []

    def iter_batches(self, prefix: str = "") -> Iterator[pl.DataFrame]:
        """Yield each batch of the table with the decision and reason columns appended."""
        rule, names = self._procedure.rule, self._names
        output_names = get_output_column_names(self._table.columns, prefix)
        categorical = {
            attribute.name
            for attribute in rule.categorical_attributes
            if not (attribute.is_continuous and self._table.is_numeric_column(names[attribute.name]))
        }
        numeric = [name for name in rule.columns if name not in categorical]
        numeric_columns = [names[name] for name in (*self._procedure.score.members, *numeric)]
        text_columns = [name for name in names.values() if name not in numeric_columns]
        for batch, requested_columns in self._table.iter_batches(numbers=numeric_columns, texts=text_columns):
            columns = {name: requested_columns[file_name] for name, file_name in names.items()}
            if rule.has_lottery:
                columns[self._procedure.id_column] = mask_null_ids(columns[self._procedure.id_column])
            result = self._decide_batch({**columns})
            self.row_count += result.height
            if rule.output_kind == "decision":
                self.selected_count += int(result["decision"].sum())
            self.undecided_count += result["decision"].null_count()
            result.columns = list(output_names)
            output = batch.hstack(result)
            for name in batch.columns:
                if name.strip() in self.omitted_columns:
                    output.drop_in_place(name)
            yield output

    def _decide_batch(self, columns: dict[str, object]) -> pl.DataFrame:
        for attribute in self._procedure.rule.categorical_attributes:
            name = attribute.name
            columns[name] = match = attribute.match_cells(columns[name])
            self.warning_counts[f"with no {name}"] += len(match.get_group_rows(attribute.missing_index))
            # Only a scorecard accepts unseen values. Other rules raise an error below.
            unseen_count = len(match.get_group_rows(None))
            self.warning_counts[f"whose {name} the policy has not seen, scored as 'other'"] += unseen_count
        try:
            return decide_columns(self._procedure, columns, conceal_groups=self._conceal_groups)
        except UnseenGroupError as error:
            error.with_prefix(f"{self._table.locate_row(self.row_count + error.row)}: ")
            raise
