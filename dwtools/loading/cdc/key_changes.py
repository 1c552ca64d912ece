"""A row that changes its key takes the values that its event lacks from the row of its old key.

That is right only if the old row is known as it was just then. Otherwise the event is held. Events can come late, so a
table beside the target records each value that was taken, and a late event that would have changed one is held too.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import EVENT, LACKS, MOVE, PATCH, SEQUENCE
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, cast, latest, same
from dwtools.loading.batch import GONE, Batch, carries, holding
from dwtools.loading.changeset import Change, Need
from dwtools.loading.target import Target
from dwtools.tables.staged import BAD_KEY, NUMBER

NEVER = -1  # the sequence number of a value that no event has carried
LAST = "dw__last"  # the sequence number of the last event that was applied to a key
IS_LIVE = "dw__is_live"

# The table of taken values, and its columns after the old key. This is a stored format.
MOVES = "dw_moves_{}"
_COLUMN = Column("dw_column", types.TEXT)
_GIVEN = Column("dw_given", SEQUENCE.type)  # the event that gave the value
TAKEN = (SEQUENCE, _COLUMN, _GIVEN)  # SEQUENCE is the delete of the old key

TOO_LATE = (
    "The event came after its row had taken another key, and with it an older value. Load a snapshot of the table, "
    "without this event and with full=True."
)
_OLD_ROW_UNKNOWN = (
    "The event changes a key and lacks values, so it builds on an earlier row of the old key, which has not come or is "
    "gone. It waits for that row's delete. If that will not come, load a snapshot of the row, with full=True."
)


def given_by(index: int) -> str:
    """Return the name of the working column with the sequence number of the event that gave a value."""
    return f"dw__given{index}"


class Past(Protocol):
    """What a target knows from the events that it has had."""

    def rows(self, near: Rows) -> sa.FromClause:
        """Return each key with LAST, IS_LIVE, and the batch's other columns, each with its `given_by`."""

    def has_applied(self, near: Rows, events: sa.FromClause) -> Expression:
        """Return whether the target needs none of the values that an event lacks, as when it has had the event."""

    def knows(self, near: Rows, events: sa.FromClause) -> Expression:
        """Return whether the target has had the row that an event builds on."""

    def has_ended(self, near: Rows, events: sa.FromClause) -> Expression:
        """Return whether the target has had a delete of an event's key, later than the event."""


@dataclass(frozen=True)
class Moved:
    batch: Batch
    changes: list[Change]
    needs: list[Need]


def follow_key_changes(batch: Batch, target: Target, past: Past, is_ordered: bool, starts_afresh: bool) -> Moved:
    """Give each moved row the values that it lacks, or hold it. To start afresh is to forget the taken values."""
    workspace = batch.workspace
    if is_ordered:  # so no event is late
        return Moved(_fill(batch, past, is_ordered)[0], [], [])

    changes = []
    moves = target.beside(MOVES)
    if moves.rows and starts_afresh:
        changes.append(Change.clear(workspace, moves.name))
    elif moves.rows:
        batch = _hold_too_late(batch, moves)
    batch, taken = _fill(batch, past, is_ordered)
    if not taken:
        return Moved(batch, changes, [])
    columns = (*batch.key, *TAKEN)
    rows = workspace.keep(sa.union_all(*taken))
    changes.append(Change("insert", moves.name, Rows(workspace, sa.select(rows), columns)))
    return Moved(batch, changes, [Need(moves, columns, rows, (batch.key,))])


def _hold_too_late(batch: Batch, moves: Target) -> Batch:
    """Return the batch with each event held that would have changed a value which a moved row has taken."""
    workspace = batch.workspace
    events = batch.good
    near = Rows(workspace, sa.select(*(events.c[column.name] for column in batch.key)), batch.key)
    taken = workspace.keep(sa.select(moves.snapshot(workspace, (*batch.key, *TAKEN), near)))
    gives_value = (
        (taken.c[_COLUMN.name] == column.name) & carries(events, column.name) for column in batch.value_columns
    )
    late = sa.select(events.c[NUMBER]).where(
        same(events, taken, batch.key),
        events.c[SEQUENCE.name] > taken.c[_GIVEN.name],
        events.c[SEQUENCE.name] < taken.c[SEQUENCE.name],
        sa.or_(events.c[EVENT.name] == MOVE, *gives_value),
    )
    return _held(batch, workspace.keep(late), TOO_LATE)


def _fill(batch: Batch, past: Past, is_ordered: bool) -> tuple[Batch, list[sa.Select[object]]]:
    """Return the batch with its moved rows filled in or held, and the rows that record what they took."""
    workspace = batch.workspace
    key = batch.key
    events = batch.good
    lacking = workspace.keep(sa.select(events).where(events.c[EVENT.name] == MOVE, events.c[LACKS.name].is_not(None)))
    if not workspace.any(lacking):
        return batch, []
    deletes = _deletes_of(batch, lacking)
    keys = sa.union(*(sa.select(*(rows.c[column.name] for column in key)) for rows in (lacking, deletes)))
    near = Rows(workspace, sa.select(workspace.keep(keys)), key)
    stored = past.rows(near)

    is_needless = past.has_applied(near, lacking)
    if is_ordered:  # a new key that is stored already was put there by a repair
        is_first = ~sa.exists().where(same(events, lacking, key), events.c[SEQUENCE.name] < lacking.c[SEQUENCE.name])
        is_needless |= is_first & sa.exists().where(same(stored, lacking, key), stored.c[IS_LIVE])
    waiting = workspace.keep(sa.select(lacking).where(~is_needless))

    taken: list[sa.Select[object]] = []
    while workspace.any(waiting):  # each round follows one more change of key
        old_rows = _old_rows(batch, stored, deletes, waiting)
        if not workspace.any(old_rows):
            return _held(batch, waiting, _OLD_ROW_UNKNOWN), taken
        taken += _taken(batch, waiting, old_rows)
        batch = _filled(batch, old_rows)
        waiting = workspace.keep(sa.select(waiting).where(waiting.c[NUMBER].not_in(sa.select(old_rows.c[NUMBER]))))
    return batch, taken


