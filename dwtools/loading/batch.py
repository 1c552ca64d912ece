"""A batch of typed rows, in which working columns mark the fate of each.

A row with a REASON is held back. One that is SUPERSEDED has given way to another copy of its key. The rest load.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import DELETE, EVENT, LACKS
from dwtools.capture.window import EARLY, POINT
from dwtools.core.names import SOURCE_PREFIX
from dwtools.core.types import DATES, INTEGER, TEXT, Column
from dwtools.dialects import Expression, Workspace, canonical, cast, same
from dwtools.tables.conversion.text import matches
from dwtools.tables.staged import BAD_KEY, LINE, NUMBER, REASON

SUPERSEDED = "dw__superseded"
GONE = "dw__gone"  # the row asks that its key be deleted
OBSERVED = "dw__observed"  # the instant of the row's snapshot
EFFECTIVE = "dw__effective"  # a change's date, beside its key
REJECTED = "dw__rejected"  # the row was given up on. It is there only if the table has such rows.
REFUSED = "dw__refused"  # a constraint of the table holds the row. It is there only if that is so of some row.
# These are there only if some row failed a screen.
FAILED = "dw__failed"  # as JSON, the message of each screen that the row failed
RETRIES = "dw__retries"  # how often it may be tried again, if the screens that hold it set a limit
OUTCOME = "dw__outcome"  # as JSON, the list of those screens
STAMP = "dw__stamp"  # the audit key of that outcome

_MADE = 2**48  # the first NUMBER of the rows that a planner makes
_YES = "(?i)true|t|yes|y|x|1|d|deleted?"
_NO = "(?i)false|f|no|n|0|i|insert|u|update|"
_CONFLICT = "Rows with this key differ, and no cursor value tells which is the latest. Correct the source, or the key."


@dataclass(frozen=True)
class Batch:
    """Typed rows, each with its fate."""

    workspace: Workspace
    rows: sa.FromClause
    columns: tuple[Column, ...]
    key: tuple[Column, ...]
    identity: tuple[Column, ...]  # the key and, where rows are changes, what tells one change of a key from the next
    extra: tuple[Column, ...] = ()  # those of a feed's events
    _answers: dict[str, bool] = field(default_factory=dict, init=False, compare=False, repr=False)  # each costs a scan

    @classmethod
    def of(
        cls, workspace: Workspace, select: sa.SelectBase, columns: Sequence[Column], key: Sequence[Column]
    ) -> "Batch":
        """Return a batch of rows that a planner has made, no two with one key. Their NUMBERs are no source row's."""
        made = workspace.keep(select, numbered=True)
        working: dict[str, Expression] = dict.fromkeys((SUPERSEDED, GONE, EARLY, BAD_KEY), sa.false())
        working |= {NUMBER: made.c.rowid + _MADE, REASON: cast(None, TEXT), LINE: cast(None, INTEGER), POINT: sa.null()}
        values = (cast(made.c[c.name], c.type).label(c.name) for c in columns)
        rows = workspace.view(sa.select(*values, *(value.label(name) for name, value in working.items())))
        return cls(workspace, rows, tuple(columns), tuple(key), tuple(key))

    @property
    def is_events(self) -> bool:
        return bool(self.extra)

    @property
    def value_columns(self) -> list[Column]:
        """The columns that are not in the key."""
        return [column for column in self.columns if column not in self.key]

    @cached_property
    def good(self) -> sa.FromClause:
        """The rows to load. No two are copies."""
        return self.workspace.view(sa.select(self.rows).where(self.rows.c[REASON].is_(None), ~self.rows.c[SUPERSEDED]))

    @property
    def is_suspended(self) -> Expression:
        return self.rows.c[REASON].is_not(None) & ~self.rows.c[SUPERSEDED]

    def has_suspended(self) -> bool:
        if "suspended" not in self._answers:
            self._answers["suspended"] = self.workspace.any(self.rows, self.is_suspended)
        return self._answers["suspended"]

    def has_unread_keys(self) -> bool:
        """Return whether a held row, other than a rejected one, has a key that cannot be read, or no key at all."""
        if not self.has_suspended():
            return False
        if "unread" not in self._answers:
            unread = self.is_suspended & self.rows.c[BAD_KEY] if self.key else self.is_suspended
            self._answers["unread"] = self.workspace.any(self.rows, unread, ~self.rows.c.get(REJECTED, sa.false()))
        return self._answers["unread"]


def replacing(rows: sa.FromClause, name: str, value: Expression) -> sa.Select[tuple[object, ...]]:
    """Select the rows with another value in one column, which comes last."""
    return sa.select(*(column for column in rows.c if column.name != name), value.label(name))


def holding(rows: sa.FromClause, reason: Expression) -> sa.Select[tuple[object, ...]]:
    """Select the rows, of which those that have a `reason` are held for it, unless they are held already."""
    return replacing(rows, REASON, func.coalesce(rows.c[REASON], reason))


def with_held(batch: Batch, numbers: sa.FromClause, reason: str) -> Batch:
    """Return the batch with the rows held whose NUMBER is among some `numbers`."""
    is_held = batch.rows.c[NUMBER].in_(sa.select(numbers.c[NUMBER]))
    return replace(batch, rows=batch.workspace.view(holding(batch.rows, sa.case((is_held, reason)))))


