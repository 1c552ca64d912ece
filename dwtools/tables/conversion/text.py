"""A column's text, and what is known of how it is spelled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import sqlalchemy as sa

from dwtools.core.stored_json import Key
from dwtools.core.types import DATES, TEXT, UNKNOWN, Type
from dwtools.dialects import Expression, Workspace, cast, in_range, try_cast

SPACES = " \t\u00a0"
# A file's column has one of these as its native type, if the format tells text from numbers.
STRINGS = "string"  # none of its values is a number or a boolean there
FRACTIONS = "fractions"  # a workbook's numbers, which its reader has spelled with the given mark or else a point
MIXED = "mixed"  # such numbers, beside text cells that have digits


@dataclass(frozen=True)
class ParseFormat:
    """The two things that a file's text may leave open."""

    date_order: Annotated[str | None, Key("date_order")] = None
    decimal: Annotated[str | None, Key("decimal")] = None


@dataclass(frozen=True)
class Spelling:
    """How a source writes its values as text."""

    typed_by_people: bool = False  # so it may have thousands separators, month names and the like
    given: ParseFormat = ParseFormat()  # by the user's options
    date_formats: tuple[str, ...] = ()
    first_year: int | None = None  # of the hundred that two digits can mean
    delimiter: str | None = None
    quotes_everything: bool = False  # so "" is the only way the file can say NULL
    is_workbook: bool = False


@dataclass(frozen=True)
class Text:
    """Text to be read as `goal`, or as whatever all of it is if the goal is unknown."""

    workspace: Workspace
    rows: sa.FromClause
    value: Expression  # NULL where there is nothing to read
    line: Expression
    name: str
    owner: str
    spelling: Spelling
    is_sound: Expression  # true in the rows that can tell its type: not those whose fields may be out of place
    goal: Type = UNKNOWN
    declared: bool = False  # by types=, so the goal is not widened, and leading zeros may go
    widens: bool = True
    is_key: bool = False
    native: str = ""

    @property
    def inferred(self) -> bool:
        return self.goal == UNKNOWN

    @property
    def trimmed(self) -> Expression:
        return sa.func.trim(self.value, SPACES)

    def tally(self, *by: Expression) -> dict[tuple[object, ...], int]:
        """Return how many values there are of each combination of `by`."""
        described = sa.select(*(e.label(f"by{i}") for i, e in enumerate(by))).select_from(self.rows)
        inner = described.where(self.is_sound, self.value.is_not(None)).subquery()
        counts = self.workspace.fetch(sa.select(*inner.c, sa.func.count()).group_by(*inner.c))
        return {tuple(group): count for *group, count in counts}

    def any(self, condition: Expression) -> bool:
        return self.workspace.any(self.rows, self.is_sound, self.value.is_not(None), condition)

    def scalar(self, aggregate: Expression, *where: Expression) -> Any:
        return self.workspace.scalar(sa.select(aggregate).select_from(self.rows).where(self.is_sound, *where))

    def is_exactly(self, type: Type) -> bool:
        """Return whether every value is just how one of `type` prints. This is the quickest test, and most pass."""
        value = try_cast(self.value, type)
        differs: Expression = cast(value, TEXT).is_distinct_from(self.value)
        if type.kind in DATES:
            differs |= ~in_range(value, type.kind)
        return not self.any(differs)

    def forms(self, plain: Sequence[tuple[Expression, str]], others: Callable[[], Expression]) -> dict[str, int]:
        """Return how many values are written in each form. The `plain` forms are quick to test, and usually suffice."""
        found = self.tally(sa.case(*plain))
        if (None,) in found:
            found = self.tally(sa.case(*plain, else_=others()))
        return {str(name): count for (name,), count in found.items()}

    def where_first(self, condition: Expression) -> str:
        """Return the file, line and column of the first value that meets a condition, for a message."""
        file = self.rows.c.get("dw__file")
        if file is not None:
            owner, line = (
                self.scalar(sa.func.arg_min(part, self.rows.c.rowid), condition) for part in (file, self.line)
            )
            return f"{owner}, line {line}, column {self.name!r}"
        return f"{self.owner}, line {self.scalar(sa.func.min(self.line), condition)}, column {self.name!r}"


def matches(value: Expression, pattern: str) -> Expression:
    return sa.func.regexp_full_match(value, pattern, type_=sa.Boolean)


def contains(value: Expression, pattern: str) -> Expression:
    return sa.func.regexp_matches(value, pattern, type_=sa.Boolean)
