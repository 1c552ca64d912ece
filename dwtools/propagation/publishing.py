"""Putting a file and its control file in place. That is a stored format, which `docs/propagation.md` defines."""

import hashlib
import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from filelock import FileLock, Timeout

from dwtools.core.errors import ConfigError, EngineError, needing_room
from dwtools.core.files import flush, open_private, replacing
from dwtools.core.progress import say
from dwtools.core.stored_json import Key, to_json
from dwtools.core.task import task

FORMAT = 1
WAIT = 3600.0
_QUIET_WAIT = 2.0


@dataclass(frozen=True)
class Control:
    file: Annotated[str, Key("file")]
    rows: Annotated[int, Key("rows")]
    bytes: Annotated[int, Key("bytes")]
    sha256: Annotated[str, Key("sha256")]
    totals: Annotated[Mapping[str, str], Key("totals")]


def control_of(path: Path) -> Path:
    return path.parent / f"{path.name}.control.json"


@contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Hold a file's lock, to be its only writer. It dies with its process, and the next writer fixes what is left."""
    try:
        with needing_room(path.name):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _locked(path):
                _recover(path)
                try:
                    yield
                finally:
                    _recover(path)
    except OSError as error:
        reason = error.strerror or type(error).__name__
        raise ConfigError(f"{path.name} cannot be written in {path.parent}: {reason}. Check the path.") from None


def _locked(path: Path) -> ExitStack:
    """Wait for a file's lock, and return it held."""
    lock = FileLock(_hidden(path, "lock"))
    started = time.monotonic()
    held = ExitStack()
    is_told = False
    while time.monotonic() - started < WAIT:
        with suppress(Timeout):
            held.enter_context(lock.acquire(timeout=min(_QUIET_WAIT, WAIT)))
            return held
        task().heed()
        if not is_told:
            say(f"Waiting for {path.name}, which another run is writing")
        is_told = True
    raise EngineError(
        f"Waited {WAIT:g} seconds for {path.name}, which another run is writing. Let it end, then try again."
    )


def _hidden(path: Path, ending: str) -> Path:
    return path.with_name(f".{path.name}.{ending}")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _recover(path: Path) -> None:
    """Give a file the control file that an interrupted writer left hidden, and clear the drafts away."""
    control_file = control_of(path)
    for left in (_hidden(control_file, "new"), _hidden(control_file, "old")):
        if (
            left.exists()
            and path.exists()
            and not control_file.exists()
            and _sha256(path).encode() in left.read_bytes()
        ):
            left.replace(control_file)
    names = "|".join(re.escape(each.name) for each in (path, control_file))
    for left in path.parent.iterdir():
        if re.fullmatch(rf"\.({names})\.(\d+|old|new)", left.name):
            left.unlink(missing_ok=True)


def publish(path: Path, write: Callable[[Path], tuple[int, dict[str, str]]], with_control: bool) -> Control:
    """Have a draft written, which gives its rows and totals, and put it in place. Call it under the file's lock.

    Two names cannot change at once. So the old control file goes first and the new one comes last, and each step is on
    disk before the next: a file is never beside another file's control file.
    """
    control_file = control_of(path)
    if control_file.is_dir():
        raise ConfigError(f"{control_file} is a folder, where the control file must go. Move it away.")
    new = _hidden(control_file, "new")
    old = _hidden(control_file, "old")
    with replacing(path) as draft:
        rows, totals = write(draft)
        control = Control(path.name, rows, draft.stat().st_size, _sha256(draft), totals)
        flush(draft)
        if with_control:
            open_private(new).close()
            new.write_bytes(json.dumps({"format": FORMAT, **to_json(control)}, indent=2).encode() + b"\n")
            flush(new)
        with suppress(FileNotFoundError):
            control_file.replace(old)
        flush(path.parent)
    flush(path.parent)
    if with_control:
        new.replace(control_file)
    old.unlink(missing_ok=True)
    flush(path.parent)
    return control
