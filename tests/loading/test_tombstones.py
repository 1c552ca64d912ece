"""Soft deletes in files that arrive out of order."""

from datetime import datetime
from functools import partial
from itertools import permutations
from random import Random

import pytest

import dwtools as dw
from tests.support.helpers import frame

OPTIONS = {"key": "id", "cursor": "changed", "deleted": "gone", "missing": "keep"}
KINDS = {
    "load": (dw.load, "SELECT id, v FROM {}"),
    "scd": (dw.scd, "SELECT id, v FROM {} WHERE dw_is_current"),
}


def rows(*given):
    return frame(*given, names="id v changed gone")


@pytest.mark.parametrize("kind", ["load", pytest.param("scd", marks=pytest.mark.thorough)])
@pytest.mark.parametrize("point", [int, partial(datetime, 2020, 1)], ids=["number", "time"])
def test_a_late_row_does_not_undo_a_delete(db, kind, point):
    load, select = KINDS[kind]

    def deliver(*given):
        batch = rows(*((id, v, point(changed), gone) for id, v, changed, gone in given))
        assert load(batch, db.table("t"), **OPTIONS).ok
        return sorted(db.rows(select.format("t")))

    deliver((1, "a", 1, False), (2, "b", 1, False), (3, "never seen", 4, True))
    assert deliver((1, "a", 4, True)) == [(2, "b")]
    assert deliver((1, "a", 2, True)) == [(2, "b")]
    assert deliver((1, "late", 3, False), (2, "c", 3, False), (3, "late", 3, False)) == [(2, "c")]
    assert deliver((1, "back", 5, False)) == [(1, "back"), (2, "c")]
    assert deliver((1, "back", 7, True)) == [(2, "c")]
    assert deliver((1, "late", 6, False)) == [(2, "c")]
    assert sorted(db.rows("SELECT id FROM dw_deleted_t")) == [(1,), (3,)]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("last", "expected"), [(True, []), (False, [(1, "v3")])])
def test_files_come_to_the_same_rows_in_any_order(duck, kind, last, expected):
    load, select = KINDS[kind]
    changes = [(1, "v1", 1, False), (1, "v2", 2, not last), (1, "v3", 3, last)]
    for number, order in enumerate(permutations(changes)):
        for change in order:
            load(rows(change, (2, "b", 0, False)), duck.table(f"t{number}"), **OPTIONS)
        assert sorted(duck.rows(select.format(f"t{number}"))) == [*expected, (2, "b")], order


def test_a_nightly_verification_does_not_bring_the_row_back(duck, write):
    write("params/connections.yml", f"wh: '{duck.spelled}'\n")
    write("params/plan.yml", "warehouse: wh\ntables:\n  t: {from: t.csv, key: id, cursor: changed, deleted: gone}\n")
    for lines in ("1,a,1,0\n2,b,1,0\n", "1,a,3,1\n", "1,late,2,0\n"):
        write("t.csv", "id,v,changed,gone\n" + lines)
        run = dw.start_run()
        run.load()
        assert run.finish().ok
    assert duck.rows("SELECT id FROM t") == [(2,)]


@pytest.mark.parametrize("last_word", [{"full": True}, {"full": True, "missing": "delete"}])
def test_a_whole_read_has_the_last_word(duck, last_word):
    load = partial(dw.load, target=duck.table("t"), **OPTIONS)
    load(rows((1, "a", 9, True), (2, "b", 1, False)))
    load(rows((1, "a", 1, False), (2, "b", 1, False)), **last_word)
    load(rows((1, "new", 2, False)))
    assert duck.rows("SELECT v FROM t") == [("b",), ("new",)]


def test_a_renamed_dimension_keeps_its_tombstones(duck):
    dw.scd(rows((1, "a", 3, True), (2, "b", 1, False)), duck.table("old"), **OPTIONS)
    dw.scd(rows((1, "late", 2, False)), duck.table("new"), renamed_from="old", **OPTIONS)
    assert duck.rows('SELECT id FROM "new"') == [(2,)]


