"""Debezium's change events as a feed."""

import base64
import gzip
import json
from datetime import UTC, date, datetime, time
from decimal import Decimal
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

import dwtools as dw
from dwtools.capture.debezium import DebeziumFeed, messages
from dwtools.capture.feed import Request
from dwtools.dialects import workspace_for
from dwtools.tables.conversion.rows import convert
from dwtools.tables.staged import LINE, NUMBER, REASON, RECORD
from tests.support.helpers import frame

MARK = "__debezium_unavailable_value"
NOON = 1_767_268_800_000  # on 2026-01-01


def event(op, after=None, before=None, **source):
    position = {"lsn": 1} if not source.keys() - {"ts_ms", "ts_us", "table"} else {}
    source = {"ts_ms": NOON, "db": "ehr", "schema": "public", "table": "visits"} | position | source
    return {"before": before, "after": after, "source": source, "op": op, "ts_ms": NOON + 999}


def wrapped(payload, **columns):
    fields = [{"type": "int32", "field": "id"}, *(schema | {"field": name} for name, schema in columns.items())]
    rows = [{"type": "struct", "fields": fields, "optional": True, "field": name} for name in ("before", "after")]
    return {"schema": {"type": "struct", "fields": [*rows, {"type": "string", "field": "op"}]}, "payload": payload}


def b64(value):
    return base64.b64encode(value if isinstance(value, bytes) else value.to_bytes(20, signed=True)).decode()


def logical(name, type="int64"):
    return {"type": type, "name": f"io.debezium.{name}"}


def decimal(scale, precision=None):
    sized = {"connect.decimal.precision": str(precision)} if precision else {}
    return {
        "type": "bytes",
        "name": "org.apache.kafka.connect.data.Decimal",
        "parameters": {"scale": str(scale)} | sized,
    }


def read(source, key="id"):
    feed = source if isinstance(source, DebeziumFeed) else DebeziumFeed(source, key.split())
    with workspace_for() as workspace, feed.open(workspace) as reading:
        events = feed.read(workspace, reading, Request(reading.primary_key, None, "target", True))
        typed, raw = convert(events.staged), events.staged.raw.table
        found = workspace.arrow(sa.select(typed.rows).order_by(typed.rows.c[NUMBER]))
        records = [record for (record,) in workspace.fetch(sa.select(raw.c[RECORD]).order_by(raw.c.rowid))]
    columns = found.to_pydict()
    return SimpleNamespace(
        **columns,
        names=reading.names,
        types={column.name: str(column.type) for column in typed.columns},
        rows=list(zip(*(columns[name] for name in ["dw_event", *reading.names]), strict=True)),
        numbers=[number and int(number) for number in columns["dw_sequence"]],
        reasons=columns[REASON],
        lines=columns[LINE],
        records=records,
        truncations=events.truncations,
    )


STORY = [
    event("r", {"id": 1, "v": "a"}, lsn=10),
    event("c", {"id": 2, "v": ""}, lsn=10),
    event("u", {"id": 1, "v": None}, lsn=20, ts_us=NOON * 1000 + 1),
    event("d", before={"id": 2, "v": "old"}, lsn=30),
    None,
    event("t", lsn=40),
]
ROWS = [("put", 1, "a"), ("put", 2, ""), ("put", 1, None), ("delete", 2, None)]


def test_each_operation():
    found = read(STORY)
    assert found.rows == ROWS
    assert found.numbers == sorted(set(found.numbers))
    assert found.dw_changed_at[1:3] == [datetime(2026, 1, 1, 12), datetime(2026, 1, 1, 12, 0, 0, 1)]
    assert found.dw_lacks == found.reasons == [None] * 4
    ((number, when),) = found.truncations
    assert (number > found.numbers[-1], when) == (True, datetime(2026, 1, 1, 12))


def test_numbers_do_not_depend_on_the_batch():
    whole, again = read(STORY), read([*STORY[::-1], *STORY])
    assert again.numbers == whole.numbers[::-1] + whole.numbers
    assert again.truncations == whole.truncations
    assert read(STORY[2:3]).numbers == whole.numbers[2:3]


