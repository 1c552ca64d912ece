"""The planner of a dimension: find the keys with news, recall their observations, and work their history out again."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE, Feed
from dwtools.capture.window import EARLY
from dwtools.core.errors import ConfigError, DataError, HaltError
from dwtools.core.names import plural
from dwtools.dialects import Expression, Rows, TableName, cast, same
from dwtools.dimensions import memory
from dwtools.dimensions.history import History, together
from dwtools.dimensions.layout import (
    CURRENT,
    DURABLE,
    FROM,
    KEY,
    MINI,
    TO,
    covers,
    current_of,
    lay_out,
    redesign,
    remembered,
)
from dwtools.dimensions.mini import PERIODS, PROFILES, plan_mini
from dwtools.dimensions.news import News, Sieve
from dwtools.dimensions.observations import AT, ID, KIND, MASK, ORDER, UPDATE, date_rows, is_live, observe
from dwtools.dimensions.options import ScdOptions
from dwtools.dimensions.result import ScdResult
from dwtools.dimensions.revising import fates, is_spliced, revise, with_keys, write
from dwtools.dimensions.store import SEEN, Store
from dwtools.ledger.dimensions import Dimension, Snapshot, read_dimension, write_dimension
from dwtools.ledger.schema import DIMENSIONS, SNAPSHOTS
from dwtools.loading.batch import Batch
from dwtools.loading.capturing import Capture, Intent
from dwtools.loading.changes import ACTION, Change, ChangeSet, Need, rewrite
from dwtools.loading.events import spell_out
from dwtools.loading.intake import Intake
from dwtools.loading.mirror import AUDIT
from dwtools.loading.planner import Planner
from dwtools.loading.result import LoadResult
from dwtools.loading.target import Target
from dwtools.tables.database import locate
from dwtools.tables.staged import NUMBER

_OBSERVED, _VIEW = "dw_observed_{}", "{}_current"
_TICK = timedelta(microseconds=1)


@dataclass(frozen=True)
class _Planned(ChangeSet):
    dimension: Dimension = field(default_factory=Dimension)  # as it will be
    restated: bool = False


@dataclass(frozen=True)
class _Reworked:
    changes: list[Change]
    needs: list[Need]
    touched: sa.FromClause
    stored: sa.FromClause  # the keys' versions before
    versions: sa.FromClause  # and after
    restated: bool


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
        columns = remembered(self._dimension(target)).items()
        return replace(target, elsewhere={name: column for name, column in columns if name not in target.columns})

    @cached_property
    def _known(self) -> Dimension:
        return read_dimension(self.turn.ledger, self.turn.entry.table_name)

    def _dimension(self, target: Target) -> Dimension:
        """What the ledger knows of the table. If that was dropped or emptied, only its numbers go on."""
        known = self._known
        is_gone = KEY.name not in target.columns or (not target.rows and known.rows)
        return Dimension(known.version + bool(known.design), known.last_key) if is_gone else known

    def mark(self, rows: sa.FromClause, columns: Any, capture: Capture) -> tuple[sa.FromClause, list[str]]:
        return date_rows(self.workspace, rows, columns, capture, self.options)

    @cached_property
    def _now(self) -> datetime:
        """Never before the last load, whatever the clock has done since."""
        last = self._known.settled_at
        return max(self.turn.entry.started_at, last + _TICK if last else datetime.min)

    def plan(self, intake: Intake, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        workspace, options, capture, now = self.workspace, self.options, intake.capture, self._now
        store, rebuilds = self._open(batch, capture, target)
        layout, dimension, is_whole = store.layout, store.dimension, capture.window.mode == "full"
        at, is_dated = options.instant or self.source.instant or now, bool(batch.extra or options.effective)
        rows = batch.good
        if batch.extra:
            rows = spell_out(batch, intake.truncations, capture.truncations, lambda near: _last(store, near))
        observed = observe(batch, rows, layout, intake.cursor, at)
        only, is_verifying = self.verification.keys if self.verification else None, bool(self.verification)
        news = Sieve(
            store, batch, observed, capture.window, intake.cursor, at, is_dated, deletes, is_verifying, only
        ).sift()
        if news.snapshot and deletes and not workspace.any(batch.rows) and options.max_delete < 1:
            raise HaltError(
                f"{target.name} was not changed: {intake.staged.label} has no rows, which would say that no key "
                "existed at that date. Check that it is complete. If it is, allow this with max_delete=1.0."
            )

        mask = layout.mask([column.name for column in batch.columns])
        after = _after(store, observed, news.snapshot, mask, now)
        # A late snapshot can show a column to have been NULL earlier than was known, though no stored row differs.
        is_late = news.snapshot and dimension.latest and at <= dimension.latest
        rebuilds = rebuilds or bool(is_late and after.always != "1" * len(layout.values))
        strays = store.strays() if is_whole and target.rows and not only else None
        first, others = _newcomers(store, news, mask, now)
        changes = (
            [Change.clear(workspace, store.seen.name)] if not dimension.design and target.beside(_OBSERVED).rows else []
        )
        if strays is not None and (count := workspace.count(strays)):
            keys = Rows(workspace, sa.select(*(strays.c[c.name] for c in layout.key)).distinct(), layout.key)
            only_null = (KEY.name,)
            changes.append(Change("delete", target.name, keys, tuple(capture.key), count, only_null))
        inserting = write(store, self.turn.entry.load_id, "insert", first, layout.columns)
        last_key = after.last_key + sum(change.expected or 0 for change in inserting)
        reworked = self._rework(store, intake, others, news.snapshot, replace(after, last_key=last_key), rebuilds)

        issued = workspace.scalar(sa.select(func.max(reworked.versions.c[KEY.name])))
        touched = [sa.select(*(reworked.touched.c[name] for name in (NUMBER, EARLY, ACTION)))]
        touched.append(sa.select(first.c[NUMBER], first.c[EARLY], sa.literal("insert")))
        if news.stale is not None:
            touched.append(sa.select(news.stale.c[NUMBER], news.stale.c[EARLY], sa.literal("stale")))
        fated = workspace.view(sa.union_all(*touched))
        view = TableName(_VIEW.format(target.name.name), target.name.schema), _is_current
        need = Need(target, [*layout.columns, AUDIT], batch.good, [layout.key, [KEY]], view if layout.type7 else None)
        deleted = workspace.count(fated, fated.c[ACTION] == "delete")
        waiting = workspace.count(news.observations, news.observations.c[AT] > now)
        replaced, lacking = _shown(batch, news, fated) if is_verifying else (None, None)
        planned = _Planned(
            batch,
            (*changes, *inserting, *reworked.changes),
            (need, *reworked.needs),
            fated,
            deleted + (0 if strays is None or store.is_adopting else workspace.count(strays)),
            0 if news.absent is None else workspace.count(news.absent),
            replaced,
            lacking,
            _members(store, reworked, news, at if not is_dated else layout.open_end - _TICK, capture.absent == "ask"),
            (f"{plural(waiting, 'change')} dated in the future, in UTC, must wait for that date.",) if waiting else (),
            restated=reworked.restated,
        )
        version, rows_after = after.version + reworked.restated, target.rows + planned.growth(target.name)
        return replace(
            planned, dimension=replace(after, version=version, last_key=max(last_key, issued or 0), rows=rows_after)
        )

    def _open(self, batch: Batch, capture: Capture, target: Target) -> tuple[Store, bool]:
        """The dimension's tables, and whether every key's history must be worked out again."""
        dimension, options = self._dimension(target), self.options
        is_unordered = isinstance(self.source, Feed) and not self.source.is_ordered
        layout = lay_out(batch, capture, target, dimension, options, is_unordered)
        if dimension.design and dimension.key != capture.description["key"]:
            if target.rows:
                raise ConfigError(
                    f"{target.name} has history by the key ({', '.join(dimension.key)}). Load into a new table."
                )
            dimension = Dimension(dimension.version, dimension.last_key)
        rebuilds, change = redesign(layout, dimension)
        if change and target.rows and not options.adopt:
            raise ConfigError(
                f"{target.name} {change}. To restate its history under the new options, which may merge versions "
                "for good, pass adopt=True (dry_run=True shows what that would change)."
            )
        patterns = [PROFILES, PERIODS] * bool(layout.of("type4")) + [_VIEW] * layout.type7
        for pattern in (p for p in patterns if p not in self._known.beside):
            name, exists = locate(target.session, TableName(pattern.format(target.name.name), target.name.schema))
            if exists:
                raise ConfigError(
                    f"{target.name} needs the name {name}, which is taken. Rename that, or the dimension."
                )
        seen = target.beside(_OBSERVED)
        beside = sorted({*patterns, *self._known.beside})
        dimension = replace(dimension, key=capture.description["key"], beside=beside)
        store = Store(self.workspace, target, seen if dimension.design else replace(seen, rows=0), layout, dimension)
        if store.is_adopting:
            stored = store.versions(None)
            if self.workspace.repeated(stored, [*layout.key, FROM]) is not None:
                raise DataError(f"{target.name} holds a key twice, so it cannot become a dimension. Remove the copies.")
            highest = self.workspace.scalar(sa.select(func.max(stored.c[KEY.name])))
            masks = [(0, layout.mask(target.columns))]
            adopted = replace(
                dimension, last_key=max(dimension.last_key, highest or 0), masks=masks, always=masks[0][1]
            )
            store = replace(store, dimension=adopted)
        return store, rebuilds or store.is_adopting

    def _rework(
        self,
        store: Store,
        intake: Intake,
        news: sa.FromClause,
        snapshot: Snapshot | None,
        after: Dimension,
        rebuilds: bool,
    ) -> _Reworked:
        workspace, layout, key, now = self.workspace, store.layout, store.layout.key, self._now
        sources = [news, *([store.versions(None), store.observations(None)] if rebuilds else [])]
        selects = [sa.select(*(rows.c[c.name] for c in key)) for rows in sources]
        selects += store.out_of_date(now, bool(self.verification))
        distinct = sa.select(sa.union_all(*selects).subquery()).distinct().subquery()
        keys = workspace.keep(sa.select(distinct, func.row_number().over(order_by=list(distinct.c)).label(ID)))
        near = None if rebuilds else Rows(workspace, sa.select(*(keys.c[c.name] for c in key)), key)

        def of_keys(rows: sa.FromClause) -> sa.FromClause:
            return workspace.keep(sa.select(rows, keys.c[ID]).where(same(rows, keys, key)))

        stored, seen, news = of_keys(store.versions(near)), of_keys(store.observations(near)), of_keys(news)
        snapshots = {taken.taken_at: taken for taken in (*after.snapshots, *store.dimension.snapshots)}
        fresh = snapshot.taken_at if snapshot and len(snapshots) > len(store.dimension.snapshots) else None
        earlier = memory.recall(store, stored, seen, news, [snapshots[time] for time in sorted(snapshots)], fresh)
        if snapshot and self.options.reason:  # a snapshot has one row for a key, be it a correction or not
            is_replaced = sa.exists().where(
                same(news, earlier, (ID, AT)), is_live(news.c[KIND]), news.c[KIND] != earlier.c[KIND]
            )
            earlier = workspace.view(sa.select(earlier).where(~is_replaced))
        is_final = intake.capture.window.mode == "full" and intake.capture.is_complete
        by_order = isinstance(self.source, Feed) and not self.source.is_ordered
        history = History.of(workspace, layout, workspace.keep(together(earlier, news)), now, is_final, by_order)

        versions, mini = history.versions(), None
        if layout.of("type4"):
            mini = plan_mini(store, history, keys, near, not store.dimension.design)
            joined = versions.outerjoin(mini.present, mini.present.c[ID] == versions.c[ID])
            own = (column for column in versions.c if column.name != "rowid")
            versions = workspace.view(sa.select(*own, mini.present.c[MINI.name]).select_from(joined))
        versions = with_keys(store, versions, stored, keys, after.last_key, now)
        revision = revise(store, versions, stored, self.turn.entry.load_id)
        changed = workspace.keep(sa.union(revision.changed, *([mini.changed] if mini else [])))

        kept = memory.memorise(store, history, versions, after.snapshots, after.masks)
        kept = workspace.view(
            sa.select(*(keys.c[c.name] for c in key), *(kept.c[c.name] for c in SEEN)).where(keys.c[ID] == kept.c[ID])
        )
        remembering = rewrite(workspace, store.seen.name, seen, kept, [*key, *SEEN], len(key) + 2)
        needs = (
            [Need(store.seen, [*key, *SEEN], kept, [[*key, *SEEN[:2]]])] if remembering or store.seen.columns else []
        )
        return _Reworked(
            [*revision.changes, *remembering, *(mini.changes if mini else [])],
            [*needs, *(mini.needs if mini else [])],
            fates(history, stored, changed),
            stored,
            versions,
            revision.overwrites or is_spliced(history, changed),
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


def _last(store: Store, near: Rows | None) -> sa.FromClause:
    versions = store.versions(near)
    return store.workspace.view(sa.select(versions).where(versions.c[TO.name] == store.open_end))


def _after(store: Store, observed: sa.FromClause, snapshot: Snapshot | None, mask: str, now: datetime) -> Dimension:
    """What the ledger will know of the dimension, but for what the changes themselves decide."""
    layout, before = store.layout, store.dimension
    found = store.workspace.fetch(
        sa.select(observed.c[MASK], is_live(observed.c[KIND]), func.max(observed.c[AT])).group_by(
            observed.c[MASK], observed.c[KIND]
        )
    )
    masks = [mask for mask, live, _ in found if live] + ([] if before.always is None else [before.always])
    always = layout.mask(set.intersection(*map(layout.carried, masks))) if masks else None
    times = [time for time in (*(row[2] for row in found), before.latest, snapshot and snapshot.taken_at) if time]
    snapshots = {taken.taken_at: taken for taken in before.snapshots}
    if snapshot:
        old = snapshots.get(snapshot.taken_at, snapshot)
        carried = layout.mask(layout.carried(old.carried) | layout.carried(snapshot.carried))
        snapshots[snapshot.taken_at] = Snapshot(snapshot.taken_at, carried, old.is_complete or snapshot.is_complete)
    steps = [step for step in before.masks if step[0] <= before.last_key]
    return replace(
        before,
        design=layout.design,
        masks=steps if steps and steps[-1][1] == mask else [*steps, (before.last_key + 1, mask)],
        always=always,
        latest=max(times, default=None),
        settled_at=now,
        snapshots=[snapshots[time] for time in sorted(snapshots)],
    )


def _newcomers(store: Store, news: News, mask: str, now: datetime) -> tuple[sa.FromClause, sa.FromClause]:
    """The versions of a first load's keys that have one plain row, which need no working out, and the other news."""
    workspace, layout, rows = store.workspace, store.layout, news.observations
    is_plain: Expression = sa.false()
    if not store.dimension.design and not store.target.rows and not layout.of("type4"):
        is_plain = (rows.c[KIND] == UPDATE) & (rows.c[MASK] == mask)
        if (repeated := workspace.repeated(rows, layout.key)) is not None:
            is_plain &= ~sa.exists().where(same(repeated, rows, layout.key))
    key = store.dimension.last_key + func.row_number().over()
    given: dict[str, Any] = {current_of(column).name: rows.c[column.name] for column in layout.of("type6")}
    given |= {KEY.name: key, DURABLE.name: key, FROM.name: rows.c[AT], TO.name: layout.open_end}
    given |= {CURRENT.name: rows.c[AT] <= now, SEQUENCE.name: rows.c[ORDER]}
    values = (cast(given.get(c.name, rows.c.get(c.name, sa.null())), c.type).label(c.name) for c in layout.columns)
    first = workspace.view(sa.select(*values, rows.c[NUMBER], rows.c[EARLY]).where(is_plain))
    return first, workspace.view(sa.select(rows).where(~is_plain))


