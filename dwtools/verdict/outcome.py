"""How each table and mart fared, drawn from what the ledgers recorded."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from dwtools.config.connections import DEFAULT_ENVIRONMENT
from dwtools.core.notes import Code, Note, texts_of
from dwtools.core.text import command_line
from dwtools.ledger.ledger import Ledger, now
from dwtools.ledger.loads import LoadEntry, last_verified, loads_since, recent_loads
from dwtools.ledger.parts import KEPT, read_passed
from dwtools.ledger.runs import RunEntry, read_run
from dwtools.ledger.schema import COUNTS, VERIFY
from dwtools.ledger.screenings import Screening, read_screenings
from dwtools.loading.attempt import RECENT
from dwtools.loading.suspense.held_row import HeldRow, first_held


@dataclass(frozen=True)
class Mart:
    """A database, other than the warehouse, that a plan loads."""

    name: str
    flag: str | None
    problem: str  # why it could not be reached
    tables: tuple[str, ...]


@dataclass(frozen=True)
class OtherPlan:
    """Another plan that loads one of the same databases, and is incomplete."""

    file: str  # "" if its tables are in none
    run_id: str  # its latest whole run

    def __str__(self) -> str:
        return f"{self.file or 'A plan without a file'} is incomplete since its run {self.run_id}, so the flag is not 1"

    def retiring(self, rerun: tuple[str, ...] | None, environment: str) -> str:
        """Return the command that retires it, given the parameters that lead to a plan that stays."""
        words = ["dwtools"]
        if environment != DEFAULT_ENVIRONMENT:
            words += ["--env", environment]
        words += ["retire", self.run_id]
        for name, value in zip((rerun or ())[::2], (rerun or ())[1::2], strict=True):
            words += [f"--{name}", value]
        return command_line(words)


def flags_in_words(flag: str | None, marts: Iterable[Mart]) -> str:
    flags = [*([flag] if flag else []), *(f"{mart.flag} in {mart.name}" for mart in marts if mart.flag)]
    return f"completion flag {', '.join(flags)}" if flags else ""


@dataclass(frozen=True)
class TableOutcome:
    """How one table fared."""

    name: str
    entry: LoadEntry | None  # None if the run did not reach it
    earlier: tuple[LoadEntry, ...] = ()
    first_held: tuple[HeldRow, ...] = ()
    check: LoadEntry | None = None  # its verification
    verified: datetime | None = None  # when it was last verified in full
    screens: tuple[Screening, ...] = ()
    kept_from: str | None = None  # the run that loaded it, if this one resumed that

    @classmethod
    def unrecorded(cls, name: str, message: str) -> "TableOutcome":
        """A failure that the table's own ledger cannot tell of."""
        return cls(name, LoadEntry(0, None, name, "", "failed", now(), notes=(Note(message, "failure"),)))

    def total(self, count: str) -> int:
        return sum(getattr(entry, f"rows_{count}") or 0 for entry in (self.entry, self.check) if entry)

    @property
    def is_changed(self) -> bool:
        return any(_written(entry) for entry in (self.entry, self.check) if entry)

    @property
    def unscreened(self) -> list[Screening]:
        return [screen for screen in self.screens if screen.status == "could not run"]

    @property
    def needs_attention(self) -> bool:
        troubles = (self.held, self.total("rejected"), self.unscreened, self.to_review, self.attention)
        return not self.loaded or any(troubles)

    @property
    def attention(self) -> list[str]:
        """What its load or verification knows to be wrong with it, apart from held rows and screens."""
        return texts_of(self._notes, "attention")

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
    def failure(self) -> str:
        """What the ledger says of why it did not load, or could not be repaired."""
        return (self.last and not self.loaded and self.last.message) or ""

    def failed_with(self, code: Code) -> str:
        """Return why it did not load or could not be repaired, if the reason has this code."""
        if self.last is None or self.loaded:
            return ""
        return " ".join(texts_of(self.last.notes, code))

    @property
    def skipped(self) -> str:
        """Why, if it was."""
        return self.failed_with("skipped")

    @property
    def status(self) -> str:
        if self.last is None or self.skipped:
            return "skipped" if self.skipped else "not reached"
        status = "cut off" if self.last.status in ("running", "killed") else self.last.status
        return f"repair {status}" if self.check and not self.loaded else "repaired" if self.repaired else status

    @property
    def _notes(self) -> list[Note]:
        entries = (e for e in (self.entry, self.check) if e and e.status in ("loaded", "verified"))
        return list(dict.fromkeys(note for entry in entries for note in entry.notes))

    @property
    def restated(self) -> list[str]:
        return texts_of(self._notes, "restated")

    @property
    def to_review(self) -> str:
        """What it says of doubtful pairs that wait for a steward, if any do."""
        return next((note for note in reversed(self._notes) if note.code == "review"), "")

    @property
    def notes(self) -> list[str]:
        lines = texts_of(self._notes, "info")
        if self.check and self.repaired:
            counts = {
                "missing": self.check.rows_inserted,
                "different": self.check.rows_updated,
                "not in the source": self.check.rows_deleted,
            }
            lines.append(f"Repaired {', '.join(f'{n:,} {what}' for what, n in counts.items() if n)}.")
        return lines

    @property
    def usual_changes(self) -> int | None:
        """The median of the rows written by its recent loads, first loads aside."""
        written = [_written(e) for e in self.earlier if e.status == "loaded" and e.load_mode != "initial"]
        return round(statistics.median(written)) if written else None


