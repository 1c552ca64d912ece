"""Streams as Debezium's connectors write them: a table of them is right, or it is not green."""

import json
import shutil
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from random import Random

import pytest

import dwtools as dw
from tests.capture.test_debezium import MARK, NOON, b64
from tests.capture.test_debezium import event as own_event
from tests.capture.test_log import LONG, pg  # noqa: F401
from tests.support.databases import in_order, rows_of

PASSWORD = "canary-123"
CLASSES = {
    "postgresql": "io.debezium.connector.postgresql.PostgresConnector",
    "mysql": "io.debezium.connector.mysql.MySqlConnector",
    "oracle": "io.debezium.connector.oracle.OracleConnector",
}
SOURCE_TYPE = "__debezium.source.column.type"
START = 1_577_880_000_000_000  # noon on 2020-01-01, in microseconds
FUTURE = 2 * 10**15  # 63 years

both_kinds = pytest.mark.parametrize("load", [dw.load, dw.scd])


def lines_in(error):
    """The settings that an error asks for."""
    return dict(line.split("=", 1) for line in str(error).splitlines()[1:] if not line.startswith("#"))


def defaults(connector):
    return {"connector.class": CLASSES[connector], "database.password": PASSWORD}


def lossless(connector):
    """The default settings, with the lines that a load asks for."""
    with pytest.raises(dw.ConfigError) as refusal:
        dw.load([], dw.connect("asked.duckdb").table("t"), key="id", capture="debezium", connector=defaults(connector))
    return defaults(connector) | lines_in(refusal.value)


def how(connector="postgresql", key="id", **settings):
    return {"key": key, "capture": "debezium", "connector": lossless(connector) | settings, "max_delete": 1.0}


def current(db, columns, table="t"):
    rows = db.table(table).to_arrow()
    if "dw_is_current" in rows.column_names:
        rows = rows.filter(rows["dw_is_current"])
    return in_order(rows_of(rows.select(columns.split())))


def with_source_types(path):
    """A file's events, with the one thing added that column.propagate.source.type adds."""
    events = [json.loads(line) for line in path.read_text().splitlines()]
    for event in filter(None, events):
        for row in event["schema"]["fields"][:2]:
            for column in row["fields"]:
                column.setdefault("parameters", {})[SOURCE_TYPE] = column["type"].upper()
    return events


def column(native, type="string", optional=True, **more):
    parameters = {SOURCE_TYPE: native, **more.pop("parameters", {})}
    return {"type": type, "optional": optional, "parameters": parameters, **more}


ID = column("INT4", "int32", optional=False)
CODE = column("TEXT", optional=False)
COLUMNS = {"id": ID, "v": column("TEXT")}


def change(op, after=None, before=None, *, at, sent=None, columns=COLUMNS, connector="postgresql", **source):
    """An event that was committed `at` seconds after noon, and `sent` by the connector just after."""
    fields = [schema | {"field": name} for name, schema in columns.items()]
    schema = {"fields": [{"type": "struct", "fields": fields, "field": name} for name in ("before", "after")]}
    if connector == "postgresql":
        source.setdefault("lsn", 100 * at)
        source["sequence"] = json.dumps([source.pop("last_commit", None), str(source["lsn"])])
    source |= {"connector": connector, "schema": "public", "table": "t", "ts_us": START + at * 10**6}
    sent_at = START + (sent or at) * 10**6 + 1
    return {
        "schema": schema,
        "payload": {"op": op, "before": before, "after": after, "source": source, "ts_us": sent_at},
    }


# The files that a real connector wrote, each with a setting that it lacked.

LOSSES = {
    "postgresql-defaults": "value.converter.replace.null.with.default=false",
    "postgresql-nn": "column.propagate.source.type=.*",
    "postgresql-race": "skipped.operations=none",
    "postgresql-old": "decimal.handling.mode=string",
    "postgresql-alltypes": "interval.handling.mode=string",
    "mysql-ty": "bigint.unsigned.handling.mode=precise",
    "mysql-comp": "column.propagate.source.type=.*",
    "mysql-tr": "skipped.operations=none",
}


