"""Deduplication. The small tables' right answers are model-labelled."""

import csv
import logging
import sys
from collections import defaultdict
from datetime import date

import openpyxl
import pyarrow as pa
import pytest

import dwtools as dw
from benchmarks.people import accuracy, febrl, people
from dwtools.core import journal
from dwtools.matching.heading_roles import role_by_heading
from tests.support.databases import rows_of
from tests.support.helpers import counts, frame


def table(names, *lines):
    """The first cell of each line is its key."""
    return frame(*([cell or None for cell in line.split("|")] for line in lines), names=f"id {names}")


def groups(result):
    """The keys of each cluster that has several."""
    members = defaultdict(set)
    for key, cluster in rows_of(result.clusters.to_arrow()):
        members[cluster].add(key)
    return sorted(" ".join(sorted(map(str, keys))) for keys in members.values() if len(keys) > 1)


def doubtful(result):
    return {f"{row['id_1']} {row['id_2']}": row["dw_reason"] for row in result.doubtful.to_arrow().to_pylist()}


def decided(*rows):
    return frame(*rows, names="id_1 id_2 dw_decision")


def unnamed(rows):
    return rows.rename_columns(["id", *(f"col{i}" for i in range(1, rows.num_columns))])


TOWN = table(
    "given surname dob address city email phone ssn",
    "twin1|Anna|Berg|1990-04-02|12 Elm Street|Leeds|||523-45-6781",
    "twin2|Emma|Berg|1990-04-02|12 Elm St|Leeds|||523-45-6782",
    "twinx||Berg|1990-04-02|12 Elm Street|Leeds|||",
    "alike1|Jayden|Okoro|2001-02-03|4 High Rd|York|||221-45-0019",
    "alike2|Jaydon|Okoro|2001-02-03|4 High Rd|York|||221-45-0020",
    "mixed1|Daniel|Ruiz|1999-01-05|7 Mill Lane|Hull|ruiz@x.org||",
    "mixed2|Daniela|Ruiz|1999-01-05|7 Mill Lane|Hull|ruiz@x.org||",
    "rare1|Zolka|Vint|1988-08-09|5 Fen Road|Ely|||",
    "rare2|Zalka|Vint|1988-08-09|5 Fen Road|Ely|||",
    "kin1|John|Hale|1950-03-04|1 Oak Way|Bath|hale@x.org||",
    "kin2|John|Hale|1980-07-19|1 Oak Way|Bath|hale@x.org||",
    "kinx|John|Hale||1 Oak Way|Bath|||",
    "digit1|Carl|Moss|1951-06-07|2 Yew Grove|Derby|||",
    "digit2|Carl|Moss|1981-06-07|2 Yew Grove|Derby|||",
    "none1|Max|Wolf||6 Fir Walk|Wells||01749 555 210|",
    "none2|Max|Wolf||6 Fir Walk|Wells||01749 555 210|",
    "jr1|Tom|Fry Jr||9 Ash Close|Bath|||",
    "jr2|Tom|Fry||9 Ash Close|Bath|||",
    "wed1|Ruth|Dane|1961-01-09|8 Kiln Row|Ayr|danes@x.org|0113 555 2231|",
    "wed2|Paul|Dane|1959-11-23|8 Kiln Row|Ayr|danes@x.org|0113 555 2231|",
    "name1|John|Smith|||London|||",
    "name2|John|Smith|||London|||",
    "name3|Mary|Jones|1970-02-03||London|mary1@x.org||",
    "name4|Mary|Jones|1974-09-21||London|mary2@x.org||",
    "name5|Ann|Park|1975-08-31||Exeter|ann.park36@x.org||",
    "name6|Ann|Park|1975-11-12||Exeter|ann.park30@x.org||",
    "blank1|Mia|Lund|1900-01-01|unknown|Oslo|unknown@x.org|999-999-9999|000-00-0000",
    "blank2|Mia|Lund|1900-01-01|unknown|Oslo|unknown@x.org|999-999-9999|000-00-0000",
    "year1|Hal|Ford|1950-08-14|4 Vale Road|Bath|hal@x.org||",
    "year2|Hal|Ford|1980-08-14|4 Vale Road|Bath|hal@x.org||",
    "bare1|Ivo|Kemp|1948|14 Dock Road|Poole|||",
    "bare2|Ivo|Kemp|1977|14 Dock Road|Poole|||",
    "half1|Ian|Roe|1953-05-16|15 Glen Road|Perth|theroes@x.org||",
    "half2|Ian|Roe||15 Glen Road|Perth|theroes@x.org||",
    "mrs1|Mr David|Knox||16 Lea Road|Bury|knox@x.org||",
    "mrs2|Mrs David|Knox||16 Lea Road|Bury|knox@x.org||",
    "said1|Tavin|Iyer|2011-03-17||Luton|nest@x.org||412-77-1234",
    "said2|Tarin|Iyer|2011-03-17||Luton|nest@x.org||412-77-1534",
    f"hash1|Lucy|Oxley|1993-10-23||Rhyl|||{'ab' * 32}",
    f"hash2|Kate|Oxley|1993-10-23||Rhyl|||{'ab' * 32}",
    "desk1|Sue|Nash||||sue@x.org||",
    "desk2|Sue|Pike||||sue@x.org||",
    "spelt1|Lisa|Chen||||lisa.chen@corp.org||",
    "spelt2|Lisa|Cheng||||lisa.cheng@corp.org||",
    "host1|Joy|Kim||||joy.kim@a.org||",
    "host2|Joy|Kim||||joy.kim@b.org||",
    "line1|Dan|Lee|||||555-222-1002|",
    "line2|Dan|Lee|||||555-222-1003|",
    "bob1|Robert|Quill|1970-05-06|3 Bay Rd|Cork|||",
    "bob2|Bob|Quill|06/05/1970|3 Bay Road|Cork|||",
    "bob3|Quill|Robret|19700506|3 Bay Rd|Cork|||",
    "moved1|Zoë|Müller|1985-12-01|6 Quay St|Kiel||+49 431 555 7788|711-20-4455",
    "moved2|ZOE|Brandt|1 Dec 1985|77 Park Ave|Bonn|||711204455",
)


