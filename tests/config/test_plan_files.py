"""The project's YAML files as people save them, and errors that cite their lines."""

import json
import os
import re
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import nbformat
import psutil
import pytest

import dwtools as dw
from dwtools.config.yaml_file import read_yaml
from dwtools.execution.temporary_folder import scratch_folder
from dwtools.mail.settings import read_settings
from dwtools.runner.run import run_notebook
from tests.support.databases import rows_of
from tests.support.helpers import flag, wait_for

PLAN = """\
# Für die Nacht
warehouse: w.duckdb
tables:
  café:
    from: incoming/a.csv
    key: [id, v]
    missing: delete
    screens:
      - type: sql
        condition: id > 0
"""


def night(**how):
    run = dw.start_run(dw.read_plan(**how))
    run.load()
    return run.finish()


def refusal(call=dw.read_plan):
    with pytest.raises(dw.ConfigError) as error:
        call()
    assert "canary" not in str(error.value)
    return str(error.value)


SAVED = {
    "bom": PLAN.encode("utf-8-sig"),
    "utf-16": PLAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": b"\xfe\xff" + PLAN.encode("utf-16-be"),
    "utf-16 without a mark": PLAN.encode("utf-16-le"),
    "utf-32": PLAN.encode("utf-32"),
    "ansi": PLAN.encode("cp1252"),
    "cr": PLAN.replace("\n", "\r"),
    "backslashes": PLAN.replace("incoming/a", "incoming\\a"),
    "no brackets": PLAN.replace("[id, v]", "id, v"),
    "capitals": re.sub(r"(tables|from|key|delete)\b", lambda word: word[0].title(), PLAN) + "    KIND: Load",
    "markers": f"---\n{PLAN}---\n",
    "anchors": "x-usual: &usual {missing: delete, key: other}\n" + PLAN.replace("missing: delete", "<<: *usual"),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_plan_reads_the_same_however_it_was_saved(write, tmp_path, content):
    write("params/plan.yml", content)
    (table,) = dw.read_plan().tables
    assert (table.name, table.source.path) == ("café", tmp_path / "incoming/a.csv")
    assert (table.options.key, table.options.missing) == (("id", "v"), "delete")
    assert [screen.arguments for screen in table.options.screens] == [{"condition": "id > 0"}]


PASTED = {
    "tabs": (re.sub("(?m)^ +", lambda indent: "\t" * (len(indent[0]) // 2), PLAN), 4, "a tab"),
    "a tab after a colon": (PLAN.replace("key: ", "key:\t"), 6, "a tab"),
    "a tab at a line's end": (PLAN.replace("delete", "delete\t"), 7, "a tab"),
    "hard indents": (PLAN.replace("  ", "\xa0\xa0"), 4, "non-breaking"),
    "one hard indent": (PLAN.replace("    missing", "    \xa0missing"), 7, "non-breaking"),
    "a hard space after a colon": (PLAN.replace("from: ", "from:\xa0"), 5, "non-breaking"),
    "a hard space after a dash": (PLAN.replace("- ", "-\xa0"), 9, "non-breaking"),
    "a hard space before a colon": (PLAN.replace("café", "café\xa0"), 4, "non-breaking"),
    "a hard space before a comment": (PLAN.replace("a.csv", "a.csv\xa0# daily"), 5, "non-breaking"),
    "a hard space in brackets": (PLAN.replace(", v", ",\xa0v"), 6, "non-breaking"),
    "a hard space in braces": (PLAN + "    types: {v:\xa0text}", 11, "non-breaking"),
    "a narrow space": (PLAN.replace("a.csv", "a.csv\u202f"), 5, "special space"),
    "a curly value": (PLAN.replace("incoming/a.csv", "“incoming/a.csv”"), 5, "curly quotes"),
    "a curly item": (PLAN.replace("[id,", "[‘id’,"), 6, "curly quotes"),
    "a curly name": (PLAN.replace("café", "„café“"), 4, "curly quotes"),
    "curly around a colon": (PLAN.replace("id > 0", "“v <> 'a: b'”"), 10, "curly quotes"),
    "curly around a comma": (PLAN + "    types: {v: “decimal(9,2)”}", 11, "curly quotes"),
    "curly around a #": (PLAN.replace("w.duckdb", "“postgresql://u:canary #1@127.0.0.1/d”"), 2, "curly quotes"),
    "another code page": ("warehouse: wh\n# Иванов Москва".encode("koi8-r"), 2, "Save the file as UTF-8"),
    "two encodings": (PLAN.encode() + "# Inés".encode("cp1252"), 11, "Save the file as UTF-8"),
}


@pytest.mark.parametrize(("content", "line", "message"), PASTED.values(), ids=PASTED)
def test_what_yaml_would_misread_is_refused_with_its_cause(write, content, line, message):
    write("params/plan.yml", content)
    assert re.match(rf"params/plan.yml, line {line}: .*{message}", refusal())


def test_quoted_text_and_comments_may_hold_any_character(write):
    path = write("a.yml", "# “Note”:\xa0\tread me\na: '“x”\xa0\t#1'\nb: O’Neil#1\nc: |\n  “x”\xa0y\n  \tz\n")
    assert read_yaml(path) == {"a": "“x”\xa0\t#1", "b": "O’Neil#1", "c": "“x”\xa0y\n\tz\n"}


def test_names_and_codes_stay_as_written(write):
    words = "no on NO 1.10 1.1 007 001.0 12E4 1_000 +44 0x1F 0o7 .inf 12:30 2024-01-01 2024-13-45 =".split()  # noqa: SIM905
    rows = "".join(f"    - {{code: {word}}}\n" for word in words)
    tables = "".join(f"  {word}: {{from: a.csv, key: {word}}}\n" for word in words if not re.search("[.:]|NO", word))
    names = "".join(f"      {word}: text\n" for word in [*words, "true", "null"])
    write(
        "params/plan.yml",
        f"warehouse: w.duckdb\ntables:\n  d:\n    kind: static_dimension\n    key: code\n    rows:\n{rows}"
        f"  all:\n    from: a.csv\n    key: [{', '.join(words)}]\n    types:\n{names}"
        f"  one:\n    from: a.csv\n    key: 1.10\n    sensitive: 'a, b'\n{tables}",
    )
    static, whole, one, *others = dw.read_plan().tables
    assert static.source.to_arrow()["code"].to_pylist() == words
    assert (list(whole.options.key), list(whole.options.types)) == (words, [*words, "true", "null"])
    assert (one.options.key, one.options.sensitive) == (("1.10",), ("a, b",))
    assert [(table.name,) for table in others] == [table.options.key for table in others] != []


def test_a_written_row_keeps_its_types(write):
    row = "{id: 1, day: 2024-01-31, at: 2024-01-31 10:00:00, fee: 1.10, text: '2024-01-31', old: true}"
    write("params/plan.yml", f"warehouse: w.duckdb\ntables: {{d: {{kind: static_dimension, key: id, rows: [{row}]}}}}")
    assert rows_of(dw.read_plan().tables[0].source.to_arrow()) == [
        (1, date(2024, 1, 31), datetime(2024, 1, 31, 10), Decimal("1.10"), "2024-01-31", True)
    ]


@pytest.mark.parametrize(
    ("entry", "line", "message"),
    [
        ("from: a.csv\n    key: id\n    key: v", 7, "twice, first on line 6"),
        ("from: a.csv\n    key: id\n    Key: v", 6, "twice"),
        ("from: a.csv\n\tkey: id", 6, "a tab"),
        ("{from: a.csv, key: id, sheet}", 5, r"a list as \[a, b\]"),
        ("from: a.csv\n    types: {paid: decimal(9,2)}", 6, "quote text that holds a comma"),
        ('from: "incoming\\payers.csv"', 5, "backslash"),
        ('from: "incoming\\new.csv"', 5, "backslash"),
        ("from: C:\\data\\a.csv", 5, "Windows drive"),
        ("from: a.csv\n    key: [id\n    cursor: v", 6, "not valid YAML"),
        ("from: !env a.csv", 5, "tag"),
        ("<<: *nothing", 5, "no anchor"),
        ("&a {from: a.csv, rows: [*a]}", 5, "inside itself"),
        ("from: a.csv\n---\nworkers: 1", 7, "second document"),
        ("from: a.csv\n    key: \x01", 6, "control character"),
        ("from: a.csv\n    keys: id", 6, "Did you mean 'key'"),
        ("from: a.csv\n    primary_key: id", 6, "Did you mean 'key'"),
        ('{from: a.csv, missing="keep"}', 5, "in place of ="),
        ("from: a.csv\n    max_delete=1.0\n    key: id", 6, "in place of ="),
        ("from: a.csv\n    missing: drop", 6, "'delete' or 'keep'"),
        ("from: a.csv\n    kind: sdc", 6, "Did you mean 'scd'"),
        ("from: a.csv\n    type1: v", 6, "another kind"),
        ("from: a.csv\n    dry_run: true", 6, "cannot hold dry_run"),
        ("from: a.csv\n    full: true\n    interval: [1, 2]", 6, "exclude each other"),
        ("from: a.csv\n    types:\n      a: text\n      b: txet", 8, "txet"),
        ("from: a.csv\n    screens:\n    - {type: sql, condition: a}\n    - type: sql\n      wher: b", 9, "'wher'"),
        ("from: a.csv\n    kind: fact\n    dimensions:\n      k:\n        table: d\n        onn: x", 10, "'onn'"),
        ("key: id\n    from: ehr:visits", 6, "no connection 'ehr'"),
        ("key: id\n    from: postgresql://u:canary@127.0.0.1/d:t", 6, "holds a password"),
        ("from: a.csv\n  postgresql://u:canary@127.0.0.1/d:t: {}", 6, "holds a password"),
        ("from: a.csv\n    kind: scd\n    marts: nowhere", 7, "no connection 'nowhere'"),
        ("from: a.csv\n  postgresql://u:canary@127.0.0.1/d:t: 1", 6, "names and values"),
        ("from: a.csv\nsnapshot: postgresql://u:canary@127.0.0.1/d", 6, "holds a password"),
        ("from: a.csv\npostgresql://u:canary@127.0.0.1/d: ehr", 6, "no option"),
        ("from: a.csv\n    kind: postgresql://u:canary@127.0.0.1/d", 6, "no kind"),
        ("from: a.csv\n    group: ok", 6, "both a table and a group"),
        ("from: a.csv\n  B: {from: a.csv}", 6, "twice"),
        ("query: FROM b", 4, "cycle"),
        ("from: a.csv\nworkers: many", 6, "workers= is wrong"),
        ("from: a.csv\ndisabled:\n- ok\n- bb", 8, "no table or group"),
        ("from: a.csv\nsnapshot: ehr", 6, "no connection 'ehr'"),
    ],
)
def test_a_fault_in_the_plan_is_cited(write, entry, line, message):
    write("params/plan.yml", f"warehouse: w.duckdb\ntables:\n  ok: {{from: a.csv}}\n  b:\n    {entry}\n")
    assert re.match(rf"params/plan.yml, line {line}\b.*{message}", refusal())


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "warehouse: w.duckdb\ntables:\n", "- a\n"])
def test_an_empty_plan_is_refused(write, content):
    write("params/plan.yml", content)
    assert re.match(r"params/plan.yml, line \d: .*(tables=|name: value)", refusal())


def test_a_fault_found_while_loading_is_cited_in_the_ledger(duck, write):
    duck.run("CREATE TABLE s AS SELECT 1 AS id")
    write("a.csv", "id,v\n1,1\n")
    write("params/connections.yml", f"Wh: {duck.url.database}\ngone: gone.sqlite\n")
    entries = {
        "column": "from: a.csv\n    key:\n    - id\n    - vv",
        "table": "key: id\n    from: WH:ss",
        "file": "key: id\n    from: lost.csv",
        "sql": "key: id\n    query: SELECT idd FROM s",
        "base": "from: gone:a",
        "screen": "from: a.csv\n    screens:\n    - {type: expect_column_values_to_be_null, column: z, action: halt}",
    }
    write("params/plan.yml", "warehouse: wh\ntables:\n" + "".join(f"  {n}:\n    {e}\n" for n, e in entries.items()))
    assert {table.name: table.last.message.split(":")[0] for table in night().tables} == {
        "column": "params/plan.yml, line 7",
        "table": "params/plan.yml, line 10",
        "file": "params/plan.yml, line 13",
        "sql": "params/plan.yml, line 16",
        "screen": "params/plan.yml, line 22",
        "base": "params/connections.yml, line 2",
    }
    assert "line" not in refusal(dw.plan_table("column", key="typed").load)


@pytest.mark.parametrize(
    "line",
    [
        "ehr: postgresql://etl:canary@127.0.0.1/${NOT_SET}",
        "ehr: postgresql:/etl:canary@127.0.0.1/ehr",
        "ehr: {password: canary}",
        'ehr: "postgresql://etl:can\\qcanary@127.0.0.1/ehr"',
        'ehr: "data\\new.duckdb"',
        "postgresql://etl:canary@127.0.0.1/ehr:",
    ],
)
def test_a_fault_in_the_connections_is_cited(write, line):
    write("params/connections.yml", f"a: a.duckdb\n{line}\n")
    assert refusal(lambda: dw.connect("ehr")).startswith("params/connections.yml, line 2: ")


def test_mail_settings(write):
    head = "server: localhost\nsender: etl@example.org\n"
    write("params/mail.yaml", head)
    assert "Rename it to mail.yml" in refusal(read_settings)
    write("params/mail.yml", head + "user: etl\npassword: canary\nerrors: nobody")
    assert re.findall(r"mail.yml, line (\d): (\w+)=", refusal(read_settings)) == [("4", "password"), ("5", "errors")]
    write("params/mail.yml", head + "Errors: a@example.org, b@example.org")
    assert read_settings().errors == ("a@example.org", "b@example.org")


def test_a_path_may_start_with_a_tilde(write, tmp_path):
    write("params/connections.yml", "wh: ~nosuchuser/w.duckdb")
    write("params/plan.yml", "warehouse: wh\ntables: {a: {from: ~nosuchuser/a.csv}}")
    plan = dw.read_plan()
    assert plan.warehouse.address.path.parent == plan.tables[0].source.path.parent == tmp_path / "~nosuchuser"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("reconcile", "table: a\nrepiar: true", "line 2: .*Did you mean 'repair'"),
        ("reconcile", "table: a\nrepair: maybe", "line 2: .*true or false"),
        ("reconcile", "repair: no\ntable: b", "line 2: .*no table 'b'"),
        ("load", "table: a\nmissing: drop", "line 2: .*'delete' or 'keep'"),
        ("profile", "#\nsource: postgresql://etl:canary@127.0.0.1/d", "line 2: .*holds a password"),
        ("nightly", "#\nplan: params/other.yml", "line 2: There is no plan"),
        ("nightly", "#\nskip: [b]", "line 2: .*no table or group"),
        ("nightly", "warehouse: w.duckdb\ntables:\n  a: {from: a.csv, keys: id}", "line 3, table a: .*'key'"),
    ],
)
def test_a_fault_in_a_notebooks_parameters_is_cited(write, name, text, message):
    write("params/plan.yml", "warehouse: w.duckdb\ntables: {a: {from: a.csv}}")
    write(f"params/{name}.yml", text)
    assert re.match(f"params/{name}.yml, {message}", refusal(lambda: run_notebook(name)))


