"""What a load learns of its source's columns."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from dwtools.capture.feed import TableFeed
from dwtools.core.names import find
from dwtools.ledger.positions import Staleness
from dwtools.loading.conformed import Conformed
from dwtools.loading.planner import Planner
from dwtools.loading.vanished import SourceColumns, track_source_columns, with_unmissed


@dataclass(frozen=True)
class Outcome:
    """What a load does to its table's rows."""

    changes_rows: bool  # it writes, holds or dates some
    keeps_unread: bool  # it keeps some that its source lacks


def after_load(
    planner: Planner, conformed: Conformed, before: SourceColumns, stored: list[str], sent: list[str], outcome: Outcome
) -> SourceColumns:
    """Return the columns that the source has filled, and those that have vanished from it, once a load is done.

    `stored` are the table's columns before the load, and `sent` the source's.
    """
    extract = conformed.extract
    options = planner.options
    if planner.empties_vanished or (planner.capabilities.is_partial and not extract.is_complete):
        return SourceColumns(sent)
    gone = _meant_as_gone(planner, conformed, before, has_new_column=not set(sent) <= {*stored, *before.filled})
    if planner.is_backfill:
        return _after_backfill(before, stored, sent, gone, planner.lacked_in_between if outcome.changes_rows else ())

    if not planner.source.is_whole:  # an empty drop folder, whose next file will have the renamed columns
        sent = [*sent, *(name for name in options.rename.values() if name in before.vanished)]
    if conformed.events and (present := conformed.events.present):  # a column may leave in mid-batch
        before = replace(before, filled=list(dict.fromkeys([*before.filled, *sent])))
        stored = [*stored, *sent]
        sent = [name for name in sent if find(name, present) or find(options.source_name(name), present)]
    after = track_source_columns(before, stored, sent, gone, _refilled(planner, conformed, before, outcome))

    copied = {new: extract.stale[stale] for old, new in extract.names.items() if (stale := find(old, extract.stale))}
    return with_unmissed(before, replace(after, vanished=after.vanished | copied), outcome.changes_rows)


def _after_backfill(
    before: SourceColumns, stored: list[str], sent: list[str], gone: list[str], guessed: Collection[str]
) -> SourceColumns:
    """Return the record after an older snapshot was loaded.

    That says nothing of the columns that the source has now, but may leave some of them `guessed`.
    """
    filled = [name for name in before.filled if name in stored]
    vanished: dict[str, Staleness] = {}
    for name in filled:
        if name in before.vanished:
            vanished[name] = "gone" if find(name, gone) else before.vanished[name]
        elif name in guessed and not find(name, gone):
            vanished[name] = "incomplete"
    return SourceColumns(list(dict.fromkeys([*filled, *sent])), vanished)


def _meant_as_gone(planner: Planner, conformed: Conformed, before: SourceColumns, has_new_column: bool) -> list[str]:
    """Return the names in `gone` that excuse a column.

    One that the last load was given too does not excuse what may be a renaming, since nobody has seen that yet.
    """
    options = planner.options
    last = conformed.extract.last
    standing = last.options.get("gone", ()) if last and not options.full else ()
    if has_new_column:
        unseen = [name for name in before.filled if before.vanished.get(name, "missing") == "missing"]
    else:
        unseen = [name for name, state in before.vanished.items() if state == "missing"]
    return [name for name in options.gone if not (find(name, standing) and find(name, unseen))]


def _refilled(planner: Planner, conformed: Conformed, before: SourceColumns, outcome: Outcome) -> Collection[str]:
    """Return the vanished columns that this load would fill again in all rows, if they were back."""
    extract = conformed.extract
    reads_all = extract.is_complete or isinstance(planner.source, TableFeed)
    if not reads_all or extract.window.mode == "interval":
        return ()
    # No read refills the versions that a dimension wrote meanwhile, or the rows that have left the source.
    if planner.capabilities.has_history or outcome.keeps_unread:
        return before.unmissed
    return before.vanished
