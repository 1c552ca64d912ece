"""An aggregate's columns, and where in its base and that table's dimensions each comes from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dwtools.core.errors import ConfigError
from dwtools.core.names import AUDIT_KEY, ROW_ID, distinct, find, resolve, suggest
from dwtools.core.types import TEXT, Column
from dwtools.dialects import Session, TableName
from dwtools.dimensions.layout import CURRENT, TO
from dwtools.dimensions.lookups.members import BRIDGE
from dwtools.facts.aggregates.options import AggregateOptions, CubeOptions
from dwtools.facts.measures import Measure
from dwtools.ledger.dimensions import read_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.lookups import Reference, read_references
from dwtools.loading.target import Target
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.database import locate, table_name

LEVEL = Column("dw_level", TEXT)
TOTAL = "all"
_UNSTEADY = (CURRENT.name, TO.name, AUDIT_KEY)  # they change while the version number does not


@dataclass(frozen=True)
class Group:
    """One of the columns that `by` names: a column of the base, or an attribute of the dimension that it points to."""

    name: str  # in the aggregate
    through: Column  # of the base
    dimension: str | None = None
    attribute: Column | None = None

    @property
    def column(self) -> Column:
        return Column(self.name, (self.attribute or self.through).type)


@dataclass(frozen=True)
class Layout:
    base: Target
    dimensions: dict[str, Target]
    groups: tuple[Group, ...]
    measures: dict[str, Measure]
    is_cube: bool

    @property
    def key(self) -> list[str]:
        names = [group.name for group in self.groups]
        return [LEVEL.name, *names] if self.is_cube else names

    @property
    def through(self) -> list[Column]:
        """The base's columns that decide a row's group."""
        return list(dict.fromkeys(group.through for group in self.groups))

    @property
    def measured(self) -> list[Column]:
        return list(dict.fromkeys(self.base.columns[m.column] for m in self.measures.values() if m.column))

    @property
    def read(self) -> list[Column]:
        return list(dict.fromkeys([*self.through, *self.measured]))

    @property
    def design(self) -> dict[str, Any]:
        """The layout as the ledger stores it. An aggregate of another design must be rebuilt."""
        by = [
            [g.name, g.through.name, g.dimension, g.attribute and g.attribute.name, str(g.column.type)]
            for g in self.groups
        ]
        return {"by": by, "measures": {name: str(measure) for name, measure in self.measures.items()}}


def level_of(names: Sequence[str]) -> str:
    return ", ".join(names) or TOTAL


def levels(names: Sequence[str]) -> list[str]:
    """Return a cube's levels in the order of SQL's GROUPING(), in which a column's bit is set where it is rolled up."""
    last = len(names) - 1
    return [level_of([n for i, n in enumerate(names) if not bits >> (last - i) & 1]) for bits in range(2 ** len(names))]


def base_of(source: Table, session: Session, target: TableName) -> TableName:
    if not (
        isinstance(source, DatabaseTable) and source.is_named and source.database.address.place == session.address.place
    ):
        raise ConfigError(
            f"{target} can summarise only a table of {session.address.label}, and {source.label} is not one. "
            "Load it there first, and name that table."
        )
    name = source.existing(session)
    assert isinstance(name, TableName)
    return name


def lay_out(ledger: Ledger, name: TableName, target: Target, options: AggregateOptions) -> Layout:
    base = _open(ledger.session, name)
    references = read_references(ledger, table_name=str(name))
    named = options.by.items() if isinstance(options.by, dict) else [(None, item) for item in options.by]
    groups = []
    dimensions = dict[str, Target]()
    for given, item in named:
        if column := find(item, base.columns):
            group = Group(column, base.columns[column])
        else:
            reference, attribute = _lookup(item, base, references)
            if reference.dimension not in dimensions:
                dimensions[reference.dimension] = _dimension(ledger, reference, item)
            found = _attribute(attribute, dimensions[reference.dimension])
            group = Group(found.name, base.columns[reference.column_name], reference.dimension, found)
        groups.append(replace(group, name=target.spelling(group.name if given is None else given)))
    measures = {
        target.spelling(new): replace(m, column=m.column and resolve(m.column, base.columns, "measures", str(name)))
        for new, m in options.measures.items()
    }
    layout = Layout(base, dimensions, tuple(groups), measures, isinstance(options, CubeOptions))
    _check_names(target.name, [group.name for group in groups], list(options.measures), layout.is_cube)
    return layout


