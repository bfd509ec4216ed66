"""Every name, command flag and JSON key that the user docs of release 0.2.0 show still exists.

The lists are `0.2.0/documented_names.toml` and `0.2.0/documented_keys.toml`. Additions pass; removals fail.
"""

import inspect
import json
import re
import tomllib
from annotationlib import Format
from functools import reduce
from importlib import import_module
from pathlib import Path

import polars as pl
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.naive_bayes import GaussianNB

import evenhand as eh
from evenhand import privacy

RELEASE_DIRECTORY = Path(__file__).parent / "0.2.0"
DOCUMENTED_NAMES = tomllib.loads((RELEASE_DIRECTORY / "documented_names.toml").read_text())
DOCUMENTED_KEYS = tomllib.loads((RELEASE_DIRECTORY / "documented_keys.toml").read_text())
ROWS = pl.read_csv(RELEASE_DIRECTORY / "people.csv").drop("sex_race_randomized")
BY_SEX = {"sensitive_features": ["sex"], "data": ROWS}


def find_missing_names(owner, parameters_by_name):
    """Return the attributes and keyword parameters in `parameters_by_name` that `owner` lacks."""
    missing_names = []
    for name, parameters in parameters_by_name.items():
        try:
            member = reduce(getattr, name.split("."), owner)
        except AttributeError:
            missing_names.append(name)
            continue
        if parameters:
            signature = inspect.signature(member, annotation_format=Format.STRING)
            keywords = {
                parameter.name
                for parameter in signature.parameters.values()
                if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            }
            missing_names += [f"{name}({keyword}=)" for keyword in parameters if keyword not in keywords]
    return missing_names


def has_key_path(document, key_path):
    """Return whether `document` has `key_path`, in which `*` matches any list item or dict value."""
    if not key_path:
        return True
    key, *remaining_keys = key_path
    if key == "*" and isinstance(document, dict | list):
        children = document.values() if isinstance(document, dict) else document
        return any(has_key_path(child, remaining_keys) for child in children)
    return isinstance(document, dict) and key in document and has_key_path(document[key], remaining_keys)


def find_missing_keys(document, keys_by_parent):
    """Return the paths in `keys_by_parent` that `document` lacks. `$` is the root."""
    paths = [f"{parent}.{key}" for parent, keys in keys_by_parent.items() for key in keys]
    return [path for path in paths if not has_key_path(document, path.split(".")[1:])]


def parse_flags(help_text):
    """Return the flags in the first column of `help_text`, ignoring those that descriptions mention."""
    first_column = re.findall(r"^\W{0,8}?((?:--?[a-z][a-z-]* )+)", help_text, re.MULTILINE)
    return set("".join(first_column).split())


def compare_scores():
    return eh.compare(["score", "p_high"], "repaid", **BY_SEX)


def monitor_decisions():
    return eh.monitor("approved", period="month", max_gap=0.1, **BY_SEX)


def load_policy(name):
    return eh.Policy.load(RELEASE_DIRECTORY / "policies" / f"{name}.json")


def capture_infeasible_error():
    with pytest.raises(eh.InfeasibleError) as raised:
        eh.fit_policy(1 - ROWS["score"], ROWS["repaid"], sensitive_features=ROWS["sex"])
    return raised.value


def fit_estimator(estimator, target="repaid"):
    return estimator.fit(ROWS["score", "hours"], ROWS[target], sensitive_features=ROWS["sex"])


def fit_on_reports(estimator_class, **options):
    scheme = privacy.Scheme.load(RELEASE_DIRECTORY / "scheme.toml")
    reports = pl.read_csv(RELEASE_DIRECTORY / "people.csv", columns=["sex_race_randomized"])
    return estimator_class(scheme, **options).fit(reports, ROWS["repaid"])


def classify_records(records):
    return records[:, 0] == "F x Asian"


