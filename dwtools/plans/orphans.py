"""Parents and children that disagree, because they were read at different times."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import permutations
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import Error
from dwtools.core.names import find, is_ours
from dwtools.dialects import Session, TableName
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry, loads_since
from dwtools.ledger.positions import read_position
from dwtools.plans.plan_table import PlanTable
from dwtools.profiling.keys import is_named_after
from dwtools.tables import Database
from dwtools.tables.database import locate

_CURRENT = "dw_is_current"
_ASKED_AT_ONCE = 200  # keys

Key = tuple[Any, ...]


@dataclass(frozen=True)
class _Side:
    """A parent or a child, and its columns of the foreign key as the source names them."""

    table: PlanTable
    origin: TableName
    columns: tuple[str, ...]


@dataclass(frozen=True)
class MissedWrite:
    """An orphan that the source does not have, and the table that has yet to follow the source for it to go."""

    table: str
    relative: str
    key: Key


def behind_their_relatives(tables: Sequence[PlanTable]) -> set[str]:
    """Return the tables that must be loaded again for their foreign keys to hold in the warehouse.

    Of a parent and a child that different runs loaded, and that leave an orphan which their source does not have,
    that is the one loaded earlier.
    """
    found: set[str] = set()
    for (source, warehouse), group in _groups(tables).items():
        with suppress(Error):  # a run tells of a database that is down
            found.update(_behind(source, warehouse, group))
    return found


def missed_writes(tables: Sequence[PlanTable]) -> set[MissedWrite]:
    """Return the new parents and the deleted children that these tables lack, as far as their orphans show them."""
    found: set[MissedWrite] = set()
    for (source, warehouse), group in _groups(tables).items():
        with suppress(Error):
            for child, parent in list(_foreign_keys(source, group)):
                with suppress(Error):  # as where only one side is hashed
                    found.update(_missed(source, warehouse, child, parent))
    return found


def _groups(tables: Sequence[PlanTable]) -> dict[tuple[Database, Database], list[PlanTable]]:
    """Return the copies of tables that share their source and their warehouse."""
    groups: dict[tuple[Database, Database], list[PlanTable]] = {}
    for table in tables:
        if table.origin and table.origin.is_named:
            groups.setdefault((table.origin.database, table.target.database), []).append(table)
    return {databases: group for databases, group in groups.items() if len(group) > 1}


def _behind(source: Database, warehouse: Database, tables: Sequence[PlanTable]) -> Iterator[str]:
    with warehouse.session() as session:
        ledger = Ledger.open(session)
        loads = {table.name: load for table in tables if (load := _last_load(ledger, table))}
    if len({load.run_id or load.load_id for load in loads.values()}) < 2:
        return
    for child, parent in list(_foreign_keys(source, [table for table in tables if table.name in loads])):
        ours = loads[child.table.name]
        theirs = loads[parent.table.name]
        is_one_run = ours.run_id is not None and ours.run_id == theirs.run_id
        if not is_one_run and _missed(source, warehouse, child, parent):
            yield parent.table.name if theirs.load_id < ours.load_id else child.table.name


def _stored_name(session: Session, table: PlanTable) -> TableName:
    assert isinstance(table.target.relation, TableName)
    return locate(session, table.target.relation)[0]


def _last_load(ledger: Ledger, table: PlanTable) -> LoadEntry | None:
    """Return the entry of the last load or repair that committed."""
    name = str(_stored_name(ledger.session, table))
    position = read_position(ledger, name)
    if position is None:
        return None
    entries = loads_since(ledger, position.load_id, table_name=name)
    return entries[0] if entries else None


def _foreign_keys(source: Database, tables: Sequence[PlanTable]) -> Iterator[tuple[_Side, _Side]]:
    """Yield the child and the parent of each key that is declared, or that names suggest."""
    with source.session() as session:
        origins = [(table, table.origin.existing(session)) for table in tables if table.origin]
        named = {table.name: name for table, name in origins if isinstance(name, TableName)}
        shapes = {table: session.describe(name) for table, name in named.items()}
        declared = {table: session.references(name) for table, name in named.items()}
    for child, parent in permutations(tables, 2):
        parent_name = named[parent.name].name
        parent_key = shapes[parent.name].primary_key or tuple(map(parent.options.source_name, parent.options.key or ()))
        pairs = [
            (key.columns, key.parent_columns or parent_key)
            for key in declared[child.name]
            if key.parent.casefold() == parent_name.casefold()
        ]
        if not pairs and len(parent_key) == 1:
            names = [column.name for column in shapes[child.name].columns if not is_ours(column.name)]
            pairs = [((name,), parent_key) for name in names if _may_refer(name, parent_name, parent_key[0])]
        for ours, theirs in pairs:
            yield _Side(child, named[child.name], ours), _Side(parent, named[parent.name], theirs)


def _may_refer(column: str, table: str, key: str) -> bool:
    """Return whether a column is named like a foreign key. One with just the table's name may be a count or a label."""
    return column.casefold() != table.casefold() and is_named_after(column, table, key)


