import json

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import evenhand as eh
from tests.assertions import assert_consistent_document, raises_input_error

FACTORS = ["job", "years"]
STRATEGIES = ["furthest_below", "least_cost"]
FLAGS = ["--group", "sex", "--pay", "pay", "--adjust", "job", "--adjust", "years"]


def plan_staff(data, **options):
    return eh.plan_raises("pay", **{"sensitive_features": "sex", "adjust": FACTORS, "data": data} | options)


def audit_gaps(data, pay, *, log=True):
    report = eh.audit(
        "pay",
        sensitive_features="sex",
        kind="amount",
        log=log,
        reference="M",
        adjust=FACTORS,
        data=data.with_columns(pay=pay),
    )
    groups = report.to_dict()["attributes"]["sex"]["groups"]
    return {label: -group["adjusted_difference"]["value"] for label, group in groups.items() if label != "M"}


def simulate_staff(seed, row_count, labels):
    rng = np.random.default_rng(seed)
    sex, years = np.resize(labels, row_count), rng.uniform(0, 20, row_count)
    years += 4 * (sex == "M")
    job = rng.permutation(np.resize(["a", "b"], row_count))
    pay = 100 * 1.02**years * 1.5 ** (job == "b") * 0.85 ** (sex != "M") * rng.lognormal(0, 0.08, row_count)
    return pl.DataFrame({"sex": sex, "job": job, "years": years, "pay": pay})


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("log", "target"), [(True, 0.02), (True, 0), (False, 900)])
def test_an_audit_of_the_new_pay_gives_the_target_for_every_group(strategy, log, target):
    data = simulate_staff(0, 400, ["M", "F", "M", "X", None])
    data = data.with_columns(pay=pl.when(pl.int_range(400) % 37 > 0).then(400 * pl.col("pay")))
    frame = plan_staff(data, target_gap=target, strategy=strategy, log=log).to_frame()
    assert audit_gaps(data, frame["new_pay"], log=log) == pytest.approx(
        {"F": target, "X": target}, rel=1e-8, abs=1e-8
    )
    assert frame["pay"].equals(data["pay"])
    assert frame["new_pay"].is_null().equals(data["pay"].is_null())
    assert set(frame.filter(pl.col("raise_amount") > 0)["group"]) == {"F", "X"}


def test_hours_change_the_amounts_and_not_the_rates(staff):
    expected = plan_staff(staff, target_gap="2%").to_frame()["raise_amount"] * staff["fte"]
    plan = plan_staff(staff.with_columns(pay=pl.col("pay") * pl.col("fte")), target_gap=0.02, hours="fte")
    np.testing.assert_allclose(plan.to_frame()["raise_amount"], expected, atol=1e-6)


