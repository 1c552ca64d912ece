"""Archived files that were written to after their load, by a sender that could not be seen to have them open."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from dwtools.core.address import hide_passwords
from dwtools.core.errors import Error
from dwtools.core.names import find
from dwtools.core.temporary import TemporaryFolder
from dwtools.dialects import Workspace, workspace_for
from dwtools.ledger.files import FileEntry, archived
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import loads_since
from dwtools.ledger.schema import SNAPSHOTS, SUSPENDED, VERIFY
from dwtools.loading.drop_folder.folder import DropFolder, fingerprint, folder_errors
from dwtools.loading.options import LoadOptions
from dwtools.places import AnyPath, RemotePath
from dwtools.places.server import local_name
from dwtools.tables import File, Table
from dwtools.tables.files.writers import ends_with_line

_CHUNK = 1 << 20  # bytes


@dataclass(frozen=True)
class LateWrite:
    entry: FileEntry  # the file as it was loaded
    path: AnyPath  # in the archive
    snapshot_at: datetime | None  # in UTC, if a dimension dated it by the start of its load
    is_last: bool  # no load since has read any row
    has_other_held: bool  # rows of other files are held from the table

    @property
    def label(self) -> str:
        return hide_passwords(f"{self.path.parent.parent.name}/{self.path.parent.name}/{self.path.name}")


def find_late_writes(ledger: Ledger, table: str, folder: DropFolder) -> list[LateWrite]:
    """Return a table's archived files that are not as they were loaded, in the order of their loads."""
    # A name has several loads if its file was loaded again, or was taken away and the name used for another.
    loads: dict[str, list[tuple[FileEntry, datetime]]] = {}
    for entry, started_at in archived(ledger, str(folder.path)):
        loads.setdefault(entry.archived_as or "", []).append((entry, started_at))
    found = []
    listed = {}
    if loads and isinstance(folder.archive, RemotePath) and folder.archive.is_dir():  # one request in place of many
        listed = {path.name: path for path in folder.archive.iterdir()}
    for name, own in loads.items():
        entry, started_at = own[-1]
        path = folder.archive / name
        if entry.table_name == table and _has_changed(listed.get(name, path), entry, started_at):
            later = loads_since(ledger, entry.load_id + 1, table_name=table, status="loaded")
            is_last = not any(load.rows_read and load.load_mode != VERIFY for load in later)
            snapshot_at = _last_snapshot(ledger, table, {start for _, start in own})
            found.append(LateWrite(entry, path, snapshot_at, is_last, _has_other_held(ledger, table, name)))
    return sorted(found, key=lambda late: late.entry.load_id)


def _has_other_held(ledger: Ledger, table: str, name: str) -> bool:
    held = ledger.table(SUSPENDED)
    select = sa.select(held.c.source_name).where(held.c.table_name == table, held.c.released_by.is_(None))
    return any(source != hide_passwords(name) for (source,) in ledger.session.fetch(select.distinct()))


def _last_snapshot(ledger: Ledger, table: str, among: set[datetime]) -> datetime | None:
    rows = ledger.rows(SNAPSHOTS, table_name=table) if ledger.has(SNAPSHOTS) else []
    instants = among & {row["taken_at"] for row in rows}
    return max(instants).replace(tzinfo=UTC) if instants else None


def _has_changed(path: AnyPath, entry: FileEntry, loaded_at: datetime) -> bool:
    """Return whether an archived file differs from what was loaded. One that has been taken away does not.

    In an archive, only a file that has its old size and a new time is read.
    """
    with folder_errors(f"{hide_passwords(path.name)} cannot be read"):
        if not path.is_file():
            return False
        found = path.stat()
    if found.st_size != entry.file_size:
        return True
    if isinstance(path, RemotePath) and not path.server.moves_files:  # it may have been replaced by an older file
        has_changed = fingerprint(path) != (entry.file_size, entry.sha256)
        path.server.forget(path.path)
        return has_changed
    if isinstance(path, RemotePath) and not path.server.has_partial_files:
        return False  # it was whole when it was loaded, and got its time from the move
    if found.st_mtime < loaded_at.replace(tzinfo=UTC).timestamp():
        return False
    return fingerprint(path) != (entry.file_size, entry.sha256)


def starts_as_loaded(path: AnyPath, entry: FileEntry) -> bool:
    """Return whether a file still starts with all that was loaded from it."""
    return fingerprint(path, entry.file_size) == (entry.file_size, entry.sha256)


