"""How a database defines its views and generated columns, and which of its functions a user wrote."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from dwtools.dialects.duckdb.compiler import literal
from dwtools.dialects.generic import GenericSession
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Verbatim, quote


@dataclass(frozen=True)
class Definition:
    """A table or a view. SQL that the login may not read is empty."""

    columns: tuple[str, ...]
    view_sql: str | None = None  # a SELECT, or the whole CREATE statement. None for a table.
    generated: Mapping[str, str] = field(default_factory=dict)  # each generated column's expression
    is_foreign: bool = False  # its rows are another database's, where its columns may have other names


def definition_of(session: Session, table: TableName) -> Definition:
    """Read the definition of a table or view that exists, from the catalog alone: its rows may not be ours to read."""
    readers = {"duckdb": _duckdb, "postgresql": _postgresql, "sqlite": _sqlite, "mysql": _mysql, "trino": _trino}
    return readers.get(_engine(session), _reflected)(session, table)


def search_path(session: Session, view_schema: str | None) -> list[str | None]:
    """Return the schemas in which a bare name is looked for, in a query or in the SQL of a view of `view_schema`."""
    if _engine(session) == "postgresql":  # it spells a view's SQL for the session that asks
        return [schema for (schema,) in session.fetch(Verbatim("SELECT CAST(unnest(current_schemas(true)) AS text)"))]
    return list(dict.fromkeys([view_schema, None]))


def is_own_catalog(session: Session, name: str) -> bool:
    """Whether the first part of a three-part name is the database that the session is in."""
    address = session.address
    own = address.path.stem if address.path else (address.url.database or "").partition("/")[0]
    return name.casefold() == own.casefold()


def user_functions(session: Session) -> set[str] | None:
    """Return the names, in lower case, of the functions that users wrote. None if the engine cannot tell."""
    engine = _engine(session)
    if engine == "sqlite":
        return set()
    listings = {
        "duckdb": "SELECT function_name FROM duckdb_functions() WHERE NOT internal",
        "mysql": "SELECT routine_name FROM information_schema.routines",
        "postgresql": """SELECT proname FROM pg_proc p
            WHERE pronamespace <> CAST('pg_catalog' AS regnamespace) AND NOT EXISTS (
                SELECT FROM pg_depend WHERE classid = CAST('pg_proc' AS regclass) AND objid = p.oid AND deptype = 'e'
            )""",
    }
    if engine not in listings:
        return None
    return {name.casefold() for (name,) in session.fetch(Verbatim(listings[engine]))}


def _engine(session: Session) -> str:
    return session.address.url.get_backend_name()


def _from_rows(columns: list[tuple[str, str | None]], view_sql: str | None) -> Definition:
    """`columns` are names, each with its expression if it is generated."""
    generated = {name: expression for name, expression in columns if expression is not None}
    return Definition(tuple(name for name, _ in columns), view_sql, generated)


def _duckdb(session: Session, table: TableName) -> Definition:
    place = f"database_name = current_database() AND schema_name = {literal(table.schema or 'main')}"
    name = literal(table.name)
    columns = f"""SELECT column_name, generation_expression FROM duckdb_columns()
        WHERE {place} AND table_name = {name} ORDER BY column_index"""
    view_sql = session.scalar(Verbatim(f"SELECT sql FROM duckdb_views() WHERE {place} AND view_name = {name}"))
    if view_sql is None:
        return _from_rows(session.fetch(Verbatim(columns)), None)
    # The catalog has the columns that a view had when it was made, and a * is expanded at each use.
    return Definition(tuple(column.name for column in session.describe(table).columns), view_sql)


def _postgresql(session: Session, table: TableName) -> Definition:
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
    return replace(_from_catalog(session, table, columns, view), is_foreign=bool(is_foreign))


def _mysql(session: Session, table: TableName) -> Definition:
    """A view's SQL is empty to a login that lacks SHOW VIEW."""
    where = "WHERE table_schema = :schema AND table_name = :name"
    columns = f"""SELECT column_name, NULLIF(generation_expression, '') FROM information_schema.columns
        {where} ORDER BY ordinal_position"""
    view = f"SELECT COALESCE(view_definition, '') FROM information_schema.views {where}"
    return _from_catalog(session, table, columns, view)


def _from_catalog(session: Session, table: TableName, columns: str, view: str) -> Definition:
    """Run the queries for a table's columns and a view's SQL, which both take :schema and :name."""
    names = {"schema": table.schema or session.default_schema(), "name": table.name}
    view_sql = session.scalar(sa.text(view).bindparams(**names))
    return _from_rows(session.fetch(sa.text(columns).bindparams(**names)), view_sql)


def _sqlite(session: Session, table: TableName) -> Definition:
    listed = "SELECT name, hidden IN (2, 3) FROM pragma_table_xinfo(:name) WHERE hidden != 1"
    columns = session.fetch(sa.text(listed).bindparams(name=table.name))
    made = "SELECT type, sql FROM sqlite_master WHERE name = :name AND type IN ('table', 'view')"
    ((kind, sql),) = session.fetch(sa.text(made).bindparams(name=table.name))
    names = tuple(name for name, _ in columns)
    if kind == "view":
        return Definition(names, sql)
    generated = [name for name, is_generated in columns if is_generated]
    expressions = _sqlite_columns(sql) if generated else {}
    return Definition(names, None, {name: expressions.get(name, "") for name in generated})


def _sqlite_columns(create_table: str) -> dict[str, str]:
    """Return what follows each column's name and type. SQLite keeps an expression nowhere else."""
    import sqlglot
    from sqlglot import exp

    try:
        columns = sqlglot.parse_one(create_table, dialect="sqlite").find_all(exp.ColumnDef)
    except sqlglot.errors.SqlglotError:
        return {}
    return {column.name: " ".join(part.sql("sqlite") for part in column.constraints) for column in columns}


def _trino(session: Session, table: TableName) -> Definition:
    """The standard catalog lists a materialized view as a table."""
    catalog = (session.address.url.database or "").lower().partition("/")[0]
    schema = literal((table.schema or session.default_schema() or "").lower())
    name = literal(table.name.lower())
    view = f"""SELECT coalesce(view_definition, '') FROM {quote(catalog)}.information_schema.views
        WHERE table_schema = {schema} AND table_name = {name}
        UNION ALL SELECT definition FROM system.metadata.materialized_views
        WHERE catalog_name = {literal(catalog)} AND schema_name = {schema} AND name = {name}"""
    columns = tuple(column.name for column in session.describe(table).columns)
    return Definition(columns, session.scalar(Verbatim(view)))


def _reflected(session: Session, table: TableName) -> Definition:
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
