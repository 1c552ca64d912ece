"""One source table's rows as a target table wants them: in its columns, types and codes, and spelled as text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import distinct, find, suggest
from dwtools.core.types import TEXT, UNKNOWN, Type
from dwtools.dialects import Expression, Raw, TableName, Workspace, cast
from dwtools.mapping.expressions import attempt, inputs_of, ordered_in, refusal
from dwtools.mapping.model import Feed, Field, Goal, Pair, Rule
from dwtools.mapping.values import (
    FAILED,
    RuleError,
    Value,
    citing,
    code_of,
    converted,
    is_typed,
    joined_code,
    literals,
    of_result,
    passes,
    through_map,
)
from dwtools.tables.conversion.rows import convert
from dwtools.tables.conversion.text import SPACES, ParseFormat
from dwtools.tables.staged import LINE, NUMBER, REASON, RECORD, Staged

_NO_KEY = "Its key could not be worked out. Correct the source, or the mapping."


def named_by(workspace: Workspace, rule: Rule) -> set[str]:
    """In lower case, all that may be the names of the columns that a rule reads."""
    with citing(rule.place):
        used = inputs_of(workspace, rule.expression) if rule.expression else []
    return {name.strip().lower() for name in (rule.column, *rule.column.split(","), *used)}


def columns_of(rule: Rule, names: Sequence[str], owner: str, is_list: bool) -> list[str]:
    """The columns that a rule's `column` cell names."""
    is_several = is_list and not find(rule.column, names)
    given = [part.strip() for part in rule.column.split(",")] if is_several else [rule.column]
    if lacking := next((name for name in given if name and not find(name, names)), None):
        raise RuleError(f"{rule.place}: {owner} has no column {lacking!r}. {suggest(lacking, names, private=True)}")
    return [found for name in given if (found := find(name, names))]


