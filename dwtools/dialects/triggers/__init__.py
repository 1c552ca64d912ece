"""The audit layer: triggers that record a table's changes. Each engine's SQL is in its folder's `triggers.py`."""

from dwtools.core.errors import ConfigError
from dwtools.dialects.mysql.triggers import MySQLLayer
from dwtools.dialects.postgresql.triggers import PostgresLayer
from dwtools.dialects.session import Session
from dwtools.dialects.sqlite.triggers import SQLiteLayer
from dwtools.dialects.sqlserver.triggers import SQLServerLayer
from dwtools.dialects.triggers.layer import END, EVENT, FLAG, SEQUENCE, START, Changes, Field, Layer, State

__all__ = ["END", "EVENT", "FLAG", "SEQUENCE", "START", "Changes", "Field", "Layer", "State", "layer_for"]

_LAYERS: dict[str, type[Layer]] = {
    "postgresql": PostgresLayer,
    "mysql": MySQLLayer,
    "sqlite": SQLiteLayer,
    "mssql": SQLServerLayer,
}


def layer_for(session: Session) -> type[Layer]:
    engine = session.backend
    if engine not in _LAYERS:
        raise ConfigError(
            f"{session.address.label} is a {engine} database, and the audit layer is for PostgreSQL, MariaDB, SQLite "
            "and SQL Server. Load its tables whole, or with a cursor."
        )
    return _LAYERS[engine]
