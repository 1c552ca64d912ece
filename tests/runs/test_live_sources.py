"""Sources that are written while they are read.

Each write happens at a fixed point of the run: when it says that a load or a verification has ended.
"""

import threading
from contextlib import closing, contextmanager
from functools import partial

import pyarrow as pa
import pytest
import sqlalchemy as sa

import dwtools as dw
from dwtools.capture.log import LogFeed
from dwtools.capture.snapshots import SharedSnapshot
from dwtools.plans.source_snapshots import SourceState
from dwtools.runs import queue
from tests.support.helpers import dwtools

pytestmark = pytest.mark.thorough

HELD = ["sqlite", "postgresql", "mariadb"]  # SQLite in WAL mode
FEEDS = [
    ("sqlite", "audit"),
    ("postgresql", "audit"),
    ("postgresql", "log"),
    ("mariadb", "audit"),
]


class Shop:
    """A source in which each sale, in one transaction, adds an order and its line and raises a counter."""

    def __init__(self, db, wal=True):
        self.db = db
        self.sales = 0
        if db.engine == "sqlite" and wal:
            db.run("PRAGMA journal_mode = WAL")
        db.run(
            "CREATE TABLE orders (id INTEGER PRIMARY KEY)",
            "CREATE TABLE items (id INTEGER PRIMARY KEY)",
            "CREATE TABLE counter (id INTEGER PRIMARY KEY, n INTEGER)",
            "INSERT INTO counter VALUES (1, 0)",
        )
        self.sell()

    def sale(self):
        self.sales += 1
        return [
            f"INSERT INTO orders VALUES ({self.sales})",
            f"INSERT INTO items VALUES ({self.sales})",
            "UPDATE counter SET n = n + 1",
        ]

    def sell(self):
        self.db.run("BEGIN", *self.sale(), "COMMIT")

    def capture(self, how):
        if how == "audit":
            dw.install_audit([self.db.table(name) for name in ("orders", "items", "counter")])


@pytest.fixture
def new_shop(new_db):
    shops = []

    def new(engine, **how):
        shops.append(Shop(new_db(engine), **how))
        return shops[-1]

    yield new
    for shop in shops:
        for slot in dw.slots(shop.db.dw):
            dw.drop_slot(shop.db.dw, slot.name)


@pytest.fixture
def plan(write, duck):
    def plan(shop, orders="", items="", counter=None, settings="", warehouse=duck):
        write("params/connections.yml", f"shop: '{shop.db.spelled}'\nwh: '{warehouse.spelled}'")
        entries = {"orders": orders, "items": items, "counter": counter}
        lines = [f"  our_{n}: {{from: 'shop:{n}', {more}}}" for n, more in entries.items() if more is not None]
        write("params/plan.yml", f"warehouse: wh\nworkers: 1\n{settings}\ntables:\n" + "\n".join(lines))

    return plan


@pytest.fixture
def meanwhile(monkeypatch):
    """Calls a function whenever a run says that a load or a verification has ended, with what it says."""

    @contextmanager
    def meanwhile(act):
        with monkeypatch.context() as patch:
            patch.setattr(queue, "say", act)
            yield

    return meanwhile


def night(**how):
    run = dw.start_run(dw.read_plan(), **how)
    run.load()
    return run.finish()


def history(warehouse):
    return [n for (n,) in warehouse.run("SELECT n FROM our_counter ORDER BY dw_valid_from")]


def repairs(summary):
    return sum(table.repaired for table in summary.tables)


@contextmanager
def connected(db):
    with closing(sa.create_engine(db.url, poolclass=sa.NullPool).raw_connection()) as connection:
        yield connection


def once(act, when):
    done = []

    def maybe(said):
        if said.startswith(when) and not done:
            done.append(act())

    return maybe


# One instant


@pytest.mark.parametrize("engine", HELD)
def test_a_run_reads_its_source_at_one_instant(engine, new_shop, plan, duck, meanwhile):
    shop = new_shop(engine)
    plan(shop, orders="cursor: id", items="split: 2", counter="kind: scd")
    with meanwhile(lambda _: shop.sell()):
        summary = night()
    assert (summary.ok, repairs(summary)) == (True, 0)
    assert (duck.read("our_orders"), duck.read("our_items"), history(duck)) == ([(1,)], [(1,)], [1])


