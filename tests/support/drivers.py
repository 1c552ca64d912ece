"""Stand-ins for pyodbc and python-oracledb, which record what SQLAlchemy's real dialects send, and answer by script.

They prove what is sent and how answers are taken. They prove nothing about what a server would do.
"""

import re
import sys
from collections import namedtuple

import sqlalchemy as sa

import dwtools as dw

DbType = namedtuple("DbType", "name")


class Error(Exception):
    pass


class Driver:
    """It is the module, its connection and its cursor. Any constant of the module is its own name."""

    Error, Binary, Cursor = Error, bytes, object
    description, rowcount = None, -1

    def __init__(self, paramstyle, version):
        self.paramstyle, self.version = paramstyle, version
        self.script, self.sent, self.sizes, self._rows = [], [], None, []

    def __getattr__(self, name):
        if name[0].isupper():
            return Error if name.endswith("Error") else name
        raise AttributeError(name)

    def answer(self, pattern, rows, fields=None):
        """The latest answer whose pattern is in a statement wins. `rows` may be an error to raise."""
        self.script.insert(0, (pattern, rows, fields))

    def said(self, pattern):
        return [sql for sql, _ in self.sent if re.search(pattern, sql)]

    def connect(self, *_, **__):
        return self

    cursor = connect
    close = add_output_converter = lambda *_: None

    def commit(self):
        self.sent.append(("COMMIT", None))

    def rollback(self):
        self.sent.append(("ROLLBACK", None))

    def setinputsizes(self, sizes=None, **named):
        self.sizes = sizes or named

    def execute(self, sql, values=()):
        self.sent.append((sql := " ".join(sql.split()), values))
        self.description, self.rowcount = None, 1
        for pattern, rows, fields in self.script:
            if re.search(pattern, sql):
                if isinstance(rows, Exception):
                    raise rows
                self._rows, fields = list(rows), fields or [f"c{i}" for i in range(len(rows[0]))]
                self.description = [(f, *[None] * 6) if isinstance(f, str) else f for f in fields]
                return

    def executemany(self, sql, rows):
        for values in rows:
            self.execute(sql, values)
        self.rowcount = -1 if self.paramstyle == "qmark" else len(rows)  # pyodbc never counts these

    def fetchmany(self, size=None):
        rows, self._rows = self._rows, []
        return rows

    fetchall = fetchmany

    def fetchone(self):
        return self._rows.pop(0) if self._rows else None


def _connected(monkeypatch, url, module, driver, **facts):
    """The catalog has a table `t` with the key `id`, and the indexes in `driver.indexes`."""
    monkeypatch.setitem(sys.modules, module, driver)
    driver.indexes, dialect = [], sa.make_url(url).get_dialect()
    monkeypatch.setattr(dialect, "initialize", lambda self, connection: vars(self).update(facts))
    monkeypatch.setattr(dialect, "has_schema", lambda *_, **__: True)
    catalog = {"table_names": ["t"], "view_names": [], "materialized_view_names": []}
    catalog |= {"schema_names": [facts["default_schema_name"]], "columns": []}
    for name, found in (
        catalog | {"indexes": driver.indexes, "pk_constraint": {"constrained_columns": ["id"]}}
    ).items():
        monkeypatch.setattr(sa.Inspector, f"get_{name}", _only_for(dialect, f"get_{name}", found))
    driver.dw = dw.connect(url)
    return driver


def _only_for(dialect, name, found):
    real = getattr(sa.Inspector, name)
    return lambda self, *given, **how: found if isinstance(self.dialect, dialect) else real(self, *given, **how)


def sql_server(monkeypatch):
    facts = {"server_version_info": (16,), "default_schema_name": "dbo", "_supports_offset_fetch": True}
    driver = _connected(monkeypatch, "mssql+pyodbc://etl@nowhere", "pyodbc", Driver("qmark", "5.2.0"), **facts)
    driver.answer("FROM sys.databases", [(False, 0)])
    driver.answer("security_predicates", [], ["schema", "name"])

    def declare(**columns):
        """Each column's type as the server spells it, and then perhaps its collation."""
        rows = []
        for name, spelled in columns.items():
            type, _, collation = spelled.partition(" ")
            size = [19, 4] if type == "money" else [*map(int, re.findall(r"\d+(?=[,)])", type))] or [0]
            rows.append((name, True, 240 * (type == "geography"), type, size[0], size[-1], collation))
        names = ["name", "is_nullable", "system_type_id", "system_type_name", "precision", "scale", "collation_name"]
        driver.answer("sp_describe_first_result_set", rows, names)

    driver.declare = declare
    return driver


def oracle(monkeypatch):
    facts = {"server_version_info": (19,), "default_schema_name": "etl", "supports_native_boolean": False}
    driver = _connected(monkeypatch, "oracle+oracledb://etl@nowhere", "oracledb", Driver("named", "3.0.0"), **facts)
    driver.answer("nls_database_parameters", [("AL32UTF8",)])
    driver.answer("all_policies", [], ["owner", "name"])
    driver.answer("all_col_comments", [], ["column_name", "comments"])

    def declare(**columns):
        """Each column's DB_TYPE, and then its size, precision and scale as a cursor describes them."""
        fields = [
            (name.upper(), DbType(f"DB_TYPE_{type}"), size, None, digits, scale, True)
            for name, (type, size, digits, scale) in columns.items()
        ]
        driver.answer(r"(?s)^SELECT \* .* WHERE 0 = 1", [], fields)

    driver.declare = declare
    return driver
