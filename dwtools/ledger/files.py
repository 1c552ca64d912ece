"""The record of the files that were loaded from drop folders."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import FILES, LOADS

LOADED = "loaded"
ARCHIVED = "archived"
WITHDRAWN = "withdrawn"  # it was changed or taken away before its move


@dataclass(frozen=True)
class FileEntry:
    """A row of `dw_files`."""

    load_id: int
    table_name: str
    folder: str
    file_name: str
    file_size: int
    sha256: str
    status: str
    archived_as: str | None  # chosen before the move, so that a move which was never recorded can be recognised


def unarchived(ledger: Ledger, table: str, folder: str) -> list[FileEntry]:
    rows = ledger.rows(FILES, table_name=table, status=LOADED) if ledger.has(FILES) else []
    return [FileEntry(**row) for row in rows if row["folder"] == folder]


def archived(ledger: Ledger, folder: str) -> list[tuple[FileEntry, datetime]]:
    """Return the files that were put in a folder's archive, oldest first, each with the start of its load."""
    if not ledger.has(FILES):
        return []
    files = ledger.table(FILES)
    loads = ledger.table(LOADS)
    select = sa.select(loads.c.started_at, files).join_from(files, loads, files.c.load_id == loads.c.load_id)
    rows = ledger.session.fetch(select.where(files.c.status == ARCHIVED).order_by(files.c.load_id))
    found = [(FileEntry(*values), started_at) for started_at, *values in rows]
    return [(entry, started_at) for entry, started_at in found if entry.folder == folder]


def knows_folder(ledger: Ledger, folder: str) -> bool:
    """Whether any file has been loaded from a folder."""
    if not ledger.has(FILES):
        return False
    return any(row["folder"] == folder for row in ledger.rows(FILES))


def close_file(ledger: Ledger, entry: FileEntry, archived_as: str | None) -> None:
    values = {"status": ARCHIVED if archived_as else WITHDRAWN, "archived_as": archived_as}
    with ledger.session.transaction():
        ledger.update(FILES, values, load_id=entry.load_id)
