"""The halt for a load that reads an abandoned table: one that a plan has loaded, and that has since left it."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa

from dwtools.config.connections import DEFAULT_ENVIRONMENT
from dwtools.core.errors import EngineError, HaltError, TransientError
from dwtools.core.task import PlanId
from dwtools.dialects import Session, TableName
from dwtools.dialects.reads import Reads, Tracer
from dwtools.facts.key_pipeline import find_leftovers
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry, recent_loads
from dwtools.ledger.lookups import read_references
from dwtools.ledger.parts import DISABLED, UNSELECTED, read_passed
from dwtools.ledger.positions import LoadState, read_loaded_tables, read_position
from dwtools.ledger.runs import RunEntry, Terms, is_of_plan, read_run
from dwtools.ledger.schema import RUNS
from dwtools.loading.target import Target
from dwtools.plans.table_index import TableIndex, is_kept_by, without_suffix
from dwtools.tables import Database, DatabaseTable
from dwtools.tables.database import locate, table_name

_MOST_LOADS = 50  # by hand, to look back over


@dataclass(frozen=True)
class Reader:
    """A table of a plan, whose inputs are to be checked."""

    name: str
    database: Database  # that it is in
    plan: PlanId
    planned: TableIndex
    states_its_inputs: bool  # with `after`, so that no function need be looked into


def trace_sources(tracer: Tracer, session: Session, sources: Iterable[DatabaseTable], is_stated: bool) -> Reads:
    """Return what some sources read. If their entry states its inputs, those stand for all that SQL does not show."""
    relations = []
    for source in sources:
        relation = source.relation
        exists = True
        if isinstance(relation, TableName):
            relation, exists = locate(session, relation)
        if exists:
            relations.append(relation)
    reads = tracer.trace(relations, into_functions=not is_stated)
    return Reads(reads.tables) if is_stated else reads


def halt_if_source_abandoned(reader: Reader, sources: Sequence[DatabaseTable]) -> None:
    """Halt if a source is, or reads, an abandoned table. Its database may be a mart that has left the plan too."""
    for database in dict.fromkeys(source.database for source in sources):
        if database.address.place not in reader.planned.without_ledger:
            _halt_if_abandoned_in(reader, database, [source for source in sources if source.database == database])


def _halt_if_abandoned_in(reader: Reader, database: Database, sources: Sequence[DatabaseTable]) -> None:
    with database.session() as session:
        unplanned = _unplanned(reader, database, session)
        if not unplanned:
            return
        ledger = Ledger.open(session)
        reads = trace_sources(Tracer(session), session, sources, reader.states_its_inputs)
        _halt_if_any_abandoned(reader, database, ledger, unplanned & _loaded_as(ledger, reads.tables))
        if not reads.is_complete:
            _halt_if_any_abandoned(reader, database, ledger, unplanned, is_sure=False)


def halt_if_lookup_abandoned(
    reader: Reader, target: DatabaseTable, lookups: Iterable[str], columns: Collection[str] | None
) -> None:
    """Halt if a dimension or a code table that a load looks its values up in is abandoned.

    `lookups` are the tables that it names. If its kind has lookups of keys, `columns` are those that it names.
    """
    assert isinstance(target.relation, TableName)
    with target.database.session() as session:
        unplanned = _unplanned(reader, target.database, session)
        if not unplanned:
            return
        ledger = Ledger.open(session)
        named = _loaded_as(ledger, _located(session, lookups, target.relation.schema))
        _halt_if_any_abandoned(reader, target.database, ledger, unplanned & named)
        if columns is not None:
            _halt_if_leftover_abandoned(reader, target.database, ledger, target.relation, columns, unplanned)


def _halt_if_leftover_abandoned(
    reader: Reader, database: Database, ledger: Ledger, name: TableName, named: Collection[str], unplanned: set[str]
) -> None:
    """Halt if a lookup that the entry leaves out, but whose column is still filled, is in an abandoned dimension."""
    table = Target.open(ledger.session, *locate(ledger.session, name))
    for reference in find_leftovers(table, named, read_references(ledger, table_name=str(table.name))):
        column = reference.column_name
        dimension = reference.dimension
        if dimension in unplanned and _is_abandoned(reader, database, ledger, dimension):
            raise HaltError(
                f"{reader.name} was not changed: its column {column} is still looked up in {dimension}, which has left "
                f"the plan and is no longer loaded. Drop that column, or keep the entry of {dimension} with "
                "enabled: false."
            )


def _unplanned(reader: Reader, database: Database, session: Session) -> set[str]:
    """Return the tables that dwtools has loaded into a database, and that the plan lacks."""
    planned = reader.planned
    try:
        loaded = read_loaded_tables(session)
    except EngineError as error:
        if isinstance(error, TransientError) or planned.has(database):
            raise
        loaded = []  # this login may read some tables of a source, but not its ledger
    if not loaded and not planned.has(database):
        planned.without_ledger.add(database.address.place)
    return {name for name in loaded if planned.entry_for(database, table_name(name)) is None}


def _located(session: Session, names: Iterable[str], own_schema: str | None) -> Iterator[TableName]:
    """Yield the tables that a load's options name. A bare name is first looked for in the load's own schema."""
    for name in map(table_name, names):
        beside = TableName(name.name, name.schema or own_schema)
        yield beside if locate(session, beside)[1] else name


def _loaded_as(ledger: Ledger, tables: Iterable[TableName]) -> set[str]:
    """Return the ledger's names for the loads that write some tables, or that keep them beside their own."""
    names = set()
    for table in tables:
        own = str(locate(ledger.session, table)[0])
        names.add(own)
        if without_suffix(table) != table and read_position(ledger, own) is None:
            main = str(locate(ledger.session, without_suffix(table))[0])
            position = read_position(ledger, main)
            if position and is_kept_by(table, position.owner.kind):
                names.add(main)
    return names


