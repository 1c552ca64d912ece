"""The record of nightly runs, and the completion flag that downstream jobs poll."""

import json
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cache, partial
from typing import Annotated, Any

import sqlalchemy as sa

from dwtools.config.project import DEFAULT_PLAN
from dwtools.core import lock_names
from dwtools.core.stored_json import Key, from_json, to_json
from dwtools.core.version import __version__
from dwtools.ledger.ledger import Ledger, now, user_name
from dwtools.ledger.loads import LoadEntry, cut_off, loads_since, next_load_id
from dwtools.ledger.parts import KEPT, RETIRED, UNSELECTED, Passed, read_passed, write_passed
from dwtools.ledger.schema import FLAG, HEAD, PASSED, RUNS, VERIFY, WAITING

IN_PROGRESS = "I"
COMPLETE = "1"
INCOMPLETE = "0"
FILE = "file"  # in `dw_runs.plan`, of any plan but the usual one
_MOST_RUNS = 5000  # runs to look back over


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
    """Which plan a run is of, and when its tables, which are named in lower case, count as complete."""

    is_part: Annotated[bool, Key("is_part")] = False  # it left out some of its plan, here or in another database
    # The tables whose loads a verification must follow.
    verified: Annotated[list[str], Key("verified")] = field(default_factory=list)
    # The tables that each needs loaded first.
    after: Annotated[dict[str, list[str]], Key("after")] = field(default_factory=dict)
    # The file that lists the plan's tables: "" if none does, and None if it was not recorded.
    file: Annotated[str | None, Key("file")] = None
    project: Annotated[str | None, Key("project")] = None  # its folder
    # The standing runs of other plans, when it began.
    beside: Annotated[list[str], Key("beside")] = field(default_factory=list)

    @classmethod
    def of(cls, run: RunEntry) -> "Terms":
        return from_json(cls, json.loads(run.terms or "{}"))


def new_run_id() -> str:
    return f"{now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"


def read_run(ledger: Ledger, run_id: str | None) -> RunEntry | None:
    for row in ledger.rows(RUNS, run_id=run_id):
        row["table_names"] = tuple(json.loads(row["table_names"]))
        return RunEntry(**row)
    return None


def is_alive(ledger: Ledger, run: RunEntry) -> bool:
    """Whether the run is still going. A session that only reads can ask."""
    return run.status == "running" and ledger.session.is_locked(lock_names.live_run(run.run_id))


def plan_of(run: RunEntry) -> str:
    """Return the file of the run's plan, or "" if its tables were in none."""
    file = Terms.of(run).file
    return str(json.loads(run.plan or "{}").get(FILE, DEFAULT_PLAN)) if file is None else file


def is_of_plan(run: RunEntry, terms: Terms, tables: Collection[str]) -> bool:
    """Return whether a run was of the plan that has these terms and tables.

    A file's name tells plans apart only within a project. Two projects may load one database, and one may move.
    """
    if plan_of(run) != terms.file:
        return False
    if terms.file and Terms.of(run).project in (None, terms.project):
        return True
    return not _tables(run).isdisjoint(tables)


def _tables(run: RunEntry) -> set[str]:
    return {name.casefold() for name in run.table_names}


def standing_runs(ledger: Ledger) -> list[RunEntry]:
    """Return the latest whole run of each plan that loads this database. The flag is about all of them.

    A plan is left out once it is retired, or once a later run of another has had all of its tables.
    """
    if (holder := flag_holder(ledger)) is None:
        return []
    runs = ledger.table(RUNS)
    since = sa.select(runs.c.run_id, runs.c.terms).where(runs.c.started_at > holder.started_at)
    rows = ledger.session.fetch(since.order_by(runs.c.started_at.desc()))
    later = [run_id for run_id, terms in rows if not from_json(Terms, json.loads(terms or "{}")).is_part]
    found = [holder]
    for run in filter(None, (read_run(ledger, run_id) for run_id in (*later, *Terms.of(holder).beside))):
        if not any(_replaces(ledger, newer, run) for newer in found):
            found.append(run)
    return [run for run in found if not read_passed(ledger, run.run_id, RETIRED)]


