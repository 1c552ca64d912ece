"""How Trino defines its views."""

from dwtools.dialects.duckdb.compiler import literal
from dwtools.dialects.session import Definition, Session, TableName
from dwtools.dialects.sql import Verbatim, quote


def definition_of(session: Session, table: TableName) -> Definition:
    """Read a definition. Materialized views are looked up apart, since the standard catalog lists them as tables."""
    catalog = (session.address.url.database or "").lower().partition("/")[0]
    schema = literal((table.schema or session.default_schema() or "").lower())
    name = literal(table.name.lower())
    view = f"""SELECT coalesce(view_definition, '') FROM {quote(catalog)}.information_schema.views
        WHERE table_schema = {schema} AND table_name = {name}
        UNION ALL SELECT definition FROM system.metadata.materialized_views
        WHERE catalog_name = {literal(catalog)} AND schema_name = {schema} AND name = {name}"""
    columns = tuple(column.name for column in session.describe(table).columns)
    return Definition(columns, session.scalar(Verbatim(view)))
