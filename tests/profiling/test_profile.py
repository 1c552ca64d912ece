import json
import math
from collections import Counter
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import example, given
from hypothesis import strategies as st

import dwtools as dw
from dwtools.cli import commands
from tests.dialects.test_types import EXTREMES
from tests.support.helpers import frame


def of(values):
    return dw.profile(pa.table({"v": values}))


@given(
    st.lists(st.none() | st.integers(-5, 5) | st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=40),
    st.sampled_from([1, 7]),
)
@example([None], 1)
@example([-(2**63), 2**63 - 1, None], 7)
@pytest.mark.thorough
def test_numbers_agree_with_plain_python(values, copies):
    values = values * copies
    column, filled = of(pa.array(values, pa.int64())).columns["v"], sorted(v for v in values if v is not None)
    assert (column.nulls, column.distinct) == (values.count(None), len(set(filled)))
    assert (column.min, column.max) == (min(filled, default=None), max(filled, default=None))
    assert column.quantiles == {q: filled[math.ceil(round(q * 100) * len(filled) / 100) - 1] for q in column.quantiles}
    assert len(column.quantiles) == (5 if filled else 0)
    assert sum(column.histogram) in (0, len(filled))
    assert all(Counter(filled)[value] == n for value, n in column.top)


def test_a_histogram_and_a_mean():
    column = of([10, 10, 11, 13, 13, 13]).columns["v"]
    assert (column.histogram, column.top[0], column.mean) == ((2, 1, 0, 3), (13, 3), pytest.approx(70 / 6))
    floats = of([math.nan, math.inf, -1e308, 1e308]).columns["v"]
    assert (floats.max, floats.mean, sum(floats.histogram)) == (math.inf, 0, 2)


def test_every_engine_gives_the_same_profile(db):
    dw.load(EXTREMES, db.table("t"), key="id")
    found = dw.profile(db.table("t"))
    assert (found.rows, list(found.columns)) == (4, EXTREMES.column_names)
    for name, column in found.columns.items():
        values = EXTREMES[name].drop_null().to_pylist()
        assert (column.nulls, column.distinct, column.min, column.max) == (
            4 - len(values),
            len(set(values)),
            min(values),
            max(values),
        )
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["columns"]["date"]["max"] == "9999-12-31"
    assert "<img" in found._repr_html_()


def test_text():
    column = of(["02139", "10001", "", " ", None, "9410-3"]).columns["v"]
    assert (column.nulls, column.blanks, column.lengths, column.patterns[0]) == (1, 2, (0, 3.4, 6), ("99999", 0.4))


@pytest.mark.parametrize(
    ("values", "holds"),
    [
        (["1", "22", ""], "integer"),
        (["1.50", "2"], "decimal(18,2)"),
        (["31/01/2024"], "date"),
        (["01/02/2024"], "date, in either order of day and month"),
        (["true", "FALSE"], "boolean"),
        (["007", "12"], None),
        (["1", "x"], None),
    ],
)
def test_the_type_that_text_really_holds(values, holds):
    assert of(values).columns["v"].holds == holds


@pytest.mark.parametrize(
    ("values", "words", "examples"),
    [
        ([date(1900, 1, 1), date(2020, 1, 1), date.max], "placeholder date in 2 rows", (date(1900, 1, 1), date.max)),
        (
            ["Boston", "boston", "Boston ", "Salem"],
            "spells 1 value in several ways",
            ("Boston", "Boston ", "boston"),
        ),
        (
            ["617-555-0100", "617-555-0101", "(617) 555-0102"],
            "mixed patterns: 999-999-9999 (67%), (999) 999-9999 (33%)",
            (),
        ),
        (["a", "b", "N/A"], "stand for NULL in 1 row", ("N/A",)),
        ([None, None], "always NULL", ()),
    ],
)
def test_alerts(values, words, examples):
    assert [alert.examples for alert in of(values).alerts if words in alert.text] == [examples]


def test_clean_data_raises_no_alert():
    rows = frame((1, "Ann Lee", "A-12", date(1970, 1, 1)), (2, "Bo", "B-7", date(1980, 1, 1)), names="id name bed born")
    assert dw.profile(rows).alerts == []


def test_keys_duplicates_and_cursors():
    noon = datetime(2025, 1, 1, 12)
    rows = [
        (1, 1, 1, "x", noon, noon),
        (2, 1, 2, "y", noon, noon),
        (3, 2, 1, None, noon, noon),
        (4, 2, 2, "z", noon, noon),
    ]
    names = "id a b nullable created_at LastModified"
    found = dw.profile(frame(*rows, names=names))
    assert (found.keys, found.duplicate_rows, found.cursors) == ([("id",), ("a", "b")], 0, ["LastModified"])
    twice = dw.profile(frame(*rows, rows[2], rows[2], names=names))
    assert (twice.keys, twice.duplicate_rows, str(twice.alerts[0])) == ([], 2, "2 rows repeat another row exactly.")


def test_a_pair_that_repeats_only_late_is_no_key_and_sampling_says_so(duck):
    duck.run(
        "CREATE TABLE t AS SELECT n // 400 AS a, n % 400 AS b, 'x' || n AS s "
        "FROM (SELECT least(range, 119998) AS n FROM range(120000))"
    )
    found = dw.profile(duck.table("t"))
    assert (found.keys, found.columns["s"].distinct) == ([], 119_999)
    assert "about 10,000" in found.columns["s"].approximate
    assert found.columns["s"].approximate in found._repr_html_()


