"""What every kind of table promises: it is killed, rerun, and repaired after edits that no load made."""

import multiprocessing
import os
import signal
from contextlib import suppress

import pytest
import sqlalchemy as sa

import dwtools as dw
from dwtools.kinds import KINDS
from dwtools.loading.steps import commit as write
from tests.support.databases import in_order, rows_of

PEOPLE = {"person_key": {"table": "scd", "on": "person"}}
VISITS = {"from": "ehr:visits", "at": "came", "dimensions": PEOPLE}
TOTALS = {"from": "wh:fact", "by": ["ward", "person_key.city"], "measures": {"paid": "sum(paid)"}}
MAPPING = """source,table,column,target table,target column,type,key
ehr,visits,id,consolidate,visit_key,,x
ehr,visits,paid,consolidate,paid,"decimal(9,2)",
"""


def entries(night):
    """A table for each kind, named after it."""
    return {
        "load": {"from": "ehr:visits", "cursor": "stamp"},
        "scd": {"from": "ehr:people", "effective": "since", "key": "id", "cursor": "stamp"},
        "code_system": {"from": "ehr:wards", "code": "ward", "display": "site"},
        "code_map": {"from": "ehr:wards", "source_code": "ward", "target_code": "site"},
        "fact": VISITS | {"cursor": "stamp"},
        "periodic_snapshot": VISITS | {"by": "person", "period": "week", "measures": {"owed": "running(paid)"}},
        "accumulating_snapshot": VISITS | {"milestones": ["came", "went"], "cursor": "stamp"},
        "bridge": {"from": "ehr:visits", "owner": "ward", "dimensions": PEOPLE},
        "aggregate": TOTALS,
        "cube": TOTALS,
        "replicate": {"from": "wh:scd"},
        "subset": {"from": "wh:scd", "columns": "city", "where": "id < 9"},
        "rollup": {"from": "wh:scd", "key": "city"},
        "junk_dimension": {"from": "ehr:visits", "columns": ["ward", "person"]},
        "sheet_dimension": {"from": "ehr:wards", "key": "ward"},
        "hierarchy": {"from": "ehr:wards", "key": "ward", "parent": "part_of"},
        "static_dimension": {"key": "id", "rows": [{"id": n, "night": night} for n in range(night + 2)]},
        "date_dimension": {"start": "2026-03-01", "end": f"2026-03-0{night + 2}"},
        "time_dimension": {},
        "consolidate": {"from": "mapping.csv"},
        "dedupe": {"from": "ehr:visits", "exact": "came", "match": False, "updated": "stamp", "cluster": "day_key"},
    }


NIGHTS = [
    [
        "CREATE TABLE people (id INTEGER, since DATE, city TEXT, stamp INTEGER)",
        "INSERT INTO people VALUES (1, '2026-01-01', 'A', 1), (1, '2026-03-09', 'B', 2), (2, '2026-01-01', 'C', 3)",
        "CREATE TABLE wards (ward TEXT, site TEXT, part_of TEXT)",
        "INSERT INTO wards VALUES ('w1', 'north', NULL), ('w2', 'south', 'w1')",
        """CREATE TABLE visits (id INTEGER PRIMARY KEY, person INTEGER, ward TEXT, came DATE, went DATE,
            paid DECIMAL(9, 2), stamp INTEGER)""",
        """INSERT INTO visits VALUES (1, 1, 'w1', '2026-03-05', NULL, 1.10, 1), (2, 3, 'w2', '2026-03-01', NULL, 2, 2),
            (3, 2, 'w2', '2026-03-02', NULL, 4, 3)""",
    ],
    [
        "INSERT INTO people VALUES (1, '2026-03-04', 'D', 4), (3, '2026-01-01', 'E', 5)",
        "INSERT INTO wards VALUES ('w3', 'east', 'w2')",
        "INSERT INTO visits VALUES (4, 7, 'w3', '2026-03-20', NULL, 8, 4), (5, NULL, 'w1', '2026-03-20', NULL, 16, 5)",
    ],
    [  # no cursor moves
        "UPDATE people SET city = 'Z' WHERE id = 2",
        "UPDATE wards SET site = 'west', part_of = 'w1' WHERE ward = 'w3'",
        "UPDATE visits SET paid = 1.11, person = 2, went = '2026-03-06' WHERE id = 1",
        "DELETE FROM visits WHERE id = 2",
    ],
]


