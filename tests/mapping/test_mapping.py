import csv
import os
from datetime import date
from decimal import Decimal

import openpyxl
import pytest

import dwtools as dw
from dwtools.mapping.sources import Source
from tests.support.helpers import counts

HEAD = "source|table|column|target table|target column|type|key|references|expression|value map|default"
PEOPLE = """
east|people|id|person|person_id||x
east|people|name|person|name|text
east|people|sex|person|sex|text||||M=male; F=female|unknown
west|clients|No|person|person_id
west|clients|First, Last|person|name||||First ¦¦ ' ' ¦¦ Last
west|clients|Sex|person|sex|||||1=male; 2=female
"""
VISITS = """
east|visits|id|visit|visit_id||x
east|visits|person|visit|person_id|||person
east|visits|paid|visit|paid|decimal(9,2)
west|calls|Client, Day|visit|visit_id
west|calls|Client|visit|person_id
west|calls|Fee|visit|paid
west|calls|Day|visit|day|date
"""
NAMED = "SELECT p.dw_source, p.name, v.paid FROM visit v JOIN person p ON p.person_id = v.person_id"


def cells(text):
    return [[cell.replace("¦", "|") or None for cell in line.split("|")] for line in text.split("\n") if line]


def workbook(rows, path="mapping.xlsx", **others):
    book = openpyxl.Workbook()
    book.active.title = "Mapping"
    for name, text in {"Mapping": f"{HEAD}\n{rows}", **others}.items():
        sheet = book[name] if name in book else book.create_sheet(name)
        for row in cells(text):
            sheet.append(row)
    book.save(path)
    return path


@pytest.fixture
def east(new_db, write):
    """A database, beside the folder `west`, whose keys collide with its own."""
    db = new_db("sqlite")
    db.run(
        "CREATE TABLE people (id INTEGER PRIMARY KEY, name TEXT, sex TEXT, boss INTEGER)",
        "INSERT INTO people VALUES (1, 'Ann', 'F ', NULL), (2, 'Bo', NULL, 1)",
        "CREATE TABLE visits (id INTEGER PRIMARY KEY, person INTEGER, paid DECIMAL(9,2))",
        "INSERT INTO visits VALUES (1, 2, 1.10), (2, NULL, 2)",
    )
    write("west/Clients.csv", "No;First;Last;Sex\n1;Cy;Ray;1\n007;Di;Lee;2\n")
    write("west/calls.csv", "Client;Day;Fee\n007;31.01.2026;1.234,50\n1;01.02.2026;0,25\n")
    write("params/connections.yml", f"east: {db.spelled}\n")
    return db


def run(db, path="mapping.xlsx", **options):
    return dw.consolidate(path, db.dw, **{"sources": {"west": "west/"}} | options)


def reasons(result):
    return sorted(result.suspense.to_arrow()["reason"].to_pylist())


@pytest.mark.thorough
def test_colliding_keys_stay_apart_and_references_follow(db, east, write):
    workbook(VISITS + PEOPLE)
    first = run(db)
    assert first.ok and list(first.tables) == ["person", "visit"]
    assert db.rows("SELECT person_id, name, sex, dw_source, dw_source_table, dw_source_key FROM person") == [
        (1, "Ann", "female", "east", "people", "1"),
        (2, "Bo", "unknown", "east", "people", "2"),
        (3, "Cy Ray", "male", "west", "clients", "1"),
        (4, "Di Lee", "female", "west", "clients", "007"),
    ]
    assert db.read("visit") == [
        (1, 2, Decimal("1.10"), None),
        (2, None, Decimal(2), None),
        (3, 3, Decimal("0.25"), date(2026, 2, 1)),
        (4, 4, Decimal("1234.50"), date(2026, 1, 31)),
    ]
    # A key outlives its row, and an ambiguous file is read as its source's earlier ones were.
    east.run("DELETE FROM people WHERE id = 1", "INSERT INTO people VALUES (0, 'Eve', 'F', NULL)")
    write("west/calls.csv", "Client;Day;Fee\n1;01.02.2026;0,26\n")
    second = run(db, missing="delete").tables
    assert counts(second["person"]) == {"inserted": 1, "deleted": 1, "unchanged": 3}
    assert db.read("visit")[2:] == [(3, 3, Decimal("0.26"), date(2026, 2, 1))]
    east.run("INSERT INTO people VALUES (1, 'Ann', 'F', NULL)")
    assert str(run(db)) == "mapping.xlsx: 2 tables, 1 inserted"
    assert db.rows("SELECT person_id, name FROM person WHERE dw_source = 'east'") == [(1, "Ann"), (2, "Bo"), (5, "Eve")]


