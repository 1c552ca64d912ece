"""From transactions to cells, which hold one member's own totals for one period, and from cells to a snapshot."""

from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any, Literal

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core import types
from dwtools.core.errors import ConfigError
from dwtools.core.names import resolve
from dwtools.core.types import Column, Type
from dwtools.dialects import AsOf, Expression, Workspace, cast, same
from dwtools.dimensions.observations import instant_of, local_time
from dwtools.facts.measures import Measure, compute
from dwtools.hashing.encoding import encode, fields_of
from dwtools.loading.batch import Batch
from dwtools.loading.target import Target

Period = Literal["day", "week", "month", "quarter", "year"]
RUNNING = "running"
LAST = "last"
CARRIED = (RUNNING, LAST)  # the balances, which a quiet period takes over from the one before
START = Column("period_start", types.DATE)  # a period's first day
END = Column("period_end", types.DATE)  # and its last
AS_OF = Column("dw_as_of", types.TIMESTAMP)  # its last instant, in the fact's own zone
ROWS = Column("dw_transactions", types.INTEGER)
_DIGEST = Column("dw_digest", types.INTEGER)
_OWN = "dw_own_{}"  # what a period itself gives to a balance


def start_of(time: datetime, period: Period) -> date:
    day = time.date()
    if period == "day":
        return day
    if period == "week":
        return day - timedelta(days=day.weekday())
    months = {"month": 1, "quarter": 3, "year": 12}[period]
    return date(day.year, (day.month - 1) // months * months + 1, 1)


def _common_type(stored: Column | None, type: Type) -> Type | None:
    """Return a type that holds both a stored column's values and those of a measure, if there is one."""
    if stored is None or stored.type == types.TEXT:
        return type
    wider = types.widen(stored.type, type)
    if wider is None and {stored.type.kind, type.kind} <= {types.Kind.INTEGER, types.Kind.DECIMAL}:
        return types.decimal(types.MAX_DIGITS, max(stored.type.scale, type.scale))  # a sum uses all the digits
    return wider


class Cells:
    """The cells of one snapshot. Call `add_up` first: it settles the measures' columns, which the others need."""

    def __init__(
        self, workspace: Workspace, by: Sequence[Column], at: Column, period: Period, zone: str | None
    ) -> None:
        self.workspace = workspace
        self.by = tuple(by)
        self.at = at
        self.period = period
        self.zone = zone
        self._length: Expression = sa.literal_column(f"INTERVAL 1 {period}")
        self._measures: list[tuple[str, Measure, Column]] = []  # each with the column of its cells

    def start(self, rows: sa.FromClause) -> Expression:
        """Return the start of each transaction's period."""
        return cast(
            func.date_trunc(self.period, local_time(rows.c[self.at.name], self.at, self.zone, "at")), types.DATE
        )

    @property
    def key(self) -> list[Column]:
        return [*self.by, START]

    @property
    def own(self) -> list[Column]:
        """The columns in which a cell has its own totals."""
        return [column for _, _, column in self._measures]

    def add_up(
        self, batch: Batch, measures: Mapping[str, Measure], target: Target, owner: str, with_digest: bool
    ) -> sa.FromClause:
        """Return the cells of a batch's good rows. `with_digest` adds a hash that tells other transactions apart."""
        rows = batch.good
        values = []
        for given, measure in measures.items():
            value, type = self._compute(measure, batch, owner)
            name = target.spelling(given)
            wider = _common_type(target.columns.get(name), type)
            if wider is None:
                raise ConfigError(f"{target.name}.{name} holds other values than {measure} gives. Use a new name.")
            column = Column(_OWN.format(name) if measure.function in CARRIED else name, wider)
            self._measures.append((name, measure, column))
            values.append(cast(value, wider).label(column.name))
        if with_digest:
            digest = self.workspace.digest(encode(self.workspace, fields_of(rows, batch.columns)))
            values.append(cast(func.sum(digest) % 2**60, _DIGEST.type).label(_DIGEST.name))
            self._measures.append((_DIGEST.name, Measure("min", None), _DIGEST))
        group = [*(rows.c[column.name] for column in self.by), self.start(rows).label(START.name)]
        places: list[Any] = [sa.literal_column(str(n + 1)) for n in range(len(group))]
        return self.workspace.keep(sa.select(*group, func.count().label(ROWS.name), *values).group_by(*places))

    def _compute(self, measure: Measure, batch: Batch, owner: str) -> tuple[Expression, Type]:
        rows = batch.good
        by_name = {column.name: column for column in batch.columns}
        if measure.function != LAST:
            own = Measure("sum", measure.column) if measure.function == RUNNING else measure
            value, type = compute(self.workspace, own, rows, batch.columns, owner)
            return (value, types.INTEGER) if (own.function, type) == ("sum", types.UNKNOWN) else (value, type)
        column = by_name[resolve(str(measure.column), by_name, "measures", owner)]
        value = rows.c[column.name]
        at = instant_of(rows.c[self.at.name], self.at, self.zone, "at")
        return func.arg_max(value, func.row(at, value)).filter(value.is_not(None)), column.type

    def stored(self, target: Target) -> sa.FromClause:
        """Read the table's cells: its rows for the periods that had transactions."""
        columns = [*self.by, START, ROWS, *self.own]
        rows = target.snapshot(self.workspace, columns, None)
        select = sa.select(*(rows.c[column.name] for column in columns)).where(rows.c[ROWS.name] > 0)
        return self.workspace.keep(
            select.ext(sa.dialects.postgresql.distinct_on(*(rows.c[c.name] for c in (*self.by, START))))
        )

    def last(self, target: Target) -> date | None:
        """Return the start of the table's last period."""
        if not target.rows:
            return None
        found: date | None = target.session.scalar(
            sa.select(func.max(target.session.clause(target.name, [START]).c[0]))
        )
        return found

    def carry(self, cells: sa.FromClause, through: date | None) -> Batch:
        """Return a row for each member and period, up to the last cell's or that of `through`, whichever is later."""
        workspace = self.workspace
        by = [cells.c[column.name] for column in self.by]
        last = max(filter(None, [through, workspace.scalar(sa.select(func.max(cells.c[START.name])))]), default=None)
        starts = func.generate_series(func.min(cells.c[START.name]), cast(last, types.DATE), self._length)
        grid = sa.select(*by, cast(func.unnest(starts), types.DATE).label(START.name)).group_by(*by).subquery("grid")

        balances = self._balances(cells)
        known = workspace.keep(sa.select(cells, *(value.label(name) for name, value in balances.items())))
        start = grid.c[START.name]
        is_own = known.c[START.name] == start
        following = start + self._length
        values: dict[Column, Any] = {column: grid.c[column.name] for column in (*self.by, START)}
        values[END] = func.least(following - sa.literal_column("INTERVAL 1 day"), date.max)
        for name, measure, own in self._measures:
            value = known.c[name] if name in balances else sa.case((is_own, known.c[name]))
            is_total = measure.function in (RUNNING, "sum") or measure.function.startswith("count")
            values[Column(name, own.type)] = func.coalesce(value, 0) if is_total else value
        values[ROWS] = sa.case((is_own, known.c[ROWS.name]), else_=0)
        values |= {own: sa.case((is_own, known.c[own.name])) for name, _, own in self._measures if name in balances}
        values[AS_OF] = func.least(following - sa.literal_column("INTERVAL 1 microsecond"), datetime.max)
        joined = AsOf(grid, known, same(grid, known, self.by) & (start >= known.c[START.name]))
        select = sa.select(*(cast(value, c.type).label(c.name) for c, value in values.items())).select_from(joined)
        return Batch.of(workspace, select, list(values), [*self.by, START])

    def _balances(self, cells: sa.FromClause) -> dict[str, Expression]:
        """Return each balance as of a cell: the sum of its member's cells so far, or the last value among them."""
        window: Any = {"partition_by": [cells.c[column.name] for column in self.by], "order_by": cells.c[START.name]}
        balances: dict[str, Expression] = {}
        for name, measure, own in self._measures:
            if measure.function == RUNNING:
                balances[name] = func.sum(cells.c[own.name]).over(**window)
            elif measure.function == LAST:
                balances[name] = func.arg_max(cells.c[own.name], cells.c[START.name]).over(**window)
        return balances
