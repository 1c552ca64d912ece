"""The run report, as a reader meets it: in Chromium, and by running the commands that it gives."""

import shlex
import shutil
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import nbformat
import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

import dwtools as dw
from dwtools import cli
from dwtools.execution import report
from dwtools.runner.run import run_notebook
from tests.support.helpers import ROOT, lacking

pytestmark = pytest.mark.thorough

OFFLINE = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
MARKUP = "<img src=x onerror=alert(1)><u>"
LONG = "a_name_that_goes_on" * 6
PLAN = f"""
warehouse: warehouse
tables:
  "{MARKUP}": {{from: held.csv, key: id, missing: delete, types: {{fee: integer}}}}
  wiped: {{from: wiped.csv, key: id, missing: delete}}
  {LONG}: {{from: "warehouse:wiped", key: id}}
  people: {{from: "ehr:people", key: id}}
  people_again: {{from: "ehr:people", key: id}}
"""
OWN_CELL = """
from IPython.display import HTML, display
display(HTML('<img src="picture.png"><link rel="stylesheet" href="style.css"><script src="script.js"></script>'))
dw.profile("held.csv").show(values=True)
wide = __import__("pandas").DataFrame({f"column_number_{n}": ["some words in a cell", "x" * 60] for n in range(20)})
for columns in (20, 12):
    dw.diff(wide.iloc[:, :columns], wide[:0]).show(values=True)
"""
# Each piece of text that is laid out, with its right edge and its contrast, as WCAG 2 defines that.
TEXTS = """() => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = layers => {
    for (const [colour, alpha] of layers) { pen.fillStyle = colour; pen.globalAlpha = alpha; pen.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(v => v / 255)
      .map(v => v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const probe = document.head.appendChild(document.createElement("i"));
  probe.style.color = "Canvas";
  const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement, range = new Range(), layers = [];
    if (!node.data.trim() || parent.closest(".bare")) continue;
    let opacity = 1, isClipped = false;
    for (let element = parent; element; element = element.parentElement) {
      const style = getComputedStyle(element);
      layers.unshift([style.backgroundColor, 1]);
      opacity *= style.opacity;
      isClipped ||= style.overflow != "visible" && element.scrollWidth > element.clientWidth + 1;
    }
    layers.unshift([getComputedStyle(probe).color, 1]);
    const [back, front] = [luminance(layers), luminance([...layers, [getComputedStyle(parent).color, opacity]])];
    range.selectNode(node);
    const {top, right} = range.getBoundingClientRect();
    const contrast = Math.max(back / front, front / back);
    found.push({text: node.data.trim(), top, right, back, contrast, isClipped, isShown: parent.checkVisibility()});
  }
  return found;
}"""


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium")):
        lacking("chromium is not installed (Debian's package: chromium)")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=[*OFFLINE.split(), "--disable-sync"]).new_page()
        page.on("request", lambda request: page.requested.append(request.url))
        yield page


@pytest.fixture(scope="module")
def night(tmp_path_factory):
    """A bad night in production, after a good load of two of its tables."""
    folder = tmp_path_factory.mktemp("project")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        notebook = nbformat.read(ROOT / "notebooks/nightly.ipynb", 4)
        notebook.cells.insert(-2, nbformat.v4.new_code_cell(OWN_CELL))
        for name, text in {
            "notebooks/nightly.ipynb": nbformat.writes(notebook),
            "params/connections.yml": "warehouse: trial.duckdb",
            "params/connections.production.yml": "warehouse: production.duckdb\nehr: ehr.duckdb",
            "ehr.duckdb": "damaged",
            "params/plan.yml": PLAN,
            "held.csv": "id,fee,note\na,1,x\n",
            "wiped.csv": "id\n" + "".join(f"{n}\n" for n in range(30)),
        }.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(text)
        patch.setenv("DWTOOLS_ENV", "production")
        patch.setenv("XDG_CACHE_HOME", str(folder.parent / "cache"))
        for name in (MARKUP, "wiped"):
            dw.plan_table(name).load()
        Path("held.csv").write_text(f"id,fee\na,1\n{MARKUP}{LONG},free\n")
        Path("wiped.csv").write_text("id\n1\n")
        _, page = run_notebook("nightly")
    return SimpleNamespace(folder=folder, page=page)


@pytest.fixture
def visit(tab, night):
    def visit(path=night.page, width=1100, media="screen", color_scheme="light"):
        tab.requested = []
        tab.set_viewport_size({"width": width, "height": 800})
        tab.emulate_media(media=media, color_scheme=color_scheme)
        tab.goto(path.as_uri())
        return tab

    return visit


