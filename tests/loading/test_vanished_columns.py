"""A column that leaves its source never gives a green run with stale values."""

import json

import pytest

import dwtools as dw
from tests.support.helpers import counts, frame

PLAN = """
warehouse: wh
tables:
  orders: {{from: "shop:orders", key: id{orders}}}
  revenue: {{query: "SELECT 1 AS id, CAST(sum(amount) AS DECIMAL(9)) AS total FROM orders", key: id{revenue}}}
  places: {{query: "SELECT id, city FROM orders", key: id}}
"""


@pytest.fixture
def shop(new_db):
    shop = new_db("sqlite")
    shop.run("CREATE TABLE orders (id INTEGER PRIMARY KEY, amount INTEGER, city TEXT)")
    shop.run("INSERT INTO orders VALUES (1, 10, 'Leeds'), (2, 20, 'York')")
    return shop


@pytest.fixture
def night(db, shop, write):
    write("params/connections.yml", f"wh: '{db.spelled}'\nshop: '{shop.spelled}'")

    def night(orders="", revenue=""):
        write("params/plan.yml", PLAN.format(orders=orders, revenue=revenue))
        run = dw.start_run()
        run.load()
        summary = run.finish()
        return summary, {table.name: table for table in summary.tables}

    return night


@pytest.mark.thorough
def test_a_renamed_column_fails_its_readers_until_the_plan_says_so(db, shop, night):
    assert night()[0].ok
    shop.run("ALTER TABLE orders RENAME amount TO amount_usd", "INSERT INTO orders VALUES (3, 490, 'Hull')")
    for _ in range(2):
        summary, tables = night()
        assert (summary.exit_status, summary.flag) == (2, "0")
        assert "'amount'" in tables["orders"].attention[0]
        assert "orders.amount" in tables["revenue"].failure
        assert not tables["places"].needs_attention
    assert "needs attention" in str(dw.status())
    summary, _ = night(orders=", rename: {amount_usd: amount}")
    assert (summary.exit_status, summary.flag) == (0, "1")
    assert db.value("SELECT total FROM revenue") == 520
    shop.run("UPDATE orders SET amount_usd = 11 WHERE id = 1")
    assert night(orders=", rename: {amount_usd: amount}")[0].ok
    assert db.rows("SELECT amount, amount_usd FROM orders") == [(11, 11), (20, 20), (490, 490)]
    assert dw.lineage().upstream("orders.amount", influences=False).reached == {"shop:orders.amount_usd": "value"}


@pytest.mark.thorough
def test_a_gone_column_still_fails_its_readers(db, shop, night):
    night()
    shop.run("ALTER TABLE orders DROP amount")
    summary, tables = night(orders=", gone: amount")
    assert not tables["orders"].needs_attention
    assert tables["revenue"].status == "halted"
    summary, _ = night(revenue=", gone: amount")
    assert summary.ok
    assert db.value("SELECT total FROM revenue") == 30


@pytest.fixture
def orders(duck):
    """A table whose column `amount` has vanished."""
    dw.load(frame((1, 10, "Leeds"), names="id amount city"), duck.table("orders"), key="id")
    result = dw.load(frame((1, "York"), names="id city"), duck.table("orders"), key="id")
    assert not result.ok
    return duck.table("orders")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id, amount FROM orders",
        "SELECT id FROM main.ORDERS WHERE Amount > 5",
        "WITH o AS (SELECT * FROM orders) SELECT id, amount * 2 AS twice FROM o",
        "SELECT id, COLUMNS('amo.*') FROM orders",
    ],
)
def test_a_query_of_a_stale_column_halts(duck, orders, new_db, sql):
    mart = new_db("sqlite")
    with pytest.raises(dw.HaltError, match=r"orders\.amount"):
        dw.load(duck.query(sql), mart.table("t"), key="id")
    assert "t" not in mart.dw.tables()


def test_other_kinds_of_load_halt_on_a_stale_column(duck, orders):
    with pytest.raises(dw.HaltError, match=r"orders\.amount"):
        dw.aggregate(orders, duck.table("agg"), by="city", measures={"total": "sum(amount)"})
    dw.scd(frame((10, "ten")), duck.table("dim"), key="id")
    with pytest.raises(dw.HaltError, match=r"orders\.amount"):
        dw.fact(orders, duck.table("f"), key="id", dimensions={"k": dw.Lookup(duck.table("dim"), on="amount")})
    assert dw.aggregate(orders, duck.table("agg"), by="city", measures={"orders": "count(*)"}).ok


