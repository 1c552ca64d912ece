"""From what a user writes to a path: a local one, a URL, or a connection's name and a path beneath it."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from dwtools.config.connections import FILE_SERVERS, file_server_names, file_server_url
from dwtools.core.errors import ConfigError
from dwtools.core.names import find
from dwtools.places.paths import AnyPath, RemotePath
from dwtools.places.s3 import S3Server
from dwtools.places.server import Server
from dwtools.places.sftp import SftpServer
from dwtools.places.web import WebServer, quoted

_URL = re.compile(rf"(?is)({'|'.join(FILE_SERVERS)})://([^/?]*)(.*)")
_NAMED = re.compile(r"(?is)(?![a-z]:[\\/])([\w .-]+):(?!//)(.*)")
_PORTS = {"sftp": 22, "https": 443, "http": 80}


def is_remote(given: Any) -> bool:
    """Return whether something names a file or a folder on a server."""
    return isinstance(given, RemotePath) or (isinstance(given, str) and bool(_URL.match(given) or _connection(given)))


def path_at(given: "str | os.PathLike[str] | RemotePath") -> AnyPath:
    """Return the path that a user has named. No server is contacted yet."""
    if isinstance(given, RemotePath):
        return given
    spelled = os.fspath(given)
    if parts := _URL.fullmatch(spelled):
        return _at_url(parts[1].lower(), parts[2], parts[3])
    if name := _connection(given):
        return _beneath(file_server_url(name), spelled.partition(":")[2])
    if "://" in spelled or re.match(rf"({'|'.join(FILE_SERVERS)}):/", spelled):  # a Path merges the slashes
        raise ConfigError(
            "A file's URL is text that starts with sftp://, s3:// or https://. For a database, use "
            "dw.connect(name).table(...)."
        )
    return Path(os.path.expanduser(spelled))  # noqa: PTH111 (never raises)


def _connection(given: Any) -> str | None:
    """Return the connection of `name:path`, if it is that of a file server."""
    parts = _NAMED.fullmatch(given) if isinstance(given, str) else None
    return find(parts[1], file_server_names()) if parts else None


def _beneath(url: URL, path: str) -> RemotePath:
    """Return a path within a connection's folder. On SFTP, a URL without a folder means the login's home."""
    is_home = url.database is None and url.drivername == "sftp" and not path.startswith("/")
    folder = "/~" if is_home else f"/{url.database or ''}"
    if ".." in path.partition("?")[0].split("/"):
        raise ConfigError("A path after a connection's name must stay within its folder. Take the .. out.")
    if url.drivername.startswith("http"):
        folder = quoted(folder, is_url=False)
    return _path(url, f"{folder.rstrip('/')}/{path.lstrip('/')}")


def _at_url(scheme: str, authority: str, rest: str) -> RemotePath:
    try:
        url = make_url(f"{scheme}://{authority}")
    except (ArgumentError, ValueError):
        url = None
    if url is None or not url.host:  # it is not quoted, since it has its password in an unknown place
        raise ConfigError(f"This URL is not like {scheme}://user@host/folder/file.csv. Check its spelling.")
    options = None if scheme.startswith("http") else re.search(r"\?(\w+=.*)", rest)
    path = rest[: options.start()] if options else rest
    path = path if path.startswith("/") else f"/{path}"
    if not url.password:
        url = _login_for(url, path)
    if options:
        url = url.update_query_pairs(parse_qsl(options[1]))
    return _path(url, path)


def _path(url: URL, path: str) -> RemotePath:
    server: Server
    if url.drivername.startswith("http"):
        server = WebServer(url, _named_hosts())
        path = quoted(path.partition("#")[0], is_url=True)
        if "?" in path:
            return RemotePath(server, path)
    else:
        server = SftpServer(url) if url.drivername == "sftp" else S3Server(url)
    return RemotePath(server, path.rstrip("/") or "/", is_named_as_folder=path.endswith("/"))


def _login_for(url: URL, path: str) -> URL:
    """Return the connection that is for a URL's server, or else the URL. Of several, that of its folder wins."""
    fitting = {name: own for name, own in _connections_like(str(url.host)) if _is_same_server(own, url)}
    within = {name: own for name, own in fitting.items() if f"{path}/".startswith(_folder(own))}
    if url.drivername.startswith("http") or within:  # one web host may serve several owners
        deepest = max(map(_folder, within.values()), key=len, default="")
        fitting = {name: own for name, own in within.items() if _folder(own) == deepest}
    if len({own.set(database="") for own in fitting.values()}) > 1:
        first, second, *_ = fitting
        raise ConfigError(
            f"The connections {first!r} and {second!r} are both for {url.host}. Name the file by one of them, as in "
            f"{first}:folder/file.csv."
        )
    return next(iter(fitting.values()), url)


def _folder(url: URL) -> str:
    return f"/{url.database or ''}".rstrip("/") + "/"


def _is_same_server(own: URL, url: URL) -> bool:
    usual = _PORTS.get(url.drivername)
    has_port = (own.port or usual) == (url.port or usual) or (url.drivername == "sftp" and not url.port)
    has_host = (own.drivername, str(own.host).lower()) == (url.drivername, str(url.host).lower())
    return has_host and has_port and url.username in (None, own.username)


def _connections_like(host: str) -> Iterator[tuple[str, URL]]:
    """Yield the file servers' connections. One that cannot be read is an error only if it mentions this host."""
    for name, spelled in file_server_names().items():
        try:
            yield name, file_server_url(name)
        except ConfigError:
            if host and host.lower() in spelled.lower():
                raise


def _named_hosts() -> set[str]:
    return {str(url.host).lower() for _, url in _connections_like("") if url.drivername.startswith("http")}
