"""Workbooks."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import python_calamine as calamine
from xlsxwriter.utility import xl_rowcol_to_cell

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find, suggest
from dwtools.dialects import Workspace
from dwtools.dialects.values import to_text
from dwtools.tables.conversion.text import FRACTIONS, MIXED, STRINGS
from dwtools.tables.files import grid
from dwtools.tables.files.compression import check_workbook_size
from dwtools.tables.files.layout.header import find_layout
from dwtools.tables.files.layout.trimming import trim
from dwtools.tables.files.misnamed import is_encrypted_workbook, refuse_document
from dwtools.tables.files.options import SAMPLE_ROWS, FileOptions
from dwtools.tables.files.workbooks import opendocument
from dwtools.tables.files.workbooks.markup import read_markup
from dwtools.tables.files.workbooks.masks import masked
from dwtools.tables.staged import Staged

_ERROR_CODE = re.compile(r"#(N/A|DIV/0!|NAME\?|GETTING_DATA|[A-Z]+!)")  # any other text may be a value


@contextmanager
def _opened(path: Path) -> Iterator[calamine.CalamineWorkbook]:
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            yield workbook
    except calamine.CalamineError as error:  # whose message may quote a cell
        if isinstance(error, calamine.PasswordError) or is_encrypted_workbook(path):
            raise DataError(f"{path.name} is protected by a password. Save a copy without one.") from None
        refuse_document(path.name, path)
        raise DataError(
            f"{path.name} is not a readable workbook. If it is damaged or cut short, export it again. If it is text, "
            "set format='csv'."
        ) from None


def sheets_with(path: Path, is_header: Callable[[list[str]], bool]) -> dict[str, int]:
    """Return the sheets that have a row which `is_header` accepts, each with that row's number."""
    with _opened(path) as workbook:
        return _headers(workbook, _names(workbook), is_header)


def _names(workbook: calamine.CalamineWorkbook, only_visible: bool = False) -> list[str]:
    sheets = (s for s in workbook.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet)
    return [s.name for s in sheets if s.visible == calamine.SheetVisibleEnum.Visible or not only_visible]


def _headers(
    workbook: calamine.CalamineWorkbook, names: Iterable[str], is_header: Callable[[list[str]], bool]
) -> dict[str, int]:
    found = {}
    for name in names:
        sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
        rows = sheet.to_python(skip_empty_area=False, nrows=SAMPLE_ROWS) if sheet.height else []
        for number, row in enumerate(rows, 1):
            if is_header([_text(cell, ".") or "" for cell in row]):
                found[name] = number
                break
    return found


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    check_workbook_size(path)
    with _opened(path) as workbook:
        sheet = _sheet(workbook, path, options.sheet)
        cells, faults = _cells(path, sheet, options)
        mark = options.decimal or "."
        records = [grid.Record(number, [_text(cell, mark) for cell in row]) for number, row in enumerate(cells, 1)]
        layout = find_layout(path.name, records[: options.sample_rows], options)
        other_sheets = [name for name in _names(workbook) if name != sheet.name]
        if options.sheet is None and layout.header_line:
            _refuse_sheet_with_same_columns(workbook, path, sheet.name, layout)
    if fault := faults.get(layout.header_line - 1):
        raise DataError(f"{path.name}, line {layout.header_line}: {fault}")

    faults = _merged_rows(path, sheet, records, layout.first_row - 1) | faults
    for row, fault in faults.items():
        text = "\t".join(field or "" for field in records[row].fields)
        records[row] = records[row]._replace(problem=fault, text=text)
    table = grid.receive_records(workspace, path.name, layout, records)
    staged = trim(workspace, path.name, table, layout, options, _native_types(cells, layout, faults))

    spelling = replace(grid.spelling_of(options, quotes_everything=True), is_workbook=True)  # a formula's blank is ""
    facts = {"format": "workbook", "sheet": sheet.name} | staged.facts
    if other_sheets:
        facts["other sheets"] = ", ".join(other_sheets)
    return replace(staged, spelling=spelling, facts=facts)


def _refuse_sheet_with_same_columns(
    workbook: calamine.CalamineWorkbook, path: Path, sheet: str, layout: grid.Layout
) -> None:
    """Refuse a workbook whose table may go on in another visible sheet."""
    columns = {name.lower() for name in layout.names} - {""}

    def has_same_columns(row: list[str]) -> bool:
        return {cell.strip().lower() for cell in row} - {""} == columns

    others = [name for name in _names(workbook, only_visible=True) if name != sheet]
    if alike := _headers(workbook, others, has_same_columns):
        raise DataError(
            f"{path.name} has the same columns in the sheets {sheet!r} and {next(iter(alike))!r}, "
            "and only one sheet is read. Choose with sheet=."
        )


