"""JSON and XML documents."""

import json
from datetime import date
from decimal import Decimal

import pytest

import dwtools as dw
from dwtools.tables.files.documents import json_document, xml
from tests.support.databases import rows_of
from tests.support.helpers import counts

ROWS = [
    {"id": 1, "meta.day": date(2025, 5, 31), "paid": Decimal("123456789012345678.10")},
    {"id": 2, "meta.day": None, "paid": Decimal("100")},
]
FIRST = '{"id": 1, "meta": {"day": "2025-05-31"}, "paid": 123456789012345678.10}'
SECOND = '{"paid": 1e2, "meta": null, "id": 2}'
FIRST_XML = '<x:row id="1"><meta><day>2025-05-31</day></meta><paid>123456789012345678.10</paid></x:row>'
SECOND_XML = '<x:row id="2"><paid>100</paid><meta i:nil="true"/></x:row>'
SPACES = 'xmlns:x="urn:x" xmlns:i="http://www.w3.org/2001/XMLSchema-instance"'


@pytest.mark.parametrize(
    ("name", "content", "records"),
    [
        ("a.json", f"[{FIRST},\n{SECOND}]", None),
        ("a.json", f"[{FIRST},\n{SECOND}]".encode("utf-16"), None),
        ("a.json", f"{FIRST}\n\n{SECOND}\n", None),
        ("a.jsonl", f"{FIRST}\n{SECOND}\n", "."),
        ("a.jsonl", f'{{"rows": [{FIRST}]}}\n{{"rows": {SECOND}}}\n{{}}', "rows?"),
        ("a.json", f'{{"x": [{{"item": 1}}], "item": [{{"r": {FIRST}}}, {{}}, {{"r": [{SECOND}]}}]}}', "item.r?"),
        ("a.json", f'{{"odata.value": [{FIRST}, {SECOND}]}}', ["odata.value"]),
        ("a.xml", f"<rows {SPACES}>{FIRST_XML}\n{SECOND_XML}</rows>", None),
        ("a.xml", f"<a {SPACES}><n>2</n><b>{FIRST_XML}</b><b>{SECOND_XML}</b></a>".encode("utf-16"), "b.row"),
        ("a.xml", f"<a {SPACES}><n>2</n><b>{FIRST_XML}{SECOND_XML}</b></a>", "a.b.x:row"),
    ],
)
def test_records_are_rows_with_exact_values_under_dotted_names(write, name, content, records):
    assert dw.read(write(name, content), records=records).to_arrow().to_pylist() == ROWS


def test_a_list_is_json_text(write):
    path = write("a.json", '[{"zip": "10001", "tags": [1.10, {"é": true}]}]')
    assert rows_of(dw.read(path).to_arrow()) == [("10001", '[1.10,{"é":true}]')]
    path = write(
        "a.xml",
        '<r><p id="7"><id>1</id><tel>5</tel><fee in="EUR">2.50</fee><note>Take <b>two</b><br/>daily</note></p>'
        "<p><tel>6</tel><tel>7</tel></p></r>",
    )
    first, second = dw.read(path).to_arrow().to_pylist()
    assert first == {
        "@id": 7,
        "id": 1,
        "tel": 5,
        "tel[]": None,
        "fee.in": "EUR",
        "fee": Decimal("2.50"),
        "note.b": "two",
        "note.br": None,
        "note": "Take two\ndaily",
    }
    assert (second["tel"], second["tel[]"]) == (6, '["6","7"]')


def test_a_bad_record_is_held_and_not_taken_for_a_delete(duck, write):
    def load(*records):
        return dw.load(write("a.json", f"[{','.join(records)}]"), duck.table("t"), key="id", missing="delete")

    load(*(f'{{"id": {id}}}' for id in range(5)))
    result = load('{"id": 0}', '{"id": 1, "id": 9}', "2", '{"id": 3, "a.b": 1, "a": {"b": 2}}', '{"id": 4}')
    assert [row.line for row in result.first_held] == [2, 3, 4]
    assert len(duck.read("t")) == 5


@pytest.mark.parametrize("name", ["a.json", "a.ndjson"])
def test_nested_fields_are_a_key_and_a_cursor(duck, write, name):
    def load(*rows):
        records = [json.dumps({"who": {"id": id}, "meta": {"at": at}, "n": n}) for id, at, n in rows]
        path = write(name, f"[{','.join(records)}]" if name == "a.json" else "\n".join(records))
        return dw.load(path, duck.table("t"), key="who.id", cursor="meta.at")

    load((1, "2025-05-02", 1), (2, "2025-05-02", 1))
    assert counts(load((1, "2025-05-03", 2), (2, "2025-05-02", 1))) == {"updated": 1, "unchanged": 1}
    assert duck.rows('SELECT "who.id", n FROM t') == [(1, 2), (2, 1)]
    assert dw.reconcile(name, duck.table("t")).ok
    assert dw.diff(name, name, key="who.id").unchanged == 2