def _missed(source: Database, warehouse: Database, child: _Side, parent: _Side) -> list[MissedWrite]:
    """Return the warehouse's orphans that loading both tables again would fix."""
    with warehouse.session() as session:
        orphans = _orphans(session, _stored_keys(session, child), _stored_keys(session, parent))
    if not orphans:
        return []
    with source.session() as session:
        parents = _keys(session, parent.origin, parent.columns)
        children = _keys(session, child.origin, child.columns)
        source_orphans = set(map(_comparable, _orphans(session, children, parents)))
        own = [key for key in orphans if _comparable(key) not in source_orphans]
        with_parent = set() if parents is None else set(map(_comparable, _among(session, parents, own)))
    missed = [MissedWrite(parent.table.name, child.table.name, key) for key in with_parent]
    if child.table.options.missing != "keep":  # or else it outlives its parent on purpose
        deleted = set(map(_comparable, own)) - with_parent
        missed += [MissedWrite(child.table.name, parent.table.name, key) for key in deleted]
    return missed


def _orphans(session: Session, children: sa.FromClause | None, parents: sa.FromClause | None) -> list[Key]:
    """Return the children's keys that no parent has. Keys of different types cannot be compared."""
    if children is None or parents is None:
        return []
    if [type(column.type) for column in children.c] != [type(column.type) for column in parents.c]:
        return []
    has_parent = sa.exists().where(*(ours == theirs for ours, theirs in zip(children.c, parents.c, strict=True)))
    return session.fetch(sa.select(children).where(~has_parent).distinct())


def _among(session: Session, rows: sa.FromClause, keys: list[Key]) -> Iterator[Key]:
    """Yield those of the keys that the rows have."""
    for start in range(0, len(keys), _ASKED_AT_ONCE):
        asked = keys[start : start + _ASKED_AT_ONCE]
        matches = (sa.and_(*(column == value for column, value in zip(rows.c, key, strict=True))) for key in asked)
        yield from session.fetch(sa.select(rows).where(sa.or_(*matches)))


def _comparable(key: Key) -> Key:
    """Return a key in a form that every engine agrees on. Two may give one value as, say, a UUID and its text."""
    return tuple(value if isinstance(value, int | float | Decimal) else str(value) for value in key)


def _stored_keys(session: Session, side: _Side) -> sa.FromClause | None:
    rename = side.table.options.rename
    names = [rename.get(find(name, rename) or "", name) for name in side.columns]
    return _keys(session, _stored_name(session, side.table), names)


def _keys(session: Session, table: TableName, names: Sequence[str]) -> sa.FromClause | None:
    """Return the values without a NULL that these columns have in a table, or in a dimension's current versions."""
    columns = session.describe(table).columns
    found = [spelled for name in names if (spelled := find(name, [column.name for column in columns]))]
    if len(found) < len(names):
        return None
    rows = session.clause(table, columns)
    select = sa.select(*(rows.c[name].label(f"part{i}") for i, name in enumerate(found)))
    select = select.where(*(rows.c[name].is_not(None) for name in found))
    if _CURRENT in rows.c:
        select = select.where(rows.c[_CURRENT] == sa.true())
    return select.subquery()
