"""Compiled screens give the verdicts and the failing rows of Great Expectations itself, on pandas."""

import json
import random
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import dwtools as dw
from dwtools.quality import running
from dwtools.quality.catalog import FORMS
from dwtools.quality.screens import read_screens

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore::DeprecationWarning:pydantic")]

POOLS = {
    "n": [-1, 0, 1, 2, 3, 10, None],
    "m": [0, 1, 2, 3, None],
    "x": [-0.5, 0.0, 0.1, 1.0, 2.5, float("nan"), None],
    "price": [Decimal("0.25"), Decimal("1.00"), Decimal("2.50"), None],
    "s": ["", " ", "a", "A", "ab", "it's", "é😀", "12", "a\nb", "50%", None],
    "t": ["a", "ab", "b", None],
    "day": [date(2020, 1, 1), date(2020, 6, 1), date(2021, 1, 1), None],
    "at": [datetime(2020, 1, 1), datetime(2020, 1, 1, 0, 0, 0, 1), datetime(2021, 1, 1, 12), None],
    "flag": [True, False, None],
}


def rows(seed, count):
    draw = random.Random(seed)
    columns = {name: [pool[0], *draw.choices(pool, k=count - 1)] for name, pool in POOLS.items()}
    return pa.table({"id": range(count), **columns})


def cases(gx):
    from great_expectations.expectations.row_conditions import Column

    e, n, m, t = gx.expectations, Column("n"), Column("m"), Column("t")
    for column in ("n", "x", "s", "at"):
        yield e.ExpectColumnValuesToNotBeNull(column=column, mostly=0.85)
        yield e.ExpectColumnValuesToBeNull(column=column)
        yield e.ExpectColumnValuesToBeUnique(column=column)
    sets = [("n", [1, 2.0]), ("x", [0.1, 1]), ("s", ["a", "it's", "", 13]), ("flag", [True]), ("price", [1, 2.5])]
    for column, values in [*sets, ("day", [date(2020, 1, 1)])]:
        yield e.ExpectColumnValuesToBeInSet(column=column, value_set=values, mostly=0.5)
        yield e.ExpectColumnValuesToNotBeInSet(column=column, value_set=values)
    for kind in ("BeInSet", "ContainSet", "EqualSet"):
        for column, values in (("t", ["a", "ab", "b"]), ("t", ["a"]), ("m", [0, 1, 2, 3, 4])):
            yield getattr(e, f"ExpectColumnDistinctValuesTo{kind}")(column=column, value_set=values)
    ranges = [("n", 0, 3), ("n", 0.5, None), ("x", 0.1, 1), ("price", None, 2.5)]
    ranges += [("day", date(2020, 6, 1), None), ("at", datetime(2020, 1, 1), datetime(2021, 1, 1))]
    for strict in (False, True):
        ends = {"strict_min": strict, "strict_max": strict}
        for column, low, high in ranges:
            yield e.ExpectColumnValuesToBeBetween(column=column, min_value=low, max_value=high, **ends)
        yield e.ExpectColumnValueLengthsToBeBetween(column="s", min_value=1, max_value=3, **ends)
        yield e.ExpectTableRowCountToBeBetween(min_value=6, max_value=40, **ends)
        yield e.ExpectColumnMinToBeBetween(column="n", min_value=-1, **ends)
        yield e.ExpectColumnMaxToBeBetween(column="x", max_value=2.5, **ends)
        for measure in ("Mean", "Median", "Stdev", "Sum", "UniqueValueCount"):
            for column in ("m", "x"):
                yield getattr(e, f"ExpectColumn{measure}ToBeBetween")(column=column, min_value=1, max_value=4, **ends)
        for share in ("Unique", "NonNull"):
            kind = getattr(e, f"ExpectColumnProportionOf{share}ValuesToBeBetween")
            yield kind(column="t", min_value=0.5, max_value=1, **ends)
    yield e.ExpectColumnValueLengthsToEqual(column="s", value=2)
    for regex in ("a", "^a$", r"^\d+$", r"(?i)^A", r"\s", "^.{2}$", "'", "%"):
        yield e.ExpectColumnValuesToMatchRegex(column="s", regex=regex)
        yield e.ExpectColumnValuesToNotMatchRegex(column="s", regex=regex)
    yield e.ExpectColumnValuesToMatchRegex(column="id", regex=r"^\d$")
    for how in ("any", "all"):
        yield e.ExpectColumnValuesToMatchRegexList(column="s", regex_list=["a", "b"], match_on=how)
    yield e.ExpectColumnValuesToNotMatchRegexList(column="s", regex_list=["a", "2"])
    for rule in ("all_values_are_missing", "any_value_is_missing", "never"):
        yield e.ExpectCompoundColumnsToBeUnique(column_list=["m", "t"], ignore_row_if=rule)
    for rule in ("both_values_are_missing", "either_value_is_missing", "neither"):
        pair = {"column_A": "n", "column_B": "m", "ignore_row_if": rule}
        yield e.ExpectColumnPairValuesToBeEqual(**pair)
        yield e.ExpectColumnPairValuesToBeEqual(column_A="s", column_B="t", ignore_row_if=rule)
        yield e.ExpectColumnPairValuesAToBeGreaterThanB(**pair)
        yield e.ExpectColumnPairValuesAToBeGreaterThanB(**pair, or_equal=True, mostly=0.4)
        yield e.ExpectColumnPairValuesToBeInSet(**pair, value_pairs_set=[(1, 1), (1, 2), (-1, 0), (None, 3)])
    conditions = [n > 0, n != 1, t == "a", t != "a", t.is_in(["a", "b"]), m.is_not_in([1]), n.is_null(), n != m]
    for condition in [*conditions, (n >= 0) & t.is_not_null(), (n < 0) | (t == "b")]:
        yield e.ExpectColumnValuesToNotBeNull(column="s", row_condition=condition, mostly=0.9)
        yield e.ExpectColumnValuesToBeUnique(column="m", row_condition=condition)
        yield e.ExpectColumnSumToBeBetween(column="m", min_value=5, row_condition=condition)
    yield e.ExpectColumnValuesToBeNull(column="s", row_condition='col("n") >= 1', condition_parser="great_expectations")
    yield e.ExpectTableRowCountToEqual(value=6)
    yield e.ExpectTableRowCountToBeBetween(max_value=5, row_condition=n > 0)
    for column, index in (("n", None), ("n", 1), ("n", 2), ("absent", None)):
        yield e.ExpectColumnToExist(column=column, column_index=index)
    for names in (["id", *POOLS], [*POOLS, "id"], ["id"], ["id", "absent"]):
        yield e.ExpectTableColumnsToMatchOrderedList(column_list=names)
        yield e.ExpectTableColumnsToMatchSet(column_set=names)
        yield e.ExpectTableColumnsToMatchSet(column_set=names, exact_match=False)
    yield e.ExpectTableColumnCountToEqual(value=10)
    yield e.ExpectTableColumnCountToBeBetween(min_value=11)