@pytest.mark.thorough
def test_copies_merge_and_kin_do_not(capfd, caplog):
    with caplog.at_level(logging.WARNING):
        result = dw.dedupe(TOWN, key="id")
    assert (capfd.readouterr(), caplog.text) == (("", ""), "")
    assert groups(result) == ["bob1 bob2 bob3", "moved1 moved2"]
    pairs = {f"{name}1 {name}2" for name in ("twin", "alike", "mixed", "rare", "kin", "digit", "jr", "name", "blank")}
    pairs |= {f"{name}1 {name}2" for name in ("year", "bare", "half", "mrs", "said", "hash", "desk", "none")}
    assert doubtful(result).keys() >= pairs | {"twin1 twinx", "twin2 twinx", "kin1 kinx", "kin2 kinx"}
    assert "twins" in doubtful(result)["twin1 twin2"]
    assert "wed1 wed2" not in doubtful(result)
    assert not result.ok

    path = result.export_review("review.xlsx")
    book = openpyxl.load_workbook(path)
    for row in book.active.iter_rows(min_row=2):
        row[0].value = {"twin1 twinx": "Same", "kin1 kin2": "different"}.get(f"{row[3].value} {row[4].value}")
    book.active.append(["different", None, None, "bob3", "bob1"])
    book.save(path)
    with pytest.raises(dw.ConfigError, match="3 decisions that this run has not read"):
        result.export_review(path)

    again = dw.dedupe(TOWN.take(list(range(len(TOWN)))[::-1]), key="id", reviewed=path)
    assert groups(again) == ["bob1 bob2", "moved1 moved2", "twin1 twinx"]
    assert not {"kin1 kin2", "bob2 bob3"} & doubtful(again).keys()
    again.export_review(path)
    assert sorted(filter(None, dw.read(path).to_arrow()["dw_decision"].to_pylist())) == ["different"] * 2 + ["same"]


def test_five_rows_of_unnamed_columns():
    rows = table(
        "a b c d",
        "1|Jonathan Smith|1980-01-31|London|jsmith@example.com",
        "2|Jonathon Smith|31/01/1980|London|",
        "3|Smith, Jonathan|19800131||jsmith@example.com",
        "4|Mary Jones|5 March 1975|Leeds|mary@example.com",
        "5|Peter Jones|1990-02-02|Leeds|",
    )
    result = dw.dedupe(rows, key="id")
    assert result.roles == {"a": "name", "b": "birth_date", "c": "city", "d": "email"}
    assert (groups(result), result.ok, result.to_dict()["entities"]) == (["1 2 3"], True, 3)


