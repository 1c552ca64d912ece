"""Finding the header of a CSV file or a sheet, among titles, underlining and rows of units."""

import re
from collections import Counter
from collections.abc import Sequence

from dwtools.core.errors import DataError
from dwtools.tables.conversion import dates, numbers
from dwtools.tables.conversion.text import Spelling
from dwtools.tables.files.grid import MAX_COLUMNS, Layout, Record, filled, is_value
from dwtools.tables.files.options import FileOptions

_PERIOD = re.compile(r"\s*(19|20)\d\d(0[1-9]|1[0-2])?\s*")  # a year or a month, which may well name a column
_NO_VALUE = re.compile(r"(?i)n/?a|n\.a\.|nan|null|none|unknown|missing|tbd|#.+|[-.?*]*|\\N")
_COMMENT_STARTS = ("# ", "#TYPE ", "```")  # the last is a code block's fence


def find_layout(label: str, sample: Sequence[Record], options: FileOptions) -> Layout:
    """Return the column names and where the data starts, going by a file's first rows. A doubt is an error."""
    rows = [record for record in sample if filled(record) or record.problem]
    if not rows:
        raise DataError(f"{label} has no header and no rows, as a failed export would leave it. Export it again.")
    if options.header == 0:
        return _layout_without_header(rows, options.first_row or 1)

    header = _header_row(label, rows, options)
    below = [row for row in rows if row.line > header.line]
    underlining = None
    if below and not options.first_row and options.footer != 0 and _underlines(below[0], header):
        underlining = below.pop(0)
    if options.header is None:
        _refuse_data_as_header(label, header, below)
    names = _column_names(label, header, below)

    units_line = None
    if options.first_row is None and _has_units_row(below):
        units_line = below[0].line
        if options.header is None:
            _refuse_two_row_header(label, header, names, below[0])
    first_row = options.first_row or (underlining or header).line + 1
    return Layout(names, header.line, first_row, units_line, underlining)


def _layout_without_header(rows: Sequence[Record], first_row: int) -> Layout:
    widths = Counter(len(row.fields) for row in rows if row.line >= first_row)
    width = widths.most_common(1)[0][0] if widths else 1
    return Layout(tuple(f"column_{i + 1}" for i in range(width)), 0, first_row)


def _header_row(label: str, rows: Sequence[Record], options: FileOptions) -> Record:
    """Return the row that `header=` names, or else the one that looks like the header."""
    if options.header:
        header = next((row for row in rows if row.line == options.header), None)
    else:
        header = _guess_header(label, rows)
    if header is None:
        raise DataError(f"{label} has no column names on line {options.header}, where header= says they are.")
    if header.problem:
        raise DataError(f"{label}, line {header.line}: {header.problem}")
    return header


def _guess_header(label: str, rows: Sequence[Record]) -> Record:
    """Return the first row as wide as the table, if all above it are titles or are set off from it by a blank line."""
    first = rows[0]
    if len(filled(first)) >= max(map(_span, rows)) or len(rows) == 1:
        return first
    spans = Counter(map(_span, rows))
    usual_span = max(spans, key=lambda span: (spans[span], span))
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
    if not is_apart and not (heads_values and len(first.fields) < usual_span):
        return first
    is_plainly_header = (heads_values and is_apart) or (are_titles and is_set_off)
    if is_plainly_header and not all(map(is_value, filled(candidate))):
        return candidate
    raise DataError(
        f"{label}: line {first.line} has fewer fields than line {candidate.line}, so it may be a title or the "
        "header. Give the header's line with header=, or the right separator with delimiter=."
    )


def _span(row: Record) -> int:
    """Return how many fields a row has, up to the last that is not blank."""
    return max((i + 1 for i, field in enumerate(row.fields) if field and not field.isspace()), default=0)


def _first_full_row(rows: Sequence[Record], usual_span: int) -> int:
    """Return the index of the first row that is as wide as the table.

    One cell far to the right is a title, unless the table has no other kind of row.
    """
    wide = [i for i, row in enumerate(rows) if _span(row) >= usual_span]
    return next((i for i in wide if len(filled(rows[i])) > 1 or _span(rows[i]) <= 2), wide[0])


