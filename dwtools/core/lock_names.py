"""The names of the locks that dwtools takes in a database.

They read like prose, since a wait tells what it waits for. But a lock is known by its name alone, and two releases
must exclude each other, so never reword one.
"""

from typing import Literal

LEDGER = "the ledger"
NIGHTLY_RUN = "the nightly run"
DISTRIBUTION = "the distribution"
RESTORE = "the restore"
TRINO_COMMIT = "the commit"


def table(name: str) -> str:
    """Return the lock that a table's load holds. The name is without its schema."""
    return f"table {name}"


def part_of_table(part: Literal["members", "rows"], name: object) -> str:
    """Return the lock on what the loads of other tables may write too."""
    return f"the {part} of {name}".casefold()


def schema(name: str) -> str:
    """Return the lock that the first load into a new schema holds."""
    return f"the schema {name}"


def drop_folder(path: object) -> str:
    """Return the lock that is held while a drop folder's files are loaded and archived."""
    return f"the drop folder {path}"


def audit_layer(table_name: object) -> str:
    """Return the lock that is held while a source table's triggers are installed or removed."""
    return f"the audit layer of {table_name}"


def live_run(run_id: str) -> str:
    """Return the lock that a run's process holds for as long as it lives."""
    return f"the life of run {run_id}"


def trino_scratch(owner: str) -> str:
    """Return the lock that a process holds while it uses its scratch tables in Trino."""
    return f"scratch {owner}"