def _halt_if_any_abandoned(
    reader: Reader, database: Database, ledger: Ledger, tables: Collection[str], is_sure: bool = True
) -> None:
    table = next((name for name in sorted(tables) if _is_abandoned(reader, database, ledger, name)), None)
    if table and not reader.planned.has(database):
        table = f"{database.label}:{table}"
    if table and is_sure:
        raise HaltError(
            f"{reader.name} was not changed: it reads {table}, which has left the plan and is no longer loaded. If "
            "that was renamed, read it by its new name. To go on reading its last rows, keep its entry with "
            "enabled: false."
        )
    if table:
        raise HaltError(
            f"{reader.name} was not changed: its SQL does not show which tables it reads, and {table} has left the "
            "plan. Add after: [...] to its entry, with the plan's tables that it reads, if any."
        )


def _is_abandoned(reader: Reader, database: Database, ledger: Ledger, table: str) -> bool:
    """Return whether a table that the plan lacks was last kept up by that plan, and nothing has taken it over."""
    name = table_name(table)
    position = read_position(ledger, table)
    if position is None or name.name not in ledger.session.tables(name.schema, views=False):  # a view has its name now
        return False
    own = _own_tables(reader, database, ledger)
    loads = recent_loads(ledger, table, position.load_id, _MOST_LOADS)
    state = position.state
    if not (loads and state.plan and state.planned_at and _is_same_plan(reader, database, ledger, state.plan)):
        return _was_left_by_runs(reader, database, ledger, table, loads, own)

    # A program's load takes the table over only if it follows a run that had no entry for it.
    planned_at = datetime.fromisoformat(state.planned_at)
    run = _run_before(ledger, loads[-1], reader, own)
    if not reader.planned.has(database):  # then only the reader's own database records the runs without it
        with reader.database.session() as session:
            later = _run_before(Ledger.open(session), loads[-1], reader, own)
        if later and (run is None or later.run_id != run.run_id):
            return later.started_at <= planned_at
    return run is None or run.started_at <= planned_at or _was_planned(ledger, run, table)


def _own_tables(reader: Reader, database: Database, ledger: Ledger) -> list[str]:
    """Return the tables of the reader's plan that have been loaded into a database."""
    loaded = read_loaded_tables(ledger.session)
    return [table for table in loaded if reader.planned.entry_for(database, table_name(table))]


def _own_states(reader: Reader, database: Database, ledger: Ledger) -> list[LoadState]:
    """Return what the last loads of the plan's tables left in a database or, if it has none, in the reader's own."""
    if not reader.planned.has(database):
        with reader.database.session() as session:
            return _own_states(reader, reader.database, Ledger.open(session))
    positions = (read_position(ledger, table) for table in _own_tables(reader, database, ledger))
    return [position.state for position in positions if position]


def _is_same_plan(reader: Reader, database: Database, ledger: Ledger, plan: PlanId) -> bool:
    """Return whether a plan that loaded some table is the reader's. If it has moved, its own tables show that."""
    if plan["environment"] != reader.plan["environment"]:
        return False
    has_same_name = plan["file"] == reader.plan["file"]
    if has_same_name and plan["project"] == reader.plan["project"]:
        return True
    is_gone = plan["machine"] == reader.plan["machine"] and not os.path.lexists(Path(plan["project"], plan["file"]))
    if not (has_same_name or is_gone):
        return False
    states = _own_states(reader, database, ledger)
    return any(state.plan == plan or (is_gone and state.former_plan == plan) for state in states)


def _was_left_by_runs(
    reader: Reader, database: Database, ledger: Ledger, table: str, loads: Sequence[LoadEntry], own: Collection[str]
) -> bool:
    """Return whether the plan's runs kept a table up until the last of its `loads`, where its position does not say."""
    for load in reversed(loads):
        run = read_run(ledger, load.run_id)
        if run is None or table.casefold() not in map(str.casefold, run.table_names):
            continue
        if not _is_own_run(run, reader, own):
            return False
        if not reader.planned.has(database):
            return load is loads[-1] and (run.environment or DEFAULT_ENVIRONMENT) == reader.plan["environment"]
        return _was_planned(ledger, _run_before(ledger, loads[-1], reader, own) or run, table)
    return False


def _is_own_run(run: RunEntry, reader: Reader, own: Collection[str]) -> bool:
    plan = Terms(file=reader.plan["file"], project=reader.plan["project"])
    return is_of_plan(run, plan, {table.casefold() for table in own})


def _run_before(ledger: Ledger, load: LoadEntry, reader: Reader, own: Collection[str]) -> RunEntry | None:
    """Return the last run of the reader's plan that began before a load."""
    if not ledger.has(RUNS):
        return None
    runs = ledger.table(RUNS)
    earlier = sa.select(runs.c.run_id).where(runs.c.started_at <= load.started_at).order_by(runs.c.started_at.desc())
    found = (read_run(ledger, run_id) for (run_id,) in ledger.session.fetch(earlier))
    return next((run for run in found if run and _is_own_run(run, reader, own)), None)


def _was_planned(ledger: Ledger, run: RunEntry, table: str) -> bool:
    """Return whether a run's plan had an entry for a table, whether or not that run loaded it."""
    passed = [*read_passed(ledger, run.run_id, DISABLED), *read_passed(ledger, run.run_id, UNSELECTED)]
    return table.casefold() in map(str.casefold, (*run.table_names, *passed))
