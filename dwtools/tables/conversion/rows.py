"""Giving staged rows their types. A value that does not fit marks its row, and is never changed to fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.types import DATES, NUMBERS, UNKNOWN, Column, Kind, Type, widen
from dwtools.dialects import UNDECODED, Expression, Workspace, as_text, cast, holds_undecoded, is_undecoded, try_cast
from dwtools.tables.conversion import dates, numbers
from dwtools.tables.conversion.text import SPACES, STRINGS, ParseFormat, Text, matches
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON, UNSPLIT, ZEROED, Staged

_SAMPLE = 100
_ZERO_DATE = r"0000-00-00( 00:00:00(\.0*)?)?"


@dataclass(frozen=True)
class _Exact:
    """Every value is of this type, and needs only a cast."""

    type: Type


_Reader = _Exact | numbers.Numbers | dates.Dates | tuple[Type, Expression] | None


@dataclass(frozen=True)
class Typed:
    """Rows under their real column names, beside the working columns NUMBER, LINE, REASON, BAD_KEY and ZEROED."""

    rows: sa.TableClause
    columns: tuple[Column, ...]
    parse_format: ParseFormat  # what a file showed, to be remembered
    misfits: Mapping[str, Expression]  # per column that can have any: the text of each value that did not fit

    def whole(self, workspace: Workspace, column: Column) -> tuple[Expression, Type]:
        """A column with every value in it: as text, if some did not fit its type."""
        value = self.rows.c[column.name]
        misfit = self.misfits.get(column.name)
        if misfit is None or not workspace.any(self.rows, misfit.is_not(None)):
            return value, column.type
        return func.coalesce(misfit, as_text(value, column.type)), types.TEXT


@dataclass(frozen=True)
class _Parts:
    """A column on its way to a type: values already of `type`, and text still to be read."""

    type: Type
    value: Expression | None
    text: Expression | None
    misfit: Expression | None = None  # the text of the values that did not fit
    may_be_blank: bool = False


def convert(
    staged: Staged,
    *,
    declared: Mapping[str, Type] = {},
    stored: Mapping[str, Type] = {},
    key: Sequence[str] = (),
    remembered: ParseFormat = ParseFormat(),  # noqa: B008
    widens: bool = True,
    keep_all: bool = False,
) -> Typed:
    """Type each column as `declared`, else as `stored` or wider, else as the source says, else as its text shows.

    The source's word on a type is dropped where no value fits it or, with `keep_all`, where any value does not.
    """
    typed = _convert(staged, declared, stored, key, remembered, widens)
    has = staged.workspace.any
    wrong = [
        staged.names.index(name)
        for name, misfit in typed.misfits.items()
        if name not in declared
        and stored.get(name, UNKNOWN) == UNKNOWN
        and has(typed.rows, misfit.is_not(None))
        and (keep_all or not has(typed.rows, typed.rows.c[name].is_not(None)))
    ]
    return _convert(_untyped(staged, wrong), declared, stored, key, remembered, widens) if wrong else typed


def _untyped(staged: Staged, indexes: Sequence[int]) -> Staged:
    replaced = {f"{part}{i}" for i in indexes for part in "vt"}
    kept = (column for column in staged.raw.table.c if column.name not in replaced)
    table = staged.workspace.view(sa.select(*kept, *(staged.text(i).label(f"t{i}") for i in indexes)))
    columns = tuple(Column(c.name, UNKNOWN) if i in indexes else c for i, c in enumerate(staged.raw.columns))
    return replace(staged, raw=replace(staged.raw, table=table, columns=columns))


def _convert(
    staged: Staged,
    declared: Mapping[str, Type],
    stored: Mapping[str, Type],
    key: Sequence[str],
    remembered: ParseFormat,
    widens: bool,
) -> Typed:
    converter = _Converter(staged, key, remembered, widens)
    names = staged.names
    arrived = converter.arrived()
    goals = [declared.get(name) or stored.get(name, UNKNOWN) for name in names]
    parts = converter.convert(arrived, goals, [name in declared for name in names])
    # A declared type says what the values are. The table's column may be wider, and is never narrowed.
    again = [
        stored.get(name, UNKNOWN) if name in declared and declared[name] != types.TEXT else UNKNOWN for name in names
    ]
    if any(goal != UNKNOWN for goal in again):
        parts = converter.convert(parts, again, [False] * len(names))
    return converter.build(parts)


class _Converter:
    def __init__(self, staged: Staged, key: Sequence[str], remembered: ParseFormat, widens: bool) -> None:
        self.staged = staged
        self.key = key
        self.parse_format = remembered
        self.widens = widens
        self.workspace = staged.workspace
        self.table = staged.raw.table
        self.zeroed: list[Expression] = []
        self.reads_text = False
        self.undecoded: dict[str, Expression] = {}  # for each column that has any, the values that are no text

    def arrived(self) -> list[_Parts]:
        """The raw columns, less the text parts that hold nothing, as most from a database do."""
        texts = {i: t for i in range(len(self.staged.names)) if (t := self.staged.part(f"t{i}")) is not None}
        ends = (end(func.left(text, 1)) for text in texts.values() for end in (func.min, func.max))
        firsts = self.workspace.fetch(sa.select(*ends))[0] if texts else ()
        spans = dict(zip(texts, zip(firsts[::2], firsts[1::2], strict=True), strict=True))
        parts = []
        for i, column in enumerate(self.staged.raw.columns):
            value = None if column.type in (UNKNOWN, types.DECIMAL) else self.staged.part(f"v{i}")
            low, high = spans.get(i, (None, None))
            if low is None:
                parts.append(_Parts(column.type, value, None))
                continue
            text = texts[i]
            if low <= UNDECODED[0] <= high and self.workspace.any(self.table, is_undecoded(text)):
                self.undecoded[column.name] = sa.case((is_undecoded(text), text))
                text = sa.case((~is_undecoded(text), text))
            may_be_blank = low <= " " or high >= max(SPACES)
            parts.append(_Parts(column.type, value, text, self.undecoded.get(column.name), may_be_blank))
        return parts

    def convert(self, arrived: Sequence[_Parts], goals: Sequence[Type], declared: Sequence[bool]) -> list[_Parts]:
        prepared = [
            self._prepare(*each) for each in zip(self.staged.raw.columns, arrived, goals, declared, strict=True)
        ]
        texts = [text for _, text in prepared]
        readers = [self._reader(text) if text else None for text in texts]
        # What one column shows of the decimal mark and date order holds for the file's ambiguous columns too.
        marks = {r.shown_mark for r in readers if isinstance(r, numbers.Numbers) and r.shown_mark}
        orders = {order for r in readers if isinstance(r, dates.Dates) for order in r.shown_orders}
        self.mark = min(marks) if len(marks) == 1 else None
        self.orders = orders
        converted = [self._finish(parts, text, reader) for (parts, text), reader in zip(prepared, readers, strict=True)]
        if self.staged.spelling.typed_by_people:
            given = self.staged.spelling.given  # only an option changes what is remembered: one stray value must not
            order = min(orders) if len(orders) == 1 else None
            mark = None if self.staged.spelling.is_workbook else self.mark  # its number cells have none
            self.parse_format = ParseFormat(
                given.date_order or self.parse_format.date_order or order,
                given.decimal or self.parse_format.decimal or mark,
            )
        return converted

    def _prepare(self, column: Column, parts: _Parts, goal: Type, declared: bool) -> tuple[_Parts, Text | None]:
        """Cast what can be cast without loss, and turn the rest into text to be read value by value."""
        if goal == UNKNOWN:
            goal = parts.type
        value = parts.value
        text = parts.text
        wider = widen(goal, parts.type)
        if wider == goal or (wider and self.widens and not declared):
            goal = wider
            value = value if value is None else cast(value, goal)
        elif goal == types.DECIMAL and parts.type.kind is Kind.DECIMAL and text is None and not declared:
            goal = parts.type
        elif value is not None:
            spelled = as_text(value, parts.type)
            if parts.type == types.BOOLEAN and goal.kind in NUMBERS:
                spelled = cast(cast(value, types.INTEGER), types.TEXT)
            value = None
            text = spelled if text is None else func.coalesce(text, spelled)
        if text is None:
            return _Parts(types.roomy_decimal(0, 0) if goal == types.DECIMAL else goal, value, None, parts.misfit), None
        spelling = self.staged.spelling
        if parts.text is None:  # text of our own making
            spelling = type(spelling)()
        readable = text
        if self.staged.raw.zero_dates and goal.kind in DATES:
            self.zeroed.append(sa.case((matches(text, _ZERO_DATE), column.name)))
            readable = sa.case((~matches(text, _ZERO_DATE), text))
        elif spelling.typed_by_people and parts.may_be_blank:
            is_null = func.trim(text, SPACES) == ""
            readable = sa.case(
                (is_null if declared or spelling.quotes_everything else is_null & (text != ""), None), else_=text
            )
        found = Text(
            self.workspace,
            self.table,
            readable,
            self.staged.detail(LINE, types.INTEGER),
            column.name,
            self.staged.label,
            spelling,
            self.staged.detail(REASON, types.TEXT).is_(None),
            goal,
            declared,
            widens=self.widens and not declared,
            is_key=column.name in self.key,
            native=column.native,
        )
        return _Parts(goal, value, text, parts.misfit), found

    def _reader(self, text: Text) -> _Reader:
        kind = self._guess(text) if text.inferred else text.goal.kind
        plainest = {Kind.DATE: [types.DATE, types.TIMESTAMP], Kind.DECIMAL: [types.INTEGER]}.get(kind, [])
        for type in plainest if text.inferred else {text.goal} & {types.INTEGER, types.DATE, types.TIMESTAMP}:
            if text.is_exactly(type):
                return _Exact(type)
        if kind in NUMBERS:
            return numbers.Numbers(text)
        if kind in DATES:
            return dates.Dates(text)
        if kind is Kind.TIME:
            return types.TIME, dates.read_times(text)
        if kind is Kind.BOOLEAN:
            yes, no = ("true", "false") if text.inferred else ("true|t|yes|y|1", "false|f|no|n|0")
            return types.BOOLEAN, sa.case(
                (matches(text.trimmed, f"(?i){yes}"), True), (matches(text.trimmed, f"(?i){no}"), False)
            )
        if kind is Kind.BINARY:
            is_hex = matches(text.value, r"\\x([0-9a-fA-F]{2})*")
            return types.BINARY, sa.case((is_hex, func.unhex(func.substr(text.value, 3))))
        return None

    def _guess(self, text: Text) -> Kind:
        """The only kind that the column can be, going by its first values. All of them are checked later."""
        first = (
            sa.select(text.trimmed).select_from(self.table).where(text.telling, text.value.is_not(None)).limit(_SAMPLE)
        )
        sample = [value for (value,) in self.workspace.fetch(first)]
        if not sample:
            return Kind.TEXT
        if not text.is_key and all(dates.looks_like_date(value, text.spelling) for value in sample):
            return Kind.DATE
        if not text.is_key and all(map(dates.looks_like_time, sample)):
            return Kind.TIME
        if text.native == STRINGS:
            return Kind.TEXT
        if all(map(numbers.LOOKS_LIKE.fullmatch, sample)):
            return Kind.DECIMAL
        return (
            Kind.BOOLEAN
            if not text.is_key and all(value.lower() in ("true", "false") for value in sample)
            else Kind.TEXT
        )

    def _finish(self, parts: _Parts, text: Text | None, reader: _Reader) -> _Parts:
        if text is None:
            return parts
        if isinstance(reader, _Exact):
            self.reads_text = True
            return _Parts(reader.type, _either(parts.value, try_cast(text.value, reader.type)), None, parts.misfit)
        if isinstance(reader, numbers.Numbers):
            reader = reader.read(self.mark, self.parse_format.decimal)
        elif isinstance(reader, dates.Dates):
            reader = reader.read(self.orders, self.parse_format.date_order)
        misfit = None if reader is None else text.value.is_not(None) & reader[1].is_(None)
        if reader is None or misfit is None or (text.inferred and text.any(misfit)):
            is_shown = not text.inferred or self.workspace.any(
                self.table, text.telling, _either(parts.value, parts.text).is_not(None)
            )
            return _Parts(types.TEXT if is_shown else UNKNOWN, _either(parts.value, parts.text), None, parts.misfit)
        self.reads_text = True
        type, read = reader
        value = _either(None if parts.value is None else cast(parts.value, type), read)
        if text.inferred:
            return _Parts(type, value, None, parts.misfit)
        return _Parts(type, value, None, _either(parts.misfit, sa.case((misfit, text.value))))

    def build(self, converted: Sequence[_Parts]) -> Typed:
        staged = self.staged
        columns = tuple(Column(name, parts.type) for name, parts in zip(staged.names, converted, strict=True))
        misfits = {
            c.name: parts.misfit for c, parts in zip(columns, converted, strict=True) if parts.misfit is not None
        }
        flags = {name: f"dw__misfit_{i}" for i, name in enumerate(misfits)}
        number = staged.part("rowid")
        read = sa.select(
            *(
                (cast(sa.null(), p.type) if p.value is None else p.value).label(c.name)
                for c, p in zip(columns, converted, strict=True)
            ),
            *(misfit.label(flags[name]) for name, misfit in misfits.items()),
            (sa.literal(0) if number is None else number).label(NUMBER),
            staged.detail(LINE, types.INTEGER).label(LINE),
            staged.detail(REASON, types.TEXT).label(REASON),
            func.nullif(func.concat_ws(", ", cast(sa.null(), types.TEXT), *self.zeroed), "").label(ZEROED),
        ).select_from(self.table)
        kept = self.workspace.keep(read) if self.reads_text else read.subquery()
        is_file = staged.spelling.typed_by_people
        reasons = [why for c in columns if c.name in flags for why in _reasons(c, kept.c[flags[c.name]], is_file)]
        undecoded = [(is_undecoded(kept.c[flags[name]]), holds_undecoded(name)) for name in self.undecoded]
        reasons = undecoded + reasons
        in_key = [kept.c[flag].is_not(None) for name, flag in flags.items() if name in self.key or not self.key]
        rows = self.workspace.view(
            sa.select(
                *(kept.c[name] for name in [*staged.names, *flags.values(), NUMBER, LINE, ZEROED]),
                (func.coalesce(kept.c[REASON], sa.case(*reasons)) if reasons else kept.c[REASON]).label(REASON),
                sa.or_(kept.c[REASON].is_not(None), *in_key).label(BAD_KEY),
                kept.c[REASON].is_not(None).label(UNSPLIT),
            )
        )
        return Typed(rows, columns, self.parse_format, {name: rows.c[flag] for name, flag in flags.items()})


def _either(value: Expression | None, other: Expression | None) -> Any:
    return other if value is None else value if other is None else func.coalesce(value, other)


def _reasons(column: Column, misfit: Expression, is_file: bool) -> list[tuple[Expression, str]]:
    said = f"The value in column {column.name!r} cannot be kept as {column.type}."
    causes = dates.CAUSES if column.type.kind in DATES else numbers.CAUSES if column.type.kind in NUMBERS else {}
    known = [(matches(misfit, pattern), f"{said} {cause}") for pattern, cause in causes.items() if is_file]
    usual = f"{said} Correct it, or declare another type, as in types={{{column.name!r}: 'text'}}."
    return [*known, (misfit.is_not(None), usual)]