@pytest.mark.thorough
def test_parameters_reach_the_kernel_as_written(write):
    cells = [
        nbformat.v4.new_code_cell(
            "text = ''\ncode = None\nrepair = True\nkey = None", metadata={"tags": ["parameters"]}
        ),
        nbformat.v4.new_code_cell(
            "import json, pathlib, dwtools as dw\n"
            "pathlib.Path('got').write_text(json.dumps([text, [str(c) for c in code], code[0] * 2, repair]))\n"
            "dw.diff('a.csv', 'a.csv', key=key)"
        ),
    ]
    write("notebooks/own.ipynb", nbformat.writes(nbformat.v4.new_notebook(cells=cells)))
    write("params/own.yml", "text: 1.10\ncode: [1.10, 007, 2024-01-01]\nRepair: no\nkey: id, vv")
    write("a.csv", "id,v\n1,1\n")
    summary, _ = run_notebook("own")
    assert json.loads(Path("got").read_text()) == ["1.10", ["1.10", "007", "2024-01-01"], 2.2, False]
    assert re.search("params/own.yml, line 4: .*no column 'vv'", summary.problem)


def test_a_file_is_not_changed_by_what_is_done_with_its_content(write):
    path = write("a.yml", "a: [1.10]")
    read_yaml(path)["a"].clear()
    assert list(map(str, read_yaml(path)["a"])) == ["1.10"]


