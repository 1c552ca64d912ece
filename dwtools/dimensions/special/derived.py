"""`dw.junk_dimension` and `dw.rollup`: dimensions of the distinct values of some of a source's columns."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from dwtools.config.options import Names
from dwtools.dimensions.options import HISTORY_OPTIONS, ScdOptions
from dwtools.dimensions.result import ScdResult
from dwtools.dimensions.scd import as_scd
from dwtools.dimensions.scd_planner import ScdPlanner
from dwtools.dimensions.special.members import MembersOptions, MembersPlanner
from dwtools.loading.kind import LoadKind
from dwtools.loading.options import QUALITY_OPTIONS, SOURCE_OPTIONS, LoadOptions
from dwtools.tables import Table
from dwtools.tables.selected import Selected


class JunkOptions(MembersOptions):
    function = "junk_dimension"
    takes = (*SOURCE_OPTIONS, *QUALITY_OPTIONS)

    columns: Annotated[Names, Field(min_length=1)]


class RollupOptions(ScdOptions):
    function = "rollup"
    takes = (*SOURCE_OPTIONS, *QUALITY_OPTIONS, *HISTORY_OPTIONS, "key", "missing")

    key: Annotated[Names, Field(min_length=1)]
    columns: Names = ()
    missing: Literal["delete", "keep"] | None = "delete"
    type2: Names | None = ()

    @property
    def lasting(self) -> dict[str, Any]:
        return super().lasting | {"key": list(self.key)}


def _combinations(source: Table, options: LoadOptions, is_dropped: bool) -> tuple[Table, LoadOptions]:
    assert isinstance(options, JunkOptions)
    rows = Selected(source, {"columns": options.columns}, current=False)
    return rows, options.model_copy(update={"key": options.columns, "cursor": False})


def _coarser(source: Table, options: LoadOptions, is_dropped: bool) -> tuple[Table, LoadOptions]:
    assert isinstance(options, RollupOptions)
    rows = Selected(source, {"key": options.key, "columns": options.columns})
    return rows, options.model_copy(update={"cursor": False})


JUNK = LoadKind(JunkOptions, MembersPlanner, _combinations)
ROLLUP = LoadKind(RollupOptions, ScdPlanner, _coarser)


def junk_dimension(source: Any, target: Table, *, columns: str | Sequence[str], **options: Any) -> ScdResult:
    """Give a key to each combination of some flags and codes. A fact that has a new one adds it.

    Args:
        source: Anything that `dw.load` reads, usually the facts' own source.
        target: A database table. It is made if it does not exist.
        columns: Those to combine.
        options: Those of `dw.load` that apply to a whole source.
    """
    return as_scd(JUNK.load(source, target, {"columns": columns} | options))


def rollup(
    source: Any, target: Table, *, key: str | Sequence[str], columns: str | Sequence[str] = (), **options: Any
) -> ScdResult:
    """Keep a dimension of a coarser grain, such as months or departments, conformed to its base's current members.

    Args:
        source: The base dimension, or anything else that `dw.load` reads.
        target: A database table. It is made if it does not exist.
        key: The columns that identify a coarser member.
        columns: Its attributes. A member for which the base has two values of one is held.
        options: Those of `dw.scd`. Only the columns in `type2` keep history.
    """
    return as_scd(ROLLUP.load(source, target, {"key": key, "columns": columns} | options))
