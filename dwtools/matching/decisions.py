"""A steward's decisions on pairs of records, and the sheet that they come back in."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.config.project import in_project
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find
from dwtools.core.types import DATES, NUMBERS, TEXT, UNKNOWN, Column
from dwtools.dialects import Workspace, canonical, workspace_for
from dwtools.matching.records import N, Records, by_name
from dwtools.tables import Table, read
from dwtools.tables.files.formats import format_of
from dwtools.tables.staged import LINE, NUMBER

DECISION = "dw_decision"
SAME = "same"
DIFFERENT = "different"
UNDECIDED = "undecided"
SIDES = ("_1", "_2")
ONE = "dw__one"  # the number of a pair's first record
OTHER = "dw__other"
_WORDS = {
    **dict.fromkeys((SAME, "yes", "y"), SAME),
    **dict.fromkeys((DIFFERENT, "no", "n"), DIFFERENT),
    UNDECIDED: UNDECIDED,
}

Pair = tuple[str | None, ...]  # one record's key and then the other's, as text
Decisions = Mapping[Pair, str]


def pair_columns(key: Sequence[Column]) -> list[Column]:
    return [Column(column.name + side, TEXT) for side in SIDES for column in key]


def pair_of(parts: Sequence[str | None], key: Sequence[Column]) -> Pair:
    """Return two records' keys in an order that is the same whichever came first."""
    halves = parts[: len(key)], parts[len(key) :]
    one, other = sorted(halves, key=lambda half: [(len(half[i] or ""), half[i] or "") for i in by_name(key)])
    return (*one, *other)


def is_gone(sheet: Table | str) -> bool:
    """Return whether a sheet is a file that is not there. A name that no such file could have is an error."""
    if not isinstance(sheet, str) or in_project(sheet).exists():
        return False
    if not format_of(sheet):
        raise ConfigError("reviewed names no file. Give the workbook that export_review wrote.", option="reviewed")
    return True


def _as_key(cell: str | None, column: Column, width: int) -> str | None:
    """Return a key as the source has it, where a steward or a spreadsheet has written it otherwise."""
    text = (cell or "").strip()
    if column.type.kind in DATES and re.fullmatch(r"\d{4}-\d\d-\d\d", text):
        return f"{text} 00:00:00"
    if column.type.kind in NUMBERS and (number := re.fullmatch(r"(-?)0*(\d+)(?:\.(\d*?)0*)?", text)):
        return f"{number[1]}{number[2]}.{number[3] or ''}".rstrip(".")
    return text.zfill(width) if width and text.isdecimal() else cell


def decision_columns(key: Sequence[Column]) -> list[Column]:
    return [*pair_columns(key), Column(DECISION, TEXT)]


def read_sheet(sheet: Table | str, key: Sequence[Column], widths: Sequence[int]) -> dict[Pair, str]:
    """Return the decisions in a review sheet. A steward may add rows, which need only that and the two keys."""
    table = read(in_project(sheet)) if isinstance(sheet, str) else sheet
    found: dict[Pair, str] = {}
    for number, *cells, decision in _read_cells(table, [column.name for column in decision_columns(key)]):
        word = (decision or "").strip().lower()
        if not word:
            continue
        parts = list(map(_as_key, cells, [*key, *key], [*widths, *widths]))
        place = f"{table.label}, row {number}"
        if word not in _WORDS:
            raise DataError(f"{place}: its {DECISION} is not understood. Write {SAME} or {DIFFERENT}, or nothing.")
        if parts[: len(key)] == parts[len(key) :]:
            raise DataError(f"{place} names one record twice. Give the keys of two.")
        if found.setdefault(pair_of(parts, key), _WORDS[word]) != _WORDS[word]:
            raise DataError(f"{place} contradicts an earlier row about the same two records. Keep one.")
    return found


def _read_cells(table: Table, wanted: Sequence[str]) -> list[Any]:
    """Return each row's number in its sheet, followed by its `wanted` cells as text."""
    with workspace_for() as workspace, table.open(workspace) as reading:
        if lacked := [name for name in wanted if not find(name, reading.names)]:
            raise DataError(f"{table.label} has no column {lacked[0]!r}. Fill in the sheet that export_review wrote.")
        staged = reading.stage({find(name, reading.names) or name: name for name in wanted})
        untyped = {column.name: TEXT for column in staged.raw.columns if column.type == UNKNOWN}
        typed = table.examine(replace(staged, declared=untyped))
        types = {column.name: column.type for column in typed.columns}
        cells = (canonical(typed.rows.c[name], types[name]) for name in wanted)
        line = sa.func.coalesce(typed.rows.c[LINE], typed.rows.c[NUMBER] + 1)
        return workspace.fetch(sa.select(line, *cells).order_by(typed.rows.c[NUMBER]))


def merge_decisions(earlier: Decisions, sheet: Decisions) -> dict[Pair, str]:
    """Return the earlier decisions with a sheet's over them. Its "undecided" takes one back."""
    return {pair: word for pair, word in {**earlier, **sheet}.items() if word != UNDECIDED}


def as_rows(workspace: Workspace, decisions: Decisions, key: Sequence[Column]) -> sa.FromClause:
    schema = pa.schema({column.name: pa.string() for column in decision_columns(key)})
    rows = [dict(zip(schema.names, (*pair, word), strict=True)) for pair, word in decisions.items()]
    return workspace.receive(schema, pa.Table.from_pylist(rows, schema).to_batches())


def with_record_numbers(records: Records, decisions: Decisions) -> sa.FromClause:
    """Return the decisions as rows, with ONE and OTHER, which are NULL for a record that the source now lacks."""
    given = as_rows(records.workspace, decisions, records.key)
    joined = given
    numbers = []
    for side, name in zip(SIDES, (ONE, OTHER), strict=True):
        keys = sa.select(records.rows.c[N], *(records.text(c).label(c.name) for c in records.key)).subquery()
        on = (keys.c[c.name].is_not_distinct_from(given.c[c.name + side]) for c in records.key)
        joined = joined.outerjoin(keys, sa.and_(*on))
        numbers.append(keys.c[N].label(name))
    return records.workspace.keep(sa.select(*(c for c in given.c if c.name != "rowid"), *numbers).select_from(joined))
