"""The promises, as properties: random nights against a model that is simple enough to be plainly right."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from dwtools.dialects import Workspace
from dwtools.dialects.generic import GenericSession
from dwtools.dialects.trino.session import TrinoSession
from tests.support.databases import in_order, rows_of
from tests.support.helpers import counts, frame

_numbers = itertools.count()


def new_name():
    return f"t{next(_numbers)}"


VALUES = {
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.decimal128(38, 9): st.integers(1 - 10**38, 10**38 - 1).map(lambda n: Decimal(f"{n}e-9")),
    pa.float64(): st.floats(allow_nan=False, allow_infinity=False),
    pa.string(): st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0")),
    pa.binary(): st.binary(),
    pa.date32(): st.dates(),
    pa.time64("us"): st.times(),
    pa.timestamp("us"): st.datetimes(),
    pa.timestamp("us", "UTC"): st.datetimes().map(lambda moment: moment.replace(tzinfo=UTC)),
}

LEAST = (-(2**63), Decimal(f"{1 - 10**38}e-9"), 5e-324, "", b"", date.min, time.min, datetime.min)
LEAST += (datetime.min.replace(tzinfo=UTC),)
GREATEST = (2**63 - 1, Decimal(f"{10**38 - 1}e-9"), sys.float_info.max, "\U0010ffff ", b"\0\xff", date.max, time.max)
GREATEST += (datetime.max, datetime.max.replace(tzinfo=UTC))


@given(rows=st.lists(st.tuples(*(st.none() | values for values in VALUES.values())), min_size=1, max_size=20))
@example(rows=[(None,) * len(VALUES)])
@example(rows=[LEAST, GREATEST, (None,) * len(VALUES)])
def test_exact(db, rows):
    columns = {f"c{i}": pa.array([row[i] for row in rows], type) for i, type in enumerate(VALUES)}
    data, name = pa.table({"id": range(len(rows)), **columns}), new_name()
    dw.load(data, db.table(name), key="id")
    assert db.read(name) == rows_of(data)
    assert counts(dw.load(data, db.table(name), key="id")) == {"unchanged": len(rows)}


KEYS = st.tuples(st.sampled_from([None, "a", "A", "a "]), st.sampled_from([None, 1]))
COPIES = st.lists(
    st.tuples(KEYS, st.sampled_from([None, "1", "2", "bad"]), st.sampled_from([None, 1, 2, 3])), max_size=9
)
SCHEMA = pa.schema({"a": pa.string(), "b": pa.int64(), "v": pa.string(), "n": pa.int64()})


def winner(copies, by_cursor):
    """Of one key's (value, cursor) copies: the one that loads, if any, and how many are suspended."""
    latest = max((n for v, n in copies if v != "bad" and n is not None and by_cursor), default=None)
    dated = [(v, n) for v, n in copies if latest is not None and n is not None]
    running = [copy for copy in copies if copy not in dated or copy[1] == latest]
    later = sum(n > latest for _, n in dated)
    if len(set(running)) == 1 and running[0][0] != "bad":
        return running[0], later
    return None, later + len(running)


EVERY_FATE = [
    [(("a", 1), "1", 1), (("A", 1), "1", 1), ((None, None), "1", 1), (("a ", 1), "1", 1)],
    [
        *[(("a", 1), "1", 1)] * 2,  # copies of an unchanged row
        (("A", 1), "1", 1),  # rivals, which only a cursor orders
        (("A", 1), "2", 2),
        ((None, None), "bad", 2),  # a bad row, whose stored one stays
        (("a", None), "1", 1),  # a new row, with a later copy that is bad
        (("a", None), "bad", 2),
        ((None, 1), "1", None),  # rivals that nothing orders
        ((None, 1), "2", None),
    ],
]


@given(nights=st.lists(COPIES, min_size=2, max_size=3), by_cursor=st.booleans())
@example(nights=EVERY_FATE, by_cursor=True)
@example(nights=EVERY_FATE, by_cursor=False)
def test_accounted_for_and_keys_are_values(db, nights, by_cursor):
    name, stored = new_name(), {}
    for night in nights:
        expected = dict.fromkeys(("inserted", "updated", "unchanged", "superseded", "suspended"), 0)
        by_key = {key: [(v, n) for k, v, n in night if k == key] for key, _, _ in night}
        expected["deleted"] = len(stored.keys() - by_key.keys())
        stored = {key: row for key, row in stored.items() if key in by_key}
        for key, copies in by_key.items():
            row, suspended = winner(copies, by_cursor)
            expected["suspended"] += suspended
            expected["superseded"] += len(copies) - suspended - (row is not None)
            if row:
                expected["inserted" if key not in stored else "unchanged" if stored[key] == row else "updated"] += 1
                stored[key] = row

        data = pa.Table.from_pylist([dict(zip("abvn", (*key, v, n), strict=True)) for key, v, n in night], SCHEMA)
        how = {"key": ["a", "b"], "types": {"v": "integer"}, "missing": "delete", "max_delete": 1, "full": True}
        result = dw.load(data, db.table(name), cursor=by_cursor and "n", **how)
        assert (result.read, counts(result)) == (len(night), {k: n for k, n in expected.items() if n})
        assert db.read(name) == in_order((*key, v and int(v), n) for key, (v, n) in stored.items())
        held = db.value(f"SELECT count(*) FROM dw_suspended WHERE table_name = '{name}' AND released_by IS NULL")
        assert (held, result.ok) == (expected["suspended"], not held)


