"""The evidence that a certificate records on each limit, group and proxy."""

from typing import Literal

import msgspec

from evenhand.messages import format_count
from evenhand.stats.verdict import Blocker

_RATE_NAMES = {"any_cutoff": "selection rate (at any threshold)", "class_share": "class rate"}
_COMPLEMENT_RATE_NAMES = {
    "selection_rate": "non-selection rate",
    "true_positive_rate": "false negative rate",
    "false_positive_rate": "true negative rate",
}


def format_rate_names(measures: tuple[str, ...], *, flipped: bool = False) -> str:
    """Name the metrics `measures` in words, or their complements if `flipped` is true."""
    names = {measure: _RATE_NAMES.get(measure, measure.replace("_", " ")) for measure in measures}
    return " and ".join(
        _COMPLEMENT_RATE_NAMES.get(measure, f"one minus {name}") if flipped else name
        for measure, name in names.items()
    )


class ShortGroup(msgspec.Struct, frozen=True):
    """A group with too few rows to be certified.

    Attributes
    ----------
    group : str
        The group's name.
    rows : int
        Its number of rows.
    rows_needed : int or None
        The approximate number of rows required, or None if unknown.
    """

    group: str
    rows: int
    rows_needed: int | None

    def describe_rows(self) -> str:
        """Describe the available and the required number of rows.

        Returns
        -------
        str
        """
        required = "more" if self.rows_needed is None else f"about {self.rows_needed:,}"
        return f"has {format_count(self.rows, 'row')} and needs {required}"

    def __str__(self) -> str:
        return f"{self.group} {self.describe_rows()}"


class StrongProxy(msgspec.Struct, frozen=True):
    """Scorecard features that predict a sensitive attribute.

    Attributes
    ----------
    attribute : str
        The sensitive attribute.
    features : tuple of str
        One feature, or several whose combined points are the proxy.
    strength : float
        The balanced accuracy with which it separates one group from the rest. Random guessing has 0.5.
    """

    attribute: str
    features: tuple[str, ...]
    strength: float


class LimitFinding(msgspec.Struct, frozen=True):
    """One limit on one attribute.

    Attributes
    ----------
    attribute : str
        The attribute's name, or for an intersection several joined by " x ".
    kind : {"gap", "ratio"}
        Whether the highest rate minus the lowest is limited, or the lowest over the highest.
    measures : tuple of str
        The rates that are limited.
    limit : float
        The requested maximum gap or minimum ratio.
    value : float
        The worst gap or ratio in the development sample, over the measures, the strata and all possible
        missing outcomes. Tiny and excluded groups are omitted.
    bound : float or None
        The population's gap is at most this (its ratio at least this), at the certificate's confidence.
    certified : bool
        Whether the bound is inside the limit for every group that is not excluded.
    required : bool
        False for intersections that are constrained only in the development sample.
    short_groups : tuple of ShortGroup
        The groups with too few rows to be certified.
    unknown_share : float
        The share of the people who are in no known group.
    unknown_limited : bool
        False where the people of unknown group are not compared with the others.
    flipped : bool
        The ratio is of one minus each rate, because the decision 0 is the favorable one.
    covered : tuple of str
        The groups among which the limit is certified.
    covered_share : float or None
        Their share of all the people; None in a policy that release 0.1.0 saved.
    reference : str or None
        The group against which a ratio is taken, if one was named.
    let_go : tuple of str
        Small groups that were allowed outside the limit, because constraining them cost too much utility.
    tiny : tuple of str
        Groups too small to be constrained, which use a pooled threshold.
    excluded : tuple of str
        With `exclude_small`, the groups under 2% of the people, which the limit does not cover.
    missing_outcomes : int
        The people whose missing outcomes widen `value` and `bound`.
    too_few_compared : bool
        Whether the known groups that were compared contain under half of the people.
    measured : bool
        False if no two groups could be compared, so that `value` is meaningless.
    mostly_absent : tuple of str
        The groups that have no score in most of their rows, which prevents certification.
    blockers : tuple of Blocker
        Why the limit is not certified. Empty in a policy saved by release 0.2.0 or earlier.
    components : tuple of str
        The names of the attributes that `attribute` intersects, or its own name.
    relies_on_unknown_group_rule : bool
        Whether the limit is certified, but would not be under the worst assignment of the people of unknown
        group.
    """

    attribute: str
    kind: Literal["gap", "ratio"]
    measures: tuple[str, ...]
    limit: float
    value: float
    bound: float | None
    certified: bool
    required: bool
    short_groups: tuple[ShortGroup, ...]
    unknown_share: float
    unknown_limited: bool
    flipped: bool
    covered: tuple[str, ...] = ()
    covered_share: float | None = None
    reference: str | None = None
    let_go: tuple[str, ...] = ()
    tiny: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    missing_outcomes: int = 0
    too_few_compared: bool = False
    measured: bool = True
    mostly_absent: tuple[str, ...] = ()
    blockers: tuple[Blocker, ...] = ()
    components: tuple[str, ...] = ()
    relies_on_unknown_group_rule: bool = False

    @property
    def is_satisfied_in_sample(self) -> bool:
        """Whether the limit is shown to hold in the development sample."""
        excess = self.value - self.limit if self.kind == "gap" else self.limit - self.value
        return excess <= 1e-9 and (self.measured or not self.required)


def is_limit_exceeded(finding: LimitFinding) -> bool:
    """Return whether the development sample exceeds the limit, without any allowance for missing outcomes."""
    return finding.measured and not (finding.is_satisfied_in_sample or finding.missing_outcomes)
