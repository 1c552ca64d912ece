"""The merge: the fewest inserts, updates and deletes that make a table hold a batch. Start with `Merge.plan`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.window import EARLY, Window
from dwtools.core.errors import DataError
from dwtools.core.names import AUDIT_KEY, ROW_ID
from dwtools.core.types import INTEGER, TEXT, Column
from dwtools.dialects import Expression, Rows, cast, same
from dwtools.loading.batch import GONE, OUTCOME, STAMP, Batch, replacing
from dwtools.loading.changeset import ACTION, Change, ChangeSet, Need
from dwtools.loading.target import Target
from dwtools.loading.text_conversion import Respelling
from dwtools.tables.slicing import keep_by_ranges
from dwtools.tables.staged import BAD_KEY, NUMBER, REASON

AUDIT = Column(AUDIT_KEY, INTEGER)
ROW = Column(ROW_ID, INTEGER)
_FOUND = "dw__found"
_COPY = "dw__copy"
_WAS_HELD = "dw__was_held"
_MANY = 100_000  # stored rows, beyond which a quick test of their keys' uniqueness comes first


@dataclass(frozen=True)
class _Duplicates:
    """Keys that a table holds twice, as after an adoption or an edit by hand. The source's row replaces the copies."""

    keys: sa.FromClause
    rows: sa.FromClause  # the batch's rows of those keys, each with the ACTION "update"
    changes: list[Change]
    surplus: int  # how many stored rows fewer that leaves


