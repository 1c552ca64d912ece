"""Screens in loads: actions, error events, the audit dimension, reprocessing and corrections."""

import json
import uuid
from collections import Counter
from pathlib import Path

import openpyxl
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from tests.capture.test_debezium import MARK, event
from tests.support.helpers import UNSHRUNK, counts, dwtools, frame


@pytest.fixture
def db(main_db):
    return main_db


POSITIVE = {"id": "positive", "type": "expect_column_values_to_be_between", "column": "v", "min_value": 0}
EVEN = {"id": "even", "type": "sql", "condition": "v % 2 = 0", "severity": "info"}
SMALL = {"id": "small", "type": "sql", "condition": "abs(v) < 100", "message": "Too big."}
PARENT = {"id": "parent", "type": "reference", "column": "v", "to": "parents.id", "action": "suspend"}


def load(db, *rows, run=dw.load, **how):
    return run(frame(*rows), db.table("t"), **{"key": "id", "missing": "keep"} | how)


def tags(db, where=""):
    rows = db.rows(f"SELECT t.id, a.screens_failed FROM t JOIN dw_audit a USING (dw_audit_key) {where}")
    assert len(rows) == db.value(f"SELECT count(*) FROM t {where}")
    return [(id, json.loads(failed or "[]")) for id, failed in rows]


def events(db):
    return db.rows("SELECT row_key, screen FROM dw_error_events WHERE kind = 'screen'")


@pytest.mark.parametrize("key", ["id", []])
def test_tagged_rows_load_and_point_to_their_outcome(db, key):
    rows, how = [(1, 2), (2, -101), (3, 3), (4, 5)], {"screens": [POSITIVE, EVEN, SMALL], "key": key}
    result = load(db, *rows, **how)
    assert (counts(result), result.tagged, result.ok) == ({"inserted": 4}, 3, True)
    assert tags(db) == [(1, []), (2, ["even", "positive", "small"]), (3, ["even"]), (4, ["even"])]
    assert Counter(screen for _, screen in events(db)) == {"even": 3, "positive": 1, "small": 1}
    assert db.rows("SELECT severity, code_version FROM dw_audit") == [
        (s, dw.__version__) for s in (None, "critical", "info")
    ]

    stored = db.rows("SELECT * FROM t")
    assert counts(load(db, *rows, **how)) == {"unchanged": 4}
    assert (db.rows("SELECT * FROM t"), len(events(db))) == (stored, 5)
    assert db.value("SELECT count(*) FROM dw_audit WHERE load_id = 2") == 1
    assert counts(load(db, *rows, **how | {"screens": [SMALL, EVEN | {"enabled": False}]})) == {"unchanged": 4}
    assert tags(db) == [(1, []), (2, ["small"]), (3, []), (4, [])]
    assert db.value("SELECT count(DISTINCT plan_version) FROM dw_audit") == 2


def test_a_halt_writes_no_rows_but_its_events_stay(db):
    how = {"screens": [POSITIVE | {"action": "halt", "mostly": 0.6}, EVEN]}
    assert load(db, (1, 2), (2, 4), (3, -2), **how).tagged == 1
    for dry_run in (True, False):
        with pytest.raises(dw.HaltError, match="positive failed in 1 of 2 rows"):
            load(db, (4, 3), (5, -2), dry_run=dry_run, **how)
    assert len(db.read("t")) == 3
    assert events(db) == [('{"id":3}', "positive"), ('{"id":4}', "even"), ('{"id":5}', "positive")]


def test_a_screen_that_cannot_run_is_never_a_pass(duck):
    broken = {"type": "expect_column_values_to_not_be_null", "column": "gone"}
    result = load(duck, (1, 1), screens=broken)
    assert (result.ok, result.inserted, result.screens[0].status) == (False, 1, "could not run")
    with pytest.raises(dw.HaltError, match="could not run"):
        load(duck, (2, 1), screens=broken | {"action": "suspend"})


def test_a_screen_of_the_whole_table_waits_for_a_whole_read(duck):
    duck.run("CREATE TABLE s AS SELECT range AS id, range AS v FROM range(5)")
    how = {
        "key": "id",
        "cursor": "v",
        "screens": {"type": "expect_table_row_count_to_be_between", "min_value": 5, "action": "halt"},
    }
    dw.load(duck.table("s"), duck.table("t"), **how)
    duck.run("DELETE FROM s WHERE id = 0")
    assert dw.load(duck.table("s"), duck.table("t"), **how).screens[0].status == "not checked"
    with pytest.raises(dw.HaltError):
        dw.reconcile(duck.table("s"), duck.table("t"), repair=True)


