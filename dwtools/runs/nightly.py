"""A nightly run, in stages that each hold the warehouse and its marts only while they work."""

import os
import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from dwtools.capture.checkpoints import sweep
from dwtools.config.project import DEFAULT_PLAN, in_own_project, within
from dwtools.core import journal
from dwtools.core.errors import ConfigError
from dwtools.core.progress import say
from dwtools.ledger.parts import UNSELECTED, Passed
from dwtools.ledger.runs import new_run_id
from dwtools.loading.result import LoadResult
from dwtools.plans.databases import PlanDatabase, RecordedRun
from dwtools.plans.plan import Plan, as_plan
from dwtools.plans.provenance import origin_of
from dwtools.plans.retries import ONCE, Retries
from dwtools.plans.sensitive_names import refuse_misspelt
from dwtools.plans.stored_dependencies import read_dependencies
from dwtools.reconciling.result import Reconciliation
from dwtools.runs.conclude import Scope, StartedPlan, conclude
from dwtools.runs.locks import LivenessLocks, RunLocks, lock_and_begin
from dwtools.runs.queue import Progress, load_tables, record_failure
from dwtools.runs.resume import NOTHING, NothingToResumeError, passed_on, run_to_resume
from dwtools.verdict.from_journal import Journal
from dwtools.verdict.summary import RunSummary


def start_run(plan: Plan | str | os.PathLike[str] = DEFAULT_PLAN, *, resume: bool | str = False) -> "Run":
    """Record the start of a run in the warehouse and in each mart, and set their completion flags to `I`.

    With `resume`, it continues the latest run, or the one of that id, and keeps what that loaded and verified.
    """
    plan = as_plan(plan).with_available_dependencies()
    run_id = journal.run_id() or new_run_id()
    try:
        with within(plan.project):
            run = Run.prepare(plan, run_id, resumed(plan, resume))
    except NothingToResumeError:
        return _NothingToResume(plan, run_id, None, {})
    journal.write("run", **run.event)
    run.begin()
    return run


def resumed(plan: Plan, resume: bool | str | None) -> str | None:
    """Return the id of the run to continue, if any."""
    if not resume:
        return None
    if UNSELECTED in plan.left_out.values():
        raise ConfigError("A resume continues with the tables that its run selected. Leave out select and skip.")
    if resume is True:
        return plan.retries("The resume", lambda: run_to_resume(plan))
    return resume


class Run:
    """One execution of a plan. `start_run` begins it, and its caller then calls `load` and `finish`."""

    def __init__(self, plan: Plan, run_id: str, resumes: str | None, passed: Mapping[str, Passed]) -> None:
        self.plan = plan
        self.id = run_id
        self.resumes = resumes
        self.project = plan.project
        self._passed = passed  # the tables that it does not load
        self._databases = tuple(database.with_passed(passed) for database in plan.databases)
        self._progress = Progress()
        self._liveness = LivenessLocks(run_id)
        self._unreachable: set[PlanDatabase] = set()
        weakref.finalize(self, self._liveness.close)

    @classmethod
    def prepare(cls, plan: Plan, run_id: str, resumes: str | None) -> "Run":
        """Work out which tables a run keeps or leaves out, and return that run, which has not begun."""
        passed = plan.retries("The resume", lambda: passed_on(plan, resumes)) if resumes else {}
        passed |= {name: Passed(reason) for name, reason in plan.left_out.items()}
        return cls(plan, run_id, resumes, passed)

    @property
    def results(self) -> dict[str, LoadResult]:
        results = self._progress.results
        return {table.name: results[table.name] for table in self.plan.tables if table.name in results}

    @property
    def checks(self) -> dict[str, Reconciliation]:
        checks = self._progress.checks
        return {table.name: checks[table.name] for table in self.plan.tables if table.name in checks}

    @property
    def event(self) -> dict[str, Any]:
        """What the runner needs to know to end and judge it."""
        return {"databases": [database.to_json() for database in self._databases], "rerun": self.plan.rerun}

    @in_own_project
    def begin(self) -> None:
        """Wait for any other run that is loading, then set each completion flag to `I`."""
        with self._locked(mart_retries=ONCE):  # a mart that is down has its retries when there is work for it
            refuse_misspelt(self.plan)

    @in_own_project
    def load(self) -> None:
        """Load the plan's tables, and verify and repair each. One that fails stops only those that need it.

        What each load did goes to `results`, and what each verification found goes to `checks`.
        """
        self._progress = Progress()
        with self._locked(mart_retries=self.plan.retries) as locks:
            self._unreachable = set(locks.unreachable)
            for mart, error in locks.unreachable.items():
                say(mart.unreachable_message(error))
            sweep()
            run_ids = (self.id, self.resumes) if self.resumes else (self.id,)
            plan = self.plan.retries("The run's start", lambda: self._plan_in_order(locks))
            load_tables(plan, run_ids, self._passed, locks, self._progress)

    @in_own_project
    def finish(self) -> RunSummary:
        """Record the run's end, set each completion flag to `1` or `0`, and give the verdict."""
        known = RunSummary.blank(self.id, plan=self.plan.file)
        started = StartedPlan(self._databases, self.plan.rerun)
        try:
            return conclude(known, [started], self._end_with_retries, Journal(), Scope.of(self.plan))
        finally:
            self.close()

    def close(self) -> None:
        """Give up its sign of life. From here on it counts as dead, unless its end has been recorded."""
        self._liveness.close()

    def _plan_in_order(self, locks: RunLocks) -> Plan:
        """Return the plan in the order that its databases now call for. One may have been busy when the run began."""
        down = {mart.place for mart in locks.unreachable}
        return self.plan.with_dependencies(read_dependencies(self.plan.databases, self.plan.tables, down))

    def _locked(self, mart_retries: Retries) -> AbstractContextManager[RunLocks]:
        origin = origin_of(self.plan.document, self.plan.file)
        return lock_and_begin(self._databases, self._liveness, origin, self.plan.retries, mart_retries)

    def _end_with_retries(self, database: PlanDatabase) -> RecordedRun | None:
        retry = ONCE if database in self._unreachable else self.plan.retries
        return retry("The run's end", lambda: self._end(database))

    def _end(self, database: PlanDatabase) -> RecordedRun | None:
        for table in self.plan.tables:
            if table.name in database.tables and table.name in self._progress.errors:
                record_failure(table, self.id, self._progress)
        return database.end(self.id, finished=True)

    def __repr__(self) -> str:
        return f"<Run {self.id} into {self.plan.warehouse.label}>"


class _NothingToResume(Run):
    """A resume when nothing was left undone. It records no run, so there is none to conclude."""

    def load(self) -> None:
        say(f"{NOTHING}.")

    def finish(self) -> RunSummary:
        return RunSummary.blank(self.id, findings=((True, NOTHING),), plan=self.plan.file, project=self.project)
