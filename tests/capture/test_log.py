"""PostgreSQL's log as a feed, on a real server."""

import json
import threading
import uuid
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from random import Random

import pytest
import sqlalchemy as sa

import dwtools as dw
from dwtools.capture.feed import Request
from dwtools.capture.log import LogFeed, drop_slot, slots
from dwtools.dialects import workspace_for
from dwtools.dialects.postgresql.log.decoding import PostgresLog, _as_amount, _seen_by
from dwtools.dialects.postgresql.log.pgoutput import Begin
from dwtools.tables.conversion.rows import convert
from dwtools.tables.staged import NUMBER, REASON
from tests.support import servers
from tests.support.databases import Db, in_order
from tests.support.helpers import wait_for

LONG = "(SELECT string_agg(md5(CAST(n AS text)), '') FROM generate_series(1, 400) n)"  # stored out of line
TABLE = "CREATE TABLE t (id int PRIMARY KEY, v text)"


@pytest.fixture
def pg(new_db):
    db = new_db("postgresql")
    yield db
    drop_slots(db)


def drop_slots(db):
    db.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE database = current_database()")


def made(db):
    sql = "SELECT slot_name FROM pg_replication_slots WHERE database = current_database()"
    return db.rows(f"{sql} UNION ALL SELECT pubname FROM pg_publication")


@contextmanager
def connection_to(db):
    with closing(sa.create_engine(db.url, poolclass=sa.NullPool).raw_connection()) as connection:
        yield connection.driver_connection


class Reader:
    """Reads a feed as a load would, and keeps a copy of the table from its events."""

    def __init__(self, db, table="t", key="id", name="target"):
        self.feed, self.key, self.name = LogFeed.of(db.table(table)), key.split(), name
        self.bookmark, self.copy, self.number = None, {}, 0

    def read(self, writes=True, confirm=True):
        with workspace_for() as workspace, self.feed.open(workspace) as reading:
            self.events = self.feed.read(workspace, reading, Request(self.key, self.bookmark, self.name, writes))
            typed = convert(self.events.staged, stored={c.name: c.type for c in reading.columns})
            columns = [*(typed.rows.c[c.name] for c in typed.columns), typed.rows.c[REASON]]
            self.rows = workspace.arrow(sa.select(*columns).order_by(typed.rows.c[NUMBER])).to_pylist()
        if writes:
            self.bookmark = json.loads(json.dumps(self.events.bookmark))
            self._apply(reading.names)
            if confirm:
                self.feed.confirm(self.bookmark)
        return [(row["dw_event"], *(row[name] for name in reading.names)) for row in self.rows]

    def _apply(self, names):
        emptyings = [{"dw_event": "truncate", "dw_sequence": number} for number, _ in self.events.truncations]
        if self.events.is_whole:
            self.copy = {}
        before = None
        for row in sorted([*self.rows, *emptyings], key=lambda row: row["dw_sequence"]):
            assert row["dw_sequence"] > self.number
            self.number = row["dw_sequence"]
            if row["dw_event"] == "truncate":
                self.copy = {}
                continue
            key = tuple(row[name] for name in self.key)
            if row["dw_event"] == "delete":
                before = self.copy.pop(key)
                continue
            old = before if row["dw_event"] == "move" else self.copy.get(key, {})
            lacks = json.loads(row["dw_lacks"] or "[]")
            self.copy[key] = {name: old.get(name) if name in lacks else row[name] for name in names}

    def column(self, name):
        return [row[name] for row in self.rows]

    @property
    def table(self):
        return in_order(tuple(row.values()) for row in self.copy.values())


def started(db, *statements, **how):
    db.run(*statements)
    reader = Reader(db, **how)
    reader.read()
    return reader


