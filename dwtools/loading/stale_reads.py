"""Loads that read a vanished column of another table, whose values are stale."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from dwtools.core.errors import HaltError
from dwtools.core.names import DERIVED_PREFIXES, find
from dwtools.dialects import Query, Relation, Session, TableName
from dwtools.dialects.definitions import definition_of
from dwtools.ledger.positions import Staleness, read_vanished_columns
from dwtools.tables.database import locate, table_name


@dataclass(frozen=True)
class StaleColumn:
    table: str  # as its ledger spells it
    name: str
    state: Staleness
    vanished: str  # the source's column, which it is or is made from


def stale_columns(session: Session) -> list[StaleColumn]:
    """Return the vanished columns of a database's tables. There are none unless it is a warehouse."""
    found = []
    for table, vanished in read_vanished_columns(session).items():
        location, exists = locate(session, table_name(table))
        stored = [column.name for column in session.describe(location).columns] if exists else []
        for name, state in vanished.items():
            with_its_values = (name, *(prefix + name for prefix in DERIVED_PREFIXES))
            found += [StaleColumn(table, each, state, name) for each in with_its_values if each in stored]
    return found


def check_stale_reads(
    session: Session, relation: Relation, target: str, used: Mapping[str, Collection[str]], gone: Collection[str]
) -> dict[str, Staleness]:
    """Halt a load that works anything out from a stale column. Return the stale columns that it only copies.

    `used` has the columns that the load's own options name, by table. A column that is in `gone` is read on purpose.
    """
    stale = [each for each in stale_columns(session) if not (find(each.name, gone) or find(each.vanished, gone))]
    if not stale:
        return {}
    reads = _reads_of(session, relation, stale)
    needed = [*reads.rows, *reads.computed.values()]
    needed += [column for name, column in reads.copied.items() if find(name, used.get(str(relation), ()))]
    needed += [column for column in stale if find(column.name, used.get(column.table, ()))]
    if isinstance(relation, Query):  # it asks for a column by name, and does not just pass it on with a *
        needed += [column for name, column in reads.copied.items() if _mentions(relation.sql, name, column.name)]
    if needed:
        column = needed[0]
        raise HaltError(
            f"{target} was not changed: it reads {column.table}.{column.name}, whose values are stale because that "
            f"column left the source of {column.table}. Fix that table, or read another column. To use the stored "
            f"values all the same, set gone={column.vanished!r} for {target}.",
            option="gone",
            value=column.vanished,
        )
    return {name: column.state for name, column in reads.copied.items()}


@dataclass
class _Reads:
    """The stale columns behind a table, a view or a query. Its own columns are in lower case."""

    copied: dict[str, StaleColumn] = field(default_factory=dict)
    computed: dict[str, StaleColumn] = field(default_factory=dict)
    rows: list[StaleColumn] = field(default_factory=list)  # those that filter, join or group its rows


def _reads_of(session: Session, relation: Relation, stale: list[StaleColumn]) -> _Reads:
    if isinstance(relation, Query):
        return _reads_of_sql(session, relation.sql, (), stale)
    table, exists = locate(session, relation)
    if not exists:
        return _Reads()
    definition = definition_of(session, table)
    if definition.view_sql is not None:
        return _reads_of_sql(session, definition.view_sql, definition.columns, stale)
    return _Reads(copied={column.name.casefold(): column for column in stale if column.table == str(table)})


def _reads_of_sql(session: Session, sql: str, names: Sequence[str], stale: list[StaleColumn]) -> _Reads:
    """Follow a query, or a view that gives its columns these `names`."""
    from dwtools.tables.column_flow import COPIED, UnresolvedError, flow_of

    below: dict[TableName, _Reads] = {}

    def catalog(table: TableName, _: bool) -> list[str]:
        name, exists = locate(session, table)
        below[table] = _reads_of(session, table, stale)
        return [column.name for column in session.describe(name).columns] if exists else []

    try:
        flow = flow_of(sql, session.address.url.get_backend_name(), catalog)
    except UnresolvedError:  # so it may use any stale column of the tables that it names
        named = [column for column in stale if _mentions(sql, table_name(column.table).name)]
        return _Reads(rows=[*named, *(column for reads in below.values() for column in _all_of(reads))])

    found = _Reads(rows=[column for reads in below.values() for column in reads.rows])
    for table, source, _ in flow.rows:
        if column := (below[table].copied | below[table].computed).get(source or ""):
            found.rows.append(column)
    for name, links in flow.named([name.casefold() for name in names]).columns:
        for table, source, how in links:
            if source in below[table].computed:
                found.computed[name] = below[table].computed[source]
            elif source in below[table].copied:
                made = found.copied if how == COPIED else found.computed
                made[name] = below[table].copied[source]
    return found


def _all_of(reads: _Reads) -> list[StaleColumn]:
    return [*reads.copied.values(), *reads.computed.values(), *reads.rows]


def _mentions(sql: str, *names: str) -> bool:
    return any(re.search(rf"(?<!\w){re.escape(name.casefold())}(?!\w)", sql.casefold()) for name in names)
