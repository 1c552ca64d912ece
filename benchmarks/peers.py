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
    "dlt": ["dlt[duckdb,parquet]", "numpy"],
    "pygrametl": ["pygrametl", "pyarrow"],
    "reladiff": ["reladiff[postgresql,duckdb]==0.6.0"],
    "skrub": ["skrub==0.11.0", "pyarrow"],
}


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


def dlt(source, path):
    """The scd2 strategy, from Arrow. For that dlt needs a hash of each row, which DuckDB computes fastest."""
    os.environ |= {"RUNTIME__DLTHUB_TELEMETRY": "false", "RUNTIME__LOG_LEVEL": "ERROR"}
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


if __name__ == "__main__":
    work = globals()[sys.argv[1]](*sys.argv[2:])
    started = time.perf_counter()
    answer = work()
    seconds = time.perf_counter() - started
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps([seconds, int(peak.split()[1]) / 1024, answer]))
