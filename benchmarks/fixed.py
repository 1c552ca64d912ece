"""Costs that do not follow the rows: starting, a small table, many tables, many columns and a long ledger."""

import json
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import nbformat

from benchmarks.harness import ROUNDS, WORK, fresh, once, ready

BIN, PROJECT = Path(sys.executable).parent, WORK / "project"
TABLES, NIGHTS, WIDTH, WIDE_ROWS = 200, 1000, 1000, 10_000
SMALL = "SELECT i AS id, 'name ' || i AS name, (i / 4)::DECIMAL(9,2) AS amount, DATE '2026-01-01' + i::INT AS day"


def command(*words, rounds=ROUNDS):
    """The median of a program's whole time."""

    def timed():
        started = time.perf_counter()
        subprocess.run([BIN / words[0], *words[1:]], check=True, capture_output=True, cwd=PROJECT)
        return time.perf_counter() - started

    return statistics.median(timed() for _ in range(rounds))


def small_loads():
    dw, path = ready(), fresh("small")

    def load(n):
        rows = duckdb.sql(f"{SMALL}, (i = 0)::INT * {n} AS n FROM range(100) AS t(i)").to_arrow_table()
        started = time.perf_counter()
        assert dw.load(rows, dw.connect(path).table("small"), key="id").updated == (n > 0)
        return time.perf_counter() - started

    return lambda: statistics.median(map(load, range(21)))


def make_project():
    shutil.rmtree(PROJECT, ignore_errors=True)
    (PROJECT / "params").mkdir(parents=True)
    with duckdb.connect(PROJECT / "source.duckdb") as source:
        for n in range(TABLES):
            source.execute(f"CREATE TABLE t{n} AS {SMALL} FROM range(100) AS t(i)")
    tables = {f"t{n}": {"from": f"source.duckdb:t{n}", "key": "id"} for n in range(TABLES)}
    (PROJECT / "params/plan.yml").write_text(json.dumps({"warehouse": "warehouse.duckdb", "tables": tables}))
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python"}}
    empty = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("pass")], metadata=kernel)
    nbformat.write(empty, PROJECT / "empty.ipynb")


def age():
    """Copy the last night's rows of the ledger to each of the nights before it. Their hashes then no longer chain."""
    with duckdb.connect(PROJECT / "warehouse.duckdb") as ledger:
        (last,) = ledger.execute("SELECT run_id FROM dw_runs ORDER BY started_at DESC").fetchone()
        (step,) = ledger.execute("SELECT max(entry_id) FROM dw_log").fetchone()
        for table in ("dw_loads", "dw_runs", "dw_audit", "dw_log"):
            names = ledger.table(table).columns
            numbers = [name for name in names if name.endswith(("load_id", "entry_id", "audit_key"))]
            moved = [f"{name} - n * {step} AS {name}" for name in numbers] + ["run_id || '-' || n AS run_id"]
            moved += [f"{name} - n * INTERVAL 1 DAY AS {name}" for name in names if name.endswith("_at")]
            copies = f"SELECT own.* REPLACE ({', '.join(moved)}) FROM {table} own, range(1, {NIGHTS}) AS t(n)"
            ledger.execute(f"INSERT INTO {table} {copies} WHERE run_id = '{last}' ORDER BY n DESC")
        return ledger.execute("SELECT count(*) FROM dw_loads").fetchone()[0]


def wide_file(name, changed):
    kinds = ["(i + {0})", "'text ' || (i * {0} % 997)", "((i + {0}) / 4)::DECIMAL(12,2)", "DATE '2020-01-01' + {0}"]
    values = ", ".join(f"{kinds[n % 4].format(n)} AS c{n}" for n in range(2, WIDTH))
    select = f"SELECT i AS id, (i % 100 = 0)::INT * {changed} AS c1, {values} FROM range({WIDE_ROWS}) AS t(i)"
    duckdb.sql(f"COPY ({select}) TO '{WORK / name}'")
    return str(WORK / name)


def wide(job, old, new, path):
    dw = ready()
    warehouse, how = dw.connect(path), {"key": "id", "missing": "delete"}
    screens = [{"type": "expect_column_values_to_not_be_null", "column": f"c{n}"} for n in range(1, WIDTH, 10)]
    return {
        "first load": lambda: dw.load(old, warehouse.table("plain"), **how).inserted == WIDE_ROWS,
        "1% upsert": lambda: dw.load(new, warehouse.table("plain"), **how).updated == WIDE_ROWS // 100,
        "type 2, day 1": lambda: dw.scd(old, warehouse.table("dim"), **how).new_versions == WIDE_ROWS,
        "type 2, day 2": lambda: dw.scd(new, warehouse.table("dim"), **how).new_versions == WIDE_ROWS // 100,
        "diff": lambda: dw.diff(old, new, key="id").changed == WIDE_ROWS // 100,
        "profile": lambda: len(dw.profile(old).columns) == WIDTH,
        "100 screens": lambda: dw.screen(old, screens, key="id").ok,
        "first load of CSV": lambda: dw.load(old[:-7] + "csv", warehouse.table("text"), **how).inserted == WIDE_ROWS,
    }[job]


def run_wide():
    old, new, path = wide_file("wide.parquet", 0), wide_file("wide_two.parquet", 1), fresh("wide")
    wide_file("wide.csv", 0)
    print(f"{WIDTH:,} columns of {WIDE_ROWS:,} rows")
    jobs = ["first load", "1% upsert", "type 2, day 1", "type 2, day 2", "diff", "profile", "100 screens"]
    for job in [*jobs, "first load of CSV"]:
        timing = once(wide, job, old, new, path)
        assert timing.answer, job
        print(f"  {job}: {timing}", flush=True)


def run(url):
    make_project()
    print(f"import dwtools: {command('python', '-c', 'import dwtools', rounds=9):.2f} s (target: 0.5)")
    print(f"and all that dw.load needs: {command('python', '-c', 'from dwtools import load', rounds=9):.2f} s")
    print(f"dwtools --help: {command('dwtools', '--help', rounds=9):.2f} s (target: 0.33)")
    print(f"Load of 100 rows, one changed: {once(small_loads).answer * 1000:.0f} ms (target: 100)", flush=True)
    idle = command("papermill", "empty.ipynb", "out.ipynb")
    print(f"First night of {TABLES} tables: {command('dwtools', 'run', 'nightly', rounds=1):.1f} s", flush=True)
    night = command("dwtools", "run", "nightly", rounds=1)
    print(f"No change: {night:.1f} s, or {night - idle:.1f} s more than an empty notebook (target: 20)")
    print(f"  dwtools status: {command('dwtools', 'status', rounds=1):.1f} s", flush=True)
    print(f"After {NIGHTS:,} nights, with {age():,} loads in the ledger", flush=True)
    print(f"  no change: {command('dwtools', 'run', 'nightly', rounds=1):.1f} s")
    print(f"  dwtools status: {command('dwtools', 'status', rounds=1):.1f} s")
    print(f"  the warehouse's file: {(PROJECT / 'warehouse.duckdb').stat().st_size / 1e6:.0f} MB")
    run_wide()
