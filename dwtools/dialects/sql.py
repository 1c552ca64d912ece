"""Small additions to SQLAlchemy Core."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

from dwtools.core.types import Column

Expression = sa.ColumnElement[Any]


class Verbatim(sa.TextClause):
    """SQL sent exactly as written: a colon in it starts no parameter."""

    inherit_cache = False

    def __init__(self, sql: str) -> None:
        super().__init__("")
        self.text = sql


@compiles(Verbatim)
def _compile_verbatim(element: Verbatim, compiler: SQLCompiler, **_: Any) -> str:
    return str(compiler.post_process_text(element.text))


class Declared(sa.types.UserDefinedType[Any]):
    """A column type spelled exactly as given."""

    cache_ok = True

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def get_col_spec(self, **_: Any) -> str:
        return self.spelling


def quote(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def same(left: sa.FromClause, right: sa.FromClause, columns: Iterable[Column | str]) -> Expression:
    """Return the test that two rows are equal in every one of the columns, where NULL equals NULL."""
    names = (column if isinstance(column, str) else column.name for column in columns)
    return sa.and_(sa.true(), *(left.c[name].is_not_distinct_from(right.c[name]) for name in names))
