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
        """Return SQL for whether two compared values are equal, or within the tolerance. It is never NULL."""
        same: Expression = old.is_not_distinct_from(new)
        if self.tolerance is None:
            return same
        if isinstance(self.tolerance, timedelta):
            return same | func.coalesce(self._times_are_within(old, new, self.tolerance), False)
        return same | func.coalesce(self._numbers_are_within(old, new, self.tolerance), False)

    def _times_are_within(self, old: Expression, new: Expression, tolerance: timedelta) -> Expression:
        if self.common != types.TIME:
            old = try_cast(old, types.TIMESTAMP)
            new = try_cast(new, types.TIMESTAMP)
        return func.abs(func.epoch_us(old) - func.epoch_us(new)) <= tolerance // timedelta(microseconds=1)

    def _numbers_are_within(self, old: Expression, new: Expression, tolerance: Decimal) -> Expression:
        """Compare as decimals if those can hold the numbers and the tolerance, and otherwise as floats.

        Floats are taken as they print, so that 0.3 and 0.31 are just within 0.01.
        """

        def as_decimals(a: Expression, b: Expression, scale: int) -> Expression:
            wide = Type(Kind.DECIMAL, types.MAX_DIGITS, scale)
            is_within: Expression = getattr(func, "try")(func.abs(try_cast(a, wide) - try_cast(b, wide)) <= tolerance)
            return is_within

        if self.common.kind in (Kind.INTEGER, Kind.DECIMAL):
            return as_decimals(old, new, self.common.scale)
        as_floats = func.abs(try_cast(old, types.FLOAT) - try_cast(new, types.FLOAT)) <= float(tolerance)
        if tolerance < Decimal("1e-18"):
            return as_floats
        return func.coalesce(as_decimals(cast(old, types.TEXT), cast(new, types.TEXT), 20), as_floats)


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

    goals = _types_to_change(staged, typed)
    return [
        table.examine(side, key=key, stored=goal, remembered=was.parse_format) if goal else was
        for table, side, goal, was in zip(tables, staged, goals, typed, strict=True)
    ]


def _types_to_change(staged: Sequence[Staged], typed: Sequence[Typed]) -> list[dict[str, Type]]:
    """Return, for each side, the columns to type again because they cannot be compared with the other side's.

    A type that was only inferred falls back to text. Text takes the other side's type, if that was declared.
    """
    found = [{column.name: column.type for column in side.columns} for side in typed]
    inferred = [{c.name for c in side.raw.columns if c.type == types.UNKNOWN} - side.declared.keys() for side in staged]
    goals: list[dict[str, Type]] = [{}, {}]
    for name in found[0].keys() & found[1].keys():
        if _common_type(found[0][name], found[1][name]) is not None:
            continue
        for this, other in ((0, 1), (1, 0)):
            if found[this][name] != types.TEXT and name in inferred[this]:
                goals[this][name] = types.TEXT
            elif found[this][name] == types.TEXT and name not in inferred[other]:
                goals[this][name] = found[other][name]
    return goals


def _common_type(old: Type, new: Type) -> Type | None:
    """Return the type in which to compare, if any. Numbers that share no type are compared as their digits' text."""
    kinds = {old.kind, new.kind}
    if kinds <= DATES and len(kinds) > 1:
        return types.TIMESTAMP  # so a time without a zone is taken as UTC
    if kinds == {Kind.BOOLEAN, Kind.INTEGER}:
        return types.INTEGER
    return widen(old, new) or (types.TEXT if kinds <= NUMBERS else None)


def align(
    workspace: Workspace, typed: Sequence[Typed], key: Sequence[str], others: Sequence[str], options: DiffOptions
) -> Sides:
    """Return both sides with, for each column, a value to show and a value to compare."""
    names = [*key, *others]
    columns = [{column.name: column for column in side.columns} for side in typed]
    ignoring_case = _columns_named("ignore_case", options.ignore_case, names)
    ignoring_whitespace = _columns_named("ignore_whitespace", options.ignore_whitespace, names)
    tolerances = _tolerances(options, others, [{c.name: c.type for c in side.columns} for side in typed])

    pairs = []
    selected: list[list[Expression]] = [[side.rows.c[LINE]] for side in typed]
    for i, name in enumerate(names):
        both = [side[name] for side in columns]
        shown = [side.whole(workspace, column) for side, column in zip(typed, both, strict=True)]
        common, compared = _comparable_values(typed, both, shown, name in ignoring_case, name in ignoring_whitespace)
        (old_value, old_type), (new_value, new_type) = shown
        is_compared_as_shown = compared[0] is old_value and compared[1] is new_value
        compared_label = f"s{i}" if is_compared_as_shown else f"c{i}"
        pair = Pair(name, f"s{i}", compared_label, (old_type, new_type), common, tolerances.get(name))
        pairs.append(pair)
        for side, value, compared_value in zip(selected, (old_value, new_value), compared, strict=True):
            side.append(value.label(pair.shown))
            if not is_compared_as_shown:
                side.append(compared_value.label(pair.compared))
    old = workspace.view(sa.select(*selected[0]))
    new = workspace.view(sa.select(*selected[1]))
    return Sides(old, new, tuple(pairs[: len(key)]), tuple(pairs[len(key) :]))


def _columns_named(option: str, given: bool | Sequence[str], names: Sequence[str]) -> set[str]:
    """Return the columns that an option names. True names them all."""
    if given is True:
        return set(names)
    return {resolve(name, names, option, "The diff") for name in given or ()}


def _comparable_values(
    typed: Sequence[Typed],
    both: Sequence[Column],
    shown: Sequence[tuple[Expression, Type]],
    ignore_case: bool,
    ignore_whitespace: bool,
) -> tuple[Type, list[Expression]]:
    """Return the type in which a column is compared, and each side's value in it.

    That is text if the sides share no type, or if some value does not fit its own, so that no value is lost.
    """
    common = _common_type(both[0].type, both[1].type)
    all_fit = all(type == column.type for (_, type), column in zip(shown, both, strict=True))
    if common and common != types.TEXT and all_fit:
        return common, [value if type == common else cast(value, common) for value, type in shown]
    texts = [_as_text(side, column) for side, column in zip(typed, both, strict=True)]
    if ignore_case:
        texts = [func.lower(text) for text in texts]
    if ignore_whitespace:
        texts = [func.trim(func.regexp_replace(text, r"[\s\p{Z}]+", " ", "g")) for text in texts]
    return types.TEXT, texts


def _as_text(side: Typed, column: Column) -> Expression:
    """Return a column's values as text that is the same for equal values, also those that do not fit its type."""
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
    """Return each column's tolerance. A single one applies to every column that it suits."""

    def suits(name: str, span: Decimal | timedelta) -> bool:
        kinds = {side[name].kind for side in found} - {Kind.UNKNOWN}
        if isinstance(span, Decimal):
            return kinds <= NUMBERS
        return kinds <= DATES or kinds == {Kind.TIME}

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
