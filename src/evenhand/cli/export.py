"""`evenhand export`."""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from evenhand.cli.apply import parse_column_renames
from evenhand.cli.command import define_command
from evenhand.cli.console import print_message
from evenhand.cli.option_types import RepeatedOption
from evenhand.errors import InputError
lazy from evenhand.io.writers import write_text
lazy from evenhand.policy.column_names import resolve_column_names
lazy from evenhand.policy.policy import Policy
lazy from evenhand.policy.sql.dialects import get_dialect
lazy from evenhand.privacy import Scheme


@define_command(
    examples=[
        "evenhand export policy.json --to sql --dialect postgresql",
        "evenhand export scheme.toml --to js -o randomize.js",
    ]
)
def export(
    file: Path,
    /,
    *,
    to: Literal["sql", "js"],
    dialect: str | None = None,
    column: RepeatedOption = None,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"])] = None,
) -> int:
    """Print a policy as SQL, or a scheme as JavaScript.

    Parameters
    ----------
    file
        A policy's JSON file for sql; a scheme's TOML file for js.
    to
        sql is one expression that gives the decision: 0 or 1, a class or a score. js is a module that
        randomizes a form's answers in the browser.
    dialect
        duckdb (the default), postgresql, sqlite or spark.
    column
        In SQL, read one of the policy's columns under another name: `sex=gender`. It can be repeated.
    output
        Write to this file instead of standard output.
    """
    if to == "sql":
        policy = Policy.load(file)
        column_mapping = resolve_column_names(policy.procedure, parse_column_renames(column))
        text = policy.procedure.build_decision_sql(get_dialect(dialect or "duckdb"), column_mapping)
        if policy.certificate.lapsed:
            print_message(policy.certificate.format_headline())
    elif dialect or column:
        raise InputError(
            "--dialect and --column require --to sql.", parameter="dialect" if dialect else "column"
        )
    else:
        text = Scheme.load(file).to_js()
    text = text.rstrip("\n") + "\n"
    if output is None:
        print(text, end="")
    else:
        write_text(text, output, inputs=[file], kind="sql" if to == "sql" else "javascript")
    return 0
