"""Facts never leave a dimension's history by accident, and a dimension can be renamed with it."""

from datetime import datetime

import pytest

import dwtools as dw
from tests.support.helpers import dwtools, frame

VISITS = frame((1, 1, datetime(2026, 3, 2)), (2, 1, datetime(2026, 3, 12)), names="id patient started")


def patients(db, name, day, city, **how):
    rows = frame((1, city, 70), names="id city kg")
    return dw.scd(rows, db.table(name), key="id", as_of=datetime(2026, 3, day), **how)


def visits(db, dimension, **how):
    lookups = {"patient_key": dw.Lookup(dimension, on="patient")}
    return dw.fact(VISITS, db.table("fact"), key="id", at="started", dimensions=lookups, **how)


def cities(db, dimension):
    return [city for _, city in db.rows(f"SELECT f.id, city FROM fact f JOIN {dimension} ON dw_key = patient_key")]


def star(db, **how):
    patients(db, "dim_p", 1, "Leeds", **how)
    patients(db, "dim_p", 10, "York", **how)
    visits(db, "dim_p")


@pytest.mark.thorough
def test_a_lookup_of_another_dimension_halts_and_its_advice_renames_the_dimension(db):
    how = {"type4": "kg", "type7": True}
    star(db, **how)
    patients(db, "dim_p", 15, "York", **how)
    patients(db, "dim_patient", 20, "York", **how)
    with pytest.raises(dw.HaltError, match=r"drop the table dim_patient, .* renamed_from with the value dim_p,"):
        visits(db, "dim_patient")
    assert cities(db, "dim_p") == ["Leeds", "York"]
    with pytest.raises(dw.HaltError, match="there is a table dim_patient already"):
        patients(db, "dim_patient", 20, "York", renamed_from="dim_p", **how)

    db.run("DROP VIEW dim_patient_current", "DROP TABLE dim_patient")
    how["renamed_from"] = "dim_p"
    assert patients(db, "dim_patient", 20, "York", dry_run=True, **how).unchanged == 1
    assert "dim_p" in db.dw.tables()
    assert patients(db, "dim_patient", 20, "York", **how).unchanged == 1
    assert visits(db, "dim_patient").unchanged == 2
    assert cities(db, "dim_patient") == ["Leeds", "York"]
    assert [name for name in db.dw.tables() if "dim_p" in name and "dim_patient" not in name] == []

    # It still knows the snapshot of the 15th, and still keeps its facts right.
    assert patients(db, "dim_patient", 11, "Bath", **how).rekeyed == 1
    assert cities(db, "dim_patient") == ["Leeds", "Bath"]
    assert db.rows("SELECT city FROM dim_patient_current") == [("York",)]
    assert db.value("SELECT count(*) FROM dim_patient_mini_history") == 1


def test_a_renaming_that_was_cut_short_is_finished_and_aggregates_follow(duck):
    def by_city():
        how = {"by": "patient_key.city", "measures": {"n": "count(*)"}}
        assert dw.aggregate(duck.table("fact"), duck.table("by_city"), **how).ok
        return duck.rows("SELECT city, n FROM by_city")

    star(duck)
    by_city()
    duck.run("ALTER TABLE dim_p RENAME TO dim_patient")
    assert patients(duck, "dim_patient", 11, "Bath", renamed_from="dim_p").rekeyed == 1
    assert by_city() == [("Bath", 1), ("Leeds", 1)]


def test_only_a_dimension_is_renamed_and_only_within_its_schema(duck):
    dw.load(frame((1, "a")), duck.table("plain"), key="id")
    with pytest.raises(dw.ConfigError, match="plain, which is not a dimension"):
        patients(duck, "dim_patient", 1, "Leeds", renamed_from="plain")
    with pytest.raises(dw.ConfigError, match=r"cannot move other\.dim_p"):
        patients(duck, "dim_patient", 1, "Leeds", renamed_from="other.dim_p")
    assert patients(duck, "dim_patient", 1, "Leeds", renamed_from="never_loaded").inserted == 1


def test_a_lookup_moves_by_adoption(duck):
    star(duck)
    patients(duck, "dim_other", 1, "Hull")
    visits(duck, "dim_other", adopt=True)
    assert cities(duck, "dim_other") == ["Hull", "Hull"]
    assert visits(duck, "dim_other").ok


@pytest.mark.parametrize(
    ("load", "how"),
    [
        (dw.bridge, {"owner": "id"}),
        (dw.periodic_snapshot, {"by": "patient", "at": "started", "period": "month", "measures": {"n": "count(*)"}}),
        (dw.accumulating_snapshot, {"key": "id", "milestones": ["started", "ended"]}),
    ],
    ids=["bridge", "periodic", "accumulating"],
)
@pytest.mark.thorough
def test_bridges_and_snapshots_halt_too(duck, load, how):
    patients(duck, "dim_p", 1, "Leeds")
    patients(duck, "dim_patient", 1, "Leeds")
    load(VISITS, duck.table("t"), dimensions={"k": dw.Lookup("dim_p", on="patient")}, **how)
    with pytest.raises(dw.HaltError, match="its k points to dim_p, not to dim_patient"):
        load(VISITS, duck.table("t"), dimensions={"k": dw.Lookup("dim_patient", on="patient")}, **how)


