"""Access databases, which another library writes for these tests."""

import shutil
from datetime import datetime
from decimal import Decimal

import pytest
from pyopenvba import AccessDatabase
from pyopenvba.access import ColumnSpec

import dwtools as dw
from tests.support.helpers import lacking

TYPES = {"id": "long", "zip": "text", "note": "memo", "paid": "currency", "d": "decimal", "f": "double", "s": "single"}
TYPES |= {"born": "datetime", "ok": "boolean"}
ROWS = [
    (1, "007😀\0z", 'Иван, "x"\r\n' * 900, Decimal("-1234567890123.4567"), Decimal("1234567890123456.0001"),
     0.1 + 0.2, 0.5, datetime(1899, 12, 29, 6), True),
    (2, "", "café" * 30, Decimal("0.01"), Decimal("-0.5"), -1e-300, -2.25, datetime(9999, 12, 31), False),
    (3, None, "é😀x\0y", None, None, None, None, None, False),
]  # fmt: skip


@pytest.fixture
def clinic(tmp_path):
    if not shutil.which("mdb-tables"):
        lacking("mdbtools is not installed")
    with AccessDatabase.create_new(tmp_path / "clinic.accdb") as database:
        columns = [ColumnSpec(name, type, size=(20, 4) if name == "d" else None) for name, type in TYPES.items()]
        database.create_table("Old Patients", columns)
        database.execute("CREATE TABLE Photos (id LONG, photo LONGBINARY)")
        for row in ROWS:
            values = dict(zip(TYPES, row, strict=True))
            if values["id"] == 1:
                values["born"] = -1.25  # as OLE stores that time. This library would count its hours backwards.
            database.table("Old Patients").insert_row(values)
        database.save()
    return tmp_path / "clinic.accdb"


def test_values_are_exact(clinic):
    assert [tuple(row.values()) for row in dw.read(clinic, sheet="old patients").to_arrow().to_pylist()] == ROWS


def test_what_cannot_be_read_is_named(clinic, write, duck):
    with pytest.raises(dw.ConfigError, match=r"sheet= must name one\. Choose from: Old Patients, Photos"):
        dw.read(clinic).count()
    assert "'photo', whose types cannot be read" in dw.load(clinic, duck.table("t"), sheet="Photos").notes[0]
    with pytest.raises(dw.DataError, match="cannot be read whole"):
        dw.read(write("cut.accdb", clinic.read_bytes()[:-8192]), sheet="Old Patients").count()
