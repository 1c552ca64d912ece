"""The rows beneath a file's header, in a workspace, before it is settled which of them are data."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.dialects import Expression, Workspace, try_cast
from dwtools.tables.conversion.text import SPACES, contains
from dwtools.tables.files.grid import Record
from dwtools.tables.staged import LINE, REASON, RECORD


@dataclass(frozen=True)
class FileRows:
    workspace: Workspace
    table: sa.FromClause
    fields: Sequence[Expression]
    where: Sequence[Expression]  # the rows that fail these tests are known to be no data

    @property
    def line(self) -> Expression:
        return self.table.c[LINE]

    @property
    def first_cell(self) -> Expression:
        """The first field of each row that is not blank."""
        return func.coalesce(*(func.nullif(func.trim(field), "") for field in self.fields))

    def is_filled(self, column: int) -> Expression:
        """Return the test of whether a field has a value.

        In a file of one column, "" is a value. In others, a row of them is an empty row with quotes.
        """
        pattern = f"[^{SPACES}]|^$" if len(self.fields) == 1 else f"[^{SPACES}]"
        return func.coalesce(contains(self.fields[column], pattern), False)

    def any(self, *where: Expression) -> bool:
        return self.workspace.any(self.table, *self.where, *where)

    def count(self, *where: Expression) -> int:
        return self.workspace.count(self.table, *self.where, *where)

    def start_of_last(self, count: int) -> int | None:
        """Return the line on which the last rows that may be data start, or None if there is no such row."""
        lines = sa.select(self.line).where(*self.where).order_by(self.line.desc()).limit(count)
        start: int | None = self.workspace.scalar(sa.select(func.min(lines.subquery().c[LINE])))
        return start

    def last(self, count: int) -> list[Record]:
        """Return the last rows that may be data, in the file's order."""
        start = self.start_of_last(count)
        return [] if start is None else self.records(*self.where, self.line >= start)

    def text_of(self, row: Record) -> str:
        """Return a row as text, with any fields that it has beyond the header's."""
        whole: str | None = self.workspace.scalar(sa.select(self.table.c[RECORD]).where(self.line == row.line))
        return whole or "|".join(field or "" for field in row.fields)

    def records(self, *where: Expression) -> list[Record]:
        """Return some rows in the file's order, whether or not they may be data."""
        select = sa.select(self.line, self.table.c[REASON], *self.fields).where(*where).order_by(self.line)
        return [Record(line, cells, problem) for line, problem, *cells in self.workspace.fetch(select)]


def as_number(text: Expression, mark: str) -> Expression:
    """Return roughly the number that a text is with this decimal mark, which is enough to check a sum."""
    digits = func.regexp_replace(func.regexp_replace(text, "[(−]", "-"), f"[^0-9{mark}-]", "", "g")
    return try_cast(func.replace(digits, mark, "."), types.FLOAT)
