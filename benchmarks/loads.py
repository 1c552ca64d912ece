"""First and incremental loads."""

import duckdb

from benchmarks.harness import ROUNDS, WORK, fresh, median, once, orders, ready, side_by_side, sql


def bare_stream(url):
    from adbc_driver_postgresql import dbapi

    ready()
    path = fresh("bare")

    def work():
        with dbapi.connect(url) as source, source.cursor() as cursor, duckdb.connect(path) as warehouse:
            warehouse.execute("SET enable_progress_bar = false")
            cursor.execute("SELECT * FROM orders")
            warehouse.register("stream", cursor.fetch_record_batch())
            warehouse.execute(
                "CREATE TABLE orders AS SELECT * REPLACE (o_totalprice::DECIMAL(15,2) AS o_totalprice) FROM stream"
            )

    return work


def first_load(source, name):
    dw, path = ready(), fresh(name)
    rows = dw.connect(source).table("orders") if "://" in source else source
    return lambda: dw.load(rows, dw.connect(path).table("orders"), key="o_orderkey").inserted


def cursor_load(url, table, warehouse):
    dw = ready()
    return lambda: (
        dw.load(dw.connect(url).table(table), dw.connect(warehouse).table(f"{table}_copy"), cursor="changed").updated
    )


def fingerprint(name):
    with duckdb.connect(WORK / f"{name}.duckdb") as connection:
        text = "concat_ws('|', *COLUMNS('^o_'))"
        return connection.sql(f"SELECT count(*), sum(hash({text})) FROM orders").fetchall()


def run(url):
    bare, ours, csv = side_by_side((bare_stream, url), (first_load, url, "ours"), (first_load, str(orders()[1]), "csv"))
    assert fingerprint("bare") == fingerprint("ours") == fingerprint("csv")
    print(f"First load into DuckDB, {ours.answer:,} rows")
    print(f"  bare ADBC stream      {bare}")
    print(f"  from PostgreSQL       {ours}  {ours.seconds / bare.seconds:.2f} times the bare stream (target: 1.3)")
    print(f"  from CSV              {csv}")

    print("Incremental load from PostgreSQL, with the cursor indexed")
    for engine, warehouse in (("DuckDB", fresh("incremental")), ("PostgreSQL", url)):
        for size, changes in ((150_000, [1_500]), (1_500_000, [1_500, 15_000])):
            table = f"{engine}_{size}".lower()
            sql(
                url,
                f"CREATE TABLE {table} AS SELECT *, -o_orderkey AS changed FROM orders ORDER BY 1 LIMIT {size}",
                f"ALTER TABLE {table} ADD PRIMARY KEY (o_orderkey)",
                f"CREATE INDEX ON {table} (changed)",
                f"VACUUM ANALYZE {table}",
            )
            first = once(cursor_load, url, table, warehouse)
            print(f"  into {engine}, {size:,} rows\n    first load          {first}")
            stamp = 0
            for changed in changes:
                timings = []
                for _ in range(ROUNDS):
                    stamp += 10**7
                    picked = f"SELECT o_orderkey FROM {table} ORDER BY md5(o_orderkey::text) LIMIT {changed}"
                    edit = f"o_totalprice = o_totalprice + 0.01, changed = {stamp} + o_orderkey"
                    sql(url, f"UPDATE {table} SET {edit} WHERE o_orderkey IN ({picked})")
                    timings.append(once(cursor_load, url, table, warehouse))
                    assert timings[-1].answer == changed
                print(f"    {changed:6,} changed      {median(timings)}")
