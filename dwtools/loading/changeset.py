"""Change sets: what a planner hands to the write path, and how one is applied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import sqlalchemy as sa

from dwtools.capture.window import EARLY
from dwtools.core.errors import EngineError, HaltError
from dwtools.core.names import is_ours, plural
from dwtools.core.notes import Note
from dwtools.core.types import Column
from dwtools.dialects import Expression, Match, Rows, Session, TableName, Workspace, same
from dwtools.dialects.constraints import refusal_in
from dwtools.ledger.schema import RESERVED
from dwtools.loading.batch import Batch
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER

ACTION = "dw__action"  # insert, update, delete, retag, or stale: a stored row is later than this one
_GUARDED_ROWS = 20  # a smaller table may lose any share of its rows but all,
_USUAL_SHARE = 0.5  # unless `max_delete` is below this


@dataclass(frozen=True)
class Change:
    """One insert, update or delete of a set of rows, or the clearing of a table."""

    action: Literal["insert", "update", "delete", "clear"]
    table: TableName
    rows: Rows
    key: tuple[str, ...] = ()  # how updates and deletes find their rows
    expected: int | None = None  # how many stored rows they must find
    only_null: tuple[str, ...] = ()  # columns in which those stored rows must be NULL

    @classmethod
    def clear(cls, workspace: Workspace, table: TableName) -> "Change":
        return cls("clear", table, Rows(workspace, sa.select(sa.null()), ()))


@dataclass(frozen=True)
class Need:
    """What a table must be before the changes to it are applied. It is made, or added to and widened."""

    table: Target
    columns: Sequence[Column]
    rows: sa.FromClause  # values that it must be able to hold
    indexes: Sequence[Sequence[Column]]
    view: tuple[TableName, Callable[[sa.FromClause], Expression]] | None = None  # of the rows that meet a condition


@dataclass(frozen=True)
class ChangeSet:
    """A load's changes in the order of applying, and the account of them.

    Only `changes` and `needs` are written. The counts, the guards and a verification's diff are all made from the
    other fields, so a planner that adds or drops a change must keep those true as well.

    Attributes:
        batch: The rows that were planned.
        changes: What to write.
        needs: What each table must be first. The target's comes first.
        touched: The NUMBER, EARLY and ACTION of each row of the batch that is not simply unchanged. A row is EARLY if
            it is before the cursor's window, and so is counted only if it changes something.
        deleted: How many stored rows are deleted.
        absent: How many stored rows the batch lacks, deleted or not. A verification counts them as differences.
        replaced: The stored rows that are updated, as they are before. A verification shows their old values.
        lacking: The stored rows that `absent` counts. A verification shows them as extra.
        members: For the delete guard: how many rows there were, and how many are gained and lost. By default these
            are the table's rows, the inserts and the deletes, which is wrong where one source row has many versions.
        notes: What to tell the user.
        made: The rows that `touched` is about, if they are made from the batch and are not its own.
        spared: How many absent rows were to be deleted, and stay because the engine refuses that.
        needs_all_columns: It found a difference that no row of the batch shows, so a verification cannot be narrowed.
    """

    batch: Batch
    changes: tuple[Change, ...]
    needs: tuple[Need, ...]
    touched: sa.FromClause
    deleted: int
    absent: int
    replaced: sa.Select[Any] | None = None
    lacking: sa.Select[Any] | None = None
    members: tuple[int, int, int] | None = None
    notes: tuple[Note, ...] = ()
    made: Batch | None = None
    spared: int = 0
    needs_all_columns: bool = False

    def then(self, changes: Sequence[Change], needs: Sequence[Need] = (), notes: Sequence[Note] = ()) -> Self:
        """Return the change set with more changes, needs and notes after its own."""
        return replace(
            self, changes=(*self.changes, *changes), needs=(*self.needs, *needs), notes=(*self.notes, *notes)
        )

    def counting_updates(self, count: int) -> Self:
        """Return the change set with `count` more updates counted, which no row of the batch stands for.

        They count as read too, since the fates of a load's rows always add up to those that it read.
        """
        own = sa.select(*(self.touched.c[name] for name in (NUMBER, EARLY, ACTION)))
        more = sa.select(sa.null(), sa.true(), sa.literal("update")).select_from(sa.func.range(count).table_valued())
        return replace(self, touched=sa.union_all(own, more).subquery())

    def netted(self, before: int) -> Self:
        """Return the change set with only the table's net loss of rows counted by the delete guard.

        This is for rows that another table can give again.
        """
        shrinks = max(-self.growth(self.needs[0].table.name), 0)
        return replace(self, members=(before, 0, shrinks))

    def growth(self, table: TableName) -> int:
        """Return by how many rows a table grows."""
        signs = {"insert": 1, "delete": -1}
        return sum(signs.get(c.action, 0) * (c.expected or 0) for c in self.changes if c.table == table)

    @property
    def written(self) -> sa.Select[Any]:
        """The NUMBER of each row of the batch that is inserted or updated."""
        return sa.select(self.touched.c[NUMBER]).where(self.touched.c[ACTION].in_(["insert", "update"]))

    @property
    def stamped(self) -> sa.Select[Any]:
        """The NUMBER of each row of the batch that is written, or that only gets another audit key."""
        return sa.select(self.touched.c[NUMBER]).where(self.touched.c[ACTION].in_(["insert", "update", "retag"]))


def rewrite(
    workspace: Workspace, table: TableName, old: sa.FromClause, new: sa.FromClause, columns: Sequence[Column], key: int
) -> list[Change]:
    """Return the changes that turn some `old` rows into `new` ones. The first `key` columns identify a row."""
    changes = []
    for action, rows, others, given in (("delete", old, new, columns[:key]), ("insert", new, old, columns)):
        lacked = ~sa.exists().where(same(rows, others, columns))
        found = workspace.keep(sa.select(*(rows.c[c.name] for c in given)).where(lacked))
        if count := workspace.count(found):
            select = sa.select(*(found.c[c.name] for c in given))
            select = select.distinct() if action == "delete" else select
            names = tuple(c.name for c in columns[:key])
            changes.append(Change(action, table, Rows(workspace, select, tuple(given)), names, count))  # type: ignore[arg-type]
    return changes


def guard(table: TableName, before: int, inserted: int, deleted: int, max_delete: float) -> None:
    """Halt a load that would empty a table, or remove more of it than is allowed."""
    if not deleted or max_delete >= 1:
        return
    empties = before - deleted + inserted == 0
    is_guarded = before >= _GUARDED_ROWS or max_delete < _USUAL_SHARE
    if empties or (is_guarded and deleted > before * max_delete):
        raise HaltError(
            f"{table} was not changed: that would delete {deleted:,} of its {plural(before, 'row')}. "
            "Check that the source is complete. If it is, allow this with max_delete=1.0.",
            option="max_delete",
            code="delete_guard",
        )


def is_users(table: TableName) -> bool:
    """Return whether users may have built on a table, which is so of all but dwtools' own."""
    return not is_ours(table.name) and str(table) not in RESERVED


