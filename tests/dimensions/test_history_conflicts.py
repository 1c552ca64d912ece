"""A dimension's history does not depend on which batch came last, on a clock change or on a column's type."""

from datetime import date, datetime

import openpyxl
import pytest

import dwtools as dw
from tests.support.databases import in_order, rows_of
from tests.support.helpers import counts, frame

DATED = {"key": "id", "effective": "at"}
BERLIN = {"time_zone": "Europe/Berlin"}


def day(number):
    return datetime(2026, 3, number)


def autumn(minute, hour=2):
    """Berlin's clocks showed the hour from 02:00 twice on this day."""
    return datetime(2025, 10, 26, hour, minute)


def changes(db, *rows, names="id at v", **how):
    return dw.scd(frame(*rows, names=names), db.table("dim"), **DATED | how)


def versions(db, columns="v"):
    rows = rows_of(db.table("dim").to_arrow().select(["id", "dw_valid_from", *columns.split()]))
    return [(row[0], *row[2:]) for row in in_order(rows)]


def current(db):
    return db.rows("SELECT id, v FROM dim WHERE dw_is_current")


@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
@pytest.mark.thorough
def test_two_values_for_one_key_and_date_are_a_conflict_until_it_is_settled(main_db, first, second):
    db = main_db
    changes(db, (1, day(1), first))
    result = changes(db, (1, day(1), second), (2, day(1), "x"))
    assert (result.ok, counts(result)) == (False, {"inserted": 1, "suspended": 1})
    assert "An earlier batch gave other values" in result.first_held[0].reason
    assert changes(db, (3, day(2), "y")).held == 1
    assert versions(db) == [(1, first), (2, "x"), (3, "y")]

    assert changes(db, (1, day(1), "b"), full=True).ok
    assert versions(db) == [(1, "b"), (2, "x"), (3, "y")]


@pytest.mark.parametrize(
    ("first", "second", "how"),
    [
        (("a", None), ("b", None), {"type0": "v"}),
        (("a", None), ("b", None), {"type1": "v"}),
        (("a", None), ("b", None), {"type3": "v"}),
        (("a", None), ("b", None), {"type4": "v"}),
        (("a", "N"), ("a", "Y"), {"deleted": "extra", "max_delete": 1.0}),
        (("a", "Y"), ("a", "N"), {"deleted": "extra"}),
        (("a", "correction"), ("b", "correction"), {"reason": "extra"}),
        (("a", 7), ("b", 7), {"cursor": "extra"}),
    ],
    ids=["type0", "type1", "type3", "type4", "delete", "undelete", "corrections", "equal cursors"],
)
@pytest.mark.thorough
def test_every_kind_of_contradiction_is_held(duck, first, second, how):
    how = {"names": "id at v extra", **how}
    changes(duck, (1, day(1), *first), (2, day(1), "x", None), **how)
    stored = duck.rows("SELECT * FROM dim")
    assert changes(duck, (1, day(1), *second), **how).held == 1
    assert duck.rows("SELECT * FROM dim") == stored


def test_old_rows_whose_overwritten_values_are_forgotten_are_no_conflict(duck):
    how = {"names": "id at v born phone", "type0": "born", "type1": "phone"}
    rows = [(1, day(1), "a", 1970, "111"), (1, day(2), "a", 1971, "222"), (1, day(3), "b", 1972, "333")]
    changes(duck, *rows, **how)
    assert counts(changes(duck, *rows, **how)) == {"unchanged": 3}


def test_a_live_tables_row_may_be_edited_without_a_new_date(duck):
    duck.run("CREATE TABLE t AS SELECT 1 AS id, DATE '2026-03-01' AS \"at\", 'a' AS v")
    dw.scd(duck.table("t"), duck.table("dim"), **DATED)
    duck.run("UPDATE t SET v = 'b'")
    assert dw.scd(duck.table("t"), duck.table("dim"), **DATED).ok
    assert versions(duck) == [(1, "b")]


def test_a_repair_mends_an_edit_by_hand_and_leaves_a_conflict_held(duck, write):
    dw.scd(write("a.csv", "id,at,v\n1,2026-03-01,a\n"), duck.table("dim"), **DATED)
    dw.scd(write("b.csv", "id,at,v\n1,2026-03-01,b\n2,2026-03-01,x\n"), duck.table("dim"), **DATED)
    duck.run("UPDATE dim SET v = 'edited' WHERE id = 2")
    checked = dw.reconcile("b.csv", duck.table("dim"), repair=True)
    assert (checked.repaired, checked.held, checked.ok) == (1, 1, False)
    assert versions(duck) == [(1, "a"), (2, "x")]


