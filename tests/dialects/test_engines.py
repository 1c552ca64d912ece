"""Engines' own ways of changing a value. For those with no server here: what is sent, and how answers are taken."""

import re
import traceback
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
import sqlalchemy as sa
from sqlalchemy.sql import operators, visitors

import dwtools as dw
from dwtools.core import types
from dwtools.core.errors import TransientError
from dwtools.core.types import Column
from dwtools.dialects import Match, Range, Rows, TableName, Workspace, cast, workspace_for
from dwtools.dialects.generic import LOB, GenericSession
from dwtools.dialects.oracle.session import OracleSession
from tests.support import drivers, servers
from tests.support.helpers import counts, frame

T = TableName("t")
STAMP = datetime(2025, 3, 1, 10, 0, 0, 123456)


@pytest.fixture
def mssql(monkeypatch):
    return drivers.sql_server(monkeypatch)


@pytest.fixture
def oracle(monkeypatch):
    return drivers.oracle(monkeypatch)


@contextmanager
def rows(type, *values):
    """Rows of one column, `v`."""
    with workspace_for() as workspace:
        each = sa.union_all(*(sa.select(cast(value, type).label("v")) for value in values)).subquery()
        yield Rows(workspace, sa.select(each), (Column("v", type),))


def columns(session):
    return {column.name: column for column in session.describe(T).columns}


@pytest.mark.parametrize(
    ("engine", "policies", "type"),
    [("mssql", "security_predicates", "int"), ("oracle", "all_policies", ("NUMBER", 0, 9, 0))],
)
def test_a_table_that_a_policy_filters_is_read_only_once_that_is_accepted(request, duck, engine, policies, type):
    driver = request.getfixturevalue(engine)
    driver.declare(id=type)
    driver.answer(r"^SELECT t\.id", [(1,)])
    schema = "dbo" if engine == "mssql" else "ETL"
    driver.answer(policies, [(schema, "OTHER")])
    assert dw.load(driver.dw.table("t"), duck.table("t")).inserted == 1
    driver.answer(policies, [(schema, "T")])
    for source in (driver.dw.table("t"), driver.dw.query(f"WITH a AS (SELECT id FROM {schema}.t) SELECT * FROM a")):
        with pytest.raises(dw.HaltError, match=r"row security on \w+\.t may hide rows"):
            dw.load(source, duck.table("copy"), key="id")
    assert dw.load(driver.dw.table("t"), duck.table("t"), row_security="accept").unchanged == 1


# SQL Server


def test_sql_server_is_read_exactly(mssql, duck):
    mssql.declare(id="uniqueidentifier", at="datetime2(7)", zoned="datetimeoffset(7)", clock="time(7)", paid="money")
    read = (
        "SELECT lower(CAST(t.id AS CHAR(36))) AS lower_1, convert(VARCHAR(40), t.at, 121) AS convert_1, "
        "replace(convert(VARCHAR(40), switchoffset(t.zoned, '+00:00'), 121), ' +', '+') AS replace_1, "
        "convert(VARCHAR(40), t.clock, 121) AS convert_2, t.paid AS paid FROM t"
    )
    fits = ["2025-03-01 10:00:00.1234560", "2025-03-01 10:00:00.1234560+00:00", "10:00:00.1234560"]
    finer = [(f"x{i}", *fits[:i], fits[i].replace("560", "567"), *fits[i + 1 :], None) for i in range(3)]
    mssql.answer(re.escape(read), [("a", *fits, Decimal("922337203685477.5807")), *finer])
    assert counts(dw.load(mssql.dw.table("t"), duck.table("t"))) == {"inserted": 1, "suspended": 3}
    assert duck.read("t") == [("a", STAMP, STAMP.replace(tzinfo=UTC), STAMP.time(), Decimal("922337203685477.5807"))]


