"""What an .ods file says of its cells beside their values, which are all that calamine gives."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from dwtools.tables.files.workbooks.markup import Place

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
_CONTENT = "content.xml"


def is_ods(path: Path) -> bool:
    """Return whether a workbook is in this format, whatever its name."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return _CONTENT in archive.namelist()


def merged_ranges(path: Path, sheet: str) -> list[tuple[Place, Place]]:
    """Return the first and the last cell of each range that is merged over several rows."""
    return [
        ((top, left), (top + _count(cell, "rows-spanned") - 1, left + _count(cell, "columns-spanned") - 1))
        for (top, left), cell in _cells_with("number-rows-spanned", path, sheet)
        if _count(cell, "rows-spanned") > 1
    ]


def uncalculated(path: Path, sheet: str) -> list[Place]:
    """Return the cells whose formula has no result. An empty one is stored as an empty paragraph."""
    formulas = _cells_with("formula", path, sheet)
    return [place for place, cell in formulas if _VALUE_TYPE not in cell.attrib and len(cell) == 0]


def _cells_with(attribute: str, path: Path, sheet: str) -> Iterator[tuple[Place, ElementTree.Element]]:
    with zipfile.ZipFile(path) as archive:
        xml = archive.read(_CONTENT)
    if f":{attribute}".encode() not in xml:
        return
    tables = ElementTree.fromstring(xml).iter(f"{_TABLE}table")
    table = next(table for table in tables if table.get(f"{_TABLE}name") == sheet)
    top = 0
    for row in table.iter(f"{_TABLE}table-row"):
        left = 0
        for cell in row:
            if f"{_TABLE}{attribute}" in cell.attrib:
                yield (top, left), cell
            left += _count(cell, "columns-repeated")
        top += _count(row, "rows-repeated")


def _count(element: ElementTree.Element, name: str) -> int:
    return int(element.get(f"{_TABLE}number-{name}", 1))
