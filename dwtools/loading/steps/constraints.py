"""After a refused commit: find the rows that the table's own constraints refuse, and leave them out."""

from dataclasses import replace

import sqlalchemy as sa

from dwtools.loading.batch import with_refused
from dwtools.loading.changeset import is_users
from dwtools.loading.conformed import Conformed
from dwtools.loading.constraint_search import Refused, Sifted, sift
from dwtools.loading.context import LoadPlan, Refusals
from dwtools.loading.refusals import absent_rows, refused_rows, source_rows
from dwtools.tables.staged import NUMBER, REASON

# Holding a key's last event brings out the one before, which may be refused too. After so many tries, all are held.
_EXACT_TRIES = 3


def sift_changes(plan: LoadPlan) -> Sifted:
    """Return some rows that the engine refuses or, if there are none, an order in which it takes all the changes."""
    changes = plan.changeset.changes
    unmade = {need.table.name for need in plan.changeset.needs if not need.table.columns}
    offered = [change for change in changes if is_users(change.table) and change.table not in unmade]
    if not offered or any(change.action == "clear" for change in offered):
        return Sifted({})
    tables = {change.table for change in offered}
    plan.load.attempt.hold("rows", *tables)
    sifted = sift(plan.load.target.session, offered)
    if sifted.order:
        return replace(sifted, order=[*sifted.order, *(change for change in changes if change.table not in tables)])
    return sifted


def without_refused(plan: LoadPlan, refused: Refused) -> tuple[Conformed, Refusals] | None:
    """Return what to plan again from, with the refused rows held or kept. None if none of them can be left out."""
    load = plan.load
    batch = plan.conformed.batch
    capabilities = load.planner.capabilities
    whole_keys = plan.refusals.count >= _EXACT_TRIES
    to_hold = []
    undeletable = []
    for rows in refused_rows(refused, load.target):
        found = source_rows(rows, batch, plan.changeset, load.target, capabilities.has_history, whole_keys)
        if found is not None:
            to_hold.append(sa.select(found).where(found.c[NUMBER].in_(sa.select(batch.good.c[NUMBER]))))
        if not capabilities.has_members and (absent := absent_rows(rows, plan.changeset)):
            undeletable.append(absent)

    held = 0
    if to_hold:
        every = sa.union_all(*to_hold).subquery()
        reason = sa.func.min(every.c[REASON]).label(REASON)
        reasons = load.workspace.keep(sa.select(every.c[NUMBER], reason).group_by(every.c[NUMBER]))
        held = load.workspace.count(reasons)
        batch = with_refused(batch, reasons)
    if not held and not undeletable:
        return None
    before = plan.refusals
    refusals = replace(before, count=before.count + 1, undeletable=(*before.undeletable, *undeletable))
    return replace(plan.conformed, batch=batch), refusals