def plan(night, kinds, warehouse="wh"):
    tables = {kind: {"kind": kind} | entries(night)[kind] for kind in kinds}
    for entry in tables.values():
        entry |= {"from": entry["from"].replace("wh:", f"{warehouse}:")} if "from" in entry else {}
    return dw.read_plan(warehouse=warehouse, tables=tables).tables


def everything(db):
    """All that a load may write, but for its record of attempts. A new column comes first, and is empty."""
    names = set(db.dw.tables()) - {"dw_loads", "dw_error_events", "dw_log"}
    with db.dw.session() as session:
        rows = {name: session.fetch(sa.select(sa.text("*")).select_from(sa.table(name))) for name in names}
    return {name: sorted(repr([v for v in row if v is not None]) for row in rows[name]) for name in names if rows[name]}


def values(db, name):
    """What a table says today, without the keys and times that depend on how it got there."""
    rows = db.table(name).to_arrow()
    if "dw_placeholder" in rows.column_names:
        rows = dw.as_of(db.table(name), "2999-01-01").to_arrow() if "dw_valid_to" in rows.column_names else rows
    said = [n for n in rows.column_names if not n.endswith("_key") and not n.startswith(("dw_valid", "dw_level_3"))]
    return in_order(rows_of(rows.select(said)))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def load_and_die(folder, night, kind):
    """The process is killed when all is written, and nothing is committed."""
    os.chdir(folder)
    write.end_load = die
    plan(night, [kind])[0].load()


class Crash(BaseException):
    pass


def crash(kind):
    def stop(*_):
        raise Crash

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        patch.setattr(write, "end_load", stop)
        plan(1, [kind])[0].load()


def kill(kind):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dwtools.plans.plan", "pandas", "holidays", __name__])
    process = context.Process(target=load_and_die, args=(os.getcwd(), 1, kind))  # noqa: PTH109
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_every_kind_is_here():
    assert entries(0).keys() == KINDS.keys()


@pytest.mark.parametrize(
    ("engine", "kinds", "stop"),
    [
        pytest.param("duckdb", ["scd", "fact"], crash, id="duckdb-fact"),
        pytest.param("duckdb", list(KINDS), kill, marks=pytest.mark.thorough, id="duckdb"),
        *(
            pytest.param(name, list(KINDS), crash, marks=pytest.mark.thorough, id=name)
            for name in ("postgresql", "sqlite", "mariadb")
        ),
    ],
)
@pytest.mark.thorough
def test_killed_rerun_and_repaired(new_db, write, engine, kinds, stop):
    ehr, db, fresh = new_db("duckdb"), new_db(engine), new_db("duckdb")
    write("params/connections.yml", f"ehr: {ehr.spelled}\nwh: {db.spelled}\nfresh: {fresh.spelled}\n")
    write("mapping.csv", MAPPING)
    ehr.run(*NIGHTS[0])
    for table in plan(0, kinds):
        assert table.load().inserted

    ehr.run(*NIGHTS[1])
    if "time_dimension" in kinds:
        db.run("DELETE FROM time_dimension WHERE dw_key = 1830")
    before = everything(db)
    for table in plan(1, kinds):
        stop(table.name)
        assert everything(db) == before, table.name
        result = table.load()
        assert result.ok, table.name
        assert result.inserted + result.updated, table.name
        rows, again = db.rows(f'SELECT * FROM "{table.name}"'), table.load()
        assert (again.inserted, again.updated, again.deleted) == (0, 0, 0), table.name
        assert db.rows(f'SELECT * FROM "{table.name}"') == rows, table.name
        before = everything(db)

    ehr.run(*NIGHTS[2])
    for table in plan(2, kinds):
        if table.name == "time_dimension":
            db.run('UPDATE time_dimension SET "hour" = 0 WHERE dw_key = 1830')
        check = table.verify()
        assert (check.ok, bool(check.repaired)) == (True, True), table.name
    for table in plan(2, kinds, "fresh"):
        table.load()
        if table.name != "junk_dimension":  # which keeps what facts once had
            assert values(db, table.name) == values(fresh, table.name), table.name
