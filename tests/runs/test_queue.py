"""Workers, selection, logs and key ranges."""

import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

import dwtools as dw
from dwtools.capture.checkpoints import Checkpoints
from dwtools.core.progress import track
from dwtools.core.workers import Workers
from dwtools.plans.plan_table import PlanTable
from dwtools.plans.table_logs import log_name
from tests.support.helpers import counts, flag, wait_for


def night(plan):
    run = dw.start_run(plan)
    run.load()
    return run.finish()


@pytest.fixture
def plan(duck, write):
    def plan(text, into=duck):
        write("params/connections.yml", f"wh: '{into.spelled}'")
        write("params/plan.yml", f"warehouse: wh\nretries: 0\n{text}")
        return dw.read_plan()

    for name in "abc":
        write(f"{name}.csv", "id,v\n1,1\n")
    return plan


def test_work_starts_as_soon_as_what_it_waits_for_has_ended():
    done = []

    def work(name):
        if name == "slow":
            wait_for(lambda: "second" in done, 5)
        done.append(name)

    Workers(2).run({"slow": (), "first": (), "last": ("slow", "second"), "second": ("first",)}, work)
    assert done == ["first", "second", "slow", "last"]


def test_comparisons_are_limited_and_a_retry_waits_without_a_slot_or_a_worker(plan, monkeypatch):
    inside, most, failed = [], [], []

    def compare(source, target, *_):
        inside.append(target)
        most.append(len(inside))
        time.sleep(0.02)
        inside.remove(target)
        if len(failed) < 3 and target.label not in failed:
            failed.append(target.label)
            raise dw.TransientError("busy")

    monkeypatch.setattr(PlanTable, "try_load", lambda *_: "loaded")
    monkeypatch.setattr("dwtools.plans.plan_table.run_reconcile", compare)
    monkeypatch.setattr("dwtools.plans.retries.pause", lambda _: wait_for(lambda: len(most) >= 6, 5))
    plan("tables: {a: {from: a.csv}}")
    entries = "".join(f"\n  t{n}: {{from: a.csv}}" for n in range(6))
    Path("params/plan.yml").write_text(f"warehouse: wh\nworkers: 3\ncomparisons: 2\ntables:{entries}")
    dw.start_run(dw.read_plan()).load()
    assert (max(most), len(most)) == (2, 9)


def test_an_interrupt_stops_the_workers(plan, duck, monkeypatch):
    def endless(*_):
        os.kill(os.getpid(), signal.SIGINT)
        for _ in track(iter(lambda: [1], None), "Reading"):
            time.sleep(0.01)

    monkeypatch.setattr("dwtools.loading.load.plan_load", endless)
    run, threads = dw.start_run(plan("workers: 1\ntables: {a: {from: a.csv}, b: {from: b.csv}}")), threading.enumerate()
    with pytest.raises(KeyboardInterrupt):
        run.load()
    wait_for(lambda: set(threading.enumerate()) <= set(threads), 5)
    assert ([table.status for table in run.finish().tables], flag(duck)) == (["failed", "not reached"], "0")


STAR = """tables:
  s.dim: {kind: scd, from: people.csv, key: id, missing: keep}
  s.plain: {from: a.csv, key: id}
  f1: {kind: fact, from: f1.csv, key: id, at: at, dimensions: {who_key: {table: s.dim, on: who}}}
  f2: {kind: fact, from: f2.csv, key: id, at: at, dimensions: {who_key: {table: s.dim, on: who}}}
  total: {kind: aggregate, from: "wh:f1", by: who_key, measures: {n: count(*)}}
"""


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["duckdb", "postgresql", "sqlite"])
def test_a_star_does_not_depend_on_the_workers(engine, plan, new_db, write):
    write("people.csv", "id,name\n1,Ann\n")
    write("f1.csv", "id,at,who\n" + "".join(f"{n},2026-01-01,{n % 3 + 10}\n" for n in range(300)))
    write("f2.csv", "id,at,who\n1,2026-01-01,7\n2,2026-01-01,1\n")
    star, dim, found = STAR.replace("s.", "") if engine == "sqlite" else STAR, "s." * (engine != "sqlite") + "dim", []
    for workers in (1, 4):
        db = new_db(engine)
        assert night(plan(f"workers: {workers}\n" + star, db)).ok
        asked = [f"dw_key, id FROM {dim}", "id, who_key FROM f1", "id, who_key FROM f2", "who_key, n FROM total"]
        found.append([db.rows(f"SELECT {sql}") for sql in asked])
    assert found[0] == found[1]


