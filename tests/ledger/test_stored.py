"""What earlier versions stored still opens and goes on, and what a later one stored is refused.

Each archive in tests/stored is a project after two nights, which tests/stored/write.py describes.
"""

import csv
import hashlib
import json
import shutil
import tarfile
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import pytest
import sqlalchemy as sa

import dwtools as dw
from tests.stored.write import BY_PATIENT, HASH_KEY, HERE, WORKSPACES, at_source, night, write
from tests.support.databases import Db, in_order, rows_of
from tests.support.helpers import counts, flag

TABLES = {
    "payers": [(1, "Harbor", 310), (3, "Hill", 12)],
    "agg_city": [(None, 40), ("Bath", 0), ("Leeds", Decimal("10.25")), ("York", Decimal("20.50"))],
    "agg_patient": [(1, 2), (2, 1)],
    "north.out_sites": [(1, "north", "n1")],
}


@pytest.fixture(scope="module", params=sorted(HERE.glob("*.tar.xz")), ids=lambda path: path.name)
def unpacked(request, tmp_path_factory):
    with tarfile.open(request.param) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian's Python 3.11.2 has none
        archive.extractall(folder := tmp_path_factory.mktemp("stored"))
    return folder


@pytest.fixture
def wh(unpacked, tmp_path, monkeypatch):
    shutil.copytree(unpacked, tmp_path, dirs_exist_ok=True)
    monkeypatch.setenv("DWTOOLS_HASH_KEY", HASH_KEY)
    return duckdb_at(tmp_path / "warehouse.duckdb")


def duckdb_at(path):
    return Db("duckdb", sa.URL.create("duckdb", database=str(path)))


def contents(wh):
    """Every row of every table but the ledger's, with its surrogate and audit keys."""
    listed = "SELECT table_schema || '.' || table_name FROM information_schema.tables WHERE table_name NOT LIKE 'dw_%'"
    with duckdb.connect(wh.url.database) as own:
        names = own.execute(listed).fetchall()
        return {name: in_order(rows_of(own.sql(f"FROM {name}").to_arrow_table())) for (name,) in names}


def history(wh, table, column):
    versions = f"SELECT id, {column}, strftime(dw_valid_from, '%m-%d') FROM {table} WHERE dw_placeholder IS NULL"
    return wh.run(f"{versions} ORDER BY id, dw_valid_from")


def star(wh):
    return wh.rows(
        "SELECT f.id, coalesce(city, dw_placeholder) FROM fact_visit f JOIN dim_patient ON dw_key = patient_key"
    )


def test_it_opens_whole(wh):
    assert {name: wh.read(name) for name in TABLES} == TABLES
    assert history(wh, "dim_patient", "city") == [(1, "Leeds", "01-01"), (1, "York", "02-01"), (2, "Bath", "01-01")]
    assert star(wh) == [(1, "Leeds"), (2, "York"), (3, "Bath"), (4, "inferred")]
    status = dw.status(dw.read_plan())
    assert (status.run.status, flag(wh)) == ("finished", "1")
    assert dw.trace(wh.table("visits"), 4).rows[0].load.plan_entry["cursor"] == "updated_at"

    saved = json.loads(Path("backup/manifest.json").read_text())
    rows = {table["name"]: table["rows"] for table in saved["databases"][0]["tables"]}
    own = "runs watermarks error_events suspended audit screenings corrections files row_hashes dimensions snapshots "
    own += "lookups redirects aggregates shared_keys sensitive observed_dim_patient positions_cards stale_agg_patient"
    assert [name for name in own.split() if not rows.get(f"dw_{name}")] == []  # the archive exercises each of these
    assert (saved["user_name"], wh.rows("SELECT DISTINCT user_name FROM dw_log")) == ("etl", [("etl",)])


def test_stored_hashes_equal_new_ones(wh):
    with Path("hashes.csv").open(newline="") as file:
        stored = [(int(row["id"]), row["dw_hash"]) for row in csv.DictReader(file)]
    assert stored == in_order(rows_of(dw.row_hash(wh.table("visits"), key="id").to_arrow()))
    control = json.loads(Path("hashes.csv.control.json").read_text())
    assert (control["rows"], control["sha256"]) == (4, hashlib.sha256(Path("hashes.csv").read_bytes()).hexdigest())
    assert wh.read("cards") == [(1, dw.hash_value("900-11-0001"))]

    night(dw.read_plan(warehouse="new.duckdb").part(select="visits"))
    fresh = duckdb_at("new.duckdb").rows("FROM dw_row_hashes")
    assert (len(fresh), fresh) == (4, wh.rows("FROM dw_row_hashes"))


@pytest.mark.thorough
def test_a_rerun_changes_no_row(wh):
    before = contents(wh)
    results = {table.name: table.load() for table in dw.read_plan().tables}
    assert wh.value("SELECT format FROM dw_ledger") == 3
    assert (results["visits"].mode, results["visits"].read, results["cards"].read) == ("incremental", 1, 0)
    assert [row.key for row in results["payers"].first_held] == ['{"id":2}']
    assert dw.distribute(wh.dw, WORKSPACES).ok
    assert contents(wh) == before