def test_a_snapshot_then_each_kind_of_change(pg):
    pg.run(TABLE, "INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    reader = Reader(pg)
    assert reader.read() == [("put", 1, "a"), ("put", 2, "b")]
    assert reader.events.is_whole
    (stamp,) = set(reader.column("dw_changed_at"))
    assert abs(stamp - pg.value("SELECT now() AT TIME ZONE 'UTC'")) < timedelta(minutes=1)
    pg.run(
        "INSERT INTO t VALUES (3, ''), (4, NULL)",
        "UPDATE t SET v = 'é' WHERE id = 1",
        "UPDATE t SET id = 5 WHERE id = 2",
        "BEGIN; DELETE FROM t; ROLLBACK",
        "DELETE FROM t WHERE id = 3",
        "BEGIN; TRUNCATE t; INSERT INTO t VALUES (6, 'f'); COMMIT",
    )
    assert reader.read() == [
        ("put", 3, ""),
        ("put", 4, None),
        ("put", 1, "é"),
        ("delete", 2, None),
        ("move", 5, "b"),
        ("delete", 3, None),
        ("put", 6, "f"),
    ]
    numbers, times = reader.column("dw_sequence"), reader.column("dw_changed_at")
    assert not reader.events.is_whole
    assert int(numbers[4]) == int(numbers[3]) + 1
    assert stamp < times[0] == times[1] < times[2] < times[3] == times[4] < times[5] < times[6]
    assert times[6] - stamp < timedelta(minutes=1)
    assert reader.events.truncations == ((int(numbers[6]) - 1, times[6]),)
    assert reader.read() == []
    assert reader.table == [(6, "f")]


def test_times_and_numbers_never_go_back(pg):
    reader = started(pg, TABLE)
    reader.bookmark["time"] = "2999-01-01T00:00:00"
    pg.run("INSERT INTO t VALUES (1, 'a')")
    reader.read()
    assert reader.column("dw_changed_at") == [datetime(2999, 1, 1, 0, 0, 0, 1)]
    drop_slots(pg)
    reader.read()
    assert reader.column("dw_changed_at") == [datetime(2999, 1, 1, 0, 0, 0, 2)]
    reader.bookmark = None
    assert reader.read() == [("put", 1, "a")]


def test_the_position_moves_only_with_the_bookmark(pg):
    reader = started(pg, TABLE)
    pg.run("INSERT INTO t VALUES (1, 'a')")
    assert reader.read(writes=False) == reader.read(confirm=False) == [("put", 1, "a")]
    pg.run("INSERT INTO t VALUES (2, 'b')")
    assert reader.read(writes=False) == reader.read() == [("put", 2, "b")]


@pytest.mark.parametrize("identity", ["DEFAULT", "FULL"])
def test_unchanged_long_values(pg, identity):
    reader = started(
        pg,
        "CREATE TABLE t (id int PRIMARY KEY, v text, long text)",
        f"ALTER TABLE t REPLICA IDENTITY {identity}",
        f"INSERT INTO t VALUES (1, 'a', {LONG})",
    )
    pg.run("UPDATE t SET v = 'b'", "UPDATE t SET id = 2")
    lacks = '["long"]' if identity == "DEFAULT" else None
    assert [event[0] for event in reader.read()] == ["patch" if lacks else "put", "delete", "move"]
    assert reader.column("dw_lacks") == [lacks, None, lacks]
    assert reader.table == pg.read("t")


def test_a_key_that_is_stored_out_of_line(pg):
    reader = started(
        pg,
        "CREATE TABLE t (id text PRIMARY KEY, v text)",
        "ALTER TABLE t ALTER id SET STORAGE EXTERNAL",
        f"INSERT INTO t VALUES (left({LONG}, 2500), 'a')",
    )
    pg.run("UPDATE t SET v = 'b'")
    assert reader.read() == [("put", *pg.read("t")[0])]
    assert not reader.events.is_whole


VALUES = {
    "boolean": ["true", "false"],
    "bytea": [r"\x00ff5c27", r"\x", r"\x5c78"],
    "bigint": ["-9223372036854775808"],
    "smallint": ["7"],
    "text": ["", " a\n😀\\ ", "NULL"],
    "char(5)": ["a", " ", " a\t"],
    "bpchar": ["a  "],
    "varchar(5)": ["a  "],
    "real": ["0.1", "NaN", "7.038531e-26", "1e-45", "-0"],
    "float8": ["0.1", "-Infinity", "5e-324", "1.7976931348623157e308", "1e22"],
    "numeric(38,10)": ["-1234567890123456789012345678.0123456789", "NaN"],
    "numeric(3,3)": ["0.001"],
    "numeric(5)": ["12345"],
    "numeric": ["1.50", "12345678901234567890.123456789"],
    "numeric(60,2)": ["1e50", "1"],
    "money": ["-92233720368547758.08", "1234.5", "0"],
    "date": ["0001-01-01", "9999-12-31", "infinity", "0044-03-15 BC", "10000-01-01"],
    "time": ["23:59:59.999999", "24:00:00"],
    "timetz": ["12:00:00+05:30"],
    "timestamp": ["0001-01-01 00:00:00.000001", "-infinity", "0044-03-15 12:00:00 BC"],
    "timestamptz": ["1880-01-01 12:00:00.5+02", "infinity"],
    "interval": ["1 year 2 days 00:00:00.000001"],
    "inet": ["10.0.0.1", "10.0.0.1/8", "::1"],
    "cidr": ["10.0.0.1/32"],
    "uuid": [str(uuid.UUID(int=1))],
    "json": ['{"a":  1.10}'],
    "jsonb": ['{"b": 1, "a": [1.10]}'],
    "int[]": ["{{1,NULL},{2,3}}"],
    "bytea[]": ['{"\\\\x00"}'],
    "timestamptz[]": ['{"2020-01-01 00:00:00+01"}'],
    "daterange": ["[2020-01-01,2020-02-01)"],
    "bit(3)": ["101"],
    "mood": ["sad"],
    "code": ["a"],
    "price": ["1.5"],
}


@pytest.mark.parametrize("bytes_as", ["hex", pytest.param("escape", marks=pytest.mark.thorough)])
def test_values_are_those_of_a_plain_read(pg, bytes_as):
    reader = started(
        pg,
        f"ALTER DATABASE {pg.url.database} SET bytea_output = {bytes_as}",
        "CREATE TYPE mood AS ENUM ('sad')",
        "CREATE DOMAIN padded AS char(3); CREATE DOMAIN code AS padded; CREATE DOMAIN price AS money",
        f"CREATE TABLE t (id int PRIMARY KEY, {', '.join(f'c{i} {type}' for i, type in enumerate(VALUES))})",
    )
    rows = (", ".join(f"'{v[n]}'" if n < len(v) else "NULL" for v in VALUES.values()) for n in range(6))
    pg.run("INSERT INTO t VALUES " + ", ".join(f"({n}, {row})" for n, row in enumerate(rows)))

    def typed(staged):
        found = convert(staged)
        whole = [found.whole(workspace, column) for column in found.columns[1 : len(VALUES) + 1]]
        values = workspace.arrow(sa.select(*(v.label(f"c{i}") for i, (v, _) in enumerate(whole))).order_by("id"))
        return {name: (whole[i][1], repr(values[i].to_pylist())) for i, name in enumerate(VALUES)}

    with workspace_for() as workspace, reader.feed.open(workspace) as reading:
        events = reader.feed.read(workspace, reading, Request(["id"], reader.bookmark, reader.name, True))
        assert not events.is_whole
        assert typed(events.staged) == typed(reading.stage({name: name for name in reading.names}))


@pytest.mark.parametrize(
    ("text", "cents", "amount"),
    [("-1.234,50 €", 2, "-1234.50"), ("($0.05)", 2, "-0.05"), ("￥1,234", 0, "1234"), ("د.ب. 1.234-", 3, "-1.234")],
)
def test_money_in_any_locale(text, cents, amount):
    assert _as_amount(text, cents) == amount


def test_another_encoding_and_odd_names(postgresql_server):
    server, name = Db("postgresql", postgresql_server), f"db_{uuid.uuid4().hex[:12]}"
    server.run(f"CREATE DATABASE {name} ENCODING LATIN1 TEMPLATE template0")
    db, table = Db("postgresql", postgresql_server.set(database=name)), '"Ä b"."Größe :a%s""x"'
    try:
        create = f'CREATE SCHEMA "Ä b"; CREATE TABLE {table} ("é:%" text PRIMARY KEY)'
        reader = started(db, create, table='Ä b.Größe :a%s"x', key="é:%")
        db.run(f"INSERT INTO {table} VALUES ('ÿß')")
        assert reader.read() == [("put", "ÿß")]
        assert not reader.events.is_whole
        assert [slot.table for slot in slots(db.dw)] == [table]
    finally:
        drop_slots(db)
        server.run(f"DROP DATABASE {name} WITH (FORCE)")


# Joining the snapshot to the stream


def test_transactions_around_the_snapshot_arrive_once(pg, monkeypatch):
    pg.run(TABLE)
    reader, outlast = Reader(pg), PostgresLog._outlast_writers
    with connection_to(pg) as slow:

        def meanwhile(log):
            outlast(log)
            slow.execute("INSERT INTO t VALUES (1, 'begun before, committed after')")
            pg.run("INSERT INTO t VALUES (2, 'in the slot and the snapshot')")

        monkeypatch.setattr(PostgresLog, "_outlast_writers", meanwhile)
        assert [event[1] for event in reader.read()] == [2]
        assert reader.read() == []
        slow.commit()
    assert [event[1] for event in reader.read()] == [1]
    assert "snapshot" not in reader.bookmark["position"]


def test_transaction_ids_wrap_around():
    was_seen = _seen_by({"sees": f"{2**32 - 2}:{2**32 + 5}:{2**32 - 2},{2**32 + 3}", "until": 100})
    xids = [2**32 - 3, 2**32 - 2, 2**32 - 1, 3, 4, 5]
    assert [was_seen(Begin(99, None, xid)) for xid in xids] == [True, False, True, False, True, False]
    assert not was_seen(Begin(100, None, 4))


@pytest.mark.parametrize("rounds", [2, pytest.param(25, marks=pytest.mark.thorough)])
def test_no_gap_and_no_double_under_concurrent_writers(pg, rounds):
    """Each row counts its updates, so its events must count on from the snapshot, one by one."""
    pg.run("CREATE TABLE t (id int PRIMARY KEY, v int)", "INSERT INTO t SELECT n, 0 FROM generate_series(0, 29) n")
    stop = threading.Event()

    def write(first):
        random = Random(first)
        with connection_to(pg) as connection:
            connection.execute(f"SET synchronous_commit = {'on' if first else 'off'}")
            while not stop.wait(0.001):
                connection.execute("UPDATE t SET v = v + 1 WHERE id = %s", [first + random.randrange(10)])
                stop.wait(random.random() / 200)
                connection.commit()

    def follow(reader):
        counts = dict(reader.table)
        for _, id, v in reader.read():
            assert v == counts[id] + 1
            counts[id] = v
        assert not reader.events.is_whole

    writers = [threading.Thread(target=write, args=(first,)) for first in (0, 10, 20)]
    for writer in writers:
        writer.start()
    try:
        readers = [Reader(pg, name=f"target {n}") for n in range(rounds)]
        for reader in readers:
            reader.read()
            follow(reader)
    finally:
        stop.set()
        for writer in writers:
            writer.join()
    pg.run("UPDATE t SET v = v + 1")
    for reader in readers:
        follow(reader)
        assert reader.table == pg.read("t")


def test_an_open_transaction_is_not_waited_for_without_end(pg):
    pg.run(TABLE)
    reader = Reader(dw.connect(pg.spelled, wait=0.2))
    with connection_to(pg) as slow:
        slow.execute("INSERT INTO t VALUES (1, 'a')")
        with pytest.raises(dw.EngineError, match=r"Waited 0\.2 seconds to make a slot"):
            reader.read()
    assert made(pg) == []
    reader.read()
    reader.bookmark = None
    with connection_to(pg) as slow:
        slow.execute("INSERT INTO t VALUES (1, 'a')")
        with pytest.raises(dw.EngineError, match="a transaction that is writing"):
            reader.read()


# What the log does not tell


def test_columns_that_come_empty_or_go(pg):
    reader = started(pg, "CREATE TABLE t (old text, id int PRIMARY KEY)")
    pg.run("INSERT INTO t VALUES ('a', 1)", "ALTER TABLE t DROP old, ADD new int", "INSERT INTO t VALUES (2, 20)")
    assert reader.read() == [("patch", 1, None), ("put", 2, 20)]
    assert reader.column("dw_lacks") == ['["new"]', None]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "change",
    [
        "SELECT pg_drop_replication_slot('{slot}')",
        "SELECT pg_replication_slot_advance('{slot}', pg_current_wal_lsn())",
        "DROP PUBLICATION {slot}",
        "ALTER TABLE t ADD w int DEFAULT 7",
        "ALTER TABLE t RENAME v TO w",
        *(
            pytest.param(change, marks=pytest.mark.thorough)
            for change in [
                f"DROP TABLE t; {TABLE}",
                "ALTER PUBLICATION {slot} SET (publish = 'update')",
                "ALTER PUBLICATION {slot} DROP TABLE t; DELETE FROM t; ALTER PUBLICATION {slot} ADD TABLE t",
                "ALTER TABLE t ALTER v TYPE int USING length(v)",
                "ALTER TABLE t DROP v, ADD v text",
                "ALTER TABLE t ADD w int; UPDATE t SET w = 1; ALTER TABLE t RENAME w TO x",
                "ALTER TABLE t ADD w int; UPDATE t SET w = 1; ALTER TABLE t ALTER w TYPE bigint USING w + 1",
            ]
        ),
    ],
)
def test_a_gap_is_closed_by_reading_the_whole_table(pg, change):
    reader = started(pg, TABLE, "INSERT INTO t VALUES (1, 'a')")
    pg.run("INSERT INTO t VALUES (2, 'b')", change.format(slot=slots(pg.dw)[0].name), "INSERT INTO t VALUES (3)")
    reader.read()
    assert reader.events.is_whole
    pg.run("INSERT INTO t VALUES (4)")
    assert len(reader.read()) == 1
    assert reader.table == pg.read("t")
    assert len(made(pg)) == 2


