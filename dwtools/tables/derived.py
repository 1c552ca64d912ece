"""Which columns of a query, a view or a table are made from sensitive ones, by the database's own definitions.

What cannot be read or followed counts as sensitive.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dwtools.core.errors import EngineError, TransientError
from dwtools.core.sensitive import Sensitive
from dwtools.dialects import Query, Relation, Session, TableName
from dwtools.dialects.definitions import Definition, definition_of, is_own_catalog, search_path, user_functions
from dwtools.dialects.reads import RUN_SQL
from dwtools.tables.database import locate

if TYPE_CHECKING:
    from sqlglot import exp

# The columns of dwtools' own tables that spell the values of other columns, whichever those are.
SPELLED = (
    "row_key",
    "row_values",
    "typed_values",
    "unreadable",
    "changes",
    "cursor_value",
    "watermark",
    "group_values",
    "dw_differs",
    "dw_older",
)
SPELLING_TABLES = re.compile("(?i)dw_(suspended|corrections|watermarks|observed_|positions_|stale_)")
_UNSEEN = "dw__unseen"  # stands in a query for a table or a function that cannot be looked into
_DATA_FILE = re.compile(r"(?i)\.(parquet|csv|tsv|json|jsonl|ndjson)(\.gz)?$")  # DuckDB reads one as a table


@dataclass(frozen=True)
class Derivation:
    """What following a table, a view or a query came to."""

    columns: tuple[str, ...]
    sensitive_columns: tuple[str, ...]
    names_read: frozenset[str]  # its own columns and those of every table below it, in lower case
    is_complete: bool  # false if there may be more of those


def derivation_of(session: Session, relation: Relation, sensitive: Sensitive) -> Derivation:
    """Follow a relation down to its tables. A table that does not exist has no columns."""
    follower = _Follower(session, sensitive)
    if isinstance(relation, Query):
        columns = [column.name for column in session.describe(relation).columns]
        found = follower.of_query(relation.sql, columns, None)
    else:
        table, exists = locate(session, relation)
        found = follower.of_table(table) if exists else _Columns()
        if found.is_unknown:
            columns = [column.name for column in session.describe(table).columns]
            found = _all_sensitive(columns)
    return Derivation(found.names, found.sensitive, frozenset(follower.names_read), follower.is_complete)


@dataclass(frozen=True)
class _Columns:
    names: tuple[str, ...] = ()
    sensitive: tuple[str, ...] = ()
    is_unknown: bool = False  # then any column of it may be sensitive

    def hides(self, column: str) -> bool:
        return self.is_unknown or column in Sensitive() | self.sensitive


_UNKNOWN = _Columns(is_unknown=True)


def _all_sensitive(columns: Sequence[str]) -> _Columns:
    return _Columns(tuple(columns), tuple(columns))


def _mentions(sql: str, names: Iterable[str]) -> bool:
    folded = sql.casefold()
    return any(re.search(rf"(?<!\w){re.escape(name.casefold())}(?!\w)", folded) for name in names)


class _Follower:
    def __init__(self, session: Session, sensitive: Sensitive) -> None:
        self.session = session
        self.sensitive = sensitive
        self.names_read: set[str] = set()
        self.is_complete = True
        self._followed: dict[TableName, _Columns] = {}

    def of_table(self, table: TableName) -> _Columns:
        """Follow a table or a view that exists."""
        if table not in self._followed:
            self._followed[table] = _UNKNOWN  # what a view that reads itself will find
            self._followed[table] = self._follow(table)
        return self._followed[table]

    def _follow(self, table: TableName) -> _Columns:
        try:
            definition = definition_of(self.session, table)
        except TransientError:
            raise
        except EngineError:
            self.is_complete = False
            return _UNKNOWN
        if definition.is_foreign:
            self.is_complete = False
            return _UNKNOWN
        if definition.view_sql is not None:
            return self.of_query(definition.view_sql, definition.columns, table)
        self.names_read |= {name.casefold() for name in definition.columns}
        declared = self.sensitive | (SPELLED if SPELLING_TABLES.search(table.name) else ())
        return _Columns(definition.columns, _with_generated(definition, declared))

    def of_query(self, sql: str, columns: Sequence[str], view: TableName | None) -> _Columns:
        """Follow the SQL of a query, or of a `view`, whose result has these columns."""
        from dwtools.tables.column_flow import INFLUENCE, UnparsedError, UnresolvedError, flow_in, parse_query

        self.names_read |= {name.casefold() for name in columns}
        engine = self.session.address.url.get_backend_name()
        schemas = search_path(self.session, view.schema if view else None)
        read: dict[TableName, _Columns] = {}

        def catalog(table: TableName, _: bool) -> Sequence[str]:
            read[table] = self._named(table, schemas)
            return read[table].names

        try:
            query = parse_query(sql, engine)
            self._mark_unseen(query)
            made = flow_in(query, engine, catalog).columns
        except UnparsedError:
            self.is_complete = False
            return _all_sensitive(columns)
        except UnresolvedError:
            self.is_complete = False
            made = ()

        reads_sensitive = any(table.is_unknown or table.sensitive for table in read.values())
        if len(made) != len(columns) and (reads_sensitive or _mentions(sql, self.sensitive.names)):
            return _all_sensitive(columns)
        found = [name for name in columns if name in self.sensitive]
        by_name = dict(made)  # the engine has its own names for the columns that the query does not name
        for name, (_, in_its_place) in zip(columns, made, strict=False):
            links = by_name.get(name.casefold(), in_its_place)
            if view:  # it may have a list of names, which goes by place
                links |= in_its_place
            values = [(table, column) for table, column, how in links if column and how != INFLUENCE]
            if any(column in self.sensitive or read[table].hides(column) for table, column in values):
                found.append(name)
        return _Columns(tuple(columns), tuple(dict.fromkeys(found)))

    def _named(self, table: TableName, schemas: Sequence[str | None]) -> _Columns:
        """Follow the table that a query names, which is in the first of `schemas` to have it."""
        for schema in [table.schema] if table.schema else schemas:
            name, exists = locate(self.session, TableName(table.name, schema))
            if exists:
                return self.of_table(name)
        self.is_complete = False
        return _Columns() if _DATA_FILE.search(table.name) else _UNKNOWN

    def _mark_unseen(self, query: "exp.Query") -> None:
        """Put an unknown table in place of another database's tables, and of users' functions, which may read any."""
        from sqlglot import exp

        for table in query.find_all(exp.Table):
            if table.catalog and not is_own_catalog(self.session, table.catalog):
                table.set("alias", table.args.get("alias") or exp.TableAlias(this=exp.to_identifier(table.name)))
                table.set("this", exp.to_identifier(_UNSEEN))
        calls = list(query.find_all(exp.Anonymous))
        written = user_functions(self.session) if calls else None
        for call in calls:
            if written is None or call.name.casefold() in written.keys() | RUN_SQL:
                whole = call.parent if isinstance(call.parent, exp.Dot) and call.arg_key == "expression" else call
                if isinstance(whole.parent, exp.Table):
                    whole.replace(exp.to_identifier(_UNSEEN))
                else:
                    whole.replace(exp.select(exp.column("result", _UNSEEN)).from_(_UNSEEN).subquery())


def _with_generated(definition: Definition, declared: Sensitive) -> tuple[str, ...]:
    """Return a table's sensitive columns, with those that are generated from them, in any number of steps."""
    found = [name for name in definition.columns if name in declared]
    while more := [
        name
        for name, expression in definition.generated.items()
        if name not in found and (not expression or _mentions(expression, found))
    ]:
        found += more
    return tuple(found)
