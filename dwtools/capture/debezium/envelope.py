"""What one of Debezium's messages says happened to a row."""

import json
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from dwtools.capture.debezium.connect import EPOCH, Decode, as_it_is, is_unavailable, text_of, to_json
from dwtools.capture.debezium.formatting import LostValueError, column_reader, doubtful_length, lossy_setting, part_lost
from dwtools.capture.debezium.identity import Identity
from dwtools.capture.debezium.positions import commit_of, is_ordered_by_clock, position_of
from dwtools.capture.debezium.settings import POSTGRESQL, RELATIONAL, connector_of, lacking_settings
from dwtools.capture.debezium.stream import ARRIVE, LEAVE, READ, Place
from dwtools.capture.feed import DELETE, MOVE, PATCH, PUT
from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find, resolve
from dwtools.core.types import Type
from dwtools.dialects.logs import UNSENT

TRUNCATE = "truncate"
UPDATE = "update"  # a PUT if it has all the columns of its batch, and otherwise a PATCH

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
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
    place: Place
    step: int
    row: Row


def _distinct_names(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name is repeated")
    return found


_DECODER = json.JSONDecoder(parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=_distinct_names)


class EnvelopeReader:
    """Reads the messages of one input."""

    def __init__(
        self, label: str, key: Sequence[str], settings: Mapping[str, str] | None, source_names: Mapping[str, str]
    ) -> None:
        """`source_names` gives a renamed column's present name, by its former one in lower case."""
        self.source_names = source_names
        self.label = label
        self.key = key
        self.settings = settings
        self.parts_lost: dict[str, str] = {}  # by column
        # In the last event's schema, if it had one: the columns that have a default or are NOT NULL.
        self.filled: list[str] | None = None
        self._identity: Identity | None = None  # only where the log may lack the key
        self._tables: set[str] = set()
        self._has_envelope = False
        self._has_flattened = False
        self._has_key = False
        self._keyless: list[str] = []  # the columns of a row that lacked the key
        self._schema_in_use: Any = None  # with its connector
        self._readers: dict[str, tuple[Type, Decode]] = {}
        self._doubtful_lengths: dict[str, int | None] = {}

    def events(self, message: bytes) -> list[Event]:
        """Return a message's events: two for a change of key, and none if it is not about a row."""
        schema, payload = _unwrapped(message)
        if payload is None or _is_not_about_a_row(payload):
            return []
        self._check_envelope(payload)
        source = payload["source"]
        op = payload["op"]
        if source.get("table"):
            self._tables.add(".".join(str(source[part]) for part in ("db", "schema", "table") if source.get(part)))
        self._use_schema(schema, source)
        place = _place(payload)
        if op == "t":
            return [Event(TRUNCATE, place, LEAVE, Row({}, {}, set()))]
        old = self._old_key(self._renamed(payload.get("before")), source) if op in ("u", "d") else None
        if op == "d":
            if old is None:
                raise BadEventError(
                    "The delete has no key in its before. Use the key by which the source's log identifies rows."
                )
            return [Event(DELETE, place, LEAVE, old)]
        new = self._new_row(self._renamed(payload.get("after")), old)
        if op == "r":
            return [Event(PUT, place, READ, new)]
        if op == "c":
            return [_create_event(place, source, new)]
        return self._update_events(place, source, old, new)

    def _check_envelope(self, payload: Any) -> None:
        """Raise BadEventError unless the payload is a change event. Note if it looks like a flattened row."""
        if not isinstance(payload, dict) or "op" not in payload or not isinstance(payload.get("source"), dict):
            if isinstance(payload, dict):
                names = {name.casefold() for name in payload}
                if names & _FLATTENED or all(part.casefold() in names for part in self.key):
                    self._has_flattened = True
            raise BadEventError("The message is not a change event, with op and source. Correct it, or remove it.")
        self._has_envelope = True
        if payload["op"] not in ("c", "r", "u", "d", "t"):
            raise BadEventError("The event's op is not c, r, u, d or t. Correct it, or remove it.")

    def _update_events(self, place: Place, source: Mapping[str, Any], old: Row | None, new: Row) -> list[Event]:
        """Return an update's events: a DELETE and a MOVE if it changed the key.

        Unless the key is the replica identity, an update can change it without a sign. Such an update is a PATCH, which
        is held unless its key has an earlier row.
        """
        if old and any(new.texts.get(name) != text for name, text in old.texts.items()):
            return [Event(DELETE, place, LEAVE, old), Event(MOVE, place, ARRIVE, new)]
        may_have_moved = old is None and self._identity is not None and not self._identity.is_key
        return [Event(PATCH if may_have_moved else UPDATE, place, _step_of_write(place, source), new)]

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
                "leaves them. Remove that transform from the connector, or load them as plain rows, without capture=.",
                option="capture",
            )
        if self._keyless and not self._has_key:
            for name in self.key:
                resolve(name, self._keyless, "key", self.label)

    def _use_schema(self, schema: Any, source: Mapping[str, Any]) -> None:
        """Read the next values by this schema. Refuse one which shows that the connector lost information."""
        connector = source.get("connector")
        if (schema, connector) == self._schema_in_use:
            return
        self._refuse_unknown_origin(schema, connector)
        try:
            columns = self._columns_in(schema) if schema else []
            readers = {column["field"]: column_reader(column, connector) for column in columns}
            lengths = {column["field"]: doubtful_length(column, connector) for column in columns}
            parts_lost = {column["field"]: part for column in columns if (part := part_lost(column, connector))}
            lossy = {lossy_setting(column, connector) for column in columns} if connector in RELATIONAL else set()
        except _MALFORMED:
            raise BadEventError("The event's schema is not one of Kafka Connect's. Correct it.") from None
        if proven := sorted(filter(None, lossy)):
            raise self._written_before(proven)
        self._readers = readers
        self._doubtful_lengths = lengths
        self.parts_lost |= parts_lost
        filled = [column["field"] for column in columns if "default" in column or column.get("optional") is False]
        self.filled = filled if columns else None
        self._identity = None
        if connector == POSTGRESQL:
            self._identity = Identity(columns, self.key, self.settings or {}, _table_of(source))
        self._schema_in_use = (schema, connector)

    def _columns_in(self, schema: Any) -> list[dict[str, Any]]:
        """Return the schema of each of the table's columns, under the column's present name."""
        rows = [part for part in schema["fields"] if part["field"] in ("before", "after")]
        by_name = self._renamed({column["field"]: column for row in rows for column in row["fields"]})
        return [column | {"field": name} for name, column in by_name.items()]

    def _renamed(self, row: Any) -> Any:
        """Return a row from before a column was renamed under the present name, so that one batch can span that."""
        if not self.source_names or not isinstance(row, dict):
            return row
        renamed = {}
        for name, value in row.items():
            present = self.source_names.get(name.casefold(), name)
            renamed[name if find(present, row) else present] = value
        return renamed

    def _refuse_unknown_origin(self, schema: Any, connector: Any) -> None:
        """Refuse a connector's events unless its settings are known. Events that name none are some program's own."""
        if self.settings is None:
            if connector:
                raise lacking_settings(str(connector), self.label)
            return
        expected = connector_of(self.settings)
        if connector != expected and (connector in RELATIONAL or expected in RELATIONAL):
            raise ConfigError(
                f"Nothing was loaded from {self.label}: it has events that are not from the {expected} connector. "
                "Set connector= to the settings of the connector that wrote them.",
                option="connector",
            )
        if not schema:
            raise self._written_before(["value.converter.schemas.enable"])

    def _written_before(self, settings: list[str]) -> DataError:
        return DataError(
            f"Nothing was loaded from {self.label}: it has events that were written without the connector's present "
            f"{' and '.join(settings)}, so they may lack values and changes. Restart the connector with its present "
            "settings, have it take a new snapshot, and load only the events from that on."
        )

    def _key_in(self, values: Collection[str]) -> list[str] | None:
        """Return the key's columns as the row spells them, or None if it lacks any."""
        names = [name if name in values else find(name, values) for name in self.key]
        return None if None in names else [name for name in names if name is not None]

    def _old_key(self, before: Any, source: Mapping[str, Any]) -> Row | None:
        """Return the key in an event's `before`, or None if that does not have it.

        A source that logs only its own key gives NULL for every other column.
        """
        if not isinstance(before, dict) or not (key := self._key_in(before)):
            return None
        if self._identity and not self._identity.tells_key(before):
            table = _table_of(source)
            raise BadEventError(
                "The key in the event's before may be only a filler, since the log has just the table's replica "
                "identity. Use that as key=. If it is already, give the connector "
                f"message.key.columns={table}:{','.join(key)}, or else replica.identity.autoset.values={table}:FULL "
                "if whole rows are logged. Then load the event again with full=True."
            )
        row = self._row({name: before[name] for name in key})
        is_told = UNSENT not in row.texts.values() and any(text is not None for text in row.texts.values())
        return row if is_told else None

    def _new_row(self, after: Any, old: Row | None) -> Row:
        """Return the row in an event's `after`. Any part of the key that was not sent is taken from the old key."""
        if not isinstance(after, dict):
            raise BadEventError("The event has no row in its after. Correct it, or remove it.")
        row = self._row(after)
        key = self._key_in(after)
        if key is None:
            self._keyless = list(after) or self._keyless
        elif old:
            row.texts.update({name: text for name, text in old.texts.items() if row.texts.get(name) is UNSENT})
        if key is None or any(row.texts[name] is UNSENT for name in key):
            raise BadEventError("The event has no key in its after. Correct it, or remove it.")
        self._has_key = True
        return row

    def _row(self, values: Mapping[str, Any]) -> Row:
        """Return values as text, decoded by the schema in use."""
        row = Row({}, {}, set())
        for name, value in values.items():
            row.types[name], decode = self._readers.get(name, _UNDECLARED)
            if value is None or is_unavailable(value):
                row.texts[name] = None if value is None else UNSENT
                continue
            if type(value) is str and name not in self._readers:
                row.strings.add(name)
            if type(value) is str and value.endswith(" ") and len(value) == self._doubtful_lengths.get(name):
                self.parts_lost[name] = "a sign of whether its last spaces are padding"
            try:
                decoded = decode(value)
                row.texts[name] = UNSENT if type(decoded) is list and is_unavailable(decoded) else text_of(decoded)
            except LostValueError as error:
                raise BadEventError(f"The value in column {name!r} {error}. Correct it in the source.") from None
            except _MALFORMED:
                raise BadEventError(f"The value in column {name!r} is not what its schema says. Correct it.") from None
        return row


