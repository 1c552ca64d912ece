"""A child table: one row for each item of a nested list, with its parent's key."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, resolve
from dwtools.core.types import Column
from dwtools.dialects import Workspace
from dwtools.tables.conversion.text import STRINGS
from dwtools.tables.database import DatabaseTable
from dwtools.tables.files import grid
from dwtools.tables.files.documents.jsonl import parse_object
from dwtools.tables.files.documents.objects import TEXT, Number, Object, flattened, receive_objects
from dwtools.tables.files.options import FileOptions
from dwtools.tables.frame import Snapshot
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.staged import LINE, REASON, RECORD, Staged
from dwtools.tables.table import Reading, Reshaped, Table

_NOT_JSON = "The column {!r} starts like a JSON list or object, and is none. Correct it."
_TWO_LISTS = "Its parent comes twice, with different lists. Load the parents first, and unnest their table."


def number_of(column: str) -> str:
    """Return the name of the column that numbers a list's items."""
    return f"{column.removesuffix('[]')}_number"


class Unnested(Reshaped):
    """The items of a list in each row of a table. Its key is the parent's, and the item's number."""

    may_have_records = True

    def __init__(self, parents: Table, column: str, key: Sequence[str] | None) -> None:
        super().__init__(parents)
        self.types = {}
        self._column = column.removesuffix("[]")
        self._key = key and [name for name in key if name.casefold() != number_of(column).casefold()]

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with self.source.knowing(KnownFields(self._key or ())).open(workspace) as reading:
            key = [resolve(name, reading.names, "key", self.label) for name in self._key or reading.usual_key]
            if not key:
                raise ConfigError(f"Each item needs its parent's key in {self.label}. Name key=.", option="key")
            holders = self._holders([name for name in reading.names if name not in key])
            parents = reading.real(current=True).stage({name: name for name in (*key, *holders)})
        rows = Snapshot.take(workspace, _as_text(parents, key, holders), self.label)

        own_key = (*key, number_of(self._column))
        known = replace(self.known, key=(), earlier=self.known.earlier or own_key)
        raw = receive_objects(
            workspace, self.label, self._children(rows, key, holders, _without_strings(parents)), FileOptions(), known
        )
        if all(map(self._is_around, holders)) and not self.known.earlier and not workspace.any(raw.table):
            raise ConfigError(f"No row of {self.label} has a field {self._column!r}. Check its name.", option="unnest")
        typed = {column.name: _as_key(column, parents) for column in parents.raw.columns if column.name in key}
        typed[own_key[-1]] = Column(own_key[-1], types.INTEGER)
        is_xml = any(name.endswith("[]") for name in holders)  # which has no numbers but in strings
        columns = tuple(typed.get(c.name, replace(c, native="") if is_xml else c) for c in raw.columns)
        staged = Staged(workspace, self.label, replace(raw, columns=columns), grid.spelling_with_point(FileOptions()))
        is_table = isinstance(self.source, DatabaseTable) and self.source.is_named
        yield replace(Reading.of(staged), primary_key=own_key, is_of_table=is_table)

    def _holders(self, names: Sequence[str]) -> list[str]:
        """Return the columns that have the list: itself, an object around it, or the fields of a single item."""
        wanted = self._column.casefold()
        own = [name for name in names if (name.casefold().removesuffix("[]") + ".").startswith(f"{wanted}.")]
        around = sorted(filter(self._is_around, names), key=lambda name: (name.count("."), not name.endswith("[]")))
        return [*around, *own] or [resolve(self._column, names, "unnest", self.label)]

    def _is_around(self, name: str) -> bool:
        return self._column.casefold().startswith(name.casefold().removesuffix("[]") + ".")

    def _children(
        self, parents: Snapshot, key: Sequence[str], holders: Sequence[str], numbers: Collection[str]
    ) -> Iterator[Object]:
        for batch in parents.batches():
            for line, problem, text, has_two_lists, *cells in zip(*batch.to_pydict().values(), strict=True):
                if problem:
                    yield Object(line or 0, {}, problem, text)
                    continue
                parent = dict(zip(key, cells, strict=False))
                held = dict(zip(holders, cells[len(key) :], strict=True))
                items = self._items(held | {name: Number(held[name]) for name in numbers if held.get(name)})
                if items is None or has_two_lists:
                    problem = _TWO_LISTS if has_two_lists else _NOT_JSON.format(self._column)
                    yield Object(line or 0, parent, problem, "")
                    continue
                for number, item in enumerate(items, 1):
                    yield flattened(line or 0, parent | {number_of(self._column): Number(number), self._column: item})

    def _items(self, cells: dict[str, str | None]) -> list[Any] | None:
        """Return a parent's items, or None if they cannot be read. A value that is in no list is the only item."""
        filled = {name: text for name, text in cells.items() if text is not None}
        for name, text in filled.items():
            if self._is_around(name) and _is_json(text):
                return _items_in(text, self._column[len(name.removesuffix("[]")) + 1 :].split("."))
        own = find(f"{self._column}[]", filled) or find(self._column, filled)
        inner = {name[len(self._column) + 1 :]: text for name, text in filled.items() if self._is_field(name)}
        if own and _is_json(filled[own]):
            return _items_in(filled[own], [])
        if inner:
            return [inner | {TEXT: filled[own]} if own else inner]
        return [filled[own]] if own and filled[own].strip() else []

    def _is_field(self, name: str) -> bool:
        return name.casefold().startswith(f"{self._column.casefold()}.")


def _as_key(column: Column, parents: Staged) -> Column:
    """Return a column of the parents' key, so that its text gets the same type in the child table."""
    type = parents.declared.get(column.name, column.type)
    return column if type == types.UNKNOWN else Column(column.name, type)


def _without_strings(parents: Staged) -> list[str]:
    return [column.name for column in parents.raw.columns if column.type != types.TEXT and column.native != STRINGS]


def _is_json(text: str) -> bool:
    return text.lstrip().startswith(("[", "{"))


def _items_in(text: str, path: Sequence[str]) -> list[Any] | None:
    parsed = parse_object(f'{{"value":{text}}}')
    return None if parsed is None else _follow(parsed["value"], path)


def _follow(value: Any, path: Sequence[str]) -> list[Any]:
    """Return the items at the end of a path. A list on the way leads to those of all its items."""
    items = value if isinstance(value, list) else [value]
    if not path:
        return [] if value is None else items
    inner = (item.get(find(path[0], item)) for item in items if isinstance(item, dict))
    return [found for each in inner for found in _follow(each, path[1:])]


def _as_text(parents: Staged, key: Sequence[str], holders: Sequence[str]) -> sa.Select[Any]:
    """Select each parent's line, problem and text, whether its key has other lists too, its key and its list."""
    key_parts = [parents.text(parents.names.index(name)) for name in key]
    lists = [parents.text(parents.names.index(name)) for name in holders]
    digest = sa.func.hash(*lists)
    has_two_lists = sa.func.min(digest).over(partition_by=key_parts) != sa.func.max(digest).over(partition_by=key_parts)
    details = [
        parents.detail(LINE, types.INTEGER),
        parents.detail(REASON, types.TEXT),
        parents.detail(RECORD, types.TEXT),
    ]
    parts = [*details, has_two_lists, *key_parts, *lists]
    select = sa.select(*(part.label(f"c{i}") for i, part in enumerate(parts))).select_from(parents.raw.table)
    return select.order_by(details[0], *key_parts)
