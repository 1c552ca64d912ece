"""Reading all that a dimension knows of some keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.dialects import Rows, same
from dwtools.dimensions.observation_store import expand_observations
from dwtools.dimensions.observations import ID
from dwtools.dimensions.tables import DimensionTables
from dwtools.dimensions.text_conversion import respelled
from dwtools.ledger.dimensions import SnapshotEntry


@dataclass(frozen=True)
class StoredHistory:
    """What is known of some keys. Each of these tables has the ID of its rows' keys."""

    near: Rows  # the keys
    versions: sa.FromClause
    observation_rows: sa.FromClause  # the stored rows of the table of observations
    incoming: sa.FromClause
    earlier: sa.FromClause  # the observations of earlier loads, whether stored or implied


def numbered_keys(tables: DimensionTables, sources: list[sa.FromClause]) -> sa.FromClause:
    """Return the distinct keys of some tables, each with an ID."""
    selects = (sa.select(*(rows.c[column.name] for column in tables.layout.key)) for rows in sources)
    keys = sa.select(sa.union_all(*selects).subquery()).distinct().subquery()
    return tables.workspace.keep(sa.select(keys, func.row_number().over(order_by=list(keys.c)).label(ID)))


def read_history(
    tables: DimensionTables, keys: sa.FromClause, incoming: sa.FromClause, snapshots: Sequence[SnapshotEntry]
) -> StoredHistory:
    """Return the versions, the earlier observations and the incoming ones of some numbered keys."""
    workspace = tables.workspace
    key = tables.layout.key
    near = Rows(workspace, sa.select(*(keys.c[column.name] for column in key)), key)

    def of_keys(rows: sa.FromClause) -> sa.FromClause:
        return workspace.keep(sa.select(rows, keys.c[ID]).where(same(rows, keys, key)))

    versions = of_keys(tables.versions(near))
    observation_rows = of_keys(tables.observations(near))
    incoming = of_keys(incoming)
    earlier = expand_observations(tables, versions, observation_rows, incoming, snapshots)
    return StoredHistory(near, versions, observation_rows, incoming, respelled(tables, earlier, versions, incoming))
