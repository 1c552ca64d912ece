"""Row security on engines that filter rows in silence, so that only their catalog tells of it."""

from dwtools.dialects import row_security
from dwtools.dialects.session import Relation, Session
from dwtools.dialects.sql import Verbatim
from dwtools.dialects.tables_read import tables_read


def refuse_filtered(session: Session, relation: Relation, policies: Verbatim, dialect: str) -> None:
    """Halt if a relation reads a table that a policy filters. `policies` selects the schema and name of each such."""
    if row_security.is_accepted_now() or row_security.is_accepted_by(session.address):
        return
    filtered = {(schema.casefold(), name.casefold()) for schema, name in session.fetch(policies)}
    if not filtered:
        return
    for table in tables_read(session, [relation], dialect):
        if ((table.schema or "").casefold(), table.name.casefold()) in filtered:
            raise row_security.refusal(session.address.label, str(table))
