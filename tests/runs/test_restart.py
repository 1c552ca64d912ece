"""Retries, resumes and dead runs, with real faults where there can be."""

import errno
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import nbformat
import pyarrow as pa
import pytest

import dwtools as dw
from dwtools.capture.checkpoints import Checkpoints
from dwtools.dialects import postgresql
from dwtools.dialects.sql import Verbatim
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.runs import is_alive, read_run
from dwtools.loading import pipeline
from dwtools.plans.plan_table import PlanTable
from dwtools.runner.run import run_notebook
from tests.support import servers
from tests.support.databases import Db
from tests.support.helpers import ROOT, dwtools, flag, frame, wait_for


def night(**how):
    run = dw.start_run(dw.read_plan(), **how)
    run.load()
    return run.finish()


def alive(db, run_id):
    with db.dw.session() as session:
        return is_alive(ledger := Ledger.open(session), read_run(ledger, run_id))


def loads(db, where="load_mode IS DISTINCT FROM 'verify'"):
    return db.run(f"SELECT table_name, status FROM dw_loads WHERE {where} ORDER BY load_id")


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr("dwtools.plans.retries.pause", (waits := []).append)
    return waits


@pytest.fixture
def plan(duck, write, waits):
    def plan(text, wh=duck, ehr=duck):
        write("params/connections.yml", f"wh: '{wh.spelled}'\nehr: '{ehr.spelled}'")
        write("params/plan.yml", f"warehouse: wh\n{text}")

    for name in "abc":
        write(f"{name}.csv", "id,v\n1,1\n")
    return plan


def failing(monkeypatch, owner, name, *errors):
    """Each of its next calls raises one of `errors`, or with None goes ahead."""
    real, left = getattr(owner, name), list(errors)

    def faulty(*arguments, **named):
        if left and (error := left.pop(0)):
            raise error
        return real(*arguments, **named)

    monkeypatch.setattr(owner, name, faulty)


def test_a_load_and_its_verification_are_retried_apart(plan, duck, waits, monkeypatch):
    plan("tables: {a: {from: a.csv, key: id}}")
    Path("reports").mkdir()
    failing(monkeypatch, pipeline, "commit_plan", OSError(errno.ENOSPC, "full"), None, dw.TransientError("wh: gone"))
    summary = night()
    assert (summary.verdict, summary.ok, flag(duck), waits) == ("a loaded and verified", True, "1", [60, 60])
    assert [status for _, status in loads(duck, "true")] == ["failed", "loaded", "failed", "verified"]
    assert "It took 2 tries. The last error was: wh: gone." in summary.tables[0].notes
    assert "disk is full" in duck.value("SELECT message FROM dw_loads WHERE status = 'loaded'")
    assert next(Path("reports").glob("*/a.log")).read_text().count("try 1 of 4 failed") == 2

    failing(monkeypatch, pipeline, "commit_plan", dw.TransientError("wh: gone"))
    assert dw.plan_table("a").load().notes[0].startswith("It took 2 tries")


@pytest.mark.thorough
def test_retries_run_out_and_a_permanent_error_has_none(plan, duck, waits, monkeypatch):
    plan("retries: 2\nretry_wait: 2 min\ntables: {a: {from: a.csv}, b: {from: 'wh:a'}, c: {from: none.csv}}")
    monkeypatch.setattr(pipeline, "commit_plan", lambda *_: (_ for _ in ()).throw(dw.TransientError("gone")))
    summary = night()
    assert ([t.status for t in summary.tables], waits, flag(duck)) == (["failed", "skipped", "failed"], [120] * 2, "0")
    assert summary.skipped == {"a did not load.": ["b"]}


@pytest.mark.thorough
def test_a_failure_that_the_ledger_missed_is_not_green(plan, duck, monkeypatch):
    plan("retries: 0\ntables: {a: {from: a.csv}}")
    failing(monkeypatch, PlanTable, "try_verify", dw.TransientError("gone"))
    failing(monkeypatch, dw.runs.queue, "begin_attempt", dw.TransientError("still gone"))
    assert (night().verdict, flag(duck)) == ("a could not be repaired", "0")


