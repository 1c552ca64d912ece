"""Making a backup."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from dwtools.core.errors import ConfigError, EngineError
from dwtools.core.files import private_folder, replacing
from dwtools.core.types import TEXT, UNKNOWN
from dwtools.core.version import __version__
from dwtools.dialects import TableName, Workspace
from dwtools.dialects.backup import is_read_as_text, was_rewritten
from dwtools.governance.backup.catalog import Catalog
from dwtools.governance.backup.folders import drafting
from dwtools.governance.backup.manifest import (
    FORMAT,
    MANIFEST,
    PROJECT,
    SEAL,
    Manifest,
    SavedDatabase,
    SavedFile,
    SavedTable,
    measure,
    seal_of,
    sha256,
)
from dwtools.governance.backup.project import FOLDERS, UNSURE, copy_project
from dwtools.governance.backup.results import Backup, Contents
from dwtools.governance.backup.rows import lean_workspace, read_rows, with_room, write_parquet
from dwtools.ledger.ledger import Ledger, now, user_name
from dwtools.tables import Database
from dwtools.tables.log import Entry, Log, event, has_log

_LEFT_OUT = "No backup holds grants, defaults, triggers, constraints but primary keys, or indexes but those on keys."


def write_backup(
    databases: Mapping[str, Database],
    root: Path,
    folder: Path | None,
    copy: Path | None,
    plans: Sequence[Path] = (),
    notes: Sequence[str] = (),
) -> Backup:
    """Back up the project in `root` and the `databases`: the warehouse and then its marts, by name.

    The manifest is also written to `copy`.
    """
    for database in databases.values():
        database.must_exist()
    folder = folder or _new_folder(root)
    _check_places(root, folder, copy)
    with drafting(folder) as draft:
        masked, left_out = copy_project(root, plans, draft / PROJECT)
        saved, database_notes = _save_databases(databases, draft)
        manifest = Manifest(
            format=FORMAT,
            code_version=__version__,
            user_name=user_name(),
            project_root=str(root.resolve()),
            databases=saved,
            files=_measure_files(draft),
            masked=masked,
            notes=[*notes, *left_out, *database_notes, _LEFT_OUT],
        )
        digest = _write_manifest(manifest, draft, copy)
    entry = event("backup", folder=str(folder.absolute()), manifest=digest)
    unlogged = _log_backup(databases, entry)
    return Backup(folder, digest, tuple(map(Contents.of, manifest.databases)), _notes(manifest, unlogged))


def _save_databases(databases: Mapping[str, Database], draft: Path) -> tuple[list[SavedDatabase], list[str]]:
    """Save each database, and return them in the order given, with notes on what they lose.

    Marts are read first, so that no copy of a dimension is ahead of its original.
    """
    saved = []
    notes: list[str] = []
    for number, (name, database) in reversed(list(enumerate(databases.items()))):
        part = f"mart-{number}" if number else "warehouse"
        saved.append(_save(name, database, draft, part, notes))
    return saved[::-1], notes


def _measure_files(draft: Path) -> dict[str, SavedFile]:
    return {path.relative_to(draft).as_posix(): measure(path) for path in sorted(draft.rglob("*")) if path.is_file()}


def _write_manifest(manifest: Manifest, draft: Path, copy: Path | None) -> str:
    """Write the manifest, its seal and any copy, and return its SHA-256."""
    content = manifest.to_bytes()
    (draft / MANIFEST).write_bytes(content)
    (draft / SEAL).write_bytes(seal_of(content))
    if copy:
        with replacing(copy) as kept:
            kept.touch(0o600)
            kept.write_bytes(content)
    return sha256(content)


def _log_backup(databases: Mapping[str, Database], entry: Entry) -> list[str]:
    """Add an entry to each database's log, and return the names of those that did not take it."""
    unlogged = []
    for name, database in databases.items():
        if not database.log(entry):
            unlogged.append(name)
    return unlogged


def _notes(manifest: Manifest, unlogged: Sequence[str]) -> tuple[str, ...]:
    notes = [f"A password in {name} is masked in the backup. Write ${{A_VARIABLE}} there." for name in manifest.masked]
    notes += manifest.notes
    notes += [f"The backup is not in the log of {name}." for name in unlogged]
    if any(name.startswith(f"{PROJECT}/") for name in manifest.files):
        notes.append(UNSURE)
    return tuple(notes)


