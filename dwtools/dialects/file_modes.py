"""Who may read a database that is a file, and the files and folders that go with it.

A new database is as private as a report. What goes with a database gets that database's mode, so one chmod shares all.
"""

import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dwtools.core.files import open_private
from dwtools.core.temporary import TemporaryFolder

_making = threading.Lock()  # closing a file drops the locks that other threads have taken on it


def new_mode(folder: Path) -> int:
    """Return the mode for a new database in a folder: its owner's alone, unless setgid shares it with a group."""
    shared = stat.S_ISGID | stat.S_IRGRP
    return 0o640 if folder.stat().st_mode & shared == shared else 0o600


def make_empty(database: Path) -> None:
    """Make a private file with nothing in it, unless there is one. If that fails, the engine will say why."""
    with _making, suppress(OSError):
        if not database.exists():
            open_private(database).close()


def make_with(database: Path, make: Callable[[Path], object]) -> None:
    """Create a private database for an engine that refuses an empty file, unless there is one.

    `make` creates it where others cannot see it, and it is then put in place.
    """
    if database.exists():
        return
    with suppress(OSError), TemporaryFolder.make(database.parent) as folder:
        draft = folder / database.name
        make(draft)
        draft.chmod(new_mode(database.parent))
        os.link(draft, database)  # a rename would replace what another process has just made


def mode_beside(database: Path) -> int:
    """Return the mode for a file that goes with a database."""
    try:
        return database.stat().st_mode & 0o666
    except FileNotFoundError:
        return new_mode(database.parent)


def file_beside(database: Path, file: Path) -> None:
    """See that a file exists with its database's mode, before an engine makes it with the umask's."""
    with suppress(OSError):  # it may be another account's, and some file systems have no modes
        mode = mode_beside(database)
        if not file.exists():
            os.close(os.open(file, os.O_WRONLY | os.O_CREAT, 0o600))
        _open_like(database, file, mode)


def folder_beside(database: Path, folder: Path) -> None:
    """See that a folder exists, and that it and its files are open to just those who may read its database."""
    with suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        mode = mode_beside(database)
        may_search = (mode & 0o444) >> 2
        setgid = folder.stat().st_mode & stat.S_ISGID
        wanted = mode | may_search | stat.S_IRWXU | setgid
        if stat.S_IMODE(folder.stat().st_mode) != wanted:
            for file in folder.iterdir():
                _open_like(database, file, mode)
            _open_like(database, folder, wanted)


def _open_like(database: Path, path: Path, mode: int) -> None:
    """Give a file or folder a mode and, if the mode lets a group in, the database's group."""
    found = path.stat()
    if stat.S_IMODE(found.st_mode) == mode:
        return
    if mode & stat.S_IRWXG and database.exists() and found.st_gid != database.stat().st_gid:
        os.chown(path, -1, database.stat().st_gid)  # or else those rights would go to another group
    path.chmod(mode)
