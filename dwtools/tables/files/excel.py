"""Workbooks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import python_calamine as calamine

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find, suggest
from dwtools.dialects import Workspace
from dwtools.dialects.values import to_text
from dwtools.tables.files import grid
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged


@contextmanager
def _opened(path: Path) -> Iterator[calamine.CalamineWorkbook]:
    try:
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as workbook:
            yield workbook
    except calamine.PasswordError:
        raise DataError(f"{path.name} is protected by a password. Save a copy without one.") from None
    except calamine.CalamineError as error:
        raise DataError(f"{path.name} is not a readable workbook ({error}). If it is text, set format='csv'.") from None


def sheets_with(path: Path, is_header: Callable[[list[str]], bool]) -> dict[str, int]:
    """The sheets that have such a header, each with the number of its row."""
    found: dict[str, int] = {}
    with _opened(path) as workbook:
        for name in (s.name for s in workbook.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet):
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=path.suffix.lower() != ".ods")
            rows = sheet.to_python(skip_empty_area=False, nrows=grid.SAMPLE_ROWS)
            if header := next((n for n, row in enumerate(rows, 1) if is_header(list(map(str, row)))), None):
                found[name], spans = header, sheet.merged_cell_ranges or ()
                if tall := [top + 1 for (top, _), (bottom, _) in spans if bottom > top >= header]:
                    raise DataError(
                        f"{path.name}, sheet {name!r}, row {min(tall)}: a cell is merged with those below it, which "
                        "would be read as empty. Unmerge it, and fill each row."
                    )
    return found


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    with _opened(path) as workbook:
        name, cells, unread = _sheet(workbook, path.name, options.sheet)
    mark = options.decimal or "."
    records = [grid.Record(number, [_text(cell, mark) for cell in row]) for number, row in enumerate(cells, 1)]
    layout = grid.find_layout(path.name, records[: (options.header or 0) + grid.SAMPLE_ROWS], options)
    raw, facts = grid.trim(workspace, grid.receive_records(workspace, path.name, layout, records), layout, options)
    # A column whose every cell is text was made so on purpose, as codes are.
    by_column = zip(*cells[layout.first_row - 1 :], strict=True)
    all_text = {
        n for n, column in zip(layout.names, by_column, strict=False) if all(isinstance(c, str | None) for c in column)
    }
    columns = tuple(replace(c, native="string") if c.name in all_text else c for c in raw.columns)
    spelling = grid.spelling_of(options.model_copy(update={"decimal": mark}))
    facts = {"format": "workbook", "sheet": name} | facts | ({"other sheets": ", ".join(unread)} if unread else {})
    return Staged(workspace, path.name, replace(raw, columns=columns), spelling, facts)


def _sheet(workbook: calamine.CalamineWorkbook, label: str, wanted: str | None) -> tuple[str, list[Any], list[str]]:
    """The sheet asked for, else the first visible one that holds anything."""
    names = [s.name for s in workbook.sheets_metadata if s.typ == calamine.SheetTypeEnum.WorkSheet]
    if wanted is None:
        hidden = {s.name for s in workbook.sheets_metadata if s.visible != calamine.SheetVisibleEnum.Visible}
        candidates = [name for name in names if name not in hidden]
    elif found := find(wanted, names):
        candidates = [found]
    else:
        raise ConfigError(f"{label} has no sheet {wanted!r}. {suggest(wanted, names)}")
    sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in candidates}
    if sizes := {name: sheet.height * sheet.width for name, sheet in sheets.items() if sheet.height}:
        first, largest = next(iter(sizes)), max(sizes, key=sizes.__getitem__)
        if sizes[first] * 2 < sizes[largest]:
            raise DataError(
                f"{label} starts with a small sheet {first!r}, perhaps a cover for {largest!r}. Choose with sheet=."
            )
        cells = sheets[first].to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
        return first, cells, [other for other in names if other != first]
    raise DataError(f"{label} has no cells to read in {', '.join(candidates) or 'any visible sheet'}.")


def _text(cell: Any, mark: str) -> str | None:
    if isinstance(cell, calamine.CellError):
        return cell.value
    if isinstance(cell, float):  # every number in a workbook is one
        return format(Decimal(repr(cell)), "f").removesuffix(".0").replace(".", mark)
    return to_text(cell)