def _deletes_of(batch: Batch, moves: sa.FromClause) -> sa.FromClause:
    """Return each move's NUMBER, with the key and the sequence number of the delete that goes with it."""
    events = batch.good
    select = sa.select(moves.c[NUMBER], events.c[SEQUENCE.name], *(events.c[column.name] for column in batch.key))
    found = select.where(events.c[GONE], events.c[SEQUENCE.name] + 1 == moves.c[SEQUENCE.name])
    # Where numbers come only from a clock, several deletes may have one, and then none is known to be the row's own.
    counted = found.add_columns(func.count().over(partition_by=moves.c[NUMBER]).label("dw__deletes")).subquery()
    return batch.workspace.keep(sa.select(counted).where(counted.c.dw__deletes == 1))


def _old_rows(batch: Batch, stored: sa.FromClause, deletes: sa.FromClause, waiting: sa.FromClause) -> sa.FromClause:
    """Return the `waiting` moves whose old rows are known: NUMBER, the delete, and each value with its `given_by`."""
    workspace = batch.workspace
    key = batch.key
    values = batch.value_columns
    events = batch.good
    sequence = events.c[SEQUENCE.name]

    def is_before_delete(rows: sa.FromClause) -> Expression:
        return same(rows, deletes, key) & (rows.c[SEQUENCE.name] < deletes.c[SEQUENCE.name])

    unblocked = sa.select(
        deletes.c[NUMBER],
        func.max(sequence).filter(events.c[GONE]).label("dw__ended"),
        func.max(sequence).filter(~events.c[GONE], events.c[EVENT.name] != PATCH).label("dw__started"),
        *(latest(events.c[c.name], sequence, carries(events, c.name)).label(c.name) for c in values),
        *(func.max(sequence).filter(carries(events, c.name)).label(given_by(i)) for i, c in enumerate(values)),
    ).where(
        deletes.c[NUMBER].in_(sa.select(waiting.c[NUMBER])),
        ~sa.exists().where(is_before_delete(waiting)),
        ~sa.exists().where(is_before_delete(batch.rows), batch.is_suspended, ~batch.rows.c[BAD_KEY]),
    )
    joined = deletes.outerjoin(events, is_before_delete(events))
    fresh = workspace.keep(unblocked.select_from(joined).group_by(deletes.c[NUMBER]))

    select = sa.select(*(deletes.c[name] for name in (NUMBER, SEQUENCE.name, *(column.name for column in key))))
    for index, column in enumerate(values):
        was_given = func.coalesce(sa.case((stored.c[IS_LIVE], stored.c[given_by(index)])), NEVER)
        is_fresh = fresh.c[given_by(index)] >= was_given
        value = sa.case((is_fresh, fresh.c[column.name]), (stored.c[IS_LIVE], stored.c[column.name]))
        given = func.greatest(fresh.c[given_by(index)], was_given)
        select = select.add_columns(value.label(column.name), given.label(given_by(index)))
    last = func.coalesce(stored.c[LAST], NEVER)
    started = func.greatest(fresh.c.dw__started, sa.case((stored.c[IS_LIVE], last)))
    ended = func.greatest(fresh.c.dw__ended, sa.case((stored.c[IS_LIVE], NEVER - 1), else_=last))
    is_known = (last < deletes.c[SEQUENCE.name]) & (started > ended)
    joined = deletes.join(fresh, same(deletes, fresh, [NUMBER])).outerjoin(stored, same(deletes, stored, key))
    return workspace.keep(select.select_from(joined).where(is_known))


def _taken(batch: Batch, moves: sa.FromClause, old_rows: sa.FromClause) -> list[sa.Select[object]]:
    """Select a row of the table of taken values for each value that a move lacks."""
    return [
        sa.select(
            *(old_rows.c[part.name] for part in (*batch.key, SEQUENCE)),
            cast(column.name, types.TEXT).label(_COLUMN.name),
            cast(old_rows.c[given_by(index)], _GIVEN.type).label(_GIVEN.name),
        ).where(same(old_rows, moves, [NUMBER]), ~carries(moves, column.name))
        for index, column in enumerate(batch.value_columns)
    ]


def _filled(batch: Batch, old_rows: sa.FromClause) -> Batch:
    """Return the batch with the values that its moved rows lack taken from their old rows."""
    rows = batch.rows
    is_filled = old_rows.c[NUMBER].is_not(None)
    filled: dict[str, Expression] = {LACKS.name: sa.case((~is_filled, rows.c[LACKS.name]))}
    for column in batch.value_columns:
        takes = is_filled & ~carries(rows, column.name)
        filled[column.name] = sa.case((takes, old_rows.c[column.name]), else_=rows.c[column.name])
    select = sa.select(*(filled.get(column.name, column).label(column.name) for column in rows.c))
    joined = rows.outerjoin(old_rows, same(rows, old_rows, [NUMBER]))
    return replace(batch, rows=batch.workspace.keep(select.select_from(joined)))


def _held(batch: Batch, events: sa.FromClause, reason: str) -> Batch:
    if not batch.workspace.any(events):
        return batch
    is_held = batch.rows.c[NUMBER].in_(sa.select(events.c[NUMBER]))
    return replace(batch, rows=batch.workspace.keep(holding(batch.rows, sa.case((is_held, reason)))))
