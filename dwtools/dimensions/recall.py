"""Fetching what a dimension knows of some keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.dialects import Rows, same
from dwtools.dimensions import observation_store
from dwtools.dimensions.observations import ID
from dwtools.dimensions.tables import DimensionTables
from dwtools.dimensions.text_conversion import respelled
from dwtools.ledger.dimensions import SnapshotEntry


@dataclass(frozen=True)
class Recalled:
    """Each of these tables has the ID of its rows' keys."""

    near: Rows  # the keys
    versions: sa.FromClause
    seen: sa.FromClause  # the stored rows of the table of observations
    news: sa.FromClause
    earlier: sa.FromClause  # the observations of earlier loads, whether stored or implied


def numbered_keys(store: DimensionTables, sources: list[sa.FromClause]) -> sa.FromClause:
    """Return the distinct keys of some tables, each with an ID."""
    selects = (sa.select(*(rows.c[column.name] for column in store.layout.key)) for rows in sources)
    keys = sa.select(sa.union_all(*selects).subquery()).distinct().subquery()
    return store.workspace.keep(sa.select(keys, func.row_number().over(order_by=list(keys.c)).label(ID)))


def recall_keys(
    store: DimensionTables, keys: sa.FromClause, news: sa.FromClause, snapshots: Sequence[SnapshotEntry]
) -> Recalled:
    """Return the versions, the earlier observations and the news of some numbered keys."""
    workspace = store.workspace
    key = store.layout.key
    near = Rows(workspace, sa.select(*(keys.c[column.name] for column in key)), key)

    def of_keys(rows: sa.FromClause) -> sa.FromClause:
        return workspace.keep(sa.select(rows, keys.c[ID]).where(same(rows, keys, key)))

    versions = of_keys(store.versions(near))
    seen = of_keys(store.observations(near))
    news = of_keys(news)
    earlier = observation_store.recall(store, versions, seen, news, snapshots)
    return Recalled(near, versions, seen, news, respelled(store, earlier, versions, news))