def test_a_wide_table_feeds_several(duck, write):
    write("x/flat.csv", "order,buyer,name,qty,price\n1,a,Ann,2,1.25\n2,a,Ann,n/a,1\n3,,,1,3\n4,b,Bo,1,1\n5,b,Bob,1,1\n")
    workbook(
        "x|flat|buyer|buyer|id||x\nx|flat|name|buyer|name|text\nx|flat|order|sale|id||x\n"
        "x|flat|buyer|sale|buyer|||buyer\nx|flat||sale|total|decimal(9,2)|||qty * price\n|||sale|vat|integer|||||19\n"
        "x|flat|qty|||integer\nx|flat|price|||decimal"
    )
    buyers, sales = run(duck, sources={"x": "x/"}).tables.values()
    assert counts(buyers) == {"inserted": 1, "superseded": 1, "suspended": 2}
    assert duck.read("sale") == [(1, 1, Decimal("2.50"), 19), (2, None, Decimal(3), 19)]
    assert [reason[:31] for reason in reasons(sales)] == [
        *["Column 'buyer' refers to no row"] * 2,
        "The expression for column 'tota",
    ]


@pytest.mark.thorough
def test_rows_that_cannot_be_conformed_wait_for_the_steward(main_db, east):
    workbook(PEOPLE + VISITS)
    east.run("INSERT INTO people VALUES (3, 'Cat', 'X', NULL)", "INSERT INTO visits VALUES (3, 3, 3), (4, 1, 0.125)")
    check = dw.check_mapping("mapping.xlsx", sources={"west": "west/"})
    assert not check.ok and [flow.unconformed for flow in check.flows] == [{"sex": 1}, {}, {"paid": 1}, {}]
    result = run(main_db)
    assert not result.ok and "value map lacks" in reasons(result.tables["person"])[0]
    assert [reason[:25] for reason in reasons(result.tables["visit"])] == [
        "Column 'person_id' refers",
        "The value for column 'pai",
    ]

    for table, bad, good in (("person", "#UNMAPPED: X", "other"), ("visit", "#UNREADABLE: 0.125", "0.13")):
        book = openpyxl.load_workbook(dw.export_held(main_db.table(table), f"{table}.xlsx"))
        (cell,) = (cell for row in book.active for cell in row if cell.value == bad)
        cell.value = good
        book.save(f"{table}.xlsx")
    assert run(main_db, tables={name: {"corrected": f"{name}.xlsx"} for name in ("person", "visit")}).ok
    assert str(run(main_db)) == "mapping.xlsx: 2 tables, no changes"
    named = [(name, str(float(paid))) for source, name, paid in main_db.rows(NAMED) if source == "east"]
    assert named == [("Ann", "0.13"), ("Bo", "1.1"), ("Cat", "3.0")]


def test_value_maps_in_a_sheet(duck, east):
    codes = "Codes of 2026\nValue map|Source|From|To\nsex||F|2\nsex|||9\nsex||1|1\nsex||2|1\nsex|West|2|2"
    rows = "\n".join(line for line in PEOPLE.split("\n") if "sex|" not in line)
    workbook(rows + "east|people|sex|person|sex|integer||||Sex\nwest|clients|sex|person|sex|||||sex", values=codes)
    assert run(duck).ok and [row[2] for row in duck.read("person")] == [2, 9, 1, 2]
    workbook(rows + "east|people|sex|person|sex|integer||||*=0\nwest|clients|sex|person|sex|||||1=5; *=*")
    assert run(duck).ok and [row[2] for row in duck.read("person")] == [0, None, 5, 2]


