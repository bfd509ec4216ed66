"""Every analysis of one monitor state, each computed at most once."""

from functools import cached_property

from evenhand.monitoring.context import MonitorContext
from evenhand.monitoring.coverage import find_unmonitored_periods, find_unresolved_period
from evenhand.monitoring.detector import run_per_person_tests, run_sequential_tests
from evenhand.monitoring.history import compute_history
from evenhand.monitoring.results import History, UnmonitoredPeriod
from evenhand.monitoring.state import MonitorState
from evenhand.monitoring.updates import PeriodLabel


class MonitorAnalysis:
    """The results for `state`. Each list has one entry for each of `context.limits`."""

    def __init__(self, state: MonitorState) -> None:
        self.state, self.context = state, MonitorContext.from_state(state)
        self.limits = run_sequential_tests(self.context)

    @property
    def alarm(self) -> PeriodLabel | None:
        """The earliest alarm of any limit."""
        alarms = [result.alarm for result in self.limits if result.alarm is not None]
        return min(alarms, key=self.context.period_labels.index, default=None)

    @cached_property
    def history(self) -> History:
        """The statistics of each period."""
        return compute_history(self.context, self.context.period_totals)

    @cached_property
    def unmonitored_periods(self) -> list[list[UnmonitoredPeriod]]:
        """The periods that could not be monitored, in chronological order."""
        labels, periods_by_limit = self.context.period_labels, []
        for (limit, metric), alarm in zip(self.context.limits, self.per_person_alarms, strict=True):
            periods = {item.period: item for item in find_unmonitored_periods(self.context, limit, metric)}
            if alarm is not None:  # it persists, as an alarm does
                periods |= {
                    label: UnmonitoredPeriod(label, "per_person") for label in labels[labels.index(alarm) :]
                }
            periods_by_limit.append([periods[label] for label in labels if label in periods])
        return periods_by_limit

    @cached_property
    def per_person_alarms(self) -> list[PeriodLabel | None]:
        """The first period by which a limit that has no alarm is shown to be exceeded per person."""
        return [
            per_person.alarm if per_row.alarm is None else None
            for per_row, per_person in zip(
                self.limits, run_per_person_tests(self.context) or self.limits, strict=True
            )
        ]

    @cached_property
    def unresolved_periods(self) -> list[UnmonitoredPeriod | None]:
        """The latest unmonitored period that too few monitored rows have followed."""
        return [find_unresolved_period(self.context, periods) for periods in self.unmonitored_periods]
