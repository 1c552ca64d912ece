"""Rows from the embedded workspace, sent inside statements: Trino's protocol has no other way in.

They go as JSON arrays of text, one literal to a statement, which spares Trino planning an expression for each value.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import pyarrow.compute as pc
import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.progress import track
from dwtools.core.types import Column, Kind
from dwtools.dialects.duckdb.compiler import as_text, cast
from dwtools.dialects.rows import Rows
from dwtools.dialects.sql import Expression, quote
from dwtools.dialects.trino.scratch import Scratch
from dwtools.dialects.trino.types import literal, spell

if TYPE_CHECKING:
    from dwtools.dialects.trino.reading import TrinoReader

_STATEMENT_BYTES = 900_000  # Trino's `query.max-length` is a million characters, unless it is set otherwise
_INLINE_BYTES = 20_000  # up to here, a table would cost more than it saves
_PIECE = 200_000  # characters, each of up to four bytes


def upload(session: TrinoReader, scratch: Scratch, rows: Rows) -> str:
    """Send rows, and return a query that gives them in the cluster for as long as `scratch` lasts."""
    chunks = _chunks(rows)
    first, *more = list(itertools.islice(chunks, 2)) or ["[]"]
    if len(first) <= _INLINE_BYTES and not more:
        return _parsed(literal(first), rows.columns)
    selects = (
        _parsed(_long_literal(session, scratch, c), rows.columns) for c in itertools.chain([first], more, chunks)
    )
    table = session.qualified(scratch.keep(next(selects)))
    for select in selects:
        session.run(f"INSERT INTO {table} {select}")
    return f"SELECT * FROM {table}"


def _chunks(rows: Rows) -> Iterator[str]:
    """Yield JSON arrays of rows. Each fits in a statement, unless it is one long row."""
    given = rows.select.subquery()
    texts = (_text(value, column) for value, column in zip(given.c, rows.columns, strict=True))
    room = _STATEMENT_BYTES - len(_parsed("", rows.columns).encode())
    select = sa.select(cast(sa.func.to_json(sa.func.list_value(*texts)), types.TEXT))
    for batch in track(rows.workspace.batches(select), "Sending rows to Trino"):
        lines = batch.column(0)
        sizes = pc.add(pc.add(pc.binary_length(lines), pc.count_substring(lines, "'")), 1)  # quotes are doubled
        ends = pc.cumulative_sum(sizes.cast("int64")).to_numpy()
        start = 0
        while start < len(lines):
            sent = ends[start - 1] if start else 0
            stop = max(int(ends.searchsorted(sent + room, "right")), start + 1)
            yield f"[{','.join(lines[start:stop].to_pylist())}]"
            start = stop


def _long_literal(session: TrinoReader, scratch: Scratch, chunk: str) -> str:
    """Return an expression for text of any length. What is too long for a statement is sent in pieces."""
    whole = literal(chunk)
    if len(whole.encode()) <= _STATEMENT_BYTES:
        return whole
    table = session.qualified(scratch.keep("SELECT BIGINT '0' AS place, VARCHAR '' AS piece"))
    for place in range(0, len(chunk), _PIECE):
        session.run(f"INSERT INTO {table} VALUES ({place + 1}, {literal(chunk[place : place + _PIECE])})")
    return f"(SELECT array_join(array_agg(piece ORDER BY place), '') FROM {table})"


def _text(value: Expression, column: Column) -> Expression:
    """Return, for the local workspace, text that Trino reads back as the same value."""
    kind = column.type.kind
    if kind is Kind.BINARY:
        return sa.func.hex(value)
    if kind is Kind.FLOAT:
        double = cast(value, types.FLOAT)
        return sa.case(
            (sa.func.isnan(double), "NaN"), else_=sa.func.replace(cast(double, types.TEXT), "inf", "Infinity")
        )
    if kind is Kind.TIMESTAMPTZ:
        return cast(cast(value, types.TIMESTAMP), types.TEXT)
    return as_text(value, column.type)


def _value(text: str, column: Column) -> str:
    """Return Trino's SQL for the value that `_text` wrote."""
    if column.type.kind is Kind.BINARY:
        return f"from_hex({text})"
    if column.type == types.TIMESTAMPTZ:
        return f"with_timezone(CAST({text} AS timestamp(6)), 'UTC')"
    if column.type == types.REAL:
        text = f"CAST({text} AS double)"
    return f"CAST({text} AS {spell(column.type)})"


def _parsed(json: str, columns: Sequence[Column]) -> str:
    values = ", ".join(f"{_value(f'line[{i}]', c)} AS {quote(c.name)}" for i, c in enumerate(columns, 1))
    lines = f"SELECT CAST(json_parse({json}) AS array(array(varchar)))"
    return f"SELECT {values} FROM ({lines}) AS sent(lines) CROSS JOIN UNNEST(lines) AS given(line)"
