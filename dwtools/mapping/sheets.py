"""From a workbook's cells to rules."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.core.names import suggest
from dwtools.core.types import TEXT
from dwtools.dialects import Workspace, workspace_for
from dwtools.mapping.model import BOOLEANS, OTHERS, MappingError, Pair, Rule
from dwtools.tables import File, read
from dwtools.tables.staged import LINE, REASON

HEADINGS = ("source", "table", "column", "target table", "target column", "type")
OPTIONAL = ("key", "references", "expression", "value map", "default")
_PAIRS = ("value map", "from", "to")
_NOTES = ("note", "comment", "remark", "description")  # how the headings of columns for people start
_TELLING = 4  # so many headings make a sheet part of the mapping, whatever its others are
_SYNONYMS = {"source table": "table", "source column": "column", "sql expression": "expression", "map": "value map"}
_Cells = tuple[str, dict[str, str]]  # a row's place, and its cells by heading


def read_rules(path: str | os.PathLike[str]) -> list[Rule]:
    """Return the rules of every sheet that has the headings, each with the entries of its value map."""
    file = read(path)
    if not file.path.is_file():
        raise ConfigError(f"There is no mapping {file.label} in {file.path.parent}. Draft one with dw.draft_mapping.")
    with workspace_for() as workspace:
        names = file.headers(workspace, _is_mapping)
        maps = file.headers(workspace, _is_value_map)
        if not names:
            raise ConfigError(f"No row of {file.label} has the headings of a mapping: {', '.join(HEADINGS)}.")
        rows = [row for at in names.items() for row in _rows(workspace, file, *at, HEADINGS, OPTIONAL)]
        entries = [row for at in maps.items() for row in _rows(workspace, file, *at, _PAIRS, ("source",))]
    rules = [_rule(place, cells) for place, cells in rows]
    problems = list(_entry_problems(entries, rules))
    rules = [replace(rule, pairs=_value_map(rule, entries, problems)) if rule.value_map else rule for rule in rules]
    if problems:
        raise MappingError(file.label, problems)
    return rules


def _rule(place: str, cells: dict[str, str]) -> Rule:
    fields: dict[str, Any] = {heading.replace(" ", "_"): cell for heading, cell in cells.items()}
    return Rule(place, **fields)


def _entry_problems(entries: Sequence[_Cells], rules: Sequence[Rule]) -> Iterator[str]:
    """Yield what is wrong with the rows of the sheets that have value maps."""
    for place, cells in entries:
        if not cells["value map"]:
            yield f"{place}: it names no value map."
    sources = {rule.source.lower() for rule in rules if rule.source}
    for place, cells in entries:
        source = cells.get("source", "")
        if source and source.lower() not in sources:
            yield f"{place}: the mapping has no source {source!r}. {suggest(source, sources)}"


def _heading(text: str) -> str:
    plain = re.sub(r"[\s_-]+", " ", text.lower()).strip()
    return _SYNONYMS.get(plain, plain)


def _is_mapping(cells: list[str]) -> bool:
    return len({*HEADINGS, *OPTIONAL} & set(map(_heading, cells))) >= _TELLING


def _is_value_map(cells: list[str]) -> bool:
    return set(_PAIRS) <= set(map(_heading, cells))


def _rows(
    workspace: Workspace,
    file: File,
    sheet: str | None,
    header: int,
    needed: Sequence[str],
    optional: Sequence[str],
) -> Iterator[_Cells]:
    """Yield the rows of a sheet that have any cell filled."""
    with read(file.path, footer=0, sheet=sheet, header=header).open(workspace) as reading:
        staged = reading.stage({name: name for name in reading.names})
    where = f"sheet {sheet!r}, " if sheet else ""
    headings = [_heading(name) for name in staged.names]
    known = (*needed, *optional)
    if problems := _heading_problems(staged.names, needed, known):
        raise MappingError(file.label, [f"{where}its headings: {problem}" for problem in problems])
    line = staged.raw.table.c[LINE]
    texts = map(staged.text, range(len(headings)))
    for number, reason, *cells in workspace.fetch(sa.select(line, staged.detail(REASON, TEXT), *texts).order_by(line)):
        if reason:
            raise MappingError(file.label, [f"{where}row {number}: {reason}"])
        named = {h: (cell or "").strip() for h, cell in zip(headings, cells, strict=True) if h in known}
        if any(named.values()):
            yield f"{where}row {number}", named


def _heading_problems(names: Sequence[str], needed: Sequence[str], known: Sequence[str]) -> list[str]:
    """Return the headings that are unknown or repeated or, only if there are none, those that are missing."""
    headings = [_heading(name) for name in names]
    problems = [
        f"{name!r} is not one. {suggest(heading, known)} Start it with 'notes' to keep it."
        for name, heading in zip(names, headings, strict=True)
        if heading not in known and not heading.startswith(_NOTES)
    ]
    problems += [f"{name!r} is there twice." for name in known if headings.count(name) > 1]
    return problems or [f"{name!r} is missing." for name in needed if name not in headings]


def _value_map(rule: Rule, entries: Sequence[_Cells], problems: list[str]) -> tuple[Pair, ...]:
    """Return the entries of a rule's value map. A source's own entry overrides one for all sources."""
    if "=" in rule.value_map:
        return tuple(_by_old_value(_inline_pairs(rule, problems), problems).values())
    named = [(place, cells) for place, cells in entries if cells["value map"].lower() == rule.value_map.lower()]
    for_all = _pairs_for(named, "")
    own = _pairs_for(named, rule.source.lower())
    if not for_all and not own:
        hint = "" if named else suggest(rule.value_map, {cells["value map"] for _, cells in entries})
        problems.append(f"{rule.place}: there is no value map {rule.value_map!r} for {rule.source}. {hint}".strip())
    return tuple((_by_old_value(for_all, problems) | _by_old_value(own, problems)).values())


def _inline_pairs(rule: Rule, problems: list[str]) -> list[Pair]:
    """Return the entries of a value map that is written in the rule's own cell."""
    parts = [part.split("=") for part in re.split(r"[;\n]", rule.value_map) if part.strip()]
    if any(len(part) != 2 for part in parts):
        problems.append(f"{rule.place}: write its value map as M=male; F=female, or name one of another sheet.")
        return []
    return [Pair(rule.place, old.strip() or None, new.strip() or None) for old, new in parts]


def _pairs_for(entries: Sequence[_Cells], source: str) -> list[Pair]:
    return [
        Pair(place, cells["from"] or None, cells["to"] or None)
        for place, cells in entries
        if cells.get("source", "").lower() == source
    ]


def _by_old_value(pairs: Sequence[Pair], problems: list[str]) -> dict[str | None, Pair]:
    """Return entries by the value that they map from, and add those that cannot be right to `problems`."""
    found: dict[str | None, Pair] = {}
    for pair in pairs:
        if pair.old and pair.old.lower() in BOOLEANS:
            pair = replace(pair, old=pair.old.lower())
        first = found.setdefault(pair.old, pair)
        if first.new != pair.new:
            also = "" if first.place == pair.place else f", here and in {first.place}"
            problems.append(f"{pair.place}: the value map has two results for one value{also}. Keep one.")
        if pair.new == OTHERS and pair.old != OTHERS:
            problems.append(f"{pair.place}: only * can map to *, which keeps all other values as they are.")
    return found
