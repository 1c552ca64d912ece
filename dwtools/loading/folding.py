"""Folding a feed's events into one row for each key, whatever order they come in and however often.

A table beside the target keeps each key's last sequence number, deleted or not, and for any column that the last event
lacked, the number of the event that gave its value.
"""

from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import LACKS, SEQUENCE
from dwtools.capture.window import EARLY
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, as_map, cast, json_of, latest, same
from dwtools.loading.batch import FAILED, GONE, OUTCOME, STAMP, SUPERSEDED, Batch, carries
from dwtools.loading.changes import Change, Need, rewrite
from dwtools.loading.events import hold_without_earlier_row, spell_out
from dwtools.loading.intake import Intake
from dwtools.loading.target import Target
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON

_DELETED, _OLDER = Column("dw_deleted", types.BOOLEAN), Column("dw_older", types.TEXT)
_NEVER = -1  # the sequence number of a value that no event has carried


@dataclass(frozen=True)
class Folded:
    batch: Batch  # a key's last event holds its row, and the others are superseded
    changes: list[Change]
    needs: list[Need]


def fold(intake: Intake, batch: Batch, target: Target) -> Folded:
    workspace, key, capture = batch.workspace, batch.key, intake.capture
    values = [column for column in batch.columns if column not in key]
    positions, remembered = target.beside("dw_positions_{}"), (*key, SEQUENCE, _DELETED, _OLDER)
    is_fresh = capture.window.mode == "full" or capture.last is None or not capture.continues
    changes = [Change.clear(workspace, positions.name)] if is_fresh and positions.rows else []
    if is_fresh:
        positions = replace(positions, rows=0)

    def stored_rows(near: Rows | None) -> sa.FromClause:
        return target.snapshot(workspace, batch.columns, near)

    def knows(near: Rows, events: sa.FromClause) -> Expression:
        rows = workspace.keep(sa.select(target.snapshot(workspace, key, near)))
        applied = workspace.keep(sa.select(positions.snapshot(workspace, (*key, SEQUENCE), near)))
        is_past = applied.c[SEQUENCE.name] >= events.c[SEQUENCE.name]
        return sa.exists().where(same(rows, events, key)) | sa.exists().where(same(applied, events, key), is_past)

    def has_ended(near: Rows, events: sa.FromClause) -> Expression:
        applied = workspace.keep(sa.select(positions.snapshot(workspace, (*key, SEQUENCE, _DELETED), near)))
        is_later = applied.c[SEQUENCE.name] > events.c[SEQUENCE.name]
        return sa.exists().where(same(applied, events, key), applied.c[_DELETED.name], is_later)

    batch = hold_without_earlier_row(batch, stored_rows, knows, has_ended)
    events = spell_out(batch, intake.truncations, capture.truncations, stored_rows)
    is_plain = not intake.truncations and not workspace.any(events, events.c[LACKS.name].is_not(None))
    if capture.window.mode == "full" and is_plain and workspace.repeated(batch.rows, key) is None:
        return Folded(batch, changes, [])

    sequence, tags = events.c[SEQUENCE.name], [name for name in (FAILED, STAMP, OUTCOME, LINE) if name in events.c]
    last = workspace.keep(
        sa.select(
            *(events.c[c.name] for c in key),
            *(latest(events.c[c.name], sequence, carries(events, c.name)).label(c.name) for c in values),
            *(func.max(sequence).filter(carries(events, c.name)).label(f"dw__at{i}") for i, c in enumerate(values)),
            *(latest(events.c[name], sequence).label(name) for name in (NUMBER, GONE, EARLY, *tags)),
            func.max(sequence).label(SEQUENCE.name),
        ).group_by(*(events.c[c.name] for c in key))
    )
    keys = workspace.view(sa.union(*(sa.select(*(rows.c[c.name] for c in key)) for rows in (last, batch.rows))))
    near = Rows(workspace, sa.select(keys), key)
    snapshot = target.snapshot(workspace, batch.columns, near)
    stored = workspace.keep(
        sa.select(*(snapshot.c[c.name] for c in batch.columns), sa.true().label("dw__found"))
        .where(sa.exists().where(same(snapshot, last, key)))
        .ext(sa.dialects.postgresql.distinct_on(*(snapshot.c[c.name] for c in key)))
    )
    snapshot = earlier = workspace.view(sa.select(positions.snapshot(workspace, remembered, near)))
    known = workspace.keep(
        sa.select(*(snapshot.c[c.name] for c in remembered)).where(sa.exists().where(same(snapshot, last, key)))
    )

    was = known.c[SEQUENCE.name]
    is_late = func.coalesce(last.c[SEQUENCE.name] < was, False)
    now = func.greatest(last.c[SEQUENCE.name], was)
    gone = sa.case((is_late, known.c[_DELETED.name] | stored.c.dw__found.is_(None)), else_=last.c[GONE])
    folded: dict[str, Expression] = {}
    older: dict[str, tuple[Expression, Expression]] = {}
    for i, column in enumerate(values):
        given = last.c[f"dw__at{i}"]
        kept = func.coalesce(
            cast(func.map_extract_value(as_map(known.c[_OLDER.name]), column.name), SEQUENCE.type), was
        )
        is_new = given >= func.coalesce(kept, _NEVER)
        folded[column.name] = sa.case((is_new, last.c[column.name]), else_=stored.c[column.name])
        at = func.coalesce(func.greatest(given, kept), _NEVER)
        older[column.name] = (~gone & (at < now), cast(at, types.TEXT))
    rows = workspace.keep(
        sa.select(
            *(last.c[name] for name in (*(c.name for c in key), NUMBER, EARLY, *tags)),
            *(value.label(name) for name, value in folded.items()),
            now.label(SEQUENCE.name),
            gone.label(_DELETED.name),
            json_of(older).label(_OLDER.name),
            (is_late & sa.and_(sa.true(), *(v.is_not_distinct_from(stored.c[n]) for n, v in folded.items()))).label(
                SUPERSEDED
            ),
        ).select_from(last.outerjoin(stored, same(last, stored, key)).outerjoin(known, same(last, known, key)))
    )
    needs = []
    if capture.window.mode != "full" and workspace.any(rows):
        changes += rewrite(workspace, positions.name, known, rows, remembered, len(key))
        needs.append(Need(positions, remembered, rows, (key,)))
    return Folded(_in_place(batch, rows, earlier), changes, needs)


def _in_place(batch: Batch, folded: sa.FromClause, positions: sa.FromClause) -> Batch:
    """Each key's row takes the place of its last event. A held event waits no longer once a later one says it all."""
    rows = batch.rows
    is_outdated = sa.or_(
        *(
            sa.exists().where(
                same(rows, at, batch.key), rows.c[SEQUENCE.name] < at.c[SEQUENCE.name], at.c[_OLDER.name].is_(None)
            )
            for at in (folded, positions)
        )
    )
    superseded = rows.c[SUPERSEDED] | rows.c[REASON].is_(None) | (~rows.c[BAD_KEY] & is_outdated)
    is_last = sa.exists().where(folded.c[NUMBER] == rows.c[NUMBER])
    others = sa.select(*((superseded if c.name == SUPERSEDED else c).label(c.name) for c in rows.c))
    own: dict[str, Expression] = {**dict(folded.c.items()), GONE: folded.c[_DELETED.name], BAD_KEY: sa.false()}
    lasts = sa.select(*(own.get(name, sa.null()).label(name) for name in others.selected_columns.keys()))  # noqa: SIM118
    return replace(batch, rows=batch.workspace.keep(sa.union_all(others.where(~is_last), lasts)))
