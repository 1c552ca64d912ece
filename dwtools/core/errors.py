"""The errors dwtools raises. Each names the object, what was found and the next step."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from dwtools.core.notes import Code, Note
from dwtools.core.passwords import hide_url_passwords


class Error(Exception):
    """Base of every error that dwtools raises. Its message is for people, and code goes by its type and its fields."""

    place = ""  # what its message starts with, once a `SourceLocation` has cited it
    cites_line = False  # its message already names the line of a YAML file that is at fault

    def __init__(
        self,
        message: str = "",
        *,
        option: str | Sequence[str | int] = (),
        value: object = None,
        code: Code = "failure",
        unopened: str | None = None,
    ) -> None:
        """
        Args:
            message: The object, what was found and the next step.
            option: The options that are at fault, or that would fix it. A number is a place in the list before it.
            value: The name or path at fault, as the user gave it. It is never a cell's value.
            code: What the ledger records it as.
            unopened: The label of a database, if the cause is that it could not be opened.
        """
        super().__init__(message)
        self.options: tuple[str | int, ...] = (option,) if isinstance(option, str) else tuple(option)
        self.value = None if value is None else hide_url_passwords(str(value))
        self.code = code
        self.unopened = unopened

    def reword(self, message: str) -> Self:
        """Give it another message, and keep its type and its fields."""
        self.args = (message,)
        return self

    def as_note(self) -> Note:
        """Return what the ledger records of it."""
        return Note(str(self), self.code)

    def __str__(self) -> str:
        """Return the message without passwords. It may quote a URL that was given in place of a path or a name."""
        return hide_url_passwords(super().__str__())

    def _render_traceback_(self) -> list[str]:
        """Return what a notebook shows: just the message, which dwtools' own frames would bury."""
        return [f"{type(self).__name__}: {self}"]


class ConfigError(Error):
    """An argument, a plan or a connection is wrong."""


class OwnershipError(ConfigError):
    """A table was loaded in another way, and `adopt` would let this load go on."""


class DataError(Error):
    """The data cannot be read or kept as it is."""


class SkippedError(DataError):
    """A table was not loaded, because others that it needs were not."""

    def __init__(self, causes: Sequence[str]) -> None:
        self._note = Note(f"{', '.join(causes)} did not load.", "skipped")
        super().__init__(self._note, code="skipped")

    def as_note(self) -> Note:
        return self._note


class HaltError(DataError):
    """A load stopped before writing, because it would have removed rows without leave."""


class EngineError(Error):
    """A database could not be reached, or refused a statement."""

    database: str | None = None  # the label of the one that gave the error, if one did
    engine_code: str | None = None  # the engine's own name for the error, where dwtools goes by that


class OutOfMemoryError(EngineError):
    """DuckDB needed more memory than it may use."""


class TransientError(EngineError):
    """The same work may succeed later: a connection broke, a transaction lost a race, or a disk is full."""


@contextmanager
def needing_room(subject: str) -> Iterator[None]:
    """Within the block, raise a `TransientError` for a full disk, as when a database meets one."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise TransientError(
            f"{subject}: a disk is full. Make room in the project's folder and in the temporary one."
        ) from None
