"""What dwtools saves itself, in reads and in memory, changes no result."""

import threading

import duckdb
import pytest

import dwtools as dw
from dwtools.core.types import INTEGER, Column
from dwtools.dialects import TableName, workspace_for
from dwtools.dialects.duckdb import memory
from dwtools.tables import DatabaseTable, slicing
from tests.support.databases import in_order, rows_of
from tests.support.helpers import counts, flag, frame

pytestmark = [pytest.mark.closes_files, pytest.mark.own_workspaces]


def test_a_quiet_night_reads_a_table_once_and_still_finds_an_edit(new_db, main_db, monkeypatch):
    ehr, reads, read = new_db("duckdb"), [], DatabaseTable.open
    ehr.run("CREATE TABLE t (id INTEGER PRIMARY KEY, v TEXT)", "INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    monkeypatch.setenv("WH", main_db.spelled)
    monkeypatch.setattr(DatabaseTable, "open", lambda *given, **how: (reads.append(1), read(*given, **how))[1])

    def night():
        reads.clear()
        run = dw.start_run(dw.read_plan(warehouse="wh", tables={"t": {"from": f"{ehr.url.database}:t"}}))
        run.load()
        assert (str(run.finish()), flag(main_db)) == ("t loaded and verified", "1")
        check = run.checks["t"]
        assert (check.found.unchanged, check.checked, check.found.rows.count()) == (2, "every row and column", 0)
        return len(reads)

    (params := ehr.dw.address.path.parent / "params").mkdir()
    (params / "connections.yml").write_text("wh: ${WH}")
    assert (night(), night()) == (2, 1)
    main_db.run("UPDATE t SET v = 'edited' WHERE id = 1")
    assert (night(), main_db.read("t")) == (2, [(1, "a"), (2, "b")])
    assert main_db.value("SELECT count(*) FROM dw_loads WHERE status = 'verified'") == 3
    assert dw.trail(main_db.dw).ok


def test_a_session_sees_a_table_that_another_thread_has_made(duck):
    def make():
        with duck.dw.session(write=True) as other, other.transaction():
            other.create(TableName("later"), [Column("id", INTEGER)])
            assert session.tables(None) == []

    with duck.dw.session(write=True) as session:
        assert session.tables(None) == []
        (thread := threading.Thread(target=make)).start()
        thread.join()
        assert session.tables(None) == ["later"]


def test_open_databases_share_the_memory(monkeypatch):
    def limit(workspace):
        return workspace._run("SELECT parse_formatted_bytes(current_setting('memory_limit'))").fetchall()[0][0]

    monkeypatch.setenv("DWTOOLS_MEMORY", "2GB")
    monkeypatch.setattr(memory, "_open", {})
    with workspace_for() as first:
        alone = limit(first)
        with workspace_for() as second:
            assert limit(second) + limit(first) == pytest.approx(alone, rel=0.1)
        assert 10**9 <= limit(first) == alone < 1.5 * 10**9


@pytest.mark.parametrize("own", ["SET memory_limit = '200MB'", "SELECT 1"])
def test_a_connection_of_the_users_keeps_its_settings(monkeypatch, duck, own):
    monkeypatch.setenv("DWTOOLS_MEMORY", "1GB")
    memory._defaults.cache_clear()
    with duckdb.connect(duck.url.database) as theirs:
        before = theirs.execute(f"{own}; {memory._ASK}").fetchall()
        dw.load(frame((1, "a")), duck.table("t"), key="id")
        assert theirs.execute(memory._ASK).fetchall() == before
    assert [memory._defaults()] == duckdb.connect().execute(memory._ASK).fetchall()


def test_running_out_of_memory_names_the_setting(monkeypatch, duck):
    monkeypatch.setenv("DWTOOLS_MEMORY", "1GB")
    duck.run("SELECT 1")
    with pytest.raises(dw.Error, match=r"Out of Memory.*DWTOOLS_MEMORY"):
        dw.load(duck.query("SELECT len(list(i)) AS n FROM range(200000000) AS t(i)"), dw.connect("w.duckdb").table("t"))


@pytest.mark.parametrize("size", ["lots", "100MB", "2"])
def test_a_memory_size_that_cannot_serve_is_refused(monkeypatch, duck, size):
    monkeypatch.setenv("DWTOOLS_MEMORY", size)
    with pytest.raises(dw.ConfigError, match=r"DWTOOLS_MEMORY.*at least 1GB"):
        dw.load(frame((1, "a")), duck.table("t"), key="id")
    duckdb.connect(duck.url.database, read_only=True).close()  # the file was let go


def test_slices_miss_no_key(duck, monkeypatch):
    made, real = [], slicing.pairwise
    monkeypatch.setattr(slicing, "_ROWS", 10)
    monkeypatch.setattr(slicing, "pairwise", lambda edges: made.append(edges) or real(edges))
    old = frame(*((id, "a") for id in range(-3, 40)), (None, "a"))
    new = frame(*((id, "ab"[id % 2]) for id in range(44)), (None, "b"))
    for before, after, expected in ((old, new, (4, 3, 21)), (new, old, (3, 4, 21))):
        found = dw.diff(before, after, key="id")
        assert (found.added, found.removed, found.changed, found.rows.count()) == (*expected, 28)
    dw.load(old, duck.table("t"), key="id")
    duck.run("INSERT INTO t (id, v) VALUES (2, 'a')")
    result = dw.load(new, duck.table("t"), key="id", missing="delete")
    assert counts(result) == {"inserted": 4, "updated": 22, "unchanged": 19, "deleted": 4}
    assert (duck.read("t"), len(made)) == (in_order(rows_of(new)), 3)
