"""A folder of Parquet files that together are one table, as Spark, Hive, Arrow and DuckDB write it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from dwtools.core.address import hide_passwords
from dwtools.core.errors import DataError
from dwtools.core.names import find, plural
from dwtools.core.progress import track
from dwtools.dialects import Workspace
from dwtools.places import AnyPath
from dwtools.tables.arrow_layouts import plain_type, unpacked
from dwtools.tables.files import parquet
from dwtools.tables.files.column_changes import ColumnsSoFar, stored_names
from dwtools.tables.frame import stage_arrow, untyped_field
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.staged import Staged

ARCHIVE = "archive"  # the subfolder that makes a folder a drop folder
PATTERNS = ("*.parquet", "*.pq")  # after a folder's name, each says that the folder is one table
_SUFFIXES = (".parquet", ".pq", ".parq")
_NULLS = ("__HIVE_DEFAULT_PARTITION__", "NULL")  # as a partition's value
_TABLE_LOGS = ("_delta_log", ".hoodie", "metadata/*.metadata.json")  # of Delta Lake, Hudi and Iceberg
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_DATE = rf"(0?[1-9]|[1-3]\d)([-._]\d\d?[-._]\d\d|[-._]\d\d(\d\d)?\.|[-._]?({_MONTH}))"
# The names that Spark, Arrow, Dask, DuckDB, pandas and polars give to parts. None of them is a date.
_PART_NAME = re.compile(
    rf"(part[-._]?|data_)(?!{_DATE})(\d{{1,3}}|\d{{5}})(?!\d).*|[0-9a-f]{{32}}-\d+\..*|0000\d{{4}}\..*",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Part:
    path: Path
    name: str  # from the table's folder, for messages
    partition: dict[str, str | None]  # the values that the names of its folders give


def folder_of(path: Path) -> Path | None:
    """Return the folder that a path names, either by itself or as `folder/*.parquet`."""
    if path.name in PATTERNS:
        return path.parent
    return path if path.is_dir() else None


def is_parquet(path: AnyPath) -> bool:
    return path.suffix.lower() in _SUFFIXES


def is_named_as_part(path: AnyPath) -> bool:
    return bool(_PART_NAME.fullmatch(path.name))


def is_one_table(folder: Path) -> bool:
    """Whether a folder's own names show that it is one Parquet table, and no drop folder."""
    if (folder / ARCHIVE).exists():
        return False
    if is_parquet(folder):
        return True
    files = list(_files_in(folder))
    if not files or not all(map(is_parquet, files)):
        return False
    return all(is_named_as_part(path) or _partition(path.relative_to(folder)) for path in files)


def has_parquet(folder: Path) -> bool:
    return any(map(is_parquet, _files_in(folder)))


def list_parts(path: Path, label: str) -> list[Part]:
    """Return the parts of the table at `path`. A folder whose files are not just its table's rows is refused."""
    folder = folder_of(path) or path
    _refuse_other_folders(folder, label)
    files = list(_files_in(folder))
    if path.name in PATTERNS:
        files = [file for file in files if file.match(path.name)]
    _refuse_strays([file.relative_to(folder) for file in files], label)
    parts = []
    for file in files:
        within = file.relative_to(folder)
        name = hide_passwords(within.name)  # a partition's value may be sensitive
        if file.suffix and not is_parquet(file):
            raise DataError(
                f"{label} is read as one Parquet table, but also holds {name}. "
                f"Take that out, or name the parts as {label}*.parquet."
            )
        parts.append(Part(file, name, _partition(within)))
    if not parts:
        raise DataError(f"{label} holds no Parquet file, as a failed export would leave it. Export it again.")
    return parts


def _refuse_strays(files: list[Path], label: str) -> None:
    """Refuse a subfolder that is no partition, such as `old`, unless every part lies in that one."""
    plain = sorted({tuple(name for name in file.parent.parts if "=" not in name) for file in files})
    if len(plain) > 1:
        raise DataError(
            f"{label} has Parquet files both in its subfolder {hide_passwords(plain[-1][-1])} and outside "
            "it. If it is a partition, name it as column=value. If it is no part of the table, start its name with _."
        )


def _refuse_other_folders(folder: Path, label: str) -> None:
    if (folder / ARCHIVE).exists():
        raise DataError(
            f"{label} has a subfolder {ARCHIVE}, so it is a drop folder, which only a load can read. Name one of its "
            f"files. If it is one table, move the archived parts back, and remove {ARCHIVE}."
        )
    if (folder / "_temporary").exists():
        raise DataError(f"{label} has a subfolder _temporary, so its export has not finished. Run again when it has.")
    if any(any(folder.glob(pattern)) for pattern in _TABLE_LOGS):
        raise DataError(
            f"{label} is a Delta Lake, Hudi or Iceberg table, whose files also hold rows that were deleted. "
            "Read it through Trino, or export it as plain Parquet."
        )