def test_odd_values_of_a_database_are_counted(new_db):
    db = new_db("postgresql")
    db.run("CREATE TABLE t (d DATE)", "INSERT INTO t VALUES ('infinity'), ('2025-01-01'), (NULL)")
    found = dw.profile(db.table("t"))
    assert (found.columns["d"].nulls, found.columns["d"].distinct) == (1, 2)
    assert "is date, but not in 1 row" in found.alerts[0].text


def test_foreign_keys_and_their_orphans(db):
    db.run(
        "CREATE TABLE patients (id INT PRIMARY KEY, token VARCHAR(20))",
        "CREATE TABLE visits (id INT PRIMARY KEY, patient_id INT, minutes INT, seen_by INT, "
        "FOREIGN KEY (seen_by) REFERENCES patients (id))",
        "INSERT INTO patients VALUES (1, 'a'), (2, 'b'), (3, 'c')",
        "INSERT INTO visits VALUES (1, 1, 1, 1), (2, 2, 2, 1), (3, 9, 3, 1), (4, 9, 1, 1), (5, NULL, 1, NULL)",
    )
    found = dw.profile(db.dw)
    assert {name: table.rows for name, table in found.tables.items()} == {"patients": 3, "visits": 5}
    keys = [(key.column, key.parent, key.orphans, key.declared) for key in found.foreign_keys]
    assert keys == [("patient_id", "patients", 2, False), ("seen_by", "patients", 0, True)]


@pytest.mark.thorough
def test_chinooks_foreign_keys_are_found_without_their_declarations(shared, duck):
    chinook = dw.connect(shared / "chinook/chinook.sqlite")
    for name in chinook.tables():
        dw.load(chinook.table(name), duck.table(name))
    declared, guessed = (
        {(k.table, k.column, k.parent) for k in dw.profile(db).foreign_keys} for db in (chinook, duck.dw)
    )
    assert len(declared) == 11
    assert guessed == {key for key in declared if key[1] not in ("ReportsTo", "SupportRepId")}


def test_drift():
    def month(paid, ward, note, names="id paid ward note"):
        return dw.profile(
            frame(*((i, Decimal(paid + i) / 10 + Decimal("0.01"), ward(i), note(i)) for i in range(20)), names=names)
        )

    march = month(100, lambda i: "AB"[i % 2], lambda i: f"n{i % 3}")
    assert march.compare(month(101, lambda i: "BA"[i % 2], lambda i: f"n{i % 3}")).ok
    april = month(10_000, lambda i: "AC"[i % 2], lambda i: f"n{i % 3}" if i > 4 else None)
    shifts = march.compare(json.loads(json.dumps(april.to_dict()))).shifts
    assert [(shift.column, shift.text.split(" (")[0]) for shift in shifts] == [
        ("paid", "has a median outside the old middle half of its values."),
        ("ward", "has gained 1 value."),
        ("ward", "has lost 1 value."),
        ("note", "is NULL in 5 rows"),
    ]
    renamed = march.compare(month(100, lambda i: "AB"[i % 2], str, "id paid ward memo"))
    assert [shift.text for shift in renamed.shifts] == ["is gone.", "is new."]


def test_the_display_is_text_and_is_private_when_unattended(monkeypatch):
    found = dw.profile(frame(("<Ann>", 73_519), ("<ann>", 73_519), ("<Ann>", 91_234), names="<name> n"))
    assert all(part in found._repr_html_() for part in ("&lt;name&gt;", "&lt;Ann&gt;", "73519"))
    monkeypatch.setenv("DWTOOLS_JOURNAL", "run.jsonl")
    assert not any(part in found._repr_html_() for part in ("<name>", "Ann", "73519", "91234", "79,424"))


def test_an_empty_table(write):
    found = dw.profile(write("a.csv", "a,b\n"))
    assert (found.rows, found.keys, found.columns["a"].min) == (0, [], None)
    assert "no rows" in found._repr_html_()


def test_the_commands(write, duck, tmp_path):
    def run(*arguments):
        return CliRunner().invoke(commands, arguments, catch_exceptions=False)

    write("a.csv", "id,day,note\n1,01/02/2024,x\n2,02/02/2024,x\n")
    write("b.csv", "id,day,note\n1,01/02/2024,\x1b[2J\n2,02/02/2024,x\n")
    write("params/connections.yml", f"wh: {duck.url.database}")
    dmy = ("-o", "date_order", "dmy")
    dw.load("a.csv", duck.table("t"), key="id", date_order="dmy")
    assert json.loads(run("profile", "a.csv", "--json", *dmy).stdout)["columns"]["day"]["min"] == "2024-02-01"
    assert "Candidate keys: id, day" in run("profile", "wh:t").stdout
    assert "1 table" in run("profile", "wh").stdout
    assert run("diff", "wh:t", "a.csv", "--key", "id", *dmy).exit_code == 0
    differing = run("diff", "wh:t", "b.csv", "--key", "id,day", "--html", "d.html", "--export", "d.csv", *dmy)
    assert (differing.exit_code, "\x1b" in differing.stdout) == (1, False)
    assert "1 changed, 1 unchanged" in differing.stdout
    assert (tmp_path / "d.html").exists()
    assert len((tmp_path / "d.csv").read_text().splitlines()) == 2
