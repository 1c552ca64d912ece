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
from dwtools.mapping.model import Field, Mapping, MappingError, Rule, SourceTable, TargetTable
from dwtools.mapping.sheets import read_rules

_YES = ("x", "yes", "y", "true", "1", "key")
_NO = ("", "no", "n", "false", "0")
_QUALIFIED = re.compile(r"(.+?)\s*\((.+)\)")
_SourceColumn = tuple[str, str, str]  # its source, its table, and its name in lower case
T = TypeVar("T")


def read_mapping(path: str | os.PathLike[str]) -> Mapping:
    """Read a mapping's workbook. One error lists all that is wrong with it."""
    label = Path(path).name
    problems = list[str]()
    rules = _spelled_alike(read_rules(path))
    by_table = _grouped(_sound_rules(rules, problems), lambda rule: rule.target_table)
    target_tables = {name: _target_table(name, own, list(by_table), problems) for name, own in by_table.items()}
    if not target_tables and not problems:
        problems.append("its rows: none names a target table and column.")
    if not problems:
        target_tables = {
            name: _with_parents(target_table, target_tables, problems) for name, target_table in target_tables.items()
        }
        target_tables = _with_input_types(
            target_tables, [rule for rule in rules if rule.column and not rule.target_column], problems
        )
    order = _load_order(target_tables, problems)
    if problems:
        raise MappingError(label, problems)
    return Mapping(label, {name: target_tables[name] for name in order})


def _sound_rules(rules: list[Rule], problems: list[str]) -> list[Rule]:
    """Return the rules that have a target column and no fault."""
    sound = []
    for rule in rules:
        faults = [f"{rule.place}: {fault}" for fault in _faults(rule)]
        problems += faults
        if rule.target_column and not faults:
            sound.append(rule)
    return sound


def _load_order(target_tables: dict[str, TargetTable], problems: list[str]) -> list[str]:
    """Return the tables' names, each after those that it refers to."""
    try:
        return list(
            TopologicalSorter(
                {name: target_table.parents for name, target_table in target_tables.items()}
            ).static_order()
        )
    except CycleError as error:
        cycle = error.args[1]
        place = target_tables[cycle[1]].references_to([cycle[0]])[0].place
        problems.append(
            f"{place}: {' and '.join(cycle[1:])} refer to each other, so neither can load first. "
            "Move one reference to a target table of its own."
        )
        return []


def _spelled_alike(rules: list[Rule]) -> list[Rule]:
    """Return the rules with one spelling, the first, for names that differ only in letter case."""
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


def _grouped(rules: Iterable[Rule], by: Callable[[Rule], T]) -> dict[T, list[Rule]]:
    groups: dict[T, list[Rule]] = {}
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


def _agreed(rules: list[Rule], what: str, read: Callable[[Rule], T | None], problems: list[str]) -> T | None:
    """Return what the rows of one target column say of it. One row is enough, and rows that disagree are problems."""
    said = [(rule, value) for rule in rules if (value := read(rule)) is not None]
    problems += [f"{r.place}: its {what} is not as in {said[0][0].place}." for r, value in said if value != said[0][1]]
    return said[0][1] if said else None


def _parent(rule: Rule, tables: list[str]) -> tuple[str | None, str | None]:
    """Return the target table that a rule refers to, and the source table in brackets after that."""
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
    if is_key or any(rule.references for rule in rules):
        type = type or INTEGER
        if type != INTEGER:
            problems.append(f"{place}: {name} will hold target keys, so its type is integer. Leave that empty.")
    if type is None:
        problems.append(f"{place}: {name} has no type. Give it one, such as {TEXT}, in any of its rows.")
    defaults = [rule for rule in rules if rule.default and not rule.source]
    _agreed(defaults, "default", lambda rule: rule.default, problems)
    return Field(name, type or UNKNOWN, place, is_key, parent, defaults[0] if defaults else None)


