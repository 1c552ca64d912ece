"""What a view, a generated column, a timeline or a pivot makes of a sensitive column is masked."""

import uuid
from datetime import date

import pytest
import sqlalchemy as sa

import dwtools as dw
from dwtools.plans.sensitive_names import refuse_misspelt
from dwtools.tables.sensitive import sensitive_in
from tests.support.databases import GENERIC, MARIADB, TRINO
from tests.support.helpers import dwtools, frame

SSN = "900-11-0001"
POSTGRESQL = pytest.param("postgresql", marks=pytest.mark.thorough)
ENGINES = ["duckdb", "sqlite", POSTGRESQL, MARIADB, GENERIC]
NO_MINORS = [{"type": "expect_column_values_to_be_between", "column": "age", "min_value": 18, "action": "suspend"}]
thorough = pytest.mark.thorough


def with_people(db, *statements):
    db.run(
        "CREATE TABLE people (id INTEGER, ssn VARCHAR(11), age INTEGER)",
        f"INSERT INTO people VALUES (1, '{SSN}', 7)",
        "CREATE TABLE visits (id INTEGER, fee INTEGER)",
        "CREATE VIEW renamed AS SELECT ssn AS who, age FROM people",
        *statements,
    )
    return db


@pytest.fixture
def declared(write):
    write("params/plan.yml", "sensitive: [ssn]\ntables: {}")


def masked(table):
    sensitive = sensitive_in(table)
    return [name for name in table.to_arrow().column_names if name in sensitive]


def shown(result):
    return repr(result) + repr(result.to_dict()) + result.to_html("page.html", values=True).read_text()


@pytest.mark.parametrize("engine", [*ENGINES, TRINO])
def test_views_are_followed(new_db, engine, declared):
    db = with_people(
        new_db(engine),
        "CREATE VIEW nested AS SELECT substr(who, 8) AS tail, age AS years FROM renamed WHERE who <> ''",
        "CREATE VIEW joined AS SELECT v.fee, p.ssn AS payer, p.id FROM visits v JOIN people p ON p.id = v.id",
        "CREATE VIEW counted AS SELECT age, count(*) AS n, max(ssn) AS latest FROM people GROUP BY age",
        "CREATE VIEW starred AS SELECT * FROM renamed UNION ALL SELECT 'x', fee FROM visits",
        "CREATE VIEW harmless AS SELECT id, fee + 1 AS charge FROM visits",
    )
    expected = {"renamed": ["who"], "nested": ["tail"], "joined": ["payer"], "counted": ["latest"], "starred": ["who"]}
    expected |= {"harmless": [], "people": ["ssn"]}
    assert {name: masked(db.table(name)) for name in expected} == expected
    assert masked(db.query("SELECT tail AS t, years FROM nested")) == ["t"]


@thorough
def test_a_foreign_table_is_masked_whole(new_db, declared):
    db = new_db("postgresql")
    url = db.url
    with_people(
        db,
        "CREATE EXTENSION postgres_fdw",
        f"""CREATE SERVER own FOREIGN DATA WRAPPER postgres_fdw
            OPTIONS (host '{url.host}', port '{url.port}', dbname '{url.database}')""",
        f"CREATE USER MAPPING FOR CURRENT_USER SERVER own OPTIONS (user 'etl', password '{url.password}')",
        "CREATE FOREIGN TABLE far (who text, age int) SERVER own OPTIONS (table_name 'renamed')",
        "CREATE TABLE everyone (who text, age int)",
        "CREATE TABLE abroad () INHERITS (everyone)",
        "ALTER FOREIGN TABLE far INHERIT abroad",
    )
    assert masked(db.table("far")) == masked(db.table("everyone")) == ["who", "age"]
    assert masked(db.query("SELECT who AS w, fee FROM far, visits")) == ["w"]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_views_own_names_and_generated_columns_are_followed(new_db, engine, declared):
    db = with_people(
        new_db(engine),
        "CREATE VIEW swapped (age, who) AS SELECT who, age FROM renamed",
        f"""CREATE TABLE cards (ssn VARCHAR(11), n INTEGER,
            tail VARCHAR(4) GENERATED ALWAYS AS (substr(ssn, 8)) {"" if engine == "duckdb" else "STORED"},
            twice INTEGER GENERATED ALWAYS AS (n * 2) {"" if engine == "duckdb" else "STORED"})""",
        "CREATE VIEW tails AS SELECT tail AS t, twice FROM cards",
    )
    assert "age" in masked(db.table("swapped"))
    assert masked(db.table("cards")) == ["ssn", "tail"]
    assert masked(db.table("tails")) == ["t"]


