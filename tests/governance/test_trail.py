"""The ledger's log: what goes into it, and that an edit shows."""

import hashlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import sqlalchemy as sa
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from dwtools.core import lock_names
from dwtools.ledger.chain import log_loads, log_run
from dwtools.ledger.ledger import Ledger, now, user_name
from dwtools.ledger.loads import LoadEntry, begin_load, end_load
from dwtools.ledger.runs import begin_run, end_run
from dwtools.ledger.schema import AUDITS, CORRECTIONS
from dwtools.tables.log import Entry
from tests.support.databases import Db
from tests.support.helpers import frame


def actions(db):
    return [(e.action, json.loads(e.detail).get("status")) for e in dw.trail(db.dw, last=100).entries]


def begin(ledger, table):
    return begin_load(ledger, LoadEntry(0, None, table, "a frame", "running", now()))


def end(ledger, entry):
    end_load(ledger, replace(entry, status="loaded", load_mode="full", rows_inserted=5, ended_at=now()))


def at(path):
    return Db("duckdb", sa.URL.create("duckdb", database=str(path)))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Entries: 1 the run begins, 2 load 1, 3 a correction, 4 load 2, 5 the run ends."""
    path = tmp_path_factory.mktemp("trail") / "w.duckdb"
    with at(path).dw.session(write=True) as session:
        ledger = Ledger.open(session)
        begin_run(ledger, "r1", ["a", "b"], environment="test")
        log_run(ledger, "r1")
        end(ledger, begin(ledger, "a"))
        ledger.insert(AUDITS, dw_audit_key=1, load_id=1, plan_version="p")
        ledger.insert(CORRECTIONS, table_name="b", load_id=2, corrected_by="sam", changes='{"v": "1"}')
        end(ledger, begin(ledger, "b"))
        end_run(ledger, "r1", "finished")
        log_run(ledger, "r1")
    return path


@pytest.fixture
def logged(original, tmp_path):
    return at(shutil.copy(original, tmp_path))


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["duckdb", "postgresql"])
def test_loads_repairs_and_exports_are_logged(new_db, engine, tmp_path):
    db, rows = new_db(engine), frame((1, "a"), (2, "b"))
    dw.load(rows, db.table("t"), key="id")
    with pytest.raises(dw.ConfigError):
        dw.load(rows, db.table("t"), key="nope")
    db.run("UPDATE t SET v = 'x' WHERE id = 1")
    dw.reconcile(rows, db.table("t"), repair=True)
    db.table("t").export("t.csv")
    with db.dw.snapshot() as frozen:
        frozen.query("SELECT id FROM t WHERE v <> 'canary'").export("q.csv")
    assert actions(db) == [("load", "loaded"), ("load", "failed"), ("repair", "verified"), *[("export", None)] * 2]
    found = dw.trail(db.dw)
    assert found.ok and {entry.user_name for entry in found.entries} == {user_name()}
    assert json.loads(found.entries[3].detail) == {"file": str(tmp_path / "t.csv"), "rows": 2}
    assert "canary" not in json.dumps(found.to_dict())


@pytest.mark.thorough
def test_exports_of_results_are_logged(duck):
    rows, table = frame((1, "a"), (2, None)), duck.table("t")
    dw.scd(rows, table, key="id", as_of="2026-01-01")
    dw.diff(rows.slice(1), table, key="id").export("diff.csv")
    dw.screen(table, {"type": "expect_column_values_to_not_be_null", "column": "v"}).failures.export("failures.csv")
    dw.reconcile(frame((1, "b"), (2, None)), table).found.export("found.csv")
    dw.timeline(table, 1).rows.export("timeline.csv")
    dw.as_of(table, "2026-02-01").export("then.csv")
    logged = [json.loads(entry.detail) for entry in dw.trail(duck.dw).entries if entry.action == "export"]
    assert {each["file"].rpartition("/")[2]: each["rows"] for each in logged} == {
        **dict.fromkeys(("diff.csv", "failures.csv", "found.csv", "timeline.csv"), 1),
        "then.csv": 2,
    }


@pytest.mark.thorough
def test_an_export_needs_no_ledger_and_no_right_to_write(duck, logged):
    duck.run("CREATE TABLE s AS SELECT 1 AS id")
    duck.table("s").export("s.csv")
    assert duck.dw.tables() == ["s"]
    reader = dw.connect(logged.spelled, wait=0)
    with reader.session() as other:
        other.tables(None)  # while it reads, nobody can write
        assert reader.table("dw_loads").export("loads.csv").exists()
    assert dw.trail(reader).count == 5


def test_the_hash_is_as_the_manual_says(logged):
    found = dw.trail(logged.dw)
    assert [(e.action, e.user_name == "sam") for e in found.entries[1:4]] == [
        ("load", False),
        ("correction", True),
        ("load", False),
    ]
    before, entry = found.entries[-2:]
    fields = vars(entry) | {"previous": before.entry_hash, "entry_hash": None}
    fields |= {"happened_at": f"{entry.happened_at:%Y-%m-%d %H:%M:%S.%f}"}
    text = json.dumps({k: v for k, v in fields.items() if v is not None}, sort_keys=True, separators=(",", ":"))
    assert found.head == f"5:{hashlib.sha256(text.encode()).hexdigest()}"


@pytest.mark.parametrize(
    ("edit", "broken", "says"),
    [
        ("UPDATE dw_log SET user_name = 'eve' WHERE entry_id = 3", 3, "does not match its hash"),
        ("DELETE FROM dw_log WHERE entry_id = 1", 1, "Entry 1 was deleted"),
        pytest.param(
            "INSERT INTO dw_log SELECT * FROM dw_log WHERE entry_id = 3", 3, "twice", marks=pytest.mark.thorough
        ),
        ("UPDATE dw_loads SET rows_inserted = 6", 2, "load 1.*edited"),
        pytest.param("DELETE FROM dw_loads WHERE load_id = 2", 4, "load 2.*deleted", marks=pytest.mark.thorough),
        ("UPDATE dw_corrections SET changes = '{}'", 4, "corrections were edited"),
        pytest.param("UPDATE dw_runs SET environment = 'production'", 1, "run r1.*edited", marks=pytest.mark.thorough),
        ("UPDATE dw_runs SET status = 'stopped'", 5, "run r1.*edited"),
        ("UPDATE dw_runs SET status = 'running', table_names = '[]'", 5, "run r1.*edited"),
        ("UPDATE dw_audit SET plan_version = 'x'", 2, "load 1.*audit rows"),
        pytest.param("INSERT INTO dw_audit (dw_audit_key) VALUES (2)", None, "to dw_audit", marks=pytest.mark.thorough),
        pytest.param("UPDATE dw_log SET format = 2 WHERE entry_id = 3", 3, "its hash", marks=pytest.mark.thorough),
        pytest.param(
            "INSERT INTO dw_corrections (load_id) VALUES (99)",
            None,
            "added to dw_corrections",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            "INSERT INTO dw_loads (load_id, status) VALUES (0, 'loaded')",
            None,
            "added to dw_loads",
            marks=pytest.mark.thorough,
        ),
        pytest.param("DROP TABLE dw_log", None, "dw_log is gone", marks=pytest.mark.thorough),
    ],
)
def test_an_edit_shows_even_after_the_next_run(logged, edit, broken, says):
    logged.run(edit)
    with logged.dw.session(write=True) as session:
        log_run(Ledger.open(session), "r2")
    found = dw.trail(logged.dw)
    assert (found.ok, found.broken) == (False, broken)
    with pytest.raises(dw.DataError, match=says):
        found.check()


def test_a_ledger_without_its_row_is_broken(logged):
    logged.run("DELETE FROM dw_ledger")
    assert dw.trail(logged.dw).problem == "The row of dw_ledger is gone."


@pytest.mark.thorough
def test_a_run_that_is_being_resumed_is_no_edit(logged):
    with logged.dw.session(write=True) as session, session.lock(lock_names.live_run("r1")):
        begin_run(Ledger.open(session), "r1", ["c"])
        found = dw.trail(logged.dw)
    assert (found.ok, found.waiting) == (True, 1)


def test_a_kept_head_shows_a_log_that_was_cut_short_or_rewritten(logged):
    head = dw.trail(logged.dw).head
    assert dw.trail(logged.dw, head=head).ok
    logged.run("UPDATE dw_loads SET rows_inserted = 0", "DELETE FROM dw_log")
    assert "ends at entry 0" in dw.trail(logged.dw, head=head).problem
    with logged.dw.session(write=True) as session:
        log_run(Ledger.open(session))
    logged.table("dw_runs").export("runs.csv")
    assert dw.trail(logged.dw).ok and "rewritten whole" in dw.trail(logged.dw).notes[0]
    shown = CliRunner().invoke(commands, ["trail", logged.spelled, "--head", head])
    assert shown.exit_code == 1 and "Entry 5 is not the head that was kept" in shown.output


def test_what_a_crash_kept_out_is_caught_up(logged):
    with logged.dw.session(write=True) as session:
        ledger = Ledger.open(session)
        killed, slow = begin(ledger, "a"), begin(ledger, "b")
        end(ledger, begin(ledger, "c"))
        log_loads(ledger)
        end(ledger, slow)  # and its process dies before it logs
        assert (dw.trail(logged.dw).ok, dw.trail(logged.dw).waiting) == (True, 1)
        begin_run(ledger, "r1", ["c"])  # resumed
        log_run(ledger, "r1")
        end(ledger, begin(ledger, "a"))
        end_run(ledger, "r1", "stopped")
        log_run(ledger)
    found = dw.trail(logged.dw)
    assert (found.ok, found.waiting) == (True, 0)
    assert [entry.load_id for entry in found.entries[5:]] == [5, slow.load_id, None, killed.load_id, 6, None]
    assert actions(logged)[-3:] == [("load", "killed"), ("load", "loaded"), ("run", "stopped")]
    with logged.dw.session(write=True) as session:
        end(Ledger.open(session), killed)  # it was only taken for dead
        assert not dw.trail(logged.dw).ok
        log_loads(Ledger.open(session), killed.load_id)
    assert dw.trail(logged.dw).ok


def test_workers_append_in_turn(main_db):
    def work(table):
        with main_db.dw.session(write=True) as session:
            ledger = Ledger.open(session)
            for _ in range(3):
                end(ledger, begin(ledger, table))
                log_loads(ledger)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, "abc"))
    found = dw.trail(main_db.dw)
    assert found.ok and sorted(entry.load_id for entry in found.entries) == list(range(1, 10))


def test_a_later_format_is_refused_and_text_stays_text(logged):
    found = replace(dw.trail(logged.dw), entries=(Entry(1, user_name="<script>", detail="<b>"),))
    assert "<script>" not in found._repr_html_() and "&lt;b&gt;" in found._repr_html_()
    logged.run("UPDATE dw_log SET format = 2 WHERE entry_id = 5")
    with pytest.raises(dw.ConfigError, match=r"format 2.*Upgrade"):
        dw.trail(logged.dw)
