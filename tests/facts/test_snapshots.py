"""Periodic and accumulating snapshots."""

from datetime import UTC, date, datetime
from decimal import Decimal
from itertools import permutations

import pyarrow as pa
import pytest

import dwtools as dw
from tests.support.helpers import counts, frame

MEASURES = {"moved": "sum(amount)", "n": "count(*)", "top": "max(amount)", "balance": "running(amount)"}


def postings(*rows):
    """Account, month, day and amount."""
    return frame(*((a, date(2026, m, d), Decimal(v)) for a, m, d, v in rows), names="account posted amount")


def monthly(db, source, **how):
    how = {"by": "account", "at": "posted", "period": "month", "measures": MEASURES} | how
    return dw.periodic_snapshot(source, db.table("monthly"), **how)


def balances(db, *more):
    rows = db.table("monthly").to_arrow().to_pylist()
    return {(r["account"], r["period_start"].month): (*(r[n] for n in more), r["balance"]) for r in rows}


@pytest.mark.thorough
def test_balances_carry_through_quiet_periods(main_db):
    db, rows = main_db, [(1, 1, 5, "10.00"), (1, 1, 5, "10.00"), (1, 4, 30, "-0.01"), (2, 3, 1, "7.00")]
    dw.scd(frame((1, datetime(2025, 1, 1), "a"), (1, datetime(2026, 2, 28, 23), "b"), names="account since kind"),
           db.table("dim"), key="account", effective="since")  # fmt: skip
    lookups = {"account_key": db.table("dim")}
    result = monthly(db, postings(*rows), dimensions=lookups)
    assert (counts(result), result.lookups["account_key"].inferred) == ({"inserted": 6}, 2)
    assert balances(db, "moved", "n", "top") == {
        (1, 1): (20, 2, 10, 20),
        (1, 2): (0, 0, None, 20),
        (1, 3): (0, 0, None, 20),
        (1, 4): (Decimal("-0.01"), 1, Decimal("-0.01"), Decimal("19.99")),
        (2, 3): (7, 1, 7, 7),
        (2, 4): (0, 0, None, 7),
    }
    kinds = "SELECT kind FROM monthly JOIN dim ON dw_key = account_key WHERE monthly.account = 1"
    assert db.rows(kinds) == [("a",), ("b",), ("b",), ("b",)]
    assert counts(monthly(db, postings(*rows), dimensions=lookups)) == {"unchanged": 6}

    # One period is rebuilt from a file of its own. Rows outside it are passed over.
    again = postings((1, 2, 9, "0.125"), (3, 2, 1, "1"), (1, 3, 1, "99"))
    rebuilt = monthly(db, again, dimensions=lookups, interval=("2026-02-01", "2026-03-01"))
    assert (rebuilt.mode, counts(rebuilt)) == ("interval", {"inserted": 3, "updated": 3, "unchanged": 3})
    assert [balances(db)[1, month] for month in (1, 2, 4)] == [(20,), (Decimal("20.125"),), (Decimal("20.115"),)]
    assert dw.reconcile(postings(*rows), db.table("monthly"), missing="delete", repair=True).repaired == 6
    assert len(balances(db)) == 6


def test_files_of_new_periods_add_up_and_never_replace_a_total(duck):
    monthly(duck, postings((1, 1, 5, "10")))
    march = postings((1, 3, 5, "1"))
    with pytest.raises(dw.HaltError, match="no transactions for 1 of its 1 total"):
        monthly(duck, march)
    monthly(duck, march, missing="keep")
    assert counts(monthly(duck, march, missing="keep")) == {"unchanged": 3}
    with pytest.raises(dw.HaltError, match="would replace 1 stored total"):
        monthly(duck, postings((1, 3, 6, "1")), missing="keep")
    with pytest.raises(dw.ConfigError, match="another measures="):
        monthly(duck, march, missing="keep", measures={"balance": "running(amount)"})
    with pytest.raises(dw.DataError, match="cannot be fixed row by row"):
        monthly(duck, frame((1, None, 1), names="account posted amount"), missing="keep")
    with pytest.raises(dw.ConfigError, match="first day of one month"):
        monthly(duck, march, interval=("2026-03-02", "2026-04-01"))
    monthly(duck, march, missing="keep", through="2026-04-15")
    monthly(duck, march, missing="keep")
    with pytest.raises(dw.ConfigError, match="moved would not be kept right"):
        monthly(duck, march, missing="delete", measures={"balance": "running(amount)"})
    assert balances(duck) == {(1, 1): (10,), (1, 2): (10,), (1, 3): (11,), (1, 4): (11,)}


