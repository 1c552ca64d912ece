"""Rows that dwtools can read, wherever they are."""

import copy
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

import pyarrow as pa
import sqlalchemy as sa

from dwtools.config.sensitive import declared
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import KEY_PREFIX, PLACEHOLDER, plural, resolve
from dwtools.core.progress import in_unattended_notebook
from dwtools.core.sensitive import Sensitive
from dwtools.core.types import Column, Type
from dwtools.dialects import Expression, Relation, Session, Wanted, Workspace, workspace_for
from dwtools.display import render
from dwtools.places import AnyPath, path_at
from dwtools.tables.conversion.rows import Typed, convert
from dwtools.tables.export import export
from dwtools.tables.known_fields import KnownFields
from dwtools.tables.nested_fields import columns_holding
from dwtools.tables.staged import LINE, NUMBER, REASON, UNSPLIT, Staged

PREVIEW_ROWS = 10


@dataclass(frozen=True)
class Reading:
    """A source that has been opened."""

    columns: tuple[Column, ...]
    _stage: Callable[[Sequence[Column], Wanted], Staged]
    primary_key: tuple[str, ...] = ()
    remote: tuple[Session, Relation] | None = None  # of a database's table or query
    staged: Staged | None = None  # all its rows, if it had to be read to be opened
    is_of_table: bool = False  # its rows are made from all those of a database's table

    @classmethod
    def of(cls, staged: Staged) -> "Reading":
        """Return the reading of a source that can only be read whole."""
        return cls(staged.raw.columns, lambda columns, _: staged, staged=staged)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def usual_key(self) -> list[str]:
        return [name for name in self.names if name.lower().startswith(KEY_PREFIX)] or list(self.primary_key)

    def real(self, current: bool = False) -> "Reading":
        """Return a dimension without its placeholders and, if `current`, its old versions. Any other stays whole."""
        tests: dict[str, Callable[[Expression], Expression]] = {
            PLACEHOLDER: lambda text: sa.func.coalesce(text, "") == ""
        }
        if current:
            tests["dw_is_current"] = lambda text: sa.func.lower(text).in_(["true", "t", "1"])
        marks = [column for column in self.columns if column.name in tests]
        if not marks:
            return self

        def stage(columns: Sequence[Column], wanted: Wanted) -> Staged:
            staged = self._stage([column for column in self.columns if column in (*columns, *marks)], wanted)
            kept = (tests[column.name](staged.text(staged.names.index(column.name))) for column in marks)
            table = staged.workspace.view(sa.select(staged.raw.table).where(*kept))
            return replace(staged, raw=replace(staged.raw, table=table))

        return replace(self, _stage=stage)

    def stage(self, names: Mapping[str, str], wanted: Wanted = None) -> Staged:
        """Stage the columns in `names`, under their new names, and at least the rows that are `wanted`."""
        return self._stage([column for column in self.columns if column.name in names], wanted).only(names)


@dataclass(frozen=True)
class Preview:
    columns: Sequence[Column]
    rows: Sequence[Sequence[Any]] = ()
    count: int | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    problem: str = ""
    holding_sensitive: Sequence[str] = ()  # the columns whose JSON has a sensitive field


