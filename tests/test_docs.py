"""The manual's examples run and print what they show, and its links resolve."""

import doctest
import pkgutil
import re
import shlex
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import get_args

import matplotlib
import numpy as np
import pytest

import evenhand
from evenhand.auditing import api as audit_api
from evenhand.auditing import options as audit_options
from evenhand.auditing.reporting import accounting, document
from evenhand.auditing.reporting.topics import error_rates
from evenhand.dataset.nonresponse import DEFAULT_NONRESPONSE_VALUES
from evenhand.mitigation.registry import METHOD_MODULES
from evenhand.policy.score import SCORE_DOMAINS
from evenhand.stats import metrics
from evenhand.stats.verdict import BlockerCause
from tests.markers import mark_slow

ROOT = Path(__file__).resolve().parents[1]
DOCS_DIRECTORY = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS_DIRECTORY.glob("*.md"))]
# A TOML block is an example's input file if its first line is a comment with the file name.
BLOCK_PATTERN = re.compile(
    r"^```(python|console|toml(?=\n# \S+\.toml\n))\n(.*?)^```", re.DOTALL | re.MULTILINE
)
CODE_PAGES = [page for page in PAGES if BLOCK_PATTERN.search(page.read_text())]
# These pages take over 3 seconds, as does every page that runs the demo.
SLOW_PAGE_NAMES = {"estimators.md", "privacy.md"}
SLOW_PAGES = [page for page in PAGES if page.name in SLOW_PAGE_NAMES or "$ evenhand demo" in page.read_text()]
ROW_COUNT = 20_000


def run_console_block(code, cli, monkeypatch):
    """Run each command, and check its exit code and that its output contains the lines below it."""
    for step in re.split(r"^\$ ", code.replace("\\\n", " "), flags=re.MULTILINE)[1:]:
        line, *excerpts = step.splitlines()
        command, _, output_path = line.partition(" > ")
        program, *arguments = shlex.split(command, comments=True)
        if program == "cd":
            monkeypatch.chdir(*arguments)
            continue
        exit_code, stdout, stderr = cli(*arguments)
        expected_exit_code = 1 if "# exits with 1" in line else 0
        assert (program, exit_code) == ("evenhand", expected_exit_code), f"{line}\n{stdout}\n{stderr}"
        for excerpt in excerpts:
            assert " ".join(excerpt.split()) in " ".join((stdout + stderr).split()), f"{line}\n{stdout}"
        if output_path:
            Path(output_path).write_text(stdout)


def read_section(page_name, heading):
    """Return the text under the second-level `heading`."""
    return (DOCS_DIRECTORY / page_name).read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def load_worked_example(heading, **initial_names):
    """Run the `py` block under `heading` in architecture.md as a module."""
    module = ModuleType("worked_example")
    vars(module).update(initial_names)
    exec(re.search(r"```py\n(.*?)```", read_section("architecture.md", heading), re.DOTALL)[1], vars(module))
    return module


def compute_gap(values, sex):
    return abs(values[sex == "M"].mean() - values[sex == "F"].mean())


@pytest.fixture
def sample():
    """Return the sex, scores and outcomes of simulated people. Men have higher scores."""
    rng = np.random.default_rng(0)
    sex = rng.choice(["F", "M"], ROW_COUNT)
    scores = rng.beta(2 + 0.6 * (sex == "M"), 2)
    return sex, scores, rng.random(ROW_COUNT) < scores


