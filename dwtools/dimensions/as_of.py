"""`dw.as_of`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from typing import Any

from dwtools.capture.feed import EVENT, SEQUENCE
from dwtools.core.errors import ConfigError
from dwtools.core.names import PLACEHOLDER, find
from dwtools.core.types import Column
from dwtools.dialects import Condition, Expression, Relation, Session, Wanted, Workspace
from dwtools.dimensions.layout import FROM, TO
from dwtools.dimensions.options import TICK, in_utc, to_time
from dwtools.places import AnyPath
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading

_AUDITED = ("effective_start_datetime", "effective_end_datetime")
_AUDIT_COLUMNS = (*_AUDITED, "current_yn", SEQUENCE.name, EVENT.name)


class _ValidAt(Table):
    instant: datetime

    def __init__(self, table: DatabaseTable, instant: datetime) -> None:
        self.table = table
        self.instant = instant
        self.label = f"{table.label} as of {str(instant).removesuffix(' 00:00:00')}"

    @contextmanager
    def _opened(self) -> Iterator[tuple[Session, Relation, list[Column], list[Column]]]:
        """Open the table. Give its session and relation, the columns to show, and the two columns of the period."""
        with self.table.database.session() as session:
            relation = self.table.existing(session)
            columns = {column.name: column for column in session.describe(relation).columns}
            for names, hidden in (((FROM.name, TO.name), ()), (_AUDITED, _AUDIT_COLUMNS)):
                period = [columns[found] for name in names if (found := find(name, columns))]
                if len(period) == 2:
                    shown = [column for column in columns.values() if column.name.lower() not in hidden]
                    yield session, relation, shown, period
                    return
        raise ConfigError(f"{self.table.label} has no history. Name a dimension, or an audit layer's _audit table.")

    def log_export(self, path: AnyPath, **detail: Any) -> AnyPath:
        return self.table.log_export(path, as_of=self.instant.isoformat(), **detail)

    def _valid(self, period: Sequence[Column]) -> Condition:
        # Against the next microsecond, text compares rightly whether or not whole seconds are written with a fraction.
        after = self.instant + TICK if self.instant < datetime.max else self.instant

        def test(rows: Any) -> Expression:
            valid: Expression = (rows.c[period[0].name] < after) & (rows.c[period[1].name] >= after)
            return valid

        return Condition(test)

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with self._opened() as (session, relation, shown, period):

            def stage(columns: Sequence[Column], wanted: Wanted) -> Staged:
                read = list(dict.fromkeys([*columns, *period]))
                return Staged(workspace, self.label, session.stage(workspace, relation, read, self._valid(period)))

            yield Reading(tuple(shown), stage).real()

    def count(self) -> int:
        with self._opened() as (session, relation, shown, period):
            marks = [column for column in shown if column.name == PLACEHOLDER]
            rows = session.clause(relation, [*period, *marks])
            return session.count(rows, self._valid(period).test(rows), *(rows.c[c.name].is_(None) for c in marks))


def as_of(table: Table, instant: str | date) -> Table:
    """Return the rows of a dimension or audit table that were valid at an instant. One without a zone is in UTC."""
    if not isinstance(table, DatabaseTable):
        raise ConfigError(
            'dw.as_of reads a database table, such as dw.connect("warehouse.duckdb").table("dim_patient").'
        )
    try:
        found = _ValidAt(table, in_utc(to_time(instant)))
    except ValueError as error:
        raise ConfigError(f"{table.label}: the instant is wrong: {error}.") from None
    with found._opened():
        return found
