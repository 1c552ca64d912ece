"""`dw.timeline`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import is_ours, plural, resolve, spell_key
from dwtools.core.sensitive import MASK
from dwtools.dialects import TableName, same, workspace_for
from dwtools.dialects.values import to_text
from dwtools.dimensions.layout import CURRENT, FROM, KEY, PASSIVE, TO
from dwtools.dimensions.lookups.members import own_rows
from dwtools.display import Result
from dwtools.ledger.dimensions import read_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.loading.target import Target
from dwtools.tables import DatabaseTable, Snapshot, Table
from dwtools.tables.frame import typed_key
from dwtools.tables.sensitive import marked, sensitive_in

_SHOWN = 50


@dataclass(frozen=True)
class Period:
    start: datetime | str  # the mask, like `end`, if the dates come from a sensitive column
    end: datetime | str | None  # None while it is open
    key: int | None  # the version's `dw_key`, or None while the member was deleted
    is_current: bool = False
    changed: tuple[str, ...] = ()  # the columns that differ from the version before


@dataclass(frozen=True, repr=False)
class Timeline(Result):
    template = "timeline"

    table: str
    key: dict[str, Any]
    periods: tuple[Period, ...]
    rows: Table  # the versions, in date order
    columns: tuple[str, ...]  # those that change come first
    values: dict[int, tuple[Any, ...]]  # of the versions that are shown, by `dw_key`
    settled_at: datetime

    @property
    def ok(self) -> bool:
        return True

    @property
    def shown(self) -> list[tuple[Period, float, float]]:
        """The last periods, each with where its bar starts and ends on a line from 0 to 1."""
        periods = self.periods[-_SHOWN:]
        first = periods[0].start
        last = periods[-1].start
        if isinstance(first, str) or isinstance(last, str):  # the bars' lengths would give masked dates away
            return [(period, i / len(periods), (i + 1) / len(periods)) for i, period in enumerate(periods)]
        span = max((last - first).total_seconds(), 1) * 1.25

        def place(time: datetime | str | None) -> float:
            return (time - first).total_seconds() / span if isinstance(time, datetime) else 1.0

        return [(period, place(period.start), place(period.end)) for period in periods]

    def to_dict(self) -> dict[str, Any]:
        def spelled(time: datetime | str | None) -> str | None:
            return time.isoformat() if isinstance(time, datetime) else time

        def plain(period: Period) -> dict[str, Any]:
            times = {"start": spelled(period.start), "end": spelled(period.end)}
            return asdict(period) | times | {"changed": list(period.changed)}

        key = {name: value if isinstance(value, int) else to_text(value) for name, value in self.key.items()}
        return {"table": self.table, "key": key, "ok": self.ok, "periods": list(map(plain, self.periods))}

    def __str__(self) -> str:
        key = spell_key(self.key)
        return f"{self.table}, {key}: {plural(self.rows.count(), 'version')}"


def timeline(dimension: Table, key: Any) -> Timeline:
    """One member's history. `key` is its value or, for a key of several columns, a mapping from their names."""
    if not isinstance(dimension, DatabaseTable) or not dimension.is_named:
        raise ConfigError('dw.timeline reads a dimension, such as dw.connect("warehouse.duckdb").table("dim_patient").')
    with dimension.database.session() as session, workspace_for() as workspace:
        name = dimension.existing(session)
        assert isinstance(name, TableName)
        known = read_dimension(Ledger(session), str(name))
        if not known.settled_at:
            raise ConfigError(f"{dimension.label} has no history. Name a table that dw.scd loads.")
        target = own_rows(Target.open(session, name, True), False)
        sensitive = sensitive_in(dimension, session)
        dating = known.design.get("dating")
        if dating and dating[0] in sensitive:  # it may have been declared since the last load
            sensitive |= (FROM.name, TO.name)
        parts = tuple(c for c in target.columns.values() if c.name.casefold() in known.key)
        names = [column.name for column in parts]
        given = key if isinstance(key, Mapping) else {names[0]: key}
        given = {resolve(part, names, "key", f"The key of {name}"): value for part, value in given.items()}
        if len(given) < len(names):
            raise ConfigError(f"The key of {name} is ({', '.join(names)}). Give a mapping with a value for each.")
        keys = typed_key(workspace, {column: given[column.name] for column in parts})
        stored = target.snapshot(workspace, list(target.columns.values()), keys)
        select = sa.select(*(stored.c[column] for column in target.columns)).where(
            sa.exists().where(same(keys.select.subquery(), stored, parts)), stored.c[KEY.name].is_not(None)
        )
        rows = Snapshot(workspace, select.order_by(stored.c[FROM.name]), f"a history in {name}").taken_from(dimension)
    versions = rows.to_arrow().to_pylist()
    if not versions:
        raise DataError(f"{dimension.label} has no version with that key. Check its value and its letter case.")
    columns = [column for column in target.columns if column not in names and not is_ours(column)]
    passive = {name for name, type in known.design["types"].items() if type == PASSIVE}
    periods = _periods(
        versions, [c for c in columns if c not in passive], datetime.fromisoformat(known.design["open_end"])
    )
    if FROM.name in sensitive or TO.name in sensitive:
        periods = [replace(period, start=MASK, end=period.end and MASK) for period in periods]
    changing = {column for period in periods for column in period.changed}
    columns.sort(key=lambda column: (column not in changing, column in passive))
    values = {row[KEY.name]: sensitive.row(columns, (row[c] for c in columns)) for row in versions[-_SHOWN:]}
    shown = {part: sensitive.value(part, value) for part, value in given.items()}
    return Timeline(str(name), shown, tuple(periods), marked(rows, sensitive), tuple(columns), values, known.settled_at)


def _periods(versions: list[dict[str, Any]], columns: list[str], open_end: datetime) -> list[Period]:
    periods = []
    for before, row, after in zip([None, *versions], versions, [*versions[1:], None], strict=False):
        end = None if row[TO.name] == open_end else row[TO.name]
        changed = tuple(name for name in columns if before and repr(before[name]) != repr(row[name]))
        periods.append(Period(row[FROM.name], end, row[KEY.name], row[CURRENT.name], changed))
        if end and end != (resumes := after[FROM.name] if after else None):
            periods.append(Period(end, resumes, None))
    return periods