@pytest.mark.parametrize("engine", HELD)
def test_a_source_that_is_the_warehouse_too(engine, new_shop, plan, write, meanwhile):
    shop = new_shop(engine)
    plan(shop, warehouse=shop.db)
    with open("params/plan.yml", "a") as file:  # noqa: PTH123
        file.write("\n  total: {query: 'SELECT count(*) AS n FROM our_items'}\n  twin: {from: 'wh:our_items', key: id}")
    with meanwhile(lambda _: shop.sell()):
        summary = night()
    assert (summary.ok, repairs(summary)) == (True, 0)
    assert [shop.db.read(name) for name in ("our_orders", "our_items", "total", "twin")] == [[(1,)]] * 4


def test_a_source_in_another_schema_of_the_warehouse(new_shop, plan, write, meanwhile):
    shop = new_shop("postgresql")
    plan(shop, warehouse=shop.db)
    tables = "{ours.orders: {from: 'wh:orders'}, ours.items: {from: 'wh:items'}}"
    write("params/plan.yml", f"warehouse: wh\nworkers: 1\ntables: {tables}")
    with meanwhile(lambda _: shop.sell()):
        assert night().ok
    assert shop.db.read("ours.orders") == shop.db.read("ours.items") == [(1,)]


@pytest.mark.parametrize(("engine", "capture"), FEEDS)
def test_feeds_are_read_at_the_same_instant(engine, capture, new_shop, plan, duck, meanwhile):
    shop = new_shop(engine)
    shop.capture(capture)
    plan(shop, orders=f"capture: {capture}", counter=f"kind: scd, capture: {capture}")
    for _ in range(2):
        with meanwhile(lambda _: shop.sell()):
            summary = night()
        assert (summary.ok, repairs(summary)) == (True, 0)
        assert duck.read("our_orders") == duck.read("our_items")
        assert history(duck)[-1] == len(duck.read("our_orders"))
    assert night().ok
    assert history(duck) == list(range(history(duck)[0], shop.sales + 1))


def test_a_log_that_is_read_ahead_never_goes_back_to_an_older_snapshot(new_shop, plan, duck, monkeypatch):
    shop = new_shop("postgresql")
    plan(shop, items=None, counter="kind: scd, capture: log")
    instants = []
    reading = SourceState.reading
    read_whole = LogFeed._whole

    def remembering(instant):
        instants.append(instant)
        return reading(instant)

    def after_another_workers_snapshot(*arguments):
        instants[-1].move_on()
        with instants[-1].reading():
            shop.sell()
        return read_whole(*arguments)

    monkeypatch.setattr(SourceState, "reading", remembering)
    monkeypatch.setattr(LogFeed, "_whole", after_another_workers_snapshot)
    summary = night()
    assert (summary.ok, repairs(summary)) == (True, 0)
    assert (history(duck), duck.read("our_orders")) == ([2], [(1,), (2,)])


def test_a_log_keeps_for_the_next_run_what_its_snapshot_did_not_see(new_shop, plan, duck, meanwhile):
    shop = new_shop("postgresql")
    plan(shop, items="capture: log")
    assert night().ok
    with connected(shop.db) as slow:
        slow.cursor().execute("INSERT INTO orders VALUES (100); INSERT INTO items VALUES (100)")
        shop.db.run("SET synchronous_commit = off", "BEGIN", *shop.sale(), "COMMIT")
        with meanwhile(once(slow.commit, "our_orders")):
            summary = night()
    assert (summary.ok, repairs(summary), duck.read("our_items")) == (True, 0, [(1,), (2,)])
    summary = night()
    assert (summary.tables[1].entry.rows_read, repairs(summary)) == (1, 0)
    assert duck.read("our_items") == duck.read("our_orders") == [(1,), (2,), (100,)]


@pytest.mark.parametrize("engine", ["postgresql", "mariadb"])
def test_a_snapshot_does_not_hold_up_a_change_of_columns(engine, new_shop, plan, duck, meanwhile):
    shop = new_shop(engine)
    plan(shop)
    patience = "SET lock_timeout = '20s'" if engine == "postgresql" else "SET lock_wait_timeout = 20"
    alterations = [f"ALTER TABLE {table} ADD COLUMN v INTEGER" for table in ("orders", "items")]
    with meanwhile(once(lambda: shop.db.run(patience, *alterations), "our_orders")):
        assert night().ok
    assert duck.read("our_items") == [(1, None)]


