"""The column names of a CSV file or a sheet, and the line on which its data starts."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce

from dwtools.core.errors import DataError
from dwtools.tables.files.grid import MAX_COLUMNS, Layout, Record, filled
from dwtools.tables.files.layout import evidence
from dwtools.tables.files.layout.evidence import PERIOD, cells_of, kind_of
from dwtools.tables.files.layout.titles import details_in, guess_header
from dwtools.tables.files.options import FileOptions

_MOST_HEADER_ROWS = 3
_R_VALUE = r""""[^"]*"|\b(NA|NaN|Inf|TRUE|FALSE)\b|\de[-+]"""  # all that R writes with letters


def find_layout(label: str, sample: Sequence[Record], options: FileOptions) -> Layout:
    """Return the column names and where the data starts, going by a file's first rows. A doubt is an error."""
    rows = [record for record in sample if filled(record) or record.problem]
    if not rows:
        raise DataError(f"{label} has no header and no rows, as a failed export would leave it. Export it again.")
    if options.header == 0:
        return _layout_without_header(rows, options.first_row or 1)

    heading = _header_rows(label, rows, options)
    header = reduce(_joined, heading)
    below = [row for row in rows if row.line > header.line]
    underlining = None
    if below and not options.first_row and options.footer != 0 and _underlines(below[0], header):
        underlining = below.pop(0)
        heading.append(underlining)
    details = []
    if options.header is None:
        _refuse_data_as_header(label, header, below)
        details = details_in([row for row in rows if row.line < header.line])
    names = _column_names(label, header, below)

    more = []
    if options.first_row is None and below:
        below = [_without_nulls(row, names, options) for row in below]
        may_be_title = options.header is None and len(names) == 2 and not names[0].startswith("#")
        more = _more_header_rows(below, may_follow_title=may_be_title)
        if options.header is None and (more or _has_periods_over_others(below)):
            _refuse_two_row_header(label, header, names, below[0])
    first_row = options.first_row or (underlining or header).line + 1
    return Layout(names, header.line, first_row, heading, [row.line for row in more], underlining, details)


def _layout_without_header(rows: Sequence[Record], first_row: int) -> Layout:
    widths = Counter(len(row.fields) for row in rows if row.line >= first_row)
    width = widths.most_common(1)[0][0] if widths else 1
    return Layout(tuple(f"column_{i + 1}" for i in range(width)), 0, first_row)


def _header_rows(label: str, rows: Sequence[Record], options: FileOptions) -> list[Record]:
    """Return the rows that `header=` names, or else the one that looks like the header."""
    by_line = {row.line: row for row in rows}
    if lacked := [line for line in options.header_lines if line not in by_line]:
        raise DataError(f"{label} has no column names on line {lacked[0]}, where header= says they are.")
    found = [by_line[line] for line in options.header_lines] or [guess_header(label, rows)]
    for row in found:
        if row.problem:
            raise DataError(f"{label}, line {row.line}: {row.problem}")
    return found


def _joined(upper: Record, lower: Record) -> Record:
    """Return two rows of names as one. An upper name also covers the lower names to its right that have none."""
    groups = cells_of(upper)
    own = cells_of(lower)
    names = []
    group = ""
    for column in range(max(len(upper.fields), len(lower.fields))):
        if column in groups or column not in own or column - 1 not in own:
            group = groups.get(column, "")
        names.append(f"{group} {own.get(column, '')}".strip())
    return Record(lower.line, names)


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
        if name and evidence.is_column_of_values(below, i):
            values = evidence.values_in(below, i)
            is_period = PERIOD.fullmatch(name) and not all(map(PERIOD.fullmatch, values))
            if not is_period and not evidence.is_no_value(name):
                alike.append(kind_of(name) == kind_of(values[0]))
    if alike and all(alike):
        raise DataError(
            f"{label}, line {header.line}: this looks like a row of data, not like column names. "
            f"Set header=False if the file has none, or header={header.line} if these are its names."
        )


