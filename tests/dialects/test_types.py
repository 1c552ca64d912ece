"""Values arrive unchanged between every pair of engines, or their row is held."""

import math
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

import dwtools as dw
from tests.support.databases import ENGINES, GENERIC, TRINO, rows_of
from tests.support.helpers import counts, frame

pytestmark = pytest.mark.engines

EXTREMES = pa.table(
    {
        "id": [1, 2, 3, 4],
        "int": [9007199254740993, -(2**63), 2**63 - 1, None],
        "money": pa.array([Decimal("123456789012345678.0001"), Decimal("-0.5"), 0, None], pa.decimal128(22, 4)),
        "long": pa.array([Decimal("9" * 38), Decimal("-" + "9" * 38), 1, None], pa.decimal128(38, 0)),
        "tiny": pa.array([Decimal("1e-30"), Decimal("-0." + "9" * 30), 0, None], pa.decimal128(30, 30)),
        "float": [0.1 + 0.2, 1.7976931348623157e308, 5e-324, None],
        "real": pa.array([0.1, 16777216.0, -1e-38, None], pa.float32()),
        "text": ["", " NULL\\N \\.\r\n\t'\"%s 👩‍⚕️ ", "007", None],
        "bytes": [b"", b"\x00\xff\\x", b"abc", None],
        "bool": [True, False, True, None],
        "date": [date.min, date.max, date(1582, 10, 10), None],
        "time": [time.min, time.max, time(1, 2, 3, 400), None],
        "stamp": [datetime.min, datetime.max, datetime(2025, 3, 30, 2, 30), None],
        "instant": [
            datetime.min.replace(tzinfo=UTC),
            datetime.max.replace(tzinfo=UTC),
            datetime(2025, 10, 26, 0, 30, tzinfo=UTC),
            None,
        ],
    }
)


@pytest.mark.parametrize("origin", [*ENGINES, GENERIC, TRINO])
@pytest.mark.thorough
def test_the_type_matrix(new_db, origin, db):
    source = new_db(origin)
    dw.load(EXTREMES, source.table("s"), key="id")
    assert counts(dw.load(source.table("s"), db.table("t"), key="id")) == {"inserted": 4}
    assert db.read("t") == rows_of(EXTREMES)
    assert counts(dw.load(source.table("s"), db.table("t"), key="id")) == {"unchanged": 4}


def test_the_engine_itself_sees_the_values(db):
    dw.load(EXTREMES, db.table("t"), key="id")
    found = db.rows('SELECT "int", money, "text", bytes, "float", "date", stamp FROM t')
    if db.engine == "sqlite":
        found = [
            (i, m and Decimal(m), t, b, f, d and date.fromisoformat(d), s and datetime.fromisoformat(s))
            for i, m, t, b, f, d, s in found
        ]
    assert set(found) == set(rows_of(EXTREMES.select(["int", "money", "text", "bytes", "float", "date", "stamp"])))


@pytest.mark.thorough
def test_every_type_can_be_a_key_and_be_updated(db):
    key = [name for name in EXTREMES.column_names if name != "id"]
    dw.load(EXTREMES, db.table("t"), key=key)
    assert counts(dw.load(EXTREMES.set_column(0, "id", [[5, 6, 7, 8]]), db.table("t"), key=key)) == {"updated": 4}
    dw.load(EXTREMES, db.table("u"), key="id")
    assert counts(dw.load(EXTREMES.set_column(0, "id", [[4, 3, 2, 1]]), db.table("u"), key="id")) == {"updated": 4}
    assert db.read("u") == [(4 - i, *row[1:]) for i, row in enumerate(rows_of(EXTREMES))][::-1]


