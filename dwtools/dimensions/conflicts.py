"""Holding the rows that contradict what an earlier batch said, where nothing tells which of the two is right."""

from dataclasses import replace

import sqlalchemy as sa
from sqlalchemy import func

from dwtools.core.types import Column
from dwtools.dialects import Expression, key_of
from dwtools.dimensions.context import ObservedBatch, ScdLoad
from dwtools.dimensions.daylight_saving import in_one_repeated_hour, rows_in_local_time
from dwtools.dimensions.layout import PASSIVE
from dwtools.dimensions.observations import AT, CORRECTION, ID, KIND, MASK, ORDER, SILENT, is_live
from dwtools.dimensions.stored_history import numbered_keys, read_history
from dwtools.dimensions.tables import DimensionTables
from dwtools.ledger.fetching import fetch_into
from dwtools.ledger.schema import SUSPENDED
from dwtools.loading.batch import Batch, holding
from dwtools.loading.suspense.corrections import CORRECTED
from dwtools.tables.staged import NUMBER, REASON

_TWO_VALUES = (
    "An earlier batch gave other values for this key and date, and no cursor value tells which is the latest. "
    "Load the row that is right with the option full, or correct this one."
)
_REPEATED_HOUR = (
    "Its time is in an hour that the clocks repeated, and an earlier batch gave this key a later time in that hour, "
    "so either change may be the latest. Give the time with its UTC offset or, if this change came first, load it "
    "with the option full."
)


def is_conflict(held: sa.FromClause) -> sa.ColumnElement[bool]:
    """Return the test for a held row that contradicts an earlier batch."""
    return held.c.reason.in_([_TWO_VALUES, _REPEATED_HOUR])


def hold_conflicts(observed: ObservedBatch, suspects: sa.FromClause) -> Batch | None:
    """Return the batch with the rows held that contradict an earlier batch, or None if there are none.

    `suspects` are the batch's observations that may differ from what is stored.
    """
    tables = observed.tables
    batch = observed.batch
    workspace = tables.workspace
    latest = tables.dimension.latest
    if batch.is_events or latest is None or tables.is_adopting:
        return None
    not_later = workspace.view(sa.select(suspects).where(suspects.c[AT] <= latest))
    if not workspace.any(not_later):
        return None
    conflicts = _find_conflicts(tables, batch, not_later, _rows_without_authority(observed.load, batch))
    if conflicts is None:
        return None
    joined = batch.rows.outerjoin(conflicts, batch.rows.c[NUMBER] == conflicts.c[NUMBER])
    return replace(batch, rows=workspace.view(holding(batch.rows, conflicts.c[REASON]).select_from(joined)))


def _rows_without_authority(load: ScdLoad, batch: Batch) -> sa.FromClause:
    """Return the good rows that may not replace what an earlier batch said.

    A row may if its source holds all its rows, if the load was told to be full, or if a steward has corrected it.
    In a repair any may, unless a load has held its key and date.
    """
    workspace = batch.workspace
    conformed = load.conformed
    attempt = load.attempt
    rows = batch.good
    is_retried = rows.c[NUMBER] < 0
    select = sa.select(rows)
    if conformed.extract.is_complete or load.options.full:
        select = select.where(is_retried)

    raw = conformed.corrected.raw.table
    if CORRECTED in raw.c:
        select = select.where(rows.c[NUMBER].not_in(sa.select(raw.c.rowid).where(raw.c[CORRECTED])))

    if conformed.corrected_retries is not None:
        select = select.where(rows.c[NUMBER].not_in(conformed.corrected_retries))
    if load.verification is None:
        return workspace.view(select)
    held = fetch_into(workspace, attempt.ledger, SUSPENDED, table_name=attempt.entry.table_name, released_by=None)
    is_held = sa.false() if held is None else sa.exists().where(held.c.row_key == key_of(rows, batch.identity))
    return workspace.view(select.where(is_held))


