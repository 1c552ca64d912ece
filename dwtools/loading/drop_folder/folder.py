"""A drop folder on disk: the files that wait in it, and its archive."""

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
from dwtools.tables import File, Table
from dwtools.tables.files import parts
from dwtools.tables.files.compression import without_compression
from dwtools.tables.files.options import FileOptions
from dwtools.tables.table import Reading

_PASSED_OVER = re.compile(
    r"[.~#].*|.*~|.*\.(tmp|temp|part|partial|filepart|crdownload|swp|lock|lck)|_success|thumbs\.db|desktop\.ini",
    re.IGNORECASE | re.DOTALL,
)


_MARK = ".environment"  # a file that names the environment whose folder it is
_CHUNK = 1 << 20  # bytes


class DropFolder(Table):
    def __init__(self, path: Path, options: FileOptions) -> None:
        self.path = Path(os.path.expanduser(path)).resolve()  # noqa: PTH111 (never raises)
        self.options = options
        self.types = options.types
        self.label = hide_passwords(self.path.name) + "/"
        self.archive = self.path / parts.ARCHIVE

    def open(self, workspace: Workspace, in_place: bool = False) -> AbstractContextManager[Reading]:
        raise ConfigError(
            f"{self.label} is a drop folder, which only a load can read. Name one of its files or, if it holds the "
            f"parts of one Parquet table, {self.label}*.parquet."
        )

    def waiting(self) -> list[Path]:
        """Return the files to load, in name order, with 2 before 10."""
        if not self.path.is_dir():
            raise ConfigError(
                f"There is no folder {hide_passwords(str(self.path))}. Check the path.", option="from", value=self.path
            )
        with folder_errors(f"{self.label} cannot be listed"):
            files = [path for path in self.path.iterdir() if path.is_file() and not _PASSED_OVER.fullmatch(path.name)]
        if odd := [path.name for path in files if re.search("[\ud800-\udfff]", path.name)]:
            raise DataError(f"{self.label} has a file whose name is not UTF-8: {odd[0]!a}. Rename it.")
        return sorted(files, key=_order)

    def unread_subfolders(self) -> list[str]:
        """Return the names of the subfolders that hold files, but for the archive and other tables' drop folders."""
        names = []
        with folder_errors(f"{self.label} cannot be listed"):
            for path in sorted(self.path.iterdir()):
                is_hidden = _PASSED_OVER.fullmatch(path.name) or path.name.startswith("_")
                if is_hidden or path == self.archive or not os.path.isdir(path):  # noqa: PTH112 (never raises)
                    continue
                if not os.path.isdir(path / parts.ARCHIVE) and _has_files(path):  # noqa: PTH112
                    names.append(path.name)
        return names

    def refuse_one_table(self, files: Sequence[Path], is_known: bool, missing: str | None) -> None:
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
        stem = Path(without_compression(name)).stem
        others = (f"{stem}~{n}{name.removeprefix(stem)}" for n in itertools.count(2))
        with folder_errors(f"The archive of {self.label} cannot be listed"):
            paths = (self.archive / free for free in itertools.chain([name], others))
            return next(path.name for path in paths if not (path.exists() or path.is_symlink()))

    def put_away(self, path: Path) -> str:
        """Move a file to the archive, and return its name there."""
        with folder_errors(f"{hide_passwords(path.name)} was loaded, but cannot be moved to {self.label}archive"):
            self.archive.mkdir(exist_ok=True)
            return path.rename(self.archive / self.free_name(path.name)).name


def drop_folder_at(source: Any, file_options: dict[str, Any]) -> DropFolder | None:
    """Return the drop folder that a source names, unless it is a file or one table of Parquet parts.

    A name that ends in a slash is a folder even if there is none, so that its load can say so.
    """
    if isinstance(source, File) and source.path.is_dir():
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
    folder = DropFolder(Path(name), FileOptions.check(name, file_options))
    with suppress(OSError):  # its load says why it cannot be listed
        if parts.is_one_table(folder.path):
            return None
    return folder


def _has_files(folder: Path) -> bool:
    return any(not _PASSED_OVER.fullmatch(name) for _, _, names in os.walk(folder) for name in names)


def fingerprint(path: Path, limit: int = sys.maxsize) -> tuple[int, str] | None:
    """Return the size and SHA-256 of a file, or of its first `limit` bytes. None if there is no such file."""
    with folder_errors(f"{hide_passwords(path.name)} cannot be read"):
        if not path.is_file():
            return None
        with path.open("rb") as file:
            digest = hashlib.sha256()
            while chunk := file.read(min(_CHUNK, limit - file.tell())):
                digest.update(chunk)
            return file.tell(), digest.hexdigest()


def _order(path: Path) -> tuple[list[list[str | int]], str]:
    """Return a file's sort key. What precedes a dot comes first, so that visits.csv is before visits-2.csv."""
    pieces = (re.split(r"(\d+)", piece) for piece in path.name.casefold().split("."))
    return [[int(part) if i % 2 else part for i, part in enumerate(parts)] for parts in pieces], path.name


@contextmanager
def folder_errors(what: str) -> Iterator[None]:
    """Turn an `OSError` into a `DataError` that starts with `what`."""
    try:
        yield
    except OSError as error:
        raise DataError(f"{what}: {error.strerror}. Fix that, and run again.") from None
