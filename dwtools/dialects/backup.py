"""What a backup and a restore must know of each engine."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from dwtools.core.types import BINARY, TEXT, Column
from dwtools.dialects.generic import LOB, GenericSession
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Verbatim, quote

_KEY_CHARACTERS = 700  # of MySQL's 3,072 bytes for a key, at four each


def _engine(session: Session) -> str:
    return session.address.url.get_backend_name()


def has_schemas(session: Session) -> bool:
    return _engine(session) != "sqlite"


def own_schemas(session: Session) -> list[str]:
    """Those beside the default one that are part of this database. MySQL's and Oracle's are other people's."""
    if _engine(session) in ("mysql", "oracle"):
        return []
    system = {"information_schema", *(["sys"] if _engine(session) == "mssql" else [])}
    return [name for name in session.schemas() if name.lower() not in system and name != session.default_schema()]


def was_rewritten(session: Session, table: TableName) -> bool:
    """Whether a table was altered or truncated since the snapshot began, to which it would then seem empty."""
    if _engine(session) != "postgresql":
        return False
    sql = """SELECT relfilenode <> pg_relation_filenode(c.oid) FROM pg_class c
        JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = :schema AND relname = :name"""
    schema = table.schema or session.default_schema()
    return bool(session.scalar(sa.text(sql).bindparams(schema=schema, name=table.name)))


def partitions(session: Session, tables: Collection[TableName]) -> set[TableName]:
    """Those whose rows are read through one of `tables`."""
    if _engine(session) != "postgresql":
        return set()
    sql = """SELECT c.relname, n.nspname, r.relname, rn.nspname FROM pg_class c
        JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_class r ON r.oid = pg_partition_root(c.oid)
        JOIN pg_namespace rn ON rn.oid = r.relnamespace WHERE c.relispartition"""
    default = session.default_schema()
    rows = session.fetch(sa.text(sql))
    return {_named(row[0], row[1], default) for row in rows if _named(row[2], row[3], default) in tables}


def bare_tables(session: Session) -> list[TableName]:
    """Those with no columns."""
    if _engine(session) != "postgresql":
        return []
    sql = """SELECT relname, nspname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind = 'r' AND NOT EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
        ) ORDER BY 2, 1"""
    return [_named(name, schema, session.default_schema()) for name, schema in session.fetch(sa.text(sql))]


def _named(name: str, schema: str, default: str | None) -> TableName:
    return TableName(name, None if schema == default else schema)


def is_read_as_text(column: Column) -> bool:
    """Whether dwtools reads as text what the engine has as something else, such as a list or a UUID."""
    return column.type == TEXT and column.native not in ("", "VARCHAR", "CHAR", "NCHAR", LOB)


def create_table(
    session: Session, table: TableName, columns: Sequence[Column], keyed: Sequence[str], primary_key: Sequence[str]
) -> None:
    """SQLite takes a primary key only now. Others get theirs from `add_primary_key`, once the rows are in."""
    if primary_key and _engine(session) == "sqlite" and isinstance(session, GenericSession):
        definition = session._definition(table, columns, keyed)
        definition.append_constraint(sa.PrimaryKeyConstraint(*primary_key))
        session.execute(sa.schema.CreateTable(definition))
    else:
        session.create(table, columns, keyed)


def add_primary_key(session: Session, table: TableName, key: Sequence[Column]) -> None:
    if not key or _engine(session) == "sqlite":
        return

    def spelled(*parts: str | None) -> str:
        if isinstance(session, GenericSession):
            return session._quote(*parts)
        return ".".join(quote(part) for part in parts if part)

    prefix = f"({_KEY_CHARACTERS // len(key)})" * (_engine(session) in ("mysql", "mariadb"))
    parts = ", ".join(spelled(column.name) + prefix * (column.type in (TEXT, BINARY)) for column in key)
    session.execute(Verbatim(f"ALTER TABLE {spelled(table.schema, table.name)} ADD PRIMARY KEY ({parts})"))


def drop_table(session: Session, table: TableName) -> None:
    session.execute(sa.schema.DropTable(sa.Table(table.name, sa.MetaData(), schema=table.schema)))