def test_every_kind_of_source(write, monkeypatch):
    monkeypatch.setattr(messages, "_BLOCK", 64)
    lines = [json.dumps(each) for each in STORY]
    sources = [
        write("events.jsonl", "\ufeff" + "\r\n\n".join(lines)),
        str(write("events.jsonl.gz", gzip.compress("\n".join(lines).encode()))),
        write("events.json", json.dumps(STORY, indent=2) + "\n"),
        lines,
        (SimpleNamespace(value=line.encode()) for line in lines),
        [SimpleNamespace(value=lambda each=each: each) for each in STORY],
        [{"schema": None, "payload": each} for each in STORY],
        [wrapped(each, v={"type": "string"}) for each in STORY],
    ]
    for source in sources:
        found = read(source)
        assert (found.rows, len(found.truncations)) == (ROWS, 1)


def test_a_consumer_is_drained_once_and_nothing_is_lost_if_it_fails():
    class Consumer:
        def __iter__(self):
            while waiting:
                if isinstance(message := waiting.pop(0), Exception):
                    raise message
                yield message

    waiting = [*STORY, TimeoutError()]
    feed = DebeziumFeed(Consumer(), ["id"])
    with pytest.raises(TimeoutError):
        read(feed)
    assert read(feed).rows == read(feed).rows == ROWS


def test_messages_that_are_not_about_rows():
    source = {"ts_ms": NOON, "table": "other"}
    found = read(
        [
            b"",
            {"schema": None, "payload": None},
            {"ts_ms": NOON},
            {"status": "BEGIN", "id": "571:53195829", "event_count": None, "data_collections": None},
            {"source": source, "databaseName": "ehr", "ddl": "DROP TABLE other", "tableChanges": []},
            {"source": source, "op": "m", "message": {"prefix": "p", "content": "Ymfy"}},
        ],
        key="a b",
    )
    assert (found.names, found.rows) == (["a", "b"], [])


def test_what_is_not_an_event_is_held_whole():
    bad = [
        '{"op": "c", "after": {"id": 1',
        "[1]",
        '{"id": 1}',
        json.dumps(event("c", {"id": 1, "v": "\ud800"})),
        json.dumps(event("c", {"id": 1, "v": 1})).replace('"v"', '"id"'),
        json.dumps(event("x", {"id": 1})),
        json.dumps(event("c")),
        json.dumps(event("c", {"v": "secret"})),
        json.dumps(event("d")),
        json.dumps(event("d", before={"id": None, "v": "secret"})),
        json.dumps(event("c", {"id": 1}, lsn=None)),
        json.dumps(event("c", {"id": 1}, ts_ms=None)),
        json.dumps(wrapped(event("c", {"id": 1, "v": "secret!"}), v=decimal(2))),
        json.dumps({"schema": {"fields": 1}, "payload": event("c", {"id": 1})}),
    ]
    found = read([STORY[0], *bad, b"\xff", STORY[1]])
    assert found.records == [None, *bad, "\\xff", None]
    assert found.lines == list(range(1, len(bad) + 4))
    assert all(reason and "secret" not in reason for reason in found.reasons[1:-1])
    assert [found.rows[0], found.rows[-1]] == ROWS[:2]


def test_inputs_that_are_wrong_as_a_whole(write):
    refusals = [
        ([STORY[0], event("t", table="payers")], "2 tables.*ehr.public.payers, ehr.public.visits"),
        ([{"id": 1, "v": "a"}], "ExtractNewRecordState"),
        ([wrapped({"other": 1, "__deleted": "false"})], "ExtractNewRecordState"),
        ([event("c", {"idd": 1})], "no column 'id'.*Did you mean 'idd'"),
        ("absent.jsonl", "no file absent.jsonl"),
        (write("cut.json", json.dumps(STORY)[:-9]), "cut short"),
        (write("cut.jsonl.gz", gzip.compress(b"null\n" * 99)[:-9]), "cut short"),
        (STORY[0], "from a dict"),
        (frame((1, 2)), "from a Table"),
    ]
    for source, message in refusals:
        with pytest.raises(dw.Error, match=message):
            read(source)
    with pytest.raises(dw.ConfigError, match="key="):
        DebeziumFeed(STORY, None)


def test_the_key_matches_in_any_letter_case():
    assert read([event("c", {"ID": 1}), event("d", before={"ID": 1})]).rows == [("put", 1), ("delete", 1)]


