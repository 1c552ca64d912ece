"""Finding the rows at a file's end that are unlike its others: one of totals, and then notes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, starmap

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.dialects import Expression
from dwtools.tables.conversion.numbers import LOOKS_LIKE
from dwtools.tables.conversion.text import matches
from dwtools.tables.files.grid import Record, blank_lines, filled
from dwtools.tables.files.layout.evidence import cells_of, is_value
from dwtools.tables.files.layout.file_rows import FileRows, as_number

TOTAL = r"(?i)\s*(grand |sub-?)?(totals?|totale|totaal|total g[eé]n[eé]ral|sum|summe|gesamt(summe)?|insgesamt)\s*:?\s*"
SPEAKS_OF_TOTAL = rf"{TOTAL}|.* (sub-? ?)?(totals?|summe)\s*:?\s*|\s*(sub-? ?|zwischen)?(totals?|summe)\b.*"
_STATISTIC = re.compile(r"(?i)(average|avg|mean|median|min(imum)?|max(imum)?|count) ?:?")
_SIGN_OFF = re.compile(
    r"(?i)\W{2}|(report )?(generated|printed|exported|created|extracted|run) (on|at|by|date)\b|end of \w+"
    r"|applied filters|page \d+ of"
)
_NOTE = re.compile(r"(?i)(sources?|notes?|fuentes?|notas?|fonte|bron|quellen?|anmerkung(en)?|hinweis) ?: ")
_BEYOND_CHANCE = 10  # rows that add up
_WORDS = re.compile(r"\D{3,}")  # V70.0 or U, beneath numbers, is one more code


@dataclass(frozen=True)
class Footer:
    rows: list[Record]
    description: str
    is_sure: bool  # so it is left out. If not, its rows are held.


def find_footer(rows: FileRows, tail: Sequence[Record]) -> Footer | None:
    """Return the footer among the last rows of a file, of which there are at least three, or None if it has none."""
    body, notes = _split_lone_cells(tail)
    body, statistics = _split_statistics(body)
    notes = statistics + notes
    last = body[-1]
    usual = _UsualRows(
        cells=[cells_of(row) for row in body[:-1] if filled(row) and not _has_total_label(row)],
        spacing=min(starmap(blank_lines, pairwise(tail))),
    )

    is_labelled = _has_total_label(last)
    has_subtotals = is_labelled and rows.any(rows.line < last.line, starts_with_total(rows))
    is_odd = usual.lacks_cells(last) and len(usual.cells) > 1
    if is_labelled:
        is_odd = is_odd or usual.is_misplaced(last)
        is_totals = is_odd or (len(body) > 2 and not has_subtotals)
    else:
        is_totals = (is_odd and _is_unlabelled_total(rows, usual, last)) or _is_long_labelled_total(rows, usual, last)
    if not is_totals:
        return _notes_footer(replace(usual, cells=[*usual.cells, cells_of(last)]), last, notes)

    # A total that is filled like any other row may be wanted, unless notes show that the file is a report.
    is_derived = is_labelled and not has_subtotals and bool(is_odd or notes)
    is_derived = is_derived and (bool(notes) or not _may_be_a_name(usual, last))
    is_sure = is_derived and (not notes or usual.are_surely_notes(notes, last)) and _adds_up(rows, last)
    description = "a row of totals and notes" if notes else "a row of totals"
    return Footer([last, *notes], description, is_sure)


@dataclass(frozen=True)
class _UsualRows:
    """What the ordinary rows near a file's end are like. Its methods compare another row with them."""

    cells: list[dict[int, str]]  # of each row, those that are not blank, by their column
    spacing: int  # some files have a blank line after every row

    def is_set_off(self, row: Record, above: Record) -> bool:
        return blank_lines(above, row) > self.spacing

    def lacks_cells(self, row: Record) -> bool:
        """Return whether a row is blank in a column that the others always fill."""
        blank = set(range(len(row.fields))) - cells_of(row).keys()
        return any(all(column in cells for cells in self.cells) for column in blank)

    def lacks_first_cell(self, row: Record) -> bool:
        """Return whether a row starts further right than the others, as totals without a label do."""
        return min(cells_of(row), default=0) > min(self.cells[0], default=0) and len(self.cells) > 2

    def is_misplaced(self, row: Record) -> bool:
        """Return whether a row starts with words, where the others start with numbers or dates."""
        if not filled(row):
            return False
        column, first = next(iter(cells_of(row).items()))
        others = [cells[column] for cells in self.cells if column in cells]
        is_first = all(min(cells, default=column) >= column for cells in self.cells) or " " in first
        return is_first and len(others) > 1 and all(map(is_value, others)) and not is_value(first)

    def starts_notes(self, row: Record, above: Record) -> bool:
        is_unlike = self.is_misplaced(row) or _SIGN_OFF.match(filled(row)[0])
        if _has_total_label(row) or (is_unlike and self.lacks_cells(row)):
            return True
        is_prose = not filled(row)[0].isalnum()
        return is_prose and self.is_set_off(row, above)

    def are_surely_notes(self, notes: Sequence[Record], above: Record) -> bool:
        """Return whether rows follow a blank line, and each starts with a word such as `Source:`."""
        return self.is_set_off(notes[0], above) and all(_NOTE.match(filled(note)[0]) for note in notes)


