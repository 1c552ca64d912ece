"""Dimensions: what each kind of change does to history."""

import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from importlib import import_module

import pyarrow as pa
import pytest

import dwtools as dw
from tests.support.databases import in_order, rows_of
from tests.support.helpers import counts, frame

OPEN = datetime(9999, 12, 31)
DATED = {"key": "id", "effective": "at"}


@pytest.fixture
def db(main_db):
    return main_db


def day(number, hour=0):
    return datetime(2026, 3, number, hour)


def read(db, columns, table="dim"):
    return in_order(rows_of(db.table(table).to_arrow().select(columns.split())))


def history(db, columns="id v", table="dim"):
    """Each version's columns, then the days of March on which it starts and ends."""
    rows = read(db, f"{columns.split()[0]} dw_valid_from dw_valid_to {columns}", table)
    return [(*row[3:], row[1].day, None if row[2] == OPEN else row[2].day) for row in rows]


def snapshot(db, number, *rows, names="id v", **how):
    how = {"key": "id", "missing": "delete", "as_of": day(number)} | how
    return dw.scd(frame(*rows, names=names), db.table("dim"), **how)


def changes(db, *rows, names="id at v", **how):
    dated = [(id, day(at) if isinstance(at, int) else at, *rest) for id, at, *rest in rows]
    return dw.scd(frame(*dated, names=names), db.table("dim"), **DATED | how)


def test_a_change_a_return_a_delete_and_a_comeback_each_make_their_version(db):
    assert counts(snapshot(db, 1, (5, "gold"), (6, "x"), (7, None))) == {"inserted": 3}
    assert counts(snapshot(db, 2, (5, "silver"), (7, ""))) == {"updated": 2, "deleted": 1}
    last = snapshot(db, 3, (5, "gold"), (6, "x"), (7, "NULL"))
    assert (counts(last), last.new_versions, last.rows, last.version) == ({"updated": 2, "inserted": 1}, 3, 8, 1)
    assert history(db) == [
        *[(5, "gold", 1, 2), (5, "silver", 2, 3), (5, "gold", 3, None)],
        *[(6, "x", 1, 2), (6, "x", 3, None)],
        *[(7, None, 1, 2), (7, "", 2, 3), (7, "NULL", 3, None)],
    ]
    assert read(db, "dw_key") == [(n,) for n in range(1, 9)]
    assert db.rows("SELECT id, v FROM dim WHERE dw_is_current") == [(5, "gold"), (6, "x"), (7, "NULL")]
    stored = db.rows("SELECT * FROM dim")
    assert counts(snapshot(db, 3, (7, "NULL"), (6, "x"), (5, "gold"))) == {"unchanged": 3}
    assert db.rows("SELECT * FROM dim") == stored
    for instant, rows in {
        "2026-02-28": [],
        day(2) - timedelta(microseconds=1): [(5, "gold"), (6, "x"), (7, None)],
        date(2026, 3, 2): [(5, "silver"), (7, "")],
        "2026-03-03 00:30+01:00": [(5, "silver"), (7, "")],
    }.items():
        valid = dw.as_of(db.table("dim"), instant)
        assert (in_order(rows_of(valid.to_arrow().select(["id", "v"]))), valid.count()) == (rows, len(rows))


def test_late_changes_are_spliced_in_and_keys_stay_with_their_versions(db):
    changes(db, (5, 1, "A"), (6, 1, "A"))
    assert counts(changes(db, (5, 20, "A"), (6, 20, "C"))) == {"unchanged": 1, "updated": 1}
    late = changes(db, (5, 10, "B"), (6, 10, "B"))
    assert (counts(late), late.new_versions, late.restated, late.version) == ({"updated": 2}, 3, True, 2)
    assert history(db) == [
        *[(5, "A", 1, 10), (5, "B", 10, 20), (5, "A", 20, None)],
        *[(6, "A", 1, 10), (6, "B", 10, 20), (6, "C", 20, None)],
    ]
    changes(db, (6, 15, "C"), (5, 10, "A"), full=True)  # one version starts earlier, and three merge
    changes(db, (5, 25, "D"))
    assert read(db, "id v dw_key") == [(5, "A", 1), (5, "D", 7), (6, "A", 2), (6, "B", 5), (6, "C", 3)]