def test_a_table_that_refers_to_itself(duck, east):
    east.run("INSERT INTO people VALUES (3, 'Cat', 'X', 2), (4, 'Dan', 'M', 3), (5, 'Eli', 'M', 4), (6, 'Fay', 'F', 6)")
    workbook(PEOPLE + "east|people|boss|person|boss|||person")
    bosses = "SELECT p.name, b.name FROM person p JOIN person b ON b.person_id = p.boss"
    assert (run(duck).tables["person"].held, duck.rows(bosses)) == (3, [("Bo", "Ann"), ("Fay", "Fay")])
    east.run("UPDATE people SET sex = 'F' WHERE id = 3")
    assert run(duck).ok and duck.rows(bosses)[1:4] == [("Cat", "Bo"), ("Dan", "Cat"), ("Eli", "Dan")]


@pytest.mark.thorough
def test_each_source_deletes_only_its_own_rows(duck, east, write, new_db):
    workbook(PEOPLE)
    run(duck)
    write("west/Clients.csv", "No;First;Last;Sex\n1;Cy;Ray;1\n")
    with pytest.raises(dw.HaltError, match=r'lacks 1 of its 4 rows.*missing="delete"'):
        run(duck)
    east.run("DELETE FROM people")
    with pytest.raises(dw.HaltError, match="from east:people, was not changed: that would delete 2 of its 2 rows"):
        run(duck, missing="delete")
    with pytest.raises(dw.ConfigError, match=r"as the source east, not with .*adopt=True"):
        (other := new_db("duckdb")).run("CREATE TABLE people AS SELECT 1 id, 'Zed' AS name, 'M' sex")
        run(duck, sources={"west": "west/", "east": other.dw})

    os.remove(east.url.database)  # noqa: PTH107
    retired = run(duck, retired="East", missing="delete").tables["person"]
    assert (counts(retired), retired.rows) == ({"unchanged": 1, "deleted": 1}, 3)
    workbook(PEOPLE[PEOPLE.index("west") :] + "|||person|person_id||x\n|||person|name|text\n|||person|sex|text")
    with pytest.raises(dw.ConfigError, match=r"has rows from east:people.*retired="):
        run(duck)
    with pytest.raises(dw.ConfigError, match=r"retired= has 'wets'.*Did you mean 'west'"):
        run(duck, retired="wets")
    assert run(duck, retired="east", sources={"east": None, "west": "west/"}).ok
    assert dw.reconcile("mapping.xlsx", duck.table("person"), sources={"west": "west/"}).ok
    assert [row[1] for row in duck.read("person")] == ["Ann", "Bo", "Cy Ray"]


def test_keys_survive_the_loss_of_the_table_or_of_its_crosswalk(duck, east):
    workbook(PEOPLE)
    run(duck)
    east.run("INSERT INTO people VALUES (0, 'Eve', 'F', NULL)")
    run(duck)
    before = duck.read("person")
    for lost in ("person_crosswalk", "person"):
        duck.run(f"DROP TABLE {lost}")
        assert run(duck).ok and duck.read("person") == before


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ("east|people|nmae|person|nick|text", "east:people has no column 'nmae'. Did you mean 'name'"),
        ("east|peple|id|other|id||x", "has no table 'peple'"),
        ("east|people|name|person|nick", "nick has no type"),
        ("east|people|name|person|nick|txet", "no type 'txet'"),
        ("||name|person|nick|text", "needs its source and its table"),
        ("east|people|id|person|NAME", "a value in sheet 'Mapping', row 3 too"),
        ("|||person|name|date", "its type is not as in sheet 'Mapping', row 3"),
        ("east|visits|paid|person|name", "which columns of east:visits give the key"),
        ("east|people|id|other|n|integer", "needs one target column marked as its key"),
        ("east|people|boss|person|boss|||persn", "Did you mean 'person'"),
        ("east|people|id|person|last|||visit", "refer to each other"),
        ("east|people||person|n|integer|||id +", "not one SQL expression"),
        ("east|people||person|n|integer|||1) FROM x; SELECT (1", "not one SQL expression"),
        ("east|people||person|n|text|||(SELECT content FROM read_text('a'))", "cannot have a subquery"),
        ("east|people||person|n|integer|||length(nmae)", "cannot be worked out for east:people"),
        ("east|people||person|n|integer|||sum(id)", "cannot be worked out"),
        ("west|calls||visit|n|integer|||Client * 2", "gives Client no type, so it is text"),
        ("west|calls||visit|n|boolean|||Client BETWEEN '1' AND '9'", "compares Client by order"),
        ("east|people|sex|person|n|integer||||M=one", "'one' cannot be kept as integer"),
        ("east|people|sex|person|n|integer||||M=1; M=2", "two results for one value"),
        ("east|people|sex|person|n|integer||||sexes", "no value map 'sexes'"),
        ("east|people||person|n|date|||||01/02/2026", "ambiguous"),
        ("east|people|id|visit|dw_n|integer", "dwtools' own"),
    ],
)
@pytest.mark.thorough
def test_a_fault_is_cited_before_any_write(duck, east, row, said):
    workbook(PEOPLE + VISITS + row)
    (problem,) = dw.check_mapping("mapping.xlsx", sources={"west": "west/"}).problems
    assert said in problem and problem.startswith(f"sheet 'Mapping', row {9 if 'each other' in said else 15}: ")
    if "no column" in said:
        workbook(PEOPLE + VISITS + row.replace("people", "visits").replace("|person|", "|visit|"))
        with pytest.raises(dw.ConfigError, match=r"mapping\.xlsx, sheet 'Mapping', row 15"):
            run(duck)
        assert "person" not in duck.dw.tables()