@pytest.mark.thorough
def test_a_further_night_goes_on_from_it(wh):
    keys = wh.rows("SELECT dw_key, id, city, dw_valid_from FROM dim_patient WHERE dw_placeholder IS NULL")
    people = wh.rows("SELECT person_id, lower(name) FROM person")
    at_source("""
        INSERT INTO moves VALUES (7, 1, '2024-02-10', 'Ely'), (8, 9, '2024-01-01', 'Bath');
        INSERT INTO visits VALUES (5, 1, '2024-03-03', 5.01, '2024-03-03 09:00:00');
        INSERT INTO cards VALUES (2, '900-11-0003');""")
    write("payers.csv", "id,name,members\n1,Harbor,310\n2,Zoë's Fund,7\n3,Hill,12x\n")
    write("wards/2024-03-10.csv", "id,team\nA,pink\nB,blue\n")
    write("east/people.csv", "id,name\ne0,Al New\ne1,Ann Ito\ne2,ANN ITO\ne3,Bo Ray\n")
    run = night()

    assert not any(check.repaired for check in run.checks.values())  # so the loads themselves were right
    visits = run.results["visits"]
    assert (counts(visits), visits.watermark) == ({"inserted": 1, "unchanged": 1}, datetime(2024, 3, 3, 9))
    assert counts(run.results["cards"]) == {"inserted": 1}
    assert wh.read("cards") == [(1, dw.hash_value("900-11-0001")), (2, dw.hash_value("900-11-0003"))]
    assert (run.results["payers"].held, wh.read("payers")[1:]) == (0, [(2, "Zoë's Fund", 7), (3, "Hill", 12)])

    # The returns to York and to red are known only from what the dimensions remembered.
    moves = [(1, "Leeds", "01-01"), (1, "York", "02-01"), (1, "Ely", "02-10"), (1, "York", "03-01")]
    moves += [(2, "Bath", "01-01"), (9, "Bath", "01-01")]
    assert history(wh, "dim_patient", "city") == history(wh, "finance.dim_patient", "city") == moves
    assert history(wh, "dim_ward", "team") == [
        *[("A", "red", "03-01"), ("A", "pink", "03-10"), ("A", "red", "03-20")],
        *[("B", "blue", "03-01"), ("B", "green", "03-20")],
    ]
    assert set(keys) < set(wh.run("SELECT dw_key, id, city, dw_valid_from FROM dim_patient"))
    assert star(wh) == [(1, "Leeds"), (2, "Ely"), (3, "Bath"), (4, "Bath"), (5, "York")]
    charges = {"Bath": "40", "Ely": "20.50", "Leeds": "10.25", "York": "5.01"}
    assert wh.read("agg_city") == [(city, Decimal(amount)) for city, amount in charges.items()]
    stale = dw.aggregate(wh.table("fact_visit"), wh.table("agg_patient"), **BY_PATIENT)
    assert (stale.mode, wh.read("agg_patient")) == ("incremental", [(1, 3), (2, 1), (9, 1)])
    assert wh.rows("SELECT person_id, lower(name) FROM person") == [*people, (3, "al new")]
    assert dw.trail(wh.dw, head="backup/manifest.json").ok


def test_its_log_verifies(wh):
    trail = dw.trail(wh.dw, head="backup/manifest.json", last=1000)
    assert (trail.ok, trail.waiting) == (True, 0)
    assert {"run", "load", "verification", "correction", "export", "backup"} <= {e.action for e in trail.entries}


@pytest.mark.thorough
def test_its_backup_restores(wh):
    before = contents(wh)
    Path("warehouse.duckdb").unlink()
    assert dw.restore("backup", "warehouse").ok
    assert contents(wh) == before
    assert dw.trail(wh.dw, head="backup/manifest.json").ok
    assert dw.plan_table("visits").load().mode == "incremental"


def later(table, column, name):
    """A later version may lay the rest out in any way, so only the number is there."""
    return f"""UPDATE {table} SET {column} = '{{"format": 99}}' WHERE table_name = '{name}'"""


def load(name):
    return lambda wh: dw.plan_table(name).load()


LATER = {
    "ledger, backed up": ("UPDATE dw_ledger SET format = 99", lambda wh: dw.backup("again")),
    "position": (later("dw_watermarks", "description", "person_records"), load("person_records")),
    "position, repaired": (
        later("dw_watermarks", "description", "visits"),
        lambda wh: dw.reconcile(dw.connect("ehr").table("visits"), wh.table("visits"), repair=True),
    ),
    "dimension": (later("dw_dimensions", "memory", "dim_patient"), load("dim_patient")),
    "dimension, looked up": (later("dw_dimensions", "memory", "dim_patient"), load("fact_visit")),
    "lookup": (later("dw_lookups", "memory", "fact_visit"), load("fact_visit")),
    "lookup, re-keyed": (later("dw_lookups", "memory", "fact_visit"), load("dim_patient")),
    "aggregate, told": (
        later("dw_aggregates", "memory", "agg_city") + "; UPDATE visits SET charge = 1 WHERE id = 1",
        load("fact_visit"),
    ),
    "aggregate": (later("dw_aggregates", "memory", "agg_city"), load("agg_city")),
    "log": ("UPDATE dw_log SET format = 99", load("visits")),
}


@pytest.mark.parametrize("name", LATER)
def test_a_later_format_is_refused(wh, name):
    edit, use = LATER[name]
    wh.run(edit)
    at_source("UPDATE visits SET charge = 99, updated_at = '2024-04-01 00:00:00'")
    with pytest.raises(dw.ConfigError, match="Upgrade dwtools"):
        use(wh)
    assert wh.value("SELECT max(charge) FROM visits") == 40


def test_a_later_audit_layer_is_neither_read_nor_replaced(wh):
    cards = (clinic := dw.connect("ehr")).table("cards")
    (state,) = (name for name in clinic.tables() if name.endswith("_state"))
    at_source(f"UPDATE {state} SET signature = '99:x'")
    for use in (dw.plan_table("cards").load, lambda: dw.install_audit(cards)):
        with pytest.raises(dw.ConfigError, match="Upgrade dwtools"):
            use()
