"""Noting, for each aggregate of a table that a load changes, the groups that are stale from then on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from dwtools.core.errors import Error
from dwtools.core.types import DECIMAL, TEXT, UNKNOWN, Column
from dwtools.dialects import Expression, Rows, TableName, Workspace, cast, key_of, same
from dwtools.ledger.aggregates import Aggregate, read_aggregates, write_aggregate
from dwtools.ledger.positions import read_position
from dwtools.loading.attempt import Attempt
from dwtools.loading.changeset import Change, is_users
from dwtools.loading.target import Target
from dwtools.tables.staged import REASON

STALE = "dw_stale_{}"
IMAGE = Column("group_values", TEXT)  # as JSON, so that the table outlasts any change of columns or types
UNSIZED = (DECIMAL, UNKNOWN)  # a column of these has another type in each set of rows
_ALWAYS_NOTED = 10_000  # beyond this, and half the base's rows, a rebuild is quicker
_SIGN = "dw__sign"
_GIVEN = "dw__given"


class _DoubtError(Error):
    """It cannot be told which groups a load changes."""


@dataclass(frozen=True)
class Watch:
    """What one aggregate is to be told of a load of its base table."""

    attempt: Attempt
    aggregate: Aggregate
    base: Target | None  # as it was before the load. None if the aggregate must be rebuilt.
    stale: tuple[TableName, Rows] | None = None

    def record(self) -> None:
        """Note the stale groups, or that a rebuild is needed. Call it in the load's transaction, after its changes."""
        ledger = self.attempt.ledger
        session = self.attempt.ledger.session
        if self.base is None:
            write_aggregate(ledger, replace(self.aggregate, rebuild=True))
            return
        if self.stale:
            session.insert(*self.stale)
        if grown := session.count(session.clause(self.base.name)) - self.base.rows:
            write_aggregate(ledger, replace(self.aggregate, base_rows=self.aggregate.base_rows + grown))


def watch(workspace: Workspace, attempt: Attempt, changes: Sequence[Change]) -> list[Watch]:
    """Return what each aggregate is to be told of some changes.

    Call this when columns have been altered, and before any row is written.
    """
    tables = {c.table for c in changes if is_users(c.table)}
    attempt.hold("rows", *tables)
    watches = []
    for table in sorted(tables, key=str):
        if watchers := [a for a in read_aggregates(attempt.ledger, base=str(table)) if not a.rebuild]:
            watches += _watch_table(workspace, attempt, table, watchers, [c for c in changes if c.table == table])
    return watches


def _watch_table(
    workspace: Workspace, attempt: Attempt, table: TableName, watchers: Sequence[Aggregate], changes: Sequence[Change]
) -> list[Watch]:
    base = _open(attempt, table)
    types = {name: str(column.type) for name, column in base.columns.items()}
    sound = [aggregate for aggregate in watchers if aggregate.types.items() <= types.items()]
    doubted = [Watch(attempt, aggregate, None) for aggregate in watchers if aggregate not in sound]
    if not sound:
        return doubted
    try:
        old, new = _images(workspace, base, changes, {name for aggregate in sound for name in aggregate.types})
        return [*doubted, *(_note(workspace, attempt, aggregate, base, old, new) for aggregate in sound)]
    except Error:  # an aggregate never stops its base's load
        return [Watch(attempt, aggregate, None) for aggregate in watchers]


def _open(attempt: Attempt, table: TableName) -> Target:
    session = attempt.ledger.session
    return Target.open(session, table, table.name in session.tables(table.schema, views=False))


