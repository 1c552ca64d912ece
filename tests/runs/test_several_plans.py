"""A plan's flag, deadline, escalation and resume are its own, and no run is green while its plan's tables wait."""

import shlex
import subprocess
import sys
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest

import dwtools as dw
from dwtools.execution.run_location import locate
from dwtools.mail.deadline import watch
from dwtools.mail.history import plan_label
from dwtools.plans.pending_tables import lower_flag
from dwtools.runs.retire import retire
from tests.mail.test_mail import FAILED, FINE, at, serve, subjects  # noqa: F401 (a fixture)
from tests.mail.test_mail import night as mailed
from tests.support.helpers import dwtools, flag

A = "params/a.yml"
B = "params/b.yml"
ROWS = "id,v\n1,1\n"


def night(plan="params/plan.yml", **how):
    run = dw.start_run(plan, **how)
    run.load()
    return run.finish()


def plan_of(*names):
    entries = "".join(f"  {name}: {{from: {name}.csv, verify: false}}\n" for name in names)
    return f"warehouse: wh\ntables:\n{entries}"


@pytest.fixture
def two_plans(main_db, write):
    """Plan A has failed for want of a.csv, and B has not run."""
    write("params/connections.yml", f"wh: '{main_db.spelled}'")
    write(A, plan_of("a"))
    write(B, plan_of("b"))
    write("b.csv", ROWS)
    assert (night(A).exit_status, flag(main_db)) == (2, "0")
    return main_db


@pytest.mark.thorough
def test_an_unrelated_plan_does_not_raise_the_flag(two_plans, write):
    for _ in range(2):
        other = night(B)
        assert (other.ok, other.verdict, flag(two_plans)) == (True, "b loaded; another plan is incomplete", "0")
    assert "params/a.yml is incomplete" in other._repr_html_()
    assert "params/a.yml is incomplete" in dw.status(B).other_plans[0]
    assert night(B, resume=True).verdict == "There is nothing to resume"
    write("a.csv", ROWS)
    assert (night(A, resume=True).verdict, flag(two_plans)) == ("a loaded", "1")
    running = dw.start_run(A)
    assert (night(B).verdict, flag(two_plans)) == ("b loaded", "I")
    running.load()
    assert (running.finish().ok, flag(two_plans)) == (True, "1")


@pytest.mark.thorough
def test_a_retired_plan_lets_the_flag_go(two_plans):
    Path(A).unlink()
    other = night(B)
    assert flag(two_plans) == "0"
    with pytest.raises(dw.ConfigError, match="itself"):
        retire(other.run_id, B)
    (failed,) = other.other_plans
    assert other.retire_command(failed) == f"dwtools retire {failed.run_id} --plan params/b.yml"
    assert retire(failed.run_id, B) == ["params/a.yml is retired from wh, whose completion flag is 1."]
    assert (night(B).verdict, flag(two_plans), dw.trail(two_plans.dw).ok) == ("b loaded", "1", True)


@pytest.mark.thorough
def test_a_renamed_plan_takes_its_own_place(two_plans, write):
    night(B)
    Path(A).rename("params/c.yml")
    write("a.csv", ROWS)
    assert (night("params/c.yml", resume=True).verdict, flag(two_plans)) == ("a loaded", "1")


@pytest.mark.thorough
def test_two_projects_have_two_plans_of_one_name(duck, write):
    for name in "ab":
        write(f"{name}/params/connections.yml", f"wh: '{duck.spelled}'")
        write(f"{name}/params/plan.yml", plan_of(name))
    write("b/b.csv", ROWS)
    assert (night("a/params/plan.yml").ok, night("b/params/plan.yml").ok, flag(duck)) == (False, True, "0")
    write("a/params/plan.yml", plan_of("c"))  # the table that failed leaves its plan
    write("a/c.csv", ROWS)
    assert (night("a/params/plan.yml").verdict, flag(duck)) == ("c loaded", "1")


DEADLINE = "escalation: head@example.org\ndeadline: 07:00 UTC\n"


