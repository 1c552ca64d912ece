"""The rows that are held after a load, and the changes that keep them whole in the ledger."""

from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.window import POINT
from dwtools.core import types
from dwtools.dialects import Expression, Workspace, as_text, cast, key_of, same
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry, loads_since
from dwtools.ledger.schema import EVENTS, SUSPENDED, VERIFY
from dwtools.loading.auditing import failure_events, masked_key
from dwtools.loading.batch import FAILED, OBSERVED, REFUSED, RETRIES, Batch, replacing
from dwtools.loading.changeset import Change
from dwtools.loading.suspense.ledger_rows import (
    AS_OF,
    BY_CONSTRAINT,
    FAULT,
    STANDING,
    marked_as_past,
    raw_values,
    was_past,
)
from dwtools.loading.suspense.review import find_twins
from dwtools.loading.suspense.state import Carried, Reviewed, retry_number
from dwtools.tables.staged import BAD_KEY, FILE, LINE, NUMBER, REASON, RECORD, Staged


def held_after(
    carried: Carried, staged: Staged, batch: Batch, stored_columns: Collection[str], ledger: Ledger, entry: LoadEntry
) -> sa.FromClause | None:
    """Return the rows that are held after a load, in the ledger's form, or None if there are none.

    They are the batch's own bad rows, and the carried rows that have not loaded.
    """
    if carried.rows is None and not batch.has_suspended():
        return None
    workspace = carried.workspace
    twins = find_twins(carried.reviewed, staged)
    values = _ledger_values(staged, batch, stored_columns, carried.is_dated)
    values["held_since"] = func.coalesce(twins.c.held_since, entry.load_id)
    values["rejected_by"] = twins.c.rejected_by

    selects = [_fresh_bad_rows(carried, staged, batch, twins, values)]
    if carried.rows is not None:
        selects.append(_still_held(carried, batch, values))
    both = sa.union_all(*selects).subquery("held")

    is_spent = _tries(carried.reviewed, both.c.held_since, ledger, entry) >= both.c.retries
    rejected_by = func.coalesce(both.c.rejected_by, sa.case((is_spent, entry.load_id)))
    select = replacing(both, "rejected_by", rejected_by)
    held = workspace.keep(select.order_by(both.c.source_name, both.c.line, both.c.row_key))
    return held if workspace.any(held) else None


def _ledger_values(
    staged: Staged, batch: Batch, stored_columns: Collection[str], is_dated: bool
) -> dict[str, Expression]:
    """Return what `dw_suspended` is to say of a row of the batch. Its fingerprint depends on their order."""
    rows = batch.rows
    # The stored columns that the row did not carry are named too, so that a retry never empties them.
    typed: dict[str, Expression] = dict.fromkeys(stored_columns, sa.null())
    typed |= {c.name: as_text(rows.c[c.name], c.type) for c in (*batch.columns, *batch.extra)}
    if is_dated:
        typed[AS_OF] = sa.null()
    names_and_texts = (part for pair in typed.items() for part in pair)

    is_unsplit = staged.detail(REASON, types.TEXT).is_not(None)
    unreadable = sa.case((is_unsplit, func.coalesce(staged.detail(RECORD, types.TEXT), "")))
    screens = cast(rows.c.get(FAILED, sa.null()), types.TEXT)
    if REFUSED in rows.c:
        screens = sa.case((rows.c[REFUSED], BY_CONSTRAINT), else_=screens)
    return {
        "source_name": func.coalesce(staged.detail(FILE, types.TEXT), staged.label),
        "line": rows.c[LINE],
        "row_key": sa.case((~rows.c[BAD_KEY], key_of(rows, batch.identity))),
        "cursor_value": cast(rows.c[POINT], types.TEXT),
        "observed_at": cast(rows.c.get(OBSERVED, sa.null()), types.TEXT),
        "reason": rows.c[REASON],
        "row_values": raw_values(staged),
        "typed_values": cast(func.json_object(*names_and_texts), types.TEXT),
        "unreadable": func.replace(unreadable, "\0", "\\0"),
        "screens": screens,
        "retries": cast(rows.c.get(RETRIES, sa.null()), types.INTEGER),
    }


