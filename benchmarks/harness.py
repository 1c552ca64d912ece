"""The data, and timing a job in a process of its own."""

import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import duckdb
import psycopg

from benchmarks import peers

WORK = Path(__file__).parent / ".work"
ROUNDS = 3
KEY = "o_orderkey"
RESULTS = []  # the rows of the closing table
COLUMNS = """o_orderkey bigint, o_custkey bigint, o_orderstatus char(1), o_totalprice numeric(15,2),
    o_orderdate date, o_orderpriority varchar(15), o_clerk varchar(15), o_shippriority int, o_comment varchar(79)"""
VALUES = "o_custkey, o_orderstatus, o_totalprice, o_orderdate, o_orderpriority, o_clerk, o_shippriority, o_comment"


def fresh(name):
    path = WORK / f"{name}.duckdb"
    path.unlink(missing_ok=True)
    return path


def ready(*only):
    """dwtools, with what it imports on first use, or just with these modules. No tool's imports are timed."""
    import dwtools as dw

    lazy = ("pandas", "pyarrow.parquet", "matplotlib.figure", "matplotlib.backends.backend_svg", "jinja2", "psycopg")
    for module in only or (
        *lazy,
        "adbc_driver_postgresql.dbapi",
        "dwtools.dialects.postgresql.session",
        "dwtools.cli.terminal",
        "dwtools.loading.load",
        "dwtools.diffing.diff",
        "dwtools.profiling.profile",
    ):
        import_module(module)
    return dw


def generate(table, scale=1):
    """A TPC-H table as Parquet."""
    folder = WORK / f"scale_{scale}"
    if not (path := folder / f"{table}.parquet").exists():
        generator = Path(sys.executable).with_name("tpchgen-cli")
        command = [generator, "parquet", "-s", str(scale), f"--tables={table}", f"--output-dir={folder}"]
        subprocess.run(command, check=True, capture_output=True)
    return path


def orders(scale=1):
    """As Parquet and as CSV."""
    parquet = generate("orders", scale)
    if not (csv := parquet.with_suffix(".csv")).exists():
        duckdb.read_parquet(str(parquet)).write_csv(str(csv))
    return parquet, csv


def sql(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def new_database(url, name):
    sql(url, f"DROP DATABASE IF EXISTS {name}", f"CREATE DATABASE {name}", "CHECKPOINT")
    return f"{url.rpartition('/')[0]}/{name}"


@cache
def served(url, scale=1):
    """The URL of a database with the orders."""
    url = new_database(url, f"scale_{scale}")
    with psycopg.connect(url) as connection, orders(scale)[1].open("rb") as file:
        connection.execute(f"CREATE TABLE orders ({COLUMNS})")
        with connection.cursor().copy("COPY orders FROM STDIN (FORMAT csv, HEADER, FREEZE)") as copy:
            shutil.copyfileobj(file, copy, 2**20)
    sql(url, f"ALTER TABLE orders ADD PRIMARY KEY ({KEY})", "VACUUM ANALYZE orders", "CHECKPOINT")
    return url


def fingerprint(place, table="orders"):
    """The count and a sum of hashes of the orders in a DuckDB file or a PostgreSQL database."""
    text = f"concat_ws('|', {KEY}, {VALUES})"
    if "://" not in str(place):
        with duckdb.connect(place, read_only=True) as connection:
            digest = f"('0x' || left(md5({text}), 15))::BIGINT"
            return connection.execute(f"SELECT count(*), sum({digest}) FROM {table}").fetchone()
    with psycopg.connect(place) as connection:
        digest = f"('x' || left(md5({text}), 15))::bit(60)::bigint"
        return connection.execute(f"SELECT count(*), sum({digest}) FROM {table}").fetchone()


@dataclass
class Timing:
    seconds: float
    megabytes: float  # the whole process's peak
    answer: object

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def _measure(job, arguments):
    work = job(*arguments)
    started = time.perf_counter()
    answer = work()
    seconds = time.perf_counter() - started
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return Timing(seconds, int(peak.split()[1]) / 1024, answer)


def _peer(name, arguments):
    tool = name.partition("_")[0]
    python, uv = WORK / tool / "bin" / "python", Path(sys.executable).with_name("uv")
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, WORK / tool], check=True)
        subprocess.run(
            [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *peers.REQUIREMENTS[tool]],
            check=True,
        )
    run = subprocess.run(
        [python, "-P", peers.__file__, name, *map(str, arguments)],
        check=True,
        stdout=subprocess.PIPE,
        env=os.environ | {"DO_NOT_TRACK": "1", "GX_ANALYTICS_ENABLED": "false"},
    )
    return Timing(*json.loads(run.stdout.splitlines()[-1]))


def once(job, *arguments):
    """`job` imports and prepares, then returns the work to time. A name is a peer's job."""
    if isinstance(job, str):
        return _peer(job, arguments)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure, (job, arguments))


def median(timings):
    return Timing(statistics.median(t.seconds for t in timings), max(t.megabytes for t in timings), timings[0].answer)


def side_by_side(*jobs, rounds=ROUNDS):
    """The jobs take turns, so that a slow spell of the machine falls on all alike."""
    return [median(timings) for timings in zip(*([once(*job) for job in jobs] for _ in range(rounds)), strict=True)]


def report(job, ours, peer=None, theirs=None, by_hand=None, target=None):
    """Add a row to the closing table, and show it now."""
    speed = theirs and theirs.seconds / ours.seconds
    verdict = f"{target:g}{', missed' * (speed < target)}" if target else ""
    cells = [job, ours, by_hand, theirs and f"{peer}: {theirs}", speed and f"{speed:.2f}", verdict]
    RESULTS.append("| " + " | ".join(str(cell or "") for cell in cells) + " |")
    print(RESULTS[-1], flush=True)
