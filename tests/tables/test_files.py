"""Files as people save them."""

import csv
import gzip
import io
import json
import zipfile
from datetime import UTC, date, datetime, time
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import example, given, settings
from hypothesis import strategies as st

import dwtools as dw
from tests.support.databases import rows_of
from tests.support.helpers import counts

CLEAN = 'id,name,amount,born\n1,Zoë,12.50,2024-01-15\n2,"Bo, x",1234.75,2024-02-03\n3,Cy,-7.25,\n'
ROWS = [
    {"id": 1, "name": "Zoë", "amount": Decimal("12.50"), "born": date(2024, 1, 15)},
    {"id": 2, "name": "Bo, x", "amount": Decimal("1234.75"), "born": date(2024, 2, 3)},
    {"id": 3, "name": "Cy", "amount": Decimal("-7.25"), "born": None},
]
SAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 2),
    "no last line end": CLEAN.rstrip(),
    "short row": CLEAN.replace("-7.25,", "-7.25"),
    "empty rows": CLEAN.replace("\n3", "\n\n  \n,,,\n3") + "\n,,,\n",
    "title": "Payments in March\n\n" + CLEAN,
    "padded title": "Payments,,,\n" + CLEAN,
    "export details": "Exported by,Ann\nOn,2024-03-01\n\n" + CLEAN,
    "sep line": "sep=,\n" + CLEAN,
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on rows": CLEAN.replace("\n", ",\n").replace("born,", "born"),
    "spaces after separators": "id, name, amount, born\n1, Zoë, 12.50, 2024-01-15\n"
    '2, "Bo, x", 1234.75, 2024-02-03\n3, Cy, -7.25, \n',
    "all quoted": '"id","name","amount","born"\n"1","Zoë","12.50","2024-01-15"\n'
    '"2","Bo, x","1234.75","2024-02-03"\n"3","Cy","-7.25",""\n',
    "german": "id;name;amount;born\n1;Zoë;12,50;15.01.2024\n2;Bo, x;1.234,75;03.02.2024\n3;Cy;7,25-;\n",
    "american": 'id\tname \tamount\tborn\n1\tZoë\t 12.50\t1/15/2024\n2\tBo, x\t"1,234.75"\t2/3/2024\n3\tCy\t(7.25)\t\n',
    "month names": CLEAN.replace("2024-01-15", "15 Jan 2024").replace("2024-02-03", '"February 3, 2024"'),
    "totals": CLEAN + "Total,,1240.00,\n",
    "totals and notes": CLEAN + 'Grand total,,"1,240.00",\n\nSource: the ledger\nNote: in euros\n',
    "notes": CLEAN + ",,,\nSource: the ledger,,,\n",
    "two files joined": CLEAN.replace("\n3", "\n\ufeffid,name,amount,born\n3"),
    "underlined": CLEAN.replace("born\n", "born\n--,----,------,----\n"),
    "comments": "# Exported: 2024-03-01\n# By: Ann\n" + CLEAN,
    "exponents": CLEAN.replace("12.50", "1.25e1").replace("-7.25", "-725E-2"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_people_save_it(write, how):
    assert dw.read(write("my [files]/a.CSV", SAVED[how])).to_arrow().to_pylist() == ROWS


@pytest.mark.own_workspaces
def test_gzip_and_a_late_accent(write):
    text = "id,name\n" + "1,plain text here\n" * 70_000 + "2,Zoë\n"
    assert dw.read(write("a.csv.gz", gzip.compress(text.encode("cp1252")))).to_arrow()["name"][-1].as_py() == "Zoë"


def column(write, values, name="v", delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["n", name], *enumerate(values)])
    return dw.read(write("a.csv", text.getvalue()), **options).to_arrow()[name].to_pylist()


