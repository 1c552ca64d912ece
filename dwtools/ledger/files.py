"""The record of the files that were loaded from drop folders."""

from dataclasses import dataclass

from dwtools.ledger.book import Ledger
from dwtools.ledger.schema import FILES

LOADED, ARCHIVED, WITHDRAWN = "loaded", "archived", "withdrawn"  # the last: changed or taken away before its move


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


def close_file(ledger: Ledger, entry: FileEntry, archived_as: str | None) -> None:
    values = {"status": ARCHIVED if archived_as else WITHDRAWN, "archived_as": archived_as}
    with ledger.session.transaction():
        ledger.update(FILES, values, load_id=entry.load_id)