def night(duck, write, name, content, **options):
    return dw.load(write(name, content), duck.table("t"), **{"key": "id", "missing": "delete"} | options)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("a.json", '[{"id": 1, "v": "x"}, {"id": 2}]', '[{"id": 1}, {"id": 2}]'),
        ("a.json", '[{"id": 1, "v": {"w": "x"}}, {"id": 2}]', '[{"id": 1, "v": null}, {"id": 2, "v": {}}]'),
        ("a.xml", "<r><p id='1'><v>x</v></p><p id='2'/></r>", "<r><p id='1'/><p id='2'/></r>"),
    ],
)
def test_a_field_that_no_record_has_tonight_is_null(duck, write, name, first, second):
    for content, value in ((first, "x"), (second, None), (first, "x")):
        assert night(duck, write, name, content).ok
        assert duck.read("t") == [(1, value), (2, None)]
        assert dw.reconcile(name, duck.table("t")).ok


def test_an_object_that_was_only_ever_null_may_gain_fields(duck, write):
    night(duck, write, "a.json", '[{"id": 1, "home": null}]')
    assert night(duck, write, "a.json", '[{"id": 1, "home": {"city": "York"}}]').ok
    assert duck.read("t") == [(1, None, "York")]


def test_a_field_that_may_have_been_renamed_needs_attention_until_it_is_declared_gone(duck, write):
    night(duck, write, "a.json", '[{"id": 1, "old": "x"}]')
    assert [night(duck, write, "a.json", '[{"id": 1, "new": "y"}]').ok for _ in range(2)] == [False, False]
    assert night(duck, write, "a.json", '[{"id": 1, "new": "y"}]', gone="old").ok
    assert duck.read("t") == [(1, None, "y")]
    with pytest.raises(dw.Error, match="no column 'id'"):
        night(duck, write, "a.json", '[{"new": "y"}]')


@pytest.mark.parametrize(
    ("name", "first", "empty", "records"),
    [
        ("a.json", '{"data": [{"id": 1, "v": 2}]}', '{"data": []}', "data"),
        ("a.xml", "<r><p id='1' v='2'/></r>", "<r/>", None),
        ("a.xml", "<r><all><p id='1' v='2'/></all></r>", "<r><all/></r>", "all.p"),
    ],
)
def test_an_empty_list_is_no_news_and_never_empties_a_table(duck, write, name, first, empty, records):
    with pytest.raises(dw.DataError, match="has no records"):
        night(duck, write, name, empty, records=records)
    night(duck, write, name, first, records=records)
    assert night(duck, write, name, empty, records=records, missing="keep").ok
    with pytest.raises(dw.HaltError):
        night(duck, write, name, empty, records=records)
    assert duck.read("t") == [(1, 2)]


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", "%s\n%s"), ("a.json", "[%s, %s]")])
@pytest.mark.parametrize("failed", ['{"error": 429}', '{"data": null}', '{"data": [null]}', '{"data": [{"e": 1}]}'])
def test_a_page_that_failed_is_not_taken_for_deletes(duck, write, name, form, failed):
    first = '{"data": [{"id": 1}, {"id": 2}]}'
    night(duck, write, name, form % (first, '{"data": [{"id": 3}]}'), records="data")
    assert counts(night(duck, write, name, form % (first, failed), records="data")) == {"unchanged": 2, "suspended": 1}
    assert len(duck.read("t")) == 3


def test_a_nested_field_is_sensitive_by_any_part_of_its_name(write):
    path = write("a.json", '[{"ssn": "111-22", "spouse": {"ssn": "444-55", "city": "York"}}]')
    page = dw.profile(path, sensitive="ssn")._repr_html_()
    assert ("York" in page, "444-55" in page) == (True, False)


