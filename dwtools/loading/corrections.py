"""A steward's corrections of held rows. Each applies to a source row for as long as that stays just as it was."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.config.project import project_root
from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find
from dwtools.core.types import Column, Type
from dwtools.dialects import Expression, TableName, as_map, workspace_for
from dwtools.hashing.keyed import Secret, hash_as
from dwtools.ledger.book import Ledger
from dwtools.ledger.schema import CORRECTIONS, SUSPENDED
from dwtools.loading.held import in_order
from dwtools.tables import DatabaseTable, Table, read
from dwtools.tables.conversion.text import Habits
from dwtools.tables.database import locate
from dwtools.tables.export import export
from dwtools.tables.log import user_name
from dwtools.tables.staged import REASON, RECORD, Staged

_ID, _WHY, _UNREADABLE = "dw_id", "dw_reason", "dw_unreadable"
CORRECTED = "dw__corrected"
_HASH = re.compile("[0-9a-f]{64}")
Values = dict[str, str | None]


def id_of(row: Mapping[str, Any]) -> str:
    """What a held or corrected row is known by: what its source had. The letter keeps it from seeming a number."""
    return "r" + hashlib.sha256(json.dumps([row["row_values"], row["unreadable"]]).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Corrections:
    known: dict[str, dict[str, Any]]  # rows of `dw_corrections`, by `id_of`
    new: dict[str, dict[str, Any]]
    unmatched: int = 0  # rows of the workbook that are not held any more

    @classmethod
    def read(cls, ledger: Ledger, table: str) -> "Corrections":
        rows = sorted(ledger.rows(CORRECTIONS, table_name=table), key=lambda row: row["load_id"])
        return cls({id_of(row): row for row in rows}, {})

    def of(self, held: Mapping[str, Any]) -> Values:
        known = self.known.get(id_of(held)) if self.known else None
        found: Values = json.loads(known["changes"]) if known else {}
        return found

    def with_workbook(
        self,
        path: Path,
        held: list[dict[str, Any]],
        stored: Mapping[str, Column],
        habits: Habits,
        hashed: Mapping[str, Type | None],
    ) -> "Corrections":
        by_id, unmatched = {id_of(row): row for row in held}, 0
        new: dict[str, dict[str, Any]] = {}
        columns = {_ID, _WHY, _UNREADABLE, *stored, *(name for row in held for name in json.loads(row["row_values"]))}
        for line, cells in enumerate(_cells(project_root() / path), 2):
            if held and (unknown := [name for name in cells if not find(name, columns)]):
                raise DataError(f"{path.name} has a column {unknown[0]!r} that its rows never had. Rename it.")
            if not (id := cells.get(_ID)):
                raise DataError(f"{path.name}, row {line}, has no {_ID}. Correct the rows that dw.export_held wrote.")
            if (row := by_id.get(id)) is None:
                unmatched += 1
                continue
            # A line that could not be split is accepted as its cells show it once its text is cleared.
            is_accepted = row["unreadable"] is not None and _UNREADABLE in cells and not cells[_UNREADABLE]
            changes = {}
            for name, was in json.loads(row["row_values"]).items():
                if (column := find(name, cells)) and (_plain(value := cells[column]) != _plain(was) or is_accepted):
                    changes[name] = _standard(value, stored.get(name), habits) if value else None
                    if value and find(name, hashed) and not _HASH.fullmatch(value):
                        Secret.read(f"The correction of {name!r}")
                        changes[name] = hash_as(value, hashed[find(name, hashed) or name], habits)
            if changes != self.of(row):
                facts = {name: row[name] for name in ("table_name", "row_key", "row_values", "unreadable")}
                made = facts | {"changes": json.dumps(changes, ensure_ascii=False), "corrected_by": user_name()}
                if new.setdefault(id, made) != made:
                    raise DataError(f"{path.name}, row {line}, corrects a row differently from its copy. Keep one.")
        return Corrections(self.known | new, new, unmatched)

    def apply(self, staged: Staged, stored: Mapping[str, Column], habits: Habits) -> Staged:
        """The staged rows, with the corrected values in place of those that the source has."""
        names = ("row_values", "unreadable", "changes")
        schema = pa.schema(dict.fromkeys(names, pa.large_string()))
        wanted = [row for row in self.known.values() if row["changes"] != "{}"]
        if not wanted:
            return staged
        workspace, raw = staged.workspace, staged.raw.table
        given = workspace.receive(schema, pa.Table.from_pylist(wanted, schema).to_batches())
        record = func.replace(staged.detail(RECORD, types.TEXT), "\0", "\\0")
        was = (func.map_extract_value(as_map(given.c.row_values), name) for name in staged.names)
        is_same = [staged.text(i).is_not_distinct_from(value) for i, value in enumerate(was)]
        matched = workspace.keep(
            sa.select(
                raw.c.rowid.label("dw__row"), as_map(func.arg_max(given.c.changes, given.c.rowid)).label("dw__changes")
            )
            .where(*is_same, func.coalesce(record, "") == func.coalesce(given.c.unreadable, ""))
            .group_by(raw.c.rowid)
        )
        parts: dict[str, Expression] = dict(raw.c.items())
        changed = {name for row in wanted for name in json.loads(row["changes"])}
        for i, name in enumerate(staged.names):
            if name in changed:
                is_changed = func.coalesce(func.map_contains(matched.c.dw__changes, name), False)
                value = func.map_extract_value(matched.c.dw__changes, name)
                if habits.decimal == "," and name in stored and stored[name].type.kind in types.NUMBERS:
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


def _plain(text: str | None) -> str:
    """A workbook cannot tell NULL from empty text, or one line end from another."""
    return (text or "").replace("\r\n", "\n").replace("\r", "\n") if (text or "").strip() else ""


def _cells(path: Path) -> list[Values]:
    with workspace_for() as workspace, read(path).open(workspace) as reading:
        names = reading.names
    return list(read(path, types=dict.fromkeys(names, "text")).to_arrow().to_pylist())


def export_held(target: Table, path: str | os.PathLike[str]) -> Path:
    """Write a table's held and rejected rows to a workbook. Correct them there, and load with `corrected=path`."""
    if not isinstance(target, DatabaseTable) or not isinstance(target.relation, TableName):
        raise ConfigError('dw.export_held takes the table that a load writes, such as warehouse.table("visits").')
    if Path(path).suffix.lower() != ".xlsx":
        raise ConfigError(
            f"Held rows go to a workbook, in which every value stays text. Name an .xlsx file, not {Path(path).name}."
        )
    target.database.must_exist()
    with target.database.session() as session:
        ledger, name = Ledger(session), str(locate(session, target.relation)[0])
        held, corrections = ledger.rows(SUSPENDED, table_name=name, released_by=None), Corrections.read(ledger, name)
    if not held:
        raise ConfigError(f"No row is held from {target.label}. Check the table's name.")
    rows = [
        {_ID: id_of(row), _WHY: ("Rejected. " if row["rejected_by"] else "") + row["reason"]}
        | ({_UNREADABLE: row["unreadable"]} if row["unreadable"] else {})
        | json.loads(row["row_values"])
        | corrections.of(row)
        for row in in_order(held)
    ]
    schema = pa.schema(dict.fromkeys((name for row in rows for name in row), pa.large_string()))
    written = export(Path(path), schema, pa.Table.from_pylist(rows, schema).to_batches())
    return target.log_export(written, held_rows=len(rows))


def _standard(text: str, column: Column | None, habits: Habits) -> str:
    """A number or date that a steward typed as its file spells them, in the spelling that needs no habits."""
    kind = column and column.type.kind
    if kind in types.NUMBERS and habits.decimal == ",":
        return re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", text)
    if kind in types.DATES and habits.date_order and (found := re.match(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4})\b", text)):
        day, month = (found[1], found[2]) if habits.date_order == "dmy" else (found[2], found[1])
        return f"{found[3]}-{month:0>2}-{day:0>2}{text[found.end() :]}"
    return text
