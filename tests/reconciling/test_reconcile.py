"""Verification and repair, by hand and in the nightly run."""

import itertools
import json
import re
from datetime import date, timedelta
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from dwtools.loading import pipeline
from dwtools.reconciling.narrowing import is_due
from dwtools.reconciling.reconcile import run_reconcile
from tests.runs.test_nightly import night
from tests.support.helpers import UNSHRUNK, counts, dwtools, flag, frame


def totals(found):
    return found.added, found.removed, found.changed, found.unchanged


@pytest.fixture
def loaded(db):
    db.run("CREATE TABLE s (id INT, a INT, b INT, c INT, n INT)")
    db.run("INSERT INTO s VALUES " + ", ".join(f"({i}, 0, 0, 0, {i})" for i in range(1, 7)))
    dw.load(db.table("s"), db.table("t"), key="id", cursor="n")
    return db


def test_what_a_cursor_misses_is_found_and_repaired(loaded):
    db = loaded
    db.run("UPDATE s SET a = 1 WHERE id = 1", "DELETE FROM s WHERE id = 2", "INSERT INTO s VALUES (9, 0, 0, 0, 1)")
    db.run("UPDATE t SET b = NULL WHERE id = 3")
    assert counts(dw.load(db.table("s"), db.table("t"), key="id", cursor="n")) == {"unchanged": 1}
    before = db.read("t"), db.rows("SELECT * FROM dw_loads")

    look = dw.reconcile(db.table("s"), db.table("t"), key="id")
    assert (totals(look.found), look.ok, look.repaired) == ((1, 1, 2, 3), False, 0)
    assert (db.read("t"), db.rows("SELECT * FROM dw_loads")) == before
    assert look.found.rows.to_arrow().select(["id", "a_old", "a_new"]).to_pylist()[0] == {
        "id": 1,
        "a_old": 0,
        "a_new": 1,
    }

    mended = dw.reconcile(db.table("s"), db.table("t"), repair=True)
    assert (totals(mended.found), mended.ok, mended.repaired) == ((1, 1, 2, 3), True, 4)
    assert db.read("t") == db.read("s")
    assert ('{"id":3}', 'The row differed in ["b"].') in db.rows("SELECT row_key, message FROM dw_error_events")
    assert repr(dw.reconcile(db.table("s"), db.table("t"))) == "<t: equal to its source>"
    assert dw.load(db.table("s"), db.table("t"), key="id", cursor="n").mode == "incremental"


def test_the_tables_own_cursor_and_types_are_used_and_held_rows_are_no_differences(duck, write):
    path = write("a.csv", "id,zip,day,n\n1,1,01/02/2024,1\n1,2,01/02/2024,2\n2,3,someday,1\n")
    dw.load(path, duck.table("t"), key="id", cursor="n", types={"zip": "text", "day": "date"}, date_order="mdy")
    result = dw.reconcile(path, duck.table("t"), key="id", repair=True)
    assert (result.found.ok, result.held, result.ok, result.repaired) == (True, 1, False, 0)
    assert "id = 2" in result._repr_html_()


def test_a_file_of_news_neither_deletes_nor_brings_back_older_rows(duck, write):
    how = {"key": "id", "cursor": "n"}
    dw.load(write("1.csv", "id,v,n\n1,new,5\n2,b,5\n"), duck.table("t"), **how)
    dw.load(late := write("2.csv", "id,v,n\n1,old,3\n"), duck.table("t"), **how)
    result = dw.reconcile(late, duck.table("t"), repair=True)
    assert (result.ok, result.repaired, "Deletes" in result.unchecked) == (True, 0, True)
    assert duck.read("t") == [(1, "new", 5), (2, "b", 5)]


def test_a_repair_obeys_the_guard_and_ownership(loaded):
    db = loaded
    db.run("CREATE TABLE other AS SELECT * FROM s", "DELETE FROM s")
    assert dw.reconcile(db.table("s"), db.table("t")).found.removed == 6
    with pytest.raises(dw.HaltError, match="max_delete"):
        dw.reconcile(db.table("s"), db.table("t"), repair=True)
    assert dw.reconcile(db.table("t"), db.table("other"), key="id").ok
    with pytest.raises(dw.ConfigError, match="adopt=True"):
        dw.reconcile(db.table("t"), db.table("other"), key="id", repair=True)
    assert db.table("t").count() == 6


