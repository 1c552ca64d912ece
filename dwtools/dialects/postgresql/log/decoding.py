"""One table's changes, from PostgreSQL's logical decoding.

A position's `lsn` divides transactions as a slot does: those whose commit record starts before it have been read.
"""

import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import datetime
from decimal import Decimal
from typing import Any, Self

import sqlalchemy as sa

from dwtools.core.types import Column
from dwtools.dialects.logs.contract import UNSENT, GapError, LogPosition, RowChange
from dwtools.dialects.postgresql.log import pgoutput
from dwtools.dialects.postgresql.log.catalog import Source, ask, examine
from dwtools.dialects.postgresql.log.slots import PostgresSlots, format_lsn
from dwtools.dialects.postgresql.session import PostgresSession
from dwtools.dialects.session import Session, TableName

_BYTEA = 17
_MONEY = 790
_CHAR = 1042
_FETCH_ROWS = 1000
_XIDS = 2**32
_Converters = list[tuple[int, Callable[[str], str]]]  # each with its column's place

# Only what is flushed can be decoded. A file's name starts with the timeline, which is new after a restore.
_END = "SELECT lsn - '0/0', left(pg_walfile_name(lsn), 8) FROM pg_current_wal_flush_lsn() AS lsn"
_SEEN = """SELECT CAST(pg_current_snapshot() AS text), pg_current_wal_insert_lsn() - '0/0',
    clock_timestamp() AT TIME ZONE 'UTC'"""
# The manual gives three times wal_writer_delay as the longest that an asynchronous commit waits for the disk.
_UNFLUSHED = """SELECT pg_current_wal_insert_lsn() - '0/0',
    3 * extract(epoch FROM CAST(current_setting('wal_writer_delay') AS interval))"""
