"""Finding the table in a file: its separator and header, and the rows that are no data or are out of place."""

import random
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pandas as pd
import pytest

import dwtools as dw
from dwtools.tables import as_table
from tests.support.databases import rows_of
from tests.support.helpers import counts

NAMES = ["id", "name", "beds"]
ROWS = [(1, "Ash", 10), (2, "Elm", 20), (3, "Oak", 5)]
CLEAN = "id,name,beds\n1,Ash,10\n2,Elm,20\n3,Oak,5\n"
SAVED = {
    "title and period": "Wards,,\nPeriod:,May 2025,\n" + CLEAN,
    "title and date": "Wards,,\nMade on,2025-05-31,\n" + CLEAN,
    "labels as wide as the table": "Report:,Wards,all\nPeriod:,May 2025,final\n\n" + CLEAN,
    "comments": "#Made 2025-05-31, by Jo, here\n#beds: staffed\n" + CLEAN,
    "header and trailer": "HDR,20250531,WARDS\n" + CLEAN + "TRL,20250531,000003\n",
    "short trailer": CLEAN + "TRAILER,3\n",
    "joined trailer": CLEAN + "TRAILER0000003\n",
    "count": CLEAN + "\n(3 rows affected)\n",
    "count and time": CLEAN + "\n(3 rows affected)\n\nCompletion time: 2025-05-31T10:00:00\n",
    "aligned": "id | name | beds\n---+------+----\n 1 | Ash  |  10\n 2 | Elm  |  20\n 3 | Oak  |   5\n(3 rows)\n",
    "pages": CLEAN.replace("\n3", "\n\nid,name,beds\n3").replace("beds\n", "beds\n--,----,----\n") + "3 rows selected.",
    "end mark": CLEAN + "\x1a",
    "header again in capitals": CLEAN.replace("\n3", "\n\nID,NAME,BEDS\n3"),
    "subtotals": CLEAN.replace("\n3", "\nSubtotal,,30\n3") + "Subtotal,,5\nTotal,,35\n",
    "carets": CLEAN.replace(",", "^"),
    "carets under a title": "Wards\n\n" + CLEAN.replace(",", "^"),
    "several characters": CLEAN.replace(",", "|~|"),
    "unit separators": CLEAN.replace(",", "\x1f"),
    "spaces, as R writes": '"id" "name" "beds"\n1 "Ash" 10\n2 "Elm" 20\n3 "Oak" 5\n',
    "single quotes": "'id','name','beds'\n1,'Ash',10\n2,'Elm',20\n3,'Oak',5\n",
    "each line in quotes": '"id,name,beds"\n"1,""Ash"",10"\n"2,Elm,20"\n"3,Oak,5"\n',
}


def read(write, content, **options):
    return dw.read(write("a.csv", content), **options).to_arrow()


@pytest.mark.parametrize("how", SAVED)
def test_the_table_is_found(write, how):
    table = read(write, SAVED[how])
    assert (table.column_names, rows_of(table)) == (NAMES, ROWS)


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("Rota,,\nName,Team,Shift\nJo,Red,Late\n", [("Jo", "Red", "Late")]),
        ('id,note\n1,"a \\"b\\", c"\n', [(1, 'a "b", c')]),
        ('id,n,note\n1,\\N,"a \\"b\\" C:\\temp"\n', [(1, "\\N", 'a "b" C:\\temp')]),
        ('id,path\n1,"C:\\"\n', [(1, "C:\\")]),
        ('id,zip\n1,="02139"\n2,10001\n', [(1, "02139"), (2, "10001")]),
        ('"n","x"\n"a",1,NA\n"b",2,"y"\n', [("a", 1, "NA"), ("b", 2, "y")]),
        ('a||b\n1||"x||y"\n2||""\n', [(1, "x||y"), (2, "")]),
        ("id,at\n1,31MAY2025:13:05:00\n", [(1, datetime(2025, 5, 31, 13, 5))]),
        (
            "MainDx,proc2,proc_hours\n401.9,45.1,1.5\n250.01,3.25,2.25\n",
            [("401.9", "45.1", Decimal("1.5")), ("250.01", "3.25", Decimal("2.25"))],
        ),
        (
            "team,who,n\nRed,Jo,1\nRed,Al,2\nRed Total,,3\nBlue,Cy,4\nBlue Total,,4\n",
            [("Red", "Jo", 1), ("Red", "Al", 2), ("Blue", "Cy", 4)],
        ),
    ],
)
def test_values_are_read_as_they_were_meant(write, content, rows):
    assert rows_of(read(write, content)) == rows


