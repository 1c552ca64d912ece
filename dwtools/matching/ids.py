"""Cluster ids that last from one night to the next."""

from collections.abc import Sequence

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import INTEGER, Column
from dwtools.dialects import Expression, Workspace, same
from dwtools.matching.options import CLUSTER
from dwtools.matching.records import N
from dwtools.matching.resolution import GROUP, Resolution
from dwtools.matching.survivorship import ID, KeyedRows

RETIRED = Column("dw_retired", INTEGER)


def assign_ids(found: Resolution, stored: sa.FromClause, retired: sa.FromClause, highest: int) -> sa.FromClause:
    """Return the N and CLUSTER of each record, given the `stored` clusters and the former members of `retired` ids.

    An id goes to the group with most of its own members, not counting those that a merge brought in. So when a merge
    is undone, each part has the id that it had before. A group with no claim gets an id above the `highest` ever.
    """
    workspace = found.records.workspace
    groups = found.groups
    group = groups.c[GROUP]
    won = _grant(workspace, workspace.keep(_claims(found, stored, retired)))
    fresh = sa.select(group, (highest + func.row_number().over(order_by=group)).label(CLUSTER))
    fresh = fresh.where(group == groups.c[N], ~sa.exists().where(won.c[GROUP] == group))
    ids = sa.union_all(sa.select(won), fresh).subquery("ids")
    return workspace.keep(sa.select(groups.c[N], ids.c[CLUSTER]).join_from(groups, ids, group == ids.c[GROUP]))


def _claims(found: Resolution, stored: sa.FromClause, retired: sa.FromClause) -> sa.SelectBase:
    """Return each group's claim on each id that its members have or had. A claim on a retired id is the weakest."""
    key = found.records.key
    rows = found.records.rows
    group = found.groups.c[GROUP]
    members = rows.join(found.groups, rows.c[N] == found.groups.c[N])

    def claims_in(table: sa.FromClause, id: Expression, own: Expression) -> sa.SelectBase:
        return (
            sa.select(group, id.label(CLUSTER), own.label("own"), func.count().label("members"))
            .select_from(members.join(table, same(rows, table, key)))
            .where(id.is_not(None))
            .group_by(group, id)
        )

    is_own = ~sa.exists().where(same(retired, rows, key)).correlate(rows)
    return sa.union_all(
        claims_in(stored, stored.c[CLUSTER], func.count().filter(is_own)),
        claims_in(retired, retired.c[RETIRED.name], sa.literal(-1)),
    )


def _grant(workspace: Workspace, claims: sa.FromClause) -> sa.FromClause:
    """Return the claims that win. In each round, those that are the best both of their group and on their id do."""
    granted = []
    while True:
        order = [claims.c.own.desc(), claims.c.members.desc(), claims.c[CLUSTER], claims.c[GROUP]]
        firsts = (func.row_number().over(partition_by=claims.c[n], order_by=order) == 1 for n in (GROUP, CLUSTER))
        ranked = sa.select(claims, sa.and_(*firsts).label("wins")).subquery("ranked")
        won = workspace.keep(sa.select(ranked.c[GROUP], ranked.c[CLUSTER]).where(ranked.c.wins))
        granted.append(sa.select(won))
        is_open = (~sa.exists().where(won.c[name] == claims.c[name]) for name in (GROUP, CLUSTER))
        claims = workspace.keep(sa.select(claims).where(*is_open))
        if not workspace.any(claims):
            return workspace.view(sa.union_all(*granted))


def retired_ids(stored: sa.FromClause, retired: sa.FromClause, now: sa.FromClause, key: Sequence[Column]) -> KeyedRows:
    """Return the last members of each id that is out of use, and the cluster that each is in `now`, if any."""
    former = sa.union(
        sa.select(stored.c[CLUSTER].label(RETIRED.name), *(stored.c[column.name] for column in key)),
        sa.select(retired.c[RETIRED.name].label(RETIRED.name), *(retired.c[column.name] for column in key)),
    ).subquery("former")
    id = former.c[RETIRED.name]
    live = now.alias("live")
    select = sa.select(former, now.c[CLUSTER]).outerjoin_from(former, now, same(former, now, key))
    select = select.where(id.is_not(None), ~sa.exists().where(live.c[CLUSTER] == id))
    return KeyedRows(select.subquery("retired"), [RETIRED, *key, ID], 1 + len(key))
