"""`dw.load`: the lock and the ledger entry around one pass of the write path."""

import os
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from datetime import timedelta
from typing import Any, Literal

from dwtools.core import journal
from dwtools.core.errors import ConfigError, Error, HaltError
from dwtools.dialects import TableName
from dwtools.ledger.book import Ledger, now
from dwtools.ledger.loads import LoadEntry, begin_load, fail_load, recent_loads
from dwtools.ledger.runs import mend_flag
from dwtools.loading.options import LoadOptions
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target
from dwtools.loading.write import write
from dwtools.tables import DatabaseTable, File, Table, as_table, read
from dwtools.tables.database import locate

RECENT = 14


def load(
    source: Any,
    target: Table,
    *,
    key: str | Sequence[str] | None = None,
    cursor: str | Literal[False] | None = None,
    lookback: timedelta | str | float | None = None,
    missing: Literal["delete", "keep"] | None = None,
    max_delete: float = 0.5,
    types: dict[str, str] | None = None,
    full: bool = False,
    interval: tuple[Any, Any] | None = None,
    adopt: bool = False,
    dry_run: bool = False,
    **file_options: Any,
) -> LoadResult:
    """Make `target` hold the rows of `source`, writing only what differs, in one transaction.

    Args:
        source: A table, a query, a file path, a pandas DataFrame or an Arrow table.
        target: A database table. It is made if it does not exist.
        key: The columns that identify a row. By default those named `cp__...`, else the source's primary key.
        cursor: A column that grows when a row changes, so that later loads read only from the watermark on.
            By default `x__timestamp` if there is one. False for none.
        lookback: How far before the watermark to start, such as "15 minutes", to catch slow commits.
        missing: Whether a stored row that a complete read lacks is deleted or kept.
        max_delete: The largest fraction of the table that this load may delete.
        types: Column types to use instead of those that the source declares or shows.
        full: Compare every row, whatever the watermark.
        interval: Read only cursor values from the start up to, but not including, the end.
        adopt: Take over a table whose rows were written by something else.
        dry_run: Report what would change, and write nothing.
        file_options: How to read a file, as for `dw.read`.
    """
    given: dict[str, Any] = {
        "key": key,
        "cursor": cursor,
        "lookback": lookback,
        "missing": missing,
        "max_delete": max_delete,
    }
    given |= {"types": types or {}, "full": full, "interval": interval, "adopt": adopt, "dry_run": dry_run}
    options = LoadOptions.check(getattr(target, "label", "dw.load"), given | file_options)
    return run_load(source_of(source, options), target, options, journal.run_id())


def source_of(source: Any, options: LoadOptions) -> Table:
    if isinstance(source, str | os.PathLike):
        return read(source, **options.for_file)
    table = as_table(source)
    if isinstance(table, File):
        return File(table.path, table.options.model_copy(update=options.for_file))
    if options.for_file:
        raise ConfigError(
            f"{min(options.for_file)}= tells how to read a file, and {table.label} is not one. Leave it out."
        )
    return table


def run_load(source: Table, target: Table, options: LoadOptions, run_id: str | None) -> LoadResult:
    if not isinstance(target, DatabaseTable) or not isinstance(target.relation, TableName):
        raise ConfigError(
            'The target of a load is a database table, such as dw.connect("warehouse.duckdb").table("visits").'
        )
    warehouse, writes = target.database, not options.dry_run
    entry = LoadEntry(0, run_id, str(target.relation), source.label, "running", now())
    history: list[LoadEntry] = []
    held: list[dict[str, Any]] = []
    try:
        with (
            warehouse.session(write=writes) as session,
            session.lock(f"table {target.relation.name}") if writes else nullcontext(),
        ):
            ledger = Ledger(session)
            name, exists = locate(session, target.relation)
            entry = replace(entry, table_name=str(name), started_at=now())
            if not writes:
                return write(source, ledger, Target.open(session, name, exists), options, entry)[0]
            entry = begin_load(ledger, entry)
            if journal.run_id():
                history = recent_loads(ledger, entry.table_name, entry.load_id - 1, RECENT - 1)
            try:
                result, entry = write(source, ledger, Target.open(session, name, exists), options, entry)
            except BaseException as error:
                with suppress(Error):  # the warehouse may be what failed
                    fail_load(ledger, _failed(entry, error))
                raise
            held = [asdict(row) for row in result.first_held]
            mend_flag(ledger)
            return result
    except BaseException as error:
        entry = entry if entry.status == "loaded" else _failed(entry, error)
        raise
    finally:
        if writes:
            journal.write("load", warehouse=warehouse.label, entries=[asdict(e) for e in (*history, entry)], held=held)


def _failed(entry: LoadEntry, error: BaseException) -> LoadEntry:
    # Only our own messages are known to be free of passwords and cell values.
    message = str(error) if isinstance(error, Error) else f"The load stopped with {type(error).__name__}."
    return replace(
        entry, status="halted" if isinstance(error, HaltError) else "failed", message=message, ended_at=now()
    )
