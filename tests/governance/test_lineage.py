"""Where columns and rows come from."""

import json
import re
from base64 import b64decode
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from dwtools.execution.report import _inert
from dwtools.governance.lineage import rules
from dwtools.kinds import KINDS
from dwtools.tables.column_flow import UnresolvedError, flow_of
from tests.promises.test_every_kind import MAPPING, NIGHTS, entries
from tests.support.helpers import ROOT, frame

COLUMNS = {"t": ["id", "a", "B"], "u": ["id", "c"]}
# The columns that dwtools makes from nothing that a source has.
OWN = r"dw_(audit_key|row|column|rule|decision|placeholder|sequence|older|digest|level|valid_from|valid_to|is_current)"


def into(found, name, role="value"):
    return {str(edge.source) for edge in found.links if str(edge.target) == name and edge.role == role}


def load(plan):
    for table in plan.tables:
        table.try_load(None)
    return plan


def spelled(sql, asked):
    """A value is `t.a`, or `~t.a` if it is derived, and an influence is `?t.a`."""

    def catalog(table, is_needed):
        asked.append(is_needed)
        return COLUMNS.get(table.name) if is_needed else None

    flow = flow_of(sql, "duckdb", catalog)
    parts = [*flow.columns, ("rows", flow.rows)]
    marks = ((n, sorted(f"{['', '~', '?'][m]}{t.name}.{c or '*'}" for t, c, m in links)) for n, links in parts if links)
    return "; ".join(f"{name}: {' '.join(links)}" for name, links in marks)


@pytest.mark.parametrize(
    ("sql", "expected", "asks"),
    [
        ("SELECT A AS x, b + 1 AS y FROM main.T WHERE id > 0", "x: t.a; y: ~t.b; rows: ?t.id", False),
        ("SELECT main.t.a, count(*) n FROM main.t GROUP BY 1", "a: t.a; n: ~t.*; rows: ?t.a", False),
        ("SELECT * FROM t JOIN u USING (id)", "id: ~t.id ~u.id; a: t.a; b: t.b; c: u.c; rows: ?t.id ?u.id", True),
        ("SELECT a AS b FROM t WHERE b > 1", "b: t.a; rows: ?t.b", True),
        ("SELECT * EXCLUDE (a, id) FROM t", "b: t.b", True),
        ("WITH u AS (SELECT a FROM t WHERE b) SELECT u.a FROM u", "a: t.a; rows: ?t.b", False),
        ("SELECT x FROM (SELECT a x, b FROM t UNION ALL SELECT c, id FROM u) s", "x: t.a u.c", True),
        ("SELECT t.a FROM t EXCEPT SELECT u.c FROM u", "a: t.a; rows: ?t.a ?u.c", False),
        ("SELECT (SELECT max(c) FROM u WHERE u.id = t.id) m FROM t", "m: ?t.id ?u.id ~u.c", True),
        ("SELECT a FROM t WHERE EXISTS (SELECT 1 FROM u WHERE c = b)", "a: t.a; rows: ?t.b ?u.c", True),
        ("SELECT a FROM t WHERE id IN (SELECT c FROM u)", "a: t.a; rows: ?t.id ?u.c", True),
        ("SELECT sum(a) OVER w s FROM t WINDOW w AS (PARTITION BY b)", "s: ?t.b ~t.a", False),
        ("SELECT sum(a) FILTER (WHERE b) s FROM t", "s: ?t.b ~t.a", False),
        ("SELECT a FROM t ORDER BY b LIMIT 1", "a: t.a; rows: ?t.b", False),
        ("SELECT a FROM t ORDER BY b OFFSET 1", "a: t.a; rows: ?t.b", False),
        ("(SELECT a FROM t ORDER BY b) LIMIT 1", "a: t.a; rows: ?t.b", False),
        ("SELECT t.a FROM t ORDER BY ALL LIMIT 1", "a: t.a; rows: ?t.a", False),
        ("SELECT t.a FROM t UNION ALL SELECT u.c FROM u ORDER BY 1 LIMIT 1", "a: t.a u.c; rows: ?t.a ?u.c", False),
        ("SELECT a, sum(b) s FROM t GROUP BY ALL", "a: t.a; s: ~t.b; rows: ?t.a", False),
        ("SELECT v.x FROM t, unnest(t.a) v(x)", "x: ~t.a", True),
        ("SELECT t.a, v.y FROM t JOIN (VALUES (1, 2)) v(x, y) ON v.x = t.id", "a: t.a; rows: ?t.id", True),
        (
            "WITH RECURSIVE r(n) AS (SELECT a FROM t UNION ALL SELECT c FROM u JOIN r ON n = id) SELECT n FROM r",
            "n: t.a u.c; rows: ?t.a ?u.c ?u.id",
            True,
        ),
    ],
)
def test_queries(sql, expected, asks):
    asked = []
    assert spelled(sql, asked) == expected
    assert any(asked) == asks


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM nowhere",
        "SELECT x FROM one, other",
        "SELECT 'secret' FROM FROM (",
        "SELECT a FROM read_csv('secret.csv')",
        "SELECT COLUMNS('a.*') FROM t",
        "SELECT #2 AS k FROM t",
    ],
)
def test_queries_that_cannot_be_resolved(sql):
    with pytest.raises(UnresolvedError) as caught:
        spelled(sql, [])
    assert "secret" not in str(caught.value)


