"""What a backup and a restore must know of each engine."""

from collections.abc import Collection, Sequence

import sqlalchemy as sa

from dwtools.core.types import BINARY, TEXT, Column
from dwtools.dialects.generic import LOB, GenericSession
from dwtools.dialects.postgresql import backup as postgresql_backup
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Verbatim, quote

_KEY_CHARACTERS = 700  # of MySQL's 3,072 bytes for a key, at four each


def has_schemas(session: Session) -> bool:
    return session.backend != "sqlite"


def own_schemas(session: Session) -> list[str]:
    """Return this database's schemas, but for the default one. MySQL's and Oracle's others are other people's."""
    if session.backend in ("mysql", "oracle"):
        return []
    system = {"information_schema"}
    if session.backend == "mssql":
        system.add("sys")
    return [name for name in session.schemas() if name.lower() not in system and name != session.default_schema()]


def was_rewritten(session: Session, table: TableName) -> bool:
    """Return whether a table was altered or truncated since the snapshot began, to which it would then seem empty."""
    return session.backend == "postgresql" and postgresql_backup.was_rewritten(session, table)


def partitions(session: Session, tables: Collection[TableName]) -> set[TableName]:
    """Return the tables whose rows are read through one of `tables`."""
    return postgresql_backup.partitions(session, tables) if session.backend == "postgresql" else set()


def bare_tables(session: Session) -> list[TableName]:
    """Return the tables that have no columns, which only PostgreSQL allows."""
    return postgresql_backup.bare_tables(session) if session.backend == "postgresql" else []


def is_read_as_text(column: Column) -> bool:
    """Return whether dwtools reads as text what the engine has as something else, such as a list or a UUID."""
    return column.type == TEXT and column.native not in ("", "VARCHAR", "CHAR", "NCHAR", LOB)


def create_table(
    session: Session, table: TableName, columns: Sequence[Column], keyed: Sequence[str], primary_key: Sequence[str]
) -> None:
    """Create a table to restore into. SQLite's gets its primary key now, since it cannot be added later.

    Other engines' get theirs from `add_primary_key`, once the rows are in.
    """
    if primary_key and session.backend == "sqlite" and isinstance(session, GenericSession):
        definition = session._definition(table, columns, keyed)
        definition.append_constraint(sa.PrimaryKeyConstraint(*primary_key))
        session.execute(sa.schema.CreateTable(definition))
    else:
        session.create(table, columns, keyed)


def add_primary_key(session: Session, table: TableName, key: Sequence[Column]) -> None:
    if not key or session.backend == "sqlite":
        return
    parts = []
    for column in key:
        part = _quoted(session, column.name)
        if session.backend in ("mysql", "mariadb") and column.type in (TEXT, BINARY):
            part += f"({_KEY_CHARACTERS // len(key)})"  # long values are indexed by a prefix
        parts.append(part)
    name = _quoted(session, table.schema, table.name)
    session.execute(Verbatim(f"ALTER TABLE {name} ADD PRIMARY KEY ({', '.join(parts)})"))


def _quoted(session: Session, *parts: str | None) -> str:
    if isinstance(session, GenericSession):
        return session._quote(*parts)
    return ".".join(quote(part) for part in parts if part)


def drop_table(session: Session, table: TableName) -> None:
    session.execute(sa.schema.DropTable(sa.Table(table.name, sa.MetaData(), schema=table.schema)))
