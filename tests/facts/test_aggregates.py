"""Aggregates and cubes equal plain SQL on their base, however they are refreshed."""

import itertools
import random
import threading
from datetime import date, datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest

import dwtools as dw
from dwtools.facts.measures import Measure, parse_measure
from tests.support.databases import in_order
from tests.support.helpers import counts, frame

NAMES = "id ward kind charge"
VISITS = [(1, "A", "x", 10), (2, "A", "y", 20), (3, "B", "x", 30), (4, None, "x", None), (5, "C", None, 5)]
SUMS = {"charges": "sum(charge)", "visits": "count(*)"}
BY_WARD = "SELECT ward, sum(charge), count(*) FROM visits GROUP BY ward"


def load(db, rows, names=NAMES, **options):
    given = {"key": "id", "missing": "delete", "max_delete": 1.0} | options
    return dw.load(frame(*rows, names=names), db.table("visits"), **given)


def refresh(db, by="ward", measures=SUMS, kind=dw.aggregate, base="visits", **options):
    return kind(db.table(base), db.table("agg"), by=by, measures=measures, **options)


def every_level(by, measures, rows="visits"):
    """A cube, as plain SQL."""
    selects = []
    for size in range(len(by) + 1):
        for some in itertools.combinations(by, size):
            shown = ", ".join(name if name in some else "NULL" for name in by)
            group = f"GROUP BY {', '.join(some)}" if some else ""
            selects.append(f"SELECT '{', '.join(some) or 'all'}', {shown}, {', '.join(measures)} FROM {rows} {group}")
    return " UNION ALL ".join(reversed(selects))


def stored(db):
    found = db.table("agg").to_arrow().drop_columns("dw_audit_key")
    return in_order(tuple(row.values()) for row in found.to_pylist())


def test_measures_are_names_and_never_sql():
    assert parse_measure(" SUM( Price (net) )") == Measure("sum", "Price (net)")
    for text in ("count(*)", "count(distinct a b)", "count(distinctive)", "avg(a + 1)"):
        assert str(parse_measure(text)) == text
    assert parse_measure("last(x)", ("last",)) == Measure("last", "x")
    for text in ("last(x)", "sum(*)", "sum()", "charge", "count(distinct *)"):
        with pytest.raises(ValueError, match="is not a measure"):
            parse_measure(text)


def test_only_the_changed_groups_are_worked_out(main_db):
    db = main_db
    load(db, VISITS)
    first = refresh(db)
    assert (first.mode, counts(first)) == ("full", {"inserted": 4})
    idle = refresh(db)
    assert (idle.mode, idle.read) == ("incremental", 0)

    load(db, [(1, "a", "x", 10), (2, "A", "y", 20), (3, "B", "other", 30), (4, None, "x", 7)])
    before, dry = db.read("agg"), refresh(db, dry_run=True)
    assert db.read("agg") == before
    result = refresh(db)
    assert (result.mode, counts(result)) == ("incremental", {"inserted": 1, "updated": 2, "deleted": 1})
    assert counts(dry) == counts(result)
    assert db.read("agg") == [(None, 7, 1), ("A", 20, 1), ("B", 30, 1), ("a", 10, 1)]
    assert db.value("SELECT count(*) FROM dw_stale_agg") == 0


@pytest.mark.parametrize("key", ["id", pytest.param((), marks=pytest.mark.thorough)], ids=["keyed", "keyless"])
@pytest.mark.thorough
def test_random_changes_end_as_plain_sql(duck, key):
    db, rng, rows = duck, random.Random(7), {}
    every = {"s": "sum(charge)", "n": "count(charge)", "low": "min(kind)", "high": "max(charge)"}
    more = every | {"kinds": "count(distinct kind)"}
    for step in range(3):
        for _ in range(step or 1):
            for _ in range(rng.randint(3, 8) if rows else 15):
                rows[rng.randrange(20)] = (rng.choice([None, "", "a", "b"]), rng.choice([None, "x", "y"]), step or 1)
            del rows[rng.choice(list(rows))]
            load(db, [(id, *row) for id, row in rows.items()], key=key)
        cube = refresh(db, ["ward", "kind"], every, dw.cube)
        plain = dw.aggregate(db.table("visits"), db.table("plain"), by="ward", measures=more)
        assert {cube.mode, plain.mode} == {"incremental" if step else "full"}
        assert stored(db) == db.rows(every_level(["ward", "kind"], every.values()))
        assert db.read("plain") == db.rows(f"SELECT ward, {', '.join(more.values())} FROM visits GROUP BY ward")