def _new_folder(root: Path) -> Path:
    """Return a free name under backups/, from the time."""
    backups = private_folder(root / "backups")
    if not (backups / ".gitignore").exists():
        (backups / ".gitignore").write_text("*\n")
    stamp = f"{now():%Y%m%d-%H%M%S}"
    folder = backups / stamp
    number = 1
    while folder.exists():
        number += 1
        folder = backups / f"{stamp}-{number}"
    return folder


def _check_places(root: Path, folder: Path, copy: Path | None) -> None:
    if folder.resolve() == Path.cwd().resolve():
        raise ConfigError(f"{folder} is the working folder, which a backup would replace. Name a new folder.")
    if inside := [name for name in FOLDERS if folder.resolve().is_relative_to((root / name).resolve())]:
        raise ConfigError(f"{folder} is inside {inside[0]}/, which is backed up. Name a folder outside it.")
    if copy and copy.resolve().is_relative_to(folder.resolve()):
        raise ConfigError(f"{copy} is inside the backup, where it would prove nothing. Keep it elsewhere.")
    if copy and copy.exists():
        raise ConfigError(f"{copy} exists, and may vouch for another backup. Name a new file for the manifest's copy.")


def _save(name: str, database: Database, draft: Path, part: str, notes: list[str]) -> SavedDatabase:
    """Save a database, as of one instant, in the draft's folder `part`. What it loses is added to `notes`."""
    with database.snapshot() as frozen, frozen.session() as session, lean_workspace(session) as workspace:
        catalog = Catalog.read(Ledger.open(session))
        if not catalog.tables:
            raise ConfigError(f"{database.label} has no tables, so there is nothing to back up. Check its name.")
        (draft / part).mkdir()
        tables = []
        for number, table in enumerate(catalog.tables, 1):
            stem = re.sub(r"[^a-z0-9]+", "_", str(table).lower())[:60]
            file = f"{part}/{number:03}-{stem}.parquet"
            tables.append(with_room(workspace, partial(_save_table, workspace, catalog, table, draft, file, notes)))
        if catalog.bare:
            notes.append(f"Tables of {name} that have no columns are left out: {', '.join(map(str, catalog.bare))}.")
        if catalog.other_views:
            notes.append(f"Views of {name} that are left out: {', '.join(sorted(map(str, catalog.other_views)))}.")
        return SavedDatabase(
            name=name,
            place=database.address.place,
            is_file=database.address.path is not None,
            default_schema=session.default_schema(),
            taken_at=str(frozen.instant),
            log_head=Log.open(session).last.head if has_log(session) else None,
            tables=tables,
        )


def _save_table(
    workspace: Workspace, catalog: Catalog, table: TableName, draft: Path, file: str, notes: list[str]
) -> SavedTable:
    session = catalog.session
    altered = EngineError(f"{table} in {session.address.label} was altered while it was backed up. Back up again.")
    try:
        shape = session.describe(table)
    except ValueError:  # its columns are no longer those of the snapshot's catalog
        raise altered from None
    rows = read_rows(workspace, session, table, shape.columns)
    count = write_parquet(rows, draft / file, f"Backing up {table}")
    if was_rewritten(session, table):
        raise altered
    notes += [
        f"{table}.{own.name} holds a value that no {own.type} can carry, so the column is kept as text."
        for own, kept in zip(shape.columns, rows.columns, strict=True)
        if kept.type == TEXT and own.type not in (TEXT, UNKNOWN)
    ]
    if as_text := [column.name for column in shape.columns if is_read_as_text(column)]:
        notes.append(f"Columns of {table} of other types, which come back as text: {', '.join(as_text)}.")
    return SavedTable(
        name=table.name,
        schema=table.schema,
        file=file,
        rows=count,
        types={column.name: str(column.type) for column in rows.columns},
        indexes=catalog.indexes(table, shape),
        primary_key=list(shape.primary_key),
        current_view=catalog.views.get(table),
    )
