"""Telling a table's rows from what people put among and beneath them: blanks, repeated headers, totals and notes."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise, starmap

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.names import distinct, plural
from dwtools.core.types import Column
from dwtools.dialects import Expression, Raw, Workspace, try_cast
from dwtools.tables.conversion.numbers import LOOKS_LIKE
from dwtools.tables.conversion.text import SPACES, contains, matches
from dwtools.tables.files.grid import Layout, Record, filled, is_value
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import LINE, REASON, RECORD, Staged

_TAIL_ROWS = 60
_TOTAL = r"(?i)\s*(grand |sub-?)?(totals?|totale|totaal|total g[eé]n[eé]ral|sum|summe|gesamt(summe)?|insgesamt)\s*:?\s*"
_NOTE = re.compile(r"(?i)(sources?|notes?|fuentes?|notas?|fonte|bron|quellen?|anmerkung(en)?|hinweis) ?: ")
_WORDS = re.compile(r"\D{3,}")  # V70.0 or U, beneath numbers, is one more code
_FOOTER = "The file seems to end in {}. Set footer={} to leave that out, or footer=0 if it is data."
_SUBTOTAL = "The row seems to hold totals of others. Take such rows out, or set footer=0 if they are data."
_UNITS = "The first row seems to hold units. Set first_row={} to leave it out, or first_row={} if it is data."


def trim(
    workspace: Workspace,
    label: str,
    table: sa.FromClause,
    layout: Layout,
    options: FileOptions,
    natives: Sequence[str] = (),
) -> Staged:
    """Leave out the rows and unnamed columns that are surely no data, and mark the rows that may be none."""
    fields = [table.c[f"t{i}"] for i in range(len(layout.names))]
    line = table.c[LINE]
    reason = table.c[REASON]
    # In a file of one column, "" is a value. In others, a row of them is an empty row with quotes.
    has_text = f"[^{SPACES}]" + ("|^$" if len(fields) == 1 else "")
    is_filled = [func.coalesce(contains(field, has_text), False) for field in fields]
    is_row = sa.case((reason.is_not(None), True), *((test, True) for test in is_filled), else_=False)
    unwanted: dict[str, Expression] = {"empty row": ~is_row}
    may_be_unwanted: Expression = ~is_filled[0]  # which reads only one column
    if layout.header_line and len(fields) > 1 and options.footer != 0:
        named = zip(fields, layout.names, strict=True)
        is_name = [func.coalesce(func.trim(field, SPACES + '"\ufeff'), "") == name for field, name in named]
        unwanted["repeated header"] = sa.and_(*is_name)
        may_be_unwanted |= func.contains(fields[0], layout.names[0], type_=sa.Boolean)
    has_any = workspace.any(table, may_be_unwanted)
    counts = {what: count for what, test in unwanted.items() if has_any and (count := workspace.count(table, test))}
    where = [~unwanted[what] for what in counts]
    left_out = {what: plural(n, what) for what, n in counts.items()}

    last = workspace.fetch(sa.select(line).where(*where).order_by(line.desc()).limit(options.footer or _TAIL_ROWS))
    marks: list[tuple[Expression, str]] = []
    firsts = [layout.names[0]] * ("repeated header" in counts)
    if dashes := layout.underlining:
        left_out["underlining"] = f"the dashes on line {dashes.line}"
        firsts += filled(dashes)[:1]
    if options.footer and last:
        where.append(line < last[-1][0])
    elif options.footer is None and len(last) > 2 and len(fields) > 1:
        tail = workspace.fetch(sa.select(line, *fields).where(*where, line >= last[-1][0]).order_by(line))
        foot = _Foot(workspace, table, fields, where, [Record(number, cells) for number, *cells in tail])
        if foot.rows and foot.is_sure:
            where.append(line < foot.rows[0].line)
            left_out["footer"] = f"{foot.what} from line {foot.rows[0].line}"
            firsts += (filled(row)[0] for row in foot.rows)
        else:
            marks += foot.marks
    if at := layout.units_line:
        marks.append((line == at, _UNITS.format(at + 1, at)))

    kept = [i for i, name in enumerate(layout.names) if name or workspace.any(table, is_filled[i], reason.is_(None))]
    select = sa.select(
        *(fields[i].label(f"t{n}") for n, i in enumerate(kept)),
        line,
        (sa.case(*marks, else_=reason) if marks else reason).label(REASON),
        table.c[RECORD],
        line.label("rowid"),
    )
    names = distinct([layout.names[i] or f"column_{i + 1}" for i in kept])
    native = dict(enumerate(natives))
    columns = (Column(name, types.UNKNOWN, native=native.get(i, "")) for i, name in zip(kept, names, strict=True))
    raw = Raw(workspace.by_column(select.where(*where)), tuple(columns))
    facts = {"left out": left_out.pop("empty row", ""), "not data": ", ".join(left_out.values())}
    facts = layout.facts | {name: fact for name, fact in facts.items() if fact}
    return Staged(workspace, label, raw, facts=facts, left_out=tuple(firsts))


def _cells(record: Record) -> dict[int, str]:
    return {i: field.strip() for i, field in enumerate(record.fields) if field and not field.isspace()}


def _is_labelled(record: Record) -> bool:
    return any(re.fullmatch(_TOTAL, first) for first in filled(record)[:1])


def _blank_lines(above: Record, row: Record) -> int:
    return row.line - above.line - 1 - sum(cell.count("\n") for cell in filled(above))


class _Foot:
    """The `rows` at a file's end that are unlike its others: one of totals, and then notes."""

    def __init__(
        self,
        workspace: Workspace,
        table: sa.FromClause,
        fields: Sequence[Expression],
        where: Sequence[Expression],
        tail: list[Record],
    ) -> None:
        self._workspace = workspace
        self._table = table
        self._fields = fields
        self._where = list(where)
        self._spacing = min(starmap(_blank_lines, pairwise(tail)))  # some files have a blank line after every row
        line = table.c[LINE]
        notes = list[Record]()
        while len(tail) > 2 and len(words := filled(tail[-1])) == 1 and not is_value(words[0]):
            notes.insert(0, tail.pop())
        last = tail[-1]
        self._usual = [cells for row in tail[:-1] if (cells := _cells(row)) and not _is_labelled(row)]
        is_odd = self._lacks_cells(last) and len(self._usual) > 1
        label = matches(func.coalesce(*(func.nullif(func.trim(field), "") for field in fields)), _TOTAL)
        has_others = _is_labelled(last) and workspace.any(table, line < last.line, label)
        if _is_labelled(last):
            is_odd |= self._is_misplaced(last)
            is_totals = is_odd or (len(tail) > 2 and not has_others)
        else:
            is_worded = bool(_WORDS.fullmatch(next(iter(filled(last)), ""))) and self._is_misplaced(last)
            is_totals = is_odd and (is_worded or (self._lacks_first(last) and self._adds_up(last)))
        self._usual += [] if is_totals else [_cells(last)]
        above = dict(zip((note.line for note in notes), [last, *notes], strict=False))
        while notes and not is_totals and not self._starts_notes(notes[0], above[notes[0].line]):
            notes.pop(0)
        self.rows = [last] * is_totals + notes
        self.what = " and ".join(["a row of totals"] * is_totals + ["notes"] * bool(notes))
        self.marks: list[tuple[Expression, str]] = [(label, _SUBTOTAL)] * (is_totals and has_others)
        self.marks += [(line >= first.line, _FOOTER.format(self.what, len(self.rows))) for first in self.rows[:1]]

        # A total that is filled like any other row may be wanted, unless notes show that the file is a report.
        is_derived = is_totals and _is_labelled(last) and not has_others and bool(is_odd or notes)
        are_notes = not notes or (
            self._is_set_off(notes[0], above[notes[0].line]) and all(_NOTE.match(filled(note)[0]) for note in notes)
        )
        self.is_sure = are_notes and (not is_totals or (is_derived and self._adds_up(last)))

    def _is_set_off(self, row: Record, above: Record) -> bool:
        return _blank_lines(above, row) > self._spacing

    def _is_always_filled(self, column: int) -> bool:
        return all(column in cells for cells in self._usual)

    def _lacks_cells(self, row: Record) -> bool:
        return any(map(self._is_always_filled, set(range(len(row.fields))) - _cells(row).keys()))

    def _lacks_first(self, row: Record) -> bool:
        """As totals without a label do."""
        return min(_cells(row), default=0) > min(self._usual[0]) and len(self._usual) > 2

    def _is_misplaced(self, row: Record) -> bool:
        """Whether it starts with words, where the others start with numbers or dates."""
        column, first = next(iter(_cells(row).items()), (0, "0"))
        others = [cells[column] for cells in self._usual if column in cells]
        is_first = all(min(cells) >= column for cells in self._usual) or " " in first
        return is_first and len(others) > 1 and all(map(is_value, others)) and not is_value(first)

    def _starts_notes(self, row: Record, above: Record) -> bool:
        is_prose = " " in filled(row)[0] or not filled(row)[0].isalnum()
        is_misplaced = self._is_misplaced(row) and self._lacks_cells(row)
        return _is_labelled(row) or is_misplaced or (is_prose and self._is_set_off(row, above))

    def _adds_up(self, row: Record) -> bool:
        """Whether all its cells, but for a label, are the sums of the rows above."""
        cells = list(_cells(row).items())[_is_labelled(row) :]
        if not cells or not all(LOOKS_LIKE.fullmatch(cell) for _, cell in cells):
            return False

        def number(text: Expression, mark: str) -> Expression:
            digits = func.regexp_replace(func.regexp_replace(text, "[(−]", "-"), f"[^0-9{mark}-]", "", "g")
            return try_cast(func.replace(digits, mark, "."), types.FLOAT)

        for mark in ".,":
            pairs = [(func.fsum(number(self._fields[i], mark)), number(sa.literal(cell), mark)) for i, cell in cells]
            select = sa.select(func.count(), *(part for pair in pairs for part in pair)).select_from(self._table)
            ((rows, *found),) = self._workspace.fetch(select.where(*self._where, self._table.c[LINE] < row.line))
            # Each part may have been rounded to the total's last digit, and such errors mostly cancel out.
            units = min(math.sqrt(rows), (rows - 1) / 2)
            slack = (units / 10 ** len(cell.partition(mark)[2].strip("-)")) for _, cell in cells)
            sums = zip(found[::2], found[1::2], slack, strict=True)
            if None not in found and any(found) and all(abs(a - b) <= most + abs(b) * 1e-15 for a, b, most in sums):
                return True
        return False
