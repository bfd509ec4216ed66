"""Export of a scheme as a JavaScript module, which randomizes answers in the respondent's browser."""

import json
from collections.abc import Mapping
from importlib.resources import files

import numpy as np

from evenhand.dataset.randomized_names import add_randomized_suffix
from evenhand.privacy.mechanisms.mechanism import Mechanism


def render_javascript_module(mechanisms: Mapping[str, Mechanism], guarantee: str) -> str:
    """Return the module's source. User text is embedded only as JSON that is safe in a <script>."""
    columns = [
        {"name": name, "field": add_randomized_suffix(name), **_serialize_mechanism(name, mechanism)}
        for name, mechanism in mechanisms.items()
    ]
    data = json.dumps({"format": 1, "guarantee": guarantee, "columns": columns}, separators=(",", ":"))
    template = files(__package__).joinpath("randomize.js").read_text(encoding="utf-8")
    return template.replace("SCHEME_AS_JSON", data.replace("<", "\\u003c"))


def _serialize_mechanism(name: str, mechanism: Mechanism) -> dict[str, object]:
    """Compress the table to one pattern, plus each row's offset and the entries that differ."""
    weights, width = mechanism.weights, len(mechanism.reports)
    offsets = mechanism.row_shifts.max() - mechanism.row_shifts
    pattern = np.zeros(offsets.max() + width, dtype=np.int64)
    for offset, row in zip(offsets, weights, strict=True):
        pattern[offset + 1 : offset + width - 1] = row[1:-1]  # the end points absorb the tails
    rows = []
    for offset, row in zip(offsets, weights, strict=True):
        differing_indices = np.flatnonzero(row != pattern[offset : offset + width])
        rows.append(
            {
                "offset": int(offset),
                "except": np.column_stack([differing_indices, row[differing_indices]]).tolist(),
            }
        )
    return {
        "questions": [
            {
                "name": column_name,
                "values": column_mechanism.values,
                "blank": -1
                if column_mechanism.missing_value_index is None
                else column_mechanism.missing_value_index,
            }
            for column_name, column_mechanism in (mechanism.parts or {name: mechanism}).items()
        ],
        "reports": mechanism.reports.tolist(),
        "pattern": pattern.tolist(),
        "rows": rows,
    }