@pytest.mark.parametrize("engine", ["postgresql", "mariadb"])
def test_a_table_that_is_truncated_and_filled_during_a_run_does_not_seem_empty(engine, new_shop, plan, duck, meanwhile):
    shop = new_shop(engine)
    plan(shop)

    def refill():
        shop.sell()
        shop.db.run("TRUNCATE TABLE items", "INSERT INTO items SELECT id FROM orders")

    with meanwhile(once(refill, "our_orders: equal")):
        summary = night()
    assert (summary.ok, repairs(summary)) == (True, 0)
    assert duck.read("our_orders") == duck.read("our_items") == [(1,), (2,)]


@pytest.mark.parametrize("engine", HELD)
def test_one_failed_read_leaves_the_instant_to_the_others(engine, new_shop, plan, write, duck, meanwhile):
    shop = new_shop(engine)
    plan(shop)
    tables = "{a: {from: 'shop:orders'}, b: {from: shop, query: 'SELECT no FROM orders'}, c: {from: 'shop:items'}}"
    write("params/plan.yml", f"warehouse: wh\nworkers: 1\ntables: {tables}")
    with meanwhile(lambda _: shop.sell()):
        assert [table.loaded for table in night().tables] == [True, False, True]
    assert duck.read("a") == duck.read("c") == [(1,)]


def cut_off(shop):
    """End the connections that dwtools has to the test's own database."""
    others = "datname = current_database() AND usename = user AND pid <> pg_backend_pid()"
    shop.db.run(f"SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity WHERE {others}")


def test_tables_are_loaded_again_when_their_snapshot_is_lost(new_shop, plan, duck, meanwhile):
    shop = new_shop("postgresql")
    plan(shop)
    with open("params/plan.yml", "a") as file:  # noqa: PTH123
        file.write("\n  total: {query: 'SELECT count(*) AS n FROM our_orders'}")
    with meanwhile(once(lambda: (cut_off(shop), shop.sell()), "our_orders: equal")):
        summary = night()
    assert (summary.ok, repairs(summary), summary.flag) == (True, 0, "1")
    assert (duck.read("our_orders"), duck.read("our_items"), duck.read("total")) == ([(1,), (2,)], [(1,), (2,)], [(2,)])


def test_a_snapshot_that_is_always_lost_needs_attention(new_shop, plan, meanwhile):
    shop = new_shop("postgresql")
    plan(shop, orders="verify: false", items="verify: false")
    with meanwhile(lambda _: (cut_off(shop), shop.sell())):
        summary = night()
    assert summary.exit_status == 1
    assert any("lost again and again" in text for table in summary.tables for text in table.attention)


@pytest.mark.parametrize("engine", HELD)
def test_a_resume_does_not_keep_parents_whose_children_it_reads_later(engine, new_shop, plan, duck):
    shop = new_shop(engine)
    plan(shop)
    shop.db.run("ALTER TABLE items RENAME TO away")
    assert night().exit_status == 2
    shop.db.run("ALTER TABLE away RENAME TO items")
    shop.sell()
    assert night(resume=True).ok
    assert duck.read("our_orders") == duck.read("our_items") == [(1,), (2,)]


@pytest.mark.parametrize("engine", HELD)
def test_one_table_is_loaded_and_verified_at_one_instant(engine, new_shop, plan, duck, monkeypatch, tmp_path):
    shop = new_shop(engine)
    plan(shop, orders="cursor: id")
    monkeypatch.setenv("DWTOOLS_JOURNAL", str(tmp_path / "run.jsonl"))  # as under `dwtools load`
    step = dw.plan_table("our_orders")
    step.load()
    shop.sell()
    assert (step.verify().repaired, duck.read("our_orders")) == (0, [(1,)])


# Files, whose writers a snapshot would hold up


@pytest.mark.parametrize("engine", ["sqlite", "duckdb"])
def test_a_file_that_changes_during_a_run_needs_attention(engine, new_shop, plan, duck, meanwhile):
    shop = new_shop(engine, wal=False)
    plan(shop)
    with meanwhile(once(shop.sell, "our_orders: equal")):
        summary = night()
    assert (summary.exit_status, repairs(summary)) == (1, 0)
    assert "may not agree" in summary.tables[1].attention[0]
    assert "verified" not in str(summary)
    assert night().ok
    assert duck.read("our_orders") == duck.read("our_items")


