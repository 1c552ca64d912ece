"""A key's observations from what is stored, and back.

Most are implied, and so take no room. A version's start implies the observation that opened it, and its end a delete.
A recorded snapshot implies that each key was as last observed: the same row again, or else absent. Only the rest are
stored, each with just the values in which it differs from the version valid at the time.
"""

from collections.abc import Sequence

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE
from dwtools.core import types
from dwtools.core.types import Column, Kind
from dwtools.dialects import AsOf, Expression, Workspace, as_text, cast, json_of
from dwtools.dimensions.history import RUN, STARTS, History, known
from dwtools.dimensions.layout import FROM, KEY, TO
from dwtools.dimensions.observations import AT, CORRECTION, DELETE, ID, KIND, MASK, ORDER, SILENT, UPDATE, is_live
from dwtools.dimensions.tables import CARRIED, DIFFERS, SEEN_AT, SEEN_KIND, DimensionTables, overlaid, with_map
from dwtools.ledger.dimensions import SnapshotEntry

_COMPLETE = "dw__complete"
_TURNS = "dw__turns"


def _table_of(workspace: Workspace, snapshots: Sequence[SnapshotEntry]) -> sa.FromClause:
    """TURNS marks one that has other columns, or says otherwise of absent keys, than the one before."""
    schema = pa.schema({AT: pa.timestamp("us"), MASK: pa.string(), _COMPLETE: pa.bool_(), _TURNS: pa.bool_()})
    kinds = [(snapshot.carried, snapshot.is_complete) for snapshot in snapshots]
    rows = [(s.taken_at, *kinds[i], i > 0 and kinds[i] != kinds[i - 1]) for i, s in enumerate(snapshots)]
    table = pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)
    return workspace.receive(schema, table.to_batches())


def recall(
    store: DimensionTables,
    versions: sa.FromClause,
    seen: sa.FromClause,
    news: sa.FromClause,
    snapshots: Sequence[SnapshotEntry],
) -> sa.FromClause:
    """The earlier observations of some keys. Of a run of snapshots that all imply the same, the first stands for all.

    `snapshots` are as this load will leave them. One that it adds implies nothing of the keys in the `news`.
    """
    workspace = store.workspace
    values = store.layout.values
    seen = with_map(workspace, seen)
    at = seen.c[SEEN_AT.name]
    kind = seen.c[SEEN_KIND.name]

    def select(
        id: Expression, at: Expression, kind: Expression, mask: Expression, order: Expression
    ) -> sa.Select[tuple[object]]:
        named = {ID: id, AT: at, KIND: kind, MASK: mask, ORDER: cast(order, SEQUENCE.type)}
        return sa.select(*(value.label(name) for name, value in named.items()))

    def is_implied(time: Expression) -> Expression:
        return ~sa.exists().where(seen.c[ID] == versions.c[ID], at == time)

    explicit = (
        select(seen.c[ID], at, kind, seen.c[CARRIED.name], seen.c[SEQUENCE.name])
        .add_columns(*(overlaid(c, versions, seen.c[DIFFERS.name]).label(c.name) for c in values))
        .select_from(AsOf(seen, versions, (seen.c[ID] == versions.c[ID]) & (at >= versions.c[FROM.name])))
        .where(~is_live(kind) | (at < versions.c[TO.name]))  # its version may have been deleted by hand
    )
    id, start, end = (versions.c[name] for name in (ID, FROM.name, TO.name))
    own = [versions.c[column.name] for column in values]
    mask = store.usual_mask(versions.c[KEY.name])
    order = versions.c.get(SEQUENCE.name, sa.null())
    starts = select(id, start, sa.literal(UPDATE), mask, order).add_columns(*own).where(is_implied(start))
    others = versions.alias()
    later = AsOf(versions, others, (others.c[ID] == id) & (end >= others.c[FROM.name]))
    ends = (
        select(id, end, sa.literal(DELETE), sa.literal(""), sa.null())
        .add_columns(*own)
        .select_from(later)
        .where(end < store.open_end, is_implied(end), others.c[TO.name] <= end)
    )
    entries = workspace.keep(sa.union_all(explicit, starts, ends))
    stored = sa.select(entries)
    if not snapshots:
        return entries

    recorded = {snapshot.taken_at: snapshot for snapshot in store.dimension.snapshots}
    fresh = [snapshot.taken_at for snapshot in snapshots if snapshot.taken_at not in recorded]
    taken = _table_of(workspace, [recorded.get(snapshot.taken_at, snapshot) for snapshot in snapshots])
    times = workspace.view(sa.union(*(sa.select(rows.c[ID], rows.c[AT]) for rows in (entries, news))))
    wanted = sa.union(
        sa.select(times.c[ID], taken.c[AT]).select_from(AsOf(times, taken, times.c[AT] < taken.c[AT])),
        sa.select(times.c[ID], taken.c[AT]).where(times.c[AT] == taken.c[AT]),
        sa.select(times.c[ID], taken.c[AT]).where(taken.c[_TURNS], times.c[AT] < taken.c[AT]),
    ).subquery()
    said = [
        sa.select(entries.c[ID], entries.c[AT]),
        sa.select(news.c[ID], news.c[AT]).where(news.c[AT].in_(fresh or [None])),
    ]
    needed = workspace.keep(sa.except_(sa.select(wanted).where(wanted.c[AT].is_not(None)), *said))
    twin = entries.alias()
    is_corrected = sa.exists().where(
        twin.c[ID] == entries.c[ID], twin.c[AT] == entries.c[AT], twin.c[KIND] == CORRECTION
    )
    last = workspace.view(stored.where((entries.c[KIND] == CORRECTION) | ~is_corrected))
    was_live = func.coalesce(is_live(last.c[KIND]), False)
    implied = select(
        needed.c[ID],
        needed.c[AT],
        sa.case((was_live, last.c[KIND]), (taken.c[_COMPLETE], DELETE), else_=SILENT),
        sa.case((was_live, taken.c[MASK]), else_=""),
        sa.null(),
    ).add_columns(*(last.c[column.name] for column in values))
    on = (last.c[ID] == needed.c[ID]) & (needed.c[AT] > last.c[AT])
    joined = AsOf(needed.join(taken, needed.c[AT] == taken.c[AT]), last, on)
    return workspace.view(sa.union_all(stored, implied.select_from(joined)))


