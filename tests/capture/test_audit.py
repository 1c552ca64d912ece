"""The audit layer: what its triggers record, what they must not disturb, and the feed that reads them."""

import json
import random
import shutil
import sqlite3
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import groupby, pairwise

import pymysql
import pytest
import sqlalchemy as sa
from click.testing import CliRunner

import dwtools as dw
from dwtools.capture import audit_offset
from dwtools.capture.audit import AuditFeed
from dwtools.capture.audit_layer import audit_sql, install_audit, remove_audit
from dwtools.capture.feed import EVENT_COLUMNS, Request
from dwtools.cli.audit import audit
from dwtools.core import types
from dwtools.core.types import Column, Limit
from dwtools.dialects import Shape, TableName, workspace_for
from dwtools.dialects.sqlite.triggers import SQLiteLayer
from dwtools.dialects.sqlserver.triggers import SQLServerLayer
from dwtools.dialects.triggers import Changes, Field, Layer
from dwtools.tables.conversion.rows import convert
from dwtools.tables.staged import NUMBER
from tests.support import servers
from tests.support.databases import in_order, rows_of
from tests.support.helpers import counts, lacking, wait_for

SERVERS = ["postgresql", "mariadb"]
on_servers = pytest.mark.parametrize("db", SERVERS, indirect=True)
on_postgresql = pytest.mark.parametrize("db", ["postgresql"], indirect=True)
on_mariadb = pytest.mark.parametrize("db", ["mariadb"], indirect=True)
on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)
FOREVER = datetime(9999, 12, 31)


@pytest.fixture(params=[*SERVERS, "sqlite"])
def db(request, new_db):
    return new_db(request.param)


def make(db, rows=3):
    db.run("CREATE TABLE t (id INTEGER PRIMARY KEY, v VARCHAR(10))")
    if rows:
        db.run("INSERT INTO t VALUES " + ", ".join(f"({i}, 'a')" for i in range(1, rows + 1)))
    return db.table("t")


@pytest.fixture
def t(db):
    table = make(db)
    assert install_audit(table) == ["t"]
    return table


