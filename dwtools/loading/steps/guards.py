"""Step 8: the guards. Halt a load whose screens say so, or that would lose rows or history unasked."""

from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from dwtools.core.errors import HaltError
from dwtools.core.names import find, plural
from dwtools.core.types import TEXT
from dwtools.dialects import Expression, key_of
from dwtools.loading.auditing import Audit, is_stamped
from dwtools.loading.batch import OUTCOME
from dwtools.loading.changeset import apply, guard
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import LoadContext, LoadPlan
from dwtools.loading.screen_result import ScreenResult
from dwtools.loading.suspense.held_row import HeldRow
from dwtools.loading.text_conversion import halt_for_turned_key
from dwtools.loading.vanished import renaming_halt
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER

_EXAMPLES = 5


def check_guards(plan: LoadPlan) -> None:
    """Raise a `HaltError` if the plan must not be committed. Nothing is written but the record of a halt."""
    load = plan.load
    _halt_for_screens(load, plan.conformed, [check for check in plan.conformed.checks if _halts(plan, check)])
    _halt_for_stale_column(load, plan.conformed)
    _halt_for_renamed_column(plan)
    if plan.conformed.batch.key and not plan.replaces_all and not plan.changeset.made:
        halt_for_turned_key(plan.conformed, load.target, load.planner.capabilities)
    _halt_for_cascade(plan)
    _halt_for_rows_left_out(plan)
    _halt_for_deletes(plan)
    load.planner.guard(plan.changeset)


def check_before_planning(load: LoadContext, conformed: Conformed) -> None:
    """Halt early, for the reasons that hold whatever the load's changes would be."""
    halting = [check for check in conformed.checks if check.halts]
    if not any(_depends_on_changes(conformed, check) for check in halting):
        _halt_for_screens(load, conformed, halting)
        _halt_for_stale_column(load, conformed)


# Screens


def _depends_on_changes(conformed: Conformed, check: ScreenResult) -> bool:
    """Return whether a screen halts only if a row that failed it is written.

    A share of the few rows that are only read or tried again says nothing, and would halt every quiet night.
    """
    return check.is_share and check.status == "failed" and not conformed.is_whole


def _halts(plan: LoadPlan, check: ScreenResult) -> bool:
    if not check.halts or not _depends_on_changes(plan.conformed, check):
        return check.halts
    rows = plan.batch.rows
    return plan.load.workspace.any(rows, _fails(rows, check), rows.c[NUMBER] >= 0, is_stamped(rows, plan.changeset))


def _fails(rows: sa.FromClause, check: ScreenResult) -> Expression:
    return sa.func.list_contains(sa.func.json_transform(rows.c[OUTCOME], '["VARCHAR"]'), check.screen)


def _halt_for_screens(load: LoadContext, conformed: Conformed, halting: Sequence[ScreenResult]) -> None:
    """Halt if there are any `halting` screens. Their failures are recorded all the same."""
    if not halting:
        return
    session = load.target.session
    if not load.options.dry_run:
        audit = Audit(load.attempt.ledger, load.attempt.entry, conformed.batch, conformed.checks)
        with session.transaction():
            apply(session, audit.events(sa.true()))
            audit.record_checks()
    said = " ".join(check.finding + _examples(conformed, check) for check in halting)
    message = f"{load.target.name} was not changed. {said} Correct the source, or the screen."
    unrun = {check.screen for check in halting if check.status == "could not run"}
    for number, screen in enumerate(load.options.screens):
        if screen.id in unrun:
            raise HaltError(message, option=("screens", "suite", number))
    raise HaltError(message)


def _examples(conformed: Conformed, check: ScreenResult) -> str:
    """Return where to find the first rows that failed a screen."""
    batch = conformed.batch
    rows = batch.rows
    if OUTCOME not in rows.c:
        return ""
    select = sa.select(rows.c[LINE], sa.case((~rows.c[BAD_KEY], key_of(rows, batch.key))))
    first = batch.workspace.fetch(select.where(_fails(rows, check)).order_by(rows.c[NUMBER]).limit(_EXAMPLES))
    label = conformed.staged.label
    places = [HeldRow(line, conformed.sensitive.key(key), "", label).place for line, key in first if line or batch.key]
    return f" See {'; '.join(places)}." if places else ""