@pytest.mark.parametrize(
    "values",
    [
        ["456", "00456"],
        ["1", "NA"],
        ["1.5", "NaN"],
        ["1", "12345678901234567890"],
        ["+4930123456", "+4930123457"],
        ["12E3", "1E5"],
        ["1.23457E+11", "98765432101"],
        ["$1.50", "$2.50"],
        ["250.0", "250.00"],
        ["943 476 591", "943 476 592"],
        ["192.168.100.200", "192.168.100.201"],
        ["1,2", "3,4"],
        ["1.5", "2,5"],
        ["F", "T"],
        ["12:30", "1:05"],
        ["01-02-13", "01-03-13"],
        ["2023-02-28", "2023-02-30"],
        ["0000-01-01"],
        ["13/01/2024", "01/13/2024"],
        ["2024-01-01 10:00:00", "2024-01-01 10:00:00Z"],
        ["2024-01-01 10:00:00.1234567"],
        ["2024-01-01 24:00:00"],
        ["0." + "12345678901234567890" * 2],
        ["１２", "13"],
    ],
)
def test_what_would_lose_its_meaning_stays_text(write, values):
    assert column(write, values) == values


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["9007199254740993", "-1"], [9007199254740993, -1]),
        (["0.1", "12.50", "3", ".25"], [Decimal("0.1"), Decimal("12.5"), 3, Decimal("0.25")]),
        (["2,666", "498"], [2666, 498]),
        (["1e-300", "1.5"], [1e-300, 1.5]),
        (["31JAN2024", "1 Sept 2024"], [date(2024, 1, 31), date(2024, 9, 1)]),
        (["TRUE", "false"], [True, False]),
        (["0001-01-01", "9999-12-31"], [date.min, date.max]),
        (["2024-01-01", "2024-01-01T10:00:00.1234560"], [datetime(2024, 1, 1), datetime(2024, 1, 1, 10, 0, 0, 123456)]),
        (["1/31/2024 12:05 AM", "2/1/2024 1:05:09 pm"], [datetime(2024, 1, 31, 0, 5), datetime(2024, 2, 1, 13, 5, 9)]),
        (["2024-01-01 12:00+02:00", "2024-01-01 10:00:00 UTC"], [datetime(2024, 1, 1, 10, tzinfo=UTC)] * 2),
        (["9:30:00", "23:59:59.5"], [time(9, 30), time(23, 59, 59, 500000)]),
    ],
)
def test_what_keeps_its_meaning_gets_a_type(write, values, expected):
    assert column(write, values) == expected


def test_names_tell_codes_from_money(write):
    assert column(write, ["250.01", "401.9"], "icd9_code") == ["250.01", "401.9"]
    assert column(write, ["10.5", "10.50"], "price") == [Decimal("10.5")] * 2


@pytest.mark.own_workspaces
def test_the_last_value_decides_as_much_as_the_first(write):
    assert column(write, ["456"] * 30_000 + ["00456"])[-2:] == ["456", "00456"]


def test_an_inferred_key_is_text_unless_it_holds_plain_integers(duck, write):
    dw.load(write("a.csv", "a,b,c\n1,1.1,2024-01-01\n1,1.10,2024-01-01\n"), duck.table("t"), key=["a", "b", "c"])
    assert duck.read("t") == [(1, "1.1", "2024-01-01"), (1, "1.10", "2024-01-01")]


@pytest.mark.parametrize("end", ["\n", "\r"])
def test_null_is_not_empty_text(write, end):
    table = dw.read(write("a.csv", end.join(["a,b,c", '1,"",""', "2,,5", '3,"x,"",y",'])))
    assert rows_of(table.to_arrow()) == [(1, "", ""), (2, None, "5"), (3, 'x,",y', None)]


FIELD = st.none() | st.text('ax ,"\n\r\0é', max_size=4)


