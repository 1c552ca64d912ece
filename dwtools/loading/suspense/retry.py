"""The rows that earlier loads held back, which are tried again until they load or their source drops them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from math import ceil

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.cursor import to_point
from dwtools.capture.feed import EVENT, LACKS
from dwtools.capture.window import POINT, Window
from dwtools.core import types
from dwtools.core.names import is_ours
from dwtools.core.types import Column
from dwtools.dialects import (
    Expression,
    Point,
    Raw,
    Workspace,
    as_map,
    cast,
    filled_keys,
    same,
    try_cast,
)
from dwtools.ledger.fetching import fetch_into
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.schema import SUSPENDED
from dwtools.loading.batch import FAILED, OBSERVED, REJECTED, RETRIES, SUPERSEDED, Batch, replacing, with_refused
from dwtools.loading.suspense.corrections import IDENTITY, Corrections
from dwtools.loading.suspense.uncorrected import Uncorrected, find_uncorrected, key_pairs, was_past
from dwtools.quality.subject import WRITTEN
from dwtools.tables.conversion.text import matches
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON, Staged

STANDING = ("reason", "screens", "retries", "held_since", "rejected_by")  # what can change while a row is held
BY_CONSTRAINT = '{"dw_constraint":null}'  # the `screens` of a row that the table's own constraints hold
AS_OF = "dw__as_of"  # a name in the `typed_values` of a row whose snapshot had a date of its own
_TIME = r"\d{4}-\d\d-\d\d.*"  # how a cursor value that is no number is spelled

RowTest = Callable[[sa.FromClause], Expression]  # of held rows. It never gives NULL.


class Suspense:
    """One table's held rows. Those that a batch does not bring again are carried, each as its own file had it.

    There may be millions, so they stay in the workspace.
    """

    @classmethod
    def read(cls, workspace: Workspace, ledger: Ledger, entry: LoadEntry) -> "Suspense":
        """Fetch the held rows of an entry's table into a workspace."""
        stored = fetch_into(workspace, ledger, SUSPENDED, table_name=entry.table_name, released_by=None)
        return cls(workspace, entry.load_id, stored, 0 if stored is None else workspace.count(stored))

    def __init__(self, workspace: Workspace, load_id: int, stored: sa.FromClause | None, held: int) -> None:
        self.workspace = workspace
        self.load_id = load_id
        self._stored = stored
        self.held = held  # how many, with the rejected
        self.carried: sa.FromClause | None = None  # those that live on, or get a last try
        self.is_dated = False  # the batch is a snapshot with a date of its own, and not just what its source has now
        self.delivery: int | None = None  # the load that brings the batch, if all of its rows are new ones
        self.uncorrected: Uncorrected | None = None
        self._reviewed: sa.FromClause | None = None
        self._unsuperseded: sa.FromClause | None = None
        self._correctable: sa.FromClause | None = None  # the carried rows, if they are from reads at known instants

    @cached_property
    def stored(self) -> sa.FromClause:
        """The rows as the ledger has them."""
        if self._stored is not None:
            return self._stored
        kinds = {c.name: pa.int64() if c.type == types.INTEGER else pa.large_string() for c in SUSPENDED.columns}
        return self.workspace.receive(pa.schema(kinds), [])

    @property
    def rows(self) -> sa.FromClause:
        """The rows as this load treats them. Rejected rows are among them, to be known again."""
        return self.stored if self._reviewed is None else self._reviewed

    @cached_property
    def _layouts(self) -> list[list[str]]:
        """Each list of columns that some held row has."""
        if not self.held:
            return []
        rows = self.workspace.fetched(sa.select(self.stored.c.row_values).subquery())
        layouts = self.workspace.local.fetch(sa.select(func.json_keys(rows.c.row_values)).distinct())
        return sorted(names for (names,) in layouts)

    @property
    def columns(self) -> set[str]:
        return {name for names in self._layouts for name in names}

    @property
    def event_columns(self) -> list[str]:
        """The source columns of the held events."""
        events = [names for names in self._layouts if EVENT.name in names]
        return list(dict.fromkeys(name for names in events for name in names if not is_ours(name)))

    @property
    def points(self) -> list[Point | None]:
        """The waiting rows' earliest time and lowest number among cursor values, and None if some row has neither."""
        if not self.held:
            return []
        waiting = sa.select(self.rows.c.cursor_value).where(self.rows.c.rejected_by.is_(None))
        rows = self.workspace.fetched(waiting.subquery())
        local = self.workspace.local
        value = rows.c.cursor_value
        number = try_cast(value, types.FLOAT)  # several numbers may round to the lowest of these
        lowest = sa.select(func.min(number)).correlate(None).scalar_subquery()
        earliest = sa.select(func.min(value)).where(matches(value, _TIME)).correlate(None).scalar_subquery()
        found = local.fetch(
            sa.select(value).distinct().where(value.is_(None) | (number == lowest) | (value == earliest))
        )
        return [None if text is None else to_point(text) for (text,) in found]

    def review(self, corrections: Corrections, starts_over: bool = False) -> None:
        """Give a row its correction. One that is newly corrected, or all of them, starts its count of tries again."""
        if not self.held:
            return
        stored = self.stored
        joined: sa.FromClause = stored
        changes: Expression = cast(sa.null(), types.TEXT)
        is_new: Expression = sa.false()
        if (known := corrections.rows) is not None:
            joined = stored.outerjoin(known, same(stored, known, IDENTITY))
            changes = func.nullif(known.c.changes, "{}")
            is_new = func.coalesce(known.c.is_new, False)
        is_fresh = sa.true() if starts_over else is_new
        values: dict[str, Expression] = dict(stored.c.items())
        values["rejected_by"] = sa.case((~is_fresh, stored.c.rejected_by))
        values["held_since"] = sa.case((is_fresh, self.load_id), else_=stored.c.held_since)
        values["changes"] = changes
        values["is_newly_corrected"] = is_new
        select = sa.select(*(value.label(name) for name, value in values.items()))
        self._reviewed = self.workspace.view(select.select_from(joined))

    def give_up(self, is_hopeless: RowTest) -> None:
        """Reject these rows, but for any that a steward has just corrected."""
        if not self.held:
            return
        rows = self.rows
        now = sa.case((is_hopeless(rows) & ~rows.c.is_newly_corrected, self.load_id))
        self._reviewed = self.workspace.view(replacing(rows, "rejected_by", func.coalesce(rows.c.rejected_by, now)))

    def twins(self, staged: Staged, *where: Expression) -> sa.FromClause:
        """The NUMBER of each fresh row that is just as a held one was, and how that one stands."""
        raw = staged.raw.table
        rows = self.rows
        standing = (func.min(rows.c[name]).label(name) for name in STANDING)
        select = sa.select(raw.c.rowid.label(NUMBER), *standing).where(raw_values(staged) == rows.c.row_values, *where)
        return self.workspace.keep(select.where(sa.literal(bool(self.held))).group_by(raw.c.rowid))

    def keep_out(self, staged: Staged, batch: Batch) -> Batch:
        """A rejected row stays out for as long as its source has it unchanged."""
        if not self.held:
            return batch
        is_rejected = self.rows.c.rejected_by.is_not(None)
        if not self.workspace.any(self.rows, is_rejected):
            return batch
        rows = batch.rows
        twins = self.twins(staged, is_rejected)
        own = {REASON: twins.c.reason, FAILED: twins.c.screens, RETRIES: twins.c.retries}
        values = (func.coalesce(value, rows.c.get(name, sa.null())).label(name) for name, value in own.items())
        select = sa.select(*(column for column in rows.c if column.name not in own), *values)
        select = select.add_columns(twins.c[NUMBER].is_not(None).label(REJECTED))
        joined = rows.outerjoin(twins, twins.c[NUMBER] == rows.c[NUMBER])
        return replace(batch, rows=self.workspace.view(select.select_from(joined)))

    @cached_property
    def has_refused(self) -> bool:
        """Whether the table's own constraints hold any row."""
        return bool(self.held) and self.workspace.any(self.stored, self.stored.c.screens == BY_CONSTRAINT)

    def as_last_refused(self, staged: Staged, batch: Batch) -> Batch:
        """A dry run cannot ask the engine, so it takes a row that was refused to be refused again."""
        if not self.has_refused:
            return batch
        held = self.rows
        raw = staged.raw.table
        is_refused = (held.c.screens == BY_CONSTRAINT) & ~held.c.is_newly_corrected
        reason = func.min(held.c.reason).label(REASON)
        alike = sa.select(held.c.row_values, reason, func.count().label("copies")).where(is_refused)
        refused = alike.group_by(held.c.row_values).subquery()
        from_last = func.row_number().over(partition_by=refused.c.row_values, order_by=raw.c.rowid.desc())
        is_meant = sa.true() if batch.key else from_last <= refused.c.copies  # the other copies are stored
        select = sa.select(raw.c.rowid.label(NUMBER), sa.case((is_meant, refused.c[REASON])).label(REASON))
        selects = [select.where(raw_values(staged) == refused.c.row_values)]
        if (carried := self.carried) is not None:
            still = carried.c.fingerprint.in_(sa.select(held.c.fingerprint).where(is_refused))
            selects.append(sa.select(-1 - carried.c.rowid, carried.c.reason).where(still))
        return with_refused(batch, self.workspace.keep(sa.union_all(*selects)))

    def reprocessed(self, staged: Staged, batch: Batch) -> int:
        """How many rows that were held are good now."""
        if not self.held:
            return 0
        good = batch.good
        twins = self.twins(staged)
        was_held = (good.c[NUMBER] < 0) | good.c[NUMBER].in_(sa.select(twins.c[NUMBER]))
        return min(self.workspace.count(good, was_held), self.held)

    def carry(
        self,
        staged: Staged,
        rows: sa.FromClause,
        key: Sequence[Column],
        is_read_again: RowTest,
        is_beyond: RowTest,
        instant: datetime | None,
        parts: Sequence[Column] | None,
        lets_go: bool,
    ) -> None:
        """Settle which held rows live on beside the fresh `rows`: not those that came again, or whose key did.

        The batch says nothing of a row that `is_beyond` it. Nor does it of one from a dated snapshot before this
        `instant`, since history would lack that, unless the load `lets_go` of it. Other earlier rows get a last try.
        If rows are partial, one gives way only to a row that has a value in each of the `parts` in which it has.
        """
        if not self.held:
            return
        held = self.rows
        raw = staged.raw.table
        twin = sa.exists().where(raw.c.rowid == rows.c[NUMBER], raw_values(staged) == held.c.row_values)
        is_superseded: Expression = twin
        if key:
            pairs = key_pairs(held, rows, key)
            is_later = getattr(func, "try")(func.cast_to_type(held.c.cursor_value, rows.c[POINT]) > rows.c[POINT])
            arrived = sa.exists().where(
                *(a.is_not_distinct_from(b) for a, b in pairs), ~rows.c[BAD_KEY], ~func.coalesce(is_later, False)
            )
            if parts is not None:
                given = func.list_value(*(sa.case((rows.c[c.name].is_not(None), c.name)) for c in parts))
                arrived = arrived.where(func.list_has_all(given, filled_keys(held.c.row_values)))
            is_superseded |= arrived & (held.c.row_key.is_not(None) | sa.and_(*(a.is_not(None) for a, _ in pairs)))
        is_earlier = cast(held.c.observed_at, types.TIMESTAMP) < cast(instant, types.TIMESTAMP)
        stays = is_beyond(held)
        if instant and not lets_go:
            stays |= func.coalesce(is_earlier & self._was_dated(held), False)
        self._unsuperseded = self.workspace.keep(sa.select(held.c.fingerprint).where(~is_superseded | stays))
        is_left = held.c.fingerprint.in_(sa.select(self._unsuperseded.c.fingerprint))
        alive = is_left & (stays | ~is_read_again(held))
        select = sa.select(*(held.c[c.name] for c in SUSPENDED.columns), held.c.changes, alive.label("alive"))
        if instant:
            select = select.add_columns(twin.label("is_unchanged"))
        self.carried = self.workspace.keep(select.where(alive | is_earlier), numbered=True)
        if instant and not lets_go:
            self._correctable = self.carried

    def came_again(self, staged: Staged) -> sa.FromClause:
        """Return the NUMBER of each fresh row that takes the place of a held one. Any further copy was not held."""
        raw = staged.raw.table
        if (left := self._unsuperseded) is None:
            return self.workspace.keep(sa.select(raw.c.rowid.label(NUMBER)).where(sa.false()))
        held = self.rows
        alike = sa.select(held.c.row_values, func.count().label("copies")).group_by(held.c.row_values)
        counted = alike.where(held.c.fingerprint.not_in(sa.select(left.c.fingerprint))).subquery()
        from_last = func.row_number().over(partition_by=counted.c.row_values, order_by=raw.c.rowid.desc())
        select = sa.select(raw.c.rowid.label(NUMBER), (from_last <= counted.c.copies).label("was_held"))
        twins = select.where(raw_values(staged) == counted.c.row_values).subquery()
        return self.workspace.keep(sa.select(twins.c[NUMBER]).where(twins.c.was_held))

    def keep_uncorrected(self, staged: Staged, batch: Batch) -> None:
        """Go on holding the rows from earlier reads that this batch does not correct.

        It is asked again once the engine has judged the batch, since a row that is refused corrects nothing.
        """
        if (carried := self._correctable) is None or not self.workspace.any(carried, ~carried.c.alive):
            return
        is_bad = staged.raw.table.c.rowid.in_(sa.select(batch.rows.c[NUMBER]).where(batch.is_suspended))
        bad = self.workspace.keep(sa.select(raw_values(staged).label("row_values")).where(is_bad))
        self.uncorrected = find_uncorrected(carried, batch, sa.select(bad.c.row_values))
        stays = self.uncorrected.is_past(carried)
        self.carried = self.workspace.view(replacing(carried, "alive", carried.c.alive | stays))

    @property
    def has_past_rows(self) -> bool:
        return self.uncorrected is not None and self.workspace.any(self.uncorrected.past)

    def corrected_retries(self) -> sa.Select[int] | None:
        """Select the NUMBER that each row which a steward has corrected, and which lives on, is retried under."""
        if (carried := self.carried) is None:
            return None
        return sa.select(-1 - carried.c.rowid).where(carried.c.changes.is_not(None), carried.c.alive)

    def after_last_tries(self, batch: Batch) -> Batch:
        """A row that fails its last try gives way."""
        if (carried := self.carried) is None or not self.workspace.any(carried, ~carried.c.alive):
            return batch
        rows = batch.rows
        failed = rows.c[REASON].is_not(None) & sa.exists().where(
            rows.c[NUMBER] == -1 - carried.c.rowid, ~carried.c.alive
        )
        return replace(batch, rows=self.workspace.view(replacing(rows, SUPERSEDED, rows.c[SUPERSEDED] | failed)))

    def to_retry(self, columns: Sequence[Column]) -> Staged | None:
        """The carried rows that have these columns, but for any added since, numbered below zero.

        A value that was read well comes as it was read then, so that another file's date order cannot change it.
        An event needs no such match, since it can say which columns it lacks.
        """
        if (carried := self.carried) is None:
            return None
        raw = as_map(carried.c.row_values)
        typed = as_map(carried.c.typed_values)
        names = [column.name for column in columns]
        fits: Expression = func.list_sort(func.map_keys(raw)) == func.list_sort(
            func.list_intersect(func.list_value(*names), func.map_keys(typed))
        )
        texts: dict[str, Expression] = {
            c.name: func.coalesce(
                *(func.map_extract_value(v, c.name) for v in ((raw,) if c.type == types.TEXT else (typed, raw)))
            )
            for c in columns
        }
        changes = as_map(carried.c.changes)
        for name, text in texts.items():
            texts[name] = sa.case((func.map_contains(changes, name), func.map_extract_value(changes, name)), else_=text)
        if LACKS.name in texts:
            added = func.list_value(*(sa.case((~func.map_contains(raw, name), name)) for name in names))
            lacks = func.list_distinct(func.list_concat(func.json_transform(texts[LACKS.name], '["VARCHAR"]'), added))
            fits = func.map_contains(raw, EVENT.name)
            texts[LACKS.name] = func.nullif(cast(func.to_json(lacks), types.TEXT), "[]")
        select = sa.select(
            *(text.label(f"t{i}") for i, text in enumerate(texts.values())),
            carried.c.line.label(LINE),
            (-1 - carried.c.rowid).label("rowid"),
        )
        is_readable = carried.c.unreadable.is_(None) | carried.c.changes.is_not(None)
        table = self.workspace.keep(select.where(fits, is_readable, carried.c.rejected_by.is_(None)))
        untyped = tuple(Column(name, types.UNKNOWN) for name in names)
        if not self.workspace.any(table):
            return None
        return Staged(self.workspace.local, "the held rows", Raw(self.workspace.fetched(table), untyped))

    def written(self, staged: Staged, texts: dict[str, Expression]) -> sa.FromClause:
        """By NUMBER, some columns as their files spell them: the fresh rows' `texts`, and those of retried rows."""
        labelled = (text.label(WRITTEN + name) for name, text in texts.items())
        selects = [sa.select(staged.raw.table.c.rowid.label(NUMBER), *labelled)]
        if (carried := self.carried) is not None:
            own = (
                func.coalesce(
                    *(func.map_extract_value(as_map(v), n) for v in (carried.c.changes, carried.c.row_values))
                )
                for n in texts
            )
            selects.append(sa.select(-1 - carried.c.rowid, *own))
        return self.workspace.view(sa.union_all(*selects))

    def dated(self, rows: sa.FromClause, instant: datetime) -> sa.FromClause:
        """A snapshot's rows with OBSERVED: its instant, or for a retried row that of its own snapshot."""
        if (carried := self.carried) is None:
            return self.workspace.view(sa.select(rows, cast(instant, types.TIMESTAMP).label(OBSERVED)))
        at = func.coalesce(cast(carried.c.observed_at, types.TIMESTAMP), instant).label(OBSERVED)
        joined = rows.outerjoin(carried, rows.c[NUMBER] == -1 - carried.c.rowid)
        return self.workspace.view(sa.select(rows, at).select_from(joined))

    def from_earlier(self, now: sa.FromClause | None, instant: datetime | None) -> int:
        """How many of the rows that are held `now` wait to load at the date of a snapshot before this one."""
        if now is None or instant is None:
            return 0
        is_earlier = cast(now.c.observed_at, types.TIMESTAMP) < instant
        is_past = self._was_dated(now) | was_past(now)
        if self.uncorrected:
            is_past |= self.uncorrected.is_past(now)
        return self.workspace.count(now, is_earlier, is_past, now.c.rejected_by.is_(None))

    def _was_dated(self, held: sa.FromClause) -> Expression:
        """Beside a dated snapshot, every held row is taken to be from one."""
        return sa.true() if self.is_dated else func.map_contains(as_map(held.c.typed_values), AS_OF)

    def dropped(self, now: sa.FromClause | None, batch: Batch) -> int:
        """How many rows are released although neither they nor their key arrived."""
        if (left := self._unsuperseded) is None or (carried := self.carried) is None:
            return 0
        rows = batch.rows
        loaded: Expression = (-1 - carried.c.rowid).in_(
            sa.select(rows.c[NUMBER]).where(rows.c[NUMBER] < 0, ~batch.is_suspended)
        )
        loaded &= carried.c.alive | (-1 - carried.c.rowid).in_(
            sa.select(batch.good.c[NUMBER]).where(batch.good.c[NUMBER] < 0)
        )
        retried = sa.select(carried.c.fingerprint).where(loaded)
        kept = [retried, *([] if now is None else [sa.select(now.c.fingerprint)])]
        return self.workspace.count(left, *(left.c.fingerprint.not_in(fingerprints) for fingerprints in kept))


