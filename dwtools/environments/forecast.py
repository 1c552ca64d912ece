"""What promoting a plan would do."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from dwtools.core.names import plural
from dwtools.display import Result

Status = Literal[
    "new", "changed", "unchanged", "disabled", "unrepaired", "needs adopt", "halts", "fails", "skipped", "unknown"
]
_STOPPED = ("needs adopt", "halts", "fails", "skipped", "unknown")
_COUNTS = ("inserted", "updated", "deleted", "held")


@dataclass(frozen=True)
class Forecast:
    """One table's load and verification together. Its counts are None where they are not known."""

    name: str
    status: Status
    inserted: int | None = None
    updated: int | None = None
    deleted: int | None = None
    held: int | None = None
    columns: tuple[str, ...] = ()  # what would be added or widened
    entry: tuple[str, ...] = ()  # how its entry differs from the last run's
    notes: tuple[str, ...] = ()
    approximate: bool = False  # its query, or one that it needs, ran in another engine than its own
    attention: tuple[str, ...] = ()  # why the table would need attention, though it loads

    @property
    def is_stopped(self) -> bool:
        return self.status in _STOPPED

    @property
    def needs_attention(self) -> bool:
        return self.is_stopped or self.status == "unrepaired" or bool(self.held or self.attention)

    @property
    def details(self) -> tuple[str, ...]:
        return (*self.attention, *self.entry, *self.columns, *self.notes)

    def __str__(self) -> str:
        counts = {name: getattr(self, name) for name in _COUNTS}
        parts = [self.status, *(f"{count:,} {name}" for name, count in counts.items() if count)]
        if self.attention:
            parts.append("would need attention")
        text = f"{self.name}: {', '.join(parts)}"
        return f"{text} (approximate)" if self.approximate else text


@dataclass(frozen=True, repr=False)
class Promotion(Result):
    template = "promotion"

    environment: str
    forecasts: tuple[Forecast, ...]
    dropped: tuple[str, ...]  # in the last run's plan, and not in this one
    settings: tuple[str, ...]  # how those differ from the last run's
    last_run: str | None  # which that was, in words
    problems: tuple[str, ...]  # why the run would be refused
    notes: tuple[str, ...]

    @property
    def tables(self) -> dict[str, Forecast]:
        return {table.name: table for table in self.forecasts}

    @property
    def ok(self) -> bool:
        return not self.problems and not any(table.needs_attention for table in self.forecasts)

    @property
    def remarks(self) -> Iterator[str]:
        yield from self.settings
        yield from (f"{name} is no longer in the plan. Its table would stay, and go stale." for name in self.dropped)
        yield f"Compared with the plan of {self.last_run}." if self.last_run else "No plan has run there yet."
        yield from self.notes

    def lines(self) -> Iterator[str]:
        """Yield the details, for a terminal."""
        yield from (f"! {problem}" for problem in self.problems)
        for table in self.forecasts:
            yield f"  {table}"
            yield from (f"    {line}" for line in table.details)
        yield from self.remarks

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return {"ok": self.ok, "tables": data.pop("forecasts"), **data}

    def __str__(self) -> str:
        statuses = [table.status for table in self.forecasts]
        held = sum(table.held or 0 for table in self.forecasts)
        needing_attention = sum(1 for table in self.forecasts if table.attention)
        approximate = sum(1 for table in self.forecasts if table.approximate)

        parts = [f"{statuses.count(status)} {status}" for status in get_args(Status) if status in statuses]
        if held:
            parts.append(f"{plural(held, 'row')} held")
        if needing_attention:
            parts.append(f"{needing_attention} would need attention")
        if self.dropped:
            parts.append(f"{len(self.dropped)} no longer in the plan")
        if approximate:
            parts.append(f"{approximate} only approximate")
        refused = "the run would be refused; otherwise " if self.problems else ""
        return f"Dry run in {self.environment}: {refused}{', '.join(parts)}"


def differences(before: Mapping[str, Any], after: Mapping[str, Any], path: str = "") -> Iterator[str]:
    """Yield a sentence for each difference between two entries, or between two plans' settings."""
    for name in {**before, **after}:
        old = before.get(name)
        new = after.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            yield from differences(old, new, f"{path}{name}.")
        elif name not in before:
            yield f"The plan adds {path}{name}: {_shown(new)}"
        elif name not in after:
            yield f"The plan drops {path}{name}: {_shown(old)}"
        elif old != new:
            how = "" if (path, name) == ("", "rows") else f" from {_shown(old)} to {_shown(new)}"
            yield f"The plan changes {path}{name}{how}"


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
