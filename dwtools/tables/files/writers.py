"""Signs that a file is still being written."""

import os
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from dwtools.places import AnyPath


def stamp(path: Path) -> tuple[int, ...]:
    """Return something that changes whenever the file is written or replaced."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def open_for_writing(paths: Collection[AnyPath]) -> set[Path]:
    """Return those of the files that some process is seen to have open for writing.

    Only Linux shows that, and only for the processes of this machine that this account may inspect.
    """
    wanted = {os.path.realpath(path): path for path in paths if isinstance(path, Path)}
    found = set()
    for link in _descriptors() if wanted else ():
        with suppress(OSError):  # it has been closed since
            path = wanted.get(os.readlink(link))  # noqa: PTH115 (several times as quick)
            if path and os.lstat(link).st_mode & stat.S_IWUSR:  # a link's mode is the one its file was opened with
                found.add(path)
    return found


def _descriptors() -> Iterator[str]:
    for process in filter(str.isdecimal, _names_in("/proc")):
        folder = f"/proc/{process}/fd"
        for number in _names_in(folder):
            yield f"{folder}/{number}"


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208 (several times as quick)
    except OSError:
        return []


def ends_with_line(path: AnyPath, size: int) -> bool:
    """Whether a text file's first `size` bytes end with a line break, in any encoding that is read."""
    with path.open("rb") as file:
        file.seek(max(size - 4, 0))
        ending = file.read(min(size, 4))
    return ending.rstrip(b"\0").endswith((b"\n", b"\r"))
