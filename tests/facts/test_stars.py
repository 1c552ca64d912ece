"""Whole stars: in any order of arrival, and on real data."""

import csv
import sqlite3
import uuid
from collections import Counter
from contextlib import closing
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from tests.support.helpers import UNSHRUNK

MEMBERS, DAYS = st.integers(1, 3), st.integers(1, 6)
# A change is a city or, as None, a delete. A fact's member 4 never arrives.
CHANGES = st.dictionaries(st.tuples(MEMBERS, DAYS), st.sampled_from(["A", "B", None]), min_size=2, max_size=8)
FACTS = st.lists(st.tuples(st.none() | st.integers(1, 4), DAYS), min_size=2, max_size=6)
SCHEMAS = {
    "change": pa.schema({"id": pa.int64(), "since": pa.timestamp("us"), "city": pa.string(), "gone": pa.bool_()}),
    "fact": pa.schema({"n": pa.int64(), "member": pa.int64(), "at": pa.timestamp("us")}),
}


def day(n):
    return datetime(2026, 3, n)


@st.composite
def arrivals(draw):
    changes, facts = draw(CHANGES), draw(FACTS)
    rows = [("change", (id, day(n), city, city is None)) for (id, n), city in changes.items()]
    rows += [("fact", (i, id, day(n))) for i, (id, n) in enumerate(facts)]
    turns = draw(st.lists(st.integers(0, 2), min_size=len(rows), max_size=len(rows)))
    batches = [(kind, [row for (k, row), t in zip(rows, turns, strict=True) if (k, t) == (kind, turn)])
               for turn in range(3) for kind in SCHEMAS]  # fmt: skip
    return draw(st.permutations([batch for batch in batches if batch[1]]))


def build(db, batches, unknown, marts):
    """The star in words: each fact's version, each aggregate's rows, and all the dimension's."""
    name = f"s{uuid.uuid4().hex[:8]}"
    dims = [f"{name}_dim", *[f"{name}_copy"] * marts]
    for kind, rows in [("change", []), *batches]:
        data = pa.Table.from_pylist([dict(zip(SCHEMAS[kind].names, r, strict=True)) for r in rows], SCHEMAS[kind])
        if kind == "change":
            dw.scd(data, db.table(dims[0]), key="id", effective="since", deleted="gone", max_delete=1)
        for dim in dims:
            if kind == "fact":
                lookups = {"k": dw.Lookup(dim, on="member", unknown=unknown)}
                dw.fact(data, db.table(f"{dim}_fact"), key="n", at="at", dimensions=lookups, missing="keep")
            elif dim != dims[0]:
                dw.replicate(db.table(dims[0]), db.table(dim), max_delete=1)
        if f"{dims[-1]}_fact" in db.dw.tables():
            dw.aggregate(db.table(f"{dims[-1]}_fact"), db.table(name), by="k.city", measures={"n": "count(*)"})
    version = "d.id, d.city, d.dw_valid_from, d.dw_valid_to, d.dw_placeholder"
    facts = [db.rows(f"SELECT n, {version} FROM {d}_fact f JOIN {d} d ON d.dw_key = f.k") for d in dims]
    assert facts[0] == facts[-1]
    return facts[0], db.read(name), db.rows(f"SELECT {version} FROM {dims[0]} d WHERE dw_key >= 0")


def valid_city(changes, id, at):
    """That of the last live change up to the time, or else of the first."""
    live = sorted((since, city) for member, since, city, gone in changes if member == id and not gone)
    return ([city for since, city in live if since <= at][-1:] or [city for _, city in live] or [None])[0]


@UNSHRUNK
@given(batches=arrivals(), unknown=st.sampled_from(["infer", "unknown"]))
@example(
    batches=[
        ("fact", [(0, 1, day(2)), (1, 1, day(5)), (2, None, day(1))]),
        ("change", [(1, day(4), "B", False)]),
        ("change", [(1, day(1), "A", False), (1, day(3), "B", False)]),
    ],
    unknown="infer",
)
@example(  # a member that is unknown at first, has a gap, and never arrives
    batches=[
        ("fact", [(0, 1, day(3)), (1, 4, day(3))]),
        ("change", [(1, day(1), "A", False), (1, day(4), "B", False)]),
        ("change", [(1, day(2), None, True)]),
    ],
    unknown="unknown",
)
@pytest.mark.thorough
def test_any_order_of_arrival_gives_the_same_star(main_db, batches, unknown):
    changes, facts = ([row for k, rows in batches if k == kind for row in rows] for kind in SCHEMAS)
    star = build(main_db, batches, unknown, marts=1)
    assert star == build(main_db, [("change", changes), ("fact", facts)], unknown, marts=0)
    expected = {n: valid_city(changes, id, at) for n, id, at in facts}
    assert ({row[0]: row[2] for row in star[0]}, dict(star[1])) == (expected, Counter(expected.values()))


