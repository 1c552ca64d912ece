"""A set that lists NULL gives the outcome that it gives in Great Expectations."""

import pyarrow as pa
import pytest

import dwtools as dw
from tests.quality.test_conformance import disagreements, rows


@pytest.mark.parametrize("values", [["a"], ["a", None]])
def test_null_is_never_a_distinct_value(values):
    kinds = ("be_in_set", "contain_set", "equal_set")
    suite = [{"type": f"expect_column_distinct_values_to_{k}", "column": "v", "value_set": ["a", None]} for k in kinds]
    outcomes = dw.screen(pa.table({"v": values}), suite).outcomes
    assert [outcome.status for outcome in outcomes] == ["passed", "failed", "failed"]


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore::DeprecationWarning:pydantic")
def test_every_expectation_of_a_set_agrees_with_gx():
    import great_expectations as gx

    kinds = [f"DistinctValuesTo{kind}" for kind in ("BeInSet", "ContainSet", "EqualSet")]
    kinds += ["ValuesToBeInSet", "ValuesToNotBeInSet", "MostCommonValueToBeInSet"]
    sets = [("t", ["a", "ab", "b", None]), ("t", [None]), ("m", [0, 1, 2, 3, None]), ("x", [0.1, None])]
    sets += [("flag", [True, False, None]), ("id", [0, None])]
    suite = [
        getattr(gx.expectations, f"ExpectColumn{kind}")(column=column, value_set=values)
        for kind in kinds
        for column, values in sets
    ]
    pairs = [("a", None), (None, 1), (None, None)]
    for rule in ("both_values_are_missing", "neither"):
        both = {"column_A": "t", "column_B": "m", "ignore_row_if": rule}
        suite.append(gx.expectations.ExpectColumnPairValuesToBeInSet(**both, value_pairs_set=pairs))
    assert list(disagreements(gx, suite, rows(2, 40))) == []