def test_each_plan_must_meet_the_deadline(serve, write):  # noqa: F811
    inbox = serve(DEADLINE)
    write(A, "")
    write(B, "")
    mailed(at(1), FINE, plan=A)
    mailed(at(1, 3), FINE, plan=B)
    assert watch(at(1, 7)).met
    mailed(at(2), problem="The kernel died.", plan=A)
    mailed(at(2, 3), FINE, plan=B)
    for page in Path("reports").glob("*.html"):
        page.unlink()
    assert not watch(at(2, 7)).met
    assert [mail["Subject"].split("] ")[1] for mail in inbox.take("head")] == [
        "nightly (params/a.yml): Escalation: missed the deadline of 02 Mar 2026, 07:00 UTC"
    ]
    Path(A).unlink()
    assert watch(at(2, 7) + timedelta(minutes=1)).met


def test_only_the_usual_plan_meets_its_deadline(serve, write):  # noqa: F811
    serve(DEADLINE)
    write("params/plan.yml", "")
    write(B, "")
    mailed(at(1), FINE, plan=plan_label("nightly", locate("nightly", given={"plan": B})))
    mailed(at(1), FINE, plan=plan_label("nightly", locate("nightly", given={"warehouse": "trial"})))
    mailed(at(1), FINE, plan=plan_label("nightly", locate("nightly", write("params/c.yml", plan_of("c")))))
    missed = watch(at(1, 7))
    assert (missed.met, "Only a run of params/plan.yml counts" in missed.verdict) == (False, True)
    serve(DEADLINE + f"plans: [{B}, params/c.yml]")
    assert watch(at(1, 7)).met


def test_another_plan_does_not_end_a_problem(serve):  # noqa: F811
    inbox = serve("escalation: head@example.org\nescalate_after: 2")
    for day in (1, 2):
        mailed(at(day), FAILED, problem="The kernel died.")
        mailed(at(day, 9), FINE, plan=B)
    assert subjects(inbox) == ["Escalation after 2 runs: the run, payers"]


CHAIN = """warehouse: wh
tables:
  visits: {from: visits.csv, key: id, missing: delete}
  a: {from: "wh:visits", key: id}
  b: {from: "wh:a", key: id}
  other: {from: other.csv, key: id}
"""


@pytest.fixture
def chain(write):
    def chain(db, more=""):
        write("params/connections.yml", f"wh: '{db.spelled}'\nmart: mart.duckdb")
        write("params/plan.yml", CHAIN + more)
        write("other.csv", ROWS)

    return chain


@pytest.mark.thorough
def test_mending_one_table_is_not_green_while_others_wait(chain, duck, write):
    chain(duck, "  c: {from: 'wh:b', key: id}\n  'mart:d': {from: 'wh:b', key: id}")
    assert night().exit_status == 2
    write("visits.csv", ROWS)
    for command in ("load visits", "run reconcile -p table visits"):
        ran = dwtools(*command.split())
        assert (ran.returncode, flag(duck)) == (1, "0"), ran.stderr
        assert "4 tables still wait" in ran.stdout and "a, b, c, mart:d" in ran.stdout
        page = Path(ran.stdout.split("Report: ")[1].strip()).read_text()
        assert "4 tables still wait" in page and "dwtools run nightly --resume" in page
    assert "✓" not in Path("reports/index.html").read_text()
    resume = ran.stdout.split("folder: ")[1].splitlines()[0]
    assert (dwtools(*shlex.split(resume)[1:]).returncode, flag(duck), duck.read("c")) == (0, "1", [(1, 1)])


@pytest.mark.thorough
def test_tables_wait_once_what_they_read_has_changed(chain, main_db, write):
    chain(main_db)
    write("visits.csv", ROWS)
    assert night().ok
    assert (night(dw.read_plan().part("visits")).ok, flag(main_db)) == (True, "1")  # no row changed

    write("visits.csv", "id,v\n1,2\n")
    step = dw.plan_table("visits")
    step.load()
    step.verify()
    assert flag(main_db) == "0"
    assert dw.status().attention == ["a: loaded, waits for a resume", "b: loaded, waits for a resume"]
    part = night(dw.read_plan().part("a"))
    assert (part.exit_status, part.waiting, part.resume) == (1, ("b",), "dwtools run nightly --resume")
    resumed = night(resume=True)
    assert (resumed.ok, flag(main_db), main_db.read("b")) == (True, "1", [(1, 2)])
    assert [table.name for table in resumed.tables if table.kept_from] == ["visits", "a", "other"]


