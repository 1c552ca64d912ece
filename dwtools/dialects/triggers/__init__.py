"""The audit layer's SQL, one file an engine."""

from dwtools.core.errors import ConfigError
from dwtools.dialects.session import Session
from dwtools.dialects.triggers.layer import END, EVENT, FLAG, SEQUENCE, START, Changes, Field, Layer, State
from dwtools.dialects.triggers.mysql import MySQLLayer
from dwtools.dialects.triggers.postgresql import PostgresLayer
from dwtools.dialects.triggers.sqlite import SQLiteLayer
from dwtools.dialects.triggers.sqlserver import SQLServerLayer

__all__ = ["END", "EVENT", "FLAG", "SEQUENCE", "START", "Changes", "Field", "Layer", "State", "layer_for"]

_LAYERS: dict[str, type[Layer]] = {
    "postgresql": PostgresLayer,
    "mysql": MySQLLayer,
    "sqlite": SQLiteLayer,
    "mssql": SQLServerLayer,
}


def layer_for(session: Session) -> type[Layer]:
    engine = session.address.url.get_backend_name()
    if engine not in _LAYERS:
        raise ConfigError(
            f"{session.address.label} is a {engine} database, and the audit layer is for PostgreSQL, MariaDB, SQLite "
            "and SQL Server. Load its tables whole, or with a cursor."
        )
    return _LAYERS[engine]
