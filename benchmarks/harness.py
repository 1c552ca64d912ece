"""The data, and timing a job in a process of its own."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import duckdb
import psycopg

from benchmarks import peers

WORK = Path(__file__).parent / ".work"
ROUNDS = 5
COLUMNS = """o_orderkey bigint PRIMARY KEY, o_custkey bigint, o_orderstatus char(1), o_totalprice numeric(15,2),
    o_orderdate date, o_orderpriority varchar(15), o_clerk varchar(15), o_shippriority int, o_comment varchar(79)"""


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
        "dwtools.dialects.postgresql",
        "dwtools.cli.terminal",
        "dwtools.diffing.diff",
        "dwtools.profiling.profile",
    ):
        import_module(module)
    return dw


def generate(table):
    """A TPC-H table at scale 1, as Parquet."""
    if not (path := WORK / f"{table}.parquet").exists():
        generator = Path(sys.executable).with_name("tpchgen-cli")
        command = [generator, "parquet", "-s", "1", f"--tables={table}", f"--output-dir={WORK}"]
        subprocess.run(command, check=True, capture_output=True)
    return path


def orders():
    """As Parquet and as CSV."""
    parquet, csv = generate("orders"), WORK / "orders.csv"
    if not csv.exists():
        duckdb.read_parquet(str(parquet)).write_csv(str(csv))
    return parquet, csv


def sql(url, *statements):
    with psycopg.connect(url, autocommit=True) as connection:
        for statement in statements:
            connection.execute(statement)


def serve_orders(url):
    sql(url, f"CREATE TABLE orders ({COLUMNS})")
    with psycopg.connect(url) as connection, connection.cursor().copy("COPY orders FROM STDIN CSV HEADER") as copy:
        copy.write(orders()[1].read_bytes())
    sql(url, "VACUUM ANALYZE orders", "CHECKPOINT")


@dataclass
class Timing:
    seconds: float
    megabytes: float  # the whole process's peak
    answer: object

    def __str__(self):
        return f"{self.seconds:6.2f} s {self.megabytes:6.0f} MB"


def _measure(job, arguments):
    work = job(*arguments)
    started = time.perf_counter()
    answer = work()
    seconds = time.perf_counter() - started
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return Timing(seconds, int(peak.split()[1]) / 1024, answer)


def _peer(name, arguments):
    python, uv = WORK / name / "bin" / "python", Path(sys.executable).with_name("uv")
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, WORK / name], check=True)
        subprocess.run(
            [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *peers.REQUIREMENTS[name]],
            check=True,
        )
    run = subprocess.run(
        [python, "-P", peers.__file__, name, *arguments],
        check=True,
        stdout=subprocess.PIPE,
        env=os.environ | {"DO_NOT_TRACK": "1"},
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