def test_a_held_transaction_does_not_pass_for_a_deleted_one(duck, write):
    head = "account,posted,amount\n007,2026-01-05,10\n8,2026-01-05,3\n"
    monthly(duck, write("a.csv", head + "007,2026-01-06,5\n"))
    result = monthly(duck, write("a.csv", head + "007,2026-01-06,five\n8,2026-02-01,1\n8,2926-02-01,1\n"))
    assert (result.held, result.ok) == (2, False)
    assert balances(duck) == {("007", 1): (15,), ("007", 2): (15,), ("8", 1): (3,), ("8", 2): (4,)}


def test_a_transaction_whose_member_cannot_be_read_may_be_any_one_s(duck, write):
    monthly(duck, write("a.csv", "account,posted,amount\n1,2026-01-05,10\n1,2026-01-06,5\n"))
    rows = "1,2026-01-05,10\n1x,2026-01-06,5\n2,2026-01-06,1\n3,0026-01-06,1\n"
    assert monthly(duck, write("a.csv", "account,posted,amount\n" + rows), missing="delete").held == 2
    assert repr(balances(duck)) == "{(1, 1): (15,), (2, 1): (1,)}"


def test_levels_weeks_and_zones(duck):
    times = [datetime(2026, 3, d, h, tzinfo=UTC) for d, h in ((1, 22), (1, 23), (3, 1), (4, 1), (16, 0))]
    stock = pa.table({"account": [None] * 5, "posted": times, "level": [1.5, 2.5, 3.5, None, None]})
    monthly(duck, stock, period="week", measures={"balance": "last(level)"}, time_zone="Europe/Berlin")
    assert duck.rows("SELECT period_start, period_end, balance FROM monthly") == [
        (date(2026, 2, 23), date(2026, 3, 1), 1.5),
        (date(2026, 3, 2), date(2026, 3, 8), 3.5),
        (date(2026, 3, 9), date(2026, 3, 15), 3.5),
        (date(2026, 3, 16), date(2026, 3, 22), 3.5),
    ]


STEPS = ["ordered", "shipped", "paid"]
PARTS = [
    {"id": 1, "ordered": datetime(2026, 3, 1), "customer": 7},
    {"id": 1, "shipped": datetime(2026, 3, 3, 12), "carrier": "post"},
    {"id": 1, "paid": datetime(2026, 3, 2)},
]


def pipeline(db, source, table="orders", **how):
    how = {"key": "id", "milestones": STEPS, "missing": "keep"} | how
    return dw.accumulating_snapshot(source, db.table(table), **how)


def together(*rows):
    return pa.table({name: [row.get(name) for row in rows] for name in {name: 0 for row in rows for name in row}})


@pytest.mark.parametrize(
    "order",
    [[0, 1, 2], [2, 1, 0], *(pytest.param(p, marks=pytest.mark.thorough) for p in permutations(range(3)) if p[1] != 1)],
)
@pytest.mark.thorough
def test_milestones_fill_in_in_any_order(duck, order):
    dw.scd(frame((7, datetime(2026, 1, 1), "old"), (7, datetime(2026, 3, 2), "new"), names="id since name"),
           duck.table("dim"), key="id", effective="since")  # fmt: skip
    lookups = {"customer_key": dw.Lookup("dim", on="customer")}
    for n in order:
        pipeline(duck, together(PARTS[n]), dimensions=lookups)
    assert counts(pipeline(duck, together(*PARTS), "at_once", dimensions=lookups)) == {"inserted": 1, "superseded": 2}
    lags = "dw_days_ordered_to_shipped, dw_days_shipped_to_paid, dw_days_ordered_to_paid"
    for table in ("orders", "at_once"):
        sql = f"SELECT name, carrier, paid, {lags} FROM {table} JOIN dim ON dw_key = customer_key"
        assert duck.rows(sql) == [("old", "post", datetime(2026, 3, 2), 2.5, -1.5, 1)]
    assert counts(pipeline(duck, together(PARTS[order[0]]), dimensions=lookups)) == {"unchanged": 1}


