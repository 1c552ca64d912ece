"""What a load will read and what its source's silence means, settled before a row is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal

from dwtools.capture.feed import EVENT_COLUMNS
from dwtools.capture.points import to_point
from dwtools.capture.window import Window, from_watermark
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import AUDIT_KEY, CURSOR_NAME, ROW_ID, find, resolve
from dwtools.core.types import NUMBERS, Kind, Type, widen
from dwtools.dialects import Point, Rows, TableName
from dwtools.ledger.positions import LoadState, Owner, Position, Staleness
from dwtools.loading import ownership
from dwtools.loading.options import LoadOptions
from dwtools.loading.renaming import new_names
from dwtools.loading.target import BOOKKEEPING, Target
from dwtools.tables import Table
from dwtools.tables.conversion.text import Habits
from dwtools.tables.table import Reading, check_names


@dataclass(frozen=True)
class Capabilities:
    """What a kind of load asks of the capture."""

    kind: str = "load"
    options: Mapping[str, Any] = field(default_factory=dict)  # its own, to be remembered
    roles: Mapping[str, str] = field(
        default_factory=dict
    )  # the columns that it cannot do without, by option and number
    instant: datetime | None = None  # the rows are a snapshot of this
    reads_all: bool = False
    has_history: bool = False  # so it must know each row again, and no other kind of load may take its table
    has_members: bool = False  # likewise, since facts may point to its rows
    is_partial: bool = False  # a row may give only some of its key's values, so a later one need not replace it
    picks_interval: bool = False  # by itself, and so without a cursor
    keys: tuple[str, ...] | None = None  # the columns that are typed as keys are, if they are not just the key
    texts: tuple[str, ...] = ()  # columns that are text where the source declares no type, whatever they look like

    @property
    def keeps(self) -> Literal["history", "members"] | None:
        """What its table holds that another kind of load would destroy."""
        if self.has_history:
            return "history"
        return "members" if self.has_members else None


@dataclass(frozen=True)
class Verification:
    """Marks a pass that reads the whole source whatever the watermark, or just some of its columns or keys."""

    columns: tuple[str, ...] | None = None  # beside the key and the cursor
    keys: Rows | None = None


@dataclass(frozen=True)
class ExtractPlan:
    """Column names are spelled as the target has them."""

    names: dict[str, str]  # the columns to read, by the source's own names
    key: list[str]
    cursor: str | None
    declared: dict[str, Type]
    source_types: dict[str, str]
    options: dict[str, Any]
    owner: Owner
    last: LoadState | None  # None if the table starts afresh
    watermark: Point | None  # before this load
    window: Window
    absent: Literal["delete", "keep", "ask"]  # what a stored row's absence from the batch means
    is_complete: bool  # the source holds all its rows, though this window may not, so none needs carrying
    roles: dict[str, str]
    continues: bool  # with the last load's cursor or feed
    may_repeat: bool  # its rows may be only the news, and have no key or cursor to tell them from stored ones
    copies: dict[str, str]  # renamed columns that the table also has under the source's name, each with its new name
    stale: dict[str, Staleness] = field(default_factory=dict)  # columns that are stale in the source, by its own names

    @property
    def habits(self) -> Habits:
        return Habits(self.last.date_order, self.last.decimal) if self.last else Habits()

    @property
    def has_new_rules(self) -> bool:
        """Whether rows are judged otherwise than in the last load."""
        names = ("types", "screens", "codes", "unresolved_codes", "unresolved_references")
        return self.last is None or any(self.options.get(name) != self.last.options.get(name) for name in names)

    @property
    def truncations(self) -> list[tuple[int, datetime]]:
        known = self.last.truncations if self.last and self.continues else []
        return [(sequence, datetime.fromisoformat(time)) for sequence, time in known]


def settle(
    source: Table,
    reading: Reading,
    target: Target,
    position: Position | None,
    held: list[Point | None],
    options: LoadOptions,
    capabilities: Capabilities,
    verification: Verification | None,
    now: datetime,
) -> ExtractPlan:
    if find(ROW_ID, reading.names) and not find(AUDIT_KEY, reading.names):
        raise ConfigError(f"{source.label} has a column {ROW_ID}, which is a name that dwtools uses. Rename it.")
    sent = [column for column in reading.columns if column.name.lower() not in BOOKKEEPING]
    check_names(source.label, [column.name for column in sent])
    rename = options.rename if source.is_whole else {}
    shows_all = not options.capture or reading.remote is not None
    renamed = new_names(source.label, [column.name for column in sent], rename, shows_all)
    columns = [replace(column, name=renamed[column.name]) for column in sent]
    own = [column.name for column in columns]
    check_names(source.label, own)
    key = _key(source, reading, renamed, options)
    cursor = _cursor(source, own, options, capabilities)
    named = {**capabilities.roles, **({"deleted": options.deleted} if options.deleted else {})}
    roles = {option: resolve(name, own, option.split()[0], source.label) for option, name in named.items()}
    if not key and (options.deleted or options.capture or capabilities.has_history):
        raise ConfigError(
            f"{source.label} has no primary key, and this load must know each row again. Name key=.", option="key"
        )
    if options.capture and (taken := [c.name for c in EVENT_COLUMNS if find(c.name, own)]):
        raise ConfigError(f"{source.label} has a column {taken[0]}, which is a name that dwtools uses. Rename it.")
    # A code is text, even where it has only digits.
    given = {
        name: types.TEXT for name in options.codes if find(name, own) and not find(name, options.types)
    } | options.types
    if options.capture and not reading.remote:  # a batch of events may not show every column
        given = {n: t for n, t in given.items() if find(n, own) or not (find(n, target.kept) or len(own) == len(key))}
    declared = {target.spelling(renamed[name]): type for name, type in source.declared(list(renamed)).items()}
    declared |= {target.spelling(resolve(name, own, "types", source.label)): type for name, type in given.items()}
    source_types = {target.spelling(column.name): str(column.type) for column in columns}
    copies = _copies(renamed, target)
    source_types |= {name: source_types[original] for name, original in copies.items()}
    declared |= {name: declared[original] for name, original in copies.items() if original in declared}
    chosen = dict(source.file_options)
    chosen |= {"types": {name: str(type) for name, type in declared.items()}, "missing": options.missing}
    chosen |= {
        **capabilities.options,
        **options.for_quality(target.session.address),
        **options.model_dump(include={"connector", "deleted", "repeats", "row_security"}, exclude_none=True),
        **options.model_dump(mode="json", include={"rename", "gone"}, exclude_defaults=True),
    }

    owner = ownership.describe(reading, target, capabilities.kind, key, cursor, options.capture, capabilities.keeps)
    position = ownership.claim(target, position, owner, options.adopt)
    last = position.state if position else None
    _check_declared(target, declared)
    continues = (
        position is not None and position.owner.cursor == owner.cursor and position.owner.capture == owner.capture
    )
    watermark = to_point(position.watermark) if position and position.watermark and continues and target.rows else None

    is_table = reading.remote is not None and isinstance(reading.remote[1], TableName)
    window, is_asked = Window("full"), options.full or capabilities.reads_all
    if options.interval:
        window = Window("interval", *options.interval, floor=options.interval[0])
    elif last and watermark is not None and not is_asked and not verification:
        # New columns, types or options must reach the old rows, as must a table that was changed behind our back.
        # A file is always read whole, so there they do anyway.
        is_same = source_types.items() <= last.columns.items() and source_types.keys() <= target.kept.keys()
        # So must the values of a column that was copied while it was stale: mending it need not move the cursor.
        if any(state != "gone" and name in source_types for name, state in last.vanished.items()):
            is_same = False
        if reading.remote is None or (is_same and chosen == last.options and target.rows == last.rows):
            again, read_at = held if reading.remote else [None], datetime.fromisoformat(last.read_at)
            window = from_watermark(watermark, options.lookback, read_at, again, source.label)

    absent: Literal["delete", "keep", "ask"] = "keep"
    if window.mode == "full":
        # A cursor's source may hold only the news, so a full read that nobody asked for says nothing of absent rows.
        unasked = cursor is not None and continues and not is_asked
        absent = options.missing or ("delete" if is_table else "keep" if unasked else "ask")
        absent = options.missing or "keep" if "effective" in roles else absent
    is_complete = is_table or absent != "keep" or (reading.remote is not None and options.missing != "keep")
    if reading.remote is None and absent == "keep" and options.missing != "delete" and not is_asked:
        window = window.for_news(watermark, now)

    window = replace(window, instant=capabilities.instant)
    may_repeat = capabilities.kind in ("load", "fact") and not (
        key or cursor or is_table or options.missing == "delete"
    )
    if options.repeats and not (may_repeat and options.missing == "keep"):
        raise ConfigError(
            'repeats= is for a load or fact from files, frames or a query, with missing="keep" and no key or cursor. '
            "Leave it out.",
            option=("repeats", "missing"),
        )

    if verification and verification.columns is not None:
        wanted = {
            *key,
            cursor,
            *roles.values(),
            *(resolve(name, own, "verify", source.label) for name in verification.columns),
        }
        own = [name for name in own if name in wanted]
        copies = {}
    names = {old: target.spelling(new) for old, new in renamed.items() if new in own}
    key = [target.spelling(name) for name in key]
    cursor = cursor and target.spelling(cursor)
    roles = {option: target.spelling(name) for option, name in roles.items()}
    read = (window, absent, is_complete, roles, continues, may_repeat, copies)
    return ExtractPlan(names, key, cursor, declared, source_types, chosen, owner, last, watermark, *read)


def _copies(renamed: Mapping[str, str], target: Target) -> dict[str, str]:
    """Return the columns that a load added before it was told of their renaming. They are kept up to date too."""
    stored_names = list(renamed.values())
    return {
        target.spelling(old): target.spelling(new)
        for old, new in renamed.items()
        if find(old, target.kept) and find(new, target.kept) and not find(old, stored_names)
    }


def _key(source: Table, reading: Reading, renamed: Mapping[str, str], options: LoadOptions) -> list[str]:
    if options.key is not None:
        names = list(renamed.values())
        return list(dict.fromkeys(resolve(name, names, "key", source.label) for name in options.key))
    return [renamed[name] for name in reading.usual_key if name in renamed]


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


def _check_declared(target: Target, declared: dict[str, Type]) -> None:
    for name, type in declared.items():
        stored = target.kept[name].type if name in target.kept else types.UNKNOWN
        is_narrower = stored.kind in NUMBERS and type.kind in (Kind.INTEGER, Kind.DECIMAL)
        if types.TEXT not in (stored, type) and not is_narrower and widen(stored, type) is None:
            raise ConfigError(
                f"{target.name}.{name} holds {stored} values, which types= cannot turn into {type} without changing "
                "them. Declare it as text, or load into a new table.",
                option="types",
            )