@both_kinds
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.thorough
def test_events_written_under_the_default_settings_are_refused(duck, shared, load, name):
    path = shared / "debezium" / f"{name}.jsonl"
    connector = name.partition("-")[0]
    for settings in (None, defaults(connector)):
        with pytest.raises(dw.ConfigError) as refusal:
            load(path, duck.table("t"), key="id", capture="debezium", connector=settings)
        assert LOSSES[name] in str(refusal.value).splitlines()
    # To mend the settings does not mend the events that were written before.
    with pytest.raises(dw.DataError, match=r"written without .* column\.propagate\.source\.type"):
        load(path, duck.table("t"), **how(connector))
    assert "t" not in duck.dw.tables()


def test_a_refused_file_stays_in_its_drop_folder(duck, shared, write):
    write("in/.keep", "")
    shutil.copy(shared / "debezium" / "mysql-tr.jsonl", "in")
    with pytest.raises(dw.ConfigError, match=r"skipped\.operations=none"):
        dw.load("in/", duck.table("t"), key="id", capture="debezium")
    assert Path("in/mysql-tr.jsonl").exists()


def test_events_without_a_schema_are_refused(duck):
    bare = change("c", {"id": 1, "v": 3682}, at=1)["payload"]
    with pytest.raises(dw.DataError, match=r"value\.converter\.schemas\.enable"):
        dw.load([bare], duck.table("t"), **how())


@pytest.mark.parametrize(
    ("connector", "schema", "setting"),
    [
        ("postgresql", column("NUMERIC", "double"), "decimal.handling.mode"),
        ("postgresql", column("NUMERIC", "struct", name="io.debezium.data.VariableScaleDecimal"), "decimal.handling"),
        ("postgresql", column("INTERVAL", "int64", name="io.debezium.time.MicroDuration"), "interval.handling.mode"),
        ("mysql", column("DATETIME", "int64", name="org.apache.kafka.connect.data.Timestamp"), "time.precision.mode"),
        ("mysql", column("BIGINT UNSIGNED", "int64"), "bigint.unsigned.handling.mode"),
    ],
)
def test_a_schema_that_proves_a_loss_outweighs_the_settings(duck, connector, schema, setting):
    event = change("c", {"id": 1, "v": None}, at=1, connector=connector, columns={"id": ID, "v": schema})
    with pytest.raises(dw.DataError, match=setting):
        dw.load([event], duck.table("t"), **how(connector))


def test_the_settings_of_another_connector_are_refused(duck):
    with pytest.raises(dw.ConfigError, match="not from the mysql connector"):
        dw.load([change("c", {"id": 1, "v": "a"}, at=1)], duck.table("t"), **how("mysql"))


@pytest.mark.parametrize(
    "lossy",
    [
        "value.converter.schemas.enable=false",
        "skipped.operations=d",
        "unavailable.value.placeholder=unchanged",
        "time.precision.mode=connect",
        "decimal.handling.mode=double",
        "binary.handling.mode=hex",
        "errors.tolerance=all",
        "snapshot.mode=no_data",
    ],
)
@pytest.mark.thorough
def test_only_the_setting_that_loses_is_asked_for(duck, lossy):
    name, value = lossy.split("=")
    with pytest.raises(dw.ConfigError) as refusal:
        dw.load([], duck.table("t"), **how(**{name: value}))
    assert list(lines_in(refusal.value)) == [name]


