"""What an .xlsx file says of its cells beside their values, which are all that calamine gives."""

import io
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from xlsxwriter.utility import xl_cell_to_rowcol

Place = tuple[int, int]  # row and column, counting from 0


@dataclass(frozen=True)
class Markup:
    uncalculated: list[Place] = field(default_factory=list)
    masks: dict[Place, str] = field(default_factory=dict)  # formats such as 00000, which make a number a code


def read_markup(path: Path, sheet: str) -> Markup:
    found = Markup()
    if not zipfile.is_zipfile(path):
        return found
    with zipfile.ZipFile(path) as archive:
        parts = {name.lower().replace("\\", "/"): name for name in archive.namelist()}
        if "xl/workbook.xml" not in parts:  # another format
            return found

        def part(name: str) -> ElementTree.Element:
            return ElementTree.fromstring(archive.read(parts[name]) if name in parts else "<none/>")

        book = part("xl/workbook.xml")
        masks = _masks(part("xl/styles.xml"))
        own = next(entry for entry in book.iterfind("{*}sheets/{*}sheet") if entry.get("name") == sheet)
        link = next(value for name, value in own.items() if name.endswith("}id"))
        target = next(r.attrib["Target"] for r in part("xl/_rels/workbook.xml.rels") if r.get("Id") == link)
        xml = archive.read(parts["xl/" + target.lower().removeprefix("/").removeprefix("xl/")])
    if not masks and not re.search(rb"[<:]f[ />]", xml):
        return found
    # A program that cannot calculate leaves each result out or writes 0, and asks for a calculation on opening.
    is_stale = any(calc.get("fullCalcOnLoad") in ("1", "true") for calc in book.iterfind("{*}calcPr"))
    row = -1
    for _, element in ElementTree.iterparse(io.BytesIO(xml)):
        if not element.tag.endswith("}row"):
            continue
        row = int(element.get("r", row + 2)) - 1
        column = -1
        space = element.tag.removesuffix("row")
        for cell in element:
            column = xl_cell_to_rowcol(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
            if cell.find(f"{space}f") is not None:
                result = cell.findtext(f"{space}v")
                if (not result and cell.get("t") not in ("str", "inlineStr")) or (is_stale and result == "0"):
                    found.uncalculated.append((row, column))
            if mask := masks.get(cell.get("s", "")):
                found.masks[row, column] = mask
        element.clear()
    return found


def _masks(styles: ElementTree.Element) -> dict[str, str]:
    """By a style's number, its format, where that is three zeros or more, and dashes."""
    formats = styles.iterfind("{*}numFmts/{*}numFmt")
    codes = {entry.get("numFmtId"): re.sub(r'[\\"]', "", entry.get("formatCode", "")) for entry in formats}
    used = (codes.get(style.get("numFmtId"), "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {str(number): code for number, code in enumerate(used) if re.fullmatch(r"0(-?0){2,}", code)}
