"""Turning rows that a program wrote as text into the two parts of `Raw`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.progress import track
from dwtools.core.types import Column, Kind, Type
from dwtools.dialects.duckdb.compiler import has_range, in_range, try_cast
from dwtools.dialects.rows import Raw
from dwtools.dialects.sql import Expression
from dwtools.dialects.workspace import Workspace

TextRow = tuple[Any, ...]  # a list with a text or None for each column, then a value for each detail

_BATCH_ROWS = 10_000
_BATCH_CHARACTERS = 2**23
_DAY = r"\d{4}-\d\d-\d\d"
_CLOCK = r"\d\d:\d\d:\d\d(\.\d{1,6}0*)?"
# The spellings that a cast reads whole. Given others, it may round, or pass over a suffix such as BC.
_EXACT = {
    Kind.BOOLEAN: "t|f|true|false",
    Kind.INTEGER: r"-?\d+",
    Kind.FLOAT: r"-?\d+(\.\d+)?([eE][-+]?\d+)?|NaN|-?Infinity",
    Kind.BINARY: r"\\x([0-9a-f][0-9a-f])*",
    Kind.DATE: _DAY,
    Kind.TIME: _CLOCK,
    Kind.TIMESTAMP: f"{_DAY}[ T]{_CLOCK}",
    Kind.TIMESTAMPTZ: rf"{_DAY}[ T]{_CLOCK}(Z|[-+]\d\d(:\d\d)?)",
}


def receive_texts(
    workspace: Workspace,
    label: str,
    columns: Sequence[Column],
    rows: Iterable[TextRow],
    details: Mapping[str, pa.DataType] = {},
) -> Raw:
    """Keep rows, with each value typed if it plainly is of its column's type, and left as text if not."""
    schema = pa.schema({"texts": pa.list_(pa.large_string()), **details})

    def parts(stream: sa.FromClause) -> list[Expression]:
        texts = (sa.func.list_extract(stream.c.texts, i + 1) for i in range(len(columns)))
        split = (part for i, text in enumerate(texts) for part in _split(i, text, columns[i].type))
        return [*split, *(stream.c[name] for name in details)]

    # Rows are pulled here and not by the workspace's threads, since a driver's connection has one owner.
    spool = workspace.folder / "texts.arrow"
    with pa.OSFile(str(spool), "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for batch in track(_batches(rows), f"Reading {label}"):
            writer.write_batch(pa.record_batch(list(map(list, zip(*batch, strict=True))), schema))
    with pa.OSFile(str(spool)) as file:
        table = workspace.receive(schema, pa.ipc.open_stream(file), parts)
    spool.unlink()
    return Raw(table, tuple(columns))


def _batches(rows: Iterable[TextRow]) -> Iterator[list[TextRow]]:
    batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum(map(len, filter(None, row[0])))
        if len(batch) == _BATCH_ROWS or size > _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _split(index: int, text: Expression, type: Type) -> list[Expression]:
    """Return the parts of one column: a value where its text is in an exact format, and else the text."""
    if type.kind is Kind.TEXT:
        return [text.label(f"v{index}")]
    if type.kind is Kind.DECIMAL and type.precision:
        pattern = rf"-?\d+(\.\d{{0,{type.scale}}}0*)?"
    elif type.kind in _EXACT:
        pattern = _EXACT[type.kind]
    else:
        return [text.label(f"t{index}")]
    fits: Expression = sa.func.regexp_full_match(text, pattern, type_=sa.Boolean)
    if type.kind is Kind.BINARY:
        value: Expression = sa.func.unhex(sa.func.substr(sa.case((fits, text)), 3))
    else:
        value = try_cast(text, type)
        fits &= in_range(value, type.kind) if has_range(type.kind) else value.is_not(None)
    return [sa.case((fits, value)).label(f"v{index}"), sa.case((fits, None), else_=text).label(f"t{index}")]