def test_coverage(east, write):
    workbook(PEOPLE + VISITS.replace("west|calls|Fee|visit|paid", "west|calls|Fee") + "|||visit|<b>|text")
    write("west/old.csv", "a\n1\n")
    check = dw.check_mapping("mapping.xlsx", sources={"west": "west/"})
    assert (check.unused, check.unused_tables) == ({"east:people": ["boss"], "west:calls": ["Fee"]}, ("west:old",))
    assert (check.unfed["visit.paid"], check.unfed["visit.day"]) == (["west:calls"], ["east:visits"])
    assert check.ok and check.sourceless == ("visit.<b>",) and "visit.&lt;b&gt;" in check._repr_html_()


def test_a_sheet_as_people_save_it(duck, east, write):
    head = HEAD.replace("|table|column", "|source_table|source column").title() + "|Remarks (Jo)"
    rows = cells(f"Mapping of 2026\nFrom|||To\n{head}\n|\n" + PEOPLE.upper().replace("|TEXT", "| Text "))
    with open("mapping.csv", "w", encoding="utf-16", newline="") as file:  # noqa: PTH123
        csv.writer(file, delimiter=";").writerows([*row, *[None] * (12 - len(row))] for row in rows)
    assert run(duck, "mapping.csv", sources={"east": east.dw, "west": "west/"}).ok
    assert [row[:2] for row in duck.read("person")] == [(1, "Ann"), (2, "Bo"), (3, "Cy Ray"), (4, "Di Lee")]
    workbook(PEOPLE)
    assert counts(run(duck).tables["person"]) == {"updated": 4}  # only in the letter case of its labels
    (book := openpyxl.load_workbook("mapping.xlsx")).active.merge_cells("J4:J5")
    book.save("mapping.xlsx")
    with pytest.raises(dw.ConfigError, match="row 5: Cell J4 is merged"):
        run(duck)
    write("mapping.csv", HEAD.replace("expression", "expresion") + "\n" + "|".join("a" * 11) + "\n")
    assert "Did you mean 'expression'" in dw.check_mapping("mapping.csv").problems[0]


def test_what_is_sensitive_stays_so_under_another_name(duck, east, write):
    write("west/Clients.csv", "No;First;Last;Sex\ncanary-1;canary;Ray;3\n")
    workbook(PEOPLE)
    result = run(duck, sensitive=["No", "First"])
    assert result.tables["person"].held == 1
    assert "canary" not in result._repr_html_() + str(result.to_dict()) + result.tables["person"].suspense._repr_html_()
    with pytest.raises(dw.ConfigError, match="no column 'Frist'"):
        run(duck, sensitive="Frist")


