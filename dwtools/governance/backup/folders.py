"""A private folder that appears whole, or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dwtools.core.errors import ConfigError
from dwtools.core.files import flush
from dwtools.core.temporary import TemporaryFolder


def must_be_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists, and is not an empty folder. Name a new one.")


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield a draft to fill, which becomes `folder` once the block has ended well and all of it is on disk."""
    must_be_free(folder)
    folder = folder.resolve()
    try:
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        with TemporaryFolder.make(folder.parent) as draft:
            yield draft
            for path in (*draft.rglob("*"), draft):
                path.chmod(0o700 if path.is_dir() else 0o600)
                flush(path)
            with suppress(FileNotFoundError):
                folder.rmdir()
            draft.rename(folder)
        flush(folder.parent)
    except OSError as error:
        at = f" ({error.filename})" if error.filename else ""
        raise ConfigError(
            f"{folder} was not written: {error.strerror or error}{at}. Fix that, and run again."
        ) from None
