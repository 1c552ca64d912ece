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
from dwtools.core.names import DERIVED_PREFIXES, PLACEHOLDER, SOURCE_PREFIX, find, is_ours, resolve
from dwtools.core.types import Column
from dwtools.dialects import Expression
from dwtools.dimensions.options import TYPES, ScdOptions
from dwtools.ledger.dimensions import Dimension
from dwtools.loading.batch import Batch
from dwtools.loading.extract_plan import ExtractPlan
from dwtools.loading.target import Target

KEY = Column("dw_key", types.INTEGER)
DURABLE = Column("dw_durable_key", types.INTEGER)
MINI = Column("dw_mini_key", types.INTEGER)
FROM = Column("dw_valid_from", types.TIMESTAMP)
TO = Column("dw_valid_to", types.TIMESTAMP)
CURRENT = Column("dw_is_current", types.BOOLEAN)
MARK = Column(PLACEHOLDER, types.TEXT)  # what kind of placeholder a row is, or NULL for a real member
DAWN = datetime(1900, 1, 1)  # since when an adopted table's rows, and placeholders, count as valid
PASSIVE = "passive"  # the type of a cursor, date, flag or reason: kept from the change that opened the version


def covers(periods: sa.FromClause, instant: Any) -> Expression:
    """Return whether a period includes an instant."""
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
        """Return the columns that have one of some SCD types."""
        return [column for column in self.values if self.types.get(column.name, "type2") in kinds]

    @cached_property
    def attributes(self) -> list[Column]:
        """The columns in which a version describes its key."""
        columns = [column for column in self.values if column not in self.of("type4")]
        columns += map(previous_of, self.of("type3"))
        columns += map(current_of, self.of("type6"))
        if self.type5:
            columns.append(MINI)
        return [*columns, *self.leftovers]

    @cached_property
    def columns(self) -> list[Column]:
        """The columns of the table of versions, in order."""
        surrogates = [KEY, DURABLE] if self.type7 else [KEY]
        columns = [*surrogates, *self.key, *self.attributes, FROM, TO, CURRENT]
        if self.keeps_sequence:
            columns.append(SEQUENCE)
        return columns

    # A mask says which of `values` an observation carried, as in "1101". It ends at its last 1.

    def mask(self, names: Collection[str]) -> str:
        return "".join("1" if column.name in names else "0" for column in self.values).rstrip("0")

    def carried(self, mask: str) -> set[str]:
        return {column.name for column, bit in zip(self.values, mask, strict=False) if bit == "1"}

    def carries(self, mask: Expression, column: Column) -> Expression:
        return sa.func.substr(mask, self.values.index(column) + 1, 1) == "1"

    def mask_of(self, tests: dict[str, Expression]) -> Expression:
        """Return a row's mask, from a test of whether it carries each column."""
        bits = (sa.case((tests[c.name], "1"), else_="0") if c.name in tests else sa.literal("0") for c in self.values)
        return sa.func.rtrim(sa.func.concat("", *bits), "0")

    @property
    def design(self) -> dict[str, Any]:
        """The layout as the ledger stores it."""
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
    """Return the source's columns as the ledger has them."""
    columns = dimension.design.get("columns", {})
    return {n: Column(n, types.UNKNOWN if t == "unknown" else types.parse_type(t)) for n, t in columns.items()}


def lay_out(
    batch: Batch, extract: ExtractPlan, target: Target, dimension: Dimension, options: ScdOptions, is_unordered: bool
) -> Layout:
    """Return the layout that a dimension has after this load, from its batch, its table, its record and its options."""
    _refuse_reserved_names(batch, target)
    design = dimension.design
    columns = _source_columns(batch, target, dimension)
    key_names = [column.name for column in batch.key]
    values = tuple(column for name, column in columns.items() if name not in key_names)
    names = list(dict.fromkeys([*columns, *extract.source_types]))  # a narrowed verification reads only some of them

    scd_types = _passive_types(extract, dimension, key_names)
    if values or not batch.is_events:  # before any event has shown its table's columns, no name can be checked
        scd_types |= _declared_types(options, names, key_names, target)
    scd_types = _with_default_types(scd_types, options, values, columns)
    bands = _bands(options, names, values, target)

    effective = extract.roles.get("effective")
    has_ties = effective is not None and extract.cursor not in (None, effective)
    return Layout(
        key=batch.key,
        values=values,
        types=scd_types,
        bands=bands,
        # A column that is there must be kept right, so these two cannot be turned off.
        type5=options.type5 or MINI.name in target.columns,
        type7=options.type7 or design.get("type7", False),
        keeps_sequence=is_unordered or has_ties or design.get("keeps_sequence", False),
        open_end=options.open_end,
        dating=design.get("dating") if effective is None else [effective, options.time_zone],
        leftovers=_leftovers(values, scd_types, target),
        turned=_turned_to_text(values, target, dimension),
    )


