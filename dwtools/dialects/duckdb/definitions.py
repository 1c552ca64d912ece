"""How DuckDB defines its views, generated columns and macros."""

from dwtools.dialects.duckdb.compiler import literal
from dwtools.dialects.session import Definition, Session, TableName
from dwtools.dialects.sql import Verbatim

USER_FUNCTIONS = "SELECT function_name, schema_name, macro_definition FROM duckdb_functions() WHERE NOT internal"


def definition_of(session: Session, table: TableName) -> Definition:
    place = f"database_name = current_database() AND schema_name = {literal(table.schema or 'main')}"
    name = literal(table.name)
    columns = f"""SELECT column_name, generation_expression FROM duckdb_columns()
        WHERE {place} AND table_name = {name} ORDER BY column_index"""
    view_sql = session.scalar(Verbatim(f"SELECT sql FROM duckdb_views() WHERE {place} AND view_name = {name}"))
    if view_sql is None:
        return Definition.from_columns(session.fetch(Verbatim(columns)), None)
    # The catalog has the columns that a view had when it was made, and a * is expanded at each use.
    return Definition(tuple(column.name for column in session.describe(table).columns), view_sql)