@contextmanager
def connected(db, *first, url=None):
    """A connection that stays open, as a function that runs a statement. Transactions need a BEGIN."""
    engine = sa.create_engine(url or db.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with closing(engine.raw_connection()) as connection, closing(connection.cursor()) as cursor:

        def run(*statements):
            for statement in statements:
                cursor.execute(statement)
            return list(cursor.fetchall()) if cursor.description else cursor

        run(*first or ["SELECT 1"])
        yield run


def check(db):
    """The view equals the table, and each key's versions follow one another without overlap."""
    assert db.rows("SELECT * FROM t_view") == db.rows("SELECT * FROM t")
    own = "effective_start_datetime, effective_end_datetime, current_YN, dw_event"
    rows = db.run(f"SELECT id, {own} FROM t_audit ORDER BY dw_sequence")
    for _, found in groupby(sorted(rows, key=lambda row: row[0]), key=lambda row: row[0]):
        versions = [(*(datetime.fromisoformat(str(at)) for at in row[1:3]), *row[3:]) for row in found]
        for start, end, flag, event in versions:
            assert start <= end and (flag == "Y") == (end == FOREVER) and (event == "put" or start == end)
        for (_, end, _, event), (start, *_) in pairwise(versions):
            assert end == start if event == "put" else end <= start
        assert versions[-1][2:] in (("Y", "put"), ("N", "delete"))


def objects(db):
    sql = {
        "sqlite": "SELECT name FROM sqlite_master WHERE name NOT LIKE 'sqlite%'",
        "postgresql": """SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace
            AND relkind IN ('r', 'v') UNION SELECT tgname FROM pg_trigger
            UNION SELECT proname FROM pg_proc WHERE proname LIKE 'dw%'""",
        "mariadb": """SELECT table_name FROM information_schema.tables WHERE table_schema = database()
            UNION SELECT trigger_name FROM information_schema.triggers WHERE trigger_schema = database()""",
    }
    return {name.rsplit("_")[-1] if name.startswith("dw_") else name for (name,) in db.run(sql[db.engine])}


class Reader:
    """Follows a feed as a load would. Each call gives the new events, as the row and then what happened to it."""

    def __init__(self, table, key=("id",)):
        self.table, self.key, self.bookmark, self.numbers = table, key, None, []

    def __call__(self, table=None):
        feed = AuditFeed(table or self.table)
        with workspace_for() as workspace, feed.open(workspace) as reading:
            events = feed.read(workspace, reading, Request(self.key, self.bookmark, "test", True))
            assert events.staged.raw.columns == (*reading.columns, *EVENT_COLUMNS)
            typed = convert(events.staged, declared={}, keep_all=True)
            select = sa.select(*(typed.rows.c[c.name] for c in typed.columns)).order_by(typed.rows.c[NUMBER])
            self.rows = rows_of(workspace.arrow(select))
        self.bookmark, self.is_whole = json.loads(json.dumps(events.bookmark)), events.is_whole
        self.numbers += [int(row[-3]) for row in self.rows]
        return [row[:-3] for row in self.rows]


@pytest.fixture
def read(t):
    reader = Reader(t)
    assert in_order(reader()) == [(1, "a", "put"), (2, "a", "put"), (3, "a", "put")] and reader.is_whole
    return reader


# What is recorded


def test_500_rows_and_250_updates(db):
    install_audit(make(db, 500))
    db.run("UPDATE t SET v = 'b' WHERE id <= 250")
    assert db.value("SELECT count(*) FROM t_audit") == 750
    assert db.value("SELECT count(*) FROM t_audit WHERE current_YN = 'Y'") == 500
    check(db)


def test_each_kind_of_change_is_an_event_stamped_in_utc(db, read):
    zone = {"postgresql": "SET timezone = 'Asia/Tokyo'", "mariadb": "SET time_zone = '-07:00'", "sqlite": "SELECT 1"}
    db.run(
        zone[db.engine],
        "INSERT INTO t VALUES (4, NULL)",
        "UPDATE t SET v = '' WHERE id = 1",
        "DELETE FROM t WHERE id = 2",
        "UPDATE t SET id = 2 WHERE id = 3",
        *("BEGIN", "DELETE FROM t", "ROLLBACK"),
    )
    assert read() == [(4, None, "put"), (1, "", "put"), (2, None, "delete"), (3, None, "delete"), (2, "a", "put")]
    now = datetime.now(UTC).replace(tzinfo=None)
    assert all(abs(at - now) < timedelta(minutes=1) and lacks is None for *_, at, lacks in read.rows)
    assert read() == [] and not read.is_whole
    check(db)


@pytest.mark.thorough
def test_keys_are_compared_exactly_under_a_lax_collation(db):
    if db.engine == "postgresql":
        db.run("CREATE EXTENSION citext")
    lax = {"postgresql": "citext", "mariadb": "VARCHAR(9)", "sqlite": "TEXT COLLATE NOCASE"}[db.engine]
    db.run(f"CREATE TABLE t (n INTEGER, id {lax}, v {lax}, PRIMARY KEY (id, n))", "INSERT INTO t VALUES (1, 'a', 'x')")
    install_audit(db.table("t"))
    read = Reader(db.table("t"), ("n", "id"))
    read()
    db.run("UPDATE t SET id = 'A'")
    assert read() == [(1, "a", None, "delete"), (1, "A", "x", "put")]
    assert db.value("SELECT count(*) FROM t_view WHERE v = 'X'") == 1
    remove_audit(db.table("t"))
    db.run("UPDATE t SET id = 'a'")
    install_audit(db.table("t"))
    assert read() == [(1, "A", None, "delete"), (1, "a", "x", "put")]
    check(db)


@pytest.mark.thorough
def test_stamps_never_run_backwards(db, t):
    remove_audit(t)
    db.run(
        "UPDATE t_audit SET effective_start_datetime = '2999-01-01 00:00:00.000001'",
        "UPDATE t SET v = 'b' WHERE id = 3",
    )
    install_audit(t)
    db.run("UPDATE t SET v = 'c'", "DELETE FROM t WHERE id = 1", "INSERT INTO t VALUES (1, 'd')")
    check(db)


def test_names_stay_text(db):
    names = ["Select", 'a"b`c', "it's 100% :x %s", "$$ $dw$ \\", "new", "found", "é // ;"]
    table = "O\"d`d' 5% :t $dw$"
    live, view, *quoted = ('"' + name.replace('"', '""') + '"' for name in (table, f"{table}_view", *names))
    db.run(
        f"CREATE TABLE {live} ({', '.join(f'{q} VARCHAR(5)' for q in quoted)}, PRIMARY KEY ({', '.join(quoted[:4])}))"
    )
    db.run(f"INSERT INTO {live} VALUES ({', '.join(['1'] * 7)})")
    install_audit(db.table(table))
    db.run(f"UPDATE {live} SET {quoted[1]} = '2'", f"ALTER TABLE {live} ADD more INTEGER DEFAULT 7")
    install_audit(db.table(table))
    assert db.rows(f"SELECT * FROM {view}") == db.rows(f"SELECT * FROM {live}")
    assert [row[-1] for row in Reader(db.table(table), names[:4])()] == ["put", "delete", "put", "put"]
    if db.engine == "postgresql":
        db.run(f"TRUNCATE {live}")
    remove_audit(db.table(table), drop=True)
    assert objects(db) == {table}


TYPED = {
    "postgresql": [
        "CREATE TYPE mood AS ENUM ('x', 'y')",
        "CREATE DOMAIN sure AS numeric(30, 10) NOT NULL",
        "CREATE DOMAIN moody AS mood",
        """CREATE TABLE t (id bigint GENERATED ALWAYS AS IDENTITY, m moody, a sure, b json, c mood[], d timestamptz,
            e char(4) COLLATE "POSIX", f money, g real, h bytea, n int NOT NULL UNIQUE DEFAULT 1,
            twice int GENERATED ALWAYS AS (n * 2) STORED, PRIMARY KEY (id, m) INCLUDE (n))""",
        """INSERT INTO t (m, a, b, c, d, e, f, g, h) VALUES ('x', 12345678901234567890.0123456789, '{"a":  1}', '{y}',
            '0001-01-02 03:04:05.678901+00', 'ab', 1.25, 0.1, '\\x00ff')""",
    ],
    "mariadb": [
        """CREATE TABLE t (id BIGINT UNSIGNED AUTO_INCREMENT, m TEXT, a DECIMAL(30, 10) NOT NULL, b JSON,
            c ENUM('x', 'it''s'), d TIMESTAMP(6) NOT NULL DEFAULT '2001-01-01', e VARCHAR(4) CHARSET utf8mb4, f BIT(9),
            g FLOAT, h BLOB, z DATE, n INT NOT NULL UNIQUE DEFAULT 1, twice INT AS (n * 2) VIRTUAL,
            PRIMARY KEY (id, m(3)))""",
        """INSERT INTO t (m, a, b, c, e, f, g, h, z) VALUES ('longer', 12345678901234567890.0123456789, '{"a":  1}',
            'no such', '🙂', 257, 0.1, x'00ff', '0000-00-00')""",
    ],
    "sqlite": [
        """CREATE TABLE t (id INTEGER, m TEXT, a ANY, h BLOB, g REAL, n INTEGER NOT NULL UNIQUE DEFAULT 1,
            twice INTEGER GENERATED ALWAYS AS (n * 2), PRIMARY KEY (id, m)) STRICT, WITHOUT ROWID""",
        "INSERT INTO t (id, m, a, h, g) VALUES (1, 'x', '007', x'00ff', 0.1)",
    ],
}


@pytest.mark.thorough
def test_values_arrive_as_the_live_table_gives_them(db):
    db.run(*TYPED[db.engine])
    t = db.table("t")
    install_audit(t)
    before = db.read("t")
    db.run("UPDATE t SET n = 2")
    after = db.read("t")
    assert install_audit(t) == []
    db.run("DELETE FROM t")
    first, second, gone = Reader(t, ("id", "m"))()
    assert [first[:-1], second[:-1]] == before + after
    assert gone == (*first[:2], *[None] * (len(first) - 3), "delete")


@pytest.mark.parametrize("db", ["postgresql", "sqlite"], indirect=True)
@pytest.mark.thorough
def test_a_trigger_of_the_users_that_changes_the_row_again(db, t):
    touch = "UPDATE t SET v = 'touched' WHERE id = NEW.id;"
    if db.engine == "sqlite":
        db.run(f"CREATE TRIGGER a AFTER UPDATE ON t WHEN NEW.v = 'b' BEGIN {touch} END")
    else:
        db.run(
            f"CREATE FUNCTION f() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {touch} RETURN NULL; END $$",
            "CREATE TRIGGER a AFTER UPDATE ON t FOR EACH ROW WHEN (NEW.v = 'b') EXECUTE FUNCTION f()",
        )
    db.run("UPDATE t SET id = id - 1", "UPDATE t SET v = 'b'")
    check(db)


@on_postgresql
def test_truncate_and_partitions(db):
    db.run(
        "CREATE SCHEMA s",
        "CREATE TABLE s.t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id)",
        "CREATE TABLE s.low PARTITION OF s.t FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE s.high (v text, id int NOT NULL)",
        "ALTER TABLE s.t ATTACH PARTITION s.high FOR VALUES FROM (10) TO (20)",
    )
    install_audit(db.table("s.t"))
    db.run("INSERT INTO s.low VALUES (1, 'a')", "UPDATE s.t SET id = 11", "TRUNCATE s.t")
    assert Reader(db.table("s.t"))() == [(1, "a", "put"), (1, None, "delete"), (11, "a", "put"), (11, None, "delete")]
    assert db.rows("SELECT * FROM s.t_view") == []


@on_sqlite
@pytest.mark.parametrize("recursive", ["ON", "OFF"])
def test_replace(db, recursive):
    db.run(
        "CREATE TABLE t (id TEXT COLLATE NOCASE PRIMARY KEY, v)", "INSERT INTO t VALUES ('a', 1), ('b', 1), ('c', 1)"
    )
    install_audit(db.table("t"))
    db.run(
        f"PRAGMA recursive_triggers = {recursive}",
        "INSERT OR REPLACE INTO t VALUES ('a', 2), ('B', 2)",
        "UPDATE OR REPLACE t SET id = 'a' WHERE id = 'c'",
    )
    check(db)
    db.run("INSERT INTO t VALUES (NULL, 1)", "UPDATE t SET v = 3")
    assert db.rows("SELECT * FROM t_view") == [(None, 3), ("B", 3), ("a", 3)]
    assert db.rows("SELECT DISTINCT length(effective_start_datetime), length(effective_end_datetime) FROM t_audit") == [
        (26, 26)
    ]


# Installing and removing


@pytest.mark.thorough
def test_installing_again_catches_up(db, t, read):
    assert install_audit([t]) == []
    assert remove_audit(t) == ["t"] and remove_audit(t) == []
    assert objects(db) - {"key"} == {"t", "t_audit", "state"}
    with pytest.raises(dw.ConfigError, match=r"has no audit layer\. Install it again"):
        read()
    db.run("UPDATE t SET v = 'A' WHERE id = 1", "DELETE FROM t WHERE id = 2", "INSERT INTO t VALUES (4, 'd')")
    assert install_audit(t) == ["t"]
    assert in_order(read()) == [(1, "A", "put"), (2, None, "delete"), (4, "d", "put")] and not read.is_whole
    check(db)
    assert remove_audit(t, drop=True) == ["t"]
    assert objects(db) == {"t"}


@pytest.mark.thorough
def test_new_and_dropped_columns(db, t, read):
    db.run("ALTER TABLE t ADD w INTEGER", "UPDATE t SET w = 7 WHERE id = 1")
    with pytest.raises(dw.ConfigError, match=r"other columns.*dwtools audit install"):
        read()
    install_audit(t)
    assert read()[-1] == (1, "a", 7, "put")
    if db.engine != "mariadb":
        with pytest.raises(Exception, match=r"depend|error in trigger"):
            db.run("ALTER TABLE t DROP COLUMN v")
        remove_audit(t)
    db.run("ALTER TABLE t DROP COLUMN v", "UPDATE t SET w = 8 WHERE id = 2")
    install_audit(t)
    assert read() == [(2, 8, "put")]
    assert db.value("SELECT v FROM t_audit WHERE dw_sequence = 1") == "a"
    check(db)


@pytest.mark.thorough
def test_a_renamed_column_or_table_stops_no_write(db, t, read):
    db.run("ALTER TABLE t RENAME COLUMN v TO w", "UPDATE t SET w = 'b' WHERE id = 1", "INSERT INTO t VALUES (4, 'd')")
    with pytest.raises(dw.ConfigError, match="Install it again"):
        read()
    db.run("ALTER TABLE t RENAME TO old", "DELETE FROM old WHERE id = 2")
    db.run("CREATE TABLE t (id INTEGER PRIMARY KEY, w VARCHAR(10))", "INSERT INTO t SELECT * FROM old")
    install_audit(t)
    db.run("UPDATE old SET w = 'x'")
    assert install_audit(t) == []
    check(db)


@on_servers
@pytest.mark.thorough
def test_a_wider_type_is_followed_and_a_narrower_one_loses_no_history(db, t, read):
    alter = "ALTER TABLE t MODIFY {} {}" if db.engine == "mariadb" else "ALTER TABLE t ALTER {} TYPE {}"
    if db.engine == "postgresql":
        remove_audit(t)
    db.run(
        alter.format("v", "VARCHAR(20)"), alter.format("id", "BIGINT"), "UPDATE t SET v = 'eleven long' WHERE id = 1"
    )
    install_audit(t)
    assert read() == [(1, "eleven long", "put")]
    remove_audit(t)
    db.run("UPDATE t SET v = 'b'", alter.format("v", "VARCHAR(2)"))
    install_audit(t)
    assert ("eleven long",) in db.rows("SELECT dw_was_1_v FROM t_audit")
    check(db)
    remove_audit(t)
    db.run(alter.format("id", "SMALLINT"))
    with pytest.raises(dw.ConfigError, match="key column 'id'"):
        install_audit(t)


@pytest.mark.thorough
def test_a_missing_trigger_is_noticed(db, t, read):
    name = SQLiteLayer(TableName("t")).stem + "_delete"
    db.run("ALTER TABLE t DISABLE TRIGGER USER" if db.engine == "postgresql" else f"DROP TRIGGER {name}")
    db.run("DELETE FROM t WHERE id = 1")
    with pytest.raises(dw.ConfigError, match="missing or disabled"):
        read()
    install_audit(t)
    assert read() == [(1, None, "delete")]


@on_mariadb
@pytest.mark.thorough
def test_installing_again_records_what_the_triggers_could_not_see(db, t, read):
    db.run("TRUNCATE t", "INSERT INTO t VALUES (1, 'b')")
    assert install_audit(t) == ["t"]
    assert read() == [(1, "b", "put"), (2, None, "delete"), (3, None, "delete")]
    check(db)


@pytest.mark.thorough
def test_refusals_change_nothing(db):
    make(db)
    cases = {
        "loose": ("CREATE TABLE loose (id INTEGER NOT NULL UNIQUE)", "no primary key"),
        "v": ("CREATE VIEW v AS SELECT * FROM t", "is a view"),
        "c": ("CREATE TABLE c (id INTEGER PRIMARY KEY, Current_yn INTEGER)", "a name that the audit layer needs"),
        "tt": ("SELECT 1", "Did you mean 't'"),
    }
    if db.engine != "sqlite":
        cases["x" * 59] = (f"CREATE TABLE {'x' * 59} (id INTEGER PRIMARY KEY)", "so long a name")
    if db.engine == "postgresql":
        cases["d"] = ("CREATE TABLE d (id INTEGER PRIMARY KEY DEFERRABLE)", "deferrable")
        cases["p"] = ("CREATE TABLE p (id INTEGER PRIMARY KEY); CREATE TABLE q () INHERITS (p)", "inherit")
    if db.engine == "mariadb":
        cases["m"] = ("CREATE TABLE m (id INTEGER PRIMARY KEY) ENGINE = MyISAM", "no transactions")
    db.run(*(sql for sql, _ in cases.values()))
    before = objects(db)
    for name, (_, message) in cases.items():
        with pytest.raises(dw.ConfigError, match=message):
            install_audit([db.table("t"), db.table(name)])
    assert objects(db) == before


@pytest.mark.thorough
def test_the_users_own_objects_are_never_replaced_or_dropped(db):
    t = make(db)
    db.run("CREATE TABLE t_audit (id INTEGER)")
    with pytest.raises(dw.ConfigError, match="needs the name 't_audit'"):
        install_audit(t)
    assert remove_audit(t, drop=True) == []
    db.run("DROP TABLE t_audit")
    install_audit(t)
    db.run("DROP VIEW t_view", "CREATE VIEW t_view AS SELECT id FROM t")
    with pytest.raises(dw.ConfigError, match="needs the name 't_view'"):
        install_audit(t)
    remove_audit(t, drop=True)
    assert objects(db) == {"t", "t_view"}


@on_sqlite
def test_what_cannot_be_audited_or_read(db, t, duck):
    duck.run("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    for table, message in [
        (duck.table("t"), "is a duckdb database"),
        (db.query("SELECT 1"), "Only a"),
        ("t", "Only a"),
    ]:
        with pytest.raises(dw.ConfigError, match=message):
            install_audit(table)
    with pytest.raises(dw.ConfigError, match=r"primary key \(id\), but the load's key is \(v\)"):
        Reader(t, ["v"])()
    db.run("DROP TABLE t", "CREATE TABLE t (id INTEGER, v VARCHAR(10) PRIMARY KEY)")
    with pytest.raises(dw.ConfigError, match="another primary key"):
        install_audit(t)
    db.run("DROP TABLE t")
    assert remove_audit(t, drop=True) == ["t"] and objects(db) == set()


@pytest.mark.thorough
def test_a_failure_half_way_leaves_nothing(db, monkeypatch):
    t = make(db)
    monkeypatch.setattr(Layer, "create_view", lambda *_: "SELECT nonsense")
    with pytest.raises(dw.EngineError, match="was not installed"):
        install_audit(t)
    assert objects(db) == {"t"}


@pytest.mark.thorough
@on_servers
def test_installing_gives_up_on_a_busy_table(db):
    make(db)
    with connected(db, "BEGIN", "UPDATE t SET v = 'b'"), pytest.raises(dw.EngineError, match="seconds for a lock"):
        install_audit(dw.connect(db.spelled, wait=1).table("t"))
    assert objects(db) == {"t"}
    install_audit(db.table("t"))
    db.run("ALTER TABLE t ADD w INTEGER")
    with connected(db, "BEGIN", "UPDATE t SET v = 'b'"), pytest.raises(dw.EngineError, match="seconds for a lock"):
        install_audit(dw.connect(db.spelled, wait=1).table("t"))
    db.run("DELETE FROM t")
    assert db.rows("SELECT * FROM t_view") == []  # the old triggers go on recording


@pytest.mark.thorough
def test_the_script_runs_in_the_engines_own_client(db):
    t = make(db)
    script, url = audit_sql(t), db.url
    assert objects(db) == {"t"}
    if db.engine == "sqlite":
        with closing(sqlite3.connect(url.database)) as connection:
            connection.executescript(script)
    else:
        command = {
            "postgresql": ["psql", "-X", "-vON_ERROR_STOP=1", db.spelled.replace("+psycopg", "")],
            "mariadb": [
                "mariadb",
                "--no-defaults",
                f"-h{url.host}",
                f"-P{url.port}",
                "-uetl",
                f"-p{url.password}",
                url.database,
            ],
        }[db.engine]
        if not shutil.which(command[0]):
            lacking(f"{command[0]} is not installed")
        subprocess.run(command, input=script, text=True, check=True, capture_output=True)
    db.run("UPDATE t SET v = 'b'")
    check(db)
    assert install_audit(t) == []


def test_the_sql_server_script():
    shape = Shape(
        (Column("id]", types.TEXT, False, Limit(length=9)), Column("it's", types.INTEGER), Column("rv", types.BINARY)),
        ("id]",),
    )
    layer = SQLServerLayer(TableName("t", "dbo"), [Field(column) for column in shape.columns], shape.primary_key)
    script = layer.script(layer.install(Changes()))
    assert script.startswith("-- UNTESTED")
    for part in (
        "dw_live.[id]]], dw_live.[it''s], CAST(dw_live.[rv] AS VARBINARY(MAX)) AS [rv] INTO [dbo].[t_audit]",
        "EXEC (N'CREATE TRIGGER [dbo].",  # each must be first in its batch
        "EXEC (N'CREATE VIEW [dbo].[t_view]",
        "AFTER INSERT, UPDATE, DELETE AS\nSET NOCOUNT ON;",
    ):
        assert part in script


@on_sqlite
def test_the_command_line(db):
    make(db)

    def run(verb, *more):
        return CliRunner().invoke(audit, [verb, db.url.database, "t", *more], catch_exceptions=False).output

    assert run("sql").startswith("BEGIN IMMEDIATE;")
    assert [run("install"), run("install")] == ["t: installed\n", "t: up to date\n"]
    assert [run("remove"), run("remove")] == ["t: removed, history kept\n", "t: nothing to remove\n"]
    assert run("remove", "--drop") == "t: removed, history dropped\n"


# Doing no harm


@contextmanager
def user(db, *grants):
    name = f"u{uuid.uuid4().hex[:8]}"
    login = f"PASSWORD '{servers.PASSWORD}'" if db.engine == "postgresql" else f"IDENTIFIED BY '{servers.PASSWORD}'"
    db.run(f"CREATE USER {name} {login}", *(f"GRANT {grant} TO {name}" for grant in grants))
    yield db.url.set(username=name)


@on_servers
def test_writers_need_no_new_rights_and_loads_only_select(db, t):
    with user(db, "SELECT, INSERT, UPDATE, DELETE ON t") as url, connected(db, url=url) as run:
        run("INSERT INTO t VALUES (4, 'd')", "UPDATE t SET v = 'b'", "DELETE FROM t WHERE id = 1")
        with pytest.raises(Exception, match="denied"):
            run("SELECT * FROM t_audit")
        if db.engine == "postgresql":
            mine = "SELECT has_function_privilege(oid, 'EXECUTE') FROM pg_proc WHERE proname LIKE 'dw%'"
            assert run(mine) == [(False,), (False,)]
    check(db)
    everything = "ALL TABLES IN SCHEMA public" if db.engine == "postgresql" else f"{db.url.database}.*"
    with user(db, f"SELECT ON {everything}") as url:
        assert len(Reader(dw.connect(url).table("t"))()) == 9


@pytest.mark.parametrize("db", ["mariadb", "sqlite"], indirect=True)
def test_a_writer_sees_its_own_new_key_row_count_and_zone(db):
    db.run(f"CREATE TABLE t (id INTEGER PRIMARY KEY {'AUTO_INCREMENT' * (db.engine == 'mariadb')}, v INTEGER)")
    install_audit(db.table("t"))
    with connected(db, "INSERT INTO t VALUES (50, 0)") as run:
        assert run("INSERT INTO t (v) VALUES (1)").lastrowid == 51
        assert run("UPDATE t SET v = 2").rowcount == 2
        if db.engine == "mariadb":
            assert run("SELECT LAST_INSERT_ID(), @@time_zone") == [(51, "+09:00")]


@on_servers
@pytest.mark.thorough
def test_dropping_the_audit_table_stops_no_write(db, t):
    db.run("DROP TABLE t_audit CASCADE", "UPDATE t SET v = 'b'", "DELETE FROM t WHERE id = 1")
    install_audit(t)
    check(db)


@pytest.mark.thorough
def test_a_write_reads_few_rows_however_long_the_history(db):
    install_audit(make(db, 300))
    db.run("BEGIN", *["UPDATE t SET v = 'b' WHERE id = 1"] * 200, "COMMIT")
    writes = ("UPDATE t SET v = 'c' WHERE id = 1", "DELETE FROM t WHERE id = 2", "INSERT INTO t VALUES (2, 'c')")
    with connected(db, "BEGIN") as run:
        if db.engine == "sqlite":
            steps = []
            run("UPDATE t SET v = v WHERE 0").connection.set_progress_handler(lambda: steps.append(1), 20)
            run(*writes)
            assert len(steps) < 75
        elif db.engine == "mariadb":
            assert sum(int(n) for _, n in run(*writes, "SHOW SESSION STATUS LIKE 'Handler_read%'")) < 50
        else:
            read = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
            assert run(*writes, read)[0][0] < 50


@on_servers
@pytest.mark.thorough
def test_a_transaction_older_than_the_layer_makes_no_second_current_row(db):
    t = make(db)
    db.run("CREATE TABLE other (id INTEGER)")
    begin = "START TRANSACTION " + ("ISOLATION LEVEL REPEATABLE READ" if db.engine == "postgresql" else "")
    with connected(db, begin, "SELECT * FROM other") as run:
        install_audit(t)
        with pytest.raises(Exception, match=r"Try it again|insufficient history|retry transaction"):
            run("UPDATE t SET v = 'b'")
        run("ROLLBACK", begin, "UPDATE t SET v = 'b'", "COMMIT")
    check(db)


@on_mariadb
def test_writers_of_neighbouring_keys_never_wait_for_each_other(db, t):
    start = ("SET innodb_lock_wait_timeout = 0", "BEGIN", "SELECT * FROM t")
    with connected(db, *start) as one, connected(db, *start) as two:
        db.run("UPDATE t SET v = 'b'")  # so that neither's snapshot has the current rows
        for statement in (
            "UPDATE t SET v = 'c' WHERE id = {}",
            "INSERT INTO t VALUES (1{}, 'c')",
            "DELETE FROM t WHERE id = {}",
        ):
            one(statement.format(1))
            two(statement.format(2))
        one("COMMIT")
        two("COMMIT")
    check(db)


@pytest.mark.parametrize("seconds", [0.3, pytest.param(4, marks=pytest.mark.thorough)])
def test_installing_and_reading_under_concurrent_writers(db, seconds):
    t, stop, done, installed = make(db, 40), [], [], []

    def write(n):
        """Each has its own keys, which lie between the others'."""
        dice, mine = random.Random(n), range(n + 1, 41, 4)
        with connected(db) as run:
            while not stop:
                # MariaDB may end a transaction that DDL is waiting for. Any later deadlock is the triggers' fault.
                excused = [pymysql.OperationalError] * (not installed)
                with suppress(*excused):
                    run("BEGIN IMMEDIATE" if db.engine == "sqlite" else "BEGIN", "SELECT count(*) FROM t")
                    for key in dice.sample(mine, 3):
                        run(f"UPDATE t SET v = '{dice.randrange(999)}' WHERE id = {key}")
                        if dice.random() < 0.3:
                            run(f"DELETE FROM t WHERE id = {key}", f"INSERT INTO t VALUES ({key}, 'new')")
                    run("COMMIT" if dice.random() < 0.8 else "ROLLBACK")
                done.append(n)
                time.sleep(0.02 * (db.engine == "sqlite"))

    read, events = Reader(t), []
    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, n) for n in range(4)]
        try:
            wait_for(lambda: len(done) > 4)
            installed += install_audit(t)
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                events += read()
        finally:
            stop.append(True)
        for writer in writers:
            writer.result()
    events += read()
    check(db)
    assert sorted(read.numbers) == [n for (n,) in db.rows("SELECT dw_sequence FROM t_audit")]
    assert sorted({key: v for key, v, _ in events}.items()) == db.rows("SELECT * FROM t")