def apply(session: Session, changes: Sequence[Change]) -> None:
    """Make the changes in order. Raise an error if one is refused, or finds more or fewer rows than planned."""
    for change in changes:
        try:
            found = write_rows(session, change)
        except EngineError as error:
            if refusal_in(error) is None:
                raise
            raise EngineError(
                f"{change.table} refused to {change.action} a row that cannot be held, so nothing was changed. "
                f"{error}. Remove what is in the way, or change the constraint."
            ) from None
        if found is not None and change.expected not in (None, found):
            raise EngineError(
                f"{change.table} was not changed: {plural(change.expected or 0, 'row')} were to be {change.action}d, "
                f"but their keys matched {found:,}. Either something else writes to the table, or it stores keys in "
                "a spelling of its own. Run again, or load into a new table."
            )


def write_rows(session: Session, change: Change) -> int | None:
    """Make one change. Return how many stored rows an update or delete found, if the driver can tell."""
    if change.action == "insert":
        session.insert(change.table, change.rows)
        return None
    if change.action == "clear":
        session.execute(sa.delete(session.clause(change.table)))  # type: ignore[arg-type]
        return None
    write = session.update if change.action == "update" else session.delete
    counts = [write(change.table, rows, match) for rows, match in _by_null_parts(change)]
    return None if None in counts else sum(filter(None, counts))


def _by_null_parts(change: Change) -> list[tuple[Rows, Match]]:
    """Split a change's rows by which parts of their key are NULL, so that no engine needs a null-safe join."""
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
