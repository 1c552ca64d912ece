import csv
import json
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from tests.dialects.test_types import EXTREMES
from tests.support.databases import ENGINES
from tests.support.helpers import frame
from tests.support.servers import counting_proxy


def totals(found):
    return found.added, found.removed, found.changed, found.unchanged


def one_column(old, new, **options):
    return dw.diff(*(pa.table({"id": range(len(values)), "v": values}) for values in (old, new)), key="id", **options)


def test_rows_columns_and_schema():
    old = frame((1, "a", 1, 0), (2, None, 2, 0), (3, None, 3, 0), (4, "d", 4, 0), names="id v n gone")
    new = frame((4.0, "d", 4, 0), (2, "p", 2, 0), (5, "e", 5, 0), (1, "A", 9, 0), names="ID V n dw_audit_key")
    found = dw.diff(old, new, key="id")
    assert (totals(found), found.ok) == ((1, 1, 2, 1), False)
    assert {name: column.changed for name, column in found.columns.items()} == {"v": 2, "n": 1}
    assert [(c.column, c.old, c.new) for c in found.schema] == [("gone", "integer", None), ("id", "integer", "float")]
    assert found.rows.to_arrow().drop_columns("id").to_pydict() == {
        "dw_change": ["changed", "changed", "removed", "added"],
        "dw_columns": ['["v","n"]', '["v"]', None, None],
        "v_old": ["a", None, None, None],
        "v_new": ["A", "p", None, "e"],
        "n_old": [1, 2, 3, None],
        "n_new": [9, 2, None, 5],
    }
    assert json.loads(json.dumps(found.to_dict()))["changed"] == 2


def test_a_column_on_one_side_only_needs_attention_unless_excluded():
    old, new = frame((1, "a")), frame((1, "a", 0), names="id v more")
    assert not dw.diff(old, new, key="id").ok
    assert dw.diff(old, new, key="id", exclude="MORE").ok
    assert dw.diff(old, new, key="id", columns="v").ok


ROWS = st.lists(st.tuples(st.sampled_from([None, "a", "A", "b"]), st.sampled_from([None, 1, 2])), max_size=7)


@given(old=ROWS, new=ROWS, key=st.sampled_from([["k"], []]), method=st.sampled_from(["rows", "checksum"]))
@example(old=[("a", 1), ("b", 1), (None, 1)], new=[("a", 2), ("A", 1), (None, 1)], key=["k"], method="rows")
@example(old=[("a", 1), ("a", 1), ("a", 2)], new=[("a", 1), ("a", None)], key=["k"], method="checksum")
@example(old=[("a", 1), ("a", 1)], new=[("a", 1), ("a", 2)], key=[], method="rows")
@example(old=[], new=[], key=["k"], method="checksum")
@pytest.mark.thorough
def test_totals_add_up_with_any_keys(old, new, key, method):
    schema = pa.schema({"k": pa.string(), "v": pa.int64()})
    found = dw.diff(
        *(pa.table([[k for k, _ in rows], [v for _, v in rows]], schema) for rows in (old, new)), key=key, method=method
    )
    left = [Counter(k for k, _ in (Counter(a) - Counter(b)).elements()) for a, b in ((old, new), (new, old))]
    changed = sum(left[0][k] == left[1][k] == 1 for k in left[0]) if key else 0
    assert totals(found) == (
        left[1].total() - changed,
        left[0].total() - changed,
        changed,
        (Counter(old) & Counter(new)).total(),
    )
    assert found.rows.count() == found.differing


def test_duplicate_and_null_keys_are_named():
    found = dw.diff(frame((5, "a"), (None, "b")), frame((5, "a"), (5, "a"), (None, "b")), key="id")
    assert (totals(found), found.duplicate_keys, found.null_keys) == ((1, 0, 0, 2), 1, 1)
    assert found.notes[0] == "The new side has 1 key more than once: id = 5."