@pytest.mark.parametrize("engine", ["duckdb", POSTGRESQL])
def test_other_schemas_and_users_functions(new_db, engine, declared):
    body = "SELECT max(ssn) FROM people"
    function = f"FUNCTION anyone() RETURNS text LANGUAGE sql AS '{body}'"
    db = with_people(
        new_db(engine),
        "CREATE SCHEMA hr",
        "CREATE VIEW hr.staff AS SELECT who AS badge, age FROM renamed",
        "CREATE VIEW across AS SELECT badge AS b, age FROM hr.staff",
        f"CREATE MACRO anyone() AS ({body})" if engine == "duckdb" else f"CREATE {function}",
        "CREATE VIEW called AS SELECT anyone() AS someone, fee FROM visits",
        "CREATE VIEW whole AS SELECT CAST(r AS text) AS everything, age FROM renamed r",
    )
    assert masked(db.table("across")) == ["b"]
    assert masked(db.table("called")) == ["someone"]
    assert masked(db.table("whole")) == ["everything", "age"]  # which cannot be followed


def test_what_duckdb_reads_by_a_function(duck, declared):
    with_people(duck, "CREATE MACRO everyone() AS TABLE SELECT ssn AS who FROM people")
    assert masked(duck.query("SELECT * FROM everyone()")) == ["who"]
    assert "who" in masked(duck.query("SELECT * FROM query_table('renamed')"))
    assert masked(duck.query("SELECT * FROM range(3) AS r(n)")) == []


@thorough
def test_a_login_that_may_read_only_a_materialized_view(new_db, declared):
    role = f"clerk_{uuid.uuid4().hex[:8]}"
    db = with_people(
        new_db("postgresql"),
        "CREATE MATERIALIZED VIEW kept AS SELECT who AS person, age FROM renamed",
        f"CREATE ROLE {role} LOGIN PASSWORD 'dummy'",
        f"GRANT SELECT ON kept TO {role}",
    )
    assert masked(dw.connect(db.url.set(username=role, password="dummy")).table("kept")) == ["person"]


@thorough
def test_a_view_whose_sql_is_hidden_is_masked_whole(new_db, write):
    user = f"clerk_{uuid.uuid4().hex[:8]}"
    db = with_people(new_db("mariadb"))
    for host in ("localhost", "127.0.0.1"):
        db.run(f"CREATE USER {user}@'{host}' IDENTIFIED BY 'dummy'", f"GRANT SELECT ON renamed TO {user}@'{host}'")
    view = dw.connect(db.url.set(username=user, password="dummy")).table("renamed")
    assert masked(view) == []
    assert dw.profile(view, sensitive="ssn").columns["who"].min == "***"
    write("params/plan.yml", "sensitive: [ssn]\ntables: {}")
    assert masked(view) == ["who", "age"]


def test_an_option_may_name_the_column_behind_a_view(new_db, duck):
    view = with_people(new_db("sqlite")).table("renamed")
    results = [
        dw.profile(view, sensitive="ssn"),
        dw.screen(view, NO_MINORS, key="who", sensitive="ssn"),
        dw.diff(view, frame(("x", 1), names="who age"), key="who", sensitive="ssn"),
        dw.load(view, duck.table("t"), key="who", screens=NO_MINORS, sensitive="ssn"),
    ]
    assert [SSN in shown(result) for result in results] == [False] * 4
    assert results[-1].first_held[0].place.startswith("who = ***")
    for call in (lambda: dw.profile(view, sensitive="snn"), lambda: dw.load(view, duck.table("u"), sensitive="snn")):
        with pytest.raises(dw.ConfigError, match="snn"):
            call()


def test_a_plans_name_that_only_the_table_below_has_is_no_typo(new_db, write):
    source = with_people(new_db("sqlite")).url.database
    plan = "warehouse: w.duckdb\nsensitive: [{}]\ntables:\n  t: {{from: '{}:renamed', key: who}}"
    write("params/plan.yml", plan.format("ssn", source))
    refuse_misspelt(dw.read_plan())
    write("params/plan.yml", plan.format("ssnn", source))
    with pytest.raises(dw.ConfigError, match="Did you mean 'ssn'"):
        refuse_misspelt(dw.read_plan())


