"""Turn a plan's entries into tables that are ready to load."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from dwtools.config.project import project_root
from dwtools.config.source_location import SourceLocation
from dwtools.core import journal
from dwtools.core.errors import ConfigError
from dwtools.core.names import find
from dwtools.kinds import KINDS
from dwtools.loading.load import check_split, check_unnest
from dwtools.mapping.model import RECORDS
from dwtools.plans.checks import duplicate_tables, raise_as_one, refuse_secrets, shared_drop_folders
from dwtools.plans.entries import Document, Entry, read_entry
from dwtools.plans.expanding import WrittenEntry
from dwtools.plans.locations import Locations
from dwtools.plans.plan_table import PlanTable
from dwtools.plans.retries import Retries
from dwtools.plans.table_index import TableIndex
from dwtools.tables import DatabaseTable


def index_of(entries: Sequence[WrittenEntry], locations: Locations) -> TableIndex:
    """Return the index of the tables that some entries load. One whose name cannot be resolved is left out."""
    targets = {}
    for entry in entries:
        with suppress(ConfigError):
            targets[entry.name] = locations.target(entry.name)
    return TableIndex(targets, {entry.name: str(entry.fields.get("kind")).lower() for entry in entries})


def build_tables(
    entries: Sequence[WrittenEntry], document: Document, locations: Locations, planned: TableIndex
) -> list[PlanTable]:
    """Return a table for each entry, or raise one error that lists what is wrong with all of them."""
    for entry in entries:
        refuse_secrets(entry)

    tables = []
    problems = []
    for entry in entries:
        try:
            with entry.location.blamed():
                tables.append(_build_table(entry, document, locations, planned))
        except ConfigError as error:
            problems.append(error)
    raise_as_one([*problems, *duplicate_tables(tables), *shared_drop_folders(tables)])

    warehouse = locations.resolve_warehouse()
    marts = [table.target.database for table in tables if table.target.database is not warehouse]
    journal.write("marts", labels=[mart.label for mart in marts])
    return tables


def _build_table(written: WrittenEntry, document: Document, locations: Locations, planned: TableIndex) -> PlanTable:
    target = _resolve_target(written, locations)
    entry = read_entry(written.location, written.fields, document)
    with written.location.at("from").blamed():
        origin = _resolve_origin(written, entry, target, document, locations)
    own_places = (target.database.address.place, locations.resolve_warehouse().address.place)
    if entry.query and not written.step and origin.database.address.place in own_places:
        entry = _delete_missing_by_default(entry, written.fields, document)
    source = KINDS[entry.kind].source(origin, entry)
    check_split(source, entry)
    check_unnest(source, entry)
    return PlanTable(
        name=written.name,
        source=source,
        target=target,
        options=entry,
        location=written.location,
        project=project_root(),
        master=written.master,
        retries=Retries(document.retries, document.retry_wait),
        planned=planned,
        plan_file=written.location.file,
    )


def _resolve_target(written: WrittenEntry, locations: Locations) -> DatabaseTable:
    try:
        return locations.target(written.name)
    except ConfigError as error:
        if written.master and not locations.is_moved:
            error.reword(f"{error} Write a mart that is a schema with a dot at its end.")
        raise


def _resolve_origin(
    written: WrittenEntry, entry: Entry, target: DatabaseTable, document: Document, locations: Locations
) -> Any:
    """Return what an entry reads: a table, a query, a path or a URL. None if its kind makes its own rows."""
    if written.step:
        return written.step.rows or locations.target(RECORDS.format(written.step.name))
    if written.master:
        return locations.target(written.master)
    if entry.query:
        database = locations.database(entry.from_) if entry.from_ else target.database
        return database.query(entry.query)
    if not entry.from_:
        return None
    if ":" not in entry.from_ and find(entry.from_, document.tables) and not (locations.root / entry.from_).exists():
        raise ConfigError(f'to read a table of the plan, write from: "{document.warehouse}:{entry.from_}".')
    origin = locations.named(entry.from_)
    if isinstance(origin, Path) and entry.from_.endswith(("/", "\\")):
        return f"{origin}/"  # a Path drops the slash, which marks a folder
    return origin


def _delete_missing_by_default(entry: Entry, fields: Mapping[str, Any], document: Document) -> Entry:
    """Return the entry of a query over the warehouse with `missing: delete`, since it gives all of its table's rows.

    It is left as it is if it sets `missing`, or if the query is read by a cursor or for dated changes.
    """
    if not (entry.missing or entry.cursor or getattr(entry, "effective", None)):
        with suppress(ConfigError):  # its kind may not take the option
            return read_entry(SourceLocation(None), {**fields, "missing": "delete"}, document)
    return entry
