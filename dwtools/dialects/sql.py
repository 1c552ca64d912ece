"""Small additions to SQLAlchemy Core."""

from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler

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
