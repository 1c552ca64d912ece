"""The plan: which tables to load, from where, and how."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator

from dwtools.capture.feed import TableFeed
from dwtools.config.connections import is_database_name
from dwtools.config.options import Names, Options
from dwtools.config.project import project_root, read_yaml
from dwtools.core import journal
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find, suggest
from dwtools.dimensions.options import ScdOptions
from dwtools.dimensions.planner import Versioning
from dwtools.dimensions.scd import dated_by_name
from dwtools.display import render
from dwtools.jobs.parameters import refuse_passwords, refuse_unknown_injected
from dwtools.loading.folder import DropFolder
from dwtools.loading.load import Prepare, as_given, run_loads, source_of
from dwtools.loading.options import LoadOptions
from dwtools.loading.plain import Plain
from dwtools.loading.planner import Planner
from dwtools.loading.result import LoadResult
from dwtools.quality.codes import Coding
from dwtools.quality.screens import Screen
from dwtools.reconciling.options import Narrowing
from dwtools.reconciling.reconcile import run_reconcile
from dwtools.reconciling.result import Reconciliation
from dwtools.tables import Database, DatabaseTable, File, Table, connect
from dwtools.terminology.options import MapOptions, SystemOptions
from dwtools.terminology.release import as_release

DEFAULT = "params/plan.yml"
_IN_DATABASE = re.compile(r"(?i)(.+?\.(?:duckdb|sqlite3?|db)|[\w .-]+):(?![\\/])(.+)", re.DOTALL)


class _Settings(Options):
    """What holds for every table that does not say otherwise."""

    unresolved_codes: Literal["reject", "nav"] = "reject"
    unresolved_references: Literal["reject", "nav"] = "reject"
    changed_records: Literal["version", "overwrite"] = "overwrite"


class _Document(_Settings):
    warehouse: str
    snapshot: Names = ()
    tables: dict[str, dict[str, Any]] = Field(min_length=1)


def _verify(given: Any) -> bool | Narrowing:
    if isinstance(given, dict) or given == "keys":
        return Narrowing.check("verify", given if isinstance(given, dict) else {})
    if str(given).lower() not in ("true", "false", "on", "off", "yes", "no"):
        raise ValueError("it should be true, false, keys, or name columns and transient columns")
    return str(given).lower() in ("true", "on", "yes")


class _Entry(LoadOptions):
    planner: ClassVar[type[Planner]] = Plain
    kind: Literal["load", "scd", "code_system", "code_map"] = "load"
    changed_records: Literal["version", "overwrite"] | None = None
    source: str = Field(alias="from")
    query: str | None = None
    verify: Annotated[bool | Narrowing, PlainValidator(_verify)] = True


class _ScdEntry(_Entry, ScdOptions):
    planner = Versioning


class _SystemEntry(SystemOptions, _ScdEntry):
    pass


class _MapEntry(MapOptions, _ScdEntry):
    pass


_KINDS: dict[str, type[_Entry]] = {"scd": _ScdEntry, "code_system": _SystemEntry, "code_map": _MapEntry}
_PREPARE: dict[str, Prepare] = {
    "load": as_given,
    "scd": dated_by_name,
    "code_system": as_release,
    "code_map": as_release,
}


def _entry(subject: str, fields: Mapping[str, Any], settings: _Settings) -> _Entry:
    inherited = settings.model_fields_set & {"unresolved_codes", "unresolved_references"}
    fields = {name: getattr(settings, name) for name in inherited} | dict(fields)
    if "kind" not in fields and (fields.get("changed_records") or settings.changed_records) == "version":
        fields["kind"] = "scd"
    kind = str(fields.get("kind", "load"))
    if kind == "load" and (own := fields.keys() & _ScdEntry.model_fields.keys() - _Entry.model_fields.keys()):
        raise ConfigError(f"{subject}: {min(own)} is an option of a dimension. Add kind: scd, or leave it out.")
    entry = _KINDS.get(kind, _Entry).check(subject, fields)
    if entry.changed_records == ("version" if kind == "load" else "overwrite"):
        raise ConfigError(f"{subject}: changed_records: {entry.changed_records} contradicts kind: {kind}. Keep one.")
    if isinstance(narrowed := entry.verify, Narrowing):
        if entry.capture == "debezium":
            raise ConfigError(f"{subject}: events are verified in full or not at all. Set verify to true or false.")
        if narrowed.transient and isinstance(entry, ScdOptions):
            raise ConfigError(f"{subject}: a dimension keeps no snapshot of transient columns. Name them as columns.")
    return entry


@dataclass(frozen=True)
class PlanTable:
    """One table's load, checked and ready to run."""

    name: str
    source: Table
    target: Table
    options: _Entry
    _checks: list[Reconciliation] = field(default_factory=list, repr=False, compare=False)  # of a drop folder's files

    @property
    def _origin(self) -> DatabaseTable | None:
        origin = self.source.table if isinstance(self.source, TableFeed) else self.source
        return origin if isinstance(origin, DatabaseTable) else None

    @property
    def database(self) -> Database | None:
        """The one that it reads, if any."""
        return self._origin.database if self._origin else None

    def reading(self, database: Database) -> "PlanTable":
        """The same load from a snapshot of its database."""
        assert self._origin
        return replace(self, source=source_of(DatabaseTable(database, self._origin.relation), self.options))

    @property
    def verifies(self) -> bool:
        """An interval or a dry run asks for less than the whole source, so neither is followed by a repair."""
        return bool(self.options.verify) and not self.options.interval and not self.options.dry_run

    def load(self, run_id: str | None = None) -> LoadResult:
        """Load the table. If it is to be verified, only that can complete a nightly run that lacks it."""
        options, run_id = self.options, run_id or journal.run_id()
        self._checks.clear()

        def verify_file(file: Table, own: LoadOptions) -> None:
            self._checks.append(check := self._repair(file, own, run_id))
            if check.remaining:
                raise DataError(f"{check.table} still differs from {file.label}, which was not archived. Run again.")

        how = (not self.verifies, _PREPARE[options.kind], verify_file if self.verifies else None)
        return run_loads(options.planner, self.source, self.target, options, run_id, *how)

    def verify(self, run_id: str | None = None) -> Reconciliation | None:
        """Verify and repair the table as the plan says. None if the plan says not to.

        A drop folder's files are verified by `load`, before each is archived, and this gives what that found.
        """
        if not self.verifies:
            return None
        if isinstance(self.source, DropFolder):
            return _add_up(self._checks) if self._checks else None
        return self._repair(*self._prepared(), run_id or journal.run_id())

    def _prepared(self) -> tuple[Table, LoadOptions]:
        return _PREPARE[self.options.kind](self.source, self.options, False)

    def _repair(self, source: Table, options: LoadOptions, run_id: str | None) -> Reconciliation:
        narrowing = (
            self.options.verify if isinstance(self.options.verify, Narrowing) and not self.options.full else None
        )
        return run_reconcile(source, self.target, options, True, run_id, narrowing)

    def reconcile(self, repair: bool = False) -> Reconciliation:
        """Compare the table with its source in full, whatever the plan says."""
        source, options = self._prepared()
        return run_reconcile(source, self.target, options, repair, journal.run_id())

    @property
    def settings(self) -> dict[str, str]:
        given = self.options.model_fields_set - {"source", "query"}
        names = ["kind", *type(self.options).model_fields]
        return {name: _shown(getattr(self.options, name)) for name in names if name in given}

    def _repr_html_(self) -> str:
        return render("plan", tables=[self])