def left_to_gx(gx):
    e = gx.expectations
    yield e.ExpectColumnValuesToBeIncreasing(column="m")
    yield e.ExpectColumnValuesToBeJsonParseable(column="s", mostly=0.1)
    yield e.ExpectColumnValueZScoresToBeLessThan(column="n", threshold=1, double_sided=True)
    yield e.ExpectColumnValuesToMatchRegex(column="s", regex="^(?!a)")
    yield e.ExpectColumnValuesToMatchRegex(column="flag", regex="^T")
    yield e.ExpectColumnValuesToNotBeNull(column="s", row_condition="n + m > 2", condition_parser="pandas")
    yield e.ExpectSelectColumnValuesToBeUniqueWithinRecord(column_list=["n", "m"], ignore_row_if="any_value_is_missing")
    yield e.ExpectColumnMostCommonValueToBeInSet(column="t", value_set=["a"])
    yield e.ExpectColumnQuantileValuesToBeBetween(
        column="n", quantile_ranges={"quantiles": [0.5], "value_ranges": [[0, 2]]}
    )
    yield e.ExpectColumnValuesToBeOfType(column="id", type_="int64")


@pytest.fixture(scope="module")
def gx():
    import great_expectations

    return great_expectations


def disagreements(gx, expectations, data):
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = {"globally": False}
    asset = context.data_sources.add_pandas("p").add_dataframe_asset("a")
    batch = asset.add_batch_definition_whole_dataframe("b").get_batch({"dataframe": data.to_pandas()})
    ours = dw.screen(data, expectations, key="id")
    failures = ours.failures.to_arrow().to_pylist()
    for expectation, outcome in zip(expectations, ours.outcomes, strict=True):
        theirs = batch.validate(expectation, result_format="COMPLETE")
        failing = [row["id"] for row in failures if row["dw_screen"] == outcome.screen.id]
        found = [outcome.status, failing]
        wanted = ["passed" if theirs.success else "failed", sorted(theirs.result.get("unexpected_index_list") or [])]
        if outcome.status == "no rows":  # where GX has a verdict without having seen a value
            total, missing = (theirs.result.get(name) or 0 for name in ("element_count", "missing_count"))
            wanted[0] = "no rows" if total == missing and not theirs.result.get("observed_value") else wanted[0]
        elif isinstance(outcome.observed, int | float):
            found.append(pytest.approx(outcome.observed))
            wanted.append(theirs.result.get("observed_value"))
        if found != wanted:
            yield outcome.screen.spec, outcome.problem, found, wanted


