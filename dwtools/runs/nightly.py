"""A nightly run, in stages that each hold the warehouse and its marts only while they work."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dwtools.capture.checkpoints import sweep
from dwtools.config.project import DEFAULT_PLAN, in_own_project, within
from dwtools.core import journal
from dwtools.core.errors import ConfigError
from dwtools.core.progress import say
from dwtools.ledger.ledger import now
from dwtools.ledger.parts import UNSELECTED, Passed
from dwtools.ledger.runs import new_run_id
from dwtools.loading.result import LoadResult
from dwtools.plans.databases import PlanDatabase, conclude
from dwtools.plans.plan import Plan, as_plan
from dwtools.plans.provenance import origin_of
from dwtools.plans.retries import ONCE, Retries
from dwtools.plans.sensitive_names import refuse_misspelt
from dwtools.reconciling.result import Reconciliation
from dwtools.runs.conclude import with_plan
from dwtools.runs.locks import Life, Turns, turn_at
from dwtools.runs.queue import Queue
from dwtools.runs.resume import NOTHING, NothingToResumeError, passed_on, run_to_resume
from dwtools.verdict.summary import RunSummary


class Run:
    def __init__(self, plan: Plan, run_id: str, resumes: str | None = None) -> None:
        self.plan = plan
        self.id = run_id
        self.resumes = resumes
        self.project = plan.project
        passed = plan.retries("The resume", lambda: passed_on(plan, resumes)) if resumes else {}
        passed |= {name: Passed(reason) for name, reason in plan.left_out.items()}
        self._sites = tuple(site.passing(passed) for site in plan.sites)
        self._queue = Queue(plan, tuple(filter(None, [run_id, resumes])), passed)
        self._life = Life(run_id)
        self._down = set[PlanDatabase]()
        weakref.finalize(self, self._life.close)

    @property
    def results(self) -> dict[str, LoadResult]:
        return {t.name: self._queue.results[t.name] for t in self.plan.tables if t.name in self._queue.results}

    @property
    def checks(self) -> dict[str, Reconciliation]:
        return {t.name: self._queue.checks[t.name] for t in self.plan.tables if t.name in self._queue.checks}

    @in_own_project
    def begin(self) -> None:
        """Wait for any other run that is loading, then set each completion flag to `I`."""
        with self._attempt(ONCE):  # a mart that is down has its retries when there is work for it
            refuse_misspelt(self.plan)

    @contextmanager
    def _attempt(self, for_marts: Retries) -> Iterator[Turns]:
        origin = origin_of(self.plan.document, self.plan.file)
        with turn_at(self._sites, self._life, origin, self.plan.retries, for_marts) as turns:
            yield turns

    @property
    def event(self) -> dict[str, Any]:
        """What the runner needs to know to end and judge it."""
        return {"sites": [site.to_json() for site in self._sites], "rerun": self.plan.rerun}

    @in_own_project
    def load(self) -> None:
        """Load the plan's tables, and verify and repair each. One that fails stops only those that need it.

        What each load did goes to `results`, and what each verification found goes to `checks`.
        """
        self._queue = Queue(self.plan, self._queue.runs, self._queue.passed)
        with self._attempt(self.plan.retries) as turns:
            self._down = set(turns.down)
            for site, reason in turns.down.items():
                say(site.unreachable(reason)[0].problem)
            sweep()
            self._queue.drain(turns.held, [name for site in turns.down for name in site.to_load])

    @in_own_project
    def finish(self) -> RunSummary:
        """Record the run's end, set each completion flag to `1` or `0`, and give the verdict."""

        def end(site: PlanDatabase) -> RunSummary | None:
            for table in self.plan.tables:
                if table.name in site.tables and table.name in self._queue.errors:
                    self._queue.put_on_record(table)
            return site.end(self.id, finished=True)

        def persist(site: PlanDatabase) -> RunSummary | None:
            return (ONCE if site in self._down else self.plan.retries)("The run's end", lambda: end(site))

        try:
            summary = conclude(self._sites, self.id, persist)
            return with_plan(replace(summary, rerun=self.plan.rerun, plan=self.plan.file), self.plan)
        finally:
            self.close()

    def close(self) -> None:
        """From now on, unless its end has been recorded, it counts as dead."""
        self._life.close()

    def __repr__(self) -> str:
        return f"<Run {self.id} into {self.plan.warehouse.label}>"


class _Needless(Run):
    """A resume when nothing was left undone. It records no run."""

    def load(self) -> None:
        say(f"{NOTHING}.")

    def finish(self) -> RunSummary:
        return RunSummary(self.id, now(), 0, (), findings=((True, NOTHING),), plan=self.plan.file, project=self.project)


def resumed(plan: Plan, resume: bool | str | None) -> str | None:
    """The id of the run to continue."""
    if resume and UNSELECTED in plan.left_out.values():
        raise ConfigError("A resume continues with the tables that its run selected. Leave out select and skip.")
    return plan.retries("The resume", lambda: run_to_resume(plan)) if resume is True else resume or None


def start_run(plan: Plan | str | os.PathLike[str] = DEFAULT_PLAN, *, resume: bool | str = False) -> Run:
    """Record the start of a run in the warehouse and in each mart, and set their completion flags to `I`.

    With `resume`, it continues the latest run, or the one of that id, and keeps what that loaded and verified.
    """
    plan = as_plan(plan)
    run_id = journal.run_id() or new_run_id()
    try:
        with within(plan.project):
            run = Run(plan, run_id, resumed(plan, resume))
    except NothingToResumeError:
        return _Needless(plan, run_id)
    journal.write("run", **run.event)
    run.begin()
    return run
