"""Where a DuckDB file spills rows that do not fit in memory.

Left alone, DuckDB spills into `FILE.tmp`, which every account can read, and which stays if the process is killed.
The setting is the database's, so all of this process's connections to one file share one folder. Call these functions
under the lock with which files are opened and closed.
"""

from contextlib import suppress
from pathlib import Path

import duckdb

from dwtools.core.temporary import TemporaryFolder
from dwtools.dialects.duckdb.compiler import literal

_folders: dict[Path, TemporaryFolder] = {}


def spill_privately(connection: duckdb.DuckDBPyConnection, file: Path, is_written: bool) -> None:
    """Give a database that has just been opened a private folder, unless the user's own connection has chosen one."""
    ((chosen,),) = connection.execute("SELECT current_setting('temp_directory')").fetchall()
    if chosen != f"{file}.tmp":
        return
    folder = _new_folder(file, is_written)
    try:
        connection.execute(f"SET temp_directory = {literal(str(folder.path))}")
    except duckdb.Error:  # the user's own connection has spilled already
        folder.remove()
    else:
        _folders[file] = folder


def _new_folder(file: Path, is_written: bool) -> TemporaryFolder:
    """Make the folder beside a warehouse, whose disk is likely to have room. Nothing is made beside a source."""
    if is_written:
        with suppress(OSError):
            return TemporaryFolder.make(file.parent)
    return TemporaryFolder.make()


def close_database(connection: duckdb.DuckDBPyConnection, file: Path | None) -> None:
    """Close a connection. If it was the database's last, remove the folder."""
    if file is None or file not in _folders:
        connection.close()
        return
    is_last = False
    with suppress(duckdb.Error):  # the folder then goes when the file is next opened, or with the process
        is_last = connection.execute("SELECT count FROM duckdb_connection_count()").fetchall() == [(1,)]
    try:
        connection.close()
    finally:
        if is_last:
            _folders.pop(file).remove()