@pytest.mark.thorough
def test_a_misspelt_sensitive_name_stops_the_night_before_it_loads(duck, write):
    write("a.csv", "ssn,v\ncanary,1\n")
    write("drop/1.csv", "id,birth_date\n1,2000-01-01\n")
    plan = f"warehouse: {duck.url.database}\nsensitive: [%s]\ntables:\n  a: {{from: a.csv, key: SSN}}\n"
    write("params/plan.yml", plan % "social")
    assert refusal(night).startswith("params/plan.yml, line 2: No table has a column 'social'")
    assert "'social'" in refusal(lambda: run_notebook("load", table="a"))
    plan += "  b: {from: drop/, key: id}\n  c: {query: SELECT v AS made FROM a}\n"
    write("params/plan.yml", plan % "ssn, birthdate")
    assert "Did you mean 'birth_date'" in refusal(night)
    assert "a" not in duck.dw.tables()
    write("params/plan.yml", plan % "Ssn, birth_date, made")
    assert night().ok
    write("a.csv", "")  # the ledger knows the names by now
    assert [table.loaded for table in night().tables] == [False, True, False]


@pytest.mark.thorough
def test_another_warehouse_stands_for_the_plans_everywhere(write):
    write("a.csv", "id\n1\n")
    write("params/connections.yml", "wh: real.duckdb\ntrial: trial.duckdb\nmart: mart.duckdb")
    plan = "warehouse: wh\ntables:\n  b: {from: 'wh:a'}\n  'wh:a': {from: a.csv}\n"
    write("params/plan.yml", plan)
    assert night(warehouse="trial").ok
    assert (dw.connect("trial").table("b").count(), Path("real.duckdb").exists()) == (1, False)
    write("params/plan.yml", plan + "  mart:c: {from: a.csv}")
    assert "line 5, table mart:c: The parameter warehouse" in refusal(lambda: dw.read_plan(warehouse="trial"))
    assert len(dw.read_plan(warehouse="real.duckdb").databases) == 2


