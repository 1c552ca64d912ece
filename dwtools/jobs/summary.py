"""The verdict on a run, drawn from what the ledger recorded."""

import shlex
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from dwtools.core.names import plural
from dwtools.display import Result
from dwtools.display.charts import bar_panels
from dwtools.ledger.book import Ledger
from dwtools.ledger.loads import LoadEntry, last_verified, loads_since, recent_loads
from dwtools.ledger.runs import read_flag, read_run
from dwtools.ledger.schema import COUNTS, VERIFY
from dwtools.ledger.screenings import Screening, read_screenings
from dwtools.loading.held import HeldRow, first_held
from dwtools.loading.turn import RECENT

CLEAN, ATTENTION, FAILED = 0, 1, 2


@dataclass(frozen=True)
class Outcome:
    """How one table fared."""

    name: str
    entry: LoadEntry | None  # None if the run did not reach it
    earlier: tuple[LoadEntry, ...] = ()
    first_held: tuple[HeldRow, ...] = ()
    check: LoadEntry | None = None  # its verification
    verified: datetime | None = None  # when it was last verified in full
    screens: tuple[Screening, ...] = ()

    def total(self, count: str) -> int:
        return sum(getattr(entry, f"rows_{count}") or 0 for entry in (self.entry, self.check) if entry)

    @property
    def unscreened(self) -> list[Screening]:
        return [screen for screen in self.screens if screen.status == "could not run"]

    @property
    def needs_attention(self) -> bool:
        return bool(not self.loaded or self.held or self.total("rejected") or self.unscreened)

    @property
    def last(self) -> LoadEntry | None:
        return self.check or self.entry

    @property
    def loaded(self) -> bool:
        """Also false if its repair failed."""
        return self.last is not None and self.last.status in ("loaded", "verified")

    @property
    def held(self) -> int:
        return (self.last and self.last.rows_held) or 0

    @property
    def repaired(self) -> int:
        return _written(self.check) if self.check and self.loaded else 0

    @property
    def status(self) -> str:
        if self.last is None:
            return "not reached"
        status = "cut off" if self.last.status in ("running", "killed") else self.last.status
        return f"repair {status}" if self.check and not self.loaded else "repaired" if self.repaired else status

    @property
    def notes(self) -> list[str]:
        entries = (e for e in (self.entry, self.check) if e and e.status in ("loaded", "verified"))
        lines = [line for entry in entries for line in (entry.message or "").split("\n") if line]
        if self.check and self.repaired:
            counts = {
                "missing": self.check.rows_inserted,
                "different": self.check.rows_updated,
                "not in the source": self.check.rows_deleted,
            }
            lines.append(f"Repaired {', '.join(f'{n:,} {what}' for what, n in counts.items() if n)}.")
        return list(dict.fromkeys(lines))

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
    findings: tuple[tuple[bool, str], ...] = ()  # the notebook's other results, and whether each is ok
    keys_log: str | None = None  # the file, beside the report, of the keys that differed

    @property
    def exit_status(self) -> int:
        if self.problem or not all(table.loaded for table in self.tables):
            return FAILED
        return (
            ATTENTION
            if any(t.needs_attention for t in self.tables) or not all(ok for ok, _ in self.findings)
            else CLEAN
        )

    @property
    def ok(self) -> bool:
        return self.exit_status == CLEAN

    @property
    def verdict(self) -> str:
        total, loaded = len(self.tables), sum(table.loaded for table in self.tables)
        if self.problem:
            return "The run did not finish" + (f": {loaded} of {plural(total, 'table')} loaded" if total else "")
        if loaded < total:
            what = "did not load" if any(not t.loaded and not t.check for t in self.tables) else "could not be repaired"
            return f"{total - loaded} of {total} tables {what}" if total > 1 else f"{self.tables[0].name} {what}"
        if not total:
            return "; ".join(text for _, text in self.findings) or "The notebook ran to its end"
        steps = [
            step
            for step, done in (
                ("loaded", all(t.entry for t in self.tables)),
                ("verified", all(t.check for t in self.tables)),
            )
            if done
        ]
        done = f"{f'All {total} tables' if total > 1 else self.tables[0].name} {' and '.join(steps) or 'done'}"
        held, repaired = sum(table.held for table in self.tables), sum(table.repaired for table in self.tables)
        done += f", with {plural(repaired, 'row')} repaired" if repaired else ""
        rejected, unscreened = (
            sum(t.total("rejected") for t in self.tables),
            sum(len(t.unscreened) for t in self.tables),
        )
        troubles = {
            f"{plural(held, 'row')} {'is' if held == 1 else 'are'} held": held,
            f"{plural(rejected, 'row')} {'was' if rejected == 1 else 'were'} rejected": rejected,
            f"{plural(unscreened, 'screen')} could not run": unscreened,
        }
        said = " and ".join(text for text, count in troubles.items() if count) or (
            "" if self.ok else "a check needs attention"
        )
        failed = sum(screen.status == "failed" for _, screen in self.screens)
        return f"{done}, but {said}" if said else done + (f"; {plural(failed, 'screen')} failed" if failed else "")

    @property
    def screens(self) -> list[tuple[str, Screening]]:
        """Worst first, each with its table's name."""
        return sorted(((t.name, screen) for t in self.tables for screen in t.screens), key=lambda pair: pair[1].rank)

    @property
    def suspense(self) -> dict[str, int]:
        """The run's rows that were suspended, reprocessed and rejected."""
        suspended = sum(max((e.rows_suspended or 0 for e in (t.entry, t.check) if e), default=0) for t in self.tables)
        return {"suspended": suspended} | {n: sum(t.total(n) for t in self.tables) for n in ("reprocessed", "rejected")}

    @property
    def attention(self) -> list[Outcome]:
        """Worst first. Tables that were not reached are named together, apart from these."""
        found = [table for table in self.tables if table.last and table.needs_attention]
        return sorted(found, key=lambda table: table.loaded)

    @property
    def coverage(self) -> dict[tuple[str, str, str], list[str]]:
        """The tables, grouped by what was checked, what was not, and when each was last verified in full."""
        found: dict[tuple[str, str, str], list[str]] = {}
        for table in self.tables:
            checked = table.check.checked if table.check and table.loaded else None
            unchecked = table.last.unchecked if table.last and table.loaded else "Everything."
            when = "never"
            if table.verified:
                when = "in this run" if table.verified >= self.started_at else f"{table.verified:%d %b %Y}"
            row = (checked or "nothing", unchecked or ("" if checked else "It was not verified."), when)
            found.setdefault(row, []).append(table.name)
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
                "status": table.status,
                "repaired": table.repaired,
                "screens": [asdict(screen) | {"trend": list(screen.trend)} for screen in table.screens],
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
            **self.suspense,
            "tables": {table.name: plain(table) for table in self.tables},
        }

    def __str__(self) -> str:
        names = [table.name for table in self.attention] if len(self.tables) > 1 else []
        return self.verdict + (f" ({', '.join(names)})" if names else "")


