"""A table's history: its ledger entries, added up run by run.

What counts as committed, as written, as skipped and as a failed repair is decided in `verdict.outcome`. Unlike a run's
verdict, a history keeps the tries that failed apart, and counts them as retries.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from dwtools.core.notes import texts_of
from dwtools.ledger.loads import LoadEntry
from dwtools.verdict.outcome import COMMITTED, UNENDED, build_outcome, count_rows, loads_and_checks, rows_written

EXCEPTIONS = ("failures", "retries", "held", "rejected", "repaired", "failed_screens")

ScreenCounts = Mapping[tuple[int, str], int]  # how many screens had a status, by load id and that status


@dataclass(frozen=True)
class TableRun:
    """What one run, or one load by hand, did to one table."""

    run_id: str | None
    started_at: datetime
    status: str
    mode: str | None  # of its load. None if none succeeded.
    seconds: float | None  # loading and verifying, without the tries that failed
    rows: int | None  # in the table afterwards
    changed: int | None  # inserted, updated and deleted by its load
    failures: int  # 1 if its last try failed
    retries: int  # the tries that failed before that
    held: int
    rejected: int
    repaired: int
    repaired_deletes: int  # among those
    failed_screens: int
    unrun_screens: int  # among those
    message: str | None  # of its failure
    attention: tuple[str, ...] = ()  # what its load or verification knew to be wrong with the table

    @property
    def exceptions(self) -> int:
        return sum(getattr(self, name) for name in EXCEPTIONS)


def history_of(entries: Iterable[LoadEntry], screens: ScreenCounts) -> list[TableRun]:
    """Return a table's runs in the order of their last entries, since a run may be resumed after a load by hand."""
    runs: dict[object, list[LoadEntry]] = {}
    for entry in entries:
        key = entry.run_id or entry.load_id
        runs[key] = [*runs.pop(key, ()), entry]
    return [_add_up(run_entries, screens) for run_entries in runs.values()]


def state_of(entry: LoadEntry) -> str:
    """Return an entry's status. A failure gets the verdict's word for it, such as "skipped" or "repair failed"."""
    if entry.status in (*COMMITTED, *UNENDED):
        return entry.status
    return build_outcome(entry.table_name, [entry]).status


def _add_up(entries: list[LoadEntry], screens: ScreenCounts) -> TableRun:
    last = entries[-1]
    committed = [entry for entry in entries if entry.status in COMMITTED]
    loads, checks = loads_and_checks(committed)
    has_failed = last.status not in (*COMMITTED, "running")
    repaired = sum(map(rows_written, checks))
    unrun_screens = _most_screens(entries, screens, "could not run")
    return TableRun(
        run_id=last.run_id,
        started_at=entries[0].started_at,
        status="repaired" if repaired and last.status in COMMITTED else state_of(last),
        mode=loads[0].load_mode if loads else None,
        seconds=sum(entry.seconds for entry in committed) if committed else None,
        rows=committed[-1].target_rows if committed else None,
        changed=sum(map(rows_written, loads)) if loads else None,
        failures=int(has_failed),
        retries=sum(entry.status not in COMMITTED for entry in entries[:-1]),
        held=count_rows(committed[-1:], "held"),  # each entry counts all the rows that wait
        rejected=count_rows(committed, "rejected"),
        repaired=repaired,
        repaired_deletes=count_rows(checks, "deleted"),
        failed_screens=unrun_screens + _most_screens(entries, screens, "failed"),
        unrun_screens=unrun_screens,
        message=last.message if has_failed else None,
        attention=_attention(committed),
    )


def _most_screens(entries: list[LoadEntry], screens: ScreenCounts, status: str) -> int:
    """Return the most screens that had this status in any one entry. A verification runs the load's screens again."""
    return max(screens.get((entry.load_id, status), 0) for entry in entries)


def _attention(entries: list[LoadEntry]) -> tuple[str, ...]:
    """Return the notes that keep a run from being clean. Only the latest count of doubtful pairs still holds."""
    notes = [note for entry in entries for note in entry.notes]
    return (*texts_of(notes, "attention"), *texts_of(notes, "review")[-1:])
