"""The verdict on a run, drawn from what the ledger recorded."""

import shlex
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from dwtools.core.names import plural
from dwtools.display import Result
from dwtools.display.charts import bar_panels
from dwtools.ledger.book import Ledger
from dwtools.ledger.loads import LoadEntry, loads_since, recent_loads
from dwtools.ledger.runs import read_flag, read_run
from dwtools.loading.suspense import HeldRow, first_held
from dwtools.loading.turn import RECENT

CLEAN, ATTENTION, FAILED = 0, 1, 2


@dataclass(frozen=True)
class Outcome:
    """How one table fared."""

    name: str
    entry: LoadEntry | None  # None if the run did not reach it
    earlier: tuple[LoadEntry, ...] = ()
    first_held: tuple[HeldRow, ...] = ()

    @property
    def loaded(self) -> bool:
        return self.entry is not None and self.entry.status == "loaded"

    @property
    def held(self) -> int:
        return (self.entry and self.entry.rows_held) or 0

    @property
    def status(self) -> str:
        if self.entry is None:
            return "not reached"
        return "cut off" if self.entry.status in ("running", "killed") else self.entry.status

    @property
    def usual_changes(self) -> int | None:
        """The median of the rows written by its recent loads, first loads aside."""
        written = [_written(e) for e in self.earlier if e.status == "loaded" and e.load_mode != "initial"]
        return round(statistics.median(written)) if written else None


def _written(entry: LoadEntry) -> int:
    return (entry.rows_inserted or 0) + (entry.rows_updated or 0) + (entry.rows_deleted or 0)


@dataclass(frozen=True, repr=False)
class RunSummary(Result):
    template = "summary"

    run_id: str
    started_at: datetime
    seconds: float
    tables: tuple[Outcome, ...]
    flag: str | None = None
    problem: str = ""  # why the run did not reach its end
    rerun: tuple[str, ...] | None = None

    @property
    def exit_status(self) -> int:
        if self.problem or not all(table.loaded for table in self.tables):
            return FAILED
        return ATTENTION if any(table.held for table in self.tables) else CLEAN

    @property
    def ok(self) -> bool:
        return self.exit_status == CLEAN

    @property
    def verdict(self) -> str:
        total, loaded = len(self.tables), sum(table.loaded for table in self.tables)
        if self.problem:
            return "The run did not finish" + (f": {loaded} of {plural(total, 'table')} loaded" if total else "")
        if loaded < total:
            return (
                f"{total - loaded} of {plural(total, 'table')} did not load"
                if total > 1
                else f"{self.tables[0].name} did not load"
            )
        done = (
            f"All {total} tables loaded"
            if total > 1
            else f"{self.tables[0].name} loaded"
            if total
            else "The notebook ran to its end"
        )
        held = sum(table.held for table in self.tables)
        return f"{done}, but {plural(held, 'row')} {'is' if held == 1 else 'are'} held" if held else done

    @property
    def attention(self) -> list[Outcome]:
        """Worst first. Tables that were not reached are named together, apart from these."""
        found = [table for table in self.tables if table.entry and (not table.loaded or table.held)]
        return sorted(found, key=lambda table: table.loaded)

    @property
    def unchecked(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for table in self.tables:
            if table.entry and table.entry.unchecked:
                found.setdefault(table.entry.unchecked, []).append(table.name)
        return found

    def command(self, table: Outcome) -> str | None:
        if self.rerun is None:
            return None
        pairs = [("table", table.name), *zip(self.rerun[::2], self.rerun[1::2], strict=True)]
        return shlex.join(["dwtools", "run", "load", *(word for pair in pairs for word in ("-p", *pair))])

    def charts(self) -> list[tuple[str, str]]:
        """Each recent run's totals over this run's tables."""
        by_run: dict[str, list[LoadEntry]] = {}
        for table in self.tables:
            for entry in (*table.earlier, table.entry):
                if entry and entry.run_id:
                    by_run.setdefault(entry.run_id, []).append(entry)
        runs = sorted(by_run.values(), key=lambda entries: entries[0].started_at)[-RECENT:]
        if not runs:
            return []
        kinds = ("inserted", "updated", "deleted", "suspended")
        panels: dict[str, dict[str, Sequence[float]]] = {
            "Rows changed": {
                kind: [sum(getattr(e, f"rows_{kind}") or 0 for e in run) for run in runs] for kind in kinds
            },
            "Seconds loading": {"seconds": [sum(e.seconds for e in run) for run in runs]},
        }
        labels = [f"{run[0].started_at:%d %b}\n{run[0].started_at:%H:%M}" for run in runs]
        return list(zip(panels, bar_panels(labels, panels), strict=True))

    def to_dict(self) -> dict[str, Any]:
        def plain(table: Outcome) -> dict[str, Any]:
            entry = asdict(table.entry) if table.entry else {}
            return {k: v.isoformat() if isinstance(v, datetime) else v for k, v in entry.items()} | {
                "status": table.status
            }

        return {
            "run_id": self.run_id,
            "started_at": self.started_at.isoformat(),
            "seconds": self.seconds,
            "ok": self.ok,
            "exit_status": self.exit_status,
            "verdict": self.verdict,
            "problem": self.problem,
            "flag": self.flag,
            "tables": {table.name: plain(table) for table in self.tables},
        }

    def __str__(self) -> str:
        names = [table.name for table in self.attention] if len(self.tables) > 1 else []
        return self.verdict + (f" ({', '.join(names)})" if names else "")


def summarise(ledger: Ledger, run_id: str, rerun: tuple[str, ...] | None) -> RunSummary | None:
    """None if the ledger has no such run."""
    run = read_run(ledger, run_id)
    if run is None:
        return None
    entries = {e.table_name.casefold(): e for e in loads_since(ledger, run.first_load_id) if e.run_id == run_id}
    outcomes = []
    for name in run.table_names:
        entry = entries.get(name.casefold())
        stored = entry.table_name if entry else name
        earlier = recent_loads(ledger, stored, run.first_load_id - 1, RECENT - 1)
        held = first_held(ledger, stored) if entry and entry.rows_held else []
        outcomes.append(Outcome(name, entry, tuple(earlier), tuple(held)))
    seconds = ((run.ended_at or run.started_at) - run.started_at).total_seconds()
    problem = "" if run.status == "finished" else "The run's end was never recorded."
    return RunSummary(run_id, run.started_at, seconds, tuple(outcomes), read_flag(ledger), problem, rerun)
