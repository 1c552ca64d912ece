"""Tables that a snapshot of MariaDB or MySQL cannot show: those that are not InnoDB's, and those that were altered.

The snapshot shows an altered table with its new columns and its old rows, which is a state that it never had.
The catalog dates each table's last alteration, but only to the second.
"""

from collections.abc import Iterable
from datetime import datetime

import sqlalchemy as sa

from dwtools.dialects.reads import tables_read
from dwtools.dialects.session import Relation, Session, TableName
from dwtools.dialects.sql import Verbatim

# Only InnoDB's tables are in a snapshot, and the catalog's own always seem new.
_TABLES = "SELECT 1 FROM information_schema.tables WHERE engine = 'InnoDB'"
_JUST_ALTERED = f"{_TABLES} AND table_schema = DATABASE() AND create_time = NOW()"
_ALTERED = sa.text(
    f"{_TABLES} AND table_schema = :schema AND table_name = :name AND create_time BETWEEN :second AND NOW()"
)
_OF_OTHER_ENGINES = """SELECT table_schema, table_name FROM information_schema.tables WHERE engine <> 'InnoDB'
    AND table_schema NOT IN ('information_schema', 'mysql', 'performance_schema', 'sys')"""


def reading_other_engines(session: Session, relations: Iterable[Relation]) -> list[Relation]:
    """Return the relations that are, or read, a table which is not InnoDB's."""
    others = {_folded(TableName(name, schema)) for schema, name in session.fetch(Verbatim(_OF_OTHER_ENGINES))}
    if not others:
        return []
    return [each for each in relations if others.intersection(map(_folded, tables_read(session, [each])))]


def _folded(table: TableName) -> str:
    return str(table).casefold()


def quiet_second(session: Session) -> datetime:
    """Return the server's time, for a snapshot that is about to start.

    If a table was altered in this second, wait for the next, so that it is not taken for altered under the snapshot.
    """
    if session.fetch(Verbatim(_JUST_ALTERED)):
        session.fetch(Verbatim("SELECT SLEEP(1 - MICROSECOND(NOW(6)) / 1000000)"))
    second: datetime = session.scalar(Verbatim("SELECT NOW()"))
    return second


def altered_since(session: Session, second: datetime, relations: Iterable[Relation]) -> list[str]:
    """Return the tables among or behind these relations that were altered in that second, or later."""
    altered = []
    for table in tables_read(session, relations):
        if session.fetch(_ALTERED.bindparams(schema=table.schema, name=table.name, second=second)):
            altered.append(str(table))
    return altered
