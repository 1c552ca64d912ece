"""The errors dwtools raises. Each names the object, what was found and the next step."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from dwtools.core.passwords import hide_url_passwords


class Error(Exception):
    """Base of every error that dwtools raises."""

    def __str__(self) -> str:
        """A message may quote what it was given, and that may be a URL where a path or a name belongs."""
        return hide_url_passwords(super().__str__())

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows. The message says what to do, and dwtools' own frames would bury it."""
        return [f"{type(self).__name__}: {self}"]


class ConfigError(Error):
    """An argument, a plan or a connection is wrong."""


class OwnershipError(ConfigError):
    """A table was loaded in another way, and `adopt` would let this load go on."""


class DataError(Error):
    """The data cannot be read or kept as it is."""


class HaltError(DataError):
    """A load stopped before writing, because it would have removed rows without leave."""


class EngineError(Error):
    """A database could not be reached, or refused a statement."""


class TransientError(EngineError):
    """The same work may succeed later: a connection broke, a transaction lost a race, or a disk is full."""


@contextmanager
def needing_room(subject: str) -> Iterator[None]:
    """A full disk is as transient when Python meets it as when a database does."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TransientError(
            f"{subject}: a disk is full. Make room in the project's folder and in the temporary one."
        ) from None
