"""The bin width at which the sums of a very long table's amounts or scores fit in memory."""

from evenhand.dataset.encoded_rows import EncodedRows

# Up to this many rows, the sums fit in memory even with one bin for each row.
MAX_FINE_BIN_ROWS = 2_000_000
# Each combination of keys occupies up to 40,000 of the finest bins, at several hundred bytes each.
_MAX_FINE_BIN_COMBINATIONS = 24
_MAX_BIN_WIDTH_FACTOR = 128


def compute_bin_width_factor(rows: EncodedRows) -> int:
    """Compute the `widening` of a `CoarseScoreGrid` from an engine's sums. It is 1 for rows in memory."""
    if rows.size is None or rows.input_row_count <= MAX_FINE_BIN_ROWS:
        return 1
    min_factor = -(-len(rows) // _MAX_FINE_BIN_COMBINATIONS)
    return min(1 << (min_factor - 1).bit_length(), _MAX_BIN_WIDTH_FACTOR)
