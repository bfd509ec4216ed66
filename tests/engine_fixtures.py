"""Fixtures for real engines, each of which can load a Polars frame or evaluate SQL over one."""

import os
import shutil
import socket
import sqlite3
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import duckdb
import narwhals.stable.v2 as nw
import polars as pl
import pytest

CONNECTION_TIME_ZONE = "America/New_York"  # no decision may depend on it

SPARK, POSTGRESQL = (pytest.param(name, marks=pytest.mark.services) for name in ("spark", "postgresql"))


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """Start a cluster of two executor processes."""
    import pyspark
    from pyspark.sql import SparkSession

    # Workers write under SPARK_HOME, so they get one of their own.
    home = tmp_path_factory.mktemp("spark")
    for name in ("bin", "jars"):
        (home / name).symlink_to(Path(pyspark.__file__).parent / name)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(home))
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_LOCAL_HOSTNAME", "127.0.0.1")
        session = (
            SparkSession.builder.master("local-cluster[2,1,1024]")
            .config("spark.driver.host", "127.0.0.1")
            .config("spark.driver.bindAddress", "127.0.0.1")
            .config("spark.sql.session.timeZone", CONNECTION_TIME_ZONE)
            .config("spark.ui.enabled", "false")
            .config("spark.ui.showConsoleProgress", "false")
            .config("spark.scheduler.minRegisteredResourcesRatio", "1")
            .config("spark.scheduler.maxRegisteredResourcesWaitingTime", "120s")
            .config("spark.cores.max", "2")
            .config("spark.sql.shuffle.partitions", "2")
            .config("spark.sql.warehouse.dir", str(home / "warehouse"))
            .getOrCreate()
        )
    yield session
    session.stop()


@pytest.fixture(scope="session")
def postgresql():
    """Start a PostgreSQL server from Debian's package, and connect to it."""
    import psycopg

    servers = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if servers[-1] is None:
        pytest.skip("PostgreSQL is not installed")
    bin_directory, user = Path(servers[-1]).parent, "postgres" if os.geteuid() == 0 else None
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        if user:
            shutil.chown(directory, user)

        def run_tool(tool, *arguments):
            command = [bin_directory / tool, "-D", f"{directory}/data", *arguments]
            subprocess.run(command, user=user, cwd=directory, check=True, stdout=subprocess.DEVNULL)

        password = os.urandom(12).hex()
        Path(directory, "password").write_text(password)
        run_tool(
            "initdb",
            "-U",
            "test",
            "-A",
            "scram-sha-256",
            "--pwfile=password",
            "-E",
            "UTF8",
            "--no-locale",
            "-N",
        )
        run_tool("pg_ctl", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k '' -c fsync=off", "-w", "start")
        try:
            address = {"host": "127.0.0.1", "port": port, "user": "test", "dbname": "postgres"}
            with psycopg.connect(**address, password=password, autocommit=True) as connection:
                connection.execute(f"SET TIME ZONE '{CONNECTION_TIME_ZONE}'")
                yield connection
        finally:
            run_tool("pg_ctl", "-m", "immediate", "-w", "stop")


def load_into_spark(request, frame, counter=count()):  # noqa: B008
    """Load `frame` from two Parquet files, so that both executors have work."""
    directory = request.getfixturevalue("tmp_path") / f"frame{next(counter)}"
    directory.mkdir()
    frame = frame.with_columns(pl.selectors.datetime().dt.cast_time_unit("us"))  # Spark has no other unit
    frame[: len(frame) // 2].write_parquet(directory / "0.parquet")
    frame[len(frame) // 2 :].write_parquet(directory / "1.parquet")
    return request.getfixturevalue("spark").read.parquet(str(directory))


def load_into_duckdb(frame):
    connection = duckdb.connect()
    connection.execute(f"SET TimeZone = '{CONNECTION_TIME_ZONE}'")
    connection.from_arrow(frame.to_arrow()).create("people")
    return connection.table("people")


class Engine:
    def __init__(self, request):
        self.name, self._request = request.param, request

    def load_frame(self, frame):
        return {
            "pandas": frame.to_pandas,
            "polars": frame.clone,
            "lazy": frame.lazy,
            "arrow": frame.to_arrow,
            "duckdb": lambda: load_into_duckdb(frame),
            "spark": lambda: load_into_spark(self._request, frame),
        }[self.name]()

    def load_frame_with_order(self, frame):
        """Also return each loaded row's index in `frame`. Spark reads the largest file first."""
        native = self.load_frame(frame.with_columns(source_index=pl.int_range(len(frame))))
        indices = self.collect_frame(nw.from_native(native).select("source_index").to_native())
        return native, indices.to_series().to_numpy()

    def collect_frame(self, native):
        return nw.from_native(native).lazy().collect(backend="polars").to_native()

    def evaluate_sql(self, sql, frame):
        """Return the expression's value for each row, in order."""
        frame = frame.with_columns(row_index=pl.int_range(len(frame)))
        query = f"SELECT {sql} FROM people ORDER BY row_index"
        if self.name == "duckdb":
            rows = load_into_duckdb(frame).query("unused", query).fetchall()
        elif self.name == "spark":
            load_into_spark(self._request, frame).createOrReplaceTempView("people")
            rows = self._request.getfixturevalue("spark").sql(query).collect()
        else:
            rows = self._load_into_database(frame).execute(query).fetchall()
        return [row[0] for row in rows]

    def _load_into_database(self, frame):
        types = {
            pl.Float32: "REAL",
            pl.Float64: "DOUBLE PRECISION",
            pl.Int64: "BIGINT",
            pl.Int8: "SMALLINT",
            pl.Boolean: "BOOLEAN",
            pl.Date: "DATE",
        }
        is_sqlite = self.name == "sqlite"
        for name, dtype in frame.schema.items():
            if is_sqlite and (dtype.is_temporal() or dtype.is_decimal()):
                frame = frame.with_columns(pl.col(name).cast(pl.String))
            elif dtype.is_decimal():
                types[dtype] = f"DECIMAL({dtype.precision}, {dtype.scale})"
            elif dtype == pl.Datetime:
                types[dtype] = "TIMESTAMPTZ" if dtype.time_zone else "TIMESTAMP"
        columns = [
            '"' + name.replace('"', '""') + '" ' + types.get(dtype, "TEXT")
            for name, dtype in frame.schema.items()
        ]
        cursor = (
            sqlite3.connect(":memory:") if is_sqlite else self._request.getfixturevalue("postgresql")
        ).cursor()
        cursor.execute("DROP TABLE IF EXISTS people")
        cursor.execute(f"CREATE TABLE people ({', '.join(columns)})")
        placeholders = ", ".join(["?" if is_sqlite else "%s"] * frame.width)
        cursor.executemany(f"INSERT INTO people VALUES ({placeholders})", frame.rows())
        return cursor


@pytest.fixture(params=["duckdb", "sqlite", POSTGRESQL, SPARK])
def database(request):
    return Engine(request)


@pytest.fixture(params=["pandas", "polars", "lazy", "arrow", "duckdb", SPARK])
def engine(request):
    return Engine(request)
