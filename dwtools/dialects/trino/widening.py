"""Wider columns. Iceberg can alter only a few, so for the rest the table is written again, in one commit."""

import re

from dwtools.core import types
from dwtools.core.errors import EngineError
from dwtools.core.types import Column, Kind, Type
from dwtools.dialects.session import TableName
from dwtools.dialects.sql import quote
from dwtools.dialects.trino.reading import TrinoReader
from dwtools.dialects.trino.types import spell


def widening(session: TrinoReader, name: TableName, stored: Column, type: Type) -> str:
    """Return the statement that gives a column a wider type."""
    table = session.qualified(name)
    column = quote(stored.name)
    old = stored.type
    if old.kind is type.kind and old.scale == type.scale and type.kind in types.NUMBERS:
        return f"ALTER TABLE {table} ALTER COLUMN {column} SET DATA TYPE {spell(type)}"
    ((definition,),) = session.run(f"SHOW CREATE TABLE {table}")
    columns, _, properties = definition.partition("\n)\n")
    if re.search(r" NOT NULL| COMMENT '", re.sub('"[^"]*"', "", columns)):
        raise EngineError("Iceberg cannot alter it, and writing the table again would lose a NOT NULL or a comment")
    widened = _as_text(column, old) if type == types.TEXT else f"CAST({column} AS {spell(type)})"
    new = f"{widened} AS {column}"
    values = (new if own == stored.name.lower() else quote(own) for own in session.types_of(name))
    return f"CREATE OR REPLACE TABLE {table} {properties} AS SELECT {', '.join(values)} FROM {table}"


def _as_text(value: str, type: Type) -> str:
    """Return SQL for a value's text as the workspace writes it, or the next load would find every row changed."""
    if type.kind is Kind.BINARY:
        return rf"'\x' || lower(to_hex({value}))"
    if type.kind is Kind.FLOAT:
        raise EngineError("Trino would spell its numbers in another way than the source does")
    if type.kind is Kind.TIMESTAMPTZ:
        return _as_text(f"CAST(at_timezone({value}, 'UTC') AS timestamp(6))", types.TIMESTAMP) + " || '+00'"
    text = f"CAST({value} AS varchar)"
    return rf"regexp_replace({text}, '\.?0*$')" if type.kind in (Kind.TIME, Kind.TIMESTAMP) else text
