"""A feed's events, made to stand each on its own: a truncation becomes deletes, and a moved row gets its values."""

from collections.abc import Callable, Sequence
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import CHANGED_AT, DELETE, EVENT, LACKS, MOVE, SEQUENCE
from dwtools.capture.window import EARLY
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, Workspace, cast, latest, same
from dwtools.loading.batch import GONE, Batch
from dwtools.tables.staged import NUMBER

Truncation = tuple[int, datetime]
Stored = Callable[[Rows | None], sa.FromClause]  # the target's present rows: at least those with these keys, or all


def carries(events: sa.FromClause, name: str) -> Expression:
    return ~events.c[GONE] & ~func.coalesce(func.list_contains(_lacked(events), func.lower(name)), False)


def _lacked(events: sa.FromClause) -> Expression:
    return func.json_transform(func.lower(events.c[LACKS.name]), '["VARCHAR"]')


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
    before = stored(Rows(workspace, sa.select(*(moves.c[c.name] for c in key)), key))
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
            c.name: sa.case((is_filled & ~carries(events, c.name), ready.c[c.name]), else_=events.c[c.name])
            for c in values
        }
        filled[LACKS.name] = sa.case((is_filled, cast(sa.null(), types.TEXT)), else_=events.c[LACKS.name])
        joined = events.outerjoin(ready, events.c[NUMBER] == ready.c[NUMBER])
        events = workspace.keep(
            sa.select(*(filled.get(c.name, c).label(c.name) for c in events.c if c.name != "rowid")).select_from(joined)
        )
        moves = _without(workspace, moves, ready)
    return workspace.view(sa.select(*(c for c in events.c if c.name != "rowid")))


def _without(workspace: Workspace, moves: sa.FromClause, others: sa.FromClause) -> sa.TableClause:
    own = (column for column in moves.c if column.name != "rowid")
    return workspace.keep(sa.select(*own).where(moves.c[NUMBER].not_in(sa.select(others.c[NUMBER]))))