def _replaces(ledger: Ledger, newer: RunEntry, older: RunEntry) -> bool:
    """Return whether a newer run is of the same plan as an older one, or has had all of its tables."""
    terms = replace(Terms.of(newer), file=plan_of(newer))
    return is_of_plan(older, terms, _tables(newer)) or _needed(ledger, older) <= _tables(newer)


def standing_run(ledger: Ledger, terms: Terms, tables: Collection[str]) -> RunEntry | None:
    """Return the latest whole run of one plan."""
    return next((run for run in standing_runs(ledger) if is_of_plan(run, terms, tables)), None)


def open_runs(ledger: Ledger, tables: Collection[str], terms: Terms | None = None) -> list[RunEntry]:
    """Return the last whole run of any of some tables, and then the runs of parts since, latest first.

    Other plans may load into the same database. With `terms`, only that plan's runs count.
    """
    runs = ledger.table(RUNS)
    found = list[RunEntry]()
    latest = sa.select(runs.c.run_id, runs.c.table_names).order_by(runs.c.started_at.desc()).limit(_MOST_RUNS)
    for run_id, names in ledger.session.fetch(latest) if ledger.exists else ():
        planned = {name.casefold() for name in json.loads(names)}
        if (planned or tables) and planned.isdisjoint(tables):
            continue
        run = read_run(ledger, run_id)
        if run is None or (terms and not is_of_plan(run, terms, tables)):
            continue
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

    A run of only some tables leaves the flag with its plan's last whole run, and counts as reruns of that one's tables.
    """
    with ledger.session.lock(lock_names.LEDGER):
        ledger.ensure(FLAG)
        if passed:
            ledger.ensure(PASSED)
        _mark_dead_runs(ledger, run_id)
        with ledger.session.transaction():
            run = read_run(ledger, run_id)
            names = json.dumps(list(dict.fromkeys([*(run.table_names if run else ()), *tables])))
            if run:
                terms = Terms.of(run)
                ledger.update(RUNS, {"status": "running", "ended_at": None, "table_names": names}, run_id=run_id)
            else:
                terms = _terms_among_others(ledger, terms, {name.casefold() for name in (*tables, *passed)})
                _insert_run(ledger, run_id, names, terms, origin)
                write_passed(ledger, run_id, passed)
            if not terms.is_part:
                ledger.update(HEAD, {"flag_run_id": run_id})
                _set_flag(ledger, IN_PROGRESS)
            elif read_flag(ledger) == IN_PROGRESS:  # the run that set it may have died
                _set_flag(ledger, _due_flag(ledger))


def _insert_run(ledger: Ledger, run_id: str, table_names: str, terms: Terms, origin: Mapping[str, str | None]) -> None:
    first_load_id = next_load_id(ledger)
    ledger.insert(
        RUNS,
        run_id=run_id,
        status="running",
        user_name=user_name(),
        code_version=__version__,
        terms=json.dumps(to_json(terms)),
        **origin,
        started_at=now(),
        first_load_id=first_load_id,
        table_names=table_names,
    )


def _terms_among_others(ledger: Ledger, terms: Terms, tables: Collection[str]) -> Terms:
    """Return a new run's terms, with the standing runs of other plans.

    A plan's first run counts as whole, however few tables it selected. It then lacks the rest.
    """
    standing = standing_runs(ledger)
    others = [run.run_id for run in standing if not is_of_plan(run, terms, tables)]
    has_run_before = len(others) < len(standing)
    return replace(terms, is_part=terms.is_part and has_run_before, beside=others)


def _mark_dead_runs(ledger: Ledger, own: str) -> None:
    """Mark the runs whose processes have gone."""
    for name in (row["run_id"] for row in ledger.rows(RUNS, status="running") if row["run_id"] != own):
        if not ledger.session.is_locked(lock_names.live_run(name)):
            with ledger.session.transaction():
                ledger.update(RUNS, {"status": "dead"}, run_id=name)
                cut_off(ledger, name)
            ledger.session.forget_lock(lock_names.live_run(name))


def end_run(ledger: Ledger, run_id: str, status: str) -> None:
    """Record the run's end, and settle the flag."""
    with ledger.session.lock(lock_names.LEDGER), ledger.session.transaction():
        ledger.update(RUNS, {"status": status, "ended_at": now()}, run_id=run_id)
        cut_off(ledger, run_id)
        _set_flag(ledger, _due_flag(ledger))


