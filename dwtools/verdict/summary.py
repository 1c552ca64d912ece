"""The result of a run: its record, with the verdict on it, as the page, the mail and the terminal show it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from dwtools.display import Result
from dwtools.display.charts import bar_panels
from dwtools.ledger.ledger import now
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.screenings import Screening
from dwtools.loading.attempt import RECENT
from dwtools.verdict import commands, rules, wording
from dwtools.verdict.outcome import OtherPlan, TableOutcome, count_rows
from dwtools.verdict.record import RunRecord

# Exit statuses
CLEAN = 0
ATTENTION = 1
FAILED = 2


@dataclass(frozen=True, repr=False)
class RunSummary(RunRecord, Result):
    template = "summary"

    @classmethod
    def blank(cls, run_id: str, **facts: Any) -> "RunSummary":
        """Return the summary of a run of which no table is known yet."""
        return cls(run_id, now(), 0, (), **facts)

    @property
    def exit_status(self) -> int:
        if rules.has_failed(self):
            return FAILED
        if rules.needs_attention(self):
            return ATTENTION
        return CLEAN

    @property
    def ok(self) -> bool:
        return self.exit_status == CLEAN

    @property
    def attention(self) -> list[TableOutcome]:
        """The tables that need attention for a reason of their own, worst first."""
        return rules.tables_to_look_at(self)

    @property
    def verdict(self) -> str:
        return wording.verdict(self)

    def __str__(self) -> str:
        return wording.verdict_with_details(self)

    @property
    def flags(self) -> str:
        return wording.flags_in_words(self.flag, self.marts)

    @property
    def still_incomplete(self) -> list[str]:
        """What is incomplete beyond the run's own tables, as lines of text with their commands."""
        lines = []
        if self.waiting:
            lines.append(wording.about_waiting(self.waiting, self.resume))
        for other in self.other_plans:
            lines.append(wording.about_other_plan(other, self.retire_command(other)))
        return lines

    @property
    def resume(self) -> str | None:
        """The command that loads all that the run left undone, if it left anything."""
        return commands.resume(self)

    def command(self, table: TableOutcome) -> str | None:
        """Return the command that loads one table again."""
        return commands.load_again(self, table)

    def delete_command(self, table: TableOutcome) -> str | None:
        """Return the command that takes a table past the delete guard once, if that halted it."""
        return commands.allow_deletes(self, table)

    def adopt_command(self, table: TableOutcome) -> str | None:
        """Return the command that adopts a table, if its load was refused for want of that."""
        return commands.adopt(self, table)

    def retire_command(self, other: OtherPlan) -> str:
        """Return the command that retires another plan."""
        return commands.retire(other, self.rerun, self.environment)

    @property
    def causes(self) -> list[list[TableOutcome]]:
        """`attention`, with the tables together that failed for one reason, such as a wrong password."""
        groups: dict[tuple[str, str], list[TableOutcome]] = {}
        for table in self.attention:
            groups.setdefault((table.status, table.failure or table.name), []).append(table)
        return list(groups.values())

    @property
    def skipped(self) -> dict[str, list[str]]:
        """The tables that need one that failed, grouped by the reason."""
        groups: dict[str, list[str]] = {}
        for table in self.tables:
            if table.skipped:
                groups.setdefault(table.skipped, []).append(table.name)
        return groups

    @property
    def not_loaded(self) -> dict[str, list[str]]:
        """The tables that the run did not set out to load, grouped by the reason."""
        groups: dict[str, list[str]] = {}
        for name, reason in self.left_out:
            groups.setdefault(reason, []).append(name)
        for table in self.tables:
            if table.kept_from:
                groups.setdefault(f"kept from the run {table.kept_from}", []).append(table.name)
        return groups

    @property
    def restated(self) -> dict[str, list[str]]:
        """What the run changed in the past, by table."""
        return {table.name: table.restated for table in self.tables if table.restated}

    @property
    def screens(self) -> list[tuple[str, Screening]]:
        """Every screen with its table's name, worst first."""
        pairs = [(table.name, screen) for table in self.tables for screen in table.screens]
        return sorted(pairs, key=lambda pair: pair[1].rank)

    @property
    def suspense(self) -> dict[str, int]:
        """The run's rows that were suspended, reprocessed and rejected."""
        return {
            "suspended": sum(table.suspended for table in self.tables),
            "reprocessed": sum(table.total("reprocessed") for table in self.tables),
            "rejected": sum(table.rejected for table in self.tables),
        }

    @property
    def coverage(self) -> dict[tuple[str, str, str], list[str]]:
        """The tables, grouped by what was checked, what was not, and when each was last verified in full."""
        groups: dict[tuple[str, str, str], list[str]] = {}
        for table in self.tables:
            checked, unchecked = _checked_and_unchecked(table)
            groups.setdefault((checked, unchecked, self._last_verified(table)), []).append(table.name)
        return groups

    def _last_verified(self, table: TableOutcome) -> str:
        if table.verified is None:
            return "unknown" if table.name in self.unreachable_tables else "never"
        if table.verified >= self.started_at:
            return "in this run"
        return f"{table.verified:%d %b %Y}"

    def charts(self) -> list[tuple[str, str]]:
        """Draw each recent run's totals over this run's tables. Return each chart's title and image."""
        runs = _recent_runs(self.tables)
        if not runs:
            return []
        rows: dict[str, Sequence[float]] = {}
        for kind in ("inserted", "updated", "deleted", "suspended"):
            rows[kind] = [count_rows(run, kind) for run in runs]
        seconds: dict[str, Sequence[float]] = {"seconds": [sum(entry.seconds for entry in run) for run in runs]}
        panels = {"Rows changed": rows, "Seconds loading": seconds}
        labels = [f"{run[0].started_at:%d %b}\n{run[0].started_at:%H:%M}" for run in runs]
        return list(zip(panels, bar_panels(labels, panels), strict=True))

    def to_dict(self) -> dict[str, Any]:
        return {
            "run_id": self.run_id,
            "started_at": self.started_at.isoformat(),
            "seconds": self.seconds,
            "ok": self.ok,
            "exit_status": self.exit_status,
            "verdict": self.verdict,
            "problem": self.problem,
            "failures": list(self.failures),
            "flag": self.flag,
            "marts": {mart.name: {"flag": mart.flag, "problem": mart.problem} for mart in self.marts},
            "restated": self.restated,
            "not_loaded": self.not_loaded,
            "waiting": list(self.waiting),
            "other_plans": [asdict(other) for other in self.other_plans],
            **self.suspense,
            "tables": {table.name: _table_as_dict(table) for table in self.tables},
        }


def _checked_and_unchecked(table: TableOutcome) -> tuple[str, str]:
    if table.last is None or not table.loaded:
        return "nothing", "Everything."
    if table.check and table.check.checked:
        return table.check.checked, table.last.unchecked or ""
    return "nothing", table.last.unchecked or "It was not verified."


def _recent_runs(tables: Sequence[TableOutcome]) -> list[list[LoadEntry]]:
    """Return the tables' loads in each of their recent runs, oldest first."""
    by_run: dict[str, list[LoadEntry]] = {}
    for table in tables:
        for entry in (*table.earlier, table.entry):
            if entry and entry.run_id:
                by_run.setdefault(entry.run_id, []).append(entry)
    return sorted(by_run.values(), key=lambda entries: entries[0].started_at)[-RECENT:]


def _table_as_dict(table: TableOutcome) -> dict[str, Any]:
    row = table.entry.to_row() if table.entry else {}
    row.pop("notes", None)  # its message has them
    values = {name: value.isoformat() if isinstance(value, datetime) else value for name, value in row.items()}
    return values | {
        "status": table.status,
        "repaired": table.repaired,
        "attention": table.attention,
        "screens": [asdict(screen) | {"trend": list(screen.trend)} for screen in table.screens],
    }