@pytest.mark.thorough
def test_a_plan_reads_each_source_once_and_at_one_instant(duck, east, write, monkeypatch):
    workbook(VISITS + PEOPLE, "params/mapping.xlsx")
    write(
        "params/plan.yml",
        f"""warehouse: {duck.url.database}
tables:
  paying: {{from: "select person_id from visit where paid > 1"}}
  agency:
    kind: consolidate
    from: params/mapping.xlsx
    sources: {{west: west/}}
    tables: {{visit: {{screens: [{{type: expect_column_values_to_not_be_null, column: person_id}}]}}}}
""",
    )
    read, stage = [], Source.stage

    def staging(source, workspace, table, wanted):
        read.append(f"{source.name}:{table}")
        if table == "visits":
            east.run("INSERT INTO people VALUES (3, 'Cat', 'F', NULL)", "INSERT INTO visits VALUES (3, 3, 3)")
        return stage(source, workspace, table, wanted)

    east.run("PRAGMA journal_mode = WAL")
    plan = dw.read_plan()
    with monkeypatch.context() as patch:
        patch.setattr(Source, "stage", staging)
        (night := dw.start_run(plan)).load()
    assert night.finish().verdict == "All 3 tables loaded and verified; 1 screen failed"
    assert (list(night.results), night.results["visit"].inserted) == (["person", "visit", "paying"], 4)
    assert sorted(read) == ["east:people", "east:visits", "west:calls", "west:clients"]
    assert list(plan.part("agency").left_out) == ["paying"]
    assert [dw.plan_table(name).load().inserted for name in ("person", "visit")] == [1, 1]
    lineage = dw.lineage()
    drawn = {str(link.source) for link in lineage.upstream("person.name").links}
    assert drawn == {"east:people.name", "west:clients.First", "west:clients.Last"}
    assert not lineage.gaps


@pytest.mark.thorough
def test_references_follow_merges_and_splits_even_of_a_retired_source(main_db, east, write):
    workbook(PEOPLE + VISITS)
    how = {"dedupe": {"person": {"exact": "name"}}, "missing": "delete"}
    paid = (
        "SELECT p.name, count(*) FROM visit v JOIN person p ON p.person_id = v.person_id GROUP BY p.person_id, p.name"
    )
    assert list(run(main_db, **how).tables) == ["person_records", "person", "visit"]
    east.run("UPDATE people SET name = 'Cy Ray', sex = 'M' WHERE id = 2")
    assert run(main_db, **how, retired="west").ok
    assert main_db.rows(paid) == [("Cy Ray", 2), ("Di Lee", 1)]
    east.run("UPDATE people SET name = 'Bo' WHERE id = 2")
    assert run(main_db, **how, retired="west").ok
    assert main_db.rows(paid) == [("Bo", 1), ("Cy Ray", 1), ("Di Lee", 1)]


def test_one_row_does_not_change_what_an_expression_makes_of_another(duck, write):
    rows = [
        "x|t|id|t|id||x\nx|t|a|t|a|integer\nx|t|b|||integer\nx|t||t|is_over|boolean|||a > b",
        "x|t||t|zip|text|||trim(zip)\nx|t||t|fee|decimal|||substr(fee, 5)\nx|t||t|half|decimal|||b / 2",
        "x|t|flag|t|flag|text||||TRUE=y; *=other",
    ]
    workbook("\n".join(rows))
    how = {"sources": {"x": {"from": "x/", "decimal": ",", "missing": "delete"}}}
    write("x/t.csv", head := "id;a;b;zip;fee;flag\n")
    assert run(duck, **how).ok
    good = "1;9;10;0123;EUR 1.234,5;True\n2;100;21;99;EUR 2.5;no\n"
    bad = "3;n/a;n/a;1234A;EUR 1;no\n4;1;1;1;EUR 1.234;no\n5;1;9007199254740993;1;EUR 1;no\n"
    for text, held in ((good, 0), (good + bad, 3)):
        write("x/t.csv", head + text)
        assert run(duck, **how).tables["t"].held == held
        assert duck.read("t") == [(1, 9, False, "0123", 1234.5, 5, "y"), (2, 100, True, "99", 2.5, 10.5, "other")]


