"""Picking out the observations that say something new. Only their keys' histories are worked out again."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import SEQUENCE
from dwtools.capture.window import EARLY, Window
from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import AsOf, Condition, Expression, Rows, cast, same
from dwtools.dimensions.layout import FROM, KEY, PASSIVE, TO, covers
from dwtools.dimensions.observations import AT, DELETE, KIND, MASK, ORDER, SILENT, UPDATE, bare
from dwtools.dimensions.redating import SetBack, set_back_by_the_clocks
from dwtools.dimensions.tables import CARRIED, DIFFERS, SEEN_AT, SEEN_KIND, DimensionTables, Near, overlaid, with_map
from dwtools.ledger.dimensions import SnapshotEntry
from dwtools.loading.batch import Batch
from dwtools.loading.extract_plan import Verification
from dwtools.loading.unstorable import has_refused_key
from dwtools.tables.slicing import keep_by_ranges
from dwtools.tables.staged import BAD_KEY, NUMBER, REASON

FOUND = "dw__found"  # a stored version covers the observation's instant


@dataclass(frozen=True)
class NewObservations:
    observations: sa.FromClause
    before: sa.FromClause | None  # by NUMBER: what was stored for the key at that instant, where anything was
    stale: sa.FromClause | None  # rows of the batch that are older than what is stored
    absent: sa.FromClause | None  # the live versions whose keys a whole source lacks
    snapshot: SnapshotEntry | None  # to be recorded, since it implies the observations that are left out
    set_back: SetBack | None


@dataclass(frozen=True)
class ChangeDetector:
    store: DimensionTables
    batch: Batch
    observed: sa.FromClause
    window: Window
    cursor: Column | None
    at: datetime  # of a snapshot, and of the absence of keys
    is_dated: bool  # each row has its own date
    deletes: bool
    verification: Verification | None
    holds_past_rows: bool = False

    @property
    def only(self) -> Rows | None:
        return self.verification.keys if self.verification else None

    @property
    def _is_whole(self) -> bool:
        return self.window.mode == "full"

    @cached_property
    def _near(self) -> Near:
        key = self.batch.key
        keys = Rows(self.store.workspace, sa.select(*(self.observed.c[column.name] for column in key)), key)
        return self.only if self._is_whole else keys

    @cached_property
    def _versions(self) -> sa.FromClause:
        at_once = None if self.is_dated else Condition(lambda rows: covers(rows, self.at))
        return self.store.versions(self._near or at_once)

    @cached_property
    def _seen(self) -> sa.FromClause:
        return with_map(self.store.workspace, self.store.observations(self._near))

    def sift(self) -> NewObservations:
        store = self.store
        workspace = self.store.workspace
        key = self.batch.key
        snapshot = self._snapshot()
        rows = self.observed
        before = None
        stale = None
        absent = None
        # A feed's events of one instant settle each other, so none of them can be judged alone.
        if store.target.rows and (
            not self.batch.is_events or (self._is_whole and workspace.repeated(rows, key) is None)
        ):
            # A row that is only read again is no new observation.
            is_routine = self.verification is not None or not self._is_whole
            forgets = self.batch.is_events or (not self.is_dated and (is_routine or snapshot is not None))
            # The delete of a key that is not live is news if a held row may yet bring that key.
            may_end_held_key = self.holds_past_rows and not self.verification
            forgets_deletes = forgets and (self.deletes or (is_routine and not may_end_held_key))
            rows, before, absent = self._differing(rows, forgets, forgets_deletes)
            if self.cursor and not self.is_dated:
                is_stale = self.window.is_stale(workspace, rows, before, self.cursor)
                stale = workspace.keep(
                    sa.select(rows.c[NUMBER], rows.c[EARLY]).where(rows.c[NUMBER] == before.c[NUMBER], is_stale)
                )
                rows = workspace.view(sa.select(rows).where(rows.c[NUMBER].not_in(sa.select(stale.c[NUMBER]))))

        if self._is_whole and store.target.rows and (self.deletes or not self.is_dated):
            absent = self._absent(absent)
        more = []
        if absent is not None and self.deletes:
            more.append(bare(absent, rows, store.layout, self.at, DELETE))
        elif absent is not None and snapshot:
            more.append(bare(absent, rows, store.layout, self.at, SILENT).where(~self._was_silent(absent)))
        if snapshot:
            held = self.batch.rows
            has_good_key = ~held.c[BAD_KEY] & ~has_refused_key(held, key, store.target)
            more.append(bare(held, rows, store.layout, self.at, SILENT).where(self.batch.is_suspended, has_good_key))
        set_back = None
        if self.is_dated and self.deletes and store.target.rows:
            overtaken, set_back = self._last_word()
            more.append(overtaken)
        return NewObservations(
            workspace.view(sa.union_all(sa.select(rows), *more)), before, stale, absent, snapshot, set_back
        )

    def _last_word(self) -> tuple[sa.Select[Any], SetBack | None]:
        """Make a whole source's rows current: as of this read or, where the clocks were set back, at their own time."""
        overtaken, _ = self._overtaken()
        past = sa.select(self._times).where(self._times.c[AT] <= self.at).subquery()
        set_back = set_back_by_the_clocks(self.store, self.batch, self.observed, overtaken, past)
        if set_back is None:
            return sa.select(overtaken), None
        return sa.select(overtaken).where(overtaken.c[NUMBER].not_in(sa.select(set_back.rows.c[NUMBER]))), set_back

    def _snapshot(self) -> SnapshotEntry | None:
        """A batch that covers most keys is recorded once, and the others row by row."""
        if self.is_dated or not self._is_whole:
            return None
        # Where loads go by a cursor, only a verification can tell when the key of a held row has left the source.
        if self.verification and not (self.cursor and self.deletes and self.holds_past_rows and not self.only):
            return None
        count = self.store.workspace.count(self.batch.rows)
        if (self.deletes and (count or self.window.instant)) or count * 2 > self.store.live_at(self.at):
            return SnapshotEntry(self.at, self.store.layout.mask([c.name for c in self.batch.columns]), self.deletes)
        return None

    def _absent(self, unmatched: sa.FromClause | None) -> sa.FromClause:
        """`unmatched` are the live versions that have no good row, if those are known already."""
        rows = self.batch.rows
        key = self.batch.key
        versions = self._versions if unmatched is None else unmatched
        is_live, is_said = (
            (covers(versions, self.at), sa.true()) if unmatched is None else (sa.true(), self.batch.is_suspended)
        )
        where = [is_live, ~sa.exists().where(same(rows, versions, key), ~rows.c[BAD_KEY], is_said)]
        shown = self.batch.columns if self.verification else key
        if self.only:
            where.append(sa.exists().where(same(self.only.select.subquery(), versions, key)))
        return self.store.workspace.keep(sa.select(*(versions.c[c.name] for c in shown)).where(*where))

    def _was_silent(self, keys: sa.FromClause) -> Expression:
        """Whether the last observation of a live key was that a snapshot lacked it."""
        seen = self._seen
        versions = self._versions
        key = self.batch.key
        last = (
            sa.select(*(seen.c[c.name] for c in key))
            .where(same(seen, versions, key), covers(versions, self.at))
            .where(seen.c[SEEN_AT.name].between(versions.c[FROM.name], self.at))
            .group_by(*(seen.c[c.name] for c in key))
            .having(func.arg_max(seen.c[SEEN_KIND.name], seen.c[SEEN_AT.name]) == SILENT)
            .subquery()
        )
        return sa.exists().where(same(last, keys, key))

    def _differing(
        self, rows: sa.FromClause, forgets: bool, forgets_deletes: bool
    ) -> tuple[sa.FromClause, sa.FromClause, sa.FromClause | None]:
        """The observations that are not remembered already, what was stored for them, and any unmatched versions.

        If it `forgets`, an observation that repeats the last is left out too.
        """
        workspace = self.store.workspace
        key = self.batch.key
        versions = self._versions
        values = [column for column in self.batch.columns if column not in key]
        if not self.is_dated:
            versions = workspace.view(sa.select(versions).where(covers(versions, self.at)))
        compare = partial(self._compared, values=values, forgets=forgets, forgets_deletes=forgets_deletes)
        kept = keep_by_ranges(workspace, compare, [rows, versions], key[0], self.store.target.rows * self._is_whole, 3)
        was = [kept.c[f"dw__was{i}"].label(column.name) for i, column in enumerate((*key, *values))]
        is_read = kept.c[KIND].is_not(None)
        return (
            workspace.view(sa.select(*(kept.c[column.name] for column in rows.c)).where(is_read)),
            workspace.view(sa.select(kept.c[NUMBER], *was).where(is_read, kept.c[FOUND])),
            workspace.view(sa.select(*was).where(~is_read)) if self._is_whole and not self.is_dated else None,
        )

    def _compared(
        self, rows: sa.FromClause, versions: sa.FromClause, values: list[Column], forgets: bool, forgets_deletes: bool
    ) -> sa.Select[Any]:
        store = self.store
        layout = self.store.layout
        seen = self._seen
        key = self.batch.key
        on = same(rows, versions, key)
        if self.is_dated:
            joined: sa.FromClause = AsOf(rows, versions, on & (rows.c[AT] >= versions.c[FROM.name]))
            found: Expression = func.coalesce(covers(versions, rows.c[AT]), False)
        else:
            joined = rows.outerjoin(versions, on, full=self._is_whole)
            found = versions.c[FROM.name].is_not(None)

        # The last observation is the one that opened the version, unless a later one is remembered.
        last: dict[str, Expression] = {c.name: versions.c[c.name] for c in (*key, *values)}
        last |= {AT: versions.c[FROM.name], KIND: sa.literal(UPDATE), MASK: store.usual_mask(versions.c[KEY.name])}
        last[ORDER] = versions.c.get(SEQUENCE.name, sa.null())
        if store.workspace.any(seen):
            on = same(rows, seen, key) & (rows.c[AT] >= seen.c[SEEN_AT.name])
            joined = AsOf(joined, seen, on)
            is_later = seen.c[SEEN_AT.name] >= versions.c[FROM.name]
            own = {c.name: overlaid(c, versions, seen.c[DIFFERS.name]) for c in values}
            own |= {
                n: seen.c[c.name] for n, c in {AT: SEEN_AT, KIND: SEEN_KIND, MASK: CARRIED, ORDER: SEQUENCE}.items()
            }
            last |= {name: sa.case((is_later, value), else_=last[name]) for name, value in own.items()}
            # Of two observations at one instant, the join finds either.
            if (twice := store.workspace.repeated(seen, [*key, SEEN_AT])) is not None:
                last[KIND] = sa.case((~sa.exists().where(same(twice, rows, key)), last[KIND]))

        always = layout.carried(store.dimension.always or "")
        compared = [c for c in values if c not in layout.of("type0") or c.name not in always]
        is_known = [last[AT] == rows.c[AT], *(layout.carries(last[MASK], c) for c in values if c.name not in always)]
        if layout.keeps_sequence:
            is_known.append(last[ORDER].is_not_distinct_from(rows.c[ORDER]))
        is_same = sa.and_(
            found & versions.c[REASON].is_(None) & (last[KIND] == rows.c[KIND]),
            *(rows.c[c.name].is_not_distinct_from(last[c.name]) for c in compared),
            sa.true() if forgets else sa.and_(*is_known),
        )
        if forgets_deletes:
            is_same |= ~found & (rows.c[KIND] == DELETE)
        was = (last[column.name].label(f"dw__was{i}") for i, column in enumerate((*key, *values)))
        return sa.select(rows, found.label(FOUND), *was).select_from(joined).where(~func.coalesce(is_same, False))

    @cached_property
    def _times(self) -> sa.FromClause:
        """When each key was observed."""
        key = self.batch.key
        return sa.union_all(
            *(
                sa.select(*(table.c[c.name] for c in key), table.c[time.name].label(AT))
                for table, time in ((self._versions, FROM), (self._versions, TO), (self._seen, SEEN_AT))
            )
        ).subquery()

    def withdrawn(self, present: datetime) -> sa.FromClause | None:
        """The key and date of each postdated change that a whole source no longer has."""
        if not (self.is_dated and self.deletes and self.store.target.rows) or self.batch.is_events or self.only:
            return None
        times = self._times
        rows = self.batch.rows
        is_waiting = times.c[AT] > max(self.at, present), times.c[AT] < self.store.open_end
        is_lacked = ~sa.exists().where(same(rows, times, [*self.batch.key, AT]))
        return self.store.workspace.keep(sa.select(times).where(*is_waiting, is_lacked).distinct())

    def count_overtaken(self) -> int:
        """Return how many keys' latest rows history has gone past, and left with other values than those rows have."""
        layout = self.store.layout
        rows, before = self._overtaken()
        compared = [c for c in self.batch.columns if c not in (*layout.key, *layout.of(PASSIVE, "type0"))]
        says_same = sa.exists().where(same(rows, before, [NUMBER, *compared]))
        return self.store.workspace.count(rows, (rows.c[KIND] == DELETE) | ~says_same)

    def _overtaken(self) -> tuple[sa.FromClause, sa.FromClause]:
        """Return each key's latest row as if seen now, if history has gone past it, and what is stored for now."""
        workspace = self.store.workspace
        key = self.batch.key
        rows = self.observed
        times = self._times
        place = func.row_number().over(
            partition_by=[rows.c[c.name] for c in key],
            order_by=[rows.c[AT].desc(), rows.c[KIND] == UPDATE, rows.c[ORDER].desc()],
        )
        last = sa.select(rows, place.label("dw__place")).where(rows.c[AT] <= self.at).subquery()
        held = self.batch.rows
        now = {AT: cast(self.at, types.TIMESTAMP), ORDER: cast(sa.null(), SEQUENCE.type)}
        now[KIND] = sa.case((last.c[KIND] == DELETE, DELETE), else_=UPDATE)
        passed = sa.select(*(now.get(c.name, last.c[c.name]).label(c.name) for c in rows.c)).where(
            last.c.dw__place == 1,
            sa.exists().where(same(times, last, key), times.c[AT] > last.c[AT], times.c[AT] <= self.at),
            ~sa.exists().where(same(held, last, key), self.batch.is_suspended),
        )
        differing, before, _ = self._differing(workspace.view(passed), True, True)
        return differing, before
