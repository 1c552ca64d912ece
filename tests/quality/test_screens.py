import json
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

import dwtools as dw
from dwtools.config.yaml_file import read_yaml
from dwtools.dialects import workspace_for
from dwtools.ledger.ledger import now
from dwtools.quality.running import Context, run_screens
from dwtools.quality.screens import read_screens
from dwtools.tables import as_table
from tests.support.databases import rows_of
from tests.support.helpers import ROOT, dwtools, frame


def expect(what, column="v", **more):
    return {"type": f"expect_column_values_to_{what}", "column": column, **more}


def sql(condition, **more):
    return {"type": "sql", "condition": condition, **more}


def statuses(result):
    return [outcome.status for outcome in result.outcomes]


def failures(result):
    return rows_of(result.failures.to_arrow())


def in_load(db, rows, screens, table="t", is_whole=True, at=None):
    with db.dw.session(write=True) as session, workspace_for(session) as workspace:
        typed = as_table(rows).typed(workspace)
        context = Context(session, table, at or now(), is_whole)
        return run_screens(workspace, typed.rows, typed.columns, read_screens(screens), context)


def test_every_failing_row_is_found_on_every_engine(db):
    db.run(
        "CREATE TABLE t (id INTEGER PRIMARY KEY, v VARCHAR(9), p INTEGER)",
        "INSERT INTO t VALUES (1, 'a', 1), (2, 'A', 9), (3, NULL, NULL), (4, 'a', 1)",
        "CREATE TABLE parents (id INTEGER)",
        "INSERT INTO parents VALUES (1), (1), (NULL)",
    )
    suite = [expect("not_be_null", "V", mostly=0.75), expect("be_unique"), expect("be_in_set", value_set=["a"])]
    result = dw.screen(db.table("t"), [*suite, {"type": "reference", "column": "p", "to": "parents.id"}])
    assert statuses(result) == ["passed", "failed", "failed", "failed"]
    wanted = [(1, "v_unique"), (2, "p_reference"), (2, "v_in_set"), (3, "v_not_null"), (4, "v_unique")]
    assert sorted(failures(result)) == wanted
    assert (result.ok, result.rows, result.failing_rows) == (False, 4, 4)
    json.dumps(result.to_dict())


def test_failures_are_not_a_sample_and_without_a_key_give_lines(write):
    path = write("a.csv", "v\n" + "-1\n" * 500)
    assert failures(dw.screen(path, sql("v > 0"))) == [(line, "sql") for line in range(2, 502)]


def test_no_rows_is_no_pass():
    empty = pa.table({"v": pa.array([], pa.int64())})
    suite = [expect("not_be_null"), expect("be_unique"), {"type": "expect_column_sum_to_be_between", "column": "v"}]
    result = dw.screen(empty, suite)
    assert statuses(result) == ["no rows"] * 3 and not result.ok and "passed" not in result._repr_html_()
    assert statuses(dw.screen(empty, {"type": "expect_table_row_count_to_be_between", "min_value": 1})) == ["failed"]
    off = dw.screen(frame((1, None)), expect("not_be_null", enabled=False))
    assert statuses(off) == ["off"] and not off.ok


def test_a_column_without_a_type_can_be_screened():
    suite = [expect("be_between", min_value=1), expect("match_regex", regex="a"), expect("be_unique")]
    suite += [expect("be_in_set", value_set=[1, "a"]), expect("not_be_null")]
    suite += [
        {"type": f"expect_column_{what}_to_be_between", "column": "v", "min_value": 1} for what in ("max", "mean")
    ]
    suite += [{"type": "expect_column_pair_values_to_be_equal", "column_A": "id", "column_B": "v"}]
    assert statuses(dw.screen(frame((1, None), (2, None)), suite)) == ["no rows"] * 4 + ["failed"] * 4


def test_a_screen_that_cannot_run_disturbs_no_other_and_quotes_no_value():
    conditions = ["v::INT > 0", "nope > 0", "id >", "true) OR (true", "true; DROP TABLE t", "id", "max(id) > 0"]
    broken = [*map(sql, conditions), sql("error(v)"), expect("not_be_null", "vv"), expect("be_between", min_value=1)]
    broken += [expect("match_regex", regex="("), {"type": "expect_column_mean_to_be_between", "column": "v"}]
    broken += [{"type": "reference", "column": "id", "to": "p.id"}, {"type": "volume"}]
    result = dw.screen(frame((1, "canary"), (2, None)), [expect("not_be_null"), *broken, sql("id > 1")], key="id")
    assert statuses(result) == ["failed", *["could not run"] * len(broken), "failed"]
    assert [row[0] for row in failures(result)] == [1, 2]
    assert "canary" not in str(result.to_dict())
    assert "Did you mean 'v'?" in result.outcome("vv_not_null").problem


