"""The record of which columns loads have declared sensitive, and which of those are stored as hashes."""

from collections.abc import Iterable
from dataclasses import asdict

import sqlalchemy as sa

from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import SENSITIVE
from dwtools.tables.sensitive import Declaration


def write_declarations(ledger: Ledger, table: str, declarations: Iterable[Declaration]) -> None:
    ledger.provide(SENSITIVE)
    stored = ledger.table(SENSITIVE)
    with ledger.session.transaction():
        ledger.session.execute(sa.delete(stored).where(stored.c.table_name == table))
        for declaration in declarations:
            ledger.insert(SENSITIVE, **asdict(declaration))
