"""The planner of a slowly changing dimension. `ScdPlanner.plan` calls the steps of its load in order."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from dwtools.capture.window import FUTURE
from dwtools.core.names import plural
from dwtools.core.notes import Note, attention_note
from dwtools.core.types import Column
from dwtools.dialects import Expression, TableName, same
from dwtools.dimensions.change_detection import DetectedChanges, detect_changes
from dwtools.dimensions.conflicts import hold_conflicts, is_conflict
from dwtools.dimensions.context import ObservedBatch, ScdLoad
from dwtools.dimensions.design_check import VIEW, as_found, open_tables, record_after_load
from dwtools.dimensions.dimension_planner import DimensionPlanner
from dwtools.dimensions.event_history import expand_truncations, resolve_events
from dwtools.dimensions.guards import check_changes
from dwtools.dimensions.history_changes import plan_history
from dwtools.dimensions.late_retries import order_late_retries
from dwtools.dimensions.layout import CURRENT, KEY, MARK, remembered
from dwtools.dimensions.observations import AT, date_rows, observe
from dwtools.dimensions.options import TICK, ScdOptions
from dwtools.dimensions.overtaken import count_overtaken
from dwtools.dimensions.renaming import rename_dimension
from dwtools.dimensions.retracted import count_gaps, has_histories
from dwtools.dimensions.scope import Scope, find_scope
from dwtools.dimensions.snapshot_date import seen_at
from dwtools.dimensions.tables import DimensionTables
from dwtools.dimensions.text_conversion import spellings_in
from dwtools.dimensions.version_changes import HistoryChanges
from dwtools.ledger.ledger import now
from dwtools.ledger.positions import read_position
from dwtools.loading.batch import FAILED, STAMP, Batch
from dwtools.loading.changeset import ACTION, ChangeSet, Need, guard
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan, reads_events
from dwtools.loading.merge import AUDIT
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER


class ScdPlanner(DimensionPlanner):
    options: ScdOptions
    keeps_every_change = True

    # Set by `open`:
    _started: datetime
    _last_state: dict[str, Any]  # the `memory` of the last load

    _at: datetime  # set by `adjust_extract`: the instant of a snapshot, and of a key's absence

    # The problems that stay open after this load, as `plan` finds them:
    _overtaken = 0  # keys whose current version is not their latest row in the source
    _retracted = 0  # past changes that the source no longer has
    _gap: str | None = None  # why history may lack versions, until that is accepted

    _is_history = False  # its source is known to keep each key's past changes
    _absences: tuple[datetime, ...] = ()  # when reads closed absent keys, in a source whose rows can close keys too
    _reinstated_at: tuple[datetime, ...] = ()  # when reads made some key's latest row current again
    _withdrawn = 0  # how many changes `retracted` takes out of history

    def plan(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        """Return the changes that put a batch into the dimension's history, and re-key the facts that point to it."""
        load = self._describe_load(conformed, batch, deletes)
        tables, is_redesigned = open_tables(load, batch, target, self.known)
        batch = order_late_retries(load, tables, batch)
        events = resolve_events(load, tables, batch)
        observed, changes = _detect_changes_and_hold_conflicts(load, tables, events.batch)
        present = _present(observed)
        check_changes(load, tables, changes)

        after = record_after_load(observed, changes.snapshot, present)
        scope = find_scope(observed, changes, present, is_redesigned)
        if self.options.withdraws and scope.withdrawn is not None:
            self._withdrawn = self.workspace.count(scope.withdrawn)
        history = plan_history(load, observed.tables, scope, after)
        planned = _change_set(observed, changes, scope, history, present).then(events.changes, events.needs)

        planned = self._note_open_problems(planned, changes)
        if self.verification:
            has_problem = bool(self._retracted or self._overtaken)
            is_withdrawing = scope.withdrawn is not None and self.workspace.any(scope.withdrawn)
            is_revising = scope.moves is not None or scope.demoted is not None
            planned = replace(planned, needs_all_columns=has_problem or is_withdrawing or is_revising)
        if self.is_backfill:
            self.lacked_in_between = _lacked_in_between(observed)
        after = replace(history.dimension, rows=target.rows + planned.growth(target.name))
        return self.finish_plan(planned, tables.layout.key, after, history.restated)

    def _describe_load(self, conformed: Conformed, batch: Batch, deletes: bool) -> ScdLoad:
        return ScdLoad(
            attempt=self.attempt,
            conformed=conformed,
            options=self.options,
            verification=self.verification,
            at=self._at,
            started=self._started,
            is_dated=batch.is_events or bool(self.options.effective),
            is_unordered=self.is_unordered,
            deletes=deletes,
            is_history=conformed.extract.last is not None and self._last_state.get("is_history", False),
            reinstated_at=self._last_dates("reinstated"),
        )

    def _note_open_problems(self, planned: ChangeSet, changes: DetectedChanges) -> ChangeSet:
        """Add a note on each problem that needs attention, and remember those for the next load."""
        load = changes.compared.load
        conformed = load.conformed
        notes = []
        self._reinstated_at = (*load.reinstated_at, load.at) if changes.reinstates else load.reinstated_at
        self._absences = self._absences_after(planned, load)
        self._retracted = self._count_retracted(changes)
        if self._retracted:
            notes.append(_retracted_note(self._retracted))
        self._overtaken = self._count_overtaken(changes, conformed.extract)
        if self._overtaken and not self._retracted:  # which explains it, and whose remedies settle both
            notes.append(_overtaken_note(self._overtaken, conformed.extract.roles["effective"]))
        self._gap = self._open_gap(conformed)
        if self._gap:
            notes.append(_gap_note(self._gap))
        return planned.then([], notes=notes)

    def _absences_after(self, planned: ChangeSet, load: ScdLoad) -> tuple[datetime, ...]:
        """Return the dates that tell the ends which absences made from those of soft deletes, with this load's."""
        dates = self._last_dates("absences")
        has_both = {"effective", "deleted"} <= load.conformed.extract.roles.keys() and load.deletes
        if has_both and planned.absent and not self.options.retracted:
            return (*dates, load.at)
        return dates

    def _count_overtaken(self, changes: DetectedChanges, extract: ExtractPlan) -> int:
        """Return how many keys have a date that went backwards in a source which may hold their present rows.

        Such a row is either a late change or the present state. With `missing="delete"` it is taken as the latter.
        """
        load = changes.compared.load
        if "effective" not in extract.roles or not extract.is_complete or self.options.missing == "delete":
            return 0
        if self.options.withdraws:
            return 0
        if not load.is_whole:
            return self._was_overtaken
        count = 0 if changes.stored is None else count_overtaken(changes.compared, changes.stored)
        if count and "keep" in (self.options.missing, self.options.retracted) and not self._has_one_row_a_key(extract):
            return 0
        return max(count, self._was_overtaken) if load.only_keys else count

    def _count_retracted(self, changes: DetectedChanges) -> int:
        """Return how many past changes are missing from a source that may hold all of them.

        A source is known to be a history once it has had several rows for some key, and a row for every change.
        """
        load = changes.compared.load
        extract = load.conformed.extract
        if "effective" not in extract.roles or not extract.is_complete:
            return 0
        if self.options.retracted or self.options.missing == "keep":
            return 0
        self._is_history = load.is_history
        if not load.has_every_row:
            return self._was_retracted
        if not (self._is_history or has_histories(changes.compared)):
            return 0
        count = 0 if changes.stored is None else count_gaps(changes.compared, changes.stored, self._absences)
        self._is_history = self._is_history or not count
        return count

    def _has_one_row_a_key(self, extract: ExtractPlan) -> bool:
        """Return whether the source's own primary key is the dimension's key."""
        with self.source.open(self.workspace) as reading:
            return {extract.names.get(name) for name in reading.primary_key} == set(extract.key)

    def _open_gap(self, conformed: Conformed) -> str | None:
        """Return when and why the feed has lost events, until a load with `full` accepts that."""
        if self.options.full:
            return None
        if conformed.events and conformed.events.gap:
            return f"up to {self._started:%Y-%m-%d %H:%M} UTC, since {conformed.events.gap}"
        return self._last_state.get("gap")

    def _last_dates(self, name: str) -> tuple[datetime, ...]:
        return tuple(map(datetime.fromisoformat, self._last_state.get(name, ())))

    @property
    def _was_overtaken(self) -> int:
        return int(self._last_state.get("overtaken", 0))

    @property
    def _was_retracted(self) -> int:
        return int(self._last_state.get("retracted", 0))

    # What the write path asks of a planner, before and after `plan`:

    def target(self) -> Target:
        target = super().target()
        columns = remembered(as_found(self.known, target)).items()
        return replace(target, elsewhere={name: column for name, column in columns if name not in target.columns})

    def open(self) -> None:
        """Carry out `renamed_from`, and read what the last load left."""
        if self.options.renamed_from:
            rename_dimension(self.attempt, self.options.renamed_from)
        super().open()
        position = read_position(self.attempt.ledger, self.attempt.entry.table_name)
        self._last_state = dict(position.state.planner_state) if position else {}
        self._started = self.attempt.entry.started_at
        if self.known.settled_at:  # the clock may have been set back since the last load
            self._started = max(self._started, self.known.settled_at + TICK)

    def adjust_extract(self, extract: ExtractPlan, target: Target) -> ExtractPlan:
        """Date the read, now that its source is open and before any row is read. That may ask a feed for its clock."""
        self._at = seen_at(self.source, self.options, self.known, self.attempt.entry.started_at)
        if self._is_dated:
            return extract
        return replace(extract, window=replace(extract.window, instant=self._at))

    @property
    def _is_dated(self) -> bool:
        return bool(self.options.effective) or reads_events(self.source, self.verification)

    @property
    def capabilities(self) -> Capabilities:
        options = self.options
        roles = {role: name for role in ("effective", "reason") if (name := getattr(options, role))}
        closes_absent_keys = bool(options.effective) and options.missing == "delete"
        reads_all = bool(options.as_of) and (closes_absent_keys or not self._is_dated)
        if (self._was_overtaken or self._was_retracted) and options.effective:
            reads_all = True  # only a whole read shows whether that is still so
        return replace(super().capabilities, roles=roles, reads_all=reads_all, has_history=True, current_flag=CURRENT)

    @property
    def is_backfill(self) -> bool:
        instant = self.options.instant
        return instant is not None and self.known.latest is not None and instant < self.known.latest

    def reads_again(self, held: sa.FromClause) -> Expression | None:
        """Count no held row as read again if `full` is there to settle a conflict, so that it gives up no other row."""
        if self.options.full and self.workspace.any(held, is_conflict(held)):
            return sa.false()
        return super().reads_again(held)

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        return date_rows(self.workspace, rows, columns, extract, self.options)

    def guard(self, planned: ChangeSet) -> None:
        """Also halt if too much of history would be withdrawn. The usual delete guard counts only keys."""
        super().guard(planned)
        table = planned.needs[0].table
        guard(table.name, table.rows, 0, min(self._withdrawn, max(table.rows - 1, 0)), self.options.max_delete)

    def lost_history(self, planned: ChangeSet) -> str | None:
        is_afresh = self.known.rows and not planned.needs[0].table.rows
        return "its table was dropped or emptied" if is_afresh else None

    @property
    def memory(self) -> dict[str, Any]:
        open_problems = {"overtaken": self._overtaken, "retracted": self._retracted, "gap": self._gap}
        state = {
            **open_problems,
            "is_history": self._is_history,
            "absences": [at.isoformat() for at in self._absences],
            "reinstated": [at.isoformat() for at in self._reinstated_at],
        }
        return {name: value for name, value in state.items() if value}


