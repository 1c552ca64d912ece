"""Rows that are held back: kept whole in the ledger, and tried again until they load or their source drops them."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.points import to_point
from dwtools.capture.window import POINT
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Point, Rows, Workspace, as_text, cast
from dwtools.ledger.book import Ledger
from dwtools.ledger.schema import EVENTS, SUSPENDED, LedgerTable
from dwtools.loading.batch import Batch, same
from dwtools.loading.changes import ACTION, Change
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON, RECORD, ZEROED, Staged


@dataclass(frozen=True)
class HeldRow:
    line: int | None
    key: str | None  # as JSON
    reason: str
    source: str

    @classmethod
    def of(cls, row: dict[str, Any]) -> "HeldRow":
        return cls(row["line"], row["row_key"], row["reason"], row["source_name"])

    @property
    def place(self) -> str:
        """Where to find the row, without any of its values but the key."""
        parts = json.loads(self.key or "{}").items()
        key = ", ".join(f"{name} = {'NULL' if value is None else value}" for name, value in parts)
        return (
            ", ".join(filter(None, [key, f"{self.source} line {self.line}" if self.line else ""]))
            or "a row without a key"
        )


def first_held(ledger: Ledger, table: str, count: int) -> list[HeldRow]:
    held = ledger.table(SUSPENDED)
    select = sa.select(held.c.line, held.c.row_key, held.c.reason, held.c.source_name)
    select = select.where(held.c.table_name == table, held.c.released_by.is_(None))
    return [
        HeldRow(*row) for row in ledger.session.fetch(select.order_by(held.c.line, held.c.fingerprint).limit(count))
    ]


class Suspense:
    """One table's held rows."""

    def __init__(self, workspace: Workspace, ledger: Ledger, table: str) -> None:
        self.workspace, self.table = workspace, table
        self.held = ledger.rows(SUSPENDED, table_name=table, released_by=None)
        self._retried: sa.FromClause | None = None

    @property
    def points(self) -> list[Point | None]:
        return [point_of(row) for row in self.held]

    def _stage(self, rows: Sequence[dict[str, Any]]) -> sa.TableClause:
        schema = pa.schema(
            (c.name, pa.int64() if c.type == types.INTEGER else pa.large_string()) for c in SUSPENDED.columns
        )
        return self.workspace.receive(schema, pa.Table.from_pylist(list(rows), schema).to_batches())

    def retry(self, staged: Staged, reread: Callable[[dict[str, Any]], bool]) -> Staged:
        """Add to a batch the held rows that it did not read again, numbered below zero."""
        rows = [row for row in self.held if not reread(row)]
        if not rows:
            return staged
        self._retried = held = self._stage(rows)
        values = func.json_transform(held.c.row_values, '"MAP(VARCHAR, VARCHAR)"')
        typed = [column for column in staged.raw.table.c if column.name.startswith("v")]
        fresh = sa.select(
            *typed,
            *(staged.detail(f"t{i}", types.TEXT).label(f"t{i}") for i in range(len(staged.names))),
            *(staged.detail(name, type).label(name) for name, type in _DETAILS),
            staged.raw.table.c.rowid,
        )
        again = sa.select(
            *(sa.null() for _ in typed),
            *(func.map_extract_value(values, name) for name in staged.names),
            held.c.line,
            sa.case((held.c.unreadable.is_not(None), held.c.reason)),
            held.c.unreadable,
            -1 - held.c.rowid,
        )
        return replace(staged, raw=replace(staged.raw, table=self.workspace.view(sa.union_all(fresh, again))))

    def drop_superseded(self, rows: sa.FromClause, key: Sequence[Column]) -> sa.FromClause:
        """Leave out each retried row whose key has arrived again."""
        if self._retried is None or not key:
            return rows
        fresh = rows.alias("fresh")
        has_key = ~rows.c[BAD_KEY] | sa.and_(*(rows.c[c.name].is_not(None) for c in key))
        not_older = func.coalesce(fresh.c[POINT] >= rows.c[POINT], True)
        arrived = sa.exists().where(fresh.c[NUMBER] >= 0, same(fresh, rows, key), not_older)
        return self.workspace.keep(sa.select(rows).where((rows.c[NUMBER] >= 0) | ~has_key | ~arrived))

    def now_held(self, staged: Staged, batch: Batch) -> sa.FromClause | None:
        """The rows that are held after this load, in the ledger's form. None if there are none."""
        rows, raw = batch.rows, staged.raw.table
        if not self.workspace.any(rows, batch.is_suspended):
            return None
        joined, source = rows.join(raw, raw.c.rowid == rows.c[NUMBER]), sa.literal(staged.label)
        if (retried := self._retried) is not None:
            joined = joined.outerjoin(retried, -1 - retried.c.rowid == rows.c[NUMBER])
            source = func.coalesce(retried.c.source_name, source)  # type: ignore[assignment]
        pairs = (part for i, name in enumerate(staged.names) for part in (name, staged.text(i)))
        unreadable = sa.case(
            (staged.detail(REASON, types.TEXT).is_not(None), func.coalesce(staged.detail(RECORD, types.TEXT), ""))
        )
        found = (
            sa.select(
                source.label("source_name"),
                rows.c[LINE].label("line"),
                sa.case((~rows.c[BAD_KEY], _key_of(rows, batch.key))).label("row_key"),
                cast(rows.c[POINT], types.TEXT).label("cursor_value"),
                rows.c[REASON].label("reason"),
                cast(func.json_object(*pairs), types.TEXT).label("row_values"),
                func.replace(unreadable, "\0", "\\0").label("unreadable"),
            )
            .select_from(joined)
            .where(batch.is_suspended)
            .subquery("found")
        )
        digest = func.md5(cast(func.json_array(*found.c), types.TEXT))
        fingerprint = func.concat(digest, "-", func.row_number().over(partition_by=digest))
        return self.workspace.keep(
            sa.select(found, fingerprint.label("fingerprint")).order_by(found.c.line, found.c.row_key)
        )

    def changes(self, now: sa.FromClause | None, load_id: int) -> list[Change]:
        """The ledger's part of the change set: release what is held no longer, and hold what is new."""
        changes, ours = [], {"table_name": self.table, "load_id": load_id}
        before = self._stage(self.held) if self.held else None
        if before is not None:
            kept = sa.false() if now is None else before.c.fingerprint.in_(sa.select(now.c.fingerprint))
            values = {"table_name": self.table, "fingerprint": before.c.fingerprint, "released_by": load_id}
            if self.workspace.any(before, ~kept):
                changes.append(
                    Change(
                        "update",
                        SUSPENDED.name,
                        self._rows(SUSPENDED, values, ~kept),
                        ("table_name", "fingerprint"),
                        only_null=("released_by",),
                    )
                )
        if now is not None:
            is_new = sa.true() if before is None else now.c.fingerprint.not_in(sa.select(before.c.fingerprint))
            values = ours | {column.name: column for column in now.c if column.name != "rowid"}
            event = ours | {"kind": "suspended", "line": now.c.line, "row_key": now.c.row_key, "message": now.c.reason}
            changes.append(Change("insert", SUSPENDED.name, self._rows(SUSPENDED, values, is_new)))
            changes.append(Change("insert", EVENTS.name, self._rows(EVENTS, event, is_new)))
        return changes

    def zero_dates(self, batch: Batch, touched: sa.FromClause, load_id: int) -> Rows:
        """An error event for each row that is written with NULL in place of a zero date."""
        rows = batch.good
        written = rows.c[NUMBER].in_(sa.select(touched.c[NUMBER]).where(touched.c[ACTION].in_(["insert", "update"])))
        event = {
            "load_id": load_id,
            "table_name": self.table,
            "kind": "zero date",
            "row_key": _key_of(rows, batch.key),
            "message": func.concat("A zero date was loaded as NULL in ", rows.c[ZEROED], "."),
        }
        return self._rows(EVENTS, event, rows.c[ZEROED].is_not(None) & written)

    def _rows(self, table: LedgerTable, values: dict[str, Any], where: Expression) -> Rows:
        columns = table.pick(*values)
        return Rows(
            self.workspace,
            sa.select(*(cast(values[c.name], c.type).label(c.name) for c in columns)).where(where),
            columns,
        )


_DETAILS = ((LINE, types.INTEGER), (REASON, types.TEXT), (RECORD, types.TEXT))


def point_of(held: dict[str, Any]) -> Point | None:
    return None if held["cursor_value"] is None else to_point(held["cursor_value"])


def _key_of(rows: sa.FromClause, key: Sequence[Column]) -> Expression:
    pairs = [
        part
        for c in key
        for part in (c.name, rows.c[c.name] if c.type == types.INTEGER else as_text(rows.c[c.name], c.type))
    ]
    return cast(func.json_object(*pairs) if key else sa.null(), types.TEXT)
