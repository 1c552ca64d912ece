"""`dw.periodic_snapshot`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from typing import Annotated, Any, Literal, Self
from zoneinfo import ZoneInfo

import sqlalchemy as sa
from pydantic import PlainSerializer, PlainValidator, model_validator
from sqlalchemy import func

from dwtools.capture.window import Window
from dwtools.config.options import Names
from dwtools.core.errors import ConfigError, DataError, HaltError
from dwtools.core.names import distinct, is_ours, plural, resolve
from dwtools.core.types import Column
from dwtools.dialects import Expression, same
from dwtools.dimensions.observations import no_date
from dwtools.dimensions.options import to_time
from dwtools.facts.fact_planner import FactOptions, FactPlanner
from dwtools.facts.held_keys import has_unreadable_key, held_keys
from dwtools.facts.lookup import LOOKUP_OPTIONS, Lookup
from dwtools.facts.measures import AS_TEXT, Measure, measured, measures_parser
from dwtools.facts.periods import AS_OF, CARRIED, END, ROWS, START, Cells, Period, start_of
from dwtools.facts.result import FactResult, as_fact
from dwtools.loading.batch import Batch, holding
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities, ExtractPlan
from dwtools.loading.kind import LoadKind
from dwtools.loading.merge import Merge
from dwtools.loading.options import QUALITY_OPTIONS, SOURCE_OPTIONS, LoadOptions
from dwtools.loading.target import Target
from dwtools.tables import Table
from dwtools.tables.staged import NUMBER
from dwtools.tables.table import problem_in

_EARLIEST = date(1800, 1, 1)
_SHAPE = ("by", "at", "period", "measures", "time_zone")  # the options on which what is stored for a period depends


def _through(given: Any) -> date | str:
    return "today" if given == "today" else to_time(given).date()


class PeriodicOptions(FactOptions):
    function = "periodic_snapshot"
    takes = (*SOURCE_OPTIONS, *QUALITY_OPTIONS, *LOOKUP_OPTIONS, "at", "missing", "rename", "interval")

    by: Names
    at: str
    period: Period
    measures: Annotated[dict[str, Measure], PlainValidator(measures_parser(CARRIED)), AS_TEXT]
    through: Annotated[date | Literal["today"], PlainValidator(_through), PlainSerializer(str)] | None = None

    @property
    def made_from(self) -> dict[str, tuple[str, ...]]:
        own = measured(self.measures)
        times = dict.fromkeys((START.name, END.name, AS_OF.name), (self.at,))
        return own | {f"dw_own_{name}": made for name, made in own.items()} | times

    @property
    def rebuilt(self) -> list[date]:
        """The start of the first period of the `interval`, and of the one after its last."""
        return [edge.date() for edge in self.interval or () if isinstance(edge, datetime)]

    @model_validator(mode="after")
    def _whole_periods(self) -> Self:
        names = [*self.by, START.name, END.name, *self.measures]
        if twice := [name for name, free in zip(names, distinct(names), strict=True) if name != free]:
            raise ConfigError(f"The snapshot would have two columns named {twice[0]}. Rename one.")
        for edge in self.interval or ():
            if not isinstance(edge, datetime) or edge != datetime.combine(start_of(edge, self.period), time()):
                raise ConfigError(
                    f"interval= must run from the first day of one {self.period} to that of another.", option="interval"
                )
        return self


def _keyless(source: Table, options: LoadOptions, is_dropped: bool) -> tuple[Table, LoadOptions]:
    """Return options without a key or a cursor. Transactions need no key, and identical ones all count."""
    return source, options.model_copy(update={"key": (), "cursor": False})


class PeriodicPlanner(FactPlanner):
    options: PeriodicOptions

    def time_of_lookups(self) -> str:
        return AS_OF.name

    @property
    def capabilities(self) -> Capabilities:
        roles = {"at": self.options.at} | {f"by {i}": name for i, name in enumerate(self.options.by)}
        return replace(super().capabilities, roles=roles, keys=self.options.by, picks_interval=True)

    @property
    def _today(self) -> date:
        now = self.attempt.entry.started_at.replace(tzinfo=ZoneInfo("UTC"))
        return now.astimezone(ZoneInfo(self.options.time_zone or "UTC")).date()

    @property
    def _through(self) -> date | None:
        through = self.options.through
        return self._today if isinstance(through, str) else through

    def _cells(self, columns: Sequence[Column], extract: ExtractPlan) -> Cells:
        options = self.options
        by_name = {column.name: column for column in columns}
        by = [by_name[resolve(name, by_name, "by", self.source.label)] for name in options.by]
        return Cells(self.workspace, by, by_name[extract.roles["at"]], options.period, options.time_zone)

    def mark(
        self, rows: sa.FromClause, columns: Sequence[Column], extract: ExtractPlan
    ) -> tuple[sa.FromClause, list[str]]:
        """Leave out the transactions that this load does not add up, and hold those whose date is implausible.

        A mistyped year would otherwise make a row for each period from, or until, then.
        """
        cells = self._cells(columns, extract)
        last = max(self._today + timedelta(days=1), self._through or date.min)
        if rebuilt := self.options.rebuilt:
            rows = self.workspace.view(sa.select(rows).where(func.coalesce(_within(cells.start(rows), rebuilt), True)))
        if extract.absent == "keep":  # rows that an earlier load held wait for the next whole one
            rows = self.workspace.view(sa.select(rows).where(rows.c[NUMBER] >= 0))
        start = cells.start(rows)
        at = cells.at.name
        reason = sa.case(
            (start.is_(None), no_date(at)),
            (start < _EARLIEST, f"Column {at!r} is before {_EARLIEST.year}. Correct its year."),
            (start > last, f"Column {at!r} is in a {self.options.period} still to come. Correct it, or set through=."),
        )
        return self.pipeline.hold(self.workspace.view(holding(rows, reason)), cells.by), []

    def merge(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        workspace = self.workspace
        extract = conformed.extract
        is_partial = extract.absent == "keep"
        only_adds = is_partial and not self.options.rebuilt
        deletes = bool(self.options.rebuilt) or extract.absent == "delete"
        if is_partial and (problem := problem_in(conformed.staged, batch.rows)):
            raise DataError(f"{target.name} was not changed, since a total cannot be fixed row by row. {problem}")

        cells = self._cells(batch.columns, extract)
        fresh = cells.add_up(batch, self.options.measures, target, self.source.label, only_adds)
        stored = cells.stored(target)
        kept, absent = self._stored_cells_to_keep(batch, cells, fresh, stored, deletes)
        if only_adds:
            self._check_untouched(fresh, stored, cells)
        if workspace.any(kept) and is_partial:
            self._check_shape(extract)

        keyed, references, misses = self.with_keys(self._snapshot_rows(cells, fresh, kept, target, is_partial))
        _refuse_stale_columns(target, keyed)
        before = workspace.count(stored)
        gained = workspace.count(fresh, ~sa.exists().where(same(stored, fresh, cells.key)))
        if absent and extract.absent == "ask":
            raise HaltError(
                f"{target.name} was not changed: {self.source.label} has no transactions for {absent:,} of its "
                f'{plural(before, "total")}. If the source is complete, set missing="delete". If it has only some '
                'periods, name them with interval=, or set missing="keep".',
                option=("missing", "interval"),
            )
        planned = Merge(keyed, target, Window("full"), None, True, (), self.attempt.entry.load_id).plan()
        members = (before, gained, absent if deletes else 0)
        planned = replace(planned, batch=batch, made=keyed, absent=absent, members=members)
        return self.finish_plan(planned, target, references, misses, True)

    def _stored_cells_to_keep(
        self, batch: Batch, cells: Cells, fresh: sa.FromClause, stored: sa.FromClause, deletes: bool
    ) -> tuple[sa.FromClause, int]:
        """Return the stored cells that stay as they are, and how many stored cells the source lacks."""
        rebuilt = self.options.rebuilt
        is_read_again = sa.exists().where(same(fresh, stored, cells.key))
        in_scope = _within(stored.c[START.name], rebuilt) if rebuilt else sa.true()
        # A held row must not pass for a deleted one, so its member's periods stay as they are.
        held = held_keys(batch, cells.by)
        is_held: Expression = sa.exists().where(same(held, stored, cells.by))
        if has_unreadable_key(batch, cells.by):  # it may be any member's
            is_held |= ~sa.exists().where(same(fresh, stored, cells.key), fresh.c[ROWS.name] >= stored.c[ROWS.name])
        stays = is_held | ~in_scope | (~is_read_again & sa.literal(not deletes))
        kept = self.workspace.keep(sa.select(stored).where(stays))
        return kept, self.workspace.count(stored, in_scope, ~is_read_again, ~is_held)

    def _snapshot_rows(
        self, cells: Cells, fresh: sa.FromClause, kept: sa.FromClause, target: Target, is_partial: bool
    ) -> Batch:
        """Return all the rows that the table is to have. A partial source does not shorten it."""
        ends = [self._through, cells.last(target) if is_partial else None]
        through = max(filter(None, ends), default=None)
        taken = sa.select(fresh).where(~sa.exists().where(same(kept, fresh, cells.key)))
        return cells.carry(self.workspace.view(sa.union_all(sa.select(kept), taken)), through)

    def _check_untouched(self, fresh: sa.FromClause, stored: sa.FromClause, cells: Cells) -> None:
        """Halt if a partial source would change a stored total.

        Only totals are stored, so more transactions of a period cannot be told from the whole of it, sent again.
        """
        differs = sa.exists().where(same(fresh, stored, cells.key), ~same(fresh, stored, [ROWS, *cells.own]))
        first, count = self.workspace.fetch(sa.select(func.min(stored.c[START.name]), func.count()).where(differs))[0]
        if count:
            raise HaltError(
                f"{self.attempt.name} was not changed: {self.source.label} would replace "
                f"{plural(count, 'stored total')}, from {first} on. "
                "If it has all of their transactions, name those periods with interval=. Otherwise "
                "load the transactions into a table with dw.fact, and take the snapshot from that.",
                option="interval",
            )

    def _check_shape(self, extract: ExtractPlan) -> None:
        """Raise an error if the stored periods were worked out under other options."""
        last = extract.last.options if extract.last else {}
        if changed := [name for name in _SHAPE if last.get(name) != extract.options.get(name)]:
            raise ConfigError(
                f"{self.attempt.name} has periods that were worked out with another {changed[0]}=. Load all the "
                'transactions once, with missing="delete" and no interval=.',
                option=(changed[0], "missing", "interval"),
            )


def _refuse_stale_columns(target: Target, rows: Batch) -> None:
    names = [column.name for column in rows.columns]
    if stale := [name for name in target.columns if not is_ours(name) and name not in names]:
        raise ConfigError(f"{target.name}.{stale[0]} would not be kept right. Drop that column, or keep its measure.")


def _within(start: Expression, edges: Sequence[date]) -> Expression:
    return (start >= edges[0]) & (start < edges[1])


PERIODIC = LoadKind(PeriodicOptions, PeriodicPlanner, _keyless)


def periodic_snapshot(
    source: Any,
    target: Table,
    *,
    by: str | Sequence[str],
    at: str,
    period: Period,
    measures: Mapping[str, str],
    through: str | date | None = None,
    dimensions: Mapping[str, Lookup | Table] | None = None,
    **options: Any,
) -> FactResult:
    """Keep a row for each member and period, quiet ones included, from the member's first transaction on.

    Args:
        source: Transactions: anything that `dw.load` reads.
        target: A table in the database of its dimensions. It is made if it does not exist.
        by: The columns that identify a member, such as an account.
        at: The column with each transaction's time.
        period: "day", "week", "month", "quarter" or "year".
        measures: For each new column, a total such as "sum(amount)", or a balance: "running(amount)" or "last(level)".
        through: A date in the last period, or "today". By default that of the last transaction.
        dimensions: A `dw.Lookup` for each column of keys to add. Each takes the version of the period's end.
        options: Those of `dw.fact`. `interval` rebuilds just some periods, and the balances that follow from them.
    """
    given = {"by": by, "at": at, "period": period, "measures": measures, "through": through, "dimensions": dimensions}
    return as_fact(PERIODIC.load(source, target, given | options))
