"""Writes the project that tests/ledger/test_stored.py opens, as this version stores it: python tests/stored/write.py

Run it once for each release that changes a stored format, and keep the earlier archives. All the data is made up.
"""

import os
import re
import socket
import sqlite3
import tarfile
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import openpyxl

import dwtools as dw

HERE = Path(__file__).resolve().parent
HASH_KEY = "a made-up secret for made-up cards"
WORKSPACES = {"north.": "north", "south.": "south"}
BY_PATIENT = {"by": "patient_id", "measures": {"visits": "count(*)"}}
FILES = {
    "params/connections.yml": "ehr: clinic.sqlite\nwarehouse: warehouse.duckdb\n",
    "params/plan.yml": """\
warehouse: warehouse
tables:
  visits:
    from: "ehr:visits"
    cursor: updated_at
    screens: [{type: sql, id: charged, condition: charge > 0}]
    verify: {transient: [charge]}
  cards: {from: "ehr:cards", capture: audit, hashed: number, verify: false}
  payers: {from: payers.csv, key: id, missing: delete, types: {members: integer}, verify: false}
  dim_patient: {kind: scd, from: "ehr:moves", key: id, effective: since, cursor: entry, type7: true, marts: [finance.]}
  dim_ward: {kind: scd, from: wards/, key: id, missing: delete, verify: false}
  fact_visit:
    kind: fact
    from: "warehouse:visits"
    key: id
    at: day
    dimensions: {patient_key: {table: dim_patient, on: patient_id}}
    verify: false
  agg_city:
    kind: aggregate
    from: "warehouse:fact_visit"
    by: patient_key.city
    measures: {charges: sum(charge)}
    verify: false
  staff:
    kind: consolidate
    from: params/mapping.csv
    sources: {east: east/}
    missing: delete
    dedupe: {person: {exact: name, match: false}}
    verify: false
""",
    "params/mapping.csv": "source,table,column,target table,target column,type,key\n"
    "east,people,id,person,person_id,,x\neast,people,name,person,name,text,\n",
    "east/people.csv": "id,name\ne1,Ann Ito\ne2,ANN ITO\ne3,Bo Ray\n",
    "payers.csv": "id,name,members\n1,Harbor,310\n2,Zoë's Fund,many\n3,Hill,12x\n",
    "wards/2024-03-01.csv": "id,team\nA,red\nB,blue\n",
    "sites.csv": "cp__id,x__client_id,a__room\n1,north,n1\n1,south,s1\n",
}


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")


def at_source(script):
    with closing(sqlite3.connect("clinic.sqlite")) as clinic:
        clinic.executescript(script)


def night(plan=None):
    run = dw.start_run(plan or dw.read_plan())
    run.load()
    summary = run.finish()
    assert summary.exit_status < 2, (summary, summary.attention)
    return run


def play():
    for name, text in FILES.items():
        write(name, text)
    at_source("""
        CREATE TABLE visits (id INT PRIMARY KEY, patient_id INT, day DATE, charge NUMERIC(9,2), updated_at TIMESTAMP);
        CREATE TABLE cards (id INT PRIMARY KEY, number TEXT);
        CREATE TABLE moves (entry INT, id INT, since DATE, city TEXT);
        INSERT INTO visits VALUES (1, 1, '2024-01-15', 10.25, '2024-03-01 09:00:00'),
            (2, 1, '2024-02-15', 20.50, '2024-03-01 10:00:00'), (3, 2, '2024-02-15', 0, '2024-03-01 11:00:00');
        INSERT INTO cards VALUES (1, '900-11-0001'), (2, '900-11-0002');
        INSERT INTO moves VALUES (1, 1, '2024-01-01', 'Leeds'), (2, 1, '2024-02-01', 'York'),
            (3, 2, '2024-01-01', 'Bath'), (4, 2, '2024-02-01', 'Hull');""")
    dw.install_audit(dw.connect("ehr").table("cards"))
    night()
    wh = dw.connect("warehouse")
    dw.aggregate(wh.table("fact_visit"), wh.table("agg_patient"), **BY_PATIENT)  # the next night leaves it stale

    # Patient 1 is seen again unchanged, patient 2's versions merge, and patient 9 is inferred.
    at_source("""
        INSERT INTO moves VALUES (5, 1, '2024-03-01', 'York'), (6, 2, '2024-02-01', 'Bath');
        INSERT INTO visits VALUES (4, 9, '2024-03-02', 40.00, '2024-03-02 09:00:00.000001');
        DELETE FROM cards WHERE id = 2;""")
    write("wards/2024-03-20.csv", "id,team\nA,red\nB,green\n")
    book = openpyxl.load_workbook(dw.export_held(wh.table("payers"), "held.xlsx"))
    next(cell for row in book.active for cell in row if cell.value == "12x").value = 12
    book.save("held.xlsx")
    dw.plan_table("payers", corrected="held.xlsx").load()
    Path("held.xlsx").unlink()
    night()

    dw.load("sites.csv", wh.table("out_sites"), key=["cp__id", "x__client_id"])
    assert dw.distribute(wh, WORKSPACES).ok
    dw.propagate(dw.row_hash(wh.table("visits"), key="id"), "hashes.csv")
    dw.backup("backup")


def anonymous(member):
    """No account's name, and none of the lock files."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if any(part.startswith(".") for part in Path(member.name).parts) else member


def check_that_nothing_tells_of_this_machine():
    wh = dw.connect("warehouse")
    text = (
        str([wh.table(name).to_arrow().to_pylist() for name in wh.tables()]) + Path("backup/manifest.json").read_text()
    )
    assert not re.search(rf"\b{re.escape(socket.gethostname())}\b", text)
    everything = b"".join([text.encode(), *(path.read_bytes() for path in Path().rglob("*") if path.is_file())])
    for folder in (HERE.parents[1], Path.home()):
        assert f"{folder}/".encode() not in everything, folder


if __name__ == "__main__":
    archive = HERE / f"{dw.__version__}.tar.xz"
    # The ledger records absolute paths, so they are those of a folder that says nothing and is then gone.
    with tempfile.TemporaryDirectory(prefix="clinic-") as folder, chdir(folder):
        os.environ |= {"LOGNAME": "etl", "DWTOOLS_HASH_KEY": HASH_KEY}
        play()
        check_that_nothing_tells_of_this_machine()
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".", filter=anonymous)
    print(f"{archive.name}: {archive.stat().st_size:,} bytes")