def test_a_late_snapshot_is_closed_by_the_next_one_and_repeats_take_no_room(duck):
    for number in (1, 20, 21, 22):
        snapshot(duck, number, (1, "A"), (2, "A"))
    snapshot(duck, 10, (1, "B"), (3, "new"))
    assert history(duck) == [
        *[(1, "A", 1, 10), (1, "B", 10, 20), (1, "A", 20, None)],
        *[(2, "A", 1, 10), (2, "A", 20, None), (3, "new", 10, 20)],
    ]
    assert "dw_observed_dim" not in duck.dw.tables()


def test_every_type_at_once(db):
    names = "id born phone region tier weight smoker"
    how = {"type0": "born", "type1": "PHONE", "type3": "region", "type6": "tier", "type5": True, "type7": True}
    how |= {"type4": {"weight": [60, 80.5], "smoker": None}, "names": names}
    snapshot(db, 1, (1, 1970, "555", "north", "gold", 59, True), (2, 1980, "9", "west", "tin", 55, True), **how)
    second = snapshot(
        db, 2, (1, 1971, "555", "north", "silver", 58, True), (2, 1980, "9", "west", "tin", 60, True), **how
    )
    third = snapshot(
        db, 3, (1, 1971, "222", "south", "silver", 81, False), (2, 1980, "9", "west", "tin", 61, True), **how
    )
    assert (counts(second), counts(third), third.version) == ({"updated": 2}, {"updated": 1, "unchanged": 1}, 3)
    assert history(db, "id born phone region dw_previous_region tier dw_current_tier dw_durable_key dw_mini_key") == [
        (1, 1970, "222", "south", "north", "gold", "silver", 1, 3, 1, 2),
        (1, 1970, "222", "south", "north", "silver", "silver", 1, 3, 2, None),
        (2, 1980, "9", "west", None, "tin", "tin", 2, 2, 1, None),
    ]
    assert read(db, "dw_key weight smoker", "dim_mini") == [
        (1, "< 60", True),
        (2, "60 to < 80.5", True),
        (3, ">= 80.5", False),
    ]
    assert history(db, "id dw_mini_key", "dim_mini_history") == [
        (1, 1, 1, 3),
        (1, 3, 3, None),
        (2, 1, 1, 2),
        (2, 2, 2, None),
    ]
    assert "weight" not in db.table("dim").to_arrow().column_names
    assert "555" not in str(db.rows("SELECT dw_differs FROM dw_observed_dim"))  # what type 1 overwrites is gone

    # The view follows new and wider columns.
    how["names"] += " note"
    snapshot(db, 4, (1, Decimal("1971.5"), "222", "south", "silver", 81, False, "n"), **how)
    assert db.rows("SELECT id, born, tier, note FROM dim_current") in (
        [(1, 1970, "silver", "n")],
        [(1, "1970.0", "silver", "n")],
    )


def test_a_correction_rewrites_its_version(duck):
    how = {"names": "id at v why", "reason": "why", "corrections": ["fix"]}
    changes(duck, (1, 1, "Jon", "new"), (1, 10, "Jo", None), **how)
    fixed = changes(duck, (1, 5, "John", " FIX"), **how)
    assert (counts(fixed), fixed.new_versions, fixed.version) == ({"updated": 1}, 0, 2)
    assert history(duck) == [(1, "John", 1, 10), (1, "Jo", 10, None)]
    changes(duck, (1, 10, "John", "fix"), **how)
    assert history(duck) == [(1, "John", 1, None)]


def test_a_new_column_fills_its_version_and_a_vanished_one_keeps_its_values(db):
    snapshot(db, 1, (1, "a"), (2, "a"))
    snapshot(db, 2, (1, "b"), (2, "a"))
    added = snapshot(db, 3, (1, "b", 10, None), (2, "a", 20, None), names="id v w empty")
    assert (added.new_versions, [c.column for c in added.schema_changes]) == (0, ["w", "empty"])
    snapshot(db, 4, (1, 11), (2, 20), names="id w")
    assert history(db, "id v w") == [
        (1, "a", None, 1, 2),
        (1, "b", 10, 2, 4),
        (1, "b", 11, 4, None),
        (2, "a", 20, 1, None),
    ]


