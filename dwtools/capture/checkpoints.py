"""Where a split load keeps the ranges that it has read, for its next try."""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.config.project import project_root
from dwtools.core.files import replacing
from dwtools.core.task import task
from dwtools.dialects import Workspace

_STALE_SECONDS = 7 * 24 * 3600  # seconds


def _root() -> Path:
    return project_root() / ".dwtools" / "staged"


def _make_private_root() -> None:
    """Make the folder of all checkpoints. They hold the source's rows, so it is hidden from other users and git."""
    _root().mkdir(0o700, parents=True, exist_ok=True)
    _root().chmod(0o700)
    (_root() / ".gitignore").write_text("*\n")


def sweep() -> None:
    """Delete the checkpoints that no load came back for, as when a table has left the plan."""
    for folder in _root().glob("*/"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _STALE_SECONDS:
                shutil.rmtree(folder)


class Checkpoints:
    """The saved ranges of one table. Whoever uses them holds that table's lock."""

    def __init__(self, table: str, position: int, scratch: Callable[[], Path], may_last: bool) -> None:
        """`position` is the table's last load. Ranges go to `scratch` unless they may last and be tried again."""
        self._table_folder = _root() / hashlib.sha256(table.casefold().encode()).hexdigest()[:32]
        self._folder = self._table_folder  # until `open` chooses the one for this read
        self._last_load = position
        self._scratch = scratch
        self._may_last = may_last

    def open(self, signature: str, start: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Resume or begin a read, and return what `start` gave when its first range was read.

        Ranges are resumed only if they have this `signature`, follow the same load, and are of this run or one that it
        resumes. Any others are dropped.
        """
        runs = task().runs if self._may_last else ()
        if runs:
            _make_private_root()
        home = self._table_folder if runs else self._scratch()
        folders = [home / f"{run}-{self._last_load}-{signature[:32]}" for run in runs or ["once"]]
        self._folder = folders[0]
        resumed = self._resume(folders)
        if resumed is not None:
            return resumed

        self.clear()
        home.mkdir(0o700, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        started = start()
        table = pa.Table.from_pylist([started])
        self.put("start", table.schema, table.to_batches())
        return started

    def _resume(self, folders: Iterable[Path]) -> dict[str, Any] | None:
        """Take over the first of the folders in which a read began, and return its start if that can be read."""
        found = next((folder for folder in folders if (folder / "start.arrow").exists()), None)
        if found is None:
            return None
        try:
            found.rename(self._folder)
            with pa.ipc.open_file(self._file("start")) as file:
                return dict(file.read_all().to_pylist()[0])
        except (OSError, pa.ArrowException):
            return None

    def _file(self, name: int | str) -> Path:
        return self._folder / f"{name}.arrow"

    def has(self, number: int) -> bool:
        """Return whether a range is saved. A file that a power cut left without its end does not count."""
        try:
            with pa.OSFile(str(self._file(number))) as file:
                return bool(pa.ipc.open_file(file).schema)
        except (OSError, pa.ArrowException):
            return False

    def put(self, name: int | str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        """Save a range, so that it is on disk either whole or not at all."""
        with replacing(self._file(name)) as draft, draft.open("wb") as file:
            with pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            file.flush()
            os.fsync(file.fileno())

    def take(self, workspace: Workspace, numbers: Iterable[int]) -> sa.TableClause:
        """Return the saved ranges as one table. They may differ in whether a column has a part that is text."""
        paths = [str(self._file(number)) for number in numbers]
        schemas = []
        for path in paths:
            with pa.OSFile(path) as file:
                schemas.append(pa.ipc.open_file(file).schema)
        schema = pa.unify_schemas(schemas)

        def batches() -> Iterator[pa.RecordBatch]:
            for path in paths:
                with pa.OSFile(path) as file:
                    reader = pa.ipc.open_file(file)
                    for batch in map(reader.get_batch, range(reader.num_record_batches)):
                        names = batch.schema.names
                        parts = [batch[f.name] if f.name in names else pa.nulls(len(batch), f.type) for f in schema]
                        yield pa.record_batch(parts, schema)

        return workspace.receive(schema, batches())

    def clear(self) -> None:
        shutil.rmtree(self._table_folder, ignore_errors=True)
