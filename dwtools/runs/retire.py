"""`dwtools retire`: a plan that will not run again stops holding the completion flag down."""

import os

from dwtools.config.project import DEFAULT_PLAN
from dwtools.core.errors import ConfigError
from dwtools.ledger.runs import plan_of, read_flag, retire_run, standing_run, standing_runs
from dwtools.plans.environment_check import refuse_other_environment
from dwtools.plans.plan import read_plan


def retire(run_id: str, plan: str | os.PathLike[str] = DEFAULT_PLAN, warehouse: str | None = None) -> list[str]:
    """Retire the plan whose latest run this is, in the databases of a `plan` that stays. Return lines to print."""
    staying = read_plan(plan, warehouse=warehouse)
    lines = []
    for database in staying.databases:
        with database.ledger(write=True) as ledger:
            refuse_other_environment(ledger)
            run = next((run for run in standing_runs(ledger) if run.run_id == run_id), None)
            if run is None:
                continue
            names = list(database.folded_names(ledger.session).values())
            if run == standing_run(ledger, database.terms, names):
                raise ConfigError(
                    f"The run {run_id} is of {staying.file} itself. Resume it, or name a plan that stays with --plan."
                )
            retire_run(ledger, run)
            what = plan_of(run) or f"The plan of the run {run_id}"
            lines.append(f"{what} is retired from {database.spelled}, whose completion flag is {read_flag(ledger)}.")
    if not lines:
        raise ConfigError(
            f"{run_id!r} is not the latest run of a plan that loads {staying.warehouse.label} or its marts. "
            "dwtools status gives the command for each plan that is incomplete."
        )
    return lines