@pytest.mark.thorough
def test_held_rows_are_retried_past_the_watermark_and_then_rejected(db, new_db):
    source = new_db("sqlite")
    source.run(
        "CREATE TABLE s (id INT PRIMARY KEY, v INT, n INT)",
        "INSERT INTO s VALUES (1, 7, 1), (2, 8, 2), (3, 9, 3), (4, 1, 9)",
    )
    tables = source.table("s"), db.table("t")

    def night(*parents):
        dw.load(frame(*((id, 0) for id in parents)), db.table("parents"), key="id")
        result = dw.load(*tables, cursor="n", screens=PARENT | {"retries": 2})
        assert dw.reconcile(*tables, repair=True).held == result.held
        return result.held, result.reprocessed, result.rejected, result.ok

    assert night(1) == (3, 0, 0, False)
    source.run("UPDATE s SET v = 1, n = 10 WHERE id = 3")  # a newer row supersedes the held one
    assert night(1, 7) == (1, 1, 0, False)
    assert night(1, 7) == (0, 0, 1, False)
    assert night(1, 7, 8) == (0, 0, 0, True)  # too late
    assert [row[0] for row in db.read("t")] == [1, 3, 4]
    assert db.rows("SELECT kind, count(*) FROM dw_error_events GROUP BY kind") == [("rejected", 1), ("screen", 3)]
    source.run("UPDATE s SET n = 11 WHERE id = 2")
    assert night(1, 7, 8) == (0, 0, 0, True)
    assert len(db.read("t")) == 4


def correct(path, **cells):
    book = openpyxl.load_workbook(path)
    header, *rows = book.active.iter_rows()
    for name, values in cells.items():
        for row, value in zip(rows, values, strict=True):
            if value is not ...:
                row[[cell.value for cell in header].index(name)].value = value
    book.save(path)
    return path


@pytest.mark.thorough
def test_a_correction_goes_through_the_screens_and_holds_until_the_source_changes(db, new_db):
    source = new_db("sqlite")
    source.run(
        "CREATE TABLE s (id INT PRIMARY KEY, v INT, zip TEXT)",
        "INSERT INTO s VALUES (1, -1, '007'), (2, -2, '=1+1'), (3, 'x', '')",
    )
    tables, how = (source.table("s"), db.table("t")), {"screens": POSITIVE | {"action": "suspend"}}
    assert dw.load(*tables, **how).held == 3
    path = correct(dw.export_held(db.table("t"), "held.xlsx"), v=[1, -5, 3])
    result = dw.load(*tables, corrected=path, **how)
    assert (result.reprocessed, result.held, db.read("t")) == (2, 1, [(1, 1, "007"), (3, 3, "")])
    assert db.rows("SELECT row_key, changes FROM dw_corrections")[0] == ('{"id":1}', '{"v": "1"}')

    assert dw.load(*tables, corrected=correct(dw.export_held(db.table("t"), path), v=[2]), **how).ok
    assert str(dw.reconcile(*tables, repair=True)) == "t: equal to its source"
    assert (counts(dw.load(*tables, corrected=path, **how)), db.read("t")[1]) == ({"unchanged": 3}, (2, 2, "=1+1"))
    source.run("UPDATE s SET v = 10 WHERE id = 1", "UPDATE s SET zip = 'new' WHERE id = 2")
    assert dw.load(*tables, **how).held == 1
    assert db.read("t")[0] == (1, 10, "007")


def test_rows_whose_file_is_gone_can_be_corrected_too(duck, write):
    how = {"key": "id", "missing": "keep", "screens": POSITIVE | {"action": "suspend", "retries": 0}}
    dw.load(write("a.csv", "id;v\n1;1,5\n5;2,5\n"), duck.table("t"), **how)
    first = dw.load(write("b.csv", "id;v\n2;-1\n3;3;extra\nx;4\n6;1\n7;1\n"), duck.table("t"), **how)
    assert (first.held, first.rejected) == (2, 1)
    path = correct(
        dw.export_held(duck.table("t"), "held.xlsx"),
        id=[..., 4, ...],
        v=[..., ..., 1.25],
        dw_unreadable=[None, ..., ...],
    )
    result = dw.load(write("c.csv", "id;v\n1;1,5\n"), duck.table("t"), corrected=path, **how)
    assert (result.ok, result.reprocessed) == (True, 3)
    assert [(id, float(v)) for id, v in duck.read("t")][:4] == [(1, 1.5), (2, 1.25), (3, 3), (4, 4)]
    assert dw.load("b.csv", duck.table("t"), **how).unchanged == 5


