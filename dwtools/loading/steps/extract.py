"""Step 1: plan the extract. Which columns and rows to read, and what it means if a stored row is not among them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

from dwtools.capture.cursor import to_point
from dwtools.capture.feed import EVENT_COLUMNS, TableFeed
from dwtools.capture.snapshots import SharedSnapshot
from dwtools.capture.window import Window, from_watermark
from dwtools.core import types
from dwtools.core.errors import ConfigError, TransientError
from dwtools.core.names import AUDIT_KEY, CURSOR_NAME, ROW_ID, find, resolve
from dwtools.core.types import NUMBERS, Kind, Type, widen
from dwtools.dialects import TableName
from dwtools.ledger.ledger import now
from dwtools.ledger.loads import loads_since
from dwtools.ledger.positions import LoadState
from dwtools.ledger.schema import LOOKUPS
from dwtools.loading import ownership
from dwtools.loading.context import LoadContext
from dwtools.loading.extract_plan import Capabilities, DeletePolicy, ExtractPlan
from dwtools.loading.options import LoadOptions
from dwtools.loading.renaming import new_names
from dwtools.loading.stale_reads import check_stale_reads
from dwtools.loading.suspense.review import lowest_cursor_values
from dwtools.loading.suspense.state import Reviewed
from dwtools.loading.target import BOOKKEEPING, Target
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.table import Reading, check_names
from dwtools.tables.unnest import Unnested


def plan_extract(load: LoadContext, source: Table, reading: Reading, held: Reviewed) -> ExtractPlan:
    """Return what to read of a source that has been opened. It raises an error if the table is another load's."""
    extract = _plan_columns(load, source, reading)
    extract = _with_window(load, source, reading, extract, held)
    extract = load.planner.adjust_extract(extract, load.target)
    is_adopted = load.position and load.target.rows and not extract.last
    if is_adopted and LOOKUPS not in load.planner.ledger_tables:
        ownership.refuse_stale_keys(load.attempt.ledger, load.target, extract.source_types, extract.owner.kind)
    if reading.remote is None:
        return extract
    session, relation = reading.remote
    used = load.planner.columns_used(extract, str(relation))
    return replace(extract, stale=check_stale_reads(session, relation, str(load.target.name), used, load.options.gone))


def refuse_older_snapshot(load: LoadContext) -> None:
    """Refuse a run's snapshot if another load has brought the table past it, since it would take the table back."""
    position = load.position
    source = load.source.table if isinstance(load.source, TableFeed) else load.source
    snapshot = source.database if isinstance(source, DatabaseTable) else None
    own = load.attempt.entry
    if not position or not isinstance(snapshot, SharedSnapshot) or not snapshot.instant:
        return
    for entry in loads_since(load.attempt.ledger, position.load_id, table_name=own.table_name):
        is_others = entry.run_id != own.run_id and entry.status in ("loaded", "verified")
        if is_others and entry.ended_at and snapshot.instant < entry.ended_at <= now():
            snapshot.is_lost = True
            raise TransientError(f"{own.table_name} was loaded after the snapshot of {snapshot.label}. Run again.")


@dataclass(frozen=True)
class _Columns:
    """A source's columns and the parts that they play, under the names that `rename` gives them."""

    renamed: dict[str, str]  # by the source's own names
    types: dict[str, Type]
    key: list[str]
    cursor: str | None
    roles: dict[str, str]  # the columns that other options name, by option


def _plan_columns(load: LoadContext, source: Table, reading: Reading) -> ExtractPlan:
    """Claim the table, and return the plan of which columns to read. `_with_window` then says which rows."""
    target = load.target
    options = load.options
    capabilities = load.planner.capabilities

    columns = _columns(source, reading, options, capabilities)
    copies = _copies(columns.renamed, target)
    declared = _with_copies(_declared_types(load, source, reading, columns), copies)
    source_types = _with_copies({target.spelling(name): str(type) for name, type in columns.types.items()}, copies)
    remembered = _options_to_remember(load, source, capabilities, declared)

    owner = ownership.describe(
        reading, target, capabilities.kind, columns.key, columns.cursor, options.capture, capabilities.keeps
    )
    position = ownership.claim(target, load.position, owner, options.adopt)
    _check_declared(target, declared)
    earlier = position.owner if position else None
    continues = earlier is not None and earlier.cursor == owner.cursor and earlier.capture == owner.capture
    watermark = None
    if position and position.watermark and continues and target.rows:
        watermark = to_point(position.watermark)

    return ExtractPlan(
        names=_names_to_read(load, source, columns),
        key=[target.spelling(name) for name in columns.key],
        cursor=columns.cursor and target.spelling(columns.cursor),
        declared=declared,
        source_types=source_types,
        options=remembered,
        owner=owner,
        last=position.state if position else None,
        watermark=watermark,
        window=Window("full"),
        absent="keep",
        is_complete=False,
        roles={option: target.spelling(name) for option, name in columns.roles.items()},
        continues=continues,
        may_repeat=_may_repeat(options, reading, columns),
        copies={} if load.is_narrow else copies,
    )


# Columns