NATIVE = [
    ("postgresql", "numeric", "1.50", Decimal("1.50")),
    ("postgresql", "numeric(50,2)", "12.34", Decimal("12.34")),
    ("postgresql", "numeric(2,-3)", "12000", 12000),
    ("postgresql", "money", "'1234.56'", Decimal("1234.56")),
    ("postgresql", "char(5)", "'ab'", "ab"),
    ("postgresql", "uuid", "'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("postgresql", "jsonb", """'{"a": 1.10}'""", '{"a": 1.10}'),
    ("postgresql", "inet", "'10.0.0.1'", "10.0.0.1"),
    ("postgresql", "int[]", "'{1,NULL}'", "{1,NULL}"),
    ("postgresql", "interval", "'1 month 2 days'", "1 mon 2 days"),
    ("postgresql", "timetz", "'10:00+02'", "10:00:00+02"),
    ("postgresql", "timestamptz", "'2025-10-26 02:30+01'", datetime(2025, 10, 26, 1, 30, tzinfo=UTC)),
    ("postgresql", "smallint", "-32768", -32768),
    ("mariadb", "bigint unsigned", str(2**64 - 1), 2**64 - 1),
    ("mariadb", "decimal(65,30)", "1.5", Decimal("1.5")),
    ("mariadb", "float", "1234567.5", 1234567.5),
    ("mariadb", "boolean", "2", 2),
    ("mariadb", "bit(9)", "257", 257),
    ("mariadb", "year", "2025", 2025),
    ("mariadb", "set('a','b')", "'a,b'", "a,b"),
    ("mariadb", "varchar(5)", "'é€'", "é€"),
    ("mariadb", "varbinary(5)", "'ab'", b"ab"),
    ("mariadb", "timestamp(6) null", "'2025-01-01 00:00:00.5'", datetime(2025, 1, 1, 0, 0, 0, 500000, tzinfo=UTC)),
    ("mariadb", "time", "'838:59:59'", "838:59:59"),
    ("sqlite", "NUMERIC(10,2)", "0.99", Decimal("0.99")),
    ("sqlite", "NUMERIC(10,2)", "0.1 + 0.2", Decimal("0.30000000000000004")),
    ("sqlite", "NUMERIC", "1e-7", Decimal("0.0000001")),
    ("sqlite", "INTEGER", "1.5", Decimal("1.5")),
    ("sqlite", "DATE", "'2025-01-01 10:00:00.000'", datetime(2025, 1, 1, 10)),
    ("sqlite", "DATETIME", "1735689600", 1735689600),
    ("sqlite", "BOOLEAN", "1", True),
    ("sqlite", "", "'007'", "007"),
    ("sqlite", "", "2.5", 2.5),
    ("duckdb", "HUGEINT", "1" + "0" * 37, 10**37),
    ("duckdb", "UBIGINT", str(2**64 - 1), 2**64 - 1),
    ("duckdb", "TIMESTAMP_NS", "'2025-01-01 00:00:00.000001'", datetime(2025, 1, 1, 0, 0, 0, 1)),
    ("duckdb", "STRUCT(a DECIMAL(4,2)[])", "{'a': [1.15]}", '{"a":[1.15]}'),
    ("duckdb", "ENUM('a', 'b')", "'b'", "b"),
]


@pytest.mark.parametrize("origin", ENGINES)
@pytest.mark.thorough
def test_an_engines_own_types(new_db, duck, origin):
    cases = [case for case in NATIVE if case[0] == origin]
    source = new_db(origin)
    source.run(
        f"CREATE TABLE s ({', '.join(f'c{i} {case[1]}' for i, case in enumerate(cases))})",
        f"INSERT INTO s VALUES ({', '.join(case[2] for case in cases)})",
    )
    expected = [tuple(case[3] for case in cases)]
    assert source.read("s") == rows_of(source.query("SELECT * FROM s").to_arrow()) == expected
    assert dw.load(source.table("s"), duck.table("t")).ok
    assert duck.read("t") == expected
    assert counts(dw.load(source.table("s"), duck.table("t"))) == {"unchanged": 1}


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("origin", "type", "good", "odd"),
    [
        ("postgresql", "date", "2025-01-01", "infinity"),
        ("postgresql", "timestamp", "2025-01-01 00:00:00", "0044-03-15 00:00:00 BC"),
        ("postgresql", "time", "10:00:00", "24:00:00"),
        ("postgresql", "numeric(5,2)", "1.50", "NaN"),
        ("postgresql", "numeric", "1.50", "0." + "3" * 45),
        ("mariadb", "date", "2025-01-01", "2025-00-15"),
        ("mariadb", "time", "10:00:00", "-01:30:00"),
        ("sqlite", "INTEGER", "1", ""),
        ("sqlite", "DATE", "2025-01-01", "01/02/2025"),
        ("duckdb", "DATE", "2025-01-01", "infinity"),
        ("duckdb", "TIMESTAMP_NS", "2025-01-01 00:00:00", "2025-01-01 00:00:00.000000001"),
    ],
)
def test_a_value_that_cannot_be_kept_is_held_until_declared_text(new_db, duck, origin, type, good, odd):
    source = new_db(origin)
    source.run(f"CREATE TABLE s (id INT PRIMARY KEY, v {type})", f"INSERT INTO s VALUES (1, '{good}'), (2, '{odd}')")
    assert source.read("s") == [(1, good), (2, odd)]
    first = dw.load(source.table("s"), duck.table("t"), cursor="id")
    assert counts(first) == {"inserted": 1, "suspended": 1}
    assert "types=" in first.first_held[0].reason
    assert dw.load(source.table("s"), duck.table("t"), cursor="id", types={"v": "text"}).ok
    assert duck.read("t") == [(1, good), (2, odd)]


def test_a_value_that_the_engine_cannot_hold_is_held(db):
    rows = frame((1, math.nan, "a"), (2, math.inf, "a"), (3, 1.0, "a\0b"), (4, 1.0, "a"), names="id f s")
    if db.engine == "generic":
        rows = rows.take([0, 1, 3])
    stored = {"duckdb": [1, 2, 3, 4], "postgresql": [1, 2, 4], "sqlite": [2, 3, 4], "mariadb": [3, 4], "generic": [4]}
    stored = stored["duckdb" if db.engine == "trino" else db.engine]
    dw.load(rows, db.table("t"), key="id")
    again = dw.load(rows, db.table("t"), key="id")
    assert (again.unchanged, again.suspended) == (len(stored), len(rows) - len(stored))
    assert repr(db.read("t")) == repr([row for row in rows_of(rows) if row[0] in stored])


def test_postgresql_cuts_no_name_and_holds_a_key_too_long_to_index(new_db):
    db = new_db("postgresql")
    with pytest.raises(dw.ConfigError, match="63 bytes"):
        dw.load(frame((1, 2), names="id " + "é" * 32), db.table("t"))
    assert counts(dw.load(frame(("k" * 9000, 1), ("k", 1)), db.table("t"), key="id")) == {"inserted": 1, "suspended": 1}


@pytest.mark.parametrize(
    ("first", "later", "arrives"),
    [
        (1, 2.0, 2),
        (1, 0.1, Decimal("0.1")),
        (1, True, 1),
        (1, "12", 12),
        (1, "012", None),
        (1, Decimal("1" + "0" * 30), 10**30),
        (Decimal("1.5"), Decimal("0." + "1" * 38), None),
        (1.5, 9007199254740993, None),
        (1.5, Decimal("0.1"), 0.1),
        (1.5, Decimal("0.10000000000000000001"), None),
        ("a", 12, "12"),
        (date(2025, 1, 1), datetime(2025, 1, 1, 1), datetime(2025, 1, 1, 1)),
        (datetime(2025, 1, 1), datetime(2025, 1, 1, tzinfo=UTC), None),
        (datetime(2025, 1, 1, tzinfo=UTC), datetime(2025, 1, 1), None),
        (True, 2, None),
    ],
)
@pytest.mark.thorough
def test_a_later_value_of_another_type_arrives_whole_or_not_at_all(duck, first, later, arrives):
    dw.load(frame((1, first)), duck.table("t"), key="id")
    result = dw.load(frame((2, later)), duck.table("t"), key="id", missing="keep")
    assert result.suspended == (arrives is None)
    assert duck.rows("SELECT v FROM t WHERE id = 2") == ([] if arrives is None else [(arrives,)])


def test_a_declared_type_never_rounds(duck):
    rows = frame((1, "1.50"), (2, "1.239"), (3, "12345678.9"), (4, "007"))
    assert dw.load(rows, duck.table("t"), key="id", types={"v": "decimal(9,2)"}).suspended == 2
    assert duck.read("t") == [(1, Decimal("1.50")), (4, 7)]


def test_pandas_frames_are_read_exactly(duck):
    berlin = pd.to_datetime(["2025-10-26 00:30Z", "2025-10-26 01:30Z"]).tz_convert("Europe/Berlin")
    data = pd.DataFrame(
        {
            "id": [1, 2],
            "money": [Decimal("1.2"), Decimal("1.2345")],
            "big": pd.array([9007199254740993, None], "Int64"),
            "huge": [10**30, 1],
            "numbers": pd.array([9007199254740993, 0.5], object),
            "mixed": [7, "007"],
            "days": [date(2025, 1, 1), datetime(2025, 1, 1, 12)],
            "zones": [datetime(2025, 1, 1, tzinfo=timezone(timedelta(hours=h))) for h in (0, 2)],
            "berlin": berlin,
            "kind": pd.Categorical(["", None]),
            5: [math.nan, 1.5],
        }
    ).set_index("id")
    assert dw.load(data, duck.table("t"), key="id").ok
    assert duck.table("t").to_arrow().drop_columns("dw_audit_key").to_pydict() == {
        "id": [1, 2],
        "money": [Decimal("1.2"), Decimal("1.2345")],
        "big": [9007199254740993, None],
        "huge": [10**30, 1],
        "numbers": [9007199254740993, Decimal("0.5")],
        "mixed": ["7", "007"],
        "days": [datetime(2025, 1, 1), datetime(2025, 1, 1, 12)],
        "zones": [datetime(2025, 1, 1, tzinfo=UTC), datetime(2024, 12, 31, 22, tzinfo=UTC)],
        "berlin": [datetime(2025, 10, 26, hour, 30, tzinfo=UTC) for hour in (0, 1)],
        "kind": ["", None],
        "5": [None, 1.5],
    }
    back = duck.table("t").to_pandas()
    assert (back.big[0], back.money[1]) == (9007199254740993, Decimal("1.2345"))
    assert counts(dw.load(back[::-1], duck.table("t"), key="id")) == {"unchanged": 2}


@pytest.mark.parametrize("db", [*ENGINES, TRINO], indirect=True)  # an unknown engine casts to text in its own way
@pytest.mark.thorough
def test_a_column_that_becomes_text_is_spelled_as_a_load_spells_it(db):
    rows = EXTREMES.drop_columns(["real", "float"]).append_column("float", [[1.0, 0.25, -3.5, None]])
    rows = rows.drop_columns(["float"] * (db.engine == "trino"))  # which refuses to turn floats into text
    how = {"key": ["id", "stamp"], "missing": "keep"}
    dw.load(rows, db.table("t"), **how)
    as_text = dict.fromkeys(rows.column_names, "text")
    assert counts(dw.load(rows, db.table("t"), types=as_text, **how)) == {"unchanged": 4}
    assert counts(dw.load(rows, db.table("t"), types=as_text, **how)) == {"unchanged": 4}
    assert db.table("t").to_arrow().column_names[:-1] == rows.column_names


def test_a_declared_type_that_would_change_stored_values_is_refused(duck):
    dw.load(frame((1, datetime(2025, 1, 1))), duck.table("t"), key="id")
    with pytest.raises(dw.ConfigError, match="cannot turn into timestamptz"):
        dw.load(frame((1, datetime(2025, 1, 1, tzinfo=UTC))), duck.table("t"), key="id", types={"v": "timestamptz"})


def test_an_unsized_decimal_holds_the_outlier_back(new_db, duck):
    query = new_db("postgresql").query("SELECT * FROM (VALUES (1, 1.0 / 3), (2, 2.0 / 3), (3, 1e20)) AS v (id, n)")
    assert [row.key for row in dw.load(query, duck.table("t"), key="id").first_held] == ['{"id":3}']


@pytest.mark.parametrize("rows", [pd.Series([1]), pd.DataFrame({"v": pd.Series(["\ud800"], dtype=object)}), [1]])
def test_what_is_not_a_readable_frame_is_refused(duck, rows):
    with pytest.raises(dw.Error):
        dw.load(rows, duck.table("t"))
