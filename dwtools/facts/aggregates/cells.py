"""An aggregate's rows: from facts and, for a cube's upper levels, from its finest cells."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError
from dwtools.core.types import MAX_DIGITS, NUMBERS, TEXT, Column, Kind, Type, decimal, widen
from dwtools.dialects import Expression, Workspace, as_text, cast
from dwtools.facts.aggregates.facts import Facts, part
from dwtools.facts.aggregates.layout import LEVEL, Layout, levels
from dwtools.facts.measures import compute
from dwtools.loading.target import Target

Select = sa.Select[Any]


def summarise(
    workspace: Workspace, layout: Layout, facts: Facts, target: Target, rolled_up: bool
) -> tuple[Select, list[Column]]:
    """Select the groups of some facts, at the finest level or at all. Also return the columns that the table needs."""
    owner = str(layout.base.name)
    values: dict[str, tuple[Expression, Type]]
    values = {group.name: (facts.rows.c[c.name], c.type) for group, c in zip(layout.groups, facts.groups, strict=True)}
    values |= {name: compute(workspace, m, facts.rows, facts.measured, owner) for name, m in layout.measures.items()}
    types = {name: _column_type(target, name, type, name in layout.measures) for name, (_, type) in values.items()}
    shown = {
        name: as_text(value, type) if types[name] == TEXT else cast(value, types[name])
        for name, (value, type) in values.items()
    }
    select = _grouped(layout, [facts.rows.c[c.name] for c in facts.groups], shown, rolled_up)
    columns = [Column(name, type) for name, type in types.items()]
    return select, [LEVEL, *columns] if layout.is_cube else columns


def is_additive(layout: Layout) -> bool:
    """Return whether totals of totals are exactly the totals of the facts. Those of floats round in another way."""
    return all(
        m.function in ("count", "min", "max")
        or (m.function == "sum" and layout.base.columns[m.column or ""].type.kind is not Kind.FLOAT)
        for m in layout.measures.values()
    )


def roll_up(layout: Layout, cells: sa.FromClause, columns: Sequence[Column]) -> Select:
    """Select every level of an additive cube, from all its finest cells."""
    shown: dict[str, Expression] = {group.name: cells.c[group.name] for group in layout.groups}
    parts = list(shown.values())
    types = {column.name: column.type for column in columns}
    for name, measure in layout.measures.items():
        if measure.function == "count":
            shown[name] = func.coalesce(func.sum(cells.c[name]), 0)
        elif measure.function == "sum" and types[name].kind in NUMBERS:
            shown[name] = func.sum(cells.c[name])
        else:  # also the sum of a column that has had no value yet
            shown[name] = (func.max if measure.function == "max" else func.min)(cells.c[name])
    return _grouped(layout, parts, shown, True)


def scope_of(layout: Layout, groups: sa.FromClause) -> Select:
    """Select the keys of the rows that some groups count towards."""
    parts = [groups.c[part(i)] for i in range(len(layout.groups))]
    shown = {group.name: value for group, value in zip(layout.groups, parts, strict=True)}
    return _grouped(layout, parts, shown, layout.is_cube).having(func.count() > 0)


def _grouped(layout: Layout, parts: Sequence[Expression], shown: Mapping[str, Expression], rolled_up: bool) -> Select:
    values = [value.label(name) for name, value in shown.items()]
    if not layout.is_cube:
        return sa.select(*values).group_by(*parts)
    names = levels([group.name for group in layout.groups])
    level = sa.case(dict(enumerate(names)), value=func.grouping(*parts)) if rolled_up else sa.literal(names[0])
    return sa.select(level.label(LEVEL.name), *values).group_by(*([func.cube(*parts)] if rolled_up else parts))


def _column_type(target: Target, name: str, type: Type, is_measure: bool) -> Type:
    """Return the type of a column that is to hold values of `type`, given what it holds now."""
    if (stored := target.columns.get(name)) is None:
        return type
    if wider := widen(stored.type, type):
        return wider
    if is_measure and stored.type.kind is type.kind is Kind.DECIMAL:  # a sum has every digit, so only its point moves
        return decimal(MAX_DIGITS, max(stored.type.scale, type.scale))
    is_number = is_measure and {stored.type.kind, type.kind} <= NUMBERS
    if type == TEXT or is_number or not target.has_values(name):
        return type
    raise ConfigError(
        f"{target.name}.{name} holds {stored.type} values, and would now get {type} ones. Give the column another "
        "name, or drop the table: it is made again from its base."
    )
