"""Parquet."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core.progress import track
from dwtools.dialects import Workspace
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.pandas_metadata import PandasLayout
from dwtools.tables.files.writers import stamp
from dwtools.tables.frame import stage_arrow
from dwtools.tables.staged import LINE, Staged

DAMAGED = "it is of another format, is damaged or cut short, or holds a value that is out of range. Export it again."


def open_file(path: Path) -> Any:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        old_style = [c.path for c in file.schema if c.physical_type == "INT96"]
        # As nanoseconds, the default, INT96 times before 1677 and after 2262 wrap around without an error.
        if not old_style or _same_times(file, ParquetFile(path, coerce_int96_timestamp_unit="us"), old_style):
            return ParquetFile(path)
    return ParquetFile(path, coerce_int96_timestamp_unit="us")


def _same_times(fine: Any, coarse: Any, columns: list[str]) -> bool:
    with coarse:
        for a, b in zip(fine.iter_batches(columns=columns), coarse.iter_batches(columns=columns), strict=True):
            if not a.cast(b.schema, safe=False).equals(b):
                return False
    return True


def layout_of(file: Any) -> PandasLayout:
    return PandasLayout(file.schema_arrow, file.metadata.num_rows)


def read_whole(path: Path) -> pa.Table:
    with open_file(path) as file:
        layout = layout_of(file)
        return pa.Table.from_batches(layout.batches(file.read().to_batches()), layout.schema)


def view(workspace: Workspace, path: Path) -> Staged | None:
    """Return the file as a view, or None unless it has only types that the workspace reads just as Arrow does."""
    before = stamp(path)
    with open_file(path) as file:
        schema = file.schema_arrow
        is_old = any(c.physical_type == "INT96" for c in file.schema)
        is_as_stored = layout_of(file).is_as_stored
    has_odd_name = any(name in ("", "file_row_number") for name in schema.names)
    if is_old or has_odd_name or not is_as_stored or not all(map(_is_plain, schema.types)):
        return None
    raw = workspace.read_parquet(path, schema.names)
    numbered = workspace.view(sa.select(raw.table, (raw.table.c.rowid + 1).label(LINE)))
    staged = Staged(workspace, path.name, replace(raw, table=numbered), facts={"format": "Parquet"})
    return replace(staged, is_unchanged=lambda: path.exists() and stamp(path) == before)


def _is_plain(type: pa.DataType) -> bool:
    if pa.types.is_timestamp(type):
        return bool(type.unit != "ns" or not type.tz)
    texts = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())
    others = (pa.bool_(), pa.float32(), pa.float64(), pa.date32())
    return bool(pa.types.is_integer(type) or pa.types.is_decimal128(type) or type in (*texts, *others))


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    with open_file(path) as file:
        layout = layout_of(file)
        batches = track(layout.batches(file.iter_batches()), f"Reading {path.name}")
        return replace(stage_arrow(workspace, path.name, layout.schema, batches), facts={"format": "Parquet"})
