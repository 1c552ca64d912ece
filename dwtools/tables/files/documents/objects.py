"""Staging records that name their own fields, as those of JSON and XML do."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.names import find
from dwtools.core.types import Column
from dwtools.dialects import Raw, Workspace
from dwtools.dialects.values import to_text
from dwtools.tables.conversion.text import STRINGS
from dwtools.tables.files import grid
from dwtools.tables.files.options import FileOptions
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.staged import LINE, REASON, RECORD

MAX_DEPTH = 100
MAX_VALUES = 2_000_000  # in one record
TEXT = "#text"  # the name of an XML element's own text, beside its attributes


class Number(str):
    """A JSON number, as it was written."""

    __slots__ = ()

    @classmethod
    def of(cls, text: str) -> "Number":
        """Return a number with a sign in its exponent, since 12e3 alone would be taken for a code."""
        mantissa, mark, power = text.lower().partition("e")
        return cls(f"{mantissa}e+{power}" if power.isdigit() else mantissa + mark + power)


class Object(NamedTuple):
    """One record, or else why it cannot be read and how its file has it."""

    line: int
    fields: dict[str, Any]
    problem: str | None = None
    text: str | None = None


class NoRecordsError(DataError):
    def __init__(self, label: str) -> None:
        super().__init__(f"{label} has no records, so it shows no columns. If its export failed, export it again.")


def as_json(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{as_json(name)}:{as_json(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(as_json, value)) + "]"
    if isinstance(value, Number | Decimal):
        return str(to_text(value))
    return json.dumps(value, ensure_ascii=False, default=to_text)


def flattened(line: int, record: Any) -> Object:
    """Return a record with its nested objects' fields under dotted names. Lists stay whole."""
    if not isinstance(record, dict):
        return Object(line, {}, "The record is not an object. Correct it, or set records=.", as_json(record))
    fields: dict[str, Any] = {}
    for name, value in _leaves(record, ""):
        if name in fields:
            return Object(line, {}, f"The record has two fields that are both named {name!r}.", as_json(record))
        fields[name] = value
    return Object(line, fields)


def _leaves(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield (prefix[:-1] or "value") if name == TEXT else prefix + name, value


def lacking(line: int, name: str, text: str) -> Object:
    """Return what stands for the records of an object that lacks the way to them, as a failed page does."""
    problem = f"An object has no {name!r}, so records may be missing. If that is usual, write {name}? in records=."
    return Object(line, {}, problem, text)


def spelled(path: Sequence[str]) -> str:
    """Return a path as `records=` takes it."""
    if any("." in name for name in path):
        return f"records={list(path)}"
    return f"records={'.'.join(path) or '.'!r}"


def too_deep(label: str) -> DataError:
    return DataError(f"{label} nests more than {MAX_DEPTH} levels deep, which is all that dwtools reads.")


def too_large(label: str) -> DataError:
    return DataError(
        f"{label} has a record of over {MAX_VALUES:,} values, which is all that dwtools reads. Set records= to the "
        "list that holds its rows.",
        option="records",
    )


@dataclass
class _Fields:
    """The fields that a file's records have had so far, each with its place in a row."""

    label: str
    options: FileOptions
    rows: int = 0
    places: dict[str, int] = field(default_factory=dict)
    with_values: set[str] = field(default_factory=set)
    with_strings: set[str] = field(default_factory=set)

    def row(self, record: Object) -> grid.Record:
        """Return a record's values as text, each in its place."""
        self.rows += 1
        if not record.fields.keys() <= self.places.keys():
            self._add(record.fields)
        row: list[str | None] = [None] * len(self.places)
        for name, value in record.fields.items():
            if value is None:
                continue
            self.with_values.add(name)
            if type(value) is str and name not in self.with_strings and value not in self.options.nulls_of(name):
                self.with_strings.add(name)
            row[self.places[name]] = as_json(value) if isinstance(value, dict | list) else to_text(value)
        return grid.Record(record.line, row, record.problem, record.text)

    def _add(self, names: Iterable[str]) -> None:
        for name in names:
            self.places.setdefault(name, len(self.places))
        if len(self.places) > grid.MAX_COLUMNS:
            raise DataError(f"{self.label} has over {grid.MAX_COLUMNS:,} field names, which is all that dwtools reads.")

    def add_lacked(self, known: KnownFields) -> None:
        """Add the fields of earlier files that no record has, and that are therefore NULL.

        Beside a new field, one of those may have been renamed. It is then left for the load to report.
        """
        optional = [name for name in known.earlier if not (self.rows and find(name, known.needed))]
        if any(self._is_new(name, known) for name in self.places):
            optional = [name for name in optional if name in known.unfilled]
        lacked = [*optional, *known.gone]
        self._add([name for name in lacked if not find(name, self.places)])

    def _is_new(self, name: str, known: KnownFields) -> bool:
        """Return whether a field comes for the first time, or has its first values."""
        if name in self.with_values:
            return bool(find(name, known.unfilled)) or not find(name, [*known.earlier, *known.gone])
        is_null_object = any(earlier.startswith(f"{name}.") for earlier in known.earlier)
        return not is_null_object and not find(name, [*known.earlier, *known.gone])

    def _is_parent(self, name: str) -> bool:
        return any(other.startswith(f"{name}.") for other in self.places)

    def columns(self, known: KnownFields) -> list[str]:
        """Return the names, but for new ones that are only ever null where other records have an object."""
        empty = [name for name in self.places.keys() - self.with_values if not find(name, known.earlier)]
        parents = set(filter(self._is_parent, empty))
        return [name for name in self.places if name not in parents]


def _with_key(record: Object, key: Sequence[str]) -> Object:
    """Mark a record that has no field of the key, as an error's message among the rows would not."""
    if not key or record.problem or key[0] in record.fields or any(find(name, record.fields) for name in key):
        return record
    return record._replace(problem="The record has no field of the key. Correct it.", text=as_json(record.fields))


def receive_objects(
    workspace: Workspace,
    label: str,
    records: Iterable[Object],
    options: FileOptions,
    known: KnownFields,
    has_types: bool = True,
) -> Raw:
    """Keep records as rows of text. If the format `has_types`, a column with strings is not read as numbers."""
    fields = _Fields(label, options)
    with workspace.sweeping() as spare:
        lists = grid.receive_lists(workspace, label, (fields.row(_with_key(record, known.key)) for record in records))
        if fields.rows and not fields.places:
            raise DataError(f"{label} has no record that is an object with fields. A list of values is not read.")
        fields.add_lacked(known)
        names = fields.columns(known)
        if not names:
            raise NoRecordsError(label)
        parts = grid.fields_of(lists, [fields.places[name] for name in names])
        table = spare(workspace.keep(sa.select(*parts, lists.c[LINE], lists.c[REASON], lists.c[RECORD]), numbered=True))
    strings = fields.with_strings if has_types else set()
    columns = (
        Column(name or f"column_{i + 1}", types.UNKNOWN, native=STRINGS if name in strings else "")
        for i, name in enumerate(names)
    )
    return Raw(table, tuple(columns))