def _may_be_a_name(usual: _UsualRows, totals: Record) -> bool:
    """Return whether a row's label may be a name like those above it, and its one number their sum by chance."""
    label, *numbers = filled(totals)
    is_among_names = label.isalpha() and not usual.is_misplaced(totals)
    return is_among_names and len(numbers) == 1 and len(usual.cells) < _BEYOND_CHANCE


def _split_lone_cells(tail: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    """Return the rows in two parts, of which the second is the last rows that have just one cell, of words."""
    body = list(tail)
    lone: list[Record] = []
    while len(body) > 2:
        cells = filled(body[-1])
        if len(cells) != 1 or is_value(cells[0]):
            break
        lone.insert(0, body.pop())
    return body, lone


def _split_statistics(body: list[Record]) -> tuple[list[Record], list[Record]]:
    """Return the rows in two parts, of which the second is those such as `Average` that follow a last total."""
    end = len(body)
    while end > 2 and _STATISTIC.fullmatch(next(iter(filled(body[end - 1])), "")):
        end -= 1
    return (body[:end], body[end:]) if _has_total_label(body[end - 1]) else (body, [])


def _notes_footer(usual: _UsualRows, last: Record, lone: list[Record]) -> Footer | None:
    """Return the footer of a file without totals. The rows of one cell before its first note are data."""
    for i, (above, row) in enumerate(pairwise([last, *lone])):
        if usual.starts_notes(row, above):
            notes = lone[i:]
            return Footer(notes, "notes", usual.are_surely_notes(notes, above))
    return None


def _is_unlabelled_total(rows: FileRows, usual: _UsualRows, last: Record) -> bool:
    first_cell = next(iter(filled(last)), "")
    if _WORDS.fullmatch(first_cell) and usual.is_misplaced(last):
        return True
    return usual.lacks_first_cell(last) and _adds_up(rows, last)


def _is_long_labelled_total(rows: FileRows, usual: _UsualRows, last: Record) -> bool:
    return len(usual.cells) > 1 and _speaks_of_total(last) and _adds_up(rows, last)


def _adds_up(rows: FileRows, totals: Record) -> bool:
    """Return whether all of a row's cells, but for a label, are the sums of the rows above."""
    cells = list(cells_of(totals).items())
    if _speaks_of_total(totals):
        cells = cells[1:]
    if not cells or not all(LOOKS_LIKE.fullmatch(cell) for _, cell in cells):
        return False
    return any(_are_sums(rows, cells, totals.line, mark) for mark in ".,")


def _are_sums(rows: FileRows, cells: Sequence[tuple[int, str]], line: int, mark: str) -> bool:
    """Return whether cells are the sums of their columns above a line, if read with this decimal mark."""
    measures = []
    for column, cell in cells:
        measures += [func.fsum(as_number(rows.fields[column], mark)), as_number(sa.literal(cell), mark)]
    select = sa.select(func.count(), *measures).select_from(rows.table).where(*rows.where, rows.line < line)
    ((count, *found),) = rows.workspace.fetch(select)
    # Each part may have been rounded to the total's last digit, and such errors mostly cancel out.
    last_digits = min(math.sqrt(count), (count - 1) / 2)
    if None in found or not any(found):
        return False
    for (_, cell), summed, stated in zip(cells, found[::2], found[1::2], strict=True):
        scale = len(cell.partition(mark)[2].strip("-)"))
        is_close = abs(summed - stated) <= last_digits / 10**scale + abs(stated) * 1e-15
        if not is_close:
            return False
    return True


def starts_with_total(rows: FileRows) -> Expression:
    """Return the test of whether a row starts with a word such as Total."""
    return matches(rows.first_cell, TOTAL)


def _has_total_label(row: Record) -> bool:
    cells = filled(row)
    return bool(cells and re.fullmatch(TOTAL, cells[0]))


def _speaks_of_total(row: Record) -> bool:
    return any(re.fullmatch(SPEAKS_OF_TOTAL, cell) for cell in filled(row)[:1])
