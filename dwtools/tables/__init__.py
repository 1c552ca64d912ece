"""Databases, files and frames as tables, and their rows in and out of a workspace."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from dwtools.core.errors import ConfigError
from dwtools.places import RemotePath
from dwtools.tables.database import Database, DatabaseTable, connect
from dwtools.tables.files import File, read
from dwtools.tables.frame import Frame, Snapshot, arrow_of
from dwtools.tables.functions import Function
from dwtools.tables.iterables import Iterated
from dwtools.tables.table import Table

__all__ = ["Database", "DatabaseTable", "File", "Snapshot", "Table", "as_table", "connect", "names_files", "read"]


def as_table(rows: Any) -> Table:
    """Return any source as a table: a path, a list of paths, a frame, an iterable of rows, or a function."""
    if isinstance(rows, Table):
        return rows
    if names_files(rows):
        return read(rows)
    if (frame := arrow_of(rows)) is not None:
        return Frame(frame)
    is_one_value = isinstance(rows, Mapping | bytes | Database) or type(rows).__name__ in ("Series", "ChunkedArray")
    if isinstance(rows, Iterable) and not is_one_value:
        return Iterated(rows, "a list" if isinstance(rows, list) else "an iterable")
    if callable(rows) and not isinstance(rows, type):
        return Function.of(rows)
    raise ConfigError(
        f"Rows cannot be read from a {type(rows).__name__}. Pass a table, a file path, a pandas DataFrame or another "
        "frame, an iterable of dicts, or a function."
    )


def names_files(given: Any) -> bool:
    """Return whether something is a path, or a list of paths."""
    paths = given if isinstance(given, list | tuple) and given else [given]
    return all(isinstance(path, str | os.PathLike | RemotePath) for path in paths)
