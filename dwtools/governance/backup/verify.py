"""`dw.verify_backup`."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from dwtools.core.errors import ConfigError, DataError
from dwtools.governance.backup.manifest import MANIFEST, SEAL, Manifest, measure, parse_manifest, seal_of, sha256
from dwtools.governance.backup.results import BackupCheck, Contents

_UNPROVEN = (
    "This shows that nothing was damaged by accident. Whoever could edit the backup could edit its manifest too: "
    "to rule that out, give the manifest or the hash that was kept elsewhere."
)


def verify_backup(folder: str | os.PathLike[str], *, manifest: str | os.PathLike[str] | None = None) -> BackupCheck:
    """Look for any altered, missing or extra byte in a backup.

    Args:
        folder: The backup.
        manifest: The copy of its manifest, or that manifest's SHA-256, that was kept elsewhere.
    """
    return examine(Path(folder), manifest)[0]


def examine(folder: Path, kept: str | os.PathLike[str] | None) -> tuple[BackupCheck, Manifest | None]:
    """Check a backup. Return the result, and the manifest that it was checked by if one could be trusted."""
    if not folder.is_dir():
        raise ConfigError(f"There is no backup {folder}. Name the folder that holds its {MANIFEST}.")
    manifest = None
    try:
        found = dict(_entries(folder, ""))
        own = (folder / MANIFEST).read_bytes() if found.get(MANIFEST) else None
        seal = (folder / SEAL).read_bytes() if found.get(SEAL) else None
        trusted, problems = _trusted(folder, own, seal, kept)
        if trusted is not None:
            try:
                manifest = parse_manifest(trusted)
            except DataError as error:
                problems.append(str(error))
        if manifest:
            problems += _differences(folder, found, manifest)
    except OSError as error:
        raise ConfigError(f"{error.filename} cannot be read: {error.strerror}. Check its path and rights.") from None
    check = BackupCheck(
        folder=folder,
        manifest_hash=None if own is None else sha256(own),
        contents=tuple(map(Contents.of, manifest.databases)) if manifest else (),
        notes=(_UNPROVEN,) if kept is None and not problems else (),
        problems=tuple(problems),
        is_proven=kept is not None,
    )
    return check, manifest


def _entries(folder: Path, prefix: str) -> Iterator[tuple[str, bool]]:
    """Yield each file, link and empty folder within a folder, and whether it is a plain file. No link is followed."""
    with os.scandir(folder) as listing:
        entries = list(listing)
    for entry in entries:
        name = prefix + entry.name
        inside = list(_entries(Path(entry.path), f"{name}/")) if entry.is_dir(follow_symlinks=False) else []
        if inside:
            yield from inside
        else:
            yield name, entry.is_file(follow_symlinks=False)


def _trusted(
    folder: Path, own: bytes | None, seal: bytes | None, kept: str | os.PathLike[str] | None
) -> tuple[bytes | None, list[str]]:
    """Return the manifest to go by, if there is one, and what is wrong with the backup's own."""
    problems = [f"{name} is missing." for name, content in ((MANIFEST, own), (SEAL, seal)) if content is None]
    is_sealed = own is not None and seal == seal_of(own)
    if not problems and not is_sealed:
        problems.append(f"{MANIFEST} does not match {SEAL}: one of them was altered.")
    if kept is None:
        trusted = own if is_sealed else None
        return trusted, problems

    digest = os.fspath(kept).strip().lower()
    if re.fullmatch("[0-9a-f]{64}", digest):
        trusted = own if own is not None and sha256(own) == digest else None
    elif Path(kept).resolve().is_relative_to(folder.resolve()):
        raise ConfigError(f"{kept} is inside the backup, so it proves nothing. Name the copy that was kept elsewhere.")
    else:
        trusted = Path(kept).read_bytes()
    if own is not None and own != trusted:
        problems.append(f"{MANIFEST} is not the one that was kept: it was altered, or this is another backup.")
    return trusted, problems


def _differences(folder: Path, found: dict[str, bool], manifest: Manifest) -> Iterator[str]:
    for name, saved in manifest.files.items():
        if name not in found:
            yield f"{name} is missing."
        elif not found[name]:
            yield f"{name} is no longer a plain file."
        elif measure(folder / name) != saved:
            yield f"{name} was altered."
    yield from (f"{name} was added." for name in sorted(found.keys() - manifest.files.keys() - {MANIFEST, SEAL}))
