"""The surrogate key pipeline: all of one load's lookups."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import ConfigError, OwnershipError
from dwtools.core.names import ROW_ID, find, resolve
from dwtools.core.types import Column
from dwtools.dialects import Expression, TableName, Workspace
from dwtools.dimensions.layout import KEY
from dwtools.dimensions.lookups.guards import refuse_moved_lookup
from dwtools.dimensions.lookups.key_lookup import KeyLookup, Misses
from dwtools.dimensions.lookups.members import BRIDGE, CALENDARS, Members
from dwtools.dimensions.observations import no_date
from dwtools.facts.lookup import KeyedOptions, Lookup
from dwtools.ledger.lookups import Reference, read_references, write_references
from dwtools.loading.attempt import Attempt
from dwtools.loading.batch import GONE, carries, holding
from dwtools.loading.target import Target
from dwtools.tables import DatabaseTable
from dwtools.tables.database import locate, table_name


def _place_of(lookup: Lookup, attempt: Attempt, registered: str | None) -> TableName:
    """Return the table that a lookup names.

    A bare name means the dimension in the fact's own schema, if there is one and the name has not meant another.
    """
    session = attempt.ledger.session
    table = lookup.table
    if not isinstance(table, DatabaseTable):
        named = locate(session, table_name(lookup.name))[0]
        if attempt.name.schema and "." not in lookup.name and str(named) != registered:
            own, exists = locate(session, TableName(lookup.name, attempt.name.schema))
            return own if exists else named
        return named
    if table.database.address.place != session.address.place:
        raise ConfigError(f"{table.label} is not in {session.address.label}. Copy it there with dw.replicate first.")
    assert isinstance(table.relation, TableName)
    return locate(session, table.relation)[0]


def find_leftovers(target: Target, named: Iterable[str], registered: Iterable[Reference]) -> list[Reference]:
    """Return the lookups whose columns are still in a table, though they are not among those that its load names."""
    columns = set(map(target.spelling, named))
    return [each for each in registered if each.column_name in target.columns and each.column_name not in columns]


def _all_lookups(
    target: Target, options: KeyedOptions, registered: Sequence[Reference]
) -> tuple[dict[str, Lookup], list[Reference]]:
    """Return the lookups that the options name and those that are left over, and the latter's references.

    A key that is in the table must be kept right, so a lookup lasts as long as its column.
    """
    lookups = {target.spelling(name): lookup for name, lookup in options.dimensions.items()}
    leftovers = find_leftovers(target, options.dimensions, registered)
    for reference in leftovers:
        on = {column: part for part, column in reference.on.items()}
        lookups[reference.column_name] = Lookup(reference.dimension, on, reference.at, reference.unknown)
    return lookups, leftovers


def _refuse_filled_columns(table: str, target: Target, new_lookups: Iterable[str]) -> None:
    """Stop a new lookup from overwriting a column that something else has filled."""
    for name in new_lookups:
        if name in target.columns and target.has_values(name):
            raise OwnershipError(
                f"{table}.{name} has values that no lookup gave. Use another name, or adopt=True.", option="adopt"
            )


def _refuse_moved_lookups(
    attempt: Attempt, target: Target, registered: Sequence[Reference], places: Mapping[str, TableName]
) -> None:
    for reference in registered:
        name = reference.column_name
        if name in target.columns and str(places[name]) != reference.dimension and target.has_values(name):
            refuse_moved_lookup(attempt.ledger, reference, str(places[name]))


@dataclass
class KeyPipeline:
    """A table's lookups, each by the name of the column that gets its keys. `open` makes one."""

    workspace: Workspace
    attempt: Attempt
    options: KeyedOptions
    at: str | None  # the column whose time picks the versions, unless a lookup has its own
    registered: list[Reference]  # the lookups as the ledger has them
    leftovers: list[Reference]  # those of them that the options no longer name, but whose columns are still there
    lookups: dict[str, Lookup]
    places: dict[str, TableName]  # each lookup's dimension
    held: dict[str, int] = field(default_factory=dict)  # how many rows each lookup has held

    # Set by `read_dimensions`:
    dimensions: dict[TableName, Members] = field(default_factory=dict)
    members: dict[str, Members] = field(default_factory=dict)  # the same, by lookup
    on: dict[str, list[str]] = field(default_factory=dict)  # the table's columns that hold each one's natural key

    @classmethod
    def open(cls, workspace: Workspace, attempt: Attempt, options: KeyedOptions, at: str | None) -> "KeyPipeline":
        """Check a table's lookups, lock their dimensions and the table's own rows, and read the dimensions."""
        name = attempt.entry.table_name
        target = attempt.target()
        registered = read_references(attempt.ledger, table_name=name)
        lookups, leftovers = _all_lookups(target, options, registered)
        former = {reference.column_name: reference.dimension for reference in registered}
        if not options.adopt:
            _refuse_filled_columns(name, target, lookups.keys() - former.keys())
        places = {column: _place_of(lookup, attempt, former.get(column)) for column, lookup in lookups.items()}
        if name.casefold() in (str(place).casefold() for place in places.values()):
            raise ConfigError(f"{name} cannot look its keys up in itself. Name a dimension.")

        locked: list[TableName | str] = list(places.values())
        if options.function == BRIDGE:  # facts look their keys up in it, as in a dimension
            locked.append(name)
        attempt.hold("members", *locked)
        attempt.hold("rows", name)
        pipeline = cls(workspace, attempt, options, at, registered, leftovers, lookups, places)
        pipeline.read_dimensions()
        if not options.adopt:
            _refuse_moved_lookups(attempt, target, registered, places)
        return pipeline

    @property
    def name(self) -> str:
        return self.attempt.entry.table_name

    def read_dimensions(self) -> None:
        """Read the dimensions as they are now."""
        places = dict.fromkeys(self.places.values())
        self.dimensions = {place: Members.open(self.workspace, self.attempt.ledger, place) for place in places}
        self.members = {name: self.dimensions[place] for name, place in self.places.items()}
        self.on = {
            name: self.lookups[name].columns([column.name for column in members.key], members.name)
            for name, members in self.members.items()
        }

    def time_of(self, name: str) -> str | None:
        """Return the column whose time picks a lookup's version. A calendar has no versions."""
        if self.members[name].dimension.form in CALENDARS:
            return None
        return self.lookups[name].at or self.at

    @property
    def needed(self) -> dict[str, str]:
        """The columns that the lookups read, by option and number."""
        pairs = [("on", column) for on in self.on.values() for column in on]
        pairs += [("at", column) for column in (self.at, *map(self.time_of, self.lookups)) if column]
        return {f"{option} {i}": column for i, (option, column) in enumerate(pairs)}

    @property
    def texts(self) -> tuple[str, ...]:
        """The columns that are looked up in a key of text, and so must be read as text."""
        pairs = (pair for name, on in self.on.items() for pair in zip(on, self.members[name].key, strict=True))
        return tuple(column for column, part in pairs if part.type == types.TEXT)

    def reference(self, name: str, columns: Sequence[str], key: Sequence[Column]) -> Reference:
        """Return a lookup as the ledger is to have it, for a source with these columns and this key."""
        members = self.members[name]
        at = self.time_of(name)
        on = {
            part.name.casefold(): resolve(column, columns, "on", f"The source of {self.name}")
            for part, column in zip(members.key, self.on[name], strict=True)
        }
        return Reference(
            table_name=self.name,
            column_name=name,
            dimension=members.name,
            on=on,
            at=at and find(at, columns),
            time_zone=self.options.time_zone,
            unknown=self.lookups[name].unknown,
            key=[column.name for column in key] or [ROW_ID],
            kind=self.options.function,
        )

    def references(self, columns: Sequence[Column], key: Sequence[Column]) -> list[Reference]:
        names = [column.name for column in columns]
        if taken := [name for name in self.lookups if find(name, names)]:
            raise ConfigError(
                f"The source of {self.name} has a column {taken[0]}, and keeps it. Give the lookup another name, "
                f"such as {taken[0].removesuffix('_id')}_dw_key."
            )
        for at in filter(None, map(self.time_of, self.lookups)):
            resolve(at, names, "at", f"The source of {self.name}")
        return [self.reference(name, names, key) for name in self.lookups]

    def hold(self, rows: sa.FromClause, columns: Sequence[Column]) -> sa.FromClause:
        """Return the rows, with those held that a lookup cannot place. A lookup that lacks a column is passed over."""
        by_name = {column.name: column for column in columns}
        for name, members in self.members.items():
            if not all(find(column, by_name) for column in self.on[name]):
                continue
            reference = self.reference(name, list(by_name), ())
            given = sa.and_(~rows.c[GONE], *(carries(rows, column) for column in reference.on.values()))
            reasons = self._reasons(KeyLookup(members, reference, rows, by_name, given), by_name)
            if not reasons:
                continue
            reason = sa.case((given, sa.case(*reasons)))
            if count := self.workspace.count(rows, reason.is_not(None)):
                self.held[name] = count
                rows = self.workspace.keep(holding(rows, reason))
        return rows

    def _reasons(self, lookup: KeyLookup, columns: Mapping[str, Column]) -> list[tuple[Expression, str]]:
        """Return each test by which a lookup holds a row, with its reason."""
        reference = lookup.reference
        members = lookup.members
        reasons: list[tuple[Expression, str]] = []
        on = ", ".join(reference.on.values())
        rows = lookup.rows
        if reference.at and columns[reference.at].type == types.TEXT:
            is_unread = rows.c[reference.at].is_not(None) & lookup.at.is_(None)
            reasons.append((is_unread, no_date(reference.at)))
        if reference.unknown == "suspend":
            is_missing = lookup.find_missing()
            reasons.append((is_missing, f"{members.name} has no member for its {on}. Load that, or correct it."))
        elif lookup.infers and lookup.may_misfit:
            kinds = ", ".join(str(column.type) for column in members.key)
            reasons.append((~lookup.fits, f"Its {on} cannot be a key of {members.name} ({kinds}). Correct it."))
        return reasons

    def join(
        self, references: Sequence[Reference], rows: sa.FromClause, columns: Sequence[Column], *where: Expression
    ) -> tuple[sa.FromClause, dict[str, Misses]]:
        """Return the rows with their keys, which are sure for those that meet `where`, and each lookup's misses."""
        by_name = {column.name: column for column in columns}
        joined = rows
        keys = []
        misses = {}
        for reference in references:
            name = reference.column_name
            lookup = KeyLookup(self.members[name], reference, rows, by_name, *where)
            found, missed = lookup.resolve()
            misses[name] = replace(missed, held=self.held.get(name, 0))
            joined, key = lookup.join(joined, found)
            keys.append(key)
        return self.workspace.view(sa.select(rows, *keys).select_from(joined)), misses

    @property
    def columns(self) -> list[Column]:
        return [Column(name, KEY.type) for name in self.lookups]

    def record(self, references: Sequence[Reference]) -> None:
        for members in self.dimensions.values():
            members.record(self.attempt.ledger)
        if sorted(references, key=lambda reference: reference.column_name) != self.registered:
            write_references(self.attempt.ledger, self.name, references)
