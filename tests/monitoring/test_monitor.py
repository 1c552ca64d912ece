"""`dw.status`: freshness, history, the timeline and what is unusual, mostly from ledgers that are written here."""

import json
import random
import re
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from dwtools.core import lock_names
from dwtools.core.notes import Note
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import LoadEntry
from dwtools.ledger.runs import begin_run
from dwtools.ledger.schema import IN_FULL, LOADS, RUNS, SCREENINGS
from dwtools.monitoring.anomalies import unusual
from dwtools.monitoring.freshness import DAY, HOUR, is_stale
from dwtools.monitoring.history import history_of
from tests.support.helpers import dwtools

MONDAY = datetime(2026, 1, 5, 2)
SECOND = timedelta(seconds=1)


def entry(night, table="t", status="loaded", mode="incremental", at=0, seconds=60, changed=1000, rows=50_000, **more):
    start = MONDAY + night * DAY + at * SECOND
    end = None if status == "running" else start + seconds * SECOND
    counts = {"rows_updated": changed, "target_rows": rows} if status in ("loaded", "verified") else {}
    return LoadEntry(0, f"night-{night}", table, "source", status, start, end, mode, **counts | more)


def check(night, table="t", **more):
    return entry(
        night, table, "verified", "verify", **{"at": 60, "seconds": 20, "changed": 0, "checked": IN_FULL} | more
    )


def record(db, entries, status="finished"):
    """Write the entries, and the last one's run."""
    last = [e for e in entries if e.run_id == entries[-1].run_id]
    with db.dw.session(write=True) as session:
        ledger = Ledger.open(session)
        begin_run(ledger, last[0].run_id, [e.table_name for e in entries], environment="test", git_commit="a" * 40)
        run = {"status": status, "started_at": last[0].started_at, "first_load_id": len(entries) - len(last) + 1}
        ledger.update(RUNS, run)
        session.execute(
            ledger.table(LOADS).insert().values([e.to_row() | {"load_id": i} for i, e in enumerate(entries, 1)])
        )


@pytest.fixture
def look(write, monkeypatch):
    def look(db, *tables, night=None, **how):
        write("params/connections.yml", f"wh: '{db.spelled}'")
        own = (table if "{" in table else f"'{table}': {{from: t.csv}}" for table in tables)
        write("params/plan.yml", f"warehouse: wh\ntables: {{{', '.join(own)}}}")
        if night is not None:
            monkeypatch.setattr("dwtools.monitoring.status.now", lambda: MONDAY + night * DAY)
        return dw.status(dw.read_plan(), **how)

    return look


def terminal(*arguments, **how):
    return CliRunner(**how).invoke(commands, ["status", *arguments])


def test_a_real_run(main_db, look, write):
    write("t.csv", "id,born\n1,1987-06-05\n")
    tables = ["t: {from: t.csv, key: id, cursor: born}"]
    assert str(look(main_db, *tables)) == "wh: t: never loaded"
    assert not any(Path().glob("*db_*"))
    run = dw.start_run(dw.read_plan())
    run.load()
    assert str(look(main_db, *tables)) == "wh: 1 table loaded; a run is going (completion flag I)"
    run.finish()
    status = look(main_db, *tables)
    assert (status.ok, status.run.status, status.steps) == (True, "finished", ["read", "compare", "write", "verify"])
    (table,) = status.tables
    assert run.id == status.run.run_id
    assert status.run.started_at < table.loaded_at < table.verified_at < status.at
    assert (table.rows, table.watermark) == (1, datetime(1987, 6, 5))
    for option in ("sensitive", "hashed"):
        hidden = look(main_db, f"t: {{from: t.csv, key: id, cursor: born, {option}: BORN}}")
        assert not re.search("1987-06|1987, 6", json.dumps(hidden.to_dict()) + repr(hidden.tables))
        assert hidden.freshness(hidden.tables[0])[-1] == ""