def test_cursor_date_and_flag_make_no_version_and_the_cursor_settles_ties_in_any_order(db):
    how = {"names": "id at v n gone", "cursor": "n", "deleted": "gone"}
    rows = [(1, 1, "a", 1, "N"), (1, 2, "a", 2, None), (1, 3, "b", 3, "n"), (1, 3, "c", 4, "N"), (1, 5, None, 5, "Y")]
    assert counts(changes(db, *rows[3:], **how)) == {"inserted": 1, "deleted": 1}
    changes(db, *rows[:3], (1, 5, "d", 4, "N"), **how)
    assert history(db, "id v n") == [(1, "a", 1, 1, 3), (1, "c", 4, 3, 5)]


def test_a_postdated_change_waits_its_turn(db, monkeypatch):
    soon = datetime.now(UTC).replace(tzinfo=None) + timedelta(days=30)
    how = {"names": "id at v phone", "type1": "phone"}
    changes(db, (1, 1, "old", "111"), (2, 1, "old", "111"), **how)
    result = changes(db, (1, soon, "new", "222"), (2, soon, "old", "222"), **how)
    assert "waiting: 2 changes" in result.notes[0]
    assert dw.as_of(db.table("dim"), datetime.now(UTC)).to_arrow()["v"].to_pylist() == ["old", "old"]
    assert read(db, "id v phone dw_is_current") == [
        (1, "new", "111", False),
        (1, "old", "111", True),
        (2, "old", "111", True),
    ]
    monkeypatch.setattr(import_module("dwtools.loading.attempt"), "now", lambda: soon + timedelta(hours=1))
    changes(db, (3, 1, "other", "3"), **how)
    assert read(db, "id v phone dw_is_current")[:3] == [
        (1, "new", "222", True),
        (1, "old", "222", False),
        (2, "old", "222", True),
    ]


def test_times_are_in_utc_and_the_open_end_can_be_chosen(duck, write):
    how = {"time_zone": "Asia/Tokyo", "open_end": "2999-01-01", "missing": "delete", "max_delete": 1.0, **DATED}
    rows = write("rows.csv", "id,at\n1,2026-03-01 18:00\n2,2026-03-01T18:00+02:00\n")
    for _ in range(2):
        dw.scd(rows, duck.table("dim"), as_of="2026-03-01 18:30", **how)
    dw.scd(write("rows.csv", "id,at\n2,2026-03-01T18:00+02:00\n"), duck.table("dim"), as_of="2026-03-01T10:00Z", **how)
    assert read(duck, "id dw_valid_from dw_valid_to") == [
        (1, day(1, 9), day(1, 10)),
        (2, day(1, 16), datetime(2999, 1, 1)),
    ]


def test_by_default_a_snapshot_is_of_now_and_versions_meet_exactly(duck):
    duck.run("CREATE TABLE t (a INT, b TEXT, v TEXT)", "INSERT INTO t VALUES (7, '42', 'x'), (7, NULL, 'x')")
    dw.scd(duck.table("t"), duck.table("dim"), key=["a", "b"])
    duck.run("UPDATE t SET v = 'y' WHERE b IS NULL", "INSERT INTO t VALUES (74, '2', 'x')")
    started = datetime.now(UTC).replace(tzinfo=None)
    threads = [
        threading.Thread(target=dw.scd, args=(duck.table("t"), duck.table("dim")), kwargs={"key": ["a", "b"]})
        for _ in "12"
    ]
    for step in ("start", "join"):
        [getattr(thread, step)() for thread in threads]
    (old, new), others = (
        duck.rows(f"SELECT dw_valid_from, dw_valid_to FROM dim WHERE b IS {test}") for test in ("NULL", "NOT NULL")
    )
    assert started <= old[1] == new[0] <= datetime.now(UTC).replace(tzinfo=None)
    assert [end for _, end in (new, *others)] == [OPEN] * 3


