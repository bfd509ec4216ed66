"""A fitted policy: its rule, its certificate and its effect on the development sample."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
from numpy.typing import NDArray

from evenhand.dataset.arrays import UserArray, UserFrame
from evenhand.dataset.columns import validate_alignment
from evenhand.errors import InputError
from evenhand.io.json_reader import decode_versioned_json, read_versioned_json
from evenhand.messages import Parameter, Text, format_text, join_series
from evenhand.policy.arguments import select_columns
from evenhand.policy.certificate import Certificate
from evenhand.policy.column_names import resolve_column_names
from evenhand.policy.decision import Decision, decide_record
from evenhand.policy.procedure import AnyRule, DecisionBatch, DecisionProcedure
from evenhand.policy.rules.base import require_condition
from evenhand.policy.rules.reasons import join_phrases
from evenhand.policy.score import Score
from evenhand.policy.serialization import (
    FORMATS,
    StoredLottery,
    StoredPolicy,
    StoredScore,
    StoredValueSummary,
    add_missing_components,
    compute_digest,
    select_format,
)
from evenhand.policy.sql.dialects import get_dialect
from evenhand.policy.summary import PolicySummary
lazy from evenhand.io.writers import write_text
lazy from evenhand.policy.frames import apply_to_frame
lazy from evenhand.policy.reporting.report import PolicyReport

_FORMATS = dict.fromkeys(FORMATS, StoredPolicy)


@dataclass(frozen=True, repr=False)
class Policy:
    """A small, readable rule from scores to decisions, with a certificate for its limits.

    `fit_policy` returns one, and `Policy.load` reads a saved one.

    Attributes
    ----------
    method : {"thresholds", "reject_option", "ensemble", "scorecard", "offsets", "quantiles"}
        How the rule was found.
    rule : ThresholdRule, ScorecardRule, OffsetRule or QuantileRule
        The points by feature, or each group's thresholds, class offsets or score map.
    certificate : Certificate
        The evidence on each limit.
    score_columns : tuple of str
        The rule's score is the weighted sum of these columns. An ensemble's is its members' votes for 1.
    score_is_probability : bool
        Whether thresholds or a scorecard were fitted on scores from 0 to 1. Scores far outside that
        range are then an error.
    score_weights : tuple of float
        Each column's weight. In an ensemble a member has 1, and an omitted candidate 0.
    controls : int
        How many of a threshold rule's attributes, counted from the end, are controls.
    theta : float or None
        For the reject option, the certainty up to which a probability is in the critical region.
    adverse : bool
        Whether the decision 1 is the unfavorable one.
    id_column : str
        The column of ids that a lottery draws from in `apply` and `to_sql`.
    salt : str
        What a lottery hashes together with each id.
    notes : tuple of str
        Notes on this fit.
    fit_summary : PolicySummary or None
        The statistics on the development sample, before and after. `summary` returns them as a dict.
    score_range : (float, float) or None
        The lowest and the highest fitted score. A common missing-value code far outside it, such as 9999,
        counts as a missing score. A file of release 0.2.0 or earlier has none, so its thresholds indicate the
        scale, and an evident code in a batch is an error. `dataclasses.replace` sets it, and keeps the
        certificate.
    missing_scores : tuple of float
        The scores that were declared to mean "missing" when fitting.
    digest : str
        A hash of everything that determines decisions. If the argument does not match, as after an edit to
        the file or `dataclasses.replace`, the certificate lapses and `fit_summary` is dropped. Fitting code
        omits it.

    See Also
    --------
    fit_policy : Finds the best policy within limits.
    policy_report : Describes a policy on one page.

    Examples
    --------
    >>> from evenhand import fit_policy
    >>> sex = ["F", "F", "M", "M"]
    >>> policy = fit_policy([0.4, 0.1, 0.9, 0.6], [1, 0, 1, 0], sensitive_features=sex, confidence=None)
    >>> policy.predict([0.45, 0.45], sensitive_features=["F", "M"])
    array([1, 0])
    """

    method: str
    rule: AnyRule
    certificate: Certificate
    score_columns: tuple[str, ...] = ("score",)
    score_weights: tuple[float, ...] = (1.0,)
    controls: int = 0
    theta: float | None = None
    adverse: bool = False
    id_column: str = "id"
    salt: str = ""
    notes: tuple[str, ...] = ()
    fit_summary: PolicySummary | None = None
    digest: str | None = field(default=None, compare=False)
    score_is_probability: bool = False
    score_range: tuple[float, float] | None = None
    missing_scores: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        lottery = StoredLottery(self.id_column, self.salt) if self.has_lottery else None
        digest = compute_digest(
            self.method, self._to_stored_score(), self.rule.to_stored(), self.controls, self.adverse, lottery
        )
        if self.digest not in (None, digest) and not self.certificate.lapsed:
            object.__setattr__(self, "certificate", self.certificate.invalidate_findings())
            object.__setattr__(self, "notes", tuple(f"Before the edit: {note}" for note in self.notes))
        if self.certificate.lapsed:
            object.__setattr__(self, "fit_summary", None)  # it describes the rule before the edit

        object.__setattr__(self, "digest", digest)

    @cached_property
    def procedure(self) -> DecisionProcedure:
        """The score, rule and lottery that determine decisions."""
        score = Score(
            self.score_columns,
            self.score_weights,
            self.method,
            self.score_is_probability,
            self.score_range,
            self.missing_scores,
            self.rule.score_cutoffs,
            self.rule.score_range,
        )
        return DecisionProcedure(score, self.rule, self.id_column, self.salt)

    @property
    def certified(self) -> bool:
        """Whether every limit is shown to hold in the population of the development sample."""
        return self.certificate.certified

    @property
    def summary(self) -> dict[str, Any]:
        """Accuracy and group rates on the development sample, before and after. Empty if edited."""
        stored = self._to_stored()
        summary: dict[str, Any] = msgspec.to_builtins(stored.summary or stored.value_summary or {})
        return summary

    @property
    def reads_attributes(self) -> bool:
        """Whether a decision depends on the sensitive attributes that the policy was fitted for."""
        return self.rule.reads_attributes

    @property
    def members(self) -> tuple[str, ...]:
        """The score columns with a nonzero weight, such as an ensemble's chosen members."""
        return tuple(self.procedure.score.members)

    @property
    def has_lottery(self) -> bool:
        """Whether the policy has a lottery, and so needs each person's id."""
        return self.rule.has_lottery

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of all input columns."""
        return self.procedure.columns

    def require_binary_decisions(self, use: str) -> None:
        """Raise an error if the policy outputs classes or scores.

        Parameters
        ----------
        use : str
            The operation that requires binary decisions, for the error message.
        """
        if self.rule.output_kind != "decision":
            raise InputError(
                t"{use} requires a policy with binary decisions; got the method {self.method!r}. Audit the "
                t"classes or scores that it outputs instead.",
                parameter="policy",
            )

    def describe_attribute_use(self) -> str:
        """State which sensitive attributes a decision does or does not use.

        Returns
        -------
        str
            For a scorecard, it names the attributes that were constrained, and then every input, since any of
            those may be sensitive too.
        """
        return format_text(self.build_attribute_use_text())

    def build_attribute_use_text(self) -> Text:
        """Build the text of `describe_attribute_use`, with each name as a separate value.

        Returns
        -------
        Template
        """
        if self.reads_attributes:
            names = self.rule.get_columns_by_argument(self.controls)["sensitive_features"]
            return t"The rule uses each person's {join_series(names, len(names))}."
        inputs = join_series(["the score", *self.rule.columns], len(self.rule.columns) + 1)
        # An edit may have made a constrained attribute a feature.
        unused_names = [name for name in self._list_constrained_attributes() if name not in self.columns]
        if not unused_names:
            return t"The rule uses {inputs}."
        return (
            t"The rule does not use {join_series(unused_names, len(unused_names), 'or')}. It uses {inputs}."
        )

    def _list_constrained_attributes(self) -> list[str]:
        components = {finding.attribute: finding.components for finding in self.certificate.findings}
        names = self.fit_summary.attributes if self.fit_summary else components
        return list(dict.fromkeys(part for name in names for part in components.get(name) or [name]))

    def predict(
        self,
        scores: UserArray,
        *,
        sensitive_features: UserArray = None,
        control_features: UserArray = None,
        features: UserArray = None,
        deprived: UserArray = None,
        ids: UserArray = None,
    ) -> NDArray[Any]:
        """Decide for each person. Pass only what the policy reads.

        Parameters
        ----------
        scores : array-like, or a dict, frame or matrix of several
            The model's scores, or the probabilities or votes of several models.
        sensitive_features : array-like, or a dict or frame of several, optional
            Each person's groups, for a policy of thresholds.
        control_features : array-like, or a dict or frame of several, optional
            Each person's strata, if the policy was fitted with any.
        features : dict, frame or matrix, optional
            The features of a scorecard.
        deprived : array-like of bool, optional
            Who is in the deprived group, if the policy was fitted with such a mask.
        ids : array-like, optional
            Each person's id, as text or an integer, if the policy has a lottery.

        Returns
        -------
        ndarray
            0 or 1 for each person, where 1 is the positive outcome. The method "offsets" gives each
            person's class, and "quantiles" their new score.

        Raises
        ------
        InputError
            If a score is missing or invalid, a lottery's id is missing, or a group was not seen in fitting.

        See Also
        --------
        explain : Gives the reasons.
        apply : Takes a frame, and gives no decision to a row without a score.
        """
        return self._evaluate_inputs(
            scores, sensitive_features, control_features, features, deprived, ids
        ).decisions

    def explain(
        self,
        scores: UserArray,
        *,
        sensitive_features: UserArray = None,
        control_features: UserArray = None,
        features: UserArray = None,
        deprived: UserArray = None,
        ids: UserArray = None,
    ) -> list[str]:
        """Return the reason for each person's decision.

        Parameters
        ----------
        scores, sensitive_features, control_features, features, deprived, ids
            The people's scores and whatever else the policy reads, in the forms that `predict` takes.

        Returns
        -------
        list of str
            For each person the verdict, then their groups and threshold, or the features that changed a
            scorecard's decision.

        See Also
        --------
        predict : Gives the decisions alone.
        """
        result = self._evaluate_inputs(scores, sensitive_features, control_features, features, deprived, ids)
        return join_phrases([result.get_verdict_phrase(), *result.get_explanation_phrases()]).to_list()

    def decide(self, person: Mapping[str, object], /, **columns: str) -> Decision:
        """Decide for one person, as a service does for a request.

        Parameters
        ----------
        person : mapping
            A plain value for each of the policy's `columns`, with None for a missing value.
            Other keys are ignored.
        **columns : str
            The person's key for any of the policy's `columns` that has another name: `sex="gender"`.

        Returns
        -------
        Decision
            Its `decision` and `reason` are those that `predict` and `explain` give.

        Raises
        ------
        InputError
            If a key, the score or a lottery's id is missing, or a group is one that the policy has not seen.

        See Also
        --------
        predict : Decides for many people at once.

        Examples
        --------
        >>> from evenhand import fit_policy
        >>> sex = {"sex": ["F", "F", "M", "M"]}
        >>> policy = fit_policy([0.4, 0.1, 0.9, 0.6], [1, 0, 1, 0], sensitive_features=sex, confidence=None)
        >>> policy.decide({"score": 0.45, "sex": "F"}).decision
        1
        """
        return decide_record(self.procedure, person, resolve_column_names(self.procedure, columns))

    def _evaluate_inputs(
        self,
        scores: object,
        sensitive: object,
        controls: object,
        features: object,
        deprived: object,
        ids: object,
    ) -> DecisionBatch:
        if deprived is not None and self.reads_attributes:
            if self.rule.columns != ("deprived",):
                raise InputError(
                    t"{Parameter('deprived')} is only for a policy that was fitted with a boolean mask. "
                    t"Pass {Parameter('sensitive_features')}."
                )
            sensitive = {"deprived": deprived}
        inputs = {"sensitive_features": sensitive, "control_features": controls, "features": features}
        columns: dict[str, object] = {}
        for argument, names in self.rule.get_columns_by_argument(self.controls).items():
            columns |= select_columns(inputs[argument], names, argument)
        members = self.procedure.score.select_members(scores)
        validate_alignment(
            {**{f"scores ({name})": column for name, column in members.items()}, **columns, "ids": ids}
        )
        if self.has_lottery and (ids is None or isinstance(ids, str)):
            raise InputError(t"This policy's lottery needs each person's id. Pass {Parameter('ids')}.")
        result = self.procedure.evaluate_rows(self.procedure.score.combine_columns(members), columns, ids)
        if len(result.missing_id_rows):
            raise InputError(
                t"{Parameter('ids')} is missing at position {result.missing_id_rows[0]}, where the "
                t"lottery needs it."
            )
        return result

    def apply(self, frame: UserFrame, *, prefix: str = "", **columns: str) -> UserFrame:
        """Add `decision` and `reason` to a frame.

        A row with no score gets a null decision. An unseen group is an error (from lazy Polars, when it is
        collected); DuckDB and Spark give that row a null decision, and name the group in its reason.

        Parameters
        ----------
        frame : pandas, Polars, Arrow, DuckDB or Spark frame
            The people, with every one of the policy's `columns`.
        prefix : str, default ""
            A prefix for the two output columns. No column is ever overwritten.
        **columns : str
            The frame's name for any of the policy's `columns` that has another name: `sex="gender"`.

        Returns
        -------
        frame
            A new one of the same kind, still lazy if the given one was.

        See Also
        --------
        predict : Takes arrays.
        to_sql : Gives the expression that DuckDB and Spark run.
        """
        return apply_to_frame(self.procedure, frame, columns, prefix)

    def to_sql(self, dialect: str = "duckdb", **columns: str) -> str:
        """Write the decision as one SQL expression.

        Parameters
        ----------
        dialect : {"duckdb", "postgresql", "sqlite", "spark"}, default "duckdb"
            The database that will run it. SQLite cannot run a lottery.
        **columns : str
            The table's name for any of the policy's `columns` that has another name: `sex="gender"`.

        Returns
        -------
        str
            An expression that gives what `predict` does. It gives NULL for a row with no score, or with a
            value that the database cannot match to a group.

        See Also
        --------
        apply : Runs this on a DuckDB or Spark frame, and adds the reasons.
        """
        return self.procedure.build_decision_sql(
            get_dialect(dialect), resolve_column_names(self.procedure, columns)
        )

    def __repr__(self) -> str:
        return repr(PolicyReport(self))

    def to_json(self) -> str:
        """Return the text that `save` writes.

        Returns
        -------
        str
            JSON.
        """
        stored = msgspec.to_builtins(self._to_stored())
        try:
            return json.dumps(stored, indent=1, ensure_ascii=False, allow_nan=False) + "\n"
        except ValueError as error:
            raise InputError(
                t"This policy cannot be saved ({error}). If a group label is infinite, rename it and refit."
            ) from None

    def to_dict(self) -> dict[str, Any]:
        """Return the content that `save` writes.

        Returns
        -------
        dict
            Plain dicts and lists, which `from_dict` reads back.
        """
        serialized: dict[str, Any] = json.loads(self.to_json())
        return serialized

    def save(self, path: str | PathLike[str]) -> None:
        """Write the policy as JSON, which later releases will read. A pickle belongs to one release.

        Parameters
        ----------
        path : path
            The file, which is written atomically.

        See Also
        --------
        load : Reads it back.
        """
        write_text(self.to_json(), Path(path))

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Policy:
        """Read a saved policy. Loading runs no code.

        Parameters
        ----------
        path : path
            A file that `save` or `evenhand fit` wrote.

        Returns
        -------
        Policy
            If the rule was edited in the file, the policy decides as edited and its certificate has lapsed.

        Raises
        ------
        InputError
            If the file is damaged, is not a policy, or has a newer format.
        """
        return read_versioned_json(path, "policy", _FORMATS, cls._from_stored)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Policy:
        """Read a policy from plain values, with the checks of `load`.

        Parameters
        ----------
        saved : dict
            The result of `to_dict`, in this release or an earlier one.

        Returns
        -------
        Policy
        """
        return decode_versioned_json(saved, "The dict", "policy", _FORMATS, cls._from_stored)

    def _to_stored_score(self) -> StoredScore:
        return StoredScore(
            list(self.score_columns), list(map(float, self.score_weights)), self.score_is_probability
        )

    def _to_stored(self) -> StoredPolicy:
        summary, is_binary = self.fit_summary, self.rule.output_kind == "decision"
        rule = self.rule.to_stored()
        return StoredPolicy(
            format=select_format(rule),
            kind="policy",
            method=self.method,
            score=self._to_stored_score(),
            rule=rule,
            controls=self.controls,
            theta=None if self.theta is None else float(self.theta),
            adverse=self.adverse,
            reads_attributes=self.reads_attributes,
            lottery=StoredLottery(self.id_column, self.salt),
            digest=self.digest,
            notes=list(self.notes),
            certificate=self.certificate.to_stored(),
            summary=summary if is_binary else None,
            value_summary=StoredValueSummary.from_summary(summary)
            if summary and not is_binary
            else msgspec.UNSET,
            score_range=(float(self.score_range[0]), float(self.score_range[1]))
            if self.score_range
            else msgspec.UNSET,
            missing_scores=tuple(map(float, self.missing_scores)) or msgspec.UNSET,
        )

    @classmethod
    def _from_stored(cls, stored: StoredPolicy) -> Policy:
        rule = stored.rule.to_rule()
        require_condition(
            0 <= stored.controls < max(1, len(rule.columns)), "`$.controls` must leave one attribute"
        )
        summary = stored.value_summary.to_summary() if stored.value_summary else stored.summary
        attribute_names = [
            *(rule.columns if rule.reads_attributes else ()),
            *(summary.attributes if summary else ()),
        ]
        return cls(
            method=stored.method,
            rule=rule,
            certificate=Certificate.from_stored(add_missing_components(stored.certificate, attribute_names)),
            score_columns=tuple(stored.score.columns),
            score_weights=tuple(stored.score.weights),
            score_is_probability=stored.score.probabilities,
            controls=stored.controls,
            theta=stored.theta,
            adverse=stored.adverse,
            id_column=stored.lottery.id_column,
            salt=stored.lottery.salt,
            notes=tuple(stored.notes),
            fit_summary=summary,
            score_range=stored.score_range or None,
            missing_scores=stored.missing_scores or (),
            # Format 1 has no digest, and is trusted. In later formats, a missing digest is a mismatch.
            digest=stored.digest if stored.format == 1 else stored.digest or "",
        )