def test_history_and_timeline_are_the_same_everywhere(main_db, look):
    odd = "<b>x"
    steps = {"read_at": MONDAY + 9 * DAY + 70 * SECOND, "planned_at": MONDAY + 9 * DAY + 80 * SECOND}
    entries = [
        *(e for night in range(9) for e in (entry(night), check(night), entry(night, odd))),
        entry(9, status="failed", mode=None, seconds=10, notes=(Note("The server went away.", "failure"),)),
        entry(9, odd, seconds=200, rows_held=2),
        entry(9, at=40, changed=900, **steps),
        check(9, at=100, changed=3, rows=50_001),
    ]
    record(main_db, entries)
    with main_db.dw.session(write=True) as session:
        Ledger.open(session).insert(SCREENINGS, load_id=len(entries), table_name="t", status="failed")
    status = look(main_db, "T", odd, night=9.25, runs=4)
    assert status.attention == ["<b>x: loaded, 2 rows held"]
    assert status.unusual == ["<b>x: It took 3 min 20 s, and usually takes 1 min 0 s."]
    assert status.freshness(status.tables[0]) == ("6 h ago", "every 24 h", "6 h ago", "")
    assert status.tables[0].exceptions == "1 retry, 3 repaired, 1 failed screen"
    history = status.history.to_pandas().query("table_name == 'T'")
    assert history[["seconds", "rows", "changed", "retries", "failures"]].values.tolist() == [
        *[[80, 50_000, 1000, 0, 0]] * 3,
        [80, 50_001, 900, 1, 0],
    ]
    own = [(step.step, step.seconds) for step in status.timeline if step.table == "T"]
    assert own == [("failed", 10), ("read", 30), ("compare", 10), ("write", 20), ("verify", 20)]

    shown = terminal("--runs", "4", "--html", "status.html")
    assert shown.exit_code == 1
    assert f"|{'X' * 3}{' ' * 9}{'r' * 9}cccwwwwwwvvvvvv{' ' * 24}|" in shown.output
    assert f"|{'r' * 60}|" in shown.output
    assert "▄▄▄█ 3 min 20 s" in shown.output
    page = Path("status.html").read_text()
    assert odd not in page
    for fact in ("environment test", "commit aaaaaaaaaa", "1 retry, 3 repaired", "It took 3 min 20 s", "every 24 h"):
        assert fact in shown.output
        assert fact in page
    assert json.loads(terminal("--runs", "4", "--json").output) == status.to_dict()
    assert ":::# 3 min 20 s" in terminal("--runs", "4", charset="ascii").output


def test_a_rare_table_has_its_history_too(duck, look):
    record(duck, [*(entry(30 * month, "rare") for month in range(10)), *(entry(200 + night) for night in range(100))])
    duck.run("""UPDATE dw_runs SET table_names = '["t"]'""")
    status = look(duck, "rare", "t", night=300)
    assert (status.ok, [len(table.history) for table in status.tables]) == (True, [10, 30])
    assert status.freshness(status.tables[0])[:3] == ("30 days ago", "every 30 days", "never")


def test_a_run_that_died_is_not_running(main_db, look):
    earlier = [entry(0, name) for name in "abc"]
    record(main_db, [*earlier, entry(1, "a"), entry(1, "b", "running", None, at=60)], "running")
    with (
        main_db.dw.session(write=True) as session,
        session.lock(lock_names.live_run("night-1")),
        session.lock("table b"),
    ):
        alive = look(main_db, *"abc", night=1.1)
    assert (alive.ok, alive.run.status, [t.state for t in alive.tables]) == (
        True,
        "running",
        ["loaded", "running", "loaded"],
    )
    assert alive.timeline[-1].ended_at == alive.at
    dead = look(main_db, *"abc")
    assert dead.attention == ["The last run died", "b: killed", "c: not reached"]
    assert (dead.run.status, dead.timeline[-1].step) == ("dead", "killed")
    assert "--resume" in terminal().output
    assert main_db.rows("SELECT status FROM dw_runs") == [("running",)]


