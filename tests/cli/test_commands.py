"""Every command, flag and packaged notebook's parameter runs through the real program and kernel, with its effect."""

import ast
import json
import shlex
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import click
import openpyxl
import pytest

import dwtools as dw
from dwtools.cli import commands
from dwtools.execution.notebook_files import parameters_of, read_notebook
from tests.mail.test_mail import LISTS, serve  # noqa: F401 (a fixture)
from tests.support.helpers import ROOT, dwtools, flag

thorough = pytest.mark.thorough
PLAN = """warehouse: wh
tables:
  visits: {from: "ehr:visits", key: [id, part], cursor: n}
  big: {query: "SELECT id FROM visits WHERE n > 1", key: id}
  payers: {from: payers.csv, key: id, missing: delete}
"""


def cli(line, status=0):
    """Run a line as a user would, and return what it printed. The first test reads each call's line from this file."""
    ran = dwtools(*shlex.split(line))
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran.stdout


def test_every_command_flag_and_parameter_has_a_real_run():
    lines = ["demo --warehouse URL"]  # which takes a minute, in test_install.py
    assert 'dwtools("demo", "--warehouse"' in (ROOT / "tests/end_to_end/test_install.py").read_text()
    for node in ast.walk(ast.parse(Path(__file__).read_text())):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "cli":
            parts = getattr(node.args[0], "values", node.args[:1])
            lines.append("".join(part.value if isinstance(part, ast.Constant) else "X" for part in parts))
    assert set(offered(commands, "dwtools")) - {use for line in lines for use in used(shlex.split(line))} == set()


def offered(command, name):
    yield name
    yield from (f"{name} {flag}" for each in command.params if isinstance(each, click.Option) for flag in each.opts)
    for word, below in getattr(command, "commands", {}).items():
        yield from offered(below, f"{name} {word}")
    if command is commands:
        yield from ("dwtools -h", "dwtools load --help")
        for path in (ROOT / "notebooks").glob("*.ipynb"):
            yield from (f"{path.stem}: {parameter}" for parameter in parameters_of(read_notebook(path)))


def used(words):
    command = commands
    name = "dwtools"
    notebook = None
    yield name
    for word, following in zip(words, [*words[1:], None], strict=True):
        if word in getattr(command, "commands", {}):
            command = command.commands[word]
            name = f"{name} {word}"
            notebook = {"run": following, "load": "load"}.get(word)
            yield name
        elif word.startswith("-"):
            yield f"{name} {word}"
            yield f"{notebook}: {following if word in ('-p', '--parameter') else word[2:].replace('-', '_')}"


@pytest.fixture
def wh(duck, new_db, write):
    """The warehouse of a project whose only plan is params/main.yml, so that each --plan must take effect."""
    duck.ehr = new_db("sqlite")
    duck.ehr.run(
        "CREATE TABLE visits (id INTEGER, part INTEGER, n INTEGER)",
        "INSERT INTO visits VALUES (1, 1, 1), (2, NULL, 2), (3, 1, 3)",
    )
    write("params/connections.yml", f"wh: {duck.url.database}\nehr: {duck.ehr.url.database}\ntrial: trial.duckdb")
    write("params/main.yml", PLAN)
    write("payers.csv", "id,name\n1,Medicare\n2,Harbor\n")
    return duck


def night(plan="params/main.yml"):
    run = dw.start_run(plan)
    run.load()
    return run.finish()


def rows(connection, table):
    return sorted(tuple(row.values()) for row in dw.connect(connection).query(table).to_arrow().to_pylist())


def page_of(printed):
    return Path(printed.split("Report: ")[1].strip()).read_text()


@thorough
def test_help_and_version():
    assert "Keep a data warehouse" in cli("-h")
    assert "--interval" in cli("load --help")
    assert dw.__version__ in cli("--version")


@thorough
def test_select_skip_and_resume(wh, write):
    write("main.yml", "plan: params/main.yml")
    said = cli("run nightly -f main.yml --select visits --select payers --skip payers", 1)
    assert ("2 tables still wait" in said, flag(wh)) == (True, "0")
    assert {"visits", "big", "payers"} & set(wh.dw.tables()) == {"visits"}
    assert "1 kept" in cli("run nightly --file main.yml --resume")
    assert (flag(wh), wh.read("big"), len(wh.read("payers"))) == ("1", [(2,), (3,)], 2)


