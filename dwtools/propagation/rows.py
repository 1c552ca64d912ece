"""The rows to write, as SQL: their fields, their order, and the rules that each value must keep."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import sqlalchemy as sa
from pyarrow import compute
from sqlalchemy import func
from sqlalchemy.sql.visitors import iterate

from dwtools.core.errors import ConfigError, DataError
from dwtools.core.names import plural
from dwtools.core.progress import track
from dwtools.core.types import TEXT, Type
from dwtools.dialects import Expression, Workspace
from dwtools.propagation.options import ColumnOptions

_FAULTS_LISTED = 10


@dataclass(frozen=True)
class Field:
    """A column of the file."""

    name: str
    options: ColumnOptions
    value: Expression
    type: Type
    source: str | None = None  # none for a constant


@dataclass(frozen=True)
class _Rule:
    column: str
    broken: Expression
    text: str


@dataclass(frozen=True)
class _Fault:
    """The rows that break one rule."""

    rows: int
    first_row: int
    first_line: int | None  # in the source, if that is a file
    rule: _Rule


@dataclass
class Rows:
    """The rows of a file. Expressions name their columns without a table, so they hold in every view built on them."""

    workspace: Workspace
    table: sa.FromClause
    file: str
    fields: Sequence[Field]
    order: Sequence[Expression] = ()  # none for the header
    line: tuple[str, Expression] | None = None  # the file that they come from, and a row's line there
    _rules: list[_Rule] = field(default_factory=list)
    _named: dict[str, tuple[int, Expression]] = field(default_factory=dict)  # each with the depth of its view

    def header(self, has_widths: bool) -> "Rows":
        """Return the columns' names as one row, to be held to the same rules."""
        fields = []
        for each in self.fields:
            shape = each.options.model_dump(include={"width", "align"}) if has_widths else {}
            fields.append(Field(each.name, ColumnOptions.model_validate(shape), sa.literal(each.name), TEXT))
        return Rows(self.workspace, sa.select(sa.literal(1).label("one")).subquery(), self.file, fields)

    def let(self, value: Expression) -> Expression:
        """Return a column that stands for a value, which is then worked out once for a row however often it is used."""
        used = (part.name for part in iterate(value) if isinstance(part, sa.ColumnClause))
        depth = max((self._named[name][0] + 1 for name in used if name in self._named), default=0)
        name = f"dw__let_{len(self._named)}"
        self._named[name] = depth, value
        return sa.column(name)

    def refuse(self, column: Field, where: Expression, text: str) -> None:
        """Add a rule. Its text says what is wrong with a value, and the next step."""
        self._rules.append(_Rule(column.name, where, text))

    def mistake(self, column: Field, text: str) -> ConfigError:
        """Return the error for a column whose options are wrong."""
        return ConfigError(f"{self.file}: column {column.name!r} {text}", value=column.name)

    def view(self) -> sa.FromClause:
        """Return the rows with the columns that `let` has named."""
        table = self.table
        for level in sorted({depth for depth, _ in self._named.values()}):
            named = (value.label(name) for name, (depth, value) in self._named.items() if depth == level)
            table = sa.select(sa.literal_column("*"), *named).select_from(table).subquery()
        return table

    def select(self, values: Sequence[Expression]) -> sa.Select[tuple[object, ...]]:
        labelled = (value.label(f"dw__out_{i}") for i, value in enumerate(values))
        return sa.select(*labelled).select_from(self.view()).order_by(*self.order)

    def batches(self, values: Sequence[Expression]) -> Iterator[pa.RecordBatch]:
        """Yield the values in order, checking them in the same pass. A broken rule raises an error about all rows."""
        for batch in track(self.workspace.batches(self.select([*values, self._any_broken])), f"Writing {self.file}"):
            if compute.any(batch.column(len(values))).as_py():
                break
            yield batch.remove_column(len(values))
        else:
            return
        raise DataError(self._faults())

    @property
    def _any_broken(self) -> Expression:
        return sa.or_(sa.false(), *(rule.broken for rule in self._rules))

    def _faults(self) -> str:
        """Return the error's text: how many rows break each rule, and where the first of them is."""
        number = func.row_number().over(order_by=self.order or None)
        tests = [self._any_broken, *(rule.broken for rule in self._rules)]
        values = [number, self.line[1] if self.line else sa.null(), *tests]
        row, line, *broken = self.select(values).order_by(None).subquery().c
        measures = (func.count(), func.min(row), func.arg_min(line, row))
        (found,) = self.workspace.fetch(sa.select(*(each.filter(test) for test in broken for each in measures)))

        by_rule = zip(found[3::3], found[4::3], found[5::3], self._rules, strict=True)  # after those of any rule
        faults = [_Fault(count, first_row, first_line, rule) for count, first_row, first_line, rule in by_rule if count]
        faults.sort(key=lambda fault: fault.first_row)
        lines = [self._describe(fault) for fault in faults[:_FAULTS_LISTED]]
        if len(faults) > len(lines):
            lines.append(f"And {plural(len(faults) - len(lines), 'more fault')}.")
        what = plural(found[0], "row") if self.order else "its header"
        return "\n".join([f"{self.file} was not written, since {what} would not fit.", *lines])

    def _describe(self, fault: _Fault) -> str:
        place = f"row {fault.first_row:,}" if self.order else "the header"
        if self.line and fault.first_line:
            place += f" (line {fault.first_line:,} of {self.line[0]})"
        if fault.rows > 1:
            place += f" and {plural(fault.rows - 1, 'more row')}"
        return f"Column {fault.rule.column!r}, {place}: {fault.rule.text}"
