"""A feed's events, made to stand each on its own: a truncation becomes deletes, and a moved row gets its values."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import CHANGED_AT, DELETE, EVENT, LACKS, MOVE, PATCH, SEQUENCE
from dwtools.capture.window import EARLY
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, Workspace, cast, latest, same
from dwtools.loading.batch import GONE, Batch, carries, holding, replacing
from dwtools.tables.staged import NUMBER, REASON

Truncation = tuple[int, datetime]
Stored = Callable[[Rows | None], sa.FromClause]  # the target's present rows: at least those with these keys, or all

Knows = Callable[[Rows, sa.FromClause], Expression]  # whether the target has had the row of an event with these keys

_NO_EARLIER_ROW = (
    "The event builds on an earlier row of its key, which has not come, so it may lack values or have had another "
    "key. It waits for that row. If that will not come, load a snapshot of the row, with full=True."
)


def hold_without_earlier_row(batch: Batch, stored: Stored, knows: Knows, has_ended: Knows) -> Batch:
    """Hold each event that builds on an earlier row which neither the batch nor the target has.

    `has_ended` tells whether the target has had a delete of an event's key, later than the event.
    """
    workspace, key, events = batch.workspace, batch.key, batch.good
    kind = events.c[EVENT.name]
    builds = (kind == PATCH) | ((kind == MOVE) & events.c[LACKS.name].is_not(None))
    if not workspace.any(events, builds):
        return batch
    keys = workspace.view(sa.select(*(events.c[c.name] for c in key)).where(builds | events.c[GONE]).distinct())
    near = Rows(workspace, sa.select(keys), key)
    names = [*(c.name for c in key), NUMBER, EVENT.name, SEQUENCE.name, CHANGED_AT.name]
    doubted = workspace.keep(sa.select(*(events.c[name] for name in names)).where(builds))
    doubted = workspace.keep(sa.select(doubted).where(~knows(near, doubted)))
    if not workspace.any(doubted):
        return batch

    present = stored(near)
    stored_keys = workspace.keep(sa.select(*(present.c[c.name] for c in key)))
    deletes = workspace.keep(sa.select(*(events.c[name] for name in names)).where(events.c[GONE]))
    starts = workspace.keep(sa.select(*(events.c[name] for name in names)).where(~events.c[GONE], kind != PATCH))
    ended = workspace.keep(sa.select(starts.c[NUMBER]).where(has_ended(near, starts)))

    def has_earlier_start(rows: sa.FromClause, *conditions: Expression) -> Expression:
        is_earlier = starts.c[SEQUENCE.name] < rows.c[SEQUENCE.name]
        return sa.exists().where(same(starts, rows, key), is_earlier, *conditions).correlate(rows)

    # A move that is held is no start for the events after it, so each round follows one more change of key.
    while True:
        had_row = has_earlier_start(deletes) | sa.exists().where(same(stored_keys, deletes, key))
        arrivals = sa.select(deletes.c[SEQUENCE.name] + 1).where(had_row)
        is_move = doubted.c[EVENT.name] == MOVE
        has_row = has_earlier_start(doubted, starts.c[NUMBER].not_in(sa.select(ended)))
        is_founded = sa.case((is_move, doubted.c[SEQUENCE.name].in_(arrivals)), else_=has_row)
        held = workspace.keep(sa.select(doubted.c[NUMBER]).where(~is_founded))
        if not workspace.any(starts, starts.c[NUMBER].in_(sa.select(held))):
            break
        starts = _without(workspace, starts, held)
    reason = sa.case((batch.rows.c[NUMBER].in_(sa.select(held)), _NO_EARLIER_ROW))
    return replace(batch, rows=workspace.keep(holding(batch.rows, reason)))


def hold_moves_whole(workspace: Workspace, rows: sa.FromClause) -> sa.FromClause:
    """While a moved row that lacks values is held, so is the delete of the old key, whose row has them."""
    is_held = (rows.c[EVENT.name] == MOVE) & rows.c[LACKS.name].is_not(None) & rows.c[REASON].is_not(None)
    held = workspace.keep(sa.select(rows.c[SEQUENCE.name]).where(is_held))
    if not workspace.any(held):
        return rows
    waits = rows.c[GONE] & sa.exists().where(held.c[SEQUENCE.name] == rows.c[SEQUENCE.name] + 1)
    reason = sa.case((waits, "This row's key changed, and the row is held under its new key. Correct that."))
    return workspace.view(replacing(rows, REASON, func.coalesce(rows.c[REASON], reason)))


def spell_out(batch: Batch, fresh: Sequence[Truncation], known: Sequence[Truncation], stored: Stored) -> sa.FromClause:
    """The batch's good events, and the deletes that truncations imply, which have no NUMBER."""
    events = _with_moved_values(batch, stored)
    if not fresh and not known:
        return events
    workspace, deletes = batch.workspace, []
    for truncation in {*fresh, *known}:
        sequence, time = truncation
        keys = [sa.select(*(events.c[c.name] for c in batch.key)).where(events.c[SEQUENCE.name] < sequence)]
        if truncation in fresh:
            present = stored(None)
            keys.append(sa.select(*(present.c[c.name] for c in batch.key)))
        gone = sa.union_all(*keys).subquery()
        values: dict[str, object] = {c.name: gone.c[c.name] for c in batch.key}
        values |= {EVENT.name: DELETE, SEQUENCE.name: sequence, CHANGED_AT.name: time, GONE: True, EARLY: True}
        deletes.append(
            sa.select(*(sa.type_coerce(values.get(c.name), c.type).label(c.name) for c in events.c)).distinct()
        )
    return workspace.keep(sa.union_all(sa.select(events), *deletes))


