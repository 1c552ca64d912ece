"""Files for receivers, read back by readers that dwtools has no part in."""

import csv
import errno
import gzip
import hashlib
import json
import random
import shutil
import stat
import subprocess
import sys
import threading
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from dwtools.propagation import publishing
from tests.support.helpers import ROOT, dwtools, frame

thorough = pytest.mark.thorough
BIG = Decimal("123456789012345678.0001")


def written(rows, name="out.csv", **options):
    return dw.propagate(rows, name, **options).path.read_bytes()


def faults(rows, name, **options):
    """What the error says of each column."""
    with pytest.raises(dw.DataError) as error:
        dw.propagate(rows, name, **options)
    assert "canary" not in str(error.value) and not Path(name).exists()
    return {line.split("'")[1]: line.split("', ", 1)[1] for line in str(error.value).split("\n")[1:]}


def refuses(name, cases, **options):
    """Each column has a value that fits, then one that does not, its options, and words of the rule that it breaks."""
    rows = pa.table({column: case[:2] for column, case in cases.items()})
    found = faults(rows, name, columns={column: case[2] for column, case in cases.items()}, **options)
    assert found.keys() == cases.keys()
    for column, case in cases.items():
        assert found[column].startswith("row 2: ") and case[3] in found[column], found[column]


def vouches(name):
    control, content = json.loads(Path(f"{name}.control.json").read_text()), Path(name).read_bytes()
    return (control["bytes"], control["sha256"]) == (len(content), hashlib.sha256(content).hexdigest())


def test_a_csv_dialect_with_its_names_order_formats_and_control_file():
    rows = frame(
        (1, 'Müller; "Q"', Decimal("-0.50"), date(2024, 3, 5), True),
        (2, "", BIG, None, False),
        (3, None, None, date(1, 1, 1), None),
        names="id name paid day ok",
    )
    result = dw.propagate(
        rows,
        "out.csv",
        columns={"Tag": "DAY", "Name": None, "Betrag": "paid", "ok": {}, "Art": {"value": "D"}},
        order="id desc",
        delimiter=";",
        decimal=",",
        date_format="%d.%m.%Y",
        booleans=("J", "N"),
        null_text="NULL",
        encoding="cp1252",
        line_end="\r\n",
        totals="betrag",
    )
    content = Path("out.csv").read_bytes()
    assert content.decode("cp1252").split("\r\n") == [
        "Tag;Name;Betrag;ok;Art",
        "01.01.0001;NULL;NULL;NULL;D",
        'NULL;"";123456789012345678,0001;N;D',
        '05.03.2024;"Müller; ""Q""";-0,5000;J;D',
        "",
    ]
    facts = {"rows": 3, "bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    facts["totals"] = {"Betrag": "123456789012345677.5001"}
    assert json.loads(result.control.read_text()) == {"format": 1, "file": "out.csv", **facts}
    assert facts.items() <= json.loads(json.dumps(result.to_dict())).items()
    assert ("677.5001" in result._repr_html_(True), "677.5001" in result._repr_html_(False)) == (True, False)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (result.path, result.control)} == {0o600}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"quoting": "text", "quote": "'", "escape": "\\", "bom": True}, b"\xef\xbb\xbf1,'a\\'\\\\,b'\n2,\n"),
        ({"quote": "", "escape": "\\", "null_text": "\\N"}, b"1,a'\\\\\\,b\n2,\\N\n"),
        pytest.param({"quoting": "all", "null_text": '""'}, b'"1","a\'\\,b"\n"2",""\n', marks=thorough),
        pytest.param(
            {"encoding": "utf-16-be", "bom": True}, '\ufeff1,"a\'\\,b"\n2,\n'.encode("utf-16-be"), marks=thorough
        ),
    ],
)
def test_quoting_and_escapes(options, expected):
    assert written(frame((1, "a'\\,b"), (2, None)), header=False, **options) == expected