def test_roles_can_be_given_and_displays_hide_values(monkeypatch, tmp_path):
    rows = table("city born x", "k1|Ann Oxley|1980-01-31|5 Bay Rd", "k2|Eve Oxley|1980-01-31|5 Bay Rd")
    result = dw.dedupe(rows, key="id", match={"CITY": "name", "x": "address"}, sensitive="born")
    assert result.roles == {"city": "name", "born": "birth_date", "x": "address"}
    assert "Ann Oxley" in result._repr_html_()
    shown = (result, result.doubtful, result.survivors)
    assert not any("1980" in each._repr_html_() for each in shown)
    monkeypatch.setattr(journal, "run_id", lambda: "run")
    assert "k2" in result._repr_html_()
    assert not any("Oxley" in each._repr_html_() for each in shown)


@pytest.mark.parametrize(
    ("names", "line", "roles"),
    [
        ("name company made", "Bolt M6|Acme|2001-03-04", "company - -"),
        ("name sku", "Green Tea|12345678", "company -"),
        ("name address", "Costa Coffee|4 Mill Rd", "company address"),
        ("name company", "Chidi Okafor|Acme", "name -"),
        ("title name yob", "Mrs|Chidi Okafor|1950", "sex name age"),
    ],
)
def test_things_are_not_people(names, line, roles):
    found = dw.dedupe(table(names, f"1|{line}"), key="id").roles
    assert [found.get(name, "-") for name in names.split()] == roles.split()


def test_a_few_people_do_not_hide_the_firms():
    rows = table("company first_name last_name", "1|Acme|Ann|Lee", "2|Globex||", "3|Initech||")
    assert dw.dedupe(rows, key="id").roles == {"company": "company"}


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("given_name", "FirstName fname Vorname prénom a__given_name"),
        ("birth_date", "DOB BirthDate Geburtsdatum date_de_naissance fecha_nacimiento"),
        ("email", "email_address E-Mail"),
        ("address", "address_line_1 Straße"),
        ("postcode", "zip_postal_code PLZ"),
        ("ignore", "mother_surname birthplace hire_date fax ip_address emergency_phone state product_name"),
        (None, "col1 amount customer_id"),
    ],
)
def test_headings(role, names):
    assert {name: role_by_heading(name) for name in names.split()} == dict.fromkeys(names.split(), role)


def test_exact_rules_need_no_splink_and_pass_over_placeholders(monkeypatch):
    monkeypatch.setitem(sys.modules, "splink", None)
    rows = table(
        "email a b",
        *("1|Ann@x.org|p|q", "2| ann@X.org|r|s", "3||r|s", "4||r|", "5||r|"),
        *("6|unknown@x.org|000-00-0000|1900-01-01", "7|unknown@x.org|000-00-0000|1900-01-01"),
    )
    exactly = {"key": "id", "match": False}
    assert groups(dw.dedupe(rows, exact=[["email"], ["a", "b"]], **exactly)) == ["1 2 3"]
    assert groups(dw.dedupe(rows, exact={"a", "b"}, **exactly)) == ["2 3"]
    parted = dw.dedupe(rows, exact=[["email"], ["a", "b"]], reviewed=decided((3, 1, "different")), **exactly)
    assert groups(parted) == ["1 2"]
    assert parted.notes[0] == "The exact rule on email passed over 2 rows with a placeholder."
    assert groups(dw.dedupe(frame((1, 7), (2, 7), (3, 8)), key="id", exact="v")) == ["1 2"]
    with pytest.raises(dw.ConfigError, match=r'pip install "dwtools\[dedupe\]"'):
        dw.dedupe(rows, key="id")


def test_different_outranks_a_chain_of_same():
    said = decided((1, 2, "same"), (2, 3, "same"), (1, 3, "different"), (1, 9, "same"))
    result = dw.dedupe(frame((1, 1), (2, 2), (3, 3)), key="id", match=False, reviewed=said)
    assert groups(result) == ["1 2"]
    assert ["did not apply" in result.notes[0], "the source lacks" in result.notes[1]] == [True, True]


def test_keys_as_a_steward_types_them(write):
    rows = frame(("007", date(2026, 1, 2), 1), ("010", date(2026, 1, 3), 2), names="id day no")
    sheet = write("sheet.csv", "id_1,day_1,no_1,id_2,day_2,no_2,dw_decision\n7,2026-01-02,01,10,2026-01-03,2.0,Y\n")
    assert dw.dedupe(rows, key=["id", "day", "no"], match=False, reviewed=sheet).entities == 1


