"""Reading a big table in ranges of its key, each of which is kept until the load commits."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from dwtools.capture.checkpoints import Checkpoints
from dwtools.capture.cursor import to_point
from dwtools.capture.window import FUTURE
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, plural, resolve
from dwtools.core.notes import Note
from dwtools.core.progress import say
from dwtools.core.task import task
from dwtools.core.types import DATES, Column, Kind
from dwtools.core.workers import Workers
from dwtools.dialects import (
    Condition,
    Expression,
    Point,
    Range,
    Raw,
    Relation,
    Rows,
    Session,
    Wanted,
    Workspace,
    workspace_for,
)
from dwtools.tables import DatabaseTable
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading

_READERS = 3


class Split(DatabaseTable):
    """A table for one load to read."""

    def __init__(
        self, table: DatabaseTable, count: int, key: Sequence[str] | None, cursor: str | None, checkpoints: Checkpoints
    ) -> None:
        super().__init__(table.database, table.relation)
        self.parts = count
        self.key = key
        self.cursor = cursor
        self.checkpoints = checkpoints
        self.ceiling: Point | None = None  # the watermark must not pass this, and without one must not move
        self.notes: list[Note] = []
        self.is_of_one_instant = False  # all its ranges were read in one snapshot

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with super().open(workspace) as reading:
            yield replace(reading, _stage=lambda columns, wanted: self._stage(workspace, reading, columns, wanted))

    def _stage(self, workspace: Workspace, reading: Reading, columns: Sequence[Column], wanted: Wanted) -> Staged:
        assert reading.remote
        (session, relation) = reading.remote
        by_name = {column.name: column for column in columns}
        names = (resolve(name, by_name, "key", self.label) for name in self.key or reading.usual_key)
        key = [by_name[name] for name in dict.fromkeys(names)]
        if not key:
            raise ConfigError(
                f"{self.label} has no primary key, and split= divides it by its key. Name key=.",
                option=("split", "key"),
            )
        cursor = by_name.get(find(self.cursor or "", by_name) or "")
        instant = None if task().mixes_instants else self.instant
        what = (self.database.address.place, relation, columns, wanted, key, cursor, self.parts, instant)
        start = self.checkpoints.open(
            hashlib.sha256(repr(what).encode()).hexdigest(),
            lambda: _start(session, relation, key[0], cursor, wanted, self.parts, self.instant),
        )
        self.is_of_one_instant = start["at"] == self.instant
        edges = start["edges"]
        self.ceiling = start["ceiling"]
        edges = [session.edge(edge, key[0]) for edge in edges]
        numbers = range(len(edges) + 1)
        unread = [n for n in numbers if not self.checkpoints.has(n)]
        if kept := len(numbers) - len(unread):
            self.notes.append(Note(f"Of {plural(len(numbers), 'range')}, {kept} had been read by an earlier try."))
            # The next load looks back to when this one began, which is later than those were read.
            self.ceiling = min(self.ceiling, start["at"]) if isinstance(self.ceiling, datetime) else self.ceiling

        def read(reader: Session, n: int) -> None:
            part = Condition(lambda rows: sa.and_(_between(rows.c[key[0].name], edges, n), *reader.where(rows, wanted)))
            with workspace_for() as own:
                rows = _without_rowid(reader.stage(own, relation, columns, part).table)
                self.checkpoints.put(n, own.schema(rows), own.batches(rows))
            say(f"Read range {n + 1} of {len(numbers)} of {self.label}")

        def read_apart(name: str) -> None:
            joining = session.join() if self.instant else None
            with joining or self.database.session() as reader:
                read(reader, int(name))

        if self.instant and not session.join():  # the snapshot has only one session
            for n in unread:
                read(session, n)
        else:
            Workers(_READERS).run({str(n): () for n in unread}, read_apart)
        staged = Staged(
            workspace, self.label, Raw(self.checkpoints.take(workspace, numbers), tuple(columns), session.zero_dates)
        )
        if self.is_of_one_instant or not edges:
            return staged
        return self._caught_up(staged, session, relation, key, wanted)

    def _caught_up(
        self, staged: Staged, session: Session, relation: Relation, key: Sequence[Column], wanted: Wanted
    ) -> Staged:
        """Just the rows whose keys the source has now. One that moved between ranges was read twice, or not at all."""
        workspace = staged.workspace
        columns = staged.raw.columns
        read = dict.fromkeys([*key, *([wanted.column] if isinstance(wanted, Range) else [])])
        present = replace(staged, raw=session.stage(workspace, relation, list(read), wanted))
        present = present.only({column.name: column.name for column in key})
        is_there = _key_of(staged, key).in_(sa.select(_key_of(present, key)))
        is_unread = _key_of(present, key).not_in(sa.select(_key_of(staged, key)))
        unread = replace(present.raw, table=workspace.keep(_without_rowid(present.raw.table).where(is_unread)))
        parts = [_without_rowid(staged.raw.table).where(is_there)]
        if workspace.any(unread.table):
            late = replace(
                staged, raw=session.stage(workspace, relation, columns, _as_keys(workspace, unread) or wanted)
            )
            missed = _key_of(replace(present, raw=unread), key)
            if workspace.any(unread.table, missed.not_in(sa.select(_key_of(late, key)))):
                # Those have moved again, or gone. Only a read at one instant can tell which.
                self.notes.append(
                    Note("Its keys kept changing while its ranges were read, so it was read again whole.")
                )
                return replace(staged, raw=session.stage(workspace, relation, columns, wanted))
            parts.append(_without_rowid(late.raw.table).where(_key_of(late, key).in_(sa.select(missed))))
        elif not workspace.any(staged.raw.table, ~is_there):
            return staged
        return replace(staged, raw=replace(staged.raw, table=workspace.keep(_joined(parts), numbered=True)))


def _joined(parts: Sequence[sa.Select[Any]]) -> sa.SelectBase:
    """Reads of one table may differ in whether a column has a part that is text."""
    names = dict.fromkeys(name for part in parts for name in part.selected_columns.keys())  # noqa: SIM118
    return sa.union_all(
        *(part.with_only_columns(*(part.selected_columns.get(n, sa.null()).label(n) for n in names)) for part in parts)
    )


def _without_rowid(rows: sa.FromClause) -> sa.Select[Any]:
    return sa.select(*(column for column in rows.c if column.name != "rowid"))


def _key_of(staged: Staged, key: Sequence[Column]) -> Expression:
    """One text for a whole key, which is never NULL."""
    return sa.func.concat(sa.func.json_array(*(staged.text(staged.names.index(column.name)) for column in key)))


def _as_keys(workspace: Workspace, keys: Raw) -> Rows | None:
    """Keys to look up, unless some are not of their columns' types."""
    parts = keys.table.c
    if any(f"v{i}" not in parts for i in range(len(keys.columns))):
        return None
    if any(workspace.any(keys.table, part.is_not(None)) for part in parts if part.name.startswith("t")):
        return None
    return Rows(workspace, sa.select(*(parts[f"v{i}"].label(c.name) for i, c in enumerate(keys.columns))), keys.columns)


