"""Why an engine refused a row, in terms that are the same for every engine."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from dwtools.core.errors import DataError

Rule = Literal["CHECK", "NOT NULL", "UNIQUE", "FOREIGN KEY", "type", "spelling", "trigger", "other"]


@dataclass(frozen=True)
class Refusal:
    """Why an engine would not take some rows."""

    rule: Rule
    name: str | None = None  # the constraint's, or else its columns or its condition. It never holds a cell's value.

    def __str__(self) -> str:
        if self.rule in ("type", "spelling"):
            column = f"column {self.name!r}" if self.name else "a column"
            effect = "would spell its value in another way" if self.rule == "spelling" else "has no such value"
            return f"the type of {column}, which {effect}"
        if self.rule == "trigger":
            return "a trigger or function that raised an error"
        kind = "a constraint" if self.rule == "other" else f"a {self.rule} constraint"
        return f"{kind} ({self.name})" if self.name else kind


class RespellingError(DataError):
    """A column's type would keep a value in another spelling."""

    def __init__(self, message: str, column: str) -> None:
        super().__init__(message)
        self.column = column


def first_group(pattern: str, message: str) -> str | None:
    """Return what a pattern's first group matches in an error's message, or None."""
    match = re.search(pattern, message, re.DOTALL)
    return match[1] if match else None


def bad_value(column: str | None, columns: Collection[str]) -> Refusal:
    """Return the refusal of a value. Its column is named only if it was written, since the name may be a value."""
    return Refusal("type", column if column in columns else None)