def test_fixed_width_counts_bytes_and_fills_with_zeros_after_the_sign():
    rows = frame(("né", Decimal("-1.5"), 1e-7, time(9, 5)), (None, None, 1e22, None), names="t n f at")
    money = {"from": "n", "width": 6, "decimals": 2}
    columns = {
        "t": {"width": 4},
        "right": {"from": "t", "width": 4, "align": "right", "pad": "*", "null_text": "?"},
        "zeros": money | {"pad": "0"},
        "implied": money | {"pad": 0, "implied": True, "sign": "trailing"},
        "spaces": money,
        "f": {"width": 31, "decimals": 7},
        "at": {"width": 4, "date_format": "%H%M"},
        "filler": {"value": "", "width": 2},
    }
    result = dw.propagate(rows, "out.dat", columns=columns)
    assert result.path.read_text().split("\n") == [
        f"né *né-01.5000150- -1.50{'0.0000001':>31}0905  ",
        f"       ?{'':18}{'1' + '0' * 22 + '.0000000':>31}      ",
        "",
    ]
    assert [column.position for column in result.columns[:3]] == [(1, 4), (5, 8), (9, 14)]


@thorough
@pytest.mark.parametrize(("encoding", "spaces"), [("shift_jis", 1), ("utf-16-le", 3), ("cp037", 3)])
def test_widths_in_other_encodings(encoding, spaces):
    text = "é¢a" if encoding == "cp037" else "日本a"
    found = written(pa.table({"t": [text]}), "o.dat", columns={"t": {"width": 6}}, encoding=encoding, line_end="")
    assert found == (text + " " * spaces).encode(encoding)


def test_what_does_not_fit_a_fixed_width():
    cases = {
        "wide": ("ab", "canary", {"width": 5}, "wider than 5 bytes"),
        "bytes": ("ee", "éé", {"width": 3}, "wider than 3 bytes"),
        "sign": (100, -100, {"width": 3, "pad": "0"}, "wider than 3 bytes"),
        "unsigned": (1, -1, {"width": 3, "sign": "none"}, "negative"),
        "broken": ("a", "canary\r", {"width": 9}, "line break"),
        "blank": (None, "", {"width": 2}, "just as NULL"),
        "zero": (None, 0, {"width": 2, "pad": "0", "null_text": "00"}, "just as NULL"),
        "marker": ("a", None, {"width": 2, "null_text": "NULL"}, "null_text= is wider"),
        "padding": ("007", "07", {"width": 3, "pad": "0"}, "starts with its padding"),
    }
    refuses("out.dat", cases)


def test_numbers_and_dates_are_never_rounded_or_cut():
    noon = datetime(2024, 1, 2, 12)
    cases = {
        "decimal": (Decimal("1.230"), Decimal("1.235"), {"decimals": 2}, "more decimals than 2"),
        "float": (0.3, 0.1 + 0.2, {"decimals": 9}, "more decimals than 9"),
        "nan": (1.0, float("nan"), {}, "NaN"),
        "type": (2.0, 2.5, {"type": "integer"}, "cannot be kept as integer"),
        "day": (noon.replace(hour=0), noon, {"date_format": "%Y%m%d"}, "a time of day"),
        "second": (noon, noon.replace(microsecond=1), {"date_format": "%F %T"}, "a fraction of a second"),
        "year": (date(1969, 1, 1), date(1968, 12, 31), {"date_format": "%d%m%y"}, "a year outside"),
        "month": (date(2024, 1, 1), date(2024, 1, 2), {"date_format": "%Y%m"}, "a part"),
        "noon": (noon.replace(hour=1), noon.replace(hour=13), {"date_format": "%F %I"}, "a part"),
    }
    refuses("out.jsonl", cases)


def test_what_does_not_fit_a_csv_dialect():
    cases = {
        "delimiter": ("a,", "canary|", {}, "holds the delimiter"),
        "break": ("a", "canary\n", {}, "line break"),
        "empty": (None, "", {}, "just as NULL"),
        "marker": ("n", "NA", {"null_text": "NA"}, "just as NULL"),
        "lacking": ("é", "canary€", {}, "a character that iso8859-1 lacks"),
        "limited_to_two": ("ab", "canary", {"width": 2}, "wider than 2 bytes"),
        "formula": ("-1", "=canary()", {}, "formula"),
        "quoted": ('"a"', '"=canary()"', {}, "formula"),
    }
    refuses("out.psv", cases, quote="", encoding="latin-1")


