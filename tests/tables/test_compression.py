"""Compressed files and zip archives."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

import dwtools as dw
from dwtools.tables.files import compression
from tests.support.databases import rows_of

CSV = b"id,name\n" + b"".join(b"%d,name %d\n" % (id, id) for id in range(500))


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


PACKERS = {
    "a.csv.gz": gzip.compress,
    "a.CSV.BZ2": bz2.compress,
    "a.csv.xz": lzma.compress,
    "a.csv.zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    "export.zip": lambda content: zipped({"out/": "", "out/a.csv": content, "__MACOSX/out/._a.csv": "x"}),
    "a.csv.zip": lambda content: zipped({"data": content}),
}


@pytest.mark.parametrize("name", PACKERS)
def test_a_file_is_unpacked_and_one_that_is_cut_changes_nothing(duck, write, name):
    def load(content):
        return dw.load(write(name, content), duck.table("t"), key="id", missing="delete")

    packed = PACKERS[name](CSV)
    assert load(packed).inserted == 500
    with pytest.raises(dw.DataError, match=f"{name} is not a whole"):
        load(packed[:-30])
    assert len(duck.read("t")) == 500


@pytest.mark.parametrize("name", ["a.csv.gz", "a.CSV.BZ2", "a.csv.xz", "a.csv.zst"])
def test_every_stream_of_a_file_is_read_or_the_file_is_refused(write, name):
    first = PACKERS[name](CSV)
    second = PACKERS[name](b"500,last\n")
    assert dw.read(write(name, first + second)).count() == 501
    with pytest.raises(dw.DataError, match="damaged"):
        dw.read(write(name, first + b"?" + second[1:])).count()


@pytest.mark.parametrize("writer", ["parquet", "excel", "feather", "stata", "json"])
def test_an_archive_holds_any_format(duck, write, tmp_path, writer):
    name = "a." + {"excel": "xlsx", "stata": "dta"}.get(writer, writer)
    how = {"excel": {"index": False}, "stata": {"write_index": False}, "json": {"orient": "records"}}
    getattr(pd.DataFrame({"id": [1, 2], "name": ["Jo", "Al"]}), f"to_{writer}")(name, **how.get(writer, {}))
    path = write("export.zip", zipped({name: (tmp_path / name).read_bytes()}))
    dw.load(path, duck.table("t"), key="id")
    assert duck.read("t") == rows_of(dw.read(path).to_arrow()) == [(1, "Jo"), (2, "Al")]


def test_one_of_several_files_is_chosen_by_name(write):
    path = write("export.zip", zipped({"claims_01.csv": "n\n1\n", "claims_02.csv": "n\n2\n", "a/sites.csv": "n\n3\n"}))
    for member, found in ((None, "3 files"), ("wards.csv", "0 files like")):
        with pytest.raises(dw.ConfigError, match=f"holds {found}.*member=.*claims_02"):
            dw.read(path, member=member).count()
    assert [rows_of(dw.read(path, member=name).to_arrow()) for name in ("*_02.csv", "Sites.csv")] == [[(2,)], [(3,)]]
    assert rows_of(dw.read(path, member="claims_*").to_arrow()) == [(1,), (2,)]
    with pytest.raises(dw.ConfigError, match="sheet= does not apply"):
        dw.read(path, member="sites.csv", sheet="a").count()
    with pytest.raises(dw.ConfigError, match="member= does not apply"):
        dw.read("a.csv", member="a.csv")


@pytest.mark.parametrize("member", ["{}/out.csv", "../../../../../../../..{}/out.csv", "..\\..\\out.csv"])
def test_a_members_name_leads_nowhere(write, tmp_path, member):
    kept = write("out.csv", "mine")
    assert dw.read(write("a.zip", zipped({member.format(tmp_path): CSV}))).count() == 500
    assert kept.read_text() == "mine"


def test_an_archive_that_claims_too_much_is_refused_unopened(write):
    content = bytearray(zipped({"a.csv": CSV}))
    struct.pack_into("<I", content, content.index(b"PK\1\2") + 24, 2**31)
    with pytest.raises(dw.DataError, match="unpacks to over 1 GB"):
        dw.read(write("a.zip", bytes(content))).count()


def test_a_stream_is_unpacked_only_up_to_the_limit(write, monkeypatch):
    monkeypatch.setattr(compression, "_ALWAYS_ALLOWED", 2**20)
    with pytest.raises(dw.DataError, match="over 200 times its size"):
        dw.read(write("a.csv.gz", gzip.compress(b"0" * 2**22))).count()


def test_a_drop_folder_takes_archives_of_one_name(duck, write, tmp_path):
    for id in (1, 2):
        write("in/day.csv.zip", zipped({"day.csv": f"id\n{id}\n"}))
        dw.load("in/", duck.table("t"), key="id", missing="keep")
    assert duck.read("t") == [(1,), (2,)]
    assert sorted(path.name for path in (tmp_path / "in/archive").iterdir()) == ["day.csv.zip", "day~2.csv.zip"]
