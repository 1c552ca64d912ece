"""From a workbook's cells to rules."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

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
    """Those of every sheet that has the headings, each with the entries of its value map."""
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
    rules = [Rule(place, **{h.replace(" ", "_"): cell for h, cell in cells.items()}) for place, cells in rows]  # type: ignore[arg-type]
    problems = [f"{place}: it names no value map." for place, cells in entries if not cells["value map"]]
    sources = {rule.source.lower() for rule in rules} | {""}
    problems += [
        f"{place}: the mapping has no source {cells['source']!r}. {suggest(cells['source'], sources - {''})}"
        for place, cells in entries
        if cells.get("source", "").lower() not in sources
    ]
    rules = [replace(rule, pairs=_pairs(rule, entries, problems)) if rule.value_map else rule for rule in rules]
    if problems:
        raise MappingError(file.label, problems)
    return rules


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
    with read(file.path, footer=0, sheet=sheet, header=header).open(workspace) as reading:
        staged = reading.stage({name: name for name in reading.names})
    where = f"sheet {sheet!r}, " if sheet else ""
    headings = [_heading(name) for name in staged.names]
    known = (*needed, *optional)
    problems = [
        f"{where}its headings: {name!r} is not one. {suggest(heading, known)} Start it with 'notes' to keep it."
        for name, heading in zip(staged.names, headings, strict=True)
        if heading not in known and not heading.startswith(_NOTES)
    ]
    problems += [f"{where}its headings: {name!r} is there twice." for name in known if headings.count(name) > 1]
    if problems := problems or [f"{where}its headings: {n!r} is missing." for n in needed if n not in headings]:
        raise MappingError(file.label, problems)
    line = staged.raw.table.c[LINE]
    texts = map(staged.text, range(len(headings)))
    for number, reason, *cells in workspace.fetch(sa.select(line, staged.detail(REASON, TEXT), *texts).order_by(line)):
        if reason:
            raise MappingError(file.label, [f"{where}row {number}: {reason}"])
        named = {h: (cell or "").strip() for h, cell in zip(headings, cells, strict=True) if h in known}
        if any(named.values()):
            yield f"{where}row {number}", named


def _pairs(rule: Rule, entries: Sequence[_Cells], problems: list[str]) -> tuple[Pair, ...]:
    """A source's own entry goes before one for all sources."""
    if "=" in rule.value_map:
        parts = [part.split("=") for part in re.split(r"[;\n]", rule.value_map) if part.strip()]
        if any(len(part) != 2 for part in parts):
            problems.append(f"{rule.place}: write its value map as M=male; F=female, or name one of another sheet.")
            return ()
        layers = [[Pair(rule.place, old.strip() or None, new.strip() or None) for old, new in parts]]
    else:
        named = [(place, cells) for place, cells in entries if cells["value map"].lower() == rule.value_map.lower()]
        layers = [
            [Pair(p, c["from"] or None, c["to"] or None) for p, c in named if c.get("source", "").lower() == source]
            for source in ("", rule.source.lower())
        ]
        if not any(layers):
            hint = suggest(rule.value_map, {cells["value map"] for _, cells in entries}) if not named else ""
            problems.append(f"{rule.place}: there is no value map {rule.value_map!r} for {rule.source}. {hint}".strip())
    found: dict[str | None, Pair] = {}
    for layer in layers:
        own: dict[str | None, Pair] = {}
        for pair in (replace(p, old=p.old.lower()) if p.old and p.old.lower() in BOOLEANS else p for p in layer):
            if (first := own.setdefault(pair.old, pair)).new != pair.new:
                also = f", here and in {first.place}" * (first.place != pair.place)
                problems.append(f"{pair.place}: the value map has two results for one value{also}. Keep one.")
            if pair.new == OTHERS and pair.old != OTHERS:
                problems.append(f"{pair.place}: only * can map to *, which keeps all other values as they are.")
        found |= own
    return tuple(found.values())
