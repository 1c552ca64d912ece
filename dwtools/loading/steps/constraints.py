"""Committing a load although its table refuses some rows.

The commit is simply tried, so a table that refuses nothing pays nothing. After a refusal the rows at fault are found
and held, the load is planned without them, and the commit is tried again.
"""

from collections.abc import Callable, Sequence

import sqlalchemy as sa

from dwtools.core.errors import Error
from dwtools.dialects import TableName
from dwtools.dialects.constraints import refusal_in
from dwtools.loading.batch import with_refused
from dwtools.loading.changeset import Change, is_users
from dwtools.loading.refusals import absent_rows, refused_rows, source_rows
from dwtools.loading.sifting import Refused, Sifted, sift
from dwtools.loading.steps.guards import Trial
from dwtools.tables.staged import NUMBER, REASON

# Holding a key's last event brings out the one before, which may be refused too. After so many tries, all are held.
_EXACT_SETBACKS = 3


def commit_giving_way(trial: Trial, commit: Callable[[Sequence[Change]], None]) -> None:
    """Call `commit` with the planned changes, in some order, until the engine takes them."""
    changes: Sequence[Change] = trial.planned.changes
    while True:
        try:
            commit(changes)
            return
        except Error as error:
            if changes is not trial.planned.changes or refusal_in(error) is None:
                raise
            failure = error
        trial.note_alterations()
        offered = _offered(trial)
        sifted = _sift(trial, offered)
        if sifted.order:
            sifted_tables = {change.table for change in offered}
            changes = [*sifted.order, *(c for c in trial.planned.changes if c.table not in sifted_tables)]
        elif _give_way(trial, sifted.refused):
            trial.guard()
            changes = trial.planned.changes
        else:
            raise failure


def hold_refused_again(trial: Trial) -> None:
    """Ask the engine about a repair's rows beforehand, so that those which it keeps refusing show as no difference."""
    while not any(trial.alterations) and _give_way(trial, _sift(trial, _offered(trial)).refused):
        pass


def _offered(trial: Trial) -> list[Change]:
    """The changes to the tables that may have constraints."""
    unmade: set[TableName] = {need.table.name for need in trial.planned.needs if not need.table.columns}
    return [change for change in trial.planned.changes if is_users(change.table) and change.table not in unmade]


def _sift(trial: Trial, changes: Sequence[Change]) -> Sifted:
    if not changes or any(change.action == "clear" for change in changes):
        return Sifted({})
    trial.turn.hold("rows", *{change.table for change in changes})
    return sift(trial.target.session, changes)


def _give_way(trial: Trial, refused: Refused) -> bool:
    """Plan again without the refused rows. Return False if none of them can be left out."""
    if not refused:
        return False
    workspace = trial.workspace
    batch = trial.conformed.batch
    capabilities = trial.planner.capabilities
    whole_keys = trial.setbacks >= _EXACT_SETBACKS
    to_hold = []
    staying = []
    for rows in refused_rows(refused, trial.target):
        found = source_rows(rows, batch, trial.planned, trial.target, capabilities.has_history, whole_keys)
        if found is not None:
            to_hold.append(sa.select(found).where(found.c[NUMBER].in_(sa.select(batch.good.c[NUMBER]))))
        if not capabilities.has_members and (absent := absent_rows(rows, trial.planned)):
            staying.append(absent)

    held = 0
    if to_hold:
        every = sa.union_all(*to_hold).subquery()
        reason = sa.func.min(every.c[REASON]).label(REASON)
        reasons = workspace.keep(sa.select(every.c[NUMBER], reason).group_by(every.c[NUMBER]))
        held = workspace.count(reasons)
        batch = with_refused(batch, reasons)
    if not held and not staying:
        return False
    trial.setbacks += 1
    trial.staying += staying
    trial.plan_again(batch)
    return True