def test_partitions(pg):
    reader = started(
        pg,
        "CREATE TABLE t (id int PRIMARY KEY, v text) PARTITION BY RANGE (id)",
        "CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10)",
        "CREATE TABLE high (v text, id int NOT NULL); ALTER TABLE t ATTACH PARTITION high DEFAULT",
        f"INSERT INTO t VALUES (1, {LONG}), (2, 'b')",
    )
    pg.run("UPDATE t SET id = 11 WHERE id = 1", "UPDATE t SET id = 12 WHERE id = 11", "INSERT INTO low VALUES (3, 'c')")
    reader.read()
    assert (reader.events.is_whole, reader.table) == (False, pg.read("t"))
    pg.run("TRUNCATE low")
    reader.read()
    assert (reader.events.is_whole, reader.table) == (True, pg.read("t"))


def test_other_replica_identities(pg):
    pg.run(
        "CREATE TABLE t (id int, v text); ALTER TABLE t REPLICA IDENTITY FULL",
        "CREATE TABLE u (id int PRIMARY KEY, v text NOT NULL); CREATE UNIQUE INDEX by_v ON u (v) INCLUDE (id)",
        "ALTER TABLE u REPLICA IDENTITY USING INDEX by_v",
    )
    whole, indexed = started(pg), started(pg, table="u", key="v", name="other")
    pg.run("INSERT INTO t VALUES (NULL, 'a'); UPDATE t SET id = 1", "INSERT INTO u VALUES (1, 'a'); DELETE FROM u")
    assert whole.read() == [("put", None, "a"), ("delete", None, None), ("move", 1, "a")]
    assert indexed.read() == [("put", 1, "a"), ("delete", None, "a")]


