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
from dwtools.tables.conversion.markers import NULL_MARKER, advice_on, markers_among_values
from dwtools.tables.conversion.text import SPACES, STRINGS, ParseFormat, Spelling, Text, matches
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
    advice: str = ""  # offers `nulls=`, if null markers kept some of a file's columns as text

    def whole(self, workspace: Workspace, column: Column) -> tuple[Expression, Type]:
        """Return a column with every value in it, and its type. That is text if some values did not fit."""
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


@dataclass(frozen=True)
class _Shown:
    """The decimal mark and the date orders that a file's columns show. They hold for its ambiguous columns too."""

    mark: str | None
    orders: set[str]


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
    mistyped = []
    for name, misfit in typed.misfits.items():
        has_source_type = name not in declared and stored.get(name, UNKNOWN) == UNKNOWN
        if not has_source_type or not staged.workspace.any(typed.rows, misfit.is_not(None)):
            continue
        if keep_all or not staged.workspace.any(typed.rows, typed.rows.c[name].is_not(None)):
            mistyped.append(staged.names.index(name))
    if not mistyped:
        return typed
    return _convert(_untyped(staged, mistyped), declared, stored, key, remembered, widens)


def _untyped(staged: Staged, indexes: Sequence[int]) -> Staged:
    """Return the rows with some columns as text of no known type."""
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
    goals = [declared.get(name) or stored.get(name, UNKNOWN) for name in names]
    parts = converter.convert(converter.raw_parts(), goals, [name in declared for name in names])
    # A declared type says what the values are. The table's column may be wider, and is never narrowed.
    again = [
        stored.get(name, UNKNOWN) if name in declared and declared[name] != types.TEXT else UNKNOWN for name in names
    ]
    if any(goal != UNKNOWN for goal in again):
        parts = converter.convert(parts, again, [False] * len(names))
    return converter.build(parts)


