"""A file that its sender has not finished never leaves a table wrong in a green run."""

import os
import time
from pathlib import Path

import pytest

import dwtools as dw
from tests.support.helpers import lacking

START = "id,v\n1,10\n2,20\n3,12"
REST = "345\n4,40\n5,50\n"
ALL = [(1, 10), (2, 20), (3, 12345), (4, 40), (5, 50)]


@pytest.fixture
def sender(write):
    """Opens a file for writing, with some text in it."""
    if not Path("/proc/self/fd").is_dir():
        lacking("this system does not show who has a file open")
    return lambda name, text: write(name, text).open("a")


def append(name, text):
    with Path(name).open("a") as file:
        file.write(text)


def night(db, **fields):
    run = dw.start_run(dw.read_plan(warehouse=db.spelled, tables={"t": {"from": "in/", "missing": "keep"} | fields}))
    run.load()
    return run.finish()


def rows(db):
    return db.rows("SELECT id, v FROM t")


def test_an_open_file_waits_and_so_do_the_later_ones(db, write, sender):
    write("in/1.csv", "id,v\n0,0\n")
    write("in/3.csv", "id,v\n1,11\n")
    with sender("in/2.csv", START) as file:
        for _ in range(2):
            result = dw.load("in/", db.table("t"), key="id", missing="keep")
            assert not result.ok
            assert result.attention[0].startswith("2.csv is still open for writing")
            assert rows(db) == [(0, 0)]
        file.write(REST)
    assert dw.load("in/", db.table("t"), key="id", missing="keep").ok
    assert rows(db) == [(0, 0), (1, 11), *ALL[1:]]


@pytest.mark.thorough
def test_a_night_that_leaves_its_first_file_waiting_is_not_green(duck, sender):
    with sender("in/t.csv", START) as file:
        assert night(duck, key="id").exit_status == 1
        file.write(REST)
    assert night(duck, key="id").exit_status == 0
    assert rows(duck) == ALL


def test_a_reader_does_not_keep_a_file_waiting(duck, write):
    with write("in/t.csv", START + REST).open():
        assert dw.load("in/", duck.table("t"), key="id").inserted == 5


@pytest.mark.parametrize(("key", "missing"), [("id", "keep"), ("id", "delete"), (None, "delete")])
@pytest.mark.thorough
def test_a_file_that_grew_in_the_archive_is_loaded_again(main_db, write, key, missing):
    write("in/t.csv", START)
    dw.load("in/", main_db.table("t"), key=key, missing=missing)
    append("in/archive/t.csv", REST)
    assert dw.load("in/", main_db.table("t"), key=key, missing=missing, dry_run=True).read == 5
    assert dw.load("in/", main_db.table("t"), key=key, missing=missing).ok
    assert rows(main_db) == ALL
    assert dw.load("in/", main_db.table("t"), key=key, missing=missing).read == 0
    assert os.listdir("in/archive") == ["t.csv"]  # noqa: PTH208


@pytest.mark.thorough
def test_it_is_loaded_again_before_the_next_file(duck, write):
    write("in/t.csv", START)
    night(duck, key="id")
    append("in/archive/t.csv", REST)
    write("in/t.csv", "id,v\n5,55\n")
    assert night(duck, key="id").exit_status == 0
    assert rows(duck) == [*ALL[:4], (5, 55)]


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["t.csv", "t_2026-03-01.csv"])
@pytest.mark.parametrize("missing", ["keep", "delete"])
def test_a_dimension_keeps_no_version_of_the_row_that_was_cut(duck, write, name, missing):
    write(f"in/{name}", START)
    night(duck, kind="scd", key="id", missing=missing)
    for piece in (REST[:1], REST[1:]):
        append(f"in/archive/{name}", piece)
        assert night(duck, kind="scd", key="id", missing=missing).exit_status == 0
    assert rows(duck) == ALL
    assert duck.value("SELECT count(DISTINCT dw_valid_from) FROM t") == 1


@pytest.mark.thorough
def test_a_dimension_is_mended_after_later_snapshots_too(duck, write):
    write("in/1.csv", START)
    write("in/2.csv", "id,v\n" + "".join(f"{id},{v}\n" for id, v in [*ALL[:4], (5, 55)]))
    dw.scd("in/", duck.table("t"), key="id", missing="delete")
    append("in/archive/1.csv", REST)
    assert dw.scd("in/", duck.table("t"), key="id", missing="delete").ok
    assert rows(duck) == [*ALL, (5, 55)]
    assert duck.rows("SELECT id, v FROM t WHERE NOT dw_is_current") == [(5, 50)]