@pytest.mark.parametrize(
    ("content", "message", "option", "rows"),
    [
        ('id\tnote\n1\t"a\n2\tb\n3\tc"\n', "line 2.*each look like a row", {"quote": ""}, 3),
        ('id,note\n1,"a\n2,b"\n', "line 2.*each look like a row", {"quote": '"'}, 1),
        ('id,a,b\n1,"x,y\n2,x,y"\n3,x,y\n', "line 2.*each look like a row", {"quote": ""}, 3),
        ('id,note\n1,"a \\"b\\" c\\\\d"\n', "escape=", {"escape": "\\"}, 1),
        ("id,a,b\n1,x,y\n2,y\n3,x,y\n", "line 3.*which fields it lacks", {"short_rows": "pad"}, 3),
        ("id,a,n\n1,x,5\n2,6\n3,x\n4,x\n5,x\n", "line 3.*do not fit", {"short_rows": "pad"}, 5),
        (CLEAN + "\nteam,lead,site\nRed,Jo,East\n", "two tables.*line 6.*footer=2", {"footer": 2}, 3),
        (CLEAN + "\nStaff\nteam,lead,site\nRed,Jo,East\n", "two tables.*header=7", {"header": 7}, 1),
        (CLEAN + "\nEast\n" + CLEAN, "two tables.*line 6", {"footer": 4}, 3),
        (CLEAN + "name,id,beds\nFir,4,2\n", "two tables.*line 5", {"footer": 2}, 3),
        (CLEAN + "4,Fir,1\n" * 300 + "\nteam,lead,site\nRed,Jo,East\n", "line 306", {"footer": 2}, 303),
        ("n,who\n1,Jo\n2,Al\n\n" + CLEAN, "two tables, from line 1 and from line 5", {"header": 5}, 3),
        ("Made on,2025-05-31,Jo\nname,city,role\nJo,York,Cook\n", "title or the header", {"header": 2}, 1),
        ("GEO,N\nPlace,People\nA01,5\nA02,6\n", "header seems to have two rows", {"first_row": 3}, 2),
        ("firm,land,owed\nBP,UK,1\nEni,IT,2\nTotal,,3\n", "line 4.*totals", {"footer": 0}, 3),
        ("team,n\nRed,1\nRed,2\nRed Total,3\nBlue,4\n", "line 4.*totals of others", {"footer": 0}, 4),
        (CLEAN + "TRAILER,4\n", "has 3 rows.*another number", {"footer": 0, "short_rows": "pad"}, 4),
        (CLEAN + "TRAILER,5\n", "has 3 rows.*another number", {"footer": 1}, 3),
        (CLEAN + "Z,3,\n", "line 5.*a trailer", {"footer": 1}, 3),
        (CLEAN + "Total,,35\n" + "A long note on the wards.\n" * 70, "line 5.*footer=71", {"footer": 71}, 3),
        ("Acme,Census,Page 1 of 1\nid,name,beds\n1,a,5\n2,b,6\n", "header=2 if the line above", {"header": 2}, 2),
        ("Acme,Rota,Page one\n\nName,Team,Shift\nJo,Red,Late\n", "title or the header", {"header": 3}, 1),
        ("area,Sales,\n,2024,2025\nA,20,30\nB,5,6\n", "header of two rows", {"header": [1, 2]}, 2),
        ("a,b\nAge,Score\nimport 11,import 12\n5,6\n7,8\n", "first_row=4", {"first_row": 4}, 2),
        ("n,a,b\nx,ND,ND\ny,1,2\nz,3,4\n", "two rows", {"nulls": "ND"}, 3),
        ("who,n\nJo,1\nAl,2\nGenerated on 2025-05-31,\n", "line 4.*notes", {"footer": 1}, 2),
        ("who,n\nJo,1\nAl,2\nTotal of all teams,3\n", "line 4.*totals", {"footer": 1}, 2),
        ("who,n\nJo,1\nAl,3\nTotal,4\nAverage,2\n", "line 4.*totals", {"footer": 2}, 2),
        ("id,a,b\n" + "1,x,call\nme,now\n" * 10, "line 3.*line break", {"short_rows": "pad"}, 20),
        ("state,id,n\nTX,A1,5\nCA,A2,6\nTRAILER,3,12\n", "has 2 rows.*another number", {"footer": 0}, 3),
        ("kind,id,n\nTRUCK,1,2\nVAN,2,3\nTRAILER,3,2\n", "line 4.*a trailer", {"footer": 0}, 3),
        ("land,visits\nUS,5\nUK,7\n\nbrowser,visits\nChrome,9\n", "two tables", {"footer": 2}, 2),
        ("a,b,c,d,n\nv,w,x,y,1\n,,,Subtotal,2\nv,w,x,y,3\n,,,Subtotal,4\n", "line 3.*totals of", {"footer": 0}, 4),
        ("tooth,n\n1,3\n2,1\n30,2\nT,3\n", "line 5.*footer=0", {"footer": 0}, 4),
        ("unit,n,plate\nTRUCK,2,A1\nVAN,2,A2\nTRAILER,2,\n", "line 4.*footer=0", {"footer": 0}, 3),
        ("item,n\nZest,1\nGel,1\nGel Total,2\nMint,1\nMint Total,1\n", "line 4.*footer=0", {"footer": 0}, 5),
        ("who,n,paid\nJo,1,5\nAl,2,6\nTRL,3,12\n", "line 4.*a trailer", {"footer": 0}, 3),
        ("ID  NAME\n1   Jo Lee\n", "fixed width", {"positions": {"id": (1, 4), "n": (5, None)}, "first_row": 2}, 1),
        (CLEAN.replace(",", " "), "spaces between its columns", {"delimiter": " "}, 3),
    ],
)
def test_a_doubt_names_the_option_that_settles_it(write, content, message, option, rows):
    with pytest.raises(dw.DataError, match=message):
        read(write, content)
    assert len(read(write, content, **option)) == rows


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ('id,address\n1,"12 High St\n3 Low Rd, York"\n', 1),
        ("site,cases,deaths\nAsh,Suppressed,Suppressed\nElm,70,18\nOak,80,17\nFir,6,1\n", 4),
        ("test,unit,n\nSodium,mmol,3\nUrea,mmol,4\nTotal protein,g,7\nBilirubin,umol,5\nBilirubin Total,umol,9\n", 5),
        ("code,name,n\nUSD,Dollar,840\nEUR,Euro,978\nTRL,Lira,792\n", 3),
        ("name,team\nJo,Red\nAl,Red\n\nCy,Blue\nDi,Blue\n", 4),
        ("#name,type,note\nward_id,int,key\nward,text,where\n", 2),
        ("trailer,miles\nTRL001,500\nTRL002,610\nTRL003,2\n", 3),
        ("code,name,n\nA1,Bolt,5\nB2,Nut,7\nTRL-1,Hitch,2\n", 3),
        ("who,n\nJo,1\nAl,2\n\nCy,N/A\nDi,3\n", 4),
        ("id,part,test,n\n1,Knee,Scan,1\n1,Knee,Total knee,1\n2,Hip,Scan,1\n2,Hip,Total hip,1\n3,Ear,Scan,1\n", 5),
        ("operation,n\nBiopsy,1\nSubtotal colectomy,1\nScan,1\nSubtotal gastrectomy,1\nScan,2\n", 5),
        ("id,test,n\n" + "1,Direct,2\n1,Indirect,6\n1,Bilirubin total,8\n" * 2, 6),
        ("type,id,n\nP,1,10\nP,2,11\nP,3,1\nT,4,3\n", 4),
        ("icd,text\nE11,Type 2 diabetes\nE119,Type 2 diabetes with no sign\nE11A,Type 2 diabetes with no need\n", 3),
        ("ticker,n\nAAPL,50\nT,70\n", 2),
        ("unit\nTRK10001\nVAN10002\nTRL10003\n", 3),
        ("sku,size,colour\nA1,S,red\nA2,M,blue\nA3,L,red\nA4,42,\n", 4),
        ("who,test,n,flag\n" + "P1,HDL,50,N\nP1,LDL,100,N\nP1,Total cholesterol,150,\n" * 2, 6),
        ("test,n,unit\nPSA,4.1,ng\nPSA total,5.2,\nNa,140,mmol\n", 3),
        ("#item,weight\nBolt,light\nNut,5\nAxle,7\n", 3),
        ("field,label\nfn,First name\nln,Last name\n\nstart_date,Start date\nend_date,End date\n", 4),
        ("type,id,n\nT,1042,0\n", 1),
        ("type,n\nTrailer,4\n", 1),
        ("rain,day\n0.10,1\n0.00,2\n0.25,3\nT,4\n", 4),
        ("#,name\n1,Jo\n2,Al\n", 2),
        ('"Last, First"\n"Lee, Jo"\n"Ray, Al"\n', 2),
        ("range\n1~2\n3~4\n", 2),
        ("id,n,day\n1,5,2025-05-01\n2,6\n3,7,2025-05-02\n", 3),
    ],
)
def test_rows_that_only_look_odd_are_data(write, content, rows):
    assert len(read(write, content)) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "<!doctype html>\n<html><body>Sign in, please</body></html>", "is a web page"),
        ("a.xls", "<table><tr><td>1</td></tr></table>", "is a web page"),
        ("a.csv", '{"error": "expired", "code": 401}', "is JSON"),
    ],
)
def test_a_file_that_is_something_else_says_so(write, name, content, message):
    with pytest.raises(dw.DataError, match=message):
        dw.read(write(name, content)).count()