@pytest.mark.parametrize("next_file", ["b.csv", "a_later_one.csv"])
@pytest.mark.thorough
def test_a_stewards_correction_settles_a_conflict(duck, write, next_file):
    dim = duck.table("dim")
    dw.scd(write("a.csv", "id,at,v\n1,2026-03-01,a\n"), dim, **DATED)
    dw.scd(write("b.csv", "id,at,v\n1,2026-03-01,b\n"), dim, **DATED)
    write("a_later_one.csv", "id,at,v\n1,2026-03-09,z\n")
    book = openpyxl.load_workbook(dw.export_held(dim, "held.xlsx"))
    titles = [cell.value for cell in book.active[1]]
    book.active.cell(2, titles.index("v") + 1, "c")
    book.save("held.xlsx")
    assert dw.scd(next_file, dim, corrected="held.xlsx", **DATED).ok
    assert versions(duck)[0] == (1, "c")


def test_a_complete_release_replaces_one_of_its_date_and_a_partial_one_may_not_contradict_it(duck):
    def release(display, **how):
        rows = frame(("E11", display), names="code display")
        return dw.code_system(rows, duck.table("icd"), as_of="2026-01-01", **how)

    release("first")
    assert release("second").ok
    assert release("third", missing="keep").held == 1
    assert duck.rows("SELECT display FROM icd") == [("second",)]


def live_table(db, key="PRIMARY KEY"):
    db.run(
        f'CREATE TABLE t (id INT {key}, "at" TIMESTAMP, v TEXT)',
        f"INSERT INTO t VALUES (1, '{autumn(50)}', 'old'), (2, '{autumn(50)}', 'same')",
    )
    return db.table("t")


@pytest.mark.parametrize("how", [{}, {"cursor": "at"}, {"missing": "keep"}], ids=["whole", "cursor", "keep"])
@pytest.mark.thorough
def test_a_date_that_goes_backwards_needs_attention_until_the_current_version_is_right(main_db, new_db, how):
    source = new_db("duckdb")
    tables = (live_table(source), main_db.table("dim"))
    how = DATED | BERLIN | how
    dw.scd(*tables, **how)
    source.run(f"UPDATE t SET \"at\" = '{autumn(10)}'", "UPDATE t SET v = 'new' WHERE id = 1")
    dw.scd(*tables, **how)
    for result in (dw.reconcile(*tables, repair=True), dw.scd(*tables, **how), dw.reconcile(*tables)):
        assert not result.ok
        assert result.attention[0].startswith("For 1 key, 'at' has gone backwards")

    assert dw.scd(*tables, **how | {"missing": "delete"}).ok
    assert current(main_db) == [(1, "new"), (2, "same")]
    assert versions(main_db) == [(1, "old"), (1, "new"), (2, "same")]
    assert str(dw.reconcile(*tables)) == "dim: equal to its source"


@pytest.mark.parametrize("cursor", [False, "at"])
@pytest.mark.thorough
def test_changes_before_the_clocks_went_back_are_dated_in_the_hours_first_pass(main_db, new_db, cursor):
    source = new_db("duckdb")
    tables = (live_table(source), main_db.table("dim"))
    for minute, value in [(20, "a"), (50, "b"), (30, "c"), (40, "d")]:
        source.run(f"UPDATE t SET \"at\" = '{autumn(minute)}', v = '{value}' WHERE id = 1")
        dw.scd(*tables, **DATED, **BERLIN, missing="delete", cursor=cursor)
        assert dw.reconcile(*tables, repair=True).ok
        assert current(main_db)[0] == (1, value)
    assert counts(dw.scd(*tables, **DATED, **BERLIN, missing="delete", full=True)) == {"unchanged": 2}
    assert versions(main_db, "v dw_valid_from") == [
        (1, "a", autumn(20, hour=0)),
        (1, "b", autumn(50, hour=0)),
        (1, "c", autumn(30, hour=1)),
        (1, "d", autumn(40, hour=1)),
        (2, "same", autumn(50, hour=1)),
    ]
    assert main_db.run("SELECT v FROM dim WHERE id = 1 ORDER BY dw_key") == [("a",), ("b",), ("c",), ("d",)]


def test_a_table_that_is_said_to_hold_only_changes_may_bring_late_ones(duck):
    tables = (live_table(duck, key=""), duck.table("dim"))
    dw.scd(*tables, **DATED)
    duck.run("DELETE FROM t", "INSERT INTO t VALUES (1, '2025-01-01', 'late')")
    assert not dw.scd(*tables, **DATED).ok
    assert dw.scd(*tables, **DATED, missing="keep").ok
    assert versions(duck) == [(1, "late"), (1, "old"), (2, "same")]


def test_a_batch_whose_time_goes_backwards_in_the_repeated_hour_is_held(duck, write):
    def load(text):
        return dw.scd(write("p.csv", f"id,at,v\n{text}"), duck.table("dim"), **DATED, **BERLIN, types={"at": "text"})

    load("1,2025-10-26 02:50,old\n2,2025-10-26 02:50,old\n3,2025-10-26 03:10,old")
    result = load("1,2025-10-26 02:10,new\n2,2025-10-26 01:50,late\n3,2025-10-26 02:10,late")
    assert counts(result) == {"inserted": 2, "suspended": 1}
    assert "an hour that the clocks repeated" in result.first_held[0].reason
    assert counts(load("2,2025-10-26 02:10+02:00,exact")) == {"updated": 1}
    assert current(duck) == [(1, "old"), (2, "old"), (3, "old")]


