"""`dw.draft_mapping`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import distinct, plural
from dwtools.mapping.sheets import HEADINGS, OPTIONAL
from dwtools.mapping.similarity import is_called, of_columns, of_names, pair_off, singular, snake, type_of
from dwtools.mapping.sources import Source
from dwtools.profiling.keys import Studied
from dwtools.profiling.profile import study_together
from dwtools.profiling.result import ColumnProfile, ForeignKey
from dwtools.tables.export import export

_ALIKE = 0.6
_CHECK = "Check: "


@dataclass(eq=False)
class _Given:
    """A source table."""

    source: str
    table: Studied
    references: list[ForeignKey]

    @property
    def key(self) -> tuple[str, ...]:
        """The declared one, or else the unique columns that look most like one."""
        keys = self.table.profile.keys
        named = (key for key in keys if all(is_called(name, "id", "code") for name in key))
        return self.table.primary_key or next(named, next(iter(keys), ()))

    @property
    def columns(self) -> list[ColumnProfile]:
        """All but a key of one column that points nowhere, for which the target has a key of its own."""
        pointing = {reference.column for reference in self.references}
        return [c for c in self.table.profile.columns.values() if (c.name,) != self.key or c.name in pointing]


@dataclass(eq=False)
class _Column:
    name: str
    members: list[tuple[_Given, ColumnProfile, str]] = field(default_factory=list)  # each with a note


@dataclass(eq=False)
class _Table:
    name: str
    members: list[_Given] = field(default_factory=list)
    columns: list[_Column] = field(default_factory=list)

    def matches(self, given: _Given) -> dict[int, tuple[_Column, float]]:
        def score(column: ColumnProfile, known: _Column) -> float:
            return max(of_columns(column, other, [self.name, given.table.name]) for _, other, _ in known.members)

        return pair_off(given.columns, self.columns, score, _ALIKE)

    def likeness(self, given: _Given) -> float:
        shared = sum(score for _, score in self.matches(given).values())
        by_columns = 2 * shared / (len(given.columns) + len(self.columns) or 1)
        by_name = max(of_names(given.table.name, member.table.name) for member in self.members)
        return 1 + by_columns if by_name == 1 else 0.3 * by_name + 0.7 * by_columns + 0.1 * (len(self.columns) > 3)

    def add(self, given: _Given) -> None:
        found = self.matches(given)
        self.members.append(given)
        for i, column in enumerate(given.columns):
            known, score = found.get(i) or (_Column(snake(column.name) or "column"), 1)
            first = f"{known.members[0][0].source}'s {known.members[0][1].name}" if known.members else ""
            self.columns += [] if known.members else [known]
            known.members.append((given, column, f"{_CHECK}it is only like {first}. " * (score < 1)))


def draft_mapping(sources: Mapping[str, Any] | Sequence[str], path: str | os.PathLike[str]) -> Path:
    """Profile some sources, and write a new workbook that maps their like tables and columns together.

    Args:
        sources: Connection names, or for each source's name a database or a folder of files. The first names the
            target's tables and columns.
        path: An .xlsx file. It gets no cell values.
    """
    if Path(path).suffix.lower() != ".xlsx" or Path(path).exists():
        raise ConfigError(f"A draft goes to a new .xlsx file, so that no edit is lost. {Path(path).name} is not one.")
    named = (
        sources
        if isinstance(sources, Mapping)
        else {n: n for n in ([sources] if isinstance(sources, str) else sources)}
    )
    tables: list[_Table] = []
    for source in (Source.of(name, given) for name, given in named.items()):
        if not (names := source.names()):
            raise ConfigError(f"The source {source.name} has no tables. Check what it names.")
        studied, references = study_together({name: source.table(name) for name in names})
        own = [_Given(source.name, each, [r for r in references if r.table == each.name]) for each in studied]
        found = pair_off(own, list(tables), lambda given, table: table.likeness(given), _ALIKE)
        for i, given in enumerate(own):
            tables += [] if i in found else [_Table(snake(given.table.name) or "table")]
            (found[i][0] if i in found else tables[-1]).add(given)
    for table, name in zip(tables, distinct([table.name for table in tables]), strict=True):
        table.name = name
    targets = {(given.source, given.table.name): (table, given) for table in tables for given in table.members}
    rows = [row for table in tables for row in _rows(table, targets)]
    schema = pa.schema(dict.fromkeys((*HEADINGS, *OPTIONAL, "notes"), pa.string()))
    batches = pa.Table.from_pylist(rows, schema).to_batches()
    return export(Path(path), schema, batches, lambda row: ("target column", "notes") * (_CHECK in row["notes"]))


def _rows(table: _Table, targets: Mapping[tuple[str, str], tuple[_Table, _Given]]) -> Iterator[dict[str, str]]:
    def row(given: _Given, column: str, target: str, notes: str) -> dict[str, str]:
        cells = (given.source, given.table.name, column, table.name, target)
        return dict(zip(HEADINGS, cells, strict=False)) | {"notes": notes}

    *names, key = distinct([*(column.name for column in table.columns), f"{singular(table.name)}_id"])
    for given in table.members:
        is_sure = given.table.primary_key or all(is_called(name, "id") for name in given.key)
        note = "" if is_sure else f"{_CHECK}is this the key? It is unique now. "
        note = note if given.key else f"{_CHECK}no column, or pair of them, is unique. List those of its key. "
        yield row(given, ", ".join(given.key), key, note + plural(given.table.profile.rows, "row")) | {"key": "x"}
    for name, column in zip(names, table.columns, strict=True):
        parents = [_parent(given, own, targets) for given, own, _ in column.members]
        parent = next(filter(None, parents), None)
        if parent and not all(any(g.source == given.source for g in parent.members) for given, _, _ in column.members):
            parent = None  # some source has no such table
        for (given, own, note), shown in zip(column.members, parents, strict=True):
            note += f"{_CHECK}does it refer to {parent.name}? " if parent and shown is not parent else ""
            if not parent and len(column.members) > 1 and (any(parents) or is_called(own.name, "id")):
                note += f"{_CHECK}does a value mean the same in every source? "
            facts = f"{own.type}, {own.distinct:,} distinct, {own.nulls:,} empty"
            kind = {"references": parent.name} if parent else {"type": _type(column)}
            yield row(given, own.name, name, note + facts) | kind


def _parent(
    given: _Given, column: ColumnProfile, targets: Mapping[tuple[str, str], tuple[_Table, _Given]]
) -> _Table | None:
    for reference in (reference for reference in given.references if reference.column == column.name):
        table, parent = targets[given.source, reference.parent]
        if parent.key == (reference.parent_column,):
            return table
    return None


def _type(column: _Column) -> str:
    """The narrowest that holds what every source has."""
    own = [type_of(profile) for _, profile, _ in column.members]
    kinds = {type.kind for type in own} - {types.UNKNOWN.kind}
    if is_called(column.name, "postal", "phone", "fax", "code"):  # whose leading zeros count
        return str(types.TEXT)
    if len(kinds) > 1 and kinds <= types.NUMBERS:
        return str(types.DECIMAL)
    found = reduce(lambda one, other: types.widen(one, other) or types.TEXT, own)
    return str(types.DECIMAL if found.kind is types.Kind.DECIMAL else types.TEXT if found == types.UNKNOWN else found)