@pytest.mark.parametrize("engine", ["sqlite", "duckdb"])
def test_a_write_to_a_file_after_its_load_is_no_repair(engine, new_shop, plan, duck, meanwhile):
    shop = new_shop(engine, wal=False)
    plan(shop, orders="cursor: id", items=None)
    with meanwhile(once(shop.sell, "our_orders")):
        summary = night()
    assert (summary.ok, repairs(summary), summary.flag) == (True, 0, "1")
    assert summary.tables[0].total("inserted") == 2
    assert duck.rows("SELECT * FROM dw_error_events") == []


def test_a_verification_that_loads_later_writes_needs_attention(new_shop, plan, meanwhile):
    shop = new_shop("sqlite", wal=False)
    plan(shop)
    with meanwhile(once(shop.sell, "our_items")):
        summary = night()
    assert (summary.exit_status, repairs(summary)) == (1, 0)


def test_a_table_that_may_not_agree_says_so_though_a_constraint_holds_a_row(new_shop, plan, duck, meanwhile):
    shop = new_shop("sqlite", wal=False)
    plan(shop)
    duck.run("CREATE TABLE our_items (id BIGINT CHECK (id < 0))")
    with meanwhile(once(shop.sell, "our_orders: equal")):
        items = night().tables[1]
    assert items.held == 2
    assert "may not agree" in items.attention[0]


# Servers that hold no snapshot


@pytest.fixture(params=["generic", "mariadb"])
def unguarded(request, new_shop, plan):
    """A shop whose items name their orders. On MariaDB they are not InnoDB's."""
    shop = new_shop(request.param)
    shop.db.run("ALTER TABLE items ADD order_id INTEGER", "UPDATE items SET order_id = id")
    if request.param == "mariadb":
        shop.db.run("ALTER TABLE items ENGINE = MyISAM")

    def sell():
        shop.sales += 1
        number = shop.sales
        shop.db.run(f"INSERT INTO orders VALUES ({number})", f"INSERT INTO items VALUES ({number}, {number})")

    shop.sell = sell
    plan(shop)
    return shop


def test_a_parent_that_missed_a_write_is_loaded_again(unguarded, duck, meanwhile):
    with open("params/plan.yml", "a") as file:  # noqa: PTH123
        file.write("\n  total: {query: 'SELECT count(*) AS n FROM our_orders'}")
    with meanwhile(once(unguarded.sell, "our_orders: equal")):
        summary = night()
    assert (summary.ok, repairs(summary), summary.flag) == (True, 0, "1")
    assert (duck.read("our_orders"), duck.read("our_items")) == ([(1,), (2,)], [(1, 1), (2, 2)])
    assert duck.read("total") == [(2,)]
    assert "no snapshot could be held" in summary.tables[1].last.unchecked


def test_a_child_that_missed_a_delete_is_loaded_again(unguarded, write, duck, meanwhile):
    def cancel():
        unguarded.db.run("DELETE FROM items WHERE id = 2", "DELETE FROM orders WHERE id = 2")

    unguarded.sell()
    tables = "{our_items: {from: 'shop:items'}, our_orders: {from: 'shop:orders'}}"
    write("params/plan.yml", f"warehouse: wh\nworkers: 1\ntables: {tables}")
    with meanwhile(once(cancel, "our_items: equal")):
        assert night().ok
    assert duck.rows("SELECT id FROM our_items") == duck.read("our_orders")


@pytest.mark.parametrize("unguarded", ["generic"], indirect=True)
def test_a_source_that_always_outruns_its_loads_needs_attention(unguarded, meanwhile):
    def churn(said):
        if "equal to its source" in said:
            unguarded.db.run("DELETE FROM items WHERE id > 1", "DELETE FROM orders WHERE id > 1")
            unguarded.sell()

    with meanwhile(churn):
        summary = night()
    assert summary.exit_status == 1
    assert any("kept changing" in text for table in summary.tables for text in table.attention)
    assert night().ok


def test_an_orphan_of_the_plans_own_making_holds_nothing_up(unguarded, plan, duck):
    unguarded.db.run("ALTER TABLE orders ADD gone INTEGER", "UPDATE orders SET gone = 1")
    unguarded.db.run("INSERT INTO orders VALUES (2, 0)")
    plan(unguarded, orders="deleted: gone")
    assert night().ok
    assert (duck.rows("SELECT id FROM our_orders"), duck.read("our_items")) == ([(2,)], [(1, 1)])


