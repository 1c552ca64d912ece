"""Other tools' jobs. Each runs as a script in that tool's own environment: peers.py JOB ARGUMENTS..."""

import json
import logging
import os
import sys
import time
from collections import Counter
from pathlib import Path

REQUIREMENTS = {
    "datacompy": ["datacompy==1.1.0", "polars"],
    "dbt": ["dbt-core<1.11", "dbt-duckdb"],
    "dlt": ["dlt[duckdb,parquet,postgres,sql_database]==1.31.0", "connectorx", "adbc-driver-postgresql", "numpy"],
    "gx": ["great-expectations", "pyarrow"],
    "pygrametl": ["pygrametl", "pyarrow"],
    "reladiff": ["reladiff[postgresql,duckdb]==0.6.0"],
    "skrub": ["skrub==0.11.0", "pyarrow"],
}
QUIET_DLT = {"RUNTIME__DLTHUB_TELEMETRY": "false", "RUNTIME__LOG_LEVEL": "ERROR"}


def datacompy(old, new):
    import polars
    from datacompy import PolarsCompare

    def work():
        found = PolarsCompare(polars.read_parquet(old), polars.read_parquet(new), join_columns="o_orderkey")
        return len(found.df2_unq_rows), len(found.df1_unq_rows), len(found.all_mismatch())

    return work


def reladiff(url, path, columns):
    from reladiff import connect_to_table, diff_tables

    logging.disable(logging.WARNING)  # it warns of every text column

    def work():
        old = connect_to_table(url, "orders", "o_orderkey", thread_count=2)
        new = connect_to_table(f"duckdb://main@{path}", "orders", "o_orderkey")
        rows = list(diff_tables(old, new, extra_columns=tuple(columns.split(",")), max_threadpool_size=2))
        signs = {}
        for sign, row in rows:
            signs[row[0]] = "".join(sorted(signs.get(row[0], "") + sign))
        return [Counter(signs.values())[kind] for kind in ("+", "-", "+-")]

    return work


def pygrametl(source, path):
    import sqlite3

    import pyarrow.parquet
    from pygrametl import ConnectionWrapper
    from pygrametl.tables import BatchFactTable, SlowlyChangingDimension

    def work():
        table, connection = pyarrow.parquet.read_table(source), ConnectionWrapper(sqlite3.connect(path))
        table = table.cast(
            pyarrow.schema(f if pyarrow.types.is_integer(f.type) else (f.name, "string") for f in table.schema)
        )
        periods = {"fromatt": "since", "toatt": "until", "orderingatt": "since", "prefill": False}
        dimensions = {
            f"{name}_key": SlowlyChangingDimension(name, "dw_key", [on, "since", "until"], [on], **periods)
            for name, on in (("orders", "l_orderkey"), ("part", "l_partkey"), ("supplier", "l_suppkey"))
        }
        connection.execute(f"CREATE TABLE fact ({', '.join([*dimensions, *table.column_names])})")
        facts = BatchFactTable("fact", list(dimensions), table.column_names)
        for row in table.to_pylist():
            keys = {name: d.lookupasof(row, row["l_shipdate"], (True, False)) for name, d in dimensions.items()}
            facts.insert(row | keys)
        connection.commit()

    return work


def skrub(path, page):
    import matplotlib.pyplot  # noqa: F401
    import pandas
    import pyarrow.parquet
    from skrub import TableReport

    def work():
        table = pyarrow.parquet.read_table(path)
        frame = table.to_pandas(date_as_object=False)
        frame["o_totalprice"] = pandas.Series(
            table["o_totalprice"].cast("double")
        )  # it would take decimals for objects
        TableReport(frame, verbose=0).write_html(page)
        return len(frame)

    return work


def dbt(source, path):
    """A snapshot by the check strategy. As on any night but the first, the project's parse is cached."""
    import dbt.adapters.duckdb  # noqa: F401
    from dbt.cli.main import dbtRunner

    project = Path(path).with_name("state")
    (project / "snapshots").mkdir(parents=True)
    os.chdir(project)
    flags = {"send_anonymous_usage_stats": False}
    outputs = {"bench": {"type": "duckdb", "path": path, "threads": 2}}
    Path("dbt_project.yml").write_text(json.dumps({"name": "bench", "profile": "bench", "flags": flags}))
    Path("profiles.yml").write_text(json.dumps({"bench": {"target": "bench", "outputs": outputs}}))
    Path("snapshots/dim.sql").write_text(
        "{% snapshot dim %}"
        "{{ config(unique_key='o_orderkey', strategy='check', check_cols='all', hard_deletes='invalidate') }}"
        f"SELECT * FROM '{source}'"
        "{% endsnapshot %}"
    )
    runner = dbtRunner()
    runner.invoke(["parse", "--quiet"])

    def work():
        assert runner.invoke(["snapshot", "--quiet"]).success

    return work


