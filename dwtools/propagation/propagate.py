"""Writing a file for a receiver whose format is not negotiable."""

import os
import re
from pathlib import Path
from types import MappingProxyType
from typing import Any

import sqlalchemy as sa

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import resolve
from dwtools.core.sensitive import MASK
from dwtools.core.types import FLOAT, MAX_DIGITS, NUMBERS, Kind, decimal
from dwtools.dialects import Expression, Workspace, as_text, cast
from dwtools.propagation import cells, lines
from dwtools.propagation.formatting import TIMES, booleans_of, check_options, digits, format_of
from dwtools.propagation.options import Layout
from dwtools.propagation.publishing import control_of, file_lock, publish
from dwtools.propagation.reading import read_rows
from dwtools.propagation.result import Propagation, WrittenColumn
from dwtools.propagation.rows import Field, Rows
from dwtools.tables import DatabaseTable, File, Table, as_table
from dwtools.tables.sensitive import naming, sensitive_in

_WRITERS = {"excel": cells.write_workbook, "parquet": cells.write_parquet}


def propagate(source: Any, path: str | os.PathLike[str], **options: Any) -> Propagation:
    """Write a table, query, file or frame as CSV, fixed width, JSON Lines, Excel or Parquet, with a control file.

    A value that does not fit is an error, and the earlier file stays. `docs/propagation.md` lists the options.
    """
    table = as_table(source)
    target = _target(path, table)
    layout = Layout.of(target, options)
    with file_lock(target), naming([table]):  # before reading, so that the later writer has the later rows
        done = Workspace.frugally(lambda workspace: _write(workspace, table, target, layout))
        table.log_export(target, rows=done.rows, bytes=done.bytes, sha256=done.sha256)
    return done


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


def local(path: str | os.PathLike[str]) -> Path:
    """Return the path of a file to write. Refuse a URL, a table or a folder."""
    if not isinstance(path, str | os.PathLike) or re.search("://|\0", os.fspath(path)):
        raise ConfigError("dw.propagate writes a file on this machine. Give its path, and not a URL or a table.")
    if os.fspath(path).endswith(("/", os.sep)):
        raise ConfigError(f"{path} is a folder. Name a file in it.")
    return Path(os.path.expanduser(path))  # noqa: PTH111  # which never raises


def _target(path: str | os.PathLike[str], table: Table) -> Path:
    target = local(path).absolute()
    if os.path.isdir(target):  # noqa: PTH112  # which never raises
        raise ConfigError(f"{target} is a folder. Name a file in it.")
    origin = None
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