def _add_up(checks: list[Reconciliation]) -> Reconciliation:
    """The differences shown are those of the last file that had any."""
    found = next((check.found for check in reversed(checks) if check.found.differing), checks[-1].found)
    notes = tuple(dict.fromkeys(note for check in checks for note in check.notes))
    return replace(checks[-1], found=found, repaired=sum(check.repaired for check in checks), notes=notes)


def _shown(value: Any) -> str:
    if isinstance(value, Screen | Coding):
        return value.id if isinstance(value, Screen) else " to ".join(filter(None, [value.map, value.system]))
    if isinstance(value, Narrowing):
        return _shown({name: _shown(part) for name, part in value.model_dump(exclude_defaults=True).items()}) or "keys"
    if isinstance(value, dict):
        return ", ".join(f"{name}: {_shown(item)}" for name, item in value.items())
    return ", ".join(map(_shown, value)) if isinstance(value, tuple) else str(value)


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
        entries = _Document.check(Path(plan).name, document).tables
        name = find(str(table), entries) if table else next(iter(entries)) if len(entries) == 1 else None
        if name is None:
            problem = (
                f"{Path(plan).name} has no table {table!r}" if table else "The parameter table must name what to load"
            )
            raise ConfigError(f"{problem}. {suggest(str(table or ''), entries)}")
        table, entry = name, entries[name]
    checked = {"warehouse": warehouse or document.get("warehouse"), "tables": {table: entry | given}}
    checked |= {name: document[name] for name in _Settings.model_fields if name in document}
    return _check("The load", checked, dry_runs=True).tables[0]


def _named(spelled: str, folder: Path, database: Callable[[str], Database]) -> Table | Path | str:
    if in_database := _IN_DATABASE.fullmatch(spelled):
        return database(in_database[1]).table(in_database[2])
    return spelled if "://" in spelled else folder / Path(spelled).expanduser()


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
    document = _Document.check(Path(path).name, _read(path) | ({"warehouse": warehouse} if warehouse else {}))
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
    document, root = _Document.check(subject, given), project_root()
    places = {f"'from' of {name}": entry.get("from") for name, entry in document.tables.items()}
    refuse_passwords(
        {f"{subject}: {name}": place for name, place in {"warehouse": document.warehouse, **places}.items()}
    )
    database = cache(lambda name: connect(name, folder=root))
    warehouse = database(document.warehouse)
    tables, problems = [], []
    for name, fields in document.tables.items():
        try:
            entry = _entry(f"{subject}, table {name}", fields, document)
            if entry.dry_run and not dry_runs:
                raise ConfigError(f"{subject}, table {name}: a plan cannot hold dry_run. Pass it to dwtools run load.")
            source = database(entry.source).query(entry.query) if entry.query else _named(entry.source, root, database)
            source = f"{source}/" if isinstance(source, Path) and entry.source.endswith("/") else source
            tables.append(PlanTable(name, source_of(source, entry), warehouse.table(name), entry))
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