@pytest.mark.thorough
def test_a_resume_keeps_what_has_loaded_and_not_changed(plan, duck, write):
    entries = "workers: 1\ntables:\n  a: {from: a.csv}\n  b: {from: b.csv, verify: false}\n  late: {from: late.csv}\n"
    entries += "  of_b: {from: 'wh:b', verify: false}"
    plan(entries)
    assert night(resume=True).verdict == "There is nothing to resume"
    first = night()
    assert night(resume=True).not_loaded == {f"kept from the run {first.run_id}": ["a", "b", "of_b"]}
    write("late.csv", "id\n1\n")
    plan(entries.replace("b.csv,", "b.csv, missing: delete,"))
    last = night(resume=True)
    assert (str(last), flag(duck), last.tables[0].entry.rows_inserted) == ("All 4 tables loaded (1 kept)", "1", 1)
    assert [name for name, _ in loads(duck, f"run_id = '{last.run_id}'")] == ["b", "late", "late", "of_b"]
    assert (night(resume=True).ok, duck.value("SELECT count(*) FROM dw_runs")) == (True, 3)


def test_a_resume_tries_held_rows_again(plan, duck, write):
    write("a.csv", "id,v\n1,x\n")
    plan("tables:\n  a: {from: a.csv, key: id, types: {v: integer}, verify: false}\n  late: {from: late.csv}")
    assert night().tables[0].held == 1
    write("a.csv", "id,v\n1,2\n")
    assert (night(resume=True).tables[0].held, duck.read("a")) == (0, [(1, 2)])


def test_a_run_is_alive_only_while_it_is_held(main_db, plan):
    plan("tables: {a: {from: a.csv}}", wh=main_db)
    run = dw.start_run(dw.read_plan())
    lost = run.id
    assert alive(main_db, lost)
    with pytest.raises(dw.ConfigError, match="still going"):
        night(resume=True)
    main_db.run(f"INSERT INTO dw_loads (load_id, run_id, table_name, status) VALUES (1, '{lost}', 'x', 'running')")
    del run
    assert not alive(main_db, lost)
    dw.start_run(dw.read_plan())
    assert main_db.value(f"SELECT status FROM dw_runs WHERE run_id = '{lost}'") == "dead"
    assert loads(main_db, "1 = 1") == [("x", "killed")]


@pytest.mark.thorough
def test_ranges_are_reused_only_by_a_resume_of_the_same_read(plan, duck, new_db, monkeypatch):
    ehr = new_db("duckdb")
    ehr.run("CREATE TABLE t AS SELECT range AS id, 1 AS v FROM range(4)")
    plan("retries: 0\ntables: {t: {from: 'ehr:t', key: id, split: 2, verify: false}}", ehr=ehr)
    failing(monkeypatch, pipeline, "commit_plan", *[dw.TransientError("gone")] * 3)
    staged = Path(".dwtools/staged")

    def values():
        return {v for path in staged.rglob("0.arrow") for v in pa.ipc.open_file(path).read_all()["v1"].to_pylist()}

    assert (night().ok, values(), staged.stat().st_mode & 0o777) == (False, {1}, 0o700)
    ehr.run("UPDATE t SET v = 2")
    assert (night().ok, values()) == (False, {2})
    ehr.run("UPDATE t SET v = 3", "ALTER TABLE t ADD COLUMN w INT")
    assert (night(resume=True).ok, values()) == (False, {3})
    ehr.run("UPDATE t SET v = 4")
    assert night(resume=True).tables[0].notes == ["Of 2 ranges, 2 had been read by an earlier try."]
    assert (duck.run("SELECT DISTINCT v FROM t"), list(staged.iterdir())) == ([(3,)], [staged / ".gitignore"])


def is_transient(work):
    with pytest.raises(dw.Error) as raised:
        work()
    return isinstance(raised.value, dw.TransientError)


