"""The input of the commands that read a payroll, which has one row for each employee."""

from typing import Any

from evenhand.cli.shared_flags import CommandInput

NON_PAYROLL_FLAGS = (
    "--probability",
    "--geography",
    "--accept-proxy-assumptions",
    "--control",
    "--indicators",
    "--scheme",
    "--label",
    "--positive",
    "--adverse",
    "--count",
    "--weight",
    "--missing-outcomes",
    "--missing-predictions",
    "--missing-groups",
)
_PARAMETERS = (
    "sensitive_features",
    "data",
    "person",
    "unknown",
    "keep_groups",
    "bands",
    "merge",
    "missing_values",
    "keep_values",
)


def select_payroll_kwargs(command_input: CommandInput) -> dict[str, Any]:
    """Convert the shared flags that were provided to arguments of `report_pay_gap` and `plan_raises`."""
    kwargs = command_input.to_kwargs()
    return {name: kwargs[name] for name in _PARAMETERS if kwargs.get(name) not in (None, {})}