# Doing no harm


def test_tables_that_cannot_be_followed_are_left_alone(pg):
    refusals = [
        ("TABLE {t} (id int)", "id", "no replica identity"),
        ("TABLE {t} (id int PRIMARY KEY DEFERRABLE)", "id", "no replica identity"),
        ("TABLE {t} (id int PRIMARY KEY); ALTER TABLE {t} REPLICA IDENTITY NOTHING", "id", "no replica identity"),
        ("TABLE {t} (id int); ALTER TABLE {t} REPLICA IDENTITY FULL", "", "key="),
        ("TABLE {t} (id int PRIMARY KEY, v int)", "v", "identifies rows by id, but the key is v"),
        ("TABLE {t} (id int PRIMARY KEY, v int GENERATED ALWAYS AS (id) STORED)", "id", "generated columns.*: v"),
        ("UNLOGGED TABLE {t} (id int PRIMARY KEY)", "id", "unlogged"),
        ("VIEW {t} AS SELECT 1 AS id", "id", "a view"),
        ("TABLE {t} (id int PRIMARY KEY); CREATE TABLE child () INHERITS ({t})", "id", "inherit"),
        ("TABLE {t} (id int) PARTITION BY LIST (id); ALTER TABLE {t} REPLICA IDENTITY FULL", "id", "no primary key"),
        (
            "TABLE {t} (id int PRIMARY KEY) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF {t} DEFAULT;"
            "ALTER TABLE part REPLICA IDENTITY NOTHING",
            "id",
            "a partition, part",
        ),
    ]
    for n, (definition, key, message) in enumerate(refusals):
        pg.run("CREATE " + definition.format(t=f"t{n}"))
        with pytest.raises(dw.ConfigError, match=message):
            Reader(pg, f"t{n}", key).read()
    assert made(pg) == []


