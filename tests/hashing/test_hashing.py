import doctest
import hashlib
import re
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from tests.dialects.test_types import EXTREMES
from tests.promises.test_promises import GREATEST, LEAST, VALUES
from tests.support.helpers import ROOT, frame

pytestmark = pytest.mark.engines

MANUAL = (ROOT / "docs/hashing.md").read_text(encoding="utf-8")


def reference(row, algorithm="sha1"):
    """By the manual's own few lines of Python."""
    names = {}
    for shown in doctest.DocTestParser().get_examples(MANUAL)[:3]:
        exec(shown.source, names)
    return hashlib.new(algorithm, names["encode"](row).encode()).hexdigest()


def hashes(rows, **options):
    found = dw.row_hash(rows, **options).to_arrow()
    return (found.sort_by("id") if "id" in found.column_names else found)["dw_hash"].to_pylist()


def test_the_fixed_vectors():
    rows = [
        {"a": None},
        {"a": ""},
        {"a": "NULL"},
        {"a": 1},
        {"a": "1"},
        {"a": Decimal("-0.50")},
        {"a": "north-east", "b": "7"},
    ]
    assert [hashes(pa.Table.from_pylist([row]))[0] for row in rows] == re.findall(r"`(\w{40})` \|", MANUAL)


@given(
    st.lists(
        st.tuples(*(st.none() | s for s in {**VALUES, pa.float64(): st.floats(), pa.string(): st.text()}.values())),
        min_size=1,
        max_size=30,
    )
)
@example([LEAST, GREATEST, (None,) * len(VALUES)])
@pytest.mark.thorough
def test_the_reference_agrees(rows):
    data = pa.table({f"C{i}": pa.array([row[i] for row in rows], type) for i, type in enumerate(VALUES)})
    assert hashes(data) == list(map(reference, data.to_pylist()))


@pytest.mark.parametrize("algorithm", ["md5", "sha256"])
def test_other_algorithms(algorithm):
    assert hashes(EXTREMES, key="id", algorithm=algorithm) == [
        reference(row, algorithm) for row in EXTREMES.to_pylist()
    ]


def test_every_engine_gives_the_same_hashes(db):
    dw.load(EXTREMES, db.table("t"), key="id")
    assert hashes(db.table("t"), key="id") == list(map(reference, EXTREMES.to_pylist()))


def test_order_width_scale_and_zone_do_not_matter(write):
    moment = datetime(2025, 1, 1, 10, tzinfo=UTC)
    tokyo = moment.astimezone(timezone(timedelta(hours=9)))
    forms = [
        frame((1, Decimal("0.2500"), moment), names="id n at"),
        pa.table({"AT": [tokyo], "n": [0.25], "id": pa.array([1], pa.int8()), "empty": [None]}),
        write("a.csv", "n;id;at\n0,25;1;2025-01-01 11:00+01:00\n"),
    ]
    assert len({hashes(form, key="id")[0] for form in forms}) == 1


def test_different_values_never_share_a_hash():
    pairs = [
        ("7", "42"),
        ("74", "2"),
        ("a1:bs1:c", None),
        ("a", "c"),
        (None, "a"),
        ("a", None),
        ("a", ""),
        ("a ", None),
    ]
    assert len(set(hashes(frame(*pairs, names="a b")))) == len(pairs)


def test_an_odd_value_changes_only_its_own_rows_hash(new_db):
    db = new_db("postgresql")
    db.run("CREATE TABLE t (id INT PRIMARY KEY, d DATE)", "INSERT INTO t VALUES (1, '2025-01-01'), (2, 'infinity')")
    assert hashes(db.table("t"), columns="d") == [reference({"d": datetime(2025, 1, 1)}), reference({"d": "infinity"})]


def test_a_diff_of_two_tables_of_hashes_finds_the_changed_row():
    old = dw.row_hash(pa.table({"id": [1, 2], "paid": [10, 20]}), key="id")
    new = dw.row_hash(pa.table({"id": [1, 2], "paid": [10, 21]}), key="id")
    assert dw.diff(old, new, key="id").rows.to_arrow()["id"].to_pylist() == [2]
    assert dw.diff(old, new).unchanged == 1
    assert dw.diff(old, new, key="id", exclude="dw_hash").ok
