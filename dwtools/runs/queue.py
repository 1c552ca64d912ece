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
from dwtools.ledger.loads import last_of_run
from dwtools.ledger.parts import Passed
from dwtools.ledger.schema import VERIFY
from dwtools.loading.attempt import begin_attempt
from dwtools.loading.result import LoadResult
from dwtools.plans.orphans import MissedWrite, missed_writes
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.plans.source_groups import is_home, tables_by_source
from dwtools.plans.source_snapshots import Instant, Visit
from dwtools.plans.table_logs import logging_for, safely
from dwtools.reconciling.result import Reconciliation
from dwtools.runs.lease import Lease
from dwtools.tables import Database

Done = TypeVar("Done")
_ROUNDS = 3  # of loading tables again, after snapshots were lost or writes were missed


@dataclass
class Queue:
    plan: Plan
    runs: tuple[str, ...]  # this one, and any that it resumes
    passed: Mapping[str, Passed]
    results: dict[str, LoadResult] = field(default_factory=dict)
    checks: dict[str, Reconciliation] = field(default_factory=dict)
    errors: dict[str, Error] = field(default_factory=dict)
    _causes: dict[str, list[str]] = field(default_factory=dict)  # of each table that did not load
    _loaded: set[str] = field(default_factory=set)  # the tables whose latest load has committed

    def drain(self, turns: Mapping[Database, Lease], unreachable: Sequence[str]) -> None:
        plan = self.plan
        self._turns = turns
        self._causes |= {name: [name] for name in unreachable}
        self._workers = Workers(plan.workers)
        self._comparing = threading.BoundedSemaphore(plan.comparisons)
        tables = {table.name: table for table in plan.tables}
        for table in plan.tables:  # pydantic builds a model at its first use, which two threads must not share
            KINDS[table.options.kind].options.model_rebuild()
        with ExitStack() as held, task_with(runs=self.runs):
            self._visits = self._visits_to_sources(held)
            for table in (table for table in plan.tables if table.name not in self.passed):
                held.enter_context(table.source.sharing())
            self._workers.run(waits_of(plan.tables), lambda name: self._work(tables[name]))
            self._bring_to_one_instant()
            self._mend_orphans()

    def _visits_to_sources(self, held: ExitStack) -> dict[str, Visit]:
        visits: dict[str, Visit] = {}
        for source, tables in tables_by_source(self.plan).items():
            relations = {t.name: t.origin.relation for t in tables if t.origin and t.name not in self.passed}
            instant = Instant(
                source,
                list(relations.values()),
                is_asked=any(table.database in self.plan.snapshots for table in tables),
                is_home=is_home(self.plan, source),
            )
            held.callback(instant.close)
            visits |= {name: Visit(instant, relation) for name, relation in relations.items()}
        return visits

    def _bring_to_one_instant(self) -> None:
        """Load again the tables that were read from a snapshot that was then lost, and those that come after them."""
        for rounds_left in reversed(range(_ROUNDS)):
            again = self._with_dependants({name for name, visit in self._visits.items() if visit.is_outdated})
            if not again:
                return
            if not rounds_left:
                for visit in self._visits.values():
                    visit.instant.begin_last_round()
            self._load_again(again)

    def _mend_orphans(self) -> None:
        """Load again the tables that missed a write, and so leave orphans, for want of a snapshot.

        An orphan that outlasts such a load is the plan's own doing, as where its parent is held.
        """
        tried: set[MissedWrite] = set()
        for rounds_left in reversed(range(_ROUNDS + 1)):
            exposed = {name for name, visit in self._visits.items() if visit.instant.unguarded}
            missed = missed_writes([table for table in self._succeeded() if table.name in exposed]) - tried
            if not missed:
                return
            tried |= missed
            names = {write.table for write in missed}
            for name in names:
                self._visits[name].instant.move_on()
                self._visits[name].is_outrun = not rounds_left
            self._load_again(self._with_dependants(names))
            self._bring_to_one_instant()

    def _succeeded(self) -> list[PlanTable]:
        return [table for table in self.plan.tables if table.name in self.results and table.name not in self.errors]

    def _with_dependants(self, names: Collection[str]) -> dict[str, PlanTable]:
        """Return those of these tables, and of the ones that come after them, that have loaded."""
        found: dict[str, PlanTable] = {}
        for table in self._succeeded():
            if table.name in names or found.keys() & {*table.after, *table.behind}:
                found[table.name] = table
        return found

    def _load_again(self, tables: Mapping[str, PlanTable]) -> None:
        waits = waits_of(self.plan.tables)
        own_waits = {name: waits[name] & tables.keys() for name in tables}
        self._workers = Workers(self.plan.workers)
        self._workers.run(own_waits, lambda name: self._work(tables[name]))

    def _work(self, table: PlanTable) -> None:
        if table.name in self._causes or table.name in self.passed:
            return
        causes = list(dict.fromkeys(cause for name in table.after for cause in self._causes.get(name, ())))
        self._loaded.discard(table.name)
        with logging_for(table.name, self.runs[0]):
            try:
                if causes:
                    raise SkippedError(causes)
                self._load(replace(table, comparing=self._comparing, visit=self._visits.get(table.name)))
            except Exception as error:
                what = "could not be verified and repaired"
                if table.name not in self._loaded:
                    what = "did not load"
                    self._causes[table.name] = causes or [table.name]
                self.errors[table.name] = error if isinstance(error, Error) else Error(safely(error))
                say(f"{table.name} {what}. {self.errors[table.name]}")
                self.put_on_record(table, quietly=True)

    def _load(self, table: PlanTable) -> None:
        mart = "" if table.target.database is self.plan.warehouse else f"{table.target.database.label}:"
        run_id = self.runs[0]
        record(f"Loading {table.name} from {table.source.label}")
        self.checks.pop(table.name, None)
        result = self._persist(table, lambda ready: ready.try_load(run_id, self.checks))
        self.results.setdefault(table.name, result)
        self._loaded.add(table.name)
        say(f"{mart}{result}")
        check = self.checks.get(table.name)
        if table.verifies and (check := check or self._persist(table, lambda ready: ready.try_verify(run_id))):
            self.checks[table.name] = check
            say(f"{mart}{check}")

    def _persist(self, table: PlanTable, step: Callable[[PlanTable], Done]) -> Done:
        def attempt() -> Done:
            self._turns[table.target.database].renew()
            return step(table)

        return replace(table.retries, waiting=self._workers.aside)(table.name, attempt)

    def put_on_record(self, table: PlanTable, quietly: bool = False) -> None:
        """See that the ledger has a table's failure. It may have come before a turn, or while the ledger was down."""
        error = self.errors[table.name]
        mode = VERIFY if table.name in self._loaded else None
        try:
            with begin_attempt(table.target, "", None, writes=False) as turn:
                last = last_of_run(turn.ledger, turn.entry.table_name, self.runs[0])
            is_told = last and last.status in ("failed", "halted") and (last.load_mode == VERIFY or not mode)
            if not is_told:
                with begin_attempt(table.target, table.source.label, self.runs[0], writes=True, mode=mode):
                    raise error
        except Error as raised:
            if raised is not error and not quietly:
                raise


def waits_of(tables: Sequence[PlanTable]) -> dict[str, set[str]]:
    """Facts add members to their dimensions, so those that share one go in the plan's order, and get the same keys."""
    waits: dict[str, set[str]] = {}
    users: dict[tuple[str, str], set[str]] = {}
    by_name = {table.name: table for table in tables}
    for table in tables:
        place = table.identity[0]
        codes = {n for c in table.options.codes.values() for n in (c.system, c.map)}
        written = {(place, name.rpartition(".")[2].casefold()) for name in table.options.reads if name not in codes}
        waits[table.name] = {*table.after, *table.behind}.union(*(users.get(shared, ()) for shared in written))
        for shared in written | {by_name[name].identity[::2] for name in table.after}:
            users.setdefault(shared, set()).add(table.name)
    return waits