def _refuse_reserved_names(batch: Batch, target: Target) -> None:
    own = [column.name for column in (KEY, DURABLE, MINI, FROM, TO, CURRENT, SEQUENCE, MARK)]
    for column in batch.columns:
        if column.name.lower() in own or column.name.lower().startswith(DERIVED_PREFIXES):
            raise ConfigError(
                f"The source of {target.name} has a column {column.name}, which a dimension has of its own. Select the "
                "other columns in a query."
            )


def _source_columns(batch: Batch, target: Target, dimension: Dimension) -> dict[str, Column]:
    """Return every column that the source has ever had, under its latest type. An adopted table's own count too."""
    columns = remembered(dimension)
    for name, stored in target.columns.items():
        if name in columns or not (dimension.design or is_ours(name)):
            columns[name] = Column(name, stored.type)
    return columns | {column.name: column for column in batch.columns}


def _passive_types(extract: ExtractPlan, dimension: Dimension, key_names: Collection[str]) -> dict[str, str]:
    """Return PASSIVE for each column that has a role in this load, or had one and has left the source."""
    former = dimension.design.get("types", {})
    gone = [name for name, scd_type in former.items() if scd_type == PASSIVE and name not in extract.source_types]
    with_role = [name for name in (extract.cursor, *extract.roles.values()) if name and name not in key_names]
    return dict.fromkeys([*gone, *with_role], PASSIVE)


def _declared_types(
    options: ScdOptions, names: list[str], key_names: Collection[str], target: Target
) -> dict[str, str]:
    """Return the SCD type of each column that an option names."""
    declared = {}
    for option in TYPES:
        for given in getattr(options, option) or ():
            name = resolve(given, names, option, f"The source of {target.name}")
            if name in key_names:
                raise ConfigError(
                    f"{name} is part of the key of {target.name}, so {option}= cannot name it.", option=option
                )
            declared[name] = option
    return declared


def _with_default_types(
    scd_types: dict[str, str], options: ScdOptions, values: Collection[Column], columns: Collection[str]
) -> dict[str, str]:
    """Add the types that follow from others.

    If `type2` is given, the unnamed columns are type 1. The copy of a column's source value has that column's type.
    """
    if options.type2 is not None:
        scd_types = {c.name: "type1" for c in values if not c.name.startswith(SOURCE_PREFIX)} | scd_types
    of_copies = {
        SOURCE_PREFIX + name: scd_type
        for name, scd_type in scd_types.items()
        if SOURCE_PREFIX + name in columns and scd_type != "type4"
    }
    return scd_types | of_copies


def _bands(
    options: ScdOptions, names: list[str], values: Collection[Column], target: Target
) -> dict[str, tuple[Decimal, ...]]:
    """Return the edges of the bands of each type 4 column."""
    bands = {found: edges for name, edges in options.type4.items() if (found := find(name, names))}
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
    return bands


def _leftovers(values: Collection[Column], scd_types: dict[str, str], target: Target) -> tuple[Column, ...]:
    """Return the stored previous and current values of columns that are no longer of type 3 or 6."""
    needed = {previous_of(column).name for column in values if scd_types.get(column.name) == "type3"}
    needed |= {current_of(column).name for column in values if scd_types.get(column.name) == "type6"}
    derived = (column for column in target.columns.values() if column.name.startswith(DERIVED_PREFIXES))
    return tuple(Column(column.name, column.type) for column in derived if column.name not in needed)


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