@pytest.mark.thorough
def test_the_flag_answers_for_a_second_plan_too(duck, write):
    head = f"warehouse: {duck.url.database}\ntables:\n"
    write("params/plan.yml", head + "  a: {from: a.csv, verify: false}")
    write("params/hourly.yml", head + "  c: {from: c.csv, verify: false}")
    write("c.csv", "id\n1\n")
    assert (night(path="params/hourly.yml").ok, flag(duck)) == (True, "1")
    assert (night().ok, night(path="params/hourly.yml").ok, flag(duck)) == (False, True, "0")
    write("a.csv", "id\n1\n")
    write("c.csv", "")
    assert (night().ok, night(path="params/hourly.yml").ok, flag(duck)) == (True, False, "0")
    write("c.csv", "id\n1\n")
    assert (night(path="params/hourly.yml").ok, flag(duck)) == (True, "1")
    write("params/hourly.yml", head + "  c: {form: c.csv}")
    refusal(lambda: run_notebook("nightly", plan="params/hourly.yml"))
    assert (flag(duck), night().ok, flag(duck)) == ("0", True, "0")
    write("params/hourly.yml", head + "  c: {from: c.csv, verify: false}")
    assert (night(path="params/hourly.yml").ok, flag(duck)) == (True, "1")
    write("params/plan.yml", head + "  a: {form: a.csv}")
    Path("reports").mkdir()
    refusal(lambda: run_notebook("nightly"))
    assert flag(duck) == "0"
    assert "params/plan.yml, line 3" in next(Path("reports").glob("nightly-*.html")).read_text()


@pytest.mark.parametrize("with_janitor", [False, True])
def test_a_killed_run_leaves_no_rows_behind(tmp_path, monkeypatch, with_janitor):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    code = (
        "from dwtools.execution.temporary_folder import *\nwith scratch_folder() as f:\n print(f, flush=True); input()"
    )
    how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **how) as runner:
        (rows := Path(runner.stdout.readline().strip()) / "rows").touch()
        with scratch_folder():
            assert rows.exists()
        for process in psutil.Process(runner.pid).children() * with_janitor:
            process.kill()
        runner.kill()
    if with_janitor:
        with scratch_folder():
            pass
    wait_for(lambda: not rows.parent.exists(), 10)
