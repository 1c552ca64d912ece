"""SFTP, through fsspec and paramiko. A server must prove itself by a key that the user knows."""

import getpass
import logging
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from dwtools.core.errors import ConfigError, EngineError, Error
from dwtools.core.task import pause
from dwtools.places.server import Info, Server, broken, denied

_PORT = 22
_QUIET = 3.0  # seconds for which a file must not have been written before it is read
_KNOWN_HOSTS = ("/etc/ssh/ssh_known_hosts", "~/.ssh/known_hosts")

logging.getLogger("paramiko").addHandler(logging.NullHandler())  # or it would print each error that we report


class SftpServer(Server):
    options = ("host_key", "known_hosts", "key_file")
    has_partial_files = True

    @property
    def label(self) -> str:
        """Its URL with the user's name, since each login may see other files."""
        return super().label.replace("://", f"://{self.url.username}@") if self.url.username else super().label

    def _spelled(self, path: str) -> str:
        is_in_home = path == "/~" or path.startswith("/~/")
        return "." + path.removeprefix("/~") if is_in_home else path

    def _connect(self) -> Any:
        from fsspec.implementations.sftp import SFTPFileSystem

        client = self._logged_in()
        timeout = self.timeout

        class Checked(SFTPFileSystem):
            def _connect(self) -> None:
                """Use our client, since fsspec's own reads no known hosts."""
                self.client = client
                self.ftp = client.open_sftp()
                self.ftp.get_channel().settimeout(timeout)

        try:
            return Checked(self.url.host, skip_instance_cache=True)
        except BaseException:
            client.close()
            raise

    def _logged_in(self) -> Any:
        import paramiko

        client = paramiko.SSHClient()
        if not self.option("host_key"):
            self._read_known_hosts(client)
        client.set_missing_host_key_policy(_PinnedKey(self))
        key_file = self.file_option("key_file")
        has_own_secret = bool(key_file or self.url.password)
        try:
            client.connect(
                self.url.host,
                self.url.port or _PORT,
                self.url.username or getpass.getuser(),
                self.url.password,  # which also unlocks a key
                key_filename=key_file,
                allow_agent=not has_own_secret,
                look_for_keys=not has_own_secret,
                **dict.fromkeys(("timeout", "banner_timeout", "auth_timeout", "channel_timeout"), self.timeout),
            )
        except BaseException as error:
            transport = client.get_transport()
            is_refusal = transport and transport.is_active() and transport.initial_kex_done
            client.close()
            if is_refusal and isinstance(error, paramiko.SSHException | ValueError) and not _is_about_key(error):
                raise EngineError(f"{self.label} refused the login. Check its user, password or key_file.") from None
            raise
        return client

    def _read_known_hosts(self, client: Any) -> None:
        from paramiko.hostkeys import HostKeyEntry, InvalidHostKey

        own = self.file_option("known_hosts")
        files = [Path(name).expanduser() for name in ([own] if own else _KNOWN_HOSTS)]
        lines = [line.strip() for file in files if file.is_file() for line in file.read_text("latin-1").splitlines()]
        revoked = {word for line in lines if line.startswith("@revoked") for word in line.split()[3:4]}
        for line in lines:
            with suppress(InvalidHostKey):  # paramiko's own reader would give up at a line that starts with @
                entry = None if line.startswith(("#", "@")) else HostKeyEntry.from_line(line)
                if entry and entry.key.get_base64() not in revoked:
                    for host in entry.hostnames:
                        client.get_host_keys().add(host, entry.key.get_name(), entry.key)

    def _disconnect(self, file_system: Any) -> None:
        file_system.client.close()

    def _explain(self, error: Exception, subject: str) -> Error:
        if _is_about_key(error):
            return ConfigError(
                f"{self.label} has another host key than known_hosts has for it, so it may be another server. "
                "Ask its owner whether the key was changed."
            )
        if isinstance(error, PermissionError):
            return denied(subject)
        return broken(subject, error)

    def _let_settle(self, file: Info) -> None:
        age = time.time() - file.st_mtime - 1  # its time is in whole seconds
        pause(min(_QUIET - age, _QUIET))

    def _list(self, file_system: Any, path: str) -> dict[str, Info | None]:
        names = super()._list(file_system, path)
        file_system.info(self._spelled(path))  # which fails if the listing ended with the connection
        return names

    def _upload(self, file_system: Any, local: Path, path: str) -> None:
        file_system.ftp.put(str(local), self._spelled(path))

    def _move(self, file_system: Any, old: str, new: str) -> None:
        try:
            super()._move(file_system, old, new)
        except (FileNotFoundError, PermissionError):
            raise
        except OSError:  # only OpenSSH and a few others can replace a file in one step
            file_system.info(self._spelled(old))
            with suppress(FileNotFoundError):
                self._remove(file_system, new)
            file_system.ftp.rename(self._spelled(old), self._spelled(new))


class _PinnedKey:
    """What paramiko asks about a host key that is in no known_hosts file."""

    def __init__(self, server: SftpServer) -> None:
        self._server = server

    def missing_host_key(self, client: Any, hostname: str, key: Any) -> None:
        label = self._server.label
        pinned = self._server.option("host_key")
        if pinned is None:
            raise ConfigError(
                f"{label} is not among the known hosts. If its owner confirms the fingerprint {key.fingerprint}, put "
                f"?host_key={key.fingerprint} after its URL in params/connections.yml."
            )
        if pinned.replace(" ", "+").rstrip("=") != key.fingerprint:  # a URL's + is read as a space
            raise ConfigError(
                f"{label} has the host key {key.fingerprint}, which is not the one in its URL, so it may be another "
                "server. Ask its owner whether the key was changed."
            )


def _is_about_key(error: BaseException) -> bool:
    from paramiko import BadHostKeyException

    return isinstance(error, BadHostKeyException)
