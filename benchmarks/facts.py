"""TPC-H `lineitem` through three as-of lookups in DuckDB, beside one hand-written statement and pygrametl."""

import shutil
import sqlite3
from contextlib import closing

import duckdb

from benchmarks.harness import ROUNDS, WORK, fresh, generate, median, once, ready, report

SLICE = 100_000
DIMENSIONS = {
    "orders": ("o_orderkey", "o_clerk"),
    "part": ("p_partkey", "p_brand"),
    "supplier": ("s_suppkey", "s_phone"),
}
ON = {"orders": "l_orderkey", "part": "l_partkey", "supplier": "l_suppkey"}
DIGEST = "SELECT count(*), sum(orders_key * l_linenumber), sum(part_key * l_linenumber), sum(supplier_key) FROM fact"


def dimensions():
    """Each starts in 1990. A tenth of the members change in 1994, and half of those again in 1996."""
    dw, path = ready("dwtools"), fresh("dimensions")
    for name, (key, changing) in DIMENSIONS.items():
        changes = duckdb.sql(
            f"""SELECT * REPLACE ({changing} || n AS {changing}) FROM '{generate(name)}',
            (VALUES (1, DATE '1990-01-01'), (10, DATE '1994-06-01'), (20, DATE '1996-06-01')) AS changes(n, since)
            WHERE hash({key}) % n = 0"""
        )
        dw.scd(changes.to_arrow_table(), dw.connect(path).table(name), key=key, effective="since")
    return path


def ours(source, path):
    dw = ready("dwtools.facts.fact", "pyarrow.parquet", "pandas")
    lookups = {f"{name}_key": dw.Lookup(name, on=column) for name, column in ON.items()}
    how = {"key": ["l_orderkey", "l_linenumber"], "at": "l_shipdate", "dimensions": lookups}
    return lambda: dw.fact(source, dw.connect(path).table("fact"), **how).inserted


def by_hand(source, path):
    keys = ", ".join(f"{name}.dw_key AS {name}_key" for name in ON)
    joins = " ".join(
        f"""LEFT JOIN {name} ON {ON[name]} = {key}
        AND l_shipdate >= {name}.dw_valid_from AND l_shipdate < {name}.dw_valid_to"""
        for name, (key, _) in DIMENSIONS.items()
    )
    select = f"SELECT lines.*, {keys} FROM '{source}' lines {joins}"

    def work():
        with duckdb.connect(path) as connection:
            connection.execute(f"SET enable_progress_bar = false; CREATE TABLE fact AS {select} LIMIT 0")
            connection.execute(f"INSERT INTO fact {select}")

    return work


def for_pygrametl(warehouse):
    """The dimensions in SQLite, which answers a row at a time far sooner than DuckDB does."""
    (path := WORK / "dimensions.sqlite").unlink(missing_ok=True)
    with duckdb.connect(warehouse, read_only=True) as source, closing(sqlite3.connect(path)) as copy:
        for name, (key, _) in DIMENSIONS.items():
            rows = source.sql(f"SELECT dw_key, {key}, dw_valid_from::DATE::TEXT, dw_valid_to::DATE::TEXT FROM {name}")
            copy.execute(
                f"CREATE TABLE {name} (dw_key INTEGER PRIMARY KEY, {ON[name]} INTEGER, since TEXT, until TEXT)"
            )
            copy.executemany(f"INSERT INTO {name} VALUES (?, ?, ?, ?)", rows.fetchall())
            copy.execute(f"CREATE INDEX {name}_natural ON {name} ({ON[name]})")
        copy.commit()
    return path


def compare(source, jobs):
    """Each job's median. All must give the same keys."""
    timings, answers = [[] for _ in jobs], set()
    for _ in range(ROUNDS):
        for own, (job, start) in zip(timings, jobs, strict=True):
            path = shutil.copy(start, WORK / f"star{start.suffix}")
            own.append(once(job, str(source), str(path)))
            with closing((duckdb if start.suffix == ".duckdb" else sqlite3).connect(path)) as connection:
                answers |= set(connection.execute(DIGEST).fetchall())
    assert len(answers) == 1, answers
    return map(median, timings)


def run(url):
    warehouse, lines, few = dimensions(), generate("lineitem"), WORK / "lineitem_slice.parquet"
    duckdb.sql(f"FROM '{lines}' LIMIT {SLICE}").write_parquet(str(few))
    own, bare = compare(lines, [(ours, warehouse), (by_hand, warehouse)])
    report("6M facts through three lookups", own, by_hand=bare)
    own, bare, peer = compare(few, [(ours, warehouse), (by_hand, warehouse), ("pygrametl", for_pygrametl(warehouse))])
    report(f"the first {SLICE:,} of those", own, "pygrametl", peer, bare)
