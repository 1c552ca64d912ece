"""What a table of a plan reads in the plan's own databases, and the halt if some of that is no longer loaded."""

from collections.abc import Iterable, Iterator

import sqlalchemy as sa

from dwtools.core.errors import HaltError
from dwtools.dialects import Query, Session, TableName
from dwtools.dialects.reads import Reads, Tracer
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import recent_loads
from dwtools.ledger.positions import read_position
from dwtools.ledger.runs import plan_of, read_run
from dwtools.ledger.schema import RUNS, WATERMARKS
from dwtools.plans.table_index import TableIndex, without_suffix
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.database import locate, table_name

_MOST_LOADS = 50  # by hand, to look back over


def trace_source(tracer: Tracer, session: Session, source: DatabaseTable) -> Reads:
    """Return what a query, a view or a table reads. One that does not exist yet reads nothing."""
    if isinstance(source.relation, Query):
        return tracer.trace([source.relation])
    name, exists = locate(session, source.relation)
    return tracer.trace([name] if exists else [])


def halt_if_source_abandoned(name: str, source: DatabaseTable, planned: TableIndex, plan_file: str) -> None:
    """Halt the load of `name` if its source is, or reads, a table that has left the plan."""
    if not planned.has(source.database):
        return
    with source.database.session() as session:
        ledger = Ledger.open(session)
        if unplanned := _unplanned(ledger, source.database, planned):
            reads = trace_source(Tracer(session), session, source)
            _halt_if_any_left(name, ledger, unplanned, reads.tables, plan_file)


def halt_if_lookup_abandoned(
    name: str, target: DatabaseTable, lookups: Iterable[str], planned: TableIndex, plan_file: str
) -> None:
    """Halt the load of `name` if a dimension or a code table that it names has left the plan."""
    assert isinstance(target.relation, TableName)
    with target.database.session() as session:
        ledger = Ledger.open(session)
        if unplanned := _unplanned(ledger, target.database, planned):
            _halt_if_any_left(name, ledger, unplanned, _located(session, lookups, target.relation.schema), plan_file)


def _located(session: Session, names: Iterable[str], own_schema: str | None) -> Iterator[TableName]:
    """Yield the tables that a load's options name. A bare name is first looked for in the load's own schema."""
    for name in map(table_name, names):
        beside = TableName(name.name, name.schema or own_schema)
        yield beside if locate(session, beside)[1] else name


def _unplanned(ledger: Ledger, database: Database, planned: TableIndex) -> set[str]:
    """Return the tables that dwtools has loaded into a database, and that the plan lacks."""
    if not ledger.exists:
        return set()
    loaded = ledger.session.fetch(sa.select(ledger.table(WATERMARKS).c.table_name))
    return {name for (name,) in loaded if planned.entry_for(database, table_name(name)) is None}


def _halt_if_any_left(
    name: str, ledger: Ledger, unplanned: set[str], read: Iterable[TableName], plan_file: str
) -> None:
    stored = {_loaded_as(ledger, table) for table in read}
    left = [table for table in sorted(stored & unplanned) if _has_left_plan(ledger, table, plan_file)]
    if left:
        raise HaltError(
            f"{name} was not changed: it reads {left[0]}, which has left the plan and is no longer loaded. If that was "
            f"renamed, read it by its new name. To go on reading its last rows, keep its entry with enabled: false."
        )


def _loaded_as(ledger: Ledger, table: TableName) -> str:
    """Return the ledger's name for the load that writes a table, which may be one that it keeps beside its own."""
    own = str(locate(ledger.session, table)[0])
    if without_suffix(table) == table or read_position(ledger, own):
        return own
    return str(locate(ledger.session, without_suffix(table))[0])


def _has_left_plan(ledger: Ledger, table: str, plan_file: str) -> bool:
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