def test_times_in_text_are_ordered_as_times():
    rows = frame(
        (1, "x", "2026-01-02T09:00+09:00"), (2, "x", "2026-01-02 01:00"), (3, "x", "9/1/2020"), names="id v at"
    )
    result = dw.dedupe(rows, key="id", exact="v", match=False, updated="at")
    assert (set(result.origins.to_arrow()["id"].to_pylist()), "In 1 row" in result.notes[0]) == ({2}, True)


def test_survivorship():
    rows = frame(
        (1, "x", "crm", date(2026, 1, 1), "a", "a", "a", "Al", " ", 1),
        (2, "x", "ehr", date(2025, 1, 1), "b", "b", "b", "Albert", " ", 1),
        (3, "x", "web", date(2026, 6, 1), "c", "c", "b", "Alb", None, 1),
        (4, "x", "web", None, "d", "d", None, None, "kept", 1),
        names="id code dw_source seen usual new common long sparse dw_other",
    )
    rules = {"new": "latest", "common": "frequent", "long": "complete"}
    how = {"exact": "code", "match": False, "priority": ["EHR", "crm", "typo"], "updated": "seen", "survive": rules}
    result = dw.dedupe(rows, key="id", cluster="person", **how)
    values = {"code": "x", "seen": date(2025, 1, 1), "usual": "b", "new": "c", "common": "b", "long": "Albert"}
    assert result.survivors.to_arrow().to_pylist() == [{"person": 1, **values, "sparse": "kept"}]
    origins = {column: rest for _, column, *rest in rows_of(result.origins.to_arrow())}
    assert origins["new"] == [3, "web", "latest"]
    assert origins["sparse"] == [4, "web", "priority"]
    assert "'typo'" in result.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": None}, "Name key="),
        ({"key": "v"}, "rows that differ share 1 key"),
        ({"exact": "w"}, "no column 'w', which exact= names"),
        ({"exact": ["v", ["id", "v"]]}, r"make each a list: \[\['v'\], \['id', 'v'\]\]"),
        ({"match": {"v": "surnme"}}, "Did you mean 'surname'"),
        ({"match": {"v": "city", "id": "city"}}, "to both"),
        ({"survive": {"v": "latest"}}, "updated="),
        ({"priority": "a"}, "source_column="),
        ({"cluster": "V"}, "has a column 'v' already"),
        ({"max_delete": 1}, "only to a load"),
        ({"reviewed": decided((1, 2, "maybe"))}, "row 1: its dw_decision is not understood"),
        ({"reviewed": decided((1, 2, "same"), (2, 1, "no"))}, "row 2 contradicts"),
        ({"reviewed": frame((1, 2))}, "no column 'id_1'"),
        ({"reviewed": "gone.xlsx"}, "gone.xlsx"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(dw.Error, match=message):
        dw.dedupe(frame((1, 5), (2, 5)), **{"key": "id"} | options)


def night(db, codes, **options):
    """Load a row for each letter of `codes`, which is its key, and give each key's cluster."""
    rows = frame(*((key, word) for word in codes.split() for key in word), names="id code")
    result = dw.dedupe(rows, db.table("person"), key="id", exact="code", match=False, cluster="person_id", **options)
    clusters = dict(db.rows("SELECT id, dw_cluster FROM person_clusters"))
    assert db.rows("SELECT person_id FROM person") == [(id,) for id in sorted(set(clusters.values()))]
    return result, clusters


def test_ids_last(duck):
    assert night(duck, "bc d e")[1] == {"b": 1, "c": 1, "d": 2, "e": 3}
    result, clusters = night(duck, "abcd f")  # a joins, d is merged in, e goes, f is new
    assert clusters == {"a": 1, "b": 1, "c": 1, "d": 1, "f": 4}
    assert counts(result) == {"inserted": 1, "updated": 1, "deleted": 2}
    assert duck.rows("SELECT dw_retired, id, dw_cluster FROM person_retired") == [(2, "d", 1), (3, "e", None)]
    assert night(duck, "a bc d f")[1] == {"a": 5, "b": 1, "c": 1, "d": 2, "f": 4}


def test_decisions_stick_and_a_rerun_changes_nothing(main_db, write):
    sheet = write("sheet.csv", "dw_decision,id_1,id_2\nsame,d,e\ndifferent,a,b\n")
    assert night(main_db, "ab d e", reviewed=sheet)[1] == {"a": 1, "b": 2, "d": 3, "e": 3}
    names = ["person", *(f"person_{name}" for name in ("clusters", "origins", "decisions"))]
    before = [main_db.rows(f"SELECT * FROM {name}") for name in names]
    sheet.unlink()
    result, _ = night(main_db, "ab d e", reviewed=sheet)
    assert [main_db.rows(f"SELECT * FROM {name}") for name in names] == before
    assert (counts(result), "only earlier decisions" in result._repr_html_()) == ({"unchanged": 3}, True)


def test_a_review_sheet_that_was_never_there_is_not_passed_over(duck, write):
    result, _ = night(duck, "ab", reviewed="reveiw.xlsx")
    assert not result.ok
    assert "There is no reveiw.xlsx, and no load has read it" in result._repr_html_()
    with pytest.raises(dw.ConfigError, match="reviewed names no file"):
        night(duck, "ab", reviewed="warehouse:dec")
    write("sheets/review.csv", "dw_decision,id_1,id_2\ndifferent,a,b\n")
    assert night(duck, "ab", reviewed=r"sheets\review.csv")[1] == {"a": 1, "b": 2}
    assert [night(duck, "ab", reviewed="reveiw2.csv")[0].ok for _ in range(2)] == [False, False]
    write("sheets/review.csv", "").unlink()
    assert night(duck, "ab", reviewed=r"sheets\review.csv")[0].ok


@pytest.mark.thorough
def test_a_tagged_row_has_one_event(duck):
    screens = [{"id": "known", "type": "expect_column_values_to_be_in_set", "column": "id", "value_set": ["a"]}]
    assert [night(duck, "ab", screens=screens)[0].tagged for _ in range(2)] == [1, 0]
    assert duck.rows("SELECT row_key FROM dw_error_events") == [('{"id":"b"}',)]
    tags = "SELECT id, screens_failed FROM person_clusters JOIN dw_audit USING (dw_audit_key)"
    assert duck.rows(tags) == [("a", None), ("b", '["known"]')]


@pytest.mark.thorough
def test_merges_pass_the_guard_and_losses_do_not(duck):
    keys = "abcdefghijklmnopqrstuvw"
    night(duck, " ".join(keys))
    assert night(duck, keys)[0].deleted == 22
    with pytest.raises(dw.HaltError, match="20 of its 23 rows"):
        night(duck, "abc")
    with pytest.raises(dw.HaltError, match="23 of its 23 rows"):
        night(duck, "")
    assert night(duck, "", max_delete=1.0)[1] == {}
    assert night(duck, "z")[1] == {"z": 24}


@pytest.mark.thorough
def test_a_held_row_is_not_a_deleted_one(duck):
    _, before = night(duck, "ab c")
    result, after = night(duck, "ab a c cd")  # a and c each come twice, and differ
    assert (result.suspended, result.deleted, after) == (4, 0, before | {"d": 3})
    assert duck.rows("SELECT dw_cluster, id FROM person_origins") == [(1, "b"), (2, "c"), (3, "d")]


@pytest.mark.thorough
def test_in_a_plan(duck, write):
    dw.load(TOWN, duck.table("town"), key="id")
    write("params/connections.yml", f"wh: {duck.spelled}")
    plan = dw.read_plan(warehouse="wh", tables={"person": {"kind": "dedupe", "from": "wh:town", "key": "id"}})
    (person,) = plan.tables
    loaded = person.load()
    assert not loaded.ok and loaded.export_review("review.xlsx").exists()
    assert person.verify().found.ok
    duck.run("UPDATE person_clusters SET dw_cluster = 1 WHERE id = 'bob2'")
    assert dw.reconcile(duck.table("town"), duck.table("person"), repair=True).repaired == 1
    assert duck.value("SELECT count(DISTINCT dw_cluster) FROM person_clusters WHERE id LIKE 'bob%'") == 1
    assert dw.lineage(plan).upstream("person_clusters.dw_cluster").reached["wh:town.dob"] == "influence"


@pytest.mark.thorough
def test_a_key_of_several_columns(duck):
    rows = frame(("a", 2, "x", "p"), (None, 1, "x", "q"), ("a", 3, "y", "r"), names="source no code v")
    said = frame(("a", 3, None, 1, "same"), names="source_1 no_1 source_2 no_2 dw_decision")
    result = dw.dedupe(rows, duck.table("thing"), key=["source", "no"], exact="code", match=False, reviewed=said)
    assert result.found.entities == 1
    assert dw.reconcile(rows, duck.table("thing")).ok
    assert dw.trace(duck.table("thing"), 1).ok


def test_a_table_of_its_name_is_spared(duck):
    duck.run("CREATE TABLE person_clusters AS SELECT 1 AS dw_cluster")
    with pytest.raises(dw.ConfigError, match="person_clusters, which is taken"):
        night(duck, "a")


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["dataset1", "dataset2"])
def test_febrl(shared, name):
    rows, truth = febrl(shared / "febrl" / f"{name}.csv")
    precision, _, f1 = accuracy(dw.dedupe(rows, key="id"), truth)
    assert (precision >= 0.999, f1 >= 0.98) == (True, True), (precision, f1)