_WRITERS = """SELECT virtualtransaction FROM pg_locks
    WHERE relation = ANY (CAST(:oids AS oid[])) AND granted AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""
_PEEK = """SELECT data FROM pg_logical_slot_peek_binary_changes(
    :name, CAST(:lsn AS pg_lsn), NULL, 'proto_version', '1', 'publication_names', :name)"""


class PostgresLog:
    """One reader's view of one table's log. It meets `logs.contract.Log`."""

    def __init__(
        self, session: PostgresSession, source: Source, names: list[str], key: Sequence[str], slot: str
    ) -> None:
        self.session = session
        self.source = source
        self.names = names  # of the columns to read
        self.key = key
        self.slot = slot
        self.slots = PostgresSlots(session)
        self.fields = {name: source.fields[name] for name in names if name in source.fields}
        self._is_kept = False  # the server keeps the log for this reader, which it does not in a dry run
        self._cents: int | None = None  # the decimal places of money, once the server has been asked

    @classmethod
    def open(
        cls, session: Session, table: TableName, columns: Sequence[Column], key: Sequence[str], reader: str
    ) -> Self:
        """Look a table up in the catalog, and refuse it if its log cannot be followed."""
        assert isinstance(session, PostgresSession)
        source = examine(session, table, key)
        slot = PostgresSlots(session).name_for(table.name, reader)
        return cls(session, source, [column.name for column in columns], key, slot)

    def _now(self) -> LogPosition:
        """Return the position at the end of the log, with what must not change if reading is to go on from it."""
        ((lsn, timeline),) = ask(self.session, _END)
        return {
            "slot": self.slot,
            "lsn": int(lsn),
            "timeline": timeline,
            "publication": self.slots.publication(self.slot, self.source),
            "columns": {name: [f.number, f.type, f.modifier] for name, f in self.fields.items()},
            "partitions": self.source.partitions,
        }

    def prepare(self, writer: Session | None) -> None:
        if self.slots.confirmed(self.slot) is None or not self.slots.publication(self.slot, self.source):
            self.slots.check(self.slot, self.source)
            if writer:
                PostgresSlots(writer).create(self.slot, self.source)
        self._is_kept = writer is not None

    @contextmanager
    def snapshot(self) -> Iterator[tuple[LogPosition, datetime]]:
        position = self._now()
        if self._is_kept:
            self._outlast_writers()
        with self.session.snapshot():
            ((seen, until, clock),) = ask(self.session, _SEEN)
            yield position | {"snapshot": {"sees": seen, "until": int(until)}}, clock

    def _outlast_writers(self) -> None:
        """Wait for the transactions that are writing to the table.

        A commit is logged before others can see it. One that was in between would be in neither the snapshot nor the
        changes after it.
        """
        oids = [self.source.oid, *(oid for oid, _ in self.source.partitions or ())]
        writers = set(ask(self.session, _WRITERS, oids=oids))
        self.session._patiently(
            lambda: not writers or writers.isdisjoint(ask(self.session, _WRITERS, oids=oids)),
            f"a transaction that is writing to {self.source.label}",
        )

    def _await_flush(self) -> None:
        """Wait until what is committed is on disk, since only that can be decoded.

        With synchronous_commit off, a snapshot sees commits that are not there yet.
        """
        ((written, seconds),) = ask(self.session, _UNFLUSHED)
        deadline = time.monotonic() + float(seconds)
        while ask(self.session, _END)[0][0] < written and time.monotonic() < deadline:
            time.sleep(0.02)

    def since(
        self, position: LogPosition, in_snapshot: bool = False
    ) -> tuple[Generator[RowChange, None, None], LogPosition]:
        if in_snapshot:
            self._await_flush()
        now = self._now()
        self._refuse_gaps(position, now)
        seen = {"sees": ask(self.session, _SEEN)[0][0], "until": now["lsn"]} if in_snapshot else None
        _stop_at(now, now["lsn"], position.get("snapshot"))
        return self._changes(position, now, seen), now

    def _refuse_gaps(self, position: LogPosition, now: LogPosition) -> None:
        """Raise `GapError` if rows may have changed since a position in a way that the log does not show."""
        confirmed = self.slots.confirmed(self.slot)
        if position["slot"] != self.slot or confirmed is None:
            raise GapError("its slot is gone or lost")
        if not confirmed <= position["lsn"] <= now["lsn"] or position["timeline"] != now["timeline"]:
            raise GapError("its slot is not where the last load left it")
        if position["publication"] != now["publication"] or not now["publication"]:
            raise GapError("it or its publication was replaced")
        # What follows changes rows without logging them.
        if position["partitions"] != now["partitions"]:
            raise GapError("a partition was added, removed or emptied")
        known = position["columns"]
        numbers = {number for number, _, _ in known.values()}
        for name, field in self.fields.items():
            is_empty = name not in known and field.number not in numbers and not field.may_be_filled
            if not is_empty and known.get(name) != now["columns"][name]:
                raise GapError(f"its column {name!r} was altered, or added with values")

    def _messages(self, end: int) -> Generator[bytes, None, None]:
        peek = sa.text(_PEEK).bindparams(name=self.slot, lsn=format_lsn(end))
        with (
            self.session._using() as connection,
            connection.execute(peek, execution_options={"stream_results": True}) as result,
        ):
            for batch in result.scalars().partitions(_FETCH_ROWS):
                yield from batch

    def _changes(
        self, start: LogPosition, after: LogPosition, seen: dict[str, Any] | None
    ) -> Generator[RowChange, None, None]:
        """Yield the changes up to `after`, which is moved back to the first transaction that is not `seen`, if any."""
        is_wanted = _transaction_filter(start, after, seen)
        converters = self._converters()
        attributes: list[pgoutput.Attribute] = []
        places: list[int | None] | None = None
        committed: datetime | None = None  # None in a transaction that is passed over

        with closing(self._messages(after["lsn"])) as messages:
            for message in pgoutput.parse(messages):
                if isinstance(message, pgoutput.Row):
                    if committed and message.oid == self.source.oid:
                        places = places or self._places(attributes, start)
                        old = _arranged(message.old, places, converters)
                        new = _arranged(_completed(message), places, converters)
                        yield RowChange(committed, old, new)
                elif isinstance(message, pgoutput.Begin):
                    committed = message.committed if is_wanted(message) else None
                elif isinstance(message, pgoutput.Relation):
                    if message.oid == self.source.oid:
                        attributes = message.attributes
                        places = None
                elif committed and self.source.oid in message.oids:  # a TRUNCATE
                    yield RowChange(committed, None, None)

    def _places(self, attributes: Sequence[pgoutput.Attribute], start: LogPosition) -> list[int | None]:
        """Return where each of the table's columns is among those that it had when a row was logged."""
        if not set(self.key) <= {attribute.name for attribute in attributes if attribute.is_identity}:
            raise GapError("its replica identity was changed")
        for name, type, modifier, _ in attributes:
            field = self.source.fields.get(name)
            is_retyped = field is not None and (type, modifier) != (field.type, field.modifier)
            came_and_went = field is None and name not in start["columns"]
            if is_retyped or came_and_went:
                raise GapError(f"its column {name!r} was altered")
        places = {attribute.name: i for i, attribute in enumerate(attributes)}
        return [places.get(name) for name in self.names]

    def _converters(self) -> _Converters:
        """Return the columns whose text in the log is not that of a plain read, with how to convert it."""
        if self._cents is None:
            self._cents = ask(self.session, "SELECT scale(CAST(CAST(1 AS money) AS numeric))")[0][0]
        cents = self._cents
        by_type: dict[int, Callable[[str], str]] = {
            _CHAR: lambda text: text.rstrip(" "),
            _BYTEA: _as_hex,
            _MONEY: lambda text: _as_amount(text, cents),
        }
        bases = [self.fields[name].base if name in self.fields else 0 for name in self.names]
        return [(i, by_type[base]) for i, base in enumerate(bases) if base in by_type]


