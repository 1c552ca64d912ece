"""A nightly run, in stages that each hold the warehouse and its marts only while they work."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from dwtools.core import journal
from dwtools.core.errors import DataError, Error
from dwtools.core.progress import say
from dwtools.jobs.outcome import SKIPPED
from dwtools.jobs.plan import Plan
from dwtools.jobs.sites import conclude, turn_at
from dwtools.jobs.step import PlanTable
from dwtools.jobs.summary import RunSummary
from dwtools.jobs.versions import origin_of
from dwtools.ledger.runs import new_run_id
from dwtools.loading.result import LoadResult
from dwtools.loading.turn import recording
from dwtools.reconciling.result import Reconciliation
from dwtools.tables import Database


class Run:
    def __init__(self, plan: Plan, run_id: str) -> None:
        self.plan, self.id = plan, run_id
        self.results: dict[str, LoadResult] = {}
        self.checks: dict[str, Reconciliation] = {}

    def begin(self) -> None:
        """Wait for any other run that is loading, then set each completion flag to `I`."""
        with turn_at(self.plan.sites, self.id, **origin_of(self.plan.document)):
            pass

    @property
    def event(self) -> dict[str, Any]:
        """What the runner needs to know to end and judge it."""
        return {"sites": [site.to_json() for site in self.plan.sites], "rerun": self.plan.rerun}

    def load(self) -> None:
        """Load the plan's tables in order, and verify and repair each. One that fails stops only those that need it.

        What each load did goes to `results`, and what each verification found goes to `checks`.
        """
        self.results, self.checks = {}, {}
        failed: dict[str, list[str]] = {}  # each table that did not load, with those that are the cause
        with turn_at(self.plan.sites, self.id) as down, ExitStack() as held:
            for site, reason in down.items():
                say(site.unreachable(reason)[0].problem)
                failed |= {name: [name] for name in site.tables}
            freeze = cache(lambda source: held.enter_context(source.snapshot()))
            for table in (table for table in self.plan.tables if table.name not in failed):
                causes = list(dict.fromkeys(cause for name in table.after for cause in failed.get(name, ())))
                try:
                    self._load(self._ready(table, causes, freeze))
                except Exception as error:
                    what = "could not be verified and repaired"
                    if table.name not in self.results:
                        what, failed[table.name] = "did not load", causes or [table.name]
                    say(f"{table.name} {what}. {error if isinstance(error, Error) else _where(error)}")

    def _ready(self, table: PlanTable, causes: list[str], freeze: Callable[[Database], Database]) -> PlanTable:
        with recording(table.target, table.source.label, self.id):
            if causes:
                raise DataError(f"{SKIPPED}{', '.join(causes)} did not load.")
            is_frozen = table.database in self.plan.snapshots
            return table.reading(freeze(table.database)) if table.database and is_frozen else table

    def _load(self, table: PlanTable) -> None:
        mart = "" if table.target.database is self.plan.warehouse else f"{table.target.database.label}:"
        self.results[table.name] = table.load(self.id)
        say(f"{mart}{self.results[table.name]}")
        if check := table.verify(self.id):
            self.checks[table.name] = check
            say(f"{mart}{check}")

    def finish(self) -> RunSummary:
        """Record the run's end, set each completion flag to `1` or `0`, and give the verdict."""
        return replace(conclude(self.plan.sites, self.id, finished=True), rerun=self.plan.rerun)

    def __repr__(self) -> str:
        return f"<Run {self.id} into {self.plan.warehouse.label}>"


def _where(error: Exception) -> str:
    """An unforeseen error's place. Its message is left out, since it may quote a password or a value."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}, line {frame.lineno}. Load it by hand to see more."


def start_run(plan: Plan) -> Run:
    """Record the start of a run in the warehouse and in each mart, and set their completion flags to `I`."""
    run = Run(plan, journal.run_id() or new_run_id())
    journal.write("run", **run.event)
    run.begin()
    return run
