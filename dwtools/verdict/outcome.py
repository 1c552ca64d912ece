"""How one table fared, drawn from the entries that its loads and verifications recorded, and how a mart did."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Protocol

from dwtools.core.notes import Code, Note, texts_of
from dwtools.ledger.ledger import now
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.schema import COUNTS, VERIFY
from dwtools.ledger.screenings import Screening
from dwtools.loading.suspense.held_row import HeldRow

COMMITTED = ("loaded", "verified")  # the statuses of an entry that succeeded
UNENDED = ("running", "killed")  # those of an entry whose end was never recorded


@dataclass(frozen=True)
class TableOutcome:
    """How one table fared."""

    name: str
    entry: LoadEntry | None  # its loads, added up. None if the run did not reach it.
    earlier: tuple[LoadEntry, ...] = ()  # its recent loads before these
    first_held: tuple[HeldRow, ...] = ()
    check: LoadEntry | None = None  # its verifications, added up
    verified: datetime | None = None  # when it was last verified in full
    screens: tuple[Screening, ...] = ()
    kept_from: str | None = None  # the run that loaded it, if this one resumed that

    @property
    def last(self) -> LoadEntry | None:
        """The entry of the last work on the table."""
        return self.check or self.entry

    @property
    def loaded(self) -> bool:
        """Whether it loaded. This is false too if its repair failed."""
        return self.last is not None and self.last.status in COMMITTED

    @property
    def needs_attention(self) -> bool:
        if not self.loaded:
            return True
        return any((self.held, self.rejected, self.unscreened, self.to_review, self.attention))

    @property
    def status(self) -> str:
        if self.last is None:
            return "not reached"
        if self.skipped:
            return "skipped"
        if self.repaired:
            return "repaired"
        status = "cut off" if self.last.status in UNENDED else self.last.status
        if self.check and not self.loaded:
            return f"repair {status}"
        return status

    @property
    def failure(self) -> str:
        """Why it did not load, or could not be repaired."""
        if self.last is None or self.loaded:
            return ""
        return self.last.message or ""

    def failed_with(self, code: Code) -> str:
        """Return why it did not load or could not be repaired, if the reason has this code."""
        if self.last is None or self.loaded:
            return ""
        return " ".join(texts_of(self.last.notes, code))

    @property
    def skipped(self) -> str:
        """Why it was skipped, if it was."""
        return self.failed_with("skipped")

    def total(self, count: str) -> int:
        """Return one of the ledger's counts of rows, such as "inserted", over its load and its verification."""
        return count_rows(self._entries, count)

    @property
    def held(self) -> int:
        if self.last is None:
            return 0
        return self.last.rows_held or 0

    @property
    def rejected(self) -> int:
        return self.total("rejected")

    @property
    def suspended(self) -> int:
        """The rows that were suspended. A verification meets the same rows as the load, so the two are not added."""
        return max((entry.rows_suspended or 0 for entry in self._entries), default=0)

    @property
    def repaired(self) -> int:
        return rows_written(self.check) if self.check and self.loaded else 0

    @property
    def is_changed(self) -> bool:
        return any(rows_written(entry) for entry in self._entries)

    @property
    def usual_changes(self) -> int | None:
        """The median of the rows written by its recent loads, first loads aside."""
        loads = [entry for entry in self.earlier if entry.status == "loaded" and entry.load_mode != "initial"]
        return round(statistics.median(map(rows_written, loads))) if loads else None

    @property
    def unscreened(self) -> list[Screening]:
        """The screens that could not run."""
        return [screen for screen in self.screens if screen.status == "could not run"]

    @property
    def attention(self) -> list[str]:
        """What its load or verification knows to be wrong with it, apart from held rows and screens."""
        return texts_of(self._notes, "attention")

    @property
    def restated(self) -> list[str]:
        return texts_of(self._notes, "restated")

    @property
    def to_review(self) -> str:
        """The latest note about doubtful pairs that wait for a steward, if there is one."""
        return next((note for note in reversed(self._notes) if note.code == "review"), "")

    @property
    def notes(self) -> list[str]:
        """The notes that are only for information, and what was repaired."""
        lines = texts_of(self._notes, "info")
        if self.check and self.repaired:
            counts = {
                "missing": self.check.rows_inserted,
                "different": self.check.rows_updated,
                "not in the source": self.check.rows_deleted,
            }
            repairs = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
            lines.append(f"Repaired {repairs}.")
        return lines

    @property
    def _entries(self) -> list[LoadEntry]:
        return [entry for entry in (self.entry, self.check) if entry]

    @property
    def _notes(self) -> list[Note]:
        committed = [entry for entry in self._entries if entry.status in COMMITTED]
        return list(dict.fromkeys(note for entry in committed for note in entry.notes))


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


