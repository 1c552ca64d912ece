"""The crosswalk: a target key for every source key that a table has ever had."""

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import AUDIT_KEY
from dwtools.core.types import INTEGER, Column
from dwtools.dialects import Rows, Workspace, cast, same
from dwtools.loading.changeset import Change, Need
from dwtools.loading.target import Target
from dwtools.mapping.model import IDENTITY, OWN_KEY
from dwtools.tables.staged import NUMBER

CROSSWALK = "{}_crosswalk"
TARGET_KEY = Column("dw_target_key", INTEGER)
_COLUMNS = (*IDENTITY, TARGET_KEY)


class Crosswalk:
    """`keys` has a row for each key that is known, or that the batch brings."""

    def __init__(self, workspace: Workspace, target: Target, key: Column, good: sa.FromClause) -> None:
        self.workspace = workspace
        self.table = target.beside(CROSSWALK)
        if self.table.columns and (TARGET_KEY.name not in self.table.columns or AUDIT_KEY in self.table.columns):
            raise ConfigError(f"{target.name} needs the name {self.table.name}, which is taken. Rename one of them.")
        listed = self.table.snapshot(workspace, _COLUMNS, None)
        listed = workspace.keep(sa.select(*(listed.c[c.name] for c in _COLUMNS)))
        if any(workspace.repeated(listed, part) is not None for part in (IDENTITY, [TARGET_KEY])):
            raise DataError(f"{self.table.name} has a key twice. Remove the row that was added to it by hand.")

        # A crosswalk that has lost rows learns them again from the table.
        stored = target.snapshot(workspace, [*IDENTITY, key], None)
        own = stored.c[key.name]
        parts = [stored.c[c.name] for c in IDENTITY]
        is_free = ~sa.exists().where(same(listed, stored, IDENTITY)) & ~sa.exists().where(listed.c.dw_target_key == own)
        places = (func.row_number().over(partition_by=a, order_by=b) for a, b in (([own], parts), (parts, [own])))
        lost = sa.select(*parts, own.label(TARGET_KEY.name), func.greatest(*places).label("place"))
        found = lost.where(is_free, own.is_not(None), parts[0].is_not(None)).subquery()
        learnt = workspace.keep(sa.select(*(found.c[c.name] for c in _COLUMNS)).where(found.c.place == 1))
        known = workspace.view(sa.union_all(sa.select(listed), sa.select(learnt)))

        last = workspace.scalar(sa.select(func.max(known.c[TARGET_KEY.name]))) or 0
        order = (*(good.c[c.name] for c in IDENTITY[:2]), func.length(good.c[OWN_KEY.name]), good.c[OWN_KEY.name])
        number = cast(last + func.row_number().over(order_by=[*order, good.c[NUMBER]]), INTEGER).label(TARGET_KEY.name)
        is_new = ~sa.exists().where(same(known, good, IDENTITY))
        fresh = workspace.keep(sa.select(*(good.c[c.name] for c in IDENTITY), number).where(is_new))
        self._learnt = learnt
        self._fresh = fresh
        self.keys = workspace.view(sa.union_all(sa.select(known), sa.select(fresh)))

    def additions(self, good: sa.FromClause) -> tuple[list[Change], Need]:
        """Only a row that loads takes its key."""
        taken = sa.select(self._fresh).where(sa.exists().where(same(self._fresh, good, IDENTITY)))
        added = self.workspace.keep(sa.union_all(sa.select(self._learnt), taken))
        count = self.workspace.count(added)
        rows = Rows(self.workspace, sa.select(added), _COLUMNS)
        changes = [Change("insert", self.table.name, rows, (), count)] * bool(count)
        return changes, Need(self.table, _COLUMNS, added, [[TARGET_KEY]])
