"""How PostgreSQL defines its views, generated columns and functions."""

from dataclasses import replace

import sqlalchemy as sa

from dwtools.dialects.generic.definitions import from_catalog
from dwtools.dialects.session import Definition, Session, TableName
from dwtools.dialects.sql import Verbatim

# Those of extensions are left out. An aggregate counts as compiled, since its language is "internal".
USER_FUNCTIONS = """SELECT proname, nspname,
        CASE WHEN lanname NOT IN ('c', 'internal') THEN pg_get_functiondef(p.oid) END
    FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang
    WHERE pronamespace <> CAST('pg_catalog' AS regnamespace) AND NOT EXISTS (
        SELECT FROM pg_depend WHERE classid = CAST('pg_proc' AS regclass) AND objid = p.oid AND deptype = 'e'
    )"""


def definition_of(session: Session, table: TableName) -> Definition:
    where = "JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = :schema AND relname = :name"
    columns = f"""SELECT attname, CASE WHEN attgenerated <> '' THEN pg_get_expr(adbin, adrelid) END
        FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
        LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
        {where} AND attnum > 0 AND NOT attisdropped ORDER BY attnum"""
    view = f"SELECT pg_get_viewdef(c.oid) FROM pg_class c {where} AND relkind IN ('v', 'm')"
    # A table has the rows of its partitions, and of the tables that inherit from it.
    kind = sa.text(f"""WITH RECURSIVE family (member) AS (
            SELECT c.oid FROM pg_class c {where}
            UNION SELECT inhrelid FROM pg_inherits JOIN family ON inhparent = member)
        SELECT bool_or(relkind = 'f') FROM pg_class JOIN family ON oid = member""")
    is_foreign = session.scalar(kind.bindparams(schema=table.schema or session.default_schema(), name=table.name))
    return replace(from_catalog(session, table, columns, view), is_foreign=bool(is_foreign))


def search_path(session: Session) -> list[str | None]:
    """Return the session's search path. It holds for views too, whose SQL is written for the session that asks."""
    return [schema for (schema,) in session.fetch(Verbatim("SELECT CAST(unnest(current_schemas(true)) AS text)"))]
