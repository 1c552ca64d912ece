"""Flags and feeds, through to the tables that they load."""

import json
import re
from datetime import date, datetime, timedelta

import pyarrow.parquet
import pytest
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from dwtools.capture.log import LogFeed, slots
from dwtools.cli import commands
from dwtools.loading import pipeline
from tests.capture.test_debezium import MARK, NOON, event
from tests.capture.test_log import LONG, pg  # noqa: F401
from tests.support.databases import in_order, rows_of
from tests.support.helpers import UNSHRUNK, counts, frame

EVENTS = {"key": "id", "capture": "debezium", "max_delete": 1.0}


def read(db, table, columns):
    return in_order(rows_of(db.table(table).to_arrow().select(columns.split())))


def test_a_flag_deletes_its_row_in_any_scope(db):
    how = {"key": "id", "cursor": "n", "deleted": "gone"}
    names = "id n gone"
    first = frame((1, 1, "N"), (2, 5, "no"), (3, 1, None), (4, 1, "Y"), names=names)
    assert counts(dw.load(first, db.table("t"), **how)) == {"inserted": 3, "unchanged": 1}
    result = dw.load(frame((1, 6, "D"), (2, 2, "true"), (3, 7, "perhaps"), names=names), db.table("t"), **how)
    assert (counts(result), result.read, result.rows) == ({"deleted": 1, "suspended": 1}, 2, 2)
    assert "neither yes nor no" in result.first_held[0].reason
    assert read(db, "t", "id") == [(2,), (3,)]  # the delete of 2 is older than its row
    with pytest.raises(dw.HaltError, match="would delete 2 of its 2"):
        dw.load(frame((2, 8, "1"), (3, 8, "1"), names=names), db.table("t"), **how)


def test_a_date_of_deletion_is_a_flag_and_a_verification_honours_it(duck):
    duck.run("CREATE TABLE s AS FROM (VALUES (1, NULL::DATE), (2, NULL)) v(id, left_on)")
    dw.load(duck.table("s"), duck.table("t"), key="id", deleted="left_on")
    duck.run(f"UPDATE s SET left_on = '{date(2026, 1, 1)}' WHERE id = 2")
    check = dw.reconcile(duck.table("s"), duck.table("t"), repair=True)
    assert (check.found.removed, check.repaired, duck.read("t")) == (1, 1, [(1, None)])


STEP = st.tuples(
    st.sampled_from("uuuuuddt"), st.integers(1, 3), st.sampled_from(["a", "b", None]), st.sampled_from("xy")
)


def play(steps):
    """What happens to a table, as events, and its rows after each."""
    rows, events, states = {}, [], []
    for lsn, (action, id, v, long) in enumerate(steps, 10):
        row = {"id": id, "v": v, "long": long}
        place = {"lsn": lsn, "ts_ms": NOON + lsn * 1000}
        if action == "t":
            rows = {}
            events.append(event("t", **place))
        elif id not in rows:
            rows = rows | {id: row}
            events.append(event("c", row, **place))
        elif action == "d":
            rows = {other: rows[other] for other in rows if other != id}
            events.append(event("d", None, {"id": id}, **place))
        else:
            events.append(event("u", row | {"long": MARK} if row["long"] == rows[id]["long"] else row, **place))
            rows = rows | {id: row}
        states.append(
            (datetime(2026, 1, 1, 12) + timedelta(seconds=lsn), in_order(tuple(r.values()) for r in rows.values()))
        )
    return events, states


def every_event_backwards():
    """Inserts, updates with and without the long value, a delete and a truncation, the last first, and one twice."""
    steps = ["u1ax", "u2ax", "u1bx", "u1by", "d2ax", "t1ax", "u1ax", "u3by"]
    events, states = play([(action, int(id), v, long) for action, id, v, long in steps])
    return [events[6:], events[4:6], events[2:4], events[:3]], states


def an_update_before_its_row_came_back():
    """The update lacks the long value, and comes with the insert of the row that was deleted since."""
    steps = [("u", 1, "a", "y"), ("d", 1, "a", "y"), ("u", 1, "b", "x"), ("u", 1, "a", "x")]
    (insert, delete, again, update), states = play(steps)
    return [[insert, delete], [insert, update], [again]], states


