"""Checking a column against a code system, and standardising it through a map."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from pydantic import model_validator
from sqlalchemy import func

from dwtools.config.options import Options
from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, resolve
from dwtools.core.types import Column
from dwtools.dialects import Expression, Session, Workspace, as_text, cast
from dwtools.tables.conversion.rows import convert
from dwtools.tables.database import locate, read_real, table_name
from dwtools.tables.staged import NUMBER

CODE = "dw__code"
PROBLEM = "dw__problem"

# The code repository's columns. This is a stored format. A map's target is NULL where it means "no code".
SYSTEM_CODE = "code"
DISPLAY = "display"
PARENT = "parent"
SOURCE_CODE = "source_code"
TARGET_CODE = "target_code"
_FROM = "dw_valid_from"
_TO = "dw_valid_to"
_SPACES = " \t\r\n\u00a0"


class Coding(Options):
    """What a column's codes are. A bare name is that of the `system`."""

    system: str
    map: str | None = None  # the column holds its source codes
    at: str | None = None  # the column whose date picks the release

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: Any) -> Any:
        return {"system": given} if isinstance(given, str) else given


def resolve_codes(
    workspace: Workspace,
    session: Session,
    rows: sa.FromClause,
    columns: Sequence[Column],
    column: Column | str,
    coding: Coding,
    now: datetime,
) -> sa.FromClause:
    """Return, for each row that has a value, its NUMBER and either the standard CODE or the PROBLEM."""
    by_name = {c.name: c for c in columns}
    column = by_name[resolve(column, by_name, "codes", "The source")] if isinstance(column, str) else column
    name = column.name
    system = read_releases(workspace, session, coding.system, [SYSTEM_CODE], "code_system")
    dated = by_name[resolve(coding.at, by_name, "at", "The source")] if coding.at else None
    given = workspace.view(
        sa.select(
            rows.c[NUMBER],
            as_text(rows.c[name], column.type).label("value"),
            _instant(workspace, rows, dated, now).label("instant"),
        ).where(rows.c[name].is_not(None))
    )
    # Each distinct value is looked up once for each instant.
    pairs = sa.select(given.c.value, given.c.instant).distinct().subquery()
    lookups: sa.FromClause = workspace.keep(
        sa.select(pairs, pairs.c.value.label(CODE), cast(sa.null(), types.TEXT).label(PROBLEM))
    )
    subject = name
    when = "at that date" if dated else "now"
    if coding.map:
        links = read_releases(workspace, session, coding.map, [SOURCE_CODE, TARGET_CODE], "code_map")
        problems = (
            f"{name} is not in the map {coding.map}.",
            f"{name} could be several source codes of {coding.map}.",
            f"{name} is not in the release of the map {coding.map} that is valid {when}.",
            f"{name} maps to several codes in {coding.map}.",
            f"{name} maps to no code in {coding.map}.",
        )
        lookups = _look_up(workspace, lookups, links, SOURCE_CODE, TARGET_CODE, problems, now)
        subject = f"The code that {name} maps to"
    own = (
        f"{subject} is not in the code system {coding.system}.",
        f"{subject} could be several codes of {coding.system}.",
        f"{subject} is not valid {when} in {coding.system}.",
    )
    found = _look_up(workspace, lookups, system, SYSTEM_CODE, SYSTEM_CODE, own, now)
    return workspace.keep(
        sa.select(given.c[NUMBER], found.c[CODE], found.c[PROBLEM]).where(
            given.c.value == found.c.value, given.c.instant == found.c.instant
        )
    )


def read_releases(workspace: Workspace, session: Session, table: str, names: Sequence[str], kind: str) -> sa.FromClause:
    """Return these text columns of all the versions of a code system or map, with their periods."""
    name, exists = locate(session, table_name(table))
    if not exists:
        raise ConfigError(
            f"{session.address.label} has no {kind.replace('_', ' ')} {table!r}. Load it first, with dw.{kind} or "
            f"with kind: {kind} in the plan.",
            value=table,
        )
    stored = {column.name: column for column in session.describe(name).columns}
    goals = dict.fromkeys(names, types.TEXT) | dict.fromkeys((_FROM, _TO), types.TIMESTAMP)
    spelled = {found: wanted for wanted in goals if (found := find(wanted, stored))}
    if len(spelled) < len(goals):
        raise ConfigError(f"{name} is not a {kind.replace('_', ' ')}. Name a table that dw.{kind} loaded.")
    rows = convert(read_real(workspace, session, name, spelled), declared=goals).rows
    return workspace.keep(sa.select(*(rows.c[wanted] for wanted in goals)))


