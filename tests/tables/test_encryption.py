"""PGP files, and zip archives with a password."""

import gzip

import pytest
import pyzipper

import dwtools as dw
from tests.support.servers import PASSWORD

CSV = ("id,v\n" + "".join(f"{i},{i * 7919 % 1000}\n" for i in range(5000))).encode()


def test_pgp(gpg, write):
    for name, content in {
        "a.csv.pgp": gpg(CSV),
        "a.csv.gz.GPG": gpg(gzip.compress(CSV), "--symmetric", "--s2k-count=65536"),
        "a.csv.asc": gpg(CSV, "--armor", "--sign", "--encrypt", "--recipient", "etl"),
    }.items():
        assert dw.read(write(name, content), passphrase="${PGP}").count() == 5000
        with pytest.raises(dw.ConfigError, match="cannot be decrypted with your keys"):
            dw.read(name).count()


def test_a_pgp_file_that_is_cut_altered_or_clear_is_refused(gpg, write):
    whole = gpg(CSV, "--compress-algo=none", "--encrypt", "--recipient", "etl")
    for content in (whole[:-100], whole[:9000] + bytes([whole[9000] ^ 1]) + whole[9001:], CSV, gpg(CSV, "--sign")):
        with pytest.raises(dw.DataError, match="damaged, cut short or not encrypted"):
            dw.read(write("a.csv.pgp", content), passphrase="${PGP}").count()


def test_a_zip_with_a_password(monkeypatch):
    with pyzipper.AESZipFile("a.zip", "w", encryption=pyzipper.WZ_AES) as archive:
        archive.setpassword(PASSWORD.encode())
        archive.writestr("a.csv", CSV)
    monkeypatch.setenv("ZIP", PASSWORD)
    assert dw.read("a.zip", passphrase="${ZIP}").count() == 5000
    monkeypatch.setenv("ZIP", "other")
    with pytest.raises(dw.ConfigError, match="is not the password"):
        dw.read("a.zip", passphrase="${ZIP}").count()
    with pytest.raises(dw.ConfigError, match="environment variable") as refusal:
        dw.read("a.zip", passphrase=PASSWORD)
    assert PASSWORD not in str(refusal.value)
