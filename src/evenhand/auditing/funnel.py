"""The audit of a funnel: each stage among the people who reached it, and the whole from start to end."""

import numpy as np
from msgspec.structs import replace

from evenhand.aggregation.bin_types import DecisionBins
from evenhand.aggregation.binning import BinnedRows
from evenhand.aggregation.tallies import Tally
from evenhand.auditing.auditor import combine_verdicts
from evenhand.auditing.results import AuditResult
from evenhand.dataset.arrays import compact_codes
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.encoding import EncodedLabels, encode_cells
from evenhand.dataset.funnel_stages import Funnel, Stage


def build_stage_tallies(dataset: Dataset, funnel: Funnel) -> tuple[Tally, dict[str, Tally]]:
    """Build the overall tally and each stage's. Groups are encoded once, so all have the same names."""
    columns, cells, cell = encode_cells(dataset, funnel.rows)

    def build_tally(stage: Stage, negative_values: dict[str, list[str]]) -> Tally:
        occupied, stage_cell = compact_codes(cell[stage.assessed])
        binned = BinnedRows(funnel.select_stage_rows(stage), DecisionBins(), None)
        labels = EncodedLabels(stage.passed[stage.assessed].astype(np.intp), None, negative_values)
        return Tally.from_cells(dataset, binned, labels, columns, cells[occupied], stage_cell)

    by_stage = {name: build_tally(stage, {}) for name, stage in funnel.stages.items()}
    return build_tally(funnel.overall_stage, funnel.negative_values), by_stage


def merge_stage_results(
    overall: AuditResult, stages: dict[str, AuditResult], notes: list[str]
) -> AuditResult:
    """Combine the results. A limit must hold at every stage, as opposite gaps can cancel overall."""
    limits = overall.limits + [
        replace(limit, stage=name) for name, stage in stages.items() for limit in stage.limits
    ]
    passed = combine_verdicts(limits)
    return replace(overall, stages=stages, limits=limits, passed=passed, notes=overall.notes + notes)