@dataclass(frozen=True)
class Merge:
    """The comparison of a batch, which has one row for each key, with a table."""

    batch: Batch
    target: Target
    window: Window
    cursor: Column | None
    deletes: bool  # whether a stored row that the batch lacks is to go
    known: Collection[str]  # columns by which a row without a key is known again. If none, it must be the same in all.
    audit_key: int
    only: Rows | None = None  # the keys for which the batch is complete, if it is not for all
    retags: bool = False  # an unchanged row gets another audit key if it now fails other screens
    outcomes: sa.FromClause | None = None  # the stored audit keys that are not clean
    pairs: bool = True  # without a key, whether a row that is just like a stored one is that row
    was_held: sa.FromClause | None = None  # the NUMBERs of fresh rows that are not stored, whatever they are like
    respelling: Respelling | None = None

    def plan(self) -> ChangeSet:
        """Return the change set. Rows are matched by their key or, if there is none, by their values."""
        if not self.target.rows:
            return self.fill(self.batch)
        return self._by_key() if self.batch.key else self._by_value()

    def _changeset(
        self,
        changes: Sequence[Change],
        touched: sa.FromClause,
        deleted: int = 0,
        absent: int = 0,
        replaced: sa.Select[Any] | None = None,
        lacking: sa.Select[Any] | None = None,
    ) -> ChangeSet:
        """Return the changes as a change set, with the columns and the index that the table needs."""
        batch = self.batch
        columns = [*batch.columns, AUDIT]
        if not batch.key:
            columns.append(ROW)
        need = Need(self.target, columns, batch.good, [batch.key or [ROW]])
        return ChangeSet(batch, tuple(changes), (need,), touched, deleted, absent, replaced, lacking)

    def _is_retagged(self, new: sa.FromClause, stored: sa.FromClause) -> Expression:
        """Return whether a row now fails other screens than its stored audit key says."""
        if not self.retags or (self.outcomes is None and OUTCOME not in new.c):
            return sa.false()
        was: Expression = sa.null()
        if (known := self.outcomes) is not None:
            was = (
                sa.select(func.min(known.c[OUTCOME]))
                .where(same(known, stored, [AUDIT]))
                .correlate(stored)
                .scalar_subquery()
            )
        return cast(new.c.get(OUTCOME, sa.null()), TEXT).is_distinct_from(was)

    def _change(
        self,
        action: Literal["insert", "update", "delete"],
        rows: sa.FromClause,
        columns: Sequence[Column],
        *where: Expression,
        count: int | None = None,
    ) -> list[Change]:
        """Return a change to the rows that meet `where`, unless there are none."""
        workspace = self.batch.workspace
        count = workspace.count(rows, *where) if count is None else count
        if not count:
            return []
        values = [rows.c[c.name] for c in columns]
        key = tuple(c.name for c in self.batch.key or [ROW])
        if action == "delete":
            given = Rows(workspace, sa.select(*values).where(*where).distinct(), tuple(columns))
        else:
            stamp = cast(rows.c.get(STAMP, self.audit_key), INTEGER).label(AUDIT_KEY)
            given = Rows(workspace, sa.select(*values, stamp).where(*where), (*columns, AUDIT))
        return [Change(action, self.target.name, given, key, count)]

    def fill(self, wider: Batch) -> ChangeSet:
        """Plan for an empty table. `wider` is the batch with any columns that are worth working out only once."""
        own = sa.select(self.batch.good).where(~self.batch.good.c[GONE]).subquery()
        good = sa.select(wider.good).where(~wider.good.c[GONE]).subquery()
        touched = sa.select(own.c[NUMBER], own.c[EARLY], sa.literal("insert").label(ACTION)).subquery()
        columns = wider.columns
        if not self.batch.key:
            good = sa.select(good, func.row_number().over().label(ROW_ID)).subquery()
            columns = (*columns, ROW)
        changes = self._change("insert", good, columns, count=self.batch.workspace.count(own))
        changeset = replace(self, batch=wider)._changeset(changes, touched)
        return replace(changeset, batch=self.batch)

    # With a key

    def _by_key(self) -> ChangeSet:
        batch = self.batch
        workspace = batch.workspace
        good = batch.good
        key = batch.key
        is_whole = self.window.mode == "full"
        near = self.only if is_whole else Rows(workspace, sa.select(*(good.c[c.name] for c in key)), key)
        snapshot = self.target.snapshot(workspace, [*batch.columns, AUDIT], near)
        stored = workspace.view(sa.select(snapshot, sa.true().label(_FOUND)))
        compared = self.target.rows if is_whole and not self.only else 0

        touched = keep_by_ranges(workspace, self._touched, [good, stored], key[0], compared)
        pending = touched
        duplicates = self._duplicates(stored, compared)
        if duplicates:
            is_duplicate = sa.exists().where(same(touched, duplicates.keys, key))
            pending = workspace.keep(sa.select(touched).where(~is_duplicate))
            both = (sa.select(rows.c[NUMBER], rows.c[EARLY], rows.c[ACTION]) for rows in (pending, duplicates.rows))
            touched = sa.union_all(*both).subquery()
        absent_keys = self._absent_keys(stored)

        deletes, writes = self._keyed_changes(pending)
        changes = self._change("delete", absent_keys, key) if self.deletes else []
        changes += deletes
        deleted = sum(change.expected or 0 for change in deletes)
        if duplicates:
            changes += duplicates.changes
            deleted += duplicates.surplus
        changes += writes
        absent = workspace.count(absent_keys)
        if self.deletes:
            deleted += absent

        numbers = sa.select(touched.c[NUMBER]).where(touched.c[ACTION].in_(["update", "delete"]))
        updated = sa.select(good).where(good.c[NUMBER].in_(numbers)).subquery()
        replaced = sa.select(stored).where(sa.exists().where(same(updated, stored, key)))
        lacking = sa.select(stored).where(sa.exists().where(same(absent_keys, stored, key)))
        return self._changeset(changes, touched, deleted, absent, replaced, lacking)

    def _duplicates(self, stored: sa.FromClause, compared: int) -> _Duplicates | None:
        """Return the batch's keys that are stored more than once, if there are any."""
        workspace = self.batch.workspace
        good = self.batch.good
        key = self.batch.key
        parts = [stored.c[c.name] for c in key]
        in_batch: Expression = sa.exists().where(same(good, stored, key), ~good.c[GONE])
        if compared > _MANY and workspace.is_plainly_unique(stored, key):
            in_batch = sa.false()
        twice = workspace.keep(sa.select(*parts).where(in_batch).group_by(*parts).having(func.count() > 1))
        if not workspace.any(twice):
            return None
        as_updates = sa.select(good, sa.literal("update").label(ACTION))
        rewritten = workspace.keep(as_updates.where(sa.exists().where(same(good, twice, key))))
        copies = workspace.keep(sa.select(*parts).where(sa.exists().where(same(stored, twice, key))))
        changes = [*self._change("delete", copies, key), *self._change("insert", rewritten, self.batch.columns)]
        return _Duplicates(twice, rewritten, changes, workspace.count(copies) - workspace.count(twice))

    def _absent_keys(self, stored: sa.FromClause) -> sa.FromClause:
        """Return the stored keys that no row of the batch has, held or not. Only a whole read shows any."""
        rows = self.batch.rows
        key = self.batch.key
        in_batch = sa.exists().where(same(rows, stored, key), ~rows.c[BAD_KEY])
        absent = sa.select(*(stored.c[c.name] for c in key)).where(~in_batch)
        if self.only:
            absent = absent.where(sa.exists().where(same(self.only.select.subquery(), stored, key)))
        if self.window.mode != "full":
            absent = absent.where(sa.false())
        return self.batch.workspace.keep(absent)

    def _keyed_changes(self, touched: sa.FromClause) -> tuple[list[Change], list[Change]]:
        """Return the deletes that the batch's rows ask for, and then their updates and inserts."""
        batch = self.batch
        action = touched.c[ACTION]
        counts: dict[str, int] = {}
        if batch.workspace.any(touched):
            counts = dict(batch.workspace.fetch(sa.select(action, func.count()).group_by(action)))

        def change(verb: Literal["insert", "update", "delete"], columns: Sequence[Column], fate: str) -> list[Change]:
            return self._change(verb, touched, columns, action == fate, count=counts.get(fate, 0))

        deletes = change("delete", batch.key, "delete")
        writes = [
            *change("update", batch.columns, "update"),
            *change("update", batch.key, "retag"),
            *change("insert", batch.columns, "insert"),
        ]
        return deletes, writes

    def _touched(self, good: sa.FromClause, stored: sa.FromClause) -> sa.Select[Any]:
        """Select each row of the batch with its ACTION, unless it is stored just as it is."""
        batch = self.batch
        action = sa.case(
            (stored.c[_FOUND].is_(None), sa.case((~good.c[GONE], "insert"))),
            (
                same(good, stored, batch.value_columns) & stored.c[REASON].is_(None) & ~good.c[GONE],
                sa.case((self._is_retagged(good, stored), "retag")),
            ),
            (self.window.is_stale(batch.workspace, good, stored, self.cursor), "stale"),
            (good.c[GONE], "delete"),
            else_="update",
        )
        joined = good.outerjoin(stored, same(good, stored, batch.key))
        return sa.select(good, action.label(ACTION)).select_from(joined).where(action.is_not(None))

    # Without a key

    def _by_value(self) -> ChangeSet:
        """Plan without a key: identical rows pair off, and a surplus copy on either side is inserted or absent."""
        batch = self.batch
        paired_on, lacked = self._pairing_columns()
        renumbering, stored, last_id = self._numbered(lacked)
        stored = self._mark_unpairable(stored, lacked)
        good: sa.FromClause = sa.select(batch.good, self._was_held(batch.good).label(_WAS_HELD)).subquery()
        if self.respelling:
            good, stored, paired_on = self.respelling.sides(good, stored, paired_on, _WAS_HELD)
        touched = self._pair_off(good, stored, paired_on, last_id)

        columns = (*batch.columns, ROW)
        action = touched.c[ACTION]
        changes = list(renumbering)
        if self.deletes:
            changes += self._change("delete", touched, [ROW], action == "absent")
        changes += self._change("update", touched, columns, action == "update")
        changes += self._change("update", touched, [ROW], action == "retag")
        changes += self._change("insert", touched, columns, action == "insert")

        def stored_rows(fate: str) -> sa.Select[Any]:
            return sa.select(stored).where(stored.c[ROW_ID].in_(sa.select(touched.c[ROW_ID]).where(action == fate)))

        absent = batch.workspace.count(touched, action == "absent") if self.window.mode == "full" else 0
        deleted = absent if self.deletes else 0
        return self._changeset(changes, touched, deleted, absent, stored_rows("update"), stored_rows("absent"))

    def _pairing_columns(self) -> tuple[list[Column], list[Column]]:
        """Return the columns in which two rows must agree to pair off, and those where a stored one must be empty."""
        known = [c for c in self.batch.columns if c.name in self.known and c.name in self.target.columns]
        if known:
            return known, []
        return list(self.batch.columns), self._lacked_columns()

    def _lacked_columns(self) -> list[Column]:
        """Return the table's columns that the batch lacks."""
        ours = {column.name for column in (*self.batch.columns, ROW, AUDIT)}
        return [column for name, column in self.target.columns.items() if name not in ours]

    def _mark_unpairable(self, stored: sa.FromClause, lacked: Sequence[Column]) -> sa.FromClause:
        """Return the stored rows with a REASON on each that no row of the batch can be."""
        is_other: Expression = sa.true()
        if self.pairs:
            is_other = sa.or_(stored.c[REASON].is_not(None), *(stored.c[c.name].is_not(None) for c in lacked))
        return replacing(stored, REASON, sa.case((is_other, "other"))).subquery()

    def _pair_off(
        self, good: sa.FromClause, stored: sa.FromClause, paired_on: Sequence[Column], last_id: int
    ) -> sa.FromClause:
        """Pair each copy of a row with the same copy in the table. Return those that need an ACTION, with `dw_row`."""
        filled_in = [column for column in self.batch.columns if column not in paired_on]

        def number_copies(rows: sa.FromClause, name: str, order: str, *apart: str) -> sa.FromClause:
            alike = [rows.c[part] for part in (*(c.name for c in paired_on), REASON, *apart)]
            order_by = [*(rows.c[c.name] for c in filled_in), rows.c[order]]
            number = func.row_number().over(partition_by=alike, order_by=order_by)
            return sa.select(rows, number.label(_COPY)).subquery(name)

        new = number_copies(good, "new", NUMBER, _WAS_HELD)
        old = number_copies(stored, "old", ROW_ID)
        on = same(new, old, paired_on) & (new.c[_COPY] == old.c[_COPY]) & old.c[REASON].is_(None)
        on &= ~new.c[_WAS_HELD]
        action = sa.case(
            (new.c[_COPY].is_(None), "absent"),
            (old.c[_COPY].is_(None), "insert"),
            (~same(new, old, filled_in), "update"),
            (self._is_retagged(new, old), "retag"),
        )
        fresh_id = last_id + func.row_number().over(order_by=[old.c[ROW_ID].nulls_first(), new.c[NUMBER]])
        return self.batch.workspace.keep(
            sa.select(new, func.coalesce(old.c[ROW_ID], fresh_id).label(ROW_ID), action.label(ACTION))
            .select_from(new.join(old, on, full=True))
            .where(action.is_not(None))
        )

    def _was_held(self, rows: sa.FromClause) -> Expression:
        """Return whether a row was held. If so it is not stored, though one like it may be."""
        is_retried = rows.c[NUMBER] < 0
        if self.was_held is None:
            return is_retried
        return is_retried | rows.c[NUMBER].in_(sa.select(self.was_held.c[NUMBER]))

    def _numbered(self, more: Sequence[Column]) -> tuple[list[Change], sa.FromClause, int]:
        """Return the changes that give each stored row its own `dw_row`, those rows, and the highest number."""
        target = self.target
        workspace = self.batch.workspace
        last = target.last_row_id()
        stored = target.snapshot(workspace, [*self.batch.columns, *more, ROW, AUDIT], self.window.range(self.cursor))
        ids = stored.c[ROW_ID]
        if workspace.fetch(sa.select(func.count() - func.count(sa.distinct(ids)))) == [(0,)]:
            return [], stored, last

        # Rows that someone else wrote cannot be told apart, so the table is written again with a number on each row.
        columns = [*self.batch.columns, *self._lacked_columns()]
        stored = target.snapshot(workspace, [*columns, ROW, AUDIT], None)
        if workspace.any(stored, stored.c[REASON].is_not(None)):
            raise DataError(
                f"{target.name} holds values that dwtools cannot carry, so it needs a key. Name one with key=."
            )
        values = [column for column in stored.c if column.name != ROW_ID]
        renumbered = workspace.keep(sa.select(*values, func.row_number().over().label(ROW_ID)))
        old_ids = workspace.keep(sa.select(stored.c[ROW_ID]))
        changes = [*self._change("delete", old_ids, [ROW]), *self._change("insert", renumbered, [*columns, ROW])]
        return changes, renumbered, workspace.count(renumbered)
