"""Files, drop folders and exports on real SFTP, S3 and HTTPS servers."""

import hashlib
import io
import json
import os
import random
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dwtools as dw
from tests.support.databases import unique_name
from tests.support.file_servers import cutting
from tests.support.helpers import counts, frame
from tests.support.servers import PASSWORD

MANY = ("id,v\n" + "".join(f"{i},{random.Random(i).random()}\n" for i in range(9000))).encode()


@pytest.fixture(autouse=True)
def _no_waits(monkeypatch):
    monkeypatch.setattr("dwtools.places.server._FIRST_WAIT", 0)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class Folder:
    """What a server holds, as its owner sees it."""

    def __init__(self, path):
        self.path = path

    def put(self, name, content):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_bytes(content)
        os.utime(self.path / name, (time.time() - 60,) * 2)

    def get(self, name):
        return (self.path / name).read_bytes()

    def names(self):
        return sorted(str(path.relative_to(self.path)) for path in self.path.rglob("*") if path.is_file())


class Bucket:
    def __init__(self, endpoint):
        import boto3

        self.name = unique_name().replace("_", "")
        self.s3 = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="a", aws_secret_access_key="b"
        )
        self.s3.create_bucket(Bucket=self.name)

    def put(self, name, content):
        self.s3.put_object(Bucket=self.name, Key=name, Body=content)

    def get(self, name):
        return self.s3.get_object(Bucket=self.name, Key=name)["Body"].read()

    def names(self):
        return sorted(each["Key"] for each in self.s3.list_objects_v2(Bucket=self.name)["Contents"] if each["Size"])


@pytest.fixture
def connect(write):
    return lambda url: write("params/connections.yml", f'clinic: "{url}"\n')


@pytest.fixture(params=["sftp", "https", pytest.param("s3", marks=pytest.mark.thorough)])
def place(request, tmp_path, connect):
    """The connection `clinic`, to each kind of server."""
    if request.param == "sftp":
        found = Folder(tmp_path / "server")
        connect(request.getfixturevalue("sshd").url(found.path))
    elif request.param == "https":
        web = request.getfixturevalue("web")
        found = Folder(web.folder)
        connect(f"{web.url}?ca_file={web.ca_file}&bearer_token={PASSWORD}")
    else:
        found = Bucket(endpoint := request.getfixturevalue("moto"))
        connect(f"s3://key:{PASSWORD}@{found.name}?endpoint={endpoint}")
    found.kind = request.param
    return found


def rows(source):
    return [tuple(row.values()) for row in dw.read(source).to_arrow().to_pylist()]


def test_files_patterns_and_parquet_folders(place):
    place.put("out/a 1%.csv", b"id,v\n1,x\n")
    place.put("out/B2.CSV", b"v,id\ny,2\n")
    place.put("out/B3.csv.part", b"v,id\nz,3\n")
    for site in ("007", "012"):
        pq.write_table(pa.table({"id": [int(site)]}), part := io.BytesIO())
        place.put(f"sales.parquet/site={site}/part-0.parquet", part.getvalue())
    assert rows("clinic:out/B2.CSV") == [("y", 2)]
    assert rows("clinic:out/*.csv") == [(1, "x"), (2, "y")]
    assert rows("clinic:sales.parquet/") == [(7, "007"), (12, "012")]
    with pytest.raises(dw.ConfigError, match=r"There is no file c\.csv in \w+://") as refusal:
        rows("clinic:out/c.csv")
    assert PASSWORD not in str(refusal.value)
    with pytest.raises(dw.ConfigError, match="within its folder"):
        dw.read("clinic:../a.csv")


def test_a_drop_folder_with_control_files(place, duck):
    def load():
        return dw.load("clinic:in/", duck.table("t"), key="id", missing="keep", control=".ctl")

    place.put("in/day2.csv", b"id,v\n1,a\n2,b\n")
    place.put("in/day2.ctl", b"RECORD_COUNT=2\n")
    place.put("in/day10.csv", b"id,v\n2,c\n")
    with pytest.raises(dw.DataError, match=r"day10\.csv has no control file"):
        load()
    assert duck.rows("SELECT id, v FROM t") == [(1, "a"), (2, "b")]
    place.put("in/day10.ctl", b"day10.csv|1\n")
    assert counts(load()) == {"updated": 1}
    idle = load()
    assert (idle.read, idle.ok) == (0, True)
    assert duck.rows("SELECT id, v FROM t") == [(1, "a"), (2, "c")]
    folder = "in" if place.kind == "https" else "in/archive"
    assert place.names() == [f"{folder}/day{n}.{end}" for n in (10, 2) for end in ("csv", "ctl")]


