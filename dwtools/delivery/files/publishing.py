"""Putting a file and its control file in place. That is a stored format, which `docs/propagation.md` defines."""

import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from dwtools.core.errors import ConfigError, EngineError, needing_room
from dwtools.core.files import flush, replacing
from dwtools.core.progress import say
from dwtools.core.task import task

FORMAT = 1
WAIT = 3600.0
_QUIET_WAIT = 2.0


@dataclass(frozen=True)
class Control:
    file: str
    rows: int
    bytes: int
    sha256: str
    totals: Mapping[str, str]


def control_of(path: Path) -> Path:
    return path.parent / f"{path.name}.control.json"


@contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """Be a file's only writer. The lock dies with its process, and the next writer clears away what that left."""
    try:
        with needing_room(path.name):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _locked(path):
                names = "|".join(re.escape(each.name) for each in (path, control_of(path)))
                for left in path.parent.iterdir():
                    if re.fullmatch(rf"\.({names})\.(\d+|old)", left.name):
                        left.unlink(missing_ok=True)
                yield
    except OSError as error:
        reason = error.strerror or type(error).__name__
        raise ConfigError(f"{path.name} cannot be written in {path.parent}: {reason}. Check the path.") from None


def _locked(path: Path) -> ExitStack:
    lock, started, held = FileLock(path.with_name(f".{path.name}.lock")), time.monotonic(), ExitStack()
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


def publish(path: Path, write: Callable[[Path], tuple[int, dict[str, str]]], with_control: bool) -> Control:
    """Have a draft written, which gives its rows and totals, and put it in place.

    Two names cannot change at once. So the old control file goes first and the new one comes last, and each step is on
    disk before the next: a kill may leave a whole file without a control file, but never with another file's.
    """
    note = control_of(path)
    aside = note.with_name(f".{note.name}.old")
    with ExitStack() as last:
        try:
            with replacing(path) as draft:
                rows, totals = write(draft)
                with draft.open("r+b") as file:
                    control = Control(
                        path.name, rows, draft.stat().st_size, hashlib.file_digest(file, "sha256").hexdigest(), totals
                    )
                    os.fsync(file.fileno())
                if with_control:
                    with last.enter_context(replacing(note)).open("wb") as out:
                        out.write(json.dumps({"format": FORMAT, **asdict(control)}, indent=2).encode() + b"\n")
                        out.flush()
                        os.fsync(out.fileno())
                if note.is_dir():
                    raise ConfigError(f"{note} is a folder, where the control file must go. Move it away.")
                with suppress(FileNotFoundError):
                    note.replace(aside)
                flush(path.parent)
        except OSError:  # the earlier file is still there, as when a reader on Windows has it open
            with suppress(OSError):
                aside.replace(note)
            raise
        aside.unlink(missing_ok=True)
        flush(path.parent)
    flush(path.parent)
    return control
