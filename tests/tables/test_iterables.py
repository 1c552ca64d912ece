"""Iterables, functions and Polars frames as sources."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dwtools as dw
from dwtools.tables import as_table
from tests.support.helpers import counts


def test_dicts_keep_their_values(db):
    at = datetime(2025, 1, 2, 3, 4, 5, 6, UTC)
    first = {"day": date(2025, 1, 2), "n": 2**53 + 1, "paid": Decimal("0.10"), "f": 0.1 + 0.2, "zip": "007", "at": at}
    items = iter([first | {"a": {"b": "2025-03-01"}, "l": [1, Decimal("1.50")]}, [{"day": date(2025, 1, 3)}]])
    assert counts(dw.load(items, db.table("t"), key="day")) == {"inserted": 2}
    stored = {row["day"]: row for row in db.table("t").to_arrow().drop_columns("dw_audit_key").to_pylist()}
    assert stored[date(2025, 1, 2)] == first | {"a.b": date(2025, 3, 1), "l": "[1,1.50]"}
    assert set(stored[date(2025, 1, 3)].values()) == {date(2025, 1, 3), None}


@given(st.lists(st.none() | st.integers(-(2**63) + 1, 2**63 - 1), min_size=1, max_size=6), st.integers(1, 3))
def test_batches_give_the_same_rows_however_they_are_cut(numbers, size):
    rows = [{"id": i, "n": n} for i, n in enumerate(numbers)]
    batches = (pa.RecordBatch.from_pylist(rows[i : i + size]) for i in range(0, len(rows), size))
    assert as_table(batches).to_arrow().to_pylist() == as_table(rows).to_arrow().to_pylist() == rows


def test_frames_of_any_library_are_matched_by_name():
    pages = [pd.DataFrame({"id": [1], "v": [2]}), pd.DataFrame(), pl.LazyFrame({"V": [2.5], "id": [2], "w": ["007"]})]
    table = as_table(iter(pages))
    expected = [{"id": 1, "v": 2.0, "w": None}, {"id": 2, "v": 2.5, "w": "007"}]
    assert table.to_polars().to_dicts() == pa.table(table).to_pylist() == expected
    assert dw.diff(pl.LazyFrame(expected), table, key="id").ok


def test_an_iterable_that_fails_changes_nothing_now_or_later(duck):
    def pages():
        yield [{"id": 1}, {"id": 2}]
        raise ValueError("page 2 of /api?key=canary")

    dw.load([{"id": 1}, {"id": 2}, {"id": 3}], duck.table("t"), key="id")
    table = as_table(pages())
    with pytest.raises(dw.DataError, match=r"raised ValueError on line \d+ of test_iterables.py") as failure:
        dw.load(table, duck.table("t"), key="id", missing="delete")
    assert "canary" not in str(failure.value)
    with pytest.raises(dw.DataError, match="has failed once"):
        dw.load(table, duck.table("t"), key="id", missing="delete")
    with pytest.raises(dw.HaltError):
        dw.load(iter([]), duck.table("t"), key="id", missing="delete")
    assert duck.value("SELECT count(*) FROM t") == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([(1, 2)], "has a tuple among its items"),
        ([{"id": object()}], "a object is no value"),
        ([{1: "a", "1": "b"}], "the same as text"),
        ([pa.table({"a": [1]}), pa.table({"a": [1], "A": [2]})], "names are alike"),
        (lambda: None, "returned None"),
        (lambda: {"results": []}, "returned a dict"),
        ([], "has no records"),
    ],
)
def test_what_is_no_rows_is_refused(source, message):
    with pytest.raises(dw.DataError, match=message):
        as_table(source).count()


def test_a_function_gets_the_watermark_unless_all_rows_are_needed(duck):
    rows = [{"id": 1, "seq": 10}, {"id": 2, "seq": 20}]
    asked = []

    def feed(watermark):
        asked.append(watermark)
        return [row for row in rows if watermark is None or row["seq"] >= watermark]

    def load(**options):
        asked.clear()
        return counts(dw.load(feed, duck.table("t"), key="id", cursor="seq", missing="delete", **options)), asked

    assert load() == ({"inserted": 2}, [None])
    rows.append({"id": 3, "seq": 30})
    assert load() == ({"inserted": 1, "unchanged": 1}, [20])
    assert load(lookback=15)[1] == [15]
    for row in rows:
        row["new"] = "x"
    assert load()[1] == [30, None]
    assert duck.rows('SELECT id, "new" FROM t') == [(1, "x"), (2, "x"), (3, "x")]
    del rows[0]
    assert load(full=True) == ({"unchanged": 2, "deleted": 1}, [None])


def test_a_plans_function_is_called_once_for_its_load_and_its_verification(write):
    write("params/plan.yml", 'warehouse: wh.duckdb\ntables:\n  rates: {from: "sources.py:rates", key: id}\n')
    write("sources.py", "def rates():\n    print('.', end='', file=open('calls', 'a'))\n    yield {'id': 1}\n")
    table = dw.plan_table("rates")
    assert (table.load().source, table.verify().ok) == ("sources.py:rates", True)
    assert write("x", "").with_name("calls").read_text() == "."
    write("sources.py", "def rate(): pass\n")
    with pytest.raises(dw.ConfigError, match=r"no function 'rates'\. Did you mean 'rate'"):
        table.load()
