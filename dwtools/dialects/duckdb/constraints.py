"""DuckDB's constraints: reading its errors, and listing what they do not name."""

import re
from collections.abc import Collection

import duckdb
import sqlalchemy as sa

from dwtools.core.types import TEXT, Column
from dwtools.dialects.duckdb.compiler import exactly, literal
from dwtools.dialects.refusal import Refusal, Rule, bad_value, first_group
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Declared, Expression, Verbatim

# DuckDB has one class of error for all constraints, and no codes. A value comes only after these beginnings.
_MESSAGES: dict[str, Rule] = {
    r"CHECK constraint failed on table .*? with expression CHECK\((.*)\)": "CHECK",
    r"NOT NULL constraint failed: (.*)": "NOT NULL",
    r'Duplicate key "([^:]*): ': "UNIQUE",
    r"PRIMARY KEY or UNIQUE constraint violation()": "UNIQUE",
    r"Violates foreign key constraint()": "FOREIGN KEY",
}


def parse_refusal(error: duckdb.Error, columns: Collection[str]) -> Refusal | None:
    message = str(error)
    if isinstance(error, duckdb.ConversionException):
        return bad_value(first_group(r'from source column "?([^"\n]*)', message), columns)
    if isinstance(error, duckdb.InvalidInputException):  # error(), in a trigger or a CHECK
        return Refusal("trigger")
    if not isinstance(error, duckdb.ConstraintException):
        return None
    for pattern, rule in _MESSAGES.items():
        if match := re.match(f"Constraint Error: {pattern}", message):
            return Refusal(rule, match[1] or None)
    return Refusal("other")


def is_not_kept(text: Expression, stored: Column) -> Expression | None:
    """Return the test for text that a column such as a UUID or a list would refuse or change. Plain text has none."""
    if stored.type != TEXT or stored.native in ("", "VARCHAR"):
        return None
    return exactly(sa.try_cast(text, Declared(stored.native)), stored).is_distinct_from(text)


def foreign_keys(session: Session, schema: str | None) -> list[tuple[str, list[str], str, list[str]]]:
    """Return each foreign key in a schema: its table and columns, and the table and columns that it points to."""
    sql = f"""SELECT table_name, constraint_column_names, referenced_table, referenced_column_names
        FROM duckdb_constraints() WHERE constraint_type = 'FOREIGN KEY' AND database_name = current_database()
        AND schema_name = {literal(schema or "main")} ORDER BY ALL"""
    return session.fetch(Verbatim(sql))


def unique_rules(session: Session, table: TableName) -> list[str]:
    """Return a table's unique indexes, and the columns of each of its unique constraints."""
    where = f"""database_name = current_database() AND schema_name = {literal(table.schema or "main")}
        AND table_name = {literal(table.name)}"""
    sql = f"""SELECT array_to_string(constraint_column_names, ', ') FROM duckdb_constraints()
        WHERE constraint_type IN ('UNIQUE', 'PRIMARY KEY') AND {where}
        UNION SELECT index_name || ' on ' || CAST(expressions AS VARCHAR) FROM duckdb_indexes()
        WHERE is_unique AND {where} ORDER BY ALL"""
    return [rule for (rule,) in session.fetch(Verbatim(sql))]
