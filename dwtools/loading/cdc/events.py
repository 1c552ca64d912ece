"""A feed's events, made to stand each on its own: a truncation becomes deletes, and an update waits for its row."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import CHANGED_AT, DELETE, EVENT, LACKS, MOVE, PATCH, SEQUENCE
from dwtools.capture.window import EARLY
from dwtools.dialects import Rows, Workspace, same
from dwtools.loading.batch import GONE, Batch, holding, replacing
from dwtools.loading.cdc.key_changes import Past
from dwtools.tables.staged import NUMBER, REASON

Truncation = tuple[int, datetime]
Stored = Callable[[], sa.FromClause]  # the target's rows that a truncation may end

_NO_EARLIER_ROW = (
    "The event builds on an earlier row of its key, which has not come, so it may lack values or have had another "
    "key. It waits for that row. If that will not come, load a snapshot of the row, with full=True."
)


def hold_without_earlier_row(batch: Batch, past: Past) -> Batch:
    """Hold each update that builds on an earlier row which neither the batch nor the target has."""
    workspace = batch.workspace
    key = batch.key
    events = batch.good
    is_patch = events.c[EVENT.name] == PATCH
    if not workspace.any(events, is_patch):
        return batch
    keys = workspace.view(sa.select(*(events.c[c.name] for c in key)).where(is_patch).distinct())
    near = Rows(workspace, sa.select(keys), key)
    names = [*(c.name for c in key), NUMBER, SEQUENCE.name, CHANGED_AT.name]
    patches = workspace.keep(sa.select(*(events.c[name] for name in names)).where(is_patch))
    doubted = workspace.keep(sa.select(patches).where(~past.knows(near, patches)))
    if not workspace.any(doubted):
        return batch

    starts = workspace.keep(sa.select(*(events.c[name] for name in names)).where(~events.c[GONE], ~is_patch))
    starts = workspace.keep(sa.select(starts).where(~past.has_ended(near, starts)))
    has_row = sa.exists().where(same(starts, doubted, key), starts.c[SEQUENCE.name] < doubted.c[SEQUENCE.name])
    held = workspace.keep(sa.select(doubted.c[NUMBER]).where(~has_row))
    reason = sa.case((batch.rows.c[NUMBER].in_(sa.select(held)), _NO_EARLIER_ROW))
    return replace(batch, rows=workspace.keep(holding(batch.rows, reason)))


def hold_moves_whole(workspace: Workspace, rows: sa.FromClause) -> sa.FromClause:
    """Hold the delete of a moved row's old key while the row is held and lacks values, since the old row has them."""
    is_held = (rows.c[EVENT.name] == MOVE) & rows.c[LACKS.name].is_not(None) & rows.c[REASON].is_not(None)
    held = workspace.keep(sa.select(rows.c[SEQUENCE.name]).where(is_held))
    if not workspace.any(held):
        return rows
    waits = rows.c[GONE] & sa.exists().where(held.c[SEQUENCE.name] == rows.c[SEQUENCE.name] + 1)
    reason = sa.case((waits, "This row's key changed, and the row is held under its new key. Correct that."))
    return workspace.view(replacing(rows, REASON, func.coalesce(rows.c[REASON], reason)))


def spell_out(batch: Batch, fresh: Sequence[Truncation], known: Sequence[Truncation], stored: Stored) -> sa.FromClause:
    """Return the batch's good events, and the deletes that truncations imply, which have no NUMBER."""
    events = batch.good
    if not fresh and not known:
        return events
    workspace = batch.workspace
    deletes = []
    for truncation in {*fresh, *known}:
        sequence, time = truncation
        keys = [sa.select(*(events.c[c.name] for c in batch.key)).where(events.c[SEQUENCE.name] < sequence)]
        if truncation in fresh:
            present = stored()
            keys.append(sa.select(*(present.c[c.name] for c in batch.key)))
        gone = sa.union_all(*keys).subquery()
        values: dict[str, object] = {c.name: gone.c[c.name] for c in batch.key}
        values |= {EVENT.name: DELETE, SEQUENCE.name: sequence, CHANGED_AT.name: time, GONE: True, EARLY: True}
        deletes.append(
            sa.select(*(sa.type_coerce(values.get(c.name), c.type).label(c.name) for c in events.c)).distinct()
        )
    return workspace.keep(sa.union_all(sa.select(events), *deletes))