class Table(ABC):
    """A database table or query, a file or a frame. It holds no connection, and is read afresh at each use."""

    label: str
    types: Mapping[str, Type] = {}  # declared by the user
    sensitive = Sensitive()  # beside what its project and its database declare
    is_whole = True  # false if it only stands in for a source that has sent nothing
    known = KnownFields()  # what its reader is told of its fields
    may_have_records = False  # which name only the fields that they have, as those of JSON do
    instant: datetime | None = None  # in UTC, if its rows are those of one moment however late they are read

    @abstractmethod
    def open(self, workspace: Workspace, in_place: bool = False) -> AbstractContextManager[Reading]:
        """Open it for reading.

        A database's table is only described here, and its rows are read by `Reading.stage`. A source that must be read
        to know its columns, such as a CSV file, is read here. Where it can, `in_place` leaves rows uncopied, to be read
        at each use.
        """

    def knowing(self, fields: KnownFields) -> Self:
        """Return it with what is known of its fields."""
        if not self.may_have_records:
            return self
        table = copy.copy(self)
        table.known = fields
        return table

    def unnest(self, column: str, key: str | Sequence[str] | None = None) -> "Table":
        """Return a child table, with a row for each item of the lists in a column. `key` is that of this table."""
        from dwtools.tables.unnest import Unnested

        return Unnested(self, column, [key] if isinstance(key, str) else key)

    @property
    def file_options(self) -> dict[str, Any]:
        """The options, as JSON, that a later read of its file must have again."""
        return {}

    @property
    def needs(self) -> tuple[str, ...]:
        """The tables of the warehouse that must be loaded before it is."""
        return ()

    @property
    def inputs(self) -> tuple["Table", ...]:
        """The databases' tables that its rows are made from, if it is not itself one."""
        return ()

    def sharing(self) -> AbstractContextManager[None]:
        """Return a block in which it may be read together with related tables, and only once."""
        return nullcontext()

    def count(self) -> int:
        with workspace_for() as workspace:
            return workspace.count(self.typed(workspace).rows)

    def to_arrow(self) -> pa.Table:
        with workspace_for() as workspace:
            return workspace.arrow(_in_order(self.typed(workspace)))

    def to_pandas(self) -> Any:
        """Return a frame backed by Arrow, so that decimals, big integers and NULLs are kept exactly."""
        import pandas as pd

        return self.to_arrow().to_pandas(types_mapper=pd.ArrowDtype)

    def to_polars(self) -> Any:
        try:
            import polars
        except ImportError:
            raise ConfigError("to_polars needs Polars, which is not installed. Next: pip install polars") from None
        return polars.from_arrow(self.to_arrow())

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """Let any library that takes Arrow read it."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def typed(self, workspace: Workspace) -> Typed:
        """Return all rows, typed in a workspace. Outside a load, a row that cannot be read is an error."""
        staged, typed = self._convert(workspace)
        if problem := problem_in(staged, typed.rows):
            raise DataError(problem)
        return typed

    def examine(self, staged: Staged, **how: Any) -> Typed:
        """Type rows to be compared or described. A file's bad row is an error, and a database's odd value is kept."""
        declared = staged.declared
        typed = convert(staged, declared=declared, **how)
        refused: list[Expression] = [typed.misfits[name].is_not(None) for name in declared if name in typed.misfits]
        if staged.part(REASON) is not None:
            refused.append(typed.rows.c[UNSPLIT])
        if refused and (problem := problem_in(staged, typed.rows, sa.or_(*refused))):
            raise DataError(problem)
        return typed

    def declared(self, names: Sequence[str], more: Mapping[str, Type] = {}) -> dict[str, Type]:
        given = [*self.types.items(), *more.items()]
        return {resolve(name, names, "types", self.label): type for name, type in given}

    def _convert(self, workspace: Workspace) -> tuple[Staged, Typed]:
        with self.open(workspace) as reading:
            check_names(self.label, reading.names)
            staged = reading.stage({name: name for name in reading.names})
        return staged, convert(staged, declared=staged.declared, keep_all=True)

    def export(self, path: str | os.PathLike[str]) -> AnyPath:
        """Write all rows to a .csv, .parquet or .xlsx file, on this machine or on a server."""
        table = self.to_arrow()
        return self.log_export(export(path_at(path), table.schema, table.to_batches()), rows=table.num_rows)

    def log_export(self, path: AnyPath, **detail: Any) -> AnyPath:
        """Record that rows of this table were written to `path`, if it is in a warehouse."""
        return path

    def preview(self) -> Preview:
        with workspace_for() as workspace:
            staged, typed = self._convert(workspace)
            head = workspace.values(_in_order(typed).limit(PREVIEW_ROWS))
            count = workspace.count(typed.rows)
            holding = columns_holding(staged, (self.sensitive | declared()).names)
            problem = problem_in(staged, typed.rows)
        parse_format = {"date order": typed.parse_format.date_order, "decimal mark": typed.parse_format.decimal}
        facts = staged.facts | {name: value for name, value in parse_format.items() if value}
        if typed.advice:
            facts["note"] = typed.advice
        return Preview(typed.columns, head, count, facts, problem, holding)

    def __repr__(self) -> str:
        return f"<Table {self.label}>"

    def _repr_html_(self) -> str:
        from dwtools.tables.sensitive import masked_preview

        return render("table", label=self.label, preview=masked_preview(self), show_values=not in_unattended_notebook())


class Reshaped(Table):
    """A source that is made from another, and goes by its name."""

    def __init__(self, source: Table) -> None:
        self.source = source
        self.label = source.label
        self.types = source.types
        self.instant = source.instant
        self.is_whole = source.is_whole

    @property
    def file_options(self) -> dict[str, Any]:
        return self.source.file_options


def problem_in(staged: Staged, rows: sa.FromClause, *where: Expression) -> str:
    """Return what is wrong with the first bad row, or "" if there is none."""
    bad = [rows.c[REASON].is_not(None), *where]
    workspace = staged.workspace
    first = workspace.fetch(
        sa.select(rows.c[NUMBER], rows.c[LINE], rows.c[REASON]).where(*bad).order_by(rows.c[NUMBER]).limit(1)
    )
    if not first:
        return ""
    ((number, line, reason),) = first
    label = staged.label_of(number)
    count = workspace.count(rows, *bad)
    others = f" In all, {plural(count, 'row')} cannot be read." if count > 1 else ""
    place = f"{label}, line {line}" if line else label
    return f"{place}: {reason}{others}"


def _in_order(typed: Typed) -> sa.Select[Any]:
    return sa.select(*(typed.rows.c[column.name] for column in typed.columns)).order_by(typed.rows.c[NUMBER])


def check_names(label: str, names: Sequence[str]) -> None:
    """Refuse columns that could not be told apart in every engine."""
    if not names:
        raise DataError(f"{label} has no columns.")
    counts = Counter(name.lower() for name in names)
    if twins := [name for name in names if counts[name.lower()] > 1]:
        raise DataError(
            f"{label} has columns whose names are alike, ignoring letter case: {', '.join(map(repr, twins))}. "
            "Give them different names, in a query if need be."
        )
    if odd := [name for name in names if "\0" in name or "__[POSTCOMPILE_" in name]:  # SQLAlchemy's own marker
        raise DataError(f"{label} has a column {odd[0]!r}, whose name cannot be written in SQL. Rename it.")
    if reserved := [name for name in names if name.lower().startswith("dw__")]:
        raise DataError(
            f"{label} has a column {reserved[0]!r}, but names that start with dw__ are reserved. Rename it."
        )
