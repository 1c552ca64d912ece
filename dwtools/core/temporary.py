"""Temporary folders. They hold source rows, so each is private, and what a dead process left is removed by the next.

A folder's process holds a lock on a file in it, which the system releases however the process ends. So a folder whose
lock can be taken is abandoned. Process ids would not tell that: they are reused, and differ between containers.
"""

import os
import re
import shutil
import stat
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

_NAME = re.compile(r"\.?dwtools-\w{8}")
_LOCK = "dwtools.lock"
_HELD = "dwtools.held"  # made once the lock is taken, so that a folder is not removed while it is being set up
_FILES = "files"

_ours: set[str] = set()  # the names of this process's folders
_shared: "weakref.WeakValueDictionary[tuple[int, str], TemporaryFolder]" = weakref.WeakValueDictionary()


class TemporaryFolder:
    """An empty folder at `path`, which lasts until it is removed, is no longer referred to, or the process ends."""

    def __init__(self, root: Path, lock: FileLock) -> None:
        self.root = root
        self.path = root / _FILES
        self.remove = weakref.finalize(self, _remove_own, root, lock, os.getpid())

    @classmethod
    def make(cls, parent: Path | None = None) -> "TemporaryFolder":
        """Make one in the system's temporary folder, or else hidden in `parent`. First remove any abandoned ones."""
        _remove_abandoned(Path(tempfile.gettempdir()))
        if parent:
            _remove_abandoned(parent)
        root = Path(tempfile.mkdtemp(prefix=".dwtools-" if parent else "dwtools-", dir=parent)).absolute()
        _ours.add(root.name)
        lock = FileLock(root / _LOCK, blocking=False, thread_local=False)
        folder = cls(root, lock)
        with suppress(OSError):  # some file systems have no locks
            lock.acquire()
            (root / _HELD).touch()
        folder.path.mkdir(0o700)
        return folder

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def folder_for(owner: object) -> Path:
    """Make a temporary folder that lasts as long as `owner`.

    All of these share one lock, since a program may keep more results than it may have open files.
    """
    place = (os.getpid(), tempfile.gettempdir())
    home = _shared.get(place)
    if home is None or not home.path.is_dir():  # the system clears old files out of its temporary folder
        home = TemporaryFolder.make()
        _shared[place] = home
    folder = Path(tempfile.mkdtemp(dir=home.path))
    weakref.finalize(owner, _remove_part, folder, home, os.getpid())
    return folder


def _remove_part(folder: Path, home: TemporaryFolder, maker: int) -> None:
    """Remove a folder of `folder_for`. Until then, the pending call keeps `home` alive."""
    if os.getpid() == maker:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_own(root: Path, lock: FileLock, maker: int) -> None:
    if os.getpid() != maker:  # a forked child is ending, and its parent still uses the folder
        return
    shutil.rmtree(root / _FILES, ignore_errors=True)  # first, so that no kill can leave rows without the lock file
    with suppress(OSError):
        lock.release()
    shutil.rmtree(root, ignore_errors=True)
    _ours.discard(root.name)


def _remove_abandoned(parent: Path) -> None:
    """Remove the folders that this account's dead processes left in `parent`. No link is followed."""
    try:
        names = os.listdir(parent)  # noqa: PTH208 - far quicker in a crowded folder
    except OSError:
        return
    for name in names:
        if name in _ours or not _NAME.fullmatch(name):
            continue
        root = parent / name
        with suppress(OSError):  # it is in use, or has gone meanwhile
            if _is_own_folder(root) and (root / _HELD).exists() and not (root / _LOCK).is_symlink():
                with FileLock(root / _LOCK, blocking=False):
                    shutil.rmtree(root / _FILES, ignore_errors=True)
                shutil.rmtree(root, ignore_errors=True)


def _is_own_folder(path: Path) -> bool:
    found = path.lstat()
    is_own = not hasattr(os, "geteuid") or found.st_uid == os.geteuid()  # on Windows each account has its own parent
    return is_own and stat.S_ISDIR(found.st_mode)