def _transaction_filter(
    start: LogPosition, after: LogPosition, seen: dict[str, Any] | None
) -> Callable[[pgoutput.Begin], bool]:
    """Return the test of whether to read a transaction.

    One that the snapshot `seen` does not see is left for the next load, so the test moves `after` back to it.
    """
    end = after["lsn"]
    was_read = _seen_by(start.get("snapshot"))
    is_seen = _seen_by(seen)

    def is_wanted(begin: pgoutput.Begin) -> bool:
        if not start["lsn"] <= begin.lsn < end or was_read(begin):
            return False
        if not seen or is_seen(begin):
            return True
        if begin.lsn < after["lsn"]:
            _stop_at(after, begin.lsn, seen | {"earlier": start.get("snapshot")})
        return False

    return is_wanted


def _arranged(values: list[Any] | None, places: list[int | None], converters: _Converters) -> list[Any] | None:
    """Return a logged row's values in the order of the table's columns, and as a plain read would give them."""
    if values is None:
        return None
    row = [UNSENT if place is None else values[place] for place in places]
    for i, convert in converters:
        if isinstance(row[i], str):
            row[i] = convert(row[i])
    return row


def _completed(row: pgoutput.Row) -> list[Any] | None:
    """Return the new row, with unchanged values from the old. None of those is NULL, so there NULL means not logged."""
    if row.old is None or row.new is None or UNSENT not in row.new:
        return row.new
    return [old if new is UNSENT and old is not None else new for old, new in zip(row.old, row.new, strict=True)]


def _stop_at(position: LogPosition, lsn: int, snapshot: dict[str, Any] | None) -> None:
    """Set a position's place, and the snapshots that have seen some of the transactions after it."""
    position["lsn"] = lsn
    position.pop("snapshot", None)
    if ahead := _reaching_past(lsn, snapshot):
        position["snapshot"] = ahead


def _reaching_past(lsn: int, snapshot: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return a chain of snapshots without those that saw nothing after `lsn`."""
    if snapshot is None:
        return None
    earlier = _reaching_past(lsn, snapshot.get("earlier"))
    return snapshot | {"earlier": earlier} if lsn < snapshot["until"] else earlier


def _seen_by(snapshot: dict[str, Any] | None) -> Callable[[pgoutput.Begin], bool]:
    """Return the test of whether a transaction's work was in the rows that a snapshot, or an earlier one, read."""
    if snapshot is None:
        return lambda _: False
    _, next_xid, listed = snapshot["sees"].split(":")
    running = {int(xid) % _XIDS for xid in listed.split(",") if xid}
    was_seen_earlier = _seen_by(snapshot.get("earlier"))

    def was_seen(begin: pgoutput.Begin) -> bool:
        had_begun = (begin.xid - int(next_xid)) % _XIDS >= _XIDS // 2  # ids go round in a circle
        return (begin.lsn < snapshot["until"] and had_begun and begin.xid not in running) or was_seen_earlier(begin)

    return was_seen


def _as_hex(text: str) -> str:
    """Return a bytea in hex. With bytea_output=escape, the server doubles a backslash and writes odd bytes in octal."""
    return text if text.startswith("\\x") else "\\x" + text.encode().decode("unicode_escape").encode("latin-1").hex()


def _as_amount(text: str, cents: int) -> str:
    """Return money as a plain number. It has the symbol, marks and sign of lc_monetary, and all its decimal places."""
    sign = "-" if re.search(r"[-(−]", text) else ""
    return format(Decimal(f"{sign}{re.sub('[^0-9]', '', text)}E-{cents}"), "f")