@pytest.mark.parametrize(
    ("kind", "deleted_at", "row_at"),
    [
        ("load", 4, 4),
        ("load", 4, None),
        ("load", None, 1),
        pytest.param("scd", 4, 4, marks=pytest.mark.thorough),
        pytest.param("scd", None, None, marks=pytest.mark.thorough),
    ],
)
def test_a_row_that_may_be_older_than_its_delete_is_held(main_db, kind, deleted_at, row_at):
    load, select = KINDS[kind]

    def deliver(*given):
        result = load(rows(*given, (2, "b", 1, False)), main_db.table("t"), **OPTIONS)
        return result.held, sorted(main_db.rows(select.format("t")))

    deliver((1, "a", 1, False))
    assert deliver((1, "a", deleted_at, True)) == (0, [(2, "b")])
    for _ in range(2):
        assert deliver((1, "late", row_at, False)) == (1, [(2, "b")])
    assert deliver() == (1, [(2, "b")])
    assert deliver((1, "back", 5, False)) == (0, [(1, "back"), (2, "b")])
    assert main_db.value("SELECT count(*) FROM t WHERE v = 'late'") == 0


@pytest.mark.parametrize("last_word", [{"full": True}, {"full": True, "missing": "delete"}])
def test_a_full_load_brings_back_a_row_that_was_held_for_a_delete(duck, last_word):
    load = partial(dw.load, target=duck.table("t"), **OPTIONS)
    load(rows((1, "a", 4, True), (2, "b", 1, False)))
    again = rows((1, "back", 4, False), (2, "b", 1, False))
    assert "An earlier batch deleted this key" in load(again).first_held[0].reason
    assert load(again, **last_word).ok
    assert duck.rows("SELECT v FROM t") == [("b",), ("back",)]


def test_a_full_load_keeps_the_deletes_of_other_keys(duck):
    load = partial(dw.load, target=duck.table("t"), **OPTIONS)
    load(rows((1, "a", 4, True), (2, "b", 4, True), (3, "c", 1, False)))
    load(rows((1, "back", 4, False)), full=True)
    load(rows((2, "late", 2, False)))
    assert sorted(duck.rows("SELECT v FROM t")) == [("back",), ("c",)]


@pytest.mark.parametrize("kind", ["load", pytest.param("scd", marks=pytest.mark.thorough)])
def test_a_full_load_gives_up_a_doubtful_row_that_it_lacks(duck, kind):
    load, select = KINDS[kind]
    load = partial(load, target=duck.table("t"), **OPTIONS)
    load(rows((1, "a", 5, True), (2, "b", 1, False)))
    assert load(rows((1, "tied", 5, False))).held == 1
    assert load(rows((2, "b", 1, False)), full=True).ok
    assert duck.rows(select.format("t")) == [(2, "b")]


@pytest.mark.parametrize("kind", ["load", pytest.param("scd", marks=pytest.mark.thorough)])
def test_a_row_without_a_cursor_value_does_not_overwrite_one_that_has_one(duck, kind):
    load, select = KINDS[kind]
    load = partial(load, target=duck.table("t"), **OPTIONS)
    load(rows((1, "a", 5, False), (2, "never updated", None, False)))
    assert load(rows((1, "undated", None, False), (2, "b", None, False))).held == 1
    assert duck.rows(select.format("t")) == [(1, "a"), (2, "b")]
    assert load(rows((1, "undated", None, False)), full=True).ok
    assert duck.rows(select.format("t")) == [(1, "undated"), (2, "b")]


def test_two_deletes_of_a_key_agree_whatever_their_values(duck):
    load = partial(dw.load, target=duck.table("t"), **OPTIONS)
    load(rows((1, "a", 1, False), (2, "b", 1, False)))
    assert load(rows((1, "b", 5, True), (1, "c", 5, True))).ok
    assert duck.rows("SELECT id FROM t") == [(2,)]


@pytest.mark.parametrize("kind", ["load", pytest.param("scd", marks=pytest.mark.thorough)])
def test_no_older_row_loads_while_a_delete_is_held(duck, kind):
    load, select = KINDS[kind]
    load = partial(load, target=duck.table("t"), **OPTIONS)
    assert load(rows((1, "a", 5, True), (1, "b", None, False), (2, "b", 1, False))).held == 2
    load(rows((1, "old", 3, False)))
    load(rows((2, "c", 6, False)))
    assert duck.rows(select.format("t")) == [(2, "c")]


@pytest.mark.parametrize("kind", ["load", pytest.param("scd", marks=pytest.mark.thorough)])
def test_a_row_without_a_cursor_value_does_not_overrule_a_held_delete(duck, kind):
    load, select = KINDS[kind]
    load = partial(load, target=duck.table("t"), **OPTIONS)
    load(rows((1, "a", None, False), (2, "b", 1, False)))
    assert load(rows((1, "b", None, False), (1, "b", 3, True))).held == 2
    assert not load(rows((1, "c", None, False), (2, "b", 1, False))).ok
    assert not load(rows((2, "b", 1, False))).ok
    assert (1, "c") not in duck.rows(select.format("t"))
    assert load(rows((1, "d", 4, False))).ok
    assert duck.rows(select.format("t")) == [(1, "d"), (2, "b")]


