"""The demo's steps: audit, mitigate and audit again, with observed and then randomized attributes; monitor.

The simulation has every applicant's potential outcome. The audits, fits and files receive only the outcomes
that the lender observes.
"""

import calendar
import tomllib
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import numpy as np
import polars as pl

from evenhand.auditing.api import audit
from evenhand.demo import lender
from evenhand.demo.readme import README
from evenhand.mitigation.api.fit_policy import fit_policy
from evenhand.monitoring.api import monitor
from evenhand.policy.policy import Policy
from evenhand.policy.reporting.page import policy_report
from evenhand.privacy import RandomizedResponse, Scheme
from evenhand.report.layout import CHECKSUM_KEY

TRAINING_ROW_COUNT, APPLICATION_COUNT, PRODUCTION_ROW_COUNT = 10_000, 40_000, 24_000
MAX_GAP = 0.05
SCHEME_TOML = """\
[sex]
mechanism = "randomized_response"
values = ["Female", "Male"]
epsilon = 1.0
"""


@dataclass
class DemoRun:
    """The lines to print, and the content of each output file."""

    lines: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=lambda: {"README.txt": README})

    def record_csv(self, file_name: str, rows: pl.DataFrame, decision: str = "approved") -> pl.DataFrame:
        """Mask the outcomes that `decision` leaves unobserved, add the rows as a file, and return them."""
        recorded = lender.mask_unobserved_outcomes(rows, decision)
        self.files[file_name] = recorded.write_csv()
        return recorded

    def build_provenance(self, file_name: str) -> dict[str, str]:
        """Return the name and the checksum of a report's input, which must be in `files`."""
        checksum = sha256(self.files[file_name].encode()).hexdigest()
        return {"Input": f"{file_name} (simulated)", CHECKSUM_KEY: checksum}

    def run_audit(
        self, rows: pl.DataFrame, decision: str, report_file_name: str, source: str, **audit_kwargs: Any
    ) -> None:
        """Add an audit report, and print its gaps and the observed repayment rate."""
        report = audit(decision, y_true="repaid", data=rows, **audit_kwargs)
        self.files[report_file_name] = report.to_html(
            source=self.build_provenance(source) | {"Decision": decision}
        )
        report_data = report.to_dict()
        for name in audit_kwargs["sensitive_features"]:
            section = report_data["attributes"][name]
            rates = {group: entry["selection_rate"]["value"] for group, entry in section["groups"].items()}
            extreme_rates = ", ".join(f"{group} {rates[group]:.1%}" for group in _find_extreme_groups(rates))
            gap = "{value:.3f} (95% CI {low:.3f} to {high:.3f})".format(**section["gaps"]["selection_rate"])
            self.lines.append(f"   {name + ' gap':<9} {gap}   approved: {extreme_rates}")
        self.lines.append(
            f"   {report_data['precision']['value']:.1%} of approved applicants repaid. The "
            f"{report_data['missing_outcomes']:,} declined have no outcome, but count in the gaps."
        )

    def run_mitigation(self, rows: pl.DataFrame, name: str, source: str, **options: Any) -> Policy:
        """Fit a policy, add it as JSON, SQL and HTML, and print its verdict."""
        policy = fit_policy("score", "repaid", data=rows, max_gap=MAX_GAP, curve=True, **options)
        self.files[f"{name}.json"] = policy.to_json()
        self.files[f"{name}.sql"] = policy.to_sql() + "\n"
        self.files[f"{name}.html"] = policy_report(policy, source=self.build_provenance(source))
        self.lines.append(f"   {policy.certificate.format_headline()}")
        return policy

    def run_observed_group_steps(
        self, development_sample: pl.DataFrame, holdout_sample: pl.DataFrame
    ) -> Policy:
        """Run steps 1 to 4, and return the policy of step 2."""
        group_kwargs = {"sensitive_features": ["sex", "race"]}
        recorded = self.record_csv("applications.csv", development_sample)
        self.record_csv("new_applications.csv", holdout_sample)
        self.lines += [
            "",
            f"1. Audit the model's approval rates on {len(development_sample):,} applications",
        ]
        self.run_audit(recorded, "approved", "audit_before.html", "applications.csv", **group_kwargs)
        nonresponse_rate = (development_sample["race"] == lender.NONRESPONSE_LABEL).sum() / len(
            development_sample
        )
        self.lines.append(
            f'   {nonresponse_rate:.0%} gave "{lender.NONRESPONSE_LABEL}" as their race, '
            f"and count as unknown."
        )
        self.lines.append(f"2. Repair with a threshold for each group, for gaps of at most {MAX_GAP}")
        policy = self.run_mitigation(recorded, "policy", "applications.csv", **group_kwargs)
        self.lines.append(f"3. Audit again, on {len(holdout_sample):,} out-of-sample applications")
        decisions = self.record_csv("decisions.csv", policy.apply(holdout_sample), "decision")
        self.run_audit(decisions, "decision", "audit_after.html", "decisions.csv", **group_kwargs)
        self.lines.append("4. Try a repair by marital status, which has a small group")
        self.run_small_group_step(recorded)
        return policy

    def run_small_group_step(self, rows: pl.DataFrame) -> None:
        """Print the groups that a certificate covers when one group is too small."""
        policy = fit_policy(
            "score", "repaid", sensitive_features=["marital_status"], data=rows, max_gap=MAX_GAP
        )
        finding = policy.certificate["marital_status"]
        self.lines.append(
            f"   The limit is certified among {', '.join(finding.covered)}: "
            f"{finding.covered_share:.1%} of the people."
        )
        self.lines += [f"   {group}." for group in finding.short_groups]

    def run_randomized_response_steps(
        self, development_sample: pl.DataFrame, holdout_sample: pl.DataFrame, rng: np.random.Generator
    ) -> None:
        """Run steps 5 to 7."""
        self.files["scheme.toml"], mechanism_config = SCHEME_TOML, tomllib.loads(SCHEME_TOML)["sex"]
        mechanism = RandomizedResponse(mechanism_config["values"], mechanism_config["epsilon"])
        group_kwargs = {"sensitive_features": ["sex"], "scheme": Scheme({"sex": mechanism})}
        randomized_development, randomized_holdout = (
            _randomize_sex(rows, mechanism, rng) for rows in (development_sample, holdout_sample)
        )
        recorded = self.record_csv("randomized.csv", randomized_development)
        self.record_csv("new_randomized.csv", randomized_holdout)
        flip_rate = (recorded["sex_randomized"] != development_sample["sex"]).sum() / len(development_sample)
        self.lines += [
            "",
            f"Now without recording anyone's sex: "
            f"at epsilon {mechanism_config['epsilon']:g}, {flip_rate:.0%} of the "
            "responses are flipped.",
            "5. Audit from the randomized responses",
        ]
        self.run_audit(recorded, "approved", "randomized_before.html", "randomized.csv", **group_kwargs)
        naive_gap = _compute_selection_rate_gap(recorded, "approved", "sex_randomized")
        self.lines.append(
            f"   Without correcting for the randomization, the gap would appear to be {naive_gap:.3f}."
        )
        self.lines.append("6. Repair with a scorecard, which uses neither sex nor the randomized response")
        policy = self.run_mitigation(
            recorded, "scorecard", "randomized.csv", features=lender.SCORECARD_FEATURES, **group_kwargs
        )
        self.lines.append("7. Audit again, from the out-of-sample applications' responses")
        decisions = self.record_csv("scorecard_decisions.csv", policy.apply(randomized_holdout), "decision")
        self.run_audit(
            decisions, "decision", "randomized_after.html", "scorecard_decisions.csv", **group_kwargs
        )
        true_gap = _compute_selection_rate_gap(
            decisions.with_columns(holdout_sample["sex"]), "decision", "sex"
        )
        self.lines.append(f"   By true sex, which only the simulation knows, the gap is {true_gap:.3f}.")

    def run_monitoring_step(self, policy: Policy, production_rows: pl.DataFrame) -> None:
        """Run step 8."""
        decisions = policy.apply(production_rows)
        self.files["next_year.csv"] = production_rows.write_csv()
        self.files["next_year_decisions.csv"] = decisions.write_csv()
        monitoring_result = monitor(
            "decision", period="date", every="month", scores="score", policy=policy, data=decisions
        )
        self.files["monitoring.html"] = monitoring_result.to_html(
            source=self.build_provenance("next_year_decisions.csv")
        )
        self.lines.append(
            f"8. Monitor step 2's policy for a year, "
            f"in which women's incomes fall by {lender.INCOME_DROP:.0%} "
            f"in {calendar.month_name[lender.DRIFT_START_MONTH]}"
        )
        for limit in monitoring_result.to_dict()["limits"]:
            alarm = (
                f"ALARM in {limit['alarm']}: significantly above {limit['limit']}; "
                f"{limit['low_group']} is approved less often than {limit['high_group']}"
            )
            name = f"{limit['attribute']} gap"
            self.lines.append(f"   {name:<9} {'no alarm' if limit['alarm'] is None else alarm}")