@thorough
def test_an_environment_another_warehouse_and_other_tables(wh, write):
    write("params/connections.test.yml", "trial: test.duckdb")
    cli(
        "--env test run nightly -p plan params/main.yml --parameter warehouse trial "
        """-p tables '{"only": {"from": "payers.csv"}}'"""
    )
    assert rows("test.duckdb", 'SELECT id FROM "only"') == [(1,), (2,)]
    assert rows("test.duckdb", "SELECT environment FROM dw_runs") == [("test",)]
    cli("--env nowhere mail", 2)


@thorough
def test_loading_one_table_of_the_plan(wh):
    night()
    wh.ehr.run("INSERT INTO visits VALUES (4, 1, -9), (5, 1, -8)")  # which the cursor cannot see
    assert "dry run" in page_of(cli("load visits --parameter plan params/main.yml --full --dry-run"))
    assert wh.rows("SELECT id, n FROM visits") == [(1, 1), (2, 2), (3, 3)]
    cli("load visits -p plan params/main.yml --interval -9 -8", 1)
    assert wh.rows("SELECT id, n FROM visits") == [(1, 1), (2, 2), (3, 3), (4, -9)]
    cli("load visits -p plan params/main.yml --full -p verify false", 1)
    assert wh.rows("SELECT id, n FROM visits") == [(1, 1), (2, 2), (3, 3), (4, -9), (5, -8)]
    assert wh.run("SELECT load_mode FROM dw_loads ORDER BY load_id DESC LIMIT 2") == [("full",), ("interval",)]


@thorough
def test_loading_a_source_with_options(wh, write):
    wh.run("CREATE TABLE t AS SELECT n::BIGINT AS id, 'x' AS code, DATE '2020-01-01' AS day FROM range(1, 5) AS r(n)")
    write("t.csv", "id;code;day\n1;7;01/02/2024\n")
    cli(
        "run load -p table t -p source t.csv -p warehouse wh -p key id -p missing delete -p max_delete 1.0 "
        """-p adopt true -p types '{"code": "text"}' -p file_options '{"date_order": "dmy"}'"""
    )
    assert wh.read("t") == [(1, "7", date(2024, 2, 1))]

    dw.load(wh.ehr.table("visits"), wh.table("late"), key="id", cursor="n")
    wh.ehr.run("INSERT INTO visits VALUES (4, 1, 2), (5, 1, 0)")
    cli("load late -p source ehr:visits -p warehouse wh -p key id -p cursor n -p lookback 1.50 -p verify no")
    assert wh.rows("SELECT id FROM late") == [(1,), (2,), (3,), (4,)]


@thorough
def test_saying_what_became_of_columns(wh, write):
    write("t.csv", "id,amount,fax\n1,5,f\n")
    dw.load("t.csv", wh.table("t"), key="id")
    write("t.csv", "id,usd\n1,7\n")
    cli("""load t -p source t.csv -p warehouse wh -p key id -p rename '{"usd": "amount"}' -p gone fax""")
    assert wh.read("t") == [(1, 7, "f")]


@thorough
def test_a_dated_snapshot_with_a_correction(wh, write):
    write("params/plan.yml", "warehouse: wh\ntables: {d: {kind: scd, from: d.csv, key: id, types: {v: integer}}}")
    write("d.csv", "id,v\n1,1\n2,two\n")
    said = cli("load d -p as_of 2024-01-01 -p held_to held.xlsx", 1)
    assert "1 suspended, 0 reprocessed, 1 held in all" in page_of(said)
    book = openpyxl.load_workbook("held.xlsx")
    book.active["D2"] = 2
    book.save("held.xlsx")
    write("d.csv", "id,v\n1,5\n2,two\n")
    cli("load d -p as_of 2024-02-01 -p corrected held.xlsx")
    assert wh.rows("SELECT id, v FROM d WHERE dw_is_current AND dw_key > 0") == [(1, 5), (2, 2)]
    assert wh.value("SELECT CAST(dw_valid_from AS DATE) FROM d WHERE v = 5") == date(2024, 2, 1)


@thorough
def test_the_reconcile_and_monitor_notebooks(wh, write):
    dw.load("payers.csv", dw.connect("trial").table("p"), key="id")
    write("payers.csv", "id,name\n1,Medicaid\n2,Harbor\n")
    said = cli(
        "run reconcile -p plan params/main.yml -p table p -p source payers.csv -p warehouse trial -p key id "
        "-p repair true -p export out.csv -p values true"
    )
    assert "Medicaid" in page_of(said) and "Medicaid" in Path("out.csv").read_text()
    assert rows("trial", "SELECT name FROM p") == [("Harbor",), ("Medicaid",)]

    for _ in range(2):
        dw.plan_table("payers", plan="params/main.yml", warehouse="trial", verify=False).load()
    said = cli("run monitor -p plan params/main.yml -p warehouse trial -p runs 1", 1)
    assert "trial: visits: never loaded" in said and "payers" not in said
    assert page_of(said).count("<td>payers</td>\n      <td>") == 1  # in the frame of its history


