from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import evenhand as eh
from tests.assertions import raises_input_error
from tests.monitoring.helpers import (
    DAY,
    IS_FEMALE,
    MONTH,
    get_group_histories,
    get_statistics,
    make_rows,
    run_in_sequence,
    run_monitor,
)

ID = pl.col("id")


def assert_contains_exactly(result, rows):
    assert get_group_histories(result) == get_group_histories(run_monitor(rows))


def test_monthly_and_repeated_runs_equal_a_single_run(rows):
    expected = run_monitor(rows)
    monthly_runs = [rows.filter(month == MONTH) for month in (1, 2, 2, 3, 1, 4, 5, 6, 6)]
    cumulative_runs = [rows.filter(month >= MONTH) for month in range(1, 7)]
    assert get_statistics(run_in_sequence(monthly_runs)) == get_statistics(expected)
    assert get_statistics(run_in_sequence(cumulative_runs)) == get_statistics(expected)
    assert run_in_sequence([rows, rows]).state.to_json() == expected.state.to_json()


@pytest.mark.parametrize(
    "conditions",
    [
        [DAY <= 10, DAY <= 20, DAY <= 31],
        [DAY <= 10, DAY > 20, DAY.is_between(11, 20), DAY.is_between(11, 20), DAY <= 31, DAY > 15],
        [DAY % 2 == 0, DAY % 2 == 1],
        [DAY <= 20, DAY > 10],
        [(DAY != 12) | (ID % 2 == 0), DAY <= 31],
        [ID < 10_000, ID < 15_000, ID >= 0],
        [MONTH > 2, MONTH <= 2],
    ],
    ids=["growing", "disjoint", "alternate days", "rolling", "late rows resent", "partial last day", "late"],
)
def test_periods_are_completed_without_changing_earlier_batches(rows, conditions):
    runs = [rows.filter(condition) for condition in conditions]
    result = run_in_sequence(runs)
    assert_contains_exactly(result, rows)
    assert result.alarm is not None
    first_counts = run_monitor(runs[0]).state.batch_statistics.sums.count
    assert np.array_equal(result.state.batch_statistics.sums.count[: len(first_counts)], first_counts)


@pytest.mark.parametrize(
    "is_late", [(DAY >= 30) & IS_FEMALE & (pl.col("decision") == 0), (DAY == 12) & (ID % 2 == 0)]
)
def test_late_rows_on_counted_dates_need_append(rows, is_late):
    january = rows.filter(MONTH == 1)
    previous = run_monitor(january.filter(~is_late))
    with raises_input_error("append", "2024-01") as exception_info:
        run_monitor(january.filter(is_late), resume=previous)
    assert "replace" in exception_info.value.parameters
    appended = run_monitor(january.filter(is_late), resume=previous, append=True)
    assert_contains_exactly(appended, january)
    assert_contains_exactly(run_monitor(january, resume=appended), january)


def test_appended_late_refusals_raise_the_same_alarm_as_one_file(rows):
    january = rows.filter(MONTH == 1)
    refusals = (
        january.filter(IS_FEMALE)
        .head(800)
        .with_columns(day=pl.date(2024, 1, 30 + ID % 2), decision=pl.lit(0, pl.Int64))
    )
    assert run_monitor(pl.concat([january, refusals])).alarm == "2024-01"
    assert run_monitor(refusals, resume=run_monitor(january), append=True).alarm == "2024-01"
    assert run_in_sequence([january, pl.concat([january, refusals])]).alarm == "2024-01"
    assert run_in_sequence([january.filter(DAY < 30), refusals]).alarm == "2024-01"


@pytest.mark.parametrize("period", [pl.col("day"), pl.lit("2024-01")], ids=["dates", "month names"])
def test_second_office_in_the_same_month_needs_append(rows, period):
    january = rows.filter(MONTH == 1).sample(700, seed=0, shuffle=True).with_columns(day=period)
    previous = run_monitor(january[:300])
    with raises_input_error("append", "2024-01"):
        run_monitor(january[300:], resume=previous)
    assert run_monitor(january[300:], resume=previous, append=True).to_dict()["rows"] == [700]


