"""Rows that are already here: pandas frames, Arrow tables, and the snapshots that results keep."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime
from typing import Any, Self

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import DataError
from dwtools.core.temporary import folder_for
from dwtools.core.types import Column
from dwtools.dialects import Rows, Workspace
from dwtools.dialects.values import to_text, type_of
from dwtools.places import AnyPath, path_at
from dwtools.tables.arrow_layouts import plain_type, unpacked
from dwtools.tables.conversion.rows import convert
from dwtools.tables.database import DatabaseTable
from dwtools.tables.export import Marks, export
from dwtools.tables.staged import LINE, REASON, Staged
from dwtools.tables.table import Reading, Table

_HOLDS = b"dwtools.holds"  # on a text column that stands in for values Arrow or DuckDB has no type for


def stage_arrow(workspace: Workspace, label: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Staged:
    """Stage Arrow data, numbering its rows from 1."""
    carried = pa.schema(_carried(field, i) for i, field in enumerate(schema))

    def converted() -> Iterator[pa.RecordBatch]:
        for batch in batches:
            yield pa.record_batch(
                [_carry(values, f.type) for values, f in zip(batch.columns, carried, strict=True)], carried
            )

    raw = workspace.receive_arrow(carried, converted())
    holds = {
        i: types.Type(types.Kind(f.metadata[_HOLDS].decode()))
        for i, f in enumerate(carried)
        if _HOLDS in (f.metadata or {})
    }
    as_text = {f"v{i}": f"t{i}" for i in holds}
    parts = (part.label(as_text.get(part.name, part.name)) for part in raw.table.c)
    table = workspace.view(sa.select(*parts, (raw.table.c.rowid + 1).label(LINE)))
    columns = tuple(types.Column(c.name, holds[i]) if i in holds else c for i, c in enumerate(raw.columns))
    return Staged(workspace, label, replace(raw, table=table, columns=columns))


def untyped_field(name: str) -> pa.Field:
    """Return a field of text whose values are to show their own type, as those of a CSV file do."""
    return pa.field(name, pa.string(), metadata={_HOLDS: b"unknown"})


def typed_key(workspace: Workspace, given: Mapping[Column, Any]) -> Rows:
    """Return one key that a user has given, in its columns' types. It has no row if a part does not fit."""
    spelled = pa.table({column.name: pa.array([to_text(value)], pa.string()) for column, value in given.items()})
    staged = stage_arrow(workspace, "the key", spelled.schema, spelled.to_batches())
    typed = convert(staged, declared={column.name: column.type for column in given}).rows
    return Rows(workspace, sa.select(*(typed.c[c.name] for c in given)).where(typed.c[REASON].is_(None)), tuple(given))


def _carried(field: pa.Field, index: int) -> pa.Field:
    """Return the field in a type that DuckDB can take without loss."""
    type = plain_type(field.type)
    metadata = {_HOLDS: field.metadata[_HOLDS]} if _HOLDS in (field.metadata or {}) else None
    if pa.types.is_decimal(type) and (
        pa.types.is_decimal256(type) or not types.decimal(type.precision, type.scale).precision
    ):
        type = pa.string()
        metadata = {_HOLDS: b"decimal"}
    elif pa.types.is_duration(type):
        type = pa.string()
    elif pa.types.is_float16(type):
        type = pa.float32()
    elif pa.types.is_timestamp(type) and type.tz:
        type = pa.timestamp(type.unit, "UTC")
    return pa.field(field.name or f"column_{index + 1}", type, metadata=metadata)


def _carry(values: pa.Array, type: pa.DataType) -> pa.Array:
    values = unpacked(values)
    if pa.types.is_duration(values.type):
        return pa.array([None if value is None else str(value) for value in values.to_pylist()], type)
    return values if values.type == type else values.cast(type)


def is_frame(rows: Any) -> bool:
    """Return whether something is a frame of pandas or Polars, or any other table that speaks Arrow."""
    if type(rows).__name__ in ("Series", "ChunkedArray"):
        return False
    return hasattr(rows, "__arrow_c_stream__") or _is_of(rows, "polars", "LazyFrame")


