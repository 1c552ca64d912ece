"""A table or query of the cluster as the two parts of `Raw`, without leaving the cluster."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import EngineError, TransientError
from dwtools.core.types import DATES, Column, Kind, Type
from dwtools.dialects.rows import Wanted
from dwtools.dialects.session import Relation, TableName
from dwtools.dialects.trino.compiler import Compiled
from dwtools.dialects.trino.reading import TrinoReader
from dwtools.dialects.trino.statements import to_sql
from dwtools.dialects.trino.terms import type_sql


def pinned(session: TrinoReader, table: TableName) -> str | None:
    """Return SQL for an Iceberg table as it is now, however late it is read. Return None for any other table.

    A snapshot keeps the columns that it was written with, so its plan, which names their ids, must be the table's.
    """
    name = session.qualified(table)
    refs = session.qualified(TableName(f"{table.name}$refs", table.schema))
    try:
        for (snapshot,) in session.run(f"SELECT snapshot_id FROM {refs} WHERE name = 'main'"):
            version = f"{name} FOR VERSION AS OF {int(snapshot)}"
            now, then = (session.run(f"EXPLAIN SELECT * FROM {each}") for each in (name, version))
            return version if now == then else None
    except TransientError:
        raise
    except EngineError:
        pass
    return None


def raw_rows(
    session: TrinoReader, relation: Relation, columns: Sequence[Column], wanted: Wanted, version: str | None = None
) -> Compiled:
    """Return a query for a relation's rows, as the parts of `Raw`. `version` is read in place of the table.

    A user's query has the names of its own session, so only that session can run it.
    """
    source = session.clause(relation, columns)
    select = sa.select(*(source.c[column.name] for column in columns)).where(*session.where(source, wanted))
    rows = to_sql(select, lambda table: f"SELECT * FROM {version or session.qualified(table)}")
    parts = {f"{kind}{i}": part for i, c in enumerate(columns) for kind, part in _parts(session, f"r{i}", c).items()}
    values = ", ".join(f"{sql} AS c{i}" for i, (sql, _) in enumerate(parts.values()))
    sql = f"SELECT {values} FROM ({rows}) AS given({', '.join(f'r{i}' for i in range(len(columns)))})"
    return Compiled(sql, tuple(type for _, type in parts.values()), names=tuple(parts))


def _parts(session: TrinoReader, value: str, column: Column) -> dict[str, tuple[str, Type]]:
    """Return the SQL and the type of a column's parts, "v" and perhaps "t".

    A time is text if it is outside the years 1 to 9999, or finer than a microsecond.
    """
    type = column.type
    readable = to_sql(session._readable(sa.literal_column(value), column))
    if type.kind not in (*DATES, Kind.TIME):
        return {"v": (f"CAST({readable} AS {type_sql(type)})", type)}
    value = f"at_timezone({value}, 'UTC')" if type == types.TIMESTAMPTZ else value
    typed = f"CAST({value} AS {type_sql(type)})"
    tests = []
    if type.kind in DATES:
        tests.append(f"year({value}) BETWEEN 1 AND 9999")
    if column.native:
        tests.append(rf"NOT regexp_like(CAST({value} AS varchar), '\.[0-9]{{6}}0*[1-9]')")
    if not tests:
        return {"v": (typed, type)}
    fits = " AND ".join(tests)
    return {"v": (f"IF({fits}, {typed})", type), "t": (f"IF(NOT ({fits}), {readable})", types.TEXT)}
