"""Most news only adds to the end of a key's history: it opens a version, closes one, or both. That needs no memory."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE
from dwtools.capture.window import EARLY
from dwtools.dialects import Expression, Rows, cast, same
from dwtools.dimensions.layout import CURRENT, DURABLE, FROM, KEY, PASSIVE, TO, current_of
from dwtools.dimensions.observations import AT, DELETE, KIND, MASK, ORDER, UPDATE
from dwtools.dimensions.tables import DimensionTables
from dwtools.dimensions.version_changes import write
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.changeset import ACTION, Change
from dwtools.tables.staged import NUMBER, REASON

_CLOSES = "dw__closes"  # the `dw_key` of the version that ends


@dataclass(frozen=True)
class Appended:
    changes: list[Change]
    touched: sa.FromClause
    rest: sa.FromClause  # the news that needs working out
    opened: int
    gained: int
    lost: int


def can_append(store: DimensionTables, carried: set[str]) -> bool:
    """Not if an observation may wait for its date or give way to another, or if only the memory has a value."""
    before = store.dimension
    layout = store.layout
    is_settled = before.latest is None or (before.settled_at is not None and before.latest <= before.settled_at)
    may_reorder = layout.keeps_sequence and bool(before.latest)
    return is_settled and not may_reorder and not layout.of("type4") and {c.name for c in layout.of(PASSIVE)} <= carried


def append(
    store: DimensionTables, news: sa.FromClause, after: Dimension, load_id: int, others: list[sa.FromClause]
) -> Appended:
    """`others` have keys whose histories will be worked out anyway."""
    workspace = store.workspace
    layout = store.layout
    key = store.layout.key
    before = store.dimension
    others = [*others, *([] if (twice := workspace.repeated(news, key)) is None else [twice])]
    is_last = [news.c[AT] <= after.settled_at, *(~sa.exists().where(same(rows, news, key)) for rows in others)]
    is_last += [news.c[AT] > before.latest] if before.latest else []
    is_update = (news.c[KIND] == UPDATE) & (news.c[MASK] == after.masks[-1][1])

    given: dict[str, Any] = dict(news.c.items()) | {current_of(c).name: news.c[c.name] for c in layout.of("type6")}
    given |= {FROM.name: news.c[AT], TO.name: layout.open_end, CURRENT.name: True, SEQUENCE.name: news.c[ORDER]}
    given |= {ACTION: sa.case((is_update, "insert")), _CLOSES: sa.null()}
    joined = news
    if store.target.rows:
        joined, following = _following(store, news, after, is_update, given)
        given |= following
    select = sa.select(
        *(cast(given.get(c.name), c.type).label(f"dw__new{i}") for i, c in enumerate(layout.columns)),
        news,
        given[_CLOSES].label(_CLOSES),
        sa.case((sa.and_(*is_last), given[ACTION])).label(ACTION),
    ).select_from(joined)
    rows = workspace.keep(select) if store.target.rows else workspace.view(select)  # a first load copies nothing

    does = rows.c[ACTION]
    issued = after.last_key + func.row_number().over()
    new: dict[str, Expression] = {c.name: rows.c[f"dw__new{i}"] for i, c in enumerate(layout.columns)}
    new |= {KEY.name: issued, DURABLE.name: func.coalesce(new.get(DURABLE.name), issued)}
    opening = sa.select(*(value.label(name) for name, value in new.items())).where(does.in_(["insert", "update"]))
    ended = (rows.c[_CLOSES].label(KEY.name), rows.c[AT].label(TO.name), sa.false().label(CURRENT.name))
    closing = sa.select(*ended).where(does.in_(["update", "delete"]))
    counts = dict(workspace.fetch(sa.select(does, func.count()).group_by(does)))
    inserted, updated, deleted = (counts.get(name, 0) for name in ("insert", "update", "delete"))
    return Appended(
        [
            *write(store, load_id, "update", closing.subquery(), [KEY, TO, CURRENT]),
            *write(store, load_id, "insert", opening.subquery(), layout.columns),
        ],
        workspace.view(sa.select(rows.c[NUMBER], rows.c[EARLY], does).where(does.is_not(None))),
        workspace.keep(sa.select(*(rows.c[column.name] for column in news.c)).where(does.is_(None))),
        inserted + updated,
        inserted,
        deleted,
    )


def _following(
    store: DimensionTables, news: sa.FromClause, after: Dimension, is_update: Expression, first: dict[str, Any]
) -> tuple[sa.FromClause, dict[str, Any]]:
    """The news beside each key's open version, and what then differs from a key's `first` version."""
    workspace = store.workspace
    layout = store.layout
    key = store.layout.key
    found = store.versions(Rows(workspace, sa.select(*(news.c[column.name] for column in key)), key))
    stored = workspace.keep(sa.select(found).where(sa.exists().where(same(found, news, key))))
    old = workspace.view(sa.select(stored).where(stored.c[TO.name] == layout.open_end, stored.c[REASON].is_(None)))
    if (twice := workspace.repeated(old, key)) is not None:
        old = workspace.view(sa.select(old).where(~sa.exists().where(same(twice, old, key))))

    carried = layout.carried(after.masks[-1][1])
    always = layout.carried(after.always or "")
    # A column that some observation lacked may be NULL only because it is unknown.
    versioning = [column for column in layout.of("type2") if column.name in always]
    lasting = [*layout.of("type1", "type3", "type6"), *(c for c in layout.of("type0") if c.name not in always)]
    only_type2 = ~same(news, old, versioning) & same(news, old, [c for c in lasting if c.name in carried])
    is_open = old.c[KEY.name].is_not(None)
    action = sa.case(
        (is_update & ~sa.exists().where(same(stored, news, key)), "insert"),
        (is_open & is_update & only_type2, "update"),
        (is_open & (news.c[KIND] == DELETE), "delete"),
    )
    own = [column for column in layout.of("type2", PASSIVE) if column.name in carried]
    inherited = [column.name for column in (*layout.attributes, *[DURABLE] * layout.type7) if column not in own]
    values = {name: sa.case((is_open, old.c[name]), else_=first.get(name)) for name in inherited}
    return news.outerjoin(old, same(news, old, key)), values | {ACTION: action, _CLOSES: old.c[KEY.name]}
