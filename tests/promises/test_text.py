"""Users' text stays text, in names and in values, wherever it goes."""

import csv
import json
import re
import sqlite3
import subprocess
from contextlib import closing
from datetime import date
from decimal import Decimal
from html.parser import HTMLParser
from pathlib import Path

import nbformat
import openpyxl
import pyarrow as pa
import pytest
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from dwtools.kinds import KINDS
from tests.mail.test_mail import serve  # noqa: F401
from tests.support.databases import ENGINES, in_order, rows_of
from tests.support.helpers import dwtools

pytestmark = pytest.mark.thorough

# Short enough that a name, with what dwtools adds to it, fits PostgreSQL's 63 bytes.
ODD = "<q>'\"`\\%s :x?$1${X}{{7}}[/;\n\x1bé"
VALUES = [
    ODD,
    "<script>alert(1)</script>&amp;<!--",
    "'); DROP TABLE t; -- \\' %(x)s %% $$ {0} {% raw %} $(touch x) $\\frac{$",
    '=HYPERLINK("a")',
    "a\r\nBcc: x\t\x1b[2J\x1b]0;title\x1b\\\u202e",
    "../../x\\..\\y",
    "Zoë 表 😀 " * 20,
]
ID, SINCE, CITY, STAMP, WHO, WARD, PART, CAME, WENT, PAID = (
    name + ODD for name in ("id", "on", "=city", "at", "who", "ward", "of", "in", "out", "paid")
)
DAYS = [date(2026, 3, day) for day in range(1, 29)]


def people(night):
    rows = [(v, DAYS[0], v, i) for i, v in enumerate(VALUES)] + [(ODD, DAYS[9], VALUES[1], 20)] * night
    return pa.table(list(zip(*rows, strict=True)), [ID, SINCE, CITY, STAMP])


def visits(night):
    rows = [(v, v, v, ODD if i else None, DAYS[i], DAYS[i + 1], Decimal("1.10"), i) for i, v in enumerate(VALUES)]
    rows[0] = (ODD, ODD, ODD, None, DAYS[12], DAYS[13], Decimal("2.20"), 20) if night else rows[0]
    return pa.table(list(zip(*rows[: len(rows) - night], strict=True)), [ID, WHO, WARD, PART, CAME, WENT, PAID, STAMP])


def quoted(name):
    return '"' + name.replace('"', '""') + '"'


def entries():
    """A table for each kind that takes names from its user."""
    lookups = {"k" + ODD: {"table": "scd" + ODD, "on": WHO}}
    source = {"from": "ehr:visits" + ODD}
    facts = source | {"at": CAME, "dimensions": lookups}
    sums = {"from": "wh:fact" + ODD, "by": [WARD, f"k{ODD}.{CITY}"], "measures": {"m" + ODD: f"sum({PAID})"}}
    screen = {"type": "expect_column_values_to_not_be_in_set", "column": WARD, "value_set": VALUES[:2], "id": ODD}
    return {
        "load": source | {"key": ID, "cursor": STAMP, "split": 2, "screens": [screen | {"message": VALUES[1]}]},
        "scd": {"from": "ehr:people" + ODD, "key": ID, "effective": SINCE, "type6": CITY, "type7": True},
        "code_system": source | {"code": WARD, "display": WHO},
        "code_map": source | {"source_code": WARD, "target_code": WHO},
        "fact": facts | {"key": ID},
        "periodic_snapshot": facts | {"by": WHO, "period": "month", "measures": {"m" + ODD: f"running({PAID})"}},
        "accumulating_snapshot": facts | {"key": ID, "milestones": [CAME, WENT], "lags": {ODD: [CAME, WENT]}},
        "bridge": source | {"owner": WARD, "dimensions": lookups},
        "aggregate": sums,
        "cube": sums,
        "replicate": {"from": "wh:scd" + ODD},
        "subset": {"from": "wh:scd" + ODD, "columns": CITY, "where": f"{quoted(CITY)} <> ':x %s ? $1'"},
        "rollup": {"from": "wh:scd" + ODD, "key": CITY},
        "junk_dimension": source | {"columns": [WARD, WHO]},
        "sheet_dimension": source | {"key": ID},
        "hierarchy": source | {"key": WARD, "parent": PART},
        "static_dimension": {"key": ID, "rows": [{ID: value, CITY: value} for value in VALUES]},
        "consolidate": {"from": "mapping.csv"},
        "dedupe": source | {"key": ID, "exact": WHO, "match": False, "updated": STAMP},
    }


