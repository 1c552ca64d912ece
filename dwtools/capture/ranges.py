"""Reading a big table in ranges of its key, each of which is kept until the load commits."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    """A table that one load reads in `count` ranges."""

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
        """Read the ranges that no earlier try has saved, and return all the ranges as one table."""
        assert reading.remote
        session, relation = reading.remote
        by_name = {column.name: column for column in columns}
        key = self._key_columns(reading, by_name)
        cursor = by_name.get(find(self.cursor or "", by_name) or "")

        instant = None if task().mixes_instants else self.instant
        identity = (self.database.address.place, relation, columns, wanted, key, cursor, self.parts, instant)
        plan = self.checkpoints.open(
            hashlib.sha256(repr(identity).encode()).hexdigest(),
            lambda: _plan_ranges(session, relation, key[0], cursor, wanted, self.parts, self.instant),
        )
        self.is_of_one_instant = plan["at"] == self.instant
        self.ceiling = plan["ceiling"]
        edges = [session.edge(edge, key[0]) for edge in plan["edges"]]
        numbers = range(len(edges) + 1)
        unread = [number for number in numbers if not self.checkpoints.has(number)]
        if saved := len(numbers) - len(unread):
            self.notes.append(Note(f"Of {plural(len(numbers), 'range')}, {saved} had been read by an earlier try."))
            self._lower_ceiling(plan["at"])

        def read_range(reader: Session, number: int) -> None:
            def is_wanted(rows: sa.FromClause) -> Expression:
                return sa.and_(_in_range(rows.c[key[0].name], edges, number), *reader.where(rows, wanted))

            with workspace_for() as own:
                rows = _without_rowid(reader.stage(own, relation, columns, Condition(is_wanted)).table)
                self.checkpoints.put(number, own.schema(rows), own.batches(rows))
            say(f"Read range {number + 1} of {len(numbers)} of {self.label}")

        self._read_each(session, unread, read_range)
        raw = Raw(self.checkpoints.take(workspace, numbers), tuple(columns), session.zero_dates)
        staged = Staged(workspace, self.label, raw)
        if self.is_of_one_instant or not edges:
            return staged
        return self._catch_up(staged, session, relation, key, wanted)

    def _key_columns(self, reading: Reading, by_name: Mapping[str, Column]) -> list[Column]:
        names = [resolve(name, by_name, "key", self.label) for name in self.key or reading.usual_key]
        if not names:
            raise ConfigError(
                f"{self.label} has no primary key, and split= divides it by its key. Name key=.",
                option=("split", "key"),
            )
        return [by_name[name] for name in dict.fromkeys(names)]

    def _lower_ceiling(self, first_try_began: datetime) -> None:
        """Keep the watermark at or before the time when an earlier try began to read.

        The next load looks back only to when this try began, and would miss what changed in the saved ranges between.
        """
        if isinstance(self.ceiling, datetime):
            self.ceiling = min(self.ceiling, first_try_began)

    def _read_each(self, session: Session, numbers: Sequence[int], read_range: Callable[[Session, int], None]) -> None:
        """Read ranges side by side, each in a session of its own, unless they are in a snapshot that has only one."""
        if self.instant and not session.join():
            for number in numbers:
                read_range(session, number)
            return

        def read_in_own_session(name: str) -> None:
            joining = session.join() if self.instant else None
            with joining or self.database.session() as reader:
                read_range(reader, int(name))

        Workers(_READERS).run({str(number): () for number in numbers}, read_in_own_session)

    def _catch_up(
        self, staged: Staged, session: Session, relation: Relation, key: Sequence[Column], wanted: Wanted
    ) -> Staged:
        """Return a row for just the keys that the source has now.

        The ranges were read at different times, so a row that moved between them was read twice, or not at all.
        """
        workspace = staged.workspace
        columns = staged.raw.columns
        present = _read_keys(staged, session, relation, key, wanted)
        is_present = _key_text(staged, key).in_(sa.select(_key_text(present, key)))
        is_missed = _key_text(present, key).not_in(sa.select(_key_text(staged, key)))
        missed = replace(present.raw, table=workspace.keep(_without_rowid(present.raw.table).where(is_missed)))
        reads = [_without_rowid(staged.raw.table).where(is_present)]
        if workspace.any(missed.table):
            late_rows = session.stage(workspace, relation, columns, _as_keys(workspace, missed) or wanted)
            late = replace(staged, raw=late_rows)
            missed_key = _key_text(replace(present, raw=missed), key)
            if workspace.any(missed.table, missed_key.not_in(sa.select(_key_text(late, key)))):
                # Those have moved again, or gone. Only a read at one instant can tell which.
                self.notes.append(
                    Note("Its keys kept changing while its ranges were read, so it was read again whole.")
                )
                return replace(staged, raw=session.stage(workspace, relation, columns, wanted))
            reads.append(_without_rowid(late_rows.table).where(_key_text(late, key).in_(sa.select(missed_key))))
        elif not workspace.any(staged.raw.table, ~is_present):
            return staged
        return replace(staged, raw=replace(staged.raw, table=workspace.keep(_union(reads), numbered=True)))


def _read_keys(staged: Staged, session: Session, relation: Relation, key: Sequence[Column], wanted: Wanted) -> Staged:
    """Return the keys of the wanted rows, as the source has them now."""
    columns = list(key)
    if isinstance(wanted, Range) and wanted.column not in columns:
        columns.append(wanted.column)
    read = replace(staged, raw=session.stage(staged.workspace, relation, columns, wanted))
    return read.only({column.name: column.name for column in key})


def _union(reads: Sequence[sa.Select[Any]]) -> sa.SelectBase:
    """Return the rows of several reads of one table. They may differ in whether a column has a part that is text."""
    names = dict.fromkeys(name for read in reads for name in read.selected_columns.keys())  # noqa: SIM118
    aligned = []
    for read in reads:
        columns = [read.selected_columns.get(name, sa.null()).label(name) for name in names]
        aligned.append(read.with_only_columns(*columns))
    return sa.union_all(*aligned)


def _without_rowid(rows: sa.FromClause) -> sa.Select[Any]:
    return sa.select(*(column for column in rows.c if column.name != "rowid"))


def _key_text(staged: Staged, key: Sequence[Column]) -> Expression:
    """Return a whole key as one text, which is never NULL."""
    return sa.func.concat(sa.func.json_array(*(staged.text(staged.names.index(column.name)) for column in key)))


def _as_keys(workspace: Workspace, keys: Raw) -> Rows | None:
    """Return keys as rows to look up in the source, or None if some are not of their columns' types."""
    parts = keys.table.c
    if any(f"v{i}" not in parts for i in range(len(keys.columns))):
        return None
    if any(workspace.any(keys.table, part.is_not(None)) for part in parts if part.name.startswith("t")):
        return None
    return Rows(workspace, sa.select(*(parts[f"v{i}"].label(c.name) for i, c in enumerate(keys.columns))), keys.columns)