def _written(entry: LoadEntry) -> int:
    return (entry.rows_inserted or 0) + (entry.rows_updated or 0) + (entry.rows_deleted or 0)


def _added(before: LoadEntry, entry: LoadEntry) -> LoadEntry:
    """The entry with the counts and notes of the table's earlier ones, as of a drop folder's other files, added in."""
    names = [f"rows_{count}" for count in COUNTS if count != "held"]
    counted = {name: [n for e in (before, entry) if (n := getattr(e, name)) is not None] for name in names}
    sums: dict[str, Any] = {name: sum(counts) for name, counts in counted.items() if counts}
    if {before.status, entry.status} <= {"loaded", "verified"}:
        sums["notes"] = (*before.notes, *entry.notes)
    return replace(entry, started_at=entry.started_at - timedelta(seconds=before.seconds), **sums)


def outcomes_of(entries: Iterable[LoadEntry]) -> dict[str, TableOutcome]:
    """Each table's loads among `entries` as one, and its verifications as one if the last load had any."""
    found: dict[str, TableOutcome] = {}
    totals: dict[tuple[str, bool], LoadEntry] = {}
    for entry in entries:
        name = entry.table_name.casefold()
        blank = TableOutcome(entry.table_name, None)
        place = (name, entry.load_mode == VERIFY)
        entry = totals[place] = _added(totals[place], entry) if place in totals else entry
        found[name] = (
            replace(found.get(name, blank), check=entry) if entry.load_mode == VERIFY else replace(blank, entry=entry)
        )
    return found


def outcomes_in(ledger: Ledger, run: RunEntry) -> list[TableOutcome]:
    """One for each table that the run was to load."""
    kept = {name: passed.loaded_by for name, passed in read_passed(ledger, run.run_id, KEPT).items()}
    runs = {None: run} | {name: read_run(ledger, name) or run for name in set(kept.values())}
    outcomes = {k: outcomes_of(loads_since(ledger, r.first_load_id, run_id=r.run_id)) for k, r in runs.items()}
    tables = []
    for name in run.table_names:
        first = runs[kept_from := kept.get(name.casefold())].first_load_id
        table = replace(
            outcomes[kept_from].get(name.casefold(), TableOutcome(name, None)), name=name, kept_from=kept_from
        )
        stored = table.last.table_name if table.last else name
        earlier = recent_loads(ledger, stored, first - 1, RECENT - 1)
        held = first_held(ledger, stored) if table.held else []
        screens = read_screenings(ledger, stored, first, table.last.load_id) if table.last else []
        table = replace(table, screens=tuple(screens))
        tables.append(
            replace(table, earlier=tuple(earlier), first_held=tuple(held), verified=last_verified(ledger, stored))
        )
    return tables
