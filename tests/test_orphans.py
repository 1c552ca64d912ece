"""Loading one table of a source by itself must not leave its parents or children behind in a green run."""

import pytest

import dwtools as dw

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
    assert (part.ok, part.waiting) == (False, ("orders",))
    assert night(resume=True).ok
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


def test_a_plan_sets_how_long_to_wait(write):
    write("params/plan.yml", "warehouse: wh.duckdb\nwait: 2 minutes\ntables: {'mart.duckdb:t': {from: 'a.sqlite:t'}}")
    plan = dw.read_plan()
    (table,) = plan.tables
    assert {plan.warehouse.wait, table.database.wait, table.target.database.wait} == {120}