def _fresh_bad_rows(
    carried: Carried, staged: Staged, batch: Batch, twins: sa.FromClause, values: dict[str, Expression]
) -> sa.Select[Any]:
    """Select the `values` and the fingerprint of each bad row that the source has just sent."""
    rows = batch.rows
    raw = staged.raw.table
    joined = rows.join(raw, raw.c.rowid == rows.c[NUMBER]).outerjoin(twins, same(twins, rows, [NUMBER]))
    if carried.uncorrected:  # a row keeps its date, even if it has moved to another line or file
        continued = carried.uncorrected.continued
        joined = joined.outerjoin(continued, continued.c.row_values == values["row_values"])
        values = values | {"observed_at": func.coalesce(continued.c.observed_at, values["observed_at"])}
    select = sa.select(*(value.label(name) for name, value in values.items()))
    found = select.select_from(joined).where(batch.is_suspended).subquery("found")

    is_snapshot = OBSERVED in rows.c
    fingerprinted = _fingerprinted(found, is_snapshot)
    if carried.rows is None or (not is_snapshot and carried.delivery is None):
        return fingerprinted
    fresh = fingerprinted.subquery()
    mark = func.md5(fresh.c.observed_at) if is_snapshot else sa.literal(str(carried.delivery))
    return _apart_from(fresh, carried.rows, mark)


def _fingerprinted(found: sa.FromClause, is_snapshot: bool) -> sa.Select[Any]:
    """Select the rows with their fingerprints.

    A row whose fingerprint is held already stays as it was stored, with the date of the snapshot that first had it. So
    in a snapshot the copies of a key get new ones together. Under different dates they would no longer contradict each
    other.
    """
    ignored = ("typed_values", "observed_at", "screens", "retries", "held_since", "rejected_by")
    telling = (column for column in found.c if column.name not in ignored)
    digest: Expression = func.md5(cast(func.json_array(*telling), types.TEXT))
    rows = found
    if is_snapshot:
        together = func.md5(func.array_to_string(func.list_sort(func.list(digest)), " ")).label("together")
        copies = sa.select(found.c.row_key, together).group_by(found.c.row_key).having(func.count() > 1).subquery()
        rows = found.outerjoin(copies, copies.c.row_key == found.c.row_key)
        digest = sa.case((copies.c.together.is_(None), digest), else_=func.md5(func.concat(digest, copies.c.together)))
    fingerprint = func.concat(digest, "-", func.row_number().over(partition_by=digest)).label("fingerprint")
    return sa.select(found, fingerprint).select_from(rows)


def _apart_from(fresh: sa.FromClause, carried: sa.FromClause, mark: Expression) -> sa.Select[Any]:
    """Select the fresh rows, with `mark` added to any fingerprint that a carried row has.

    A row that is still held from another snapshot or delivery is held once for each.
    """
    is_taken = fresh.c.fingerprint.in_(sa.select(carried.c.fingerprint).where(carried.c.alive))
    marked = func.concat(fresh.c.fingerprint, "-", mark)
    return replacing(fresh, "fingerprint", sa.case((is_taken, marked), else_=fresh.c.fingerprint))


def _still_held(carried: Carried, batch: Batch, values: dict[str, Expression]) -> sa.Select[Any]:
    """Select the carried rows that live on and have not loaded. One that was tried again has its present fault."""
    earlier = carried.rows
    assert earlier is not None
    rows = batch.rows
    is_retried = rows.c[NUMBER].is_not(None)
    is_settled: Expression = is_retried & ~batch.is_suspended
    if carried.uncorrected:
        is_settled &= rows.c[REASON].is_(None) | ~carried.uncorrected.is_past(earlier)
    fault = {name: sa.case((is_retried, values[name]), else_=earlier.c[name]) for name in FAULT}
    columns = (fault.get(name, earlier.c[name]).label(name) for name in (*values, "fingerprint"))
    joined = earlier.outerjoin(rows, rows.c[NUMBER] == retry_number(earlier))
    return sa.select(*columns).select_from(joined).where(~is_settled, earlier.c.alive)


