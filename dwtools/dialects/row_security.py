"""Row security, by which a server shows a login only some of a table's rows.

Hidden rows would be taken for deleted ones. So a statement that a policy would filter is refused, until the user says
that the visible rows are the table.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from dwtools.core.address import Address
from dwtools.core.errors import ConfigError, HaltError
from dwtools.dialects.session import Session, TableName
from dwtools.dialects.sql import Verbatim

URL_OPTION = "row_security"

# Not an attribute of a session: one load may read through many sessions, and one session may serve many loads.
_is_accepted = ContextVar("row_security_is_accepted", default=False)


@contextmanager
def accepting_row_security(is_accepted: bool = True) -> Iterator[None]:
    """Within this block, if `is_accepted`, the rows that a login can see are read as if they were all."""
    token = _is_accepted.set(is_accepted or _is_accepted.get())
    try:
        yield
    finally:
        _is_accepted.reset(token)


def is_accepted_now() -> bool:
    return _is_accepted.get()


def is_accepted_by(address: Address) -> bool:
    """Return whether a connection's URL accepts row security on all its tables."""
    given = address.url.query.get(URL_OPTION)
    if given not in (None, "accept"):
        raise ConfigError(
            f"{address.label} has a faulty URL: its option {URL_OPTION} can only be accept.", unopened=address.label
        )
    return given is not None


def refusal(label: str, table: str | None) -> HaltError:
    return HaltError(
        f"{label}: row security on {table or 'a table'} may hide rows from this login. Use a login that bypasses it. "
        'Or, if the visible rows are the table, give its load row_security="accept". '
        f"For a target, a mapping or any other reader, add ?{URL_OPTION}=accept to the connection's URL.",
        option="row_security",
    )


def refuse_filtered(session: Session, policies: Verbatim, tables: Iterable[TableName]) -> None:
    """Halt if a policy filters one of the tables. This is for engines that filter rows in silence.

    `policies` selects the schema and name of each filtered table. `tables` is iterated only if there is one.
    """
    if is_accepted_now() or is_accepted_by(session.address):
        return
    filtered = {(schema.casefold(), name.casefold()) for schema, name in session.fetch(policies)}
    if not filtered:
        return
    for table in tables:
        if ((table.schema or "").casefold(), table.name.casefold()) in filtered:
            raise refusal(session.address.label, str(table))
