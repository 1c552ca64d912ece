"""Reading a table's changes from its database's own log."""

from collections.abc import Sequence

from dwtools.core.errors import ConfigError
from dwtools.core.types import Column
from dwtools.dialects.logs.contract import UNSENT, GapError, Log, LogPosition, RowChange, Slot, Slots
from dwtools.dialects.logs.texts import TextRow, receive_texts
from dwtools.dialects.session import Session, TableName

__all__ = [
    "UNSENT",
    "GapError",
    "Log",
    "LogPosition",
    "RowChange",
    "Slot",
    "Slots",
    "TextRow",
    "has_log",
    "log_of",
    "receive_texts",
    "slots_of",
]


def has_log(session: Session) -> bool:
    return session.backend == "postgresql"


def _require_log(session: Session) -> None:
    if not has_log(session):
        raise ConfigError(
            f'{session.address.label} is not a PostgreSQL database, and capture="log" reads no other\'s log. '
            'Use a cursor, or change events with capture="debezium".',
            option="capture",
        )


def slots_of(session: Session) -> Slots:
    _require_log(session)
    from dwtools.dialects.postgresql.log.slots import PostgresSlots

    return PostgresSlots(session)


def log_of(session: Session, table: TableName, columns: Sequence[Column], key: Sequence[str], reader: str) -> Log:
    """Return one reader's view of a table's log, creating nothing. A table that cannot be followed is refused."""
    _require_log(session)
    from dwtools.dialects.postgresql.log.decoding import PostgresLog

    return PostgresLog.open(session, table, columns, key, reader)