def _with_moved_values(batch: Batch, stored: Stored) -> sa.FromClause:
    """A row that changed its key takes what it lacks from the old key. Each round follows one more change of key."""
    workspace, key, events = batch.workspace, batch.key, batch.good
    values = [column for column in batch.columns if column not in key]
    is_waiting = (events.c[EVENT.name] == MOVE) & events.c[LACKS.name].is_not(None)
    waiting = workspace.keep(sa.select(events.c[NUMBER], events.c[SEQUENCE.name]).where(is_waiting))
    moves = workspace.keep(
        sa.select(waiting.c[NUMBER], events.c[SEQUENCE.name], *(events.c[c.name] for c in key)).where(
            events.c[GONE], events.c[SEQUENCE.name] + 1 == waiting.c[SEQUENCE.name]
        )
    )
    # Where numbers come only from a clock, several deletes may have one, and then none is known to be the row's own.
    if (twice := workspace.repeated(moves, [Column(NUMBER, types.INTEGER)])) is not None:
        moves = _without(workspace, moves, twice)
    if not workspace.any(moves):
        return events
    near = events.c[NUMBER].in_(sa.select(moves.c[NUMBER]))
    keys = sa.union(*(sa.select(*(t.c[c.name] for c in key)).where(w) for t, w in ((moves, sa.true()), (events, near))))
    before = stored(Rows(workspace, sa.select(keys.subquery()), key))
    # A new key that is stored already was put there by a repair, which may also have given the old key to another row.
    others = events.alias()
    is_first = ~sa.exists().where(same(others, events, key), others.c[SEQUENCE.name] < events.c[SEQUENCE.name])
    ahead = workspace.keep(
        sa.select(events.c[NUMBER], *(func.any_value(before.c[c.name]).label(c.name) for c in values))
        .where(near, same(before, events, key), is_first)
        .group_by(events.c[NUMBER])
    )
    while workspace.any(moves):
        earlier = same(events, moves, key) & (events.c[SEQUENCE.name] < moves.c[SEQUENCE.name])
        others = moves.alias("others")
        blocked = sa.select(moves.c[NUMBER]).where(earlier, events.c[NUMBER] == others.c[NUMBER])
        found = (
            sa.select(
                moves.c[NUMBER],
                *(
                    sa.case(
                        (
                            func.bool_or(events.c[SEQUENCE.name].is_not(None) & carries(events, c.name)),
                            latest(events.c[c.name], events.c[SEQUENCE.name], carries(events, c.name)),
                        ),
                        else_=func.any_value(before.c[c.name]),
                    ).label(c.name)
                    for c in values
                ),
                func.count(events.c[SEQUENCE.name]).label("dw__events"),
                func.count(before.c[NUMBER]).label("dw__stored"),
            )
            .select_from(moves.outerjoin(events, earlier).outerjoin(before, same(before, moves, key)))
            .where(moves.c[NUMBER].not_in(blocked.correlate(None)))
            .group_by(moves.c[NUMBER])
        )
        ready = workspace.keep(found)
        # If the old key is unknown, as when the events come a second time, the row still lacks those values.
        is_filled = func.coalesce(ready.c.dw__events + ready.c.dw__stored > 0, False)
        filled = {
            c.name: sa.case(
                (is_filled & ~carries(events, c.name), func.coalesce(ahead.c[c.name], ready.c[c.name])),
                else_=events.c[c.name],
            )
            for c in values
        }
        filled[LACKS.name] = sa.case((is_filled, cast(sa.null(), types.TEXT)), else_=events.c[LACKS.name])
        joined = events.outerjoin(ready, same(events, ready, [NUMBER])).outerjoin(ahead, same(events, ahead, [NUMBER]))
        events = workspace.keep(sa.select(*(filled.get(c.name, c).label(c.name) for c in events.c)).select_from(joined))
        moves = _without(workspace, moves, ready)
    return events


def _without(workspace: Workspace, moves: sa.FromClause, others: sa.FromClause) -> sa.TableClause:
    return workspace.keep(sa.select(moves).where(moves.c[NUMBER].not_in(sa.select(others.c[NUMBER]))))
