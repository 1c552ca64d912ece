"""A column's text, and what is known of how it is spelled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from dwtools.core.types import UNKNOWN, Type
from dwtools.dialects import Expression, Workspace

SPACES = " \t\u00a0"


@dataclass(frozen=True)
class Habits:
    """The two things that a file's text may leave open."""

    date_order: str | None = None
    decimal: str | None = None


@dataclass(frozen=True)
class Spelling:
    typed_by_people: bool = False  # so it may have thousands separators, month names and the like
    given: Habits = Habits()  # by the user's options
    date_format: str | None = None
    delimiter: str | None = None
    quotes_everything: bool = False  # so "" is the only way the file can say NULL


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
    goal: Type = UNKNOWN
    declared: bool = False  # by types=, so the goal is not widened, and leading zeros may go
    widens: bool = True
    is_key: bool = False

    @property
    def inferred(self) -> bool:
        return self.goal == UNKNOWN

    @property
    def trimmed(self) -> Expression:
        return sa.func.trim(self.value, SPACES)

    def tally(self, *by: Expression) -> dict[tuple[object, ...], int]:
        """How many values there are of each description."""
        described = sa.select(*(e.label(f"by{i}") for i, e in enumerate(by))).select_from(self.rows)
        inner = described.where(self.value.is_not(None)).subquery()
        return {
            tuple(row[:-1]): row[-1]
            for row in self.workspace.fetch(sa.select(*inner.c, sa.func.count()).group_by(*inner.c))
        }

    def forms(self, plain: Sequence[tuple[Expression, str]], others: Callable[[], Expression]) -> dict[str, int]:
        """How many values are spelled in each way. Most columns have only `plain` ways, which are quick to test."""
        found = self.tally(sa.case(*plain))
        if (None,) in found:
            found = self.tally(sa.case(*plain, else_=others()))
        return {str(name): count for (name,), count in found.items()}

    def where_first(self, condition: Expression) -> str:
        line = self.workspace.scalar(sa.select(sa.func.min(self.line)).select_from(self.rows).where(condition))
        return f"{self.owner}, line {line}, column {self.name!r}"


def matches(value: Expression, pattern: str) -> Expression:
    return sa.func.regexp_full_match(value, pattern, type_=sa.Boolean)


def contains(value: Expression, pattern: str) -> Expression:
    return sa.func.regexp_matches(value, pattern, type_=sa.Boolean)