def is_new_delivery(late: LateWrite, options: LoadOptions) -> bool:
    """Return whether a file that stays in its folder has been sent anew under its old name, and has not just grown.

    If later files have been loaded, it may just as well be a corrected old one, which would undo them.
    """
    return late.is_last and (options.missing == "delete" or not starts_as_loaded(late.path, late.entry))


def is_outdated(late: LateWrite, options: LoadOptions) -> bool:
    """Return whether a later file has replaced the whole table, so that this one does not matter."""
    return "reload_rows" in options.supports and options.missing == "delete" and not late.is_last


def options_to_reload(late: LateWrite, source: Table, options: LoadOptions, key: Collection[str]) -> LoadOptions | None:
    """Return the options under which loading the file again leaves no trace of its first load, or None if none do."""
    if options.capture:  # events have their own order, and one that was cut short was held
        return options if starts_as_loaded(late.path, late.entry) else None
    if "reload_rows" in options.supports:
        return options if late.is_last and _replaces_its_rows(late, source, options, key) else None
    if "reload_history" in options.supports:
        return _options_to_reload_history(late, source, options, key)
    return None


def _options_to_reload_history(
    late: LateWrite, source: Table, options: LoadOptions, key: Collection[str]
) -> LoadOptions | None:
    """Return the options for a file of dated changes that has only grown, or for a snapshot at its first date."""
    if getattr(options, "effective", None):
        has_only_more_rows = starts_as_loaded(late.path, late.entry) and ends_with_line(late.path, late.entry.file_size)
        return options if has_only_more_rows and options.missing != "delete" else None
    as_of = getattr(options, "as_of", None) or late.snapshot_at
    if not as_of or not _replaces_its_rows(late, source, options, key):
        return None
    # A full snapshot replaces the one of the same instant. But it would release the held rows of other files, so
    # where there are any, the row that was cut short is held as a conflict instead.
    return options.model_copy(update={"as_of": as_of, "full": options.full or not late.has_other_held})


def _replaces_its_rows(late: LateWrite, source: Table, options: LoadOptions, key: Collection[str]) -> bool:
    """Return whether the file is the whole table, or has every key that it had when it was loaded."""
    if options.missing == "delete":
        return True
    if not key or not isinstance(source, File) or not starts_as_loaded(late.path, late.entry):
        return False
    try:
        with TemporaryFolder.make() as folder, workspace_for() as workspace:
            as_loaded = folder / local_name(late.path.name)
            _copy_start(late.path, as_loaded, late.entry.file_size)
            before = _keys(workspace, File.at(as_loaded, source.options), key)
            now = _keys(workspace, source, key)
            return not workspace.any(sa.except_(before, now).subquery())
    except (Error, OSError):
        return False


def _copy_start(path: AnyPath, copy: Path, size: int) -> None:
    with path.open("rb") as original, copy.open("wb") as written:
        while chunk := original.read(min(_CHUNK, size - written.tell())):
            written.write(chunk)


def _keys(workspace: Workspace, file: File, key: Collection[str]) -> sa.Select[tuple[str, ...]]:
    with file.open(workspace) as reading:
        staged = reading.stage({name: name for name in reading.names if find(name, key)})
    return sa.select(*(staged.text(i) for i in range(len(staged.names))))


def advice(late: LateWrite, options: LoadOptions, has_key: bool) -> str:
    """Say what is wrong with a table that cannot be fixed by loading the file again, and how to fix it."""
    load_id = late.entry.load_id
    if isinstance(late.path, RemotePath) and not late.path.server.moves_files:
        return (
            f"{late.label} has changed since load {load_id} read it, and loading it again could repeat rows or undo "
            "later files. Have its sender take it away and, if it is a new delivery, send it under a new name."
        )
    if "reload_history" in options.supports:
        step = "Correct the versions that it made, then take it out of the archive."
    elif has_key:
        step = (
            "Delete any row that it gave under a key which it no longer has. Then move it, and any files that were "
            "loaded after it, back into the folder."
        )
    else:
        step = (
            f"Delete the rows that it gave, whose dw_audit_key has load_id {load_id} in dw_audit. "
            "Then move it back into the folder."
        )
    return (
        f"{late.label} has changed since load {load_id} read it, so the table may lack rows or have one cut short. "
        f"{step} If the change does not matter, move the file elsewhere."
    )
