"""How a dimension will stand after some changes, for the members that they touch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa

from dwtools.dialects import Rows, TableName, Workspace, cast, same
from dwtools.dimensions.layout import FROM, KEY, MARK
from dwtools.dimensions.lookups.members import Members, is_inferred
from dwtools.loading.changeset import Change


@dataclass(frozen=True)
class PendingVersions:
    """The members that some changes touch."""

    changes: list[Change]  # those same changes, in which an inferred member's row is updated in place
    last: list[Change]  # and those that remove keys, which a foreign key allows only once no fact points to them
    keys: sa.FromClause  # natural ones
    versions: sa.FromClause  # all of theirs, afterwards
    removed: sa.FromClause  # the versions whose `dw_key` is then no more
    completed: int  # inferred members whose rows have arrived


def pending_versions(members: Members, changes: Sequence[Change]) -> PendingVersions:
    """Return the members that some changes touch, with the versions that they will have."""
    workspace = members.workspace
    changes = [_evaluated(workspace, change) if _is_by_key(members, change) else change for change in changes]
    written, named, replaced = _rows_changed(members, [change for change in changes if _is_by_key(members, change)])
    keys, stored = _read_touched_members(members, written, named)

    is_written = sa.exists().where(same(written, stored, members.key))
    is_superseded = is_inferred(stored, members.dimension.is_copy) & is_written
    superseded = workspace.keep(sa.select(stored.c[KEY.name]).where(is_superseded))
    stays = [~sa.exists().where(same(rows, stored, [KEY])) for rows in (replaced, superseded)]
    versions = workspace.keep(sa.union_all(sa.select(stored).where(*stays), sa.select(written)))
    removed = workspace.keep(sa.select(stored).where(~sa.exists().where(same(versions, stored, [KEY]))))

    first, last = _in_order_of_applying(members, changes, written, replaced, superseded)
    becomes_real = sa.exists().where(same(written, stored, members.key), written.c[MARK.name].is_(None))
    completed = workspace.count(stored, stored.c[MARK.name].is_not(None), becomes_real)
    return PendingVersions(first, last, keys, versions, removed, completed)


def _is_by_key(members: Members, change: Change) -> bool:
    """Return whether a change inserts versions, or finds them by their `dw_key`."""
    return change.table == members.table.name and (change.action == "insert" or change.key == (KEY.name,))


def _evaluated(workspace: Workspace, change: Change) -> Change:
    """Return a change whose rows are worked out now, so that the keys which it issues are those that it writes."""
    rows = workspace.keep(change.rows.select)
    return replace(change, rows=replace(change.rows, select=sa.select(rows)))


def _rows_changed(members: Members, changes: Sequence[Change]) -> tuple[sa.FromClause, sa.FromClause, sa.FromClause]:
    """Return the versions that some changes write whole, the stored ones that they name, and those they replace."""

    def as_members(columns: Any) -> sa.Select[Any]:
        return sa.select(*(cast(columns.get(c.name, sa.null()), c.type).label(c.name) for c in members.columns))

    nothing = as_members({}).where(sa.false())
    written = [nothing]
    named = [nothing]
    replaced = [nothing]
    for change in changes:
        columns = change.rows.select.selected_columns
        is_whole = all(column.name in columns for column in members.key)
        if is_whole:
            written.append(as_members(columns))
        if change.action != "insert":
            named.append(as_members(columns))
        if change.action == "delete" or (change.action == "update" and is_whole):
            replaced.append(as_members(columns))
    view = members.workspace.view
    return view(sa.union_all(*written)), view(sa.union_all(*named)), view(sa.union_all(*replaced))


def _read_touched_members(
    members: Members, written: sa.FromClause, named: sa.FromClause
) -> tuple[sa.FromClause, sa.FromClause]:
    """Return the natural keys of the versions that are written or named, and all the stored versions of those keys."""
    workspace = members.workspace
    key = members.key
    found = members.versions(Rows(workspace, sa.select(named.c[KEY.name]), (KEY,)))
    stored_named = sa.select(found).where(found.c[KEY.name].in_(sa.select(named.c[KEY.name]))).subquery()
    keys = workspace.keep(sa.union(*(sa.select(*(rows.c[c.name] for c in key)) for rows in (written, stored_named))))
    near = members.versions(Rows(workspace, sa.select(keys), key))
    return keys, workspace.keep(sa.select(near).where(sa.exists().where(same(keys, near, key))))


def _in_order_of_applying(
    members: Members, changes: list[Change], written: sa.FromClause, replaced: sa.FromClause, superseded: sa.FromClause
) -> tuple[list[Change], list[Change]]:
    """Return the changes to make before facts are re-keyed, and the deletes to make afterwards.

    `superseded` has the `dw_key` of each inferred member that makes way for a written version.
    """
    workspace = members.workspace
    table = members.table.name
    # If a `dw_key` is deleted and then written again, the deletes must stay first.
    is_rewritten = sa.exists().where(same(written, replaced, [KEY]), replaced.c[FROM.name].is_(None))
    deletes_can_wait = not workspace.any(replaced, is_rewritten)
    first = []
    last = []
    for change in changes:
        if deletes_can_wait and change.action == "delete" and _is_by_key(members, change):
            last.append(change)
        else:
            first.append(change)
    if workspace.any(superseded):
        first = [part for change in first for part in _in_place(change, table, superseded)]
        unused = sa.select(superseded).where(~sa.exists().where(same(written, superseded, [KEY])))
        last.append(Change("delete", table, Rows(workspace, unused, (KEY,)), (KEY.name,)))
    return first, last


def _in_place(change: Change, table: TableName, inferred: sa.FromClause) -> list[Change]:
    """Split an insert, so that the rows which take an inferred member's key overwrite its row. All count as new."""
    if change.table != table or change.action != "insert":
        return [change]
    if MARK.name in change.rows.select.selected_columns:  # it is a copy's, whose rows never take such a key
        return [change]
    rows = change.rows.select.subquery()
    columns = change.rows.columns
    is_heir = sa.exists().where(same(inferred, rows, [KEY]))
    heirs = replace(
        change.rows,
        select=sa.select(rows, cast(None, MARK.type).label(MARK.name)).where(is_heir),
        columns=(*columns, MARK),
    )
    others = replace(change, rows=replace(change.rows, select=sa.select(rows).where(~is_heir)))
    return [Change("update", table, heirs, (KEY.name,)), others]
