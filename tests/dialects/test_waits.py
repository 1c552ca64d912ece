"""Every wait for another session has a limit, and says what it is for."""

import logging
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import sqlalchemy as sa

import dwtools as dw
from dwtools.dialects.sql import Verbatim
from tests.support import drivers
from tests.support.helpers import counts, frame, wait_for

pytestmark = pytest.mark.engines

TABLE_LOCKS = {
    "postgresql": ["BEGIN", "LOCK TABLE s"],
    "mariadb": ["LOCK TABLES s WRITE"],
    "sqlite": ["BEGIN EXCLUSIVE"],
}
ROW_LOCKS = {
    "postgresql": ["BEGIN", "SELECT * FROM s FOR UPDATE"],
    "mariadb": ["BEGIN", "SELECT * FROM s FOR UPDATE"],
    "sqlite": ["BEGIN", "SELECT * FROM s"],  # a reader keeps a writer from committing
}
ENGINES = ["sqlite", *(pytest.param(name, marks=pytest.mark.thorough) for name in ("postgresql", "mariadb"))]


@contextmanager
def holding(db, statements):
    engine = sa.create_engine(db.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement).close()
        yield


@pytest.fixture(params=ENGINES)
def busy(request, new_db):
    db = new_db(request.param)
    dw.load(frame((1, "a"), (2, "b")), db.table("s"), key="id")
    return db


def the_lock(db):
    return rf"a lock on {'' if db.engine == 'sqlite' else 's in '}\S*db_\w+\S*, which "


def test_a_locked_source_is_given_up_on(busy, duck):
    impatient = dw.connect(busy.spelled, wait=0.1)
    with holding(busy, TABLE_LOCKS[busy.engine]):
        with pytest.raises(dw.EngineError, match=rf"Waited 0\.1 seconds for {the_lock(busy)}"):
            dw.load(impatient.table("s"), duck.table("t"))
        with pytest.raises(dw.EngineError, match=r"Waited 0\.1 seconds for a lock"):
            impatient.query("SELECT id FROM s").count()
    assert counts(dw.load(impatient.table("s"), duck.table("t"))) == {"inserted": 2}


def test_a_locked_target_is_given_up_on(busy):
    impatient = dw.connect(busy.spelled, wait=0.1)
    with (
        holding(busy, ROW_LOCKS[busy.engine]),
        pytest.raises(dw.EngineError, match=r"Waited 0\.1 seconds for a lock"),
    ):
        dw.load(frame((1, "c"), (2, "b")), impatient.table("s"), key="id")
    assert busy.read("s") == [(1, "a"), (2, "b")]


@pytest.mark.thorough
@pytest.mark.parametrize("locks", [TABLE_LOCKS, ROW_LOCKS], ids=["table", "row"])
def test_a_wait_is_told_and_ends_with_the_lock(busy, caplog, locks):
    caplog.set_level(logging.INFO, "dwtools")
    with ThreadPoolExecutor() as threads, holding(busy, locks[busy.engine]):
        load = threads.submit(dw.load, frame((1, "c"), (2, "b")), busy.table("s"), key="id")
        told = wait_for(lambda: [line for line in caplog.messages if line.startswith("Waiting for a lock")])
    assert ("which server process" in told[0]) == (busy.engine == "postgresql")
    assert counts(load.result()) == {"updated": 1, "unchanged": 1}


@pytest.mark.thorough
def test_a_lock_that_comes_before_the_bulk_read_is_given_up_on(new_db):
    db = new_db("postgresql")
    db.run("CREATE TABLE s (id int)")
    table = dw.connect(db.spelled, wait=0.1).table("s")
    with (
        closing(dw.dialects.Workspace.in_memory()) as workspace,
        table.open(workspace) as reading,
        holding(db, TABLE_LOCKS["postgresql"]),
        pytest.raises(dw.EngineError, match=rf"Waited 0\.1 seconds for {the_lock(db)}"),
    ):
        reading.stage({"id": "id"})


@pytest.mark.thorough
def test_a_shorter_limit_of_the_servers_is_kept(new_db):
    db = new_db("postgresql")
    db.run("CREATE TABLE s (id int)", f"ALTER DATABASE {db.url.database} SET lock_timeout = '50ms'")
    with holding(db, TABLE_LOCKS["postgresql"]), pytest.raises(dw.TransientError, match="lock timeout"):
        db.table("s").count()


@pytest.mark.parametrize(
    ("connect", "setting", "error"),
    [
        (drivers.sql_server, "SET LOCK_TIMEOUT 0", ("HY000", "Lock request time out. (1222) (SQLExecDirectW)")),
        (drivers.oracle, "DDL_LOCK_TIMEOUT = 0", ("ORA-00054: resource busy",)),
    ],
)
def test_sql_server_and_oracle_are_given_the_limit(monkeypatch, connect, setting, error):
    driver = connect(monkeypatch)
    driver.answer("DROP", drivers.Error(*error), ["none"])
    with (
        dw.connect(driver.dw.address.url, wait=0).session(write=True) as session,
        pytest.raises(dw.EngineError, match="Waited 0 seconds for a lock"),
    ):
        session.execute(Verbatim("DROP TABLE t"))
    assert driver.said(setting)


DYING_WRITER = """
import os, sqlite3, sys
writer = sqlite3.connect(sys.argv[1])
writer.execute("PRAGMA cache_size = 1")
writer.execute("UPDATE s SET v = zeroblob(100000)")
os._exit(0)
"""


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["DELETE", "TRUNCATE", "WAL"])
def test_a_sqlite_writer_dies_between_our_open_and_our_read(new_db, mode):
    db = new_db("sqlite")
    with closing(sqlite3.connect(db.url.database)) as maker:
        maker.executescript(f"PRAGMA journal_mode = {mode}; CREATE TABLE s (v TEXT); INSERT INTO s VALUES ('a'), ('b')")
    with closing(dw.dialects.Workspace.in_memory()) as workspace, db.table("s").open(workspace) as reading:
        subprocess.run([sys.executable, "-c", DYING_WRITER, db.url.database], check=True)
        staged = reading.stage({"v": "v"})
        assert workspace.fetch(sa.select(staged.text(0))) == [("a",), ("b",)]
