"""From rules to target tables, with every check that needs no source."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import TypeVar

from dwtools.core.errors import ConfigError
from dwtools.core.names import find, is_ours, suggest
from dwtools.core.types import INTEGER, TEXT, UNKNOWN, Type, parse_type
from dwtools.mapping.model import Feed, Field, Goal, Mapping, MappingError, Rule
from dwtools.mapping.sheets import read_rules

_YES = ("x", "yes", "y", "true", "1", "key")
_NO = ("", "no", "n", "false", "0")
_QUALIFIED = re.compile(r"(.+?)\s*\((.+)\)")
Said = TypeVar("Said")


def read_mapping(path: str | os.PathLike[str]) -> Mapping:
    label = Path(path).name
    problems = list[str]()
    rules = _spelled_alike(read_rules(path))
    sound = []
    for rule in rules:
        problems += (found := [f"{rule.place}: {problem}" for problem in _faults(rule)])
        sound += [rule] * (not found and bool(rule.target_column))
    tables = _grouped(sound, lambda rule: rule.target_table)
    goals = {name: _goal(name, own, list(tables), problems) for name, own in tables.items()}
    if not goals and not problems:
        problems.append("its rows: none names a target table and column.")
    if not problems:
        goals = {name: _linked(goal, goals, problems) for name, goal in goals.items()}
        goals = _with_input_types(goals, [rule for rule in rules if rule.column and not rule.target_column], problems)
    try:
        order = list(TopologicalSorter({name: goal.parents for name, goal in goals.items()}).static_order())
    except CycleError as error:
        first, second = error.args[1][:2]
        place = next(field.place for field in goals[second].fields if field.parent == first)
        problems.append(
            f"{place}: {' and '.join(error.args[1][1:])} refer to each other, so neither can load first. "
            "Move one reference to a target table of its own."
        )
    if problems:
        raise MappingError(label, problems)
    return Mapping(label, {name: goals[name] for name in order})


def _spelled_alike(rules: list[Rule]) -> list[Rule]:
    """Names that differ only in letter case take their first spelling."""
    first: dict[tuple[str, ...], str] = {}

    def spelled(*names: str) -> str:
        return first.setdefault(tuple(name.lower() for name in names), names[-1])

    return [
        replace(
            rule,
            source=spelled("from", rule.source),
            table=spelled("from", rule.source, rule.table),
            target_table=spelled("to", rule.target_table),
            target_column=spelled("to", rule.target_table, rule.target_column),
        )
        for rule in rules
    ]


def _grouped(rules: Iterable[Rule], by: Callable[[Rule], Said]) -> dict[Said, list[Rule]]:
    groups: dict[Said, list[Rule]] = {}
    for rule in rules:
        groups.setdefault(by(rule), []).append(rule)
    return groups


def _faults(rule: Rule) -> Iterator[str]:
    if bool(rule.source) != bool(rule.table) or (rule.has_input and not rule.source):
        yield "it needs its source and its table. Write them in every row."
    if rule.target_column and not rule.target_table:
        yield "it has a target column but no target table. Write that in every row."
    if not rule.target_column and (rule.expression or rule.value_map or rule.default or rule.references or rule.key):
        yield "it has no target column, so the rest of it would do nothing. Name one, or clear the rest."
    if rule.value_map and not rule.has_input:
        yield "its value map has no column to read."
    if rule.key.lower() not in (*_YES, *_NO):
        yield "its key cell should be x or empty."
    if is_ours(rule.target_table) or is_ours(rule.target_column):
        yield "names that start with dw_ are dwtools' own. Choose another."
    if ":" in rule.target_table:
        yield "a target table is in the warehouse, so its name has no colon."
    try:
        _type(rule)
    except ConfigError as error:
        yield str(error)


def _type(rule: Rule) -> Type | None:
    return parse_type(rule.type) if rule.type else None


def _agreed(rules: list[Rule], what: str, read: Callable[[Rule], Said | None], problems: list[str]) -> Said | None:
    """What the rows of one target column say of it. One row saying it is enough."""
    said = [(rule, value) for rule in rules if (value := read(rule)) is not None]
    problems += [f"{r.place}: its {what} is not as in {said[0][0].place}." for r, value in said if value != said[0][1]]
    return said[0][1] if said else None


def _parent(rule: Rule, tables: list[str]) -> tuple[str | None, str | None]:
    """The target table that a rule refers to, and the source table in brackets after that."""
    if not find(rule.references, tables) and (parts := _QUALIFIED.fullmatch(rule.references)):
        return find(parts[1], tables), parts[2].strip()
    return find(rule.references, tables), None


def _field(name: str, rules: list[Rule], tables: list[str], problems: list[str]) -> Field:
    problems += [
        f"{rule.place}: no target table is called {rule.references!r}. {suggest(rule.references, tables)}"
        for rule in rules
        if rule.references and not _parent(rule, tables)[0]
    ]
    place = rules[0].place
    type = _agreed(rules, "type", _type, problems)
    parent = _agreed(rules, "reference", lambda rule: _parent(rule, tables)[0], problems)
    is_key = any(rule.key.lower() in _YES for rule in rules)
    if is_key and parent:
        problems.append(f"{place}: {name} cannot be both the key and a reference. Give each a target column.")
    if (is_key or any(rule.references for rule in rules)) and (type := type or INTEGER) != INTEGER:
        problems.append(f"{place}: {name} will hold target keys, so its type is integer. Leave that empty.")
    if type is None:
        problems.append(f"{place}: {name} has no type. Give it one, such as {TEXT}, in any of its rows.")
    defaults = [rule for rule in rules if rule.default and not rule.source]
    _agreed(defaults, "default", lambda rule: rule.default, problems)
    return Field(name, type or UNKNOWN, place, is_key, parent, defaults[0] if defaults else None)


def _goal(name: str, rules: list[Rule], tables: list[str], problems: list[str]) -> Goal:
    fields = [_field(n, own, tables, problems) for n, own in _grouped(rules, lambda r: r.target_column).items()]
    keys = [field for field in fields if field.is_key]
    if len(keys) != 1:
        problems.append(
            f"{(keys[1:] or fields)[0].place}: {name} needs one target column marked as its key, and has {len(keys)}. "
            "If a source's key has several columns, list them in one row, with commas between."
        )
    feeds = []
    for (source, table), own in _grouped((r for r in rules if r.source), lambda r: (r.source, r.table)).items():
        by_column = _grouped(own, lambda rule: rule.target_column)
        problems += [
            f"{rule.place}: {table} gives {name}.{column} a value in {same[0].place} too. Keep one row."
            for column, same in by_column.items()
            for rule in same[1:]
        ]
        feeds.append(feed := Feed(source, table, {column: same[0] for column, same in by_column.items()}))
        if len(keys) == 1 and not feed.rules.get(keys[0].name, Rule("")).has_input:
            problems.append(f"{feed.place}: no row says which columns of {feed.label} give the key, {keys[0].name}.")
    return Goal(name, tuple(fields), tuple(feeds))


def _with_input_types(goals: dict[str, Goal], untargeted: list[Rule], problems: list[str]) -> dict[str, Goal]:
    """A source column has the type of its row without a target, or else the one that all its plain copies have."""
    stated = _grouped(untargeted, lambda rule: (rule.source, rule.table, rule.column.lower()))
    declared = {column: type for column, own in stated.items() if (type := _agreed(own, "type", _type, problems))}
    copies: dict[tuple[str, str, str], set[Type]] = {}
    for feed, field in ((feed, field) for goal in goals.values() for feed in goal.feeds for field in goal.fields):
        if (rule := feed.rules.get(field.name)) and not (field.is_link or rule.expression or rule.pairs):
            copies.setdefault((feed.source, feed.table, rule.column.lower()), set()).add(field.type)
    implied = {column: types.pop() for column, types in copies.items() if len(types) == 1}

    def typed(feed: Feed) -> Feed:
        own = ({c[2]: t for c, t in each.items() if c[:2] == (feed.source, feed.table)} for each in (declared, implied))
        return replace(feed, declared=next(own), implied=next(own))

    return {name: replace(goal, feeds=tuple(map(typed, goal.feeds))) for name, goal in goals.items()}


def _linked(goal: Goal, goals: dict[str, Goal], problems: list[str]) -> Goal:
    """A reference points into its own source."""
    feeds = []
    for feed in goal.feeds:
        parents = {}
        for field in goal.references:
            rule = feed.rules.get(field.name) or field.default
            if rule is None or not (rule.has_input or rule.default or field.default):
                continue
            tables = [other.table for other in goals[str(field.parent)].feeds if other.source == feed.source]
            named = _parent(rule, list(goals))[1] or (tables[0] if len(tables) == 1 else "")
            if found := find(named, tables):
                parents[field.name] = found.lower()
            elif tables:
                problems.append(
                    f"{rule.place}: {feed.source} fills {field.parent} from {' and '.join(tables)}. "
                    f"Say which this refers to, as in: {field.parent} ({tables[0]})"
                )
            else:
                problems.append(f"{rule.place}: it refers to {field.parent}, to which {feed.source} gives no rows.")
        feeds.append(replace(feed, parents=parents))
    return replace(goal, feeds=tuple(feeds))
