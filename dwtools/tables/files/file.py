"""One file as a table: fetching, decrypting and unpacking it, and handing it to its format's reader."""

import gzip
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.temporary import TemporaryFolder
from dwtools.dialects import Workspace
from dwtools.places import AnyPath, RemotePath, connected, fetched, mirror, path_at
from dwtools.places.server import DeniedError
from dwtools.tables.files import parquet, parts
from dwtools.tables.files.compression import ZIP, Unpacked, compression_of, decrypted, unpacked, without_compression
from dwtools.tables.files.control import check_stated, control_names
from dwtools.tables.files.csv import delimited
from dwtools.tables.files.formats import FORMATS, check_options, format_of, stated_format, unknown_format
from dwtools.tables.files.nulls import with_nulls
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.patterns import split_pattern
from dwtools.tables.files.several import stage_together
from dwtools.tables.files.workbooks import excel
from dwtools.tables.files.writers import stamp
from dwtools.tables.staged import Staged
from dwtools.tables.table import Reading, Table

Named = str | os.PathLike[str] | RemotePath
_IN_ZIP = "zip"  # stands for the format of an archive's file, whose name is not known until it is opened


@contextmanager
def reading_file(path: AnyPath, label: str, format: str) -> Iterator[None]:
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
    """One file, or a folder of Parquet files that are one table. It may be on a server."""

    may_have_records = True

    def __init__(
        self, path: AnyPath, folder: AnyPath | None, label: str, format: str, options: FileOptions, is_arrival: bool
    ) -> None:
        self.path = path
        self.folder = folder  # if it is one
        self.label = label
        self.format = format
        self.options = options
        self.types = options.types
        self.is_arrival = is_arrival  # a drop folder knows it to be a new delivery

    @staticmethod
    def at(given: Named, options: FileOptions, is_arrival: bool = False) -> "File":
        """Return the file or folder at a path, once the options are seen to suit its format."""
        path = path_at(given).absolute()
        label = hide_passwords(path.name)
        with reading_file(path, label, "a file"):
            folder = folder_of(path)
            if folder:
                label = hide_passwords(folder.name) + "/"
        return File.named(path, folder, label, options, is_arrival)

    @staticmethod
    def named(path: AnyPath, folder: AnyPath | None, label: str, options: FileOptions, is_arrival: bool) -> "File":
        """Return a file under a given label."""
        with reading_file(path, label, "a file"):
            format = stated_format(options) or _format_shown(path, folder, label)
        if options.member and compression_of(path.name) != ZIP:
            raise ConfigError(f"{label} is not a zip file, so member= does not apply. Leave it out.", option="member")
        if folder and (options.control or options.control_totals):
            raise ConfigError(
                f"{label} is a folder, which has no control file. Leave that option out.", option="control"
            )
        if format != _IN_ZIP:
            check_options(label, format, options)
        return File(path, folder, label, format, options, is_arrival)

    def with_options(self, changed: Mapping[str, Any]) -> "File":
        """Return the same file, to be read with some other options."""
        return File.at(self.path, self.options.model_copy(update=changed), self.is_arrival)

    def files(self) -> list["File"]:
        """Return the files that it is made of."""
        return [self]

    @property
    def is_compressed(self) -> bool:
        """Whether it must be decrypted or unpacked."""
        return not self.folder and without_compression(self.path.name) != self.path.name

    @contextmanager
    def _unpacked(self, workspace: Workspace) -> Iterator[list[Unpacked]]:
        """Give the files to read. They are private copies if this one is remote, encrypted or compressed."""
        with connected(self.path):
            whole = fetched(self.path)
            if not whole.stat().st_size:
                raise DataError(f"{self.label} is empty, as a failed export would leave it. Export it again.")
            with decrypted(whole, self.options, workspace.folder) as clear:
                if self.format == "excel" and _is_workbook(clear):
                    yield [Unpacked(clear, [clear, whole], [])]
                    return
                with unpacked(clear, self.options, workspace.folder) as files:
                    yield [file._replace(forms=list(dict.fromkeys([*file.forms, whole]))) for file in files]

    def _format_of(self, unpacked: Path) -> str:
        if self.format != _IN_ZIP:
            return self.format
        if without_compression(unpacked.name) != unpacked.name:
            raise ConfigError(f"{unpacked.name} is compressed again within {self.label}, and is not read. Unpack it.")
        format = format_of(unpacked.name) or format_of(self.label)
        if format is None:
            raise unknown_format(unpacked.name)
        check_options(unpacked.name, format, self.options)
        return format

    def _errors(self) -> AbstractContextManager[None]:
        return reading_file(self.path, self.label, self.format)

    @property
    def file_options(self) -> dict[str, Any]:
        return self.options.model_dump(mode="json", exclude_defaults=True, exclude={"types"})

    def headers(self, workspace: Workspace, is_header: Callable[[list[str]], bool]) -> dict[str | None, int]:
        """Return, by sheet, the line of the first row that `is_header` accepts. A CSV file is one unnamed sheet."""
        with self._errors(), self._unpacked(workspace) as files:
            path = files[0].path
            format = self._format_of(path)
            if format == "excel":
                return dict(excel.sheets_with(path, is_header).items())
            if format != "csv":
                return {}
            line = delimited.header_line(workspace, path, self.options.encoding, is_header)
            return {None: line} if line else {}

    @contextmanager
    def open(self, workspace: Workspace, in_place: bool = False) -> Iterator[Reading]:
        with self._errors(), connected(self.path):
            before = self._stamps()
            staged = self._stage(workspace, in_place)
            if self._stamps() != before:
                raise DataError(f"{self.label} changed while it was read. Run again when it has been written.")
        staged = with_nulls(staged, self.options)
        yield Reading.of(replace(staged, declared=self.declared(staged.names), is_arrival=self.is_arrival))

    def _stamps(self) -> dict[AnyPath, tuple[int, ...]]:
        """Return something that changes whenever its files do. A remote file is checked as it is fetched."""
        if isinstance(self.path, RemotePath):
            return {}
        paths = [part.path for part in self._parts(self.path)] if self.folder else [self.path]
        return {path: stamp(path) for path in paths}

    def _parts(self, path: Path) -> list[parts.Part]:
        if self.format != "parquet":
            raise ConfigError(
                f"{self.label} is a folder, and only one of Parquet files is a table. Name one file, or several by a "
                f"pattern such as {self.label}*.csv."
            )
        return parts.list_parts(path, self.label)

    def _stage(self, workspace: Workspace, in_place: bool) -> Staged:
        if self.folder:
            return self._stage_folder(workspace)
        with self._unpacked(workspace) as files:
            beside = [fetched(control) for control in control_files(self.path, self.options)]
            is_viewed = in_place and self.format == "parquet" and files[0].path == self.path
            viewed = parquet.view(workspace, files[0].path) if is_viewed else None
            if len(files) > 1:
                staging = (partial(self._stage_member, workspace, file, bool(beside)) for file in files)
                staged = stage_together(workspace, self.label, staging, self.known)
                if beside:
                    check_stated(staged, beside, files[0].forms[1:], self.options)
                return staged
            staged = replace(viewed or self._stage_file(workspace, files[0].path), label=self.label)
            check_stated(staged, [*beside, *files[0].controls], files[0].forms, self.options)
        if compression_of(self.path.name) == ZIP:
            return replace(staged, facts=staged.facts | {"member": files[0].path.name})
        return staged

    def _stage_member(self, workspace: Workspace, file: Unpacked, has_outer_control: bool) -> Staged:
        staged = replace(self._stage_file(workspace, file.path), label=file.path.name)
        if file.controls or not has_outer_control:
            check_stated(staged, file.controls, file.forms, self.options)
        return staged

    def _stage_file(self, workspace: Workspace, path: Path) -> Staged:
        format = FORMATS[self._format_of(path)]
        return format.stage(workspace, path, self.options, *([self.known] if format.has_records else []))

    def _stage_folder(self, workspace: Workspace) -> Staged:
        if isinstance(self.path, Path):
            return parts.stage(workspace, self._parts(self.path), self.label, self.known)
        assert isinstance(self.folder, RemotePath)
        with TemporaryFolder.make() as copy:
            mirror(self.folder, copy)
            path = copy if self.path == self.folder else copy / self.path.name
            return parts.stage(workspace, self._parts(path), self.label, self.known)

    def to_arrow(self) -> pa.Table:
        is_plain = self.format == "parquet" and not (self.types or self.folder or self.is_compressed)
        if not is_plain or isinstance(self.path, RemotePath) or self.file_options:
            return super().to_arrow()
        with self._errors():
            if control_files(self.path, self.options) or not self.path.stat().st_size:
                return super().to_arrow()
            return parquet.read_whole(self.path)