@pytest.mark.parametrize("is_first_run", [False, True])
def test_retried_append_is_counted_once(rows, is_first_run, tmp_path):
    early, late = rows.filter(ID % 2 == 0), rows.filter(ID % 2 == 1)
    run_in_sequence([late, early] if is_first_run else [early, late], append=True).save(
        path := tmp_path / "s.json"
    )
    with raises_input_error("on_duplicate", "2024-01"):
        run_monitor(late, resume=path, append=True)
    assert (
        run_monitor(late, resume=path, append=True, on_duplicate="skip").state.to_json()
        == eh.Watch.load(path).state.to_json()
    )
    assert_contains_exactly(
        run_monitor(late, resume=path, append=True, on_duplicate="add"), pl.concat([rows, late])
    )


def test_replaced_rows_can_be_appended_again(rows):
    early, late = rows.filter(ID % 2 == 0), rows.filter(ID % 2 == 1)
    result = run_in_sequence([early, late], append=True)
    result = run_monitor(early.filter(MONTH == 2), resume=result, replace=True)
    assert_contains_exactly(run_monitor(late, resume=result, append=True, on_duplicate="skip"), rows)


def test_more_rows_of_one_source_do_not_displace_those_appended_from_another(rows):
    january = rows.filter(MONTH == 1)
    other_office = rows.filter(MONTH == 2).head(10).with_columns(day=date(2024, 1, 12))
    previous = run_monitor(
        other_office, resume=run_monitor(january.filter((DAY != 12) | (ID % 2 == 0))), append=True
    )
    with raises_input_error("append", "2024-01"):
        run_monitor(january, resume=previous)


@pytest.mark.parametrize("option", ["append", "replace"])
def test_completing_a_part_selected_by_its_decisions_clears_its_false_alarm(rows, option):
    january, is_late = rows.filter(MONTH == 1), IS_FEMALE & (pl.col("decision") == 0)
    previous = run_monitor(january.filter(~is_late))
    assert previous.alarm == "2024-01"
    result = run_monitor(
        january.filter(is_late) if option == "append" else january, resume=previous, **{option: True}
    )
    assert get_statistics(result) == get_statistics(run_monitor(january))
    assert "cleared the alarm" in " ".join(result.remarks())


@pytest.mark.parametrize(("every", "step"), [("month", 1), ("day", 20)])
@pytest.mark.parametrize("is_late", [IS_FEMALE, ~IS_FEMALE])
def test_groups_appended_one_after_another_equal_one_file(rows, is_late, every, step):
    rows = rows.filter(MONTH >= 4).gather_every(step)
    expected = run_monitor(rows, every=every).alarm
    assert expected is not None
    assert (
        run_in_sequence([rows.filter(~is_late), rows.filter(is_late)], every=every, append=True).alarm
        == expected
    )


def test_few_rows_that_equal_counted_ones_are_not_assumed_to_repeat_them():
    def run_days(days, **options):
        size = len(days)
        dates = [date(2024, 1, day) for day in days]
        return eh.monitor([1] * size, period=dates, sensitive_features=["F"] * size, every="month", **options)

    previous = run_days([1, 2, 3], max_gap=0.05)
    for days in ([3], [3, 4]):
        with raises_input_error("append"):
            run_days(days, resume=previous)
    assert run_days([1, 2, 3, 4], resume=previous).to_dict()["rows"] == [4]


@pytest.mark.parametrize("condition", [ID % 2 == 0, DAY > 10], ids=["fewer rows", "shifted dates"])
def test_replace_supersedes_the_overlapping_batches(rows, condition):
    april = rows.filter(MONTH == 4)
    replaced = run_monitor(april.filter(condition), resume=run_monitor(april.filter(DAY <= 20)), replace=True)
    assert get_statistics(replaced) == get_statistics(run_monitor(april.filter(condition)))


def test_fewer_rows_need_replace_and_are_reported(rows):
    april = rows.filter(MONTH == 4)
    with raises_input_error("replace", "2024-04"):
        run_monitor(april.filter(ID % 2 == 0), resume=run_monitor(april))
    result = run_monitor(april.filter(ID % 2 == 0), resume=run_monitor(april), replace=True)
    assert f"{len(april.filter(ID % 2 == 1)):,}" in " ".join(result.remarks())