@pytest.mark.parametrize("sql", [None, "SELECT * FROM orders"])
def test_a_copy_of_a_stale_column_is_stale(duck, orders, sql):
    source = duck.query(sql) if sql else orders
    assert not dw.load(source, duck.table("copy"), key="id").ok
    dw.load(frame((1, "York"), names="id city"), orders, key="id", gone="amount")
    assert dw.load(source, duck.table("copy"), key="id").ok
    with pytest.raises(dw.HaltError, match=r"copy\.amount"):
        dw.load(duck.query("SELECT id, amount + 1 AS n FROM copy"), duck.table("t"), key="id")


def test_gone_is_remembered_and_dropping_the_column_does_as_well(duck, orders):
    now = frame((1, "York"), names="id city")
    assert not dw.reconcile(now, orders).ok
    assert dw.load(now, orders, key="id", gone="amount").ok
    assert dw.load(now, orders, key="id").ok
    assert not dw.load(frame((1,), names="id"), orders, key="id").ok
    duck.run("ALTER TABLE orders DROP city")
    assert dw.load(frame((1,), names="id"), orders, key="id").ok


@pytest.mark.parametrize("answer", [{"full": True}, {"rename": {"total": "amount"}}])
def test_a_gone_that_was_left_in_place_does_not_excuse_a_renaming(duck, orders, answer):
    how = {"key": "id", "missing": "delete", "gone": "amount"}
    assert dw.load(frame((1, "York"), names="id city"), orders, **how).ok
    assert dw.load(frame((1, 11, "York"), names="id amount city"), orders, **how).ok
    renamed = frame((1, 12, "York"), names="id total city")
    for result in (dw.load(renamed, orders, **how), dw.load(renamed, orders, **how), dw.reconcile(renamed, orders)):
        assert "load once with full=True" in result.attention[0]
    assert dw.load(renamed, orders, **how, **answer).ok
    assert dw.load(renamed, orders, **how, rename=answer.get("rename", {})).ok
    assert duck.value("SELECT amount FROM orders") == (12 if "rename" in answer else 11)


def test_a_gone_that_was_left_in_place_does_not_let_a_dimension_guess(duck):
    how = {"key": "id", "missing": "delete", "gone": "city"}
    dw.scd(frame((1, "Leeds"), names="id city"), duck.table("dim"), **how)
    renamed = frame((1, "York"), names="id town")
    with pytest.raises(dw.HaltError, match=r"lost the column 'city'.*full=True"):
        dw.scd(renamed, duck.table("dim"), **how)
    assert dw.scd(renamed, duck.table("dim"), **how, full=True).ok
    assert dw.scd(renamed, duck.table("dim"), **how).ok


def test_a_column_that_comes_back_in_news_leaves_earlier_rows_incomplete(duck, orders):
    news = frame((2, 20, "Hull"), names="id amount city")
    assert "loaded without it" in dw.load(news, orders, key="id", missing="keep").attention[0]
    assert not dw.load(news, orders, key="id", missing="keep", full=True).ok
    whole = frame((1, 11, "York"), (2, 20, "Hull"), names="id amount city")
    assert dw.load(whole, orders, key="id", missing="delete").ok
    assert duck.read("orders") == [(1, 11, "York"), (2, 20, "Hull")]


@pytest.mark.parametrize("how", [{"missing": "keep"}, {"cursor": "id"}], ids=["keep", "cursor"])
def test_a_column_that_comes_back_does_not_mend_a_row_that_has_left_the_source(duck, shop, how):
    def load(columns, **more):
        shop.run("DROP VIEW IF EXISTS shown", f"CREATE VIEW shown AS SELECT {columns} FROM orders")
        return dw.load(shop.query("SELECT * FROM shown"), duck.table("t"), key="id", **how, **more)

    load("id, amount")
    shop.run("INSERT INTO orders VALUES (3, 520, 'Hull')")
    load("id")
    shop.run("DELETE FROM orders WHERE id = 3")
    for _ in range(2):
        assert "loaded without it" in load("id, amount").attention[0]
    assert load("id, amount", gone="amount").ok


