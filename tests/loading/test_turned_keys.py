"""Turning a key column to text never gives one row two keys."""

from functools import partial

import pytest

import dwtools as dw

DECIMAL = {"types": {"code": "decimal(5,2)"}}
TEXT = {"types": {"code": "text"}}


@pytest.fixture
def codes(write):
    return lambda *lines: write("codes.csv", "\n".join(["code,v", *lines]))


def test_a_decimal_key_is_turned_to_text_only_by_a_whole_source(main_db, codes):
    table = main_db.table("t")
    dw.load(codes("250.1,a", "401.25,b"), table, key="code", missing="keep", **DECIMAL)
    for news in ("250.1,c", "V70.0,c"):
        with pytest.raises(dw.HaltError, match=r"'code' is in its key.*missing=\"delete\""):
            dw.load(codes(news), table, key="code", missing="keep", **TEXT)
    assert dw.load(codes("250.1,a", "401.25,b", "V70.0,c"), table, key="code", missing="delete", **TEXT).ok
    assert dw.load(codes("250.1,d"), table, key="code", missing="keep", **TEXT).ok
    assert main_db.read("t") == [("250.1", "d"), ("401.25", "b"), ("V70.0", "c")]


def test_a_dimensions_key_is_turned_to_text_if_every_current_one_is_spelled_alike(duck, codes):
    how = {"key": "code", "missing": "delete"}
    dw.scd(codes("250.1,a", "401.25,b"), duck.table("dim"), **how, **DECIMAL)
    with pytest.raises(dw.HaltError, match="Load into a new table"):
        dw.scd(codes("250.1,a", "401.25,b", "V70.0,c"), duck.table("dim"), **how, **TEXT)
    dw.scd(codes("401.25,b"), duck.table("dim"), **how, **DECIMAL)
    result = dw.scd(codes("401.25,b", "V70.0,c"), duck.table("dim"), **how, **TEXT)
    assert (result.ok, result.new_versions) == (True, 1)


@pytest.mark.parametrize("load", [dw.load, dw.scd])
def test_whole_numbers_are_turned_to_text_beside_codes_that_were_no_numbers(duck, codes, load):
    how = {"key": "code", "missing": "keep"}
    load(codes("7,a", "8,b"), duck.table("t"), **how)
    assert load(codes("007,c", "X1,d"), duck.table("t"), **how).held == 2
    assert load(codes("007,c", "X1,d"), duck.table("t"), **how, **TEXT).ok
    assert duck.read("t") == [("007", "c"), ("7", "a"), ("8", "b"), ("X1", "d")]


@pytest.mark.parametrize("load", [dw.load, dw.scd])
def test_whole_numbers_that_the_source_spells_otherwise_are_not(duck, codes, load):
    how = {"key": "code", "missing": "keep"}
    load(codes("007,a"), duck.table("t"), **how, types={"code": "integer"})
    with pytest.raises(dw.HaltError, match="was stored as integer"):
        load(codes("007,b"), duck.table("t"), **how, **TEXT)
    assert load(codes("X1,a"), duck.table("t"), **how, **TEXT).ok
    with pytest.raises(dw.HaltError, match="was stored as integer"):
        load(codes("007,b"), duck.table("t"), **how, **TEXT)
    assert duck.read("t") == [("7", "a"), ("X1", "a")]


@pytest.mark.parametrize("repeats", ["same", "new"])
@pytest.mark.parametrize("is_turned_by_another_file", [False, True])
def test_without_a_key_a_repeated_row_takes_the_files_spelling(main_db, write, repeats, is_turned_by_another_file):
    def load(path, **how):
        return dw.load(path, main_db.table("t"), missing="keep", repeats=repeats, **how)

    load(write("monday.csv", "dose,v\n2.25,a\n"))
    assert load(write("tuesday.csv", "dose,v\n1.5,b\nfree,c\n")).held == 1
    if is_turned_by_another_file:
        assert load("monday.csv", types={"dose": "text"}).ok
    for _ in range(2):
        assert load("tuesday.csv", types={"dose": "text"}).ok
        assert main_db.read("t") == [("1.5", "b"), ("2.25", "a"), ("free", "c")]


@pytest.fixture
def doses(duck, write):
    def load(name, rows, **how):
        return dw.load(write(name, f"dose,v\n{rows}\n"), duck.table("t"), missing="keep", **how)

    load("monday.csv", "1.5,a\n2.25,b")
    return partial(load, types={"dose": "text"})


def test_a_new_row_that_is_like_a_turned_one_is_added_or_halts(duck, doses):
    with pytest.raises(dw.HaltError, match="just like stored ones"):
        doses("tuesday.csv", "1.5,a\nfree,c")
    assert doses("tuesday.csv", "1.5,a\nfree,c", repeats="new").inserted == 2
    assert duck.read("t") == [("1.5", "a"), ("1.50", "a"), ("2.25", "b"), ("free", "c")]


def test_text_that_came_after_the_turn_keeps_its_spelling(duck, doses):
    for number, dose in enumerate(["250.10", "250.100", "250.1", "250.100"]):
        doses(f"{number}.csv", f"{dose},k", repeats="same")
    assert duck.rows("SELECT dose FROM t WHERE v = 'k'") == [("250.1",), ("250.10",), ("250.100",)]


@pytest.mark.parametrize("repeats", [None, "same"])
def test_copies_from_before_and_after_the_turn_all_pair_off(duck, doses, repeats):
    grown = "1.5,a\n2.25,b\n1.5,a\nfree,c"
    assert [doses("monday.csv", grown, repeats=repeats).inserted for _ in range(2)] == [2, 0]
    assert duck.read("t") == [("1.5", "a"), ("1.5", "a"), ("2.25", "b"), ("free", "c")]


def test_each_column_has_its_own_turn(duck, write):
    def load(rows, *texts):
        path = write("doses.csv", f"dose,n\n{rows}\n")
        return dw.load(path, duck.table("t"), missing="keep", repeats="same", types=dict.fromkeys(texts, "text"))

    load("1.5,1.5\n2.25,2.25")
    load("250.10,1.5", "dose")
    assert load("250.1,1.5", "dose", "n").inserted == 1
    assert load("250.1,1.5\n250.10,1.5\n1.5,1.5", "dose", "n").inserted == 0
    assert duck.read("t") == [("1.5", "1.5"), ("2.25", "2.25"), ("250.1", "1.5"), ("250.10", "1.5")]


def test_a_stored_row_that_a_later_type_or_screen_refuses_is_not_stored_again(duck, doses):
    not_a = [{"type": "expect_column_values_to_be_in_set", "column": "v", "value_set": ["b"], "action": "suspend"}]
    for stricter in ({"types": {"dose": "integer"}}, {"screens": not_a}, {}):
        assert doses("monday.csv", "1.5,a\n2.25,b", repeats="new", **stricter).ok
    assert duck.read("t") == [("1.5", "a"), ("2.25", "b")]


@pytest.mark.parametrize("load", [dw.load, dw.scd])
def test_two_spellings_that_came_together_are_two_keys(duck, codes, load):
    how = {"key": "code", "missing": "keep"}
    load(codes("7,a"), duck.table("t"), **how, types={"code": "integer"})
    load(codes("7,a", "007,b"), duck.table("t"), **how, **TEXT)
    assert load(codes("007,c"), duck.table("t"), **how, **TEXT).updated == 1