def run_demo(seed: int = 0) -> DemoRun:
    """Simulate the lender and run every step."""
    rng, demo_run = np.random.default_rng(seed), DemoRun()
    model = lender.train_model(lender.simulate_applications(TRAINING_ROW_COUNT, rng))
    development_sample, holdout_sample = (
        lender.score_applications(model, lender.simulate_applications(APPLICATION_COUNT, rng, first_id))
        for first_id in (1, APPLICATION_COUNT + 1)
    )
    demo_run.lines.append(
        f"A SIMULATED lender trains a model on {TRAINING_ROW_COUNT:,} loans. It uses no sensitive attribute."
    )
    policy = demo_run.run_observed_group_steps(development_sample, holdout_sample)
    demo_run.run_randomized_response_steps(development_sample, holdout_sample, rng)
    production_rows = lender.simulate_production_year(PRODUCTION_ROW_COUNT, rng, 2 * APPLICATION_COUNT + 1)
    demo_run.run_monitoring_step(policy, lender.score_applications(model, production_rows))
    demo_run.record_csv("bisg.csv", lender.add_race_probabilities(development_sample, rng))
    return demo_run


def _randomize_sex(
    rows: pl.DataFrame, mechanism: RandomizedResponse, rng: np.random.Generator
) -> pl.DataFrame:
    """Replace sex with a randomized response, and drop the other sensitive attributes."""
    responses = pl.Series(mechanism.randomize(rows["sex"], rng=rng))
    return rows.with_columns(sex=responses).rename({"sex": "sex_randomized"}).drop("race", "marital_status")


def _find_extreme_groups(rates: dict[str, float]) -> tuple[str, str]:
    ranked = sorted(rates, key=rates.__getitem__)
    return ranked[0], ranked[-1]


def _compute_selection_rate_gap(rows: pl.DataFrame, decision: str, group: str) -> float:
    return float(np.ptp(rows.group_by(group).agg(pl.col(decision).mean())[decision].to_numpy()))
