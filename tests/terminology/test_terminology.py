import shutil
from datetime import date, datetime

import pyarrow as pa
import pytest
import sqlalchemy as sa

import dwtools as dw
from dwtools.dialects import workspace_for
from dwtools.quality.codes import Coding, resolve_codes
from dwtools.tables import as_table
from tests.support.helpers import frame


def resolved(db, values, coding, dates=None):
    """Each value's code, or else its problem."""
    rows = as_table(pa.table({"dx": values, "on": dates or [None] * len(values)}))
    with db.dw.session() as session, workspace_for(session) as workspace:
        typed, coding = rows.typed(workspace), Coding.model_validate(coding)
        found = resolve_codes(workspace, session, typed.rows, typed.columns, "dx", coding, datetime(2026, 6, 1))
        return [code or problem for _, code, problem in sorted(workspace.fetch(sa.select(found)))]


def codes(table):
    return table.to_arrow()["code"].to_pylist()


def test_releases_in_any_order(main_db, write):
    system, options = main_db.table("s"), {"code": "ID", "display": "text", "parent": "prefix"}
    dw.code_system(write("s_2026.csv", "id,text,n\n01,a,1\n012,b,2\n0123,c,3\n"), system, **options)
    dw.code_system(write("s_2025.csv", "id,text,n\n01,a,1\n0123,c,3\n02,d,4\n"), system, **options)
    assert main_db.read("s") == [
        ("01", "a", None, 1),
        ("012", "b", "01", 2),
        ("0123", "c", "01", 3),
        ("0123", "c", "012", 3),
        ("02", "d", None, 4),
    ]
    assert codes(dw.descendants(system, "01")) == ["012", "0123"]
    assert codes(dw.descendants(system, "01", as_of="2025-06-01")) == ["0123"]
    dates = [date(1990, 1, 1), date(2025, 12, 31), date(2026, 1, 1), date(9999, 12, 31), None]
    late = "dx is not valid at that date in s."
    assert resolved(main_db, ["02"] * 5, {"system": "s", "at": "on"}, dates) == ["02", "02", late, late, late]
    assert resolved(main_db, ["012"] * 5, {"system": "s", "at": "on"}, dates) == [late, late, "012", "012", "012"]


def test_a_parent_column_with_a_cycle_and_a_blank_code(duck):
    result = dw.code_system(frame((1, 2), (2, 1), (3, 2), (None, 1), names="code up"), duck.table("s"), parent="up")
    assert (result.inserted, result.first_held[0].reason) == (3, "The row has no code.")
    assert codes(dw.descendants(duck.table("s"), "1")) == ["2", "3"]
    with pytest.raises(dw.ConfigError, match="no such code"):
        dw.descendants(duck.table("s"), "9")


def test_spelling_and_maps(duck):
    dw.code_system(pa.table({"code": ["E119", "mg", "Mg", "250.0"]}), duck.table("s"), as_of="2026-01-01")
    assert resolved(duck, [" e11.9 ", "Mg", "MG", "2500", "25.00", "", None], "s") == [
        "E119",
        "Mg",
        "dx could be several codes of s.",
        "250.0",
        *["dx is not in the code system s."] * 2,
    ]
    pairs = [("01", "E11.9", 0), ("01", "E11.9", 1), ("2", "mg", 0), ("2", "Mg", 0), ("3", "NoDx", 0), ("4", "Z", 0)]
    names = {"source_code": "a", "target_code": "b", "no_code": "NoDx"}
    assert dw.code_map(frame(*pairs, names="a b flag"), duck.table("m"), **names, as_of="2026-01-01").ok
    assert resolved(duck, ["0.1", "2", "3", "4", "1"], {"system": "s", "map": "m"}) == [
        "E119",
        "dx maps to several codes in m.",
        "dx maps to no code in m.",
        "The code that dx maps to is not in the code system s.",
        "dx is not in the map m.",
    ]
    for coding, message in [("x", "no code system 'x'"), ("m", "not a code system"), ({"map": "x"}, "no code map")]:
        with pytest.raises(dw.ConfigError, match=message):
            resolved(duck, ["1"], coding if isinstance(coding, str) else {"system": "s"} | coding)
    with pytest.raises(dw.ConfigError, match="at= needs dates"):
        resolved(duck, ["1"], {"system": "s", "at": "on"}, ["soon"])