@thorough
def test_the_profile_validate_and_propagate_notebooks(wh, write, tmp_path, monkeypatch):
    write("old.csv", "id,day,city\n1,01/02/2024,Leeds\n")
    write("new.csv", "id,day,city\n7,03/02/2024,Whitby\n")
    (tmp_path / "away").mkdir()
    monkeypatch.chdir("away")
    said = cli(
        "run profile -p plan ../params/main.yml -p source new.csv -p baseline old.csv -p values true "
        """-p file_options '{"date_order": "dmy"}'"""
    )
    assert all(text in page_of(said) for text in ("2024-02-03", "Whitby", "old.csv"))
    said = cli(
        "run validate -p plan ../params/main.yml -p source new.csv -p key id -p failures_to failed.csv -p values true "
        """-p suite '[{"type": "expect_column_values_to_be_in_set", "column": "city", "value_set": ["York"]}, """
        """{"type": "expect_column_max_to_be_between", "column": "id", "max_value": 1}]' """
        """-p file_options '{"date_order": "dmy"}'""",
        1,
    )
    assert "Found: 7" in page_of(said) and (tmp_path / "failed.csv").read_text().splitlines()[1].startswith("7,")
    write("paid.csv", "paid\n1000.25\n234.31\n")
    said = cli(
        "run propagate -p plan ../params/main.yml -p values true "
        """-p files '{"out/paid.csv": {"from": "paid.csv", "totals": "paid"}}'"""
    )
    assert "234.56" in page_of(said) and "234.31" in (tmp_path / "out/paid.csv").read_text()
    assert list(Path().iterdir()) == []


@thorough
def test_the_compare_notebook(wh, write):
    write("old.csv", "id,day,paid,note\n1,01/02/2024,1.00,a\n2,02/02/2024,2.00,b\n3,03/02/2024,3.00,c\n")
    write("new.csv", "id;day;paid;note\n1;02/01/2024;1,00;x\n2;02/02/2024;2,01;y\n3;02/03/2024;3,75;z\n")
    said = cli(
        "run compare -p plan params/main.yml -p old old.csv -p new new.csv -p key id -p values true "
        """-p columns '["day", "paid"]' -p tolerance '{"paid": 0.01}' -p export out.csv -p hashes_to hashes """
        """-p old_options '{"date_order": "dmy"}' -p new_options '{"date_order": "mdy"}'""",
        1,
    )
    assert "1 changed, 2 unchanged" in said and "Hashes that both sides have: 1." in said and "3.75" in page_of(said)
    assert dw.read("out.csv").to_arrow()["id"].to_pylist() == [3]
    assert dw.diff("hashes/old.csv", "hashes/new.csv", key="id").rows.to_arrow()["id"].to_pylist() == [2, 3]


@thorough
def test_the_star_notebook(wh, write):
    write("wards.csv", "ward,name,since\n1,East,01/02/2024\n1,West,01/03/2024\n")
    wh.ehr.run(
        "CREATE TABLE stays (id INTEGER, ward_no INTEGER, day DATE, n INTEGER)",
        "INSERT INTO stays VALUES (1, 1, '2024-02-15', 1), (2, 1, '2024-03-15', 2)",
    )
    said = cli(
        "run star -p plan params/main.yml -p warehouse wh -p dimension d -p dimension_source wards.csv "
        """-p dimension_key ward -p effective since -p dimension_options '{"date_order": "dmy"}' -p fact f """
        "-p fact_source ehr:stays -p fact_key id -p at day -p on ward_no -p lookup k "
        """-p fact_options '{"cursor": "n"}'"""
    )
    assert "2 tables loaded and verified" in said and "West" not in page_of(said)
    assert wh.rows("SELECT id, name FROM f JOIN d ON dw_key = k") == [(1, "East"), (2, "West")]


@thorough
def test_the_star_notebook_does_not_repair_the_present_from_an_old_snapshot(wh, write):
    write("stays.csv", "id,ward\n1,1\n")
    command = "run star -p plan params/main.yml -p warehouse wh -p dimension d -p dimension_source wards.csv "
    command += "-p dimension_key ward -p fact f -p fact_source stays.csv -p fact_key id -p dimension_options "
    write("wards.csv", "ward,name\n1,West\n")
    cli(command + """'{"as_of": "2024-03-01"}'""")
    write("wards.csv", "ward,name\n1,East\n")
    cli(command + """'{"as_of": "2024-02-01"}'""", 1)
    assert wh.run("SELECT name, dw_is_current FROM d ORDER BY dw_valid_from") == [("East", False), ("West", True)]


