"""Rows that are held back: kept whole in the ledger, and tried again until they load or their source drops them."""

import json
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import EVENT, LACKS, SEQUENCE
from dwtools.capture.points import to_point
from dwtools.capture.window import POINT
from dwtools.core import types
from dwtools.core.names import is_ours
from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, Point, Raw, Rows, Workspace, as_map, as_text, cast, key_of, try_cast
from dwtools.ledger.book import Ledger
from dwtools.ledger.schema import EVENTS, SUSPENDED
from dwtools.loading.batch import Batch
from dwtools.loading.changes import Change, ChangeSet
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON, RECORD, UNSPLIT, ZEROED, Staged

SHOWN_HELD = 10
OBSERVED = "dw__observed"
EFFECTIVE = "dw__effective"  # a change's date, beside its key


@dataclass(frozen=True)
class HeldRow:
    line: int | None
    key: str | None  # as JSON
    reason: str
    source: str

    @classmethod
    def of(cls, row: dict[str, Any]) -> "HeldRow":
        """What dates a change is no part of its key, and is not shown."""
        key = {n: v for n, v in json.loads(row["row_key"] or "{}").items() if n not in (EFFECTIVE, SEQUENCE.name)}
        spelled = json.dumps(key, ensure_ascii=False, separators=(",", ":")) if key else None
        return cls(row["line"], spelled, row["reason"], row["source_name"])

    @property
    def place(self) -> str:
        """Where to find the row, without any of its values but the key."""
        parts = json.loads(self.key or "{}").items()
        key = ", ".join(f"{name} = {'NULL' if value is None else value}" for name, value in parts)
        return (
            ", ".join(filter(None, [key, f"{self.source} line {self.line}" if self.line else ""]))
            or "a row without a key"
        )


def first_held(ledger: Ledger, table: str) -> list[HeldRow]:
    held = ledger.table(SUSPENDED)
    select = sa.select(held.c.line, held.c.row_key, held.c.reason, held.c.source_name)
    select = select.where(held.c.table_name == table, held.c.released_by.is_(None))
    return [
        HeldRow.of(dict(zip(select.selected_columns.keys(), row, strict=True)))
        for row in ledger.session.fetch(select.order_by(held.c.line, held.c.fingerprint).limit(SHOWN_HELD))
    ]