OBJECT_FACTORIES = {
    "audit": lambda: eh.audit("approved", **BY_SEX),
    "comparison": compare_scores,
    "policy": lambda: eh.fit_policy("score", "repaid", **BY_SEX),
    "decision": lambda: load_policy("thresholds").decide({"score": 0.6, "sex": "F"}),
    "certificate": lambda: load_policy("thresholds").certificate,
    "finding": lambda: load_policy("thresholds").certificate["sex"],
    "short_group": lambda: load_policy("small_group").certificate["race"].short_groups[0],
    "infeasible_error": capture_infeasible_error,
    "frontier": lambda: eh.frontier("score", "repaid", **BY_SEX),
    "plan": lambda: eh.plan(max_gap=0.05, epsilon=1),
    "tally": lambda: eh.Tally.of("score", "repaid", **BY_SEX),
    "watch": monitor_decisions,
    "scheme": lambda: privacy.Scheme.load(RELEASE_DIRECTORY / "scheme.toml"),
    "RandomizedResponse": lambda: privacy.RandomizedResponse(["F", "M"], epsilon=1),
    "SubsetResponse": lambda: privacy.SubsetResponse(range(6), epsilon=1),
    "LaplaceNoise": lambda: privacy.LaplaceNoise(range(6), epsilon=1),
    "GaussianNoise": lambda: privacy.GaussianNoise(range(6), sigma=1),
    "UniformNoise": lambda: privacy.UniformNoise(range(6), low=-2, high=2),
    "reconstruction": lambda: privacy.reconstruct(
        ROWS["sex"], privacy.RandomizedResponse(["F", "M"], epsilon=1)
    ),
    "FairClassifier": lambda: fit_estimator(eh.FairClassifier(LogisticRegression(), max_gap=0.3)),
    "FairRegressor": lambda: fit_estimator(eh.FairRegressor(LinearRegression(), max_gap=0.3), "pay"),
    "RejectOptionClassifier": lambda: fit_estimator(
        eh.RejectOptionClassifier(LogisticRegression(), deprived="F", theta=0.6)
    ),
    "DiscriminationAwareEnsemble": lambda: fit_estimator(
        eh.DiscriminationAwareEnsemble([LogisticRegression(), GaussianNB()], deprived="F")
    ),
    "GlobalDecisionClassifier": lambda: fit_on_reports(eh.GlobalDecisionClassifier, rule=classify_records),
    "StepClassClassifier": lambda: fit_on_reports(eh.StepClassClassifier, rule=classify_records),
    "RandomizedNaiveBayes": lambda: fit_on_reports(eh.RandomizedNaiveBayes),
}


def audit_probabilities(**options):
    probabilities = {"race": {"White": "p_white", "Black": "p_black"}}
    known_race = pl.when(pl.int_range(pl.len()) % 2 == 0).then(pl.col("race").replace("Asian", "White"))
    rows = ROWS.with_columns(race=known_race)
    return eh.audit("approved", group_probabilities=probabilities, data=rows, **options)


def audit_reports():
    tally = eh.Tally.load(RELEASE_DIRECTORY / "tallies" / "reports.json")
    return eh.audit(tally, scheme=privacy.Scheme.load(RELEASE_DIRECTORY / "scheme.toml"))


