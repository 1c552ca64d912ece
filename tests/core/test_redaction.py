"""An error that cannot be classified may quote a cell, so it is cut, whatever raised it."""

import re
import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa

import dwtools as dw
from dwtools.core.tracebacks import safe_traceback
from dwtools.dialects.redaction import redacted_message
from tests.support import drivers
from tests.support.databases import MARIADB
from tests.support.helpers import dwtools

VALUE = "Zebediah"
SERVER = "[Microsoft][SQL Server]"


class MssqlPythonError(drivers.Error):
    """As `mssql_python.exceptions.Exception` is in release 1.19. Older ones lack `sqlstate` and `native_error`."""

    def __init__(self, driver_error, ddbc_error, **codes):
        super().__init__(f"Driver Error: {driver_error}; DDBC Error: {ddbc_error}")
        self.driver_error = driver_error
        self.ddbc_error = ddbc_error
        vars(self).update(codes)


@pytest.fixture
def mssql_python(monkeypatch):
    driver = drivers.Driver("pyformat", "1.19.0")
    driver.pooling = lambda enabled: None
    facts = {"server_version_info": (16,), "default_schema_name": "dbo", "_supports_offset_fetch": True}
    drivers._connected(monkeypatch, "mssql+mssqlpython://etl@nowhere", "mssql_python", driver, **facts)
    driver.answer("FROM sys.databases", [(False, 0)])
    return driver


CAST = f"{SERVER}Conversion failed when converting the varchar value '{VALUE}' to data type int."
BAD_CAST = "Invalid character value for cast specification"
CATCH_ALL = "Syntax error or access violation"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MssqlPythonError(BAD_CAST, CAST), "Conversion failed when converting the varchar value (a value)"),
        (
            MssqlPythonError(BAD_CAST, CAST, sqlstate="22018", native_error=245),
            "Error 245: Conversion failed when converting the varchar value (a value), SQLSTATE 22018",
        ),
        (MssqlPythonError(CATCH_ALL, f"{SERVER}{VALUE} is not insured"), "(a value)"),
        (
            MssqlPythonError(CATCH_ALL, f"{SERVER}{VALUE} is not insured", sqlstate="42000", native_error=50000),
            "A trigger or function raised an error (Error 50000). Its text may hold a value, so it is left out.",
        ),
        (MssqlPythonError("Column not found", f"{SERVER}Invalid column name 'nme'."), "Invalid column name 'nme'."),
        (
            MssqlPythonError(CATCH_ALL, f"{SERVER}Incorrect syntax near 'FORM'.", sqlstate="42000", native_error=102),
            "Error 102: Incorrect syntax near 'FORM'.",
        ),
    ],
)
def test_mssql_python_quotes_no_value(mssql_python, error, expected):
    mssql_python.answer("count", error)
    with pytest.raises(dw.EngineError) as raised:
        mssql_python.dw.table("t").count()
    assert str(raised.value) == f"{mssql_python.dw.label}: {expected}"


def test_a_deadlock_through_mssql_python_is_transient(mssql_python):
    mssql_python.answer("count", MssqlPythonError("Serialization failure", "Deadlocked.", native_error=1205))
    with pytest.raises(dw.TransientError):
        mssql_python.dw.table("t").count()


# Each fails with the cell's value in its message, under a code that does not say so.
FAILURES = {
    "duckdb": ["error(name)", "strptime(name, '%Y')", "timezone(name, now())", "date_part(name, current_date)"],
    "postgresql": ["to_tsquery(name || ' & &')", "date_trunc(name, now())", "CAST(name AS int)"],
    "generic": ["to_tsquery(name || ' & &')", "CAST(name AS int)"],
    "sqlite": ["json_extract('{}', name)"],
    "mariadb": ["extractvalue('<a/>', concat('//[', '" + VALUE + "'))", "exp(1000 + length('" + VALUE + "') * id)"],
}


@pytest.mark.parametrize(
    "engine",
    ["duckdb", "sqlite", MARIADB, *(pytest.param(e, marks=pytest.mark.thorough) for e in ("postgresql", "generic"))],
)
def test_no_engine_quotes_a_value_and_each_names_what_is_missing(new_db, duck, engine):
    source = new_db(engine)
    source.run("CREATE TABLE t (id INTEGER, name VARCHAR(20))", f"INSERT INTO t VALUES (1, '{VALUE}')")
    for failure in FAILURES[engine]:
        with pytest.raises(dw.EngineError) as raised:
            dw.load(source.query(f"SELECT {failure} AS v FROM t"), duck.table("t"))
        recorded = repr(duck.run("SELECT * FROM dw_loads"))
        assert VALUE.lower() not in f"{raised.value} {recorded}".lower(), failure
    with pytest.raises(dw.EngineError, match="nme"):
        source.query("SELECT nme FROM t").to_arrow()