@st.composite
def stories(draw):
    """Events in batches, in any order and some twice, and the table's rows after each event."""
    events, states = play(draw(st.lists(STEP, min_size=8, max_size=16)))
    delivered = draw(st.permutations(events + draw(st.lists(st.sampled_from(events), max_size=4))))
    cuts = sorted(draw(st.lists(st.integers(1, len(delivered)), min_size=3, max_size=3)))
    return [delivered[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], states


tables = iter(f"t{n}" for n in range(10**6))


@UNSHRUNK
@given(stories().filter(lambda story: any(rows for _, rows in story[1])))
@example(every_event_backwards())
@example(an_update_before_its_row_came_back())
@pytest.mark.thorough
def test_redelivered_and_reordered_events_do_no_harm(main_db, story):
    db = main_db
    (batches, states), table, dimension = story, next(tables), next(tables)
    for batch in batches:
        results = [
            load(iter(batch), db.table(name), **EVENTS) for load, name in ((dw.load, table), (dw.scd, dimension))
        ]
        # An update that lacks the long value waits for its row, and never leaves a NULL.
        assert all("builds on an earlier row" in row.reason for result in results for row in result.first_held)
        for name, result in zip((table, dimension), results, strict=True):
            assert not result.rows or (None,) not in read(db, name, "long")
    assert all(result.ok for result in results)
    assert read(db, table, "id v long") == states[-1][1]
    versions = read(db, dimension, "id v long dw_valid_from dw_valid_to")
    for time, rows in states:
        assert [version[:3] for version in versions if version[3] <= time < version[4]] == rows


@pytest.mark.parametrize("load", [dw.load, dw.scd])
def test_a_row_that_comes_back_in_the_instant_of_its_delete_founds_an_update(duck, load):
    def change(action, lsn, second, **row):
        after, before = (None, {"id": 1}) if action == "d" else ({"id": 1, **row}, None)
        return event(action, after, before, lsn=lsn, ts_ms=NOON + second * 1000)

    load([change("c", 1, 0, v="a", long="x"), change("d", 2, 1)], duck.table("t"), **EVENTS)
    assert load([change("c", 3, 1, v="b", long="y"), change("u", 4, 2, v="c", long=MARK)], duck.table("t"), **EVENTS).ok
    assert ("c", "y") in read(duck, "t", "v long")


def test_positions_outrank_a_clock_that_steps_back(duck):
    first, second = event("c", {"id": 1, "v": "a"}, lsn=1), event("u", {"id": 1, "v": "b"}, lsn=2, ts_ms=NOON - 5)
    for one in (second, first):
        dw.scd([one], duck.table("dim"), **EVENTS)
    assert duck.rows("SELECT v FROM dim WHERE dw_is_current") == [("b",)]


@pytest.mark.parametrize("load", [dw.load, dw.scd])
@pytest.mark.thorough
def test_a_bad_event_is_held_and_never_overwrites_a_later_one(duck, load):
    load([event("c", {"id": 1, "v": 1}), event("c", {"id": 2, "v": 1})], duck.table("t"), **EVENTS)
    bad = [event("u", {"id": id, "v": "many"}, lsn=2, ts_ms=NOON + 1) for id in (1, 2)]
    assert counts(load(bad, duck.table("t"), **EVENTS)) == {"suspended": 2}
    load([event("u", {"id": 1, "v": 3}, lsn=3, ts_ms=NOON + 2)], duck.table("t"), **EVENTS)
    assert load([], duck.table("t"), **EVENTS).held
    assert load([event("c", {"id": 3, "v": 1})], duck.table("t"), types={"v": "text"}, **EVENTS).ok
    where = "WHERE dw_is_current" * (load is dw.scd)
    assert duck.rows(f"SELECT id, v FROM t {where}") == [(1, "3"), (2, "many"), (3, "1")]


@pytest.mark.thorough
def test_the_log_feeds_a_table_and_a_dimension_and_moves_only_with_the_commit(pg, duck, monkeypatch):  # noqa: F811
    def load(**how):
        source = pg.table("t")
        results = [run(source, duck.table(run.__name__), capture="log", **how) for run in (dw.load, dw.scd)]
        rows = pg.rows("SELECT * FROM t")
        assert duck.read("load") == duck.rows("SELECT id, v, long FROM scd WHERE dw_is_current") == rows
        return results

    pg.run("CREATE TABLE t (id int PRIMARY KEY, v text, long text)")
    pg.run(f"INSERT INTO t SELECT n, 'a', n || {LONG} FROM generate_series(1, 3) n")
    assert [result.mode for result in load()] == ["full", "full"]

    pg.run("UPDATE t SET v = 'b' WHERE id = 1", "UPDATE t SET v = 'c' WHERE id = 1", "DELETE FROM t WHERE id = 2")
    pg.run(
        "UPDATE t SET id = 4 WHERE id = 3",
        "UPDATE t SET id = 5 WHERE id = 4",
        "UPDATE t SET long = 'short' WHERE id = 5",
    )
    dw.load(pg.table("t"), duck.table("load"), capture="log", dry_run=True)
    with monkeypatch.context() as patch:
        patch.setattr(LogFeed, "confirm", lambda *_: None)  # as if killed just after the commit
        table, _ = load()
    assert (table.mode, counts(table)) == (
        "incremental",
        {"inserted": 1, "updated": 1, "deleted": 2, "superseded": 3, "unchanged": 1},
    )
    assert duck.rows("SELECT id, v, left(long, 1) FROM scd") == [
        *[(1, "a", "1"), (1, "b", "1"), (1, "c", "1"), (2, "a", "2")],
        *[(3, "a", "3"), (4, "a", "3"), (5, "a", "3"), (5, "a", "s")],
    ]
    assert [result.read for result in load()] == [0, 0]

    pg.run("INSERT INTO t VALUES (7, 'x', 'x')", "TRUNCATE t")
    with pytest.raises(dw.HaltError):
        load()
    pg.run("INSERT INTO t VALUES (1, 'd', 'new')")
    load()
    assert duck.rows("SELECT id, count(*) FROM scd WHERE id IN (1, 7) GROUP BY id") == [(1, 4), (7, 1)]

    duck.run("UPDATE load SET v = 'edited'")
    assert dw.reconcile(pg.table("t"), duck.table("load"), repair=True).repaired == 1
    assert dw.reconcile(pg.table("t"), duck.table("scd"), repair=True).ok
    pg.run("UPDATE t SET v = 'e'")
    assert [result.mode for result in load()] == ["incremental"] * 2
    assert [slot.table for slot in slots(pg.dw)] == ["t", "t"]
    assert [result.new_versions for result in load(full=True)[1:]] == [0]


def test_status_shows_a_slots_backlog(pg, duck, write):  # noqa: F811
    pg.run("CREATE TABLE t (id int PRIMARY KEY, v text)")
    write("params/connections.yml", f"ehr: '{pg.spelled}'\nwh: '{duck.spelled}'")
    write("params/plan.yml", "warehouse: wh\ntables: {t: {from: 'ehr:t', capture: log}}")
    assert CliRunner().invoke(commands, ["status"]).output.startswith("wh: t: never loaded")
    dw.plan_table("t").load()
    pg.run("INSERT INTO t SELECT n, 'text' FROM generate_series(1, 20000) n")
    shown = CliRunner().invoke(commands, ["status"])
    assert shown.exit_code == 0
    assert re.search(r"Slot dw_t_\w+ for ehr:t: backlog [\d.]+ MB", shown.output)
    assert "MB" in dw.status(dw.read_plan())._repr_html_()


def test_a_parquet_file_that_is_replaced_in_mid_load_changes_nothing(duck, monkeypatch):
    pyarrow.parquet.write_table(frame((1, "a"), (2, "a")), "t.parquet")
    commit = pipeline.commit_plan

    def replace_then_commit(*arguments):
        pyarrow.parquet.write_table(frame((3, "b")), "t.parquet")
        commit(*arguments)

    monkeypatch.setattr(pipeline, "commit_plan", replace_then_commit)
    with pytest.raises(dw.DataError, match="changed while it was read"):
        dw.load("t.parquet", duck.table("t"), key="id")
    assert "t" not in duck.dw.tables()


def test_a_snapshot_event_without_a_position_leaves_history_alone(duck):
    changes = [event("u", {"id": 1, "v": v}, lsn=n, ts_ms=NOON + n) for n, v in enumerate("abc", 1)]
    for batch in (changes, [event("r", {"id": 1, "v": "c"}, lsn=None, ts_ms=NOON + 10**9)]):
        dw.scd(batch, duck.table("dim"), **EVENTS)
    assert duck.rows("SELECT v, dw_is_current FROM dim") == [("a", False), ("b", False), ("c", True)]


@pytest.mark.parametrize("load", [dw.load, dw.scd])
@pytest.mark.thorough
def test_a_held_event_outlasts_batches_that_are_empty_or_only_repeat_a_truncation(duck, load):
    def run(*events, **how):
        return load(events, duck.table("t"), **EVENTS, **how)

    how = {"type1": "rowid"} if load is dw.scd else {}
    run(types={"rowid": "integer"}, **how)
    run(event("t", lsn=5), event("c", {"id": 1, "rowid": 7}, lsn=10, ts_ms=NOON + 1), **how)
    assert run(event("c", {"id": 2, "rowid": "x"}, lsn=20, ts_ms=NOON + 2), **how).held == 1
    assert run(event("t", lsn=5), **how).held == 1
    assert run(types={"rowid": "text"}, **how).ok
    assert read(duck, "t", "id rowid") == [(1, "7"), (2, "x")]
    with pytest.raises(dw.ConfigError, match="loaded from change events"):
        load(frame((3, "a"), names="id rowid"), duck.table("t"), key="id", missing="keep", **how)


def test_a_held_event_is_released_by_its_rows_delete_and_a_null_holds_only_its_row(duck, write):
    duck.run("CREATE TABLE t (id INT, v INT NOT NULL, long TEXT)")
    first = [event("c", {"id": id, "v": 1, "long": "x"}) for id in (1, 2)]
    bad = event("u", {"id": 1, "v": None, "long": MARK}, lsn=2)
    assert dw.load([*first, bad], duck.table("t"), **EVENTS).held == 1
    path = write("events.jsonl", json.dumps(event("d", None, {"id": 1}, lsn=3)))
    assert dw.load(path, duck.table("t"), **EVENTS).ok
    assert duck.read("t") == [(2, 1, "x")]
    assert dw.reconcile(path, duck.table("t")).ok


@pytest.mark.thorough
@pytest.mark.parametrize("load", [dw.load, dw.scd])
def test_a_moved_row_keeps_its_long_value_through_a_repair_and_through_suspense(pg, duck, load):  # noqa: F811
    def current():
        where = "WHERE dw_is_current" * (load is dw.scd)
        return duck.rows(f"SELECT id, left(long, 3) FROM t {where}")

    tables = pg.table("t"), duck.table("t")
    pg.run(
        "CREATE TABLE t (id int PRIMARY KEY, d date, long text)", f"INSERT INTO t VALUES (1, now(), 'own' || {LONG})"
    )
    load(*tables, capture="log")
    pg.run("UPDATE t SET id = 2", "INSERT INTO t VALUES (1, now(), 'new')")
    dw.reconcile(*tables, repair=True)
    load(*tables, capture="log")
    assert duck.rows("SELECT DISTINCT left(long, 3) FROM t WHERE id = 2") == [("own",)]

    pg.run("UPDATE t SET id = 3, d = 'infinity' WHERE id = 2", "INSERT INTO t VALUES (4, 'infinity', 'cut')")
    assert (load(*tables, capture="log").held, current()) == (3, [(1, "new"), (2, "own")])
    pg.run("DELETE FROM t WHERE id = 4")
    assert load(*tables, capture="log", types={"d": "text"}).ok
    assert current() == [(1, "new"), (3, "own")]
    assert "will fill the source's disk" in load(*tables, types={"d": "text"}).notes[-1]


@pytest.mark.thorough
def test_a_dimensions_held_event_survives_verification_and_ends_at_a_truncation(pg, duck):  # noqa: F811
    tables, how = (pg.table("t"), duck.table("t")), {"capture": "log", "max_delete": 1.0}
    pg.run("CREATE TABLE t (id int PRIMARY KEY, d date)", "INSERT INTO t VALUES (1, '2026-01-01')")
    dw.scd(*tables, **how)
    pg.run("INSERT INTO t VALUES (2, 'infinity')", "TRUNCATE t")
    dw.scd(*tables, **how)
    assert dw.reconcile(*tables, repair=True).held == 1
    assert dw.scd(*tables, **how, types={"d": "text"}).ok
    assert duck.rows("SELECT d, dw_is_current FROM t") == [("2026-01-01", False), ("infinity", False)]


def test_an_audit_table_that_is_read_again_changes_no_version(new_db, duck):
    source = new_db("sqlite")
    source.run("CREATE TABLE t (id INT PRIMARY KEY, v TEXT)", "INSERT INTO t VALUES (1, 'a'), (2, 'a')")
    dw.install_audit(source.table("t"))
    for edit in ("UPDATE t SET v = 'b'", "DELETE FROM t WHERE id = 2"):
        dw.scd(source.table("t"), duck.table("dim"), capture="audit")
        source.run(edit)
    dw.scd(source.table("t"), duck.table("dim"), capture="audit")
    stored = duck.rows("SELECT * FROM dim")
    assert counts(dw.scd(source.table("t"), duck.table("dim"), capture="audit", full=True)) == {"unchanged": 5}
    assert duck.rows("SELECT * FROM dim") == stored


def test_a_flagged_delete_needs_only_its_key(duck, write):
    for text in ("1,5,\n2,5,", "1,junk,Y"):
        assert dw.load(
            write("t.csv", f"id,v,gone\n{text}"), duck.table("t"), key="id", deleted="gone", missing="keep"
        ).ok
    assert read(duck, "t", "id") == [(2,)]


def test_a_damaged_parquet_file_is_named(duck, tmp_path):
    pyarrow.parquet.write_table(frame(*((id, f"text {id}") for id in range(999))), path := tmp_path / "t.parquet")
    path.write_bytes(path.read_bytes()[:4] + bytes(2000) + path.read_bytes()[2004:])
    with pytest.raises(dw.DataError, match=r"t\.parquet cannot be read"):
        dw.load(path, duck.table("t"), key="id")