# The feed


@on_servers
@pytest.mark.parametrize("ranges", [pytest.param(200, marks=pytest.mark.thorough), 2])
def test_a_slow_transaction_is_delivered_once(db, read, ranges, monkeypatch):
    monkeypatch.setattr(audit_offset, "_MAX_RANGES", ranges)
    with connected(db, "BEGIN") as slow, connected(db, "BEGIN") as slower, connected(db) as quick:
        for n in range(10, 50, 10):
            slow(f"INSERT INTO t VALUES ({n}, 'slow')")
            slower(f"INSERT INTO t VALUES ({n + 1}, 'slower')")
            quick(f"INSERT INTO t VALUES ({n + 2}, 'quick')")
        assert [row[0] for row in read()] == [12, 22, 32, 42]
        slower("COMMIT")
        assert [row[0] for row in read()] == [11, 21, 31, 41]
        slow("COMMIT")
    assert [row[0] for row in read()] == [10, 20, 30, 40]
    assert read() == [] and not read.is_whole


@on_servers
@pytest.mark.thorough
def test_a_gap_is_given_up_after_a_week(db, read):
    db.run("BEGIN", "DELETE FROM t", "ROLLBACK", "DELETE FROM t WHERE id = 1")
    read()
    (gap,) = read.bookmark["gaps"]
    for days, left in [(6, 1), (8, 0)]:
        read.bookmark["gaps"][0][2] = (datetime.fromisoformat(gap[2]) - timedelta(days=days)).isoformat()
        assert read() == [] and len(read.bookmark["gaps"]) == left