def _columns(source: Table, reading: Reading, options: LoadOptions, capabilities: Capabilities) -> _Columns:
    if find(ROW_ID, reading.names) and not find(AUDIT_KEY, reading.names):
        raise _name_is_taken(source, ROW_ID)
    sent = {column.name: column.type for column in reading.columns if column.name.lower() not in BOOKKEEPING}
    check_names(source.label, [name for name in reading.names if name in sent])
    shows_all = not options.capture or reading.remote is not None
    renamed = new_names(source.label, list(sent), options.rename if source.is_whole else {}, shows_all)
    names = list(renamed.values())
    check_names(source.label, names)

    key = _key(source, reading, renamed, options)
    cursor = _cursor(source, names, options, capabilities)
    roles = _roles(source, names, options, capabilities)
    if not key and (options.deleted or options.capture or capabilities.has_history):
        raise ConfigError(
            f"{source.label} has no primary key, and this load must know each row again. Name key=.", option="key"
        )
    for column in EVENT_COLUMNS:
        if options.capture and find(column.name, names):
            raise _name_is_taken(source, column.name)
    return _Columns(renamed, {renamed[name]: type for name, type in sent.items()}, key, cursor, roles)


def _name_is_taken(source: Table, name: str) -> ConfigError:
    return ConfigError(f"{source.label} has a column {name}, which is a name that dwtools uses. Rename it.")


def _key(source: Table, reading: Reading, renamed: Mapping[str, str], options: LoadOptions) -> list[str]:
    if options.key is not None:
        names = list(renamed.values())
        key = [resolve(name, names, "key", source.label) for name in options.key]
        if isinstance(source, Unnested):
            key.append(renamed[reading.primary_key[-1]])
        return list(dict.fromkeys(key))
    usual = reading.primary_key if isinstance(source, Unnested) else reading.usual_key
    return [renamed[name] for name in usual if name in renamed]


def _cursor(source: Table, names: list[str], options: LoadOptions, capabilities: Capabilities) -> str | None:
    cursor = find(CURSOR_NAME, names) if options.cursor is None and not options.capture else None
    if options.cursor:
        cursor = resolve(options.cursor, names, "cursor", source.label)
    if cursor is None and (options.interval or options.lookback) and not capabilities.picks_interval:
        raise ConfigError(
            f"{source.label} has no cursor, which interval= and lookback= need. Name one with cursor=.",
            option=("interval", "lookback", "cursor"),
        )
    return cursor


def _roles(source: Table, names: list[str], options: LoadOptions, capabilities: Capabilities) -> dict[str, str]:
    named = dict(capabilities.roles)
    if options.deleted:
        named["deleted"] = options.deleted
    return {option: resolve(name, names, option.split()[0], source.label) for option, name in named.items()}


def _copies(renamed: Mapping[str, str], target: Target) -> dict[str, str]:
    """Return the columns that a load added before it was told of their renaming. They are kept up to date too."""
    stored_names = list(renamed.values())
    return {
        target.spelling(old): target.spelling(new)
        for old, new in renamed.items()
        if find(old, target.kept) and find(new, target.kept) and not find(old, stored_names)
    }


def _with_copies(by_column: dict[str, Any], copies: Mapping[str, str]) -> dict[str, Any]:
    """Give each copy of a column what its original has."""
    return by_column | {name: by_column[original] for name, original in copies.items() if original in by_column}


def _names_to_read(load: LoadContext, source: Table, columns: _Columns) -> dict[str, str]:
    """Return the target's name for each column that is read. A narrow verification reads only some."""
    names = list(columns.renamed.values())
    wanted: set[str | None] = set(names)
    if load.verification and load.verification.columns is not None:
        verified = [resolve(name, names, "verify", source.label) for name in load.verification.columns]
        wanted = {*columns.key, columns.cursor, *columns.roles.values(), *verified}
    return {old: load.target.spelling(new) for old, new in columns.renamed.items() if new in wanted}


# Types and options


def _declared_types(load: LoadContext, source: Table, reading: Reading, columns: _Columns) -> dict[str, Type]:
    """Return the types that the source or the user has declared, by the target's names."""
    target = load.target
    options = load.options
    names = list(columns.renamed.values())
    # A code is text, even where it has only digits.
    given = {name: types.TEXT for name in options.codes if find(name, names) and not find(name, options.types)}
    given |= options.types
    if options.capture and not reading.remote:  # a batch of events may not show every column
        has_only_key = len(names) == len(columns.key)
        unshown = [name for name in given if not find(name, names) and (find(name, target.kept) or has_only_key)]
        given = {name: type for name, type in given.items() if name not in unshown}

    declared = {}
    for name, type in source.declared(list(columns.renamed)).items():
        declared[target.spelling(columns.renamed[name])] = type
    for name, type in given.items():
        declared[target.spelling(resolve(name, names, "types", source.label))] = type
    return declared