def test_a_write_after_a_whole_read_is_no_repair(unguarded, plan, duck, meanwhile):
    plan(unguarded, orders=None)
    with meanwhile(once(unguarded.sell, "our_items")):
        summary = night()
    assert (summary.ok, repairs(summary), len(duck.read("our_items"))) == (True, 0, 2)


# Repairs, and the order of history


@pytest.mark.parametrize("load", [dw.load, dw.scd])
@pytest.mark.parametrize("engine", HELD)
def test_a_whole_read_of_an_audit_table_undoes_no_repair(engine, load, new_shop, duck):
    shop = new_shop(engine)
    shop.capture("audit")
    tables = (shop.db.table("counter"), duck.table("our_counter"))
    shop.db.run("UPDATE counter_audit SET n = 0")  # as if the change to 1 had made no event
    with pytest.raises(dw.ConfigError, match="Install it again"):
        load(*tables, capture="audit")
    shop.db.run("UPDATE counter SET n = 0")
    load(*tables, capture="audit")
    shop.db.run("UPDATE counter SET n = 1", "UPDATE counter_audit SET n = 0")
    assert dw.reconcile(*tables, repair=True).repaired == 1
    with pytest.raises(dw.ConfigError, match="Install it again"):
        load(*tables, capture="audit", full=True)
    shop.capture("audit")
    assert load(*tables, capture="audit", full=True).ok
    assert duck.rows("SELECT n FROM our_counter") == ([(1,)] if load is dw.load else [(0,), (1,)])


GAPS = [
    ("postgresql", "log", ["ALTER TABLE counter ADD m INTEGER NOT NULL DEFAULT 0"]),
    *((engine, "audit", ["DELETE FROM counter_audit WHERE current_YN = 'N'"]) for engine in HELD),
]


@pytest.mark.parametrize(("engine", "capture", "cause"), GAPS)
def test_lost_changes_need_attention_until_they_are_accepted(engine, capture, cause, new_shop, plan, duck):
    shop = new_shop(engine)
    shop.capture(capture)
    plan(shop, orders=None, items=None, counter=f"kind: scd, capture: {capture}")
    assert night().ok
    shop.sell()
    shop.sell()
    shop.db.run(*cause)
    for _ in range(2):
        (advice,) = night().tables[0].attention
        assert "changes may be lost" in advice and "`-p full true`" in advice
    shop.sell()
    shop.sell()
    accepted = dwtools("load", "our_counter", "-p", "full", "true")
    assert accepted.returncode == 0, accepted.stderr
    assert night().ok
    assert history(duck) == [1, 3, 4, 5]


@pytest.mark.parametrize("is_run", [False, True])
def test_a_full_load_loses_no_change_of_a_log(is_run, new_shop, plan, duck, monkeypatch):
    def sell_and_confirm(*arguments):
        """Two sales follow each commit of a load."""
        shop.sell()
        shop.sell()
        confirm(*arguments)

    shop = new_shop("postgresql")
    plan(shop, orders=None, items=None, counter="kind: scd, capture: log, full: true")
    night()
    shop.sell()
    shop.sell()
    confirm = LogFeed.confirm
    with monkeypatch.context() as patch:
        patch.setattr(LogFeed, "confirm", sell_and_confirm)
        assert night().ok if is_run else dw.plan_table("our_counter").load().ok
    assert night().ok
    assert history(duck) == list(range(1, shop.sales + 1))


def test_a_full_load_says_that_it_passed_over_changes_whose_load_halted(new_shop, duck):
    shop = new_shop("postgresql")
    dw.load(pa.table({"id": [1, 3]}), duck.table("allowed"), key="id")
    screen = {"type": "reference", "column": "n", "to": "allowed.id", "action": "halt"}
    load = partial(dw.scd, shop.db.table("counter"), duck.table("our_counter"), capture="log", screens=screen)
    load()
    shop.sell()
    shop.sell()
    assert "History may lack the changes that waited in the log" in load(full=True).notes[0]
    assert history(duck) == [1, 3]


