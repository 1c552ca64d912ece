"""Loads that read a vanished column of another table, whose values are stale."""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from dwtools.core.errors import EngineError, HaltError
from dwtools.core.names import find
from dwtools.dialects import Query, Relation, Session, TableName
from dwtools.ledger.schema import WATERMARKS
from dwtools.loading.vanished import State
from dwtools.tables.database import locate, table_name


@dataclass(frozen=True)
class StaleColumn:
    table: str  # as its ledger spells it
    name: str
    state: State


def stale_columns(session: Session) -> list[StaleColumn]:
    """Return the vanished columns of a database's tables. There are none unless it is a warehouse."""
    if WATERMARKS.name.name not in session.tables(None, views=False):
        return []
    positions = session.clause(WATERMARKS.name, WATERMARKS.columns)
    has_any = positions.c.memory.like('%"vanished": {"%')
    try:
        rows = session.fetch(sa.select(positions.c.table_name, positions.c.memory).where(has_any))
    except EngineError:  # this login may read some tables, but not the ledger
        return []
    found = []
    for table, memory in rows:
        location, exists = locate(session, table_name(table))
        stored = [column.name for column in session.describe(location).columns] if exists else []
        vanished = json.loads(memory).get("vanished", {})
        found += [StaleColumn(table, name, state) for name, state in vanished.items() if name in stored]
    return found


def check_stale_reads(
    session: Session, relation: Relation, target: str, used: Mapping[str, Collection[str]], gone: Collection[str]
) -> dict[str, State]:
    """Halt a load that works anything out from a stale column. Return the stale columns that it only copies.

    `used` has the columns that the load's own options name, by table. A column that is in `gone` is read on purpose.
    """
    stale = [column for column in stale_columns(session) if not find(column.name, gone)]
    if not stale:
        return {}
    copied, computed = _reads(session, relation, stale)
    used_here = used.get(str(relation), ())
    computed += [column for name, column in copied.items() if find(name, used_here)]
    computed += [column for column in stale if find(column.name, used.get(column.table, ()))]
    if computed:
        column = computed[0]
        raise HaltError(
            f"{target} was not changed: it reads {column.table}.{column.name}, whose values are stale because that "
            f"column left the source of {column.table}. Mend that table, or read another column. To use the stored "
            f"values all the same, set gone={column.name!r} for {target}."
        )
    return {name: column.state for name, column in copied.items()}


def _reads(
    session: Session, relation: Relation, stale: list[StaleColumn]
) -> tuple[dict[str, StaleColumn], list[StaleColumn]]:
    """Return the stale columns that a table or query passes on, by their names in it, and those that it names."""
    if isinstance(relation, TableName):
        return {column.name: column for column in stale if column.table == str(relation)}, []
    return _query_reads(session, relation, stale)


def _query_reads(
    session: Session, query: Query, stale: list[StaleColumn]
) -> tuple[dict[str, StaleColumn], list[StaleColumn]]:
    from dwtools.tables.flow import COPIED, Links, UnresolvedError, flow_of

    def catalog(table: TableName, _: bool) -> list[str]:
        name, exists = locate(session, table)
        return [column.name for column in session.describe(name).columns] if exists else []

    def stale_in(links: Links) -> Iterable[tuple[StaleColumn, int]]:
        for table, name, how in links:
            located = str(locate(session, table)[0])
            yield from ((column, how) for column in stale if (column.table, column.name.casefold()) == (located, name))

    try:
        flow = flow_of(query.sql, session.address.url.get_backend_name(), catalog)
    except UnresolvedError:  # so any stale column of a table that it names may be read
        return {}, [column for column in stale if _mentions(query, table_name(column.table).name)]
    copied = {}
    computed = [column for column, _ in stale_in(flow.rows)]
    for name, links in flow.columns:
        for column, how in stale_in(links):
            if how == COPIED and not _mentions(query, column.name):  # it comes with a *
                copied[name] = column
            else:
                computed.append(column)
    return copied, computed


def _mentions(query: Query, name: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(name.casefold())}(?!\w)", query.sql.casefold()) is not None