def test_a_dated_change_that_came_without_a_column_leaves_it_incomplete(duck):
    duck.run("CREATE TABLE t AS SELECT 1 AS id, DATE '2026-01-01' AS day, 10 AS amount")
    how = {"key": "id", "effective": "day"}
    dw.scd(duck.table("t"), duck.table("dim"), **how)
    duck.run("ALTER TABLE t DROP amount", "UPDATE t SET day = '2026-01-02'")
    dw.scd(duck.table("t"), duck.table("dim"), **how)
    duck.run("ALTER TABLE t ADD amount INTEGER", "UPDATE t SET id = 2, amount = 5")
    assert "loaded without it" in dw.scd(duck.table("t"), duck.table("dim"), **how).attention[0]


@pytest.mark.parametrize("order", ["123", "132", "312", "231"])
def test_a_snapshot_that_lacks_a_column_between_two_that_have_it_needs_attention_in_any_order(duck, order):
    rows = {"1": ("a", "gold"), "2": ("b",), "3": ("c", "silver"), "4": ("c", "silver")}

    def load(day, **how):
        snapshot = frame((1, *rows[day]), names="id v" if day == "2" else "id v tier")
        return dw.scd(snapshot, duck.table("dim"), key="id", missing="delete", as_of=f"2026-01-0{day}", **how)

    for result in [load(day) for day in order + "4"][2:]:
        assert "'tier' is back" in result.attention[0]
    assert load("4", gone="tier").ok


def test_an_adopted_tables_own_columns_need_no_attention_but_a_narrower_query_does(duck):
    duck.run("CREATE TABLE t (id INT, v INT, note TEXT)", "INSERT INTO t VALUES (1, 1, 'mine')")
    assert dw.load(duck.query("SELECT 1 AS id, 2 AS v"), duck.table("t"), key="id", adopt=True).ok
    result = dw.load(duck.query("SELECT 1 AS id"), duck.table("t"), key="id", adopt=True)
    assert ["'v'" in text for text in result.attention] == [True]


def test_a_dimension_keeps_one_history_across_a_renaming(db):
    dim, how = db.table("dim"), {"key": "id", "missing": "delete"}
    dw.scd(frame((1, "Leeds"), names="id city"), dim, as_of="2026-02-01", **how)
    renamed = frame((1, "York"), names="ref town")
    with pytest.raises(dw.HaltError, match="lost the column 'city'"):
        dw.scd(renamed, dim, as_of="2026-03-01", rename={"ref": "id"}, **how)
    how["rename"] = {"ref": "id", "town": "city"}
    assert dw.scd(renamed, dim, as_of="2026-03-01", **how).ok
    assert dw.scd(frame((1, "Bath"), names="id city"), dim, as_of="2026-01-01", **how).ok
    assert db.run("SELECT city FROM dim ORDER BY dw_valid_from") == [("Bath",), ("Leeds",), ("York",)]
    assert dw.reconcile(renamed, dim).ok


def test_an_older_snapshot_need_not_have_todays_columns(duck):
    dim, today = duck.table("dim"), frame((1, "a", "b"), names="id v w")
    dw.scd(today, dim, key="id", as_of="2026-02-01")
    assert dw.scd(frame((1, "a")), dim, key="id", as_of="2026-01-01").ok
    assert not dw.scd(frame((1, "a")), dim, key="id", as_of="2026-03-01").ok


def test_renamed_keys_and_cursors_are_read_in_ranges(duck, shop):
    how = {"rename": {"id": "order_id", "amount": "n"}, "cursor": "n", "split": 2}
    assert counts(dw.load(shop.table("orders"), duck.table("t"), **how)) == {"inserted": 2}
    shop.run("UPDATE orders SET amount = 30 WHERE id = 1")
    result = dw.load(shop.table("orders"), duck.table("t"), **how)
    assert (result.mode, result.watermark) == ("incremental", 30)
    assert duck.rows("SELECT order_id, n FROM t") == [(1, 30), (2, 20)]


