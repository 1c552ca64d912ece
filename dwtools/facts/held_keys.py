"""Whose rows are held, where a table's rows are made from many of its source's."""

from collections.abc import Sequence

import sqlalchemy as sa

from dwtools.core.types import Column
from dwtools.dialects import Expression
from dwtools.loading.batch import REJECTED, Batch
from dwtools.tables.staged import BAD_KEY


def _is_waiting(batch: Batch) -> Expression:
    return batch.is_suspended & ~batch.rows.c.get(REJECTED, sa.false())


def waiting(batch: Batch, by: Sequence[Column]) -> sa.FromClause:
    return batch.workspace.keep(sa.select(*(batch.rows.c[c.name] for c in by)).where(_is_waiting(batch)).distinct())


def has_unread(batch: Batch, by: Sequence[Column]) -> bool:
    """Whether it cannot be told whose some held row is."""
    rows = batch.rows
    return batch.workspace.any(
        rows, _is_waiting(batch), rows.c[BAD_KEY], sa.or_(*(rows.c[c.name].is_(None) for c in by))
    )