@settings(max_examples=60)
@given(st.lists(st.tuples(FIELD, FIELD), max_size=4), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
@example(rows=[(None, ""), ('a"b,', "c\r\nd")], end="\r", always_quote=False)
@example(rows=[(None, ""), ("a", "b")], end="\r\n", always_quote=True)
@pytest.mark.thorough
def test_any_text_survives_a_csv_file(write, rows, end, always_quote):
    def spell(value):
        quoted = value is not None and (always_quote or not value or any(c in value for c in ',"\r\n'))
        return '"' + value.replace('"', '""') + '"' if quoted else value or ""

    lines = ["id,a,b", *(f"{i},{spell(a)},{spell(b)}" for i, (a, b) in enumerate(rows))]
    table = dw.read(write("a.csv", end.join(lines)), encoding="utf-8")
    assert rows_of(table.to_arrow()) == [(i, *row) for i, row in enumerate(rows)]


@pytest.mark.parametrize(
    ("content", "message", "option", "rows"),
    [
        ("n,d\n1,01/02/2024\n", "line 2, column 'd'.*date_order=", {"date_order": "mdy"}, [(1, date(2024, 1, 2))]),
        ("n;d\n1;1.234\n", "line 2, column 'd'.*decimal=", {"decimal": ","}, [(1, 1234)]),
        ("n,d\na,1\nb,2\nTotal,3\n", "line 4.*totals.*footer=1", {"footer": 1}, [("a", 1), ("b", 2)]),
        ("n,d\nkg,cm\n1,2\n3,4\n", "line 2.*units.*first_row=3", {"first_row": 3}, [(1, 2), (3, 4)]),
        ("g,,h\na,b,c\n1,2,3\n4,5,6\n", "header=2", {"header": 2}, [(1, 2, 3), (4, 5, 6)]),
        ("tags\na;b\nc;d\n", "header=.*delimiter=", {"delimiter": ","}, [("a;b",), ("c;d",)]),
        ('n,d\n1,"x\n2,y\n', "line 2: a quote opens", {"quote": ""}, [(1, '"x'), (2, "y")]),
        ("n,d\n1,5\n2,6\nTotal,12\n", "line 4.*totals.*footer=1", {"footer": 1}, [(1, 5), (2, 6)]),
        ("n,d\n1,5\n2,6\n3,7\n,18\n", "line 5.*totals", {"footer": 1}, [(1, 5), (2, 6), (3, 7)]),
        ("n,d\na,1\nb,2\nTotal,3\nBy Jo\n", "line 4.*totals and notes", {"footer": 2}, [("a", 1), ("b", 2)]),
        ("n,d\n1,5\n2,6\n\n(From the ledger)\n", "line 5.*notes.*footer=1", {"footer": 1}, [(1, 5), (2, 6)]),
        ("n,d\n,-\n1,2\n3,4\n", "line 2.*units", {"first_row": 3}, [(1, 2), (3, 4)]),
        ("On,2024-01-01\na,b,c\n1,2,3\n", "title or the header", {"header": 2}, [(1, 2, 3)]),
        ("1,Ann\n2,Bo\n", "line 1.*header=False", {"header": False}, [(1, "Ann"), (2, "Bo")]),
        (b"n,d\n1,\x81\xe9\n", "encoding=", {"encoding": "cp437"}, [(1, "üΘ")]),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(write, content, message, option, rows):
    path = write("a.csv", content)
    with pytest.raises(dw.DataError, match=message):
        dw.read(path).to_arrow()
    assert rows_of(dw.read(path, **option).to_arrow()) == rows


def test_one_column_far_to_the_right_beneath_a_title(write):
    table = dw.read(write("a.csv", "Codes,,\n,,\n,,code\n,,A01\n,,B02\n"))
    assert table.to_arrow().to_pylist() == [{"code": "A01"}, {"code": "B02"}]


def test_other_options(write):
    assert column(write, ["007", "Y"], types={"V": str}) == ["007", "Y"]
    assert column(write, ["Y", "0"], types={"v": "boolean"}) == [True, False]
    assert dw.read(write("a.csv", "1,2\n"), header=False).to_arrow().to_pylist() == [{"column_1": 1, "column_2": 2}]
    assert dw.read(write("a.csv", "a,A,,a_2\n1,2,3,4\n")).to_arrow().column_names == ["a", "A_3", "column_3", "a_2"]


def test_bad_rows_are_held_by_a_load_with_their_lines_and_are_an_error_elsewhere(duck, write):
    path = write("a.csv", 'id,n,note\n1,1,"two\nlines"\n\n2,2,Smith, John\n3,x,\n4,4,,\n5,5,"a"b\n6,6,\n')
    with pytest.raises(dw.DataError, match=r"line 5: The row has 4 fields.*3 rows cannot be read"):
        dw.read(path).count()
    result = dw.load(path, duck.table("t"), key="id", types={"n": "integer"})
    assert counts(result) == {"inserted": 2, "suspended": 4}
    assert [row.line for row in result.first_held] == [5, 6, 7, 8]
    assert duck.value("SELECT unreadable FROM dw_suspended WHERE line = 5") == "2,2,Smith, John\n"


def test_a_shifted_row_does_not_decide_a_type(duck, write):
    dw.load(write("a.csv", "id,name,paid\n1,Ann,1.50\n2,Smith, John,2.50\n"), duck.table("t"), key="id")
    assert duck.read("t") == [(1, "Ann", Decimal("1.50"))]


def test_an_empty_extra_field_is_not_passed_over(write):
    with pytest.raises(dw.DataError, match="line 3"):
        dw.read(write("a.csv", "id,name,phone\n1,Ann,5\n2,Smith, John,\n3,Cy,6\n")).count()


def test_date_order_and_decimal_mark_are_remembered(duck, write):
    def load(row):
        return dw.load(write("a.csv", f"id;day;n\n{row}\n"), duck.table("t"), key="id", missing="keep")

    load("1;13/01/2024;1,5")
    load("2;01/02/2024;1.234")
    assert duck.read("t")[1] == (2, date(2024, 2, 1), 1234)
    with pytest.raises(dw.DataError, match="earlier files disagree"):
        load("3;01/13/2024;1\n4;01/02/2024;1")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "\n\n", "no header"),
        ("a.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cut short"),
        ("a.parquet", "id\n1\n", "cannot be read as parquet"),
        ("a.xlsx", "id\n1\n", "not a readable workbook"),
        ("a.jsonl", "[1]\n", "no line that is a JSON object"),
        ("a.docx", "x", "format="),
    ],
)
def test_a_broken_file_is_named(write, name, content, message):
    with pytest.raises(dw.Error, match=f"{name}.*{message}"):
        dw.read(write(name, content)).count()


