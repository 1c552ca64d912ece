"""A password and a patient's name are planted in a project, and looked for in all that its nights leave behind."""

import json
import re
import tempfile
from pathlib import Path

import nbformat
import pytest
from click.testing import CliRunner
from pyarrow import parquet

import dwtools as dw
from dwtools.cli import commands
from tests.mail.test_mail import serve  # noqa: F401
from tests.support.helpers import dwtools
from tests.support.servers import PASSWORD

NAME = "Quixwell"
PLAN = """
warehouse: warehouse
retries: 0
tables:
  patients:
    from: "ehr:patients"
    cursor: stamp
    screens:
      - {type: expect_column_values_to_be_in_set, column: name, value_set: [Ann]}
      - {type: expect_column_max_to_be_between, column: name, max_value: B}
      - {type: sql, id: breaks, condition: "CAST(name AS INTEGER) > 0"}
  mistyped: {from: "ehr:patients", types: {name: date}}
  constrained: {from: "ehr:patients"}
  cast: {from: ehr, query: "SELECT CAST(name AS INTEGER) AS n FROM patients"}
  hashed: {from: "ehr:patients", hashed: ssn, split: 2, screens: [{type: sql, condition: "name = ''", action: halt}]}
  ragged: {from: in/ragged.csv, key: id, missing: delete}
  headless: {from: in/headless.csv, key: id}
  broken: {from: in/broken.jsonl}
  locked_out: {from: "stale:patients"}
"""
FILES = {
    "in/ragged.csv": f"id,name\n1,{NAME}\n1,{NAME}2\n2,a,{NAME}\n3,b\n4,b\n",
    "in/headless.csv": f"7,{NAME}\n8,b\n",
    "in/broken.jsonl": f'{{"id": 1}}\n{{"id": {NAME}}}\n',
}
# The warehouse's tables that must hold values whole.
HOLD_VALUES = {"patients", "constrained", "dw_suspended"}
CRASH = "dw.connect('ehr').query('SELECT CAST(name AS DATE) FROM patients').to_arrow()"


def text_of(path):
    if path.suffix == ".parquet":
        return repr(parquet.read_table(path).to_pylist())
    return path.read_bytes().decode(errors="replace")


@pytest.mark.thorough
def test_no_output_has_the_password_or_the_name(new_db, write, serve, monkeypatch, tmp_path):  # noqa: F811
    ehr, wh = new_db("postgresql"), new_db("postgresql")
    inbox = serve("completion: a@example.org\nerrors: b@example.org\nescalation: c@example.org\nescalate_after: 1\n")
    (scratch := tmp_path / "scratch").mkdir()
    secrets = {"DB_PASSWORD": PASSWORD, "OLD_PASSWORD": "canary-old", "DWTOOLS_HASH_KEY": "canary" * 6}
    for name, value in (secrets | {"TMPDIR": str(scratch)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    urls = {"ehr": ehr.spelled, "warehouse": wh.spelled, "stale": ehr.spelled.replace(PASSWORD, "${OLD_PASSWORD}")}
    connections = "".join(f"{name}: {url}\n" for name, url in urls.items()).replace(PASSWORD, "${DB_PASSWORD}")
    write("params/connections.yml", connections)
    write("params/connections.live.yml", connections.replace(wh.url.database, new_db("postgresql").url.database))
    for name, text in (FILES | {"params/plan.yml": PLAN}).items():
        write(name, text)
    ehr.run("CREATE TABLE patients (id INTEGER PRIMARY KEY, name TEXT, ssn TEXT, stamp INTEGER)")
    ehr.run(f"INSERT INTO patients VALUES (1, '{NAME}', 's1', 1), (2, '{NAME} Jr', 's2', 2), (3, 'Ann', 's3', 3)")
    for table in ("patients", "constrained"):
        dw.plan_table(table).load()
    wh.run("CREATE UNIQUE INDEX one_each ON constrained (name)")
    ehr.run(f"UPDATE patients SET name = '{NAME}' WHERE id = 2")  # a repair in one table, and a clash in another

    notebook = nbformat.read(Path(dw.__file__).parent.parent / "notebooks/nightly.ipynb", 4)
    after = next(i for i, cell in enumerate(notebook.cells) if "run.finish()" in cell.source) + 1
    looks = "run.results['mistyped'].suspense", "run.checks['patients']", "dw.profile(dw.source('ehr:patients'))"
    notebook.cells[after:after] = map(nbformat.v4.new_code_cell, (*looks, CRASH))
    write("notebooks/nightly.ipynb", nbformat.writes(notebook))
    ran = dwtools("run", "nightly")
    assert ran.returncode == 2
    assert wh.value("SELECT name FROM patients WHERE id = 2") == NAME
    assert {name for (name,) in wh.run("SELECT table_name FROM dw_loads WHERE status IN ('failed', 'halted')")} == {
        *("cast", "hashed", "headless", "locked_out"),
    }

    outputs = {"run": ran.stdout + ran.stderr}
    write("params/plan.yml", re.sub(r"(?ms)^  patients:.*?(?=^  mistyped)|^  hashed.*?\n", "", PLAN))  # the slowest
    for command in ("status", "lineage", "trail", "trace patients 2", "promote --to live"):
        said = CliRunner().invoke(commands, [*command.split(), "--html", f"reports/{command.split()[0]}.html"])
        outputs[command] = said.output + repr(said.exception)
        assert Path(f"reports/{command.split()[0]}.html").exists(), said.output
    write("notebooks/typed.ipynb", json.dumps({"cells": [{"source": f"log_in('{PASSWORD}')"}]}))
    outputs["backup"] = repr(dw.backup("backup").to_dict())
    Path("notebooks/typed.ipynb").unlink()
    assert len(inbox.mails) == 3
    for to, mail in inbox.mails:
        outputs[to[0]] = repr([(part.items(), part.get_payload(decode=True)) for part in mail.walk()])
    outputs |= {f"table {name}": repr(wh.run(f'SELECT * FROM "{name}"')) for name in wh.dw.tables()}
    written = (path for path in tmp_path.rglob("*") if path.is_file())
    outputs |= {path.relative_to(tmp_path).as_posix(): text_of(path) for path in written}

    assert [name for name, text in outputs.items() if "canary" in text] == []
    found = {name for name, text in outputs.items() if NAME.lower() in text.lower()} - FILES.keys()
    assert {name.removeprefix("table ").split("-")[-1].removesuffix(".parquet") for name in found} == HOLD_VALUES
    assert not [*scratch.iterdir(), *tmp_path.glob(".dwtools/staged/*/*")]
