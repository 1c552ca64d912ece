"""The plan: which tables to load, from where, and how."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dwtools.config.project import project_root, read_yaml
from dwtools.conforming.mapping.model import RECORDS
from dwtools.conforming.mapping.options import ConsolidateOptions
from dwtools.conforming.mapping.steps import Step, steps_of
from dwtools.core import journal
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, suggest
from dwtools.display import render
from dwtools.jobs.entries import Document, Entry, read_entry
from dwtools.jobs.order import in_order
from dwtools.jobs.parameters import refuse_passwords, refuse_unknown_injected
from dwtools.jobs.places import Places, refuse_login, replica_name
from dwtools.jobs.retrying import ONCE, Retries
from dwtools.jobs.selection import Given, disabled_in, left_out
from dwtools.jobs.sites import Site, sites_of, with_terms
from dwtools.jobs.step import PlanTable
from dwtools.jobs.versions import as_data
from dwtools.kinds import KINDS
from dwtools.loading.folder import DropFolder
from dwtools.loading.load import check_split
from dwtools.tables import Database, File

DEFAULT = "params/plan.yml"


@dataclass(frozen=True)
class Plan:
    warehouse: Database
    tables: tuple[PlanTable, ...]  # in the order that they load
    rerun: tuple[str, ...] | None  # the parameters with which `dwtools run load` finds this plan, if it is in a file
    sites: tuple[Site, ...]  # the warehouse, and then each mart
    snapshots: tuple[Database, ...] = ()  # the sources whose tables a nightly run reads as of one instant
    document: dict[str, Any] = field(default_factory=dict)  # what it says, as JSON data
    workers: int = 1
    comparisons: int = 1
    retries: Retries = ONCE
    left_out: dict[str, str] = field(default_factory=dict)  # the tables that a run of it does not load, and why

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
    master: str | None = None  # the entry whose `marts` asks for this one
    step: Step | None = None  # of a mapping


def read_plan(
    path: str | os.PathLike[str] = DEFAULT, *, warehouse: str | None = None, tables: Mapping[str, Any] | None = None
) -> Plan:
    """Read, check and order a plan, without connecting to anything. `warehouse` and `tables` replace the file's."""
    refuse_unknown_injected()
    subject = "The plan" if tables else Path(path).name
    document = _document(subject, path, warehouse, tables)
    places, written = Places(document.warehouse), list(_entries(document, subject))
    checked = _check(subject, document, places, written)
    if dry := next((table.name for table in checked if table.options.dry_run), None):
        raise ConfigError(f"{subject}, table {dry}: a plan cannot hold dry_run. Pass it to dwtools run load.")
    ordered = in_order(subject, checked)
    sites = tuple(
        with_terms(site, ordered) for site in sites_of(places, {table.name: table.target for table in ordered})
    )
    snapshots = tuple(map(places.database, document.snapshot))
    _refuse(_wrong_snapshots(subject, snapshots, sites, checked))
    rerun = (*(("plan", str(path)) if str(path) != DEFAULT else ()), *(("warehouse", warehouse) if warehouse else ()))
    queue = (
        document.workers,
        document.comparisons,
        _retries(document),
        disabled_in(subject, ordered, document.disabled),
    )
    return Plan(places.warehouse, ordered, None if tables else rerun, sites, snapshots, as_data(document), *queue)


def _retries(document: Document) -> Retries:
    return Retries(document.retries, document.retry_wait)


