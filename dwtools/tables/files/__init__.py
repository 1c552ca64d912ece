"""Files as tables."""

import copy
import gzip
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, DataError
from dwtools.dialects import Workspace
from dwtools.tables.files import parquet, parts
from dwtools.tables.files.compression import ZIP, compression_of, unpacked
from dwtools.tables.files.csv import delimited
from dwtools.tables.files.documents.objects import KnownFields
from dwtools.tables.files.formats import FORMATS, check_options, format_of, stated_format, unknown_format
from dwtools.tables.files.nulls import with_nulls
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.workbooks import excel
from dwtools.tables.files.writers import stamp
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading, Table

_IN_ZIP = "zip"  # stands for the format of an archive's file, whose name is not known until it is opened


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
        self._known = KnownFields()

    @classmethod
    def at(cls, path: str | os.PathLike[str], options: FileOptions, is_arrival: bool = False) -> "File":
        """Return the file or folder at a path, once its format is known and the options are seen to suit that."""
        if "://" in os.fspath(path):
            raise ConfigError("A URL is not a file. For a database, use dw.connect(name).table(...).")
        absolute = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (never raises)
        label = hide_passwords(absolute.name)
        with reading_file(absolute, label, "a file"):
            folder = parts.folder_of(absolute)
            if folder:
                label = hide_passwords(folder.name) + "/"
            format = stated_format(options) or _format_shown(absolute, folder, label)
        if options.member and compression_of(absolute.name) != ZIP:
            raise ConfigError(f"{label} is not a zip file, so member= does not apply. Leave it out.", option="member")
        if format != _IN_ZIP:
            check_options(label, format, options)
        return cls(absolute, folder, label, format, options, is_arrival)

    def knowing(self, fields: KnownFields) -> "File":
        """Return the file with what is known of its fields, which matters if it has records, as JSON does."""
        file = copy.copy(self)
        file._known = fields
        return file

    @property
    def may_have_records(self) -> bool:
        return self.format == _IN_ZIP or FORMATS[self.format].has_records

    @property
    def is_compressed(self) -> bool:
        return not self.folder and compression_of(self.path.name) is not None

    @contextmanager
    def _unpacked(self, workspace: Workspace) -> Iterator[tuple[Path, str]]:
        """Give the file to read, which is a private copy if this one is compressed, and its format."""
        if self.format == "excel" and _is_workbook(self.path):
            yield self.path, self.format
            return
        with unpacked(self.path, self.options.member, workspace.folder) as path:
            if self.format != _IN_ZIP:
                yield path, self.format
                return
            if compression_of(path.name):
                raise ConfigError(f"{path.name} is compressed again within {self.label}, and is not read. Unpack it.")
            format = format_of(path.name) or format_of(self.label)
            if format is None:
                raise unknown_format(path.name)
            check_options(path.name, format, self.options)
            yield path, format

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
        with self._errors(), self._unpacked(workspace) as (path, format):
            if format == "excel":
                return dict(excel.sheets_with(path, is_header).items())
            if format != "csv":
                return {}
            line = delimited.header_line(workspace, path, self.options.encoding, is_header)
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
        is_viewed = in_place and self.format == "parquet" and not self.is_compressed
        if is_viewed and (staged := parquet.view(workspace, self.path)):
            return staged
        with self._unpacked(workspace) as (path, format):
            known = [self._known] if FORMATS[format].has_records else []
            staged = FORMATS[format].stage(workspace, path, self.options, *known)
        if compression_of(self.path.name) == ZIP:
            staged = replace(staged, facts=staged.facts | {"member": path.name})
        return with_nulls(replace(staged, label=self.label), self.options)

    def to_arrow(self) -> pa.Table:
        if self.format != "parquet" or self.types or self.folder or self.is_compressed:
            return super().to_arrow()
        with self._errors():
            return parquet.read_whole(self.path)


def _format_shown(path: Path, folder: Path | None, label: str) -> str:
    """Return the format that a file's name, or the names in a folder, show."""
    if not folder and compression_of(path.name) == ZIP:
        return _IN_ZIP
    if shown := format_of(path.name):
        return shown
    if not folder:
        raise unknown_format(label)
    if not parts.has_parquet(folder):
        raise ConfigError(f"{label} is a folder without Parquet files. Name one of its files.")
    return "parquet"


def _is_workbook(path: Path) -> bool:
    """Return whether a file that is named as a zip archive is itself a workbook, which is one too."""
    if compression_of(path.name) != ZIP or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return bool({"[Content_Types].xml", "content.xml"} & set(archive.namelist()))


def read(path: str | os.PathLike[str], **options: Any) -> File:
    """Return a file as a table: CSV, fixed width, JSON, XML, Excel, Parquet, Feather, SAS, SPSS or Stata.

    Args:
        path: The file, which may be compressed, or a folder of Parquet parts.
        types: The types of some columns, such as {"zip": "text"}. A value is never rounded to fit.
        format: Such as "csv", "json" or "excel", if the file's name does not tell.
        member: The file to read in a zip archive that has several, or a pattern such as "claims_*.csv".
        records: The dotted way to the rows of a JSON or XML document, such as "entry.resource".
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
