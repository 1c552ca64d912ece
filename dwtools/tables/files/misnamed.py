"""Saying what a file is, where that is not what its name says."""

import re
from pathlib import Path

from dwtools.core.errors import DataError

_DOCUMENTS = {
    rb"<(!doctype html|html|head|body|table|meta)[\s>]": (
        "a web page. If a download gave a page for signing in, fetch it again. If the page has your table, open it in "
        "a spreadsheet program and save it as .xlsx"
    ),
    rb"<\?xml\s": "XML. Set format='xml' or, if it is a workbook, open it and save it as .xlsx",
    rb'(\[\s*)?\{\s*"[^"\n]*"\s*:': "JSON. If it holds your rows, set format='json'. If not, fetch it again",
    rb"%PDF-": "a PDF document. Ask for its table as CSV or .xlsx",
}
_COMPOUND_FILE = bytes.fromhex("d0cf11e0a1b11ae1")


def refuse_document(label: str, path: Path) -> None:
    """Refuse a file that starts as a web page or another document does."""
    with path.open("rb") as file:
        start = file.read(1024).removeprefix("\ufeff".encode()).lstrip()
    for pattern, what in _DOCUMENTS.items():
        if re.match(pattern, start, re.IGNORECASE):
            raise DataError(f"{label} is {what}.") from None


def is_encrypted_workbook(path: Path) -> bool:
    """Return whether a file is the container in which Office keeps a workbook that has a password."""
    content = path.read_bytes()
    return content.startswith(_COMPOUND_FILE) and "EncryptedPackage".encode("utf-16-le") in content
