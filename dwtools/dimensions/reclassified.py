"""Changes whose row in a dated source has turned from a correction into a true update, or the reverse.

If the source is a history, someone has edited that change. If it has only each key's present row, the update is a later
change of the same date, and what the correction did to the earlier version must stay.
"""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from dwtools.dialects import same
from dwtools.dimensions.comparison import StoredRows
from dwtools.dimensions.context import ObservedBatch
from dwtools.dimensions.layout import FROM, TO
from dwtools.dimensions.observations import AT, CORRECTION, KIND, MOVED_TO, shifted
from dwtools.dimensions.retracted import has_histories
from dwtools.dimensions.tables import SEEN_AT, SEEN_KIND

_CORRECTS = "dw__corrects"
_ROOM = 1000  # microseconds before a date, for the observations that are moved from it


@dataclass(frozen=True)
class Reclassified:
    """What becomes of such changes. Otherwise both kinds would stand at one date, and the correction would win."""

    withdrawn: sa.FromClause | None = None  # the keys and dates of those that go
    demoted: sa.FromClause | None = None  # of the corrections that become updates, which their new rows then replace
    moves: sa.FromClause | None = None  # of the corrections that stay, to just before their dates


def find_reclassified(observed: ObservedBatch, stored: StoredRows) -> Reclassified:
    """Return the stored changes whose rows are now of the other kind, as far as a batch shows that."""
    load = observed.load
    options = load.options
    is_complete = load.conformed.extract.is_complete or options.missing == "delete"
    if not (options.reason and is_complete) or observed.batch.has_unread_keys():
        return Reclassified()
    may_have_both = load.is_history or options.withdraws or options.missing == "keep"
    if may_have_both and not load.has_every_row:
        return Reclassified()

    changes = observed.tables.workspace.keep(_with_row_of_other_kind(observed, stored))
    if not observed.tables.workspace.any(changes):
        return Reclassified()
    if _is_edited_history(observed):
        return Reclassified(withdrawn=changes)
    return _keep_corrections(observed, stored, changes)


def _is_edited_history(observed: ObservedBatch) -> bool:
    load = observed.load
    if load.options.withdraws:
        return True
    if "keep" in (load.options.retracted, load.options.missing):
        return False
    return load.is_history or has_histories(observed)


def _with_row_of_other_kind(observed: ObservedBatch, stored: StoredRows) -> sa.Select[Any]:
    """Select the key and date of each such correction. Where the source decides history, select such updates too."""
    rows = observed.observations
    seen = stored.observations
    key = stored.key
    is_correction = seen.c[SEEN_KIND.name] == CORRECTION
    changes = stored.dated(seen, SEEN_AT).add_columns(is_correction.label(_CORRECTS))
    if observed.load.options.withdraws:
        versions = stored.versions
        is_seen = sa.exists().where(same(seen, versions, key), seen.c[SEEN_AT.name] == versions.c[FROM.name])
        starts = stored.dated(versions, FROM).add_columns(sa.false().label(_CORRECTS)).where(~is_seen)
        found = sa.union_all(changes, starts).subquery()
    else:
        found = changes.where(is_correction).subquery()
    has_row = sa.exists().where(same(rows, found, [*key, AT]))
    has_alike = has_row.where((rows.c[KIND] == CORRECTION) == found.c[_CORRECTS])
    has_held_row = sa.exists().where(same(observed.batch.rows, found, key), observed.batch.is_suspended)
    select = sa.select(*(found.c[column.name] for column in key), found.c[AT])
    return select.where(has_row, ~has_alike, ~has_held_row).distinct()


def _keep_corrections(observed: ObservedBatch, stored: StoredRows, corrections: sa.FromClause) -> Reclassified:
    """Move each correction that rewrote an earlier version, and demote those whose versions start at their dates.

    Whatever was observed at its date, or was moved from there before, moves with it and so stays in order.
    """
    workspace = observed.tables.workspace
    versions = stored.versions
    at = corrections.c[AT]
    reaches_back = sa.exists().where(
        same(versions, corrections, stored.key), versions.c[FROM.name] < shifted(at, -_ROOM), at < versions.c[TO.name]
    )
    seen = stored.dated(stored.observations, SEEN_AT).subquery()
    moves = workspace.keep(
        sa.select(seen, shifted(seen.c[AT], -1).label(MOVED_TO)).where(
            same(seen, corrections, stored.key), seen.c[AT] > shifted(at, -_ROOM), seen.c[AT] <= at, reaches_back
        )
    )
    demoted = workspace.keep(sa.select(corrections).where(~reaches_back))
    return Reclassified(
        demoted=demoted if workspace.any(demoted) else None, moves=moves if workspace.any(moves) else None
    )
