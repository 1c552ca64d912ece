"""Named locks as files, for engines that have no locks of their own. They exclude only runs on the same machine."""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from dwtools.core.address import Address
from dwtools.core.errors import EngineError, needing_room
from dwtools.dialects import file_modes

# A function that takes a lock if it is free and returns whether it did, and a function that releases it.
Lock = tuple[Callable[[], bool], Callable[[], object]]


def folder_of_file(database: Path) -> Path:
    """Return the folder for a database file's locks, which is beside it."""
    return database.with_name(f".{database.name}.locks")


def folder_of_server(place: str) -> Path:
    """Return the folder for a server's locks, which is in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache / "dwtools" / hashlib.sha256(place.encode()).hexdigest()[:32]


def file_lock(address: Address, file: Path) -> Lock:
    """Make a lock file's folder, and return the lock, which is not yet taken."""
    folder = file.parent
    mode = _make_folder(address, folder)
    lock = FileLock(file, blocking=False, thread_local=False, mode=mode)

    def acquire() -> bool:
        try:
            with needing_room(address.label):
                lock.acquire()
        except Timeout:
            return False
        except OSError as error:
            raise EngineError(f"{address.label}: cannot make locks in {folder}: {error.strerror}.") from None
        return True

    return acquire, lock.release


def is_held(file: Path, can_lock: Callable[[], bool]) -> bool:
    """Return whether a lock file is held, without creating it. Windows has no flock, so there `can_lock` tries it."""
    try:
        with file.open("rb") as opened:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return False
        return not can_lock()
    except FileNotFoundError:
        return False
    except OSError:  # it is held, or we may not look
        return True


def _make_folder(address: Address, folder: Path) -> int:
    """Make the folder of lock files, and return the mode for them. If that fails, taking a lock will say why."""
    with suppress(OSError):
        if database := address.path:
            database.parent.mkdir(parents=True, exist_ok=True)
            file_modes.folder_beside(database, folder)
            return file_modes.mode_beside(database)
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return 0o600
