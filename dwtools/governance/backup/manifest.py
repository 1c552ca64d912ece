"""What a backup holds. This is a stored format, which `docs/backup.md` describes. A manifest is not trusted."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.types import Column, parse_type
from dwtools.dialects import TableName

FORMAT = 1
MANIFEST = "manifest.json"
SEAL = "manifest.sha256"
PROJECT = "project"


def _inside(spelled: str) -> str:
    path = Path(spelled)
    if path.anchor or ".." in path.parts or path.as_posix() != spelled or not path.parts or "\0" in spelled:
        raise ValueError("a path leaves the backup's folder")
    return spelled


def _type(name: str) -> str:
    try:
        parse_type(name)
    except ConfigError:
        raise ValueError("a column's type is unknown") from None
    return name


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True, serialize_by_alias=True)


class SavedFile(_Part):
    size: int
    sha256: str


class SavedTable(_Part):
    name: str
    schema_name: str | None = Field(alias="schema")  # None for the default one
    file: str
    rows: int
    types: Annotated[dict[str, Annotated[str, AfterValidator(_type)]], Field(min_length=1)]  # by column, in order
    indexes: list[list[str]]
    primary_key: list[str] = []
    current_view: str | None  # of a type 7 dimension

    @property
    def table(self) -> TableName:
        return TableName(self.name, self.schema_name)

    @property
    def view(self) -> TableName | None:
        return TableName(self.current_view, self.schema_name) if self.current_view else None

    @property
    def columns(self) -> tuple[Column, ...]:
        return tuple(Column(name, parse_type(type)) for name, type in self.types.items())


class SavedDatabase(_Part):
    name: str
    place: str
    is_file: bool
    default_schema: str | None
    taken_at: str
    log_head: str | None
    tables: list[SavedTable]


class Manifest(_Part):
    format: int
    code_version: str
    user_name: str
    project_root: str
    databases: Annotated[list[SavedDatabase], Field(min_length=1)]  # the warehouse, and then each mart
    files: dict[Annotated[str, AfterValidator(_inside)], SavedFile]
    masked: list[str]  # the project's files that had a password in them
    notes: list[str]

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for table in (table for database in self.databases for table in database.tables):
            if table.file not in self.files:
                raise ValueError("a table's file has no hash")
            if not all(index and set(index) <= table.types.keys() for index in table.indexes):
                raise ValueError("an index names no column of its table")
            if not set(table.primary_key) <= table.types.keys():
                raise ValueError("a primary key names no column of its table")
        return self

    def to_bytes(self) -> bytes:
        return (json.dumps(self.model_dump(), indent=1) + "\n").encode()


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def seal_of(content: bytes) -> bytes:
    """Return a manifest's hash, as `sha256sum` writes it."""
    return f"{sha256(content)}  {MANIFEST}\n".encode()


def measure(path: Path) -> SavedFile:
    with path.open("rb") as file:
        return SavedFile(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=file.tell())


def parse_manifest(content: bytes) -> Manifest:
    try:
        given = json.loads(content)
        if given["format"] > FORMAT:
            raise ConfigError(
                f"The backup has format {given['format']}, and this dwtools knows format {FORMAT}. Upgrade dwtools."
            )
        return Manifest.model_validate(given)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ")
    except (ValueError, TypeError, KeyError, RecursionError):
        reason = "it is not the JSON of one"
    raise DataError(f"The manifest is not one that dwtools wrote: {reason}. Use another copy.")


def read_manifest(path: Path) -> Manifest:
    """Read a manifest's file, or the one in a backup's folder."""
    file = path / MANIFEST if path.is_dir() else path
    try:
        return parse_manifest(file.read_bytes())
    except OSError as error:
        raise ConfigError(f"The manifest {file} cannot be read: {error.strerror}. Check the path.") from None