def _is_of(rows: Any, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(rows, getattr(sys.modules[library], kind))


def arrow_of(rows: Any) -> pa.Table | None:
    """Return a frame as an Arrow table, or None if it is no frame."""
    if isinstance(rows, pa.Table):  # which `pa.table` would cut a name of at a NUL
        return rows
    if not is_frame(rows):
        return None
    if _is_of(rows, "polars", "LazyFrame"):
        rows = rows.collect()
    if _is_of(rows, "polars", "DataFrame"):
        _refuse_objects(rows)
    try:
        return from_pandas(rows) if _is_of(rows, "pandas", "DataFrame") else pa.table(rows)
    except (pa.ArrowException, UnicodeError) as error:
        raise DataError(
            f"The frame holds values that cannot be read ({type(error).__name__}). Check its columns' types."
        ) from None


def _refuse_objects(polars_frame: Any) -> None:
    """Refuse a column of Python objects, of which Arrow would be given the addresses in memory."""
    for name, type in polars_frame.schema.items():
        if type.is_object():
            raise DataError(f"The frame's column {name!r} holds Python objects. Convert it, as to text.")


def from_pandas(frame: Any) -> pa.Table:
    """Return a frame as an Arrow table.

    A named index is a column like any other. An unnamed one is only a row's position, and is left out.
    """
    levels = [(name, frame.index.get_level_values(i)) for i, name in enumerate(frame.index.names) if name is not None]
    columns = [(name, level.to_series()) for name, level in levels if name not in frame.columns]
    fields = []
    arrays = []
    for name, series in [*columns, *frame.items()]:
        array, metadata = _from_series(series)
        fields.append(pa.field(str(name), array.type, metadata=metadata))
        arrays.append(array)
    return pa.table(arrays, pa.schema(fields))


def _from_series(series: Any) -> tuple[pa.Array, dict[bytes, bytes] | None]:
    if series.dtype.name.startswith("Sparse"):
        series = series.sparse.to_dense()
    if series.dtype.name == "category":
        series = _uncategorised(series)
    if series.dtype.name.startswith(("period", "interval", "complex")):
        series = series.astype("str")
    if series.dtype != object:
        return pa.array(series, from_pandas=True), None
    return _from_objects([None if missing else value for value, missing in zip(series, series.isna(), strict=True)])


def _from_objects(values: list[Any]) -> tuple[pa.Array, dict[bytes, bytes] | None]:
    """Return Python's values as an array, as text if Arrow would change any, and the metadata of its field."""
    # Given a mixture, Arrow would cut datetimes to dates, drop time zones or nanoseconds, and round big integers.
    kinds = {(type(v), isinstance(v, datetime) and v.tzinfo is None) for v in values if v is not None}
    is_plain = not any(isinstance(v, dict | list) or getattr(v, "nanosecond", 0) or _is_zoned_time(v) for v in values)
    if len(kinds) <= 1 and is_plain:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            return pa.array(values), None
    text = pa.array(map(to_text, values), pa.large_string(), size=len(values))
    kind = type_of(values).kind
    if kind in types.NUMBERS:
        return text, {_HOLDS: b"decimal"}
    if kind is types.Kind.BINARY or any(isinstance(v, str) for v in values):
        return text, None
    return text, {_HOLDS: b"unknown"}


def _uncategorised(series: Any) -> Any:
    """Return a categorical's values as objects. A direct conversion may turn integers beside a NULL into floats."""
    import pandas as pd

    categories = series.cat.categories.astype(object).to_numpy()
    return pd.Series(pd.api.extensions.take(categories, series.cat.codes.to_numpy(), allow_fill=True), dtype=object)


def _is_zoned_time(value: object) -> bool:
    return not isinstance(value, datetime) and getattr(value, "tzinfo", None) is not None


class Frame(Table):
    def __init__(self, data: pa.Table, label: str = "a frame") -> None:
        self._data = data
        self.label = label

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        if not self._data.num_columns:
            raise DataError(f"{self.label} has no columns.")
        try:
            staged = stage_arrow(workspace, self.label, self._data.schema, self._data.to_batches())
        except (pa.ArrowException, OverflowError) as error:  # whose message may quote a value
            raise DataError(
                f"{self.label} holds values that cannot be read ({type(error).__name__}). Check its columns' types."
            ) from None
        yield Reading.of(staged)


class Snapshot(Table):
    """A result's rows, in a private file that goes when the result does."""

    _origins: tuple[Table, ...] = ()

    def __init__(self, schema: pa.Schema, label: str) -> None:
        self.label = label
        self.schema = schema
        self._path = ""
        self._count = 0

    @classmethod
    def take(cls, workspace: Workspace, select: sa.Select[Any], label: str) -> Self:
        """Run a query, and keep its rows."""
        snapshot = cls(workspace.schema(select), label)
        snapshot._path = str(folder_for(snapshot) / "rows.arrow")
        with pa.OSFile(snapshot._path, "wb") as file, pa.ipc.new_stream(file, snapshot.schema) as writer:
            for batch in workspace.batches(select):
                writer.write_batch(batch)
                snapshot._count += len(batch)
        return snapshot

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        yield Reading.of(stage_arrow(workspace, self.label, self.schema, self.batches()))

    def count(self) -> int:
        return self._count

    def taken_from(self, *tables: Table) -> Self:
        """Have its exports logged in these tables' warehouses."""
        self._origins = tuple(table for table in tables if isinstance(table, DatabaseTable))
        return self

    def export(self, path: str | os.PathLike[str], marks: Marks | None = None) -> AnyPath:
        written = export(path_at(path), self.schema, self.batches(), marks)
        for table in self._origins:
            table.log_export(written, rows=self._count, of=self.label)
        return written

    def batches(self) -> Iterator[pa.RecordBatch]:
        with pa.OSFile(self._path) as file:
            yield from pa.ipc.open_stream(file)

    def head(self, rows: int) -> list[dict[str, Any]]:
        return next((batch.slice(0, rows).to_pylist() for batch in self.batches()), [])

    def to_arrow(self) -> pa.Table:
        return pa.Table.from_batches(self.batches(), self.schema)