class _Converter:
    """Types staged rows in three steps: `raw_parts`, `convert` once or twice, and `build`."""

    def __init__(self, staged: Staged, key: Sequence[str], remembered: ParseFormat, widens: bool) -> None:
        self.staged = staged
        self.key = key
        self.parse_format = remembered
        self.widens = widens
        self.workspace = staged.workspace
        self.table = staged.raw.table
        self.zeroed: list[Expression] = []
        self.reads_text = False
        self.first_values: dict[str, list[str]] = {}  # of each column whose type is inferred
        self.markers: dict[str, list[str]] = {}  # the null markers among a column's numbers or dates
        self.undecoded: dict[str, Expression] = {}  # for each column that has any, the values that are no text

    def raw_parts(self) -> list[_Parts]:
        """Return the raw columns, less the text parts that hold nothing, as most from a database do."""
        texts = {i: t for i in range(len(self.staged.names)) if (t := self.staged.part(f"t{i}")) is not None}
        spans = dict(zip(texts, self._first_characters(list(texts.values())), strict=True))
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

    def _first_characters(self, texts: Sequence[Expression]) -> list[tuple[Any, Any]]:
        """Return the lowest and the highest first character of each column. They rule out most slow tests."""
        if not texts:
            return []
        ends = (end(func.left(text, 1)) for text in texts for end in (func.min, func.max))
        found = self.workspace.fetch(sa.select(*ends))[0]
        return list(zip(found[::2], found[1::2], strict=True))

    def convert(self, columns: Sequence[_Parts], goals: Sequence[Type], declared: Sequence[bool]) -> list[_Parts]:
        """Return the columns with their text read as their goals, or as what it shows where a goal is unknown."""
        prepared = [
            self._prepare(*each) for each in zip(self.staged.raw.columns, columns, goals, declared, strict=True)
        ]
        readers = [self._reader(text) if text else None for _, text in prepared]
        shown = _shown_by(readers)
        converted = [
            self._finish(parts, text, reader, shown) if text else parts
            for (parts, text), reader in zip(prepared, readers, strict=True)
        ]
        if self.staged.spelling.typed_by_people:
            self._remember(shown)
        return converted

    def _remember(self, shown: _Shown) -> None:
        """Fill the gaps in the parse format. Only an option changes what is in it: one stray value must not."""
        spelling = self.staged.spelling
        order = min(shown.orders) if len(shown.orders) == 1 else None
        mark = None if spelling.is_workbook else shown.mark  # its number cells have none
        self.parse_format = ParseFormat(
            spelling.given.date_order or self.parse_format.date_order or order,
            spelling.given.decimal or self.parse_format.decimal or mark,
        )

    def _prepare(self, column: Column, parts: _Parts, goal: Type, declared: bool) -> tuple[_Parts, Text | None]:
        """Cast what can be cast without loss, and turn the rest into text to be read value by value."""
        prepared = self._cast_or_spell(parts, goal, declared)
        if prepared.text is None:
            if prepared.type == types.DECIMAL:
                prepared = replace(prepared, type=types.roomy_decimal(0, 0))
            return prepared, None
        spelling = Spelling() if parts.text is None else self.staged.spelling  # the first is text of our own making
        readable = prepared.text
        if self.staged.raw.zero_dates and prepared.type.kind in DATES:
            self.zeroed.append(sa.case((matches(readable, _ZERO_DATE), column.name)))
            readable = sa.case((~matches(readable, _ZERO_DATE), readable))
        elif spelling.typed_by_people and parts.may_be_blank:
            readable = _without_blanks(readable, is_empty_null=declared or spelling.quotes_everything)
        text = Text(
            workspace=self.workspace,
            rows=self.table,
            value=readable,
            line=self.staged.detail(LINE, types.INTEGER),
            name=column.name,
            owner=self.staged.label,
            spelling=spelling,
            is_sound=self.staged.detail(REASON, types.TEXT).is_(None),
            goal=prepared.type,
            declared=declared,
            widens=self.widens and not declared,
            is_key=column.name in self.key,
            native=column.native,
        )
        return prepared, text

    def _cast_or_spell(self, parts: _Parts, goal: Type, declared: bool) -> _Parts:
        """Return a column with its values cast to the goal or a wider type, or as text if a cast could lose some."""
        if goal == UNKNOWN:
            goal = parts.type
        wider = widen(goal, parts.type)
        if wider and (wider == goal or (self.widens and not declared)):
            value = None if parts.value is None else cast(parts.value, wider)
            return _Parts(wider, value, parts.text, parts.misfit)
        if goal == types.DECIMAL and parts.type.kind is Kind.DECIMAL and parts.text is None and not declared:
            return _Parts(parts.type, parts.value, None, parts.misfit)
        if parts.value is None:
            return _Parts(goal, None, parts.text, parts.misfit)
        if parts.type == types.BOOLEAN and goal.kind in NUMBERS:
            spelled = cast(cast(parts.value, types.INTEGER), types.TEXT)
        else:
            spelled = as_text(parts.value, parts.type)
        return _Parts(goal, None, _either(parts.text, spelled), parts.misfit)

    def _reader(self, text: Text) -> _Reader:
        """Return what reads a column's text, or None if it is to stay text."""
        if text.inferred:
            kind = self._guess(text)
            castable = {Kind.DATE: [types.DATE, types.TIMESTAMP], Kind.DECIMAL: [types.INTEGER]}.get(kind, [])
        else:
            kind = text.goal.kind
            castable = [text.goal] if text.goal in (types.INTEGER, types.DATE, types.TIMESTAMP) else []
        for type in castable:
            if text.is_exactly(type):
                return _Exact(type)
        if kind in NUMBERS:
            return numbers.Numbers.survey(text)
        if kind in DATES:
            return dates.Dates.survey(text)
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
        """Return the only kind that the column can be, going by its first values. All are checked later."""
        first = (
            sa.select(text.trimmed).select_from(self.table).where(text.is_sound, text.value.is_not(None)).limit(_SAMPLE)
        )
        sample = [value for (value,) in self.workspace.fetch(first)]
        self.first_values[text.name] = sample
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
        if not text.is_key and all(value.lower() in ("true", "false") for value in sample):
            return Kind.BOOLEAN
        return Kind.TEXT

    def _finish(self, parts: _Parts, text: Text, reader: _Reader, shown: _Shown) -> _Parts:
        """Return a column with its text read. One of no known type stays text unless every value fits."""
        if isinstance(reader, _Exact):
            self.reads_text = True
            return _Parts(reader.type, _either(parts.value, try_cast(text.value, reader.type)), None, parts.misfit)
        if isinstance(reader, numbers.Numbers):
            reader = reader.read(shown.mark, self.parse_format.decimal)
        elif isinstance(reader, dates.Dates):
            reader = reader.read(shown.orders, self.parse_format.date_order)
        if reader is None:
            return self._left_as_text(parts, text)
        type, read = reader
        is_misfit = text.value.is_not(None) & read.is_(None)
        if text.inferred and text.any(is_misfit):
            return self._left_as_text(parts, text)

        self.reads_text = True
        value = read if parts.value is None else func.coalesce(cast(parts.value, type), read)
        if text.inferred:
            return _Parts(type, value, None, parts.misfit)
        return _Parts(type, value, None, _either(parts.misfit, sa.case((is_misfit, text.value))))

    def _left_as_text(self, parts: _Parts, text: Text) -> _Parts:
        """Return a column as text. Its type stays unknown if it has no value to show one."""
        if markers := markers_among_values(text, self.first_values.get(text.name, [])):
            self.markers[text.name] = markers
        value = _either(parts.value, parts.text)
        is_unknown = text.inferred and not self.workspace.any(self.table, text.is_sound, value.is_not(None))
        return _Parts(UNKNOWN if is_unknown else types.TEXT, value, None, parts.misfit)

    def build(self, converted: Sequence[_Parts]) -> Typed:
        """Return the converted columns as rows, with a reason in each that has a value that did not fit."""
        by_name = list(zip(self.staged.names, converted, strict=True))
        columns = tuple(Column(name, parts.type) for name, parts in by_name)
        misfits = {name: parts.misfit for name, parts in by_name if parts.misfit is not None}
        labels = {name: f"dw__misfit_{i}" for i, name in enumerate(misfits)}
        select = sa.select(
            *(_value_or_null(parts).label(name) for name, parts in by_name),
            *(misfit.label(labels[name]) for name, misfit in misfits.items()),
            *self._working_columns(),
        ).select_from(self.table)
        read = self.workspace.keep(select) if self.reads_text else select.subquery()
        rows = self._with_reasons(read, columns, labels)
        misfits = {name: rows.c[label] for name, label in labels.items()}
        return Typed(rows, columns, self.parse_format, misfits, advice_on(self.staged.label, self.markers))

    def _working_columns(self) -> list[Expression]:
        number = self.staged.part("rowid")
        return [
            (sa.literal(0) if number is None else number).label(NUMBER),
            self.staged.detail(LINE, types.INTEGER).label(LINE),
            self.staged.detail(REASON, types.TEXT).label(REASON),
            func.nullif(func.concat_ws(", ", cast(sa.null(), types.TEXT), *self.zeroed), "").label(ZEROED),
        ]

    def _with_reasons(
        self, read: sa.FromClause, columns: Sequence[Column], labels: Mapping[str, str]
    ) -> sa.TableClause:
        """Return the rows with REASON, BAD_KEY and UNSPLIT. `labels` names the column of each column's misfits."""
        misfits = {name: read.c[label] for name, label in labels.items()}
        reasons = [(is_undecoded(misfits[name]), holds_undecoded(name)) for name in self.undecoded]
        for column in columns:
            if column.name in misfits:
                reasons += _reasons(column, misfits[column.name], is_file=self.staged.spelling.typed_by_people)
        reason = func.coalesce(read.c[REASON], sa.case(*reasons)) if reasons else read.c[REASON]
        is_unsplit = read.c[REASON].is_not(None)
        in_key = [misfit.is_not(None) for name, misfit in misfits.items() if name in self.key or not self.key]
        select = sa.select(
            *(read.c[name] for name in [*self.staged.names, *labels.values(), NUMBER, LINE, ZEROED]),
            reason.label(REASON),
            sa.or_(is_unsplit, *in_key).label(BAD_KEY),
            is_unsplit.label(UNSPLIT),
        )
        return self.workspace.view(select)


