"""Parquet."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from dwtools.core.progress import track
from dwtools.dialects import Workspace
from dwtools.tables.files.options import FileOptions
from dwtools.tables.frame import stage_arrow
from dwtools.tables.staged import Staged


def _open(path: Path) -> Any:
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


def read_whole(path: Path) -> pa.Table:
    with _open(path) as file:
        return file.read()


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    with _open(path) as file:
        schema = file.schema_arrow
        names = [name for name in schema.names if not name.startswith("__index_level_")]  # pandas' unnamed index
        batches = track(file.iter_batches(), f"Reading {path.name}")
        if len(names) < len(schema):
            schema, batches = pa.schema(map(schema.field, names)), (batch.select(names) for batch in batches)
        return replace(stage_arrow(workspace, path.name, schema, batches), facts={"format": "Parquet"})