def settle_flag(ledger: Ledger) -> None:
    """Bring the flag up to date after work on one table.

    That may have been the last table that a plan lacked, or have left others stale.
    """
    if read_flag(ledger) in (COMPLETE, INCOMPLETE):
        with ledger.session.lock(lock_names.LEDGER), ledger.session.transaction():
            _set_flag(ledger, _due_flag(ledger))


def withhold_flag(ledger: Ledger, run: RunEntry, tables: Collection[str]) -> None:
    """Turn a `1` into `0`, and record that a run lacks some tables for a reason that this ledger does not show.

    It lacks each until that has loaded again.
    """
    with ledger.session.lock(lock_names.LEDGER):
        ledger.ensure(WAITING)
        with ledger.session.transaction():
            for name in tables:
                ledger.insert(WAITING, run_id=run.run_id, table_name=name, first_load_id=next_load_id(ledger))
            if read_flag(ledger) == COMPLETE:
                _set_flag(ledger, INCOMPLETE)


def retire_run(ledger: Ledger, run: RunEntry) -> None:
    """Take a standing run's plan out of the flag, until it runs again."""
    with ledger.session.lock(lock_names.LEDGER):
        ledger.ensure(PASSED)
        with ledger.session.transaction():
            write_passed(ledger, run.run_id, dict.fromkeys(sorted(_needed(ledger, run)), Passed(RETIRED)))
            _set_flag(ledger, _due_flag(ledger))


def _due_flag(ledger: Ledger) -> str:
    """Return the value that the flag should have now."""
    runs = standing_runs(ledger)
    if any(run.status == "running" for run in runs):
        return IN_PROGRESS
    return COMPLETE if runs and all(is_complete(ledger, run) for run in runs) else INCOMPLETE


def is_complete(ledger: Ledger, run: RunEntry) -> bool:
    """Return whether a run lacks no table. One that did not finish must also have had a table rerun since."""
    if lacking(ledger, run):
        return False
    if run.status == "finished":
        return True
    own = _tables(run)
    entries = loads_since(ledger, run.first_load_id, status="loaded")
    return any(entry.run_id != run.run_id and entry.table_name.casefold() in own for entry in entries)


def read_flag(ledger: Ledger) -> str | None:
    if not any(head["flag_run_id"] for head in ledger.rows(HEAD)):
        return None
    return next((row["dss_status"] for row in ledger.rows(FLAG)), None)


def flag_holder(ledger: Ledger) -> RunEntry | None:
    return next((read_run(ledger, head["flag_run_id"]) for head in ledger.rows(HEAD)), None)


def _needed(ledger: Ledger, run: RunEntry) -> set[str]:
    """Return the tables that a run answers for. A plan's first run may have been of a part, and answers for all."""
    if Terms.of(run).is_part and run != flag_holder(ledger):
        return _tables(run)
    return _tables(run) | read_passed(ledger, run.run_id, UNSELECTED).keys()


