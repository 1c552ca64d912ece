"""What one of Debezium's messages says happened to a row."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from dwtools.capture.debezium.connect import EPOCH, Decode, as_it_is, is_unavailable, reader_of, text_of, to_json
from dwtools.capture.debezium.positions import position_of
from dwtools.capture.feed import DELETE, MOVE, PUT
from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find, resolve
from dwtools.core.types import Type
from dwtools.dialects.logs import UNSENT

TRUNCATE = "truncate"

# The steps at one position. A change of key is a delete and a create there, and so gets numbers in a row.
_READ, _LEAVE, _ARRIVE = _STEPS = range(3)
_PAST_ALL_TIMES = 10**18  # so that a snapshot's row that has only a time never hides a change that has a position
_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_FLATTENED = {"__op", "__deleted", "__table", "__source_ts_ms"}
_UNDECLARED: tuple[Type, Decode] = (types.UNKNOWN, as_it_is)


class BadEventError(Exception):
    """The reason why a message is held."""


class Row(NamedTuple):
    texts: dict[str, Any]  # text, None or UNSENT
    types: dict[str, Type]
    strings: set[str]  # the columns of no declared type in which JSON had a string


class Event(NamedTuple):
    kind: str
    number: int
    time: datetime
    row: Row


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name is repeated")
    return found


_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=_object)


class Envelopes:
    """Reads the messages of one input."""

    def __init__(self, label: str, key: Sequence[str]) -> None:
        self.label, self.key = label, key
        self._tables: set[str] = set()
        self._has_envelope = self._has_flattened = self._has_key = False
        self._keyless: list[str] = []  # the columns of a row that lacked the key
        self._schema: Any = None
        self._readers: dict[str, tuple[Type, Decode]] = {}

    def events(self, message: bytes) -> list[Event]:
        schema, payload = _unwrapped(message)
        if payload is None or _is_aside(payload):
            return []
        if not isinstance(payload, dict) or "op" not in payload or not isinstance(payload.get("source"), dict):
            if isinstance(payload, dict):
                names = {name.casefold() for name in payload}
                self._has_flattened |= bool(names & _FLATTENED) or all(part.casefold() in names for part in self.key)
            raise BadEventError("The message is not a change event, with op and source. Correct it, or remove it.")
        self._has_envelope = True
        source, op = payload["source"], payload["op"]
        if op not in ("c", "r", "u", "d", "t"):
            raise BadEventError("The event's op is not c, r, u, d or t. Correct it, or remove it.")
        if source.get("table"):
            self._tables.add(".".join(str(source[part]) for part in ("db", "schema", "table") if source.get(part)))
        self._adopt(schema)
        time, first, has_position = _place(source, op == "r")
        if op == "t":
            return [Event(TRUNCATE, first + _LEAVE, time, Row({}, {}, set()))]
        old = self._old_key(payload.get("before")) if op in "ud" else None
        if op == "d":
            if old is None:
                raise BadEventError(
                    "The delete has no key in its before. Use the key by which the source's log identifies rows."
                )
            return [Event(DELETE, first + _LEAVE, time, old)]
        new = self._new_row(payload.get("after"), old)
        if old and any(new.texts.get(name) != text for name, text in old.texts.items()):
            return [Event(DELETE, first + _LEAVE, time, old), Event(MOVE, first + _ARRIVE, time, new)]
        if op == "c" and UNSENT in new.texts.values():
            return [Event(MOVE, first + _ARRIVE, time, new)]
        # A time cannot tell whether a delete or a create came first. With one number, both are held.
        return [Event(PUT, first + (_READ if op == "r" else _ARRIVE if has_position else _LEAVE), time, new)]

    def check(self) -> None:
        """Refuse an input that is wrong as a whole."""
        if len(self._tables) > 1:
            names = sorted(self._tables)
            raise DataError(
                f"There are events of {len(names)} tables in {self.label}: {', '.join(names[:20])}"
                f"{', ...' if len(names) > 20 else ''}. Give each load the events of one table."
            )
        if self._has_flattened and not self._has_envelope:
            raise ConfigError(
                f"There are rows without Debezium's envelope in {self.label}, as the ExtractNewRecordState transform "
                "leaves them. Remove that transform from the connector, or load them as plain rows, without capture=."
            )
        if self._keyless and not self._has_key:
            for name in self.key:
                resolve(name, self._keyless, "key", self.label)

    def _adopt(self, schema: Any) -> None:
        if schema == self._schema:
            return
        try:
            rows = [part for part in schema["fields"] if part["field"] in ("before", "after")] if schema else []
            self._readers = {column["field"]: reader_of(column) for row in rows for column in row["fields"]}
        except _FAULTS:
            raise BadEventError("The event's schema is not one of Kafka Connect's. Correct it.") from None
        self._schema = schema

    def _key_in(self, values: Collection[str]) -> list[str] | None:
        names = [name if name in values else find(name, values) for name in self.key]
        return None if None in names else [name for name in names if name is not None]

    def _old_key(self, before: Any) -> Row | None:
        """A source that logs only its own key gives NULL for every other column."""
        if not isinstance(before, dict) or not (key := self._key_in(before)):
            return None
        row = self._row({name: before[name] for name in key})
        is_told = UNSENT not in row.texts.values() and any(text is not None for text in row.texts.values())
        return row if is_told else None

    def _new_row(self, after: Any, old: Row | None) -> Row:
        if not isinstance(after, dict):
            raise BadEventError("The event has no row in its after. Correct it, or remove it.")
        row, key = self._row(after), self._key_in(after)
        if key is None:
            self._keyless = list(after) or self._keyless
        elif old:
            row.texts.update({name: text for name, text in old.texts.items() if row.texts.get(name) is UNSENT})
        if key is None or any(row.texts[name] is UNSENT for name in key):
            raise BadEventError("The event has no key in its after. Correct it, or remove it.")
        self._has_key = True
        return row

    def _row(self, values: Mapping[str, Any]) -> Row:
        row = Row({}, {}, set())
        for name, value in values.items():
            row.types[name], decode = self._readers.get(name, _UNDECLARED)
            if value is None or is_unavailable(value):
                row.texts[name] = None if value is None else UNSENT
                continue
            if type(value) is str and name not in self._readers:
                row.strings.add(name)
            try:
                decoded = decode(value)
                row.texts[name] = UNSENT if type(decoded) is list and is_unavailable(decoded) else text_of(decoded)
            except _FAULTS:
                raise BadEventError(f"The value in column {name!r} is not what its schema says. Correct it.") from None
        return row


def _unwrapped(message: bytes) -> tuple[Any, Any]:
    """The schema, if there is one, and the payload."""
    try:
        found = _DECODER.decode(message.decode()) if message.strip() else None
        if b"\\ud" in message or b"\\uD" in message:
            to_json(found).encode()  # half of a surrogate pair is not text
    except _FAULTS:
        raise BadEventError("The message is not one JSON value in UTF-8 with distinct names. Correct it.") from None
    if isinstance(found, dict) and "payload" in found and found.keys() <= {"schema", "payload"}:
        return found.get("schema"), found["payload"]
    return None, found


def _is_aside(payload: Any) -> bool:
    """Whether it is a heartbeat, a transaction's marker, a schema change or an application's own message."""
    if not isinstance(payload, dict):
        return False
    if "op" in payload:
        return bool(payload["op"] == "m")
    return (
        payload.keys() == {"ts_ms"}
        or (payload.get("status") in ("BEGIN", "END") and "event_count" in payload)
        or ("source" in payload and ("ddl" in payload or "tableChanges" in payload))
    )


def _place(source: Mapping[str, Any], is_snapshot: bool) -> tuple[datetime, int, bool]:
    """An event's time, the first number at its position, and whether that is more than the time."""
    try:
        microseconds = source.get("ts_us") or source["ts_ms"] * 1000
        time = EPOCH + timedelta(microseconds=int(str(microseconds)))
    except _FAULTS:
        raise BadEventError("The event's source has no time in ts_us or ts_ms. Correct it.") from None
    try:
        position = position_of(source, is_snapshot)
    except _FAULTS:
        raise BadEventError("The event's source has no usable position in the log. Correct it.") from None
    place = int(microseconds) if position is None else _PAST_ALL_TIMES + position
    return time, len(_STEPS) * place, position is not None
