"""`evenhand demo`."""

import shlex
from pathlib import Path

from evenhand.cli.command import define_command
from evenhand.cli.console import print_text
from evenhand.progress import progress
lazy from evenhand.demo.output_directory import write_demo_files
lazy from evenhand.demo.readme import EXAMPLE_COMMANDS
lazy from evenhand.demo.scenario import run_demo


@define_command(examples=["evenhand demo", "evenhand demo --out tutorial"])
def demo(*, out: Path = Path("evenhand-demo")) -> int:
    """Audit, repair and monitor a simulated lender, with self-reported and with randomized attributes.

    Parameters
    ----------
    out
        The output directory. Only unmodified files from an earlier demo are overwritten.
    """
    with progress("Simulating a lender"):
        demo_run = run_demo()
        write_demo_files(out, demo_run.files)
    commands = [f"cd {shlex.quote(f'./{out}' if str(out).startswith('-') else str(out))}", *EXAMPLE_COMMANDS]
    footer = f"The data, policies and reports are in {out}; start with audit_before.html or README.txt. Try:"
    print_text("\n".join([*demo_run.lines, "", footer, *(f"  {command}" for command in commands)]))
    return 0