def test_the_row_that_breaks_a_pattern_is_shown_first():
    old = frame(*((i, Decimal(i) + Decimal("0.123")) for i in range(50)))
    new = frame(*((i, Decimal(i) + Decimal("100.12" if i == 44 else "0.12")) for i in range(50)))
    found = dw.diff(old, new, key="id")
    assert found.columns["v"].explanation == "rounded to 2 places (in 49 of 50)"
    assert [row.key for row in found.first_rows[:3]] == [(44,), (0,), (1,)]


def test_a_diff_says_what_it_set_aside():
    rows = frame((1, "a", 1, 2), (2, "b", 1, 2), names="id name paid other")
    how = {"exclude": "other", "tolerance": 0.5, "ignore_case": "name", "where": "name <> 'Ann'"}
    assert dw.diff(rows, rows, key="id").notes == ()
    assert dw.diff(rows, rows, key="id", **how).notes == (
        "Not compared: rows that the condition leaves out; other; letter case in name; paid within 0.5.",
    )


@pytest.mark.parametrize("method", ["rows", "checksum"])
def test_every_type_compares_exactly_on_every_engine(db, method, tmp_path):
    dw.load(EXTREMES, db.table("t"), key="id")
    pq.write_table(EXTREMES, tmp_path / "t.parquet")
    assert totals(dw.diff(db.table("t"), "t.parquet", key="id", method=method)) == (0, 0, 0, 4)
    found = dw.diff(EXTREMES.set_column(0, "id", [[2, 1, 3, 4]]), db.table("t"), key="id", method=method)
    assert totals(found) == (0, 0, 2, 2)
    assert {column.changed for column in found.columns.values()} == {2}


@pytest.mark.parametrize("method", ["rows", "checksum"])
def test_padding_case_and_collation(db, new_db, method):
    other = new_db("postgresql")
    rows = "('a-1', 'x', 'x', 'box\n'), ('a1', 'x', 'x', 'box'), ('A2', 'x', 'x', 'box'), ('a_3', 'x', 'x', 'box')"
    other.run(
        "CREATE TABLE t (k VARCHAR(5) PRIMARY KEY, c CHAR(5), v VARCHAR(5), n TEXT)", f"INSERT INTO t VALUES {rows}"
    )
    db.run("CREATE TABLE t (k VARCHAR(5), c CHAR(9), v VARCHAR(5), n TEXT)", f"INSERT INTO t VALUES {rows}")
    assert dw.diff(other.table("t"), db.table("t"), method=method).ok
    db.run(
        "UPDATE t SET v = 'x ' WHERE k = 'a1'",
        "UPDATE t SET v = 'X' WHERE k = 'A2'",
        "UPDATE t SET n = 'box' WHERE k = 'a-1'",
    )
    assert totals(dw.diff(other.table("t"), db.table("t"), method=method)) == (0, 0, 3, 1)
    assert dw.diff(other.table("t"), db.table("t"), method=method, ignore_case="v", ignore_whitespace=True).ok


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ([Decimal("1.50")], [Decimal("1.5000")], 0),
        ([Decimal("123456789012345678.0001")], [Decimal("123456789012345678.0002")], 1),
        ([Decimal("9" * 38)], [Decimal("0.5")], 1),
        ([9007199254740993, 2**60], [9007199254740992.0, 2.0**60], 1),
        ([0.1, 0.125, 1e-7], [Decimal("0.1"), Decimal("0.125"), Decimal("0.0000001")], 0),
        (pa.array([0.1], pa.float32()), [Decimal("0.1")], 0),
        ([float("nan"), 0.0], [float("nan"), -0.0], 0),
        ([True, False], [1, 2], 1),
        ([7, 7, 1], ["7", "007", "x"], 2),
        ([None, "", "NULL"], ["", "NULL", None], 3),
        ([date.min, date.max], [datetime.min, datetime.max], 1),
        ([datetime(2025, 1, 1)], [datetime(2025, 1, 1, tzinfo=UTC)], 0),
        ([date(2025, 1, 1)], [20250101], 1),
        ([None, None], [None, 1], 1),
    ],
)
@pytest.mark.thorough
def test_values_of_different_types(old, new, changed):
    assert one_column(old, new).changed == one_column(new, old).changed == changed