@pytest.mark.parametrize("loss", ["DROP TABLE dim_p", "DELETE FROM dim_p"])
@pytest.mark.thorough
def test_a_dimension_that_facts_point_to_starts_afresh_only_by_leave(duck, loss):
    star(duck)
    keys = duck.rows("SELECT patient_key FROM fact")
    duck.run(loss)
    with pytest.raises(dw.HaltError, match="dropped or emptied, and fact points to its old versions"):
        patients(duck, "dim_p", 20, "York")
    assert duck.rows("SELECT patient_key FROM fact") == keys
    patients(duck, "dim_p", 20, "York", adopt=True)
    assert cities(duck, "dim_p") == ["York", "York"]


@pytest.mark.thorough
def test_a_marts_facts_keep_their_history_too(duck, new_db):
    mart = new_db("duckdb")
    patients(duck, "dim_p", 1, "Leeds")
    patients(duck, "dim_p", 10, "York")
    dw.replicate(duck.table("dim_p"), mart.table("dim_p"))
    visits(mart, "dim_p")

    patients(duck, "dim_patient", 20, "York", renamed_from="dim_p")
    dw.replicate(duck.table("dim_patient"), mart.table("dim_patient"))
    with pytest.raises(dw.HaltError, match="If their original is being renamed"):
        visits(mart, "dim_patient")
    visits(mart, "dim_patient", adopt=True)

    duck.run("DROP TABLE dim_patient")
    patients(duck, "dim_patient", 20, "York")
    with pytest.raises(dw.HaltError, match="its original has none of the versions that it has"):
        dw.replicate(duck.table("dim_patient"), mart.table("dim_patient"))
    assert cities(mart, "dim_patient") == ["Leeds", "York"]


@pytest.mark.thorough
@pytest.mark.closes_files
def test_an_entry_is_renamed_in_the_plan(duck, write):
    def night(name, more=""):
        plan = f"""
        warehouse: {duck.url.database}
        tables:
          {name}: {{kind: scd, from: patients.csv, key: id, effective: since{more}}}
          fact: {{kind: fact, from: visits.csv, key: id, at: started, dimensions: {{patient_key: {name}}}}}
        """
        write("params/plan.yml", plan)
        return dwtools("run", "nightly")

    write("visits.csv", "id,started\n1,2026-03-02\n")
    dw.scd(
        write("patients.csv", "id,since,city\n1,2026-03-01,Leeds\n"), duck.table("dim_p"), key="id", effective="since"
    )
    dw.fact("visits.csv", duck.table("fact"), key="id", at="started", dimensions={"patient_key": duck.table("dim_p")})
    write("patients.csv", "id,since,city\n1,2026-03-10,York\n")
    halted = night("dim_patient")
    assert halted.returncode == 2
    assert "renamed_from" in halted.stdout + halted.stderr
    duck.run("DROP TABLE dim_patient")
    assert night("dim_patient", ", renamed_from: dim_p").returncode == 0
    assert cities(duck, "dim_patient") == ["Leeds"]


@pytest.mark.thorough
def test_a_renamed_entry_halts_even_if_no_fact_points_to_it(duck, write):
    def night(name, more=""):
        entry = f"{{kind: scd, from: patients.csv, key: id, effective: since{more}}}"
        write("params/plan.yml", f"warehouse: {duck.url.database}\ntables:\n  {name}: {entry}")
        run = dw.start_run()
        run.load()
        return run.finish()

    write("patients.csv", "id,since,city\n1,2026-03-01,Leeds\n")
    night("dim_p")
    write("patients.csv", "id,since,city\n1,2026-03-10,York\n")
    for _ in range(2):
        assert "`renamed_from: dim_p`" in night("dim_patient").tables[0].failure
    assert night("dim_patient", ", renamed_from: dim_p").ok
    assert duck.rows("SELECT city FROM dim_patient") == [("Leeds",), ("York",)]


def first_failure(duck, write, entry):
    write("params/plan.yml", f"warehouse: {duck.url.database}\ntables:\n  {entry}")
    run = dw.start_run()
    run.load()
    return run.finish().tables[0].failure


@pytest.mark.thorough
@pytest.mark.parametrize(("name", "advice"), [("dim_q", "`renamed_from: dim_p`"), ("other.dim_p", "in its schema")])
def test_a_drop_folders_entry_that_is_renamed_or_moved_halts(duck, write, name, advice):
    entry = "{kind: scd, from: in/, key: id, effective: since}"
    write("in/first.csv", "id,since,city\n1,2026-03-01,Leeds\n")
    assert not first_failure(duck, write, f"dim_p: {entry}")
    write("in/second.csv", "id,since,city\n1,2026-03-10,York\n")
    assert advice in first_failure(duck, write, f"{name}: {entry}")


def test_another_static_dimension_is_no_renamed_one(duck, write):
    for name in ("colour", "size"):
        entry = f"{name}: {{kind: static_dimension, key: code, rows: [{{code: A, label: {name}}}]}}"
        assert not first_failure(duck, write, entry)