def test_a_header_of_two_rows_is_joined(write):
    content = "Ward,2024,,2025,,All\n,Men,Women,Men,Women,\nAsh,1,2,3,4,10\nElm,5,6,7,8,26\n"
    with pytest.raises(dw.DataError, match=r"header of two rows.*header=\[1, 2\]"):
        read(write, content)
    table = read(write, content * 2, header=[1, 2])
    assert len(table) == 4
    assert table.column_names == ["Ward", "2024 Men", "2024 Women", "2025 Men", "2025 Women", "All"]
    assert rows_of(table)[0] == ("Ash", 1, 2, 3, 4, 10)


def test_rows_that_quotes_swallow_are_not_deleted(duck, write):
    def load(content):
        return dw.load(write("a.tsv", content), duck.table("t"), key="id", missing="delete")

    load("id\tnote\n1\ta\n2\tb\n3\tc\n4\td\n5\te\n")
    result = load('id\tnote\n1\t"a\n2\tb\n3\tc"\n4\td\n5\te\n')
    assert (result.ok, counts(result)) == (False, {"unchanged": 2, "suspended": 1})
    assert [id for id, _ in duck.read("t")] == [1, 2, 3, 4, 5]


def test_a_file_with_fewer_rows_than_its_trailer_states_changes_nothing(duck, write):
    def load(content, **options):
        return dw.load(write("a.csv", content), duck.table("t"), key="id", missing="delete", **options)

    assert "whose count of rows is right" in load(CLEAN + "TRAILER,3\n").notes[0]
    for options in ({}, {"footer": 1}):
        with pytest.raises(dw.DataError, match="has 2 rows, and its trailer on line 4 states another number"):
            load(CLEAN.replace("2,Elm,20\n", "") + "TRAILER,3\n", **options)
    assert duck.read("t") == ROWS


