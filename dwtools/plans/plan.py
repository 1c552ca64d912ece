"""The plan, and the ways to read it: as a whole, for one table, or just for its databases."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dwtools.config.options import folded
from dwtools.config.project import (
    DEFAULT_PLAN,
    in_own_project,
    in_project,
    is_there,
    project_of,
    project_root,
    shown,
    within,
)
from dwtools.config.source_location import SourceLocation
from dwtools.config.yaml_file import decoded, read_yaml
from dwtools.core import journal
from dwtools.core.errors import ConfigError, Error
from dwtools.core.names import find, suggest
from dwtools.core.notes import Note, attention_note
from dwtools.dialects import TableName
from dwtools.display import render
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.parts import DISABLED
from dwtools.ledger.runs import read_flag
from dwtools.plans.advice import advising, in_plan
from dwtools.plans.building import build_tables, index_of
from dwtools.plans.checks import refuse_dry_runs, refuse_unusable_snapshots
from dwtools.plans.databases import PlanDatabase, databases_of, with_terms
from dwtools.plans.entries import Document, for_source, read_document
from dwtools.plans.expanding import WrittenEntry, expand_entries, is_mapping, with_replicas
from dwtools.plans.locations import Locations, refuse_login
from dwtools.plans.order import in_order
from dwtools.plans.parameters import given_at, refuse_passwords, refuse_unknown_injected
from dwtools.plans.pending_tables import lower_flag, waiting_in
from dwtools.plans.plan_table import PlanTable
from dwtools.plans.provenance import as_data
from dwtools.plans.retries import Retries
from dwtools.plans.selection import Given, disabled_in, left_out
from dwtools.plans.stored_dependencies import Found, read_available_dependencies
from dwtools.plans.table_index import TableIndex
from dwtools.tables import Database, DatabaseTable

_FLAG_STAYS = "Tables wait in {}, but its completion flag could not be lowered. Run dwtools run nightly --resume. {}"
# It allows for curly quotes and special spaces, since those may be why the file cannot be read.
_WAREHOUSE_LINE = re.compile(
    r"""^warehouse \s* : \s*
    (?: ["'“„‘‚] (.+?) ["'”“’‘]  |  (.+?) )  # the name, with or without quotes
    [^\S\n]* (?: [^\S\n] \# .* )? $  # a comment""",
    re.MULTILINE | re.VERBOSE,
)


@dataclass(frozen=True)
class Plan:
    warehouse: Database
    tables: tuple[PlanTable, ...]  # in the order that they load
    rerun: tuple[str, ...] | None  # the parameters with which `dwtools run load` finds this plan, if it is in a file
    databases: tuple[PlanDatabase, ...]  # the warehouse, and then each mart
    location: SourceLocation  # where it is written
    snapshots: tuple[Database, ...]  # the sources that a run holds a snapshot of, even if their writers must wait
    document: dict[str, Any]  # what it says, as JSON data
    workers: int
    comparisons: int
    retries: Retries
    left_out: dict[str, str]  # the tables that a run of it does not load, and why
    file: str  # which plan it is: the file that lists its tables, if any does
    project: Path

    @property
    def disabled(self) -> list[str]:
        return [name for name, why in self.left_out.items() if why == DISABLED]

    @in_own_project
    def part(self, select: Given = None, skip: Given = None) -> "Plan":
        """Return the plan for a run of just some tables or groups, or of all but some."""
        return replace(self, left_out=left_out(self.tables, self.left_out, select, skip))

    def with_dependencies(self, found: Found) -> "Plan":
        """Return the plan in the order that its databases call for."""
        if not found:
            return self
        tables = in_order(self.tables, found)
        return replace(self, tables=tables, databases=tuple(with_terms(each, tables) for each in self.databases))

    def with_available_dependencies(self) -> "Plan":
        """Return the plan in the order that those of its databases call for which can be read now."""
        return self.with_dependencies(read_available_dependencies(self.databases, self.tables))

    def __repr__(self) -> str:
        return f"<Plan: {', '.join(table.name for table in self.tables)} into {self.warehouse.label}>"

    def _repr_html_(self) -> str:
        return render("plan", tables=[table for table in self.tables if table.name not in self.left_out])


def read_plan(
    path: str | os.PathLike[str] = DEFAULT_PLAN,
    *,
    warehouse: str | None = None,
    tables: Mapping[str, Any] | None = None,
) -> Plan:
    """Read, check and order a plan, without connecting to anything. `warehouse` and `tables` replace the file's."""
    refuse_unknown_injected()
    project = project_of(path)
    with within(project.folder):
        file = _file_that_lists_tables(project.plan, tables)
        with advising(in_plan) if file else nullcontext():
            return _read_plan(shown(project.plan), warehouse, tables, file)


def as_plan(given: Plan | str | os.PathLike[str]) -> Plan:
    return given if isinstance(given, Plan) else read_plan(given)


def _read_plan(path: str, warehouse: str | None, tables: Mapping[str, Any] | None, file: str) -> Plan:
    """Go through the steps of reading a plan, in order."""
    document, location, file_warehouse = read_document(path, warehouse, tables)
    locations = _resolve_warehouse(document, location, file_warehouse)
    entries = expand_entries(document, location)
    built = build_tables(entries, document, locations, index_of(entries, locations))
    refuse_dry_runs(built)
    ordered = in_order(built)
    databases = _loaded_databases(ordered, locations, file)
    snapshots = _snapshot_sources(document, location, locations, databases, built)
    disabled = disabled_in(location, ordered, document.disabled)
    return Plan(
        warehouse=locations.resolve_warehouse(),
        tables=ordered,
        rerun=None if tables else _rerun_parameters(path, warehouse),
        databases=databases,
        location=location,
        snapshots=snapshots,
        document=as_data(document),
        workers=document.workers,
        comparisons=document.comparisons,
        retries=Retries(document.retries, document.retry_wait),
        left_out=disabled,
        file=file,
        project=project_root(),
    )


def _file_that_lists_tables(plan: Path, tables: Mapping[str, Any] | None) -> str:
    """Return the plan's file, or that of the notebook's parameters if they give the tables, or else an empty text."""
    if tables is None:
        return shown(plan)
    file = given_at().at("tables").file
    return shown(file) if file else ""


def _resolve_warehouse(document: Document, location: SourceLocation, file_warehouse: str | None) -> Locations:
    """Check the warehouse's name, and return the `Locations` that resolve the plan's other names."""
    with location.at("warehouse").blamed():
        refuse_passwords({"warehouse": document.warehouse})
        locations = Locations.replacing(document.warehouse, file_warehouse, document.wait)
        locations.resolve_warehouse()
    return locations


def _loaded_databases(tables: Sequence[PlanTable], locations: Locations, file: str) -> tuple[PlanDatabase, ...]:
    targets = {table.name: table.target for table in tables}
    return tuple(with_terms(database, tables) for database in databases_of(locations, targets, file))


def _snapshot_sources(
    document: Document,
    location: SourceLocation,
    locations: Locations,
    databases: Sequence[PlanDatabase],
    tables: Sequence[PlanTable],
) -> tuple[Database, ...]:
    """Check and return the databases that the plan's `snapshot` names."""
    with location.at("snapshot").blamed():
        refuse_passwords({"snapshot": document.snapshot})
        snapshots = tuple(locations.database(name) for name in document.snapshot)
        refuse_unusable_snapshots(snapshots, databases, tables)
    return snapshots


def _rerun_parameters(path: str, warehouse: str | None) -> tuple[str, ...]:
    """Return the names and values, in turn, of the parameters that lead to this plan."""
    parameters: list[str] = []
    if path != DEFAULT_PLAN:
        parameters += ["plan", path]
    if warehouse:
        parameters += ["warehouse", warehouse]
    return tuple(parameters)


def plan_table(
    table: str | None = None,
    *,
    source: str | None = None,
    warehouse: str | None = None,
    plan: str | os.PathLike[str] = DEFAULT_PLAN,
    **options: Any,
) -> PlanTable:
    """Return one load: the plan's entry for `table`, or else `source`.

    A `source`, and any option other than None, replaces that of the entry.
    """
    refuse_unknown_injected()
    project = project_of(plan)
    with within(project.folder), nullcontext() if source else advising(in_plan):
        found = _read_one_table(table, source, warehouse, shown(project.plan), options)
    if source or journal.run_id():  # the runner looks for tables that wait, once its notebook has ended
        return found
    return replace(found, on_done=partial(_lower_flags, found.name, found.target.database, project.plan, warehouse))


def _read_one_table(
    table: str | None, source: str | None, warehouse: str | None, path: str, options: Mapping[str, Any]
) -> PlanTable:
    tables = None
    if source:
        table = table or _default_table_name(source)
        tables = {table: _planned_options(table, source, warehouse or None, in_project(path)) | {"from": source}}
    document, location, file_warehouse = read_document(path, warehouse or None, tables)
    locations = _resolve_warehouse(document, location, file_warehouse)
    entries = expand_entries(document, location)
    entry = _choose_entry(entries, table, path)

    given = {name: value for name, value in options.items() if value is not None}
    file = None if source else entry.location.file
    location = replace(entry.location, name="The load", replaced=frozenset(given), file=file)
    entry = replace(entry, fields={**entry.fields, **given}, location=location)
    (built,) = build_tables([entry], document, locations, index_of(entries, locations))
    if not source:
        return built
    return _as_table_of_the_plan(replace(built, has_given_source=True), path, warehouse or None)


def _as_table_of_the_plan(table: PlanTable, path: str, warehouse: str | None) -> PlanTable:
    """Return a load from another source, which knows its plan's other tables if the plan has an entry for it."""
    assert isinstance(table.target.relation, TableName)
    with suppress(ConfigError):  # there may be no plan, and a fault in it fails the next run
        document, location, file_warehouse = read_document(path, warehouse, None)
        planned = index_of(expand_entries(document, location), _resolve_warehouse(document, location, file_warehouse))
        if planned.entry_for(table.target.database, table.target.relation):
            return replace(table, planned=planned, plan_file=location.file)
    return table


def _planned_options(table: str, source: str, warehouse: str | None, file: Path) -> dict[str, Any]:
    """Return the options that the plan has for a table and that hold for `source`. None do in another warehouse."""
    if not is_there(file):
        return {}
    try:
        written = folded(read_yaml(file))
    except ConfigError:  # the plan may have an entry for the table, unless it is of another warehouse
        if _locations_if_own(_warehouse_line(file), warehouse):
            raise
        return {}
    locations = _locations_if_own(written, warehouse)
    entries = written.get("tables")
    if locations is None or not isinstance(entries, dict):
        return {}
    planned = TableIndex(_targets_despite_faults(entries, locations))
    for target in _targets_despite_faults({table: {}}, locations).values():  # none if `table` is no name
        assert isinstance(target.relation, TableName)
        entry = planned.entry_for(target.database, target.relation)
        fields = {str(name): fields for name, fields in entries.items()}.get(entry or "")
        if isinstance(fields, dict):
            return for_source(folded(fields), source, locations.is_table(source))
    return {}


def _locations_if_own(written: Mapping[str, Any], warehouse: str | None) -> Locations | None:
    """Return the locations of a plan's names, unless there is no warehouse, or `warehouse` is not the plan's own."""
    own = written.get("warehouse")
    if not (warehouse or own):
        return None
    locations = Locations.replacing(str(warehouse or own), own)
    return None if locations.is_moved else locations


def _default_table_name(source: str) -> str:
    """Return the name of a source's file or table, up to its first dot."""
    return re.sub(r"\..*", "", Path(source.rpartition(":")[2]).name)


def _choose_entry(entries: Sequence[WrittenEntry], table: str | None, path: str) -> WrittenEntry:
    """Return the entry for `table`, which need not be named if the plan has only one."""
    by_name = {entry.name: entry for entry in entries}
    if table:
        name = find(str(table), by_name)
        if name is not None:
            return by_name[name]
    elif len(by_name) == 1:
        return next(iter(by_name.values()))

    for quoted in (str(table), *by_name):
        refuse_login(quoted)
    problem = f"{Path(path).name} has no table {table!r}" if table else "The parameter table must name what to load"
    raise ConfigError(f"{problem}. {suggest(str(table or ''), by_name)}", value=table)


def _lower_flags(name: str, loaded: Database, path: Path, warehouse: str | None, is_changed: bool) -> list[Note]:
    """After a load by hand, lower the flags of the databases in which tables wait. Return a note for each failure.

    The load may just have raised its own database's flag, since it sees only that one ledger.
    """
    notes: list[Note] = []
    with suppress(Error):  # the load stands, even if the rest of the plan is faulty
        with loaded.session() as session:
            if read_flag(Ledger.open(session)) is None:  # no run has been there
                return notes
        plan = read_plan(path, warehouse=warehouse).with_available_dependencies()
        waiting = waiting_in(plan.databases, plan.tables, plan.disabled, {name: is_changed})
        for database in plan.databases:
            try:
                if database.tables.keys() & set(waiting.tables):
                    lower_flag(database, waiting.to_load)
            except Error as error:
                notes.append(attention_note(_FLAG_STAYS.format(database.spelled, error)))
    return notes


def databases_despite_faults(
    path: str, warehouse: str | None, tables: Mapping[str, Any] | None
) -> tuple[PlanDatabase, ...]:
    """Return the databases that a plan names, even if the rest of it is faulty."""
    project = project_of(path)
    with within(project.folder):
        written = _read_despite_faults(project.plan)
        file_warehouse = written.get("warehouse")
        replaced = file_warehouse if warehouse else None
        locations = Locations.replacing(str(warehouse or file_warehouse), replaced)
        targets = _targets_despite_faults(written.get("tables") if tables is None else tables, locations)
        return databases_of(locations, targets, _file_that_lists_tables(project.plan, tables))


def _read_despite_faults(file: Path) -> dict[str, Any]:
    """Return what a plan's file says. If it is not valid YAML, return just the line that names the warehouse."""
    try:
        return folded(read_yaml(file))
    except ConfigError:
        return _warehouse_line(file)


def _warehouse_line(file: Path) -> dict[str, Any]:
    text = decoded(file.read_bytes(), "replace") if file.is_file() else ""
    line = _WAREHOUSE_LINE.search(text)
    return {"warehouse": line[1] or line[2]} if line else {}


def _targets_despite_faults(tables: Any, locations: Locations) -> dict[str, DatabaseTable]:
    """Return the target of each entry whose name can be resolved."""
    if not isinstance(tables, dict):
        return {}
    entries = {str(name): fields if isinstance(fields, dict) else {} for name, fields in tables.items()}
    targets = {}
    for name, fields in entries.items():
        with suppress(ConfigError):
            for entry in with_replicas(name, folded(fields), SourceLocation(None)):
                if not is_mapping(entry.fields):
                    with suppress(ConfigError):
                        targets[entry.name] = locations.target(entry.name)
    return targets
