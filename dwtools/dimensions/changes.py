"""The changes to a dimension, as a load gathers them."""

from dataclasses import replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from dwtools.capture.window import EARLY
from dwtools.dialects import Expression, Rows
from dwtools.dimensions.appending import append, can_append
from dwtools.dimensions.history import History
from dwtools.dimensions.layout import KEY
from dwtools.dimensions.rebuild_history import rework
from dwtools.dimensions.recall import numbered_keys
from dwtools.dimensions.tables import DimensionTables
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.changeset import ACTION, Change, Need
from dwtools.tables.staged import NUMBER


class DimensionChanges:
    def __init__(
        self, store: DimensionTables, after: Dimension, news: sa.FromClause, stale: sa.FromClause | None
    ) -> None:
        self.store = store
        self.workspace = store.workspace
        self.after = after
        self.news = news  # what is not dealt with yet
        self.others: list[sa.FromClause] = []  # keys whose histories must be worked out, news or not
        self._moves: sa.FromClause | None = None  # stored observations that get another date
        self.changes: list[Change] = []
        self.needs: list[Need] = []
        self.touched = [_fated(news, "").where(sa.false()) if stale is None else _fated(stale, "stale")]
        self.gained = 0
        self.lost = 0
        self.restated = False

    def tidy(self, is_whole: bool) -> int:
        """Remove what an earlier table of this name left, and rows that have no `dw_key`. Says how many of those go."""
        store = self.store
        key = self.store.layout.key
        if store.seen.rows and not store.dimension.design:
            self.changes.append(Change.clear(self.workspace, store.seen.name))
        strays = store.strays() if store.target.rows and (is_whole or store.is_adopting) else None
        if strays is None or not (count := self.workspace.count(strays)):
            return 0
        keys = Rows(self.workspace, sa.select(strays).distinct(), key)
        names = tuple(column.name for column in key)
        self.changes.append(Change("delete", store.target.name, keys, names, count, (KEY.name,)))
        return 0 if store.is_adopting else count  # an adopted row is written again, as a version

    def revisit(self, keys: sa.FromClause | None, action: str) -> None:
        """Keys that change although no row of the batch says so."""
        if keys is not None and self.workspace.any(keys):
            self.others.append(keys)
            self.touched.append(sa.select(sa.null(), sa.true(), sa.literal(action)).select_from(keys))

    def redate(self, moves: sa.FromClause | None, rows: sa.FromClause | None = None) -> None:
        """Move some stored observations. That makes these `rows` of the batch current, though they may be no news."""
        if moves is not None:
            self._moves = moves
            self.others.append(moves)
        if rows is not None:
            is_news = sa.exists().where(self.news.c[NUMBER] == rows.c[NUMBER])
            self.touched.append(_fated(rows, "update").where(~is_news))

    def append(self, load_id: int, carried: set[str]) -> None:
        if can_append(self.store, carried) and self.workspace.any(self.news):
            inferred = [] if self.store.inferred is None else [self.store.inferred]
            added = append(self.store, self.news, self.after, load_id, [*self.others, *inferred])
            self._add(added.changes, added.touched, added.gained, added.lost, self.after.last_key + added.opened)
            self.news = added.rest

    def rework(self, load_id: int, ties: History.Ties, withdrawn: sa.FromClause | None, instant: datetime) -> None:
        store = self.store
        keys = numbered_keys(self.store, [self.news, *self.others])
        if self.workspace.any(keys) or (store.layout.of("type4") and not store.dimension.design):
            done = rework(store, keys, self.news, self.after, load_id, ties, withdrawn, self._moves)
            issued = self.workspace.scalar(sa.select(sa.func.max(done.versions.c[KEY.name]))) or 0
            self._add(done.changes, done.touched, *done.turnover(store, instant), issued)
            self.needs = done.needs
            self.restated = done.restated
            self.after = replace(self.after, version=self.after.version + done.restated)

    def _add(self, changes: list[Change], touched: sa.FromClause, gained: int, lost: int, issued: int) -> None:
        self.changes += changes
        self.touched.append(_fated(touched, touched.c[ACTION]))
        self.gained, self.lost = self.gained + gained, self.lost + lost
        self.after = replace(self.after, last_key=max(self.after.last_key, issued))


def _fated(rows: sa.FromClause, action: Expression | str) -> sa.Select[Any, Any, str]:
    return sa.select(rows.c[NUMBER], rows.c[EARLY], sa.type_coerce(action, sa.Text).label(ACTION))
