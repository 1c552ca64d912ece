"""The result of `dw.status`. The terminal, the page, the JSON and the notebook all show this."""

from dataclasses import asdict, dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

import pyarrow as pa

from dwtools.core.names import plural
from dwtools.dialects.logs import Slot
from dwtools.display import Result, charts, duration, spell
from dwtools.ledger.runs import COMPLETE, RunEntry
from dwtools.monitoring.freshness import in_words
from dwtools.monitoring.history import EXCEPTIONS
from dwtools.monitoring.table_status import UNKNOWN, TableStatus
from dwtools.monitoring.timeline import STEPS, Lane, Step, lanes_of, seconds_of
from dwtools.tables import Table
from dwtools.tables.frame import Frame
from dwtools.verdict.outcome import Mart
from dwtools.verdict.wording import flags_in_words

_NAMED = 5  # tables in the one-line verdict
_HISTORY = {
    "run_id": pa.string(),
    "started_at": pa.timestamp("us"),
    "status": pa.string(),
    "mode": pa.string(),
    "seconds": pa.float64(),
    **dict.fromkeys(("rows", "changed", *EXCEPTIONS), pa.int64()),
}
_RUN = ("run_id", "status", "started_at", "ended_at", "user_name", "environment", "code_version", "git_commit")
_COLOURS = {
    "read": "blue",
    "compare": "purple",
    "write": "orange",
    "verify": "green",
    "failed": "red",
    "killed": "red",
    "running": "grey",
}


