"""The same values load, compare and profile alike in each of Arrow's layouts."""

from datetime import date
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import dwtools as dw

WORDS = ["skipped", "a word too long to lie in a view", None, "b", "b"]


def runs(values):
    """Runs of one, one, one and two."""
    return pa.RunEndEncodedArray.from_arrays(pa.array([1, 2, 3, 5], pa.int32()), values.slice(0, 4))


def dictionary(values):
    return pa.DictionaryArray.from_arrays(pa.array([0, 1, None, 3, 3], pa.uint32()), values)


def layouts():
    views = pa.array(WORDS, pa.string_view())
    coded = dictionary(views)
    nulls = pa.array([False, False, False, True, False])
    offsets = pa.array([0, 1, 3, 3, 4, 5], pa.int32())
    return {
        "view": views,
        "binary_view": views.cast(pa.binary_view()),
        "large": pa.array(WORDS, pa.large_string()),
        "coded": coded,
        "coded_decimals": dictionary(pa.array([Decimal("1.10")] * 5)),
        "runs": runs(pa.array(WORDS)),
        "runs_of_views": runs(views),
        "runs_of_codes": runs(coded),
        "list": pa.ListArray.from_arrays(offsets, coded, mask=nulls),
        "list_of_runs": pa.ListArray.from_arrays(offsets, runs(views)),
        "fixed_list": pa.FixedSizeListArray.from_arrays(coded, 1, mask=nulls),
        "list_view": pa.ListViewArray.from_arrays([4, 3, 0, 1, 0], [1, 2, 2, 1, 0], coded, mask=nulls),
        "large_list_view": pa.array([[1], [2, 3], None, [], [4]], pa.large_list_view(pa.int64())),
        "struct": pa.StructArray.from_arrays([coded, runs(views)], names=["a", "b"], mask=nulls),
        "map": pa.MapArray.from_arrays(offsets, pa.array(list("vwxyz"), pa.string_view()), coded, mask=nulls),
    }


def test_each_layout_has_the_values_of_the_plain_one(duck):
    packed = pa.table({"id": range(5), **layouts()}).slice(1)
    map_type = pa.map_(pa.string(), pa.string())
    plain = {name: pa.array(v, map_type if name == "map" else None) for name, v in packed.to_pydict().items()}
    dw.load(packed, duck.table("packed"), key="id")
    dw.load(pa.table(plain), duck.table("plain"), key="id")
    assert duck.read("packed") == duck.read("plain")
    assert duck.run("SELECT runs_of_codes FROM packed ORDER BY id") == [(word,) for word in WORDS[1:]]
    assert dw.diff(packed, pa.table(plain), key="id").ok


def test_polars_categoricals_and_enums(db):
    sizes = pl.Enum(["small", "007"])
    rows = pl.DataFrame(
        {"id": [1, 2], "kind": ["a", None], "size": ["007", "small"], "tags": [["x"], []]},
        {"id": pl.Int64, "kind": pl.Categorical, "size": sizes, "tags": pl.List(pl.Categorical)},
    )
    assert dw.load(rows, db.table("t"), key="id").ok
    assert db.read("t") == [(1, "a", "007", '["x"]'), (2, None, "small", "[]")]
    assert dw.diff(rows, db.table("t"), key="id").ok


def test_a_profile_of_categoricals():
    found = dw.profile(pl.DataFrame({"kind": ["a", "b", "a", None]}, {"kind": pl.Categorical})).columns["kind"]
    assert (found.distinct, found.nulls) == (2, 1)


@pytest.mark.parametrize("value", ["007", 2**53 + 1, Decimal("1.10"), date(2026, 3, 1), True])
def test_pandas_categoricals_keep_their_values_beside_a_null(duck, value):
    rows = pd.DataFrame({"id": [1, 2], "v": pd.Categorical.from_codes([0, -1], [value])})
    dw.load(rows, duck.table("t"), key="id")
    assert duck.read("t") == [(1, value), (2, None)]


def test_a_polars_column_of_objects_is_refused(duck):
    with pytest.raises(dw.DataError, match="'u' holds Python objects"):
        dw.load(pl.DataFrame({"id": [1], "u": pl.Series([object()], dtype=pl.Object)}), duck.table("t"), key="id")
