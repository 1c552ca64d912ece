"""Reading what ledgers before format 3 recorded only as sentences, in `dw_loads.message`.

Those rows are never rewritten, since the trail holds their hashes. The sentences here are the ones that releases 0.1.0
and 0.2.0 wrote, and do not follow today's wording.
"""

import ast
import re

from dwtools.core.notes import Code, Note
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import LOADS

_STARTS: dict[Code, str] = {
    "restated": "Restated: ",
    "review": "Left apart for review: ",
    "attention": "Needs attention: ",
}
_SKIPPED = "Skipped: "
_NEEDS_ADOPT = " For a table of a plan, run dwtools load once with: -p adopt true"
_DELETE_GUARD = "max_delete"
_VANISHED = re.compile(r"""^Column ('.*'|".*") is not in the source\.""", re.MULTILINE)


def notes_in(message: str, status: str) -> tuple[Note, ...]:
    """Return the notes that an entry's message stands for. A failure has one, and a success one to a line."""
    if status in ("failed", "halted"):
        return (_failure_in(message, status),)
    return tuple(_note_in(line) for line in message.split("\n") if line)


def _failure_in(message: str, status: str) -> Note:
    if message.startswith(_SKIPPED):
        return Note(message.removeprefix(_SKIPPED), "skipped")
    if _NEEDS_ADOPT in message:
        return Note(message, "needs_adopt")
    if status == "halted" and _DELETE_GUARD in message:
        return Note(message, "delete_guard")
    return Note(message, "failure")


def _note_in(line: str) -> Note:
    for code, start in _STARTS.items():
        if line.startswith(start):
            return Note(line.removeprefix(start), code)
    return Note(line)


def vanished_columns(ledger: Ledger, table: str) -> list[str]:
    """Return the columns that left a table's source under release 0.1.0. Only that night's message names them."""
    loads = ledger.table(LOADS)
    has_note = loads.c.message.like("%is not in the source.%")
    is_later_load = loads.c.load_mode != "initial"  # an adopted table's own columns were noted too
    entries = ledger.rows(LOADS, has_note, is_later_load, table_name=table)
    return [ast.literal_eval(name) for entry in entries for name in _VANISHED.findall(entry["message"])]
