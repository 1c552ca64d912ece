"""The halt for a dimension whose entry was renamed. It would start its history afresh."""

from collections.abc import Callable

from dwtools.core.errors import HaltError
from dwtools.dialects import TableName
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import recent_loads
from dwtools.ledger.positions import read_position
from dwtools.ledger.runs import plan_of, read_run
from dwtools.ledger.schema import DIMENSIONS, FILES
from dwtools.loading.context import LoadContext
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.tables import Table
from dwtools.tables.database import locate, table_name
from dwtools.tables.files import File


def halt_if_entry_renamed(
    load: LoadContext, extract: ExtractPlan, plan_file: str, is_planned: Callable[[TableName], bool], source: Table
) -> None:
    """Halt a dimension's first load, if one that has left the plan was loaded from the same source by the same key."""
    ledger = load.attempt.ledger
    is_first_load = not load.target.columns and load.planner.capabilities.has_history
    if not is_first_load or load.options.adopt or not ledger.has(DIMENSIONS):
        return
    for row in ledger.rows(DIMENSIONS):
        former, exists = locate(ledger.session, table_name(row["table_name"]))
        has_left = exists and not is_planned(former)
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
