"""Jobs whose SQL runs in a Trino cluster give what they give on DuckDB, and move no rows through Python."""

import math
import random
import struct
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import UTC, date, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pytest
import sqlalchemy as sa
from sqlalchemy import func

import dwtools as dw
from dwtools.core import types
from dwtools.core.errors import TransientError
from dwtools.dialects import (
    NotPortableError,
    as_text,
    canonical,
    cluster_workspace,
    key_of,
    same,
    try_cast,
    workspace_for,
)
from dwtools.dialects.sql import quote
from dwtools.dialects.trino.reading import TrinoReader
from dwtools.dialects.trino.terms import arrow_type
from dwtools.dialects.trino.types import literal, spell
from dwtools.tables.conversion.rows import convert
from tests.support import cluster
from tests.support.databases import rows_of

pytestmark = pytest.mark.trino

HOSTILE = '\'; DROP TABLE t; -- \\ "q" %s :x {0} $1 ?\n\t\x00\x1f é😀\u2028'
ODD = 'odd "name", {0}'
COLUMNS = {
    "id": types.INTEGER,
    "part": types.TEXT,
    ODD: types.TEXT,
    "amount": types.decimal(38, 10),
    "ratio": types.FLOAT,
    "day": types.DATE,
    "seen": types.TIMESTAMP,
    "instant": types.TIMESTAMPTZ,
    "clock": types.TIME,
    "flag": types.BOOLEAN,
    "bytes": types.BINARY,
}
KEY = ["id", "part"]
BIG = Decimal("9999999999999999999999999999.9999999999")
FIRST, LAST = datetime(1, 1, 1), datetime(9999, 12, 31, 23, 59, 59, 999_999)


def at(day, microsecond=0):
    return datetime(2020, 1, day, 0, 0, 0, microsecond)


def row(id, part, text="x", amount=Decimal(1), ratio=0.5, moment=None, seen=at(1)):  # noqa: B008
    times = (moment.date(), seen, moment.replace(tzinfo=UTC), moment.time()) if moment else (None, seen, None, None)
    return id, part, text, amount, ratio, *times, None if text is None else bool(text), (text and text.encode()) or None


BEFORE = [
    row(1, "a", HOSTILE, BIG, math.nan, FIRST),
    row(1, "a ", "", BIG.copy_negate(), math.inf, LAST),
    row(1, "", None, None, None, seen=at(1, 1)),
    row(1, None, "null part", ratio=1e22),
    row(None, None, "null key", ratio=-1.5e-7),
    row(0, HOSTILE),
    row(2**63 - 1, "A", seen=FIRST),
    row(5, "twin"),
    row(5, "twin"),
    row(6, "dispute", HOSTILE, BIG, 0.1, LAST),
    row(6, "dispute", "", ratio=math.nan, moment=FIRST),
]
AFTER = [
    BEFORE[0],
    row(1, "a ", None, BIG.copy_negate(), math.inf, LAST, at(2)),
    row(1, "", "", None, None, seen=at(2, 1)),
    row(1, None, "null part", ratio=math.nan, seen=at(2)),
    row(0, HOSTILE),
    row(2**63 - 1, "A", amount=Decimal("1.0000000001"), seen=FIRST),  # which does not move the cursor
    row(5, "twin"),
    row(None, "", "new", seen=at(2)),
    row(7, "later", "old", seen=at(2)),
    row(7, "later", "new", seen=at(2, 1)),
    *BEFORE[-2:],
]