def test_dates_dropped_by_a_replacement_can_be_sent_again(rows):
    april = rows.filter(MONTH == 4)
    replaced = run_monitor(april.filter(DAY > 10), resume=run_monitor(april.filter(DAY <= 20)), replace=True)
    assert_contains_exactly(run_monitor(april.filter(DAY <= 10), resume=replaced), april)


def test_corrected_decisions_need_replace(rows):
    correct_rows = rows.filter(MONTH < 4)
    wrong_rows = correct_rows.with_columns(pl.col("decision") * ((MONTH != 2) | ~IS_FEMALE))
    assert run_monitor(wrong_rows).alarm == "2024-02"
    for correction in (correct_rows.filter(MONTH == 2), correct_rows):
        with raises_input_error("replace", "2024-02"):
            run_in_sequence([wrong_rows, correction])
        corrected = run_in_sequence([wrong_rows, correction], replace=True)
        assert get_statistics(corrected) == get_statistics(run_monitor(correct_rows))


def test_corrected_date_is_not_counted_twice(rows):
    january = rows.filter(MONTH == 1, DAY != 13)
    moved_rows = january.with_columns(day=pl.when(DAY == 12).then(date(2024, 1, 13)).otherwise("day"))
    with raises_input_error("replace"):
        run_in_sequence([january, moved_rows])


@pytest.mark.parametrize("column", ["label", "weight"])
def test_changed_outcomes_or_weights_need_replace(rows, column):
    options = {"y_true": "label", "sample_weight": "weight"}
    with raises_input_error("replace"):
        run_in_sequence([rows, rows.with_columns(pl.col(column).reverse())], **options)


def test_pending_decisions_are_filled_in(rows):
    pending_rows = rows.with_columns(pl.when(ID < 23_000).then("decision"))
    result = run_in_sequence([pending_rows, rows])
    assert_contains_exactly(result, rows)
    assert not any(result.to_dict()["skipped_rows"])


def test_times_of_day_separate_runs_within_a_day(rows):
    timed_rows = rows.head(2000).with_columns(day=datetime(2024, 1, 1, 0, 1) + pl.duration(minutes=ID))
    result = run_in_sequence([timed_rows[:500], timed_rows[500:900], timed_rows[:1200], timed_rows])
    assert_contains_exactly(result, timed_rows)
    # The same rows without their times are neither new nor recognizable.
    with raises_input_error("replace"):
        run_monitor(timed_rows.with_columns(pl.col("day").dt.date()), resume=result)


def send_runs(data, runs):
    """Send `runs`, each a frame with ids, and check after each that the monitor has the rows sent so far.

    After each, some of the runs that were appended so far are retried.
    """
    result, accepted_rows, appended_runs = None, runs[0].clear(), []
    for run in runs:
        options = {"max_gap": 0.05} if result is None else {"resume": result}
        try:
            result = run_monitor(run, counts="count", **options)
        except eh.InputError as error:
            assert "append" in error.parameters
            event("a run was rejected")
            # Follow the error's advice for the rows that are additional.
            if (run := run.join(accepted_rows, on="id", how="anti")).is_empty():
                continue
            result = run_monitor(run, counts="count", resume=result, append=True, on_duplicate="add")
            appended_runs.append(run)
        for retry in (item for item in appended_runs if data.draw(st.booleans())):
            with raises_input_error("on_duplicate"):
                run_monitor(retry.reverse(), counts="count", resume=result, append=True)
            result = run_monitor(retry, counts="count", resume=result, append=True, on_duplicate="skip")
        accepted_rows = pl.concat([accepted_rows, run]).unique("id")
        assert get_group_histories(result) == get_group_histories(run_monitor(accepted_rows, counts="count"))


