"""Writing all the files that a project declares."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from dwtools.config.project import project_root, read_yaml
from dwtools.core.errors import ConfigError, Error
from dwtools.delivery.files.options import Layout
from dwtools.delivery.files.propagate import propagate
from dwtools.delivery.files.result import Propagations
from dwtools.jobs.parameters import refuse_passwords, refuse_unknown, refuse_unknown_injected
from dwtools.jobs.places import source
from dwtools.tables import Database, Table

_EXAMPLE = 'files: {outgoing/visits.csv: {from: "warehouse:visits"}}'


def propagate_all(files: Mapping[str, Mapping[str, Any]] | None = None) -> Propagations:
    """Write each file, by default those of `params/propagate.yml`. One that fails does not stop the others.

    An entry has `from`, perhaps `query` or `file_options`, and the options of `dw.propagate`.
    """
    refuse_unknown_injected()
    root = project_root()
    if files is None and (usual := root / "params" / "propagate.yml").exists():
        declared = read_yaml(usual)
        refuse_unknown(declared, ["files", "values"])
        files = declared.get("files")
    if not files or not isinstance(files, Mapping):
        raise ConfigError(f"No files are declared. List them in params/propagate.yml, as in {_EXAMPLE}.")
    refuse_passwords({"A file's name": list(files)})
    written, failed, taken = {}, {}, dict[Path, str]()
    for name, entry in ((str(name), entry) for name, entry in files.items()):
        try:
            if "://" in name:
                raise ConfigError("A URL is not a file. Give a path on this machine.")
            path = root / Path(name).expanduser()
            if (first := taken.setdefault(path.resolve(), name)) != name:
                raise ConfigError(f"This is the same file as {first}. Give each entry its own.")
            if not isinstance(entry, Mapping) or not isinstance(entry.get("from"), str):
                raise ConfigError(f"The entry does not say where its rows are from. Write it as in {_EXAMPLE}.")
            options = {str(option): value for option, value in entry.items()}
            rows = _rows(options.pop("from"), options.pop("query", None), options.pop("file_options", None) or {})
            Layout.check(path.name, options)  # here, since one called source or path could not even be passed
            written[name] = propagate(rows, path, **options)
        except Error as error:
            failed[name] = str(error)
    return Propagations(MappingProxyType(written), MappingProxyType(failed))


def _rows(spelled: str, query: object, file_options: object) -> Table:
    if not isinstance(file_options, Mapping) or "spelled" in file_options:
        raise ConfigError("file_options holds the options of dw.read, as in file_options: {date_order: dmy}.")
    found = source(spelled, **{str(option): value for option, value in file_options.items()})
    if isinstance(found, Database) != bool(query):
        raise ConfigError("from names a file or connection:table. Beside a query, it names only the connection.")
    return found.query(str(query)) if isinstance(found, Database) else found