def test_a_sql_server_query_is_run_once_as_written_and_rolled_back(mssql):
    sql = "WITH a AS (SELECT * FROM t) SELECT code, seen FROM a ORDER BY code"  # which no subquery may be
    mssql.declare(code="char(4) Latin1_General_CI_AS", seen="datetime")
    mssql.answer("^WITH", [("ab  ", None), ("    ", None)], ["code", "seen"])
    found = mssql.dw.query(sql).to_arrow()
    assert (found["code"].to_pylist(), found["seen"].type) == (["ab", ""], pa.timestamp("us"))
    assert mssql.said("FROM a") == [sql]
    assert mssql.said(f"{re.escape(sql)}|COMMIT|ROLLBACK")[-3:][:2] == [sql, "ROLLBACK"]
    mssql.declare(**{"": "int"})
    with pytest.raises(dw.ConfigError, match="names each column"):
        mssql.dw.query("SELECT count(*) FROM t").to_arrow()


@pytest.mark.parametrize(
    ("versioning", "level"), [((True, 1), "READ COMMITTED"), ((False, 1), "SNAPSHOT"), ((False, 0), "SERIALIZABLE")]
)
def test_no_sql_server_scan_can_miss_a_row_that_moves(mssql, versioning, level):
    mssql.answer("FROM sys.databases", [versioning])
    mssql.dw.tables()
    assert mssql.said("ISOLATION") == [f"SET TRANSACTION ISOLATION LEVEL {level}"]
    if versioning[1]:
        with mssql.dw.snapshot():
            assert mssql.said("ISOLATION")[-1].endswith("SNAPSHOT")
    else:
        with pytest.raises(dw.ConfigError, match="ALLOW_SNAPSHOT_ISOLATION"), mssql.dw.snapshot():
            pass


def test_a_window_on_a_sql_server_datetime_compares_it_as_it_is_read(mssql):
    mssql.declare(at="datetime")
    with mssql.dw.session() as session:
        at = columns(session)["at"]
        source = session.clause(T, [at])
        session.execute(sa.select(source).where(*session.where(source, Range(at, STAMP.replace(microsecond=7000)))))
    sql, values = next(each for each in mssql.sent if "WHERE CAST" in each[0])
    assert "WHERE CAST(t.at AS DATETIME2(3)) >= CAST(? AS DATETIME2(6)) OR" in sql
    assert values == ("2025-03-01 10:00:00.007000", "0001-01-01 00:00:00")


@pytest.mark.parametrize(
    ("type", "value", "sent", "bound"),
    [
        (types.TIMESTAMP, STAMP, "CAST(? AS DATETIME2(6))", "2025-03-01 10:00:00.123456"),
        (types.TIMESTAMPTZ, STAMP.replace(tzinfo=UTC), "CAST(? AS DATETIMEOFFSET(6))", f"{STAMP}+00:00"),
        (types.DATE, date.min, "CAST(? AS DATE)", "0001-01-01"),
        (types.TIME, "23:59:59.999999", "CAST(? AS TIME(6))", "23:59:59.999999"),
        (types.decimal(38, 30), Decimal("0." + "9" * 30), "?", Decimal("0." + "9" * 30)),
        pytest.param(types.TEXT, "é" * 5000, "?", "é" * 5000, id="text"),
    ],
)
def test_sql_server_is_sent_whole_values(mssql, type, value, sent, bound):
    with mssql.dw.session(write=True) as session, rows(type, value, value) as given:
        session.insert(T, given)
    assert mssql.sent.count((f"INSERT INTO t (v) VALUES ({sent})", (bound,))) == 2
    assert type != types.TEXT or mssql.sizes == [("SQL_WVARCHAR", 0, 0)]  # which is NVARCHAR(max)


def test_sql_server_keys_match_exactly_and_rows_are_counted(mssql):
    with mssql.dw.session(write=True) as session, rows(types.TEXT, "a", "a ") as given:
        assert session.delete(T, given, Match(("v",))) == 2
    exact = (
        "(concat(CAST(t.v AS NVARCHAR(MAX)), '.') COLLATE Latin1_General_100_BIN2) = concat(CAST(? AS NVARCHAR(MAX))"
    )
    assert mssql.said("DELETE") == [f"DELETE FROM t WHERE t.v = ? AND {exact}, '.')"] * 2
    assert mssql.said("NOCOUNT") == ["SET NOCOUNT OFF"]