def _detect_changes_and_hold_conflicts(
    load: ScdLoad, tables: DimensionTables, batch: Batch
) -> tuple[ObservedBatch, DetectedChanges]:
    """Return a batch's observations and the changes among them, once the rows that contradict history are held."""
    observed, changes = _observe_and_detect(load, tables, batch)
    with_conflicts_held = hold_conflicts(observed, _may_differ(observed, changes))
    if with_conflicts_held is None:
        return observed, changes
    return _observe_and_detect(load, tables, with_conflicts_held)


def _observe_and_detect(load: ScdLoad, tables: DimensionTables, batch: Batch) -> tuple[ObservedBatch, DetectedChanges]:
    """Turn a batch's good rows into observations, and pick out those that say something new."""
    rows = batch.good
    if batch.is_events:
        rows = expand_truncations(load, tables, batch)
    observations = observe(batch, rows, tables.layout, load.conformed.cursor)
    tables = replace(tables, stamps=_audit_keys(batch, observations))
    observed = ObservedBatch(load, tables, batch, observations)
    changes = detect_changes(observed)
    spellings = spellings_in(tables, _may_differ(observed, changes), load.conformed)
    return replace(observed, tables=replace(tables, spellings=tuple(spellings))), changes


def _may_differ(observed: ObservedBatch, changes: DetectedChanges) -> sa.FromClause:
    """Return the observations that may differ from what is stored. Change detection passes over type 0 columns."""
    return observed.observations if observed.tables.layout.of("type0") else changes.incoming


