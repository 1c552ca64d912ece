"""Hierarchies of fixed levels, and ragged ones."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

import dwtools as dw
from tests.support.databases import in_order
from tests.support.helpers import counts, frame

LEVELS = ["region", "district", "clinic"]
TREE = [(1, None, "Ann"), (2, 1, "Bo"), (3, 1, "Cy"), (4, 2, "Di")]
FLAT = "SELECT id, dw_depth, dw_is_leaf, dw_root, dw_level_1, dw_level_2, dw_level_3 FROM org"
CLOSURE = "SELECT ancestor, descendant, distance, is_top, is_leaf FROM org_closure"
PAIRS = "SELECT ancestor, descendant FROM org_closure WHERE distance > 0"


def places(*rows):
    return frame(*rows, names="region district clinic")


def staff(*rows):
    return frame(*rows, names="id boss name")


def ragged(db, source, **options):
    return dw.hierarchy(source, db.table("org"), **{"key": "id", "parent": "boss"} | options)


def reasons(result):
    rows = result.suspense.to_arrow().to_pylist()
    return {"/".join(map(str, json.loads(row["row_key"]).values())): row["reason"] for row in rows}


def test_fixed_levels_hold_a_child_with_two_parents(duck):
    table, first = duck.table("place"), [("N", "a", "c1"), ("N", "a", "c2"), ("S", "b", "c3"), ("S", "b", "c4")]
    assert counts(dw.hierarchy(places(*first, *first), table, levels=LEVELS)) == {"inserted": 4}

    moved = places(("S", "a", "c1"), *first[1:3], ("S", "d", "c3"), ("S", "d", "c5"))
    result = dw.hierarchy(moved, table, levels=LEVELS)
    assert counts(result) == {"inserted": 1, "suspended": 4, "deleted": 1}
    assert {key: reason.split(".")[0] for key, reason in reasons(result).items()} == {
        **dict.fromkeys(["S/a/c1", "N/a/c2"], "This 'district' is under more than one 'region'"),
        **dict.fromkeys(["S/b/c3", "S/d/c3"], "This 'clinic' is under more than one 'district'"),
    }
    assert duck.read("place") == [*first[:3], ("S", "d", "c5")]

    mended = [("S", "a", "c1"), ("S", "a", "c2"), ("S", "b", "c3"), ("S", "d", "c5")]
    assert dw.reconcile(places(*mended), table, repair=True).ok
    assert duck.read("place") == mended


def test_an_empty_level_is_no_child(duck):
    rows = places(("N", None, "c1"), ("S", None, "c2"), ("N", None, "c3"), ("S", None, "c3"))
    held = reasons(dw.hierarchy(rows, duck.table("place"), levels=LEVELS))
    assert sorted(held) == ["N/None/c3", "S/None/c3"]
    assert held["N/None/c3"].startswith("This 'clinic' is under more than one 'region'")


def test_a_tree_grows_and_shrinks(duck):
    assert counts(ragged(duck, staff(*TREE[:3]), label="name")) == {"inserted": 3}
    assert counts(ragged(duck, staff(*TREE), label="name")) == {"inserted": 1, "updated": 3}
    assert duck.rows(FLAT) == [
        (1, 1, False, 1, "Ann", "Ann", "Ann"),
        (2, 2, False, 1, "Ann", "Bo", "Bo"),
        (3, 2, True, 1, "Ann", "Cy", "Cy"),
        (4, 3, True, 1, "Ann", "Bo", "Di"),
    ]
    assert duck.rows(f"{CLOSURE} WHERE descendant IN (2, 4)") == [
        (1, 2, 1, True, False),
        (1, 4, 2, True, True),
        (2, 2, 0, False, False),
        (2, 4, 1, False, True),
        (4, 4, 0, False, True),
    ]
    smaller = staff(TREE[0], (3, 3, "Cy"), (4, 3, "Dee"))
    assert counts(ragged(duck, smaller, label="name")) == {"updated": 3, "deleted": 1}
    assert duck.rows(FLAT)[1:] == [(3, 1, False, 3, "Cy", "Cy", "Cy"), (4, 2, True, 3, "Cy", "Dee", "Dee")]
    assert duck.rows(PAIRS) == [(3, 4)]
    again = ragged(duck, smaller, label="name")
    assert (counts(again), again.notes) == ({"unchanged": 3}, ())


def test_cycles_and_orphans_are_named(duck, write):
    rows = ["1,", "2,3", "3,4", "4,2", "5,4", "6,99", "7,6", "8,1", "8,2", "9,8", "10,1", "11,10", "12,1"]
    text = "id,boss,pay\n" + "".join(f"{row},{'x' if row == '10,1' else 5}\n" for row in rows)
    for _ in range(2):
        result = ragged(duck, write("org.csv", text), types={"pay": "integer"})
        assert (result.ok, result.held, result.reprocessed) == (False, 11, 0)
    said = {key: reason.split(". ")[0] for key, reason in reasons(result).items() if key not in ("8", "10")}
    assert said == {
        **dict.fromkeys("234", "This row is in a cycle: 2 -> 3 -> 4 -> 2"),
        "5": "This row is beneath a cycle: 2 -> 3 -> 4 -> 2",
        "6": "This row's parent, 99, is not in the source",
        "7": "This row is beneath 6, whose parent, 99, is not in the source",
        "9": "This row is beneath 8, which is held",
        "11": "This row is beneath 10, which is held",
    }
    assert duck.rows(PAIRS) == [(1, 12)]
    assert ragged(duck, write("org.csv", text + "99,1,5\n"), types={"pay": "integer"}).reprocessed == 2


@pytest.mark.thorough
def test_a_held_node_stays_as_it_was(duck):
    ragged(duck, staff(*TREE))
    before = duck.rows("SELECT * FROM org"), duck.rows(CLOSURE)
    for broken in (staff(TREE[0], (2, 4, "Bob"), *TREE[2:]), staff(*TREE[:3], (4, 9, "Di"))):
        assert ragged(duck, broken).held
        assert (duck.rows("SELECT * FROM org"), duck.rows(CLOSURE)) == before
    assert ragged(duck, staff(*TREE[:3], (4, 3, "Di"))).ok
    assert duck.rows(PAIRS) == [(1, 2), (1, 3), (1, 4), (3, 4)]


@pytest.mark.thorough
def test_nothing_goes_while_a_key_is_unreadable(duck, write):
    ragged(duck, write("org.csv", "id,boss\n1,\n2,1\n"))
    assert ragged(duck, write("org.csv", "id,boss\n1,\nx,1\n")).deleted == 0
    assert duck.rows(PAIRS) == [(1, 2)]


@pytest.mark.thorough
def test_rows_beneath_a_screened_one_are_held(duck):
    screen = {"type": "expect_column_values_to_not_be_null", "column": "name", "action": "suspend"}
    result = ragged(duck, staff(TREE[0], (2, 1, None), *TREE[2:]), screens=[screen])
    assert reasons(result)["4"].startswith("This row is beneath 2, which is held")
    assert duck.rows(PAIRS) == [(1, 3)]


@pytest.mark.thorough
def test_long_cycles_and_chains(duck):
    ring, chain = [(n, n % 5000 + 1, "") for n in range(1, 5001)], [(-n, -n + 1 or None, "") for n in range(1, 5001)]
    result = ragged(duck, staff(*ring, *chain))
    assert counts(result) == {"inserted": 100, "suspended": 9900}
    held = reasons(result)
    assert "cycle: 1 -> 2 -> 3" in held["4000"]
    assert "11 -> ... (5,000 rows)" in held["4000"]
    assert held["-101"] == held["-5000"] == "This row is over 100 levels deep, which is the limit. Check its ancestors."


@pytest.mark.parametrize(
    ("source", "pairs", "held"),
    [
        (pd.DataFrame({"id": [1, 2], "boss": [None, 1]}), [(1, 2)], []),
        ("id,boss\n007,\n7, \n8,007\n9,7\n", [("007", "8"), ("7", "9")], []),
        ("id,boss\n1.1,\n1.10,\n2,1.10\n3,1.1\n", [("1.1", "3"), ("1.10", "2")], []),
        (frame((7, ""), (2, "7"), (3, "7.0"), (4, "007"), names="id boss"), [(7, 2), (7, 3)], ["4"]),
        (frame(("7", None), ("a", 7.0), (None, 7.0), names="id boss"), [("7", None), ("7", "a")], []),
    ],
    ids=["floats", "zeros", "decimals", "text parents", "text keys"],
)
def test_parents_of_another_type(duck, write, source, pairs, held):
    result = ragged(duck, write("org.csv", source) if isinstance(source, str) else source)
    assert (duck.rows(PAIRS), list(reasons(result))) == (pairs, held)


def test_edits_to_either_table_are_repaired(main_db, write):
    source = write("org.txt", "a|\nb|a\nc|a\nd|b\ne|b\n")
    dw.hierarchy(source, main_db.table("org"), key="column_1", parent="column_2", header=False, delimiter="|")
    read = "SELECT column_1, dw_depth, dw_level_2 FROM org"
    before = main_db.rows(read), main_db.rows(CLOSURE)
    main_db.run(
        "UPDATE org SET dw_depth = 9 WHERE column_1 = 'a'",
        "UPDATE org_closure SET distance = 5 WHERE descendant = 'b'",
        "DELETE FROM org_closure WHERE descendant = 'c'",
        "INSERT INTO org_closure SELECT * FROM org_closure WHERE descendant = 'd'",
        "INSERT INTO org_closure (ancestor, descendant) VALUES ('a', 'z')",
    )
    found = dw.reconcile(source, main_db.table("org")).found
    assert (found.added, found.changed, found.removed, found.unchanged) == (0, 4, 1, 1)
    result = dw.reconcile(source, main_db.table("org"), repair=True)
    assert (result.repaired, result.ok) == (5, True)
    assert (main_db.rows(read), main_db.rows(CLOSURE)) == before


@pytest.mark.thorough
def test_a_dropped_closure_is_made_again(duck):
    ragged(duck, staff(*TREE))
    before = duck.rows(CLOSURE)
    duck.run("DROP TABLE org_closure")
    assert dw.reconcile(staff(*TREE), duck.table("org"), repair=True).repaired == 4
    assert duck.rows(CLOSURE) == before


@pytest.mark.thorough
def test_another_label(duck):
    ragged(duck, staff(*TREE))
    ragged(duck, staff(*TREE), label="name")
    assert duck.rows(FLAT)[-1][4:] == ("Ann", "Bo", "Di")
    ragged(duck, staff(*TREE))
    assert duck.rows(FLAT)[-1][4:] == ("1", "2", "4")


@pytest.mark.thorough
def test_a_dimension_gives_its_current_members(duck):
    dim, names = duck.table("dim"), "order a:b path"
    dw.scd(frame(*TREE, names=names), dim, key="order", as_of="2026-01-01")
    dw.scd(frame(*TREE[:3], (4, 3, "Di"), names=names), dim, key="order", as_of="2026-02-01")
    assert ragged(duck, dim, key="ORDER", parent="A:B", label="Path").inserted == 4
    assert duck.rows(PAIRS) == [(1, 2), (1, 3), (1, 4), (3, 4)]
    assert "dw_key" not in duck.table("org").to_arrow().column_names


def test_chinook(duck, shared):
    path = shared / "chinook" / "chinook.sqlite"
    dw.hierarchy(dw.connect(path).table("Employee"), duck.table("org"), parent="ReportsTo", label="LastName")
    with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as chinook:
        expected = chinook.execute("""
            WITH RECURSIVE up(a, d, n) AS (
                SELECT EmployeeId, EmployeeId, 0 FROM Employee
                UNION ALL
                SELECT ReportsTo, d, n + 1 FROM up JOIN Employee ON EmployeeId = a WHERE ReportsTo IS NOT NULL)
            SELECT a, d, n, ReportsTo IS NULL, NOT EXISTS (SELECT 1 FROM Employee WHERE ReportsTo = d)
            FROM up JOIN Employee ON EmployeeId = a""").fetchall()
    assert duck.rows(CLOSURE) == in_order(expected)
    levels = "SELECT dw_level_1, dw_level_2, dw_level_3 FROM org WHERE EmployeeId = 3"
    assert duck.rows(levels) == [("Adams", "Edwards", "Peacock")]


@pytest.mark.thorough
def test_guards(duck):
    assert ragged(duck, staff(*TREE), dry_run=True).inserted == 4
    duck.run("CREATE TABLE org_closure AS SELECT 1 AS ancestor, 2 AS descendant")
    with pytest.raises(dw.ConfigError, match="org_closure, which is taken"):
        ragged(duck, staff(*TREE))
    duck.run("DROP TABLE org_closure")
    ragged(duck, staff(*TREE))
    with pytest.raises(dw.HaltError, match="would delete 4"):
        ragged(duck, staff(*TREE).slice(0, 0))
    assert len(duck.rows(CLOSURE)) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either levels="),
        ({"levels": ["id", "name"], "parent": "boss"}, "either levels="),
        ({"levels": ["id", "ID"]}, "each once"),
        ({"levels": ["id", "name"], "key": "id"}, "key= does not apply"),
        ({"levels": ["id", "nam"]}, "Did you mean 'name'"),
        ({"parent": "boss"}, "Name key="),
        ({"parent": "id", "key": "id"}, "points to it"),
        ({"parent": "boss", "missing": "keep"}, "whole source"),
        ({"parent": "boss", "cursor": "id"}, "cursor= does not apply"),
    ],
)
def test_wrong_options(duck, options, message):
    with pytest.raises(dw.ConfigError, match=message):
        dw.hierarchy(staff(*TREE), duck.table("org"), **options)


@pytest.mark.thorough
def test_in_a_plan(duck, write):
    write("org.csv", "id,boss,name\n1,,Ann\n2,1,Bo\n3,2,Cy\n")
    write("drop/org.csv", Path("org.csv").read_text())
    plan = f"""
