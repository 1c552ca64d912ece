"""The formats of files: how each is named and read, and which options apply to it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dwtools.core.errors import ConfigError
from dwtools.tables.files import access, feather, fixed, parquet, statistical
from dwtools.tables.files.compression import without_compression
from dwtools.tables.files.csv import delimited
from dwtools.tables.files.documents import json_document, jsonl, xml
from dwtools.tables.files.options import FileOptions
from dwtools.tables.files.workbooks import excel
from dwtools.tables.staged import Staged

_VALUES = {"date_order", "date_format", "first_year", "nulls"}
_TEXT = {*_VALUES, "encoding", "decimal"}
_GRID = {"header", "first_row", "footer"}
_EVERY_FORMAT = {"types", "format", "member", "passphrase", "control", "control_totals", "counts_header"}


class Format(NamedTuple):
    stage: Callable[..., Staged]  # takes a workspace, a path and options, and `KnownFields` if it has records
    suffixes: set[str]
    options: set[str]  # those that apply to it

    @property
    def has_records(self) -> bool:
        return "records" in self.options


FORMATS = {
    "csv": Format(
        delimited.stage,
        {".csv", ".tsv", ".tab", ".psv", ".txt", ".dat"},
        {*_TEXT, *_GRID, "delimiter", "quote", "escape", "short_rows"},
    ),
    "fixed": Format(fixed.stage, set(), {*_TEXT, "positions", "first_row", "footer"}),
    "jsonl": Format(jsonl.stage, {".jsonl", ".ndjson"}, {*_VALUES, "encoding", "records"}),
    "json": Format(json_document.stage, {".json"}, {*_VALUES, "encoding", "records"}),
    "xml": Format(xml.stage, {".xml"}, {*_VALUES, "decimal", "records"}),
    "excel": Format(
        excel.stage, {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}, {*_VALUES, *_GRID, "decimal", "sheet", "error_cells"}
    ),
    "parquet": Format(parquet.stage, {".parquet", ".pq"}, set()),
    "feather": Format(feather.stage, {".feather", ".arrow"}, set()),
    "sas": Format(statistical.SAS.stage, {".sas7bdat"}, {*_VALUES, "encoding"}),
    "xport": Format(statistical.XPORT.stage, {".xpt"}, {*_VALUES, "encoding"}),
    "spss": Format(statistical.SPSS.stage, {".sav", ".zsav"}, {*_VALUES, "encoding"}),
    "stata": Format(statistical.STATA.stage, {".dta"}, {*_VALUES, "encoding"}),
    "access": Format(access.stage, {".mdb", ".accdb"}, {"sheet"}),
}


def format_of(name: str) -> str | None:
    """Return the format that a file's name shows."""
    suffix = Path(without_compression(name).lower()).suffix
    return next((format for format in FORMATS if suffix in FORMATS[format].suffixes), None)


def stated_format(options: FileOptions) -> str | None:
    """Return the format that the options state or imply."""
    return options.format or ("fixed" if options.positions else None)


def unknown_format(label: str) -> ConfigError:
    if Path(without_compression(label)).suffix.lower() in (".tar", ".tgz", ".7z", ".rar"):
        return ConfigError(f"{label} is a kind of archive that dwtools does not read. Unpack it.")
    return ConfigError(
        f"The name {label} does not tell its format. Set format= to one of {', '.join(FORMATS)}. "
        "If it is a database's table, write it as connection:table.",
        option="format",
    )


def options_of_other_formats(name: str) -> set[str]:
    """Return the options that cannot apply to a file of this name. There are none if its suffix tells no format."""
    shown = format_of(name)
    if not shown:
        return set()
    possible = ["csv", "fixed"] if shown == "csv" else [shown]
    every = {option for format in FORMATS.values() for option in format.options}
    return every.difference(*(FORMATS[format].options for format in possible))


def check_options(label: str, format: str, options: FileOptions) -> None:
    """Refuse an option that the format would ignore, and a year of two digits without its century."""
    given = set(options.model_dump(exclude_defaults=True))
    if unused := given - _EVERY_FORMAT - FORMATS[format].options:
        raise ConfigError(
            f"{label} is read as {format}, to which {min(unused)}= does not apply. Leave it out.", option=min(unused)
        )
    if any("%y" in spelled for spelled in options.date_formats) != bool(options.first_year):
        raise ConfigError(
            f"{label}: a year of two digits does not tell its century, so %y in date_format= and first_year= "
            "go together. With first_year=1930, 30 is 1930 and 29 is 2029.",
            option=("date_format", "first_year"),
        )
