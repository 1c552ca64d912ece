"""A running Debezium engine on PostgreSQL, with the settings that the manual gives."""

import json
import re
import uuid
from types import SimpleNamespace

import psutil
import psycopg
import pytest

import dwtools as dw
from tests.capture.test_debezium_streams import current
from tests.support import debezium_engine
from tests.support.databases import Db
from tests.support.helpers import ROOT, lacking, wait_for

pytestmark = pytest.mark.thorough

AWKWARD = [
    ("numeric(12,3)", "1.5"),
    ("numeric", "12345678901234567890.1234567"),
    ("money", "-1234.5"),
    ("float8", "1e-7"),
    ("real", "0.1"),
    ("char(5)", "ab"),
    ("text", "é😀 "),
    ("bytea", r"\x00ff"),
    ("date", "1500-03-01"),
    ("time", "03:04:05.123456"),
    ("timestamp(3)", "9999-12-31 23:59:59.999"),
    ("timestamptz", "2026-01-02 03:04:05.123456+02"),
    ("interval", "1 mon 2 days 03:00"),
    ("interval", "-1 year -2 mons 1 day -100:05:06.000007"),
    ("interval", "-1 day 0.5 sec"),
    ("interval", "0"),
    ("bit(10)", "0000001010"),
    ("bit(1)", "1"),
    ("uuid", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("jsonb", '{"b": 1.10, "a": [1]}'),
    ("inet", "10.0.0.1"),
    ("int4range", "[1,5)"),
    ("tstzrange", '["2026-01-02 03:04:05+02",)'),
    ("mood", "calm"),
    ("pair", '(1,"a b")'),
    ("hstore", r'bb=>"\"", c=>NULL'),
    ("point", "(1.5,2)"),
    ("box", "(1,1.5),(0,0)"),
    ("int[]", "{1,NULL}"),
    ("int[]", "{}"),
    ("text[]", r'{a,"b c","",NULL,"null","\"\\{"}'),
    ("char(3)[]", "{a}"),
    ("numeric[]", "{1.10}"),
    ("float8[]", "{1,1e15,1e14,1e-7,0.0001,NaN}"),
    ("real[]", "{0.1,1e6,100000}"),
    ("bool[]", "{t,f}"),
    ("date[]", "{2026-01-02}"),
    ("timestamp[]", '{"2026-01-02 03:04:05.5"}'),
    ("timestamptz[]", '{"2026-01-02 03:04:00+02"}'),
    ("bytea[]", r'{"\\x00ff"}'),
    ("mood[]", "{calm}"),
    ("price", "1.5"),
    ("place", "(1.5,2)"),
    ("label", "ab "),
    ("number_plate", "007"),
    ("number_of", "7"),
]
DOMAINS = {
    "price": "numeric(6,2)",
    "place": "point",
    "label": "varchar(5)",
    "number_plate": "varchar(8)",
    "number_of": "int",
    "clock": "timetz",
    "flags": "varbit",
    "code": "char(5)",
}
# Each table's columns after its key, and one row of values for them.
TABLES = {
    "awkward": (
        ", ".join(f"c{i} {type}" for i, (type, _) in enumerate(AWKWARD)),
        ", ".join(f"'{value}'" for _, value in AWKWARD),
    ),
    "endless": (
        "n numeric, d date, e date, t timestamp, u timestamp(3), z timestamptz, f float8",
        "'NaN', 'infinity', '-infinity', 'infinity', '-infinity', 'infinity', 'NaN'",
    ),
    "cut": ("t timetz, b varbit", "'03:04:05.5+00', '1010'"),
    "domains": ("t clock, b flags, c code", "'03:04:05.5+00', '1010', 'ab'"),
    "grid": ("a int[]", "'{{1,2},{3,4}}'"),
    "codes": ("code text NOT NULL, day date NOT NULL, n numeric(5,2) NOT NULL", "'', '2026-01-01', 1"),
}
VISITS = "id status long"
LONG = "x" * 5000
STORY = [
    "INSERT INTO visits VALUES (2, NULL, 'short')",
    "UPDATE visits SET status = 'seen' WHERE id = 1",
    "UPDATE visits SET id = 3 WHERE id = 1",
    "UPDATE visits SET status = NULL WHERE id = 3",
    "DELETE FROM visits WHERE id = 2",
    "TRUNCATE visits",
    f"INSERT INTO visits VALUES (4, DEFAULT, '{LONG}')",
    "UPDATE visits SET status = 'a'; UPDATE visits SET status = 'b', id = 5",
]


def manuals_settings():
    """The lines that the manual gives for every connector, and for PostgreSQL's."""
    page = (ROOT / "docs" / "debezium.md").read_text()
    block = re.search(r'```properties title="params/ehr.properties"\n(.*?)```', page, re.DOTALL)[1]
    return dict(line.split("=", 1) for line in block.splitlines() if line and not line.startswith("#"))


def messages(folder, table):
    path = folder / f"{table}.jsonl"
    return path.read_text().splitlines() if path.exists() else []


@pytest.fixture(scope="module")
def stream(postgresql_server, tmp_path_factory):
    """What the engine wrote of a snapshot and some changes. It has stopped by the time that a test runs."""
    if missing := debezium_engine.missing():
        lacking(f"{missing} is not installed")
    server = Db("postgresql", postgresql_server)
    name = f"db_{uuid.uuid4().hex[:12]}"
    server.run(f"CREATE DATABASE {name}", f"ALTER DATABASE {name} SET datestyle = ISO")
    source = Db("postgresql", postgresql_server.set(database=name))
    folder = tmp_path_factory.mktemp("debezium")
    source.run(
        "CREATE EXTENSION hstore; CREATE TYPE mood AS ENUM ('calm'); CREATE TYPE pair AS (a int, b text)",
        *(f"CREATE DOMAIN {domain} AS {type}" for domain, type in DOMAINS.items()),
        "CREATE TABLE visits (id int PRIMARY KEY, status text DEFAULT 'new', long text); CREATE TABLE done (id int)",
        "ALTER TABLE visits ALTER long SET STORAGE EXTERNAL",
        f"INSERT INTO visits VALUES (1, NULL, '{LONG}')",
        *(f"CREATE TABLE {table} (id int PRIMARY KEY, {columns})" for table, (columns, _) in TABLES.items()),
        *(f"INSERT INTO {table} VALUES (1, {values})" for table, (_, values) in TABLES.items()),
    )

    def wait_until_written(table):
        wait_for(lambda: engine.poll() is not None or messages(folder, table), seconds=300)
        assert engine.poll() is None, (folder / "log").read_text()[-3000:]

    try:
        with debezium_engine.running(
            debezium_engine.settings_for(source.url, folder) | manuals_settings(), folder
        ) as engine:
            wait_until_written("visits")
            states = [source.rows("SELECT * FROM visits")]
            for statement in STORY:
                source.run(statement)
                states.append(source.rows("SELECT * FROM visits"))
            source.run(*(f"INSERT INTO {table} VALUES (2, {values})" for table, (_, values) in TABLES.items()))
            source.run("UPDATE codes SET code = 'A' WHERE id = 2", "DELETE FROM codes WHERE id = 2")
            commit_out_of_order(source)
            source.run("INSERT INTO done VALUES (1)")
            wait_until_written("done")
            sockets = psutil.Process(engine.pid).net_connections()
        options = {"key": "id", "capture": "debezium", "connector": folder / "connector.json", "max_delete": 1.0}
        yield SimpleNamespace(source=source, folder=folder, states=states, sockets=sockets, options=options)
    finally:
        wait_for(lambda: not source.rows(f"SELECT 1 FROM pg_replication_slots WHERE database = '{name}' AND active"))
        server.run(f"DROP DATABASE {name} WITH (FORCE)")


def commit_out_of_order(source):
    """Write an insert to the log before the delete that frees its key, and commit it after."""
    source.run("CREATE TABLE race (id int, v text, UNIQUE (id) DEFERRABLE INITIALLY DEFERRED)")
    source.run("ALTER TABLE race REPLICA IDENTITY FULL", "INSERT INTO race VALUES (1, 'old')")
    with psycopg.connect(source.spelled.replace("+psycopg", "")) as inserter:
        inserter.execute("INSERT INTO race VALUES (1, 'new')")
        source.run("DELETE FROM race WHERE v = 'old'")


def test_the_engine_talks_only_to_its_database(stream):
    peers = {
        (socket.raddr.ip.removeprefix("::ffff:"), socket.raddr.port) if socket.raddr else "listens"
        for socket in stream.sockets
    }
    assert peers == {("127.0.0.1", stream.source.url.port)}


def test_a_table_of_events_equals_its_source(stream, main_db):
    for table in ("visits", "awkward", "codes", "race"):
        assert dw.load(stream.folder / f"{table}.jsonl", main_db.table(table), **stream.options).ok
        assert dw.diff(stream.source.table(table), main_db.table(table), key="id").ok


def test_awkward_values_have_the_types_and_spellings_of_a_plain_read(stream, duck):
    dw.load(stream.folder / "awkward.jsonl", duck.table("events"), **stream.options)
    dw.load(stream.source.table("awkward"), duck.table("plain"))
    assert repr(duck.read("events")) == repr(duck.read("plain"))


def test_each_commit_leaves_the_sources_rows_and_history_has_only_those(stream, duck):
    commits = {}
    for line in messages(stream.folder, "visits"):
        if event := json.loads(line):
            commits.setdefault(event["payload"]["source"]["txId"], []).append(line)
    for events, rows in zip(commits.values(), stream.states, strict=True):
        for load in (dw.load, dw.scd):
            assert load(iter(events), duck.table(load.__name__), **stream.options).ok
            assert current(duck, VISITS, load.__name__) == rows
    assert duck.run("SELECT id, status, length(long) FROM scd ORDER BY dw_valid_from") == [
        (1, None, 5000),
        (2, None, 5),
        (1, "seen", 5000),
        (3, "seen", 5000),
        (3, None, 5000),
        (4, "new", 5000),
        (5, "b", 5000),
    ]
    assert dw.scd(stream.folder / "visits.jsonl", duck.table("at_once"), **stream.options).ok
    history = "SELECT id, status, long, dw_valid_from, dw_valid_to FROM "
    assert duck.rows(history + "at_once") == duck.rows(history + "scd")
    assert dw.scd(stream.folder / "visits.jsonl", duck.table("scd"), **stream.options).new_versions == 0


def test_nan_and_infinity_are_kept_as_a_plain_read_keeps_them(stream, duck):
    texts = dict.fromkeys("ndetuz", "text")
    assert dw.load(stream.folder / "endless.jsonl", duck.table("events"), **stream.options, types=texts).ok
    dw.load(stream.source.table("endless"), duck.table("plain"), types=texts)
    assert repr(duck.read("events")) == repr(duck.read("plain"))


def test_types_that_lose_a_part_load_only_once_they_are_declared(stream, duck):
    with pytest.raises(dw.ConfigError, match=r"'t' without its offset from UTC and 'b' without its leading zeros"):
        dw.load(stream.folder / "cut.jsonl", duck.table("t"), **stream.options)
    assert dw.load(stream.folder / "cut.jsonl", duck.table("t"), **stream.options, types={"t": "text", "b": "text"}).ok
    assert dw.diff(stream.source.table("cut"), duck.table("t"), key="id").ok


def test_domains_that_lose_a_part_are_refused_too(stream, duck):
    with pytest.raises(dw.ConfigError, match=r"'t' without its offset .* 'b' without its leading .* 'c' .* padding"):
        dw.load(stream.folder / "domains.jsonl", duck.table("t"), **stream.options)
    texts = dict.fromkeys("tbc", "text")
    assert dw.load(stream.folder / "domains.jsonl", duck.table("t"), **stream.options, types=texts).ok
    assert duck.read("t")[0] == (1, "03:04:05.5+00", "1010", "ab   ")


def test_an_array_of_two_dimensions_is_held(stream, duck):
    result = dw.load(stream.folder / "grid.jsonl", duck.table("t"), **stream.options)
    assert (result.held, result.rows) == (2, 0)


def test_a_key_that_is_not_the_replica_identity_deletes_no_other_row(stream, duck):
    snapshot, _insert, *changes = messages(stream.folder, "codes")
    result = dw.load([snapshot, *changes], duck.table("t"), **stream.options | {"key": "code"})
    assert (result.held, current(duck, "id code")) == (2, [(1, "")])
