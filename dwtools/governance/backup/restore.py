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
from dwtools.governance.backup.restoring import Filling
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
    home = None if project is None else Path(project)
    check, saved = examine(folder, manifest)
    if not check.ok or saved is None:
        raise DataError(f"{check}, so nothing was restored. {' '.join(check.problems[:5])} Use another backup.")
    targets = _targets(saved, into, marts or {})
    notes = [*check.notes, *_not_restored(saved, targets)]
    if home:
        _check_home(folder, home, targets)
    entry = event("restore", folder=str(folder.absolute()), manifest=check.manifest_hash)
    with ExitStack() as drafts:
        if home:
            restore_project(folder, saved, drafts.enter_context(drafting(home)))
            notes += [f"A password in {name} is masked. Write ${{A_VARIABLE}} there." for name in saved.masked]
        notes += _fill(folder, targets, Path(saved.project_root), (home or project_root()).resolve(), entry)
    contents = tuple(Contents.of(each) for each, _ in targets)
    notes += saved.notes if targets else []
    return Restore(folder, check.manifest_hash, contents, tuple(notes), (), tuple(d.label for _, d in targets), home)


def _targets(saved: Manifest, into: Place | None, marts: Mapping[str, Place]) -> list[_Target]:
    known = {each.name: each for each in saved.databases[1:]}
    if unknown := [name for name in marts if name not in known]:
        raise ConfigError(f"The backup has no mart {unknown[0]!r}. {suggest(unknown[0], known)}")
    given = [*([] if into is None else [(saved.databases[0], into)]), *((known[n], to) for n, to in marts.items())]
    targets = [(each, as_database(to)) for each, to in given]
    if len({database.address.place for _, database in targets}) < len(targets):
        raise ConfigError("The warehouse and each mart have a ledger of their own. Give each its own database.")
    return targets


def _not_restored(saved: Manifest, targets: Sequence[_Target]) -> list[str]:
    names = [each.name for each in saved.databases if not any(each is restored for restored, _ in targets)]
    return [f"In the backup, and not restored: {', '.join(names)}."] if names else []


def _check_home(folder: Path, home: Path, targets: Sequence[_Target]) -> None:
    must_be_free(home)
    if home.resolve().is_relative_to(folder.resolve()) or home.resolve() == Path.cwd().resolve():
        raise ConfigError(f"{home} is inside the backup, or is the working folder. Name a new folder for the project.")
    for _, database in targets:
        if database.address.path and database.address.path.is_relative_to(home.resolve()):
            raise ConfigError(f"{database.label} would be inside {home}. Restore the project first, and then it.")


def _fill(folder: Path, targets: Sequence[_Target], old_root: Path, new_root: Path, entry: Entry) -> list[str]:
    notes: list[str] = []
    with ExitStack() as held:
        fillings = []
        for saved, database in targets:
            if database.address.path and database.address.path.is_relative_to(folder.resolve()):
                raise ConfigError(f"{database.label} would be inside the backup. Restore it elsewhere.")
            session = held.enter_context(database.session(write=True))
            held.enter_context(session.lock(lock_names.RESTORE))
            fillings.append(Filling(folder, saved, session, held.enter_context(lean_workspace(session))))
            fillings[-1].check()
        moves = Moves({each.saved.place: (each.saved, each.session) for each in fillings}, old_root, new_root)
        try:
            for filling in fillings:
                filling.begin()
            for filling in fillings:
                notes += filling.fill()
                if filling.has_ledger:
                    ledger = Ledger(filling.session, restoring=True)
                    notes += rebind(ledger, filling.saved, moves)
                    log_run(ledger)
                    record(filling.session, entry)
        except BaseException:
            for filling in fillings:
                with suppress(Error):  # what is left stays marked, and the next restore clears it
                    filling.undo()
            raise
        for filling in reversed(fillings):
            filling.finish()
    return notes
