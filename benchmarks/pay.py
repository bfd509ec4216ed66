"""Time pay gap reports and plans of raises for 200,000 employees, against their adjusted audit."""

from functools import partial

import numpy as np
import polars as pl

import evenhand as eh
from benchmarks.timing import measure_time, print_comparison_header, report_time_ratio

ROW_COUNT = 200_000
FACTORS = ["job", "site", "years"]


def simulate_staff(row_count):
    rng = np.random.default_rng(0)
    sex, job = rng.choice(["F", "M"], row_count), rng.integers(0, 40, row_count)
    years = rng.uniform(0, 35, row_count).round(1)
    pay = 30_000 * 1.03**job * 1.01**years * 0.95 ** (sex == "F") * rng.lognormal(0, 0.1, row_count)
    return pl.DataFrame(
        {
            "sex": sex,
            "job": [f"job {code}" for code in job],
            "site": rng.choice(list("ABCDEFGH"), row_count),
            "years": years,
            "pay": pay.round(2),
            "bonus": (pay * rng.choice([0, 0.1], row_count)).round(2),
        }
    )


def main():
    columns = {"sensitive_features": "sex", "reference": "M", "data": simulate_staff(ROW_COUNT)}
    report_gap = partial(
        eh.report_pay_gap, "pay", standard="eu", variable_pay="bonus", category="job", **columns
    )
    plan = partial(eh.plan_raises, "pay", adjust=FACTORS, max_raise=0.1, **columns)
    jobs = {
        "EU pay gap report": report_gap,
        "EU pay gap report with 41 adjusted gaps": partial(report_gap, adjust=FACTORS),
        "Raises to a target": partial(plan, target_gap=0.02),
        "Raises to a target at least cost": partial(plan, target_gap=0.02, strategy="least_cost"),
        "Raises within a budget": partial(plan, budget=1e8),
    }
    audit = partial(eh.audit, "pay", kind="amount", log=True, adjust=FACTORS, **columns)
    audit_seconds, _ = measure_time(lambda: audit().to_dict())
    print_comparison_header()
    for name, run_job in jobs.items():
        seconds, _ = measure_time(lambda run_job=run_job: run_job().to_dict())
        report_time_ratio(f"{name}, 200,000 employees", "Adjusted audit", seconds, audit_seconds, 2)


if __name__ == "__main__":
    main()
