"""Temporary folders hold clear values. They are private, and do not outlast their process for long."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import duckdb
import psutil
import pytest
import sqlalchemy as sa

import dwtools as dw
from dwtools.core.temporary import TemporaryFolder, folder_for
from tests.support.helpers import frame

SSN = "900-11-0001"
# Each script says "ready" in the midst of its work, and then waits to be killed.
PAUSE = """
import sys
import dwtools as dw

def pause_at(event, wanted):
    def hook(name, arguments):
        if name == event and wanted in str(arguments):
            print("ready", flush=True)
            input()
    sys.addaudithook(hook)
"""
SCRIPTS = {
    "load": """
pause_at("shutil.rmtree", "dwtools-")
dw.load("people.csv", dw.connect("w.sqlite").table("people"), key="ssn", hashed="ssn")
""",
    "result": """
kept = dw.diff("people.csv", "nobody.csv", key="ssn")
print("ready", flush=True)
input()
""",
    "backup": """
pause_at("os.rename", "monday")
dw.backup("safe/monday", warehouse="w.duckdb")
""",
    "spill": f"""
import sqlalchemy as sa
with dw.connect("w.duckdb").session(write=True) as session:
    session.keep_within((30_000_000, 1))
    session.execute(sa.text("CREATE TEMPORARY TABLE t AS SELECT md5(i::text) || '{SSN}' FROM range(900000) r(i)"))
    print("ready", flush=True)
    input()
""",
}


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def left_in(folder):
    return sorted(folder.rglob("*dwtools-*"))


def next_use():
    dw.load(frame((1, "a")), dw.connect("w.duckdb").table("other"), key="id")


def abandoned(parent, name):
    """A folder as a dead process leaves it."""
    (parent / name / "files").mkdir(parents=True)
    (parent / name / "files" / "rows").write_text(SSN)
    (parent / name / "dwtools.lock").touch()
    (parent / name / "dwtools.held").touch()
    return parent / name


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("work", "death"),
    [("load", signal.SIGTERM), ("result", signal.SIGKILL), ("backup", signal.SIGTERM), ("spill", signal.SIGKILL)],
)
def test_the_next_use_removes_what_a_dead_process_left(tmp_path, temporary, write, monkeypatch, work, death):
    monkeypatch.setenv("DWTOOLS_HASH_KEY", "an example, which is no secret at all")
    write("people.csv", f"ssn,name\n{SSN},Zoë\n".encode("utf-16"))
    write("nobody.csv", "ssn,name\n900-11-0002,Al\n")
    write("params/note.txt", SSN)
    next_use()
    command = [sys.executable, "-c", PAUSE + SCRIPTS[work]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, umask=0o022) as script:
        try:
            assert script.stdout.readline() == "ready\n"
            files = [file for file in tmp_path.rglob("*dwtools-*/files/**/*") if file.is_file()]
            if work == "spill":  # DuckDB compresses what it spills
                assert files
            else:
                assert any(SSN.encode() in file.read_bytes() for file in files)
            for parent in (tmp_path, *tmp_path.glob("safe")):
                TemporaryFolder.make(parent).remove()
            assert all(file.exists() for file in files)  # its process is alive
        finally:
            script.send_signal(death)
            script.wait()
    assert all(file.exists() for file in files)
    assert {folder.stat().st_mode & 0o777 for folder in tmp_path.rglob("*dwtools-*/")} == {0o700}

    next_use()
    if work == "backup":
        dw.backup("safe/tuesday", warehouse="w.duckdb")
    assert left_in(tmp_path) == []
    assert not Path("w.duckdb.tmp").exists()


def test_no_link_is_followed_and_nothing_else_is_removed(tmp_path, temporary):
    precious = abandoned(tmp_path / "elsewhere", "precious")
    (temporary / "dwtools-linkedto").symlink_to(precious)
    (abandoned(temporary, "dwtools-withlink") / "files" / "link").symlink_to(precious)
    linked_files = abandoned(temporary, "dwtools-linkfile")
    (linked_files / "files").rename(linked_files / "moved")
    (linked_files / "files").symlink_to(precious / "files")
    (abandoned(temporary, "dwtools-unmarked") / "dwtools.held").unlink()
    abandoned(temporary, "dwtools-of-the-user")

    next_use()

    assert (precious / "files" / "rows").read_text() == SSN
    assert [path.name for path in left_in(temporary)] == ["dwtools-linkedto", "dwtools-of-the-user", "dwtools-unmarked"]


def test_another_accounts_folder_stays(temporary, monkeypatch):
    theirs = abandoned(temporary, "dwtools-12345678")
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: theirs.stat().st_uid + 1)
        next_use()
    assert (theirs / "files" / "rows").exists()
    next_use()
    assert not theirs.exists()


def test_many_results_hold_one_open_file_and_go_with_their_owners(temporary):
    class Owner:
        pass

    gc.collect()
    before = psutil.Process().num_fds()
    owners = [Owner() for _ in range(20)]
    folders = [folder_for(owner) for owner in owners]
    assert psutil.Process().num_fds() <= before + 1
    del owners[1:]
    assert [folder.exists() for folder in folders] == [True] + [False] * 19
    owners.clear()
    assert left_in(temporary) == []


def test_a_spill_folder_lasts_while_the_user_has_the_file_open(tmp_path, temporary):
    with closing(duckdb.connect("w.duckdb")) as own:
        next_use()
        ((spills,),) = own.execute("SELECT current_setting('temp_directory')").fetchall()
        assert Path(spills).is_dir()
    next_use()
    assert left_in(tmp_path) == []


def test_a_spill_folder_that_the_user_chose_is_kept(tmp_path):
    with closing(duckdb.connect("w.duckdb")) as own:
        own.execute(f"SET temp_directory = '{tmp_path / 'chosen'}'")
        with dw.connect("w.duckdb").session(write=True) as session:
            assert session.scalar(sa.select(sa.func.current_setting("temp_directory"))) == str(tmp_path / "chosen")