def plain(value):
    """So that NaN equals itself, and a time is the same in any zone."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime) and value.tzinfo:
        return value.astimezone(UTC)
    return repr(value) if isinstance(value, float) else value


def unordered(rows):
    return sorted(plain(rows), key=repr)


class Side:
    """A source and a warehouse."""

    def __init__(self, source, warehouse):
        self.source, self.warehouse = source, warehouse

    def put(self, name, rows, columns=COLUMNS):
        if self.source.engine == "trino":
            typed = (
                ", ".join(f"CAST({literal(v)} AS {spell(t)})" for v, t in zip(r, columns.values(), strict=True))
                for r in rows
            )
            values = f"(VALUES {', '.join(f'({each})' for each in typed)}) AS t({', '.join(map(quote, columns))})"
            cluster.run(
                self.source.url, f"DROP TABLE IF EXISTS {name}", f"CREATE TABLE {name} AS SELECT * FROM {values}"
            )
        else:
            arrays = [
                pa.array(v, arrow_type(t)) for v, t in zip(zip(*rows, strict=True), columns.values(), strict=True)
            ]
            with closing(duckdb.connect(self.source.url.database)) as connection:
                connection.register("given", pa.table(arrays, list(columns)))
                connection.execute(f"CREATE OR REPLACE TABLE {name} AS FROM given")
        return self.source.table(name)

    def stored(self, table, columns="*"):
        return unordered(self.warehouse.run(f"SELECT {columns} FROM {table}"))

    def ledger(self):
        held = "row_key, cursor_value, reason, row_values, typed_values, screens, load_id, released_by"
        events = "load_id, kind, row_key, screen, message"
        return self.stored("dw_suspended", held), self.stored("dw_error_events", events)


@pytest.fixture
def lake(new_trino):
    side = Side(new_trino(cluster.SOURCES), new_trino())
    yield side
    assert not [name for db in (side.source, side.warehouse) for (name,) in db.run("SHOW TABLES") if "scratch" in name]


@pytest.fixture
def alike(lake, new_db):
    """Does a step in the cluster and on DuckDB, and gives what both found. A job that left the cluster has a note."""
    duck = Side(new_db("duckdb"), new_db("duckdb"))

    def both(step):
        expected, found = plain(step(duck)), plain(step(lake))
        assert found == expected
        return found

    return both


def loaded(result):
    names = "mode watermark read inserted updated deleted unchanged superseded suspended held tagged rows notes"
    return {name: getattr(result, name) for name in names.split()} | {"screens": list(map(asdict, result.screens))}


def differences(found):
    facts = {name: value for name, value in found.to_dict().items() if name not in ("old", "new")}
    return facts | {"rows": unordered(rows_of(found.rows.to_arrow())), "types": found.rows.schema}


@pytest.mark.trino_short
def test_a_diff_is_the_same_as_on_duckdb(alike):
    found = alike(lambda side: differences(dw.diff(side.put("old", BEFORE), side.put("new", AFTER), key=KEY)))
    assert (found["added"], found["removed"], found["changed"], found["duplicate_keys"]) == (3, 2, 4, 3)


def test_a_diff_without_a_key_or_with_options_is_the_same(alike):
    alike(lambda side: [side.put("old", BEFORE).count(), side.put("new", AFTER).count()])

    def diff(**options):
        return alike(lambda s: differences(dw.diff(s.source.table("old"), s.source.table("new"), **options)))

    assert diff(key=[], method="checksum")["added"] == 7
    assert diff(key=["ratio", "id"], columns="part")["unchanged"] == 8
    lenient = {"ignore_case": True, "ignore_whitespace": "part", "tolerance": {"amount": 0.01, "seen": "1 day"}}
    assert diff(key=KEY, where="id is null or (id > 0 and year(seen) = 2020)", exclude="ratio", **lenient)["changed"]


def test_loads_and_a_repair_are_the_same_as_on_duckdb(alike):
    def load(side, rows):
        result = dw.load(side.put("t", rows), side.warehouse.table("t"), key=KEY, cursor="seen")
        return loaded(result) | {"table": side.stored("t"), "ledger": side.ledger(), "held": result.held}

    def reconcile(side):
        result = dw.reconcile(side.source.table("t"), side.warehouse.table("t"), repair=True)
        counts = {"repaired": result.repaired, "remaining": result.remaining, "notes": result.notes}
        return counts | {"found": differences(result.found), "table": side.stored("t"), "ledger": side.ledger()}

    first = alike(lambda side: load(side, BEFORE))
    assert (first["inserted"], first["superseded"], first["suspended"]) == (8, 1, 2)
    second = alike(lambda side: load(side, AFTER))
    assert (second["mode"], second["inserted"], second["updated"], second["held"]) == ("incremental", 2, 3, 2)
    repair = alike(reconcile)
    assert (repair["repaired"], repair["remaining"]) == (2, 0)


def test_a_full_load_without_a_key_is_the_same_as_on_duckdb(alike):
    def load(side, rows):
        result = dw.load(side.put("t", rows), side.warehouse.table("t"), max_delete=1.0)
        return loaded(result) | {"table": side.stored("t", ", ".join(map(quote, COLUMNS)))}

    assert alike(lambda side: load(side, BEFORE))["inserted"] == len(BEFORE)
    second = alike(lambda side: load(side, AFTER))
    assert (second["inserted"], second["deleted"], second["unchanged"]) == (7, 6, 5)


def expect(name, column=None, **arguments):
    return {
        "type": name if "_" not in name else f"expect_{name}",
        **({"column": column} if column else {}),
        **arguments,
    }


SUITE = [
    expect("column_values_to_not_be_null", "ratio"),
    expect("column_values_to_be_between", "amount", min_value=0, max_value="1.0000000001"),
    expect("column_values_to_be_between", "instant", min_value="0001-01-02"),
    expect("column_values_to_be_in_set", "part", value_set=["a", "", HOSTILE]),
    expect("column_values_to_be_in_set", "id", value_set=list(range(300))),
    expect("column_values_to_match_regex", ODD, regex=r"^\w+( [a-z]{3,4})?$"),
    expect("column_values_to_match_like_pattern", ODD, like_pattern="%\\ _q%"),
    expect("column_value_lengths_to_be_between", ODD, min_value=1, max_value=8),
    expect("compound_columns_to_be_unique", column_list=KEY),
    expect("column_pair_values_a_to_be_greater_than_b", column_A="seen", column_B="day"),
    expect("column_max_to_be_between", "ratio", max_value=1),
    expect("column_sum_to_be_between", "id", min_value=0),
    expect("column_unique_value_count_to_be_between", ODD, min_value=1),
    expect("sql", condition="ratio < id / 4 or part not in ('a', 'twin') and day >= date '2000-01-01'"),
    expect("reference", "id", to="parents"),
]


def test_screens_are_the_same_as_on_duckdb(alike):
    def screen(side):
        side.put("parents", [(1,), (None,), (5,)], {"id": types.INTEGER})
        result = dw.screen(side.put("t", BEFORE), SUITE, key=KEY)
        outcomes = [outcome.to_dict() for outcome in result.outcomes]
        return {"outcomes": outcomes, "failures": unordered(rows_of(result.failures.to_arrow())), "notes": result.notes}

    assert {outcome["status"] for outcome in alike(screen)["outcomes"]} == {"passed", "failed"}


def test_conditions_in_sql_mean_the_same_as_on_duckdb(alike):
    conditions = [
        "ratio = ratio and not ratio > 1.0",
        "id = null",
        "id not in (1, null)",
        "flag is not true",
        "ratio in (0.5, id)",
        "amount in ('1.005', 7.123, 1)",
        "day between '0001-01-01 10:00:00' and timestamp '2020-01-01 00:00:00'",
        "ID is distinct from 1 -- a comment",
        "-id % 4 = -1",
        "id / 2 between 0.5 and 2.5",
        "abs(ratio) * 2 - 1 <= 0",
        "part not like 'a_'",
        "length(trim(lower(coalesce(part, 'xyz')))) <> 1",
        "instant > '2000-01-01' or month(seen) = day(seen)",
        "seen < timestamp '2020-01-01 00:00:00.000001'",
        "part <> 'it''s \\'",
    ]

    def screen(side):
        result = dw.screen(side.put("t", BEFORE), [expect("sql", condition=each) for each in conditions], key=KEY)
        return [[each.status for each in result.outcomes], unordered(rows_of(result.failures.to_arrow())), result.notes]

    assert set(alike(screen)[0]) == {"passed", "failed"}


def test_a_screen_halts_a_load_in_the_cluster(lake):
    screens = [expect("column_values_to_not_be_null", "part", action="halt")]
    with pytest.raises(dw.Error, match="failed in 2 of 8 rows"):
        dw.load(lake.put("t", BEFORE), lake.warehouse.table("t"), key=KEY, screens=screens)
    assert "t" not in lake.warehouse.dw.tables()
    failures = lake.stored("dw_error_events WHERE kind = 'screen'", "row_key")
    assert failures == [['{"id":1,"part":null}'], ['{"id":null,"part":null}']]


def test_screens_in_a_load_tag_and_hold_the_same_rows(alike):
    screens = [SUITE[0], SUITE[3], SUITE[1] | {"action": "suspend"}]

    def load(side, rows):
        result = dw.load(side.put("t", rows), side.warehouse.table("t"), key=KEY, screens=screens, sensitive="id")
        audit = side.stored("dw_audit", "dw_audit_key, screens_failed")
        return loaded(result) | {"table": side.stored("t"), "ledger": side.ledger(), "audit": audit}

    first = alike(lambda side: load(side, BEFORE))
    assert (first["suspended"], first["tagged"]) == (4, 3)
    assert alike(lambda side: load(side, AFTER))["deleted"] == 1


def test_a_profile_is_the_same_as_on_duckdb(alike):
    texts = {"number": types.TEXT, "written": types.TEXT}
    rows = [(*each, f"{i}.50", f"{i + 1} March 2020") for i, each in enumerate([*BEFORE, row(8, "N/A"), row(9, "a")])]

    def profile(side):
        found = dw.profile(side.put("t", rows, COLUMNS | texts)).to_dict()
        for column in found["columns"].values():  # floats are added up in no particular order
            column["mean"] = column["mean"] and f"{column['mean']:.12g}"
        return found | {"table": None}

    found = alike(profile)
    assert [found["columns"][name]["holds"] for name in texts] == ["decimal(18,2)", "date"]


def history(side, result):
    versions = ", ".join([*map(quote, COLUMNS), "dw_valid_from, dw_valid_to, dw_is_current, dw_audit_key"])
    ((rows, keys),) = side.warehouse.run("SELECT count(*), count(DISTINCT dw_key) FROM d")
    assert rows == keys
    observed = side.stored("dw_observed_d") if "dw_observed_d" in side.warehouse.dw.tables() else []
    return loaded(result) | {"versions": side.stored("d", versions), "observed": observed, "restated": result.restated}


def test_snapshots_give_the_same_history_as_on_duckdb(alike):
    def load(rows, day):
        options = {"key": KEY, "type1": "amount", "as_of": f"2021-01-{day}"}
        return alike(lambda side: history(side, dw.scd(side.put("t", rows), side.warehouse.table("d"), **options)))

    assert load(BEFORE, 10)["inserted"] == 8
    later = load(AFTER[:-4], 20)
    assert (later["inserted"], later["updated"], later["deleted"]) == (1, 4, 1)
    assert load([row(0, HOSTILE, HOSTILE, ratio=0.1, moment=LAST), *AFTER[:4]], 15)["restated"]


@pytest.mark.trino_short
def test_a_late_change_re_keys_a_fact_whose_lookup_has_capital_letters(new_trino):
    def change(table, day, name, **how):
        rows = pa.table({"id": [1], "since": [at(day)], "name": [name]})
        return dw.scd(rows, db.table(table), key="id", effective="since", **how)

    db = new_trino()
    change("dim_w", 1, "early")
    stays = pa.table({"id": [1], "came": [at(9)]})
    dw.fact(stays, db.table("stay"), key="id", at="came", dimensions={"Ward_Key": dw.Lookup("dim_w")})
    assert change("ward", 5, "late", renamed_from="dim_w").rekeyed == 1
    assert db.rows("SELECT name FROM stay JOIN ward ON dw_key = ward_key") == [("late",)]


def test_dated_changes_give_the_same_history_as_on_duckdb(alike):
    def load(*rows):
        options = {"key": KEY, "effective": "seen"}
        return alike(lambda side: history(side, dw.scd(side.put("t", rows), side.warehouse.table("d"), **options)))

    first = load(row(None, "a", "one"), row(None, "a", "one", seen=at(3)), row(None, "a", "", seen=at(5)), BEFORE[0])
    assert (len(first["versions"]), len(first["observed"])) == (3, 1)
    late = load(row(None, "a", None, seen=at(2, 1)), BEFORE[0], row(2, None, seen=None))
    assert (len(late["versions"]), late["restated"], late["held"]) == (5, True, 1)


def test_a_held_row_is_tried_at_its_own_date_in_the_cluster(alike):
    def load(rows, day):
        options = {"key": KEY, "as_of": f"2021-01-{day}", "screens": [SUITE[1] | {"action": "suspend"}]}
        return alike(lambda side: history(side, dw.scd(side.put("t", rows), side.warehouse.table("d"), **options)))

    assert load([BEFORE[0], BEFORE[1], BEFORE[5]], 10)["held"] == 2
    assert load([row(1, "a"), BEFORE[1], BEFORE[5]], 20)["held"] == 3


SHORT = {"id": types.INTEGER, "city": types.TEXT, "n": types.INTEGER, "gone": types.BOOLEAN}


def test_other_types_of_history_are_the_same_as_on_duckdb(alike):
    options = {"key": "id", "type6": "city", "type3": "n", "type7": True, "deleted": "gone", "max_delete": 1.0}
    options["screens"] = [expect("column_values_to_not_be_null", "city")]
    shown = "id, city, n, dw_current_city, dw_previous_n, dw_valid_from, dw_valid_to, dw_audit_key"

    def load(side, rows, day):
        result = dw.scd(side.put("t", rows, SHORT), side.warehouse.table("d"), as_of=f"2021-01-{day}", **options)
        members = side.warehouse.value("SELECT count(DISTINCT dw_durable_key) FROM d")
        return loaded(result) | {"versions": side.stored("d", shown), "members": members}

    def repair(side):
        side.warehouse.run("DELETE FROM d WHERE id IS NULL")
        result = dw.reconcile(side.source.table("t"), side.warehouse.table("d"), repair=True)
        return [differences(result.found), result.repaired, result.notes, side.stored("d", "id, city, dw_is_current")]

    alike(lambda side: load(side, [(1, "a", 1, False), (2, None, 1, False), (None, "c", 1, None)], 10))
    later = alike(lambda side: load(side, [(1, None, 2, False), (2, None, 1, True), (None, "c", 1, None)], 20))
    assert (later["updated"], later["deleted"], later["tagged"], later["members"]) == (1, 1, 1, 3)
    assert alike(repair)[1] == 1


def test_a_dimension_rekeys_its_facts_as_on_duckdb(alike):
    def load(side, city, day):
        source = side.put("t", [(1, city, 1, False)], SHORT)
        return loaded(dw.scd(source, side.warehouse.table("d"), key="id", as_of=f"2021-01-{day}"))

    def rekey(side):
        load(side, "a", 10)
        visits = pa.table({"visit": [1, 2], "id": [1, 1], "day": [date(2021, 1, 12), date(2021, 1, 22)]})
        lookups = {"city_key": dw.Lookup(side.warehouse.table("d"), on="id")}
        dw.fact(visits, side.warehouse.table("f"), key="visit", at="day", dimensions=lookups)
        return load(side, "b", 20), side.stored("f JOIN d ON city_key = dw_key", "visit, city")

    assert alike(rekey)[1] == [[1, "a"], [2, "b"]]


def test_one_plan_runs_on_both(alike, write):
    write(
        "params/plan.yml",
        """
        warehouse: warehouse
        tables:
          t: {from: "ehr:t", key: id, cursor: id, types: {n: text, city: integer}, verify: {transient: [n]}}
        """,
    )

    def night(side, rows):
        write("params/connections.yml", f"ehr: {side.source.spelled}\nwarehouse: {side.warehouse.spelled}")
        side.put("t", rows, SHORT)
        result, check = loaded(dw.plan_table("t").load()), dw.plan_table("t").verify()
        return result | {"repaired": check.repaired, "more": check.notes, "table": side.stored("t")}

    assert alike(lambda side: night(side, [(1, "1", 1, True), (2, "2", 2, True), (4, "x", 4, True)]))["held"] == 1
    later = alike(
        lambda side: night(side, [(1, "1", 10, True), (2, "2", 2, True), (3, "3", 3, True), (4, "4", 4, True)])
    )
    assert (later["inserted"], later["repaired"], later["held"]) == (2, 1, 0)


# Values


def evaluated(side, name, values):
    table = side.source.table(name)
    is_remote = side.source.engine == "trino"
    with (
        cluster_workspace([table.database.address]) if is_remote else workspace_for() as workspace,
        table.open(workspace, in_place=True) as reading,
    ):
        typed = convert(reading.stage({name: name for name in reading.names}))
        return unordered(workspace.values(sa.select(*values(typed.rows, typed.columns))))


def test_values_are_spelled_byte_for_byte_as_on_duckdb(alike):
    def spellings(rows, columns):
        texts = [spelling(rows.c[c.name], c.type) for c in columns for spelling in (as_text, canonical)]
        return [*texts, key_of(rows, columns), func.sha1(rows.c[ODD]), func.epoch_us(rows.c.instant)]

    assert len(alike(lambda side: side.put("t", BEFORE) and evaluated(side, "t", spellings))) == len(BEFORE)


def test_floats_are_spelled_as_on_duckdb(alike):
    chance = random.Random(1)
    doubles = [
        0.0,
        -0.0,
        5e-324,
        1.7976931348623157e308,
        2e23,
        1e23,
        2.0**-44,
        1e15,
        1e16,
        1e-4,
        1e-5,
        2.0**63,
        0.1 + 0.2,
    ]
    doubles += [2.0**power for power in range(-1074, 1024, 3)]
    doubles += [struct.unpack("d", chance.randbytes(8))[0] for _ in range(500)]
    doubles += [chance.random() * 10 ** chance.randint(-6, 20) for _ in range(1000)]
    rows = [(x, struct.unpack("f", struct.pack("f", x))[0] if abs(x) < 1e38 else None) for x in doubles if x == x]

    def spellings(rows, columns):
        return [spelling(rows.c[c.name], c.type) for c in columns for spelling in (as_text, canonical)]

    columns = {"double": types.FLOAT, "real": types.REAL}
    assert len(alike(lambda side: side.put("t", rows, columns) and evaluated(side, "t", spellings))) == len(rows)


def test_patterns_match_as_on_duckdb(alike):
    texts = ["", "a\n", "a\rb", "٣", "é", "\u212a", "ß", "SS", "a&b", "[", "a.b", "\u00a0", "\x0b", "😀", "a\nb", "-"]
    patterns = [
        r"a$",
        r"^b",
        r"a.b",
        r"\d",
        r"^\w+$",
        r"\s",
        "(?i)k|ss",
        r"[a&&[]",
        r"\pL",
        r"^.$",
        r"[^\x00-\x7f-]",
        r"\W",
    ]

    def matches(rows, _):
        return [
            rows.c.text,
            *(test(rows.c.text, p) for p in patterns for test in (func.regexp_matches, func.regexp_full_match)),
        ]

    rows = [(text,) for text in texts]
    assert alike(lambda side: side.put("t", rows, {"text": types.TEXT}) and evaluated(side, "t", matches))


@pytest.mark.parametrize(
    "value",
    [
        func.upper("a"),
        func.regexp_matches("a", r"a\b"),
        func.regexp_matches("a", "a++"),
        func.regexp_replace("aa", "a", "b"),
        sa.literal_column("(1 // 2)"),
        sa.literal_column("('a' ILIKE 'A')"),
        try_cast(sa.literal("1_000"), types.INTEGER),
        try_cast(sa.literal("2020-1-1"), types.DATE),
    ],
)
def test_what_might_differ_is_refused(trino_cluster, value):
    address = dw.connect(trino_cluster.url.set(database="lake/none")).address
    with cluster_workspace([address]) as workspace, pytest.raises(NotPortableError):
        workspace.fetch(sa.select(value))


def test_other_types_are_read_as_when_rows_are_fetched(lake):
    query = lake.source.query("""
        SELECT id, CAST('a' AS char(3)) AS padded, TINYINT '1' AS tiny, ARRAY[1, NULL] AS list, NULL AS nothing,
            UUID '12151fd2-7586-11e9-8f9e-2a86e4085a59' AS uuid, TIMESTAMP '2020-01-01 01:00:00.5 Asia/Tokyo' AS zoned,
            CAST(fine AS timestamp(9)) AS "Fine", TIME '01:02:03' AS clock, CAST(0.1 AS real) AS short
        FROM (VALUES (1, '2020-01-01 00:00:00.123456')) AS t(id, fine)""")
    result = dw.load(query, lake.warehouse.table("t"), key="id")
    assert (result.inserted, result.notes) == (1, ())
    assert lake.warehouse.read("t") == rows_of(query.to_arrow())


# Where the work is done


@pytest.fixture
def traffic(monkeypatch):
    """The rows that the driver has returned, and the statements sent."""
    from trino.client import TrinoQuery

    seen, fetch, cursor = {"rows": 0, "sql": []}, TrinoQuery.fetch, TrinoReader.cursor

    def counted(query):
        rows = list(fetch(query))
        seen["rows"] += len(rows)
        return rows

    def noted(session, sql, *more, **options):
        seen["sql"].append(sql)
        return cursor(session, sql, *more, **options)

    monkeypatch.setattr(TrinoQuery, "fetch", counted)
    monkeypatch.setattr(TrinoReader, "cursor", noted)
    return seen


MANY = 200_000


def test_no_job_passes_its_rows_through_python(lake, traffic):
    lake.source.run(f"""CREATE TABLE t AS
        SELECT a * 1000 + b AS id, nullif(CAST(b AS varchar), '0') AS part, b % 7 AS n, a AS turn
        FROM UNNEST(sequence(0, {MANY // 1000 - 1})) AS a(a), UNNEST(sequence(0, 999)) AS b(b)""")
    source, target, dimension = lake.source.table("t"), lake.warehouse.table("t"), lake.warehouse.table("d")

    def run(job, *arguments, **options):
        traffic.update(rows=0, sql=[])
        result = job(*arguments, **options)
        sent = sum(map(len, traffic["sql"]))
        assert 0 < traffic["rows"] < 2000
        assert sent < 1_000_000
        return result

    screens = [expect("column_values_to_be_between", "n", max_value=3)]
    assert run(dw.load, source, target, key=KEY, cursor="turn", screens=screens).tagged > MANY // 3
    assert run(dw.scd, source, dimension, key=KEY, as_of="2021-01-01").inserted == MANY
    lake.source.run("UPDATE t SET n = n + 7, turn = 1000 WHERE id % 2 = 0", "DELETE FROM t WHERE id < 10")
    assert run(dw.load, source, target, key=KEY, cursor="turn", screens=screens).updated == MANY // 2 - 5
    assert run(dw.scd, source, dimension, key=KEY, as_of="2021-01-02").updated == MANY // 2 - 5
    assert run(dw.diff, target, source, key=KEY).removed == 10
    assert run(dw.reconcile, source, target, repair=True).repaired == 10
    assert run(dw.screen, source, [expect("column_values_to_be_unique", "id")], key=KEY).ok
    assert run(dw.profile, source).columns["id"].distinct == MANY - 10


@contextmanager
def opened(table):
    with cluster_workspace([table.database.address]) as workspace, table.open(workspace, in_place=True) as reading:
        yield workspace, convert(reading.stage({name: name for name in reading.names})).rows


def test_keys_of_every_type_are_joined_by_hash(lake, traffic):
    with opened(lake.put("t", BEFORE)) as (workspace, rows):
        other = rows.alias()
        assert workspace.count(rows.join(other, same(rows, other, COLUMNS))) == len(BEFORE) + 2
        ((plan,),) = cluster.run(lake.source.url, f"EXPLAIN {traffic['sql'][-1]}")
    assert "InnerJoin[criteria" in plan
    assert "CrossJoin" not in plan


def test_a_table_is_read_as_it_was_when_the_job_began(lake, traffic):
    table = lake.put("t", [(1, 1), (2, 2)], {"id": types.INTEGER, "n": types.INTEGER})
    with opened(table) as (workspace, rows):
        lake.source.run("DELETE FROM t WHERE id = 1")
        assert workspace.count(rows) == 2
        assert "FOR VERSION AS OF" in traffic["sql"][-1]
    lake.source.run("ALTER TABLE t DROP COLUMN n", "ALTER TABLE t ADD COLUMN n bigint")  # which makes no snapshot
    with opened(table) as (workspace, rows):
        assert workspace.fetch(sa.select(rows.c.id, rows.c.n)) == [(2, None)]


def test_what_the_cluster_cannot_do_is_done_here_and_noted(lake, traffic, monkeypatch):
    table = lake.put("t", [(1, "a"), (2, "B")], {"id": types.INTEGER, "name": types.TEXT})
    screened = dw.screen(table, [expect("sql", condition="name = upper(name)")], key="id")
    assert rows_of(screened.failures.to_arrow()) == [(1, "sql")]
    assert "Rows were fetched from the cluster" in screened.notes[0]

    monkeypatch.setenv("DWTOOLS_HASH_KEY", "k" * 32)
    traffic["sql"].clear()
    result = dw.load(table, lake.warehouse.table("t"), key="id", hashed="name")
    assert not [sql for sql in traffic["sql"] if sql.startswith("CREATE") and f'"{cluster.SOURCES}".' in sql]
    assert "the secret of hashed= must not be sent" in result.notes[0]
    assert lake.warehouse.read("t") == [(1, dw.hash_value("a")), (2, dw.hash_value("B"))]


def test_a_lost_node_is_not_blamed_on_a_screen(lake, monkeypatch):
    table, cursor = lake.put("t", [(1,)], {"id": types.INTEGER}), TrinoReader.cursor

    def failing(session, sql, *more, **options):
        if "max(" in sql:
            raise TransientError("A worker was lost.")
        return cursor(session, sql, *more, **options)

    monkeypatch.setattr(TrinoReader, "cursor", failing)
    with pytest.raises(TransientError):
        dw.screen(table, [expect("column_max_to_be_between", "id", max_value=1)])


def test_scratch_tables_go_where_the_url_says(lake, traffic):
    lake.put("t", [(1, "a")], {"id": types.INTEGER, "name": types.TEXT})
    scratch = lake.warehouse.url.database.replace("/", ".")
    source = dw.connect(lake.source.url.update_query_dict({"scratch": scratch}))
    found = dw.diff(source.table("t"), source.query("SELECT id, 'b' AS name FROM t"), key="id")
    assert (found.changed, found.notes) == (1, ())
    made = [sql.split()[2].replace('"', "") for sql in traffic["sql"] if sql.startswith("CREATE")]
    assert {name.rpartition(".")[0] for name in made} == {scratch}

    nodes = dw.connect(lake.source.url.set(database="system/runtime")).query("SELECT node_id FROM nodes")
    assert "?scratch=" in dw.profile(nodes).notes[0]
