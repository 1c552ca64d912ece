"""The ledger's tables. This is a stored format: a change needs a new version and a migration."""

from typing import Any

import sqlalchemy as sa

from dwtools.core.types import INTEGER, TEXT, TIMESTAMP, Column, Type
from dwtools.dialects import Expression, Rows, TableName, Workspace, cast
from dwtools.tables import log

FORMAT = 3


class LedgerTable:
    def __init__(self, name: str, index: tuple[str, ...], short: tuple[str, ...], **types: Type) -> None:
        """`short` names the text columns that statements compare, which some engines must then bound."""
        self.name = TableName(name)
        self.columns = tuple(Column(column, type) for column, type in types.items())
        self.index = self.pick(*index)
        self.short = short

    def pick(self, *names: str) -> tuple[Column, ...]:
        by_name = {column.name: column for column in self.columns}
        return tuple(by_name[name] for name in names)

    def rows(self, workspace: Workspace, values: dict[str, Any], *where: Expression) -> Rows:
        """Rows for this table from constants and a workspace's columns, by column name."""
        columns = self.pick(*values)
        select = sa.select(*(cast(values[c.name], c.type).label(c.name) for c in columns))
        return Rows(workspace, select.where(*where), columns)


VERIFY, IN_FULL = "verify", "every row and column"  # a verification's `load_mode`, and a full one's `checked`
COUNTS = (
    "read",
    "inserted",
    "updated",
    "deleted",
    "unchanged",
    "superseded",
    "suspended",
    "held",
    "reprocessed",
    "rejected",
)

LOADS = LedgerTable(
    "dw_loads",
    ("load_id",),
    ("run_id", "table_name", "status", "load_mode", "checked"),
    load_id=INTEGER,
    run_id=TEXT,
    table_name=TEXT,
    source_name=TEXT,
    load_mode=TEXT,
    status=TEXT,
    started_at=TIMESTAMP,
    ended_at=TIMESTAMP,
    **{f"rows_{count}": INTEGER for count in COUNTS},
    target_rows=INTEGER,
    watermark=TEXT,
    message=TEXT,
    unchecked=TEXT,
    checked=TEXT,
    user_name=TEXT,
    read_at=TIMESTAMP,
    planned_at=TIMESTAMP,
    notes=TEXT,
)
WATERMARKS = LedgerTable(
    "dw_watermarks",
    (),
    ("table_name",),
    table_name=TEXT,
    load_id=INTEGER,
    watermark=TEXT,
    description=TEXT,
    memory=TEXT,
)
RUNS = LedgerTable(
    "dw_runs",
    (),
    ("run_id", "status"),
    run_id=TEXT,
    status=TEXT,
    started_at=TIMESTAMP,
    ended_at=TIMESTAMP,
    first_load_id=INTEGER,
    table_names=TEXT,
    user_name=TEXT,
    environment=TEXT,
    code_version=TEXT,
    git_commit=TEXT,
    plan=TEXT,
    terms=TEXT,
)
EVENTS = LedgerTable(
    "dw_error_events",
    (),
    ("table_name", "kind"),
    load_id=INTEGER,
    table_name=TEXT,
    kind=TEXT,
    screen=TEXT,
    line=INTEGER,
    row_key=TEXT,
    message=TEXT,
)
SUSPENDED = LedgerTable(
    "dw_suspended",
    ("table_name", "fingerprint"),
    ("table_name", "fingerprint"),
    table_name=TEXT,
    fingerprint=TEXT,
    load_id=INTEGER,
    released_by=INTEGER,
    source_name=TEXT,
    line=INTEGER,
    row_key=TEXT,
    cursor_value=TEXT,
    observed_at=TEXT,
    reason=TEXT,
    row_values=TEXT,
    typed_values=TEXT,
    unreadable=TEXT,
    screens=TEXT,
    retries=INTEGER,
    held_since=INTEGER,
    rejected_by=INTEGER,
)
CORRECTIONS = LedgerTable(
    "dw_corrections",
    (),
    ("table_name",),
    table_name=TEXT,
    load_id=INTEGER,
    corrected_by=TEXT,
    row_key=TEXT,
    row_values=TEXT,
    unreadable=TEXT,
    changes=TEXT,
)
AUDITS = LedgerTable(
    "dw_audit",
    ("dw_audit_key",),
    ("table_name",),
    dw_audit_key=INTEGER,
    load_id=INTEGER,
    run_id=TEXT,
    table_name=TEXT,
    code_version=TEXT,
    plan_version=TEXT,
    screens_failed=TEXT,
    severity=TEXT,
)
SCREENINGS = LedgerTable(
    "dw_screenings",
    ("load_id",),
    ("table_name", "status"),
    load_id=INTEGER,
    table_name=TEXT,
    screen=TEXT,
    severity=TEXT,
    action=TEXT,
    status=TEXT,
    checked=INTEGER,
    failed=INTEGER,
    message=TEXT,
)
HASHES = LedgerTable(
    "dw_row_hashes",
    ("table_name", "key_hash"),
    ("table_name", "key_hash"),
    table_name=TEXT,
    key_hash=TEXT,
    row_hash=TEXT,
)
LOG = LedgerTable(log.NAME.name, ("entry_id",), ("action", "run_id", "entry_hash"), **log.TYPES)
# Each table from here on that is not in TABLES is made by the first load that needs it.
FILES = LedgerTable(
    "dw_files",
    (),
    ("table_name", "status"),
    load_id=INTEGER,
    table_name=TEXT,
    folder=TEXT,
    file_name=TEXT,
    file_size=INTEGER,
    sha256=TEXT,
    status=TEXT,
    archived_as=TEXT,
)
SNAPSHOTS = LedgerTable(
    "dw_snapshots", (), ("table_name",), table_name=TEXT, taken_at=TIMESTAMP, carried=TEXT, is_complete=INTEGER
)
DIMENSIONS = LedgerTable(
    "dw_dimensions",
    (),
    ("table_name",),
    table_name=TEXT,
    version=INTEGER,
    last_key=INTEGER,
    settled_at=TIMESTAMP,
    latest=TIMESTAMP,
    memory=TEXT,
)
LOOKUPS = LedgerTable(
    "dw_lookups", (), ("table_name", "dimension"), table_name=TEXT, column_name=TEXT, dimension=TEXT, memory=TEXT
)
REDIRECTS = LedgerTable(
    "dw_redirects", (), ("table_name",), table_name=TEXT, old_key=INTEGER, new_key=INTEGER, load_id=INTEGER
)
AGGREGATES = LedgerTable("dw_aggregates", (), ("table_name", "base"), table_name=TEXT, base=TEXT, memory=TEXT)
# Made last, so that its row shows the ledger to be whole.
HEAD = LedgerTable("dw_ledger", (), ("flag_run_id",), format=INTEGER, flag_run_id=TEXT)
FLAG = LedgerTable("dss_completion_flag", (), ("dss_status",), dss_status=TEXT)
# It is there only while a restore is unfinished, and lists the tables that the restore makes.
RESTORING = LedgerTable("dw_restoring", (), (), schema_name=TEXT, table_name=TEXT)