@pytest.mark.parametrize(("is_delete", "expected"), [(False, [(1, "b"), (2, "b")]), (True, [(2, "b")])])
def test_a_row_and_a_delete_that_tie_are_held_until_one_is_sent_again(duck, is_delete, expected):
    load = partial(dw.load, target=duck.table("t"), **OPTIONS)
    load(rows((1, "a", 1, False), (2, "b", 1, False)))
    assert load(rows((1, "b", 5, False), (1, "b", 5, True))).held == 2
    assert duck.rows("SELECT id, v FROM t") == [(1, "a"), (2, "b")]
    assert load(rows((1, "b", 5, is_delete))).ok
    assert duck.rows("SELECT id, v FROM t") == expected


# For each key, its "v,n,gone" in each of five files, and then its versions. An x or a y is held until the last file.
LATE_FILES = [
    (["27,27,0", "x16,16,0", "", "", ""], ["27"]),
    (["5,5,0", "x14,14,0", "8,8,0", "", ""], ["5", "8", "x14"]),
    (["5,5,0", "x14,14,0", "8,8,1", "", ""], ["5", "x14"]),
    (["5,5,0", "x14,14,0", "", "", "8,8,0"], ["5", "x14"]),
    (["5,5,0", "x14,14,0", "", "", "20,20,0"], ["5", "x14", "20"]),
    (["1,1,0", "x16,16,0", "13,13,0", "x28,28,0", ""], ["1", "13", "x16", "x28"]),
    (["1,1,0", "x16,16,0", "y16,16,0", "13,13,0", ""], ["1", "13", "x16", "y16"]),
]


@pytest.mark.thorough
def test_a_dimension_s_held_row_comes_in_by_its_cursor_value(main_db, write):
    how = {"key": "id", "cursor": "n", "deleted": "gone", "missing": "keep", "max_delete": 1.0}
    for file in range(5):
        lines = "".join(f"{id},{sent[file]}\n" for id, (sent, _) in enumerate(LATE_FILES) if sent[file])
        types = {"v": "text" if file == 4 else "integer"}
        result = dw.scd(write("a.csv", f"id,v,n,gone\n{lines}"), main_db.table("d"), types=types, **how)
    assert result.ok
    stored = main_db.rows("SELECT id, dw_valid_from, v, dw_is_current FROM d")
    for id, (_, versions) in enumerate(LATE_FILES):
        own = [row for row in stored if row[0] == id]
        assert [v for _, _, v, _ in own] == versions
        assert [v for _, _, v, is_current in own if is_current] == versions[-1:]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_late_files_with_held_rows_come_to_each_key_s_latest_row(duck, write, kind):
    load, select = KINDS[kind]
    how = {"key": "id", "cursor": "n", "deleted": "gone", "missing": "keep", "max_delete": 1.0}
    random = Random(1)
    points = {id: random.sample(range(100), 6) for id in range(300)}
    sent = {id: [] for id in points}
    for file in range(6):
        lines = []
        for id, own in points.items():
            if file == 0 or random.random() < 0.7:
                v = f"x{own[file]}" if file and random.random() < 0.5 else str(own[file])
                is_gone = file > 0 and random.random() < 0.15
                sent[id].append((own[file], v, is_gone))
                lines.append(f"{id},{v},{own[file]},{is_gone}\n")
        types = {"v": "text" if file == 5 else "integer"}
        result = load(write("a.csv", "id,v,n,gone\n" + "".join(lines)), duck.table("t"), types=types, **how)
        assert result.ok == (file in (0, 5))
    latest = {id: max(own) for id, own in sent.items()}
    assert duck.rows(select.format("t")) == [(id, v) for id, (_, v, is_gone) in latest.items() if not is_gone]


@pytest.mark.thorough
@pytest.mark.parametrize("kind", KINDS)
def test_a_held_row_does_not_undo_a_later_delete_that_has_no_cursor_value(duck, write, kind):
    load, select = KINDS[kind]
    how = {"key": "id", "cursor": "n", "deleted": "gone", "missing": "keep", "max_delete": 1.0}
    for line, type in (("1,1,1,0", "integer"), ("1,x,16,0", "integer"), ("1,,,1", "integer"), ("2,b,2,0", "text")):
        result = load(write("a.csv", f"id,v,n,gone\n{line}\n"), duck.table("t"), types={"v": type}, **how)
    assert not result.ok
    assert (1, "x") not in duck.rows(select.format("t"))