def test_odd_values_of_a_database_are_compared_too(new_db):
    db = new_db("postgresql")
    db.run(
        "CREATE TABLE a (id INT PRIMARY KEY, d DATE)",
        "INSERT INTO a VALUES (1, 'infinity'), (2, 'infinity'), (3, '2025-01-01'), (4, 'infinity')",
    )
    db.run(
        "CREATE TABLE b AS SELECT * FROM a",
        "UPDATE b SET d = '-infinity' WHERE id = 2",
        "UPDATE b SET d = NULL WHERE id = 4",
    )
    for method in ("rows", "checksum"):
        assert dw.diff(db.table("a"), db.table("b"), method=method).rows.to_arrow()["d_new"].to_pylist() == [
            "-infinity",
            None,
        ]


def test_types_are_inferred_over_both_files(write, duck):
    old = write("old.csv", "id,zip,code,paid,day\n1,2139,1.1,1234.5,2024-02-01\n2,10001,2.5,1,2024-02-13\n")
    new = write("new.csv", "id;zip;code;paid;day\n1;02139;1.10;1.234,50;01.02.2024\n2;10001;V2;1;13.02.2024\n")
    found = dw.diff(old, new, key="id")
    assert {name: column.changed for name, column in found.columns.items()} == {
        "zip": 1,
        "code": 2,
        "paid": 0,
        "day": 0,
    }
    assert dw.diff(write("a.csv", "d\n01/02/2024\n"), write("b.csv", "d\n01/02/2024\n13/02/2024\n")).unchanged == 1
    dw.load(old, duck.table("t"), key="id")
    junk = write("junk.csv", "id,paid\n1,1234.50\n2,n/a\n")
    assert totals(dw.diff(duck.table("t"), junk, key="id", columns="paid")) == (0, 0, 1, 1)
    with pytest.raises(dw.DataError, match="line 3"):
        dw.diff(old, write("bad.csv", "id,zip\n1,2\n2,3,4\n"), key="id")


def test_a_files_declared_types_follow_a_renamed_column(write):
    new = dw.read(write("new.csv", "id,bed\n1,007\n"), types={"bed": "integer"})
    assert dw.diff(frame((1, 7), names="id place"), new, key="id", rename={"place": "bed"}).ok


