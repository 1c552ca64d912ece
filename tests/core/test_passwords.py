"""A password may hold any character, and is masked wherever it can be recognised."""

import json
import os
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner

import dwtools as dw
from dwtools.cli import commands
from dwtools.core.address import hide_passwords, holds_password
from dwtools.governance.backup.project import copy_project
from tests.support.helpers import frame

ODD = [f"canary{mark}canary" for mark in ("/", ",", " ", "'", "@", "?", "#", ":", ";", "%2F", "{", "@/ ")]
ODD += ["/canary", "12/canary", "12#canary", "1;canary", "12?canary", "$canary/x", "{canary"]


def notebook(*lines):
    return json.dumps({"cells": [{"source": list(lines)}]})


@pytest.mark.parametrize("password", ODD)
def test_a_backup_masks_a_urls_password(write, tmp_path, password):
    url = f"postgresql+psycopg://etl:{password}@db:5432/ehr"
    texts = {
        "notebooks/n.ipynb": notebook(f'dw.connect("{url}"); tell("ann@example.org")'),
        "notebooks/n.py": f'URL = "{url}"  # ask ann@example.org\n',
        "params/plan.yml": f"warehouse: {url}\nowner: ann@example.org\n",
    }
    if " " not in password:
        texts["params/notes.txt"] = f"Use {url} or ask ann@example.org.\n"
    for name, text in texts.items():
        write(name, text)
    copy_project(tmp_path, [], tmp_path / "out")
    copied = {name: (tmp_path / "out" / name).read_text() for name in texts}
    assert copied == {name: text.replace(password, "***") for name, text in texts.items()}


def test_a_backup_masks_logins_and_leaves_what_is_no_password(write, tmp_path):
    typed = [
        'smtp.login("etl", "canary")',
        "ftp.login(user, 'canary')",
        'requests.get(url, auth=("etl", "canary"))',
        'headers = {"Authorization": "Bearer canarycanary"}',
    ]
    kept = [
        'smtp.login("etl", os.environ["SMTP"])',
        'url = "postgresql://etl:" + asked + "@db/ehr"',
        'url = f"postgresql://etl:{asked}@db/ehr"',
        'get("https://example.org:8443/users/@ann")',
        'both = ["postgresql://db:5432/ehr", "ann@example.org"]',
        'connect("trino://db:8080/lake/s?user=ann@example.org")',
    ]
    write("notebooks/n.py", "\n".join([*typed, *kept]))
    write("params/connector.properties", "database.user=etl\ndatabase.password=a canary\n")
    write("params/connector.json", '{"database.password": "canary"}')
    write("params/.pgpass", "db:5432:ehr:etl:canary\n")
    _, left_out = copy_project(tmp_path, [], tmp_path / "out")
    masked = [line.replace("canarycanary", "***").replace("canary", "***") for line in typed]
    assert Path("out/notebooks/n.py").read_text().splitlines() == [*masked, *kept]
    assert Path("out/params/connector.properties").read_text() == "database.user=etl\ndatabase.password=***\n"
    assert Path("out/params/connector.json").read_text() == '{"database.password": "***"}'
    assert left_out == ["Left out, since it is for secrets: params/.pgpass."]


def test_a_backup_claims_no_more_than_is_true_and_is_closed_to_others(duck, write):
    write("notebooks/n.ipynb", notebook('sign_in("etl", "canary")'))
    dw.load(frame((1, "a")), duck.table("t"), key="id")
    before = os.umask(0)
    try:
        Path("backups").mkdir()
        made = dw.backup(warehouse=duck.dw, manifest="kept/manifest.json")
        dw.restore(made.folder, project="restored")
    finally:
        os.umask(before)
    assert "canary" in (made.folder / "project/notebooks/n.ipynb").read_text()
    assert "may still be in the project's files" in made.notes[-1]
    paths = [Path("backups"), Path("kept/manifest.json"), Path("restored"), *Path("restored").rglob("*")]
    paths += [made.folder, *made.folder.rglob("*")]
    assert [path for path in paths if path.stat().st_mode & stat.S_IRWXO] == []
    assert stat.S_IMODE(made.folder.stat().st_mode) == 0o700


@pytest.mark.parametrize("password", ODD)
def test_errors_and_reports_mask_a_urls_password(password):
    url = f"postgresql://etl:{password}@db:5432/ehr"
    if password != "12/canary":
        assert (
            hide_passwords(f"Cannot reach '{url}' today.") == "Cannot reach 'postgresql://etl:***@db:5432/ehr' today."
        )
    assert "canary" not in hide_passwords(url)
    assert holds_password(url)


@pytest.mark.parametrize(
    "text",
    [
        "DRIVER=x;PWD={a}}canary};UID=etl",
        'connect(password="a canary")',
        "PASSWORD = 'a canary'",
        "{'password': 'a canary'}",
        "trino://etl@db/lake?access_token=canary",
        'smtp.login("etl", "canary")',
    ],
)
def test_other_spellings_of_a_password_are_masked(text):
    assert "canary" not in hide_passwords(text)


@pytest.mark.parametrize("place", ["db", "db/ehr", "db/people.csv"])
@pytest.mark.parametrize("password", ["canary", "canary/canary", "canary canary"])
def test_a_url_in_the_wrong_place_is_not_quoted(duck, password, place):
    url = f"postgresql://etl:{password}@{place}"
    dw.load(frame((1, "a")), duck.table("other"))
    for call in (
        lambda: dw.read(url).to_arrow(),
        lambda: dw.load(url, duck.table("t")),
        lambda: dw.load(url + "/", duck.table("t")),
        lambda: dw.read_plan(url),
    ):
        with pytest.raises(dw.Error) as raised:
            call()
        assert "canary" not in str(raised.value)
    assert "canary" not in repr(duck.run("SELECT * FROM dw_loads"))
    said = CliRunner().invoke(commands, ["verify-backup", url])
    assert "canary" not in f"{said.output} {said.exception}"
