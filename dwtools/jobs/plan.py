"""The plan: which tables to load, from where, and how."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from dwtools.config.connections import is_database_name
from dwtools.config.project import project_root, read_yaml
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, suggest
from dwtools.display import render
from dwtools.jobs.entries import Document, Entry, Settings, read_entry
from dwtools.jobs.parameters import refuse_passwords, refuse_unknown_injected
from dwtools.jobs.step import PlanTable
from dwtools.kinds import KINDS
from dwtools.loading.folder import DropFolder
from dwtools.loading.load import source_of
from dwtools.loading.options import LoadOptions
from dwtools.tables import Database, File, Table, connect

DEFAULT = "params/plan.yml"
_IN_DATABASE = re.compile(r"(?i)(.+?\.(?:duckdb|sqlite3?|db)|[\w .-]+):(?![\\/])(.+)", re.DOTALL)


@dataclass(frozen=True)
class Plan:
    warehouse: Database
    tables: tuple[PlanTable, ...]
    rerun: tuple[str, ...] | None  # the parameters with which `dwtools run load` finds this plan, if it is in a file
    spelled: str  # the warehouse, as the plan names it
    snapshots: tuple[Database, ...] = ()  # the sources whose tables a nightly run reads as of one instant

    def __repr__(self) -> str:
        return f"<Plan: {', '.join(table.name for table in self.tables)} into {self.warehouse.label}>"

    def _repr_html_(self) -> str:
        return render("plan", tables=self.tables)


def read_plan(
    path: str | os.PathLike[str] = DEFAULT, *, warehouse: str | None = None, tables: Mapping[str, Any] | None = None
) -> Plan:
    """Read and check a plan, without connecting to anything. `warehouse` and `tables` replace the file's."""
    refuse_unknown_injected()
    given = {name: value for name, value in (("warehouse", warehouse), ("tables", tables)) if value is not None}
    plan = _check("The plan" if tables else Path(path).name, given if len(given) == 2 else _read(path) | given)
    rerun = [*(("plan", str(path)) if str(path) != DEFAULT else ()), *(("warehouse", warehouse) if warehouse else ())]
    return replace(plan, rerun=None if tables else tuple(rerun))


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
    given = {name: value for name, value in options.items() if value is not None}
    document = {} if source and warehouse else _read(plan)
    if source:
        table = table or re.sub(r"\..*", "", Path(source.rpartition(":")[2]).name)
        entry = {"from": source}
    else:
        entries = Document.check(Path(plan).name, document).tables
        name = find(str(table), entries) if table else next(iter(entries)) if len(entries) == 1 else None
        if name is None:
            problem = (
                f"{Path(plan).name} has no table {table!r}" if table else "The parameter table must name what to load"
            )
            raise ConfigError(f"{problem}. {suggest(str(table or ''), entries)}")
        table, entry = name, entries[name]
    checked = {"warehouse": warehouse or document.get("warehouse"), "tables": {table: entry | given}}
    checked |= {name: document[name] for name in Settings.model_fields if name in document}
    return _check("The load", checked, dry_runs=True).tables[0]


def _named(spelled: str, folder: Path, database: Callable[[str], Database]) -> Table | Path | str:
    if in_database := _IN_DATABASE.fullmatch(spelled):
        return database(in_database[1]).table(in_database[2])
    return spelled if "://" in spelled else folder / Path(spelled).expanduser()


def _origin(entry: Entry, home: str, folder: Path, database: Callable[[str], Database]) -> Table | Path | str | None:
    if entry.query:
        return database(entry.from_ or home).query(entry.query)
    named = _named(entry.from_, folder, database) if entry.from_ else None
    return f"{named}/" if isinstance(named, Path) and str(entry.from_).endswith("/") else named


def source(spelled: str, **file_options: Any) -> Table | Database:
    """What a notebook's parameter, or a command's argument, names: `connection:table`, a file, or a whole database."""
    refuse_unknown_injected()
    if not spelled:
        raise ConfigError("Name a source: a file, connection:table, or a connection.")
    refuse_passwords({"The source": spelled})
    root = project_root()
    named = _named(spelled, root, lambda name: connect(name, folder=root))
    is_database = isinstance(named, str) or (isinstance(named, Path) and is_database_name(spelled) and not file_options)
    if is_database:
        return connect(spelled, folder=root)
    options = LoadOptions.check(spelled, file_options)
    table = source_of(named, options)
    if options.types and not isinstance(table, File):
        raise ConfigError(f"types= tells how to read a file, and {table.label} is not one. Leave it out.")
    return (
        File(table.path, table.options.model_copy(update={"types": options.types}))
        if isinstance(table, File)
        else table
    )


def warehouse_of(path: str, warehouse: str | None) -> tuple[Database, list[str]]:
    """A plan's warehouse and table names, even if the rest of the plan is faulty."""
    document = Document.check(Path(path).name, _read(path) | ({"warehouse": warehouse} if warehouse else {}))
    return connect(document.warehouse, folder=project_root()), list(document.tables)


def _read(path: str | os.PathLike[str]) -> dict[str, Any]:
    file = project_root() / path
    if not file.exists():
        raise ConfigError(f"There is no plan {path} in {project_root()}. Draft one with: dwtools init --from URL")
    return read_yaml(file)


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


def _check(subject: str, given: Mapping[str, Any], dry_runs: bool = False) -> Plan:
    document, root = Document.check(subject, given), project_root()
    places = {f"'from' of {name}": entry.get("from") for name, entry in document.tables.items()}
    refuse_passwords(
        {f"{subject}: {name}": place for name, place in {"warehouse": document.warehouse, **places}.items()}
    )
    database = cache(lambda name: connect(name, folder=root))
    warehouse = database(document.warehouse)
    tables, problems = [], []
    for name, fields in document.tables.items():
        try:
            entry = read_entry(f"{subject}, table {name}", fields, document)
            if entry.dry_run and not dry_runs:
                raise ConfigError(f"{subject}, table {name}: a plan cannot hold dry_run. Pass it to dwtools run load.")
            rows = KINDS[entry.kind].source(_origin(entry, document.warehouse, root, database), entry)
            tables.append(PlanTable(name, rows, warehouse.table(name), entry))
        except ConfigError as error:
            problems.append(str(error))
    twins = [name for name, count in Counter(name.casefold() for name in document.tables).items() if count > 1]
    problems += [f"{subject} has the table {name} twice, in different letter case. Keep one." for name in twins]
    problems += _shared_folders(subject, tables)
    snapshots = tuple(map(database, document.snapshot))
    for frozen in snapshots if not problems else ():
        readers = [table for table in tables if table.database is frozen]
        if frozen.address.place == warehouse.address.place or any(t.options.capture == "log" for t in readers):
            problems.append(f"{subject}: snapshot cannot name the warehouse, or a source whose log is read.")
        elif not readers:
            problems.append(f"{subject}: snapshot names {frozen.label}, from which no table is loaded. Leave it out.")
    if problems:
        raise ConfigError("\n".join(dict.fromkeys(problems)))
    return Plan(warehouse, tuple(tables), None, document.warehouse, snapshots)
