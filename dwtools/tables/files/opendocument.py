"""The merged cells of an .ods file, which calamine does not give."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from dwtools.tables.files.markup import Place

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def merged_ranges(path: Path, sheet: str) -> list[tuple[Place, Place]]:
    """Return the first and the last cell of each range that is merged over several rows."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        xml = archive.read("content.xml") if "content.xml" in archive.namelist() else b""  # it may be misnamed
    if b"number-rows-spanned" not in xml:
        return []
    tables = ElementTree.fromstring(xml).iter(f"{_TABLE}table")
    return list(_ranges(next(table for table in tables if table.get(f"{_TABLE}name") == sheet)))


def _ranges(table: ElementTree.Element) -> Iterator[tuple[Place, Place]]:
    top = 0
    for row in table.iter(f"{_TABLE}table-row"):
        left = 0
        for cell in row:
            if (height := _count(cell, "rows-spanned")) > 1:
                yield (top, left), (top + height - 1, left + _count(cell, "columns-spanned") - 1)
            left += _count(cell, "columns-repeated")
        top += _count(row, "rows-repeated")


def _count(element: ElementTree.Element, name: str) -> int:
    return int(element.get(f"{_TABLE}number-{name}", 1))
