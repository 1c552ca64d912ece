"""From what `dw.connect` is given to an address, in the environment that is selected."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from dwtools.config.project import in_project, is_there, project_root
from dwtools.config.source_location import SourceLocation
from dwtools.config.yaml_file import read_yaml
from dwtools.core.address import Address
from dwtools.core.errors import ConfigError, Error
from dwtools.core.names import find, suggest

ENVIRONMENT_VARIABLE = "DWTOOLS_ENV"
DEFAULT_ENVIRONMENT = "default"  # that of params/connections.yml
_chosen: ContextVar[str | None] = ContextVar("environment", default=None)
_FILE_ENGINES = {".duckdb": "duckdb", ".sqlite": "sqlite", ".sqlite3": "sqlite", ".db": "sqlite"}
FILE_SERVERS = ("sftp", "s3", "https", "http")
_ALIASES = {"postgres": "postgresql", "mariadb": "mysql"}
_VARIABLE = re.compile(r"\$\{(\w+)\}")
# The login ends at the first @ that only a host, a database and options follow, so a password may hold one too.
_URL = re.compile(r"(?P<scheme>[^:/]+://)(?:(?P<login>[^/].*?)@)??(?P<place>[^@?]*)(?P<options>\?\w+=.*)?", re.DOTALL)


def is_database_name(spelled: str) -> bool:
    """Whether text that is not a URL names a database, and not a file of rows."""
    return Path(spelled).suffix.lower() in _FILE_ENGINES or bool(re.fullmatch(r"[\w -]+", spelled))


def environment() -> str:
    return _chosen.get() or os.environ.get(ENVIRONMENT_VARIABLE) or DEFAULT_ENVIRONMENT


@contextmanager
def in_environment(name: str) -> Iterator[None]:
    """Within the block, look connection names up in this environment."""
    connections_file(name)
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def connections_file(name: str) -> str:
    """Return an environment's file, relative to the project.

    The name is matched to the files that exist, and is never made into a path.
    """
    if name == DEFAULT_ENVIRONMENT:
        return "params/connections.yml"
    files = (project_root() / "params").glob("connections.*.yml")
    known = sorted(found[1] for file in files if (found := re.fullmatch(r"connections\.([\w-]+)\.yml", file.name)))
    if name in known:
        return f"params/connections.{name}.yml"
    listed = f"This project has: {', '.join(known)}." if known else "This project has none."
    if not re.fullmatch(r"[\w-]+", name):  # not quoted: it may be a URL
        raise ConfigError(f"An environment's name has only letters, digits, _ and -. {listed}")
    raise ConfigError(
        f"There is no environment {name!r}. {listed} To add it, write params/connections.{name}.yml.", value=name
    )


def refuse_shared(spelled: str) -> None:
    """Refuse a URL or a path for a database that a plan writes to, since every environment would share it."""
    if (name := environment()) != DEFAULT_ENVIRONMENT and not _is_name(spelled):
        raise ConfigError(
            f"The plan gives its warehouse or a mart as {'a URL' if '://' in spelled else repr(spelled)}, which every "
            f"environment would share. Name that database in {connections_file(name)}, and use the name in the plan."
        )


def variables_in(file: Path) -> list[str]:
    """Return the environment variables that a file's values use."""
    return _VARIABLE.findall(str(list(read_yaml(file).values()))) if file.exists() else []


def _is_name(spelled: str) -> bool:
    return bool(re.fullmatch(r"[\w .-]+", spelled)) and Path(spelled).suffix.lower() not in _FILE_ENGINES


def resolve(target: str | os.PathLike[str] | URL, folder: Path | None = None) -> Address:
    """Return the address of a connection name, a URL or a database file. A relative path starts at `folder`."""
    spelled = target.render_as_string(hide_password=False) if isinstance(target, URL) else os.fspath(target)
    if not _is_name(spelled):
        return _address(spelled, None, folder or Path.cwd())
    root = project_root()
    file = connections_file(environment())
    named = _connections()
    if odd := next((name for name in named if "://" in name or "@" in name), None):  # it may hold a password
        raise SourceLocation(root / file).at(odd).error("a URL stands where its name should. Write it as name: URL.")
    if (name := find(spelled, named)) is None:
        found = suggest(spelled, named) if named else "No connection is named there."
        if environment() == DEFAULT_ENVIRONMENT:
            step = "A URL, or the path of a .duckdb, .sqlite or .db file, will also do."
        else:
            step = "An environment has only its own file's connections."
        raise ConfigError(f"There is no connection {spelled!r} in {file}. {found} {step}", value=spelled)
    with SourceLocation(root / file).at(name).blamed():
        if not isinstance(named[name], str):
            raise ConfigError(f"Connection {name!r} must be one URL or one file path.", value=name)
        return _address(named[name], name, root)