def test_exports(place):
    place.put("other.txt", b"x")
    for value in ("a", "b"):
        sent = dw.propagate(frame((1, value)), "clinic:to/lab/t.csv")
    assert place.get("to/lab/t.csv") == b"id,v\n1,b\n"
    assert json.loads(place.get("to/lab/t.csv.control.json"))["sha256"] == hashlib.sha256(b"id,v\n1,b\n").hexdigest()
    assert PASSWORD not in json.dumps(sent.to_dict()) + sent._repr_html_()
    dw.read("clinic:to/lab/t.csv").export("clinic:to/t.parquet")
    assert pq.read_table(io.BytesIO(place.get("to/t.parquet"))).to_pylist() == [{"id": 1, "v": "b"}]
    assert place.names() == ["other.txt", "to/lab/t.csv", "to/lab/t.csv.control.json", "to/t.parquet"]
    with pytest.raises(dw.ConfigError, match="does not encrypt"):
        dw.propagate(frame((1, "a")), "clinic:t.csv.pgp", format="csv")


def test_a_url_takes_its_login_from_the_connections(sshd, connect, tmp_path):
    Folder(tmp_path).put("a.csv", b"id,v\n1,x\n")
    connect(sshd.url())
    assert rows(f"sftp://127.0.0.1{tmp_path}/a.csv") == [(1, "x")]
    assert dw.source(f"sftp://127.0.0.1{tmp_path}/a.csv").count() == 1
    with pytest.raises(dw.ConfigError, match="file server, and no database"):
        dw.connect("clinic")


