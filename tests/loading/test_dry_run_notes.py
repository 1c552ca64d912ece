"""Work that was not done is not told in the past tense."""

from decimal import Decimal

import pytest

import dwtools as dw
from tests.support.helpers import frame

BEFORE = frame((1, 1))
AFTER = frame((1, Decimal("1.5"), "a"), names="id v w")


def test_a_reconciliation_says_what_a_repair_would_do_to_the_columns(duck):
    table = duck.table("t")
    dw.load(BEFORE, table, key="id")
    looked = " ".join(dw.reconcile(AFTER, table).notes)
    assert "'v' would be widened" in looked
    assert "'w' would be added" in looked
    assert "'w' would be added" in dw.load(AFTER, table, key="id", dry_run=True)._repr_html_().replace("&#39;", "'")

    repaired = " ".join(dw.reconcile(AFTER, table, repair=True).notes)
    assert "'v' was widened" in repaired
    assert "'w' was added" in repaired


def test_a_dry_run_releases_no_row(duck):
    how = {"key": "id", "types": {"v": "integer"}, "missing": "delete"}
    dw.load(frame((1, "1"), (2, "x")), duck.table("t"), **how)
    (planned,) = dw.load(frame((1, "1")), duck.table("t"), dry_run=True, **how).notes
    (done,) = dw.load(frame((1, "1")), duck.table("t"), **how).notes
    assert planned.startswith("It would release 1 row")
    assert done.startswith("Released 1 row")


def test_a_dry_run_restates_nothing(duck):
    dw.scd(frame((1, "a")), duck.table("t"), key="id", type1="v")
    planned = dw.scd(frame((1, "b")), duck.table("t"), key="id", type1="v", dry_run=True)
    assert planned.notes == ("It would restate history: 1 row rewritten.",)


@pytest.mark.thorough
def test_a_promotion_says_what_a_run_would_do(write, monkeypatch):
    write("params/plan.yml", "warehouse: wh\ntables: {t: {kind: scd, from: t.csv, key: id, type1: v}}")
    for environment in ("", ".prod"):
        write(f"params/connections{environment}.yml", "wh: w.duckdb")
    write("t.csv", "id,v\n1,a\n")
    with monkeypatch.context() as patch:
        patch.setenv("DWTOOLS_ENV", "prod")
        dw.plan_table("t").load()
    write("t.csv", "id,v,w\n1,b,c\n")
    details = " ".join(dw.promotion(to="prod").tables["t"].details)
    assert "'w' would be added" in details
    assert "It would restate history" in details
    assert "Restated" not in details
