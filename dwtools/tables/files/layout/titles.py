"""Telling the header of a CSV file or a sheet from what stands above it: titles, comments and an export's details."""

import re
from collections import Counter
from collections.abc import Sequence

from dwtools.core.errors import DataError
from dwtools.tables.files.grid import Record, blank_lines, filled
from dwtools.tables.files.layout import evidence
from dwtools.tables.files.layout.evidence import is_value, looks_like_names, span

_COMMENT_STARTS = ("# ", "#TYPE ", "```")  # the last is a code block's fence
_HEADER_RECORD = re.compile(r"(?i)h|hdr|head|header")
_MOST_DETAILS = 15


def guess_header(label: str, rows: Sequence[Record]) -> Record:
    """Return the row of column names among a file's first rows that are not blank. A doubt is an error."""
    header = _names_beneath_titles(rows) or _first_row_of_table(label, rows)
    _refuse_table_above(label, [row for row in rows if row.line < header.line], header)
    if header == rows[0]:
        _refuse_details_as_header(label, rows)
    return header


def details_in(above: Sequence[Record]) -> list[Record]:
    """Return those of the rows above a header that have several cells, and no mark of being anything but data."""
    return [row for row in above if len(filled(row)) > 1 and not _is_marked(row)]


def _is_marked(row: Record) -> bool:
    """Return whether a row is a comment, a label with its value, or a sender's header record."""
    first, *others = filled(row) or [""]
    is_labelled = first.endswith(":") and not any(cell.endswith(":") for cell in others)
    is_record = _HEADER_RECORD.fullmatch(first) and re.search(r"\d", "".join(others))
    return first.startswith("#") or is_labelled or bool(is_record)


def _names_beneath_titles(rows: Sequence[Record]) -> Record | None:
    """Return the first row that is no title, comment or detail, if it is as wide as the table and looks like names."""
    usual_span = _usual_span([row for row in rows if len(filled(row)) > 1])
    for index, row in enumerate(rows):
        cells = filled(row)
        is_detail = index > 0 and len(cells) == 2 and span(row) < usual_span
        if not (_is_marked(row) or len(cells) == 1 or is_detail):
            is_header = index > 0 and span(row) >= usual_span and looks_like_names(row, rows[index + 1 :])
            is_clear = is_header and not _may_be_header(rows[index - 1], row, rows[index + 1 :], usual_span)
            return row if is_clear else None
    return None


def _may_be_header(marked: Record, row: Record, below: Sequence[Record], usual_span: int) -> bool:
    """Return whether a row such as `#name,type` may be the header just as well as the row beneath it."""
    if span(marked) < usual_span or row.line > marked.line + 1 or _HEADER_RECORD.fullmatch(filled(marked)[0]):
        return False
    if re.fullmatch(r"#[^\W\d]+", filled(marked)[0]) and not any(" " in cell for cell in filled(marked)):
        return True
    share = evidence.share_of_usual_names(row)
    return not _heads_values(row, below) and (share < 0.5 or share <= evidence.share_of_usual_names(marked))


def _usual_span(rows: Sequence[Record]) -> int:
    spans = Counter(map(span, rows))
    return max(spans, key=lambda each: (spans[each], each), default=0)


def _first_row_of_table(label: str, rows: Sequence[Record]) -> Record:
    """Return the first row as wide as the table, if all above it are titles or are set off from it by a blank line."""
    first = rows[0]
    if len(filled(first)) >= max(map(span, rows)) or len(rows) == 1:
        return first
    usual_span = _usual_span(rows)
    index = _first_full_row(rows, usual_span)
    if index == 0:
        return first
    above = rows[:index]
    candidate = rows[index]
    if all(map(_is_comment, above)):
        return candidate

    # The rows above may just as well be a header that is too short, unless the candidate plainly is the header.
    is_set_off = candidate.line > above[-1].line + 1
    are_titles = all(len(filled(row)) == 1 for row in above)
    heads_values = _heads_values(candidate, rows[index + 1 :])
    is_apart = is_set_off or are_titles
    may_be_title = (heads_values and len(first.fields) < usual_span) or (len(filled(first)) == 1 and usual_span > 2)
    if not is_apart and not may_be_title:
        return first
    is_plainly_header = (heads_values and is_apart) or (are_titles and is_set_off)
    if is_plainly_header and not all(map(is_value, filled(candidate))):
        return candidate
    raise DataError(
        f"{label}: line {first.line} has fewer fields than line {candidate.line}, so it may be a title or the "
        "header. Give the header's line with header=, or the right separator with delimiter=."
    )


def _first_full_row(rows: Sequence[Record], usual_span: int) -> int:
    """Return the index of the first row that is as wide as the table.

    One cell far to the right is a title, unless the table has no other kind of row.
    """
    wide = [i for i, row in enumerate(rows) if span(row) >= usual_span]
    return next((i for i in wide if len(filled(rows[i])) > 1 or span(rows[i]) <= 2), wide[0])


def _is_comment(row: Record) -> bool:
    cells = filled(row)
    return bool(cells) and cells[0].startswith(_COMMENT_STARTS)


def _heads_values(row: Record, below: Sequence[Record]) -> bool:
    """Return whether a row has something other than a number or a date above a column of those."""
    return any(evidence.is_column_of_values(below, i) for i, name in enumerate(row.fields) if not is_value(name))


def _refuse_table_above(label: str, above: Sequence[Record], header: Record) -> None:
    """Refuse a file in which the rows above the header are a table of their own."""
    details = details_in(above)
    if len(details) < 2:
        return
    first, *others = details
    has_figures = len(others) > 1 or evidence.figures_in(others, 0)  # one date beside its label shows nothing
    has_names = (has_figures and evidence.heads_figures(first, others)) or evidence.share_of_usual_names(first) == 1
    if has_names or len(details) > _MOST_DETAILS:
        raise DataError(
            f"{label} seems to hold two tables, from line {first.line} and from line {header.line}. Save each as a "
            f"file of its own, or set header={header.line} to read the second.",
            option="header",
        )


def _refuse_details_as_header(label: str, rows: Sequence[Record]) -> None:
    """Refuse a first row that has a date or a number, or a blank line beneath it, if column names follow it."""
    first = rows[0]
    has_value = evidence.has_value(first)
    is_set_off = len(rows) > 2 and blank_lines(first, rows[1]) > blank_lines(rows[1], rows[2])
    if not has_value and not (is_set_off and not evidence.share_of_usual_names(first)):
        return
    for index, row in enumerate(rows[1:_MOST_DETAILS], 1):
        has_names = evidence.share_of_usual_names(row) >= (0.5 if has_value else 0.25)
        if span(row) >= span(first) and evidence.may_be_names(row) and has_names:
            raise DataError(
                f"{label}: line {first.line} may be a title or the header, since line {row.line} looks like column "
                "names. Give the header's line with header=.",
                option="header",
            )
        if len(filled(row)) >= _usual_span(rows[index:]):
            return
