"""The settings, method and row counts of a fit, by topic."""

from evenhand.messages import Parameter, Text, capitalize_first, format_count, join_series, join_text
from evenhand.policy.reporting.limits import describe_attribute, describe_limit, list_assumptions
from evenhand.policy.reporting.policy_view import PolicyView
from evenhand.policy.summary import FitSettings, PolicySummary

_MAX_LISTED_VALUES = 12
_VALUE_POLICY_SETTINGS = {
    "class": {
        "Objective": "Highest accuracy, if the probabilities are true",
        "Current model": "The most probable class",
    },
    "score": {"Objective": "Smallest mean squared change to the scores", "Current model": "The input score"},
}
_MEASURE_DEFINITIONS = {
    "class_share": "The proportion of a group who are assigned a class. The limit applies to every class.",
    "any_cutoff": "The limit applies to the selection rate at every possible threshold on the new score.",
}


def describe_settings(policy: PolicyView) -> dict[str, Text | None]:
    """Describe every setting of the fit, including those left at their defaults."""
    certificate, summary = policy.certificate, policy.fit_summary
    limits = [t"{describe_attribute(finding)}: {describe_limit(finding)}" for finding in certificate.findings]
    items: dict[str, Text | None] = {
        "Method": capitalize_first(policy.method.replace("_", " ")),
        "Limits before the edit" if certificate.lapsed else "Limits": join_text(limits or ["None"], "; "),
    }
    if not certificate.lapsed:
        level = certificate.confidence
        items["Confidence level"] = "No certificate was requested" if level is None else f"{100 * level:g}%"
        if policy.theta is not None:
            items["Theta"] = repr(policy.theta)
    if policy.rule.output_kind == "decision":
        items["Being selected"] = "Unfavorable" if policy.adverse else "Favorable"
        items["Lottery"] = t"Drawn from each person's {policy.id_column}" if policy.has_lottery else "None"
    if summary is None:
        return items
    items |= _VALUE_POLICY_SETTINGS.get(summary.output) or _describe_objective(summary)
    if (settings := summary.settings) is None:
        return items | {"Other settings": "The policy file does not record its costs, budget or fixed rate"}
    if summary.output == "decision":
        items |= _describe_decision_settings(summary, settings)
        if settings.lottery and not policy.has_lottery:
            items["Lottery"] = "Allowed, but not needed"
    return items | _describe_row_settings(summary, settings)


def describe_method(policy: PolicyView) -> dict[str, Text]:
    """Define the report's statistics, and state what the certificate guarantees and assumes."""
    certificate = policy.certificate
    items: dict[str, Text] = {}
    definitions = {
        "gap": "The highest group's rate minus the lowest group's.",
        "ratio": "The lowest group's rate divided by the highest group's, or by the reference group's.",
    }
    for finding in certificate.findings:
        items[capitalize_first(finding.kind)] = definitions[finding.kind]
        for name in _MEASURE_DEFINITIONS.keys() & finding.measures:
            items["Limited rate"] = _MEASURE_DEFINITIONS[name]
    if policy.fit_summary:
        items["Statistics"] = (
            "All values are from the development sample. Expect slightly worse results on new data."
        )
    if certificate.confidence and not certificate.lapsed:
        items["Certificate"] = (
            "The probability that a limit is certified and yet exceeded in the population is at most "
            f"{100 - 100 * certificate.confidence:g}%. This requires a large sample of independent rows that "
            "were not used to train the model. It holds while the model and the population stay the same."
        )
    if assumptions := list_assumptions(certificate):
        items["Assumptions"] = join_text(assumptions)
    return items | {"Scope": "This report is not a finding on whether the policy may lawfully be used."}


def describe_inputs(summary: PolicySummary) -> dict[str, Text]:
    """Account for the rows of the development sample, and for the values that were reinterpreted."""
    items: dict[str, Text] = {"Development sample": format_count(summary.rows, "row")}
    if summary.sample_fraction < 1:
        items["Validation rows"] = (
            f"The statistics are from {summary.sample_fraction:.0%} of these rows. The scorecard was trained "
            "on the others."
        )
    if summary.skipped_rows:
        items["Excluded because the score is missing"] = format_count(summary.skipped_rows, "row")
    if summary.negative_values:
        items["Values counted as negative"] = join_text(
            t"In {name}: {join_series(values, _MAX_LISTED_VALUES)}."
            for name, values in summary.negative_values.items()
        )
    if summary.nonresponse_counts:
        sentences = [
            t"In {name}: {_join_counts(counts)}." for name, counts in summary.nonresponse_counts.items()
        ]
        remedy = t"To treat one as a group, name it in {Parameter('keep_groups')}."
        items["Values counted as unknown"] = join_text([*sentences, remedy])
    return items


def _join_counts(counts: dict[str, int]) -> Text:
    return join_series((t"{value} ({count:,})" for value, count in counts.items()), _MAX_LISTED_VALUES)


def _describe_objective(summary: PolicySummary) -> dict[str, str]:
    baseline = "Unknown"
    if summary.before is not None:
        threshold = summary.threshold
        baseline = "The candidates' majority vote" if threshold is None else f"A threshold of {threshold:g}"
    objective = (
        "Lowest cost of errors" if summary.mean_cost else f"Highest {summary.objective.replace('_', ' ')}"
    )
    return {"Objective": objective, "Current model": baseline}


def _describe_decision_settings(summary: PolicySummary, settings: FitSettings) -> dict[str, str]:
    costs = (
        f"False positive {settings.false_positive_cost:g}, false negative {settings.false_negative_cost:g}"
    )
    if summary.objective == "balanced_accuracy":
        costs += ", with both outcomes weighted equally"
    budget, rate = settings.max_selection_rate, settings.selection_rate
    return {
        "Costs of errors": costs,
        "Budget": "None" if budget is None else f"At most {100 * budget:.4g}% get the favorable decision",
        "Fixed selection rate": "None" if rate is None else f"{100 * rate:.4g}%",
        "Leveling up": "Yes: nobody loses a favorable decision" if settings.level_up else "No",
    }


def _describe_row_settings(summary: PolicySummary, settings: FitSettings) -> dict[str, Text]:
    missing_outcomes = "None" if summary.has_outcomes else "All: no outcomes were given"
    if summary.has_outcomes and summary.missing_outcomes:
        treatment = (
            "assumed missing at random" if settings.missing_outcomes == "random" else "with no assumption"
        )
        treatment = treatment if summary.output == "decision" else "omitted only from the performance table"
        missing_outcomes = f"{summary.missing_outcomes:,}, {treatment}"
    return {
        "Stratified by": join_series(settings.controls or ["None"], 20),
        "Groups under 2%": "Excluded from the limits" if settings.exclude_small else "Not excluded",
        "Missing outcomes": missing_outcomes,
        "Survey weights": "Yes: all rates are weighted" if settings.weighted else "None",
    }
