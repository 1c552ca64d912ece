"""Stored observations whose dates a later load shows to be too late.

Left where it is, such an observation would follow the change that replaced it, and history would go back and forth.
Each function here gives moves: a key, the AT of one of its stored observations, and the instant that it is MOVED_TO.
"""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import Events
from dwtools.dialects import AsOf, same
from dwtools.dimensions.context import ObservedBatch
from dwtools.dimensions.daylight_saving import in_first_pass, in_one_repeated_hour, rows_in_local_time
from dwtools.dimensions.layout import PASSIVE
from dwtools.dimensions.observations import AT, ID, KIND, MASK, MOVED_TO, ORDER, SILENT, is_live, shifted
from dwtools.dimensions.stored_history import numbered_keys, read_history
from dwtools.dimensions.tables import DimensionTables
from dwtools.tables.staged import NUMBER


@dataclass(frozen=True)
class SetBack:
    rows: sa.FromClause  # the observations whose time has gone backwards only because the clocks did
    moves: sa.FromClause


def find_clocks_set_back(observed: ObservedBatch, overtaken: sa.FromClause, times: sa.FromClause) -> SetBack | None:
    """Find the `overtaken` rows that history has gone past only within the hour that the clocks repeated.

    A time in that hour is stored as its later instant. If the key's present row then has an earlier time in it, the
    changes that the source no longer has were made in the hour's first pass. `times` are when each key was observed.
    """
    workspace = observed.tables.workspace
    key = observed.batch.key
    observations = observed.observations
    if (local := rows_in_local_time(observed.tables.layout, observed.batch)) is None:
        return None
    zone, numbers = local
    select = sa.select(observations).where(observations.c[NUMBER].in_(sa.select(overtaken.c[NUMBER])))
    present = workspace.keep(select.where(observations.c[NUMBER].in_(numbers)))
    is_in_the_hour = in_one_repeated_hour(present.c[AT], times.c[AT], zone)
    has_left_the_hour = sa.exists().where(same(times, present, key), times.c[AT] > present.c[AT], ~is_in_the_hour)
    rows = workspace.keep(sa.select(present).where(~has_left_the_hour))
    if not workspace.any(rows):
        return None
    moves = sa.select(times, in_first_pass(times.c[AT], zone).label(MOVED_TO)).where(
        same(times, rows, key),
        in_one_repeated_hour(rows.c[AT], times.c[AT], zone),
        ~sa.exists().where(same(observations, times, [*key, AT])),
    )
    return SetBack(rows, workspace.keep(moves.distinct()))


def move_before_late_commits(tables: DimensionTables, observed: sa.FromClause, events: Events) -> sa.FromClause | None:
    """Move a key's repairs to just before an ordered feed's new events, if they are dated later and disagree.

    A trigger dates a change when it is written. A repair that is made before its commit sees the row as it was earlier.
    """
    workspace = tables.workspace
    latest = tables.dimension.latest
    if latest is None or (events.is_whole and events.unread is None):
        return None
    select = sa.select(observed).where(observed.c[NUMBER] >= 0)  # a held event is late for another reason
    fresh = workspace.view(select if events.unread is None else select.where(observed.c[ORDER].in_(events.unread)))
    early = workspace.keep(sa.select(fresh).where(fresh.c[AT] < latest))
    if not workspace.any(early):
        return None
    keys = numbered_keys(tables, [early])
    stored = read_history(tables, keys, fresh, tables.dimension.snapshots)
    earlier = workspace.keep(sa.select(stored.earlier).where(stored.earlier.c[KIND] != SILENT))
    incoming = stored.incoming

    first = sa.select(incoming.c[ID], func.min(incoming.c[AT]).label(AT)).group_by(incoming.c[ID]).subquery()
    from_last = func.dense_rank().over(partition_by=earlier.c[ID], order_by=earlier.c[AT].desc())
    just_before = shifted(first.c[AT], -from_last)
    select = sa.select(*(keys.c[column.name] for column in tables.layout.key), earlier.c[AT])
    select = select.add_columns(just_before.label(MOVED_TO)).where(
        keys.c[ID] == earlier.c[ID],
        first.c[ID] == earlier.c[ID],
        first.c[AT] < earlier.c[AT],
        earlier.c[ID].in_(_contradicted(tables, earlier, incoming)),
    )
    moves = workspace.keep(select.distinct())
    return moves if workspace.any(moves) else None


def _contradicted(tables: DimensionTables, earlier: sa.FromClause, incoming: sa.FromClause) -> sa.Select[int]:
    """Select the IDs that have a stored observation which contradicts the last incoming one before it."""
    layout = tables.layout
    rank = func.row_number().over(partition_by=[incoming.c[ID], incoming.c[AT]], order_by=incoming.c[ORDER].desc())
    ranked = sa.select(incoming, rank.label("dw__rank")).subquery()
    last = tables.workspace.view(sa.select(ranked).where(ranked.c.dw__rank == 1))
    differences = [is_live(last.c[KIND]) != is_live(earlier.c[KIND])]
    for column in layout.values:
        if column not in layout.of(PASSIVE, "type0"):
            is_in_both = layout.carries(last.c[MASK], column) & layout.carries(earlier.c[MASK], column)
            differences.append(is_in_both & last.c[column.name].is_distinct_from(earlier.c[column.name]))
    joined = AsOf(earlier, last, (earlier.c[ID] == last.c[ID]) & (earlier.c[AT] > last.c[AT]))
    return sa.select(earlier.c[ID]).select_from(joined).where(last.c[ID].is_not(None), sa.or_(*differences))