@pytest.mark.thorough
def test_mending_a_dimension_releases_no_row_of_another_file(duck, write):
    write("in/1.csv", "id,v\n7,70\n8,many\n")
    write("in/2.csv", START)
    options = {"key": "id", "missing": "keep", "types": {"v": "integer"}}
    dw.scd("in/", duck.table("t"), **options)
    append("in/archive/2.csv", REST)
    held = dw.scd("in/", duck.table("t"), **options).first_held
    assert sorted(row.place for row in held) == ["id = 3, 2.csv line 4", "id = 8, 1.csv line 3"]


def test_a_change_of_the_same_size_is_noticed_and_a_touch_is_none(duck, write):
    path = Path("in/archive/t.csv")
    write("in/t.csv", "id,v\n1,00\n")
    dw.load("in/", duck.table("t"), key="id", missing="delete")
    later = (time.time() + 60,) * 2
    os.utime(path, later)
    assert dw.load("in/", duck.table("t"), key="id", missing="delete").read == 0
    path.write_text("id,v\n1,99\n")
    os.utime(path, later)
    dw.load("in/", duck.table("t"), key="id", missing="delete")
    assert rows(duck) == [(1, "99")]


def test_without_a_key_it_needs_attention_until_the_advice_is_followed(duck, write):
    def load():
        return dw.load("in/", duck.table("t"), missing="keep", repeats="new")

    write("in/t.csv", START)
    load()
    append("in/archive/t.csv", REST)
    for _ in range(2):
        (advice,) = load().attention
        assert "in/archive/t.csv has changed" in advice
        assert "load_id 1 in dw_audit" in advice
    duck.run("DELETE FROM t WHERE dw_audit_key IN (SELECT dw_audit_key FROM dw_audit WHERE load_id = 1)")
    Path("in/archive/t.csv").rename("in/t.csv")
    assert load().ok
    assert load().ok
    assert rows(duck) == ALL


def test_a_key_that_was_cut_needs_attention(duck, write):
    write("in/t.csv", "v,id\n10,1\n20,2")
    dw.load("in/", duck.table("t"), key="id", missing="keep")
    append("in/archive/t.csv", "34\n")
    assert "a key which it no longer has" in dw.load("in/", duck.table("t"), key="id", missing="keep").attention[0]


@pytest.mark.parametrize(("missing", "is_ok"), [("keep", False), ("delete", True)])
def test_an_older_file_never_overwrites_a_later_one(duck, write, missing, is_ok):
    write("in/1.csv", "id,v\n1,1")
    write("in/2.csv", "id,v\n1,20\n")
    dw.load("in/", duck.table("t"), key="id", missing=missing)
    append("in/archive/1.csv", "0\n2,20\n")
    assert dw.load("in/", duck.table("t"), key="id", missing=missing).ok == is_ok
    assert rows(duck) == [(1, 20)]


@pytest.mark.parametrize("has_header", [True, False])
def test_the_rest_of_a_file_under_its_old_name_is_refused(duck, write, has_header):
    options = {"key": "id"} if has_header else {"key": "column_1", "header": False}
    write("in/t.csv", START if has_header else START.removeprefix("id,v\n"))
    dw.load("in/", duck.table("t"), missing="keep", **options)
    append("in/t.csv", REST)
    with pytest.raises(dw.DataError, match=r"may be the rest of in/archive/t\.csv"):
        dw.load("in/", duck.table("t"), missing="keep", **options)
    append("in/archive/t.csv", REST)
    Path("in/t.csv").unlink()
    assert dw.load("in/", duck.table("t"), missing="keep", **options).ok
    assert duck.read("t") == ALL


def test_an_open_file_named_by_its_path_deletes_nothing(duck, write, sender):
    dw.load(write("t.csv", START + REST), duck.table("t"), key="id", missing="delete")
    with sender("t.csv", "id,v\n1,10\n2,20\n3,12345\n"):
        with pytest.raises(dw.DataError, match="still open for writing"):
            dw.load("t.csv", duck.table("t"), key="id", missing="delete")
        with pytest.raises(dw.DataError, match="still open for writing"):
            dw.reconcile("t.csv", duck.table("t"), repair=True)
    assert rows(duck) == ALL


def test_an_open_log_loads_only_while_its_lines_are_whole(duck, sender):
    with sender("t.csv", START) as file:
        with pytest.raises(dw.DataError, match="still open for writing"):
            dw.load("t.csv", duck.table("t"), key="id", missing="keep")
        file.write(REST)
        file.flush()
        assert dw.load("t.csv", duck.table("t"), key="id", missing="keep").ok
    assert rows(duck) == ALL
