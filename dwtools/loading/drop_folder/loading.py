"""Loading a drop folder: each file is loaded, recorded and verified, and only then archived."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import takewhile
from typing import Protocol

from dwtools.config.connections import environment
from dwtools.core import lock_names
from dwtools.core.address import hide_passwords
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural
from dwtools.core.notes import Note, attention_note
from dwtools.core.task import task, task_with
from dwtools.dialects import TableName
from dwtools.ledger.files import ARCHIVED, LOADED, FileEntry, archived, close_file, knows_folder, unarchived
from dwtools.ledger.ledger import Ledger
from dwtools.ledger.loads import loads_since
from dwtools.ledger.positions import Position, read_position
from dwtools.ledger.schema import FILES
from dwtools.loading.attempt import recording
from dwtools.loading.changeset import Change
from dwtools.loading.conformed import Conformed
from dwtools.loading.context import Additions, LoadContext, OnRead, nothing_added
from dwtools.loading.drop_folder.folder import DropFolder, fingerprint, folder_errors
from dwtools.loading.drop_folder.idle import NoRows, record_nothing, without_deletes
from dwtools.loading.drop_folder.late_writes import (
    LateWrite,
    advice,
    find_late_writes,
    is_new_delivery,
    is_outdated,
    options_to_reload,
    starts_as_loaded,
)
from dwtools.loading.options import LoadOptions
from dwtools.loading.result import LoadResult
from dwtools.loading.unfinished import is_rest_of
from dwtools.places import AnyPath, connected
from dwtools.tables import DatabaseTable, File, Table
from dwtools.tables.database import locate
from dwtools.tables.files.patterns import in_name_order
from dwtools.tables.files.writers import open_for_writing

Verify = Callable[[Table, LoadOptions], None]  # raises an error if the table is not as the source says


class LoadFile(Protocol):
    def __call__(
        self, file: Table, own: LoadOptions, on_file: OnRead, /, *, is_last: bool, is_idle: bool
    ) -> LoadResult:
        """Run one load. The last of a folder may move the completion flag, and an idle one brings no rows."""


@dataclass(frozen=True)
class _Work:
    """What a run is to do with a drop folder."""

    again: list[tuple[LateWrite, Table, LoadOptions]]  # archived files to load again, each as it is to be loaded
    files: list[AnyPath]  # new files to load
    troubles: list[str]  # what will still need attention


@dataclass(frozen=True)
class FolderLoader:
    """Loads one drop folder into one table."""

    folder: DropFolder
    target: DatabaseTable
    options: LoadOptions
    run_id: str | None
    open: Callable[[AnyPath], tuple[Table, LoadOptions]]  # a file as a source, and the options to load it with
    load: LoadFile
    verify: Verify | None

    def run(self) -> LoadResult:
        """Load all that waits in the folder, under its lock, and return what the loads did together."""
        if self.options.dry_run:
            with connected(self.folder.path):
                return self._load_all()
        lock = lock_names.drop_folder(self.folder.path)
        with self.target.database.session(write=True) as session, session.lock(lock), connected(self.folder.path):
            return self._load_all()

    def _load_all(self) -> LoadResult:
        with self._recording(self.folder.label):
            waiting = self._waiting_files()
        recovered = self._recover()
        with self._recording(self.folder.label):
            work = self._survey([path for path in waiting if path.name not in recovered])
        with task_with(notes=(*task().notes, *map(attention_note, work.troubles))):
            results = [self._load_again(*each, is_last=not work.files) for each in work.again]
            results += [self._load_new(path, is_last=path == work.files[-1]) for path in work.files]
            if not results:
                results = [self._load_nothing()]
        return _add_up(results, self.folder.label, self._notes(recovered, work, len(results)))

    def _waiting_files(self) -> list[AnyPath]:
        """Check that the folder is a drop folder, and this environment's. Return the files in it."""
        folder = self.folder
        self._check()
        waiting = folder.waiting()
        with self._ledger() as (ledger, name, exists):
            is_known = not folder.moves_files or folder.archive.exists() or knows_folder(ledger, str(folder.path))
            if exists and not folder.moves_files:
                loaded = {
                    entry.file_name for entry, _ in archived(ledger, str(folder.path)) if entry.table_name == name
                }
                waiting = [path for path in waiting if path.name not in loaded]
        folder.refuse_one_table(waiting, is_known, self.options.missing)
        if not self.options.dry_run:
            folder.claim(environment())
        return waiting

    def _notes(self, recovered: Sequence[str], work: _Work, loads: int) -> list[Note]:
        dry_run = self.options.dry_run
        notes = [Note(f"{hide_passwords(name)} had been loaded already, but not archived.") for name in recovered]
        if work.files and not dry_run:
            place = f", now in {self.folder.label}archive" if self.folder.moves_files else ""
            notes.append(Note(f"Loaded {plural(len(work.files), 'file')}{place}."))
        elif dry_run and loads > 1:
            notes.append(Note(f"Each of {loads} files was compared with the table as it is, without those before it."))
        return notes

    def _survey(self, waiting: list[AnyPath]) -> _Work:
        """Decide what to load. A file that is open for writing waits, and so do the later ones."""
        with self._ledger() as (ledger, name, exists):
            position = read_position(ledger, name) if exists else None
            changed = find_late_writes(ledger, name, self.folder) if position else []
        if self.folder.moves_files:
            changed = [late for late in changed if not is_outdated(late, self.options)]
        else:
            resent = [late.path for late in changed if is_new_delivery(late, self.options)]
            changed = [late for late in changed if late.path not in resent]
            waiting = sorted({*waiting, *resent}, key=in_name_order)
        key = position.owner.key if position else []
        paths = [*(late.path for late in changed), *waiting]
        unfinished = open_for_writing(paths)
        ready = list(takewhile(lambda path: path not in unfinished, paths))

        troubles = self._unread_subfolders()
        if lone := self.folder.lone_control_files():
            troubles.append(
                f"{self.folder.label} has the control file {hide_passwords(lone[0])} without its file. If that has "
                "been loaded, check it by hand, and move the control file to the archive. If not, ask its sender."
            )
        if left := paths[len(ready) :]:
            others = f", with {plural(len(left) - 1, 'later file')}" if len(left) > 1 else ""
            troubles.append(
                f"{hide_passwords(left[0].name)} is still open for writing, and was left waiting{others}. "
                "Run again when its sender has closed it."
            )
        again = []
        for late in changed:
            if late.path not in ready:
                break
            source, options = self.open(late.path)
            if reloading := options_to_reload(late, source, options, key):
                again.append((late, source, reloading))
            else:
                troubles.append(advice(late, options, bool(key)))
        return _Work(again, ready[len(changed) :], troubles)

    def _unread_subfolders(self) -> list[str]:
        names = self.folder.unread_subfolders()
        if not names:
            return []
        first = hide_passwords(re.sub("=.*", "=...", names[0]))  # a partition's value may be sensitive
        return [
            f"{self.folder.label} has files in {plural(len(names), 'subfolder')}, such as {first}, which a drop folder "
            "does not load. Move them up into the folder or, if they are not this table's, start the subfolder's "
            "name with _."
        ]

    def _check(self) -> None:
        label = self.folder.label
        warehouse = self.target.database.address.path
        if self.options.interval:
            raise ConfigError(
                f"interval= would load only part of each file in {label}. Name one file instead.", option="interval"
            )
        if warehouse and warehouse.resolve().parent == self.folder.path:
            raise ConfigError(f"{label} holds the warehouse, so it cannot be a drop folder. Use a folder of its own.")

    def _load_new(self, path: AnyPath, is_last: bool) -> LoadResult:
        """Load a new file, then verify and archive it."""
        with self._recording(hide_passwords(path.name)):
            source, options = self.open(path)
            self._refuse_rest(source)
            archived_as = self.folder.free_name(path.name)
        result, entry = self._load_file(path, source, options, is_last, (path.name, LOADED, archived_as))
        if entry:
            self._finish(entry, self.verify)
        return result

    def _load_again(self, late: LateWrite, source: Table, options: LoadOptions, is_last: bool) -> LoadResult:
        """Load an archived file where it lies."""
        note = Note(f"{late.label} had changed since load {late.entry.load_id} read it, and was loaded again.")
        recorded = (late.entry.file_name, ARCHIVED, late.path.name)
        with task_with(notes=(*task().notes, note)):
            result, entry = self._load_file(late.path, source, options, is_last, recorded)
        if entry and self.verify and late.is_last:  # a repair from it would undo any later load
            self.verify(source, options)
        return result

    def _load_file(
        self, path: AnyPath, source: Table, options: LoadOptions, is_last: bool, recorded: tuple[str, str, str]
    ) -> tuple[LoadResult, FileEntry | None]:
        """Load a file, and record its name, status and name in the archive. A dry run has no entry."""
        if options.dry_run:
            return self.load(source, options, nothing_added, is_last=False, is_idle=False), None
        label = hide_passwords(path.name)
        file_name, status, archived_as = recorded
        with self._recording(label):
            before = fingerprint(path)
        entries = []

        def record(load: LoadContext, conformed: Conformed) -> Additions:
            if before is None or fingerprint(path) != before:
                raise DataError(f"{load.name} was not changed: {label} changed while it was read. Run again.")
            load.attempt.ledger.provide(FILES)
            load_id = load.attempt.entry.load_id
            entry = FileEntry(load_id, load.name, str(self.folder.path), file_name, *before, status, archived_as)
            entries.append(entry)
            return Additions([Change("insert", FILES.name, FILES.rows(load.workspace, asdict(entry)))])

        return self.load(source, options, record, is_last=is_last, is_idle=False), entries[0]

    def _refuse_rest(self, source: Table) -> None:
        """Refuse a file that continues the last one of its name."""
        if (
            not isinstance(source, File)
            or not self.folder.moves_files
            or not (self.folder.archive / source.path.name).exists()
        ):
            return
        with self._ledger() as (ledger, name, exists):
            position = read_position(ledger, name) if exists else None
            entries = [entry for entry, _ in archived(ledger, str(self.folder.path)) if entry.table_name == name]
        names = [entry.archived_as or "" for entry in entries if entry.file_name == source.path.name]
        if not position or not names:
            return
        with folder_errors(f"{source.label} cannot be read"):
            stored = position.state.columns
            spellings = (stored, [self.options.source_name(name) for name in stored])
            is_rest = all(is_rest_of(source, self.folder.archive / names[-1], columns) for columns in spellings)
        if is_rest:
            raise DataError(
                f"{source.label} does not start as a file of this table does, and may be the rest of "
                f"{self.folder.label}archive/{hide_passwords(names[-1])}. If so, append it to that file and remove it. "
                "If not, give it another name."
            )

    def _finish(self, entry: FileEntry, verify: Verify | None) -> None:
        """Verify and archive a file whose load has committed."""
        path = self.folder.path / entry.file_name
        label = hide_passwords(entry.file_name)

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
        """Finish what a run left between a commit and a move. Return the names of the files that this archives."""
        with self._ledger() as (ledger, name, exists):
            entries = unarchived(ledger, name, str(self.folder.path))
            later = loads_since(ledger, entries[0].load_id + 1, table_name=name, status="loaded") if entries else []
        finished = []
        for entry in entries:
            with self._recording(hide_passwords(entry.file_name)):
                is_moved = self.folder.moves_files and starts_as_loaded(
                    self.folder.archive / (entry.archived_as or ""), entry
                )
                path = self.folder.path / entry.file_name
                is_waiting = exists and not is_moved and starts_as_loaded(path, entry)
                has_grown = is_waiting and not _is_at(path, entry)
            if is_waiting:
                finished.append(entry.file_name)
            if self.options.dry_run:
                continue
            if has_grown:  # it is no new delivery, and is then treated as any file that has grown in the archive
                with self._recording(hide_passwords(entry.file_name)):
                    self._close(entry, self.folder.put_away(path))
            elif is_waiting:  # a repair from it would undo any later load
                self._finish(entry, None if any(load.rows_read for load in later) else self.verify)
            else:
                self._close(entry, entry.archived_as if is_moved else None)
        return finished

    def _load_nothing(self) -> LoadResult:
        """Run a load of no rows, in which the held ones are tried again."""
        with self._ledger() as (ledger, name, exists):
            position: Position | None = read_position(ledger, name) if exists else None
        if position is None or position.owner.places:  # no file has been loaded yet
            return record_nothing(self.target, self.folder.label, self.run_id, self.options.dry_run)
        source = NoRows.like(position, self.folder, self.options)
        options = without_deletes(self.options, position)
        return self.load(source, options, nothing_added, is_last=True, is_idle=True)

    def _close(self, entry: FileEntry, archived_as: str | None) -> None:
        with self._ledger(write=True) as (ledger, _, _):
            close_file(ledger, entry, archived_as)

    @contextmanager
    def _ledger(self, write: bool = False) -> Iterator[tuple[Ledger, str, bool]]:
        """Give the ledger, the table's name in it, and whether the table exists."""
        assert isinstance(self.target.relation, TableName)
        with self.target.database.session(write=write or not self.options.dry_run) as session:
            name, exists = locate(session, self.target.relation)
            yield Ledger.open(session), str(name), exists

    def _recording(self, label: str) -> AbstractContextManager[None]:
        return recording(self.target, label, self.run_id, writes=not self.options.dry_run)


def _is_at(path: AnyPath, entry: FileEntry) -> bool:
    """Return whether the file that an entry records is at a path, just as it was loaded."""
    return fingerprint(path) == (entry.file_size, entry.sha256)


def _add_up(results: Sequence[LoadResult], source: str, notes: Sequence[Note]) -> LoadResult:
    """Return what the loads did together, and how the last left the table."""
    own = []
    for result in results:
        for note in result.notes:
            is_of_table = len(results) == 1 or note.code == "attention"
            own.append(note if is_of_table else note.reworded(partial("{}: {}".format, result.source)))
    changes = tuple(dict.fromkeys(change for result in results for change in result.schema_changes))
    all_notes = (*dict.fromkeys(own), *notes)
    return replace(results[-1], **results[-1].totals(results), source=source, schema_changes=changes, notes=all_notes)
