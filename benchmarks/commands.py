"""Time commands on files, from startup to 100 million rows. Requires about 4 GB of temporary disk space."""

import compileall
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import evenhand
from benchmarks.lender import JOBS, simulate_loans
from benchmarks.timing import (
    measure_time,
    print_comparison_header,
    print_header,
    print_row,
    report_time_ratio,
)

EVENHAND = str(Path(sys.executable).with_name("evenhand"))
COLUMNS = ["--score", "score", "--label", "label", "--group", "sex"]
# A child's peak memory starts at its parent's, so a small intermediate process measures it.
MEMORY_SCRIPT = (
    "import resource, subprocess, sys;"
    "code = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode;"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(code > 1)"
)
SCHEME = """
[sex]
mechanism = "randomized_response"
values = ["Female", "Male"]
epsilon = 1.0

[age]
mechanism = "laplace"
values = { min = 18, max = 79 }
epsilon = 4.0
"""
RULES = """
[[class]]
name = "younger"
when = { age = { below = 40 } }

[[class]]
name = "older"
when = { age = { min = 40 } }
"""


def simulate_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    is_male = rng.random(row_count) < 0.6
    scores = 1 / (1 + np.exp(-rng.normal(is_male - 1.0, 1.5)))
    frame = pl.DataFrame(
        {
            "id": np.arange(row_count) + seed * row_count,
            "male": is_male,
            "age": rng.integers(18, 80, row_count),
        }
    )
    return frame.select(
        "id",
        "age",
        sex=pl.when("male").then(pl.lit("Male")).otherwise(pl.lit("Female")),
        score=pl.Series(scores),
        label=pl.Series(rng.random(row_count) < scores).cast(pl.Int8),
    )


def run_command(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def time_command(*command, repeats=5):
    return measure_time(partial(run_command, *command), repeats)[0]


def build_commands(input_path):
    reports, scheme = f"{Path(input_path).stem}-reports.parquet", ["--scheme", "scheme.toml"]
    return {
        "audit": [EVENHAND, "audit", input_path, *COLUMNS, "--threshold", "0.5"],
        "fit": [EVENHAND, "fit", input_path, *COLUMNS, "-o", "policy.json"],
        "apply": [EVENHAND, "apply", "policy.json", input_path, "-o", "decided.parquet"],
        "randomize": [EVENHAND, "randomize", input_path, *scheme, "-o", reports],
        "reconstruct": [EVENHAND, "reconstruct", reports, *scheme, "--joint"],
        "classify": [
            EVENHAND,
            "classify",
            reports,
            *scheme,
            "--rules",
            "rules.toml",
            "-o",
            "decided.parquet",
        ],
    }


def benchmark_startup():
    baseline_seconds = time_command(sys.executable, "-c", "import numpy", repeats=15)
    report_time_ratio(
        "`evenhand --help`",
        "`import numpy`",
        time_command(EVENHAND, "--help", repeats=15),
        baseline_seconds,
        2,
    )
    simulate_rows(1000).write_csv("small.csv")
    baseline_seconds = time_command(sys.executable, "-c", "import polars, scipy.special", repeats=15)
    seconds = time_command(*build_commands("small.csv")["audit"], repeats=15)
    report_time_ratio(
        "`evenhand audit`, 1,000 rows", "`import polars, scipy.special`", seconds, baseline_seconds, 2
    )


def benchmark_large_csv():
    simulate_rows(10_000_000).write_csv("large.csv")
    read_script = "import polars; polars.read_csv('large.csv', columns=['sex', 'score', 'label'])"
    baseline_seconds = time_command(sys.executable, "-c", read_script)
    for name in ("audit", "fit"):
        seconds = time_command(*build_commands("large.csv")[name])
        report_time_ratio(
            f"`evenhand {name}`, 10M-row CSV", "Polars reading the columns", seconds, baseline_seconds, 3
        )


def benchmark_large_parquet():
    Path("scheme.toml").write_text(SCHEME)
    Path("rules.toml").write_text(RULES)
    Path("parts").mkdir()
    for part in range(10):
        simulate_rows(10_000_000, part).write_parquet(f"parts/{part}.parquet")
    print_header(
        "Command on Parquet",
        "10M rows, s",
        "100M rows, s",
        "Growth (12x at most)",
        "Peak memory (1 GB at most)",
    )
    for name, command in build_commands("parts").items():
        report_scaling(f"`{name}`", build_commands("parts/0.parquet")[name], command)

    # The wider table is ten hard links to one file, to save disk space.
    Path("wide").mkdir()
    simulate_loans(10_000_000).write_parquet("wide.parquet")
    for part in range(10):
        os.link("wide.parquet", f"wide/{part}.parquet")
    for name, job in JOBS.items():
        if "method" not in job.options:  # offsets and quantiles accept at most 10M rows
            report_scaling(
                name, *([EVENHAND, *job.build_arguments(path)] for path in ("wide.parquet", "wide"))
            )


def report_scaling(name, small_command, large_command):
    small, (large, peak_kilobytes) = (
        measure_time(partial(run_command, sys.executable, "-c", MEMORY_SCRIPT, *command), 1)
        for command in (small_command, large_command)
    )
    print_row(
        name,
        f"{small[0]:.1f}",
        f"{large:.1f}",
        f"{large / small[0]:.1f}x",
        f"{int(peak_kilobytes) / 1024:,.0f} MB",
    )


def main():
    # An installed package has compiled bytecode, as the baselines do. A checkout may have none.
    compileall.compile_dir(Path(evenhand.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        print_comparison_header()
        benchmark_startup()
        benchmark_large_csv()
        benchmark_large_parquet()


if __name__ == "__main__":
    main()
