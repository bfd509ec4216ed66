"""Choosing the topics that apply to an audit."""

from evenhand.auditing.reporting.columns import SIGNED_POINTS
from evenhand.auditing.reporting.group_tables import AttributeView
from evenhand.auditing.reporting.topics.adjustment import AdjustmentTopic
from evenhand.auditing.reporting.topics.amounts import AmountTopic
from evenhand.auditing.reporting.topics.base import Topic
from evenhand.auditing.reporting.topics.classes import ClassTopic
from evenhand.auditing.reporting.topics.custom_metrics import CustomMetricTopic
from evenhand.auditing.reporting.topics.decisions import DecisionTopic
from evenhand.auditing.reporting.topics.error_rates import ErrorRateTopic
from evenhand.auditing.reporting.topics.probabilities import ProbabilityTopic
from evenhand.auditing.reporting.topics.scores import ScoreTopic
from evenhand.auditing.results import AuditResult
from evenhand.report.quantities import Unit


def select_topics(result: AuditResult, views: list[AttributeView]) -> list[Topic]:
    """Return the topic of the audit's kind, followed by those of its options."""
    shown_groups = [row.group for view in views[:1] for row in view.unadjusted.shown_rows if row.group]
    topics: list[Topic | None]
    match result.kind:
        case "decision":
            adjustment = AdjustmentTopic(result, SIGNED_POINTS) if result.factors else None
            error_rates = ErrorRateTopic(result) if result.has_outcomes else None
            topics = [DecisionTopic(result, adjustment), adjustment, error_rates]
        case "amount":
            magnitudes = (abs(group.mean.value or 0) for group in shown_groups if group.mean)
            amounts = AmountTopic(result, Unit.from_magnitude(max(magnitudes, default=1)))
            topics = [amounts, amounts.adjustment]
        case "score":
            topics = [ScoreTopic(result)]
        case "class":
            topics = [ClassTopic(result)]
    selected_topics = [topic for topic in topics if topic]
    if metric_names := next((list(group.metrics) for group in shown_groups if group.metrics), None):
        selected_topics.append(CustomMetricTopic(result, metric_names))
    if result.probabilities:
        adjusted = [topic.adjusted for topic in selected_topics if isinstance(topic, AdjustmentTopic)]
        selected_topics.append(ProbabilityTopic(result, selected_topics[0], adjusted))
    return selected_topics