def control_files(path: AnyPath, options: FileOptions) -> list[AnyPath]:
    """Return the control files beside a file. A web server is asked only for one that is required."""
    if isinstance(path, RemotePath) and not path.server.has_stable_files and not options.control:
        return []
    beside = [path.parent / name for name in control_names(path.name, options)]
    try:
        found = [each for each in beside if (os.path.isfile(each) if isinstance(each, Path) else each.is_file())]  # noqa: PTH113
        return list({each.name.lower(): each for each in reversed(found)}.values())  # some systems ignore letter case
    except DeniedError:  # which S3 answers for an absent file, to a login that may not list
        if options.control:
            raise
        return []


def folder_of(path: AnyPath) -> AnyPath | None:
    """Return the folder that a path names. On a server, that shows only by a slash or by `*.parquet` at its end."""
    if is_pattern(path.parent):
        return path if isinstance(path, Path) and path.is_dir() else None
    if isinstance(path, Path):
        return parts.folder_of(path)
    if path.name in parts.PATTERNS:
        return path.parent
    return path if path.is_named_as_folder else None


def is_pattern(path: AnyPath) -> bool:
    return bool(split_pattern(path)[1]) and not (isinstance(path, Path) and path.exists())


def _format_shown(path: AnyPath, folder: AnyPath | None, label: str) -> str:
    """Return the format that a file's name, or the names in a folder, show."""
    if not folder and compression_of(path.name) == ZIP:
        return _IN_ZIP
    if shown := format_of(path.name):
        return shown
    if not folder:
        raise unknown_format(label)
    if isinstance(folder, Path) and not parts.has_parquet(folder):
        raise ConfigError(f"{label} is a folder without Parquet files. Name one of its files, or {label}*.csv.")
    return "parquet"


def _is_workbook(path: Path) -> bool:
    """Return whether a file that is named as a zip archive is itself a workbook, which is one too."""
    if compression_of(path.name) != ZIP or not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return bool({"[Content_Types].xml", "content.xml"} & set(archive.namelist()))
