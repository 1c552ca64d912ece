"""A table's stored SHA-1 snapshot: for each row, a hash of its key and one of its transient columns."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import sqlalchemy as sa

from dwtools.core.types import TEXT, Column
from dwtools.dialects import Rows, Workspace, cast
from dwtools.hashing.encoding import encode, fields_of
from dwtools.ledger.schema import HASHES
from dwtools.loading.changeset import Change


def hashes_of(
    workspace: Workspace, table: str, rows: sa.FromClause, key: Iterable[Column], columns: Iterable[Column]
) -> Rows:
    """Return the rows of `dw_row_hashes` for some rows of a table."""
    key_hash, row_hash = (sa.func.sha1(encode(workspace, fields_of(rows, part))) for part in (key, columns))
    select = sa.select(cast(table, TEXT).label("table_name"), key_hash.label("key_hash"), row_hash.label("row_hash"))
    return Rows(workspace, select.select_from(rows), HASHES.columns)


def following(changes: Sequence[Change], transient: Sequence[str]) -> list[Change]:
    """Return the changes that keep the snapshot current as these are made to its table."""
    found = []
    for change in changes:
        rows = change.rows
        by_name = {column.name: column for column in change.rows.columns}
        hashed = [] if change.action == "delete" else [by_name[name] for name in transient]
        hashes = hashes_of(
            rows.workspace, str(change.table), rows.select.subquery(), map(by_name.__getitem__, change.key), hashed
        )
        gone = Change("delete", HASHES.name, hashes, ("table_name", "key_hash"))
        found.append(gone)
        if change.action != "delete":
            found.append(replace(gone, action="insert"))
    return found
