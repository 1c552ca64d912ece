"""The crosswalk: a target key for every source key that a table has ever had."""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import AUDIT_KEY
from dwtools.core.types import INTEGER, Column
from dwtools.dialects import Rows, Workspace, cast, same
from dwtools.loading.changeset import Change, Need
from dwtools.loading.target import Target
from dwtools.mapping.model import IDENTITY
from dwtools.tables.staged import NUMBER

CROSSWALK = "{}_crosswalk"
TARGET_KEY = Column("dw_target_key", INTEGER)
_COLUMNS = (*IDENTITY, TARGET_KEY)


@dataclass(frozen=True)
class Crosswalk:
    """A table's crosswalk, in the course of a load."""

    workspace: Workspace
    table: Target
    recovered: sa.FromClause  # the keys that the table has, and the crosswalk had lost
    new: sa.FromClause  # the keys that the batch brings
    keys: sa.FromClause  # all: those, and the stored ones

    def additions(self, good: sa.FromClause) -> tuple[list[Change], Need]:
        """Return the rows to insert into the crosswalk. A new key is used up only if its row loads."""
        taken = sa.select(self.new).where(sa.exists().where(same(self.new, good, IDENTITY)))
        added = self.workspace.keep(sa.union_all(sa.select(self.recovered), taken))
        changes = []
        if count := self.workspace.count(added):
            rows = Rows(self.workspace, sa.select(added), _COLUMNS)
            changes.append(Change("insert", self.table.name, rows, (), count))
        return changes, Need(self.table, _COLUMNS, added, [[TARGET_KEY]])


def assign_keys(workspace: Workspace, target: Target, key: Column, good: sa.FromClause) -> Crosswalk:
    """Read a table's crosswalk, and give the next free target keys to the `good` rows that it lacks."""
    table = target.beside(CROSSWALK)
    if table.columns and (TARGET_KEY.name not in table.columns or AUDIT_KEY in table.columns):
        raise ConfigError(f"{target.name} needs the name {table.name}, which is taken. Rename one of them.")
    listed = _read_keys(workspace, table)
    recovered = _recover_keys(workspace, target, key, listed)
    known = workspace.view(sa.union_all(sa.select(listed), sa.select(recovered)))
    new = _new_keys(workspace, known, good)
    return Crosswalk(workspace, table, recovered, new, workspace.view(sa.union_all(sa.select(known), sa.select(new))))


def _read_keys(workspace: Workspace, table: Target) -> sa.FromClause:
    stored = table.snapshot(workspace, _COLUMNS, None)
    listed = workspace.keep(sa.select(*(stored.c[c.name] for c in _COLUMNS)))
    if any(workspace.repeated(listed, part) is not None for part in (IDENTITY, [TARGET_KEY])):
        raise DataError(f"{table.name} has a key twice. Remove the row that was added to it by hand.")
    return listed


def _recover_keys(workspace: Workspace, target: Target, key: Column, listed: sa.FromClause) -> sa.FromClause:
    """Return the keys that the table has and the crosswalk has lost, with no source key or target key twice."""
    stored = target.snapshot(workspace, [*IDENTITY, key], None)
    own = stored.c[key.name]
    identity = [stored.c[c.name] for c in IDENTITY]
    is_free = ~sa.exists().where(same(listed, stored, IDENTITY)) & ~sa.exists().where(listed.c.dw_target_key == own)
    place = func.greatest(
        func.row_number().over(partition_by=[own], order_by=identity),
        func.row_number().over(partition_by=identity, order_by=[own]),
    )
    lost = sa.select(*identity, own.label(TARGET_KEY.name), place.label("place"))
    found = lost.where(is_free, own.is_not(None), identity[0].is_not(None)).subquery()
    return workspace.keep(sa.select(*(found.c[c.name] for c in _COLUMNS)).where(found.c.place == 1))


def _new_keys(workspace: Workspace, known: sa.FromClause, good: sa.FromClause) -> sa.FromClause:
    """Number the rows that are not `known`, in the order of their source keys. Those are text, so length goes first."""
    last = workspace.scalar(sa.select(func.max(known.c[TARGET_KEY.name]))) or 0
    source, table, own_key = (good.c[c.name] for c in IDENTITY)
    order = [source, table, func.length(own_key), own_key, good.c[NUMBER]]
    number = cast(last + func.row_number().over(order_by=order), INTEGER).label(TARGET_KEY.name)
    is_new = ~sa.exists().where(same(known, good, IDENTITY))
    return workspace.keep(sa.select(source, table, own_key, number).where(is_new))
