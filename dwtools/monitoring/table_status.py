"""How one table stands."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from dwtools.capture.cursor import to_point
from dwtools.core.names import plural
from dwtools.core.sensitive import Sensitive
from dwtools.display import duration
from dwtools.monitoring.anomalies import Finding, unusual
from dwtools.monitoring.freshness import in_words, is_stale, usual_gap
from dwtools.monitoring.history import EXCEPTIONS, TableRun, history_of
from dwtools.monitoring.ledger_records import Past, Records
from dwtools.plans.plan_table import PlanTable

UNKNOWN = "unknown"
_SPELLED = {"failures": "failure", "failed_screens": "failed screen"}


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
        if self.state in ("disabled", UNKNOWN):
            return "quiet"
        return "bad" if self.state in self.troubles or self.is_stale else "warn" if self.troubles else "good"

    def series(self, measure: str) -> list[float | None]:
        return [getattr(run, measure) for run in self.history]

    def caption(self, measure: str) -> str:
        """The latest value. The chart of rows does not start at zero, so that one also says how far they moved."""
        if measure == "exceptions":
            return self.exceptions or "none"
        if not (known := [value for value in self.series(measure) if value is not None]):
            return ""
        moved = known[-1] - known[0] if measure == "rows" else 0
        return duration(known[-1]) if measure == "seconds" else f"{known[-1]:,}" + f" ({moved:+,})" * bool(moved)

    @property
    def exceptions(self) -> str:
        """Totals over its history. A held row is counted in every run, so those are the most at once."""
        said = []
        for name in EXCEPTIONS:
            if total := (max if name == "held" else sum)([0, *(getattr(run, name) for run in self.history)]):
                noun = "retry" if (name, total) == ("retries", 1) else name
                said.append(plural(total, _SPELLED[name]) if name in _SPELLED else f"{total:,} {noun}")
        return ", ".join(said)


def standing_of(table: PlanTable, is_enabled: bool, records: Records, runs: int, now: datetime) -> TableStatus:
    past = records.tables[table.name]
    history = history_of(past.entries, records.screens)
    times = sorted(run.started_at for run in history if run.mode not in (None, "interval"))
    gap = usual_gap(times)
    stale = bool(is_enabled and past.loaded_at and is_stale(times, past.loaded_at, now))
    good = next((run for run in reversed(history) if run.rows is not None), None)
    whole = [run for run in history if run.mode != "interval" or run.failures] or history  # an interval mends nothing
    state, troubles = _state(whole, past.is_unreached)
    counts = {"held": good.held, "rejected": good.rejected} if good else {}
    troubles += [f"{plural(count, 'row')} {what}" for what, count in counts.items() if count]
    if good and good.unrun_screens:
        troubles.append(f"{plural(good.unrun_screens, 'screen')} could not run")
    attention = " ".join(good.attention) if good else ""
    if attention:
        troubles.append("needs attention")
    failure = whole[-1].message if whole else None
    if stale and past.loaded_at:
        troubles.append(f"stale for {in_words(now - past.loaded_at)}")
    return TableStatus(
        name=table.name,
        state=state if is_enabled else "disabled",
        troubles=tuple(troubles) if is_enabled else (),
        message=failure or attention or None,
        loaded_at=past.loaded_at,
        verified_at=past.verified_at,
        watermark=_watermark(past, records.sensitive | table.options.sensitive | table.options.hashed),
        usual_gap=gap,
        is_stale=stale,
        rows=good.rows if good else None,
        held=counts.get("held", 0),
        history=tuple(history[-runs:]),
        unusual=unusual(history, bool(past.cursor)) if is_enabled else (),
    )


def _state(history: list[TableRun], is_unreached: bool) -> tuple[str, list[str]]:
    """Until a load has ended, its table is no better than the one before left it."""
    if not history:
        return "never loaded", ["never loaded"]
    if is_unreached:
        return "not reached", ["not reached"]
    last = history[-1]
    if last.status != "running" or last.mode:
        return "loaded" if last.status == "verified" else last.status, [last.status] * last.failures
    if len(history) == 1:
        return "running", ["not loaded yet"]
    return "running", [f"{history[-2].status} last time"] * history[-2].failures


def _watermark(past: Past, hidden: Sensitive) -> datetime | Decimal | None:
    if past.watermark and past.cursor and past.cursor not in hidden:
        with suppress(ValueError):
            return to_point(past.watermark)
    return None
