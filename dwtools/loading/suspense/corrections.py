"""A steward's corrections of held rows. Each applies to a source row for as long as that stays just as it was."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.config.project import in_project
from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find
from dwtools.core.types import Column, Type
from dwtools.dialects import Expression, TableName, Workspace, as_map, cast, same, workspace_for
from dwtools.hashing.keyed import Secret, hash_as
from dwtools.ledger.fetching import fetch_into
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import CORRECTIONS, SUSPENDED
from dwtools.loading.suspense.ledger_rows import IDENTITY, in_order
from dwtools.places import AnyPath, path_at
from dwtools.tables import DatabaseTable, Table, read
from dwtools.tables.conversion.text import ParseFormat
from dwtools.tables.database import locate
from dwtools.tables.export import export
from dwtools.tables.log import user_name
from dwtools.tables.staged import NUMBER, REASON, RECORD, Staged

_ID = "dw_id"
_WHY = "dw_reason"
_UNREADABLE = "dw_unreadable"
CORRECTED = "dw__corrected"
_HASH = re.compile("[0-9a-f]{64}")
_AT_ONCE = 500  # rows that are Python objects at one time
Values = dict[str, str | None]
Row = dict[str, Any]


def id_of(row: Mapping[str, Any]) -> str:
    """Return a held or corrected row's id, made from what its source had. The letter keeps it from seeming a number."""
    return "r" + hashlib.sha256(json.dumps([row["row_values"], row["unreadable"]]).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Corrections:
    workspace: Workspace
    rows: sa.FromClause | None  # for each corrected row: its IDENTITY, its latest `changes`, and whether that `is_new`
    new: dict[str, Row] = field(default_factory=dict)  # rows for `dw_corrections`, by `id_of`
    unmatched: int = 0  # rows of the workbook that are not held any more

    @classmethod
    def read(cls, workspace: Workspace, ledger: Ledger, table: str) -> "Corrections":
        """Fetch the corrections that the ledger has for a table."""
        stored = fetch_into(workspace, ledger, CORRECTIONS, table_name=table)
        if stored is None:
            return cls(workspace, None)
        identity = [stored.c[name] for name in IDENTITY]
        changes = func.arg_max(stored.c.changes, stored.c.load_id).label("changes")
        return cls(
            workspace, workspace.keep(sa.select(*identity, changes, sa.false().label("is_new")).group_by(*identity))
        )

    @property
    def known(self) -> bool:
        """Whether any row has been corrected."""
        return self.rows is not None

    def beside(self, held: sa.FromClause) -> sa.FromClause:
        """Return held rows with the `changes` that are known for each, as JSON."""
        if self.rows is None:
            return sa.select(held, cast("{}", types.TEXT).label("changes")).subquery()
        joined = held.outerjoin(self.rows, same(held, self.rows, IDENTITY))
        return sa.select(held, func.coalesce(self.rows.c.changes, "{}").label("changes")).select_from(joined).subquery()

    def with_workbook(
        self,
        path: Path,
        held: sa.FromClause,
        held_columns: Collection[str],
        stored: Mapping[str, Column],
        parse_format: ParseFormat,
        hashed: Mapping[str, Type | None],
    ) -> "Corrections":
        """Return these corrections and those of a workbook. Only the rows that it changes are kept in memory."""
        columns = {_ID, _WHY, _UNREADABLE, *stored, *held_columns}
        new: dict[str, Row] = {}
        unmatched = 0
        for line, cells, row in _matched(self.workspace, self.beside(held), in_project(str(path))):
            if held_columns and (unknown := [name for name in cells if not find(name, columns)]):
                raise DataError(f"{path.name} has a column {unknown[0]!r} that its rows never had. Rename it.")
            if not (id := cells.get(_ID)):
                raise DataError(f"{path.name}, row {line}, has no {_ID}. Correct the rows that dw.export_held wrote.")
            if row is None:
                unmatched += 1
                continue
            changes = _changes(row, cells, stored, parse_format, hashed)
            if changes != json.loads(row["changes"]):
                facts = {name: row[name] for name in ("table_name", "row_key", *IDENTITY)}
                made = facts | {"changes": json.dumps(changes, ensure_ascii=False), "corrected_by": user_name()}
                if new.setdefault(id, made) != made:
                    raise DataError(f"{path.name}, row {line}, corrects a row differently from its copy. Keep one.")
        return Corrections(self.workspace, self._with(new.values()) if new else self.rows, new, unmatched)

    def _with(self, new: Iterable[Row]) -> sa.FromClause:
        schema = _texts([*IDENTITY, "changes"])
        given = self.workspace.receive(schema, _batches(new, schema))
        selects = [sa.select(*(given.c[name] for name in schema.names), sa.true().label("is_new"))]
        if self.rows is not None:
            selects.append(sa.select(self.rows).where(~sa.exists().where(same(self.rows, given, IDENTITY))))
        return self.workspace.keep(sa.union_all(*selects))

    def apply(self, staged: Staged, stored: Mapping[str, Column], parse_format: ParseFormat) -> Staged:
        """Return the staged rows, with the corrected values in place of those that the source has."""
        if self.rows is None:
            return staged
        workspace = staged.workspace
        raw = staged.raw.table
        given = workspace.keep(sa.select(self.rows).where(self.rows.c.changes != "{}"), numbered=True)
        if not workspace.any(given):
            return staged
        matched = _corrected_rows(staged, given)
        parts: dict[str, Expression] = dict(raw.c.items())
        near = workspace.fetched(sa.select(given.c.changes).subquery())
        layouts = workspace.local.fetch(sa.select(func.json_keys(near.c.changes)).distinct())
        changed = {name for (names,) in layouts for name in names}
        for i, name in enumerate(staged.names):
            if name in changed:
                is_changed = func.coalesce(func.map_contains(matched.c.dw__changes, name), False)
                value = func.map_extract_value(matched.c.dw__changes, name)
                if parse_format.decimal == "," and name in stored and stored[name].type.kind in types.NUMBERS:
                    value = func.regexp_replace(value, r"^(-?\d+)\.(\d+)$", r"\1,\2")
                parts[f"t{i}"] = sa.case((is_changed, value), else_=parts.get(f"t{i}"))
                if f"v{i}" in parts:
                    parts[f"v{i}"] = sa.case((~is_changed, parts[f"v{i}"]))
        parts[CORRECTED] = matched.c.dw__row.is_not(None)
        if REASON in parts:
            parts[REASON] = sa.case((matched.c.dw__row.is_(None), parts[REASON]))
        select = sa.select(*(part.label(name) for name, part in parts.items()))
        table = workspace.keep(
            select.select_from(raw.outerjoin(matched, matched.c.dw__row == raw.c.rowid)).order_by(raw.c.rowid)
        )
        return replace(staged, raw=replace(staged.raw, table=table))


def _corrected_rows(staged: Staged, given: sa.FromClause) -> sa.FromClause:
    """Return each staged row that is just as a corrected one was: its rowid, and the latest changes to it."""
    raw = staged.raw.table
    record = func.replace(staged.detail(RECORD, types.TEXT), "\0", "\\0")
    was = (func.map_extract_value(as_map(given.c.row_values), name) for name in staged.names)
    is_same = [staged.text(i).is_not_distinct_from(value) for i, value in enumerate(was)]
    return staged.workspace.keep(
        sa.select(
            raw.c.rowid.label("dw__row"), as_map(func.arg_max(given.c.changes, given.c.rowid)).label("dw__changes")
        )
        .where(*is_same, func.coalesce(record, "") == func.coalesce(given.c.unreadable, ""))
        .group_by(raw.c.rowid)
    )


def _plain(text: str | None) -> str:
    """Return text as a workbook keeps it, which cannot tell NULL from empty text, or one line end from another."""
    if not text or not text.strip():
        return ""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _changes(
    row: Row, cells: Values, stored: Mapping[str, Column], parse_format: ParseFormat, hashed: Mapping[str, Type | None]
) -> Values:
    """Return the cells of a workbook's row that differ from its held row."""
    # A line that could not be split is accepted as its cells show it once its text is cleared.
    is_accepted = row["unreadable"] is not None and _UNREADABLE in cells and not cells[_UNREADABLE]
    changes: Values = {}
    for name, was in json.loads(row["row_values"]).items():
        column = find(name, cells)
        if not column:
            continue
        value = cells[column]
        if _plain(value) == _plain(was) and not is_accepted:
            continue
        changes[name] = _standard(value, stored.get(name), parse_format) if value else None
        if value and (own := find(name, hashed)) and not _HASH.fullmatch(value):
            Secret.read(f"The correction of {name!r}")
            changes[name] = hash_as(value, hashed[own], parse_format)
    return changes


def _matched(near: Workspace, held: sa.FromClause, path: Path) -> Iterator[tuple[int, Values, Row | None]]:
    """Yield each row of a workbook: its number, its cells, and the held row that it stands for, if there is one."""
    facts = ["table_name", "row_key", *IDENTITY, "changes"]
    schema = _texts([_ID, *facts])
    with workspace_for() as workspace:
        identified = ({_ID: id_of(row)} | row for row in _each(near, sa.select(*(held.c[name] for name in facts))))
        copies = workspace.receive(schema, _batches(identified, schema))
        first = sa.select(func.min(copies.c.rowid)).group_by(copies.c[_ID])
        known = workspace.keep(sa.select(copies).where(copies.c.rowid.in_(first.correlate(None))))

        with read(path).open(workspace) as reading:
            names = reading.names
        sheet = read(path, types=dict.fromkeys(names, "text")).typed(workspace).rows
        joined = sheet.outerjoin(known, known.c[_ID] == sheet.c.get(_ID, sa.null()))
        cells = [sheet.c[name] for name in names]
        select = sa.select(*cells, *(known.c[name].label(f"dw__{name}") for name in facts)).select_from(joined)
        for line, both in enumerate(_each(workspace, select.order_by(sheet.c[NUMBER])), 2):
            row = {name: both.pop(f"dw__{name}") for name in facts}
            yield line, both, None if row["row_values"] is None else row


def _texts(names: Iterable[str]) -> pa.Schema:
    return pa.schema(dict.fromkeys(names, pa.large_string()))


def _each(workspace: Workspace, select: sa.Select[Any]) -> Iterator[Row]:
    for batch in workspace.batches(select):
        for start in range(0, len(batch), _AT_ONCE):
            yield from batch.slice(start, _AT_ONCE).to_pylist()


def _batches(rows: Iterable[Row], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    remaining = iter(rows)
    while some := list(islice(remaining, _AT_ONCE)):
        yield pa.RecordBatch.from_pylist(some, schema)


def _as_exported(row: Row) -> Values:
    cells = {_ID: id_of(row), _WHY: ("Rejected. " if row["rejected_by"] else "") + row["reason"]}
    if row["unreadable"]:
        cells[_UNREADABLE] = row["unreadable"]
    return {**cells, **json.loads(row["row_values"]), **json.loads(row["changes"])}


def export_held(target: Table, path: str | os.PathLike[str]) -> AnyPath:
    """Write a table's held and rejected rows to a workbook. Correct them there, and load with `corrected=path`."""
    if not isinstance(target, DatabaseTable) or not isinstance(target.relation, TableName):
        raise ConfigError('dw.export_held takes the table that a load writes, such as warehouse.table("visits").')
    if Path(path).suffix.lower() != ".xlsx":
        raise ConfigError(
            f"Held rows go to a workbook, in which every value stays text. Name an .xlsx file, not {Path(path).name}."
        )
    target.database.must_exist()
    with target.database.session() as session, workspace_for(session) as workspace:
        ledger = Ledger.open(session)
        name = str(locate(session, target.relation)[0])
        held = fetch_into(workspace, ledger, SUSPENDED, table_name=name, released_by=None)
        if held is None:
            raise ConfigError(f"No row is held from {target.label}. Check the table's name.")
        select = in_order(Corrections.read(workspace, ledger, name).beside(held))
        # The rows are read twice, since the header must name the columns of them all.
        schema = _texts(column for row in _each(workspace, select) for column in _as_exported(row))
        written = export(path_at(path), schema, _batches(map(_as_exported, _each(workspace, select)), schema))
        count = workspace.count(held)
    return target.log_export(written, held_rows=count)


def _standard(text: str, column: Column | None, parse_format: ParseFormat) -> str:
    """Return a number or date that a steward typed in its file's format, in the form that any load reads alike."""
    kind = column and column.type.kind
    if kind in types.NUMBERS and parse_format.decimal == ",":
        return re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", text)
    if kind not in types.DATES or not parse_format.date_order:
        return text
    found = re.match(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})\b", text)
    if not found:
        return text
    first, second, year = found.groups()
    day, month = (first, second) if parse_format.date_order == "dmy" else (second, first)
    return f"{year}-{month:0>2}-{day:0>2}{text[found.end() :]}"
