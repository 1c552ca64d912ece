"""Empty databases on every engine, reached through dwtools and through their own drivers."""

import uuid
from contextlib import closing

import duckdb
import pytest
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

import dwtools as dw
from tests.support import cluster

ENGINES = ["duckdb", "postgresql", "sqlite", "mariadb"]
SQLITE, MARIADB, GENERIC = (pytest.param(name, marks=pytest.mark.thorough) for name in (*ENGINES[2:], "generic"))
TRINO = pytest.param("trino", marks=pytest.mark.trino)


class OtherDialect(PGDialect_psycopg):
    """PostgreSQL under a name that dwtools does not know, so that it takes the generic path."""

    supports_statement_cache = True


sa.dialects.registry.register("otherdb", __name__, "OtherDialect")


def unique_name():
    """Return a database's name. It has no digits, so that no test takes a part of it for a leaked number."""
    return "db_" + uuid.uuid4().hex[:12].translate(str.maketrans("0123456789", "ghijklmnop"))


class Db:
    """An empty database, reached through dwtools (`dw`, `table`) and through its own driver (`run`, `rows`)."""

    def __init__(self, engine, url):
        self.engine, self.url = engine, url
        self.spelled = url.render_as_string(hide_password=False)
        self.dw = dw.connect(self.spelled)
        self.table, self.query = self.dw.table, self.dw.query
        self.timestamp = "DATETIME(6)" if engine == "mariadb" else "TIMESTAMP"

    def run(self, *statements):
        rows = []
        if self.engine == "duckdb":
            with closing(duckdb.connect(self.url.database)) as connection:
                for statement in statements:
                    result = connection.sql(statement)
                    rows = [] if result is None else rows_of(result.to_arrow_table())
            return rows
        engine = sa.create_engine(self.url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
        with closing(engine.raw_connection()) as connection, closing(connection.cursor()) as cursor:
            setup = {
                "mariadb": ["SET sql_mode = 'ANSI_QUOTES,NO_BACKSLASH_ESCAPES', time_zone = '+00:00'"],
                "sqlite": [],
            }
            for statement in [*setup.get(self.engine, ["SET datestyle = ISO", "SET timezone = UTC"]), *statements]:
                cursor.execute(statement)
                rows = [tuple(row) for row in cursor.fetchall()] if cursor.description else []
        return rows

    def rows(self, sql):
        return in_order(self.run(sql))

    def value(self, sql):
        ((value,),) = self.run(sql)
        return value

    def read(self, table):
        """A table's rows as dwtools reads them, without its own columns."""
        found = self.table(table).to_arrow()
        return in_order(rows_of(found.select([n for n in found.column_names if not n.startswith("dw_")])))


class TrinoDb(Db):
    """A schema of an Iceberg catalog. Iceberg declares no keys, so those of the tests' own tables are kept here."""

    def __init__(self, url, keys):
        super().__init__("trino", url)
        self._keys = keys

    def run(self, *statements):
        for statement in statements:
            self._keys |= {(self.url.database, table): key for table, key in cluster.declared_keys(statement)}
        return cluster.run(self.url, *map(cluster.translated, statements))


def not_on_trino(db, reason):
    if db.engine == "trino":
        pytest.skip(reason)


def rows_of(table):
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def in_order(rows):
    return sorted(rows, key=lambda row: [(value is not None, value) for value in row])
