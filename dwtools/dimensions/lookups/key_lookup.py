"""Finding the version that each of some rows points to. Every row gets exactly one key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.types import Column, Kind
from dwtools.dialects import AsOf, Expression, Rows, Workspace, canonical, cast, from_text, same, try_cast
from dwtools.dimensions.layout import FROM, KEY, MARK
from dwtools.dimensions.lookups.members import BRIDGE, CALENDARS, JUNK, NOT_AVAILABLE, UNKNOWN, Members
from dwtools.dimensions.observations import instant_of, local_time
from dwtools.ledger.lookups import Reference

SINCE = "dw__since"
UNTIL = "dw__until"
_NULL = "dw__null"
_FITS = "dw__fits"
_FOUND = "dw__found"
_COUNT = "dw__count"
_FIRST, _NEVER = (cast(edge, types.TIMESTAMP) for edge in ("-infinity", "infinity"))
_MANY_VERSIONS = 30  # of one member. Beyond this, sorting beats trying each of them for each of its facts.


@dataclass(frozen=True)
class Misses:
    """How many rows a lookup found no real member for, by what became of them."""

    dimension: str
    not_available: int = 0  # the reference is NULL
    inferred: int = 0
    unknown: int = 0
    held: int = 0
    new_members: int = 0  # that were added to the dimension
    undated: int = 0  # rows that have a member and no time, and so took its current version


def spans(workspace: Workspace, versions: sa.FromClause, key: Sequence[Column]) -> sa.FromClause:
    """The times for which each version answers: until the next, and the first for all before it too."""
    parts = [versions.c[column.name] for column in key]
    start = func.coalesce(versions.c[FROM.name], _FIRST)
    along: Any = {"partition_by": parts, "order_by": [start, versions.c[KEY.name]]}
    since = sa.case((func.row_number().over(**along) == 1, _FIRST), else_=start).label(SINCE)
    until = func.coalesce(func.lead(start).over(**along), _NEVER).label(UNTIL)
    select = sa.select(*parts, versions.c[KEY.name], since, until)
    if (several := workspace.repeated(versions, key)) is None:
        return workspace.view(sa.select(*parts, versions.c[KEY.name], _FIRST.label(SINCE), _NEVER.label(UNTIL)))
    has_several = sa.exists().where(same(several, versions, key))
    only = sa.select(*parts, versions.c[KEY.name], _FIRST.label(SINCE), _NEVER.label(UNTIL)).where(~has_several)
    found = workspace.keep(select.where(has_several))
    return workspace.view(sa.union_all(only, sa.select(found).where(found.c[SINCE] < found.c[UNTIL])))


def _as_key(value: Expression, column: Column, type: types.Type) -> Expression:
    """The value in the dimension's type, or NULL if it has no equal there."""
    if type in (column.type, types.widen(type, column.type)) or column.type == types.UNKNOWN:
        return try_cast(value, type)
    text = canonical(value, column.type)
    if type == types.TEXT:
        return cast(value, type) if column.type.kind in types.DATES else text
    if type == types.BINARY:
        return getattr(func, "try")(from_text(text, type)) if column.type == types.TEXT else cast(None, type)
    other = try_cast(text, type)
    is_spelled = cast(other, types.TEXT) == text if column.type == types.TEXT else sa.false()
    return sa.case((is_spelled | (canonical(other, type) == text), other))


def _on_calendar(value: Expression, column: Column, form: str, zone: str | None) -> Expression:
    """A time's date, minute or second, as the clocks of its zone showed it."""
    if column.type.kind is Kind.TIME and form != "date":
        value = cast("2000-01-01", types.DATE) + value
    else:
        value = local_time(value, column, zone, "on")
    return cast(value, types.DATE) if form == "date" else cast(func.date_trunc(form, value), types.TIME)