STAR = """
warehouse: wh
tables:
  dim: {kind: scd, from: "ehr:people", key: id, effective: since, type6: city}
  fact:
    kind: fact
    from: ehr
    query: SELECT id, person, came, paid * 2 AS "<b>&" FROM visits WHERE ward <> 'x'
    key: id
    at: came
    dimensions: {person_key: {table: dim, on: person}}
  total: {kind: aggregate, from: "wh:fact", by: person_key.city, measures: {paid: "sum(<b>&)"}}
"""


@pytest.fixture
def ehr(new_db, duck, write):
    source = new_db("duckdb")
    source.run(*NIGHTS[0])
    write("params/connections.yml", f"ehr: {source.spelled}\nwh: {duck.spelled}\nmart: mart.duckdb\n")
    return source


def test_a_small_star(ehr, duck, write, monkeypatch, tmp_path):
    write("params/plan.yml", STAR)
    early = dw.lineage()
    assert [(gap.name, gap.reason) for gap in early.gaps][-1] == ("total", "It has not been loaded yet.")
    assert early.downstream("ehr:visits.paid").reached == {"fact": "unknown", "total": "unknown"}
    assert not duck.dw.address.path.exists()

    plan = load(dw.read_plan())
    ehr.dw.address.path.unlink()  # no query needs its catalog
    found = dw.lineage(plan)
    assert_complete(found)
    assert into(found, "dim.dw_current_city") == {"ehr:people.city"}
    assert into(found, "dim.id") == {"ehr:people.id", "ehr:visits.person"}  # it infers members
    assert into(found, "fact.person_key") == {"dim.dw_key"}
    assert into(found, "fact.person_key", "influence") >= {"dim.id", "ehr:visits.person", "ehr:visits.came"}
    up = found.upstream("TOTAL.Paid")
    assert {name for name, role in up.reached.items() if role == "value"} == {"fact.<b>&", "ehr:visits.paid"}
    assert up.reached["ehr:visits.ward"] == "influence"
    assert found.downstream("ehr:people.city", influences=False).reached.keys() == {
        "dim.city",
        "dim.dw_current_city",
        "total.city",
    }
    assert found.downstream("ehr:visits.ward").reached["total.paid"] == "influence"
    assert found.downstream("ehr:visits.ward").reached["fact.came"] == "influence"
    assert found.upstream("dim", influences=False).kinds == {"dim": "scd"}
    assert up.edges.to_arrow().to_pylist() == up.to_dict()["edges"]
    for name, hint in (("total.payd", "'paid'"), ("totl", "'total'"), ("fcat.came", "'fact.came'")):
        with pytest.raises(dw.ConfigError, match=f"Did you mean {hint}"):
            found.upstream(name)

    shown = _inert(up._repr_html_())
    assert "<b>" not in shown
    picture = ElementTree.fromstring(b64decode(re.search('base64,([^"]+)', shown)[1]))
    assert "<b>&" in [text.text for text in picture.iterfind("{*}text")]

    said = CliRunner().invoke(commands, ["lineage", "ehr:visits.paid", "--downstream", "--html", "page.html"])
    assert "fact.<b>& -> total.paid (sum(<b>&))" in said.output
    assert (tmp_path / "page.html").exists()

    inferred = dw.trace(duck.table("dim"), "3").rows
    assert [(row.placeholder, row.load.table) for row in inferred] == [("inferred", "fact")]
    assert len(dw.trace(duck.table("dim"), 1).rows) == 2
    assert len(dw.trace(duck.table("dim"), {"dw_key": inferred[0].dw_key}).rows) == 1

    duck.run("ALTER TABLE total ADD COLUMN by_hand INTEGER")
    monkeypatch.delitem(rules.RULES, "scd")
    write("params/plan.yml", STAR.replace("SELECT id,", "SELECT *, id,"))
    vague = dw.lineage()
    assert [gap.name for gap in vague.gaps] == ["dim", "fact", "total.by_hand"]
    assert vague.upstream("total.paid").reached["ehr:visits"] == "unknown"