# Columns


def _gains_a_column(load: LoadContext, source_columns: Iterable[str]) -> bool:
    """Return whether the table is a dimension with history, and its source has a column that it lacks."""
    target = load.target
    if not load.planner.capabilities.has_history or not target.columns:
        return False
    return not set(source_columns) <= set(target.kept)


def _halt_for_stale_column(load: LoadContext, conformed: Conformed) -> None:
    """Halt a dimension whose source has a new column and a stale one, since the two may be one."""
    stale = [name for name, state in conformed.extract.stale.items() if state != "gone"]
    if stale and _gains_a_column(load, conformed.extract.source_types):
        label = conformed.staged.label
        raise HaltError(f"{load.name} was not changed: its column {stale[0]!r} is stale in {label}. Fix that.")


def _halt_for_renamed_column(plan: LoadPlan) -> None:
    """Halt a dimension whose source has a new column and lacks another, since the two may be one."""
    load = plan.load
    if not _gains_a_column(load, plan.source_types):
        return
    columns = plan.source_columns
    lacked = [name for name, state in columns.vanished.items() if state == "missing"]
    if load.planner.is_backfill:
        unsent = [name for name in columns.filled if name not in plan.source_types]
        lacked = [name for name in unsent if name not in columns.vanished and not find(name, load.options.gone)]
    if lacked:
        raise renaming_halt(load.name, plan.conformed.staged.label, lacked[0], load.options)


# Deletes


def _halt_for_cascade(plan: LoadPlan) -> None:
    """Halt if a foreign key would pass on the delete of an edited row, which without a key is deleted and inserted."""
    target = plan.load.target
    actions = {change.action for change in plan.changeset.changes if change.table == target.name}
    if plan.batch.key or not {"delete", "insert"} <= actions:
        return
    if children := target.session.tables_that_follow_deletes(target.name):
        raise HaltError(
            f"{plan.load.name} was not changed: without a key, an edited row is deleted and inserted again, and a "
            f"foreign key would pass that delete on to {children[0]}. Name key=, and load once with adopt=True.",
            option=("key", "adopt"),
        )


def _halt_for_rows_left_out(plan: LoadPlan) -> None:
    """Halt if a stored row would go because it has moved to where a file has its totals or notes."""
    staged = plan.conformed.staged
    lacking = plan.changeset.lacking
    if not plan.changeset.absent or plan.extract.absent == "keep" or not staged.left_out or lacking is None:
        return
    rows = lacking.subquery()
    texts = [rows.c[column.name] for column in plan.batch.columns if column.type == TEXT and column.name in rows.c]
    if plan.load.workspace.any(rows, sa.or_(sa.false(), *(sa.func.trim(text).in_(staged.left_out) for text in texts))):
        raise HaltError(
            f"{plan.load.target.name} was not changed: it has a row like one that was left out of {staged.label}, as "
            f"{staged.facts['not data']}. Set footer=0 if that is data, or else take it out of the file.",
            option="footer",
        )


def _halt_for_deletes(plan: LoadPlan) -> None:
    """Halt if nobody has said what absent rows mean, or if too many would be deleted."""
    target = plan.load.target
    absent = plan.changeset.absent
    before, gained, lost = plan.changeset.members or (target.rows, plan.counts.inserted, plan.counts.deleted)
    if absent and plan.extract.absent == "ask" and not plan.may_hold_absent:
        otherwise = 'set missing="keep"' if plan.load.options.can_keep_missing else "add the other rows to it"
        raise HaltError(
            f"{target.name} was not changed: {plan.conformed.staged.label} lacks {absent:,} of its "
            f'{plural(before, "row")}. If the source is complete, set missing="delete" to delete them. '
            f"If it holds only new rows, {otherwise}.",
            option="missing",
        )
    guard(target.name, before, gained, lost, plan.load.options.max_delete)