def test_an_unknown_odbc_driver_keeps_its_reason_and_its_state(monkeypatch):
    monkeypatch.setitem(sa.dialects.registry.impls, "otherodbc", sa.make_url("mssql+pyodbc://").get_dialect)
    driver = drivers.Driver("qmark", "5.2.0")
    monkeypatch.setitem(sys.modules, "pyodbc", driver)
    monkeypatch.setattr(sa.make_url("otherodbc://").get_dialect(), "initialize", lambda *_: None)
    driver.answer("SELECT 1", drivers.Error("HY000", f"[HY000] [Acme][ODBC]conversion error from string {VALUE}"))
    with dw.connect("otherodbc://etl@nowhere").session() as session, pytest.raises(dw.EngineError) as raised:
        session.ping()
    assert str(raised.value).endswith(": conversion error from string (a value), SQLSTATE HY000")


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Zebediah is not a valid name", "(a value)"),
        ("invalid value zebediah for this column", "invalid value (a value)"),
        ("Invalid value Long", "Invalid value (a value)"),
        (
            "cannot alter type of a column used by a view or rule",
            "cannot alter type of a column used by a view or rule",
        ),
    ],
)
def test_a_value_without_quotes_is_cut_too(message, expected):
    assert redacted_message(message, None, quotes_values=True, is_transient=False) == expected


def test_a_librarys_exception_is_cut_and_the_users_own_is_not():
    def own():
        raise ValueError(f"{len(VALUE)} sites sent nothing")

    def shown(work):
        with pytest.raises(Exception) as raised:
            work()
        return "\n".join(safe_traceback(raised.value))

    for work in (
        lambda: int(VALUE),
        lambda: {}[VALUE],
        lambda: pa.array([1, VALUE]),
        lambda: sa.make_url("x://").set(port=VALUE),
    ):
        assert VALUE not in shown(work)
    assert "ValueError: invalid literal for (a value)" in shown(lambda: int(VALUE))
    assert "ValueError: 8 sites sent nothing" in shown(own)
    assert "No module named 'not_installed'" in shown(lambda: __import__("not_installed"))


@pytest.mark.thorough
def test_a_run_shows_no_value_of_a_foreign_exception(write, tmp_path):
    import nbformat

    write("name.txt", VALUE)
    code = "try:\n    {}[name := open('name.txt').read()]\nexcept KeyError:\n    int(name)"
    write("notebooks/own.ipynb", nbformat.writes(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])))
    ran = dwtools("run", "own")
    assert ran.returncode == 2
    reports = {path.suffix: path.read_text() for path in (tmp_path / "reports").glob("own-*") if path.is_file()}
    for text in (ran.stdout + ran.stderr, reports[".html"], reports[".ipynb"]):
        assert "ValueError: invalid literal for (a value)" in text
        assert VALUE not in text
    assert "int(name)" in reports[".html"]


@pytest.mark.thorough
def test_plain_papermill_shows_none_either(write, tmp_path):
    import nbformat

    write("name.txt", VALUE)
    cell = nbformat.v4.new_code_cell("import dwtools as dw\nint(open('name.txt').read())")
    write("own.ipynb", nbformat.writes(nbformat.v4.new_notebook(cells=[cell])))
    command = [sys.executable, "-m", "papermill", "own.ipynb", "out.ipynb", "-k", "python3", "-l", "python"]
    ran = subprocess.run(command, capture_output=True, text=True)
    for text in (ran.stdout + ran.stderr, (tmp_path / "out.ipynb").read_text()):
        assert "ValueError: invalid literal for (a value)" in text
        assert VALUE not in text


@pytest.mark.parametrize(
    "cell", ['t="b"><v>{}</v>', 't="e"><v>{}</v>', 't="inlineStr"><is><t>Smith &{} Jones; x</t></is>']
)
def test_a_damaged_workbooks_cell_is_not_quoted(duck, cell):
    book = openpyxl.Workbook()
    for row in (["id", "name"], [1, 777]):
        book.active.append(row)
    book.save("whole.xlsx")
    with zipfile.ZipFile("whole.xlsx") as whole, zipfile.ZipFile("damaged.xlsx", "w") as damaged:
        for name in whole.namelist():
            damaged.writestr(name, whole.read(name).replace(b't="n"><v>777</v>', cell.format("Zuzana").encode()))
    try:
        told = dw.load("damaged.xlsx", duck.table("t"), key="id").first_held[0].reason
    except dw.DataError as error:
        told = str(error)
    assert re.search("not a readable workbook|B2 has an error", told)
    assert "Zuzana" not in told


def test_a_duration_that_is_out_of_range_is_not_quoted(duck):
    rows = pa.table({"took": pa.array([90090090090000], pa.duration("s"))})
    pq.write_table(rows, "long.parquet")
    for source in ("long.parquet", rows):
        with pytest.raises(dw.DataError, match="cannot be read") as refusal:
            dw.load(source, duck.table("t"))
        assert not re.search(r"\d", str(refusal.value))
