"""Parents and children that disagree, because one of them was loaded again without the other."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import permutations

import sqlalchemy as sa

from dwtools.core.errors import Error
from dwtools.core.names import find
from dwtools.dialects import Session, TableName
from dwtools.jobs.step import PlanTable
from dwtools.ledger.book import Ledger
from dwtools.ledger.loads import LoadEntry, loads_since, read_position
from dwtools.profiling.keys import is_named_after
from dwtools.tables import Database
from dwtools.tables.database import locate

_CURRENT = "dw_is_current"


def behind_their_relatives(tables: Sequence[PlanTable]) -> set[str]:
    """Return the tables that must be loaded again for their foreign keys to hold in the warehouse.

    Of a parent and a child that different runs loaded, and that leave an orphan, that is the one loaded earlier.
    """
    groups: dict[tuple[Database, Database], list[PlanTable]] = {}
    for table in tables:
        if table.origin and table.origin.is_named:
            groups.setdefault((table.origin.database, table.target.database), []).append(table)
    found: set[str] = set()
    for (source, warehouse), group in groups.items():
        if len(group) > 1:
            with suppress(Error):  # a run tells of a database that is down
                found.update(_behind(source, warehouse, group))
    return found


def _behind(source: Database, warehouse: Database, tables: Sequence[PlanTable]) -> Iterator[str]:
    with warehouse.session() as session:
        ledger = Ledger(session)
        loads = {table.name: load for table in tables if (load := _last_load(ledger, table))}
    if len({load.run_id or load.load_id for load in loads.values()}) < 2:
        return
    keys = list(_foreign_keys(source, [table for table in tables if table.name in loads]))
    with warehouse.session() as session:
        for child, column, parent, parent_column in keys:
            ours = loads[child.name]
            theirs = loads[parent.name]
            is_one_run = ours.run_id is not None and ours.run_id == theirs.run_id
            if not is_one_run and _has_orphans(session, child, column, parent, parent_column):
                yield parent.name if theirs.load_id < ours.load_id else child.name


def _stored_name(session: Session, table: PlanTable) -> TableName:
    assert isinstance(table.target.relation, TableName)
    return locate(session, table.target.relation)[0]


def _last_load(ledger: Ledger, table: PlanTable) -> LoadEntry | None:
    """Return the entry of the last load or repair that committed."""
    position = read_position(ledger, str(_stored_name(ledger.session, table)))
    if position is None:
        return None
    entries = loads_since(ledger, position.load_id, table_name=str(_stored_name(ledger.session, table)))
    return entries[0] if entries else None


def _foreign_keys(source: Database, tables: Sequence[PlanTable]) -> Iterator[tuple[PlanTable, str, PlanTable, str]]:
    """Yield the child, its column, the parent and its column, for each key that is declared or that names suggest."""
    with source.session() as session:
        origins = [(table, table.origin.existing(session)) for table in tables if table.origin]
        named = {table.name: name for table, name in origins if isinstance(name, TableName)}
        shapes = {table: session.describe(name) for table, name in named.items()}
        declared = {table: session.references(name) for table, name in named.items()}
    for child, parent in permutations(tables, 2):
        parent_name = named[parent.name].name
        pairs = {
            (column, key) for column, table, key in declared[child.name] if table.casefold() == parent_name.casefold()
        }
        parent_key = shapes[parent.name].primary_key or tuple(map(parent.options.source_name, parent.options.key or ()))
        if not pairs and len(parent_key) == 1:
            columns = [column.name for column in shapes[child.name].columns]
            pairs = {(column, parent_key[0]) for column in columns if _may_refer(column, parent_name, parent_key[0])}
        for column, key in sorted(pairs):
            yield child, column, parent, key


def _may_refer(column: str, table: str, key: str) -> bool:
    """A column that has just the table's name is as likely to hold a count or a label."""
    return column.casefold() != table.casefold() and is_named_after(column, table, key)


def _has_orphans(session: Session, child: PlanTable, column: str, parent: PlanTable, parent_column: str) -> bool:
    references = _present_values(session, child, column)
    keys = _present_values(session, parent, parent_column)
    if references is None or keys is None or type(references.c.value.type) is not type(keys.c.value.type):
        return False
    return session.any(references, ~sa.exists().where(keys.c.value == references.c.value))


def _present_values(session: Session, table: PlanTable, source_name: str) -> sa.FromClause | None:
    """Return the values that a source's column has in the table, or in a dimension's current versions."""
    name = _stored_name(session, table)
    columns = session.describe(name).columns
    rename = table.options.rename
    stored = find(rename.get(find(source_name, rename) or "", source_name), [column.name for column in columns])
    if stored is None:
        return None
    rows = session.clause(name, columns)
    select = sa.select(rows.c[stored].label("value")).where(rows.c[stored].is_not(None))
    if _CURRENT in rows.c:
        select = select.where(rows.c[_CURRENT] == sa.true())
    return select.subquery()
