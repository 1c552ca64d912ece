"""`dw.timeline`."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import is_ours, plural, resolve, spell_key
from dwtools.core.sensitive import MASK, Sensitive
from dwtools.core.types import Column
from dwtools.dialects import TableName, Workspace, same, workspace_for
from dwtools.dialects.values import to_text
from dwtools.dimensions.layout import CURRENT, FROM, KEY, PASSIVE, TO
from dwtools.dimensions.lookups.members import own_rows
from dwtools.display import Result
from dwtools.ledger.dimensions import Dimension, read_dimension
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
    """Return one member's history. `key` is its value or, for a key of several columns, a mapping from their names."""
    if not isinstance(dimension, DatabaseTable) or not dimension.is_named:
        raise ConfigError('dw.timeline reads a dimension, such as dw.connect("warehouse.duckdb").table("dim_patient").')
    with dimension.database.session() as session, workspace_for() as workspace:
        name = dimension.existing(session)
        assert isinstance(name, TableName)
        known = read_dimension(Ledger.open(session), str(name))
        if not known.settled_at:
            raise ConfigError(f"{dimension.label} has no history. Name a table that dw.scd loads.")
        target = own_rows(Target.open(session, name, True), False)
        sensitive = _with_sensitive_periods(sensitive_in(dimension, session), known)
        key_columns = [column for column in target.columns.values() if column.name.casefold() in known.key]
        given = _key_values(key, key_columns, name)
        select = _select_versions(workspace, target, key_columns, given)
        rows = Snapshot.take(workspace, select, f"a history in {name}").taken_from(dimension)
    versions = rows.to_arrow().to_pylist()
    if not versions:
        raise DataError(f"{dimension.label} has no version with that key. Check its value and its letter case.")

    columns = [column for column in target.columns if column not in given and not is_ours(column)]
    periods, columns = _periods_and_columns(versions, columns, known)
    if FROM.name in sensitive or TO.name in sensitive:
        periods = [replace(period, start=MASK, end=period.end and MASK) for period in periods]
    values = {row[KEY.name]: sensitive.row(columns, (row[c] for c in columns)) for row in versions[-_SHOWN:]}
    shown = {part: sensitive.value(part, value) for part, value in given.items()}
    return Timeline(str(name), shown, tuple(periods), marked(rows, sensitive), tuple(columns), values, known.settled_at)


def _with_sensitive_periods(sensitive: Sensitive, known: Dimension) -> Sensitive:
    """Add the period if the column that dates changes is sensitive. That may have been declared since the last load."""
    dating = known.design.get("dating")
    if dating and dating[0] in sensitive:
        return sensitive | (FROM.name, TO.name)
    return sensitive


def _key_values(key: Any, columns: list[Column], table: TableName) -> dict[str, Any]:
    """Return the value that the user gave for each column of the key."""
    names = [column.name for column in columns]
    given = key if isinstance(key, Mapping) else {names[0]: key}
    values = {resolve(part, names, "key", f"The key of {table}"): value for part, value in given.items()}
    if len(values) < len(names):
        raise ConfigError(f"The key of {table} is ({', '.join(names)}). Give a mapping with a value for each.")
    return values


def _select_versions(workspace: Workspace, target: Target, key: list[Column], values: dict[str, Any]) -> sa.Select[Any]:
    """Select one key's versions, in date order."""
    wanted = typed_key(workspace, {column: values[column.name] for column in key})
    stored = target.snapshot(workspace, list(target.columns.values()), wanted)
    return (
        sa.select(*(stored.c[name] for name in target.columns))
        .where(sa.exists().where(same(wanted.select.subquery(), stored, key)), stored.c[KEY.name].is_not(None))
        .order_by(stored.c[FROM.name])
    )


def _periods_and_columns(
    versions: list[dict[str, Any]], columns: list[str], known: Dimension
) -> tuple[list[Period], list[str]]:
    """Return the periods, and the columns in the order to show them: first those that change, and last the passive."""
    passive = {name for name, scd_type in known.design["types"].items() if scd_type == PASSIVE}
    compared = [column for column in columns if column not in passive]
    periods = _periods(versions, compared, datetime.fromisoformat(known.design["open_end"]))
    changing = {column for period in periods for column in period.changed}
    return periods, sorted(columns, key=lambda column: (column not in changing, column in passive))


def _periods(versions: list[dict[str, Any]], columns: list[str], open_end: datetime) -> list[Period]:
    """Return a period for each version, and one for each gap in which the member was deleted."""
    periods = []
    for before, row, after in zip([None, *versions], versions, [*versions[1:], None], strict=False):
        end = None if row[TO.name] == open_end else row[TO.name]
        changed = tuple(name for name in columns if before and repr(before[name]) != repr(row[name]))
        periods.append(Period(row[FROM.name], end, row[KEY.name], row[CURRENT.name], changed))
        resumes = after[FROM.name] if after else None
        if end and end != resumes:
            periods.append(Period(end, resumes, None))
    return periods