def _is_comment(row: Record) -> bool:
    cells = filled(row)
    return bool(cells) and cells[0].startswith(_COMMENT_STARTS)


def _typed_values(rows: Sequence[Record], column: int) -> list[str]:
    """Return a column's values if all of them are numbers or dates, and otherwise none."""
    values = [value for row in rows if column < len(row.fields) and (value := row.fields[column])]
    return values if all(map(is_value, values)) else []


def _heads_values(row: Record, below: Sequence[Record]) -> bool:
    """Return whether a row has something other than a number or a date above a column of those."""
    return any(not is_value(name) and _typed_values(below, i) for i, name in enumerate(row.fields))


def _underlines(row: Record, header: Record) -> bool:
    """Return whether a row is the dashes that sqlcmd, SQL*Plus, psql and Markdown put beneath the names.

    Just two dashes may stand for no value.
    """
    cells = "|".join(filled(row))
    runs = re.findall("-+", cells)
    names = filled(header)
    if cells.strip("-+:|") or len(runs) != len(names):
        return False
    return all(len(run) >= min(len(name), 3) for run, name in zip(runs, names, strict=True)) and "---" in cells


def _refuse_data_as_header(label: str, header: Record, below: Sequence[Record]) -> None:
    """Refuse a header that has one more number or date above each column of them. Periods and gaps do not count."""
    if list(header.fields) == [None, *map(str, range(len(header.fields) - 1))]:  # as pandas names an array's columns
        return
    alike = []
    for i, name in enumerate(header.fields):
        if name and (values := _typed_values(below, i)):
            is_period = _PERIOD.fullmatch(name) and not all(map(_PERIOD.fullmatch, values))
            if not is_period and not _NO_VALUE.fullmatch(name.strip()):
                alike.append(_kind(name) == _kind(values[0]))
    if alike and all(alike):
        raise DataError(
            f"{label}, line {header.line}: this looks like a row of data, not like column names. "
            f"Set header=False if the file has none, or header={header.line} if these are its names."
        )


def _kind(cell: str) -> str:
    if dates.looks_like_date(cell.strip(), Spelling()):
        return "date"
    return "number" if numbers.LOOKS_LIKE.fullmatch(cell.strip()) else "text"


def _column_names(label: str, header: Record, below: Sequence[Record]) -> tuple[str, ...]:
    names = [(field or "").strip() for field in header.fields]
    width = len(names)
    if width > MAX_COLUMNS:
        raise DataError(f"{label} has {width:,} columns, and dwtools reads up to {MAX_COLUMNS:,}. Check delimiter=.")
    # Some programs end every row but the header with a separator.
    if len(below) > 1 and all(len(row.fields) == width + 1 and not row.fields[-1] for row in below):
        names.append("")
    return tuple(names)


def _has_units_row(below: Sequence[Record]) -> bool:
    """Return whether the first row has words in, or leaves blank, every column of numbers or dates."""
    if len(below) < 3:
        return False
    first, *rest = below
    cells = [(field or "").strip() for i, field in enumerate(first.fields) if len(_typed_values(rest, i)) > 1]
    is_only_dashes = "-" in cells and not any(map(str.isalnum, "".join(filled(first))))
    if is_only_dashes:
        return True
    words = [cell for cell in cells if not _NO_VALUE.fullmatch(cell) and not re.search(r"\d\d|^\d", cell)]
    return len(cells) > 1 and bool(words) and all(cell in words or not cell for cell in cells)


def _refuse_two_row_header(label: str, header: Record, names: Sequence[str], second: Record) -> None:
    """Refuse a header that has gaps, if the row of words beneath it has none."""
    span = _span(second)
    if not all(names[:span]) and len(filled(second)) == span:
        raise DataError(
            f"{label} seems to have a header of two rows, lines {header.line} and {second.line}. "
            f"Set header={second.line} to take the column names from the second."
        )
