"""One target column's values, as text. One that cannot be conformed is marked, as a spreadsheet marks an error."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.types import DATES, TEXT, UNKNOWN, Column, Kind
from dwtools.dialects import Expression, Raw, Workspace, as_text, canonical, cast
from dwtools.mapping.model import BOOLEANS, OTHERS, Field, Pair, Rule
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.conversion.text import SPACES, ParseFormat, Spelling
from dwtools.tables.staged import NUMBER, Staged

FAILED = "#FAILED"
UNMAPPED = "#UNMAPPED: "
UNREADABLE = "#UNREADABLE: "
MARKS = (FAILED, UNMAPPED, UNREADABLE)
_FLOAT_DIGITS = 15


class RuleError(ConfigError):
    """Something is wrong with one rule. The text starts with that rule's sheet and row."""


@contextmanager
def citing(place: str) -> Iterator[None]:
    """Turn an error in the block into a `RuleError` that starts with a rule's `place`."""
    try:
        yield
    except RuleError:
        raise
    except (ConfigError, DataError) as error:
        raise RuleError(f"{place}: {error}") from None


@contextmanager
def noting(place: str, problems: list[str]) -> Iterator[None]:
    """Add an error in the block to `problems`, with a rule's `place`, and go on after the block."""
    try:
        with citing(place):
            yield
    except RuleError as error:
        problems.append(str(error))


@dataclass(frozen=True)
class Value:
    text: Expression
    mark: Expression  # NULL unless something is wrong


def is_typed(field: Field) -> bool:
    return not field.is_link and field.type != TEXT


def keeps_others(rule: Rule) -> bool:
    """Return whether a rule's value map has `*=*`, which keeps the values that it does not list."""
    return any(pair.new == OTHERS for pair in rule.pairs)


def through_map(
    workspace: Workspace, rows: sa.FromClause, field: Field, rule: Rule, code: Expression, value: Value
) -> tuple[sa.FromClause, Value]:
    """Return the rows joined to a value map, and what it makes of their `code`. `value` is that without a map."""
    pairs = [pair for pair in rule.pairs if pair.new != OTHERS]
    results = dict(zip((pair.old for pair in pairs), literals(workspace, field, pairs), strict=True))
    listed = {old: new for old, new in results.items() if old != OTHERS}
    schema = pa.schema({"old": pa.string(), "new": pa.string()})
    given = pa.table([[old or "" for old in listed], list(listed.values())], schema=schema)
    entries = workspace.receive(schema, given.to_batches())
    spelled = func.coalesce(func.trim(code, SPACES), "")
    is_boolean = func.lower(spelled).in_(BOOLEANS)
    rows = rows.outerjoin(entries, entries.c.old == sa.case((is_boolean, func.lower(spelled)), else_=spelled))
    is_settled = entries.c.old.is_not(None) | (spelled == "")
    if OTHERS in results:
        other = Value(cast(results[OTHERS], TEXT), cast(None, TEXT))
    elif keeps_others(rule):
        other = value
    else:
        other = Value(cast(None, TEXT), sa.literal(UNMAPPED).op("||")(code))
    mark = sa.case((value.mark == FAILED, FAILED), (~is_settled, other.mark))
    return rows, Value(sa.case((is_settled, entries.c.new), else_=other.text), mark)


def literals(workspace: Workspace, field: Field, pairs: Sequence[Pair]) -> list[str | None]:
    """Return values that people have typed into the mapping, as the target's type writes them."""
    texts = [pair.new for pair in pairs]
    if not is_typed(field) or not pairs:
        return texts
    given = pa.table({"t0": pa.array(texts, pa.string())})
    raw = Raw(workspace.receive(given.schema, given.to_batches()), (Column(field.name, UNKNOWN),))
    staged = Staged(workspace, "The mapping", raw, Spelling(typed_by_people=True))
    try:
        typed = convert(staged, declared={field.name: field.type})
    except DataError:
        raise RuleError(f"{pairs[0].place}: a value is ambiguous. Write 2026-01-31 and 1234.5.") from None
    value = converted(typed, field.name)
    found = workspace.fetch(sa.select(value.text, value.mark).order_by(typed.rows.c[NUMBER]))
    if bad := next((pair for pair, (_, mark) in zip(pairs, found, strict=True) if mark), None):
        raise RuleError(f"{bad.place}: {bad.new!r} cannot be kept as {field.type}, the type of {field.name}.")
    return [text for text, _ in found]


def convert_result(
    rows: sa.FromClause, result: Staged, field: Field, spelling: Spelling, parse_format: ParseFormat
) -> tuple[sa.FromClause, Value]:
    """Return the rows joined to an expression's results, and those as the target's type.

    Text may be spelled as its file does or as SQL does, and is not taken if those disagree. A float is not taken for an
    exact number if it has more digits than a float keeps.
    """
    number = result.raw.table.c.rowid
    kind = result.raw.columns[0].type.kind
    declared = {field.name: field.type}
    readings = [convert(result, declared=declared)]
    if spelling.typed_by_people and kind is Kind.TEXT:
        table = result.workspace.view(sa.select(result.text(0).label("t0"), number))
        spelled = replace(result, raw=Raw(table, (Column(field.name, UNKNOWN),)), spelling=spelling)
        with suppress(DataError):  # it is ambiguous
            readings.append(convert(spelled, declared=declared, remembered=parse_format))
    for typed in readings:
        rows = rows.join(typed.rows, typed.rows.c[NUMBER] == number)
    values = [converted(typed, field.name) for typed in readings]
    is_wrong = sa.and_(*(value.mark.is_not(None) for value in values))
    is_wrong |= readings[0].rows.c[field.name] != readings[-1].rows.c[field.name]
    if kind is Kind.FLOAT and field.type.kind in (Kind.INTEGER, Kind.DECIMAL):
        digits = func.ltrim(func.regexp_replace(code_of(result, 0), r"\D", "", "g"), "0")
        is_wrong |= func.length(digits) > _FLOAT_DIGITS
    mark = sa.case((is_wrong, sa.literal(UNREADABLE).op("||")(result.text(0))))
    return rows, Value(func.coalesce(values[0].text, values[-1].text), mark)


def is_marked(text: Expression, mark: str) -> Expression:
    return text == mark if mark == FAILED else func.starts_with(text, mark)


def converted(typed: Typed, name: str) -> Value:
    type = next(column.type for column in typed.columns if column.name == name)
    misfit = typed.misfits.get(name, cast(None, TEXT))
    return Value(as_text(typed.rows.c[name], type), sa.literal(UNREADABLE).op("||")(misfit))


def code_of(staged: Staged, index: int) -> Expression:
    """Return a value as keys and value maps see it: 7.0 is 7, and text is as it is."""
    value = staged.part(f"v{index}")
    type = staged.raw.columns[index].type
    if value is None:
        return staged.text(index)
    text = canonical(value, type)
    if type.kind in DATES:
        text = func.regexp_replace(text, " 00:00:00$", "")
    return func.coalesce(text, staged.text(index))


def joined_code(parts: Sequence[Expression]) -> Expression:
    """Return a key of several columns as one JSON array, or NULL if all its parts are."""
    return sa.case((func.coalesce(*parts).is_not(None), cast(func.json_array(*parts), TEXT)))


def is_whole_key(code: Expression) -> Expression:
    """Return whether a key has no NULL part. As in SQL, a reference that has one need not point to anything."""
    parts: Expression = sa.Function(
        "try", func.json_transform(sa.case((func.starts_with(code, "["), code)), '["VARCHAR"]')
    )
    return code.is_not(None) & ~func.coalesce(func.list_count(parts) < func.len(parts), False)
