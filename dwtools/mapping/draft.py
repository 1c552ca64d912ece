"""`dw.draft_mapping`: profile the sources, group their like tables and columns, and write a row for each column."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import distinct, plural
from dwtools.mapping.sheets import HEADINGS, OPTIONAL
from dwtools.mapping.similarity import column_similarity, is_called, name_similarity, pair_off, singular, snake, type_of
from dwtools.mapping.sources import Source
from dwtools.places import AnyPath, path_at
from dwtools.profiling.keys import Studied
from dwtools.profiling.profile import study_together
from dwtools.profiling.result import ColumnProfile, ForeignKey
from dwtools.tables.export import export

_ALIKE = 0.6
_CHECK = "Check: "


@dataclass(eq=False)
class _SourceTable:
    """A source table."""

    source: str
    table: Studied
    references: list[ForeignKey]

    @property
    def key(self) -> tuple[str, ...]:
        """The declared key, or else the unique columns that look most like one."""
        keys = self.table.profile.keys
        named = (key for key in keys if all(is_called(name, "id", "code") for name in key))
        return self.table.primary_key or next(named, next(iter(keys), ()))

    @property
    def columns(self) -> list[ColumnProfile]:
        """The columns to map. A one-column key that points nowhere is left out, since the target has its own."""
        pointing = {reference.column for reference in self.references}
        return [c for c in self.table.profile.columns.values() if (c.name,) != self.key or c.name in pointing]


class _Member(NamedTuple):
    """A source column that goes to a target column."""

    given: _SourceTable
    profile: ColumnProfile
    note: str


@dataclass(eq=False)
class _Column:
    """A target column."""

    name: str
    members: list[_Member] = field(default_factory=list)


@dataclass(eq=False)
class _Table:
    """A target table."""

    name: str
    members: list[_SourceTable] = field(default_factory=list)
    columns: list[_Column] = field(default_factory=list)

    def matches(self, given: _SourceTable) -> dict[int, tuple[_Column, float]]:
        """Return, by the place of a source table's column, the target column that it is most like, and how much."""

        def score(column: ColumnProfile, known: _Column) -> float:
            return max(
                column_similarity(column, member.profile, [self.name, given.table.name]) for member in known.members
            )

        return pair_off(given.columns, self.columns, score, _ALIKE)

    def similarity(self, given: _SourceTable) -> float:
        """Return how much a source table is like this one. One of the same name beats all others."""
        shared = sum(score for _, score in self.matches(given).values())
        by_columns = 2 * shared / (len(given.columns) + len(self.columns) or 1)
        by_name = max(name_similarity(given.table.name, member.table.name) for member in self.members)
        if by_name == 1:
            return 1 + by_columns
        bonus = 0.1 if len(self.columns) > 3 else 0
        return 0.3 * by_name + 0.7 * by_columns + bonus

    def add(self, given: _SourceTable) -> None:
        """Take in a source table. Each of its columns joins a like target column, or becomes a new one."""
        matches = self.matches(given)
        self.members.append(given)
        for i, profile in enumerate(given.columns):
            note = ""
            if i in matches:
                column, score = matches[i]
                first = column.members[0]
                if score < 1:
                    note = f"{_CHECK}it is only like {first.given.source}'s {first.profile.name}. "
            else:
                column = _Column(snake(profile.name) or "column")
                self.columns.append(column)
            column.members.append(_Member(given, profile, note))


_Targets = Mapping[tuple[str, str], tuple[_Table, _SourceTable]]  # by source and table: where it goes, and what it is


def draft_mapping(sources: Mapping[str, Any] | Sequence[str], path: str | os.PathLike[str]) -> AnyPath:
    """Profile some sources, and write a new workbook that maps their like tables and columns together.

    Args:
        sources: Connection names, or for each source's name a database or a folder of files. The first names the
            target's tables and columns.
        path: An .xlsx file. It gets no cell values.
    """
    if Path(path).suffix.lower() != ".xlsx" or Path(path).exists():
        raise ConfigError(f"A draft goes to a new .xlsx file, so that no edit is lost. {Path(path).name} is not one.")
    if isinstance(sources, str):
        sources = [sources]
    if not isinstance(sources, Mapping):
        sources = {name: name for name in sources}

    tables: list[_Table] = []
    for name, home in sources.items():
        _add_source(tables, _profile(Source.of(name, home)))
    for table, name in zip(tables, distinct([table.name for table in tables]), strict=True):
        table.name = name
    targets = {(given.source, given.table.name): (table, given) for table in tables for given in table.members}
    rows = [row for table in tables for row in _rows(table, targets)]

    schema = pa.schema(dict.fromkeys((*HEADINGS, *OPTIONAL, "notes"), pa.string()))
    return export(path_at(path), schema, pa.Table.from_pylist(rows, schema).to_batches(), _cells_to_highlight)


