"""Which clients have each key of a dataset, and so whether a row that a client has lost was moved or deleted.

A lost row has moved if another client, or none, now has its key. But two clients may each have an id 1 of their own.
So the warehouse's `dw_shared_keys` remembers the keys that several clients had at once: one of those has moved only if
somebody gained it when it was lost.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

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
    """Return a hash of a key, which stays the same when a type has widened.

    Each part is a column, its value, and its text in case the value did not fit the type.
    """
    texts = (
        func.coalesce(canonical(value, column.type), cast(text, types.TEXT))
        for column, value, text in sorted(parts, key=lambda part: part[0].name.casefold())
    )
    return func.md5(cast(func.json_array(*texts), types.TEXT)).label(HASH)


class Owners:
    """The client of each row of a dataset, in the hub. Each client has a number, its slot."""

    def __init__(
        self, hub: Workspace, dataset: str, rows: sa.TableClause, slots: sa.TableClause, clients: Sequence[Any]
    ) -> None:
        self.hub = hub
        self.dataset = dataset
        self.rows = rows  # HASH, CLIENT, GONE and SLOT
        self.slots = slots  # each CLIENT, with its SLOT and its count of rows. `clients` are the same, fetched.
        self.counts: dict[str | None, int] = {client: count for client, _, count in clients}
        self._slots: dict[str | None, int] = {client: slot for client, slot, _ in clients}
        self._shared: sa.FromClause | None = None
        self._changes: list[Change] = []

    @classmethod
    def build(cls, hub: Workspace, dataset: str, keys: sa.Select[tuple[object, ...]]) -> "Owners":
        """Number the clients, and count their rows. `keys` has the HASH, CLIENT and GONE of every row."""
        given = keys.subquery()
        slot = func.dense_rank().over(order_by=given.c[CLIENT]).label(SLOT)
        # In the order of a number, so that finding one client's rows skips the others'.
        rows = hub.keep(sa.select(given, slot).order_by(slot))
        names = (rows.c[CLIENT], rows.c[SLOT])
        slots = hub.keep(sa.select(*names, func.count().label("total")).group_by(*names))
        return cls(hub, dataset, rows, slots, hub.fetch(sa.select(slots).order_by(slots.c[SLOT])))

    def is_of(self, rows: sa.FromClause, client: str) -> Expression:
        return (rows.c[SLOT] == self._slots.get(client, 0)) & (rows.c[CLIENT] == client)

    def plan_shared_keys(self, session: Session) -> None:
        """Work out what `dw_shared_keys` should say now. `write_shared_keys` writes it."""
        hub = self.hub
        rows = self.rows
        old = self._stored_shared_keys(session)
        several = sa.select(rows.c[HASH]).group_by(rows.c[HASH]).having(func.min(rows.c[SLOT]) < func.max(rows.c[SLOT]))
        keys = hub.keep(sa.union(several, sa.select(old.c[HASH])))
        if not hub.any(keys):
            return
        self._shared = self._still_shared(self._states(keys, old))
        self._changes = rewrite(hub, SHARED_KEYS.name, old, self._shared, SHARED_KEYS.columns, 3)

    def _stored_shared_keys(self, session: Session) -> sa.FromClause:
        exists = SHARED_KEYS.name.name in session.tables(None, views=False)
        stored = Target(session, SHARED_KEYS.name, {c.name: c for c in SHARED_KEYS.columns}, rows=int(exists))
        own = Condition(lambda table: table.c.table_name == self.dataset)
        return self.hub.keep(sa.select(stored.snapshot(self.hub, SHARED_KEYS.columns, own)))

    def _states(self, keys: sa.FromClause, old: sa.FromClause) -> sa.FromClause:
        """Return, for each client that has or had one of the `keys`, whether its row is live, deleted or moved."""
        rows = self.rows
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
        return (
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

    def _still_shared(self, states: sa.FromClause) -> sa.FromClause:
        """Return the states worth storing: those of a key that has several, and that some client still has."""
        entries = func.count().over(partition_by=states.c[HASH]).label("entries")
        rows_left = func.sum(states.c.copies).over(partition_by=states.c[HASH]).label("rows_left")
        was_deleted = (states.c.state == _DELETED) & states.c[CLIENT].is_not(None)
        counted = sa.select(states, entries, rows_left).where((states.c.copies > 0) | was_deleted).subquery("telling")
        kept = SHARED_KEYS.rows(self.hub, {column.name: counted.c[column.name] for column in states.c})
        return self.hub.keep(kept.select.where(counted.c.entries > 1, counted.c.rows_left > 0))

    def write_shared_keys(self, warehouse: Database) -> None:
        if not self._changes:
            return
        with warehouse.session(write=True) as session, workspace_for(session) as workspace:
            changes = []
            for change in self._changes:
                rows = change.rows
                copied = workspace.receive(self.hub.schema(rows.select), self.hub.batches(rows.select))
                given = Rows(workspace, sa.select(*(copied.c[c.name] for c in rows.columns)), rows.columns)
                changes.append(replace(change, rows=given))
            if SHARED_KEYS.name.name not in session.tables(None, views=False):
                session.create(SHARED_KEYS.name, SHARED_KEYS.columns, SHARED_KEYS.short)
                session.index(SHARED_KEYS.name, SHARED_KEYS.index)
            with session.transaction():
                apply(session, changes)

    def moved(self, client: str, workspace: Workspace, hashes: sa.SelectBase) -> sa.FromClause | None:
        """Return those of a client's `hashes` whose rows have moved, if any. No other hash enters its workspace."""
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