def _check_declared(target: Target, declared: dict[str, Type]) -> None:
    """Refuse a declared type that a stored column could take only by changing its values."""
    for name, type in declared.items():
        stored = target.kept[name].type if name in target.kept else types.UNKNOWN
        is_narrower = stored.kind in NUMBERS and type.kind in (Kind.INTEGER, Kind.DECIMAL)
        if types.TEXT not in (stored, type) and not is_narrower and widen(stored, type) is None:
            raise ConfigError(
                f"{target.name}.{name} holds {stored} values, which types= cannot turn into {type} without changing "
                "them. Declare it as text, or load into a new table.",
                option="types",
            )


def _options_to_remember(
    load: LoadContext, source: Table, capabilities: Capabilities, declared: Mapping[str, Type]
) -> dict[str, Any]:
    """Return the options that decide which rows load and how. A change to one has the whole source read again."""
    options = load.options
    return {
        **source.file_options,
        "types": {name: str(type) for name, type in declared.items()},
        "missing": options.missing,
        **capabilities.options,
        **options.for_quality(load.target.session.address),
        **options.model_dump(include={"connector", "deleted", "repeats", "row_security", "unnest"}, exclude_none=True),
        **options.model_dump(mode="json", include={"rename", "gone"}, exclude_defaults=True),
    }


def _may_repeat(options: LoadOptions, reading: Reading, columns: _Columns) -> bool:
    """Return whether the rows may be only new ones, with no key or cursor to tell them from stored ones."""
    is_told_apart = columns.key or columns.cursor or _is_table(reading) or options.missing == "delete"
    may_repeat = "repeats" in options.supports and not is_told_apart
    if options.repeats and not (may_repeat and options.missing == "keep"):
        raise ConfigError(
            'repeats= is for a load or fact from files, frames or a query, with missing="keep" and no key or cursor. '
            "Leave it out.",
            option=("repeats", "missing"),
        )
    return may_repeat


# Rows


def _with_window(
    load: LoadContext, source: Table, reading: Reading, extract: ExtractPlan, held: Reviewed
) -> ExtractPlan:
    """Return the plan with the rows that it reads, and what a stored row's absence from them means."""
    options = load.options
    capabilities = load.planner.capabilities
    wants_all = options.full or capabilities.reads_all
    window = _window(load, source, reading, extract, held, wants_all)
    is_table = _is_table(reading)
    absent = delete_policy(
        reads_all=window.mode == "full",
        missing=options.missing,
        has_dated_changes="effective" in extract.roles,
        is_table=is_table,
        may_be_incremental=extract.cursor is not None and extract.continues and not wants_all,
    )
    is_complete = is_table or absent != "keep" or (reading.remote is not None and options.missing != "keep")
    if reading.remote is None and absent == "keep" and options.missing != "delete" and not wants_all:
        window = window.for_incremental_file(extract.watermark, load.attempt.entry.started_at)
    return replace(extract, window=window, absent=absent, is_complete=is_complete)


def delete_policy(
    *,
    reads_all: bool,
    missing: Literal["delete", "keep"] | None,
    has_dated_changes: bool,
    is_table: bool,
    may_be_incremental: bool,
) -> DeletePolicy:
    """Return what becomes of a stored row that the source lacks. This is the manual's table of deletes."""
    if not reads_all:
        return "keep"
    if missing:
        return missing
    if has_dated_changes:
        return "keep"
    if is_table:
        return "delete"
    if may_be_incremental:  # a cursor's source, which is read whole although nobody asked for that
        return "keep"
    return "ask"


def _window(
    load: LoadContext, source: Table, reading: Reading, extract: ExtractPlan, held: Reviewed, wants_all: bool
) -> Window:
    """Return the rows to read: an interval, all of them, or those from the watermark or the lowest held row on."""
    options = load.options
    last = extract.last
    if options.interval:
        return Window("interval", *options.interval, floor=options.interval[0])
    if last is None or extract.watermark is None or wants_all or load.verification:
        return Window("full")
    if reading.remote and _must_reach_old_rows(load.target, extract, last):  # a file is read whole in any case
        return Window("full")
    held_at = lowest_cursor_values(held) if reading.remote else [None]
    read_at = datetime.fromisoformat(last.read_at)
    return from_watermark(extract.watermark, options.lookback, read_at, held_at, source.label)


def needs_old_rows(load: LoadContext, extract: ExtractPlan) -> bool:
    """Return whether the rows from the watermark on are not enough for a load, now that their columns are known."""
    last = extract.last
    if last is None or extract.window.mode != "incremental":
        return True
    has_new_columns = not extract.source_types.keys() <= load.target.kept.keys()
    return has_new_columns or extract.options != last.options


def _must_reach_old_rows(target: Target, extract: ExtractPlan, last: LoadState) -> bool:
    """Return whether something has changed for the rows before the watermark, without moving their cursor."""
    columns = extract.source_types
    has_new_columns = not (columns.items() <= last.columns.items() and columns.keys() <= target.kept.keys())
    has_stale_column = any(state != "gone" and name in columns for name, state in last.vanished.items())
    has_new_options = extract.options != last.options
    was_edited = target.rows != last.rows
    return has_new_columns or has_stale_column or has_new_options or was_edited


def _is_table(reading: Reading) -> bool:
    return reading.is_of_table or (reading.remote is not None and isinstance(reading.remote[1], TableName))
