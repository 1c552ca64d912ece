"""A name under a plan's own `sensitive` that no table has is misspelt, and would hide nothing."""

import difflib
import json
import re
from collections.abc import Iterator
from contextlib import suppress

from dwtools.config.scalars import names_in
from dwtools.core.errors import ConfigError, Error
from dwtools.core.sensitive import Sensitive
from dwtools.dialects import workspace_for
from dwtools.loading.drop_folder.folder import DropFolder
from dwtools.loading.load import source_of
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.derived import derivation_of
from dwtools.tables.sensitive import declarations

_NEAR = 0.75  # how like a column a name must be to count as misspelt, while some table's columns are unknown


def refuse_misspelt(plan: Plan) -> None:
    """Before any row is read. Once a load has met a name the ledger has it, and no source is opened for it."""
    missing = {str(name).casefold(): str(name) for name in names_in(plan.document.get("sensitive"))}
    known = dict[str, str]()
    is_sure = True
    for columns in _columns(plan) if missing else ():
        is_sure &= columns is not None
        known |= {name.casefold(): name for name in columns or ()}
        if missing.keys() <= known.keys():
            return
    entries = json.dumps(plan.document.get("tables"), ensure_ascii=False).casefold()  # an entry may make the column
    for folded, name in missing.items():
        if folded not in known and not re.search(rf"(?<!\w){re.escape(folded)}(?!\w)", entries):
            near = difflib.get_close_matches(folded, known, 1, _NEAR)
            if near or is_sure:
                hint = f"Did you mean {known[near[0]]!r}?" if near else "Correct it, or take it out."
                raise plan.location.cite(
                    ConfigError(
                        f"No table has a column {name!r}, which sensitive= names. {hint}",
                        option="sensitive",
                        value=name,
                    )
                )


def _columns(plan: Plan) -> Iterator[list[str] | None]:
    """The cheapest first. None for a table of which nothing is known yet."""
    for site in plan.sites:
        declared = []
        with suppress(Error), site.ledger() as ledger:
            declared = [each.column_name for each in declarations(ledger.session)]
        yield declared
    for table in plan.tables:
        yield _names(table.target) or []
        yield from _coming(table)


def _coming(table: PlanTable) -> Iterator[list[str] | None]:
    """What a table reads from another of the plan has that one's columns."""
    if isinstance(source := table.source, DropFolder):
        with suppress(Error):
            yield from (_names(source_of(path, table.options)) for path in source.waiting()[:1])
        yield None
    else:
        found = None if table.options.capture == "debezium" else _names(source)
        yield [] if found is None and table.after and table.origin else found
        if found is not None and table.origin:
            yield from _names_below(table.origin)


def _names_below(table: DatabaseTable) -> Iterator[list[str] | None]:
    """Give the columns of the tables that a view or a query reads, and then None if there may be more."""
    try:
        with table.database.session() as session:
            found = derivation_of(session, table.relation, Sensitive())
    except Error:
        yield None
        return
    yield sorted(found.names_read)
    if not found.is_complete:
        yield None


def _names(table: Table) -> list[str] | None:
    with suppress(Error), workspace_for() as workspace, table.open(workspace, True) as reading:
        return reading.names
    return None
