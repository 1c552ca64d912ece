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
from dwtools.core.names import AUDIT_KEY, find, resolve
from dwtools.core.types import Column, Type
from dwtools.dialects import Point, TableName, Workspace
from dwtools.ledger.loads import Position
from dwtools.loading import ownership
from dwtools.loading.batch import Batch, screen, sort_out
from dwtools.loading.options import LoadOptions
from dwtools.loading.suspense import Suspense, point_of
from dwtools.loading.target import BOOKKEEPING, Target
from dwtools.tables import Database, DatabaseTable, Table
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


@dataclass(frozen=True)
class Intake:
    staged: Staged
    batch: Batch
    cursor: Column | None
    window: Window
    watermark: Point | None  # before this load
    absent: Literal["delete", "keep", "ask"]  # what a stored row's absence from the batch means
    description: dict[str, Any]
    last: Memory | None  # None if the table starts afresh
    memory: Memory
    source_types: dict[str, str]


def take_in(
    workspace: Workspace,
    source: Table,
    warehouse: Database,
    target: Target,
    position: Position | None,
    suspense: Suspense,
    options: LoadOptions,
    now: datetime,
) -> Intake:
    is_database = isinstance(source, DatabaseTable)
    is_table = isinstance(source, DatabaseTable) and isinstance(source.relation, TableName)
    with source.open(workspace) as reading:
        columns = [column for column in reading.columns if column.name.lower() not in BOOKKEEPING]
        names = [column.name for column in columns]
        check_names(source.label, names)
        key, cursor = _key(source, reading, names, options), _cursor(source, names, options)
        declared = {target.spelling(name): type for name, type in source.declared(names, options.types).items()}
        description = ownership.describe(source, reading.name, warehouse, key, cursor)
        if "the warehouse" in description["places"] and reading.name == str(target.name):
            raise ConfigError(f"{target.name} cannot be loaded from itself. Name another table.")
        position = _own(target, position, description, options.adopt)
        last = position and Memory(**position.memory)
        continues = position is not None and position.description["cursor"] == description["cursor"]
        watermark = (
            to_point(position.watermark) if position and continues and position.watermark and target.rows else None
        )
        source_types = {target.spelling(column.name): str(column.type) for column in columns}
        digest = _digest(declared, options)

        window = Window("full")
        if options.interval:
            window = Window("interval", *options.interval, floor=options.interval[0])
        elif last and watermark is not None and not options.full:
            # A new column or type must reach the old rows too. A file is always read whole, so there it does anyway.
            has_all = all(name in last.columns and name in target.columns for name in source_types)
            if not is_database or (has_all and digest == last.options):
                again = suspense.points if is_database else [None]
                window = from_watermark(
                    watermark, options.lookback, datetime.fromisoformat(last.read_at), again, source.label
                )
        staged = _as_stored(reading.stage(window.range(next((c for c in columns if c.name == cursor), None))), target)

    # A full read that the user did not ask for, of a source that may hold only the news, says nothing of absent rows.
    unasked = cursor is not None and continues and not options.full
    absent: Literal["delete", "keep", "ask"] = "keep"
    if window.mode == "full":
        absent = options.missing or ("delete" if is_table else "keep" if unasked else "ask")

    def reread(held: dict[str, Any]) -> bool:
        """Whether a held row would be in this batch if its source still had it."""
        if position is None or options.full:
            return True
        same_source = is_database or held["source_name"] == source.label
        if window.mode == "interval":
            point: Any = point_of(held)
            return same_source and (
                point is None or (type(point) is type(window.start) and window.start <= point < window.end)
            )
        is_whole = is_table or (is_database and options.missing != "keep") or absent != "keep"
        return is_whole or (same_source and held["row_key"] is None)

    staged = suspense.retry(staged, reread)
    untyped = [
        name
        for name in (last.untyped if last else ())
        if name in target.columns and target.columns[name].type == types.TEXT
    ]
    key = [target.spelling(name) for name in key]
    typed = convert(
        staged,
        declared=declared,
        stored={name: column.type for name, column in target.columns.items() if name not in untyped},
        key=key,
        remembered=Habits(last.date_order, last.decimal) if last else Habits(),
    )
    by_name = {column.name: column for column in typed.columns}
    key_columns, cursor_column = [by_name[name] for name in key], by_name[target.spelling(cursor)] if cursor else None
    rows = suspense.drop_superseded(window.select(workspace, typed.rows, cursor_column, source.label), key_columns)
    batch = sort_out(workspace, screen(workspace, rows, typed.columns, key_columns, target), typed.columns, key_columns)

    still_untyped = [c.name for c in typed.columns if c.type == types.UNKNOWN] + [
        n for n in untyped if n not in by_name
    ]
    memory = Memory(source_types, still_untyped, digest, now.isoformat(), **asdict(typed.habits))
    if last and window.mode == "interval":  # the next ordinary load must still see what has changed
        memory = replace(memory, columns=last.columns, options=last.options, read_at=last.read_at)
    return Intake(staged, batch, cursor_column, window, watermark, absent, description, last, memory, source_types)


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


def _own(target: Target, position: Position | None, description: dict[str, Any], adopt: bool) -> Position | None:
    """The position to go on from, or None to start afresh. Rows that belong to another load are not touched."""
    if AUDIT_KEY not in target.columns:  # the table that the ledger knew has been dropped
        position = None
    difference = ownership.difference(position, description)
    if difference and target.rows and not adopt:
        raise ConfigError(
            f"{target.name} {difference}. Load into another table, or pass adopt=True to make this load its owner "
            "(dry_run=True shows what that would change)."
        )
    return None if difference else position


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
