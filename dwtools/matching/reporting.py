"""Building the result of a deduplication, with its sensitive columns marked."""

import sqlalchemy as sa

from dwtools.core.sensitive import Sensitive
from dwtools.matching.decisions import SIDES
from dwtools.matching.options import SOURCE
from dwtools.matching.resolution import Resolution
from dwtools.matching.result import Deduplication
from dwtools.matching.review import Sheet, side_by_side
from dwtools.matching.survivorship import Survivorship
from dwtools.tables import Snapshot, Table
from dwtools.tables.sensitive import marked
from dwtools.tables.table import PREVIEW_ROWS


def report(
    found: Resolution, built: Survivorship, source: Table, sensitive: Sensitive, source_column: str | None
) -> Deduplication:
    """Return the result. `source_column` gives each row's source, if an option names one."""
    records = found.records
    hidden = sensitive | [c.name + side for c in records.columns if c.name in sensitive for side in SIDES]
    if source_column is not None and source_column in sensitive:
        hidden |= [SOURCE]

    def snapshot(select: sa.Select[tuple[object, ...]], what: str) -> Snapshot:
        return marked(Snapshot.take(records.workspace, select, f"{what} of {records.label}"), hidden)

    survivors = snapshot(built.survivors.in_order, "survivors")
    doubtful = snapshot(side_by_side(found, for_sheet=False), "doubtful pairs")
    return Deduplication(
        table=records.label,
        key=tuple(column.name for column in records.key),
        rows=records.count,
        entities=survivors.count(),
        compared=found.compared,
        roles=found.roles,
        clusters=snapshot(built.clusters.in_order, "clusters"),
        survivors=survivors,
        origins=snapshot(built.origins.in_order, "origins"),
        doubtful=doubtful,
        doubtful_count=doubtful.count(),
        first_doubtful=tuple({n: hidden.value(n, v) for n, v in row.items()} for row in doubtful.head(PREVIEW_ROWS)),
        notes=(*found.notes, *built.notes),
        _sheet=Sheet(
            rows=snapshot(side_by_side(found, for_sheet=True), "review"),
            key=records.key,
            widths=records.key_widths(),
            decisions=found.decisions,
            source=source,
        ),
    )