def assert_complete(found, generated=()):
    assert not found.gaps
    for table in found.kinds:
        for column in found.tables[table]:
            origins = into(found, f"{table}.{column}")
            assert origins, (table, column)
            assert origins != {"(dwtools)"} or re.fullmatch(OWN, column) or table in generated, (table, column)


def test_every_kind_has_a_rule():
    assert rules.RULES.keys() == KINDS.keys()


@pytest.mark.thorough
def test_every_kind(ehr, duck, monkeypatch, write):
    write("mapping.csv", MAPPING)
    monkeypatch.setenv("DWTOOLS_HASH_KEY", "k" * 32)
    tables = {kind: {"kind": kind} | entry for kind, entry in entries(0).items()}
    tables["scd"] |= {"type3": "city", "marts": "mart"}
    tables["mini"] = {"kind": "scd", "from": "ehr:visits", "type4": {"paid": [2]}, "type5": True, "type7": True}
    tables["code_system"] |= {"code": "site", "display": "ward", "parent": "prefix"}
    tables["load"] |= {"codes": {"ward": {"system": "code_system", "map": "code_map"}}, "hashed": "paid"}
    tables["report"] = {"query": "SELECT v.*, m.ward FROM by_hand v JOIN mini_current m USING (id)"}
    duck.run("CREATE VIEW by_hand AS SELECT 1 AS id")
    found = dw.lineage(load(dw.read_plan(warehouse="wh", tables=tables)))
    assert [gap.name for gap in found.gaps] == ["wh:by_hand"]
    assert_complete(type(found)(found.tables, found.kinds, found.links, ()), ("date_dimension", "time_dimension"))
    expected = {
        "load.ward": "ehr:visits.ward code_map.target_code code_system.code",
        "load.dw_source_ward": "ehr:visits.ward",
        "scd.dw_previous_city": "ehr:people.city",
        "mart:scd.dw_previous_city": "scd.dw_previous_city",
        "mini_mini.paid": "ehr:visits.paid",
        "report.ward": "mini_current.ward",
        "code_system.display": "ehr:wards.ward",
        "code_system.parent": "ehr:wards.site",
        "code_map.target_code": "ehr:wards.site",
        "accumulating_snapshot.dw_days_came_to_went": "ehr:visits.came ehr:visits.went",
        "periodic_snapshot.owed": "ehr:visits.paid",
        "bridge_owners.ward": "ehr:visits.ward",
        "cube.city": "scd.city",
        "rollup.dw_key": "scd.city",
        "hierarchy_closure.ancestor": "ehr:wards.ward ehr:wards.part_of",
    }
    assert {name: into(found, name) for name in expected} == {name: set(v.split()) for name, v in expected.items()}
    assert into(found, "subset", "influence") == {"scd.id"}
    assert [edge.how for edge in found.links if str(edge.target) == "load.paid"] == ["hashed"]
    for table in ("bridge", "cube", "junk_dimension", "date_dimension"):
        with pytest.raises(dw.Error, match=r"The key of|has no row"):
            dw.trace(duck.table(table), "nothing")


