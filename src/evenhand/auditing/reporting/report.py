"""The result of `audit`."""

from collections.abc import Mapping

lazy from matplotlib.figure import Figure

from evenhand.auditing.reporting.disclosure import find_missing_fields
from evenhand.auditing.reporting.document import DocumentBuilder
from evenhand.auditing.reporting.records import build_csv_records, build_group_records
from evenhand.auditing.reporting.redaction import Redaction
from evenhand.auditing.results import AuditResult, serialize_result
from evenhand.errors import InputError, format_values
from evenhand.messages import Parameter
from evenhand.report.document import Document
from evenhand.report.records import Records
from evenhand.report.result import ReportOptions, Result
lazy from evenhand.report.renderers.figure import render_figure
lazy from evenhand.report.renderers.text import render_summary


class AuditReport(Result):
    """The result of an audit of any kind. Print it, or display it in a notebook.

    HTML reports, workbooks and plots are meant for circulation, and suppress results for fewer than
    `min_cell` people. Text, JSON, CSV and data frames contain every number.

    Parameters
    ----------
    result : AuditResult
        The statistics, as `evenhand.audit` computes them.
    options : ReportOptions
        The title, and the smallest number of people whose results are published.
    disclosure : mapping of str to str
        The facts of a Local Law 144 summary.
    masked_result : AuditResult, optional
        The same audit without the results of small groups. It is what circulated reports show.

    See Also
    --------
    audit : Create a report.

    Examples
    --------
    >>> import evenhand as eh
    >>> report = eh.audit([1, 0, 1, 1], sensitive_features={"sex": ["F", "F", "M", "M"]}, max_gap=0.05)
    >>> report.passed
    False
    >>> report.to_frame().select("group", "n", "impact_ratio").rows()
    [('F', 2, 0.5), ('M', 2, 1.0)]
    """

    def __init__(
        self,
        result: AuditResult,
        options: ReportOptions,
        disclosure: Mapping[str, str],
        masked_result: AuditResult | None = None,
    ) -> None:
        self._masked_result = masked_result
        self._result, self._options, self._disclosure = result, options, disclosure

    @property
    def kind(self) -> str:
        """The kind of audit, which is "decision", "amount", "score" or "class"."""
        return self._result.kind

    @property
    def passed(self) -> bool | None:
        """Whether every limit is shown to hold, or None if there are no limits."""
        return self._result.passed

    @property
    def discloses_small_groups(self) -> bool:
        """Whether the tables that Local Law 144 requires show a category of fewer than `min_cell` people."""
        return bool(self._result.standard) and self._create_builder(suppress=True).has_small_groups

    def blanks(self) -> list[str]:
        """List the facts that a Local Law 144 summary still lacks.

        Returns
        -------
        list of str
            Keys of the `disclosure` argument of `audit`. The list is empty for other audits.
        """
        return find_missing_fields(self._result, self._disclosure) if self._result.standard else []

    def build_document(self, *, suppress: bool = True) -> Document:
        """Build the content of the report.

        Parameters
        ----------
        suppress : bool, default=True
            Whether to suppress the results of small groups.

        Returns
        -------
        Document
        """
        return self._create_builder(suppress=suppress).build_report()

    def findings(self) -> list[str]:
        """List the conclusions.

        Returns
        -------
        list of str
            The verdicts on limits, then the other findings in order of importance.
        """
        return list(map(str, self._create_builder(suppress=False).build_conclusions().all_findings))

    def verdicts(self) -> list[str]:
        """List the conclusion on each limit.

        Returns
        -------
        list of str
            Empty if there are no limits.
        """
        return (
            list(map(str, self._create_builder(suppress=False).build_verdicts()))
            if self._result.limits
            else []
        )

    def summary(self) -> str:
        """Return one screen of text, which is also what `print` shows.

        Returns
        -------
        str
            The leading findings, the main groups and the verdicts. A Local Law 144 summary has all the
            tables that the law requires, so it can be longer.
        """
        return render_summary(self._create_builder(suppress=False).build_terminal_summary())

    def to_csv(self) -> str:
        """Return CSV in which no value can run as a formula.

        Returns
        -------
        str
            One row for each group. The column `kind` marks further rows of gaps, unknown groups and limits.
        """
        return build_csv_records(self._result).to_csv()

    def plot(self, attribute: str | None = None) -> Figure:
        """Draw the main statistics of each group with their confidence intervals.

        Parameters
        ----------
        attribute : str, optional
            The attribute or intersection to draw, such as "sex x race". The default is each single attribute.

        Returns
        -------
        matplotlib.figure.Figure
            A figure that pyplot does not manage. Save it with `savefig`.

        Examples
        --------
        >>> import evenhand as eh
        >>> report = eh.audit([1, 0, 1, 1] * 50, sensitive_features={"sex": ["F", "F", "M", "M"] * 50})
        >>> [axes.get_title("left") for axes in report.plot().axes]
        ['Selection rate by sex', 'Impact ratio by sex']
        """
        if attribute is not None and attribute not in self._result.attributes:
            raise InputError(
                t"{Parameter('attribute')} must be one of {format_values(self._result.attributes)}; got "
                t"{attribute!r}."
            )
        builder = self._create_builder(suppress=True)
        if not (charts := builder.build_charts(attribute)):
            raise InputError(
                t"Fewer than two groups have results that can be drawn. If groups are suppressed, merge "
                t"them, or lower {Parameter('min_cell')} from {self._options.min_cell}."
            )
        return render_figure(charts, builder.title)

    def _create_builder(self, *, suppress: bool) -> DocumentBuilder:
        result, masking = self._result, Redaction()
        if suppress and self._masked_result is not None:
            result, masking = self._masked_result, Redaction.from_masked_groups(result, self._masked_result)
        min_cell = self._options.min_cell if suppress else 0
        return DocumentBuilder(result, self._options.title, min_cell, self._disclosure, masking)

    def _serialize_fields(self) -> Mapping[str, object]:
        return serialize_result(self._result)

    def _build_records(self) -> Records:
        return build_group_records(self._result)
