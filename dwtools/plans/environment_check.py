"""Which environment a warehouse belongs to: that of the last run in its ledger."""

import os

import sqlalchemy as sa

from dwtools.config.connections import DEFAULT_ENVIRONMENT, connections_file, environment
from dwtools.core.errors import ConfigError
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.runs import RunEntry, plan_of, read_run
from dwtools.ledger.schema import RUNS

TAKE_OVER = "DWTOOLS_TAKE_OVER"  # names the environment from which a run may take a database


def last_run(ledger: Ledger, file: str | None = None) -> RunEntry | None:
    """Return the latest run that got as far as recording its plan, or the latest such of the plan in `file`."""
    if not ledger.exists:
        return None
    runs = ledger.table(RUNS)
    latest = sa.select(runs.c.run_id).where(runs.c.plan.is_not(None)).order_by(runs.c.started_at.desc())
    if not file:
        latest = latest.limit(1)
    for (run_id,) in ledger.session.fetch(latest):
        run = read_run(ledger, run_id)
        if run and file in (None, plan_of(run)):
            return run
    return None


def refuse_other_environment(ledger: Ledger) -> None:
    """Refuse a database that another environment last loaded. Call this before a run writes anything, even its flag."""
    if (run := last_run(ledger)) is None:
        return
    theirs = run.environment or DEFAULT_ENVIRONMENT
    ours = environment()
    if theirs not in (ours, os.environ.get(TAKE_OVER)):
        raise ConfigError(
            f"{ledger.session.address.label} belongs to the environment {theirs!r}, which last loaded it, and not to "
            f"{ours!r}. Run with --env {theirs}, or correct {connections_file(ours)}. If it is meant to change hands, "
            f"as a restored copy is, run once with {TAKE_OVER}={theirs} set."
        )
