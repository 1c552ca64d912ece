"""Bringing one table's part of a ledger table into a workspace, however many rows that is."""

from typing import Any

import sqlalchemy as sa

from dwtools.core.types import TEXT
from dwtools.dialects import Condition, Expression, Workspace, cast
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.schema import LedgerTable
from dwtools.tables.staged import Staged

_FEW_ROWS = 1000  # they do not repay a bulk read's connection
_JSON = ("row_key", "row_values", "typed_values", "changes")


def fetch_into(workspace: Workspace, ledger: Ledger, table: LedgerTable, **where: Any) -> sa.TableClause | None:
    """Return a workspace's copy of the rows that have the values in `where`, or None if there are none."""
    if not ledger.exists:
        return None

    def is_wanted(rows: sa.FromClause) -> Expression:
        return sa.and_(*(rows.c[name] == value for name, value in where.items()))

    stored = ledger.table(table)
    count = ledger.session.count(stored, is_wanted(stored))
    if not count:
        return None
    wanted = Condition(is_wanted, is_few=count <= _FEW_ROWS)
    staged = Staged(workspace, str(table.name), ledger.session.stored(workspace, table.name, table.columns, wanted))
    values = {column.name: cast(staged.text(i), column.type) for i, column in enumerate(table.columns)}
    if not workspace.is_remote:
        values |= {name: _unescaped(values[name]) for name in _JSON if name in values}
    return workspace.keep(sa.select(*(value.label(name) for name, value in values.items())))


def _unescaped(json: Expression) -> Expression:
    """Return JSON as a workspace spells it, by which a held row is known again.

    A ledger in an encoding such as LATIN1 has escapes for the characters that it lacks, and so has a restored copy.
    """
    return sa.case((sa.func.contains(json, "\\u"), cast(sa.func.json(json), TEXT)), else_=json)
