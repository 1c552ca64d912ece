"""The verdict on a notebook's run, from the ledgers and from the journal that its kernel wrote."""

import json
from dataclasses import replace
from datetime import datetime
from typing import Any

from dwtools.core.errors import Error
from dwtools.ledger.ledger import now
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.schema import IN_FULL, VERIFY
from dwtools.ledger.screenings import Screening
from dwtools.loading.suspense.held_row import HeldRow
from dwtools.plans.databases import PlanDatabase, conclude
from dwtools.plans.retries import ONCE, Retries
from dwtools.verdict.outcome import TableOutcome, outcomes_of
from dwtools.verdict.summary import RunSummary

Events = list[dict[str, Any]]


def judge(summary: RunSummary, events: Events, retries: Retries = ONCE) -> RunSummary:
    """A plan's tables are judged by the ledgers, and other loads by the ledger entries that they journalled."""
    events, distributions = _without_deliveries(events), [e for e in events if e["event"] == "distributed"]
    outcomes = _journalled(events)
    # What the ledger has recorded is in the tables' rows already.
    checks = [
        e
        for e in events
        if e["event"] == "check" and e["kind"] not in ("summary", "distribution") and not (outcomes and e["told"])
    ]
    summary = replace(summary, findings=tuple((event["ok"], event["text"]) for event in (*distributions, *checks)))
    failures = (*(event["failures"] for event in distributions), *(event["undone"] for event in checks))
    summary = replace(summary, failures=tuple(text for texts in failures for text in texts))
    planned: dict[tuple[str, str], TableOutcome] = {}

    def end(site: PlanDatabase) -> RunSummary | None:
        return (ONCE if site.is_mart else retries)("The run's end", lambda: site.end(summary.run_id, finished=False))

    for event in {json.dumps(e["sites"]): e for e in events if e["event"] == "run"}.values():
        try:
            sites = [PlanDatabase.from_json(*site) for site in event["sites"]]
        except Error as error:
            summary = replace(summary, problem=summary.problem or f"The ledger could not be read. {error}")
            continue
        recorded = conclude(sites, summary.run_id, end)
        planned |= _with_journal(recorded, sites, outcomes)
        summary = replace(
            summary,
            flag=recorded.flag,
            left_out=tuple(dict((*summary.left_out, *recorded.left_out)).items()),
            marts=tuple({mart.name: mart for mart in (*summary.marts, *recorded.marts)}.values()),
            rerun=None if event["rerun"] is None else tuple(event["rerun"]),
            problem=summary.problem or recorded.problem,
        )
    tables = (*planned.values(), *outcomes.values())
    return replace(summary, tables=tables, seconds=(now() - summary.started_at).total_seconds())


def _without_deliveries(events: Events) -> Events:
    """A distribution that ended speaks for its loads, of which there may be hundreds."""
    kept: Events = []
    start = 0
    for event in events:
        if event["event"] == "distributing":
            start = len(kept)
        elif event["event"] == "distributed":
            del kept[start:]
        else:
            kept.append(event)
    return kept


def _journalled(events: Events) -> dict[tuple[str, str], TableOutcome]:
    """The loads that the kernel told of, by their database's label and their table."""
    turns: dict[tuple[str, str], Events] = {}
    for event in (event for event in events if event["event"] == "load"):
        turns.setdefault((event["warehouse"], event["entry"]["table_name"].casefold()), []).append(event)
    marts = {label for event in events if event["event"] == "marts" for label in event["labels"]}
    return {at: _outcome(own, f"{at[0]}:" * (at[0] in marts)) for at, own in turns.items()}


def _outcome(turns: Events, prefix: str) -> TableOutcome:
    """One table's entries are added up as a ledger's are. Beside each, the journal has what else a ledger would."""
    entries = [LoadEntry.from_json(turn["entry"]) for turn in turns]
    (table,) = outcomes_of(entries).values()
    loads = [at for at, entry in enumerate(entries) if entry.load_mode != VERIFY] or [0]
    latest = turns[loads[-1] :]
    verified = [datetime.fromisoformat(turn["verified"]) for turn in turns if turn.get("verified")]
    verified += [e.ended_at for e in entries if e.ended_at and e.status == "verified" and e.checked == IN_FULL]
    screens = next((turn["screens"] for turn in reversed(latest) if turn.get("screens")), ())
    return replace(
        table,
        name=prefix + table.name,
        earlier=tuple(map(LoadEntry.from_json, turns[loads[0]].get("earlier", ()))),
        first_held=tuple(HeldRow(**row) for row in turns[-1]["held"]),
        verified=max(verified, default=None),
        screens=tuple(map(Screening.from_json, screens)),
    )


def _with_journal(
    recorded: RunSummary, sites: list[PlanDatabase], journalled: dict[tuple[str, str], TableOutcome]
) -> dict[tuple[str, str], TableOutcome]:
    """A plan's tables, which are taken out of `journalled`. That may know of a failure that no ledger could record."""
    marts = {
        name: site for site in sites for mart in recorded.marts if mart.name == site.spelled for name in mart.tables
    }
    found = {}
    for table in recorded.tables:
        site = marts.get(table.name, sites[0])
        is_read = table.last and table.last.load_id
        name = table.last.table_name if table.last and is_read else str(site.tables.get(table.name, table.name))
        told = journalled.pop((site.database.label, name.casefold()), None)
        if told and not table.last and (recorded.problem or not told.loaded):
            table = replace(told, name=table.name)
        found[site.database.address.place, name.casefold()] = table
    return found
