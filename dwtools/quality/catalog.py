"""The types of screen: what each takes, what it needs to see, and how it is put into words."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Form:
    """One type of screen."""

    name: str  # ends a default id
    message: str = ""  # the default, with fields that `default_message` fills
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()
    is_per_row: bool = True
    needs_whole: bool = False
    is_compiled: bool = True  # else GX checks its arguments, and runs it


BOUNDS = ("min_value", "max_value", "strict_min", "strict_max")
_WHERE = ("row_condition", "condition_parser")
_PAIR = "column_A column_B"


def _row(name: str, message: str, required: str = "column", *optional: str) -> Form:
    """Return the form of a screen of single rows. `required` has names with spaces between them."""
    return Form(name, message, tuple(required.split()), (*optional, "mostly", *_WHERE))


def _whole(name: str, message: str, required: str, *optional: str) -> Form:
    """Return the form of a screen that judges all of a source's rows together."""
    return Form(name, message, tuple(required.split()), (*optional, *_WHERE), is_per_row=False, needs_whole=True)


def _shape(name: str, message: str, required: str, *optional: str) -> Form:
    """Return the form of a screen that judges the table, and can do so from any batch."""
    return Form(name, message, tuple(required.split()), optional, is_per_row=False)


def _measure(name: str, words: str) -> Form:
    return _whole(name, f"The {words} {{columns}} should be {{bounds}}.", "column", *BOUNDS)


def _by_gx(names: str, is_per_row: bool, needs_whole: bool) -> dict[str, Form]:
    return {f"expect_{name}": _gx_form(name, is_per_row, needs_whole) for name in names.split()}


def _gx_form(type: str, is_per_row: bool, needs_whole: bool) -> Form:
    """Return the form of an expectation that GX runs, with a name and a message made from its type."""
    name = type.removeprefix("expect_").removeprefix("column_").removeprefix("values_")
    words = f"_{name}".replace("_to_", "_should_", 1).replace("_", " ")
    short = f"_{name}".replace("_to_be_", "_", 1).replace("_to_", "_", 1).lstrip("_")
    message = "{columns}" + (words if words.startswith(" should") else f":{words}") + "."
    return Form(short, message, is_per_row=is_per_row, needs_whole=needs_whole, is_compiled=False)