class TableDetails(Protocol):
    """What a ledger, or the journal, has on one table besides its entries."""

    def earlier_loads(self) -> Sequence[LoadEntry]: ...

    def first_held(self) -> Sequence[HeldRow]: ...

    def screens(self) -> Sequence[Screening]: ...

    def last_verified(self) -> datetime | None: ...


def build_outcome(
    name: str, entries: Sequence[LoadEntry], details: TableDetails | None = None, kept_from: str | None = None
) -> TableOutcome:
    """Return how a table fared, given its entries in the order that they were written.

    Its loads are added up as one. So are its verifications, but they count only if one followed the last load.
    """
    loads, checks = loads_and_checks(entries)
    if entries and entries[-1].load_mode != VERIFY:
        checks = []
    outcome = TableOutcome(name, _add_up(loads), check=_add_up(checks), kept_from=kept_from)
    if details is None:
        return outcome
    return replace(
        outcome,
        earlier=tuple(details.earlier_loads()),
        first_held=tuple(details.first_held()),
        screens=tuple(details.screens()),
        verified=details.last_verified(),
    )


def unrecorded_failure(name: str, message: str) -> TableOutcome:
    """Return the outcome of a table whose failure its own ledger could not record."""
    entry = LoadEntry(0, None, name, "", "failed", now(), notes=(Note(message, "failure"),))
    return build_outcome(name, [entry])


def entries_by_table(entries: Iterable[LoadEntry]) -> dict[str, list[LoadEntry]]:
    """Group entries by their table's name, in lower case."""
    groups: dict[str, list[LoadEntry]] = {}
    for entry in entries:
        groups.setdefault(entry.table_name.casefold(), []).append(entry)
    return groups


def loads_and_checks(entries: Sequence[LoadEntry]) -> tuple[list[LoadEntry], list[LoadEntry]]:
    """Split entries into those of loads and those of verifications."""
    loads = [entry for entry in entries if entry.load_mode != VERIFY]
    checks = [entry for entry in entries if entry.load_mode == VERIFY]
    return loads, checks


def count_rows(entries: Iterable[LoadEntry], count: str) -> int:
    """Add up one of the ledger's counts of rows, such as "inserted"."""
    return sum(getattr(entry, f"rows_{count}") or 0 for entry in entries)


def rows_written(entry: LoadEntry) -> int:
    return (entry.rows_inserted or 0) + (entry.rows_updated or 0) + (entry.rows_deleted or 0)


def _add_up(entries: Sequence[LoadEntry]) -> LoadEntry | None:
    """Return the last entry, with the counts, notes and time of the others added in, as for a drop folder's files."""
    if not entries:
        return None
    total = entries[0]
    for entry in entries[1:]:
        total = _add(total, entry)
    return total


def _add(before: LoadEntry, entry: LoadEntry) -> LoadEntry:
    sums: dict[str, Any] = {}
    for count in COUNTS:
        if count == "held":  # each entry counts all the rows that wait
            continue
        column = f"rows_{count}"
        known = [value for value in (getattr(before, column), getattr(entry, column)) if value is not None]
        if known:
            sums[column] = sum(known)
    if before.status in COMMITTED and entry.status in COMMITTED:
        sums["notes"] = (*before.notes, *entry.notes)
    return replace(entry, started_at=entry.started_at - timedelta(seconds=before.seconds), **sums)