def test_rows_that_a_file_lacks_are_differences_but_are_deleted_only_on_request(duck):
    dw.load(frame((1, "a"), (2, "b")), duck.table("t"), key="id")
    assert totals(dw.reconcile(frame((1, "a")), duck.table("t")).found) == (0, 1, 0, 1)
    with pytest.raises(dw.HaltError, match="missing="):
        dw.reconcile(frame((1, "a")), duck.table("t"), repair=True)
    assert dw.reconcile(frame((1, "a")), duck.table("t"), repair=True, missing="delete").repaired == 1


def test_without_a_key_and_with_rows_added_by_hand(db):
    rows = frame((1, "a"), (1, "a"), (2, "b"))
    dw.load(rows, db.table("t"), missing="delete")
    db.run("INSERT INTO t (id, v) VALUES (1, 'a'), (3, 'c')", "DELETE FROM t WHERE id = 2")
    result = dw.reconcile(rows, db.table("t"), repair=True)
    assert (totals(result.found), result.ok) == ((1, 2, 0, 2), True)
    assert db.read("t") == [(1, "a"), (1, "a"), (2, "b")]


def test_a_row_that_changes_during_the_repair_is_no_failure(loaded, monkeypatch):
    db, commit = loaded, pipeline.commit_plan
    db.run("UPDATE s SET a = 1 WHERE id = 1")

    def racing(*arguments, **recorded):
        commit(*arguments, **recorded)
        db.run("UPDATE s SET a = 2 WHERE id IN (1, 2)")

    monkeypatch.setattr(pipeline, "commit_plan", racing)
    assert dw.reconcile(db.table("s"), db.table("t"), repair=True).ok


def plan_for(db, write, entry):
    write("params/connections.yml", f"wh: '{db.spelled}'")
    write("params/plan.yml", f"warehouse: wh\ntables:\n  {entry}")
    return dw.read_plan()


def test_a_failed_repair_lowers_the_flag_until_it_is_mended(new_db, write):
    db = new_db("sqlite")
    db.run("CREATE TABLE s (id INT PRIMARY KEY, v TEXT, n INT)", "INSERT INTO s VALUES (1, 'a', 1), (2, 'b', 2)")
    plan = plan_for(db, write, "t: {from: 'wh:s', cursor: n}")
    assert night(plan).verdict == "t loaded and verified"
    with pytest.raises(dw.ConfigError):
        dw.reconcile(db.table("s"), db.table("t"), key="idd", repair=True)
    dw.load(db.table("s"), db.table("t"), cursor="n")
    assert flag(db) == "1"
    db.run(
        "UPDATE s SET v = 'new' WHERE id = 1",
        "CREATE TRIGGER meddle AFTER UPDATE ON t BEGIN UPDATE t SET v = 'x' WHERE id = 1; END",
    )
    summary = night(plan)
    assert (summary.verdict, summary.exit_status, flag(db)) == ("t could not be repaired", 2, "0")
    assert "1 row still differed" in summary._repr_html_()
    dw.load(db.table("s"), db.table("t"), cursor="n")
    assert flag(db) == "0"
    db.run("DROP TRIGGER meddle")
    assert (dw.reconcile(db.table("s"), db.table("t"), repair=True).ok, flag(db)) == (True, "1")


def test_switched_off_it_says_that_deletes_were_not_checked(loaded, write):
    summary = night(plan_for(loaded, write, "t: {from: 'wh:s', key: id, cursor: n, verify: off}"))
    ((checked, unchecked, verified),) = summary.coverage
    assert (checked, unchecked.startswith("Deletes"), verified) == ("nothing", True, "never")


