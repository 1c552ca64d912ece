"""Nightly runs through the real program: an encrypted zip from SFTP, and the manual's paged API, into dimensions."""

import io
import json
import os
import re
import zipfile
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

import dwtools as dw
from tests.support.helpers import ROOT, dwtools
from tests.support.servers import PASSWORD

PLAN = """
warehouse: wh
retries: 0
tables:
  dim_patient: {kind: scd, from: "clinic:patients.zip.pgp", passphrase: "${PGP}", key: id, missing: delete}
  dim_provider: {kind: scd, from: "sources.py:providers", key: id, cursor: changed, missing: delete}
"""


@pytest.mark.thorough
def test_three_nights(sshd, web, gpg, write, tmp_path, monkeypatch):
    providers = {i: {"id": i, "fee": 10.05, "changed": f"2025-01-0{i}T08:00:00"} for i in range(1, 6)}

    def page(path):
        query = {name: value for name, (value,) in parse_qs(urlsplit(path).query).items()}
        since, start = query.get("changed_since", ""), int(query.get("start", 0))
        rows = [row for row in providers.values() if row["changed"] >= since]
        following = f"{web.url}/p?changed_since={since}&start={start + 2}" if rows[start + 2 :] else None
        return json.dumps({"results": rows[start : start + 2], "next": following}).encode()

    def send(text, cut=None):
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr("patients.csv", text)
        os.utime(write("server/patients.zip.pgp", gpg(packed.getvalue())[:cut]), (0, 0))

    def versions(table, column):
        sql = f"SELECT id, {column}::text, dw_is_current FROM {table} WHERE id IS NOT NULL ORDER BY 1, 3"
        return [tuple(row.values()) for row in dw.connect("wh").query(sql).to_arrow().to_pylist()]

    manual = (ROOT / "docs/python-sources.md").read_text()
    write("sources.py", re.search(r'title="sources.py"\n(.*?)```', manual, re.DOTALL)[1])
    write("params/plan.yml", PLAN)
    clinic = sshd.url(tmp_path / "server").replace(PASSWORD, "${PGP}")
    write("params/connections.yml", f"wh: wh.duckdb\nclinic: {clinic}")
    settings = {"REGISTRY_URL": f"{web.url}/p", "REGISTRY_TOKEN": PASSWORD, "REQUESTS_CA_BUNDLE": str(web.ca_file)}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    web.pages = page

    send("id,zip\n1,02139\n2,10001\n")
    web.faults += [None, (429, {"Retry-After": "0"})]
    first = dwtools("run", "nightly")
    assert first.returncode == 0, first.stdout + first.stderr
    patients = [(1, "02139", True), (2, "10001", True)]
    fees = [(i, "10.05", True) for i in range(1, 6)]
    assert (versions("dim_patient", "zip"), versions("dim_provider", "fee")) == (patients, fees)

    providers[1] |= {"fee": 10.06, "changed": "2025-02-01T08:00:00"}
    providers[5]["changed"] = providers[4]["changed"] = "2025-02-01T08:00:00"
    del providers[2]
    send("id,zip\n1,02139\n2,10002\n", cut=-30)
    web.faults += [None, (500, {})]
    failed = dwtools("run", "nightly")
    assert failed.returncode != 0
    assert "sources.py:providers raised HTTPError on line" in failed.stdout + failed.stderr
    assert (versions("dim_patient", "zip"), versions("dim_provider", "fee")) == (patients, fees)

    send("id,zip\n1,02139\n2,10002\n")
    web.requests.clear()
    assert dwtools("run", "nightly").returncode == 0
    assert "changed_since=2025-01-05" in web.requests[0][0]
    assert versions("dim_patient", "zip") == [(1, "02139", True), (2, "10001", False), (2, "10002", True)]
    current = [(id, fee) for id, fee, is_current in versions("dim_provider", "fee") if is_current]
    assert current == [(1, "10.06"), (3, "10.05"), (4, "10.05"), (5, "10.05")]
    written = [Path("wh.duckdb"), *filter(Path.is_file, Path("reports").rglob("*"))]
    assert [path for path in written if PASSWORD.encode() in path.read_bytes()] == []
