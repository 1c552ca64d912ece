"""The feed that reads Debezium's messages."""

import copy
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from dwtools.capture.debezium.envelope import BadEventError, EnvelopeReader
from dwtools.capture.debezium.messages import messages_of
from dwtools.capture.debezium.settings import refuse_lossy
from dwtools.capture.debezium.spool import EventSpool
from dwtools.capture.debezium.stream import Stream
from dwtools.capture.feed import EVENT_COLUMNS, Bookmark, Events, Feed, Request
from dwtools.core.errors import ConfigError
from dwtools.core.names import find
from dwtools.dialects import Workspace
from dwtools.dialects.logs import receive_texts
from dwtools.tables.staged import LINE, REASON, RECORD, Staged
from dwtools.tables.table import Reading

_DETAILS = {LINE: pa.int64(), REASON: pa.large_string(), RECORD: pa.large_string()}


@dataclass(frozen=True)
class _ParsedReading(Reading):
    """An input whose messages have all been parsed. `events` numbers them, going on from a bookmark."""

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
        """Return the source's own names for these stored columns."""
        return list(dict.fromkeys(self._source_names.get(name.casefold(), name) for name in names))

    def expecting(self, columns: Sequence[str]) -> Feed:
        feed = copy.copy(self)
        feed._expected = self._in_source(columns)
        return feed

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        """Parse every message, since only the events tell what columns there are. A bad one is kept with its reason."""
        if self._settings is not None:
            refuse_lossy(self._settings, self.label)
        envelopes = EnvelopeReader(self.label, self.key, self._settings, self._source_names)
        with tempfile.TemporaryFile(dir=workspace.folder) as file:
            spool = EventSpool(self.label, file)
            for line, message in self._messages:
                try:
                    events = envelopes.events(message)
                except BadEventError as error:
                    spool.hold(line, str(error), message)
                else:
                    spool.add(line, events, envelopes.filled)
            envelopes.check()
            self._refuse_parts_lost(envelopes.parts_lost)
            columns = spool.columns(self.key, self._expected)

            def number_events(bookmark: Bookmark | None) -> Events:
                stream = Stream.at(bookmark)
                rows = spool.rows(columns, stream)
                raw = receive_texts(workspace, self.label, (*columns, *EVENT_COLUMNS), rows, _DETAILS)
                truncations = tuple(sorted(spool.truncations.items()))
                staged = Staged(workspace, self.label, raw)
                return Events(
                    staged, stream.bookmark, truncations=truncations, notes=stream.notes, present=tuple(stream.columns)
                )

            names = [column.name for column in columns]
            key = tuple(find(name, names) or name for name in self.key)
            yield _ParsedReading(
                columns, lambda _columns, _wanted: number_events(None).staged, key, events=number_events
            )

    def _refuse_parts_lost(self, parts_lost: Mapping[str, str]) -> None:
        """Refuse columns of which Debezium sends only a part, unless a declared type accepts that loss."""
        names = [name for name in parts_lost if not find(name, self._declared)]
        if names:
            losses = " and ".join(f"{name!r} without {parts_lost[name]}" for name in names)
            raise ConfigError(
                f"Nothing was loaded from {self.label}: Debezium sends column {losses}, whatever its settings. To load "
                f"what is left, declare types={dict.fromkeys(names, 'text')}. Or add it to column.exclude.list.",
                option="types",
            )

    def read(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        assert isinstance(reading, _ParsedReading)
        return reading.events(request.bookmark)