def memorise(
    store: DimensionTables,
    history: History,
    versions: sa.FromClause,
    snapshots: Sequence[SnapshotEntry],
    masks: list[tuple[int, str]],
) -> sa.FromClause:
    """The observations that neither the new `versions` nor the `snapshots` imply, by ID and in their stored form."""
    workspace = store.workspace
    layout = store.layout
    states = history.states
    silent = history.silent
    # What type 0 and type 1 overwrite is forgotten, but a postdated value must wait somewhere.
    differing = {
        c.name: (
            known(states, layout, c)
            & states.c[c.name].is_distinct_from(versions.c[c.name])
            & (~history.is_due if c in layout.of("type1") else sa.true()),
            _spelled(states.c[c.name], c),
        )
        for c in layout.values
        if c not in layout.of("type0")
    }
    live = is_live(states.c[KIND])
    said = sa.select(
        *(states.c[name] for name in (ID, AT, KIND, MASK, STARTS)),
        cast(states.c[ORDER] if layout.keeps_sequence else sa.null(), SEQUENCE.type).label(ORDER),
        sa.case((live, json_of(differing))).label(DIFFERS.name),
        sa.case(
            (live, states.c[STARTS] & (states.c[MASK] == store.usual_mask(versions.c[KEY.name], masks))),
            else_=history.ends,
        ).label("dw__edge"),
    ).select_from(states.outerjoin(versions, (states.c[ID] == versions.c[ID]) & (states.c[RUN] == versions.c[RUN])))
    unsaid = sa.select(silent.c[ID], silent.c[AT], *map(sa.literal, (SILENT, "", False, None, None, False)))
    rows = workspace.view(sa.union_all(said, unsaid))

    def previous(value: Expression) -> Expression:
        return func.lag(value).over(partition_by=rows.c[ID], order_by=[rows.c[AT], rows.c[KIND] == CORRECTION])

    taken = _table_of(workspace, snapshots)
    kind = rows.c[KIND]
    differs = rows.c[DIFFERS.name]
    is_repeat = (
        (kind == previous(kind)) & differs.is_not_distinct_from(previous(differs)) & (rows.c[MASK] == taken.c[MASK])
    )
    by_snapshot = sa.case(
        (taken.c[AT].is_(None), kind == SILENT),
        (is_live(previous(kind)), is_repeat & ~rows.c[STARTS]),
        else_=kind == sa.case((taken.c[_COMPLETE], DELETE), else_=SILENT),
    )
    by_version = rows.c.dw__edge & sa.case(
        (kind == UPDATE, differs.is_(None)), else_=(kind == DELETE) & rows.c[ORDER].is_(None)
    )
    is_alone = func.count().over(partition_by=[rows.c[ID], rows.c[AT]]) == 1
    is_implied = is_alone & (by_version | (by_snapshot & rows.c[ORDER].is_(None)))
    names = {
        ID: ID,
        AT: SEEN_AT.name,
        KIND: SEEN_KIND.name,
        MASK: CARRIED.name,
        DIFFERS.name: DIFFERS.name,
        ORDER: SEQUENCE.name,
    }
    judged = (
        sa.select(*(rows.c[old].label(new) for old, new in names.items()), is_implied.label("dw__implied"))
        .select_from(rows.outerjoin(taken, rows.c[AT] == taken.c[AT]))
        .subquery()
    )
    return workspace.keep(
        sa.select(*(judged.c[name] for name in names.values())).where(~func.coalesce(judged.c.dw__implied, False))
    )


def _spelled(value: Expression, column: Column) -> Expression:
    """A short float is spelled as a long one, which its column may yet become."""
    return (
        as_text(cast(value, types.FLOAT), types.FLOAT)
        if column.type.kind is Kind.FLOAT
        else as_text(value, column.type)
    )
