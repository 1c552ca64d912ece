"""What screens are run with, and what they find."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, get_args

import sqlalchemy as sa

from dwtools.dialects import Session
from dwtools.quality.screens import Screen, Severity

SCREEN = "dw__screen"  # a working column: a screen's place among those that were run

Status = Literal["failed", "could not run", "no rows", "not checked", "passed", "off"]  # worst first


@dataclass(frozen=True)
class Context:
    session: Session | None  # of the warehouse
    table: str | None  # as the ledger names it
    now: datetime  # in UTC
    is_whole: bool  # the rows are the whole source
    load_id: int | None = None
    is_load: bool = True  # else the rows are those of `table` itself, and a missing parent table is a mistake


@dataclass(frozen=True)
class Outcome:
    screen: Screen
    status: Status
    checked: int = 0
    failed: int = 0  # rows, so none for a screen that judges the whole table
    observed: Any = field(default=None, repr=False)  # fit for JSON. It may be a cell's value.
    problem: str | None = None  # why there is no verdict

    @classmethod
    def of_rows(cls, screen: Screen, checked: int, failed: int) -> "Outcome":
        """Return the outcome of a screen of single rows. It passes if at least the share `mostly` of them do."""
        if not checked:
            return cls(screen, "no rows")
        is_enough = (checked - failed) / checked >= screen.arguments.get("mostly", 1)
        return cls(screen, "passed" if is_enough else "failed", checked, failed)

    @property
    def rank(self) -> tuple[int, int, int]:
        """A key that sorts the worst outcome first."""
        return get_args(Status).index(self.status), get_args(Severity).index(self.screen.severity), -self.failed

    def to_dict(self, values: bool = True) -> dict[str, Any]:
        screen = self.screen
        return {
            "id": screen.id,
            "type": screen.type,
            "message": screen.message,
            "severity": screen.severity,
            "action": screen.action,
            "status": self.status,
            "checked": self.checked,
            "failed": self.failed,
            "problem": self.problem,
            "observed": self.observed if values else None,
        }


@dataclass(frozen=True)
class Screened:
    failures: sa.FromClause  # NUMBER and SCREEN, for every failing row whatever `mostly` allows
    outcomes: tuple[Outcome, ...]


def worst_first(outcomes: Iterable[Outcome]) -> list[Outcome]:
    return sorted(outcomes, key=lambda outcome: outcome.rank)
