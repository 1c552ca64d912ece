"""Step 3: stage. Copy the rows into the workspace as their source has them, and hash the columns that must be."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from dwtools.capture.feed import EVENT_COLUMNS, Feed, Request
from dwtools.capture.window import Window
from dwtools.core import types
from dwtools.core.names import find, is_ours
from dwtools.dialects import NotPortableError, Wanted, accepting_row_security
from dwtools.hashing.keyed import hash_columns
from dwtools.loading.conformed import Extracted
from dwtools.loading.context import LoadContext
from dwtools.loading.extract_plan import ExtractPlan, Protection, reads_events
from dwtools.loading.renaming import rename_lacked, with_copies
from dwtools.loading.unfinished import refuse_open_file
from dwtools.loading.vanished import read_source_columns
from dwtools.tables import File, Table
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.sensitive import declarations
from dwtools.tables.table import Reading


@contextmanager
def open_source(load: LoadContext, source: Table) -> Iterator[tuple[Table, Reading]]:
    """Open a load's source. Give it, as it is to be read, with its columns."""
    options = load.options
    if isinstance(source, Feed):
        source = source.expecting(load.suspense.event_columns)
    if options.unnest:
        source = source.unnest(options.unnest, options.key and [options.source_name(name) for name in options.key])
    if source.may_have_records:
        source = source.knowing(_known_fields(load))
    refuse_open_file(source, options.missing)
    with (
        accepting_row_security(load.options.row_security == "accept"),
        source.open(load.workspace, in_place=isinstance(source, File)) as reading,
    ):
        yield source, reading


def _known_fields(load: LoadContext) -> KnownFields:
    """Return what the options and earlier loads say of a source's fields, under the names that it has for them."""
    options = load.options
    own_names = {stored: own for own, stored in options.rename.items()}
    before = read_source_columns(load.attempt.ledger, load.attempt.entry.table_name, load.position)
    sent = [name for name in before.filled if name not in before.vanished and not is_ours(name)]
    sent = [name for name in sent if not find(name, options.gone)]
    unfilled = load.position.state.untyped if load.position else []

    def in_source(names: Sequence[str]) -> list[str]:
        return [own_names.get(find(name, own_names) or "", name) for name in names]

    gone = [name for name in before.filled if find(name, options.gone) and not _is_hashed(load, name)]
    key = list(dict.fromkeys([*in_source(options.key or ()), *(options.key or ())]))  # older files have its own name
    cursor = in_source([options.cursor])[0] if options.cursor else None
    return KnownFields(
        key=key,
        cursor=cursor,
        earlier=in_source(sent),
        unfilled=in_source(unfilled),
        gone=in_source(gone),
        renamed=options.rename,
        may_vanish=options.gone,
        protected=(*options.hashed, *options.sensitive),
    )


def _is_hashed(load: LoadContext, column: str) -> bool:
    """Return whether a stored column has hashes. The guards against leaks must see that its source lacks it."""
    own = (each for each in declarations(load.target.session) if each.table_name == load.name)
    return any(each.stored_as != "clear" and each.column_name.casefold() == column.casefold() for each in own)


def stage(
    load: LoadContext, source: Table, reading: Reading, extract: ExtractPlan, protection: Protection
) -> Extracted:
    """Copy the rows that the extract plan asks for. Call `hash_sensitive` on them once the source is closed."""
    if protection.secret and load.workspace.is_remote:  # before any clear value is copied to the warehouse
        raise NotPortableError("the secret of hashed= must not be sent to it")
    if not isinstance(source, Feed) or not reads_events(source, load.verification):
        staged = reading.stage(extract.names, _wanted_rows(load, reading, extract, protection))
        return Extracted(extract, protection, staged, None, extract.parse_format)

    events = source.read(load.workspace, reading, _request(load, source, extract))
    staged = events.staged.only(extract.names | {column.name: column.name for column in EVENT_COLUMNS})
    staged = rename_lacked(staged, extract.names)
    if events.is_whole:
        extract = replace(extract, window=Window("full"), absent="delete", is_complete=True)
    else:
        extract = replace(extract, window=Window("incremental"), absent="keep", is_complete=False)
    return Extracted(extract, protection, staged, events, extract.parse_format)


def _wanted_rows(load: LoadContext, reading: Reading, extract: ExtractPlan, protection: Protection) -> Wanted:
    # The source cannot find its rows by their hashes, nor by names that it does not have.
    unfindable = [*protection.hashed, *load.options.rename.values()]
    if load.verification and load.verification.keys and not any(find(name, unfindable) for name in extract.key):
        return load.verification.keys
    cursor = next((column for column in reading.columns if extract.names.get(column.name, "") == extract.cursor), None)
    return extract.window.range(cursor)


def _request(load: LoadContext, feed: Feed, extract: ExtractPlan) -> Request:
    """Return what to ask of a feed: the events since its bookmark, or else all of its rows."""
    last = extract.last if extract.continues else None
    earlier = last.bookmark if last else None
    starts_afresh = load.options.full and feed.is_ordered  # other feeds need their bookmark to order the events
    was_emptied = last is not None and last.rows and not load.target.rows
    bookmark = None if starts_afresh or was_emptied else earlier
    key = [own for own, name in extract.names.items() if name in extract.key]
    reader = f"{load.target.session.address.place} {load.target.name}"
    return Request(key, bookmark, reader, not load.options.dry_run, extract.names, earlier)


def hash_sensitive(extracted: Extracted) -> Extracted:
    """Return the rows with their copied columns, and with no clear value left in a hashed one."""
    extract = extracted.extract
    protection = extracted.protection
    staged = with_copies(extracted.staged, extract.copies)
    if not protection.secret:
        return replace(extracted, staged=staged)
    staged, parse_format = hash_columns(
        staged, protection.hashed, extract.declared, extract.parse_format, protection.secret
    )
    texts = {name: types.TEXT for name in protection.hashed if name in staged.names}
    extract = replace(extract, declared=extract.declared | texts)
    return replace(extracted, extract=extract, staged=staged, hashed_parse_format=parse_format)
