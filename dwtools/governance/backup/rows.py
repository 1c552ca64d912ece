"""A table's rows with every value as it is, on their way to or from a Parquet file."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from dwtools.core.errors import DataError, OutOfMemoryError
from dwtools.core.names import distinct
from dwtools.core.progress import track
from dwtools.core.types import INTEGER, TEXT, UNKNOWN, Column
from dwtools.dialects import Rows, Session, TableName, Workspace, cast, holds_undecoded, is_undecoded, workspace_for
from dwtools.governance.backup.manifest import SavedTable
from dwtools.tables.conversion.rows import convert
from dwtools.tables.conversion.text import matches
from dwtools.tables.staged import Staged

Outcome = TypeVar("Outcome")

_LEAN = (256 * 10**6, 2)  # bytes and threads


@contextmanager
def lean_workspace(session: Session) -> Iterator[Workspace]:
    """Yield a workspace that uses little memory, unless it is the database's own connection."""
    with workspace_for(session) as workspace:
        if workspace is not session:
            workspace.keep_within(_LEAN)
        yield workspace


def with_room(workspace: Workspace, work: Callable[[], Outcome]) -> Outcome:
    """Do one table's work and clear up. Very large values do not fit a lean workspace, and then get more memory."""
    try:
        with workspace.sweeping():
            return work()
    except OutOfMemoryError:
        if workspace.address.path:
            raise
    workspace.keep_within(None)
    with workspace.sweeping():
        return work()


def read_rows(workspace: Workspace, session: Session, table: TableName, columns: Sequence[Column]) -> Rows:
    """Return a table's rows. A column with a value that its type cannot carry, such as 'infinity', becomes text."""
    raw = replace(session.stored(workspace, table, columns, None), zero_dates=False)
    # By number, since an engine may tell apart names that the workspace does not.
    staged = Staged(workspace, str(table), raw).only({c.name: f"c{i}" for i, c in enumerate(columns)})
    for i, column in enumerate(columns):
        if (text := staged.part(f"t{i}")) is not None and workspace.any(staged.raw.table, is_undecoded(text)):
            raise DataError(f"{table} cannot be copied exactly. {holds_undecoded(column.name)}")
    to_text = {c.name for i, c in enumerate(staged.raw.columns) if c.type == UNKNOWN or _is_padded(staged, i)}
    while True:
        staged = _as_text(staged, to_text)
        typed = convert(staged, stored={c.name: c.type for c in staged.raw.columns})
        to_text = {name for name, misfit in typed.misfits.items() if workspace.any(typed.rows, misfit.is_not(None))}
        if not to_text:
            break
    found = tuple(Column(own.name, read.type) for own, read in zip(columns, typed.columns, strict=True))
    values = [cast(typed.rows.c[column.name], column.type).label(column.name) for column in typed.columns]
    return Rows(workspace, sa.select(*values), found)


def _is_padded(staged: Staged, index: int) -> bool:
    """Return whether a column of integers holds text such as '007', which would not come back as it is."""
    text = staged.part(f"t{index}")
    if text is None or staged.raw.columns[index].type != INTEGER:
        return False
    return staged.workspace.any(staged.raw.table, ~matches(text, r"0|-?[1-9]\d*"))


def _as_text(staged: Staged, names: set[str]) -> Staged:
    if not names:
        return staged
    places = [staged.names.index(name) for name in names]
    replaced = {f"v{i}" for i in places} | {f"t{i}" for i in places}  # each column's typed part, and its text
    kept = [part for part in staged.raw.table.c if part.name not in replaced]
    table = staged.workspace.view(sa.select(*kept, *(staged.text(i).label(f"v{i}") for i in places)))
    columns = tuple(Column(c.name, TEXT) if c.name in names else c for c in staged.raw.columns)
    return replace(staged, raw=replace(staged.raw, table=table, columns=columns))


def plain_names(columns: Sequence[Column]) -> list[str]:
    """Return names that a reader of Parquet can tell from each other, and from a column of its own."""
    return distinct(["file_row_number", *(column.name for column in columns)])[1:]


def write_parquet(rows: Rows, path: Path, doing: str) -> int:
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    names = plain_names(rows.columns)
    count = 0
    schema = pa.schema(zip(names, rows.workspace.schema(rows.select).types, strict=True))
    with ParquetWriter(path, schema, compression="zstd") as writer:
        for batch in track(rows.batches(), doing):
            writer.write_batch(batch.rename_columns(names))
            count += len(batch)
    return count


def read_parquet(workspace: Workspace, folder: Path, saved: SavedTable) -> Rows:
    raw = workspace.read_parquet((folder / saved.file).absolute(), list(saved.types))
    if [column.type for column in raw.columns] != [column.type for column in saved.columns]:
        raise DataError(f"{saved.file} lacks the types that the manifest gives {saved.table}. Use another backup.")
    values = (raw.table.c[f"v{i}"].label(name) for i, name in enumerate(plain_names(saved.columns)))
    return Rows(workspace, sa.select(*values), saved.columns)


def fingerprint(rows: Rows, columns: Sequence[Column]) -> tuple[int, int | None]:
    """Return the count of rows, and a sum of their hashes under the types of `columns`."""
    given = rows.select.subquery()
    values = (cast(value, column.type) for value, column in zip(given.c, columns, strict=True))
    ((count, total),) = rows.workspace.fetch(sa.select(sa.func.count(), sa.func.sum(sa.func.hash(*values))))
    return count, total
