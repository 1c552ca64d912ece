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
from dwtools.core.errors import TransientError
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
        if column.native == "money":
            value = sa.cast(value, Declared("numeric"))
        if column.native == "inet":  # its cast would add /32 to a plain address
            return sa.case((value.is_not(None), sa.func.concat(value)))
        is_plain = column.type.kind not in (Kind.TEXT, Kind.DECIMAL) and not has_range(column.type.kind)
        if column.type.kind is Kind.TEXT:
            return encodings.sendable(sa.cast(value, sa.Text), self._encoding)
        return value if is_plain else sa.cast(value, sa.Text)

    def head(self, relation: Relation, columns: Sequence[Column], rows: int) -> list[Any]:
        with row_security.accepting_row_security():  # nobody takes these for all the rows
            return super().head(relation, columns, rows)

    def _read_edge(self, value: Expression, column: Column) -> Expression:
        return sa.cast(value, sa.Text)

    def edge(self, value: Any, column: Column) -> Any:
        """A literal of no type takes the column's, be that a UUID or an enum."""
        return Verbatim("E'" + value.replace("\\", "\\\\").replace("'", "''") + "'")

    def _can_be_edge(self, value: Expression, column: Column) -> list[Expression]:
        is_sendable = encodings.is_sendable(sa.cast(value, sa.Text), self._encoding)
        return [value.is_not(None)] if is_sendable is None else [is_sendable]

    def stage(self, workspace: Workspace, relation: Relation, columns: Sequence[Column], wanted: Wanted = None) -> Raw:
        if isinstance(wanted, Rows):
            wanted = encodings.storable_keys(wanted, self._encoding)
        listed = self._listed(columns, wanted) if isinstance(wanted, Rows) else None
        return super().stage(workspace, relation, columns, listed or wanted)

    def _listed(self, columns: Sequence[Column], keys: Rows) -> Condition | None:
        """Many keys of one part as one list, for which the server chooses between its index and a scan."""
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
            among = (part := source.c[column.name]).op("IN", is_comparison=True)(listed)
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
        source = self.clause(relation, columns)
        sent: list[Expression] = []
        for i, column in enumerate(columns):
            value: Expression = source.c[column.name]
            if i in checked:
                fits = in_range(value, column.type.kind)
                sent.append(sa.case((~fits, sa.cast(value, sa.Text))).label(f"t{i}"))
                value = sa.case((fits, value))
            elif column.type.kind in (Kind.TEXT, Kind.DECIMAL):  # ADBC would spell numerics too, five times as slowly
                value = self._readable(value, column)
            sent.append(value.label(f"{'t' if column.type.kind is Kind.DECIMAL else 'v'}{i}"))
        select = sa.select(*sent).where(*self.where(source, wanted))

        def received(stream: sa.FromClause) -> list[Expression]:
            parts: dict[str, Expression] = dict(stream.c.items())
            for i, column in enumerate(columns):
                if column.type.kind is Kind.DECIMAL and column.type.precision:  # all but NaN fit the declared size
                    text = parts[f"t{i}"]
                    parts[f"t{i}"], parts[f"v{i}"] = sa.case((text == "NaN", text)), try_cast(text, column.type)
                elif column.type.kind is Kind.TEXT and encodings.may_hold_undecodable(self._encoding):
                    text = parts[f"v{i}"]
                    parts[f"t{i}"] = sa.case((is_undecoded(text), text))
                    parts[f"v{i}"] = sa.case((~is_undecoded(text), text))
            return [part.label(name) for name, part in parts.items()]

        with self._arrow_stream(select) as stream:
            batches = track(stream, f"Reading {self.address.label}")
            return Raw(workspace.receive(stream.schema, batches, received), tuple(columns))

    @contextmanager
    def _arrow_stream(self, select: sa.Select[Any]) -> Iterator[pa.RecordBatchReader]:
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
            message = re.sub(r"^.*?(ERROR|FATAL): +", "", str(error), flags=re.DOTALL)
            if self._exported and self._is_lock_timeout(error):
                raise TransientError(
                    f"{self.address.label}: another session is waiting to alter a table that was being read, "
                    "so the read gave way. Run again."
                ) from None
            if explained := self._explained(error):
                raise explained from None
            quotes_values = self._quotes_values(error)
            raise self._failure(message, quotes_values=quotes_values, is_transient=self._is_transient(error)) from None

    def _stream_opening(self) -> list[str]:
        """The statements that start a bulk read's transaction, which keeps all of the read on one server process."""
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