_VALUES = "expect_column_values_to_"
FORMS: dict[str, Form] = {
    f"{_VALUES}not_be_null": _row("not_null", "{columns} should not be NULL."),
    f"{_VALUES}be_null": _row("null", "{columns} should be NULL."),
    f"{_VALUES}be_in_set": _row("in_set", "{columns} should be one of the listed values.", "column value_set"),
    f"{_VALUES}not_be_in_set": _row("not_in_set", "{columns} should be none of the listed values.", "column value_set"),
    f"{_VALUES}be_between": _row("between", "{columns} should be {bounds}.", "column", *BOUNDS),
    f"{_VALUES}be_unique": _row("unique", "{columns} should be unique."),
    f"{_VALUES}match_regex": _row("regex", "{columns} should match its pattern.", "column regex"),
    f"{_VALUES}not_match_regex": _row("not_regex", "{columns} should not match the pattern.", "column regex"),
    f"{_VALUES}match_regex_list": _row(
        "regexes", "{columns} should match its patterns.", "column regex_list", "match_on"
    ),
    f"{_VALUES}not_match_regex_list": _row(
        "not_regexes", "{columns} should match none of the patterns.", "column regex_list"
    ),
    f"{_VALUES}match_like_pattern": _row(
        "like", "{columns} should match its pattern.", "column like_pattern", "escape"
    ),
    f"{_VALUES}not_match_like_pattern": _row(
        "not_like", "{columns} should not match the pattern.", "column like_pattern", "escape"
    ),
    f"{_VALUES}match_like_pattern_list": _row(
        "likes", "{columns} should match its patterns.", "column like_pattern_list", "escape", "match_on"
    ),
    f"{_VALUES}not_match_like_pattern_list": _row(
        "not_likes", "{columns} should match none of the patterns.", "column like_pattern_list", "escape"
    ),
    "expect_column_value_lengths_to_be_between": _row(
        "length", "The length of {columns} should be {bounds}.", "column", *BOUNDS
    ),
    "expect_column_value_lengths_to_equal": _row(
        "length", "The length of {columns} should be {bounds}.", "column value"
    ),
    "expect_compound_columns_to_be_unique": _row(
        "unique", "{columns} should be unique together.", "column_list", "ignore_row_if"
    ),
    "expect_column_pair_values_to_be_equal": _row("equal", "{columns} should be equal.", _PAIR, "ignore_row_if"),
    "expect_column_pair_values_a_to_be_greater_than_b": _row(
        "greater", "{first} should be {greater} {last}.", _PAIR, "or_equal", "ignore_row_if"
    ),
    "expect_column_pair_values_to_be_in_set": _row(
        "in_set", "{columns} should be one of the listed pairs.", f"{_PAIR} value_pairs_set", "ignore_row_if"
    ),
    "expect_table_row_count_to_be_between": _whole("row_count", "The number of rows should be {bounds}.", "", *BOUNDS),
    "expect_table_row_count_to_equal": _whole("row_count", "The number of rows should be {bounds}.", "value"),
    "expect_column_min_to_be_between": _measure("min", "least value of"),
    "expect_column_max_to_be_between": _measure("max", "greatest value of"),
    "expect_column_mean_to_be_between": _measure("mean", "mean of"),
    "expect_column_median_to_be_between": _measure("median", "median of"),
    "expect_column_stdev_to_be_between": _measure("stdev", "standard deviation of"),
    "expect_column_sum_to_be_between": _measure("sum", "sum of"),
    "expect_column_unique_value_count_to_be_between": _measure("distinct_count", "number of distinct values of"),
    "expect_column_proportion_of_unique_values_to_be_between": _measure("distinct_share", "distinct share of"),
    "expect_column_proportion_of_non_null_values_to_be_between": _measure("filled_share", "filled share of"),
    "expect_column_distinct_values_to_be_in_set": _whole(
        "distinct_in_set", "{columns} should hold only the listed values.", "column value_set"
    ),
    "expect_column_distinct_values_to_contain_set": _whole(
        "distinct_contain_set", "{columns} should hold every listed value.", "column value_set"
    ),
    "expect_column_distinct_values_to_equal_set": _whole(
        "distinct_equal_set", "{columns} should hold every listed value, and no other.", "column value_set"
    ),
    "expect_column_to_exist": _shape("exists", "There should be a column {columns}.", "column", "column_index"),
    "expect_table_columns_to_match_set": _shape(
        "columns", "The listed columns should be there.", "column_set", "exact_match"
    ),
    "expect_table_columns_to_match_ordered_list": _shape(
        "column_order", "The columns should be those listed, in order.", "column_list"
    ),
    "expect_table_column_count_to_be_between": _shape(
        "column_count", "The number of columns should be {bounds}.", "", *BOUNDS
    ),
    "expect_table_column_count_to_equal": _shape("column_count", "The number of columns should be {bounds}.", "value"),
    "sql": _row("sql", "Rows should meet the condition {condition}.", "condition"),
    "reference": _row("reference", "{columns} should be found in {to}.", "column to", "columns", "optional"),
    "freshness": _shape("freshness", "The newest {what} should be at most {max_age} old.", "max_age", "column"),
    "volume": _shape("volume", "The number of rows should be near that of recent loads.", "", "tolerance", "loads"),
    **_by_gx(
        """column_values_to_be_dateutil_parseable column_values_to_be_decreasing column_values_to_be_increasing
        column_values_to_be_json_parseable column_values_to_match_json_schema column_values_to_match_strftime_format
        multicolumn_sum_to_equal multicolumn_values_to_be_equal multicolumn_values_to_be_unique
        select_column_values_to_be_unique_within_record""",
        is_per_row=True,
        needs_whole=False,
    ),
    **_by_gx(
        "column_value_z_scores_to_be_less_than column_values_to_not_be_outliers", is_per_row=True, needs_whole=True
    ),
    **_by_gx(
        "column_type_to_be column_values_to_be_in_type_list column_values_to_be_of_type",
        is_per_row=False,
        needs_whole=False,
    ),
    **_by_gx(
        """column_kl_divergence_to_be_less_than column_most_common_value_to_be_in_set
        column_quantile_values_to_be_between query_results_to_match_comparison table_row_count_to_equal_other_table""",
        is_per_row=False,
        needs_whole=True,
    ),
    "unexpected_rows_expectation": _whole("query", "The query should find no rows.", "unexpected_rows_query"),
}


def form_of(type: str) -> Form | None:
    """Return a known type's form, or that of an expectation that the user has registered with GX."""
    if type in FORMS or "great_expectations" not in sys.modules:
        return FORMS.get(type)
    from great_expectations.expectations import registry

    if type not in registry.list_registered_expectation_implementations():
        return None
    is_per_row = bool(getattr(registry.get_expectation_impl(type), "map_metric", None))
    return _gx_form(type, is_per_row, needs_whole=not is_per_row)


def default_message(form: Form, columns: tuple[str, ...], arguments: Mapping[str, Any]) -> str:
    *others, last = columns or ("The table",)
    return form.message.format(
        columns=f"{', '.join(others)} and {last}" if others else last,
        first=columns[0] if columns else "",
        last=last,
        greater="at least" if arguments.get("or_equal") else "greater than",
        bounds=_bounds(arguments),
        what=last if columns else "change",
        **{name: " ".join(str(arguments.get(name)).split()) for name in ("condition", "to", "max_age")},
    )


def _bounds(arguments: Mapping[str, Any]) -> str:
    ends = [
        (arguments.get("value"), ""),
        (arguments.get("min_value"), "over " if arguments.get("strict_min") else "at least "),
        (arguments.get("max_value"), "under " if arguments.get("strict_max") else "at most "),
    ]
    return " and ".join(f"{words}{end}" for end, words in ends if end is not None) or "anything"
