"""A file's last row, where that is its sender's word on how many rows there are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dwtools.core.errors import DataError
from dwtools.core.names import plural
from dwtools.tables.files import evidence
from dwtools.tables.files.grid import Record, filled

_TAG = re.compile(r"(?i)(trailer|trlr?|tlr|footer|eof)(?![^\W\d_])|(?-i:T)(?= \d)")
_COUNT = re.compile(
    r"(?i)\(?(\d+) (?:rows?|records?)(?: affected| selected| returned| exported)?\)?\.?"
    r"|(?:(?:record|row)s? ?count|(?:total|number of) (?:records|rows)) ?[:=]? ?(\d+)"
)
_DAY = re.compile(r"(19|20)\d\d[01]\d[0-3]\d(\d{4,6})?")


@dataclass(frozen=True)
class Trailer:
    row: Record
    counts: list[int]  # its whole numbers, of which any may be the count of rows
    is_sure: bool  # it says what it is
    is_odd: bool  # it is unlike the rows above


def find_trailer(tail: Sequence[Record]) -> Trailer | None:
    """Return the last of a file's rows, if it may be a trailer."""
    if not tail:
        return None
    *others, last = tail
    text = " ".join(filled(last))
    if (stated := _COUNT.fullmatch(text)) and not any(_COUNT.fullmatch(" ".join(filled(row))) for row in others):
        is_alone = len(filled(last)) == 1
        return Trailer(last, [int(stated[1] or stated[2])], is_sure=is_alone or _is_odd(last, others), is_odd=False)
    tag = _TAG.match(text)
    if not tag:
        return Trailer(last, [], is_sure=False, is_odd=True) if _is_odd(last, others) else None
    words = re.split(r"[\s:=]+", text[tag.end() :])
    counts = [int(word) for word in words if word.isdecimal() and len(word) < 19 and not _DAY.fullmatch(word)]
    is_sure = tag[0].isupper() and (_is_odd(last, others) or not _may_be_a_code(filled(last)[0], others))
    return Trailer(last, counts, is_sure, is_odd=is_sure or _is_odd(last, others))


def _is_odd(last: Record, others: Sequence[Record]) -> bool:
    """Return whether a row lacks a cell that all others have, and has a whole number where they have words."""
    cells = evidence.cells_of(last)
    if len(others) < 2 or len(cells) < 2:
        return False
    always = set.intersection(*(set(evidence.cells_of(row)) for row in others))
    has_count = any(
        cell.isdecimal() and column in always and not re.search(r"\d", "".join(evidence.values_in(others, column)))
        for column, cell in cells.items()
    )
    return has_count and bool(always - cells.keys())


def _may_be_a_code(cell: str, others: Sequence[Record]) -> bool:
    """Return whether the rows above start with various words in capitals too, as a list of currencies does."""
    starts = {first for row in others for first in filled(row)[:1]}
    return sum(first.isupper() and first.replace(" ", "").isalpha() for first in starts) > 1 or cell in starts


def check_stated_count(label: str, trailer: Trailer, count: int, other_rows: int = 0) -> None:
    """Refuse a file whose trailer states another number of rows than it has. Some senders count `other_rows` too."""
    allowed = (count, count + other_rows)
    if not trailer.is_sure or not trailer.counts or any(stated in allowed for stated in trailer.counts):
        return
    raise DataError(
        f"{label} has {plural(count, 'row')}, and its trailer on line {trailer.row.line} states another number. "
        "Fetch it again. If the sender also counts the header and the trailer, set footer=1. If that line is data, "
        "set footer=0.",
        option="footer",
    )
