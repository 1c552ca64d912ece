"""A JSON document, streamed. Its records are a list of objects, at the top or where `records=` leads."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dwtools.core.errors import DataError
from dwtools.dialects import Workspace
from dwtools.tables.files.decoding import contains, decode
from dwtools.tables.files.documents import jsonl
from dwtools.tables.files.documents.objects import (
    MAX_DEPTH,
    MAX_VALUES,
    Number,
    Object,
    as_json,
    flattened,
    lacking,
    spelled,
    too_deep,
    too_large,
)
from dwtools.tables.files.options import FileOptions
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.staged import Staged

_Events = Iterator[tuple[str, Any]]
_LONGEST_LINE = 2**24  # that is tried as one of JSON Lines
_GLANCE = 200_000  # events in which to look for lists to suggest
_HALF_A_PAIR = r"(?<!\\)\\u[dD][89abAB]\w\w(?!\\u[dD][c-fC-F])(?=(?s:.){4}|\")"  # which the parser would read as ?


def stage(workspace: Workspace, path: Path, options: FileOptions, known: KnownFields) -> Staged:
    label = path.name
    copy, encoding = decode(path, options.encoding, workspace.folder)
    if _has_an_object_on_each_line(copy):
        records = jsonl.records_within(jsonl.objects_in(copy, label), options.path_of_records)
    elif contains(copy, _HALF_A_PAIR):
        raise DataError(f"{label} has half of a surrogate pair, such as \\ud83d alone, which is not text. Correct it.")
    else:
        records = _records(copy, label, options)
    return jsonl.stage_json(workspace, label, records, options, known, {"format": "JSON", "encoding": encoding})


def _has_an_object_on_each_line(copy: Path) -> bool:
    with copy.open(encoding="utf-8") as file:
        lines = filter(str.strip, iter(lambda: file.readline(_LONGEST_LINE), ""))
        first = next(lines, "")
        return first.lstrip().startswith("{") and next(lines, None) is not None and bool(jsonl.parse_object(first))


def _events(copy: Path, label: str) -> _Events:
    import ijson

    with copy.open("rb") as file:
        try:
            yield from ijson.basic_parse(file)
        except (ijson.JSONError, ValueError, ArithmeticError):  # whose messages quote the text
            raise DataError(
                f"{label} is not valid JSON, somewhere before byte {file.tell():,}. If it was cut short, fetch it "
                "again. If it has NaN, export that as null. If it has one object on each line, set format='jsonl'."
            ) from None


def _records(copy: Path, label: str, options: FileOptions) -> Iterator[Object]:
    """Yield the records, numbered from 1."""
    events = _events(copy, label)
    first = next(events)
    if options.records is None and first[0] != "start_array":
        raise _no_records(copy, label, "is not a list of records")
    reader = _Reader(label, events)
    yield from reader.follow(first, options.path_of_records, 0)
    next(events, None)  # which fails if more follows the document
    if not reader.has_arrived and reader.has_lacked:
        raise _no_records(copy, label, f"has no record at {options.records!r}")


class _Reader:
    """Builds the values that a path leads to, and passes over all others."""

    def __init__(self, label: str, events: _Events) -> None:
        self._label = label
        self._events = events
        self._number = 0
        self._values = 0  # in the record that is being built
        self._repeats_a_name = False  # that record does
        self.has_arrived = False  # at the path's end, where there may be an empty list
        self.has_lacked = False  # a name of the path

    def follow(self, event: tuple[str, Any], path: Sequence[str], depth: int) -> Iterator[Object]:
        """Yield the records within the value that starts with an event. A list on the way leads to all its items."""
        if depth > MAX_DEPTH:
            raise too_deep(self._label)
        self.has_arrived = self.has_arrived or not path
        if event[0] == "start_array":
            while (item := next(self._events))[0] != "end_array":
                yield from self.follow(item, path, depth + 1) if path else [self._record(item, depth)]
        elif not path:
            yield self._record(event, depth)
        else:
            yield from self._enter(event, path, depth)

    def _enter(self, event: tuple[str, Any], path: Sequence[str], depth: int) -> Iterator[Object]:
        """Follow the first name of a path, in a value that should be an object."""
        is_found = False
        while event[0] == "start_map" and (key := next(self._events))[0] != "end_map":
            if key[1] != path[0].removesuffix("?"):
                self._skip(depth)
            elif (value := next(self._events))[0] != "null":
                is_found = True
                yield from self.follow(value, path[1:], depth + 1)
        if not is_found and not path[0].endswith("?"):
            self.has_lacked = True
            self._number += 1
            yield lacking(self._number, path[0], "")

    def _record(self, event: tuple[str, Any], depth: int) -> Object:
        self._number += 1
        self._values = 0
        self._repeats_a_name = False
        record = self._build(event, depth)
        if self._repeats_a_name:
            return Object(self._number, {}, "The record has a name twice. Correct it.", as_json(record))
        return flattened(self._number, record)

    def _build(self, event: tuple[str, Any], depth: int) -> Any:
        kind, value = event
        self._values += 1
        if kind == "number":
            return Number(str(value).lower())
        if kind not in ("start_map", "start_array"):
            return value
        if depth > MAX_DEPTH:
            raise too_deep(self._label)
        return self._build_object(depth + 1) if kind == "start_map" else self._build_list(depth + 1)

    def _build_object(self, depth: int) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for kind, name in self._events:
            if kind == "end_map":
                break
            if name in found:
                self._repeats_a_name = True
            found[name] = self._build(next(self._events), depth)
            if self._values > MAX_VALUES:
                raise too_large(self._label)
        return found

    def _build_list(self, depth: int) -> list[Any]:
        found = []
        for event in self._events:
            if event[0] == "end_array":
                break
            found.append(self._build(event, depth))
            if self._values > MAX_VALUES:
                raise too_large(self._label)
        return found

    def _skip(self, depth: int) -> None:
        """Pass over the next value."""
        level = 0
        for kind, _ in self._events:
            if kind in ("start_map", "start_array"):
                level += 1
            elif kind in ("end_map", "end_array"):
                level -= 1
            if not level:
                return
            if depth + level > MAX_DEPTH:
                raise too_deep(self._label)


def _no_records(copy: Path, label: str, what: str) -> DataError:
    """Return an error that offers the document's first lists of objects."""
    lists: dict[str, None] = {}
    names: list[str | None] = []  # the way to the current value, with None for each list
    for kind, value in itertools.islice(_events(copy, label), _GLANCE):
        if len(names) > MAX_DEPTH:
            return too_deep(label)
        if kind == "start_map" and names[-1:] == [None]:
            lists[spelled([name for name in names if name is not None])] = None
        if kind in ("start_map", "start_array"):
            names.append("" if kind == "start_map" else None)
        elif kind in ("end_map", "end_array"):
            names.pop()
        elif kind == "map_key":
            names[-1] = value
    offered = " or ".join(list(lists)[:3])
    advice = f"Name the list of its rows, as in {offered}." if lists else "If its export failed, export it again."
    return DataError(f"{label} {what}. {advice} If all of it is one row, set records='.'.", option="records")