def _create_event(place: Place, source: Mapping[str, Any], new: Row) -> Event:
    """Return a create's event. One that lacks values is the second half of a change of key, and so a MOVE."""
    if UNSENT in new.texts.values():
        return Event(MOVE, place, ARRIVE, new)
    return Event(PUT, place, _step_of_write(place, source), new)


def _step_of_write(place: Place, source: Mapping[str, Any]) -> int:
    """Return the step of a create or an update, which as a rule follows that of a delete at the same place.

    A clock cannot tell which of the two came first. So events that go by one share a step, and are held if they tie.
    """
    can_tie = place.position is None or (place.commit is not None and is_ordered_by_clock(source))
    return LEAVE if can_tie else ARRIVE


def _unwrapped(message: bytes) -> tuple[Any, Any]:
    """Return a message's schema, or None if it has none, and its payload."""
    try:
        found = _DECODER.decode(message.decode()) if message.strip() else None
        if b"\\ud" in message or b"\\uD" in message:
            to_json(found).encode()  # half of a surrogate pair is not text
    except _MALFORMED:
        raise BadEventError("The message is not one JSON value in UTF-8 with distinct names. Correct it.") from None
    if isinstance(found, dict) and "payload" in found and found.keys() <= {"schema", "payload"}:
        return found.get("schema"), found["payload"]
    return None, found


