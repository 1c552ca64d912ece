"""Loading a drop folder: each file is loaded, recorded and verified, and only then archived."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dwtools.config.connections import environment
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural
from dwtools.dialects import TableName
from dwtools.ledger.book import Ledger
from dwtools.ledger.files import LOADED, FileEntry, close_file, unarchived
from dwtools.ledger.loads import Position, loads_since, read_position
from dwtools.ledger.schema import COUNTS, FILES
from dwtools.loading.changes import Change
from dwtools.loading.folder import DropFolder, fingerprint
from dwtools.loading.idle import NoRows, keep_memory, record_nothing, without_deletes
from dwtools.loading.options import LoadOptions
from dwtools.loading.result import LoadResult
from dwtools.loading.screening import together
from dwtools.loading.turn import recording
from dwtools.loading.write import Pass
from dwtools.tables import DatabaseTable, Table
from dwtools.tables.database import locate

# Called once the source has been read. It gives more changes for the load's transaction.
OnRead = Callable[[Pass], Sequence[Change]]
Verify = Callable[[Table, LoadOptions], None]  # raises an error if the table is not as the source says


@dataclass(frozen=True)
class Drop:
    folder: DropFolder
    target: DatabaseTable
    options: LoadOptions
    run_id: str | None
    open: Callable[[Path], tuple[Table, LoadOptions]]  # a file as a source, and the options to load it with
    load: Callable[[Table, LoadOptions, OnRead, bool], LoadResult]  # the last: whether it settles the completion flag
    verify: Verify | None

    def drain(self) -> LoadResult:
        folder, warehouse = self.folder, self.target.database
        if self.options.dry_run:
            return self._drain()
        with warehouse.session(write=True) as holder, holder.lock(f"the drop folder {folder.path}"):
            return self._drain()

    def _drain(self) -> LoadResult:
        folder, dry_run = self.folder, self.options.dry_run
        with self._recording(folder.label):
            self._check()
            waiting = folder.waiting()
            if not dry_run:
                folder.claim(environment())
        finished = self._recover()
        files = [path for path in waiting if path.name not in finished]
        results = [self._take(path, path == files[-1]) for path in files] or [self._idle()]
        notes = [f"{hide_passwords(name)} had been loaded already, and was not loaded again." for name in finished]
        if files and not dry_run:
            notes.append(f"Loaded {plural(len(files), 'file')}, now in {folder.label}archive.")
        elif len(files) > 1:
            notes.append(f"Each of {len(files)} files was compared with the table as it is, without those before it.")
        return _add_up(results, folder.label, notes)

    def _check(self) -> None:
        label, warehouse = self.folder.label, self.target.database.address.path
        if self.options.interval:
            raise ConfigError(f"interval= would load only part of each file in {label}. Name one file instead.")
        if warehouse and warehouse.resolve().parent == self.folder.path:
            raise ConfigError(f"{label} holds the warehouse, so it cannot be a drop folder. Use a folder of its own.")

    def _take(self, path: Path, is_last: bool) -> LoadResult:
        label = hide_passwords(path.name)
        with self._recording(label):
            source, options = self.open(path)
            before, archived_as = fingerprint(path), self.folder.free_name(path.name)
        if options.dry_run:
            return self.load(source, options, lambda _: (), False)
        entries = []

        def record(trip: Pass) -> list[Change]:
            if before is None or fingerprint(path) != before:
                raise DataError(f"{trip.name} was not changed: {label} changed while it was read. Run again.")
            trip.turn.ledger.provide(FILES)
            entries.append(
                FileEntry(
                    trip.turn.entry.load_id, trip.name, str(self.folder.path), path.name, *before, LOADED, archived_as
                )
            )
            return [Change("insert", FILES.name, FILES.rows(trip.workspace, asdict(entries[0])))]

        result = self.load(source, options, record, is_last)
        self._finish(entries[0], self.verify)
        return result

    def _finish(self, entry: FileEntry, verify: Verify | None) -> None:
        """Verify and archive a file whose load has committed."""
        path, label = self.folder.path / entry.file_name, hide_passwords(entry.file_name)

        def check() -> None:
            if not _is_at(path, entry):
                raise DataError(f"{label} changed after it was loaded, and was not archived. Run again to load it.")

        if verify:
            with self._recording(label):
                check()
                opened = self.open(path)
            verify(*opened)
        with self._recording(label):
            check()
            self._close(entry, self.folder.put_away(path))

    def _recover(self) -> list[str]:
        """Finish what a run left between a commit and a move. Gives the names of the files that this archives."""
        with self._ledger() as (ledger, name, exists):
            entries = unarchived(ledger, name, str(self.folder.path))
            later = loads_since(ledger, entries[0].load_id + 1, table_name=name, status="loaded") if entries else []
        finished = []
        for entry in entries:
            with self._recording(hide_passwords(entry.file_name)):
                is_moved = _is_at(self.folder.archive / (entry.archived_as or ""), entry)
                is_waiting = exists and not is_moved and _is_at(self.folder.path / entry.file_name, entry)
            finished += [entry.file_name] * is_waiting
            if self.options.dry_run:
                continue
            if is_waiting:  # a repair from it would undo any later load
                self._finish(entry, None if any(load.rows_read for load in later) else self.verify)
            else:
                self._close(entry, entry.archived_as if is_moved else None)
        return finished

    def _idle(self) -> LoadResult:
        """A load of no rows, in which the held ones are tried again."""
        with self._ledger() as (ledger, name, exists):
            position: Position | None = read_position(ledger, name) if exists else None
        if position is None or position.description["places"]:  # no file has been loaded yet
            return record_nothing(self.target, self.folder.label, self.run_id, self.options.dry_run)
        source = NoRows.like(position, self.folder, self.options)
        return self.load(source, without_deletes(self.options, position), keep_memory, True)

    def _close(self, entry: FileEntry, archived_as: str | None) -> None:
        with self._ledger(write=True) as (ledger, _, _):
            close_file(ledger, entry, archived_as)

    @contextmanager
    def _ledger(self, write: bool = False) -> Iterator[tuple[Ledger, str, bool]]:
        """Also the table's name in it, and whether the table exists."""
        assert isinstance(self.target.relation, TableName)
        with self.target.database.session(write=write or not self.options.dry_run) as session:
            name, exists = locate(session, self.target.relation)
            yield Ledger(session), str(name), exists

    def _recording(self, label: str) -> AbstractContextManager[None]:
        return recording(self.target, label, self.run_id, writes=not self.options.dry_run)


def _is_at(path: Path, entry: FileEntry) -> bool:
    return fingerprint(path) == (entry.file_size, entry.sha256)


def _add_up(results: Sequence[LoadResult], source: str, notes: Sequence[str]) -> LoadResult:
    """What the loads did together, and how the last left the table."""
    last = results[-1]
    summed = [name for name in (*COUNTS, "seconds", "tagged", "new_versions") if name != "held" and hasattr(last, name)]
    totals: dict[str, Any] = {name: sum(getattr(result, name) for result in results) for name in summed}
    if hasattr(last, "restated"):
        totals["restated"] = any(vars(result)["restated"] for result in results)
    totals["screens"] = tuple(map(together, zip(*(result.screens for result in results), strict=True)))
    own = (f"{result.source}: {note}" if len(results) > 1 else note for result in results for note in result.notes)
    changes = tuple(dict.fromkeys(change for result in results for change in result.schema_changes))
    return replace(last, **totals, source=source, schema_changes=changes, notes=(*own, *notes))