def _tries(reviewed: Reviewed, held_since: Expression, ledger: Ledger, entry: LoadEntry) -> Expression:
    """Return how many later runs, or loads by hand, have tried a row since it was first held."""
    if not reviewed.count:
        return sa.literal(0)
    held = reviewed.rows
    limited = sa.select(held.c.held_since).distinct().where(held.c.retries.is_not(None), held.c.rejected_by.is_(None))
    starts = [start for (start,) in reviewed.workspace.fetch(limited)]
    if not starts:
        return sa.literal(0)
    loads = [*loads_since(ledger, min(starts), table_name=entry.table_name), entry]
    run_of = {load.load_id: load.run_id or load.load_id for load in loads}
    tried = [load.load_id for load in loads if load.load_mode != VERIFY and (load.status == "loaded" or load is entry)]
    counts = {}
    for start in starts:
        later_runs = {run_of[load_id] for load_id in tried if load_id > start}
        counts[start] = len(later_runs - {run_of.get(start)})
    return sa.case(counts, value=held_since, else_=0)


def ledger_changes(
    carried: Carried, held: sa.FromClause | None, entry: LoadEntry, hidden: Sequence[str]
) -> list[Change]:
    """Return the changes that leave just the `held` rows in `dw_suspended`, with their error events.

    `hidden` are the parts of a key that the events must not show.
    """
    if held is None and not carried.reviewed.count:
        return []
    workspace = carried.workspace
    before = carried.reviewed.suspense.stored

    def update(rows: sa.FromClause, values: dict[str, Any], where: Expression) -> list[Change]:
        if not workspace.any(rows, where):
            return []
        key = {"table_name": entry.table_name, "fingerprint": rows.c.fingerprint}
        given = SUSPENDED.rows(workspace, key | values, where)
        return [Change("update", SUSPENDED.name, given, tuple(key), only_null=("released_by",))]

    stays = sa.false() if held is None else before.c.fingerprint.in_(sa.select(held.c.fingerprint))
    changes = update(before, {"released_by": entry.load_id}, ~stays)
    if held is None:
        return changes

    is_new = held.c.fingerprint.not_in(sa.select(before.c.fingerprint))
    is_as_before = sa.exists().where(same(before, held, ["fingerprint", *STANDING]))
    changes += update(held, {name: held.c[name] for name in STANDING}, ~is_new & ~is_as_before)
    if carried.uncorrected:
        is_newly_past = carried.uncorrected.is_past(held) & ~was_past(held)
        changes += update(held, {"typed_values": marked_as_past(held)}, is_newly_past)

    new = {"table_name": entry.table_name, "load_id": carried.delivery or entry.load_id, **dict(held.c.items())}
    changes.append(Change("insert", SUSPENDED.name, SUSPENDED.rows(workspace, new, is_new)))
    return changes + _error_events(workspace, before, held, entry, hidden)


def _error_events(
    workspace: Workspace, before: sa.FromClause, held: sa.FromClause, entry: LoadEntry, hidden: Sequence[str]
) -> list[Change]:
    """Return the events of the rows that are newly held or rejected. A row that only moved to another line has none."""
    is_new = ~sa.exists().where(same(before, held, ["row_values", "unreadable", "reason", "screens"]))
    failed_screens = func.nullif(held.c.screens, BY_CONSTRAINT).is_not(None)
    key = masked_key(held.c.row_key, hidden)
    event = {
        "table_name": entry.table_name,
        "load_id": entry.load_id,
        "line": held.c.line,
        "row_key": key,
        "message": held.c.reason,
    }
    suspended = EVENTS.rows(workspace, event | {"kind": "suspended"}, is_new & ~failed_screens)
    rejected = EVENTS.rows(workspace, event | {"kind": "rejected"}, held.c.rejected_by == entry.load_id)
    failing = sa.select(held.c.line, key, held.c.screens).where(is_new, failed_screens)
    return [
        Change("insert", EVENTS.name, suspended),
        Change("insert", EVENTS.name, rejected),
        failure_events(workspace, entry, failing),
    ]
