"""A table of an Access database, through mdbtools."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import find, suggest
from dwtools.core.types import Column
from dwtools.dialects import Raw, Workspace
from dwtools.tables.files import grid
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged

_READER = Path(__file__).with_name("access_rows.py")


def stage(workspace: Workspace, path: Path, options: FileOptions) -> Staged:
    table = _choose(path, options.sheet)
    lines = _lines(path, table)
    described: dict[str, str | None] = json.loads(next(lines))
    columns = [Column(name, types.parse_type(type)) for name, type in described.items() if type]
    layout = grid.Layout(tuple(column.name for column in columns), 0, 1)
    records = (grid.Record(number, json.loads(line)) for number, line in enumerate(lines, 1))
    rows = grid.receive_records(workspace, path.name, layout, records)
    if str(workspace.count(rows)) != _ask("mdb-count", path, table).strip():
        raise _damaged(path)
    facts = {"format": "Access", "table": table}
    if unread := [repr(name) for name, type in described.items() if not type]:
        facts["not data"] = f"the columns {', '.join(unread)}, whose types cannot be read"
    return Staged(workspace, path.name, Raw(rows, tuple(columns)), facts=facts)


def _choose(path: Path, wanted: str | None) -> str:
    tables = _ask("mdb-tables", path, "-1").splitlines()
    if wanted is None and len(tables) == 1:
        return tables[0]
    if found := find(wanted or "", tables):
        return found
    problem = f"has no table {wanted!r}" if wanted else f"has {len(tables)} tables, and sheet= must name one"
    raise ConfigError(f"{path.name} {problem}. {suggest(wanted or '', tables)}", option="sheet")


def _ask(program: str, path: Path, argument: str) -> str:
    if not shutil.which(program):
        raise ConfigError(f"{path.name} needs mdbtools, which is not installed. Next: apt install mdbtools")
    arguments = [argument, "--", str(path)] if argument == "-1" else ["--", str(path), argument]
    done = subprocess.run([program, *arguments], capture_output=True, env=os.environ | {"LC_ALL": "C.UTF-8"})
    if done.returncode:
        raise _damaged(path)
    return done.stdout.decode(errors="replace")


def _lines(path: Path, table: str) -> Iterator[bytes]:
    """Yield what the reader prints. It has a process of its own, which a damaged file may crash."""
    with tempfile.TemporaryFile() as said:
        with subprocess.Popen([sys.executable, "-I", _READER, path, table], stdout=subprocess.PIPE, stderr=said) as run:
            yield from (line for line in run.stdout or () if line.endswith(b"\n"))
        if run.returncode or said.tell():
            raise _damaged(path)


def _damaged(path: Path) -> DataError:
    return DataError(
        f"{path.name} cannot be read whole as an Access database. It is damaged, cut short or encrypted. Fetch it "
        "again, or compact and repair it in Access."
    )
