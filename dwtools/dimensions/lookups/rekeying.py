"""Putting right the keys that a table has stored."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.types import Column
from dwtools.dialects import Rows, cast
from dwtools.dimensions.layout import CURRENT, FROM, TO, covers
from dwtools.dimensions.lookups.key_lookup import SINCE, UNTIL, KeyLookup, Misses
from dwtools.dimensions.lookups.members import BRIDGE, Members
from dwtools.ledger.lookups import Reference
from dwtools.loading.changeset import Change, rewrite
from dwtools.loading.merge import AUDIT
from dwtools.loading.target import Target


def rekey(members: Members, reference: Reference, table: Target, keys: sa.FromClause | None) -> list[Change]:
    """The changes to the rows that have some natural `keys`, or to all."""
    workspace = members.workspace
    on = members.columns_in(reference)
    names = [*reference.key, *on, *filter(None, [reference.at])]
    if not table.rows:
        return []
    if lacking := [name for name in names if name not in table.columns]:
        raise ConfigError(
            f"{table.name} lacks its column {lacking[0]}, without which its keys to {members.name} cannot be kept "
            f"right. Load it again in full, or drop its column {reference.column_name} too."
        )
    surrogate = Column(reference.column_name, types.INTEGER)
    read = table.columns if reference.kind == BRIDGE else names
    columns = {name: Column(name, table.columns[name].type) for name in read} | {surrogate.name: surrogate}
    near = None
    if keys is not None and len(set(on)) == len(on):
        pairs = list(zip(members.key, on, strict=True))
        select = sa.select(*(keys.c[part.name].label(name) for part, name in pairs))
        near = Rows(workspace, select, tuple(Column(name, part.type) for part, name in pairs))
    stored = workspace.view(sa.select(table.snapshot(workspace, list(columns.values()), near)))
    if keys is not None:
        stored = workspace.keep(sa.select(stored).where(KeyLookup(members, reference, stored, columns).is_in(keys)))
        if not workspace.any(stored):
            return []
    if reference.kind == BRIDGE:
        return _respread(members, reference, table, stored, list(columns.values()))

    asking = KeyLookup(members, reference, stored, columns)
    asking.settle()
    joined, key = asking.join(stored)
    given = (*(columns[name] for name in reference.key), surrogate)
    select = sa.select(*(stored.c[name] for name in reference.key), key).select_from(joined)
    wrong = workspace.keep(select.where(key.is_distinct_from(stored.c[surrogate.name])))
    count = workspace.count(wrong)
    rows = Rows(workspace, sa.select(wrong).distinct(), given)
    return [Change("update", table.name, rows, tuple(reference.key), count)] if count else []


def spread(
    members: Members, reference: Reference, rows: sa.FromClause, columns: Sequence[Column]
) -> tuple[sa.Select[Any], Misses]:
    """A bridge's rows, once for each version of their member. The periods of each cover all time."""
    asking = KeyLookup(members, reference, rows, {column.name: column for column in columns})
    misses = asking.settle()
    found = asking.spans
    present = cast(members.dimension.settled_at or datetime.min, types.TIMESTAMP)
    first, last = (cast(edge, types.TIMESTAMP) for edge in (datetime.min, datetime.max))
    select = sa.select(
        *(rows.c[column.name] for column in columns),
        asking.key_from(found),
        func.greatest(found.c[SINCE], first).label(FROM.name),
        func.least(found.c[UNTIL], last).label(TO.name),
    )
    dated = select.select_from(rows.outerjoin(found, asking.matches(found) & ~asking.is_null & asking.fits)).subquery()
    return sa.select(dated, covers(dated, present).label(CURRENT.name)), misses


def _respread(
    members: Members, reference: Reference, table: Target, stored: sa.FromClause, columns: Sequence[Column]
) -> list[Change]:
    workspace = members.workspace
    by_name = {column.name: column for column in columns}
    derived = (reference.column_name, FROM.name, TO.name, CURRENT.name, AUDIT.name)
    own = [column for column in columns if column.name not in derived]
    parts = [stored.c[column.name] for column in own]
    pairs = workspace.keep(sa.select(*parts, func.min(stored.c[AUDIT.name]).label(AUDIT.name)).group_by(*parts))
    new = workspace.keep(spread(members, reference, pairs, [*own, AUDIT])[0])
    ordered = [by_name[name] for name in dict.fromkeys([*reference.key, *by_name])]
    return rewrite(workspace, table.name, stored, new, ordered, len(reference.key))