def raw_values(staged: Staged) -> Expression:
    return cast(
        func.json_object(*(part for i, name in enumerate(staged.names) for part in (name, staged.text(i)))), types.TEXT
    )


def value_in(held: sa.FromClause, name: str) -> Expression:
    """Return the text that a held row's source had in a column."""
    return func.map_extract_value(as_map(held.c.row_values), name)


def is_event(held: sa.FromClause) -> Expression:
    return func.map_contains(as_map(held.c.row_values), EVENT.name, type_=sa.Boolean)


def is_in_interval(held: sa.FromClause, window: Window) -> Expression:
    """Whether an interval reads a held row. It reads the bad rows that have no cursor value."""
    value = held.c.cursor_value
    start = window.start
    end = window.end
    is_inside: Expression
    if isinstance(start, datetime):
        time = cast(sa.case((matches(value, _TIME), value)), types.TIMESTAMP)
        is_inside = (time >= start) & (time < end)
    else:
        assert start is not None and end is not None and not isinstance(end, datetime)
        whole = try_cast(sa.case((matches(value, r"-?\d+"), value)), types.decimal(38, 0))
        number = try_cast(sa.case((~matches(value, _TIME), value)), types.FLOAT)
        is_inside = func.coalesce(
            (whole >= ceil(start)) & (whole < ceil(end)), (number >= float(start)) & (number < float(end))
        )
    return value.is_(None) | func.coalesce(is_inside, False)