def _audit_keys(batch: Batch, observations: sa.FromClause) -> sa.FromClause | None:
    """Return the key, AT and STAMP of each good row whose key has a row that failed a screen, if any row did."""
    good = batch.good
    if STAMP not in good.c:
        return None
    key = [good.c[column.name] for column in batch.key]
    failed = sa.select(*key).where(good.c[FAILED].is_not(None)).subquery()
    select = sa.select(*key, observations.c[AT], good.c[STAMP])
    return batch.workspace.keep(
        select.where(same(good, observations, [NUMBER]), sa.exists().where(same(failed, good, batch.key)))
    )


def _present(observed: ObservedBatch) -> datetime:
    """Return the instant after which a change is postdated. Events have happened, even if their clock is ahead."""
    load = observed.load
    present = max(load.started, now())
    if load.options.capture and not load.options.instant:
        present = max(present, load.at)
    if not observed.batch.is_events:
        return present
    at = observed.observations.c[AT]
    last_event = observed.tables.workspace.scalar(sa.select(sa.func.max(at)).where(at < present + FUTURE))
    return max(present, last_event or present)


def _change_set(
    observed: ObservedBatch, changes: DetectedChanges, scope: Scope, history: HistoryChanges, present: datetime
) -> ChangeSet:
    """Return the changes to history as a change set, with the counts that the guards and the result need."""
    tables = observed.tables
    workspace = tables.workspace
    postdated = workspace.count(changes.incoming, changes.incoming.c[AT] > present)
    touched = workspace.view(sa.union_all(*scope.touched, *history.touched))
    absent = 0 if changes.absent is None else workspace.count(changes.absent)
    deleted = workspace.count(touched, touched.c[ACTION] == "delete") + history.strays

    lost = history.lost + history.strays
    members = (0, 0, 0)
    if lost or absent:
        live = tables.count_live(observed.load.counted_at(tables.layout))
        members = (live + history.strays, history.gained, lost)

    planned = ChangeSet(
        batch=observed.batch,
        changes=tuple(history.changes),
        needs=(_need_of_versions(observed), *history.needs),
        touched=touched,
        deleted=deleted,
        absent=absent,
        members=members,
        notes=(_postdated_note(postdated),) if postdated else (),
    )
    return _with_stored_rows(planned, changes) if observed.load.verification else planned


