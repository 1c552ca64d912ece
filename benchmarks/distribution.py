"""The orders, shared among 100 clients, to 100 workspaces: DuckDB files, and then schemas of the warehouse."""

import shutil

import duckdb

from benchmarks.harness import WORK, generate, once, ready

CLIENTS = 100
FOLDER = WORK / "distribution"
_DATASET = """CREATE TABLE out_orders AS SELECT o_orderkey AS cp__order, o_custkey % {clients} AS x__client_id,
    o_custkey AS r__customer, o_orderstatus AS a__status, o_totalprice AS f__price, o_orderdate AS d__ordered,
    o_comment AS a__comment, o_orderdate::TIMESTAMP AS x__timestamp FROM '{source}'"""
# One row in 100 is edited, and one in 10,000 goes to another client with no new timestamp.
_DAY = """UPDATE out_orders SET f__price = f__price + 1, x__timestamp = TIMESTAMP '2000-01-01' + INTERVAL {day} DAY
    WHERE hash(cp__order, {day}) % 100 = 0;
    UPDATE out_orders SET x__client_id = (x__client_id + 1) % {clients} WHERE hash(cp__order, {day}) % 10000 = 1"""
_DIGEST = "SELECT count(*), sum(hash(cp__order, x__client_id, f__price, x__timestamp)) FROM"


def ours(workspaces, verify):
    dw = ready("dwtools.distribution.distribute", "pandas")

    def work():
        result = dw.distribute(FOLDER / "warehouse.duckdb", workspaces, verify=verify)
        result.check()
        return str(result)

    return work


def _sql(statement, path=FOLDER / "warehouse.duckdb"):
    with duckdb.connect(path) as connection:
        return connection.execute(f"SET enable_progress_bar = false; {statement}").fetchall()


def _check(workspaces):
    for place, client in workspaces.items():
        found = _sql(f"{_DIGEST} {place}out_orders") if place.endswith(".") else _sql(f"{_DIGEST} out_orders", place)
        assert found == _sql(f"{_DIGEST} out_orders WHERE x__client_id = {client}"), place


def run(url=None):
    print(f"1.5 million orders to {CLIENTS} workspaces")
    for kind, spelling in (("files", str(FOLDER / "client_{}.duckdb")), ("schemas", "client_{}.")):
        shutil.rmtree(FOLDER, ignore_errors=True)
        FOLDER.mkdir(parents=True)
        _sql(_DATASET.format(clients=CLIENTS, source=generate("orders")))
        workspaces = {spelling.format(client): client for client in range(CLIENTS)}
        for day, (name, verify) in enumerate(
            (("first run", True), ("a day, verified", True), ("a day, unverified", False))
        ):
            if day:
                _sql(_DAY.format(day=day, clients=CLIENTS))
            timing = once(ours, workspaces, verify)
            print(f"  {kind:8} {name:18} {timing}  {timing.answer}", flush=True)
            if day == 1:
                _check(workspaces)
    shutil.rmtree(FOLDER)