def test_formulas_in_csv_are_refused_unless_told():
    harmless = ["-5", "-1.5e3", "-5%", "+1 (555) 010-0199 x12", "+49 30/123", "-", "+++", "a=1"]
    formulas = ["=1+1", "@SUM(A1)", "+cmd|'/c x'!A0", "-2+3", "\t=1", "-A1", "+1\n+A1"]
    rows = pa.table({"t": harmless + formulas})
    assert faults(rows, "out.csv")["t"].startswith("row 9 and 6 more rows: a spreadsheet would run")
    dw.propagate(rows.rename_columns(["=t"]), "out.csv", formulas="escape")
    with Path("out.csv").open(newline="") as file:
        assert [text for (text,) in csv.reader(file)] == ["'=t", *harmless, *(f"'{text}" for text in formulas)]


@thorough
def test_a_header_and_an_empty_line_are_checked_too():
    assert faults(pa.table({"=t": [1]}), "out.csv")["=t"].startswith("the header: a spreadsheet would run")
    assert "empty line" in faults(pa.table({"t": ["a", None]}), "out.csv")["t"]
    assert "just as NULL" in faults(pa.table({"t": ["N,A", "NA"]}), "out.csv", null_text="NA")["t"]


def test_a_blank_flag_a_rounded_zero_and_an_escaped_formula_fit_their_widths():
    rows = frame((True, -0.0, "=a"), (False, -0.5, "b"), names="flag f t")
    columns = {"flag": {"width": 1, "booleans": ("X", "")}, "f": {"decimals": 2}, "t": {"width": 4, "pad": " "}}
    assert written(rows, columns=columns, formulas="escape", quote="", header=False) == b"X,0.00,'=a \n,-0.50,b   \n"


@thorough
def test_a_blank_flag_refuses_null():
    refuses("out.dat", {"flag": (False, None, {"width": 1, "booleans": ("X", " ")}, "just as true or false")})


@thorough
def test_a_format_never_passes_by_a_column_that_only_looks_typed(write):
    days = pa.table({"d": ["2024-03-05"]})
    with pytest.raises(dw.ConfigError, match="'d' is text that looks like dates"):
        written(days, date_format="%d.%m.%Y")
    columns = {"d": {"type": "date"}, "t": {"from": "d", "type": "text"}}
    assert written(days, columns=columns, date_format="%d.%m.%Y") == b"d,t\n05.03.2024,2024-03-05\n"
    with pytest.raises(dw.ConfigError, match="'n' is text that looks like numbers"):
        written(write("in.csv", "n\n1.5\n2.5\nunknown\n"), decimal=",")
    assert written(pa.table({"code": ["250.0"]}), decimal=",") == b"code\n250.0\n"


@thorough
@pytest.mark.parametrize("value", [Decimal("9" * 38), 1e300])
def test_a_total_that_is_too_long_is_named(value):
    with pytest.raises(dw.DataError, match="the total of 'n' may need over 38 digits"):
        written(pa.table({"n": [value] * 2}), columns={"n": {"decimals": 0}}, totals="n")


@thorough
@pytest.mark.parametrize("text", ["_x0041_x0042_", "_x0041\r"])
def test_text_that_a_workbook_would_change_is_refused(text):
    with pytest.raises(dw.DataError, match="Column 't', sheet row 3: the text has a code"):
        written(pa.table({"t": ["_x0041_", text]}), "out.xlsx")


def test_json_lines_keep_every_digit_and_gzip_repeats():
    at = datetime(2024, 1, 1, 12, 0, 0, 5, timezone(timedelta(hours=2)))
    rows = frame((9007199254740993, BIG, 'é"\n\u2028\0', at, True), (None,) * 5, names='n d "t at ok')
    columns = dict.fromkeys(rows.column_names) | {"text": {"from": "d", "type": "text", "decimals": 5}}
    content = written(rows, "out.jsonl.gz", columns=columns)
    first, second = (json.loads(line, parse_float=Decimal) for line in gzip.decompress(content).decode().splitlines())
    assert datetime.fromisoformat(first["at"]) == at
    assert first | {"at": at} == rows.to_pylist()[0] | {"text": f"{BIG}0"}
    assert (second, content[3:8]) == (dict.fromkeys(columns), bytes(5))  # no name or time in the gzip header