@given(nights=st.lists(st.lists(KEYS, max_size=8), min_size=2, max_size=3))
@example(nights=[[("a", 1), ("a", 1), (None, None)], [("a", 1), (None, None), (None, None), ("A", 1)], []])
def test_without_a_key_the_table_is_the_same_bag_of_rows(db, nights):
    name, before = new_name(), []
    for night in nights:
        data = pa.table([[a for a, _ in night], [b for _, b in night]], pa.schema({"a": pa.string(), "b": pa.int64()}))
        result = dw.load(data, db.table(name), missing="delete", max_delete=1)
        assert db.read(name) == in_order(night)
        assert result.unchanged == sum(min(night.count(row), before.count(row)) for row in set(night))
        before = night


@given(
    before=st.integers(1, 30),
    kept=st.integers(0, 30),
    new=st.integers(0, 2),
    missing=st.sampled_from([None, "keep", "delete", "delete"]),
)
@example(before=3, kept=3, new=1, missing=None)  # nothing is missing
@example(before=3, kept=2, new=0, missing=None)  # it halts to ask
@example(before=3, kept=0, new=0, missing="keep")
@example(before=3, kept=0, new=0, missing="delete")  # it halts rather than empty the table
@example(before=19, kept=0, new=1, missing="delete")  # too small for a share to count
@example(before=20, kept=10, new=0, missing="delete")  # just half
@example(before=20, kept=9, new=2, missing="delete")  # over half
def test_no_surprise_loss(db, before, kept, new, missing):
    name, kept = new_name(), min(kept, before)
    old, fresh = list(range(before)), [*range(kept), *range(100, 100 + new)]
    dw.load(pa.table({"id": old}), db.table(name), key="id")
    too_many = not fresh or (before >= 20 and kept * 2 < before)
    halts = kept < before and (missing is None or (missing == "delete" and too_many))
    with pytest.raises(dw.HaltError) if halts else nullcontext():
        dw.load(pa.table({"id": pa.array(fresh, pa.int64())}), db.table(name), key="id", missing=missing)
    expected = old if halts else fresh if missing == "delete" else {*old, *fresh}
    assert db.read(name) == [(id,) for id in sorted(expected)]


class Crash(BaseException):
    pass


@pytest.mark.parametrize("at", range(12))
def test_atomic_and_repeatable(db, at):
    """The load stops dead at its nth write. The real kills are in test_real_data.py."""
    name, how = new_name(), {"key": "id", "cursor": "v", "full": True, "missing": "delete"}
    before, after = [(1, 1), (2, 2), (3, 3)], [(1, 1), (2, 5), (4, 6)]
    dw.load(frame(*before), db.table(name), **how)
    source = frame(*after, (9, 0), (9, None))
    writes = itertools.count()

    def crashing(method):
        def write(*arguments):
            if next(writes) >= at:
                raise Crash
            return method(*arguments)

        return write

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        for session in (Workspace, GenericSession, TrinoSession):
            for method in ("execute", "insert"):
                patch.setattr(session, method, crashing(getattr(session, method)))
        dw.load(source, db.table(name), **how)
    ours = f"WHERE table_name = '{name}'"
    state = (
        db.read(name),
        db.value(f"SELECT watermark FROM dw_watermarks {ours}"),
        db.value(f"SELECT count(*) FROM dw_loads {ours} AND status = 'loaded'"),
        db.value(f"SELECT count(*) FROM dw_suspended {ours}"),
    )
    assert state in [(before, "3", 1, 0), (after, "6", 2, 2)]
    dw.load(source, db.table(name), **how)
    assert db.read(name) == after
    assert db.value(f"SELECT count(*) FROM dw_loads {ours} AND status = 'running'") == 0


def test_overlapping_loads_take_turns(db):
    together = threading.Barrier(4)

    def load(name):
        together.wait()
        return dw.load(frame(*((i, "a") for i in range(50))), db.table(name), key="id").inserted

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(load, "tttu")) == [0, 0, 50, 50]
    assert db.rows("SELECT load_id, status FROM dw_loads") == [(n, "loaded") for n in range(1, 5)]
    assert db.table("t").count() == 50


@given(
    secret=st.text("bcdfg", min_size=8, max_size=8),
    bad=st.sampled_from(["2,{0},{0}", "2,2,{0},x", "1,1,{0}x", '2,2,"{0}"x']),
)
@example(secret="bcdfgbcd", bad="2,{0},{0}")  # a value that does not fit
@example(secret="bcdfgbcd", bad="2,2,{0},x")  # an extra field
@example(secret="bcdfgbcd", bad="1,1,{0}x")  # rivals
@example(secret="bcdfgbcd", bad='2,2,"{0}"x')  # a stray quote
def test_private(db, write, capsys, monkeypatch, secret, bad):
    """Unattended, nothing that a load shows, logs or records as a message holds a value other than a key."""
    monkeypatch.setenv("DWTOOLS_JOURNAL", "run.jsonl")
    name = new_name()
    path = write("a.csv", f"id,n,name\n1,1,{secret}\n{bad.format(secret)}\n")
    result = dw.load(path, db.table(name), key="id", types={"n": "integer"})
    with pytest.raises(dw.DataError) as error:
        dw.read(path, types={"name": "date"}).count()
    shown = [result, result.to_dict(), result._repr_html_(), db.table(name)._repr_html_(), dw.read(path)._repr_html_()]
    recorded = [db.run(f"SELECT * FROM {table}") for table in ("dw_loads", "dw_error_events", "dw_watermarks")]
    assert not result.ok
    assert secret not in repr([shown, recorded, error.value, capsys.readouterr()])
    assert "canary" not in repr([shown, recorded])