def test_fixed_width(write):
    table = dw.read(
        write("a.txt", "00001 A00  1 Cholera é\r\n00002      0\r\n"),
        positions={"n": (1, 5), "code": (7, 10), "ok": (12, 12), "text": (14, None)},
    )
    assert rows_of(table.to_arrow()) == [("00001", "A00", 1, "Cholera é"), ("00002", None, 0, None)]


def test_json_lines(duck, write):
    path = write(
        "a.jsonl",
        '{"id": 1, "zip": "12345", "n": 123456789012345678.0001, "on": "2024-01-01", "tags": [1.10, "é"]}\n\n'
        '{"id": 2, "zip": "", "n": 1e2, "ok": true, "on": null}\n{"id": 3,\n',
    )
    result = dw.load(path, duck.table("t"), key="id")
    assert [row.line for row in result.first_held] == [4]
    assert duck.read("t") == [
        (1, "12345", Decimal("123456789012345678.0001"), date(2024, 1, 1), '[1.10,"é"]', None),
        (2, "", 100, None, None, True),
    ]


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "Empty"
    sheet = book.create_sheet("Data")
    for row in [
        ["Title"],
        [],
        ["id", "code", "price", "on", "odd"],
        [1, "123", 0.1, date(2024, 1, 2), 1],
        [2, "45", 1e-7, None, "n/a"],
    ]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert rows_of(dw.read("a.xlsx").to_arrow()) == [
        (1, "123", Decimal("0.1"), date(2024, 1, 2), "1"),
        (2, "45", Decimal("0.0000001"), None, "n/a"),
    ]
    with pytest.raises(dw.ConfigError, match="Did you mean 'Data'"):
        dw.read("a.xlsx", sheet="Dta").count()