@pytest.mark.thorough
def test_a_new_audit_table_is_read_afresh(db, t, read):
    remove_audit(t, drop=True)
    db.run("DELETE FROM t WHERE id = 1", "INSERT INTO t VALUES (4, 'a'), (5, 'a')")
    install_audit(t)
    assert in_order(read()) == [(n, "a", "put") for n in (2, 3, 4, 5)] and read.is_whole


@pytest.mark.thorough
@on_sqlite
def test_a_purge_leaves_the_bookmark_small(db):
    install_audit(make(db, 22_000))
    db.run("UPDATE t SET v = 'b' WHERE id % 2 = 0", "DELETE FROM t_audit WHERE current_YN = 'N'")
    read = Reader(db.table("t"))
    assert len(read()) == 22_000 and read.bookmark["gaps"] == []


@on_sqlite
@pytest.mark.closes_files
def test_a_restored_backup_is_read_afresh(db, read):
    shutil.copy(db.url.database, "backup")
    db.run("DELETE FROM t WHERE id = 1")
    read()
    shutil.copy("backup", db.url.database)
    db.run("UPDATE t SET v = 'b'")
    assert len(read()) == 6 and read.is_whole


@pytest.mark.thorough
def test_purges(db):
    t = make(db, 0)
    install_audit(t)
    read, purge = Reader(t), "DELETE FROM t_audit WHERE current_YN = 'N'"
    assert read() == [] and read() == [] and not read.is_whole
    db.run("INSERT INTO t VALUES (1, 'a'), (2, 'a'), (3, 'a'), (4, 'a')", "DELETE FROM t WHERE id = 1")
    read()
    db.run(purge, "UPDATE t SET v = 'b' WHERE id = 2")
    assert read() == [(2, "b", "put")] and not read.is_whole  # only rows that were read are gone
    db.run("DELETE FROM t WHERE id = 2", "DELETE FROM t_audit WHERE dw_event = 'delete'")
    assert read() == [(3, "a", "put"), (4, "a", "put")] and read.is_whole
    assert read() == [] and not read.is_whole
    db.run("DELETE FROM t WHERE id = 3")
    remove_audit(t)
    db.run(purge)
    install_audit(t)
    assert read() == [(4, "a", "put")] and read.is_whole
    db.run("DELETE FROM t_audit" if db.engine == "sqlite" else "TRUNCATE t_audit")
    with pytest.raises(dw.ConfigError, match="other rows than the current ones"):
        Reader(t)()
    install_audit(t)
    assert read() == [(4, "a", "put")]