@pytest.mark.thorough
@pytest.mark.parametrize(("rows", "how"), [(600, {"missing": 0.1, "invented": True}), (4000, {"missing": 0.25})])
def test_four_columns(rows, how):
    made, truth = people(rows, seed=rows, **how)
    result = dw.dedupe(unnamed(made), key="id")
    precision, _, f1 = accuracy(result, truth)
    assert (precision >= 0.99, f1 >= 0.85) == (True, True), (precision, f1)


@pytest.mark.thorough
def test_row_order_does_not_matter():
    made, _ = people(300, seed=1)
    one, other = (dw.dedupe(rows, key="id") for rows in (made, made.sort_by("email")))
    for name in ("clusters", "survivors", "origins", "doubtful"):
        assert getattr(one, name).to_arrow() == getattr(other, name).to_arrow()


@pytest.mark.thorough
def test_no_copies_and_common_values():
    made, _ = people(3000, seed=9, copies={1: 1})
    unlisted = {"email": "desk@example.org", "dob": "1950-01-01"}  # placeholders, known only by their numbers
    rows = [row | {"city": "London"} | (unlisted if row["id"] % 2 else {}) for row in made.to_pylist()]
    result = dw.dedupe(pa.Table.from_pylist(rows), key="id")
    assert result.entities == len(made)
    assert result.compared < 20 * len(made)