def test_absent_keys_are_closed_only_by_leave(duck):
    rows = [(id, "a") for id in range(30)]
    snapshot(duck, 10, *rows, missing=None)
    with pytest.raises(dw.HaltError, match=r'lacks 1 of its 30 rows.*missing="delete"'):
        snapshot(duck, 11, *rows[1:], missing=None)
    with pytest.raises(dw.HaltError, match="would delete 16 of its 30"):
        snapshot(duck, 11, *rows[16:])
    with pytest.raises(dw.HaltError, match="would delete 16 of its 30"):
        changes(duck, *[(id, 11, "a", True) for id in range(16)], names="id at v gone", deleted="gone")
    with pytest.raises(dw.HaltError, match="has no rows"):  # though it comes before all that is stored
        dw.scd(frame(*rows).slice(0, 0), duck.table("dim"), key="id", as_of=day(1), missing="delete")
    assert counts(snapshot(duck, 11, *rows[16:], missing="keep")) == {"unchanged": 14}
    assert counts(snapshot(duck, 12, *rows[16:], max_delete=1.0, dry_run=True)) == {"unchanged": 14, "deleted": 16}
    assert history(duck) == [(*row, 10, None) for row in rows]


def test_a_held_row_is_no_delete_and_no_observation(duck, write):
    def load(number, text):
        return dw.scd(write("p.csv", f"id,v\n{text}"), duck.table("dim"), key="id", as_of=day(number), missing="delete")

    load(1, "1,10\n2,20\n3,30")
    assert counts(load(20, "1,oops\n2,20\n2,21\n3,30")) == {"suspended": 3, "unchanged": 1}
    assert load(10, "1,11\n2,20\n3,31").held == 3  # a late snapshot says nothing of those
    assert history(duck)[:3] == [(1, 10, 1, 10), (1, 11, 10, None), (2, 20, 1, None)]
    assert load(20, "1,12\n2,20\n3,30").ok
    assert history(duck)[:3] == [(1, 10, 1, 10), (1, 11, 10, 20), (1, 12, 20, None)]


def test_a_held_change_keeps_its_date_and_is_not_superseded_by_a_later_one(duck, write):
    dw.scd(write("a.csv", "id,at,v\n1,2026-03-01,10"), duck.table("dim"), **DATED)
    held = dw.scd(write("b.csv", "id,at,v\n1,2026-03-05,many\n1,,12\n1,9999-12-31,13"), duck.table("dim"), **DATED)
    assert [row.reason[:32] for row in held.first_held[1:]] == [
        "Column 'at' gives no date for th",
        "Column 'at' is not before the di",
    ]
    assert dw.scd(write("c.csv", "id,at,v\n1,2026-03-09,30"), duck.table("dim"), **DATED).held == 3
    assert dw.scd("c.csv", duck.table("dim"), **DATED, types={"v": "text"}).held == 2
    assert history(duck) == [(1, "10", 1, 5), (1, "many", 5, 9), (1, "30", 9, None)]


@pytest.mark.parametrize("how", [{}, {"effective": "at", "missing": "delete"}], ids=["snapshots", "dated"])
@pytest.mark.thorough
def test_a_cursor_brings_changes_and_a_repair_what_it_missed(db, new_db, how):
    source = new_db("sqlite")
    source.run("CREATE TABLE t (id INT PRIMARY KEY, v TEXT, phone TEXT, at TIMESTAMP)")
    source.run(*(f"INSERT INTO t VALUES ({id}, 'a', '1', '{day(id)}')" for id in range(1, 6)))
    tables, how = (source.table("t"), db.table("dim")), {"cursor": "at", "type1": "phone", **how}
    dw.scd(*tables, **how)
    source.run(f"UPDATE t SET v = 'b', at = '{day(9)}' WHERE id = 1", "UPDATE t SET v = 'quiet' WHERE id = 2")
    source.run("UPDATE t SET phone = '2' WHERE id = 3", "DELETE FROM t WHERE id = 4")
    loaded = dw.scd(*tables, **how)
    assert (loaded.mode, counts(loaded)) == ("incremental", {"updated": 1, "unchanged": 1})
    found = dw.reconcile(*tables).found
    assert (found.changed, found.removed, found.added) == (2, 1, 0)
    assert dw.reconcile(*tables, repair=True).repaired == 3
    source.run(f"INSERT INTO t VALUES (4, 'a', '1', '{day(4)}')")
    db.run("DELETE FROM dim WHERE id = 5", "INSERT INTO dim (id, v) VALUES (99, 'by hand')")
    db.run("UPDATE dim SET v = 'edited' WHERE id = 3", "UPDATE dim SET dw_is_current = true WHERE id = 1")
    assert dw.reconcile(*tables, repair=True).ok
    assert db.rows("SELECT id, v, phone FROM dim WHERE dw_is_current") == source.rows("SELECT id, v, phone FROM t")
    assert db.value("SELECT count(*) FROM dim WHERE id IN (1, 4)") == 4
    assert str(dw.reconcile(*tables)) == "dim: equal to its source"


