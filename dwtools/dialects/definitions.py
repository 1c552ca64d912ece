"""How a database defines its views, its generated columns and the functions that users wrote."""

from dataclasses import dataclass
from importlib import import_module

from dwtools.dialects.duckdb import definitions as duckdb_definitions
from dwtools.dialects.mysql import definitions as mysql_definitions
from dwtools.dialects.postgresql import definitions as postgresql_definitions
from dwtools.dialects.session import Definition, Session, TableName
from dwtools.dialects.sql import Verbatim

__all__ = ["Definition", "Function", "definition_of", "is_own_catalog", "search_path", "user_functions"]

_OWN_MODULES = ("duckdb", "mysql", "postgresql", "sqlite", "trino")  # the backends with a definitions.py
_USER_FUNCTIONS = {
    "duckdb": duckdb_definitions.USER_FUNCTIONS,
    "mysql": mysql_definitions.USER_FUNCTIONS,
    "postgresql": postgresql_definitions.USER_FUNCTIONS,
}


@dataclass(frozen=True)
class Function:
    """A function, procedure or macro that a user wrote."""

    schema: str
    body: str | None  # None if it is compiled, or hidden from the login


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


def user_functions(session: Session) -> dict[str, list[Function]] | None:
    """Return the functions that users wrote, by their names in lower case. None if the engine cannot tell."""
    if session.backend == "sqlite":  # a file cannot hold any
        return {}
    if session.backend not in _USER_FUNCTIONS:
        return None
    functions: dict[str, list[Function]] = {}
    for name, schema, body in session.fetch(Verbatim(_USER_FUNCTIONS[session.backend])):
        functions.setdefault(name.casefold(), []).append(Function(schema, body))
    return functions