@pytest.mark.thorough
def test_many_tables_as_of_one_instant(db, t, read):
    db.run("CREATE TABLE u (id INTEGER PRIMARY KEY)", *["PRAGMA journal_mode = WAL"] * (db.engine == "sqlite"))
    install_audit(db.table("u"))
    other = Reader(db.table("u"))
    db.run("DELETE FROM t WHERE id = 1", "INSERT INTO u VALUES (1)")
    with db.dw.snapshot() as frozen:
        db.run("DELETE FROM t WHERE id = 2", "INSERT INTO u VALUES (2)")
        assert (read(frozen.table("t")), other(frozen.table("u"))) == ([(1, None, "delete")], [(1, "put")])
    assert (read(), other()) == ([(2, None, "delete")], [(2, "put")])


# Loads and dimensions


def history(duck):
    """Each version's key and value, and whether it is current."""
    return duck.run("SELECT id, v, dw_is_current FROM dim WHERE id IS NOT NULL ORDER BY id, dw_valid_from")


def apart(db, *statements):
    """SQLite's clock has only milliseconds, and of two versions at one instant a dimension keeps the last."""
    for statement in statements:
        time.sleep(0.003)
        db.run(statement)


@pytest.mark.thorough
def test_a_load_follows_the_layer(db, t, duck):
    def load(**how):
        result = dw.load(t, duck.table("t"), capture="audit", **how)
        return result.read, result.inserted, result.updated, result.deleted

    assert load() == (3, 3, 0, 0)
    db.run(
        "UPDATE t SET v = 'b' WHERE id = 1", "UPDATE t SET v = NULL WHERE id = 1", "UPDATE t SET id = 4 WHERE id = 2"
    )
    assert load(dry_run=True) == load() == (4, 1, 1, 1)
    assert duck.read("t") == db.read("t")
    assert load() == (0, 0, 0, 0)


