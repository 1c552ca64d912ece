"""Trying the carried rows again. They join the batch under NUMBERs below zero, and go through its steps with it."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import EVENT, LACKS
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Expression, Raw, as_map, cast
from dwtools.loading.batch import OBSERVED, SUPERSEDED, Batch, replacing, with_refused
from dwtools.loading.suspense.ledger_rows import BY_CONSTRAINT, raw_values
from dwtools.loading.suspense.state import Carried, retry_number
from dwtools.quality.subject import WRITTEN
from dwtools.tables.staged import LINE, NUMBER, REASON, Staged


def stage_retries(carried: Carried, columns: Sequence[Column]) -> Staged | None:
    """Return the carried rows that have a batch's columns, but for any added since. None if there are none.

    An event needs no such match, since it can say which columns it lacks.
    """
    rows = carried.rows
    if rows is None:
        return None
    workspace = carried.workspace
    names = [column.name for column in columns]
    texts = {column.name: _text_to_retry(rows, column) for column in columns}
    if LACKS.name in texts:
        texts[LACKS.name] = _lacked_columns(rows, texts[LACKS.name], names)
        fits: Expression = func.map_contains(as_map(rows.c.row_values), EVENT.name)
    else:
        fits = _has_columns(rows, names)

    select = sa.select(
        *(text.label(f"t{i}") for i, text in enumerate(texts.values())),
        rows.c.line.label(LINE),
        retry_number(rows).label("rowid"),
    )
    is_readable = rows.c.unreadable.is_(None) | rows.c.changes.is_not(None)
    table = workspace.keep(select.where(fits, is_readable, rows.c.rejected_by.is_(None)))
    if not workspace.any(table):
        return None
    untyped = tuple(Column(name, types.UNKNOWN) for name in names)
    return Staged(workspace.local, "the held rows", Raw(workspace.fetched(table), untyped))


def value_in(held: sa.FromClause, name: str) -> Expression:
    """Return the text that a held row's source had in a column."""
    return func.map_extract_value(as_map(held.c.row_values), name)


def _text_to_retry(rows: sa.FromClause, column: Column) -> Expression:
    """Return a steward's correction of a value, or else the value that was held.

    One that was read well comes as it was read then, so that another file's date order cannot change it.
    """
    name = column.name
    texts = [value_in(rows, name)]
    if column.type != types.TEXT:
        texts.insert(0, func.map_extract_value(as_map(rows.c.typed_values), name))
    changes = as_map(rows.c.changes)
    is_corrected = func.map_contains(changes, name)
    return sa.case((is_corrected, func.map_extract_value(changes, name)), else_=func.coalesce(*texts))


def _has_columns(rows: sa.FromClause, names: Sequence[str]) -> Expression:
    """Return whether a held row's source had just these columns, among those that its load knew of."""
    sent = func.map_keys(as_map(rows.c.row_values))
    known = func.list_intersect(func.list_value(*names), func.map_keys(as_map(rows.c.typed_values)))
    return func.list_sort(sent) == func.list_sort(known)


def _lacked_columns(rows: sa.FromClause, lacked: Expression, names: Sequence[str]) -> Expression:
    """Return a held event's list of `lacked` columns, with those that have been added since."""
    sent = as_map(rows.c.row_values)
    added = func.list_value(*(sa.case((~func.map_contains(sent, name), name)) for name in names))
    both = func.list_distinct(func.list_concat(func.json_transform(lacked, '["VARCHAR"]'), added))
    return func.nullif(cast(func.to_json(both), types.TEXT), "[]")


def with_observed(carried: Carried, rows: sa.FromClause, instant: datetime) -> sa.FromClause:
    """Return a snapshot's rows with OBSERVED: its instant or, for a retried row, that of its own snapshot."""
    retried = carried.rows
    if retried is None:
        return carried.workspace.view(sa.select(rows, cast(instant, types.TIMESTAMP).label(OBSERVED)))
    observed = func.coalesce(cast(retried.c.observed_at, types.TIMESTAMP), instant).label(OBSERVED)
    joined = rows.outerjoin(retried, rows.c[NUMBER] == retry_number(retried))
    return carried.workspace.view(sa.select(rows, observed).select_from(joined))


def written_texts(carried: Carried, staged: Staged, texts: dict[str, Expression]) -> sa.FromClause:
    """Return some columns as their files have them, by NUMBER: the fresh rows' `texts`, and the retried rows' own."""
    labelled = (text.label(WRITTEN + name) for name, text in texts.items())
    selects = [sa.select(staged.raw.table.c.rowid.label(NUMBER), *labelled)]
    if (rows := carried.rows) is not None:
        changes = as_map(rows.c.changes)
        own = (func.coalesce(func.map_extract_value(changes, name), value_in(rows, name)) for name in texts)
        selects.append(sa.select(retry_number(rows), *own))
    return carried.workspace.view(sa.union_all(*selects))


def assume_refused_again(carried: Carried, staged: Staged, batch: Batch) -> Batch:
    """Return the batch with the rows held that the engine refused before. A dry run cannot ask it again."""
    if not carried.reviewed.suspense.has_refused():
        return batch
    held = carried.reviewed.rows
    raw = staged.raw.table
    is_refused = (held.c.screens == BY_CONSTRAINT) & ~held.c.is_newly_corrected
    reason = func.min(held.c.reason).label(REASON)
    alike = sa.select(held.c.row_values, reason, func.count().label("copies")).where(is_refused)
    refused = alike.group_by(held.c.row_values).subquery()

    from_last = func.row_number().over(partition_by=refused.c.row_values, order_by=raw.c.rowid.desc())
    is_meant = sa.true() if batch.key else from_last <= refused.c.copies  # the other copies are stored
    fresh = sa.select(raw.c.rowid.label(NUMBER), sa.case((is_meant, refused.c[REASON])).label(REASON))
    selects = [fresh.where(raw_values(staged) == refused.c.row_values)]
    if (rows := carried.rows) is not None:
        was_refused = rows.c.fingerprint.in_(sa.select(held.c.fingerprint).where(is_refused))
        selects.append(sa.select(retry_number(rows), rows.c.reason).where(was_refused))
    return with_refused(batch, carried.workspace.keep(sa.union_all(*selects)))


def end_last_tries(carried: Carried, batch: Batch) -> Batch:
    """Return the batch with the rows that have failed their last try marked as superseded."""
    workspace = carried.workspace
    retried = carried.rows
    if retried is None or not workspace.any(retried, ~retried.c.alive):
        return batch
    rows = batch.rows
    is_last_try = sa.exists().where(rows.c[NUMBER] == retry_number(retried), ~retried.c.alive)
    has_failed = rows.c[REASON].is_not(None) & is_last_try
    return replace(batch, rows=workspace.view(replacing(rows, SUPERSEDED, rows.c[SUPERSEDED] | has_failed)))


def corrected_retries(carried: Carried) -> sa.Select[int] | None:
    """Select the NUMBER of each retried row that a steward has corrected, and that lives on."""
    rows = carried.rows
    if rows is None:
        return None
    return sa.select(retry_number(rows)).where(rows.c.changes.is_not(None), rows.c.alive)
