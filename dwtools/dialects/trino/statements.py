"""SQLAlchemy Core compiled by Trino's own dialect, with every value written into the SQL."""

from collections.abc import Callable
from typing import Any

import sqlalchemy as sa
from trino.sqlalchemy.compiler import TrinoIdentifierPreparer, TrinoSQLCompiler
from trino.sqlalchemy.dialect import TrinoDialect

from dwtools.dialects.session import TableName
from dwtools.dialects.sql import quote
from dwtools.dialects.trino.types import literal

Overlay = Callable[[TableName], str | None]  # a query to read in place of a table


class Compiler(TrinoSQLCompiler):
    def __init__(self, *arguments: Any, overlay: Overlay | None = None, **options: Any) -> None:
        self._overlay = overlay
        super().__init__(*arguments, **options)

    def render_literal_value(self, value: object, type_: object) -> str:
        return literal(value)

    def visit_empty_set_expr(self, element_types: Any, **kw: Any) -> str:
        return f"SELECT {', '.join('NULL' for _ in element_types)} WHERE FALSE"

    def _instead(self, table: Any) -> str | None:
        """Return the query to read in place of a table, if there is one."""
        if self._overlay and isinstance(table, sa.TableClause):
            return self._overlay(TableName(table.name, table.schema))
        return None

    def visit_table(self, table: Any, *arguments: Any, **kw: Any) -> str:
        spelled: str = super().visit_table(table, *arguments, **kw)
        if not spelled or not (query := self._instead(table)):
            return spelled
        is_aliased = getattr(kw.get("enclosing_alias"), "element", None) is table
        return f"({query})" if is_aliased else f"({query}) AS {quote(table.name)}"

    def visit_column(self, column: Any, *arguments: Any, **kw: Any) -> str:
        spelled: str = super().visit_column(column, *arguments, **kw)
        if getattr(column.table, "schema", None) and self._instead(column.table):
            return spelled.removeprefix(f"{quote(column.table.schema)}.")
        return spelled


class _Preparer(TrinoIdentifierPreparer):
    def _requires_quotes(self, value: str) -> bool:
        return True


class Dialect(TrinoDialect):
    statement_compiler = Compiler
    preparer = _Preparer
    supports_statement_cache = False


_DIALECT = Dialect(paramstyle="named")


def to_sql(statement: sa.ClauseElement, overlay: Overlay | None = None, **how: Any) -> str:
    """Return a statement as Trino's SQL, with its values written in.

    The driver's own parameters would lose digits, and a view or an intent cannot hold any.
    """
    return str(statement.compile(dialect=_DIALECT, compile_kwargs={"literal_binds": True, **how}, overlay=overlay))