def test_text_stays_text():
    name, odd = 'a "b" :c %s <i>', "'); -- :x %(y)s \\ {z} <script>"
    suite = [
        expect("be_in_set", name, value_set=[odd], message="<script>", id="it's <script>"),
        sql("""contains("a ""b"" :c %s <i>", ':x %(y)s') -- {note}"""),
        expect("match_like_pattern", name, like_pattern="'%\\%(y)s \\\\%", escape="\\"),
    ]
    result = dw.screen(pa.table({name: [odd, "b", None]}), suite)
    assert [outcome.failed for outcome in result.outcomes] == [1, 1, 1]
    assert failures(result)[0] == (2, "it's <script>")
    assert "<script>" not in result._repr_html_() and "<i>" not in result._repr_html_()


def test_values_are_compared_exactly():
    rows = pa.table(
        {
            "big": [2**53, 2**53 + 1],
            "money": [Decimal("0.10000000000000000000"), Decimal("0.10000000000000000001")],
            "day": [date(1, 1, 1), date(9999, 12, 31)],
            "at": [datetime(2020, 1, 1, hour, tzinfo=UTC) for hour in (10, 11)],
        }
    )
    ends = {"big": 2**53, "money": 0.1, "day": date(9999, 12, 30), "at": "2020-01-01T12:00+02:00"}
    suite = [expect("be_between", name, max_value=end) for name, end in ends.items()]
    suite.append(expect("not_be_in_set", "money", value_set=[Decimal("0.10000000000000000001")]))
    assert [line for line, _ in failures(dw.screen(rows, suite))] == [2] * 5


def test_a_long_list_of_values():
    listed = {"column": "v", "value_set": [*range(100), 0.5]}
    suite = [expect("be_in_set", **listed), expect("not_be_in_set", **listed)]
    suite.append({"type": "expect_column_distinct_values_to_be_in_set", **listed})
    result = dw.screen(frame((1, 99), (2, 100), (3, None)), suite)
    assert failures(result) == [(1, "v_not_in_set"), (2, "v_in_set")] and statuses(result) == ["failed"] * 3


def test_a_row_condition_guards_a_sql_condition_and_a_query_runs():
    query = {"type": "unexpected_rows_expectation", "unexpected_rows_query": "SELECT * FROM {batch} WHERE id > 1;"}
    result = dw.screen(frame((1, "x"), (2, "-1")), [sql("v::INT > 0", row_condition='col("id") > 1'), query])
    assert [(each.status, each.checked) for each in result.outcomes] == [("failed", 1), ("failed", 2)]


def test_observed_values_are_hidden_unless_asked_for():
    result = dw.screen(frame((1, 987654)), {"type": "expect_column_max_to_be_between", "column": "v", "max_value": 1})
    assert "987654" in result._repr_html_(True) and "987654" not in result._repr_html_(False) + repr(result.outcomes)


def test_screens_are_read_from_every_form(write):
    saved = {
        "type": "expect_column_values_to_be_between",
        "kwargs": {"column": "v", "min_value": {"$PARAMETER": "low"}},
        "id": "0b1f6a52-6b0e-4d3c-9a58-0e6a4c1d2f33",
        "severity": "warning",
        "meta": {"action": "suspend", "retries": 3, "owner": "x"},
    }
    write("params/s.json", json.dumps({"name": "s", "expectations": [saved], "suite_parameters": {"low": 2}}))
    reference = {"type": "reference", "column": "p", "to": "s.parents.id", "optional": True}
    screens = read_screens(["params/s.json", expect("be_between", max_value=date(2020, 1, 1)), reference])
    assert [screen.id for screen in screens] == ["v_between", "v_between_2", "p_reference"]
    first, _, last = screens
    assert (first.message, first.severity, first.retries) == ("v should be at least 2.", "warning", 3)
    assert (last.optional, last.columns, last.spec["to"]) == (True, ("p",), "s.parents")
    assert read_screens(json.loads(json.dumps([screen.spec for screen in screens]))) == screens
    assert read_screens(screens) == screens


