"""Which clients have each key of a dataset, and so whether a row that a client has lost was moved or deleted.

A lost row has moved if another client, or none, now has its key. But two clients may each have an id 1 of their own.
So the warehouse's `dw_shared_keys` remembers the keys that several clients had at once: one of those has moved only if
somebody gained it when it was lost.
"""

from collections.abc import Iterable
from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.types import Column
from dwtools.dialects import Condition, Expression, Rows, Session, Workspace, canonical, cast, same, workspace_for
from dwtools.ledger.schema import SHARED_KEYS
from dwtools.loading.batch import GONE
from dwtools.loading.changeset import Change, apply, rewrite
from dwtools.loading.target import Target
from dwtools.tables import Database

HASH = "key_hash"
CLIENT = "client_id"
SLOT = "dw__slot"
_LIVE = "live"
_DELETED = "deleted"
_MOVED = "moved"


def key_hash(parts: Iterable[tuple[Column, Expression, Expression | None]]) -> Expression:
    """Of each part's value or, if that did not fit its type, its text. It is the same when a type has widened."""
    texts = (
        func.coalesce(canonical(value, column.type), cast(text, types.TEXT))
        for column, value, text in sorted(parts, key=lambda part: part[0].name.casefold())
    )
    return func.md5(cast(func.json_array(*texts), types.TEXT)).label(HASH)


class Owners:
    def __init__(self, hub: Workspace, dataset: str, rows: sa.Select[tuple[object, ...]]) -> None:
        """`rows` give the HASH, CLIENT and GONE of every row of the dataset."""
        self.hub = hub
        self.dataset = dataset
        given = rows.subquery()
        slot = func.dense_rank().over(order_by=given.c[CLIENT]).label(SLOT)
        # In the order of a number, so that finding one client's rows skips the others'.
        self.rows = hub.keep(sa.select(given, slot).order_by(slot))
        names = (self.rows.c[CLIENT], self.rows.c[SLOT])
        self.slots = hub.keep(sa.select(*names, func.count().label("total")).group_by(*names))
        found = hub.fetch(sa.select(self.slots).order_by(self.slots.c[SLOT]))
        self.counts: dict[str | None, int] = {client: count for client, _, count in found}
        self._slots: dict[str | None, int] = {client: slot for client, slot, _ in found}
        self._shared: sa.FromClause | None = None
        self._changes: list[Change] = []

    def is_of(self, rows: sa.FromClause, client: str) -> Expression:
        return (rows.c[SLOT] == self._slots.get(client, 0)) & (rows.c[CLIENT] == client)

    def recall(self, session: Session) -> None:
        """Work out what `dw_shared_keys` should say now."""
        hub = self.hub
        rows = self.rows
        exists = SHARED_KEYS.name.name in session.tables(None, views=False)
        stored = Target(session, SHARED_KEYS.name, {c.name: c for c in SHARED_KEYS.columns}, rows=int(exists))
        own = Condition(lambda table: table.c.table_name == self.dataset)
        old = hub.keep(sa.select(stored.snapshot(hub, SHARED_KEYS.columns, own)))
        several = sa.select(rows.c[HASH]).group_by(rows.c[HASH]).having(func.min(rows.c[SLOT]) < func.max(rows.c[SLOT]))
        keys = hub.keep(sa.union(several, sa.select(old.c[HASH])))
        if not hub.any(keys):
            return
        pair = (rows.c[HASH], rows.c[CLIENT])
        copies = sa.case((rows.c[CLIENT].is_(None), func.count()), else_=1)
        now = (
            sa.select(*pair, copies.label("copies"), func.bool_or(~rows.c[GONE]).label("is_live"))
            .where(rows.c[HASH].in_(sa.select(keys)))
            .group_by(*pair)
            .subquery("now")
        )
        key = func.coalesce(now.c[HASH], old.c[HASH])
        have = func.coalesce(now.c.copies, 0)
        is_gained = func.bool_or(have > func.coalesce(old.c.copies, 0)).over(partition_by=key)
        is_deleted = (old.c.state == _DELETED) | ((old.c.state == _LIVE) & ~is_gained)
        judged = (
            sa.select(
                sa.literal(self.dataset).label("table_name"),
                key.label(HASH),
                func.coalesce(now.c[CLIENT], old.c[CLIENT]).label(CLIENT),
                have.label("copies"),
                sa.case((now.c.is_live, _LIVE), (is_deleted, _DELETED), else_=_MOVED).label("state"),
            )
            .select_from(now.join(old, same(now, old, [HASH, CLIENT]), full=True))
            .subquery("judged")
        )
        by_key = {"entries": func.count(), "rows_left": func.sum(judged.c.copies)}
        telling = (
            sa.select(judged, *(value.over(partition_by=judged.c[HASH]).label(name) for name, value in by_key.items()))
            .where((judged.c.copies > 0) | ((judged.c.state == _DELETED) & judged.c[CLIENT].is_not(None)))
            .subquery("telling")
        )
        kept = SHARED_KEYS.rows(hub, {name: telling.c[name] for name in judged.c.keys()})  # noqa: SIM118
        self._shared = hub.keep(kept.select.where(telling.c.entries > 1, telling.c.rows_left > 0))
        self._changes = rewrite(hub, SHARED_KEYS.name, old, self._shared, SHARED_KEYS.columns, 3)

    def remember(self, warehouse: Database) -> None:
        if not self._changes:
            return
        with warehouse.session(write=True) as session, workspace_for(session) as workspace:
            changes = []
            for change in self._changes:
                rows = change.rows
                select = change.rows.select
                copied = workspace.receive(self.hub.schema(select), self.hub.batches(select))
                given = Rows(workspace, sa.select(*(copied.c[c.name] for c in rows.columns)), rows.columns)
                changes.append(replace(change, rows=given))
            if SHARED_KEYS.name.name not in session.tables(None, views=False):
                session.create(SHARED_KEYS.name, SHARED_KEYS.columns, SHARED_KEYS.short)
                session.index(SHARED_KEYS.name, SHARED_KEYS.index)
            with session.transaction():
                apply(session, changes)

    def moved(self, client: str, workspace: Workspace, hashes: sa.SelectBase) -> sa.FromClause | None:
        """Those of a client's `hashes` whose rows have moved, if any have. No other hash enters its workspace."""
        hub = self.hub
        rows = self.rows
        with hub.sweeping():
            stored = hub.receive(workspace.schema(sa.select(hashes.subquery())), workspace.batches(hashes))
            is_same = rows.c[HASH] == stored.c[HASH]
            is_own = self.is_of(rows, client)
            lost = hub.keep(sa.select(stored.c[HASH]).where(~sa.exists().where(is_same, is_own, ~rows.c[GONE])))
            if not hub.any(lost):
                return None
            is_anothers = sa.exists().where(rows.c[HASH] == lost.c[HASH], rows.c[CLIENT].is_distinct_from(client))
            moved = sa.select(lost).where(is_anothers)
            if (shared := self._shared) is not None:
                was_deleted = (shared.c[HASH] == lost.c[HASH], shared.c[CLIENT] == client, shared.c.state == _DELETED)
                moved = moved.where(~sa.exists().where(*was_deleted))
            found = workspace.receive(hub.schema(moved), hub.batches(moved))
        return found if workspace.any(found) else None
