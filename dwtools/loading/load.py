"""`dw.load`, and how any kind of load is run. Start with `run_load`.

`run_loads` decides how many loads a source takes, and `run_load` runs one of them under its table's lock.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal

from dwtools.capture.audit import AuditFeed
from dwtools.capture.checkpoints import Checkpoints
from dwtools.capture.debezium import DebeziumFeed
from dwtools.capture.log import LogFeed
from dwtools.core import journal
from dwtools.core.errors import ConfigError
from dwtools.dialects import TableName, Workspace, workspace_for
from dwtools.ledger.ledger import now
from dwtools.ledger.runs import new_run_id
from dwtools.loading.attempt import Attempt, begin_load_attempt
from dwtools.loading.cdc.waiting_changes import after_waiting_changes
from dwtools.loading.context import LoadPlan, OnRead, in_sequence, nothing_added
from dwtools.loading.drop_folder.folder import DropFolder, drop_folder_at
from dwtools.loading.drop_folder.loading import FolderLoader, Verify
from dwtools.loading.merge_planner import MergePlanner
from dwtools.loading.options import LoadOptions
from dwtools.loading.pipeline import commit_load, plan_load
from dwtools.loading.planner import Planner
from dwtools.loading.pushdown import check_portable, planning
from dwtools.loading.result import LoadResult
from dwtools.loading.splitting import open_checkpoints, split_source
from dwtools.loading.steps.guards import check_guards
from dwtools.loading.steps.report import load_result
from dwtools.places import AnyPath, is_remote
from dwtools.tables import DatabaseTable, File, Table, as_table, names_files, read
from dwtools.tables.files import Files, parts
from dwtools.tables.files.patterns import has_wildcard
from dwtools.tables.unnest import Unnested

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
    unnest: str | None = None,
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
        source: A table, a query, files, a drop folder, a frame, an iterable of dicts or frames, or a function.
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
        unnest: A column of lists. The table gets a row for each item, with its parent's `key`.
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
        "unnest": unnest,
        "rename": rename or {},
        "gone": gone,
        "max_delete": max_delete,
        "types": types or {},
        "screens": () if screens is None else screens,
        "codes": codes or {},
        "unresolved_codes": unresolved_codes,
        "unresolved_references": unresolved_references,
        "corrected": corrected,
        "row_security": row_security,
        "split": split,
        "sensitive": sensitive,
        "hashed": hashed,
        "full": full,
        "interval": interval,
        "adopt": adopt,
        "dry_run": dry_run,
    }
    options = LoadOptions.check(getattr(target, "label", "dw.load"), given | file_options)
    return run_loads(MergePlanner, source_of(source, options), target, options, journal.run_id())


def as_given(source: Table, options: LoadOptions, is_dropped: bool) -> tuple[Table, LoadOptions]:
    """Return a source and its options unchanged. This is the `Prepare` of most kinds of load."""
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
    """Run the loads that a source takes. That is one, but for a drop folder and for a full load of a log.

    Args:
        planner: That of the kind of load.
        source: What `source_of` returned.
        target: The table to load.
        options: The load's checked options.
        run_id: The run that this is part of, if any.
        settles: Whether the last load may move the completion flag. It may not if a verification follows.
        prepare: Gets the source, or each file of a drop folder, before it is loaded.
        verify: Gets each file of a drop folder after it is loaded, and before it is archived.
        on_read: Gets each load's rows once they are read.
        on_planned: Gets each load's plan, before the guards.
    """
    check_split(source, options)
    _check_repeats(source, options)
    check_unnest(source, options)
    run = partial(run_load, planner, target=target, on_read=on_read, on_planned=on_planned)

    # `run_load` refuses any other target.
    if isinstance(source, DropFolder) and isinstance(target, DatabaseTable) and isinstance(target.relation, TableName):
        run_id = run_id or new_run_id()  # so that all its files count as one try of a held row
        folder = source
        open_file = partial(_open_dropped_file, folder, options, prepare)

        def load_file(file: Table, own: LoadOptions, on_file: OnRead, is_last: bool, is_idle: bool) -> LoadResult:
            is_verified_next = not settles and file.label != folder.label  # a load of nothing is not verified
            is_final = is_last and not is_verified_next
            both = in_sequence(on_read, on_file)
            return run(file, options=own, run_id=run_id, settles=is_final, on_read=both, is_idle=is_idle)

        return FolderLoader(folder, target, options, run_id, open_file, load_file, verify).run()

    source, options = prepare(source, options, False)
    if options.full and planner.keeps_every_change and isinstance(source, LogFeed) and not options.dry_run:
        run_id = run_id or new_run_id()  # which tells these two loads from any other that comes between them
        load_changes = partial(run_load, planner, target=target, options=options, run_id=run_id, settles=False)
        with after_waiting_changes(source, target, run_id, load_changes) as caught_up:
            return run(caught_up, options=options, run_id=run_id, settles=settles)
    return run(source, options=options, run_id=run_id, settles=settles)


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
    """Run one load of one table: lock it, plan, check the guards, and commit. A dry run only reports its plan."""
    with begin_load_attempt(target, source.label, run_id, options.dry_run, settles) as attempt:

        def plan_in(workspace: Workspace) -> tuple[LoadPlan, Checkpoints]:
            """Plan the load. If a cluster's workspace cannot, this is called again with one here."""
            checkpoints = open_checkpoints(attempt, workspace, options)
            rows = source if workspace.is_remote else split_source(source, options, checkpoints)
            plan = plan_load(planner(workspace, attempt, rows, options, None), on_read, is_idle)
            on_planned(plan)
            check_guards(plan)
            check_portable(plan)
            return plan, checkpoints

        with planning(plan_in, attempt, source, target, options) as (plan, checkpoints):
            if options.dry_run:
                result = load_result(plan)
            else:
                _, result = commit_load(plan)
                checkpoints.clear()
            return replace(result, seconds=(now() - attempt.entry.started_at).total_seconds())