@pytest.mark.thorough
def test_a_change_of_identity_needs_adopting(duck, east):
    workbook(PEOPLE + VISITS)
    run(duck)
    before = duck.rows(NAMED)
    for old, new, said in (
        ("east|people|id|", "east|people|boss|", "another key of east:people"),
        ("|visit_id", "|id", "visit_id as its key"),
        ("|person|person_id||x", "|human|id||x\neast|people|id|person|person_id||x", "another table"),
    ):
        workbook(
            (PEOPLE + VISITS)
            .replace(old, new)
            .replace("|||person\n", "|||human\n" if "human" in new else "|||person\n")
            + "west|clients|No|human|id" * ("human" in new)
        )
        with pytest.raises(dw.ConfigError, match=said):
            run(duck)
        assert duck.rows(NAMED) == before


@pytest.mark.thorough
def test_no_load_orphans_a_row(duck, east, write):
    workbook(PEOPLE + VISITS)
    run(duck)
    east.run("DELETE FROM people WHERE id = 2", "DELETE FROM visits WHERE id = 1")
    entry = {"kind": "consolidate", "from": "mapping.xlsx", "sources": {"west": {"from": "west/", "missing": "keep"}}}
    with pytest.raises(dw.HaltError, match="1 row of visit"):
        dw.read_plan(warehouse=duck.url.database, tables={"all": entry}).tables[0].load()
    write("west/calls.csv", "Client;Day;Fee\n1;31.03.2026;1\n1;2;3;4\n9;31.03.2026;1\n")
    check = dw.check_mapping("mapping.xlsx", sources=entry["sources"])
    assert check.flows[-1].unconformed.keys() >= {"visit_id", "person_id"}
    visits = run(duck, sources=entry["sources"]).tables["visit"]
    assert counts(visits) == {"inserted": 1, "unchanged": 1, "suspended": 2, "deleted": 1}
    assert reasons(visits)[-1].startswith("west:calls, line 3: ")
    assert duck.value("SELECT count(person_id) FROM visit") == len(duck.rows(NAMED)) == 3
    write("west/Clients.csv", "No;First;Last;Sex\n1;Cy;Ray;1\n")
    write("west/calls.csv", "Client;Day;Fee\n")
    with pytest.raises(dw.HaltError, match=r"person was not changed.*1 row of visit.*delete 3 of its 3 rows"):
        run(duck, missing="delete")
    assert len(duck.rows(NAMED)) == 3
    assert run(duck, missing="delete", tables={"visit": {"max_delete": 1.0}}).tables["person"].deleted == 1


def test_a_reference_with_a_null_part(duck, write):
    write("x/p.csv", "a,b\n1,1\n2,\n")
    write("x/c.csv", "id,a,b\n1,1,1\n2,2,\n3,1,\n4,1,2\n")
    workbook("x|p|a, b|p|id||x\nx|c|id|c|id||x\nx|c|a, b|c|p|||p")
    assert run(duck, sources={"x": "x/"}).tables["c"].held == 1
    assert duck.rows("SELECT c.id, p.dw_source_key FROM c LEFT JOIN p ON p.id = c.p") == [
        (1, '["1","1"]'),
        (2, '["2",null]'),
        (3, None),
    ]


@pytest.mark.thorough
def test_a_retired_sources_held_rows_are_rejected_and_can_still_be_corrected(duck, east, write):
    workbook(PEOPLE)
    run(duck)
    write("west/Clients.csv", "No;First;Last;Sex\n1;Cy;Roy;3\n007;Di;Lee;2\n8;Ed;Fox;1;1\n")
    assert run(duck).tables["person"].held == 2
    first = run(duck, retired="west").tables["person"]
    assert (first.ok, first.rejected, first.held, run(duck, retired="west").ok) == (False, 2, 0, True)
    book = openpyxl.load_workbook(dw.export_held(duck.table("person"), "held.xlsx"))
    (cell,) = (cell for row in book.active for cell in row if cell.value == "#UNMAPPED: 3")
    cell.value = "other"
    book.save("held.xlsx")
    assert run(duck, retired="west", tables={"person": {"corrected": "held.xlsx"}}).ok
    assert duck.read("person")[2:] == [(3, "Cy Roy", "other"), (4, "Di Lee", "female")]
