"""Stored observations whose dates a later load shows to be too late.

Left where it is, such an observation would follow the change that replaced it, and history would go back and forth.
Each function here gives moves: a key, the AT of one of its stored observations, and the instant that it is MOVED_TO.
"""

from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.capture.feed import Events
from dwtools.dialects import AsOf, same
from dwtools.dimensions.daylight_saving import in_first_pass, in_one_repeated_hour, rows_in_local_time
from dwtools.dimensions.layout import PASSIVE
from dwtools.dimensions.observations import AT, ID, KIND, MASK, MOVED_TO, ORDER, SILENT, is_live
from dwtools.dimensions.recall import numbered_keys, recall_keys
from dwtools.dimensions.tables import DimensionTables
from dwtools.loading.batch import Batch
from dwtools.tables.staged import NUMBER


@dataclass(frozen=True)
class SetBack:
    rows: sa.FromClause  # the observations whose time has gone backwards only because the clocks did
    moves: sa.FromClause


def set_back_by_the_clocks(
    store: DimensionTables, batch: Batch, observed: sa.FromClause, overtaken: sa.FromClause, times: sa.FromClause
) -> SetBack | None:
    """Find the `overtaken` rows that history has gone past only within the hour that the clocks repeated.

    A time in that hour is stored as its later instant. If the key's present row then has an earlier time in it, the
    changes that the source no longer has were made in the hour's first pass. `times` are when each key was observed.
    """
    workspace = store.workspace
    key = batch.key
    if (local := rows_in_local_time(store.layout, batch)) is None:
        return None
    zone, numbers = local
    select = sa.select(observed).where(observed.c[NUMBER].in_(sa.select(overtaken.c[NUMBER])))
    present = workspace.keep(select.where(observed.c[NUMBER].in_(numbers)))
    is_in_the_hour = in_one_repeated_hour(present.c[AT], times.c[AT], zone)
    has_left_the_hour = sa.exists().where(same(times, present, key), times.c[AT] > present.c[AT], ~is_in_the_hour)
    rows = workspace.keep(sa.select(present).where(~has_left_the_hour))
    if not workspace.any(rows):
        return None
    moves = sa.select(times, in_first_pass(times.c[AT], zone).label(MOVED_TO)).where(
        same(times, rows, key),
        in_one_repeated_hour(rows.c[AT], times.c[AT], zone),
        ~sa.exists().where(same(observed, times, [*key, AT])),
    )
    return SetBack(rows, workspace.keep(moves.distinct()))


def before_late_commits(store: DimensionTables, observed: sa.FromClause, events: Events) -> sa.FromClause | None:
    """Move a key's repairs to just before an ordered feed's new events, if they are dated later and disagree.

    A trigger dates a change when it is written. A repair that is made before its commit sees the row as it was earlier.
    """
    workspace = store.workspace
    latest = store.dimension.latest
    if latest is None or (events.is_whole and events.unread is None):
        return None
    select = sa.select(observed).where(observed.c[NUMBER] >= 0)  # a held event is late for another reason
    fresh = workspace.view(select if events.unread is None else select.where(observed.c[ORDER].in_(events.unread)))
    early = workspace.keep(sa.select(fresh).where(fresh.c[AT] < latest))
    if not workspace.any(early):
        return None
    keys = numbered_keys(store, [early])
    recalled = recall_keys(store, keys, fresh, store.dimension.snapshots)
    earlier = workspace.keep(sa.select(recalled.earlier).where(recalled.earlier.c[KIND] != SILENT))
    news = recalled.news

    first = sa.select(news.c[ID], func.min(news.c[AT]).label(AT)).group_by(news.c[ID]).subquery()
    from_last = func.dense_rank().over(partition_by=earlier.c[ID], order_by=earlier.c[AT].desc())
    just_before = func.make_timestamp(func.epoch_us(first.c[AT]) - from_last)
    select = sa.select(*(keys.c[column.name] for column in store.layout.key), earlier.c[AT])
    select = select.add_columns(just_before.label(MOVED_TO)).where(
        keys.c[ID] == earlier.c[ID],
        first.c[ID] == earlier.c[ID],
        first.c[AT] < earlier.c[AT],
        earlier.c[ID].in_(_contradicted(store, earlier, news)),
    )
    moves = workspace.keep(select.distinct())
    return moves if workspace.any(moves) else None


def _contradicted(store: DimensionTables, earlier: sa.FromClause, news: sa.FromClause) -> sa.Select[int]:
    """Select the IDs that have a stored observation which says otherwise than the last of the news before it."""
    layout = store.layout
    attempt = func.row_number().over(partition_by=[news.c[ID], news.c[AT]], order_by=news.c[ORDER].desc())
    ranked = sa.select(news, attempt.label("dw__turn")).subquery()
    last = store.workspace.view(sa.select(ranked).where(ranked.c.dw__turn == 1))
    differences = [is_live(last.c[KIND]) != is_live(earlier.c[KIND])]
    for column in layout.values:
        if column not in layout.of(PASSIVE, "type0"):
            is_in_both = layout.carries(last.c[MASK], column) & layout.carries(earlier.c[MASK], column)
            differences.append(is_in_both & last.c[column.name].is_distinct_from(earlier.c[column.name]))
    joined = AsOf(earlier, last, (earlier.c[ID] == last.c[ID]) & (earlier.c[AT] > last.c[AT]))
    return sa.select(earlier.c[ID]).select_from(joined).where(last.c[ID].is_not(None), sa.or_(*differences))
