"""The ways into and out of PostgreSQL that only many rows take."""

import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import dwtools as dw
from dwtools.dialects.postgresql import session as postgresql
from tests.support.databases import in_order, rows_of
from tests.support.helpers import counts

ROWS = 4500


def decimals(digits, scale):
    chance = random.Random(digits * 100 + scale)
    numbers = [0, 1, 10**digits - 1, 10 ** (digits - 1), *(chance.randrange(10**digits) for _ in range(40))]
    return pa.decimal128(digits, scale), [Decimal(sign * n).scaleb(-scale) for n in numbers for sign in (1, -1)]


EDGES = {
    "flag": (pa.bool_(), [True, False]),
    "whole": (pa.int64(), [0, -1, 2**63 - 1, -(2**63)]),
    "words %s": (pa.string(), ["", " ", "NULL", "\\.", '"a",\n\\', "é漢😀", "x" * 300]),
    "day": (pa.date32(), [date.min, date.max, date(1999, 12, 31), date(2000, 1, 1)]),
    "seen": (pa.timestamp("us"), [datetime.min, datetime.max, datetime(1999, 12, 31, 23, 59, 59, 999_999)]),
    "instant": (pa.timestamp("us", "UTC"), [end.replace(tzinfo=UTC) for end in (datetime.min, datetime.max)]),
} | {
    f"d{digits}_{scale}": decimals(digits, scale)
    for digits in (1, 4, 9, 18)
    for scale in (0, 1, 4, 7, 17, 18)
    if scale <= digits
}


@pytest.mark.parametrize(
    ("more", "form"), [({}, "as_binary"), ({"long": (pa.decimal128(25, 3), [Decimal("1" * 22 + ".001")])}, "as_csv")]
)
@pytest.mark.thorough
def test_each_form_of_copy_keeps_every_value(new_db, monkeypatch, more, form):
    db, sent, encode = new_db("postgresql"), [], getattr(postgresql, form)
    monkeypatch.setattr(postgresql, form, lambda batch: sent.append(len(batch)) or encode(batch))
    columns = {
        name: pa.array([[*values, None][i % (len(values) + 1)] for i in range(ROWS)], type)
        for name, (type, values) in (EDGES | more).items()
    }
    rows = pa.table({"id": range(ROWS), **columns})
    assert counts(dw.load(rows, db.table("t"), key="id")) == {"inserted": ROWS}
    assert sum(sent) == ROWS
    assert [row[:-1] for row in db.run("SELECT * FROM t ORDER BY id")] == rows_of(rows)
    assert dw.diff(rows, db.table("t"), key="id").unchanged == ROWS


def test_many_rows_fit_a_table_of_other_types(new_db):
    db = new_db("postgresql")
    db.run("CREATE TABLE t (id int4, code char(4), amount numeric)")
    rows = [(i, f"{i % 100}", Decimal(i).scaleb(-2)) for i in range(ROWS)]
    dw.load(pa.table(list(zip(*rows, strict=True)), ["id", "code", "amount"]), db.table("t"), key="id")
    assert db.run("SELECT id, CAST(code AS text), amount FROM t ORDER BY id") == rows


@pytest.mark.parametrize("spell", [lambda i: i - 5, lambda i: f"{i}\\ '%s\" $1 é\n"], ids=["integer", "text"])
@pytest.mark.thorough
def test_an_upsert_of_many_keys_finds_each_stored_row(new_db, spell):
    db, keys = new_db("postgresql"), [None, *map(spell, range(6000))]

    def load(keys, day):
        rows = pa.table({"id": keys, "day": [day] * len(keys)})
        return counts(dw.load(rows, db.table("t"), key="id", cursor="day"))

    assert load(keys[:4000], 1) == {"inserted": 4000}
    assert load([None, *keys[2000:]], 2) == {"updated": 2001, "inserted": 2001}
    assert db.read("t") == in_order((key, 1 if 0 < i < 2000 else 2) for i, key in enumerate(keys))


def test_a_databases_own_settings_change_no_value(new_db):
    db = new_db("postgresql")
    settings = ("standard_conforming_strings = off", "bytea_output = escape")
    db.run(*(f"ALTER DATABASE {db.url.database} SET {setting}" for setting in settings))
    rows = pa.table({"id": ["a\\b"], "v": [b"a\\\0"]})
    dw.load(rows, db.table("t"), key="id")
    assert db.query("SELECT id FROM t WHERE id = 'a\\b'").to_arrow()["id"].to_pylist() == ["a\\b"]
    dw.load(rows, db.table("t"), key="id", types={"v": "text"})
    assert db.read("t") == [("a\\b", "\\x615c00")]


@pytest.mark.thorough
def test_a_column_that_would_respell_a_value_holds_its_row(new_db):
    db = new_db("postgresql")
    db.run("CREATE TABLE t (id uuid, j jsonb, n name, i interval, a inet)")
    kept = {"id": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", "j": '{"a": 1}', "n": "x", "i": "01:30:00", "a": "10.0.0.1"}

    def load(**changed):
        return counts(dw.load(pa.Table.from_pylist([kept | changed]), db.table("t"), key="id", missing="keep"))

    assert load() == {"inserted": 1}
    for name, value in {"id": "B" * 32, "j": '{"a":1,"a":2}', "n": "x" * 70, "i": "90 minutes"}.items():
        assert load(**{name: value}) == {"suspended": 1}
        assert db.value(f"SELECT count(*) FROM dw_suspended WHERE reason LIKE '%''{name}'', which would spell%'") == 1
    assert db.read("t") == [tuple(kept.values())]
    assert load(j='{"a": 2}') == {"updated": 1}
