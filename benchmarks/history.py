"""Day 2 of the orders as a type 2 dimension in DuckDB, beside dbt's snapshot, dlt and hand-written SQL."""

import shutil

import duckdb

from benchmarks.comparisons import day_two
from benchmarks.harness import KEY, ROUNDS, VALUES, WORK, fresh, median, once, orders, ready, report


def ours(source, path):
    dw = ready("dwtools.dimensions.scd", "pyarrow.parquet", "pandas")
    return lambda: dw.scd(source, dw.connect(path).table("dim"), key=KEY, missing="delete").new_versions


def by_hand(source, path):
    def work():
        old, new = (", ".join(f"{side}.{name}" for name in VALUES.split(", ")) for side in ("old", "new"))
        with duckdb.connect(path) as connection:
            connection.execute(
                f"""SET enable_progress_bar = false; BEGIN;
                CREATE TABLE IF NOT EXISTS dim AS SELECT *, now() AS since, now() AS until FROM '{source}' LIMIT 0;
                CREATE TEMPORARY TABLE changed AS SELECT new.*, old.{KEY} AS closes
                FROM '{source}' new FULL JOIN (FROM dim WHERE until IS NULL) old ON new.{KEY} = old.{KEY}
                WHERE new.{KEY} IS NULL OR old.{KEY} IS NULL OR ({old}) IS DISTINCT FROM ({new});
                UPDATE dim SET until = now() FROM changed WHERE dim.{KEY} = closes AND until IS NULL;
                INSERT INTO dim SELECT * EXCLUDE closes, now(), NULL FROM changed WHERE {KEY} IS NOT NULL; COMMIT"""
            )

    return work


TOOLS = {  # the job, its table, and the test of a current version
    "dwtools": (ours, "dim", "dw_is_current"),
    "hand-written SQL": (by_hand, "dim", "until IS NULL"),
    "dbt snapshot": ("dbt", "dim", "dbt_valid_to IS NULL"),
    "dlt": ("dlt_scd2", "history.dim", "_dlt_valid_to IS NULL"),
}


def run(url):
    days, timings = (str(orders()[0]), day_two()[0]), {name: [] for name in TOOLS}
    for number, (job, _, _) in enumerate(TOOLS.values()):
        shutil.rmtree(WORK / "state", ignore_errors=True)
        once(job, days[0], str(fresh("dimension")))
        (WORK / "dimension.duckdb").rename(WORK / f"day_one_{number}.duckdb")
    answers = set()
    for _ in range(ROUNDS):
        for number, (name, (job, table, is_current)) in enumerate(TOOLS.items()):
            shutil.rmtree(WORK / "state", ignore_errors=True)
            path = shutil.copy(WORK / f"day_one_{number}.duckdb", fresh("dimension"))
            timings[name].append(once(job, days[1], str(path)))
            with duckdb.connect(path) as connection:
                digest = f"sum(hash(concat_ws('|', {KEY}, {VALUES}, {is_current})))"
                answers |= set(connection.sql(f"SELECT count(*), {digest} FROM {table}").fetchall())
    assert len(answers) == 1
    own, bare = (median(timings.pop(name)) for name in ("dwtools", "hand-written SQL"))
    fastest = min(timings, key=lambda name: median(timings[name]).seconds)
    report("type 2, 1% changed", own, fastest, median(timings[fastest]), bare, 2.5)
