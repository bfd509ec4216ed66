"""The second run of an audit, without the results of small groups, that circulated reports show."""

from collections.abc import Callable
from typing import NamedTuple

from evenhand.aggregation.tallies import Tally
from evenhand.auditing.results import AuditResult
from evenhand.dataset.dataset import Dataset
from evenhand.dataset.roles import Role
from evenhand.errors import InputError
from evenhand.report.suppression import select_masked_groups


class AuditResults(NamedTuple):
    """An audit of all the rows, and the same audit with small groups masked if there are any."""

    complete: AuditResult
    masked: AuditResult | None


def run_with_masking[Source: (Dataset, Tally)](
    run_audit: Callable[[Source], AuditResult], source: Source, min_cell: int
) -> AuditResults:
    """Audit `source`, and audit it again if it has groups of fewer than `min_cell` people.

    The second run is not deferred, since the caller's data could change before a report is written.
    """
    complete = run_audit(source)
    # The sizes at a funnel's later stages are results of the first.
    population = next(iter((complete.stages or {}).values()), complete)
    columns = source.attributes if isinstance(source, Tally) else source.get_columns(Role.ATTRIBUTE)
    sizes: dict[str, dict[str | None, float]] = {}
    for column in columns:
        if (attribute := population.attributes.get(column.name)) and not attribute.reconstructed:
            sizes[column.name] = {label: group.sample_size for label, group in attribute.groups.items()}
            sizes[column.name][None] = attribute.unknown
    if not (groups := select_masked_groups(sizes, population.sample_size, min_cell)):
        return AuditResults(complete, None)
    try:
        return AuditResults(complete, run_audit(source.mask_results(groups)))
    except InputError:  # For example, the named reference group is masked. Cell suppression still applies.
        return AuditResults(complete, None)
