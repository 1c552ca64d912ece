"""Which tables a query or a view reads, through other views and through the functions that users wrote."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from dwtools.core.names import find
from dwtools.dialects.definitions import Function, definition_of, search_path, user_functions
from dwtools.dialects.session import Query, Relation, Session, TableName
from dwtools.dialects.sql_words import called_in, maybe_tables, words_in

# Built-in functions that read whichever table or query their text names.
RUN_SQL = {"query", "query_table", "dblink", "crosstab", "query_to_xml", "table_to_xml", "openquery", "openrowset"}
_DYNAMIC_SQL = {"execute", "prepare"}  # the statements by which a function's body does that


@dataclass
class Reads:
    """What some relations read."""

    tables: list[TableName] = field(default_factory=list)  # and views, each once and with its schema
    calls_functions: bool = False  # then `tables` may have too many, since a function's body is only searched for names
    is_complete: bool = True  # false if some SQL is hidden from the login, or is put together as it runs


class Tracer:
    """Follows SQL down to its tables, in one session."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._functions: dict[str, list[Function]] | None = None
        self._has_listed_functions = False

    def trace(self, relations: Iterable[Relation], into_functions: bool = True) -> Reads:
        """Return the tables and views among or behind some queries, and some tables that exist."""
        reads = Reads()
        waiting: list[Relation | Function] = list(relations)
        seen: set[Relation | Function] = set()
        while waiting:
            item = waiting.pop()
            if item in seen:
                continue
            seen.add(item)
            if isinstance(item, Query):
                waiting += self._in_query(item.sql, None, reads)
            elif isinstance(item, TableName):
                waiting += self._in_table(item, reads)
            elif into_functions:
                waiting += self._in_body(item, reads)
        return reads

    def _in_table(self, table: TableName, reads: Reads) -> list[TableName | Function]:
        """Add a table to `reads`. If it is a view, return what that names."""
        with_schema = TableName(table.name, table.schema or self._session.default_schema())
        if with_schema in reads.tables:
            return []
        reads.tables.append(with_schema)
        sql = definition_of(self._session, table).view_sql
        if sql == "":
            reads.is_complete = False
        return self._in_query(sql, table.schema, reads) if sql else []

    def _in_query(self, sql: str, own_schema: str | None, reads: Reads) -> list[TableName | Function]:
        """Return the tables and the users' functions that a query or a view's SQL names."""
        import sqlglot
        from sqlglot import exp

        called = called_in(sql)
        if called & RUN_SQL:
            reads.is_complete = False
        if self._session.backend == "postgresql":  # where `row.f` calls f(row)
            called |= called_in(sql, as_fields=True)
        functions = self._functions_named(called)
        schemas = search_path(self._session, own_schema)
        try:
            query = sqlglot.parse_one(sql, dialect=dialect_of(self._session.address.url.get_backend_name()))
        except (sqlglot.errors.SqlglotError, RecursionError):
            query = None
        if query is None or isinstance(query, exp.Command):
            return [*self._existing(maybe_tables(sql), schemas), *functions]

        if self._functions is None and query.find(exp.Anonymous):  # the engine cannot tell whether a user wrote it
            reads.is_complete &= self._session.backend == "trino"  # whose functions cannot read tables
        names = [TableName(table.name, table.db or None) for table in query.find_all(exp.Table) if table.name]
        return [*self._existing(names, schemas), *functions]

    def _in_body(self, function: Function, reads: Reads) -> list[TableName | Function]:
        """Return the tables and functions that a function may use. Its body is in any language, and is not parsed."""
        reads.calls_functions = True
        body = function.body or ""
        words = words_in(body)
        if not body or words & _DYNAMIC_SQL or called_in(body) & RUN_SQL:
            reads.is_complete = False
        schemas = [function.schema, *search_path(self._session, None)]
        own_path = set(re.findall(r"\w+", body.casefold()))  # PostgreSQL writes a function's search path in quotes
        schemas += [schema for schema in self._session.schemas() if schema.casefold() in own_path]
        return [*self._existing(maybe_tables(body), schemas), *self._functions_named(words)]

    def _functions_named(self, names: set[str]) -> list[Function]:
        if names and not self._has_listed_functions:
            self._functions = user_functions(self._session)
            self._has_listed_functions = True
        known = self._functions or {}
        return [function for name in sorted(names & known.keys()) for function in known[name]]

    def _existing(self, names: Iterable[TableName], schemas: Sequence[str | None]) -> list[TableName]:
        """Return those of some tables that exist, as the database spells them. A bare name may be in any `schemas`."""
        listed: dict[str | None, list[str]] = {}
        found = []
        for table in dict.fromkeys(names):
            places = schemas
            if table.schema:
                named = find(table.schema, self._session.schemas())
                places = [named] if named else schemas  # it may be the name of the database
            for schema in places:
                if schema not in listed:
                    listed[schema] = self._session.tables(schema)
                if name := find(table.name, listed[schema]):
                    found.append(TableName(name, schema))
        return found


def dialect_of(engine: str) -> str | None:
    """Return sqlglot's name for an engine."""
    import sqlglot

    if engine == "mssql":
        return "tsql"
    return next((d.value for d in sqlglot.Dialects if d.value and engine.startswith(d.value)), None)


def tables_read(session: Session, relations: Iterable[Relation]) -> Iterator[TableName]:
    """Yield each table and view among or behind these relations. Nothing is traced until the first is asked for."""
    yield from Tracer(session).trace(relations).tables