def _is_not_about_a_row(payload: Any) -> bool:
    """Return whether it is a heartbeat, a transaction's marker, a schema change or an application's own message."""
    if not isinstance(payload, dict):
        return False
    if "op" in payload:
        return bool(payload["op"] == "m")
    return (
        payload.keys() == {"ts_ms"}
        or (payload.get("status") in ("BEGIN", "END") and "event_count" in payload)
        or ("source" in payload and ("ddl" in payload or "tableChanges" in payload))
    )


def _table_of(source: Mapping[str, Any]) -> str:
    return f"{source.get('schema')}.{source.get('table')}"


def _microseconds(part: Mapping[str, Any]) -> int:
    microseconds = int(str(part.get("ts_us") or part["ts_ms"] * 1000))
    EPOCH + timedelta(microseconds=microseconds)  # raises if it is out of range
    return microseconds


def _place(payload: Mapping[str, Any]) -> Place:
    """Return an event's times and its place in the log."""
    source = payload["source"]
    is_snapshot = payload["op"] == "r"
    try:
        time = _microseconds(source)
        is_sent = source.get("connector") and (payload.get("ts_us") or payload.get("ts_ms"))
        sent = _microseconds(payload) if is_sent else 0
    except _MALFORMED:
        raise BadEventError("The event's source has no time in ts_us or ts_ms. Correct it.") from None
    try:
        position = position_of(source, is_snapshot)
        commit = commit_of(source, is_snapshot, sent) if is_sent and position is not None else None
    except _MALFORMED:
        raise BadEventError("The event's source has no usable position in the log. Correct it.") from None
    snapshot = None
    if is_snapshot:
        snapshot = "incremental" if source.get("snapshot") == "incremental" else "whole"
    return Place(time, sent, position, commit, snapshot)
