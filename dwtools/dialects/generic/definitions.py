"""How views and generated columns are defined, by SQLAlchemy's reflection or by an engine's own queries."""

import sqlalchemy as sa

from dwtools.dialects.generic import GenericSession
from dwtools.dialects.session import Definition, Session, TableName


def definition_of(session: Session, table: TableName) -> Definition:
    assert isinstance(session, GenericSession)
    is_view = table.name not in session.tables(table.schema, views=False)
    with session._using() as connection:
        inspector = sa.inspect(connection)
        columns = inspector.get_columns(table.name, table.schema)
        names = tuple(column["name"] for column in columns)
        if not is_view:
            generated = {c["name"]: c["computed"].get("sqltext") or "" for c in columns if "computed" in c}
            return Definition(names, None, generated)
        try:
            return Definition(names, inspector.get_view_definition(table.name, table.schema) or "")
        except (NotImplementedError, sa.exc.NoSuchTableError):
            return Definition(names, "")


def from_catalog(session: Session, table: TableName, columns: str, view: str) -> Definition:
    """Run the queries for a table's columns and a view's SQL, which both take :schema and :name."""
    names = {"schema": table.schema or session.default_schema(), "name": table.name}
    view_sql = session.scalar(sa.text(view).bindparams(**names))
    return Definition.from_columns(session.fetch(sa.text(columns).bindparams(**names)), view_sql)
