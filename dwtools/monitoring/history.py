"""A table's history: its ledger entries, added up run by run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime

from dwtools.core.notes import texts_of
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.schema import VERIFY
from dwtools.verdict.outcome import TableOutcome

GOOD = ("loaded", "verified")
EXCEPTIONS = ("failures", "retries", "held", "rejected", "repaired", "failed_screens")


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


def history_of(entries: Iterable[LoadEntry], screens: Mapping[tuple[int, str], int]) -> list[TableRun]:
    """In the order of their last entries, since a run may be resumed after a load by hand."""
    runs: dict[object, list[LoadEntry]] = {}
    for entry in entries:
        key = entry.run_id or entry.load_id
        runs[key] = [*runs.pop(key, ()), entry]
    return [_add_up(own, screens) for own in runs.values()]


def state_of(entry: LoadEntry) -> str:
    if entry.status in (*GOOD, "running", "killed"):
        return entry.status
    if TableOutcome(entry.table_name, entry).skipped:
        return "skipped"
    return f"repair {entry.status}" if entry.load_mode == VERIFY else entry.status


def _add_up(entries: list[LoadEntry], screens: Mapping[tuple[int, str], int]) -> TableRun:
    last = entries[-1]
    good = [entry for entry in entries if entry.status in GOOD]
    loads = [e for e in good if e.load_mode != VERIFY]
    checks = [e for e in good if e.load_mode == VERIFY]
    failures = int(last.status not in (*GOOD, "running"))
    repaired = _written(checks)
    unrun = max(screens.get((entry.load_id, "could not run"), 0) for entry in entries)
    return TableRun(
        run_id=last.run_id,
        started_at=entries[0].started_at,
        status="repaired" if repaired and last.status in GOOD else state_of(last),
        mode=loads[0].load_mode if loads else None,
        seconds=sum(entry.seconds for entry in good) if good else None,
        rows=good[-1].target_rows if good else None,
        changed=_written(loads) if loads else None,
        failures=failures,
        retries=sum(entry.status not in GOOD for entry in entries[:-1]),
        held=(good[-1].rows_held or 0) if good else 0,
        rejected=sum(entry.rows_rejected or 0 for entry in good),
        repaired=repaired,
        repaired_deletes=sum(entry.rows_deleted or 0 for entry in checks),
        failed_screens=unrun + max(screens.get((entry.load_id, "failed"), 0) for entry in entries),
        unrun_screens=unrun,
        message=last.message if failures else None,
        attention=tuple(texts_of((note for entry in good for note in entry.notes), "attention")),
    )


def _written(entries: list[LoadEntry]) -> int:
    return sum((e.rows_inserted or 0) + (e.rows_updated or 0) + (e.rows_deleted or 0) for e in entries)