def audit_classes():
    rows = ROWS.with_columns(predicted=pl.col("hours") // 20, actual=pl.col("age") // 30)
    return eh.audit("predicted", y_true="actual", kind="class", sensitive_features="sex", data=rows)


def audit_funnel():
    rows = ROWS.with_columns(screen=pl.col("score") > 0.3, offer=pl.col("score") > 0.6)
    return eh.audit(stages=["screen", "offer"], sensitive_features="sex", max_gap=0.1, data=rows)


# Each result is serialized by `to_dict`, or by `save` if its name ends in `_file`.
DOCUMENT_FACTORIES = {
    "audit_decisions": lambda: eh.audit(
        "partial_score",
        threshold=0.5,
        y_true="partial_repaid",
        sensitive_features=["sex", "stated_race"],
        person="person",
        exclude_small=True,
        max_gap=0.1,
        data=ROWS,
    ),
    "audit_strata": lambda: eh.audit("approved", control_features="branch", max_gap=0.1, **BY_SEX),
    "audit_adverse": lambda: eh.audit("approved", adverse=True, min_ratio=0.8, **BY_SEX),
    "audit_ll144": lambda: eh.audit("score", threshold="median", standard="ll144", **BY_SEX),
    "audit_funnel": audit_funnel,
    "audit_randomized": audit_reports,
    "audit_probabilities": audit_probabilities,
    "audit_probabilities_corrected": lambda: audit_probabilities(sensitive_features=["race"]),
    "audit_amounts": lambda: eh.audit("pay", kind="amount", y_true="hours", max_gap=1000, **BY_SEX),
    "audit_amounts_strata": lambda: eh.audit("pay", kind="amount", control_features="branch", **BY_SEX),
    "audit_adjusted": lambda: eh.audit("pay", kind="amount", adjust=["hours"], log=True, **BY_SEX),
    "audit_scores": lambda: eh.audit("score", kind="score", y_true="repaid", **BY_SEX),
    "audit_classes": audit_classes,
    "audit_custom_metrics": lambda: eh.audit(
        "approved", y_true="repaid", metrics={"custom": accuracy_score}, **BY_SEX
    ),
    "comparison": compare_scores,
    "monitor": monitor_decisions,
    "monitor_file": monitor_decisions,
    "frontier": lambda: eh.frontier("score", "repaid", **BY_SEX),
    "policy_cutoffs_file": lambda: eh.fit_policy(
        "score", "repaid", sensitive_features=["sex", "branch"], max_gap=0.3, data=ROWS
    ),
    "policy_small_group_file": lambda: load_policy("small_group"),
    "policy_scorecard_file": lambda: load_policy("scorecard_level_up"),
    "policy_scorecard_banded_file": lambda: load_policy("scorecard_banded"),
    "policy_offsets_file": lambda: load_policy("offsets"),
    "policy_quantiles_file": lambda: load_policy("quantiles"),
    "tally_scores_file": lambda: eh.Tally.of("score", "repaid", **BY_SEX),
    "tally_decisions_file": lambda: eh.Tally.of_decisions("approved", "repaid", **BY_SEX),
}


def build_document(name, output_directory):
    result = DOCUMENT_FACTORIES[name]()
    if not name.endswith("_file"):
        return json.loads(json.dumps(result.to_dict()))
    result.save(output_directory / "document.json")
    return json.loads((output_directory / "document.json").read_text())


@pytest.mark.parametrize("module_path", DOCUMENTED_NAMES["modules"])
def test_module_has_documented_names(module_path):
    assert find_missing_names(import_module(module_path), DOCUMENTED_NAMES["modules"][module_path]) == []


@pytest.mark.parametrize("name", DOCUMENTED_NAMES["objects"])
def test_object_has_documented_attributes(name):
    assert find_missing_names(OBJECT_FACTORIES[name](), DOCUMENTED_NAMES["objects"][name]) == []


@pytest.mark.parametrize("command", DOCUMENTED_NAMES["flags"])
def test_command_has_documented_flags(command, cli):
    exit_code, help_text, _ = cli(command, "--help")
    assert exit_code == 0
    assert set(DOCUMENTED_NAMES["flags"][command]) - parse_flags(help_text) == set()


@pytest.mark.parametrize("name", DOCUMENTED_KEYS)
def test_json_has_documented_keys(name, tmp_path):
    assert find_missing_keys(build_document(name, tmp_path), DOCUMENTED_KEYS[name]) == []


def test_removed_attribute_and_keyword_are_detected():
    names = {"Policy.load": [], "Policy.removed": [], "audit": ["max_gap", "removed"]}
    assert find_missing_names(eh, names) == ["Policy.removed", "audit(removed=)"]


def test_removed_key_is_detected_and_added_key_is_allowed():
    document = {"groups": {"F": {"n": 1, "added": 2}}, "limits": [{"value": None}], "strata": {}}
    keys = {"$": ["rows"], "$.groups.*": ["n", "tiny"], "$.limits.*": ["value"], "$.strata.*": ["n"]}
    assert find_missing_keys(document, keys) == ["$.rows", "$.groups.*.tiny", "$.strata.*.n"]


def test_flag_mentioned_only_in_a_description_is_not_parsed():
    help_text = """\
│ *  --output -o PATH  The file to write. See also │
│                      --removed for details.      │
│    --id STR          As for --person in a fit.   │
"""
    assert parse_flags(help_text) == {"--output", "-o", "--id"}