def test_sql_server_columns_widen_without_loss_or_not_at_all(mssql):
    mssql.declare(at="datetime", f="float", code="char(4) Latin1_General_CI_AS", id="int", v="nvarchar(max)")
    mssql.indexes += [{"name": "dw_index_1", "column_names": ["id"]}]
    mssql.answer("^SELECT TOP 1 1", [(1,)])
    with mssql.dw.session(write=True) as session:
        stored = columns(session)
        for name in ("f", "code", "at"):
            with pytest.raises(dw.ConfigError, match="might change its values"):
                session.widen(T, stored[name], types.TEXT)
        session.widen(T, stored["at"], types.TIMESTAMP)
        session.widen(T, stored["id"], types.TEXT)
        session.index(T, [stored["v"]])
    assert mssql.said("^(ALTER|DROP|CREATE)") == [
        "ALTER TABLE t ALTER COLUMN at DATETIME2(3) NULL",
        "ALTER TABLE t ALTER COLUMN at DATETIME2(6) NULL",
        "DROP INDEX dw_index_1 ON t",
        "ALTER TABLE t ALTER COLUMN id NVARCHAR(400) COLLATE Latin1_General_100_BIN2 NULL",
    ]


@pytest.mark.parametrize(
    ("declared", "limit"),
    [
        ("datetime2(0)", types.Limit(second_digits=0)),
        ("varchar(9) SQL_Latin1_General_CP1_CI_AS", types.Limit(length=9, charset="latin1")),
        ("varchar(max) Cyrillic_General_CI_AS", types.Limit(charset="ascii")),
        ("varchar(max) Latin1_General_100_CI_AS_SC_UTF8", None),
        ("binary(4)", types.Limit(length=4, padded=True)),
        ("xml", types.Limit()),
    ],
)
def test_a_sql_server_column_that_would_change_a_value_is_known(mssql, declared, limit):
    mssql.declare(v=declared)
    with mssql.dw.session() as session:
        assert columns(session)["v"].limit == limit


# Oracle


def test_oracle_is_read_exactly(oracle, duck):
    oracle.declare(
        id=("NUMBER", 20, 19, 0),
        zoned=("TIMESTAMP_LTZ", 23, 0, 6),
        fine=("TIMESTAMP", 23, 0, 9),
        float=("NUMBER", 127, 126, -127),
        blank=("CHAR", 2, None, None),
    )
    read = (
        "SELECT t.id AS id, sys_extract_utc(t.zoned) AS sys_extract_utc_1, "
        'ltrim(to_char(t.fine, \'SYYYY-MM-DD HH24:MI:SS.FF9\')) AS ltrim_1, CAST(t."FLOAT" AS NUMBER) AS "FLOAT"'
    )
    long = Decimal("0.12345678901234567890123")
    found = [(10**19 - 1, STAMP, f"{STAMP}000", long, "  "), (2, None, f"{STAMP}789", 1, None)]
    oracle.answer(re.escape(read), found)
    assert counts(dw.load(oracle.dw.table("t"), duck.table("t"))) == {"inserted": 1, "suspended": 1}
    assert duck.read("t") == [(10**19 - 1, STAMP.replace(tzinfo=UTC), STAMP, long, "")]


def test_an_oracle_query_keeps_its_instants_and_refuses_what_has_no_value(oracle):
    oracle.declare(at=("TIMESTAMP_TZ", 23, 0, 6))
    oracle.answer("sys_extract_utc", [(STAMP,)])
    assert oracle.dw.query("SELECT at FROM t").to_arrow()["at"].to_pylist() == [STAMP.replace(tzinfo=UTC)]
    oracle.answer("sys_extract_utc", ValueError("year -44 is out of range"))
    with pytest.raises(dw.DataError, match="before the year 1"):
        oracle.dw.query("SELECT at FROM t").to_arrow()
    oracle.declare(shape=("OBJECT", None, None, None))
    with pytest.raises(dw.ConfigError, match=r"'shape'.*cannot be read"):
        oracle.dw.table("t").to_arrow()


