"""Running an expectation in GX itself, on pandas. Only here is GX imported, and only when a screen needs it.

No data context is made. So nothing is sent or written anywhere, and the user's own context stays the current one.
"""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
import sqlalchemy as sa

from dwtools.core import types
from dwtools.core.errors import ConfigError, DataError
from dwtools.core.types import Column, Kind
from dwtools.dialects import Expression, cast, try_cast
from dwtools.quality.arguments import plain
from dwtools.quality.conditions import applies
from dwtools.quality.outcomes import Outcome
from dwtools.quality.screens import Screen
from dwtools.quality.subject import NotCompiledError, Subject
from dwtools.tables.staged import NUMBER

_ONE_COLUMN = ("column", "column_A", "column_B")
_READS_TEXT = re.compile("regex|strftime|parseable|json_schema|lengths")


def run_in_gx(subject: Subject, screen: Screen) -> tuple[Outcome, sa.Select[Any] | None]:
    """Return a screen's outcome, and the NUMBER of each row that failed it."""
    arguments = _arguments_for_gx(subject, screen)
    where: Expression = sa.true()
    with suppress(NotCompiledError):  # a condition that only pandas can read is left to GX
        where = applies(subject, arguments.get("row_condition"))
        arguments.pop("row_condition", None)
    data = _fetch_rows(subject, screen, where, needs_all_columns="row_condition" in arguments)
    if not len(data):
        return Outcome(screen, "no rows"), None
    with _silenced():
        ok, result = _validate(screen.type, arguments, _to_frame(data.drop_columns(NUMBER)))
    if not screen.is_per_row:
        return _table_outcome(screen, ok, result, len(data)), None
    outcome, indexes = _row_outcome(screen, ok, result)
    if not indexes:
        return outcome, None
    failing = data.select([NUMBER]).take(pa.array(indexes, pa.int64()))
    return outcome, sa.select(subject.workspace.receive(failing.schema, failing.to_batches()).c[NUMBER])


def _arguments_for_gx(subject: Subject, screen: Screen) -> dict[str, Any]:
    """Return a screen's arguments with columns named as the rows have them, and a number column's set as numbers."""
    arguments = dict(screen.arguments)
    for name in _ONE_COLUMN:
        if name in arguments:
            arguments[name] = subject.column(str(arguments[name])).name
    if isinstance(arguments.get("column_list"), list):
        arguments["column_list"] = [subject.column(str(name)).name for name in arguments["column_list"]]
    has_set = "column" in arguments and isinstance(arguments.get("value_set"), list)
    if has_set and subject.column(arguments["column"]).type.kind in types.NUMBERS:
        arguments["value_set"] = [_to_number(member) for member in arguments["value_set"]]
    return arguments


def _fetch_rows(subject: Subject, screen: Screen, where: Expression, needs_all_columns: bool) -> pa.Table:
    """Return NUMBER and the columns that the screen names, or all columns if it names none."""
    named = [] if needs_all_columns else [subject.column(name) for name in screen.columns]
    columns = dict.fromkeys(named or subject.columns)
    values = [_value_for_gx(subject, column, screen).label(column.name) for column in columns]
    number = subject.rows.c[NUMBER]
    return subject.workspace.arrow(sa.select(number, *values).where(where).order_by(number))


def _table_outcome(screen: Screen, ok: bool, result: dict[str, Any], rows: int) -> Outcome:
    if result.get("element_count") == 0:
        return Outcome(screen, "no rows")
    return Outcome(screen, "passed" if ok else "failed", rows, observed=_observed(result))


def _row_outcome(screen: Screen, ok: bool, result: dict[str, Any]) -> tuple[Outcome, list[int]]:
    """Return the outcome of a screen of single rows, and the index in the frame of each row that failed."""
    indexes = result.get("unexpected_index_list") or []
    if len(indexes) != (result.get("unexpected_count") or 0) or not (ok or indexes):
        raise DataError("Great Expectations did not say which rows fail. Write the screen as a SQL condition.")
    checked = (result.get("element_count") or 0) - (result.get("missing_count") or 0)
    if not checked:
        return Outcome(screen, "no rows", checked, len(indexes)), indexes
    return Outcome(screen, "passed" if ok else "failed", checked, len(indexes)), indexes