def test_a_query_tools_count_is_never_taken_to_include_the_header(write):
    with pytest.raises(dw.DataError, match="states another number"):
        read(write, CLEAN + "(5 rows affected)\n", footer=1)


def test_chance_sums_do_not_make_a_large_file_a_report(write):
    choose = random.Random(1).choice
    goods = ["Soap,Bar,each", "Colgate,Colgate Total,each", "Wine,Total Wine,"]
    content = "brand,product,unit,n\n" + "".join(f"{choose(goods)},{choose('123')}\n" for _ in range(2000))
    assert len(read(write, content)) == 2000


def test_a_stored_row_is_not_deleted_for_looking_like_a_subtotal(duck, write):
    path = write("a.csv", "id,team,n,by\n7,Red,1,a\n7,Red,2,b\n7,Red Total,3,\n7,Blue,4,c\n7,Blue Total,4,\n")
    how = {"key": ["team", "n"], "missing": "delete"}
    dw.load(path, duck.table("t"), footer=0, **how)
    with pytest.raises(dw.HaltError, match="2 rows of totals that add up"):
        dw.load(path, duck.table("t"), **how)


def test_a_separator_that_the_file_lacks_is_refused(write):
    with pytest.raises(dw.ConfigError, match="does not have the 2 characters in delimiter="):
        read(write, CLEAN.replace(",", "\t"), delimiter="\\t")


