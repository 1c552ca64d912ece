"""A private DuckDB file that stands in for another database, so that loads can be tried on it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import sqlalchemy as sa

from dwtools.core.address import Address
from dwtools.core.errors import EngineError
from dwtools.core.types import Column
from dwtools.dialects.duckdb.compiler import to_sql
from dwtools.dialects.generic import GenericSession
from dwtools.dialects.session import Query, Relation, Session, Shape
from dwtools.dialects.sql import quote
from dwtools.dialects.workspace import Workspace


@dataclass(frozen=True)
class SandboxAddress(Address):
    """A sandbox's address. It gives the original's place, since that is how a ledger knows a source."""

    original_place: str = ""
    engine: str = "duckdb"
    schema: str | None = "main"

    @property
    def place(self) -> str:
        return self.original_place

    @classmethod
    def of(cls, original: Address, schema: str | None, folder: Path) -> "SandboxAddress":
        path = folder / f"{original.path.stem if original.path else 'dw_copy'}.duckdb"  # queries may use its name
        url = sa.URL.create("duckdb", database=str(path))
        return cls(original.label, url, path, original.place, original.url.get_backend_name(), schema)


class SandboxSession(Workspace):
    """A session on a sandbox. It has the original's default schema, and takes queries in the original's SQL."""

    address: SandboxAddress

    def default_schema(self) -> str:
        return self.address.schema or ""

    def clause(self, relation: Relation, columns: Sequence[Column] = ()) -> sa.FromClause:
        return super().clause(self._translated(relation), columns)

    def describe(self, relation: Relation) -> Shape:
        return super().describe(self._translated(relation))

    def _translated(self, relation: Relation) -> Relation:
        if not isinstance(relation, Query) or self.address.engine == "duckdb":
            return relation
        import sqlglot
        from sqlglot import exp

        dialect = next((d.value for d in sqlglot.Dialects if d.value and self.address.engine.startswith(d.value)), None)
        try:
            query = sqlglot.parse_one(relation.sql, dialect=dialect)
            for named in query.find_all(exp.Table, exp.Column):
                if named.text("db").casefold() == self.default_schema().casefold():
                    named.set("db", None)
            return Query(query.sql("duckdb", unsupported_level=sqlglot.ErrorLevel.RAISE))
        except sqlglot.errors.SqlglotError:
            raise EngineError(f"A query on {self.address.label} cannot be run on a copy of it.") from None


def empty_like(original: Address, folder: Path) -> Address:
    """Return the address of an empty file of the same engine, to stand in for one that does not exist yet."""
    path = folder / "dw_empty"
    return replace(original, url=original.url.set(database=str(path)), path=path)


def try_query(session: Session, query: Query, supposed: Mapping[str, Sequence[Column]]) -> bool:
    """Have an engine describe a query as if it had the `supposed` tables, and raise its refusal. False if it cannot."""
    if not supposed:
        session.describe(query)
        return True
    if not isinstance(session, GenericSession) or session.backend not in ("postgresql", "sqlite", "mysql", "mariadb"):
        return False
    tables = ", ".join(_empty_table(session, name, columns) for name, columns in supposed.items())
    session.describe(Query(f"WITH {tables} SELECT * FROM (\n{query.sql}\n) AS dw_tried"))
    return True


def _empty_table(session: GenericSession, name: str, columns: Sequence[Column]) -> str:
    """Return the part of a WITH clause that stands for a table. Only PostgreSQL needs the columns' types."""
    values = []
    for column in columns:
        null = "NULL"
        if session.backend == "postgresql":
            null = f"CAST(NULL AS {session.sql_type(column.type).compile(session._engine.dialect)})"
        values.append(f"{null} AS {session._quote(column.name)}")
    return f"{session._quote(name)} AS (SELECT {', '.join(values)} LIMIT 0)"


def copy_whole(original: Session, copy: SandboxAddress) -> bool:
    """Copy tables, views and macros, if the engine can. False if they must go one by one."""
    if not isinstance(original, Workspace):
        return False
    name = original.scalar(sa.select(sa.func.current_database()))
    original._run(f"ATTACH {to_sql(sa.literal(str(copy.path)))} AS dw__copy (READ_WRITE)")
    try:
        original._run(f"COPY FROM DATABASE {quote(name)} TO dw__copy")
    finally:
        original._run("DETACH dw__copy")
    return True
