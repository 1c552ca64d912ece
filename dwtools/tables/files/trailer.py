"""A file's last row, where that is its sender's word on how many rows there are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dwtools.core.errors import DataError
from dwtools.core.names import plural
from dwtools.tables.files import evidence
from dwtools.tables.files.grid import Record, filled

_WORD = r"(trailer|trlr?|tlr|footer|eof)"
_TAG = re.compile(rf"(?i){_WORD}:?|(?-i:T)")  # as a row's first cell
_TAG_AND_COUNT = re.compile(rf"(?i){_WORD}(?=[\s:=]+\d|\d{{5}})")  # at the start of its only cell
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
    counts_only_data: bool = False  # as a query tool's count does


def find_trailer(tail: Sequence[Record]) -> Trailer | None:
    """Return the last of a file's rows, if it may be a trailer."""
    if not tail:
        return None
    *others, last = tail
    if others and " ".join(filled(last)).startswith("Completion time: "):  # as SQL Server's tools write
        *others, last = others
    cells = filled(last)
    text = " ".join(cells)
    if (stated := _COUNT.fullmatch(text)) and not any(_COUNT.fullmatch(" ".join(filled(row))) for row in others):
        is_sure = len(cells) == 1 or _is_odd(last, others)
        return Trailer(last, [int(stated[1] or stated[2])], is_sure, is_odd=False, counts_only_data=bool(stated[1]))
    tag = _tag_of(cells, others)
    if not tag:
        return Trailer(last, [], is_sure=False, is_odd=True) if _is_odd(last, others) else None
    words = re.split(r"[\s:=]+", text[tag.end() :])
    counts = [int(word) for word in words if word.isdecimal() and len(word) < 19 and not _DAY.fullmatch(word)]
    is_sure = tag[0].isupper() and (_is_odd(last, others) or not _may_be_a_code(filled(last)[0], others))
    return Trailer(last, counts, is_sure, is_odd=is_sure or _is_odd(last, others))


def _tag_of(cells: Sequence[str], others: Sequence[Record]) -> re.Match[str] | None:
    """Return the word that marks a row as a trailer, unless the rows above start with it too."""
    if len(cells) == 1:
        tag = _TAG_AND_COUNT.match(cells[0]) or (_TAG.fullmatch(cells[0]) if len(cells[0]) > 1 else None)
    else:
        tag = _TAG.fullmatch(cells[0]) if cells else None
    starts = (first for row in others for first in filled(row)[:1])
    is_usual = tag and len(tag[0]) > 1 and any(first.startswith(tag[0]) for first in starts)
    return None if is_usual else tag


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
    allowed = [count] if trailer.counts_only_data else [count, count + other_rows]
    if not trailer.is_sure or not trailer.counts or any(stated in allowed for stated in trailer.counts):
        return
    advice = "If that line is data, set footer=0."
    if not trailer.counts_only_data and not other_rows:
        advice = f"If its sender always counts the header and the trailer too, set footer=1. {advice}"
    raise DataError(
        f"{label} has {plural(count, 'row')}, and its trailer on line {trailer.row.line} states another number. "
        f"Fetch it again. {advice}",
        option="footer",
    )
