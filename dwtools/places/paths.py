"""A file or a folder on a server, with as much of `pathlib.Path` as reading, archiving and exporting need."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypeAlias
from urllib.parse import unquote

from dwtools.core.errors import DataError, Error, TransientError
from dwtools.core.temporary import TemporaryFolder
from dwtools.places.server import Info, Server
from dwtools.places.web import WebServer, quoted


@dataclass(frozen=True, eq=False, repr=False)
class RemotePath:
    server: Server
    path: str  # from the server's root, without a slash at its end. On a web server it is quoted, and may have a query.
    is_named_as_folder: bool = False  # by a slash at its end
    listed: Info | None = field(default=None)  # what its folder's listing showed
    is_listed: bool = False

    def __str__(self) -> str:
        return self.server.spell(self.path)

    def __repr__(self) -> str:
        return f"<{self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and (self.server.label, self.path) == (other.server.label, other.path)

    def __hash__(self) -> int:
        return hash((self.server.label, self.path))

    def __truediv__(self, name: str) -> "RemotePath":
        own = quoted(name, is_url=False) if self._is_web else name
        return RemotePath(self.server, f"{self._bare.rstrip('/')}/{own}")

    @property
    def _is_web(self) -> bool:
        return isinstance(self.server, WebServer)

    @property
    def _bare(self) -> str:
        return self.path.partition("?")[0] if self._is_web else self.path

    @property
    def name(self) -> str:
        last = self._bare.rpartition("/")[2]
        return (unquote(last) if self._is_web else last) or str(self.server.url.host)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "RemotePath":
        return RemotePath(self.server, self._bare.rpartition("/")[0] or "/", is_named_as_folder=True)

    def resolve(self) -> "RemotePath":
        return self

    def absolute(self) -> "RemotePath":
        return self

    def stat(self) -> Info:
        """Return its size and time. For one that a listing gave, they are those of the listing."""
        return self.listed or self.server.info(self.path)

    def exists(self) -> bool:
        try:
            return self.is_listed or bool(self.stat())
        except FileNotFoundError:
            return False

    def is_dir(self) -> bool:
        if self._is_web and not self.listed:  # a web server cannot be asked
            return self.is_named_as_folder
        try:
            return self.stat().is_folder
        except FileNotFoundError:
            return False

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def is_symlink(self) -> bool:
        """Return False, since the server follows its own links."""
        return False

    def iterdir(self) -> Iterator["RemotePath"]:
        for name, info in self.server.list(self.path).items():
            if name in (".", ".."):
                continue
            if not name or "/" in name or "\0" in name:
                raise DataError(f"{self} lists a name that would lead out of it. Nothing there is read.")
            yield RemotePath(self.server, (self / name).path, listed=info, is_listed=True)

    def open(self, mode: str = "rb") -> BinaryIO:
        """Open a private copy. Call it within `connected`."""
        assert mode == "rb"
        return self.server.fetch(self.path).open("rb")

    def read_text(self, encoding: str) -> str:
        with self.server.connected():
            return self.server.fetch(self.path).read_text(encoding)

    def write_text(self, text: str, encoding: str) -> None:
        with TemporaryFolder.make() as folder:
            (folder / "text").write_text(text, encoding)
            self.server.upload(folder / "text", self.path)

    def mkdir(self, exist_ok: bool = True) -> None:
        assert exist_ok
        self.server.make_folder(self.path)

    def rename(self, target: "AnyPath") -> "RemotePath":
        assert isinstance(target, RemotePath)
        self.server.move(self.path, target.path)
        return target

    def replace_with(self, local: Path, outdated: "RemotePath | None" = None) -> None:
        """Upload a file so that it appears whole or not at all. Just before it does, remove what is `outdated`."""
        with self.server.connected():
            if not self.server.can_rename:
                self.server.upload(local, self.path)
                return
            self.parent.mkdir()
            draft = self.parent / f".{self.name}.{secrets.token_hex(4)}.part"
            try:
                self.server.upload(local, draft.path)
                if outdated and outdated.exists():
                    self.server.remove(outdated.path)
                draft.rename(self)
            except BaseException:
                with suppress(Error, OSError):
                    self.server.remove(draft.path)
                raise


AnyPath: TypeAlias = Path | RemotePath


def connected(path: AnyPath) -> AbstractContextManager[None]:
    """Return a block that keeps one connection to a path's server, and the files that were fetched from it."""
    return path.server.connected() if isinstance(path, RemotePath) else nullcontext()


def fetched(path: AnyPath) -> Path:
    """Return a file on this machine: itself, or a whole copy that lasts as long as `connected`."""
    return path.server.fetch(path.path) if isinstance(path, RemotePath) else path


def mirror(folder: RemotePath, into: Path) -> None:
    """Fetch a folder's files, at any depth. Of a hidden subfolder, only the name is kept."""
    listed = {path.name: path for path in folder.iterdir()}
    for name, path in listed.items():
        if "\\" in name or (":" in name and os.name == "nt"):
            raise DataError(f"{folder} lists a name that would lead out of it. Nothing there is read.")
        is_hidden = name.startswith((".", "_")) and "=" not in name
        if path.is_dir():
            (into / name).mkdir()
            if not is_hidden:
                mirror(path, into / name)
        elif not is_hidden:
            shutil.move(fetched(path), into / name)
            path.server.forget(path.path)
    if {path.name for path in folder.iterdir()} != listed.keys():
        raise TransientError(f"{folder} changed while it was read. Run again when it has been written.")