class Suspense:
    """One table's held rows. Those that a batch does not bring again are carried, each as its own file had it."""

    def __init__(self, workspace: Workspace, ledger: Ledger, table: str) -> None:
        self.workspace, self.table = workspace, table
        self.held = ledger.rows(SUSPENDED, table_name=table, released_by=None)
        self._carried: sa.FromClause | None = None
        self._unsuperseded: sa.FromClause | None = None

    @property
    def points(self) -> list[Point | None]:
        return [point_of(row) for row in self.held]

    def _stage(self, rows: Sequence[dict[str, Any]]) -> sa.TableClause:
        schema = pa.schema(
            (c.name, pa.int64() if c.type == types.INTEGER else pa.large_string()) for c in SUSPENDED.columns
        )
        return self.workspace.receive(schema, pa.Table.from_pylist(list(rows), schema).to_batches())

    @property
    def event_columns(self) -> list[str]:
        """The source columns of the held events."""
        events = (values for row in self.held if EVENT.name in (values := json.loads(row["row_values"])))
        return list(dict.fromkeys(name for values in events for name in values if not is_ours(name)))

    def carry(
        self,
        staged: Staged,
        rows: sa.FromClause,
        key: Sequence[Column],
        is_read_again: Callable[[dict[str, Any]], bool],
        is_beyond: Callable[[dict[str, Any]], bool],
    ) -> None:
        """Settle which held rows live on beside the fresh `rows`: not those that came again, or whose key did.

        The batch says nothing of a row that `is_beyond` it.
        """
        if not self.held:
            return
        held, raw = self._stage(self.held), staged.raw.table
        twin = sa.exists().where(raw.c.rowid == rows.c[NUMBER], _raw_values(staged) == held.c.row_values)
        is_superseded: Expression = held.c.row_key.is_(None) & twin
        if key:
            parts = as_map(func.coalesce(held.c.row_key, held.c.row_values))
            pairs = [_comparable(func.map_extract_value(parts, c.name), rows.c[c.name], c) for c in key]
            is_later = getattr(func, "try")(func.cast_to_type(held.c.cursor_value, rows.c[POINT]) > rows.c[POINT])
            arrived = sa.exists().where(
                *(a.is_not_distinct_from(b) for a, b in pairs), ~rows.c[BAD_KEY], ~func.coalesce(is_later, False)
            )
            is_superseded |= arrived & (held.c.row_key.is_not(None) | sa.and_(*(a.is_not(None) for a, _ in pairs)))
        beyond = self._stage(list(filter(is_beyond, self.held)))
        is_left = ~is_superseded | held.c.fingerprint.in_(sa.select(beyond.c.fingerprint))
        self._unsuperseded = left = self.workspace.keep(sa.select(held.c.fingerprint).where(is_left))
        carried = self._stage([row for row in self.held if is_beyond(row) or not is_read_again(row)])
        alive = carried.c.fingerprint.in_(sa.select(left.c.fingerprint))
        select = sa.select(*(carried.c[c.name] for c in SUSPENDED.columns)).where(alive)
        self._carried = self.workspace.keep(select, numbered=True)

    def to_retry(self, columns: Sequence[Column]) -> Staged | None:
        """The carried rows that have these columns, but for any added since, numbered below zero.

        A value that was read well comes as it was read then, so that another file's date order cannot change it.
        An event needs no such match, since it can say which columns it lacks.
        """
        if (carried := self._carried) is None:
            return None
        raw, typed = as_map(carried.c.row_values), as_map(carried.c.typed_values)
        names = [column.name for column in columns]
        fits: Expression = func.list_sort(func.map_keys(raw)) == func.list_sort(
            func.list_intersect(func.list_value(*names), func.map_keys(typed))
        )
        texts: dict[str, Expression] = {
            c.name: func.coalesce(
                *(func.map_extract_value(v, c.name) for v in ((raw,) if c.type == types.TEXT else (typed, raw)))
            )
            for c in columns
        }
        if LACKS.name in texts:
            added = func.list_value(*(sa.case((~func.map_contains(raw, name), name)) for name in names))
            lacks = func.list_distinct(func.list_concat(func.json_transform(texts[LACKS.name], '["VARCHAR"]'), added))
            fits, texts[LACKS.name] = (
                func.map_contains(raw, EVENT.name),
                func.nullif(cast(func.to_json(lacks), types.TEXT), "[]"),
            )
        select = sa.select(
            *(text.label(f"t{i}") for i, text in enumerate(texts.values())),
            carried.c.line.label(LINE),
            (-1 - carried.c.rowid).label("rowid"),
        )
        table = self.workspace.keep(select.where(fits, carried.c.unreadable.is_(None)))
        untyped = tuple(Column(name, types.UNKNOWN) for name in names)
        return Staged(self.workspace, "the held rows", Raw(table, untyped)) if self.workspace.any(table) else None

    def dated(self, rows: sa.FromClause, instant: datetime) -> sa.FromClause:
        """A snapshot's rows with OBSERVED: its instant, or for a retried row that of its own snapshot."""
        if (carried := self._carried) is None:
            return self.workspace.view(sa.select(rows, cast(instant, types.TIMESTAMP).label(OBSERVED)))
        at = func.coalesce(cast(carried.c.observed_at, types.TIMESTAMP), instant).label(OBSERVED)
        joined = rows.outerjoin(carried, rows.c[NUMBER] == -1 - carried.c.rowid)
        return self.workspace.view(sa.select(rows, at).select_from(joined))

    def now_held(self, staged: Staged, batch: Batch, stored: Collection[str], resent: bool) -> sa.FromClause | None:
        """The rows that are held after this load, in the ledger's form. None if there are none.

        `resent` says that the batch is a corrected copy of an earlier file, and settles rows without a key or date.
        """
        rows, raw = batch.rows, staged.raw.table
        if self._carried is None and not self.workspace.any(rows, batch.is_suspended):
            return None
        # The `stored` columns that the row did not carry are named too, so that a retry never empties them.
        read: dict[str, Expression] = dict.fromkeys(stored, sa.null())
        read |= {c.name: as_text(rows.c[c.name], c.type) for c in (*batch.columns, *batch.extra)}
        typed = (part for pair in read.items() for part in pair)
        unreadable = sa.case((rows.c[UNSPLIT], func.coalesce(staged.detail(RECORD, types.TEXT), "")))
        values = {
            "source_name": sa.literal(staged.label),
            "line": rows.c[LINE],
            "row_key": sa.case((~rows.c[BAD_KEY], key_of(rows, batch.identity))),
            "cursor_value": cast(rows.c[POINT], types.TEXT),
            "observed_at": cast(rows.c.get(OBSERVED, sa.null()), types.TEXT),
            "reason": rows.c[REASON],
            "row_values": _raw_values(staged),
            "typed_values": cast(func.json_object(*typed), types.TEXT),
            "unreadable": func.replace(unreadable, "\0", "\\0"),
        }
        found = (
            sa.select(*(value.label(name) for name, value in values.items()))
            .where(raw.c.rowid == rows.c[NUMBER], batch.is_suspended)
            .subquery("found")
        )
        digest = func.md5(
            cast(func.json_array(*(c for c in found.c if c.name not in ("typed_values", "observed_at"))), types.TEXT)
        )
        now = [
            sa.select(found, func.concat(digest, "-", func.row_number().over(partition_by=digest)).label("fingerprint"))
        ]
        if (carried := self._carried) is not None:
            settled: Expression = (-1 - carried.c.rowid).in_(
                sa.select(rows.c[NUMBER]).where(rows.c[NUMBER] < 0, ~batch.is_suspended)
            )
            if resent:
                dates = (
                    func.map_extract_value(as_map(carried.c.row_key), c.name) for c in batch.identity[len(batch.key) :]
                )
                settled |= (
                    sa.or_(carried.c.row_key.is_(None), *(date.is_(None) for date in dates))
                    & (carried.c.source_name == staged.label)
                    & carried.c.line.in_(sa.select(batch.good.c[LINE]).where(batch.good.c[NUMBER] >= 0))
                )
            now.append(sa.select(*(carried.c[name] for name in (*values, "fingerprint"))).where(~settled))
        both = sa.union_all(*now).subquery("held")
        held = self.workspace.keep(sa.select(both).order_by(both.c.source_name, both.c.line, both.c.row_key))
        return held if self.workspace.any(held) else None

    def dropped(self, now: sa.FromClause | None, batch: Batch) -> int:
        """How many rows are released although neither they nor their key arrived."""
        if (left := self._unsuperseded) is None or (carried := self._carried) is None:
            return 0
        rows = batch.rows
        loaded = (-1 - carried.c.rowid).in_(sa.select(rows.c[NUMBER]).where(rows.c[NUMBER] < 0, ~batch.is_suspended))
        retried = sa.select(carried.c.fingerprint).where(loaded)
        kept = [retried, *([] if now is None else [sa.select(now.c.fingerprint)])]
        return self.workspace.count(left, *(left.c.fingerprint.not_in(fingerprints) for fingerprints in kept))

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
                        SUSPENDED.rows(self.workspace, values, ~kept),
                        ("table_name", "fingerprint"),
                        only_null=("released_by",),
                    )
                )
        if now is not None:
            is_new = sa.true() if before is None else now.c.fingerprint.not_in(sa.select(before.c.fingerprint))
            values = ours | {column.name: column for column in now.c}
            event = ours | {"kind": "suspended", "line": now.c.line, "row_key": now.c.row_key, "message": now.c.reason}
            changes.append(Change("insert", SUSPENDED.name, SUSPENDED.rows(self.workspace, values, is_new)))
            changes.append(Change("insert", EVENTS.name, EVENTS.rows(self.workspace, event, is_new)))
        return changes

    def zero_dates(self, batch: Batch, planned: ChangeSet, load_id: int) -> Rows:
        """An error event for each row that is written with NULL in place of a zero date."""
        rows = batch.good
        written = rows.c[NUMBER].in_(planned.written)
        event = {
            "load_id": load_id,
            "table_name": self.table,
            "kind": "zero date",
            "row_key": key_of(rows, batch.key),
            "message": func.concat("A zero date was loaded as NULL in ", rows.c[ZEROED], "."),
        }
        return EVENTS.rows(self.workspace, event, rows.c[ZEROED].is_not(None) & written)


def _raw_values(staged: Staged) -> Expression:
    return cast(
        func.json_object(*(part for i, name in enumerate(staged.names) for part in (name, staged.text(i)))), types.TEXT
    )


def _comparable(held: Expression, fresh: Expression, column: Column) -> tuple[Expression, Expression]:
    """A held key part's text and a fresh value. The key's type may have widened since, as from 1 to 1.0."""
    if column.type.kind not in (Kind.DECIMAL, Kind.TIMESTAMP):
        return held, as_text(fresh, column.type)
    return func.coalesce(as_text(try_cast(held, column.type), column.type), held), as_text(fresh, column.type)


def point_of(held: dict[str, Any]) -> Point | None:
    return None if held["cursor_value"] is None else to_point(held["cursor_value"])
