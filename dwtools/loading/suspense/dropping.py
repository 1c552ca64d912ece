"""`dw.drop_held`: releasing one held row by hand."""

from dwtools.core import lock_names
from dwtools.core.errors import ConfigError
from dwtools.dialects import TableName
from dwtools.ledger.ledger import Ledger, user_name
from dwtools.ledger.positions import read_position
from dwtools.ledger.schema import EVENTS, SUSPENDED
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.database import locate


def drop_held(target: Table, source: str, line: int, *, load_id: int | None = None) -> None:
    """Stop holding one line of a file, which has been sent again corrected, or is not wanted.

    The row stays in `dw_suspended` as released. A later load that reads it again holds it again.

    Args:
        target: The table that the row is held from.
        source: The file's name, as the load's result shows it.
        line: The row's line in that file.
        load_id: The load that held it, if several files of that name have a row held on that line.
    """
    if not isinstance(target, DatabaseTable) or not isinstance(target.relation, TableName):
        raise ConfigError('dw.drop_held takes the table that a load writes, such as warehouse.table("visits").')
    target.database.must_exist()
    with target.database.session(write=True) as session, session.lock(lock_names.table(target.relation.name)):
        ledger = Ledger.open(session)
        table = str(locate(session, target.relation)[0])
        position = read_position(ledger, table)
        held = ledger.rows(SUSPENDED, table_name=table, line=line, released_by=None)
        held = [row for row in held if row["source_name"] == source and load_id in (None, row["load_id"])]
        if not held or position is None:
            raise ConfigError(
                f"No row is held from {table} for that file and line. See dw_suspended for those that are."
            )
        if len(held) > 1:
            loads = ", ".join(map(str, sorted(row["load_id"] for row in held)))
            raise ConfigError(f"The loads {loads} each held line {line} of a {source} from {table}. Name load_id=.")
        with session.transaction():
            released = {"released_by": position.load_id}
            ledger.update(SUSPENDED, released, table_name=table, fingerprint=held[0]["fingerprint"], released_by=None)
            message = f"{user_name()} dropped this held line of {source}."
            ledger.insert(
                EVENTS, load_id=position.load_id, table_name=table, kind="dropped", line=line, message=message
            )