def _in_range(value: Expression, edges: Sequence[Any], number: int) -> Expression:
    """Return the condition that a key is in the range with this number.

    Each row is in one range, whatever the collation, since the source itself compares and the outer two are open.
    """
    if not edges:
        return sa.true()
    if number == 0:
        return sa.or_(value < edges[0], value.is_(None))
    if number == len(edges):
        return sa.and_(value >= edges[-1])
    return sa.and_(value >= edges[number - 1], value < edges[number])


def _plan_ranges(
    session: Session,
    relation: Relation,
    first: Column,
    cursor: Column | None,
    wanted: Wanted,
    parts: int,
    instant: datetime | None,
) -> dict[str, Any]:
    """Return when the read begins, the cursor's highest value then, and the keys at which the ranges meet.

    That value is the watermark's ceiling: a range that is read later may hold a higher one, which would hide a change
    made meanwhile in a range that was read before.
    """
    at = instant or datetime.now(UTC).replace(tzinfo=None)
    ceiling = _highest_cursor(session, relation, cursor, at + FUTURE) if cursor else None
    return {"at": at, "ceiling": ceiling, "edges": session.edges(relation, first, wanted, parts)}


def _highest_cursor(session: Session, relation: Relation, cursor: Column, limit: datetime) -> Point | None:
    """Return the cursor's highest value in the source, leaving out any time after `limit`."""
    (value,) = session.clause(relation, [cursor]).c
    bound = {Kind.DATE: limit.date(), Kind.TIMESTAMP: limit, Kind.TIMESTAMPTZ: limit.replace(tzinfo=UTC)}
    where = [value <= bound[cursor.type.kind]] if cursor.type.kind in DATES else []
    latest = session.greatest(value, cursor, *where)
    with suppress(ValueError):
        point = to_point(latest)
        if not isinstance(point, datetime) or point <= limit:
            return point
    return None