def test_a_load_names_the_rows_above_the_header_that_could_be_data(duck, write):
    result = dw.load(write("a.csv", "pear,green\nplum,red\n\n" + CLEAN), duck.table("t"), key="id")
    assert "Left out of a.csv: 2 rows above the header, from line 1." in result.notes


MARKED = "id,land,born,paid\n1,US,2025-05-31,1.50\n2,NA,NULL,.\n"


def test_null_markers_are_offered_and_never_guessed(duck, write):
    result = dw.load(write("a.csv", MARKED), duck.table("t"), key="id")
    assert duck.read("t")[1] == (2, "NA", "NULL", ".")
    (note,) = result.notes
    assert "of 'born', 'paid', which" in note and "nulls=['.', 'NULL']" in note
    assert "nulls=" in dw.read("a.csv")._repr_html_()


def test_null_markers_apply_to_every_column_or_by_column(duck, write):
    assert rows_of(read(write, MARKED, nulls=["NULL", "NA", "."])) == [
        (1, "US", date(2025, 5, 31), Decimal("1.50")),
        (2, None, None, None),
    ]
    assert rows_of(read(write, MARKED, nulls={"Born": "NULL", "paid": [".", "NA"]}))[1] == (2, "NA", None, None)
    with pytest.raises(dw.ConfigError, match="Did you mean 'paid'"):
        read(write, MARKED, nulls={"payd": "."})
    lines = write("a.jsonl", '{"w": 70.5, "n": 1}\n{"w": NaN, "n": "n/a"}\n')
    assert rows_of(dw.read(lines, nulls=["NaN", "n/a"]).to_arrow()) == [(Decimal("70.5"), 1), (None, None)]


def test_a_marker_in_a_stored_column_of_numbers_is_held_until_it_is_listed(duck, write):
    write("params/connections.yml", f"wh: '{duck.spelled}'\n")

    def load(rows, more=""):
        write("a.csv", f"id,n\n{rows}")
        write("params/plan.yml", f"warehouse: wh\ntables: {{t: {{from: a.csv, key: id{more}}}}}")
        return dw.plan_table("t").load()

    load("1,5\n")
    assert "list it in nulls=" in load("1,5\n2,NULL\n").first_held[0].reason
    with pytest.raises(dw.ConfigError, match="put quotes around each marker"):
        load("1,5\n2,NULL\n", ", nulls: [NULL]")
    assert load("1,5\n2,NULL\n", ", nulls: {n: ['NULL']}").ok
    assert duck.read("t") == [(1, 5), (2, None)]
    assert dw.reconcile("a.csv", duck.table("t")).ok


