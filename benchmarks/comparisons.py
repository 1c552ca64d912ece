"""Diffs and profiles of the orders, with 1% changed, 0.1% deleted and 0.1% added, beside their peers."""

from functools import cache

import duckdb
import sqlalchemy as sa

from benchmarks.harness import KEY, VALUES, WORK, fresh, once, orders, ready, report, served, side_by_side
from benchmarks.loads import streamed
from tests.support.servers import counting_proxy

# reladiff cannot compare a DuckDB DATE, so it is spared that column.
OTHERS = VALUES.replace("o_orderdate, ", "").replace(" ", "")


@cache
def day_two(scale=1):
    """The changed orders as Parquet and in DuckDB."""
    parquet, path = orders(scale)[0].with_name("day_two.parquet"), fresh(f"scale_{scale}/day_two")
    numbered = f"(SELECT *, hash({KEY}) % 1000 AS n FROM '{orders(scale)[0]}')"
    with duckdb.connect(path) as connection:
        connection.execute(
            f"""SET enable_progress_bar = false;
            CREATE TABLE orders AS
            SELECT * EXCLUDE n REPLACE ((o_totalprice + (n < 10)::INT * 0.01)::DECIMAL(15,2) AS o_totalprice)
            FROM {numbered} WHERE n <> 10;
            INSERT INTO orders SELECT * EXCLUDE n REPLACE ({int(6_000_000 * scale)} + row_number() OVER () AS {KEY})
            FROM {numbered} WHERE n = 11;
            COPY orders TO '{parquet}'"""
        )
    return str(parquet), str(path)


def diff_by_hand(old, new):
    """`old` is a Parquet file or a server, and `new` a Parquet file or a warehouse."""
    ready()
    sides = [", ".join(f"{side}.{name}" for name in VALUES.split(", ")) for side in ("old", "new")]

    def work():
        with duckdb.connect(new, read_only=True) if "://" in old else duckdb.connect() as connection:
            connection.execute("SET enable_progress_bar = false")
            tables = ("copy", "orders") if "://" in old else (f"'{old}'", f"'{new}'")
            if "://" in old:
                streamed(old, connection, "TEMPORARY TABLE copy")
            connection.execute(
                f"""CREATE TEMPORARY TABLE found AS SELECT old.*, new.*, old.{KEY} AS was, new.{KEY} AS now
                FROM {tables[0]} old FULL JOIN {tables[1]} new ON old.{KEY} = new.{KEY}
                WHERE old.{KEY} IS NULL OR new.{KEY} IS NULL OR ({sides[0]}) IS DISTINCT FROM ({sides[1]})"""
            )
            counts = "count(*) - count(was), count(*) - count(now), count(was + now)"
            return list(connection.execute(f"SELECT {counts} FROM found").fetchone())

    return work


def profile_by_hand(path):
    """Only what one statement gives: counts, ends, means and quartiles, of which some are estimates."""

    def work():
        with duckdb.connect() as connection:
            connection.execute("SET enable_progress_bar = false")
            return connection.execute(f"SELECT max(count) FROM (SUMMARIZE FROM '{path}')").fetchone()[0]

    return work


def diff(old, new, method="rows"):
    dw = ready()
    sides = [dw.connect(side[0]).table(side[1]) if isinstance(side, tuple) else side for side in (old, new)]

    def work():
        found = dw.diff(*sides, key=KEY, method=method)
        return [found.added, found.removed, found.changed]

    return work


def profile(path, page):
    dw = ready()

    def work():
        found = dw.profile(path)
        found.to_html(page)
        return found.rows

    return work


def compare(job, peer, target, *jobs):
    ours, theirs, by_hand = side_by_side(*jobs)
    assert ours.answer == theirs.answer == by_hand.answer, (ours.answer, theirs.answer, by_hand.answer)
    report(job, ours, peer, theirs, by_hand, target)


def run(url):
    url, old, (new, warehouse), page = served(url), str(orders()[0]), day_two(), str(WORK / "profile.html")
    compare("diff of two files", "datacompy", 6, (diff, old, new), ("datacompy", old, new), (diff_by_hand, old, new))
    across = (diff, (url, "orders"), (warehouse, "orders")), ("reladiff", url, warehouse, OTHERS)
    compare("diff across engines", "reladiff", 8, *across, (diff_by_hand, url, warehouse))
    compare("profile, to HTML", "skrub", 5, (profile, old, page), ("skrub", old, page), (profile_by_hand, old))

    with duckdb.connect(warehouse) as connection:
        connection.execute(
            f"""CREATE TABLE dozen AS FROM '{old}'; UPDATE dozen SET o_totalprice = o_totalprice + 0.01
            WHERE {KEY} IN (SELECT {KEY} FROM dozen ORDER BY hash({KEY}) LIMIT 12)"""
        )
    print("Bytes to and from PostgreSQL, with a dozen rows changed")
    moved = {}
    for method in ("rows", "checksum"):
        with counting_proxy(sa.make_url(url).port) as (port, counted):
            proxied = sa.make_url(url).set(port=port).render_as_string(hide_password=False)
            timing = once(diff, (proxied, "orders"), (warehouse, "dozen"), method)
        assert timing.answer == [0, 0, 12]
        moved[method] = counted.total()
        print(f"  {method:22}{timing}  {moved[method] / 1e6:.2f} MB moved")
    print(f"  checksums move {moved['checksum'] / moved['rows']:.2%} of the table's bytes (target: under 2%)")