def run(db, tables):
    run = dw.start_run(dw.read_plan(warehouse="wh", tables=tables))
    run.load()
    assert run.finish().ok
    assert not any(check.repaired for check in run.checks.values())
    return run.results


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["duckdb", "postgresql"])
def test_a_synthea_star_has_the_totals_of_its_files(new_db, shared, write, engine):
    db, folder = new_db(engine), shared / "synthea"
    write("params/connections.yml", f"wh: {db.spelled}\n")
    roles = {"patient": "PATIENT", "payer": "PAYER", "provider": "PROVIDER"}
    lookups = {f"{role}_key": {"table": f"dim_{role}", "on": on} for role, on in roles.items()}
    lookups |= {"date_key": {"table": "dim_date", "on": "START"}, "conditions_key": {"table": "bridge", "on": "Id"}}
    encounters, conditions = str(folder / "encounters.csv"), str(folder / "conditions.csv")
    by = ["patient_key.GENDER", "payer_key.NAME", "date_key.year"]
    run(
        db,
        {
            "cube": {"kind": "cube", "from": "wh:fact", "by": by, "measures": {"cost": "sum(TOTAL_CLAIM_COST)"}},
            "fact": {"kind": "fact", "from": encounters, "key": "Id", "at": "START", "dimensions": lookups},
            "bridge": {
                "kind": "bridge",
                "from": conditions,
                "owner": "ENCOUNTER",
                "dimensions": {"k": "dim_condition"},
            },
            "dim_condition": {"kind": "junk_dimension", "from": conditions, "columns": "CODE"},
            "dim_date": {"kind": "date_dimension", "start": "1920-01-01", "end": "2030-12-31"},
            **{f"dim_{role}": {"kind": "scd", "from": str(folder / f"{role}s.csv"), "key": "Id"} for role in roles},
        },
    )

    def read(name):
        with (folder / f"{name}.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    genders, payers = ({row["Id"]: row[c] for row in read(n)} for n, c in (("patients", "GENDER"), ("payers", "NAME")))
    codes, by_group, by_code = {}, Counter(), Counter()
    for row in read("conditions"):
        codes.setdefault(row["ENCOUNTER"], set()).add(int(row["CODE"]))
    for row in read("encounters"):
        cost = Decimal(row["TOTAL_CLAIM_COST"])
        by_group[genders[row["PATIENT"]], payers[row["PAYER"]], int(row["START"][:4])] += cost
        for code in (own := codes.get(row["Id"], [None])):
            by_code[code] += cost / len(own)
    finest = db.run("""SELECT "GENDER", "NAME", year, cost FROM cube WHERE dw_level = 'GENDER, NAME, year'""")
    assert {row[:3]: row[3] for row in finest} == by_group
    weighted = dict(
        db.run("""SELECT d."CODE", sum("TOTAL_CLAIM_COST" * dw_weight) FROM fact
            JOIN bridge ON dw_group_key = conditions_key JOIN dim_condition d ON dw_key = k GROUP BY 1""")
    )
    assert sum(weighted.values()) == sum(by_group.values())
    assert weighted == pytest.approx(dict(by_code), abs=Decimal("0.0001"))


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["duckdb", "postgresql"])
def test_a_chinook_star_has_the_totals_of_its_database(new_db, shared, write, engine):
    db, path = new_db(engine), write("chinook.sqlite", (shared / "chinook/chinook.sqlite").read_bytes())
    write("params/connections.yml", f"wh: {db.spelled}\nshop: {path}\n")
    lines = """SELECT InvoiceLineId AS id, TrackId, CustomerId, InvoiceDate, SupportRepId,
        CAST(round(UnitPrice * Quantity * 100) AS INTEGER) AS cents
        FROM InvoiceLine JOIN Invoice USING (InvoiceId) JOIN Customer USING (CustomerId)"""
    lookups = {"customer_key": "customer", "track_key": "track", "lists_key": "lists"}
    how = {"at": "InvoiceDate", "dimensions": lookups, "types": {"InvoiceDate": "timestamp"}}
    monthly = {"by": "CustomerId", "at": "InvoiceDate", "period": "month", "measures": {"paid": "running(cents)"}}
    run(
        db,
        {
            **{name: {"kind": "scd", "from": f"shop:{name}"} for name in ("customer", "track", "playlist")},
            "staff": {"kind": "hierarchy", "from": "shop:Employee", "parent": "ReportsTo"},
            "lists": {"kind": "bridge", "from": "shop:PlaylistTrack", "owner": "TrackId",
                      "dimensions": {"k": "playlist"}},
            "sales": {"kind": "fact", "from": "shop", "query": lines, "key": "id", "missing": "delete", **how},
            "monthly": {"kind": "periodic_snapshot", "from": "wh:sales", **monthly},
            "totals": {"kind": "aggregate", "from": "wh:sales", "by": ["customer_key.Country", "track_key.GenreId"],
                       "measures": {"cents": "sum(cents)"}},
        },
    )  # fmt: skip
    with closing(sqlite3.connect(path)) as shop:

        def plain(select, more):
            return sorted(shop.execute(f"SELECT {select}, sum(cents) FROM ({lines}) {more}"))

        joined = "JOIN Customer USING (CustomerId) JOIN Track USING (TrackId) GROUP BY 1, 2"
        assert db.read("totals") == plain("Country, GenreId", joined)
        last = 'SELECT "CustomerId", paid FROM monthly WHERE period_start = (SELECT max(period_start) FROM monthly)'
        assert db.rows(last) == plain("CustomerId", "GROUP BY 1")
        ((_, total),) = plain("1", "")
    assert db.value("SELECT sum(cents * dw_weight) FROM sales JOIN lists ON dw_group_key = lists_key") == total
    assert (
        db.value('SELECT sum(cents) FROM sales JOIN staff_closure ON descendant = "SupportRepId" AND is_top') == total
    )