def test_settings_come_in_each_form_and_their_password_goes_nowhere(duck, write):
    settings = lossless("postgresql")
    lines = [f"{name} = {value}" for name, value in settings.items()]
    server = [f"debezium.source.{line}".replace("source.value.converter.", "format.value.") for line in lines]
    forms = [
        write("plain.properties", "\r\n".join(["# skipped.operations=t", *lines, "errors.tolerance:\\\r\n  none"])),
        write("application.properties", "\n".join(server)),
        write("connect.json", json.dumps({"name": "ehr", "config": settings})),
        settings | {"include.unknown.datatypes": True},
    ]
    path = write("events.jsonl", json.dumps(change("c", {"id": 1, "v": "a"}, at=1)))
    for form in forms:
        assert dw.load(path, duck.table("t"), key="id", capture="debezium", connector=form).ok
    assert dw.reconcile(path, duck.table("t")).ok
    assert PASSWORD not in str([duck.rows(f"SELECT * FROM {name}") for name in ("dw_loads", "dw_watermarks")])

    for wrong in ("\n".join(lines), write("cut.json", json.dumps(settings)[:-9]), {"password": PASSWORD}, [PASSWORD]):
        with pytest.raises(dw.ConfigError, match=r"connector= is wrong|The path holds") as refusal:
            dw.load(path, duck.table("t"), key="id", capture="debezium", connector=wrong)
        assert PASSWORD not in str(refusal.value)
    with pytest.raises(dw.ConfigError, match="connector= is for"):
        dw.load(path, duck.table("t"), key="id", connector=settings)


def test_a_plan_names_the_file_of_settings_for_a_drop_folder(duck, write):
    write("params/ehr.json", json.dumps(lossless("postgresql")))
    write("params/connections.yml", f"wh: '{duck.spelled}'")
    entry = "{from: in/, key: id, capture: debezium, connector: params/ehr.json}"
    write("params/plan.yml", f"warehouse: wh\ntables: {{t: {entry}}}")
    write("in/1.jsonl", json.dumps(change("c", {"id": 1, "v": "a"}, at=1)))
    assert [dw.plan_table("t").load().read for _ in range(2)] == [1, 0]
    assert current(duck, "id v") == [(1, "a")]
    assert PASSWORD not in dw.read_plan()._repr_html_()


# Keys


@both_kinds
def test_a_delete_never_takes_a_filler_for_its_key(duck, shared, load):
    events = with_source_types(shared / "debezium" / "postgresql-nn.jsonl")
    assert load(events, duck.table("t"), **how()).ok
    assert current(duck, "id code qty") == [(2, "B", 6), (3, "", 7)]

    result = load(events, duck.table("by_code"), **how(key="code"))
    assert "replica identity" in result.first_held[0].reason
    assert current(duck, "id", "by_code") == [(1,), (2,), (3,)]


@pytest.mark.parametrize(
    "setting", [{"message.key.columns": "a.b:c;public.t:id"}, {"replica.identity.autoset.values": "public.*:FULL"}]
)
def test_a_key_of_zero_is_deleted_once_the_settings_vouch_for_it(duck, setting):
    columns = {"id": ID, "code": CODE}
    events = [
        change("c", {"id": 0, "code": "A"}, at=1, columns=columns),
        change("c", {"id": 1, "code": "B"}, at=2, columns=columns),
        change("d", None, {"id": 0, "code": ""}, at=3, columns=columns),
    ]
    assert "message.key.columns=public.t:id" in dw.load(events, duck.table("t"), **how()).first_held[0].reason
    assert dw.load(events, duck.table("t"), **how(**setting), full=True).ok
    assert current(duck, "id") == [(1,)]


@both_kinds
def test_an_update_that_may_have_changed_a_key_unseen_is_held(duck, load):
    columns = {"id": ID, "code": CODE}
    load([change("c", {"id": 1, "code": "A"}, at=1, columns=columns)], duck.table("t"), **how(key="code"))
    result = load([change("u", {"id": 1, "code": "Z"}, at=2, columns=columns)], duck.table("t"), **how(key="code"))
    assert (result.held, current(duck, "id code")) == (1, [(1, "A")])


# Values that the log did not hold