def with_refused(batch: Batch, reasons: sa.FromClause) -> Batch:
    """Return the batch with some more rows held for the table's constraints. `reasons` has their NUMBER and REASON."""
    rows = batch.rows
    is_new = rows.c[REASON].is_(None) & reasons.c[REASON].is_not(None)
    marks = {
        REASON: func.coalesce(rows.c[REASON], reasons.c[REASON]),
        REFUSED: is_new | rows.c.get(REFUSED, sa.false()),
    }
    others = (column for column in rows.c if column.name not in marks)
    select = sa.select(*others, *(mark.label(name) for name, mark in marks.items()))
    joined = rows.outerjoin(reasons, reasons.c[NUMBER] == rows.c[NUMBER])
    return replace(batch, rows=batch.workspace.view(select.select_from(joined)))


def carries(rows: sa.FromClause, name: str) -> Expression:
    """Return whether a row gives a value for a column. A delete gives none, and an event may lack some."""
    if LACKS.name not in rows.c:
        return ~rows.c[GONE]
    lacked = func.json_transform(func.lower(rows.c[LACKS.name]), '["VARCHAR"]')
    is_lacked = func.list_contains(lacked, func.lower(name.removeprefix(SOURCE_PREFIX)))
    return ~rows.c[GONE] & ~func.coalesce(is_lacked, False)


def flag_deletes(workspace: Workspace, rows: sa.FromClause, flag: Column | None, owner: str) -> sa.FromClause:
    """Add GONE, from a feed's events or a column of flags. A date there is the date of deletion."""
    if flag is None:
        is_delete = func.coalesce(rows.c[EVENT.name] == DELETE, False) if EVENT.name in rows.c else sa.false()
        return workspace.view(sa.select(rows, is_delete.label(GONE)))
    value = rows.c[flag.name]
    gone: Expression = value.is_not(None)
    reason: Expression = rows.c[REASON]
    if flag.type.kind not in DATES:
        text = func.coalesce(func.trim(canonical(value, flag.type)), "")
        unclear = f"Column {flag.name!r} of {owner} says neither yes nor no to deleting the row. Use true or false."
        gone = matches(text, _YES)
        reason = func.coalesce(reason, sa.case((~matches(text, f"{_YES}|{_NO}"), unclear)))
    # A delete needs only its key, whatever its other values are.
    reason = sa.case((gone & ~rows.c[BAD_KEY], None), else_=reason)
    return workspace.view(replacing(rows, REASON, reason).add_columns(gone.label(GONE)))


def sort_out(
    workspace: Workspace, rows: sa.FromClause, columns: Sequence[Column], key: Sequence[Column], more: Sequence[str]
) -> sa.FromClause:
    """Settle the copies of each key: identical ones collapse, the latest wins, and otherwise all are held back.

    Rows that differ in one of the `more` columns are no copies.
    """
    names = [*(column.name for column in key), *more]
    parts = [rows.c[name] for name in names]
    repeated = workspace.repeated(rows, key, ~rows.c[BAD_KEY]) if key else None
    if repeated is None:
        return workspace.view(sa.select(rows, sa.false().label(SUPERSEDED)))

    # A copy is out of the running if a usable one is dated later.
    usable = rows.c[REASON].is_(None)
    latest = func.max(sa.case((usable, rows.c[POINT]))).over(partition_by=parts)
    dated = (
        sa.select(
            rows,
            func.coalesce(rows.c[POINT] < latest, False).label("dw__older"),
            func.coalesce(rows.c[POINT] > latest, False).label("dw__newer"),
        )
        .select_from(rows.join(repeated, same(rows, repeated, key)))
        .where(~rows.c[BAD_KEY])
        .subquery("dated")
    )
    # The rest, but for later unusable ones, must agree.
    running = ~dated.c.dw__older & ~dated.c.dw__newer
    rivals = [*(dated.c[name] for name in names), running]
    values: list[Expression] = [dated.c[column.name] for column in columns]
    if EVENT.name not in rows.c:  # two soft deletes agree, whatever their other values
        values = [*(sa.case((~dated.c[GONE], value)) for value in values), dated.c[GONE]]
    twins = [*values, *(dated.c[name] for name in names), dated.c[REASON], running]
    disputed = running & (func.count().over(partition_by=rivals) > func.count().over(partition_by=twins))
    is_copy = func.row_number().over(partition_by=twins, order_by=[dated.c[EARLY], dated.c[NUMBER]]) > 1
    fates = workspace.keep(
        sa.select(
            dated.c[NUMBER],
            sa.case((disputed, _CONFLICT)).label(REASON),
            (dated.c.dw__older | (is_copy & ~disputed & dated.c[REASON].is_(None))).label(SUPERSEDED),
        )
    )
    settled = holding(rows, fates.c[REASON])
    settled = settled.add_columns(func.coalesce(fates.c[SUPERSEDED], False).label(SUPERSEDED))
    joined = rows.outerjoin(fates, rows.c[NUMBER] == fates.c[NUMBER])
    return workspace.keep(settled.select_from(joined))
