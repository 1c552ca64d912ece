"""Logging loads and runs once they have committed, along with any that a crash kept out of the log."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.core import lock_names
from dwtools.core.errors import Error
from dwtools.core.progress import say
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import AUDITS, CORRECTIONS, LOADS, RUNS, VERIFY
from dwtools.tables.log import Entry, Log, canonical, digest, now, user_name

Row = dict[str, Any]

RUN = "run"
RUN_STATE = ("status", "ended_at", "table_names")  # what changes in a run's row, when it ends or is resumed
_RECENT_ENTRIES = 10_000
_CHANGES = ("rows_inserted", "rows_updated", "rows_deleted")


def log_loads(ledger: Ledger, own: int | None = None) -> None:
    """Log every load that has ended and is not yet in the log. `own` is the one that has just ended.

    Call it outside any transaction, and without the ledger's lock.
    """
    _catch_up(ledger, (), own)


def log_run(ledger: Ledger, run_id: str | None = None) -> None:
    """Log a run that has begun or ended. Call it outside any transaction, and without the ledger's lock."""
    _catch_up(ledger, _unlogged_runs(ledger, run_id))


def _catch_up(ledger: Ledger, runs: Iterable[Entry], own: int | None = None) -> None:
    """Log the loads that the log lacks, and then `runs`, which are read lazily, under the lock."""
    try:
        with ledger.session.lock(lock_names.LEDGER), ledger.session.transaction():
            log = Log.open(ledger.session)
            rows = _unlogged_loads(ledger, log, own)
            ended = [row for row in rows if row["status"] != "running"]
            running = sorted(row["load_id"] for row in rows if row["status"] == "running")
            last = max([log.last.last_load_id or 0, *(row["load_id"] for row in rows)])
            for entry in [*_load_entries(ledger, ended), *runs]:
                log.append(replace(entry, last_load_id=last, open_loads=",".join(map(str, running)) or None))
    except Error as error:  # what was committed stands
        say(f"dw_log was not written, and the next load or run will catch up. {error}")


def _unlogged_loads(ledger: Ledger, log: Log, own: int | None) -> list[Row]:
    """Return the loads that began since the log's last entry, or were running then."""
    loads = ledger.table(LOADS)
    last = log.last.last_load_id or 0
    rows = ledger.rows_as_stored(LOADS, loads.c.load_id > last)
    were_running = open_loads(log.last)
    if were_running:
        rows += ledger.rows_as_stored(LOADS, loads.c.load_id.in_(were_running))
    if own and own <= last and own not in were_running and _was_taken_for_dead(log, own):
        rows += ledger.rows_as_stored(LOADS, loads.c.status != "killed", load_id=own)
    return rows


def _was_taken_for_dead(log: Log, load_id: int) -> bool:
    """Return whether the log has a load as killed, so that it must be logged again if it has ended after all."""
    entries = log.table.c
    select = sa.select(entries.detail).where(
        entries.entry_id > log.last.entry_id - _RECENT_ENTRIES, entries.load_id == load_id
    )
    return is_killed(log.session.scalar(select.order_by(entries.entry_id.desc()).limit(1)))


def open_loads(entry: Entry) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,18}", entry.open_loads or "")]


def by_load(rows: Sequence[Row]) -> dict[int, list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row["load_id"]].append(row)
    return found


def load_hash(loads: Sequence[Row], corrections: Sequence[Row], audits: Sequence[Row]) -> str:
    return digest(*map(canonical, loads), *sorted(map(canonical, corrections)), *sorted(map(canonical, audits)))


def run_hash(run: Row) -> str:
    return digest(canonical({name: value for name, value in run.items() if name not in RUN_STATE}))


def run_state(run: Row) -> str:
    return canonical({name: run[name] for name in RUN_STATE})


def is_running(state: str | None) -> bool:
    return '"status":"running"' in (state or "")


def is_killed(detail: str | None) -> bool:
    return '"status":"killed"' in (detail or "")


def _load_entries(ledger: Ledger, loads: Sequence[Row]) -> Iterator[Entry]:
    if not loads:
        return
    first = min(row["load_id"] for row in loads)
    corrections = by_load(ledger.rows_as_stored(CORRECTIONS, ledger.table(CORRECTIONS).c.load_id >= first))
    audits = by_load(ledger.rows_as_stored(AUDITS, ledger.table(AUDITS).c.load_id >= first))
    for row in sorted(loads, key=lambda row: row["load_id"]):
        own = corrections[row["load_id"]]
        changes = {name: row[name] or None for name in _CHANGES}
        entry = Entry(
            happened_at=row["ended_at"] or row["started_at"],
            user_name=row["user_name"],
            action=_action(row),
            table_name=row["table_name"],
            load_id=row["load_id"],
            run_id=row["run_id"],
        )
        for who, count in Counter(correction["corrected_by"] for correction in own).items():
            yield replace(entry, action="correction", user_name=who, detail=canonical({"rows": count}))
        detail = canonical({"status": row["status"], **changes})
        yield replace(entry, detail=detail, content_hash=load_hash([row], own, audits[row["load_id"]]))


def _action(load: Row) -> str:
    if load["load_mode"] != VERIFY:
        return "load"
    return "repair" if any(load[name] for name in _CHANGES) else "verification"


def _unlogged_runs(ledger: Ledger, run_id: str | None) -> Iterator[Entry]:
    """Yield an entry for each run whose state differs from the log's.

    A run that the log has as ended is logged again only if a resume names it, so no edit gets in unseen.
    """
    log = Log.open(ledger.session).table
    runs = ledger.table(RUNS)
    select = sa.select(log.c.run_id, log.c.detail).where(log.c.action == RUN).order_by(log.c.entry_id)
    logged = dict(ledger.session.fetch(select))
    select = sa.select(runs.c.run_id, *(runs.c[name] for name in RUN_STATE)).order_by(runs.c.started_at)
    for found, *values in ledger.session.fetch(select):
        was = logged.get(found)
        state = run_state(dict(zip(RUN_STATE, values, strict=True)))
        if was != state and (was is None or found == run_id or is_running(was)):
            for row in ledger.rows_as_stored(RUNS, run_id=found):
                when = row["ended_at"] or (now() if was else row["started_at"])
                who = user_name() if found == run_id else row["user_name"]
                yield Entry(0, when, who, RUN, run_id=found, detail=state, content_hash=run_hash(row))
