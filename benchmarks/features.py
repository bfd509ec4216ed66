"""Time every feature on every input type, in seconds, to find the slowest path.

Run with `python -m benchmarks.features [INPUT_TYPE...]`. Spark is timed only if it is named, and requires
Java.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import duckdb

import evenhand as eh
from benchmarks.lender import JOBS, simulate_loans
from benchmarks.timing import measure_time, print_header, print_row

SIZES = (1_000, 1_000_000, 10_000_000)
DEFAULT_INPUT_TYPES = ("arrays", "pandas", "Polars", "DuckDB", "command")


def run_command(job, path):
    process = subprocess.run(
        [sys.executable, "-m", "evenhand", *job.build_arguments(path)], capture_output=True, text=True
    )
    if process.returncode > 1 or "Traceback" in process.stderr:
        raise eh.InputError(process.stderr)


def read_spark_frame(path):
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[*]").config("spark.ui.enabled", "false")
    builder = builder.config("spark.driver.host", "127.0.0.1").config("spark.driver.memory", "4g")
    builder = builder.config("spark.sql.shuffle.partitions", "4").config(
        "spark.ui.showConsoleProgress", "false"
    )
    return builder.getOrCreate().read.parquet(str(path))


def make_runner(input_type, frame, path):
    """Return a function that runs a job on `frame`. DuckDB, Spark and the command read it from `path`."""
    if input_type == "command":
        return partial(run_command, path=path)
    if input_type == "arrays":
        arrays = {column.name: column.to_numpy() for column in frame}
        return lambda job: job.run_on_arrays(arrays)
    loaders = {
        "pandas": frame.to_pandas,
        "Polars": frame.clone,
        "DuckDB": partial(duckdb.read_parquet, str(path)),
        "Spark": partial(read_spark_frame, path),
    }
    data = loaders[input_type]()
    return lambda job: job.run_on_frame(data)


def format_timing(function, repeats):
    try:
        return f"{measure_time(function, repeats)[0]:.2g}"
    except eh.InfeasibleError:
        return "infeasible"


def main(input_types):
    timings = {}
    with tempfile.TemporaryDirectory() as directory:
        for row_count in SIZES:
            frame, path = simulate_loans(row_count), Path(directory, f"{row_count}.parquet")
            frame.write_parquet(path)
            for input_type in input_types:
                run_job = make_runner(input_type, frame, path)
                for name, job in JOBS.items():
                    timings[name, input_type, row_count] = format_timing(
                        partial(run_job, job), 2 if row_count == SIZES[0] else 1
                    )
    print_header("Seconds for 1,000 / 1M / 10M rows", *input_types)
    for name in JOBS:
        print_row(
            name,
            *(
                " / ".join(timings[name, input_type, row_count] for row_count in SIZES)
                for input_type in input_types
            ),
        )


if __name__ == "__main__":
    main(sys.argv[1:] or DEFAULT_INPUT_TYPES)