def _shown(batch: Batch, news: News, touched: sa.FromClause) -> tuple[Any, Any]:
    """For a verification to show: what was stored for the rows that change something, and for the absent keys."""
    if (before := news.before) is None:
        return None, None
    good, dating = batch.good, [column for column in batch.identity if column in batch.columns]
    replaced = sa.select(*((good if c in dating else before).c[c.name] for c in batch.columns)).where(
        good.c[NUMBER] == before.c[NUMBER],
        before.c[NUMBER].in_(sa.select(touched.c[NUMBER]).where(touched.c[ACTION].in_(["update", "delete"]))),
    )
    return replaced, None if news.absent is None else sa.select(*(news.absent.c[c.name] for c in batch.columns))


def _members(store: Store, reworked: _Reworked, news: News, instant: datetime, asks: bool) -> tuple[int, int, int]:
    """The keys that are live at an instant: how many were, where the guard needs that, and how many come and go."""

    def only_in(rows: sa.FromClause, others: sa.FromClause) -> int:
        is_in_both = sa.exists().where(others.c[ID] == rows.c[ID], covers(others, instant))
        return store.workspace.count(rows, covers(rows, instant), ~is_in_both)

    lost = only_in(reworked.stored, reworked.versions)
    return (store.live_at(instant), only_in(reworked.versions, reworked.stored), lost) if lost or asks else (0, 0, 0)
