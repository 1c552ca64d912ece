"""Loading a plan's tables on its workers."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TypeVar

from dwtools.core.errors import Error, SkippedError
from dwtools.core.progress import record, say
from dwtools.core.task import task_with
from dwtools.core.workers import Workers
from dwtools.kinds import KINDS
from dwtools.ledger.loads import LoadEntry, last_of_run
from dwtools.ledger.parts import Passed
from dwtools.ledger.schema import VERIFY
from dwtools.loading.attempt import begin_attempt
from dwtools.loading.result import LoadResult
from dwtools.plans.order import halt_if_order_unknown
from dwtools.plans.orphans import MissedWrite, missed_writes
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.plans.source_groups import is_home, tables_by_source
from dwtools.plans.source_snapshots import SourceState, TableRead
from dwtools.plans.table_logs import error_for_log, logging_for
from dwtools.reconciling.result import Reconciliation
from dwtools.runs.locks import RunLocks

Done = TypeVar("Done")
_ROUNDS = 3  # of loading tables again, after snapshots were lost or writes were missed


@dataclass
class Progress:
    """What a run's tables have given so far, by their names."""

    results: dict[str, LoadResult] = field(default_factory=dict)
    checks: dict[str, Reconciliation] = field(default_factory=dict)
    errors: dict[str, Error] = field(default_factory=dict)
    committed: set[str] = field(default_factory=set)  # the tables whose latest load has committed
    causes: dict[str, list[str]] = field(default_factory=dict)  # the tables to blame for each that did not load


def load_tables(
    plan: Plan, run_ids: tuple[str, ...], passed: Mapping[str, Passed], locks: RunLocks, progress: Progress
) -> None:
    """Load and verify the tables that a run does not pass over, and note in `progress` what each gives.

    `run_ids` has the run's own id, and then that of any run that it resumes.
    """
    for mart in locks.unreachable:
        progress.causes |= {name: [name] for name in mart.to_load}
    for table in plan.tables:  # pydantic builds a model at its first use, which two threads must not share
        KINDS[table.options.kind].options.model_rebuild()
    with ExitStack() as held, task_with(runs=run_ids):
        reads = _plan_reads(plan, passed, held)
        for table in plan.tables:
            if table.name not in passed:
                held.enter_context(table.source.sharing())
        queue = _Queue(plan, run_ids[0], passed, locks, progress, reads, threading.BoundedSemaphore(plan.comparisons))
        queue.load({table.name: table for table in plan.tables})
        queue.reload_after_lost_snapshots()
        queue.reload_after_missed_writes()


def _plan_reads(plan: Plan, passed: Mapping[str, Passed], held: ExitStack) -> dict[str, TableRead]:
    """Return each table's read of its source database. The tables of one source read it at one instant."""
    reads: dict[str, TableRead] = {}
    for source, tables in tables_by_source(plan).items():
        relations = {table.name: table.origin.relation for table in tables if table.origin and table.name not in passed}
        instant = SourceState(
            source,
            list(relations.values()),
            is_asked=any(table.database in plan.snapshots for table in tables),
            is_home=is_home(plan, source),
        )
        held.callback(instant.close)
        reads |= {name: TableRead(instant, relation) for name, relation in relations.items()}
    return reads


