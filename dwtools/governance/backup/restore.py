"""`dw.restore`."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from dwtools.config.project import project_root
from dwtools.core import lock_names
from dwtools.core.errors import ConfigError, DataError, Error
from dwtools.core.names import suggest
from dwtools.governance.backup.folders import drafting, must_be_free
from dwtools.governance.backup.manifest import Manifest, SavedDatabase
from dwtools.governance.backup.project import restore_project
from dwtools.governance.backup.rebinding import Moves, rebind
from dwtools.governance.backup.restoring import DatabaseRestore
from dwtools.governance.backup.results import Contents, Restore
from dwtools.governance.backup.rows import lean_workspace
from dwtools.governance.backup.verify import examine
from dwtools.ledger.chain import log_run
from dwtools.ledger.ledger import Ledger
from dwtools.tables import Database
from dwtools.tables.database import as_database
from dwtools.tables.log import Entry, event, record

Place = Database | str | os.PathLike[str]
_Target = tuple[SavedDatabase, Database]


def restore(
    folder: str | os.PathLike[str],
    into: Place | None = None,
    *,
    marts: Mapping[str, Place] | None = None,
    project: str | os.PathLike[str] | None = None,
    manifest: str | os.PathLike[str] | None = None,
) -> Restore:
    """Verify a backup and bring it back, on any engine. Nothing is replaced, and loads go on from where they were.

    Args:
        folder: The backup.
        into: The database for the warehouse. It must have none of the backup's tables.
        marts: Likewise for each mart, by its name in the plan.
        project: A new or empty folder for `params/` and `notebooks/`.
        manifest: The copy of the manifest, or its SHA-256, that was kept elsewhere.
    """
    if into is None and not marts and project is None:
        raise ConfigError("Name a database to restore into, or a folder for the project's files.")
    folder = Path(folder)
    project_folder = None if project is None else Path(project)
    check, saved = examine(folder, manifest)
    if not check.ok or saved is None:
        raise DataError(f"{check}, so nothing was restored. {' '.join(check.problems[:5])} Use another backup.")
    targets = _targets(saved, into, marts or {})
    notes = [*check.notes, *_not_restored(saved, targets)]
    if project_folder:
        _check_project_folder(folder, project_folder, targets)
    entry = event("restore", folder=str(folder.absolute()), manifest=check.manifest_hash)
    with ExitStack() as drafts:
        if project_folder:
            draft = drafts.enter_context(drafting(project_folder))
            restore_project(folder, saved, draft)
            notes += [f"A password in {name} is masked. Write ${{A_VARIABLE}} there." for name in saved.masked]
        new_root = (project_folder or project_root()).resolve()
        notes += _restore_databases(folder, targets, Path(saved.project_root), new_root, entry)
    if targets:
        notes += saved.notes
    return Restore(
        folder=folder,
        manifest_hash=check.manifest_hash,
        contents=tuple(Contents.of(each) for each, _ in targets),
        notes=tuple(notes),
        into=tuple(database.label for _, database in targets),
        project=project_folder,
    )


def _targets(saved: Manifest, into: Place | None, marts: Mapping[str, Place]) -> list[_Target]:
    """Return each database of the backup that is to be restored, with where it goes."""
    known = {each.name: each for each in saved.databases[1:]}
    if unknown := [name for name in marts if name not in known]:
        raise ConfigError(f"The backup has no mart {unknown[0]!r}. {suggest(unknown[0], known)}")
    targets = []
    if into is not None:
        targets.append((saved.databases[0], as_database(into)))
    targets += [(known[name], as_database(place)) for name, place in marts.items()]
    if len({database.address.place for _, database in targets}) < len(targets):
        raise ConfigError("The warehouse and each mart have a ledger of their own. Give each its own database.")
    return targets


def _not_restored(saved: Manifest, targets: Sequence[_Target]) -> list[str]:
    names = [each.name for each in saved.databases if not any(each is restored for restored, _ in targets)]
    return [f"In the backup, and not restored: {', '.join(names)}."] if names else []


def _check_project_folder(backup: Path, folder: Path, targets: Sequence[_Target]) -> None:
    must_be_free(folder)
    if folder.resolve().is_relative_to(backup.resolve()) or folder.resolve() == Path.cwd().resolve():
        raise ConfigError(
            f"{folder} is inside the backup, or is the working folder. Name a new folder for the project."
        )
    for _, database in targets:
        if _is_inside(database, folder):
            raise ConfigError(f"{database.label} would be inside {folder}. Restore the project first, and then it.")


def _is_inside(database: Database, folder: Path) -> bool:
    path = database.address.path
    return path is not None and path.is_relative_to(folder.resolve())


def _restore_databases(
    folder: Path, targets: Sequence[_Target], old_root: Path, new_root: Path, entry: Entry
) -> list[str]:
    """Restore all the databases or none, and return notes for the operator. `entry` goes into each one's log."""
    notes: list[str] = []
    with ExitStack() as held:
        restores = [_open_and_check(folder, saved, database, held) for saved, database in targets]
        moves = Moves({each.saved.place: (each.saved, each.session) for each in restores}, old_root, new_root)
        try:
            for each in restores:
                each.begin()
            for each in restores:
                notes += each.fill()
                if each.has_ledger:
                    ledger = Ledger.open(each.session, restoring=True)
                    notes += rebind(ledger, each.saved, moves)
                    log_run(ledger)
                    record(each.session, entry)
        except BaseException:
            for each in restores:
                with suppress(Error):  # what is left stays marked, and the next restore clears it
                    each.undo()
            raise
        for each in reversed(restores):
            each.finish()
    return notes


def _open_and_check(folder: Path, saved: SavedDatabase, database: Database, held: ExitStack) -> DatabaseRestore:
    """Lock a database for as long as `held` lasts, and check that it can take the backup."""
    if _is_inside(database, folder):
        raise ConfigError(f"{database.label} would be inside the backup. Restore it elsewhere.")
    session = held.enter_context(database.session(write=True))
    held.enter_context(session.lock(lock_names.RESTORE))
    workspace = held.enter_context(lean_workspace(session))
    opened = DatabaseRestore(folder, saved, session, workspace)
    opened.check()
    return opened
