"""Notes about work, which a dry run or a promotion must not tell as if it had been done."""


class WorkNote(str):
    """A note of what a load did. It also knows how to say that the load would do it."""

    __slots__ = ("planned",)
    planned: str


def work_note(done: str, planned: str) -> str:
    """Return the note `done`, which `as_planned` turns into `planned`."""
    note = WorkNote(done)
    note.planned = planned
    return note


def as_planned(note: str) -> str:
    """Return a note as it reads where nothing was written."""
    return note.planned if isinstance(note, WorkNote) else note
