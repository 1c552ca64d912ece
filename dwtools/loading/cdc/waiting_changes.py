"""Loading the changes that wait in a log before a full load, which would pass over them and leave a gap in history."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from dwtools.capture.log import LogFeed, WaitingChanges
from dwtools.capture.snapshots import SharedSnapshot
from dwtools.core.errors import HaltError
from dwtools.core.notes import Note
from dwtools.loading.attempt import last_position
from dwtools.tables import DatabaseTable, Table


@contextmanager
def after_waiting_changes(
    source: LogFeed, target: Table, run_id: str, load: Callable[[Table], object]
) -> Iterator[LogFeed]:
    """Call `load` with the changes that wait in a log, and give the source as it was after the last of them."""
    if not _follows_log(source, target, run_id):
        yield source
        return
    with ExitStack() as held:
        if not source.instant:
            snapshot = held.enter_context(closing(SharedSnapshot.take(source.table.database)))
            source = LogFeed.of(DatabaseTable(snapshot, source.table.relation))
        try:
            load(WaitingChanges(source.table))
        except HaltError as halt:  # the whole read is judged by itself
            note = Note(f"History may lack the changes that waited in the log, whose load halted. {halt}")
            source.passed_over = (note,)
        yield source


def _follows_log(log: LogFeed, target: Table, run_id: str | None) -> bool:
    if log.is_rehearsed:
        return False
    position = last_position(target, log.label, run_id)
    return position is not None and position.owner.capture == "log"