def test_the_verdict_comes_first_and_users_text_stays_text(visit, night):
    page = visit()
    texts = [found["text"] for found in sorted(page.evaluate(TEXTS), key=lambda t: t["top"]) if found["isShown"]]
    assert (texts[0], texts[2]) == ("4 of 5 tables did not load", "Needs attention")
    assert page.title() == "nightly: 4 of 5 tables did not load"
    assert MARKUP in texts
    assert f"id = {MARKUP}{LONG}, held.csv line 3" in texts
    assert page.locator("u, script, link, img[src]:not([src^='data:'])").count() == 0
    assert page.requested == [night.page.as_uri()]
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth).length") >= 2
    assert "has no column 'note' any more" in page.locator(".box.warn").first.inner_text()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_phone_needs_no_sideways_scrolling_and_all_text_is_readable(visit, night, scheme):
    for path in (night.page.with_name("index.html"), night.page):
        page = visit(path, width=375, color_scheme=scheme)
        texts = page.evaluate(TEXTS)
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        assert {found["back"] > 0.5 for found in texts} == {scheme == "light"}
        assert [found["text"] for found in texts if found["contrast"] < 4.5] == []
    urgent = page.locator("h2:text-is('Tables')").bounding_box()["y"]
    assert [found["text"] for found in texts if found["top"] < urgent and found["isClipped"]] == []


def test_print_shows_all(visit):
    width = 718  # of A4, within margins of a centimetre
    on_screen = visit(width=width).evaluate(TEXTS)
    assert any(found["isClipped"] for found in on_screen)
    assert not all(found["isShown"] for found in on_screen)
    printed = visit(width=width, media="print").evaluate(TEXTS)
    assert [t["text"] for t in printed if t["isClipped"] or not t["isShown"] or t["right"] > width] == []


def test_its_commands_mend_the_night(visit, night, monkeypatch):
    page = visit()
    assert page.locator(".box:has(.said:has-text('ehr')) strong").all_inner_texts() == ["people, people_again"]
    commands = page.locator("pre.command").all_inner_texts()
    (delete,), resume = [line for line in commands if "max_delete" in line], commands[-1]
    (night.folder / "ehr.duckdb").unlink()
    dw.load(night.folder / "wiped.csv", dw.connect(night.folder / "ehr.duckdb").table("people"), key="id")
    (night.folder / "held.csv").write_text("id,fee,note\na,1,\n")
    monkeypatch.chdir(night.folder)
    monkeypatch.setattr("signal.signal", lambda *arguments: None)
    for line, verdict in ((delete, "wiped loaded and verified"), (resume, "All 5 tables loaded and verified")):
        ran = CliRunner(env={"DWTOOLS_ENV": None}).invoke(cli.commands, shlex.split(line)[1:], catch_exceptions=False)
        assert verdict in ran.stdout
    warehouse = dw.connect(night.folder / "production.duckdb")
    assert [warehouse.table(name).count() for name in ("wiped", LONG, "people_again")] == [1, 1, 1]
    assert warehouse.table("dss_completion_flag").to_arrow()["dss_status"].to_pylist() == ["1"]
    assert not (night.folder / "trial.duckdb").exists()


def test_the_verdict_tells_of_a_column_that_left_its_source(write):
    write("params/plan.yml", "warehouse: wh.duckdb\ntables:\n  a: {from: a.csv, key: id, missing: delete}")
    verdicts, notes = [], []
    for rows in ("id,note\n1,x\n", "id\n1\n2\n", "id,note\n1,x\n2,y\n"):
        write("a.csv", rows)
        run = dw.start_run(dw.read_plan())
        run.load()
        verdicts.append(run.finish().verdict)
        notes.append(dw.connect("wh.duckdb").query("SELECT note FROM a ORDER BY id").to_arrow()[0].to_pylist())
    assert verdicts == ["a loaded and verified", "a loaded, but it needs attention", "a loaded and verified"]
    assert notes == [["x"], ["x", None], ["x", "y"]]


def test_a_table_that_becomes_a_dimension_is_offered_adoption(write):
    write("a.csv", "id,v\n1,x\n")
    for kind in ("load", "scd"):
        write("params/plan.yml", f"warehouse: wh.duckdb\ntables:\n  a: {{kind: {kind}, from: a.csv, key: id}}")
        run = dw.start_run(dw.read_plan())
        run.load()
        shown = run.finish()._repr_html_()
        assert ("dwtools load a -p adopt true" in shown) == (kind == "scd")


def test_a_refused_night_heads_the_index(visit, tmp_path):
    report.refused(
        tmp_path, "nightly", dw.ConfigError("postgresql://etl:canary-123@db/ehr is <u>wrong"), "params/plan.yml"
    )
    page = visit(tmp_path / "index.html")
    assert "The run was refused before it started" in page.locator("tbody tr").first.inner_text()
    page.locator("tbody a").first.click()
    assert "is <u>wrong" in page.inner_text("main")
    assert "canary" not in page.content()
