"""Rows that Python code yields: dicts, frames or Arrow batches. They are first kept whole in a private folder."""

import itertools
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import DataError, Error, TransientError, needing_room
from dwtools.core.passwords import hide_queries
from dwtools.core.progress import watched
from dwtools.core.task import task
from dwtools.core.temporary import folder_for
from dwtools.core.tracebacks import safe_message, users_frames
from dwtools.core.types import Column, Type
from dwtools.dialects import Workspace
from dwtools.dialects.values import to_text, type_of
from dwtools.tables.files.documents.objects import MAX_DEPTH, Object, flattened, receive_objects, too_deep
from dwtools.tables.files.options import FileOptions
from dwtools.tables.frame import arrow_of, stage_arrow
from dwtools.tables.staged import LINE, Staged
from dwtools.tables.table import Reading, Table
from dwtools.tables.union import union

_CHUNK = 5_000  # dicts that are written at once
_PLAIN = (bool, int, float, Decimal, bytes, date, time, datetime)


class _UnreadableError(Exception):
    """A dict has a value that no column can hold."""


class Iterated(Table):
    """An iterable. It is run through once, at its first use, and every use then has the same rows."""

    may_have_records = True

    def __init__(self, items: Iterable[Any], label: str = "an iterable") -> None:
        self.label = label
        self._spool = _Spool(items, label)

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        self._spool.fill()
        pieces = self._pieces(workspace)
        if len(self._spool.frames) + bool(self._spool.dicts) < 2:
            yield Reading.of(next(pieces))
            return
        staged = union(workspace, self.label, pieces)
        assert staged
        table = staged.raw.table
        numbered = sa.select(*(part for part in table.c if part.name != LINE), (table.c.rowid + 1).label(LINE))
        yield Reading.of(replace(staged, raw=replace(staged.raw, table=workspace.view(numbered))))

    def _pieces(self, workspace: Workspace) -> Iterator[Staged]:
        spool = self._spool
        if spool.dicts or not spool.frames:
            raw = receive_objects(workspace, self.label, spool.records(), FileOptions(), self.known)
            columns = tuple(spool.typed(column) for column in raw.columns)
            yield Staged(workspace, self.label, replace(raw, columns=columns))
        for path in spool.frames:
            with pa.OSFile(str(path)) as file:
                batches = pa.ipc.open_stream(file)
                staged = stage_arrow(workspace, self.label, batches.schema, batches)
            yield staged


