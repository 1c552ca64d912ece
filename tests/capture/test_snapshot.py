"""Reading one source's tables as of one instant."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import dwtools as dw
from tests.support.databases import ENGINES
from tests.support.helpers import wait_for


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.thorough
def test_tables_read_in_a_snapshot_agree_whatever_is_written_meanwhile(engine, new_db, duck):
    source = new_db(engine)
    source.run(
        *(["PRAGMA journal_mode = WAL"] if engine == "sqlite" else []),
        "CREATE TABLE visits (id INT PRIMARY KEY)",
        "CREATE TABLE claims (id INT PRIMARY KEY, visit INT)",
        "INSERT INTO visits VALUES (1)",
        "INSERT INTO claims VALUES (1, 1)",
    )
    with source.dw.session(write=True) as writer:  # one process can write to a DuckDB file only if it opened it so
        writer.tables(None)
        with source.dw.snapshot() as frozen:
            source.run("INSERT INTO visits VALUES (2)", "INSERT INTO claims VALUES (2, 2)")
            dw.load(frozen.table("visits"), duck.table("visits"))
            with pytest.raises(dw.EngineError):
                frozen.query("SELECT nothing FROM nowhere").count()
            source.run("DELETE FROM claims WHERE id = 1")
            dw.load(frozen.table("claims"), duck.table("claims"))
            assert frozen.query("SELECT * FROM visits").count() == 1
            assert dw.diff(frozen.table("claims"), duck.table("claims"), key="id").ok
    assert (duck.read("visits"), duck.read("claims")) == ([(1,)], [(1, 1)])
    with pytest.raises(dw.ConfigError, match="only inside its with block"):
        frozen.table("visits").count()


def test_an_engine_without_snapshots_says_so(new_db):
    with pytest.raises(dw.ConfigError, match="cannot hold a snapshot"), new_db("generic").dw.snapshot():
        pass


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["postgresql", "mariadb"])
def test_a_table_that_was_truncated_and_filled_meanwhile_is_not_read_as_empty(engine, new_db, duck):
    source = new_db(engine)
    source.run("CREATE TABLE t (id INT PRIMARY KEY)", "INSERT INTO t VALUES (1)")
    with source.dw.snapshot() as frozen:
        source.run("TRUNCATE TABLE t", "INSERT INTO t VALUES (1)")
        with pytest.raises(dw.TransientError):
            dw.load(frozen.table("t"), duck.table("t"))
    assert "t" not in duck.dw.tables()


@pytest.mark.thorough
def test_a_read_gives_way_to_an_alteration_that_waits_for_its_snapshot(new_db, duck):
    source = new_db("postgresql")
    source.run("CREATE TABLE t (id INT PRIMARY KEY)")
    with ThreadPoolExecutor(1) as pool:
        with source.dw.snapshot() as frozen:
            frozen.table("t").count()
            altering = pool.submit(source.run, "ALTER TABLE t ADD COLUMN v INT")
            waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = 't'::regclass"
            wait_for(lambda: source.value(waiting))
            with pytest.raises(dw.TransientError, match="gave way"):
                dw.load(frozen.table("t"), duck.table("t"))
        altering.result()
