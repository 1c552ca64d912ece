"""What differs between engines: facts and small primitives, never an algorithm.

`session.py` is the contract, and `generic/` meets it with portable SQL. Each engine's folder holds what differs from
that. `workspace.py` is the DuckDB in which rows are typed and compared. Features that only some engines have are
reached through `triggers`, `logs`, `constraints`, `definitions` and `backup`, which choose the engine's module.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib import import_module

from dwtools.core.address import Address
from dwtools.dialects.duckdb.compiler import (
    AsOf,
    as_map,
    as_text,
    canonical,
    cast,
    filled_keys,
    from_text,
    in_range,
    json_of,
    key_of,
    latest,
    long_number,
    shifted,
    try_cast,
)
from dwtools.dialects.encodings import UNDECODED, escaped, holds_undecoded, is_undecoded, unescaped
from dwtools.dialects.row_security import accepting_row_security
from dwtools.dialects.rows import Condition, Match, Point, Range, Raw, Rows, Wanted
from dwtools.dialects.session import Query, Relation, Session, Shape, TableName
from dwtools.dialects.sql import Expression, same
from dwtools.dialects.waiting import LockTimeoutError
from dwtools.dialects.workspace import NotPortableError, Workspace

__all__ = [
    "UNDECODED",
    "AsOf",
    "Condition",
    "Expression",
    "LockTimeoutError",
    "Match",
    "NotPortableError",
    "Point",
    "Query",
    "Range",
    "Raw",
    "Relation",
    "Rows",
    "Session",
    "Shape",
    "TableName",
    "Wanted",
    "Workspace",
    "accepting_row_security",
    "as_map",
    "as_text",
    "canonical",
    "cast",
    "cluster_workspace",
    "escaped",
    "filled_keys",
    "from_text",
    "holds_undecoded",
    "in_range",
    "is_cluster",
    "is_undecoded",
    "json_of",
    "key_of",
    "latest",
    "long_number",
    "open_session",
    "same",
    "shifted",
    "try_cast",
    "unescaped",
    "workspace_for",
]

# Each backend's module and class. They are imported on demand, since some need a driver that may not be installed.
_SESSIONS = {
    "duckdb": ("workspace", "Workspace"),
    "postgresql": ("postgresql.session", "PostgresSession"),
    "sqlite": ("sqlite.session", "SQLiteSession"),
    "mysql": ("mysql.session", "MySQLSession"),
    "trino": ("trino.session", "TrinoSession"),
    "mssql": ("sqlserver.session", "SQLServerSession"),
    "oracle": ("oracle.session", "OracleSession"),
}


def open_session(address: Address, *, write: bool, wait: float) -> closing[Session]:
    """Return a session that connects on first use. Leaving the block gives up its connection and its locks."""
    module, name = _SESSIONS.get(address.url.get_backend_name(), ("generic", "GenericSession"))
    session_class = getattr(import_module(f"{__name__}.{module}"), name)
    return closing(session_class(address, write=write, wait=wait))


def is_cluster(address: Address) -> bool:
    """Return whether work on this database's tables can be done where they are, by `cluster_workspace`."""
    return address.url.get_backend_name() == "trino"


def cluster_workspace(addresses: Sequence[Address]) -> closing[Workspace]:
    return closing(import_module(f"{__name__}.trino.workspace").ClusterWorkspace(addresses))


@contextmanager
def workspace_for(session: Session | None = None) -> Iterator[Workspace]:
    """Give a workspace to type and compare rows in: the session itself if it is DuckDB, or else one in memory."""
    if isinstance(session, Workspace):
        yield session
    else:
        with closing(Workspace.in_memory()) as workspace:
            yield workspace