def _files_in(folder: Path) -> Iterator[Path]:
    """Yield the files at any depth, but for the hidden ones, such as `_SUCCESS`."""
    for path in sorted(folder.iterdir()):
        is_partition = "=" in path.name
        if path.name.startswith(".") or (path.name.startswith("_") and not is_partition):
            continue
        if path.is_dir():
            yield from _files_in(path)
        else:
            yield path


def _partition(within: Path) -> dict[str, str | None]:
    values: dict[str, str | None] = {}
    for folder in within.parent.parts:
        name, equals, value = folder.partition("=")
        if equals:
            values[unquote(name)] = None if value in _NULLS else unquote(value)
    return values


def stage(workspace: Workspace, parts: list[Part], label: str, known: KnownFields) -> Staged:
    """Stage the rows of all parts. Columns are matched by name, and a partition's values are read as a CSV file's."""
    stored = _stored_types(parts, label, known)
    fields = [pa.field(name, type) for name, type in stored.items()]
    for name in dict.fromkeys(name for part in parts for name in part.partition):
        if not find(name, stored):
            fields.append(untyped_field(name))
    schema = pa.schema(fields)
    batches = (batch for part in parts for batch in _batches(part, schema, label, known))
    staged = stage_arrow(workspace, label, schema, track(batches, f"Reading {label}"))
    return replace(staged, facts={"format": f"Parquet, in {plural(len(parts), 'part')}"})


@contextmanager
def _opened(part: Part, label: str) -> Iterator[Any]:
    try:
        with parquet.open_file(part.path) as file:
            yield file
    except (OSError, pa.ArrowException) as error:
        reason = getattr(error, "strerror", None) or parquet.DAMAGED
        raise DataError(f"{part.name} in {label} cannot be read as parquet: {reason}") from None


def _stored_types(parts: list[Part], label: str, known: KnownFields) -> dict[str, pa.DataType]:
    """Return, for each column that some part stores, a type that holds the values of all parts."""
    types: dict[str, pa.DataType] = {}
    columns = ColumnsSoFar(label, known)
    for part in parts:
        with _opened(part, label) as file:
            schema = parquet.layout_of(file).schema
        if len(set(schema.names)) < len(schema):
            raise DataError(f"{part.name} in {label} has two columns of one name. Give them different names.")
        names = stored_names(schema.names, known)
        if known.may_vanish is not None:
            columns.add(part.name, [*names, *part.partition])
        for field in map(pa.Field.with_name, schema, names):
            before = types.get(field.name, pa.null())
            common = _common_type(before, plain_type(field.type))
            if common is None:
                raise DataError(
                    f"The parts of {label} disagree: column {field.name!r} is {field.type} in {part.name}, and "
                    f"{before} before it. Export them with one type."
                )
            types[field.name] = common
    return types


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """Return None where Arrow has no common type, or one that would round decimals or turn text into bytes."""
    pair = (one, other)
    if any(map(pa.types.is_integer, pair)) and any(map(pa.types.is_floating, pair)):
        return pa.float64()  # the cast refuses an integer that a float would change
    try:
        schemas = [pa.schema({"value": type}) for type in pair]
        common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None
    if any(map(pa.types.is_decimal, pair)) and not pa.types.is_decimal(common):
        return None
    if any(map(_is_text, pair)) and not _is_text(common):
        return None
    return common


def _is_text(type: pa.DataType) -> bool:
    return type in (pa.string(), pa.large_string())


def _batches(part: Part, schema: pa.Schema, label: str, known: KnownFields) -> Iterator[pa.RecordBatch]:
    with _opened(part, label) as file:
        for batch in parquet.layout_of(file).batches(file.iter_batches()):
            renamed = batch.rename_columns(stored_names(batch.schema.names, known))
            yield pa.record_batch([_column(part, renamed, field, label) for field in schema], schema)


def _column(part: Part, batch: pa.RecordBatch, field: pa.Field, label: str) -> pa.Array:
    """Return a column's values: those that the part stores, or else its partition's value, or else NULL."""
    if field.name in batch.schema.names:
        values = unpacked(batch.column(field.name))
    elif (value := part.partition.get(find(field.name, part.partition) or "")) is not None:
        values = pa.repeat(value, len(batch))
    else:
        return pa.nulls(len(batch), field.type)
    try:
        return values.cast(field.type)
    except pa.ArrowException:  # whose message quotes the value
        raise DataError(
            f"The parts of {label} disagree: column {field.name!r} has a value in {part.name} that is not exactly "
            f"a {field.type}, which the other parts need. Export them with one type."
        ) from None
