"""`--config`, the settings that a report records, and the flags that errors name."""

import html
import re
from importlib import import_module

import polars as pl
import pytest
from cyclopts import App

from evenhand.cli.main import COMMANDS

FIT_FLAGS = ["--score", "score", "--label", "y", "--group", "sex"]


def extract_settings(report):
    return html.unescape(re.search(r"<pre[^>]*>(# evenhand.*?)</pre>", report.read_text(), re.DOTALL)[1])


@pytest.mark.slow
def test_recorded_settings_reproduce_the_report(cli, applicants_file, tmp_path, monkeypatch):
    policy, report = tmp_path / "policy.json", tmp_path / "page.html"
    options = ["--group", "region", "--max-gap", "0.1", "--no-intersections", "--level-up", "--min-cell", "9"]
    cli(
        "fit",
        applicants_file,
        *FIT_FLAGS,
        *options,
        "--title",
        'Loans "A" <2026>',
        "-o",
        policy,
        "--report",
        report,
    )
    expected_outputs = policy.read_text(), report.read_text()
    assert "Loans &#34;A&#34; &lt;2026&gt;" in re.search("<h1.*</h1>", expected_outputs[1])[0]
    assert str(tmp_path) not in expected_outputs[1]

    (tmp_path / "settings.toml").write_text(settings := extract_settings(report))
    policy.unlink(), report.unlink()
    monkeypatch.chdir(tmp_path)
    cli(*settings.splitlines()[0].split()[2:])
    assert (policy.read_text(), report.read_text()) == expected_outputs


def test_flag_overrides_config(cli, tmp_path):
    (config := tmp_path / "all.toml").write_text("[plan]\nprecision = 0.02\n[audit]\ngroup = 'sex'")
    assert cli("plan", "--config", config) == cli("plan", "--precision", "0.02")
    assert cli("plan", "--config", config, "--precision", "0.1") == cli("plan", "--precision", "0.1")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_rejects_unknown_key(cli, tmp_path, command):
    (config := tmp_path / "c.toml").write_text(f"[{command}]\nmax-gapp = 0.05")
    code, _, error = cli(command, "--config", config)
    assert code == 2
    assert "max-gapp" in error


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "There is no file"),
        ("precision = 0.1\n[plan]", "outside any command's table"),
        ("[fit]\nscore = 's'", "no table [plan]"),
        ("[plan\n", "c.toml"),
        ("[plan]\nconfig = 'other.toml'", "cannot be set"),
        ("[plan]\nprecision = 'fine'", "precision"),
    ],
)
def test_invalid_config_is_rejected(cli, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "c.toml").write_text(text)
    code, _, error = cli("plan", "--config", tmp_path / "c.toml")
    assert code == 2
    assert cause in error


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        (["--label", "region"], ["--positive"]),
        (["--selection-rate", "0.2", "--max-selection-rate", "0.3"], ["--selection-rate"]),
        (["--false-positive-cost", "0"], ["--false-positive-cost"]),
        (["--confidence", "2"], ["--confidence"]),
        (["--constraints", "equal-opportunity"], ["--label"]),
        (["--min-cell", "-1"], ["--min-cell"]),
        (["--method", "reject-option", "--level-up"], ["--level-up"]),
    ],
)
def test_errors_name_flags(cli, applicants_file, tmp_path, options, flags):
    code, _, error = cli(
        "fit", applicants_file, "--score", "score", "--group", "sex", "-o", tmp_path / "p.json", *options
    )
    assert code == 2
    assert all(flag in error for flag in flags)
    assert not re.search(r"pos_label|y_pred|_rate|_cost|level_up|\w=", error)


def test_column_named_like_a_parameter_keeps_its_name(cli, applicants, tmp_path):
    applicants.with_columns(y_pred=pl.col("region")).write_csv(tmp_path / "p.csv")
    code, _, error = cli("audit", tmp_path / "p.csv", "--decision", "y_pred", "--group", "sex")
    assert code == 2
    assert "y_pred" in error and "--positive" in error


def test_negative_flag_overrides_config(cli, applicants_file, tmp_path):
    (config := tmp_path / "settings.toml").write_text("[audit]\nlog = true")
    command = ["audit", applicants_file, "--amount", "age", "--group", "sex", "--format", "json"]
    default_result = cli(*command)
    assert default_result[0] == 0
    assert (
        cli(*command, "--config", config, "--no-log") == default_result != cli(*command, "--config", config)
    )


@pytest.mark.parametrize("name", COMMANDS)
def test_every_boolean_flag_has_a_negative(name):
    identifier = name.replace("-", "_")
    command = getattr(import_module(f"evenhand.cli.{identifier}"), identifier)
    arguments = App(default_command=command.build_entry_point()).assemble_argument_collection()
    assert arguments
    assert not [argument.name for argument in arguments if argument.hint is bool and not argument.negatives]
