"""The review sheet: a row for each pair, with the two records' values side by side."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural
from dwtools.core.types import FLOAT, TEXT, Column
from dwtools.dialects import canonical, cast
from dwtools.matching.decisions import (
    DECISION,
    ONE,
    OTHER,
    SIDES,
    UNDECIDED,
    Decisions,
    pair_columns,
    read_sheet,
)
from dwtools.matching.options import SOURCE
from dwtools.matching.records import N
from dwtools.matching.resolution import PROBABILITY, WHY, Resolution
from dwtools.tables import Snapshot, Table


def side_by_side(found: Resolution, for_sheet: bool) -> sa.Select[Any]:
    """Return the doubtful pairs, likeliest first. On the sheet, keys are text, and the decided pairs follow."""
    records = found.records
    doubtful = found.doubtful
    decided = found.decided
    keys = [column.name for column in pair_columns(records.key)]
    nothing = cast(None, TEXT)
    waiting = sa.select(
        *(doubtful.c[name] for name in (ONE, OTHER, PROBABILITY, WHY)), *(nothing.label(n) for n in (DECISION, *keys))
    )
    settled = sa.select(
        decided.c[ONE], decided.c[OTHER], cast(None, FLOAT), nothing, *(decided.c[n] for n in (DECISION, *keys))
    )
    pairs = (sa.union_all(waiting, settled) if for_sheet else waiting).subquery("pairs")
    one = records.rows.alias("one")
    other = records.rows.alias("other")
    source = [column for column in records.columns if column.name == SOURCE and column not in records.key]
    values = []
    for column in (*records.key, *source, *records.attributes):
        for side, rows in zip(SIDES, (one, other), strict=True):
            value: Any = rows.c[column.name]
            if for_sheet and column in records.key:
                value = sa.func.coalesce(pairs.c[column.name + side], canonical(value, column.type))
            values.append(value.label(column.name + side))
    return (
        sa.select(pairs.c[DECISION], pairs.c[WHY], pairs.c[PROBABILITY], *values)
        .select_from(pairs.outerjoin(one, one.c[N] == pairs.c[ONE]).outerjoin(other, other.c[N] == pairs.c[OTHER]))
        .order_by(pairs.c[PROBABILITY].desc().nulls_last(), *(pairs.c[name] for name in (ONE, OTHER, *keys)))
    )


@dataclass(frozen=True)
class Sheet:
    rows: Snapshot
    key: tuple[Column, ...]
    widths: tuple[int, ...]
    decisions: Decisions
    source: Table  # whose warehouse, if it has one, logs the export

    def write(self, path: Path) -> Path:
        if path.suffix.lower() != ".xlsx":
            raise ConfigError(f"Pairs go to a workbook, in which keys stay text. Name an .xlsx file, not {path.name}.")
        self._refuse_overwrite(path)
        self.source.log_export(self.rows.export(path, self._differing), pairs=self.rows.count())
        return path

    def _refuse_overwrite(self, path: Path) -> None:
        """Refuse to overwrite a sheet that has decisions which this run has not read."""
        try:
            written = read_sheet(str(path.absolute()), self.key, self.widths) if path.exists() else {}
        except DataError as error:
            raise DataError(f"{path.name} was not replaced, since it may hold a steward's work. {error}") from None
        if unread := sum(self.decisions.get(pair, UNDECIDED) != word for pair, word in written.items()):
            raise ConfigError(
                f"{path.name} holds {plural(unread, 'decision')} that this run has not read. "
                "Pass it as reviewed=, or write to another file.",
                option="reviewed",
            )

    def _differing(self, row: dict[str, Any]) -> list[str]:
        """Return the cells to highlight in a row: those in which its two records differ."""
        keys = {column.name for column in self.key}
        names = [name.removesuffix(SIDES[0]) for name in row if name.endswith(SIDES[0])]
        differing = (n for n in names if n not in keys and row[n + SIDES[0]] != row[n + SIDES[1]])
        return [name + side for name in differing for side in SIDES]