def test_old_style_parquet_timestamps_keep_far_dates(duck, tmp_path):
    rows = pa.table({"at": [datetime(9999, 12, 31), datetime(1, 1, 1)]})
    pq.write_table(rows, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    dw.load("a.parquet", duck.table("t"))
    assert duck.read("t") == sorted(rows_of(rows))


def test_the_display_tells_how_the_file_was_read(write, monkeypatch):
    table = dw.read(write("a.csv", SAVED["german"].replace("Cy", "<b>").encode("cp1252")))
    html = table._repr_html_()
    assert all(fact in html for fact in ("cp1252", "semicolon", "dmy", "decimal(18,2)", "3 rows"))
    assert "&lt;b&gt;" in html
    monkeypatch.setenv("DWTOOLS_JOURNAL", "run.jsonl")
    assert "Zoë" not in table._repr_html_()


def test_csv_spectrum(shared):
    paths = sorted((shared / "files/csv-spectrum/csvs").glob("*.csv"))
    assert len(paths) == 11
    for path in paths:
        expected = json.loads((path.parent.parent / "json" / f"{path.stem}.json").read_text(encoding="utf-8"))
        assert dw.read(path, types=dict.fromkeys(expected[0], "text")).to_arrow().to_pylist() == expected, path


@pytest.mark.parametrize(
    ("name", "rows", "column_name", "first"),
    [
        ("files/messy/spanish_chars.csv", 114, "Gasto total 2011", Decimal("229932.50")),
        ("files/messy/table-with-accents.csv", 638, "Occupancy rate", Decimal("0.611553068")),
        ("files/messy/sparse_with_column_errors.csv", 2200, "LP", "A"),
        ("files/messy/utf-16le_encoded.csv", 327, "Reporting_period", "2010-11"),
        ("files/messy/encoding-issue-274.csv", 507, "id", "nz/a2f"),
        ("files/messy/ogd10_energieforschungstatistik_ch.csv", 2311, "finanzbeitrag", Decimal("79594.72")),
        ("files/messy/doublequote.csv", 5, "AÑO", 2019),
        ("files/messy/example.tsv", 140, "hour", datetime(2012, 6, 22)),
        ("files/messy/excel_pasting.csv", 13, "2000", 2666),
        ("files/messy/mixedGLB.csv", 133, "Year", 1880),
        ("files/xlsx/CMS32_DESC_LONG_SHORT_SG.xlsx", 3882, "PROCEDURE CODE", "0001"),
        ("febrl/dataset1.csv", 1000, "surname", "waller"),
        ("currency-codes/2012-12-04.csv", None, "NumericCode", "971"),
    ],
)
@pytest.mark.thorough
def test_files_as_their_publishers_saved_them(shared, name, rows, column_name, first):
    """The counts leave out rows of bare separators, totals and notes."""
    table = dw.read(shared / name).to_arrow()
    assert table[column_name][0].as_py() == first
    assert rows in (None, len(table))


def test_published_parquet_files_load(shared, duck):
    paths = sorted((shared / "files/parquet").glob("*.parquet"))
    assert len(paths) == 9
    for path in paths:
        expected = pq.read_table(path)
        assert dw.read(path).to_arrow() == expected
        assert dw.load(path, duck.table(path.name.split(".")[0])).inserted == len(expected)
        loaded = duck.table(path.name.split(".")[0]).to_arrow()
        for field in expected.schema:
            if not pa.types.is_nested(field.type):
                assert loaded[field.name].to_pylist() == expected[field.name].to_pylist(), (path, field)


@pytest.mark.parametrize(
    "content",
    ["full name\nSmith, Ann\nJones, Bob\nLee, Cy", "name,,\nann,x,y\nbo,z,w", "name,city\n\nann,Paris,FR\nbo,Rome,IT"],
)
def test_a_data_row_is_not_taken_for_the_header(write, content):
    with pytest.raises(dw.DataError, match="header="):
        dw.read(write("a.csv", content)).count()


def test_later_files_keep_codes_apart(duck, write):
    how = {"key": "k", "missing": "keep"}
    dw.load(write("a.csv", "k,icd_code,n\n250,250,1"), duck.table("t"), **how)
    later = write("a.csv", "k,icd_code,n\n250.0,1,1\n1,250.00,1\n2,1,12E3\n3,1,2.0")
    assert counts(dw.load(later, duck.table("t"), **how)) == {"inserted": 1, "suspended": 3}


def test_one_stray_value_does_not_change_what_is_remembered(duck, write):
    for row in ("1;1,50;13/01/2024", "2;3.5;01/13/2024", "3;1.234;01/02/2024"):
        dw.load(write("a.csv", f"id;n;d\n{row}"), duck.table("t"), key="id", missing="keep")
    assert duck.read("t")[2] == (3, 1234, date(2024, 2, 1))


def test_addresses_beside_decimal_commas_stay_text(write):
    assert rows_of(dw.read(write("a.csv", "n;ip\n1,5;192.168.100.200")).to_arrow()) == [
        (Decimal("1.5"), "192.168.100.200")
    ]


def test_a_first_file_of_only_bad_rows_fixes_no_type(duck, write):
    dw.load(write("a.csv", "id,n\n1,5,x"), duck.table("t"), key="id")
    assert dw.load(write("a.csv", "id,n\n1,5"), duck.table("t"), key="id").ok
    assert duck.read("t") == [(1, 5)]


def test_a_cover_sheet_is_not_read_in_silence(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Monthly export"])
    for row in (["id", "v"], [1, 2]):
        (book["Data"] if "Data" in book else book.create_sheet("Data")).append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(dw.DataError, match="sheet="):
        dw.read("a.xlsx").count()


@pytest.mark.thorough
def test_the_shared_files_load_rerun_and_equal_their_tables(shared, duck):
    """Parquet's and the CSV spectrum's values have tests of their own, so a few of those will do."""
    folder = shared / "files"
    paths = [*folder.glob("messy/*"), *folder.glob("xlsx/*"), *folder.glob("*/csvs/*s_and_*"), *folder.glob("*/list_*")]
    assert len(paths) == 16
    for number, path in enumerate(sorted(paths)):
        table, file = duck.table(f"t{number}"), dw.read(path)
        if path.name == "weird_head_padding.csv":
            with pytest.raises(dw.DataError, match=r"line 12.*header="):
                dw.load(file, table)
            continue
        rows = dw.load(file, table).read
        assert counts(dw.load(file, table)) == {"unchanged": rows}, path
        same = dw.diff(file, table)
        assert (same.ok, same.unchanged) == (True, rows), path


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,name,n\n1,Ann,5\n2,Bo\nRay,6\n3,Cy,7\n", "line 3.*line break.*2 rows"),
        ("id,n,note\n1,5,one\nand two\n2,6,x\n3,7,y\n", "line 3.*line break"),
        ("id,name,n\n1,Ann,5\n2,B", "line 3.*cut short"),
        ("id,n,m\n1,a,5\nSubtotal,,5\n2,b,6\nSubtotal,,7\nTotal,,11\n", "line 3.*totals of others.*3 rows"),
        ("id,name\n1,O\x92Neil\n".encode("latin-1") + "2,Zoë\n".encode(), "line 2: this is not utf-8"),
        ("id,name\n1,Zoë\n".encode() + "2,Inés\n".encode("cp1252"), "line 3: this is not utf-8"),
    ],
)
def test_a_damaged_file_is_not_read_in_silence(write, content, message):
    with pytest.raises(dw.DataError, match=message):
        dw.read(write("a.csv", content)).count()


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("id,a,b\n1,x\n2,y,z\n3,x\n4,y", 4),
        ("payer,n,m\nAcme,1,2\nOak,3,4\nTotal Health Care,,\n", 3),
        ("what,n\nTotal,1\nPart,2\nTotal,3\n", 3),
        ("id,n\n1,5\n2,6\n3,7\n,8\n", 4),
        ("place,2023,2024\nCork,5,6\n", 1),
        ('id,a,b\n1,"x""[/;\ny","x"";\ny"\n2,"x""[/;\ny","a""b;\n"\n', 2),
        ("code,label\n--,--\nA,Active\n", 2),
        ("grade\n--\n-\n+\n++\n", 4),
        ("icd,name,note\n250.00,a,x\n401.9,b,y\n428.0,c,z\nV70.0,d,\n", 4),
        ("code,name,note\n1,a,x\n2,b,y\n3,c,z\nU,Unknown,\n", 4),
        ("id,n\n1,0\n2,0\n3,0\n,0\n", 4),
        ("name,team\r\r\nAnn Lee,a\r\r\nBo Ray,b\r\r\nCy Young,\r\r\n", 3),
        ("product,202401,202402\nnails,5,6\n", 1),
        (",0,1\n0,5,6\n1,7,8\n", 2),
    ],
)
def test_rows_that_only_look_odd_are_data(write, content, rows):
    assert dw.read(write("a.csv", content)).count() == rows


