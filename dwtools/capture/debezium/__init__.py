"""Change events in Debezium's JSON envelope, from a file or any iterable."""

import copy
import json
import marshal
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import IO, Any

import pyarrow as pa

from dwtools.capture.debezium.connect import EPOCH, common_type
from dwtools.capture.debezium.envelope import TRUNCATE, UPDATE, BadEventError, Envelopes, Event
from dwtools.capture.debezium.messages import messages_of
from dwtools.capture.debezium.settings import refuse_lossy
from dwtools.capture.debezium.stream import Place, Stream
from dwtools.capture.feed import DELETE, EVENT_COLUMNS, PATCH, PUT, Bookmark, Events, Feed, Request
from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find
from dwtools.core.types import Column, Type
from dwtools.dialects import Workspace
from dwtools.dialects.logs import UNSENT, TextRow, receive_texts
from dwtools.tables.files.grid import MAX_COLUMNS
from dwtools.tables.staged import LINE, REASON, RECORD, Staged
from dwtools.tables.table import Reading

_DETAILS = {LINE: pa.int64(), REASON: pa.large_string(), RECORD: pa.large_string()}


@dataclass(frozen=True)
class _Parsed(Reading):
    events: Callable[[Bookmark | None], Events] = field(kw_only=True)


class DebeziumFeed(Feed):
    is_ordered = False

    def __init__(
        self,
        source: Any,
        key: Sequence[str] | None,
        settings: Mapping[str, str] | None = None,
        declared: Collection[str] = (),
        rename: Mapping[str, str] = {},
    ) -> None:
        """`key` and `declared`, the columns that were given a type, have their stored names, as `rename` gives them."""
        if not key:
            raise ConfigError(
                'capture="debezium" needs key=, since an event does not say which columns are its key.',
                option=("capture", "key"),
            )
        self._source_names = {stored.casefold(): name for name, stored in rename.items()}
        self.key = self._in_source([key] if isinstance(key, str) else key)
        self._settings = settings
        self._declared = self._in_source(declared)
        self._messages = messages_of(source)
        self.label = self._messages.label
        self._expected: Sequence[str] = ()

    def _in_source(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(self._source_names.get(name.casefold(), name) for name in names))

    def expecting(self, columns: Sequence[str]) -> Feed:
        feed = copy.copy(self)
        feed._expected = self._in_source(columns)
        return feed

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        if self._settings is not None:
            refuse_lossy(self._settings, self.label)
        envelopes = Envelopes(self.label, self.key, self._settings, self._source_names)
        with tempfile.TemporaryFile(dir=workspace.folder) as spool:
            gathered = _Gathered(self.label, spool)
            for line, message in self._messages:
                try:
                    events = envelopes.events(message)
                except BadEventError as error:
                    gathered.hold(line, str(error), message)
                else:
                    gathered.add(line, events, envelopes.filled)
            envelopes.check()
            self._refuse_parts_lost(envelopes.parts_lost)
            columns = gathered.columns(self.key, self._expected)

            def numbered(bookmark: Bookmark | None) -> Events:
                stream = Stream.at(bookmark)
                rows = gathered.rows(columns, stream)
                raw = receive_texts(workspace, self.label, (*columns, *EVENT_COLUMNS), rows, _DETAILS)
                truncations = tuple(sorted(gathered.truncations.items()))
                staged = Staged(workspace, self.label, raw)
                return Events(
                    staged, stream.bookmark, truncations=truncations, notes=stream.notes, present=tuple(stream.columns)
                )

            names = [column.name for column in columns]
            key = tuple(find(name, names) or name for name in self.key)
            yield _Parsed(columns, lambda _columns, _wanted: numbered(None).staged, key, events=numbered)

    def _refuse_parts_lost(self, parts_lost: Mapping[str, str]) -> None:
        names = [name for name in parts_lost if not find(name, self._declared)]
        if names:
            losses = " and ".join(f"{name!r} without {parts_lost[name]}" for name in names)
            raise ConfigError(
                f"Nothing was loaded from {self.label}: Debezium sends column {losses}, whatever its settings. To load "
                f"what is left, declare types={dict.fromkeys(names, 'text')}. Or add it to column.exclude.list.",
                option="types",
            )

    def read(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        assert isinstance(reading, _Parsed)
        return reading.events(request.bookmark)


class _Gathered:
    """Events wait in a file until the last has been read, since any may bring a new column."""

    def __init__(self, label: str, spool: IO[bytes]) -> None:
        self.label = label
        self.spool = spool
        self.truncations: dict[int, datetime] = {}
        self._types: dict[str, set[Type]] = {}
        self._strings: set[str] = set()
        self._last: object = None

    def add(self, line: int, events: Iterable[Event], filled: list[str] | None) -> None:
        for kind, place, step, row in events:
            if row.types != self._last:
                self._last = row.types
                for name, type in row.types.items():
                    self._types.setdefault(name, set()).add(type)
                if len(self._types) > MAX_COLUMNS:
                    raise DataError(f"{self.label} has over {MAX_COLUMNS:,} columns, which is all that dwtools reads.")
            self._strings |= row.strings
            sent = {name: text for name, text in row.texts.items() if text is not UNSENT}
            self._write(sent, (kind, tuple(place), step, list(row.texts), filled), line, None, None)

    def hold(self, line: int, reason: str, message: bytes) -> None:
        self._write({}, None, line, reason, message.decode(errors="backslashreplace").rstrip("\r\n"))

    def _write(self, *record: Any) -> None:
        data = marshal.dumps(record)
        self.spool.write(len(data).to_bytes(8) + data)

    def columns(self, key: Sequence[str], expected: Sequence[str]) -> tuple[Column, ...]:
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
        self.spool.seek(0)
        while size := self.spool.read(8):
            sent, event, *details = marshal.loads(self.spool.read(int.from_bytes(size)))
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
