"""Diffs and profiles of the orders, with 1% changed, 0.1% deleted and 0.1% added, beside their peers."""

import duckdb
import sqlalchemy as sa

from benchmarks.harness import WORK, fresh, once, orders, ready, side_by_side
from tests.servers import counting_proxy

KEY = "o_orderkey"
# reladiff cannot compare a DuckDB DATE, so it is spared that column.
OTHERS = "o_custkey,o_orderstatus,o_totalprice,o_orderpriority,o_clerk,o_shippriority,o_comment"


def day_two():
    """The changed orders as Parquet and in DuckDB, and a copy there with only a dozen rows changed."""
    parquet, path = WORK / "day_two.parquet", fresh("day_two")
    numbered = f"(SELECT *, row_number() OVER (ORDER BY hash({KEY})) AS n FROM '{orders()[0]}')"
    with duckdb.connect(path) as connection:
        connection.execute(
            f"""SET enable_progress_bar = false;
            CREATE TABLE orders AS
            SELECT * EXCLUDE n REPLACE ((o_totalprice + (n <= 15000)::INT * 0.01)::DECIMAL(15,2) AS o_totalprice)
            FROM {numbered} WHERE n NOT BETWEEN 15001 AND 16500
            UNION ALL SELECT * EXCLUDE n REPLACE (6000000 + n AS {KEY}) FROM {numbered} WHERE n <= 1500 ORDER BY 1;
            COPY orders TO '{parquet}';
            CREATE TABLE dozen AS
            SELECT * EXCLUDE n REPLACE ((o_totalprice + (n <= 12)::INT * 0.01)::DECIMAL(15,2) AS o_totalprice)
            FROM {numbered}"""
        )
    return str(parquet), str(path)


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


def report(title, name, target, theirs, ours):
    assert theirs.answer == ours.answer, (theirs.answer, ours.answer)
    print(f"{title}\n  {name:22}{theirs}")
    print(f"  dwtools               {ours}  {theirs.seconds / ours.seconds:.1f} times its speed (target: {target})")


def run(url):
    old, (new, warehouse), page = str(orders()[0]), day_two(), str(WORK / "profile.html")
    report("Diff of two Parquet files", "datacompy", 5, *side_by_side(("datacompy", old, new), (diff, old, new)))
    across = side_by_side(
        ("reladiff", url, warehouse, OTHERS), (diff, (url, "orders"), (warehouse, "orders")), rounds=3
    )
    report("Diff of PostgreSQL against DuckDB", "reladiff", 7, *across)
    report("Profile of a Parquet file, to HTML", "skrub", 4, *side_by_side(("skrub", old, page), (profile, old, page)))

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
