"""`dw.load`."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from dwtools.capture.audit import AuditFeed
from dwtools.capture.checkpoints import Checkpoints
from dwtools.capture.debezium import DebeziumFeed
from dwtools.capture.log import LogFeed, WaitingChanges
from dwtools.capture.ranges import Split
from dwtools.capture.snapshots import SharedSnapshot
from dwtools.core import journal, lock_names
from dwtools.core.errors import ConfigError, HaltError, needing_room
from dwtools.core.names import CURSOR_NAME, find
from dwtools.core.notes import Note
from dwtools.dialects import TableName, Workspace, workspace_for
from dwtools.ledger.ledger import now
from dwtools.ledger.positions import read_position
from dwtools.ledger.runs import new_run_id
from dwtools.loading.attempt import Attempt, begin_attempt
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import Additions, LoadContext, LoadPlan, OnRead, nothing_added
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.loading.drop_folder.loading import Drop, Verify
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.options import LoadOptions
from dwtools.loading.pipeline import commit_load, plan_load
from dwtools.loading.planner import Planner
from dwtools.loading.pushdown import planning, rehearse
from dwtools.loading.result import LoadResult
from dwtools.loading.steps.guards import check_guards
from dwtools.loading.steps.report import load_result
from dwtools.tables import DatabaseTable, File, Table, as_table, read
from dwtools.tables.files import parts
from dwtools.tables.files.options import FileOptions

# What a kind of load makes of a source and its options, given whether the source is a file of a drop folder.
Prepare = Callable[[Table, LoadOptions, bool], tuple[Table, LoadOptions]]
OnPlanned = Callable[[LoadPlan], None]  # gets each load's plan, before the guards


def load(
    source: Any,
    target: Table,
    *,
    key: str | Sequence[str] | None = None,
    cursor: str | Literal[False] | None = None,
    lookback: timedelta | str | float | None = None,
    capture: Literal["audit", "log", "debezium"] | None = None,
    connector: str | os.PathLike[str] | dict[str, Any] | None = None,
    deleted: str | None = None,
    missing: Literal["delete", "keep"] | None = None,
    repeats: Literal["new", "same"] | None = None,
    rename: dict[str, str] | None = None,
    gone: str | Sequence[str] = (),
    max_delete: float = 0.5,
    types: dict[str, str] | None = None,
    screens: Any = (),
    codes: dict[str, Any] | None = None,
    unresolved_codes: Literal["reject", "nav"] = "reject",
    unresolved_references: Literal["reject", "nav"] = "reject",
    corrected: str | os.PathLike[str] | None = None,
    row_security: Literal["accept"] | None = None,
    split: int = 1,
    sensitive: str | Sequence[str] = (),
    hashed: str | Sequence[str] = (),
    full: bool = False,
    interval: tuple[Any, Any] | None = None,
    adopt: bool = False,
    dry_run: bool = False,
    **file_options: Any,
) -> LoadResult:
    """Make `target` hold the rows of `source`, writing only what differs, in one transaction.

    Args:
        source: A table, a query, a file path, a drop folder, a Parquet folder, a pandas DataFrame or an Arrow table.
        target: A database table. It is made if it does not exist.
        key: The columns that identify a row. By default those named `cp__...`, else the source's primary key.
        cursor: A column that grows when a row changes, so that later loads read only from the watermark on.
            By default `x__timestamp` if there is one. False for none.
        lookback: How far before the watermark to start, such as "15 minutes", to catch slow commits.
        capture: Follow the source's changes: in its audit layer, in its log, or as Debezium's events.
        connector: The settings of the Debezium connector that wrote the events, or the path of their file.
        deleted: A column that flags the rows to delete.
        missing: Whether a stored row that a complete read lacks is deleted or kept.
        repeats: Without a key, whether a later batch's row that is just like a stored one is new, or the same row.
        rename: For a column of the source, the name to store it under. The other options use that name.
        gone: Stored columns that have left the source for good. They keep their values, and need no attention.
        max_delete: The largest fraction of the table that this load may delete.
        types: Column types to use instead of those that the source declares or shows.
        screens: A GX suite, its JSON file, or a list of screens. Each tags, suspends or halts what fails it.
        codes: For each column, the code system that it must belong to, and any map that leads there.
        unresolved_codes: Whether a row with a code that is not found is held, or loads with "NAV".
        unresolved_references: Likewise for an optional reference.
        corrected: A workbook from `dw.export_held`, with a steward's corrections.
        row_security: "accept" if the rows that a row security policy shows this login are the whole table.
        split: Into how many ranges of its key the reading of a database table is split.
        sensitive: Columns whose values are masked wherever dwtools shows or sends them.
        hashed: Sensitive columns that are stored only as keyed hashes.
        full: Compare every row, whatever the watermark.
        interval: Read only cursor values from the start up to, but not including, the end.
        adopt: Take over a table whose rows were written by something else.
        dry_run: Report what would change, and write nothing.
        file_options: How to read a file, as for `dw.read`.
    """
    given: dict[str, Any] = {
        "key": key,
        "cursor": cursor,
        "lookback": lookback,
        "capture": capture,
        "connector": connector,
        "deleted": deleted,
        "missing": missing,
        "repeats": repeats,
        "max_delete": max_delete,
    }
    given |= {"types": types or {}, "full": full, "interval": interval, "adopt": adopt, "dry_run": dry_run}
    given |= {"screens": () if screens is None else screens, "codes": codes or {}, "corrected": corrected}
    given |= {"unresolved_codes": unresolved_codes, "unresolved_references": unresolved_references}
    given |= {"rename": rename or {}, "gone": gone}
    given |= {"row_security": row_security, "split": split, "sensitive": sensitive, "hashed": hashed}
    options = LoadOptions.check(getattr(target, "label", "dw.load"), given | file_options)
    return run_loads(MergePlanner, source_of(source, options), target, options, journal.run_id())


def source_of(source: Any, options: LoadOptions) -> Table:
    if options.capture and options.for_file:
        raise ConfigError(
            f'With capture="{options.capture}", {min(options.for_file)}= does not apply. Leave it out.',
            option=("capture", min(options.for_file)),
        )
    if options.capture in (None, "debezium") and (folder := _folder(source, options)):
        return folder
    if options.capture == "debezium":
        events = source.path if isinstance(source, File) else source
        return DebeziumFeed(events, options.key, options.connector, options.types, options.rename)
    if options.capture:
        return AuditFeed(source) if options.capture == "audit" else LogFeed(source)
    if isinstance(source, str | os.PathLike):
        return read(source, **options.for_file)
    table = as_table(source)
    if isinstance(table, File):
        return File(table.path, table.options.model_copy(update=options.for_file), table.is_arrival)
    if options.for_file:
        raise ConfigError(
            f"{min(options.for_file)}= tells how to read a file, and {table.label} is not one. Leave it out.",
            option=min(options.for_file),
        )
    return table


def _folder(source: Any, options: LoadOptions) -> DropFolder | None:
    """Return the drop folder that a source names, unless it is a file or one table of Parquet parts.

    A name that ends in a slash is a folder even if there is none, so that its load can say so.
    """
    if isinstance(source, File) and source.path.is_dir():
        if source.format == "parquet" and not (source.path / parts.ARCHIVE).exists():
            return None  # `dw.read` has made it one table
        return DropFolder(source.path, source.options.model_copy(update=options.for_file))
    if not isinstance(source, str | os.PathLike) or not (spelled := os.fspath(source)) or "://" in spelled:
        return None
    if spelled.endswith(("/", os.sep)) or os.path.isdir(os.path.expanduser(spelled)):  # noqa: PTH111, PTH112 (never raise)
        folder = DropFolder(Path(spelled), FileOptions.check(spelled, options.for_file))
        with suppress(OSError):  # its load says why it cannot be listed
            if parts.is_one_table(folder.path):
                return None
        return folder
    return None


def check_split(source: Table, options: LoadOptions) -> None:
    if options.split == 1:
        return
    if "split" not in options.supports:
        raise ConfigError(f"split= does not apply to kind: {options.function}. Leave it out.", option="split")
    if options.capture or not (isinstance(source, DatabaseTable) and source.is_named):
        what = "its events are read in order" if options.capture else f"{source.label} is not one"
        raise ConfigError(
            f"split= reads a database's table or view in ranges, and {what}. Leave it out.", option="split"
        )


def as_given(source: Table, options: LoadOptions, is_dropped: bool) -> tuple[Table, LoadOptions]:
    return source, options


def run_loads(
    planner: type[Planner],
    source: Table,
    target: Table,
    options: LoadOptions,
    run_id: str | None,
    settles: bool = True,
    prepare: Prepare = as_given,
    verify: Verify | None = None,
    on_read: OnRead = nothing_added,
    on_planned: OnPlanned = lambda _: None,
) -> LoadResult:
    """Run one load, or one for each file of a drop folder, which `verify` then gets."""
    check_split(source, options)
    if options.repeats == "new" and isinstance(source, File) and source.folder:
        raise ConfigError(
            f'{source.label} is one table, which is read whole each time, so repeats="new" would add its earlier parts '
            f"again. Leave it out or, if each file is a delivery, make the subfolder {source.label}{parts.ARCHIVE}.",
            option="repeats",
        )
    is_table = isinstance(target, DatabaseTable) and isinstance(target.relation, TableName)
    if not isinstance(source, DropFolder) or not is_table:  # which the load refuses
        source, options = prepare(source, options, False)
        if options.full and planner.keeps_every_change and isinstance(source, LogFeed) and not options.dry_run:
            run_id = run_id or new_run_id()  # which tells these two loads from any other that comes between them
            with _after_waiting_changes(planner, source, target, options, run_id) as level:
                return run_load(planner, level, target, options, run_id, settles, on_read, on_planned)
        return run_load(planner, source, target, options, run_id, settles, on_read, on_planned)
    assert isinstance(target, DatabaseTable)
    reading, run_id = source.options, run_id or new_run_id()  # all its files are one try of a held row

    def open_file(path: Path) -> tuple[Table, LoadOptions]:
        return prepare(
            source_of(path if options.capture else File(path, reading, is_arrival=True), options), options, True
        )

    def load_file(file: Table, own: LoadOptions, on_file: OnRead, is_last: bool, is_idle: bool) -> LoadResult:
        def on_both(load: LoadContext, conformed: Conformed) -> Additions:
            first = on_read(load, conformed)
            second = on_file(load, conformed)
            return Additions([*first.changes, *second.changes], [*first.notes, *second.notes])

        is_verified = not settles and file.label != source.label  # a load of nothing has no verification to follow
        return run_load(planner, file, target, own, run_id, is_last and not is_verified, on_both, on_planned, is_idle)

    return Drop(source, target, options, run_id, open_file, load_file, verify).drain()


@contextmanager
def _after_waiting_changes(
    planner: type[Planner], source: LogFeed, target: Table, options: LoadOptions, run_id: str
) -> Iterator[LogFeed]:
    """Load the changes in a log that a whole read would pass over, and give the source as it was after the last."""
    if not _follows_log(source, target, run_id):
        yield source
        return
    with ExitStack() as held:
        if not source.instant:
            snapshot = held.enter_context(closing(SharedSnapshot(source.table.database)))
            source = LogFeed(DatabaseTable(snapshot, source.table.relation))
        try:
            run_load(planner, WaitingChanges(source.table), target, options, run_id, settles=False)
        except HaltError as halt:  # the whole read is judged by itself
            note = Note(f"History may lack the changes that waited in the log, whose load halted. {halt}")
            source.passed_over = (note,)
        yield source


def _follows_log(log: LogFeed, target: Table, run_id: str | None) -> bool:
    if log.is_rehearsed:
        return False
    with begin_attempt(target, log.label, run_id, writes=False) as attempt:
        position = read_position(attempt.ledger, attempt.entry.table_name) if attempt.exists else None
    return position is not None and position.owner.capture == "log"


def run_load(
    planner: type[Planner],
    source: Table,
    target: Table,
    options: LoadOptions,
    run_id: str | None,
    settles: bool = True,
    on_read: OnRead = nothing_added,
    on_planned: OnPlanned = lambda _: None,
    is_idle: bool = False,
) -> LoadResult:
    """Run one load of one table, under its lock."""

    def plan_in(workspace: Workspace) -> tuple[LoadPlan, Checkpoints]:
        checkpoints = _checkpoints(attempt, workspace, options)
        rows = _in_ranges(source, options, checkpoints) if not workspace.is_remote else source
        plan = plan_load(planner(workspace, attempt, rows, options, None), on_read, is_idle)
        on_planned(plan)
        check_guards(plan)
        rehearse(plan)
        return plan, checkpoints

    with (
        _turn_to_load(target, source.label, run_id, options.dry_run, settles) as attempt,
        planning(plan_in, attempt, source, target, options) as (plan, checkpoints),
    ):
        if options.dry_run:
            result = load_result(plan)
        else:
            _, result = commit_load(plan)
            checkpoints.clear()
        return replace(result, seconds=(now() - attempt.entry.started_at).total_seconds())


def _checkpoints(attempt: Attempt, workspace: Workspace, options: LoadOptions) -> Checkpoints:
    """Return where the ranges of a split load wait, in case it must be tried again."""
    position = read_position(attempt.ledger, attempt.entry.table_name) if options.split > 1 else None
    address = attempt.ledger.session.address
    place = f"{address.path or address.place} {attempt.name}"
    return Checkpoints(place, position.load_id if position else 0, lambda: workspace.folder, not options.hashed)


def _in_ranges(source: Table, options: LoadOptions, checkpoints: Checkpoints) -> Table:
    """Return the source as `split` asks that it be read."""
    if options.split == 1 or options.dry_run or not isinstance(source, DatabaseTable):
        return source
    cursor = CURSOR_NAME if options.cursor is None else options.cursor or None
    key = options.key and tuple(map(options.source_name, options.key))
    return Split(source, options.split, key, cursor and options.source_name(cursor), checkpoints)


@contextmanager
def ready_to_load(
    target: Table, source: str, run_id: str | None, dry_run: bool, settles: bool
) -> Iterator[tuple[Attempt, Workspace]]:
    with (
        _turn_to_load(target, source, run_id, dry_run, settles) as attempt,
        workspace_for(attempt.ledger.session) as workspace,
    ):
        yield attempt, workspace


@contextmanager
def _turn_to_load(target: Table, source: str, run_id: str | None, dry_run: bool, settles: bool) -> Iterator[Attempt]:
    with (
        begin_attempt(target, source, run_id, writes=not dry_run, settles=settles) as attempt,
        needing_room(target.label),
    ):
        _hold_new_schema(attempt)
        yield attempt


def _hold_new_schema(attempt: Attempt) -> None:
    """Two transactions that each make the same schema would clash, so the first load into one goes alone."""
    session = attempt.ledger.session
    schema = attempt.name.schema
    if attempt.locks is None or attempt.exists or not schema or find(schema, session.schemas()):
        return
    with ExitStack() as held:
        held.enter_context(session.lock(lock_names.schema(schema)))
        if not find(schema, session.schemas()):
            attempt.locks.enter_context(held.pop_all())
