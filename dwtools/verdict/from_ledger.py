"""The outcomes of a run's tables, as a ledger recorded them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry, last_verified, loads_since, recent_loads
from dwtools.ledger.parts import KEPT, read_passed
from dwtools.ledger.runs import RunEntry, read_run
from dwtools.ledger.screenings import Screening, read_screenings
from dwtools.loading.attempt import RECENT
from dwtools.loading.suspense.held_row import HeldRow, first_held
from dwtools.verdict.outcome import TableOutcome, build_outcome, entries_by_table


def outcomes_of_run(ledger: Ledger, run: RunEntry) -> list[TableOutcome]:
    """Return an outcome for each table that the run was to load.

    A table that a resume kept is judged by the run that loaded it.
    """
    kept = {name: passed.loaded_by for name, passed in read_passed(ledger, run.run_id, KEPT).items()}
    runs: dict[str | None, RunEntry] = {None: run}  # by what a table has as its `kept_from`
    for run_id in set(kept.values()):
        runs[run_id] = read_run(ledger, run_id) or run
    entries = {
        kept_from: entries_by_table(loads_since(ledger, each.first_load_id, run_id=each.run_id))
        for kept_from, each in runs.items()
    }
    outcomes = []
    for name in run.table_names:
        kept_from = kept.get(name.casefold())
        table_entries = entries[kept_from].get(name.casefold(), [])
        last = table_entries[-1] if table_entries else None
        stored_name = last.table_name if last else name
        details = _LedgerDetails(ledger, stored_name, runs[kept_from].first_load_id, last)
        outcomes.append(build_outcome(name, table_entries, details, kept_from))
    return outcomes


def outcomes_since(ledger: Ledger, run: RunEntry) -> dict[str, TableOutcome]:
    """Return how each table has fared since a run began, whoever loaded it, by its name in lower case."""
    tables = entries_by_table(loads_since(ledger, run.first_load_id))
    return {name: build_outcome(name, entries) for name, entries in tables.items()}


@dataclass(frozen=True)
class _LedgerDetails:
    ledger: Ledger
    table_name: str
    first_load_id: int  # of the run
    last: LoadEntry | None  # the table's last entry in the run

    def earlier_loads(self) -> Sequence[LoadEntry]:
        return recent_loads(self.ledger, self.table_name, self.first_load_id - 1, RECENT - 1)

    def first_held(self) -> Sequence[HeldRow]:
        if self.last is None or not self.last.rows_held:
            return ()
        return first_held(self.ledger, self.table_name)

    def screens(self) -> Sequence[Screening]:
        if self.last is None:
            return ()
        return read_screenings(self.ledger, self.table_name, self.first_load_id, self.last.load_id)

    def last_verified(self) -> datetime | None:
        return last_verified(self.ledger, self.table_name)