def test_a_whole_source_can_clear_a_milestone_and_news_cannot(main_db):
    db, full, bare = (
        main_db,
        together(PARTS[0] | PARTS[1] | PARTS[2]),
        together(PARTS[0] | PARTS[2] | {"shipped": None}),
    )
    how = {"lags": {"hours_to_ship": ("ORDERED", "shipped")}, "lag_unit": "hours"}
    pipeline(db, full, **how)
    pipeline(db, bare, **how)
    assert db.value("SELECT hours_to_ship FROM orders") == 60
    pipeline(db, bare, missing="delete", **how)
    assert db.rows("SELECT shipped, hours_to_ship FROM orders") == [(None, None)]

    with pytest.raises(dw.ConfigError, match="hours_to_ship would not be kept right"):
        pipeline(db, full)
    how["lags"] |= {"hours_to_pay": ("ordered", "paid")}
    pipeline(db, together({"id": 2, "paid": datetime(2026, 1, 1)}), **how)
    assert db.rows("SELECT id, hours_to_pay FROM orders") == [(1, 24), (2, None)]


def test_a_cursor_settles_what_rows_disagree_on(duck):
    first, second = PARTS[0] | {"status": "open", "n": 1}, PARTS[1] | {"status": "sent", "n": 2}
    assert pipeline(duck, together(first, second), "disputed").held == 2
    pipeline(duck, together(first, second), "at_once", cursor="n")
    for row in (second, first):
        pipeline(duck, together(row), cursor="n")
    for table in ("orders", "at_once"):
        assert duck.rows(f"SELECT status, n, dw_days_ordered_to_shipped FROM {table}") == [("sent", 2, 2.5)]


@pytest.mark.parametrize("order", [(0, 2, 1), (2, 1, 0)])
@pytest.mark.thorough
def test_each_value_is_that_of_the_latest_row_that_gave_one(duck, order):
    rows = [
        {"id": 1, "shipped": datetime(2026, 3, 5), "note": "a", "n": 1},
        {"id": 1, "shipped": datetime(2026, 3, 9), "note": "b", "n": 2},
        {"id": 1, "paid": datetime(2026, 3, 20), "n": 3},
    ]
    pipeline(duck, together(*rows), "at_once", cursor="n")
    for n in order:
        pipeline(duck, together(rows[n]), cursor="n", full=True)
    sql = "SELECT note, n, dw_days_shipped_to_paid, dw_older FROM {}".format
    assert duck.rows(sql("orders")) == duck.rows(sql("at_once")) == [("b", 3, 11, '{"note":"2","shipped":"2"}')]


def test_a_held_milestone_waits_for_its_own_correction(duck, write):
    pipeline(duck, write("a.csv", "id,ordered,shipped,paid\n1,2026-03-01,2026-03-02,\n2,2026-03-01,,\n"))
    assert pipeline(duck, write("b.csv", "id,ordered,shipped,paid\n2,,soon,\n")).held == 1
    assert pipeline(duck, write("c.csv", "id,ordered,shipped,paid\n2,,,2026-03-09\n")).held == 1
    assert pipeline(duck, write("d.csv", "id,ordered,shipped,paid\n2,,2026-03-05,\n")).held == 0
    assert duck.rows("SELECT id, dw_days_shipped_to_paid FROM orders") == [(1, None), (2, 4)]
    with pytest.raises(dw.ConfigError, match="Did you mean 'shiped'"):
        pipeline(duck, write("e.csv", "id,ordered,shiped\n2,,2026-03-05\n"), "other")
