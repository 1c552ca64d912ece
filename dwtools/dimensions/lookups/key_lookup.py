"""Finding the version that each of some rows points to. Every row gets exactly one key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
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
_FIRST = cast("-infinity", types.TIMESTAMP)
_NEVER = cast("infinity", types.TIMESTAMP)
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
    """Return SINCE and UNTIL when each version answers: until the next starts, and the first for all before it too."""
    parts = [versions.c[column.name] for column in key]
    for_all_time = sa.select(*parts, versions.c[KEY.name], _FIRST.label(SINCE), _NEVER.label(UNTIL))
    several = workspace.repeated(versions, key)
    if several is None:
        return workspace.view(for_all_time)

    start = func.coalesce(versions.c[FROM.name], _FIRST)
    window: Any = {"partition_by": parts, "order_by": [start, versions.c[KEY.name]]}
    since = sa.case((func.row_number().over(**window) == 1, _FIRST), else_=start).label(SINCE)
    until = func.coalesce(func.lead(start).over(**window), _NEVER).label(UNTIL)
    has_several = sa.exists().where(same(several, versions, key))
    dated = workspace.keep(sa.select(*parts, versions.c[KEY.name], since, until).where(has_several))
    not_empty = sa.select(dated).where(dated.c[SINCE] < dated.c[UNTIL])
    return workspace.view(sa.union_all(for_all_time.where(~has_several), not_empty))


def _as_key(value: Expression, column: Column, type: types.Type) -> Expression:
    """Return a value in the dimension's type, or NULL if it has no equal there."""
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
    """Return a time's date, minute or second, as the clocks of its zone showed it."""
    if column.type.kind is Kind.TIME and form != "date":
        value = cast("2000-01-01", types.DATE) + value
    else:
        value = local_time(value, column, zone, "on")
    return cast(value, types.DATE) if form == "date" else cast(func.date_trunc(form, value), types.TIME)


class KeyLookup:
    """One lookup, for the rows of a table that meet `where`.

    Its attributes are expressions over those rows. To get their keys, call `resolve` and then `join`.
    """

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
        """Return the tests that a row's values can be a key of the dimension. There are none if all values can."""
        tests: list[Expression] = []
        most = self.members.table.session.max_key_bytes
        for (value, column), part, goal in zip(given, self.parts, self.members.key, strict=True):
            if column.type != goal.type:
                tests.append(value.is_(None) | part.is_not(None))
            if most and goal.type == types.TEXT:
                tests.append(func.coalesce(func.strlen(part), 0) <= most)
        return tests

    def is_in(self, others: sa.FromClause) -> Expression:
        """Return whether a row's natural key is that of one of the `others`."""
        found = sa.exists().where(self.matches(others)).correlate(self.rows)
        return found if len(self.parts) == 1 else sa.and_(~self.is_null, self.fits, found)

    def matches(self, others: sa.FromClause) -> Expression:
        """Return the condition that joins the rows to some `others` by natural key."""
        pairs = zip(self.parts, self.members.key, strict=True)
        if len(self.parts) == 1:  # then NULL is no key, and plain equality joins quicker
            return sa.and_(*(part == others.c[column.name] for part, column in pairs))
        return sa.and_(*(part.is_not_distinct_from(others.c[column.name]) for part, column in pairs))

    def _labelled_parts(self) -> list[Expression]:
        return [part.label(column.name) for part, column in zip(self.parts, self.members.key, strict=True)]

    def _read_versions(self) -> tuple[sa.FromClause, sa.FromClause]:
        """Return at least the versions that the rows may point to, and those of them that are no placeholders.

        They are copied, since the table gains its placeholders before the keys are read from here.
        """
        workspace = self.workspace
        members = self.members
        if workspace.count(self.rows, *self.where) * 2 > members.table.rows:
            versions = workspace.keep(sa.select(members.versions(None)))
        else:
            keys = workspace.keep(sa.select(*self._labelled_parts()).where(*self.where).distinct())
            near = members.versions(Rows(workspace, sa.select(keys), members.key))
            versions = workspace.keep(sa.select(near).where(sa.exists().where(same(keys, near, members.key))))
        return versions, workspace.view(sa.select(versions).where(versions.c[MARK.name].is_(None)))

    def find_missing(self) -> Expression:
        """Read the dimension, and return the test for a row whose natural key has no real member there."""
        _, real = self._read_versions()
        return ~self.is_null & ~self.is_in(real)

    def resolve(self) -> tuple[sa.FromClause, Misses]:
        """Give the dimension the placeholders that the rows need. Return its `spans`, and the misses."""
        versions, real = self._read_versions()
        misses = self._add_placeholders(versions, real)
        candidates = self.members.with_added(versions) if self.infers else real
        return spans(self.workspace, candidates, self.members.key), misses

    def _add_placeholders(self, versions: sa.FromClause, real: sa.FromClause) -> Misses:
        workspace = self.workspace
        members = self.members
        missed = self._missed_keys(real)
        is_new = ~missed.c[_NULL] & missed.c[_FITS] & sa.literal(self.infers)
        kinds = (missed.c[_NULL], is_new, ~missed.c[_NULL] & ~is_new)
        (totals,) = workspace.fetch(sa.select(*(func.sum(missed.c[_COUNT]).filter(kind) for kind in kinds)))
        not_available, inferred, unknown = (int(total or 0) for total in totals)

        new_members = 0
        if inferred:
            was_inferred_before = sa.exists().where(same(versions, missed, members.key))
            keys = sa.select(*(missed.c[column.name] for column in members.key)).where(is_new, ~was_inferred_before)
            new_members = members.infer(keys.subquery())
        if not_available:
            members.require_placeholders(NOT_AVAILABLE)
        if unknown:
            members.require_placeholders(UNKNOWN)

        if self.form == BRIDGE:  # an owner that it lacks simply has no group
            not_available += unknown
            unknown = 0
        if self.form == JUNK and not members.dimension.is_copy:  # a new combination is a real member
            inferred = 0
        undated = 0
        if self.reference.at and self.form == "versions":
            undated = workspace.count(self.rows, *self.where, self.at.is_(None), ~self.is_null)
        return Misses(members.name, not_available, inferred, unknown, new_members=new_members, undated=undated)

    def _missed_keys(self, real: sa.FromClause) -> sa.FromClause:
        """Return the natural keys that have no `real` member, each with _NULL, _FITS and the _COUNT of its rows."""
        columns = [*self._labelled_parts(), self.is_null.label(_NULL), self.fits.label(_FITS)]
        # As a value, the test builds its hash table from the dimension. As a filter, it may do so from the facts.
        marked = sa.select(*columns, self.is_in(real).label(_FOUND)).where(*self.where).subquery()
        lacking = sa.select(*list(marked.c)[:-1]).where(marked.c[_FOUND].is_distinct_from(True)).subquery()
        return self.workspace.keep(sa.select(lacking, func.count().label(_COUNT)).group_by(*lacking.c))

    def key_from(self, found: sa.FromClause) -> Expression:
        """Return the key of a row that is joined to one of the `spans`, or to none."""
        unknown = NOT_AVAILABLE if self.form == BRIDGE else UNKNOWN
        known = sa.case(
            (self.is_null, NOT_AVAILABLE), (self.fits, func.coalesce(found.c[KEY.name], unknown)), else_=unknown
        )
        return cast(known, KEY.type).label(self.reference.column_name)

    def join(self, joined: sa.FromClause, found: sa.FromClause) -> tuple[sa.FromClause, Expression]:
        """Join something that has the rows to the spans that `resolve` has `found`. Return that, and each row's key."""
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
