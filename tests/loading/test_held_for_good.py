"""A held row that a table should have is never let go in a green run."""

import itertools
from datetime import UTC, datetime
from random import Random

import openpyxl
import pytest

import dwtools as dw
from tests.support.databases import in_order, rows_of
from tests.support.helpers import frame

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
    assert "History lacks 1 row" in february.attention[0]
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


@pytest.mark.parametrize("how", [{}, {"cursor": "stamp"}], ids=["whole", "cursor"])
class TestWithoutADate:
    @pytest.fixture
    def night(self, main_db, new_db, how):
        source = new_db("sqlite")
        source.run("CREATE TABLE s (id INTEGER, v INTEGER, stamp INTEGER)", "INSERT INTO s VALUES (1, 1, 0)")
        parents(main_db, 1)
        stamps = itertools.count(1)

        def night(*values, **options):
            """Give the key 2 a row for each value, load and verify, and return how many rows are held."""
            stamp = next(stamps)
            if source.rows("SELECT v FROM s WHERE id = 2") != [(v,) for v in values]:
                source.run("DELETE FROM s WHERE id = 2", *(f"INSERT INTO s VALUES (2, {v}, {stamp})" for v in values))
            tables = (source.table("s"), main_db.table("t"))
            dw.scd(*tables, key="id", screens=KNOWN, **how, **options)
            return dw.reconcile(*tables, repair=True).held

        return night

    @staticmethod
    def versions(db):
        return [
            (v, bool(is_current))
            for _, v, is_current in db.rows("SELECT dw_valid_from, v, dw_is_current FROM t WHERE id = 2")
        ]

    def test_a_row_that_its_source_drops_stays_held_until_it_loads(self, main_db, night):
        assert [night(9), night(), night()] == [1, 1, 1]
        ((before_the_last_night,),) = main_db.rows("SELECT max(ended_at) FROM dw_loads")
        parents(main_db, 9)
        assert night() == 0
        assert self.versions(main_db) == [(9, False)]
        assert main_db.value("SELECT dw_valid_to FROM t WHERE id = 2") < before_the_last_night

    def test_each_bad_state_of_a_key_is_held_once(self, main_db, night):
        assert [night(8), night(8), night(9), night(9)] == [1, 1, 2, 2]
        parents(main_db, 8, 9)
        assert night(9) == 0
        assert self.versions(main_db) == [(8, False), (9, True)]

    def test_a_bad_row_that_comes_back_is_held_for_each_period(self, main_db, night):
        assert [night(9), night(), night(9), night(8), night(9), night(9)] == [1, 1, 2, 3, 4, 4]
        parents(main_db, 8, 9)
        assert night(9) == 0
        assert self.versions(main_db) == [(9, False), (9, False), (8, False), (9, True)]

    def test_a_good_row_for_the_key_corrects_them(self, main_db, night):
        assert [night(8), night(9), night(1)] == [1, 2, 0]
        assert self.versions(main_db) == [(1, True)]

    def test_they_can_be_given_up(self, main_db, night):
        assert [night(9), night(), night(full=True), night()] == [1, 1, 0, 0]
        assert self.versions(main_db) == []

    def test_copies_that_disagree_are_no_state(self, main_db, night):
        parents(main_db, 2, 3)
        assert [night(1, 2), night(1, 3), night(), night()] == [2, 2, 0, 0]
        assert self.versions(main_db) == []


def test_a_flagged_delete_corrects_no_held_row(duck):
    def load(v, gone):
        rows = frame((1, 1, False), (2, v, gone), names="id v gone")
        return dw.scd(rows, duck.table("t"), key="id", deleted="gone", missing="keep", screens=KNOWN)

    parents(duck, 1)
    load(9, False)
    result = load(9, True)
    assert (result.held, "History lacks 1 row" in result.attention[0]) == (1, True)


def test_a_flagged_delete_ends_the_version_of_a_row_that_loads_later(duck, new_db):
    def load(change):
        source.run(change)
        return dw.scd(source.table("s"), duck.table("t"), cursor="stamp", deleted="gone", screens=KNOWN)

    source = new_db("sqlite")
    source.run("CREATE TABLE s (id INTEGER PRIMARY KEY, v INTEGER, gone INTEGER, stamp INTEGER)")
    parents(duck, 1)
    load("INSERT INTO s VALUES (1, 1, 0, 1), (2, 9, 0, 1)")
    load("UPDATE s SET gone = 1, stamp = 2 WHERE id = 2")
    load("UPDATE s SET stamp = 3 WHERE id = 1")
    parents(duck, 9)
    assert load("UPDATE s SET stamp = 4 WHERE id = 1").ok
    assert duck.rows("SELECT v, dw_is_current FROM t WHERE id = 2") == [(9, False)]