def test_no_definition_is_read_where_nothing_is_sensitive(new_db, duck):
    view = with_people(new_db("sqlite")).table("renamed")
    sent = []

    def note(connection, cursor, statement, *_):
        sent.append(statement)

    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        dw.load(view, duck.table("t"), key="who")
        assert sent and not [sql for sql in sent if "sql FROM sqlite_master" in sql]
        dw.load(view, duck.table("t"), key="who", sensitive="age")
        assert [sql for sql in sent if "sql FROM sqlite_master" in sql]
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)


@thorough
def test_aggregates_and_mappings_of_views(new_db, duck, declared, write):
    with_people(duck)
    dw.aggregate(duck.table("renamed"), duck.table("sums"), by="age", measures={"latest": "max(who)"})
    rules = "hr,renamed,age,mapped,k,,x\nhr,renamed,who,mapped,called,text,\n"
    write("m.csv", "source,table,column,target table,target column,type,key\n" + rules)
    warehouse = new_db("duckdb")
    dw.consolidate("m.csv", warehouse.dw, sources={"hr": duck.dw})
    assert masked(duck.table("sums")) == ["latest"]
    assert masked(warehouse.table("mapped")) == ["called"]


@thorough
def test_a_nightly_run_masks_a_key_that_a_view_renames(new_db, write, tmp_path):
    source = with_people(new_db("sqlite")).url.database
    entry = f"{{from: '{source}:renamed', key: who, screens: {NO_MINORS}}}"
    write("params/plan.yml", f"warehouse: w.duckdb\nsensitive: [ssn]\ntables:\n  t: {entry}")
    ran = dwtools("run", "nightly")
    assert ran.returncode == 1, ran.stderr
    written = ran.stdout + ran.stderr + "".join(p.read_text() for p in (tmp_path / "reports").rglob("*") if p.is_file())
    assert "who = ***" in written
    assert SSN not in written


@pytest.mark.parametrize("declared_by", ["load", "plan"])
def test_a_timelines_dates_are_masked(duck, write, declared_by):
    rows = frame((1, "a", date(1987, 3, 4)), (1, "b", date(1987, 3, 9)), (1, "c", date(1993, 5, 6)), names="id v seen")
    dw.scd(rows, duck.table("dim"), key="id", effective="seen", sensitive="seen" if declared_by == "load" else ())
    if declared_by == "plan":
        assert "1987" in shown(dw.timeline(duck.table("dim"), 1))
        write("params/plan.yml", "sensitive: [seen]\ntables: {}")
    timeline = dw.timeline(duck.table("dim"), 1)
    text = shown(timeline) + repr(timeline.periods) + timeline.rows._repr_html_()
    assert "1987" not in text and "1993" not in text
    assert [(period["start"], period["end"]) for period in timeline.to_dict()["periods"]] == [
        ("***", "***"),
        ("***", "***"),
        ("***", None),
    ]
    assert text.count("width: 33.3%") == 3
    assert timeline.rows.to_arrow()["dw_valid_from"][0].as_py().year == 1987


@pytest.mark.parametrize("declared_by", ["load", pytest.param("plan", marks=thorough)])
def test_a_pivots_cells_are_masked(duck, write, declared_by):
    staff = frame((1, "north", 87001), (2, "south", 87002), names="id site pay")
    dw.load(staff, duck.table("staff"), key="id", sensitive="pay" if declared_by == "load" else ())
    dw.cube(duck.table("staff"), duck.table("cube"), by="site", measures={"top": "max(pay)", "n": "count(pay)"})
    if declared_by == "plan":
        write("params/plan.yml", "sensitive: [pay]\ntables: {}")
    table = dw.pivot(duck.table("cube"), rows="site")
    assert table.to_dict("list") == {"top": ["***"] * 3, "n": [1, 1, 2]}


@thorough
def test_a_calendars_key_is_as_sensitive_as_its_date(duck):
    dw.date_dimension(duck.table("days"), start="1987-03-01", end="1987-03-09")
    births = frame((1, date(1987, 3, 4)), names="id born")
    lookups = {"born_key": dw.Lookup(duck.table("days"), on="born")}
    dw.fact(births, duck.table("births"), key="id", dimensions=lookups, sensitive="born")
    assert duck.value("SELECT born_key FROM births") == 19870304
    assert "1987" not in duck.table("births")._repr_html_()


def test_an_aggregate_of_what_it_is_ordered_by_is_made_from_that(duck, declared):
    with_people(duck)
    sql = """SELECT mode() WITHIN GROUP (ORDER BY ssn) AS usual, list(age ORDER BY ssn)[1] AS youngest,
        percentile_disc(0.5) WITHIN GROUP (ORDER BY ssn) AS middle FROM people"""
    assert masked(duck.query(sql)) == ["usual", "middle"]
