"""Rows of an incremental file that have no cursor value. Such a row may be older than the stored one, or newer."""

import sqlalchemy as sa

from dwtools.capture.window import POINT
from dwtools.dialects import Rows, same
from dwtools.loading.batch import GONE, Batch, with_held
from dwtools.loading.conformed import Conformed
from dwtools.loading.extract_plan import Capabilities
from dwtools.loading.target import Target
from dwtools.tables.staged import NUMBER

_MAY_BE_OLDER = (
    "This row has no cursor value, and an earlier row of its key has one, so either may be the latest. "
    "Give it a later cursor value, or load it with the option full."
)


def hold_undated(conformed: Conformed, batch: Batch, target: Target, capabilities: Capabilities) -> Batch:
    """Return the batch with each row held that has no cursor value, where its key's stored or held row has one."""
    cursor = conformed.cursor
    extract = conformed.extract
    overwrites = bool(batch.key) and not capabilities.is_partial and "effective" not in extract.roles
    if extract.window.settled is None or cursor is None or cursor.name not in target.columns or not overwrites:
        return batch
    workspace = batch.workspace
    good = batch.good
    is_undated = good.c[POINT].is_(None) & ~good.c[GONE]
    if not workspace.any(good, is_undated):
        return batch

    keys = Rows(workspace, sa.select(*(good.c[column.name] for column in batch.key)).where(is_undated), batch.key)
    flags = [capabilities.current_flag] if capabilities.current_flag else []
    stored = target.snapshot(workspace, list(dict.fromkeys([*batch.key, cursor, *flags])), keys)
    is_dated = [stored.c[cursor.name].is_not(None), *(stored.c[flag.name] for flag in flags)]
    overwrites_dated = sa.exists().where(same(good, stored, batch.key), *is_dated)
    rows = batch.rows
    has_dated_retry = sa.exists().where(same(rows, good, batch.key), rows.c[NUMBER] < 0, rows.c[POINT].is_not(None))
    doubtful = workspace.keep(sa.select(good.c[NUMBER]).where(is_undated, overwrites_dated | has_dated_retry))
    return with_held(batch, doubtful, _MAY_BE_OLDER)
