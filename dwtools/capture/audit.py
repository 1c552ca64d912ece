"""Trigger-based CDC: reading a table's changes from its audit table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.capture.audit_layer import fault_in, layer_of
from dwtools.capture.audit_offset import (
    SEQUENCE_COLUMN,
    START_COLUMN,
    Offset,
    Run,
    advance_offset,
    may_be_unread,
    offset_of,
    offset_to_resume,
    why_events_are_lost,
)
from dwtools.capture.feed import DELETE, EVENT_COLUMNS, Events, Request, TableFeed
from dwtools.core import types
from dwtools.core.errors import ConfigError, HaltError
from dwtools.core.names import find
from dwtools.core.types import Column
from dwtools.dialects import Condition, Expression, Raw, Session, TableName, Workspace, cast
from dwtools.dialects.sql import Verbatim
from dwtools.dialects.triggers import EVENT, SEQUENCE, Layer, State
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading


class AuditFeed(TableFeed):
    def __init__(self, source: Any) -> None:
        super().__init__(source, "audit")

    def read(self, workspace: Workspace, reading: Reading, request: Request) -> Events:
        """Return the unread rows of the audit table as events, or all of them if there is no offset to go on from."""
        assert reading.remote is not None
        session, table = reading.remote
        assert isinstance(table, TableName)
        layer = layer_of(session, table, reading.columns)
        if fault := fault_in(session, layer):
            raise self._needs_installing(fault)
        self._halt_if_row_security(session, layer)
        self._refuse_other_key(layer, request)

        state = layer.read_state(session)  # before the rows, so that a purge in between is noticed next time
        assert state is not None
        offset = offset_to_resume(session, layer, state, request.bookmark)
        if offset is None:
            return self._read_whole(workspace, session, layer, state, reading, request)

        wanted = Condition(lambda rows: may_be_unread(rows.c[SEQUENCE], offset))
        raw, rows = self._stage_audit_rows(workspace, session, layer, reading, request, wanted)
        rows = _unread_rows(workspace, rows, offset)
        reached = advance_offset(offset, _consecutive_runs(workspace, rows), state)
        return Events(self._stage_events(workspace, reading, raw, rows), reached.to_bookmark(state))

    def _read_whole(
        self, workspace: Workspace, session: Session, layer: Layer, state: State, reading: Reading, request: Request
    ) -> Events:
        """Return the whole audit table as events, and tell which of them are new and whether any were lost."""
        self._refuse_if_out_of_step(session, layer)
        raw, rows = self._stage_audit_rows(workspace, session, layer, reading, request, wanted=None)
        reached = advance_offset(Offset(), _consecutive_runs(workspace, rows), state)

        earlier = offset_of(session, layer, state, request.earlier)
        unread = sa.select(_unread_rows(workspace, rows, earlier).c.number) if earlier else None
        gap = why_events_are_lost(earlier, state) if request.bookmark else None

        rows = _without_orphans(workspace, rows, [reading.names.index(field.name) for field in layer.key])
        staged = self._stage_events(workspace, reading, raw, rows)
        return Events(staged, reached.to_bookmark(state), is_whole=True, unread=unread, gap=gap)

    def _stage_audit_rows(
        self,
        workspace: Workspace,
        session: Session,
        layer: Layer,
        reading: Reading,
        request: Request,
        wanted: Condition | None,
    ) -> tuple[Raw, sa.FromClause]:
        """Copy rows of the audit table into the workspace. Return them as staged, and as `_audit_rows` shows them."""
        own = (Column(EVENT, types.TEXT), SEQUENCE_COLUMN, START_COLUMN, Column(layer.flag_name, types.TEXT))
        former = _former_columns(session, layer, reading, request)
        raw = session.stage(workspace, layer.audit_table, (*reading.columns, *own, *former.values()), wanted)
        width = len(reading.columns)
        former_indexes = {index: staged_at for staged_at, index in enumerate(former, width + len(own))}
        return raw, _audit_rows(Staged(workspace, self.label, raw), width, former_indexes)

    def _stage_events(self, workspace: Workspace, reading: Reading, raw: Raw, rows: sa.FromClause) -> Staged:
        """Return audit rows in the order of their numbers, with the event columns in place of the layer's own."""
        values = (rows.c.event, rows.c.number, rows.c.start, sa.null())
        event_parts = [
            cast(value, column.type).label(f"v{index}")
            for index, (value, column) in enumerate(zip(values, EVENT_COLUMNS, strict=True), len(reading.columns))
        ]
        source_parts = [part for part in rows.c if part.name[0] in "vt"]
        events = workspace.keep(sa.select(*source_parts, *event_parts).order_by(rows.c.number), numbered=True)
        return Staged(workspace, self.label, replace(raw, table=events, columns=(*reading.columns, *EVENT_COLUMNS)))

    def _halt_if_row_security(self, session: Session, layer: Layer) -> None:
        if layer.hides_rows(session):
            raise HaltError(
                f"{self.label} has row security for this login, which its audit layer would bypass. "
                'Use a login that bypasses it, or load the table without capture= and with row_security="accept".',
                option=("capture", "row_security"),
            )

    def _refuse_other_key(self, layer: Layer, request: Request) -> None:
        """Refuse any key but the primary key, which is all that the triggers record of a deleted row."""
        key = [field.name for field in layer.key]
        if set(request.key) != set(key):
            raise ConfigError(
                f"The audit layer of {self.label} follows its primary key ({', '.join(key)}), but the load's key is "
                f"({', '.join(request.key)}). Leave key= out.",
                option="key",
            )

    def _refuse_if_out_of_step(self, session: Session, layer: Layer) -> None:
        """Refuse a whole read that would give other rows than the table has, since it would undo a repair."""
        if session.scalar(Verbatim(layer.differs())):
            raise self._needs_installing("has other rows than the current ones of its audit table")

    def _needs_installing(self, fault: str) -> ConfigError:
        return ConfigError(
            f"{self.label} {fault}. Install it again, which also catches up with what it missed: "
            f"dwtools audit install CONNECTION {self.table.relation}"
        )


