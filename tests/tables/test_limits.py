"""Input past the real limits is refused by a process that has little memory."""

import gzip
import shutil
import subprocess
import sys
import zipfile

import pytest

READ = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30,) * 2)
import dwtools as dw
for name in sys.argv[1:]:
    try:
        dw.read(name).count()
    except dw.DataError as error:
        print(error)
"""


@pytest.mark.thorough
def test_under_a_memory_cap(write, monkeypatch):
    block = b"0" * 2**24
    write("a.csv.gz", gzip.compress(block) * 200)
    with (
        zipfile.ZipFile("a.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("a.csv", "w") as member,
    ):
        for _ in range(65):
            member.write(block)
    shutil.copy("a.zip", "a.xlsx")
    write("deep.json", "[" * 10**6)
    write("wide.json", '[{"a": [' + "0," * 2_100_000 + "0]}]")
    write("deep.xml", "<a>" * 10**6)
    entities = "".join(f'<!ENTITY e{i} "{f"&e{i - 1};" * 10}">' for i in range(1, 10))
    write("laughs.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{entities}]><a><b>&e9;</b></a>')
    expected = dict.fromkeys(("a.csv.gz", "a.zip", "a.xlsx"), "unpacks to over 1 GB")
    expected |= {"deep.json": "nests", "wide.json": "has a record of over", "deep.xml": "nests"}
    expected |= {"laughs.xml": "declares entities"}
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread's stack counts against the cap
    monkeypatch.setenv("DWTOOLS_MEMORY", "1GB")
    said = subprocess.run([sys.executable, "-c", READ, *expected], capture_output=True, text=True, check=True).stdout
    for line, (name, cause) in zip(said.splitlines(), expected.items(), strict=True):
        assert line.startswith(f"{name} {cause}")