warehouse: {duck.spelled}
tables:
  org: {{kind: hierarchy, from: org.csv, key: id, parent: boss}}
  dropped: {{kind: hierarchy, from: drop/, key: id, parent: boss}}
  place: {{kind: hierarchy, from: org.csv, levels: [boss, name]}}
"""
    tables = dw.read_plan(write("params/plan.yml", plan)).tables
    for table in [*tables, *tables]:
        assert table.load().ok
    duck.run("DELETE FROM org_closure WHERE descendant = 3", "UPDATE org SET dw_depth = 1")
    assert [check.repaired for table in tables if (check := table.verify())] == [2, 0]
    assert duck.rows(PAIRS) == duck.rows(PAIRS.replace("org", "dropped")) == [(1, 2), (1, 3), (2, 3)]


def test_a_stored_path_that_stays_is_not_contradicted(duck):
    def load(*rows):
        return dw.hierarchy(frame(*rows, names="state city ward"), duck.table("h"), levels=["state", "city", "ward"])

    load(("A", "x", 1), ("A", "x", 2), ("B", "z", 9))
    assert load(("B", "x", 1), ("B", "x", 2), ("B", "y", 2), ("B", "z", 9), ("B", "z", 8)).held == 3
    assert duck.read("h") == [("A", "x", 1), ("A", "x", 2), ("B", "z", 8), ("B", "z", 9)]
