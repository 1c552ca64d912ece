"""Loading a table of the plan from another source than its own."""

import pytest

import dwtools as dw
from dwtools.hashing.keyed import VARIABLE

SCREEN = "{type: expect_column_values_to_be_between, column: v, min_value: 0, action: halt}"
OTHERS = """\
  d: {kind: scd, from: d.csv, key: id}
  kept: {from: 'wh:raw', key: id, missing: keep}
  prices: {from: prices.csv, key: id, delimiter: ';', decimal: ','}
  moves: {kind: scd, from: 'wh:raw', key: id, effective: since, retracted: withdraw}
"""


@pytest.fixture(autouse=True)
def _plan(duck, write, monkeypatch):
    monkeypatch.setenv(VARIABLE, "a secret that is long enough to be used for hashing")
    write("params/connections.yml", f"wh: '{duck.spelled}'\n")
    people = f"{{from: people.csv, key: id, hashed: ssn, missing: delete, max_delete: 1, screens: [{SCREEN}]}}"
    write("params/plan.yml", f"warehouse: wh\ntables:\n  People: {people}\n{OTHERS}")
    write("people.csv", "id,ssn,v\n1,canary-1,1\n")
    write("fix.csv", "id,ssn,v\n2,canary-2,2\n")


@pytest.mark.parametrize("names_warehouse", [False, True])
def test_the_entry_still_hashes_and_screens(duck, write, names_warehouse):
    warehouse = duck.url.database if names_warehouse else None
    assert dw.plan_table("people", source="fix.csv", warehouse=warehouse).load().inserted == 1
    assert len(duck.value("SELECT ssn FROM people")) == 64
    write("fix.csv", "id,ssn,v\n2,canary-2,-5\n")
    with pytest.raises(dw.HaltError, match="v should be at least 0"):
        dw.plan_table("people", source="fix.csv", warehouse=warehouse).load()


def test_another_source_is_not_taken_to_be_complete(duck):
    dw.plan_table("people").load()
    with pytest.raises(dw.HaltError, match="lacks 1 of its 1 row"):
        dw.plan_table("people", source="fix.csv").load()
    dw.plan_table("people", source="fix.csv", missing="keep").load()
    assert duck.rows("SELECT id FROM people ORDER BY 1") == [(1,), (2,)]


def test_a_dimension_is_backfilled_from_an_old_file(duck, write):
    write("d.csv", "id,city\n1,York\n")
    write("old.csv", "id,city\n1,Leeds\n")
    dw.plan_table("d").load()
    dw.plan_table("d", source="old.csv", as_of="2020-01-01").load()
    assert duck.rows("SELECT city FROM d ORDER BY dw_valid_from") == [("Leeds",), ("York",)]


def test_the_entry_says_nothing_of_another_warehouse():
    step = dw.plan_table("people", source="fix.csv", warehouse="scratch.duckdb")
    assert (step.options.key, step.options.screens) == (None, ())


@pytest.mark.parametrize("name", ["main.people", "wh:PEOPLE"])
def test_the_entry_is_found_however_the_table_is_named(duck, name):
    dw.plan_table(name, source="fix.csv").load()
    assert len(duck.value("SELECT ssn FROM people")) == 64


def test_a_plan_that_cannot_be_read_is_not_passed_over(duck, tmp_path):
    with (tmp_path / "params/plan.yml").open("a") as plan:
        plan.write("  broken: [\n")
    with pytest.raises(dw.ConfigError, match=r"plan\.yml"):
        dw.plan_table("people", source="fix.csv", warehouse=duck.url.database)


def test_rows_that_the_entry_keeps_are_still_kept(duck):
    duck.run("CREATE TABLE raw AS SELECT * FROM range(3) AS r(id)")
    dw.plan_table("kept").load()
    duck.run("DELETE FROM raw WHERE id = 0")
    assert dw.plan_table("kept", source="wh:main.raw").load().rows == 3


def test_a_file_of_any_name_is_read_as_the_entry_says(duck, write):
    write("B.TXT", "id;price\n1;1,500\n")
    dw.plan_table("prices", source="B.TXT").load()
    assert duck.value("SELECT price FROM prices") == 1.5


def test_options_that_do_not_suit_the_new_source_are_left_out(duck):
    duck.run("CREATE TABLE raw AS SELECT 1 AS id, 2.5 AS price")
    duck.table("raw").export("raw.parquet")
    for source in ("raw.parquet", "wh:raw"):
        assert dw.plan_table("prices", source=source, dry_run=True).load().inserted == 1


def test_another_source_withdraws_no_history():
    assert dw.plan_table("moves", source="wh:raw").options.retracted == "withdraw"
    assert dw.plan_table("moves", source="wh:other").options.retracted is None


def test_the_entry_holds_where_only_a_parameter_names_the_warehouse(duck, tmp_path):
    plan = tmp_path / "params/plan.yml"
    plan.write_text(plan.read_text().replace("warehouse: wh\n", ""))
    dw.plan_table("people", source="fix.csv", warehouse="wh").load()
    assert len(duck.value("SELECT ssn FROM people")) == 64


@pytest.mark.parametrize("kind", ["hierarchy, key: code, parent: parent", "code_system"])
def test_a_kind_that_deletes_by_default_does_not_for_another_source(write, kind):
    write("params/plan.yml", f"warehouse: wh\ntables:\n  t: {{from: all.csv, kind: {kind}}}\n")
    write("all.csv", "code,display,parent\nA,a,\nB,b,A\nC,c,A\n")
    write("some.csv", "code,display,parent\nA,a,\nB,b,A\n")
    dw.plan_table("t").load()
    with pytest.raises(dw.HaltError, match="lacks 1 of its") as halt:
        dw.plan_table("t", source="some.csv").load()
    assert ('missing="keep"' in str(halt.value)) == (kind == "code_system")
    assert dw.plan_table("t", source="some.csv", missing="delete").load().deleted == 1
