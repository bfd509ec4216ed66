"""`evenhand reconstruct`."""

from dataclasses import asdict
from pathlib import Path

from evenhand.cli.command import define_command
from evenhand.cli.console import print_message
from evenhand.cli.option_types import Flag, RepeatedOption
from evenhand.cli.read_options import DEFAULT_READ_OPTIONS, ReadOptions
from evenhand.cli.report_flags import DEFAULT_REPORT_FLAGS, ReportFlags, emit_result
from evenhand.progress import progress
lazy from evenhand.privacy.mechanisms.scheme import Scheme
lazy from evenhand.privacy.reconstruction.distribution import (
    Reconstruction,
    ReconstructionSet,
    validate_joint_domain_size,
)
lazy from evenhand.privacy.reconstruction.report_file import ReportFile
lazy from evenhand.report.layout import CHECKSUM_KEY


@define_command(
    examples=[
        "evenhand reconstruct reports.csv --scheme scheme.toml --report shares.html",
        "evenhand reconstruct reports.csv --scheme scheme.toml --joint --format csv",
    ],
    unsupported_flags=["--min-cell"],
)
def reconstruct(
    file: Path,
    /,
    *,
    scheme: Path,
    column: RepeatedOption = None,
    joint: Flag = False,
    smooth: bool | None = None,
    confidence: float = 0.95,
    reporting: ReportFlags = DEFAULT_REPORT_FLAGS,
    reading: ReadOptions = DEFAULT_READ_OPTIONS,
) -> int:
    """Estimate the distribution of the true values from randomized reports.

    Parameters
    ----------
    file
        The reports: CSV, TSV, xlsx, or a file, directory or glob of Parquet.
    scheme
        The TOML file with which the reports were randomized.
    column
        Reconstruct only this column of the scheme. Repeatable.
    joint
        Also estimate the share of each combination of values.
    smooth
        Smooth the estimate. By default, additive noise on 16 or more values is smoothed.
    confidence
        The confidence level of the intervals.
    """
    full_scheme = Scheme.load(scheme)
    selected_scheme = full_scheme.select_columns(column or list(full_scheme))
    subschemes = [selected_scheme.select_columns([name]) for name in selected_scheme]
    if joint and len(selected_scheme) > 1:
        subschemes.append(validate_joint_domain_size(selected_scheme))
    with progress(f"Reconstructing {file.name}"):
        report_file = ReportFile(file, selected_scheme, **asdict(reading))
        inputs = [*report_file.table.paths, scheme]
        reporting.validate(inputs)
        reconstructions = [
            Reconstruction(
                subscheme,
                *report_file.count_distinct_reports(list(subscheme)),
                smooth=smooth,
                confidence=confidence,
            )
            for subscheme in subschemes
        ]
        source = {"Input": file.name, "Scheme": scheme.name}
        if reporting.report is not None:
            source[CHECKSUM_KEY] = report_file.table.compute_checksum()
    result = ReconstructionSet(reconstructions, reporting.title)
    emit_result(result, reporting, source=source, inputs=inputs)
    for warning in report_file.warnings:
        print_message(warning)
    if reporting.format == "csv":  # which has no field for row counts or convergence
        for warning in result.list_warnings():
            print_message(warning)
    return 0
