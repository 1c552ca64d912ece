"""Patterns, lists and an archive's members as one table."""

import zipfile
from datetime import date
from pathlib import Path

import pandas as pd
import pytest

import dwtools as dw


def rows(source, **options):
    return [tuple(row.values()) for row in dw.read(source, **options).to_arrow().to_pylist()]


def test_columns_are_matched_by_name_and_typed_together(write):
    files = [
        write("parts/m2.csv", "Visits\n\nid,zip,day\n1,10001,01/02/2024\n"),
        write("parts/m10.CSV", "ZIP;day;id;ward\n02139;31/01/2024;2;A\n"),
    ]
    write("parts/~$m3.csv", "x")
    with zipfile.ZipFile("all.zip", "w") as archive:
        for file in files:
            archive.write(file, file.name)
    expected = [(1, "10001", date(2024, 2, 1), None), (2, "02139", date(2024, 1, 31), "A")]
    assert rows("parts/*.csv") == rows("**/m*.csv") == rows(files) == rows("all.zip", member="*.csv") == expected


def test_many_files_keep_their_order(write):
    for i in range(35):
        write(f"p/{i}.json", f'[{{"id": {i}}}]' if i != 7 else "[]")
    assert rows("p/*.json") == [(i,) for i in range(35) if i != 7]


def test_a_bad_row_is_named_by_its_own_file(write, duck):
    write("p/a.csv", "id,v\n1,a\n")
    write("p/b.csv", "id,v\n2,b\n3,c,d\n4,e\n")
    with pytest.raises(dw.DataError, match=r"b\.csv, line 3"):
        rows("p/*.csv")
    held = dw.load("p/*.csv", duck.table("t"), key="id").suspense.to_arrow()
    assert held.select(["source_name", "line"]).to_pylist() == [{"source_name": "b.csv", "line": 3}]
    write("p/b.csv", "id,v\n2,b\n3,c\n4,e\n")
    assert dw.load("p/*.csv", duck.table("t"), key="id").held == 0
    assert dw.reconcile("p/*.csv", duck.table("t")).ok


def test_a_load_asks_about_a_column_that_may_have_been_renamed(write, duck):
    write("p/a.csv", "id,amount\n1,5\n")
    write("p/b.csv", "id,amt\n2,7\n")
    assert rows("p/*.csv") == [(1, 5, None), (2, None, 7)]
    with pytest.raises(dw.HaltError, match=r"b\.csv lacks the column 'amount' of a\.csv"):
        dw.load("p/*.csv", duck.table("t"), key="id")
    assert dw.load("p/*.csv", duck.table("t"), key="id", rename={"amt": "amount"}).ok
    assert duck.rows("SELECT id, amount FROM t") == [(1, 5), (2, 7)]
    assert dw.load("p/*.csv", duck.table("u"), key="id", gone="amount").ok


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("q/*.csv", "There is no file"),
        ("*.xlsx", "No file matches"),
        (["a.csv", "a*.csv"], "twice"),
        (["a.csv", "b.csv"], "no column in common"),
        (["a.csv", "a.json"], "different formats"),
        (["a.csv", "empty.csv"], "empty.csv is empty"),
        (["a.csv", "absent.csv"], "There is no file absent.csv"),
    ],
)
def test_what_is_not_one_table_is_refused(write, source, message):
    for name, text in {"a.csv": "id,v\n1,a\n", "b.csv": "x,y\n1,a\n", "a.json": '[{"id": 1}]', "empty.csv": ""}.items():
        write(name, text)
    with pytest.raises(dw.Error, match=message):
        rows(source)


@pytest.mark.parametrize("format", ["csv", "parquet", "json"])
def test_a_hashed_column_cannot_come_back_under_another_name(duck, monkeypatch, format):
    monkeypatch.setenv("DWTOOLS_HASH_KEY", "k" * 40)
    Path("p").mkdir()
    for i, more in enumerate([{"ssn": "canary1"}, {}, {"social": "canary2"}]):
        how = {"orient": "records"} if format == "json" else {"index": False}
        getattr(pd.DataFrame([{"id": i, "v": "a", **more}]), f"to_{format}")(f"p/{i}.{format}", **how)
    with pytest.raises(dw.HaltError, match="lacks the column 'ssn'"):
        dw.load(f"p/*.{format}", duck.table("t"), key="id", hashed="ssn")
    dw.load(f"p/*.{format}", duck.table("t"), key="id", hashed="ssn", rename={"social": "ssn"})
    assert duck.rows("SELECT id, ssn FROM t") == [
        (0, dw.hash_value("canary1")),
        (1, None),
        (2, dw.hash_value("canary2")),
    ]


def test_what_a_pattern_would_change_or_lose_is_refused(write):
    write("p/1.csv", "id,v\n1,1.5\n")
    write("p/2.csv", "id;v\n2;1.234\n")
    with pytest.raises(dw.DataError, match="could mean two things"):
        rows("p/*.csv")
    write("p/manifest.txt", "1.csv|1\n2.csv|1\n3.csv|1\n")
    with pytest.raises(dw.DataError, match=r"lists 3\.csv, which is not there"):
        rows("p/*.csv", control="manifest.txt", decimal=".")
    pd.DataFrame({"v": [5], "year": [1]}).to_parquet("f", partition_cols=["year"])
    with pytest.raises(dw.ConfigError, match="would lose the columns"):
        rows("f/**/*.parquet")
