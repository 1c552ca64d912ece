"""Whether a file without a key corrects or repeats an earlier one is never guessed."""

import json

import pytest

import dwtools as dw
from tests.support.helpers import counts, frame

MONDAY = "item,n\na,1\nb,1\nc,1\nd,many\n"
TUESDAY = "item,n\na,1\nb,1\nc,1\ne,1\n"


def load(db, source, **options):
    return dw.load(source, db.table("t"), missing="keep", types={"n": "integer"}, **options)


def items(db):
    return "".join(row[0] for row in db.read("t"))


@pytest.mark.parametrize(("source", "path"), [("sales.csv", "sales.csv"), ("in/", "in/sales.csv")])
def test_the_next_days_file_corrects_nothing(main_db, write, source, path):
    for text in (MONDAY, TUESDAY):
        write(path, text)
        result = load(main_db, source, repeats="new")
    assert (items(main_db), result.held) == ("aabbcce", 1)


def test_a_new_arrival_is_new_although_it_is_just_like_the_last(duck, write):
    for _ in range(2):
        write("in/sales.csv", TUESDAY)
        load(duck, "in/", repeats="new")
    assert items(duck) == "aabbccee"


@pytest.mark.parametrize("second", [TUESDAY, TUESDAY + "f,1\n"])
def test_a_new_arrival_is_not_taken_for_the_last_one_again(duck, write, second):
    write("in/sales.csv", TUESDAY)
    load(duck, "in/")
    write("in/sales.csv", second)
    with pytest.raises(dw.HaltError, match="just like stored ones"):
        load(duck, "in/")


def test_a_held_line_stays_until_it_is_dropped(db, write):
    load(db, write("sales.csv", MONDAY))
    corrected = write("sales.csv", MONDAY.replace("many", "9"))
    load(db, corrected, repeats="same")
    with pytest.raises(dw.ConfigError, match="No row is held"):
        dw.drop_held(db.table("t"), "sales.csv", 4)
    assert load(db, corrected, repeats="same").held == 1
    dw.drop_held(db.table("t"), "sales.csv", 5)
    assert load(db, corrected, repeats="same").ok
    assert items(db) == "abcd"
    assert db.rows("SELECT line FROM dw_error_events WHERE kind = 'dropped'") == [(5,)]


def test_dropping_one_days_line_leaves_anothers(duck, write):
    for text in ("item,n\na,many\n", "item,n\nb,few\n"):
        load(duck, write("sales.csv", text), repeats="new")
    with pytest.raises(dw.ConfigError, match=r"loads 1, 2 .* load_id="):
        dw.drop_held(duck.table("t"), "sales.csv", 2)
    dw.drop_held(duck.table("t"), "sales.csv", 2, load_id=1)
    assert duck.rows("SELECT load_id FROM dw_suspended WHERE released_by IS NULL") == [(2,)]


@pytest.mark.thorough
def test_a_bad_line_that_is_delivered_again_is_held_again(duck, write):
    entry = "{from: in/, missing: keep, repeats: new, types: {n: %s}}"
    for day in (1, 2, 3):
        write("in/sales.csv", MONDAY)
        write("params/plan.yml", f"warehouse: {duck.url.database}\ntables:\n  t: {entry % 'integer'}")
        assert dw.plan_table("t").load().held == day
        assert duck.value("SELECT count(*) FROM dw_suspended WHERE released_by IS NULL") == day
    write("params/plan.yml", f"warehouse: {duck.url.database}\ntables:\n  t: {entry % 'text'}")
    write("in/sales.csv", "item,n\ne,1\n")
    assert dw.plan_table("t").load().ok
    assert items(duck) == "aaabbbcccddde"


def test_a_bad_line_in_two_named_files_is_held_for_each(duck, write):
    def load(name, rows, type="integer"):
        path = write(name, "item,n\n" + rows)
        return dw.load(path, duck.table("t"), missing="keep", repeats="new", types={"n": type})

    assert load("monday.csv", "a,1\nb,x\n").held == 1
    assert load("tuesday.csv", "c,1\nb,x\n").held == 2
    assert load("tuesday.csv", "c,1\nb,x\n").held == 2
    assert load("monday.csv", "a,1\nb,x\n").held == 2
    assert load("wednesday.csv", "d,1\n", "text").ok
    assert items(duck) == "abbcd"