def _find_conflicts(
    tables: DimensionTables, batch: Batch, incoming: sa.FromClause, rows: sa.FromClause
) -> sa.FromClause | None:
    """Return the NUMBER and REASON of those `rows` whose incoming observations contradict the stored history."""
    workspace = tables.workspace
    suspects = workspace.keep(sa.select(incoming).where(incoming.c[NUMBER].in_(sa.select(rows.c[NUMBER]))))
    if not workspace.any(suspects):
        return None
    stored = read_history(tables, numbered_keys(tables, [suspects]), suspects, tables.dimension.snapshots)
    earlier = workspace.keep(sa.select(stored.earlier).where(stored.earlier.c[KIND] != SILENT))
    found = [
        _at_the_same_instant(tables, stored.incoming, earlier),
        *_in_the_same_hour(tables, batch, stored.incoming, earlier),
    ]
    reasons = sa.union_all(*found).subquery()
    conflicts = workspace.keep(
        sa.select(reasons.c[NUMBER], func.min(reasons.c[REASON]).label(REASON)).group_by(reasons.c[NUMBER])
    )
    return conflicts if workspace.any(conflicts) else None


def _at_the_same_instant(
    tables: DimensionTables, incoming: sa.FromClause, earlier: sa.FromClause
) -> sa.Select[int, str]:
    """Select the incoming observations that would take the place of one which says something else."""
    layout = tables.layout
    columns = [column for column in layout.values if column not in layout.of(PASSIVE)]
    flags = {column: f"dw__kept{i}" for i, column in enumerate(columns)}
    is_kept = (_is_kept(tables, earlier, column).label(flag) for column, flag in flags.items())
    old = tables.workspace.view(sa.select(earlier, *is_kept))

    differences = [is_live(incoming.c[KIND]) != is_live(old.c[KIND])]
    for column, flag in flags.items():
        is_in_both = old.c[flag] & layout.carries(incoming.c[MASK], column)
        differences.append(is_in_both & incoming.c[column.name].is_distinct_from(old.c[column.name]))
    return sa.select(incoming.c[NUMBER], sa.literal(_TWO_VALUES).label(REASON)).where(
        incoming.c[ID] == old.c[ID],
        incoming.c[AT] == old.c[AT],
        (incoming.c[KIND] == CORRECTION) == (old.c[KIND] == CORRECTION),
        incoming.c[ORDER].is_not_distinct_from(old.c[ORDER]),
        sa.or_(*differences),
    )


def _is_kept(tables: DimensionTables, earlier: sa.FromClause, column: Column) -> Expression:
    """Return whether the dimension still has the value that an observation gave.

    Of a type 0 column it has only the first value, and of a type 1 column only the present and postdated ones.
    """
    layout = tables.layout
    carries = layout.carries(earlier.c[MASK], column)
    is_correction = earlier.c[KIND] == CORRECTION
    if column in layout.of("type0"):
        so_far = func.count().filter(carries).over(partition_by=earlier.c[ID], order_by=[earlier.c[AT], is_correction])
        return carries & (so_far == 1)
    if column in layout.of("type1"):
        is_due = earlier.c[AT] <= tables.dimension.settled_at
        latest_first = [earlier.c[AT].desc(), is_correction.desc()]
        from_here = func.count().filter(carries & is_due).over(partition_by=earlier.c[ID], order_by=latest_first)
        return carries & (from_here <= 1)
    return carries


def _in_the_same_hour(
    tables: DimensionTables, batch: Batch, incoming: sa.FromClause, earlier: sa.FromClause
) -> list[sa.Select[int, str]]:
    """Select the incoming observations whose local time has gone backwards within an hour that the clocks repeated."""
    if (local := rows_in_local_time(tables.layout, batch)) is None:
        return []
    zone, numbers = local
    twin = earlier.alias()
    is_known = sa.exists().where(twin.c[ID] == incoming.c[ID], twin.c[AT] == incoming.c[AT])
    select = sa.select(incoming.c[NUMBER], sa.literal(_REPEATED_HOUR).label(REASON)).where(
        incoming.c[ID] == earlier.c[ID],
        incoming.c[AT] < earlier.c[AT],
        in_one_repeated_hour(incoming.c[AT], earlier.c[AT], zone),
        incoming.c[NUMBER].in_(numbers),
        ~is_known,
    )
    return [select]
