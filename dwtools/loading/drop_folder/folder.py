"""A drop folder, on disk or on a server: the files that wait in it, and its archive."""

import hashlib
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from dwtools.config.connections import DEFAULT_ENVIRONMENT
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, DataError
from dwtools.dialects import Workspace
from dwtools.places import AnyPath, RemotePath, is_remote, path_at
from dwtools.places.server import DeniedError
from dwtools.tables import File, Table
from dwtools.tables.files import Files, control_files, parts
from dwtools.tables.files.compression import without_compression
from dwtools.tables.files.control import control_names, is_control
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.patterns import PASSED_OVER, in_name_order
from dwtools.tables.table import Reading

_MARK = ".environment"  # a file that names the environment whose folder it is
_CHUNK = 1 << 20  # bytes


class DropFolder(Table):
    def __init__(self, path: AnyPath, options: FileOptions) -> None:
        self.path = path.resolve()
        self.options = options
        self.types = options.types
        self.label = hide_passwords(self.path.name) + "/"
        # Where files cannot be moved, the loaded ones count as archived where they lie.
        self.moves_files = isinstance(path, Path) or path.server.moves_files
        self.archive = self.path / parts.ARCHIVE if self.moves_files else self.path

    def open(self, workspace: Workspace, in_place: bool = False) -> AbstractContextManager[Reading]:
        raise ConfigError(
            f"{self.label} is a drop folder, which only a load can read. Name one of its files or, if it holds the "
            f"parts of one Parquet table, {self.label}*.parquet."
        )

    def waiting(self) -> list[AnyPath]:
        """Return the files to load, in name order, with 2 before 10."""
        return [path for path in self._files() if not is_control(path.name, self.options)]

    def lone_control_files(self) -> list[str]:
        """Return the names of the control files whose own files are not there."""
        names = [path.name for path in self._files()]
        data = [name for name in names if not is_control(name, self.options)]
        expected = {own for name in data for own in control_names(name, self.options)} | {self.options.control}
        return [name for name in names if name not in {*data, *expected}] if self.options.control is not False else []

    def _files(self) -> list[AnyPath]:
        if not self.path.is_dir():
            raise ConfigError(
                f"There is no folder {hide_passwords(str(self.path))}. Check the path.", option="from", value=self.path
            )
        with folder_errors(f"{self.label} cannot be listed"):
            files = [
                path.name for path in self.path.iterdir() if path.is_file() and not PASSED_OVER.fullmatch(path.name)
            ]
        if odd := [name for name in files if re.search("[\ud800-\udfff]", name)]:
            raise DataError(f"{self.label} has a file whose name is not UTF-8: {odd[0]!a}. Rename it.")
        return sorted((self.path / name for name in files), key=in_name_order)

    def unread_subfolders(self) -> list[str]:
        """Return the names of the subfolders that hold files, but for the archive and other tables' drop folders."""
        names = []
        with folder_errors(f"{self.label} cannot be listed"):
            for path in sorted(self.path.iterdir(), key=in_name_order):
                is_hidden = PASSED_OVER.fullmatch(path.name) or path.name.startswith("_")
                if is_hidden or path.name == parts.ARCHIVE or not _is_folder(path):
                    continue
                if not _is_folder(path / parts.ARCHIVE) and _has_files(path):
                    names.append(path.name)
        return names

    def refuse_one_table(self, files: Sequence[AnyPath], is_known: bool, missing: str | None) -> None:
        """Refuse files that may be the parts of one table. `is_known` says that some were loaded from here before."""
        is_drop_folder = is_known or self.archive.exists()
        if not is_drop_folder and any(map(parts.is_parquet, files)):
            raise ConfigError(
                f"{self.label} holds Parquet files, which may be the parts of one table or one delivery each. "
                f"For one table, name the source {self.label}*.parquet. For a drop folder, whose files are loaded in "
                f"turn and then moved, make the subfolder {self.label}{parts.ARCHIVE}."
            )
        if missing == "delete" and len(pieces := list(filter(parts.is_named_as_part, files))) > 1:
            raise ConfigError(
                f"{self.label} has {len(pieces)} files that are named as parts of one table, such as "
                f"{hide_passwords(pieces[0].name)}. In a drop folder each would delete the others' rows. "
                "Join them, or rename them if each is the whole table. Parquet parts are one table in a folder "
                f"without {parts.ARCHIVE}."
            )

    def claim(self, environment: str) -> None:
        """Mark the folder as an environment's, or refuse it if it is another's.

        One environment's load archives the files, so another's would never see them.
        """
        if not self.moves_files:
            return
        mark = self.path / _MARK
        with folder_errors(f"{self.label}{_MARK} cannot be read or written"):
            usual = DEFAULT_ENVIRONMENT if self.archive.exists() else environment
            owner = mark.read_text(encoding="utf-8").strip() if mark.exists() else usual
            if owner == environment != DEFAULT_ENVIRONMENT:
                mark.write_text(environment, encoding="utf-8")
        if owner != environment:
            raise ConfigError(
                f"{self.label} is the drop folder of the environment {owner!r}. Give {environment!r} a copy of the "
                f"project or, to hand the folder over, write its name in {self.label}{_MARK}."
            )

    def free_name(self, name: str) -> str:
        """Return the first of visits.csv, visits~2.csv and so on that the archive lacks."""
        if not self.moves_files:
            return name
        stem = Path(without_compression(name)).stem
        others = (f"{stem}~{n}{name.removeprefix(stem)}" for n in itertools.count(2))
        with folder_errors(f"The archive of {self.label} cannot be listed"):
            paths = (self.archive / free for free in itertools.chain([name], others))
            return next(path.name for path in paths if not (path.exists() or path.is_symlink()))

    def put_away(self, path: AnyPath) -> str:
        """Move a file and its control files to the archive, and return its name there."""
        if isinstance(path, RemotePath) and not self.moves_files:
            path.server.forget(path.path)
            return path.name
        with folder_errors(f"{hide_passwords(path.name)} was loaded, but cannot be moved to {self.label}archive"):
            self.archive.mkdir(exist_ok=True)
            name = self.free_name(path.name)
            controls = [each.name for each in control_files(path, self.options) if each.name != self.options.control]
            moves = zip(control_names(path.name, self.options), control_names(name, self.options), strict=False)
            for old, new in [(path.name, name), *(move for move in dict(moves).items() if move[0] in controls)]:
                (self.path / old).rename(self.archive / new)  # type: ignore[arg-type]
            return name