def test_a_dimensions_versions_keep_their_own_outcomes(duck):
    for number, v in enumerate([1, 2, -4, 7], 1):
        load(duck, (1, v), run=dw.scd, as_of=f"2026-03-0{number}", screens=[EVEN, POSITIVE | {"action": "suspend"}])
    failed = "SELECT v, screens_failed FROM t JOIN dw_audit USING (dw_audit_key)"
    assert duck.rows(failed) == [(1, '["even"]'), (2, None), (7, '["even"]')]


def test_an_event_is_screened_only_for_what_it_carries(duck):
    how = {
        "key": "id",
        "capture": "debezium",
        "screens": {"id": "given", "type": "expect_column_values_to_not_be_null", "column": "v"},
    }
    batch = [event("c", {"id": 1, "v": "a"}), event("u", {"id": 1, "v": MARK}, lsn=2), event("c", {"id": 2, "v": None})]
    assert dw.load(batch, duck.table("t"), **how).screens[0].failed == 1
    assert tags(duck) == [(1, []), (2, ["given"])]


def test_an_optional_reference_is_rejected_or_not_available(duck):
    dw.load(frame((1, 0)), duck.table("parents"), key="id")
    how = {"screens": {"type": "reference", "column": "v", "to": "parents.id", "optional": True}}
    assert counts(load(duck, (1, 1), (2, 9), (3, None), **how)) == {"inserted": 2, "suspended": 1}
    assert load(duck, (1, 1), (2, 9), (3, None), unresolved_references="nav", **how).ok
    assert duck.rows("SELECT id, v, dw_source_v FROM t") == [(1, 1, 1), (2, -1, 9), (3, None, None)]


# A new parent, and the night's rows, each with the parent that it refers to.
NIGHT = st.tuples(st.integers(1, 8), st.dictionaries(st.integers(0, 7), st.integers(0, 8), min_size=1, max_size=3))


@pytest.mark.thorough
@UNSHRUNK
@given(nights=st.lists(NIGHT, min_size=4, max_size=6))
@example(  # row 0 loads, 1 gets its parent, 2 is superseded, and 3 is rejected, comes again, and is mended
    nights=[(1, {0: 1, 1: 2, 2: 7, 3: 8}), (2, {2: 1}), (2, {0: 1}), (8, {3: 8}), (8, {3: 2})]
)
def test_every_row_is_accounted_for_across_nights(main_db, nights):
    """Promise 2. Files hold only the news, and a key's last row must end up loaded, held or rejected."""
    name = f"t{uuid.uuid4().hex[:8]}"
    parents, last, since, rejected = {0}, {}, {}, set()
    screens = [PARENT | {"to": f"{name}_parents.id", "retries": 2}, EVEN]
    loaded = {}
    for night, (parent, rows) in enumerate(nights):
        parents |= {parent}
        dw.load(frame(*((id, 0) for id in parents)), main_db.table(f"{name}_parents"), key="id")
        result = dw.load(frame(*rows.items()), main_db.table(name), key="id", missing="keep", screens=screens)
        for id, v in rows.items():
            if last.get(id) != v or loaded.get(id) == v:
                last[id], since[id], rejected = v, night, rejected - {id}
        waiting = {id for id, v in last.items() if loaded.get(id) != v and id not in rejected}
        loaded |= {id: last[id] for id in waiting if last[id] in parents}
        spent = {id for id in waiting if last[id] not in parents and night - since[id] >= 2}
        rejected |= spent
        assert main_db.read(name) == sorted(loaded.items())
        assert (result.held, result.rejected) == (sum(last[id] not in parents for id in waiting - spent), len(spent))
        assert sum(counts(result).values()) == result.read >= len(rows)
        out = main_db.rows(f"SELECT row_key FROM dw_suspended WHERE table_name = '{name}' AND released_by IS NULL")
        assert {json.loads(key)["id"] for (key,) in out} == {id for id in last if loaded.get(id) != last[id]}


