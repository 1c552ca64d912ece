"""How SQLite defines its views and generated columns."""

import sqlalchemy as sa

from dwtools.dialects.session import Definition, Session, TableName


def definition_of(session: Session, table: TableName) -> Definition:
    listed = "SELECT name, hidden IN (2, 3) FROM pragma_table_xinfo(:name) WHERE hidden != 1"
    columns = session.fetch(sa.text(listed).bindparams(name=table.name))
    made = "SELECT type, sql FROM sqlite_master WHERE name = :name AND type IN ('table', 'view')"
    ((kind, sql),) = session.fetch(sa.text(made).bindparams(name=table.name))
    names = tuple(name for name, _ in columns)
    if kind == "view":
        return Definition(names, sql)
    generated = [name for name, is_generated in columns if is_generated]
    expressions = _column_clauses(sql) if generated else {}
    return Definition(names, None, {name: expressions.get(name, "") for name in generated})


def _column_clauses(create_table: str) -> dict[str, str]:
    """Return what follows each column's name and type. SQLite keeps an expression nowhere else."""
    import sqlglot
    from sqlglot import exp

    try:
        columns = sqlglot.parse_one(create_table, dialect="sqlite").find_all(exp.ColumnDef)
    except sqlglot.errors.SqlglotError:
        return {}
    return {column.name: " ".join(part.sql("sqlite") for part in column.constraints) for column in columns}
