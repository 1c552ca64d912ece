"""Loading one table of a source by itself must not leave its parents or children behind in a green run."""

import pytest

import dwtools as dw
from dwtools.profiling.keys import is_named_after
from tests.support.helpers import flag

pytestmark = pytest.mark.thorough


def night(select=None, resume=False):
    run = dw.start_run(dw.read_plan().part(select=select), resume=resume)
    run.load()
    return run.finish()


@pytest.mark.parametrize(
    ("kind", "reference"), [("load", "order_id INTEGER"), ("scd", "of INTEGER REFERENCES orders (id)")]
)
def test_the_older_of_a_parent_and_a_child_waits_if_they_disagree(main_db, new_db, write, kind, reference):
    shop = new_db("sqlite")
    shop.run(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY)",
        f"CREATE TABLE items (id INTEGER PRIMARY KEY, {reference})",
        "INSERT INTO orders VALUES (1)",
        "INSERT INTO items VALUES (1, 1), (9, NULL)",
    )
    write("params/connections.yml", f"wh: '{main_db.spelled}'\nshop: '{shop.spelled}'")
    entries = "".join(f"\n  {name}: {{kind: {kind}, from: 'shop:{name}'}}" for name in ("orders", "items"))
    write("params/plan.yml", f"warehouse: wh\ntables:{entries}")
    assert night().ok

    shop.run("INSERT INTO items VALUES (2, 1)")
    assert night("items").ok

    shop.run("INSERT INTO orders VALUES (2)", "INSERT INTO items VALUES (3, 2)")
    part = night("items")
    assert (part.ok, part.waiting, flag(main_db)) == (False, ("orders",), "0")
    assert (night(resume=True).ok, flag(main_db)) == (True, "1")
    assert main_db.rows("SELECT id FROM orders") == [(1,), (2,)]

    shop.run("DELETE FROM items WHERE id = 3", "DELETE FROM orders WHERE id = 2")
    assert night("orders").waiting == ("items",)


def test_what_reads_a_view_waits_for_the_tables_that_the_view_may_read(duck, write):
    dw.load(write("a.csv", "id,n\n1,1\n"), duck.table("a"), key="id")
    duck.run("CREATE VIEW v AS SELECT id, n FROM a")
    tables = "{a: {from: a.csv, key: id}, total: {query: 'SELECT 1 AS id, sum(n) AS n FROM v', key: id}}"
    write("params/plan.yml", f"warehouse: {duck.url.database}\ntables: {tables}")
    assert night().ok
    write("a.csv", "id,n\n1,7\n")
    assert night("a").waiting == ("total",)
    assert night(resume=True).ok
    assert duck.value("SELECT n FROM total") == 7


@pytest.mark.parametrize(
    ("column", "table", "refers"), [("order_id", "orders", True), ("s_id", "s", True), ("amount", "s", False)]
)
def test_a_name_suggests_a_foreign_key(column, table, refers):
    assert is_named_after(column, table, "id") == refers


def test_a_plan_sets_how_long_to_wait(write):
    write("params/plan.yml", "warehouse: wh.duckdb\nwait: 2 minutes\ntables: {'mart.duckdb:t': {from: 'a.sqlite:t'}}")
    plan = dw.read_plan()
    (table,) = plan.tables
    assert {plan.warehouse.wait, table.database.wait, table.target.database.wait} == {120}


def plan(write, warehouse, shop, items=""):
    write("params/connections.yml", f"wh: '{warehouse.spelled}'\nshop: '{shop.spelled}'")
    entries = f"orders: {{from: 'shop:orders'}}, items: {{from: 'shop:items'{items}}}"
    write("params/plan.yml", f"warehouse: wh\ntables: {{{entries}}}")


def test_a_foreign_key_of_two_columns(db, new_db, write):
    shop = db
    shop.run(
        "CREATE TABLE orders (site INTEGER, n INTEGER, PRIMARY KEY (site, n))",
        "CREATE TABLE items (id INTEGER PRIMARY KEY, s INTEGER, o INTEGER, "
        "FOREIGN KEY (s, o) REFERENCES orders (site, n))",
        "INSERT INTO orders VALUES (1, 2), (2, 1)",
        "INSERT INTO items VALUES (1, 1, 2)",
    )
    plan(write, new_db("duckdb"), shop)
    assert night().ok
    shop.run("INSERT INTO items VALUES (2, 2, 1)")
    assert night("items").ok
    shop.run("INSERT INTO orders VALUES (1, 1)", "INSERT INTO items VALUES (3, 1, 1)")
    assert night("items").waiting == ("orders",)


@pytest.mark.parametrize("option", ["", ", missing: keep"])
def test_an_orphan_that_no_load_would_mend_holds_nothing_up(duck, new_db, write, option):
    shop = new_db("sqlite")
    shop.run(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY)",
        "CREATE TABLE items (id INTEGER PRIMARY KEY, order_id INTEGER)",
        "INSERT INTO orders VALUES (1), (2)",
        "INSERT INTO items VALUES (1, 1), (2, 2), (3, 0)",
    )
    plan(write, duck, shop, option)
    night()
    shop.run("DELETE FROM items WHERE id = 2", "DELETE FROM orders WHERE id = 2")
    assert night().ok
    assert night("orders").ok
    assert night("items").ok
    shop.run("INSERT INTO orders VALUES (4)", "INSERT INTO items VALUES (4, 4)")
    assert night("items").waiting == ("orders",)


@pytest.mark.parametrize("reader", ["t", "'mart.duckdb:t'"])
@pytest.mark.parametrize(("made_as", "waits"), [("VIEW", True), ("TABLE", False)])
def test_the_reader_of_a_view_waits_for_what_the_view_may_read(duck, write, reader, made_as, waits):
    dw.load(write("a.csv", "id,n\n1,1\n"), duck.table("a"), key="id")
    duck.run(f"CREATE {made_as} v AS SELECT id, n FROM a")
    write("params/connections.yml", f"wh: '{duck.spelled}'")
    entries = f"a: {{from: a.csv, key: id}}, {reader}: {{from: 'wh:v', key: id}}"
    write("params/plan.yml", f"warehouse: wh\ntables: {{{entries}}}")
    assert night().ok
    write("a.csv", "id,n\n1,7\n")
    assert night("a").waiting == (reader.strip("'"),) * waits


def test_no_column_of_ours_is_taken_for_a_foreign_key(duck, write):
    write("a.csv", "id\n1\n")
    write("params/connections.yml", f"wh: '{duck.spelled}'")
    write(
        "params/plan.yml",
        """warehouse: wh
tables:
  audits: {from: a.csv, key: id}
  b: {from: a.csv, key: id}
  x: {from: 'wh:audits', key: id}
  y: {from: 'wh:b', key: id}""",
    )
    assert night().ok
    assert night("x").ok and night("y").ok