def _need_of_versions(observed: ObservedBatch) -> Need:
    """Return what the table of versions must be: its columns, its indexes and, for type 7, its view."""
    layout = observed.tables.layout
    target = observed.tables.target
    view = None
    if layout.type7:
        view = (TableName(VIEW.format(target.name.name), target.name.schema), _is_current)
    return Need(target, [*layout.columns, MARK, AUDIT], observed.batch.good, [layout.key, [KEY]], view)


def _is_current(rows: sa.FromClause) -> Expression:
    return rows.c[CURRENT.name] == sa.true()


def _with_stored_rows(planned: ChangeSet, changes: DetectedChanges) -> ChangeSet:
    """Add what was stored for the rows that change something and for the absent keys, for a verification to show."""
    touched = planned.touched
    before = changes.before
    if before is None:
        return planned
    changed = sa.select(touched.c[NUMBER]).where(touched.c[ACTION].in_(["update", "delete"]))
    replaced = sa.select(before).where(before.c[NUMBER].in_(changed))
    lacking = None
    if changes.absent is not None:
        lacking = sa.select(*(changes.absent.c[column.name] for column in planned.batch.columns))
    return replace(planned, replaced=replaced, lacking=lacking)


def _lacked_in_between(observed: ObservedBatch) -> set[str]:
    """Return the columns that a late snapshot lacks though an earlier one had them, or has though the next lacks them.

    History carries such a column's older value on, which is a guess.
    """
    layout = observed.tables.layout
    snapshots = observed.tables.dimension.snapshots
    at = observed.load.at
    own = layout.carried(observed.mask)
    earlier = {name for taken in snapshots if taken.taken_at < at for name in layout.carried(taken.carried)}
    following = next((layout.carried(taken.carried) for taken in snapshots if taken.taken_at > at), own)
    return (earlier - own) | (own - earlier - following)


def _postdated_note(count: int) -> Note:
    return Note(f"Dated in the future, in UTC, and so waiting: {plural(count, 'change')}.")


def _overtaken_note(count: int, column: str) -> Note:
    return attention_note(
        f"For {plural(count, 'key')}, {column!r} has gone backwards in the source, whose latest row is not the current "
        "version. If the source has the present row of every key, set missing to delete. If it holds only changes, "
        "which may come late, set missing to keep and, if its primary key is the dimension's, load it by a query."
    )


def _retracted_note(count: int) -> Note:
    return attention_note(
        f"History has {plural(count, 'past change')} that the source no longer has. If history is right, set retracted "
        "to keep. If the source has every change of every key, set it to withdraw_all. If it has every change but for "
        "the oldest, which it purges, set it to withdraw."
    )


def _gap_note(gap: str) -> Note:
    return attention_note(
        f"The source's changes may be lost {gap}. The current versions are right, but history may lack earlier "
        "ones, or date them late. To accept that, load once with full=True."
    )
