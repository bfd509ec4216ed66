"""Encoding of the clusters within which a regression's errors may be correlated."""

import numpy as np

from evenhand.dataset.arrays import IntArray, UserArray
from evenhand.dataset.factor_values import FactorSource
from evenhand.dataset.ids import factorize_ids
from evenhand.dataset.scalars import Value
from evenhand.errors import InputError
from evenhand.messages import Parameter
lazy from evenhand.io.id_normalization import mask_null_ids

MAX_CLUSTERS = 100_000


class ClusterEncoder:
    """An encoder of cluster ids, chunk by chunk. Codes are provisional until every chunk is encoded."""

    def __init__(self, name: str, source: FactorSource) -> None:
        self._name, self._source = name, source
        self._code_by_id: dict[Value, int] = {}

    def encode_chunk(self, ids: UserArray, rows: IntArray) -> IntArray:
        """Return the provisional code of each of `ids`, whose indices in the input are `rows`."""
        factor = factorize_ids(mask_null_ids(ids) if self._source.from_file else ids, self._name)
        if (is_missing := factor.get_missing_mask()) is not None and is_missing.any():
            # Treating such rows as independent would make the intervals too narrow.
            raise InputError(
                t"{self._source.locate_cell(self._name, int(rows[is_missing].min()))}: the "
                t"{Parameter('cluster')} is missing. Fill it in; rows of unknown cluster can share one label."
            )
        codes = [self._code_by_id.setdefault(value, len(self._code_by_id)) for value in factor.values]
        if len(self._code_by_id) > MAX_CLUSTERS:
            raise InputError(
                t"{self._name} has more than {MAX_CLUSTERS:,} distinct values, which is the limit for "
                t"{Parameter('cluster')}. If it identifies people, pass it as {Parameter('person')}."
            )
        return np.array(codes, dtype=np.intp)[factor.codes]

    def compute_final_codes(self) -> IntArray:
        """Return, by provisional code, the rank of the id, which does not depend on the row order."""
        ids = list(map(str, self._code_by_id))
        return np.argsort(sorted(range(len(ids)), key=ids.__getitem__))
