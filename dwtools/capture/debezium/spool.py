"""Keeping events in a temporary file until all their columns are known."""

import json
import marshal
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import IO, Any

from dwtools.capture.debezium.connect import EPOCH, common_type
from dwtools.capture.debezium.envelope import TRUNCATE, UPDATE, Event
from dwtools.capture.debezium.stream import Place, Stream
from dwtools.capture.feed import DELETE, EVENT_COLUMNS, PATCH, PUT
from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.names import find
from dwtools.core.types import Column, Type
from dwtools.dialects.logs import UNSENT, TextRow
from dwtools.tables.files.grid import MAX_COLUMNS


class EventSpool:
    """Events wait in a file until the last has been read, since any may bring a new column."""

    def __init__(self, label: str, file: IO[bytes]) -> None:
        self.label = label
        self._file = file
        self.truncations: dict[int, datetime] = {}
        self._types: dict[str, set[Type]] = {}
        self._strings: set[str] = set()  # the columns of no declared type in which JSON had a string
        self._last_types: object = None

    def add(self, line: int, events: Iterable[Event], filled: list[str] | None) -> None:
        """Keep one message's events. `filled` are the columns that its schema gives a default or makes NOT NULL."""
        for kind, place, step, row in events:
            if row.types != self._last_types:
                self._last_types = row.types
                for name, type in row.types.items():
                    self._types.setdefault(name, set()).add(type)
                if len(self._types) > MAX_COLUMNS:
                    raise DataError(f"{self.label} has over {MAX_COLUMNS:,} columns, which is all that dwtools reads.")
            self._strings |= row.strings
            sent = {name: text for name, text in row.texts.items() if text is not UNSENT}
            self._write(sent, (kind, tuple(place), step, list(row.texts), filled), line, None, None)

    def hold(self, line: int, reason: str, message: bytes) -> None:
        """Keep a message that is not a usable event, with the reason."""
        self._write({}, None, line, reason, message.decode(errors="backslashreplace").rstrip("\r\n"))

    def _write(self, *record: Any) -> None:
        data = marshal.dumps(record)
        self._file.write(len(data).to_bytes(8) + data)

    def columns(self, key: Sequence[str], expected: Sequence[str]) -> tuple[Column, ...]:
        """Return every column that an event had, or else the key, and then any other that is `expected`."""
        found = [
            Column(name, common_type(seen), native="string" if name in self._strings else "")
            for name, seen in self._types.items()
        ]
        found = found or [Column(name, types.UNKNOWN) for name in key]
        names = [column.name for column in found]
        return (*found, *(Column(name, types.UNKNOWN) for name in expected if not find(name, names)))

    def rows(self, columns: Sequence[Column], stream: Stream) -> Iterator[TextRow]:
        """Yield the events with their numbers, but for the truncations, which are put aside."""
        names = [column.name for column in columns]
        self._file.seek(0)
        while size := self._file.read(8):
            sent, event, *details = marshal.loads(self._file.read(int.from_bytes(size)))
            if event is None:
                yield [None] * (len(names) + len(EVENT_COLUMNS)), *details
                continue
            kind, spooled_place, step, own_names, filled = event
            place = Place(*spooled_place)
            number = stream.number(place, step, self.label)
            time = EPOCH + timedelta(microseconds=place.time)
            if kind == TRUNCATE:
                self.truncations[number] = time
                continue
            lacks = None
            if kind != DELETE:
                if filled is not None:
                    stream.see_columns(number, own_names, filled, place.snapshot is not None)
                if len(sent) < len(names):
                    lacks = json.dumps([name for name in names if name not in sent])
            if kind == UPDATE:
                kind = PATCH if lacks else PUT
            yield [*map(sent.get, names), kind, str(number), time.isoformat(), lacks], *details