def _profile(source: Source) -> list[_SourceTable]:
    names = source.names()
    if not names:
        raise ConfigError(f"The source {source.name} has no tables. Check what it names.")
    studied, references = study_together({name: source.table(name) for name in names})
    return [_SourceTable(source.name, each, [r for r in references if r.table == each.name]) for each in studied]


def _add_source(tables: list[_Table], own: Sequence[_SourceTable]) -> None:
    """Put each of a source's tables into the target table that it is most like, or else into a new one."""
    matches = pair_off(own, tables, lambda given, table: table.similarity(given), _ALIKE)
    for i, given in enumerate(own):
        if i in matches:
            table, _ = matches[i]
        else:
            table = _Table(snake(given.table.name) or "table")
            tables.append(table)
        table.add(given)


def _cells_to_highlight(row: dict[str, Any]) -> tuple[str, ...]:
    return ("target column", "notes") if _CHECK in row["notes"] else ()


def _rows(table: _Table, targets: _Targets) -> Iterator[dict[str, str]]:
    """Yield the sheet's rows for a target table: first its key, and then its columns."""
    *names, key = distinct([*(column.name for column in table.columns), f"{singular(table.name)}_id"])
    for given in table.members:
        notes = _key_note(given) + plural(given.table.profile.rows, "row")
        yield _row(given, ", ".join(given.key), table, key, notes) | {"key": "x"}
    for name, column in zip(names, table.columns, strict=True):
        yield from _column_rows(table, name, column, targets)


def _row(given: _SourceTable, column: str, table: _Table, target_column: str, notes: str) -> dict[str, str]:
    cells = (given.source, given.table.name, column, table.name, target_column)
    return dict(zip(HEADINGS, cells, strict=False)) | {"notes": notes}


def _key_note(given: _SourceTable) -> str:
    if not given.key:
        return f"{_CHECK}no column, or pair of them, is unique. List those of its key. "
    if given.table.primary_key or all(is_called(name, "id") for name in given.key):
        return ""
    return f"{_CHECK}is this the key? It is unique now. "


def _column_rows(table: _Table, name: str, column: _Column, targets: _Targets) -> Iterator[dict[str, str]]:
    parents = [_parent(member.given, member.profile, targets) for member in column.members]
    parent = next(filter(None, parents), None)
    if parent and not _has_every_source(parent, column):
        parent = None
    for (given, profile, note), own_parent in zip(column.members, parents, strict=True):
        if parent and own_parent is not parent:
            note += f"{_CHECK}does it refer to {parent.name}? "
        if not parent and len(column.members) > 1 and (any(parents) or is_called(profile.name, "id")):
            note += f"{_CHECK}does a value mean the same in every source? "
        facts = f"{profile.type}, {profile.distinct:,} distinct, {profile.nulls:,} empty"
        kind = {"references": parent.name} if parent else {"type": _type(column)}
        yield _row(given, profile.name, table, name, note + facts) | kind


def _has_every_source(parent: _Table, column: _Column) -> bool:
    """Return whether every source that fills a column also fills the table that it would refer to."""
    return {member.given.source for member in column.members} <= {given.source for given in parent.members}


def _parent(given: _SourceTable, column: ColumnProfile, targets: _Targets) -> _Table | None:
    """Return the target table of the source table whose key a column refers to, if any."""
    for reference in given.references:
        if reference.column == column.name:
            table, parent = targets[given.source, reference.parent]
            if parent.key == (reference.parent_column,):
                return table
    return None


def _type(column: _Column) -> str:
    """Return the narrowest type that holds what every source has."""
    own = [type_of(member.profile) for member in column.members]
    kinds = {type.kind for type in own} - {types.UNKNOWN.kind}
    if is_called(column.name, "postal", "phone", "fax", "code"):  # whose leading zeros count
        return str(types.TEXT)
    if len(kinds) > 1 and kinds <= types.NUMBERS:
        return str(types.DECIMAL)
    widest = reduce(lambda one, other: types.widen(one, other) or types.TEXT, own)
    if widest.kind is types.Kind.DECIMAL:
        return str(types.DECIMAL)
    return str(types.TEXT if widest == types.UNKNOWN else widest)