def test_oracle_gives_back_the_types_that_it_was_given(oracle):
    made = {  # by type: its DDL, and how a cursor describes that
        types.INTEGER: ("NUMBER(19)", ("NUMBER", 20, 19, 0)),
        types.decimal(9, 2): ("NUMERIC(9, 2)", ("NUMBER", 13, 9, 2)),
        types.decimal(20, 0): ("NUMERIC(20, 0)", ("NUMBER", 21, 20, 0)),
        types.FLOAT: ("BINARY_DOUBLE", ("BINARY_DOUBLE", 127, None, None)),
        types.BOOLEAN: ("SMALLINT", ("NUMBER", 39, 38, 0)),
        types.DATE: ("DATE", ("DATE", 23, None, None)),
        types.TIMESTAMP: ("TIMESTAMP", ("TIMESTAMP", 23, 0, 6)),
        types.TIMESTAMPTZ: ("TIMESTAMP WITH TIME ZONE", ("TIMESTAMP_TZ", 23, 0, 6)),
        types.TEXT: ("CLOB", ("CLOB", None, None, None)),
        types.BINARY: ("BLOB", ("BLOB", None, None, None)),
    }
    own = [Column(f"c{i}", type) for i, type in enumerate(made)]
    with oracle.dw.session(write=True) as session:
        session.create(T, [*own, Column("sysdate", types.TEXT), Column("b", types.BINARY)], ["sysdate", "b"])
        ddl = ", ".join(f"c{i} {spelled}" for i, (spelled, _) in enumerate(made.values()))
        assert oracle.said("CREATE") == [f'CREATE TABLE t ( {ddl}, "sysdate" VARCHAR2(400 BYTE), b RAW(400) )']
        marks = [re.fullmatch(r"COMMENT ON COLUMN t\.(\w+) IS '(.*)'", sql) for sql in oracle.said("^COMMENT")]
        oracle.answer("all_col_comments", [(mark[1].upper(), mark[2]) for mark in marks])
        oracle.declare(**{f"c{i}": described for i, (_, described) in enumerate(made.values())})
        assert [(c.name, c.type, c.limit) for c in columns(session).values()] == [(c.name, c.type, None) for c in own]
        whole = [session.stored_as(types.decimal(digits, 0)) for digits in (18, 19, 20)]
        assert whole == [types.INTEGER, types.decimal(20, 0), types.decimal(20, 0)]
        assert [session.folded(name) for name in ("VISITS", "Visits", "DATE")] == ["visits", "Visits", "DATE"]


def test_oracle_is_sent_fractions_of_a_second(oracle):
    with oracle.dw.session(write=True) as session, rows(types.TIMESTAMPTZ, STAMP.replace(tzinfo=UTC)) as given:
        session.insert(T, given)
    assert oracle.sizes == {"dw__0": "TIMESTAMP"}  # by default it would be a DATE
    assert oracle.said("TIME_ZONE = '.00:00'")


def test_oracle_is_asked_only_what_it_can_compare_and_alter(oracle):
    text, nothing = ("VARCHAR", 9, None, None), (None, None, None)
    oracle.declare(v=("CHAR", 4, None, None), code=text, note=("CLOB", *nothing), doc=("JSON", *nothing))
    oracle.answer("json_serialize", [("ab  ", '{"a":1.10}')])
    with oracle.dw.session(write=True) as session, rows(types.TEXT, "ab") as keys:
        stored = columns(session)
        session.stage(keys.workspace, T, [stored["v"], stored["doc"]], keys)  # a bound 'ab' would not find 'ab  '
        session.delete(T, replace(keys, columns=(stored["v"],)), Match(("v",)))
        session.widen(T, stored["code"], types.TEXT)
        session.index(T, [stored["note"]])
        session.index(TableName("t", "mart"), [stored["code"]])
    assert [
        re.sub("dw_index_.{16}", "i", sql) for sql in oracle.said("json_serialize|^(DELETE|ALTER TABLE|CREATE)")
    ] == [
        "SELECT t.v AS v, json_serialize(t.doc RETURNING CLOB) AS json_serialize_1 FROM t",
        "DELETE FROM t WHERE rtrim(t.v) = :dw__0",
        "ALTER TABLE t MODIFY (code VARCHAR2(4000 CHAR))",
        "CREATE INDEX mart.i ON mart.t (code)",
    ]