TYPED = [
    (decimal(10, 38), b64(-(10**38) + 1), Decimal("-" + "9" * 28 + "." + "9" * 10)),
    (decimal(2, 10), Decimal("12.30"), Decimal("12.30")),
    (decimal(-2), b64(12), Decimal(1200)),
    (logical("data.VariableScaleDecimal", "struct"), {"scale": 30, "value": b64(15)}, Decimal("15e-30")),
    (logical("time.Date", "int32"), -719162, date(1, 1, 1)),
    (logical("time.Time", "int32"), 1, time(0, 0, 0, 1000)),
    (logical("time.MicroTime"), 86_399_999_999, time.max),
    (logical("time.NanoTime"), 10_000_001_000, time(0, 0, 10, 1)),
    (logical("time.Timestamp"), -1, datetime(1969, 12, 31, 23, 59, 59, 999000)),
    (logical("time.MicroTimestamp"), 253_402_300_799_999_999, datetime.max),
    (logical("time.NanoTimestamp"), NOON * 10**6 + 1000, datetime(2026, 1, 1, 12, 0, 0, 1)),
    (
        logical("time.ZonedTimestamp", "string"),
        "2026-01-01T13:00:00.5+01:00",
        datetime(2026, 1, 1, 12, 0, 0, 500000, UTC),
    ),
    (logical("time.ZonedTimestamp", "string"), "2026-01-01T12:00:00Z", datetime(2026, 1, 1, 12, tzinfo=UTC)),
    (logical("time.IsoTimestamp", "string"), "2026-01-01T12:00:00Z", datetime(2026, 1, 1, 12)),
    ({"type": "int32", "name": "org.apache.kafka.connect.data.Date"}, 1, date(1970, 1, 2)),
    (logical("data.Json", "string"), '{"a": 1.10}', '{"a": 1.10}'),
    ({"type": "bytes"}, b64(b"\0\xff"), b"\0\xff"),
    ({"type": "bytes"}, "", b""),
    ({"type": "string"}, "2026-01-01", "2026-01-01"),
    ({"type": "string"}, "a\0😀", "a\0😀"),
    ({"type": "int64"}, -(2**63), -(2**63)),
    ({"type": "double"}, 5e-324, 5e-324),
    ({"type": "double"}, "-Infinity", float("-inf")),
    ({"type": "float"}, 0.5, 0.5),
    ({"type": "boolean"}, False, False),
    ({"type": "array", "items": decimal(2)}, [b64(110), None], "[1.10,null]"),
    ({"type": "struct", "fields": [logical("time.Date") | {"field": "on"}]}, {"on": 0}, '{"on":"1970-01-01"}'),
]


def test_values_with_a_schema():
    schemas, given, expected = ({f"c{i}": row[part] for i, row in enumerate(TYPED)} for part in range(3))
    found = read([wrapped(event("c", {"id": 1} | row), **schemas) for row in (given, dict.fromkeys(given))])
    assert found.reasons == [None, None]
    assert {name: getattr(found, name) for name in given} == {name: [v, None] for name, v in expected.items()}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (logical("time.NanoTimestamp"), 0, [1]),
        (logical("time.MicroTimestamp"), 0, [9223372036825200000, 2**62]),
        (logical("time.Date"), 0, [-2147472692]),
        (logical("time.MicroTime"), 0, [-1, 86_400_000_000]),
        (decimal(2, 4), b64(1), [Decimal("1e40")]),
        ({"type": "int32"}, 0, ["one"]),
    ],
)
def test_a_value_that_cannot_be_kept_holds_its_row(schema, good, bad):
    found = read([wrapped(event("c", {"id": 1, "v": value}), v=schema) for value in [good, *bad]])
    assert [reason is not None for reason in found.reasons] == [False] + [True] * len(bad)
    assert found.id == [1] * (len(bad) + 1)


def test_a_schema_that_changes_in_mid_stream():
    early = {"n": decimal(1, 5), "at": logical("time.Date"), "x": {"type": "int32"}, "gone": {"type": "string"}}
    late = {"n": decimal(3, 9), "at": logical("time.Timestamp"), "x": {"type": "string"}, "new": {"type": "int32"}}
    found = read(
        [
            wrapped(event("c", {"id": 1, "n": b64(15), "at": 1, "x": 7, "gone": "a"}), **early),
            wrapped(event("c", {"id": 2, "n": b64(15), "at": 1, "x": "b", "new": 1}), **late),
        ]
    )
    assert found.rows == [
        ("put", 1, Decimal("1.5"), datetime(1970, 1, 2), "7", "a", None),
        ("put", 2, Decimal("0.015"), datetime(1970, 1, 1, 0, 0, 0, 1000), "b", None, 1),
    ]
    assert found.dw_lacks == ['["new"]', '["gone"]']