@pytest.mark.thorough
def test_a_halted_load_keeps_its_position(db, t, duck):
    dw.load(t, duck.table("t"), capture="audit")
    db.run("DELETE FROM t WHERE id = 1", "DELETE FROM t_audit WHERE current_YN = 'N'")
    with pytest.raises(dw.HaltError):
        dw.load(t, duck.table("t"), capture="audit", max_delete=0.1)
    assert dw.load(t, duck.table("t"), capture="audit").deleted == 1


@pytest.mark.thorough
def test_a_dimension_gets_every_version_and_agrees_with_the_audit_table(db, t, duck):
    dim, instants = duck.table("dim"), []
    for statement in (
        "UPDATE t SET v = 'b' WHERE id = 1",
        "UPDATE t SET v = 'c' WHERE id = 1",
        "DELETE FROM t WHERE id = 2",
    ):
        instants.append((datetime.now(UTC), db.read("t")))
        apart(db, statement)
        if len(instants) != 2:
            dw.scd(t, dim, capture="audit")
    expected = [(1, "a", False), (1, "b", False), (1, "c", True), (2, "a", False), (3, "a", True)]
    assert history(duck) == expected
    for instant, rows in instants:
        for table in (dim, db.table("t_audit")):
            assert in_order(rows_of(dw.as_of(table, instant).to_arrow().select(["id", "v"]))) == rows

    # Whole reads, after a purge of unread rows and of a new audit table, leave the earlier history as it was.
    apart(db, "DELETE FROM t WHERE id = 3", "DELETE FROM t_audit WHERE current_YN = 'N'")
    dw.scd(t, dim, capture="audit")
    expected[-1] = (3, "a", False)
    assert history(duck) == expected
    remove_audit(t, drop=True)
    apart(db, "UPDATE t SET v = 'd'")
    install_audit(t)
    dw.scd(t, dim, capture="audit")
    assert history(duck) == [*expected[:2], (1, "c", False), (1, "d", True), *expected[3:]]