@pytest.mark.thorough
def test_groups_of_every_type_are_known_again(main_db):
    values = {
        "order": [date(1, 1, 1), date(2026, 1, 2)],
        "a:b": [datetime(2026, 1, 1, 0, 0, 0, 1), None],
        "Unit Price": [Decimal("0.10"), Decimal("-2.00")],
        "f": [0.1, 1e300],
        "x.y": ['null"\\', "é "],
        "raw": [b"\0\xff", b""],
        "flag": [True, False],
    }
    for charges in ([2**63 - 1] * 3, [2**63 - 1, 1, 2**63 - 1]):
        rows = pa.table({"id": [1, 2, 3], "charge": charges} | {name: [*v, v[0]] for name, v in values.items()})
        dw.load(rows, main_db.table("visits"), key="id")
        result = refresh(main_db, [name.upper() for name in values], {"s": "SUM(CHARGE)"})
    assert (result.mode, counts(result)) == ("incremental", {"updated": 1})
    assert sorted(row[-1] for row in main_db.read("agg")) == [1, 2**64 - 2]


@pytest.mark.thorough
def test_floats_add_up_alike_in_any_order(duck):
    rng = random.Random(1)
    rows = [(i, "A", "xy"[i % 2], rng.uniform(-1, 1) * 10 ** rng.randrange(16)) for i in range(500)]
    measures = {"s": "sum(charge)", "a": "avg(charge)"}
    load(duck, rows)
    refresh(duck, ["ward", "kind"], measures, dw.cube)
    duck.run("CREATE OR REPLACE TABLE visits AS FROM visits ORDER BY hash(id)")
    assert counts(refresh(duck, ["ward", "kind"], measures, dw.cube, full=True)) == {"unchanged": 6}


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param("DELETE FROM visits WHERE id = 3", marks=pytest.mark.thorough),
        "DROP TABLE dw_stale_agg",
        pytest.param("DELETE FROM agg WHERE ward = 'B'", marks=pytest.mark.thorough),
        pytest.param("DROP TABLE agg", marks=pytest.mark.thorough),
        pytest.param("DROP TABLE visits", marks=pytest.mark.thorough),
        pytest.param("ALTER TABLE agg DROP COLUMN visits", marks=pytest.mark.thorough),
    ],
)
def test_what_happens_behind_its_back_makes_it_rebuild(duck, edit):
    load(duck, VISITS)
    refresh(duck)
    duck.run(edit)
    load(duck, [*VISITS[1:], (6, "D", "x", 1)])
    assert refresh(duck).mode == "full"
    assert duck.read("agg") == duck.rows(BY_WARD)


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["duckdb", "postgresql"])
def test_columns_may_widen_and_gain_a_type(new_db, engine):
    db, measures = new_db(engine), {"s": "sum(charge)", "t": "sum(tip)"}
    steps = [
        ([(1, 7, 1, None), (2, 8, 2, None)], {}, [(7, 1, None), (8, 2, None)]),
        ([(1, 7, Decimal("1.25"), 3), (2, 8, 2, None)], {}, [(7, Decimal("1.25"), 3), (8, 2, None)]),
        ([(1, "7", 1, 3), (2, "B", 2, None)], {"ward": "text"}, [("7", 1, 3), ("B", 2, None)]),
    ]
    for rows, types, expected in steps:
        load(db, rows, "id ward charge tip", types=types)
        assert refresh(db, measures=measures).mode == "full"
        assert db.read("agg") == expected


@pytest.mark.thorough
def test_new_options_rebuild_it_and_leave_no_stale_column(duck):
    load(duck, VISITS)
    refresh(duck)
    result = refresh(duck, measures={"charges": "avg(charge)"})
    assert (result.mode, duck.read("agg")[1]) == ("full", ("A", 15.0, None))
    assert "Column 'visits' is no longer asked for, and was emptied." in result.notes
    with pytest.raises(dw.ConfigError, match="adopt=True"):
        refresh(duck, "kind")
    refresh(duck, "kind", adopt=True)
    assert duck.rows("SELECT kind, charges, visits, ward FROM agg") == [
        (None, 5, 1, None),
        ("x", 40, 3, None),
        ("y", 20, 1, None),
    ]