@pytest.mark.parametrize("seed, count", [(1, 6), (2, 40), (3, 15)])
def test_compiled_screens_agree_with_gx(gx, monkeypatch, seed, count):
    monkeypatch.delattr(running, "run_in_gx")
    assert list(disagreements(gx, list(cases(gx)), rows(seed, count))) == []


def test_the_rest_run_in_gx_and_keep_their_rows(gx, capfd):
    assert list(disagreements(gx, list(left_to_gx(gx)), rows(4, 30))) == []
    capfd.readouterr()
    dw.screen(rows(4, 30), list(left_to_gx(gx)))
    assert capfd.readouterr() == ("", "")


def test_every_type_is_known_and_every_compiled_one_is_compared(gx):
    from great_expectations.expectations import registry

    theirs = {
        name: kind
        for name in registry.list_registered_expectation_implementations()
        if (kind := registry.get_expectation_impl(name)).__module__.startswith("great_expectations.")
    }
    assert theirs.keys() <= FORMS.keys()
    compiled = {name for name, form in FORMS.items() if form.is_compiled and name in theirs}
    not_on_pandas = {name for name in compiled if "like_pattern" in name} | {"unexpected_rows_expectation"}
    assert {each.expectation_type for each in cases(gx)} == compiled - not_on_pandas
    common = set(gx.expectations.Expectation.__fields__) | {"batch_id", "row_condition", "condition_parser"}
    common.add("library_metadata")
    for name in compiled:
        assert set(theirs[name].__fields__) - common <= {*FORMS[name].required, *FORMS[name].optional}, name


def test_a_suite_and_its_file_read_alike(gx, write):
    meta = {"id": "named", "action": "suspend", "retries": 2, "owner": "billing"}
    first = gx.expectations.ExpectColumnValuesToNotBeNull(column="n", meta=meta, severity="info", description="Say so.")
    suite = gx.get_context(mode="ephemeral").suites.add(gx.ExpectationSuite("s", expectations=[first, *cases(gx)]))
    screens = read_screens(suite)
    assert screens == read_screens(write("s.json", json.dumps(suite.to_json_dict())))
    assert screens == read_screens(json.loads(json.dumps([screen.spec for screen in screens])))
    assert screens[0].spec.items() >= {"id": "named", "action": "suspend", "retries": 2, "severity": "info"}.items()
    assert screens[0].message == "Say so."
    assert screens[1].id == "n_not_null"


def test_what_gx_cannot_run_is_no_pass_and_quotes_no_value(gx, capfd, caplog):
    suite = [
        {"type": "expect_column_value_z_scores_to_be_less_than", "column": "s", "threshold": 1, "double_sided": True},
        {"type": "expect_column_values_to_be_increasing", "column": "s", "strictley": True},
        {"type": "expect_column_values_to_be_increasing", "column": "absent"},
        {"type": "expect_table_row_count_to_equal_other_table", "other_table_name": "x"},
        {"type": "expect_column_values_to_be_json_parseable", "column": "none"},
    ]
    found = dw.screen(pa.table({"s": ["canary"], "none": pa.array([None], pa.string())}), suite)
    assert [outcome.status for outcome in found.outcomes] == ["could not run"] * 4 + ["no rows"]
    assert "strictley" in found.outcomes[1].problem
    assert "canary" not in str(found.to_dict()) + "".join(capfd.readouterr()) + caplog.text
