"""The record of nightly runs, and the completion flag that downstream jobs poll."""

import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime

import sqlalchemy as sa

from dwtools.core.version import __version__
from dwtools.ledger.book import Ledger, now, user_name
from dwtools.ledger.loads import cut_off, loads_since, next_load_id
from dwtools.ledger.parts import KEPT, UNSELECTED, Passed, read_passed, write_passed
from dwtools.ledger.schema import FLAG, HEAD, PASSED, RUNS, VERIFY

IN_PROGRESS, COMPLETE, INCOMPLETE = "I", "1", "0"
_MOST = 5000  # runs to look back over


@dataclass(frozen=True)
class RunEntry:
    """A row of `dw_runs`."""

    run_id: str
    status: str  # running, finished, stopped (before its last step), or dead (its process went without a word)
    started_at: datetime
    ended_at: datetime | None
    first_load_id: int
    table_names: tuple[str, ...]
    user_name: str
    environment: str | None
    code_version: str
    git_commit: str | None  # of the project, ending in "+" if it had changes that were not committed
    plan: str | None  # as JSON
    terms: str | None = None  # as JSON: `Terms`


@dataclass(frozen=True)
class Terms:
    """When a run's tables, which are named in lower case, count as complete."""

    is_part: bool = False  # it left out some of its plan, here or in another database
    verified: list[str] = field(default_factory=list)  # those whose loads a verification must follow
    after: dict[str, list[str]] = field(default_factory=dict)  # those that each needs loaded first

    @classmethod
    def of(cls, run: RunEntry) -> "Terms":
        return cls(**json.loads(run.terms or "{}"))


def new_run_id() -> str:
    return f"{now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def read_run(ledger: Ledger, run_id: str | None) -> RunEntry | None:
    for row in ledger.rows(RUNS, run_id=run_id):
        row["table_names"] = tuple(json.loads(row["table_names"]))
        return RunEntry(**row)
    return None


def sign_of_life(run_id: str) -> str:
    """The name of the lock that a run's process holds."""
    return f"the life of run {run_id}"


def is_alive(ledger: Ledger, run: RunEntry) -> bool:
    """Whether the run is still going. A session that only reads can ask."""
    return run.status == "running" and ledger.session.is_locked(sign_of_life(run.run_id))


def open_runs(ledger: Ledger, tables: Collection[str]) -> list[RunEntry]:
    """The last whole run of any of some tables, and then the runs of parts since, latest first.

    Other plans may load into the same database.
    """
    runs, found = ledger.table(RUNS), list[RunEntry]()
    latest = sa.select(runs.c.run_id, runs.c.table_names).order_by(runs.c.started_at.desc()).limit(_MOST)
    for run_id, names in ledger.session.fetch(latest) if ledger.exists else ():
        planned = {name.casefold() for name in json.loads(names)}
        if (planned.intersection(tables) or not (planned or tables)) and (run := read_run(ledger, run_id)):
            if not Terms.of(run).is_part:
                return [run, *found]
            found.append(run)
    return found


def begin_run(
    ledger: Ledger,
    run_id: str,
    tables: Sequence[str],
    passed: Mapping[str, Passed] = {},
    terms: Terms = Terms(),
    **origin: str | None,
) -> None:
    """Record the run, if it is new, with its `environment`, `git_commit` and `plan`, and hand it the flag.

    A run of only some tables leaves the flag with the last whole run, and counts as reruns of that one's tables.
    """
    with ledger.session.lock("the ledger"):
        for table in (FLAG, *[PASSED] * bool(passed)):
            ledger.ensure(table)
        _bury(ledger, run_id)
        with ledger.session.transaction():
            run = read_run(ledger, run_id)
            names = json.dumps(list(dict.fromkeys([*(run.table_names if run else ()), *tables])))
            if run:
                ledger.update(RUNS, {"status": "running", "ended_at": None, "table_names": names}, run_id=run_id)
            else:
                first = next_load_id(ledger)
                own = {"run_id": run_id, "status": "running", "user_name": user_name(), "code_version": __version__}
                own["terms"] = json.dumps(asdict(terms))
                ledger.insert(RUNS, **own, **origin, started_at=now(), first_load_id=first, table_names=names)
                write_passed(ledger, run_id, passed)
            holder = flag_holder(ledger)
            if holder is None or holder.run_id == run_id or not terms.is_part:
                ledger.update(HEAD, {"flag_run_id": run_id})
                _set_flag(ledger, IN_PROGRESS)
            elif holder.status == "dead" and read_flag(ledger) == IN_PROGRESS:
                _set_flag(ledger, INCOMPLETE)