@pytest.mark.parametrize("page", mark_slow(CODE_PAGES, *SLOW_PAGES), ids=lambda page: page.name)
def test_code_blocks_run(page, cli, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code in BLOCK_PATTERN.findall(page.read_text()):
        match language:
            case "python":
                exec(compile(code, page.name, "exec"), namespace)
            case "toml":
                Path(code.split()[1]).write_text(code)
            case "console":
                run_console_block(code, cli, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = BLOCK_PATTERN.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors


def test_the_default_nonresponse_values_are_listed():
    quotation = " ".join(re.findall(r"^> (.*)", read_section("groups.md", "Nonresponse"), re.MULTILINE))
    assert ("", *re.findall(r"`([^`]+)`", quotation)) == DEFAULT_NONRESPONSE_VALUES


def test_every_blocker_is_listed():
    alternative_names, other_causes = get_args(BlockerCause.__value__)
    listed_causes = re.findall(r"^\| `(\w+)`", read_section("verdicts.md", "Blockers"), re.MULTILINE)[1:]
    assert set(listed_causes) == {*get_args(alternative_names.__value__), *get_args(other_causes)}


def test_every_repair_method_is_listed():
    listed_methods = re.findall(r'^\| \[?`"(\w+)"`', read_section("repair.md", "Methods"), re.MULTILINE)
    assert set(listed_methods) == METHOD_MODULES.keys()


def test_the_package_table_matches_the_source():
    table = read_section("architecture.md", "Packages")
    entry_points = dict(re.findall(r"^\| `(\w+)/` \|.*\| `(\S+)` \|$", table, re.MULTILINE))
    source_directory = Path(evenhand.__file__).parent
    assert entry_points.keys() == {path.parent.name for path in source_directory.glob("*/__init__.py")}
    for package, file_name in entry_points.items():
        assert (source_directory / package / file_name).exists()


def test_the_worked_metric_is_audited_and_certified(sample, monkeypatch):
    example = load_worked_example(
        "Adding a metric", **vars(metrics) | {"METRICS": {}, "METRIC_NAMES_BY_CONSTRAINT": {}}
    )
    ((name, metric),) = example.METRICS.items()
    ((constraint, metric_names),) = example.METRIC_NAMES_BY_CONSTRAINT.items()
    monkeypatch.setitem(metrics.METRICS, name, metric)
    monkeypatch.setitem(metrics.METRIC_NAMES_BY_CONSTRAINT, constraint, metric_names)
    # The report derives its columns from METRICS when it is imported.
    monkeypatch.setitem(error_rates._COLUMNS, name, error_rates._make_rate_column(name))
    sex, scores, y = sample
    y = y | ((sex == "M") & (np.arange(ROW_COUNT) % 10 == 0))  # the scores now underestimate men's outcomes
    arguments = {"sensitive_features": {"sex": sex}, "constraints": constraint, "max_gap": 0.04}

    report = evenhand.audit(scores, threshold=0.5, y_true=y, **arguments)
    policy = evenhand.fit_policy(scores, y, **arguments)

    (limit,) = report.to_dict()["limits"]
    assert limit["value"] == pytest.approx(compute_gap(y[scores < 0.5], sex[scores < 0.5]))
    assert not report.passed
    assert "negative predictive value" in report.to_html()
    is_rejected = policy.predict(scores, sensitive_features={"sex": sex}) == 0
    assert policy.certified
    assert policy.certificate["sex"].value == pytest.approx(compute_gap(y[is_rejected], sex[is_rejected]))


def test_the_worked_audit_kind_inherits_verdicts_suppression_and_outputs(sample, monkeypatch, tmp_path):
    example = load_worked_example("Adding a kind of audit")
    monkeypatch.setattr(audit_options, "validate_choice", lambda *_: None)
    monkeypatch.setattr(audit_api, "_make_estimator", example.ReferralEstimator)
    monkeypatch.setattr(document, "select_topics", lambda result, _: [example.ReferralTopic(result)])
    monkeypatch.setitem(document._TITLES, "referral", "Audit of referrals")
    monkeypatch.setitem(accounting._RESULT_NAMES, "referral", "a result")
    sex, scores, _ = sample
    is_referred, row_indices = scores < 0.3, np.arange(ROW_COUNT)
    results = np.where(is_referred, "refer", "approve").astype(object)

    def run_audit(values, groups=sex, **arguments):
        return evenhand.audit(values, kind="referral", sensitive_features={"sex": groups}, **arguments)

    report = run_audit(results, max_gap=0.15, control_features=row_indices % 2, person=row_indices // 2)
    gap = report.to_dict()["attributes"]["sex"]["gaps"]["referral_rate"]["value"]
    assert gap == pytest.approx(compute_gap(is_referred, sex))
    assert report.passed
    assert "referral rate" in report.to_html()
    assert "referral_rate" in report.to_frame().columns
    report.to_excel(tmp_path / "report.xlsx")

    (limit,) = run_audit(np.where(row_indices % 5, results, None), max_gap=0.15).to_dict()["limits"]
    assert [blocker["cause"] for blocker in limit["blockers"]] == ["missing_predictions"]

    groups = np.where(row_indices, sex, "X")
    pages = {run_audit([first, *results[1:]], groups).to_html() for first in ("refer", "approve")}
    assert len(pages) == 1


def test_the_worked_method_fits_a_certified_serializable_policy(sample, monkeypatch):
    monkeypatch.setitem(sys.modules, "worked_example", load_worked_example("Adding a repair method"))
    monkeypatch.setitem(METHOD_MODULES, "single_threshold", "worked_example")
    monkeypatch.setitem(SCORE_DOMAINS, "single_threshold", SCORE_DOMAINS["thresholds"])
    sex, scores, y = sample

    fitted = evenhand.fit_policy(scores, y, sensitive_features=sex, method="single_threshold", max_gap=0.1)
    policy = evenhand.Policy.from_dict(fitted.to_dict())
    is_selected = policy.predict(scores, sensitive_features=sex) == 1

    assert policy.certified
    assert scores[is_selected].min() > scores[~is_selected].max()
    assert compute_gap(is_selected, sex) == pytest.approx(policy.certificate["group"].value)
    assert compute_gap(is_selected, sex) < 0.1 < compute_gap(scores >= 0.5, sex)
    assert "CASE" in policy.to_sql()
    assert "Certified" in evenhand.policy_report(policy)


def test_docstring_examples_run():
    names = [module.name for module in pkgutil.walk_packages(evenhand.__path__, "evenhand.")]
    results = [doctest.testmod(import_module(name)) for name in names if not name.endswith("__main__")]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0