def name_of(kind):
    return (kind if kind in ("scd", "fact") else kind[:6] + kind[-1]) + ODD


def fill(db, night):
    for name, rows in (("people", people(night)), ("visits", visits(night))):
        dw.load(rows, db.table(name + ODD), key=[ID, SINCE] if name == "people" else ID, missing="delete")


def project(write, ehr, wh, kinds):
    write("params/connections.yml", f"ehr: {ehr.spelled}\nwh: {wh.spelled}\n")
    tables = {"wh:" + name_of(kind): {"kind": kind} | entries()[kind] for kind in kinds}
    write("params/plan.yml", json.dumps({"warehouse": "wh", "tables": tables}, ensure_ascii=False))
    with Path("mapping.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["source", "table", "column", "target table", "target column", "type", "key"]]
            + [
                ["ehr", "visits" + ODD, c, "m" + ODD.replace(":", ""), c, "text" * (c != ID), "x" * (c == ID)]
                for c in (ID, WARD)
            ]
        )


def own(table):
    rows = table if isinstance(table, pa.Table) else table.to_arrow()
    rows = rows.select([name for name in rows.column_names if not name.startswith("dw_")])
    return rows.column_names, in_order(rows_of(rows))


class Page(HTMLParser):
    """What a browser would make of some HTML."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.code, self.is_code = set(), "", "", False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.is_code |= tag == "pre"

    def handle_endtag(self, tag):
        self.code += "\n" * (tag == "pre")
        self.is_code &= tag != "pre"

    def handle_data(self, data):
        self.text += data
        self.code += data * self.is_code


def as_text(html):
    page = Page(html)
    assert not page.tags & {"q", "script"}
    return page.text


def is_inert(printed):
    """Whether a terminal would only show it."""
    return not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]", printed)


def shown(result):
    json.dumps(result.to_dict())
    return as_text(result._repr_html_()) + as_text(result.to_html("page.html", values=True).read_text())


def test_every_kind_that_takes_names_is_here():
    assert KINDS.keys() - entries().keys() == {"date_dimension", "time_dimension"}


@pytest.mark.parametrize("engine", ENGINES)
def test_loads(new_db, write, engine):
    ehr, wh = new_db(engine), new_db(engine)
    project(write, ehr, wh, ["load"])
    (table,) = dw.read_plan().tables
    for night in (0, 1):
        dw.load(visits(night), ehr.table("visits" + ODD), key=ID, missing="delete")
        assert "<q>" in shown(table.load())
    assert table.verify().repaired == 1
    assert own(table.target) == own(visits(1))


@pytest.mark.parametrize("engine", ENGINES)
def test_loads_of_every_kind(new_db, write, engine):
    ehr, wh = new_db(engine), new_db(engine)
    project(write, ehr, wh, entries())
    for night in (0, 1):
        fill(ehr, night)
        for table in dw.read_plan().tables:
            for result in [table.load(), *([table.verify()] if night else [])]:
                assert result.ok, table.name
                assert "<q>" in shown(result)
    assert own(wh.table(name_of("fact")).to_arrow().select(visits(1).column_names)) == own(visits(1))
    assert own(dw.as_of(wh.table("scd" + ODD), DAYS[1]).to_arrow().select(people(0).column_names)) == own(people(0))
    totals = {(v, v, Decimal("1.10")) for v in VALUES[1:-1]} | {(ODD, VALUES[1], Decimal("2.20"))}
    assert set(own(wh.table(name_of("aggregate")))[1]) == totals

    lineage = dw.lineage(dw.read_plan())
    narrowed = lineage.upstream(f"wh:{name_of('load')}.{WARD}", influences=False)
    assert list(narrowed.reached) == [f"ehr:visits{ODD}.{WARD}"]
    traced = dw.trace(wh.table(name_of("load")), VALUES[2])
    for result in (lineage, narrowed, traced, dw.timeline(wh.table("scd" + ODD), ODD), dw.trail(wh.dw)):
        assert "<q>" in shown(result)


@pytest.mark.parametrize("engine", ENGINES)
def test_looking_capturing_and_backing_up(new_db, duck, engine):
    db = new_db(engine)
    table, copy = db.table("visits" + ODD), duck.table(ODD)
    dw.load(visits(0), table, key=ID)
    assert VALUES[1] in as_text(table._repr_html_())

    for how in ({"method": "checksum"}, {}):
        diff = dw.diff(table, visits(1), key=ID, **how)
        assert (diff.changed, diff.removed, diff.unchanged) == (1, 1, 5)
    profile = dw.profile(table)
    assert (profile.columns[WARD].distinct, profile.columns[WARD].min) == (7, min(VALUES))
    assert dw.screen(table, profile.suite()).ok
    screening = dw.screen(table, entries()["load"]["screens"], key=ID)
    assert own(screening.failures)[1] == in_order((value,) for value in VALUES[:2])
    for result in (
        diff,
        profile,
        screening,
        dw.profile(db.dw),
        *([dw.access(db.dw)] if engine == "postgresql" else []),
    ):
        assert "<q>" in shown(result)

    if engine != "duckdb":
        name, id, ward = map(quoted, ("a" + ODD, ID, WARD))
        db.run(f"CREATE TABLE {name} ({id} VARCHAR(99) PRIMARY KEY, {ward} TEXT)")
        dw.install_audit(db.table("a" + ODD))
        literal = "'" + VALUES[2].replace("'", "''") + "'"
        db.run(f"INSERT INTO {name} VALUES ('a', 'b'), ({literal}, 'c')")
        dw.load(db.table("a" + ODD), copy, capture="audit")
        db.run(f"UPDATE {name} SET {ward} = {literal}", f"DELETE FROM {name} WHERE {id} = 'a'")
        dw.load(db.table("a" + ODD), copy, capture="audit")
        assert own(copy) == ([ID, WARD], [(VALUES[2], VALUES[2])])
        dw.remove_audit(db.table("a" + ODD), drop=True)

    dw.backup("backup", warehouse=db.dw)
    spare = new_db(engine)
    assert dw.restore("backup", spare.dw).ok
    assert own(spare.table("visits" + ODD)) == own(visits(0))
    assert dw.load(visits(1), spare.table("visits" + ODD), key=ID, missing="delete").updated == 1


def test_files_for_people_and_programs(duck):
    rows = visits(0).select([ID, WARD]).rename_columns([CITY, WARD])
    dw.load(rows, table := duck.table("t"), key=CITY)
    inert = ["'" + value if value.startswith("=") else value for value in (CITY, *VALUES)]
    with table.export("t.csv").open(newline="", encoding="utf-8-sig") as file:
        assert sorted(row[0] for row in csv.reader(file)) == sorted(inert)

    held = dw.load(rows, duck.table("held"), key=CITY, types={WARD: "integer"})
    assert held.held == len(VALUES)
    shown(held)
    books = [table.export("t.xlsx"), dw.propagate(table, "p.xlsx").path, dw.export_held(duck.table("held"), "h.xlsx")]
    for book in [*books, dw.diff(rows, rows.slice(0, 0), key=CITY).export("d.xlsx")]:
        assert "f" not in {cell.data_type for row in openpyxl.load_workbook(book).active for cell in row}
    for book in books[:2]:
        assert own(dw.read(book))[1] == own(rows)[1]

    with pytest.raises(dw.DataError, match="formula"):
        dw.propagate(table, "p.csv")
    for name, options in (("p.csv", {"formulas": "keep"}), ("p.jsonl", {}), ("p.parquet", {})):
        sent = dw.propagate(table, ODD.replace("/", "") + name, **options)
        assert own(dw.read(sent.path)) == own(rows)
        assert json.loads(sent.control.read_text())["file"] == sent.path.name
        assert "<q>" in shown(sent)


def test_a_drafted_plan_loads_every_table_and_no_name_becomes_a_path(write, tmp_path, monkeypatch):
    names = ["../../up", "/up", "a.b", "a_b", "表" * 300, ODD]
    home = tmp_path / "a" / "b"
    with closing(sqlite3.connect("source.sqlite", isolation_level=None)) as source:
        for name in names:
            source.execute(f"CREATE TABLE {quoted(name)} ({quoted(ID)} TEXT PRIMARY KEY)")
            source.execute(f"INSERT INTO {quoted(name)} VALUES (?)", [name])
    assert CliRunner().invoke(commands, ["init", str(home), "--from", str(tmp_path / "source.sqlite")]).exit_code == 0
    before = set(tmp_path.rglob("*"))
    monkeypatch.chdir(home)
    run = dw.start_run(dw.read_plan())
    run.load()
    assert run.finish().ok
    warehouse = dw.connect("warehouse")
    loaded = [own(warehouse.table(name, schema="")) for name in warehouse.tables() if not re.match("dw_|dss_", name)]
    assert sorted(loaded) == [([ID], [(name,)]) for name in sorted(names)]
    dw.backup("backup")
    made = {path.relative_to(tmp_path).as_posix() for path in set(tmp_path.rglob("*")) - before}
    assert [name for name in made if not re.fullmatch(r"a/b(/\.?\w[\w.~-]{0,120})+", name)] == []

    dropped = write(f"drop/{ODD.replace('/', '')}.csv", "id\n1\n")
    assert dw.load(dropped.parent, warehouse.table("dropped"), key="id").inserted == 1
    assert (dropped.parent / "archive" / dropped.name).exists()


@pytest.mark.parametrize("engine", ENGINES)
def test_each_client_gets_its_own_rows(new_db, engine):
    db = new_db(engine)
    dw.load(pa.table({"cp__" + ODD: VALUES, "x__client_id": VALUES}), db.table("out_" + ODD))
    homes = {new_db(engine).dw: value for value in VALUES[:3:2]}
    result = dw.distribute(db.dw, homes, unserved=True)
    assert result.ok
    for home, value in homes.items():
        assert own(home.table("out_" + ODD))[1] == [(value, value)]
    assert "<q>" in shown(result) and "<q>" in shown(dw.distribution_status(db.dw, homes))


def test_a_night_with_its_report_mail_logs_and_commands(new_db, write, serve, tmp_path):  # noqa: F811
    inbox = serve("errors: oncall@example.org\nescalation: head@example.org\nescalate_after: 1\n")
    ehr, wh = new_db("duckdb"), new_db("duckdb")
    project(write, ehr, wh, ["load"])
    plan = json.loads(Path("params/plan.yml").read_text())
    broken = "-p $(touch x) $\\frac{$ " + VALUES[4] + ODD
    plan["tables"]["wh:" + broken] = {"from": "late.csv", "key": ID}
    plan["tables"]["held"] = {"from": "ehr:visits" + ODD, "key": ID, "types": {WARD: "integer"}}
    write("params/plan.yml", json.dumps(plan, ensure_ascii=False))
    dw.load(visits(0), ehr.table("visits" + ODD), key=ID)
    ran = dwtools("run", "nightly")
    assert (ran.returncode, "did not load" in ran.stdout) == (2, True), ran.stderr
    printed = {"run": ran.stdout + ran.stderr}
    printed |= {path.name: path.read_bytes().decode() for path in Path("reports").rglob("*.log")}
    for command in (["status"], ["trail"], ["lineage"], ["profile", "ehr:visits" + ODD]):
        printed[command[0]] = CliRunner().invoke(commands, command, color=True).output
    assert [name for name, text in printed.items() if not is_inert(text)] == []

    (notebook,) = Path("reports").glob("*.ipynb")
    outputs = [out for cell in nbformat.read(notebook, 4).cells for out in cell.get("outputs", ())]
    assert "<q>" in "".join(as_text(out.get("data", {}).get("text/html", "")) for out in outputs)
    report = notebook.with_suffix(".html").read_text()
    assert VALUES[1] in as_text(report)
    as_text(Path("reports/index.html").read_text())

    assert sorted(to for to, _ in inbox.mails) == [["head@example.org"], ["oncall@example.org"]]
    for _, mail in inbox.mails:
        assert not mail["Bcc"] and not mail.defects
        assert is_inert(mail["Subject"] + mail.get_body(["plain"]).get_content().replace("\r\n", "\n"))
        assert not (html := mail.get_body(["html"])) or "<q>" in as_text(html.get_content())

    # A shell reads the table's name out of the command that the report gives.
    command = re.search(r"dwtools .*touch.*", Page(report).code)[0]
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True).stdout
    assert "wh:" + broken in echoed.decode().split("\0")
    assert not (tmp_path / "x").exists()