def test_a_workbooks_codes_are_as_it_shows_them():
    shown = {
        (2139, r"[<=99999]00000;00000\-0000"): "02139",
        (21391234, r"[<=99999]00000;00000\-0000"): "02139-1234",
        (1, "00"): "01",
        (8.4, "000.00"): "008.40",
        (123, '"MR"000000'): "MR000123",
        (6175550100, r"[<=9999999]###\-####;\(###\)\ ###\-####"): "(617) 555-0100",
        (8.456, "000.00"): Decimal("8.456"),
        (1234, r"#\ ##0"): 1234,
        (1234.5, '"$"#,##0.00'): Decimal("1234.5"),
        (5, '0" kg"'): 5,
    }
    book = openpyxl.Workbook()
    book.active.append([f"column {chr(97 + i)}" for i in range(len(shown))])
    for column, (value, code) in enumerate(shown, 1):
        book.active.cell(2, column, value).number_format = code
    book.save("a.xlsx")
    assert rows_of(dw.read("a.xlsx").to_arrow()) == [tuple(shown.values())]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([5, 7, 9], name="id"),  # which pandas stores as a range
        pd.Index([5, 7, 8], name="id"),
        pd.Index(["a", "b", "c"]),
        pd.MultiIndex.from_arrays([["a", "b", "c"], [1, 2, 3]], names=["id", None]),
        pd.period_range("2025-01", periods=3, freq="M", name="id"),
        pd.interval_range(0, 3, name="id"),
    ],
)
def test_a_frame_and_its_parquet_file_are_one_table(duck, tmp_path, index):
    frame = pd.DataFrame({"n": [1, 2, 3]}).set_index(index)
    (tmp_path / "parts").mkdir()
    frame.to_parquet("parts/a.parquet", row_group_size=2)
    wanted = as_table(frame).to_arrow().to_pylist()
    dw.load("parts/a.parquet", duck.table("t"))
    for table in (dw.read("parts/a.parquet"), dw.read("parts"), duck.table("t")):
        assert [list(row.items())[: len(wanted[0])] for row in table.to_arrow().to_pylist()] == [
            list(row.items()) for row in wanted
        ]


AS_SAVED = {
    **dict.fromkeys(["backslash.csv", "bar_tilde.txt", "caret.txt", "comment_nospace.csv", "crash_sparse.csv"], 2),
    **dict.fromkeys(["ctrlz_text.csv", "eq_quote.csv", "r_write_table.tsv", "singlequote.csv", "x_masks.xlsx"], 2),
    **dict.fromkeys(["title_keyvalue.csv", "title_padded.csv", "title_text_table.csv", "whole_line_quoted.csv"], 2),
    **dict.fromkeys(["subtotals.csv", "title_period.csv", "trailer.txt", "trailer_hdr.txt"], 3),
    **dict.fromkeys(["narrow_then_wide.csv", "stacked.csv", "two_pivots.csv"], "two tables"),
    **dict.fromkeys(["two_row_header.csv", "census_two.csv", "x_two_row_merged.xlsx"], "header.* two rows"),
    **dict.fromkeys(["total_real.csv", "wonder_long.txt"], "totals.*footer="),
    **dict.fromkeys(["html_as.csv", "f_html.xls"], "a web page"),
    **dict.fromkeys(["f.csv.zip", "f.feather", "f.sav", "f.xml", "f.xpt", "f_array.json", "f_lines.json"], 2),
    "first_row_suppressed.csv": 4,
    "fixed.txt": "positions=",
    "merged.ods": "merged",
    "missing_middle.csv": "line 3: The row has 3 fields",
    "open_quote.tsv": "quote=",
    "password.xlsx": "protected by a password",
    "utf8_one_1252_line.csv": "line 4",
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", AS_SAVED)
def test_the_shared_files_give_their_rows_or_their_message(shared, name):
    file = dw.read(shared / "files/as-saved" / name)
    if isinstance(AS_SAVED[name], int):
        assert file.count() == AS_SAVED[name]
    else:
        with pytest.raises(dw.DataError, match=AS_SAVED[name]):
            file.count()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Harvest,March\nfruit,kilos\napple,3\npear,4\n", "header=2 if the line above it is a title"),
        ("who,paid\nAnn,5\nBo,10\nTotal North,15\nCy,7\nDi,1\nTotal South,8\nEd,2\n", "seems to hold totals"),
        ("fruit,kilos\napple,3\npear,4\n\ntool,pieces\nsaw,1\naxe,2\n", "two tables"),
    ],
)
def test_titles_totals_and_tables_that_fill_every_cell(write, text, message):
    with pytest.raises(dw.DataError, match=message):
        dw.read(write("a.csv", text)).count()
