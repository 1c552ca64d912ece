"""`dw.static_dimension` and `dw.sheet_dimension`: dimensions that people write, in the plan or in a spreadsheet."""

import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import sqlalchemy as sa
from pydantic import Field

from dwtools.config.options import Names
from dwtools.core.errors import ConfigError
from dwtools.core.names import find, is_ours, plural, suggest
from dwtools.core.notes import Note
from dwtools.dialects import workspace_for
from dwtools.dialects.values import to_text
from dwtools.dimensions.dimension_planner import DimensionChangeSet
from dwtools.dimensions.layout import CURRENT, KEY
from dwtools.dimensions.lookups.members import BRIDGE, LABELS, Members
from dwtools.dimensions.options import HISTORY_OPTIONS, ScdOptions
from dwtools.dimensions.result import ScdResult
from dwtools.dimensions.scd import as_scd, dated_by_name
from dwtools.dimensions.scd_planner import ScdPlanner
from dwtools.ledger.ledger import Ledger
from dwtools.loading.batch import Batch
from dwtools.loading.changeset import ChangeSet
from dwtools.loading.conformed import Conformed
from dwtools.loading.kind import LoadKind
from dwtools.loading.options import QUALITY_OPTIONS, SOURCE_OPTIONS
from dwtools.loading.target import Target
from dwtools.places import AnyPath, path_at
from dwtools.tables import DatabaseTable, Snapshot, Table
from dwtools.tables.frame import Frame, from_pandas


class SheetOptions(ScdOptions):
    function = "sheet_dimension"
    takes = (
        *SOURCE_OPTIONS,
        *QUALITY_OPTIONS,
        *HISTORY_OPTIONS,
        "key",
        "missing",
        "rename",
        "deleted",
        "effective",
        "reason",
    )

    missing: Literal["delete", "keep"] | None = "delete"
    type2: Names | None = ()


class StaticOptions(SheetOptions):
    function = "static_dimension"

    rows: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = Field(None, exclude=True)


def _as_table(options: StaticOptions) -> Table:
    """Return the `rows` of a static dimension as a table. A number with a point is a decimal, as it was written."""
    import pandas as pd

    if options.rows is None:
        raise ConfigError(
            "A static dimension needs rows=, a list with a mapping of columns to values for each member.", option="rows"
        )
    names = list(options.rows[0])
    for number, row in enumerate(options.rows, 1):
        if other := [name for name in row if not find(name, names)]:
            raise ConfigError(
                f"Row {number} of rows= has a column {other[0]!r}, which the first lacks. {suggest(other[0], names)}",
                option="rows",
                value=other[0],
            )

    def value(row: dict[str, Any], name: str) -> Any:
        given = row.get(find(name, row) or name)
        given = Decimal(str(given)) if isinstance(given, float) else given
        return to_text(given) if find(name, options.types) else given

    columns = {name: pd.Series([value(row, name) for row in options.rows], dtype=object) for name in names}
    return Frame(from_pandas(pd.DataFrame(columns)), "its rows")


class SheetPlanner(ScdPlanner):
    """Plans as any dimension does, and tells those who write its rows about the members that facts have inferred."""

    def plan(self, conformed: Conformed, batch: Batch, target: Target, deletes: bool) -> ChangeSet:
        planned = super().plan(conformed, batch, target, deletes)
        assert isinstance(planned, DimensionChangeSet)
        rows = self.whole.session.clause(self.whole.name, [KEY])
        placeholders = self.whole.session.count(rows, rows.c[KEY.name] < 0) if target.hidden else 0
        inferred = self.whole.rows - target.rows - placeholders - planned.completed
        if inferred <= 0:
            return planned
        lacks = f"{self.source.label} lacks {plural(inferred, 'member')}"
        return planned.then([], notes=[Note(f"{lacks} that facts have inferred. dw.export_sheet lists them.")])


SHEET = LoadKind(SheetOptions, SheetPlanner, dated_by_name)
STATIC = LoadKind(StaticOptions, SheetPlanner, generate=_as_table)


def static_dimension(
    target: Table, *, rows: Sequence[Mapping[str, Any]], key: str | Sequence[str], **options: Any
) -> ScdResult:
    """Keep a small dimension whose members are written out.

    Args:
        target: A database table. It is made if it does not exist.
        rows: A mapping of columns to values for each member. The first names all the columns.
        key: The columns that identify a member.
        options: Those of `dw.sheet_dimension`.
    """
    return as_scd(STATIC.load(None, target, {"rows": rows, "key": key} | options))


def sheet_dimension(source: Any, target: Table, *, key: str | Sequence[str], **options: Any) -> ScdResult:
    """Keep a dimension that users maintain. The sheet is complete, and an edit to it applies to all facts.

    Args:
        source: A workbook or any other file.
        target: A database table. It is made if it does not exist.
        key: The columns that identify a member.
        options: Those of `dw.scd`. Only the columns in `type2` keep history.
    """
    return as_scd(SHEET.load(source, target, {"key": key} | options))


def export_sheet(dimension: Table, path: str | os.PathLike[str]) -> AnyPath:
    """Write a dimension's current members to a new file, and below them the inferred ones, for users to fill in."""
    if not isinstance(dimension, DatabaseTable) or not dimension.is_named:
        raise ConfigError('dw.export_sheet reads a dimension, such as warehouse.table("dim_ward").')
    if path_at(path).exists():
        raise ConfigError(f"{Path(path).name} exists, and may hold edits that are not loaded yet. Name a new file.")
    with dimension.database.session() as session, workspace_for(session) as workspace:
        members = Members.open(workspace, Ledger.open(session), dimension.existing(session))  # type: ignore[arg-type]
        if members.dimension.form == BRIDGE:
            raise ConfigError(f"{dimension.label} is a bridge. Name a dimension.")
        rows = members.table.snapshot(workspace, list(members.table.columns.values()), None)
        order = [rows.c.dw_placeholder.nulls_first(), *(rows.c[column.name] for column in members.key)]
        select = sa.select(*(rows.c[name] for name in members.table.columns if not is_ours(name)))
        is_member = rows.c.get(CURRENT.name, sa.true()), rows.c[KEY.name].not_in(LABELS)
        written = Snapshot.take(workspace, select.where(*is_member).order_by(*order), dimension.label).export(path)
    return dimension.log_export(written)