@pytest.mark.thorough
def test_loads_follow_a_new_column_and_a_new_audit_table(db, t, duck):
    dw.load(t, duck.table("t"), capture="audit")
    db.run("UPDATE t SET v = 'b' WHERE id = 1", "ALTER TABLE t ADD w INTEGER DEFAULT 7")
    install_audit(t)
    dw.load(t, duck.table("t"), capture="audit")
    assert duck.read("t") == db.read("t")
    remove_audit(t, drop=True)
    db.run("DELETE FROM t WHERE id = 2")
    install_audit(t)
    for statement in ("SELECT 1", "UPDATE t SET w = 8"):  # its numbers are lower than those of the old one
        db.run(statement)
        dw.load(t, duck.table("t"), capture="audit")
        assert duck.read("t") == db.read("t")


@pytest.mark.thorough
@on_servers
def test_loads_in_a_snapshot_and_a_slow_transaction(db, t, duck):
    dw.load(t, duck.table("t"), capture="audit")
    with connected(db, "BEGIN", "UPDATE t SET v = 'slow' WHERE id = 1") as slow:
        db.run("UPDATE t SET v = 'quick' WHERE id = 2")
        with db.dw.snapshot() as frozen:
            slow("COMMIT")
            assert counts(dw.load(frozen.table("t"), duck.table("t"), capture="audit")) == {"updated": 1}
    assert counts(dw.load(t, duck.table("t"), capture="audit")) == {"updated": 1}
    assert duck.read("t") == db.read("t")


@pytest.mark.thorough
@on_mariadb
def test_a_verification_finds_what_the_triggers_missed(db, t, duck):
    db.run("CREATE TABLE p (id INTEGER PRIMARY KEY)", "INSERT INTO p SELECT id FROM t")
    db.run("ALTER TABLE t ADD FOREIGN KEY (id) REFERENCES p (id) ON DELETE CASCADE")
    assert dw.load(t, duck.table("t"), capture="audit").inserted == 3
    db.run("DELETE FROM p WHERE id = 1")
    assert dw.reconcile(t, duck.table("t"), repair=True).repaired
    dw.load(t, duck.table("t"), capture="audit")
    assert duck.read("t") == db.read("t")
    with pytest.raises(dw.ConfigError, match="Install it again"):  # or the row would come back
        dw.load(t, duck.table("t"), capture="audit", full=True)