@pytest.mark.parametrize(
    ("name", "content", "records", "message"),
    [
        ("a.json", '{"total": 1, "data": {"rows": [{"id": 1}]}}', None, "not a list.*records='data.rows'"),
        ("a.json", '{"error": "expired"}', None, "not a list.*export it again"),
        ("a.json", '{"rows": [{"id": 1}]}', "row", "no record at 'row'.*records='rows'"),
        ("a.json", "[[1], [2]]", None, "no record that is an object"),
        ("a.xml", "<error>secret</error>", None, "which of its elements"),
        ("a.xml", "<error>secret</error>", "row", "no element at 'row'"),
        ("a.xml", "<r><error>secret</error></r>", None, "which of its elements"),
        ("a.xml", "<r><rows><row><id>1</id></row></rows></r>", None, "records='rows.row'"),
        ("a.json", " \n", None, "not valid JSON"),
        ("a.json", '[{"id": 1}, {"id": "secret', None, "not valid JSON.*cut short"),
        ("a.json", '[{"id": 1}][{"id": 2}]', None, "not valid JSON"),
        ("a.json", r'[{"id": "\ud83d"}]', None, "surrogate"),
        ("a.json", "[" + '{"a":' * 5000, None, "100 levels"),
        ("a.json", '{"skipped":' + "[" * 5000, "rows", "100 levels"),
        ("a.xml", "<r><head/><row/><row/></r>", None, "which of its elements.*records='row'"),
        ("a.xml", "<r><rows><row/><row/></rows></r>", None, "records='rows.row'"),
        ("a.xml", "<r><row/><row/></r>", "rows", "no element at 'rows'"),
        ("a.xml", "<r>\n<row>1</row>\n<row>secret", None, "line 3.*cut short"),
        ("a.xml", '<!DOCTYPE r [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><r><p>&b;</p></r>', None, "entities"),
        ("a.xml", '<!DOCTYPE r [<!ENTITY a SYSTEM "a.xml">]><r><p>&a;</p></r>', None, "entities"),
        ("a.xml", "<a>" * 5000, None, "100 levels"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_document_without_whole_records_changes_nothing(duck, write, name, content, records, message):
    dw.load(write("first.csv", "id\n1\n2\n"), duck.table("t"), key="id")
    with pytest.raises(dw.DataError, match=message) as refusal:
        dw.load(write(name, content), duck.table("t"), key="id", missing="delete", records=records, adopt=True)
    assert "secret" not in str(refusal.value)
    assert duck.read("t") == [(1,), (2,)]


@pytest.mark.parametrize(
    ("module", "name", "content"),
    [(json_document, "a.json", '{"rows": [1, 2, 3, 4]}'), (xml, "a.xml", "<r><a/><a/><a/><a/></r>")],
)
def test_a_record_past_the_limit_is_refused(write, monkeypatch, module, name, content):
    monkeypatch.setattr(module, "MAX_VALUES", 3)
    with pytest.raises(dw.DataError, match="has a record of over"):
        dw.read(write(name, content), records=".").count()


XML_SSN = "<r><p id='1'><ssn>900-11</ssn>%s</p><p id='2'/></r>"
SSN = '[{"id": 1, "ssn": "900-11"}]'


@pytest.mark.parametrize(
    ("name", "first", "later", "options"),
    [
        ("a.xml", XML_SSN % "", XML_SSN % "<ssn>900-22</ssn>", {}),
        ("a.json", SSN, '[{"id": 1, "ssn": {"value": "900-22"}}]', {}),
        ("a.json", SSN, '[{"id": 1, "tin": null}]', {}),
        ("a.json", SSN, '[{"id": 1, "tin": "900-22"}]', {"gone": "ssn"}),
    ],
)
def test_a_hashed_field_that_moves_or_repeats_halts_the_load(duck, write, monkeypatch, name, first, later, options):
    monkeypatch.setenv("DWTOOLS_HASH_KEY", "a secret that is long enough for any test")
    night(duck, write, name, first, hashed="ssn")
    before = duck.read("t")
    with pytest.raises(dw.HaltError, match="in the clear"):
        night(duck, write, name, later, hashed="ssn", **options)
    assert duck.read("t") == before


def test_a_hashed_field_can_be_declared_gone(duck, write, monkeypatch):
    monkeypatch.setenv("DWTOOLS_HASH_KEY", "a secret that is long enough for any test")
    night(duck, write, "a.json", SSN, hashed="ssn")
    assert night(duck, write, "a.json", '[{"id": 1, "n": 1}]', gone="ssn").ok


@pytest.mark.parametrize(("first", "later"), [('"n": 5', '"n": {"value": 5}'), ('"n": 5, "m": null', '"m": 5')])
def test_a_value_that_moves_to_another_field_needs_attention(duck, write, first, later):
    night(duck, write, "a.json", f'[{{"id": 1, {first}}}]')
    assert not night(duck, write, "a.json", f'[{{"id": 1, {later}}}]').ok