@pytest.mark.thorough
def test_a_narrowed_verification(loaded, write):
    db = loaded
    assert dw.reconcile(db.table("s"), db.table("t"), repair=True).ok
    plan = plan_for(db, write, "t: {from: 'wh:s', key: id, cursor: n, verify: {columns: a, transient: [B]}}")
    (step,), monday = plan.tables, date(2026, 3, 2)

    def verify(day):
        step.load()
        result = run_reconcile(
            step.source, step.target, step.options, True, None, step.options.verify, monday + timedelta(day)
        )
        return [(row["change"], row["key"]["id"]) for row in result.found.keys()]  # noqa: SIM118

    assert verify(0) == []
    db.run(
        "UPDATE s SET a = 1, c = 1 WHERE id = 1", "UPDATE s SET b = 1 WHERE id = 2", "UPDATE s SET c = 1 WHERE id = 3"
    )
    db.run(
        "DELETE FROM s WHERE id = 4",
        "INSERT INTO s VALUES (7, 0, 7, 0, 7), (8, 0, 0, 0, 0)",
        "UPDATE t SET b = 9 WHERE id = 5",
    )
    assert verify(1) == [("changed", 1), ("changed", 2), ("removed", 4), ("added", 8)]
    assert db.rows("SELECT id, c FROM t WHERE id < 4") == [(1, 1), (2, 0), (3, 0)]
    hashes = dw.row_hash(db.table("s"), columns="b").to_arrow()["dw_hash"].to_pylist()
    assert db.rows("SELECT row_hash FROM dw_row_hashes") == sorted((hash,) for hash in hashes)
    assert verify(5) == []
    assert verify(6) == [("changed", 5)]

    ((checked, unchecked, verified),) = night(plan).coverage
    assert checked == "the keys, a, n, B (against the snapshot)"
    assert unchecked.startswith("Changes to c that")
    assert re.fullmatch(r"\d\d \w{3} \d{4}", verified)


@pytest.mark.parametrize("edit", ["UPDATE s SET x = 'bad' WHERE id = 1", "INSERT INTO s VALUES ('bad', 0, 0)"])
@pytest.mark.thorough
def test_a_narrowed_verification_holds_what_cannot_load(new_db, write, edit):
    db = new_db("sqlite")
    db.run("CREATE TABLE s (id INT, x INT, n INT)", "INSERT INTO s VALUES (1, 1, 1), (2, 2, 2)")
    plan = plan_for(db, write, "t: {from: 'wh:s', key: id, cursor: n, verify: {columns: x}}")
    night(plan)
    db.run(edit)
    assert [night(plan).tables[0].held for _ in range(2)] == [1, 1]


def test_a_repaired_row_is_not_overwritten_by_an_older_file_and_that_is_said(duck):
    how = {"key": "id", "cursor": "n"}
    dw.load(frame((1, "a", 5), names="id v n"), duck.table("t"), **how)
    dw.reconcile(frame((1, "newest", 10), names="id v n"), duck.table("t"), repair=True)
    dw.load(older := frame((1, "older", 7), names="id v n"), duck.table("t"), **how)
    assert "1 stored row with a later cursor" in dw.reconcile(older, duck.table("t"), repair=True).unchecked
    assert duck.read("t") == [(1, "newest", 10)]


def test_the_snapshot_is_due_once_its_day_has_come():
    sunday = date(2026, 3, 1)
    assert [is_due(sunday, "sunday", sunday + timedelta(n)) for n in (0, 6, 7, 9)] == [False, False, True, True]
    assert [is_due(sunday, "tuesday", sunday + timedelta(n)) for n in (1, 2, 3)] == [False, True, True]


