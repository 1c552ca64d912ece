"""A folder of Parquet parts is one table, and stays where it is."""

import shutil
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dwtools as dw
from tests.support.databases import in_order, rows_of

SALES = pa.table({"id": [1, 2, 3, 4], "site": ["007", "7", "a/b c", None], "year": [2025, 2025, 2026, 2026]})


def part(name, **columns):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), name)


def files(folder):
    return sorted(Path(folder).rglob("*"))


def test_parts_are_one_table_matched_by_name(db, write):
    part("sales/part-00000-a.snappy.parquet", id=[1], paid=[Decimal("1.5")], note=[None])
    part("sales/part-00001-a.snappy.parquet", paid=[Decimal("10.25")], id=pa.array([2], pa.int32()))
    part("sales/part-00002-a.snappy.parquet", note=["x"], id=[2**53 + 1], paid=[None])
    write("sales/_SUCCESS", "")
    write("sales/.part-00000-a.snappy.parquet.crc", "?")
    before = files("sales")
    assert dw.load("sales/", db.table("t"), key="id", missing="delete").inserted == 3
    assert db.read("t") == [(1, Decimal("1.50"), None), (2, Decimal("10.25"), None), (2**53 + 1, None, "x")]
    assert dw.load("sales/", db.table("t"), key="id", missing="delete").unchanged == 3
    assert files("sales") == before


@pytest.mark.parametrize("writer", ["arrow", "duckdb"])
def test_partitions_are_columns(writer):
    if writer == "arrow":
        pq.write_to_dataset(SALES, "sales", partition_cols=["site", "year"])
    else:
        connection = duckdb.connect()
        connection.register("sales", SALES)
        connection.execute("COPY sales TO 'sales' (FORMAT parquet, PARTITION_BY (site, year))")
        connection.close()
    assert in_order(rows_of(dw.read("sales").to_arrow())) == rows_of(SALES)


@pytest.mark.thorough
def test_wherever_rows_are_read(duck):
    pq.write_to_dataset(SALES, "sales", partition_cols=["site"])
    before = files("sales")
    assert dw.diff("sales/", SALES, key="id").ok
    assert dw.profile(dw.source("sales/")).rows == 4
    assert dw.scd("sales", duck.table("d"), key="id", missing="delete").new_versions == 4
    run = dw.start_run(dw.read_plan(warehouse=duck.spelled, tables={"t": {"from": "sales/", "key": "id"}}))
    run.load()
    assert run.finish().ok
    assert duck.rows("SELECT id, site, year FROM t") == rows_of(SALES)
    assert dw.reconcile("sales/", duck.table("t")).ok
    assert files("sales") == before


def test_a_folder_that_could_be_either_is_refused_until_the_user_says(duck):
    part("in/2026-03-01.parquet", id=[1])
    part("in/2026-03-02.parquet", id=[2])
    with pytest.raises(dw.ConfigError, match=r"in/\*\.parquet.*make the subfolder in/archive"):
        dw.load("in/", duck.table("t"), key="id", missing="delete")
    assert dw.load("in/*.parquet", duck.table("one"), key="id").inserted == 2
    Path("in/archive").mkdir()
    assert dw.load("in/", duck.table("t"), key="id", missing="keep").inserted == 2
    assert len(files("in/archive")) == 2

    shutil.rmtree("in/archive")  # the ledger still knows it
    part("in/2026-03-03.parquet", id=[3])
    assert dw.load("in/", duck.table("t"), key="id", missing="keep").rows == 3


@pytest.mark.parametrize("other", [[Decimal("0.1")], ["0.5"], [2**53 + 1]])
def test_parts_whose_types_disagree_are_refused(other):
    part("t.parquet/a.parquet", v=[0.5])
    part("t.parquet/b.parquet", v=other)
    with pytest.raises(dw.DataError, match=r"column 'v' .* in b\.parquet") as raised:
        dw.read("t.parquet").count()
    assert str(other[0]) not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("_delta_log/0.json", "Delta Lake"), ("_temporary/0/x", "has not finished"), ("more.csv", "also holds more.csv")],
)
def test_a_folder_whose_parts_are_not_its_rows_is_refused(duck, write, name, message):
    part("t.parquet/part-0.parquet", id=[1])
    write(f"t.parquet/{name}", "id\n2\n")
    with pytest.raises(dw.DataError, match=message):
        dw.load("t.parquet", duck.table("t"))


def test_parts_in_a_drop_folder_do_not_delete_each_other(duck, write):
    for n in range(2):
        write(f"in/part-0000{n}.csv", f"id\n{n}\n")
    with pytest.raises(dw.ConfigError, match="each would delete the others' rows"):
        dw.load("in/", duck.table("t"), key="id", missing="delete")
    assert len(files("in")) == 2


def test_files_in_a_drop_folders_subfolder_need_attention(duck, write):
    write("in/march/t.csv", "id\n1\n")
    assert "such as march" in dw.load("in/", duck.table("t"), key="id").attention[0]
    for n in (2, 3):
        write(f"in/{n}.csv", f"id\n{n}\n")
    assert len(dw.load("in/", duck.table("t"), key="id", missing="keep").attention) == 1
    Path("in/march").rename("in/_march")
    assert dw.load("in/", duck.table("t"), key="id", missing="keep").ok


@pytest.mark.parametrize("current", ["", "current/"])
@pytest.mark.parametrize("source", ["sales/", "sales/*.parquet"])
def test_a_copy_in_a_subfolder_is_not_read_as_more_parts(source, current):
    part(f"sales/{current}part-0.parquet", id=[1])
    part("sales/old/part-0.parquet", id=[1])
    with pytest.raises(dw.DataError, match="subfolder old"):
        dw.read(source).count()


def test_parts_that_are_read_whole_each_time_are_not_all_new(duck):
    part("sales/data_1.parquet", id=[1])
    with pytest.raises(dw.ConfigError, match="earlier parts"):
        dw.load("sales/", duck.table("t"), missing="keep", repeats="new")


@pytest.mark.parametrize("name", ["{}022024", "data_{}-02-2024", "data_{}-02-2024_0600", "data_{}Feb2024"])
@pytest.mark.thorough
def test_a_date_is_not_a_parts_name(duck, name):
    Path("sales/archive").mkdir(parents=True)
    part(f"sales/{name.format('01')}.parquet", id=[1, 2])
    part(f"sales/{name.format('02')}.parquet", id=[2, 3])
    dw.load("sales/", duck.table("t"), key="id", missing="delete")
    assert duck.read("t") == [(2,), (3,)]


def test_a_partition_is_matched_in_any_letter_case():
    part("sales/Site=a/part-0.parquet", id=[1])
    part("sales/Site=b/part-1.parquet", id=[2], site=["b"])
    assert in_order(rows_of(dw.read("sales/").to_arrow())) == [(1, "a"), (2, "b")]


def test_a_damaged_part_is_named(write):
    write("sales/part-1.parquet", b"PAR1 cut short")
    pq.write_table(SALES, "sales/part-0.parquet")
    with pytest.raises(dw.DataError, match=r"part-1\.parquet in sales/ cannot be read as parquet: .*cut short"):
        dw.read("sales").to_arrow()
