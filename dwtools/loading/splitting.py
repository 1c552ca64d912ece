"""`split=`: reading a big table in ranges of its key, which are kept in case the load must be tried again."""

from dwtools.capture.checkpoints import Checkpoints
from dwtools.capture.ranges import Split
from dwtools.core.names import CURSOR_NAME
from dwtools.dialects import Workspace
from dwtools.ledger.positions import read_position
from dwtools.loading.attempt import Attempt
from dwtools.loading.options import LoadOptions
from dwtools.tables import DatabaseTable, Table


def open_checkpoints(attempt: Attempt, workspace: Workspace, options: LoadOptions) -> Checkpoints:
    """Return where a load's ranges wait until it has committed."""
    position = read_position(attempt.ledger, attempt.entry.table_name) if options.split > 1 else None
    address = attempt.ledger.session.address
    place = f"{address.path or address.place} {attempt.name}"
    return Checkpoints(place, position.load_id if position else 0, lambda: workspace.folder, not options.hashed)


def split_source(source: Table, options: LoadOptions, checkpoints: Checkpoints) -> Table:
    """Return the source as `split` asks that it be read."""
    if options.split == 1 or options.dry_run or not isinstance(source, DatabaseTable):
        return source
    key = options.key and tuple(map(options.source_name, options.key))
    cursor = CURSOR_NAME if options.cursor is None else options.cursor
    return Split(source, options.split, key, options.source_name(cursor) if cursor else None, checkpoints)
