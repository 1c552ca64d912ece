"""Step 7: plan. Have the kind's planner compare the rows with the table, and work out all that follows from that."""

from dataclasses import replace
from functools import partial

from dwtools.capture.feed import TableFeed
from dwtools.core.names import AUDIT_KEY
from dwtools.core.notes import Note
from dwtools.dialects import Rows
from dwtools.loading import schema_evolution
from dwtools.loading.auditing import zero_date_events
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import LoadContext, LoadPlan, Refusals
from dwtools.loading.counting import Counts, count_fates
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.refusals import without_deletes
from dwtools.loading.source_columns import Outcome, after_load
from dwtools.loading.suspense.holding import held_after, ledger_changes
from dwtools.loading.suspense.uncorrected import keep_uncorrected
from dwtools.loading.tombstones import Tombstones
from dwtools.loading.undated_rows import hold_undated
from dwtools.loading.vanished import SourceColumns, read_source_columns


def build_plan(load: LoadContext, conformed: Conformed, refusals: Refusals) -> LoadPlan:
    """Return all that the load would write."""
    workspace = load.workspace
    changeset = plan_changeset(load, conformed, refusals)
    if left_out := conformed.staged.facts.get("not data"):
        changeset = changeset.then([], notes=[Note(f"Left out of {conformed.staged.label}: {left_out}.")])
    if conformed.advice:
        changeset = changeset.then([], notes=[Note(conformed.advice)])
    counts = count_fates(changeset)
    extract = _as_recorded(load, conformed.extract)
    source_types = _source_types(load, conformed, extract)

    entry = load.attempt.entry
    carried = keep_uncorrected(conformed.carried, conformed.staged, changeset.batch)
    held = held_after(carried, conformed.staged, changeset.batch, load.target.kept, load.attempt.ledger, entry)
    return LoadPlan(
        load=load,
        conformed=conformed,
        extract=extract,
        changeset=changeset,
        counts=counts,
        may_hold_absent=_may_hold_absent(conformed),
        alterations=[schema_evolution.alterations(workspace, need, conformed.untyped) for need in changeset.needs],
        source_types=source_types,
        source_columns=_source_columns(load, conformed, changeset, counts, list(source_types)),
        carried=carried,
        held=held,
        held_changes=ledger_changes(carried, held, entry, conformed.hidden),
        rejected=0 if held is None else workspace.count(held, held.c.rejected_by.is_not(None)),
        zero_dates=_zero_dates(load, conformed, changeset),
        refusals=refusals,
    )


def plan_changeset(
    load: LoadContext, conformed: Conformed, refusals: Refusals, batch: Batch | None = None
) -> ChangeSet:
    """Return the planner's change set for the conformed rows, or for a `batch` that is made from them."""
    batch = hold_undated(conformed, batch or conformed.batch, load.target, load.planner.capabilities)
    plan = partial(load.planner.plan, conformed, target=load.target, deletes=_deletes(conformed))
    tombstones = Tombstones.read(load.planner, load.target, conformed)
    changeset = tombstones.plan(plan, batch) if tombstones else plan(batch)
    for rows in refusals.undeletable:
        changeset = without_deletes(changeset, rows)
    return changeset


def _may_hold_absent(conformed: Conformed) -> bool:
    """Return whether a stored row that seems absent may be one of those held. Without a key, any may be."""
    return conformed.extract.absent != "keep" and conformed.batch.has_unread_keys()


def _deletes(conformed: Conformed) -> bool:
    return conformed.extract.absent == "delete" and not _may_hold_absent(conformed)


def _as_recorded(load: LoadContext, extract: ExtractPlan) -> ExtractPlan:
    """Return the extract plan to record. An idle load leaves the options and types of the table's last file."""
    if load.is_idle and extract.last:
        return replace(extract, options=extract.last.options, source_types=extract.last.columns)
    return extract


def _source_types(load: LoadContext, conformed: Conformed, extract: ExtractPlan) -> dict[str, str]:
    """Return the source's columns with their types. A batch of events may show only some of them."""
    if extract.last and conformed.events and not isinstance(load.source, TableFeed):
        return extract.last.columns | extract.source_types
    return dict(extract.source_types)


def _source_columns(
    load: LoadContext, conformed: Conformed, changeset: ChangeSet, counts: Counts, sent: list[str]
) -> SourceColumns:
    position = load.position if AUDIT_KEY in load.target.columns else None  # or else the table was dropped
    before = read_source_columns(load.attempt.ledger, load.name, position)
    dates_rows = "effective" in conformed.extract.roles and bool(changeset.changes)
    outcome = Outcome(
        changes_rows=bool(counts.inserted or counts.updated or counts.suspended) or dates_rows,
        keeps_unread=bool(changeset.absent) and not _deletes(conformed),
    )
    return after_load(load.planner, conformed, before, list(load.target.kept), sent, outcome)


def _zero_dates(load: LoadContext, conformed: Conformed, changeset: ChangeSet) -> Rows | None:
    if not conformed.staged.raw.zero_dates:
        return None
    events = zero_date_events(load.attempt.entry, changeset, conformed.hidden)
    return events if load.workspace.any(events.select.subquery()) else None