def _shown_by(readers: Sequence[_Reader]) -> _Shown:
    marks = {reader.shown_mark for reader in readers if isinstance(reader, numbers.Numbers) and reader.shown_mark}
    orders = {order for reader in readers if isinstance(reader, dates.Dates) for order in reader.shown_orders}
    return _Shown(min(marks) if len(marks) == 1 else None, orders)


def _without_blanks(text: Expression, is_empty_null: bool) -> Expression:
    """Return text with NULL in place of mere spaces and, if `is_empty_null`, of the empty string."""
    is_blank = func.trim(text, SPACES) == ""
    if not is_empty_null:
        is_blank &= text != ""
    return sa.case((is_blank, None), else_=text)


def _value_or_null(parts: _Parts) -> Expression:
    return cast(sa.null(), parts.type) if parts.value is None else parts.value


def _either(value: Expression | None, other: Expression | None) -> Any:
    """Return the first value that is not NULL, of the expressions that exist."""
    if value is None:
        return other
    if other is None:
        return value
    return func.coalesce(value, other)


def _reasons(column: Column, misfit: Expression, is_file: bool) -> list[tuple[Expression, str]]:
    """Return the reasons why a value may not fit its column, each with its test. The most exact come first."""
    causes: dict[str, str] = {}
    if is_file and column.type.kind in DATES:
        causes = dates.CAUSES
    elif is_file and column.type.kind in NUMBERS:
        causes = numbers.CAUSES
    if causes:
        causes = causes | {rf"\s*({NULL_MARKER})\s*": "If it stands for no value, list it in nulls=."}
    problem = f"The value in column {column.name!r} cannot be kept as {column.type}."
    known = [(matches(misfit, pattern), f"{problem} {cause}") for pattern, cause in causes.items()]
    usual = f"{problem} Correct it, or declare another type, as in types={{{column.name!r}: 'text'}}."
    return [*known, (misfit.is_not(None), usual)]
