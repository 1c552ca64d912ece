"""The plan: which tables to load, from where, and how."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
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
from dwtools.config.scalars import names_in
from dwtools.config.source_location import SourceLocation
from dwtools.config.yaml_file import decoded, read_yaml
from dwtools.core import journal
from dwtools.core.errors import ConfigError, Error
from dwtools.core.names import find, suggest
from dwtools.core.notes import Note, attention_note
from dwtools.display import render
from dwtools.kinds import KINDS
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.parts import DISABLED
from dwtools.ledger.runs import read_flag
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.loading.load import check_split
from dwtools.mapping.model import RECORDS
from dwtools.mapping.options import ConsolidateOptions
from dwtools.mapping.steps import Step, steps_of
from dwtools.plans.advice import advising, in_plan
from dwtools.plans.databases import PlanDatabase, sites_of, with_terms
from dwtools.plans.entries import Document, Entry, read_entry
from dwtools.plans.locations import Locations, refuse_login, replica_name
from dwtools.plans.order import in_order
from dwtools.plans.parameters import OWN, given_at, refuse_passwords, refuse_unknown_injected
from dwtools.plans.pending_tables import lower_flag, waiting_in
from dwtools.plans.plan_table import PlanTable
from dwtools.plans.provenance import as_data
from dwtools.plans.retries import ONCE, Retries
from dwtools.plans.selection import Given, disabled_in, left_out
from dwtools.tables import Database, DatabaseTable, File

_FLAG_STAYS = "Tables wait in {}, but its completion flag could not be lowered. Run dwtools run nightly --resume. {}"


@dataclass(frozen=True)
class Plan:
    warehouse: Database
    tables: tuple[PlanTable, ...]  # in the order that they load
    rerun: tuple[str, ...] | None  # the parameters with which `dwtools run load` finds this plan, if it is in a file
    sites: tuple[PlanDatabase, ...]  # the warehouse, and then each mart
    location: SourceLocation  # where it is written
    snapshots: tuple[Database, ...] = ()  # the sources that a run holds a snapshot of, even if their writers must wait
    document: dict[str, Any] = field(default_factory=dict)  # what it says, as JSON data
    workers: int = 1
    comparisons: int = 1
    retries: Retries = ONCE
    left_out: dict[str, str] = field(default_factory=dict)  # the tables that a run of it does not load, and why
    file: str = ""  # which plan it is: the file that lists its tables, if any does
    project: Path = field(default_factory=project_root)

    @property
    def disabled(self) -> list[str]:
        return [name for name, why in self.left_out.items() if why == DISABLED]

    @in_own_project
    def part(self, select: Given = None, skip: Given = None) -> "Plan":
        """The plan for a run of just some tables or groups, or of all but some."""
        return replace(self, left_out=left_out(self.tables, self.left_out, select, skip))

    def __repr__(self) -> str:
        return f"<Plan: {', '.join(table.name for table in self.tables)} into {self.warehouse.label}>"

    def _repr_html_(self) -> str:
        return render("plan", tables=[table for table in self.tables if table.name not in self.left_out])


@dataclass(frozen=True)
class _Written:
    name: str
    fields: Mapping[str, Any]
    location: SourceLocation
    master: str | None = None  # the entry whose `marts` asks for this one
    step: Step | None = None  # of a mapping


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
        file = _listing(project.plan, tables)
        with advising(in_plan) if file else nullcontext():
            return _read_plan(shown(project.plan), warehouse, tables, file)


def _listing(plan: Path, tables: Mapping[str, Any] | None) -> str:
    """Return the file that lists the tables: the plan's, or that of the notebook's parameters, or none."""
    if tables is None:
        return shown(plan)
    file = given_at().at("tables").file
    return shown(file) if file else ""


def _read_plan(path: str, warehouse: str | None, tables: Mapping[str, Any] | None, file: str) -> Plan:
    document, location, places = _document(path, warehouse, tables)
    checked = _check(document, places, list(_entries(document, location)))
    if dry := next((table for table in checked if table.options.dry_run), None):
        raise dry.location.at("dry_run").error("a plan cannot hold dry_run. Use dwtools load --dry-run.")
    ordered = in_order(checked)
    sites = tuple(
        with_terms(site, ordered) for site in sites_of(places, {table.name: table.target for table in ordered}, file)
    )
    with location.at("snapshot").blamed():
        refuse_passwords({"snapshot": document.snapshot})
        snapshots = tuple(map(places.database, document.snapshot))
        _refuse(_wrong_snapshots(snapshots, sites, checked))
    rerun = (
        *(("plan", path) if path != DEFAULT_PLAN else ()),
        *(("warehouse", warehouse) if warehouse else ()),
    )
    queue = (
        document.workers,
        document.comparisons,
        _retries(document),
        disabled_in(location, ordered, document.disabled),
    )
    said = as_data(document)
    return Plan(
        places.warehouse, ordered, None if tables else rerun, sites, location, snapshots, said, *queue, file=file
    )


def as_plan(given: Plan | str | os.PathLike[str]) -> Plan:
    return given if isinstance(given, Plan) else read_plan(given)


def _retries(document: Document) -> Retries:
    return Retries(document.retries, document.retry_wait)


def plan_table(
    table: str | None = None,
    *,
    source: str | None = None,
    warehouse: str | None = None,
    plan: str | os.PathLike[str] = DEFAULT_PLAN,
    **options: Any,
) -> PlanTable:
    """One load: the plan's entry for `table`, or else `source`. Options that are not None replace the entry's."""
    refuse_unknown_injected()
    project = project_of(plan)
    with within(project.folder), nullcontext() if source else advising(in_plan):
        step = _plan_table(table, source, warehouse, shown(project.plan), options)
    if source or journal.run_id():  # the runner looks for tables that wait, once its notebook has ended
        return step
    return replace(step, on_done=partial(_check_flags, step.name, step.target.database, project.plan, warehouse))


def _check_flags(name: str, loaded: Database, path: Path, warehouse: str | None, is_changed: bool) -> list[Note]:
    """Lower the flags of the databases in which tables wait, and return a note for each that could not be lowered.

    A load raises its own by what one ledger shows.
    """
    notes: list[Note] = []
    with suppress(Error):  # the load stands, even if the rest of the plan is faulty
        with loaded.session() as session:
            if read_flag(Ledger(session)) is None:  # no run has been there
                return notes
        plan = read_plan(path, warehouse=warehouse)
        waiting = waiting_in(plan.sites, plan.tables, plan.disabled, {name: is_changed})
        for site in plan.sites:
            try:
                if site.tables.keys() & set(waiting.tables):
                    lower_flag(site, waiting.to_load)
            except Error as error:
                notes.append(attention_note(_FLAG_STAYS.format(site.spelled, error)))
    return notes


def _plan_table(
    table: str | None, source: str | None, warehouse: str | None, plan: str, options: Mapping[str, Any]
) -> PlanTable:
    if source:
        table = table or re.sub(r"\..*", "", Path(source.rpartition(":")[2]).name)
    document, location, places = _document(plan, warehouse or None, {table: {"from": source}} if source else None)
    entries = {entry.name: entry for entry in _entries(document, location)}
    name = find(str(table), entries) if table else next(iter(entries)) if len(entries) == 1 else None
    if name is None:
        for each in (str(table), *entries):
            refuse_login(each)
        problem = f"{Path(plan).name} has no table {table!r}" if table else "The parameter table must name what to load"
        raise ConfigError(f"{problem}. {suggest(str(table or ''), entries)}", value=table)
    entry = entries[name]
    given = {name: value for name, value in options.items() if value is not None}
    own = replace(
        entry.location, name="The load", replaced=frozenset(given), file=None if source else entry.location.file
    )
    return _check(document, places, [replace(entry, fields={**entry.fields, **given}, location=own)])[0]


def sites_despite_faults(
    path: str, warehouse: str | None, tables: Mapping[str, Any] | None
) -> tuple[PlanDatabase, ...]:
    """The databases that a plan names, even if the rest of it is faulty."""
    project = project_of(path)
    with within(project.folder):
        return _named_sites(project.plan, warehouse, tables)


def _named_sites(file: Path, warehouse: str | None, tables: Mapping[str, Any] | None) -> tuple[PlanDatabase, ...]:
    try:
        given = folded(read_yaml(file))
    except ConfigError:
        text = decoded(file.read_bytes(), "replace") if file.is_file() else ""
        given = dict(re.findall(r"""(?m)^(warehouse):[ \t]*["']?([^"'#\n]*[^"'#\s])""", text))
    written = given.get("tables") if tables is None else tables
    entries = (
        {str(n): e if isinstance(e, dict) else {} for n, e in written.items()} if isinstance(written, dict) else {}
    )
    places = Locations(str(warehouse or given.get("warehouse")), warehouse and given.get("warehouse"))
    targets = dict[str, DatabaseTable]()
    for name, fields in entries.items():
        with suppress(ConfigError):
            for entry in _with_replicas(name, folded(fields), SourceLocation(None)):
                with suppress(ConfigError):
                    targets |= {} if _is_mapping(entry.fields) else {entry.name: places.target(entry.name)}
    return sites_of(places, targets, _listing(file, tables))


def _document(
    path: str | os.PathLike[str], warehouse: str | None, tables: Any
) -> tuple[Document, SourceLocation, Locations]:
    given = {name: value for name, value in (("warehouse", warehouse), ("tables", tables)) if value is not None}
    location = replace(given_at(), name="The plan")
    written = {}
    if len(given) < 2:
        if not is_there(file := in_project(os.fspath(path))):
            raise ConfigError(
                f"There is no plan {path} in {project_root()}. Draft one with: dwtools init --from URL", value=path
            )
        location = SourceLocation(file, "The plan", replaced=frozenset(given))
        with location.blamed():
            written = {name: value for name, value in folded(read_yaml(file)).items() if not name.startswith(OWN)}
        if tables is not None:  # it names the file's tables
            written.pop("disabled", None)
    document = Document.check(location, written | given)
    with location.at("warehouse").blamed():
        refuse_passwords({"warehouse": document.warehouse})
        places = Locations(document.warehouse, warehouse and str(written.get("warehouse") or ""), document.wait)
        places.warehouse  # noqa: B018 (it is checked)
    return document, location, places


def _is_mapping(fields: Mapping[str, Any]) -> bool:
    return str(fields.get("kind")).lower() == ConsolidateOptions.function


def _entries(document: Document, plan: SourceLocation) -> Iterator[_Written]:
    for name, written in document.tables.items():
        with plan.at("tables", name).blamed():
            refuse_login(name)
        with (location := plan.at("tables", name, about=f"table {name}")).blamed():
            fields = folded(written)
            made = list(_mapped(name, fields, location, document) if _is_mapping(fields) else ())
        yield from made or _with_replicas(name, fields, location)


def _with_replicas(name: str, fields: Mapping[str, Any], location: SourceLocation) -> Iterator[_Written]:
    yield _Written(name, fields, location)
    for mart in names_in(fields.get("marts")):
        if isinstance(mart, str | int):  # the entry's own check refuses the rest
            yield _Written(
                replica_name(name, str(mart)), {"kind": "replicate", "from": name}, location.at("marts"), name
            )


def _mapped(name: str, fields: Mapping[str, Any], location: SourceLocation, document: Document) -> Iterator[_Written]:
    """An entry for each table that a mapping makes. Its own name is their group, unless one of them has it."""
    refuse_passwords({"from=": fields.get("from"), "sources=": fields.get("sources")})
    entry = read_entry(location, fields, document)
    assert isinstance(entry, ConsolidateOptions)
    steps = list(steps_of(in_project(entry.from_ or ""), entry, fields))
    group = entry.group if name.casefold() in (step.name.casefold() for step in steps) else (*entry.group, name)
    for step in steps:
        own = {"kind": step.kind, "from": entry.from_, "group": group}
        yield _Written(step.name, step.given | own, location.at(about=f"table {step.name}"), step=step)


def _check(document: Document, places: Locations, written: list[_Written]) -> list[PlanTable]:
    for entry in written:
        with entry.location.blamed():
            refuse_login(entry.name)
            refuse_passwords({"from=": entry.fields.get("from")})
            if isinstance(entry.fields.get("connector"), dict):  # a plan is kept in the ledger and in backups
                raise ConfigError(
                    "A connector's settings hold passwords. Set connector= to the path of their file.",
                    option="connector",
                )
    tables = []
    problems = []
    for entry in written:
        try:
            with entry.location.blamed():
                tables.append(_table(entry, document, places))
        except ConfigError as error:
            problems.append(error)
    _refuse([*problems, *_twins(tables), *_shared_folders(tables)])
    marts = [table.target.database for table in tables if table.target.database is not places.warehouse]
    journal.write("marts", labels=[mart.label for mart in marts])
    return tables


def _table(written: _Written, document: Document, places: Locations) -> PlanTable:
    try:
        target = places.target(written.name)
    except ConfigError as error:
        if written.master and not places.is_moved:
            error.reword(f"{error} Write a mart that is a schema with a dot at its end.")
        raise
    entry = read_entry(written.location, written.fields, document)
    with written.location.at("from").blamed():
        origin = _origin(written, entry, target, document, places)
    homes = (target.database.address.place, places.warehouse.address.place)
    if entry.query and not written.step and origin.database.address.place in homes:
        entry = _as_complete(entry, written.fields, document)
    source = KINDS[entry.kind].source(origin, entry)
    check_split(source, entry)
    planned = frozenset(re.split("[:.]", name)[-1].casefold() for name in document.tables if name != written.name)
    return PlanTable(
        written.name,
        source,
        target,
        entry,
        written.location,
        master=written.master,
        retries=_retries(document),
        planned=planned,
    )


def _origin(written: _Written, entry: Entry, target: DatabaseTable, document: Document, places: Locations) -> Any:
    if step := written.step:
        return step.rows or places.target(RECORDS.format(step.name))
    if written.master:
        return places.target(written.master)
    if entry.query:
        return (places.database(entry.from_) if entry.from_ else target.database).query(entry.query)
    if not entry.from_:
        return None
    if ":" not in entry.from_ and find(entry.from_, document.tables) and not (places.root / entry.from_).exists():
        raise ConfigError(f'to read a table of the plan, write from: "{document.warehouse}:{entry.from_}".')
    origin = places.named(entry.from_)
    return f"{origin}/" if isinstance(origin, Path) and entry.from_.endswith(("/", "\\")) else origin


def _as_complete(entry: Entry, fields: Mapping[str, Any], document: Document) -> Entry:
    """A query over the warehouse gives all of its table's rows, unless it is read for its news or dated changes."""
    if not (entry.missing or entry.cursor or getattr(entry, "effective", None)):
        with suppress(ConfigError):  # its kind may not take the option
            return read_entry(SourceLocation(None), {**fields, "missing": "delete"}, document)
    return entry


def _refuse(problems: Iterable[ConfigError]) -> None:
    """Raise one error that lists all the problems, if there are any. It has the fields of the first."""
    if errors := list(problems):
        raise errors[0].reword("\n".join(dict.fromkeys(map(str, errors))))


def _twins(tables: list[PlanTable]) -> Iterator[ConfigError]:
    first: dict[tuple[str, str, str], PlanTable] = {}
    for table in tables:
        if (twin := first.setdefault(table.identity, table)) is not table:
            how = "counting those that marts asks for" if twin.name == table.name else f"also as {table.name}"
            yield table.location.error(f"the plan has the table {twin.name} twice, {how}. Keep one.")


def _shared_folders(tables: list[PlanTable]) -> list[ConfigError]:
    """A drop folder's table archives its files, so no other can read them."""
    folders = {t.name: t.source.path for t in tables if isinstance(t.source, DropFolder)}
    read = folders | {t.name: t.source.path.parent.resolve() for t in tables if isinstance(t.source, File)}
    owners = {path: name for name, path in reversed(folders.items())}
    locations = {table.name: table.location.at("from") for table in tables}
    return [
        locations[name].error(
            f"{owners[path]} archives the files of its drop folder, so {name} cannot read them too. "
            f"Give {name} a folder of its own, or load it from the table {owners[path]}."
        )
        for name, path in read.items()
        if owners.get(path, name) != name
    ]


def _wrong_snapshots(
    snapshots: Iterable[Database], sites: Iterable[PlanDatabase], tables: list[PlanTable]
) -> Iterator[ConfigError]:
    loaded = {site.database.address.place for site in sites}
    for frozen in snapshots:
        readers = [table for table in tables if table.database is frozen]
        if frozen.address.place in loaded:
            yield ConfigError("snapshot cannot name the warehouse or a mart.")
        elif not readers:
            yield ConfigError(f"snapshot names {frozen.label}, from which no table is loaded. Leave it out.")
