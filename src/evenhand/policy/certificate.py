"""A policy's certificate: the evidence on each of its limits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from evenhand.aggregation.cell_statistics import SamplingUnit
from evenhand.dataset.arrays import UserFrame
from evenhand.messages import format_text, join_series
from evenhand.policy.limit_findings import LimitFinding, StrongProxy, is_limit_exceeded
from evenhand.report.records import Backend, Record, Records
from evenhand.stats.assumptions import ProxyEstimator
lazy from evenhand.policy.reporting.limits import format_limit_text, list_certificate_details
lazy from evenhand.report.renderers.text import wrap_text


class Finding(LimitFinding, frozen=True):
    __doc__ = LimitFinding.__doc__

    def __str__(self) -> str:
        return format_limit_text(self)


class StoredCertificate(msgspec.Struct, frozen=True):
    """A serialized certificate. `certified` is informational, and recomputed on loading."""

    confidence: float | None
    certified: bool
    attributes: dict[str, Finding]
    unit: SamplingUnit = "row"
    lapsed: bool = False
    outcomes_missing_at_random: bool = False
    probabilities: dict[str, ProxyEstimator] | UnsetType = UNSET
    assumptions: dict[str, str | bool] = {}
    proxies: tuple[StrongProxy, ...] = ()


@dataclass(frozen=True, repr=False)
class Certificate(Mapping[str, Finding]):
    """The findings by attribute. Where one has both kinds of limit, the ratio's key ends in " (ratio)".

    Attributes
    ----------
    confidence : float or None
        The minimum probability that no limit is both certified and violated; None if not requested.
    findings : tuple of Finding
        One for each limit.
    unit : {"row", "person", "person in a batch"}
        The unit that is assumed to be sampled independently.
    lapsed : bool
        Whether the rule was edited after it was fitted, so that nothing is known of its gaps.
    outcomes_missing_at_random : bool
        Whether it assumes that the rows with outcomes are a random sample.
    probabilities : dict
        For each attribute that was given as probabilities, "linear and weighted", or "corrected" if true
        groups were known for a random sample.
    assumptions : dict
        The assumptions that the user stated, by parameter name, such as `{"missing_groups": "random"}`.
    proxies : tuple of StrongProxy
        The scorecard features that strongly predict a sensitive attribute.
    """

    confidence: float | None
    findings: tuple[Finding, ...] = ()
    unit: SamplingUnit = "row"
    lapsed: bool = False
    outcomes_missing_at_random: bool = False
    probabilities: Mapping[str, ProxyEstimator] = field(default_factory=dict)
    assumptions: Mapping[str, str | bool] = field(default_factory=dict)
    proxies: tuple[StrongProxy, ...] = ()

    @property
    def certified(self) -> bool:
        """Whether every requested limit is shown to hold in the population."""
        required = [finding.certified for finding in self.findings if finding.required]
        return bool(required) and all(required) and not self.lapsed

    def invalidate_findings(self) -> Certificate:
        """Invalidate the certificate of a rule that has been edited.

        Returns
        -------
        Certificate
            A copy in which the limits are still named, and none is certified.
        """
        findings = tuple(
            msgspec.structs.replace(finding, certified=False, bound=None, covered=(), covered_share=0.0)
            for finding in self.findings
        )
        return replace(self, findings=findings, lapsed=True, proxies=())

    def _index_findings(self) -> dict[str, Finding]:
        findings_by_key: dict[str, Finding] = {}
        for finding in self.findings:
            findings_by_key[
                finding.attribute + (" (ratio)" if finding.attribute in findings_by_key else "")
            ] = finding
        return findings_by_key

    def __getitem__(self, attribute: str) -> Finding:
        return self._index_findings()[attribute]

    def __iter__(self) -> Iterator[str]:
        return iter(self._index_findings())

    def __len__(self) -> int:
        return len(self.findings)

    def format_headline(self, *, compare_sample: bool = True) -> str:
        """State the overall verdict in one sentence.

        Parameters
        ----------
        compare_sample : bool, default=True
            Whether to say if uncertified limits are met in the development sample.

        Returns
        -------
        str
            It starts with "Certified" only if `certified` is true.
        """
        if self.lapsed:
            return "Not certified: the rule was edited after it was fitted, so its certificate has lapsed."
        if not self.findings:
            return "No limit was requested, so nothing is certified."
        if self.confidence is None:
            if not compare_sample:
                return "Not certified: no certificate was requested."
            if all(finding.is_satisfied_in_sample for finding in self.findings):
                return (
                    "Not certified: the limits are met in the development sample, but may not be on new data."
                )
            return "Not certified: a limit is not shown to be met even in the development sample."
        findings = [item for item in self.findings if item.required and item.certified == self.certified]
        names = format_text(join_series(dict.fromkeys(item.attribute for item in findings or self.findings)))
        level = f"with {self.confidence * 100:g}% confidence"
        if self.certified:
            subject = f"limit on {names} holds" if len(findings) == 1 else f"limits on {names} hold"
            violated = [item.attribute for item in self.findings if not item.is_satisfied_in_sample]
            other_limit = t"The limit on {join_series(dict.fromkeys(violated))}"
            exception = t" {other_limit}, which is outside the certificate, is not met."
            suffix = format_text(exception) if violated and compare_sample else ""
            return f"Certified: {level}, the {subject} in the population.{suffix}"
        subject = f"limit on {names} is" if len(findings) == 1 else f"limits on {names} are"
        if compare_sample and findings and all(map(is_limit_exceeded, findings)):
            return f"Not certified: the {subject} not met in the development sample."
        return f"Not certified: the {subject} not shown to hold {level}."

    def __repr__(self) -> str:
        return "\n".join(
            [self.format_headline(), *(wrap_text(text, "- ") for text in list_certificate_details(self))]
        )

    def to_stored(self) -> StoredCertificate:
        """Convert the certificate for a policy's file.

        Returns
        -------
        StoredCertificate
            What `from_stored` reads back.
        """
        return StoredCertificate(
            self.confidence,
            self.certified,
            self._index_findings(),
            self.unit,
            self.lapsed,
            self.outcomes_missing_at_random,
            dict(self.probabilities) or UNSET,
            dict(self.assumptions),
            self.proxies,
        )

    @classmethod
    def from_stored(cls, stored: StoredCertificate) -> Certificate:
        """Read the certificate of a policy's file.

        Parameters
        ----------
        stored : StoredCertificate
            The result of `to_stored`.

        Returns
        -------
        Certificate
            The same certificate.
        """
        findings = tuple(stored.attributes.values())
        return cls(
            stored.confidence,
            findings,
            stored.unit,
            stored.lapsed,
            stored.outcomes_missing_at_random,
            stored.probabilities or {},
            stored.assumptions,
            stored.proxies,
        )

    def to_frame(self, backend: Backend = "polars") -> UserFrame:
        """Return the findings as a data frame.

        Parameters
        ----------
        backend : {"polars", "pandas"}, default="polars"
            The library whose frame is returned.

        Returns
        -------
        polars.DataFrame or pandas.DataFrame
            One row per limit, with the fields of `Finding` that are single values and the `confidence`.
            `measures` are joined by commas. A lapsed certificate has no `value`, as it predates the edit.
        """
        columns: dict[str, type] = {
            "attribute": str,
            "kind": str,
            "measures": str,
            "flipped": bool,
            "reference": str,
        }
        columns |= dict.fromkeys(["limit", "value", "bound", "confidence"], float)
        columns |= {"certified": bool, "required": bool, "covered_share": float, "unknown_share": float}
        columns |= {"missing_outcomes": int}
        rows: list[Record] = [
            msgspec.structs.asdict(finding)
            | {"measures": ",".join(finding.measures), "confidence": self.confidence}
            | ({"value": None} if self.lapsed else {})
            for finding in self.findings
        ]
        return Records(rows, columns, ["attribute"]).to_frame(backend)

    def to_dict(self) -> dict[str, Any]:
        """Return the certificate as it is stored in a policy's JSON file.

        Returns
        -------
        dict
            Plain values, with the findings under "attributes".
        """
        serialized: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self.to_stored()))
        return serialized
