"""The planner of a dimension: find the keys that have news, and work their histories out again."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from dwtools.capture.window import FUTURE
from dwtools.core.errors import ConfigError, HaltError
from dwtools.core.names import plural
from dwtools.core.notes import Note, attention_note
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, TableName, same
from dwtools.dimensions.change_detection import ChangeDetector, NewObservations
from dwtools.dimensions.changes import DimensionChanges
from dwtools.dimensions.conflicts import hold_conflicts, is_conflict, without_authority
from dwtools.dimensions.design_check import VIEW, after_load, as_found, open_store
from dwtools.dimensions.dimension_planner import DimensionPlanner
from dwtools.dimensions.event_history import DimensionPast
from dwtools.dimensions.history import History
from dwtools.dimensions.layout import CURRENT, FROM, KEY, MARK, TO, Layout, lay_out, remembered
from dwtools.dimensions.observations import AT, KIND, date_rows, is_live, observe
from dwtools.dimensions.options import ScdOptions
from dwtools.dimensions.redating import before_late_commits
from dwtools.dimensions.renaming import rename_dimension
from dwtools.dimensions.snapshot_date import seen_at
from dwtools.dimensions.tables import DimensionTables
from dwtools.dimensions.text_conversion import keys_to_respell, spellings_in
from dwtools.ledger.dimensions import Dimension, SnapshotEntry
from dwtools.ledger.ledger import now
from dwtools.ledger.positions import read_position
from dwtools.loading.batch import FAILED, STAMP, Batch
from dwtools.loading.cdc.events import hold_without_earlier_row, spell_out
from dwtools.loading.cdc.key_changes import Moved, follow_key_changes
from dwtools.loading.changeset import ACTION, ChangeSet, Need
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan, reads_events
from dwtools.loading.merge import AUDIT
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER

_TICK = timedelta(microseconds=1)


@dataclass(frozen=True)
class _Sifted:
    store: DimensionTables
    observed: sa.FromClause  # all the batch's good rows
    sieve: ChangeDetector
    news: NewObservations
    with_retried: sa.FromClause  # the news, and the rows that were held from other snapshots
    suspects: sa.FromClause  # the observations that may differ from what is stored


class ScdPlanner(DimensionPlanner):
    options: ScdOptions
    keeps_every_change = True
    _overtaken = 0  # keys whose current version is not their latest row in the source
    _gap: str | None = None  # why history may lack versions, until that is accepted

    @property
    def capabilities(self) -> Capabilities:
        options = self.options
        roles = {role: name for role in ("effective", "reason") if (name := getattr(options, role))}
        is_dated = options.effective or reads_events(self.source, self.verification)
        at = self._at  # which is settled before a row is read
        instant = None if is_dated else at
        reads_all = bool(options.as_of) and not is_dated
        if self._was_overtaken and options.effective:
            reads_all = True  # only a whole read shows whether that is still so
        return replace(super().capabilities, roles=roles, instant=instant, reads_all=reads_all, has_history=True)

    @property
    def is_backfill(self) -> bool:
        instant = self.options.instant
        return instant is not None and self.known.latest is not None and instant < self.known.latest

    @cached_property
    def _last_memory(self) -> dict[str, Any]:
        position = read_position(self.attempt.ledger, self.attempt.entry.table_name)
        return dict(position.state.planner_state) if position else {}

    @property
    def _was_overtaken(self) -> int:
        return int(self._last_memory.get("overtaken", 0))

    @property
    def memory(self) -> dict[str, Any]:
        open_problems = {"overtaken": self._overtaken, "gap": self._gap}
        return {name: problem for name, problem in open_problems.items() if problem}

    def reads_again(self, held: sa.FromClause) -> Expression | None:
        """While a conflict is held, `full` is there to settle that, and gives up no other row."""
        if self.options.full and self.workspace.any(held, is_conflict(held)):
            return sa.false()
        return super().reads_again(held)

    def target(self) -> Target:
        if self.options.renamed_from:
            rename_dimension(self.attempt, self.options.renamed_from)
        target = super().target()
        columns = remembered(as_found(self.known, target)).items()
        return replace(target, elsewhere={name: column for name, column in columns if name not in target.columns})

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        return date_rows(self.workspace, rows, columns, extract, self.options)

    @cached_property
    def _started(self) -> datetime:
        """Never before the last load, whatever the clock has done since."""
        last = self.known.settled_at
        return max(self.attempt.entry.started_at, last + _TICK if last else datetime.min)

    @cached_property
    def _at(self) -> datetime:
        """The instant of a snapshot, and of a key's absence."""
        return seen_at(self.source, self.options, self.known, self.attempt.entry.started_at)

    def _present(self, batch: Batch, observed: sa.FromClause) -> datetime:
        """What is dated later is postdated. A feed's events have happened, even if its source's clock is ahead."""
        present = max(self._started, now())
        at = observed.c[AT]
        if self.options.capture and not self.options.instant:
            present = max(present, self._at)
        if not batch.is_events:
            return present
        return max(present, self.workspace.scalar(sa.select(sa.func.max(at)).where(at < present + FUTURE)) or present)

    def plan(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        workspace = self.workspace
        extract = conformed.extract
        dimension = as_found(self.known, target)
        layout = lay_out(batch, extract, target, dimension, self.options, self.is_unordered)
        store, rebuilds = open_store(workspace, target, layout, dimension, self.options.adopt)
        moved = self._ready_events(store, conformed, batch) if batch.is_events else Moved(batch, [], [])
        batch = moved.batch
        sifted = self._sift(store, conformed, batch, deletes)
        if settled := self._hold_conflicts(sifted, conformed, batch):
            batch = settled
            sifted = self._sift(store, conformed, batch, deletes)
        store = sifted.store
        observed = sifted.observed
        sieve = sifted.sieve
        news = sifted.news
        present = self._present(batch, observed)
        self._check(sieve, news, conformed.staged.label)
        if extract.absent == "ask" and not sieve.is_dated and not self.verification:
            self._check_late_keys(store, news, conformed.staged.label)
        mask = layout.mask([column.name for column in batch.columns])
        if self.is_backfill:
            self.lacked_in_between = _lacked_in_between(layout, dimension.snapshots, self._at, mask)
        after = after_load(store, observed, news.snapshot, mask, present)
        after = replace(after, swept_at=self._at.isoformat()) if sieve.is_dated and deletes else after

        work = DimensionChanges(store, after, sifted.with_retried, news.stale)
        work.others += keys_to_respell(store, work.news)
        if news.set_back:
            work.redate(news.set_back.moves, news.set_back.rows)
        if conformed.events and not self.is_unordered:
            work.redate(before_late_commits(store, observed, conformed.events))
        waiting = workspace.count(work.news, work.news.c[AT] > present)
        strays = work.tidy(extract.window.mode == "full" and not sieve.only)
        withdrawn = sieve.withdrawn(present)
        work.revisit(withdrawn, "delete")
        work.revisit(store.damaged() if self.verification else None, "update")
        work.others += store.come_due(present)
        if rebuilds or _shows_more(store.dimension, news.snapshot, layout):
            work.others = [store.versions(None), store.observations(None)]
        else:
            work.append(self.attempt.entry.load_id, layout.carried(mask))
        instant = layout.open_end - _TICK if sieve.is_dated else self._at
        ties = History.Ties(
            extract.window.mode == "full" and extract.is_complete, self.is_unordered, not sieve.is_dated
        )
        work.rework(self.attempt.entry.load_id, ties, withdrawn, instant)

        view = (TableName(VIEW.format(target.name.name), target.name.schema), _is_current) if layout.type7 else None
        fated = workspace.view(sa.union_all(*work.touched))
        lost = work.lost + strays
        absent = 0 if news.absent is None else workspace.count(news.absent)
        planned = ChangeSet(
            batch,
            tuple(work.changes),
            (Need(target, [*layout.columns, MARK, AUDIT], batch.good, [layout.key, [KEY]], view), *work.needs),
            fated,
            workspace.count(fated, fated.c[ACTION] == "delete") + strays,
            absent,
            members=(store.live_at(instant) + strays, work.gained, lost) if lost or absent else (0, 0, 0),
            notes=(_future_note(waiting),) if waiting else (),
        )
        planned = planned.then(moved.changes, moved.needs)
        self._overtaken = self._count_overtaken(sieve, conformed)
        if self._overtaken:
            planned = planned.then([], notes=[_overtaken_note(self._overtaken, extract.roles["effective"])])
        self._gap = self._open_gap(conformed)
        if self._gap:
            planned = planned.then([], notes=[_gap_note(self._gap)])
        after = replace(work.after, rows=target.rows + planned.growth(target.name))
        return self.conclude(_shown(planned, news) if self.verification else planned, layout.key, after, work.restated)

    def _open_gap(self, conformed: Conformed) -> str | None:
        """Return when and why the feed has lost events, until a load with `full` accepts that."""
        if self.options.full:
            return None
        if conformed.events and conformed.events.gap:
            return f"up to {self._started:%Y-%m-%d %H:%M} UTC, since {conformed.events.gap}"
        return self._last_memory.get("gap")

    def lost_history(self, planned: ChangeSet) -> str | None:
        is_afresh = self.known.rows and not planned.needs[0].table.rows
        return "its table was dropped or emptied" if is_afresh else None

    def _ready_events(self, store: DimensionTables, conformed: Conformed, batch: Batch) -> Moved:
        """Give moved rows their values, and hold the events that build on a row which is not known."""
        extract = conformed.extract
        past = DimensionPast(store, batch)
        starts_afresh = extract.last is None or not extract.continues
        moved = follow_key_changes(batch, store.target, past, not self.is_unordered, starts_afresh)
        return replace(moved, batch=hold_without_earlier_row(moved.batch, past))

    def _sift(self, store: DimensionTables, conformed: Conformed, batch: Batch, deletes: bool) -> _Sifted:
        """Turn the batch's good rows into observations, and pick out those that say something new."""
        observed = self._observe(store, conformed, batch)
        store = replace(store, stamps=_stamps(batch, observed))
        sieve, retried = self._sieve(store, conformed, batch, observed, deletes)
        news = sieve.sift()
        with_retried = self.workspace.view(sa.union_all(sa.select(news.observations), retried))
        suspects = observed if store.layout.of("type0") else with_retried  # the sieve does not compare those columns
        store = replace(store, spellings=tuple(spellings_in(store, suspects, conformed)))
        return _Sifted(store, observed, sieve, news, with_retried, suspects)

    def _hold_conflicts(self, sifted: _Sifted, conformed: Conformed, batch: Batch) -> Batch | None:
        """Return the batch with the rows held that contradict an earlier batch, or None if there are none."""
        latest = sifted.store.dimension.latest
        if batch.is_events or latest is None or sifted.store.is_adopting:
            return None
        not_later = self.workspace.view(sa.select(sifted.suspects).where(sifted.suspects.c[AT] <= latest))
        if not self.workspace.any(not_later):
            return None
        rows = without_authority(self.attempt, conformed, batch, self.options.full, self.verification is not None)
        return hold_conflicts(sifted.store, batch, not_later, rows)

    def _count_overtaken(self, sieve: ChangeDetector, conformed: Conformed) -> int:
        """Return how many keys have a date that went backwards in a source which may hold their present rows.

        Such a row is either a late change or the present state. With `missing="delete"` it is taken as the latter.
        """
        extract = conformed.extract
        if "effective" not in extract.roles or not extract.is_complete or self.options.missing == "delete":
            return 0
        if extract.window.mode != "full":
            return self._was_overtaken
        count = sieve.count_overtaken() if sieve.store.target.rows else 0
        if count and self.options.missing == "keep" and not self._has_one_row_a_key(extract):
            return 0
        return max(count, self._was_overtaken) if sieve.only else count

    def _has_one_row_a_key(self, extract: ExtractPlan) -> bool:
        """Return whether the source's own primary key is the dimension's key."""
        with self.source.open(self.workspace) as reading:
            return {extract.names.get(name) for name in reading.primary_key} == set(extract.key)

    def _observe(self, store: DimensionTables, conformed: Conformed, batch: Batch) -> sa.FromClause:
        def last_versions() -> sa.FromClause:
            """Those that a truncation may end, which can come late."""
            versions = store.versions(None)
            times = [time for _, time in conformed.truncations]
            return self.workspace.view(sa.select(versions).where(versions.c[TO.name] >= min([store.open_end, *times])))

        rows = batch.good
        if batch.is_events:
            rows = spell_out(batch, conformed.truncations, conformed.extract.truncations, last_versions)
        return observe(batch, rows, store.layout, conformed.cursor)

    def _sieve(
        self, store: DimensionTables, conformed: Conformed, batch: Batch, observed: sa.FromClause, deletes: bool
    ) -> tuple[ChangeDetector, sa.Select[Any]]:
        """Also the rows that were held from other snapshots, which are no part of this one."""
        is_dated = batch.is_events or bool(self.options.effective)
        view = self.workspace.view
        retried = sa.select(observed).where(sa.false() if is_dated else observed.c[AT] != self._at)
        if not is_dated:
            batch = replace(batch, rows=view(sa.select(batch.rows).where(batch.rows.c[AT] == self._at)))
            observed = view(sa.select(observed).where(observed.c[AT] == self._at))
        cursor = None if self.options.as_of else conformed.cursor
        how = (conformed.extract.window, cursor, self._at, is_dated, deletes, self.verification)
        return ChangeDetector(store, batch, observed, *how, conformed.holds_past_rows), retried

    def _check(self, sieve: ChangeDetector, news: NewObservations, source: str) -> None:
        name = sieve.store.target.name
        swept_at = sieve.store.dimension.swept_at
        may_close = sieve.deletes and (sieve.store.target.rows or self.options.as_of)  # keys that come late, too
        if news.snapshot and may_close and not self.workspace.any(sieve.batch.rows) and self.options.max_delete < 1:
            raise HaltError(
                f"{name} was not changed: {source} has no rows, which would say that no key existed at that date. "
                "Check that it is complete. If it is, allow this with max_delete=1.0.",
                option="max_delete",
                code="delete_guard",
            )
        if sieve.is_dated and self.options.as_of and swept_at and self._at < datetime.fromisoformat(swept_at):
            raise ConfigError(
                f"{name} has seen a later whole source, and one of dated rows cannot be spliced in before it. To add "
                "its rows and close no key, leave out as_of= and missing=.",
                option=("as_of", "missing"),
            )

    def _check_late_keys(self, store: DimensionTables, news: NewObservations, source: str) -> None:
        """Halt if a late snapshot has keys that the next one lacked, and nothing says whether that means a delete."""
        following = next((taken for taken in store.dimension.snapshots if taken.taken_at > self._at), None)
        if following is None or following.is_complete:
            return
        key = store.layout.key
        rows = news.observations
        versions = store.versions(Rows(self.workspace, sa.select(*(rows.c[column.name] for column in key)), key))
        was_there = sa.exists().where(same(versions, rows, key), versions.c[FROM.name] <= following.taken_at)
        if count := self.workspace.count(rows, is_live(rows.c[KIND]), ~was_there):
            raise HaltError(
                f"{store.target.name} was not changed: {source} has {plural(count, 'key')} that the later snapshot of "
                f"{following.taken_at} UTC lacks. If that one is complete, first load it again with "
                'missing="delete". If it holds only the news, set missing="keep".',
                option="missing",
            )


def _future_note(count: int) -> Note:
    return Note(f"Dated in the future, in UTC, and so waiting: {plural(count, 'change')}.")


def _overtaken_note(count: int, column: str) -> Note:
    return attention_note(
        f"For {plural(count, 'key')}, {column!r} has gone backwards in the source, whose latest row is not the current "
        "version. If the source has the present row of every key, set missing to delete. If it holds only changes, "
        "which may come late, set missing to keep and, if its primary key is the dimension's, load it by a query."
    )


def _gap_note(gap: str) -> Note:
    return attention_note(
        f"The source's changes may be lost {gap}. The current versions are right, but history may lack earlier "
        "ones, or date them late. To accept that, load once with full=True."
    )


def _stamps(batch: Batch, observed: sa.FromClause) -> sa.FromClause | None:
    if STAMP not in (good := batch.good).c:
        return None
    tagged = sa.select(*(good.c[column.name] for column in batch.key)).where(good.c[FAILED].is_not(None)).subquery()
    select = sa.select(*(good.c[column.name] for column in batch.key), observed.c[AT], good.c[STAMP])
    return batch.workspace.keep(
        select.where(same(good, observed, [NUMBER]), sa.exists().where(same(tagged, good, batch.key)))
    )


def _is_current(rows: sa.FromClause) -> Expression:
    return rows.c[CURRENT.name] == sa.true()


def _shows_more(before: Dimension, snapshot: SnapshotEntry | None, layout: Layout) -> bool:
    """Whether a late snapshot may show a column to have been NULL before that was known, though no row differs."""
    if snapshot is None or before.latest is None or snapshot.taken_at > before.latest:
        return False
    earlier = [taken for taken in before.snapshots if taken.taken_at <= snapshot.taken_at][-1:]
    known = [before.always or "", *(taken.carried for taken in earlier if taken.is_complete)]
    return not layout.carried(snapshot.carried) <= set().union(*map(layout.carried, known))


def _lacked_in_between(layout: Layout, snapshots: Sequence[SnapshotEntry], at: datetime, mask: str) -> set[str]:
    """Return the columns that a late snapshot lacks though an earlier one had them, or has though the next lacks them.

    History carries such a column's older value on, which is a guess.
    """
    own = layout.carried(mask)
    earlier = {name for taken in snapshots if taken.taken_at < at for name in layout.carried(taken.carried)}
    following = next((layout.carried(taken.carried) for taken in snapshots if taken.taken_at > at), own)
    return (earlier - own) | (own - earlier - following)


def _shown(planned: ChangeSet, news: NewObservations) -> ChangeSet:
    """For a verification to show: what was stored for the rows that change something, and for the absent keys."""
    batch = planned.batch
    touched = planned.touched
    before = news.before
    if before is None:
        return planned
    changed = sa.select(touched.c[NUMBER]).where(touched.c[ACTION].in_(["update", "delete"]))
    replaced = sa.select(before).where(before.c[NUMBER].in_(changed))
    lacking = None if news.absent is None else sa.select(*(news.absent.c[c.name] for c in batch.columns))
    return replace(planned, replaced=replaced, lacking=lacking)