def test_a_held_row_keeps_its_date_on_any_line_of_any_file(main_db, write):
    def load(name, *ids):
        path = write(name, "id,v\n" + "".join(f"{id},{9 if id == 2 else 1}\n" for id in ids))
        return dw.scd(path, main_db.table("t"), key="id", missing="delete", screens=KNOWN).held

    parents(main_db, 1)
    assert [load("a.csv", 1, 2), load("a.csv", 2, 1), load("b.csv", 1, 3, 2)] == [1, 1, 1]
    parents(main_db, 9)
    assert load("c.csv", 1, 2, 3) == 0
    assert len(main_db.rows("SELECT DISTINCT dw_valid_from FROM t WHERE id < 3")) == 1


def test_a_row_that_a_constraint_refuses_corrects_no_held_row(new_db):
    def load(v):
        return dw.scd(frame((1, 1), (2, v)), db.table("t"), key="id", missing="delete").held

    db = new_db("postgresql")
    load(1)
    db.run("ALTER TABLE t ADD CONSTRAINT small CHECK (v < 5)")
    assert [load(9), load(9), load(8), load(8)] == [1, 1, 2, 2]
    db.run("ALTER TABLE t DROP CONSTRAINT small")
    assert load(8) == 0
    assert db.run("SELECT v FROM t WHERE id = 2 ORDER BY dw_valid_from") == [(1,), (9,), (8,)]


@pytest.mark.parametrize("how", [{}, {"cursor": "stamp"}], ids=["whole", "cursor"])
def test_once_every_bad_row_can_load_history_is_the_sources(duck, new_db, how):
    """Each key goes through its own random states. None is ever good before the last night."""
    random = Random(0)
    source = new_db("sqlite")
    source.run("CREATE TABLE s (id INTEGER PRIMARY KEY, v INTEGER, stamp INTEGER)", "INSERT INTO s VALUES (0, 1, 0)")
    tables = (source.table("s"), duck.table("t"))
    parents(duck, 1)
    nights = []
    for stamp in range(7):
        for id in random.sample(range(1, 40), 15):
            source.run(f"DELETE FROM s WHERE id = {id}")
            if v := random.choice([None, 8, 9]):
                source.run(f"INSERT INTO s VALUES ({id}, {v}, {stamp if how else 0})")
        if stamp == 6:
            parents(duck, 8, 9)
        dw.scd(*tables, screens=KNOWN, max_delete=1.0, **how)
        check = dw.reconcile(*tables, repair=True, max_delete=1.0)
        nights.append((datetime.now(UTC), source.rows("SELECT id, v FROM s")))
    assert check.ok
    for instant, rows in nights:
        assert in_order(rows_of(dw.as_of(duck.table("t"), instant).to_arrow().select(["id", "v"]))) == rows


def test_a_row_that_cannot_have_its_last_try_is_not_released(duck):
    def load(rows, **how):
        return dw.scd(rows, duck.table("t"), key="id", missing="delete", screens=KNOWN, **how)

    parents(duck, 1)
    load(frame((1, 1, "a"), (2, 9, "a"), names="id v w"))
    assert load(frame((1, 1), (2, 1)), gone="w").held == 1
    assert load(frame((1, 1), (2, 1)), full=True).ok


@pytest.mark.parametrize("is_dropped", [False, True])
def test_a_steward_can_correct_a_held_rows_key(duck, is_dropped):
    parents(duck, 1)
    snapshot(duck, None, (1, 1), (2, 9))
    rows = [(1, 1)] if is_dropped else [(1, 1), (2, 9)]
    snapshot(duck, None, *rows)
    book = openpyxl.load_workbook(dw.export_held(duck.table("t"), "held.xlsx"))
    book.active["C2"] = 5
    book.active["D2"] = 1
    book.save("held.xlsx")
    assert snapshot(duck, None, *rows, corrected="held.xlsx").ok
    assert duck.rows("SELECT id, dw_is_current FROM t") == [(1, True), (5, not is_dropped)]


def test_copies_that_differ_only_in_spelling_are_one_state(duck, write):
    def load(rows):
        path = write("s.csv", f"id,v,paid\n1,1,1.25\n{rows}")
        return dw.scd(path, duck.table("t"), key="id", missing="delete", screens=KNOWN, types={"paid": "decimal(5,2)"})

    parents(duck, 1)
    load("2,9,5.0\n2,9,5.00\n")
    assert not load("").ok
    parents(duck, 9)
    assert load("").ok
    assert duck.rows("SELECT v, dw_is_current FROM t WHERE id = 2") == [(9, False)]


def test_a_held_row_keeps_its_date_though_a_copy_takes_its_place(duck, write):
    def load(rows):
        path = write("s.csv", f"id,v,paid\n1,1,1.25\n{rows}")
        return dw.scd(path, duck.table("t"), key="id", missing="delete", screens=KNOWN, types={"paid": "decimal(5,2)"})

    parents(duck, 1)
    load("2,9,5.00\n")
    ((first_seen,),) = duck.rows("SELECT observed_at FROM dw_suspended")
    assert not load("2,9,5.0\n2,9,5.00\n").ok
    parents(duck, 9)
    assert load("2,9,5.0\n2,9,5.00\n").ok
    assert duck.rows("SELECT v, dw_valid_from FROM t WHERE id = 2") == [(9, datetime.fromisoformat(first_seen))]
