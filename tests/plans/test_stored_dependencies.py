"""What a run learns from its databases of how its tables depend on each other."""

from functools import partial
from pathlib import Path

import duckdb
import pytest

import dwtools as dw
from tests.support.helpers import flag

SALES = "sales: {from: sales.csv, key: id}"
RAW = "raw: {from: sales.csv, key: id}"
PLACES = "places: {kind: scd, from: places.csv, key: id, missing: delete}"
FACT = "f: {kind: fact, from: sales.csv, key: id%s}"
LOOKUP = ", dimensions: {place_key: {table: places, on: place}}"
BY_CITY = "by_city: {kind: aggregate, from: 'wh:f', by: [place_key.city], measures: {total: sum(amount)}}"


@pytest.fixture
def night(main_db, write):
    return nights_in(main_db, write)


@pytest.fixture
def duck_night(duck, write):
    return nights_in(duck, write)


def nights_in(db, write):
    def night(*entries, file="plan", **part):
        write(f"params/{file}.yml", "warehouse: wh\nworkers: 1\ntables:\n" + "".join(f"  {e}\n" for e in entries))
        run = dw.start_run(dw.read_plan(f"params/{file}.yml").part(**part))
        run.load()
        return run.finish()

    write("params/connections.yml", f"wh: '{db.spelled}'\n")
    write("sales.csv", "id,place,amount\n1,1,10\n2,2,20\n")
    write("places.csv", "id,city\n1,Leeds\n")
    return night


def total_of(source, name="total"):
    return f"{name}: {{query: 'SELECT 1 AS id, sum(amount) AS amount FROM {source}', key: id}}"


def statuses(summary):
    return {table.name: table.status for table in summary.tables}


@pytest.mark.thorough
def test_a_table_follows_those_behind_the_views_that_it_reads(main_db, night, write):
    assert night(SALES, "middle: {from: 'wh:sales', key: id}").ok
    main_db.run("CREATE VIEW v1 AS SELECT * FROM sales", "CREATE VIEW v2 AS SELECT * FROM middle")
    main_db.run("CREATE VIEW v3 AS SELECT * FROM v2")
    write("sales.csv", "id,place,amount\n1,1,500\n2,2,20\n")
    last_first = (total_of("v3"), "copy: {from: 'wh:total', key: id}", "middle: {from: 'wh:v1', key: id, adopt: true}")
    assert night(*last_first, SALES).ok
    assert (main_db.value("SELECT amount FROM copy"), flag(main_db)) == (520, "1")