def _connections() -> dict[str, Any]:
    file = project_root() / connections_file(environment())
    return read_yaml(file) if is_there(file) else {}


def file_server_names() -> dict[str, str]:
    """Return the connections that are to file servers, each as it is written."""
    written = {name: spelled for name, spelled in _connections().items() if isinstance(spelled, str)}
    return {name: spelled for name, spelled in written.items() if _scheme(spelled) in FILE_SERVERS}


def _scheme(spelled: str) -> str:
    expanded = _VARIABLE.sub(lambda match: os.environ.get(match[1], ""), spelled)
    return expanded.strip().partition("://")[0].lower()


def file_server_url(name: str) -> URL:
    """Return the URL of one of `file_server_names`, with its variables filled in."""
    with SourceLocation(project_root() / connections_file(environment())).at(name).blamed():
        url = _url(_connections()[name].strip(), f"Connection {name!r}")
        if not url.host:
            raise ConfigError(f"Connection {name!r} has no host. Check its spelling.")
        return url.set(drivername=url.drivername.lower())


def cite_connection(error: Error) -> Error:
    """Start an error's message with the line that names a connection, if the cause is that it could not be opened."""
    if error.unopened:
        with suppress(ConfigError):  # there may be no such file
            if error.unopened in read_yaml(file := project_root() / connections_file(environment())):
                return SourceLocation(file).at(error.unopened).cite(error)
    return error


def _address(spelled: str, name: str | None, folder: Path) -> Address:
    subject = f"Connection {name!r}" if name else "The connection"
    url = _url(spelled.strip(), subject)
    engine, plus, driver = url.drivername.partition("+")
    if engine.lower() in FILE_SERVERS:
        raise ConfigError(f"{subject} is to a file server, and no database. Name one of its files, for dw.read.")
    url = url.set(drivername=_ALIASES.get(engine, engine) + plus + driver)
    if engine not in _FILE_ENGINES.values():
        return Address(name or Address("", url).place, url)
    if url.database in (None, "", ":memory:"):
        raise ConfigError(f"{subject} needs a file: dwtools holds no database open, so one in memory would be lost.")
    path = in_project(url.database or "", folder).resolve()
    return Address(name or path.name, url.set(database=str(path)), path)


def _url(spelled: str, subject: str) -> URL:
    """Return the URL of a connection, with its environment variables filled in."""
    expand = partial(_expand_variables, subject=subject)
    if "://" not in spelled:
        spelled = expand(spelled)
        if "://" not in spelled and (engine := _FILE_ENGINES.get(Path(spelled).suffix.lower())):
            return URL.create(engine, database=spelled)
    try:
        if parts := _URL.fullmatch(spelled):
            login = expand(parts["login"], escape=True).replace("@", "%40") + "@" if parts["login"] else ""
            options = expand(parts["options"] or "", escape=True).replace("@", "%40")
            return make_url(expand(parts["scheme"]) + login + expand(parts["place"]) + options)
        if re.match(r"\w+:///", spelled):
            return make_url(expand(spelled))
    except (ArgumentError, ValueError):
        pass
    # The message does not quote the connection: a malformed URL has its password in an unknown place.
    raise ConfigError(
        f"{subject} is neither a URL like postgresql://user:${{PASSWORD}}@host:5432/database "
        "nor the path of a .duckdb, .sqlite or .db file. Check its spelling."
    )


def _expand_variables(text: str, subject: str, escape: bool = False) -> str:
    """Return text with each ${NAME} replaced by its value, escaped for a URL if `escape`."""

    def value(match: re.Match[str]) -> str:
        name = match[1]
        if name not in os.environ:
            raise ConfigError(
                f"{subject} uses ${{{name}}}, but that environment variable is not set. "
                f"Set it, as in: export {name}='...'"
            )
        return quote(os.environ[name], safe="") if escape else os.environ[name]

    return _VARIABLE.sub(value, text)