def test_a_century_is_never_guessed(duck, write):
    how = {"date_format": ["%m/%d/%y", "%m/%d/%y %H:%M"], "first_year": 1930}
    assert column(write, ["12/2/54", "1/31/29 9:05"], **how) == [datetime(1954, 12, 2), datetime(2029, 1, 31, 9, 5)]
    assert column(write, ["29.02.00"], date_format="%d.%m.%y", first_year=1900) == ["29.02.00"]
    with pytest.raises(dw.ConfigError, match="first_year="):
        dw.read("a.csv", date_format="%d.%m.%y")
    path = write("a.csv", "id,born\n1,02.12.1954\n2,02.12.54\n3,20060\n")
    result = dw.load(path, duck.table("t"), key="id", types={"born": "date"}, date_format="%d.%m.%Y")
    two_digits, serial = (row.reason for row in result.first_held)
    assert ("first_year=" in two_digits, "spreadsheet's number" in serial) == (True, True)
    assert duck.read("t") == [(1, date(1954, 12, 2))]


def test_numbers_as_other_programs_save_them(duck, write):
    def load(*rows):
        return dw.load(write("a.csv", "\n".join(["id,mrn,paid", *rows])), duck.table("t"), key="id")

    load("1,123456789012,1234.50", "2,5,-7.25")
    result = load('1.0,1.23457E+11,"$1,234.50"', "2.0,5,($7.25)")
    assert counts(result) == {"unchanged": 1, "suspended": 1} and "cut its digits" in result.first_held[0].reason
    assert counts(load("1,123456789012,$1.00", "2,5,€2.00")) == {"suspended": 2}


