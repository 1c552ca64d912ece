"""Entries that were renamed or removed. A dimension would start its history afresh, and a reader would go stale."""

from collections.abc import Collection

import sqlalchemy as sa

from dwtools.core.errors import HaltError
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import recent_loads
from dwtools.ledger.positions import read_position
from dwtools.ledger.runs import plan_of, read_run
from dwtools.ledger.schema import DIMENSIONS, FILES, RUNS
from dwtools.loading.context import LoadContext
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.tables import Table
from dwtools.tables.database import locate, table_name
from dwtools.tables.files import File

_MOST_LOADS = 50  # by hand, to look back over


def has_left_plan(ledger: Ledger, table: str, plan_file: str) -> bool:
    """Return whether a table that a plan now lacks was last kept up by that plan, and by nothing since."""
    position = read_position(ledger, table)
    loads = recent_loads(ledger, table, position.load_id, _MOST_LOADS) if position else []
    for load in reversed(loads):
        run = read_run(ledger, load.run_id)
        if run and table.casefold() in map(str.casefold, run.table_names):
            started_at = ledger.table(RUNS).c.started_at
            later = ledger.session.fetch(sa.select(started_at).where(started_at > run.started_at))
            is_loaded_since = any(loads[-1].started_at > start for (start,) in later)
            return plan_of(run) == plan_file and not is_loaded_since
    return False


def halt_if_input_abandoned(name: str, abandoned: Collection[str]) -> None:
    """Halt the load of a table that reads one which has left the plan."""
    for table in abandoned:
        raise HaltError(
            f"{name} was not changed: it reads {table}, which has left the plan and is no longer loaded. If that was "
            f"renamed, read it by its new name. To go on reading its last rows, keep its entry with enabled: false."
        )


def halt_if_entry_renamed(
    load: LoadContext, extract: ExtractPlan, plan_file: str, planned: Collection[str], source: Table
) -> None:
    """Halt a dimension's first load, if one that has left the plan was loaded from the same source by the same key.

    `planned` has the names of the plan's other tables, in lower case and without their schemas.
    """
    ledger = load.attempt.ledger
    is_first_load = not load.target.columns and load.planner.capabilities.has_history
    if not is_first_load or load.options.adopt or not ledger.has(DIMENSIONS):
        return
    for row in ledger.rows(DIMENSIONS):
        former, exists = locate(ledger.session, table_name(row["table_name"]))
        has_left = exists and former.name.casefold() not in planned
        if has_left and _is_same_load(ledger, str(former), load, extract, plan_file, source):
            if former.schema == load.attempt.name.schema:
                advice = f"If it was renamed, set renamed_from={str(former)!r}."
            else:
                advice = "To keep that history, leave the entry in its schema."
            raise HaltError(
                f"{load.name} was not made: {former} has left the plan, and has the history of the same source. "
                f"{advice} To start a new history, load it once with adopt=True.",
                option="adopt",
            )


def _is_same_load(
    ledger: Ledger, former: str, load: LoadContext, extract: ExtractPlan, plan_file: str, source: Table
) -> bool:
    """Return whether this plan last loaded `former` as the same kind, from the same source and by the same key."""
    position = read_position(ledger, former)
    if position is None:
        return False
    was = position.owner
    now = extract.owner
    if (was.kind, was.source, was.key) != (now.kind, now.source, now.key):
        return False
    loads = recent_loads(ledger, former, position.load_id, 1)
    run = read_run(ledger, loads[0].run_id) if loads else None
    if run is None or plan_of(run) != plan_file:
        return False
    if was.places:
        return bool(set(was.places) & set(now.places))
    if isinstance(source, DropFolder):
        return any(file["folder"] == str(source.path) for file in ledger.rows(FILES, table_name=former))
    return isinstance(source, File) and loads[0].source_name == load.attempt.entry.source_name
