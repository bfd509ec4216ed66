import os
import shlex
import subprocess
import sys
from importlib import import_module

import pytest
from cyclopts import App

from evenhand.cli.console import print_message
from evenhand.cli.main import COMMANDS


def test_help_lists_commands_without_importing_them():
    script = "import sys; from evenhand.cli.main import main; main(['--help']); print(*sys.modules)"
    tokens = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert tokens >= set(COMMANDS)
    assert not tokens & {"numpy", "polars", "cyclopts"}


def test_usage_errors_exit_with_2(cli):
    code, out, err = cli("adit")
    assert (code, out) == (2, "")
    assert "Did you mean 'audit'?" in err
    code, out, err = cli("export", "--nonsense")
    assert (code, out) == (2, "")
    assert "evenhand export --help" in err


def test_closed_pipe_exits_silently():
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run(
        [sys.executable, "-m", "evenhand", "--help"], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")


def test_message_escapes_control_characters(capsys):
    print_message("[red]\x1b[2J")
    assert capsys.readouterr().err == "[red]\\x1b[2J\n"


def test_redirected_output_is_utf8_in_any_locale(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("sex,hired\n中,1\nF,0\n", encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "evenhand",
        "audit",
        path,
        "--group=sex",
        "--decision=hired",
        "--format=csv",
    ]
    assert "中".encode() in subprocess.check_output(command, env={**os.environ, "PYTHONIOENCODING": "ascii"})


@pytest.mark.parametrize("name", COMMANDS)
def test_help_ends_with_valid_examples_and_omits_unsupported_flags(name, cli):
    identifier = name.replace("-", "_")
    command = getattr(import_module(f"evenhand.cli.{identifier}"), identifier)
    code, output, _ = cli(name, "--help")
    assert code == 0
    assert output.rstrip().endswith(command.examples[-1])
    assert not [flag for flag in command.unsupported_flags if f"│ {flag} " in output]

    app = App(name="evenhand")
    app.command(entry_point := command.build_entry_point(), name=name)
    for example in command.examples:
        arguments = shlex.split(example.replace("\\\n", "").partition(" > ")[0])[1:]
        assert app.parse_args(arguments, exit_on_error=False)[0] is entry_point
