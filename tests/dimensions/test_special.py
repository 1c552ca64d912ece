"""Junk, static, sheet and shrunken dimensions, and replicas."""

from datetime import datetime
from decimal import Decimal

import openpyxl
import pytest

import dwtools as dw
from tests.support.helpers import counts, frame, notes


def test_a_junk_dimension_gets_the_combinations_that_facts_bring(main_db):
    db, names = main_db, "id urgent kind"
    first = frame((1, True, "a"), (2, True, "a"), (3, False, None), names=names)
    assert counts(dw.junk_dimension(first, db.table("junk"), columns=["urgent", "kind"])) == {"inserted": 2}
    later = frame((1, True, "a"), (3, False, None), (4, None, "b"), (5, None, None), names=names)
    result = dw.fact(later, db.table("fact"), key="id", dimensions={"flags_key": db.table("junk")})
    assert (result.lookups["flags_key"].new_members, result.lookups["flags_key"].inferred) == (1, 0)
    sql = "SELECT id, j.urgent, j.kind, dw_placeholder FROM fact JOIN junk j ON dw_key = flags_key"
    expected = [(1, True, "a", None), (3, False, None, None), (4, None, "b", None), (5, None, None, "not available")]
    assert db.rows(sql) == expected
    more = frame((4, None, "b"), (6, False, "c"), names=names)
    assert counts(dw.junk_dimension(more, db.table("junk"), columns=["urgent", "kind"])) == {
        "inserted": 1,
        "unchanged": 1,
    }
    assert (db.rows(sql), db.rows("SELECT count(*), count(DISTINCT dw_key) FROM junk")) == (expected, [(5, 5)])


def test_a_fact_may_fill_a_junk_column_that_was_empty(duck, write):
    dw.junk_dimension(write("a.csv", "id,u,w\n1,Y,\n"), duck.table("junk"), columns=["u", "w"])
    later = write("a.csv", "id,u,w\n1,Y,\n2,Y,3\n")
    dw.fact(later, duck.table("fact"), key="id", dimensions={"k": duck.table("junk")})
    assert counts(dw.junk_dimension(later, duck.table("junk"), columns=["u", "w"])) == {"unchanged": 2}


def test_a_static_dimension_is_as_the_plan_spells_it(duck, write):
    plan = f"""warehouse: {duck.url.database}
tables:
  dim:
    kind: static_dimension
    key: code
    types: {{grade: text}}
    rows:
      - {{code: 007, label: NO, rate: 12345678901234567.10, grade: 1.10, rank: 1}}
      - {{code: 8, Label: "%s", rate: 0.5, grade: 2.5}}
"""
    write("params/plan.yml", plan % "Eight")
    dw.plan_table("dim").load()
    write("params/plan.yml", plan % "Acht")
    assert dw.plan_table("dim").load().restated
    assert duck.read("dim") == [
        ("007", "NO", Decimal("12345678901234567.10"), "1.10", 1),
        ("8", "Acht", Decimal("0.5"), "2.5", None),
    ]
    assert "Acht" not in str(duck.rows("SELECT * FROM dw_watermarks"))
    with pytest.raises(dw.ConfigError, match=r"Row 2 .* 'lable'.*Did you mean 'label'"):
        dw.static_dimension(duck.table("x"), rows=[{"id": 1, "label": "a"}, {"id": 2, "lable": "b"}], key="id")


def test_users_complete_their_sheet(duck, write, tmp_path):
    dim, sheet = duck.table("dim"), write("wards.csv", "Our wards\n\nward,team,owner\n01,red,Ada\n02,blue,Ben\n")
    dw.sheet_dimension(sheet, dim, key="ward", type2="owner")
    dw.fact(write("f.csv", "id,ward\n1,01\n2,3\n3,\n"), duck.table("fact"), key="id", dimensions={"ward_key": dim})
    assert (
        "lacks 1 member that facts have inferred" in dw.sheet_dimension(sheet, dim, key="ward", type2="owner").notes[0]
    )

    path = dw.export_sheet(dim, tmp_path / "wards.xlsx")
    book = openpyxl.load_workbook(path)
    assert list(book.active.values) == [
        ("ward", "team", "owner"),
        ("01", "red", "Ada"),
        ("02", "blue", "Ben"),
        ("3", None, None),
    ]
    book.active["B2"], book.active["C3"], book.active["B4"] = "green", "Cy", "gold"
    book.save(path)
    result = dw.sheet_dimension(path, dim, key="ward", type2="owner")
    assert (result.completed, result.new_versions, len(result.notes)) == (1, 2, 1)
    assert duck.rows("SELECT id, team FROM fact JOIN dim ON dw_key = ward_key") == [
        (1, "green"),
        (2, "gold"),
        (3, None),
    ]
    with pytest.raises(dw.ConfigError, match="Name a new file"):
        dw.export_sheet(dim, path)


def doctors(db, *rows):
    data = frame(*((id, datetime(2026, 3, n), *rest) for id, n, *rest in rows), names="id since unit site")
    return dw.scd(data, db.table("dim"), key="id", effective="since", type1="site", full=True)


