"""Reviewing the held rows: which get new tries, and which are rejected and so stay out."""

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.cursor import to_point
from dwtools.core import types
from dwtools.dialects import Expression, Point, cast, same, try_cast
from dwtools.loading.batch import FAILED, REJECTED, RETRIES, Batch, replacing
from dwtools.loading.suspense.corrections import Corrections
from dwtools.loading.suspense.ledger_rows import IDENTITY, STANDING, TIME_PATTERN, RowTest, raw_values
from dwtools.loading.suspense.state import Reviewed, Suspense
from dwtools.tables.conversion.text import matches
from dwtools.tables.staged import NUMBER, REASON, Staged


def review(suspense: Suspense, corrections: Corrections, load_id: int, starts_over: bool = False) -> Reviewed:
    """Return the held rows with their corrections.

    A row that is newly corrected starts its count of tries again. With `starts_over`, all of them do.
    """
    if not suspense.held:
        return Reviewed(suspense)
    stored = suspense.stored
    joined: sa.FromClause = stored
    changes: Expression = cast(sa.null(), types.TEXT)
    is_new: Expression = sa.false()
    if (known := corrections.rows) is not None:
        joined = stored.outerjoin(known, same(stored, known, IDENTITY))
        changes = func.nullif(known.c.changes, "{}")
        is_new = func.coalesce(known.c.is_new, False)

    gets_new_tries = sa.true() if starts_over else is_new
    values: dict[str, Expression] = dict(stored.c.items())
    values["rejected_by"] = sa.case((~gets_new_tries, stored.c.rejected_by))
    values["held_since"] = sa.case((gets_new_tries, load_id), else_=stored.c.held_since)
    values["changes"] = changes
    values["is_newly_corrected"] = is_new
    select = sa.select(*(value.label(name) for name, value in values.items()))
    return Reviewed(suspense, suspense.workspace.view(select.select_from(joined)))


def give_up(reviewed: Reviewed, is_hopeless: RowTest, load_id: int) -> Reviewed:
    """Return the held rows with the hopeless ones rejected, but for any that a steward has just corrected."""
    if not reviewed.count:
        return reviewed
    rows = reviewed.rows
    rejected_now = sa.case((is_hopeless(rows) & ~rows.c.is_newly_corrected, load_id))
    rejected_by = func.coalesce(rows.c.rejected_by, rejected_now)
    return replace(reviewed, view=reviewed.workspace.view(replacing(rows, "rejected_by", rejected_by)))


def lowest_cursor_values(reviewed: Reviewed) -> list[Point | None]:
    """Return the earliest time and the lowest number among the waiting rows' cursor values.

    None is in the list if some row has no cursor value.
    """
    if not reviewed.count:
        return []
    workspace = reviewed.workspace
    waiting = sa.select(reviewed.rows.c.cursor_value).where(reviewed.rows.c.rejected_by.is_(None))
    value = workspace.fetched(waiting.subquery()).c.cursor_value
    number = try_cast(value, types.FLOAT)  # several numbers may round to the lowest of these
    lowest = sa.select(func.min(number)).correlate(None).scalar_subquery()
    earliest = sa.select(func.min(value)).where(matches(value, TIME_PATTERN)).correlate(None).scalar_subquery()
    is_wanted = value.is_(None) | (number == lowest) | (value == earliest)
    found = workspace.local.fetch(sa.select(value).distinct().where(is_wanted))
    return [None if text is None else to_point(text) for (text,) in found]


def find_twins(reviewed: Reviewed, staged: Staged, *where: Expression) -> sa.FromClause:
    """Return the NUMBER of each fresh row that is just as a held one was, with that one's STANDING."""
    raw = staged.raw.table
    held = reviewed.rows
    standing = (func.min(held.c[name]).label(name) for name in STANDING)
    select = sa.select(raw.c.rowid.label(NUMBER), *standing).where(raw_values(staged) == held.c.row_values, *where)
    return reviewed.workspace.keep(select.where(sa.literal(bool(reviewed.count))).group_by(raw.c.rowid))


def keep_rejected_out(reviewed: Reviewed, staged: Staged, batch: Batch) -> Batch:
    """Return the batch with each rejected row held again. It stays out for as long as its source has it unchanged."""
    if not reviewed.count:
        return batch
    workspace = reviewed.workspace
    is_rejected = reviewed.rows.c.rejected_by.is_not(None)
    if not workspace.any(reviewed.rows, is_rejected):
        return batch
    rows = batch.rows
    twins = find_twins(reviewed, staged, is_rejected)
    fault = {REASON: twins.c.reason, FAILED: twins.c.screens, RETRIES: twins.c.retries}
    select = sa.select(
        *(column for column in rows.c if column.name not in fault),
        *(func.coalesce(value, rows.c.get(name, sa.null())).label(name) for name, value in fault.items()),
        twins.c[NUMBER].is_not(None).label(REJECTED),
    )
    joined = rows.outerjoin(twins, twins.c[NUMBER] == rows.c[NUMBER])
    return replace(batch, rows=workspace.view(select.select_from(joined)))
