"""`dw.scd`."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Literal

from dwtools.dimensions.options import OPEN_END, ScdOptions
from dwtools.dimensions.result import ScdResult
from dwtools.dimensions.scd_planner import ScdPlanner
from dwtools.dimensions.snapshot_date import dropped_date
from dwtools.loading.kind import LoadKind
from dwtools.loading.options import LoadOptions
from dwtools.loading.result import LoadResult
from dwtools.tables import Table

Names = str | Sequence[str]


def scd(
    source: Any,
    target: Table,
    *,
    key: Names | None = None,
    as_of: str | date | None = None,
    effective: str | None = None,
    retracted: Literal["withdraw", "withdraw_all", "keep"] | None = None,
    type0: Names = (),
    type1: Names = (),
    type2: Names | None = None,
    type3: Names = (),
    type4: Names | Mapping[str, Sequence[float] | None] = (),
    type5: bool = False,
    type6: Names = (),
    type7: bool = False,
    reason: str | None = None,
    corrections: Names = ("correction",),
    open_end: str | date = OPEN_END,
    time_zone: str | None = None,
    renamed_from: str | None = None,
    **options: Any,
) -> ScdResult:
    """Keep the history of `source` in `target`, a row for each version of each key. Late rows are spliced into place.

    Args:
        source: A snapshot or, with `effective`, dated changes: anything that `dw.load` reads.
        target: A database table. It is made if it does not exist.
        key: The columns that identify a member. By default those named `cp__...`, else the source's primary key.
        as_of: The instant that a snapshot shows. By default now, or in a drop folder the date in a file's name.
        effective: The column that dates each change.
        retracted: What becomes of a past change that the source no longer has. By default it needs attention.
        type0: Columns that keep their first value. Those not named in any type make a new version when they change.
        type1: Columns whose present value overwrites all versions.
        type2: Columns that make a new version. If it is given, those not named in any type are type 1 instead.
        type3: As type 1, with the previous value in a second column.
        type4: Columns to keep in a mini-dimension, or a mapping from each to the edges of its bands.
        type5: Put the present mini-dimension key on every version.
        type6: Columns that make a new version, with the present value in a second column of every version.
        type7: Add a durable key, and a view of the current versions.
        reason: A column that says "correction" where a row rewrites its version instead of making a new one.
        corrections: The values of `reason`, in any letter case, that mean a correction.
        open_end: The end of the versions that have not ended.
        time_zone: That of the dates and times that have none. By default UTC.
        renamed_from: The dimension's former name. If it still has that, it is renamed first, with its history.
        options: Those of `dw.load`.
    """
    given = {
        "key": key,
        "as_of": as_of,
        "effective": effective,
        "retracted": retracted,
        "reason": reason,
        "open_end": open_end,
        "type0": type0,
        "type1": type1,
        "type3": type3,
        "type6": type6,
        "time_zone": time_zone,
        "type2": type2,
        "type4": type4,
        "type5": type5,
        "type7": type7,
        "corrections": corrections,
        "renamed_from": renamed_from,
    }
    return as_scd(SCD.load(source, target, given | options))


def as_scd(result: LoadResult) -> ScdResult:
    if isinstance(result, ScdResult):
        return result
    return ScdResult(**vars(result), new_versions=0, version=0)  # no file has made it yet


def dated_by_name(source: Table, options: LoadOptions, is_dropped: bool) -> tuple[Table, LoadOptions]:
    """Return the source, and options whose `as_of` is the date in a dropped file's name.

    Rows with dates of their own need the file's only to date the deletes.
    """
    assert isinstance(options, ScdOptions)
    is_snapshot = not options.capture and (not options.effective or options.missing == "delete")
    if is_dropped and is_snapshot and (as_of := dropped_date(source.label, options)):
        return source, options.model_copy(update={"as_of": as_of})
    return source, options


SCD = LoadKind(ScdOptions, ScdPlanner, dated_by_name)
