"""The first half of the write path: from a source to a batch of typed rows, each with its fate."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any, Literal

import sqlalchemy as sa

from dwtools.capture.points import to_point
from dwtools.capture.window import Window, from_watermark
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, resolve
from dwtools.core.types import Column, Type
from dwtools.dialects import Point, TableName, Workspace
from dwtools.ledger.loads import Position
from dwtools.loading import ownership
from dwtools.loading.batch import Batch, screen, sort_out
from dwtools.loading.options import LoadOptions
from dwtools.loading.suspense import Suspense, point_of
from dwtools.loading.target import BOOKKEEPING, Target
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.conversion.rows import convert
from dwtools.tables.conversion.text import Habits
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading, check_names

KEY_PREFIX = "cp__"
CURSOR_NAME = "x__timestamp"


@dataclass(frozen=True)
class Memory:
    """What one load leaves for the next, beside the watermark. It is stored as JSON in `dw_watermarks`."""

    columns: dict[str, str]  # the source's, with the types that it declared
    untyped: list[str]  # stored as text only because no value has shown a type
    options: str  # a digest of those that decide which rows can load
    read_at: str
    date_order: str | None = None
    decimal: str | None = None


Absent = Literal["delete", "keep", "ask"]


@dataclass(frozen=True)
class Capture:
    """What a load has settled to read, before it reads a row. Column names are spelled as the target has them."""

    source: Table
    key: list[str]
    cursor: str | None
    declared: dict[str, Type]
    source_types: dict[str, str]
    description: dict[str, Any]
    last: Memory | None  # None if the table starts afresh
    watermark: Point | None  # before this load
    window: Window
    absent: Absent  # what a stored row's absence from the batch means


@dataclass(frozen=True)
class Intake:
    capture: Capture
    staged: Staged
    batch: Batch
    cursor: Column | None
    memory: Memory


def take_in(
    workspace: Workspace,
    source: Table,
    target: Target,
    position: Position | None,
    suspense: Suspense,
    options: LoadOptions,
    now: datetime,
) -> Intake:
    with source.open(workspace) as reading:
        capture = _capture(source, reading, target, position, suspense, options)
        window, last = capture.window, capture.last
        cursor = next((c for c in reading.columns if target.spelling(c.name) == capture.cursor), None)
        staged = _as_stored(reading.stage(window.range(cursor)), target)
    staged = suspense.retry(staged, lambda held: _is_read_again(held, capture, options))

    stored = {name: column.type for name, column in target.columns.items()}
    untyped = [name for name in (last.untyped if last else ()) if stored.get(name) == types.TEXT]
    typed = convert(
        staged,
        declared=capture.declared,
        stored={name: type for name, type in stored.items() if name not in untyped},
        key=capture.key,
        remembered=Habits(last.date_order, last.decimal) if last else Habits(),
    )
    by_name = {column.name: column for column in typed.columns}
    key, cursor = [by_name[name] for name in capture.key], by_name[capture.cursor] if capture.cursor else None
    rows = suspense.drop_superseded(window.select(workspace, typed.rows, cursor, source.label), key)
    batch = sort_out(workspace, screen(workspace, rows, typed.columns, key, target), typed.columns, key)

    untyped = [c.name for c in typed.columns if c.type == types.UNKNOWN] + [n for n in untyped if n not in by_name]
    digest = _digest(capture.declared, options)
    memory = Memory(capture.source_types, untyped, digest, now.isoformat(), **asdict(typed.habits))
    if last and window.mode == "interval":  # the next ordinary load must still see what has changed
        memory = replace(memory, columns=last.columns, options=last.options, read_at=last.read_at)
    return Intake(capture, staged, batch, cursor, memory)


def _capture(
    source: Table, reading: Reading, target: Target, position: Position | None, suspense: Suspense, options: LoadOptions
) -> Capture:
    columns = [column for column in reading.columns if column.name.lower() not in BOOKKEEPING]
    names = [column.name for column in columns]
    check_names(source.label, names)
    key, cursor = _key(source, reading, names, options), _cursor(source, names, options)
    declared = {target.spelling(name): type for name, type in source.declared(names, options.types).items()}
    source_types = {target.spelling(column.name): str(column.type) for column in columns}

    description = ownership.describe(source, reading.name, target, key, cursor)
    position = ownership.claim(target, position, description, options.adopt)
    last = Memory(**position.memory) if position else None
    continues = position is not None and position.description["cursor"] == description["cursor"]
    watermark = to_point(position.watermark) if position and position.watermark and continues and target.rows else None

    window = Window("full")
    if options.interval:
        window = Window("interval", *options.interval, floor=options.interval[0])
    elif last and watermark is not None and not options.full:
        # A new column or type must reach the old rows too. A file is always read whole, so there it does anyway.
        is_file = not isinstance(source, DatabaseTable)
        has_all = all(name in last.columns and name in target.columns for name in source_types)
        if is_file or (has_all and _digest(declared, options) == last.options):
            again, read_at = [None] if is_file else suspense.points, datetime.fromisoformat(last.read_at)
            window = from_watermark(watermark, options.lookback, read_at, again, source.label)

    absent: Absent = "keep"
    if window.mode == "full":
        # A cursor's source may hold only the news, so a full read that nobody asked for says nothing of absent rows.
        unasked = cursor is not None and continues and not options.full
        absent = options.missing or ("delete" if _is_table(source) else "keep" if unasked else "ask")
    key, cursor = [target.spelling(name) for name in key], cursor and target.spelling(cursor)
    return Capture(source, key, cursor, declared, source_types, description, last, watermark, window, absent)


def _is_table(source: Table) -> bool:
    return isinstance(source, DatabaseTable) and isinstance(source.relation, TableName)


def _is_read_again(held: dict[str, Any], capture: Capture, options: LoadOptions) -> bool:
    """Whether a held row would be in this batch if its source still had it."""
    if capture.last is None or options.full:
        return True
    source = capture.source
    is_database = isinstance(source, DatabaseTable)
    same_source = is_database or held["source_name"] == source.label
    if capture.window.mode == "interval":
        return same_source and capture.window.covers(point_of(held))
    is_whole = _is_table(source) or (is_database and options.missing != "keep") or capture.absent != "keep"
    return is_whole or (same_source and held["row_key"] is None)


def _key(source: Table, reading: Reading, names: list[str], options: LoadOptions) -> list[str]:
    if options.key is not None:
        return list(dict.fromkeys(resolve(name, names, "key", source.label) for name in options.key))
    return [name for name in names if name.lower().startswith(KEY_PREFIX)] or [
        n for n in reading.primary_key if n in names
    ]


def _cursor(source: Table, names: list[str], options: LoadOptions) -> str | None:
    cursor = find(CURSOR_NAME, names) if options.cursor is None else None
    if options.cursor:
        cursor = resolve(options.cursor, names, "cursor", source.label)
    if cursor is None and (options.interval or options.lookback):
        raise ConfigError(f"{source.label} has no cursor, which interval= and lookback= need. Name one with cursor=.")
    return cursor


def _digest(declared: Mapping[str, Type], options: LoadOptions) -> str:
    return hashlib.sha256(
        repr([sorted((n, str(t)) for n, t in declared.items()), options.missing]).encode()
    ).hexdigest()[:16]


def _as_stored(staged: Staged, target: Target) -> Staged:
    """The columns under the table's spelling of their names, less those that an earlier load added to the source."""
    raw = staged.raw
    kept = [i for i, column in enumerate(raw.columns) if column.name.lower() not in BOOKKEEPING]
    table = raw.table
    if len(kept) < len(raw.columns):
        parts = [table.c[f"{p}{i}"].label(f"{p}{n}") for n, i in enumerate(kept) for p in "vt" if f"{p}{i}" in table.c]
        table = staged.workspace.view(sa.select(*parts, *(c for c in table.c if c.name[0] not in "vt")))
    columns = tuple(replace(raw.columns[i], name=target.spelling(raw.columns[i].name)) for i in kept)
    return replace(staged, raw=replace(raw, table=table, columns=columns))
