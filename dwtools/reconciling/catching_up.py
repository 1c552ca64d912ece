"""Bringing a table up to the end of its feed before a repair.

A repair reads the live table. If that were ahead of the feed, the repair would write a state that the next load's
older events then came after.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext

from dwtools.capture.feed import TableFeed
from dwtools.capture.snapshots import SharedSnapshot, has_free_snapshots
from dwtools.core.errors import TransientError
from dwtools.kinds import KINDS
from dwtools.loading.attempt import begin_attempt
from dwtools.loading.load import Prepare, run_loads, source_of
from dwtools.loading.options import LoadOptions
from dwtools.reconciling.own_load import as_last_loaded
from dwtools.tables import DatabaseTable, Table

_TRIES = 3  # a log that must be read afresh takes two


def level_with_feed(
    source: Table, target: Table, options: LoadOptions, run_id: str | None, prepare: Prepare
) -> AbstractContextManager[Table]:
    """Give the source to repair from. If the table follows a feed, first load that, as it was last loaded."""
    if not isinstance(source, DatabaseTable | TableFeed) or not isinstance(target, DatabaseTable):
        return nullcontext(source)
    if isinstance(source, TableFeed) and source.is_rehearsed:
        return nullcontext(source)
    table = source.table if isinstance(source, TableFeed) else source
    if isinstance(table.database, SharedSnapshot):  # a run has just loaded the table from it
        return nullcontext(source)
    with begin_attempt(target, source.label, run_id, writes=False) as attempt:
        if not attempt.exists:
            return nullcontext(source)
        _, own = as_last_loaded(attempt, source, options, repair=True)
    if own.capture not in ("audit", "log"):
        return nullcontext(source)
    return _caught_up(table, target, own, run_id, prepare)


@contextmanager
def _caught_up(
    table: DatabaseTable, target: DatabaseTable, options: LoadOptions, run_id: str | None, prepare: Prepare
) -> Iterator[Table]:
    """Load what the table's feed has, and give the source as it was when the feed was read."""
    database = table.database
    # Such a snapshot would keep our own writes waiting.
    blocks_us = database.address.place == target.database.address.place and not has_free_snapshots(database)
    for _ in range(_TRIES):
        with ExitStack() as held:
            frozen = database
            if not database.instant and not blocks_us:
                frozen = held.enter_context(closing(SharedSnapshot.take(database)))
            feed = source_of(DatabaseTable(frozen, table.relation), options)
            assert isinstance(feed, TableFeed)
            run_loads(KINDS[options.function].planner, feed, target, options, run_id, settles=False, prepare=prepare)
            if not feed.is_read_ahead:
                yield feed
                return
    raise TransientError(f"The log of {table.label} was interrupted each time that it was read. Run again.")
