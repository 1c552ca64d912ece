"""Notes: what a load or a verification has to say, each with a code that programs go by."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Self

# The ledger stores these.
#   info: nothing need be done.
#   restated: the load changed what the table says of the past.
#   review: doubtful pairs of a deduplication wait for a steward.
#   attention: a figure in the table is wrong, stale or incomplete, and no held row shows that. The run is not green.
#       Every later load must write the note again, until someone has dealt with the cause.
#   failure: why the load failed or halted, unless one of the next three says it better.
#   skipped: a table that this one needs did not load.
#   delete_guard: the load would have deleted too many rows.
#   needs_adopt: a plan's table belongs to another load.
Code = Literal["info", "restated", "review", "attention", "failure", "skipped", "delete_guard", "needs_adopt"]

_LABELS: dict[Code, str] = {
    "restated": "Restated: ",
    "review": "Left apart for review: ",
    "attention": "Needs attention: ",
    "skipped": "Skipped: ",
}


class Note(str):
    """A sentence for people. As a string it is its text, after a label if its code has one.

    What is made from it as a string has no code, so pass the note itself on.
    """

    text: str
    code: Code
    planned: str | None  # what to say instead where nothing was written, as in a dry run

    def __new__(cls, text: str, code: Code = "info", planned: str | None = None) -> Self:
        note = super().__new__(cls, _LABELS.get(code, "") + text)
        note.text = text
        note.code = code
        note.planned = planned
        return note

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.text, self.code, self.planned

    def reworded(self, reword: Callable[[str], str]) -> "Note":
        """Return the note with another text and the same code."""
        return Note(reword(self.text), self.code, self.planned and reword(self.planned))

    def as_planned(self) -> "Note":
        """Return the note as it reads where nothing was written, and so nothing was restated."""
        if self.planned is None:
            return self
        return Note(self.planned, "info" if self.code == "restated" else self.code)


def attention_note(text: str) -> Note:
    """Return a note that keeps its run from being green. The text gives what was found and the next step."""
    return Note(text, "attention")


def texts_of(notes: Iterable[Note], code: Code) -> list[str]:
    """Return the texts of the notes that have a code, each once."""
    return list(dict.fromkeys(note.text for note in notes if note.code == code))
