import json
import re
import shutil
import stat
import subprocess
import sys
import time
from datetime import date

import nbformat
import pytest
from click.testing import CliRunner

from dwtools.cli import commands
from dwtools.runner.schedule import Schedule

ODD = """it's a "$HOME" 5% \\%d \\\\ `x` é"""
MAIL = "server: 127.0.0.1\nsender: a@example.org\nescalation: b@example.org\ndeadline: 07:00 Europe/London\n"
STAND_IN = "import json, os, sys; print(json.dumps([os.getcwd(), sys.argv[1:], dict(os.environ)])); sys.exit(7)"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (root := tmp_path / ODD).joinpath("params").mkdir(parents=True)
    (root.parent / "secrets%.env").write_text("EHR_PASSWORD='canary $1'\n")
    with monkeypatch.context() as patch:
        patch.chdir(root)
        patch.setenv("TZ", "UTC")
        patch.setenv("DWTOOLS_ENV", "test")
        time.tzset()
        yield root
    time.tzset()


@pytest.fixture
def stand_in(project, monkeypatch):
    (python := project / "py thon").write_text(f"#!{sys.executable} -S\n{STAND_IN}")
    python.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(python))


def printed(*arguments):
    result = CliRunner().invoke(commands, ["schedule", "--env-file", "../secrets%.env", *arguments])
    assert "canary" not in result.output
    return result.stdout if result.exit_code == 0 else str(result.exception)


def jobs(crontab):
    return [re.fullmatch(r"(\S+ \S+) \* \* \* (.*)", line).groups() for line in crontab.splitlines() if line[0] != "#"]


def sh(command):
    bare = {"PATH": "/usr/bin:/bin", "HOME": "/nowhere", "SHELL": "/bin/sh"}
    return subprocess.run(["/bin/sh", "-c", command], env=bare, cwd="/", capture_output=True, input=b"", umask=0o022)


def cron(command):
    """The command ends at a bare %. Some crons also take two backslashes for one."""
    assert not re.search(r"(?<!\\)%|\\\\", command)
    return sh(command.replace(r"\%", "%"))


def logged(project):
    return (project / "reports/schedule.test.log").read_text()


def test_the_cron_lines_run(project, stand_in):
    (project / "params/mail.test.yml").write_text(MAIL)
    (nightly, run), (deadline, watch) = jobs(printed("--at", "2:30"))
    assert (nightly, deadline) == ("30 2", "0 6,7")
    for command, arguments in [(run, ["run", "nightly"]), (watch, ["watch"])]:
        done = cron(command)
        assert (done.returncode, done.stdout, done.stderr) == (7, b"", b"")
        folder, given, environment = json.loads(logged(project).splitlines()[-1])
        assert (folder, given) == (str(project), ["-P", "-m", "dwtools", *arguments])
        assert (environment["EHR_PASSWORD"], environment["DWTOOLS_ENV"]) == ("canary $1", "test")
    assert len(logged(project).splitlines()) == 4
    assert [stat.S_IMODE(p.stat().st_mode) for p in [project / "reports", *project.glob("reports/*")]] == [0o700, 0o600]


@pytest.mark.parametrize("secrets", [None, "A=two canary\n", "A='canary\n"])
def test_faulty_secrets_are_not_logged_and_the_run_still_starts(project, stand_in, secrets):
    file = project.parent / "secrets%.env"
    file.write_text(secrets) if secrets else file.unlink()
    ((_, command),) = jobs(printed())
    done = cron(command)
    assert (done.returncode, done.stderr) == (7, b"")
    assert "canary" not in logged(project) and ("is faulty" in logged(project)) == bool(secrets)


def test_the_units(project, stand_in, tmp_path):
    (project / "params/mail.test.yml").write_text(MAIL)
    text = printed("--systemd")
    assert re.findall("OnCalendar=(.*)", text) == ["*-*-* 02:00", "*-*-* 07:00 Europe/London"]
    script = re.search(r'ExecStart=/bin/sh -c "(.*)"', text)[1]
    assert sh(re.sub(r'\\([\\"])|%(%)|\$(\$)', lambda m: m[m.lastindex], script)).returncode == 7
    assert json.loads(logged(project).splitlines()[-1])[0] == str(project)


@pytest.mark.thorough
@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(project, write):
    (project / "params/mail.test.yml").write_text(MAIL)
    units = Schedule.of("nightly", "02:00", None, date(2026, 1, 1)).units()
    paths = [write(f"units/{name}", text) for name, text in units.items()]
    done = subprocess.run(["systemd-analyze", "verify", *paths], capture_output=True, text=True)
    assert done.returncode == 0 and "dwtools" not in done.stderr


def test_refusals(project, monkeypatch):
    assert "Write it as 02:00" in printed("--at", "25:00")
    assert "Did you mean 'nightly'" in printed("nightyl")
    assert "line break" in printed("--env-file", "a\nb")
    assert "over cron's" in printed("--env-file", "a/" * 400)
    (project / "params/mail.test.yml").write_text(MAIL)
    assert "would not count for the deadline" in printed("--at", "17:00")
    (project / "params/mail.test.yml").write_text(MAIL + "window: 15 hours")
    assert len(jobs(printed("--at", "17:00"))) == 2
    monkeypatch.chdir(project.parent)
    assert "no params folder" in printed()


@pytest.mark.thorough
def test_cron_runs_a_real_notebook(project):
    (project / "notebooks").mkdir()
    cell = nbformat.v4.new_code_cell("import os; assert os.environ['EHR_PASSWORD']")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), project / "notebooks/hello.ipynb")
    ((_, command),) = jobs(printed("hello"))
    assert cron(command).returncode == 0, logged(project)
    assert "The notebook ran to its end" in logged(project)


def test_a_secret_that_the_job_would_lack_is_named(write, tmp_path):
    write("params/connections.yml", "# old: ${OLD}\nehr: postgresql://u:${A}@127.0.0.1/${B}")
    write("params/mail.yml", "server: localhost\nsender: a@b.org\nerrors: a@b.org\nuser: u\npassword: ${C}")
    write("secrets", "export A='canary'\n# B=1\n").chmod(0o644)
    told = CliRunner().invoke(commands, ["schedule", "--env-file", "secrets"], catch_exceptions=False)
    assert "needs B, C, which" in told.stderr and "Anyone can read" in told.stderr
    assert "canary" not in told.output and "needs" not in told.stdout