def test_a_file_with_an_older_cursor_value_makes_no_version(duck):
    how = {"key": "id", "cursor": "n"}
    dw.scd(frame((1, "new", 5), names="id v n"), duck.table("dim"), **how)
    dw.scd(frame((1, "old", 3), (2, "late", 1), names="id v n"), duck.table("dim"), **how)
    assert read(duck, "id v") == [(1, "new"), (2, "late")]


def test_a_plain_table_becomes_a_dimension_only_by_adoption(db):
    dw.load(frame((1, "a", "kept"), (2, "b", "kept"), names="id v own"), db.table("dim"), key="id")
    with pytest.raises(dw.ConfigError, match=r"loaded by dw\.load, not by dw\.scd"):
        snapshot(db, 5, (1, "a"), (2, "c"))
    assert counts(snapshot(db, 5, (1, "a"), (2, "c"), adopt=True)) == {"unchanged": 1, "updated": 1}
    dawn = datetime(1900, 1, 1)
    assert read(db, "id v own dw_valid_from") == [
        (1, "a", "kept", dawn),
        (2, "b", "kept", dawn),
        (2, "c", "kept", day(5)),
    ]


@pytest.mark.thorough
def test_another_type_restates_history_only_by_leave_and_a_dropped_table_starts_afresh(duck):
    for number, value in enumerate("aab", 1):
        changes(duck, (1, number, value))
    with pytest.raises(dw.ConfigError, match="has v as type2, not as type1"):
        changes(duck, (2, 1, "x"), type1="v")
    assert changes(duck, (2, 1, "x"), type1="v", adopt=True).restated
    assert history(duck) == [(1, "b", 1, None), (2, "x", 1, None)]
    duck.run("DROP TABLE dim")
    changes(duck, (1, 1, "p"))
    changes(duck, (1, 2, "q"))
    assert history(duck, "id v dw_key") == [(1, "p", 4, 1, 2), (1, "q", 5, 2, None)]


def test_values_that_only_the_memory_holds_come_back_exactly(db):
    values = {
        'it\'s "odd" %s:': ["", 'q"\\é😀'],
        "n": [Decimal("123456789012345678.0001"), None],
        "f": pa.array([0.1, 1e-30], pa.float32()),
        "b": [b"\x00\xff", b""],
        "t": [datetime(1, 1, 1, 0, 0, 0, 1), datetime(9999, 12, 31)],
    }
    rows = pa.table({"id": [1, 1], "at": [day(1), day(20)], "why": ["", "correction"], **values})
    dw.scd(rows, db.table("dim"), reason="why", **DATED)
    dw.scd(
        rows.slice(1).set_column(1, "at", [[day(10)]]).set_column(2, "why", [[""]]),
        db.table("dim"),
        reason="why",
        **DATED,
    )
    stored = db.table("dim").to_arrow().sort_by("dw_valid_from")
    assert rows_of(stored.select(list(values))) == rows_of(pa.table(values))