class Conforming:
    """`rows` has the text parts of the goal's `given` columns, and the source's working columns."""

    def __init__(self, staged: Staged, names: Sequence[str], goal: Goal, feed: Feed, parse_format: ParseFormat) -> None:
        self.workspace = staged.workspace
        self.staged = staged
        self.feed = feed
        self.raw = staged.raw.table
        self.joined: sa.FromClause = self.raw
        self.problems: list[str] = []
        self.columns: dict[str, list[str]] = {}
        rules = [(field, rule) for field in goal.fields if (rule := feed.rules.get(field.name))]
        for field, rule in rules:
            with self._noting(rule):
                self.columns[field.name] = columns_of(rule, names, feed.label, field.is_link or bool(rule.expression))
        if self.problems:
            return
        computed = [(field, rule) for field, rule in rules if rule.expression]
        used = {found for _, rule in computed for n in named_by(self.workspace, rule) if (found := find(n, names))}
        copied = [field for field, rule in rules if is_typed(field) and rule.column and not rule.expression]
        copied = [field for field in copied if not feed.rules[field.name].pairs or passes(feed.rules[field.name])]
        with self._noting(rules[0][1]):
            self._read({field.name: field.type for field in copied}, sorted(used), parse_format)
        values = {}
        for field in goal.fields if not self.problems else ():
            with self._noting(rule := feed.rules.get(field.name, Rule(field.place))):
                values[field.name] = self._value(field, rule)
        if not self.problems:
            self.rows = self._select(goal, values)

    @contextmanager
    def _noting(self, rule: Rule) -> Iterator[None]:
        try:
            with citing(rule.place):
                yield
        except RuleError as error:
            self.problems.append(str(error))

    def _read(self, copied: Mapping[str, Type], used: list[str], parse_format: ParseFormat) -> None:
        """Type the copied columns and the expressions' inputs together, so that each tells of the file's habits.

        No type is inferred, since one row could then change what an expression makes of the others.
        """
        sources = [*used, *(self.columns[name][0] for name in copied)]
        feed = self.feed
        labels = distinct(sources)
        self.labels = dict(zip(copied, labels[len(used) :], strict=True))
        own = {column.name: column.type for column in self.staged.raw.columns if column.type != UNKNOWN}
        known = {n: feed.declared.get(n.lower()) or own.get(n) or feed.implied.get(n.lower()) for n in used}
        declared = {n: t or TEXT for n, t in known.items()} | {self.labels[n]: t for n, t in copied.items()}
        self.untyped = [name for name, type in known.items() if type is None]
        self.inputs = used
        self.typed = typed = convert(_picked(self.staged, sources, labels), declared=declared, remembered=parse_format)
        self.seen = self.workspace.view(sa.select(*(typed.rows.c[name] for name in (*used, NUMBER))))
        self.joined = self.joined.join(typed.rows, typed.rows.c[NUMBER] == self.raw.c.rowid)

    def _value(self, field: Field, rule: Rule) -> Value:
        nothing = cast(None, TEXT)
        code = nothing
        value = Value(nothing, nothing)
        if rule.expression:
            code, value = self._computed(field, rule)
        elif rule.column:
            indexes = [self.staged.names.index(name) for name in self.columns[field.name]]
            codes = [code_of(self.staged, index) for index in indexes]
            code = codes[0] if len(codes) == 1 else joined_code(codes)
            if field.name in self.labels:
                value = converted(self.typed, self.labels[field.name])
            else:
                value = Value(code if field.is_link else self.staged.text(indexes[0]), nothing)
        if rule.pairs:
            self.joined, value = through_map(self.workspace, self.joined, field, rule, code, value)
        text = sa.case((func.trim(value.text, SPACES) != "", value.text)) if field.parent else value.text
        if giver := rule if rule.default else field.default:
            text = func.coalesce(text, literals(self.workspace, field, [Pair(giver.place, None, giver.default)])[0])
        return Value(text, value.mark)

    def _computed(self, field: Field, rule: Rule) -> tuple[Expression, Value]:
        workspace = self.workspace
        seen = self.seen
        read = [name for name in self.inputs if name.lower() in named_by(workspace, rule)]
        untyped = [name for name in read if name in self.untyped]
        hint = "The source gives {0} no type, so it is text. Give it one in a row that has {0} and no target."
        if reason := refusal(workspace, seen, rule.expression):
            hints = (hint.format(name) for name in untyped[:1])
            raise ConfigError(" ".join([f"Its expression cannot be worked out for {self.feed.label}.", reason, *hints]))
        if ordered := [name for name in untyped if name.lower() in ordered_in(workspace, rule.expression)]:
            raise ConfigError(f"Its expression compares {ordered[0]} by order. {hint.format(ordered[0])}")
        tried = sa.select(attempt(rule.expression).label("tried"), seen.c[NUMBER]).subquery()
        parts = (func.list_extract(tried.c.tried, 1).label("result"), tried.c.tried.is_(None).label("failed"))
        kept = workspace.keep(sa.select(*parts, tried.c[NUMBER]))
        columns = workspace.describe(TableName(kept.name)).columns
        raw = workspace.stored(workspace, TableName(kept.name), columns, None)
        own = (part for part in raw.table.c if part.name[1:] in ("0", "1"))
        table = workspace.view(sa.select(*own, raw.table.c.v2.label("rowid")))
        staged = Staged(workspace, self.feed.label, Raw(table, (replace(columns[0], name=field.name),)))
        self.joined = self.joined.join(table, table.c.rowid == self.raw.c.rowid)
        value = Value(code_of(staged, 0) if field.is_link else staged.text(0), cast(None, TEXT))
        if is_typed(field) and (not rule.pairs or passes(rule)):
            self.joined, value = of_result(self.joined, staged, field, self.staged.spelling, self.typed.parse_format)
        misfits = (self.typed.misfits[name].is_not(None) for name in read if name in self.typed.misfits)
        has_failed = sa.or_(table.c.v1, *misfits)
        return sa.case((~has_failed, code_of(staged, 0))), replace(
            value, mark=sa.case((has_failed, FAILED), else_=value.mark)
        )

    def _select(self, goal: Goal, values: Mapping[str, Value]) -> sa.Select[Any]:
        staged = self.staged
        key = values[goal.key.name]
        ordered = [key, *(values[field.name] for field in goal.fields if not field.is_key)]
        texts = [*map(sa.literal, self.feed.identity), *(func.coalesce(v.mark, v.text) for v in ordered)]
        reason = func.coalesce(staged.detail(REASON, TEXT), sa.case((key.mark.is_not(None), _NO_KEY)))
        line = func.coalesce(sa.literal(", line ").op("||")(cast(staged.detail(LINE, types.INTEGER), TEXT)), "")
        working = {
            REASON: func.concat(self.feed.label, line, ": ").op("||")(reason),
            RECORD: staged.detail(RECORD, TEXT),
        }
        select = sa.select(*(cast(text, TEXT).label(f"t{i}") for i, text in enumerate(texts)))
        select = select.add_columns(*(value.label(name) for name, value in working.items()))
        # A wide table's row may have nothing at all for this target.
        read = {*self.inputs, *(name for names in self.columns.values() for name in names)}
        has = (func.trim(staged.text(staged.names.index(name)), SPACES) != "" for name in sorted(read))
        select = select.where(sa.or_(reason.is_not(None), *has)) if read else select
        return select.select_from(self.joined).order_by(self.raw.c.rowid)


def _picked(staged: Staged, names: Sequence[str], labels: Sequence[str]) -> Staged:
    """As `Staged.only`, but a column can be taken twice."""
    table = staged.raw.table
    indexes = [staged.names.index(name) for name in names]
    parts = [(f"{part}{old}", f"{part}{new}") for new, old in enumerate(indexes) for part in "vt"]
    kept = [table.c[old].label(new) for old, new in parts if old in table.c]
    rows = staged.workspace.view(sa.select(*kept, *(c for c in table.c if c.name[0] not in "vt")))
    columns = tuple(replace(staged.raw.columns[i], name=label) for i, label in zip(indexes, labels, strict=True))
    return replace(staged, raw=replace(staged.raw, table=rows, columns=columns))