def add_to(totals: dict[tuple[Any, bool], LoadEntry], table: Any, entry: LoadEntry) -> LoadEntry:
    """The entry with the counts and notes of the table's earlier ones, as of a drop folder's other files, added in."""
    place = (table, entry.load_mode == VERIFY)
    if before := totals.get(place):
        names = [f"rows_{count}" for count in COUNTS if count != "held"]
        counted = {name: [n for e in (before, entry) if (n := getattr(e, name)) is not None] for name in names}
        sums: dict[str, Any] = {name: sum(counts) for name, counts in counted.items() if counts}
        if {before.status, entry.status} <= {"loaded", "verified"}:
            sums["message"] = "\n".join(filter(None, [before.message, entry.message])) or None
        entry = replace(entry, started_at=entry.started_at - timedelta(seconds=before.seconds), **sums)
    totals[place] = entry
    return entry


def outcomes_of(entries: Iterable[LoadEntry]) -> dict[str, Outcome]:
    """Each table's loads among `entries` as one, and its verifications as one if the last load had any."""
    found: dict[str, Outcome] = {}
    totals: dict[tuple[str, bool], LoadEntry] = {}
    for entry in entries:
        name, blank = entry.table_name.casefold(), Outcome(entry.table_name, None)
        entry = add_to(totals, name, entry)
        found[name] = (
            replace(found.get(name, blank), check=entry) if entry.load_mode == VERIFY else replace(blank, entry=entry)
        )
    return found


def summarise(ledger: Ledger, run_id: str, rerun: tuple[str, ...] | None) -> RunSummary | None:
    """None if the ledger has no such run."""
    run = read_run(ledger, run_id)
    if run is None:
        return None
    outcomes = outcomes_of(entry for entry in loads_since(ledger, run.first_load_id) if entry.run_id == run_id)
    tables = []
    for name in run.table_names:
        table = replace(outcomes.get(name.casefold(), Outcome(name, None)), name=name)
        stored = table.last.table_name if table.last else name
        earlier = recent_loads(ledger, stored, run.first_load_id - 1, RECENT - 1)
        held = first_held(ledger, stored) if table.held else []
        screens = read_screenings(ledger, stored, run.first_load_id, table.last.load_id) if table.last else []
        table = replace(table, screens=tuple(screens))
        tables.append(
            replace(table, earlier=tuple(earlier), first_held=tuple(held), verified=last_verified(ledger, stored))
        )
    seconds = ((run.ended_at or run.started_at) - run.started_at).total_seconds()
    problem = "" if run.status == "finished" else "The run's end was never recorded."
    return RunSummary(run_id, run.started_at, seconds, tuple(tables), read_flag(ledger), problem, rerun)
