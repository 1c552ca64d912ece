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
from dwtools.monitoring.table_status import TableStatus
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
_COLOURS = dict(zip(STEPS, ("blue", "purple", "orange", "green", "red", "red", "grey"), strict=True))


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
        state = self.run.status if self.run else None
        return [
            *["The last run died"] * (state == "dead"),
            *["The last run stopped early"] * (state == "stopped" and self.flag != COMPLETE),
            *(mart.problem for mart in self.marts if mart.problem),
            *(f"The slot {slot.name} is lost" for _, slot in self.slots if slot.is_lost),
            *self.problems,
        ]

    @property
    def attention(self) -> list[str]:
        return [*self.alarms, *(f"{table.name}: {table.status}" for table in self.tables if table.troubles)]

    @property
    def unusual(self) -> list[str]:
        """These leave `ok` alone."""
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
        if (run := self.run) is None:
            return ""
        end = {"running": self.at, "dead": None}.get(run.status, run.ended_at)
        facts = [
            f"started {run.started_at:%Y-%m-%d %H:%M} UTC by {run.user_name}",
            duration((end - run.started_at).total_seconds()) + " so far" * (run.status == "running") if end else None,
            run.environment and f"environment {run.environment}",
            f"dwtools {run.code_version}",
            run.git_commit and f"commit {run.git_commit.rstrip('+')[:10]}{'+' * run.git_commit.endswith('+')}",
        ]
        return f"Last run {run.run_id}: {run.status}; {', '.join(filter(None, facts))}"

    def freshness(self, table: TableStatus) -> tuple[str, ...]:
        """In words: its last good load, its rhythm, its last full verification, and its watermark."""

        def ago(time: datetime | None) -> str:
            return f"{in_words(self.at - time)} ago" if time else "never" if table.history else ""

        mark = table.watermark
        return (
            ago(table.loaded_at),
            f"every {in_words(table.usual_gap)}" if table.usual_gap else "",
            ago(table.verified_at),
            "" if mark is None else f"{in_words(self.at - mark)} old" if isinstance(mark, datetime) else spell(mark),
        )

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
        if measure == "exceptions":
            return charts.spark_bars(table.series(measure), "orange", [bool(run.failures) for run in table.history])
        return (
            charts.spark_line(table.series(measure)) if measure == "rows" else charts.spark_bars(table.series(measure))
        )

    @staticmethod
    def strip(*spans: tuple[str, float, float]) -> str:
        return charts.strip([(_COLOURS[step], start, end) for step, start, end in spans])

    def to_dict(self) -> dict[str, Any]:
        def plain(table: TableStatus) -> dict[str, Any]:
            names = ("status", "message", "rows", "held", "loaded_at", "verified_at", "watermark")
            return _plain(table, names) | {
                "ok": not table.troubles and table.state != "unknown",
                "stale": table.is_stale,
                "usual_gap_seconds": table.usual_gap.total_seconds() if table.usual_gap else None,
                "unusual": [asdict(finding) for finding in table.unusual],
                "history": [_plain(run, tuple(_HISTORY)) for run in table.history],
            }

        return {
            "ok": self.ok,
            "warehouse": self.warehouse,
            "at": self.at.isoformat(),
            "flag": self.flag,
            "attention": self.attention,
            "unusual": self.unusual,
            "other_plans": list(self.other_plans),
            "run": _plain(self.run, _RUN) if self.run else None,
            "marts": {mart.name: {"flag": mart.flag, "problem": mart.problem} for mart in self.marts},
            "tables": {table.name: plain(table) for table in self.tables},
            "timeline": [_plain(step, ("table", "step", "started_at", "ended_at")) for step in self.timeline],
            "slots": [{"database": database, **asdict(slot)} for database, slot in self.slots],
            "problems": list(self.problems),
        }

    def __str__(self) -> str:
        attention = self.attention
        disabled = sum(table.state == "disabled" for table in self.tables)
        named = len(self.alarms) + _NAMED
        said = attention[:named] + [f"and {len(attention) - named:,} more"] * (len(attention) > named)
        loaded = f"{plural(len(self.tables) - disabled, 'table')} loaded"
        said = said or [f"{loaded}, {disabled:,} disabled" if disabled else loaded]
        said += ["a run is going"] * bool(self.run and self.run.status == "running")
        flags = flags_in_words(self.flag, self.marts)
        return f"{self.warehouse}: {'; '.join(said)}" + (f" ({flags})" if flags else "")


def _plain(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(record, name) for name in names}
    return {
        name: value.isoformat()
        if isinstance(value, datetime)
        else spell(value)
        if isinstance(value, Decimal)
        else value
        for name, value in values.items()
    }