def _native_types(cells: Sequence[Sequence[Any]], layout: grid.Layout, faults: Container[int]) -> list[str]:
    """Return what kind of cells each column has, in the rows of data that have no fault."""
    rows = (row for index, row in enumerate(cells) if index + 1 >= layout.first_row and index not in faults)
    return [_native_type(column) for column in zip(*rows, strict=True)]


def _native_type(column: Sequence[Any]) -> str:
    """Return what kind of cells a column has. One that is all text was made so on purpose, as codes are."""
    if all(isinstance(cell, str | None) for cell in column):
        return STRINGS
    if not any(isinstance(cell, float) and not cell.is_integer() for cell in column):
        return ""
    return MIXED if any(isinstance(cell, str) and re.search(r"\d", cell) for cell in column) else FRACTIONS


def _cells(path: Path, sheet: calamine.CalamineSheet, options: FileOptions) -> tuple[list[list[Any]], dict[int, str]]:
    """Return the sheet's values and, by a row's index, why one of its cells has none."""
    cells: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    markup = read_markup(path, sheet.name)
    faults = {}
    for (row, column), mask in markup.masks.items():
        with suppress(IndexError):
            cells[row][column] = masked(cells[row][column], mask)
    uncalculated = opendocument.uncalculated(path, sheet.name) if opendocument.is_ods(path) else markup.uncalculated
    for row, column in uncalculated:
        faults[row] = (
            f"The formula in cell {xl_rowcol_to_cell(row, column)} has never been calculated. "
            "Open the workbook in a spreadsheet program, recalculate it and save it."
        )
    for _ in range(len(cells), max(faults, default=0) + 1):  # such a formula may lie below the last value
        cells.append([None] * len(cells[0]))
    for row, values in enumerate(cells):
        for column, value in enumerate(values):
            if isinstance(value, calamine.CellError) and options.error_cells == "null":
                values[column] = None
            elif isinstance(value, calamine.CellError):
                named = f"the error {value.value}" if _ERROR_CODE.fullmatch(value.value) else "an error"
                faults[row] = (
                    f"Cell {xl_rowcol_to_cell(row, column)} has {named}. "
                    "Correct it, or set error_cells='null' to read such cells as NULL."
                )
            elif isinstance(value, float) and 2**53 < abs(value) < 1e20:  # as long as an identifier
                faults[row] = (
                    f"Cell {xl_rowcol_to_cell(row, column)} has more digits than a workbook's number keeps. "
                    "Format such cells as text, and fill them again."
                )
    return cells, faults


def _sheet(workbook: calamine.CalamineWorkbook, path: Path, wanted: str | None) -> calamine.CalamineSheet:
    """Return the sheet that is asked for, or else the first visible one that holds anything."""
    names = _names(workbook, only_visible=wanted is None)
    if wanted is not None:
        if not (found := find(wanted, names)):
            raise ConfigError(f"{path.name} has no sheet {wanted!r}. {suggest(wanted, names)}", value=wanted)
        names = [found]
    lists_merges = not opendocument.is_ods(path)  # calamine cannot list those of such a file
    sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=lists_merges) for name in names}
    sizes = {name: sheet.height * sheet.width for name, sheet in sheets.items() if sheet.height}
    if not sizes:
        raise DataError(f"{path.name} has no cells to read in {', '.join(names) or 'any visible sheet'}.")
    first = next(iter(sizes))
    largest = max(sizes, key=sizes.__getitem__)
    if sizes[first] * 2 < sizes[largest]:
        raise DataError(
            f"{path.name} starts with a small sheet {first!r}, perhaps a cover for {largest!r}. Choose with sheet=."
        )
    return sheets[first]


def _merged_rows(
    path: Path, sheet: calamine.CalamineSheet, records: Sequence[grid.Record], first_row: int
) -> dict[int, str]:
    """Return, by its index, why each row of data that has a cell merged with one above it is at fault."""
    ranges = opendocument.merged_ranges(path, sheet.name) if opendocument.is_ods(path) else sheet.merged_cell_ranges
    faults: dict[int, str] = {}
    for (top, left), (bottom, right) in ranges:
        if not any(any(record.fields[left : right + 1]) for record in records[top : bottom + 1]):
            continue
        why = f"Cell {xl_rowcol_to_cell(top, left)} is merged with those below it. Unmerge it, and fill each row."
        for row in range(max(top + 1, first_row), min(bottom + 1, len(records))):
            if top >= first_row or any(records[row].fields):  # a header may just be two rows high
                faults.setdefault(row, why)
    return faults


def _text(cell: Any, mark: str) -> str | None:
    if isinstance(cell, calamine.CellError):
        return cell.value
    if isinstance(cell, float):  # every number in a workbook is one
        return format(Decimal(repr(cell)), "f").removesuffix(".0").replace(".", mark)
    return to_text(cell)