@given(
    seed=st.integers(0, 1000),
    labels=st.sampled_from([["M", "F"], ["M", "F", "X"]]),
    budget=st.floats(0, 600),
    max_raise=st.floats(0, 0.4),
    strategy=st.sampled_from(STRATEGIES),
    log=st.booleans(),
)
@pytest.mark.slow
def test_the_floor_the_ceiling_the_cap_and_the_budget_hold(seed, labels, budget, max_raise, strategy, log):
    data = simulate_staff(seed, 36, labels)
    plan = plan_staff(data, budget=budget, max_raise=max_raise, strategy=strategy, log=log)
    pay, expected_pay, amounts, new_pay = plan.to_frame()[:, 1:5].to_numpy().T
    assert (new_pay >= pay).all()
    assert (new_pay <= np.maximum(pay, expected_pay)).all()
    assert (amounts <= max_raise * pay * (1 + 1e-12)).all()
    assert plan.cost <= budget
    np.testing.assert_allclose(new_pay, pay + amounts)
    summary = plan.to_dict()
    assert summary["gap_after"] <= summary["gap_before"] + 1e-9
    assert summary["gap_after"] == pytest.approx(
        max(audit_gaps(data, pl.Series(new_pay), log=log).values()), abs=1e-7
    )
    if budget < summary["curve"][-1]["cost"]:
        assert plan.cost == pytest.approx(budget, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("labels", [["M", "F"], ["M", "F", "X"]])
@pytest.mark.parametrize(("log", "target"), [(True, 0.09), (False, 14)])
def test_least_cost_matches_a_general_solver(seed, labels, log, target):
    data = simulate_staff(seed, 30, labels)
    plan = plan_staff(
        data, target_gap=target, max_raise=0.2, strategy="least_cost", log=log, functional_form="linear"
    )
    pay, sex = data["pay"].to_numpy(), data["sex"].to_numpy()
    indicators = np.column_stack([sex == label for label in labels[1:]])
    factors = np.column_stack([np.ones(len(pay)), data["years"], data["job"] == "b"])
    projection = np.linalg.pinv(np.hstack([factors, indicators]))
    predictions = factors @ projection[:3] @ (np.log(pay) if log else pay)
    max_amounts = np.clip((np.exp(predictions) if log else predictions) - pay, 0, 0.2 * pay) * (sex != "M")

    def compute_slack(amounts):
        differences = projection[3:] @ (np.log(pay + amounts) if log else pay + amounts)
        return 100 * (np.expm1(differences) + target) if log else differences + target

    solution = minimize(
        np.sum,
        max_amounts,
        jac=np.ones_like,
        method="SLSQP",
        bounds=[(0, amount) for amount in max_amounts],
        constraints={"type": "ineq", "fun": compute_slack},
        options={"maxiter": 500, "ftol": 1e-9},
    )
    assert solution.success
    assert plan.cost == pytest.approx(solution.fun, rel=1e-4)


def test_those_furthest_below_are_raised_to_a_common_shortfall(staff):
    women = plan_staff(staff, target_gap=0.02).to_frame().filter(group="F")
    ratios = women["new_pay"] / women["expected_pay"]
    np.testing.assert_allclose(ratios.filter(women["raise_amount"] > 0), ratios.min())


@pytest.mark.parametrize("options", [{"max_raise": 0.01}, {"budget": 1000}])
@pytest.mark.parametrize("labels", [["M", "F"], ["M", "F", "X"]])
def test_an_unattainable_target_names_the_closest_one(options, labels):
    data = simulate_staff(0, 300, labels)
    with pytest.raises(eh.InfeasibleError, match=next(iter(options))) as exception_info:
        plan_staff(data, target_gap=0.02, **options)
    closest = exception_info.value.closest
    assert plan_staff(data, target_gap=closest, **options).to_dict()["gap_after"] == pytest.approx(closest)
    with pytest.raises(eh.InfeasibleError):
        plan_staff(data, target_gap=closest - 1e-5, **options)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_budget_is_spent_on_other_groups_after_one_reaches_the_cap(strategy):
    data = simulate_staff(0, 300, ["M", "F", "X"])
    data = data.with_columns(pay=pl.col("pay") * pl.when(sex="X").then(0.6).otherwise(1))
    groups = plan_staff(data, budget=1e6, max_raise=0.1, strategy=strategy).to_dict()["groups"]
    assert groups["X"]["after"]["adjusted_gap"] > groups["F"]["before"]["adjusted_gap"]
    assert groups["F"]["after"]["adjusted_gap"] < groups["F"]["before"]["adjusted_gap"] - 0.05


@pytest.mark.parametrize("known_count", [0, 3])
def test_a_group_with_too_few_known_amounts_has_no_target(staff, known_count):
    others = staff.head(60).with_columns(sex=pl.lit("X"), pay=pl.when(pl.col("id") < known_count).then("pay"))
    plan = plan_staff(pl.concat([staff, others]), target_gap=0.02)
    assert [group["targeted"] for group in plan.to_dict()["groups"].values()] == [True, False]
    assert f"{60 - known_count} in X" in plan.findings()[1]
    assert_consistent_document(plan.build_document())


def test_hourly_rates_among_salaries_are_an_error_or_with_a_cap_a_finding(staff):
    data = staff.with_columns(pay=pl.when(pl.col("id") < 40, sex="F").then(20.0).otherwise("pay"))
    with raises_input_error("max_raise", "same period"):
        plan_staff(data, target_gap=0.02)
    assert "another period" in plan_staff(data, budget=1000, max_raise=0.1).findings()[1]


def test_no_raise_is_proposed_for_a_group_that_is_paid_more(staff):
    plan = plan_staff(staff, target_gap=0.02, reference="F")
    assert plan.cost == 0
    assert "F is paid less than M" in plan.findings()[1]
    assert_consistent_document(plan.build_document())


@pytest.mark.parametrize(("strategy", "max_ratio"), [("furthest_below", 0.7), ("least_cost", 0.45)])
def test_halving_the_gap_in_montgomery_costs_less_than_a_uniform_raise(montgomery, strategy, max_ratio):
    options = {"sensitive_features": "Gender", "adjust": "Grade", "data": montgomery, "strategy": strategy}
    gap = eh.plan_raises("Base_Salary", budget=0, **options).to_dict()["gap_before"]
    summary = eh.plan_raises("Base_Salary", target_gap=gap / 2, **options).to_dict()
    uniform_cost = montgomery.filter(Gender="F")["Base_Salary"].sum() * ((1 - gap / 2) / (1 - gap) - 1)
    assert summary["uniform_cost"] == pytest.approx(uniform_cost)
    assert summary["cost"] <= max_ratio * uniform_cost


def test_a_page_hides_a_tiny_group_and_the_cost_of_a_few_raises(staff):
    data = pl.concat([staff, staff.head(1).with_columns(sex=pl.lit("X"))])
    plan = plan_staff(data, budget=777, strategy="furthest_below")
    assert 0 < plan.to_dict()["raise_count"] < 5
    assert plan.to_frame()["reason"][-1] == "Group is too small for a target"
    document = plan.build_document()
    assert all(cell.is_suppressed for row in document.summary[0].rows if row[0] == "X" for cell in row[2:])
    assert "777" not in " ".join(map(str, document.findings))
    assert all(cell.is_suppressed for cell in document.sections[0].blocks[0].quantities)
    assert all(row[2].is_suppressed for row in document.summary[0].rows)
    assert_consistent_document(document)


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"target_gap": None}, "budget"),
        ({"target_gap": 2}, "target_gap"),
        ({"target_gap": "two"}, "target_gap"),
        ({"budget": -1}, "budget"),
        ({"max_raise": 10}, "max_raise"),
        ({"strategy": "uniform"}, "strategy"),
        ({"adjust": []}, "adjust"),
        ({"adjust": "title"}, "adjust"),
        ({"sensitive_features": ["sex", "job"]}, "sensitive_features"),
    ],
)
def test_invalid_arguments_are_errors(staff, options, parameter):
    with raises_input_error(parameter):
        plan_staff(staff.with_columns(title=pl.col("sex") + "x"), **{"target_gap": 0.02} | options)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_the_command_writes_the_raises_of_the_selected_rows(staff, staff_file, cli, suffix):
    output = staff_file.with_name("raises" + suffix)
    flags = [*FLAGS, "--target-gap", "2%", "--where", "job!=clerk", "-o", output, "--format", "json"]
    exit_code, stdout, _ = cli("raises", staff_file, *flags)
    selected = staff.filter(pl.col("job") != "clerk")
    plan = plan_staff(selected.lazy(), target_gap=0.02)
    assert (exit_code, json.loads(stdout)["cost"]) == (0, pytest.approx(plan.cost))
    written = pl.read_csv(output) if suffix == ".csv" else pl.read_excel(output)
    assert written["id"].cast(pl.Int64).equals(selected["id"])
    np.testing.assert_allclose(written["new_pay"], plan.to_frame()["new_pay"])
    assert_consistent_document(plan.build_document())


def test_the_command_writes_nothing_if_the_target_is_unattainable(staff_file, cli):
    outputs = ["-o", staff_file.with_name("raises.csv"), "--report", staff_file.with_name("raises.html")]
    exit_code, _, stderr = cli(
        "raises", staff_file, *FLAGS, "--target-gap", "0", "--max-raise", "1%", *outputs
    )
    assert exit_code != 0
    assert "closest attainable target is --target-gap 0.0" in " ".join(stderr.split())
    assert list(staff_file.parent.iterdir()) == [staff_file]


@pytest.mark.parametrize(("budget", "is_shown"), [("3", False), ("54321", True)])
def test_the_page_shows_the_budget_only_with_the_cost(staff_file, cli, budget, is_shown):
    page = staff_file.with_name("raises.html")
    cli("raises", staff_file, *FLAGS, "--budget", budget, "-o", page.with_suffix(".csv"), "--report", page)
    text = page.read_text()
    assert (f"budget = {budget}" in text, "# budget is suppressed" in text) == (is_shown, not is_shown)
    assert "as a percentage of the former" in text
