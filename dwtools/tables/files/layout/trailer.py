"""A file's last row, where that is its sender's word on how many rows there are."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from dwtools.core.errors import DataError
from dwtools.core.names import plural
from dwtools.tables.files.grid import Record, filled
from dwtools.tables.files.layout import evidence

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
    is_tagged: bool = False  # with a word that is seldom a code, so it is sure once the user calls it a footer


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
        is_sure = len(cells) == 1 or _is_unlike(last, others)
        return Trailer(last, [int(stated[1] or stated[2])], is_sure, is_odd=False, counts_only_data=bool(stated[1]))
    counts = [int(word) for word in re.findall(r"(?<![\d.,/-])\d{1,18}(?![\d.,/-])", text) if not _DAY.fullmatch(word)]
    tag = _tag_of(cells, others)
    if tag:
        return _tagged(last, others, tag, counts)
    if len(cells) > 1 and len(others) > 1 and counts and _lacks_cells(last, others) and _starts_oddly(last, others):
        return Trailer(last, counts, is_sure=False, is_odd=_has_number_among_words(last, others))
    return None


def _tagged(last: Record, others: Sequence[Record], tag: str, counts: list[int]) -> Trailer | None:
    """Return a row that starts with a trailer's word. That may be a code too, so the row must also be unlike data."""
    has_gaps = len(filled(last)) < len(last.fields)
    is_unlike = _is_unlike(last, others)
    if tag == "T":
        is_sure = is_unlike and has_gaps
        return Trailer(last, counts, is_sure, is_odd=is_sure) if is_unlike else None
    is_bare = len(filled(last)) == 1 or bool(last.problem)  # as a row with too few fields has
    is_sure = is_unlike or (tag.isupper() and (is_bare or (has_gaps and not others)))
    has_like_codes = any(cell.isupper() and len(cell) == len(tag) for row in others for cell in filled(row)[:1])
    is_tagged = tag.isupper() and not has_like_codes  # as TRL has among currencies
    return Trailer(last, counts, is_sure, is_odd=is_sure or is_tagged, is_tagged=is_tagged)


def _tag_of(cells: Sequence[str], others: Sequence[Record]) -> str | None:
    """Return the word that marks a row as a trailer, unless rows above start with it too, or with like codes."""
    if not cells:
        return None
    tag = _TAG.fullmatch(cells[0])
    starts = [first for row in others for first in filled(row)[:1]]
    if len(cells) == 1 and (joined := _TAG_AND_COUNT.match(cells[0])):
        is_code = any(len(first) == len(cells[0]) and first[-1].isdigit() for first in starts)
        return None if is_code else joined[0]
    return tag[0].rstrip(":") if tag and cells[0] not in starts and cells != ["T"] else None


def _is_unlike(last: Record, others: Sequence[Record]) -> bool:
    """Return whether a row cannot be one more like the others."""
    return _starts_oddly(last, others) or _has_number_among_words(last, others)


def _starts_oddly(last: Record, others: Sequence[Record]) -> bool:
    """Return whether a row starts with a word, where the others have numbers, dates or codes with digits."""
    first = last.fields[0] or ""
    figures = evidence.figures_in(others, 0)
    return bool(first.strip() and figures) and evidence.shape_of(first.strip()) != evidence.shape_of(figures[0])


def _has_number_among_words(last: Record, others: Sequence[Record]) -> bool:
    numbers = (column for column, cell in evidence.cells_of(last).items() if cell.isdecimal())
    return any(evidence.kind_of_column(others, column) == "text" for column in numbers)


def _lacks_cells(last: Record, others: Sequence[Record]) -> bool:
    always = set.intersection(*(set(evidence.cells_of(row)) for row in others)) if others else set()
    return bool(always - evidence.cells_of(last).keys())


def check_stated_count(label: str, trailer: Trailer, count: int, other_rows: int = 0) -> None:
    """Refuse a file whose trailer states another number of rows than it has. Some senders count `other_rows` too."""
    allowed = [count] if trailer.counts_only_data else [count, count + other_rows]
    is_sure = trailer.is_sure or (trailer.is_tagged and other_rows > 0)
    if not is_sure or not trailer.counts or any(stated in allowed for stated in trailer.counts):
        return
    advice = "If that line is data, set footer=0."
    if not trailer.counts_only_data and not other_rows:
        advice = f"If its sender always counts the header and the trailer too, set footer=1. {advice}"
    raise DataError(
        f"{label} has {plural(count, 'row')}, and its trailer on line {trailer.row.line} states another number. "
        f"Fetch it again. {advice}",
        option="footer",
    )