@pytest.mark.thorough
def test_synthea_loads_under_a_gx_suite_with_all_three_actions(shared, write, tmp_path):
    import great_expectations as gx

    expect = gx.expectations
    suite = gx.ExpectationSuite(
        "encounters",
        expectations=[
            expect.ExpectColumnValuesToBeUnique(column="Id", meta={"action": "halt"}),
            expect.ExpectColumnValuesToBeBetween(
                column="TOTAL_CLAIM_COST", max_value=20000, meta={"action": "suspend"}
            ),
            expect.ExpectColumnValuesToNotBeNull(column="REASONCODE", severity="warning"),
            expect.ExpectColumnValueZScoresToBeLessThan(column="BASE_ENCOUNTER_COST", threshold=9, double_sided=True),
        ],
    )
    write("params/suite.json", json.dumps(suite.to_json_dict()))
    path = shared / "synthea/encounters.csv"
    write(
        "params/plan.yml", f"warehouse: w.duckdb\ntables:\n  e: {{from: '{path}', key: Id, screens: params/suite.json}}"
    )
    rows = dw.read(path).to_arrow().to_pylist()
    costly = [row for row in rows if row["TOTAL_CLAIM_COST"] > 20000]
    run = dwtools("run", "nightly")
    assert (run.returncode, f"{len(costly)} rows are held" in run.stdout) == (1, True)
    warehouse = dw.connect("w.duckdb")
    tagged = warehouse.query("SELECT 1 FROM e JOIN dw_audit USING (dw_audit_key) WHERE severity = 'warning'")
    assert tagged.count() == sum(row["REASONCODE"] is None for row in rows if row not in costly) > 0
    page = next((tmp_path / "reports").glob("nightly-*.html")).read_text().partition("<h2>Quality")[2]
    assert page.index("TOTAL_CLAIM_COST") < page.index("REASONCODE") < page.index(">passed")

    twice = [rows[0], rows[0] | {"START": rows[1]["START"]}]
    with pytest.raises(dw.HaltError):
        dw.load(
            frame(*((r["Id"], r["START"]) for r in twice), names="Id START"),
            warehouse.table("other"),
            key="START",
            screens=gx.ExpectationSuite("ids", expectations=suite.expectations[:1]),
        )


@pytest.mark.thorough
def test_codes_are_validated_and_standardised_under_the_plans_settings(duck, write):
    write("codes/2026.csv", "code,text\nA000,Cholera\nE119,Diabetes\n")
    write("map.csv", "old,new\n0010,A000\n250,E119\n250,A000\n")
    write("incoming/1.csv", "id,dx,own\n1,0010,e11.9\n2,250,E119\n3,,X\n")
    coded = "key: id, missing: keep, codes: {own: icd, dx: {system: icd, map: old_to_new}}"
    some = "type: expect_table_row_count_to_be_between, min_value: 1, action: halt"
    write("copy.csv", Path("incoming/1.csv").read_text())
    write(
        "params/plan.yml",
        f"""warehouse: {duck.url.database}
unresolved_codes: nav
tables:
  icd: {{kind: code_system, from: codes/, code: code, display: text}}
  old_to_new: {{kind: code_map, from: map.csv, source_code: old, target_code: new}}
  lenient: {{from: incoming/, {coded}, screens: {{{some}}}}}
  strict: {{from: copy.csv, {coded}, unresolved_codes: reject}}
""",
    )
    for _ in range(2):  # the second night's folders are empty
        run = dw.start_run(dw.read_plan())
        run.load()
        summary = run.finish()
        assert summary.verdict.endswith("but 2 rows are held")
    assert duck.rows("SELECT id, dx, dw_source_dx, own FROM lenient") == [
        (1, "A000", "0010", "e11.9"),
        (2, "NAV", "250", "E119"),
        (3, None, None, "NAV"),
    ]
    assert duck.read("strict") == [(1, "A000", "e11.9")]
    assert "several codes" in run.results["strict"].first_held[0].reason
    assert [screen.trend for name, screen in summary.screens if name == "strict"] == [(1, 1), (1, 1)]


def test_a_rejected_row_is_reported_and_does_not_stop_deletes_without_a_key(duck):
    duck.run("CREATE TABLE s AS FROM (VALUES (1), (2), (-7)) AS rows(v)")
    tables, how = (duck.table("s"), duck.table("t")), {"screens": POSITIVE | {"action": "suspend", "retries": 0}}
    assert dw.load(*tables, **how).rejected == 1
    duck.run("UPDATE s SET v = 3 WHERE v = 2")
    assert (dw.load(*tables, **how).ok, duck.read("t")) == (True, [(1,), (3,)])
    assert str(dw.reconcile(*tables)) == "t: equal to its source, apart from 1 rejected row"


