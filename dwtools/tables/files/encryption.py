"""Decrypting a PGP file with the user's own `gpg` and its keys."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dwtools.core.errors import ConfigError, DataError

_BLOCK = 2**20
_GPG = ("gpg", "--batch", "--no-tty", "--disable-dirmngr", "--no-auto-key-retrieve", "--no-symkey-cache")


def is_encrypted(name: str) -> bool:
    """Return whether a name is that of a PGP file. By itself, .asc may just as well stand for ASCII."""
    return bool(re.search(r"(?i)\.(pgp|gpg|[a-z]\w{1,7}\.asc)$", name))


def without_encryption(name: str) -> str:
    return name.rpartition(".")[0] if is_encrypted(name) else name


def passphrase_in(reference: str | None) -> bytes | None:
    """Return the value of the variable that `passphrase=` names."""
    if reference is None:
        return None
    name = reference[2:-1]
    if name not in os.environ:
        raise ConfigError(
            f"passphrase= uses {reference}, but that environment variable is not set.", option="passphrase"
        )
    return os.fsencode(os.environ[name])


def decrypted_blocks(path: Path, passphrase: bytes | None) -> Iterator[bytes]:
    """Yield a file's content. It may be used only if this ends without an error."""
    command = [*_GPG, "--status-fd=2", "--pinentry-mode=loopback", "--passphrase-fd=0", "--decrypt", "--", str(path)]
    with tempfile.TemporaryFile() as said:
        try:
            gpg = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=said, bufsize=0)
        except FileNotFoundError:
            raise ConfigError(f"{path.name} is encrypted, and needs the program gpg. Install GnuPG.") from None
        with gpg:
            assert gpg.stdin and gpg.stdout
            gpg.stdin.write((passphrase or b"") + b"\n")
            gpg.stdin.close()
            yield from iter(lambda: os.read(gpg.stdout.fileno(), _BLOCK), b"")  # type: ignore[union-attr]
        said.seek(0)
        _check(path.name, said.read().decode(errors="replace"), gpg.returncode)


def _check(label: str, said: str, exit_code: int) -> None:
    """Refuse a file unless gpg's status lines show that it was decrypted whole. Its signer's key need not be known."""
    status = set(re.findall(r"(?m)^\[GNUPG:\] (\w+)", said))
    if "BADSIG" in status:
        raise DataError(f"{label} has a signature that does not match its content. Ask its sender for it again.")
    is_whole = {"DECRYPTION_OKAY", "GOODMDC"} <= status and "DECRYPTION_FAILED" not in status
    if is_whole and (exit_code == 0 or ("NO_PUBKEY" in status and not status & {"ERROR", "NODATA"})):
        return
    if "DECRYPTION_KEY" not in status and "PLAINTEXT" not in status and status & {"ENC_TO", "NEED_PASSPHRASE_SYM"}:
        raise ConfigError(
            f"{label} cannot be decrypted with your keys. Import the secret key with gpg --import. If that or the file "
            "has a passphrase, put it in an environment variable, and set passphrase='${ITS_NAME}'.",
            option="passphrase",
        )
    raise DataError(f"{label} is damaged, cut short or not encrypted. Fetch it again.")