def test_a_workbook_has_typed_cells_and_no_formula():
    tricks = ["=1+1", "{=1+1}", "<r><t>x</t></r>", "http://example.org", "007"]
    rows = frame(*((text, Decimal("2.50"), date(2024, 3, 5), time(9), 2**60) for text in tricks), names="=t n d at big")
    rows = rows.append_column("real", pa.array([0.1] * len(rows), pa.float32()))
    columns = dict.fromkeys(rows.column_names) | {"big": {"type": "text"}}
    book = openpyxl.load_workbook(
        dw.propagate(rows, "o.xlsx", columns=columns, sheet="In", date_format="%d.%m.%Y").path
    )
    assert [(cell.value, cell.data_type) for cell in book["In"]["A"]] == [(text, "s") for text in ["=t", *tricks]]
    assert [(cell.value, cell.number_format) for cell in book["In"][2][1:]] == [
        (2.5, "0.00"),
        (datetime(2024, 3, 5), r"dd\.mm\.yyyy"),
        (time(9), "hh:mm:ss"),
        (str(2**60), "@"),
        (0.1, "General"),
    ]
    assert book.properties.created.year == 1980  # so a rerun has the same bytes


def test_what_does_not_fit_a_sheet(monkeypatch):
    noon = datetime(2024, 1, 2, 12)
    cases = {
        "digits": (10**18, 10**15 + 1, {}, "15 digits"),
        "float": (0.1, 1 / 3, {}, "15 digits"),
        "huge": (1e300, 1e308, {}, "range"),
        "infinite": (0.0, float("inf"), {}, "infinite"),
        "early": (date(1901, 1, 1), date(1899, 1, 1), {}, "before 1901"),
        "fine": (noon, noon.replace(microsecond=1), {}, "fraction of a second"),
        "long": ("a" * 32_767, "😀" * 16_384, {}, "32,767 characters"),
    }
    refuses("out.xlsx", cases)
    monkeypatch.setattr("dwtools.tables.export.SHEET_ROWS", 3)
    with pytest.raises(dw.DataError, match="a sheet holds 2 rows and there are 3"):
        dw.propagate(pa.table({"n": [1, 2, 3]}), "out.xlsx")


def test_parquet_has_the_declared_types():
    rows = frame(("7", 1.5, datetime(2024, 1, 2)), (None, None, None), names="n f at")
    columns = {
        "n": {"type": "int32"},
        "f": {"type": "decimal(9,2)"},
        "day": {"from": "at", "type": "date"},
        "at": {"type": "timestamp_ms"},
        "key": {"from": "at", "date_format": "%Y%m%d"},
    }
    found = pq.read_table(dw.propagate(rows, "out.parquet", columns=columns).path)
    assert found.schema.types == [pa.int32(), pa.decimal128(9, 2), pa.date32(), pa.timestamp("ms"), pa.string()]
    assert [*found.to_pylist()[0].values()] == [7, Decimal("1.50"), date(2024, 1, 2), datetime(2024, 1, 2), "20240102"]


@thorough
def test_what_does_not_fit_a_declared_type():
    noon = datetime(2024, 1, 2, 12)
    cases = {
        "small": (-(2**15), 2**15, {"type": "int16"}, "beyond int16"),
        "ms": (noon.replace(microsecond=1000), noon.replace(microsecond=1), {"type": "timestamp_ms"}, "microseconds"),
        "scale": (Decimal("1.2"), Decimal("1.25"), {"type": "decimal(9,1)"}, "decimal(9,1)"),
        "double": (1, 2**53 + 1, {"type": "float"}, "float"),
        "single": (0.5, 0.1 + 0.2, {"type": "real"}, "real"),
        "day": (noon.replace(hour=0), noon, {"type": "date"}, "date"),
    }
    refuses("out.parquet", cases)
    assert "as timestamp" in faults(pa.table({"ns": pa.array([1], pa.timestamp("ns"))}), "out.csv")["ns"]