@thorough
def test_the_distribute_notebook(wh):
    columns = "n AS cp__id, 'n' AS x__client_id, n AS x__timestamp, 0 AS v FROM range(1, 5) AS r(n)"
    wh.run(*(f"CREATE TABLE pub_{name} AS SELECT {columns}" for name in ("a", "b", "c", "left_out")))
    wh.run("CREATE TABLE pub_all AS SELECT 1 AS v", "INSERT INTO pub_a VALUES (9, 'z', 1, 0)")
    dw.distribute(wh.dw, {"n.": "before"}, prefix="pub_", datasets="pub_a")
    names = '["pub_a", "pub_b", "pub_c", "pub_all"]'
    cli(
        """run distribute -p plan params/main.yml -p warehouse wh -p workspaces '{"n.": "n", "s.": "s"}' -p wait 1 """
        f"-p prefix pub_ -p datasets '{names}' -p shared pub_all -p adopt true -p unserved z"
    )
    assert [wh.value(f"SELECT count(*) FROM {name}") for name in ("n.pub_a", "s.pub_a", "s.pub_all")] == [4, 0, 1]
    assert wh.value("SELECT count(*) FROM information_schema.tables WHERE table_name = 'pub_left_out'") == 1

    wh.run("DELETE FROM pub_a WHERE cp__id > 1", "UPDATE pub_b SET v = 1", "UPDATE pub_c SET v = 1")
    cli(
        """run distribute -p warehouse wh -p workspaces '{"n.": "n"}' -p prefix pub_ """
        "-p datasets pub_b -p dry_run true"
    )
    assert wh.value("SELECT sum(v) FROM n.pub_b") == 0
    cli(
        """run distribute -p warehouse wh -p workspaces '{"n.": "n"}' -p prefix pub_ -p verify false -p lookback 1 """
        f"""-p datasets '{names}' -p shared pub_all -p full pub_a -p max_delete 1.0 -p interval '{{"pub_b": [1, 2]}}'"""
    )
    assert wh.rows("SELECT cp__id FROM n.pub_a") == [(1,)]
    assert wh.rows("SELECT cp__id FROM n.pub_b WHERE v = 1") == [(1,)]
    assert wh.rows("SELECT cp__id FROM n.pub_c WHERE v = 1") == [(3,), (4,)]


@thorough
def test_looking_at_a_loaded_plan(wh, write):
    night()
    run_id = night().run_id
    status = json.loads(cli("status --plan params/main.yml --runs 1 --html status.html --json"))
    assert (status["run"]["run_id"], len(status["tables"]["payers"]["history"])) == (run_id, 1)

    found = json.loads(
        cli("lineage ehr:visits.n --downstream --no-influences --plan params/main.yml --html lineage.html --json")
    )
    assert (found["direction"], "visits" in found["tables"], "big" in found["tables"]) == ("downstream", True, False)

    traced = json.loads(cli("trace visits -k id 2 --null part --plan params/main.yml --html trace.html --json"))
    assert (len(traced["rows"]), traced["key"]["part"]) == (1, None)
    assert "id = 3, part = 1: 1 row" in cli("trace wh:visits --key id 3 --key part 1")

    head = dw.trail(wh.dw).head
    trail = json.loads(cli(f"trail --plan params/main.yml --head {head} --last 2 --html trail.html --json"))
    assert (len(trail["entries"]), trail["checked_head"]) == (2, head)

    write("params/connections.test.yml", f"wh: test.duckdb\nehr: {wh.ehr.url.database}")
    promoted = json.loads(cli("promote --to test --plan params/main.yml --html promote.html --json"))
    assert [table["status"] for table in promoted["tables"]] == ["new"] * 3
    for name in ("status", "lineage", "trace", "trail", "promote"):
        assert "<html" in Path(f"{name}.html").read_text()

    assert "Wrote params/plan.schema.json" in cli("schema --plan params/main.yml")
    assert "properties" in json.loads(Path("params/plan.schema.json").read_text())


@thorough
def test_retire(wh, write):
    write("params/old.yml", "warehouse: trial\ntables: {gone: {from: gone.csv}}")
    failed = night("params/old.yml").run_id
    assert night(dw.read_plan("params/main.yml", warehouse="trial")).flag == "0"
    cli(f"retire {failed} --plan params/main.yml --warehouse trial")
    assert rows("trial", "SELECT dss_status FROM dss_completion_flag") == [("1",)]