def _open(session: Session, name: TableName) -> Target:
    """Return a table to read. Unlike a load's target, it may be a view."""
    columns = {column.name: column for column in session.describe(name).columns}
    return Target(session, name, columns, session.count(session.clause(name)))


def _lookup(item: str, base: Target, references: Sequence[Reference]) -> tuple[Reference, str]:
    """Return the lookup that an item such as `patient_key.city` goes through, and the attribute that it names."""
    references = [reference for reference in references if reference.column_name in base.columns]
    for dot in (i for i, character in enumerate(item) if character == "."):
        attribute = item[dot + 1 :]
        found = _lookups_named(item[:dot].casefold(), references)
        if len(found) > 1:
            choices = " or ".join(repr(f"{r.column_name}.{attribute}") for r in found)
            raise ConfigError(
                f"{base.name} has several lookups that {item!r} in by= could mean. Write {choices}.",
                option="by",
                value=item,
            )
        if found:
            return found[0], attribute
    hint = suggest(item, base.columns)
    if "." in item:
        keys = [reference.column_name for reference in references]
        hint = suggest(item.partition(".")[0], keys) if keys else "It has no lookups: load it with dw.fact."
    raise ConfigError(
        f"{base.name} has no {'column or lookup' if '.' in item else 'column'} for {item!r} in by=. {hint}",
        option="by",
        value=item,
    )


def _lookups_named(name: str, references: Sequence[Reference]) -> list[Reference]:
    """Return the lookups whose column has a name, or else those whose dimension has, with its schema or without."""
    if by_column := [r for r in references if r.column_name.casefold() == name]:
        return by_column
    return [r for r in references if name in (r.dimension.casefold(), r.dimension.casefold().partition(".")[2])]


def _dimension(ledger: Ledger, reference: Reference, item: str) -> Target:
    if read_dimension(ledger, reference.dimension).form == BRIDGE:
        raise ConfigError(
            f"{item!r} in by= goes through the bridge {reference.dimension}, which would count a fact once for each "
            "member. Load a query that applies the weights instead.",
            option="by",
            value=item,
        )
    name, exists = locate(ledger.session, table_name(reference.dimension))
    if not exists:
        raise ConfigError(
            f"{reference.dimension}, which {item!r} in by= needs, does not exist. Load it first.",
            option="by",
            value=item,
        )
    return _open(ledger.session, name)


def _attribute(name: str, dimension: Target) -> Column:
    column = dimension.columns[resolve(name, dimension.columns, "by", str(dimension.name))]
    if column.name in _UNSTEADY:
        raise ConfigError(
            f"by= cannot name {column.name} of {dimension.name}, which changes when no fact does. "
            "Load a query instead.",
            option="by",
        )
    return column


def _check_names(target: TableName, groups: list[str], measures: list[str], is_cube: bool) -> None:
    rename = 'Give it another name with a mapping, as in by={"new_name": "column"}.'
    names = [*measures, *groups]
    for name, free in zip(names, distinct(names), strict=True):
        if name != free:
            raise ConfigError(
                f"{target} would have two columns named {name!r}: a clash in by=. {rename}", option="by", value=name
            )
        if not name or name.lower() in (AUDIT_KEY, ROW_ID, LEVEL.name) or name.lower().startswith("dw__"):
            raise ConfigError(
                f"{target} cannot have a column named {name!r}, which by= gives it. {rename}", option="by", value=name
            )
    if is_cube and len(set(levels(groups))) < len(levels(groups)):
        raise ConfigError(
            f"The levels of {target} could not be told apart, because a column is named {TOTAL!r} or has a comma "
            f"in its name. {rename}",
            value=TOTAL,
        )
