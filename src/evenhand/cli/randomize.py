"""`evenhand randomize`."""

from dataclasses import asdict
from pathlib import Path

from evenhand.cli.command import define_command
from evenhand.cli.console import print_message
from evenhand.cli.option_types import Flag, OutputOption, RepeatedOption
from evenhand.cli.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from evenhand.progress import progress
lazy from evenhand.privacy.mechanisms.randomize_file import randomize_file
lazy from evenhand.privacy.mechanisms.scheme import Scheme


@define_command(
    examples=[
        "evenhand randomize people.csv --scheme scheme.toml --keep id -o reports.csv",
        "evenhand randomize people.parquet --scheme scheme.toml --keep hired --shuffle -o reports.parquet",
    ]
)
def randomize(
    file: Path,
    /,
    *,
    scheme: Path,
    output: OutputOption,
    keep: RepeatedOption = None,
    shuffle: Flag = False,
    accept_disclosure: Flag = False,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Replace sensitive columns with randomized reports. Run it once per person, as privacy losses add up.

    Parameters
    ----------
    file
        CSV, TSV, xlsx, or a file, directory or glob of Parquet.
    scheme
        The TOML file that defines each column's mechanism.
    output
        The CSV or Parquet file to write. `sex` is written as `sex_randomized`.
    keep
        A column to copy unchanged, which epsilon does not cover. Repeatable. Other columns are omitted.
    shuffle
        Write the rows in random order. It is required if the input is sorted by a sensitive column.
    accept_disclosure
        Warn instead of failing if the row order, an id's order or a combination of kept columns discloses
        a sensitive column.
    """
    loaded_scheme = Scheme.load(scheme)
    with progress(f"Randomizing {file.name}"):
        result = randomize_file(
            file,
            loaded_scheme,
            output,
            keep=keep or (),
            shuffle=shuffle,
            accept_disclosure=accept_disclosure,
            other_inputs=[scheme],
            **asdict(reading),
        )
    print_message(f"Wrote the reports of {result.row_count:,} rows to {output}.")
    print_message(loaded_scheme.describe())
    if result.kept_columns:
        print_message(f"Copied unchanged, and not covered by epsilon: {', '.join(result.kept_columns)}.")
    for warning in result.warnings:
        print_message(warning)
    return 0
