"""Refuse a name under a plan's own `sensitive` that no table has. It is misspelt, and would hide nothing."""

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
from dwtools.places import connected
from dwtools.plans.plan import Plan
from dwtools.plans.plan_table import PlanTable
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.derived import derivation_of
from dwtools.tables.functions import Function
from dwtools.tables.sensitive import declarations

_NEAR = 0.75  # how like a column a name must be to count as misspelt, while some table's columns are unknown


def refuse_misspelt(plan: Plan) -> None:
    """Refuse a sensitive name that no column has. Call this before any row is read.

    Once a load has met a name the ledger has it, and no source is opened for it.
    """
    wanted = {str(name).casefold(): str(name) for name in names_in(plan.document.get("sensitive"))}
    if not wanted:
        return
    known: dict[str, str] = {}
    are_all_known = True
    for columns in _columns(plan):
        if columns is None:
            are_all_known = False
        else:
            known |= {name.casefold(): name for name in columns}
        if wanted.keys() <= known.keys():
            return

    entries = json.dumps(plan.document.get("tables"), ensure_ascii=False).casefold()  # an entry may make the column
    for folded, name in wanted.items():
        if folded in known or re.search(rf"(?<!\w){re.escape(folded)}(?!\w)", entries):
            continue
        near = difflib.get_close_matches(folded, known, 1, _NEAR)
        if near or are_all_known:
            hint = f"Did you mean {known[near[0]]!r}?" if near else "Correct it, or take it out."
            problem = f"No table has a column {name!r}, which sensitive= names. {hint}"
            raise plan.location.cite(ConfigError(problem, option="sensitive", value=name))


def _columns(plan: Plan) -> Iterator[list[str] | None]:
    """Yield lists of column names, the cheapest to get first. None stands for columns that are not known yet."""
    for database in plan.databases:
        declared = []
        with suppress(Error), database.ledger() as ledger:
            declared = [each.column_name for each in declarations(ledger.session)]
        yield declared
    for table in plan.tables:
        yield _names(table.target) or []
        yield from _source_columns(table)


def _source_columns(table: PlanTable) -> Iterator[list[str] | None]:
    """Yield the column names of a table's source, and None if there may be more."""
    source = table.source
    if isinstance(source, DropFolder):
        with suppress(Error), connected(source.path):
            for path in source.waiting()[:1]:
                yield _names(source_of(path, table.options))
        yield None
        return
    is_unknown = table.options.capture == "debezium" or table.options.unnest or isinstance(source, Function)
    found = None if is_unknown else _names(source)
    if found is not None:
        yield found
        if table.origin:
            yield from _names_below(table.origin)
    elif table.after and table.origin and not is_unknown:
        yield []  # it reads another table of the plan, and has that one's columns
    else:
        yield None


def _names_below(table: DatabaseTable) -> Iterator[list[str] | None]:
    """Yield the columns of the tables that a view or a query reads, and then None if there may be more."""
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
