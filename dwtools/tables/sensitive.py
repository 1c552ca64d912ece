"""What is known to be sensitive about a table: by its project, by its database's ledger, or by its maker."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from typing import Literal, TypeVar

import sqlalchemy as sa

from dwtools.config.sensitive import declared
from dwtools.core.errors import EngineError
from dwtools.core.names import find, resolve, unlisted
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import TEXT, Column
from dwtools.dialects import Relation, Session, TableName
from dwtools.tables.database import DatabaseTable
from dwtools.tables.derived import SPELLED as SPELLED
from dwtools.tables.derived import SPELLING_TABLES, derivation_of
from dwtools.tables.nested_fields import columns_holding
from dwtools.tables.table import Preview, Reading, Table

DECLARATIONS = TableName("dw_sensitive")
Marked = TypeVar("Marked", bound=Table)


@dataclass(frozen=True)
class Declaration:
    """A row of `dw_sensitive`."""

    table_name: str
    column_name: str
    stored_as: Literal["clear", "hashed", "copied hash"] = "clear"
    key_fingerprint: str | None = None


def declarations(session: Session) -> list[Declaration]:
    if DECLARATIONS.name not in session.tables(None, views=False):
        return []
    table = session.clause(DECLARATIONS, [Column(field.name, TEXT) for field in fields(Declaration)])
    return [Declaration(*row) for row in session.fetch(sa.select(table))]


def sensitive_at(session: Session) -> Sensitive:
    """Return what the project, or any load into this database, has declared.

    To a login that may not read the ledger, every column is sensitive.
    """
    try:
        return declared() | [each.column_name for each in declarations(session)]
    except EngineError:
        return Sensitive(is_all=True)


def sensitive_in(table: Table, session: Session | None = None, known: Sensitive | None = None) -> Sensitive:
    """Return what is sensitive in a table: what is declared, and what its database makes from that.

    `session` is one of its database, if that is open. `known` is what is declared elsewhere.
    """
    found = table.sensitive | (known or ())
    if not isinstance(table, DatabaseTable):
        inner = _inner(table)
        return sensitive_in(inner, session, found) if inner else found | declared()
    with nullcontext(session) if session else table.database.session() as opened:
        found |= sensitive_at(opened)
        if found and SPELLING_TABLES.search(str(table.relation)):
            found |= SPELLED
        return with_derived(found, opened, table.relation)


def _inner(table: Table) -> Table | None:
    """Return the table that this one is made from, if there is one."""
    return next((each for each in vars(table).values() if isinstance(each, Table)), None)


def with_derived(known: Sensitive, session: Session, relation: Relation) -> Sensitive:
    """Add the columns that a query, a view or a generated column renames or computes from `known` ones."""
    if not known or known.is_all:
        return known
    return known | derivation_of(session, relation, known).sensitive_columns


def sensitive_of(table: Table, reading: Reading, known: Sensitive | Iterable[str] = ()) -> Sensitive:
    """Return what is sensitive in a table that is open. `known` is what is declared elsewhere."""
    if not reading.remote:
        found = sensitive_in(table, None, Sensitive() | known)
        return found | columns_holding(reading.staged, found.names) if reading.staged else found
    session, relation = reading.remote
    found = sensitive_in(table, session, Sensitive() | known)
    return found if _is_in_database(table) else with_derived(found, session, relation)  # as an aggregate's base is


def _is_in_database(table: Table | None) -> bool:
    return table is not None and (isinstance(table, DatabaseTable) or _is_in_database(_inner(table)))


def is_behind(name: str, reading: Reading) -> bool:
    """Whether a name that a view or a query lacks is that of a column below it, and so is no typo.

    Where nothing below can be seen, any name may be. It can hide no more, since all the columns are masked.
    """
    if not reading.remote:
        return False
    found = derivation_of(*reading.remote, Sensitive() | [name])
    return name.casefold() in found.names_read or set(found.sensitive_columns) == set(found.columns)


def refuse_unknown(given: Iterable[str], readings: Sequence[Reading], columns: Sequence[str], owner: str) -> None:
    """Refuse a name of a `sensitive=` option that is misspelt, since it would hide nothing."""
    for name in given:
        if find(name, columns) or not any(is_behind(name, reading) for reading in readings):
            resolve(name, columns, "sensitive", owner)


def naming(tables: Iterable[Table], given: Sequence[str] = ()) -> AbstractContextManager[None]:
    """Return a block in which errors do not list a file's columns, if anything is sensitive."""
    return unlisted(not all(isinstance(table, DatabaseTable) for table in tables) and bool(given or declared()))


def marked(table: Marked, sensitive: Sensitive) -> Marked:
    """Make a result's own table mask these columns when it is shown, and return it."""
    table.sensitive = sensitive
    return table


def masked_preview(table: Table) -> Preview:
    preview = table.preview()
    sensitive = sensitive_in(table) | preview.holding_sensitive
    names = [column.name for column in preview.columns]
    return replace(preview, rows=[sensitive.row(names, row) for row in preview.rows])
