"""Whose rows are held, where a table's rows are made from many of its source's."""

from collections.abc import Sequence

import sqlalchemy as sa

from dwtools.core.types import Column
from dwtools.dialects import Expression
from dwtools.loading.batch import REJECTED, Batch
from dwtools.tables.staged import BAD_KEY


def _is_waiting(batch: Batch) -> Expression:
    return batch.is_suspended & ~batch.rows.c.get(REJECTED, sa.false())


def held_keys(batch: Batch, by: Sequence[Column]) -> sa.FromClause:
    """Return the distinct values of some columns in the rows that are held, and not yet rejected."""
    return batch.workspace.keep(sa.select(*(batch.rows.c[c.name] for c in by)).where(_is_waiting(batch)).distinct())


def has_unreadable_key(batch: Batch, by: Sequence[Column]) -> bool:
    """Return whether some held row's value of those columns could not be read."""
    rows = batch.rows
    return batch.workspace.any(
        rows, _is_waiting(batch), rows.c[BAD_KEY], sa.or_(*(rows.c[c.name].is_(None) for c in by))
    )
