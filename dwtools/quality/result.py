"""What `dw.screen` found."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from dwtools.core.errors import ConfigError
from dwtools.core.names import plural, suggest
from dwtools.display import Result
from dwtools.quality.outcomes import Outcome, worst_first
from dwtools.tables import Table

_WORDS = {"no rows": "had no rows to check"}


@dataclass(frozen=True, repr=False)
class Screening(Result):
    template = "screening"

    table: str
    rows: int
    failing_rows: int  # that fail any screen, even one that `mostly` lets pass
    key: tuple[str, ...]  # the columns of `failures` that say which row it is
    outcomes: tuple[Outcome, ...]
    failures: Table  # a row for each failing row and screen
    first_failures: tuple[dict[str, Any], ...]
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether a screen passed, and none failed, could not run or had no rows to check."""
        found = {outcome.status for outcome in self.outcomes}
        return found - {"off", "not checked"} == {"passed"}

    @property
    def verdict(self) -> str:
        counts = Counter(outcome.status for outcome in worst_first(self.outcomes))
        return ", ".join(f"{count:,} {_WORDS.get(status, status)}" for status, count in counts.items())

    def outcome(self, id: str) -> Outcome:
        by_id = {outcome.screen.id: outcome for outcome in self.outcomes}
        if id not in by_id:
            raise ConfigError(f"There is no screen {id!r}. {suggest(id, by_id)}")
        return by_id[id]

    def to_dict(self) -> dict[str, Any]:
        counts = {"rows": self.rows, "failing_rows": self.failing_rows, "failures": self.failures.count()}
        return {"table": self.table, "ok": self.ok, **counts, "screens": [each.to_dict() for each in self.outcomes]}

    def __str__(self) -> str:
        screens = plural(len(self.outcomes), "screen")
        rows = plural(self.rows, "row")
        return f"{self.table}: {screens} on {rows}: {self.verdict}"