def _to_number(member: Any) -> Any:
    """Return text that spells a number as that number, as a compiled screen would take it."""
    with suppress(ValueError):
        return float(member) if isinstance(member, str) else member
    return member


def _value_for_gx(subject: Subject, column: Column, screen: Screen) -> Expression:
    """Return a column as GX needs it: as its file wrote it for a screen of text, and a decimal as a float."""
    written = subject.value(column.name).written
    value = subject.rows.c[column.name]
    is_screened = column.name in (subject.column(name).name for name in screen.columns)
    if written is not None and is_screened and _READS_TEXT.search(screen.type):
        return written
    if column.type.kind is not Kind.DECIMAL:
        return value
    number = cast(cast(value, types.TEXT), types.FLOAT)
    again = try_cast(cast(number, types.TEXT), column.type)
    if is_screened and subject.workspace.any(subject.rows, again.is_distinct_from(value)):
        raise DataError(
            f"Great Expectations works on floats, and {column.name} has more digits than one holds. "
            "Write the screen as a SQL condition."
        )
    return number


def _to_frame(data: pa.Table) -> Any:
    """Return a frame in NumPy's types, which GX is written for. Integers with NULLs among them stay integers."""
    import pandas as pd

    exact = {pa.int64(): pd.Int64Dtype()}.get
    columns = {}
    for name in data.column_names:
        column = data[name]
        columns[name] = column.to_pandas(types_mapper=exact if column.null_count else None)
    return pd.DataFrame(columns)


_ONE_AT_A_TIME = threading.RLock()  # since warnings and logs are silenced for the whole process


@contextmanager
def _silenced() -> Iterator[None]:
    """Silence GX's warnings and logs, which can quote cell values."""
    logger = logging.getLogger("great_expectations")
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):
        level = logger.level
        logger.setLevel(logging.CRITICAL + 1)
        try:
            yield
        finally:
            logger.setLevel(level)


def _validate(type: str, arguments: dict[str, Any], frame: Any) -> tuple[bool, dict[str, Any]]:
    """Run one expectation, and return its success and its result. An error is only named, as it may quote a cell."""
    from great_expectations.core.batch import Batch
    from great_expectations.execution_engine.pandas_execution_engine import PandasExecutionEngine
    from great_expectations.expectations.registry import get_expectation_impl
    from great_expectations.validator.validator import Validator

    try:
        expectation = get_expectation_impl(type)(**arguments)
    except Exception as error:  # it has seen no rows yet, so it quotes none
        reason = " ".join(re.sub(r"\(type=.*", "", str(error)).split())
        raise ConfigError(f"Great Expectations refused the arguments: {reason}. Correct the screen.") from None
    try:
        validator = Validator(PandasExecutionEngine(), batches=[Batch(data=frame)])
        validator.metrics_calculator.show_progress_bars = False
        how = {"result_format": {"result_format": "COMPLETE", "partial_unexpected_count": 0}, "catch_exceptions": False}
        (result,) = validator.graph_validate([expectation.configuration], runtime_configuration=how)
    except Exception as error:
        raise _failure((error.__cause__ or error).__class__.__name__) from None
    info = result.exception_info or {}
    for each in (info, *info.values()):
        if hasattr(each, "get") and each.get("raised_exception"):
            names = re.findall(r"^[\w.]*?(\w+Error)\b", each.get("exception_traceback") or "", re.MULTILINE)
            raise _failure(names[0] if names else "an error")
    return bool(result.success), dict(result.result)


def _failure(name: str) -> DataError:
    return DataError(f"Great Expectations raised {name}. Check that the screen suits its columns' types, on pandas.")


def _observed(found: dict[str, Any]) -> Any:
    try:
        return plain(found.get("observed_value"))
    except ConfigError:
        return str(found["observed_value"])