def test_the_demo_before_its_first_night(write):
    write("params/connections.yml", "ehr: clinic.sqlite\nwarehouse: warehouse.duckdb\n")
    found = dw.lineage(write("params/plan.yml", (ROOT / "dwtools/demo/plan.yml").read_text()))
    assert len(found.gaps) == len(found.kinds) == 15
    assert {"ehr:visits", "ehr:registrations", "dim_date"} <= found.upstream("cube_charges").tables.keys()
    boxes = [
        [float(box.get(side)) for side in ("x", "y", "height")]
        for box in ElementTree.fromstring(found.draw()).iterfind("{*}rect")
    ]
    assert not [(a, b) for a in boxes for b in boxes if a is not b and a[0] == b[0] and a[1] <= b[1] < a[1] + a[2]]


def test_a_row_traces_to_its_run(duck, write, monkeypatch):
    plan = "warehouse: wh\ntables:\n  t: {from: drop/, key: id, missing: keep, verify: false, screens: [%s]}\n"
    screen = "{type: expect_column_values_to_not_be_null, column: v, id: has_v}"
    write("params/connections.test.yml", f"wh: {duck.spelled}\n")
    write("params/plan.yml", plan % screen)
    write("drop/monday.csv", "id,v,name\n1,,canary\n")
    monkeypatch.setenv("DWTOOLS_ENV", "test")
    run = dw.start_run(dw.read_plan())
    run.load()
    run.finish()
    write("params/plan.yml", plan % "")

    said = CliRunner().invoke(commands, ["trace", "t", "1", "--json"])
    (row,) = json.loads(said.output)["rows"]
    then = row["load"]
    assert (then["run_id"], then["source"], then["environment"]) == (run.id, "monday.csv", "test")
    assert (then["code_version"], then["archived_as"]) == (dw.__version__, "monday.csv")
    assert then["screens_failed"] == [then["plan_entry"]["screens"][0]["id"]]
    assert "canary" not in said.output + dw.trace(duck.table("t"), 1)._repr_html_()
    duck.run("INSERT INTO t (id) VALUES (9)")
    assert not dw.trace(duck.table("t"), 9).ok


@pytest.mark.thorough
def test_repairs_and_keys_of_several_parts(duck):
    rows, table = frame(("a%'é", 1, "x"), ("a%'é", 10, "y"), names="k n v"), duck.table("t")
    dw.load(rows, table, key=["n", "k"])
    duck.run("UPDATE t SET v = 'z' WHERE n = 10")
    dw.reconcile(rows, table, repair=True)
    assert not dw.trace(table, {"k": "a%'é", "N": 1}).mendings
    found = dw.trace(table, {"k": "a%'é", "n": "10"})
    assert [(each.kind, each.what) for each in found.mendings] == [("repair", 'The row differed in ["v"].')]
    assert (found.rows[0].load.mode, found.rows[0].load.run_id) == ("verify", None)
    with pytest.raises(dw.ConfigError, match=r"is \(k, n\)"):
        dw.trace(table, 1)
    with pytest.raises(dw.DataError, match="has no row"):
        dw.trace(table, {"k": None, "n": "no number"})


@pytest.mark.thorough
def test_keyless_corrected_and_hashed_rows(duck, write, monkeypatch):
    import openpyxl

    dw.load(frame((1, "x")), duck.table("keyless"), key=[])
    assert dw.trace(duck.table("keyless"), duck.value("SELECT dw_row FROM keyless")).ok

    how = {"key": "id", "types": {"v": "integer"}}
    dw.load(write("t.csv", "id,v\n1,canary\n"), duck.table("t"), **how)
    book = openpyxl.load_workbook(path := dw.export_held(duck.table("t"), "held.xlsx"))
    next(cell for cell in book.active[2] if cell.value == "canary").value = "77777"
    book.save(path)
    dw.load("t.csv", duck.table("t"), corrected=path, **how)
    found = dw.trace(duck.table("t"), 1)
    assert [(each.kind, each.what) for each in found.mendings] == [("correction", "It changed v.")]

    monkeypatch.setenv("DWTOOLS_HASH_KEY", "k" * 32)
    dw.load(frame(("canary", 1), names="ssn n"), duck.table("people"), key="ssn", hashed="ssn")
    hidden = dw.trace(duck.table("people"), "canary")
    assert hidden.key == {"ssn": "***"}
    assert not re.search("canary|77777", "".join(f"{r!r}{r.to_dict()}{r._repr_html_()}" for r in (found, hidden)))
