"""The first half of the write path: from a source to a batch of typed rows, each with its fate."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Workspace, cast, same
from dwtools.ledger.loads import Position
from dwtools.loading.batch import Batch, screen, sort_out
from dwtools.loading.capturing import Capture, Verification, settle
from dwtools.loading.options import LoadOptions
from dwtools.loading.suspense import Suspense, point_of
from dwtools.loading.target import Target
from dwtools.tables import Table
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.conversion.text import Habits
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON, UNSPLIT, ZEROED, Staged


@dataclass(frozen=True)
class Intake:
    capture: Capture
    staged: Staged
    batch: Batch
    cursor: Column | None
    habits: Habits
    untyped: list[str]  # the target's columns that, until now, no value has given a type


def take_in(
    workspace: Workspace,
    source: Table,
    target: Target,
    position: Position | None,
    suspense: Suspense,
    options: LoadOptions,
    verification: Verification | None,
    now: datetime,
) -> Intake:
    only = verification.keys if verification else None
    with source.open(workspace) as reading:
        capture = settle(source, reading, target, position, suspense.points, options, verification, now)
        window, last = capture.window, capture.last
        cursor = next(
            (c for c in reading.columns if capture.cursor and capture.names.get(c.name) == capture.cursor), None
        )
        staged = reading.stage(capture.names, only or window.range(cursor))

    untyped = [
        n for n in (last.untyped if last else ()) if n in target.columns and target.columns[n].type == types.TEXT
    ]
    typed = convert(
        staged,
        declared=capture.declared,
        stored={name: column.type for name, column in target.columns.items() if name not in untyped},
        key=capture.key,
        remembered=Habits(last.date_order, last.decimal) if last else Habits(),
    )

    def in_window(typed: Typed) -> tuple[sa.FromClause, list[Column], Column | None]:
        by_name = {column.name: column for column in typed.columns}
        key, cursor = [by_name[name] for name in capture.key], by_name[capture.cursor] if capture.cursor else None
        rows = window.select(workspace, typed.rows, cursor, source.label)
        if only:
            is_wanted = sa.exists().where(same(only.select.subquery(), rows, key)) & ~rows.c[BAD_KEY]
            rows = workspace.keep(sa.select(rows).where(is_wanted))
        return rows, key, cursor

    def is_read_again(held: dict[str, Any]) -> bool:
        """Whether a held row would be in this batch if its source still had it."""
        if only:
            return False
        if window.mode == "interval":
            return capture.is_complete and window.covers(point_of(held))
        return capture.is_complete or options.full

    rows, key, cursor = in_window(typed)
    if not verification or verification.columns is None:
        suspense.carry(staged, rows, key, is_read_again)
    if not verification and (retried := suspense.to_retry(typed.columns)):
        typed = _with(workspace, typed, retried, capture)
        rows, key, cursor = in_window(typed)
    batch = sort_out(workspace, screen(workspace, rows, typed.columns, key, target), typed.columns, key)
    return Intake(capture, staged, batch, cursor, typed.habits, untyped)


def _with(workspace: Workspace, fresh: Typed, retried: Staged, capture: Capture) -> Typed:
    """The fresh rows and the held ones together, under types that hold both."""
    stored = {column.name: column.type for column in fresh.columns}
    again = convert(retried, declared=capture.declared, stored=stored, key=capture.key)
    selects = [
        sa.select(
            *(cast(typed.rows.c[c.name], c.type).label(c.name) for c in again.columns),
            *(typed.rows.c[name] for name in (NUMBER, LINE, REASON, BAD_KEY, UNSPLIT, ZEROED)),
        )
        for typed in (fresh, again)
    ]
    return replace(fresh, rows=workspace.view(sa.union_all(*selects)), columns=again.columns, misfits={})