def plan_table(
    table: str | None = None,
    *,
    source: str | None = None,
    warehouse: str | None = None,
    plan: str | os.PathLike[str] = DEFAULT,
    **options: Any,
) -> PlanTable:
    """One load: the plan's entry for `table`, or else `source`. Options that are not None replace the entry's."""
    refuse_unknown_injected()
    if source:
        table = table or re.sub(r"\..*", "", Path(source.rpartition(":")[2]).name)
    document = _document(Path(plan).name, plan, warehouse or None, {table: {"from": source}} if source else None)
    entries = {entry.name: entry for entry in _entries(document, Path(plan).name)}
    name = find(str(table), entries) if table else next(iter(entries)) if len(entries) == 1 else None
    if name is None:
        for shown in (str(table), *entries):
            refuse_login(shown)
        problem = f"{Path(plan).name} has no table {table!r}" if table else "The parameter table must name what to load"
        raise ConfigError(f"{problem}. {suggest(str(table or ''), entries)}")
    fields = {**entries[name].fields, **{name: value for name, value in options.items() if value is not None}}
    return _check("The load", document, Places(document.warehouse), [replace(entries[name], fields=fields)])[0]


def sites_despite_faults(path: str, warehouse: str | None, tables: Mapping[str, Any] | None) -> tuple[Site, ...]:
    """The databases that a plan names, even if the rest of it is faulty."""
    file = project_root() / path
    try:
        given = read_yaml(file)
    except ConfigError:
        text = file.read_text(errors="replace") if file.is_file() else ""
        given = dict(re.findall(r"""(?m)^(warehouse): *["']?([^"'#\n]*[^"'#\s])""", text))
    written = given.get("tables") if tables is None else tables
    entries = (
        {str(n): e if isinstance(e, dict) else {} for n, e in written.items()} if isinstance(written, dict) else {}
    )
    document = Document.model_construct(warehouse=str(warehouse or given.get("warehouse")), tables=entries)
    places, targets = Places(document.warehouse), {}
    for entry in _entries(document):
        with suppress(ConfigError):
            targets[entry.name] = places.target(entry.name)
    return sites_of(places, targets)


def _document(subject: str, path: str | os.PathLike[str], warehouse: str | None, tables: Any) -> Document:
    given = {name: value for name, value in (("warehouse", warehouse), ("tables", tables)) if value is not None}
    if len(given) < 2:
        if not (file := project_root() / path).exists():
            raise ConfigError(f"There is no plan {path} in {project_root()}. Draft one with: dwtools init --from URL")
        given = read_yaml(file) | given
        if tables is not None:  # it names the file's tables
            given.pop("disabled", None)
    return Document.check(subject, given)


def _entries(document: Document, subject: str = "") -> Iterator[_Written]:
    """Without a `subject` to complain of, mappings are left out."""
    for name, fields in document.tables.items():
        if fields.get("kind") == ConsolidateOptions.function:
            yield from _mapped(subject, name, fields, document) if subject else ()
            continue
        yield _Written(name, fields)
        marts = fields.get("marts")
        for mart in marts if isinstance(marts, list | tuple) else [marts]:
            if isinstance(mart, str | int):  # the entry's own check refuses the rest
                yield _Written(replica_name(name, str(mart)), {"kind": "replicate", "from": name}, name)


def _mapped(subject: str, name: str, fields: Mapping[str, Any], document: Document) -> Iterator[_Written]:
    """An entry for each table that a mapping makes. Its own name is their group, unless one of them has it."""
    refuse_passwords({f"{subject}: sources of {name}": [fields.get("from"), fields.get("sources")]})
    entry = read_entry(f"{subject}, table {name}", fields, document)
    assert isinstance(entry, ConsolidateOptions)
    steps = list(steps_of(project_root() / Path(entry.from_ or "").expanduser(), entry, fields))
    group = entry.group if name.casefold() in (step.name.casefold() for step in steps) else (*entry.group, name)
    for step in steps:
        own = {"kind": step.kind, "from": entry.from_, "group": group}
        yield _Written(step.name, step.given | own, step=step)


def _check(subject: str, document: Document, places: Places, written: list[_Written]) -> list[PlanTable]:
    for entry in written:
        refuse_login(entry.name)
        refuse_passwords({f"{subject}: 'from' of {entry.name}": entry.fields.get("from")})
    refuse_passwords({f"{subject}: warehouse": document.warehouse})
    warehouse, tables, problems = places.warehouse, [], []
    for entry in written:
        try:
            tables.append(_table(f"{subject}, table {entry.name}", entry, document, places))
        except ConfigError as error:
            problems.append(str(error))
    _refuse([*problems, *_twins(subject, tables), *_shared_folders(subject, tables)])
    journal.write("marts", labels=[t.target.database.label for t in tables if t.target.database is not warehouse])
    return tables