def _target_table(name: str, rules: list[Rule], tables: list[str], problems: list[str]) -> TargetTable:
    by_column = _grouped(rules, lambda rule: rule.target_column)
    fields = [_field(column, own, tables, problems) for column, own in by_column.items()]
    keys = [field for field in fields if field.is_key]
    if len(keys) != 1:
        place = keys[1].place if keys else fields[0].place
        problems.append(
            f"{place}: {name} needs one target column marked as its key, and has {len(keys)}. "
            "If a source's key has several columns, list them in one row, with commas between."
        )
    source_tables = []
    by_source = _grouped((rule for rule in rules if rule.source), lambda rule: (rule.source, rule.table))
    for (source, table), own in by_source.items():
        source_table = SourceTable(source, table, _one_rule_each(own, problems))
        source_tables.append(source_table)
        if len(keys) == 1 and not source_table.rules.get(keys[0].name, Rule("")).has_input:
            problems.append(
                f"{source_table.place}: no row says which columns of {source_table.label} give the key, {keys[0].name}."
            )
    return TargetTable(name, tuple(fields), tuple(source_tables))


def _one_rule_each(rules: list[Rule], problems: list[str]) -> dict[str, Rule]:
    """Return a source table's rules by target column. A second rule for one column is a problem."""
    found = {}
    for column, (first, *others) in _grouped(rules, lambda rule: rule.target_column).items():
        found[column] = first
        for rule in others:
            problems.append(
                f"{rule.place}: {rule.table} gives {rule.target_table}.{column} a value in {first.place} too. "
                "Keep one row."
            )
    return found


def _with_input_types(
    target_tables: dict[str, TargetTable], untargeted: list[Rule], problems: list[str]
) -> dict[str, TargetTable]:
    """Return the tables with the types in which expressions read the source columns.

    A source column has the type of its row without a target, or else the one that all its plain copies have.
    """
    stated = _grouped(untargeted, lambda rule: (rule.source, rule.table, rule.column.lower()))
    declared = {column: type for column, own in stated.items() if (type := _agreed(own, "type", _type, problems))}
    implied = _implied_types(target_tables.values())

    def typed(source_table: SourceTable) -> SourceTable:
        return replace(
            source_table, declared=_types_in(source_table, declared), implied=_types_in(source_table, implied)
        )

    return {
        name: replace(target_table, source_tables=tuple(map(typed, target_table.source_tables)))
        for name, target_table in target_tables.items()
    }


def _implied_types(target_tables: Iterable[TargetTable]) -> dict[_SourceColumn, Type]:
    """Return the type of each source column whose plain copies all have the same one."""
    copies: dict[_SourceColumn, set[Type]] = {}
    for target_table in target_tables:
        for source_table in target_table.source_tables:
            for field in target_table.fields:
                rule = source_table.rules.get(field.name)
                if rule and not (field.is_link or rule.expression or rule.pairs):
                    copies.setdefault((source_table.source, source_table.table, rule.column.lower()), set()).add(
                        field.type
                    )
    return {column: types.pop() for column, types in copies.items() if len(types) == 1}


def _types_in(source_table: SourceTable, types: dict[_SourceColumn, Type]) -> dict[str, Type]:
    own = (source_table.source, source_table.table)
    return {column: type for (source, table, column), type in types.items() if (source, table) == own}


def _with_parents(target_table: TargetTable, target_tables: dict[str, TargetTable], problems: list[str]) -> TargetTable:
    """Return a table with, for each reference, the table of the same source that it points into."""
    linked = [
        replace(source_table, parents=_parents_of(source_table, target_table.references, target_tables, problems))
        for source_table in target_table.source_tables
    ]
    return replace(target_table, source_tables=tuple(linked))


def _parents_of(
    source_table: SourceTable, references: list[Field], target_tables: dict[str, TargetTable], problems: list[str]
) -> dict[str, str]:
    parents = {}
    for field in references:
        rule = source_table.rules.get(field.name) or field.default
        if rule is None or not source_table.gives(field):
            continue
        source = source_table.source
        tables = [other.table for other in target_tables[str(field.parent)].source_tables if other.source == source]
        _, named = _parent(rule, list(target_tables))
        if not named and len(tables) == 1:
            named = tables[0]
        if found := find(named or "", tables):
            parents[field.name] = found.lower()
        elif tables:
            problems.append(
                f"{rule.place}: {source} fills {field.parent} from {' and '.join(tables)}. "
                f"Say which this refers to, as in: {field.parent} ({tables[0]})"
            )
        else:
            problems.append(f"{rule.place}: it refers to {field.parent}, to which {source} gives no rows.")
    return parents
