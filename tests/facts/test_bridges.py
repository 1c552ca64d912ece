"""Bridges to multivalued dimensions."""

from datetime import datetime
from decimal import Decimal

import pytest

import dwtools as dw
from tests.support.helpers import counts, frame, notes

CODES = {"code_key": dw.Lookup("dim", on="code")}
SHARES = """SELECT f.id, coalesce(d.name, d.dw_placeholder), b.dw_weight FROM fact f
    JOIN bridge b ON b.dw_group_key = f.group_key AND f.started >= b.dw_valid_from AND f.started < b.dw_valid_to
    JOIN dim d ON d.dw_key = b.code_key"""


def day(n):
    return n and datetime(2026, 3, n)


def codes(db, *rows):
    data = frame(*((code, day(n), name) for code, n, name in rows), names="code since name")
    return dw.scd(data, db.table("dim"), key="code", effective="since", full=True)


def bridge(db, *rows, names="visit code", **how):
    return dw.bridge(frame(*rows, names=names), db.table("bridge"), owner="visit", dimensions=CODES, **how)


def visits(db, *rows):
    data = frame(*((id, visit, day(n)) for id, visit, n in rows), names="id visit started")
    return dw.fact(data, db.table("fact"), key="id", at="started", dimensions={"group_key": db.table("bridge")})


def shares(db):
    found = {}
    for id, name, weight in db.rows(SHARES):
        found.setdefault(id, {})[name] = Decimal(str(weight))
    assert {sum(weights.values()) for weights in found.values()} == {1}
    return {id: {name: round(float(w), 2) for name, w in weights.items()} for id, weights in found.items()}


@pytest.mark.thorough
def test_groups_are_reused_and_follow_their_members(main_db):
    db = main_db
    codes(db, ("a", 1, "A"), ("b", 1, "B"))
    rows = [(1, "a"), (1, "b"), (2, "b"), (2, "a"), (2, "a"), (3, "a"), (3, "b"), (3, "c")]
    assert counts(bridge(db, *rows)) == {"inserted": 3}
    assert visits(db, (1, 1, 5), (2, 2, 15), (3, 3, 5), (4, 4, 5)).lookups["group_key"].not_available == 1
    assert db.value("SELECT count(DISTINCT group_key) FROM fact WHERE id < 3") == 1
    half, third = {"A": 0.5, "B": 0.5}, {"A": 0.33, "B": 0.33, "inferred": 0.33}
    assert shares(db) == {1: half, 2: half, 3: third, 4: {"not available": 1}}
    before = db.rows("SELECT * FROM bridge")
    assert (counts(bridge(db, *rows)), db.rows("SELECT * FROM bridge")) == ({"unchanged": 3}, before)

    codes(db, ("a", 10, "A2"), ("c", 1, "C"))
    assert shares(db) == {
        1: half,
        2: {"A2": 0.5, "B": 0.5},
        3: {"A": 0.33, "B": 0.33, "C": 0.33},
        4: {"not available": 1},
    }
    assert dw.reconcile(frame(*rows, names="visit code"), db.table("bridge")).ok
    codes(db, ("a", 10, "A"))
    assert shares(db)[2] == half

    with pytest.raises(dw.HaltError, match="lacks 2 of its 3"):
        bridge(db, (3, "b"), (4, "a"), (4, "b"))
    news = bridge(db, (3, "b"), (4, "a"), (4, "b"), missing="keep")
    assert (counts(news), notes(news)) == (
        {"inserted": 1, "updated": 1},
        ("Restated: 2 rows of fact got another group.",),
    )
    assert shares(db) == {1: half, 2: half, 3: {"B": 1}, 4: half}
    bridge(db, (3, "b"), missing="delete")
    assert shares(db) == {n: {"B" if n == 3 else "not available": 1} for n in range(1, 5)}
    assert db.value("SELECT count(*) FROM bridge") == 2


def test_weights_are_scaled_and_a_group_loads_whole(duck):
    codes(duck, ("a", 1, "A"), ("b", 1, "B"))
    how = {"names": "visit code w", "weight": "w"}
    bridge(duck, (1, "a", 3), (1, "b", 1), (2, "a", 75), (2, "b", 25), (3, "a", 5), (3, "b", 0), **how)
    visits(duck, (1, 1, 5), (2, 2, 5), (3, 3, 5))
    expected = {1: {"A": 0.75, "B": 0.25}, 2: {"A": 0.75, "B": 0.25}, 3: {"A": 1, "B": 0}}
    assert (shares(duck), duck.value("SELECT count(DISTINCT group_key) FROM fact")) == (expected, 2)
    result = bridge(duck, (1, "a", 1), (1, "b", -1), (2, "a", 0), (2, "b", 0), (3, "a", 1), (3, "a", 2), **how)
    assert (result.held, shares(duck)) == (6, expected)


def test_memberships_that_vary_over_time(duck):
    codes(duck, ("a", 1, "A"), ("b", 1, "B"))
    rows = [(1, "a", None, day(10)), (1, "a", day(10), day(20)), (1, "b", day(15), day(25)), (1, "a", day(28), None)]
    bridge(duck, *rows, names="visit code joined left", valid=("joined", "left"))
    visits(duck, *((n, 1, n) for n in (1, 10, 15, 20, 25, 28)))
    assert shares(duck) == {
        1: {"A": 1},
        10: {"A": 1},
        15: {"A": 0.5, "B": 0.5},
        20: {"B": 1},
        25: {"not available": 1},
        28: {"A": 1},
    }
    assert duck.value("SELECT count(*) FROM bridge_owners") == 5


def test_no_member_comes_early_or_goes_for_a_row_that_cannot_be_read(duck, write):
    codes(duck, ("a", 1, "A"), ("b", 1, "B"))
    how = {"owner": "visit", "dimensions": CODES, "valid": ("joined", "left"), "missing": "delete"}
    head = "visit,code,joined,left\n1,a,2026-03-10,\n2,a,,\n"
    dw.bridge(write("a.csv", head + "1,b,2026-03-10,\n"), duck.table("bridge"), **how)
    visits(duck, (1, 1, 5), (2, 1, 15), (3, 2, 15))
    assert dw.bridge(write("a.csv", head + "1x,b,2026-03-10,\n2,b,,\n"), duck.table("bridge"), **how).held == 2
    assert shares(duck) == {1: {"not available": 1}, 2: {"A": 0.5, "B": 0.5}, 3: {"A": 0.5, "B": 0.5}}


@pytest.mark.thorough
def test_hand_edits_are_repaired_and_names_are_not_taken_over(duck):
    codes(duck, ("a", 1, "A"), ("b", 1, "B"))
    source = frame((1, "a"), (1, "b"), names="visit code")
    duck.run("CREATE TABLE bridge_owners (x INTEGER)")
    with pytest.raises(dw.ConfigError, match="bridge_owners, which is taken"):
        bridge(duck, (1, "a"), (1, "b"))
    duck.run("DROP TABLE bridge_owners")
    bridge(duck, (1, "a"), (1, "b"))
    visits(duck, (1, 1, 5))
    for edit in (
        "UPDATE bridge SET dw_weight = 0.9 WHERE code = 'a'",
        "UPDATE bridge SET code_key = 99",
        "DELETE FROM bridge",
        "DELETE FROM bridge_owners",
    ):
        duck.run(edit)
        assert not dw.reconcile(source, duck.table("bridge")).ok
        assert dw.reconcile(source, duck.table("bridge"), repair=True).ok
        assert shares(duck) == {1: {"A": 0.5, "B": 0.5}}
