"""A connection to Trino: its statements, its errors, its catalog and its rows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
from requests import RequestException
from trino import exceptions

from dwtools.core import types
from dwtools.core.errors import ConfigError, Error
from dwtools.core.types import DATES, Column, Kind, Type
from dwtools.dialects.generic import Batches, GenericSession, SQLType
from dwtools.dialects.rows import Raw, Wanted
from dwtools.dialects.session import Query, Reference, Relation, Shape, TableName
from dwtools.dialects.sql import Declared, Expression, quote
from dwtools.dialects.trino.statements import to_sql
from dwtools.dialects.trino.types import column_of, literal, spell

if TYPE_CHECKING:
    from dwtools.dialects.workspace import Workspace

_BATCH_ROWS = 20_000
# Trino's names for a node that is lost or not ready, a cluster that is busy, and a commit that lost a race.
_TRANSIENT = re.compile(
    "REMOTE_TASK_(ERROR|MISMATCH|FAILED)|REMOTE_HOST_GONE|TOO_MANY_REQUESTS_FAILED|PAGE_TRANSPORT_(ERROR|TIMEOUT)"
    "|NO_NODES_AVAILABLE|SERVER_(STARTING_UP|SHUTTING_DOWN)|ABANDONED_(QUERY|TASK)|QUERY_QUEUE_FULL"
    "|CLUSTER_OUT_OF_MEMORY|GENERIC_INSUFFICIENT_RESOURCES|TRANSACTION_CONFLICT|ICEBERG_COMMIT_ERROR"
)
_WITHOUT_VALUES = re.compile(
    r"\w+_(NOT_FOUND|ALREADY_EXISTS)|MISSING_\w+|PERMISSION_DENIED|TYPE_MISMATCH|AMBIGUOUS_NAME|QUERY_TEXT_TOO_LARGE"
    "|COMPILER_ERROR|GENERIC_USER_ERROR"
)
_CUT_OFF = (exceptions.TrinoConnectionError, exceptions.Http502Error, exceptions.Http503Error, exceptions.Http504Error)


class TrinoReader(GenericSession):
    holds_nan = True
    holds_infinity = True
    max_key_bytes = None
    extra = "trino"

    @cached_property
    def _place(self) -> tuple[str, str]:
        catalog, _, schema = (self.address.url.database or "").lower().partition("/")
        if not catalog or not schema or "/" in schema:
            raise ConfigError(
                f"{self.address.label} needs a catalog and a schema, as in trino://user@host:8080/catalog/schema."
            )
        return catalog, schema

    @property
    def catalog(self) -> str:
        return self._place[0]

    def default_schema(self) -> str:
        return self._place[1]

    def _lock_place(self) -> str:
        return self.address.place.lower()

    def folded(self, name: str) -> str:
        return name.lower()

    def qualified(self, table: TableName) -> str:
        return ".".join(map(quote, (self.catalog, table.schema or self.default_schema(), table.name)))

    # Statements

    @property
    def _statistics(self) -> str:
        """A session property that only Iceberg's catalogs have."""
        return f"{self.catalog}.collect_extended_statistics_on_write"

    def _connect(self) -> Any:
        """Return the driver's own connection. Making it sends nothing."""
        url = self.address.url.set(database="/".join(self._place))
        dialect = self._engine.dialect
        try:
            _, options = dialect.create_connect_args(url)
            if url.password or "access_token" in url.query or "cert" in url.query:
                options["http_scheme"] = "http" if options.get("allow_insecure_auth") else "https"
            # A writer leaves statistics to `analyze`, which saves a commit. A reader keeps a query's ORDER BY.
            setting = self._statistics if self.write else "skip_redundant_sort"
            options["session_properties"] = {**options.get("session_properties", {}), setting: "false"}
            connection = dialect.loaded_dbapi.connect(**{**options, "timezone": "UTC", "legacy_primitive_types": False})
        except (exceptions.Error, TypeError, ValueError) as error:
            raise self._faulty_url(error) from None
        self._resources.callback(connection.close)
        return connection

    @contextmanager
    def _errors(self, *others: type[Exception]) -> Iterator[None]:
        try:
            yield
        except exceptions.TrinoQueryError as error:
            raise self._query_error(error) from None
        except (exceptions.Error, exceptions.HttpError, RequestException) as error:
            raise self._connection_error(error) from None

    def _query_error(self, error: exceptions.TrinoQueryError) -> Error:
        """Return our error for a statement that the cluster refused or could not finish."""
        name = error.error_name or ""
        message = re.sub(r"^line \d+:\d+: ", "", error.message)
        if name == "GENERIC_USER_ERROR":  # of fail()
            message = "The query raised an error. Its text may hold a value, so it is left out."
        if name == "INVALID_SESSION_PROPERTY" and self._statistics in message:
            return ConfigError(f"{self.address.label} is not an Iceberg catalog, so it can only be read.")
        is_transient = bool(_TRANSIENT.fullmatch(name))
        failure = self._failure(message, quotes_values=not _WITHOUT_VALUES.fullmatch(name), is_transient=is_transient)
        failure.engine_code = name
        return failure.reword(f"{failure} ({name}, in query {error.query_id})")

    def _connection_error(self, error: Exception) -> Error:
        """Return our error for a coordinator that could not be reached, or that refused the login."""
        text = str(error)
        if "SSLError" in text:
            return self._failure("TLS failed. Check the port and `verify`.", quotes_values=False)
        # A coordinator that has restarted no longer knows the query.
        if isinstance(error, (*_CUT_OFF, RequestException)) or re.match("error 4(04|10|29)", text):
            message = "The coordinator did not answer. Check that it is running."
            return self._failure(message, quotes_values=False, is_transient=True)
        is_refused = isinstance(error, exceptions.TrinoAuthError) or bool(re.match("error 40[13]", text))
        return self._failure(text, quotes_values=not is_refused)

    @contextmanager
    def cursor(self, sql: str, cancels: bool = True) -> Iterator[Any]:
        """Give a running statement, which by default is cancelled if the block ends before it does."""
        cursor = self._connection.cursor()
        try:
            with self._errors():
                yield cursor.execute(sql)
        finally:
            with suppress(exceptions.Error, exceptions.HttpError):
                if cancels:
                    cursor.close()

    def run(self, sql: str) -> list[Any]:
        """Send SQL as it is, at once, whatever transaction is open."""
        with self.cursor(sql) as cursor:
            return [tuple(row) for row in cursor.fetchall()]

    def _sql(self, statement: sa.ClauseElement) -> str:
        return to_sql(statement)

    def fetch(self, statement: Any) -> list[Any]:
        return self.run(self._sql(statement))

    def sql_type(self, type: Type, short: bool = False) -> SQLType:
        return Declared(spell(type))

    def bind_type(self, column: Column) -> SQLType:
        return sa.types.NullType()

    def stored_as(self, type: Type) -> Type:
        return type

    # The catalog

    def schemas(self) -> list[str]:
        return [name for (name,) in self.run(f"SHOW SCHEMAS FROM {quote(self.catalog)}")]

    def make_schema(self, schema: str | None) -> None:
        if (name := (schema or self.default_schema()).lower()) not in self._made_schemas:
            if name not in self.schemas():  # a user who may not make one may not even ask to
                self.run(f"CREATE SCHEMA IF NOT EXISTS {quote(self.catalog)}.{quote(name)}")
            self._made_schemas.add(name)

    @cached_property
    def _made_schemas(self) -> set[str]:
        return set()

    def listed(self, schema: str | None) -> dict[str, bool]:
        """Return every table and view, dwtools' hidden ones too, and whether each is a view."""
        rows = self.run(
            f"SELECT table_name, table_type = 'VIEW' FROM {quote(self.catalog)}.information_schema.tables "
            f"WHERE table_schema = {literal((schema or self.default_schema()).lower())}"
        )
        return dict(rows)

    def output(self, source: str) -> list[tuple[str, str]]:
        """Return the name and type of each column of a table or subquery."""
        with self.cursor(f"SELECT * FROM {source} LIMIT 0") as cursor:
            cursor.fetchall()
            return [(column.name, column.type_code) for column in cursor.description]

    def types_of(self, table: TableName) -> dict[str, str]:
        """Return each column's type, as Trino names it."""
        return dict(self.output(self.qualified(table)))

    def describe(self, relation: Relation) -> Shape:
        if isinstance(relation, Query):  # as a subquery, nothing but a query can run
            columns = tuple(column_of(*found) for found in self.output(f"(\n{relation.sql}\n)"))
            self._query_names[relation] = [column.name for column in columns]
            return Shape(columns)
        schema = (relation.schema or self.default_schema()).lower()
        name = relation.name.lower()
        rows = self.run(
            f"SELECT column_name, data_type, is_nullable = 'YES' FROM {quote(self.catalog)}.information_schema.columns "
            f"WHERE table_schema = {literal(schema)} AND table_name = {literal(name)} ORDER BY ordinal_position"
        )
        columns = tuple(column_of(*found) for found in rows or self.types_of(relation).items())  # which says why not
        return Shape(columns, (), "a view" if self.listed(schema).get(name) else "")

    @cached_property
    def _query_names(self) -> dict[Query, list[str]]:
        return {}

    def clause(self, relation: Relation, columns: Sequence[Column] = ()) -> sa.FromClause:
        if isinstance(relation, Query) and (names := self._query_names.get(relation)):  # Trino's own, such as _col0
            relation = Query(f"SELECT * FROM (\n{relation.sql}\n) AS dw_named({', '.join(map(quote, names))})")
        return super().clause(relation, columns)

    def references(self, table: TableName) -> list[Reference]:
        return []

    def tables_that_follow_deletes(self, table: TableName) -> list[str]:
        return []

    # Rows in bulk

    def _readable(self, value: Expression, column: Column) -> Expression:
        """Return what to select. Dates and times are read as text: the driver would round some, and fail on others."""
        text = Declared("varchar")
        kind = column.type.kind
        if column.native == "json":
            return sa.func.json_format(value)
        if column.native.startswith(("array", "map", "row")):
            return sa.func.json_format(sa.cast(value, Declared("json")))
        if kind is Kind.TIMESTAMPTZ:
            return sa.func.replace(sa.cast(sa.func.at_timezone(value, "UTC"), text), " UTC", "+00:00")
        if kind in DATES or kind is Kind.TIME or column.native:
            return sa.cast(value, text)
        if column.limit and column.limit.padded:
            return sa.func.rtrim(sa.cast(value, text), " ")
        return sa.cast(value, Declared("double")) if column.type == types.REAL else value

    def _read_edge(self, value: Expression, column: Column) -> Expression:
        return value

    def _can_be_edge(self, value: Expression, column: Column) -> list[Expression]:
        return [sa.false()] if column.native else super()._can_be_edge(value, column)

    def _row_batches(self, statement: Any, pick: Sequence[Column] = ()) -> Batches:
        with self.cursor(self._sql(statement)) as cursor:
            while rows := cursor.fetchmany(_BATCH_ROWS):
                yield rows

    def _can_look_up(self, column: Column) -> bool:
        return super()._can_look_up(column) and not (column.limit and column.limit.padded)

    def _scan(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted) -> Raw:
        source = self.clause(relation, columns)
        select = self._select(source, columns).where(*self.where(source, wanted))
        return self._receive(workspace, columns, self._row_batches(select))