INSERT = change("c", {"id": 1, "v": "long"}, at=1)
LEAVE = change("d", None, {"id": 1, "v": None}, at=2)
ARRIVE = change("c", {"id": 2, "v": MARK}, at=2)


@both_kinds
@pytest.mark.thorough
def test_a_key_change_whose_halves_come_apart_has_its_value_or_is_held(main_db, load):
    options = how()
    assert [load([one], main_db.table("t"), **options).held for one in (INSERT, ARRIVE, LEAVE)] == [0, 1, 0]
    assert load([ARRIVE], main_db.table("t"), **options).ok
    assert current(main_db, "id v") == [(2, "long")]

    later = change("u", {"id": 2, "v": MARK}, at=3)
    batches = [[INSERT, LEAVE], [ARRIVE], [], [later]]
    assert [load(batch, main_db.table("split"), **options).held for batch in batches] == [0, 1, 1, 2]
    assert load([], main_db.table("split"), **options).reprocessed == 0
    assert current(main_db, "id v", "split") == []
    assert load([change("r", {"id": 2, "v": "long"}, at=4)], main_db.table("split"), **options, full=True).ok
    assert current(main_db, "id v", "split") == [(2, "long")]


def key_change(old, new, at):
    return [change("d", None, {"id": old, "v": None}, at=at), change("c", {"id": new, "v": MARK}, at=at)]


@both_kinds
@pytest.mark.thorough
def test_an_update_that_comes_after_its_row_has_changed_its_key_is_held(main_db, load):
    table = main_db.table("t")
    late = change("u", {"id": 1, "v": "newer"}, at=2)
    for batch in ([INSERT], key_change(1, 2, at=3), [INSERT, *key_change(1, 2, at=3)]):
        assert load(batch, table, **how()).ok
    for batch in ([late], []):
        assert "came after its row had taken another key" in load(batch, table, **how()).first_held[0].reason
    assert not load([INSERT, late, *key_change(1, 2, at=3)], table, **how(), full=True).ok
    assert load([change("r", {"id": 2, "v": "newer"}, at=4)], table, **how(), full=True).ok
    assert current(main_db, "id v") == [(2, "newer")]


def random_key_changes(random, first_key):
    """Return the events of a few writes to two keys, and the table's rows after each write."""
    rows, events, states = {}, [], []
    for at in range(first_key * 10, first_key * 10 + random.randint(3, 6)):
        free = [key for key in (first_key, first_key + 1) if key not in rows]
        op = random.choice([*"cc" * bool(free), *"uppd" * bool(rows), *"mm" * bool(rows and free)])
        key = random.choice(free if op == "c" else list(rows))
        row = {"id": free[0] if op == "m" else key, "n": at, "v": rows[key]["v"] if op in "pm" else f"long {at}"}
        place = {"lsn": at, "ts_ms": NOON + at * 1000}
        if op in "dm":
            del rows[key]
            events.append(own_event("d", None, {"id": key}, **place))
        if op != "d":
            rows[row["id"]] = row
            events.append(own_event("c" if op in "cm" else "u", row | ({"v": MARK} if op in "pm" else {}), **place))
        states.append({tuple(row.values()) for row in rows.values()})
    return events, states


