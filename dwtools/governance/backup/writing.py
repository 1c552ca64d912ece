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
from dwtools.tables.log import Log, event, has_log

_LEFT_OUT = "No backup holds grants, defaults, triggers, constraints but primary keys, or indexes but those on keys."


def write_backup(
    databases: Mapping[str, Database],
    root: Path,
    folder: Path | None,
    copy: Path | None,
    plans: Sequence[Path] = (),
    notes: Sequence[str] = (),
) -> Backup:
    """`databases` are the warehouse and then its marts, by name. `copy` is for the manifest."""
    for database in databases.values():
        database.must_exist()
    folder = folder or _new_folder(root)
    _check_places(root, folder, copy)
    with drafting(folder) as draft:
        masked, said = copy_project(root, plans, draft / PROJECT)
        # Marts come first, so that no copy of a dimension is ahead of its original.
        numbered = reversed(list(enumerate(databases.items())))
        saved = [
            _save(name, database, draft, f"mart-{i}" if i else "warehouse", said) for i, (name, database) in numbered
        ]
        files = {p.relative_to(draft).as_posix(): measure(p) for p in sorted(draft.rglob("*")) if p.is_file()}
        manifest = Manifest(
            format=FORMAT,
            code_version=__version__,
            user_name=user_name(),
            project_root=str(root.resolve()),
            databases=saved[::-1],
            files=files,
            masked=masked,
            notes=[*notes, *said, _LEFT_OUT],
        )
        content = manifest.to_bytes()
        (draft / MANIFEST).write_bytes(content)
        (draft / SEAL).write_bytes(seal_of(content))
        if copy:
            with replacing(copy) as kept:
                kept.touch(0o600)
                kept.write_bytes(content)
    entry = event("backup", folder=str(folder.absolute()), manifest=sha256(content))
    unlogged = [f"The backup is not in the log of {name}." for name, each in databases.items() if not each.log(entry)]
    hidden = [f"A password in {name} is masked in the backup. Write ${{A_VARIABLE}} there." for name in masked]
    told = [*hidden, *manifest.notes, *unlogged]
    if any(name.startswith(f"{PROJECT}/") for name in files):
        told.append(UNSURE)
    contents = tuple(map(Contents.of, manifest.databases))
    return Backup(folder, sha256(content), contents, tuple(told))


def _new_folder(root: Path) -> Path:
    home = private_folder(root / "backups")
    if not (home / ".gitignore").exists():
        (home / ".gitignore").write_text("*\n")
    folder = home / (stamp := f"{now():%Y%m%d-%H%M%S}")
    number = 1
    while folder.exists():
        folder = home / f"{stamp}-{(number := number + 1)}"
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
    with database.snapshot() as frozen, frozen.session() as session, lean_workspace(session) as workspace:
        catalog = Catalog(Ledger(session))
        if not catalog.tables:
            raise ConfigError(f"{database.label} has no tables, so there is nothing to back up. Check its name.")
        (draft / part).mkdir()
        tables = []
        for number, table in enumerate(catalog.tables, 1):
            file = f"{part}/{number:03}-{re.sub(r'[^a-z0-9]+', '_', str(table).lower())[:60]}.parquet"
            tables.append(with_room(workspace, partial(_save_table, workspace, catalog, table, draft, file, notes)))
        if catalog.bare:
            notes.append(f"Tables of {name} that have no columns are left out: {', '.join(map(str, catalog.bare))}.")
        if catalog.others:
            notes.append(f"Views of {name} that are left out: {', '.join(sorted(map(str, catalog.others)))}.")
        return SavedDatabase(
            name=name,
            place=database.address.place,
            is_file=database.address.path is not None,
            default_schema=session.default_schema(),
            taken_at=str(frozen.instant),
            log_head=Log(session).last.head if has_log(session) else None,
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
    if spelled := [column.name for column in shape.columns if is_read_as_text(column)]:
        notes.append(f"Columns of {table} of other types, which come back as text: {', '.join(spelled)}.")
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
