"""How a database defines its views and generated columns, which tables a view reads, and which functions are users'."""

from collections.abc import Iterable, Iterator
from importlib import import_module

from dwtools.core.names import find
from dwtools.dialects.duckdb import definitions as duckdb_definitions
from dwtools.dialects.mysql import definitions as mysql_definitions
from dwtools.dialects.postgresql import definitions as postgresql_definitions
from dwtools.dialects.session import Definition, Query, Relation, Session, TableName
from dwtools.dialects.sql import Verbatim

__all__ = ["Definition", "definition_of", "is_own_catalog", "search_path", "tables_read", "user_functions"]

_OWN_MODULES = ("duckdb", "mysql", "postgresql", "sqlite", "trino")  # the backends with a definitions.py
_USER_FUNCTIONS = {
    "duckdb": duckdb_definitions.USER_FUNCTIONS,
    "mysql": mysql_definitions.USER_FUNCTIONS,
    "postgresql": postgresql_definitions.USER_FUNCTIONS,
}


def definition_of(session: Session, table: TableName) -> Definition:
    """Read the definition of a table or view that exists, from the catalog alone: its rows may not be ours to read."""
    folder = session.backend if session.backend in _OWN_MODULES else "generic"
    module = import_module(f"dwtools.dialects.{folder}.definitions")  # Trino's needs its driver
    definition: Definition = module.definition_of(session, table)
    return definition


def search_path(session: Session, view_schema: str | None) -> list[str | None]:
    """Return the schemas in which a bare name is looked for, in a query or in the SQL of a view of `view_schema`."""
    if session.backend == "postgresql":
        return postgresql_definitions.search_path(session)
    return list(dict.fromkeys([view_schema, None]))


def is_own_catalog(session: Session, name: str) -> bool:
    """Return whether the first part of a three-part name is the database that the session is in."""
    address = session.address
    own = address.path.stem if address.path else (address.url.database or "").partition("/")[0]
    return name.casefold() == own.casefold()


def user_functions(session: Session) -> set[str] | None:
    """Return the names, in lower case, of the functions that users wrote. None if the engine cannot tell."""
    if session.backend == "sqlite":  # a file cannot hold any
        return set()
    if session.backend not in _USER_FUNCTIONS:
        return None
    return {name.casefold() for (name,) in session.fetch(Verbatim(_USER_FUNCTIONS[session.backend]))}


def tables_read(session: Session, relations: Iterable[Relation], dialect: str) -> Iterator[TableName]:
    """Yield each table and view among or behind these relations once, with its schema. `dialect` is sqlglot's name.

    SQL that the login may not read, or that cannot be parsed, is not followed.
    """
    waiting = list(relations)
    seen = set()
    while waiting:
        relation = waiting.pop()
        if isinstance(relation, Query):
            waiting += _named_in(session, relation.sql, dialect, None)
            continue
        table = TableName(relation.name, relation.schema or session.default_schema())
        if table in seen:
            continue
        seen.add(table)
        yield table
        if sql := definition_of(session, relation).view_sql:
            waiting += _named_in(session, sql, dialect, relation.schema)


def _named_in(session: Session, sql: str, dialect: str, own_schema: str | None) -> list[TableName]:
    """Return the tables and views that some SQL names. A bare name is in `own_schema`, or else the default one."""
    import sqlglot
    from sqlglot import exp

    try:
        named = list(sqlglot.parse_one(sql, dialect=dialect).find_all(exp.Table))
    except sqlglot.errors.SqlglotError:
        return []
    found = []
    for table in named:
        schemas = [find(table.db, session.schemas())] if table.db else dict.fromkeys([own_schema, None])
        for schema in schemas:
            if name := find(table.name, session.tables(schema)):
                found.append(TableName(name, schema))
    return found