@pytest.mark.thorough
def test_real_tables_stay_whole(shared):
    assert dw.dedupe(shared / "synthea" / "patients.csv", key="Id").entities == 27
    customers = dw.dedupe(dw.connect(next((shared / "chinook").glob("*.sqlite"))).table("Customer"))
    assert (customers.entities, customers.ok, customers.roles["LastName"]) == (59, True, "surname")


@pytest.mark.thorough
def test_northwind_firms(shared):
    folder, names = shared / "northwind", "company_name contact_name address city postal_code country phone"
    database = next(path for path in (folder / "sqlite").iterdir() if path.suffix in (".db", ".sqlite"))
    sql = "SELECT CustomerID, CompanyName, ContactName, Address, City, PostalCode, Country, Phone FROM Customers"
    rows = [(f"s{id}", *rest) for id, *rest in rows_of(dw.connect(database).query(sql).to_arrow())]
    theirs = "company last_name address city zip_postal_code country_region business_phone"
    for edition, columns in (("postgres", f"customer_id {names}"), ("access2010", f"id {theirs}")):
        with (folder / f"{edition}-export" / "customers.csv").open(encoding="utf-8") as file:
            found = [[row[name] or None for name in columns.split()] for row in csv.DictReader(file)]
        rows += [(edition[0] + id, *rest) for id, *rest in found]
    merged = groups(dw.dedupe(frame(*rows, names=f"id {names}"), key="id"))
    assert merged == sorted(f"{id} s{id[1:]}" for id, *_ in rows if id[0] == "p")
    assert len(merged) == 91


@pytest.mark.thorough
def test_firms():
    rows = table(
        "company street city phone",
        *("a1|Acme Widgets Ltd|4 Mill Rd|Leeds|0113 555 1000", "a2|ACME Widgets Limited|4 Mill Road|Leeds|"),
        *("b1|Store 12|9 Arcade|York|01904 55 5000", "b2|Store 13|9 Arcade|York|01904 55 5000"),
        *("c1|Bright Bakery|1 High St|Bath|01225 555 000", "c2|Bright Bakery|80 Canal Side|Bath|01225 555 000"),
        *("d1|Baker Imports Ltd|3 Dock St|Poole|", "d2|Baker Exports Ltd|3 Dock St|Poole|"),
        *("e1|Siemer GmbH|5 Hauptstrasse|Bonn|", "e2|Siemer AG|5 Hauptstrasse|Bonn|"),
    )
    result = dw.dedupe(rows, key="id")
    assert (groups(result), doubtful(result).keys()) == (["a1 a2"], {"b1 b2", "c1 c2", "d1 d2", "e1 e2"})