def test_a_failure_while_writing_leaves_history_as_it_was(db, monkeypatch):
    changes(db, (1, 1, "a"), (1, 20, "a"))
    with monkeypatch.context() as patch:
        patch.setattr(import_module("dwtools.loading.steps.commit"), "end_load", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            changes(db, (1, 10, "lost"))
    assert history(db) == [(1, "a", 1, None)]
    assert changes(db, (1, 10, "b")).version == 2
    assert history(db) == [(1, "a", 1, 10), (1, "b", 10, 20), (1, "a", 20, None)]


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"type1": "colr"}, "no column 'colr', which type1= names. Did you mean 'colour'"),
        ({"type1": "colour", "type3": "Colour"}, "given two types"),
        ({"type0": "id"}, "part of the key"),
        ({"type4": {"colour": [1, 2]}}, "can band only numbers"),
        ({"type4": {"n": [2, 1]}}, "should rise"),
        ({"type5": True}, "needs type4"),
        ({"type7": True}, "needs the name dim_current"),
        ({"effective": "n"}, "not dates"),
        ({"as_of": "01/02/2026"}, "should be a date or a time"),
        ({"as_of": "2026-01-01", "effective": "n"}, "dates the rows"),
        ({"time_zone": "Mars/Olympus"}, "time zone's name"),
        ({"open_end": "2020-01-01"}, "later than today"),
        ({"key": None}, "Name key="),
        ({"typ1": "colour"}, "Did you mean 'type1'"),
    ],
)
def test_wrong_options_are_refused_before_any_write(duck, how, message):
    duck.run("CREATE TABLE dim_current (mine INT)")
    with pytest.raises(dw.ConfigError, match=message):
        dw.scd(frame((1, "red", 3), names="id colour n"), duck.table("dim"), **{"key": "id"} | how)
    assert "dim" not in duck.dw.tables()


def test_a_timeline_shows_what_changed_and_when(db, tmp_path):
    snapshot(db, 1, ("a", "<b>", "same"), ("A", "x", "x"), names="id v w")
    snapshot(db, 2, ("A", "x", "x"), names="id v w")
    snapshot(db, 3, ("a", "secret", "same"), ("A", "x", "x"), names="id v w")
    line = dw.timeline(db.table("dim"), "a")
    assert repr(line) == "<dim, id = a: 2 versions>"
    assert [(p.start, p.end, p.key is None, p.changed) for p in line.periods] == [
        (day(1), day(2), False, ()),
        (day(2), day(3), True, ()),
        (day(3), None, False, ("v",)),
    ]
    assert "&lt;b&gt;" in line._repr_html_()
    assert "secret" not in line.to_html(tmp_path / "page.html", values=False).read_text()
    with pytest.raises(dw.DataError, match="no version with that key"):
        dw.timeline(db.table("dim"), {"ID": "b"})
    with pytest.raises(dw.ConfigError, match="has no history"):
        dw.as_of(db.table("dw_loads"), "2026-01-01")


def test_a_big_snapshot_is_compared_in_slices_that_miss_no_key(duck, monkeypatch):
    monkeypatch.setattr("dwtools.tables.slicing._ROWS", 10)
    snapshot(duck, 1, (None, "a"), *((id, "a") for id in range(-3, 30)))
    result = snapshot(duck, 2, (None, "b"), *((id, "b") for id in range(25)))
    assert counts(result) == {"updated": 26, "deleted": 8}


def test_old_changes_that_are_read_again_count_as_unchanged(duck):
    how, rows = (
        {"names": "id at v phone size", "type1": "phone", "type4": "size", "cursor": "at"},
        [(1, 1, "a", "1", 1), (1, 2, "a", "2", 1)],
    )
    changes(duck, *rows, **how)
    assert counts(changes(duck, *rows, (1, 3, "b", "2", 1), full=True, **how)) == {"updated": 1, "unchanged": 2}


@pytest.mark.thorough
def test_a_row_held_from_a_snapshot_keeps_that_snapshots_date(duck, write):
    def load(text, **how):
        return dw.scd(write("p.csv", f"id,v\n{text}"), duck.table("dim"), key="id", missing="keep", **how)

    load("1,9\n2,9", as_of=day(9))
    load("1,5a", as_of=day(5))
    load("2,today")
    assert load("2,3", as_of=day(3)).held == 2  # which is before both
    assert load("3,20", as_of=day(20), types={"v": "text"}).ok
    assert history(duck)[:2] == [(1, "5a", 5, 9), (1, "9", 9, None)]
    assert duck.rows("SELECT v, dw_valid_from > '2026-04-01' FROM dim WHERE id = 2 AND dw_is_current") == [
        ("today", True)
    ]


def test_nothing_turns_a_dimension_into_a_plain_table(duck):
    duck.run("CREATE TABLE t AS SELECT 1 AS id, 'c' AS v")
    changes(duck, (1, 1, "a"))
    snapshot(duck, 2, (1, "b"))
    with pytest.raises(dw.ConfigError, match="would destroy"):
        dw.load(duck.table("t"), duck.table("dim"), key="id", adopt=True)
    assert dw.reconcile(duck.table("t"), duck.table("dim"), repair=True, adopt=True).repaired == 1
    assert read(duck, "v dw_is_current") == [("a", False), ("b", False), ("c", True)]


