"""How a dimension will stand after some changes, for the members that they touch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from dwtools.dialects import Rows, TableName, cast, same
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


def foresee(members: Members, changes: Sequence[Change]) -> PendingVersions:
    workspace = members.workspace
    table = members.table
    key = members.key

    def shaped(rows: sa.FromClause) -> sa.Select[tuple[object]]:
        return sa.select(*(cast(rows.c.get(c.name, sa.null()), c.type).label(c.name) for c in members.columns))

    nothing = shaped(sa.select(sa.null()).subquery()).where(sa.false())
    pinned = []
    written = [nothing]
    named = [nothing]
    replaced = [nothing]
    for change in changes:
        if change.table == table.name and (change.action == "insert" or change.key == (KEY.name,)):
            rows = workspace.keep(change.rows.select)  # so that the keys which it issues are those that it writes
            change = replace(change, rows=replace(change.rows, select=sa.select(rows)))
            is_whole = all(column.name in rows.c for column in key)
            written += [shaped(rows)] if is_whole else []
            named += [shaped(rows)] if change.action != "insert" else []
            replaced += [shaped(rows)] if change.action == "delete" or (change.action == "update" and is_whole) else []
        pinned.append(change)
    new, old, gone = (workspace.view(sa.union_all(*selects)) for selects in (written, named, replaced))

    by_key = members.versions(Rows(workspace, sa.select(old.c[KEY.name]), (KEY,)))
    sides = (new, sa.select(by_key).where(by_key.c[KEY.name].in_(sa.select(old.c[KEY.name]))).subquery())
    keys = workspace.keep(sa.union(*(sa.select(*(rows.c[c.name] for c in key)) for rows in sides)))
    near = members.versions(Rows(workspace, sa.select(keys), key))
    stored = workspace.keep(sa.select(near).where(sa.exists().where(same(keys, near, key))))

    is_complete = is_inferred(stored, members.dimension.is_copy) & sa.exists().where(same(new, stored, key))
    making_way = workspace.keep(sa.select(stored.c[KEY.name]).where(is_complete))
    stays = [~sa.exists().where(same(rows, stored, [KEY])) for rows in (gone, making_way)]
    versions = workspace.keep(sa.union_all(sa.select(stored).where(*stays), sa.select(new)))
    removed = workspace.keep(sa.select(stored).where(~sa.exists().where(same(versions, stored, [KEY]))))
    is_rewritten = workspace.any(gone, sa.exists().where(same(new, gone, [KEY]), gone.c[FROM.name].is_(None)))
    last = [
        c
        for c in pinned
        if c.table == table.name and c.action == "delete" and c.key == (KEY.name,) and not is_rewritten
    ]
    pinned = [change for change in pinned if not any(change is other for other in last)]
    if workspace.any(making_way):
        pinned = [part for change in pinned for part in _in_place(change, table.name, making_way)]
        unused = sa.select(making_way).where(~sa.exists().where(same(new, making_way, [KEY])))
        last.append(Change("delete", table.name, Rows(workspace, unused, (KEY,)), (KEY.name,)))
    is_real = sa.exists().where(same(new, stored, key), new.c[MARK.name].is_(None))
    completed = workspace.count(stored, stored.c[MARK.name].is_not(None), is_real)
    return PendingVersions(pinned, last, keys, versions, removed, completed)


def _in_place(change: Change, table: TableName, inferred: sa.FromClause) -> list[Change]:
    """An insert, of which the rows that take an inferred member's key overwrite its row. All still count as new."""
    if (
        change.table != table or change.action != "insert" or MARK.name in change.rows.select.selected_columns
    ):  # a copy has no heirs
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