@pytest.mark.thorough
def test_a_renamed_column_that_an_event_lacks_keeps_its_value(duck, new_db):
    source = new_db("postgresql")
    source.run(
        "CREATE TABLE t (id INT PRIMARY KEY, n INT, body TEXT)",
        "ALTER TABLE t ALTER body SET STORAGE EXTERNAL",
        "INSERT INTO t VALUES (1, 1, repeat('x', 9000))",
    )
    how = {"capture": "log", "rename": {"body": "note"}}
    dw.load(source.table("t"), duck.table("t"), **how)
    source.run("UPDATE t SET n = 2")
    assert dw.load(source.table("t"), duck.table("t"), **how).mode == "incremental"
    assert duck.rows("SELECT n, length(note) FROM t") == [(2, 9000)]
    for slot in dw.slots(source.dw):
        dw.drop_slot(source.dw, slot.name)


def test_a_renamed_sensitive_column_stays_masked(duck):
    rows = frame(("900-11-0001", "x"), names="ssn n")
    dw.load(rows.select(["ssn"]), duck.table("people"), key="ssn", sensitive="ssn")
    result = dw.load(rows, duck.table("t"), key="ref", rename={"ssn": "ref"}, types={"n": "integer"})
    assert "900-11" not in json.dumps(result.to_dict())


@pytest.mark.parametrize(
    ("rename", "message"), [({"vv": "w"}, "'vv'"), ({"v": "ID"}, "two columns"), ({"v": "dw__x"}, "reserved")]
)
def test_a_wrong_renaming_is_refused(duck, rename, message):
    with pytest.raises(dw.Error, match=message):
        dw.load(frame((1, "a")), duck.table("t"), key="id", rename=rename)


def test_a_column_that_vanished_under_format_1_needs_attention(duck, orders):
    memory = json.loads(duck.value("SELECT memory FROM dw_watermarks"))
    del memory["filled"], memory["vanished"]
    duck.run(f"UPDATE dw_watermarks SET memory = '{json.dumps(memory)}'")
    assert "'amount'" in dw.load(frame((1, "York"), names="id city"), orders, key="id").attention[0]


def test_a_stale_column_is_followed_through_views(db, duck):
    dw.load(frame((1, 10, "Leeds"), names="id amount city"), db.table("orders"), key="id")
    db.run(
        "CREATE VIEW plain (id, paid, city) AS SELECT id, amount, city FROM orders",
        "CREATE VIEW doubled AS SELECT id, city, paid * 2 AS twice FROM plain",
        "CREATE VIEW large AS SELECT id FROM plain WHERE paid > 5",
    )
    dw.load(frame((1, "York"), names="id city"), db.table("orders"), key="id")
    for source in (db.table("doubled"), db.table("large"), db.query("SELECT id, paid FROM plain")):
        with pytest.raises(dw.HaltError, match=r"orders\.amount"):
            dw.load(source, duck.table("t"), key="id")
    assert "'paid'" in dw.load(db.table("plain"), duck.table("copy"), key="id").attention[0]
    assert dw.load(db.query("SELECT id, city FROM doubled"), duck.table("t"), key="id").ok


def test_a_drop_folders_files_may_have_every_column_renamed(duck, write):
    for id in (1, 2):
        write("in/sales.csv", f"Nr,Kunde\n{id},a\n")
        dw.load("in/", duck.table("t"), key="id", missing="keep", rename={"Nr": "id", "Kunde": "customer"})
    assert duck.rows("SELECT id, customer FROM t") == [(1, "a"), (2, "a")]


def test_a_copy_by_cursor_is_refilled_when_its_stale_column_is_mended(duck):
    def night(rows, **how):
        dw.load(rows, duck.table("staged"), key="id", **how)
        return dw.load(duck.table("staged"), duck.table("copy"), key="id", cursor="n")

    night(frame((1, 10, 1), (2, 20, 2), names="id amount n"))
    renamed = frame((1, 11, 3), (2, 20, 4), names="id usd n")
    assert not night(renamed).ok
    assert night(renamed, rename={"usd": "amount"}).ok
    assert duck.rows("SELECT amount FROM copy") == [(11,), (20,)]


def test_versions_that_were_written_while_a_column_was_missing_need_attention(duck):
    def scd(rows, day, **how):
        return dw.scd(rows, duck.table("dim"), key="id", as_of=f"2026-03-0{day}", **how)

    scd(frame((1, "Leeds", "Leeds"), names="id city town"), 2)
    moved = frame((1, "York"), names="id town")
    assert not scd(moved, 3).ok
    assert "loaded without it" in scd(moved, 4, rename={"town": "city"}).attention[0]
    assert scd(moved, 5, rename={"town": "city"}, gone="city").ok
    with pytest.raises(dw.HaltError, match="gained another"):  # an older snapshot, with an older name
        scd(frame((1, "Bath"), names="id place"), 1)