def _instant(workspace: Workspace, rows: sa.FromClause, dated: Column | None, now: datetime) -> Expression:
    """Return the instant that picks a row's release. A row without a date takes the present one."""
    present = cast(now, types.TIMESTAMP)
    if dated and dated.type.kind in types.DATES:
        return func.coalesce(cast(rows.c[dated.name], types.TIMESTAMP), present)
    if dated and workspace.any(rows, rows.c[dated.name].is_not(None)):
        raise ConfigError(
            f"{dated.name} holds {dated.type} values, and at= needs dates. Declare it with types=, or name another.",
            option=("at", "types"),
        )
    return present


def _look_up(
    workspace: Workspace,
    lookups: sa.FromClause,
    versions: sa.FromClause,
    by: str,
    gives: str,
    problems: Sequence[str],
    now: datetime,
) -> sa.FromClause:
    """Return `lookups`, with each CODE replaced by what the versions that are valid at its instant give for it.

    `problems` word a code that is unknown, ambiguous or not valid then and, for a map, one that gives many or none.
    """
    ((first, end),) = workspace.fetch(sa.select(func.min(versions.c[_FROM]), func.max(versions.c[_TO])))
    at = func.greatest(lookups.c.instant, cast(first, types.TIMESTAMP))
    is_open = versions.c[_TO] == cast(end, types.TIMESTAMP) if end and end > now else sa.false()
    spelling = _closest_codes(workspace, lookups.c[CODE], versions.c[by])
    is_valid = (versions.c[_FROM] <= at) & ((at < versions.c[_TO]) | is_open)
    candidates = lookups.outerjoin(spelling, spelling.c.given == lookups.c[CODE]).outerjoin(
        versions, versions.c[by] == spelling.c.own
    )
    matches = func.max(spelling.c.matches)
    valid = func.count().filter(is_valid)
    code = func.max(versions.c[gives]).filter(is_valid)
    tests = (matches.is_(None), matches > 1, valid == 0, valid > 1, code.is_(None))
    problem = func.coalesce(func.max(lookups.c[PROBLEM]), sa.case(*zip(tests, problems, strict=False)))
    return workspace.keep(
        sa.select(
            lookups.c.value, lookups.c.instant, sa.case((problem.is_(None), code)).label(CODE), problem.label(PROBLEM)
        )
        .select_from(candidates)
        .group_by(lookups.c.value, lookups.c.instant)
    )


def _closest_codes(workspace: Workspace, values: Expression, codes: Expression) -> sa.FromClause:
    """Return, for each `given` value, the repository's `own` code that is most like it, and how many `matches` tie.

    An exact match comes first, then one that ignores spaces at the ends, then letter case too, then dots too.
    """
    given = sa.select(values.label("text")).distinct().subquery().c.text
    own = sa.select(codes.label("text")).distinct().subquery().c.text
    trimmed = func.trim(given, _SPACES)
    distance = sa.case((given == own, 0), (trimmed == own, 1), (func.upper(trimmed) == func.upper(own), 2), else_=3)
    near = (
        sa.select(given.label("given"), own.label("own"), distance.label("distance"))
        .where(func.replace(func.upper(trimmed), ".", "") == func.replace(func.upper(own), ".", ""))
        .where((distance < 3) | ~(func.contains(given, ".") & func.contains(own, ".")))  # 25.00 is not 250.0
        .subquery()
    )
    place = func.rank().over(partition_by=near.c.given, order_by=near.c.distance)
    ranked = sa.select(near, place.label("place")).subquery()
    return workspace.keep(
        sa.select(ranked.c.given, func.min(ranked.c.own).label("own"), func.count().label("matches"))
        .where(ranked.c.place == 1)
        .group_by(ranked.c.given)
    )
