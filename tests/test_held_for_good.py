"""A held row that a table should have is never let go in a green run."""

import openpyxl
import pytest
from conftest import frame

import dwtools as dw

pytestmark = pytest.mark.thorough
KNOWN = {"type": "reference", "column": "v", "to": "parents.id", "action": "suspend"}


def parents(db, *ids):
    dw.load(frame(*((id,) for id in ids), names="id"), db.table("parents"), key="id", missing="keep")


def snapshot(db, month, *rows, **options):
    dated = {"as_of": f"2026-{month:02}-01"} if month else {}
    return dw.scd(frame(*rows), db.table("t"), key="id", missing="delete", screens=KNOWN, **dated, **options)


def history(db):
    return [(v, month) for month, v in db.rows("SELECT month(dw_valid_from), v FROM t WHERE id = 2")]


def test_a_snapshots_row_stays_held_until_it_loads_at_each_of_its_dates(duck):
    parents(duck, 1)
    snapshot(duck, 1, (1, 1), (2, 9))
    february = snapshot(duck, 2, (1, 1), (2, 1))
    assert (february.ok, february.held) == (False, 1)
    assert "History lacks 1 row" in february.notes[0]
    assert snapshot(duck, 3, (1, 1), (2, 9)).held == 2
    assert snapshot(duck, 3, (1, 1), (2, 9)).held == 2
    assert snapshot(duck, 4, (1, 1), (2, 1)).held == 2
    assert duck.value("SELECT count(*) FROM dw_suspended") == 2

    parents(duck, 9)
    assert snapshot(duck, 5, (1, 1), (2, 1)).ok
    assert history(duck) == [(9, 1), (1, 2), (9, 3), (1, 4)]


def test_such_a_row_outlasts_a_live_read_and_a_repair_and_can_be_corrected(duck):
    parents(duck, 1, 2)
    snapshot(duck, 1, (1, 1), (2, 9))
    assert snapshot(duck, None, (1, 1)).held == 1
    assert dw.reconcile(frame((1, 1)), duck.table("t"), repair=True).held == 1

    book = openpyxl.load_workbook(dw.export_held(duck.table("t"), "held.xlsx"))
    book.active["D2"] = 2
    book.save("held.xlsx")
    assert snapshot(duck, None, (1, 1), corrected="held.xlsx").ok
    assert history(duck) == [(2, 1)]


def test_such_a_row_goes_when_its_snapshot_comes_again_or_it_is_given_up(duck):
    parents(duck, 1, 2)
    snapshot(duck, 1, (2, 8))
    snapshot(duck, 2, (2, 9))
    assert snapshot(duck, 3, (2, 1)).held == 2
    assert snapshot(duck, 1, (2, 2)).held == 1
    assert snapshot(duck, 3, (2, 1), full=True).ok
    assert history(duck) == [(2, 1), (1, 3)]


def test_a_table_that_keeps_what_its_source_drops_keeps_its_held_rows_too(duck, new_db):
    source = new_db("sqlite")
    source.run("CREATE TABLE s (id INTEGER PRIMARY KEY, v INTEGER)", "INSERT INTO s VALUES (1, 1), (2, 8), (3, 9)")
    parents(duck, 1)

    def load(**options):
        return dw.load(source.table("s"), duck.table("t"), missing="keep", screens=KNOWN, **options)

    load()
    source.run("DELETE FROM s")
    assert load().held == 2
    parents(duck, 8)
    assert load().held == 1
    assert load(full=True).ok
    assert duck.read("t") == [(1, 1), (2, 8)]


def test_settling_a_conflict_gives_up_no_other_held_row(duck, write):
    def scd(rows, **how):
        return dw.scd(write("a.csv", f"id,at,v\n{rows}"), duck.table("dim"), key="id", effective="at", **how)

    scd("1,2026-03-01,5\n")
    assert scd("1,2026-03-01,7\n2,2026-03-05,oops\n").held == 2
    assert scd("1,2026-03-01,7\n", full=True).held == 1
    assert duck.rows("SELECT id, v FROM dim") == [(1, 7)]