@dataclass(frozen=True)
class _Queue:
    plan: Plan
    run_id: str
    passed: Mapping[str, Passed]
    locks: RunLocks
    progress: Progress
    reads: Mapping[str, TableRead]
    comparison_slots: threading.BoundedSemaphore

    def load(self, tables: Mapping[str, PlanTable]) -> None:
        """Load and verify some of the plan's tables, each once those that it waits for are done."""
        all_waits = waits_of(self.plan.tables)
        waits = {name: all_waits[name] & tables.keys() for name in tables}
        workers = Workers(self.plan.workers)
        workers.run(waits, lambda name: self._work(tables[name], workers))

    def reload_after_lost_snapshots(self) -> None:
        """Load again the tables that were read from a snapshot that was then lost, and those that come after them."""
        for rounds_left in reversed(range(_ROUNDS)):
            again = self._with_dependants({name for name, read in self.reads.items() if read.is_outdated})
            if not again:
                return
            if not rounds_left:
                for read in self.reads.values():
                    read.instant.begin_last_round()
            self.load(again)

    def reload_after_missed_writes(self) -> None:
        """Load again the tables that missed a write, and so leave orphans, for want of a snapshot.

        An orphan that outlasts such a load is the plan's own doing, as where its parent is held.
        """
        tried: set[MissedWrite] = set()
        for rounds_left in reversed(range(_ROUNDS + 1)):
            exposed = {name for name, read in self.reads.items() if read.instant.unguarded}
            missed = missed_writes([table for table in self._succeeded() if table.name in exposed]) - tried
            if not missed:
                return
            tried |= missed
            names = {write.table for write in missed}
            for name in names:
                self.reads[name].instant.move_on()
                self.reads[name].is_outrun = not rounds_left
            self.load(self._with_dependants(names))
            self.reload_after_lost_snapshots()

    def _succeeded(self) -> list[PlanTable]:
        names = self.progress.results.keys() - self.progress.errors.keys()
        return [table for table in self.plan.tables if table.name in names]

    def _with_dependants(self, names: Collection[str]) -> dict[str, PlanTable]:
        """Return those of these tables, and of the ones that come after them, that have loaded."""
        found: dict[str, PlanTable] = {}
        for table in self._succeeded():
            if table.name in names or found.keys() & {*table.after, *table.behind}:
                found[table.name] = table
        return found

    def _work(self, table: PlanTable, workers: Workers) -> None:
        """Load and verify one table, or skip it if one that it needs did not load. Its failure stops no other."""
        progress = self.progress
        if table.name in progress.causes or table.name in self.passed:
            return
        causes = list(dict.fromkeys(cause for name in table.after for cause in progress.causes.get(name, ())))
        progress.committed.discard(table.name)
        with logging_for(table.name, self.run_id):
            try:
                if causes:
                    raise SkippedError(causes)
                halt_if_order_unknown(table, self.plan.disabled)
                in_run = replace(table, comparing=self.comparison_slots, table_read=self.reads.get(table.name))
                self._load_and_verify(in_run, workers)
            except Exception as error:
                self._note_failure(table, error, causes)

    def _load_and_verify(self, table: PlanTable, workers: Workers) -> None:
        progress = self.progress
        prefix = "" if table.target.database is self.plan.warehouse else f"{table.target.database.label}:"
        record(f"Loading {table.name} from {table.source.label}")
        progress.checks.pop(table.name, None)
        result = self._with_retries(table, workers, lambda: table.try_load(self.run_id, progress.checks))
        progress.results.setdefault(table.name, result)
        progress.committed.add(table.name)
        say(f"{prefix}{result}")
        if not table.verifies:
            return
        check = progress.checks.get(table.name)  # the load may have been as good as a verification
        if not check:
            check = self._with_retries(table, workers, lambda: table.try_verify(self.run_id))
        if check:
            progress.checks[table.name] = check
            say(f"{prefix}{check}")

    def _with_retries(self, table: PlanTable, workers: Workers, work: Callable[[], Done]) -> Done:
        def attempt() -> Done:
            self.locks.leases[table.target.database].renew()
            return work()

        retry = replace(table.retries, waiting=workers.aside)  # another table has the worker between tries
        return retry(table.name, attempt)

    def _note_failure(self, table: PlanTable, error: Exception, causes: list[str]) -> None:
        progress = self.progress
        if table.name in progress.committed:
            what = "could not be verified and repaired"
        else:
            what = "did not load"
            progress.causes[table.name] = causes or [table.name]
        progress.errors[table.name] = error if isinstance(error, Error) else Error(error_for_log(error))
        say(f"{table.name} {what}. {progress.errors[table.name]}")
        record_failure(table, self.run_id, progress, quietly=True)


def record_failure(table: PlanTable, run_id: str, progress: Progress, quietly: bool = False) -> None:
    """See that the ledger has a table's failure. It may have come before the load began, or while the ledger was down.

    If the ledger cannot be written, that is an error, unless `quietly`.
    """
    error = progress.errors[table.name]
    mode = VERIFY if table.name in progress.committed else None
    try:
        with begin_attempt(table.target, "", None, writes=False) as attempt:
            last = last_of_run(attempt.ledger, attempt.entry.table_name, run_id)
        if not _is_failure(last, mode):
            with begin_attempt(table.target, table.source.label, run_id, writes=True, mode=mode):
                raise error
    except Error as raised:
        if raised is not error and not quietly:
            raise


def _is_failure(entry: LoadEntry | None, mode: str | None) -> bool:
    """Return whether an entry records a failure, and one of a verification if `mode` asks for that."""
    if entry is None or entry.status not in ("failed", "halted"):
        return False
    return mode is None or entry.load_mode == VERIFY


def waits_of(tables: Sequence[PlanTable]) -> dict[str, set[str]]:
    """Return the tables that each one must wait for.

    Facts add members to their dimensions, so those that share one go in the plan's order, and get the same keys.
    """
    waits: dict[str, set[str]] = {}
    users: dict[tuple[str, str], set[str]] = {}  # of each table, by its database and bare name
    by_name = {table.name: table for table in tables}
    for table in tables:
        written = _may_add_members_to(table)
        waits[table.name] = {*table.after, *table.behind}
        for dimension in written:
            waits[table.name] |= users.get(dimension, set())
        needed = {_place_and_name(by_name[name]) for name in table.after}
        for used in written | needed:
            users.setdefault(used, set()).add(table.name)
    return waits


def _place_and_name(table: PlanTable) -> tuple[str, str]:
    place, _, name = table.identity
    return place, name


def _may_add_members_to(table: PlanTable) -> set[tuple[str, str]]:
    """Return the database and bare name of each table that a load looks keys up in. Code tables are only read."""
    code_tables = {name for coding in table.options.codes.values() for name in (coding.system, coding.map)}
    names = [name for name in table.options.reads if name not in code_tables]
    place, _ = _place_and_name(table)
    return {(place, name.rpartition(".")[2].casefold()) for name in names}
