"""`dw.code_system`, `dw.code_map` and `dw.descendants`."""

from collections.abc import Sequence
from datetime import date
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError
from dwtools.dialects import workspace_for
from dwtools.dimensions.as_of import as_of as valid_at
from dwtools.dimensions.result import ScdResult
from dwtools.dimensions.scd import as_scd
from dwtools.dimensions.scd_planner import ScdPlanner
from dwtools.ledger.ledger import now
from dwtools.loading.kind import LoadKind
from dwtools.quality.codes import DISPLAY, PARENT, SOURCE_CODE, SYSTEM_CODE, TARGET_CODE
from dwtools.tables import Snapshot, Table
from dwtools.terminology.options import MapOptions, SystemOptions
from dwtools.terminology.release import as_release

CODE_SYSTEM = LoadKind(SystemOptions, ScdPlanner, as_release)
CODE_MAP = LoadKind(MapOptions, ScdPlanner, as_release)


def code_system(
    source: Any,
    target: Table,
    *,
    code: str = SYSTEM_CODE,
    display: str | None = None,
    parent: str | None = None,
    as_of: str | date | None = None,
    **options: Any,
) -> ScdResult:
    """Load a release of a code system, or a drop folder of them. Releases may come in any order.

    Args:
        source: Anything that `dw.load` reads, with a row for each code.
        target: A database table. It gets the columns `code`, `display` and `parent`, and the source's others.
        code: The column of the codes, which are read as text.
        display: The column of their descriptions. By default `display`, if there is one.
        parent: The column of their parents, or "prefix" for each code's longest prefix that is a code too.
        as_of: The release's date. By default a date or year in the file's name, else now.
        options: Those of `dw.scd`.
    """
    given = {"code": code, "display": display, "parent": parent, "as_of": as_of} | options
    return as_scd(CODE_SYSTEM.load(source, target, given))


def code_map(
    source: Any,
    target: Table,
    *,
    source_code: str = SOURCE_CODE,
    target_code: str = TARGET_CODE,
    no_code: str | Sequence[str] = (),
    as_of: str | date | None = None,
    **options: Any,
) -> ScdResult:
    """Load a release of a map between code systems, or a drop folder of them. Releases may come in any order.

    Args:
        source: Anything that `dw.load` reads, with a row for each pair of codes.
        target: A database table. It gets the columns `source_code` and `target_code`.
        source_code: The column of the codes to map from.
        target_code: The column of the codes to map to.
        no_code: The targets that mean "there is no such code", such as "NoDx". They are stored as NULL.
        as_of: The release's date. By default a date or year in the file's name, else now.
        options: Those of `dw.scd`.
    """
    given = {"source_code": source_code, "target_code": target_code, "no_code": no_code, "as_of": as_of} | options
    return as_scd(CODE_MAP.load(source, target, given))


def descendants(system: Table, code: str, *, as_of: str | date | None = None) -> Table:
    """Return the `code`, `display` and `parent` of every code below one, in the release valid at `as_of`, or now."""
    release = valid_at(system, as_of or now())
    names = (SYSTEM_CODE, DISPLAY, PARENT)
    with workspace_for() as workspace:
        typed = release.typed(workspace).rows
        if not all(name in typed.c for name in names):
            raise ConfigError(f"{system.label} is not a code system. Name a table that dw.code_system loaded.")
        rows = workspace.keep(sa.select(*(sa.cast(typed.c[name], sa.Text).label(name) for name in names)))
        own = rows.c[SYSTEM_CODE]
        parent = rows.c[PARENT]
        if not workspace.any(rows, own == str(code)):
            raise ConfigError(f"{release.label} has no such code. Spell it as the code system does, or give as_of=.")
        below = sa.select(own).where(parent == str(code)).cte("below", recursive=True)
        below = below.union(sa.select(own).where(parent == below.c[SYSTEM_CODE]))  # a cycle adds nothing, and so ends
        found = sa.select(rows).where(own.in_(sa.select(below)), own != str(code)).order_by(own)
        return Snapshot.take(workspace, found, f"descendants in {system.label}")