def test_a_whole_source_of_dated_rows_withdraws_postdated_ones_and_cannot_come_late(duck):
    rows = [(1, 1, "a"), (2, 1, "a")]
    changes(duck, *rows, (2, datetime(2999, 1, 1), "planned"), missing="delete")
    assert changes(duck, *rows, missing="delete").restated
    assert history(duck) == [(1, "a", 1, None), (2, "a", 1, None)]
    with pytest.raises(dw.ConfigError, match="has seen a later whole source"):
        changes(duck, *rows[:1], missing="delete", as_of=day(5))
    with pytest.raises(dw.ConfigError, match="dated by at in UTC"):
        changes(duck, *rows, time_zone="Asia/Tokyo")


@pytest.mark.parametrize("key", ["dw_key", "99"])
@pytest.mark.thorough
def test_a_repair_removes_a_copy_of_a_version(db, key):
    snapshot(db, 1, (1, "a"), (2, "a"))
    columns = "id, v, dw_valid_from, dw_valid_to, dw_is_current"
    db.run(f"INSERT INTO dim (dw_key, {columns}) SELECT {key}, {columns} FROM dim WHERE id = 1")
    source = frame((1, "a"), (2, "a"))
    assert not dw.reconcile(source, db.table("dim")).ok
    assert dw.reconcile(source, db.table("dim"), repair=True).repaired == 1
    assert history(db) == [(1, "a", 1, None), (2, "a", 1, None)]


def test_awkward_names_and_a_held_changes_date_stays_private(db):
    name, how = "d" * 60, {"key": "id", "effective": "at"}
    for rows in ([(1, day(1), 7), (1, day(9), 7)], [(1, day(5), 8)]):
        dw.scd(frame(*rows, names="id at rowid"), db.table(name), **how)
    assert history(db, "id rowid", name) == [(1, 7, 1, 5), (1, 8, 5, 9), (1, 7, 9, None)]
    held = dw.scd(frame((1, day(17), "x"), names="id at rowid"), db.table(name), **how)
    assert "2026-03-17" not in str(held.to_dict()) + held._repr_html_()


@pytest.mark.thorough
def test_an_empty_type_4_column_takes_its_type_later_and_leftovers_are_emptied(duck, write):
    how = {"key": "id", "type4": "kg", "missing": "delete"}
    for number, text in enumerate(["1,a,", "1,b,5", "1,b,5\n2,a,5.5"], 1):
        dw.scd(write("p.csv", f"id,v,kg\n{text}"), duck.table("dim"), as_of=day(number), type3="v", **how)
    assert read(duck, "kg", "dim_mini") == [(None,), (5,), (Decimal("5.5"),)]
    dw.scd("p.csv", duck.table("dim"), adopt=True, **how)
    assert read(duck, "id v dw_previous_v") == [(1, "a", None), (1, "b", None), (2, "a", None)]


@pytest.mark.thorough
@pytest.mark.parametrize("lasting", ["1", "bad"])
def test_copies_of_a_key_that_disagree_never_load_one_by_one(duck, lasting):
    how = {"key": "id", "types": {"v": "integer"}, "missing": "delete"}
    for n, values in enumerate([["0"], [lasting, "2"], [lasting, "3"], [lasting, "3"], [lasting, "3"]], 1):
        result = dw.scd(frame(*((1, v) for v in values)), duck.table("dim"), as_of=f"2026-03-0{n}", **how)
    assert (duck.read("dim"), result.held) == ([(1, 0)], 8)  # both copies, for each date


def test_a_dimension_may_start_from_an_empty_table(duck):
    duck.run("CREATE TABLE s (id INT PRIMARY KEY, v TEXT)")
    assert [dw.scd(duck.table("s"), duck.table("dim")).ok for _ in range(2)] == [True, True]
    duck.run("INSERT INTO s VALUES (1, 'a')")
    assert (dw.scd(duck.table("s"), duck.table("dim")).new_versions, duck.read("dim")) == (1, [(1, "a")])