def test_options():
    old = frame((1, "a", 10), (2, "b", 20), (3, "c", 30), names="id name n")
    new = frame((1, "a", 11), (2, "B", 20), (3, "x", 30), names="code label n")
    found = dw.diff(
        old, new, key="id", rename={"id": "code", "name": "label"}, where="n < 30 AND name NOT LIKE ':%'", exclude="n"
    )
    assert totals(found) == (0, 0, 1, 1)
    assert one_column([0.3, 0.3, None, 1e300], [0.31, 0.3100001, 0.0, 1e300], tolerance={"v": 0.01}).changed == 2
    assert one_column([Decimal("9" * 38), 1], [Decimal("-" + "9" * 38), 2], tolerance=1).changed == 1
    noon = datetime(2025, 1, 1, 12)
    assert (
        one_column(
            [noon] * 2, [noon + timedelta(seconds=s) for s in (1, 1.000001)], tolerance={"v": "1 second"}
        ).changed
        == 1
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": "idd"}, "Did you mean 'id'"),
        ({"exclude": "w"}, "no column 'w'"),
        ({"key": "id", "tolerance": {"v": 1}}, "does not suit"),
        ({"tolerance": 1}, "needs a key"),
        ({"where": "id > 1", "method": "checksum"}, "in a query"),
        ({"where": "nope > 1"}, "nope"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(dw.Error, match=message):
        dw.diff(frame((1, "a")), frame((1, "a")), **options)


NOON = [datetime(2025, 1, 2, 12, 0, 1, 250_000), datetime(2025, 7, 3, 12, 30, 5, 125_000)]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (NOON, [t + timedelta(hours=1) for t in NOON], "every value is one hour later"),
        (NOON, [t - timedelta(days=2) for t in NOON], "every value is 2 days earlier"),
        (NOON, [t + timedelta(hours=h) for t, h in zip(NOON, (1, 2), strict=True)], "as in a zone with summer time"),
        (NOON, [t.replace(microsecond=0) for t in NOON], "kept only to the second"),
        (NOON, [t.date() for t in NOON], "kept only to the day"),
        ([t.date() for t in NOON], [date(2025, 2, 1), date(2025, 3, 7)], "day and month are swapped"),
        (["a" * 40, "b" * 31, "c"], ["a" * 30, "b" * 30, "c"], "cut at 30 characters"),
        ([1.234, 5.678, 9.095], [Decimal("1.23"), Decimal("5.68"), Decimal("9.10")], "rounded to 2 places"),
        ([Decimal("1.9"), Decimal("2.8")], [1, 2], "cut to whole numbers"),
        ([None, None, "a"], ["", "", "a"], "NULL became empty"),
        (["007", "012"], ["7", "12"], "leading zeros are lost"),
        ([Decimal("1.25"), Decimal("3.50")], [125, 350], "every value is multiplied by 100"),
        ([1, 2, 3, 4, 5], [11, 12, 13, 14, 99], "values are 10 more (in 4 of 5)"),
        ([1, 2, 3], [5, 70, 900], None),
        (["Ann", "Bo"], ["", ""], "values became empty"),
        (["1.50", "2"], ["1.5", "2.0"], "written differently in a column of text"),
        ([1e-25, 3e-22], [2e-25, 6e-22], "multiplied by 2"),
        ([float("nan")] * 2, [1.0, 2.0], None),
        ([9e19, 9.1e19], [-9e19, -9.5e19], None),
        (["abc", "def"], ["xyz", "uvw"], None),
    ],
)
def test_systematic_differences_are_explained(old, new, words):
    explanation = one_column(old, new).columns["v"].explanation
    assert explanation is None if words is None else explanation.endswith(words)


def test_a_filter_sees_values_that_do_not_fit_the_other_sides_type():
    found = dw.diff(
        frame((1, 7), (2, 8)),
        frame(("1", "7"), ("2", "abc"), ("A3", "9")),
        key="id",
        where="id IS NOT NULL AND v IS NOT NULL",
    )
    assert totals(found) == (1, 0, 1, 1)


def test_numbers_too_long_for_a_decimal_are_still_numbers(new_db):
    db = new_db("postgresql")
    values = "SELECT id, CAST(n AS {}) AS n FROM (VALUES (1, 1e30), (2, 1e-20), (3, 2e-20)) AS v (id, n)"
    old, new = db.query(values.format("numeric")), db.query(values.format("numeric(65,25)"))
    assert dw.diff(old, new, key="id").ok
    assert (
        dw.row_hash(old).to_arrow()["dw_hash"][0]
        == dw.row_hash(frame((1, 10**18 * Decimal(10**12)), names="id n")).to_arrow()["dw_hash"][0]
    )


def test_an_amount_that_gives_a_value_away_is_not_shown_unattended():
    found = one_column([0, 0], [98765, 98765])
    assert ("98765" in found._repr_html_(values=True), "98765" in found._repr_html_(values=False)) == (True, False)


def test_exports_keep_values_and_run_no_formula(tmp_path):
    old = frame((1, "=1+1", 9007199254740993, date(1, 1, 1)), (2, "", 1, date(2025, 1, 1)), names="id =v n d")
    found = dw.diff(old, frame((1, "-5", 9007199254740993, date(1, 1, 1)), names="id =v n d"), key="id")
    assert pq.read_table(found.export("d.parquet")) == found.rows.to_arrow()
    with found.export("d.csv").open(encoding="utf-8-sig", newline="") as file:
        header, first, _ = csv.reader(file)
    assert (header[3], first[3:6]) == ("'=v_old", ["'=1+1", "-5", "9007199254740993"])
    _, first, second = openpyxl.load_workbook(found.export("d.xlsx")).active.rows
    assert [(cell.value, cell.data_type) for cell in first[3:8:2]] == [
        ("=1+1", "s"),
        ("9007199254740993", "s"),
        ("0001-01-01", "s"),
    ]
    assert (second[5].value, second[7].value) == (1, datetime(2025, 1, 1))
    assert [cell.fill.fgColor.rgb for cell in first[4:6]] == ["FFFFE699", "00000000"]