def book(*rows, **sheets):
    made = openpyxl.Workbook()
    for name, own in {"Sheet": rows, **sheets}.items():
        for row in own:
            (made[name] if name in made else made.create_sheet(name)).append(row)
    return made


def read_book(made, **options):
    made.save("a.xlsx")
    return rows_of(dw.read("a.xlsx", **options).to_arrow())


def test_a_cell_without_a_value_holds_its_row(duck):
    made = book(["id", "team", "n"], [1, "a", 1.5], [2, None, 2], [3, "b", "=C2*2"], [4, "#N/A", 4], [10**17 + 1])
    made.active.append(["=A5+1"])
    made.active.merge_cells("B2:B3")
    made.save("a.xlsx")
    result = dw.load("a.xlsx", duck.table("t"), key="id")
    said = [
        "B2 is merged",
        "C4 has never been calculated",
        "B5 has the error #N/A",
        "A6 has more digits",
        "A7 has never",
    ]
    assert [cause in row.reason for cause, row in zip(said, result.first_held, strict=True)] == [True] * 5
    assert duck.read("t") == [(1, "a", Decimal("1.5"))]
    assert read_book(book(["id", "n"], [1, "#N/A"], [2, 3]), error_cells="null") == [(1, None), (2, 3)]


def test_a_formula_gives_its_result_only_if_it_has_one():
    with xlsxwriter.Workbook("a.xlsx") as made:  # which writes 0 for a result that it is not given
        sheet = made.add_worksheet()
        for row, cells in enumerate([["id", "n"], [1, "=A2-1"], [2, "=A3-2"]]):
            sheet.write_row(row, 0, cells)
    with pytest.raises(dw.DataError, match="B2 has never been calculated"):
        dw.read("a.xlsx").count()
    with zipfile.ZipFile("a.xlsx") as old, zipfile.ZipFile("b.xlsx", "w") as new:  # as Excel saves it
        for name in old.namelist():
            xml = old.read(name).replace(b' fullCalcOnLoad="1"', b"")
            new.writestr(name, xml.replace(b'"B3"><f>A3-2</f><v>0', b'"B3" t="str"><f>""</f><v>'))
    assert rows_of(dw.read("b.xlsx").to_arrow()) == [(1, 0), (2, None)]


def test_numbers_in_a_workbook():
    made = book(["zip", "ssn", "n", "paid"], [2139, 12345678, 1.234, 274.65999999999997], [10001, None, 2, 1])
    for cell, spelled in (("A2", "00000"), ("A3", "00000"), ("B2", r"000\-00\-0000")):
        made.active[cell].number_format = spelled
    first = ("02139", "012-34-5678", Decimal("1.234"), Decimal("274.66"))
    assert read_book(made, types={"paid": "decimal(9,2)"})[0] == first
    typed = [["a", "b", "c"], ["1.200", "1.234,5", 1.234], [3, 7, 2]]
    assert read_book(book(*typed))[0] == (1200, Decimal("1234.5"), Decimal("1.234"))
    with pytest.raises(dw.DataError, match="decimal="):
        read_book(book(*(row[::2] for row in typed)))


def test_a_second_sheet_of_the_same_table_is_not_passed_over():
    made = book(["id", "n"], [1, 2], February=[["ID", "N"], [3, 4]], Notes=[["by Jo"]])
    with pytest.raises(dw.DataError, match=r"'Sheet' and 'February'.*sheet="):
        read_book(made)
    assert read_book(made, sheet="february") == [(3, 4)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,name,paid\n1,a,6000000.00\n2,b,4000000.00\nTotal,,10000900.00\n", "a row of totals"),
        ("id,name,paid\n1,a,(5.00)\n2,b,10.00\nTotal,,15.00\n", "a row of totals"),
        ("name,land,owed\nBP,UK,0\nShell,NL,0\nTotal,,0\n", "a row of totals"),
        ("task,by\nFile it,ann\nPay rent,bob\n\nNote: call the lab,\nOrder more gloves,\n", "notes"),
        ("1,Ann,2000\n2,Bo,350\n", "header=False"),
        ("1,Ann,NA\n2,Bo,350\n", "header=False"),
    ],
)
def test_a_row_that_may_be_data_is_not_left_out(write, content, message):
    with pytest.raises(dw.DataError, match=message):
        dw.read(write("a.csv", content)).count()