def test_a_quiet_night_does_not_halt_on_a_share_or_pass_uniqueness(duck):
    duck.run("CREATE TABLE s AS FROM (VALUES (1, 1), (2, 2), (3, 3), (4, -4)) AS rows(id, v)")
    screens = [
        POSITIVE | {"action": "halt", "mostly": 0.7},
        {"type": "expect_column_values_to_be_unique", "column": "v"},
    ]
    for _ in range(2):
        result = dw.load(duck.table("s"), duck.table("t"), key="id", cursor="id", screens=screens)
    assert result.screens[1].status == "not checked"
    duck.run("INSERT INTO s VALUES (5, -5)")
    with pytest.raises(dw.HaltError):
        dw.load(duck.table("s"), duck.table("t"), key="id", cursor="id", screens=screens)


def test_a_folders_files_are_one_try_and_a_corrected_row_is_not_taken_for_its_stored_twin(duck, write):
    how = {"missing": "keep", "screens": POSITIVE | {"action": "suspend", "retries": 1}}
    for name, text in {
        "1": "26/03/2024,1\n26/03/2024,-1\n26/03/2024,-2",
        "2": "27/03/2024,2",
        "3": "28/03/2024,3",
    }.items():
        write(f"in/{name}.csv", f"day,v\n{text}")
    assert dw.load("in/", duck.table("t"), **how).held == 2
    path = correct(dw.export_held(duck.table("t"), "held.xlsx"), v=[1, 9], day=[..., "04/05/2024"])
    assert dw.load("in/", duck.table("t"), corrected=path, **how).inserted == 2
    assert [(str(day)[5:], v) for day, v in duck.read("t")] == [
        ("03-26", 1),
        ("03-26", 1),
        ("03-27", 2),
        ("03-28", 3),
        ("05-04", 9),
    ]


def test_a_corrected_cursor_leaves_the_watermark_and_a_renamed_heading_is_refused(duck):
    duck.run("CREATE TABLE s AS FROM (VALUES (1, 1), (2, -2)) AS rows(id, v)")
    tables, how = (
        (duck.table("s"), duck.table("t")),
        {"key": "id", "cursor": "v", "screens": POSITIVE | {"action": "suspend"}},
    )
    dw.load(*tables, **how)
    book = openpyxl.load_workbook(path := correct(dw.export_held(tables[1], "held.xlsx"), v=[2000]))
    book.active["D1"] = "value"
    book.save("renamed.xlsx")
    with pytest.raises(dw.DataError, match="column 'value'"):
        dw.load(*tables, corrected="renamed.xlsx", **how)
    assert dw.load(*tables, corrected=path, **how).watermark == 1


def test_a_row_held_from_an_undated_read_has_a_last_try_at_its_own_time(duck):
    how = {"run": dw.scd, "missing": "delete", "screens": PARENT}
    load(duck, (1, 7), (2, 9), **how)
    dw.load(frame((7, 0), (8, 0)), duck.table("parents"), key="id")
    assert load(duck, (1, 8), (2, 8), **how).ok
    assert duck.rows("SELECT id, v, dense_rank() OVER (ORDER BY dw_valid_from) FROM t") == [
        (1, 7, 1),
        (1, 8, 2),
        (2, 8, 2),
    ]


def test_a_keys_changes_are_no_duplicates_and_an_event_keeps_what_it_lacks(duck):
    dw.code_system(frame(("A",), names="code"), duck.table("codes"))
    screens = [
        {"type": "expect_column_values_to_be_unique", "column": "v"},
        {"type": "sql", "condition": "dx IS NOT NULL"},
    ]
    how = {"key": "id", "capture": "debezium", "codes": {"dx": "codes"}, "unresolved_codes": "nav"}
    how["screens"] = [screen | {"action": "suspend"} for screen in screens]
    first = [event("c", {"id": 1, "v": 5, "dx": "A"}), event("u", {"id": 1, "v": 5, "dx": "B"}, lsn=2)]
    for batch in (first, [event("u", {"id": 1, "v": 6, "dx": MARK}, lsn=3)]):
        assert dw.load(batch, duck.table("t"), **how).ok
    assert duck.rows("SELECT v, dx, dw_source_dx FROM t") == [(6, "NAV", "B")]


def test_a_row_held_for_its_spelling_is_retried_as_it_was_written(duck, write):
    iso = {"type": "expect_column_values_to_match_regex", "column": "v", "regex": r"^\d{4}-", "action": "suspend"}
    for name, text in {"a.csv": "1,2024-01-15\n2,01/20/2024", "b.csv": "3,2024-01-16"}.items():
        assert dw.load(write(name, f"id,v\n{text}"), duck.table("t"), key="id", missing="keep", screens=iso).held == 1
