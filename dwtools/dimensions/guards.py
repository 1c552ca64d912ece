"""Stopping a load whose rows would be read as saying more about the past than their source can have meant."""

from datetime import datetime

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, HaltError
from dwtools.core.names import plural
from dwtools.dialects import Rows, same
from dwtools.dimensions.change_detection import DetectedChanges
from dwtools.dimensions.context import ScdLoad
from dwtools.dimensions.layout import FROM
from dwtools.dimensions.observations import KIND, is_live
from dwtools.dimensions.tables import DimensionTables


def check_changes(load: ScdLoad, tables: DimensionTables, changes: DetectedChanges) -> None:
    """Raise an error if the changes cannot safely be put into the dimension's history."""
    _halt_if_snapshot_is_empty(load, tables, changes)
    _refuse_late_whole_source(load, tables)
    _refuse_withdrawing_by_a_partial_file(load)
    _halt_if_late_keys_are_unexplained(load, tables, changes)


def _refuse_withdrawing_by_a_partial_file(load: ScdLoad) -> None:
    is_file = not load.conformed.extract.owner.places
    if load.options.withdraws and is_file and load.options.missing != "delete":
        raise ConfigError(
            f'{load.conformed.staged.label} may have only some changes, so retracted="{load.options.retracted}" could '
            'erase history. If it is complete, set missing="delete" too.',
            option=("retracted", "missing"),
        )


def _halt_if_snapshot_is_empty(load: ScdLoad, tables: DimensionTables, changes: DetectedChanges) -> None:
    may_close = load.deletes and (tables.target.rows or load.options.as_of)  # keys that come late, too
    if not (changes.snapshot and may_close):
        return
    if not tables.workspace.any(changes.compared.batch.rows) and load.options.max_delete < 1:
        raise HaltError(
            f"{tables.target.name} was not changed: {load.conformed.staged.label} has no rows, which would say that no "
            "key existed at that date. Check that it is complete. If it is, allow this with max_delete=1.0.",
            option="max_delete",
            code="delete_guard",
        )


def _refuse_late_whole_source(load: ScdLoad, tables: DimensionTables) -> None:
    swept_at = tables.dimension.swept_at
    if load.is_dated and load.options.as_of and swept_at and load.at < datetime.fromisoformat(swept_at):
        raise ConfigError(
            f"{tables.target.name} has seen a later whole source, and one of dated rows cannot be spliced in before "
            "it. To add its rows and close no key, leave out as_of= and missing=.",
            option=("as_of", "missing"),
        )


def _halt_if_late_keys_are_unexplained(load: ScdLoad, tables: DimensionTables, changes: DetectedChanges) -> None:
    """Halt if a late snapshot has keys that the next one lacked, and nothing says whether that means a delete."""
    if load.conformed.extract.absent != "ask" or load.is_dated or load.verification:
        return
    following = next((taken for taken in tables.dimension.snapshots if taken.taken_at > load.at), None)
    if following is None or following.is_complete:
        return
    workspace = tables.workspace
    key = tables.layout.key
    rows = changes.observations
    versions = tables.versions(Rows(workspace, sa.select(*(rows.c[column.name] for column in key)), key))
    was_there = sa.exists().where(same(versions, rows, key), versions.c[FROM.name] <= following.taken_at)
    if count := workspace.count(rows, is_live(rows.c[KIND]), ~was_there):
        raise HaltError(
            f"{tables.target.name} was not changed: {load.conformed.staged.label} has {plural(count, 'key')} that the "
            f"later snapshot of {following.taken_at} UTC lacks. If that one is complete, first load it again with "
            'missing="delete". If it holds only new rows, set missing="keep".',
            option="missing",
        )