@pytest.mark.parametrize("is_in_view", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_a_query_that_calls_a_function_follows_the_other_tables(main_db, night, write, is_in_view):
    bodies = {
        "duckdb": "CREATE MACRO sold() AS (SELECT sum(amount) FROM sales)",
        "postgresql": "CREATE FUNCTION sold() RETURNS numeric AS 'SELECT sum(amount) FROM sales' LANGUAGE sql",
        "mariadb": "CREATE FUNCTION sold() RETURNS BIGINT READS SQL DATA RETURN (SELECT sum(amount) FROM sales)",
    }
    if main_db.engine not in bodies:
        pytest.skip("It stores no functions")
    assert night(SALES, RAW).ok
    main_db.run(bodies[main_db.engine])
    write("sales.csv", "id,place,amount\n1,1,500\n2,2,20\n")
    total = "total: {query: 'SELECT 1 AS id, sold() AS amount', key: id}"
    if is_in_view:
        main_db.run("CREATE VIEW v AS SELECT sold() AS amount", "CREATE VIEW w AS SELECT * FROM raw")
        total = total_of("v")
    sales = "sales: {from: 'wh:w', key: id, adopt: true}" if is_in_view else SALES
    assert night(total, sales, RAW).ok
    assert main_db.value("SELECT amount FROM total") == 520


def make_function(db, name, table, is_dynamic=False):
    """Make a function that gives a table's total. A dynamic one puts the table's name together as it runs."""
    query = f"SELECT sum(amount) FROM {table}"
    parts = f"'SELECT sum(amount) FROM {table[:2]}' || '{table[2:]}'"
    statements = {
        ("duckdb", False): f"CREATE MACRO {name}() AS ({query})",
        ("duckdb", True): f"CREATE MACRO {name}() AS (SELECT * FROM query({parts}))",
        ("postgresql", False): f"CREATE FUNCTION {name}() RETURNS numeric AS $$ BEGIN RETURN ({query}); END $$",
        ("postgresql", True): f"""CREATE FUNCTION {name}() RETURNS numeric AS
            $$ DECLARE n numeric; BEGIN EXECUTE {parts} INTO n; RETURN n; END $$""",
        ("mariadb", False): f"CREATE FUNCTION {name}() RETURNS BIGINT READS SQL DATA RETURN ({query})",
    }
    if (db.engine, is_dynamic) not in statements:
        pytest.skip("It stores no such functions")
    db.run(statements[db.engine, is_dynamic] + (" LANGUAGE plpgsql" if db.engine == "postgresql" else ""))


def result_of(function, name):
    return f"{name}: {{query: 'SELECT 1 AS id, {function}() AS amount', key: id}}"


CHAIN = (result_of("sum_first", "second"), result_of("sum_sales", "first"), SALES)


def make_chain(db, night, is_dynamic):
    """Make two functions, by which `second` reads `first`, and that `sales`. The plan has them last first."""
    for count, table in enumerate(("sales", "first"), 1):
        assert night(*CHAIN[-count:]).ok
        make_function(db, f"sum_{table}", table, is_dynamic)


@pytest.mark.thorough
def test_tables_that_read_each_other_through_functions_load_in_order(main_db, night, write):
    make_chain(main_db, night, is_dynamic=False)
    write("sales.csv", "id,place,amount\n1,1,500\n2,2,20\n")
    assert night(*CHAIN).ok
    assert (main_db.value("SELECT amount FROM second"), flag(main_db)) == (520, "1")

    write("sales.csv", "id,place,amount\n1,1,600\n2,2,20\n")
    for name in ("sales", "second", "first"):
        dw.plan_table(name).load()
    assert (main_db.value("SELECT amount FROM second"), flag(main_db)) == (520, "0")


@pytest.mark.thorough
def test_a_table_whose_inputs_cannot_be_told_halts_until_they_are_stated(main_db, night, write):
    make_chain(main_db, night, is_dynamic=True)
    write("sales.csv", "id,place,amount\n1,1,500\n2,2,20\n")
    summary = night(*CHAIN)
    assert statuses(summary) == {"sales": "verified", "second": "halted", "first": "verified"}
    assert "does not show whether it reads first" in "".join(table.failure for table in summary.tables)

    write("sales.csv", "id,place,amount\n1,1,600\n2,2,20\n")
    assert night(CHAIN[0].replace("key:", "after: FIRST, key:"), *CHAIN[1:]).ok
    assert main_db.value("SELECT amount FROM second") == 620


def test_after_names_only_tables_of_the_plan(night):
    with pytest.raises(dw.ConfigError, match=r"no table 'sale'.*sales"):
        night(SALES, RAW.replace("key:", "after: [sale], key:"))


@pytest.mark.thorough
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_removed_entry_that_is_read_through_a_function_halts_by_hand_too(main_db, night, is_dynamic):
    assert night(SALES).ok
    make_function(main_db, "sum_sales", "sales", is_dynamic)
    assert statuses(night(CHAIN[1], RAW)) == {"raw": "verified", "first": "halted"}
    table = dw.plan_table("first")
    for work in (table.load, table.reconcile, dw.plan_table("first", dry_run=True).load):
        with pytest.raises(dw.HaltError, match=r"sales(, which)? has left the plan"):
            work()
    assert night(CHAIN[1].replace("key:", "after: [], key:"), RAW).ok


@pytest.mark.thorough
@pytest.mark.parametrize("earlier", ["a part", "another plan", "disabled"])
def test_a_load_by_hand_of_an_entry_does_not_take_its_table_over(duck_night, earlier):
    assert duck_night(SALES, total_of("sales")).ok
    if earlier == "a part":
        duck_night(SALES, total_of("sales"), select="total")
    elif earlier == "another plan":
        duck_night(RAW, file="other")
    else:
        duck_night(SALES.replace("}", ", enabled: false}"), total_of("sales"))
    assert dw.plan_table("sales").load().ok
    assert statuses(duck_night(total_of("sales"))) == {"total": "halted"}


@pytest.mark.thorough
def test_a_reader_of_a_mart_that_has_left_the_plan_halts(duck_night):
    copy = "copy: {from: 'mart.duckdb:sales', key: id}"
    assert duck_night(SALES.replace("sales:", "'mart.duckdb:sales':"), copy).ok
    load_by_a_program = partial(dw.load, "sales.csv", dw.connect("mart.duckdb").table("sales"), key="id")
    load_by_a_program()
    assert statuses(duck_night(SALES, copy)) == {"sales": "verified", "copy": "halted"}
    load_by_a_program()
    assert duck_night(SALES, copy).ok


def test_a_view_may_take_the_name_of_a_renamed_entry(duck, duck_night):
    assert duck_night(SALES, RAW).ok
    duck.run("DROP TABLE sales", "CREATE VIEW sales AS SELECT * FROM raw")
    assert duck_night(total_of("sales"), RAW).ok


@pytest.mark.thorough
def test_a_fact_follows_the_dimension_of_a_lookup_that_was_left_out(main_db, night, write):
    assert night(FACT % LOOKUP, BY_CITY, PLACES).ok
    write("places.csv", "id,city\n1,Leeds\n2,Hull\n")
    assert night(FACT % "", BY_CITY, PLACES).ok
    assert main_db.rows("SELECT city, total FROM by_city ORDER BY 1") == [("Hull", 20), ("Leeds", 10)]


@pytest.mark.parametrize("read", ["sales", "sales_view"])
@pytest.mark.thorough
def test_a_table_that_reads_a_renamed_entry_halts(main_db, night, write, read):
    assert night(SALES).ok
    main_db.run("CREATE VIEW sales_view AS SELECT * FROM sales")
    assert night(SALES, total_of(read)).ok
    assert dw.plan_table("sales").load().ok
    write("sales.csv", "id,place,amount\n1,1,500\n2,2,20\n")
    renamed = SALES.replace("sales:", "orders:")
    for _ in range(2):
        summary = night(renamed, total_of(read))
        assert (statuses(summary), flag(main_db)) == ({"orders": "verified", "total": "halted"}, "0")
        assert "it reads sales, which has left the plan" in str(summary.tables[-1].last.message)

    assert night(renamed, total_of(read), SALES.replace("}", ", enabled: false}")).ok
    assert main_db.value("SELECT amount FROM total") == 30


def test_a_fact_whose_dimension_has_left_the_plan_halts(night):
    assert night(PLACES, FACT % LOOKUP).ok
    assert statuses(night(FACT % LOOKUP)) == {"f": "halted"}


@pytest.mark.thorough
@pytest.mark.parametrize("meanwhile", ["nothing", "a copy of the project", "a move", "a program's load"])
def test_a_removed_entry_that_was_only_loaded_by_hand_halts_its_reader(duck, write, meanwhile):
    def in_project(folder, *entries):
        write(f"{folder}/params/connections.yml", f"wh: '{duck.spelled}'")
        write(f"{folder}/sales.csv", "id,amount\n1,10\n")
        return write(f"{folder}/params/plan.yml", f"warehouse: wh\ntables: {{{', '.join(entries)}}}")

    plan = in_project("old", SALES, total_of("sales"))
    assert dw.plan_table("sales", plan=plan).load().ok
    assert dw.plan_table("total", plan=plan).load().ok
    unrelated = in_project("unrelated", total_of("sales", "mine"))
    if meanwhile == "a move":
        Path("old").rename("new")
        assert dw.plan_table("total", plan="new/params/plan.yml").load().ok
    elif meanwhile == "a program's load":
        dw.load("old/sales.csv", duck.table("sales"), key="id")
    plan = in_project("new" if meanwhile in ("a copy of the project", "a move") else "old", total_of("sales"))
    with pytest.raises(dw.HaltError, match="it reads sales, which has left the plan"):
        dw.plan_table("total", plan=plan).load()
    assert dw.plan_table("mine", plan=unrelated).load().ok


@pytest.mark.thorough
def test_an_entry_that_is_renamed_together_with_its_plan_s_file_halts_its_reader(duck_night):
    assert duck_night(SALES, total_of("sales")).ok
    assert duck_night(total_of("sales"), file="reports").ok  # another plan, as long as the first is there
    assert duck_night(SALES, total_of("sales")).ok
    Path("params/plan.yml").unlink()
    assert statuses(duck_night(RAW, total_of("sales"), file="nightly"))["total"] == "halted"


@pytest.mark.thorough
def test_a_left_out_lookup_follows_its_dimension_s_new_name(duck_night):
    assert duck_night(PLACES, FACT % LOOKUP).ok
    assert duck_night(FACT % "", PLACES.replace("places: {", "towns: {renamed_from: places, ")).ok


@pytest.mark.thorough
def test_a_fact_from_another_source_halts_if_its_dimension_has_left_the_plan(duck_night):
    assert duck_night(PLACES, FACT % LOOKUP).ok
    assert dw.plan_table("f", source="sales.csv").load().ok
    duck_night(FACT % LOOKUP)
    with pytest.raises(dw.HaltError, match="it reads places, which has left the plan"):
        dw.plan_table("f", source="sales.csv").load()


@pytest.mark.thorough
def test_a_lookup_that_left_the_plan_with_its_dimension_halts_until_its_column_is_dropped(main_db, night):
    assert night(PLACES, FACT % LOOKUP).ok
    (fact,) = night(FACT % "").tables
    assert "its column place_key is still looked up in places" in str(fact.last.message)
    main_db.run("ALTER TABLE f DROP COLUMN place_key")
    assert night(FACT % "").ok


@pytest.mark.parametrize("keeper", ["another plan", "a program"])
@pytest.mark.thorough
def test_a_table_that_something_else_now_loads_may_be_read(main_db, night, write, keeper):
    assert night(SALES, total_of("sales")).ok
    assert not night(total_of("sales")).ok
    write("sales.csv", "id,place,amount\n1,1,500\n2,2,20\n")
    if keeper == "a program":
        dw.load("sales.csv", main_db.table("sales"), key="id")
    else:
        night(SALES, file="other")
    assert night(total_of("sales")).ok
    assert main_db.value("SELECT amount FROM total") == 520


@pytest.mark.thorough
def test_what_reads_a_view_of_a_table_with_hidden_inputs_does_not_halt_it(duck, duck_night):
    assert duck_night(SALES).ok
    make_function(duck, "sum_sales", "sales", is_dynamic=True)
    assert duck_night(*CHAIN[1:]).ok
    duck.run("CREATE VIEW v AS SELECT * FROM first")
    assert duck_night(total_of("v"), *CHAIN[1:]).ok


def test_another_environment_s_tables_have_not_left_the_plan(duck_night, write, monkeypatch):
    write("params/connections.production.yml", "wh: production.duckdb\n")
    with monkeypatch.context() as patch:
        patch.setenv("DWTOOLS_ENV", "production")
        assert duck_night(SALES).ok
    assert duck_night("sales: {from: 'production.duckdb:sales', key: id}").ok


@pytest.mark.thorough
@pytest.mark.parametrize("read", ["sales", "sales_view"])
def test_a_mapping_follows_the_plan_s_tables_that_it_reads(duck, duck_night, write, read):
    write("map.csv", MAP_HEADING + mapped("wh", read, "sold"))
    mapping = "m: {kind: consolidate, from: map.csv}"
    assert duck_night(SALES).ok
    duck.run("CREATE VIEW sales_view AS SELECT * FROM sales")
    write("sales.csv", "id,place,amount\n1,1,500\n2,2,20\n")
    assert duck_night(mapping, SALES).ok
    assert duck.value("SELECT sum(amount) FROM sold") == 520
    assert duck_night(mapping, SALES, select="sales").ok
    write("sales.csv", "id,place,amount\n1,1,600\n2,2,20\n")
    assert duck_night(mapping, SALES, select="sales").waiting == ("sold",)
    assert statuses(duck_night(mapping, RAW))["sold"] == "halted"


@pytest.mark.thorough
def test_a_reader_of_a_mart_halts_though_the_plan_has_another_name(duck_night):
    copy = "copy: {from: 'mart.duckdb:sales', key: id}"
    assert duck_night(SALES.replace("sales:", "'mart.duckdb:sales':"), copy).ok
    Path("params/plan.yml").unlink()
    assert statuses(duck_night(copy, file="nightly"))["copy"] == "halted"


@pytest.mark.thorough
def test_an_entry_can_leave_a_plan_that_is_in_no_file(duck, write):
    def night(name):
        tables = {name: {"from": "sales.csv", "key": "id"}, "copy": {"from": "wh:sales", "key": "id"}}
        run = dw.start_run(dw.read_plan(warehouse="wh", tables=tables))
        run.load()
        return statuses(run.finish())["copy"]

    nights_in(duck, write)
    assert [night("sales"), night("orders")] == ["verified", "halted"]


MAP_HEADING = "source,table,column,target table,target column,type,key\n"


def mapped(source, table, target):
    return f"{source},{table},id,{target},{target}_id,,x\n{source},{table},amount,{target},amount,integer,\n"


def order_in_a_run():
    return [table.name for table in dw.read_plan().with_available_dependencies().tables]


@pytest.mark.parametrize(
    ("entries", "order"),
    [
        (
            ["c: {from: sales.csv, screens: [{type: reference, column: id, to: p.id}]}", "p: {from: 'wh:staged'}"],
            ["p", "c"],
        ),
        (["c: {from: sales.csv, screens: [{type: reference, column: id, to: seen.id}]}", SALES], ["sales", "c"]),
        (
            [PLACES.replace("}", ", marts: [mart.duckdb]}"), (FACT % LOOKUP).replace("sales.csv", "'wh:staged'")],
            ["places", "f", "mart.duckdb:places"],
        ),
        (["r: {from: 'wh:sold_crosswalk'}", "m: {kind: consolidate, from: map.csv}"], ["sold", "r"]),
        (["m: {kind: consolidate, from: map.csv}", "staged: {from: 'wh:sold_retired'}"], ["staged", "sold"]),
        (
            [
                PLACES,
                FACT % f"{LOOKUP}, screens: [{{type: reference, column: id, to: p.id}}]",
                "p: {from: 'wh:places'}",
            ],
            ["places", "p", "f"],
        ),
    ],
    ids=[
        "a screen's parent",
        "a parent that is a view",
        "inferred members",
        "a crosswalk",
        "a user's own table",
        "a cycle",
    ],
)
def test_what_is_known_decides_the_order_before_what_is_guessed(duck, duck_night, write, entries, order):
    duck.run("CREATE TABLE staged (id INT)", "CREATE TABLE sales (id INT)", "CREATE VIEW seen AS FROM sales")
    write("map.csv", MAP_HEADING + mapped("wh", "staged", "sold"))
    write("params/plan.yml", f"warehouse: wh\ntables: {{{', '.join(entries)}}}")
    assert order_in_a_run() == order


@pytest.mark.thorough
def test_a_mapping_follows_the_views_of_each_database_that_it_reads(duck, duck_night, write):
    in_mart = SALES.replace("sales:", "'mart:sales':")
    write("params/connections.yml", f"wh: '{duck.spelled}'\nmart: mart.duckdb\n")
    assert duck_night(RAW, in_mart).ok
    with duckdb.connect("mart.duckdb") as mart:
        mart.execute("CREATE VIEW seen AS FROM sales")
    write("map.csv", MAP_HEADING + mapped("wh", "raw", "one") + mapped("mart", "seen", "two"))
    entries = ("m: {kind: consolidate, from: map.csv}", RAW, in_mart)
    assert duck_night(*entries).ok
    write("sales.csv", "id,place,amount\n1,1,500\n2,2,20\n")
    assert "two" in duck_night(*entries, select="mart:sales").waiting


@pytest.mark.thorough
def test_a_mapping_that_reads_its_own_table_through_a_view_halts(duck, duck_night, write):
    duck.run("CREATE TABLE one (id INT)", "CREATE VIEW seen AS FROM one")
    write("map.csv", MAP_HEADING + mapped("wh", "raw", "one") + mapped("wh", "seen", "two"))
    summary = duck_night("m: {kind: consolidate, from: map.csv}", RAW)
    assert "split it in two" in next(str(table.last.message) for table in summary.tables if table.name == "one")
    write("map.csv", MAP_HEADING + mapped("wh", "raw", "one") + mapped("wh", "one", "two"))
    with pytest.raises(dw.ConfigError, match=r"has a cycle.*split it in two"):
        dw.read_plan()


def test_a_dimensions_reader_never_misses_the_members_of_a_fact_with_hidden_inputs(duck, duck_night):
    duck.run("CREATE TABLE sales AS SELECT 1 AS amount")
    make_function(duck, "sum_sales", "sales", is_dynamic=True)
    fact = FACT.replace("from: sales.csv", "query: 'SELECT sum_sales() AS id, 7 AS place'")
    reader = "r: {query: 'SELECT id FROM places', key: id}"
    summary = duck_night(PLACES, reader, fact % LOOKUP)
    assert "Add after:" in next(str(table.last.message) for table in summary.tables if table.name == "f")
    assert not summary.ok
    duck_night(PLACES, reader, fact % f"{LOOKUP}, after: []")
    assert duck.rows("SELECT id FROM r WHERE id = 7") == [(7,)]
