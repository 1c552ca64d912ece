"""Folding a feed's events into one row for each key, whatever order they come in and however often."""

from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import LACKS, SEQUENCE
from dwtools.capture.window import EARLY
from dwtools.core import types
from dwtools.dialects import Expression, Rows, cast, json_of, latest, same
from dwtools.loading.batch import FAILED, GONE, OUTCOME, STAMP, SUPERSEDED, Batch, carries
from dwtools.loading.cdc.events import hold_without_earlier_row, spell_out
from dwtools.loading.cdc.key_changes import NEVER, TOO_LATE, follow_key_changes
from dwtools.loading.cdc.positions import DELETED, OLDER, POSITIONS, TablePast, given_at
from dwtools.loading.changeset import Change, Need, rewrite
from dwtools.loading.conformed import Conformed
from dwtools.loading.target import Target
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON

_TAGS = (FAILED, STAMP, OUTCOME, LINE)


@dataclass(frozen=True)
class Folded:
    batch: Batch  # a key's last event holds its row, and the others are superseded
    changes: list[Change]
    needs: list[Need]


def fold(conformed: Conformed, batch: Batch, target: Target, is_ordered: bool) -> Folded:
    """Return a batch of events as one row for each key, with the changes to the tables that remember them."""
    workspace = batch.workspace
    key = batch.key
    extract = conformed.extract
    positions = target.beside(POSITIONS)
    remembered = (*key, SEQUENCE, DELETED, OLDER)
    is_fresh = extract.window.mode == "full" or extract.last is None or not extract.continues
    changes = [Change.clear(workspace, positions.name)] if is_fresh and positions.rows else []
    if is_fresh:
        positions = replace(positions, rows=0)

    past = TablePast(batch, target, positions)
    moved = follow_key_changes(batch, target, past, is_ordered, starts_afresh=is_fresh)
    changes += moved.changes
    batch = hold_without_earlier_row(moved.batch, past)
    events = spell_out(batch, conformed.truncations, extract.truncations, lambda: target.snapshot(workspace, key, None))
    is_plain = not conformed.truncations and not workspace.any(events, events.c[LACKS.name].is_not(None))
    if extract.window.mode == "full" and is_plain and workspace.repeated(batch.rows, key) is None:
        return Folded(batch, changes, moved.needs)

    last = _last_of_each_key(batch, events)
    keys = workspace.view(sa.union(*(sa.select(*(rows.c[c.name] for c in key)) for rows in (last, batch.rows))))
    near = Rows(workspace, sa.select(keys), key)
    stored = _stored_rows(batch, target, near, last)
    earlier = workspace.view(sa.select(positions.snapshot(workspace, remembered, near)))
    has_events = sa.exists().where(same(earlier, last, key))
    known = workspace.keep(sa.select(*(earlier.c[c.name] for c in remembered)).where(has_events))
    rows = _over_stored(batch, last, stored, known)
    needs = list(moved.needs)
    if extract.window.mode != "full" and workspace.any(rows):
        changes += rewrite(workspace, positions.name, known, rows, remembered, len(key))
        needs.append(Need(positions, remembered, rows, (key,)))
    return Folded(_in_place(batch, rows, earlier), changes, needs)


def _stored_rows(batch: Batch, target: Target, near: Rows, last: sa.FromClause) -> sa.FromClause:
    """Return one stored row for each key in `last` that the table has."""
    snapshot = target.snapshot(batch.workspace, batch.columns, near)
    return batch.workspace.keep(
        sa.select(*(snapshot.c[c.name] for c in batch.columns), sa.true().label("dw__found"))
        .where(sa.exists().where(same(snapshot, last, batch.key)))
        .ext(sa.dialects.postgresql.distinct_on(*(snapshot.c[c.name] for c in batch.key)))
    )


def _tags(events: sa.FromClause) -> list[str]:
    """Return the working columns that a key's row takes from its last event."""
    return [name for name in _TAGS if name in events.c]