@pytest.mark.parametrize("is_run", [False, True])
def test_a_full_load_of_an_interrupted_log_takes_no_row_back(is_run, new_shop, plan, duck, monkeypatch):
    def sell_and_read(*arguments):
        shop.sell()
        return read(*arguments)

    shop = new_shop("postgresql")
    plan(shop, orders=None, items=None, counter="kind: scd, capture: log, full: true")
    night()
    shop.db.run("ALTER TABLE counter ADD m INTEGER DEFAULT 0")
    read = LogFeed.read
    with monkeypatch.context() as patch:
        patch.setattr(LogFeed, "read", sell_and_read)
        assert night().ok if is_run else dw.plan_table("our_counter").load().ok
    assert dw.plan_table("our_counter", full=False).load().ok
    assert history(duck) == sorted(set(history(duck)))
    assert history(duck)[-1] == shop.sales


@pytest.mark.parametrize(("engine", "capture"), [*FEEDS, ("sqlite without WAL", "audit")])
def test_a_repair_by_hand_is_not_ahead_of_the_feed(engine, capture, new_shop, duck):
    shop = new_shop(engine.split()[0], wal=engine == "sqlite")
    shop.capture(capture)
    source = shop.db.table("counter")
    dimension = duck.table("our_counter")
    dw.scd(source, dimension, capture=capture)
    shop.sell()
    shop.sell()
    assert dw.reconcile(source, dimension, repair=True).repaired == 0
    shop.sell()
    dw.scd(source, dimension, capture=capture)
    assert history(duck) == [1, 2, 3, 4]


@pytest.mark.parametrize("engine", HELD[1:])
@pytest.mark.parametrize("is_full", [False, True])
def test_a_repair_comes_before_a_change_that_was_written_but_not_committed(engine, is_full, new_shop, duck):
    shop = new_shop(engine)
    shop.capture("audit")
    tables = (shop.db.table("counter"), duck.table("our_counter"))
    dw.scd(*tables, capture="audit")
    shop.db.run("UPDATE counter_audit SET n = 0")  # as if the change to 1 had made no event
    duck.run("UPDATE our_counter SET n = 0")
    with sa.create_engine(shop.db.url, poolclass=sa.NullPool).begin() as slow:
        slow.exec_driver_sql("UPDATE counter SET n = 2")
        assert dw.reconcile(*tables, repair=True).repaired == 1
    dw.scd(*tables, capture="audit", full=is_full)
    assert history(duck) == [0, 1, 2]
    dw.scd(*tables, capture="audit", full=True)
    assert history(duck) == [0, 1, 2]
    assert dw.reconcile(*tables, repair=True).repaired == 0


def test_a_repair_from_a_snapshot_that_is_ahead_of_the_feed_stays_after_its_events(new_shop, duck):
    shop = new_shop("postgresql")
    shop.capture("audit")
    dimension = duck.table("our_counter")
    dw.scd(shop.db.table("counter"), dimension, capture="audit")
    shop.sell()
    shop.sell()
    with closing(SharedSnapshot.take(shop.db.dw)) as frozen:
        assert dw.reconcile(frozen.table("counter"), dimension, repair=True).repaired == 1
    dw.scd(shop.db.table("counter"), dimension, capture="audit")
    assert history(duck) == [1, 2, 3]


@pytest.mark.parametrize("minutes", [-10, 10])
def test_a_repair_is_dated_by_the_clock_that_dates_the_events(minutes, new_shop, plan, duck, monkeypatch):
    shop = new_shop("sqlite")
    clock = f"(strftime('%Y-%m-%d %H:%M:%f', 'now', '{minutes} minutes') || '000')"
    monkeypatch.setattr("dwtools.dialects.triggers.SQLiteLayer.clock", clock)  # a source whose clock is wrong
    shop.capture("audit")
    plan(shop, orders=None, items=None, counter="kind: scd, capture: audit")
    assert night().ok
    shop.sell()
    assert repairs(night()) == 0

    triggers = shop.db.run("SELECT name, sql FROM sqlite_master WHERE type = 'trigger' AND tbl_name = 'counter'")
    shop.db.run(*(f"DROP TRIGGER {name}" for name, _ in triggers))
    shop.sell()
    shop.db.run(*(sql for _, sql in triggers))
    assert repairs(night()) == 1
    assert duck.rows("SELECT n FROM our_counter WHERE dw_is_current") == [(3,)]

    shop.sell()
    assert repairs(night()) == 0
    assert history(duck) == [1, 2, 3, 4]


