"""One source table's rows as a target table wants them: in its columns, types and codes, and spelled as text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import distinct, find, suggest
from dwtools.core.types import TEXT, UNKNOWN
from dwtools.dialects import Expression, Raw, TableName, Workspace, cast
from dwtools.mapping.expressions import binding_error, inputs_of, ordered_in, try_expression
from dwtools.mapping.model import Field, Pair, Rule, SourceTable, TargetTable
from dwtools.mapping.values import (
    FAILED,
    RuleError,
    Value,
    citing,
    code_of,
    convert_result,
    converted,
    is_typed,
    joined_code,
    keeps_others,
    literals,
    noting,
    through_map,
)
from dwtools.tables import Snapshot
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.conversion.text import SPACES, ParseFormat
from dwtools.tables.staged import LINE, NUMBER, REASON, RECORD, Staged

_NO_KEY = "Its key could not be worked out. Correct the source, or the mapping."


def named_by(workspace: Workspace, rule: Rule) -> set[str]:
    """Return, in lower case, all that may be the names of the columns that a rule reads."""
    with citing(rule.place):
        used = inputs_of(workspace, rule.expression) if rule.expression else []
    return {name.strip().lower() for name in (rule.column, *rule.column.split(","), *used)}


def columns_of(rule: Rule, names: Sequence[str], owner: str, is_list: bool) -> list[str]:
    """Return the columns that a rule's `column` cell names. With `is_list`, it may have several between commas."""
    is_several = is_list and not find(rule.column, names)
    given = [part.strip() for part in rule.column.split(",")] if is_several else [rule.column]
    if lacking := next((name for name in given if name and not find(name, names)), None):
        raise RuleError(f"{rule.place}: {owner} has no column {lacking!r}. {suggest(lacking, names, private=True)}")
    return [found for name in given if (found := find(name, names))]


@dataclass(frozen=True)
class ConformedRows:
    """One source table's rows. They have the target's `conformed_columns` as text, and the working columns."""

    source_table: SourceTable
    rows: Snapshot
    parse_format: ParseFormat


@dataclass(frozen=True)
class _Inputs:
    """The source columns that need a type: those that expressions read, and those that are copied to a typed column."""

    typed: Typed
    copies: dict[str, str]  # by target column, what its copy is called in `typed`
    names: list[str]  # the columns that expressions read
    untyped: list[str]  # those of them that are text only because nothing gives them a type
    rows: sa.FromClause  # all that an expression can see


def conform_table(
    staged: Staged,
    names: Sequence[str],
    target_table: TargetTable,
    source_table: SourceTable,
    parse_format: ParseFormat,
    problems: list[str],
) -> ConformedRows | None:
    """Conform a source table, whose columns are `names`, to a target table.

    If any rules are wrong, it adds to `problems` all that one step has found, and returns None.
    """
    known = len(problems)
    rules = {field: source_table.rules[field.name] for field in target_table.fields if field.name in source_table.rules}

    columns = {}
    for field, rule in rules.items():
        with noting(rule.place, problems):
            columns[field.name] = columns_of(rule, names, source_table.label, field.is_link or bool(rule.expression))
    if len(problems) > known:
        return None

    used = _expression_inputs(staged.workspace, rules.values(), names)
    copied = {field: columns[field.name][0] for field, rule in rules.items() if _is_typed_copy(field, rule)}
    with noting(next(iter(rules.values())).place, problems):
        inputs = _type_inputs(staged, source_table, used, copied, parse_format)
    if len(problems) > known:
        return None

    builder = _SelectBuilder(staged, source_table, columns, inputs)
    values = {}
    for field in target_table.fields:
        rule = rules.get(field, Rule(field.place))
        with noting(rule.place, problems):
            values[field.name] = builder.value(field, rule)
    if len(problems) > known:
        return None

    rows = Snapshot.take(staged.workspace, builder.select(target_table, values), source_table.label)
    return ConformedRows(source_table, rows, inputs.typed.parse_format)


def _expression_inputs(workspace: Workspace, rules: Iterable[Rule], names: Sequence[str]) -> list[str]:
    used = set()
    for rule in rules:
        if rule.expression:
            used |= {found for name in named_by(workspace, rule) if (found := find(name, names))}
    return sorted(used)


