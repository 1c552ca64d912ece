"""Files as tables."""

import gzip
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, DataError
from dwtools.dialects import Workspace
from dwtools.tables.files import delimited, excel, fixed, jsonl, parquet, parts
from dwtools.tables.files.nulls import with_nulls
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.writers import stamp
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading, Table

_TEXT = {"encoding", "date_order", "date_format", "first_year", "decimal", "nulls"}
_GRID = {"header", "first_row", "footer"}


class _Format(NamedTuple):
    stage: Callable[[Workspace, Path, FileOptions], Staged]
    suffixes: set[str]
    options: set[str]  # those that apply to it


_FORMATS = {
    "csv": _Format(
        delimited.stage,
        {".csv", ".tsv", ".tab", ".psv", ".txt", ".dat"},
        {*_TEXT, *_GRID, "delimiter", "quote", "escape", "short_rows"},
    ),
    "fixed": _Format(fixed.stage, set(), {*_TEXT, "positions", "first_row", "footer"}),
    "jsonl": _Format(jsonl.stage, {".jsonl", ".ndjson"}, _TEXT - {"decimal"}),
    "excel": _Format(
        excel.stage,
        {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"},
        {*_TEXT, *_GRID, "sheet", "error_cells"} - {"encoding"},
    ),
    "parquet": _Format(parquet.stage, {".parquet", ".pq"}, set()),
}


def format_of(name: str) -> str | None:
    """Return the format that a file's name shows."""
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    return next((format for format in _FORMATS if suffix in _FORMATS[format].suffixes), None)


def options_of_other_formats(name: str) -> set[str]:
    """Return the options that cannot apply to a file of this name. There are none if its suffix tells no format."""
    shown = format_of(name)
    if not shown:
        return set()
    possible = ["csv", "fixed"] if shown == "csv" else [shown]
    every = {option for format in _FORMATS.values() for option in format.options}
    return every.difference(*(_FORMATS[format].options for format in possible))


@contextmanager
def reading_file(path: Path, label: str, format: str) -> Iterator[None]:
    """Within the block, turn a failure to read a file into an error that names the file and the next step."""
    try:
        yield
    except FileNotFoundError:
        raise ConfigError(
            f"There is no file {label} in {hide_passwords(str(path.parent))}. Check the path.",
            option="from",
            value=label,
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise DataError(f"{label} is not a whole gzip file. It may have been cut short: fetch it again.") from None
    except (OSError, OverflowError, pa.ArrowException) as error:  # Arrow's messages may quote a value
        reason = getattr(error, "strerror", None) or parquet.DAMAGED
        raise DataError(f"{label} cannot be read as {format}: {reason}") from None


class File(Table):
    """One file, or a folder of Parquet files that are one table."""

    def __init__(
        self, path: Path, folder: Path | None, label: str, format: str, options: FileOptions, is_arrival: bool
    ) -> None:
        self.path = path
        self.folder = folder  # if it is one
        self.label = label
        self.format = format
        self.options = options
        self.types = options.types
        self.is_arrival = is_arrival  # a drop folder knows it to be a new delivery

    @classmethod
    def at(cls, path: str | os.PathLike[str], options: FileOptions, is_arrival: bool = False) -> "File":
        """Return the file or folder at a path, once its format is known and the options are seen to suit that."""
        if "://" in os.fspath(path):
            raise ConfigError("A URL is not a file. For a database, use dw.connect(name).table(...).")
        absolute = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (never raises)
        label = hide_passwords(absolute.name)
        with reading_file(absolute, label, "a file"):
            folder = parts.folder_of(absolute)
            format_shown = _format_shown(absolute, folder)
        if folder:
            label = hide_passwords(folder.name) + "/"
        format = _choose_format(label, options, format_shown, is_folder=folder is not None)
        _check_options(label, format, options)
        return cls(absolute, folder, label, format, options, is_arrival)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        with reading_file(self.path, self.label, self.format):
            if not self.folder and not self.path.stat().st_size:
                raise DataError(f"{self.label} is empty, as a failed export would leave it. Export it again.")
            yield

    @property
    def file_options(self) -> dict[str, Any]:
        return self.options.model_dump(mode="json", exclude_defaults=True, exclude={"types"})

    def headers(self, workspace: Workspace, is_header: Callable[[list[str]], bool]) -> dict[str | None, int]:
        """Return, by sheet, the line of the first row that `is_header` accepts. A CSV file is one unnamed sheet."""
        with self._errors():
            if self.format == "excel":
                return dict(excel.sheets_with(self.path, is_header).items())
            if self.format != "csv":
                return {}
            line = delimited.header_line(workspace, self.path, self.options.encoding, is_header)
            return {None: line} if line else {}

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with self._errors():
            before = self._stamps()
            staged = self._stage(workspace, in_place)
            if self._stamps() != before:
                raise DataError(f"{self.label} changed while it was read. Run again when it has been written.")
        yield Reading.of(replace(staged, declared=self.declared(staged.names), is_arrival=self.is_arrival))

    def _stamps(self) -> dict[Path, tuple[int, ...]]:
        paths = [part.path for part in self._parts()] if self.folder else [self.path]
        return {path: stamp(path) for path in paths}

    def _parts(self) -> list[parts.Part]:
        if self.format != "parquet":
            raise ConfigError(f"{self.label} is a folder, and only one of Parquet files is a table. Name one file.")
        return parts.list_parts(self.path, self.label)

    def _stage(self, workspace: Workspace, in_place: bool) -> Staged:
        if self.folder:
            return parts.stage(workspace, self._parts(), self.label)
        staged = parquet.view(workspace, self.path) if in_place and self.format == "parquet" else None
        staged = staged or _FORMATS[self.format].stage(workspace, self.path, self.options)
        return with_nulls(staged, self.options)

    def to_arrow(self) -> pa.Table:
        if self.format != "parquet" or self.types or self.folder:
            return super().to_arrow()
        with self._errors():
            return parquet.read_whole(self.path)


def _format_shown(path: Path, folder: Path | None) -> str | None:
    """Return the format that a file's name, or the names in a folder, show."""
    if shown := format_of(path.name):
        return shown
    return "parquet" if folder and parts.has_parquet(folder) else None


def _choose_format(label: str, options: FileOptions, shown: str | None, is_folder: bool) -> str:
    if options.format:
        return options.format
    if options.positions:
        return "fixed"
    if shown:
        return shown
    if is_folder:
        raise ConfigError(f"{label} is a folder without Parquet files. Name one of its files.")
    raise ConfigError(
        f"The name {label} does not tell its format. Set format= to one of {', '.join(_FORMATS)}. "
        "If it is a database's table, write it as connection:table.",
        option="format",
    )


def _check_options(label: str, format: str, options: FileOptions) -> None:
    """Refuse an option that the format would ignore, and a year of two digits without its century."""
    given = set(options.model_dump(exclude_defaults=True))
    if unused := given - {"types", "format"} - _FORMATS[format].options:
        raise ConfigError(
            f"{label} is read as {format}, to which {min(unused)}= does not apply. Leave it out.", option=min(unused)
        )
    if any("%y" in spelled for spelled in options.date_formats) != bool(options.first_year):
        raise ConfigError(
            f"{label}: a year of two digits does not tell its century, so %y in date_format= and first_year= "
            "go together. With first_year=1930, 30 is 1930 and 29 is 2029.",
            option=("date_format", "first_year"),
        )


def read(path: str | os.PathLike[str], **options: Any) -> File:
    """Return a CSV, TSV, fixed-width, JSON Lines, Excel or Parquet file as a table.

    Args:
        path: The file, or a folder of Parquet parts. Text formats may be gzipped.
        types: The types of some columns, such as {"zip": "text"}. A value is never rounded to fit.
        format: "csv", "fixed", "jsonl", "excel" or "parquet", if the file's name does not tell.
        encoding: Any that Python knows. Unicode and Windows-1252 need not be named.
        delimiter: What stands between fields. Comma, semicolon, tab and bar need not be named.
        quote: The character around fields, or "" if quotes are ordinary characters.
        escape: The character, such as a backslash, that stands before a quote or itself in a value.
        short_rows: "pad" if a row with too few fields only leaves off its last ones.
        nulls: What stands for no value, such as ["NULL", "NA"], in every column or by column.
        header: The line of the column names, counting from 1, a list of such lines, or False if there are none.
        first_row: The line on which the data starts.
        footer: How many last rows to leave out. With 0, every row is data.
        positions: For fixed width, each column's first and last character, counting from 1.
        sheet: A workbook's sheet. By default the first visible one that holds anything.
        error_cells: "null" reads a workbook's #N/A and other errors as NULL. By default their rows are held.
        date_order: "dmy" or "mdy", for dates such as 01/02/2024.
        date_format: A strptime format, or several, for dates in any other spelling.
        first_year: With %y in date_format, the earliest year that two digits can mean.
        decimal: The decimal mark, "." or ",".
    """
    return File.at(path, FileOptions.check(hide_passwords(Path(path).name), options))
