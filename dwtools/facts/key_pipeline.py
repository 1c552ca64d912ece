"""The surrogate key pipeline: all of one load's lookups."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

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
from dwtools.tables import DatabaseTable
from dwtools.tables.database import locate, table_name


def _place_of(lookup: Lookup, attempt: Attempt, registered: str | None) -> TableName:
    """A bare name means the dimension in the fact's own schema, if there is one and it has not meant another."""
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


class KeyPipeline:
    """It holds the locks of its dimensions, and of its own table's rows."""

    def __init__(self, workspace: Workspace, attempt: Attempt, options: KeyedOptions, at: str | None) -> None:
        self.workspace = workspace
        self.attempt = attempt
        self.options = options
        self.at = at
        self.name = attempt.entry.table_name
        columns = (target := attempt.target()).columns
        self.registered = read_references(attempt.ledger, table_name=self.name)
        self.lookups = {target.spelling(name): lookup for name, lookup in options.dimensions.items()}
        # A key that is in the table must be kept right, so a lookup lasts as long as its column.
        self.leftovers = [r for r in self.registered if r.column_name in columns and r.column_name not in self.lookups]
        self.lookups |= {
            r.column_name: Lookup(r.dimension, {own: part for part, own in r.on.items()}, r.at, r.unknown)
            for r in self.leftovers
        }
        before = {reference.column_name: reference.dimension for reference in self.registered}
        for name in self.lookups.keys() & columns.keys() - before.keys():
            if not options.adopt and target.has_values(name):
                raise OwnershipError(
                    f"{self.name}.{name} has values that no lookup gave. Use another name, or adopt=True.",
                    option="adopt",
                )
        self.places = {name: _place_of(lookup, attempt, before.get(name)) for name, lookup in self.lookups.items()}
        if self.name.casefold() in (str(place).casefold() for place in self.places.values()):
            raise ConfigError(f"{self.name} cannot look its keys up in itself. Name a dimension.")
        attempt.hold("members", *self.places.values(), *[self.name] * (options.function == BRIDGE))
        attempt.hold("rows", self.name)
        self.held: dict[str, int] = {}
        self.read()
        for reference in self.registered:
            name = reference.column_name
            is_moved = name in columns and str(self.places[name]) != reference.dimension
            if is_moved and not options.adopt and target.has_values(name):
                refuse_moved_lookup(attempt.ledger, reference, str(self.places[name]))

    def read(self) -> None:
        """See the dimensions as they are now."""
        places = dict.fromkeys(self.places.values())
        self.dimensions = {place: Members.open(self.workspace, self.attempt.ledger, place) for place in places}
        self.members = {name: self.dimensions[place] for name, place in self.places.items()}
        self.on = {
            name: self.lookups[name].columns([column.name for column in members.key], members.name)
            for name, members in self.members.items()
        }

    def time_of(self, name: str) -> str | None:
        return None if self.members[name].dimension.form in CALENDARS else self.lookups[name].at or self.at

    @property
    def needed(self) -> dict[str, str]:
        """The columns that the lookups read, by option and number."""
        pairs = [("on", column) for on in self.on.values() for column in on]
        pairs += [("at", column) for column in (self.at, *map(self.time_of, self.lookups)) if column]
        return {f"{option} {i}": column for i, (option, column) in enumerate(pairs)}

    @property
    def texts(self) -> tuple[str, ...]:
        pairs = (pair for name, on in self.on.items() for pair in zip(on, self.members[name].key, strict=True))
        return tuple(column for column, part in pairs if part.type == types.TEXT)

    def reference(self, name: str, columns: Sequence[str], key: Sequence[Column]) -> Reference:
        owner = f"The source of {self.name}"
        at = self.time_of(name)
        return Reference(
            self.name,
            name,
            self.members[name].name,
            {
                p.name.casefold(): resolve(own, columns, "on", owner)
                for p, own in zip(self.members[name].key, self.on[name], strict=True)
            },
            at and find(at, columns),
            self.options.time_zone,
            self.lookups[name].unknown,
            [column.name for column in key] or [ROW_ID],
            self.options.function,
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
        """The rows, with those held that a lookup cannot place. One whose columns are not all there is passed over."""
        by_name = {column.name: column for column in columns}
        for name, members in self.members.items():
            if not all(find(column, by_name) for column in self.on[name]):
                continue
            reference = self.reference(name, list(by_name), ())
            given = sa.and_(~rows.c[GONE], *(carries(rows, column) for column in reference.on.values()))
            reasons = self._reasons(KeyLookup(members, reference, rows, by_name, given), by_name)
            reason = sa.case((given, sa.case(*reasons))) if reasons else None
            if reason is not None and (count := self.workspace.count(rows, reason.is_not(None))):
                self.held[name], rows = count, self.workspace.keep(holding(rows, reason))
        return rows

    def _reasons(self, asking: KeyLookup, columns: Mapping[str, Column]) -> list[tuple[Expression, str]]:
        reference = asking.reference
        members = asking.members
        reasons: list[tuple[Expression, str]] = []
        on = ", ".join(reference.on.values())
        rows = asking.rows
        if reference.at and columns[reference.at].type == types.TEXT:
            is_unread = rows.c[reference.at].is_not(None) & asking.at.is_(None)
            reasons.append((is_unread, no_date(reference.at)))
        if reference.unknown == "suspend":
            reasons.append((asking.is_missing, f"{members.name} has no member for its {on}. Load that, or correct it."))
        elif asking.infers and asking.may_misfit:
            kinds = ", ".join(str(column.type) for column in members.key)
            reasons.append((~asking.fits, f"Its {on} cannot be a key of {members.name} ({kinds}). Correct it."))
        return reasons

    def join(
        self, references: Sequence[Reference], rows: sa.FromClause, columns: Sequence[Column], *where: Expression
    ) -> tuple[sa.FromClause, dict[str, Misses]]:
        """The rows with their keys, which are sure for those that meet `where`, and each lookup's misses."""
        by_name = {column.name: column for column in columns}
        joined = rows
        keys = []
        misses = {}
        for reference in references:
            name = reference.column_name
            asking = KeyLookup(self.members[name], reference, rows, by_name, *where)
            misses[name] = replace(asking.settle(), held=self.held.get(name, 0))
            joined, key = asking.join(joined)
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