@contextmanager
def ready_to_load(
    target: Table, source: str, run_id: str | None, dry_run: bool, settles: bool
) -> Iterator[tuple[Attempt, Workspace]]:
    """Lock a table and open a workspace, for a caller that goes through `pipeline.py` by itself."""
    with (
        begin_load_attempt(target, source, run_id, dry_run, settles) as attempt,
        workspace_for(attempt.ledger.session) as workspace,
    ):
        yield attempt, workspace


# Sources


def source_of(source: Any, options: LoadOptions) -> Table:
    """Return what a user gave as a source as a table: a drop folder, a feed, a file, or the table that it is."""
    if options.capture and options.for_file:
        raise ConfigError(
            f'With capture="{options.capture}", {min(options.for_file)}= does not apply. Leave it out.',
            option=("capture", min(options.for_file)),
        )
    if options.capture == "audit":
        return AuditFeed(source)
    if options.capture == "log":
        return LogFeed.of(source)
    if options.capture and is_remote(source.path if isinstance(source, File) else source):
        raise ConfigError("Debezium's events are read only from this machine. Fetch them first.", option="capture")
    if folder := drop_folder_at(source, options.for_file):
        return folder
    if options.capture == "debezium":
        events = source.path if isinstance(source, File) else source
        return DebeziumFeed(events, options.key, options.connector, options.types, options.rename)
    if names_files(source):
        return read(source, **options.for_file)
    table = as_table(source)
    if isinstance(table, File):
        return table.with_options(options.for_file)
    if options.for_file:
        raise ConfigError(
            f"{min(options.for_file)}= tells how to read a file, and {table.label} is not one. Leave it out.",
            option=min(options.for_file),
        )
    return table


def _open_dropped_file(
    folder: DropFolder, options: LoadOptions, prepare: Prepare, path: AnyPath
) -> tuple[Table, LoadOptions]:
    """Return a file of a drop folder as a source, with the options to load it with."""
    file = path if options.capture else File.at(path, folder.options, is_arrival=True)
    return prepare(source_of(file, options), options, True)


def check_split(source: Table, options: LoadOptions) -> None:
    """Refuse `split` unless the kind of load supports it, and its source is a database's table or view."""
    if options.split == 1:
        return
    if "split" not in options.supports:
        raise ConfigError(f"split= does not apply to kind: {options.function}. Leave it out.", option="split")
    if options.capture or not (isinstance(source, DatabaseTable) and source.is_named):
        what = "its events are read in order" if options.capture else f"{source.label} is not one"
        raise ConfigError(
            f"split= reads a database's table or view in ranges, and {what}. Leave it out.", option="split"
        )


def check_unnest(source: Table, options: LoadOptions) -> None:
    """Refuse to load a child table from only some parents. It would keep the items that a parent has lost."""
    if not options.unnest and not isinstance(source, Unnested):
        return
    only_some = options.missing == "keep" or options.cursor or options.capture or options.deleted or options.split > 1
    if only_some or (isinstance(source, DropFolder) and options.missing != "delete"):
        raise ConfigError(
            "unnest= needs all the parents at once, or it would keep the items that one has lost. Load the parents "
            "into a table first, and unnest that, with no cursor=, capture=, deleted=, split= or missing=.",
            option="unnest",
        )


def _check_repeats(source: Table, options: LoadOptions) -> None:
    if options.repeats == "new" and isinstance(source, Files) and has_wildcard(source.label):
        raise ConfigError(
            f'{source.label} is read whole each time, so repeats="new" would add its earlier files again. Leave it out '
            "or, if each file is a delivery, name the folder as a drop folder.",
            option="repeats",
        )
    if options.repeats == "new" and isinstance(source, File) and source.folder:
        raise ConfigError(
            f'{source.label} is one table, which is read whole each time, so repeats="new" would add its earlier parts '
            f"again. Leave it out or, if each file is a delivery, make the subfolder {source.label}{parts.ARCHIVE}.",
            option="repeats",
        )