class _Spool:
    """All that an iterable has yielded. If it fails, none of that is ever read."""

    def __init__(self, items: Iterable[Any], label: str) -> None:
        self.dicts = 0
        self.frames: list[Path] = []  # one file for each run of frames with the same columns
        self._items: Iterable[Any] | None = items
        self._label = label
        self._is_whole = False
        self._samples: dict[str, dict[tuple[type, bool], Any]] = {}  # for each field, a value of each kind

    def fill(self) -> None:
        if self._is_whole:
            return
        items = self._items
        self._items = None
        if items is None:
            raise DataError(f"{self._label} has failed once, and cannot be read again. Make a new one.")
        self._folder = folder_for(self)
        with needing_room(self._label), (self._folder / "dicts").open("wb") as file:
            for schema, alike in itertools.groupby(self._each(items), lambda item: getattr(item, "schema", None)):
                if schema is None:
                    while chunk := [self._record(item) for item in itertools.islice(alike, _CHUNK)]:
                        pickle.dump(chunk, file)
                else:
                    self._write_frames(schema, alike)
        self._is_whole = True

    def _each(self, items: Iterable[Any]) -> Iterator[Any]:
        """Yield each dict, and each frame as an Arrow table. A list, such as a page, gives its items."""
        for item in guarded(items, self._label):
            task().heed()
            for each in item if isinstance(item, list) else [item]:
                found = dict(each) if isinstance(each, Mapping) else arrow_of(each)
                if found is None:
                    raise DataError(
                        f"{self._label} has a {type(each).__name__} among its items. Each must be a dict, a list of "
                        "dicts, a frame or an Arrow batch."
                    )
                if isinstance(found, dict) or found.num_columns:  # pandas makes an empty page a frame of no columns
                    yield found

    def _write_frames(self, schema: pa.Schema, frames: Iterable[pa.Table]) -> None:
        self.frames.append(self._folder / f"{len(self.frames)}.arrow")
        with pa.OSFile(str(self.frames[-1]), "wb") as file, ExitStack() as closing:
            writer = closing.enter_context(pa.ipc.new_stream(file, schema))
            for frame in frames:
                if not frame.schema.equals(schema, check_metadata=True):  # its text stands in for another type
                    closing.close()
                    self._write_frames(frame.schema, itertools.chain([frame], frames))
                    return
                writer.write_table(frame)

    def _record(self, item: dict[Any, Any]) -> Object:
        self.dicts += 1
        try:
            record = flattened(self.dicts, self._plain(item, 0))
        except _UnreadableError as error:
            raise DataError(f"{self._label}, dict {self.dicts:,}: {error}. Convert it, as to text.") from None
        for name, value in record.fields.items():
            if value is not None:
                sample = Decimal(0) if type(value) is int and value.bit_length() > 63 else value
                kind = (type(sample), getattr(sample, "tzinfo", None) is None)
                self._samples.setdefault(name, {}).setdefault(kind, sample)
        return record

    def _plain(self, value: Any, depth: int) -> Any:
        """Return a value as one of Python's plain types. Whatever pandas takes for missing is None."""
        if depth > MAX_DEPTH:
            raise too_deep(self._label)
        if value is None or type(value).__name__ in ("NAType", "NaTType"):
            return None
        if isinstance(value, Enum):
            return self._plain(value.value, depth)
        if isinstance(value, str):
            if not value.isascii() and value.encode(errors="replace").decode() != value:
                raise _UnreadableError("some text has half of a surrogate pair")
            return str(value)
        if type(value) in _PLAIN:
            return None if type(value) is float and math.isnan(value) else value
        if isinstance(value, Mapping):
            if len(set(map(str, value))) < len(value):
                raise _UnreadableError("two of its keys are the same as text")
            return {str(name): self._plain(each, depth + 1) for name, each in value.items()}
        if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim):
            return [self._plain(each, depth + 1) for each in value]
        if isinstance(value, np.number | np.bool_) and not isinstance(value, np.timedelta64 | np.complexfloating):
            return self._plain(value.item(), depth)
        if isinstance(value, datetime) and not getattr(value, "nanosecond", 0):
            return datetime.fromisoformat(value.isoformat())
        if isinstance(value, date | timedelta | UUID | np.datetime64):
            return None if str(value) == "NaT" else to_text(value)
        raise _UnreadableError(f"a {type(value).__name__} is no value that a column can hold")

    def records(self) -> Iterator[Object]:
        with (self._folder / "dicts").open("rb") as file:
            while file.peek(1):
                yield from pickle.load(file)

    def typed(self, column: Column) -> Column:
        """Return a column with the type of its Python values. One of strings shows its own, as in JSON."""
        samples = list(self._samples.get(column.name, {}).values())
        if all(isinstance(sample, str | list) for sample in samples):
            return column
        found: Type = type_of(samples)
        return Column(column.name, types.TEXT if any(isinstance(each, str) for each in samples) else found)


def guarded(items: Iterable[Any], label: str) -> Iterator[Any]:
    """Yield the items. If the user's code fails, raise an error that says where, and shows no secret."""
    try:
        yield from items
    except Error:
        raise
    except (Exception, SystemExit) as error:
        message = hide_queries(str(error) if watched() else safe_message(error)).rstrip(". ")
        said = f"{label} raised {type(error).__name__}{_place_of(error)}, so none of its rows were used"
        kind = TransientError if _is_passing(error) else DataError
        raise kind(f"{said}: {message}." if message else f"{said}.") from None


def _place_of(error: BaseException) -> str:
    """Return the last line of the user's own code that an error passed through."""
    frames = [frame for frame in users_frames(error) if Path(frame.filename).suffix == ".py"]
    return f" on line {frames[-1].lineno} of {Path(frames[-1].filename).name}" if frames else ""


def _is_passing(error: BaseException) -> bool:
    """Return whether an error is a lost connection or a timeout. Each HTTP library has its own classes for those."""
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return any(
        word in names for word in ("ConnectionError", "Timeout", "RetryError", "ChunkedEncoding", "NetworkError")
    )
