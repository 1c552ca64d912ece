"""A first suite of screens from a profile, as plain data. The profiled rows pass all of it."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dwtools.profiling.result import ColumnProfile, Profile

_VALUES = "expect_column_values_to_"
_REPEATS = 5  # how often each value must occur, on average, for a column to look like a code


def draft(profile: "Profile") -> list[dict[str, Any]]:
    suite: list[dict[str, Any]] = [
        {"type": "expect_table_columns_to_match_set", "column_set": list(profile.columns), "exact_match": False}
    ]
    if profile.rows:
        suite.append({"type": "expect_table_row_count_to_be_between", "min_value": math.ceil(profile.rows / 2)})
    if profile.keys:
        suite.append(_unique_screen(profile.keys[0]))
    for name, column in profile.columns.items():
        if column.nulls < profile.rows:
            suite += [{"type": type, "column": name, **more} for type, more in _column_screens(column, profile.rows)]
    return suite


def _unique_screen(key: tuple[str, ...]) -> dict[str, Any]:
    if len(key) == 1:
        return {"type": f"{_VALUES}be_unique", "column": key[0]}
    return {"type": "expect_compound_columns_to_be_unique", "column_list": [*key]}


def _column_screens(column: "ColumnProfile", rows: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the type and arguments of each screen for a column. None shows a sensitive column's values."""
    filled = rows - column.nulls
    if column.type in ("float", "real"):  # GX takes NaN for NULL, and a histogram leaves both out
        filled = sum(column.histogram)
    if filled == rows:
        yield f"{_VALUES}not_be_null", {}
    elif filled >= rows * 0.95:
        yield f"{_VALUES}not_be_null", {"mostly": 0.9}
    if column.sensitive:
        return
    is_code = column.distinct == len(column.top) and filled >= column.distinct * _REPEATS
    if column.type == "text" and is_code:
        yield f"{_VALUES}be_in_set", {"value_set": sorted(value for value, _ in column.top)}
    elif column.type == "text" and column.lengths and column.lengths[0] == column.lengths[2] and filled >= _REPEATS:
        yield "expect_column_value_lengths_to_equal", {"value": column.lengths[0]}
    elif column.type.startswith(("integer", "decimal", "float", "real")) and filled and column.min >= 0:
        yield f"{_VALUES}be_between", {"min_value": 0}