def test_a_file_is_known_again_however_many_came_after_it(duck, write):
    monday = write("monday.csv", "item,n\na,1")
    load(duck, monday, repeats="new")
    memory = json.loads(duck.value("SELECT memory FROM dw_watermarks"))
    memory["batches"] += [f"{number:016x} {number:08x}" for number in range(5000)]  # as 5,000 more files leave it
    duck.run(f"UPDATE dw_watermarks SET memory = '{json.dumps(memory)}'")
    load(duck, write("tuesday.csv", "item,n\nb,1"), repeats="new")
    assert load(duck, monday, repeats="new").inserted == 0
    assert items(duck) == "ab"


def test_a_bad_line_is_held_for_a_file_whose_delivery_is_not_recorded_too(duck, write):
    monday = write("monday.csv", "item,n\na,1\nb,x")
    load(duck, monday, repeats="new")
    duck.run("""UPDATE dw_watermarks SET memory = json_merge_patch(memory, '{"deliveries": null}')""")  # as in format 1
    assert load(duck, write("tuesday.csv", "item,n\nc,1\nb,x"), repeats="new").held == 2
    assert load(duck, monday, repeats="new").held == 2


def test_a_file_that_is_read_again_holds_its_bad_line_once(duck, write):
    def load(rows, **types):
        path = write("monday.csv", "item,n,m\n" + rows)
        return dw.load(path, duck.table("t"), missing="keep", repeats="new", types=types)

    assert load("a,1,1\nb,x,y\n", n="integer", m="integer").held == 1
    for _ in range(2):  # on another line, and for another reason
        assert load("b,x,y\na,1,1\n", n="text", m="integer").held == 1
    assert load("b,x,y\na,1,1\n", n="text", m="text").ok
    assert items(duck) == "ab"


KNOWN_ITEMS = [{"type": "reference", "column": "item", "to": "items.item", "action": "suspend"}]


def stock(db, *names):
    dw.load(frame(*zip(names), names="item"), db.table("items"), key="item", missing="delete")


@pytest.mark.parametrize("again", [load, lambda db, path, **_: dw.reconcile(path, db.table("t"), repair=True)])
def test_a_held_row_is_not_taken_for_an_earlier_files_when_its_own_is_read_again(main_db, write, again):
    how = {"repeats": "new", "screens": KNOWN_ITEMS}
    stock(main_db, "a", "b")
    load(main_db, write("monday.csv", "item,n\na,1\nb,5"), **how)
    stock(main_db, "a")
    assert load(main_db, write("tuesday.csv", "item,n\na,2\nb,5"), **how).held == 1
    assert load(main_db, "monday.csv", **how).held == 1
    stock(main_db, "a", "b")
    for path in ("tuesday.csv", "tuesday.csv", "monday.csv"):
        assert again(main_db, path, **how).ok
        assert items(main_db) == "aabb"


def test_a_bad_row_of_a_file_that_is_read_again_is_held_if_the_table_has_lost_it(duck, write):
    dw.load(write("monday.csv", MONDAY), duck.table("t"), missing="keep", repeats="new", types={"n": "text"})
    duck.run("DELETE FROM t")
    assert counts(load(duck, "monday.csv", repeats="new")) == {"inserted": 3, "suspended": 1}


def test_such_a_row_halts_the_load_if_nothing_says_that_it_is_new(duck, write):
    stock(duck, "a", "b")
    load(duck, write("monday.csv", "item,n\na,1\nb,5"), screens=KNOWN_ITEMS)
    stock(duck, "a")
    load(duck, write("tuesday.csv", "item,n\na,2\nb,5"), screens=KNOWN_ITEMS)
    stock(duck, "a", "b")
    with pytest.raises(dw.HaltError, match="has 1 row just like stored ones"):
        load(duck, "tuesday.csv", screens=KNOWN_ITEMS)
    assert load(duck, "tuesday.csv", screens=KNOWN_ITEMS, repeats="new").ok
    assert items(duck) == "aabb"


def test_files_are_known_again_while_all_their_rows_are_held(duck, write):
    how = {"missing": "keep", "repeats": "new"}
    monday, tuesday = write("monday.csv", "item,n\nb,x\n"), write("tuesday.csv", "item,n\nc,y\n")
    for path in (monday, tuesday):
        dw.load(path, duck.table("t"), types={"n": "integer"}, **how)
    assert dw.load(monday, duck.table("t"), types={"n": "text"}, **how).ok
    assert items(duck) == "bc"