def test_a_dimension_of_a_stale_copy_is_told_to_mend_that(duck):
    dw.load(frame((1, 10), names="id amount"), duck.table("staged"), key="id")
    dw.scd(duck.table("staged"), duck.table("dim"), key="id")
    dw.load(frame((1, 11), names="id usd"), duck.table("staged"), key="id")
    with pytest.raises(dw.HaltError, match=r"stale in .*staged"):
        dw.scd(duck.table("staged"), duck.table("dim"), key="id")
    dw.load(frame((1, 11), names="id usd"), duck.table("staged"), key="id", rename={"usd": "amount"})
    assert dw.scd(duck.table("staged"), duck.table("dim"), key="id").ok
    assert duck.rows("SELECT amount FROM dim") == [(10,), (11,)]


def test_a_column_that_comes_back_before_any_row_changed_is_whole(duck):
    def scd(day, *row, names):
        return dw.scd(frame(row, names=names), duck.table("dim"), key="id", as_of=f"2026-03-0{day}")

    scd(1, 1, "Leeds", 1, names="id city n")
    assert not scd(2, 1, 1, names="id n").ok
    assert not scd(3, 1, 1, names="id n").ok
    assert scd(4, 1, "York", 1, names="id city n").ok
    assert duck.rows("SELECT city FROM dim") == [("Leeds",), ("York",)]


@pytest.mark.parametrize("load", [dw.load, dw.scd])
def test_the_news_do_not_fill_in_a_column_that_comes_back(duck, load):
    load(frame((1, "Leeds"), (2, "York"), names="id city"), duck.table("t"), key="id", missing="delete")
    load(frame((1,), (2,), names="id"), duck.table("t"), key="id", missing="delete")
    result = load(frame((2, "Hull"), names="id city"), duck.table("t"), key="id", missing="keep")
    assert "'city' is back" in result.attention[0]


def test_a_renamed_sensitive_column_halts_rather_than_lose_its_masking(db):
    options = {"key": "id", "sensitive": "ssn"}
    dw.load(frame((1, "canary"), names="id ssn"), db.table("t"), **options)
    renamed = frame((1, "canary"), (2, "canary 2"), names="id tax_id")
    with pytest.raises(dw.HaltError, match="lacks the sensitive column 'ssn' and has 1 new column"):
        dw.load(renamed, db.table("t"), key="id")
    assert dw.load(renamed, db.table("t"), rename={"tax_id": "ssn"}, **options).ok
    assert "canary" not in dw.profile(db.table("t"))._repr_html_()


def test_a_sensitive_column_may_be_renamed_over_two_nights(duck):
    dw.load(frame((1, "canary"), names="id ssn"), duck.table("t"), key="id", sensitive="ssn")
    dw.load(frame((1,), names="id"), duck.table("t"), key="id")
    with pytest.raises(dw.HaltError, match="lacks the sensitive column 'ssn'"):
        dw.load(frame((1, "canary"), names="id tax_id"), duck.table("t"), key="id")


def test_a_sensitive_column_that_is_gone_for_good_lets_others_come(duck):
    dw.load(frame((1, "canary"), names="id ssn"), duck.table("t"), key="id", sensitive="ssn")
    assert dw.load(frame((1, "Leeds"), names="id city"), duck.table("t"), key="id", gone="ssn").ok


@pytest.mark.parametrize(("type", "column"), [("type6", "dw_current_city"), ("type3", "dw_previous_city")])
def test_the_columns_that_repeat_a_vanished_one_are_stale_too(duck, type, column):
    dw.scd(frame((1, "Leeds", 1), names="id city v"), duck.table("d"), key="id", **{type: "city"})
    dw.scd(frame((1, 2)), duck.table("d"), key="id", gone="city", **{type: "city"})
    reader = duck.query(f"SELECT dw_key AS id, {column} AS city FROM d")
    with pytest.raises(dw.HaltError, match=f"it reads d.{column}, whose values are stale.* gone='city'"):
        dw.load(reader, duck.table("copy"), key="id")
    assert dw.load(reader, duck.table("copy"), key="id", gone="city").ok
