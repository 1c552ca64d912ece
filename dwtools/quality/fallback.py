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
_OF_TEXT = re.compile("regex|strftime|parseable|json_schema|lengths")


def run_in_gx(subject: Subject, screen: Screen) -> tuple[Outcome, sa.Select[Any] | None]:
    """A screen's outcome, and the NUMBER of each row that failed it."""
    arguments = dict(screen.arguments)
    arguments |= {name: subject.column(str(arguments[name])).name for name in _ONE_COLUMN if name in arguments}
    if isinstance(arguments.get("column_list"), list):
        arguments["column_list"] = [subject.column(str(name)).name for name in arguments["column_list"]]
    if "column" in arguments and isinstance(members := arguments.get("value_set"), list):
        is_numbers = subject.column(arguments["column"]).type.kind in types.NUMBERS
        arguments["value_set"] = list(map(_number, members)) if is_numbers else members
    where: Expression = sa.true()
    with suppress(NotCompiledError):
        where = applies(subject, arguments.get("row_condition"))
        arguments.pop("row_condition", None)
    named = [] if "row_condition" in arguments else [subject.column(name) for name in screen.columns]
    values = [_value(subject, column, screen).label(column.name) for column in dict.fromkeys(named or subject.columns)]
    number = subject.rows.c[NUMBER]
    data = subject.workspace.arrow(sa.select(number, *values).where(where).order_by(number))
    if not len(data):
        return Outcome(screen, "no rows"), None
    with _quietly():
        ok, found = _validate(screen.type, arguments, _frame(data.drop_columns(NUMBER)))
    if not screen.is_per_row:
        if found.get("element_count") == 0:
            return Outcome(screen, "no rows"), None
        return Outcome(screen, "passed" if ok else "failed", len(data), observed=_observed(found)), None
    places = found.get("unexpected_index_list") or []
    if len(places) != (found.get("unexpected_count") or 0) or not (ok or places):
        raise DataError("Great Expectations did not say which rows fail. Write the screen as a SQL condition.")
    checked = (found.get("element_count") or 0) - (found.get("missing_count") or 0)
    outcome = Outcome(screen, "no rows" if not checked else "passed" if ok else "failed", checked, len(places))
    if not places:
        return outcome, None
    failing = data.select([NUMBER]).take(pa.array(places, pa.int64()))
    return outcome, sa.select(subject.workspace.receive(failing.schema, failing.to_batches()).c[NUMBER])


def _number(member: Any) -> Any:
    """Text may spell one, as it may in a compiled screen."""
    with suppress(ValueError):
        return float(member) if isinstance(member, str) else member
    return member


def _value(subject: Subject, column: Column, screen: Screen) -> Expression:
    written = subject.value(column.name).written
    value = subject.rows.c[column.name]
    is_screened = column.name in (subject.column(name).name for name in screen.columns)
    if written is not None and is_screened and _OF_TEXT.search(screen.type):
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


def _frame(data: pa.Table) -> Any:
    """NumPy's types, which GX is written for, but that integers with NULLs among them stay integers."""
    import pandas as pd

    exact = {pa.int64(): pd.Int64Dtype()}.get
    columns = {name: data[name] for name in data.column_names}
    return pd.DataFrame(
        {name: c.to_pandas(types_mapper=exact if c.null_count else None) for name, c in columns.items()}
    )


_ONE_AT_A_TIME = threading.RLock()  # since warnings and logs are silenced for the whole process


@contextmanager
def _quietly() -> Iterator[None]:
    """GX's warnings and logs can quote cell values."""
    logger = logging.getLogger("great_expectations")
    with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore"):
        level = logger.level
        logger.setLevel(logging.CRITICAL + 1)
        try:
            yield
        finally:
            logger.setLevel(level)


def _validate(type: str, arguments: dict[str, Any], frame: Any) -> tuple[bool, dict[str, Any]]:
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