def _table(subject: str, written: _Written, document: Document, places: Places) -> PlanTable:
    try:
        target = places.target(written.name)
    except ConfigError as error:
        hint = " Write a mart that is a schema with a dot at its end." if written.master else ""
        raise ConfigError(f"{subject}: {error}{hint}") from None
    entry = read_entry(subject, written.fields, document)
    origin: Any = None
    if step := written.step:
        origin = step.rows or places.target(RECORDS.format(step.name))
    elif written.master:
        origin = places.target(written.master)
    elif entry.query:
        database = places.database(entry.from_) if entry.from_ else target.database
        origin = database.query(entry.query)
        if database.address.place in (target.database.address.place, places.warehouse.address.place):
            entry = _as_complete(entry, written.fields, document)
    elif entry.from_:
        if ":" not in entry.from_ and find(entry.from_, document.tables) and not (places.root / entry.from_).exists():
            raise ConfigError(
                f'{subject}: to read a table of the plan, write from: "{document.warehouse}:{entry.from_}".'
            )
        origin = places.named(entry.from_)
        origin = f"{origin}/" if isinstance(origin, Path) and entry.from_.endswith("/") else origin
    source = KINDS[entry.kind].source(origin, entry)
    try:
        check_split(source, entry)
    except ConfigError as error:
        raise ConfigError(f"{subject}: {error}") from None
    return PlanTable(written.name, source, target, entry, master=written.master, retries=_retries(document))


def _as_complete(entry: Entry, fields: Mapping[str, Any], document: Document) -> Entry:
    """A query over the warehouse gives all of its table's rows, unless it is read for its news or dated changes."""
    if not (entry.missing or entry.cursor or getattr(entry, "effective", None)):
        with suppress(ConfigError):  # its kind may not take the option
            return read_entry("", {**fields, "missing": "delete"}, document)
    return entry


def _refuse(problems: Iterable[str]) -> None:
    if lines := dict.fromkeys(problems):
        raise ConfigError("\n".join(lines))


def _twins(subject: str, tables: list[PlanTable]) -> Iterator[str]:
    first: dict[tuple[str, str, str], PlanTable] = {}
    for table in tables:
        if (twin := first.setdefault(table.identity, table)) is not table:
            how = "counting those that marts asks for" if twin.name == table.name else f"also as {table.name}"
            yield f"{subject} has the table {twin.name} twice, {how}. Keep one."


def _shared_folders(subject: str, tables: list[PlanTable]) -> list[str]:
    """A drop folder's table archives its files, so no other can read them."""
    folders = {t.name: t.source.path for t in tables if isinstance(t.source, DropFolder)}
    read = folders | {t.name: t.source.path.parent.resolve() for t in tables if isinstance(t.source, File)}
    owners = {path: name for name, path in reversed(folders.items())}
    return [
        f"{subject}: {owners[path]} archives the files of its drop folder, so {name} cannot read them too. "
        f"Give {name} a folder of its own, or load it from the table {owners[path]}."
        for name, path in read.items()
        if owners.get(path, name) != name
    ]


def _wrong_snapshots(
    subject: str, snapshots: Iterable[Database], sites: Iterable[Site], tables: list[PlanTable]
) -> Iterator[str]:
    loaded = {site.database.address.place for site in sites}
    for frozen in snapshots:
        readers = [table for table in tables if table.database is frozen]
        if frozen.address.place in loaded or any(table.options.capture == "log" for table in readers):
            yield f"{subject}: snapshot cannot name the warehouse, a mart, or a source whose log is read."
        elif not readers:
            yield f"{subject}: snapshot names {frozen.label}, from which no table is loaded. Leave it out."
