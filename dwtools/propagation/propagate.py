"""Writing a file for a receiver whose format is not negotiable."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, DataError, needing_room
from dwtools.core.names import resolve
from dwtools.core.sensitive import MASK
from dwtools.core.temporary import TemporaryFolder
from dwtools.core.types import FLOAT, MAX_DIGITS, NUMBERS, Kind, decimal
from dwtools.dialects import Expression, Workspace, as_text, cast
from dwtools.places import AnyPath, RemotePath, connected, is_remote, path_at
from dwtools.places.server import local_name
from dwtools.propagation import cells, lines
from dwtools.propagation.formatting import TIMES, booleans_of, check_options, digits, format_of
from dwtools.propagation.options import Layout
from dwtools.propagation.publishing import control_of, file_lock, publish
from dwtools.propagation.reading import read_rows
from dwtools.propagation.result import Propagation, WrittenColumn
from dwtools.propagation.rows import Field, Rows
from dwtools.tables import DatabaseTable, File, Table, as_table
from dwtools.tables.files import Named
from dwtools.tables.files.encryption import is_encrypted
from dwtools.tables.sensitive import naming, sensitive_in

_WRITERS = {"excel": cells.write_workbook, "parquet": cells.write_parquet}


def propagate(source: Any, path: Named, **options: Any) -> Propagation:
    """Write a table, query, file or frame as CSV, fixed width, JSON Lines, Excel or Parquet, with a control file.

    A value that does not fit is an error, and the earlier file stays. `docs/propagation.md` lists the options.
    """
    table = as_table(source)
    target = _target(path, table)
    layout = Layout.of(Path(target.name), options)
    with _drafting(target) as local, naming([table]):
        done = Workspace.frugally(lambda workspace: _write(workspace, table, local, layout))
        if isinstance(target, RemotePath):
            done = _upload(done, local, target)
        table.log_export(target, rows=done.rows, bytes=done.bytes, sha256=done.sha256)
    return done


@contextmanager
def _drafting(target: AnyPath) -> Iterator[Path]:
    """Give the path on this machine to write to. It is locked first, so that the later writer has the later rows."""
    if isinstance(target, Path):
        with file_lock(target):
            yield target
        return
    with TemporaryFolder.make() as folder, needing_room(target.name):
        yield folder / local_name(target.name)


def _upload(done: Propagation, local: Path, target: RemotePath) -> Propagation:
    """Put a file and then its control file on a server. The old control file goes before the old file does."""
    control = target.parent / control_of(Path(target.name)).name
    with connected(target):
        target.replace_with(local, outdated=control)
        if done.control:
            control.replace_with(control_of(local))
    return replace(done, path=target, control=control if done.control else None)


def _write(workspace: Workspace, table: Table, target: Path, layout: Layout) -> Propagation:
    rows = read_rows(workspace, table, layout, target.name)
    for field in rows.fields:
        check_options(rows, field)
    by_name = {field.name: field for field in rows.fields}
    summed = [by_name[resolve(name, by_name, "totals", target.name)] for name in layout.totals]
    sums = [_sum(rows, field) for field in summed]
    sensitive = sensitive_in(table) if summed else None

    def write(draft: Path) -> tuple[int, dict[str, str]]:
        _WRITERS.get(str(layout.format), lines.write_lines)(draft, rows, layout)
        ((count, *totals),) = workspace.fetch(sa.select(sa.func.count(), *sums).select_from(rows.view()))
        return count, {field.name: total for field, total in zip(summed, totals, strict=True)}

    control = publish(target, write, layout.control)
    hidden = {f.name: MASK for f in summed if sensitive and (f.source in sensitive or f.name in sensitive)}
    return Propagation(
        source=table.label,
        path=target,
        format=str(layout.format),
        rows=control.rows,
        bytes=control.bytes,
        sha256=control.sha256,
        control=control_of(target) if layout.control else None,
        columns=_describe_columns(rows, layout),
        totals=MappingProxyType({**control.totals, **hidden}),
    )


def file_to_write(given: Named) -> AnyPath:
    """Return the path of a file to write. Refuse a database's URL, a table or a folder."""
    is_path = isinstance(given, str | os.PathLike) and not re.search("://|\0", os.fspath(given))
    if not is_path and not is_remote(given):
        raise ConfigError("dw.propagate writes a file. Give its path or its URL, and not a table or a database's URL.")
    path = path_at(given)
    if path.is_named_as_folder if isinstance(path, RemotePath) else str(given).endswith(("/", os.sep)):
        raise ConfigError(f"{path} is a folder. Name a file in it.")
    if is_encrypted(path.name):
        raise ConfigError(
            f"{path.name} is named as an encrypted file, and dwtools does not encrypt. Name it otherwise."
        )
    return path


def _target(path: Named, table: Table) -> AnyPath:
    target = file_to_write(path).absolute()
    if isinstance(target, Path) and os.path.isdir(target):  # noqa: PTH112  # which never raises
        raise ConfigError(f"{target} is a folder. Name a file in it.")
    origin: AnyPath | None = None
    if isinstance(table, File):
        origin = table.path
    elif isinstance(table, DatabaseTable):
        origin = table.database.address.path
    if origin and origin.resolve() == target.resolve():
        raise ConfigError(f"{target.name} is the source itself. Name another file to write.")
    return target


def _sum(rows: Rows, field: Field) -> Expression:
    """Return the SQL for a column's exact total, as text with a point."""
    kind = field.type.kind
    places = field.options.decimals
    if kind is Kind.UNKNOWN:
        return sa.literal("0")
    if kind not in NUMBERS or (kind is Kind.FLOAT and places is None):
        raise rows.mistake(field, f"is {field.type}, which has no exact total. Declare an integer or decimal type.")
    type = decimal(MAX_DIGITS, field.type.scale if places is None else places)
    size = sa.select(sa.func.sum(sa.func.abs(cast(field.value, FLOAT)))).where(sa.func.isfinite(field.value))
    if (rows.workspace.fetch(size.select_from(rows.table))[0][0] or 0) >= 10.0 ** (MAX_DIGITS - type.scale):
        raise DataError(
            f"{rows.file} was not written, since the total of {field.name!r} may need over {MAX_DIGITS} digits. "
            "Leave it out of totals=, or declare fewer decimals."
        )
    value = cast(digits(rows, field) if kind is Kind.FLOAT else field.value, type)
    return as_text(cast(sa.func.coalesce(sa.func.sum(value), 0), type), type)


def _describe_columns(rows: Rows, layout: Layout) -> tuple[WrittenColumn, ...]:
    columns = []
    end = 0
    for field in rows.fields:
        start = end + 1
        end += field.options.width or 0
        position = (start, end) if layout.format == "fixed" else None
        type = field.options.type or field.type.kind.value
        columns.append(WrittenColumn(field.name, field.source, type, _describe_format(field, layout), position))
    return tuple(columns)


def _describe_format(field: Field, layout: Layout) -> str:
    options = field.options
    if field.type.kind in TIMES and (format := format_of(field, layout)):
        return format
    if booleans := booleans_of(field, layout):
        return "/".join(booleans)
    if options.decimals is None:
        return ""
    return f"{options.decimals} implied decimals" if options.implied else f"{options.decimals} decimals"