def test_a_change_in_the_skipped_hour_is_held(duck):
    times = [datetime(2026, 3, 29, *time) for time in ((1, 59), (2, 0), (2, 50), (3, 0))]
    result = changes(duck, *((id, time, "a") for id, time in enumerate(times)), **BERLIN)
    assert "the clocks of Europe/Berlin skipped" in result.first_held[0].reason
    assert current(duck) == [(0, "a"), (1, "a"), (3, "a")]


def test_facts_and_snapshots_take_the_later_reading_of_a_repeated_or_skipped_time(duck):
    times = [datetime(2025, 3, 30, 2, 30), autumn(30)]
    for value, time in zip("abc", [datetime(2025, 1, 1), *times], strict=True):
        dw.scd(frame((1, value)), duck.table("dim"), key="id", as_of=time, **BERLIN)
    starts = duck.rows("SELECT dw_valid_from FROM dim WHERE v <> 'a'")
    assert starts == [(datetime(2025, 3, 30, 1, 30),), (autumn(30, hour=1),)]
    facts = frame(*((1, time) for time in times), names="id at")
    dw.fact(facts, duck.table("fact"), at="at", dimensions={"k": duck.table("dim")}, **BERLIN)
    assert duck.rows("SELECT v FROM fact JOIN dim ON dw_key = k") == [("b",), ("c",)]


@pytest.mark.thorough
def test_a_column_that_is_turned_to_text_starts_no_version(main_db, write):
    def load(number, *lines, **how):
        path = write("p.csv", "\n".join(["id,price,born,active", *lines]))
        return dw.scd(path, main_db.table("dim"), key="id", as_of=day(number), missing="keep", **how)

    rows = ["1,1.5,25/03/1970,TRUE", "2,2.25,01/02/1980,False", "3,3,02/01/1990,true"]
    load(1, *rows)
    assert versions(main_db, "born")[0] == (1, date(1970, 3, 25))
    text = {"types": dict.fromkeys(["price", "born", "active"], "text")}
    assert load(2, *rows[:2], **text).new_versions == 0
    assert load(3, *rows, **text).new_versions == 0
    assert versions(main_db, "price born active") == [(int(row[0]), *row.split(",")[1:]) for row in rows]

    assert load(4, "1,1.50,25/03/1970,TRUE", "2,unknown,01/02/1980,False", **text).new_versions == 2
    assert load(5, "1,1.5,25/03/1970,TRUE", **text).new_versions == 1


def test_dated_changes_that_are_read_again_as_text_keep_their_history(duck, write):
    write(
        "p.csv", "id,at,v,rate\n1,2026-03-01,1.5,0.5\n1,2026-03-02,1.5,0.5\n1,2026-03-03,2.25,0.5\n2,2026-03-01,1,0.25"
    )
    how = DATED | {"type3": "rate"}
    dw.scd("p.csv", duck.table("dim"), **how)
    result = dw.scd("p.csv", duck.table("dim"), **how, types={"v": "text", "rate": "text"})
    assert (result.ok, result.new_versions) == (True, 0)
    assert versions(duck, "v rate dw_previous_rate") == [
        (1, "1.5", "0.5", None),
        (1, "2.25", "0.5", None),
        (2, "1", "0.25", None),
    ]
    assert str(dw.reconcile("p.csv", duck.table("dim"))) == "dim: equal to its source"


def test_a_late_snapshots_key_that_the_next_one_lacks_does_not_stay_current_unasked(duck):
    def load(number, *ids, **how):
        return dw.scd(frame(*((id, "a") for id in ids)), duck.table("dim"), key="id", as_of=day(number), **how)

    load(20, 1)
    assert load(15, 1).ok
    with pytest.raises(dw.HaltError, match="has 1 key that the later snapshot of 2026-03-15 00:00:00 UTC lacks"):
        load(10, 1, 2)
    load(15, 1, missing="delete")
    assert load(10, 1, 2).ok
    assert (versions(duck), current(duck)) == ([(1, "a"), (2, "a")], [(1, "a")])


def test_a_calendar_never_has_two_fiscal_years(duck):
    dates = duck.table("dim_date")
    dw.date_dimension(dates, start="2026-01-01", end="2026-01-09")
    with pytest.raises(dw.ConfigError, match="has days from 2026-01-01 to 2026-01-09"):
        dw.date_dimension(dates, start="2026-01-05", end="2026-01-20", fiscal_year_start=10)
    dw.date_dimension(dates, start="2026-01-01", end="2026-01-20", fiscal_year_start=10)
    assert dw.date_dimension(dates, start="2026-01-05", end="2026-01-20", fiscal_year_start=10).ok
    assert duck.rows("SELECT DISTINCT fiscal_month FROM dim_date") == [(4,)]