def _between(value: Expression, edges: Sequence[Any], n: int) -> Expression:
    """The source itself compares, so whatever its collation, each row is in a range. The outer two are open."""
    if not edges:
        return sa.true()
    if n == 0:
        return sa.or_(value < edges[0], value.is_(None))
    return sa.and_(value >= edges[n - 1], *(value < edge for edge in edges[n : n + 1]))


def _start(
    session: Session,
    relation: Relation,
    first: Column,
    cursor: Column | None,
    wanted: Wanted,
    parts: int,
    instant: datetime | None,
) -> dict[str, Any]:
    at = instant or datetime.now(UTC).replace(tzinfo=None)
    ceiling = _latest(session, relation, cursor, at + FUTURE) if cursor else None
    return {"at": at, "ceiling": ceiling, "edges": session.edges(relation, first, wanted, parts)}


def _latest(session: Session, relation: Relation, cursor: Column, limit: datetime) -> Point | None:
    (value,) = session.clause(relation, [cursor]).c
    bound = {Kind.DATE: limit.date(), Kind.TIMESTAMP: limit, Kind.TIMESTAMPTZ: limit.replace(tzinfo=UTC)}
    where = [value <= bound[cursor.type.kind]] if cursor.type.kind in DATES else []
    latest = session.greatest(value, cursor, *where)
    with suppress(ValueError):
        if not isinstance(point := to_point(latest), datetime) or point <= limit:
            return point
    return None