class KeyLookup:
    """One lookup, for the rows of a table that meet `where`."""

    def __init__(
        self,
        members: Members,
        reference: Reference,
        rows: sa.FromClause,
        columns: Mapping[str, Column],
        *where: Expression,
    ) -> None:
        self.members = members
        self.reference = reference
        self.rows = rows
        self.where = where
        self.workspace = members.workspace
        self.form = members.dimension.form
        self.infers = reference.unknown == "infer" and self.form != BRIDGE
        given = [(rows.c[name], columns[name]) for name in members.columns_in(reference)]
        self.parts = [
            _on_calendar(*own, self.form, reference.time_zone) if self.form in CALENDARS else _as_key(*own, part.type)
            for own, part in zip(given, members.key, strict=True)
        ]
        self.is_null = sa.and_(*(value.is_(None) for value, _ in given))
        tests = self._fitting(given)
        self.fits = sa.and_(sa.true(), *tests)
        self.may_misfit = bool(tests)
        self.at: Expression = cast(None, types.TIMESTAMP)
        if reference.at:
            self.at = instant_of(rows.c[reference.at], columns[reference.at], reference.time_zone, "at")

    def _fitting(self, given: Sequence[tuple[Expression, Column]]) -> list[Expression]:
        tests: list[Expression] = []
        most = self.members.table.session.max_key_bytes
        for (value, column), part, goal in zip(given, self.parts, self.members.key, strict=True):
            if column.type != goal.type:
                tests.append(value.is_(None) | part.is_not(None))
            if most and goal.type == types.TEXT:
                tests.append(func.coalesce(func.strlen(part), 0) <= most)
        return tests

    def is_in(self, others: sa.FromClause) -> Expression:
        """Whether a row's natural key is that of one of the `others`."""
        found = sa.exists().where(self.matches(others)).correlate(self.rows)
        return found if len(self.parts) == 1 else sa.and_(~self.is_null, self.fits, found)

    def matches(self, others: sa.FromClause) -> Expression:
        pairs = zip(self.parts, self.members.key, strict=True)
        if len(self.parts) == 1:  # then NULL is no key, and plain equality joins quicker
            return sa.and_(*(part == others.c[column.name] for part, column in pairs))
        return sa.and_(*(part.is_not_distinct_from(others.c[column.name]) for part, column in pairs))

    @cached_property
    def _named(self) -> list[Expression]:
        return [part.label(column.name) for part, column in zip(self.parts, self.members.key, strict=True)]

    @cached_property
    def _versions(self) -> sa.FromClause:
        """A copy, since the table gains its placeholders before the keys are read from here."""
        workspace = self.workspace
        members = self.members
        if workspace.count(self.rows, *self.where) * 2 > members.table.rows:
            return workspace.keep(sa.select(members.versions(None)))
        asked = workspace.keep(sa.select(*self._named).where(*self.where).distinct())
        found = members.versions(Rows(workspace, sa.select(asked), members.key))
        return workspace.keep(sa.select(found).where(sa.exists().where(same(asked, found, members.key))))

    @cached_property
    def _real(self) -> sa.FromClause:
        return self.workspace.view(sa.select(self._versions).where(self._versions.c[MARK.name].is_(None)))

    @property
    def is_missing(self) -> Expression:
        return ~self.is_null & ~self.is_in(self._real)

    def settle(self) -> Misses:
        """Give the dimension the placeholders that the rows need."""
        workspace = self.workspace
        members = self.members
        key = self.members.key
        facts = [*self._named, self.is_null.label(_NULL), self.fits.label(_FITS)]
        # As a value, the test builds its hash table from the dimension. As a filter, it may do so from the facts.
        marked = sa.select(*facts, self.is_in(self._real).label(_FOUND)).where(*self.where).subquery()
        lacking = sa.select(*list(marked.c)[:-1]).where(marked.c[_FOUND].is_distinct_from(True)).subquery()
        missed = workspace.keep(sa.select(lacking, func.count().label(_COUNT)).group_by(*lacking.c))
        is_new = ~missed.c[_NULL] & missed.c[_FITS] & sa.literal(self.infers)
        kinds = (missed.c[_NULL], is_new, ~missed.c[_NULL] & ~is_new)
        totals = workspace.fetch(sa.select(*(func.sum(missed.c[_COUNT]).filter(kind) for kind in kinds)))
        null, inferred, unknown = (int(total or 0) for total in totals[0])
        added = 0
        if inferred:
            new = sa.select(*(missed.c[c.name] for c in key)).where(
                is_new, ~sa.exists().where(same(self._versions, missed, key))
            )
            added = members.infer(new.subquery())
        members.need(*[NOT_AVAILABLE] * bool(null), *[UNKNOWN] * bool(unknown))
        if self.form == BRIDGE:
            null = null + unknown
            unknown = 0
        inferred *= self.form != JUNK or members.dimension.is_copy
        has_time = self.reference.at and self.form == "versions"
        undated = workspace.count(self.rows, *self.where, self.at.is_(None), ~self.is_null) if has_time else 0
        return Misses(members.name, null, inferred, unknown, 0, added, undated)

    @cached_property
    def spans(self) -> sa.FromClause:
        """Call `settle` first."""
        versions = self.members.with_added(self._versions) if self.infers else self._real
        return spans(self.workspace, versions, self.members.key)

    def key_from(self, found: sa.FromClause) -> Expression:
        """The key for a row that is joined to `spans`, or to none."""
        unknown = NOT_AVAILABLE if self.form == BRIDGE else UNKNOWN
        known = sa.case(
            (self.is_null, NOT_AVAILABLE), (self.fits, func.coalesce(found.c[KEY.name], unknown)), else_=unknown
        )
        return cast(known, KEY.type).label(self.reference.column_name)

    def join(self, joined: sa.FromClause) -> tuple[sa.FromClause, Expression]:
        """Something that has the rows, joined to their versions, and each row's key."""
        found = self.spans
        key = self.members.key
        at = func.coalesce(self.at, cast(self.members.dimension.settled_at or datetime.max, types.TIMESTAMP))
        closed = sa.select(func.count().label(_COUNT)).where(found.c[UNTIL] < _NEVER)
        most = self.workspace.scalar(
            closed.group_by(*(found.c[c.name] for c in key)).order_by(sa.desc(_COUNT)).limit(1)
        )
        on = self.matches(found)
        if most and most > _MANY_VERSIONS:
            return AsOf(joined, found, on & (at >= found.c[SINCE])), self.key_from(found)
        within = (at >= found.c[SINCE]) & (at < found.c[UNTIL]) if most else sa.true()
        return joined.outerjoin(found, on & within), self.key_from(found)
