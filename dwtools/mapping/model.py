"""A mapping, as plain data."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from dwtools.core.errors import ConfigError
from dwtools.core.types import INTEGER, TEXT, Column, Type

SOURCE = Column("dw_source", TEXT)
TABLE = Column("dw_source_table", TEXT)
OWN_KEY = Column("dw_source_key", TEXT)
IDENTITY: tuple[Column, ...] = (SOURCE, TABLE, OWN_KEY)  # by which a row is known from one load to the next
KEY_TEXT = f"t{IDENTITY.index(OWN_KEY)}"  # OWN_KEY in conformed rows, whose columns are t0, t1 and so on
RECORD_KEY = Column("dw_record", INTEGER)  # of a row that is still to be merged with its duplicates
RECORDS = "{}_records"
OTHERS = "*"  # in a value map: any other value, or the value as it is
BOOLEANS = ("true", "false")  # which a value map knows in any letter case, since a workbook's cell has none
_SHOWN = 25


@dataclass(frozen=True)
class Pair:
    """An entry of a value map. None is an empty cell."""

    place: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Rule:
    """A row of a mapping sheet. Its cells are trimmed, and "" if they are empty."""

    place: str  # its sheet and row
    source: str = ""
    table: str = ""
    column: str = ""
    target_table: str = ""
    target_column: str = ""
    type: str = ""
    key: str = ""
    references: str = ""
    expression: str = ""
    value_map: str = ""
    default: str = ""
    pairs: tuple[Pair, ...] = ()

    @property
    def has_input(self) -> bool:
        return bool(self.column or self.expression)


@dataclass(frozen=True)
class Field:
    """A target column."""

    name: str
    type: Type
    place: str
    is_key: bool = False
    parent: str | None = None  # the target table that it refers to
    default: Rule | None = None  # for the source tables that say nothing of it

    @property
    def is_link(self) -> bool:
        """Whether its sources give their own keys, for which the target has others."""
        return self.is_key or self.parent is not None


@dataclass(frozen=True)
class SourceTable:
    """What one source table gives to one target table."""

    source: str
    table: str
    rules: dict[str, Rule]  # by target column
    parents: dict[str, str] = field(default_factory=dict)  # by reference, the table of this source that it points to
    declared: dict[str, Type] = field(default_factory=dict)  # by source column in lower case, as expressions read it
    implied: dict[str, Type] = field(default_factory=dict)  # likewise, if neither that nor its source gives a type

    @property
    def identity(self) -> tuple[str, str]:
        """Its source and table, as `dw_source` and `dw_source_table` have them."""
        return self.source.lower(), self.table.lower()

    @property
    def label(self) -> str:
        return f"{self.source}:{self.table}"

    @property
    def place(self) -> str:
        return next(iter(self.rules.values())).place

    def gives(self, field: Field) -> bool:
        """Return whether its rows get a value in a target column. A default counts."""
        rule = self.rules.get(field.name)
        return bool(field.default or (rule and (rule.has_input or rule.default)))


@dataclass(frozen=True)
class TargetTable:
    """A target table."""

    name: str
    fields: tuple[Field, ...]
    source_tables: tuple[SourceTable, ...]

    @property
    def key(self) -> Field:
        return next(field for field in self.fields if field.is_key)

    @property
    def attributes(self) -> list[Field]:
        return [field for field in self.fields if not field.is_key]

    @property
    def references(self) -> list[Field]:
        return [field for field in self.fields if field.parent]

    def references_to(self, tables: Collection[str]) -> list[Field]:
        return [field for field in self.references if field.parent in tables]

    @property
    def conformed_columns(self) -> tuple[Column, ...]:
        """The columns of its conformed rows, in which a reference is still the source's own key."""
        own = (Column(field.name, TEXT if field.parent else field.type) for field in self.attributes)
        return (*IDENTITY, *own)

    @property
    def parents(self) -> list[str]:
        return list(dict.fromkeys(f.parent for f in self.fields if f.parent and f.parent != self.name))


@dataclass(frozen=True)
class Mapping:
    label: str
    target_tables: dict[str, TargetTable]  # each after those that it refers to

    @property
    def sources(self) -> list[str]:
        named = [
            source_table.source
            for target_table in self.target_tables.values()
            for source_table in target_table.source_tables
        ]
        return list(dict.fromkeys(named))


class MappingError(ConfigError):
    """All that is wrong with a mapping, a line for each."""

    def __init__(self, label: str, problems: Iterable[str]) -> None:
        self.problems = tuple(dict.fromkeys(problems))
        lines = [f"{label}, {problem}" for problem in self.problems[:_SHOWN]]
        if len(self.problems) > _SHOWN:
            lines.append(f"There are {len(self.problems) - _SHOWN} more. See dw.check_mapping.")
        super().__init__("\n".join(lines))
