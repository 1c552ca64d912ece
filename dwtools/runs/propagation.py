"""Writing all the files that a project declares."""

from collections.abc import Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from dwtools.config.project import is_there, project_root
from dwtools.config.source_location import SourceLocation
from dwtools.config.yaml_file import read_yaml
from dwtools.core.errors import ConfigError, DataError, Error
from dwtools.places import AnyPath
from dwtools.plans.advice import in_parameters, respelled
from dwtools.plans.locations import source
from dwtools.plans.parameters import given_at, refuse_passwords, refuse_unknown, refuse_unknown_injected
from dwtools.propagation.options import Layout
from dwtools.propagation.propagate import file_to_write, propagate
from dwtools.propagation.publishing import control_of
from dwtools.propagation.result import Propagations
from dwtools.tables import Database, File, Table
from dwtools.tables.files.options import FileOptions

_EXAMPLE = 'files: {outgoing/visits.csv: {from: "warehouse:visits"}}'


def propagate_all(files: Mapping[str, Mapping[str, Any]] | None = None) -> Propagations:
    """Write each file, by default those of `params/propagate.yml`. One that fails does not stop the others.

    An entry has `from`, perhaps `query` or `file_options`, and the options of `dw.propagate`.
    """
    refuse_unknown_injected()
    root = project_root()
    files, location = _declared_files(root, files)
    written = {}
    failed: dict[str, str] = {}
    writers: dict[AnyPath, str] = {}  # the entry that writes each file
    for key, entry in files.items():
        name = str(key)
        try:
            path = file_to_write(name)
            path = root / path if isinstance(path, Path) else path
            _claim(path, name, writers)
            rows, options = _read_entry(entry)
            if isinstance(rows, File):
                _check_source_file(rows, path, name, writers, failed)
            Layout.check(path.name, options)  # here, since one called source or path could not even be passed
            written[name] = propagate(rows, path, **options)
        except Error as error:
            failed[name] = _failure(error, name, location)
    return Propagations(MappingProxyType(written), MappingProxyType(failed))


def _declared_files(root: Path, files: Mapping[str, Any] | None) -> tuple[Mapping[str, Any], SourceLocation]:
    """Return the entries that were given, or else those of `params/propagate.yml`, and where they are written."""
    usual = root / "params" / "propagate.yml"
    declared = read_yaml(usual) if files is None and is_there(usual) else {}
    with SourceLocation(usual).blamed():
        refuse_unknown(declared, ["files", "values"])
    location = SourceLocation(usual) if declared else given_at()
    files = declared.get("files", files)
    if not files or not isinstance(files, Mapping):
        raise ConfigError(f"No files are declared. List them in params/propagate.yml, as in {_EXAMPLE}.")
    refuse_passwords({"A file's name": list(files)})
    return files, location


def _claim(path: AnyPath, name: str, writers: dict[AnyPath, str]) -> None:
    """Note that an entry writes a file and its control file. Refuse if another entry writes either."""
    for file in (path, path.parent / control_of(Path(path.name)).name):
        first = writers.setdefault(file.resolve(), name)
        if first != name:
            raise ConfigError(f"{file.name} is written for {first} too. Give each entry its own file.")


def _read_entry(entry: object) -> tuple[Table, dict[str, Any]]:
    """Return an entry's rows, and its options for `propagate`."""
    if not isinstance(entry, Mapping) or not isinstance(entry.get("from"), str):
        raise ConfigError(f"The entry does not say where its rows are from. Write it as in {_EXAMPLE}.")
    options = {str(option): value for option, value in entry.items()}
    rows = _rows(options.pop("from"), options.pop("query", None), options.pop("file_options", None) or {})
    return rows, options


def _check_source_file(
    rows: File, path: AnyPath, name: str, writers: dict[AnyPath, str], failed: Collection[str]
) -> None:
    """Refuse to read a file that an earlier entry failed to write."""
    writer = writers.get(rows.path.resolve())
    if writer == name:  # `propagate` refuses to write over its source, which leaves the file good for other entries
        del writers[path.resolve()]
    elif writer in failed:
        raise DataError(f"Its source, {writer}, could not be written, and may be an earlier one. Fix that.")


def _failure(error: Error, name: str, location: SourceLocation) -> str:
    """Return an error's message, with the entry's line and with advice in the syntax of its file."""
    message = str(location.at("files", name).cite(error) if isinstance(error, ConfigError) else error)
    return respelled(message, _in_entry) if location.file else message


def _in_entry(option: str, value: Any) -> str:
    """Spell an option as a field of a file's entry. How its source is read goes under `file_options`."""
    return in_parameters([*Layout.model_fields, "file_options"], is_file=True)(option, value)


def _rows(spelled: str, query: object, file_options: object) -> Table:
    if not isinstance(file_options, Mapping):
        raise ConfigError("file_options holds the options of dw.read, as in file_options: {date_order: dmy}.")
    FileOptions.check("file_options", file_options)  # since `source` would take a load's options too, and ignore them
    found = source(spelled, **file_options)
    if isinstance(found, Database) != bool(query):
        raise ConfigError("from names a file or connection:table. Beside a query, it names only the connection.")
    return found.query(str(query)) if isinstance(found, Database) else found