def _bury(ledger: Ledger, own: str) -> None:
    """Mark the runs whose processes have gone."""
    for name in (row["run_id"] for row in ledger.rows(RUNS, status="running") if row["run_id"] != own):
        if not ledger.session.is_locked(sign_of_life(name)):
            with ledger.session.transaction():
                ledger.update(RUNS, {"status": "dead"}, run_id=name)
                cut_off(ledger, name)
            ledger.session.forget_lock(sign_of_life(name))


def end_run(ledger: Ledger, run_id: str, status: str) -> None:
    """Record the run's end, and settle the flag unless a later run has taken it."""
    with ledger.session.lock("the ledger"), ledger.session.transaction():
        run = flag_holder(ledger)
        ledger.update(RUNS, {"status": status, "ended_at": now()}, run_id=run_id)
        cut_off(ledger, run_id)
        if run and run.run_id == run_id:
            _set_flag(ledger, COMPLETE if status == "finished" and not lacking(ledger, run) else INCOMPLETE)
        elif run and run.status != "running" and read_flag(ledger) == COMPLETE and lacking(ledger, run):
            _set_flag(ledger, INCOMPLETE)


def settle_flag(ledger: Ledger) -> None:
    """After work on one table: it may be the last that the latest run lacked, or its repair may have failed."""
    if read_flag(ledger) in (COMPLETE, INCOMPLETE):
        with ledger.session.lock("the ledger"), ledger.session.transaction():
            run = flag_holder(ledger)
            if run and run.status != "running":
                _set_flag(ledger, INCOMPLETE if lacking(ledger, run) else COMPLETE)


def read_flag(ledger: Ledger) -> str | None:
    if not any(head["flag_run_id"] for head in ledger.rows(HEAD)):
        return None
    return next((row["dss_status"] for row in ledger.rows(FLAG)), None)


def flag_holder(ledger: Ledger) -> RunEntry | None:
    return next((read_run(ledger, head["flag_run_id"]) for head in ledger.rows(HEAD)), None)


def lacking(ledger: Ledger, run: RunEntry) -> set[str]:
    """The run's tables, in lower case, that neither it nor any load since has completed.

    The flag, a resume and the monitor all go by this.
    """
    terms, loaded, runs = Terms.of(run), set(read_passed(ledger, run.run_id, KEPT)), ledger.table(RUNS)
    needed = {name.casefold() for name in run.table_names}
    if (holder := flag_holder(ledger)) and holder.run_id == run.run_id:  # the first run of all may have been of a part
        needed |= read_passed(ledger, run.run_id, UNSELECTED).keys()
    own = dict(ledger.session.fetch(sa.select(runs.c.run_id, runs.c.status).where(runs.c.started_at >= run.started_at)))
    unverified: set[str] = set()
    for entry in loads_since(ledger, run.first_load_id):
        table, is_own = entry.table_name.casefold(), entry.run_id in own
        if entry.load_mode == VERIFY:
            # A reconciliation by hand that never got as far as comparing, say for a misspelt key, shows nothing.
            if entry.status == "halted" or (entry.status == "failed" and (is_own or entry.checked)):
                unverified.add(table)
            elif entry.status == "verified":
                unverified.discard(table)
        elif entry.status == "loaded" and (is_own or entry.load_mode != "interval"):  # that is not the night's load
            # While a later run is going, a table that was complete stays so until its verification says otherwise.
            if is_own and table in terms.verified and (own[entry.run_id] != "running" or table not in loaded):
                unverified.add(table)
            elif entry.load_mode in ("initial", "full"):
                unverified.discard(table)
            if needed.intersection(terms.after.get(table, ())) <= loaded:  # or else it has read yesterday's rows
                loaded.add(table)
        elif is_own and entry.status != "running":
            loaded.discard(table)
    return needed - (loaded - unverified)


def _set_flag(ledger: Ledger, status: str) -> None:
    if not ledger.update(FLAG, {"dss_status": status}):
        ledger.insert(FLAG, dss_status=status)
