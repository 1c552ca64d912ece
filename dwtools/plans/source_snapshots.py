"""Reading all of a run's tables from one state of their source."""

import threading
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from dwtools.capture.snapshots import SharedSnapshot
from dwtools.core.names import is_ours
from dwtools.core.notes import Note, attention_note
from dwtools.dialects.session import Relation
from dwtools.tables import Database, DatabaseTable


class SourceState:
    """The state of one source that a run reads.

    That is a snapshot, which is taken at the first read, and again if it is lost. Where a snapshot would make writers
    wait, and the plan has not asked for one, the database itself is read, and a database file is watched for changes.
    A table that is neither in a snapshot nor in such a file is unguarded.
    """

    def __init__(
        self, source: Database, relations: Sequence[Relation], *, is_asked: bool = False, is_home: bool = False
    ) -> None:
        self.source = source
        self.relations = relations  # one for each table of the run that it is the source of
        self.is_asked = is_asked  # the plan's `snapshot` names the source
        self.is_home = is_home  # the run loads into the source too
        self.has_many_tables = len(relations) > 1  # which must agree with each other
        self.unguarded: Sequence[Relation] = ()  # known from the first read on
        self.latest: SharedSnapshot | None = None
        self._is_held: bool | None = None
        self._first_stamp: Hashable = None
        self._is_last_round = False
        self._was_retaken_too_late = False
        self._readers: Counter[SharedSnapshot] = Counter()
        self._lock = threading.Lock()

    @contextmanager
    def reading(self) -> Iterator[Database]:
        """Yield the snapshot, or else the database itself."""
        with self._lock:
            snapshot = self._snapshot()
            if snapshot:
                self._readers[snapshot] += 1
        if snapshot is None:
            yield self.source
            return
        try:
            yield snapshot
        finally:
            with self._lock:
                self._readers[snapshot] -= 1
                self._close_unused()

    def _snapshot(self) -> SharedSnapshot | None:
        """Return the current snapshot, which is taken if there is none or it was lost. None if the run holds none."""
        if self._is_held is None:
            self._choose_guard()
        if not self._is_held:
            return None
        if self.latest:
            self.latest.check()
        if self.latest is None or self.latest.is_lost:
            is_retaken = self.latest is not None
            self.latest = SharedSnapshot.take(self.source)
            self._readers[self.latest] = 0
            self._close_unused()
            if is_retaken and self._is_last_round:
                self._was_retaken_too_late = True
        return self.latest

    def _choose_guard(self) -> None:
        """Decide whether to hold a snapshot or to watch a file, and note the tables that neither protects."""
        with self.source.session() as session:
            is_held = self.is_asked or session.has_free_snapshots()
            if is_held:
                self.unguarded = session.outside_snapshots(self.relations)
            elif not self.is_home:
                self._first_stamp = session.file_stamp()
        if not is_held and self._first_stamp is None:
            self.unguarded = self.relations
        self._is_held = is_held

    def _close_unused(self) -> None:
        for snapshot, readers in list(self._readers.items()):
            if snapshot is not self.latest and not readers:
                del self._readers[snapshot]
                snapshot.close()

    def stamp(self) -> Hashable:
        """Return a value that changes when a watched file does, or None if the source is not watched."""
        if self._is_held or self.is_home:
            return None
        with self.source.session() as session:
            return session.file_stamp()

    def move_on(self) -> None:
        """Give up the current snapshot, so that later reads see the source as it is then."""
        with self._lock:  # which a worker holds while it takes a snapshot
            if self.latest:
                self.latest.is_lost = True

    def begin_last_round(self) -> None:
        """From here on, no table is loaded again because the snapshot that it was read from was lost."""
        self._is_last_round = True

    def disagreement(self, is_read_ahead: bool) -> str | None:
        """Return why a table that has just been read may not agree with the source's other tables, if it may not."""
        if not self.has_many_tables:
            return None
        label = self.source.label
        if self._was_retaken_too_late or (is_read_ahead and self._is_last_round):
            return (
                f"The snapshot of {label} was lost again and again, so this table may not agree with the others from "
                "there. Find what ends long transactions on that server, or rebuilds its tables, and run again."
            )
        if self.stamp() != self._first_stamp:
            return (
                f"{label} changed while its tables were read, so this one may not agree with the others. Run again, "
                f"or add snapshot: {label} to the plan, which makes its writers wait for the run."
            )
        return None

    def close(self) -> None:
        for snapshot in list(self._readers):
            snapshot.close()


@dataclass
class TableRead:
    """One table's load and verification, which must both see one state of the source."""

    instant: SourceState
    relation: Relation
    loaded_from: Database | None = None  # a snapshot, or the database itself
    is_read_ahead: bool = False  # its rows are of a later state than that snapshot
    is_read_in_parts: bool = False  # some of its rows are those that an earlier try had read
    is_read_whole: bool = False  # its load compared every row
    is_outrun: bool = False  # it was loaded again and again, and its source had new parents or children each time
    _stamp: Hashable = None

    @property
    def is_unguarded(self) -> bool:
        return self.relation in self.instant.unguarded

    @property
    def unchecked(self) -> tuple[str, ...]:
        """What the run cannot check of this table, because its source does not stand still."""
        if not (self.is_unguarded and self.instant.has_many_tables):
            return ()
        label = self.instant.source.label
        return (f"Its agreement with the other tables of {label}, apart from foreign keys: no snapshot could be held.",)

    @contextmanager
    def reading(self, table: DatabaseTable) -> Iterator[Database]:
        """Yield the database to read the table from."""
        if self.instant.is_home and _may_change_with_the_run(table):
            yield table.database
        else:
            with self.instant.reading() as database:
                yield database

    def begin_load(self) -> None:
        self._stamp = self.instant.stamp()

    def notes(self, database: Database) -> list[Note]:
        """Return the notes for a load that has just read from `database`."""
        if self.loaded_from in (None, database):
            return self.doubts()
        return [Note(f"It was brought up to a later snapshot of {database.label}."), *self.doubts()]

    def doubts(self) -> list[Note]:
        """Return a note that needs attention, if what has just been read may not agree with the other tables."""
        problem = self.instant.disagreement(self.is_read_ahead)
        if self.is_outrun:
            problem = (
                f"{self.instant.source.label} kept changing while its tables were read, and no snapshot of them can be "
                "held, so this one may leave orphans. Run again at a quiet time, or load from a copy that stands still."
            )
        return [attention_note(problem)] if problem else []

    def is_loaded_from(self, database: Database | None) -> bool:
        return self.loaded_from is database and not self.is_read_ahead

    @property
    def is_outdated(self) -> bool:
        """Whether the table must be loaded again to agree with the others."""
        if not self.instant.has_many_tables or not isinstance(self.loaded_from, SharedSnapshot):
            return False
        return not self.is_loaded_from(self.instant.latest)

    def is_overtaken(self) -> bool:
        """Return whether a verification, with no snapshot to prevent it, may have seen writes that its load did not."""
        if self.is_unguarded and self.is_read_whole:  # the load left no difference
            return True
        return self.is_read_in_parts or self.instant.stamp() != self._stamp


def _may_change_with_the_run(table: DatabaseTable) -> bool:
    """Return whether a table of the warehouse is a view, or was written by dwtools, and so must be read as it is."""
    with table.database.session() as session:
        shape = session.describe(table.existing(session))
    names = [str(table.relation), *(column.name for column in shape.columns)]
    return bool(shape.unwritable) or any(map(is_ours, names))
