"""The load of an empty drop folder, which says nothing of any stored row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dwtools.capture.debezium import DebeziumFeed
from dwtools.core.names import find
from dwtools.core.notes import Note
from dwtools.core.task import task
from dwtools.core.types import UNKNOWN, Column
from dwtools.dialects import Workspace
from dwtools.ledger.ledger import now
from dwtools.ledger.loads import end_load
from dwtools.ledger.positions import Position
from dwtools.ledger.schema import COUNTS, SUSPENDED
from dwtools.loading.attempt import begin_attempt
from dwtools.loading.options import LoadOptions
from dwtools.loading.result import LoadResult
from dwtools.tables import Table
from dwtools.tables.frame import Frame, stage_arrow
from dwtools.tables.table import Reading


class NoRows(Table):
    """Columns of no type, and no rows."""

    is_whole = False

    def __init__(self, names: Sequence[str], folder: Table) -> None:
        self.names = names
        self.label = folder.label
        self.types = {name: type for name, type in folder.types.items() if find(name, names)}

    @classmethod
    def like(cls, position: Position, folder: Table, options: LoadOptions) -> Table:
        """Return an empty source with the columns of the table's last load."""
        if options.capture:
            feed = DebeziumFeed([], options.key, options.connector, rename=options.rename)
            feed.label = folder.label
            return feed
        return cls(list(position.state.columns), folder)

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        staged = stage_arrow(workspace, self.label, pa.schema((name, pa.string()) for name in self.names), [])
        parts = (part.label(f"t{part.name[1:]}") if part.name[0] == "v" else part for part in staged.raw.table.c)
        table = workspace.view(staged.raw.table.select().with_only_columns(*parts))
        columns = tuple(Column(name, UNKNOWN) for name in self.names)
        yield Reading.of(replace(staged, raw=replace(staged.raw, table=table, columns=columns)))


def without_deletes(options: LoadOptions, position: Position) -> LoadOptions:
    """Return the options under which a source without rows deletes nothing, and is no snapshot."""
    types = {name: type for name, type in options.types.items() if find(name, position.state.columns)}
    changes = {"missing": None if options.capture else "keep", "full": False, "as_of": None, "types": types}
    return options.model_copy(update={name: value for name, value in changes.items() if hasattr(options, name)})


def record_nothing(target: Table, source: str, run_id: str | None, dry_run: bool) -> LoadResult:
    """Record a load of nothing in the ledger. Before the first file there are no columns to make a table of."""
    with begin_attempt(target, source, run_id, writes=not dry_run) as attempt:
        name = attempt.entry.table_name
        rows = attempt.target().rows
        notes = (Note(f"No file has been loaded from {source} yet."), *task().notes)
        counts: dict[str, Any] = dict.fromkeys(COUNTS, 0)
        counts["held"] = len(attempt.ledger.rows(SUSPENDED, table_name=name, released_by=None))
        recorded: dict[str, Any] = {f"rows_{count}": n for count, n in counts.items()}
        attempt.entry = replace(
            attempt.entry, status="loaded", load_mode="full", ended_at=now(), target_rows=rows, notes=notes, **recorded
        )
        if not dry_run:
            end_load(attempt.ledger, attempt.entry)
    return LoadResult(
        table=name,
        source=source,
        mode="full",
        watermark=None,
        **counts,
        tagged=0,
        screens=(),
        rows=rows,
        schema_changes=(),
        notes=notes,
        dry_run=dry_run,
        seconds=attempt.entry.seconds,
        suspense=Frame(pa.table({"reason": pa.array([], pa.string())}), f"rows held from {name}"),
        first_held=(),
    )