def dlt_scd2(source, path):
    """The scd2 strategy, from Arrow. For that dlt needs a hash of each row, which DuckDB computes fastest."""
    os.environ |= QUIET_DLT
    import dlt
    import duckdb
    import pyarrow.parquet  # noqa: F401

    state = str(Path(path).with_name("state"))
    pipeline = dlt.pipeline("bench", state, destination=dlt.destinations.duckdb(path), dataset_name="history")
    how = {"disposition": "merge", "strategy": "scd2", "row_version_column_name": "row_hash"}
    if Path(path).exists():
        pipeline.sync_destination()

    def work():
        duckdb.execute("SET enable_progress_bar = false")
        rows = duckdb.sql(f"SELECT *, hash(*COLUMNS(*)) >> 1 AS row_hash FROM '{source}'")
        batches = rows.project("* REPLACE (row_hash::BIGINT AS row_hash)").to_arrow_reader(500_000)
        pipeline.run(dlt.resource(iter(batches), name="dim", write_disposition=how), loader_file_format="parquet")

    return work


def dlt_load(url, table, target, state, cursor=""):
    """Streamed through ConnectorX as Parquet, the quickest way tried. With a `cursor`, it upserts by an index."""
    os.environ |= QUIET_DLT | {"DATA_WRITER__DISABLE_COMPRESSION": "true"}
    if "://" in target:  # so that it loads over several connections
        os.environ["DATA_WRITER__FILE_MAX_ITEMS"] = "400000"
    import adbc_driver_postgresql.dbapi  # noqa: F401
    import connectorx  # noqa: F401
    import dlt
    import duckdb  # noqa: F401
    import psycopg2  # noqa: F401
    import pyarrow.parquet  # noqa: F401
    from dlt.sources.sql_database import sql_table

    is_server = "://" in target
    destination = dlt.destinations.postgres(target) if is_server else dlt.destinations.duckdb(target)
    pipeline = dlt.pipeline("bench", state, destination=destination, dataset_name="loaded")

    def work():
        halves = {} if cursor else {"partition_on": "o_orderkey", "partition_num": 2}
        reading = {"conn": url, "return_type": "arrow_stream", **halves}
        following = dlt.sources.incremental(cursor, range_start="open", primary_key=()) if cursor else None
        rows = sql_table(
            url.replace("://", "+psycopg2://"),
            table,
            backend="connectorx",
            backend_kwargs=reading,
            chunk_size=200_000,
            reflection_level="full_with_precision",
            incremental=following,
        )
        if cursor:
            how = {"disposition": "merge", "strategy": "upsert"}
            rows.apply_hints(write_disposition=how, columns={"o_orderkey": {"unique": True}})
        pipeline.run(rows, loader_file_format="parquet")

    return work


def gx(path, suite):
    """GX at its quickest: on pandas, with failing rows by position, which is far faster than by a named key."""
    from datetime import date

    import great_expectations as gx
    import pandas as pd
    from great_expectations.expectations.registry import get_expectation_impl

    def typed(given):
        ends = ("min_value", "max_value")
        return given | {end: date.fromisoformat(given[end]) for end in ends if isinstance(given.get(end), str)}

    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}
    definition = context.data_sources.add_pandas("p").add_dataframe_asset("a").add_batch_definition_whole_dataframe("b")
    each = [
        get_expectation_impl(type)(**typed(given), meta={"n": n}) for n, (type, given) in enumerate(json.loads(suite))
    ]
    expectations = gx.ExpectationSuite("orders", expectations=each)

    def work():
        frame = pd.read_parquet(path)
        found = definition.get_batch({"dataframe": frame}).validate(expectations, result_format="COMPLETE")
        results = sorted(found.results, key=lambda result: result.expectation_config.meta["n"])
        return [frame["o_orderkey"].take(result.result["unexpected_index_list"]).tolist() for result in results]

    return work


if __name__ == "__main__":
    work = globals()[sys.argv[1]](*sys.argv[2:])
    started = time.perf_counter()
    answer = work()
    seconds = time.perf_counter() - started
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps([seconds, int(peak.split()[1]) / 1024, answer]))
