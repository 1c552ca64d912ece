"""What every kind of file server does alike: connecting when needed, trying again, and keeping what was fetched."""

import errno
import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

from sqlalchemy import URL
from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt

from dwtools.config.project import in_project, project_root
from dwtools.config.scalars import TRUTHS
from dwtools.core.errors import ConfigError, EngineError, Error, TransientError, needing_room
from dwtools.core.names import suggest
from dwtools.core.progress import say
from dwtools.core.task import pause, task
from dwtools.core.temporary import TemporaryFolder

Done = TypeVar("Done")

_TIMEOUT = 60.0  # seconds of silence
_TRIES = 4
_FIRST_WAIT = 0.2  # seconds, which double with each try
_LONGEST_WAIT = 120.0  # that a server may ask for
_USUAL_OPTIONS = ("timeout", "read_only")


class Info(NamedTuple):
    """What a server says of a file or a folder, under the names that `os.stat` has."""

    st_size: int
    st_mtime: float
    is_folder: bool = False


class AbsentError(Error):
    """There is no such file. aiohttp would take a `FileNotFoundError` for a broken connection."""


class DeniedError(EngineError):
    """A server has refused a login access."""


class BusyError(TransientError):
    """A server has asked for a pause."""

    seconds = 0.0


class Server(ABC):
    """A server and a login. It is connected only within `connected`."""

    options: ClassVar[tuple[str, ...]] = ()  # that its URL may have
    has_folders: ClassVar[bool] = True  # false if any name can be written without making its folder
    can_rename: ClassVar[bool] = True
    has_partial_files: ClassVar[bool] = False  # a file can be seen while it is being uploaded
    has_stable_files: ClassVar[bool] = True  # false if it may make a file anew for each request

    def __init__(self, url: URL) -> None:
        self.url = url
        self._root = project_root()
        self._depth = 0
        self._file_system: Any = None
        self._held = ExitStack()
        self._folder: Path | None = None
        self._copies: dict[str, tuple[Info | None, Path]] = {}
        self._check_options()
        self._check_values()

    @property
    def label(self) -> str:
        """Its URL without any secret."""
        host = f"[{self.url.host}]" if ":" in str(self.url.host) else self.url.host
        port = f":{self.url.port}" if self.url.port else ""
        return f"{self.url.drivername}://{host}{port}"

    def spell(self, path: str) -> str:
        """Return the URL of a path, without any secret."""
        return self.label + path

    def option(self, name: str) -> str | None:
        return self.url.normalized_query.get(name, (None,))[-1]

    def file_option(self, name: str) -> str | None:
        """Return the path that an option gives, from the project's folder."""
        given = self.option(name)
        if given is None:
            return None
        path = in_project(given, self._root)
        if not path.is_file():
            raise ConfigError(f"The option {name} of {self.label} names no file. Check its path.")
        return str(path)

    @property
    def is_read_only(self) -> bool:
        return TRUTHS[(self.option("read_only") or "false").lower()]

    @property
    def timeout(self) -> float:
        return float(self.option("timeout") or _TIMEOUT)

    @property
    def moves_files(self) -> bool:
        """Whether a drop folder's files are moved to its archive."""
        return self.can_rename and not self.is_read_only

    def _check_options(self) -> None:
        known = (*self.options, *_USUAL_OPTIONS)
        for name in self.url.query:
            if name not in known:
                raise ConfigError(f"The URL of {self.label} has an unknown option. {suggest(name, known)}")

    def _check_values(self) -> None:
        if not re.fullmatch(r"0*[1-9]\d*(\.\d+)?|0\.\d*[1-9]\d*", self.option("timeout") or "1"):
            raise ConfigError(f"The option timeout of {self.label} must be a number of seconds.")
        if (self.option("read_only") or "true").lower() not in TRUTHS:
            raise ConfigError(f"The option read_only of {self.label} must be true or false.")

    # What each kind of server supplies

    @abstractmethod
    def _connect(self) -> Any:
        """Return an fsspec file system that has logged in."""

    def _disconnect(self, file_system: Any) -> None:  # noqa: B027
        """Close what `_connect` returned."""

    @abstractmethod
    def _explain(self, error: Exception, subject: str) -> Error:
        """Return a library's error as ours. Its own message is not quoted, since it may hold a secret."""

    def _spelled(self, path: str) -> str:
        """Return a path as the file system takes it."""
        return path

    def _info(self, file_system: Any, path: str) -> Info:
        return _as_info(file_system.info(self._spelled(path)))

    def _list(self, file_system: Any, path: str) -> dict[str, Info | None]:
        """Return what is in a folder, by name. None stands for what a listing does not show."""
        folder = self._spelled(path).rstrip("/") + "/"
        entries = file_system.ls(self._spelled(path), detail=True)
        if any(not entry["name"].startswith(folder) for entry in entries):  # it has listed only the folder itself
            return {}
        return {e["name"].removeprefix(folder): None if e["type"] == "link" else _as_info(e) for e in entries}

    def _download(self, file_system: Any, path: str, copy: Path) -> None:
        file_system.get_file(self._spelled(path), str(copy))

    def _upload(self, file_system: Any, local: Path, path: str) -> None:
        file_system.put_file(str(local), self._spelled(path))

    def _move(self, file_system: Any, old: str, new: str) -> None:
        file_system.mv(self._spelled(old), self._spelled(new))

    def _remove(self, file_system: Any, path: str) -> None:
        file_system.rm_file(self._spelled(path))

    # What a path asks of it

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Within the block, keep one connection and the files that were fetched. Blocks may be nested."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth:
                self._close()
                self._copies.clear()
                self._folder = None
                self._held.close()

    def info(self, path: str) -> Info:
        return self._ask(path, lambda file_system: self._info(file_system, path))

    def list(self, path: str) -> dict[str, Info | None]:
        return self._ask(path, lambda file_system: self._list(file_system, path))

    def fetch(self, path: str) -> Path:
        """Return a whole, private copy of a file. It lasts as long as the outermost `connected`."""
        assert self._depth, "a copy would be removed at once"
        return self._ask(path, lambda file_system: self._fetch(file_system, path))

    def forget(self, path: str) -> None:
        """Remove the copy of a file."""
        if kept := self._copies.pop(path, None):
            kept[1].unlink(missing_ok=True)

    def upload(self, local: Path, path: str) -> None:
        self._change(path, lambda file_system: self._upload(file_system, local, path))
        if self.has_stable_files and self.info(path).st_size != local.stat().st_size:
            raise TransientError(f"The upload to {self.spell(path)} was cut short. Run again.")

    def move(self, old: str, new: str) -> None:
        self.forget(old)
        self._change(new, lambda file_system: self._move(file_system, old, new), tries=1)

    def remove(self, path: str) -> None:
        self._change(path, lambda file_system: self._remove(file_system, path))

    def make_folder(self, path: str) -> None:
        if self.has_folders:
            self._change(path, lambda file_system: file_system.makedirs(self._spelled(path), exist_ok=True))

    def _change(self, path: str, work: Callable[[Any], None], tries: int = _TRIES) -> None:
        if self.is_read_only:
            raise ConfigError(f"{self.spell(path)} is not written, since its connection is read_only.")
        self.forget(path)
        self._ask(path, work, tries)

    def _fetch(self, file_system: Any, path: str) -> Path:
        before = self._info(file_system, path) if self.has_stable_files else None
        if path in self._copies and self._copies[path][0] == before:
            return self._copies[path][1]
        if before and before.is_folder:
            raise ConfigError(f"{self.spell(path)} is a folder. End its name with /, or name one of its files.")
        self.forget(path)
        copy = self._new_copy(path)
        self._copies[path] = (Info(-1, 0), copy)  # so that it is removed, and never used, if its download fails
        if before:
            self._let_settle(before)
        self._download(file_system, path, copy)
        if before and self._info(file_system, path) != before:
            raise TransientError(f"{self.spell(path)} changed while it was read. Run again when it has been written.")
        if before and copy.stat().st_size != before.st_size:
            raise TransientError(f"The transfer of {self.spell(path)} was cut short. Run again.")
        self._copies[path] = (before, copy)
        return copy

    def _let_settle(self, file: Info) -> None:  # noqa: B027
        """Wait for as long as it takes to see whether a file is still being uploaded."""

    def _new_copy(self, path: str) -> Path:
        """Return a path in a private folder. Nothing in a remote name can lead out of that."""
        self._folder = self._folder or self._held.enter_context(TemporaryFolder.make())
        name = path.partition("?")[0] if not self.has_stable_files else path
        return Path(tempfile.mkdtemp(dir=self._folder)) / local_name(name.rpartition("/")[2])

    def _ask(self, path: str, work: Callable[[Any], Done], tries: int = _TRIES) -> Done:
        """Do some work with the file system. After a transient error, connect anew and try again."""

        def announce(state: RetryCallState) -> None:
            if state.upcoming_sleep >= 1:
                say(f"Waiting {state.upcoming_sleep:g} s for {self.label}, which is busy")

        retrying = Retrying(
            retry=retry_if_exception(_is_worth_a_try),
            stop=stop_after_attempt(tries),
            wait=_seconds_to_wait,
            sleep=pause,
            before_sleep=announce,
            reraise=True,
        )
        with self.connected():
            done: Done = retrying(self._try, self.spell(path), work)
        return done

    def _try(self, subject: str, work: Callable[[Any], Done]) -> Done:
        task().heed()
        try:
            with needing_room(subject):
                if self._file_system is None:
                    self._file_system = self._connect()
                return work(self._file_system)
        except (FileNotFoundError, AbsentError):
            raise FileNotFoundError(errno.ENOENT, "there is no such file") from None
        except ImportError:
            raise ConfigError(
                f'{self.label} needs libraries that are not installed. Next: pip install "dwtools[remote]"'
            ) from None
        except Exception as error:  # libraries raise many kinds for a connection that breaks
            ours = error if isinstance(error, Error) else self._explain(error, subject)
            if isinstance(ours, TransientError):
                self._close()
            raise ours from None

    def _close(self) -> None:
        file_system = self._file_system
        self._file_system = None
        if file_system is not None:
            self._disconnect(file_system)


def local_name(name: str) -> str:
    """Return a name that another machine has chosen, as one that is safe within a folder of ours."""
    safe = re.sub(r"[:/\\\x00-\x1f]", "_", name).encode(errors="replace")[-200:].decode(errors="ignore")
    return safe if safe.strip(".") else "file"


def denied(subject: str) -> EngineError:
    return DeniedError(f"The server refused access to {subject}. Check the login in its connection, and its rights.")


def broken(subject: str, error: Exception) -> TransientError:
    return TransientError(
        f"{subject} could not be reached, or its transfer was cut ({type(error).__name__}). Check its host and port, "
        "and run again."
    )


def _as_info(entry: dict[str, Any]) -> Info:
    changed = entry["mtime"].timestamp() if entry.get("mtime") else 0.0
    return Info(entry["size"] or 0, changed, entry["type"] == "directory")


def _is_worth_a_try(error: BaseException) -> bool:
    return isinstance(error, TransientError) and getattr(error, "seconds", 0) <= _LONGEST_WAIT


def _seconds_to_wait(state: RetryCallState) -> float:
    asked: float = getattr(state.outcome and state.outcome.exception(), "seconds", 0)
    return max(asked, _FIRST_WAIT * (1 << (state.attempt_number - 1)))