def drop_folder_at(source: Any, file_options: dict[str, Any]) -> DropFolder | None:
    """Return the drop folder that a source names, unless it is a file or one table of Parquet parts.

    A name that ends in a slash is a folder even if there is none, so that its load can say so.
    """
    if is_remote(source):
        path = path_at(source)
        is_folder = isinstance(path, RemotePath) and path.is_named_as_folder and not parts.is_parquet(path)
        return DropFolder(path, FileOptions.check(path.name, file_options)) if is_folder else None
    if (
        isinstance(source, File)
        and not isinstance(source, Files)
        and isinstance(source.path, Path)
        and source.path.is_dir()
    ):
        if source.format == "parquet" and not (source.path / parts.ARCHIVE).exists():
            return None  # `dw.read` has made it one table
        return DropFolder(source.path, source.options.model_copy(update=file_options))
    if not isinstance(source, str | os.PathLike):
        return None
    name = os.fspath(source)
    if not name or "://" in name:
        return None
    if not name.endswith(("/", os.sep)) and not os.path.isdir(os.path.expanduser(name)):  # noqa: PTH111, PTH112 (never raise)
        return None
    folder = DropFolder(path_at(name), FileOptions.check(name, file_options))
    with suppress(OSError):  # its load says why it cannot be listed
        if isinstance(folder.path, Path) and parts.is_one_table(folder.path):
            return None
    return folder


def _is_folder(path: AnyPath) -> bool:
    with suppress(OSError):
        return path.is_dir()
    return False


def _has_files(folder: AnyPath) -> bool:
    with suppress(OSError, DeniedError):
        for path in folder.iterdir():
            is_found = (
                not path.is_symlink() and _has_files(path) if _is_folder(path) else not PASSED_OVER.fullmatch(path.name)
            )
            if is_found:
                return True
    return False


def fingerprint(path: AnyPath, limit: int = sys.maxsize) -> tuple[int, str] | None:
    """Return the size and SHA-256 of a file, or of its first `limit` bytes. None if there is no such file."""
    with folder_errors(f"{hide_passwords(path.name)} cannot be read"):
        if not path.is_file():
            return None
        with path.open("rb") as file:
            digest = hashlib.sha256()
            while chunk := file.read(min(_CHUNK, limit - file.tell())):
                digest.update(chunk)
            return file.tell(), digest.hexdigest()


@contextmanager
def folder_errors(what: str) -> Iterator[None]:
    """Turn an `OSError` into a `DataError` that starts with `what`."""
    try:
        yield
    except OSError as error:
        raise DataError(f"{what}: {error.strerror}. Fix that, and run again.") from None
