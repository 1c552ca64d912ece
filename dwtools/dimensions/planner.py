"""The planner of a dimension: find the keys that have news, and work their histories out again."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import Feed
from dwtools.capture.window import EARLY, FUTURE
from dwtools.core.errors import HaltError
from dwtools.core.names import plural
from dwtools.core.types import Column
from dwtools.dialects import Expression, Rows, TableName
from dwtools.dimensions.appending import append, can_append
from dwtools.dimensions.history import History
from dwtools.dimensions.layout import CURRENT, KEY, TO, lay_out, remembered
from dwtools.dimensions.news import News, Sieve
from dwtools.dimensions.observations import AT, date_rows, observe
from dwtools.dimensions.opening import VIEW, after_load, as_found, open_store
from dwtools.dimensions.options import ScdOptions
from dwtools.dimensions.result import ScdResult
from dwtools.dimensions.reworking import numbered_keys, rework
from dwtools.dimensions.store import Store
from dwtools.ledger.book import now
from dwtools.ledger.dimensions import Dimension, read_dimension, write_dimension
from dwtools.ledger.schema import DIMENSIONS, SNAPSHOTS
from dwtools.loading.batch import Batch
from dwtools.loading.capturing import Capture, Intent
from dwtools.loading.changes import ACTION, Change, ChangeSet, Need
from dwtools.loading.events import spell_out
from dwtools.loading.intake import Intake
from dwtools.loading.mirror import AUDIT
from dwtools.loading.planner import Planner
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER

_TICK = timedelta(microseconds=1)


@dataclass(frozen=True)
class _Planned(ChangeSet):
    dimension: Dimension = field(default_factory=Dimension)  # as it will be
    restated: bool = False


class Versioning(Planner):
    ledger_tables = (SNAPSHOTS, DIMENSIONS)
    options: ScdOptions

    @property
    def intent(self) -> Intent:
        options = self.options
        roles = {role: name for role in ("effective", "reason") if (name := getattr(options, role))}
        return Intent("scd", options.lasting, roles, None if options.effective else options.instant)

    def target(self) -> Target:
        target = super().target()
        columns = remembered(as_found(self._known, target)).items()
        return replace(target, elsewhere={name: column for name, column in columns if name not in target.columns})

    def mark(self, rows: sa.FromClause, columns: Sequence[Column], capture: Capture) -> tuple[sa.FromClause, list[str]]:
        return date_rows(self.workspace, rows, columns, capture, self.options)

    @cached_property
    def _known(self) -> Dimension:
        return read_dimension(self.turn.ledger, self.turn.entry.table_name)

    @cached_property
    def _started(self) -> datetime:
        """Never before the last load, whatever the clock has done since."""
        last = self._known.settled_at
        return max(self.turn.entry.started_at, last + _TICK if last else datetime.min)

    def _present(self, sieve: Sieve) -> datetime:
        """What is dated later is postdated. A feed's events have happened, even if its source's clock is ahead."""
        present, at = max(self._started, now()), sieve.observed.c[AT]
        if not sieve.batch.extra:
            return present
        return max(present, self.workspace.scalar(sa.select(sa.func.max(at)).where(at < present + FUTURE)) or present)

    @property
    def _is_unordered(self) -> bool:
        return isinstance(self.source, Feed) and not self.source.is_ordered

    def plan(self, intake: Intake, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        workspace, capture, load_id = self.workspace, intake.capture, self.turn.entry.load_id
        dimension = as_found(self._known, target)
        layout = lay_out(batch, capture, target, dimension, self.options, self._is_unordered)
        store, rebuilds = open_store(workspace, target, layout, dimension, self.options.adopt)
        sieve = self._sieve(store, intake, batch, deletes)
        news, present, is_whole = sieve.sift(), self._present(sieve), capture.window.mode == "full"
        if news.snapshot and deletes and not workspace.any(batch.rows) and self.options.max_delete < 1:
            raise HaltError(
                f"{target.name} was not changed: {intake.staged.label} has no rows, which would say that no key "
                "existed at that date. Check that it is complete. If it is, allow this with max_delete=1.0."
            )
        after = after_load(store, sieve.observed, news.snapshot, layout.mask([c.name for c in batch.columns]), present)
        # A late snapshot can show a column to have been NULL before that was known, though no stored row differs.
        is_late = news.snapshot is not None and sieve.at <= (store.dimension.latest or datetime.min)
        rebuilds |= is_late and after.always != "1" * len(layout.values)

        changes, strays = _tidy(store, is_whole and not sieve.only)
        view = (TableName(VIEW.format(target.name.name), target.name.schema), _is_current) if layout.type7 else None
        needs = [Need(target, [*layout.columns, AUDIT], batch.good, [layout.key, [KEY]], view)]
        rows, touched = news.observations, [_fated(news.observations, "").where(sa.false())]
        touched += [] if news.stale is None else [_fated(news.stale, "stale")]
        others = store.out_of_date(present, bool(self.verification))
        instant, gained, lost, restated = layout.open_end - _TICK if sieve.is_dated else sieve.at, 0, 0, False
        if rebuilds:
            others = [store.versions(None), store.observations(None)]
        elif can_append(store, after) and workspace.any(rows):
            added = append(store, rows, after, load_id, others)
            changes, rows, gained, lost = changes + added.changes, added.rest, added.gained, added.lost
            touched.append(_fated(added.touched, added.touched.c[ACTION]))
            after = replace(after, last_key=after.last_key + added.opened)
        keys = numbered_keys(store, [rows, *others])
        if workspace.any(keys) or (layout.of("type4") and not dimension.design):
            ties = History.Ties(is_whole and capture.is_complete, self._is_unordered, not sieve.is_dated)
            reworked = rework(store, keys, rows, after, load_id, ties)
            changes, needs, restated = changes + reworked.changes, needs + reworked.needs, reworked.restated
            touched.append(_fated(reworked.touched, reworked.touched.c[ACTION]))
            gained, lost = map(sum, zip((gained, lost), reworked.turnover(store, instant), strict=True))
            issued = workspace.scalar(sa.select(sa.func.max(reworked.versions.c[KEY.name]))) or 0
            after = replace(after, version=after.version + restated, last_key=max(after.last_key, issued))

        fated = workspace.view(sa.union_all(*touched))
        absent = 0 if news.absent is None else workspace.count(news.absent)
        deleted = workspace.count(fated, fated.c[ACTION] == "delete") + strays
        waiting = workspace.count(news.observations, news.observations.c[AT] > present)
        planned = _Planned(
            batch,
            tuple(changes),
            tuple(needs),
            fated,
            deleted,
            absent,
            members=(store.live_at(instant) + strays, gained, lost + strays) if lost or absent or strays else (0, 0, 0),
            notes=(f"Dated in the future, in UTC, and so waiting: {plural(waiting, 'change')}.",) * bool(waiting),
            restated=restated,
        )
        planned = replace(planned, dimension=replace(after, rows=target.rows + planned.growth(target.name)))
        return _shown(planned, news) if self.verification else planned

    def _sieve(self, store: Store, intake: Intake, batch: Batch, deletes: bool) -> Sieve:
        def last_versions(near: Rows | None) -> sa.FromClause:
            """For all keys, those that a truncation may end, which can come late."""
            versions, times = store.versions(near), [] if near else [time for _, time in intake.truncations]
            return self.workspace.view(sa.select(versions).where(versions.c[TO.name] >= min([store.open_end, *times])))

        rows, at = batch.good, self.options.instant or self.source.instant or self._started
        if batch.extra:
            rows = spell_out(batch, intake.truncations, intake.capture.truncations, last_versions)
        observed = observe(batch, rows, store.layout, intake.cursor, at)
        is_dated = bool(batch.extra or self.options.effective)
        return Sieve(
            store, batch, observed, intake.capture.window, intake.cursor, at, is_dated, deletes, self.verification
        )

    def record(self, planned: ChangeSet) -> None:
        assert isinstance(planned, _Planned)
        write_dimension(self.turn.ledger, self.turn.entry.table_name, self._known, planned.dimension)
        self._known = planned.dimension

    def result(self, loaded: LoadResult, planned: ChangeSet) -> LoadResult:
        assert isinstance(planned, _Planned)
        name, version = planned.needs[0].table.name, planned.dimension.version
        added = sum(c.expected or 0 for c in planned.changes if c.table == name and c.action == "insert")
        restated = (f"History was restated. The dimension's version number is now {version}.",) * planned.restated
        facts: dict[str, Any] = vars(loaded) | {"notes": (*loaded.notes, *restated)}
        return ScdResult(**facts, new_versions=added, version=version, restated=planned.restated)


def _is_current(rows: sa.FromClause) -> Expression:
    return rows.c[CURRENT.name] == sa.true()


def _fated(rows: sa.FromClause, action: Expression | str) -> sa.Select[Any, Any, str]:
    return sa.select(rows.c[NUMBER], rows.c[EARLY], sa.type_coerce(action, sa.Text).label(ACTION))


def _tidy(store: Store, is_whole: bool) -> tuple[list[Change], int]:
    """Remove what an earlier table of this name left, and rows that have no `dw_key`. Also how many of those go."""
    workspace, target, key = store.workspace, store.target, store.layout.key
    changes = [Change.clear(workspace, store.seen.name)] if store.seen.rows and not store.dimension.design else []
    strays = store.strays() if target.rows and (is_whole or store.is_adopting) else None
    if strays is None or not (count := workspace.count(strays)):
        return changes, 0
    keys = Rows(workspace, sa.select(*(strays.c[column.name] for column in key)).distinct(), key)
    changes.append(Change("delete", target.name, keys, tuple(column.name for column in key), count, (KEY.name,)))
    return changes, 0 if store.is_adopting else count  # an adopted row is written again, as a version


def _shown(planned: _Planned, news: News) -> _Planned:
    """For a verification to show: what was stored for the rows that change something, and for the absent keys."""
    batch, touched, before = planned.batch, planned.touched, news.before
    if before is None:
        return planned
    good = batch.good
    replaced = sa.select(*((good if c in batch.identity else before).c[c.name] for c in batch.columns)).where(
        good.c[NUMBER] == before.c[NUMBER],
        before.c[NUMBER].in_(sa.select(touched.c[NUMBER]).where(touched.c[ACTION].in_(["update", "delete"]))),
    )
    lacking = None if news.absent is None else sa.select(*(news.absent.c[c.name] for c in batch.columns))
    return replace(planned, replaced=replaced, lacking=lacking)
