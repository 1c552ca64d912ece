"""How MariaDB and MySQL define their views, generated columns and functions."""

from dwtools.dialects.generic.definitions import from_catalog
from dwtools.dialects.session import Definition, Session, TableName

USER_FUNCTIONS = "SELECT routine_name, routine_schema, routine_definition FROM information_schema.routines"


def definition_of(session: Session, table: TableName) -> Definition:
    """Read a definition. A view's SQL is empty to a login that lacks SHOW VIEW."""
    where = "WHERE table_schema = :schema AND table_name = :name"
    columns = f"""SELECT column_name, NULLIF(generation_expression, '') FROM information_schema.columns
        {where} ORDER BY ordinal_position"""
    view = f"SELECT COALESCE(view_definition, '') FROM information_schema.views {where}"
    return from_catalog(session, table, columns, view)
