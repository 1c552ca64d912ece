"""How one table stands."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from decimal import Decimal

from dwtools.capture.cursor import to_point
from dwtools.core.names import plural
from dwtools.core.sensitive import Sensitive
from dwtools.display import duration
from dwtools.monitoring.anomalies import Finding, unusual
from dwtools.monitoring.freshness import in_words, is_stale, usual_gap
from dwtools.monitoring.history import EXCEPTIONS, TableRun, history_of
from dwtools.monitoring.ledger_records import LedgerRecords, TableRecord
from dwtools.plans.plan_table import PlanTable

UNKNOWN = "unknown"
_SINGULAR = {"failures": "failure", "failed_screens": "failed screen"}


@dataclass(frozen=True)
class TableStatus:
    name: str
    state: str = UNKNOWN  # of its last load
    troubles: tuple[str, ...] = ()  # all that needs attention
    message: str | None = None  # why its last load failed, or why it needs attention
    loaded_at: datetime | None = None
    verified_at: datetime | None = None  # in full
    watermark: datetime | Decimal | None = None
    usual_gap: timedelta | None = None
    is_stale: bool = False
    rows: int | None = None
    held: int = 0
    history: tuple[TableRun, ...] = ()
    unusual: tuple[Finding, ...] = ()

    @property
    def status(self) -> str:
        return ", ".join(dict.fromkeys([self.state, *self.troubles]))

    @property
    def tone(self) -> str:
        """The style in which the page shows its status."""
        if self.state in ("disabled", UNKNOWN):
            return "quiet"
        if self.state in self.troubles or self.is_stale:
            return "bad"
        return "warn" if self.troubles else "good"

    def series(self, measure: str) -> list[float | None]:
        return [getattr(run, measure) for run in self.history]

    def caption(self, measure: str) -> str:
        """Return a chart's latest value. That of rows does not start at zero, so it also says how far they moved."""
        if measure == "exceptions":
            return self.exceptions or "none"
        known = [value for value in self.series(measure) if value is not None]
        if not known:
            return ""
        latest = known[-1]
        if measure == "seconds":
            return duration(latest)
        if measure == "rows" and latest != known[0]:
            return f"{latest:,} ({latest - known[0]:+,})"
        return f"{latest:,}"

    @property
    def exceptions(self) -> str:
        """The totals over its history, in words. A held row is counted in every run, so those are the most at once."""
        parts = []
        for name in EXCEPTIONS:
            counts = [getattr(run, name) for run in self.history]
            total = max(counts, default=0) if name == "held" else sum(counts)
            if total:
                parts.append(_exceptions_in_words(name, total))
        return ", ".join(parts)


def _exceptions_in_words(name: str, total: int) -> str:
    if name in _SINGULAR:
        return plural(total, _SINGULAR[name])
    if name == "retries" and total == 1:
        return "1 retry"
    return f"{total:,} {name}"


def status_of(table: PlanTable, is_enabled: bool, records: LedgerRecords, runs: int, now: datetime) -> TableStatus:
    """Return how a table stands, with the last `runs` runs of its history."""
    record = records.tables[table.name]
    history = history_of(record.entries, records.screens)
    load_times = sorted(run.started_at for run in history if run.mode not in (None, "interval"))
    last_good = next((run for run in reversed(history) if run.rows is not None), None)
    deciding = _without_backfills(history)

    state, troubles = _state_and_troubles(deciding, record.is_unreached)
    if last_good:
        troubles += _troubles_in_rows(last_good)
    stale = False
    if is_enabled and record.loaded_at and is_stale(load_times, record.loaded_at, now):
        stale = True
        troubles.append(f"stale for {in_words(now - record.loaded_at)}")

    status = TableStatus(
        name=table.name,
        state="disabled",
        message=_message(deciding, last_good),
        loaded_at=record.loaded_at,
        verified_at=record.verified_at,
        watermark=_watermark(record, records.sensitive | table.options.sensitive | table.options.hashed),
        usual_gap=usual_gap(load_times),
        is_stale=stale,
        rows=last_good.rows if last_good else None,
        held=last_good.held if last_good else 0,
        history=tuple(history[-runs:]),
    )
    if not is_enabled:
        return status
    return replace(status, state=state, troubles=tuple(troubles), unusual=unusual(history, bool(record.cursor)))


def _without_backfills(history: list[TableRun]) -> list[TableRun]:
    """Leave out the good loads of an interval, which fix no earlier failure, unless the table has had no others."""
    return [run for run in history if run.mode != "interval" or run.failures] or history


def _state_and_troubles(history: list[TableRun], is_unreached: bool) -> tuple[str, list[str]]:
    """Return the state of the last load, and what is wrong with it.

    Until a load has ended, its table is no better than the one before left it.
    """
    if not history:
        return "never loaded", ["never loaded"]
    if is_unreached:
        return "not reached", ["not reached"]
    last = history[-1]
    if last.status != "running" or last.mode:
        state = "loaded" if last.status == "verified" else last.status
        return state, [last.status] if last.failures else []
    if len(history) == 1:
        return "running", ["not loaded yet"]
    previous = history[-2]
    return "running", [f"{previous.status} last time"] if previous.failures else []


def _troubles_in_rows(run: TableRun) -> list[str]:
    """Return what a run left wrong in a table, although it loaded."""
    troubles = []
    if run.held:
        troubles.append(f"{plural(run.held, 'row')} held")
    if run.rejected:
        troubles.append(f"{plural(run.rejected, 'row')} rejected")
    if run.unrun_screens:
        troubles.append(f"{plural(run.unrun_screens, 'screen')} could not run")
    if run.attention:
        troubles.append("needs attention")
    return troubles


def _message(history: list[TableRun], last_good: TableRun | None) -> str | None:
    """Return why the last load failed, or else why the table needs attention."""
    if history and history[-1].message:
        return history[-1].message
    if last_good and last_good.attention:
        return " ".join(last_good.attention)
    return None


def _watermark(record: TableRecord, hidden: Sensitive) -> datetime | Decimal | None:
    """Return the watermark, if it is a time or a number and its cursor is not sensitive."""
    if record.watermark and record.cursor and record.cursor not in hidden:
        with suppress(ValueError):
            return to_point(record.watermark)
    return None