PASSED = LedgerTable(
    "dw_passed_over", (), ("run_id", "reason"), run_id=TEXT, table_name=TEXT, reason=TEXT, loaded_by=TEXT
)
WAITING = LedgerTable("dw_waiting", (), ("run_id",), run_id=TEXT, table_name=TEXT, first_load_id=INTEGER)
SENSITIVE = LedgerTable(
    "dw_sensitive", (), ("table_name",), table_name=TEXT, column_name=TEXT, stored_as=TEXT, key_fingerprint=TEXT
)
SHARED_KEYS = LedgerTable(
    "dw_shared_keys",
    ("table_name", "key_hash"),
    ("table_name", "key_hash", "client_id"),
    table_name=TEXT,
    key_hash=TEXT,
    client_id=TEXT,
    copies=INTEGER,
    state=TEXT,
)
TABLES = (LOADS, WATERMARKS, RUNS, EVENTS, SUSPENDED, CORRECTIONS, AUDITS, SCREENINGS, HASHES, LOG, HEAD)
_OPTIONAL = (SENSITIVE, PASSED, FLAG, FILES, SNAPSHOTS, DIMENSIONS, LOOKUPS, REDIRECTS, AGGREGATES, RESTORING)
BY_NAME = {table.name.name: table for table in (*TABLES, *_OPTIONAL, SHARED_KEYS, WAITING)}
RESERVED = frozenset(BY_NAME)
# The columns that a ledger of an earlier format lacks. A session that may write adds them, and one that reads does not.
ADDED_COLUMNS = {LOADS: LOADS.pick("notes")}