def test_values_without_a_schema():
    row = '{"id": 9007199254740993, "n": 0.12345678901234567890123, "e": 1.0E-5, "code": "12", "j": {"a": [1.10]}}'
    found = read([json.dumps(event("c", "ROW")).replace('"ROW"', row)])
    assert found.rows == [
        ("put", 2**53 + 1, Decimal("0.12345678901234567890123"), Decimal("1e-5"), "12", '{"a":[1.10]}')
    ]


def test_values_that_the_log_did_not_hold():
    forms = [
        ({"type": "string"}, MARK),
        ({"type": "bytes"}, b64(MARK.encode())),
        ({"type": "array", "items": {"type": "string"}}, [MARK]),
        ({"type": "array", "items": {"type": "bytes"}}, [b64(MARK.encode())]),
        ({"type": "array", "items": {"type": "int32"}}, list(MARK.encode())),
        ({"type": "array", "items": decimal(1)}, [b64(byte * 10) for byte in MARK.encode()]),
        ({"type": "map"}, {MARK: MARK}),
        (logical("data.geometry.Geometry", "struct") | {"fields": []}, {"wkb": b64(MARK.encode()), "srid": None}),
    ]
    schemas, values = ({f"c{i}": form[part] for i, form in enumerate(forms)} for part in range(2))
    found = read([wrapped(event("u", {"id": 1} | values), **schemas)])
    assert found.rows == [("patch", 1, *[None] * len(forms))]
    assert json.loads(found.dw_lacks[0]) == list(values)


def lsns(commit, change=None, serial=None):
    return {"commit_lsn": commit, "change_lsn": change, "event_serial_no": serial}


POSITIONS = {  # a snapshot's, then those of changes in order
    "postgresql": [{"lsn": 5}, {"lsn": 5}, {"lsn": 6}, {"lsn": 2**64 - 1}],
    "mysql": [
        {"file": f"db.1-bin.{file}", "pos": pos, "row": row}
        for file, pos, row in [
            ("000009", 4, 0),
            ("000009", 4, 0),
            ("000009", 4, 1),
            ("999999", 2**40, 0),
            (10**6, 4, 0),
        ]
    ],
    "sqlserver": [
        lsns("00000027:00000758:0005"),
        lsns("00000027:00000760:0002", "00000026:00000fff:0009", 1),
        lsns("00000027:00000760:0002", "00000027:00000010:0001", 2),
        lsns("00000027:00000760:0002", "00000027:00000010:0002", 2),
        lsns("ffffffff:ffffffff:ffff", "ffffffff:ffffffff:fffe", 1),
    ],
    "oracle": [
        {"scn": "999", "rs_id": None},
        {"scn": "999", "rs_id": " 0x00001a.000035c6.0010 "},
        {"scn": "999", "rs_id": "0x00001a.000035c7.0008"},
        {"scn": str(2**48)},
    ],
    "other": [{"name": "other"}, {"name": "other"}, {"name": "other", "ts_us": NOON * 1000 + 1}],
}


@pytest.mark.parametrize("connector", POSITIONS)
def test_positions(connector):
    snapshot, *changes = POSITIONS[connector]
    found = read([event("r", {"id": 1}, **snapshot), *(event("u", {"id": 1}, **change) for change in changes)])
    assert found.reasons == [None] * len(found.rows)
    assert found.numbers == sorted(set(found.numbers))
    moved = read(
        [
            event("d", before={"id": 1, "v": None}, **changes[0]),
            event(
                "c", {"id": 2, "v": MARK}, **changes[0] | ({"event_serial_no": 2} if connector == "sqlserver" else {})
            ),
            event("u", {"id": 3, "v": "a"}, {"id": 2, "v": "a"}, **changes[1]),
        ]
    )
    assert moved.rows == [("delete", 1, None), ("move", 2, None), ("delete", 2, None), ("move", 3, "a")]
    assert [number + 1 for number in moved.numbers[::2]] == moved.numbers[1::2]


def test_events_without_a_position():
    reads = [event("r", {"id": 1}, lsn=None), event("r", {"id": 1}, lsn=None, sequence='["6","7"]')]
    early, placed, before, after = read([*reads, *(event("u", {"id": 1}, lsn=lsn) for lsn in (6, 8))]).numbers
    assert early < before < placed < after
    tied = read([event("c", {"id": 1}, name="other"), event("d", before={"id": 1}, name="other")])
    assert len(set(tied.numbers)) == 1
