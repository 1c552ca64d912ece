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

_STALE = 7 * 24 * 3600  # seconds


def _root() -> Path:
    return project_root() / ".dwtools" / "staged"


def sweep() -> None:
    """Drop what nobody came back for, as when a table has left the plan."""
    for folder in _root().glob("*/"):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _STALE:
                shutil.rmtree(folder)


class Checkpoints:
    """One table's. Whoever uses it holds that table's lock."""

    def __init__(self, table: str, position: int, scratch: Callable[[], Path], may_last: bool) -> None:
        """`position` is the table's last load. Ranges go to `scratch` unless they may last and be tried again."""
        self._lasting = _root() / hashlib.sha256(table.casefold().encode()).hexdigest()[:32]
        self._position, self._scratch, self._folder, self._may_last = position, scratch, self._lasting, may_last

    def open(self, signature: str, start: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """What `start` gave when the first range was read. Ranges of another read, or another run, are dropped."""
        if runs := task().runs if self._may_last else ():
            _root().mkdir(0o700, parents=True, exist_ok=True)
            _root().chmod(0o700)
            (_root() / ".gitignore").write_text("*\n")
        home = self._lasting if runs else self._scratch()
        own, *resumed = (home / f"{run}-{self._position}-{signature[:32]}" for run in runs or ["once"])
        self._folder = own
        if found := next((folder for folder in (own, *resumed) if (folder / "start.arrow").exists()), None):
            with suppress(OSError, pa.ArrowException), pa.ipc.open_file(found.rename(own) / "start.arrow") as file:
                kept: dict[str, Any] = file.read_all().to_pylist()[0]
                return kept
        self.clear()
        home.mkdir(0o700, exist_ok=True)
        own.mkdir(0o700, exist_ok=True)
        made = start()
        table = pa.Table.from_pylist([made])
        self.put("start", table.schema, table.to_batches())
        return made

    def _file(self, name: int | str) -> Path:
        return self._folder / f"{name}.arrow"

    def has(self, number: int) -> bool:
        """A file that a power cut left without its end does not count."""
        try:
            with pa.OSFile(str(self._file(number))) as file:
                return bool(pa.ipc.open_file(file).schema)
        except (OSError, pa.ArrowException):
            return False

    def put(self, name: int | str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
        with replacing(self._file(name)) as draft, draft.open("wb") as file:
            with pa.ipc.new_file(file, schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            file.flush()
            os.fsync(file.fileno())

    def take(self, workspace: Workspace, numbers: Iterable[int]) -> sa.TableClause:
        """All the ranges as one table. They may differ in whether a column has a part that is text."""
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
        shutil.rmtree(self._lasting, ignore_errors=True)
