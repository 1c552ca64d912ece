"""The fewest changes that make the table hold the batch."""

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
from dwtools.loading.batch import GONE, OUTCOME, STAMP, Batch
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
_MANY = 100_000


@dataclass(frozen=True)
class Merge:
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
        if not self.target.rows:
            return self.fill(self.batch)
        return self._by_key() if self.batch.key else self._by_value()

    def _set(self, changes: Sequence[Change], *facts: Any) -> ChangeSet:
        batch = self.batch
        need = Need(
            self.target, [*batch.columns, AUDIT, *([] if batch.key else [ROW])], batch.good, [batch.key or [ROW]]
        )
        return ChangeSet(batch, tuple(changes), (need,), *facts)

    def _is_retagged(self, new: sa.FromClause, stored: sa.FromClause) -> Expression:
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
        """A change to the rows that meet `where`, unless there are none."""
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
        """Of an empty table. `wider` is the batch with any columns that are worth working out only once."""
        own, good = (sa.select(b.good).where(~b.good.c[GONE]).subquery() for b in (self.batch, wider))
        touched = sa.select(own.c[NUMBER], own.c[EARLY], sa.literal("insert").label(ACTION)).subquery()
        columns = wider.columns
        if not self.batch.key:
            good = sa.select(good, func.row_number().over().label(ROW_ID)).subquery()
            columns = (*columns, ROW)
        changes = self._change("insert", good, columns, count=self.batch.workspace.count(own))
        return replace(replace(self, batch=wider)._set(changes, touched, 0, 0), batch=self.batch)

    def _by_key(self) -> ChangeSet:
        batch = self.batch
        workspace = self.batch.workspace
        good = batch.good
        key = batch.key
        whole = self.window.mode == "full"
        near = self.only if whole else Rows(workspace, sa.select(*(good.c[c.name] for c in key)), key)
        snapshot = self.target.snapshot(workspace, [*batch.columns, AUDIT], near)
        stored = workspace.view(sa.select(snapshot, sa.true().label(_FOUND)))

        compared = self.target.rows * (whole and not self.only)
        touched = keep_by_ranges(workspace, self._touched, [good, stored], key[0], compared)

        # A table that was adopted, or edited by hand, may hold a key twice. Its copies make way for the source's row.
        parts = [stored.c[c.name] for c in key]
        in_batch: Expression = sa.exists().where(same(good, stored, key), ~good.c[GONE])
        if compared > _MANY and workspace.is_plainly_unique(stored, key):
            in_batch = sa.false()
        twice = workspace.keep(sa.select(*parts).where(in_batch).group_by(*parts).having(func.count() > 1))
        replacing = []
        surplus = 0
        if workspace.any(twice):
            rewritten = workspace.keep(
                sa.select(good, sa.literal("update").label(ACTION)).where(sa.exists().where(same(good, twice, key)))
            )
            copies = workspace.keep(sa.select(*parts).where(sa.exists().where(same(stored, twice, key))))
            replacing = [*self._change("delete", copies, key), *self._change("insert", rewritten, batch.columns)]
            surplus = workspace.count(copies) - workspace.count(twice)
            others = workspace.keep(sa.select(touched).where(~sa.exists().where(same(touched, twice, key))))

        absent = sa.select(*parts).where(~sa.exists().where(same(batch.rows, stored, key), ~batch.rows.c[BAD_KEY]))
        if self.only:
            absent = absent.where(sa.exists().where(same(self.only.select.subquery(), stored, key)))
        gone = workspace.keep(absent if whole else absent.where(sa.false()))
        pending = others if replacing else touched
        does = pending.c[ACTION]
        counts = dict(workspace.fetch(sa.select(does, func.count()).group_by(does)) if workspace.any(pending) else ())

        def change(verb: Literal["insert", "update", "delete"], columns: Sequence[Column], fate: str) -> list[Change]:
            return self._change(verb, pending, columns, does == fate, count=counts.get(fate, 0))

        asked = change("delete", key, "delete")
        changes = [
            *(self._change("delete", gone, key) if self.deletes else []),
            *asked,
            *replacing,
            *change("update", batch.columns, "update"),
            *change("update", key, "retag"),
            *change("insert", batch.columns, "insert"),
        ]
        if replacing:
            touched = sa.union_all(
                *(sa.select(t.c[NUMBER], t.c[EARLY], t.c[ACTION]) for t in (others, rewritten))
            ).subquery()
        count = workspace.count(gone)
        updated = (
            sa.select(good)
            .where(good.c[NUMBER].in_(sa.select(touched.c[NUMBER]).where(touched.c[ACTION].in_(["update", "delete"]))))
            .subquery()
        )
        replaced, lacking = (
            sa.select(stored).where(sa.exists().where(same(rows, stored, key))) for rows in (updated, gone)
        )
        deleted = surplus + sum(change.expected or 0 for change in asked) + (count if self.deletes else 0)
        return self._set(changes, touched, deleted, count, replaced, lacking)

    def _touched(self, good: sa.FromClause, stored: sa.FromClause) -> sa.Select[Any]:
        """Each row of the batch, unless it is stored just as it is."""
        batch = self.batch
        values = [column for column in batch.columns if column not in batch.key]
        action = sa.case(
            (stored.c[_FOUND].is_(None), sa.case((~good.c[GONE], "insert"))),
            (
                same(good, stored, values) & stored.c[REASON].is_(None) & ~good.c[GONE],
                sa.case((self._is_retagged(good, stored), "retag")),
            ),
            (self.window.is_stale(batch.workspace, good, stored, self.cursor), "stale"),
            (good.c[GONE], "delete"),
            else_="update",
        )
        joined = good.outerjoin(stored, same(good, stored, batch.key))
        return sa.select(good, action.label(ACTION)).select_from(joined).where(action.is_not(None))

    def _by_value(self) -> ChangeSet:
        """Without a key, identical rows pair off, and a surplus copy on either side is inserted or absent."""
        batch = self.batch
        target = self.target
        workspace = self.batch.workspace
        whole = self.window.mode == "full"
        paired_on = [c for c in batch.columns if c.name in self.known and c.name in target.columns]
        # Otherwise a stored row pairs off only if it is also empty in the columns that the batch lacks.
        ours = {c.name for c in (*batch.columns, ROW, AUDIT)}
        lacked = [] if paired_on else [c for name, c in target.columns.items() if name not in ours]
        paired_on = paired_on or list(batch.columns)
        renumbering, stored, last = self._numbered(lacked)
        is_other = sa.or_(stored.c[REASON].is_not(None), *(stored.c[c.name].is_not(None) for c in lacked))
        is_other = is_other if self.pairs else sa.true()
        stored = sa.select(
            *(c for c in stored.c if c.name != REASON), sa.case((is_other, "other")).label(REASON)
        ).subquery()
        good: sa.FromClause = sa.select(batch.good, self._was_held(batch.good).label(_WAS_HELD)).subquery()
        if self.respelling:
            good, stored, paired_on = self.respelling.sides(good, stored, paired_on, _WAS_HELD)
        filled_in = [c for c in batch.columns if c not in paired_on]

        def copies(rows: sa.FromClause, name: str, order: str, *apart: str) -> sa.FromClause:
            alike = [rows.c[part] for part in (*(c.name for c in paired_on), REASON, *apart)]
            number = func.row_number().over(
                partition_by=alike, order_by=[*(rows.c[c.name] for c in filled_in), rows.c[order]]
            )
            return sa.select(rows, number.label(_COPY)).subquery(name)

        new = copies(good, "new", NUMBER, _WAS_HELD)
        old = copies(stored, "old", ROW_ID)
        on = same(new, old, paired_on) & (new.c[_COPY] == old.c[_COPY]) & old.c[REASON].is_(None)
        on &= ~new.c[_WAS_HELD]
        action = sa.case(
            (new.c[_COPY].is_(None), "absent"),
            (old.c[_COPY].is_(None), "insert"),
            (~same(new, old, filled_in), "update"),
            (self._is_retagged(new, old), "retag"),
        )
        fresh_id = last + func.row_number().over(order_by=[old.c[ROW_ID].nulls_first(), new.c[NUMBER]])
        touched = workspace.keep(
            sa.select(new, func.coalesce(old.c[ROW_ID], fresh_id).label(ROW_ID), action.label(ACTION))
            .select_from(new.join(old, on, full=True))
            .where(action.is_not(None))
        )
        columns = (*batch.columns, ROW)
        does = touched.c[ACTION]
        changes = [
            *renumbering,
            *(self._change("delete", touched, [ROW], does == "absent") if self.deletes else []),
            *self._change("update", touched, columns, does == "update"),
            *self._change("update", touched, [ROW], does == "retag"),
            *self._change("insert", touched, columns, does == "insert"),
        ]
        absent = workspace.count(touched, does == "absent") if whole else 0
        replaced, lacking = (
            sa.select(stored).where(stored.c[ROW_ID].in_(sa.select(touched.c[ROW_ID]).where(does == action)))
            for action in ("update", "absent")
        )
        return self._set(changes, touched, absent if self.deletes else 0, absent, replaced, lacking)

    def _was_held(self, rows: sa.FromClause) -> Expression:
        """A row that was held is not stored, though one like it may be."""
        is_retried = rows.c[NUMBER] < 0
        if self.was_held is None:
            return is_retried
        return is_retried | rows.c[NUMBER].in_(sa.select(self.was_held.c[NUMBER]))

    def _numbered(self, more: Sequence[Column]) -> tuple[list[Change], sa.FromClause, int]:
        """The stored rows, each with its own `dw_row`; the changes that give them one; and the highest."""
        target = self.target
        workspace = self.batch.workspace
        session = self.target.session
        table = session.clause(target.name, [ROW])
        last = int(session.scalar(sa.select(func.max(table.c[ROW_ID]))) or 0) if ROW_ID in target.columns else 0
        stored = target.snapshot(workspace, [*self.batch.columns, *more, ROW, AUDIT], self.window.range(self.cursor))
        ids = stored.c[ROW_ID]
        if workspace.fetch(sa.select(func.count() - func.count(sa.distinct(ids)))) == [(0,)]:
            return [], stored, last

        # Rows that someone else wrote cannot be told apart, so the table is written again with a number on each row.
        ours = {c.name for c in (*self.batch.columns, ROW, AUDIT)}
        columns = [*self.batch.columns, *(c for name, c in target.columns.items() if name not in ours)]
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