def _is_typed_copy(field: Field, rule: Rule) -> bool:
    return bool(rule.column) and not rule.expression and _needs_conversion(field, rule)


def _needs_conversion(field: Field, rule: Rule) -> bool:
    """Return whether a source's value can reach a typed column as it is, and not only through a value map."""
    return is_typed(field) and (not rule.pairs or keeps_others(rule))


def _type_inputs(
    staged: Staged, source_table: SourceTable, used: list[str], copied: Mapping[Field, str], parse_format: ParseFormat
) -> _Inputs:
    """Type the `copied` columns and the expressions' inputs together, so that each helps to show the parse format.

    No type is inferred, since one row could then change what an expression makes of the others.
    """
    sources = [*used, *copied.values()]
    labels = distinct(sources)
    copies = dict(zip((field.name for field in copied), labels[len(used) :], strict=True))
    own = {column.name: column.type for column in staged.raw.columns if column.type != UNKNOWN}
    known = {
        name: source_table.declared.get(name.lower()) or own.get(name) or source_table.implied.get(name.lower())
        for name in used
    }
    declared = {name: type or TEXT for name, type in known.items()}
    declared |= {copies[field.name]: field.type for field in copied}
    typed = convert(_picked(staged, sources, labels), declared=declared, remembered=parse_format)
    rows = staged.workspace.view(sa.select(*(typed.rows.c[name] for name in (*used, NUMBER))))
    untyped = [name for name, type in known.items() if type is None]
    return _Inputs(typed, copies, used, untyped, rows)


