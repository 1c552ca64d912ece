"""Turning the sources' own foreign keys into the target's."""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError
from dwtools.core.types import INTEGER, TEXT, Column
from dwtools.dialects import Expression, Session, Workspace, cast, same
from dwtools.loading.batch import SUPERSEDED, holding
from dwtools.loading.target import Target
from dwtools.mapping.crosswalk import TARGET_KEY
from dwtools.mapping.mapped import MappedTable
from dwtools.mapping.model import IDENTITY, OWN_KEY, RECORD_KEY, SOURCE, TABLE, Field, TargetTable
from dwtools.mapping.values import is_whole_key
from dwtools.tables.database import locate, table_name
from dwtools.tables.staged import REASON

_CLUSTER = Column("dw_cluster", INTEGER)


def parent_keys(workspace: Workspace, session: Session, source: MappedTable, parent: str) -> sa.FromClause:
    """Return the rows that a parent table has now, each with its own key and the one that a reference to it gets."""

    def stored(name: str, *columns: Column) -> sa.FromClause:
        table = Target.open(session, *locate(session, table_name(name)))
        if not all(column.name in table.columns for column in columns):
            raise ConfigError(
                f"{source.target_table.name} refers to {parent}, which {source.label} has not loaded yet. Load it."
            )
        return workspace.keep(sa.select(table.snapshot(workspace, columns, None)))

    key = source.key_of(parent)
    rows = stored(source.table_of(parent), *IDENTITY, key)
    joined = rows
    found = rows.c[key.name]
    if parent in source.deduplicated:
        clusters = stored(f"{parent}_clusters", key, _CLUSTER)
        joined = rows.join(clusters, same(rows, clusters, [key]))
        found = clusters.c[_CLUSTER.name]
    parts = [rows.c[column.name] for column in IDENTITY]
    keys = func.min(found).label(TARGET_KEY.name), func.min(rows.c[key.name]).label(RECORD_KEY.name)
    return workspace.keep(sa.select(*parts, *keys).select_from(joined).group_by(*parts))


def record_column(field: Field) -> Column:
    """Return the column that is stored beside a reference to a deduplicated table.

    It holds the source's own row, which can be followed to a later cluster.
    """
    return Column(f"{RECORD_KEY.name}_{field.name}", INTEGER)


def look_up(source: MappedTable, rows: sa.FromClause, keys: Mapping[str, sa.FromClause]) -> sa.Select[Any]:
    """Return the rows with target keys in their references. A row that points to nothing is held."""
    target_table = source.target_table
    joined = rows
    found = dict[str, Expression]()
    faults = []
    for field in target_table.references:
        parent = keys[str(field.parent)].alias()
        given = rows.c[field.name]
        on = (parent.c[SOURCE.name] == rows.c[SOURCE.name]) & (parent.c[OWN_KEY.name] == given)
        joined = joined.outerjoin(parent, on & (parent.c[TABLE.name] == _table_for(target_table, field, rows)))
        found[field.name] = parent.c[TARGET_KEY.name]
        if field.parent in source.deduplicated:
            found[record_column(field).name] = parent.c[RECORD_KEY.name]
        faults.append((is_whole_key(given) & found[field.name].is_(None), _orphan(field)))
    if faults:
        found[REASON] = func.coalesce(rows.c[REASON], sa.case(*faults))
    others = (column for column in rows.c if column.name not in found)
    return sa.select(*others, *(value.label(name) for name, value in found.items())).select_from(joined)


def _orphan(field: Field) -> str:
    return f"Column {field.name!r} refers to no row that {field.parent} has from this source. Load that, or correct it."


def _table_for(target_table: TargetTable, field: Field, rows: sa.FromClause) -> Expression:
    """Return the source table that a row's reference points into."""
    cases = [
        ((rows.c[SOURCE.name] == source_table.identity[0]) & (rows.c[TABLE.name] == source_table.identity[1]), table)
        for source_table in target_table.source_tables
        if (table := source_table.parents.get(field.name))
    ]
    return sa.case(*cases) if cases else cast(None, TEXT)


def hold_descendants(
    target_table: TargetTable, rows: sa.FromClause, key: Column, staying: sa.FromClause
) -> sa.SelectBase:
    """In a table that refers to itself, hold what is beneath a held row that is not among those `staying`."""
    own = target_table.references_to([target_table.name])
    number = rows.c[key.name]
    is_new = ~sa.exists().where(same(staying, rows, IDENTITY)) & ~rows.c[SUPERSEDED]
    edges = sa.union_all(
        *(sa.select(number.label("child"), rows.c[field.name].label("parent")).where(is_new) for field in own)
    ).subquery()
    is_good = sa.select(number).where(rows.c[REASON].is_(None), number.is_not(None))
    lost = sa.select(number.label("lost")).where(is_new, number.not_in(is_good)).cte("dw_lost", recursive=True)
    lost = lost.union(sa.select(edges.c.child).join_from(edges, lost, edges.c.parent == lost.c.lost))
    return holding(rows, sa.case(*((rows.c[f.name].in_(sa.select(lost.c.lost)), _orphan(f)) for f in own)))


def moved_references(
    source: MappedTable, left: sa.FromClause, keys: Mapping[str, sa.FromClause]
) -> dict[str, sa.Select[Any]]:
    """Return, by reference, those of the stored rows that are `left` whose parent has moved to another cluster."""
    found = {}
    for field in source.target_table.references_to(source.deduplicated):
        parent = keys[str(field.parent)]
        now = parent.c[TARGET_KEY.name]
        was = left.c[record_column(field).name]
        select = sa.select(*(left.c[column.name] for column in IDENTITY), now.label(field.name))
        found[field.name] = select.where(parent.c[RECORD_KEY.name] == was, now.is_distinct_from(left.c[field.name]))
    return found
