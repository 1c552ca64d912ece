"""Each job at 1.5 and at 15 million rows, in a process that is told it has 2 GB."""

import os
from pathlib import Path
from unittest.mock import patch

import duckdb

from benchmarks import comparisons, history, loads, screens
from benchmarks.harness import KEY, WORK, fingerprint, fresh, new_database, once, orders, served

CAP = 2 * 10**9  # bytes
TIMES = 10


def shuffled(parquet):
    if not (path := Path(parquet).with_name("shuffled.parquet")).exists():
        duckdb.sql(f"FROM '{parquet}' ORDER BY hash({KEY})").write_parquet(str(path))
    return str(path)


def jobs(url, scale):
    """Each job's name and timing, once its result has been checked."""
    source, (parquet, csv) = served(url, scale), map(str, orders(scale))
    (changed, warehouse), whole = comparisons.day_two(scale), fingerprint(source)
    rows = whole[0]
    for name, origin in (("CSV", csv), ("PostgreSQL", source)):
        timing = once(loads.ours, origin, "orders", fresh("grown"))
        assert fingerprint(WORK / "grown.duckdb") == whole
        yield f"first load, {name} to DuckDB", timing

    loads.make_live(source)
    target = new_database(url, "grown")
    yield "first load, PostgreSQL to PostgreSQL", once(loads.ours, source, "live", target, "changed")
    loads.sql(target, "VACUUM ANALYZE")
    loads.edit(source, 1)
    timing = once(loads.ours, source, "live", target, "changed")
    assert fingerprint(target, "live") == fingerprint(source, "live")
    yield "1% upsert, PostgreSQL to PostgreSQL", timing
    loads.sql(url, "DROP DATABASE grown")

    files = once(comparisons.diff, parquet, changed)
    added, _, edited = files.answer
    assert files.answer == once(comparisons.diff_by_hand, parquet, changed).answer
    yield "diff of two files", files
    timing = once(comparisons.diff, shuffled(parquet), changed)
    assert timing.answer == files.answer
    yield "the same, with one file shuffled", timing
    timing = once(comparisons.diff, (source, "orders"), (warehouse, "orders"))
    assert timing.answer == files.answer
    yield "diff across engines", timing

    path = str(fresh("grown"))
    for name, day, versions in (("type 2, day 1", parquet, rows), ("type 2, 1% changed", changed, added + edited)):
        timing = once(history.ours, day, path)
        assert timing.answer == versions
        yield name, timing
    timing = once(comparisons.profile, parquet, str(WORK / "profile.html"))
    assert timing.answer == rows
    yield "profile, to HTML", timing
    timing = once(screens.screen, parquet)
    assert timing.answer == once(screens.by_hand, parquet).answer
    yield "ten screens", timing


def run(url):
    with patch.dict(os.environ, DWTOOLS_MEMORY=f"{CAP / 1e9:g}GB"):
        small = dict(jobs(url, 1))
        print("| Job | 1.5M rows | 15M rows | Times as long |\n|---|---|---|---|")
        for name, big in jobs(url, TIMES):
            ratio = big.seconds / small[name].seconds
            missed = ", missed" * (ratio > 12) + ", over the cap" * (big.megabytes * 2**20 > CAP)
            print(f"| {name} | {small[name]} | {big} | {ratio:.1f}{missed} |", flush=True)
