"""Making two sides comparable, column by column, without losing a value of either."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import resolve
from dwtools.core.types import DATES, NUMBERS, Column, Kind, Type, widen
from dwtools.dialects import Expression, Workspace, canonical, cast, long_number, try_cast
from dwtools.diffing.options import DiffOptions
from dwtools.tables import Table
from dwtools.tables.conversion.rows import Typed
from dwtools.tables.staged import LINE, Staged


@dataclass(frozen=True)
class Pair:
    """A column of both sides. Each side has its value to show as `shown`, and its value to compare as `compared`."""

    name: str
    shown: str
    compared: str
    types: tuple[Type, Type]  # of the shown values
    common: Type  # of the compared ones
    tolerance: Decimal | timedelta | None = None

    def equal(self, old: Expression, new: Expression) -> Expression:
        same: Expression = old.is_not_distinct_from(new)
        if self.tolerance is None:
            return same
        return same | func.coalesce(self._is_within(old, new, self.tolerance), False)

    def _is_within(self, old: Expression, new: Expression, tolerance: Decimal | timedelta) -> Expression:
        if isinstance(tolerance, timedelta):
            first, second = (
                func.epoch_us(v if self.common == types.TIME else try_cast(v, types.TIMESTAMP)) for v in (old, new)
            )
            return func.abs(first - second) <= tolerance // timedelta(microseconds=1)
        # Floats are taken as they print, so that 0.3 and 0.31 are just within 0.01.
        is_exact = self.common.kind in (Kind.INTEGER, Kind.DECIMAL)
        wide = Type(Kind.DECIMAL, types.MAX_DIGITS, self.common.scale if is_exact else 20)
        a, b = (try_cast(v if is_exact else cast(v, types.TEXT), wide) for v in (old, new))
        precisely: Expression = getattr(func, "try")(func.abs(a - b) <= tolerance)
        roughly = func.abs(try_cast(old, types.FLOAT) - try_cast(new, types.FLOAT)) <= float(tolerance)
        return (
            precisely if is_exact else func.coalesce(precisely, roughly) if tolerance >= Decimal("1e-18") else roughly
        )


@dataclass(frozen=True)
class Sides:
    """Two sets of rows under the column names that `Pair` gives, and LINE."""

    old: sa.FromClause
    new: sa.FromClause
    key: tuple[Pair, ...]
    others: tuple[Pair, ...]


def type_together(tables: Sequence[Table], staged: Sequence[Staged], key: Sequence[str]) -> list[Typed]:
    """Type both sides. A file's column keeps an inferred type only if the other side's values can have it too."""
    try:
        first = tables[0].examine(staged[0], key=key)
    except DataError:  # the other file may show what this one leaves open
        parse_format = tables[1].examine(staged[1], key=key).parse_format
        first = tables[0].examine(staged[0], key=key, remembered=parse_format)
    try:
        second = tables[1].examine(staged[1], key=key)
    except DataError:
        second = tables[1].examine(staged[1], key=key, remembered=first.parse_format)
    typed = [first, second]

    found = [{column.name: column.type for column in side.columns} for side in typed]
    inferred = [{c.name for c in side.raw.columns if c.type == types.UNKNOWN} - side.declared.keys() for side in staged]
    goals: list[dict[str, Type]] = [{}, {}]
    for name in found[0].keys() & found[1].keys():
        if _common(found[0][name], found[1][name]) is not None:
            continue
        for this, other in ((0, 1), (1, 0)):
            if found[this][name] != types.TEXT and name in inferred[this]:
                goals[this][name] = types.TEXT
            elif found[this][name] == types.TEXT and name not in inferred[other]:
                goals[this][name] = found[other][name]
    return [
        table.examine(side, key=key, stored=goal, remembered=was.parse_format) if goal else was
        for table, side, goal, was in zip(tables, staged, goals, typed, strict=True)
    ]


def _common(old: Type, new: Type) -> Type | None:
    """The type in which to compare. Numbers that share no type are compared as the text of their digits."""
    kinds = {old.kind, new.kind}
    if kinds <= DATES and len(kinds) > 1:
        return types.TIMESTAMP  # so a time without a zone is taken as UTC
    if kinds == {Kind.BOOLEAN, Kind.INTEGER}:
        return types.INTEGER
    return widen(old, new) or (types.TEXT if kinds <= NUMBERS else None)


def align(
    workspace: Workspace, typed: Sequence[Typed], key: Sequence[str], others: Sequence[str], options: DiffOptions
) -> Sides:
    names = [*key, *others]
    columns = [{column.name: column for column in side.columns} for side in typed]

    def chosen(option: str, given: bool | Sequence[str]) -> set[str]:
        return set(names if given is True else [resolve(name, names, option, "The diff") for name in given or ()])

    caseless = chosen("ignore_case", options.ignore_case)
    spaceless = chosen("ignore_whitespace", options.ignore_whitespace)
    tolerances = _tolerances(options, others, [{c.name: c.type for c in side.columns} for side in typed])
    pairs = []
    selected: list[list[Expression]] = [[side.rows.c[LINE]] for side in typed]
    for i, name in enumerate(names):
        both = [side[name] for side in columns]
        shown = [side.whole(workspace, column) for side, column in zip(typed, both, strict=True)]
        common = _common(both[0].type, both[1].type)
        is_whole = all(type == column.type for (_, type), column in zip(shown, both, strict=True))
        if common not in (None, types.TEXT) and is_whole and common:
            compared = [value if type == common else cast(value, common) for value, type in shown]
        else:
            common = types.TEXT
            compared = [_spelled(side, column) for side, column in zip(typed, both, strict=True)]
            if name in caseless:
                compared = [func.lower(value) for value in compared]
            if name in spaceless:
                compared = [func.trim(func.regexp_replace(value, r"[\s\p{Z}]+", " ", "g")) for value in compared]
        is_plain = all(a is b for a, (b, _) in zip(compared, shown, strict=True))
        pair = Pair(
            name, f"s{i}", f"s{i}" if is_plain else f"c{i}", (shown[0][1], shown[1][1]), common, tolerances.get(name)
        )
        pairs.append(pair)
        for side, (value, _), basis in zip(selected, shown, compared, strict=True):
            side += [value.label(pair.shown), *([] if is_plain else [basis.label(pair.compared)])]
    old, new = (workspace.view(sa.select(*side)) for side in selected)
    return Sides(old, new, tuple(pairs[: len(key)]), tuple(pairs[len(key) :]))


def _spelled(side: Typed, column: Column) -> Expression:
    value: Expression = side.rows.c[column.name]
    misfit = side.misfits.get(column.name)
    if column.type == types.REAL:  # as it prints, which is how a file or a decimal would have it
        value = cast(cast(value, types.TEXT), types.FLOAT)
    text = value if column.type == types.TEXT else canonical(value, column.type)
    if misfit is None:
        return text
    return func.coalesce(long_number(misfit) if column.type.kind in NUMBERS else None, misfit, text)


def _tolerances(
    options: DiffOptions, names: Sequence[str], found: Sequence[dict[str, Type]]
) -> dict[str, Decimal | timedelta]:
    def suits(name: str, span: Decimal | timedelta) -> bool:
        kinds = {side[name].kind for side in found} - {Kind.UNKNOWN}
        return kinds <= NUMBERS if isinstance(span, Decimal) else kinds <= DATES or kinds == {Kind.TIME}

    if not isinstance(options.tolerance, dict):
        if suited := [name for name in names if suits(name, options.tolerance)]:
            return dict.fromkeys(suited, options.tolerance)
        raise ConfigError(
            "The tolerance suits none of the compared columns. It needs numbers, or times for a duration."
        )
    given = {
        resolve(name, names, "tolerance", "The diff, outside its key,"): span
        for name, span in options.tolerance.items()
    }
    for name, span in given.items():
        if not suits(name, span):
            raise ConfigError(
                f"The tolerance of {name!r} does not suit its {found[0][name]} and {found[1][name]} values. "
                "Give a number for numbers, and a duration such as '1 second' for times.",
                value=name,
            )
    return given