@pytest.mark.parametrize("engine", ["postgresql", "mariadb"])
@pytest.mark.thorough
def test_which_errors_of_a_server_are_transient(engine, new_db):
    db = new_db(engine)
    assert is_transient(dw.connect(db.url.set(port=servers.free_port())).tables)
    assert not is_transient(dw.connect(db.url.set(password="wrong")).tables)
    assert not is_transient(dw.connect(db.url.set(database="none")).tables)
    assert not is_transient(db.query("SELECT * FROM none").count)
    codes = {"40001": True, "40P01": True, "53100": True, "55P03": True, "57014": False, "23505": False}
    with db.dw.session(write=True) as session:
        for code, expected in (codes if engine == "postgresql" else {1205: True, 1213: True, 1062: False}).items():
            sql = f"DO $$ BEGIN RAISE SQLSTATE '{code}'; END $$"
            sql = sql if engine == "postgresql" else f"SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = {code}"
            assert is_transient(lambda sql=sql: session.execute(Verbatim(sql))) == expected
        end = "SELECT pg_terminate_backend(pg_backend_pid())" if engine == "postgresql" else "KILL CONNECTION_ID()"
        assert is_transient(lambda: session.execute(Verbatim(end)))


def test_a_busy_file_and_a_conflict_are_transient(new_db, duck):
    lite = new_db("sqlite")
    with closing(sqlite3.connect(lite.url.database)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert is_transient(lambda: dw.load(frame((1, 1)), dw.connect(lite.spelled, wait=0.01).table("t")))
    duck.run("CREATE TABLE t AS SELECT 1 AS v")
    with duck.dw.session(write=True) as one, duck.dw.session(write=True) as two, one.transaction():
        one.execute(update := Verbatim("UPDATE t SET v = 2"))
        assert is_transient(lambda: two.execute(update))


@pytest.fixture(scope="module")
def server():
    with servers.postgresql_server() as server:
        yield server


def crashing(rows, server):
    """The server stops once the first rows have crossed."""
    for number, batch in enumerate(rows):
        yield batch
        if number == 0:
            server.stop()


@pytest.mark.thorough
def test_the_source_restarts_in_mid_extraction(server, plan, duck, monkeypatch):
    ehr, read, put, track = Db("postgresql", server.url), [], Checkpoints.put, postgresql.reading.track
    # The third range is wide, so that it cannot all be on its way when the server stops.
    wide = "repeat('x', CASE WHEN n BETWEEN 201 AND 300 THEN 400000 ELSE 1 END)"
    ehr.run(f"CREATE TABLE big AS SELECT n AS id, {wide} AS v FROM generate_series(1, 400) n")
    plan("tables: {big: {from: 'ehr:big', key: id, split: 4, verify: false}}", ehr=ehr)
    waits = []
    monkeypatch.setattr("dwtools.capture.ranges._READERS", 1)
    monkeypatch.setattr(Checkpoints, "put", lambda self, name, *rest: (put(self, name, *rest), read.append(name)))
    monkeypatch.setattr(
        postgresql.reading,
        "track",
        lambda rows, doing: crashing(rows, server) if 1 in read and not waits else track(rows, doing),
    )
    # The first retry finds it still down.
    monkeypatch.setattr("dwtools.plans.retries.pause", lambda s: (waits.append(s), len(waits) == 2 and server.start()))
    summary = night()
    assert (summary.ok, read, waits, flag(duck)) == (True, ["start", 0, 1, 2, 3], [60, 60], "1")
    assert duck.run("SELECT count(DISTINCT id), sum(length(v)) FROM big") == [(400, 40_000_300)]


@pytest.mark.thorough
def test_the_command_waits_between_tries_until_its_source_is_back(server, plan, duck):
    ehr = Db("postgresql", server.url)
    ehr.run("CREATE TABLE t AS SELECT 1 AS id")
    plan("retries: 10\nretry_wait: 2 seconds\ntables: {t: {from: 'ehr:t', key: id}}", ehr=ehr)
    server.stop()
    command = [sys.executable, "-m", "dwtools", "run", "nightly"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("try 1 of 11 failed, and the next is in 2 s" in line for line in process.stderr)
        server.start()
        process.communicate()
    assert (process.returncode, duck.read("t"), flag(duck)) == (0, [(1,)], "1")


@pytest.mark.thorough
def test_the_warehouse_restarts_in_mid_apply_and_before_the_end(server, plan, write, monkeypatch):
    wh, track, seen = Db("postgresql", server.url), postgresql.reading.track, []
    plan("workers: 1\ntables: {a: {from: a.csv, key: id}, b: {from: b.csv, key: id}}", wh=wh)
    assert night().ok
    write("b.csv", "id,v\n1,2\n2,2\n")

    def restart(_):
        server.start()
        seen.append(wh.read("b"))
        wait_for(lambda: alive(wh, run.id), 10)
        if len(seen) == 1:
            with wh.dw.session() as session:
                wait_for(lambda: session.is_locked("the nightly run"), 10)

    monkeypatch.setattr("dwtools.runs.lease._EVERY", 0.1)
    monkeypatch.setattr("dwtools.plans.retries.pause", restart)
    monkeypatch.setattr(
        postgresql.session,
        "track",
        lambda rows, doing: crashing(rows, server) if doing == "Writing b" and not seen else track(rows, doing),
    )
    run = dw.start_run(dw.read_plan())
    run.load()
    server.stop()
    assert (run.finish().ok, flag(wh), seen) == (True, "1", [[(1, 1)], [(1, 2), (2, 2)]])
    assert loads(wh)[2:] == [("a", "loaded"), ("b", "killed"), ("b", "loaded")]


@pytest.mark.thorough
def test_a_lost_snapshot_is_taken_again(server, plan, duck, monkeypatch):
    ehr, load = Db("postgresql", server.url), PlanTable.try_load
    ehr.run("CREATE TABLE small AS SELECT 1 AS id")
    plan("workers: 1\nsnapshot: ehr\ntables: {a: {from: 'ehr:small'}}", ehr=ehr)

    def load_and_stop(*given):
        monkeypatch.setattr(PlanTable, "try_load", load)
        return (load(*given), server.stop())[0]

    monkeypatch.setattr(PlanTable, "try_load", load_and_stop)
    monkeypatch.setattr("dwtools.plans.retries.pause", lambda _: server.start())
    summary = night()
    assert (summary.ok, "later snapshot of ehr" in " ".join(summary.tables[0].notes)) == (True, True)


@pytest.mark.thorough
def test_a_killed_run_is_resumed(plan, duck):
    plan("workers: 1\ntables: {a: {from: a.csv}, b: {from: b.csv}, c: {from: 'wh:b'}}")
    notebook = nbformat.read(ROOT / "notebooks/nightly.ipynb", 4)
    stall = """import pathlib, time
from dwtools.loading import pipeline
commit = pipeline.commit_plan
pipeline.commit_plan = lambda plan, *a: (pathlib.Path("stalled").touch(), time.sleep(99)) if plan.load.name == "b" else commit(plan, *a)"""  # noqa: E501
    notebook.cells.insert(4, nbformat.v4.new_code_cell(stall))
    Path("notebooks").mkdir()
    nbformat.write(notebook, "notebooks/nightly.ipynb")
    with subprocess.Popen([sys.executable, "-m", "dwtools", "run", "nightly"]) as runner:
        try:
            wait_for(Path("stalled").exists, 120)
        finally:
            runner.kill()
    shutil.rmtree("notebooks")
    killed = dw.connect("wh").query("SELECT run_id FROM dw_runs").to_arrow()[0][0].as_py()
    assert (alive(duck, killed), flag(duck)) == (False, "I")

    run = dwtools("run", "nightly", "--resume")
    assert (run.returncode, flag(duck)) == (0, "1"), run.stderr
    assert "All 3 tables loaded and verified (1 kept)." in run.stdout
    assert loads(duck) == [("a", "loaded"), ("b", "killed"), ("b", "loaded"), ("c", "loaded")]
    assert duck.run("SELECT status FROM dw_runs ORDER BY started_at") == [("dead",), ("finished",)]
    assert sorted(path.name for path in max(Path("reports").glob("nightly-*.logs")).iterdir()) == ["b.log", "c.log"]
    assert {path.stat().st_mode & 0o7 for path in Path("reports").glob("nightly-*")} == {0}
    again = dwtools("run", "nightly", "--resume")
    assert (again.returncode, again.stdout) == (0, "There is nothing to resume.\n")


FULL_DISK = """
import json, os, resource, signal, sys
from pathlib import Path
import dwtools as dw
from dwtools.plans import retries as retrying

is_mounted, suffix = sys.argv[1] == "True", sys.argv[2]
tables = {"a": {"from": "a.csv", "key": "id", "verify": False}}
plan = dw.read_plan(warehouse=f"disk/wh.{suffix}", tables=tables)
table, seen = plan.tables[0].target, []

def night():
    run = dw.start_run(plan)
    run.load()
    return run.finish()

def make_room(_=None):
    Path("disk/filler").unlink(missing_ok=True)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    seen.append(table.count())

night()
Path("a.csv").write_text("id,v\\n" + "".join(f"{n},{os.urandom(100).hex()}\\n" for n in range(30_000)))
retrying.pause = make_room
if is_mounted:
    free = os.statvfs("disk")
    Path("disk/filler").write_bytes(bytes(free.f_bavail * free.f_frsize - 2**20))
else:  # a file that is too large is a permanent error
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limit = Path(f"disk/wh.{suffix}").stat().st_size + 2**20
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        plan.tables[0].load()
    except dw.Error:
        make_room()
print(json.dumps([night().ok, seen, table.count()]))
"""


@pytest.mark.thorough
@pytest.mark.parametrize("suffix", ["duckdb", "sqlite"])
def test_a_full_disk(suffix, write):
    write("a.csv", "id,v\n1,x\n")
    Path("disk").mkdir()
    mounting = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=40m tmpfs disk && exec "$@"', "sh"]
    can_mount = (
        bool(shutil.which("unshare")) and subprocess.run([*mounting, "true"], capture_output=True).returncode == 0
    )
    command = [*mounting * can_mount, sys.executable, "-c", FULL_DISK, str(can_mount), suffix]
    run = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout) == [True, [1], 30_000], run.stderr


def part(**which):
    run = dw.start_run(dw.read_plan().part(**which))
    run.load()
    return run.finish()


def test_a_table_is_not_complete_until_it_is_verified(plan, duck):
    plan("tables: {a: {from: a.csv, key: id}, b: {from: b.csv, key: id}}")
    with closing(dw.start_run(dw.read_plan())) as run:
        run.plan.tables[0].load(run.id)
    assert (part(select="b").flag, dw.status(dw.read_plan()).ok) == ("0", False)
    assert (night(resume=True).flag, dw.status(dw.read_plan()).ok) == ("1", True)


@pytest.mark.thorough
def test_a_table_that_read_yesterday_s_rows_is_not_complete(plan, duck, write):
    plan("tables: {a: {from: a.csv, key: id}, b: {query: FROM a, key: id}}")
    night()
    Path("a.csv").unlink()
    night()
    part(select="b")
    write("a.csv", "id,v\n1,1\n2,2\n")
    assert part(select="a").flag == "0"
    other = dw.start_run(dw.read_plan(tables={"c": {"from": "c.csv"}}))  # another plan hides nothing from a resume
    other.load()
    other.finish()
    assert (night(resume=True).flag, duck.table("b").count()) == ("1", 2)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plan", "warehouse: wh\nworkers: 0\ntables: {a: {from: a.csv}}"),
        ("plan", "warehouse: wh  # here\ntables: {a: {from"),
        ("nightly", "plna: params/plan.yml"),
    ],
)
@pytest.mark.thorough
def test_any_refused_night_lowers_the_flag(plan, duck, write, name, text):
    plan("tables: {a: {from: a.csv, verify: false}}")
    night()
    write(f"params/{name}.yml", text)
    with pytest.raises(dw.ConfigError):
        run_notebook("nightly")
    dw.load("b.csv", duck.table("b"))
    assert flag(duck) == "0"
