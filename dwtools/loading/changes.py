"""Change sets: what a planner hands to the write path, and how one is applied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import sqlalchemy as sa

from dwtools.core.errors import EngineError, HaltError
from dwtools.core.names import plural
from dwtools.dialects import Match, Rows, Session, TableName
from dwtools.tables.staged import NUMBER

_GUARDED_ROWS = 20
_USUAL_SHARE = 0.5


@dataclass(frozen=True)
class Change:
    action: Literal["insert", "update", "delete"]
    table: TableName
    rows: Rows
    key: tuple[str, ...] = ()  # how updates and deletes find their rows
    expected: int | None = None  # how many stored rows they must find
    only_null: tuple[str, ...] = ()  # columns in which those stored rows must be NULL


@dataclass(frozen=True)
class ChangeSet:
    """Changes in the order of applying, and what they come to."""

    changes: tuple[Change, ...]
    touched: sa.FromClause  # NUMBER, EARLY and ACTION of each row of the batch that is not simply unchanged
    deleted: int
    absent: int  # stored rows that the batch lacks, deleted or not
    replaced: sa.Select[Any] | None = None  # the stored rows that are updated, as they are until the set is applied
    lacking: sa.Select[Any] | None = None  # likewise those that are absent

    @property
    def written(self) -> sa.Select[Any]:
        """The NUMBER of each row of the batch that is inserted or updated."""
        return sa.select(self.touched.c[NUMBER]).where(self.touched.c[ACTION].in_(["insert", "update"]))


ACTION = "dw__action"  # insert, update, or stale: a stored row is later than this one


def guard(table: TableName, before: int, inserted: int, deleted: int, max_delete: float) -> None:
    """Halt a load that would empty a table, or remove more of it than is allowed."""
    if not deleted or max_delete >= 1:
        return
    empties = before - deleted + inserted == 0
    if empties or (deleted > before * max_delete and (before >= _GUARDED_ROWS or max_delete < _USUAL_SHARE)):
        raise HaltError(
            f"{table} was not changed: that would delete {deleted:,} of its {plural(before, 'row')}. "
            "Check that the source is complete. If it is, allow this with max_delete=1.0."
        )


def apply(session: Session, changes: Sequence[Change]) -> None:
    for change in changes:
        if change.action == "insert":
            session.insert(change.table, change.rows)
            continue
        write = session.update if change.action == "update" else session.delete
        counts = [write(change.table, rows, match) for rows, match in _by_null_parts(change)]
        if None not in counts and change.expected not in (None, found := sum(filter(None, counts))):
            raise EngineError(
                f"{change.table} was not changed: {plural(change.expected or 0, 'row')} were to be {change.action}d, "
                f"but their keys matched {found:,}. Either something else writes to the table, or it stores keys in "
                "a spelling of its own. Run again, or load into a new table."
            )


def _by_null_parts(change: Change) -> list[tuple[Rows, Match]]:
    given = change.rows.select.subquery("given")
    if not change.key:
        return [(change.rows, Match((), change.only_null))]
    is_null = [given.c[name].is_(None) for name in change.key]
    split = []
    for pattern in change.rows.workspace.fetch(sa.select(*is_null).distinct()):
        nulls = dict(zip(change.key, pattern, strict=True))
        select = sa.select(given).where(*(test if null else ~test for test, null in zip(is_null, pattern, strict=True)))
        match = Match(
            tuple(name for name in nulls if not nulls[name]),
            (*(name for name in nulls if nulls[name]), *change.only_null),
        )
        split.append((replace(change.rows, select=select), match))
    return split