def test_a_verification_finds_silent_edits(duck):
    load(duck, VISITS)
    refresh(duck, {"w": "ward"}, kind=dw.cube)
    duck.run("UPDATE visits SET charge = 11 WHERE id = 1", "UPDATE agg SET visits = 9 WHERE w = 'B'")
    assert dw.reconcile(duck.table("visits"), duck.table("agg")).found.changed == 3
    assert dw.reconcile(duck.table("visits"), duck.table("agg"), repair=True).repaired == 3
    assert stored(duck) == duck.rows(every_level(["w"], SUMS.values(), "(SELECT ward w, charge FROM visits)"))
    assert refresh(duck, {"w": "ward"}, kind=dw.cube).mode == "incremental"


@pytest.mark.thorough
def test_the_guard_counts_only_how_much_it_shrinks(duck):
    load(duck, [(i, f"w{i}", "x", 1) for i in range(30)])
    refresh(duck)
    load(duck, [(i, f"v{i}", "x", 1) for i in range(30)])
    assert counts(refresh(duck)) == {"inserted": 30, "deleted": 30}
    load(duck, [(0, "v0", "x", 1)])
    with pytest.raises(dw.HaltError, match="max_delete"):
        refresh(duck)
    assert refresh(duck, max_delete=1.0).rows == 1


@pytest.mark.thorough
def test_a_base_that_no_load_writes_is_read_whole(duck):
    duck.run("CREATE TABLE t AS SELECT 'A' ward, 1 charge", "CREATE VIEW visits AS FROM t")
    refresh(duck)
    duck.run("UPDATE t SET charge = 2")
    assert (refresh(duck).mode, duck.read("agg")) == ("full", [("A", 2, 1)])


@pytest.mark.thorough
def test_an_aggregate_of_an_aggregate_in_a_schema(duck):
    for rows in (VISITS, VISITS[1:]):
        load(duck, rows)
        dw.aggregate(duck.table("visits"), duck.table("mart.fine"), by=["ward", "kind"], measures=SUMS)
        result = refresh(duck, measures={"charges": "sum(charges)", "visits": "sum(visits)"}, base="mart.fine")
    assert (result.mode, duck.read("agg")) == ("incremental", duck.rows(BY_WARD))


@pytest.mark.thorough
def test_a_refresh_misses_nothing_that_is_loaded_meanwhile(new_db):
    db = new_db("postgresql")
    load(db, VISITS)
    writer = threading.Thread(target=lambda: [load(db, [*VISITS, (9, f"w{i}", "x", i)]) for i in range(3)])
    writer.start()
    while writer.is_alive():
        refresh(db)
    assert (refresh(db).mode, db.read("agg")) == ("incremental", db.rows(BY_WARD))


def patients(db, *rows):
    data = frame(*((id, datetime(2026, 3, day), city) for id, day, city in rows), names="id since city")
    return dw.scd(data, db.table("dim"), key="id", effective="since")


def facts(db, *rows):
    """Id, patient, carer and day. The charge is the id."""
    data = frame(*((*row[:3], datetime(2026, 3, row[3]), row[0]) for row in rows), names="id patient carer at charge")
    lookups = {f"{role}_key": dw.Lookup(db.table("dim"), on=role) for role in ("patient", "carer")}
    return dw.fact(data, db.table("visits"), key="id", at="at", dimensions=lookups, missing="keep")


@pytest.mark.parametrize("engine", ["duckdb", pytest.param("postgresql", marks=pytest.mark.thorough)])
@pytest.mark.thorough
def test_a_star_follows_its_facts_and_its_dimension(new_db, engine):
    db, by = new_db(engine), {"home": "PATIENT_KEY.City", "away": "carer_key.city"}
    joined = """(SELECT p.city home, c.city away, charge FROM visits
        LEFT JOIN dim p ON p.dw_key = patient_key LEFT JOIN dim c ON c.dw_key = carer_key) j"""

    def check(mode):
        result = refresh(db, by, kind=dw.cube)
        assert (result.mode, stored(db)) == (mode, db.rows(every_level(list(by), SUMS.values(), joined)))
        return result

    patients(db, (1, 1, "Leeds"), (2, 1, "York"), (3, 1, "Leeds"))
    facts(db, (1, 1, 2, 5), (2, 1, 2, 15), (3, 9, 2, 5), (4, None, 2, 5), (5, 3, 2, 5))
    check("full")
    facts(db, (6, 1, 2, 6))
    assert counts(check("incremental")) == {"updated": 4}
    patients(db, (1, 10, "Hull"), (2, 10, "Bath"))  # late, so both keys of one fact change
    assert not check("incremental").notes
    version = patients(db, (9, 1, "Ely")).version  # completes an inferred member
    (note,) = check("full").notes
    assert note.startswith(f"Restated: dim is now at version {version}")

    for item, message in {"dim.city": "several lookups", "carer_key.dw_is_current": "cannot name"}.items():
        with pytest.raises(dw.ConfigError, match=message):
            refresh(db, item)