def test_an_oracle_snapshot_is_one_transaction(oracle):
    oracle.answer("count", [(1,)])
    with oracle.dw.snapshot() as frozen:
        assert frozen.table("t").count() == frozen.table("t").count()
        said = [sql.split("(")[0] for sql, _ in oracle.sent[-4:]]
    assert said == ["COMMIT", "SET TRANSACTION READ ONLY", "SELECT count", "SELECT count"]


def test_what_oracle_would_store_as_null_is_held(duck, monkeypatch):
    monkeypatch.setattr(Workspace, "holds_empty_text", OracleSession.holds_empty_text)
    given = frame((1, "", b"a"), (2, "a", b""), (3, " ", b"\0"), names="id s b")
    assert counts(dw.load(given, duck.table("t"), key="id")) == {"inserted": 1, "suspended": 2}


def test_oracle_is_not_written_to_in_a_character_set_that_lacks_characters(oracle):
    oracle.answer("nls_database_parameters", [("WE8MSWIN1252",)])
    assert oracle.dw.tables() == ["t"]
    with pytest.raises(dw.ConfigError, match="WE8MSWIN1252"):
        dw.load(frame((1, "Ω")), oracle.dw.table("u"))


ODBC = "[{0}] [Microsoft][ODBC Driver 18 for SQL Server][SQL Server]{1} ({2}) (SQLExecDirectW)"


@pytest.mark.parametrize(
    ("engine", "error", "told"),
    [
        ("mssql", ("42000", "Data would be truncated in 't'. Truncated value: 'Ann'.", 2628), "2628: Data would be"),
        ("mssql", ("42000", "Ann is too young", 50000), "raised an error (Error 50000)"),
        ("mssql", ("42S22", "Invalid column name 'nmae'.", 207), "Invalid column name 'nmae'"),
        ("mssql", ("40001", "Transaction was deadlocked.", 1205), TransientError),
        ("oracle", "ORA-01722: unable to convert string value containing 'Ann'", "ORA-01722: unable to convert"),
        ("oracle", "ORA-20001: Ann is too young", "raised an error (ORA-20001)"),
        ("oracle", 'ORA-00904: "NMAE": invalid identifier', '"NMAE": invalid identifier'),
        ("oracle", "ORA-01555: snapshot too old", TransientError),
    ],
)
def test_errors_say_what_they_can_and_quote_no_value(request, engine, error, told):
    driver = request.getfixturevalue(engine)
    driver.answer("count", drivers.Error(*([error] if engine == "oracle" else [error[0], ODBC.format(*error)])))
    with pytest.raises(dw.EngineError) as raised:
        driver.dw.table("t").count()
    assert "Ann" not in str(raised.value)
    assert (raised.type is TransientError) if told is TransientError else told in str(raised.value)


# Engines that have a server here


@pytest.mark.thorough
def test_an_unknown_engine_is_not_trusted_to_turn_values_into_text(new_db):
    db, given = new_db("generic"), frame((1, 1.0, 7), names="id f n")
    dw.load(given, db.table("t"), key="id")
    with pytest.raises(dw.ConfigError, match="might change its values"):  # PostgreSQL would make '1' of 1.0
        dw.load(given, db.table("t"), key="id", types={"f": "text"})
    assert dw.load(given, db.table("t"), key="id", types={"n": "text"}).unchanged == 1
    assert db.read("t") == [(1, 1.0, "7")]


@pytest.mark.thorough
def test_mariadb_respells_no_value_and_limits_no_read(new_db):
    db = new_db("mariadb")
    db.run("CREATE TABLE t (id INT, e ENUM('a', 'b'), s SET('a', 'b'), u UUID, b BINARY(4))")
    given = [(n, "A", "b,a", "A0EEBC999C0B4EF8BB6D6BB9BD380A11", b"ab") for n in (1, 2)]
    dw.load(frame(*given, names="id e s u b"), db.table("t"), key="id")
    db.run("SET GLOBAL sql_select_limit = 1")
    try:
        assert db.read("t") == given
    finally:
        db.run("SET GLOBAL sql_select_limit = DEFAULT")


