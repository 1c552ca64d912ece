"""A database that dwtools makes is as private as its reports, and so is all that goes with it."""

import os
import stat

import pytest

import dwtools as dw
from dwtools.dialects.sql import Verbatim
from tests.support.helpers import frame

pytestmark = [pytest.mark.engines, pytest.mark.parametrize("name", ["wh.duckdb", "wh.sqlite"])]


@pytest.fixture
def folder(tmp_path):
    usual = os.umask(0o022)
    (tmp_path / "data").mkdir()
    yield tmp_path / "data"
    os.umask(usual)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o777


def modes_while_writing(path):
    """The modes of the files beside a warehouse, and of its locks, while it has a log or a journal."""
    warehouse = dw.connect(path)
    dw.load(frame((1, "a")), warehouse.table("t"))
    locks = path.with_name(f".{path.name}.locks")
    with warehouse.session(write=True) as session, session.lock("table t"):
        if path.suffix == ".duckdb":
            session.execute(Verbatim("CHECKPOINT"))
        session.execute(Verbatim("UPDATE t SET v = 'b'"))
        with session.transaction():
            session.execute(Verbatim("UPDATE t SET v = 'c'"))
            beside = [*path.parent.iterdir(), *locks.iterdir()]
            files = {file.name: mode(file) for file in beside if file.is_file()}
            assert all(mode(folder) == 0o700 for folder in beside if folder.is_dir() and folder != locks)
    assert {f"{path.name}.wal", f"{path.name}-journal"} & files.keys()
    with warehouse.session(write=True) as session, session.transaction():
        session.tables(None)
    assert set(path.parent.iterdir()) == {path, locks}
    return set(files.values()), mode(locks)


def test_a_new_warehouse_is_its_owners_alone(folder, name):
    assert modes_while_writing(folder / name) == ({0o600}, 0o700)


def test_a_folder_with_the_setgid_bit_shares_it_with_the_group(folder, name):
    folder.chmod(0o2750)
    assert modes_while_writing(folder / name) == ({0o640}, 0o750)


def test_an_existing_warehouse_keeps_its_mode_and_passes_it_on(folder, name):
    dw.load(frame((1, "a")), dw.connect(folder / name).table("t"))
    (folder / name).chmod(0o664)
    assert modes_while_writing(folder / name) == ({0o664}, 0o775)
