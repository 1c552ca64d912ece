"""What a notebook's kernel wrote to the journal, for what no ledger can tell the runner.

That is the loads outside a plan, whose passwords the runner does not have, a failure that a ledger could not record,
and the results that the notebook checked.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from dwtools.core.journal import Event
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.schema import IN_FULL, VERIFY
from dwtools.ledger.screenings import Screening
from dwtools.loading.suspense.held_row import HeldRow
from dwtools.verdict.outcome import TableOutcome, build_outcome

TableKey = tuple[str, str]  # a database's label, and a table's name in lower case


@dataclass(frozen=True)
class Journal:
    """The kernel's account of a run. It is empty where there was no `dwtools run`."""

    tables: Mapping[TableKey, TableOutcome] = field(default_factory=dict)
    findings: tuple[tuple[bool, str], ...] = ()  # the results that were checked, and whether each is ok
    failures: tuple[str, ...] = ()  # what could not be delivered


def read_journal(events: Sequence[Event]) -> Journal:
    distributions = events_of("distributed", events)
    events = without_deliveries(events)
    tables = _outcomes(events)
    checks = [event for event in events_of("check", events) if _adds_to_verdict(event, has_tables=bool(tables))]
    findings = [(event["ok"], event["text"]) for event in (*distributions, *checks)]
    failures = [text for event in distributions for text in event["failures"]]
    failures += [text for event in checks for text in event["undone"]]
    return Journal(tables, tuple(findings), tuple(failures))


def events_of(kind: str, events: Sequence[Event]) -> list[Event]:
    return [event for event in events if event["event"] == kind]


def without_deliveries(events: Sequence[Event]) -> list[Event]:
    """Leave out the events within each distribution that ended. It speaks for its loads, which may be hundreds."""
    kept: list[Event] = []
    start = 0
    for event in events:
        if event["event"] == "distributing":
            start = len(kept)
        elif event["event"] == "distributed":
            del kept[start:]
        else:
            kept.append(event)
    return kept


def _adds_to_verdict(check: Event, has_tables: bool) -> bool:
    """Return whether a checked result says more than the run's tables and distributions do."""
    if check["kind"] in ("summary", "distribution"):
        return False
    is_in_ledger = check["told"]
    return not (has_tables and is_in_ledger)


def _outcomes(events: Sequence[Event]) -> dict[TableKey, TableOutcome]:
    loads: dict[TableKey, list[Event]] = {}
    for event in events_of("load", events):
        key = (event["warehouse"], event["entry"]["table_name"].casefold())
        loads.setdefault(key, []).append(event)
    marts = {label for event in events_of("marts", events) for label in event["labels"]}
    outcomes = {}
    for (label, folded_name), table_events in loads.items():
        entries = [LoadEntry.from_json(event["entry"]) for event in table_events]
        details = _JournalDetails(table_events, entries)
        name = entries[details.load_positions[-1]].table_name
        if label in marts:
            name = f"{label}:{name}"
        outcomes[label, folded_name] = build_outcome(name, entries, details)
    return outcomes


@dataclass(frozen=True)
class _JournalDetails:
    """One table's events. Beside its entry, each has what else a ledger would give."""

    events: Sequence[Event]
    entries: Sequence[LoadEntry]  # one for each event

    @property
    def load_positions(self) -> list[int]:
        """Which events are loads. If the table was only verified, the first event stands in."""
        return [position for position, entry in enumerate(self.entries) if entry.load_mode != VERIFY] or [0]

    def earlier_loads(self) -> Sequence[LoadEntry]:
        first_load = self.events[self.load_positions[0]]
        return [LoadEntry.from_json(row) for row in first_load.get("earlier", ())]

    def first_held(self) -> Sequence[HeldRow]:
        return [HeldRow(**row) for row in self.events[-1]["held"]]

    def screens(self) -> Sequence[Screening]:
        since_last_load = self.events[self.load_positions[-1] :]
        rows: Any = next((event["screens"] for event in reversed(since_last_load) if event.get("screens")), ())
        return [Screening.from_json(row) for row in rows]

    def last_verified(self) -> datetime | None:
        times = [datetime.fromisoformat(event["verified"]) for event in self.events if event.get("verified")]
        for entry in self.entries:
            if entry.ended_at and entry.status == "verified" and entry.checked == IN_FULL:
                times.append(entry.ended_at)
        return max(times, default=None)