@pytest.mark.parametrize(
    "given, message",
    [
        (expect("not_be_nul"), "Did you mean 'expect_column_values_to_not_be_null'"),
        (expect("be_between", min_valeu=1), "Did you mean 'min_value'"),
        (expect("be_unique", acton="halt"), "Did you mean 'action'"),
        (expect("be_between"), "min_value or max_value"),
        (expect("be_in_set", value_set="ab"), "a list of values"),
        (expect("be_unique", mostly=95), "a fraction"),
        (expect("be_unique", retries=1), "action: suspend"),
        (expect("be_unique", row_condition={"type": "comparison"}), "row_condition= is wrong"),
        ({"type": "volume", "action": "suspend"}, "no rows to suspend"),
        ({"type": "freshness", "max_age": 3}, "a duration"),
        ({"type": "reference", "column": ["a", "b"], "to": "p.id"}, "differ in number"),
        ({"type": "reference", "column": "a"}, "to must be given"),
        ([sql("a", id="x"), sql("b", id="x")], "Two screens have the id 'x'"),
        ("absent.json", "cannot be read"),
        ([3], "has no type"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(dw.ConfigError, match=message):
        read_screens(given)


def test_a_reference_may_be_composite_and_to_any_table(write):
    parent = dw.read(write("p.csv", "x,y\n1,a\n2,b\n"))
    rows = frame(("1", "a"), ("1", "b"), ("9", None))
    reference = {"type": "reference", "column": ["id", "v"], "to": parent, "columns": ["x", "y"]}
    assert failures(dw.screen(rows, reference)) == [(2, "id_v_reference")]


def test_in_a_load_a_parent_may_be_missing_or_in_the_batch(main_db):
    rows = frame((1, None), (2, 1), (3, 7))
    suite = [{"type": "reference", "column": "v", "to": to} for to in ("later.id", "t.id")]
    assert [outcome.failed for outcome in in_load(main_db, rows, suite).outcomes] == [2, 1]
    dw.load(frame((7, 0)), main_db.table("t"), key="id")
    assert [outcome.failed for outcome in in_load(main_db, rows, suite).outcomes] == [2, 0]
    assert statuses(dw.screen(main_db.table("t"), suite)) == ["could not run", "failed"]


def test_a_batch_leaves_out_what_needs_the_whole_table(duck):
    suite = [{"type": "expect_table_row_count_to_equal", "value": 5}, {"type": "expect_column_to_exist", "column": "v"}]
    assert statuses(in_load(duck, frame((1, 1)), suite, is_whole=False)) == ["not checked", "passed"]


def test_freshness_and_volume_look_back(main_db):
    def days(count, day=date(2020, 1, 10)):
        return frame(*((i, day) for i in range(count)))

    fresh = {"type": "freshness", "max_age": "2 days"}
    suite = [{"type": "volume"}, fresh, fresh | {"column": "v"}]
    assert statuses(in_load(main_db, days(10), suite)) == ["not checked", "not checked", "failed"]
    for _ in range(3):
        dw.load(days(10), main_db.table("t"), key="id")
    assert statuses(in_load(main_db, days(6), suite, at=datetime(2020, 1, 11))) == ["passed"] * 3
    assert statuses(in_load(main_db, days(4), suite, at=now() + timedelta(3))) == ["failed"] * 3
    late = in_load(main_db, days(1, date(2019, 1, 1)), suite, is_whole=False, at=datetime(2020, 1, 11))
    assert statuses(late) == ["not checked", "passed", "passed"]
    assert statuses(in_load(main_db, days(1, date(9999, 1, 1)), suite))[2] == "failed"
    assert statuses(dw.screen(main_db.table("t"), suite)) == ["passed", "passed", "failed"]


def test_a_profile_drafts_a_suite_that_its_rows_pass():
    names = "id code x y zip none"
    rows = frame(*((i, "ab"[i % 2], float(i or "nan"), i / 2, f"z{i:03}", None) for i in range(40)), names=names)
    suite = json.loads(json.dumps(dw.profile(rows).suite()))
    assert dw.screen(rows, suite).ok
    later = dw.screen(frame((1, "c", 1.0, -1.0, "z", 1), (1, None, 1.0, 1.0, "z001", 1), names=names), suite)
    failed = {outcome.screen.id for outcome in later.outcomes if outcome.status == "failed"}
    assert failed == {"row_count", "id_unique", "code_not_null", "code_in_set", "y_between", "zip_length"}


def test_gx_is_not_imported_unless_needed(write):
    write("a.csv", "id\n1\n")
    code = "import sys, dwtools as dw; assert dw.screen('a.csv', dw.profile('a.csv').suite()).ok"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'great_expectations' not in sys.modules"], check=True)


@pytest.mark.thorough
def test_the_notebook(write):
    write(
        "params/example/invoices.csv", (ROOT / "params/example/invoices.csv").read_text() + "103,canary,-1,2016-12-02"
    )
    write("params/validate.yml", (ROOT / "params/validate.yml").read_text())
    run = dwtools("run", "validate", "-p", "failures_to", "failures.csv")
    assert run.returncode == 1, run.stdout + run.stderr
    assert '103,"price_between"' in Path("failures.csv").read_text()
    page = next(Path("reports").glob("validate-*.html")).read_text()
    assert "price should be at least 0" in page and "canary" not in page


@pytest.mark.parametrize(
    ("cells", "type", "arguments", "lines"),
    [
        ("2024-01-15|01/20/2024", "match_regex", {"regex": r"^\d{4}-\d\d-\d\d$"}, [3]),
        ("1.5|2.25|3", "match_regex", {"regex": r"^\d+\.\d\d$"}, [2, 4]),
        ("José|a b", "match_regex", {"regex": r"^\w+$"}, [3]),
        ("a\xa0b|ab", "not_match_regex", {"regex": r"[\s,]"}, [2]),
        ("1|2|X", "be_in_set", {"value_set": [1, 2]}, [4]),
        ("true|false", "not_be_in_set", {"value_set": ["false"]}, [3]),
        ("2024-02-28|2024-02-30", "be_between", {"min_value": "2024-01-01", "max_value": "2025-12-31"}, [3]),
        pytest.param(
            "2024-01-15|01/20/2024",
            "match_strftime_format",
            {"strftime_format": "%Y-%m-%d"},
            [3],
            marks=pytest.mark.thorough,
        ),
    ],
)
def test_a_file_is_screened_as_it_is_written(write, cells, type, arguments, lines):
    path = write("t.csv", "id,v\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate(cells.split("|"))))
    suite = {"type": f"expect_column_values_to_{type}", "column": "v", "meta": {"severity": "high"}, **arguments}
    assert dw.screen(path, suite).failures.to_arrow()["dw_line"].to_pylist() == lines
    assert dw.source("t.csv", types={"v": "text"}).to_arrow()["v"].to_pylist() == cells.split("|")


@pytest.mark.thorough
def test_numbers_in_a_plan_keep_their_spelling(write):
    suite = """screens:
      - {type: expect_column_values_to_be_in_set, column: code, value_set: [250.00, 1.10, 2.5]}
      - {type: expect_column_values_to_be_in_set, column: n, value_set: [250.00, 1.10, 2.5]}
      - {type: expect_column_values_to_be_in_set, column: n, value_set: [250.00],
         row_condition: "n > 9", condition_parser: pandas}
      - {type: expect_column_values_to_be_between, column: n, min_value: 1.1000000000000000000001, mostly: 0.50}
    """
    rows = pa.table({"code": ["250.00", "1.1", "2.5"], "n": [250, 1.1, 2.5]})
    rows = rows.set_column(1, "n", rows["n"].cast(pa.string()).cast(pa.decimal128(9, 2)))
    found = dw.screen(rows, read_yaml(write("s.yml", suite))["screens"])
    assert failures(found) == [(2, "code_in_set"), (2, "n_between")]


@pytest.mark.thorough
def test_gx_is_given_no_decimal_that_a_float_would_change():
    def status(*values):
        return dw.screen(pa.table({"v": list(map(Decimal, values))}), [expect("be_increasing", "v")]).outcomes[0].status

    assert status("12345678901234567.02", "12345678901234567.01") == "could not run"
    assert (status("0.02", "0.01"), status("0.01", "10000000000000000000000.00")) == ("failed", "passed")
