"""Databases, files and frames as tables, and their rows in and out of a workspace."""

import os
import sys
from typing import Any

import pyarrow as pa

from dwtools.core.errors import ConfigError, DataError
from dwtools.tables.database import Database, DatabaseTable, connect
from dwtools.tables.files import File, read
from dwtools.tables.frame import Frame, Snapshot, from_pandas
from dwtools.tables.table import Table

__all__ = ["Database", "DatabaseTable", "File", "Snapshot", "Table", "as_table", "connect", "read"]


def as_table(rows: Any) -> Table:
    """Return a table, a file path, a pandas DataFrame or an Arrow table, as a table."""
    if isinstance(rows, Table):
        return rows
    if isinstance(rows, str | os.PathLike):
        return read(rows)
    try:
        if "pandas" in sys.modules and isinstance(rows, sys.modules["pandas"].DataFrame):
            return Frame(from_pandas(rows))
        if "polars" in sys.modules and isinstance(rows, sys.modules["polars"].DataFrame):
            _refuse_objects(rows)
        if hasattr(rows, "__arrow_c_stream__") and type(rows).__name__ not in ("Series", "ChunkedArray"):
            return Frame(rows if isinstance(rows, pa.Table) else pa.table(rows))  # which would cut a name at a NUL
    except (pa.ArrowException, UnicodeError) as error:
        raise DataError(
            f"The frame holds values that cannot be read ({type(error).__name__}). Check its columns' types."
        ) from None
    raise ConfigError(
        f"Rows cannot be read from a {type(rows).__name__}. "
        "Pass a table, a file path, a pandas DataFrame or an Arrow table."
    )


def _refuse_objects(polars_frame: Any) -> None:
    """Refuse a column of Python objects, of which Arrow would be given the addresses in memory."""
    for name, type in polars_frame.schema.items():
        if type.is_object():
            raise DataError(f"The frame's column {name!r} holds Python objects. Convert it, as to text.")