def lacking(ledger: Ledger, run: RunEntry) -> set[str]:
    """Return the run's tables, in lower case, that neither it nor any load since has completed, or that are stale.

    The flag, a resume and the monitor all go by this.
    """
    terms = Terms.of(run)
    needed = _needed(ledger, run)
    kept = set(read_passed(ledger, run.run_id, KEPT))
    runs = ledger.table(RUNS)
    since = sa.select(runs.c.run_id, runs.c.status).where(runs.c.started_at >= run.started_at)
    run_statuses = dict(ledger.session.fetch(since))
    waiting = ledger.rows(WAITING, run_id=run.run_id) if ledger.has(WAITING) else []

    progress = _Progress(terms, needed, run_statuses, cache(partial(_is_rerun, ledger, run)), kept, waiting)
    for entry in loads_since(ledger, run.first_load_id):
        progress.replay(entry)
    return needed - progress.complete


@dataclass
class _Progress:
    """How far a run's tables have got, worked out by replaying every entry of `dw_loads` since it began."""

    terms: Terms
    needed: set[str]
    run_statuses: Mapping[str | None, str]  # of the run and those since, by their ids
    is_rerun: Callable[[str | None], bool]
    loaded: set[str]
    waiting: list[dict[str, Any]]  # the rows that `withhold_flag` wrote, until their tables have loaded again
    unverified: set[str] = field(default_factory=set)

    @property
    def complete(self) -> set[str]:
        return self.loaded - self.unverified - {row["table_name"] for row in self.waiting}

    def replay(self, entry: LoadEntry) -> None:
        table = entry.table_name.casefold()
        is_of_run = entry.run_id in self.run_statuses
        if _wrote(entry):
            self._make_dependants_stale(entry, table)
        if entry.load_mode == VERIFY:
            self._replay_verification(entry, table, is_of_run)
        elif entry.status == "loaded":
            if is_of_run or entry.load_mode != "interval":  # an interval loaded by hand is not the night's load
                self._replay_load(entry, table, is_of_run)
        elif is_of_run and entry.status != "running":
            self.loaded.discard(table)

    def _make_dependants_stale(self, entry: LoadEntry, table: str) -> None:
        stale = _dependants(self.terms, table) & self.loaded
        if stale and self.is_rerun(entry.run_id):
            self.loaded -= stale

    def _replay_verification(self, entry: LoadEntry, table: str, is_of_run: bool) -> None:
        # A reconciliation by hand that never got as far as comparing, say for a misspelt key, shows nothing.
        if entry.status == "halted" or (entry.status == "failed" and (is_of_run or entry.checked)):
            self.unverified.add(table)
        elif entry.status == "verified":
            self.unverified.discard(table)

    def _replay_load(self, entry: LoadEntry, table: str, is_of_run: bool) -> None:
        # While a later run is going, a table that was complete stays so until its verification says otherwise.
        stays_complete = self.run_statuses.get(entry.run_id) == "running" and table in self.loaded
        if is_of_run and table in self.terms.verified and not stays_complete:
            self.unverified.add(table)
        elif entry.load_mode in ("initial", "full"):
            self.unverified.discard(table)
        inputs = self.needed.intersection(self.terms.after.get(table, ()))
        if inputs <= self.loaded:  # or else it has read yesterday's rows
            self.loaded.add(table)
        self.waiting = [
            row for row in self.waiting if row["table_name"] != table or row["first_load_id"] > entry.load_id
        ]


def _wrote(entry: LoadEntry) -> bool:
    counts = (entry.rows_inserted, entry.rows_updated, entry.rows_deleted)
    return entry.status in ("loaded", "verified") and any(counts)


def _dependants(terms: Terms, table: str) -> set[str]:
    """Return the tables that need this one, directly or through others."""
    found: set[str] = set()
    reached = {table}
    while reached := {name for name, needs in terms.after.items() if reached.intersection(needs)} - found:
        found |= reached
    return found


def _is_rerun(ledger: Ledger, run: RunEntry, run_id: str | None) -> bool:
    """Return whether a load was by hand or by the run's own plan. Another plan refreshes tables at its own pace."""
    other = read_run(ledger, run_id) if run_id else None
    return other is None or plan_of(other) == plan_of(run)


def _set_flag(ledger: Ledger, status: str) -> None:
    if not ledger.update(FLAG, {"dss_status": status}):
        ledger.insert(FLAG, dss_status=status)