def _former_columns(session: Session, layer: Layer, reading: Reading, request: Request) -> dict[int, Column]:
    """Return, by the index of each renamed column, the audit table's column that has its values from before that."""
    found = {}
    for index, column in enumerate(reading.columns):
        stored_name = request.stored_names.get(column.name, column.name)
        if find(stored_name, reading.names):
            continue
        recorded = {each.name: each for each in session.describe(layer.audit_table).columns}
        name = find(stored_name, recorded)
        if name and recorded[name].type == column.type:
            found[index] = recorded[name]
    return found


def _audit_rows(staged: Staged, width: int, former_indexes: Mapping[int, int]) -> sa.FromClause:
    """Return a view of the parts of the `width` source columns, then `event`, `number`, `start` and `flag`, typed.

    A staged column has a typed part, such as v0, a text part, such as t0, or both. `former_indexes` gives, for each
    renamed column, the index of the one that has its earlier values.
    """
    selected = []
    for index, prefix in product(range(width), "vt"):
        indexes = [index, former_indexes[index]] if index in former_indexes else [index]
        parts = _existing_parts(staged, [f"{prefix}{each}" for each in indexes])
        if parts:
            value = sa.func.coalesce(*parts) if len(parts) > 1 else parts[0]
            selected.append(value.label(f"{prefix}{index}"))
    for index, name in enumerate(("event", "number", "start", "flag"), width):
        type = staged.raw.columns[index].type
        parts = _existing_parts(staged, [f"v{index}", f"t{index}"])
        selected.append(sa.func.coalesce(*(cast(part, type) for part in parts)).label(name))
    return staged.workspace.view(sa.select(*selected))


def _existing_parts(staged: Staged, names: Sequence[str]) -> list[Expression]:
    return [part for part in map(staged.part, names) if part is not None]


def _unread_rows(workspace: Workspace, rows: sa.FromClause, offset: Offset) -> sa.FromClause:
    """Return the rows that are past the offset, or in one of its gaps."""
    new = sa.select(rows).where(rows.c.number > offset.high)
    if not offset.gaps:
        return workspace.view(new)
    bounds = pa.table({"low": [gap.low for gap in offset.gaps], "high": [gap.high for gap in offset.gaps]})
    gaps = workspace.receive(bounds.schema, bounds.to_batches())
    late = sa.select(rows).join(gaps, (rows.c.number >= gaps.c.low) & (rows.c.number <= gaps.c.high))
    return workspace.view(sa.union_all(new, late))


def _without_orphans(workspace: Workspace, rows: sa.FromClause, key: Sequence[int]) -> sa.FromClause:
    """Return each key's rows up to its last current version or tombstone.

    A closed version whose tombstone was purged would otherwise bring its row back to life.
    """
    parts = [rows.c[name] for i in key for name in (f"v{i}", f"t{i}") if name in rows.c]
    is_final = (rows.c.flag == "Y") | (rows.c.event == DELETE)
    final = sa.select(*parts, sa.func.max(rows.c.number).label("last")).where(is_final).group_by(*parts).subquery()
    same_key = (part.is_not_distinct_from(final.c[part.name]) for part in parts)
    return workspace.view(sa.select(rows).join(final, sa.and_(*same_key, rows.c.number <= final.c.last)))


def _consecutive_runs(workspace: Workspace, rows: sa.FromClause) -> list[Run]:
    """Return the rows' runs of consecutive sequence numbers, in order."""
    run = rows.c.number - sa.func.row_number().over(order_by=rows.c.number)  # the same for all the rows of a run
    numbered = sa.select(rows.c.number, rows.c.start, run.label("run")).subquery()
    number = numbered.c.number
    start = numbered.c.start
    low = sa.func.min(number)
    select = sa.select(low, sa.func.max(number), sa.func.arg_min(start, number), sa.func.arg_max(start, number))
    return [Run(*found) for found in workspace.fetch(select.group_by(numbered.c.run).order_by(low))]
