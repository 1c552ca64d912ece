"""Capture and stage: the rows that a load reads, brought into its workspace as their source has them."""

from dataclasses import dataclass, replace

from dwtools.capture.feed import EVENT_COLUMNS, Events, Feed, Request, TableFeed
from dwtools.capture.snapshots import SharedSnapshot
from dwtools.capture.window import Window
from dwtools.core import types
from dwtools.core.errors import TransientError
from dwtools.core.names import find
from dwtools.dialects import NotPortableError, accepting_row_security
from dwtools.hashing.keyed import hash_columns
from dwtools.ledger.book import now
from dwtools.ledger.loads import loads_since
from dwtools.ledger.positions import Position
from dwtools.ledger.schema import LOOKUPS
from dwtools.loading.conformed import reads_events
from dwtools.loading.extract_plan import ExtractPlan, settle
from dwtools.loading.ownership import refuse_stale_keys
from dwtools.loading.planner import Planner
from dwtools.loading.renaming import rename_lacked, with_copies
from dwtools.loading.stale_reads import check_stale_reads
from dwtools.loading.steps.sensitive import Protection, protect
from dwtools.loading.suspense.carrying import Suspense
from dwtools.loading.target import Target
from dwtools.loading.unfinished import refuse_open_file
from dwtools.tables import DatabaseTable, File
from dwtools.tables.conversion.text import Habits
from dwtools.tables.staged import Staged


@dataclass(frozen=True)
class Staging:
    extract: ExtractPlan
    protection: Protection
    staged: Staged  # with no clear value of a hashed column
    events: Events | None
    hashed_habits: Habits  # those that the hashed columns showed


def stage(planner: Planner, target: Target, position: Position | None, suspense: Suspense) -> Staging:
    _refuse_older_snapshot(planner, position)
    with accepting_row_security(planner.options.row_security == "accept"):
        extract, protection, staged, events = _read(planner, target, position, suspense)
    staged = with_copies(staged, extract.copies)
    shown = extract.habits
    if protection.secret:
        staged, shown = hash_columns(staged, protection.hashed, extract.declared, shown, protection.secret)
        texts = {name: types.TEXT for name in protection.hashed if name in staged.names}
        extract = replace(extract, declared=extract.declared | texts)
    return Staging(extract, protection, staged, events, shown)


def _refuse_older_snapshot(planner: Planner, position: Position | None) -> None:
    """Another load may have brought the table past a run's snapshot, which would then take it back."""
    source = planner.source.table if isinstance(planner.source, TableFeed) else planner.source
    snapshot = source.database if isinstance(source, DatabaseTable) else None
    own = planner.turn.entry
    if not position or not isinstance(snapshot, SharedSnapshot) or not snapshot.instant:
        return
    for entry in loads_since(planner.turn.ledger, position.load_id, table_name=own.table_name):
        is_others = entry.run_id != own.run_id and entry.status in ("loaded", "verified")
        if is_others and entry.ended_at and snapshot.instant < entry.ended_at <= now():
            snapshot.is_lost = True
            raise TransientError(f"{own.table_name} was loaded after the snapshot of {snapshot.label}. Run again.")


def _read(
    planner: Planner, target: Target, position: Position | None, suspense: Suspense
) -> tuple[ExtractPlan, Protection, Staged, Events | None]:
    workspace, source, options, verification = planner.workspace, planner.source, planner.options, planner.verification
    source = source.expecting(suspense.event_columns) if isinstance(source, Feed) else source
    refuse_open_file(source, options.missing)
    with source.open(workspace, in_place=isinstance(source, File)) as reading:
        now = planner.turn.entry.started_at
        extract = settle(
            source, reading, target, position, suspense.points, options, planner.capabilities, verification, now
        )
        extract = planner.adjust_extract(extract, target)
        if position and target.rows and not extract.last and LOOKUPS not in planner.ledger_tables:
            refuse_stale_keys(planner.turn.ledger, target, extract.source_types, planner.capabilities.kind)
        if reading.remote:
            session, relation = reading.remote
            used = planner.columns_used(extract, str(relation))
            stale = check_stale_reads(session, relation, str(target.name), used, options.gone)
            extract = replace(extract, stale=stale)
        protection = protect(planner, target, extract, reading, suspense.columns)
        if protection.secret and workspace.is_remote:  # before any clear value is copied to the warehouse
            raise NotPortableError("the secret of hashed= must not be sent to it")
        if not isinstance(source, Feed) or not reads_events(source, verification):
            cursor = next((c for c in reading.columns if extract.names.get(c.name, "") == extract.cursor), None)
            # The source cannot find its rows by their hashes, nor by names that it does not have.
            is_findable = not any(find(name, [*protection.hashed, *options.rename.values()]) for name in extract.key)
            keys = verification.keys if verification and is_findable else None
            wanted = keys or extract.window.range(cursor)
            return extract, protection, reading.stage(extract.names, wanted), None

        starts_afresh = options.full and source.is_ordered  # other feeds need their bookmark to order the events
        last = extract.last if extract.continues and not starts_afresh else None
        bookmark = last.bookmark if last and (target.rows or not last.rows) else None
        key = [own for own, name in extract.names.items() if name in extract.key]
        reader = f"{target.session.address.place} {target.name}"
        earlier = extract.last.bookmark if extract.last and extract.continues else None
        request = Request(key, bookmark, reader, not options.dry_run, extract.names, earlier)
        events = source.read(workspace, reading, request)
    staged = events.staged.only(extract.names | {column.name: column.name for column in EVENT_COLUMNS})
    staged = rename_lacked(staged, extract.names)
    if events.is_whole:
        return replace(extract, window=Window("full"), absent="delete", is_complete=True), protection, staged, events
    return replace(extract, window=Window("incremental"), absent="keep", is_complete=False), protection, staged, events
