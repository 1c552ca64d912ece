"""Verdicts and advice go by notes' codes and errors' fields, whatever their words, in new ledgers and in old ones."""

import ast
import copy
import dataclasses
import json
import pickle
import re

import pytest

import dwtools as dw
from dwtools.core.notes import Note
from dwtools.loading.options import LoadOptions
from dwtools.runner.run import run_notebook
from tests.support.helpers import ROOT
from tests.support.nights import night

PLAN = """warehouse: wh
tables:
  emptied: {from: emptied.csv, key: id, missing: delete}
  after: {query: SELECT id FROM emptied, key: id}
  narrowed: {from: narrowed.csv, key: id, missing: delete}
  taken: {from: narrowed.csv, key: id}
"""
ADVICE = {
    "emptied": ("halted", "dwtools load emptied -p max_delete 1.0", None, 0),
    "after": ("skipped", None, None, 0),
    "narrowed": ("verified", None, None, 1),
    "taken": ("failed", None, "dwtools load taken -p adopt true", 0),
}
CITED_ERRORS = ("ConfigError", "HaltError", "OwnershipError")


@pytest.fixture
def troubled(db, write):
    """The summary of a second night, on which each table has another kind of trouble."""
    write("params/connections.yml", f"wh: '{db.spelled}'\n")
    write("params/plan.yml", PLAN)
    write("emptied.csv", "id\n1\n")
    write("narrowed.csv", "id,v\n1,a\n")
    assert night().ok
    write("emptied.csv", "id\n")
    write("narrowed.csv", "id\n1\n")
    write("params/plan.yml", PLAN.replace("narrowed.csv, key: id}", "narrowed.csv, key: []}"))
    return night()


def advice(summary):
    return {
        table.name: (table.status, summary.delete_command(table), summary.adopt_command(table), len(table.attention))
        for table in summary.tables
    }


def read_again(summary):
    """Return the same run's summary, as its ledger gives it now."""
    (warehouse,) = dw.read_plan().databases
    return dataclasses.replace(summary, tables=warehouse.end(summary.run_id, finished=False).tables, rerun=())


def test_a_verdict_goes_by_codes_and_not_by_words(db, troubled):
    assert advice(troubled) == ADVICE
    for load_id, notes in db.rows("SELECT load_id, notes FROM dw_loads WHERE notes IS NOT NULL"):
        reworded = json.dumps([note | {"text": "Other words."} for note in json.loads(notes)])
        db.run(f"UPDATE dw_loads SET message = 'Other words.', notes = '{reworded}' WHERE load_id = {load_id}")
    assert advice(read_again(troubled)) == ADVICE


def test_a_ledger_from_before_the_codes_is_read_and_then_migrated(db, troubled):
    db.run("ALTER TABLE dw_loads DROP COLUMN notes")
    db.run("UPDATE dw_ledger SET format = 2")
    states = {table.name: table.status for table in dw.status(dw.read_plan()).tables}
    assert states == {"emptied": "halted", "after": "skipped", "narrowed": "loaded, needs attention", "taken": "failed"}
    assert db.value("SELECT format FROM dw_ledger") == 2

    assert advice(read_again(troubled)) == ADVICE
    assert db.rows("SELECT format, (SELECT count(notes) FROM dw_loads) FROM dw_ledger") == [(3, 0)]
    assert advice(night()) == ADVICE


def test_a_note_keeps_its_code_when_it_is_copied():
    note = Note("2 facts re-keyed.", "restated", planned="It would re-key 2 facts.")
    for other in (copy.deepcopy(note), pickle.loads(pickle.dumps(note))):
        assert (other, other.code) == ("Restated: 2 facts re-keyed.", "restated")
        assert (other.as_planned(), other.as_planned().code) == ("It would re-key 2 facts.", "info")


def test_an_error_has_the_option_and_the_name_at_fault(duck, write):
    with pytest.raises(dw.ConfigError) as raised:
        dw.load(write("a.csv", "id\n1\n"), duck.table("t"), key="idd")
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.options, error.value, str(error)) == (("key",), "idd", str(raised.value))


def test_a_failure_is_not_taken_for_another_because_of_a_name(duck, write):
    write("params/connections.yml", f"wh: {duck.url.database}\n")
    write("params/plan.yml", "warehouse: wh\ntables:\n  t: {from: max_delete.csv, key: id}\n")
    write("max_delete.csv", "id\n1\n2\n")
    night()
    write("max_delete.csv", "id\n1\n")
    assert advice(night()) == {"t": ("halted", None, None, 0)}


@pytest.mark.thorough
def test_an_error_in_the_kernel_cites_the_line_of_its_parameter(write):
    write("a.csv", "id\n1\n")
    write("params/profile.yml", "# What to profile.\nsource: lost.csv\n")
    summary, _ = run_notebook("profile")
    assert "ConfigError: params/profile.yml, line 2: There is no file lost.csv" in summary.problem


@pytest.mark.thorough
def test_advice_that_is_put_together_cites_its_line_too(duck, write, monkeypatch):
    monkeypatch.delenv("DWTOOLS_HASH_KEY", raising=False)
    write("params/connections.yml", f"wh: {duck.url.database}\n")
    write("a.csv", "id,name\n1,a\n")
    plan = """warehouse: wh
tables:
  d: {kind: scd, from: a.csv, key: id}
  e: {kind: scd, from: a.csv, key: id, adopt: true}
  f: {kind: fact, from: a.csv, key: id, dimensions: {k: {table: d, on: id}}}
  secret:
    from: a.csv
    hashed: name
"""
    write("params/plan.yml", plan)
    night()
    write("params/plan.yml", plan.replace("table: d", "table: e"))
    failures = {table.name: table.failure.split(":")[0] for table in night().tables if table.failure}
    assert failures == {"f": "params/plan.yml, line 5", "secret": "params/plan.yml, line 8"}


def test_every_error_that_names_an_option_has_it_as_a_field():
    """Or else it could not cite the option's line."""
    lacking = []
    for path in sorted((ROOT / "dwtools").rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_error = isinstance(call, ast.Call) and ast.unparse(call.func) in CITED_ERRORS
            if is_error and not any(keyword.arg == "option" for keyword in call.keywords):
                texts = [part.value for part in ast.walk(call) if isinstance(part, ast.Constant)]
                named = {name for text in texts for name in re.findall(r"(\w+)=", str(text))}
                if named & LoadOptions.model_fields.keys():
                    lacking.append(f"{path.relative_to(ROOT)}:{call.lineno}")
    assert lacking == []