def test_host_keys_and_logins_are_checked(sshd, connect, tmp_path, write, monkeypatch):
    def read(url):
        connect(url)
        return rows("clinic:a.csv")

    def trust(key):
        public = (sshd.folder / f"{key}.pub").read_text()
        write(".ssh/known_hosts", f"@cert-authority * {public}[127.0.0.1]:{sshd.port} {public}")

    monkeypatch.setenv("HOME", str(tmp_path))
    Folder(tmp_path).put("a.csv", b"id,v\n1,x\n")
    with pytest.raises(dw.ConfigError, match="not among the known hosts") as refusal:
        read(sshd.url(tmp_path, host_key=None))
    assert sshd.fingerprint() in str(refusal.value)
    with pytest.raises(dw.ConfigError, match="may be another server"):
        read(sshd.url(tmp_path, host_key="stranger"))
    trust("stranger")
    with pytest.raises(dw.ConfigError, match="may be another server"):
        read(sshd.url(tmp_path, host_key=None))
    trust("host")
    assert read(sshd.url(tmp_path, host_key=None)) == [(1, "x")]
    with pytest.raises(dw.EngineError, match="refused the login"):
        read(sshd.url(tmp_path, key="stranger"))


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["sftp", "s3"], indirect=True)
def test_a_cut_transfer_changes_nothing(place, duck, request):
    place.put("a.csv", MANY)
    dw.load("clinic:a.csv", duck.table("t"), key="id")
    port = request.getfixturevalue("sshd").port if place.kind == "sftp" else request.getfixturevalue("moto")[17:]
    connections = Path("params/connections.yml")
    with cutting(int(port), after=len(MANY) * 3 // 4) as relay:
        connections.write_text(connections.read_text().replace(f":{port}", f":{relay}"))
        with pytest.raises(dw.TransientError, match="cut"):
            dw.load("clinic:a.csv", duck.table("t"), key="id", missing="delete")
    assert duck.value("SELECT count(*) FROM t") == 9000


@pytest.mark.thorough
@pytest.mark.parametrize("place", ["sftp"], indirect=True)
def test_an_upload_that_is_going_on_is_waited_for(place):
    place.put("a.csv", b"")
    (place.path / "a.csv").write_bytes(b"id,v\n1,x\n")
    threading.Timer(1.5, (place.path / "a.csv").write_bytes, [b"id,v\n1,x\n2,y\n"]).start()
    assert rows("clinic:a.csv") == [(1, "x"), (2, "y")]


@pytest.mark.parametrize("place", ["sftp"], indirect=True)
def test_a_read_only_drop_folder_keeps_its_files(place, sshd, connect, duck):
    connect(sshd.url(place.path) + "&read_only=true")
    for day, value, inserted in ((1, b"a", 1), (2, b"a", 1), (2, b"a", 0), (2, b"b", 1), (2, b"b", 0)):
        place.put(f"in/{day}.csv", b"v\n%s\n" % value)
        assert dw.load("clinic:in/", duck.table("t"), missing="keep", repeats="new").inserted == inserted
    place.put("in/1.csv", b"v\nc\n")
    stale = dw.load("clinic:in/", duck.table("t"), missing="keep", repeats="new")
    assert "could repeat rows or undo later files" in stale.attention[0]
    assert place.names() == ["in/1.csv", "in/2.csv"]
    assert duck.rows("SELECT v FROM t") == [("a",), ("a",), ("b",)]
    with pytest.raises(dw.ConfigError, match="read_only"):
        dw.propagate(frame((1, "a")), "clinic:t.csv")


@pytest.mark.parametrize("place", ["https"], indirect=True)
def test_a_throttled_or_cut_reply_is_asked_for_again_and_never_read_in_part(place, web, duck):
    place.put("a.csv", MANY)
    web.faults += [(429, {"Retry-After": "0"}), "cut", (503, {})]
    assert dw.load("clinic:a.csv", duck.table("t"), key="id").inserted == 9000
    assert {login for _, login in web.requests} == {f"Bearer {PASSWORD}"}
    for faults, error, message in [
        (["cut"] * 4, dw.TransientError, "transfer was cut"),
        ([(429, {"Retry-After": "3600"})], dw.TransientError, "status 429"),
        (["unsized"], dw.DataError, "without its length"),
        ([(206, {})], dw.EngineError, "status 206"),
        ([(403, {})], dw.EngineError, "refused access"),
    ]:
        web.faults += faults
        with pytest.raises(error, match=message):
            dw.load("clinic:a.csv", duck.table("t"), key="id", missing="delete", max_delete=1)
        assert web.faults == []
    assert duck.value("SELECT count(*) FROM t") == 9000


def test_certificates_redirects_and_secrets_in_urls(web, write, connect):
    write("site/a.csv", "id,v\n1,x\n")
    with pytest.raises(dw.ConfigError, match=r"certificate .* is not trusted") as refusal:
        rows(f"{web.url}/a.csv?sig={PASSWORD}")
    assert PASSWORD not in str(refusal.value)
    connect(f"https://etl:{PASSWORD}@{web.url[8:]}?ca_file={web.ca_file}")
    assert rows(f"{web.url}/a.csv?sig=a%2Fb") == [(1, "x")]
    assert web.requests.pop()[0] == "/a.csv?sig=a%2Fb"

    elsewhere = web.url.replace("127.0.0.1", "localhost")
    web.faults.append((302, {"Location": f"{elsewhere}/a.csv"}))
    with pytest.raises(dw.ConfigError, match="redirects to localhost, which you have not named"):
        rows("clinic:b.csv")
    assert [path for path, _ in web.requests] == ["/b.csv"]
    with Path("params/connections.yml").open("a") as file:
        file.write(f"mirror: {elsewhere}\n")
    web.faults.append((302, {"Location": f"{elsewhere}/a.csv"}))
    assert rows("clinic:b.csv") == [(1, "x")]
    assert web.requests[-1] == ("/a.csv", None)  # the login stays with its own host
    with pytest.raises(dw.ConfigError, match="unencrypted"):
        dw.read(f"http://etl:{PASSWORD}@127.0.0.1:{web.server_port}/a.csv")


def test_a_listed_name_cannot_lead_out_of_its_folder(web, connect, duck):
    connect(f"{web.url}?ca_file={web.ca_file}")
    web.pages = lambda path: b'<a href="x%2F..%2F..%2Fa.csv">a</a>' if path == "/in/" else None
    with pytest.raises(dw.DataError, match="would lead out"):
        dw.load("clinic:in/", duck.table("t"), key="id")


def test_s3_needs_a_login(monkeypatch, web):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    with pytest.raises(dw.ConfigError, match="There is no login for s3://b"):
        rows(f"s3://b/a.csv?endpoint={web.url}")


def test_every_link_of_an_index_page_is_read(web, connect, write):
    connect(f"{web.url}?ca_file={web.ca_file}")
    for number, name in enumerate(["o'neil", "q", "R&D", "t10:30"]):
        write(f"site/p/{name}.csv", f"id\n{number}\n")
    links = [
        '"o\'neil.csv"',
        "q.csv?download=1",
        '"/p/R&amp;D.csv"',
        '"./t10:30.csv"',
        '"../x.csv"',
        "http://[a]/",
        '"?C=N"',
    ]
    web.pages = lambda path: "".join(f"<a href={link}>a</a>" for link in links).encode() if path == "/p/" else None
    assert rows("clinic:p/*.csv") == [(0,), (1,), (2,), (3,)]
    web.pages = lambda path: b"<form>Please log in</form>"
    with pytest.raises(dw.EngineError, match="such as a login page"):
        rows("clinic:p/*.csv")


def test_a_plan_cannot_hold_a_signed_link(write):
    write("params/plan.yml", 'warehouse: wh.duckdb\ntables: {t: {from: "https://127.0.0.1:1/a.csv?v=1&sig=canary"}}')
    with pytest.raises(dw.ConfigError, match="holds a password") as refusal:
        dw.read_plan()
    assert "canary" not in str(refusal.value)


def test_a_changed_old_snapshot_does_not_undo_a_later_one(web, connect, write, duck):
    connect(f"{web.url}?ca_file={web.ca_file}")
    write("site/in/1.csv", "id,v\n1,a\n"), write("site/in/2.csv", "id,v\n1,b\n2,b\n")
    assert dw.load("clinic:in/", duck.table("t"), key="id", missing="delete").ok
    write("site/in/1.csv", "id,v\n1,a\n3,a\n")
    assert not dw.load("clinic:in/", duck.table("t"), key="id", missing="delete").ok
    assert duck.rows("SELECT id, v FROM t") == [(1, "b"), (2, "b")]