def rounds(db, table, dimension, *rows):
    data = frame(*((id, doctor, datetime(2026, 3, n)) for id, doctor, n in rows), names="id doctor started")
    lookups = {"doctor_key": dw.Lookup(dimension, on="doctor")}
    dw.fact(data, db.table(table), key="id", at="started", dimensions=lookups)
    joined = f"{table} f LEFT JOIN {dimension} d ON dw_key = doctor_key"
    return lambda: db.rows(f"SELECT f.id, dw_key, coalesce(unit, dw_placeholder) FROM {joined}")


@pytest.mark.thorough
def test_a_mart_follows_its_replica(duck, main_db):
    mart, facts = main_db if main_db.engine != "duckdb" else None, [(1, 1, 5), (2, 1, 15), (3, 2, 5), (4, None, 5)]
    mart, name = (mart, "dim") if mart else (duck, "mart.dim")
    doctors(duck, (1, 1, "a", "x"), (1, 10, "b", "x"))
    dw.replicate(duck.table("dim"), mart.table(name))
    there = rounds(mart, "mart_fact", name, *facts)
    assert there()[2:] == [(3, -3, "inferred"), (4, -1, "not available")]
    assert counts(dw.replicate(duck.table("dim"), mart.table(name))) == {"unchanged": 2}

    here = rounds(duck, "fact", "dim", *facts)
    for change in ([], [(1, 3, "c", "x"), (2, 1, "d", "y")], [(1, 10, "c", "x")]):
        version = doctors(duck, *change).version if change else 1
        result = dw.replicate(duck.table("dim"), mart.table(name))
        assert (there(), result.version, result.restated) == (here(), version, bool(change))
        assert dw.diff(duck.table("dim"), mart.table(name), key="dw_key").ok
        assert mart.table(name).count() == duck.table("dim").count()
    assert [unit for _, _, unit in there()] == ["c", "c", "d", "not available"]
    assert "1 version merged or removed, 1 row of mart_fact re-keyed" in notes(result)[-1]
    with pytest.raises(dw.ConfigError, match="is no dimension"):
        dw.replicate(duck.table("fact"), mart.table("other"))
    with pytest.raises(dw.ConfigError, match=r"Load it with dw\.replicate"):
        dw.scd(frame((1, 1)), mart.table(name), key="id", adopt=True)


@pytest.mark.thorough
def test_shrunken_dimensions_stay_conformed(duck):
    doctors(duck, (1, 1, "a", "x"), (1, 10, "b", "x"), (2, 1, "c", "y"), (3, 1, "c", "y"))
    dim, how = duck.table("dim"), {"columns": "UNIT", "where": "unit = 'b' OR site = 'z'"}
    dw.subset(dim, duck.table("few"), **how)
    assert duck.rows("SELECT dw_key, id, unit FROM few") == duck.rows("SELECT dw_key, id, unit FROM dim WHERE id = 1")
    assert "site" not in duck.table("few").to_arrow().column_names
    found = rounds(duck, "fact", "few", (1, 1, 5), (2, 2, 5))
    dw.rollup(dim, duck.table("units"), key="unit", columns="site")
    assert duck.read("units") == [("b", "x"), ("c", "y")]

    doctors(duck, (2, 1, "c", "z"), (1, 10, "a", "x"))
    dw.subset(dim, duck.table("few"), **how)
    assert [unit for _, _, unit in found()] == ["inferred", "c"]
    result = dw.rollup(dim, duck.table("units"), key="unit", columns="site")
    assert (result.held, result.first_held[0].place) == (2, "unit = c")
    assert duck.rows("SELECT unit, site FROM units WHERE dw_is_current") == [("a", "x"), ("c", "y")]
    assert dw.reconcile(dim, duck.table("units")).held == 2
    for site in "xz":  # a member leaves the subset, and comes back
        doctors(duck, (2, 1, "c", site))
        dw.subset(dim, duck.table("few"), max_delete=1, **how)
    redirected = "SELECT count(*), count(DISTINCT old_key) FROM dw_redirects WHERE old_key IN (SELECT dw_key FROM few)"
    assert (duck.rows(redirected), found()[1][2]) == ([(0, 0)], "c")
    with pytest.raises(dw.ConfigError, match="unit would no longer be kept conformed"):
        dw.subset(dim, duck.table("few"), columns="site")


def test_a_mart_s_aggregate_follows_an_original_that_was_made_again(new_db):
    mart, how = new_db("duckdb"), {"by": "doctor_key.unit", "measures": {"n": "count(*)"}}
    for unit in "az":
        doctors(warehouse := new_db("duckdb"), (1, 1, unit, "x"))
        dw.replicate(warehouse.table("dim"), mart.table("dim"), adopt=True)
        rounds(mart, "fact", "dim", (1, 1, 5))
        dw.aggregate(mart.table("fact"), mart.table("units"), **how)
        assert mart.read("units") == [(unit, 1)]


def test_a_fact_in_a_schema_looks_there_first(duck):
    doctors(duck, (1, 1, "a", "x"))
    dw.replicate(duck.table("dim"), duck.table("sales.dim"))
    rounds(duck, "sales.fact", "dim", (1, 2, 5))
    assert duck.rows("SELECT id FROM sales.dim WHERE dw_key = (SELECT doctor_key FROM sales.fact)") == [(2,)]
