"""`evenhand plan`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from evenhand.cli.command import OUTPUT_HELP, create_help_group, define_command
from evenhand.cli.console import print_text
from evenhand.cli.option_types import Flag, RepeatedOption, parse_number
from evenhand.errors import InputError
lazy from evenhand.mitigation.api.plan import plan as make_plan
lazy from evenhand.privacy.mechanisms.scheme import Scheme

type NumberListOption = Annotated[list[float] | None, Parameter(negative=(), consume_multiple=True)]


_PRIVACY_HELP = create_help_group("Randomized groups")


@define_command(
    examples=[
        "evenhand plan --precision 0.02",
        "evenhand plan --max-gap 0.05 --share 0.33 0.67 --epsilon 1",
        "evenhand plan --max-gap 0.05 --rows 200000",
    ]
)
def plan(
    *,
    precision: float | None = None,
    max_gap: float | None = None,
    share: NumberListOption = None,
    attribute: RepeatedOption = None,
    selection_rate: NumberListOption = None,
    epsilon: Annotated[float | None, Parameter(group=_PRIVACY_HELP)] = None,
    scheme: Annotated[Path | None, Parameter(group=_PRIVACY_HELP)] = None,
    group: Annotated[str | None, Parameter(group=_PRIVACY_HELP)] = None,
    rows: Annotated[int | None, Parameter(group=_PRIVACY_HELP)] = None,
    blind: Flag = False,
    confidence: float = 0.95,
    format: Annotated[Literal["table", "json"], Parameter(group=OUTPUT_HELP)] = "table",
) -> int:
    """Estimate the rows needed to measure a gap or certify a limit, or the privacy that your rows allow.

    Parameters
    ----------
    precision
        The margin of error with which to measure the gap.
    max_gap
        Certify a policy with this limit.
    share
        Each group's population proportion, such as `--share 0.33 0.67`. Two equal groups by default.
    attribute
        One attribute's proportions, such as `sex=0.5,0.5`. Repeat it to plan for intersections.
    selection_rate
        The fraction selected, overall or for each group. The default, 0.5, needs the most rows.
    epsilon
        The groups will be collected by randomized response at this epsilon. Other designs are compared.
    scheme
        A scheme file with the mechanism, instead of --epsilon.
    group
        The scheme's column to plan for, if it has several.
    rows
        The available rows. The answer is then the smallest epsilon.
    blind
        The policy is a scorecard. With randomized groups it always is.
    confidence
        The confidence level of the interval or the certificate.
    format
        The format of standard output.
    """
    if share and attribute:
        raise InputError("Specify either --share or --attribute, but not both.", parameter="shares")
    mechanism = None
    if scheme is not None:
        loaded_scheme = Scheme.load(scheme)
        group = next(iter(loaded_scheme)) if group is None and len(loaded_scheme) == 1 else group
        if group is None or group not in loaded_scheme:
            raise InputError(
                f"Name one of the scheme's columns with --group: {', '.join(loaded_scheme)}.",
                parameter="group",
            )
        mechanism = loaded_scheme[group]
    result = make_plan(
        precision=precision,
        max_gap=max_gap,
        shares=_parse_attribute_proportions(attribute) if attribute else share,
        selection_rate=selection_rate or 0.5,
        epsilon=epsilon,
        mechanism=mechanism,
        rows=rows,
        blind=blind,
        confidence=confidence,
    )
    print_text((result.to_json() if format == "json" else str(result)).rstrip("\n"))
    return 0


def _parse_attribute_proportions(option_values: list[str]) -> dict[str, list[float]]:
    proportions = {}
    for text in option_values:
        name, _, number_list = text.rpartition("=")
        if not name or name in proportions:
            raise InputError(
                f"--attribute {text}: specify each attribute once, as in sex=0.5,0.5.", parameter="attribute"
            )
        proportions[name] = [
            parse_number("--attribute", proportion_text, "shares such as sex=0.5,0.5")
            for proportion_text in number_list.split(",")
        ]
    return proportions
