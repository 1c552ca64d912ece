"""Re-keying: correcting the surrogate keys that a table has stored."""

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
    """Return the changes that correct the keys of a table's rows: those that have some natural `keys`, or all."""
    workspace = members.workspace
    on = members.columns_in(reference)
    if not table.rows:
        return []
    columns = _columns_to_read(members, reference, table, on)
    near = None if keys is None else _as_stored(members, keys, on)
    stored = workspace.view(sa.select(table.snapshot(workspace, list(columns.values()), near)))
    if keys is not None:
        stored = workspace.keep(sa.select(stored).where(KeyLookup(members, reference, stored, columns).is_in(keys)))
        if not workspace.any(stored):
            return []
    if reference.kind == BRIDGE:
        return _rekey_bridge(members, reference, table, stored, list(columns.values()))
    return _rekey_facts(members, reference, table, stored, columns)


def _columns_to_read(members: Members, reference: Reference, table: Target, on: list[str]) -> dict[str, Column]:
    """Return the columns that identify a row, those that its lookup reads, and its key. A bridge needs all its own."""
    names = [*reference.key, *on]
    if reference.at:
        names.append(reference.at)
    if lacking := [name for name in names if name not in table.columns]:
        raise ConfigError(
            f"{table.name} lacks its column {lacking[0]}, without which its keys to {members.name} cannot be kept "
            f"right. Load it again in full, or drop its column {reference.column_name} too."
        )
    if reference.kind == BRIDGE:
        names = list(table.columns)
    columns = {name: Column(name, table.columns[name].type) for name in names}
    return columns | {reference.column_name: Column(reference.column_name, types.INTEGER)}


def _as_stored(members: Members, keys: sa.FromClause, on: list[str]) -> Rows | None:
    """Return natural keys under the referring table's column names, or None if one column holds several parts."""
    if len(set(on)) < len(on):
        return None
    pairs = list(zip(members.key, on, strict=True))
    select = sa.select(*(keys.c[part.name].label(name) for part, name in pairs))
    return Rows(members.workspace, select, tuple(Column(name, part.type) for part, name in pairs))


def _rekey_facts(
    members: Members, reference: Reference, table: Target, stored: sa.FromClause, columns: dict[str, Column]
) -> list[Change]:
    workspace = members.workspace
    lookup = KeyLookup(members, reference, stored, columns)
    found, _ = lookup.resolve()
    joined, key = lookup.join(stored, found)
    select = sa.select(*(stored.c[name] for name in reference.key), key).select_from(joined)
    wrong = workspace.keep(select.where(key.is_distinct_from(stored.c[reference.column_name])))
    count = workspace.count(wrong)
    if not count:
        return []
    written = tuple(columns[name] for name in (*reference.key, reference.column_name))
    rows = Rows(workspace, sa.select(wrong).distinct(), written)
    return [Change("update", table.name, rows, tuple(reference.key), count)]


def for_each_version(
    members: Members, reference: Reference, rows: sa.FromClause, columns: Sequence[Column]
) -> tuple[sa.Select[Any], Misses]:
    """Select a bridge's rows, once for each version of their member. Together a row's periods cover all time."""
    lookup = KeyLookup(members, reference, rows, {column.name: column for column in columns})
    found, misses = lookup.resolve()
    present = cast(members.dimension.settled_at or datetime.min, types.TIMESTAMP)
    first = cast(datetime.min, types.TIMESTAMP)
    last = cast(datetime.max, types.TIMESTAMP)
    select = sa.select(
        *(rows.c[column.name] for column in columns),
        lookup.key_from(found),
        func.greatest(found.c[SINCE], first).label(FROM.name),
        func.least(found.c[UNTIL], last).label(TO.name),
    )
    dated = select.select_from(rows.outerjoin(found, lookup.matches(found) & ~lookup.is_null & lookup.fits)).subquery()
    return sa.select(dated, covers(dated, present).label(CURRENT.name)), misses


def _rekey_bridge(
    members: Members, reference: Reference, table: Target, stored: sa.FromClause, columns: Sequence[Column]
) -> list[Change]:
    """Return the changes that give each stored row of a bridge one copy for each version of its member."""
    workspace = members.workspace
    by_name = {column.name: column for column in columns}
    derived = (reference.column_name, FROM.name, TO.name, CURRENT.name, AUDIT.name)
    own = [column for column in columns if column.name not in derived]
    parts = [stored.c[column.name] for column in own]
    pairs = workspace.keep(sa.select(*parts, func.min(stored.c[AUDIT.name]).label(AUDIT.name)).group_by(*parts))
    select, _ = for_each_version(members, reference, pairs, [*own, AUDIT])
    new = workspace.keep(select)
    ordered = [by_name[name] for name in dict.fromkeys([*reference.key, *by_name])]
    return rewrite(workspace, table.name, stored, new, ordered, len(reference.key))