def _note(
    workspace: Workspace,
    attempt: Attempt,
    aggregate: Aggregate,
    base: Target,
    old: sa.FromClause | None,
    new: sa.FromClause,
) -> Watch:
    """Return the groups of one aggregate in which the `old` and `new` rows differ, or else ask for its rebuild."""
    session = base.session
    schema = aggregate.schema
    name = TableName(aggregate.table_name.removeprefix(f"{schema}." if schema else ""), schema)
    stale = Target(session, name, {}, 0).beside(STALE)
    position = read_position(attempt.ledger, aggregate.table_name)
    is_ours_still = position is not None and position.owner.kind == aggregate.kind
    if not (is_ours_still and name.name in session.tables(schema, views=False) and IMAGE.name in stale.columns):
        return Watch(attempt, aggregate, None)

    differing = new
    if old is not None:  # a row that is as it was, in what this aggregate reads, cancels out
        sides = (
            sa.select(*(rows.c[n] for n in aggregate.types), sa.literal(sign).label(_SIGN))
            for rows, sign in ((old, -1), (new, 1))
        )
        both = sa.union_all(*sides).subquery()
        read = [both.c[n] for n in aggregate.types]
        differing = sa.select(*read).group_by(*read).having(sa.func.sum(both.c[_SIGN]) != 0).subquery()
    groups = workspace.keep(sa.select(*(differing.c[n] for n in aggregate.through)).distinct())
    if not (count := workspace.count(groups)):
        return Watch(attempt, aggregate, base)
    if stale.rows + count > max(_ALWAYS_NOTED, base.rows // 2):
        return Watch(attempt, aggregate, None)
    images = workspace.keep(sa.select(key_of(groups, [base.columns[n] for n in aggregate.through]).label(IMAGE.name)))
    return Watch(attempt, aggregate, base, (stale.name, Rows(workspace, sa.select(images), (IMAGE,))))


def _images(
    workspace: Workspace, base: Target, changes: Sequence[Change], read: set[str]
) -> tuple[sa.FromClause | None, sa.FromClause]:
    """Return the rows that the changes touch, before and after. One change may touch a row that another wrote."""
    found_by = {name for c in changes if c.action != "insert" for name in (*c.key, *c.only_null)}
    changes = [c for c in changes if c.action != "update" or (_given(c) - set(c.key)) & (read | found_by)]
    columns = [column for name, column in base.columns.items() if name in read | found_by]
    if len(columns) < len(read | found_by) or any(column.type in UNSIZED for column in columns):
        raise _DoubtError
    if not all(_can_replay(change, read) for change in changes):
        raise _DoubtError

    old = _stored(workspace, base, columns, [c for c in changes if c.action != "insert"])
    before = replace(base, rows=0).snapshot(workspace, columns, None) if old is None else old
    rows: sa.FromClause = sa.select(*(before.c[c.name] for c in columns)).subquery()
    for change in changes:
        rows = workspace.view(_after(rows, change, _typed(change, columns)))
    return old, rows


def _can_replay(change: Change, read: set[str]) -> bool:
    """Return whether a change shows which rows it touches, or for new rows, all the columns that are `read`."""
    if change.action == "insert":
        return read <= _given(change)
    return bool(change.key) and change.action != "clear"


def _given(change: Change) -> set[str]:
    return {column.name for column in change.rows.columns}


def _typed(change: Change, columns: Sequence[Column]) -> sa.FromClause:
    given = change.rows.select.subquery()
    return sa.select(*(cast(given.c.get(c.name, sa.null()), c.type).label(c.name) for c in columns)).subquery()


def _stored(
    workspace: Workspace, base: Target, columns: Sequence[Column], changes: Sequence[Change]
) -> sa.FromClause | None:
    """Return each stored row that some change may find, once."""
    selects = []
    earlier: list[sa.FromClause] = []
    for names in dict.fromkeys(change.key for change in changes):
        key = tuple(base.columns[name] for name in names)
        keys = workspace.keep(sa.union(*(sa.select(_typed(c, key)).distinct() for c in changes if c.key == names)))
        rows = base.snapshot(workspace, columns, Rows(workspace, sa.select(keys), key))
        is_found, *was_found = (sa.exists().where(same(rows, some, some.c.keys())) for some in (keys, *earlier))
        select = sa.select(*(rows.c[c.name] for c in columns), rows.c[REASON])
        selects.append(select.where(is_found, *(~test for test in was_found)))
        earlier.append(keys)
    if not selects:
        return None
    stored = workspace.keep(sa.union_all(*selects))
    if workspace.any(stored, stored.c[REASON].is_not(None)):
        raise _DoubtError
    return stored


def _after(rows: sa.FromClause, change: Change, typed: sa.FromClause) -> sa.SelectBase:
    """Select the rows as they would be after a change, whose own rows are `typed`."""
    if change.action == "insert":
        return sa.union_all(sa.select(rows), sa.select(typed))
    given = sa.select(typed, sa.true().label(_GIVEN)).subquery()
    is_found: Expression = sa.and_(same(rows, given, change.key), *(rows.c[n].is_(None) for n in change.only_null))
    if change.action == "delete":
        return sa.select(rows).where(~sa.exists().where(is_found))
    written = _given(change)
    values = (
        sa.case((given.c[_GIVEN], given.c[c.name]), else_=c).label(c.name) if c.name in written else c for c in rows.c
    )
    return sa.select(*values).select_from(rows.outerjoin(given, is_found))