@both_kinds
@pytest.mark.thorough
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_key_changes_in_any_order_give_the_sources_rows_or_held_events(main_db, load, is_shuffled):
    random = Random(1)
    stories = {first_key: random_key_changes(random, first_key) for first_key in range(10, 3000, 10)}
    batches = [[], [], [], []]
    for events, _ in stories.values():
        if is_shuffled:
            for one in [*events, random.choice(events)]:
                random.choice(batches).append(one)
        else:  # in the log's order, cut between two writes, and then all over again
            cut = random.choice(events)["source"]["lsn"]
            for one in events:
                batches[one["source"]["lsn"] >= cut].append(one)
            batches[2] += events
    for batch in [*batches, [], []]:
        load(batch, main_db.table("t"), key="id", capture="debezium", max_delete=1.0)

    keys = main_db.rows("SELECT row_key FROM dw_suspended WHERE released_by IS NULL")
    held = {int(json.loads(key)["id"]) // 10 * 10 for (key,) in keys}
    assert 0 < len(held) < 150 if is_shuffled else not held
    settled = [states for first_key, (_, states) in stories.items() if first_key not in held]
    present = {row for row in current(main_db, "id n v") if row[0] // 10 * 10 not in held}
    assert present == {row for states in settled for row in states[-1]}
    if load is dw.scd:
        versions = {row for row in main_db.read("t") if row[0] // 10 * 10 not in held}
        assert versions == {row for states in settled for state in states for row in state}


@both_kinds
def test_a_chain_of_key_changes_from_an_unknown_row_is_held(duck, load):
    again = [change("d", None, {"id": 2, "v": None}, at=3), change("c", {"id": 3, "v": MARK}, at=3)]
    result = load([change("c", {"id": 9, "v": "x"}, at=1), LEAVE, ARRIVE, *again], duck.table("t"), **how())
    assert (result.ok, current(duck, "id v")) == (False, [(9, "x")])


@pytest.mark.thorough
@both_kinds
def test_the_logs_update_of_a_row_that_the_table_lacks_is_held(pg, duck, load):  # noqa: F811
    pg.run("CREATE TABLE t (id int PRIMARY KEY, v int, long text)")
    pg.run(f"INSERT INTO t SELECT n, 1, {LONG} FROM generate_series(1, 2) n")
    load(pg.table("t"), duck.table("t"), capture="log")
    duck.run("DELETE FROM t WHERE id = 1")
    pg.run("UPDATE t SET v = 2")
    assert load(pg.table("t"), duck.table("t"), capture="log").held == 1
    assert current(duck, "id v") == [(2, 2)]
    assert load(pg.table("t"), duck.table("t"), capture="log", full=True).ok
    assert current(duck, "id v long") == pg.rows("SELECT * FROM t")


@both_kinds
@pytest.mark.thorough
def test_a_column_added_with_a_default_needs_attention_until_a_snapshot(duck, load):
    options = how()
    wider = COLUMNS | {"n": column("INT4", "int32", default=5), "plain": column("TEXT")}
    added = {"n": 5, "plain": None}
    assert load([INSERT], duck.table("t"), **options).ok
    for batch in ([change("c", {"id": 2, "v": "b"} | added, at=2, columns=wider)], []):
        result = load(batch, duck.table("t"), **options)
        assert not result.ok
        assert ["Column 'n' was added with a default" in note for note in result.notes] == [True]
    assert load([change("r", {"id": 1, "v": "long"} | added, at=3, columns=wider)], duck.table("t"), **options).ok
    assert current(duck, "id n") == [(1, 5), (2, 5)]


@both_kinds
@pytest.mark.thorough
def test_a_column_that_leaves_the_schema_needs_attention_until_it_is_gone(duck, load):
    options = how()
    load([INSERT], duck.table("t"), **options)
    for batch in ([change("c", {"id": 2}, at=2, columns={"id": ID})], [], [INSERT]):
        result = load(batch, duck.table("t"), **options)
        assert not result.ok
        assert any("has no column 'v' any more" in note for note in result.notes)
    assert load([], duck.table("t"), **options, gone="v").ok
    assert load([INSERT], duck.table("t"), **options).ok


@both_kinds
@pytest.mark.thorough
def test_a_column_that_is_renamed_in_mid_batch(duck, load):
    options = how()
    load([INSERT], duck.table("t"), **options)
    renamed = {"id": ID, "w": column("TEXT", default="x")}
    batch = [change("c", {"id": 2, "v": "a"}, at=2), change("u", {"id": 1, "w": "b"}, at=3, columns=renamed)]
    if load is dw.scd:
        with pytest.raises(dw.HaltError, match="has lost the column 'v'"):
            load(batch, duck.table("t"), **options)
    else:
        assert not load(batch, duck.table("t"), **options).ok
    options["rename"] = {"w": "v"}
    # The table took rows without the column, and no batch of events shows that it has them all again.
    assert load(batch, duck.table("t"), **options, full=True).ok == (load is dw.scd)
    assert load([], duck.table("t"), **options, gone="v").ok
    assert load([], duck.table("t"), **options).ok
    assert current(duck, "id v") == [(1, "b"), (2, "a")]


# Order


def in_binlog(op, after=None, before=None, *, at=1, file=1, pos=500, row=0, **more):
    return change(op, after, before, at=at, connector="mysql", file=f"binlog.{file:06}", pos=pos, row=row, **more)


@both_kinds
@pytest.mark.parametrize("delivery", ["together", "backwards, one at a time"])
@pytest.mark.thorough
def test_a_compressed_transaction(duck, shared, load, delivery):
    events = with_source_types(shared / "debezium" / "mysql-comp.jsonl")
    options = how("mysql")
    for batch in [events] if delivery == "together" else [[event] for event in reversed(events)]:
        assert load(batch, duck.table("t"), **options).ok
    assert current(duck, "id v") == [(1, 2)]


def test_the_rows_of_a_compressed_transaction_are_counted_by_statement(duck):
    events = [
        in_binlog("c", {"id": 1, "v": "a"}, row=0, sent=1),
        in_binlog("c", {"id": 2, "v": "a"}, row=1, sent=2),
        in_binlog("d", None, {"id": 2, "v": "a"}, row=0, sent=3),
        in_binlog("c", {"id": 3, "v": "a"}, sent=4),
        in_binlog("d", None, {"id": 3, "v": "a"}, sent=4),  # nothing tells which came first
    ]
    assert dw.load(events, duck.table("t"), **how("mysql")).held == 2
    assert current(duck, "id") == [(1,)]


@both_kinds
@pytest.mark.thorough
def test_changes_go_by_their_commits(duck, load):
    events = [
        change("r", {"id": 1, "v": "snapshot"}, at=1, lsn=100),
        change("r", {"id": 2, "v": "snapshot"}, at=1, lsn=100),
        change("u", {"id": 1, "v": "written before it"}, at=2, lsn=90),
        change("d", None, {"id": 2, "v": None}, at=3, lsn=210, last_commit="150"),
        change("c", {"id": 2, "v": "waited for the delete"}, at=4, lsn=200, last_commit="250"),
    ]
    options = how()
    for event in (*events, *events):
        assert load([event], duck.table("t"), **options).ok
    assert current(duck, "id v") == [(1, "written before it"), (2, "waited for the delete")]


def test_a_change_that_oracle_committed_after_the_snapshot_wins(duck):
    events = [
        change("r", {"id": 1, "v": "old"}, at=1, connector="oracle", scn="100"),
        change(
            "u", {"id": 1, "v": "new"}, at=2, connector="oracle", scn="90", commit_scn="110", rs_id="0x1a.35c6.0010"
        ),
    ]
    assert dw.load(events[::-1], duck.table("t"), **how("oracle")).ok
    assert current(duck, "v") == [("new",)]


@both_kinds
def test_a_log_that_is_numbered_afresh_is_refused(duck, load):
    options = how("mysql")
    old = [in_binlog("c", {"id": 1, "v": "a"}, at=1, file=8), in_binlog("u", {"id": 1, "v": "b"}, at=2, file=9)]
    load(old, duck.table("t"), **options)
    sent_again = in_binlog("c", {"id": 1, "v": "a"}, at=1, file=8, sent=5)
    assert load([sent_again], duck.table("t"), **options).ok
    for op in "ur":
        with pytest.raises(dw.DataError, match="numbered afresh"):
            load([in_binlog(op, {"id": 1, "v": "c"}, at=9, file=1)], duck.table("t"), **options)
    assert current(duck, "v") == [("b",)]


@both_kinds
@pytest.mark.thorough
def test_positions_stored_under_format_1_still_order_the_events(duck, load):
    first, second, third = (change("c" if n == 1 else "u", {"id": 1, "v": str(n)}, at=n) for n in (1, 2, 3))
    for event in (first, second):  # an event that names no connector gets the number that format 1 gave
        payload = event["payload"] | {"source": event["payload"]["source"] | {"connector": None}}
        load([event | {"payload": payload}], duck.table("t"), key="id", capture="debezium")
    stored = "t" if load is dw.scd else "dw_positions_t"
    assert duck.value(f"SELECT max(dw_sequence) FROM {stored}") == 3 * (10**18 + 200) + 2
    memory = json.loads(duck.value("SELECT memory FROM dw_watermarks")) | {"bookmark": {}}
    duck.run(f"UPDATE dw_watermarks SET memory = '{json.dumps(memory)}'")

    later = change("u", {"id": 1, "v": "4"}, at=FUTURE // 10**6)
    options = how()
    for event, expected in ((first, "2"), (third, "3"), (second, "3")):
        assert load([event], duck.table("t"), **options, full=event is second).ok
        assert current(duck, "v") == [(expected,)]
    if load is dw.load:  # a dimension would wait for the day
        load([later, third], duck.table("t"), **options)
        assert current(duck, "v") == [("4",)]


# Types


def test_a_binlogs_values_are_those_of_a_plain_read(duck):
    unsigned = {"scale": "0", "connect.decimal.precision": "20"}
    values = {
        "ub": (
            column("BIGINT UNSIGNED", "bytes", name="org.apache.kafka.connect.data.Decimal", parameters=unsigned),
            b64(2**64 - 1),
            Decimal(2**64 - 1),
        ),
        "flag": (column("BOOLEAN", "boolean"), True, 1),
        "bits": (column("BIT", "bytes", name="io.debezium.data.Bits"), b64(b"\x01\x02"), 513),
        "j": (column("JSON", name="io.debezium.data.Json"), '{"a":[1,"b,c:\\""]}', '{"a": [1, "b,c:\\""]}'),
        "dt": (column("DATETIME", "int64", name="io.debezium.time.MicroTimestamp"), START, datetime(2020, 1, 1, 12)),
    }
    columns, sent, expected = ({name: parts[i] for name, parts in values.items()} for i in range(3))
    event = in_binlog("c", {"id": 1} | sent, columns={"id": ID} | columns)
    assert dw.load([event], duck.table("t"), **how("mysql")).ok
    assert repr(current(duck, " ".join(values))) == repr([tuple(expected.values())])


def test_debezium_server_gets_its_advice_with_its_prefixes(duck, write):
    def load(settings):
        path = write("server.properties", settings)
        return dw.load([], duck.table("t"), key="id", capture="debezium", connector=path)

    settings = "debezium.source.connector.class=io.debezium.connector.postgresql.PostgresConnector\n"
    with pytest.raises(dw.ConfigError) as refusal:
        load(settings)
    lines = str(refusal.value).split("\n", 1)[1]
    assert load(settings + lines).ok
    with pytest.raises(dw.ConfigError, match=r"debezium\.source\.skipped\.operations=none"):
        load(settings + lines.replace("debezium.source.skipped", "skipped"))


def test_a_plan_may_not_hold_a_connectors_settings(write):
    settings = "{connector.class: PostgresConnector, database.password: canary}"
    entry = f"{{from: e.jsonl, key: id, capture: debezium, connector: {settings}}}"
    write("params/plan.yml", f"warehouse: wh.duckdb\ntables:\n  t: {entry}")
    with pytest.raises(dw.ConfigError, match="path of their file") as refusal:
        dw.read_plan()
    assert "canary" not in str(refusal.value)