@pytest.mark.thorough
def test_a_damaged_dimension_neither_drops_nor_multiplies_facts(duck):
    patients(duck, (1, 1, "Leeds"), (2, 1, "York"))
    data = frame((1, 1, 10), (2, 2, 20), names="id patient charge")
    dw.fact(data, duck.table("visits"), key="id", dimensions={"k": dw.Lookup(duck.table("dim"), on="patient")})
    refresh(duck, "dim.city")
    duck.run("INSERT INTO dim FROM dim WHERE id = 1", "DELETE FROM dim WHERE id = 2")
    assert dw.reconcile(duck.table("visits"), duck.table("agg"), repair=True).repaired == 2
    assert duck.read("agg") == [(None, 20, 1), ("Leeds", 10, 1)]

    duck.run("""UPDATE dw_dimensions SET memory = replace(memory, '"versions"', '"bridge"')""")
    with pytest.raises(dw.ConfigError, match="Load a query"):
        refresh(duck, "k.city")


def test_mistakes_are_named(duck, new_db):
    load(duck, VISITS)
    for message, given in {
        "Did you mean 'ward'": {"by": "wart"},
        "no lookups": {"by": "patient_key.city"},
        "at least one column": {"by": []},
        "two columns named 'visits'": {"by": {"visits": "ward"}},
        "needs numbers": {"measures": {"s": "sum(ward)"}},
        "no column 'charge \\* 2'": {"measures": {"s": "sum(charge * 2)"}},
        "is not a measure": {"measures": {"s": "median(charge)"}},
        "key= does not apply": {"key": "ward"},
        "at most 8": {"by": list("abcdefghi"), "kind": dw.cube},
        "could not be told apart": {"by": {"all": "ward"}, "kind": dw.cube},
    }.items():
        with pytest.raises(dw.ConfigError, match=message):
            refresh(duck, **given)
    for base in (frame(*VISITS, names=NAMES), duck.query("FROM visits"), new_db("sqlite").table("visits")):
        with pytest.raises(dw.ConfigError, match="Load it there first"):
            dw.aggregate(base, duck.table("agg"), by="ward", measures=SUMS)
    with pytest.raises(dw.ConfigError, match="is not a cube"):
        dw.pivot(duck.table("visits"), rows="ward")


def test_a_pivot_table_takes_its_totals_from_the_cube(duck):
    rows = [(1, "All", 2025, "0.10"), (2, "All", 2026, "0.20"), (3, "B", 2026, "0.20"), (4, None, 2026, "4.00")]
    measures = {"s": "sum(charge)", "prices": "count(distinct charge)", "mean": "avg(charge)"}
    for some in (rows[:3], rows):
        load(duck, [(*row[:3], Decimal(row[3])) for row in some], "id ward year charge")
        refresh(duck, ["ward", "year"], measures, dw.cube)
    cube = duck.table("agg")

    sums = dw.pivot(cube, rows="WARD", columns="year", values="s")
    assert (list(sums.index), list(sums.columns)) == (["All", "B", "(none)", "(All)"], [2025, 2026, "All"])
    assert (sums.index.name, sums.columns.name) == ("ward", "year")
    assert list(sums["All"]) == [Decimal("0.30"), Decimal("0.20"), Decimal("4.00"), Decimal("4.50")]
    assert sums.loc["B", 2025] is pd.NA
    assert dw.pivot(cube, rows="year").loc["All"].to_dict() == {"s": Decimal("4.5"), "prices": 3, "mean": 1.125}
    assert dw.pivot(cube, columns="year", values=["prices"]).loc["All", ("prices", 2026)] == 2
    nested = dw.pivot(cube, rows=["year", "ward"], values="prices")
    assert list(nested.index) == [(2025, "All"), (2026, "All"), (2026, "B"), (2026, "(none)"), ("(All)", "")]
    with pytest.raises(dw.ConfigError, match="both name 'year'"):
        dw.pivot(cube, rows="year", columns="year")
