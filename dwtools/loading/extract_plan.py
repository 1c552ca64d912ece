"""What a load will read, and what it means if a stored row is not among that. It is settled before a row is read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from dwtools.capture.feed import Feed, TableFeed
from dwtools.capture.window import Window
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import Column, Type
from dwtools.dialects import Point, Rows
from dwtools.hashing.keyed import Secret
from dwtools.ledger.positions import LoadState, Owner, Staleness
from dwtools.tables import Table
from dwtools.tables.conversion.text import ParseFormat

# What becomes of a stored row that the batch lacks. With "ask", the load halts if there is one.
DeletePolicy = Literal["delete", "keep", "ask"]


@dataclass(frozen=True)
class Capabilities:
    """What a kind of load asks of the extract, and what it keeps."""

    kind: str = "load"
    options: Mapping[str, Any] = field(default_factory=dict)  # its own, to be remembered
    roles: Mapping[str, str] = field(default_factory=dict)  # the columns that it needs, by option and number
    reads_all: bool = False
    has_history: bool = False  # so it must know each row again, and no other kind of load may take its table
    current_flag: Column | None = None  # with history, the column that marks each key's current row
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
    """Marks a load that reads the whole source whatever the watermark, or just some of its columns or keys."""

    columns: tuple[str, ...] | None = None  # beside the key and the cursor
    keys: Rows | None = None


@dataclass(frozen=True)
class ExtractPlan:
    """What to read of a source, and how to take it. Column names are spelled as the target has them."""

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
    absent: DeletePolicy
    is_complete: bool  # the source has all its rows, even outside this window, so a held row can be read again
    roles: dict[str, str]
    continues: bool  # with the last load's cursor or feed
    may_repeat: bool  # its rows may be only the new ones, and have no key or cursor to tell them from stored ones
    copies: dict[str, str]  # renamed columns that the table also has under the source's name, each with its new name
    stale: dict[str, Staleness] = field(default_factory=dict)  # columns that are stale in the source, by its own names

    @property
    def parse_format(self) -> ParseFormat:
        return ParseFormat(self.last.date_order, self.last.decimal) if self.last else ParseFormat()

    @property
    def has_new_rules(self) -> bool:
        """Whether rows are judged otherwise than in the last load."""
        names = ("types", "screens", "codes", "unresolved_codes", "unresolved_references")
        return self.last is None or any(self.options.get(name) != self.last.options.get(name) for name in names)

    @property
    def truncations(self) -> list[tuple[int, datetime]]:
        known = self.last.truncations if self.last and self.continues else []
        return [(sequence, datetime.fromisoformat(time)) for sequence, time in known]


@dataclass(frozen=True)
class Protection:
    """Which of a load's columns are masked, and which are hashed."""

    sensitive: Sensitive
    hashed: tuple[str, ...]  # the columns that this load must hash, as the target spells them
    secret: Secret | None


def reads_events(source: Table, verification: Verification | None) -> bool:
    """Return whether a load reads change events. A verification reads the live table instead, if there is one."""
    return isinstance(source, Feed) and not (verification and isinstance(source, TableFeed))