@pytest.mark.thorough
def test_a_part_does_not_hide_a_dead_run_and_a_resume_mends_it(duck, look, write):
    write("t.csv", "id\n1\n")
    tables = [f"{name}: {{from: t.csv, key: id}}" for name in "ab"]
    record(duck, [entry(0, "a"), entry(0, "b")])
    look(duck, *tables)
    dw.start_run(plan := dw.read_plan()).close()
    assert dw.status(plan).attention[0] == "The last run died"
    for how, unreached in (((plan.part(select="a"), False), [False, True]), ((plan, True), [False, False])):
        run = dw.start_run(how[0], resume=how[1])
        run.load()
        run.finish()
        assert [table.state == "not reached" for table in dw.status(plan).tables] == unreached
    assert dw.status(plan).ok


def test_what_needs_attention(duck, look):
    old = [entry(night, name) for night in range(5) for name in ("off", "stopped", "piece")]
    tonight = [
        entry(9, "piece", mode="interval"),
        entry(9, "gone", "failed", None, notes=(Note("There is no file.", "failure"),)),
        entry(9.1, "gone", mode="interval"),
        entry(9, "after", "failed", None, notes=(Note("gone did not load.", "skipped"),)),
        entry(9, "held", rows_held=1),
        entry(9, "held", "halted", "verify"),
    ]
    record(duck, [*old, *tonight], "stopped")
    duck.run("""UPDATE dw_runs SET table_names = '["gone"]'""")
    status = look(duck, "off: {from: t.csv, enabled: false}", "stopped", "piece", "gone", "after", "held", night=9)
    assert status.attention == [
        "The last run stopped early",
        "stopped: loaded, stale for 5 days",
        "piece: loaded, stale for 5 days",
        "gone: failed",
        "after: skipped",
        "held: repair halted, 1 row held",
    ]
    assert "! gone: There is no file." in terminal().output
    other = look(duck, "off: {from: t.csv, enabled: false}")
    assert (other.ok, other.run, other.tables[0].status) == (True, None, "disabled")
    with pytest.raises(dw.ConfigError, match="whole number"):
        look(duck, "t", runs=0)


def test_a_file_that_a_run_holds_is_not_waited_for(duck, look, monkeypatch):
    monkeypatch.setattr("dwtools.monitoring.status._WAIT", 0.1)
    record(duck, [entry(0)])
    code = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", code, duck.url.database]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(dw.EngineError, match="another connection has open"):
            look(duck, "t")
        with duck.dw.session(write=True) as session, session.lock("table t"):
            status = look(duck, "t")
    assert (status.ok, status.tables[0].status) == (False, "unknown")
    assert "A run has wh open" in status._repr_html_()


