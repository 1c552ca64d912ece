"""Reading PostgreSQL's rows, which leave in bulk through ADBC."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.base import PGDialect

from dwtools.core import types
from dwtools.core.errors import Error, TransientError
from dwtools.core.progress import track
from dwtools.core.types import Column, Kind
from dwtools.dialects import row_security
from dwtools.dialects.duckdb.compiler import has_range, in_range, try_cast
from dwtools.dialects.encodings import is_undecoded
from dwtools.dialects.postgresql import encodings
from dwtools.dialects.postgresql.catalog import PostgresCatalog
from dwtools.dialects.rows import Condition, Raw, Rows, Wanted
from dwtools.dialects.session import Relation
from dwtools.dialects.sql import Declared, Expression, Verbatim

if TYPE_CHECKING:
    from dwtools.dialects.workspace import Workspace

_LISTED_KEYS = range(2000, 1_000_000)  # fewer do not repay a bulk read's connection, and more make too long a statement


class PostgresReader(PostgresCatalog):
    def _readable(self, value: Expression, column: Column) -> Expression:
        kind = column.type.kind
        if column.native == "money":
            value = sa.cast(value, Declared("numeric"))
        if column.native == "inet":  # its cast would add /32 to a plain address
            return sa.case((value.is_not(None), sa.func.concat(value)))
        if kind is Kind.TEXT:
            return encodings.sendable(sa.cast(value, sa.Text), self._encoding())
        if kind is Kind.DECIMAL or has_range(kind):
            return sa.cast(value, sa.Text)
        return value

    def head(self, relation: Relation, columns: Sequence[Column], rows: int) -> list[Any]:
        with row_security.accepting_row_security():  # nobody takes these for all the rows
            return super().head(relation, columns, rows)

    def _read_edge(self, value: Expression, column: Column) -> Expression:
        return sa.cast(value, sa.Text)

    def edge(self, value: Any, column: Column) -> Any:
        """Return a literal of no type, which takes the column's, be that a UUID or an enum."""
        return Verbatim("E'" + value.replace("\\", "\\\\").replace("'", "''") + "'")

    def _can_be_edge(self, value: Expression, column: Column) -> list[Expression]:
        is_sendable = encodings.is_sendable(sa.cast(value, sa.Text), self._encoding())
        return [value.is_not(None)] if is_sendable is None else [is_sendable]

    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        if isinstance(wanted, Rows):
            keys = encodings.storable_keys(wanted, self._encoding())
            wanted = self._listed(columns, keys) or keys
        return super().stage(workspace, relation, columns, wanted)

    def _listed(self, columns: Sequence[Column], keys: Rows) -> Condition | None:
        """Return many keys of one part as an IN list, or None if they do not suit one.

        Given a list, the server chooses between its index and a scan.
        """
        (given, *others) = keys.columns
        by_name = {c.name.lower(): c for c in columns}
        column = by_name[given.name.lower()]
        if others or column.native or column.type != given.type or column.type not in (types.INTEGER, types.TEXT):
            return None
        if keys.workspace.count(keys.select.subquery()) not in _LISTED_KEYS:
            return None
        (values,) = keys.workspace.arrow(keys.select).columns
        storable = (value for value in values.drop_null().to_pylist() if "\0" not in str(value))
        items = (str(value) if isinstance(value, int) else self.edge(value, column).text for value in storable)
        listed = Verbatim(f"({', '.join(items) or 'NULL'})")

        def test(source: sa.FromClause) -> Expression:
            part = source.c[column.name]
            among = part.op("IN", is_comparison=True)(listed)
            return among | part.is_(None) if values.null_count else among

        return Condition(test)

    def _scan(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted) -> Raw:
        if isinstance(wanted, Condition) and wanted.is_few:
            return super()._scan(workspace, relation, columns, wanted)
        raw = self._stream(workspace, relation, columns, wanted, ())
        # Dates such as 'infinity' arrive as nonsense far out of range. They are rare, and to have the server look
        # for them slows every read by a seventh, so only a read that met one is made again.
        dated = [i for i, column in enumerate(columns) if has_range(column.type.kind)]
        if any(workspace.any(raw.table, ~in_range(raw.table.c[f"v{i}"], columns[i].type.kind)) for i in dated):
            return self._stream(workspace, relation, columns, wanted, dated)
        return raw

    def _stream(
        self,
        workspace: Workspace,
        relation: Relation,
        columns: Sequence[Column],
        wanted: Wanted,
        checked: Sequence[int],
    ) -> Raw:
        """Read rows in bulk. In the columns at the places `checked`, dates that are out of range are read as text."""
        source = self.clause(relation, columns)
        select = sa.select(*self._sent_parts(source, columns, checked)).where(*self.where(source, wanted))
        with self._arrow_stream(select) as stream:
            batches = track(stream, f"Reading {self.address.label}")
            table = workspace.receive(stream.schema, batches, lambda sent: self._received_parts(sent, columns))
            return Raw(table, tuple(columns))

    def _sent_parts(self, source: sa.FromClause, columns: Sequence[Column], checked: Sequence[int]) -> list[Expression]:
        """Return what the server is to send for each column, named as a part of `Raw`."""
        parts: list[Expression] = []
        for i, column in enumerate(columns):
            value = source.c[column.name]
            kind = column.type.kind
            if i in checked:
                fits = in_range(value, kind)
                parts.append(sa.case((~fits, sa.cast(value, sa.Text))).label(f"t{i}"))
                parts.append(sa.case((fits, value)).label(f"v{i}"))
            elif kind is Kind.DECIMAL:  # ADBC would turn it into text too, five times as slowly
                parts.append(self._readable(value, column).label(f"t{i}"))
            elif kind is Kind.TEXT:
                parts.append(self._readable(value, column).label(f"v{i}"))
            else:
                parts.append(value.label(f"v{i}"))
        return parts

    def _received_parts(self, sent: sa.FromClause, columns: Sequence[Column]) -> list[Expression]:
        """Return the parts of `Raw` in the workspace: decimals are typed, and undecodable text is set apart."""
        parts: dict[str, Expression] = dict(sent.c.items())
        for i, column in enumerate(columns):
            if column.type.kind is Kind.DECIMAL and column.type.precision:  # all but NaN fit the declared size
                text = parts[f"t{i}"]
                parts[f"t{i}"] = sa.case((text == "NaN", text))
                parts[f"v{i}"] = try_cast(text, column.type)
            elif column.type.kind is Kind.TEXT and encodings.may_hold_undecodable(self._encoding()):
                text = parts[f"v{i}"]
                parts[f"t{i}"] = sa.case((is_undecoded(text), text))
                parts[f"v{i}"] = sa.case((~is_undecoded(text), text))
        return [part.label(name) for name, part in parts.items()]

    @contextmanager
    def _arrow_stream(self, select: sa.Select[Any]) -> Iterator[pa.RecordBatchReader]:
        """Give a query's rows as Arrow batches, over an ADBC connection of their own."""
        try:
            from adbc_driver_postgresql import dbapi
        except ImportError:
            raise self._missing_driver("adbc_driver_postgresql") from None
        from psycopg.conninfo import make_conninfo

        _, given = self._engine.dialect.create_connect_args(self._engine.url)
        login: Any = {"connect_timeout": 30} | {k: v for k, v in given.items() if isinstance(v, str | int)}
        sql = str(select.compile(dialect=PGDialect(paramstyle="named"), compile_kwargs={"literal_binds": True}))
        opening = self._stream_opening()
        self._statement = select
        try:
            with (
                self._watch.statement(),
                dbapi.connect(make_conninfo(**login | {"client_encoding": "UTF8"}), autocommit=True) as connection,
                connection.cursor() as control,
            ):
                control.executescript("; ".join(opening))
                with connection.cursor() as cursor:
                    cursor.adbc_statement.set_options(**{"adbc.postgresql.batch_size_hint_bytes": str(2**22)})
                    cursor.execute(sql)
                    with cursor.fetch_record_batch() as stream:
                        yield stream
                # A pooler closes a server process that is left in a transaction.
                with suppress(dbapi.Error):  # all rows have arrived
                    control.executescript("ROLLBACK")
        except (dbapi.Error, OSError, pa.ArrowException) as error:
            raise self._stream_error(error) from None

    def _stream_error(self, error: BaseException) -> Error:
        """Return our error for one of ADBC's."""
        if self._exported and self._is_lock_timeout(error):
            return TransientError(
                f"{self.address.label}: another session is waiting to alter a table that was being read, "
                "so the read gave way. Run again."
            )
        if explained := self._explained(error):
            return explained
        message = re.sub(r"^.*?(ERROR|FATAL): +", "", str(error), flags=re.DOTALL)
        return self._failure(message, quotes_values=self._quotes_values(error), is_transient=self._is_transient(error))

    def _stream_opening(self) -> list[str]:
        """Return the statements that start a bulk read's transaction, which keeps it all on one server process."""
        self._ensure_connected()
        statements = ["BEGIN", *self._transaction_settings()]
        if row_security.is_accepted_now():
            statements.append("SET LOCAL row_security = on")
        if self._exported:
            statements.append("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            statements.append(f"SET TRANSACTION SNAPSHOT '{self._exported}'")
            # The snapshot's session has the tables' locks already. Whoever is in the way is waiting for that
            # session, in a circle that the server cannot see.
            statements.append("SET LOCAL lock_timeout = '2s'")
        return statements

    def canonical(self, value: Expression, column: Column) -> Expression:
        kind = column.type.kind
        if kind is Kind.TEXT:
            return self._readable(value, column)
        if kind is Kind.BINARY:
            return sa.func.encode(value, sa.literal_column("'hex'"))
        if kind is Kind.DECIMAL:
            value = sa.func.trim_scale(sa.cast(value, Declared("numeric")))
        elif kind is Kind.FLOAT:
            value = sa.cast(value, sa.Double)
        elif kind in types.DATES:
            value = sa.cast(value, sa.DateTime)
        return sa.cast(value, sa.Text)

    def digest(self, text: Expression) -> Expression:
        md5 = sa.func.md5(sa.func.convert_to(text, sa.literal_column("'UTF8'")))
        return sa.cast(sa.cast(sa.func.concat("x", sa.func.left(md5, 15)), Declared("bit(60)")), sa.BigInteger)