def _column_names(label: str, header: Record, below: Sequence[Record]) -> tuple[str, ...]:
    names = [(field or "").strip() for field in header.fields]
    width = len(names)
    if width > MAX_COLUMNS:
        raise DataError(f"{label} has {width:,} columns, and dwtools reads up to {MAX_COLUMNS:,}. Check delimiter=.")
    if below and all(len(row.fields) == width + 1 for row in below):
        if len(below) > 1 and not any(row.fields[-1] for row in below):  # a separator ends every row but the header
            names.append("")
        elif _has_row_names(header, below):
            names.insert(0, "")
    return tuple(names)


def _has_row_names(header: Record, below: Sequence[Record]) -> bool:
    """Return whether each row starts with a name of its own in quotes, which R gives no column name."""
    texts = [row.text or "" for row in (header, *below)]
    has_bare_words = any(re.search(r"[^\W\d]", re.sub(_R_VALUE, "", text)) for text in texts)
    are_quoted = all(text.startswith('"') for text in texts) and not has_bare_words
    return are_quoted and len({row.fields[0] for row in below}) == len(below)


def _without_nulls(row: Record, names: Sequence[str], options: FileOptions) -> Record:
    if not options.nulls:
        return row
    pairs = zip(row.fields, names, strict=False)
    return row._replace(fields=[None if field in options.nulls_of(name) else field for field, name in pairs])


def _more_header_rows(below: Sequence[Record], may_follow_title: bool) -> list[Record]:
    """Return the first rows beneath a header, if they seem to hold units or more names."""
    for count in range(1, min(_MOST_HEADER_ROWS, len(below) - 1)):
        if all(_is_header_row(row, below[count:]) for row in below[:count]):
            return list(below[:count])
    return [below[0]] if may_follow_title and _has_word_over_values(below[0], below[1:]) else []


def _has_word_over_values(first: Record, rest: Sequence[Record]) -> bool:
    """Return whether a row may name a table of two columns, which a title of two cells is just as wide as."""
    has_values = len(rest) > 1 and any(evidence.is_column_of_values(rest, column) for column in cells_of(first))
    return has_values and evidence.may_be_names(first) and evidence.heads_figures(first, rest)


def _has_periods_over_others(below: Sequence[Record]) -> bool:
    """Return whether the first row has only years or months, above other numbers."""
    first, *rest = below
    cells = cells_of(first)
    if len(cells) < 2 or not rest or not all(map(PERIOD.fullmatch, cells.values())):
        return False
    return not any(all(map(PERIOD.fullmatch, evidence.values_in(rest, column))) for column in cells)


def _is_header_row(first: Record, rest: Sequence[Record]) -> bool:
    """Return whether a row has words in, or leaves blank, every column of figures, as a row of units does."""
    if any(evidence.is_value(cell) and not evidence.is_no_value(cell) for cell in filled(first)):
        return False
    columns = {i: found for i in range(len(first.fields)) if len(found := evidence.figures_in(rest, i)) > 1}
    cells = {i: cell for i, cell in cells_of(first).items() if i in columns}
    is_only_dashes = "-" in cells.values() and not any(map(str.isalnum, "".join(filled(first))))
    if is_only_dashes:
        return True
    are_words = bool(cells) and all(evidence.is_word_over(cell, columns[i]) for i, cell in cells.items())
    return are_words and (len(columns) > 1 or evidence.share_of_usual_names(first) >= 0.5)


def _refuse_two_row_header(label: str, header: Record, names: Sequence[str], second: Record) -> None:
    """Refuse a header that has gaps, if the row of words beneath it fills them."""
    if any(not names[column] for column in cells_of(second) if column < len(names)):
        raise DataError(
            f"{label} seems to have a header of two rows, lines {header.line} and {second.line}. "
            f"Set header=[{header.line}, {second.line}] to join their names, or header={second.line} to take the "
            "second's alone.",
            option="header",
        )