@pytest.mark.thorough
def test_a_plan_verifies_releases_and_survives_an_empty_folder(duck, write):
    write("in/s_2026.csv", "id,n\nA,1\nA1,2\n"), write("m_2020.csv", "source_code,target_code\n1,A\n2,-\n")
    tables = {
        "s": {"kind": "code_system", "from": "in", "code": "id", "parent": "prefix", "types": {"id": "text"}},
        "m": {"kind": "code_map", "from": "m_2020.csv", "no_code": "-"},
    }
    for verified in (["s", "m"], ["m"]):
        run = dw.start_run(dw.read_plan(warehouse=duck.spelled, tables=tables))
        run.load()
        assert run.finish().ok and [name for name, check in run.checks.items() if not check.repaired] == verified
        assert duck.read("s") == [("A", None, None, 1), ("A1", None, "A", 2)]
        assert duck.read("m") == [("1", "A"), ("2", None)]
    with pytest.raises(dw.ConfigError, match="key= does not apply"):
        dw.code_system("in", duck.table("s"), key="id")


def test_plan_wide_settings(write):
    head = "warehouse: w.duckdb\nunresolved_codes: nav\nchanged_records: version\ntables:\n"
    entries = "  a: {from: a.csv, type1: v}\n  b: {from: a.csv, changed_records: overwrite, unresolved_codes: reject}\n"
    write("params/plan.yml", head + entries + "  c: {from: a.csv, kind: load, unresolved_references: nav}\n")
    for tables in (dw.read_plan().tables, map(dw.plan_table, "abc")):
        assert [(t.options.kind, t.options.unresolved_codes, t.options.unresolved_references) for t in tables] == [
            ("scd", "nav", "reject"),
            ("load", "reject", "reject"),
            ("load", "nav", "nav"),
        ]
    write("params/plan.yml", head + "  a: {from: a.csv, kind: scd, changed_records: overwrite}\n")
    with pytest.raises(dw.ConfigError, match="contradicts kind: scd"):
        dw.read_plan()


@pytest.mark.thorough
def test_icd10cm_and_the_icd9_map(duck, shared, tmp_path):
    for folder, pattern in (("icd10", "icd10cm_order_20*"), ("gem", "*I9gem*")):
        (tmp_path / folder).mkdir()
        for path in (shared / "icd10cm").glob(pattern):
            shutil.copyfile(path, tmp_path / folder / path.name)
    order = {"code": (7, 13), "billable": (15, 15), "short": (17, 76), "display": (78, None)}
    gem = {"source_code": (1, 5), "target_code": (7, 13), "flags": (15, 19)}
    tables = {
        "icd10": {"kind": "code_system", "from": "icd10", "positions": order, "parent": "prefix"},
        "gem": {"kind": "code_map", "from": "gem", "positions": gem, "no_code": "NoDx"},
    }
    run = dw.start_run(dw.read_plan(warehouse=duck.spelled, tables=tables))
    run.load()
    summary, result = run.finish(), run.results["icd10"]
    assert summary.verdict == "All 2 tables loaded and verified"
    assert summary.tables[0].entry.rows_read == result.read == 97_584 + 98_186
    assert (result.inserted - 97_584, result.deleted, result.updated) == (614, 12, 61)

    parents = dict(duck.run("SELECT code, parent FROM icd10 WHERE dw_valid_to > '2027-01-01'"))
    for code, parent in parents.items():
        assert parent == next((code[:n] for n in range(len(code) - 1, 0, -1) if code[:n] in parents), None)
    below = sorted(code for code in parents if code.startswith("E11") and code != "E11")
    assert codes(dw.descendants(duck.table("icd10"), "E11")) == below

    sources = [code for (code,) in duck.run("SELECT DISTINCT source_code FROM gem")]
    answers = resolved(duck, sources, {"system": "icd10", "map": "gem"})
    assert answers.count("dx maps to several codes in gem.") == 3_380
    assert answers.count("dx maps to no code in gem.") == 422
    assert resolved(duck, ["250.00", "001.0"], {"system": "icd10", "map": "gem"}) == ["E119", "A000"]