def test_history_keeps_its_order_when_our_clock_is_set_back(new_shop, plan, duck):
    shop = new_shop("sqlite")
    plan(shop, orders=None, items=None, counter="kind: scd")
    assert night().ok
    earlier = "+ INTERVAL 1 HOUR"  # as if that night's clock had been an hour ahead
    duck.run(
        f"UPDATE our_counter SET dw_valid_from = dw_valid_from {earlier}",
        f"UPDATE dw_snapshots SET taken_at = taken_at {earlier}",
        "UPDATE dw_dimensions SET " + ", ".join(f"{n} = {n} {earlier}" for n in ("settled_at", "latest")),
    )
    shop.sell()
    assert night().ok
    assert history(duck) == [1, 2]


# Changes that the snapshot cannot show


@pytest.mark.parametrize("engine", HELD[1:])
@pytest.mark.parametrize(
    "migration",
    [
        [
            "ALTER TABLE counter ADD m INTEGER",
            "UPDATE counter SET m = n",
            "ALTER TABLE counter DROP n",
            "ALTER TABLE counter RENAME COLUMN m TO n",
        ],
        [
            "INSERT INTO spare SELECT * FROM counter",
            "ALTER TABLE counter RENAME TO former",
            "ALTER TABLE spare RENAME TO counter",
        ],
    ],
    ids=["column", "table"],
)
def test_a_migration_during_the_run_invents_no_history(engine, migration, new_shop, plan, duck, meanwhile):
    shop = new_shop(engine)
    shop.db.run("CREATE TABLE spare (id INTEGER PRIMARY KEY, n INTEGER)")
    plan(shop, items=None, counter="kind: scd", settings="retry_wait: 0")
    night()
    with meanwhile(once(lambda: shop.db.run(*migration), "our_orders")):
        assert night().ok
    assert history(duck) == [1]


@pytest.mark.parametrize("engine", HELD[1:])
@pytest.mark.parametrize("read", ["counter", "outer_view", "SELECT * FROM inner_view"])
def test_a_table_that_is_swapped_at_once_under_a_snapshot_is_not_read_as_empty(engine, read, new_shop):
    db = new_shop(engine).db
    views = [
        "CREATE OR REPLACE VIEW inner_view AS SELECT * FROM counter",
        "CREATE OR REPLACE VIEW outer_view AS SELECT * FROM inner_view",
    ]
    db.run("CREATE TABLE spare (id INTEGER PRIMARY KEY, n INTEGER)", *views)
    with db.dw.snapshot() as frozen:
        assert frozen.table("orders").to_arrow().num_rows == 1
        assert frozen.query("SELECT table_name FROM information_schema.tables").to_arrow().num_rows > 1
        db.run("INSERT INTO spare SELECT * FROM counter", "ALTER TABLE counter RENAME TO former")
        db.run("ALTER TABLE spare RENAME TO counter", *views)
        with pytest.raises(dw.TransientError, match="altered while a snapshot was held"):
            (frozen.query if " " in read else frozen.table)(read).to_arrow()


def test_a_run_does_not_take_a_table_back_behind_a_load_by_hand(new_shop, plan, duck, meanwhile):
    def load_by_hand():
        shop.sell()
        by_hand = threading.Thread(target=lambda: dw.scd(shop.db.table("counter"), duck.table("our_counter")))
        by_hand.start()
        by_hand.join()

    shop = new_shop("sqlite")
    plan(shop, items=None, counter="kind: scd", settings="retry_wait: 0")
    night()
    shop.sell()
    with meanwhile(once(load_by_hand, "our_orders")):
        assert night().ok
    assert history(duck) == [1, 3]


@pytest.mark.parametrize("is_warehouse", [False, True])
def test_one_database_has_one_instant_under_any_names(is_warehouse, new_shop, write, duck, meanwhile):
    shop = new_shop("postgresql")
    warehouse = shop.db if is_warehouse else duck
    write("params/connections.yml", f"x: '{shop.db.spelled}'\ny: '{shop.db.spelled}'\nwh: '{warehouse.spelled}'")
    shop.db.run("CREATE TABLE head_raw AS TABLE orders", "CREATE TABLE line_raw AS TABLE items")
    tables = "{head: {from: 'x:head_raw', key: id}, line: {from: 'y:line_raw', key: id}}"
    write("params/plan.yml", f"warehouse: wh\nworkers: 1\ntables: {tables}")
    with meanwhile(
        once(lambda: shop.db.run("INSERT INTO head_raw VALUES (2); INSERT INTO line_raw VALUES (2)"), "head")
    ):
        assert night().ok
    assert warehouse.read("head") == warehouse.read("line") == [(1,)]