@pytest.mark.parametrize("engine", ["sqlite", "postgresql"])
@pytest.mark.thorough
def test_workers_share_a_snapshot_and_a_new_schema(engine, new_db, duck, write, monkeypatch):
    source = new_db(engine)
    source.run(*["PRAGMA journal_mode = WAL"] * (engine == "sqlite"), "CREATE TABLE t AS SELECT 1 AS id, 'a' AS v")
    write("params/connections.yml", f"ehr: '{source.spelled}'\nwh: '{duck.spelled}'")
    entries = "".join(f"\n  s.{name}: {{from: 'ehr:t', key: id, split: 2, verify: false}}" for name in "abc")
    write("params/plan.yml", f"warehouse: wh\nsnapshot: ehr\nretries: 0\ntables:{entries}")
    monkeypatch.setattr("dwtools.runs.queue.say", lambda _: source.run("UPDATE t SET v = 'later'"))
    assert night(dw.read_plan()).ok
    assert [duck.read(f"s.{name}") for name in "abc"] == [[(1, "a")]] * 3


@pytest.mark.thorough
def test_a_part_of_the_plan_and_the_flag(plan, duck, write):
    whole = plan(
        "disabled: old\ntables:\n  a: {from: a.csv, group: [daily, x], verify: false}\n"
        "  b: {from: b.csv, verify: false, missing: delete}\n  c: {from: none.csv, enabled: false}\n"
        "  d: {from: none.csv, group: old}\n  e: {from: 'wh:b', verify: false}"
    )
    part = night(whole.part("DAILY"))
    assert (str(part), part.ok, flag(duck)) == (
        "a loaded; 2 tables still wait (2 not selected; 2 disabled)",
        False,
        "0",
    )
    assert part.not_loaded == {"not selected": ["b", "e"], "disabled": ["c", "d"]}
    assert "<strong>c, d</strong>: disabled" in part._repr_html_()
    assert (night(whole).verdict, flag(duck)) == ("3 of 5 tables loaded", "1")
    Path("b.csv").unlink()
    assert (night(whole.part("b")).ok, flag(duck)) == (False, "0")
    assert (night(whole.part(skip=["x", "b"])).verdict, flag(duck)) == ("e loaded; 2 tables still wait", "0")
    write("b.csv", "id,v\n1,1\n")
    assert (night(whole.part("b")).ok, flag(duck)) == (True, "1")


def test_what_is_refused(plan):
    whole = plan("tables: {a: {from: a.csv, group: daily}, b: {from: b.csv, enabled: false}}")
    for how, message in [
        ({"select": "dayly"}, "mean 'daily'"),
        ({"skip": "a"}, "No table"),
        ({"select": "b"}, "disab"),
    ]:
        with pytest.raises(dw.ConfigError, match=message):
            whole.part(**how)
    for text, message in {
        "disabled: z\ntables: {a: {from: a.csv}}": "no table or group",
        "tables: {a: {from: a.csv, group: a}}": "both a table and a group",
        "workers: 0\ntables: {a: {from: a.csv}}": "workers= is wrong",
        "retry_wait: soon\ntables: {a: {from: a.csv}}": "retry_wait= is wrong",
        "tables: {a: {from: a.csv, split: 2}}": "a.csv is not one",
        "tables: {a: {query: SELECT 1, split: 2}}": "is not one",
        "tables: {a: {from: 's.sqlite:a', capture: audit, split: 2}}": "read in order",
        "tables: {a: {kind: junk_dimension, from: 'wh:b', columns: v, split: 2}}": "does not apply",
    }.items():
        with pytest.raises(dw.ConfigError, match=message):
            plan(text)
    marts = plan("tables: {d: {kind: scd, from: a.csv, key: id, group: g, marts: s.}, a: {from: a.csv}}")
    assert list(marts.part("g").left_out) == ["a"]