def test_the_display_marks_changes_and_is_private_when_unattended(monkeypatch, tmp_path):
    found = dw.diff(frame(("<k>", "<old>"), ("gone", "Ann")), frame(("<k>", "new ")), key="id")
    assert "<del>&lt;old&gt;</del> → <ins>“new ”</ins>" in found._repr_html_()
    monkeypatch.setenv("DWTOOLS_JOURNAL", "run.jsonl")
    page = found.to_html("a.html").read_text()
    assert "&lt;k&gt;" in page
    assert not any(value in page + repr(found.to_dict()) for value in ("old&gt;", "Ann"))
    assert "Ann" in found.to_html("a.html", values=True).read_text()


@pytest.mark.parametrize("engine", ["postgresql", "mariadb"])
@pytest.mark.thorough
def test_checksums_fetch_only_the_rows_near_a_difference(new_db, duck, monkeypatch, engine):
    remote = new_db(engine)
    duck.run(
        """CREATE TABLE t AS SELECT range AS id, 'é' || range AS s, (range / 4)::DECIMAL(9,2) AS m, range / 7 AS f,
        range % 2 = 0 AS b, DATE '2020-01-01' + range::INT AS d, range::VARCHAR::BLOB AS x,
        TIMESTAMP '2020-01-01' + to_milliseconds(range * 10) AS ts,
        ts::TIME AS tm, ts::TIMESTAMPTZ AS tz FROM range(6000)"""
    )
    dw.load(duck.table("t"), remote.table("t"), key="id")
    duck.run("UPDATE t SET m = m + 0.01 WHERE id % 2000 = 0", "DELETE FROM t WHERE id = 7")
    moved = {}
    for method in ("rows", "checksum"):
        with counting_proxy(remote.url.port) as (port, counted):
            found = dw.diff(dw.connect(remote.url.set(port=port)).table("t"), duck.table("t"), key="id", method=method)
        assert totals(found) == (0, 1, 3, 5996)
        moved[method] = counted.total()
    assert moved["checksum"] < moved["rows"] / 5


def test_the_icd10cm_releases_differ_as_their_publisher_says(shared):
    positions = {"code": (7, 13), "billable": (15, 15), "short": (17, 76), "long": (78, None)}
    old, new = (dw.read(shared / f"icd10cm/icd10cm_order_{year}.txt.gz", positions=positions) for year in (2025, 2026))
    assert totals(dw.diff(old, new, key="code")) == (614, 12, 61, 97_584 - 12 - 61)


@pytest.mark.thorough
def test_chinook_is_equal_on_all_engines_and_any_changed_cell_is_found(shared, new_db):
    chinook, copies = dw.connect(shared / "chinook/chinook.sqlite"), [new_db(engine) for engine in ENGINES]
    for i, name in enumerate(chinook.tables()):
        for copy in copies:
            dw.load(chinook.table(name), copy.table(name))
            assert dw.diff(chinook.table(name), copy.table(name)).ok, (name, copy.engine)
        assert dw.diff(copies[i % 4].table(name), copies[(i + 1) % 4].table(name), method="checksum").ok
    edits = {
        "Total": '"Total" + 0.01',
        "BillingCity": "'oslo'",
        "BillingState": "''",
        "InvoiceDate": "'2021-01-02 00:00:00.000001'",
    }
    for copy, (column, value) in zip(copies, edits.items(), strict=True):
        copy.run(f'UPDATE "Invoice" SET "{column}" = {value} WHERE "InvoiceId" = 2')
        for method in ("rows", "checksum"):
            found = dw.diff(chinook.table("Invoice"), copy.table("Invoice"), method=method)
            assert list(found.keys()) == [{"change": "changed", "key": {"InvoiceId": 2}, "columns": [column]}]
