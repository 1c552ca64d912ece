"""A mapping's sources: databases, and folders of files."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dwtools.config.connections import is_database_name
from dwtools.config.project import in_project, project_root
from dwtools.core.errors import ConfigError, TransientError
from dwtools.core.names import find, is_ours, suggest
from dwtools.dialects import Workspace
from dwtools.ledger.schema import RESERVED
from dwtools.loading.unfinished import refuse_open_file
from dwtools.tables import Database, Table, connect, read
from dwtools.tables.files.compression import without_compression
from dwtools.tables.files.options import FileOptions
from dwtools.tables.staged import Staged
from dwtools.tables.table import check_names


@dataclass(frozen=True)
class Source:
    name: str
    home: Database | Path
    reading: dict[str, Any] = field(default_factory=dict)  # how to read its files
    missing: str | None = None

    @classmethod
    def of(cls, name: str, given: Any) -> "Source":
        """Return the source that is `given`: a database, a connection's name or a folder, or options with `from`."""
        reading = dict(given) if isinstance(given, Mapping) else {"from": given}
        named = reading.pop("from", name)
        missing = reading.pop("missing", None)
        if missing not in (None, "delete", "keep"):
            raise ConfigError(f"missing= of the source {name} should be 'delete' or 'keep'.", option="missing")
        home = _find_home(name, named)
        if reading and isinstance(home, Database):
            raise ConfigError(
                f"{min(reading)}= tells how to read files, and the source {name} is a database.", option=min(reading)
            )
        if "types" in reading:
            raise ConfigError(f"The source {name} takes no types=. The mapping's own rows give them.", option="types")
        FileOptions.check(f"The source {name}", reading)
        return cls(name, home, reading, missing)

    def places(self) -> list[str]:
        """Return the ways of saying where it is. It is the same source as before if one of them is the same.

        A database file is also named from the project, which may move. All folders of files count as one place.
        """
        if isinstance(self.home, Path):
            return ["files"]
        places = [self.home.address.place]
        path = self.home.address.path
        root = project_root()
        if path and path.anchor == root.anchor:
            places.append(os.path.relpath(path, root))
        return places

    def _files(self) -> dict[str, list[Path]]:
        """Return the folder's data files, by their names in lower case and without their endings."""
        assert isinstance(self.home, Path)
        if not self.home.is_dir():
            raise ConfigError(
                f"There is no folder {self.home}, which the source {self.name} names. Check the path.",
                option="from",
                value=self.home,
            )
        found: dict[str, list[Path]] = {}
        for path in sorted(self.home.iterdir()):
            if path.is_file() and not path.name.startswith((".", "~$")):
                with suppress(ConfigError):  # its name tells no format
                    read(path, format=self.reading.get("format"))
                    found.setdefault(Path(without_compression(path.name)).stem.lower(), []).append(path)
        return found

    def names(self) -> list[str]:
        if isinstance(self.home, Path):
            return list(self._files())
        self.home.must_exist()
        with self.home.session() as session:
            return [n for n in session.tables(None, views=False) if n not in RESERVED and not is_ours(n)]

    def table(self, name: str) -> Table:
        """Return one of its tables. A file may be named without its ending."""
        if isinstance(self.home, Database):
            return self.home.table(name)
        files = self._files()
        paths = files.get(name.lower()) or [p for own in files.values() for p in own if p.name.lower() == name.lower()]
        if not paths:
            raise ConfigError(f"{self.name} has no file {name!r}. {suggest(name, files)}", value=name)
        if len(paths) > 1:
            raise ConfigError(f"{self.name} has both {paths[0].name} and {paths[1].name}. Remove one.")
        return read(paths[0], **self.reading)

    @contextmanager
    def frozen(self) -> Iterator["Source"]:
        """Give the source as it is at one instant. Files cannot be frozen, so a change to them raises an error."""
        if isinstance(self.home, Database):
            with self.home.snapshot() as snapshot:
                yield replace(self, home=snapshot)
            return
        before = self._stamps()
        yield self
        if self._stamps() != before:
            raise TransientError(f"The files of {self.name} changed while they were read. Run again.")

    def _stamps(self) -> list[tuple[Path, int, int]]:
        return [(p, p.stat().st_size, p.stat().st_mtime_ns) for paths in self._files().values() for p in paths]

    def stage(self, workspace: Workspace, table: str, wanted: set[str]) -> tuple[list[str], Staged]:
        """Return all of a table's column names, and the rows of the columns whose lower-case names are `wanted`."""
        rows = self.table(table)
        refuse_open_file(rows, self.missing)
        with rows.open(workspace) as reading:
            check_names(rows.label, reading.names)
            names = [name for name in reading.names if name.lower() in wanted] or reading.names[:1]
            return reading.names, replace(reading.stage({name: name for name in names}), label=f"{self.name}:{table}")


def _find_home(name: str, given: Any) -> Database | Path:
    """Return the database or the folder that a source names."""
    if isinstance(given, Database):
        return given
    if not isinstance(given, str | os.PathLike):
        raise ConfigError(f"The source {name} should be a database, a connection's name or a folder.")
    text = os.fspath(given)
    root = project_root()
    is_database = "://" in text or is_database_name(text)
    is_folder = not is_database or (isinstance(given, Path) and given.is_dir())
    return in_project(text, root) if is_folder else connect(text, folder=root)


def sources_of(named: list[str], given: Mapping[str, Any], retired: tuple[str, ...]) -> dict[str, Source]:
    """Return the sources that a mapping has `named`, but for the `retired`. One that is not `given` is a connection."""
    if unknown := next((name for name in given if not find(name, {*named}) and not find(name, retired)), None):
        raise ConfigError(
            f"sources= has {unknown!r}, which the mapping does not. {suggest(unknown, named)}",
            option="sources",
            value=unknown,
        )
    if unknown := next((name for name in retired if not find(name, {*named}) and not find(name, given)), None):
        raise ConfigError(
            f"retired= has {unknown!r}, which is no source of the mapping. {suggest(unknown, named)} "
            "A source that has left the sheet must stay in sources=.",
            option=("retired", "sources"),
            value=unknown,
        )
    active = (name for name in named if not find(name, retired))
    return {name: Source.of(name, given.get(find(name, given) or name, name)) for name in active}
