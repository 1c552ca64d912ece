"""What a dimension's changes do to its placeholders, to its old keys and to the tables that point to it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import sqlalchemy as sa

from dwtools.dialects import Rows, TableName, cast, same
from dwtools.dimensions.layout import FROM, KEY, MARK
from dwtools.dimensions.lookups.asking import SINCE, UNTIL, spans
from dwtools.dimensions.lookups.members import Members, is_inferred
from dwtools.dimensions.lookups.rekeying import rekey
from dwtools.ledger.lookups import Reference
from dwtools.ledger.schema import REDIRECTS
from dwtools.loading.changes import Change
from dwtools.loading.target import Target
from dwtools.loading.turn import Turn
from dwtools.tables.database import locate, table_name


@dataclass(frozen=True)
class Outlook:
    """The members that some changes touch."""

    changes: list[Change]  # those same changes, after any that make way for them
    keys: sa.FromClause  # natural ones
    versions: sa.FromClause  # all of theirs, afterwards
    removed: sa.FromClause  # the versions whose `dw_key` is then no more
    completed: int  # inferred members whose rows have arrived


def foresee(members: Members, changes: Sequence[Change]) -> Outlook:
    workspace, table, key = members.workspace, members.table, members.key

    def shaped(rows: sa.FromClause) -> sa.Select[tuple[object]]:
        return sa.select(*(cast(rows.c.get(c.name, sa.null()), c.type).label(c.name) for c in members.columns))

    nothing = shaped(sa.select(sa.null()).subquery()).where(sa.false())
    pinned, written, named, replaced = [], [nothing], [nothing], [nothing]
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
    if workspace.any(making_way):
        pinned.insert(0, Change("delete", table.name, Rows(workspace, sa.select(making_way), (KEY,)), (KEY.name,)))
    is_real = sa.exists().where(same(new, stored, key), new.c[MARK.name].is_(None))
    completed = workspace.count(stored, stored.c[MARK.name].is_not(None), is_real)
    return Outlook(pinned, keys, versions, removed, completed)


def redirects(turn: Turn, members: Members, outlook: Outlook) -> list[Change]:
    """Each key that goes leads to the version that now answers for its start, as do those that led to it."""
    workspace, removed = members.workspace, outlook.removed
    if not workspace.any(removed):
        return []
    found, start = spans(workspace, members.with_added(outlook.versions), members.key), removed.c[FROM.name]
    moves = workspace.keep(
        sa.select(removed.c[KEY.name].label("old_key"), found.c[KEY.name].label("new_key")).where(
            same(removed, found, members.key), start.is_(None) | ((start >= found.c[SINCE]) & (start < found.c[UNTIL]))
        )
    )
    ours = {"table_name": members.name, "load_id": turn.entry.load_id}
    changes = [Change("insert", REDIRECTS.name, REDIRECTS.rows(workspace, ours | dict(moves.c.items())))]
    if turn.ledger.has(REDIRECTS):
        columns = REDIRECTS.pick("table_name", "old_key", "new_key")
        raw = turn.ledger.session.stored(workspace, REDIRECTS.name, columns, None).table
        onward = sa.select(raw.c.v1.label("old_key"), moves.c.new_key).where(
            raw.c.v0 == members.name, raw.c.v2 == moves.c.old_key
        )
        rows = REDIRECTS.rows(workspace, ours | dict(workspace.keep(onward).c.items()))
        changes.insert(0, Change("update", REDIRECTS.name, rows, ("table_name", "old_key")))
    return changes


def follow(
    turn: Turn, members: Members, references: Sequence[Reference], keys: sa.FromClause | None
) -> tuple[list[Change], Counter[TableName]]:
    """The changes that re-key the rows which have some natural `keys`, or all, and how many each table has."""
    session, changes, counts = turn.ledger.session, [], Counter[TableName]()
    turn.hold("rows", *(reference.table_name for reference in references))
    for reference in references:
        table = Target.open(session, *locate(session, table_name(reference.table_name)))
        if reference.column_name in table.columns:
            own = rekey(members, reference, table, keys)
            counts[table.name] += max((change.expected or 0 for change in own), default=0)
            changes += own
    return changes, +counts