@pytest.mark.thorough
def test_a_marts_table_waits_for_the_warehouse(chain, duck, write):
    chain(duck, "  'mart:copy': {from: 'wh:other', key: id}")
    write("visits.csv", ROWS)
    assert night().ok
    write("other.csv", "id,v\n1,2\n")
    assert night(dw.read_plan().part("other")).waiting == ("mart:copy",)
    assert night(resume=True).ok
    assert dw.connect("mart").table("copy").to_arrow()["v"].to_pylist() == [2]


@pytest.mark.thorough
def test_a_resume_completes_a_plan_whose_first_run_was_of_a_part(chain, duck, write):
    chain(duck)
    write("visits.csv", ROWS)
    assert night(dw.read_plan().part("other")).waiting == ("visits", "a", "b")
    assert (night(resume=True).ok, flag(duck), duck.read("b")) == (True, "1", [(1, 1)])


@pytest.mark.thorough
def test_a_marts_flag_stays_down_while_a_table_that_it_needs_has_failed(chain, duck, write):
    def marts_flag():
        return dw.connect("mart").table("dss_completion_flag").to_arrow()[0].to_pylist()

    chain(duck, "  'mart:copy': {from: 'wh:visits', key: id}")
    write("visits.csv", ROWS)
    assert (night().ok, marts_flag()) == (True, ["1"])
    Path("visits.csv").unlink()
    assert (night().ok, marts_flag()) == (False, ["0"])
    assert (night(dw.read_plan().part("mart:copy")).ok, marts_flag()) == (False, ["0"])
    assert (dwtools("load", "mart:copy").returncode, marts_flag()) == (1, ["0"])
    step = dw.plan_table("mart:copy")
    step.load()
    step.verify()
    assert marts_flag() == ["0"]


@pytest.mark.thorough
def test_loads_by_hand_lower_a_marts_flag_and_a_resume_raises_it(chain, duck, write):
    def flags():
        return flag(duck), dw.connect("mart").table("dss_completion_flag").to_arrow()[0][0].as_py()

    chain(duck, "  'mart:copy': {from: 'wh:visits', key: id}")
    write("visits.csv", ROWS)
    assert night().ok
    write("visits.csv", "id,v\n1,2\n")
    assert dw.plan_table("visits").reconcile(repair=True).repaired == 1
    assert flags() == ("0", "0")
    for name in ("a", "b", "mart:copy"):
        dw.plan_table(name).load()
    assert (night(resume=True).verdict, flags()) == ("There is nothing to resume", ("1", "1"))


@pytest.mark.thorough
def test_another_plan_does_not_raise_the_flag_of_a_mart_whose_table_waits(chain, duck, write):
    def marts_flag():
        return dw.connect("mart").table("dss_completion_flag").to_arrow()[0][0].as_py()

    chain(duck, "  'mart:copy': {from: 'wh:other', key: id}")
    write(B, "warehouse: wh\ntables: {'mart:b': {from: visits.csv, key: id}}")
    write("visits.csv", ROWS)
    assert night().ok and night(B).ok
    write("other.csv", "id,v\n1,2\n")
    going = dw.start_run(B)
    dw.plan_table("other").load()
    going.load()
    assert (going.finish().ok, marts_flag()) == (True, "0")
    for resume in (True, False):
        assert (night(B, resume=resume).ok, marts_flag()) == (True, "0")
    assert (night(resume=True).ok, marts_flag()) == (True, "1")


