"""Giving a dimension another name, with the tables beside it and the ledger's record of it."""

from dataclasses import replace

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, HaltError
from dwtools.dialects import Session, TableName
from dwtools.dialects.backup import drop_table
from dwtools.dimensions.design_check import VIEW
from dwtools.dimensions.tables import OBSERVED
from dwtools.ledger import schema
from dwtools.ledger.dimensions import Dimension, read_dimension
from dwtools.ledger.ledger import Ledger
from dwtools.loading.attempt import Attempt
from dwtools.loading.cdc.key_changes import MOVES
from dwtools.loading.target import Target
from dwtools.loading.tombstones import TOMBSTONES
from dwtools.tables.database import locate, table_name

# The columns of the ledger that name a dimension. The records of past loads keep the name that it had then.
_NAMING = (
    (schema.WATERMARKS, "table_name"),
    (schema.DIMENSIONS, "table_name"),
    (schema.SNAPSHOTS, "table_name"),
    (schema.REDIRECTS, "table_name"),
    (schema.SUSPENDED, "table_name"),
    (schema.CORRECTIONS, "table_name"),
    (schema.HASHES, "table_name"),
    (schema.FILES, "table_name"),
    (schema.SENSITIVE, "table_name"),
    (schema.LOOKUPS, "dimension"),
)


def rename_dimension(attempt: Attempt, former_name: str) -> None:
    """Give the dimension that has a former name the name of this load's table, unless that is done already.

    Some engines commit each renaming by itself. The ledger is changed last, so a later load finishes what one began.
    """
    ledger = attempt.ledger
    former = _locate_former(attempt, former_name)
    if former.name == attempt.name.name:
        return
    attempt.hold("members", former, attempt.name)
    former, former_exists = locate(ledger.session, former)
    dimension = read_dimension(ledger, str(former))
    if former_exists:
        _check(attempt, former, dimension)
    elif not (attempt.exists and dimension.design) or read_dimension(ledger, str(attempt.name)).key:
        return

    if attempt.locks is None:  # a dry run shows what the load would do to the table that is there
        if former_exists:
            attempt.name = former
        attempt.entry = replace(attempt.entry, table_name=str(former))
    else:
        if former_exists:
            _forget(ledger, attempt.name)
        _rename(ledger, dimension, former, attempt.name)
    attempt.exists = True


def _locate_former(attempt: Attempt, former_name: str) -> TableName:
    """Return the table that a former name means. A bare name is in the schema of the new one."""
    given = table_name(former_name)
    former, _ = locate(attempt.ledger.session, TableName(given.name, given.schema or attempt.name.schema))
    if former.schema != attempt.name.schema:
        raise ConfigError(
            f"renamed_from= cannot move {former} to the schema of {attempt.name}. Keep it in its own.",
            option="renamed_from",
        )
    return former


def _check(attempt: Attempt, former: TableName, dimension: Dimension) -> None:
    if not dimension.design or dimension.is_copy:
        raise ConfigError(
            f"renamed_from= names {former}, which is not a dimension with a history of its own. Leave it out.",
            option="renamed_from",
        )
    if attempt.exists:
        raise HaltError(
            f"{former} was not renamed, since there is a table {attempt.name} already. If that was made by mistake, "
            f"drop it and run again. If it is the one to keep, leave out renamed_from=.",
            option="renamed_from",
        )


def _beside(session: Session, table: TableName, pattern: str) -> Target:
    return Target(session, table, {}, 0).beside(pattern)


def _patterns(dimension: Dimension) -> list[str]:
    """Return the patterns of the names of the tables that were made for a dimension."""
    return [OBSERVED, MOVES, TOMBSTONES, *(pattern for pattern in dimension.beside if pattern != VIEW)]


def _drop_view(session: Session, dimension: Dimension, table: TableName) -> None:
    if VIEW in dimension.beside:
        session.define_view(TableName(VIEW.format(table.name), table.schema), None)


def _forget(ledger: Ledger, dropped: TableName) -> None:
    """Remove what a table that was dropped has left under its name."""
    session = ledger.session
    dimension = read_dimension(ledger, str(dropped))
    if dimension.design and not dimension.is_copy:
        _drop_view(session, dimension, dropped)
        for pattern in _patterns(dimension):
            if (leftover := _beside(session, dropped, pattern)).columns:
                drop_table(session, leftover.name)
    with session.transaction():
        for table, column in _NAMING:
            if ledger.has(table):
                rows = ledger.table(table)
                session.execute(sa.delete(rows).where(rows.c[column] == str(dropped)))


def _rename(ledger: Ledger, dimension: Dimension, former: TableName, new: TableName) -> None:
    session = ledger.session
    pairs = [(_beside(session, former, p), _beside(session, new, p)) for p in [*_patterns(dimension), "{}"]]
    pairs = [(old, goal) for old, goal in pairs if old.columns]
    names = [goal.name for _, goal in pairs]
    if VIEW in dimension.beside:
        names.append(TableName(VIEW.format(new.name), new.schema))
    for name in names:
        if locate(session, name)[1]:
            raise ConfigError(f"{new} needs the name {name}, which is taken. Rename that, or choose another name.")
        if session.max_name_bytes and len(name.name.encode()) > session.max_name_bytes:
            raise ConfigError(
                f"{session.address.label} would cut the name {name.name!r}. Choose a shorter one.", value=name.name
            )

    with session.transaction():
        _drop_view(session, dimension, former)  # the load makes it again, under the new name
        for old, goal in pairs:
            session.rename(old.name, goal.name)
        for table, column in _NAMING:
            if ledger.has(table):
                ledger.update(table, {column: str(new)}, **{column: str(former)})
