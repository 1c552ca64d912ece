"""Bringing a table up to the end of its feed before a repair.

A repair reads the live table. If that were ahead of the feed, the repair would write a state that the next load's
older events then came after.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from dwtools.capture.feed import TableFeed
from dwtools.capture.snapshots import SharedSnapshot, has_free_snapshots
from dwtools.core.errors import TransientError
from dwtools.kinds import KINDS
from dwtools.loading.load import Prepare, run_loads, source_of
from dwtools.loading.options import LoadOptions
from dwtools.tables import DatabaseTable, Table

_TRIES = 3  # a log that must be read afresh takes two


@contextmanager
def caught_up(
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
                frozen = held.enter_context(closing(SharedSnapshot(database)))
            feed = source_of(DatabaseTable(frozen, table.relation), options)
            assert isinstance(feed, TableFeed)
            run_loads(KINDS[options.function].planner, feed, target, options, run_id, settles=False, prepare=prepare)
            if not feed.is_read_ahead:
                yield feed
                return
    raise TransientError(f"The log of {table.label} was interrupted each time that it was read. Run again.")
