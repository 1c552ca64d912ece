"""Held rows stay in the engines, so Python's own memory does not grow with them."""

import gc
import tracemalloc

import openpyxl
import pyarrow as pa
import pytest

import dwtools as dw
from dwtools.ledger.ledger import Ledger
from dwtools.loading.suspense.held_row import first_held
from tests.support.helpers import frame

FEW = 1200
MANY = 4800
BYTES_A_ROW = 100  # as a dict, one of these rows takes over a thousand


def bad_rows(count):
    return pa.table({"id": range(count), "seen": range(count), "v": [f"not the number {i}" for i in range(count)]})


def peak_of(work):
    gc.collect()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def growth(work):
    """Return by how many bytes each further held row raises the peak. The first call fills the caches."""
    work(FEW)
    return (peak_of(lambda: work(MANY)) - peak_of(lambda: work(FEW))) / (MANY - FEW)


@pytest.mark.thorough
@pytest.mark.parametrize("engine", ["duckdb", "postgresql"])
def test_a_later_load_and_its_report_keep_no_held_row_in_python(new_db, engine):
    db = new_db(engine)
    how = {"key": "id", "cursor": "seen", "types": {"v": "integer"}, "sensitive": "id"}
    for count in (FEW, MANY):
        dw.load(bad_rows(count), db.table(f"t{count}"), **how)

    def load_news(count):
        result = dw.load(frame((-1, 0, "1"), names="id seen v"), db.table(f"t{count}"), **how)
        assert result.held == result.suspense.count() == count
        with db.dw.session() as session:
            first = first_held(Ledger.open(session), f"t{count}")
        assert [(row.line, row.key, row.exported_at) for row in first[:2]] == [
            (1, '{"id":"***"}', 2),
            (2, '{"id":"***"}', 3),
        ]

    assert growth(load_news) < BYTES_A_ROW


@pytest.mark.thorough
def test_an_export_keeps_no_held_row_in_python(duck):
    for count in (FEW, MANY):
        dw.load(bad_rows(count), duck.table(f"t{count}"), key="id", types={"v": "integer"})

    assert growth(lambda count: dw.export_held(duck.table(f"t{count}"), f"{count}.xlsx")) < BYTES_A_ROW

    book = openpyxl.load_workbook(f"{FEW}.xlsx")
    assert book.active.max_row == FEW + 1
    book.active[f"E{FEW + 1}"] = "7"
    book.save("corrected.xlsx")
    result = dw.load(bad_rows(FEW), duck.table(f"t{FEW}"), key="id", types={"v": "integer"}, corrected="corrected.xlsx")
    assert result.held == FEW - 1
    assert duck.read(f"t{FEW}") == [(FEW - 1, FEW - 1, 7)]
