"""Loading one table of a source by itself must not leave its parents or children behind in a green run."""

import pytest

import dwtools as dw

pytestmark = pytest.mark.thorough


def night(select=None, resume=False):
    run = dw.start_run(dw.read_plan().part(select=select), resume=resume)
    run.load()
    return run.finish()


@pytest.mark.parametrize("kind", ["load", "scd"])
def test_the_older_of_a_parent_and_a_child_waits_if_they_disagree(main_db, new_db, write, kind):
    shop = new_db("sqlite")
    shop.run(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY)",
        "CREATE TABLE items (id INTEGER PRIMARY KEY, order_id INTEGER REFERENCES orders (id))",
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
