"""A sender's counts, totals and checksums."""

import hashlib
import zipfile
from pathlib import Path

import pytest

import dwtools as dw

WHOLE = "id,paid\n1,1000.10\n2,-0.25\n3,5.00\n"


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("c.ctl", "FILE=c.csv\nDATE=2025-02-02\nVERSION=2\nRECORD_COUNT=3\nTOTAL_PAID=1,004.85\n", {}),
        ("c.csv.ctl", "c.csv,20250202,3,1004.85", {}),
        ("c.cnt", "000000003|000000100485", {"control_totals": "paid"}),
        ("c.done", "4 rows; 1004,85", {"control": ".done", "counts_header": True}),
        ("manifest.txt", "b.csv|2|1004.86\nc.csv|3|1004.85\n", {"control": "manifest.txt"}),
        ("c.csv.md5", f"{hashlib.md5(WHOLE.encode()).hexdigest()}  c.csv\n", {}),
    ],
)
def test_a_lost_row_and_a_changed_cent_are_refused(write, duck, name, text, options):
    write(name, text)
    assert dw.load(write("c.csv", WHOLE), duck.table("t"), key="id", **options).inserted == 3
    for damaged in (WHOLE.removesuffix("3,5.00\n"), WHOLE.replace("5.00", "5.01")):
        with pytest.raises(dw.DataError, match=r"states"):
            dw.load(write("c.csv", damaged), duck.table("t"), key="id", missing="delete", **options)
    assert str(duck.value("SELECT sum(paid) FROM t")) == "1004.85"
    assert dw.read("c.csv", control=False).count() == 3


def test_a_trailers_total(write):
    assert dw.read(write("c.csv", WHOLE + "TRAILER,3,1004.85\n")).count() == 3
    with pytest.raises(dw.DataError, match="adds up to an amount that its trailer states"):
        dw.read(write("c.csv", WHOLE + "TRAILER,3,1004.86\n")).count()
    assert dw.read("c.csv", control_totals=[]).count() == 3
    with pytest.raises(dw.Error, match="no trailer and no control file"):
        dw.read(write("c.csv", WHOLE), control_totals="paid").count()


def test_our_own_control_file_and_one_within_a_zip(write):
    dw.propagate(write("a.csv", WHOLE), "c.csv", totals="paid")
    assert dw.read("c.csv", control_totals="paid").count() == 3
    with pytest.raises(dw.DataError, match="another checksum"):
        dw.read(write("c.csv", WHOLE[:-7])).count()
    with zipfile.ZipFile("d.zip", "w") as archive:
        archive.writestr("out/e.csv", WHOLE)
        archive.writestr("out/e.ctl", "rows: 4")
    with pytest.raises(dw.DataError, match=r"has 3 rows, and e\.ctl states another"):
        dw.read("d.zip").count()


def test_a_drop_folder_archives_control_files_with_their_files(write, duck):
    for rows in (3, 2):
        write("in/c.csv", "".join(WHOLE.splitlines(keepends=True)[: rows + 1]))
        write("in/c.ctl", f"{rows}")
        assert dw.load("in/", duck.table("t"), key="id", missing="delete").ok
    assert sorted(path.name for path in Path("in/archive").iterdir()) == ["c.csv", "c.ctl", "c~2.csv", "c~2.ctl"]
    assert dw.read("in/archive/c~2.csv", control=True).count() == 2
    write("in/d.ctl", "3")
    assert "d.ctl without its file" in dw.load("in/", duck.table("t"), key="id", missing="delete").attention[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.ctl", "SOURCE=/in/raw.csv\nFILE=c.csv\nRECORD_COUNT=1234"),
        ("c.CTL", "Load Data Date: 2025-05-31\nRecord count: 1.234."),
        ("c.ctl", "Total records: 1234\nError records: 1233\nColumn Count: 1233"),
        ("c.ctl", "NUM_RECS=1234\nHEADER_ROWS=1\nVERSION=1.00\nSIZE=0.03 KB\nHASH_TOTAL=6\nBATCH_ID=" + "a" * 32),
        ("c.ctl", "c.csv|1,234"),
        ("c.ctl", "BATCH_RECORD_COUNT=1234\nBATCH_NO=1233"),
        ("c.ctl", "RECORD_COUNT_EXCL_HEADER=1234"),
        ("manifest.xml", '<m><f name="c.csv" rows="1234"/><f name="b.csv" rows="1233"/></m>'),
        ("manifest.json", '[{"name": "c.csv", "meta": {"rows": 1234}}, {"name": "b.csv", "meta": {"rows": 1233}}]'),
        ("manifest.txt", "c.csv rows=1234\nb.txt rows=1233"),
        ("manifest.txt", "rows=1234\nfile=c.csv\n\nrows=1233\nfile=b.csv"),
        ("c.ctl", "Anzahl: 1.234"),
        ("manifest.txt", "FILE=b.csv\nROWS=1233\nFILE=c.csv\nROWS=1234\nFILE=d.csv\nROWS=1233"),
        ("manifest.json", '[{"rows": 1234,\n"name": "c.csv"},\n{"rows": 1233,\n"name": "d.csv"}]'),
    ],
)
def test_counts_as_senders_write_them(write, name, text):
    write(name, text)
    control = name if name.startswith("manifest") else True
    assert dw.read(write("c.csv", "v\n" + "a\n" * 1234), control=control).count() == 1234
    with pytest.raises(dw.DataError, match="states another number"):
        dw.read(write("c.csv", "v\n" + "a\n" * 1233), control=control).count()


def test_a_required_control_file_states_something_or_is_a_signal(write):
    write("c.csv", WHOLE), write("c.ctl", ""), write("c.done", "")
    assert dw.read("c.csv", control=".done").count() == 3
    with pytest.raises(dw.DataError, match="states no count"):
        dw.read("c.csv", control=True).count()


def test_a_manifest_of_names_with_spaces(write):
    write("manifest.txt", "claims 1.csv|1\nclaims 2.csv|2\n"), write("claims 1.csv", "v\na\n")
    with pytest.raises(dw.DataError, match=r"lists claims 2\.csv"):
        dw.read("claims*.csv", control="manifest.txt").count()
    write("claims 2.csv", "v\na\nb\n")
    assert dw.read("*.csv", control="manifest.txt").count() == 3
