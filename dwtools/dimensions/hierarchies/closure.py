"""The closure bridge of a ragged hierarchy: a row for each ancestor and descendant."""

from dataclasses import dataclass, replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.window import EARLY
from dwtools.core.errors import ConfigError
from dwtools.core.names import AUDIT_KEY, plural
from dwtools.core.notes import Note
from dwtools.core.types import BOOLEAN, INTEGER, TEXT, Column, widen
from dwtools.dialects import Expression, Workspace, cast, same
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.positions import read_position
from dwtools.loading.batch import Batch, replacing
from dwtools.loading.changeset import ACTION, Change, ChangeSet, Need, rewrite
from dwtools.loading.target import Target
from dwtools.tables.staged import BAD_KEY, NUMBER, REASON

_PAIR = ("ancestor", "descendant")
_FACTS = (Column("distance", INTEGER), Column("is_top", BOOLEAN), Column("is_leaf", BOOLEAN))
_WRONG = Column("dw_closure", INTEGER)  # only in a verification's diff: how many of a node's closure rows are wrong


@dataclass(frozen=True)
class Closure:
    """A hierarchy's closure table, as a load finds it."""

    batch: Batch  # each of its good rows has a place in the tree
    table: Target
    columns: list[Column]
    stored: sa.FromClause  # the table's rows. `stays` marks those of the nodes that this load leaves alone.

    @classmethod
    def read(cls, ledger: Ledger, target: Target, batch: Batch, deletes: bool) -> "Closure":
        key = batch.key[0]
        table = _open(ledger, target, key)
        columns = [*(Column(name, key.type) for name in _PAIR), *_FACTS]
        stored = table.snapshot(batch.workspace, columns, None)
        if deletes:  # then only the nodes whose rows are held
            stays = _has(batch.rows, key, stored.c.descendant, batch.is_suspended, ~batch.rows.c[BAD_KEY])
        else:
            stays = ~_has(batch.good, key, stored.c.descendant)
        marked = sa.select(stored, (stays if target.rows else sa.false()).label("stays"))
        return cls(batch, table, columns, batch.workspace.keep(marked))

    @property
    def workspace(self) -> Workspace:
        return self.batch.workspace

    @property
    def key(self) -> Column:
        return self.batch.key[0]

    def keeps_child_of(self, key: Expression) -> Expression:
        stored = self.stored
        return sa.exists().where(stored.c.stays, stored.c.distance == 1, stored.c.ancestor == key)

    def plan(self, planned: ChangeSet, placed: sa.FromClause, is_verifying: bool) -> ChangeSet:
        """Return the flattened table's change set, with the changes to the closure added."""
        workspace = self.workspace
        old = self._old()
        new = self._new(placed)
        changes = rewrite(workspace, self.table.name, old, new, self.columns, len(_PAIR))
        need = Need(self.table, self.columns, new, [self.columns[:2], self.columns[1:2]])
        planned = planned.then(changes, [need])
        if not changes:
            return planned
        others = self._changed_only_here(planned, changes)
        if not workspace.any(others):
            return planned
        note = f"In {self.table.name} alone, the rows of {plural(workspace.count(others), 'node')} differed."
        if is_verifying:
            planned = self._as_differences(planned, others)
        return planned.then([], notes=[Note(note)])

    def _old(self) -> sa.FromClause:
        """Return the stored rows that may change. A pair that is there twice, or is unreadable, equals no new row."""
        stored = self.stored
        is_sound: Expression = stored.c[REASON].is_(None)
        if (twice := self.workspace.repeated(stored, self.columns[:2])) is not None:
            is_sound &= ~sa.exists().where(same(twice, stored, _PAIR))
        sound = replacing(stored, "distance", sa.case((is_sound, stored.c.distance)))
        return self.workspace.view(sound.where(~stored.c.stays))

    def _new(self, placed: sa.FromClause) -> sa.FromClause:
        """Return a row for each placed node and each of its ancestors, itself included."""
        ups = func.unnest(placed.c.path).label("ancestor"), func.generate_subscripts(placed.c.path, 1).label("level")
        each = sa.select(*ups, placed.c.key, placed.c.depth, placed.c.is_leaf).subquery("each")
        values = (each.c.ancestor, each.c.key, each.c.depth - each.c.level, each.c.level == 1, each.c.is_leaf)
        named = (cast(value, c.type).label(c.name) for value, c in zip(values, self.columns, strict=True))
        return self.workspace.keep(sa.select(*named))

    def _changed_only_here(self, planned: ChangeSet, changes: list[Change]) -> sa.FromClause:
        """Return the descendants whose closure rows change although their flattened rows do not."""
        given = (change.rows.select.subquery() for change in changes)
        pairs = sa.union(*(sa.select(rows.c.ancestor, rows.c.descendant) for rows in given)).subquery("pairs")
        good = self.batch.good
        node = pairs.c.descendant
        found = sa.select(node, func.count().label("wrong")).group_by(node)
        found = found.where(~_has(good, self.key, node, good.c[NUMBER].in_(planned.written)))
        if planned.lacking is not None:
            found = found.where(~_has(planned.lacking.subquery(), self.key, node))
        return self.workspace.keep(found)

    def _as_differences(self, planned: ChangeSet, others: sa.FromClause) -> ChangeSet:
        """Add those descendants to a verification's differences, in a column that stands for the closure."""
        batch = planned.batch
        good = planned.batch.good
        joined = others.outerjoin(good, good.c[self.key.name].is_not_distinct_from(others.c.descendant))
        touched: sa.SelectBase = sa.union_all(
            sa.select(*(planned.touched.c[name] for name in (NUMBER, EARLY, ACTION))),
            sa.select(good.c[NUMBER], good.c[NUMBER].is_(None), sa.literal("update")).select_from(joined),
        )
        values = ((others.c.descendant if c == self.key else good.c[c.name]).label(c.name) for c in batch.columns)
        before = [sa.select(*values, others.c.wrong.label(_WRONG.name)).select_from(joined)]
        right = cast(0, INTEGER).label(_WRONG.name)
        lacking = planned.lacking
        if planned.replaced is not None:
            replaced = planned.replaced.subquery()
            before.append(sa.select(*(replaced.c[c.name] for c in batch.columns), right))
        rows = self.workspace.view(sa.select(batch.rows, right))
        return replace(
            planned,
            batch=replace(batch, rows=rows, columns=(*batch.columns, _WRONG)),
            touched=self.workspace.keep(touched),
            replaced=sa.select(sa.union_all(*before).subquery()),
            lacking=lacking if lacking is None else lacking.add_columns(right),
        )


def _has(rows: sa.FromClause, key: Column, node: Expression, *where: Expression) -> Expression:
    return sa.exists().where(rows.c[key.name].is_not_distinct_from(node), *where)


def _open(ledger: Ledger, target: Target, key: Column) -> Target:
    """Return the closure table, unless something else has its name.

    The table is ours if it has our columns, and either is empty or follows an earlier load of this hierarchy.
    """
    table = target.beside("{}_closure")
    position = read_position(ledger, str(target.name))
    is_alike = set(_PAIR) <= table.columns.keys() and AUDIT_KEY not in table.columns
    if table.columns and not (is_alike and (not table.rows or (position and "parent" in position.state.options))):
        raise ConfigError(f"{target.name} needs the name {table.name}, which is taken. Rename that, or the hierarchy.")
    stored = table.columns[_PAIR[0]].type if table.rows else key.type
    if stored.kind is not target.session.stored_as(key.type).kind and key.type not in (TEXT, widen(stored, key.type)):
        raise ConfigError(f"{table.name} holds {stored} keys, which are now {key.type}. Drop it, and load again.")
    return table