@contextmanager
def opened_elsewhere(path):
    """Another process has a DuckDB file open, until the block ends or its input is closed."""
    code = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.readline()"
    with subprocess.Popen([sys.executable, "-c", code, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        yield other


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["load", "repair", "part"])
@pytest.mark.parametrize("lets_go", [True, False])
def test_a_table_waits_though_its_mart_is_too_busy_to_say_so(how, lets_go, chain, duck, write, monkeypatch):
    def let_go_and_lower(*arguments):
        other.stdin.close()
        other.wait()
        return lower_flag(*arguments)

    chain(duck, "  'mart:copy': {from: 'wh:other', key: id}")
    write("visits.csv", ROWS)
    assert night().ok
    mart = dw.connect("mart")
    write("other.csv", "id,v\n1,2\n")
    monkeypatch.setattr("dwtools.plans.databases._BRIEF_WAIT", 0.05)
    monkeypatch.setattr("dwtools.plans.databases._MART_WAIT", 0.05)
    if lets_go:
        monkeypatch.setattr("dwtools.plans.plan.lower_flag", let_go_and_lower)
        monkeypatch.setattr("dwtools.runs.conclude.lower_flag", let_go_and_lower)
    part = dw.start_run(dw.read_plan().part("other")) if how == "part" else None
    with opened_elsewhere(mart.address.path) as other:
        if part:
            part.load()
            assert part.finish().waiting == ("mart:copy",)
        else:
            step = dw.plan_table("other")
            result = step.load() if how == "load" else step.reconcile(repair=True)
            assert result.ok == lets_go
            assert lets_go or "flag could not be lowered" in result.attention[0]
        assert lets_go or not dw.plan_table("other").verify().ok
    if lets_go:
        assert mart.table("dss_completion_flag").to_arrow()[0].to_pylist() == ["0"]
    assert night(resume=True).ok
    assert mart.table("copy").to_arrow()["v"].to_pylist() == [2]


@pytest.mark.thorough
def test_a_load_by_hand_waits_only_briefly_for_a_mart_that_has_nothing_to_do_with_it(chain, duck, write):
    chain(duck, "  'mart:copy': {from: 'wh:other', key: id}")
    write("visits.csv", ROWS)
    assert night().ok
    with opened_elsewhere(dw.connect("mart").address.path) as other:
        assert dw.plan_table("visits").load().ok
        assert other.poll() is None


@pytest.mark.parametrize("is_by_hand", [False, True])
@pytest.mark.thorough
def test_a_resume_is_not_green_while_a_row_is_held(is_by_hand, duck, write):
    write(
        "params/plan.yml",
        f"warehouse: '{duck.spelled}'\ntables: {{a: {{from: a.csv, key: id, types: {{v: integer}}}}}}",
    )
    write("a.csv", ROWS if is_by_hand else ROWS + "2,x\n")
    assert night().ok == is_by_hand
    if is_by_hand:
        write("a.csv", ROWS + "2,x\n")
        step = dw.plan_table("a")
        assert (step.load().held, step.verify().held) == (1, 1)
    assert night(resume=True).exit_status == 1
    write("a.csv", ROWS + "2,2\n")
    assert (night(resume=True).ok, duck.read("a")) == (True, [(1, 1), (2, 2)])
    assert night(resume=True).verdict == "There is nothing to resume"


@pytest.mark.thorough
def test_a_stale_table_waits_though_the_failed_one_before_it_loads_unchanged(chain, duck, write):
    fact = "{kind: fact, from: 'wh:other', key: id, dimensions: {dim_key: {table: dim, on: id}}}"
    chain(duck, f"  'mart:dim': {{from: dim.csv, kind: scd, key: id, type1: v}}\n  'mart:fact': {fact}")
    write("visits.csv", ROWS)
    dim = write("dim.csv", ROWS)
    assert night().ok
    dim.unlink()
    assert not night(dw.read_plan().part("mart:dim")).ok
    write("other.csv", "id,v\n1,2\n")
    dw.plan_table("other").load()
    mart = dw.connect("mart")
    assert dw.scd(write("dim.csv", ROWS), mart.table("dim"), key="id", type1="v").ok
    assert mart.table("dss_completion_flag").to_arrow()[0].to_pylist() == ["0"]


@pytest.mark.thorough
def test_a_resume_loads_a_table_whose_row_was_rejected(chain, duck, write):
    screen = "{type: reference, column: v, to: other.id, action: suspend, retries: 1}"
    chain(duck, f"  t: {{from: t.csv, key: id, screens: [{screen}]}}")
    write("visits.csv", ROWS)
    write("t.csv", ROWS + "2,9\n")
    night()
    assert "1 row was rejected" in night().verdict
    write("t.csv", ROWS + "2,1\n")
    assert (night(resume=True).ok, duck.read("t")) == (True, [(1, 1), (2, 1)])


@pytest.mark.thorough
def test_a_resume_takes_up_a_table_that_was_added_since(chain, duck, write):
    chain(duck)
    write("visits.csv", ROWS)
    assert night().ok
    chain(duck, "  t: {from: t.csv, key: id, types: {v: integer}}")
    write("t.csv", ROWS + "2,x\n")
    assert night(dw.read_plan().part("t")).exit_status == 1
    assert night(resume=True).exit_status == 1
