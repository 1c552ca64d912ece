"""Reading the base's rows, each with its group: all of them, or those of the stale groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import DataError
from dwtools.core.types import TEXT, UNKNOWN, Column
from dwtools.dialects import Condition, Expression, Rows, Wanted, Workspace, as_map, from_text, same
from dwtools.dimensions.layout import KEY
from dwtools.facts.aggregates.layout import Group, Layout
from dwtools.loading.stale_groups import IMAGE, UNSIZED
from dwtools.loading.target import Target
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.staged import Staged

_MOST_LOOKED_UP = 1_000  # these columns have no index, so beyond this one scan is quicker


def part(index: int) -> str:
    """The working name of a group's column, which may share its real name with a column that is measured."""
    return f"dw__group_{index}"


@dataclass(frozen=True)
class Facts:
    rows: sa.FromClause
    groups: tuple[Column, ...]  # under their working names
    measured: tuple[Column, ...]


@dataclass(frozen=True)
class Reader:
    workspace: Workspace
    layout: Layout
    untyped: Sequence[str]  # the base's columns that are text only for want of any value

    def facts(self, groups: sa.FromClause | None = None) -> Facts:
        """All of them, or those of some groups."""
        layout = self.layout
        workspace = self.workspace
        typed = self._read(layout.base, layout.read, None if groups is None else self._near(groups))
        types = {column.name: column.type for column in typed.columns}
        select = self._grouped(typed.rows).add_columns(*(typed.rows.c[c.name] for c in layout.measured))
        rows: sa.FromClause = workspace.view(select)
        if groups is not None:
            rows = workspace.view(sa.select(rows).where(sa.exists().where(same(rows, groups, groups.c.keys()))))

        def measured(name: str) -> Column:
            is_blank = name in self.untyped and types[name] == TEXT
            is_blank = is_blank and not workspace.any(rows, rows.c[name].is_not(None))
            return Column(name, UNKNOWN if is_blank else types[name])

        parts = (Column(part(i), (g.attribute.type if g.attribute else types[g.through.name])) for i, g in self._parts)
        return Facts(rows, tuple(parts), tuple(measured(column.name) for column in layout.measured))

    def stale_groups(self, stale: Target) -> sa.FromClause | None:
        """The groups that loads have noted. None if a row's old group is not known, since its member has gone."""
        noted = as_map(stale.snapshot(self.workspace, [IMAGE], None).c[IMAGE.name])
        values = (from_text(func.map_extract_value(noted, c.name), c.type).label(c.name) for c in self.layout.through)
        images = self.workspace.keep(sa.select(*values).distinct())
        for name, members in self._members.items():
            if self.workspace.any(
                images, images.c[name].is_not(None), ~sa.exists().where(members.c[KEY.name] == images.c[name])
            ):
                return None
        return self.workspace.keep(self._grouped(images).distinct())

    @property
    def _parts(self) -> list[tuple[int, Group]]:
        return list(enumerate(self.layout.groups))

    def _read(self, table: Target, columns: Sequence[Column], near: Wanted) -> Typed:
        """As `Target.snapshot`, but with the types that the values show where a column declares none."""
        raw = table.session.stored(self.workspace, table.name, columns, near)
        declared = {column.name: column.type for column in columns if column.type not in UNSIZED}
        typed = convert(Staged(self.workspace, str(table.name), raw), stored=declared, widens=False)
        for column in typed.columns:
            if column.name in typed.misfits and self.workspace.any(typed.rows, typed.misfits[column.name].is_not(None)):
                raise DataError(
                    f"Column {column.name!r} of {table.name} holds a value that is no {column.type}, so it cannot be "
                    "summarised. Correct it, or repair the table with dw.reconcile."
                )
        return typed

    @cached_property
    def _members(self) -> dict[str, sa.FromClause]:
        """For each lookup's column, a row for each key of its dimension, even one that the table holds twice."""
        found: dict[str, sa.FromClause] = {}
        for through, name in {g.through.name: g.dimension for g in self.layout.groups if g.dimension}.items():
            dimension = self.layout.dimensions[name]
            shown = {i: g.attribute for i, g in self._parts if g.attribute and g.through.name == through}
            rows = self._read(dimension, list(dict.fromkeys([dimension.columns[KEY.name], *shown.values()])), None).rows
            values = (func.min(rows.c[column.name]).label(part(i)) for i, column in shown.items())
            found[through] = self.workspace.keep(sa.select(rows.c[KEY.name], *values).group_by(rows.c[KEY.name]))
        return found

    def _grouped(self, rows: sa.FromClause) -> sa.Select[tuple[object, ...]]:
        joined = rows
        for name, members in self._members.items():
            joined = joined.outerjoin(members, members.c[KEY.name] == rows.c[name])
        values = (
            (self._members[g.through.name].c[part(i)] if g.attribute else rows.c[g.through.name]).label(part(i))
            for i, g in self._parts
        )
        return sa.select(*values).select_from(joined)

    def _near(self, groups: sa.FromClause) -> Wanted:
        """Values of some of the base's columns, of which every row of these groups has one."""
        if not self.workspace.any(groups):
            return Condition(lambda _: sa.false(), is_few=True)
        own = {g.through: groups.c[part(i)].label(g.through.name) for i, g in self._parts if not g.attribute}
        choices: list[dict[Column, Expression]] = [dict(own)] if own else []
        selects = [sa.select(*own.values())] if own else []
        for name, members in self._members.items():
            parts = [column.name for column in members.c if column.name != KEY.name]
            # A fact whose key is in no dimension row is in a group of NULLs, and no list of keys would find it.
            if not self.workspace.any(groups, *(groups.c[n].is_(None) for n in parts)):
                choices.insert(0, {**own, self.layout.base.columns[name]: members.c[KEY.name].label(name)})
                selects.insert(0, sa.select(*choices[0].values()).where(same(groups, members, parts)))
        for columns, select in zip(choices, selects, strict=True):
            keys = self.workspace.keep(select.distinct().limit(_MOST_LOOKED_UP + 1))
            if self.workspace.count(keys) <= _MOST_LOOKED_UP:
                return Rows(self.workspace, sa.select(keys), tuple(columns))
        return None