@dataclass(frozen=True, repr=False)
class Status(Result):
    template = "status"

    warehouse: str
    at: datetime  # when the ledgers were read
    flag: str | None
    run: RunEntry | None  # the last one
    tables: tuple[TableStatus, ...]
    timeline: tuple[Step, ...]  # of the last run
    slots: tuple[tuple[str, Slot], ...]  # with the name of each one's database
    problems: tuple[str, ...]  # databases that could not be asked
    marts: tuple[Mart, ...] = ()
    other_plans: tuple[str, ...] = ()  # of each that keeps a flag from being 1, what to do about it

    @property
    def alarms(self) -> list[str]:
        """What needs attention, apart from single tables."""
        alarms = []
        if self._run_status == "dead":
            alarms.append("The last run died")
        if self._run_status == "stopped" and self.flag != COMPLETE:
            alarms.append("The last run stopped early")
        alarms += [mart.problem for mart in self.marts if mart.problem]
        alarms += [f"The slot {slot.name} is lost" for _, slot in self.slots if slot.is_lost]
        return [*alarms, *self.problems]

    @property
    def _run_status(self) -> str | None:
        return self.run.status if self.run else None

    @property
    def attention(self) -> list[str]:
        return [*self.alarms, *(f"{table.name}: {table.status}" for table in self.tables if table.troubles)]

    @property
    def unusual(self) -> list[str]:
        """What is slow or unusual. It does not affect `ok`."""
        return [f"{table.name}: {finding.text}" for table in self.tables for finding in table.unusual]

    @property
    def ok(self) -> bool:
        return not self.attention

    @property
    def history(self) -> Table:
        """A row for each table in each of its recent runs."""
        rows = [{"table_name": table.name, **vars(run)} for table in self.tables for run in table.history]
        return Frame(pa.Table.from_pylist(rows, pa.schema({"table_name": pa.string(), **_HISTORY})), "recent runs")

    @property
    def run_in_words(self) -> str:
        run = self.run
        if run is None:
            return ""
        facts = [f"started {run.started_at:%Y-%m-%d %H:%M} UTC by {run.user_name}"]
        if run.status == "running":
            facts.append(f"{duration((self.at - run.started_at).total_seconds())} so far")
        elif run.status != "dead" and run.ended_at:
            facts.append(duration((run.ended_at - run.started_at).total_seconds()))
        if run.environment:
            facts.append(f"environment {run.environment}")
        facts.append(f"dwtools {run.code_version}")
        if run.git_commit:
            facts.append(f"commit {_short_commit(run.git_commit)}")
        return f"Last run {run.run_id}: {run.status}; {', '.join(facts)}"

    def freshness(self, table: TableStatus) -> tuple[str, ...]:
        """Return in words a table's last good load, its usual gap, its last full verification, and its watermark."""
        return (
            self._ago(table.loaded_at, table),
            f"every {in_words(table.usual_gap)}" if table.usual_gap else "",
            self._ago(table.verified_at, table),
            self._watermark_in_words(table.watermark),
        )

    def _ago(self, time: datetime | None, table: TableStatus) -> str:
        if time:
            return f"{in_words(self.at - time)} ago"
        return "never" if table.history else ""

    def _watermark_in_words(self, watermark: datetime | Decimal | None) -> str:
        if watermark is None:
            return ""
        if isinstance(watermark, datetime):
            return f"{in_words(self.at - watermark)} old"
        return spell(watermark)

    @property
    def lanes(self) -> list[Lane]:
        return lanes_of(self.timeline)

    @property
    def steps(self) -> list[str]:
        """The kinds of step that the timeline has."""
        return sorted({step.step for step in self.timeline}, key=STEPS.index)

    @property
    def seconds(self) -> float:
        """The length of the timeline."""
        return seconds_of(self.timeline)

    @staticmethod
    def chart(table: TableStatus, measure: str) -> str:
        series = table.series(measure)
        if measure == "exceptions":
            return charts.spark_bars(series, "orange", [bool(run.failures) for run in table.history])
        if measure == "rows":
            return charts.spark_line(series)
        return charts.spark_bars(series)

    @staticmethod
    def strip(*spans: tuple[str, float, float]) -> str:
        return charts.strip([(_COLOURS[step], start, end) for step, start, end in spans])

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "warehouse": self.warehouse,
            "at": self.at.isoformat(),
            "flag": self.flag,
            "attention": self.attention,
            "unusual": self.unusual,
            "other_plans": list(self.other_plans),
            "run": _as_dict(self.run, _RUN) if self.run else None,
            "marts": {mart.name: {"flag": mart.flag, "problem": mart.problem} for mart in self.marts},
            "tables": {table.name: _table_as_dict(table) for table in self.tables},
            "timeline": [_as_dict(step, ("table", "step", "started_at", "ended_at")) for step in self.timeline],
            "slots": [{"database": database, **asdict(slot)} for database, slot in self.slots],
            "problems": list(self.problems),
        }

    def __str__(self) -> str:
        parts = self._first_troubles() or [self._all_loaded()]
        if self._run_status == "running":
            parts.append("a run is going")
        text = f"{self.warehouse}: {'; '.join(parts)}"
        flags = flags_in_words(self.flag, self.marts)
        return f"{text} ({flags})" if flags else text

    def _first_troubles(self) -> list[str]:
        """Return every alarm and the first few tables that need attention, and count the others."""
        attention = self.attention
        limit = len(self.alarms) + _NAMED
        if len(attention) <= limit:
            return attention
        return [*attention[:limit], f"and {len(attention) - limit:,} more"]

    def _all_loaded(self) -> str:
        disabled = sum(table.state == "disabled" for table in self.tables)
        loaded = f"{plural(len(self.tables) - disabled, 'table')} loaded"
        return f"{loaded}, {disabled:,} disabled" if disabled else loaded


def _short_commit(commit: str) -> str:
    """Shorten a git commit's hash, keeping the + that marks uncommitted changes."""
    short = commit.rstrip("+")[:10]
    return f"{short}+" if commit.endswith("+") else short


def _table_as_dict(table: TableStatus) -> dict[str, Any]:
    names = ("status", "message", "rows", "held", "loaded_at", "verified_at", "watermark")
    return _as_dict(table, names) | {
        "ok": not table.troubles and table.state != UNKNOWN,
        "stale": table.is_stale,
        "usual_gap_seconds": table.usual_gap.total_seconds() if table.usual_gap else None,
        "unusual": [asdict(finding) for finding in table.unusual],
        "history": [_as_dict(run, tuple(_HISTORY)) for run in table.history],
    }


def _as_dict(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: _for_json(getattr(record, name)) for name in names}


def _for_json(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Decimal):
        return spell(value)
    return value
