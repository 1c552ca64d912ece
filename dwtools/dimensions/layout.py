"""A dimension's columns, and what each does when its value changes."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any

import sqlalchemy as sa

from dwtools.capture.feed import SEQUENCE
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import PLACEHOLDER, SOURCE_PREFIX, find, is_ours, resolve
from dwtools.core.types import Column
from dwtools.dialects import Expression
from dwtools.dimensions.options import TYPES, ScdOptions
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.batch import Batch
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.target import Target

KEY, DURABLE, MINI = (Column(name, types.INTEGER) for name in ("dw_key", "dw_durable_key", "dw_mini_key"))
FROM, TO = (Column(name, types.TIMESTAMP) for name in ("dw_valid_from", "dw_valid_to"))
CURRENT = Column("dw_is_current", types.BOOLEAN)
MARK = Column(PLACEHOLDER, types.TEXT)
DAWN = datetime(1900, 1, 1)  # since when an adopted table's rows, and placeholders, count as valid
_DERIVED = ("dw_previous_", "dw_current_")
PASSIVE = "passive"  # the type of a cursor, date, flag or reason: kept from the change that opened the version


def covers(periods: sa.FromClause, instant: Any) -> Expression:
    return sa.and_(periods.c[FROM.name] <= instant, periods.c[TO.name] > instant)


def previous_of(column: Column) -> Column:
    return Column(f"dw_previous_{column.name}", column.type)


def current_of(column: Column) -> Column:
    return Column(f"dw_current_{column.name}", column.type)


@dataclass(frozen=True)
class Layout:
    key: tuple[Column, ...]
    values: tuple[Column, ...]  # all the others that the source ever had, in the order of their first coming
    types: dict[str, str]  # of those that are not type 2
    bands: dict[str, tuple[Decimal, ...]]
    type5: bool
    type7: bool
    keeps_sequence: bool  # to settle changes of one date that come in different loads
    open_end: datetime
    dating: list[str | None] | None  # the column and the zone that have dated changes
    leftovers: tuple[Column, ...]  # of types that a column no longer has. They are kept empty.
    turned: dict[str, tuple[str, int]]  # columns turned to text, each with its former type and the last `dw_key` then

    def of(self, *kinds: str) -> list[Column]:
        return [column for column in self.values if self.types.get(column.name, "type2") in kinds]

    @cached_property
    def attributes(self) -> list[Column]:
        """What a version says of its key."""
        return [
            *(column for column in self.values if column not in self.of("type4")),
            *map(previous_of, self.of("type3")),
            *map(current_of, self.of("type6")),
            *[MINI] * self.type5,
            *self.leftovers,
        ]

    @cached_property
    def columns(self) -> list[Column]:
        ours = [FROM, TO, CURRENT, *[SEQUENCE] * self.keeps_sequence]
        return [KEY, *[DURABLE] * self.type7, *self.key, *self.attributes, *ours]

    # A mask says which of `values` an observation carried, as in "1101". It ends at its last 1.

    def mask(self, names: Collection[str]) -> str:
        return "".join("1" if column.name in names else "0" for column in self.values).rstrip("0")

    def carried(self, mask: str) -> set[str]:
        return {column.name for column, bit in zip(self.values, mask, strict=False) if bit == "1"}

    def carries(self, mask: Expression, column: Column) -> Expression:
        return sa.func.substr(mask, self.values.index(column) + 1, 1) == "1"

    def mask_of(self, tests: dict[str, Expression]) -> Expression:
        bits = (sa.case((tests[c.name], "1"), else_="0") if c.name in tests else sa.literal("0") for c in self.values)
        return sa.func.rtrim(sa.func.concat("", *bits), "0")

    @property
    def design(self) -> dict[str, Any]:
        """What the ledger keeps of it."""
        return {
            "columns": {column.name: str(column.type) for column in self.values},
            "types": self.types,
            "bands": {name: [format(edge, "f") for edge in edges] for name, edges in self.bands.items()},
            "type5": self.type5,
            "type7": self.type7,
            "keeps_sequence": self.keeps_sequence,
            "dating": self.dating,
            "open_end": self.open_end.isoformat(),
            "turned": {name: list(former) for name, former in self.turned.items()},
        }


def remembered(dimension: Dimension) -> dict[str, Column]:
    columns = dimension.design.get("columns", {})
    return {n: Column(n, types.UNKNOWN if t == "unknown" else types.parse_type(t)) for n, t in columns.items()}


def lay_out(
    batch: Batch, extract: ExtractPlan, target: Target, dimension: Dimension, options: ScdOptions, is_unordered: bool
) -> Layout:
    if taken := [column.name for column in batch.columns if _is_reserved(column.name)]:
        raise ConfigError(
            f"The source of {target.name} has a column {taken[0]}, which a dimension has of its own. Select the other "
            "columns in a query."
        )
    known = remembered(dimension)
    design = dimension.design
    keys = [column.name for column in batch.key]
    stored = {name: Column(name, c.type) for name, c in target.columns.items() if name in known or not is_ours(name)}
    found = known | {name: c for name, c in stored.items() if name in known or not design}
    found |= {column.name: column for column in batch.columns}
    values = tuple(column for name, column in found.items() if name not in keys)
    # A narrowed verification reads only some of the source's columns.
    names = list(dict.fromkeys([*found, *extract.source_types]))

    passive = [extract.cursor, *extract.roles.values()]
    kinds = {
        n: PASSIVE for n, kind in design.get("types", {}).items() if kind == PASSIVE and n not in extract.source_types
    }
    kinds |= {name: PASSIVE for name in passive if name and name not in keys}
    for option in TYPES:
        # Before any event has shown its table's columns, no name can be checked.
        given = getattr(options, option) or () if values or not batch.is_events else ()
        for name in (resolve(name, names, option, f"The source of {target.name}") for name in given):
            if name in keys:
                raise ConfigError(
                    f"{name} is part of the key of {target.name}, so {option}= cannot name it.", option=option
                )
            kinds[name] = option
    if options.type2 is not None:
        kinds = {c.name: "type1" for c in values if not c.name.startswith(SOURCE_PREFIX)} | kinds
    kinds |= {
        SOURCE_PREFIX + name: kind for name, kind in kinds.items() if SOURCE_PREFIX + name in found and kind != "type4"
    }
    bands = {str(find(name, names)): edges for name, edges in options.type4.items() if find(name, names)}
    for column in values:
        if column.name in bands and column.name in target.columns:
            raise ConfigError(
                f"{target.name} already has a column {column.name}, so type4= needs a new table.", option="type4"
            )
        if bands.get(column.name) and column.type.kind not in {*types.NUMBERS, types.Kind.UNKNOWN}:
            raise ConfigError(
                f"type4= can band only numbers, and {column.name} holds {column.type}. Declare its type with types=.",
                option=("type4", "types"),
            )
    has_ties = "effective" in extract.roles and extract.cursor not in (None, extract.roles["effective"])
    keeps_sequence = is_unordered or has_ties or design.get("keeps_sequence", False)
    dating = [extract.roles["effective"], options.time_zone] if "effective" in extract.roles else design.get("dating")
    derived = {
        make(c).name
        for c in values
        for make, kind in ((previous_of, "type3"), (current_of, "type6"))
        if kinds.get(c.name) == kind
    }
    leftovers = tuple(
        Column(n, c.type) for n, c in target.columns.items() if n.startswith(_DERIVED) and n not in derived
    )
    # A column that is there must be kept right, so these two cannot be turned off.
    type5 = options.type5 or MINI.name in target.columns
    type7 = options.type7 or design.get("type7", False)
    turned = _turned_to_text(values, target, dimension)
    return Layout(
        batch.key, values, kinds, bands, type5, type7, keeps_sequence, options.open_end, dating, leftovers, turned
    )


def _turned_to_text(values: Collection[Column], target: Target, dimension: Dimension) -> dict[str, tuple[str, int]]:
    """Return the columns that this load or an earlier one turns to text, after they held values of another type."""
    turned = {name: (type, last_key) for name, (type, last_key) in dimension.design.get("turned", {}).items()}
    # The ledger comes first, since a load that failed may have altered the table.
    before = target.columns | remembered(dimension)
    last_key = dimension.last_key if dimension.design else dimension.last_key + target.rows
    for column in values:
        former = before.get(column.name, column).type
        if target.rows and column.type == types.TEXT and former not in (types.TEXT, types.UNKNOWN):
            turned[column.name] = (str(former), last_key)
    return turned


def _is_reserved(name: str) -> bool:
    own = [column.name for column in (KEY, DURABLE, MINI, FROM, TO, CURRENT, SEQUENCE, MARK)]
    return name.lower() in own or name.lower().startswith(_DERIVED)


def redesign(layout: Layout, dimension: Dimension) -> tuple[bool, str | None]:
    """Whether every key's history must be worked out again and, if that could lose some of it, what changed."""
    if not (old := dimension.design):
        return False, None
    new = layout.design
    for name in old["columns"]:
        was, now = (design["types"].get(name, "type2") for design in (old, new))
        if was != now:
            was, now = ("a cursor, date, flag or reason" if kind == PASSIVE else kind for kind in (was, now))
            return True, f"has {name} as {was}, not as {now}"
        if old["bands"].get(name) != new["bands"].get(name):
            return True, f"has other bands for {name}"
    if old["dating"] not in (None, new["dating"]):
        return (
            False,
            f"has its changes dated by {old['dating'][0]} in {old['dating'][1] or 'UTC'}, and those dates stay",
        )
    if old["open_end"] != new["open_end"]:
        return True, f"has the open end {old['open_end'].removesuffix('T00:00:00')}"
    return (old["type5"], old["type7"]) != (new["type5"], new["type7"]), None