def test_a_run_records_its_origin_and_each_tables_log(plan, duck, monkeypatch):
    Path("reports").mkdir()
    tonight = plan(
        "sensitive: v\ntables:\n  ../a: {from: none.csv, sensitive: id}\n"
        "  b: {kind: static_dimension, key: id, verify: false, rows: [{id: 1, v: canary}]}"
    )
    assert tonight.tables[0].options.sensitive == ("id", "v")
    for words in (["init"], ["-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "--allow-empty", "-ma"]):
        subprocess.run(["git", *words], check=True, capture_output=True)
    monkeypatch.setenv("DWTOOLS_ENV", "test")
    folder = Path(f"reports/run-{night(tonight).run_id}.logs")
    ((environment, commit, text),) = duck.run("SELECT environment, git_commit, plan FROM dw_runs")
    assert (environment, commit[40:], json.loads(text), "canary" in text) == ("test", "+", tonight.document, False)
    assert "no file none.csv" in (folder / log_name("../a")).read_text()
    assert "1 inserted" in (log := (folder / "b.log").read_text())
    assert "none.csv" not in log
    assert [path.stat().st_mode & 0o77 for path in (folder, *folder.iterdir())] == [0, 0, 0]
    assert len({log_name(name) for name in ("a/b", "a:b", "a_b", "x" * 300, "x" * 301)}) == 5


KEYS = {
    "VARCHAR(9)": ["'a-1'", "'a1'", "'A2'", "'a_3'", "''", "'it''s %:x'", "'Z\\'"],
    "BIGINT": ["-5", "9007199254740993", "9007199254740992", "0"],
    "DECIMAL(9,2)": ["0.1", "10.25", "9.5"],
    "DATE": ["'0001-01-01'", "'2024-02-29'", "'2024-03-01'", "'9999-12-31'"],
}


@pytest.mark.parametrize("type", KEYS)
@pytest.mark.thorough
def test_ranges_hold_every_row_once(type, db, duck):
    rows = ", ".join(f"({key}, {n})" for n, key in enumerate([*KEYS[type], "NULL"]))
    db.run(f"CREATE TABLE t (k {type}, v INT)", f"INSERT INTO t VALUES {rows}")
    assert counts(dw.load(db.table("t"), duck.table("copy"), key="k", split=3)) == {"inserted": len(KEYS[type]) + 1}
    assert duck.read("copy") == db.read("t")
    assert not Path(".dwtools").exists()


def test_a_source_that_changes_between_ranges(main_db, duck, monkeypatch):
    rows = ", ".join(f"({n}, {n})" for n in (10, 20, 30, 40, 50, 60))
    main_db.run("CREATE TABLE t (id INT, n INT)", f"INSERT INTO t VALUES {rows}")
    changes = [
        "UPDATE t SET n = 61 WHERE id = 10",  # in the range that has been read
        "UPDATE t SET n = 62 WHERE id = 40",
        "UPDATE t SET id = 5 WHERE id = 60",
        "UPDATE t SET id = 55 WHERE id = 20",
        "INSERT INTO t VALUES (99, 1)",
    ]
    monkeypatch.setattr("dwtools.capture.ranges._READERS", 1)
    put = Checkpoints.put
    with monkeypatch.context() as patch, main_db.dw.session(write=True) as writer:
        writer.tables(None)  # one process can write to a DuckDB file only if it opened it so
        patch.setattr(
            Checkpoints, "put", lambda self, n, *rest: (put(self, n, *rest), n == 0 and main_db.run(*changes))
        )
        first = dw.load(main_db.table("t"), duck.table("copy"), key="id", cursor="n", split=3)
    assert (first.watermark, [id for id, _ in duck.read("copy")]) == (60, [5, 10, 30, 40, 50, 55, 99])
    assert dw.load(main_db.table("t"), duck.table("copy"), key="id", cursor="n", split=3).watermark == 62
    assert duck.read("copy") == main_db.read("t")
