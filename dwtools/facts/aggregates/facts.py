"""Reading the base's rows, each with its group: all of them, or those of the stale groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import DataError
from dwtools.core.types import TEXT, UNKNOWN, Column
from dwtools.dialects import Condition, Rows, Wanted, Workspace, as_map, from_text, same
from dwtools.dimensions.layout import KEY
from dwtools.facts.aggregates.layout import Layout
from dwtools.loading.stale_groups import IMAGE, UNSIZED
from dwtools.loading.target import Target
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.staged import Staged

_MOST_LOOKED_UP = 1_000  # these columns have no index, so beyond this one scan is quicker


def part(index: int) -> str:
    """Return the working name of a group's column, which may share its real name with a column that is measured."""
    return f"dw__group_{index}"


@dataclass(frozen=True)
class Facts:
    rows: sa.FromClause
    groups: tuple[Column, ...]  # under their working names
    measured: tuple[Column, ...]


@dataclass(frozen=True)
class Reader:
    """Reads an aggregate's base. `open` makes one."""

    workspace: Workspace
    layout: Layout
    untyped: Sequence[str]  # the base's columns that are text only for want of any value
    members: dict[str, sa.FromClause]  # by a lookup's column: each `dw_key`, with the attributes that `by` names

    @classmethod
    def open(cls, workspace: Workspace, layout: Layout, untyped: Sequence[str]) -> "Reader":
        """Read the dimensions that the groups go through."""
        lookups = {group.through.name: group.dimension for group in layout.groups if group.dimension}
        members = {column: _read_members(workspace, layout, column, name) for column, name in lookups.items()}
        return cls(workspace, layout, untyped, members)

    def facts(self, groups: sa.FromClause | None = None) -> Facts:
        """Read all the facts, or those of some groups."""
        layout = self.layout
        workspace = self.workspace
        typed = _read(workspace, layout.base, layout.read, None if groups is None else self._near(groups))
        types = {column.name: column.type for column in typed.columns}
        select = self._select_groups(typed.rows).add_columns(*(typed.rows.c[c.name] for c in layout.measured))
        rows: sa.FromClause = workspace.view(select)
        if groups is not None:
            rows = workspace.view(sa.select(rows).where(sa.exists().where(same(rows, groups, groups.c.keys()))))

        def measured(name: str) -> Column:
            is_blank = name in self.untyped and types[name] == TEXT
            is_blank = is_blank and not workspace.any(rows, rows.c[name].is_not(None))
            return Column(name, UNKNOWN if is_blank else types[name])

        parts = tuple(
            Column(part(i), group.attribute.type if group.attribute else types[group.through.name])
            for i, group in enumerate(layout.groups)
        )
        return Facts(rows, parts, tuple(measured(column.name) for column in layout.measured))

    def stale_groups(self, stale: Target) -> sa.FromClause | None:
        """Return the groups that loads have noted, or None if a row's old group is unknown, as its member has gone."""
        noted = as_map(stale.snapshot(self.workspace, [IMAGE], None).c[IMAGE.name])
        values = (from_text(func.map_extract_value(noted, c.name), c.type).label(c.name) for c in self.layout.through)
        images = self.workspace.keep(sa.select(*values).distinct())
        for name, members in self.members.items():
            has_member = sa.exists().where(members.c[KEY.name] == images.c[name])
            if self.workspace.any(images, images.c[name].is_not(None), ~has_member):
                return None
        return self.workspace.keep(self._select_groups(images).distinct())

    def _select_groups(self, rows: sa.FromClause) -> sa.Select[tuple[object, ...]]:
        """Select the group of each of some of the base's rows."""
        joined = rows
        for name, members in self.members.items():
            joined = joined.outerjoin(members, members.c[KEY.name] == rows.c[name])
        values = []
        for i, group in enumerate(self.layout.groups):
            value = self.members[group.through.name].c[part(i)] if group.attribute else rows.c[group.through.name]
            values.append(value.label(part(i)))
        return sa.select(*values).select_from(joined)

    def _near(self, groups: sa.FromClause) -> Wanted:
        """Return a short list of values that finds all the facts of some groups, or None if there is no such list."""
        if not self.workspace.any(groups):
            return Condition(lambda _: sa.false(), is_few=True)
        for columns, select in self._ways_to_find(groups):
            keys = self.workspace.keep(select.distinct().limit(_MOST_LOOKED_UP + 1))
            if self.workspace.count(keys) <= _MOST_LOOKED_UP:
                return Rows(self.workspace, sa.select(keys), columns)
        return None

    def _ways_to_find(self, groups: sa.FromClause) -> list[tuple[tuple[Column, ...], sa.Select[Any]]]:
        """Return sets of the base's columns, each with the values that these groups' facts have. The narrowest lead."""
        own = {
            group.through: groups.c[part(i)].label(group.through.name)
            for i, group in enumerate(self.layout.groups)
            if not group.attribute
        }
        ways = [(tuple(own), sa.select(*own.values()))] if own else []
        for name, members in self.members.items():
            parts = [column.name for column in members.c if column.name != KEY.name]
            # A fact whose key is in no dimension row is in a group of NULLs, and no list of keys would find it.
            if not self.workspace.any(groups, *(groups.c[n].is_(None) for n in parts)):
                values = own | {self.layout.base.columns[name]: members.c[KEY.name].label(name)}
                ways.insert(0, (tuple(values), sa.select(*values.values()).where(same(groups, members, parts))))
        return ways


def _read_members(workspace: Workspace, layout: Layout, column: str, dimension: str) -> sa.FromClause:
    """Read one row for each key of the dimension that a column points to, even one that the table holds twice."""
    table = layout.dimensions[dimension]
    attributes = {i: g.attribute for i, g in enumerate(layout.groups) if g.attribute and g.through.name == column}
    rows = _read(workspace, table, list(dict.fromkeys([table.columns[KEY.name], *attributes.values()])), None).rows
    values = (func.min(rows.c[attribute.name]).label(part(i)) for i, attribute in attributes.items())
    return workspace.keep(sa.select(rows.c[KEY.name], *values).group_by(rows.c[KEY.name]))


def _read(workspace: Workspace, table: Target, columns: Sequence[Column], near: Wanted) -> Typed:
    """Read as `Target.snapshot` does, but with the types that the values show where a column declares none."""
    raw = table.session.stored(workspace, table.name, columns, near)
    declared = {column.name: column.type for column in columns if column.type not in UNSIZED}
    typed = convert(Staged(workspace, str(table.name), raw), stored=declared, widens=False)
    for column in typed.columns:
        if column.name in typed.misfits and workspace.any(typed.rows, typed.misfits[column.name].is_not(None)):
            raise DataError(
                f"Column {column.name!r} of {table.name} holds a value that is no {column.type}, so it cannot be "
                "summarised. Correct it, or repair the table with dw.reconcile."
            )
    return typed