_numbers = itertools.count()
ID, VALUE = st.sampled_from(["NULL", *"1234"]), st.sampled_from(["NULL", "''", "'a'", "'A'", "'a '"])
EDIT = st.one_of(
    st.builds("INSERT INTO {{s}} VALUES ({}, {}, {})".format, ID, VALUE, st.integers(0, 9)),
    st.builds("UPDATE {{s}} SET v = {} WHERE id = {}".format, VALUE, ID),
    st.builds("UPDATE {{s}} SET id = {} WHERE id = {}".format, ID, ID),
    st.builds("UPDATE {{s}} SET n = {} WHERE id = {}".format, st.integers(0, 9), ID),
    st.builds("DELETE FROM {{s}} WHERE id = {}".format, ID),
    st.builds("UPDATE {{t}} SET v = {} WHERE id = {}".format, VALUE, ID),
    st.builds("INSERT INTO {{t}} (id, v, n) VALUES ({}, {}, 99)".format, ID, VALUE),
)

BYPASSES = [
    ["UPDATE {s} SET v = 'b' WHERE id = 1", "DELETE FROM {s} WHERE id = 2", "INSERT INTO {s} VALUES (4, 'a', 0)"],
    [
        "UPDATE {t} SET v = 'x' WHERE id = 1",
        "INSERT INTO {t} (id, v, n) VALUES (5, 'a', 99)",
        "INSERT INTO {s} VALUES (3, 'b', 7)",
    ],
]


@UNSHRUNK
@given(
    nights=st.lists(st.lists(EDIT, min_size=1, max_size=5), min_size=2, max_size=2),
    verify=st.sampled_from(["true", "{columns: v}"]),
)
@example(nights=BYPASSES, verify="true")
@example(nights=BYPASSES, verify="{columns: v}")
@pytest.mark.thorough
def test_convergent(db, write, nights, verify):
    """Whatever bypasses the cursor, a night leaves each key as its latest source row, or says that it is held."""
    s, t = (f"{side}{next(_numbers)}" for side in "st")
    db.run(
        f"CREATE TABLE {s} (id INT, v VARCHAR(5), n INT)",
        f"INSERT INTO {s} VALUES (1, 'a', 5), (2, 'a', 6), (3, 'a', 7)",
    )
    plan = plan_for(db, write, f"{t}: {{from: 'wh:{s}', key: id, cursor: n, max_delete: 1, verify: {verify}}}")
    dw.plan_table().load()
    for edits in nights:
        db.run(*(edit.format(s=s, t=t) for edit in edits))
        summary, source = night(plan), db.rows(f"SELECT * FROM {s}")
        latest = {
            id: [row for row in source if row[0] == id and row[2] == max(n for i, _, n in source if i == id)]
            for id, _, _ in source
        }
        held = {id for id, rows in latest.items() if len(set(rows)) > 1}
        assert [row for row in db.read(t) if row[0] not in held] == [
            rows[0] for id, rows in latest.items() if id not in held
        ]
        assert (summary.exit_status, summary.tables[0].held) == (bool(held), sum(len(latest[id]) for id in held))


@pytest.mark.thorough
@pytest.mark.closes_files
def test_the_notebooks_report_repairs_log_keys_and_keep_values_private(duck, write):
    duck.run("CREATE TABLE s AS SELECT range AS id, 'Ann Patient' AS name, range AS n FROM range(3)")
    night(plan_for(duck, write, "t: {from: 'wh:s', key: id, cursor: n}"))
    duck.run("UPDATE s SET name = 'Bo Patient' WHERE id = 0")

    look = dwtools("run", "reconcile", "-p", "table", "t")
    assert (look.returncode, "t: 1 row different" in look.stdout) == (1, True)
    assert dwtools("run", "profile", "-p", "source", "wh:s").returncode == 0
    run = dwtools("run", "nightly")
    assert (run.returncode, "with 1 row repaired" in run.stdout) == (0, True)
    (log,) = Path("reports").glob("nightly-*.keys.log")
    assert json.loads(log.read_text()) == {"table": "t", "change": "changed", "key": {"id": 0}, "columns": ["name"]}
    assert log.name in next(Path("reports").glob("nightly-*.html")).read_text()
    assert not any("Patient" in path.read_text() for path in Path("reports").rglob("*") if path.is_file())

    write("params/plan.yml", "warehouse: wh\ntables:\n  t: {from: 'typo:s'}")
    assert (dwtools("run", "nightly").returncode, flag(duck)) == (2, "0")
