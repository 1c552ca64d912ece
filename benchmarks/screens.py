"""Ten common expectations on the orders, returning all failing keys, beside GX on pandas and hand-written SQL."""

import json
import sys
from datetime import date

import duckdb

from benchmarks.harness import KEY, orders, ready, report, side_by_side

VALUES = "expect_column_values_to_"
PRIORITIES = ["1-URGENT", "2-HIGH", "3-MEDIUM", "4-NOT SPECIFIED", "5-LOW"]
CLERK = r"^Clerk#\d{6}(\d\d[1-9]|\d[1-9]0|[1-9]00)$"  # one in a thousand fails, at any scale
# Each expectation, its arguments, and the SQL that finds its failing rows.
SUITE = [
    (f"{VALUES}not_be_null", {"column": KEY}, f"{KEY} IS NULL"),
    (f"{VALUES}be_unique", {"column": KEY}, f"{KEY} IN (SELECT {KEY} FROM orders GROUP BY 1 HAVING count(*) > 1)"),
    (f"{VALUES}not_be_null", {"column": "o_custkey"}, "o_custkey IS NULL"),
    (
        f"{VALUES}be_in_set",
        {"column": "o_orderstatus", "value_set": ["O", "F"], "mostly": 0.95},
        "o_orderstatus NOT IN ('O', 'F')",
    ),
    (
        f"{VALUES}be_in_set",
        {"column": "o_orderpriority", "value_set": PRIORITIES},
        f"o_orderpriority NOT IN {tuple(PRIORITIES)}",
    ),
    (
        f"{VALUES}be_between",
        {"column": "o_totalprice", "min_value": 1000, "max_value": 450_000},
        "o_totalprice NOT BETWEEN 1000 AND 450000",
    ),
    (
        f"{VALUES}be_between",
        {"column": "o_orderdate", "min_value": date(1992, 1, 2), "max_value": date(1998, 12, 31)},
        "o_orderdate NOT BETWEEN '1992-01-02' AND '1998-12-31'",
    ),
    (
        f"{VALUES}match_regex",
        {"column": "o_clerk", "regex": CLERK},
        f"NOT regexp_matches(o_clerk, '{CLERK}')",
    ),
    (
        "expect_column_value_lengths_to_be_between",
        {"column": "o_comment", "min_value": 20, "max_value": 79},
        "length(o_comment) NOT BETWEEN 20 AND 79",
    ),
    (
        "expect_column_pair_values_a_to_be_greater_than_b",
        {"column_A": "o_custkey", "column_B": "o_shippriority"},
        "o_custkey <= o_shippriority",
    ),
]


def by_hand(path):
    def work():
        with duckdb.connect() as connection:
            connection.execute(f"SET enable_progress_bar = false; CREATE VIEW orders AS FROM '{path}'")
            lists = ", ".join(f"list({KEY}) FILTER ({fails})" for _, _, fails in SUITE)
            return [sorted(keys or []) for keys in connection.execute(f"SELECT {lists} FROM orders").fetchone()]

    return work


def screen(path):
    dw = ready("pandas", "pyarrow.parquet", "pyarrow.compute", "dwtools.quality.screen")
    import pyarrow.compute as pc

    suite = [{"type": type, "id": str(n), **given} for n, (type, given, _) in enumerate(SUITE)]

    def work():
        failures = dw.screen(path, suite, key=KEY).failures.to_arrow()
        assert "great_expectations" not in sys.modules
        return [failures[KEY].filter(pc.equal(failures["dw_screen"], each["id"])).to_pylist() for each in suite]

    return work


def run(url):
    path, suite = str(orders()[0]), json.dumps([each[:2] for each in SUITE], default=str)
    theirs, plain, ours = side_by_side(("gx", path, suite), (by_hand, path), (screen, path))
    assert theirs.answer == plain.answer == ours.answer
    report("ten screens", ours, "GX", theirs, plain, 25)
