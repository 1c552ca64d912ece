"""What a backup must know of PostgreSQL's partitions, rewritten tables and tables with no columns."""

from collections.abc import Collection

import sqlalchemy as sa

from dwtools.dialects.session import Session, TableName


def was_rewritten(session: Session, table: TableName) -> bool:
    """Return whether a table's file is another than the one that the snapshot's catalog names."""
    sql = """SELECT relfilenode <> pg_relation_filenode(c.oid) FROM pg_class c
        JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = :schema AND relname = :name"""
    schema = table.schema or session.default_schema()
    return bool(session.scalar(sa.text(sql).bindparams(schema=schema, name=table.name)))


def partitions(session: Session, tables: Collection[TableName]) -> set[TableName]:
    """Return the partitions, at any depth, of these tables."""
    sql = """SELECT c.relname, n.nspname, r.relname, rn.nspname FROM pg_class c
        JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_class r ON r.oid = pg_partition_root(c.oid)
        JOIN pg_namespace rn ON rn.oid = r.relnamespace WHERE c.relispartition"""
    default = session.default_schema()
    rows = session.fetch(sa.text(sql))
    return {_named(row[0], row[1], default) for row in rows if _named(row[2], row[3], default) in tables}


def bare_tables(session: Session) -> list[TableName]:
    """Return the tables that have no columns."""
    sql = """SELECT relname, nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind = 'r' AND NOT EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        ) ORDER BY 2, 1"""
    return [_named(name, schema, session.default_schema()) for name, schema in session.fetch(sa.text(sql))]


def _named(name: str, schema: str, default: str | None) -> TableName:
    return TableName(name, None if schema == default else schema)
