"""The files of SAS, SPSS and Stata."""

import sys
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pyreadstat
import pytest

import dwtools as dw
from dwtools.tables.files import statistical
from tests.support.databases import rows_of

WRITERS = {"a.sav": pyreadstat.write_sav, "a.xpt": pyreadstat.write_xport, "a.dta": pyreadstat.write_dta}
NAMES = ["id", "zip", "paid", "born", "at", "opens"]
ROWS = [
    (1, "10001", Decimal("0.10"), date(1901, 2, 3), datetime(2025, 5, 31, 10, 0, 0, 123000), time(9, 30)),
    (2, None, None, None, None, None),
    (3, "20002", Decimal("1234567.89"), date(2025, 5, 31), datetime(2025, 6, 1), time(23, 59, 59)),
]


@pytest.mark.parametrize("name", WRITERS)
def test_values_are_exact_across_the_parts_that_are_read(duck, monkeypatch, name):
    monkeypatch.setattr(statistical, "_CELLS_AT_ONCE", 2 * len(NAMES))
    WRITERS[name](pd.DataFrame(ROWS, columns=NAMES).astype({"paid": float}), name)
    dw.load(name, duck.table("t"), key="id")
    assert duck.read("t") == ROWS


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_is_refused(name):
    WRITERS[name](pd.DataFrame({"id": range(100), "name": "abc"}), name)
    Path(name).write_bytes(Path(name).read_bytes()[:-400])
    with pytest.raises(dw.DataError, match="cut short"):
        dw.read(name).count()


def test_missing_codes_long_times_and_short_floats_keep_their_values():
    frame = pd.DataFrame({"answer": [1, 99], "waited": [60, 36 * 3600]})
    pyreadstat.write_sav(frame, "a.sav", missing_ranges={"answer": [99]}, variable_format={"waited": "TIME8"})
    assert rows_of(dw.read("a.sav").to_arrow()) == [(1, "00:01:00"), (99, "36:00:00")]
    pyreadstat.write_dta(pd.DataFrame({"n": [1.5, "a"]}), "a.dta", missing_user_values={"n": ["a"]})
    assert rows_of(dw.read("a.dta").to_arrow()) == [("1.5",), (".a",)]
    assert rows_of(dw.read("a.dta", nulls=".a").to_arrow()) == [(Decimal("1.5"),), (None,)]
    pd.DataFrame({"n": [0.1]}, dtype="float32").to_stata("a.dta", write_index=False)
    assert rows_of(dw.read("a.dta").to_arrow()) == [(Decimal("0.1"),)]


def test_a_transport_file_of_two_tables_is_refused():
    pyreadstat.write_xport(pd.DataFrame({"id": [1]}), "a.xpt", file_format_version=5)
    content = Path("a.xpt").read_bytes()
    Path("a.xpt").write_bytes(content + content[240:])
    with pytest.raises(dw.DataError, match="several tables"):
        dw.read("a.xpt").count()


def test_a_missing_extra_is_named(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(dw.ConfigError, match=r'pip install "dwtools\[statistics\]"'):
        dw.read(write("a.sas7bdat", "x")).count()
