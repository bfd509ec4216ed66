"""`policy_report`: a policy's report as one HTML page."""

from collections.abc import Mapping

from evenhand.policy.policy import Policy
from evenhand.policy.reporting.report import PolicyReport
from evenhand.report.result import ReportOptions


def policy_report(
    policy: Policy,
    *,
    source: Mapping[str, str] | None = None,
    title: str | None = None,
    min_cell: int = 5,
    settings: str = "",
) -> str:
    """Return an offline HTML page on a policy: its limits, its effect on each group, and its rule.

    Parameters
    ----------
    policy : Policy
        The policy to describe. Fit it with `curve=True` to have the trade-off between accuracy and the limit
        on the page.
    source : mapping of str to str, default=None
        The provenance of the input, such as its file name and its checksum under the key "SHA-256".
    title : str, default=None
        The page's heading. With None, it is "Decision policy".
    min_cell : int, default=5
        Results for fewer people than this are suppressed, as are results from which they could be
        calculated by subtraction. With 0, all are shown.
    settings : str, default=""
        The TOML with which `evenhand fit --config` would repeat the fit, to show at the end.

    Returns
    -------
    str
        The page, which `evenhand fit --report` also writes.

    See Also
    --------
    fit_policy : Fits the policy.

    Examples
    --------
    >>> import evenhand as eh
    >>> policy = eh.fit_policy([0.4, 0.1, 0.9, 0.6], [1, 0, 1, 0], sensitive_features=list("FFMM"))
    >>> "<title>Loans, 2026</title>" in policy_report(policy, title="Loans, 2026")
    True
    """
    return PolicyReport(policy, ReportOptions(title, min_cell)).to_html(source=source, settings=settings)
