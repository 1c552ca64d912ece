"""Writing a file so that it appears whole or not at all, and is closed to other accounts."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a private draft to write to, which takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        open_private(draft).close()
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """See that a file, or a folder's list of names, is on the disk."""
    if path.is_file():
        with path.open("ab") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # not every system can flush a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_private(path: Path) -> TextIO:
    """Open a file to add to. It is its owner's alone, unless its folder is shared with a group by the setgid bit."""
    file = open(path, "a", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    with suppress(OSError):  # some file systems have no modes
        path.chmod(0o640 if _is_shared(path.parent) else 0o600)
    return file


def private_folder(folder: Path) -> Path:
    """Make a folder, or close to others one that exists, with all that is in it. A group's rights are left alone."""
    if not folder.is_dir():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_shared(folder.parent) and not stat.S_IMODE(folder.parent.stat().st_mode) & stat.S_IRWXO:
            folder.chmod(0o2750)
    for path in (folder.resolve(), *folder.rglob("*")):
        with suppress(OSError):  # it may be another account's, or gone by now
            if (mode := path.lstat().st_mode) & stat.S_IRWXO and not stat.S_ISLNK(mode):
                path.chmod(stat.S_IMODE(mode) & ~stat.S_IRWXO)
    return folder


def _is_shared(folder: Path) -> bool:
    wanted = stat.S_ISGID | stat.S_IRGRP
    return folder.stat().st_mode & wanted == wanted