@thorough
def test_a_file_as_source_is_cited_by_line_and_may_have_no_rows(write):
    source = write("in.csv", "n;m;t\n1.234;7,25;ab\n2;1;canary\n")
    found = faults(source, "out.csv", columns={"t": {"width": 2}}, order="n")
    assert found["t"].startswith("row 1 (line 3 of in.csv): ")
    assert written(source, columns="n") == b"n\n1234\n2\n"  # the other column showed the decimal mark
    result = dw.propagate(write("in.csv", "n,d\n"), "out.csv", columns={"n": {"decimals": 2}, "d": {}}, totals="n")
    assert (result.path.read_text(), result.rows, result.totals["n"]) == ("n,d\n", 0, "0")


@thorough
@given(
    seed=st.integers(),
    encoding=st.sampled_from(["utf-8", "utf-16", "utf-8-sig"]),
    escape=st.sampled_from([None, "\\"]),
    quoting=st.sampled_from(["minimal", "all"]),
)
@example(seed=0, encoding="utf-16", escape=None, quoting="minimal")
@example(seed=1, encoding="utf-8-sig", escape="\\", quoting="all")
def test_whatever_is_written_reads_back(seed, encoding, escape, quoting):
    chance = random.Random(seed)
    kinds = {
        "t": lambda: "".join(chance.choices("a é😀,;|\t\"'\\\r\n=-0\ufeff", k=chance.randrange(5))),
        "n": lambda: chance.randrange(-(2**63), 2**63),
        "d": lambda: Decimal(chance.randrange(-(10**22), 10**22) // 10 ** chance.randrange(22)).scaleb(-4),
        "f": lambda: chance.uniform(-1, 1) * 10.0 ** chance.randrange(-30, 30),
        "at": lambda: datetime.min + chance.random() * (datetime.max - datetime.min),
    }
    rows = [{name: make() if chance.random() < 0.9 else None for name, make in kinds.items()} for _ in range(200)]
    read = {"t": str, "n": int, "d": Decimal, "f": float, "at": datetime.fromisoformat}

    def typed(texts, null):
        return {name: None if text == null else read[name](text) for name, text in zip(read, texts, strict=True)}

    table = pa.Table.from_pylist(rows)
    delimiter, quote = chance.choice(",;|\t -."), chance.choice("\"'")
    dialect = {"delimiter": delimiter, "quote": quote, "escape": escape, "quoting": quoting}
    dw.propagate(table, "p.csv", formulas="keep", null_text="NULL", encoding=encoding, header=False, **dialect)
    with Path("p.csv").open(encoding=encoding, newline="") as file:
        records = csv.reader(file, delimiter=delimiter, quotechar=quote, escapechar=escape, doublequote=not escape)
        assert [typed(record, "NULL") for record in records] == rows
    lines = written(table, "p.jsonl").splitlines()
    assert [typed(json.loads(line, parse_float=str).values(), None) for line in lines] == rows
    columns = {name: {"width": 60, "pad": "0" if name in "ndf" else " "} for name in list(kinds)[1:]}
    lines = written(table, "p.dat", columns=columns).decode().splitlines()
    fields = ([""] + [line[i : i + 60].strip() for i in range(0, 240, 60)] for line in lines)
    assert [typed(texts, "") for texts in fields] == [row | {"t": None} for row in rows]


def test_a_table_gives_the_same_bytes_in_any_stored_order_and_is_logged(duck, write):
    dw.load(frame((2, 0.25), (1, 0.5)), duck.table("t"), key="id", sensitive="v")
    result = dw.propagate(duck.table("t"), "out.csv", columns={"id": {}, "w": {"from": "v", "decimals": 2}}, totals="w")
    assert (result.path.read_text(), result.totals) == ("id,w\n1,0.50\n2,0.25\n", {"w": "***"})
    assert json.loads(result.control.read_text())["totals"] == {"w": "0.75"}
    ((table, detail),) = duck.run("SELECT table_name, detail FROM dw_log WHERE action = 'export'")
    assert (table, json.loads(detail)["sha256"]) == ("t", result.sha256)


@thorough
def test_each_engine_gives_the_same_file(db):
    db.run(
        f"CREATE TABLE t (n BIGINT, d DECIMAL(9,2), ts {db.timestamp}, t VARCHAR(5))",
        "INSERT INTO t VALUES (9007199254740993, 0.25, '2024-01-02 03:04:05', 'a'), (1, NULL, NULL, '')",
    )
    assert (
        written(db.table("t"), date_format="%d.%m.%y %T")
        == b'n,d,ts,t\n1,,,""\n9007199254740993,0.25,02.01.24 03:04:05,a\n'
    )
    falling = "SELECT n FROM t ORDER BY n DESC"
    assert written(db.query(falling), header=False) == b"9007199254740993\n1\n"
    if db.engine == "duckdb":
        for query in (f"({falling})", f"SELECT * FROM ({falling}) LIMIT 2", f"WITH x AS ({falling}) SELECT * FROM x"):
            assert written(db.query(query), header=False) == b"9007199254740993\n1\n"
        ranked = db.query("SELECT row_number() OVER (ORDER BY n DESC) AS place, n FROM t")
        assert written(ranked, columns="n", header=False) == b"1\n9007199254740993\n"


def test_a_failure_leaves_the_earlier_pair_and_no_control_file_outlives_its_file(monkeypatch):
    def folder():
        return {path.name: path.read_bytes() for path in Path().iterdir()}

    def refusing(draft, path, replace=Path.replace):
        if path.name == "out.csv":
            raise OSError(errno.ENOSPC, "full")
        return replace(draft, path)

    dw.propagate(frame((1, "a")), "out.csv")
    before = folder()
    with pytest.raises(dw.DataError, match=r"2 rows would not fit.\nColumn 'v', row 70,001 and 1 more row: "):
        dw.propagate(pa.table({"v": ["a"] * 70_000 + ["=1"] * 2}), "out.csv")
    with monkeypatch.context() as patch, pytest.raises(dw.TransientError, match="disk is full"):
        patch.setattr(Path, "replace", refusing)
        dw.propagate(frame((2, "b")), "out.csv")
    assert folder() == before
    dw.propagate(frame((2, "b")), "out.csv", control=False)
    assert folder().keys() == {"out.csv", ".out.csv.lock"}


@thorough
def test_rows_too_wide_for_little_memory_are_still_written(monkeypatch):
    monkeypatch.setattr("dwtools.dialects.duckdb.memory.PER_THREAD", 10**6)
    assert written(pa.table({"t": ["a" * 5_000_000]})) == b"t\n" + b"a" * 5_000_000 + b"\n"


KILLED = """
import os, sys
from pathlib import Path
from dwtools.propagation.publishing import publish, file_lock

for step in range(1, 99):
    path, left = Path(f"{step}/out.csv").absolute(), [step]
    def write(text):
        with file_lock(path):
            publish(path, lambda draft: (draft.write_text(text), {}), True)
    def count(event, _):
        left[0] -= event in ("open", "os.rename", "os.remove")
        if not left[0]:
            left[0] = -1
            os.kill(os.getpid(), 9)
    write("old")
    if not os.fork():
        sys.addaudithook(count)
        write("newer")
        os._exit(0)
    if not os.wait()[1]:
        break
"""


@thorough
def test_a_kill_at_any_step_leaves_no_false_control_file_and_the_next_writer_restores_the_true_one():
    subprocess.run([sys.executable, "-c", KILLED], check=True)
    states = set()
    for path in Path().glob("*/out.csv"):
        has_control = publishing.control_of(path).exists()
        assert not has_control or vouches(path)
        states.add((path.read_text(), has_control))
        with publishing.file_lock(path):
            assert [left.name for left in path.parent.glob(".*")] == [".out.csv.lock"]
            assert vouches(path)
    assert states == {("old", True), ("old", False), ("newer", False), ("newer", True)}


def test_writers_take_turns(monkeypatch):
    path = Path("out.csv").absolute()
    second = threading.Thread(target=dw.propagate, args=(frame((1, "a")), path))
    with publishing.file_lock(path):
        second.start()
        second.join(0.3)
        assert second.is_alive() and not path.exists()
        with monkeypatch.context() as patch, pytest.raises(dw.EngineError, match="another run is writing"):
            patch.setattr(publishing, "WAIT", 0.01)
            dw.propagate(frame((2, "b")), path)
    second.join()
    assert vouches(path) and path.read_text() == "id,v\n1,a\n"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("o.xyz", {}, "does not tell its format"),
        ("o.csv", {"delimeter": ";"}, "Did you mean 'delimiter'"),
        ("o.csv", {"columns": {"v": {"widht": 1}}}, "column 'v': There is no option 'widht'"),
        ("o.csv", {"columns": ["v", "v"]}, "names 'v' twice"),
        ("o.csv", {"quote": ","}, "must differ"),
        ("o.xlsx", {"encoding": "ascii"}, "encoding= does not apply"),
        ("o.dat", {"columns": {"id": {"width": 1}, "v": {}}}, "'v' has no width="),
        ("o.dat", {"columns": {"id": {"width": 1, "implied": True}}}, "with decimals="),
        ("o.csv", {"columns": {"v": {"null_text": None}}}, "null_text= is wrong: give text"),
        ("o.csv", {"columns": {"v": {"value": 1.10}}}, "value= is wrong: give text"),
        ("o.csv", {"columns": {1.10: "v"}}, "in quotes"),
        ("o.csv.zip", {"delimiter": ";"}, "a .zip file cannot be written"),
        ("folder/", {}, "is a folder"),
        ("postgresql://host/o.csv", {}, "not a table or a database's URL"),
        *(
            pytest.param(*case, marks=thorough)
            for case in [
                ("o.csv", {"columns": "idd"}, "Did you mean 'id'"),
                ("o.csv", {"columns": {"id": {"date_format": "%Y"}}}, "is integer, to which date_format="),
                ("o.csv", {"date_format": "YYYYMMDD"}, "Write one such as"),
                ("o.csv", {"date_format": "%F%z"}, "no time zone"),
                ("o.csv", {"totals": "v"}, "no exact total"),
                ("o.dat", {"columns": {"id": {"width": 3, "pad": "0", "align": "left"}}}, "would change its numbers"),
            ]
        ),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(dw.ConfigError, match=message):
        dw.propagate(frame((1, date(2024, 1, 1))), name, **options)


def test_one_failing_file_does_not_stop_the_others(write):
    write("in.csv", "id\n1\n")
    files = {
        "a.csv": {"from": "gone.csv"},
        "in.csv": {"from": "in.csv"},
        "b.csv": {"from": "in.csv", "path": "c"},
        "c.jsonl": {"from": "in.csv"},
    }
    result = dw.propagate_all(files | {"./c.jsonl": {"from": "in.csv"}})
    assert (result.ok, Path("c.jsonl").read_text(), Path("in.csv").read_text()) == (False, '{"id":1}\n', "id\n1\n")
    assert str(result) == "4 of 5 files could not be written: a.csv, in.csv, b.csv, ./c.jsonl"
    assert "is the source itself" in result._repr_html_()


@thorough
def test_entries_neither_spoil_each_other_nor_ignore_an_option(write):
    write("in.csv", "id\n1\n")
    write("stale.csv", "id\n0\n")
    files = {
        "~nobody-here.csv": {"from": "in.csv"},
        "a.csv": {"from": "in.csv"},
        "a.csv.control.json": {"from": "in.csv", "format": "jsonl"},
        "stale.csv": {"from": "in.csv", "file_options": {"hashed": "id"}},
        "b.csv": {"from": "stale.csv"},
        "nul\0.csv": {"from": "in.csv"},
    }
    result = dw.propagate_all(files)
    assert list(result.written) == ["~nobody-here.csv", "a.csv"] and vouches("a.csv")
    assert "no option 'hashed'" in result.failed["stale.csv"] and "Its source, stale.csv" in result.failed["b.csv"]


@thorough
def test_the_notebook_reports_a_failed_file_without_its_values(write):
    shutil.copytree(ROOT / "params", "params")
    invoices = Path("params/example/invoices.csv")
    invoices.write_text(invoices.read_text().replace("Harbor Mutual", "=canary"))
    run = dwtools("run", "propagate")
    (page,) = Path("reports").glob("propagate-*.html")
    assert (run.returncode, "1 of 2 files could not be written" in run.stdout) == (2, True), run.stderr
    assert "row 1 (line 2 of invoices.csv) and 1 more row" in page.read_text()
    assert "canary" not in page.read_text() + page.with_suffix(".ipynb").read_text()
    assert vouches("reports/outgoing/invoices.dat") and not Path("reports/outgoing/invoices.csv").exists()