@pytest.mark.thorough
def test_a_server_that_lowers_table_names_keeps_a_table_with_its_load(mariadb_server, monkeypatch):
    serving = servers._serving
    monkeypatch.setattr(servers, "_serving", lambda run, *how: serving([*run, "--lower-case-table-names=1"], *how))
    with servers.mariadb() as url:
        table, given = dw.connect(url).table("Visits"), frame((1, "a"), names="Id V")
        assert [counts(dw.load(given, table, key="id")) for _ in range(2)] == [{"inserted": 1}, {"unchanged": 1}]
        assert table.to_arrow().column_names[:2] == ["Id", "V"]


# Every statement of the generic path


def compared(statement):
    """The columns that a statement compares, sorts, groups or hands to a function."""
    for node in visitors.iterate(statement):
        parts = []
        if isinstance(node, sa.BinaryExpression):
            parts = [] if node.operator in (operators.is_, operators.is_not, operators.like_op) else [node.left]
        elif isinstance(node, sa.Select):
            parts = [*node._group_by_clauses, *node._order_by_clauses, *list(node.selected_columns) * node._distinct]
        elif isinstance(node, sa.FunctionElement):
            parts = list(node.clauses)
        for column in (c for part in parts for c in visitors.iterate(part) if isinstance(c, sa.ColumnClause)):
            yield from ((c.table.name, c.name) for c in column.base_columns if getattr(c, "table", None) is not None)


@pytest.mark.thorough
def test_a_night_sends_what_sql_server_and_oracle_can_take(new_db, write, monkeypatch, mssql, oracle):
    """It runs on the generic path, with long text described as it is on those engines."""

    def with_lobs(session, name, sql, nullable):
        return replace(described(session, name, sql, nullable), native=LOB * isinstance(sql, sa.Text))

    db, sent, described = new_db("generic"), [], GenericSession._column
    monkeypatch.setattr(GenericSession, "_column", with_lobs)
    write("params/connections.yml", f"wh: '{db.spelled}'")
    write(
        "params/plan.yml",
        """warehouse: wh
tables:
  people: {kind: scd, from: people.csv, key: id, missing: delete, type7: true}
  visits: {kind: fact, from: visits.csv, key: [id, ward], missing: keep, at: came,
    dimensions: {person_key: {table: people, on: person}}}
""",
    )

    def record(connection, statement, *_):
        if not any("reflection" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)):
            sent.append(statement)

    sa.event.listen(sa.Engine, "before_execute", record)
    try:
        for night in range(2):
            write("people.csv", f"id,city\na,{night}x\nb,York\n")
            visits = [f"{n},w{n},a,2999-01-01,{night}" for n in range(1100)] + ["1100,w,c,2999-01-01,bad"] * night
            write("visits.csv", "\n".join(["id,ward,person,came,paid", *visits]))
            run = dw.start_run(dw.read_plan())
            run.load()
            assert run.finish().exit_status == night
        dw.status(dw.read_plan())
    finally:
        sa.event.remove(sa.Engine, "before_execute", record)

    made = [each.element for each in sent if isinstance(each, sa.schema.CreateTable)]
    lobs = {(table.name, c.name) for table in made for c in table.c if isinstance(c.type, sa.Text)}
    used = {
        column
        for statement in sent
        if not isinstance(statement, sa.schema.BaseDDLElement)
        for column in compared(statement)
    }
    assert {("dw_loads", "message"), ("people", "city")} <= lobs
    assert {("dw_loads", "status"), ("visits", "ward")} <= used
    assert lobs & used == set()  # Oracle cannot compare a CLOB
    for driver in (mssql, oracle):
        with driver.dw.session() as session:
            dialect = session._connection.dialect
        for statement in (each for each in sent if not isinstance(each, sa.schema.CreateTable)):
            compiled = statement.compile(dialect=dialect)
            assert not re.search(r"(?i)\b(true|false|LIMIT|IS (NOT )?[01D]\w*)\b", str(compiled)), str(compiled)
            values = [b.value if b.expanding else [b.value] for b in getattr(compiled, "bind_names", ())]
            assert sum(map(len, values)) <= 1000