def draw_runs(data, rows, part_indices):
    """Draw an order of the parts, with repeats and with resends of everything so far."""
    parts = rows.with_columns(part=pl.Series(part_indices)).partition_by("part")
    indices = list(range(len(parts)))
    order = data.draw(st.permutations(indices + data.draw(st.lists(st.sampled_from(indices), max_size=3))))
    is_cumulative = data.draw(st.lists(st.booleans(), min_size=len(order), max_size=len(order)))
    return [
        pl.concat(
            parts[index] for index in (set(order[: step + 1]) if is_cumulative[step] else [order[step]])
        )
        for step in range(len(order))
    ]


@pytest.mark.slow
@settings(max_examples=100)
@given(st.data())
def test_random_parts_of_aggregated_rows_give_exactly_those_rows_or_an_error(data):
    """The counts are distinct powers of two, since runs with equal counts are indistinguishable."""
    offsets = st.sampled_from([0, 24, 30, 36, 48, 24 * 31, 24 * 32, 24 * 60])
    records = data.draw(
        st.lists(st.tuples(offsets, st.sampled_from("FM"), st.integers(0, 1)), min_size=2, max_size=12)
    )
    rows = pl.DataFrame(
        [
            (index, datetime(2024, 1, 1) + timedelta(hours=hours), sex, decision, 2**index)
            for index, (hours, sex, decision) in enumerate(records)
        ],
        schema=["id", "day", "sex", "decision", "count"],
        orient="row",
    )
    part_indices = data.draw(st.lists(st.integers(0, 3), min_size=len(rows), max_size=len(rows)))
    send_runs(data, draw_runs(data, rows, part_indices))


@pytest.mark.slow
@given(st.data(), st.randoms(), st.sampled_from(["row", "day", "time"]), st.integers(2, 5))
def test_random_parts_of_single_rows_give_exactly_those_rows_or_an_error(data, random, unit, part_count):
    rows = make_rows().filter(MONTH <= 2, ID % 8 == 0).with_columns(count=1)
    rng = np.random.default_rng(random.getrandbits(32))
    part_indices = {
        "row": rng.integers(part_count, size=len(rows)),
        "day": rng.integers(part_count, size=61)[rows["day"].dt.ordinal_day().to_numpy()],
        "time": np.searchsorted(np.sort(rng.integers(len(rows), size=part_count - 1)), np.arange(len(rows))),
    }[unit]
    send_runs(data, draw_runs(data, rows, part_indices))


def test_returning_people_are_not_counted_as_new(rows):
    february, both_months = rows.filter(MONTH == 2), rows.filter(MONTH <= 2)
    previous = run_monitor(rows.filter(MONTH == 1), person="id")
    with raises_input_error("new_people", "2024-01"):
        run_monitor(february, person="id", resume=previous)
    for options in ({}, {"person": "id", "append": True}):
        with raises_input_error("person"):
            run_monitor(both_months, resume=previous, **options)
    expected = get_statistics(run_monitor(both_months, person="id"))
    assert get_statistics(run_monitor(both_months, person="id", resume=previous)) == expected
    assert get_statistics(run_monitor(february, person="id", resume=previous, new_people=True)) == expected


def test_returning_people_give_the_same_evidence_in_several_runs(rows):
    rows = rows.with_columns(ID % 3000)
    result = run_in_sequence([rows.filter(month >= MONTH) for month in (1, 2, 4, 6)], person="id")
    expected = run_monitor(rows, person="id").to_frame()["evidence"].to_list()
    assert result.to_frame()["evidence"].to_list() == pytest.approx(expected)


@pytest.mark.parametrize("year", [2052, 2025, 2014])
def test_outlying_date_needs_keep_dates(rows, year):
    outlier = rows.head(1).with_columns(day=date(year, 6, 5))
    with raises_input_error("keep_dates", f"{year}-06"):
        run_monitor(pl.concat([rows, outlier]))
    with raises_input_error("keep_dates", f"{year}-06"):
        run_in_sequence([rows, outlier])
    result = run_monitor(outlier, resume=run_monitor(rows), keep_dates=True)
    assert f"{year}-06" in run_monitor(rows, resume=result).periods


def test_interruption_of_a_year_is_plausible(rows):
    later_rows = rows.filter(MONTH == 1).with_columns(pl.col("day").dt.offset_by("18mo"))
    assert run_in_sequence([rows, later_rows]).periods[-1] == "2025-07"
