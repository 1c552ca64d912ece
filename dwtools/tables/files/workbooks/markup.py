"""What an .xlsx file says of its cells beside their values, which are all that calamine gives."""

import io
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from xlsxwriter.utility import xl_cell_to_rowcol

from dwtools.tables.files.workbooks.masks import is_mask

Place = tuple[int, int]  # row and column, counting from 0


@dataclass(frozen=True)
class Markup:
    uncalculated: list[Place] = field(default_factory=list)
    masks: dict[Place, str] = field(default_factory=dict)  # formats such as 00000, which make a number a code


def read_markup(path: Path, sheet: str) -> Markup:
    """Return a sheet's markup. A workbook of another format has none."""
    if not zipfile.is_zipfile(path):
        return Markup()
    with zipfile.ZipFile(path) as archive:
        parts = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
        if "xl/workbook.xml" not in parts:
            return Markup()

        def parse(name: str) -> ElementTree.Element:
            return ElementTree.fromstring(archive.read(parts[name]) if name in parts else "<none/>")

        book = parse("xl/workbook.xml")
        masks = _masks(parse("xl/styles.xml"))
        xml = archive.read(parts[_part_of_sheet(book, parse("xl/_rels/workbook.xml.rels"), sheet)])
    has_formulas = re.search(rb"[<:]f[ />]", xml)
    if not masks and not has_formulas:
        return Markup()
    is_stale = any(calc.get("fullCalcOnLoad") in ("1", "true") for calc in book.iterfind("{*}calcPr"))
    return _read_cells(xml, masks, is_stale)


def _part_of_sheet(book: ElementTree.Element, relationships: ElementTree.Element, sheet: str) -> str:
    """Return the name, in lower case, of the archive's member that holds a sheet."""
    entry = next(each for each in book.iterfind("{*}sheets/{*}sheet") if each.get("name") == sheet)
    link = next(value for name, value in entry.items() if name.endswith("}id"))
    target = next(each.attrib["Target"] for each in relationships if each.get("Id") == link)
    return "xl/" + target.lower().removeprefix("/").removeprefix("xl/")


def _read_cells(xml: bytes, masks: dict[str, str], is_stale: bool) -> Markup:
    """Return the markup in a sheet's XML. `is_stale` says that the workbook asks to be calculated on opening."""
    found = Markup()
    row = -1
    for _, element in ElementTree.iterparse(io.BytesIO(xml)):
        if not element.tag.endswith("}row"):
            continue
        row = int(element.get("r", row + 2)) - 1  # a row or a cell without a number follows the one before
        column = -1
        namespace = element.tag.removesuffix("row")
        for cell in element:
            column = xl_cell_to_rowcol(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
            if cell.find(f"{namespace}f") is not None:
                # A program that cannot calculate leaves each result out, or writes 0 and asks for a calculation.
                result = cell.findtext(f"{namespace}v")
                is_left_out = not result and cell.get("t") not in ("str", "inlineStr")
                if is_left_out or (is_stale and result == "0"):
                    found.uncalculated.append((row, column))
            if mask := masks.get(cell.get("s", "")):
                found.masks[row, column] = mask
        element.clear()
    return found


def _masks(styles: ElementTree.Element) -> dict[str, str]:
    """Return the number formats that make a number a code, by their style's number."""
    formats = styles.iterfind("{*}numFmts/{*}numFmt")
    codes = {entry.get("numFmtId"): entry.get("formatCode", "") for entry in formats}
    used = (codes.get(style.get("numFmtId"), "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(number): code for number, code in enumerate(used) if is_mask(code)}