@thorough
def test_profile_and_diff(write):
    write("old.csv", "id;day;ssn;city;paid;note\n1;01/02/2024;s1;York;1.00;a\n2;01/02/2024;s2;Hull;2.00;a\n9;;;;;\n")
    write("new.csv", "id;day;ssn;town;paid;note\n1;01/02/2024;s1;YORK ;1.01;b\n2;01/02/2024;canary;Hull;2.00;b\n")
    said = cli("profile new.csv -o date_order dmy --file-option delimiter ';' --sensitive ssn --html p.html --json")
    assert "2024-02-01" in said and "canary" not in said + Path("p.html").read_text()
    found = json.loads(
        cli(
            "diff old.csv new.csv -k id --exclude note --where 'id < 9' --rename city town --tolerance paid 0.05 "
            "--ignore-case --ignore-whitespace --export d.csv -o date_order dmy --sensitive ssn --html d.html --json",
            1,
        )
    )
    assert [found[count] for count in ("removed", "changed", "unchanged")] == [0, 1, 1]
    assert [name for name, column in found["columns"].items() if column["changed"]] == ["ssn"]
    assert "canary" not in Path("d.html").read_text() and len(Path("d.csv").read_text().splitlines()) > 1
    cli("diff old.csv new.csv --key id --columns day --where 'id < 9' --file-option date_order mdy")


@thorough
def test_on_postgresql(new_db, write):
    db = new_db("postgresql")
    db.run("CREATE SCHEMA s", "CREATE TABLE s.a (id INT PRIMARY KEY, v INT)", "INSERT INTO s.a VALUES (1, 1), (2, 2)")
    db.run("CREATE TABLE b AS SELECT id, 1 AS v FROM s.a")
    cli(f"init clinic --from {db.spelled} --schema s --history")
    assert "kind: scd" in (drafted := Path("clinic/params/plan.yml").read_text()) and "source:s.a" in drafted

    write("params/connections.yml", f"pg: '{db.spelled}'")
    write("params/main.yml", "warehouse: pg\ntables: {t: {from: t.csv}}")
    found = json.loads(cli("diff pg:s.a pg:b -k id --checksum --json", 1))
    assert (found["changed"], found["unchanged"]) == (1, 1)
    assert "With `--checksum`, filter" in dwtools("diff", "pg:s.a", "pg:b", "--checksum", "--where", "id = 1").stderr
    assert "b" in json.loads(cli("access --plan params/main.yml --html access.html --json"))["tables"]
    assert "s.a" in Path("access.html").read_text()


@thorough
def test_audit(wh):
    wh.ehr.run("CREATE TABLE t (id INTEGER PRIMARY KEY)")
    before = wh.ehr.rows("SELECT name FROM sqlite_master")
    assert "CREATE TRIGGER" in cli("audit sql ehr t")
    assert wh.ehr.rows("SELECT name FROM sqlite_master") == before
    cli("audit install ehr t")
    assert wh.ehr.value("SELECT count(*) FROM sqlite_master WHERE type = 'trigger'") > 0
    cli("audit remove ehr t --drop")
    assert wh.ehr.rows("SELECT name FROM sqlite_master WHERE name NOT LIKE 'sqlite%'") == before


@thorough
def test_backup_and_restore(wh, write):
    write("params/main.yml", "warehouse: wh\ntables: {a: {from: payers.csv}, 'trial:b': {from: payers.csv}}")
    night()
    assert json.loads(cli("backup all --plan params/main.yml --manifest kept.json --json"))["ok"]
    assert json.loads(cli("verify-backup all --manifest kept.json --json"))["is_proven"]
    restored = cli("restore all --into w.duckdb --mart trial m.duckdb --project copy --manifest kept.json --json")
    assert json.loads(restored)["ok"] and Path("copy/params/main.yml").exists()
    assert rows("w.duckdb", "SELECT id FROM a") == rows("m.duckdb", "SELECT id FROM b") == [(1,), (2,)]
    assert "from trial" in cli("backup one --warehouse trial")


@thorough
def test_mail_watch_and_schedule(serve):  # noqa: F811
    inbox = serve(LISTS + f"deadline: {datetime.now(UTC) - timedelta(hours=1):%H:%M} UTC")
    cli("mail --test")
    assert (len(inbox.mails), len(inbox.take("head"))) == (3, 1)
    assert "missed the deadline" in cli("watch", 1)
    assert len(inbox.take("head")) == 1
    units = cli("schedule load --at 03:15 --systemd --env-file secrets.env")
    assert all(text in units for text in ("OnCalendar=*-*-* 03:15", "run load", str(Path("secrets.env").absolute())))
