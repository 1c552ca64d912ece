"""Notes that keep a load from being green.

A load writes one when it knows that a figure in its table is wrong, stale or incomplete, and no held row shows that.
It must write the note again in every later load, until someone has dealt with the cause.
"""

from collections.abc import Iterable

NEEDS_ATTENTION = "Needs attention: "


def attention_note(text: str) -> str:
    """Return a note that makes its load need attention. The text gives what was found and the next step."""
    return NEEDS_ATTENTION + text


def attention_in(notes: Iterable[str]) -> list[str]:
    """Return the texts of the notes that need attention, each once."""
    texts = (note.removeprefix(NEEDS_ATTENTION) for note in notes if note.startswith(NEEDS_ATTENTION))
    return list(dict.fromkeys(texts))