def test_sources_that_have_no_log(pg, duck):
    pg.run(TABLE)
    with pytest.raises(dw.ConfigError, match="not a PostgreSQL database"):
        LogFeed.of(duck.table("t"))
    with pytest.raises(dw.ConfigError, match="not a query"):
        LogFeed.of(pg.query("SELECT 1"))
    with pg.dw.snapshot() as frozen, pytest.raises(dw.ConfigError, match="in a snapshot"):
        LogFeed.of(frozen.table("t"))
    assert slots(duck.dw) == []


def test_a_dry_run_creates_nothing(pg):
    pg.run(TABLE, "INSERT INTO t VALUES (1, 'a')")
    assert Reader(pg).read(writes=False) == [("put", 1, "a")]
    assert made(pg) == []


def test_each_missing_privilege_comes_with_its_statement(pg):
    user = f"user_{uuid.uuid4().hex[:8]}"
    pg.run(TABLE, f"CREATE ROLE {user} LOGIN PASSWORD '{servers.PASSWORD}'", f"GRANT SELECT ON t TO {user}")
    reader = Reader(Db("postgresql", pg.url.set(username=user)))
    for start in ("ALTER ROLE", "CREATE PUBLICATION"):
        with pytest.raises(dw.ConfigError, match=start) as refusal:
            reader.read()
        assert made(pg) == []
        pg.run(str(refusal.value)[str(refusal.value).index(start) :].rstrip("."))
    reader.read()
    pg.run("INSERT INTO t VALUES (1, 'a')")
    assert (reader.read(), reader.events.is_whole) == ([("put", 1, "a")], False)
    pg.run("ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    with pytest.raises(dw.ConfigError, match="row security"):
        reader.read()
    with pytest.raises(dw.EngineError, match="Have its owner run: DROP PUBLICATION"):
        drop_slot(reader.feed.table.database, slots(pg.dw)[0].name)
    assert slots(pg.dw) == []


def test_no_free_slot(pg):
    free = "CAST(current_setting('max_replication_slots') AS int) - (SELECT count(*) FROM pg_replication_slots)"
    pg.run(TABLE)
    with connection_to(pg) as other:
        temporary = "pg_create_physical_replication_slot('s' || n, false, true)"
        other.execute(f"SELECT {temporary} FROM generate_series(1, {free}) n")
        with pytest.raises(dw.ConfigError, match="no free replication slot"):
            Reader(pg).read()
    wait_for(lambda: not pg.value("SELECT count(*) FROM pg_replication_slots WHERE temporary"))
    assert made(pg) == []


@pytest.mark.thorough
def test_a_server_that_logs_no_rows():
    with servers.postgresql() as url, pytest.raises(dw.ConfigError, match="wal_level=replica"):
        started(Db("postgresql", url), TABLE)


# Slots


def test_an_idle_table_lets_its_slot_advance(pg):
    reader = started(pg, TABLE)
    pg.run("CREATE TABLE busy AS SELECT generate_series(1, 30000)")
    (slot,) = slots(pg.dw)
    assert (slot.name[:5], slot.table, slot.is_lost) == ("dw_t_", "t", False)
    assert slot.retained >= slot.backlog > 10**6
    assert reader.read() == []
    assert slots(pg.dw)[0].backlog < slot.backlog / 2


def test_only_our_own_slots_are_listed_and_dropped(pg):
    started(pg, TABLE, "SELECT pg_create_logical_replication_slot('dw_theirs', 'pgoutput')")
    with pytest.raises(dw.ConfigError, match="no slot 'dw_theirs' that dwtools made"):
        drop_slot(pg.dw, "dw_theirs")
    (slot,) = slots(pg.dw)
    drop_slot(pg.dw, slot.name)
    assert made(pg) == [("dw_theirs",)]


def test_a_reader_that_turns_to_another_table_leaves_no_slot_behind(pg):
    started(pg, TABLE)
    started(pg, "CREATE TABLE u (id int PRIMARY KEY)", table="u")
    assert ([slot.table for slot in slots(pg.dw)], len(made(pg))) == (["u"], 2)


@pytest.mark.thorough
def test_a_slot_that_the_server_gave_up():
    with servers.postgresql(logical=True) as url:
        db = Db("postgresql", url)
        reader = started(db, TABLE, "ALTER SYSTEM SET max_slot_wal_keep_size = 0", "SELECT pg_reload_conf()")
        db.run(*(f"INSERT INTO t VALUES ({n}); SELECT pg_switch_wal()" for n in range(3)), "CHECKPOINT")
        assert slots(db.dw)[0].is_lost
        assert (len(reader.read()), reader.events.is_whole, slots(db.dw)[0].is_lost) == (3, True, False)
