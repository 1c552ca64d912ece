"""What matching comes to, as a result."""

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
    found: Resolution, made: Survivorship, source: Table, sensitive: Sensitive, named_by: str | None
) -> Deduplication:
    """`named_by` is the column that gives each row's source, if an option names one."""
    records = found.records
    hidden = sensitive | [c.name + side for c in records.columns if c.name in sensitive for side in SIDES]
    hidden |= [SOURCE] * (named_by is not None and named_by in sensitive)

    def snapshot(select: sa.Select[tuple[object, ...]], what: str) -> Snapshot:
        return marked(Snapshot(records.workspace, select, f"{what} of {records.label}"), hidden)

    survivors = snapshot(made.survivors.in_order, "survivors")
    doubtful = snapshot(side_by_side(found, False), "doubtful pairs")
    return Deduplication(
        table=records.label,
        key=tuple(column.name for column in records.key),
        rows=records.count,
        entities=survivors.count(),
        compared=found.compared,
        roles=found.roles,
        clusters=snapshot(made.clusters.in_order, "clusters"),
        survivors=survivors,
        origins=snapshot(made.origins.in_order, "origins"),
        doubtful=doubtful,
        first_doubtful=tuple({n: hidden.value(n, v) for n, v in row.items()} for row in doubtful.head(PREVIEW_ROWS)),
        notes=(*found.notes, *made.notes),
        _sheet=Sheet(
            snapshot(side_by_side(found, True), "review"), records.key, records.widths, found.decisions, source
        ),
    )