def _last_of_each_key(batch: Batch, events: sa.FromClause) -> sa.FromClause:
    """Return each key with the latest value that its events give each column, and the number of that event."""
    key = [events.c[column.name] for column in batch.key]
    values = batch.value_columns
    sequence = events.c[SEQUENCE.name]
    select = sa.select(
        *key,
        *(latest(events.c[c.name], sequence, carries(events, c.name)).label(c.name) for c in values),
        *(func.max(sequence).filter(carries(events, c.name)).label(f"dw__at{i}") for i, c in enumerate(values)),
        *(latest(events.c[name], sequence).label(name) for name in (NUMBER, GONE, EARLY, *_tags(events))),
        func.max(sequence).label(SEQUENCE.name),
    )
    return batch.workspace.keep(select.group_by(*key))


def _over_stored(batch: Batch, last: sa.FromClause, stored: sa.FromClause, known: sa.FromClause) -> sa.FromClause:
    """Return each key's row: its events' values, but for those that the `known` positions show to be outdated."""
    key = batch.key
    was = known.c[SEQUENCE.name]
    is_late = func.coalesce(last.c[SEQUENCE.name] < was, False)
    now = func.greatest(last.c[SEQUENCE.name], was)
    gone = sa.case((is_late, known.c[DELETED.name] | stored.c.dw__found.is_(None)), else_=last.c[GONE])
    folded: dict[str, Expression] = {}
    older: dict[str, tuple[Expression, Expression]] = {}
    for i, column in enumerate(batch.value_columns):
        given = last.c[f"dw__at{i}"]
        kept = given_at(known, column)
        is_new = given >= func.coalesce(kept, NEVER)
        folded[column.name] = sa.case((is_new, last.c[column.name]), else_=stored.c[column.name])
        at = func.coalesce(func.greatest(given, kept), NEVER)
        older[column.name] = (~gone & (at < now), cast(at, types.TEXT))
    is_as_stored = sa.and_(sa.true(), *(value.is_not_distinct_from(stored.c[name]) for name, value in folded.items()))
    return batch.workspace.keep(
        sa.select(
            *(last.c[name] for name in (*(c.name for c in key), NUMBER, EARLY, *_tags(last))),
            *(value.label(name) for name, value in folded.items()),
            now.label(SEQUENCE.name),
            gone.label(DELETED.name),
            json_of(older).label(OLDER.name),
            (is_late & is_as_stored).label(SUPERSEDED),
        ).select_from(last.outerjoin(stored, same(last, stored, key)).outerjoin(known, same(last, known, key)))
    )


def _in_place(batch: Batch, folded: sa.FromClause, positions: sa.FromClause) -> Batch:
    """Return the batch with each key's row in place of its last event.

    A held event waits no longer once a later one says it all.
    """
    rows = batch.rows
    is_outdated = sa.or_(
        *(
            sa.exists().where(
                same(rows, at, batch.key), rows.c[SEQUENCE.name] < at.c[SEQUENCE.name], at.c[OLDER.name].is_(None)
            )
            for at in (folded, positions)
        )
    )
    superseded = rows.c[SUPERSEDED] | rows.c[REASON].is_(None) | (~rows.c[BAD_KEY] & is_outdated)
    superseded &= rows.c[SUPERSEDED] | rows.c[REASON].is_distinct_from(TOO_LATE)  # its value belongs to another key
    is_last = sa.exists().where(folded.c[NUMBER] == rows.c[NUMBER])
    others = sa.select(*((superseded if c.name == SUPERSEDED else c).label(c.name) for c in rows.c))
    own: dict[str, Expression] = {**dict(folded.c.items()), GONE: folded.c[DELETED.name], BAD_KEY: sa.false()}
    lasts = sa.select(*(own.get(name, sa.null()).label(name) for name in others.selected_columns.keys()))  # noqa: SIM118
    return replace(batch, rows=batch.workspace.keep(sa.union_all(others.where(~is_last), lasts)))