@pytest.mark.parametrize(("odd", "at"), [("Grand total,,3", 2), ("---,---,---", 0), ("name,land,owed", 1)])
def test_a_stored_row_is_not_deleted_for_looking_like_no_data(duck, write, odd, at):
    def load(place, **how):
        rows = ["BP,UK,1", "Shell,NL,2"]
        path = write("a.csv", "\n".join(["name,land,owed", *rows[:place], odd, *rows[place:], ""]))
        return dw.load(path, duck.table("t"), key="name", missing="delete", **how)

    load(1, footer=0)
    with pytest.raises(dw.HaltError, match=r"like one that was left out of a\.csv.*footer=0"):
        load(at)
    assert counts(load(at, footer=0)) == {"unchanged": 3}


def test_digits_are_neither_joined_nor_made_up(duck, write):
    dw.load(write("a.csv", "id,price\n1,10.25\n"), duck.table("t"), key="id")
    path = write("a.csv", "id,price\n1,12€50\n2,3 € 99\n3,4.50 €\n4,1.23457E+11\n")
    assert counts(dw.load(path, duck.table("t"), key="id")) == {"inserted": 1, "suspended": 3}
    assert duck.read("t") == [(1, Decimal("10.25")), (3, Decimal("4.50"))]


def test_a_workbooks_text_cells_are_not_read_as_its_number_cells_are():
    with pytest.raises(dw.DataError, match=r"cannot be kept as decimal\(18,4\)"):
        read_book(book(["n"], [1.5], ["123456789012.123456"]), types={"n": "decimal(18,4)"})
    for text in ("2,500", "2.500"):
        with pytest.raises(dw.DataError, match="decimal="):
            read_book(book(["n"], [10.5], [text]))
    assert read_book(book(["n"], [10.5], ["2.500"]), decimal=",") == [(Decimal("10.5"),), (2500,)]
    assert read_book(book(["v", "v"], ["1.2", 1.5])) == [("1.2", Decimal("1.5"))]


def ods_cell(text, more="", tag="table-cell"):
    return f'<table:{tag} office:value-type="string" {more}><text:p>{text}</text:p></table:{tag}>'


def ods_file(*rows):
    spaces = (
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    with zipfile.ZipFile("wards.ods", "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest/>")
        book.writestr(
            "content.xml",
            f'<office:document-content {" ".join(spaces)}><office:body><office:spreadsheet><table:table table:name="S">'
            + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
            + "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return "wards.ods"


TWO_HIGH = 'table:number-rows-spanned="2"'
COVERED = "<table:covered-table-cell/>"


def test_merged_cells_and_uncalculated_formulas_of_an_ods_file_hold_their_rows(duck):
    cell = ods_cell
    path = ods_file(
        cell("id") + cell("note") + cell("ward", TWO_HIGH),
        cell("under the header") + cell("x") + COVERED,
        cell("a", 'table:number-columns-repeated="2"') + cell("East", TWO_HIGH),
        cell("b") + cell("x") + COVERED,
        cell("c") + cell("y") + f"<table:table-cell {TWO_HIGH}/>",
        cell("d") + cell("y") + cell("hidden", tag="covered-table-cell"),
        cell("e") + cell("y") + '<table:table-cell table:formula="of:=1+1"/>',
        cell("f") + cell("y") + cell("West", 'table:formula="of:=[.Z1]"'),
    )
    held = dw.load(path, duck.table("t"), key="id").suspense.to_arrow().to_pylist()
    assert sorted((row["line"], row["reason"][:17]) for row in held) == [
        (2, "Cell C1 is merged"),
        (4, "Cell C3 is merged"),
        (6, "Cell C5 is merged"),
        (7, "The formula in ce"),
    ]
    assert duck.read("t") == [("a", "a", "East"), ("c", "y", None), ("f", "y", "West")]


def test_merged_cells_are_found_in_a_misnamed_workbook(duck):
    with xlsxwriter.Workbook("wards.ods") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["id", 1, 2])
        sheet.write(0, 1, "ward")
        sheet.merge_range(1, 1, 2, 1, "East")
    assert (dw.load("wards.ods", duck.table("t"), key="id").held, duck.read("t")) == (1, [(1, "East")])
