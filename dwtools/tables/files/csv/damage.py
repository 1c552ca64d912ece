"""Marking the rows of a CSV file whose fields may be out of place: short rows, and rows that a quote has swallowed."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import sqlalchemy as sa

from dwtools.core.names import plural
from dwtools.dialects import Workspace
from dwtools.tables.files.grid import Record, filled
from dwtools.tables.files.layout import evidence
from dwtools.tables.staged import REASON, RECORD

_BROKEN = "It may be part of a row that has a line break in a value. Put quotes around that value."
_CUT = "The file may have been cut short. Fetch it again, or complete the row."
_PAD = "Complete it, or set short_rows='pad' if such rows only leave off their last fields."
_UNPLACED = f"Nothing shows which fields it lacks. {_PAD}"
_SHIFTED = f"Its fields do not fit their columns. {_PAD}"
_HABIT = 10  # so many short rows are no accident


class ShortRows:
    """Marks the rows that have too few fields. Call `mark`, keep its rows, and pass those to `excuse`."""

    def __init__(self, sample: Sequence[Record], width: int) -> None:
        self._first_line = sample[0].line if sample else 0
        self._width = width
        sound = [row for row in sample if len(filled(row)) > 1 and len(row.fields) <= width]
        full = [row for row in sound if len(row.fields) == width]
        self._kinds = [evidence.kind_of_column(full, column) for column in range(width)]
        self._ends_empty = bool(full) and not any(row.fields[-1] for row in full)
        self._rows = 0
        self._short = 0
        self._unexplained = 0  # short rows that no damage explains

    def mark(self, records: Iterable[Record]) -> Iterator[Record]:
        for is_short, group in itertools.groupby(records, self._is_short):
            if not is_short:
                for record in group:
                    self._rows += 1
                    yield record
                continue
            # A row is seldom broken into more pieces than this, and a file may be one long run of short rows.
            while run := list(itertools.islice(group, 1000)):
                yield from self._mark_run(run)

    def _is_short(self, record: Record) -> bool:
        return len(record.fields) < self._width and not record.problem

    def _mark_run(self, run: Sequence[Record]) -> Iterator[Record]:
        rows = [record for record in run if filled(record)]
        damage = self._damage(rows)
        self._rows += len(rows)
        self._short += len(rows)
        if not damage:
            self._unexplained += len(rows)
        for record in run:
            if filled(record) and (why := self._why(record, damage)):
                count = plural(len(record.fields), "field")
                yield record._replace(problem=f"The row has {count} and the header has {self._width}. {why}")
            else:
                yield record

    def _why(self, row: Record, damage: str | None) -> str | None:
        """Return why a short row is held. One that starts with words where others have figures is never excused."""
        first = row.fields[0] or ""
        starts_oddly = self._kinds[0] in ("date", "number") and evidence.kind_of(first) != self._kinds[0]
        if starts_oddly and not evidence.is_no_value(first):
            return f"{_BROKEN} {_PAD}"
        return damage or self._doubt(row)

    def _damage(self, rows: Sequence[Record]) -> str | None:
        """Return the damage that would explain a run of short rows, or None if none would."""
        are_lone_words = all(len(row.fields) == 1 and not evidence.is_value(row.fields[0]) for row in rows)
        make_one_row = sum(len(row.fields) - 1 for row in rows) == self._width - 1
        if (are_lone_words and self._width > 2) or make_one_row:
            return _BROKEN
        if len(rows) == 1 and rows[0].line != self._first_line and not (rows[0].text or "").endswith(("\r", "\n")):
            return _CUT
        return None

    def _doubt(self, row: Record) -> str | None:
        """Return why a short row may lack other fields than its last. If it did, it would end as full rows do."""
        last = row.fields[-1] or ""
        if evidence.is_no_value(last):
            return _UNPLACED
        kind = evidence.kind_of(last)
        own_kind = self._kinds[len(row.fields) - 1]
        if own_kind and kind != own_kind and kind == self._kinds[-1]:
            return _SHIFTED
        is_in_place = kind == own_kind and (self._ends_empty or self._kinds[-1] not in (None, kind))
        return None if is_in_place else _UNPLACED

    def excuse(self, workspace: Workspace, table: sa.FromClause) -> sa.FromClause:
        """Return the rows without the marks of short ones, if the file is one that leaves off empty last fields."""
        are_most = self._unexplained and self._short * 2 > self._rows
        if not (are_most or self._unexplained >= _HABIT):
            return table
        is_excused = sa.or_(*(sa.func.ends_with(table.c[REASON], why) for why in (_BROKEN, _CUT, _UNPLACED)))
        marks = [sa.case((is_excused, None), else_=table.c[name]).label(name) for name in (REASON, RECORD)]
        others = [column for column in table.c if column.name not in (REASON, RECORD)]
        return workspace.view(sa.select(*others, *marks))


def mark_swallowing(records: Iterable[Record], delimiter: str, width: int) -> Iterator[Record]:
    """Mark the rows in which two stray quotes seem to have made one value of several rows."""
    for record in records:
        breaks = (record.text or "").rstrip("\r\n")
        if ("\n" in breaks or "\r" in breaks) and _has_swallowed(record, delimiter, width):
            problem = (
                "A quoted value runs over several lines that each look like a row. Set quote='' if quotes are "
                "ordinary characters, or quote='\"' if it is one value."
            )
            yield record._replace(problem=problem)
        else:
            yield record


def _has_swallowed(record: Record, delimiter: str, width: int) -> bool:
    """Return whether each line of a row would be a whole row, and start as the first does, but for its quotes."""
    broken = [i for i, field in enumerate(record.fields) if field and re.search("[\r\n]", field)]
    if not broken:
        return False
    if delimiter in ",;" and all(f"{delimiter} " in (record.fields[i] or "") for i in broken):
        return False  # as in prose
    fields = [field or "" for field in record.fields]
    fields = [field if i in broken else field.replace(delimiter, "") for i, field in enumerate(fields)]
    lines = [line.split(delimiter) for line in re.split("[\r\n]+", delimiter.join(fields))]
    starts = {evidence.kind_of(line[0]) if line[0].strip() else None for line in lines}
    return len(starts) == 1 and None not in starts and all(len(line) == width for line in lines)