class _SelectBuilder:
    """Builds the SELECT of the conformed rows. Each value map, and each expression's results, is joined to it."""

    def __init__(
        self, staged: Staged, source_table: SourceTable, columns: Mapping[str, list[str]], inputs: _Inputs
    ) -> None:
        self.workspace = staged.workspace
        self.staged = staged
        self.source_table = source_table
        self.columns = columns  # by target column, the source columns that its rule names
        self.inputs = inputs
        self.raw = staged.raw.table
        typed = inputs.typed.rows
        self.joined: sa.FromClause = self.raw.join(typed, typed.c[NUMBER] == self.raw.c.rowid)

    def value(self, field: Field, rule: Rule) -> Value:
        """Return a target column's value: from its expression or column, through its value map, or else its default."""
        if rule.expression:
            code, value = self._computed(field, rule)
        elif rule.column:
            code, value = self._copied(field)
        else:
            code = cast(None, TEXT)
            value = Value(code, code)
        if rule.pairs:
            self.joined, value = through_map(self.workspace, self.joined, field, rule, code, value)
        text = value.text
        if field.parent:  # a blank reference is none
            text = sa.case((func.trim(text, SPACES) != "", text))
        with_default = rule if rule.default else field.default
        if with_default:
            (default,) = literals(self.workspace, field, [Pair(with_default.place, None, with_default.default)])
            text = func.coalesce(text, default)
        return Value(text, value.mark)

    def _copied(self, field: Field) -> tuple[Expression, Value]:
        """Return a copied column's code, which is what a value map looks up, and its value."""
        indexes = [self.staged.names.index(name) for name in self.columns[field.name]]
        codes = [code_of(self.staged, index) for index in indexes]
        code = codes[0] if len(codes) == 1 else joined_code(codes)
        if field.name in self.inputs.copies:
            return code, converted(self.inputs.typed, self.inputs.copies[field.name])
        return code, Value(code if field.is_link else self.staged.text(indexes[0]), cast(None, TEXT))

    def _computed(self, field: Field, rule: Rule) -> tuple[Expression, Value]:
        """Return an expression's code and value. It has failed in a row where an input does not fit its type."""
        typed = self.inputs.typed
        read = [name for name in self.inputs.names if name.lower() in named_by(self.workspace, rule)]
        self._check_expression(rule, [name for name in read if name in self.inputs.untyped])
        result = self._evaluate(field, rule)
        table = result.raw.table
        self.joined = self.joined.join(table, table.c.rowid == self.raw.c.rowid)
        value = Value(code_of(result, 0) if field.is_link else result.text(0), cast(None, TEXT))
        if _needs_conversion(field, rule):
            self.joined, value = convert_result(self.joined, result, field, self.staged.spelling, typed.parse_format)
        misfits = (typed.misfits[name].is_not(None) for name in read if name in typed.misfits)
        has_failed = sa.or_(table.c.v1, *misfits)
        code = sa.case((~has_failed, code_of(result, 0)))
        return code, Value(value.text, sa.case((has_failed, FAILED), else_=value.mark))

    def _check_expression(self, rule: Rule, untyped: Sequence[str]) -> None:
        """Refuse an expression that DuckDB cannot bind, or that compares an `untyped` column by order, as text."""
        hint = "The source gives {0} no type, so it is text. Give it one in a row that has {0} and no target."
        if reason := binding_error(self.workspace, self.inputs.rows, rule.expression):
            hints = (hint.format(name) for name in untyped[:1])
            raise ConfigError(
                " ".join([f"Its expression cannot be worked out for {self.source_table.label}.", reason, *hints])
            )
        if ordered := [name for name in untyped if name.lower() in ordered_in(self.workspace, rule.expression)]:
            raise ConfigError(f"Its expression compares {ordered[0]} by order. {hint.format(ordered[0])}")

    def _evaluate(self, field: Field, rule: Rule) -> Staged:
        """Return an expression's results as a staged column. Its table's `v1` says in which rows it failed."""
        workspace = self.workspace
        tried = sa.select(try_expression(rule.expression).label("tried"), self.inputs.rows.c[NUMBER]).subquery()
        parts = (func.list_extract(tried.c.tried, 1).label("result"), tried.c.tried.is_(None).label("failed"))
        kept = workspace.keep(sa.select(*parts, tried.c[NUMBER]))
        columns = workspace.describe(TableName(kept.name)).columns
        raw = workspace.stored(workspace, TableName(kept.name), columns, None)
        own = (part for part in raw.table.c if part.name[1:] in ("0", "1"))
        table = workspace.view(sa.select(*own, raw.table.c.v2.label("rowid")))
        return Staged(workspace, self.source_table.label, Raw(table, (replace(columns[0], name=field.name),)))

    def select(self, target_table: TargetTable, values: Mapping[str, Value]) -> sa.Select[Any]:
        staged = self.staged
        key = values[target_table.key.name]
        ordered = [key, *(values[field.name] for field in target_table.attributes)]
        texts = [*map(sa.literal, self.source_table.identity), *(func.coalesce(v.mark, v.text) for v in ordered)]
        reason = func.coalesce(staged.detail(REASON, TEXT), sa.case((key.mark.is_not(None), _NO_KEY)))
        line = func.coalesce(sa.literal(", line ").op("||")(cast(staged.detail(LINE, types.INTEGER), TEXT)), "")
        select = sa.select(
            *(cast(text, TEXT).label(f"t{i}") for i, text in enumerate(texts)),
            func.concat(self.source_table.label, line, ": ").op("||")(reason).label(REASON),
            staged.detail(RECORD, TEXT).label(RECORD),
        )
        read = {*self.inputs.names, *(name for names in self.columns.values() for name in names)}
        if read:  # a wide table's row may have nothing at all for this target
            is_filled = (func.trim(staged.text(staged.names.index(name)), SPACES) != "" for name in sorted(read))
            select = select.where(sa.or_(reason.is_not(None), *is_filled))
        return select.select_from(self.joined).order_by(self.raw.c.rowid)


def _picked(staged: Staged, names: Sequence[str], labels: Sequence[str]) -> Staged:
    """Return some columns under new `labels`. It is like `Staged.only`, but a column can be taken twice."""
    table = staged.raw.table
    indexes = [staged.names.index(name) for name in names]
    parts = [(f"{part}{old}", f"{part}{new}") for new, old in enumerate(indexes) for part in "vt"]
    kept = [table.c[old].label(new) for old, new in parts if old in table.c]
    rows = staged.workspace.view(sa.select(*kept, *(c for c in table.c if c.name[0] not in "vt")))
    columns = tuple(replace(staged.raw.columns[i], name=label) for i, label in zip(indexes, labels, strict=True))
    return replace(staged, raw=replace(staged.raw, table=rows, columns=columns))
