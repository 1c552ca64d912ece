"""The tables behind a view or a query."""

from collections.abc import Iterable, Iterator

from dwtools.core.names import find
from dwtools.dialects.definitions import definition_of
from dwtools.dialects.session import Query, Relation, Session, TableName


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
