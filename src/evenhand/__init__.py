"""Measure and repair discrimination in any classifier's decisions.

The exports are lazy imports, so importing the package loads no dependency, and only the estimators load
scikit-learn.
"""

import evenhand.version as _version
lazy from evenhand import privacy as privacy
lazy from evenhand.aggregation.tallies import Tally
lazy from evenhand.auditing.api import audit
lazy from evenhand.auditing.file_review.api import match_pairs
lazy from evenhand.auditing.file_review.report import MatchedPairs
lazy from evenhand.auditing.reporting.report import AuditReport
lazy from evenhand.comparison.api import compare
lazy from evenhand.comparison.reporting.report import ComparisonReport
lazy from evenhand.errors import EvenhandError, InfeasibleError, InputError
lazy from evenhand.estimators.ensemble import DiscriminationAwareEnsemble
lazy from evenhand.estimators.fair_classifier import FairClassifier
lazy from evenhand.estimators.randomized_naive_bayes import RandomizedNaiveBayes
lazy from evenhand.estimators.randomized_rules import GlobalDecisionClassifier, StepClassClassifier
lazy from evenhand.estimators.regressor import FairRegressor
lazy from evenhand.estimators.reject_option import RejectOptionClassifier
lazy from evenhand.estimators.scorer import make_scorer
lazy from evenhand.mitigation.api.fit_policy import fit_policy
lazy from evenhand.mitigation.api.frontier import frontier
lazy from evenhand.mitigation.api.plan import plan
lazy from evenhand.mitigation.reporting.frontier import Frontier
lazy from evenhand.mitigation.reporting.plan import Plan
lazy from evenhand.monitoring.api import monitor
lazy from evenhand.monitoring.reporting.watch import Watch
lazy from evenhand.pay.api import plan_raises, report_pay_gap
lazy from evenhand.pay.gap_report import PayGapReport
lazy from evenhand.pay.raise_plan import RaisePlan
lazy from evenhand.policy.certificate import Certificate, Finding
lazy from evenhand.policy.decision import Decision
lazy from evenhand.policy.limit_findings import ShortGroup
lazy from evenhand.policy.policy import Policy
lazy from evenhand.policy.reporting.page import policy_report
lazy from evenhand.policy.rules.decision_theory import (
    critical_region,
    disagreement,
    ensemble_vote,
    loss_matrices,
    reject_option,
)
lazy from evenhand.privacy.reconstruction.distribution import Reconstruction
lazy from evenhand.subgroups.api import scan_subgroups
lazy from evenhand.subgroups.report import SubgroupScan

__version__ = _version.__version__

__all__ = [
    "AuditReport",
    "Certificate",
    "ComparisonReport",
    "Decision",
    "DiscriminationAwareEnsemble",
    "EvenhandError",
    "FairClassifier",
    "FairRegressor",
    "Finding",
    "Frontier",
    "GlobalDecisionClassifier",
    "InfeasibleError",
    "InputError",
    "MatchedPairs",
    "PayGapReport",
    "Plan",
    "Policy",
    "RaisePlan",
    "RandomizedNaiveBayes",
    "Reconstruction",
    "RejectOptionClassifier",
    "ShortGroup",
    "StepClassClassifier",
    "SubgroupScan",
    "Tally",
    "Watch",
    "audit",
    "compare",
    "critical_region",
    "disagreement",
    "ensemble_vote",
    "fit_policy",
    "frontier",
    "loss_matrices",
    "make_scorer",
    "match_pairs",
    "monitor",
    "plan",
    "plan_raises",
    "policy_report",
    "reject_option",
    "report_pay_gap",
    "scan_subgroups",
]


def __dir__() -> list[str]:
    return [*__all__, "privacy"]
