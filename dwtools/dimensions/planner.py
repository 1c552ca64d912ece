"""The planner of a dimension: find the keys that have news, and work their histories out again."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import Feed
from dwtools.capture.window import FUTURE
from dwtools.core.errors import ConfigError, HaltError
from dwtools.core.names import plural
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, TableName, same
from dwtools.dimensions.history import History
from dwtools.dimensions.keeper import Keeper
from dwtools.dimensions.layout import CURRENT, KEY, MARK, TO, Layout, lay_out, remembered
from dwtools.dimensions.news import News, Sieve
from dwtools.dimensions.observations import AT, date_rows, observe
from dwtools.dimensions.opening import VIEW, after_load, as_found, open_store
from dwtools.dimensions.options import ScdOptions
from dwtools.dimensions.store import Store
from dwtools.dimensions.work import Work
from dwtools.ledger.book import now
from dwtools.ledger.dimensions import Dimension, SnapshotEntry
from dwtools.loading.batch import FAILED, STAMP, Batch
from dwtools.loading.capturing import Capture, Intent
from dwtools.loading.changes import ACTION, ChangeSet, Need
from dwtools.loading.events import spell_out
from dwtools.loading.intake import Intake, reads_events
from dwtools.loading.mirror import AUDIT
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER

_TICK = timedelta(microseconds=1)


class Versioning(Keeper):
    options: ScdOptions

    @property
    def intent(self) -> Intent:
        options = self.options
        roles = {role: name for role in ("effective", "reason") if (name := getattr(options, role))}
        is_dated = options.effective or reads_events(self.source, self.verification)
        instant, reads_all = None if is_dated else self._at, bool(options.as_of) and not is_dated
        return replace(super().intent, roles=roles, instant=instant, reads_all=reads_all, has_history=True)

    @property
    def is_backfill(self) -> bool:
        instant = self.options.instant
        return instant is not None and self.known.latest is not None and instant < self.known.latest

    def target(self) -> Target:
        target = super().target()
        columns = remembered(as_found(self.known, target)).items()
        return replace(target, elsewhere={name: column for name, column in columns if name not in target.columns})

    def mark(self, rows: sa.FromClause, columns: Sequence[Column], capture: Capture) -> tuple[sa.FromClause, list[str]]:
        return date_rows(self.workspace, rows, columns, capture, self.options)

    @cached_property
    def _started(self) -> datetime:
        """Never before the last load, whatever the clock has done since."""
        last = self.known.settled_at
        return max(self.turn.entry.started_at, last + _TICK if last else datetime.min)

    @property
    def _at(self) -> datetime:
        """The instant of a snapshot, and of a key's absence."""
        return self.options.instant or self.source.instant or self._started

    def _present(self, batch: Batch, observed: sa.FromClause) -> datetime:
        """What is dated later is postdated. A feed's events have happened, even if its source's clock is ahead."""
        present, at = max(self._started, now()), observed.c[AT]
        if not batch.is_events:
            return present
        return max(present, self.workspace.scalar(sa.select(sa.func.max(at)).where(at < present + FUTURE)) or present)

    @property
    def _is_unordered(self) -> bool:
        return isinstance(self.source, Feed) and not self.source.is_ordered

    def plan(self, intake: Intake, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        workspace, capture = self.workspace, intake.capture
        dimension = as_found(self.known, target)
        layout = lay_out(batch, capture, target, dimension, self.options, self._is_unordered)
        store, rebuilds = open_store(workspace, target, layout, dimension, self.options.adopt)
        observed = self._observe(store, intake, batch)
        store = replace(store, stamps=_stamps(batch, observed))
        sieve, retried = self._sieve(store, intake, batch, observed, deletes)
        news, present = sieve.sift(), self._present(batch, observed)
        self._check(sieve, news, intake.staged.label)
        mask = layout.mask([column.name for column in batch.columns])
        after = after_load(store, observed, news.snapshot, mask, present)
        after = replace(after, swept_at=self._at.isoformat()) if sieve.is_dated and deletes else after

        work = Work(store, after, workspace.view(sa.union_all(sa.select(news.observations), retried)), news.stale)
        waiting = workspace.count(work.news, work.news.c[AT] > present)
        strays = work.tidy(capture.window.mode == "full" and not sieve.only)
        withdrawn = sieve.withdrawn(present)
        work.revisit(withdrawn, "delete")
        work.revisit(store.damaged() if self.verification else None, "update")
        work.others += store.come_due(present)
        if rebuilds or _shows_more(store.dimension, news.snapshot, layout):
            work.others = [store.versions(None), store.observations(None)]
        else:
            work.append(self.turn.entry.load_id, layout.carried(mask))
        instant = layout.open_end - _TICK if sieve.is_dated else self._at
        ties = History.Ties(
            capture.window.mode == "full" and capture.is_complete, self._is_unordered, not sieve.is_dated
        )
        work.rework(self.turn.entry.load_id, ties, withdrawn, instant)

        view = (TableName(VIEW.format(target.name.name), target.name.schema), _is_current) if layout.type7 else None
        fated, lost = workspace.view(sa.union_all(*work.touched)), work.lost + strays
        absent = 0 if news.absent is None else workspace.count(news.absent)
        planned = ChangeSet(
            batch,
            tuple(work.changes),
            (Need(target, [*layout.columns, MARK, AUDIT], batch.good, [layout.key, [KEY]], view), *work.needs),
            fated,
            workspace.count(fated, fated.c[ACTION] == "delete") + strays,
            absent,
            members=(store.live_at(instant) + strays, work.gained, lost) if lost or absent else (0, 0, 0),
            notes=(f"Dated in the future, in UTC, and so waiting: {plural(waiting, 'change')}.",) * bool(waiting),
        )
        after = replace(work.after, rows=target.rows + planned.growth(target.name))
        return self.conclude(_shown(planned, news) if self.verification else planned, layout.key, after, work.restated)

    def _observe(self, store: Store, intake: Intake, batch: Batch) -> sa.FromClause:
        def last_versions(near: Rows | None) -> sa.FromClause:
            """For all keys, those that a truncation may end, which can come late."""
            versions, times = store.versions(near), [] if near else [time for _, time in intake.truncations]
            return self.workspace.view(sa.select(versions).where(versions.c[TO.name] >= min([store.open_end, *times])))

        rows = batch.good
        if batch.is_events:
            rows = spell_out(batch, intake.truncations, intake.capture.truncations, last_versions)
        return observe(batch, rows, store.layout, intake.cursor)

    def _sieve(
        self, store: Store, intake: Intake, batch: Batch, observed: sa.FromClause, deletes: bool
    ) -> tuple[Sieve, sa.Select[Any]]:
        """Also the rows that were held from other snapshots, which are no part of this one."""
        is_dated, view = batch.is_events or bool(self.options.effective), self.workspace.view
        retried = sa.select(observed).where(sa.false() if is_dated else observed.c[AT] != self._at)
        if not is_dated:
            batch = replace(batch, rows=view(sa.select(batch.rows).where(batch.rows.c[AT] == self._at)))
            observed = view(sa.select(observed).where(observed.c[AT] == self._at))
        cursor = None if self.options.as_of else intake.cursor
        how = (intake.capture.window, cursor, self._at, is_dated, deletes, self.verification)
        return Sieve(store, batch, observed, *how), retried

    def _check(self, sieve: Sieve, news: News, source: str) -> None:
        name, swept_at = sieve.store.target.name, sieve.store.dimension.swept_at
        may_close = sieve.deletes and (sieve.store.target.rows or self.options.as_of)  # keys that come late, too
        if news.snapshot and may_close and not self.workspace.any(sieve.batch.rows) and self.options.max_delete < 1:
            raise HaltError(
                f"{name} was not changed: {source} has no rows, which would say that no key existed at that date. "
                "Check that it is complete. If it is, allow this with max_delete=1.0."
            )
        if sieve.is_dated and self.options.as_of and swept_at and self._at < datetime.fromisoformat(swept_at):
            raise ConfigError(
                f"{name} has seen a later whole source, and one of dated rows cannot be spliced in before it. To add "
                "its rows and close no key, leave out as_of= and missing=."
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


def _shown(planned: ChangeSet, news: News) -> ChangeSet:
    """For a verification to show: what was stored for the rows that change something, and for the absent keys."""
    batch, touched, before = planned.batch, planned.touched, news.before
    if before is None:
        return planned
    changed = sa.select(touched.c[NUMBER]).where(touched.c[ACTION].in_(["update", "delete"]))
    replaced = sa.select(before).where(before.c[NUMBER].in_(changed))
    lacking = None if news.absent is None else sa.select(*(news.absent.c[c.name] for c in batch.columns))
    return replace(planned, replaced=replaced, lacking=lacking)