NIGHTS = [night * 24 for night in range(28)]
WEEKDAYS = [hour for hour in NIGHTS if hour // 24 % 7 < 5]
OFFICE = [night + hour for night in WEEKDAYS for hour in range(7, 16)]


@pytest.mark.parametrize(
    ("hours", "fresh", "stale"),
    [
        (NIGHTS, 35, 37),
        (NIGHTS[:2], 35, 37),
        ([0, 0.1, 0.2, 1, 3, 3.1, 12, 36, 60], 35, 37),  # trials by hand, then nights
        ([*NIGHTS[:5], *NIGHTS[-3:]], 35, 37),  # after an outage
        (WEEKDAYS, 83, 85),  # from a Friday
        (WEEKDAYS[:-3], 35, 37),  # from a Tuesday
        (OFFICE, 64, 73),
        (range(500), 1.9, 2.1),
        ([month * 730 for month in range(6)], 44 * 24, 47 * 24),
        ([0, 0.1, 0.2], 10 * 24, 11 * 24),  # no rhythm yet
    ],
)
def test_stale_is_judged_by_the_tables_rhythm(hours, fresh, stale):
    times = [MONDAY + hour * HOUR for hour in hours]
    assert not any(is_stale(times, times[-1], times[-1] + fresh * HOUR * part / 20) for part in range(21))
    assert all(is_stale(times, times[-1], times[-1] + stale * HOUR * factor) for factor in (1, 1.5, 3, 50))


def noisy(nights, seed=1, weekend=0.02):
    """Quiet weekends, heavier Mondays, growth, a weekly full load, and deletes that verification finds."""
    noise, entries = random.Random(seed).lognormvariate, [entry(-1, mode="initial", seconds=900, rows=40_000)]
    for night in range(nights):
        volume, rows = (
            (1.6, 1, 1, 1, 0.9, weekend, weekend)[night % 7] * noise(0, 0.35),
            50_000 - 100 * (nights - night),
        )
        seconds = (20 + 40 * volume) * noise(0, 0.15)
        own = {"mode": "full", "seconds": 600} if night % 10 == 9 else {"seconds": seconds}
        entries += [
            entry(night, changed=round(1000 * volume), rows=rows, **own),
            check(night, rows=rows, rows_deleted=2),
        ]
    return entries


def kinds(entries):
    return [finding.kind for finding in unusual(history_of(entries, {}), has_cursor=True)]


@pytest.mark.parametrize("weekend", [0, 0.02, 1])
def test_a_noisy_history_is_not_unusual(weekend):
    for seed in range(3):
        history = history_of(noisy(64, seed, weekend), {})
        assert [found for end in range(66) for found in unusual(history[:end], has_cursor=True)] == []


@pytest.mark.parametrize(
    ("more", "found"),
    [
        ([entry(30, seconds=400)], ["slower"]),
        ([entry(30, seconds=400, mode="full", changed=40_000)], []),
        ([entry(30, "t", "failed", None, seconds=900), entry(30)], []),
        ([entry(30, changed=20_000)], ["more changes"]),
        ([entry(30, changed=20)], ["fewer changes"]),  # on a Wednesday
        ([entry(33, changed=20, seconds=20)], []),  # on a Saturday
        ([entry(33, changed=1000, seconds=20)], ["more changes"]),
        ([entry(30, changed=0)], ["no changes"]),
        ([entry(night, changed=0, seconds=30) for night in range(30, 62)], ["no changes"]),
        ([entry(30), entry(31, rows=45_000)], ["shrank"]),
        ([check(night, changed=1) for night in (25, 27, 29)], ["recurring repairs"]),
        ([entry(night, rows_held=1) for night in (30, 31, 32)], ["recurring held rows"]),
        ([entry(n, "t", status) for n in (30, 31, 32) for status in ("failed", "loaded")], ["recurring retries"]),
    ],
)
def test_what_is_unusual(more, found):
    assert kinds([*noisy(30), *more]) == found


def test_a_slowdown_needs_a_history_and_a_size():
    def slowing(nights, first):
        return kinds([entry(night, seconds=first * 1.02**night * (1, 1.1, 0.9)[night % 3]) for night in range(nights)])

    assert (slowing(45, 60), slowing(15, 60), slowing(45, 0.1)) == (["slowing"], [], [])
    assert kinds([*(entry(night, seconds=0.1) for night in range(20)), entry(20, seconds=2)]) == []
    assert kinds([entry(0), entry(1), entry(2, seconds=900, changed=0, rows=1)]) == []


def test_bursts_and_swings_are_usual_for_some_tables():
    earlier = [entry(n, changed=500 * (n % 5 == 0), rows=(900, 400, 1100)[n % 3]) for n in range(40)]
    assert (
        kinds([*earlier, entry(40, changed=600, rows=350)]) == kinds([*earlier, entry(40, changed=0, rows=900)]) == []
    )


@pytest.mark.thorough
def test_the_notebook(duck, look):
    record(duck, [entry(0, rows_held=1)])
    look(duck, "t")
    assert dwtools("run", "monitor").returncode == 1
    page = next(Path("reports").glob("monitor-*.html")).read_text()
    assert page.count('src="data:image/svg+xml') >= 5


def test_doubtful_pairs_need_attention_as_they_do_in_the_run(duck, look):
    record(duck, [entry(0, notes=(Note("1 doubtful pair.", "review"),))])
    status = look(duck, "t", night=0.25)
    assert (status.ok, status.attention) == (False, ["t: loaded, needs attention"])
    assert status.tables[0].message == "1 doubtful pair."
